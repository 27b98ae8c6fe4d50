//! Takes messages from the client, and finds out where each partition ends.

use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::KafkaReader;
use crate::base::error::{Error, Result};
use crate::source::Limit;
use crate::source::kafka::chunk_room::ChunkRoom;
use crate::source::kafka::offsets::OffsetGap;
use crate::source::kafka::queues::{Message, PartitionEnd, Polled, Trouble};
use crate::source::messages::DdlOrder;

/// Whether the client has met messages that it cannot read. It would go on after them.
pub(super) fn is_unreadable(code: Code) -> bool {
    matches!(code, Code::BadMessage | Code::BadCompression | Code::NotImplemented | Code::Fatal)
}

impl KafkaReader {
    /// Transactions end in markers, which take offsets. Retention may remove those without leaving a gap.
    pub(super) fn pass_markers(&mut self) {
        for (name, number, next) in if self.is_fetching { self.client.positions() } else { Vec::new() } {
            let end = self.end(&name, number);
            if let Some(partition) = self.topics.get_mut(&name).and_then(|topic| topic.partitions.get_mut(number)) {
                partition.pass_to(next, end);
            }
        }
    }

    /// Adds messages to their topics' `fetched`, until the limit is reached. It waits only for the first.
    pub(super) fn poll(&mut self, limit: Limit) -> Result<()> {
        let (mut room, mut wait) = (ChunkRoom::new(limit), self.assignments.patience());
        while let Some(most) = room.messages() {
            // DDL ends its chunk, and all that is polled must be taken.
            let most = if self.intake.follows_ddl { 1 } else { most };
            let polled = self.client.poll(most, std::mem::take(&mut wait));
            // The client's positions are beyond the messages that an error leaves.
            self.take_all(&polled).inspect_err(|_| self.must_settle = true)?;
            let has_ddl = self.intake.follows_ddl && self.topics.values().any(|topic| topic.ddl.is_some());
            if self.must_settle || has_ddl || polled.count() + polled.ends.len() == 0 {
                break;
            }
            room.fill(polled.count(), polled.bytes);
        }
        Ok(())
    }

    /// Takes no more once the reader must settle.
    fn take_all(&mut self, polled: &Arc<Polled>) -> Result<()> {
        self.must_settle |= polled.has_new_topic_id;
        polled.troubles.iter().try_for_each(|trouble| self.heed(trouble))?;
        self.is_fetching |= polled.count() + polled.ends.len() > 0;
        let messages: Vec<_> = polled.messages().collect();
        for consecutive in messages.chunk_by(Message::is_just_before) {
            if self.must_settle {
                break;
            }
            self.take(consecutive)?;
        }
        if !self.must_settle && self.is_bounded() {
            polled.ends.iter().try_for_each(|end| self.reach(end))?;
        }
        Ok(())
    }

    /// The messages are of one partition, and no offset is missing between them.
    fn take(&mut self, messages: &[Message]) -> Result<()> {
        let Message { topic: name, partition, offset, .. } = messages[0];
        let known = self.topics.get(name).and_then(|topic| topic.partitions.get(partition));
        let Some(&before) = known else { return Ok(()) };
        let end = self.end(name, partition);
        for message in messages.iter().take_while(|message| message.offset < before.taken) {
            self.check_last(message)?;
            if self.must_settle {
                return Ok(());
            }
        }
        self.pass_missing(name, partition, before.missing_before(offset, end))?;
        let is_debezium = self.intake.decoder.reading.format.is_debezium();
        let sorts = self.barriers.front().is_some_and(|barrier| barrier.sorts);
        let is_only_topic = self.topics.len() == 1;
        let Some(topic) = self.topics.get_mut(name) else { return Ok(()) };
        if partition >= topic.first_empty && !before.is_beyond(offset, end) {
            self.must_settle = true;
            return Ok(());
        }
        let order = match topic.partitions.len() {
            1 if is_only_topic => DdlOrder::Known,
            1 => DdlOrder::Within(name),
            _ => DdlOrder::Unknown,
        };
        for message in messages {
            if let Some(is_alone) = topic.partitions[partition].take(message, end, is_debezium) {
                topic.fetched.push(message, is_alone, is_debezium && topic.partitions.len() == 1);
                topic.must_sort |= sorts;
                topic.ddl = self.intake.take_ddl(message.value.unwrap_or_default(), order);
            }
        }
        Ok(())
    }

    /// Reading starts with the last message that was read before. If that is another now, so is the topic.
    fn check_last(&mut self, message: &Message) -> Result<()> {
        let Message { topic: name, partition, offset, .. } = *message;
        if self.offsets.topics[name][partition].contradicts(message) {
            let sign = format!("offset {offset} of partition {partition} is another message than was read there");
            self.pass(&OffsetGap::recreated(name, sign))?;
            self.offsets.forget(name);
            self.must_settle = true;
        }
        Ok(())
    }

    /// After compaction, a partition's last offsets may hold nothing at all, so only its end tells.
    fn reach(&mut self, PartitionEnd { topic: name, partition, offset }: &PartitionEnd) -> Result<()> {
        // The client has passed the markers of transactions, which are no sign of compaction.
        self.pass_markers();
        let Some(fetched) = self.topics.get(name).and_then(|topic| topic.partitions.get(*partition)) else {
            return Ok(());
        };
        // A replica that lags ends earlier than its leader.
        let end = self.end(name, *partition);
        self.pass_missing(name, *partition, fetched.missing_before(*offset, end))?;
        if let Some(topic) = self.topics.get_mut(name) {
            topic.partitions[*partition].pass_to(*offset, end);
        }
        Ok(())
    }

    fn heed(&mut self, (code, why): &Trouble) -> Result<()> {
        match code {
            Code::AutoOffsetReset | Code::OffsetOutOfRange => self.must_settle = true,
            Code::TopicAuthorizationFailed => return Err(self.client.denied_fetch(self.topics.keys())?),
            _ if is_unreadable(*code) => {
                return Err(Error::Input(format!("Kafka sent messages that cannot be read: {why}")));
            }
            // The client connects again by itself, and the next look around tells if that fails.
            _ => {}
        }
        Ok(())
    }
}

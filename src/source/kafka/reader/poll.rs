//! Takes messages from the client, and finds out where each partition ends.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;

use super::KafkaReader;
use crate::base::error::{Error, Result};
use crate::source::Limit;
use crate::source::kafka::offsets::OffsetGap;
use crate::source::messages::DdlOrder;

/// How long ends that are not reached are waited for, before each partition is asked alone.
const STALL: Duration = Duration::from_secs(1);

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
        let (mut records, mut bytes, mut wait) = (0, 0, self.assignments.patience());
        let consumer = self.client.consumer.clone();
        while records < limit.records && bytes < limit.bytes && !self.must_settle {
            let polled = consumer.poll(std::mem::take(&mut wait));
            self.must_settle = self.client.doubts_topics();
            let Some(polled) = polled.filter(|_| !self.must_settle) else { break };
            self.is_fetching |= matches!(polled, Ok(_) | Err(KafkaError::PartitionEOF(_)));
            let message = match polled {
                Ok(message) => message,
                Err(error) => {
                    self.heed(error)?;
                    continue;
                }
            };
            self.take(&message)?;
            if self.intake.follows_ddl && self.topics.get(message.topic()).is_some_and(|topic| topic.ddl.is_some()) {
                break;
            }
            (records, bytes) = (records + 1, bytes + message.key_len() + message.payload_len());
        }
        Ok(())
    }

    fn take(&mut self, message: &BorrowedMessage) -> Result<()> {
        let (name, partition, offset) = (message.topic(), message.partition() as usize, message.offset());
        let known = self.topics.get(name).and_then(|topic| topic.partitions.get(partition));
        let Some(&before) = known else { return Ok(()) };
        let end = self.end(name, partition);
        if offset < before.taken {
            self.check_last(message)?;
        } else if offset > before.taken {
            self.pass_missing(name, partition, before.missing_before(offset, end))?;
        }
        let is_debezium = self.intake.decoder.reading.format.is_debezium();
        let sorts = self.barriers.front().is_some_and(|barrier| barrier.sorts);
        let is_only_topic = self.topics.len() == 1;
        let Some(topic) = self.topics.get_mut(name) else { return Ok(()) };
        if partition >= topic.first_empty && !before.is_beyond(offset, end) {
            self.must_settle = true;
            return Ok(());
        }
        if let Some(is_alone) = topic.partitions[partition].take(message, end, is_debezium) {
            topic.fetched.push(message, is_alone, is_debezium && topic.partitions.len() == 1);
            topic.must_sort |= sorts;
            self.stalled_since = None;
            let order = match topic.partitions.len() {
                1 if is_only_topic => DdlOrder::Known,
                1 => DdlOrder::Within(name),
                _ => DdlOrder::Unknown,
            };
            topic.ddl = self.intake.take_ddl(message.payload().unwrap_or_default(), order);
        }
        Ok(())
    }

    /// Reading starts with the last message that was read before. If that is another now, so is the topic.
    fn check_last(&mut self, message: &BorrowedMessage) -> Result<()> {
        let (name, partition, offset) = (message.topic(), message.partition() as usize, message.offset());
        if self.offsets.topics[name][partition].contradicts(message) {
            let sign = format!("offset {offset} of partition {partition} is another message than was read there");
            self.pass(&OffsetGap::recreated(name, sign))?;
            self.offsets.forget(name);
            self.must_settle = true;
        }
        Ok(())
    }

    fn heed(&mut self, error: KafkaError) -> Result<()> {
        match error {
            KafkaError::PartitionEOF(_) if !self.is_bounded() => {}
            KafkaError::PartitionEOF(number) => {
                let mut candidates = self.assigned.iter().filter(|(_, partition)| *partition == number as usize);
                if let (Some((name, partition)), None) = (candidates.next().cloned(), candidates.next()) {
                    // A replica that lags ends earlier than its leader.
                    let end = self.end(&name, partition).min(self.client.last_end().unwrap_or(0));
                    // The client has passed the markers of transactions, which are no sign of compaction.
                    self.pass_markers();
                    self.pass_missing(&name, partition, self.topics[&name].partitions[partition].taken..end)?;
                    if let Some(topic) = self.topics.get_mut(&name) {
                        topic.partitions[partition].pass_to(end, end);
                    }
                }
                self.stalled_since = Some(Instant::now());
            }
            KafkaError::MessageConsumption(Code::AutoOffsetReset | Code::OffsetOutOfRange) => self.must_settle = true,
            KafkaError::MessageConsumption(Code::TopicAuthorizationFailed) => {
                return Err(self.client.denied_fetch(self.topics.keys())?);
            }
            // The client would go on after the messages that it cannot read.
            KafkaError::MessageConsumption(code @ (Code::BadMessage | Code::BadCompression | Code::NotImplemented))
            | KafkaError::MessageConsumptionFatal(code) => {
                let why = self.client.trouble().map_or_else(|| code.to_string(), |(_, why)| why);
                return Err(Error::Input(format!("Kafka sent messages that cannot be read: {why}")));
            }
            // The client connects again by itself, and the next look around tells if that fails.
            _ => {}
        }
        Ok(())
    }

    /// After compaction, a partition's last offsets may hold nothing at all, so only its end tells.
    pub(super) fn ask_stalled(&mut self) -> Result<()> {
        self.pass_markers();
        let own: Vec<_> = self.unfinished().filter(|(name, at)| !self.assignments.has(name, *at)).collect();
        let is_waiting = self.assigned.iter().any(|(name, at)| own.binary_search(&(name, *at)).is_ok());
        if own.is_empty() || (is_waiting && self.stalled_since.is_none_or(|since| since.elapsed() < STALL)) {
            return Ok(());
        }
        let mut numbers = BTreeSet::new();
        let mut assigned = Vec::new();
        for (topic, partition) in own {
            if numbers.insert(partition) {
                assigned.push((topic.clone(), partition));
            }
        }
        self.assigned = assigned;
        self.assign()
    }
}

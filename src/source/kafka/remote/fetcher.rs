//! Fetches the partitions that another process has assigned to this one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{PartitionProgress, PartitionSplit};
use crate::base::error::{Error, Result};
use crate::format::SourceField;
use crate::source::Limit;
use crate::source::kafka::KafkaCluster;
use crate::source::kafka::batch::{Fetched, MessageBatch};
use crate::source::kafka::chunk_room::ChunkRoom;
use crate::source::kafka::client::{KafkaClient, POLL};
use crate::source::kafka::offsets::PartitionOffset;
use crate::source::kafka::partition::FetchedPartition;
use crate::source::kafka::queues::Message;

/// After compaction, a partition's last offsets may hold nothing. So ends that are not reached are waited for so long.
const STALL: Duration = Duration::from_secs(2);

struct Partition {
    /// What the leader has been told.
    told: PartitionOffset,
    fetched: FetchedPartition,
    end: i64,
    missing: Option<Range<i64>>,
}

impl Partition {
    fn has_moved(&self) -> bool {
        self.fetched.taken > self.told.next
    }
}

struct Topic {
    partitions: BTreeMap<usize, Partition>,
    fetched: Fetched,
}

impl Topic {
    fn has_moved(&self) -> bool {
        self.partitions.values().any(Partition::has_moved)
    }
}

/// A client of its own, with how far it has come.
pub struct Fetcher {
    client: KafkaClient,
    is_debezium: bool,
    topics: BTreeMap<String, Topic>,
    idle_since: Option<Instant>,
}

impl Fetcher {
    /// Fails if the brokers do not answer. `source_fields` are those that the tables need.
    pub fn open(
        cluster: &KafkaCluster,
        splits: Vec<PartitionSplit>,
        source_fields: &Arc<[SourceField]>,
        is_debezium: bool,
    ) -> Result<Self> {
        let mut client = KafkaClient::new(&cluster.with_topic_log())?;
        client.is_reading = true;
        // From here on it knows the topics' ids.
        client.partitions()?;
        client.assign(splits.iter().map(|split| (split.topic.as_str(), split.partition, split.offset.start())))?;
        let mut topics = BTreeMap::new();
        for PartitionSplit { topic, partition, offset, fetched, end } in splits {
            let empty = || Topic { partitions: BTreeMap::new(), fetched: Fetched::new(source_fields.clone()) };
            let state = Partition { told: offset, fetched, end, missing: None };
            topics.entry(topic).or_insert_with(empty).partitions.insert(partition, state);
        }
        Ok(Self { client, is_debezium, topics, idle_since: None })
    }

    fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.topics.values().flat_map(|topic| topic.partitions.values())
    }

    /// Whether it has given everything up to its partitions' ends.
    pub fn is_at_ends(&self) -> bool {
        self.partitions().all(|partition| partition.told.next >= partition.end)
    }

    /// The next messages of one topic, with how far they bring its partitions. `None` if it has waited in vain.
    pub fn next(&mut self, limit: Limit) -> Result<Option<(String, Vec<PartitionProgress>, MessageBatch)>> {
        if !self.topics.values().any(Topic::has_moved) {
            self.poll(limit)?;
        }
        let is_bounded = self.partitions().all(|partition| partition.end < i64::MAX);
        let Some((name, topic)) = self.topics.iter_mut().find(|(_, topic)| topic.has_moved()) else {
            let has_stalled = is_bounded && self.idle_since.get_or_insert_with(Instant::now).elapsed() > STALL;
            return if has_stalled { Err(Error::Unavailable("no more messages come".into())) } else { Ok(None) };
        };
        self.idle_since = None;
        let batch = topic.fetched.take(limit);
        let (lasts, mut moved) = (batch.last_messages(), Vec::new());
        for (number, partition) in topic.partitions.iter_mut().filter(|(_, one)| one.has_moved()) {
            let last = lasts.get(number).copied().or(partition.told.last);
            partition.told = PartitionOffset { next: partition.fetched.taken, last };
            moved.push(PartitionProgress {
                partition: *number,
                offset: partition.told,
                missing: partition.missing.take(),
            });
        }
        Ok(Some((name.clone(), moved, batch)))
    }

    /// Until the limit is reached. It waits only for the first message.
    fn poll(&mut self, limit: Limit) -> Result<()> {
        let (mut room, mut wait) = (ChunkRoom::new(limit), POLL);
        while let Some(most) = room.messages() {
            let polled = self.client.poll(most, std::mem::take(&mut wait));
            if polled.has_new_topic_id {
                return Err(Error::Changed("a topic has another id".into()));
            }
            if let Some((_, why)) = polled.troubles.first() {
                return Err(Error::Unavailable(why.clone()));
            }
            polled.messages().try_for_each(|message| self.take(&message))?;
            if polled.count() < most {
                self.pass_markers();
                break;
            }
            room.fill(polled.count(), polled.bytes);
        }
        Ok(())
    }

    fn take(&mut self, message: &Message) -> Result<()> {
        let Some(topic) = self.topics.get_mut(message.topic) else { return Ok(()) };
        let Some(partition) = topic.partitions.get_mut(&message.partition) else { return Ok(()) };
        let offset = message.offset;
        if offset < partition.fetched.taken && partition.told.contradicts(message) {
            return Err(Error::Changed(format!("offset {offset} is another message than was read there")));
        }
        let missing = partition.fetched.missing_before(offset, partition.end);
        if !missing.is_empty() {
            partition.missing.get_or_insert(missing);
        }
        if let Some(is_alone) = partition.fetched.take(message, partition.end, self.is_debezium) {
            topic.fetched.push(message, is_alone, false);
        }
        Ok(())
    }

    fn pass_markers(&mut self) {
        for (name, number, next) in self.client.positions() {
            if let Some(partition) = self.topics.get_mut(&name).and_then(|topic| topic.partitions.get_mut(&number)) {
                partition.fetched.pass_to(next, partition.end);
            }
        }
    }
}

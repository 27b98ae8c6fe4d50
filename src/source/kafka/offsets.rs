//! The position: how far each partition has been read, and whether the brokers still have what follows.

use std::collections::BTreeMap;

use rdkafka::Offset;
use serde::{Deserialize, Serialize};

use super::KafkaStart;
use super::batch::checksum;
use super::client::{KafkaClient, PerPartition};
use super::queues::Message;
use crate::base::error::Result;

/// The position of a `kafka` source: each topic's offsets, in the order of its partitions.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KafkaOffsets {
    pub topics: BTreeMap<String, Vec<PartitionOffset>>,
    /// How often a topic was created again. Rows that are stored under their offset must not meet older ones.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub generations: BTreeMap<String, u32>,
    /// When a new table began to read compacted topics, in milliseconds since 1970, until it has caught up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loading_since: Option<i64>,
}

/// How far a partition has been read. `next` is the first offset that has not been.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionOffset {
    pub next: i64,
    /// The offset and a checksum of the last message. Reading starts with it again, to see that the topic is the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last: Option<(i64, u32)>,
}

impl PartitionOffset {
    /// Before the offset `next`, with no last message to check.
    pub fn at(next: i64) -> Self {
        Self { next, last: None }
    }

    /// Where fetching starts.
    pub fn start(&self) -> Offset {
        Offset::Offset(self.last.map_or(self.next, |(offset, _)| offset))
    }

    /// Whether another message was read at this one's offset.
    pub fn contradicts(&self, message: &Message) -> bool {
        let sum = || checksum(message.time(), message.key, message.value);
        self.last.is_some_and(|last| last.0 == message.offset && last.1 != sum())
    }
}

/// Messages that the position needs and the brokers do not have.
pub struct OffsetGap {
    pub topic: String,
    pub what: String,
}

impl OffsetGap {
    /// The gap of a topic that was created again or has lost messages. `sign` says how that shows.
    pub fn recreated(topic: &str, sign: String) -> Self {
        let what = format!("the topic {topic} was created again or has lost messages: {sign}");
        Self { topic: topic.to_owned(), what }
    }
}

impl KafkaOffsets {
    /// The first offsets at or after a time. A partition without one, and any other `start`, gives its end.
    pub fn at(client: &KafkaClient, start: KafkaStart) -> Result<Self> {
        let partitions = client.partitions()?;
        // The end comes first: a message that arrives between the two questions is then not passed over.
        let ends = client.offsets(&partitions, Offset::End)?;
        let firsts = match start {
            KafkaStart::Time(time) => client.offsets(&partitions, Offset::Offset(time))?,
            _ => ends.clone(),
        };
        let topic = |((topic, firsts), ends): ((String, Vec<i64>), Vec<i64>)| {
            let progress = |(first, end)| PartitionOffset::at(if first < 0 { end } else { first });
            (topic, firsts.into_iter().zip(ends).map(progress).collect())
        };
        Ok(Self { topics: firsts.into_iter().zip(ends.into_values()).map(topic).collect(), ..Self::default() })
    }

    /// Notes how far a partition has been given out.
    pub fn advance(&mut self, topic: &str, partition: usize, to: PartitionOffset) {
        if let Some(offset) = self.topics.get_mut(topic).and_then(|all| all.get_mut(partition)) {
            *offset = to;
        }
    }

    /// The topic is another one now.
    pub fn forget(&mut self, topic: &str) {
        self.topics.remove(topic);
        *self.generations.entry(topic.to_owned()).or_default() += 1;
    }

    /// For tables that have read nothing: the topics that have no offsets begin at their oldest message.
    pub fn begin_at(&mut self, lows: &PerPartition) {
        for (topic, lows) in lows {
            self.topics.entry(topic.clone()).or_insert_with(|| lows.iter().copied().map(PartitionOffset::at).collect());
        }
    }

    /// Whether every partition has been read up to these ends.
    pub fn has_reached(&self, ends: &PerPartition) -> bool {
        let is_reached = |(topic, ends): (&String, &Vec<i64>)| {
            self.topics.get(topic).into_iter().flatten().zip(ends).all(|(progress, end)| progress.next >= *end)
        };
        ends.iter().all(is_reached)
    }

    /// Adds the partitions that are new, and moves on to what the brokers have. Returns what that passes over.
    pub fn reconcile(&mut self, lows: &PerPartition, ends: &PerPartition) -> Vec<OffsetGap> {
        let mut gaps = Vec::new();
        for ((topic, lows), ends) in lows.iter().zip(ends.values()) {
            let known = self.topics.get(topic).map_or(&[][..], Vec::as_slice);
            let shrunk = (known.len() > lows.len())
                .then(|| format!("it had {} partitions, and has {}", known.len(), lows.len()));
            let cut = known.iter().zip(ends).enumerate().find(|(_, (progress, end))| progress.next > **end);
            let cut = cut.map(|(partition, (progress, end))| {
                format!("partition {partition} was read up to offset {}, and now ends at {end}", progress.next)
            });
            if let Some(sign) = shrunk.or(cut) {
                gaps.push(OffsetGap::recreated(topic, sign));
                self.forget(topic);
            }
            let known = self.topics.entry(topic.clone()).or_default();
            known.resize(lows.len(), PartitionOffset::default());
            for (partition, (progress, &low)) in known.iter_mut().zip(lows).enumerate() {
                if progress.next < low {
                    let (first, last) = (progress.next, low - 1);
                    let what = format!(
                        "offsets {first} to {last} of {topic}, partition {partition}, were removed before they were read"
                    );
                    gaps.push(OffsetGap { topic: topic.clone(), what });
                    progress.next = low;
                }
                progress.last.take_if(|(offset, _)| *offset < low);
            }
        }
        gaps
    }
}

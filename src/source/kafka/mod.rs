//! Kafka topics as a source. Partitions are assigned, never subscribed to: the offsets that count are in the lake.

mod batch;
mod chunk_room;
mod client;
mod cluster;
mod compaction;
mod fetch_buffer;
mod group;
mod message_text;
mod offsets;
mod partition;
mod queues;
mod reader;
mod registry;
mod remote;
mod rendezvous;
mod sample;

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::batch::Metadata;
use self::client::KafkaClient;
pub use self::cluster::{KafkaCluster, Topics};
use self::compaction::TopicCompaction;
use self::group::ConsumerGroup;
use self::offsets::KafkaOffsets;
use self::reader::KafkaReader;
pub use self::registry::Registry;
pub use self::remote::HeldBatch;
use self::remote::KafkaSplitReader;
use self::rendezvous::Rendezvous;
pub use self::sample::sample;
use super::messages::{Carrier, Intake};
use super::{Demand, Reader, Rewind, Rewound, SourceMetadata, SplitReader, parse_position, to_position};
use crate::base::error::Result;
use crate::format::Format;
use crate::format::csv::CsvLayout;
use crate::format::types::Columns;
use crate::format::{SourceField, Tally};
use crate::hudi::position::Position;

const START: &str = "start.json";

/// A source's `start`: where a table that has no position begins.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KafkaStart {
    Earliest,
    Latest,
    /// Milliseconds since 1970.
    Time(i64),
}

/// The checked settings of a `kafka` source.
pub struct KafkaOptions {
    pub source_name: String,
    pub cluster: KafkaCluster,
    pub start: KafkaStart,
    pub registry: Option<Registry>,
    pub csv: Option<CsvLayout>,
    pub metadata: Vec<(String, Metadata)>,
    pub applies_tombstones: bool,
    pub skips_gaps: bool,
    pub check_interval: Duration,
    pub tally: Tally,
}

/// The `kafka` source, with what its readers share.
pub struct Kafka {
    options: Arc<KafkaOptions>,
    metadata: SourceMetadata,
    /// What `start` came to.
    start: Mutex<Option<KafkaOffsets>>,
    group: ConsumerGroup,
    compaction: Arc<TopicCompaction>,
    rendezvous: Mutex<Weak<Rendezvous>>,
}

impl Kafka {
    /// Does not connect.
    pub fn new(options: KafkaOptions, metadata: SourceMetadata) -> Result<Self> {
        if options.start != KafkaStart::Earliest {
            metadata.storage()?;
        }
        let stored: Option<(KafkaStart, KafkaOffsets)> = metadata.load(START)?;
        Ok(Self {
            start: Mutex::new(stored.filter(|(start, _)| *start == options.start).map(|(_, offsets)| offsets)),
            group: ConsumerGroup::new(options.cluster.clone()),
            compaction: Arc::new(TopicCompaction::new(options.cluster.clone(), metadata.clone())),
            options: Arc::new(options),
            rendezvous: Mutex::default(),
            metadata,
        })
    }

    /// `None` for each partition's beginning, which is looked up when it is needed.
    fn start(&self) -> Result<Option<KafkaOffsets>> {
        let mut start = self.start.lock();
        if start.is_none() && self.options.start != KafkaStart::Earliest {
            *start = Some(KafkaOffsets::at(&KafkaClient::new(&self.options.cluster)?, self.options.start)?);
        }
        Ok(start.clone())
    }
}

impl Carrier for Kafka {
    const SOURCE_FIELDS: &[SourceField] = &SourceField::OF_KAFKA;

    fn extra_columns(&self) -> Columns {
        self.options.metadata.iter().map(|(name, metadata)| (name.clone(), metadata.ty())).collect()
    }

    fn check(&self) -> Result<()> {
        KafkaClient::check(&self.options.cluster)?;
        self.options.registry.as_ref().map_or(Ok(()), Registry::check)
    }

    /// A job that dies before its first commit must not start at a later `latest`.
    fn begin(&self) -> Result<()> {
        let start = self.start()?.map(|offsets| (self.options.start, offsets));
        if start.is_none() || self.metadata.load(START)? == start { Ok(()) } else { self.metadata.save(START, &start) }
    }

    fn open(&self, position: Option<&Position>, demand: &Demand, intake: Arc<Intake>) -> Result<Box<dyn Reader>> {
        let stored = parse_position(position, "kafka")?;
        let is_new = stored.is_none();
        let offsets = if is_new { self.start()? } else { stored }.unwrap_or_default();
        let mut shared = self.rendezvous.lock();
        let rendezvous = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&rendezvous);
        Ok(Box::new(KafkaReader::open(self, intake, demand, offsets, is_new, rendezvous)?))
    }

    fn split_reader(&self, demand: &Demand, intake: Arc<Intake>) -> Box<dyn SplitReader> {
        Box::new(KafkaSplitReader::new(self.options.clone(), intake, demand))
    }

    /// A partition goes back to the first such message that the brokers still have.
    fn rewind(&self, Rewind { position, places, .. }: Rewind, format: Format) -> Result<Rewound> {
        let mut offsets: KafkaOffsets = parse_position(Some(position), "kafka")?.unwrap_or_default();
        let client = KafkaClient::new(&self.options.cluster)?;
        let beginnings = client.offsets(&client.partitions()?, rdkafka::Offset::Beginning)?;
        for place in places {
            let (topic, (generation, partition, offset)) = (&*place.name, batch::message_at(place, format));
            let beginning = beginnings.get(topic).and_then(|beginnings| beginnings.get(partition));
            let is_kept = beginning.is_some_and(|beginning| *beginning <= offset)
                && offsets.generations.get(topic).copied().unwrap_or_default() == generation;
            let progress = offsets.topics.get_mut(topic).and_then(|partitions| partitions.get_mut(partition));
            if let Some(progress) = progress.filter(|progress| is_kept && offset < progress.next) {
                *progress = offsets::PartitionOffset::at(offset);
            }
        }
        Ok(Rewound { position: to_position(&offsets)?, modified: Default::default(), lost: None })
    }

    fn confirm(&self, consumer: &str, position: Option<&Position>) -> Result<()> {
        self.group.confirm(consumer, parse_position(position, "kafka")?);
        Ok(())
    }
}

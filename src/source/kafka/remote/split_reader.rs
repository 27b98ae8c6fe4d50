//! Follows the orders of a source's leader: fetches batches, keeps them, and decodes or sends them.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use parking_lot::{Mutex, RwLock};

use super::fetcher::Fetcher;
use super::{BatchSummary, Order, PartitionSplit, Progress, Report};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::cluster::Channel;
use crate::dataflow::wire;
use crate::format::SourceField;
use crate::source::kafka::KafkaOptions;
use crate::source::kafka::batch::{MessageBatch, SchemaIds, TopicFacts};
use crate::source::kafka::client::POLL;
use crate::source::messages::Intake;
use crate::source::{Demand, Limit, Parts, Split, SplitReader, other_source};

/// Reads a `kafka` source that another process leads.
pub struct KafkaSplitReader {
    options: Arc<KafkaOptions>,
    intake: Arc<Intake>,
    /// Those that the tables need.
    source_fields: Arc<[SourceField]>,
    batches_fetched: AtomicU64,
    /// By their numbers, until the leader releases them.
    held: Mutex<HashMap<u64, (MessageBatch, SchemaIds)>>,
    is_closed: Flag,
    /// Each fetcher reads it while it has a client.
    fetching: RwLock<()>,
}

impl KafkaSplitReader {
    /// Does not connect.
    pub fn new(options: Arc<KafkaOptions>, intake: Arc<Intake>, demand: &Demand) -> Self {
        Self {
            options,
            intake,
            source_fields: demand.source_fields.clone().into(),
            batches_fetched: AtomicU64::new(0),
            held: Mutex::default(),
            is_closed: Flag::default(),
            fetching: RwLock::default(),
        }
    }

    /// Reports once for each of `limits`, until the partitions end or `stop` is raised.
    fn fetch(
        &self,
        splits: Vec<PartitionSplit>,
        limits: Receiver<Limit>,
        reports: &Sender<Report>,
        stop: &Flag,
    ) -> Result<()> {
        let _fetching = self.fetching.read();
        let is_debezium = self.intake.decoder.reading.format.is_debezium();
        let mut fetcher = Fetcher::open(&self.options.cluster, splits, &self.source_fields, is_debezium)?;
        let mut allowed = None;
        while !fetcher.is_at_ends() && !stop.is_raised() {
            let Some(limit) = allowed.take().or_else(|| limits.recv_timeout(POLL).ok()) else { continue };
            match fetcher.next(limit)? {
                Some((topic, partitions, batch)) => {
                    _ = reports.send(Report::Progress(Progress { topic, partitions, batch: self.hold(batch) }));
                }
                None => allowed = Some(limit),
            }
        }
        Ok(())
    }

    /// `None` if it has no message.
    fn hold(&self, batch: MessageBatch) -> Option<BatchSummary> {
        let records = Some(batch.records()).filter(|records| *records > 0)?;
        let number = self.batches_fetched.fetch_add(1, Ordering::Relaxed);
        let schema_ids = self.options.registry.as_ref().map(|_| batch.schema_ids()).unwrap_or_default();
        let summary = BatchSummary { number, records, bytes: batch.size(), schema_ids: schema_ids.clone() };
        self.held.lock().insert(number, (batch, schema_ids));
        Some(summary)
    }
}

impl SplitReader for KafkaSplitReader {
    fn read(&self, split: &Split) -> Result<Parts> {
        let Split::Kafka(name) = split else { return Err(other_source()) };
        let held = self.held.lock().get(&name.number).cloned();
        let (batch, schema_ids) = held.ok_or_else(|| Error::internal("a batch was released before it was decoded"))?;
        let schemas = self.options.registry.as_ref().map(|registry| schema_ids.look_up(registry));
        let topic = TopicFacts { name: name.topic.as_str().into(), generation: name.generation, is_partitioned: true };
        batch.decode(&self.options, &self.intake, topic, schemas.transpose()?)
    }

    fn fetch_for(&self, mut leader: Channel) {
        let Ok(splits) = wire::receive(&mut leader) else { return };
        let (reports, stop) = (wire::sender(leader.clone()), self.is_closed.inner());
        let (allow, limits) = channel();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // Without a last report, nobody would read its partitions.
                let fetch = AssertUnwindSafe(|| self.fetch(splits, limits, &reports, &stop));
                let outcome = catch_unwind(fetch).unwrap_or_else(|_| Err(Error::internal("a fetcher panicked")));
                _ = reports.send(Report::Ended(outcome.map_err(|error| error.to_string())));
            });
            for order in wire::messages(leader) {
                match order {
                    Order::Fetch(limit) => _ = allow.send(limit),
                    Order::Send(number) => {
                        let batch = self.held.lock().get(&number).map(|(batch, _)| batch.clone());
                        _ = reports.send(Report::Messages(batch));
                    }
                    Order::Release(number) => drop(self.held.lock().remove(&number)),
                    Order::StopFetching => stop.raise(),
                }
            }
            stop.raise();
        });
    }

    fn close(&self) {
        self.is_closed.raise();
        drop(self.fetching.write());
        // A batch keeps its client alive.
        self.held.lock().clear();
    }
}

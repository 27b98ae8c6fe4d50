//! Tells whether offsets that hold no message may have held a tombstone that the tables needed.
//!
//! Compaction keeps a tombstone for `delete.retention.ms` at least. So missing offsets are harmless if they were
//! written within that time, which a record of where the partitions ended at earlier times can prove.

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, OwnedResourceSpecifier, ResourceSpecifier};
use serde::{Deserialize, Serialize};

use super::client::PerPartition;
use super::cluster::KafkaCluster;
use super::offsets::OffsetGap;
use super::queues::Silent;
use crate::base::error::Result;
use crate::source::SourceMetadata;

const ENDS: &str = "ends.json";
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Kafka's default, for a topic whose settings may not be read.
const USUAL_RETENTION_MS: i64 = 86_400_000;
/// However short the retention, a job that is reading is taken to be in time for this long.
const LEAST_WINDOW_MS: i64 = 60_000;
/// How many times within the retention the ends are recorded.
const RECORDS_PER_WINDOW: i64 = 10;

/// Where the partitions of a topic ended at one time.
#[derive(Serialize, Deserialize)]
struct Ends {
    /// Milliseconds since 1970.
    at: i64,
    /// A partition that it lacks was empty.
    offsets: Vec<i64>,
    #[serde(skip)]
    is_of_this_job: bool,
}

impl Ends {
    /// For how long it proves that later offsets have lost no tombstone.
    fn window(&self, retention: i64) -> i64 {
        if self.is_of_this_job { retention.max(LEAST_WINDOW_MS) } else { retention }
    }
}

#[derive(Default)]
struct State {
    /// For each topic, its `delete.retention.ms` if it is compacted.
    retentions: BTreeMap<String, Option<i64>>,
    /// `None` until it is loaded.
    history: Option<BTreeMap<String, Vec<Ends>>>,
    closing: Option<ClosingClient>,
}

/// An admin client takes a tenth of a second to close, so a thread does that. Dropping this waits for it.
struct ClosingClient(Option<JoinHandle<()>>);

impl Drop for ClosingClient {
    fn drop(&mut self) {
        _ = self.0.take().map(JoinHandle::join);
    }
}

/// Shared by the readers of a source.
pub struct TopicCompaction {
    cluster: KafkaCluster,
    metadata: SourceMetadata,
    state: Mutex<State>,
}

/// Milliseconds since 1970.
pub fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

impl TopicCompaction {
    /// It asks no broker and reads no record yet.
    pub fn new(cluster: KafkaCluster, metadata: SourceMetadata) -> Self {
        Self { cluster, metadata, state: Mutex::default() }
    }

    /// Whether any of the topics that have been recorded is compacted.
    pub fn has_topics(&self) -> bool {
        self.state.lock().retentions.values().any(Option::is_some)
    }

    /// Notes where the partitions end now, if that is due.
    pub fn record(&self, highs: &PerPartition) -> Result<()> {
        let State { retentions, history, closing } = &mut *self.state.lock();
        let unknown: Vec<_> = highs.keys().filter(|topic| !retentions.contains_key(*topic)).collect();
        if !unknown.is_empty() {
            let admin = self.cluster.config.create_with_context(Silent).ok();
            let described = admin.as_ref().and_then(|admin| describe(admin, &unknown)).unwrap_or_default();
            *closing = Some(ClosingClient(Some(std::thread::spawn(move || drop(admin)))));
            for topic in unknown {
                retentions.insert(topic.clone(), described.get(topic).copied().unwrap_or(Some(USUAL_RETENTION_MS)));
            }
        }
        let history = match history {
            Some(history) => history,
            None => history.insert(self.metadata.load(ENDS)?.unwrap_or_default()),
        };
        let (now, is_kept, mut has_changed) = (now(), self.metadata.0.is_some(), false);
        for (topic, highs) in highs {
            let Some(retention) = retentions[topic] else { continue };
            let all = history.entry(topic.clone()).or_default();
            // The topic was created again.
            if all.last().is_some_and(|last| last.offsets.iter().zip(highs).any(|(then, now)| then > now)) {
                all.clear();
            }
            if all.last().is_some_and(|last| now - last.at < last.window(retention) / RECORDS_PER_WINDOW) {
                continue;
            }
            // The record of a topic begins with its first reading, which needs no earlier tombstone.
            let offsets = if all.is_empty() && is_kept { Vec::new() } else { highs.clone() };
            all.retain(|ends| now - ends.at < ends.window(retention));
            all.push(Ends { at: now, offsets, is_of_this_job: true });
            has_changed = true;
        }
        if has_changed && is_kept { self.metadata.save(ENDS, history) } else { Ok(()) }
    }

    /// The gap that these offsets without a message are, if any. `loading_since` is that of the position.
    pub fn gap(
        &self,
        topic: &str,
        partition: usize,
        missing: Range<i64>,
        loading_since: Option<i64>,
    ) -> Option<OffsetGap> {
        let (state, now) = (self.state.lock(), now());
        let retention = (*state.retentions.get(topic)?)?;
        let is_proof = |ends: &Ends| {
            now - ends.at < ends.window(retention)
                && ends.offsets.get(partition).is_none_or(|end| *end <= missing.start)
        };
        let is_new = loading_since.is_some_and(|since| now - since < retention.max(LEAST_WINDOW_MS));
        if is_new || state.history.as_ref()?.get(topic)?.iter().any(is_proof) {
            return None;
        }
        let cause = match self.metadata.0 {
            Some(_) => format!("the tables were behind for longer than `delete.retention.ms` ({retention})"),
            None => "without a `warehouse` there is no record of how long the tables were behind".to_owned(),
        };
        let (first, last) = (missing.start, missing.end - 1);
        let what = format!(
            "offsets {first} to {last} of {topic}, partition {partition}, hold no message, and {cause}, so compaction \
             may have removed a tombstone before it was read"
        );
        Some(OffsetGap { topic: topic.to_owned(), what })
    }
}

/// The retention of tombstones in each topic whose settings the brokers tell, or `None` if it is not compacted.
fn describe(admin: &AdminClient<Silent>, topics: &[&String]) -> Option<BTreeMap<String, Option<i64>>> {
    let resources: Vec<_> = topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect();
    let options = AdminOptions::new().request_timeout(Some(DESCRIBE_TIMEOUT));
    let answers = futures::executor::block_on(admin.describe_configs(&resources, &options)).ok()?;
    Some(answers.iter().flatten().filter_map(retention_of).collect())
}

fn retention_of(config: &ConfigResource) -> Option<(String, Option<i64>)> {
    let OwnedResourceSpecifier::Topic(topic) = &config.specifier else { return None };
    let value = |name| config.get(name)?.value.as_deref();
    match value("cleanup.policy")?.contains("compact") {
        true => Some((topic.clone(), Some(value("delete.retention.ms")?.parse().ok()?))),
        false => Some((topic.clone(), None)),
    }
}

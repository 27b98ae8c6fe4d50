//! Brings the readers of one source to the same offsets, so that they become one.
//!
//! Readers merge only if their positions are equal at a checkpoint, which busy partitions never are by chance. So
//! while there are several, all stop at the same ends: first where the foremost began, and then, for one checkpoint
//! at a time, where the partitions end.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::client::PerPartition;
use super::offsets::KafkaOffsets;

/// Enough for readers that a crash left one checkpoint apart. A long backlog is then not read twice.
const FIRST_WAIT: Duration = Duration::from_secs(15);

/// Each reader holds one reference.
pub struct Rendezvous {
    ends: Mutex<Arc<PerPartition>>,
    since: Instant,
    last_ends: OnceLock<Arc<PerPartition>>,
}

impl Default for Rendezvous {
    fn default() -> Self {
        Self { ends: Mutex::default(), since: Instant::now(), last_ends: OnceLock::new() }
    }
}

impl Rendezvous {
    /// Raises the ends to a new reader's offsets, where those are further.
    pub fn join(&self, offsets: &KafkaOffsets) {
        let mut ends = self.ends.lock();
        for (topic, all) in &offsets.topics {
            let ends = Arc::make_mut(&mut ends).entry(topic.clone()).or_default();
            ends.resize(ends.len().max(all.len()), 0);
            ends.iter_mut().zip(all).for_each(|(end, progress)| *end = progress.next.max(*end));
        }
    }

    /// `None` for a reader that is alone.
    pub fn ends(self: &Arc<Self>) -> Option<Arc<PerPartition>> {
        (Arc::strong_count(self) > 1).then(|| self.ends.lock().clone())
    }

    /// Where a run with `--once` ends: where the partitions did when its first reader looked.
    pub fn last_ends(&self, now: PerPartition) -> Arc<PerPartition> {
        self.last_ends.get_or_init(|| now.into()).clone()
    }

    /// Whether the readers have had their time to meet at the first ends.
    pub fn may_move(&self) -> bool {
        self.since.elapsed() >= FIRST_WAIT
    }

    /// Replaces the ends at which all readers stop.
    pub fn move_to(&self, ends: PerPartition) {
        *self.ends.lock() = ends.into();
    }
}

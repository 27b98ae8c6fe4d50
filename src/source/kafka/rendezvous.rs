//! Brings the readers of one source to the same offsets, so that they become one.
//!
//! Readers merge only if their positions are equal at a checkpoint, which busy partitions never are by chance. So
//! while there are several, all stop at the same ends until the next checkpoint.

use std::sync::Arc;

use parking_lot::Mutex;

use super::client::PerPartition;

/// Each reader holds one reference.
#[derive(Default)]
pub struct Rendezvous(Mutex<Option<Arc<PerPartition>>>);

impl Rendezvous {
    pub fn is_needed(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1
    }

    pub fn ends(&self) -> Option<Arc<PerPartition>> {
        self.0.lock().clone()
    }

    pub fn move_to(&self, ends: Arc<PerPartition>) {
        *self.0.lock() = Some(ends);
    }
}

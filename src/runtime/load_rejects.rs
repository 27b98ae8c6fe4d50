//! The bad records of a load. They go to the rejects table in the source's own chain, and are committed there first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use super::decode::{Batches, Route};
use crate::base::error::{Error, Result};
use crate::base::signal::EventSender;
use crate::dataflow::{Context, MemoryUse, Reservation};
use crate::write::{KeyedBatch, TableId};

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// From a load to its source's driver.
pub enum RejectsEvent {
    Rows(TableId, Box<Result<KeyedBatch>>, Reservation),
    /// Answered once all earlier rows are committed. If they cannot be, the sender is dropped.
    Commit(TableId, Sender<()>),
}

/// Each chunk that is yet to be decoded holds one reference.
pub struct LoadRejects {
    pub route: Arc<Route>,
    events: EventSender<RejectsEvent>,
    context: Context,
    has_sent: AtomicBool,
}

impl LoadRejects {
    /// `route` is that of the rejects table, and `events` go to the source's driver.
    pub fn new(route: Arc<Route>, events: EventSender<RejectsEvent>, context: Context) -> Arc<Self> {
        Arc::new(Self { route, events, context, has_sent: AtomicBool::new(false) })
    }

    /// Takes the rejects table's rows out of a chunk.
    pub fn forward(&self, batches: &mut Batches) {
        for (table, batch) in batches.extract_if(.., |(table, _)| *table == self.route.id.table) {
            let bytes = batch.as_ref().map_or(0, |batch| batch.rows.get_array_memory_size());
            self.has_sent.store(true, Ordering::Release);
            self.events.send(RejectsEvent::Rows(
                table,
                Box::new(batch),
                self.context.budget.reserve(MemoryUse::InFlight, bytes),
            ));
        }
    }

    /// Waits until the bad records of all chunks so far are committed.
    pub fn commit(self: &Arc<Self>) -> Result<()> {
        let interrupted = || Error::Changed("the bad records of its load could not be set aside".into());
        while Arc::strong_count(self) > 1 {
            if self.context.stop.is_raised_within(POLL_INTERVAL) {
                return Err(interrupted());
            }
        }
        if !self.has_sent.swap(false, Ordering::AcqRel) {
            return Ok(());
        }
        let (done, committed) = channel();
        self.events.send(RejectsEvent::Commit(self.route.id.table, done));
        committed.recv().map_err(|_| interrupted())
    }
}

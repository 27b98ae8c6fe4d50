//! A stage's registrations as a reader of its inputs, which keep the cleaner from what it has yet to read.

use std::time::{Duration, Instant};

use super::epoch_tracker::TableSnapshot;
use crate::base::clock::Clock;
use crate::hudi::changes::latest_cursor;
use crate::hudi::readers::{self, Registration};
use crate::hudi::time::InstantTime;
use crate::pipeline::StagePlan;
use crate::storage::Storage;

const SAVING_PERIOD: Duration = Duration::from_secs(1);

/// They last from one opening to the next, so a stage that was too late once is not so again.
pub struct ReaderRegistrations {
    stage: String,
    reader: String,
    inputs: Vec<Storage>,
    unsaved: Option<Vec<InstantTime>>,
    /// The stage goes on from its last commits after a restart, as it has no state or has a snapshot of it.
    pub outlive_the_job: bool,
    saved_at: Instant,
    has_warned: bool,
}

impl ReaderRegistrations {
    /// The reader is named by the root of the stage's table. Nothing is registered before [`Self::stake`].
    pub fn new(plan: &StagePlan) -> Self {
        let (stage, reader) = (plan.name.clone(), plan.storage.root().to_owned());
        Self {
            stage,
            reader,
            inputs: Vec::new(),
            unsaved: None,
            outlive_the_job: false,
            saved_at: Instant::now(),
            has_warned: false,
        }
    }

    /// When the stage is opened, before anything that takes time. Changes before the snapshots may still be needed.
    pub fn stake(&mut self, snapshots: &[TableSnapshot]) {
        self.inputs = snapshots.iter().map(|snapshot| snapshot.table.storage.clone()).collect();
        let cursor = |snapshot: &TableSnapshot| {
            let earlier = readers::cursor_of(&snapshot.table.storage, &self.reader).ok().flatten();
            earlier.unwrap_or(InstantTime::MAX).min(latest_cursor(&snapshot.table))
        };
        self.renew(snapshots.iter().map(cursor).collect());
        self.save();
    }

    /// It needs nothing before these times any more.
    pub fn renew(&mut self, cursors: Vec<InstantTime>) {
        self.unsaved = Some(cursors);
    }

    /// Saves what has been renewed, unless it has just saved. Returns how long it can wait before it is called again.
    pub fn save_if_due(&mut self) -> Duration {
        match SAVING_PERIOD.checked_sub(self.saved_at.elapsed()) {
            _ if self.unsaved.is_none() => {}
            Some(left) => return left,
            None => self.save(),
        }
        Duration::MAX
    }

    /// A failure costs no row: a stage that is too late computes its query anew.
    fn save(&mut self) {
        self.saved_at = Instant::now();
        for (storage, cursor) in self.inputs.iter().zip(self.unsaved.take().unwrap_or_default()) {
            if let Err(error) =
                Registration::new(&self.reader, cursor, &Clock::system(), readers::LIFETIME).recovering().save(storage)
                && !std::mem::replace(&mut self.has_warned, true)
            {
                log::warn!("{}: an input may not keep what it has yet to read: {error}", self.stage);
            }
        }
    }
}

impl Drop for ReaderRegistrations {
    fn drop(&mut self) {
        match self.outlive_the_job {
            true => self.save(),
            // One that stays expires.
            false => self.inputs.iter().for_each(|storage| _ = readers::unregister(storage, &self.reader)),
        }
    }
}

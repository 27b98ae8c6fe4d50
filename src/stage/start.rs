//! What a stage is opened with, and what its two kinds of feed do alike.

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;

use super::epoch_tracker::{Epoch, EpochTracker};
use super::inputs::InputReader;
use super::registrations::ReaderRegistrations;
use crate::base::change::{ChangeBatch, Op};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::Budget;
use crate::format::{Decoded, Origin, Origins, Reject};
use crate::hudi::time::InstantTime;
use crate::source::{Chunk, Delivery, Feed, Parts, Polled};
use crate::sql::{FailedRow, Program, QueryPool};
use crate::state::stable_hash;
use crate::write::{InputId, WriteContext};

/// The feed of a stage. While it is idle, it waits for the epoch tracker's signal.
pub trait QueryFeed: Feed {
    /// A request for a repair may have come.
    fn look(&mut self);

    /// Whether the pass that it was opened with has yet to end.
    fn is_in_first_pass(&self) -> bool;
}

/// A stage's table and its inputs, at the epoch that it has taken.
pub struct OpenQuery {
    pub id: InputId,
    pub epoch_tracker: Arc<EpochTracker>,
    pub program: Arc<Program>,
    pub context: Arc<WriteContext>,
    pub pool: QueryPool,
    pub budget: Arc<Budget>,
    /// As that of its open table.
    pub was_edited: Flag,
    pub clock: Clock,
    /// Its table has yet to take the place of the old one.
    pub is_rebuilding: bool,
    pub epoch: Epoch,
    pub inputs: Vec<InputReader>,
    pub registrations: Arc<Mutex<ReaderRegistrations>>,
}

impl OpenQuery {
    /// For each input, the completion time up to which its snapshot has every write.
    pub(super) fn cursors(&self) -> Vec<InstantTime> {
        self.inputs.iter().map(InputReader::cursor).collect()
    }

    /// Fails if an input no longer gets the columns that the query was planned for.
    pub(super) fn check_columns(&self) -> Result<()> {
        match self.inputs.iter().find(|input| self.epoch_tracker.columns(&input.origin) != input.filled) {
            Some(input) => Err(Error::Changed(format!("its input {} has other columns", input.origin.name()))),
            None => Ok(()),
        }
    }

    /// With `has_new_keys`, the table has none of their keys, and no two of them have the same.
    pub(super) fn deliver(&self, changes: ChangeBatch, has_new_keys: bool) -> Polled {
        self.chunk(Decoded { has_new_keys, ..self.decoded(changes) })
    }

    /// Empties the table.
    pub(super) fn truncate(&self) -> Polled {
        self.chunk(Decoded { truncates: true, ..self.nothing() })
    }

    /// Gives rows to the rejects table, which knows each by its content, and so takes it once.
    pub(super) fn reject(&self, failed: Vec<FailedRow>) -> Polled {
        let mut decoded = self.nothing();
        decoded.origins.wording = |name, _| name.to_owned();
        for FailedRow { why, row } in failed {
            let origin = Origin::numbered(stable_hash(format!("{why}{row}").as_bytes()));
            decoded.rejects.push(Reject { origin, reason: why, raw: row });
        }
        // No other stage may read a table that is being built, and its rows are set aside once it has its place.
        if self.is_rebuilding { Polled::Moved } else { self.chunk(decoded) }
    }

    fn nothing(&self) -> Decoded {
        self.decoded(ChangeBatch::uniform(Op::Upsert, RecordBatch::new_empty(self.context.schema.columns().clone())))
    }

    fn decoded(&self, changes: ChangeBatch) -> Decoded {
        let origins = Origins::numbered(self.context.spec.name.as_str().into(), 0, changes.ops.len());
        Decoded::new(changes, origins, Vec::new())
    }

    fn chunk(&self, decoded: Decoded) -> Polled {
        let records = decoded.changes.ops.len() + decoded.rejects.len();
        let bytes = decoded.changes.rows.get_array_memory_size();
        let decode = Box::new(move || Ok(Parts::of(0, decoded)));
        Polled::Chunk(Delivery::new(Chunk::new(records, bytes, decode), [self.id].into()))
    }
}

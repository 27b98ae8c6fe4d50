//! What the operators of a chain tell each other. A message belongs to the checkpoint it is sent at.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::KeyedBatch;
use crate::dataflow::{Checkpoint, Reservation};
use crate::error::Error;
use crate::hudi::data_writer::DataWriter;
use crate::hudi::metadata::WriteStat;
use crate::hudi::ordering::OwnedOrdering;
use crate::hudi::progress::Position;
use crate::hudi::tombstones::Tombstone;
use crate::hudi::view::GroupId;

/// A table's place among those of its source.
pub type TableId = usize;

/// One chunk of a source: for each table its rows, or why the table must stop.
pub struct Piece<Rows> {
    /// Counts the source's chunks from 0.
    pub sequence: u64,
    pub tables: Vec<(TableId, Result<Rows, Halt>)>,
    pub held: Arc<Reservation>,
}

/// Why a table takes nothing more in this round.
#[derive(Clone)]
pub enum Halt {
    Failure(String),
    /// The next round reads again what was not committed.
    Interruption,
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failure(error.to_string())
    }
}

/// The rows of a batch whose keys one worker owns.
pub struct Share {
    pub batch: Arc<KeyedBatch>,
    pub rows: Vec<u32>,
}

/// What a row does to one file group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The key is known not to be in the group.
    Insert,
    Update,
    Delete,
}

#[derive(Default)]
pub struct GroupRows {
    pub rows: Vec<(u32, Change)>,
    /// With the record index: for each delete, the ordering value of the row it removes.
    pub removed: Vec<OwnedOrdering>,
}

/// Rows of one batch, for the file groups of one stream writer.
pub struct Assigned {
    pub table: TableId,
    /// How often the checkpoint has truncated the table before these rows. Only the last generation is kept.
    pub generation: u32,
    pub batch: Arc<KeyedBatch>,
    pub groups: Vec<(GroupId, GroupRows)>,
    pub tombstones: Vec<Tombstone>,
    pub _held: Arc<Reservation>,
}

/// To the coordinator.
pub enum Report {
    /// The checkpoint ends here in the source. One that gets no position is not committed.
    Cut(TableId, Position),
    /// A stream writer needs the checkpoint's instant.
    Wants(TableId),
    /// The files of one generation.
    Written(TableId, u32, Vec<WriteStat>),
    /// A generation has begun.
    Truncated(TableId, u32),
    Failed(TableId, Halt),
}

impl Report {
    pub fn table(&self) -> TableId {
        let (Self::Cut(table, _)
        | Self::Wants(table)
        | Self::Written(table, ..)
        | Self::Truncated(table, _)
        | Self::Failed(table, _)) = self;
        *table
    }
}

/// From the coordinator.
#[derive(Clone)]
pub enum Notice {
    /// Every earlier checkpoint is committed, and this one may write.
    Opened(TableId, Checkpoint, DataWriter),
    /// The table takes nothing from this checkpoint on.
    Stopped(TableId, Checkpoint),
    /// Every table is done with the checkpoints before this one.
    Settled(Checkpoint),
    BytesPerRow(TableId, f64),
    Sweep(TableId, Sweep),
}

/// It is time to forget the keys whose retention has passed.
#[derive(Clone)]
pub struct Sweep {
    /// The checkpoints before this one are committed.
    pub settled: Checkpoint,
    /// Since the table was opened.
    pub elapsed: Duration,
    /// The groups that must get no new keys.
    pub closed: Arc<HashSet<GroupId>>,
}

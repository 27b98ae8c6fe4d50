//! What the operators of a chain tell each other. A message belongs to the checkpoint it is sent at.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::KeyedBatch;
use super::placement::StableId;
use super::view_changes::ViewChanges;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::credits;
use crate::dataflow::wire::{WireMessage, decode, encode, message};
use crate::dataflow::{Checkpoint, Reservation};
use crate::hudi::data_writer::DataWriter;
use crate::hudi::metadata::WriteStat;
use crate::hudi::ordering::OwnedOrdering;
use crate::hudi::progress::Positions;
use crate::hudi::tombstones::Tombstone;
use crate::hudi::view::GroupId;

/// Stands for a table from its opening to its closing, and is never used again.
pub type TableId = u64;

/// Stands for one input of an open table. A feed knows each as a table of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InputId {
    pub table: TableId,
    /// Among the table's inputs.
    pub place: usize,
}

impl InputId {
    /// That of a table which has one input.
    pub fn only(table: TableId) -> Self {
        Self { table, place: 0 }
    }
}

/// How often a checkpoint has truncated a table before some rows. Only the last generation is kept.
pub type Generation = u32;

/// One chunk of a source: for each table its rows, or why the table must stop.
#[derive(Serialize, Deserialize)]
pub struct RoutedChunk<Rows> {
    /// Counts the source's chunks from 0.
    pub sequence: u64,
    pub tables: Vec<(TableId, Result<Rows>)>,
    #[serde(with = "credits")]
    pub held: Arc<Reservation>,
}

/// The rows of a batch whose keys one worker owns.
pub struct Share {
    pub batch: Arc<KeyedBatch>,
    pub rows: Vec<u32>,
}

/// What a row does to one file group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupChange {
    /// The key is known not to be in the group.
    Insert,
    Update,
    Delete,
    /// An update that takes most of its values from the stored row: it marks that as deleted, or with `merge: partial`
    /// clears one input's columns.
    Mark,
    /// An insert of the stored row as a closed version, which ends where this change begins.
    Close,
}

/// What one row of a batch does to one file group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AssignedRow {
    pub row: u32,
    /// Its place in [`Assigned::groups`].
    pub group: u32,
    pub change: GroupChange,
}

/// Rows of one batch, for the file groups of one stream writer.
#[derive(Serialize, Deserialize)]
pub struct Assigned {
    pub table: TableId,
    pub generation: Generation,
    pub batch: Arc<KeyedBatch>,
    pub groups: Vec<(StableId, Arc<GroupId>)>,
    /// In source order.
    pub rows: Vec<AssignedRow>,
    /// With the record index: for each delete, the ordering value of the row it removes.
    pub removed: Vec<OwnedOrdering>,
    pub tombstones: Vec<Tombstone>,
    #[serde(with = "credits")]
    pub _held: Arc<Reservation>,
}

/// To the coordinator.
#[derive(Serialize, Deserialize)]
pub enum WriterEvent {
    /// The checkpoint ends here in the source. A table that gets no barrier commits nothing of it, and an input that
    /// has no position in the first barrier keeps the one that it has.
    Barrier(TableId, #[serde(with = "crate::base::encoding::json")] Positions),
    /// In place of that: the checkpoint is one part of a load, which goes on from these positions.
    Precommit(TableId, #[serde(with = "crate::base::encoding::json")] Positions),
    /// A stream writer needs the checkpoint's instant.
    Wants(TableId),
    /// The files of one generation.
    Written(TableId, Generation, #[serde(with = "crate::base::encoding::json")] Vec<WriteStat>),
    /// A generation has begun.
    Truncated(TableId, Generation),
    /// So many changes were dropped as stale, or as duplicates.
    Stale(TableId, u64),
    Failed(TableId, Error),
}

impl WriterEvent {
    /// The table that it is about.
    pub fn table(&self) -> TableId {
        let (Self::Barrier(table, _)
        | Self::Precommit(table, _)
        | Self::Wants(table)
        | Self::Written(table, ..)
        | Self::Truncated(table, _)
        | Self::Stale(table, _)
        | Self::Failed(table, _)) = self;
        *table
    }
}

/// From the coordinator to the workers.
#[derive(Clone, Serialize, Deserialize)]
pub enum CoordinatorEvent {
    /// Every earlier checkpoint is committed, and this one may write.
    Opened(TableId, Checkpoint, DataWriter),
    /// The same for a worker of another process. The writer's view is empty.
    OpenedWithChanges(TableId, Checkpoint, DataWriter, ViewChanges),
    /// The table takes nothing from this checkpoint on.
    Stopped(TableId, Checkpoint),
    BytesPerRow(TableId, f64),
    Sweep(TableId, Sweep),
    /// Each assigner is to make its index durable, between two checkpoints.
    Snapshot(TableId),
}

/// It is time to forget the keys whose retention has passed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sweep {
    /// The checkpoints before this one are committed.
    pub committed: Checkpoint,
    /// Since the table was opened.
    pub elapsed: Duration,
    /// The groups that must get no new keys.
    pub closed: Arc<HashSet<GroupId>>,
}

impl WireMessage for RoutedChunk<KeyedBatch> {}
message!(Assigned, |assigned: &Self| encode(&assigned.narrowed()?));
message!(WriterEvent);
message!(CoordinatorEvent);

/// A share goes as a batch of its own rows.
impl WireMessage for RoutedChunk<Share> {
    fn encode(&self) -> Result<Vec<u8>> {
        let mut tables = Vec::new();
        for (table, share) in &self.tables {
            let batch = match share {
                Ok(Share { batch, rows }) => Ok(batch.pick(rows)?),
                Err(error) => Err(error.clone()),
            };
            tables.push((*table, batch));
        }
        encode(&RoutedChunk { sequence: self.sequence, tables, held: self.held.clone() })
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let RoutedChunk { sequence, tables, held } = decode(bytes)?;
        let whole =
            |batch: KeyedBatch| Share { rows: (0..batch.rows.num_rows() as u32).collect(), batch: batch.into() };
        Ok(Self {
            sequence,
            tables: tables.into_iter().map(|(table, batch)| (table, Result::map(batch, whole))).collect(),
            held,
        })
    }
}

impl Assigned {
    fn narrowed(&self) -> Result<Self> {
        let picked: Vec<_> = self.rows.iter().map(|assigned| assigned.row).collect();
        Ok(Self {
            batch: self.batch.pick_assigned(&picked)?.into(),
            groups: self.groups.clone(),
            rows: (0..).zip(&self.rows).map(|(row, assigned)| AssignedRow { row, ..*assigned }).collect(),
            removed: self.removed.clone(),
            tombstones: self.tombstones.clone(),
            _held: self._held.clone(),
            ..*self
        })
    }
}

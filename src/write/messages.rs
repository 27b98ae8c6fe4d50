//! What the operators of a chain tell each other. A message belongs to the checkpoint it is sent at.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::KeyedBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::credits;
use crate::dataflow::wire::{WireMessage, encode, message};
use crate::dataflow::{Checkpoint, Reservation};
use crate::hudi::data_writer::DataWriter;
use crate::hudi::metadata::WriteStat;
use crate::hudi::ordering::OwnedOrdering;
use crate::hudi::progress::Position;
use crate::hudi::tombstones::Tombstone;
use crate::hudi::view::GroupId;

/// A table's place among those of its source.
pub type TableId = usize;

/// One chunk of a source: for each table its rows, or why the table must stop.
#[derive(Serialize, Deserialize)]
pub struct RoutedChunk<Rows> {
    /// Counts the source's chunks from 0.
    pub sequence: u64,
    pub tables: Vec<(TableId, Result<Rows, Halt>)>,
    #[serde(with = "credits")]
    pub held: Arc<Reservation>,
}

/// Why a table takes nothing more in this round.
#[derive(Clone, Serialize, Deserialize)]
pub enum Halt {
    Failure(String),
    /// A failure of storage, which a running job outlasts.
    Outage(String),
    /// It lacks a row that a change needs. It gives its position up, and the next round loads it.
    Reload(String),
    /// The next round reads again what was not committed.
    Interruption,
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        if error.is_outage() { Self::Outage(error.with_process()) } else { Self::Failure(error.with_process()) }
    }
}

/// The rows of a batch whose keys one worker owns.
#[derive(Serialize, Deserialize)]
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
}

#[derive(Default, Serialize, Deserialize)]
pub struct GroupRows {
    pub rows: Vec<(u32, GroupChange)>,
    /// With the record index: for each delete, the ordering value of the row it removes.
    pub removed: Vec<OwnedOrdering>,
}

/// Rows of one batch, for the file groups of one stream writer.
#[derive(Serialize, Deserialize)]
pub struct Assigned {
    pub table: TableId,
    /// How often the checkpoint has truncated the table before these rows. Only the last generation is kept.
    pub generation: u32,
    pub batch: Arc<KeyedBatch>,
    pub groups: Vec<(GroupId, GroupRows)>,
    pub tombstones: Vec<Tombstone>,
    #[serde(with = "credits")]
    pub _held: Arc<Reservation>,
}

/// To the coordinator.
#[derive(Serialize, Deserialize)]
pub enum WriterEvent {
    /// The checkpoint ends here in the source. One that gets no position is not committed.
    Cut(TableId, #[serde(with = "crate::base::encoding::json")] Position),
    /// A stream writer needs the checkpoint's instant.
    Wants(TableId),
    /// The files of one generation.
    Written(TableId, u32, #[serde(with = "crate::base::encoding::json")] Vec<WriteStat>),
    /// A generation has begun.
    Truncated(TableId, u32),
    /// So many changes were dropped as stale, or as duplicates.
    Stale(TableId, u64),
    Failed(TableId, Halt),
}

impl WriterEvent {
    pub fn table(&self) -> TableId {
        let (Self::Cut(table, _)
        | Self::Wants(table)
        | Self::Written(table, ..)
        | Self::Truncated(table, _)
        | Self::Stale(table, _)
        | Self::Failed(table, _)) = self;
        *table
    }
}

/// From the coordinator.
#[derive(Clone, Serialize, Deserialize)]
pub enum CoordinatorEvent {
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
#[derive(Clone, Serialize, Deserialize)]
pub struct Sweep {
    /// The checkpoints before this one are committed.
    pub settled: Checkpoint,
    /// Since the table was opened.
    pub elapsed: Duration,
    /// The groups that must get no new keys.
    pub closed: Arc<HashSet<GroupId>>,
}

impl WireMessage for RoutedChunk<KeyedBatch> {}
message!(RoutedChunk<Share>, |routed_chunk: &Self| encode(&routed_chunk.narrowed()?));
message!(Assigned, |assigned: &Self| encode(&assigned.narrowed()?));
message!(WriterEvent);
message!(CoordinatorEvent);

impl RoutedChunk<Share> {
    /// Without the rows of its batches that are for other workers.
    fn narrowed(&self) -> Result<Self> {
        let narrow = |Share { batch, rows }: &Share| {
            Ok::<_, Error>(Share { batch: batch.pick(rows)?.into(), rows: (0..rows.len() as u32).collect() })
        };
        let mut tables = Vec::new();
        for (table, share) in &self.tables {
            tables.push((
                *table,
                match share {
                    Ok(share) => Ok(narrow(share)?),
                    Err(halt) => Err(halt.clone()),
                },
            ));
        }
        Ok(Self { sequence: self.sequence, tables, held: self.held.clone() })
    }
}

impl Assigned {
    fn narrowed(&self) -> Result<Self> {
        let (mut picked, mut groups) = (Vec::new(), Vec::new());
        for (id, GroupRows { rows, removed }) in &self.groups {
            let renumbered = (picked.len() as u32..).zip(rows).map(|(at, (_, change))| (at, *change)).collect();
            groups.push((id.clone(), GroupRows { rows: renumbered, removed: removed.clone() }));
            picked.extend(rows.iter().map(|(row, _)| *row));
        }
        Ok(Self {
            batch: self.batch.pick(&picked)?.into(),
            groups,
            tombstones: self.tombstones.clone(),
            _held: self._held.clone(),
            ..*self
        })
    }
}

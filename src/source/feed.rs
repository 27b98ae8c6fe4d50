//! What a driver asks of whatever it reads: a source's stream, a database's load, or a stage's query.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Chunk, Limit, Measure};
use crate::base::error::{Error, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::progress::Position;
use crate::write::{StoredRows, TableId};

/// When a checkpoint ends.
#[derive(Clone, Copy, Debug)]
pub struct Checkpointing {
    pub interval: Duration,
    pub max_records: usize,
}

/// Gives the changes of some tables, each from its own position.
pub trait Feed: Send {
    /// An error ends the feed. The positions are still those of the chunks given before, if a checkpoint can end.
    fn next(&mut self, limit: Limit) -> Result<Polled>;

    /// False in the middle of changes that must be committed together.
    fn can_checkpoint(&self) -> bool;

    /// Ends a checkpoint.
    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier>;

    /// Asked several times a second.
    fn measure(&self) -> Measure;

    /// Asked only where a checkpoint can end.
    fn standing(&self) -> Standing;

    /// The table commits nothing from this checkpoint on. It may be told again, with an earlier one.
    fn detach(&mut self, table: TableId, from: Checkpoint);

    /// The checkpoints before this one are committed, in the tables that were attached.
    fn committed(&mut self, before: Checkpoint) -> Result<()>;
}

/// The feed of a source, whose tables come and go.
pub trait SourceFeed: Feed {
    /// Returns the number under which its chunks have the table's records, or `None` if it must be loaded first.
    fn attach(&mut self, table: TableId, consumer: Consumer) -> Result<Option<usize>>;

    /// For the table at `root` that takes the bad records.
    fn attach_rejects(&mut self, table: TableId, root: &str, position: Option<Position>) -> Result<()>;

    /// Told before it is first read, and after each change.
    fn expect(&mut self, roster: Roster);

    /// Tables attach by this plan from now on, which [`super::database::Replica::renew`] has made.
    fn renew(&mut self, _replica: Arc<dyn Any + Send + Sync>) -> Result<()> {
        Ok(())
    }
}

/// A table of the lake, as the source that feeds it sees it.
#[derive(Clone)]
pub struct Consumer {
    pub name: String,
    /// Its folder.
    pub root: String,
    pub source_table: usize,
    /// The one that the table stores.
    pub position: Option<Position>,
    /// The source's columns whose old values an update or a delete must bring.
    pub identifying: Vec<String>,
    /// It mirrors a table without a key, so only a new load can bring it an update or a delete.
    pub is_keyless: bool,
    /// It marks deletes or keeps versions, so only a load can tell it which rows a truncate has taken.
    pub keeps_deleted_rows: bool,
    /// The source's columns for which only a new load can bring a value that the log leaves out.
    pub unfillable: Vec<usize>,
    /// It keeps rows that its source no longer has, so no load may replace them.
    pub keeps_history: bool,
    /// What a load is merged with. Set when a table is opened that keeps history, or that can take only differences.
    pub stored_rows: Option<Arc<StoredRows>>,
    /// Why it must be loaded, if it was opened after DDL that it cannot follow in place.
    pub stale: Option<String>,
    /// Its position may be newer than the plan: it has been loaded or fed since it was opened.
    pub has_run: bool,
}

/// All the tables that a source has.
#[derive(Default)]
pub struct Roster {
    /// By name, what each is doing for as long as it is not attached. The rejects table is not among them.
    pub tables: HashMap<String, Absence>,
    /// Those that stages read.
    pub read: Vec<TableId>,
}

/// Why a table is not attached.
#[derive(Clone, Copy, PartialEq)]
pub enum Absence {
    /// It will soon need the source from where it is.
    Pending,
    /// It needs nothing from before its load.
    AwaitingLoad,
    /// Told before the snapshot is taken.
    Loading,
    Stopped,
}

/// What a feed has to give.
pub enum Polled {
    Chunk(Delivery),
    /// A position changed without a record.
    Moved,
    /// The checkpoint must end before anything more is read.
    Barrier,
    /// Nothing is there, and it is not worth asking for this long.
    Idle(Duration),
    /// These tables can read no further. The others can.
    Failed(Vec<(TableId, Error)>),
    /// The source no longer has the tables that were planned.
    SchemaChanged(String),
    /// A load was asked for the table of this name, which is not attached.
    LoadRequested(String),
    End,
}

impl Polled {
    /// One error for all these tables.
    pub fn failed(tables: &[TableId], error: &Error) -> Self {
        Self::Failed(tables.iter().map(|table| (*table, error.clone())).collect())
    }
}

/// A chunk, and whom it is for.
pub struct Delivery {
    pub chunk: Chunk,
    /// The tables that do not have it yet.
    pub tables: Arc<[TableId]>,
}

/// The end of a checkpoint.
#[derive(Default)]
pub struct FeedBarrier {
    /// A table that gets no position commits nothing of it.
    pub positions: Vec<(TableId, Position)>,
    /// The tables that this feed has nothing more for.
    pub leaving: Vec<TableId>,
}

/// Where a feed's tables are once a checkpoint is committed.
#[derive(Clone, Default, PartialEq)]
pub struct Standing {
    /// Those that are at one position.
    pub aligned: Vec<TableId>,
    /// For a stage, the epoch that it has taken.
    pub epoch: Option<u64>,
}

//! What a driver asks of whatever it reads: a source's stream, a database's load, or a stage's query.
//!
//! To a feed, each input of a table is a table of its own.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Chunk, Limit, Measure};
use crate::base::error::{Error, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::position::Position;
use crate::write::{InputId, StoredRows};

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
    fn detach(&mut self, table: InputId, from: Checkpoint);

    /// The checkpoints before this one are committed, in the tables that were attached.
    fn committed(&mut self, before: Checkpoint) -> Result<()>;

    /// It has ended without an error, and all that it has given is committed.
    fn finish(&mut self) {}
}

/// The feed of a source, whose tables come and go.
pub trait SourceFeed: Feed {
    /// Returns the number under which its chunks have the table's records, or `None` if it must be loaded first.
    fn attach(&mut self, table: InputId, consumer: Consumer) -> Result<Option<usize>>;

    /// For the table at `root` that takes the bad records.
    fn attach_rejects(&mut self, table: InputId, root: &str, position: Option<Position>) -> Result<()>;

    /// Told before it is first read, and after each change.
    fn expect(&mut self, roster: Roster);

    /// Tables attach by this plan from now on, which [`super::database::Replica::renew`] has made.
    fn renew(&mut self, _replica: Arc<dyn Any + Send + Sync>) -> Result<()> {
        Ok(())
    }
}

/// Stands between the name of a table and that of one of its several inputs.
const INPUT_MARK: char = '@';

/// What a source knows one input of a table by. `input` is `None` if that is its only one.
pub fn consumer_name(table: &str, input: Option<&str>) -> String {
    input.map_or_else(|| table.to_owned(), |input| format!("{table}{INPUT_MARK}{input}"))
}

/// The table in a [`consumer_name`].
pub fn table_of_consumer(name: &str) -> &str {
    name.split_once(INPUT_MARK).map_or(name, |(table, _)| table)
}

/// A table of the lake, as the source that feeds it sees it.
#[derive(Clone)]
pub struct Consumer {
    /// The table's, as [`consumer_name`] gives it.
    pub name: String,
    /// Its folder, likewise.
    pub root: String,
    pub source_table: usize,
    /// The one that the table stores.
    pub position: Option<Position>,
    /// The source's columns whose old values an update or a delete must bring.
    pub identifying: Vec<String>,
    /// It mirrors a table without a key, so only a new load can bring it an update or a delete.
    pub is_keyless: bool,
    /// It marks deletes, keeps versions or has other inputs, so only a load can tell which rows a truncate has taken.
    pub loads_after_truncate: bool,
    /// The source's columns for which only a new load can bring a value that the log leaves out.
    pub unfillable: Vec<usize>,
    /// It keeps rows that its source no longer has, and so must not miss a change.
    pub keeps_history: bool,
    /// It has those rows or other inputs', which no load may replace. So it gives none up when it goes stale.
    pub outlasts_loads: bool,
    /// What a load is merged with. Set when a table is opened that keeps history, or that can take only differences.
    pub stored_rows: Option<Arc<StoredRows>>,
    /// Why it must be loaded, if it was opened after DDL that it cannot follow in place.
    pub stale: Option<String>,
    /// A row may be written twice, and its key may be recorded, so its load can go on from where it was.
    pub can_resume_loads: bool,
    /// Its position may be newer than the plan: it has been loaded or fed since it was opened.
    pub has_run: bool,
    /// In a cluster, only the source's leader can decode its changes.
    pub needs_leader: bool,
}

/// All the tables that a source has.
#[derive(Default)]
pub struct Roster {
    /// By name, what each is doing for as long as it is not attached. The rejects table is not among them.
    pub tables: HashMap<String, Absence>,
    /// Those that stages read.
    pub read: Vec<InputId>,
}

impl Roster {
    /// What this consumer is doing. The inputs of a table that could not be planned have stopped with it.
    pub fn absence(&self, name: &str) -> Option<Absence> {
        let of_table = || self.tables.get(table_of_consumer(name)).filter(|absence| **absence == Absence::Stopped);
        self.tables.get(name).or_else(of_table).copied()
    }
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
    Failed(Vec<(InputId, Error)>),
    /// The source no longer has the tables that were planned.
    SchemaChanged(String),
    /// A load was asked for the table of this name, which is not attached.
    LoadRequested(String),
    End,
}

impl Polled {
    /// One error for all these tables.
    pub fn failed(tables: &[InputId], error: &Error) -> Self {
        Self::Failed(tables.iter().map(|table| (*table, error.clone())).collect())
    }
}

/// A chunk, and whom it is for.
pub struct Delivery {
    pub chunk: Chunk,
    /// The tables that do not have it yet.
    pub tables: Arc<[InputId]>,
    /// The place of its source among those that run together.
    pub source: usize,
}

impl Delivery {
    /// From the first source.
    pub fn new(chunk: Chunk, tables: Arc<[InputId]>) -> Self {
        Self { chunk, tables, source: 0 }
    }
}

/// The end of a checkpoint.
#[derive(Default)]
pub struct FeedBarrier {
    /// A table that gets no position commits nothing of it.
    pub positions: Vec<(InputId, Position)>,
    /// In place of a position: from where a load goes on, of which the checkpoint is one part.
    pub parts: Vec<(InputId, Position)>,
    /// The tables that this feed has nothing more for.
    pub leaving: Vec<InputId>,
}

/// Where a feed's tables are once a checkpoint is committed.
#[derive(Clone, Default, PartialEq)]
pub struct Standing {
    /// Those that are at one position.
    pub aligned: Vec<InputId>,
    /// For a stage, the epoch that it has taken.
    pub epoch: Option<u64>,
}

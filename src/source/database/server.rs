//! What replication needs of a database server.
//!
//! A failure that trying again may fix is [`Error::Unavailable`].

use std::collections::BTreeMap;
use std::fmt::Display;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Receiver;

use super::{ColumnNames, PendingDdl};
use crate::base::error::{Error, Result};
use crate::base::partition_bound::PartitionBound;
use crate::format::types::{Columns, Type};
use crate::format::{ChangeBuilder, Specials, Wording};
use crate::source::{Network, Selection, SourceTable};

/// What every kind of database is given.
#[derive(Clone)]
pub struct Settings {
    pub selection: Selection,
    pub specials: Specials,
    pub column_names: ColumnNames,
    pub network: Network,
    /// How many connections a load may read through.
    pub connections: usize,
}

/// A place between two transactions in a server's log. It is stored in the lake.
pub trait Offset: Clone + PartialEq + Display + Serialize + DeserializeOwned + Send + Sync {
    /// Whether everything before `other` is also before this.
    fn includes(&self, other: &Self) -> bool;

    /// Counts the bytes of the log, and may start again with each of its files.
    fn bytes(&self) -> u64;

    /// No later transaction has a lower [mark](LogEvent::Begin), and no earlier one a higher.
    fn mark(&self) -> u64 {
        self.bytes()
    }
}

/// A table as the server's catalog has it.
#[derive(Clone)]
pub struct Captured<Shape> {
    pub table: SourceTable,
    pub shape: Shape,
}

/// One kind of server.
pub trait Database: Send + Sync + Sized + 'static {
    type Offset: Offset;
    /// What decoding a table's changes and judging its DDL depend on. It is stored with each position.
    type Shape: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync;
    type Rows: RawRows;
    type Log: Log<Self>;
    type Snapshot: DatabaseSnapshot<Self>;

    /// Says where a change was. Its `part` is the mark of [`LogEvent::Begin`].
    const WORDING: Wording;

    fn settings(&self) -> &Settings;

    /// The name of the database that holds a schema.
    fn database_of(&self, schema: &str) -> String {
        schema.to_owned()
    }

    /// The server's time, in microseconds since 1970.
    fn now(&self) -> Result<i64>;

    /// The selected tables as they are now, in name order. It is asked every few seconds.
    fn describe(&self) -> Result<Vec<Captured<Self::Shape>>>;

    /// Whether a tool for online schema changes has made this one of `all` the selected tables for its own use.
    fn is_shadow(_table: &SourceTable, _all: &[Captured<Self::Shape>]) -> bool {
        false
    }

    /// The database's name and the lake's type of each column of a shape.
    fn columns(shape: &Self::Shape) -> Vec<(&str, Type)>;

    /// For each of a table's columns, an id that it keeps when it is renamed. Empty if the server has none.
    fn column_ids(_shape: &Self::Shape) -> Vec<String> {
        Vec::new()
    }

    /// Each missing setting or grant of the server as a whole, with the statement that fixes it. Writes nothing.
    fn problems(&self) -> Result<Vec<String>>;

    /// The same for one table, whose updates and deletes must bring the old values of `identifying`.
    fn table_problems(&self, table: &Captured<Self::Shape>, identifying: &[String]) -> Result<Vec<String>>;

    /// Fails, saying what is missing, unless the server still has every change after `offset`.
    fn check_retained(&self, offset: &Self::Offset) -> Result<()>;

    /// Makes the server log these tables' changes from now on.
    fn prepare(&self, _tables: &[&Captured<Self::Shape>]) -> Result<()> {
        Ok(())
    }

    /// What it means for a table that was read in the shape `known` that the catalog now shows `now`.
    fn drift(&self, known: &Self::Shape, now: &Self::Shape) -> Result<Drift>;

    /// What DDL has done to a table that had the shape `known` at `since`. It reads no row.
    fn prove_ddl(
        &self,
        known: &Self::Shape,
        since: &Self::Offset,
        planned: &Captured<Self::Shape>,
    ) -> Result<Proof<Self>>;

    /// The old and the new name of each column that DDL has renamed lately, or at least since an offset.
    fn renames(&self, table: &Captured<Self::Shape>, since: &Self::Offset) -> Result<Vec<(String, String)>>;

    /// Adds a row that has only these defaults, as in [`PendingDdl::defaults`].
    fn push_defaults(
        &self,
        planned: &Captured<Self::Shape>,
        defaults: &BTreeMap<String, String>,
        changes: &mut ChangeBuilder,
    ) -> Result<()>;

    /// An offset after every transaction that has committed, which the log reaches without further writes.
    fn head(&self) -> Result<Self::Offset>;

    fn log_size(&self, read_to: Option<&Self::Offset>) -> Result<LogSize>;

    /// The offset and the shape with which a table begins that is not loaded: at the place in the log that the user has
    /// `written`, or else now.
    fn start(&self, planned: &Captured<Self::Shape>, written: Option<&str>) -> Result<(Self::Offset, Self::Shape)>;

    fn snapshot(&self) -> Result<Self::Snapshot>;

    /// For the [text](RawRows::text) of another process's scans of this table. It keeps no connection.
    fn text_decoder(&self, _planned: &Captured<Self::Shape>) -> Option<TextDecoder> {
        None
    }

    /// The log from `start` on. An event names a table by its number in `tables`.
    fn follow(&self, start: &Self::Offset, tables: FollowedTables<Self>, role: LogRole) -> Result<Self::Log>;
}

/// By the number that events name each by.
pub type FollowedTables<D> = BTreeMap<usize, FollowedTable<D>>;

/// What a reader of the log is for.
#[derive(Clone, Copy, PartialEq)]
pub enum LogRole {
    /// The one that the server knows the source by, and that confirms.
    Main,
    /// One beside it, for tables that are behind. It leaves nothing on the server.
    CatchUp,
}

/// In bytes.
#[derive(Default)]
pub struct LogSize {
    pub unread: Option<u64>,
    /// What the server keeps for this source alone.
    pub retained: Option<u64>,
}

/// What a change in the catalog means for the stored rows.
pub enum Drift {
    /// The log will tell of the change when it gets there.
    Logged,
    /// The stored rows are right in the new shape too.
    InPlace,
    /// It has other columns or has lost partitions, which it follows when it is opened.
    Altered,
    /// Rows have changed without being logged, for this reason.
    Reload(String),
}

/// What the catalog and the log prove of a table's DDL.
pub enum Proof<D: Database> {
    SameColumns,
    Altered(ColumnHistory<D>),
    /// Its rows may have any values, for this reason.
    Unproven(String),
}

/// How a table came to its planned columns. A column keeps its id when it is renamed, moved or converted.
pub struct ColumnHistory<D: Database> {
    /// From the known one on. There is one at least.
    pub shapes: Vec<PastShape<D>>,
    /// Of the planned columns.
    pub ids: Vec<usize>,
    /// By the place of a planned column that was added, what the rows that were there got in it, unless that is null.
    pub defaults: BTreeMap<usize, String>,
}

/// One step of a [`ColumnHistory`].
pub struct PastShape<D: Database> {
    /// No row after this offset has it.
    pub until: D::Offset,
    pub shape: D::Shape,
    pub ids: Vec<usize>,
    /// The place of its partition column, and the values of which no row from before `until` is left.
    pub emptied: Option<(usize, Vec<PartitionBound>)>,
}

/// A table whose events a reader gives.
pub struct FollowedTable<D: Database> {
    /// The columns that rows are decoded into, by name. A change may have fewer or narrower ones.
    pub planned: Captured<D::Shape>,
    /// The table's events up to here are left out, its DDL too.
    pub since: D::Offset,
    /// The shape at `since`, or after the DDL that is pending.
    pub shape: D::Shape,
    pub pending: PendingDdl<D::Offset, D::Shape>,
    /// The columns whose old values an update or a delete must bring.
    pub identifying: Vec<String>,
}

impl<D: Database> FollowedTable<D> {
    /// What rows are decoded into: the planned columns, and then the dropped ones that some table keeps.
    pub fn columns(&self) -> Columns {
        let mut columns = self.planned.table.columns.clone();
        for earlier in self.pending.shapes.iter().rev() {
            for (name, (_, ty)) in earlier.names.iter().zip(D::columns(&earlier.shape)) {
                let is_due = |name: &&String| {
                    self.pending.kept.contains(*name) && columns.iter().all(|(other, _)| other != *name)
                };
                if let Some(name) = name.as_ref().filter(is_due) {
                    columns.push((name.clone(), ty));
                }
            }
        }
        columns
    }
}

/// The values of a key, in the order of its columns in the table.
pub type RawKey = Vec<String>;

/// Rows of one table as the server sent them. Decoding is left to the workers.
pub trait RawRows: Send + 'static {
    /// How many times [`Self::decode`] pushes a record.
    fn records(&self) -> usize;

    fn bytes(&self) -> usize;

    /// Whether any is an update or a delete.
    fn alters(&self) -> bool;

    /// The columns whose values are left out as unchanged.
    fn unchanged(&self) -> Vec<usize> {
        Vec::new()
    }

    /// The new key of its one record, as the server spells it. Only a log that leaves values out must tell it.
    fn key(&self) -> Option<RawKey> {
        None
    }

    /// Set if they are a scan's, and can go to another process as they are.
    fn text(&self) -> Option<RowsText> {
        None
    }

    fn decode(&self, changes: &mut ChangeBuilder);
}

/// Rows of a scan, in the server's own text.
#[derive(Clone, Serialize, Deserialize)]
pub struct RowsText {
    /// A checksum of all that decoding them depends on.
    pub layout: u32,
    pub records: usize,
    #[serde(with = "crate::base::encoding::bytes")]
    pub text: Bytes,
}

/// Makes rows of a text again. `None` if that has another layout than was planned.
pub type TextDecoder = Box<dyn Fn(&RowsText) -> Option<Box<dyn RawRows>> + Send + Sync>;

/// What a reader finds in the log.
pub enum LogEvent<D: Database> {
    Begin {
        /// It is above 0, the same on every reading, and no other transaction has it.
        mark: u64,
        /// When it commits, in microseconds since 1970.
        time: i64,
    },
    Rows(usize, D::Rows),
    Truncate(usize),
    /// The table has this shape from here on, and its stored rows are still right.
    Reshaped(usize, D::Shape),
    /// DDL has changed the table's columns in a way that it can follow only by being opened again.
    Altered(usize),
    /// The table must be loaded again, for this reason.
    Stale(usize, String),
    /// The table cannot be read as it was planned.
    Failed(usize, Error),
    /// The catalog may have changed. It is compared with the plan before the next event is asked for.
    Ddl,
    /// The offset has moved: a transaction has ended, or the log has passed what concerns no table.
    Commit,
}

/// A reader of the log.
pub trait Log<D: Database>: Send {
    /// `None` if nothing has arrived. It does not wait.
    fn next(&mut self) -> Result<Option<LogEvent<D>>>;

    /// As of the last [`LogEvent::Commit`].
    fn offset(&self) -> D::Offset;

    /// Whether the transaction that has just begun lies before `offset`.
    fn is_before(&self, offset: &D::Offset) -> bool;

    /// Between two transactions, takes up a table whose `since` is not before [`Self::offset`].
    fn follow(&mut self, number: usize, table: FollowedTable<D>) -> Result<()>;

    fn unfollow(&mut self, number: usize);

    /// The lake needs nothing before `offset` again.
    fn confirm(&mut self, _offset: &D::Offset) {}
}

/// The database at one offset, or at one for each table.
pub trait DatabaseSnapshot<D: Database>: Send {
    /// That of the last scan. A scan may begin at a later offset than the one before it.
    fn offset(&self) -> D::Offset;

    /// Starts reading a table into the planned columns. One table is read at a time.
    ///
    /// Fails with [`Error::Changed`] if DDL has come between the plan, the
    /// snapshot and the scan.
    fn scan(&mut self, planned: &Captured<D::Shape>, request: ScanRequest) -> Result<Scan<D>>;
}

/// Which rows a scan gives.
#[derive(Default)]
pub struct ScanRequest {
    /// About so many in each part.
    pub bytes: usize,
    /// Leaves out the ranges before this [`ScanPart::Reached`] of an earlier scan of the same shape.
    pub from: Option<String>,
    /// It may be again, so it should reach its bounds often.
    pub was_interrupted: bool,
    /// The rows of these keys come first, wherever they are.
    pub keys: Vec<RawKey>,
}

impl ScanRequest {
    /// The largest range after an interruption, of a table of `whole` rows or pages of which `read_since` have been read.
    ///
    /// Ranges are read ahead of what is durable, so these are what the next interruption loses.
    pub fn resumed_range(whole: u64, read_since: u64) -> u64 {
        (whole / 2000).max(read_since / 200)
    }
}

/// What a scan sends.
pub enum ScanPart {
    /// Of the keys that were asked for.
    KeyedRows(Box<dyn RawRows>),
    Rows(Box<dyn RawRows>),
    /// All ranges before this bound have been sent. A row that no transaction changes stays on its side of it.
    Reached(String),
}

/// A table being read at a snapshot.
pub struct Scan<D: Database> {
    /// The shape at the snapshot's offset.
    pub shape: D::Shape,
    /// By the server's statistics.
    pub expected_rows: u64,
    /// Every row has been sent if it closes with no error, and dropping it ends the scan.
    pub parts: Receiver<Result<ScanPart>>,
}

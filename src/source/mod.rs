//! Sources: each gives chunks in source order, and a position from which it can give the rest again.

mod catalog;
mod cursors;
pub mod database;
mod datagen;
mod feed;
pub mod files;
mod hudi;
pub mod kafka;
mod lag_tracker;
mod message_ddl;
mod messages;
mod metadata;
pub mod mysql;
mod network;
pub mod postgres;
mod rewind;
mod selection;
mod source_feeds;
mod split;

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::cursors::Cursors;
pub use self::datagen::{Datagen, GeneratedField, Values};
pub use self::feed::{
    Absence, Checkpointing, Consumer, Delivery, Feed, FeedBarrier, Polled, Roster, SourceFeed, Standing, consumer_name,
    table_of_consumer,
};
pub use self::hudi::HudiSource;
pub use self::lag_tracker::{LagTracker, Measure};
pub use self::message_ddl::{ColumnDdl, GoneColumns, PassedDdl, TableDdl, can_become_text, statement_of};
pub use self::messages::{Declared, Messages};
pub use self::metadata::SourceMetadata;
pub use self::network::Network;
pub use self::rewind::{Place, Rewind, Rewound};
pub use self::selection::{Selection, is_wild, matches_name, matches_table, wildcard_regex};
pub use self::source_feeds::SourceFeeds;
pub use self::split::{Split, SplitReader, other_source};
use crate::base::error::{Error, Result};
use crate::format::types::Columns;
use crate::format::{Decoded, SourceField};
use crate::hudi::position::Position;
use crate::status::Backlog;

/// A table as its source has it.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceTable {
    /// The database's schema that holds it, if there is such a thing.
    pub schema: Option<String>,
    pub name: String,
    pub columns: Columns,
    /// Empty if the source does not know it.
    pub key: Vec<String>,
}

impl SourceTable {
    /// `schema.name`, or the name alone if it has no schema.
    pub fn full_name(&self) -> String {
        self.schema.as_ref().map_or_else(|| self.name.clone(), |schema| format!("{schema}.{}", self.name))
    }

    /// Whether a pipeline means it by this name or pattern, with or without its schema.
    pub fn is_named(&self, name: &str) -> bool {
        matches_table(name, &self.name, &self.full_name())
    }

    /// The error that has it planned again, because it is no longer as it was planned.
    pub fn changed(&self) -> Error {
        Error::Changed(format!("{} has changed", self.full_name()))
    }

    /// Of its columns' names and types. It is stored.
    pub fn checksum(&self) -> u32 {
        let columns: String = self.columns.iter().map(|(name, ty)| format!("{name} {ty},")).collect();
        crc32fast::hash(columns.as_bytes())
    }
}

/// A source's `on_truncate`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnTruncate {
    #[default]
    Apply,
    Ignore,
}

/// What a job needs of a source.
#[derive(Clone, Default)]
pub struct Demand {
    /// End with what the source holds now.
    pub once: bool,
    /// The columns that a delete must have.
    pub in_deletes: Vec<String>,
    /// The columns that tell rows apart, so that an update of one replaces another row.
    pub identifying: Vec<String>,
    /// The fields of `_source` that some table needs.
    pub source_fields: Vec<SourceField>,
}

/// A source that can be read from any position, by several readers at once.
///
/// Its tables are fixed. When a chunk shows another table or new columns, the source is planned and opened again, and
/// only the tables that have changed give their open checkpoint up.
pub trait Source: Send + Sync {
    fn tables(&self) -> &[SourceTable];

    /// Whether it learns its tables from its data, so that some may be yet to come.
    fn finds_tables(&self) -> bool {
        false
    }

    /// Whether its records are rows that a producer has written, and not the changes of a table.
    fn has_plain_records(&self) -> bool {
        false
    }

    /// The fields of `_source` that its records have.
    fn source_fields(&self) -> Vec<SourceField> {
        Vec::new()
    }

    /// The columns of a table that may be `column` under another name.
    fn other_names(&self, _source_table: usize, _column: &str) -> Vec<String> {
        Vec::new()
    }

    /// The columns of a table that DDL has made text.
    fn converted_columns(&self, _source_table: usize) -> Vec<String> {
        Vec::new()
    }

    /// Where a table that has no position starts, if nothing before that concerns it.
    fn start_of(&self, _source_table: usize) -> Option<Position> {
        None
    }

    /// Whether the source can be read at all.
    fn check(&self, _once: bool) -> Result<()> {
        Ok(())
    }

    /// A job is about to read it, though it may have no table yet. Only from now on may it write its metadata.
    fn begin(&self) -> Result<()> {
        Ok(())
    }

    /// `None` starts at the source's beginning.
    fn open(&self, position: Option<&Position>, demand: &Demand) -> Result<Box<dyn Reader>>;

    /// For the [splits](Chunk::split) that another process deals out. `None` if its chunks have none.
    fn split_reader(&self, _demand: &Demand) -> Option<Box<dyn SplitReader>> {
        None
    }

    /// `None` if it cannot find a record by its place.
    fn rewind(&self, _: Rewind) -> Result<Option<Rewound>> {
        Ok(None)
    }

    /// The table at `root`, which `source_table` feeds, is about to read from `position`.
    fn register(&self, _root: &str, _source_table: Option<usize>, _position: Option<&Position>) -> Result<()> {
        Ok(())
    }

    /// That table has committed what it has read up to `position`.
    fn confirm(&self, root: &str, source_table: Option<usize>, position: &Position) -> Result<()> {
        self.register(root, source_table, Some(position))
    }
}

/// Reads a source from one position on.
pub trait Reader: Send {
    /// After an error, the position is still that of the chunks given before.
    fn next(&mut self, limit: Limit) -> Result<Next>;

    fn position(&self) -> Result<Position>;

    /// `None` while it is not known. It is asked several times a second, so it asks no server.
    fn backlog(&self) -> Option<Backlog>;

    /// Why it waits for its server, if it does so without failing.
    fn outage(&self) -> Option<String> {
        None
    }

    /// Reads toward another reader's position, and no further.
    fn approach(&mut self, _goal: &Position, _: Limit) -> Result<Approach> {
        Ok(Approach::Unknown)
    }

    /// Whether it gives records from before its position, so that no table can join it once it has begun.
    fn reads_again(&self) -> bool {
        false
    }

    /// Other processes could not decode its records, so they are to fetch none.
    fn stay_with_leader(&mut self) {}

    /// False in the middle of changes that must be committed together.
    fn can_checkpoint(&self) -> bool {
        true
    }
}

/// A chunk has one record at least, whatever its size.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limit {
    pub bytes: usize,
    pub records: usize,
}

impl Limit {
    /// False if `records` is what is left of no limit at all.
    pub fn counts_records(&self) -> bool {
        self.records < usize::MAX / 2
    }
}

/// What [`Reader::next`] gives.
pub enum Next {
    Chunk(Chunk),
    /// The position changed without a record.
    Moved,
    /// Nothing is there, and it is not worth asking for this long.
    Idle(Duration),
    End,
}

/// How far [`Reader::approach`] has come.
pub enum Approach {
    /// It has come closer, perhaps without a record.
    Step(Option<Chunk>),
    /// It has all that the other has read and the source still holds.
    There,
    /// The readers of this source meet in a way of their own.
    Unknown,
}

/// Records that have been read. Decoding them is left to the workers.
pub struct Chunk {
    /// An estimate, if it is an [unread range](Split::unread).
    pub records: usize,
    pub bytes: usize,
    pub decode: Decode,
    /// Set if its last record is DDL.
    pub ddl: Option<TableDdl>,
    /// Set if another process can get the same records by itself.
    pub split: Option<Split>,
}

/// Turns a chunk's records into rows.
pub type Decode = Box<dyn FnOnce() -> Result<Parts> + Send>;

impl Chunk {
    /// One without DDL, which only this process can decode.
    pub fn new(records: usize, bytes: usize, decode: Decode) -> Self {
        Self { records, bytes, decode, ddl: None, split: None }
    }
}

/// What a chunk holds.
#[derive(Default)]
pub struct Parts {
    /// The records of each source table that it has any of.
    pub tables: Vec<(usize, Decoded)>,
    pub schema_changes: Vec<SchemaChange>,
    /// Deletes of stored rows that a load has not brought. They are in the columns of the chunk's one table.
    pub missing: Option<Decoded>,
    /// That of an [unread range](Split::unread), for the leader that has dealt it out.
    pub checksum: Option<files::Checksum>,
}

impl Parts {
    /// Those of one source table.
    pub fn of(source_table: usize, records: Decoded) -> Self {
        Self { tables: vec![(source_table, records)], ..Self::default() }
    }
}

/// A chunk has records that the plan has no place for. They are in none of its parts.
pub struct SchemaChange {
    /// `None` if the table is new.
    pub source_table: Option<usize>,
    pub what: String,
}

fn parse_position<T: DeserializeOwned>(position: Option<&Position>, kind: &str) -> Result<Option<T>> {
    let parse = |position: &Position| {
        position.parse().map_err(|_| {
            Error::Usage(format!(
                "the position stored under this source's name is not that of this {kind} source; \
                 give a new source a new name"
            ))
        })
    };
    position.map(parse).transpose()
}

/// A source's own form of a position, as the JSON that a commit stores.
pub fn to_position(position: &impl Serialize) -> Result<Position> {
    Ok(serde_json::to_value(position).map_err(Error::internal)?.into())
}

//! Databases as sources: the server's log, read once for all tables, and beside it the loads of those that need one.

mod alteration;
mod backlog;
mod catalog_watch;
mod column_names;
mod feed;
mod follower;
mod gathered;
mod load;
mod load_decoder;
mod load_log;
mod load_split;
mod rate_limit;
mod readers;
mod record;
mod retention;
mod schedule;
#[cfg(test)]
pub mod scripted;
pub mod server;
mod start;
mod stream;
mod table_scan;

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;

pub use self::alteration::{Alteration, AlterationOutcome, ColumnChanges, HeldColumns, PendingDdl};
use self::column_names::PlannedNames;
pub use self::column_names::{ColumnNames, LayoutColumns};
use self::feed::LogFeed;
use self::load::LoadFeed;
pub use self::load::LoadedTable;
use self::load_decoder::LoadDecoder;
pub use self::load_split::LoadSplit;
use self::load_split::LoadSplitReader;
pub use self::rate_limit::RateLimit;
use self::record::{SourceOffsets, TablePosition};
pub use self::schedule::LoadSchedule;
use self::server::{Captured, Database, DatabaseSnapshot, Offset, ScanPart, ScanRequest};
pub use self::start::DatabaseStart;
use super::is_wild;
use super::{
    Consumer, Feed, OnTruncate, SourceFeed, SourceMetadata, SourceTable, SplitReader, parse_position,
    table_of_consumer, to_position,
};
use crate::base::error::{Error, Result};
use crate::format::{Decoded, TableName};
use crate::hudi::position::Position;

const SCAN_BYTES: usize = 1 << 20;

/// A source's `schema_changes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChanges {
    #[default]
    Evolve,
    Fail,
}

/// A database source of any kind, with its tables as they were when it was planned.
pub trait Replica: Any + Send + Sync {
    fn tables(&self) -> &[SourceTable];

    /// Whether `tables` and `exclude` take this table, be it there or not.
    fn selects(&self, table: &SourceTable) -> bool;

    /// The patterns of `tables` that match no table so far.
    fn unmatched_patterns(&self) -> Vec<&str>;

    /// What `_source` says of a table.
    fn table_name(&self, source_table: usize) -> TableName;

    /// As [`Database::column_ids`].
    fn column_ids(&self, source_table: usize) -> Vec<String>;

    fn ignores_truncates(&self) -> bool;

    /// Names each missing setting, grant and table. Writes nothing.
    fn check(&self, consumers: &[Consumer]) -> Result<()>;

    /// Whether this one table can be fed.
    fn admit(&self, consumer: &Consumer) -> Result<()>;

    /// Fails if the server no longer has the changes that the table needs next.
    fn check_retained(&self, consumer: &Consumer) -> Result<()>;

    /// Fails if the source has gone on without the table, unless a load was asked for. For one that keeps history.
    fn check_gap(&self, consumer: &Consumer) -> Result<()>;

    /// What DDL has done to the columns of a table that is locked and not yet open.
    fn alteration(&self, consumer: &Consumer, held: &HeldColumns) -> Result<Alteration>;

    /// The same database on the same connections, with the tables that it has now.
    fn renew(&self, layout: &LayoutColumns) -> Result<Arc<dyn Replica>>;

    /// A job is about to feed tables by this plan. Only from now on may it write its metadata.
    fn begin(&self) -> Result<()>;

    /// The feed of its log.
    fn follow(self: Arc<Self>, schedule: &LoadSchedule, once: bool) -> Result<Box<dyn SourceFeed>>;

    /// The feed that loads these tables, one after another.
    fn load(self: Arc<Self>, tables: Vec<LoadedTable>, schedule: &LoadSchedule, once: bool) -> Result<Box<dyn Feed>>;

    /// For the loads of another process. It keeps no connection.
    fn split_reader(&self) -> Box<dyn SplitReader>;

    /// Gives `each` a table's rows as they are now, and returns the offset at which they were.
    fn read(&self, source_table: usize, each: &mut dyn FnMut(Decoded) -> Result<()>) -> Result<Position>;

    /// Whether the table has every change before an offset that [`Self::read`] gave.
    fn has_reached(&self, consumer: &Consumer, offset: &Position) -> Result<bool>;

    /// The running job, or else the next, loads the table again.
    fn request_load(&self, table: &str) -> Result<()>;

    fn is_load_requested(&self, table: &str) -> Result<bool>;
}

/// What the pipeline says of any database.
#[derive(Clone)]
pub struct Options {
    pub schema_changes: SchemaChanges,
    pub on_truncate: OnTruncate,
    /// How many bytes of its log the server keeps for a table that has stopped. `None` if it keeps none for us.
    pub max_retained_log: Option<u64>,
    pub start: DatabaseStart,
    pub load_rate: RateLimit,
    pub metadata: SourceMetadata,
}

/// A [`Replica`] of one kind.
pub struct Replication<D: Database> {
    database: Arc<D>,
    options: Options,
    planned: Vec<Captured<D::Shape>>,
    tables: Vec<SourceTable>,
    names: PlannedNames,
    /// Held by a load while it sets the server up.
    preparing: Arc<Mutex<()>>,
    /// Held while the note of the tables that skip their load is changed.
    starting: Arc<Mutex<()>>,
}

impl<D: Database> Replication<D> {
    /// Reads the stored column names, and then the selected tables from the server's catalog.
    pub fn connect(database: D, options: Options, layout: &LayoutColumns) -> Result<Self> {
        database.settings().column_names.load(&options.metadata)?;
        Self::plan(Arc::new(database), options, layout)
    }

    fn plan(database: Arc<D>, options: Options, layout: &LayoutColumns) -> Result<Self> {
        let column_names = &database.settings().column_names;
        let (mut planned, mut names) = column_names.planning(|| catalog_watch::describe(&*database))?;
        let mut has_renames = false;
        for captured in &planned {
            let columns: Vec<_> = D::columns(&captured.shape).into_iter().map(|(name, _)| name).collect();
            let renames = || match SourceOffsets::<D>::load(&options.metadata)?.oldest() {
                Some(since) => database.renames(captured, since),
                None => Ok(Vec::new()),
            };
            let table = &captured.table;
            has_renames |= column_names.keep_layout_names(table, &columns, &layout.of(table), renames)?;
        }
        if has_renames {
            (planned, names) = column_names.planning(|| catalog_watch::describe(&*database))?;
        }
        let tables = planned.iter().map(|captured| captured.table.clone()).collect();
        Ok(Self { database, options, planned, tables, names, preparing: Arc::default(), starting: Arc::default() })
    }

    /// An offset that a running job has left behind since `record` was read is no loss.
    fn check_offset(&self, record: &SourceOffsets<D>, offset: &D::Offset) -> Result<()> {
        let has_moved =
            || SourceOffsets::<D>::load(&self.options.metadata).is_ok_and(|now| now.confirmed != record.confirmed);
        self.database.check_retained(offset).or_else(|error| if has_moved() { Ok(()) } else { Err(error) })
    }

    fn check_columns(&self, consumer: &Consumer) -> Result<()> {
        let table = &self.tables[consumer.source_table];
        let has_changed =
            TablePosition::<D>::stored(consumer)?.is_some_and(|position| position.columns != table.checksum());
        match has_changed && self.options.schema_changes == SchemaChanges::Fail {
            true => Err(Error::Refused(format!(
                "the columns of {} have changed, and `schema_changes` is `fail`; run once with `evolve` to follow them",
                table.full_name()
            ))),
            false => Ok(()),
        }
    }
}

fn table_name(database: &impl Database, table: &SourceTable) -> TableName {
    let schema = table.schema.clone().unwrap_or_default();
    TableName { database: database.database_of(&schema), schema, table: table.name.clone() }
}

fn gap_in_history(table: &str) -> Error {
    let table = table_of_consumer(table);
    Error::Refused(format!(
        "it keeps history, and its source has gone on without it, so the changes in between are missing. \
         To accept that gap and merge a new load with its rows, run `lakerace verify --repair --table {table}`"
    ))
}

fn refuse(problems: Vec<String>) -> Result<()> {
    match &problems[..] {
        [] => Ok(()),
        [only] => Err(Error::Refused(only.clone())),
        _ => Err(Error::Refused(format!("{} things are missing:\n  - {}", problems.len(), problems.join("\n  - ")))),
    }
}

impl<D: Database> Replication<D> {
    /// The names and patterns of `tables` that match no table.
    fn unmatched(&self) -> Vec<&str> {
        let found = self.tables.iter().map(|table| (table.schema.as_deref().unwrap_or_default(), &*table.name));
        self.database.settings().selection.missing(found)
    }
}

impl<D: Database> Replica for Replication<D> {
    fn unmatched_patterns(&self) -> Vec<&str> {
        self.unmatched().into_iter().filter(|name| is_wild(name)).collect()
    }

    fn tables(&self) -> &[SourceTable] {
        &self.tables
    }

    fn selects(&self, table: &SourceTable) -> bool {
        self.database.settings().selection.includes(table.schema.as_deref().unwrap_or_default(), &table.name)
    }

    fn table_name(&self, source_table: usize) -> TableName {
        table_name(&*self.database, &self.tables[source_table])
    }

    fn column_ids(&self, source_table: usize) -> Vec<String> {
        D::column_ids(&self.planned[source_table].shape)
    }

    fn ignores_truncates(&self) -> bool {
        self.options.on_truncate == OnTruncate::Ignore
    }

    fn check(&self, consumers: &[Consumer]) -> Result<()> {
        let missing = self.unmatched().into_iter().filter(|name| !is_wild(name));
        let mut problems = self.database.problems()?;
        problems
            .extend(missing.map(|name| format!("there is no table {name} that this user can see; correct `tables`")));
        for consumer in consumers {
            let found = self.database.table_problems(&self.planned[consumer.source_table], &consumer.identifying)?;
            let new: Vec<_> = found.into_iter().filter(|problem| !problems.contains(problem)).collect();
            problems.extend(new);
        }
        refuse(problems)?;
        let (record, requested) =
            (SourceOffsets::<D>::load(&self.options.metadata)?, record::requests(&self.options.metadata)?);
        let mut checked = Vec::new();
        for consumer in consumers.iter().filter(|consumer| !requested.contains(&consumer.name)) {
            self.check_columns(consumer)?;
            if let Some(position) = record.position_of(consumer)?.filter(|position| !checked.contains(&position.at)) {
                self.check_offset(&record, &position.at)?;
                checked.push(position.at);
            }
        }
        Ok(())
    }

    fn admit(&self, consumer: &Consumer) -> Result<()> {
        refuse(self.database.table_problems(&self.planned[consumer.source_table], &consumer.identifying)?)?;
        if self.is_load_requested(&consumer.name)? { Ok(()) } else { self.check_columns(consumer) }
    }

    fn check_retained(&self, consumer: &Consumer) -> Result<()> {
        let record = SourceOffsets::load(&self.options.metadata)?;
        record.position_of(consumer)?.map_or(Ok(()), |position| self.check_offset(&record, &position.at))
    }

    fn check_gap(&self, consumer: &Consumer) -> Result<()> {
        let has_gap = consumer.position.is_some()
            && SourceOffsets::<D>::load(&self.options.metadata)?.position_of(consumer)?.is_none();
        if has_gap && !self.is_load_requested(&consumer.name)? { Err(gap_in_history(&consumer.name)) } else { Ok(()) }
    }

    fn alteration(&self, consumer: &Consumer, held: &HeldColumns) -> Result<Alteration> {
        self.find_alteration(consumer, held)
    }

    fn renew(&self, layout: &LayoutColumns) -> Result<Arc<dyn Replica>> {
        let renewed = Self::plan(self.database.clone(), self.options.clone(), layout)?;
        Ok(Arc::new(Self { preparing: self.preparing.clone(), starting: self.starting.clone(), ..renewed }))
    }

    fn begin(&self) -> Result<()> {
        self.note_first_tables()?;
        self.database.settings().column_names.save(&self.names, &self.options.metadata)
    }

    fn follow(self: Arc<Self>, schedule: &LoadSchedule, once: bool) -> Result<Box<dyn SourceFeed>> {
        Ok(Box::new(LogFeed::new(self, schedule.clone(), once)?))
    }

    fn load(self: Arc<Self>, tables: Vec<LoadedTable>, schedule: &LoadSchedule, once: bool) -> Result<Box<dyn Feed>> {
        Ok(Box::new(LoadFeed::new(self, tables, schedule.clone(), once)?))
    }

    fn split_reader(&self) -> Box<dyn SplitReader> {
        Box::new(LoadSplitReader::new(self))
    }

    fn read(&self, source_table: usize, each: &mut dyn FnMut(Decoded) -> Result<()>) -> Result<Position> {
        let (mut snapshot, planned) = (self.database.snapshot()?, &self.planned[source_table]);
        let (network, load_rate) = (&self.database.settings().network, &self.options.load_rate);
        let request = ScanRequest { bytes: load_rate.chunk_bytes(SCAN_BYTES), ..ScanRequest::default() };
        let (mut scan, mut before) = (snapshot.scan(planned, request)?, 0);
        let decoder = LoadDecoder::new(&*self.database, &planned.table, &snapshot.offset())?;
        while let Some(part) = network.wait(async { scan.parts.recv().await.transpose() })? {
            let ScanPart::Rows(rows) = part else { continue };
            network.pause(load_rate.pause())?;
            load_rate.spend(rows.records());
            each(decoder.rows(&*rows, before)?)?;
            before += rows.records() as u64;
        }
        to_position(&snapshot.offset())
    }

    fn has_reached(&self, consumer: &Consumer, offset: &Position) -> Result<bool> {
        let offset: Option<D::Offset> = parse_position(Some(offset), "database")?;
        Ok(SourceOffsets::<D>::load(&self.options.metadata)?
            .position_of(consumer)?
            .zip(offset)
            .is_some_and(|(position, offset)| position.at.includes(&offset)))
    }

    fn request_load(&self, table: &str) -> Result<()> {
        record::request(&self.options.metadata, table)
    }

    fn is_load_requested(&self, table: &str) -> Result<bool> {
        Ok(record::requests(&self.options.metadata)?.iter().any(|requested| requested == table))
    }
}

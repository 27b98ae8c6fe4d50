//! Databases as sources: a load of each table, and then the server's log, read once for all tables.

mod backlog;
mod column_names;
mod feed;
mod followers;
mod load;
mod record;
pub mod server;
mod stream;

use std::sync::Arc;

use serde::Deserialize;

pub use self::column_names::ColumnNames;
use self::feed::Replicating;
use self::record::{Mark, Record};
use self::server::{Captured, Database, Offset, Snapshot};
use super::{Feed, Notes, OnTruncate, SourceTable, parse_position, to_position};
use crate::error::{Error, Result};
use crate::format::Decoded;
use crate::hudi::progress::Position;

const SCAN_BYTES: usize = 1 << 20;

/// A source's `schema_changes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChanges {
    #[default]
    Evolve,
    Fail,
}

/// A table of the lake, as the database that feeds it sees it.
#[derive(Clone)]
pub struct Consumer {
    pub name: String,
    pub source_table: usize,
    /// The one that the table stores.
    pub position: Option<Position>,
    /// The source's columns whose old values an update or a delete must bring.
    pub identifying: Vec<String>,
    /// It mirrors a table without a key, so only a new load can bring it an update or a delete.
    pub is_keyless: bool,
    /// The source's columns for which only a new load can bring a value that the log leaves out.
    pub unfillable: Vec<usize>,
}

/// A database source of any kind.
pub trait Replica: Send + Sync {
    fn tables(&self) -> &[SourceTable];

    /// Names each missing setting, grant and table. Writes nothing.
    fn check(&self, consumers: &[Consumer]) -> Result<()>;

    /// Whether this one table can be fed.
    fn admit(&self, consumer: &Consumer) -> Result<()>;

    /// Fails if the server no longer has the changes that the table needs next.
    fn check_retained(&self, consumer: &Consumer) -> Result<()>;

    /// With `has_rejects`, the table after the consumers takes their bad records.
    fn feed(self: Arc<Self>, consumers: Vec<Consumer>, has_rejects: bool, once: bool) -> Result<Box<dyn Feed>>;

    /// Gives `each` a table's rows as they are now, and returns the offset at which they were.
    fn read(&self, source_table: usize, each: &mut dyn FnMut(Decoded) -> Result<()>) -> Result<Position>;

    /// Whether the table has every change before an offset that [`Self::read`] gave.
    fn has_reached(&self, consumer: &Consumer, offset: &Position) -> Result<bool>;

    /// The running job, or else the next, loads the table again.
    fn request_load(&self, table: &str) -> Result<()>;

    fn is_load_requested(&self, table: &str) -> Result<bool>;
}

pub struct Options {
    pub schema_changes: SchemaChanges,
    pub on_truncate: OnTruncate,
    /// How many bytes of its log the server keeps for a table that has stopped. `None` if it keeps none for us.
    pub max_retained_log: Option<u64>,
    pub notes: Notes,
}

/// A database, with its tables as they were when the round was planned.
pub struct Replication<D: Database> {
    database: D,
    options: Options,
    planned: Vec<Captured<D::Shape>>,
    tables: Vec<SourceTable>,
}

impl<D: Database> Replication<D> {
    pub fn connect(database: D, options: Options) -> Result<Self> {
        database.settings().column_names.load(&options.notes)?;
        let planned = database.describe()?;
        let tables = planned.iter().map(|captured| captured.table.clone()).collect();
        Ok(Self { database, options, planned, tables })
    }

    /// An offset that a running job has left behind since `record` was read is no loss.
    fn check_offset(&self, record: &Record<D>, offset: &D::Offset) -> Result<()> {
        let has_moved = || Record::<D>::load(&self.options.notes).is_ok_and(|now| now.confirmed != record.confirmed);
        self.database.check_retained(offset).or_else(|error| if has_moved() { Ok(()) } else { Err(error) })
    }

    fn check_columns(&self, consumer: &Consumer) -> Result<()> {
        let table = &self.tables[consumer.source_table];
        let has_changed = Mark::<D>::stored(consumer)?.is_some_and(|mark| mark.columns != record::checksum(table));
        match has_changed && self.options.schema_changes == SchemaChanges::Fail {
            true => Err(Error::Refused(format!(
                "the columns of {} have changed, and `schema_changes` is `fail`; run once with `evolve` to follow them",
                table.full_name()
            ))),
            false => Ok(()),
        }
    }
}

fn refuse(problems: Vec<String>) -> Result<()> {
    match &problems[..] {
        [] => Ok(()),
        [only] => Err(Error::Refused(only.clone())),
        _ => Err(Error::Refused(format!("{} things are missing:\n  - {}", problems.len(), problems.join("\n  - ")))),
    }
}

impl<D: Database> Replica for Replication<D> {
    fn tables(&self) -> &[SourceTable] {
        &self.tables
    }

    fn check(&self, consumers: &[Consumer]) -> Result<()> {
        let found = self.tables.iter().map(|table| (table.schema.as_deref().unwrap_or_default(), &*table.name));
        let missing = self.database.settings().selection.missing(found).into_iter();
        let mut problems = self.database.problems()?;
        problems.extend(missing.map(|name| format!("there is no table {name} that this user can see; mend `tables`")));
        for consumer in consumers {
            let found = self.database.table_problems(&self.planned[consumer.source_table], &consumer.identifying)?;
            let new: Vec<_> = found.into_iter().filter(|problem| !problems.contains(problem)).collect();
            problems.extend(new);
        }
        refuse(problems)?;
        let (record, requested) = (Record::<D>::load(&self.options.notes)?, record::requests(&self.options.notes)?);
        let mut checked = Vec::new();
        for consumer in consumers.iter().filter(|consumer| !requested.contains(&consumer.name)) {
            self.check_columns(consumer)?;
            if let Some(mark) = record.mark_of(consumer)?.filter(|mark| !checked.contains(&mark.at)) {
                self.check_offset(&record, &mark.at)?;
                checked.push(mark.at);
            }
        }
        Ok(())
    }

    fn admit(&self, consumer: &Consumer) -> Result<()> {
        refuse(self.database.table_problems(&self.planned[consumer.source_table], &consumer.identifying)?)?;
        if self.is_load_requested(&consumer.name)? { Ok(()) } else { self.check_columns(consumer) }
    }

    fn check_retained(&self, consumer: &Consumer) -> Result<()> {
        let record = Record::load(&self.options.notes)?;
        record.mark_of(consumer)?.map_or(Ok(()), |mark| self.check_offset(&record, &mark.at))
    }

    fn feed(self: Arc<Self>, consumers: Vec<Consumer>, has_rejects: bool, once: bool) -> Result<Box<dyn Feed>> {
        self.database.settings().column_names.save(&self.options.notes)?;
        Ok(Box::new(Replicating::new(self, consumers, has_rejects, once)?))
    }

    fn read(&self, source_table: usize, each: &mut dyn FnMut(Decoded) -> Result<()>) -> Result<Position> {
        let (mut snapshot, planned) = (self.database.snapshot()?, &self.planned[source_table]);
        let (mut scan, mut before) = (snapshot.scan(planned, SCAN_BYTES)?, 0);
        while let Some(rows) = self.database.settings().network.wait(async { scan.rows.recv().await.transpose() })? {
            each(load::decode(&planned.table, planned.table.full_name().into(), &*rows, before)?)?;
            before += rows.records() as u64;
        }
        to_position(&snapshot.offset())
    }

    fn has_reached(&self, consumer: &Consumer, offset: &Position) -> Result<bool> {
        let offset: Option<D::Offset> = parse_position(Some(offset), "database")?;
        Ok(Record::<D>::load(&self.options.notes)?
            .mark_of(consumer)?
            .zip(offset)
            .is_some_and(|(mark, offset)| mark.at.includes(&offset)))
    }

    fn request_load(&self, table: &str) -> Result<()> {
        record::request(&self.options.notes, table)
    }

    fn is_load_requested(&self, table: &str) -> Result<bool> {
        Ok(record::requests(&self.options.notes)?.iter().any(|requested| requested == table))
    }
}

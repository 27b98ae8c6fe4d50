//! Databases as sources: a load of each table, and then the server's log, read once for all tables.

mod backlog;
mod column_names;
mod feed;
mod follower;
mod followers;
mod load;
mod record;
mod schedule;
pub mod server;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

pub use self::column_names::ColumnNames;
use self::feed::Replicating;
use self::record::{SourceOffsets, TablePosition};
pub use self::schedule::LoadSchedule;
use self::server::{Captured, Database, DatabaseSnapshot, Log, Offset};
use super::{Feed, OnTruncate, SourceMetadata, SourceTable, parse_position, to_position};
use crate::base::error::{Error, Result};
use crate::dataflow::Flag;
use crate::format::Decoded;
use crate::hudi::progress::Position;
use crate::write::StoredRows;

const SCAN_BYTES: usize = 1 << 20;
/// How often a log that is only passed over is asked for more.
const SKIP_POLL: Duration = Duration::from_millis(10);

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
    /// What a load is merged with. Set when a table that keeps history is opened.
    pub stored_rows: Option<Arc<StoredRows>>,
}

impl Consumer {
    fn keeps_history(&self) -> bool {
        self.stored_rows.is_some()
    }
}

/// The tables of one round.
pub struct Consumers {
    pub running: Vec<Consumer>,
    /// The names of those that could not be planned or opened. The server keeps its log for them.
    pub stopped: Vec<String>,
    /// The table after the running ones takes their bad records.
    pub has_rejects: bool,
}

/// A database source of any kind.
pub trait Replica: Send + Sync {
    fn tables(&self) -> &[SourceTable];

    /// Whether `tables` and `exclude` take this table, be it there or not.
    fn selects(&self, table: &SourceTable) -> bool;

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

    fn feed(self: Arc<Self>, consumers: Consumers, schedule: &LoadSchedule, once: bool) -> Result<Box<dyn Feed>>;

    /// Applies `max_retained_log` while no table runs.
    fn limit_retained_log(&self, stop: &Flag) -> Result<()>;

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
    pub metadata: SourceMetadata,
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
        database.settings().column_names.load(&options.metadata)?;
        let planned = database.describe()?;
        let tables = planned.iter().map(|captured| captured.table.clone()).collect();
        Ok(Self { database, options, planned, tables })
    }

    /// An offset that a running job has left behind since `record` was read is no loss.
    fn check_offset(&self, record: &SourceOffsets<D>, offset: &D::Offset) -> Result<()> {
        let has_moved =
            || SourceOffsets::<D>::load(&self.options.metadata).is_ok_and(|now| now.confirmed != record.confirmed);
        self.database.check_retained(offset).or_else(|error| if has_moved() { Ok(()) } else { Err(error) })
    }

    fn check_columns(&self, consumer: &Consumer) -> Result<()> {
        let table = &self.tables[consumer.source_table];
        let has_changed = TablePosition::<D>::stored(consumer)?.is_some_and(|mark| mark.columns != table.checksum());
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

    fn selects(&self, table: &SourceTable) -> bool {
        self.database.settings().selection.includes(table.schema.as_deref().unwrap_or_default(), &table.name)
    }

    fn column_ids(&self, source_table: usize) -> Vec<String> {
        D::column_ids(&self.planned[source_table].shape)
    }

    fn ignores_truncates(&self) -> bool {
        self.options.on_truncate == OnTruncate::Ignore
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
        let (record, requested) =
            (SourceOffsets::<D>::load(&self.options.metadata)?, record::requests(&self.options.metadata)?);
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
        let record = SourceOffsets::load(&self.options.metadata)?;
        record.mark_of(consumer)?.map_or(Ok(()), |mark| self.check_offset(&record, &mark.at))
    }

    fn check_gap(&self, consumer: &Consumer) -> Result<()> {
        let has_gap = consumer.position.is_some()
            && SourceOffsets::<D>::load(&self.options.metadata)?.mark_of(consumer)?.is_none();
        if !has_gap || self.is_load_requested(&consumer.name)? {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "it keeps history, and its source has gone on without it, so the changes in between are missing. \
             To accept that gap and merge a new load with its rows, run `lakerace verify --repair --table {}`",
            consumer.name
        )))
    }

    fn limit_retained_log(&self, stop: &Flag) -> Result<()> {
        let record = SourceOffsets::<D>::load(&self.options.metadata)?;
        let Some((start, limit)) = record.confirmed.zip(self.options.max_retained_log) else { return Ok(()) };
        if self.database.log_size(Some(&start))?.unread.is_none_or(|unread| unread <= limit) {
            return Ok(());
        }
        let head = self.database.head()?;
        let mut log = self.database.follow(&start, self.planned.iter().map(|_| None).collect())?;
        SourceOffsets::<D> { confirmed: Some(head.clone()), tables: Default::default() }
            .save(&self.options.metadata)?;
        for table in record.tables.keys() {
            record::report_given_up(table, limit);
        }
        log.confirm(&head);
        // The server frees only what it has decoded.
        while !log.offset().includes(&head) && !stop.is_raised() {
            if log.next()?.is_none() {
                std::thread::sleep(SKIP_POLL);
            }
        }
        Ok(())
    }

    fn feed(self: Arc<Self>, consumers: Consumers, schedule: &LoadSchedule, once: bool) -> Result<Box<dyn Feed>> {
        self.database.settings().column_names.save(&self.options.metadata)?;
        Ok(Box::new(Replicating::new(self, consumers, schedule.clone(), once)?))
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
        Ok(SourceOffsets::<D>::load(&self.options.metadata)?
            .mark_of(consumer)?
            .zip(offset)
            .is_some_and(|(mark, offset)| mark.at.includes(&offset)))
    }

    fn request_load(&self, table: &str) -> Result<()> {
        record::request(&self.options.metadata, table)
    }

    fn is_load_requested(&self, table: &str) -> Result<bool> {
        Ok(record::requests(&self.options.metadata)?.iter().any(|requested| requested == table))
    }
}

//! Postgres as a database source, by logical replication.

mod catalog;
mod choices;
mod connection;
mod copy_data;
mod copy_lines;
mod defaults;
mod description;
mod drift;
mod log;
mod lsn;
mod partitions;
mod publication;
mod ranges;
mod relation;
mod scales;
mod setup;
mod shape;
mod snapshot;
mod watchdog;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio_postgres::types::Type;

use self::choices::Choices;
use self::connection::{NetworkTask, PostgresAddress, Session};
use self::copy_lines::CopyLayout;
use self::log::{SlotReader, TupleChange};
use self::lsn::{Lsn, TimelineHistory};
use self::partitions::LostPartitions;
use self::publication::Publications;
use self::relation::placed;
use self::shape::{PostgresColumn, PostgresShape, column_id};
use self::snapshot::ExportedSnapshot;
use super::database::server::{
    Captured, ColumnHistory, Database, Drift, FollowedTable, FollowedTables, LogRole, LogSize, PastShape, Proof,
    Settings, TextDecoder,
};
use super::{Selection, SourceMetadata, SourceTable};
use crate::base::error::{Error, Result};
use crate::format::postgres::TupleLayout;
use crate::format::{ChangeBuilder, Wording, types};

const MAX_NAME: usize = 63;
const SECOND_PUBLICATION: &str = "_inserts";

/// What a `postgres` source has beside the [`Settings`] of every database.
pub struct PostgresOptions {
    /// The pipeline and the source. The slot is named after them and the database, unless given.
    pub owner: String,
    pub slot: Option<String>,
    /// The slot's name, unless given.
    pub publication: Option<String>,
    /// Patterns of `table.column`.
    pub numeric_as_text: Selection,
    pub metadata: SourceMetadata,
    /// A job repairs its publications from its first look at the catalog on. Other commands write nothing.
    pub is_job: bool,
}

/// One database of a Postgres server. It connects when it is first asked.
#[derive(Clone)]
pub struct Postgres {
    address: PostgresAddress,
    slot: String,
    publications: Publications,
    settings: Settings,
    choices: Arc<Choices>,
    is_job: bool,
    /// For questions to the catalog.
    control: Arc<OnceCell<Session>>,
    history: Arc<OnceCell<TimelineHistory>>,
    repairs: Arc<OnceCell<NetworkTask>>,
}

/// No longer than `length`. A name that is cut ends in its checksum.
fn shortened(name: &str, length: usize) -> String {
    match name.len() <= length {
        true => name.to_owned(),
        false => format!("{}_{:08x}", &name[..name.floor_char_boundary(length - 9)], crc32fast::hash(name.as_bytes())),
    }
}

impl Postgres {
    /// Whether Postgres allows a replication slot this name: 1 to 63 lower-case letters, digits and `_`.
    pub fn is_slot_name(name: &str) -> bool {
        (1..=MAX_NAME).contains(&name.len())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    }

    /// Fails if the URL is wrong. Paths in it are relative to `base`.
    pub fn new(url: &str, base: &Path, options: PostgresOptions, settings: Settings) -> Result<Self, String> {
        let address = PostgresAddress::parse(url, base)?;
        let usual = format!("lakerace_{}_{}", options.owner, address.0.database).to_ascii_lowercase();
        let usual = usual.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let room = MAX_NAME - SECOND_PUBLICATION.len();
        let slot = options.slot.unwrap_or_else(|| shortened(&usual, room));
        let first = options.publication.unwrap_or_else(|| slot.clone());
        let second = shortened(&first, room) + SECOND_PUBLICATION;
        Ok(Self {
            address,
            slot,
            publications: Publications { names: vec![first, second] },
            settings,
            choices: Arc::new(Choices::new(options.metadata, options.numeric_as_text)),
            is_job: options.is_job,
            control: Arc::default(),
            history: Arc::default(),
            repairs: Arc::default(),
        })
    }

    async fn control(&self) -> Result<&Session> {
        self.control.get_or_try_init(|| self.address.connect()).await
    }

    async fn history(&self) -> Result<&TimelineHistory> {
        self.history.get_or_try_init(|| TimelineHistory::read(&self.address)).await
    }

    fn ask<T>(&self, question: impl AsyncFnOnce(&Session) -> Result<T>) -> Result<T> {
        self.settings.network.ask(&self.address.name(), async { question(self.control().await?).await })
    }

    /// For rows that have all the `columns` of a table.
    fn layout(&self, table: &SourceTable, columns: &[PostgresColumn]) -> Arc<TupleLayout> {
        let fields = columns.iter().enumerate().map(|column| Some(placed(column)));
        let (name, specials) = (table.full_name(), &self.settings.specials);
        Arc::new(TupleLayout::new(&name, (&table.columns, &table.key), fields, (&[], &BTreeMap::new()), specials))
    }

    /// As [`ColumnHistory::defaults`]. `None` if the catalog no longer has one of them.
    fn defaults(
        &self,
        known: &PostgresShape,
        now: &Captured<PostgresShape>,
    ) -> Result<Option<BTreeMap<usize, String>>> {
        let columns = now.shape.columns.iter().enumerate();
        let filled: Vec<_> = columns.filter(|(_, new)| new.is_filled && known.column(new.number).is_none()).collect();
        if filled.is_empty() {
            return Ok(Some(BTreeMap::new()));
        }
        let values = self.ask(async |session| {
            let values = defaults::missing_values(session, &now.shape).await?;
            match self.catalog(session, Some(now.shape.oid)).await?.pop() {
                Some(later) if !later.shape.has_other_columns(&now.shape) => Ok(values),
                _ => Err(now.table.changed()),
            }
        })?;
        Ok(filled.into_iter().map(|(place, new)| Some((place, values.get(&new.name)?.clone()))).collect())
    }

    /// The plan outlasts a column's new type if the lake's type is the same, as from `varchar` to `uuid`. The table
    /// has then been loaded again, and its changes come in the new type.
    async fn renew_types(&self, session: &Session, tables: Vec<&mut FollowedTable<Self>>) -> Result<()> {
        let only = if let [only] = &tables[..] { Some(only.shape.oid) } else { None };
        let now = self.catalog(session, only).await?;
        let mut now: HashMap<_, _> = now.into_iter().map(|captured| (captured.shape.oid, captured)).collect();
        for followed in tables {
            if let Some(now) = now.remove(&followed.shape.oid).filter(|now| {
                now.table == followed.planned.table
                    && Self::column_ids(&now.shape) == Self::column_ids(&followed.planned.shape)
            }) {
                followed.planned = now;
            }
        }
        Ok(())
    }

    /// The first repair comes before the job can refuse its pipeline, as it may for the very key that was dropped.
    async fn begin_repairs(&self, session: &Session) -> Result<NetworkTask> {
        let mut reported = HashSet::new();
        self.publications.repair(session, &mut reported).await?;
        Ok(NetworkTask::spawn(self.publications.clone().keep_repairing(self.address.clone(), reported)))
    }
}

impl Database for Postgres {
    type Offset = Lsn;
    type Shape = PostgresShape;
    type Rows = TupleChange;
    type Log = SlotReader;
    type Snapshot = ExportedSnapshot;

    const WORDING: Wording = |table, origin| {
        let commit = pgwire_replication::Lsn::from_u64(origin.part);
        format!("{table}, change {} of the transaction at {commit}", origin.number)
    };

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn database_of(&self, _schema: &str) -> String {
        self.address.0.database.clone()
    }

    fn now(&self) -> Result<i64> {
        #[derive(Deserialize)]
        struct Time {
            micros: i64,
        }
        let query = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::int8 AS micros";
        self.ask(async |session| Ok(session.row::<Time>(query, &[]).await?.micros))
    }

    fn describe(&self) -> Result<Vec<Captured<PostgresShape>>> {
        self.choices.load()?;
        self.ask(async |session| {
            if self.is_job {
                self.repairs.get_or_try_init(|| self.begin_repairs(session)).await?;
            }
            loop {
                let tables = self.catalog(session, None).await?;
                if !self.choices.complete(session, &tables).await {
                    return Ok(tables);
                }
            }
        })
    }

    /// pg_repack has a schema of its own.
    fn is_shadow(table: &SourceTable, _: &[Captured<PostgresShape>]) -> bool {
        let oid = table.name.strip_prefix("table_").or(table.name.strip_prefix("log_"));
        table.schema.as_deref() == Some("repack") && oid.is_some_and(|oid| oid.parse::<u32>().is_ok())
    }

    fn columns(shape: &PostgresShape) -> Vec<(&str, types::Type)> {
        shape.columns.iter().map(|column| (&*column.name, column.kind.lake_type())).collect()
    }

    fn column_ids(shape: &PostgresShape) -> Vec<String> {
        shape.columns.iter().map(|column| column_id(shape.oid, column.number)).collect()
    }

    fn problems(&self) -> Result<Vec<String>> {
        self.ask(async |session| {
            if !self.is_job {
                self.publications.report(session).await?;
            }
            Ok(self.server_problems(&self.server(session).await?))
        })
    }

    fn table_problems(&self, table: &Captured<PostgresShape>, identifying: &[String]) -> Result<Vec<String>> {
        self.ask(async |session| self.access_problems(session, table, identifying).await)
    }

    fn check_retained(&self, offset: &Lsn) -> Result<()> {
        self.ask(async |session| self.check_slot(&self.server(session).await?, offset).await)
    }

    fn prepare(&self, tables: &[&Captured<PostgresShape>]) -> Result<()> {
        self.choices.keep(tables.iter().copied())?;
        self.settings.network.wait(async { self.publish(self.control().await?, tables).await })?;
        self.ask(async |session| snapshot::check_unlocked(session, tables).await)
    }

    fn drift(&self, known: &PostgresShape, now: &PostgresShape) -> Result<Drift> {
        let lost = LostPartitions::between(known, now);
        if let Some(why) = drift::unlogged_change(lost.as_ref().map_or(known, |lost| &lost.rest), now) {
            return Ok(Drift::Reload(why));
        }
        let earlier: HashSet<_> = known.partition_oids().into_iter().collect();
        // The first release stored only the leaves.
        let is_new = |oid: &u32| !earlier.contains(oid) && (known.partitions.is_some() || now.files.contains_key(oid));
        for partition in now.partition_oids().into_iter().filter(is_new) {
            if !self.ask(async |session| Ok(drift::began_empty(session, partition).await))? {
                return Ok(Drift::Reload("a partition that may have had rows was attached to it".into()));
            }
        }
        Ok(if known.has_other_columns(now) || lost.is_some() { Drift::Altered } else { Drift::InPlace })
    }

    /// The log does not say where the DDL was, only that it was before now.
    fn prove_ddl(&self, known: &PostgresShape, _: &Lsn, planned: &Captured<PostgresShape>) -> Result<Proof<Self>> {
        let lost = LostPartitions::between(known, &planned.shape);
        if !known.has_other_columns(&planned.shape) && lost.is_none() {
            return Ok(Proof::SameColumns);
        }
        if let Drift::Reload(why) = self.drift(known, &planned.shape)? {
            return Ok(Proof::Unproven(why));
        }
        let Some(defaults) = self.defaults(known, planned)? else {
            return Ok(Proof::Unproven("a column was added with values".into()));
        };
        let ids = |shape: &PostgresShape| shape.columns.iter().map(|column| column.number as usize).collect();
        let (until, mut emptied) = (self.head()?, None);
        if let Some(lost) = lost {
            // It may have to read a default partition, which takes any time.
            let are_empty = async { lost.are_empty(&self.address.connect().await?, planned).await };
            let place = known.columns.iter().position(|column| column.number == lost.column);
            if place.is_none() || !self.settings.network.wait(are_empty)? {
                return Ok(Proof::Unproven(
                    "it has rows within the bounds of a partition that has lost its own".into(),
                ));
            }
            emptied = place.map(|place| (place, lost.bounds));
        }
        let shapes = vec![PastShape { until, shape: known.clone(), ids: ids(known), emptied }];
        Ok(Proof::Altered(ColumnHistory { shapes, ids: ids(&planned.shape), defaults }))
    }

    fn renames(&self, Captured { table, shape }: &Captured<PostgresShape>, _: &Lsn) -> Result<Vec<(String, String)>> {
        Ok(self.choices.renames(table, shape.oid, choices::numbered(shape)).0)
    }

    fn push_defaults(
        &self,
        Captured { table, shape }: &Captured<PostgresShape>,
        defaults: &BTreeMap<String, String>,
        changes: &mut ChangeBuilder,
    ) -> Result<()> {
        let absent: Vec<_> = shape.columns.iter().enumerate().map(placed).collect();
        let (name, specials) = (table.full_name(), &self.settings.specials);
        let layout =
            TupleLayout::new(&name, (&table.columns, &table.key), std::iter::empty(), (&absent, defaults), specials);
        layout.push_defaults(changes);
        Ok(())
    }

    /// A transaction of our own is flushed after every earlier one, and the slot is sure to send it.
    fn head(&self) -> Result<Lsn> {
        #[derive(Deserialize)]
        struct Written {
            lsn: u64,
        }
        self.ask(async |session| {
            let server = self.server(session).await?;
            let write = "SELECT pg_logical_emit_message(true, 'lakerace', '') - '0/0' AS lsn";
            let lsn = if server.is_standby { server.end } else { session.row::<Written>(write, &[]).await?.lsn };
            Ok(Lsn { lsn, system: server.system, timeline: Some(self.history().await?.current) })
        })
    }

    fn log_size(&self, read_to: Option<&Lsn>) -> Result<LogSize> {
        #[derive(Deserialize)]
        struct Bounds {
            kept_from: Option<u64>,
            flushed: u64,
        }
        let query = "SELECT (SELECT restart_lsn - '0/0' FROM pg_replication_slots WHERE slot_name = $1) AS kept_from,
            CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END - '0/0'
            AS flushed";
        let bounds = self.ask(async |session| session.rows(query, &[(&self.slot, Type::TEXT)]).await)?.pop();
        Ok(bounds.map_or_else(LogSize::default, |Bounds { kept_from, flushed }| LogSize {
            unread: read_to.map(|offset| flushed.saturating_sub(offset.lsn)),
            retained: kept_from.map(|from| flushed.saturating_sub(from)),
        }))
    }

    fn start(&self, planned: &Captured<PostgresShape>, written: Option<&str>) -> Result<(Lsn, PostgresShape)> {
        let name = planned.table.full_name();
        let now = self.ask(async |session| self.catalog(session, Some(planned.shape.oid)).await)?.pop();
        let now = now.filter(|now| now.table == planned.table);
        let shape = now.ok_or_else(|| planned.table.changed())?.shape;
        let Some(written) = written else {
            shape.check_published(&name)?;
            return Ok((self.head()?, shape));
        };
        let refusal = |why: &str| Error::Refused(format!("`start` is {written}, but {why}"));
        let lsn =
            pgwire_replication::Lsn::parse(written).map_err(|_| refusal("a place in the log is like 16/B374D848"))?;
        if !shape.is_published() {
            return Err(refusal(&format!(
                "{name} is not published; name the `slot` and the `publication` that had it then"
            )));
        }
        let offset = Lsn { lsn: lsn.as_u64(), ..self.head()? };
        self.check_retained(&offset).map(|()| (offset, shape))
    }

    fn snapshot(&self) -> Result<ExportedSnapshot> {
        self.settings.network.wait(ExportedSnapshot::take(self))
    }

    fn text_decoder(&self, planned: &Captured<PostgresShape>) -> Option<TextDecoder> {
        let layout = CopyLayout::new(self, planned);
        Some(Box::new(move |rows| layout.lines_of_leader(rows)))
    }

    fn follow(&self, start: &Lsn, mut tables: FollowedTables<Self>, role: LogRole) -> Result<SlotReader> {
        self.choices.keep(tables.values().map(|followed| &followed.planned))?;
        let log = self.ask(async |session| {
            let server = self.server(session).await?;
            self.check_slot(&server, start).await?;
            // A table that is ahead of the others may be past the place where the server's timeline branched off.
            for followed in tables.values() {
                self.check_slot(&server, &followed.since).await?;
            }
            self.renew_types(session, tables.values_mut().collect()).await?;
            let start = Lsn { timeline: Some(self.history().await?.current), ..start.clone() };
            SlotReader::open(self, start, tables, role, server.has_second).await
        })?;
        // The server starts later than it is asked to if the slot is ahead, and only now can nothing else move it.
        self.check_retained(start).map(|()| log)
    }
}

//! Reads tables at the snapshot that a temporary slot exports, as ranges of pages on several connections.
//!
//! A reader is in a transaction only while it copies a range. In between, the watchdog holds the snapshot.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::try_join_all;
use serde::Deserialize;
use tokio::sync::mpsc::{Sender, channel};
use tokio_postgres::CopyOutStream;
use tokio_postgres::types::Type;

use super::catalog::own_rows;
use super::connection::{Session, quoted};
use super::scales::Scales;
use super::shape::PostgresShape;
use super::watchdog::{News, Watchdog, import};
use super::{Lsn, Postgres};
use crate::base::error::{Error, Result};
use crate::format::ChangeBuilder;
use crate::format::postgres::TupleLayout;
use crate::source::database::server::{self, Captured, RawRows, Scan};

/// A connection gets no fewer pages than this.
const LEAST_PAGES: u64 = 512;
const SIZE: &str = "SELECT coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int AS pages,
                    coalesce(sum(greatest(reltuples::int8, pg_stat_get_live_tuples(oid), 0)), 0) AS expected_rows
                    FROM pg_class WHERE oid = ANY($1)";

const LOCKED: &str = "
    SELECT relation::int8 AS oid FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND granted AND relation IS NOT NULL
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// Fails for now if one of these tables cannot be read. A snapshot would wait for the end of the transaction that has
/// locked it, and the load's other tables would wait for the snapshot.
pub async fn check_unlocked(session: &Session, tables: &[&Captured<PostgresShape>]) -> Result<()> {
    #[derive(Deserialize)]
    struct Lock {
        oid: u32,
    }
    let locks: Vec<Lock> = session.rows(LOCKED, &[]).await?;
    for Captured { table, shape } in tables {
        if locks.iter().any(|lock| lock.oid == shape.oid || shape.files.contains_key(&lock.oid)) {
            return Err(Error::Unavailable(format!("{} is locked", table.full_name())));
        }
    }
    Ok(())
}

/// The database at one place in its log.
pub struct ExportedSnapshot {
    postgres: Postgres,
    offset: Lsn,
    readers: Vec<Arc<Session>>,
    watchdog: Watchdog,
    /// The shapes from before the snapshot, so that an alteration which it misses is counted later.
    earlier: HashMap<u32, PostgresShape>,
}

impl ExportedSnapshot {
    /// Waits for the transactions that are open to end.
    pub async fn take(postgres: &Postgres) -> Result<Self> {
        let address = &postgres.address;
        let holder = address.connect().await?;
        let readers = try_join_all((0..postgres.settings.connections).map(|_| address.connect())).await?;
        let readers: Vec<_> = readers.into_iter().map(Arc::new).collect();
        let system = postgres.server(&holder).await?.system;
        let timeline = Some(postgres.history().await?.current);
        let tables = postgres.catalog(&holder, None).await?;
        let earlier = tables.into_iter().map(|table| (table.shape.oid, table.shape)).collect();

        let failed = |error| address.wire_error(error);
        let mut exporter = address.replicate().await.map_err(failed)?;
        let slot = format!("lakerace_load_{}", uuid::Uuid::new_v4().simple());
        let create = format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
        let answer = exporter.simple_query(&create).await.map_err(failed)?;
        let field = |at: usize| str::from_utf8(answer.first()?.get(at)?.as_deref()?).ok();
        let lsn = field(1).and_then(|lsn| pgwire_replication::Lsn::parse(lsn).ok());
        let (lsn, name) =
            lsn.zip(field(2)).ok_or_else(|| Error::Refused(format!("{} exported no snapshot", address.name())))?;
        let watchdog = Watchdog::start(holder, name, readers.clone()).await?;
        let offset = Lsn { system, lsn: lsn.as_u64(), timeline };
        Ok(Self { postgres: postgres.clone(), offset, readers, watchdog, earlier })
    }

    async fn begin_scan(&self, planned: &Captured<PostgresShape>, bytes: usize) -> Result<Scan<Postgres>> {
        #[derive(Deserialize)]
        struct Size {
            pages: u64,
            expected_rows: u64,
        }
        let name = own_rows(planned);
        let begin = format!("{}; LOCK TABLE {name} IN ACCESS SHARE MODE", import(&self.watchdog.snapshot));
        self.readers[0].run(&begin).await?;
        let shape = self.steady_shape(planned).await?;
        let leaves: Vec<_> = shape.files.keys().copied().collect();
        let Size { pages, expected_rows } = self.readers[0].row(SIZE, &[(&leaves, Type::OID_ARRAY)]).await?;
        let readers = &self.readers[..self.readers.len().min(1 + (pages / LEAST_PAGES) as usize)];
        try_join_all(readers[1..].iter().map(|reader| reader.run(&begin))).await?;

        let layout = self.postgres.layout(&planned.table, &shape.columns);
        let columns = shape.columns.iter().map(|column| quoted(&column.name)).collect::<Vec<_>>().join(", ");
        let (sender, rows) = channel(readers.len());
        let share = pages.div_ceil(readers.len() as u64);
        for (part, reader) in readers.iter().enumerate() {
            let bound = |sign, part: usize| format!(" AND ctid {sign} '({},0)'", share * part as u64);
            let from = if part > 0 { bound(">=", part) } else { String::new() };
            let to = if part + 1 < readers.len() { bound("<", part + 1) } else { String::new() };
            let range = Range {
                reader: reader.clone(),
                query: format!("COPY (SELECT {columns} FROM {name} WHERE true{from}{to}) TO STDOUT"),
                layout: layout.clone(),
                scales: Scales::new(&self.postgres.choices, planned.table.full_name(), shape.columns.iter().map(Some)),
                bytes,
                sender: sender.clone(),
            };
            tokio::spawn(range.read(planned.table.full_name(), self.watchdog.news()));
        }
        Ok(Scan { shape, expected_rows, rows })
    }

    /// The shape at the snapshot of a table that the first reader has locked. Fails unless that is still the table's
    /// shape, since one that was rewritten after the snapshot looks empty in it.
    async fn steady_shape(&self, planned: &Captured<PostgresShape>) -> Result<PostgresShape> {
        let (postgres, name) = (&self.postgres, planned.table.full_name());
        let then = postgres.catalog(&self.readers[0], Some(planned.shape.oid)).await?.pop();
        let now = postgres.catalog(postgres.control().await?, Some(planned.shape.oid)).await?.pop();
        let changed = || format!("{name} has changed just before its load");
        let is_planned =
            |now: &Captured<PostgresShape>| now.table == planned.table && now.shape.unlogged_partition.is_none();
        let now = now.filter(is_planned).ok_or_else(|| Error::Changed(changed()))?.shape;
        let is_steady = |then: &Captured<PostgresShape>| {
            then.table == planned.table
                && then.shape.columns == now.columns
                && then.shape.files == now.files
                && then.shape.partitions == now.partitions
        };
        let mut shape = then.filter(is_steady).ok_or_else(|| Error::Unavailable(changed()))?.shape;
        shape.check_published(&name)?;
        if shape.alterations.is_some() {
            let earlier = self.earlier.get(&shape.oid).filter(|earlier| earlier.alterations.is_some());
            shape.alterations = earlier.map_or(Some(0), |earlier| earlier.alterations);
            shape.statistics_reset = earlier.map_or(shape.statistics_reset, |earlier| earlier.statistics_reset.clone());
        }
        Ok(shape)
    }
}

/// The pages of a table that one reader copies.
struct Range {
    reader: Arc<Session>,
    query: String,
    layout: Arc<TupleLayout>,
    scales: Option<Scales>,
    /// Of each part that is sent.
    bytes: usize,
    sender: Sender<Result<Box<dyn RawRows>>>,
}

impl Range {
    /// Sends the rows, or why they are not all. A panic must not pass for their end.
    async fn read(self, table: String, news: News) {
        let sender = self.sender.clone();
        let copied = tokio::spawn(self.copy()).await.map_err(Error::internal);
        if let Err(error) = copied.flatten() {
            // If nobody listens, nobody takes the scan for whole.
            let _ = sender.send(Err(news.explain(&table, error).await)).await;
        }
    }

    /// The commit is sent at once, so that the server ends the transaction when it has sent the last row, however
    /// long the rows then wait to be taken.
    async fn copy(self) -> Result<()> {
        let reader = self.reader.clone();
        let lines = reader.copy_out(&self.query).await.map_err(|error| reader.error(error))?;
        tokio::try_join!(self.send(lines), reader.run("COMMIT"))?;
        Ok(())
    }

    /// Each message is one line.
    async fn send(mut self, lines: CopyOutStream) -> Result<()> {
        let mut lines = pin!(lines);
        let mut has_more = true;
        while has_more {
            let mut part = Lines { layout: self.layout.clone(), text: Vec::new(), count: 0 };
            while part.text.len() < self.bytes {
                let Some(line) = lines.try_next().await.map_err(|error| self.reader.error(error))? else {
                    has_more = false;
                    break;
                };
                if let Some(scales) = &mut self.scales {
                    scales.check(line.split(|byte| matches!(byte, b'\t' | b'\n')))?;
                }
                part.add(&line, self.bytes);
            }
            if part.count > 0 && self.sender.send(Ok(Box::new(part))).await.is_err() {
                self.reader.close();
                break;
            }
        }
        Ok(())
    }
}

struct Lines {
    layout: Arc<TupleLayout>,
    text: Vec<u8>,
    count: usize,
}

impl Lines {
    fn add(&mut self, line: &[u8], bytes: usize) {
        if self.count == 0 {
            self.text.reserve(bytes + 2 * line.len());
        }
        self.text.extend_from_slice(line);
        self.count += 1;
    }
}

impl RawRows for Lines {
    fn records(&self) -> usize {
        self.count
    }

    fn bytes(&self) -> usize {
        self.text.len()
    }

    fn alters(&self) -> bool {
        false
    }

    fn decode(&self, changes: &mut ChangeBuilder) {
        self.layout.push_lines(changes, &self.text);
    }
}

impl server::DatabaseSnapshot<Postgres> for ExportedSnapshot {
    fn offset(&self) -> Lsn {
        self.offset.clone()
    }

    fn scan(&mut self, planned: &Captured<PostgresShape>, bytes: usize) -> Result<Scan<Postgres>> {
        self.postgres.settings.network.wait(async {
            let error = match self.begin_scan(planned, bytes).await {
                Ok(scan) => return Ok(scan),
                Err(error) => error,
            };
            Err(self.watchdog.news().explain(&planned.table.full_name(), error).await)
        })
    }
}

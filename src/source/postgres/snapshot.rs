//! The snapshot that a temporary slot exports, at which tables are read on several connections.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::try_join_all;
use serde::Deserialize;
use tokio_postgres::types::Type;

use super::catalog::own_rows;
use super::connection::Session;
use super::ranges::{PageRanges, RangeReader};
use super::shape::PostgresShape;
use super::watchdog::{Watchdog, import};
use super::{Lsn, Postgres};
use crate::base::error::{Error, Result};
use crate::source::database::server::{self, Captured, Scan, ScanRequest};

/// `pages` are those of the largest leaf.
const SIZE: &str = "SELECT coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int AS pages,
                    coalesce(sum(pg_relation_size(oid)), 0)::int8 / current_setting('block_size')::int AS all_pages,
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

    async fn begin_scan(&self, planned: &Captured<PostgresShape>, request: ScanRequest) -> Result<Scan<Postgres>> {
        #[derive(Deserialize)]
        struct Size {
            pages: u64,
            all_pages: u64,
            expected_rows: u64,
        }
        let name = own_rows(planned);
        let begin = format!("{}; LOCK TABLE {name} IN ACCESS SHARE MODE", import(&self.watchdog.snapshot));
        self.readers[0].run(&begin).await?;
        let shape = self.steady_shape(planned).await?;
        let leaves: Vec<_> = shape.files.keys().copied().collect();
        let Size { pages, all_pages, expected_rows } = self.readers[0].row(SIZE, &[(&leaves, Type::OID_ARRAY)]).await?;
        let ranges = PageRanges::new(pages, all_pages, &request)?;
        let table = Captured { table: planned.table.clone(), shape: shape.clone() };
        let reader = RangeReader { postgres: self.postgres.clone(), table, begin, ranges, bytes: request.bytes };
        let parts = reader.start(&self.readers, request.keys, self.watchdog.news());
        Ok(Scan { shape, expected_rows, parts })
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
        let is_steady = |then: &Captured<PostgresShape>| then.table == planned.table && then.shape.has_rows_like(&now);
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

impl server::DatabaseSnapshot<Postgres> for ExportedSnapshot {
    fn offset(&self) -> Lsn {
        self.offset.clone()
    }

    fn scan(&mut self, planned: &Captured<PostgresShape>, request: ScanRequest) -> Result<Scan<Postgres>> {
        self.postgres.settings.network.wait(async {
            let error = match self.begin_scan(planned, request).await {
                Ok(scan) => return Ok(scan),
                Err(error) => error,
            };
            Err(self.watchdog.news().explain(&planned.table.full_name(), error).await)
        })
    }
}

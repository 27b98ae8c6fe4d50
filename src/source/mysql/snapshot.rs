//! Connections that all see one table as it was at one offset. They last as long as its scan.
//!
//! MariaDB tells each transaction its offset. MySQL does not, so the transactions start while nothing commits to the
//! table: by luck if the server is quiet, and else under a lock that is held for a few round trips.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error as Failure, ServerError};

use super::catalog::{self, name_of, naming};
use super::connection::{LOCK_TIMEOUT, MysqlConnection, is_denied, is_lock_timeout, literal, query, quoted_table};
use super::grants::Grants;
use super::locks::LockWatcher;
use super::offset::BinlogOffset;
use super::server::{Facts, MysqlServer};
use super::shape::MysqlShape;
use super::statement::Name;
use super::{Mysql, dump, scan};
use crate::base::error::{Error, Result};
use crate::source::database::server::{Captured, DatabaseSnapshot, Scan, ScanRequest};

/// How often the connections try to start between the same two commits.
const TRIES: usize = 20;
/// How often a table's read lock is waited for, one second each time.
const LOCK_TRIES: usize = 10;
/// A table of which the server expects fewer rows is not worth a second connection.
const FEW_ROWS: u64 = 5_000;
const SHORT_STRETCH_BYTES: u64 = 32 << 20;
/// A statement that has run this long may run much longer.
const LONG_STATEMENT: Duration = Duration::from_millis(200);
/// The server itself ends the transaction of a job that has been frozen or cut off for ten minutes.
const SESSION: &str = "SET lock_wait_timeout = 1, net_write_timeout = 600, wait_timeout = 600; \
                       SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";

/// Takes a snapshot for each table that it scans, so that no transaction is open between two.
pub struct TableSnapshots {
    server: Arc<MysqlServer>,
    facts: Facts,
    /// That of the last scan, or else the end of the log, which has no `begun`.
    offset: BinlogOffset,
}

impl TableSnapshots {
    /// Notes where the log ends now. It begins no transaction yet.
    pub fn new(server: Arc<MysqlServer>) -> Result<Self> {
        let facts = server.ask(Facts::read)?;
        let offset = server.ask(async |connection| facts.head(connection).await)?;
        Ok(Self { server, facts, offset })
    }

    /// Gives the offset, the connections that see it, and one more that has no transaction.
    async fn begin(
        &self,
        table: &Name,
        count: usize,
    ) -> Result<(BinlogOffset, Vec<MysqlConnection>, MysqlConnection), Failure> {
        let (mut guard, mut views) = connect(&self.server, count).await?;
        let mut offset = match self.facts.is_mariadb() {
            true => {
                let (file, position) = start_told(&mut views).await?;
                self.place_at(&mut guard, file, position).await?
            }
            false => start_unmoved(&mut guard, &mut views, &self.facts, table).await?,
        };
        let is_known = self.offset.begun > 0 && self.offset.file == offset.file;
        offset.begun = match is_known {
            true => self.offset.begun,
            false => dump::begun(&self.server.address, &offset.file).await?,
        };
        Ok((offset, views, guard))
    }

    /// Adds MariaDB's GTIDs to a position. The server reads the whole file for them, which is too slow for each of many
    /// tables, so a short stretch after the last scan is read here.
    async fn place_at(&self, connection: &mut Conn, file: String, position: u64) -> Result<BinlogOffset, Failure> {
        let last = &self.offset;
        let near = last.position..u64::from(u32::MAX).min(last.position + SHORT_STRETCH_BYTES);
        if last.begun > 0
            && last.file == file
            && near.contains(&position)
            && let Some(mut gtids) = last.gtids.clone()
        {
            for gtid in dump::gtids_between(&self.server.address, &file, last.position, position).await? {
                gtids.add(&gtid);
            }
            return Ok(BinlogOffset { position, gtids: Some(gtids), ..last.clone() });
        }
        let sql = format!("SELECT BINLOG_GTID_POS({}, {position})", literal("utf8mb4", file.as_bytes()));
        let gtids: Option<String> = query(connection, &sql).await?.pop().flatten();
        let place = self.facts.place(file, &position.to_string(), gtids.as_deref().unwrap_or_default())?;
        Ok(BinlogOffset { gtids: place.gtids.filter(|_| gtids.is_some()), ..place })
    }
}

impl DatabaseSnapshot<Mysql> for TableSnapshots {
    fn offset(&self) -> BinlogOffset {
        self.offset.clone()
    }

    fn scan(&mut self, planned: &Captured<MysqlShape>, request: ScanRequest) -> Result<Scan<Mysql>> {
        let (server, name) = (&self.server, name_of(&planned.table));
        let changed = || Error::Changed(format!("{} was altered as its load began", planned.table.full_name()));
        let entry = catalog::one(server, &name)?.ok_or_else(changed)?;
        if entry.captured(server).table != planned.table {
            return Err(changed());
        }
        let expected_rows = estimate_rows(server, &name)?;
        let ranges = scan::Ranges::new(server, &entry, expected_rows, request)?;
        let is_divided = ranges.is_divided() && expected_rows >= FEW_ROWS;
        let count = if is_divided { server.settings.connections.max(1) } else { 1 };

        let (offset, mut views, guard) = server.run(self.begin(&name, count))?;
        let runtime = server.settings.network.runtime()?;
        let sessions = views.iter().map(|view| view.id()).collect();
        let watcher = LockWatcher::start(runtime, server.clone(), guard, name.clone(), sessions);
        // Reading a row keeps DDL out until the scan ends, and fails if the table was rebuilt since the offset.
        let lock = format!("SELECT 1 FROM {} LIMIT 1", quoted_table(&name.0, &name.1));
        server.settings.network.wait(async {
            on_all(&mut views, &lock).await.map_err(|failure| scan::explain(server, &planned.table, failure))
        })?;
        if catalog::one(server, &name)?.as_ref() != Some(&entry) {
            return Err(changed());
        }
        let parts = ranges.start(runtime, server.clone(), views, watcher);
        self.offset = offset;
        Ok(Scan { shape: entry.shape, expected_rows, parts })
    }
}

fn estimate_rows(server: &MysqlServer, (schema, table): &Name) -> Result<u64> {
    let named = naming("table_schema", schema, Some(table));
    let sql = format!("SELECT table_rows FROM information_schema.tables WHERE {named}");
    let mut estimates: Vec<Option<u64>> = server.ask(async |connection| query(connection, &sql).await)?;
    Ok(estimates.pop().flatten().unwrap_or(0))
}

/// One connection, and `count` more to the same server.
async fn connect(server: &MysqlServer, count: usize) -> Result<(MysqlConnection, Vec<MysqlConnection>), Failure> {
    let opened = try_join_all((0..=count).map(|_| connect_one(server))).await?;
    let (mut connections, servers): (Vec<_>, Vec<_>) = opened.into_iter().unzip();
    if servers.iter().any(|other| *other != servers[0]) {
        return Err(Failure::Other("the URL leads to several servers; give the address of one".into()));
    }
    Ok((connections.remove(0), connections))
}

/// With what tells its server from another behind the same address.
async fn connect_one(server: &MysqlServer) -> Result<(MysqlConnection, String), Failure> {
    let mut connection = server.address.connect().await?;
    connection.query_drop(SESSION).await?;
    let identity: Vec<String> =
        query(&mut connection, "SELECT CONCAT_WS(' ', @@hostname, @@port, @@server_id)").await?;
    Ok((connection, identity.concat()))
}

async fn on_all(views: &mut [MysqlConnection], sql: &str) -> Result<(), Failure> {
    try_join_all(views.iter_mut().map(|view| view.query_drop(sql))).await.map(drop)
}

async fn start(views: &mut [MysqlConnection]) -> Result<(), Failure> {
    on_all(views, "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await
}

/// If the connections never agree on an offset, only those that agree with the first are kept.
async fn start_told(views: &mut Vec<MysqlConnection>) -> Result<(String, u64), Failure> {
    let mut told = Vec::new();
    for _ in 0..TRIES {
        start(views).await?;
        told.clear();
        for view in views.iter_mut() {
            told.push(told_offset(view).await?);
        }
        if told.iter().all(|offset| *offset == told[0]) {
            break;
        }
    }
    let mut agrees = told.iter().map(|offset| *offset == told[0]);
    views.retain(|_| agrees.next() == Some(true));
    Ok(told.swap_remove(0))
}

/// The server passes this answer through a variable that all sessions share, so it must come twice.
async fn told_offset(view: &mut Conn) -> Result<(String, u64), Failure> {
    let mut last = None;
    loop {
        let status: Vec<(String, String)> = query(view, "SHOW STATUS LIKE 'binlog\\_snapshot\\_%'").await?;
        let value = |suffix| status.iter().find(|(name, _)| name.ends_with(suffix)).map_or("", |(_, value)| value);
        let told = (value("_file").to_owned(), value("_position").parse().unwrap_or(0));
        if last.replace(told.clone()).as_ref() == Some(&told) {
            return Ok(told);
        }
    }
}

async fn start_unmoved(
    guard: &mut Conn,
    views: &mut [MysqlConnection],
    facts: &Facts,
    table: &Name,
) -> Result<BinlogOffset, Failure> {
    for _ in 0..TRIES {
        let before = facts.head(guard).await?;
        if !is_committing(guard).await? {
            start(views).await?;
            if facts.head(guard).await? == before {
                return Ok(before);
            }
        }
    }
    on_all(views, "ROLLBACK").await?;
    if !lock_table(guard, table).await? && !lock_server(guard).await? {
        let message = format!(
            "{}.{} cannot be read for now: it needs a moment in which no transaction that wrote to it is open; \
             if it never has one, GRANT RELOAD, PROCESS ON *.* lets a load pause the server's commits instead",
            table.0, table.1
        );
        return Err(Failure::Server(ServerError { code: LOCK_TIMEOUT, message, state: String::new() }));
    }
    start(views).await?;
    let offset = facts.head(guard).await?;
    guard.query_drop(format!("UNLOCK TABLES; {SESSION}")).await?;
    Ok(offset)
}

/// Whether a transaction may be in the log and not yet visible. It owns its GTID, or its lack of one, until it is.
async fn is_committing(connection: &mut Conn) -> Result<bool, Failure> {
    let sql = "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";
    let anonymous: Vec<(String, u64)> = query(connection, sql).await?;
    let owned: Vec<String> = query(connection, "SELECT @@global.gtid_owned").await?;
    Ok(!matches!(anonymous[..], [(_, 0)]) || !owned.concat().is_empty())
}

/// Keeps the table's writers out. Waiting for this lock holds nobody up, as writers go first, and a lock on one table
/// cannot be part of a deadlock.
async fn lock_table(guard: &mut Conn, (schema, table): &Name) -> Result<bool, Failure> {
    let sql = format!("LOCK TABLES {} READ", quoted_table(schema, table));
    for _ in 0..LOCK_TRIES {
        match lock(guard, &sql).await {
            Err(failure) if is_denied(&failure) => break,
            Err(failure) if is_lock_timeout(&failure) => {}
            locked => return locked.map(|()| true),
        }
    }
    Ok(false)
}

/// Stops all commits. After a flush that meets a long statement, its tables stay shut until that ends, even if the
/// flush gives up. So it is tried only by a user who can see that there is none.
async fn lock_server(guard: &mut Conn) -> Result<bool, Failure> {
    if !Grants::read(guard).await?.may_flush() {
        return Ok(false);
    }
    let sql = "SELECT id, info FROM information_schema.processlist \
               WHERE command IN ('Query', 'Execute') AND info IS NOT NULL AND id <> CONNECTION_ID()";
    let earlier: Vec<(u64, Vec<u8>)> = query(guard, sql).await?;
    tokio::time::sleep(LONG_STATEMENT).await;
    let running: Vec<(u64, Vec<u8>)> = query(guard, sql).await?;
    if running.iter().any(|statement| earlier.contains(statement)) {
        return Ok(false);
    }
    match lock(guard, "FLUSH TABLES WITH READ LOCK").await {
        Err(failure) if is_denied(&failure) || is_lock_timeout(&failure) => Ok(false),
        locked => locked.map(|()| true),
    }
}

/// The server itself releases the lock if this process then says nothing for a second.
async fn lock(guard: &mut Conn, statement: &str) -> Result<(), Failure> {
    guard.query_drop("SET wait_timeout = 1").await?;
    guard.query_drop(statement).await
}

//! MySQL and MariaDB: a consistent load, and then the row events of the binary log.

mod alter;
mod catalog;
mod checks;
mod column_clauses;
mod connection;
mod ddl_history;
mod definition;
mod dump;
mod event;
mod foreign_keys;
mod grants;
mod locks;
mod log;
mod offset;
mod partitions;
mod retention;
mod rows;
mod scan;
mod server;
mod shape;
mod snapshot;
mod statement;
mod tables;
mod tokens;
mod unlogged;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub(super) use self::column_clauses::{ColumnClause, column_clauses};
use self::connection::MysqlAddress;
use self::log::{Binlog, transaction_of};
use self::offset::BinlogOffset;
use self::rows::{DecodedColumns, LoggedRows};
use self::server::MysqlServer;
use self::shape::MysqlShape;
use self::snapshot::TableSnapshots;
use super::SourceTable;
use super::database::server::{Captured, Database, Drift, FollowedTables, LogRole, LogSize, Proof, Settings};
use crate::base::error::Result;
use crate::format::mysql::MysqlType;
use crate::format::types::Type;
use crate::format::{ChangeBuilder, Wording};

/// A MySQL or MariaDB server as a database source.
pub struct Mysql {
    server: Arc<MysqlServer>,
    server_id: Option<u32>,
}

impl Mysql {
    /// Does not connect yet. The relative paths in `url` start at `base`.
    pub fn new(url: &str, base: &Path, server_id: Option<u32>, settings: Settings) -> Result<Self, String> {
        Ok(Self { server: Arc::new(MysqlServer::new(MysqlAddress::parse(url, base)?, settings)), server_id })
    }

    /// Where a pattern without a dot looks for tables.
    pub fn usual_schema(url: &str) -> String {
        url.parse().ok().as_ref().and_then(connection::database).unwrap_or_else(|| "*".to_owned())
    }
}

impl Database for Mysql {
    type Offset = BinlogOffset;
    type Shape = MysqlShape;
    type Rows = LoggedRows;
    type Log = Binlog;
    type Snapshot = TableSnapshots;

    const WORDING: Wording = |name, origin| match origin.part {
        0 => format!("{name}, row {} of its load", origin.number),
        mark => format!("{name}, change {} of {}", origin.number, transaction_of(mark)),
    };

    fn settings(&self) -> &Settings {
        &self.server.settings
    }

    fn now(&self) -> Result<i64> {
        let sql = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";
        let mut times: Vec<i64> = self.server.ask(async |connection| connection::query(connection, sql).await)?;
        Ok(times.pop().unwrap_or_default())
    }

    fn describe(&self) -> Result<Vec<Captured<MysqlShape>>> {
        Ok(catalog::selected(&self.server)?.iter().map(|entry| entry.captured(&self.server)).collect())
    }

    /// gh-ost and pt-online-schema-change name theirs after the table that they alter, as in `_orders_gho`.
    fn is_shadow(table: &SourceTable, all: &[Captured<MysqlShape>]) -> bool {
        let Some((altered, suffix)) = table.name.strip_prefix('_').and_then(|name| name.rsplit_once('_')) else {
            return false;
        };
        let is_time = |part: &str| part.len() == 14 && part.bytes().all(|byte| byte.is_ascii_digit());
        let altered = altered.rsplit_once('_').filter(|(_, last)| is_time(last)).map_or(altered, |(name, _)| name);
        let is_altered = |other: &SourceTable| {
            other.schema == table.schema && other.name.trim_start_matches('_') == altered.trim_start_matches('_')
        };
        ["gho", "ghc", "ghk"].contains(&suffix)
            || (["del", "new", "old"].contains(&suffix) && all.iter().any(|other| is_altered(&other.table)))
    }

    fn columns(shape: &MysqlShape) -> Vec<(&str, Type)> {
        shape.columns.iter().map(|column| (&*column.0, column.1.lake_type())).collect()
    }

    fn problems(&self) -> Result<Vec<String>> {
        checks::server_problems(&self.server, self.server_id)
    }

    /// Whole old rows are asked of the server for every table.
    fn table_problems(&self, table: &Captured<MysqlShape>, _identifying: &[String]) -> Result<Vec<String>> {
        checks::table_problems(&self.server, table)
    }

    fn check_retained(&self, offset: &BinlogOffset) -> Result<()> {
        retention::check(&self.server, offset)
    }

    fn drift(&self, known: &MysqlShape, now: &MysqlShape) -> Result<Drift> {
        if known.places_in(now, MysqlType::widens_to).is_none() || known.ranges != now.ranges {
            return Ok(Drift::Altered);
        }
        Ok(known.unlogged_change(now).map_or(Drift::Logged, Drift::Reload))
    }

    fn prove_ddl(
        &self,
        known: &MysqlShape,
        since: &BinlogOffset,
        planned: &Captured<MysqlShape>,
    ) -> Result<Proof<Self>> {
        ddl_history::prove(&self.server, known, since, planned)
    }

    fn renames(&self, table: &Captured<MysqlShape>, since: &BinlogOffset) -> Result<Vec<(String, String)>> {
        ddl_history::renames(&self.server, &catalog::name_of(&table.table), since)
    }

    fn push_defaults(
        &self,
        planned: &Captured<MysqlShape>,
        defaults: &BTreeMap<String, String>,
        changes: &mut ChangeBuilder,
    ) -> Result<()> {
        let decoded = DecodedColumns { server: &self.server, planned, columns: &planned.table.columns };
        decoded.decoder(&[], &[], defaults)?.push_defaults(changes);
        Ok(())
    }

    fn head(&self) -> Result<BinlogOffset> {
        self.server.ask(async |connection| server::Facts::read(connection).await?.head(connection).await)
    }

    /// The server keeps its log by age, and for no reader.
    fn log_size(&self, read_to: Option<&BinlogOffset>) -> Result<LogSize> {
        let unread = read_to.map(|offset| retention::bytes_after(&self.server, offset)).transpose()?;
        Ok(LogSize { unread, retained: None })
    }

    fn start(&self, planned: &Captured<MysqlShape>, written: Option<&str>) -> Result<(BinlogOffset, MysqlShape)> {
        let offset = match written {
            Some(written) => self.server.ask(server::Facts::read)?.parse_offset(written)?,
            None => self.head()?,
        };
        retention::check(&self.server, &offset)?;
        let now = catalog::one(&self.server, &catalog::name_of(&planned.table))?;
        let now = now.filter(|now| now.shape.has_columns_of(&planned.shape));
        Ok((offset, now.ok_or_else(|| planned.table.changed())?.shape))
    }

    fn snapshot(&self) -> Result<TableSnapshots> {
        TableSnapshots::new(self.server.clone())
    }

    fn follow(&self, start: &BinlogOffset, tables: FollowedTables<Self>, role: LogRole) -> Result<Binlog> {
        retention::check(&self.server, start)?;
        // A second reader with the same id would end the first.
        let server_id = self.server_id.filter(|_| role == LogRole::Main);
        Binlog::open(self.server.clone(), server_id, start, tables)
    }
}

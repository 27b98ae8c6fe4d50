//! The server as a whole: questions to it, its settings, and its character sets.

use std::collections::HashMap;
use std::sync::Arc;

use mysql_async::{Conn, Error as Failure, Row};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::catalog::CatalogEntry;
use super::connection::{MysqlAddress, MysqlConnection, literal, query, quoted};
use super::ddl_history::DdlHistory;
use super::offset::{BinlogOffset, Gtids, file_number};
use crate::base::error::{Error, Result};
use crate::format::mysql::Charset;
use crate::source::database::server::Settings;

/// What a source's readers and loads share of its server: the address, the catalog, and an idle connection.
pub struct MysqlServer {
    pub address: MysqlAddress,
    pub settings: Settings,
    /// The selected tables as they were last read.
    pub catalog: Mutex<Vec<CatalogEntry>>,
    pub ddl: DdlHistory,
    first_facts: OnceCell<Facts>,
    idle: Mutex<Option<MysqlConnection>>,
    charsets: Mutex<HashMap<String, Arc<Charset>>>,
}

impl MysqlServer {
    /// It does not connect yet.
    pub fn new(address: MysqlAddress, settings: Settings) -> Self {
        let (catalog, ddl, first_facts, idle, charsets) = Default::default();
        Self { address, settings, catalog, ddl, first_facts, idle, charsets }
    }

    /// For work that makes its own connections, and should not take long.
    pub fn run<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T> {
        self.settings.network.ask(&self.address.name, async { work.await.map_err(|why| self.address.explain(why)) })
    }

    /// On a connection that is kept for the next question, unless this one fails.
    pub fn ask<T>(&self, work: impl AsyncFnOnce(&mut Conn) -> Result<T, Failure>) -> Result<T> {
        let idle = self.idle.lock().take();
        self.run(async {
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.address.connect().await?,
            };
            let answer = work(&mut connection).await?;
            *self.idle.lock() = Some(connection);
            Ok(answer)
        })
    }

    /// The settings as they were first read, for what would otherwise read them for every table.
    pub async fn first_facts(&self, connection: &mut Conn) -> Result<&Facts, Failure> {
        self.first_facts.get_or_try_init(|| Facts::read(connection)).await
    }

    /// The server's tables differ from the standards of the same names, so it is asked for them.
    pub fn charset(&self, name: &str) -> Result<Arc<Charset>> {
        if let Some(known) = self.charsets.lock().get(name) {
            return Ok(known.clone());
        }
        let charset = Arc::new(match Charset::unicode(name) {
            Some(charset) => charset,
            None => Charset::listed(name, self.characters(name)?),
        });
        self.charsets.lock().insert(name.to_owned(), charset.clone());
        Ok(charset)
    }

    fn characters(&self, charset: &str) -> Result<hashbrown::HashMap<Vec<u8>, char>> {
        let bytes: Vec<_> = (0..256).map(|byte| format!("SELECT {byte} n")).collect();
        // Only the EUC sets have sequences of three bytes, and those begin with 0x8f.
        let sql = format!(
            "WITH b AS ({}), codes AS (SELECT n FROM b \
               UNION ALL SELECT s.n + h.n * 256 + l.n FROM b h, b l, (SELECT 0 n UNION SELECT 9371648) s \
               WHERE h.n > 127 AND l.n > 31 \
               AND (SELECT maxlen FROM information_schema.character_sets WHERE character_set_name = {}) > 1) \
             SELECT CHAR(n), CONVERT(CHAR(n USING {}) USING utf8mb4) FROM codes",
            bytes.join(" UNION ALL "),
            literal("utf8mb3", charset.as_bytes()),
            quoted(charset)
        );
        let pairs: Vec<(Vec<u8>, Option<String>)> = self.ask(async |connection| query(connection, &sql).await)?;
        let character = |(bytes, text): (Vec<u8>, Option<String>)| {
            // What the server cannot convert comes back cut short, or as a question mark.
            let character = text?.parse().ok().filter(|character| *character != '?' || bytes == b"?")?;
            Some((bytes, character))
        };
        Ok(pairs.into_iter().filter_map(character).collect())
    }
}

/// The server's global settings.
pub struct Facts(HashMap<String, String>);

impl Facts {
    /// Asks the server for the global variables that matter to replication.
    pub async fn read(connection: &mut Conn) -> Result<Self, Failure> {
        let sql = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('version', 'server_id', 'server_uuid', 'log_bin', \
            'gtid_mode', 'binlog_format', 'binlog_row_image', 'binlog_row_metadata', 'binlog_row_value_options', \
            'log_replica_updates', 'log_slave_updates', 'lower_case_table_names', 'innodb_native_foreign_keys', \
            'wsrep_on')";
        Ok(Self(query(connection, sql).await?.into_iter().collect()))
    }

    /// Empty if the server has no such setting.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// Whether the server's version names MariaDB.
    pub fn is_mariadb(&self) -> bool {
        self.get("version").contains("MariaDB")
    }

    /// Whether every transaction gets a GTID: always in MariaDB, and in MySQL if `gtid_mode` is ON.
    pub fn has_gtids(&self) -> bool {
        self.is_mariadb() || self.get("gtid_mode") == "ON"
    }

    /// Whether the rows that a foreign key deletes or updates are in the log.
    pub fn logs_cascades(&self) -> bool {
        self.get("innodb_native_foreign_keys") == "OFF"
    }

    /// Whether the names of tables and databases are the same in any letter case.
    pub fn ignores_case(&self) -> bool {
        self.get("lower_case_table_names") != "0"
    }

    /// What tells this server from others: MySQL's `server_uuid`, or MariaDB's `server_id`.
    pub fn identity(&self) -> String {
        self.get(if self.is_mariadb() { "server_id" } else { "server_uuid" }).to_owned()
    }

    /// The file, position, logged databases, ignored databases and, from MySQL, GTIDs. Empty if there is no log.
    pub async fn status(&self, connection: &mut Conn) -> Result<[String; 5], Failure> {
        let is_renamed = !self.is_mariadb() && connection.server_version() >= (8, 2, 0);
        let sql = if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        let rows: Vec<Row> = query(connection, sql).await?;
        Ok(std::array::from_fn(|place| rows.first().and_then(|row| row.get_opt(place)?.ok()).unwrap_or_default()))
    }

    /// The end of the log. While transactions commit, its GTIDs and its position may be a little apart.
    pub async fn head(&self, connection: &mut Conn) -> Result<BinlogOffset, Failure> {
        let [file, position, _, _, mut gtids] = self.status(connection).await?;
        if self.is_mariadb() {
            gtids = query(connection, "SELECT @@global.gtid_binlog_pos").await?.pop().unwrap_or_default();
        }
        self.place(file, &position, &gtids)
    }

    /// A source's `start`: GTIDs if the server has them, and else a file and a position.
    pub fn parse_offset(&self, written: &str) -> Result<BinlogOffset> {
        let nowhere = BinlogOffset { server: String::new(), file: String::new(), begun: 0, position: 0, gtids: None };
        let by_gtids = |gtids| BinlogOffset { gtids: Some(gtids), ..nowhere.clone() };
        let by_file = |(file, position): (&str, &str)| {
            let position = file_number(file).and(position.parse().ok())?;
            Some(BinlogOffset { server: self.identity(), file: file.to_owned(), position, ..nowhere.clone() })
        };
        let has_uuid = written.split_once(':').is_some_and(|(uuid, _)| uuid::Uuid::try_parse(uuid).is_ok());
        let (offset, form) = match (self.is_mariadb(), self.has_gtids()) {
            (true, _) => (Gtids::mariadb(written).map(by_gtids), "its GTIDs, as in @@gtid_binlog_pos"),
            (false, true) => {
                let gtids = Gtids::mysql(&written.to_ascii_lowercase()).filter(|_| has_uuid);
                (gtids.map(by_gtids), "its GTIDs, as in @@gtid_executed")
            }
            (false, false) => {
                (written.split_once(':').and_then(by_file), "a file and a position, as in binlog.000007:157")
            }
        };
        offset
            .ok_or_else(|| Error::Refused(format!("`start` is {written}, but a place in this server's log is {form}")))
    }

    /// An offset from a file, a position and GTIDs as the server spells them. Fails if they are no place in a log.
    pub fn place(&self, file: String, position: &str, gtids: &str) -> Result<BinlogOffset, Failure> {
        let parsed = if self.is_mariadb() { Gtids::mariadb(gtids) } else { Gtids::mysql(gtids) };
        let (Ok(position), Some(gtids)) = (position.parse(), parsed) else {
            return Err(Failure::Other("it reports no place in a binary log; start it with `log_bin`".into()));
        };
        Ok(BinlogOffset { server: self.identity(), file, begun: 0, position, gtids: self.has_gtids().then_some(gtids) })
    }
}

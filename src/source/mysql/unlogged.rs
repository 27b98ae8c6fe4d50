//! Settings under which a server changes tables without logging it, and the traces that such changes leave.

use std::collections::HashMap;

use mysql_async::{Conn, Error as Failure, Row};

use super::connection::{allowed, query};
use super::server::Facts;
use super::statement::Name;

/// The server's `binlog_do_db` and `binlog_ignore_db`.
///
/// They leave out rows by their table's database, but DDL by the default database of the session that runs it.
pub struct Filters {
    logged: String,
    ignored: String,
}

impl Filters {
    /// Asks for the server's `binlog_do_db` and `binlog_ignore_db`. Both are empty if the user may not see them.
    pub async fn read(connection: &mut Conn, facts: &Facts) -> Result<Self, Failure> {
        let [_, _, logged, ignored, _] = allowed(facts.status(connection).await)?.unwrap_or_default();
        Ok(Self { logged, ignored })
    }

    /// Whether neither filter is set.
    pub fn is_empty(&self) -> bool {
        self.logged.is_empty() && self.ignored.is_empty()
    }

    /// Whether the rows of this database's tables are logged.
    pub fn logs(&self, schema: &str) -> bool {
        let lists = |list: &str| list.split(',').any(|listed| listed == schema);
        if self.logged.is_empty() { !lists(&self.ignored) } else { lists(&self.logged) }
    }
}

/// InnoDB's ids of each table and its partitions. They change when DDL empties, rebuilds or replaces one.
pub struct TableIds(HashMap<String, Vec<u64>>);

impl TableIds {
    /// Empty without the `PROCESS` grant.
    pub async fn read(connection: &mut Conn, facts: &Facts) -> Result<Self, Failure> {
        let view = if facts.is_mariadb() { "innodb_sys_tables" } else { "innodb_tables" };
        let sql = format!("SELECT name, table_id FROM information_schema.{view} ORDER BY table_id");
        let mut ids = HashMap::<_, Vec<_>>::new();
        for (name, id) in allowed(query::<(String, u64)>(connection, &sql).await)?.unwrap_or_default() {
            let table = name.split_once('#').map_or(&*name, |(table, _partition)| table);
            ids.entry(table.to_owned()).or_default().push(id);
        }
        Ok(Self(ids))
    }

    /// `None` for a table of another engine, or one whose name has letters beyond ASCII.
    pub fn checksum(&self, (schema, table): &Name) -> Option<u32> {
        let ids = self.0.get(&format!("{}/{}", file_name(schema), file_name(table)))?;
        let bytes: Vec<_> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        Some(crc32fast::hash(&bytes))
    }
}

fn file_name(name: &str) -> String {
    let spell = |c: char| match c.is_ascii_alphanumeric() || c == '_' {
        true => c.to_string(),
        false => format!("@{:04x}", u32::from(c)),
    };
    name.chars().map(spell).collect()
}

fn logs_replica_updates(facts: &Facts) -> bool {
    facts.get("log_replica_updates") == "ON" || facts.get("log_slave_updates") == "ON"
}

/// The last transactions that MariaDB has applied as a replica, if it does not log those.
pub async fn replica_position(connection: &mut Conn, facts: &Facts) -> Result<Option<String>, Failure> {
    if !facts.is_mariadb() || logs_replica_updates(facts) {
        return Ok(None);
    }
    let position = query::<String>(connection, "SELECT @@global.gtid_slave_pos").await?.concat();
    Ok(Some(position).filter(|position| !position.is_empty()))
}

/// What to do, if the server takes changes from another and does not log them.
pub async fn replica_problem(connection: &mut Conn, facts: &Facts) -> Result<Option<String>, Failure> {
    if logs_replica_updates(facts) {
        return Ok(None);
    }
    let (sql, setting) = match facts.is_mariadb() {
        true => ("SHOW ALL SLAVES STATUS", "log_slave_updates"),
        false => ("SHOW REPLICA STATUS", "log_replica_updates"),
    };
    let has_source = allowed(query::<Row>(connection, sql).await)?.is_some_and(|sources| !sources.is_empty());
    // MariaDB shows its sources only with a grant of their own, but this count to anyone.
    let running: Vec<(String, u64)> = query(connection, "SHOW GLOBAL STATUS LIKE 'Slaves\\_running'").await?;
    let is_replica = has_source || running.iter().any(|(_, count)| *count > 0) || facts.get("wsrep_on") == "ON";
    Ok(is_replica.then(|| {
        format!(
            "the server is a replica that does not log what it receives; \
             add `{setting}` to its configuration and restart it"
        )
    }))
}

//! What the server and its tables lack, with the statement that fixes each.

use mysql_async::{Conn, Error as Failure};

use super::catalog::{CatalogEntry, name_of};
use super::connection::{allowed, is_denied, is_missing, quoted, quoted_table};
use super::dump;
use super::grants::{Grants, user};
use super::locks::is_locked;
use super::server::{Facts, MysqlServer};
use super::shape::{MysqlColumn, MysqlShape};
use super::unlogged::{Filters, replica_problem};
use crate::base::error::Result;
use crate::format::mysql::MysqlType;
use crate::source::database::server::Captured;

/// Engines whose rows are kept in other tables, in files, on other servers, or nowhere.
const UNLOGGED_ENGINES: [&str; 6] = ["BLACKHOLE", "CONNECT", "FEDERATED", "MRG_MYISAM", "SPHINX", "SPIDER"];

/// What in the server's version, settings and grants prevents replication. Empty if nothing does.
pub fn server_problems(server: &MysqlServer, server_id: Option<u32>) -> Result<Vec<String>> {
    server.ask(async |connection| {
        let (facts, mut problems) = (Facts::read(connection).await?, Vec::new());
        if !facts.is_mariadb() && connection.server_version() < (8, 0, 0) {
            return Ok(vec![format!("MySQL {} is too old; upgrade it to version 8", facts.get("version"))]);
        }
        if facts.get("log_bin") != "ON" {
            problems.push("the server keeps no binary log; add `log_bin` to its configuration and restart it".into());
        }
        for (name, needed) in [("binlog_format", "ROW"), ("binlog_row_image", "FULL"), ("binlog_row_value_options", "")]
        {
            if !["", needed].contains(&facts.get(name)) {
                problems.push(format!("{name} is {}; {}", facts.get(name), setting(&facts, name, needed)));
            }
        }
        if server_id.is_some_and(|id| id.to_string() == facts.get("server_id")) {
            problems.push("the source's `server_id` is the server's own; choose another, or leave it out".into());
        }
        problems.extend(replica_problem(connection, &facts).await?);
        problems.extend(missing_grants(server, connection, &facts).await?);
        Ok(problems)
    })
}

async fn missing_grants(server: &MysqlServer, connection: &mut Conn, facts: &Facts) -> Result<Vec<String>, Failure> {
    let mut missing = Vec::new();
    let status = allowed(facts.status(connection).await)?;
    if status.is_none() {
        missing.push(("see where the log ends", "REPLICATION CLIENT"));
    }
    let file = status.map(|[file, ..]| file).unwrap_or_default();
    if facts.get("log_bin") == "ON" && allowed(dump::begun(&server.address, &file).await)?.is_none() {
        missing.push(("read the log", "REPLICATION SLAVE"));
    }
    if !facts.is_mariadb() {
        let grants = Grants::read(connection).await?;
        if !grants.may_lock_tables() && !grants.may_flush() {
            missing.push(("take the brief lock that starts a load", "LOCK TABLES"));
        }
    }
    let user = user(connection).await?;
    Ok(missing
        .iter()
        .map(|(need, grant)| format!("the user may not {need}; GRANT {grant} ON *.* TO {user};"))
        .collect())
}

/// What prevents the replication of a table, each after its name. Empty too if the catalog no longer has it.
pub fn table_problems(server: &MysqlServer, table: &Captured<MysqlShape>) -> Result<Vec<String>> {
    let (name, full_name) = (name_of(&table.table), table.table.full_name());
    let entry = server.catalog.lock().iter().find(|entry| entry.name == name).cloned();
    let Some(entry) = entry else { return Ok(Vec::new()) };
    let target = quoted_table(&name.0, &name.1);
    let problems = server.ask(async |connection| {
        let facts = server.first_facts(connection).await?;
        let mut problems = entry.problems.clone();
        match is_locked(connection, &name).await {
            Err(failure) if is_denied(&failure) => {
                let user = user(connection).await?;
                problems.push(format!("the user may not read it; GRANT SELECT ON {target} TO {user};"));
            }
            // The next reading of the catalog finds that it is gone.
            Err(failure) if !is_missing(&failure) => return Err(failure),
            _ => {}
        }
        if entry.shape.replica_position.is_some() {
            problems.extend(replica_problem(connection, facts).await?);
        }
        problems.extend(filter_problems(connection, facts, &entry).await?);
        if entry.is_versioned {
            problems.push(format!(
                "its history is logged as rows; exclude it, or ALTER TABLE {target} DROP SYSTEM VERSIONING;"
            ));
        }
        if UNLOGGED_ENGINES.contains(&&*entry.engine.to_uppercase()) {
            problems.push(format!("the log does not tell what a {} table holds; exclude it", entry.engine));
        } else if entry.engine != "InnoDB" && entry.shape.key.is_empty() {
            // A load of it is not at one offset, and only a key makes up for a change that is read twice.
            problems.push(format!("it has no key and no transactions; ALTER TABLE {target} ENGINE = InnoDB;"));
        }
        for MysqlColumn(column, kind, _) in &entry.shape.columns {
            if let MysqlType::Unknown(spelling) = kind {
                problems.push(format!(
                    "`{column}` has the type {spelling}, which is not supported; exclude the table, \
                     or ALTER TABLE {target} MODIFY {} with another type",
                    quoted(column)
                ));
            } else if !kind.doubtful_labels().is_empty() && facts.get("binlog_row_metadata") != "FULL" {
                let fix = setting(facts, "binlog_row_metadata", "FULL");
                problems.push(format!("a label of `{column}` has a `?`, as the catalog shows any emoji; {fix}"));
            }
        }
        Ok(problems)
    })?;
    Ok(problems.iter().map(|problem: &String| format!("{full_name}: {problem}")).collect())
}

async fn filter_problems(connection: &mut Conn, facts: &Facts, entry: &CatalogEntry) -> Result<Vec<String>, Failure> {
    const FILTERS: &str = "`binlog_do_db` or `binlog_ignore_db`";
    let filters = Filters::read(connection, facts).await?;
    let mut problems = Vec::new();
    if !filters.logs(&entry.name.0) {
        problems.push(format!("{FILTERS} keeps it out of the log; change that and restart"));
    } else if !filters.is_empty() && entry.shape.table_ids.is_none() {
        problems.push(format!(
            "{FILTERS} can keep its DDL out of the log, so it must show in InnoDB's catalog, as an InnoDB table with \
             a name in ASCII does to a user with this grant; GRANT PROCESS ON *.* TO {};",
            user(connection).await?
        ));
    }
    for (schema, table) in entry.shape.cascades.iter().map(|cascade| &cascade.parent) {
        if !filters.logs(schema) {
            problems.push(format!(
                "a foreign key cascades from {schema}.{table}, which {FILTERS} keeps out of the log; \
                 change that and restart"
            ));
        }
    }
    Ok(problems)
}

fn setting(facts: &Facts, name: &str, value: &str) -> String {
    match facts.is_mariadb() {
        true => format!("SET GLOBAL {name} = '{value}'; and put the same in the server's configuration"),
        false => format!("SET PERSIST {name} = '{value}';"),
    }
}

//! What the server and its tables lack, with the statement that mends each.

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error as Failure, Row};

use super::catalog::{name_of, naming};
use super::connection::{is_denied, query, quoted, quoted_table};
use super::dump;
use super::server::{Facts, Server};
use super::shape::{Column, Shape};
use crate::error::Result;
use crate::format::mysql::Kind;
use crate::source::database::server::Captured;

pub fn server_problems(server: &Server, server_id: Option<u32>) -> Result<Vec<String>> {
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
        if facts.get("log_replica_updates") != "ON" && facts.get("log_slave_updates") != "ON" {
            let (sql, name) = match facts.is_mariadb() {
                true => ("SHOW ALL SLAVES STATUS", "log_slave_updates"),
                false => ("SHOW REPLICA STATUS", "log_replica_updates"),
            };
            if query::<Row>(connection, sql).await.is_ok_and(|sources| !sources.is_empty()) {
                problems.push(format!(
                    "the server is a replica that does not log what it receives; \
                     add `{name}` to its configuration and restart it"
                ));
            }
        }
        problems.extend(missing_grants(server, connection, &facts).await?);
        Ok(problems)
    })
}

async fn missing_grants(server: &Server, connection: &mut Conn, facts: &Facts) -> Result<Vec<String>, Failure> {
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
        // Trying a lock would hold up the server's writers.
        let grants = query::<String>(connection, "SHOW GRANTS").await?.concat();
        if !["RELOAD", "FLUSH_TABLES", "LOCK TABLES", "ALL PRIVILEGES"].iter().any(|grant| grants.contains(grant)) {
            missing.push(("take the brief lock that starts a load", "RELOAD"));
        }
    }
    let user = user(connection).await?;
    Ok(missing
        .iter()
        .map(|(need, grant)| format!("the user may not {need}; GRANT {grant} ON *.* TO {user};"))
        .collect())
}

pub fn table_problems(server: &Server, table: &Captured<Shape>) -> Result<Vec<String>> {
    let (name, full_name) = (name_of(&table.table), table.table.full_name());
    let entry = server.catalog.lock().iter().find(|entry| entry.name == name).cloned();
    let Some(entry) = entry else { return Ok(Vec::new()) };
    let (target, schema) = (quoted_table(&name.0, &name.1), &name.0);
    let problems = server.ask(async |connection| {
        let facts = server.first_facts.get_or_try_init(|| Facts::read(connection)).await?;
        let mut problems = Vec::new();
        if allowed(connection.query_drop(format!("SELECT * FROM {target} LIMIT 0")).await)?.is_none() {
            problems
                .push(format!("the user may not read it; GRANT SELECT ON {target} TO {};", user(connection).await?));
        }
        let [_, _, logged, ignored, _] = allowed(facts.status(connection).await)?.unwrap_or_default();
        let lists = |list: &str| list.split(',').any(|listed| listed == schema);
        let is_logged = if logged.is_empty() { !lists(&ignored) } else { lists(&logged) };
        if !is_logged {
            problems
                .push("`binlog_do_db` or `binlog_ignore_db` keeps it out of the log; change that and restart".into());
        }
        if entry.is_versioned {
            problems.push(format!(
                "its history is logged as rows; exclude it, or ALTER TABLE {target} DROP SYSTEM VERSIONING;"
            ));
        }
        // A load of it is not at one offset, and only a key makes up for a change that is read twice.
        if entry.engine != "InnoDB" && entry.shape.key.is_empty() {
            problems.push(format!("it has no key and no transactions; ALTER TABLE {target} ENGINE = InnoDB;"));
        }
        for Column(column, kind, _) in &entry.shape.columns {
            if let Kind::Unknown(spelling) = kind {
                problems.push(format!(
                    "`{column}` has the type {spelling}, which is not supported; exclude the table, \
                     or ALTER TABLE {target} MODIFY {} with another type",
                    quoted(column)
                ));
            } else if !kind.doubtful_labels().is_empty() && facts.get("binlog_row_metadata") != "FULL" {
                let mend = setting(facts, "binlog_row_metadata", "FULL");
                problems.push(format!("a label of `{column}` has a `?`, as the catalog shows any emoji; {mend}"));
            }
        }
        if facts.get("innodb_native_foreign_keys") != "OFF" {
            let sql = format!(
                "SELECT constraint_name FROM information_schema.referential_constraints WHERE {} AND \
                 (update_rule IN ('CASCADE', 'SET NULL') OR delete_rule IN ('CASCADE', 'SET NULL'))",
                naming("constraint_schema", schema, Some(&name.1))
            );
            for constraint in query::<String>(connection, &sql).await? {
                server.warn_once(format!(
                    "{full_name}: this server does not log the rows that the foreign key `{constraint}` deletes or \
                     updates, so the table will miss those changes; `lakerace verify PIPELINE --repair` mends it"
                ));
            }
        }
        Ok(problems)
    })?;
    Ok(problems.iter().map(|problem: &String| format!("{full_name}: {problem}")).collect())
}

fn setting(facts: &Facts, name: &str, value: &str) -> String {
    match facts.is_mariadb() {
        true => format!("SET GLOBAL {name} = '{value}'; and put the same in the server's configuration"),
        false => format!("SET PERSIST {name} = '{value}';"),
    }
}

/// `None` for want of a grant.
fn allowed<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    outcome.map(Some).or_else(|failure| if is_denied(&failure) { Ok(None) } else { Err(failure) })
}

async fn user(connection: &mut Conn) -> Result<String, Failure> {
    let account = query::<String>(connection, "SELECT CURRENT_USER()").await?.concat();
    let (name, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(format!("{}@{}", quoted(name), quoted(host)))
}

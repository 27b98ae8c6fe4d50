//! Translates what Flink CDC's connectors and its pipeline files say of a database.

use url::Url;

use super::Translation;
use super::options::Options;
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::source::is_wild;

/// The options that only tune Flink CDC. We read times as the server stores them, and take a server id of our own.
pub const TUNING: [&str; 19] = [
    "server-id",
    "server-time-zone",
    "decoding.plugin.name",
    "changelog-mode",
    "scan.incremental.*",
    "scan.snapshot.fetch.size",
    "scan.newly-added-table.enabled",
    "scan.binlog.newly-added-table.enabled",
    "scan.parse.online.schema.changes.enabled",
    "scan.lsn-commit.*",
    "chunk-*",
    "split-key.*",
    "connect.*",
    "connection.pool.size",
    "heartbeat.interval*",
    "debezium.snapshot.locking.mode",
    "debezium.max.*",
    "debezium.min.row.count.to.stream.results",
    "jdbc.properties.allowPublicKeyRetrieval",
];
/// A regular expression with more alternatives than this is refused.
const MOST_PATTERNS: usize = 1000;

/// Adds a source of this `kind`, which is `mysql` or `postgres`, for the server that the options name.
pub fn add_server(
    translation: &mut Translation,
    (name, kind): (&str, &str),
    database: &str,
    options: &mut Options,
) -> Result<()> {
    let mut given = |key: &str, usual: Option<&str>| {
        let mut value = match usual {
            Some(usual) => options.take(key).unwrap_or_else(|| options.at.scalar(usual)),
            None => options.need(key)?,
        };
        value.substitute(&translation.base).map(|()| value)
    };
    let (host, port) = (given("hostname", None)?, given("port", Some(if kind == "mysql" { "3306" } else { "5432" }))?);
    let (user, password) = (given("username", None)?, given("password", Some(""))?);
    let mut url = Url::parse(&format!("{kind}://{}:{}", host.text(), port.text()))
        .map_err(|why| host.mistake(format!("'hostname' and 'port' give no address: {why}")))?;
    // The parser would take a percent sign for one that it has encoded.
    let escaped = |value: &str| value.replace('%', "%25");
    _ = url.set_username(&escaped(user.text()));
    _ = url.set_password(Some(&escaped(password.text())));
    url.set_path(&escaped(database));
    translation.root.put(&["sources", name, "type"], options.at.scalar(kind));
    translation.put_secret(name, &["url"], host.scalar(url.as_str()));
    if let Some(start) = options.choose("scan.startup.mode", &[("initial", "load"), ("latest-offset", "latest")])? {
        translation.root.put(&["sources", name, "start"], options.at.scalar(start));
    }
    if let Some(slot) = options.take("slot.name").filter(|_| kind == "postgres") {
        translation.root.put(&["sources", name, "slot"], slot);
    }
    Ok(())
}

/// Adds the source of a `mysql-cdc` or `postgres-cdc` table. Returns the `from` that takes its rows.
pub fn add_connector(
    translation: &mut Translation,
    name: &str,
    connector: &str,
    options: &mut Options,
) -> Result<Vec<String>> {
    let (database, kind) = (options.need("database-name")?, connector.trim_end_matches("-cdc"));
    let schema = if kind == "mysql" { database.clone() } else { options.need("schema-name")? };
    let table = options.need("table-name")?;
    let [schemas, tables] = [&schema, &table].map(|node| patterns_of(node.text(), node));
    let (schemas, tables) = (schemas?, tables?);
    let names: Vec<_> =
        schemas.iter().flat_map(|schema| tables.iter().map(move |table| format!("{schema}.{table}"))).collect();
    add_server(translation, (name, kind), if kind == "mysql" { "" } else { database.text() }, options)?;
    translation.root.put(&["sources", name, "tables"], table.list_of(&names));
    Ok(names.iter().map(|table| format!("{name}.{table}")).collect())
}

/// A `from` of these names.
pub fn from_node(at: &YamlNode, names: &[String]) -> YamlNode {
    if let [only] = names { at.scalar(only) } else { at.list_of(names) }
}

/// Patterns with `*` and `?` that fit the same names as a regular expression, in which `.` is any character.
pub fn patterns_of(expression: &str, at: &YamlNode) -> Result<Vec<String>> {
    let refusal = || {
        let what = "names, `.*` and alternatives such as (a|b)";
        at.mistake(format!("lakerace picks tables by {what}, and cannot take the expression `{expression}`"))
    };
    let (mut done, mut open) = (Vec::new(), vec![expression.trim_start_matches('^').trim_end_matches('$').to_owned()]);
    while let Some(text) = open.pop() {
        if done.len() + open.len() > MOST_PATTERNS {
            return Err(refusal());
        }
        let group = text.rsplit_once('(').and_then(|(before, rest)| Some((before, rest.split_once(')')?)));
        if let Some((before, (choices, after))) =
            group.filter(|(_, (_, after))| !after.starts_with(['*', '+', '?', '{']))
        {
            open.extend(choices.split('|').rev().map(|choice| format!("{before}{choice}{after}")));
        } else if text.contains('|') && group.is_none() {
            open.extend(text.split('|').rev().map(str::to_owned));
        } else {
            let literal = text.replace(".*", "").replace(".+", "");
            if literal.contains(|c| r"\[](){}+^$|".contains(c)) || is_wild(&literal) {
                return Err(refusal());
            }
            done.push(text.replace(".*", "*").replace(".+", "?*").replace('.', "?"));
        }
    }
    Ok(done)
}

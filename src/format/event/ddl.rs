//! The messages in which Canal, Maxwell and Debezium pass on MySQL's DDL.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{debezium, pick};
use crate::format::Format;
use crate::format::json::unescaped;

/// Tells most messages of rows from those of DDL without parsing them.
static MAY_BE_DDL: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#"(?-u)"isDdl"\s*:\s*true|"table-alter"|"ddl"\s*:\s*""#).ok());

/// A statement that MySQL or MariaDB has run.
pub struct DdlMessage {
    /// That of the tables whose names have none.
    pub database: String,
    pub sql: String,
    /// Whether the producer's rows come with their columns' types.
    pub has_types: bool,
}

impl DdlMessage {
    /// `None` for any other message, and for the DDL of other databases.
    pub fn read(format: Format, text: &[u8]) -> Option<Self> {
        if !MAY_BE_DDL.as_ref()?.is_match(text) {
            return None;
        }
        let (database, sql, has_types) = match format {
            Format::CanalJson | Format::MaxwellJson => {
                let [is_ddl, kind, database, sql] = pick(text, ["isDdl", "type", "database", "sql"]).ok()?;
                let is_ddl = is_ddl == Some(b"true") || kind == Some(b"\"table-alter\"");
                (database, sql.filter(|_| is_ddl)?, format == Format::CanalJson)
            }
            Format::DebeziumJson => {
                let (schema, payload) = debezium::unwrap(text, &[]).ok()?;
                let [source, database, sql] = pick(payload, ["source", "databaseName", "ddl"]).ok()?;
                let [connector] = pick(source?, ["connector"]).ok()?;
                (database, sql.filter(|_| debezium::is_mysql(connector))?, !schema.is_empty())
            }
            _ => return None,
        };
        Some(Self { database: database.map(unescaped).unwrap_or_default(), sql: unescaped(sql), has_types })
    }
}

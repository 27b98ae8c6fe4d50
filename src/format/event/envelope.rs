//! What a change message says of its change beside the rows: the table, the kind of change, and its time.

use super::{debezium, pick};
use crate::format::json::unescaped;
use crate::format::{Format, SourceOp};

/// Whatever the message does not say is `None`.
#[derive(Default)]
pub struct Envelope {
    pub op: Option<SourceOp>,
    /// When the database committed the change, in microseconds since 1970.
    pub time: Option<i64>,
    pub database: Option<String>,
    /// Postgres's schema, or MySQL's database.
    pub schema: Option<String>,
    pub table: Option<String>,
}

/// A whole number of units that have `micros` microseconds each.
fn time(json: Option<&[u8]>, micros: i64) -> Option<i64> {
    str::from_utf8(json?).ok()?.parse::<i64>().ok()?.checked_mul(micros)
}

fn op(json: &[u8]) -> Option<SourceOp> {
    match &*unescaped(json) {
        "c" | "INSERT" | "insert" => Some(SourceOp::Insert),
        "u" | "UPDATE" | "update" => Some(SourceOp::Update),
        "d" | "DELETE" | "delete" => Some(SourceOp::Delete),
        "r" | "INIT" | "bootstrap-insert" => Some(SourceOp::Load),
        _ => None,
    }
}

impl Envelope {
    /// `None` if `text` is no JSON object, as the key of a tombstone need not be.
    pub fn read(format: Format, text: &[u8]) -> Option<Self> {
        let (kind, time, [database, schema, table]) = if format.is_debezium() {
            let [kind, source] = pick(debezium::unwrap(text, &[]).ok()?.1, ["op", "source"]).ok()?;
            let [micros, millis, database, schema, table] =
                pick(source.unwrap_or(b"{}"), ["ts_us", "ts_ms", "db", "schema", "table"]).ok()?;
            (kind, time(micros, 1).or(time(millis, 1000)), [database, schema, table])
        } else {
            // Canal's `ts` is when it made the message.
            let [kind, millis, seconds, database, table] =
                pick(text, ["type", "es", "ts", "database", "table"]).ok()?;
            let time = if format == Format::CanalJson { time(millis, 1000) } else { time(seconds, 1_000_000) };
            (kind, time, [database, None, table])
        };
        let [database, schema, table] = [database, schema.or(database), table].map(|name| name.map(unescaped));
        Some(Self { op: kind.and_then(op), time, database, schema, table })
    }
}

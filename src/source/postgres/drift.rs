//! Tells from two shapes of a table whether its rows have changed without being logged. Where in doubt, they have.

use serde::de::IgnoredAny;
use tokio_postgres::types::Type;

use super::connection::Session;
use super::description::{LoggedColumn, identify};
use super::shape::{PostgresColumn, PostgresShape};
use crate::format::postgres::PostgresType;

const TEXT_OR_VARCHAR: [u32; 2] = [25, 1043];
const NUMERIC: u32 = 1700;
const TIMESTAMPS: [u32; 2] = [1114, 1184];

/// Gives a row if a partition was attached by the transaction that created it, has its first file, and cannot have
/// had rows before. `ATTACH PARTITION` writes the row of every column again, so a column that is inherited and was
/// written together with the system columns shows `CREATE TABLE … PARTITION OF`. Any other must still be empty.
const BEGAN_EMPTY: &str = "
    SELECT 1 AS found FROM pg_class c JOIN pg_inherits i ON inhrelid = c.oid
        JOIN pg_attribute created ON created.attrelid = c.oid AND created.attnum = -1
    WHERE c.oid = $1 AND i.xmin = created.xmin AND (relkind = 'p' OR relfilenode = c.oid) AND CASE
        WHEN EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND a.attinhcount > 0
            AND a.xmin = created.xmin AND a.cmin = created.cmin) THEN true
        WHEN relkind = 'r' THEN pg_relation_size($1) = 0 END";

/// Why the table must be loaded again, apart from partitions that it has gained.
pub fn unlogged_change(known: &PostgresShape, now: &PostgresShape) -> Option<String> {
    if let Some(why) = table_change(known, now) {
        return Some(why.into());
    }
    let mut dropped = 0;
    for old in &known.columns {
        let Some(new) = now.column(old.number) else {
            dropped += 1;
            continue;
        };
        if let Some(what) = column_change(old, new, may_be_rewritten(known, now)) {
            return Some(format!("its column `{}` {what}", old.name));
        }
    }
    // A new file holds the default in every row, and the catalog no longer tells of it. A column that was there, but
    // not in the log, is a generated one.
    let may_have_values = |new: &&PostgresColumn| {
        has_new_file(known, now) || known.last_number.is_some_and(|last_number| new.number <= last_number)
    };
    if let Some(filled) = now.columns.iter().filter(|new| known.column(new.number).is_none()).find(may_have_values) {
        return Some(format!("its column `{}` was added with values", filled.name));
    }
    let expected = known.dropped_columns.map(|count| count + dropped);
    if differs(&expected, &now.dropped_columns) || (expected.is_none() && dropped > 0) {
        return Some("a column may have been added and dropped again".into());
    }
    // Otherwise rows from after the DDL may have been stored in the old columns.
    let described: Vec<_> = known.columns.iter().map(LoggedColumn::of).collect();
    let is_told_apart = dropped == 0 || identify(&described, &[&known.columns, &now.columns], |_| true).is_some();
    (!is_told_apart).then(|| "the log cannot tell a column that was dropped from one that was added".into())
}

/// Whether the log has all the rows of a partition that is new. One that is locked just now is in doubt.
pub async fn began_empty(session: &Session, partition: u32) -> bool {
    session.rows::<IgnoredAny>(BEGAN_EMPTY, &[(&partition, Type::OID)]).await.is_ok_and(|rows| !rows.is_empty())
}

/// Whether a value of this type is the same value in the column.
pub fn reads(column: &PostgresColumn, oid: u32, modifier: i32) -> bool {
    match oid {
        NUMERIC if column.type_oid == NUMERIC && column.modifier != modifier => {
            holds(&column.kind, &PostgresType::of(oid, modifier))
        }
        _ => oid == column.type_oid || (TEXT_OR_VARCHAR.contains(&oid) && TEXT_OR_VARCHAR.contains(&column.type_oid)),
    }
}

fn table_change(known: &PostgresShape, now: &PostgresShape) -> Option<&'static str> {
    let attached_by = |oid| now.partitions.as_ref()?.get(oid);
    let has_left = known.partitions.iter().flatten().any(|(oid, then)| attached_by(oid) != Some(then));
    let is_named = now.publication.as_ref().is_some_and(|publication| publication.is_named);
    let changes = [
        (known.oid != now.oid, "it is another table of the same name"),
        (known.alterations.is_some() != now.alterations.is_some(), "it has gained or lost its replica identity"),
        (known.membership != now.membership, "it was taken out of its publication"),
        (differs(&known.publication, &now.publication), "its publication was altered"),
        (
            known.alterations != now.alterations,
            "it has had updates or deletes, which Postgres does not log without a replica identity; give it a \
             primary key, and REPLICA IDENTITY DEFAULT if it has a virtual generated column",
        ),
        (
            differs(&known.statistics_reset, &now.statistics_reset),
            "the server's statistics were reset, which alone tell of updates and deletes without a replica identity",
        ),
        (
            now.is_partitioned && (has_left || has_new_file(known, now)),
            "one of its partitions was detached, dropped, truncated or rewritten",
        ),
        (!is_named && may_be_rewritten(known, now), "it has a new file, and may have been unlogged for a while"),
    ];
    changes.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why)
}

fn column_change(old: &PostgresColumn, new: &PostgresColumn, may_be_rewritten: bool) -> Option<&'static str> {
    // A label that is new may have been logged under another name.
    let is_type_altered =
        differs(&old.type_version, &new.type_version) || old.parts.iter().any(|part| !new.parts.contains(part));
    // Postgres leaves the rows alone only if that shifts no timestamp.
    let are_timestamps = TIMESTAMPS.contains(&old.type_oid) && TIMESTAMPS.contains(&new.type_oid);
    let keeps_values = are_timestamps || reads(new, old.type_oid, old.modifier);
    let changes = [
        (!keeps_values || !holds(&new.kind, &old.kind), "has a new type"),
        (is_type_altered, "has a type that was altered"),
        (may_be_rewritten && old.version != new.version, "was altered, and the table rewritten"),
    ];
    changes.into_iter().find(|(holds, _)| *holds).map(|(_, what)| what)
}

/// What the first release did not store is not compared.
fn differs<T: PartialEq>(known: &Option<T>, now: &Option<T>) -> bool {
    known.is_some() && known != now
}

fn has_new_file(known: &PostgresShape, now: &PostgresShape) -> bool {
    known.files.iter().any(|(leaf, file)| now.files.get(leaf) != Some(file))
}

/// Whether `ALTER TABLE` may have written every row anew, with any values.
fn may_be_rewritten(known: &PostgresShape, now: &PostgresShape) -> bool {
    has_new_file(known, now) && (known.toast.is_none() || known.toast != now.toast)
}

/// Whether the lake's values of the kind `old` are right for the kind `new`, if they fit it.
fn holds(new: &PostgresType, old: &PostgresType) -> bool {
    match (old, new) {
        (PostgresType::Decimal(precision, scale), PostgresType::Decimal(wider, same)) => {
            precision <= wider && scale == same
        }
        (PostgresType::Decimal(_, scale) | PostgresType::Numeric(scale), PostgresType::Numeric(finer)) => {
            scale <= finer
        }
        (PostgresType::Timestamp { digits, .. }, PostgresType::Timestamp { digits: finer, .. }) => digits <= finer,
        _ => old == new,
    }
}

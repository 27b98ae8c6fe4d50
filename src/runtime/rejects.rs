//! Reads the records of a rejects table, and deletes some, for the commands that deal with them.

use std::sync::Arc;

use arrow::array::{Array, AsArray};

use super::decode::parse_key;
use super::upkeep::delete_where;
use crate::base::error::Result;
use crate::hudi::scan::{Pruning, Snapshot};
use crate::hudi::schema::RECORD_KEY;
use crate::hudi::table::Table;
use crate::source::{Place, SourceTable};
use crate::write::TableSpec;

/// Each delete reads the table's keys, so there are few. But a condition must keep within SQL's limits of size.
const MAX_CONDITION_BYTES: usize = 256 << 10;

/// One row of a rejects table.
pub struct RejectedRecord<'a> {
    pub key: &'a str,
    /// Where it was, as people are told.
    pub position: &'a str,
    pub error: &'a str,
    pub raw: Option<&'a str>,
}

impl RejectedRecord<'_> {
    /// `None` unless it is of this source.
    pub fn place_in(&self, source: &str) -> Option<Place> {
        let (name, part, id) = parse_key(self.key)?;
        Some(Place { name: name.strip_prefix(source)?.strip_prefix('/')?.into(), part, id })
    }
}

/// Whether a record of a database is a change of this table, or a row of its load.
pub fn is_of_table(place: &Place, table: &SourceTable) -> bool {
    place.name.strip_prefix(&table.full_name()).is_some_and(|rest| rest.is_empty() || rest.starts_with(" as of "))
}

/// Visits every record. A table that does not exist has none.
pub fn for_each(rejects: &TableSpec, mut visit: impl FnMut(RejectedRecord) -> Result<()>) -> Result<()> {
    let Some(table) = Table::open_if_exists(&rejects.storage)? else { return Ok(()) };
    let snapshot = Snapshot::new(Arc::new(table), None)?;
    let names = [RECORD_KEY, "position", "error", "raw"];
    if snapshot.schema.stored().column_with_name("raw").is_none() {
        return Ok(());
    }
    for rows in snapshot.scan(snapshot.schema.select(names)?, &Pruning::default())?.into_iter().flatten() {
        let rows = rows?;
        let [keys, positions, errors, raws] = names.map(|name| rows[name].as_string::<i32>());
        for row in 0..rows.num_rows() {
            let raw = raws.is_valid(row).then(|| raws.value(row));
            visit(RejectedRecord {
                key: keys.value(row),
                position: positions.value(row),
                error: errors.value(row),
                raw,
            })?;
        }
    }
    Ok(())
}

/// Conditions that together match the records with these keys.
fn having_keys(keys: &[String]) -> Vec<String> {
    let mut lists = Vec::<String>::new();
    for key in keys {
        let quoted = format!("'{}'", key.replace('\'', "''"));
        match lists.last_mut() {
            Some(list) if list.len() + quoted.len() < MAX_CONDITION_BYTES => list.extend([", ", &quoted]),
            _ => lists.push(quoted),
        }
    }
    lists.iter().map(|list| format!("{RECORD_KEY} IN ({list})")).collect()
}

/// Deletes the records with these keys, beside a running job too.
pub fn delete(rejects: &TableSpec, keys: &[String]) -> Result<()> {
    for condition in having_keys(keys) {
        delete_where(&rejects.storage, &condition, false)?;
    }
    Ok(())
}

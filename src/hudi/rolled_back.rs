//! The record of rollbacks beside a table, by which a file that lands after its instant was undone never counts.

use std::collections::BTreeSet;

use super::AUX;
use super::time::InstantTime;
use crate::base::error::Result;
use crate::storage::Storage;

/// It has an empty file for each instant that was rolled back.
fn folder() -> String {
    format!("{AUX}/rolled-back")
}

/// The instants that are known to have been rolled back, archived or not.
pub fn recorded_rollbacks(storage: &Storage) -> Result<BTreeSet<InstantTime>> {
    Ok(storage.list(&folder())?.iter().filter_map(|entry| InstantTime::parse(&entry.name)).collect())
}

/// Only the holder of the table's lock may call this.
pub fn record_rollback(storage: &Storage, time: InstantTime) -> Result<()> {
    storage.put(&format!("{}/{time}", folder()), &[])
}

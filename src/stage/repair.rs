//! A request that a stage compare its table with its query. The running job meets it, or else the next.

use crate::base::error::Result;
use crate::hudi::AUX;
use crate::storage::Storage;

fn path() -> String {
    format!("{AUX}/repair")
}

/// Leaves the request beside the table, which takes no lock.
pub fn request(table: &Storage) -> Result<()> {
    table.put_unlocked(&path(), &[])
}

/// Whether a request waits beside the table.
pub fn is_requested(table: &Storage) -> Result<bool> {
    Ok(table.get_if_exists(&path())?.is_some())
}

/// Removes the request, as a stage does once the repair is committed.
pub fn withdraw(table: &Storage) -> Result<()> {
    table.delete(&path())
}

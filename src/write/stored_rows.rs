//! Merges a load with a table that keeps history: of the loaded rows, only those that it lacks are written.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::row::{RowConverter, SortField};
use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;

use super::WriteContext;
use super::keyed::{KeyedBatch, RowAction};
use crate::base::error::Result;
use crate::hudi::scan::{Pruning, Snapshot, in_parallel};
use crate::hudi::schema::conform;
use crate::hudi::table::Table;

/// A hash of each row's values.
pub fn row_hashes(columns: &[ArrayRef]) -> Result<Vec<u128>> {
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone())).collect();
    let rows = RowConverter::new(fields)?.convert_columns(columns)?;
    Ok(rows.iter().map(|row| SipHasher13::new().hash(row.as_ref()).as_u128()).collect())
}

/// The rows that a table had when its load began, in the columns that its source has now.
pub struct StoredRows {
    context: Arc<WriteContext>,
    rows: Mutex<Hashes>,
}

#[derive(Default)]
struct Hashes {
    /// In order.
    all: Vec<u128>,
    /// For the first of equal rows, how many of them the load has brought again.
    matched: Vec<u32>,
}

impl Hashes {
    /// Whether a stored row is left to stand for this loaded one.
    fn match_one(&mut self, hash: u128) -> bool {
        let first = self.all.partition_point(|stored| *stored < hash);
        let Some(matched) = self.matched.get_mut(first) else { return false };
        let is_left = self.all.get(first + *matched as usize) == Some(&hash);
        *matched += u32::from(is_left);
        is_left
    }
}

impl StoredRows {
    /// It knows no row until it is [read](Self::read).
    pub fn new(context: Arc<WriteContext>) -> Self {
        Self { context, rows: Mutex::default() }
    }

    /// Reads the table. All that it has taken must be committed.
    pub fn read(&self) -> Result<()> {
        let spec = &self.context.spec;
        let columns = self.context.schema.select(spec.columns.iter().map(|field| field.name()))?;
        let mut all = Vec::new();
        let mut snapshot = Snapshot::new(Arc::new(Table::open(&spec.storage)?), None)?;
        snapshot.schema = self.context.schema.clone();
        for rows in in_parallel(snapshot.scan(columns.clone(), &Pruning::default())?) {
            all.extend(self.hashes(&conform(&rows?, &columns)?)?);
        }
        all.sort_unstable();
        *self.rows.lock() = Hashes { matched: vec![0; all.len()], all };
        Ok(())
    }

    /// Frees the memory, once the load is committed.
    pub fn forget(&self) {
        *self.rows.lock() = Hashes::default();
    }

    /// Leaves the table's rows where they are, and skips the loaded rows that equal them.
    pub fn merge(&self, batch: &mut KeyedBatch) -> Result<()> {
        if self.rows.lock().all.is_empty() {
            return Ok(());
        }
        batch.truncates = false;
        let hashes = self.hashes(&batch.rows)?;
        let mut stored = self.rows.lock();
        for (action, hash) in batch.actions.iter_mut().zip(hashes) {
            if *action == RowAction::Upsert && stored.match_one(hash) {
                *action = RowAction::Skip;
            }
        }
        Ok(())
    }

    fn hashes(&self, rows: &RecordBatch) -> Result<Vec<u128>> {
        let columns: Vec<_> = self.context.spec.columns.iter().map(|field| rows[field.name()].clone()).collect();
        row_hashes(&columns)
    }
}

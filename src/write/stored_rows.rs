//! Merges a load with a table: of the loaded rows, only those that it lacks are written.
//!
//! If the table follows deletes, the stored rows that the load has not brought are then deleted.

use std::sync::Arc;

use arrow::array::{AsArray, NullArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use foldhash::HashSet;
use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;

use super::keyed::{KeyedBatch, RowAction};
use super::{TableSpec, WriteContext};
use crate::base::error::Result;
use crate::dataflow::{Budget, MemoryUse, Reservation};
use crate::hudi::Batches;
use crate::hudi::keygen::KeyHash;
use crate::hudi::scan::{Pruning, Snapshot, beside_services, in_parallel};
use crate::hudi::schema::{RECORD_KEY, conform};
use crate::hudi::table::Table;

/// For each stored row, and for each loaded row that is written.
const STORED_BYTES: usize = 20;
const WRITTEN_BYTES: usize = 17;
/// A table that a load may replace is replaced if its hashes would take more than one part in so many of the budget.
const BUDGET_PARTS: usize = 3;

/// A hash of each row's values, in the columns that its source has and that a load would not change.
pub fn compared_hashes(spec: &TableSpec, rows: &RecordBatch) -> Result<Vec<u128>> {
    // A table that is replaced by its loads has null in the columns that are gone, and that must be so.
    let is_compared = |name: &String| match spec.columns.find(name) {
        Some(_) => !spec.uncompared.contains(name),
        None => !spec.keeps_history && name != RECORD_KEY,
    };
    let compared = rows.schema_ref().fields().iter().zip(rows.columns()).filter(|(field, _)| is_compared(field.name()));
    let mut columns: Vec<_> = compared.map(|(_, column)| column.clone()).collect();
    if columns.is_empty() {
        columns.push(Arc::new(NullArray::new(rows.num_rows())));
    }
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone())).collect();
    let rows = RowConverter::new(fields)?.convert_columns(&columns)?;
    Ok(rows.iter().map(|row| SipHasher13::new().hash(row.as_ref()).as_u128()).collect())
}

/// The rows that a table had when its load began, in the columns that its source has now.
pub struct StoredRows {
    context: Arc<WriteContext>,
    rows: Mutex<Hashes>,
    most_rows: usize,
    held: Mutex<Reservation>,
}

#[derive(Default)]
struct Hashes {
    /// In order.
    all: Vec<u128>,
    /// For the first of equal rows, how many of them the load has brought again.
    matched: Vec<u32>,
    /// Whether the table has any row, if only a deleted one.
    has_rows: bool,
    /// If the table follows deletes, the keys of the loaded rows that equal no stored one.
    written: HashSet<KeyHash>,
    batches_merged: u64,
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

    /// Whether a stored row of a table with a key was neither loaded again nor replaced.
    fn is_missing(&self, hash: u128, key: KeyHash) -> bool {
        let is_unmatched = self.all.binary_search(&hash).is_ok_and(|at| self.matched[at] == 0);
        is_unmatched && !self.written.contains(&key)
    }
}

impl StoredRows {
    /// It knows no row until it is [read](Self::read).
    pub fn new(context: Arc<WriteContext>, budget: &Arc<Budget>) -> Self {
        let most_rows =
            if context.spec.keeps_history { usize::MAX } else { budget.limit() / BUDGET_PARTS / STORED_BYTES };
        Self { context, rows: Mutex::default(), most_rows, held: Mutex::new(budget.reserve(MemoryUse::Merge, 0)) }
    }

    /// Reads the table. All that it has taken must be committed.
    pub fn read(&self) -> Result<()> {
        let (mut all, mut has_rows) = (Vec::new(), false);
        for rows in self.scan()? {
            let rows = rows?;
            has_rows |= rows.num_rows() > 0;
            all.extend(self.hashes(&self.context.spec.present_rows(rows)?)?);
            if all.len() > self.most_rows {
                log::info!(
                    "{}: its load replaces its rows, as `runtime.memory` has no room to compare them",
                    self.context.spec.name
                );
                self.forget();
                return Ok(());
            }
        }
        all.sort_unstable();
        self.held.lock().resize(all.len() * STORED_BYTES);
        *self.rows.lock() = Hashes { matched: vec![0; all.len()], all, has_rows, ..Hashes::default() };
        Ok(())
    }

    /// Whether the load is merged with it. Otherwise it empties the table first.
    pub fn has_rows(&self) -> bool {
        self.rows.lock().has_rows
    }

    /// The record key, and the columns that a load decides on.
    fn columns(&self) -> Result<SchemaRef> {
        if !self.context.spec.keeps_history {
            return Ok(self.context.keyed_columns.clone());
        }
        let names = self.context.spec.columns.iter().map(|field| field.name().as_str());
        self.context.schema.select(std::iter::once(RECORD_KEY).chain(names))
    }

    fn scan(&self) -> Result<Batches> {
        let (spec, columns) = (&self.context.spec, self.columns()?);
        let mut snapshot = Snapshot::new(Arc::new(Table::open(&spec.storage)?), None)?;
        snapshot.schema = self.context.schema.clone();
        let batches = beside_services(in_parallel(snapshot.scan(columns.clone(), &Pruning::default())?));
        Ok(Box::new(batches.map(move |rows| Ok(conform(&rows?, &columns)?))))
    }

    /// Frees the memory, once the load is committed.
    pub fn forget(&self) {
        *self.rows.lock() = Hashes::default();
        self.held.lock().resize(0);
    }

    /// Leaves the table's rows where they are, and skips the loaded rows that equal them.
    pub fn merge(&self, batch: &mut KeyedBatch) -> Result<()> {
        if !self.has_rows() {
            return Ok(());
        }
        batch.truncates = false;
        let hashes = self.hashes(&batch.rows)?;
        let mut stored = self.rows.lock();
        for ((action, key), hash) in batch.actions.iter_mut().zip(&batch.hashes).zip(hashes) {
            if *action == RowAction::Upsert && stored.match_one(hash) {
                *action = RowAction::Skip;
            } else if *action != RowAction::Skip && self.context.spec.follows_deletes {
                stored.written.insert(*key);
            }
        }
        stored.batches_merged += 1;
        self.held.lock().resize(stored.all.len() * STORED_BYTES + stored.written.capacity() * WRITTEN_BYTES);
        Ok(())
    }

    /// Whether the load may have to delete stored rows at its end.
    pub fn may_be_missing(&self) -> bool {
        self.context.spec.follows_deletes && !self.rows.lock().all.is_empty()
    }

    /// Since the table was read, if it had any row.
    pub fn batches_merged(&self) -> u64 {
        self.rows.lock().batches_merged
    }

    /// Once all of the load is merged: the stored rows that its database no longer has.
    pub fn missing(self: Arc<Self>) -> Result<Batches> {
        Ok(Box::new(self.scan()?.map(move |rows| {
            let rows = self.context.spec.present_rows(rows?)?;
            let (hashes, keys) = (self.hashes(&rows)?, KeyHash::of_all(rows[RECORD_KEY].as_string()));
            let stored = self.rows.lock();
            let is_missing = hashes.into_iter().zip(keys).map(|(hash, key)| Some(stored.is_missing(hash, key)));
            Ok(filter_record_batch(&rows, &is_missing.collect())?)
        })))
    }

    fn hashes(&self, rows: &RecordBatch) -> Result<Vec<u128>> {
        compared_hashes(&self.context.spec, &conform(rows, &self.columns()?)?)
    }
}

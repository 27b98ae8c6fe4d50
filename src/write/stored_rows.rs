//! Merges a load with a table: of the loaded rows, only those that it lacks are written.
//!
//! If the table follows deletes, the stored rows that the load has not brought are then deleted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::AsArray;
use arrow::compute::filter_record_batch;
use foldhash::HashSet;
use parking_lot::Mutex;

use super::keyed::{KeyedBatch, RowAction};
use super::{Comparer, OpenTable, WriteContext};
use crate::base::error::Result;
use crate::dataflow::{Budget, MemoryUse, Reservation};
use crate::hudi::Batches;
use crate::hudi::keygen::KeyHash;
use crate::hudi::merge::SliceReader;
use crate::hudi::scan::{Pruning, Snapshot, beside_services, in_parallel};
use crate::hudi::schema::{RECORD_KEY, conform};
use crate::hudi::table::Table;
use crate::table::Precommit;

/// For each stored row, and for each loaded row that is written.
const STORED_BYTES: usize = 20;
const WRITTEN_BYTES: usize = 17;
/// A table that a load may replace is replaced if its hashes would take more than one part in so many of the budget.
const BUDGET_PARTS: usize = 3;

/// The rows that a table had when its load began or went on, in the columns that its source has now.
pub struct StoredRows {
    context: Arc<WriteContext>,
    comparer: Comparer,
    /// A row that the load does not bring has been deleted.
    follows_deletes: bool,
    /// It is one of several inputs, and has never been loaded.
    is_new: AtomicBool,
    rows: Mutex<Hashes>,
    /// For the next part of the load.
    found_keys: Arc<Mutex<Vec<KeyHash>>>,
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
    /// Whether it has rows from before the load, which that must find or else delete.
    may_lose_rows: bool,
    /// Whether the load is precommitted in parts.
    has_parts: bool,
    /// If it may lose rows, the keys of the loaded rows that equal no stored one, and all those of earlier jobs.
    written: HashSet<KeyHash>,
    /// The keys that the log has brought up to the load's snapshot.
    logged: HashSet<KeyHash>,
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
    /// It knows no row until it is [read](Self::read). If the input `is_new`, the table has none of its rows.
    pub fn new(
        table: &OpenTable,
        input: Option<usize>,
        follows_deletes: bool,
        is_new: bool,
        budget: &Arc<Budget>,
    ) -> Self {
        let context = table.context.clone();
        let most_rows =
            if context.spec.outlasts_loads() { usize::MAX } else { budget.limit() / BUDGET_PARTS / STORED_BYTES };
        Self {
            comparer: Comparer { context: context.clone(), input },
            context,
            follows_deletes,
            is_new: is_new.into(),
            rows: Mutex::default(),
            found_keys: table.found_keys.clone(),
            most_rows,
            held: Mutex::new(budget.reserve(MemoryUse::Merge, 0)),
        }
    }

    /// Reads the table for a load that begins, and that perhaps `has_parts`. All that it has taken must be committed.
    pub fn read(&self, has_parts: bool) -> Result<()> {
        self.forget();
        if !self.is_new.swap(false, Ordering::Relaxed) {
            self.read_hashes(self.scan()?, self.most_rows)?;
        }
        let mut rows = self.rows.lock();
        rows.may_lose_rows = self.follows_deletes && !rows.all.is_empty();
        rows.has_parts = has_parts;
        Ok(())
    }

    /// The same for a load that goes on, in a table that has just been opened with its earlier parts.
    pub fn read_resumed(&self, precommit: &Precommit, may_lose_rows: bool) -> Result<()> {
        self.is_new.store(false, Ordering::Relaxed);
        // Only in these does it matter if a row is written again.
        if may_lose_rows || self.context.spec.layout.has_history() {
            self.read_hashes(self.scan_as_opened()?, usize::MAX)?;
        }
        let mut rows = self.rows.lock();
        rows.written.extend(precommit.found_keys(&self.context.spec.storage)?);
        rows.may_lose_rows = may_lose_rows;
        rows.has_parts = true;
        Ok(())
    }

    fn read_hashes(&self, batches: Batches, most_rows: usize) -> Result<()> {
        let (mut all, mut has_rows) = (Vec::new(), false);
        for rows in batches {
            let rows = rows?;
            has_rows |= rows.num_rows() > 0;
            all.extend(self.comparer.hashes(&self.comparer.present_rows(rows)?)?);
            if all.len() > most_rows {
                log::info!(
                    "{}: its load replaces its rows, as `runtime.memory` has no room to compare them",
                    self.context.spec.name
                );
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

    fn scan(&self) -> Result<Batches> {
        let (spec, columns) = (&self.context.spec, self.comparer.columns()?);
        let mut snapshot = Snapshot::new(Arc::new(Table::open(&spec.storage)?), None)?;
        snapshot.schema = self.context.schema.clone();
        let batches = beside_services(in_parallel(snapshot.scan(columns.clone(), &Pruning::default())?));
        Ok(Box::new(batches.map(move |rows| Ok(conform(&rows?, &columns)?))))
    }

    /// With the parts that were precommitted then. No service runs on a table before its load has ended.
    fn scan_as_opened(&self) -> Result<Batches> {
        let reader = SliceReader::new(self.context.table.clone(), &self.context.schema, self.comparer.columns()?)?;
        Ok(in_parallel(self.context.slices.iter().map(|(slice, _)| reader.read(slice.clone())).collect()))
    }

    /// Frees the memory, once the load is committed.
    pub fn forget(&self) {
        *self.rows.lock() = Hashes::default();
        *self.found_keys.lock() = Vec::new();
        self.held.lock().resize(0);
    }

    /// Leaves the table's rows where they are, and skips the loaded rows that equal them.
    ///
    /// Rows that `are_logged` bring the earlier parts of a load up to its snapshot, and are never skipped.
    pub fn merge(&self, batch: &mut KeyedBatch, are_logged: bool) -> Result<()> {
        let has_rows = self.has_rows();
        batch.truncates &= !has_rows && !self.context.spec.has_several_inputs();
        let hashes = if has_rows && !are_logged { self.comparer.hashes(&batch.rows)? } else { Vec::new() };
        let stored = &mut *self.rows.lock();
        let mut found = Vec::new();
        for (row, (action, key)) in batch.actions.iter_mut().zip(&batch.hashes).enumerate() {
            if *action == RowAction::Skip {
                continue;
            }
            found.extend((stored.may_lose_rows && stored.has_parts).then_some(*key));
            let is_stored = hashes.get(row).is_some_and(|hash| *action == RowAction::Upsert && stored.match_one(*hash));
            if is_stored || (!are_logged && stored.logged.contains(key)) {
                *action = RowAction::Skip;
            } else if stored.may_lose_rows {
                stored.written.insert(*key);
            }
            stored.logged.extend(are_logged.then_some(*key));
        }
        self.found_keys.lock().extend(found);
        stored.batches_merged += 1;
        let keys = stored.written.capacity() + stored.logged.capacity();
        self.held.lock().resize(stored.all.len() * STORED_BYTES + keys * WRITTEN_BYTES);
        Ok(())
    }

    /// Whether the load may have to delete stored rows at its end.
    pub fn may_lose_rows(&self) -> bool {
        self.rows.lock().may_lose_rows
    }

    /// Since the table was read.
    pub fn batches_merged(&self) -> u64 {
        self.rows.lock().batches_merged
    }

    /// Once all of the load is merged: the stored rows that its database no longer has.
    pub fn missing(self: Arc<Self>) -> Result<Batches> {
        Ok(Box::new(self.scan()?.map(move |rows| {
            let rows = self.comparer.present_rows(rows?)?;
            let (hashes, keys) = (self.comparer.hashes(&rows)?, KeyHash::of_all(rows[RECORD_KEY].as_string()));
            let stored = self.rows.lock();
            let is_missing = hashes.into_iter().zip(keys).map(|(hash, key)| Some(stored.is_missing(hash, key)));
            Ok(filter_record_batch(&rows, &is_missing.collect())?)
        })))
    }
}

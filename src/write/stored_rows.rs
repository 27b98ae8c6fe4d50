//! Merges a load with a table: of the loaded rows, only those that it lacks are written.
//!
//! If the table follows deletes, the stored rows that the load has not brought are then deleted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use parking_lot::Mutex;

use super::index::KeyIndex;
use super::key_map::KeyMap;
use super::keyed::{KeyedBatch, RowAction};
use super::{Comparer, OpenTable, WriteContext};
use crate::base::error::Result;
use crate::dataflow::Budget;
use crate::hudi::Batches;
use crate::hudi::keygen::KeyHash;
use crate::hudi::merge::SliceReader;
use crate::hudi::scan::{Pruning, Snapshot, beside_services, in_parallel};
use crate::hudi::schema::{RECORD_KEY, conform};
use crate::hudi::table::Table;
use crate::state::{RunStore, StateKind};
use crate::table::Precommit;

/// What a stored row's hash counts: each equal row that the load has yet to bring, and whether it has brought any.
const UNMATCHED: u32 = 2;
const MATCHED: u32 = 1;
/// The load has written a row of the key that equals no stored one, or an earlier job has found the key.
const WRITTEN: u32 = 1;
/// The log has brought the key up to the load's snapshot.
const LOGGED: u32 = 2;

/// The rows that a table had when its load began or went on, in the columns that its source has now.
pub struct StoredRows {
    context: Arc<WriteContext>,
    comparer: Comparer,
    /// A row that the load does not bring has been deleted.
    follows_deletes: bool,
    /// It is one of several inputs, and has never been loaded.
    is_new: AtomicBool,
    store: Arc<RunStore>,
    hashes: Mutex<Hashes>,
    /// For the next part of the load.
    found_keys: Arc<Mutex<Vec<KeyHash>>>,
}

struct Hashes {
    /// Of the stored rows' values.
    rows: KeyMap,
    /// Of the keys that are [`WRITTEN`], if it may lose rows, or [`LOGGED`].
    keys: KeyMap,
    has_logged_keys: bool,
    /// Whether the table has any row, if only a deleted one.
    has_rows: bool,
    /// Whether it has rows from before the load, which that must find or else delete.
    may_lose_rows: bool,
    /// Whether the load is precommitted in parts.
    has_parts: bool,
    batches_merged: u64,
}

impl Hashes {
    fn new(store: &Arc<RunStore>) -> Self {
        Self {
            rows: KeyMap::new(store),
            keys: KeyMap::new(store),
            has_logged_keys: false,
            has_rows: false,
            may_lose_rows: false,
            has_parts: false,
            batches_merged: 0,
        }
    }

    /// Says for each loaded row whether a stored one is left to stand for it.
    fn match_rows(&self, hashes: &[KeyHash], actions: &[RowAction]) -> Result<Vec<bool>> {
        self.rows.with(hashes, |rows| {
            let mut are_stored = vec![false; actions.len()];
            for (row, hash) in hashes.iter().enumerate().filter(|(row, _)| actions[*row] == RowAction::Upsert) {
                if let Some(left) = rows.number(*hash).and_then(|count| count.checked_sub(UNMATCHED)) {
                    rows.set_number(*hash, left | MATCHED);
                    are_stored[row] = true;
                }
            }
            are_stored
        })
    }

    /// Says for each stored row of a table with a key whether it was neither loaded again nor replaced.
    fn are_missing(&self, hashes: &[KeyHash], keys: &[KeyHash]) -> Result<BooleanArray> {
        let is_unmatched = |rows: &KeyIndex, hash| rows.number(hash).is_some_and(|count| count & MATCHED == 0);
        let mut are_missing: Vec<_> =
            self.rows.with(hashes, |rows| hashes.iter().map(|hash| is_unmatched(rows, *hash)).collect())?;
        self.keys.with(keys, |marks| {
            for (is_missing, key) in are_missing.iter_mut().zip(keys) {
                *is_missing &= marks.number(*key).unwrap_or(0) & WRITTEN == 0;
            }
        })?;
        Ok(are_missing.into())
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
        let store = context.run_store(budget, StateKind::Scratch);
        Self {
            comparer: Comparer { context: context.clone(), input },
            context,
            follows_deletes,
            is_new: is_new.into(),
            hashes: Mutex::new(Hashes::new(&store)),
            found_keys: table.found_keys.clone(),
            store,
        }
    }

    /// Reads the table for a load that begins, and that perhaps `has_parts`. All that it has taken must be committed.
    pub fn read(&self, has_parts: bool) -> Result<()> {
        self.forget();
        let mut hashes = Hashes { has_parts, ..Hashes::new(&self.store) };
        if !self.is_new.swap(false, Ordering::Relaxed) {
            let has_present_rows = self.read_into(&mut hashes, self.scan()?)?;
            hashes.may_lose_rows = self.follows_deletes && has_present_rows;
        }
        *self.hashes.lock() = hashes;
        Ok(())
    }

    /// The same for a load that goes on, in a table that has just been opened with its earlier parts.
    pub fn read_resumed(&self, precommit: &Precommit, may_lose_rows: bool) -> Result<()> {
        self.is_new.store(false, Ordering::Relaxed);
        let mut hashes = Hashes { has_parts: true, may_lose_rows, ..Hashes::new(&self.store) };
        // Only in these does it matter if a row is written again.
        if may_lose_rows || self.context.spec.layout.has_history() {
            self.read_into(&mut hashes, self.scan_as_opened()?)?;
        }
        for keys in precommit.found_keys(&self.context.spec.storage) {
            hashes.keys.extend(keys?.into_iter().map(|key| (key, WRITTEN)))?;
        }
        *self.hashes.lock() = hashes;
        Ok(())
    }

    /// Says whether the input has any of these rows.
    fn read_into(&self, hashes: &mut Hashes, batches: Batches) -> Result<bool> {
        let mut has_present_rows = false;
        for rows in batches {
            let rows = rows?;
            hashes.has_rows |= rows.num_rows() > 0;
            let present = self.hashes_of(&self.comparer.present_rows(rows)?)?;
            has_present_rows |= !present.is_empty();
            hashes.rows.with(&present, |counts| {
                for hash in &present {
                    counts.set_number(*hash, counts.number(*hash).unwrap_or(0) + UNMATCHED);
                }
            })?;
        }
        Ok(has_present_rows)
    }

    fn hashes_of(&self, rows: &RecordBatch) -> Result<Vec<KeyHash>> {
        Ok(self.comparer.hashes(rows)?.into_iter().map(|hash| KeyHash::from_bytes(hash.to_le_bytes())).collect())
    }

    /// Whether the load is merged with it. Otherwise it empties the table first.
    pub fn has_rows(&self) -> bool {
        self.hashes.lock().has_rows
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
        *self.hashes.lock() = Hashes::new(&self.store);
        *self.found_keys.lock() = Vec::new();
    }

    /// Leaves the table's rows where they are, and skips the loaded rows that equal them.
    ///
    /// Rows that `are_logged` bring the earlier parts of a load up to its snapshot, and are never skipped.
    pub fn merge(&self, batch: &mut KeyedBatch, are_logged: bool) -> Result<()> {
        let has_rows = self.has_rows();
        batch.truncates &= !has_rows && !self.context.spec.has_several_inputs();
        let hashes = if has_rows && !are_logged { self.hashes_of(&batch.rows)? } else { Vec::new() };
        let stored = &mut *self.hashes.lock();
        let are_stored = stored.match_rows(&hashes, &batch.actions)?;
        let KeyedBatch { actions, hashes: keys, .. } = batch;
        if stored.may_lose_rows && stored.has_parts {
            let brought = keys.iter().zip(&*actions).filter(|(_, action)| **action != RowAction::Skip);
            self.found_keys.lock().extend(brought.map(|(key, _)| *key));
        }
        stored.has_logged_keys |= are_logged;
        let new_marks = if stored.may_lose_rows { WRITTEN } else { 0 } | if are_logged { LOGGED } else { 0 };
        // Until the log brings a key, no key has a mark that a loaded row would not give it again.
        stored.keys.with(if stored.has_logged_keys { keys } else { &[] }, |marks| {
            for ((action, key), is_stored) in actions.iter_mut().zip(&*keys).zip(are_stored) {
                let is_outdated = !are_logged && marks.number(*key).is_some_and(|marks| marks & LOGGED != 0);
                if is_stored || is_outdated {
                    *action = RowAction::Skip;
                } else if *action != RowAction::Skip && new_marks != 0 {
                    marks.set_number(*key, marks.number(*key).unwrap_or(0) | new_marks);
                }
            }
        })?;
        stored.batches_merged += 1;
        Ok(())
    }

    /// False if [`Self::merge`] would leave the rows of a range as they are, and take no note of them.
    pub fn must_merge(&self) -> bool {
        let hashes = self.hashes.lock();
        hashes.has_rows || hashes.may_lose_rows || hashes.has_logged_keys
    }

    /// Whether the load may have to delete stored rows at its end.
    pub fn may_lose_rows(&self) -> bool {
        self.hashes.lock().may_lose_rows
    }

    /// Since the table was read.
    pub fn batches_merged(&self) -> u64 {
        self.hashes.lock().batches_merged
    }

    /// Once all of the load is merged: the stored rows that its database no longer has.
    pub fn missing(self: Arc<Self>) -> Result<Batches> {
        Ok(Box::new(self.scan()?.map(move |rows| {
            let rows = self.comparer.present_rows(rows?)?;
            let (hashes, keys) = (self.hashes_of(&rows)?, KeyHash::of_all(rows[RECORD_KEY].as_string()));
            let are_missing = self.hashes.lock().are_missing(&hashes, &keys)?;
            Ok(filter_record_batch(&rows, &are_missing)?)
        })))
    }
}

//! Reads what one worker sends of a table's index: the keys of its file groups, or the commits after a snapshot.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};

use super::bootstrap::{KeyColumns, Stored};
use super::index::KeyState;
use super::partial_index::{InputKeys, input_bits};
use super::{LEADER, WriteContext};
use crate::base::error::{Error, Result};
use crate::hudi::Batches;
use crate::hudi::base_reader::BaseFile;
use crate::hudi::changes::ChangeReader;
use crate::hudi::input_column::INPUT;
use crate::hudi::kept_rows::VALID_TO;
use crate::hudi::keygen::KeyHash;
use crate::hudi::merge::SliceReader;
use crate::hudi::ordering::{OrderingColumn, OwnedOrdering};
use crate::hudi::scan::Pruning;
use crate::hudi::schema::{COMMIT_TIME, RECORD_KEY};
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant};
use crate::hudi::tombstones::{self, Tombstone};
use crate::hudi::view::{DataFile, FileSlice};
use crate::state::RunStore;

/// Smaller files are not worth opening twice to count their rows beforehand.
const COUNTED_FILE_BYTES: u64 = 1 << 20;
/// Reading is faster than indexing, so a loader stays only so many batches ahead.
const BATCHES_AHEAD: usize = 32;

/// It blocks, and gives each message to `send` with the worker that it is for.
pub struct IndexLoader<'a> {
    context: Arc<WriteContext>,
    store: Arc<RunStore>,
    worker: usize,
    workers: usize,
    send: &'a dyn Fn((usize, Stored)),
    /// The last batches, each for as long as an assigner has yet to take it.
    sent: RefCell<VecDeque<Weak<dyn Any>>>,
}

impl<'a> IndexLoader<'a> {
    /// For this one of so many workers.
    pub fn new(
        context: Arc<WriteContext>,
        store: Arc<RunStore>,
        (worker, workers): (usize, usize),
        send: &'a dyn Fn((usize, Stored)),
    ) -> Self {
        Self { context, store, worker, workers, send, sent: RefCell::default() }
    }

    /// Sends all that this worker has to.
    pub fn load(&self) -> Result<()> {
        let (bytes, rows) = self.context.largest_base;
        if let Some(bytes) = self.context.spec.file_size.bytes_per_row(bytes, rows) {
            (self.send)((self.worker, Stored::BytesPerRow(bytes)));
        }
        let Some(restored) = &self.context.restored else { return self.load_groups() };
        // Nothing is counted, so a group is taken to be as full as its files are large.
        for (group, slice) in self.own_slices() {
            let rows = (slice.base_bytes() + slice.log_bytes()) as f64 * rows as f64 / bytes.max(1) as f64;
            (self.send)((self.worker, Stored::Counted { group, rows: rows as u64 }));
        }
        match self.worker == LEADER && !restored.commits.is_empty() {
            true => self.replay(&restored.commits).map_err(|error| match error {
                Error::Refused(why) => self.store.lost(why),
                _ if error.is_not_found() => self.store.lost(error),
                _ => error,
            }),
            false => Ok(()),
        }
    }

    fn own_slices(&self) -> impl Iterator<Item = (u32, &FileSlice)> {
        let own = (0..).zip(&self.context.slices).filter(|(_, (_, home))| *home == self.worker);
        own.map(|(group, (slice, _))| (group, slice))
    }

    fn load_groups(&self) -> Result<()> {
        let spec = &self.context.spec;
        if spec.has_record_index() && !spec.layout.has_history() {
            let bases = self.own_slices().filter_map(|(_, slice)| slice.base.as_ref());
            let rows = bases.filter(|base| base.size >= COUNTED_FILE_BYTES).map(|base| self.rows_in(base));
            let keys = rows.sum::<Result<usize>>()? / self.workers;
            (0..self.workers).filter(|_| keys > 0).for_each(|owner| (self.send)((owner, Stored::Expected(keys))));
        }
        for (group, slice) in self.own_slices() {
            let may_be_filled = !spec.is_bulk() && slice.base_bytes() < spec.file_size.small;
            let newest = slice.files().last().map_or(InstantTime::MIN, |file| file.instant);
            let has_keys = spec.has_key_index() && (!self.keeps_only_recent() || self.remembered(newest).is_some());
            let rows = match has_keys {
                true => self.load_keys(group, self.read(slice, self.columns()?)?)?,
                false if may_be_filled => self.scan(self.read(slice, Arc::new(Schema::empty()))?, |_| Ok(()))?,
                false => continue,
            };
            (self.send)((self.worker, Stored::Counted { group, rows }));
        }
        if spec.keeps_tombstones() { self.load_tombstones() } else { Ok(()) }
    }

    /// Of each commit, the deletes come first, then its tombstones, and then its rows.
    fn replay(&self, commits: &[Instant]) -> Result<()> {
        let WriteContext { spec, table, schema, slices, .. } = &*self.context;
        let numbers: HashMap<_, _> = slices.iter().map(|(slice, _)| &slice.group).zip(0..).collect();
        let mut deleted = Vec::new();
        if spec.keeps_tombstones() {
            let is_replayed = |instant| commits.iter().any(|commit| commit.requested == instant);
            for file in tombstones::list(&spec.storage)?.iter().filter(|file| file.newest >= commits[0].requested) {
                deleted.extend(tombstones::read(&spec.storage, file)?.into_iter().filter(|(at, _)| is_replayed(*at)));
            }
            deleted.sort_by(|(_, one), (_, other)| one.ordering.cmp(&other.ordering));
        }
        let mut reader = ChangeReader::new(table.clone(), schema.clone(), self.columns()?, &[])?;
        reader.shows_moves = true;
        let has_replaced_groups = commits.iter().any(|commit| commit.action.when_completed() == Action::ReplaceCommit);
        for (commit, changes) in commits.iter().zip(reader.plan_all(commits, &Pruning::default())?) {
            for rows in changes.deletes {
                self.scan(rows, |rows| {
                    self.scatter(
                        KeyHash::of_all(rows[RECORD_KEY].as_string()).into_iter(),
                        |key| *key,
                        Stored::Deleted,
                    );
                    Ok(())
                })?;
            }
            let own = deleted.extract_if(.., |(instant, _)| *instant == commit.requested);
            self.remember(own.map(|(instant, Tombstone { key, ordering })| (key, self.remembered(instant), ordering)));
            for (group, rows) in changes.groups.iter().zip(changes.upserts) {
                match numbers.get(group) {
                    Some(number) => drop(self.load_keys(*number, rows)?),
                    // A later commit tells what has become of its keys.
                    None if has_replaced_groups => {}
                    None => return Err(table.refusal("has lost a file group")),
                }
            }
        }
        Ok(())
    }

    fn rows_in(&self, base: &DataFile) -> Result<usize> {
        Ok(BaseFile::open(&self.context.table, &self.context.schema, base)?.rows())
    }

    /// Whether the index has only the keys that `drop_duplicates` has seen lately.
    fn keeps_only_recent(&self) -> bool {
        !self.context.spec.has_record_index() && self.context.spec.remember_for.is_some()
    }

    /// Those that the index is made of.
    fn columns(&self) -> Result<SchemaRef> {
        let (spec, schema) = (&self.context.spec, &self.context.schema);
        if self.keeps_only_recent() {
            return schema.select(spec.key.iter().map(String::as_str).chain([COMMIT_TIME]));
        }
        let mut columns: Vec<_> = self.ordering().iter().map(String::as_str).chain([RECORD_KEY]).collect();
        columns.extend(spec.layout.has_history().then_some(VALID_TO));
        columns.extend(spec.is_partial().then_some(INPUT));
        columns.extend(spec.inputs.iter().filter_map(|input| input.ordering.as_deref()));
        schema.select(columns)
    }

    fn ordering(&self) -> &[String] {
        if self.context.spec.has_record_index() { &self.context.spec.layout.ordering } else { &[] }
    }

    fn read(&self, slice: &FileSlice, columns: SchemaRef) -> Result<Batches> {
        Ok(SliceReader::new(self.context.table.clone(), &self.context.schema, columns)?.read(slice.clone()))
    }

    /// Returns the number of rows.
    fn scan(&self, batches: Batches, mut each: impl FnMut(RecordBatch) -> Result<()>) -> Result<u64> {
        let mut rows = 0;
        for batch in batches {
            self.store.check()?;
            let batch = batch?;
            rows += batch.num_rows() as u64;
            each(batch)?;
        }
        Ok(rows)
    }

    fn load_keys(&self, group: u32, batches: Batches) -> Result<u64> {
        if self.keeps_only_recent() {
            return self.scan(batches, |batch| self.load_recent_keys(&batch));
        }
        let spec = &self.context.spec;
        self.scan(batches, |batch| {
            // No change concerns a closed version.
            let batch = if spec.layout.has_history() { spec.present_rows(batch)? } else { batch };
            let keys = batch[RECORD_KEY].as_string::<i32>();
            let ordering = match spec.is_partial() {
                true => Some(OrderingColumn::Int(input_bits(spec, &batch))),
                false => OrderingColumn::of(&batch, self.ordering())?.pop(),
            };
            self.load_input_orderings(&batch)?;
            let columns = Arc::new(KeyColumns(keys.clone(), ordering));
            let rows = (0..keys.len()).map(|row| (row as u32, KeyHash::of(keys.value(row))));
            self.scatter(rows, |(_, key)| *key, |rows| Stored::Keys { group, columns: columns.clone(), rows });
            self.pace(columns);
            Ok(())
        })
    }

    /// Waits until the assigners have taken all but the last few batches.
    fn pace(&self, batch: Arc<dyn Any>) {
        let mut sent = self.sent.borrow_mut();
        sent.push_back(Arc::downgrade(&batch));
        if sent.len() > BATCHES_AHEAD
            && let Some(oldest) = sent.pop_front()
        {
            // Not for ever, as the dataflow may have been torn down with the batch in it.
            for _ in (0..1000).take_while(|_| oldest.strong_count() > 0) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    fn remember(&self, keys: impl Iterator<Item = (KeyHash, Option<KeyState>, OwnedOrdering)>) {
        let untaken = Arc::new(());
        self.scatter(keys, |(key, ..)| *key, |keys| Stored::Remembered(keys, untaken.clone()));
        self.pace(untaken);
    }

    fn load_input_orderings(&self, rows: &RecordBatch) -> Result<()> {
        for input in &self.context.spec.inputs {
            let Some(name) = &input.ordering else { continue };
            let (values, input_keys) = (OrderingColumn::new(&rows[name])?.into_bytes(), InputKeys::new(input));
            let keys = KeyHash::of_all(rows[RECORD_KEY].as_string()).into_iter().enumerate();
            let entry = |(row, key)| Some((input_keys.of(key), Some(KeyState::Stored(0)), values.get(row)?.into()));
            self.remember(keys.filter_map(entry));
        }
        Ok(())
    }

    fn load_recent_keys(&self, batch: &RecordBatch) -> Result<()> {
        let keys = self.context.generator.keys(batch, &mut Vec::new())?;
        self.remember(batch[COMMIT_TIME].as_string::<i32>().iter().enumerate().filter_map(|(row, time)| {
            let state = self.remembered(InstantTime::parse(time?)?)?;
            Some((KeyHash::of(keys.value(row)), Some(state), OwnedOrdering::Int(0)))
        }));
        Ok(())
    }

    fn load_tombstones(&self) -> Result<()> {
        let storage = &self.context.spec.storage;
        // Every worker must get the same list, so only files from before the table was opened count.
        let files =
            tombstones::list(storage)?.into_iter().filter(|file| self.context.table.timeline.is_committed(file.newest));
        for file in files.skip(self.worker).step_by(self.workers).filter(|file| self.remembered(file.newest).is_some())
        {
            let rows = tombstones::read(storage, &file)?
                .into_iter()
                .filter(|(instant, _)| Some(*instant) >= self.context.truncated_at);
            let recent = rows.filter_map(|(instant, tombstone)| {
                Some((tombstone.key, Some(self.remembered(instant)?), tombstone.ordering))
            });
            self.remember(recent);
        }
        Ok(())
    }

    /// The state of a key that `instant` began to remember, unless its retention has passed.
    fn remembered(&self, instant: InstantTime) -> Option<KeyState> {
        let age = self.context.opened_at.since(tombstones::committed_at(&self.context.table, instant));
        self.context.spec.remember_for?.checked_sub(age).map(KeyState::until)
    }

    fn scatter<T>(
        &self,
        items: impl Iterator<Item = T>,
        key: impl Fn(&T) -> KeyHash,
        message: impl Fn(Vec<T>) -> Stored,
    ) {
        let mut shares: Vec<_> = (0..self.workers).map(|_| Vec::new()).collect();
        items.for_each(|item| shares[key(&item).worker(self.workers)].push(item));
        shares.into_iter().enumerate().for_each(|(owner, share)| (self.send)((owner, message(share))));
    }
}

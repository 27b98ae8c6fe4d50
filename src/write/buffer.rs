//! What one stream writer holds of one table in one checkpoint.
//!
//! Incoming batches are shared with other workers and span many file groups. They are staged as they are,
//! and then gathered into each group's own batches, so that flushing a group really frees memory. A large
//! buffer drops the changes that later ones have replaced, so that it grows with the keys and need not flush early.

use std::sync::Arc;

use arrow::array::RecordBatch;
use foldhash::HashMap;

use super::deduplicate::{Run, deduplicate};
use super::flush::{Flush, FlushCause, GroupFiles};
use super::gather::{Gatherer, Place};
use super::keyed::KeyedBatch;
use super::messages::{Assigned, AssignedRow, GroupChange};
use super::placement::{StableId, stable_id};
use super::unchanged_values::UnchangedValues;
use super::{Operation, WriteContext};
use crate::base::error::Result;
use crate::hudi::appender::PAGE_ROWS;
use crate::hudi::data_writer::DataWriter;
use crate::hudi::ordering::OwnedOrdering;
use crate::hudi::tombstones::Tombstone;

/// What an Arrow array takes beside its values.
const ARRAY_OVERHEAD: usize = 200;
/// What a staged row takes beside its columns: its hash, its partition and its place in a group.
const KEYING_BYTES: usize = 40;

/// A source with many tables gives each only a few rows at a time.
const MAX_STAGED_BATCHES: usize = 64;
/// Few groups are gathered while their rows are still in the processor's cache. Many would get too short runs.
const STAGED_BYTES_A_GROUP: usize = 256 << 10;
const LEAST_STAGED_BYTES: usize = 4 << 20;
/// So many bytes of wide rows count as a page.
const PAGE_BYTES: usize = 8 << 20;
/// With many file groups, runs are so short that their arrays take more than their rows. So many of them are joined.
const JOINED_RUNS: usize = 6;
const SHORT_RUN_ROWS: usize = 512;
const SHORT_RUN_BYTES: usize = 1 << 20;
/// For each row that is gathered. Further groups are left for the next time, as other workers soon wait for this one.
const MOST_DEDUPLICATED_ROWS: usize = 4;

struct GroupBuffer {
    /// Rows of the staged batches, with what a [`Run`] says of them.
    staged: (Vec<Place>, Vec<GroupChange>, Vec<OwnedOrdering>),
    runs: Vec<Run>,
    bytes: usize,
    rows: usize,
    /// Its runs that have more than inserts.
    mixed_runs: usize,
    /// Of its rows, those that may have replaced an earlier one since it was deduplicated.
    repeats: usize,
    /// How many of those make it worth deduplicating again.
    timeout: usize,
    /// `None` while a flush has it, which keeps a group's flushes in order.
    files: Option<Box<GroupFiles>>,
}

impl GroupBuffer {
    fn new(files: GroupFiles) -> Self {
        let (staged, runs) = Default::default();
        Self { staged, runs, bytes: 0, rows: 0, mixed_runs: 0, repeats: 0, timeout: 0, files: Some(files.into()) }
    }

    /// What a flush would free, with its open file.
    fn held_bytes(&self) -> usize {
        self.bytes + self.files.as_ref().map_or(0, |files| files.open_bytes())
    }

    fn has_page_of_inserts(&self) -> bool {
        self.mixed_runs == 0 && (self.rows >= PAGE_ROWS || self.bytes >= PAGE_BYTES)
    }

    fn push(&mut self, run: Run) {
        self.bytes += bytes_of(&run);
        self.rows += run.changes.len();
        self.mixed_runs += usize::from(!run.only_inserts());
        self.runs.push(run);
    }

    /// Those from `first` on.
    fn take_runs(&mut self, first: usize) -> Vec<Run> {
        let runs = self.runs.split_off(first);
        self.bytes -= runs.iter().map(bytes_of).sum::<usize>();
        self.rows -= runs.iter().map(|run| run.changes.len()).sum::<usize>();
        self.mixed_runs -= runs.iter().filter(|run| !run.only_inserts()).count();
        runs
    }

    fn join_short_runs(&mut self, context: &WriteContext) -> Result<()> {
        let is_short = |run: &&Run| run.changes.len() < SHORT_RUN_ROWS && bytes_of(run) < SHORT_RUN_BYTES;
        if self.runs.len() >= JOINED_RUNS && self.runs.iter().rev().take_while(is_short).count() >= JOINED_RUNS {
            let short = self.take_runs(self.runs.len() - JOINED_RUNS);
            self.push(Run::joined(context, short)?);
        }
        Ok(())
    }

    fn deduplicate(&mut self, context: &WriteContext) -> Result<()> {
        let kept_changes = deduplicate(context, &self.runs)?;
        let replaced = kept_changes.iter().flatten().filter(|kept| kept.is_none()).count();
        // Updates of stored rows replace nothing here, so after those it waits longer.
        let pays = replaced * 8 >= self.rows;
        if pays {
            for (run, kept_changes) in self.take_runs(0).into_iter().zip(kept_changes) {
                let run = run.deduplicated(&kept_changes)?;
                if !run.changes.is_empty() {
                    self.push(run);
                }
            }
        }
        (self.repeats, self.timeout) = (0, if pays { 0 } else { self.rows * 2 });
        Ok(())
    }
}

fn bytes_of(run: &Run) -> usize {
    let closed_keys: usize = run.closed_keys.iter().map(|key| size_of::<String>() + key.len()).sum();
    run.rows.get_array_memory_size() + run.changes.len() + closed_keys + run.rows.num_columns() * ARRAY_OVERHEAD
}

/// The changes to one table, in one generation of a checkpoint, that a stream writer has yet to flush.
#[derive(Default)]
pub struct Buffer {
    pub writer: Option<DataWriter>,
    pub has_asked: bool,
    /// The flushes that have not reported yet.
    pub flushing: usize,
    staged: Vec<Arc<KeyedBatch>>,
    staged_bytes: usize,
    groups: Vec<GroupBuffer>,
    /// The place of each of those.
    places: HashMap<StableId, usize>,
    /// With what their open files hold.
    gathered_bytes: usize,
    /// Some group may have a page of inserts that can be encoded now.
    pub has_full_page: bool,
    tombstones: Vec<Tombstone>,
}

impl Buffer {
    /// Stages the rows without copying them, and keeps their tombstones.
    pub fn add(&mut self, assigned: Assigned) {
        self.tombstones.extend(assigned.tombstones);
        let batch = self.stage(assigned.batch);
        let mut places = Vec::with_capacity(assigned.groups.len());
        for (stable_id, id) in &assigned.groups {
            let place = *self.places.entry(*stable_id).or_insert(self.groups.len());
            if place == self.groups.len() {
                self.groups.push(GroupBuffer::new(GroupFiles::new((**id).clone())));
            }
            places.push(place);
        }
        let mut removed = assigned.removed.into_iter();
        for AssignedRow { row, group, change } in assigned.rows {
            let (own_places, changes, own_removed) = &mut self.groups[places[group as usize]].staged;
            own_places.push((batch, row));
            changes.push(change);
            if change == GroupChange::Delete {
                own_removed.extend(removed.next());
            }
        }
    }

    /// Returns the batch's place among the staged. Several assigners may send rows of one.
    fn stage(&mut self, batch: Arc<KeyedBatch>) -> u32 {
        if let Some(place) = self.staged.iter().rposition(|staged| Arc::ptr_eq(staged, &batch)) {
            return place as u32;
        }
        // All of the batch stays in memory, however few of its rows are ours.
        let row_bytes = batch.row_bytes + KEYING_BYTES;
        self.staged_bytes += row_bytes * batch.rows.num_rows() + batch.rows.num_columns() * ARRAY_OVERHEAD;
        self.staged.push(batch);
        self.staged.len() as u32 - 1
    }

    /// Whether the staged batches are too large, or too many.
    pub fn should_gather(&self, max_staged_bytes: usize) -> bool {
        let enough = (self.groups.len() * STAGED_BYTES_A_GROUP).max(LEAST_STAGED_BYTES);
        self.staged_bytes > enough.min(max_staged_bytes) || self.staged.len() >= MAX_STAGED_BATCHES
    }

    /// The memory that it holds, without what running flushes have taken out.
    pub fn bytes(&self) -> usize {
        self.staged_bytes + self.gathered_bytes + self.tombstone_bytes()
    }

    fn tombstone_bytes(&self) -> usize {
        self.tombstones.len() * size_of::<Tombstone>()
    }

    /// Whether the staged rows would gain nothing by waiting for later changes of their keys.
    fn encodes_early(&self, context: &WriteContext) -> bool {
        let spec = &context.spec;
        let is_load = spec.has_record_index() && !spec.is_partial() && self.staged.iter().all(|batch| batch.is_loaded);
        (is_load || spec.operation == Operation::Insert) && context.table.config.is_merge_on_read()
    }

    /// Groups are deduplicated once it holds `large` bytes.
    pub fn gather(&mut self, context: &WriteContext, large: usize) -> Result<()> {
        if self.staged.is_empty() {
            return Ok(());
        }
        let has_unchanged_values = self.staged.iter().any(|batch| !batch.unchanged_values.is_empty());
        let encodes_early = self.encodes_early(context);
        let groups: Vec<_> = self.groups.iter_mut().filter(|group| !group.staged.0.is_empty()).collect();
        let places: Vec<_> = groups.iter().map(|group| &group.staged.0[..]).collect();
        let (mut gatherer, mut all_columns) = (Gatherer::new(&places), vec![Vec::new(); groups.len()]);
        // Column by column, so that the groups after the first find it in the cache.
        for column in 0..context.keyed_columns.fields().len() {
            let arrays: Vec<_> = self.staged.iter().map(|batch| batch.rows.column(column).as_ref()).collect();
            for (columns, values) in all_columns.iter_mut().zip(gatherer.column(&arrays)?) {
                columns.push(values);
            }
        }
        let mut rows_left = MOST_DEDUPLICATED_ROWS * places.iter().map(|places| places.len()).sum::<usize>();
        for (group, columns) in groups.into_iter().zip(all_columns) {
            let (places, changes, removed) = std::mem::take(&mut group.staged);
            let rows = RecordBatch::try_new(context.keyed_columns.clone(), columns)?;
            group.repeats += changes.iter().filter(|change| **change != GroupChange::Insert).count();
            let unchanged_value = |(row, &(batch, at)): (usize, &Place)| {
                Some((row, self.staged[batch as usize].unchanged_values.get(&(at as usize))?.clone()))
            };
            let unchanged_values = if has_unchanged_values {
                places.iter().enumerate().filter_map(unchanged_value).collect()
            } else {
                UnchangedValues::new()
            };
            let closing = places.iter().zip(&changes).filter(|(_, change)| **change == GroupChange::Close);
            let closed_keys =
                closing.map(|(&(batch, at), _)| self.staged[batch as usize].closed_keys[at as usize].clone()).collect();
            let is_due = rows_left > 0 && self.gathered_bytes >= large;
            self.gathered_bytes -= group.bytes;
            group.push(Run { rows, changes, removed, unchanged_values, closed_keys });
            group.join_short_runs(context)?;
            if is_due
                && group.repeats > group.timeout.max(group.rows / 2)
                && !group.runs.iter().any(|run| run.needs_previous_rows(context))
            {
                group.deduplicate(context)?;
                rows_left = rows_left.saturating_sub(group.rows);
            }
            self.gathered_bytes += group.bytes;
            self.has_full_page |= encodes_early && group.has_page_of_inserts();
        }
        self.staged.clear();
        self.staged_bytes = 0;
        Ok(())
    }

    /// Takes out the largest gathered part that no flush is working on, with its size. At the barrier
    /// that includes groups which only have spills left to merge.
    pub fn take_largest(&mut self, cause: FlushCause) -> Option<(Flush, usize)> {
        let has_work = |group: &GroupBuffer| match (&group.files, cause) {
            (None, _) => false,
            (Some(files), FlushCause::FullPage) => {
                group.has_page_of_inserts() && self.writer.as_ref().is_some_and(|writer| files.can_append(writer))
            }
            (Some(_), FlushCause::Memory) => group.held_bytes() > 0,
            (Some(files), FlushCause::Barrier) => group.held_bytes() > 0 || files.has_spills(),
        };
        let tombstone_bytes = self.tombstone_bytes();
        let taken = match self.groups.iter_mut().filter(|group| has_work(group)).max_by_key(|group| group.held_bytes())
        {
            Some(group) if group.held_bytes() >= tombstone_bytes => {
                let bytes = group.held_bytes();
                self.gathered_bytes -= bytes;
                (group.repeats, group.timeout) = (0, 0);
                (Flush::Group { files: group.files.take()?, runs: group.take_runs(0), cause }, bytes)
            }
            _ if tombstone_bytes > 0 => (Flush::Tombstones(std::mem::take(&mut self.tombstones)), tombstone_bytes),
            _ => {
                self.has_full_page = false;
                return None;
            }
        };
        self.flushing += 1;
        Some(taken)
    }

    /// Takes a group's files back from a flush, so that the group can be flushed again.
    pub fn give_back(&mut self, files: Box<GroupFiles>) {
        if let Some(&place) = self.places.get(&stable_id(files.group())) {
            self.gathered_bytes += files.open_bytes();
            self.groups[place].files = Some(files);
        }
    }

    /// Drops all that it holds, and its writer. Running flushes are still counted.
    pub fn discard(&mut self) {
        *self = Self { flushing: self.flushing, ..Self::default() };
    }

    /// Whether it has no changes, no running flush and no spill left to merge.
    pub fn is_done(&self) -> bool {
        self.flushing == 0
            && self.bytes() == 0
            && self.groups.iter().all(|group| group.files.as_ref().is_none_or(|files| !files.has_spills()))
    }
}

//! One table's bucket assigner on one worker: decides for each change whether it counts, and which file groups it goes to.
//!
//! Invariant: it takes the changes of a key in source order, and with the record index passes on only
//! those that win. A key is thus stored in one group, and a move is a delete and an insert in one checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;

use super::WriteContext;
use super::bootstrap::{KeyColumns, Stored};
use super::index::{KeyState, Spot};
use super::keyed::RowAction;
use super::messages::{Assigned, AssignedRow, CoordinatorEvent, Generation, GroupChange, Share, TableId};
use super::partial_index::{ChangeOrder, InputKeys, bit_of, order_change};
use super::placement::Placement;
use super::record_index::{IndexRuns, RecordIndex};
use crate::base::error::{Error, Result};
use crate::dataflow::{Checkpoint, Reservation};
use crate::hudi::kept_rows::DELETED;
use crate::hudi::ordering::{OrderingValue, OwnedOrdering};
use crate::hudi::tombstones::Tombstone;
use crate::state::{HashRange, RunStore, Spill};

/// Without an ordering column all values tie, and the later change wins.
const NO_ORDERING: OrderingValue = OrderingValue::Int(0);

/// One table on one worker.
pub(super) struct Assigner {
    context: Arc<WriteContext>,
    index: RecordIndex,
    /// With `merge: partial`, each input's ordering values.
    input_orderings: RecordIndex,
    placement: Placement,
    /// While a share is divided: for each group that it has rows of, its place in [`Assigned::groups`].
    places: Vec<Option<u32>>,
    expected_keys: usize,
    /// No room is made beforehand for more keys than this.
    most_expected_keys: usize,
    /// The changes that it has dropped and not yet reported.
    pub stale: u64,
}

/// What a share does to file groups, which go by their numbers in the placement here.
#[derive(Default)]
struct Routes {
    rows: Vec<AssignedRow>,
    removed: Vec<OwnedOrdering>,
    tombstones: Vec<Tombstone>,
}

impl Routes {
    #[inline]
    fn add(&mut self, group: u32, row: u32, change: GroupChange) {
        self.rows.push(AssignedRow { row, group, change });
    }

    fn remove(&mut self, group: u32, row: u32, stored: OrderingValue) {
        self.add(group, row, GroupChange::Delete);
        self.removed.push(stored.into());
    }
}

impl Spill for Assigner {
    fn bytes(&self) -> usize {
        self.index.bytes() + self.input_orderings.bytes()
    }

    fn spill(&mut self) -> Result<()> {
        self.index.evict(groups(&self.context, &self.placement))?;
        self.input_orderings.evict(None)
    }
}

/// The groups that the index of this table names. `drop_duplicates` alone needs none.
fn groups<'a>(context: &WriteContext, placement: &'a Placement) -> Option<&'a Placement> {
    context.spec.has_record_index().then_some(placement)
}

impl Assigner {
    /// Its index has only the table's snapshot until it is [loaded](Self::load). `workers` are those of all processes.
    pub fn new(context: Arc<WriteContext>, store: &Arc<RunStore>, worker: usize, workers: usize) -> Self {
        let restored = context.restored.as_ref().map(|restored| restored.indexes.clone()).unwrap_or_default();
        let (hashes, opened_at) = (HashRange::of_worker(worker, workers), context.opened_at.as_millis());
        let [index, input_orderings] = restored.map(|runs| RecordIndex::new(store, hashes, &runs, opened_at));
        Self {
            placement: Placement::new(context.clone(), worker, workers),
            most_expected_keys: store.memory.room() / 40 / workers,
            places: Vec::new(),
            expected_keys: 0,
            stale: 0,
            context,
            index,
            input_orderings,
        }
    }

    /// Whether its work would block.
    pub fn needs_files(&self) -> bool {
        self.index.needs_files() || self.input_orderings.needs_files()
    }

    /// Forgets every stored row.
    pub fn truncate(&mut self) {
        self.index.clear();
        self.placement.empty();
    }

    /// The index that has ordering values, and remembers deletes, with the groups that it names.
    fn ordering_index(&mut self) -> (&mut RecordIndex, Option<&Placement>) {
        match self.context.spec.is_partial() {
            true => (&mut self.input_orderings, None),
            false => (&mut self.index, groups(&self.context, &self.placement)),
        }
    }

    /// Takes in what the coordinator has measured, or a sweep.
    pub fn hear(&mut self, event: CoordinatorEvent) {
        match event {
            CoordinatorEvent::BytesPerRow(_, bytes) => self.placement.measure(bytes),
            CoordinatorEvent::Sweep(_, sweep) => {
                self.placement.close(&sweep.closed);
                let retention = self.context.spec.remember_for.unwrap_or_default();
                self.ordering_index().0.sweep(&sweep, retention);
            }
            _ => {}
        }
    }

    /// Writes what has changed in its indexes, which blocks. Returns what makes them durable as they are now.
    pub fn snapshot(&mut self) -> Result<impl FnOnce() -> Result<[IndexRuns; 2]> + use<>> {
        let index = self.index.snapshot(groups(&self.context, &self.placement))?;
        let input_orderings = self.input_orderings.snapshot(None)?;
        Ok(move || Ok([index()?, input_orderings()?]))
    }

    /// Takes in a message of the index bootstrap. Fails if that has, or if a record index finds a key twice.
    pub fn load(&mut self, stored: &Stored) -> Result<()> {
        // Commits are replayed in their order, so each of their keys replaces what the index has, unseen.
        let is_replay = self.context.restored.is_some();
        match stored {
            Stored::Keys { group, columns, rows } => {
                let KeyColumns(keys, ordering) = &**columns;
                let hashes: Vec<_> = rows.iter().map(|(_, key)| *key).collect();
                let is_checked = !is_replay && self.context.spec.has_record_index();
                if is_checked {
                    self.index.fetch(&hashes, Some(&self.placement))?;
                }
                for (done, &(row, _)) in rows.iter().enumerate() {
                    let spot = self.index.memory.spot_in_turn(&hashes, done);
                    if let Some((KeyState::Stored(other), _)) = self.index.memory.get(spot).filter(|_| is_checked) {
                        return Err(Error::Refused(self.found_twice(keys.value(row as usize), [other, *group])));
                    }
                    let value = ordering
                        .as_ref()
                        .map_or(NO_ORDERING, |column| column.get(row as usize).unwrap_or(column.least()));
                    self.index.memory.put(spot, KeyState::Stored(*group), value);
                }
            }
            Stored::Remembered(keys, _) => {
                let (index, groups) = self.ordering_index();
                if !is_replay {
                    index.fetch(&keys.iter().map(|(key, ..)| *key).collect::<Vec<_>>(), groups)?;
                }
                for (key, state, ordering) in keys {
                    let spot = index.memory.spot(*key);
                    let Some(state) = *state else {
                        index.memory.remove(spot);
                        continue;
                    };
                    let is_newest = |(known, value)| {
                        !matches!(known, KeyState::Stored(_)) && (value, known) < (ordering.value(), state)
                    };
                    if is_replay || matches!(state, KeyState::Stored(_)) || index.memory.get(spot).is_none_or(is_newest)
                    {
                        index.memory.put(spot, state, ordering.value());
                    }
                }
            }
            Stored::Deleted(keys) => {
                for key in keys {
                    self.index.memory.remove(self.index.memory.spot(*key));
                }
            }
            Stored::Expected(keys) => {
                self.expected_keys += keys;
                self.index.memory.reserve(self.expected_keys.min(self.most_expected_keys));
            }
            Stored::Counted { group, rows } => self.placement.set_rows(*group, *rows),
            Stored::BytesPerRow(bytes) => self.placement.measure(*bytes),
            Stored::Failed(reason) => return Err(reason.clone()),
        }
        Ok(())
    }

    fn found_twice(&self, key: &str, groups: [u32; 2]) -> String {
        let [first, second] = groups
            .map(|group| &self.placement.groups[group as usize].id)
            .map(|id| crate::storage::join(&id.partition, &id.file_id));
        format!(
            "the key {key:?} is stored twice, in the file groups {first} and {second}, so it cannot be upserted; \
             remove the rows with `lakerace delete`, or load the table again with `drop_duplicates: true`"
        )
    }

    /// The rows for each stream writer that gets any.
    pub fn assign(
        &mut self,
        table: TableId,
        share: &Share,
        checkpoint: Checkpoint,
        generation: Generation,
        held: &Arc<Reservation>,
    ) -> Result<BTreeMap<usize, Assigned>> {
        let (batch, context) = (&share.batch, self.context.clone());
        self.placement.estimate(batch.row_bytes);
        let partitions: Vec<_> = batch.partitions.paths.iter().map(|path| self.placement.partition(path)).collect();
        let keys = batch.rows.column(0).as_string::<i32>();
        let marks = batch.rows.column_by_name(DELETED).filter(|_| !context.spec.deletes.removes());
        let marks = marks.map(AsArray::as_boolean);
        let partial = context.spec.input_of(&batch.rows).filter(|_| context.spec.is_partial());
        let partial = partial.map(|input| (bit_of(input), InputKeys::new(&context.spec.inputs[input])));
        let mut routes = Routes { rows: Vec::with_capacity(share.rows.len()), ..Routes::default() };
        let (has_index, has_record_index) = (context.spec.has_key_index(), context.spec.has_record_index());
        let indexed = if has_index { &share.rows[..] } else { &[] };
        let hashes: Vec<_> = indexed.iter().map(|row| batch.hashes[*row as usize]).collect();
        if let Some((_, input_keys)) = partial {
            self.input_orderings.fetch(&hashes.iter().map(|key| input_keys.of(*key)).collect::<Vec<_>>(), None)?;
        }
        if has_index {
            let unknown = if batch.has_new_keys { &[] } else { &hashes[..] };
            self.index.fetch(unknown, groups(&context, &self.placement))?;
        }
        for (done, &row) in share.rows.iter().enumerate() {
            let at = row as usize;
            let is_delete = batch.actions[at] == RowAction::Delete;
            let partition = || partitions[batch.partitions.of_row[at] as usize];
            if let Some((bit, input_keys)) = partial.filter(|_| has_index) {
                let key = self.index.memory.spot_in_turn(&hashes, done);
                let ordering = batch.ordering.as_ref().and_then(|column| column.get(at));
                let deleted_in = is_delete.then_some(checkpoint);
                match order_change(&mut self.input_orderings.memory, input_keys.of(key.0), ordering, deleted_in) {
                    ChangeOrder::Stale => self.stale += 1,
                    ChangeOrder::Counts(tombstone) if is_delete => {
                        routes.tombstones.extend(tombstone);
                        self.clear(&mut routes, row, key, bit);
                    }
                    ChangeOrder::Counts(_) => self.fill(&mut routes, row, key, bit, partition()),
                }
            } else if has_record_index {
                let key = self.index.memory.spot_in_turn(&hashes, done);
                match (batch.ordering.as_ref().map_or(Some(NO_ORDERING), |column| column.get(at)), is_delete) {
                    (Some(ordering), false) => self.upsert(&mut routes, row, key, ordering, partition()),
                    (ordering, _) if marks.is_some_and(|marks| marks.value(at)) => {
                        self.mark(&mut routes, row, key, ordering, checkpoint)
                    }
                    (ordering, _) => self.delete(&mut routes, row, key, ordering, checkpoint),
                }
            } else if !has_index || self.is_first(self.index.memory.spot_in_turn(&hashes, done), checkpoint) {
                let change = match (is_delete, context.spec.operation) {
                    (true, _) => GroupChange::Delete,
                    (false, super::Operation::Upsert) => GroupChange::Update,
                    (false, _) => GroupChange::Insert,
                };
                routes.add(self.placement.place(partition(), keys.value(at)), row, change);
            } else {
                self.stale += 1;
            }
        }

        let empty = || Assigned {
            table,
            generation,
            batch: batch.clone(),
            groups: Vec::new(),
            rows: Vec::new(),
            removed: Vec::new(),
            tombstones: Vec::new(),
            _held: held.clone(),
        };
        Ok(self.by_stream_writer(routes, empty))
    }

    /// Divides the routes among the homes of their groups.
    fn by_stream_writer(&mut self, routes: Routes, empty: impl Fn() -> Assigned) -> BTreeMap<usize, Assigned> {
        let mut routed: Vec<Option<Assigned>> = (0..self.placement.workers).map(|_| None).collect();
        let mut removed = routes.removed.into_iter();
        self.places.resize(self.placement.groups.len(), None);
        for &AssignedRow { row, group: number, change } in &routes.rows {
            let group = &self.placement.groups[number as usize];
            // Most rows stay with their assigner's worker.
            let room = if group.home == self.placement.worker { routes.rows.len() } else { 0 };
            let assigned =
                routed[group.home].get_or_insert_with(|| Assigned { rows: Vec::with_capacity(room), ..empty() });
            let place = *self.places[number as usize].get_or_insert_with(|| {
                assigned.groups.push((group.stable_id, group.id.clone()));
                assigned.groups.len() as u32 - 1
            });
            assigned.rows.push(AssignedRow { row, group: place, change });
            if change == GroupChange::Delete {
                assigned.removed.extend(removed.next());
            }
        }
        for assigned in &routes.rows {
            self.places[assigned.group as usize] = None;
        }
        if !routes.tombstones.is_empty() {
            routed[self.placement.worker].get_or_insert_with(empty).tombstones = routes.tombstones;
        }
        routed.into_iter().enumerate().filter_map(|(worker, assigned)| Some((worker, assigned?))).collect()
    }

    #[inline(always)]
    fn upsert(&mut self, routes: &mut Routes, row: u32, key: Spot, ordering: OrderingValue, partition: u32) {
        let stays_in = match self.index.memory.get(key) {
            Some((_, known)) if ordering < known => return self.stale += 1,
            Some((KeyState::Stored(old), known)) if self.context.spec.layout.has_history() => {
                // The closed version takes the row's room, so that no group grows with its rows' changes.
                routes.add(old, row, GroupChange::Close);
                let group = self.placement.place(partition, "");
                if group != old {
                    routes.remove(old, row, known);
                }
                routes.add(group, row, if group == old { GroupChange::Update } else { GroupChange::Insert });
                return self.index.memory.put(key, KeyState::Stored(group), ordering);
            }
            Some((KeyState::Stored(group), _)) if self.placement.partition_of(group) == partition => Some(group),
            Some((KeyState::Stored(old), known)) => {
                routes.remove(old, row, known);
                self.placement.remove_row(old);
                None
            }
            _ => None,
        };
        let group = stays_in.unwrap_or_else(|| self.placement.place(partition, ""));
        routes.add(group, row, if stays_in.is_some() { GroupChange::Update } else { GroupChange::Insert });
        self.index.memory.put(key, KeyState::Stored(group), ordering);
    }

    /// A change of the columns of the input with this bit.
    fn fill(&mut self, routes: &mut Routes, row: u32, key: Spot, bit: i64, partition: u32) {
        let (group, change, bits) = match self.index.memory.get(key) {
            Some((KeyState::Stored(group), OrderingValue::Int(bits))) => (group, GroupChange::Update, bits),
            _ => (self.placement.place(partition, ""), GroupChange::Insert, 0),
        };
        routes.add(group, row, change);
        self.index.memory.put(key, KeyState::Stored(group), OrderingValue::Int(bits | bit));
    }

    /// A delete by the input with this bit. The row goes with its last input.
    fn clear(&mut self, routes: &mut Routes, row: u32, key: Spot, bit: i64) {
        let Some((KeyState::Stored(group), OrderingValue::Int(bits))) = self.index.memory.get(key) else { return };
        if bits == bit {
            routes.add(group, row, GroupChange::Delete);
            self.placement.remove_row(group);
            self.index.memory.remove(key);
        } else if bits & bit != 0 {
            routes.add(group, row, GroupChange::Mark);
            self.index.memory.put(key, KeyState::Stored(group), OrderingValue::Int(bits & !bit));
        }
    }

    /// A delete that leaves its row where it is. If there is no such row, it is a delete like any other.
    fn mark(
        &mut self,
        routes: &mut Routes,
        row: u32,
        key: Spot,
        ordering: Option<OrderingValue>,
        checkpoint: Checkpoint,
    ) {
        match self.index.memory.get(key) {
            Some((KeyState::Stored(group), known)) if ordering.is_none_or(|ordering| ordering >= known) => {
                routes.add(group, row, GroupChange::Mark);
                if let Some(ordering) = ordering {
                    self.index.memory.put(key, KeyState::Stored(group), ordering);
                }
            }
            _ => self.delete(routes, row, key, ordering, checkpoint),
        }
    }

    /// A delete without an ordering value takes the stored row's.
    fn delete(
        &mut self,
        routes: &mut Routes,
        row: u32,
        key: Spot,
        ordering: Option<OrderingValue>,
        checkpoint: Checkpoint,
    ) {
        let known = self.index.memory.get(key);
        let ordering: OwnedOrdering = match (known, ordering) {
            (Some((_, known)), Some(ordering)) if ordering < known => return self.stale += 1,
            (_, Some(ordering)) | (Some((KeyState::Stored(_), ordering)), None) => ordering.into(),
            (_, None) => return,
        };
        if let Some((KeyState::Stored(group), stored)) = known {
            match self.context.spec.layout.has_history() {
                true => routes.add(group, row, GroupChange::Close),
                false => self.placement.remove_row(group),
            }
            routes.remove(group, row, stored);
        }
        if self.context.spec.keeps_tombstones() {
            self.index.memory.put(key, KeyState::recent(checkpoint), ordering.value());
            routes.tombstones.push(Tombstone { key: key.0, ordering });
        } else {
            self.index.memory.remove(key);
        }
    }

    fn is_first(&mut self, key: Spot, checkpoint: Checkpoint) -> bool {
        let is_first = self.index.memory.get(key).is_none();
        if is_first {
            let state = if self.context.spec.remember_for.is_some() {
                KeyState::recent(checkpoint)
            } else {
                KeyState::Stored(0)
            };
            self.index.memory.put(key, state, NO_ORDERING);
        }
        is_first
    }
}

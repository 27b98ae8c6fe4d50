//! The bucket assigner: decides for each change whether it counts, and which file groups it goes to.
//!
//! Invariant: it takes the changes of a key in source order, and with the record index passes on only
//! those that win. A key is thus stored in one group, and a move is a delete and an insert in one checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;

use super::bootstrap::{KeyColumns, Stored};
use super::index::{KeyIndex, KeyState, MAX_KEYS, Spot};
use super::keyed::RowAction;
use super::messages::{
    Assigned, CoordinatorEvent, Generation, GroupChange, GroupRows, RoutedChunk, Share, TableId, WriterEvent,
};
use super::partial_index::{InputKeys, Verdict, bit_of, order_change};
use super::placement::Placement;
use super::{LEADER, WorkerTables, WriteContext};
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, Checkpoint, Context, Flow, MemoryUse, Operator, Reservation, earliest};
use crate::hudi::kept_rows::DELETED;
use crate::hudi::ordering::{OrderingValue, OwnedOrdering};
use crate::hudi::tombstones::Tombstone;

/// Without an ordering column all values tie, and the later change wins.
const NO_ORDERING: OrderingValue = OrderingValue::Int(0);

/// So many entries of the index are fetched at once.
const HINTED_ROWS: usize = 512;

/// Returns the assigned rows, and reports of truncates and of tables that must stop.
pub fn bucket_assigner<'scope>(
    chunks: Flow<'scope, RoutedChunk<Share>>,
    events: Flow<'scope, CoordinatorEvent>,
    context: &Context,
    tables: WorkerTables,
) -> (Flow<'scope, Assigned>, Flow<'scope, WriterEvent>) {
    let mut operator = Operator::new("BucketAssigner", chunks.scope(), context);
    let mut chunks = operator.input(chunks);
    let mut events = operator.input(events);
    let (mut output, assigned) = operator.output();
    let (mut reporter, reports) = operator.output();
    let mut waiting = BTreeMap::new();
    let mut next = 0;
    let mut generations = BTreeMap::<(Checkpoint, TableId), Generation>::new();
    operator.build(move || {
        for (checkpoint, chunk) in chunks.receive() {
            waiting.insert(chunk.sequence, (checkpoint, chunk));
        }
        while let Some((checkpoint, chunk)) = waiting.remove(&next) {
            next += 1;
            for (table, share) in chunk.tables {
                let outcome = tables.with_assigner(table, |assigner| {
                    let share = share?;
                    let mut generation = generations.get(&(checkpoint, table)).copied().unwrap_or(0);
                    if share.batch.truncates {
                        assigner.truncate();
                        generation += 1;
                        generations.insert((checkpoint, table), generation);
                        reporter.send(checkpoint, LEADER, WriterEvent::Truncated(table, generation));
                    }
                    for (worker, rows) in assigner.assign(table, &share, checkpoint, generation, &chunk.held) {
                        output.send(checkpoint, worker, rows);
                    }
                    if assigner.stale > 0 {
                        reporter.send(checkpoint, LEADER, WriterEvent::Stale(table, assigner.stale));
                        assigner.stale = 0;
                    }
                    Ok(())
                });
                if let Err(error) = outcome {
                    reporter.send(checkpoint, LEADER, WriterEvent::Failed(table, error));
                }
            }
        }
        for (_, event) in events.receive() {
            if let CoordinatorEvent::BytesPerRow(table, _) | CoordinatorEvent::Sweep(table, _) = event {
                // Neither makes the index grow.
                _ = tables.with_assigner(table, |assigner| assigner.hear(event));
            }
        }
        let frontier = earliest([chunks.frontier(), waiting.values().next().map(|(checkpoint, _)| *checkpoint)]);
        generations.retain(|(checkpoint, _), _| frontier.is_some_and(|open| *checkpoint >= open));
        output.advance(frontier);
        reporter.advance(frontier);
    });
    (assigned, reports)
}

/// One table on one worker.
pub(super) struct Assigner {
    context: Arc<WriteContext>,
    worker: usize,
    index: KeyIndex,
    /// With `merge: partial`, each input's ordering values.
    input_orderings: KeyIndex,
    placement: Placement,
    budget: Arc<Budget>,
    held: Reservation,
    index_bytes: usize,
    expected_keys: usize,
    /// The changes that it has dropped and not yet reported.
    stale: u64,
}

#[derive(Default)]
struct Routes {
    rows: foldhash::HashMap<u32, GroupRows>,
    tombstones: Vec<Tombstone>,
}

impl Routes {
    #[inline]
    fn add(&mut self, group: u32, row: u32, change: GroupChange) {
        self.rows.entry(group).or_default().rows.push((row, change));
    }

    fn remove(&mut self, group: u32, row: u32, stored: OrderingValue) {
        let group = self.rows.entry(group).or_default();
        group.rows.push((row, GroupChange::Delete));
        group.removed.push(stored.into());
    }
}

impl Assigner {
    /// Its index is empty until it is [loaded](Self::load). `workers` are those of all processes.
    pub fn new(context: Arc<WriteContext>, budget: &Arc<Budget>, worker: usize, workers: usize) -> Self {
        let (placement, held) = (Placement::new(context.clone(), worker, workers), budget.reserve(MemoryUse::Index, 0));
        Self {
            context,
            worker,
            index: KeyIndex::default(),
            input_orderings: KeyIndex::default(),
            placement,
            budget: budget.clone(),
            held,
            index_bytes: 0,
            expected_keys: 0,
            stale: 0,
        }
    }

    fn truncate(&mut self) {
        self.index = KeyIndex::default();
        self.placement.empty();
    }

    /// The index that has ordering values, and remembers deletes.
    fn ordering_index(&mut self) -> &mut KeyIndex {
        if self.context.spec.is_partial() { &mut self.input_orderings } else { &mut self.index }
    }

    fn hear(&mut self, event: CoordinatorEvent) -> Result<()> {
        match event {
            CoordinatorEvent::BytesPerRow(_, bytes) => self.placement.measure(bytes),
            CoordinatorEvent::Sweep(_, sweep) => {
                self.placement.close(&sweep.closed);
                let retention = self.context.spec.remember_for.unwrap_or_default();
                self.ordering_index().sweep(sweep.committed, sweep.elapsed, retention);
            }
            _ => {}
        }
        Ok(())
    }

    /// Only an index that has just grown is blamed for the budget.
    pub fn account(&mut self) -> Result<()> {
        let before = std::mem::replace(&mut self.index_bytes, self.index.bytes() + self.input_orderings.bytes());
        self.held.resize(self.index_bytes);
        if self.index.keys() > MAX_KEYS {
            return Err(Error::Refused(format!(
                "it has more than {MAX_KEYS} keys on one worker; raise `runtime.workers`"
            )));
        }
        if self.index_bytes <= before || self.budget.index_fits() {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "its key index has outgrown `runtime.memory` ({} MiB) at {} keys on one worker; raise that, or use \
             `index: {{buckets: N}}` or `drop_duplicates: {{within: …}}`, which need less",
            self.budget.limit() >> 20,
            self.index.keys()
        )))
    }

    /// Takes in a message of the index bootstrap. Fails if that has, or if a record index finds a key twice.
    pub fn load(&mut self, stored: &Stored) -> Result<()> {
        match stored {
            Stored::Keys { group, columns, rows } => {
                let KeyColumns(keys, ordering) = &**columns;
                for (&(row, key), hint) in rows.iter().zip(self.index.hints(rows.iter().map(|(_, key)| *key))) {
                    let spot = self.index.spot_by(key, hint);
                    if let Some((KeyState::Stored(other), _)) =
                        self.index.get(spot).filter(|_| self.context.spec.has_record_index())
                    {
                        return Err(Error::Refused(self.found_twice(keys.value(row as usize), [other, *group])));
                    }
                    let value = ordering
                        .as_ref()
                        .map_or(NO_ORDERING, |column| column.get(row as usize).unwrap_or(column.least()));
                    self.index.put(spot, KeyState::Stored(*group), value);
                }
            }
            Stored::Remembered(keys) => {
                let index = self.ordering_index();
                for (key, state, ordering) in keys {
                    let is_newest = |(known, value)| {
                        !matches!(known, KeyState::Stored(_)) && (value, known) < (ordering.value(), *state)
                    };
                    let spot = index.spot(*key);
                    if matches!(state, KeyState::Stored(_)) || index.get(spot).is_none_or(is_newest) {
                        index.put(spot, *state, ordering.value());
                    }
                }
            }
            Stored::Expected(keys) => {
                self.expected_keys += keys;
                self.index.reserve(self.expected_keys.min(self.budget.limit() / 64));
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
    fn assign(
        &mut self,
        table: TableId,
        share: &Share,
        checkpoint: Checkpoint,
        generation: Generation,
        held: &Arc<Reservation>,
    ) -> BTreeMap<usize, Assigned> {
        let (batch, context) = (&share.batch, self.context.clone());
        self.placement.estimate(batch.row_bytes);
        let partitions: Vec<_> = batch.partitions.paths.iter().map(|path| self.placement.partition(path)).collect();
        let keys = batch.rows.column(0).as_string::<i32>();
        let marks = batch.rows.column_by_name(DELETED).filter(|_| !context.spec.deletes.removes());
        let marks = marks.map(AsArray::as_boolean);
        let partial = context.spec.input_of(&batch.rows).filter(|_| context.spec.is_partial());
        let partial = partial.map(|input| (bit_of(input), InputKeys::new(&context.spec.inputs[input])));
        let mut routes = Routes::default();
        let mut hints = Vec::new();
        let has_index = context.spec.has_record_index() || context.spec.drop_duplicates;
        for (done, &row) in share.rows.iter().enumerate() {
            if has_index && done % HINTED_ROWS == 0 {
                let rows = share.rows[done..].iter().take(HINTED_ROWS);
                hints = self.index.hints(rows.map(|row| batch.hashes[*row as usize]));
            }
            let at = row as usize;
            let is_delete = batch.actions[at] == RowAction::Delete;
            let key = has_index.then(|| self.index.spot_by(batch.hashes[at], hints[done % HINTED_ROWS]));
            let partition = || partitions[batch.partitions.of_row[at] as usize];
            if let Some((key, (bit, input_keys))) = key.zip(partial) {
                let ordering = batch.ordering.as_ref().and_then(|column| column.get(at));
                let deleted_in = is_delete.then_some(checkpoint);
                match order_change(&mut self.input_orderings, input_keys.of(key.0), ordering, deleted_in) {
                    Verdict::Stale => self.stale += 1,
                    Verdict::Counts(tombstone) if is_delete => {
                        routes.tombstones.extend(tombstone);
                        self.clear(&mut routes, row, key, bit);
                    }
                    Verdict::Counts(_) => self.fill(&mut routes, row, key, bit, partition()),
                }
            } else if let Some(key) = key.filter(|_| context.spec.has_record_index()) {
                match (batch.ordering.as_ref().map_or(Some(NO_ORDERING), |column| column.get(at)), is_delete) {
                    (Some(ordering), false) => self.upsert(&mut routes, row, key, ordering, partition()),
                    (ordering, _) if marks.is_some_and(|marks| marks.value(at)) => {
                        self.mark(&mut routes, row, key, ordering, checkpoint)
                    }
                    (ordering, _) => self.delete(&mut routes, row, key, ordering, checkpoint),
                }
            } else if key.is_none_or(|key| self.is_first(key, checkpoint)) {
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

        let mut routed = BTreeMap::new();
        let empty = || Assigned {
            table,
            generation,
            batch: batch.clone(),
            groups: Vec::new(),
            tombstones: Vec::new(),
            _held: held.clone(),
        };
        for (group, rows) in routes.rows {
            let group = &self.placement.groups[group as usize];
            routed.entry(group.home).or_insert_with(empty).groups.push((group.id.clone(), rows));
        }
        if !routes.tombstones.is_empty() {
            routed.entry(self.worker).or_insert_with(empty).tombstones = routes.tombstones;
        }
        routed
    }

    #[inline]
    fn upsert(&mut self, routes: &mut Routes, row: u32, key: Spot, ordering: OrderingValue, partition: u32) {
        let stays_in = match self.index.get(key) {
            Some((_, known)) if ordering < known => return self.stale += 1,
            Some((KeyState::Stored(old), known)) if self.context.spec.layout.has_history() => {
                // The closed version takes the row's room, so that no group grows with its rows' changes.
                routes.add(old, row, GroupChange::Close);
                let group = self.placement.place(partition, "");
                if group != old {
                    routes.remove(old, row, known);
                }
                routes.add(group, row, if group == old { GroupChange::Update } else { GroupChange::Insert });
                return self.index.put(key, KeyState::Stored(group), ordering);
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
        self.index.put(key, KeyState::Stored(group), ordering);
    }

    /// A change of the columns of the input with this bit.
    fn fill(&mut self, routes: &mut Routes, row: u32, key: Spot, bit: i64, partition: u32) {
        let (group, change, bits) = match self.index.get(key) {
            Some((KeyState::Stored(group), OrderingValue::Int(bits))) => (group, GroupChange::Update, bits),
            _ => (self.placement.place(partition, ""), GroupChange::Insert, 0),
        };
        routes.add(group, row, change);
        self.index.put(key, KeyState::Stored(group), OrderingValue::Int(bits | bit));
    }

    /// A delete by the input with this bit. The row goes with its last input.
    fn clear(&mut self, routes: &mut Routes, row: u32, key: Spot, bit: i64) {
        let Some((KeyState::Stored(group), OrderingValue::Int(bits))) = self.index.get(key) else { return };
        if bits == bit {
            routes.add(group, row, GroupChange::Delete);
            self.placement.remove_row(group);
            self.index.remove(key);
        } else if bits & bit != 0 {
            routes.add(group, row, GroupChange::Mark);
            self.index.put(key, KeyState::Stored(group), OrderingValue::Int(bits & !bit));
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
        match self.index.get(key) {
            Some((KeyState::Stored(group), known)) if ordering.is_none_or(|ordering| ordering >= known) => {
                routes.add(group, row, GroupChange::Mark);
                if let Some(ordering) = ordering {
                    self.index.put(key, KeyState::Stored(group), ordering);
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
        let known = self.index.get(key);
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
            self.index.put(key, KeyState::recent(checkpoint), ordering.value());
            routes.tombstones.push(Tombstone { key: key.0, ordering });
        } else {
            self.index.remove(key);
        }
    }

    fn is_first(&mut self, key: Spot, checkpoint: Checkpoint) -> bool {
        let is_first = self.index.get(key).is_none();
        if is_first {
            let state = if self.context.spec.remember_for.is_some() {
                KeyState::recent(checkpoint)
            } else {
                KeyState::Stored(0)
            };
            self.index.put(key, state, NO_ORDERING);
        }
        is_first
    }
}

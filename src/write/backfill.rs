//! The backfill operator: fills the values that an update left out from earlier changes of the same checkpoint.
//!
//! It sees every change in source order, before the shuffle, so it follows a row through changes of its key and
//! partition. Invariant: a gap that it passes on names the key under which the last commit has the values.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use foldhash::{HashMap, HashSet};

use super::gaps::{Gap, Place, halt, no_earlier_version, patch};
use super::keyed::{Fate, KeyedBatch};
use super::messages::{Halt, Piece, TableId};
use super::roll::Roll;
use super::{Target, Targets};
use crate::dataflow::{Checkpoint, Context, Flow, Operator, Use, earliest};
use crate::error::{Error, Result};
use crate::hudi::keygen::KeyHash;
use crate::storage::{SCRATCH, Storage};

/// The share of the memory budget beyond which a checkpoint's rows are spilled.
const BUDGET_SHARE: usize = 16;

/// The keys of each table that can have gaps and cannot be loaded again, if the last table takes rejects.
pub fn rolls(targets: &Targets) -> Result<BTreeMap<TableId, Roll>> {
    let has_rejects = targets.last().is_some_and(|last| last.spec.holds_rejects);
    let needs_keys = |target: &Target| has_rejects && !target.spec.is_reloadable && may_have_gaps(target);
    let tables = targets.iter().enumerate().filter(|(_, target)| needs_keys(target));
    tables.map(|(table, target)| Ok((table, Roll::load(target)?))).collect()
}

/// All pieces must come to one worker, which is given the `rolls`.
pub fn backfill<'scope>(
    pieces: Flow<'scope, Piece<KeyedBatch>>,
    context: &Context,
    targets: Targets,
    mut rolls: BTreeMap<TableId, Roll>,
) -> Flow<'scope, Piece<KeyedBatch>> {
    let worker = pieces.scope().index();
    let mut operator = Operator::new("Backfill", pieces.scope(), context);
    let mut input = operator.input(pieces);
    let (mut output, filled) = operator.output();
    let (room, mut held) = (context.budget.limit() / BUDGET_SHARE, context.budget.reserve(Use::Merge, 0));
    let mut histories: BTreeMap<(Checkpoint, TableId), History> = BTreeMap::new();
    let (mut waiting, mut next) = (BTreeMap::new(), 0);
    operator.build(move || {
        waiting.extend(input.receive().into_iter().map(|(checkpoint, piece)| (piece.sequence, (checkpoint, piece))));
        while let Some((checkpoint, mut piece)) = waiting.remove(&next) {
            next += 1;
            let is_full = histories.values().map(|history| history.bytes).sum::<usize>() > room;
            let mut rejects = Vec::new();
            for (table, result) in &mut piece.tables {
                let (Ok(batch), target) = (&mut *result, &targets[*table]) else { continue };
                let bad = rolls.get_mut(table).map_or_else(Vec::new, |roll| roll.call(target, batch));
                rejects.extend(batch.set_aside.take().filter(|_| !bad.is_empty()).map(|set_aside| set_aside(bad)));
                if batch.truncates {
                    histories.remove(&(checkpoint, *table));
                }
                if !batch.is_load && may_have_gaps(target) {
                    let history = histories.entry((checkpoint, *table));
                    let history = history.or_insert_with(|| History::new(target.spec.storage.clone()));
                    if let Err(error) =
                        history.add(target, batch).and_then(|()| if is_full { history.spill() } else { Ok(()) })
                    {
                        *result = Err(halt(error));
                    }
                }
            }
            piece.tables.extend(rejects.into_iter().map(|rows| (targets.len() - 1, rows.map_err(Halt::from))));
            output.send(checkpoint, worker, piece);
        }
        let frontier = earliest([input.frontier(), waiting.values().next().map(|(checkpoint, _)| *checkpoint)]);
        histories.retain(|(checkpoint, _), _| frontier.is_some_and(|open| *checkpoint >= open));
        held.resize(histories.values().map(History::all_bytes).chain(rolls.values().map(Roll::bytes)).sum());
        output.advance(frontier);
    });
    filled
}

/// A database leaves out only values of variable length, and a change log any.
fn may_have_gaps(target: &Target) -> bool {
    let is_variable = |field: &arrow::datatypes::Field| field.data_type().primitive_width().is_none();
    let may_be_left_out = |field: &arrow::datatypes::Field| is_variable(field) || !target.spec.is_reloadable;
    target.spec.columns.iter().any(|field| may_be_left_out(field) && target.spec.can_fill(field.name()))
}

enum Kept {
    InMemory(RecordBatch),
    /// One of [`History::spills`], and the bytes in it.
    Spilled(usize, Range<u64>),
}

/// The rows of one table in one checkpoint.
struct History {
    storage: Storage,
    batches: Vec<Kept>,
    /// The batch and row of each key's last version.
    latest: HashMap<KeyHash, (u32, u32)>,
    /// What those rows still lack.
    gaps: HashMap<KeyHash, Gap>,
    /// The keys whose last version may have been filtered out, so that the stored one has outdated values.
    filtered: HashSet<KeyHash>,
    spills: Vec<String>,
    bytes: usize,
}

impl History {
    fn new(storage: Storage) -> Self {
        let (latest, gaps, filtered) = Default::default();
        Self { storage, batches: Vec::new(), latest, gaps, filtered, spills: Vec::new(), bytes: 0 }
    }

    fn all_bytes(&self) -> usize {
        let latest = self.latest.capacity() * (size_of::<(KeyHash, u32, u32)>() + 1);
        let filtered = self.filtered.capacity() * (size_of::<KeyHash>() + 1);
        self.bytes + latest + filtered
    }

    /// Fails if an update needs the values of a version that the table's filter has left out.
    fn check_filtered(&mut self, target: &Target, batch: &KeyedBatch) -> Result<()> {
        for (row, (key, fate)) in batch.hashes.iter().zip(&batch.fates).enumerate() {
            if let Some(gap) = batch.gaps.get(&row)
                && self.filtered.contains(&KeyHash::of(&gap.key))
            {
                return Err(no_earlier_version(target, gap));
            }
            let moves = |gap: &Gap| KeyHash::of(&gap.key) == *key && batch.hashes[row + 1] != *key;
            match fate {
                Fate::Delete if !batch.gaps.get(&(row + 1)).is_some_and(moves) => drop(self.filtered.insert(*key)),
                Fate::Upsert => drop(self.filtered.remove(key)),
                Fate::Delete | Fate::Skip => {}
            }
        }
        Ok(())
    }

    fn add(&mut self, target: &Target, batch: &mut KeyedBatch) -> Result<()> {
        if target.spec.drops_rows {
            self.check_filtered(target, batch)?;
        }
        let own = self.batches.len();
        // For each column and row that is filled, the row that really has the value.
        let mut filled: BTreeMap<(usize, usize), Place> = BTreeMap::new();
        for row in (0..batch.fates.len()).filter(|row| batch.fates[*row] == Fate::Upsert) {
            let gap = batch.gaps.remove(&row).map(|gap| {
                let key = KeyHash::of(&gap.key);
                let Some((at, earlier)) = self.latest.get(&key).map(|(at, row)| (*at as usize, *row as usize)) else {
                    return gap;
                };
                let older = self.gaps.get(&key);
                let is_lacking = |column: &usize| older.is_some_and(|older| older.columns.contains(column));
                let (columns, known): (Vec<_>, Vec<_>) = gap.columns.into_iter().partition(is_lacking);
                for column in known {
                    let donor = filled.get(&(column, earlier)).filter(|_| at == own).copied();
                    filled.insert((column, row), donor.unwrap_or((at, earlier)));
                }
                Gap { key: older.map_or(gap.key, |older| older.key.clone()), columns }
            });
            let key = batch.hashes[row];
            self.latest.insert(key, (own as u32, row as u32));
            match (gap.filter(|gap| !gap.columns.is_empty()), self.gaps.entry(key)) {
                (Some(gap), entry) => drop(batch.gaps.insert(row, entry.insert_entry(gap).get().clone())),
                (None, Entry::Occupied(entry)) => drop(entry.remove()),
                (None, Entry::Vacant(_)) => {}
            }
        }
        if !filled.is_empty() {
            batch.rows = self.fill(&batch.rows, filled)?;
        }
        self.bytes += batch.rows.get_array_memory_size();
        self.batches.push(Kept::InMemory(batch.rows.clone()));
        Ok(())
    }

    /// Holds one spilled batch at a time.
    fn fill(&self, rows: &RecordBatch, filled: BTreeMap<(usize, usize), Place>) -> Result<RecordBatch> {
        let mut by_batch: BTreeMap<usize, Vec<(usize, usize, u32)>> = BTreeMap::new();
        for ((column, row), (batch, donor)) in filled {
            by_batch.entry(batch).or_default().push((column, row, donor as u32));
        }
        let (mut donors, mut values) = (Vec::new(), Vec::new());
        for (batch, wanted) in by_batch {
            let whole = self.batches.get(batch).map_or_else(|| Ok(rows.clone()), |kept| self.read(kept))?;
            values.extend(wanted.iter().enumerate().map(|(at, (column, row, _))| (*column, *row, (donors.len(), at))));
            donors.push(take_record_batch(&whole, &UInt32Array::from_iter_values(wanted.iter().map(|want| want.2)))?);
        }
        patch(rows, &donors, &values)
    }

    fn read(&self, kept: &Kept) -> Result<RecordBatch> {
        match kept {
            Kept::InMemory(rows) => Ok(rows.clone()),
            Kept::Spilled(spill, range) => {
                let bytes = self.storage.open(&self.spills[*spill])?.read(range.clone())?;
                Ok(StreamReader::try_new(&bytes[..], None)?
                    .next()
                    .ok_or_else(|| Error::internal("an empty spill"))??)
            }
        }
    }

    fn spill(&mut self) -> Result<()> {
        let path = format!("{SCRATCH}/{}", uuid::Uuid::new_v4());
        let mut file = self.storage.create(&path)?;
        for kept in self.batches.iter_mut().rev() {
            let Kept::InMemory(rows) = kept else { break };
            let (start, mut writer) = (file.size(), StreamWriter::try_new(Vec::new(), rows.schema_ref())?);
            writer.write(rows)?;
            file.append(&writer.into_inner()?)?;
            *kept = Kept::Spilled(self.spills.len(), start..file.size());
        }
        self.bytes = 0;
        self.spills.push(path);
        file.finish().map(drop)
    }
}

impl Drop for History {
    fn drop(&mut self) {
        // What cannot be deleted now goes at the next start.
        self.spills.iter().for_each(|spill| drop(self.storage.delete(spill)));
    }
}

//! The FillUnchanged operator: fills the values that an update left out from earlier changes of the same checkpoint.
//!
//! It sees every change in source order, before the shuffle, so it follows a row through changes of its key and
//! partition. For the same reason it is here that a key from a second input is found.
//!
//! Invariant: an unchanged value that it passes on names the key under which the last commit has the values.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;

use super::WriteContext;
use super::key_set::KeySet;
use super::keyed::{KeyedBatch, RowAction};
use super::latest_versions::LatestVersions;
use super::messages::{RoutedChunk, TableId};
use super::unchanged_values::{RowAddress, UnchangedValue, no_earlier_version, patch};
use crate::base::error::{Error, Result};
use crate::dataflow::wire::WireMessage;
use crate::dataflow::{Budget, Checkpoint, Context, Flow, MemoryUse, Operator, earliest};
use crate::hudi::keygen::KeyHash;
use crate::state::{RunStore, Spillable, StateKind};
use crate::storage::{SCRATCH, Storage};

/// The share of the memory budget beyond which a checkpoint's rows are spilled.
const BUDGET_SHARE: usize = 16;

/// What the operator keeps of a table that takes unchanged values.
pub struct Filling {
    context: Arc<WriteContext>,
    /// Set if the table cannot be loaded again, and its source has a rejects table.
    key_set: Option<KeySet>,
    store: Arc<RunStore>,
}

impl Filling {
    /// Before the table attaches.
    pub fn new(context: Arc<WriteContext>, has_rejects: bool, budget: &Arc<Budget>) -> Result<Self> {
        let needs_keys = has_rejects && !context.spec.is_reloadable && may_have_unchanged_values(&context);
        let key_set = needs_keys.then(|| KeySet::load(&context, budget)).transpose()?;
        Ok(Self { store: context.run_store(budget, StateKind::Scratch), context, key_set })
    }
}

/// A chunk on its way to the operator, in the process that read it.
pub struct DecodedChunk {
    /// Counts the chunks that have a table with a [`Filling`] or key owners. They all go to one worker, and the others pass.
    pub fill_sequence: Option<u64>,
    pub chunk: RoutedChunk<KeyedBatch>,
}

impl WireMessage for DecodedChunk {}

/// Returns the chunks, each on the worker that it came to.
pub fn fill_unchanged<'scope>(
    chunks: Flow<'scope, DecodedChunk>,
    context: &Context,
) -> Flow<'scope, RoutedChunk<KeyedBatch>> {
    let worker = chunks.scope().index();
    let mut operator = Operator::new("FillUnchanged", chunks.scope(), context);
    let mut input = operator.input(chunks);
    let (mut output, filled) = operator.output();
    let room = context.budget.limit() / BUDGET_SHARE;
    let mut held = context.budget.reserve(MemoryUse::Merge, 0);
    let mut histories = Histories::new();
    let mut waiting = BTreeMap::new();
    let mut next = 0;
    operator.build(move || {
        for (checkpoint, DecodedChunk { fill_sequence, chunk }) in input.receive() {
            match fill_sequence {
                Some(sequence) => drop(waiting.insert(sequence, (checkpoint, chunk))),
                None => output.send(checkpoint, worker, chunk),
            }
        }
        while let Some((checkpoint, mut chunk)) = waiting.remove(&next) {
            next += 1;
            fill_chunk(&mut histories, checkpoint, &mut chunk, room);
            output.send(checkpoint, worker, chunk);
        }
        let frontier = earliest([input.frontier(), waiting.values().next().map(|(checkpoint, _)| *checkpoint)]);
        histories.retain(|(checkpoint, _), _| frontier.is_some_and(|open| *checkpoint >= open));
        held.resize(histories.values().map(|history| history.bytes).sum());
        output.advance(frontier);
    });
    filled
}

type Histories = BTreeMap<(Checkpoint, TableId), History>;

fn fill_chunk(histories: &mut Histories, checkpoint: Checkpoint, chunk: &mut RoutedChunk<KeyedBatch>, room: usize) {
    let is_full = histories.values().map(|history| history.bytes).sum::<usize>() > room;
    let mut rejects = Vec::new();
    for (table, result) in &mut chunk.tables {
        let Ok(batch) = result else { continue };
        let filling = batch.filling.take();
        if let Err(error) = set_aside_bad_keys(batch, filling.as_deref(), &mut rejects) {
            *result = Err(error);
            continue;
        }
        let Some(filling) = filling else { continue };
        if batch.truncates {
            histories.remove(&(checkpoint, *table));
        }
        if !may_have_unchanged_values(&filling.context) {
            continue;
        }
        let history = histories.entry((checkpoint, *table));
        let history = history.or_insert_with(|| History::new(&filling));
        let mut outcome = history.add(&filling.context, batch);
        if is_full && outcome.is_ok() {
            outcome = history.spill();
        }
        if let Err(error) = outcome {
            *result = Err(error);
        }
    }
    chunk.tables.extend(rejects);
}

/// Gives `rejects` the batch's rows whose keys another input has, and its updates that cannot be filled.
fn set_aside_bad_keys(
    batch: &mut KeyedBatch,
    filling: Option<&Filling>,
    rejects: &mut Vec<(TableId, Result<KeyedBatch>)>,
) -> Result<()> {
    let foreign = batch.key_owners.take().map(|owners| owners.reject_foreign_keys(batch)).transpose()?;
    let unfillable = match filling {
        Some(Filling { context, key_set: Some(keys), .. }) => Some(keys.reject_unfillable(context, batch)?),
        _ => None,
    };
    // It is taken, as it holds all that the chunk was decoded from.
    if let Some(set_aside) = batch.set_aside.take() {
        rejects.extend([foreign, unfillable].into_iter().flatten().filter(|bad| !bad.is_empty()).map(&*set_aside));
    }
    Ok(())
}

/// A database leaves out only values of variable length, and a change log any. A partial row is filled at its flush.
fn may_have_unchanged_values(context: &WriteContext) -> bool {
    let is_variable = |field: &arrow::datatypes::Field| field.data_type().primitive_width().is_none();
    let may_be_left_out = |field: &arrow::datatypes::Field| is_variable(field) || !context.spec.is_reloadable;
    let may_be_filled =
        |field: &arrow::datatypes::FieldRef| may_be_left_out(field) && context.spec.can_fill(field.name());
    !context.spec.is_partial() && context.spec.columns.iter().any(may_be_filled)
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
    versions: Spillable<LatestVersions>,
    spills: Vec<String>,
    bytes: usize,
}

/// For each column and row that is filled, the row that really has the value.
type Donors = BTreeMap<(usize, usize), RowAddress>;

/// Fails if an update needs the values of a version that the table's filter has left out.
fn check_filtered(versions: &mut LatestVersions, context: &WriteContext, batch: &KeyedBatch) -> Result<()> {
    for (row, (key, action)) in batch.hashes.iter().zip(&batch.actions).enumerate() {
        if let Some(unchanged_value) = batch.unchanged_values.get(&row)
            && versions.is_filtered(KeyHash::of(&unchanged_value.key))
        {
            return Err(no_earlier_version(context, unchanged_value));
        }
        let moves = |unchanged_value: &UnchangedValue| {
            KeyHash::of(&unchanged_value.key) == *key && batch.hashes[row + 1] != *key
        };
        match action {
            RowAction::Delete if !batch.unchanged_values.get(&(row + 1)).is_some_and(moves) => {
                versions.set_filtered(*key, true)
            }
            RowAction::Upsert => versions.set_filtered(*key, false),
            RowAction::Delete | RowAction::Skip => {}
        }
    }
    Ok(())
}

/// Takes note of the rows of the batch number `own`, and leaves it only the unchanged values that no earlier row has.
fn find_donors(versions: &mut LatestVersions, batch: &mut KeyedBatch, own: usize) -> Result<Donors> {
    let mut filled = Donors::new();
    for row in (0..batch.actions.len()).filter(|row| batch.actions[*row] == RowAction::Upsert) {
        let mut lacking = batch.unchanged_values.remove(&row);
        if let Some(unchanged) = &mut lacking
            && let Some(((at, earlier), older)) = versions.latest(KeyHash::of(&unchanged.key))?
        {
            let is_known = |column: &mut usize| older.as_ref().is_none_or(|older| !older.columns.contains(column));
            for column in unchanged.columns.extract_if(.., is_known) {
                let donor = filled.get(&(column, earlier)).filter(|_| at == own).copied();
                filled.insert((column, row), donor.unwrap_or((at, earlier)));
            }
            if let Some(older) = older {
                unchanged.key = older.key;
            }
        }
        let lacking = lacking.filter(|unchanged| !unchanged.columns.is_empty());
        versions.set_latest(batch.hashes[row], (own, row), lacking.as_ref())?;
        batch.unchanged_values.extend(lacking.map(|unchanged| (row, unchanged)));
    }
    Ok(filled)
}

impl History {
    fn new(Filling { context, store, .. }: &Filling) -> Self {
        let (storage, versions) = (context.spec.storage.clone(), Spillable::new(store, LatestVersions::new(store)));
        Self { storage, batches: Vec::new(), versions, spills: Vec::new(), bytes: 0 }
    }

    fn add(&mut self, context: &WriteContext, batch: &mut KeyedBatch) -> Result<()> {
        let filled = self.versions.with(|versions| {
            versions.fetch(batch)?;
            if context.spec.drops_rows {
                check_filtered(versions, context, batch)?;
            }
            find_donors(versions, batch, self.batches.len())
        })?;
        if !filled.is_empty() {
            batch.rows = self.fill(&batch.rows, filled)?;
        }
        self.bytes += batch.rows.get_array_memory_size();
        self.batches.push(Kept::InMemory(batch.rows.clone()));
        Ok(())
    }

    /// Holds one spilled batch at a time.
    fn fill(&self, rows: &RecordBatch, filled: Donors) -> Result<RecordBatch> {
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

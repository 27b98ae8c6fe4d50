//! Completes the changes of a table with `merge: partial`, each of which has the columns of one input.
//!
//! The other columns are taken from the row that a change follows. So logs have whole rows, which every reader merges.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use foldhash::{HashMap, HashSet};

use super::WriteContext;
use super::deduplicate::Run;
use super::messages::GroupChange;
use super::previous_rows::{FIRST_STORED, NULL, OWN, read_stored, values_at};
use super::unchanged_values::{RowAddress, UnchangedValues, no_earlier_version};
use crate::base::error::{Error, Result};
use crate::hudi::data_writer::DataWriter;
use crate::hudi::input_column::{INPUT, inputs_in, with_input};
use crate::hudi::keygen::KeyHash;
use crate::hudi::schema::RECORD_KEY;
use crate::hudi::view::FileSlice;

/// One key of a flush.
struct MergedRow {
    /// Its last change.
    last: usize,
    /// [`NULL`] if it is new.
    stored: RowAddress,
    /// As the column [`INPUT`] has them after that change.
    inputs: String,
}

/// One change of a flush.
struct Step {
    /// The place of its [`MergedRow`].
    merged: usize,
    input: usize,
    /// It takes its input's values out of the row.
    clears: bool,
}

/// Gives one change for each key, with the whole row. `slice` has the group's rows before `runs`.
pub fn complete(context: &WriteContext, writer: &DataWriter, slice: FileSlice, runs: Vec<Run>) -> Result<Run> {
    let run = Run::joined(context, runs)?;
    let stored = read_stored(context, writer, slice, stored_keys(&run))?;
    let (merged, steps) = follow_keys(context, &run, &stored)?;

    let mut columns = Vec::new();
    for (place, field) in context.keyed_columns.fields().iter().enumerate() {
        let name = field.name();
        columns.push(if name == INPUT {
            Arc::new(StringArray::from_iter_values(merged.iter().map(|row| &row.inputs))) as ArrayRef
        } else if name == RECORD_KEY || context.spec.key.contains(name) {
            let addresses: Vec<_> = merged.iter().map(|row| (OWN, row.last)).collect();
            values_at(name, &run.rows, &[], &addresses)?
        } else {
            values_at(name, &run.rows, &stored, &last_values(context, &run, place, &merged, &steps))?
        });
    }
    let verdict = |row: &MergedRow| match (row.stored != NULL, !row.inputs.is_empty()) {
        (false, false) => None,
        (false, true) => Some(GroupChange::Insert),
        (true, true) => Some(GroupChange::Update),
        (true, false) => Some(GroupChange::Delete),
    };
    let whole = Run {
        rows: RecordBatch::try_new(context.keyed_columns.clone(), columns)?,
        changes: Vec::new(),
        removed: Vec::new(),
        unchanged_values: UnchangedValues::new(),
        closed_keys: Vec::new(),
    };
    whole.deduplicated(&merged.iter().map(verdict).collect())
}

/// The keys that the group may have before the run.
fn stored_keys(run: &Run) -> HashSet<KeyHash> {
    let (mut seen, mut wanted) = (HashSet::default(), HashSet::default());
    for (key, change) in KeyHash::of_all(run.rows[RECORD_KEY].as_string()).into_iter().zip(&run.changes) {
        if seen.insert(key) && *change != GroupChange::Insert {
            wanted.insert(key);
        }
    }
    wanted
}

/// Fails if an update leaves out a value that its row does not have.
fn follow_keys(context: &WriteContext, run: &Run, stored: &[RecordBatch]) -> Result<(Vec<MergedRow>, Vec<Step>)> {
    let mut stored_rows = HashMap::default();
    for (batch, rows) in stored.iter().enumerate() {
        let (keys, inputs) = (rows[RECORD_KEY].as_string::<i32>(), rows[INPUT].as_string::<i32>());
        for row in 0..rows.num_rows() {
            stored_rows.insert(keys.value(row), ((FIRST_STORED + batch, row), inputs.value(row)));
        }
    }
    let (keys, names) = (run.rows[RECORD_KEY].as_string::<i32>(), run.rows[INPUT].as_string::<i32>());
    let (mut places, mut merged, mut steps) = (HashMap::default(), Vec::new(), Vec::new());
    for (row, change) in run.changes.iter().enumerate() {
        let (key, name) = (keys.value(row), names.value(row));
        let place = *places.entry(key).or_insert(merged.len());
        if place == merged.len() {
            let (stored, inputs) = stored_rows.get(key).copied().unwrap_or((NULL, ""));
            merged.push(MergedRow { last: row, stored, inputs: inputs.to_owned() });
        }
        let own = &mut merged[place];
        let was_present = inputs_in(&own.inputs).any(|other| other == name);
        if let Some(unchanged) = run.unchanged_values.get(&row)
            && (*unchanged.key != *key || (!was_present && context.spec.is_reloadable))
        {
            return Err(no_earlier_version(context, unchanged));
        }
        let clears = matches!(change, GroupChange::Mark | GroupChange::Delete);
        if was_present == clears {
            own.inputs = with_input(&own.inputs, name, !clears);
        }
        own.last = row;
        let input = context.spec.place_of_input(name).ok_or_else(|| Error::internal("a row is of no input"))?;
        steps.push(Step { merged: place, input, clears });
    }
    Ok((merged, steps))
}

/// Where each key has its last value in the column at this place.
fn last_values(
    context: &WriteContext,
    run: &Run,
    column: usize,
    merged: &[MergedRow],
    steps: &[Step],
) -> Vec<RowAddress> {
    let (name, values) = (context.keyed_columns.field(column).name(), run.rows.column(column));
    let mut addresses: Vec<_> = merged.iter().map(|row| row.stored).collect();
    let Some(owner) = context.spec.inputs.iter().position(|input| input.columns.contains(name)) else {
        return addresses;
    };
    let skips_nulls = context.spec.inputs[owner].skips_nulls;
    for (row, step) in steps.iter().enumerate().filter(|(_, step)| step.input == owner) {
        let is_absent = run.unchanged_values.get(&row).is_some_and(|unchanged| unchanged.columns.contains(&column));
        if step.clears {
            addresses[step.merged] = NULL;
        } else if !(is_absent || (skips_nulls && values.is_null(row))) {
            addresses[step.merged] = (OWN, row);
        }
    }
    addresses
}

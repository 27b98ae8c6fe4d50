//! Completes the changes that take their values from the row which they follow: marks, and closed versions.
//!
//! It runs behind the bucket assigner, where a file group sees only the changes that count, in their order. The previous
//! row is an earlier one of the flush, or else in the group's files.

use std::sync::Arc;

use arrow::array::new_null_array;
use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow::compute::{concat_batches, filter_record_batch, interleave};
use foldhash::{HashMap, HashSet};

use super::WriteContext;
use super::deduplicate::Run;
use super::messages::GroupChange;
use super::unchanged_values::{RowAddress, UnchangedValues, fill_from_table};
use crate::base::error::Result;
use crate::hudi::base_file::ParquetFile;
use crate::hudi::data_writer::DataWriter;
use crate::hudi::input_column::INPUT;
use crate::hudi::kept_rows::{DELETED, DeleteMode, VALID_FROM, VALID_TO, validity_type};
use crate::hudi::keygen::KeyHash;
use crate::hudi::merge::SliceReader;
use crate::hudi::schema::RECORD_KEY;
use crate::hudi::view::FileSlice;

/// The batches that addresses count: the flush's own rows, one row of nulls, and then the stored rows.
pub(super) const OWN: usize = 0;
pub(super) const NULL: RowAddress = (1, 0);
pub(super) const FIRST_STORED: usize = 2;

/// Where the values of a key's last row are.
#[derive(Clone, Copy)]
struct Previous {
    values: RowAddress,
    /// A mark may have raised it.
    ordering: RowAddress,
}

impl Previous {
    fn at(address: RowAddress) -> Self {
        Self { values: address, ordering: address }
    }
}

/// A change, with the row that it leaves under its record key.
struct Completed {
    row: usize,
    change: GroupChange,
    previous: Previous,
}

/// Turns each mark into an update, and each closing into an insert. `slice` has the group's rows before `runs`.
pub fn complete(context: &WriteContext, writer: &DataWriter, slice: FileSlice, runs: Vec<Run>) -> Result<Run> {
    let mut run = Run::joined(context, runs)?;
    fill_unchanged(context, writer, &slice, &mut run)?;
    let keys = run.rows[RECORD_KEY].as_string::<i32>();
    let stored = read_stored(context, writer, slice, stored_keys(keys, &run.changes))?;

    let mut latest = HashMap::default();
    for (batch, rows) in stored.iter().enumerate() {
        for (row, key) in rows[RECORD_KEY].as_string::<i32>().iter().enumerate() {
            latest.insert(key.unwrap_or_default(), Previous::at((FIRST_STORED + batch, row)));
        }
    }
    let ordering = context.spec.layout.ordering.first().map(|name| &run.rows[name.as_str()]);
    let mut closed_keys = run.closed_keys.iter();
    let (mut completed, mut record_keys) = (Vec::new(), Vec::new());
    for (row, change) in run.changes.iter().copied().enumerate() {
        let key = keys.value(row);
        let record_key =
            if change == GroupChange::Close { closed_keys.next().map_or(key, String::as_str) } else { key };
        let previous = match (change, latest.get_mut(key)) {
            // `lakerace delete` has removed the row, which the index is not told.
            (GroupChange::Mark | GroupChange::Close, None) => continue,
            (GroupChange::Close, Some(previous)) => *previous,
            (GroupChange::Mark, Some(previous)) => {
                if ordering.is_some_and(|values| values.is_valid(row)) {
                    previous.ordering = (OWN, row);
                }
                *previous
            }
            (GroupChange::Delete, _) => {
                latest.remove(key);
                Previous::at((OWN, row))
            }
            (GroupChange::Insert | GroupChange::Update, _) => {
                latest.insert(key, Previous::at((OWN, row)));
                Previous::at((OWN, row))
            }
        };
        completed.push(Completed { row, change, previous });
        record_keys.push(record_key);
    }

    let mut columns = vec![Arc::new(StringArray::from(record_keys)) as ArrayRef];
    for field in &context.keyed_columns.fields()[1..] {
        columns.push(column(context, field.name(), &run.rows, &stored, &completed)?);
    }
    if context.spec.layout.has_history() {
        let starts = columns[context.keyed_columns.index_of(VALID_FROM)?].as_primitive();
        columns[context.keyed_columns.index_of(VALID_TO)?] = end_times(&run.rows, starts, &completed);
    }
    let change = |completed: &Completed| match completed.change {
        GroupChange::Mark => GroupChange::Update,
        GroupChange::Close => GroupChange::Insert,
        other => other,
    };
    Ok(Run {
        rows: RecordBatch::try_new(context.keyed_columns.clone(), columns)?,
        changes: completed.iter().map(change).collect(),
        removed: run.removed,
        unchanged_values: UnchangedValues::new(),
        closed_keys: Vec::new(),
    })
}

/// Also of the rows that later ones replace, since those may take their values.
fn fill_unchanged(context: &WriteContext, writer: &DataWriter, slice: &FileSlice, run: &mut Run) -> Result<()> {
    if run.unchanged_values.is_empty() {
        return Ok(());
    }
    let is_row = |change: &GroupChange| Some(matches!(change, GroupChange::Insert | GroupChange::Update));
    let unfilled =
        (run.rows.clone(), run.changes.iter().map(is_row).collect(), std::mem::take(&mut run.unchanged_values));
    let filled = fill_from_table(context, writer, &slice.group, vec![unfilled])?;
    run.rows = concat_batches(&context.keyed_columns, filled.iter().map(|(rows, _)| rows))?;
    Ok(())
}

/// The keys whose first change needs the stored row.
fn stored_keys(keys: &StringArray, changes: &[GroupChange]) -> HashSet<KeyHash> {
    let (mut seen, mut wanted) = (HashSet::default(), HashSet::default());
    for (key, change) in KeyHash::of_all(keys).into_iter().zip(changes) {
        if seen.insert(key) && matches!(change, GroupChange::Mark | GroupChange::Close) {
            wanted.insert(key);
        }
    }
    wanted
}

fn among(rows: &RecordBatch, keys: &HashSet<KeyHash>) -> BooleanArray {
    KeyHash::of_all(rows[RECORD_KEY].as_string()).iter().map(|key| Some(keys.contains(key))).collect()
}

/// The rows of a slice that have these keys. Of a row group that has none of them, only the keys are read.
pub(super) fn read_stored(
    context: &WriteContext,
    writer: &DataWriter,
    slice: FileSlice,
    keys: HashSet<KeyHash>,
) -> Result<Vec<RecordBatch>> {
    let (mut found, mut missing) = (Vec::new(), keys.len());
    let (keys, key_column) = (Arc::new(keys), writer.schema.select([RECORD_KEY])?);
    let wanted = keys.clone();
    // What cannot be read counts as wanted, so that reading it fails.
    let may_have_any = move |file: &ParquetFile, row_group| match file.read_row_groups(&key_column, vec![row_group]) {
        Ok(mut batches) => batches.any(|rows| !rows.is_ok_and(|rows| among(&rows, &wanted).true_count() == 0)),
        Err(_) => true,
    };
    let row_groups = move |file: &ParquetFile| {
        (0..file.metadata().num_row_groups()).map(|row_group| may_have_any(file, row_group)).collect()
    };
    let reader = SliceReader::new(writer.table.clone(), &writer.schema, context.keyed_columns.clone())?;
    let mut batches = reader.with_row_groups(Some(Arc::new(row_groups))).read(slice);
    while missing > 0
        && let Some(rows) = batches.next().transpose()?
    {
        let rows = filter_record_batch(&rows, &among(&rows, &keys))?;
        missing = missing.saturating_sub(rows.num_rows());
        found.push(rows);
    }
    Ok(found)
}

/// Where a marked row has its value in some column from.
enum InMark {
    Delete,
    PreviousRow,
    Ordering,
    Nothing,
}

impl InMark {
    fn of(context: &WriteContext, column: &str) -> Self {
        let spec = &context.spec;
        let is_in = |names: &[String]| names.iter().any(|name| name == column);
        match column {
            DELETED => Self::Delete,
            _ if is_in(&spec.layout.ordering) => Self::Ordering,
            _ if column == INPUT || spec.places_rows_by(column) => Self::PreviousRow,
            _ if spec.deletes == DeleteMode::Blank => Self::Nothing,
            _ if is_in(&spec.change_columns) => Self::Delete,
            _ => Self::PreviousRow,
        }
    }
}

fn column(
    context: &WriteContext,
    name: &str,
    own: &RecordBatch,
    stored: &[RecordBatch],
    completed: &[Completed],
) -> Result<ArrayRef> {
    let in_mark = InMark::of(context, name);
    let address = |Completed { row, change, previous }: &Completed| match (change, &in_mark) {
        (GroupChange::Mark, InMark::Delete) => (OWN, *row),
        (GroupChange::Mark, InMark::Ordering) => previous.ordering,
        (GroupChange::Mark, InMark::Nothing) => NULL,
        _ => previous.values,
    };
    values_at(name, own, stored, &completed.iter().map(address).collect::<Vec<_>>())
}

/// The values of one column at these addresses.
pub(super) fn values_at(
    name: &str,
    own: &RecordBatch,
    stored: &[RecordBatch],
    addresses: &[RowAddress],
) -> Result<ArrayRef> {
    let null = new_null_array(own[name].data_type(), 1);
    let arrays = [&own[name], &null].into_iter().chain(stored.iter().map(|rows| &rows[name]));
    Ok(interleave(&arrays.map(Arc::as_ref).collect::<Vec<_>>(), addresses)?)
}

/// A version ends where the change that closes it begins, and never before its own start.
fn end_times(own: &RecordBatch, starts: &TimestampMicrosecondArray, completed: &[Completed]) -> ArrayRef {
    let changed_at: &TimestampMicrosecondArray = own[VALID_FROM].as_primitive();
    let end = |(at, Completed { row, change, .. }): (usize, &Completed)| {
        (*change == GroupChange::Close).then(|| changed_at.value(*row).max(starts.value(at)))
    };
    let ends: TimestampMicrosecondArray = completed.iter().enumerate().map(end).collect();
    Arc::new(ends.with_data_type(validity_type()))
}

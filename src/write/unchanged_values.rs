//! Values that a source left out of an update as unchanged, and filling them in from the stored row.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, interleave};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::WriteContext;
use crate::base::error::{Error, Result};
use crate::hudi::data_writer::DataWriter;
use crate::hudi::merge::SliceReader;
use crate::hudi::schema::RECORD_KEY;
use crate::hudi::time::InstantTime;
use crate::hudi::view::GroupId;

/// Filled rows can be far larger than they were, so they are cut into batches of this many.
const FILLED_ROWS: usize = 1024;
const ADVICE: &str = "have the database log whole rows (in Postgres, ALTER TABLE … REPLICA IDENTITY FULL; in MySQL, \
                      binlog_row_image = FULL, and `row_image: full` in a Maxwell source)";

/// What one row lacks.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnchangedValue {
    /// The record key of the version that has the values.
    pub key: Arc<str>,
    /// Among [`WriteContext::keyed_columns`].
    pub columns: Vec<usize>,
}

/// By row.
pub type UnchangedValues = BTreeMap<usize, UnchangedValue>;

/// A row of one of several batches.
pub type RowAddress = (usize, usize);

/// Why a record is bad that leaves out, as unchanged, a value which cannot be filled in.
pub fn unfillable(column: &str) -> String {
    format!("column `{column}`: the source left its value out as unchanged, and the table needs it here; {ADVICE}")
}

/// Replaces values of `rows`, given by column and row, with those of the columns of that name in `donors`.
pub fn patch(rows: &RecordBatch, donors: &[RecordBatch], values: &[(usize, usize, RowAddress)]) -> Result<RecordBatch> {
    let mut picks: BTreeMap<usize, Vec<RowAddress>> = BTreeMap::new();
    for (column, row, donor) in values {
        let own = || (0..rows.num_rows()).map(|row| (donors.len(), row)).collect();
        picks.entry(*column).or_insert_with(own)[*row] = *donor;
    }
    let mut columns = rows.columns().to_vec();
    for (column, picks) in picks {
        let name = rows.schema_ref().field(column).name();
        let arrays: Vec<&dyn Array> = donors.iter().chain([rows]).map(|batch| batch[name.as_str()].as_ref()).collect();
        columns[column] = interleave(&arrays, &picks)?;
    }
    Ok(RecordBatch::try_new(rows.schema(), columns)?)
}

/// Fills the unchanged values of the rows that are marked as written, from the table as the last commit left it.
pub fn fill_from_table(
    context: &WriteContext,
    writer: &DataWriter,
    group: &GroupId,
    mut runs: Vec<(RecordBatch, BooleanArray, UnchangedValues)>,
) -> Result<Vec<(RecordBatch, BooleanArray)>> {
    runs.iter_mut().for_each(|(_, written, unchanged_values)| unchanged_values.retain(|row, _| written.value(*row)));
    let (mut donors, mut places) =
        stored_rows(context, writer, group, runs.iter().flat_map(|(.., unchanged_values)| unchanged_values.values()))?;
    if may_repeat_changes(context) && places.values().any(Option::is_none) {
        for (rows, _, unchanged_values) in &mut runs {
            let own_keys = rows[RECORD_KEY].as_string::<i32>();
            for (row, unchanged_value) in
                unchanged_values.iter_mut().filter(|(_, unchanged_value)| places[&unchanged_value.key].is_none())
            {
                unchanged_value.key = own_keys.value(*row).into();
            }
        }
        (donors, places) = stored_rows(
            context,
            writer,
            group,
            runs.iter().flat_map(|(.., unchanged_values)| unchanged_values.values()),
        )?;
    }
    let mut filled = Vec::new();
    for (rows, written, unchanged_values) in runs {
        if unchanged_values.is_empty() {
            filled.push((rows, written));
            continue;
        }
        for start in (0..rows.num_rows()).step_by(FILLED_ROWS) {
            let (count, mut values) = (FILLED_ROWS.min(rows.num_rows() - start), Vec::new());
            for (row, unchanged_value) in unchanged_values.range(start..start + count) {
                let place = places[&unchanged_value.key].ok_or_else(|| no_earlier_version(context, unchanged_value))?;
                values.extend(unchanged_value.columns.iter().map(|column| (*column, row - start, place)));
            }
            filled.push((patch(&rows.slice(start, count), &donors, &values)?, written.slice(start, count)));
        }
    }
    Ok(filled)
}

/// Whether a change of key whose old row is gone, and whose new row is stored, is one that was sent again.
/// The new row then has the values. With a filter, it could be another row, and the old one never stored.
pub fn may_repeat_changes(context: &WriteContext) -> bool {
    !context.spec.is_reloadable && !context.spec.drops_rows
}

type Found = (Vec<RecordBatch>, HashMap<Arc<str>, Option<RowAddress>>);

/// A row is in `group` unless its key or partition has changed. Then the keys of the other groups are searched.
fn stored_rows<'a>(
    context: &WriteContext,
    writer: &DataWriter,
    group: &GroupId,
    unchanged_values: impl Iterator<Item = &'a UnchangedValue> + Clone,
) -> Result<Found> {
    let mut places: HashMap<_, _> =
        unchanged_values.clone().map(|unchanged_value| (unchanged_value.key.clone(), None)).collect();
    let (mut donors, mut missing) = (Vec::new(), places.len());
    if missing == 0 {
        return Ok((donors, places));
    }
    let columns: BTreeSet<_> =
        unchanged_values.flat_map(|unchanged_value| unchanged_value.columns.iter().copied()).chain([0]).collect();
    let columns = Arc::new(context.keyed_columns.project(&Vec::from_iter(columns))?);
    let reader = SliceReader::new(writer.table.clone(), &writer.schema, columns)?;
    let keys_only = reader.with_output(writer.schema.select([RECORD_KEY])?);
    let others = writer.view.latest_slices().filter(|slice| slice.group != *group);
    for slice in writer.view.slice(group, InstantTime::MAX).into_iter().chain(others) {
        let wanted = |rows: &RecordBatch, places: &HashMap<Arc<str>, Option<RowAddress>>| -> Vec<bool> {
            let keys = rows[RECORD_KEY].as_string::<i32>();
            (0..keys.len()).map(|row| places.get(keys.value(row)) == Some(&None)).collect()
        };
        let mut has_any = slice.group == *group;
        for keys in (!has_any).then(|| keys_only.read(slice.clone())).into_iter().flatten() {
            has_any |= wanted(&keys?, &places).contains(&true);
        }
        for rows in has_any.then(|| reader.read(slice)).into_iter().flatten() {
            let rows = rows?;
            let rows = filter_record_batch(&rows, &wanted(&rows, &places).into())?;
            for (row, key) in rows[RECORD_KEY].as_string::<i32>().iter().enumerate() {
                let place = places.get_mut(key.unwrap_or_default());
                missing -= usize::from(place.is_some_and(|place| place.replace((donors.len(), row)).is_none()));
            }
            donors.extend((rows.num_rows() > 0).then_some(rows));
            if missing == 0 {
                return Ok((donors, places));
            }
        }
    }
    Ok((donors, places))
}

/// Why an update cannot be filled.
pub fn not_stored(context: &WriteContext, unchanged_value: &UnchangedValue) -> String {
    let column = unchanged_value.columns.first().map_or("", |column| context.keyed_columns.field(*column).name());
    format!(
        "an update of the key {:?} leaves out the column `{column}` as unchanged, and the table has no such row to \
         take it from; {ADVICE}",
        unchanged_value.key
    )
}

/// The error for an update that cannot be filled. A database has the value still, and loads the table.
pub fn no_earlier_version(context: &WriteContext, unchanged_value: &UnchangedValue) -> Error {
    let why = not_stored(context, unchanged_value);
    match context.spec.is_reloadable {
        true => Error::Stale(format!("it will be loaded again, because {why}")),
        false => Error::Input(format!(
            "{why}, and load the table again. `on_error: dead_letter` in the source sets such updates aside"
        )),
    }
}

//! The times and the record keys of the versions in a table that has history.
//!
//! The current version of a row is stored under the row's key, so the index, moves and unchanged values work as in any
//! table. A change stores a copy of that version under another key, with the time at which it ended.

use arrow::array::{Array, ArrayRef, AsArray, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::DataType;

use crate::base::change::Op;
use crate::base::error::Result;
use crate::hudi::kept_rows::validity_type;
use crate::hudi::schema::conform_array;

/// Why a record is bad that has neither of the times.
pub const NO_TIME: &str = "the record does not tell when it was changed, which `history` needs; \
                           name a column with that time in `ordering`";

/// Whether an ordering column of this type gives versions their times.
pub fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(..) | DataType::Date32)
}

/// When each change took effect. A row has its `ordering` value if that is a time, and a delete its source's time.
pub fn start_times(
    ops: &[Op],
    ordering: Option<&ArrayRef>,
    of_source: Option<&TimestampMicrosecondArray>,
) -> Result<TimestampMicrosecondArray> {
    let own = ordering.filter(|values| is_time(values.data_type()));
    let own = own.map(|values| conform_array(values, &validity_type())).transpose()?;
    let at = |times: Option<&TimestampMicrosecondArray>, row| {
        times.filter(|times| times.is_valid(row)).map(|times| times.value(row))
    };
    let start = |(row, op): (usize, &Op)| {
        let (own, of_source) = (at(own.as_ref().map(AsArray::as_primitive), row), at(of_source, row));
        if *op == Op::Upsert { own.or(of_source) } else { of_source.or(own) }
    };
    let starts: TimestampMicrosecondArray = ops.iter().enumerate().map(start).collect();
    Ok(starts.with_data_type(validity_type()))
}

/// For each change, the key of its row followed by its own place in the source, which `position_key` spells.
pub fn closed_keys(keys: &StringArray, position_key: impl Fn(usize, &mut String)) -> Vec<String> {
    let closed_key = |row| {
        let mut key = format!("{}@", keys.value(row));
        position_key(row, &mut key);
        key
    };
    (0..keys.len()).map(closed_key).collect()
}

//! The event times of which a view has all input. It passes on only the rows that depend on nothing else.

use arrow::array::{Array, AsArray, BooleanArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use serde::{Deserialize, Serialize};

use super::delta::Delta;
use crate::base::error::Result;
use crate::sql::plan::{Micros, TimeColumn};

/// The values of a column of timestamps or dates.
pub fn micros_of(times: &dyn Array) -> Result<Int64Array> {
    let zone = if let DataType::Timestamp(_, zone) = times.data_type() { zone.clone() } else { None };
    let exact = cast(times, &DataType::Timestamp(TimeUnit::Microsecond, zone))?;
    Ok(cast(&exact, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

/// What a view is given of its inputs, and which part of the result it is to give.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// In order, and apart. Each has its first and its last time.
    pub ranges: Vec<(Micros, Micros)>,
    /// It also has the rows without a time.
    pub has_nulls: bool,
    /// Another view gives the rows of the result whose input begins at this time or later.
    pub results_before: Micros,
}

impl Default for Coverage {
    fn default() -> Self {
        Self::from(Micros::MIN, true)
    }
}

impl Coverage {
    /// Of all times from this one on.
    pub fn from(first: Micros, has_nulls: bool) -> Self {
        Self { ranges: vec![(first, Micros::MAX)], has_nulls, results_before: Micros::MAX }
    }

    /// Whether one range has all times from `first` to `last`.
    fn has_all(&self, first: Micros, last: Micros) -> bool {
        let later = self.ranges.partition_point(|(start, _)| *start <= first);
        later > 0 && last <= self.ranges[later - 1].1
    }

    /// Whether it has an input row of this time.
    pub fn has(&self, time: Option<Micros>) -> bool {
        time.map_or(self.has_nulls, |time| self.has_all(time, time))
    }

    /// The rows that are right, by any of these columns.
    pub(super) fn complete_rows(&self, delta: Delta, columns: &[TimeColumn]) -> Result<Delta> {
        self.rows_before(delta, columns, Micros::MAX)
    }

    /// Those rows of a result that this view is to give.
    pub(super) fn own_rows(&self, delta: Delta, column: TimeColumn) -> Result<Delta> {
        self.rows_before(delta, &[column], self.results_before)
    }

    fn rows_before(&self, delta: Delta, columns: &[TimeColumn], end: Micros) -> Result<Delta> {
        if *self == Self::default() {
            return Ok(delta);
        }
        let mut is_kept = vec![false; delta.diffs.len()];
        for TimeColumn { column, reach } in columns {
            for (is_kept, time) in is_kept.iter_mut().zip(&micros_of(delta.rows.column(*column))?) {
                *is_kept |= time.map_or(self.has_nulls, |time| {
                    let first = time.saturating_add(reach.least);
                    first < end && self.has_all(first, time.saturating_add(reach.most))
                });
            }
        }
        if is_kept.contains(&false) { delta.keep(&BooleanArray::from(is_kept)) } else { Ok(delta) }
    }
}

/// Where a step lies in event time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StepTime {
    /// The latest time among its rows.
    pub newest: Micros,
    /// No row from now on needs the state of steps whose rows were all before this time.
    pub forget_before: Micros,
}

impl Default for StepTime {
    /// That of a view which forgets nothing.
    fn default() -> Self {
        Self { newest: Micros::MAX, forget_before: Micros::MIN }
    }
}

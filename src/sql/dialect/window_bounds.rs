//! The functions that give a row the starts and the ends of its windows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, TimestampMicrosecondArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, IntervalMonthDayNanoType, IntervalUnit};
use datafusion::common::{Result, exec_err, plan_err};
use datafusion::logical_expr::function::{PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{
    ColumnarValue, PartitionEvaluator, ScalarFunctionArgs, ScalarUDF, Signature, Volatility, WindowUDF, WindowUDFImpl,
};

use super::function::{FunctionTypes, ScalarFunction, array};
use super::time::{from_microseconds, length_of, microseconds, temporal_type};

/// Each takes a time, the interval between two windows, the size of one, and an offset.
pub const HOP_STARTS: &str = "__hop_starts";
pub const CUMULATE_ENDS: &str = "__cumulate_ends";

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
/// A row is copied into each of its windows.
const MOST_WINDOWS: i64 = 10_000;

/// Those of `HOP` and `CUMULATE`.
pub fn functions() -> Vec<ScalarUDF> {
    let hop_starts = |call| {
        bounds(call, |time, WindowSizes { step, size, offset }| {
            (floor(time - size, step, offset) + step, floor(time, step, offset))
        })
    };
    let cumulate_ends = |call| {
        bounds(call, |time, WindowSizes { step, size, offset }| {
            let start = floor(time, size, offset);
            (floor(time, step, start) + step, start + size)
        })
    };
    let functions = [
        ScalarFunction { name: HOP_STARTS, types: bounds_types, invoke: hop_starts },
        ScalarFunction { name: CUMULATE_ENDS, types: bounds_types, invoke: cumulate_ends },
    ];
    functions.map(ScalarFunction::into_nullable_udf).into()
}

/// Those of `SESSION`.
pub fn window_functions() -> [WindowUDF; 2] {
    let bound = |is_end| SessionBound { is_end, signature: Signature::user_defined(Volatility::Immutable) };
    [false, true].map(|is_end| WindowUDF::new_from_impl(bound(is_end)))
}

/// In microseconds.
#[derive(Clone, Copy)]
struct WindowSizes {
    step: i64,
    size: i64,
    offset: i64,
}

fn floor(time: i64, length: i64, origin: i64) -> i64 {
    time - (time - origin).rem_euclid(length)
}

fn timestamp_type(given: &DataType) -> Result<DataType> {
    match temporal_type(given) {
        Ok(timestamp @ DataType::Timestamp(..)) => Ok(timestamp),
        _ => plan_err!("a window's DESCRIPTOR must be a timestamp, not {given}"),
    }
}

fn bounds_types(given: &[DataType]) -> FunctionTypes {
    let [time, _, _, _] = given else { return plan_err!("it takes a timestamp and three intervals") };
    let time = timestamp_type(time)?;
    Ok((vec![time.clone(), INTERVAL, INTERVAL, INTERVAL], DataType::new_list(time, true)))
}

/// The microseconds of an interval that is the same for all rows.
fn constant_length(intervals: &dyn Array) -> Result<i64> {
    let intervals = intervals.as_primitive::<IntervalMonthDayNanoType>();
    match intervals.iter().next().flatten() {
        Some(first) if first.months == 0 && intervals.iter().all(|other| other == Some(first)) => length_of(first),
        _ => exec_err!("the intervals of this window must be constants, of days or less"),
    }
}

/// `first_and_last` gives the first and the last bound of a time. Those between them are a step apart.
fn bounds(call: ScalarFunctionArgs, first_and_last: fn(i64, WindowSizes) -> (i64, i64)) -> Result<ColumnarValue> {
    let length = |at: usize| constant_length(&call.args[at].to_array(1)?);
    let sizes = WindowSizes { step: length(1)?, size: length(2)?, offset: length(3)? };
    let is_sane = |length: i64| (1..i64::MAX / 8).contains(&length);
    if !is_sane(sizes.step) || !is_sane(sizes.size) || !is_sane(sizes.offset.saturating_abs().max(1)) {
        return exec_err!("the intervals of a window must be above 0");
    }
    if sizes.size % sizes.step != 0 || sizes.size / sizes.step > MOST_WINDOWS {
        return exec_err!(
            "a window's size must be a multiple of its slide or step, and at most {MOST_WINDOWS} times that"
        );
    }
    let given = array(&call, 0)?;
    let (mut all, mut lengths) = (Vec::new(), Vec::new());
    for time in &microseconds(&given)?.0 {
        let before = all.len();
        if let Some((first, last)) = time.map(|time| first_and_last(time, sizes)) {
            all.extend((first..=last).step_by(sizes.step as usize));
        }
        lengths.push(all.len() - before);
    }
    let values = from_microseconds(all.into(), given.data_type())?.into_array(0)?;
    let item = Arc::new(Field::new_list_field(given.data_type().clone(), true));
    Ok(ColumnarValue::Array(Arc::new(ListArray::try_new(item, OffsetBuffer::from_lengths(lengths), values, None)?)))
}

/// It takes a time and the gap, over rows in the order of that time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct SessionBound {
    is_end: bool,
    signature: Signature,
}

impl WindowUDFImpl for SessionBound {
    fn name(&self) -> &str {
        if self.is_end { "__session_end" } else { "__session_start" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let [time, _] = given else { return plan_err!("it takes a timestamp and an interval") };
        Ok(vec![timestamp_type(time)?, INTERVAL])
    }

    fn field(&self, call: WindowUDFFieldArgs) -> Result<FieldRef> {
        let time = call.get_input_field(0).map_or(DataType::Null, |field| field.data_type().clone());
        Ok(Arc::new(Field::new(call.name(), timestamp_type(&time)?, true)))
    }

    fn partition_evaluator(&self, _: PartitionEvaluatorArgs) -> Result<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(self.clone()))
    }
}

impl PartitionEvaluator for SessionBound {
    /// As in Flink, a row that comes exactly a gap after another is in its session.
    fn evaluate_all(&mut self, arguments: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let gap = if rows == 0 { 1 } else { constant_length(&arguments[1])? };
        if gap <= 0 {
            return exec_err!("the gap of a session must be above 0");
        }
        let (times, _) = microseconds(&arguments[0])?;
        let mut bounds = Vec::with_capacity(rows);
        for session in times.values().chunk_by(|one, next| next.saturating_sub(*one) <= gap) {
            let bound = if self.is_end { session[session.len() - 1].saturating_add(gap) } else { session[0] };
            bounds.extend(std::iter::repeat_n(bound, session.len()));
        }
        let bounds = TimestampMicrosecondArray::new(bounds.into(), times.nulls().cloned());
        from_microseconds(bounds, arguments[0].data_type())?.into_array(rows)
    }
}

//! Functions of dates and times that work in all the years 1 to 9999. DataFusion's count in nanoseconds.

use std::str::FromStr;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{Array, ArrayRef, AsArray, TimestampMicrosecondArray};
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::compute::{CastOptions, DatePart, cast_with_options};
use arrow::datatypes::{
    DataType, Decimal128Type, DurationMicrosecondType, Float64Type, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, IntervalUnit, TimeUnit, TimestampMicrosecondType,
};
use chrono::format::{Parsed, StrftimeItems};
use chrono::{DateTime, Datelike, Days, Months, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone, Timelike};
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue, exec_datafusion_err, exec_err, plan_err};
use datafusion::functions::datetime;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, ScalarFunctionArgs, ScalarUDF, Volatility, binary_expr,
    cast,
};

use super::function::{FunctionTypes, ScalarFunction, array};
use super::patterns;

const MICROSECOND: TimeUnit = TimeUnit::Microsecond;
const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
const SECOND_MICROS: i64 = 1_000_000;
const DAY_MICROS: i64 = 86_400 * SECOND_MICROS;
/// The days of a month, when intervals are compared.
const MONTH_DAYS: i64 = 30;

const TO_TIMESTAMP: ScalarFunction =
    ScalarFunction { name: "to_timestamp", types: seconds_or_text_types, invoke: seconds_or_text_to_timestamp };

/// The length of an interval.
const DURATION: ScalarFunction = ScalarFunction {
    name: "duration",
    types: |_| Ok((vec![INTERVAL], DataType::Duration(MICROSECOND))),
    invoke: interval_length,
};

/// Those that take the place of DataFusion's.
pub fn functions() -> Vec<ScalarUDF> {
    let functions = [
        ScalarFunction { name: "date_trunc", types: date_trunc_types, invoke: date_trunc },
        ScalarFunction { name: "datetrunc", types: date_trunc_types, invoke: date_trunc },
        ScalarFunction { name: "date_bin", types: date_bin_types, invoke: date_bin },
        TO_TIMESTAMP,
        ScalarFunction {
            name: "to_timestamp_seconds",
            types: |given| count_or_text_types(given, TimeUnit::Second),
            invoke: count_or_text_to_timestamp,
        },
        ScalarFunction {
            name: "to_timestamp_millis",
            types: |given| count_or_text_types(given, TimeUnit::Millisecond),
            invoke: count_or_text_to_timestamp,
        },
        ScalarFunction {
            name: "to_timestamp_micros",
            types: |given| count_or_text_types(given, MICROSECOND),
            invoke: count_or_text_to_timestamp,
        },
        patterns::TO_CHAR,
        patterns::DATE_FORMAT,
    ];
    functions.into_iter().map(|function| function.into_udf(Volatility::Immutable)).collect()
}

/// A call of `to_timestamp`.
pub fn to_timestamp(arguments: Vec<Expr>) -> Expr {
    TO_TIMESTAMP.into_udf(Volatility::Immutable).call(arguments)
}

/// The type that a function takes a timestamp, a time, a date or a text as.
pub fn temporal_type(given: &DataType) -> Result<DataType> {
    match given {
        DataType::Timestamp(TimeUnit::Nanosecond, zone) => Ok(DataType::Timestamp(MICROSECOND, zone.clone())),
        DataType::Timestamp(..) | DataType::Time32(_) | DataType::Time64(_) => Ok(given.clone()),
        DataType::Date32 | DataType::Date64 | DataType::Null => Ok(DataType::Timestamp(MICROSECOND, None)),
        text if text.is_string() => Ok(DataType::Timestamp(MICROSECOND, None)),
        other => plan_err!("it takes a timestamp, a date or a time, not {other}"),
    }
}

fn strict_cast(values: &dyn Array, data_type: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(values, data_type, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// Timestamps or times of day in microseconds, and their zone.
pub fn microseconds(values: &dyn Array) -> Result<(TimestampMicrosecondArray, Tz)> {
    let (exact, zone) = match values.data_type() {
        DataType::Timestamp(_, zone) => (DataType::Timestamp(MICROSECOND, zone.clone()), zone.as_deref()),
        _ => (DataType::Time64(MICROSECOND), None),
    };
    let counts = strict_cast(&strict_cast(values, &exact)?, &DataType::Int64)?;
    Ok((counts.as_primitive::<Int64Type>().reinterpret_cast(), zone.unwrap_or("+00:00").parse()?))
}

/// The opposite of [`microseconds`], for timestamps.
pub fn from_microseconds(values: TimestampMicrosecondArray, data_type: &DataType) -> Result<ColumnarValue> {
    let zone = if let DataType::Timestamp(_, zone) = data_type { zone.clone() } else { None };
    Ok(strict_cast(&values.with_timezone_opt(zone), data_type)?.into())
}

/// The time that a timestamp is in a zone.
pub fn in_zone(micros: i64, zone: Tz) -> Result<DateTime<Tz>> {
    Ok(DateTime::from_timestamp_micros(micros).ok_or_else(out_of_range)?.with_timezone(&zone))
}

/// The error for a time that no calendar has.
pub fn out_of_range() -> DataFusionError {
    exec_datafusion_err!("the timestamp is out of range")
}

fn date_trunc_types(given: &[DataType]) -> FunctionTypes {
    let [_, value] = given else { return plan_err!("date_trunc takes a unit and a timestamp") };
    let value = temporal_type(value)?;
    Ok((vec![DataType::Utf8, value.clone()], value))
}

fn date_trunc(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    if !matches!(call.return_type(), DataType::Timestamp(..)) {
        return datetime::date_trunc().invoke_with_args(call);
    }
    let ColumnarValue::Scalar(ScalarValue::Utf8(Some(name))) = &call.args[0] else {
        return exec_err!("the unit of date_trunc must be a constant, such as 'day'");
    };
    let unit = DatePart::from_str(&name.to_lowercase()).ok();
    let (values, zone) = microseconds(&array(&call, 1)?)?;
    let is_utc =
        matches!(call.return_type(), DataType::Timestamp(_, zone) if zone.as_deref().is_none_or(|zone| zone == "UTC"));
    let floor = |length: i64| values.unary(|micros| micros.wrapping_sub(micros.rem_euclid(length)));
    let truncated = match unit {
        Some(DatePart::Microsecond) => floor(1),
        Some(DatePart::Millisecond) => floor(1000),
        Some(DatePart::Second) => floor(SECOND_MICROS),
        Some(DatePart::Minute) => floor(60 * SECOND_MICROS),
        Some(DatePart::Hour) if is_utc => floor(3600 * SECOND_MICROS),
        Some(DatePart::Day) if is_utc => floor(DAY_MICROS),
        Some(
            unit @ (DatePart::Hour
            | DatePart::Day
            | DatePart::Week
            | DatePart::Month
            | DatePart::Quarter
            | DatePart::Year),
        ) => values.try_unary(|micros| truncate(in_zone(micros, zone)?, unit).ok_or_else(out_of_range))?,
        _ => {
            return exec_err!(
                "date_trunc has no unit '{name}', only microsecond, millisecond, second, minute, hour, day, week, \
                 month, quarter and year"
            );
        }
    };
    from_microseconds(truncated, call.return_type())
}

fn truncate(time: DateTime<Tz>, unit: DatePart) -> Option<i64> {
    let date = time.date_naive();
    let first_day = match unit {
        DatePart::Week => date.checked_sub_days(Days::new(date.weekday().num_days_from_monday().into()))?,
        DatePart::Month => date.with_day(1)?,
        DatePart::Quarter => date.with_day(1)?.with_month0(date.month0() / 3 * 3)?,
        DatePart::Year => date.with_ordinal(1)?,
        _ => date,
    };
    let start = first_day.and_hms_opt(if unit == DatePart::Hour { time.hour() } else { 0 }, 0, 0)?;
    let zone = time.timezone();
    let candidates = zone.from_local_datetime(&start);
    // A time that comes twice is taken with the value's own offset. One that is skipped ends where the gap does.
    let with_own_offset = candidates.latest().filter(|later| later.offset().fix() == time.offset().fix());
    if let Some(start) = with_own_offset.or(candidates.earliest()) {
        return Some(start.timestamp_micros());
    }
    let day_before = zone.from_local_datetime(&start.checked_sub_days(Days::new(1))?).latest()?;
    Some(day_before.checked_add_signed(TimeDelta::days(1))?.timestamp_micros())
}

fn date_bin_types(given: &[DataType]) -> FunctionTypes {
    let ([_, value] | [_, value, _]) = given else {
        return plan_err!("date_bin takes an interval, a timestamp and perhaps an origin");
    };
    let value = temporal_type(value)?;
    let origin = match &value {
        DataType::Timestamp(_, zone) => DataType::Timestamp(MICROSECOND, zone.clone()),
        time => time.clone(),
    };
    let mut arguments = vec![INTERVAL, value.clone(), origin];
    arguments.truncate(given.len());
    Ok((arguments, value))
}

fn date_bin(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    if !matches!(call.return_type(), DataType::Timestamp(..)) {
        return datetime::date_bin().invoke_with_args(call);
    }
    let origin = match call.args.get(2) {
        None => Some(0),
        Some(ColumnarValue::Scalar(ScalarValue::TimestampMicrosecond(origin, _))) => *origin,
        Some(_) => return exec_err!("the origin of date_bin must be a constant"),
    };
    let ColumnarValue::Scalar(ScalarValue::IntervalMonthDayNano(stride)) = call.args[0] else {
        return exec_err!("the interval of date_bin must be a constant");
    };
    let (Some(stride), Some(origin)) = (stride, origin) else {
        return Ok(ScalarValue::try_new_null(call.return_type())?.into());
    };
    let (values, _) = microseconds(&array(&call, 1)?)?;
    let length = length_of(IntervalMonthDayNano { months: 0, ..stride })?;
    let binned = match (stride.months, length) {
        (0, 1..) => values.try_unary(|micros| bin_by_length(micros, origin, length).ok_or_else(out_of_range))?,
        (months @ 1.., 0) => {
            values.try_unary(|micros| bin_by_months(micros, origin, months).ok_or_else(out_of_range))?
        }
        _ => return exec_err!("the interval of date_bin must be above zero, and either whole months or without any"),
    };
    from_microseconds(binned, call.return_type())
}

fn bin_by_length(micros: i64, origin: i64, length: i64) -> Option<i64> {
    micros.checked_sub(micros.checked_sub(origin)?.rem_euclid(length))
}

fn bin_by_months(micros: i64, origin: i64, stride: i32) -> Option<i64> {
    let value = DateTime::from_timestamp_micros(micros)?;
    let origin = DateTime::from_timestamp_micros(origin)?;
    let start_after = |months: i32| match months < 0 {
        true => origin.checked_sub_months(Months::new(months.unsigned_abs())),
        false => origin.checked_add_months(Months::new(months.unsigned_abs())),
    };
    let months = (value.year() - origin.year()) * 12 + value.month() as i32 - origin.month() as i32;
    let months = months.checked_sub(months.rem_euclid(stride))?;
    let mut start = start_after(months)?;
    if start > value {
        start = start_after(months.checked_sub(stride)?)?;
    }
    Some(start.timestamp_micros())
}

fn count_or_text_types(given: &[DataType], unit: TimeUnit) -> FunctionTypes {
    let arguments = match given {
        [text, ..] if text.is_string() => vec![DataType::Utf8; given.len()],
        [number] if number.is_numeric() => vec![DataType::Int64],
        [value, ..] if value.is_temporal() || value.is_null() => given.to_vec(),
        _ => return plan_err!("it takes a number, a timestamp, or a text and its formats"),
    };
    Ok((arguments, DataType::Timestamp(unit, None)))
}

fn count_or_text_to_timestamp(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let arguments = (0..call.args.len()).map(|at| array(&call, at)).collect::<Result<Vec<_>>>()?;
    let Some(texts) = arguments[0].as_string_opt::<i32>() else {
        return Ok(strict_cast(&arguments[0], call.return_type())?.into());
    };
    let mut timestamps = Vec::with_capacity(texts.len());
    for (row, text) in texts.iter().enumerate() {
        let Some(text) = text else {
            timestamps.push(None);
            continue;
        };
        let mut parsed = (arguments.len() == 1).then(|| Ok(string_to_datetime(&chrono::Utc, text)?.naive_utc()));
        for formats in arguments[1..].iter().filter(|formats| formats.is_valid(row)) {
            if parsed.as_ref().is_none_or(Result::is_err) {
                parsed = Some(parse_with_format(text, formats.as_string::<i32>().value(row)));
            }
        }
        timestamps.push(parsed.transpose()?.map(|time| time.and_utc().timestamp_micros()));
    }
    from_microseconds(timestamps.into(), call.return_type())
}

/// Gives the time in UTC. The format is strftime's, and may end in ` %Z` for the name of a zone.
fn parse_with_format(text: &str, format: &str) -> Result<NaiveDateTime> {
    let parse = || {
        let (text, format, zone) = match format.trim_end().strip_suffix(" %Z") {
            Some(format) => {
                let (text, zone) = text.trim_end().rsplit_once(' ')?;
                (text, format, Some(zone.parse::<Tz>().ok()?))
            }
            None if format.contains("%Z") => return None,
            None => (text, format, None),
        };
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, text, StrftimeItems::new(format)).ok()?;
        if let Some(zone) = zone {
            return Some(parsed.to_datetime_with_timezone(&zone).ok()?.naive_utc());
        }
        if let Ok(time) = parsed.to_datetime() {
            return Some(time.naive_utc());
        }
        if let Ok(time) = parsed.to_naive_datetime_with_offset(0) {
            return Some(time);
        }
        let time =
            NaiveTime::from_hms_opt(parsed.hour_div_12().unwrap_or(0) * 12 + parsed.hour_mod_12().unwrap_or(0), 0, 0)?;
        Some(parsed.to_naive_date().ok()?.and_time(time))
    };
    parse().ok_or_else(|| exec_datafusion_err!("'{text}' does not have the strftime format '{format}'"))
}

fn seconds_or_text_types(given: &[DataType]) -> FunctionTypes {
    let result = DataType::Timestamp(MICROSECOND, None);
    match given {
        [float] if float.is_floating() => Ok((vec![DataType::Float64], result)),
        [number] if number.is_numeric() => Ok((vec![DataType::Decimal128(18, 6)], result)),
        _ => count_or_text_types(given, MICROSECOND),
    }
}

fn seconds_or_text_to_timestamp(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let values = array(&call, 0)?;
    let timestamps: TimestampMicrosecondArray = match values.data_type() {
        DataType::Float64 => {
            let micros =
                values.as_primitive::<Float64Type>().unary::<_, Float64Type>(|seconds| (seconds * 1e6).round());
            strict_cast(&micros, &DataType::Int64)?.as_primitive::<Int64Type>().reinterpret_cast()
        }
        // It has 18 digits, and six of them after the point.
        DataType::Decimal128(..) => {
            values.as_primitive::<Decimal128Type>().unary::<_, TimestampMicrosecondType>(|micros| micros as i64)
        }
        _ => return count_or_text_to_timestamp(call),
    };
    from_microseconds(timestamps, call.return_type())
}

/// The microseconds of an interval, in which a month has 30 days.
pub fn length_of(interval: IntervalMonthDayNano) -> Result<i64> {
    let days = i64::from(interval.months) * MONTH_DAYS + i64::from(interval.days);
    let micros = days.checked_mul(DAY_MICROS).and_then(|micros| micros.checked_add(interval.nanoseconds / 1000));
    micros.ok_or_else(|| exec_datafusion_err!("the interval is too long"))
}

fn interval_length(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let intervals = array(&call, 0)?;
    let intervals = intervals.as_primitive::<IntervalMonthDayNanoType>();
    Ok(ColumnarValue::Array(Arc::new(intervals.try_unary::<_, DurationMicrosecondType, _>(length_of)?)))
}

/// Has intervals compared by their lengths. Arrow compares months first, then days, and then the rest.
pub fn compare_by_length(compared: &mut [&mut Expr], schema: &DFSchema) -> Result<()> {
    let types = compared.iter().map(|expr| expr.get_type(schema)).collect::<Result<Vec<_>>>()?;
    if !types.iter().any(|own| matches!(own, DataType::Interval(_) | DataType::Duration(_))) {
        return Ok(());
    }
    for (expr, own) in compared.iter_mut().zip(types) {
        let value = std::mem::take(&mut **expr);
        **expr = match own {
            DataType::Interval(_) | DataType::Utf8 => {
                DURATION.into_udf(Volatility::Immutable).call(vec![cast(value, INTERVAL)])
            }
            DataType::Duration(_) => cast(value, DataType::Duration(MICROSECOND)),
            _ => value,
        };
    }
    Ok(())
}

/// A date with days, a time of day or hours added. DataFusion counts these in nanoseconds, or drops the hours.
pub fn add_to_date(sum: &BinaryExpr, schema: &DFSchema) -> Result<Option<Expr>> {
    let (date, amount) = match sum.op {
        Operator::Plus if sum.right.get_type(schema)? == DataType::Date32 => (&sum.right, &sum.left),
        Operator::Plus | Operator::Minus if sum.left.get_type(schema)? == DataType::Date32 => (&sum.left, &sum.right),
        _ => return Ok(None),
    };
    let has_hours = matches!(
        amount.as_literal(),
        Some(ScalarValue::IntervalMonthDayNano(Some(interval))) if interval.nanoseconds != 0
    );
    let amount_type = amount.get_type(schema)?;
    let (date, amount) = (date.as_ref().clone(), amount.as_ref().clone());
    if amount_type.is_integer() {
        let days = cast(cast(date, DataType::Int32), DataType::Int64);
        let days = binary_expr(days, sum.op, cast(amount, DataType::Int64));
        return Ok(Some(cast(cast(days, DataType::Int32), DataType::Date32)));
    }
    let amount = match amount_type {
        DataType::Time32(_) | DataType::Time64(_) => {
            let micros = cast(cast(amount, DataType::Time64(MICROSECOND)), DataType::Int64);
            cast(micros, DataType::Duration(MICROSECOND))
        }
        DataType::Duration(_) => cast(amount, DataType::Duration(MICROSECOND)),
        _ if has_hours => amount,
        _ => return Ok(None),
    };
    Ok(Some(binary_expr(cast(date, DataType::Timestamp(MICROSECOND, None)), sum.op, amount)))
}

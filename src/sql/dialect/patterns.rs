//! `to_char` with Postgres's patterns, and `date_format` with Java's. Both take strftime's too.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{AsArray, StringBuilder};
use arrow::datatypes::DataType;
use chrono::format::{Item, StrftimeItems};
use chrono::{DateTime, Datelike, Offset, Timelike};
use datafusion::common::{Result, exec_datafusion_err, plan_datafusion_err, plan_err};
use datafusion::functions::datetime;
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs};

use super::function::{FunctionTypes, ScalarFunction, array};
use super::time::{in_zone, microseconds, temporal_type};

/// `to_char`, which writes a date or a time by a pattern of Postgres.
pub const TO_CHAR: ScalarFunction = ScalarFunction { name: "to_char", types, invoke: |call| format(call, postgres) };
/// `date_format`, which writes a date or a time by a pattern of Java, as Flink does.
pub const DATE_FORMAT: ScalarFunction =
    ScalarFunction { name: "date_format", types, invoke: |call| format(call, java) };

type Time = DateTime<Tz>;
type Syntax = fn(&str) -> Result<Vec<Part>, String>;

#[derive(Clone)]
enum Part {
    Text(String),
    /// With the least number of digits.
    Number(fn(&Time) -> i64, usize),
    /// So many digits of the second.
    Fraction(u32),
    /// A strftime field, its letter case, and the width that blanks fill it to.
    Name(&'static str, Case, usize),
    /// The zone's offset as a strftime field, or this text for UTC.
    Offset(&'static str, Option<&'static str>),
    Strftime(Vec<Item<'static>>),
}

#[derive(Clone, Copy)]
enum Case {
    Upper,
    Lower,
    Unchanged,
}

fn types(given: &[DataType]) -> FunctionTypes {
    let value = match given {
        [duration @ DataType::Duration(_), _] => duration.clone(),
        [value, _] => temporal_type(value)?,
        _ => return plan_err!("it takes a timestamp and a pattern"),
    };
    Ok((vec![value, DataType::Utf8], DataType::Utf8))
}

/// Refuses a constant pattern of this function that every row would fail for.
pub fn check(function: &str, value: &DataType, pattern: &Expr) -> Result<()> {
    let syntax = if function == TO_CHAR.name { postgres } else { java };
    match pattern.as_literal().and_then(|pattern| pattern.try_as_str()?) {
        Some(pattern) if !matches!(value, DataType::Duration(_)) => parse(pattern, syntax).map(drop),
        _ => Ok(()),
    }
}

fn parse(pattern: &str, syntax: Syntax) -> Result<Vec<Part>> {
    let parts = if pattern.contains('%') { strftime(pattern) } else { syntax(pattern) };
    let parts = parts.map_err(|why| plan_datafusion_err!("the pattern '{pattern}' {why}"))?;
    let is_field = |part: &Part| match part {
        Part::Text(_) => false,
        Part::Strftime(items) => items.iter().any(|item| matches!(item, Item::Numeric(..) | Item::Fixed(_))),
        _ => true,
    };
    if !parts.iter().any(is_field) {
        return plan_err!("the pattern '{pattern}' has no field, so every value would give the same text");
    }
    Ok(parts)
}

fn format(call: ScalarFunctionArgs, syntax: Syntax) -> Result<ColumnarValue> {
    if matches!(call.args[0].data_type(), DataType::Duration(_)) {
        return datetime::to_char().invoke_with_args(call);
    }
    let (values, zone) = microseconds(&array(&call, 0)?)?;
    let patterns = array(&call, 1)?;
    let mut texts = StringBuilder::new();
    let mut last_pattern = None;
    let mut parts = Vec::new();
    for (micros, pattern) in values.iter().zip(patterns.as_string::<i32>()) {
        let (Some(micros), Some(pattern)) = (micros, pattern) else {
            texts.append_null();
            continue;
        };
        if last_pattern != Some(pattern) {
            parts = parse(pattern, syntax)?;
            last_pattern = Some(pattern);
        }
        let time = in_zone(micros, zone)?;
        for part in &parts {
            let written = write_part(&mut texts, part, &time);
            written.map_err(|_| exec_datafusion_err!("the pattern '{pattern}' cannot be used to write a time"))?;
        }
        texts.append_value("");
    }
    Ok(ColumnarValue::Array(Arc::new(texts.finish())))
}

fn write_part(out: &mut impl Write, part: &Part, time: &Time) -> std::fmt::Result {
    match *part {
        Part::Text(ref text) => out.write_str(text),
        Part::Number(value, width) => write!(out, "{:0width$}", value(time)),
        Part::Fraction(digits) => write!(out, "{:01$}", time.nanosecond() / 10u32.pow(9 - digits), digits as usize),
        Part::Name(field, case, width) => {
            let mut name = time.format(field).to_string();
            match case {
                Case::Upper => name.make_ascii_uppercase(),
                Case::Lower => name.make_ascii_lowercase(),
                Case::Unchanged => {}
            }
            write!(out, "{name:width$}")
        }
        Part::Offset(_, Some(utc)) if time.offset().fix().local_minus_utc() == 0 => out.write_str(utc),
        Part::Offset(field, _) => write!(out, "{}", time.format(field)),
        Part::Strftime(ref items) => write!(out, "{}", time.format_with_items(items.iter())),
    }
}

fn strftime(pattern: &str) -> Result<Vec<Part>, String> {
    let items = StrftimeItems::new(pattern).parse_to_owned();
    let items = items.map_err(|_| "has a `%` that begins no field of strftime".to_owned())?;
    Ok(vec![Part::Strftime(items)])
}

const YEAR: fn(&Time) -> i64 = |time| time.year().into();
const YEAR_OF_CENTURY: fn(&Time) -> i64 = |time| time.year().rem_euclid(100).into();
const QUARTER: fn(&Time) -> i64 = |time| time.quarter().into();
const MONTH: fn(&Time) -> i64 = |time| time.month().into();
const DAY: fn(&Time) -> i64 = |time| time.day().into();
const DAY_OF_YEAR: fn(&Time) -> i64 = |time| time.ordinal().into();
const HOUR: fn(&Time) -> i64 = |time| time.hour().into();
const HOUR_OF_HALF_DAY: fn(&Time) -> i64 = |time| time.hour12().1.into();
const MINUTE: fn(&Time) -> i64 = |time| time.minute().into();
const SECOND: fn(&Time) -> i64 = |time| time.second().into();

/// A name comes before those that begin it.
const POSTGRES_FIELDS: &[(&str, Part)] = &[
    ("YYYY", Part::Number(YEAR, 4)),
    ("YY", Part::Number(YEAR_OF_CENTURY, 2)),
    ("IYYY", Part::Number(|time| time.iso_week().year().into(), 4)),
    ("IW", Part::Number(|time| time.iso_week().week().into(), 2)),
    ("ID", Part::Number(|time| time.weekday().number_from_monday().into(), 1)),
    ("Q", Part::Number(QUARTER, 1)),
    ("MONTH", Part::Name("%B", Case::Unchanged, 9)),
    ("MON", Part::Name("%b", Case::Unchanged, 0)),
    ("MM", Part::Number(MONTH, 2)),
    ("WW", Part::Number(|time| (time.ordinal0() / 7 + 1).into(), 2)),
    ("W", Part::Number(|time| (time.day0() / 7 + 1).into(), 1)),
    ("DAY", Part::Name("%A", Case::Unchanged, 9)),
    ("DY", Part::Name("%a", Case::Unchanged, 0)),
    ("DDD", Part::Number(DAY_OF_YEAR, 3)),
    ("DD", Part::Number(DAY, 2)),
    ("D", Part::Number(|time| time.weekday().number_from_sunday().into(), 1)),
    ("HH24", Part::Number(HOUR, 2)),
    ("HH12", Part::Number(HOUR_OF_HALF_DAY, 2)),
    ("HH", Part::Number(HOUR_OF_HALF_DAY, 2)),
    ("MI", Part::Number(MINUTE, 2)),
    ("SSSSS", Part::Number(|time| time.num_seconds_from_midnight().into(), 1)),
    ("SSSS", Part::Number(|time| time.num_seconds_from_midnight().into(), 1)),
    ("SS", Part::Number(SECOND, 2)),
    ("MS", Part::Fraction(3)),
    ("US", Part::Fraction(6)),
    ("FF1", Part::Fraction(1)),
    ("FF2", Part::Fraction(2)),
    ("FF3", Part::Fraction(3)),
    ("FF4", Part::Fraction(4)),
    ("FF5", Part::Fraction(5)),
    ("FF6", Part::Fraction(6)),
    ("AM", Part::Name("%p", Case::Unchanged, 0)),
    ("PM", Part::Name("%p", Case::Unchanged, 0)),
    ("TZH:TZM", Part::Offset("%:z", None)),
];

fn postgres(pattern: &str) -> Result<Vec<Part>, String> {
    if pattern.contains("MM") && pattern.contains("mm") {
        return Err("has the month twice; minutes are MI, and date_format takes Java's patterns".into());
    }
    let mut parts = Vec::new();
    let mut rest = pattern;
    while let Some(first) = rest.chars().next() {
        if let Some(quoted) = rest.strip_prefix('"') {
            let (text, after) = quoted.split_once('"').ok_or("lacks a closing `\"`")?;
            parts.push(Part::Text(text.to_owned()));
            rest = after;
        } else if first.is_ascii_alphabetic() {
            let (field, after) = postgres_field(rest)?;
            parts.push(field);
            rest = after;
        } else {
            parts.push(Part::Text(first.to_string()));
            rest = &rest[first.len_utf8()..];
        }
    }
    Ok(parts)
}

/// The field that a text begins with, and what follows it.
fn postgres_field(text: &str) -> Result<(Part, &str), String> {
    let unpadded = text.strip_prefix("FM").or(text.strip_prefix("fm"));
    let text = unpadded.unwrap_or(text);
    let begins = |name: &str| text.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let Some((name, field)) = POSTGRES_FIELDS.iter().find(|(name, _)| begins(name)) else {
        return Err(format!("has no field of to_char at `{text}`; put plain text in double quotes"));
    };
    let (written, after) = text.split_at(name.len());
    let case = match written {
        _ if written == *name => Case::Upper,
        _ if written.starts_with(char::is_lowercase) => Case::Lower,
        _ => Case::Unchanged,
    };
    let width = |width: usize| if unpadded.is_some() { 0 } else { width };
    let field = match *field {
        Part::Number(value, digits) => Part::Number(value, width(digits)),
        Part::Name(name, _, letters) => Part::Name(name, case, width(letters)),
        ref other => other.clone(),
    };
    Ok((field, after))
}

fn java(pattern: &str) -> Result<Vec<Part>, String> {
    let mut parts = Vec::new();
    let mut rest = pattern;
    let mut is_quoted = false;
    while let Some(first) = rest.chars().next() {
        let mut length = first.len_utf8();
        if rest.starts_with("''") {
            parts.push(Part::Text("'".into()));
            length = 2;
        } else if first == '\'' {
            is_quoted = !is_quoted;
        } else if first.is_ascii_alphabetic() && !is_quoted {
            length = rest.len() - rest.trim_start_matches(first).len();
            parts.push(java_field(&rest[..length])?);
        } else {
            parts.push(Part::Text(first.to_string()));
        }
        rest = &rest[length..];
    }
    if is_quoted {
        return Err("lacks a closing `'`".into());
    }
    Ok(parts)
}

/// `letters` is one letter, perhaps repeated.
fn java_field(letters: &str) -> Result<Part, String> {
    let count = letters.len();
    Ok(match (letters.as_bytes()[0], count) {
        (b'y' | b'u', 2) => Part::Number(YEAR_OF_CENTURY, 2),
        (b'y' | b'u', 1..=4) => Part::Number(YEAR, count),
        (b'Q', 1..=2) => Part::Number(QUARTER, count),
        (b'M' | b'L', 1..=2) => Part::Number(MONTH, count),
        (b'M' | b'L', 3) => Part::Name("%b", Case::Unchanged, 0),
        (b'M' | b'L', 4) => Part::Name("%B", Case::Unchanged, 0),
        (b'd', 1..=2) => Part::Number(DAY, count),
        (b'D', 1..=3) => Part::Number(DAY_OF_YEAR, count),
        (b'E', 1..=3) => Part::Name("%a", Case::Unchanged, 0),
        (b'E', 4) => Part::Name("%A", Case::Unchanged, 0),
        (b'a', 1) => Part::Name("%p", Case::Unchanged, 0),
        (b'H', 1..=2) => Part::Number(HOUR, count),
        (b'h', 1..=2) => Part::Number(HOUR_OF_HALF_DAY, count),
        (b'm', 1..=2) => Part::Number(MINUTE, count),
        (b's', 1..=2) => Part::Number(SECOND, count),
        (b'S', 1..=9) => Part::Fraction(count as u32),
        (b'X', 2) => Part::Offset("%z", Some("Z")),
        (b'X', 3) => Part::Offset("%:z", Some("Z")),
        (b'Z', 1..=3) | (b'x', 2) => Part::Offset("%z", None),
        (b'x', 3) => Part::Offset("%:z", None),
        (b'Y', _) => return Err("has the year of the week; write yyyy, or use to_char for Postgres's patterns".into()),
        _ => return Err(format!("has `{letters}`, which is no field of date_format; put plain text in single quotes")),
    })
}

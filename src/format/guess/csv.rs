//! Finds the delimiter and the header of CSV whose columns nobody has named.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use super::header::is_header;
use super::{Guess, MAX_COLUMNS, Sample, Value, records, too_many_columns};
use crate::format::csv::{CsvDialect, DELIMITERS, unnamed};
use crate::format::framing::Framing;
use crate::format::{Format, NOT_UTF8, normal_name};

/// The values of one record, without their quotes.
pub type CsvFields<'a> = Vec<Cow<'a, str>>;

/// The records that have any value.
fn rows(text: &[u8], is_all: bool, delimiter: u8) -> Vec<CsvFields<'_>> {
    let dialect = CsvDialect { delimiter, quote: b'"' };
    let split = |record| {
        let mut fields = Vec::new();
        dialect.split(str::from_utf8(record).ok()?, &mut fields).ok()?;
        Some(fields.into_iter().map(|(value, _)| value).collect::<CsvFields>())
    };
    records(Framing::Csv(dialect), text, is_all).filter_map(split).filter(|fields| filled(fields) > 0).collect()
}

fn filled(fields: &CsvFields) -> usize {
    fields.iter().filter(|value| !value.trim().is_empty()).count()
}

/// How many rows have the most usual number of fields above one, and that number.
fn usual_width(rows: &[CsvFields]) -> (usize, usize) {
    let mut counts = BTreeMap::<usize, usize>::new();
    rows.iter().filter(|fields| fields.len() > 1).for_each(|fields| *counts.entry(fields.len()).or_default() += 1);
    counts.into_iter().map(|(width, rows)| (rows, width)).max().unwrap_or((0, 1))
}

/// Whether the values count up from 0 or 1.
fn are_row_numbers(values: &[Value]) -> bool {
    let is_number = |value: &Value, number: usize| matches!(value, Value::Field(text) if text.parse() == Ok(number));
    (0..2).any(|first| values.iter().zip(first..).all(|(value, number)| is_number(value, number)))
}

/// Guesses from the start of a CSV file, or from all of it if `is_all`. A `has_header` of `None` is guessed too.
pub fn guess(text: &[u8], is_all: bool, has_header: Option<bool>) -> Result<Guess, String> {
    if text.contains(&0) || str::from_utf8(text).is_err_and(|error| error.error_len().is_some()) {
        return Err(format!("{NOT_UTF8}; give `init` a copy in UTF-8"));
    }
    let by_delimiter = DELIMITERS.into_iter().rev().map(|delimiter| (delimiter, rows(text, is_all, delimiter)));
    let (delimiter, mut rows) = by_delimiter.max_by_key(|(_, rows)| usual_width(rows)).unwrap_or_default();
    let width = usual_width(&rows).1;
    // A header of very many columns may not even end within the sample.
    let first_line = text.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    let is_too_wide = |delimiter| memchr::memchr_iter(delimiter, first_line).count() >= MAX_COLUMNS;
    if width > MAX_COLUMNS || (rows.is_empty() && DELIMITERS.into_iter().any(is_too_wide)) {
        return Err(too_many_columns());
    }
    // What is above it is a title.
    let first = rows.iter().position(|fields| fields.len() >= width && filled(fields) > (width / 2).min(1));
    rows.drain(..first.ok_or("it is neither JSON, Parquet nor Avro, and has no line that could head CSV")?);
    let is_headless = !has_header
        .or_else(|| is_header(&rows[0], &rows[1..]))
        .ok_or("its first line could be a header or a row; say which with `--header true` or `--header false`")?;
    let names: Vec<_> = match is_headless {
        true => (0..width).map(unnamed).collect(),
        false => rows.remove(0).iter().map(|name| name.trim().to_owned()).collect(),
    };
    let mut sample = Sample { rows: rows.len(), columns: Vec::new() };
    let mut taken = HashSet::new();
    for (at, mut name) in names.into_iter().enumerate() {
        let values = rows.iter().filter_map(|fields| fields.get(at)).filter(|value| !value.trim().is_empty());
        let values: Vec<_> = values.cloned().map(Value::Field).collect();
        if name.is_empty() {
            match at {
                _ if values.is_empty() => continue,
                // Data frames write their row numbers so.
                0 if are_row_numbers(&values) => {
                    log::warn!("the first column has no name and only counts the rows, so it is left out");
                    continue;
                }
                0 => name = unnamed(at),
                _ => {
                    return Err(format!(
                        "its header has no name for column {}; add one, or remove the lines above the real header",
                        at + 1
                    ));
                }
            }
        }
        if !taken.insert(normal_name(&name)) {
            return Err(format!("its header names the column `{name}` twice; rename one"));
        }
        sample.columns.push((name, values));
    }
    Ok(Guess {
        schema: Some(sample.typed(delimiter == b';')),
        headless_delimiter: is_headless.then_some(delimiter.into()),
        ..Guess::of(Format::Csv)
    })
}

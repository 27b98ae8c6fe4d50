//! Tells change events from plain JSON, and gathers the fields of that.

use std::collections::HashMap;

use jiter::Peek;

use super::{Guess, MAX_COLUMNS, Sample, Value, too_many_columns};
use crate::format::Format;
use crate::format::event::{debezium, pick};
use crate::format::json::{JsonError, members, parser, skip};

/// How many values of each field a sample is to have.
const VALUES_OF_FIELD: usize = 1000;
const MAX_SAMPLE_BYTES: usize = 16 << 20;

/// The records that first show each field, wherever in the files they are.
#[derive(Default)]
pub struct JsonSample {
    records: Vec<Vec<u8>>,
    bytes: usize,
    /// For each field, how many values the records have. A null counts only as the first.
    values: HashMap<Vec<u8>, usize>,
}

impl JsonSample {
    /// Keeps the record if it is `in_head` or adds to what is known. Says whether there is room for more.
    pub fn offer(&mut self, record: &[u8], in_head: bool) -> bool {
        let mut is_kept = in_head && !record.is_empty();
        for (name, value) in members(record).unwrap_or_default() {
            match self.values.get_mut(name) {
                Some(count) if *count >= VALUES_OF_FIELD || value == b"null" => continue,
                Some(count) => *count += 1,
                None => _ = self.values.insert(name.to_vec(), 1),
            }
            is_kept = true;
        }
        if is_kept {
            self.bytes += record.len();
            self.records.push(record.to_vec());
        }
        self.bytes < MAX_SAMPLE_BYTES
    }

    /// Guesses the format and the columns from the records that were kept.
    pub fn guess(&self) -> Result<Guess, String> {
        guess(self.records.iter().map(Vec::as_slice))
    }
}

/// An event's format, and its row if it does not name its table.
fn event(record: &[u8]) -> Option<(Format, Option<&[u8]>)> {
    let (_, payload) = debezium::unwrap(record, &[]).ok()?;
    match pick(payload, ["op", "after", "source", "type", "database", "table", "data"]).ok()? {
        [Some(_), Some(after @ [b'{', ..]), source, ..] => {
            let table = source.and_then(|source| pick(source, ["table"]).ok()?[0]);
            Some((Format::DebeziumJson, table.is_none().then_some(after)))
        }
        [.., Some(_), Some(_), Some(_), Some([b'[', ..])] => Some((Format::CanalJson, None)),
        [.., Some(_), Some(_), Some(_), Some([b'{', ..])] => Some((Format::MaxwellJson, None)),
        _ => None,
    }
}

/// Guesses the format of JSON records, and their columns unless they are change events that name their table.
pub fn guess<'a>(records: impl Iterator<Item = &'a [u8]>) -> Result<Guess, String> {
    let mut objects: Vec<_> = records.collect();
    let events: Vec<_> = objects.iter().filter_map(|record| event(record)).collect();
    let format = match events.first() {
        Some((format, None)) => return Ok(Guess::of(*format)),
        Some((format, Some(_))) => {
            objects = events.iter().filter_map(|(_, row)| *row).collect();
            *format
        }
        None => Format::Json,
    };
    let (mut sample, mut first_error) = (Sample::default(), None);
    let mut places = HashMap::new();
    for object in objects {
        match fields(object) {
            Ok(fields) => sample.add(fields, &mut places),
            Err(error) => _ = first_error.get_or_insert_with(|| error.describe(object)),
        }
        if sample.columns.len() > MAX_COLUMNS {
            return Err(too_many_columns());
        }
    }
    match (sample.columns.is_empty(), first_error) {
        (true, Some(why)) => Err(format!("its records are not JSON objects: {why}")),
        (true, None) => Err("it has no whole JSON object with a field".into()),
        _ => Ok(Guess { schema: Some(sample.typed(false)), ..Guess::of(format) }),
    }
}

fn fields(object: &[u8]) -> Result<Vec<(String, Option<Value<'_>>)>, JsonError> {
    let (mut jiter, mut fields) = (parser(object), Vec::new());
    let mut key = jiter.next_object()?.map(str::to_owned);
    while let Some(name) = key {
        let value = match jiter.peek()? {
            Peek::String => Some(Value::Text(jiter.known_str()?.to_owned().into())),
            peek => {
                let raw = &object[skip(&mut jiter)?];
                match peek {
                    Peek::Null => None,
                    Peek::True | Peek::False => Some(Value::Boolean),
                    Peek::Object | Peek::Array => Some(Value::Text(String::from_utf8_lossy(raw))),
                    _ => str::from_utf8(raw).ok().map(Value::Number),
                }
            }
        };
        fields.push((name, value));
        key = jiter.next_key()?.map(str::to_owned);
    }
    Ok(fields)
}

impl<'a> Sample<'a> {
    /// `places` has the number of each column.
    pub(super) fn add(&mut self, fields: Vec<(String, Option<Value<'a>>)>, places: &mut HashMap<String, usize>) {
        self.rows += 1;
        for (name, value) in fields {
            match places.get(&name) {
                Some(place) => self.columns[*place].1.extend(value),
                None => {
                    places.insert(name.clone(), self.columns.len());
                    self.columns.push((name, value.into_iter().collect()));
                }
            }
        }
    }
}

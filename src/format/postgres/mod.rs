//! Postgres's rows: the lines of `COPY`, and the tuples of pgoutput.

mod digits;
mod value;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::digits::Digits;
pub use self::value::PostgresType;
use super::column::ColumnBuilder;
use super::special::{ColumnSpecials, Special};
use super::types::Columns;
use super::{ChangeBuilder, Specials, escaped};
use crate::base::change::Op;

const MALFORMED: &str = "the server sent a row that does not match its table";

/// The columns in which one table's rows come.
pub struct TupleLayout {
    /// `None` for a value that is not wanted.
    fields: Vec<Option<Field>>,
    /// For columns that the rows lack.
    defaults: Vec<(Field, String)>,
}

/// A column of a table, by its place in the lake, with its name in the database and its type.
pub type PlacedColumn<'a> = (usize, &'a str, &'a PostgresType);

struct Field {
    /// Among the table's columns.
    column: usize,
    kind: PostgresType,
    is_key: bool,
    name: String,
    specials: ColumnSpecials,
    /// Counts the numbers that are stored as text.
    as_text: Option<Arc<AtomicU64>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Value<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
}

/// The values of a tuple, which begins with their number.
#[derive(Clone)]
struct Tuple<'a> {
    left: u16,
    rest: &'a [u8],
}

impl<'a> Tuple<'a> {
    fn new(bytes: &'a [u8]) -> Option<Self> {
        let (count, rest) = bytes.split_first_chunk()?;
        Some(Self { left: u16::from_be_bytes(*count), rest })
    }
}

impl<'a> Iterator for Tuple<'a> {
    type Item = Value<'a>;

    #[inline]
    fn next(&mut self) -> Option<Value<'a>> {
        self.left = self.left.checked_sub(1)?;
        let value;
        (value, self.rest) = match self.rest.split_first()? {
            (b'n', rest) => (Value::Null, rest),
            (b'u', rest) => (Value::Unchanged, rest),
            (b't', rest) => {
                let (length, rest) = rest.split_first_chunk()?;
                let (text, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
                (Value::Text(text), rest)
            }
            _ => return None,
        };
        Some(value)
    }
}

/// The old and the new tuple of an insert, update or delete, from after its relation's number.
fn tuples(message: &[u8]) -> (Option<Tuple<'_>>, Option<Tuple<'_>>) {
    let Some((b'K' | b'O', rest)) = message.split_first() else { return (None, message.get(1..).and_then(Tuple::new)) };
    let old = Tuple::new(rest);
    let new = old.clone().and_then(|mut old| {
        old.by_ref().for_each(drop);
        Tuple::new(old.rest.strip_prefix(b"N")?)
    });
    (old, new)
}

/// The values of a new tuple. An old one, where it is whole, has those that are unchanged.
fn merged<'a>(mut old: Option<Tuple<'a>>, new: Tuple<'a>) -> impl Iterator<Item = Value<'a>> {
    new.map(move |value| match (value, old.as_mut().and_then(Tuple::next)) {
        (Value::Unchanged, Some(known @ Value::Text(_))) => known,
        _ => value,
    })
}

/// The texts of the new row of an insert or update, from after its relation's number. Any other value is empty.
pub fn new_values(message: &[u8]) -> impl Iterator<Item = &[u8]> {
    tuples(message).1.into_iter().flatten().map(|value| if let Value::Text(text) = value { text } else { &[] })
}

impl TupleLayout {
    /// `table` is a full name, and `columns` and `key` are as in the lake. Rows come in `fields`. In each of the
    /// `absent` columns they get the text that `defaults` has under its name in the lake, if any.
    pub fn new<'a>(
        table: &str,
        (columns, key): (&Columns, &[String]),
        fields: impl Iterator<Item = Option<PlacedColumn<'a>>>,
        (absent, defaults): (&[PlacedColumn], &BTreeMap<String, String>),
        specials: &Specials,
    ) -> Self {
        let field = |(column, name, kind): PlacedColumn| {
            let full_name = format!("{table}.{name}");
            let is_key = key.contains(&columns[column].0);
            let counter = || specials.tally.counter(format!("{full_name}: numbers stored as strings"));
            Field {
                column,
                name: name.into(),
                as_text: (*kind == PostgresType::Digits).then(counter),
                kind: kind.clone(),
                specials: specials.of_column(full_name, is_key),
                is_key,
            }
        };
        let default =
            |column: &PlacedColumn| defaults.get(&columns[column.0].0).map(|text| (field(*column), text.clone()));
        Self {
            fields: fields.map(|column| column.map(field)).collect(),
            defaults: absent.iter().filter_map(default).collect(),
        }
    }

    /// Adds a row that has only the defaults. The layout has no fields.
    pub fn push_defaults(&self, changes: &mut ChangeBuilder) {
        changes.push(|changes| self.push_tuple(changes, std::iter::empty(), Op::Upsert), String::new);
    }

    #[inline(always)]
    fn push_value(&self, changes: &mut ChangeBuilder, field: &Field, text: &[u8]) -> Result<(), String> {
        match field.kind.push_usual(&mut changes.record.columns[field.column], text) {
            Some(()) => Ok(()),
            None => self.push_unusual_value(changes, field, text),
        }
    }

    #[inline(never)]
    fn push_unusual_value(&self, changes: &mut ChangeBuilder, field: &Field, text: &[u8]) -> Result<(), String> {
        if let Some(count) = &field.as_text {
            count.fetch_add(1, Ordering::Relaxed);
        }
        let special = |column: &mut ColumnBuilder, special, text: &str| field.specials.push(column, special, text);
        let pushed = field.kind.push(&mut changes.record.columns[field.column], text, &special);
        pushed.map_err(|why| format!("column `{}`: {why}", changes.record.names[field.column]))
    }

    /// What an old image holds was counted or refused when it was new. It must not hold up the change that fixes it,
    /// so a value that does not fit is null.
    fn push_old_value(&self, changes: &mut ChangeBuilder, field: &Field, text: &[u8]) {
        let special = |column: &mut ColumnBuilder, special: Special, _: &str| {
            field.specials.push_old(column, special);
            Ok(())
        };
        let column = &mut changes.record.columns[field.column];
        let rows = column.len();
        if field.kind.push(column, text, &special).is_err() {
            column.truncate(rows);
        }
    }

    fn push_tuple<'a>(
        &self,
        changes: &mut ChangeBuilder,
        mut values: impl Iterator<Item = Value<'a>>,
        op: Op,
    ) -> Result<(), String> {
        for field in &self.fields {
            let value = values.next().ok_or(MALFORMED)?;
            let Some(field) = field else { continue };
            match value {
                Value::Text(text) if op == Op::Upsert => self.push_value(changes, field, text)?,
                Value::Text(text) => self.push_old_value(changes, field, text),
                Value::Unchanged if op == Op::Upsert => changes.keep(field.column),
                _ => {}
            }
        }
        for (field, text) in &self.defaults {
            match op {
                Op::Upsert => self.push_value(changes, field, text.as_bytes())?,
                _ => self.push_old_value(changes, field, text.as_bytes()),
            }
        }
        changes.end_row(op);
        Ok(())
    }

    /// `message` is an insert, update or delete, from after its relation's number.
    pub fn push_change(&self, changes: &mut ChangeBuilder, message: &[u8]) {
        let (old, new) = tuples(message);
        let write = |changes: &mut ChangeBuilder| match (old.clone(), new.clone()) {
            (old, Some(new)) => {
                old.clone().map_or(Ok(()), |old| self.push_tuple(changes, old, Op::Before))?;
                self.push_tuple(changes, merged(old, new), Op::Upsert)
            }
            (Some(old), None) => self.push_tuple(changes, old, Op::Delete),
            (None, None) => Err(MALFORMED.into()),
        };
        changes.push(write, || self.as_json(new.clone().or(old.clone()).into_iter().flatten()));
    }

    /// The columns whose values a change leaves out.
    pub fn unchanged(&self, message: &[u8]) -> Vec<usize> {
        let (old, Some(new)) = tuples(message) else { return Vec::new() };
        let values = merged(old, new).zip(&self.fields);
        values
            .filter(|(value, _)| *value == Value::Unchanged)
            .filter_map(|(_, field)| Some(field.as_ref()?.column))
            .collect()
    }

    /// The texts of the new row's key. `None` if there is no new row, or it lacks one of them.
    pub fn new_key(&self, message: &[u8]) -> Option<Vec<String>> {
        let (old, new) = tuples(message);
        let values = merged(old, new?).zip(&self.fields);
        let in_key = values.filter(|(_, field)| field.as_ref().is_some_and(|field| field.is_key));
        let text = |value| if let Value::Text(text) = value { str::from_utf8(text).ok() } else { None };
        in_key.map(|(value, _)| text(value).map(str::to_owned)).collect()
    }

    /// `lines` are whole lines of `COPY` in its text format.
    pub fn push_lines(&self, changes: &mut ChangeBuilder, lines: &[u8]) {
        let (mut start, mut unescaped) = (0, Vec::new());
        let has_escapes = memchr::memchr(b'\\', lines).is_some();
        for end in memchr::memchr_iter(b'\n', lines) {
            let line = &lines[std::mem::replace(&mut start, end + 1)..end];
            let write = |changes: &mut ChangeBuilder| {
                let mut rest = Some(line);
                for field in self.fields.iter().flatten() {
                    let tail = rest.ok_or(MALFORMED)?;
                    let tab = next_tab(tail);
                    rest = tab.map(|tab| &tail[tab + 1..]);
                    match &tail[..tab.unwrap_or(tail.len())] {
                        b"\\N" => {}
                        text if has_escapes && text.contains(&b'\\') => {
                            self.push_value(changes, field, unescape(text, &mut unescaped))?
                        }
                        text => self.push_value(changes, field, text)?,
                    }
                }
                changes.end_row(Op::Upsert);
                Ok(())
            };
            changes.push(write, || {
                let texts = line.split(|byte| *byte == b'\t');
                let texts: Vec<_> =
                    texts.map(|text| (text != b"\\N").then(|| unescape(text, &mut Vec::new()).to_vec())).collect();
                self.as_json(texts.iter().map(|text| text.as_deref().map_or(Value::Null, Value::Text)))
            });
        }
    }

    fn as_json<'a>(&self, values: impl Iterator<Item = Value<'a>>) -> String {
        let entry = |(field, value): (&Option<Field>, Value)| match value {
            Value::Text(text) => Some((field.as_ref()?.name.clone(), escaped(text).into())),
            Value::Null => Some((field.as_ref()?.name.clone(), serde_json::Value::Null)),
            Value::Unchanged => None,
        };
        serde_json::Value::Object(self.fields.iter().zip(values).filter_map(entry).collect()).to_string()
    }
}

/// Most values are too short for a call to `memchr` to pay, so the first bytes are searched a word at a time.
#[inline(always)]
fn next_tab(text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let mut passed = 0;
    for word in text.as_chunks().0.iter().take(5) {
        let zeroed = u64::from_le_bytes(*word) ^ (ONES * u64::from(b'\t'));
        let tabs = zeroed.wrapping_sub(ONES) & !zeroed & (ONES << 7);
        if tabs != 0 {
            return Some(passed + tabs.trailing_zeros() as usize / 8);
        }
        passed += 8;
    }
    memchr::memchr(b'\t', &text[passed..]).map(|at| passed + at)
}

fn unescape<'a>(mut text: &[u8], plain: &'a mut Vec<u8>) -> &'a [u8] {
    plain.clear();
    while let Some(at) = memchr::memchr(b'\\', text).filter(|at| at + 1 < text.len()) {
        plain.extend_from_slice(&text[..at]);
        let letter = text[at + 1];
        plain.push(b"btnvfr".iter().position(|known| *known == letter).map_or(letter, |index| 8 + index as u8));
        text = &text[at + 2..];
    }
    plain.extend_from_slice(text);
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_tab_is_found_among_any_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let byte = |rng: &mut fastrand::Rng| if rng.bool() { rng.u8(..24) } else { rng.u8(..) };
            let text: Vec<_> = (0..rng.usize(..70)).map(|_| byte(&mut rng)).collect();
            assert_eq!(next_tab(&text), text.iter().position(|byte| *byte == b'\t'), "{text:?}");
        }
    }
}

//! JSON straight into column builders, led by the schema. No tree is built.

use std::ops::Range;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};

use super::column::{Column, Record, Scalar, Values};
use super::types::Type;
use super::{Conventions, NOT_UTF8, excerpt, find_name};

/// How deep jiter follows a value that it skips.
const MAX_NESTING: usize = 200;

pub enum JsonError {
    Syntax(JiterError),
    Value(String),
}

impl From<JiterError> for JsonError {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

impl From<String> for JsonError {
    fn from(reason: String) -> Self {
        Self::Value(reason)
    }
}

impl JsonError {
    fn within(self, name: &str) -> Self {
        match self {
            Self::Value(reason) => Self::Value(format!("column `{name}`: {reason}")),
            syntax => syntax,
        }
    }

    pub fn describe(self, text: &[u8]) -> String {
        match self {
            Self::Value(reason) => reason,
            Self::Syntax(_) if std::str::from_utf8(text).is_err() => NOT_UTF8.into(),
            Self::Syntax(JiterError {
                error_type: JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded),
                ..
            }) => {
                format!("the JSON nests more than {MAX_NESTING} deep")
            }
            Self::Syntax(JiterError { error_type, index }) => {
                let (before, after) = text.split_at(index.min(text.len()));
                let character = String::from_utf8_lossy(before).chars().count() + 1;
                let near = if after.is_empty() { "its end".into() } else { excerpt(&String::from_utf8_lossy(after)) };
                format!("the record is not one JSON object: {error_type} at character {character}, near {near}")
            }
        }
    }
}

pub fn parser(text: &[u8]) -> Jiter<'_> {
    Jiter::new(text).with_allow_inf_nan()
}

/// Passes over the next value, and says where it was.
pub fn skip(jiter: &mut Jiter) -> Result<Range<usize>, JiterError> {
    let peek = jiter.peek()?;
    let start = jiter.current_index();
    jiter.known_skip(peek)?;
    Ok(start..jiter.current_index())
}

impl Record {
    /// The column that a key means. Keys mostly come in the order of the schema, so `likely` is tried first.
    #[inline]
    fn column_for(&mut self, key: &[u8], likely: usize) -> Option<usize> {
        if self.names.get(likely).is_some_and(|name| name.as_bytes() == key) {
            return Some(likely);
        }
        let names = &self.names;
        *self.spellings.entry_ref(key).or_insert_with(|| {
            let quoted = [b"\"", key, b"\""].concat();
            find_name(names.iter().map(String::as_str), Jiter::new(&quoted).next_str().ok()?)
        })
    }

    /// Calls `each` at the value of every key that means a column, until it returns `false`.
    /// Returns how many such keys it met.
    #[inline]
    pub fn each_field(
        &mut self,
        jiter: &mut Jiter,
        mut each: impl FnMut(&mut Jiter, usize, &mut Column) -> Result<bool, JsonError>,
    ) -> Result<usize, JsonError> {
        let (mut likely, mut found) = (0, 0);
        let mut key = jiter.next_object_bytes()?;
        while let Some(name) = key {
            match self.column_for(name, likely) {
                Some(index) => {
                    (likely, found) = (index + 1, found + 1);
                    if !each(jiter, index, &mut self.columns[index])
                        .map_err(|error| error.within(&self.names[index]))?
                    {
                        break;
                    }
                }
                None => jiter.next_skip()?,
            }
            key = jiter.next_key_bytes()?;
        }
        Ok(found)
    }

    /// Reads an object as row `row`. `wanted` picks the columns to fill, and `seen` hears where their values were.
    pub fn push_object(
        &mut self,
        jiter: &mut Jiter,
        row: usize,
        conventions: &Conventions,
        wanted: impl Fn(usize) -> bool,
        mut seen: impl FnMut(usize, Range<usize>),
    ) -> Result<(), JsonError> {
        let found = self.each_field(jiter, |jiter, index, column| {
            if !wanted(index) {
                jiter.next_skip()?;
                return Ok(true);
            }
            let peek = jiter.peek()?;
            let start = jiter.current_index();
            column.push_field(jiter, peek, row, conventions)?;
            seen(index, start..jiter.current_index());
            Ok(true)
        })?;
        if found == 0 {
            return Err(format!(
                "the record has none of the columns ({}); check `schema` and `format`",
                self.names.join(", ")
            )
            .into());
        }
        self.end_row(row);
        Ok(())
    }
}

impl Column {
    #[inline]
    fn push_field(
        &mut self,
        jiter: &mut Jiter,
        peek: Peek,
        row: usize,
        conventions: &Conventions,
    ) -> Result<(), JsonError> {
        if self.len() > row {
            return Err("the record gives it twice".to_owned().into());
        }
        self.push_json(jiter, peek, conventions)
    }

    pub fn push_json(&mut self, jiter: &mut Jiter, peek: Peek, conventions: &Conventions) -> Result<(), JsonError> {
        match peek {
            Peek::Null => {
                jiter.known_null()?;
                self.push_null();
            }
            Peek::String => self.push(Scalar::Text(jiter.known_str()?), conventions)?,
            Peek::True | Peek::False => self.push(Scalar::Boolean(jiter.known_bool(peek)?), conventions)?,
            Peek::Array | Peek::Object => self.push_nested(jiter, peek, conventions)?,
            _ => {
                let digits = jiter.known_number_bytes(peek)?;
                match (&self.ty, &mut self.values, small_integer(digits)) {
                    (Type::Bigint, Values::Long(values), Some(number)) => values.push(number),
                    (Type::Int, Values::Int(values), Some(number)) if let Ok(number) = number.try_into() => {
                        values.push(number)
                    }
                    _ => return Ok(self.push(Scalar::Number(&String::from_utf8_lossy(digits)), conventions)?),
                }
                self.end_value(true);
            }
        }
        Ok(())
    }

    fn push_nested(&mut self, jiter: &mut Jiter, peek: Peek, conventions: &Conventions) -> Result<(), JsonError> {
        let row = self.len();
        match (&mut self.values, peek) {
            (Values::List(_, items), Peek::Array) => {
                let mut next = jiter.known_array()?;
                while let Some(peek) = next {
                    items.push_json(jiter, peek, conventions)?;
                    next = jiter.array_step()?;
                }
            }
            (Values::Map(_, pair), Peek::Object) => {
                let mut keys = foldhash::HashSet::default();
                let mut next = jiter.known_object()?;
                while let Some(key) = next {
                    if !keys.insert(key.to_owned()) {
                        return Err(format!("the map gives the key {} twice", excerpt(key)).into());
                    }
                    pair[0].push(Scalar::Text(key), conventions)?;
                    let peek = jiter.peek()?;
                    pair[1].push_json(jiter, peek, conventions)?;
                    next = jiter.next_key()?;
                }
            }
            (Values::Struct(record), Peek::Object) => {
                record.each_field(jiter, |jiter, _, column| {
                    let peek = jiter.peek()?;
                    column.push_field(jiter, peek, row, conventions).map(|()| true)
                })?;
            }
            _ => {
                let start = skip(jiter)?.start;
                let text = std::str::from_utf8(jiter.slice_to_current(start)).or(Err(NOT_UTF8.to_owned()))?;
                return match self.ty {
                    Type::String => Ok(self.push(Scalar::Text(text), conventions)?),
                    _ => Err(self.refusal(text, "does not fit").into()),
                };
            }
        }
        self.end_value(true);
        Ok(())
    }
}

#[inline]
fn small_integer(digits: &[u8]) -> Option<i64> {
    if digits.len() > 18 {
        return None;
    }
    digits.iter().try_fold(0, |number, digit| digit.is_ascii_digit().then(|| number * 10 + i64::from(digit - b'0')))
}

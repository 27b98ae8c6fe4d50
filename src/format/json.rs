//! JSON straight into column builders, led by the schema. No tree is built.

use std::ops::Range;

use foldhash::HashMap;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};

use super::column::{ColumnBuilder, RecordBuilder, Scalar, Values};
use super::encoding::{Encoding, variable_decimal};
use super::types::{Type, lake_name};
use super::{Conventions, LooseNames, NOT_UTF8, excerpt};

/// How deep jiter follows a value that it skips.
const MAX_NESTING: usize = 200;

/// Why a record is refused: it is not JSON, or a value in it cannot be taken.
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

    /// The reason for a reject. `text` is the record, in which a syntax error is located.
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

/// A parser that also takes `NaN` and `Infinity` as numbers.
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

/// The name, still escaped, and the value of a member of an object.
pub type JsonMember<'a> = (&'a [u8], &'a [u8]);

/// The members of an object, in their order. Fails if other text follows the object.
pub fn members(object: &[u8]) -> Result<Vec<JsonMember<'_>>, JsonError> {
    let (mut jiter, mut members) = (parser(object), Vec::with_capacity(16));
    let mut key = jiter.next_object_bytes()?;
    while let Some(name) = key {
        // The same bytes, but borrowed from the text rather than from the parser.
        let name = &object[name.as_ptr().addr() - object.as_ptr().addr()..][..name.len()];
        members.push((name, &object[skip(&mut jiter)?]));
        key = jiter.next_key_bytes()?;
    }
    jiter.finish()?;
    Ok(members)
}

/// The text of each item of an array.
pub fn items(array: &[u8]) -> Result<Vec<&[u8]>, JsonError> {
    let (mut jiter, mut items) = (parser(array), Vec::new());
    let mut next = jiter.next_array()?;
    while next.is_some() {
        items.push(&array[skip(&mut jiter)?]);
        next = jiter.array_step()?;
    }
    Ok(items)
}

/// The text of a string, given with or without its quotes.
pub fn unescaped(string: &[u8]) -> String {
    let quoted = if string.starts_with(b"\"") { string.to_vec() } else { [b"\"", string, b"\""].concat() };
    Jiter::new(&quoted).next_str().map_or_else(|_| String::from_utf8_lossy(string).into_owned(), str::to_owned)
}

/// The columns of a record by their names.
#[derive(Default)]
pub struct NameIndex {
    exact: HashMap<String, usize>,
    loose: LooseNames,
}

impl NameIndex {
    fn new(names: &[String]) -> Self {
        let places = || names.iter().map(String::as_str).zip(0..names.len());
        // Of two columns with one name, the first counts.
        let exact = places().rev().map(|(name, column)| (name.to_owned(), column)).collect();
        Self { exact, loose: LooseNames::new(places()) }
    }
}

impl RecordBuilder {
    /// The column that a key means. Keys mostly come in the order of the schema, so `likely` is tried first.
    #[inline]
    pub fn column_for(&mut self, key: &[u8], likely: usize) -> Option<usize> {
        if self.names.get(likely).is_some_and(|name| name.as_bytes() == key) {
            return Some(likely);
        }
        match self.spellings.get(key) {
            Some(column) => *column,
            None => {
                let column = self.column_named(&unescaped(key));
                self.spellings.insert(key.to_vec(), column);
                column
            }
        }
    }

    /// The column that a name means: an exact match, or else the only loose one, unless the record `is_exact`.
    pub fn column_named(&self, name: &str) -> Option<usize> {
        if let Some(Some(column)) = self.spellings.get(name.as_bytes()) {
            return Some(*column);
        }
        let index = self.index.get_or_init(|| NameIndex::new(&self.names));
        let exact = index.exact.get(name).copied();
        if exact.is_some() || self.is_exact {
            return exact;
        }
        let loose = index.loose.find(name);
        if loose.is_some() || !self.is_nested {
            return loose;
        }
        index.exact.get(&lake_name(name)).copied()
    }

    /// Calls `each` at the value of every key that means a column, until it returns `false`.
    /// Returns how many such keys it met.
    #[inline]
    pub fn each_field(
        &mut self,
        jiter: &mut Jiter,
        mut each: impl FnMut(&mut Jiter, usize, &mut ColumnBuilder) -> Result<bool, JsonError>,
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
}

impl ColumnBuilder {
    /// Appends the next value as that of row `row`. Fails if the record has given the column a value already.
    #[inline]
    pub fn push_field(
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

    /// Appends the next value. A special value, such as an infinite date, is treated as `special_values` says.
    #[inline]
    pub fn push_json(&mut self, jiter: &mut Jiter, peek: Peek, conventions: &Conventions) -> Result<(), JsonError> {
        let start = jiter.current_index();
        self.push_ordinary(jiter, peek, conventions)
            .or_else(|error| self.push_special(jiter.slice_to_current(start), error))
    }

    /// The same for an old image, whose special values are neither counted nor refused.
    pub fn push_old_json(&mut self, jiter: &mut Jiter, peek: Peek, conventions: &Conventions) -> Result<(), JsonError> {
        let start = jiter.current_index();
        let Err(error) = self.push_ordinary(jiter, peek, conventions) else { return Ok(()) };
        let text = String::from_utf8_lossy(jiter.slice_to_current(start));
        match (self.specials.clone(), self.special(text.trim_matches('"')), &error) {
            (Some(specials), Some(special), JsonError::Value(_)) => {
                specials.push_old(self, special);
                Ok(())
            }
            _ => self.push_special(text.as_bytes(), error),
        }
    }

    /// Appends the next value by the column's encoding, and refuses a special value like any that does not fit.
    #[inline]
    pub fn push_ordinary(&mut self, jiter: &mut Jiter, peek: Peek, conventions: &Conventions) -> Result<(), JsonError> {
        match self.encoding {
            Encoding::Plain | Encoding::Debezium => self.push_plain(jiter, peek, conventions),
            _ => self.push_encoded(jiter, peek, conventions),
        }
    }

    /// Gives a value that was refused with `error` its second chance.
    #[cold]
    fn push_special(&mut self, json: &[u8], error: JsonError) -> Result<(), JsonError> {
        let text = String::from_utf8_lossy(json);
        let value = text.trim_matches('"');
        match (self.specials.clone(), error) {
            (Some(specials), JsonError::Value(_)) if let Some(special) = self.special(value) => {
                Ok(specials.push(self, special, value)?)
            }
            (_, JsonError::Value(reason))
                if self.encoding == Encoding::Debezium
                    && matches!(self.ty, Type::Decimal { .. })
                    && value.len().is_multiple_of(4)
                    && value.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c)) =>
            {
                Err(format!("{reason}; if it is base64 in that scale, set `decimals: base64` in the source").into())
            }
            (_, error) => Err(error),
        }
    }

    /// Appends the next value as it is written, without decoding it by the column's encoding.
    pub fn push_plain(&mut self, jiter: &mut Jiter, peek: Peek, conventions: &Conventions) -> Result<(), JsonError> {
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
                let digits = (self.encoding == Encoding::Debezium).then(|| variable_decimal(text)).flatten();
                return match self.ty {
                    _ if let Some(digits) = digits => Ok(self.push(Scalar::Number(&digits), conventions)?),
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

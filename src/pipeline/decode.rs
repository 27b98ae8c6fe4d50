//! Lets serde read a [`YamlNode`]. A scalar is text until a field asks for a number or a boolean, so values
//! from variables and from `--set` need no quoting.

use std::fmt::{self, Display};
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, MapAccess, Visitor};

use super::document::{YamlNode, YamlValue};
use super::suggestion;
use crate::base::error::{Error, Result};

/// Serde's error while it reads a node, before or after it has been given a place in the file.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Unplaced(String),
    #[error(transparent)]
    Placed(Error),
}

impl de::Error for Problem {
    fn custom<T: Display>(message: T) -> Self {
        Self::Unplaced(message.to_string())
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        // A missing space or an unquoted comma makes a value part of a key.
        let is_name = key.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c));
        let shown = if is_name { format!(" `{key}`") } else { String::new() };
        Self::Unplaced(format!("unknown key{shown}; {}", key_suggestion(key, known)))
    }

    fn unknown_variant(value: &str, known: &'static [&'static str]) -> Self {
        Self::Unplaced(format!("unknown value `{value}`; {}", suggestion(value, known.iter().copied())))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::Unplaced(format!("`{key}` is missing"))
    }
}

impl YamlNode {
    /// Reads the node as a `T`. A mistake is reported where it was written.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(self).map_err(|problem| self.place_of(problem))
    }

    fn place_of(&self, problem: Problem) -> Error {
        match problem {
            Problem::Unplaced(message) => self.mistake(message),
            Problem::Placed(error) => error,
        }
    }

    /// An error gets the place of the innermost node that it passes through.
    fn placed<T>(&self, result: Result<T, Problem>) -> Result<T, Problem> {
        result.map_err(|problem| Problem::Placed(self.place_of(problem)))
    }

    /// A value in the wrong place may be a password, so it is not shown.
    fn expected<T>(&self, what: &str) -> Result<T, Problem> {
        let found = match &self.value {
            YamlValue::Null => "nothing".into(),
            YamlValue::Text(_) => self.template().map_or("other text".into(), |template| format!("`{template}`")),
            YamlValue::List(_) => "a list".into(),
            YamlValue::Map(_) => "keys and values".into(),
        };
        self.placed(Err(Problem::Unplaced(format!("expected {what}, found {found}"))))
    }

    fn number<T: std::str::FromStr>(&self, what: &str) -> Result<T, Problem> {
        self.text().trim().replace('_', "").parse().or_else(|_| self.expected(what))
    }
}

/// Hands a map to serde, and gives each error the place of its key or value.
struct Entries<'a>(std::slice::Iter<'a, (YamlNode, YamlNode)>, Option<&'a YamlNode>);

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Problem;

    fn next_key_seed<K: de::DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Problem> {
        let Some((key, value)) = self.0.next() else { return Ok(None) };
        self.1 = Some(value);
        key.placed(seed.deserialize(key)).map(Some)
    }

    fn next_value_seed<V: de::DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Problem> {
        let value = self.1.take().ok_or_else(|| Problem::Unplaced("a value has no key".into()))?;
        value.placed(seed.deserialize(value))
    }
}

impl<'de> IntoDeserializer<'de, Problem> for &YamlNode {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for &YamlNode {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.value {
            YamlValue::Null => visitor.visit_unit(),
            YamlValue::Text(text) => visitor.visit_str(text),
            YamlValue::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter())),
            YamlValue::Map(entries) => visitor.visit_map(Entries(entries.iter(), None)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if matches!(self.value, YamlValue::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_bool(self.text().to_lowercase().parse().or_else(|_| self.expected("true or false"))?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_u64(visitor)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_u64(self.number("a whole number")?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_i64(self.number("a whole number")?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_f64(self.number("a number")?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if let YamlValue::Text(text) = &self.value { visitor.visit_str(text) } else { self.expected("a single value") }
    }

    /// `id` and `id, day` are lists too.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let items: Vec<_> = match &self.value {
            YamlValue::Null => Vec::new(),
            YamlValue::Text(text) => text.split(',').map(|item| self.with_text(item.trim())).collect(),
            YamlValue::List(items) => items.clone(),
            YamlValue::Map(_) => return self.expected("a list"),
        };
        visitor.visit_seq(SeqDeserializer::new(items.iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.value {
            YamlValue::Null => visitor.visit_map(MapDeserializer::new(std::iter::empty::<(&YamlNode, &YamlNode)>())),
            YamlValue::Map(_) => self.deserialize_any(visitor),
            _ => self.expected("keys and values"),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Problem> {
        self.deserialize_map(visitor)
    }

    /// A name alone, or a map with that one key.
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, known: &[&str], visitor: V) -> Result<V::Value, Problem> {
        match &self.value {
            YamlValue::Text(text) => {
                let spelled = known.iter().copied().find(|name| name.eq_ignore_ascii_case(text));
                visitor.visit_enum(spelled.unwrap_or(text).into_deserializer()).map_err(|problem| match problem {
                    Problem::Unplaced(_) if spelled.is_none() && self.template().is_none() => {
                        Problem::Unplaced(format!("unknown value; {}", suggestion(text, known.iter().copied())))
                    }
                    other => other,
                })
            }
            YamlValue::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(de::value::MapAccessDeserializer::new(Entries(entries.iter(), None)))
            }
            _ => self.expected(&format!("one of {}", known.join(", "))),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 f32 char str bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct identifier ignored_any
    }
}

/// A map in the order it was written.
#[derive(Clone, schemars::JsonSchema)]
#[schemars(with = "std::collections::BTreeMap<String, T>", description = "")]
pub struct Ordered<T>(pub Vec<(String, T)>);

impl<T> Default for Ordered<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Ordered<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Collect<T> {
            type Value = Ordered<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("keys and values")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Ordered<T>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Ordered)
            }
        }
        deserializer.deserialize_map(Collect(PhantomData))
    }
}

/// Words of other engines, each with the key that does the same here, and that is not spelled like it.
const OTHER_WORDS: [(&str, &str); 7] = [
    ("ttl", "expire"),
    ("precombine", "ordering"),
    ("watermark", "event_time"),
    ("primary", "key"),
    ("filter", "where"),
    ("query", "sql"),
    ("dlq", "on_error"),
];

fn key_suggestion(unknown: &str, known: &[&str]) -> String {
    let is_meant =
        |(word, ours): &&(&str, &str)| unknown.split(['_', '.', '-']).any(|own| own == *word) && known.contains(ours);
    match OTHER_WORDS.iter().find(is_meant) {
        Some((_, ours)) => format!("did you mean `{ours}`?"),
        None => suggestion(unknown, known.iter().copied()),
    }
}

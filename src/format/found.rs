//! A table as messages have shown it so far. It only ever grows, so reading old messages again changes nothing.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::types::{Columns, Type};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FoundTable {
    pub schema: Option<String>,
    pub name: String,
    /// Under the names that messages use, like `key`.
    #[serde(serialize_with = "spell", deserialize_with = "parse")]
    pub columns: Columns,
    pub key: Vec<String>,
}

impl FoundTable {
    pub fn full_name(&self) -> String {
        self.schema.as_ref().map_or_else(|| self.name.clone(), |schema| format!("{schema}.{}", self.name))
    }

    pub fn absorb(&mut self, other: &Self) {
        other.columns.iter().for_each(|(name, ty)| add_column(&mut self.columns, name, ty));
        if self.key.is_empty() {
            self.key.clone_from(&other.key);
        }
    }
}

/// Adds the column, or widens it. Of two types that no table can evolve between, the first stays.
pub fn add_column(columns: &mut Columns, name: &str, ty: &Type) {
    match columns.iter_mut().find(|(known, _)| known == name) {
        Some((_, known)) => widen(known, ty),
        None => columns.push((name.to_owned(), ty.clone())),
    }
}

fn widen(known: &mut Type, new: &Type) {
    match (&mut *known, new) {
        (Type::Int, Type::Bigint) | (Type::Float, Type::Double) => *known = new.clone(),
        (Type::Decimal { precision, scale }, Type::Decimal { precision: wider, scale: same }) if scale == same => {
            *precision = *wider.max(precision)
        }
        (Type::Array(known), Type::Array(new)) | (Type::Map(known), Type::Map(new)) => widen(known, new),
        (Type::Struct(known), Type::Struct(new)) => new.iter().for_each(|(name, ty)| add_column(known, name, ty)),
        _ => {}
    }
}

fn spell<S: Serializer>(columns: &Columns, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(columns.iter().map(|(name, ty)| (name, ty.to_string())))
}

fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Columns, D::Error> {
    let column = |(name, ty): (String, String)| Ok((name, ty.parse().map_err(serde::de::Error::custom)?));
    Vec::deserialize(deserializer)?.into_iter().map(column).collect()
}

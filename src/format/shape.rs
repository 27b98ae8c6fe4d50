//! What a message's own schema says of a value: the type that holds it, and how it is written.

use std::sync::Arc;

use super::column::{ColumnBuilder, Values};
use super::encoding::Encoding;
use super::retype::needs_conversion;
use super::types::{Columns, MAX_DEPTH, Type, lake_names};

/// Under the names that the message uses.
pub type FieldSchemas = Vec<(String, ValueSchema)>;

/// The type and the encoding of a value, and of the values within it.
#[derive(Clone, Debug)]
pub struct ValueSchema {
    pub ty: Type,
    pub encoding: Encoding,
    /// A struct's fields, or the one shape within an array or a map.
    pub parts: FieldSchemas,
    /// Of a field: whether it may be null, and its default as the message would write it.
    pub is_nullable: bool,
    pub default: Option<serde_json::Value>,
    /// Whether MySQL stores it as a BLOB, as it does TEXT, JSON and geometries.
    pub is_blob: bool,
    /// Whether it is a number that only a string can hold.
    pub is_numeric_text: bool,
}

impl From<Type> for ValueSchema {
    fn from(ty: Type) -> Self {
        Self::new(ty, Encoding::Plain)
    }
}

impl ValueSchema {
    /// The schema of a value that has no parts and no default, and is not nullable.
    pub fn new(ty: Type, encoding: Encoding) -> Self {
        Self {
            ty,
            encoding,
            parts: Vec::new(),
            is_nullable: false,
            default: None,
            is_blob: false,
            is_numeric_text: false,
        }
    }

    /// One that no decimal type holds is kept as its digits.
    pub fn decimal(precision: i32, scale: i32, encoding: Encoding) -> Self {
        match (precision.saturating_sub(scale.min(0)).max(scale), scale.max(0)) {
            (precision @ 1..=38, scale) => {
                Self::new(Type::Decimal { precision: precision as u8, scale: scale as u8 }, encoding)
            }
            _ => Self::numeric_text(encoding),
        }
    }

    /// A number that is kept as its digits.
    pub fn numeric_text(encoding: Encoding) -> Self {
        Self { is_numeric_text: true, ..Self::new(Type::String, encoding) }
    }

    /// An array of `item`, or JSON text if a table cannot nest that.
    pub fn array(item: Self) -> Self {
        Self::nested(Type::Array(item.ty.clone().into()), vec![(String::new(), item)])
    }

    /// A map from strings to `value`, or JSON text if a table cannot nest that.
    pub fn map(value: Self) -> Self {
        Self::nested(Type::Map(value.ty.clone().into()), vec![(String::new(), value)])
    }

    /// A struct of `fields`, or JSON text if a table cannot nest that.
    pub fn record(fields: FieldSchemas) -> Self {
        Self::nested(Type::Struct(lake_columns(fields.iter().map(|(name, shape)| (name, &shape.ty)))), fields)
    }

    /// What a table cannot nest is kept as JSON text.
    fn nested(ty: Type, parts: FieldSchemas) -> Self {
        let shape = Self { parts, ..ty.into() };
        if (1..=MAX_DEPTH).contains(&shape.depth()) { shape } else { Type::String.into() }
    }

    fn depth(&self) -> usize {
        self.parts.iter().map(|(_, part)| part.depth() + 1).max().unwrap_or(0)
    }

    /// For a JSON value that no schema describes. A null tells nothing.
    pub fn guess(json: &[u8]) -> Option<Self> {
        Some(match json.first()? {
            b'n' => return None,
            b't' | b'f' => Type::Boolean.into(),
            b'"' | b'[' | b'{' => Type::String.into(),
            _ if json.iter().any(|byte| b".eENI".contains(byte)) => Type::Double.into(),
            _ if String::from_utf8_lossy(json).parse::<i64>().is_ok() => Type::Bigint.into(),
            _ => Self::decimal(38, 0, Encoding::Plain),
        })
    }
}

/// A message's columns in their order, under names that a table can have.
pub fn lake_columns<'a>(written: impl Iterator<Item = (&'a String, &'a Type)> + Clone) -> Columns {
    let names = lake_names(written.clone().map(|(name, _)| name.as_str()));
    names.into_iter().zip(written.map(|(_, ty)| ty.clone())).collect()
}

impl ColumnBuilder {
    /// Calls `each` with this column and all within it.
    pub(super) fn visit(&mut self, each: &mut impl FnMut(&mut ColumnBuilder)) {
        each(self);
        match &mut self.values {
            Values::List(_, items) => items.visit(each),
            Values::Map(_, pair) => pair[1].visit(each),
            Values::Struct(record) => record.columns.iter_mut().for_each(|column| column.visit(each)),
            _ => {}
        }
    }

    /// The values that follow are written as `shape` says. `is_declared` if the pipeline gave the column its type.
    pub(super) fn expect(&mut self, shape: &ValueSchema, is_declared: bool) {
        if needs_conversion(shape, &self.ty, is_declared) {
            self.encoding = Encoding::Retyped;
            self.retyped = Some(Arc::new(shape.clone()));
            return;
        }
        self.encoding = shape.encoding;
        match (&mut self.values, &shape.ty, &shape.parts[..]) {
            (Values::List(_, items), Type::Array(_), [(_, item)]) => items.expect(item, is_declared),
            (Values::Map(_, pair), Type::Map(_), [(_, value)]) => pair[1].expect(value, is_declared),
            (Values::Struct(record), Type::Struct(in_lake), parts) => {
                record.spellings.clear();
                let columns: Vec<_> = in_lake.iter().map(|(name, _)| record.column_named(name)).collect();
                for ((written, part), column) in parts.iter().zip(columns) {
                    if let Some(index) = column {
                        record.spellings.insert(written.clone().into_bytes(), Some(index));
                        record.columns[index].expect(part, is_declared);
                    }
                }
            }
            _ => {}
        }
    }
}

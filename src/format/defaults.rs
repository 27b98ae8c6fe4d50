//! The defaults of Avro fields, for messages whose schema lacks them.

use std::collections::BTreeMap;

use super::Conventions;
use super::column::{ColumnBuilder, Values};
use super::json::parser;
use super::shape::ValueSchema;
use super::types::Type;

/// Adds the defaults of the field at `path` and of those within it, as JSON. The first that a field had stays.
pub fn collect(path: &str, shape: &ValueSchema, defaults: &mut BTreeMap<String, String>) {
    if !defaults.contains_key(path)
        && let Some(json) = plain_default(shape)
    {
        defaults.insert(path.to_owned(), json);
    }
    let mut inner = shape;
    while let (Type::Array(_) | Type::Map(_), [(_, item)]) = (&inner.ty, &inner.parts[..]) {
        inner = item;
    }
    if let Type::Struct(in_lake) = &inner.ty {
        for ((name, _), (_, part)) in in_lake.iter().zip(&inner.parts) {
            collect(&format!("{path}.{name}"), part, defaults);
        }
    }
}

/// The default in a form that needs no schema. One that is no value of its type is none.
fn plain_default(shape: &ValueSchema) -> Option<String> {
    let written = shape.default.as_ref()?.to_string();
    let mut column = ColumnBuilder::new(&shape.ty, 1);
    column.expect(shape, false);
    column.push_text_of_json(&written)?;
    column.into_json().ok()
}

impl ColumnBuilder {
    /// The field of this name in its structs, be they within arrays and maps.
    pub(super) fn field(&mut self, name: &str) -> Option<&mut ColumnBuilder> {
        match &mut self.values {
            Values::List(_, items) => items.field(name),
            Values::Map(_, pair) => pair[1].field(name),
            Values::Struct(record) => record.column_named(name).map(|index| &mut record.columns[index]),
            _ => None,
        }
    }

    /// For a record that does not have this column.
    #[inline]
    pub(super) fn push_absent(&mut self) {
        let Some(default) = self.default.clone() else { return self.push_null() };
        let row = self.len();
        if self.push_text_of_json(&default).is_none() {
            self.truncate(row);
            self.push_null();
        }
    }

    fn push_text_of_json(&mut self, json: &str) -> Option<()> {
        let mut jiter = parser(json.as_bytes());
        let peek = jiter.peek().ok()?;
        self.push_ordinary(&mut jiter, peek, &Conventions::default()).ok()
    }
}

//! A table's columns in Iceberg's types.
//!
//! Hudi's files have no field ids, so readers find a column by its name in the name mapping. A name thus keeps its id
//! for good, and a renamed column gets another.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::hudi::schema::{META_COLUMNS, TableSchema};

/// What new columns mean for the files that a view has, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchemaChange {
    /// Columns come or go, or nothing changes.
    Additive,
    /// A column is wider, so its bounds are spelled otherwise.
    Promoting,
    /// A name has a new id, by which the files of earlier snapshots would be misread.
    Replacing,
}

/// Every field that a view has ever had.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FieldIds {
    pub last: i32,
    fields: KnownFields,
}

type KnownFields = BTreeMap<String, KnownField>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct KnownField {
    id: i32,
    /// A primitive type, or `struct`, `list` or `map`.
    kind: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    fields: KnownFields,
}

/// The name of a type, without what is within it.
pub fn kind_of(data_type: &DataType) -> Option<String> {
    let name = match data_type {
        DataType::Boolean => "boolean",
        // A time of day is stored as a plain number, which no engine takes for Iceberg's `time`.
        DataType::Int32 | DataType::Time32(_) => "int",
        DataType::Int64 | DataType::Time64(_) => "long",
        DataType::Float32 => "float",
        DataType::Float64 => "double",
        DataType::Utf8 => "string",
        DataType::Binary => "binary",
        DataType::Date32 => "date",
        DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => "timestamptz",
        // Trino reads milliseconds only without a zone.
        DataType::Timestamp(..) => "timestamp",
        DataType::FixedSizeBinary(size) => return Some(format!("fixed[{size}]")),
        DataType::Decimal128(precision, scale) => return Some(format!("decimal({precision}, {scale})")),
        DataType::Struct(_) => "struct",
        DataType::List(_) => "list",
        DataType::Map(..) => "map",
        _ => return None,
    };
    Some(name.to_owned())
}

/// A struct's fields, a list's element, or a map's key and value.
fn inner_fields(data_type: &DataType) -> Fields {
    match data_type {
        DataType::Struct(fields) => fields.clone(),
        DataType::List(element) => [element.clone()].into(),
        DataType::Map(entries, _) => inner_fields(entries.data_type()),
        _ => Fields::empty(),
    }
}

/// Whether Iceberg lets a column of the kind `old` become one of the kind `new`.
fn is_promotion(old: &str, new: &str) -> bool {
    let digits = |kind: &str| {
        let (precision, scale) = kind.strip_prefix("decimal(")?.split_once(',')?;
        Some((precision.parse::<u8>().ok()?, scale.to_owned()))
    };
    let is_wider_decimal = digits(old).zip(digits(new)).is_some_and(|(old, new)| old.0 < new.0 && old.1 == new.1);
    is_wider_decimal || [("int", "long"), ("float", "double")].contains(&(old, new))
}

/// Gives ids to the fields that have none.
struct Numbering<'a> {
    last: &'a mut i32,
    change: SchemaChange,
}

impl Numbering<'_> {
    /// The field's id and its type.
    fn field(&mut self, known: &mut KnownFields, field: &Field) -> Result<(i32, Value)> {
        let (name, data_type) = (field.name(), field.data_type());
        let lacking = || Error::Refused(format!("Iceberg has no type for `{name}`, which is {data_type}"));
        let kind = kind_of(data_type).ok_or_else(lacking)?;
        match known.get_mut(name) {
            Some(earlier) if earlier.kind == kind => {}
            Some(earlier) if is_promotion(&earlier.kind, &kind) => {
                earlier.kind.clone_from(&kind);
                self.change = self.change.max(SchemaChange::Promoting);
            }
            Some(_) => {
                known.remove(name);
                self.change = SchemaChange::Replacing;
            }
            None => {}
        }
        let own = known.entry(name.clone()).or_insert_with(|| {
            *self.last += 1;
            KnownField { id: *self.last, kind: kind.clone(), fields: KnownFields::new() }
        });
        let inner = inner_fields(data_type);
        let ty = match data_type {
            DataType::Struct(_) => json!({"type": kind, "fields": self.fields(&mut own.fields, &inner)?}),
            DataType::List(_) => {
                let (id, element) = self.field(&mut own.fields, &inner[0])?;
                json!({"type": kind, "element-id": id, "element": element, "element-required": false})
            }
            DataType::Map(..) => {
                let (key_id, key) = self.field(&mut own.fields, &inner[0])?;
                let (id, value) = self.field(&mut own.fields, &inner[1])?;
                json!({"type": kind, "key-id": key_id, "key": key, "value-id": id, "value": value,
                    "value-required": false})
            }
            _ => kind.into(),
        };
        Ok((own.id, ty))
    }

    fn fields(&mut self, known: &mut KnownFields, fields: &Fields) -> Result<Value> {
        let member = |field: &FieldRef| {
            let (id, ty) = self.field(known, field)?;
            Ok(json!({"id": id, "name": field.name(), "required": false, "type": ty}))
        };
        fields.iter().map(member).collect()
    }
}

fn name_mapping(known: &KnownFields) -> Value {
    let entry = |(name, field): (&String, &KnownField)| match field.fields.is_empty() {
        true => json!({"field-id": field.id, "names": [name]}),
        false => json!({"field-id": field.id, "names": [name], "fields": name_mapping(&field.fields)}),
    };
    known.iter().map(entry).collect()
}

fn can_read(known: &KnownFields, stored: &Fields, wanted: &Fields) -> bool {
    stored.iter().all(|field| {
        let Some(own) = known.get(field.name()) else { return false };
        let wanted = wanted.find(field.name()).map_or(field, |(_, wanted)| wanted);
        let (stored, wanted) = (field.data_type(), wanted.data_type());
        let has_same_values = match (stored, wanted) {
            (DataType::Timestamp(unit, _), DataType::Timestamp(same, _)) => unit == same,
            // Hudi widens a float by its digits, and Iceberg by its bits.
            (DataType::Float32, DataType::Float64) => false,
            _ => kind_of(stored).zip(kind_of(wanted)).is_some_and(|(old, new)| old == new || is_promotion(&old, &new)),
        };
        has_same_values
            && !field.metadata().contains_key(PARQUET_FIELD_ID_META_KEY)
            && can_read(&own.fields, &inner_fields(stored), &inner_fields(wanted))
    })
}

impl FieldIds {
    /// The fields of Iceberg's schema for a table. Hudi's meta columns get ids, and are left out.
    pub fn assign(&mut self, schema: &TableSchema) -> Result<(Value, SchemaChange)> {
        let mut numbering = Numbering { last: &mut self.last, change: SchemaChange::Additive };
        let meta = schema.select(META_COLUMNS)?;
        numbering.fields(&mut self.fields, meta.fields())?;
        Ok((numbering.fields(&mut self.fields, schema.columns().fields())?, numbering.change))
    }

    /// The id of a column.
    pub fn of(&self, name: &str) -> Option<i32> {
        self.fields.get(name).map(|field| field.id)
    }

    /// The value of `schema.name-mapping.default`.
    pub fn name_mapping(&self) -> String {
        name_mapping(&self.fields).to_string()
    }

    /// Whether Iceberg's readers get the `wanted` columns from a file that has the `stored` ones, as Hudi's do.
    pub fn can_read(&self, stored: &Fields, wanted: &Fields) -> bool {
        can_read(&self.fields, stored, wanted)
    }
}

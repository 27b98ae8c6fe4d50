//! Canal's flat messages. One has the rows of a statement, with every value as text, and MySQL's types.

use super::{Change, ChangeEvent, MessageSchema, RowChange, pick, refuse, shown};
use crate::format::encoding::Encoding;
use crate::format::json::{JsonError, items};
use crate::format::shape::{FieldSchemas, ValueSchema};
use crate::format::types::{MAX_COLUMNS, Type, too_many_columns};

/// Opens the envelope of one Canal message. Its rows stay JSON.
pub fn parse(text: &[u8]) -> Result<ChangeEvent<'_>, JsonError> {
    let [kind, data, old, database, table, types, key] =
        pick(text, ["type", "data", "old", "database", "table", "mysqlType", "pkNames"])?;
    let [is_ddl] = if data.is_none() { pick(text, ["isDdl"])? } else { [None] };
    let (rows, old) = (items(data.unwrap_or(b"[]"))?, items(old.unwrap_or(b"[]"))?);
    let change = match (kind, data) {
        // Alibaba's DTS sends the rows of its first load as INIT.
        (Some(b"\"INSERT\"" | b"\"INIT\""), Some(_)) => Change::Rows(rows.into_iter().map(RowChange::Insert).collect()),
        (Some(b"\"DELETE\""), Some(_)) => Change::Rows(rows.into_iter().map(RowChange::Delete).collect()),
        (Some(b"\"UPDATE\""), Some(_)) => {
            // `old` has no entry for the first rows, if nothing changed in them.
            let old_of = |row: usize| (row + old.len()).checked_sub(rows.len()).map(|at| old[at]);
            let patch = |(row, after)| RowChange::patch(old_of(row).filter(|old| *old != b"null"), after);
            Change::Rows(rows.iter().copied().enumerate().map(patch).collect())
        }
        (Some(b"\"INSERT\"" | b"\"INIT\"" | b"\"UPDATE\"" | b"\"DELETE\""), None) => {
            return refuse("the message changes rows, but its `data` is null");
        }
        (Some(b"\"TRUNCATE\""), _) => Change::Truncate,
        (Some(_), _) if rows.is_empty() && is_ddl.or(data).is_some() => Change::Nothing,
        (Some(kind), Some(_)) => {
            return refuse(format!("`type` is {}, not INIT, INSERT, UPDATE or DELETE", shown(kind)));
        }
        _ => return refuse("the record lacks `type` or `data`, so it is no Canal message; check `format`"),
    };
    Ok(ChangeEvent {
        schema: database.unwrap_or_default(),
        table: table.unwrap_or_default(),
        types: types.map_or(MessageSchema::Unknown, MessageSchema::Canal),
        key: key.unwrap_or_default(),
        change,
        ..ChangeEvent::default()
    })
}

/// The fields that a message's `mysqlType` object describes.
pub fn fields(types: &[u8]) -> Result<FieldSchemas, String> {
    let types: serde_json::Map<_, _> =
        serde_json::from_slice(types).map_err(|error| format!("its `mysqlType` is bad: {error}"))?;
    if types.len() > MAX_COLUMNS {
        return Err(too_many_columns(types.len()));
    }
    Ok(types.into_iter().map(|(name, ty)| (name, shape(&ty.as_str().unwrap_or_default().to_lowercase()))).collect())
}

/// Of a type such as `decimal(10,2) unsigned`.
fn shape(ty: &str) -> ValueSchema {
    let mut words = ty.split(['(', ',', ')', ' ']).filter(|word| !word.is_empty());
    let name = words.next().unwrap_or_default();
    let [size, scale] = [(); 2].map(|()| words.next().and_then(|word| word.parse::<u8>().ok()));
    let shape = match (name, ty.contains("unsigned")) {
        ("int" | "integer", true) | ("bigint", false) => Type::Bigint.into(),
        ("bigint", true) => ValueSchema::decimal(20, 0, Encoding::Plain),
        ("tinyint" | "smallint" | "mediumint" | "int" | "integer" | "year" | "bool" | "boolean", _) => Type::Int.into(),
        ("float", _) => Type::Float.into(),
        ("double" | "real", _) => Type::Double.into(),
        // Some producers leave out the digits. Text then holds any value.
        ("decimal" | "numeric", _) => {
            ValueSchema::decimal(size.unwrap_or(0).into(), scale.unwrap_or(0).into(), Encoding::Plain)
        }
        ("bit", _) if size == Some(1) => Type::Boolean.into(),
        ("bit", _) => {
            ValueSchema::new(Type::String, Encoding::Bits { length: size.unwrap_or(1).into(), is_number: true })
        }
        ("date", _) => Type::Date.into(),
        ("time", _) => ValueSchema::new(Type::String, Encoding::Clock(1)),
        ("datetime", _) => Type::Timestamp { digits: if size.unwrap_or(0) <= 3 { 3 } else { 6 }, zoned: false }.into(),
        ("timestamp", _) => Type::Timestamp { digits: 6, zoned: true }.into(),
        ("json", _) => ValueSchema::new(Type::String, Encoding::MysqlJson),
        _ if ["binary", "blob", "geometry", "point", "linestring", "polygon", "collection"]
            .iter()
            .any(|end| name.ends_with(end)) =>
        {
            ValueSchema::new(Type::Binary, Encoding::Latin1)
        }
        _ => Type::String.into(),
    };
    let is_blob = name == "json" || name.ends_with("text") || (shape.ty == Type::Binary && !name.ends_with("binary"));
    ValueSchema { is_blob, ..shape }
}

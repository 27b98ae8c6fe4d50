//! Avro schemas, as JSON, to and from Arrow fields.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{UTC, decimal_bytes, list_of, map_of, map_value};

/// Marks a `timestamp-*` type whose values have no zone. Hudi's readers skip unknown attributes,
/// whereas hudi-rs cannot read `local-timestamp-*`.
pub const ZONELESS: &str = "lakerace.zoneless";
/// Field metadata for another engine's `local-timestamp-*` column, which must stay one.
pub const LOCAL_TIMESTAMP: &str = "avro.local-timestamp";
/// Field metadata, and an attribute of the Avro type, for text that holds a database's numbers.
pub const NUMERIC_TEXT: &str = "lakerace.numeric_text";
/// Marks a `long` that counts the microseconds since midnight.
const TIME: &str = "lakerace.time";

/// The Avro type of a table's `time` columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeType {
    /// A `long` with an attribute.
    Long,
    /// `time-micros`, which Spark reads and cannot write. A table that has it keeps it.
    Logical,
}

impl TimeType {
    /// The one that a stored schema uses.
    pub fn of(avro: &str) -> Self {
        if avro.contains("\"time-micros\"") { Self::Logical } else { Self::Long }
    }
}

/// Whether Avro allows the name: ASCII letters, digits and `_`, with no digit first.
pub fn is_avro_name(name: &str) -> bool {
    !name.is_empty() && sanitize(name) == name
}

/// Puts `_` for each character that an Avro name cannot have, and before a leading digit.
pub fn sanitize(name: &str) -> String {
    let prefix = if name.starts_with(|c: char| c.is_ascii_digit()) { "_" } else { "" };
    format!("{prefix}{}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
}

/// The record's full name, and its fields.
pub fn parse(text: &str) -> Result<(String, Fields), String> {
    let record: Value = serde_json::from_str(text).map_err(|e| format!("bad JSON ({e})"))?;
    let name = [&record["namespace"], &record["name"]].iter().filter_map(|part| part.as_str()).collect::<Vec<_>>();
    match parse_type("", &record, "", &mut HashMap::new())?.data_type() {
        DataType::Struct(fields) => Ok((name.join("."), fields.clone())),
        _ => Err("no record at its top".into()),
    }
}

fn parse_type(
    name: &str,
    avro: &Value,
    namespace: &str,
    named: &mut HashMap<String, DataType>,
) -> Result<Field, String> {
    let unsupported = || format!("the type {avro} in `{name}`, which lakerace cannot read");
    let kind = match avro {
        Value::Array(branches) => {
            return match branches.iter().filter(|branch| *branch != "null").collect::<Vec<_>>()[..] {
                [only] => parse_type(name, only, namespace, named),
                _ => Err(unsupported()),
            };
        }
        Value::Object(object) => object.get("type").and_then(Value::as_str),
        other => other.as_str(),
    };
    let namespace = avro["namespace"].as_str().unwrap_or(namespace);
    let qualified = |name: &str| if name.contains('.') { name.to_owned() } else { format!("{namespace}.{name}") };
    let number = |key| avro[key].as_u64().and_then(|number| i8::try_from(number).ok());
    let logical = avro["logicalType"].as_str().unwrap_or_default();
    let unit = if logical.ends_with("millis") { TimeUnit::Millisecond } else { TimeUnit::Microsecond };
    let data_type = match (kind.ok_or_else(unsupported)?, logical) {
        ("bytes" | "fixed", "decimal") => {
            let precision = number("precision").filter(|p| (1..=38).contains(p)).ok_or_else(unsupported)?;
            DataType::Decimal128(precision as u8, number("scale").unwrap_or(0))
        }
        ("int", "date") => DataType::Date32,
        ("int", "time-millis") => DataType::Time32(unit),
        ("long", "time-micros") => DataType::Time64(unit),
        ("long", "timestamp-millis" | "timestamp-micros") => {
            DataType::Timestamp(unit, avro.get(ZONELESS).is_none().then(|| UTC.into()))
        }
        ("long", "local-timestamp-millis" | "local-timestamp-micros") => {
            let marker = HashMap::from([(LOCAL_TIMESTAMP.to_owned(), String::new())]);
            return Ok(Field::new(name, DataType::Timestamp(unit, None), true).with_metadata(marker));
        }
        ("long", _) if avro.get(TIME).is_some() => DataType::Time64(TimeUnit::Microsecond),
        ("string", _) if avro.get(NUMERIC_TEXT).is_some() => {
            let marker = HashMap::from([(NUMERIC_TEXT.to_owned(), "true".to_owned())]);
            return Ok(Field::new(name, DataType::Utf8, true).with_metadata(marker));
        }
        ("boolean", _) => DataType::Boolean,
        ("int", _) => DataType::Int32,
        ("long", _) => DataType::Int64,
        ("float", _) => DataType::Float32,
        ("double", _) => DataType::Float64,
        ("string" | "enum", _) => DataType::Utf8,
        ("bytes", _) => DataType::Binary,
        ("fixed", _) => {
            DataType::FixedSizeBinary(avro["size"].as_u64().and_then(|n| n.try_into().ok()).ok_or_else(unsupported)?)
        }
        ("array", _) => list_of(parse_type(name, &avro["items"], namespace, named)?),
        ("map", _) => map_of(parse_type(name, &avro["values"], namespace, named)?),
        ("record", _) => {
            let fields = avro["fields"].as_array().ok_or_else(unsupported)?.iter().map(|field| {
                parse_type(field["name"].as_str().ok_or_else(unsupported)?, &field["type"], namespace, named)
            });
            DataType::Struct(fields.collect::<Result<_, _>>()?)
        }
        (reference, _) => named.get(&qualified(reference)).cloned().ok_or_else(unsupported)?,
    };
    if let Some(own_name) = avro["name"].as_str() {
        named.insert(qualified(own_name), data_type.clone());
    }
    Ok(Field::new(name, data_type, true))
}

/// Names inner types as Spark does, so that Spark's next write finds the same schema.
pub fn render(record_name: &str, fields: &Fields, times: TimeType) -> Result<String, String> {
    let (namespace, name) = record_name.rsplit_once('.').unwrap_or(("", record_name));
    render_record(namespace, name, fields, times).map(|record| record.to_string())
}

fn render_record(namespace: &str, name: &str, fields: &Fields, times: TimeType) -> Result<Value, String> {
    let inner = if namespace.is_empty() { name.to_owned() } else { format!("{namespace}.{name}") };
    let fields = fields.iter().map(|field| {
        Ok(json!({"name": field.name(), "type": render_type(&inner, field.name(), field, times)?, "default": null}))
    });
    let fields = fields.collect::<Result<Vec<_>, String>>()?;
    Ok(json!({"type": "record", "name": name, "namespace": namespace, "fields": fields}))
}

fn render_type(namespace: &str, name: &str, field: &Field, times: TimeType) -> Result<Value, String> {
    let logical = |base: &str, logical: &str| json!({"type": base, "logicalType": logical});
    let fixed =
        |size| json!({"type": "fixed", "name": "fixed", "namespace": format!("{namespace}.{name}"), "size": size});
    let avro = match field.data_type() {
        DataType::Boolean => json!("boolean"),
        DataType::Int32 => json!("int"),
        DataType::Int64 => json!("long"),
        DataType::Float32 => json!("float"),
        DataType::Float64 => json!("double"),
        DataType::Utf8 if field.metadata().contains_key(NUMERIC_TEXT) => {
            json!({"type": "string", NUMERIC_TEXT: "true"})
        }
        DataType::Utf8 => json!("string"),
        DataType::Binary => json!("bytes"),
        DataType::FixedSizeBinary(size) => fixed(*size),
        DataType::Decimal128(precision, scale) => {
            let mut decimal = fixed(decimal_bytes(*precision));
            decimal["logicalType"] = json!("decimal");
            decimal["precision"] = json!(precision);
            decimal["scale"] = json!(scale);
            decimal
        }
        DataType::Date32 => logical("int", "date"),
        DataType::Time32(TimeUnit::Millisecond) => logical("int", "time-millis"),
        DataType::Time64(TimeUnit::Microsecond) => match times {
            TimeType::Long => json!({"type": "long", TIME: "true"}),
            TimeType::Logical => logical("long", "time-micros"),
        },
        DataType::Timestamp(unit @ (TimeUnit::Millisecond | TimeUnit::Microsecond), zone) => {
            let unit = if *unit == TimeUnit::Millisecond { "millis" } else { "micros" };
            if field.metadata().contains_key(LOCAL_TIMESTAMP) {
                logical("long", &format!("local-timestamp-{unit}"))
            } else {
                let mut timestamp = logical("long", &format!("timestamp-{unit}"));
                if zone.is_none() {
                    timestamp[ZONELESS] = json!("true");
                }
                timestamp
            }
        }
        DataType::List(element) => json!({"type": "array", "items": render_type(namespace, name, element, times)?}),
        DataType::Map(entries, _) => {
            json!({"type": "map", "values": render_type(namespace, name, map_value(entries), times)?})
        }
        DataType::Struct(fields) => render_record(namespace, name, fields, times)?,
        other => return Err(format!("the type {other} in `{name}`, which Hudi cannot store")),
    };
    Ok(json!(["null", avro]))
}

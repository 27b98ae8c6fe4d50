//! Kafka Connect's schemas, in which Debezium describes its rows. They give the types of our database sources.

use serde_json::Value;

use crate::format::encoding::Encoding;
use crate::format::shape::{FieldSchemas, ValueSchema};
use crate::format::types::{MAX_COLUMNS, Type, UNSIGNED_BIGINT, too_many_columns};

/// The longest BIT(n) of Postgres. Debezium gives a varying one the greatest integer for a length.
const MAX_BITS: i32 = 83_886_080;

/// The fields of an envelope's rows, or of a key.
pub fn fields(schema: &[u8], is_mysql: bool) -> Result<FieldSchemas, String> {
    // Before the schema is parsed, which takes far more memory. An envelope has each column twice, and some more.
    let count = memchr::memmem::find_iter(schema, b"\"field\"").count();
    if count > 3 * MAX_COLUMNS {
        return Err(too_many_columns(count / 3));
    }
    let schema: Value = serde_json::from_slice(schema).map_err(|error| format!("its `schema` is bad: {error}"))?;
    let is_image = |field: &&Value| field["field"] == "after" && field["fields"].is_array();
    Ok(fields_of(list(&schema["fields"]).iter().find(is_image).unwrap_or(&schema), is_mysql))
}

/// The items of a JSON array. Any other value has none.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn fields_of(schema: &Value, is_mysql: bool) -> FieldSchemas {
    let field = |field: &Value| (field["field"].as_str().unwrap_or_default().to_owned(), shape(field, is_mysql));
    list(&schema["fields"]).iter().map(field).collect()
}

fn shape(schema: &Value, is_mysql: bool) -> ValueSchema {
    let plain = match schema["type"].as_str().unwrap_or_default() {
        "int8" | "int16" | "int32" => Type::Int.into(),
        "int64" => Type::Bigint.into(),
        "float" | "float32" => Type::Float.into(),
        "double" | "float64" => Type::Double.into(),
        "boolean" => Type::Boolean.into(),
        "bytes" => Type::Binary.into(),
        "array" => ValueSchema::array(shape(&schema["items"], is_mysql)),
        "map" if schema["keys"]["type"] == "string" => ValueSchema::map(shape(&schema["values"], is_mysql)),
        "struct" => ValueSchema::record(fields_of(schema, is_mysql)),
        _ => Type::String.into(),
    };
    ValueSchema {
        is_nullable: schema["optional"] == true,
        default: Some(schema["default"].clone()).filter(|default| !default.is_null()),
        ..logical(plain, schema["name"].as_str().unwrap_or_default(), &schema["parameters"], is_mysql)
    }
}

/// What a logical type's name and parameters make of the plain shape that carries it.
pub fn logical(plain: ValueSchema, name: &str, parameters: &Value, is_mysql: bool) -> ValueSchema {
    let number = |key: &str| parameters[key].as_str().and_then(|text| text.parse::<i32>().ok());
    let text = |encoding| ValueSchema::new(Type::String, encoding);
    let time = |tick, encoding| {
        if is_mysql { text(Encoding::Clock(tick)) } else { ValueSchema::new(Type::Time { digits: 6 }, encoding) }
    };
    let timestamp = |digits, zoned, encoding| ValueSchema::new(Type::Timestamp { digits, zoned }, encoding);
    let known = ["io.debezium.", "org.apache.kafka.connect.data."].iter().any(|home| name.starts_with(home));
    match name.rsplit('.').next().filter(|_| known).unwrap_or_default() {
        "Decimal" if let Some(scale) = number("scale") => {
            // Without a precision it is MySQL's BIGINT UNSIGNED, or money.
            let usual = if is_mysql && scale == 0 { 20 } else { 38 };
            ValueSchema::decimal(
                number("connect.decimal.precision").unwrap_or(usual),
                scale,
                Encoding::Decimal { scale },
            )
        }
        "VariableScaleDecimal" => ValueSchema::numeric_text(Encoding::Debezium),
        "Date" => ValueSchema::new(Type::Date, Encoding::Days),
        "IsoDate" => ValueSchema::new(Type::Date, Encoding::Iso),
        "Time" => time(1_000_000, Encoding::Ticks(1_000_000)),
        "MicroTime" => time(1000, Encoding::Ticks(1000)),
        "NanoTime" => time(1, Encoding::Ticks(1)),
        "IsoTime" => time(1, Encoding::Iso),
        "Timestamp" => timestamp(3, false, Encoding::Ticks(1_000_000)),
        "MicroTimestamp" => timestamp(6, false, Encoding::Ticks(1000)),
        "NanoTimestamp" => timestamp(6, false, Encoding::Ticks(1)),
        "IsoTimestamp" => timestamp(6, false, Encoding::Iso),
        "ZonedTimestamp" => timestamp(6, true, Encoding::Iso),
        "ZonedTime" => text(Encoding::ZonedTime),
        "MicroDuration" => text(Encoding::Duration(1000)),
        "NanoDuration" => text(Encoding::Duration(1)),
        "Interval" => text(Encoding::Interval),
        "Year" => ValueSchema::new(Type::Int, Encoding::Year),
        "Json" if is_mysql => text(Encoding::MysqlJson),
        "Bits" => {
            let length = number("length").filter(|length| (0..=MAX_BITS).contains(length)).unwrap_or(0);
            text(Encoding::Bits { length: length as usize, is_number: false })
        }
        "Point" if !is_mysql => ValueSchema::record(["x", "y"].map(|name| (name.into(), Type::Double.into())).into()),
        "Point" | "Geometry" | "Geography" => ValueSchema::record(vec![
            ("wkb".into(), Type::Binary.into()),
            ("srid".into(), ValueSchema::new(Type::Int, Encoding::NullForZero)),
        ]),
        // `column.propagate.source.type` tells what the plain types hide.
        _ => match (parameters["__debezium.source.column.type"].as_str().unwrap_or_default(), &plain.ty) {
            ("NUMERIC" | "DECIMAL" | "DECIMAL UNSIGNED", Type::String) => {
                let [length, scale] = ["length", "scale"].map(|key| number(&format!("__debezium.source.column.{key}")));
                ValueSchema::decimal(length.unwrap_or(0), scale.unwrap_or(0), Encoding::Plain)
            }
            ("MONEY", Type::String) => ValueSchema::decimal(38, 2, Encoding::Plain),
            (source, Type::Bigint) if is_unsigned_bigint(source) => {
                ValueSchema::new(UNSIGNED_BIGINT, Encoding::Unsigned { is_packed: false })
            }
            _ => plain,
        },
    }
}

/// Of a type's name in MySQL, where ZEROFILL and SERIAL are unsigned too.
fn is_unsigned_bigint(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let is_bigint = name.starts_with("BIGINT") || name.starts_with("INT8");
    name == "SERIAL" || (is_bigint && (name.contains("UNSIGNED") || name.contains("ZEROFILL")))
}

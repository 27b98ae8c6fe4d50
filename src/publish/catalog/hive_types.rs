//! A column's type as Hive spells it, and as Spark does.

use arrow::datatypes::{DataType, Field, Fields};
use serde_json::{Value, json};

use crate::hudi::schema::map_value;

/// Each type that has no parts, with Hive's name and Spark's.
fn primitive(data_type: &DataType) -> (&'static str, &'static str) {
    match data_type {
        DataType::Boolean => ("boolean", "boolean"),
        DataType::Int32 | DataType::Time32(_) => ("int", "integer"),
        DataType::Int64 | DataType::Time64(_) => ("bigint", "long"),
        DataType::Float32 => ("float", "float"),
        DataType::Float64 => ("double", "double"),
        DataType::Utf8 => ("string", "string"),
        DataType::Date32 => ("date", "date"),
        DataType::Timestamp(..) => ("timestamp", "timestamp"),
        _ => ("binary", "binary"),
    }
}

/// Such as `array<struct<a:int>>`.
pub fn hive_type(data_type: &DataType) -> String {
    match data_type {
        DataType::Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        DataType::List(element) => format!("array<{}>", hive_type(element.data_type())),
        DataType::Map(entries, _) => format!("map<string,{}>", hive_type(map_value(entries).data_type())),
        DataType::Struct(fields) => {
            let members: Vec<_> =
                fields.iter().map(|own| format!("{}:{}", own.name(), hive_type(own.data_type()))).collect();
            format!("struct<{}>", members.join(","))
        }
        other => primitive(other).0.to_owned(),
    }
}

fn spark_type(field: &Field) -> Value {
    match field.data_type() {
        DataType::Decimal128(..) => hive_type(field.data_type()).into(),
        DataType::List(element) => json!({"type": "array", "elementType": spark_type(element), "containsNull": true}),
        DataType::Map(entries, _) => {
            let value = spark_type(map_value(entries));
            json!({"type": "map", "keyType": "string", "valueType": value, "valueContainsNull": true})
        }
        DataType::Struct(fields) => spark_schema(fields),
        other => primitive(other).1.into(),
    }
}

/// A struct of these fields, in Spark's JSON.
pub fn spark_schema(fields: &Fields) -> Value {
    let member =
        |field: &Field| json!({"name": field.name(), "type": spark_type(field), "nullable": true, "metadata": {}});
    json!({"type": "struct", "fields": fields.iter().map(|field| member(field)).collect::<Value>()})
}

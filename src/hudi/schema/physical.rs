//! Parquet types as Hudi's own writers choose them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use parquet::basic::{LogicalType, Repetition, TimeUnit as Unit, Type as Physical};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::avro::LOCAL_TIMESTAMP;
use super::decimal_bytes;
use crate::base::error::{Error, Result};

/// The Parquet schema of these fields, with `record_name` at its root.
pub fn descriptor(record_name: &str, fields: &Fields) -> Result<SchemaDescriptor> {
    let root = Type::group_type_builder(record_name).with_fields(columns(fields)?).build()?;
    Ok(SchemaDescriptor::new(Arc::new(root)))
}

fn columns(fields: &Fields) -> Result<Vec<TypePtr>> {
    fields.iter().map(|field| column(field)).collect()
}

fn column(field: &Field) -> Result<TypePtr> {
    let repetition = if field.is_nullable() { Repetition::OPTIONAL } else { Repetition::REQUIRED };
    let group = |name, repetition, logical, fields| -> Result<TypePtr> {
        let group = Type::group_type_builder(name).with_repetition(repetition).with_logical_type(logical);
        Ok(Arc::new(group.with_fields(fields).build()?))
    };
    let leaf = |physical, logical| {
        Type::primitive_type_builder(field.name(), physical).with_repetition(repetition).with_logical_type(logical)
    };
    let leaf = match field.data_type() {
        DataType::Boolean => leaf(Physical::BOOLEAN, None),
        DataType::Int32 => leaf(Physical::INT32, None),
        DataType::Int64 => leaf(Physical::INT64, None),
        DataType::Float32 => leaf(Physical::FLOAT, None),
        DataType::Float64 => leaf(Physical::DOUBLE, None),
        DataType::Utf8 => leaf(Physical::BYTE_ARRAY, Some(LogicalType::String)),
        DataType::Binary => leaf(Physical::BYTE_ARRAY, None),
        DataType::FixedSizeBinary(size) => leaf(Physical::FIXED_LEN_BYTE_ARRAY, None).with_length(*size),
        // Fixed bytes even for small precisions: Hudi's Avro reader takes nothing else.
        DataType::Decimal128(precision, scale) => {
            let (digits, scale) = (i32::from(*precision), i32::from(*scale));
            leaf(Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::decimal(scale, digits)))
                .with_length(decimal_bytes(*precision))
                .with_precision(digits)
                .with_scale(scale)
        }
        DataType::Date32 => leaf(Physical::INT32, Some(LogicalType::Date)),
        // Without the TIME annotation: see `TableSchema::time_hint`.
        DataType::Time32(_) => leaf(Physical::INT32, None),
        DataType::Time64(_) => leaf(Physical::INT64, None),
        DataType::Timestamp(unit, _) => {
            let unit = if *unit == TimeUnit::Millisecond { Unit::MILLIS } else { Unit::MICROS };
            leaf(Physical::INT64, Some(LogicalType::timestamp(!field.metadata().contains_key(LOCAL_TIMESTAMP), unit)))
        }
        DataType::List(element) => {
            let list = group("list", Repetition::REPEATED, None, vec![column(element)?])?;
            return group(field.name(), repetition, Some(LogicalType::List), vec![list]);
        }
        DataType::Map(entries, _) => {
            let pairs = group(entries.name(), Repetition::REPEATED, None, column(entries)?.get_fields().to_vec())?;
            return group(field.name(), repetition, Some(LogicalType::Map), vec![pairs]);
        }
        DataType::Struct(fields) => return group(field.name(), repetition, None, columns(fields)?),
        other => return Err(Error::internal(format!("no Parquet type for {other}"))),
    };
    Ok(Arc::new(leaf.build()?))
}

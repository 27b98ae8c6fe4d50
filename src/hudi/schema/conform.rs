//! Brings rows that were stored under an older schema, or by another engine, to the table's schema.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray};
use arrow::array::{make_array, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Fields, Float32Type, Float64Type, SchemaRef};
use arrow::error::ArrowError;

/// Picks columns by name. One that the batch lacks is null.
pub fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let columns = by_name(schema.fields(), batch.num_rows(), |name| batch.column_by_name(name))?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(schema.clone(), columns, &options)
}

/// Takes each column of `schema` from `own`, or else from `rows`.
pub fn with_columns(
    schema: SchemaRef,
    own: &[(&str, ArrayRef)],
    rows: &RecordBatch,
) -> Result<RecordBatch, ArrowError> {
    let columns = schema.fields().iter().map(|field| match own.iter().find(|(name, _)| name == field.name()) {
        Some((_, column)) => Ok(column.clone()),
        None => rows.schema_ref().index_of(field.name()).map(|index| rows.column(index).clone()),
    });
    let columns = columns.collect::<Result<_, _>>()?;
    RecordBatch::try_new(schema, columns)
}

fn by_name<'a>(
    fields: &Fields,
    rows: usize,
    find: impl Fn(&str) -> Option<&'a ArrayRef>,
) -> Result<Vec<ArrayRef>, ArrowError> {
    let column = |field: &arrow::datatypes::FieldRef| match find(field.name()) {
        Some(array) => conform_array(array, field.data_type()),
        None => Ok(new_null_array(field.data_type(), rows)),
    };
    fields.iter().map(column).collect()
}

/// Casts to `target`, matching a struct's fields by name. A value that does not fit is an error, not a null.
pub fn conform_array(array: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    Ok(match (array.data_type(), target) {
        (source, _) if source == target => array.clone(),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let source = array.as_struct();
            let columns = by_name(fields, source.len(), |name| source.column_by_name(name))?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, source.nulls().cloned(), source.len())?)
        }
        (DataType::List(_), DataType::List(element)) => {
            let source = array.as_list::<i32>();
            let values = conform_array(source.values(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), source.offsets().clone(), values, source.nulls().cloned())?)
        }
        (DataType::Map(..), DataType::Map(entries, sorted)) if let DataType::Struct(pair) = entries.data_type() => {
            let source = array.as_map();
            let columns = source
                .entries()
                .columns()
                .iter()
                .zip(pair)
                .map(|(column, field)| conform_array(column, field.data_type()));
            let pairs = StructArray::try_new(pair.clone(), columns.collect::<Result<_, _>>()?, None)?;
            Arc::new(MapArray::try_new(
                entries.clone(),
                source.offsets().clone(),
                pairs,
                source.nulls().cloned(),
                *sorted,
            )?)
        }
        // Hudi widens a float by its shortest digits, so 0.1 stays 0.1.
        (DataType::Float32, DataType::Float64) => {
            let widen = |value: f32| value.to_string().parse().unwrap_or(f64::from(value));
            Arc::new(array.as_primitive::<Float32Type>().unary::<_, Float64Type>(widen))
        }
        // The stored number never shifts with the zone.
        (DataType::Timestamp(unit, zone), DataType::Timestamp(_, target_zone)) if zone != target_zone => {
            let relabelled = array.to_data().into_builder().data_type(DataType::Timestamp(*unit, target_zone.clone()));
            conform_array(&make_array(relabelled.build()?), target)?
        }
        _ => cast_with_options(array, target, &strict)?,
    })
}

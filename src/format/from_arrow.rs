//! Rows that already have types, such as Parquet's, into the declared types.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, ListArray, MapArray, RecordBatch, StructArray, new_null_array,
};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::column::{ColumnBuilder, Scalar, Values};
use super::render::json_text;
use super::types::{Columns, Type, arrow_schema, lake_names};
use super::{Conventions, Decoded, LooseNames, Origins, Reject};
use crate::base::change::ChangeBatch;
use crate::base::error::Result;
use crate::hudi::schema::conform_array;

/// The place of each `wanted` name among the `available`: an exact match, or else the only loose one. No place is
/// given twice.
pub fn match_names<'a, 'b>(
    wanted: impl Iterator<Item = &'a str>,
    available: impl Iterator<Item = &'b str>,
) -> Vec<Option<usize>> {
    let wanted: Vec<_> = wanted.collect();
    let available: Vec<_> = available.collect();
    let mut unmatched: HashMap<&str, usize> = available.iter().copied().zip(0..available.len()).rev().collect();
    let mut places = Vec::new();
    for name in &wanted {
        places.push(unmatched.remove(*name));
    }
    let mut loose = LooseNames::new(unmatched);
    for (name, place) in wanted.iter().zip(&mut places).filter(|(_, place)| place.is_none()) {
        *place = loose.take(name);
    }
    places
}

/// The same for the fields of a struct, which a table has under names that Hudi allows.
pub fn match_fields(wanted: &Columns, available: &Fields) -> Vec<Option<usize>> {
    let wanted = lake_names(wanted.iter().map(|(name, _)| name.as_str()));
    let available = lake_names(available.iter().map(|field| field.name().as_str()));
    match_names(wanted.iter().map(String::as_str), available.iter().map(String::as_str))
}

/// An array of the one value that `text` stands for. Only in a string is empty text no null.
pub fn array_of(text: &str, ty: &Type, conventions: &Conventions) -> Result<ArrayRef, String> {
    let mut column = ColumnBuilder::new(ty, 1);
    if text.is_empty() && *ty != Type::String {
        column.push_null();
    } else {
        column.push(Scalar::Text(text), conventions)?;
    }
    column.finish().map_err(|error| error.to_string())
}

/// Converts batches to a table's columns.
pub struct ArrowDecoder {
    columns: Columns,
    conventions: Conventions,
}

impl ArrowDecoder {
    /// A decoder into `columns`, which reads values that come as text by `conventions`.
    pub fn new(columns: Columns, conventions: Conventions) -> Self {
        Self { columns, conventions }
    }

    /// `changes` has an array for each column, in their order.
    pub fn decode(&self, changes: ChangeBatch, mut origins: Origins) -> Result<Decoded> {
        let mut reasons: Vec<Option<String>> = vec![None; changes.ops.len()];
        let convert = |((name, ty), array): (&(String, Type), &ArrayRef)| {
            let array = aligned(array, ty)?;
            if *array.data_type() == ty.arrow() {
                return Ok(array);
            }
            let mut column = ColumnBuilder::new(ty, array.len());
            for (row, reason) in reasons.iter_mut().enumerate() {
                if let Err(why) = column.push_arrow(&array, row, &self.conventions) {
                    reason.get_or_insert(format!("column `{name}`: {why}"));
                    column.truncate(row);
                    column.push_null();
                }
            }
            column.finish()
        };
        let columns = self.columns.iter().zip(changes.rows.columns()).map(convert).collect::<Result<_>>()?;
        let rows = RecordBatch::try_new(arrow_schema(&self.columns), columns)?;
        let (mut ops, mut rejects) = (changes.ops, Vec::new());
        if reasons.iter().all(Option::is_none) {
            return Ok(Decoded::new(ChangeBatch { rows, ops }, origins, rejects));
        }
        let good: Vec<_> = reasons.iter().map(Option::is_none).collect();
        for (row, reason) in reasons.into_iter().enumerate().filter_map(|(row, reason)| Some((row, reason?))) {
            rejects.push(Reject { origin: origins.rows[row].clone(), reason, raw: json_text(&changes.rows, row)? });
        }
        let (mut keep_op, mut keep_origin) = (good.iter(), good.iter());
        ops.retain(|_| keep_op.next() == Some(&true));
        origins.rows.retain(|_| keep_origin.next() == Some(&true));
        let rows = filter_record_batch(&rows, &BooleanArray::from(good))?;
        Ok(Decoded::new(ChangeBatch { rows, ops }, origins, rejects))
    }
}

/// The array with the fields of `ty` in their order, and with each part that can have its type without loss in that.
fn aligned(array: &ArrayRef, ty: &Type) -> Result<ArrayRef, ArrowError> {
    let field = |name: &str, array: &ArrayRef| Field::new(name, array.data_type().clone(), true);
    Ok(match (array.data_type(), ty) {
        (own, _) if *own == ty.arrow() => array.clone(),
        (DataType::Struct(own), Type::Struct(wanted)) => {
            let old = array.as_struct();
            let mut fields = Vec::new();
            let mut columns = Vec::new();
            for ((name, ty), place) in wanted.iter().zip(match_fields(wanted, own)) {
                let column = match place {
                    Some(place) => aligned(old.column(place), ty)?,
                    None => new_null_array(&ty.arrow(), old.len()),
                };
                fields.push(field(name, &column));
                columns.push(column);
            }
            Arc::new(StructArray::try_new_with_length(fields.into(), columns, old.nulls().cloned(), old.len())?)
        }
        (DataType::List(_), Type::Array(element)) => {
            let old = array.as_list::<i32>();
            let values = aligned(old.values(), element)?;
            let element = Arc::new(field("element", &values));
            Arc::new(ListArray::try_new(element, old.offsets().clone(), values, old.nulls().cloned())?)
        }
        (DataType::Map(..), Type::Map(value)) => {
            let old = array.as_map();
            let values = aligned(old.values(), value)?;
            let pair = Fields::from(vec![field("key", old.keys()).with_nullable(false), field("value", &values)]);
            let entries = StructArray::try_new(pair.clone(), vec![old.keys().clone(), values], None)?;
            let key_value = Arc::new(Field::new("key_value", DataType::Struct(pair), false));
            Arc::new(MapArray::try_new(key_value, old.offsets().clone(), entries, old.nulls().cloned(), false)?)
        }
        _ => without_loss(array, ty).unwrap_or_else(|| array.clone()),
    })
}

/// The whole array in the declared type, where the two types show that no value can change.
fn without_loss(array: &ArrayRef, ty: &Type) -> Option<ArrayRef> {
    let target = ty.arrow();
    let exact = match (array.data_type(), &target) {
        (DataType::Null, _) => return Some(new_null_array(&target, array.len())),
        (from, DataType::Int32 | DataType::Int64) if from.is_integer() => true,
        (DataType::Float32, DataType::Float64) => true,
        (DataType::Decimal128(_, from), DataType::Decimal128(_, to)) => from <= to,
        (DataType::Timestamp(unit, from), DataType::Timestamp(_, to))
            if from.is_some() == to.is_some() && *unit != TimeUnit::Second =>
        {
            let converted = conform_array(array, &target).ok()?;
            return (conform_array(&converted, array.data_type()).ok()? == array.clone()).then_some(converted);
        }
        _ => false,
    };
    exact.then(|| conform_array(array, &target).ok()).flatten()
}

impl ColumnBuilder {
    /// `array` is [`aligned`] to the column's type.
    fn push_arrow(&mut self, array: &dyn Array, row: usize, conventions: &Conventions) -> Result<(), String> {
        if array.is_null(row) || array.data_type() == &DataType::Null {
            self.push_null();
            return Ok(());
        }
        match (&mut self.values, array.data_type()) {
            (Values::List(_, items), DataType::List(_)) => {
                let values = array.as_list::<i32>().value(row);
                (0..values.len()).try_for_each(|item| items.push_arrow(&values, item, conventions))?;
            }
            (Values::Map(_, pair), DataType::Map(..)) => {
                let entries = array.as_map().value(row);
                for (column, values) in pair.iter_mut().zip(entries.columns()) {
                    (0..values.len()).try_for_each(|entry| column.push_arrow(values, entry, conventions))?;
                }
            }
            (Values::Struct(record), DataType::Struct(_)) => {
                for (column, values) in record.columns.iter_mut().zip(array.as_struct().columns()) {
                    column.push_arrow(values, row, conventions)?;
                }
            }
            (Values::Bytes(_, bytes), DataType::Binary | DataType::FixedSizeBinary(_)) => {
                let value = array
                    .as_binary_opt::<i32>()
                    .map_or_else(|| array.as_fixed_size_binary().value(row), |all| all.value(row));
                if self.ty == Type::String && std::str::from_utf8(value).is_err() {
                    return Err(self.refusal(&value.escape_ascii().to_string(), "is not UTF-8"));
                }
                bytes.extend_from_slice(value);
            }
            (_, source) => {
                let format = || ArrayFormatter::try_new(array, &FormatOptions::new())?.value(row).try_to_string();
                let text = format().map_err(|error| error.to_string())?;
                return match source {
                    nested if nested.is_nested() => Err(self.refusal(&text, "does not fit")),
                    number if number.is_numeric() => self.push(Scalar::Number(&text), conventions),
                    _ => self.push(Scalar::Text(&text), conventions),
                };
            }
        }
        self.end_value(true);
        Ok(())
    }
}

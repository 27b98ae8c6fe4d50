//! Rows that already have types, such as Parquet's, into the declared types.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Schema, SchemaRef, TimeUnit};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::column::{Column, Scalar, Values};
use super::render::json_text;
use super::types::{Columns, Type, arrow_schema};
use super::{Conventions, Decoded, Origins, Reject, find_name};
use crate::change::ChangeBatch;
use crate::error::Result;
use crate::hudi::schema::conform_array;

pub struct ArrowDecoder {
    columns: Columns,
    conventions: Conventions,
}

impl ArrowDecoder {
    pub fn new(columns: Columns, conventions: Conventions) -> Self {
        Self { columns, conventions }
    }

    /// The columns of `available` to read, in the declared order.
    pub fn projection(&self, available: &Schema) -> Result<SchemaRef, String> {
        let names = available.fields().iter().map(|field| field.name().as_str());
        let field = |(name, _): &(String, Type)| match find_name(names.clone(), name) {
            Some(index) => Ok(available.fields()[index].clone()),
            None => Err(format!("it has no column `{name}`, only {}", names.clone().collect::<Vec<_>>().join(", "))),
        };
        Ok(Schema::new(self.columns.iter().map(field).collect::<Result<Vec<_>, _>>()?).into())
    }

    /// The columns of `changes` are those of a [`Self::projection`].
    pub fn decode(&self, changes: ChangeBatch, mut origins: Origins) -> Result<Decoded> {
        let mut reasons: Vec<Option<String>> = vec![None; changes.ops.len()];
        let convert = |((name, ty), array): (&(String, Type), &ArrayRef)| {
            if let Some(same) = without_loss(array, ty) {
                return Ok(same);
            }
            let mut column = Column::new(ty, array.len());
            for (row, reason) in reasons.iter_mut().enumerate() {
                if let Err(why) = column.push_arrow(array, row, &self.conventions) {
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

/// The whole array in the declared type, where the two types show that no value can change.
fn without_loss(array: &ArrayRef, ty: &Type) -> Option<ArrayRef> {
    let target = ty.arrow();
    let exact = match (array.data_type(), &target) {
        (DataType::Null, _) => return Some(new_null_array(&target, array.len())),
        (from, to) if from == to => true,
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

impl Column {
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
            (Values::Struct(record), DataType::Struct(fields)) => {
                for (name, column) in record.names.iter().zip(&mut record.columns) {
                    if let Some(index) = find_name(fields.iter().map(|field| field.name().as_str()), name) {
                        column.push_arrow(array.as_struct().column(index), row, conventions)?;
                    }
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

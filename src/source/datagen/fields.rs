//! Rows of given fields, as Flink's `datagen` connector makes them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use arrow::compute::nullif;

use super::{Offset, decoded};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::format::Decoded;
use crate::format::types::{Columns, Type, arrow_schema};
use crate::hudi::schema::conform_array;

/// The steps in which a fraction is drawn.
const FRACTIONS: u64 = 1 << 53;
/// Without a rate, events count as so many a second for their times.
const USUAL_RATE: f64 = 10_000.0;

/// One column.
pub struct GeneratedField {
    pub name: String,
    pub r#type: Type,
    pub values: Values,
    /// The share of its values that are null.
    pub null_rate: f64,
}

/// How a column's values come about. They are then cast to its type.
pub enum Values {
    /// From the first to the last, where the source ends.
    Sequence(i64, i64),
    /// From the least to the greatest.
    Integers(i64, i64),
    Fractions(f64, f64),
    Booleans,
    /// Of so many hexadecimal digits.
    Texts(usize),
    /// The time of the event, less up to so many microseconds.
    Times(u64),
}

impl GeneratedField {
    /// How many values it has, if they come to an end.
    pub(super) fn count(&self) -> Option<u64> {
        if let Values::Sequence(first, last) = self.values {
            Some(last.abs_diff(first).saturating_add(1))
        } else {
            None
        }
    }
}

impl Offset {
    /// The rows of these events, of which `rate` come in a second.
    pub(super) fn rows_of(self, fields: &[GeneratedField], events: Range<u64>, rate: Option<f64>) -> Result<Decoded> {
        let mut arrays = Vec::new();
        for (number, field) in (0u64..).zip(fields) {
            let draw = |event, purpose: u64, bound| self.draw(event, number << 32 | purpose, bound);
            let fraction = |event, purpose| draw(event, purpose, FRACTIONS) as f64 / FRACTIONS as f64;
            let each = events.clone();
            let values: ArrayRef = match field.values {
                Values::Sequence(first, _) => {
                    Arc::new(Int64Array::from_iter_values(each.map(|event| first.wrapping_add_unsigned(event))))
                }
                Values::Integers(least, greatest) => {
                    let count = greatest.abs_diff(least).saturating_add(1);
                    Arc::new(Int64Array::from_iter_values(
                        each.map(|event| least.wrapping_add_unsigned(draw(event, 1, count))),
                    ))
                }
                Values::Fractions(least, greatest) => Arc::new(Float64Array::from_iter_values(
                    each.map(|event| least + (greatest - least) * fraction(event, 1)),
                )),
                Values::Booleans => Arc::new(each.map(|event| Some(draw(event, 1, 2) == 1)).collect::<BooleanArray>()),
                Values::Texts(length) => {
                    let digits = |event| {
                        (1..).flat_map(move |part| format!("{:016x}", draw(event, part, u64::MAX)).into_bytes())
                    };
                    Arc::new(StringArray::from_iter_values(
                        each.map(|event| digits(event).take(length).map(char::from).collect::<String>()),
                    ))
                }
                Values::Times(most_past) => {
                    let elapsed = |event: u64| (event as f64 * 1e6 / rate.unwrap_or(USUAL_RATE)) as i64;
                    let time =
                        |event| self.began_at.unwrap_or(0) + elapsed(event) - draw(event, 1, most_past + 1) as i64;
                    Arc::new(TimestampMicrosecondArray::from_iter_values(each.map(time)))
                }
            };
            let is_null: BooleanArray =
                events.clone().map(|event| Some(fraction(event, 0) < field.null_rate)).collect();
            arrays.push(conform_array(&nullif(&values, &is_null)?, field.r#type.field("").data_type())?);
        }
        let columns: Columns = fields.iter().map(|field| (field.name.clone(), field.r#type.clone())).collect();
        Ok(decoded(ChangeBatch::uniform(Op::Upsert, RecordBatch::try_new(arrow_schema(&columns), arrays)?), events))
    }
}

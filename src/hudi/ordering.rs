//! Ordering values in two comparable forms, whatever their column's type. Tombstone files store these forms.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};

/// An ordering value, in a form that sorts as its column's values do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OrderingValue<'a> {
    Int(i64),
    Bytes(&'a [u8]),
}

/// Stands in where a value is needed for a row that another engine stored without one.
pub const NULL_INT: OrderingValue = OrderingValue::Int(i64::MIN);

/// An [`OrderingValue`] that owns its bytes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OwnedOrdering {
    Int(i64),
    Bytes(Box<[u8]>),
}

impl OwnedOrdering {
    /// The same value, borrowed.
    pub fn value(&self) -> OrderingValue<'_> {
        match self {
            Self::Int(number) => OrderingValue::Int(*number),
            Self::Bytes(bytes) => OrderingValue::Bytes(bytes),
        }
    }
}

impl From<OrderingValue<'_>> for OwnedOrdering {
    fn from(value: OrderingValue<'_>) -> Self {
        match value {
            OrderingValue::Int(number) => Self::Int(number),
            OrderingValue::Bytes(bytes) => Self::Bytes(bytes.into()),
        }
    }
}

/// The ordering values of one column.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OrderingColumn {
    Int(#[serde(with = "crate::base::encoding::array")] Int64Array),
    Bytes(#[serde(with = "crate::base::encoding::array")] BinaryArray),
}

impl OrderingColumn {
    /// The same order in the form of bytes, so that values of columns of any types can be kept together.
    pub fn into_bytes(self) -> Self {
        let Self::Int(numbers) = self else { return self };
        let bytes = |number: Option<i64>| Some((number? ^ i64::MIN).to_be_bytes());
        Self::Bytes(numbers.iter().map(bytes).collect())
    }

    /// Brings a column to its comparable form. A nested type is refused.
    pub fn new(array: &ArrayRef) -> Result<Self> {
        Ok(match array.data_type() {
            DataType::Float32 | DataType::Float64 => {
                Self::Int(cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().unary(float_order))
            }
            DataType::Decimal128(..) => {
                Self::Bytes(array.as_primitive::<Decimal128Type>().iter().map(|v| v.map(decimal_order)).collect())
            }
            other if is_bytes(other) => Self::Bytes(cast(array, &DataType::Binary)?.as_binary().clone()),
            other if other.is_nested() => return Err(Error::Refused(format!("values of {other} cannot order rows"))),
            _ => Self::Int(cast(array, &DataType::Int64)?.as_primitive().clone()),
        })
    }

    /// One for each of the named columns, in that order.
    pub fn of(batch: &RecordBatch, names: &[String]) -> Result<Vec<Self>> {
        names.iter().map(|name| Self::new(batch.column(batch.schema_ref().index_of(name)?))).collect()
    }

    /// All values must be of one form.
    pub fn from_values<'a>(values: impl Iterator<Item = Option<OrderingValue<'a>>> + Clone) -> Self {
        let int = |value| if let Some(OrderingValue::Int(int)) = value { Some(int) } else { None };
        let bytes = |value| if let Some(OrderingValue::Bytes(bytes)) = value { Some(bytes) } else { None };
        match values.clone().any(|value| bytes(value).is_some()) {
            true => Self::Bytes(values.map(bytes).collect()),
            false => Self::Int(values.map(int).collect()),
        }
    }

    /// `None` if the row's value is null.
    #[inline]
    pub fn get(&self, row: usize) -> Option<OrderingValue<'_>> {
        match self {
            Self::Int(values) => values.is_valid(row).then(|| OrderingValue::Int(values.value(row))),
            Self::Bytes(values) => values.is_valid(row).then(|| OrderingValue::Bytes(values.value(row))),
        }
    }

    /// The values of these rows, in the order given.
    pub fn pick(&self, rows: &[u32]) -> Result<Self> {
        let rows = UInt32Array::from(rows.to_vec());
        Ok(match self {
            Self::Int(values) => Self::Int(take(values, &rows, None)?.as_primitive().clone()),
            Self::Bytes(values) => Self::Bytes(take(values, &rows, None)?.as_binary().clone()),
        })
    }

    /// A value of this column's form that no other is below.
    pub fn least(&self) -> OrderingValue<'static> {
        match self {
            Self::Int(_) => NULL_INT,
            Self::Bytes(_) => OrderingValue::Bytes(&[]),
        }
    }
}

/// Whether a change loses to an earlier one. A tie, or a missing value on either side, goes to the later.
#[inline]
pub fn is_stale(later: &[OrderingColumn], later_row: usize, earlier: &[OrderingColumn], earlier_row: usize) -> bool {
    for (new, old) in later.iter().zip(earlier) {
        match (new.get(later_row), old.get(earlier_row)) {
            (Some(new), Some(old)) if new == old => {}
            (Some(new), Some(old)) => return new < old,
            _ => return false,
        }
    }
    false
}

/// The value that Debezium fills into a delete when it does not know the real one.
pub fn filler(data_type: &DataType) -> OrderingValue<'static> {
    const DECIMAL_ZERO: [u8; 16] = decimal_order(0);
    match data_type {
        DataType::Decimal128(..) => OrderingValue::Bytes(&DECIMAL_ZERO),
        other if is_bytes(other) => OrderingValue::Bytes(&[]),
        _ => OrderingValue::Int(0),
    }
}

fn is_bytes(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8 | DataType::Binary | DataType::FixedSizeBinary(_))
}

/// Java's `Double.compare`: -0 before 0, and NaN last.
pub fn float_order(value: f64) -> i64 {
    let bits = if value.is_nan() { f64::NAN.abs() } else { value }.to_bits() as i64;
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

/// The inverse of [`float_order`].
pub fn float_at(order: i64) -> f64 {
    f64::from_bits(if order < 0 { order ^ i64::MAX } else { order } as u64)
}

/// Bytes that sort as the decimals of one scale do.
pub const fn decimal_order(unscaled: i128) -> [u8; 16] {
    (unscaled ^ i128::MIN).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_keep_the_order_of_signed_numbers() {
        assert!(
            [f64::NEG_INFINITY, -2.5, -0.0, 0.0, 1e-300, 3.0, f64::NAN].map(float_order).is_sorted_by(|a, b| a < b)
        );
        assert!([i128::MIN, -256, -1, 0, 1, 256].map(decimal_order).is_sorted_by(|a, b| a < b));
    }
}

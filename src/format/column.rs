//! Builders that convert values to their column's type, and can take back a half-written row.

use std::sync::{Arc, OnceLock};

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;

use super::encoding::Encoding;
use super::json::NameIndex;
use super::number::{self, Reason};
use super::shape::ValueSchema;
use super::special::ColumnSpecials;
use super::types::{Columns, Type};
use super::{Conventions, excerpt, temporal};
use crate::base::error::{Error, Result};

/// A value that is neither null nor nested, before it is converted to its column's type.
#[derive(Clone, Copy)]
pub enum Scalar<'a> {
    /// As a person or a program may have written it.
    Text(&'a str),
    /// In the syntax of JSON.
    Number(&'a str),
    Boolean(bool),
}

/// The values of one column so far, and how its source writes them.
pub struct ColumnBuilder {
    pub ty: Type,
    pub encoding: Encoding,
    /// Set where a database wrote the values.
    pub specials: Option<Arc<ColumnSpecials>>,
    /// How the values are written, if the encoding is [`Encoding::Retyped`].
    pub(super) retyped: Option<Arc<ValueSchema>>,
    /// As JSON: the value of a record that does not have the column.
    pub(super) default: Option<Arc<str>>,
    /// Whether a fraction of a microsecond is cut off, and not refused.
    pub(super) cuts_nanos: bool,
    pub values: Values,
    pub(super) valid: Vec<bool>,
}

/// A `Vec<i32>` beside nested values holds their offsets.
pub enum Values {
    Boolean(Vec<bool>),
    Int(Vec<i32>),
    Long(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    Bytes(Vec<i32>, Vec<u8>),
    List(Vec<i32>, Box<ColumnBuilder>),
    Map(Vec<i32>, Box<[ColumnBuilder; 2]>),
    Struct(RecordBuilder),
}

/// Named columns of equal length, but for a row that is being written.
pub struct RecordBuilder {
    pub names: Vec<String>,
    pub columns: Vec<ColumnBuilder>,
    /// Which column each spelling of a name was found to mean.
    pub spellings: hashbrown::HashMap<Vec<u8>, Option<usize>>,
    /// Whether a name that is spelled a little differently is another column.
    pub is_exact: bool,
    /// Whether it is a struct, whose fields go by the names that they have in the table.
    pub(super) is_nested: bool,
    pub(super) index: OnceLock<NameIndex>,
}

impl RecordBuilder {
    /// Empty columns with room for `rows` rows.
    pub fn new(columns: &Columns, rows: usize) -> Self {
        let (names, columns) = columns.iter().map(|(name, ty)| (name.clone(), ColumnBuilder::new(ty, rows))).unzip();
        Self {
            names,
            columns,
            spellings: Default::default(),
            is_exact: false,
            is_nested: false,
            index: OnceLock::new(),
        }
    }

    /// Takes back every value after the first `rows` rows.
    pub fn truncate(&mut self, rows: usize) {
        self.columns.iter_mut().for_each(|column| column.truncate(rows));
    }

    /// Gives the columns that have no value in row `row` their default, or a null.
    pub fn end_row(&mut self, row: usize) {
        self.columns.iter_mut().filter(|column| column.len() == row).for_each(ColumnBuilder::push_absent);
    }

    /// One array for each column, in their order.
    pub fn finish(self) -> Result<Vec<ArrayRef>> {
        self.columns.into_iter().map(ColumnBuilder::finish).collect()
    }
}

impl ColumnBuilder {
    /// An empty column of plainly written values, with room for `rows` of them.
    pub fn new(ty: &Type, rows: usize) -> Self {
        let offsets = || {
            let mut offsets = Vec::with_capacity(rows + 1);
            offsets.push(0);
            offsets
        };
        let values = match ty {
            Type::Boolean => Values::Boolean(Vec::with_capacity(rows)),
            Type::Int | Type::Date => Values::Int(Vec::with_capacity(rows)),
            Type::Bigint | Type::Time { .. } | Type::Timestamp { .. } => Values::Long(Vec::with_capacity(rows)),
            Type::Float => Values::Float(Vec::with_capacity(rows)),
            Type::Double => Values::Double(Vec::with_capacity(rows)),
            Type::Decimal { .. } => Values::Decimal(Vec::with_capacity(rows)),
            Type::String | Type::NumericText | Type::Binary => Values::Bytes(offsets(), Vec::with_capacity(rows * 8)),
            Type::Array(element) => Values::List(offsets(), Self::new(element, rows).into()),
            Type::Map(value) => Values::Map(offsets(), [Self::new(&Type::String, rows), Self::new(value, rows)].into()),
            Type::Struct(fields) => {
                Values::Struct(RecordBuilder { is_nested: true, ..RecordBuilder::new(fields, rows) })
            }
        };
        Self {
            ty: ty.clone(),
            encoding: Encoding::Plain,
            specials: None,
            retyped: None,
            default: None,
            cuts_nanos: false,
            values,
            valid: Vec::with_capacity(rows),
        }
    }

    /// How many values it has, nulls included.
    pub fn len(&self) -> usize {
        self.valid.len()
    }

    /// Appends a null, and not the column's default.
    pub fn push_null(&mut self) {
        match &mut self.values {
            Values::Boolean(values) => values.push(false),
            Values::Int(values) => values.push(0),
            Values::Long(values) => values.push(0),
            Values::Float(values) => values.push(0.0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal(values) => values.push(0),
            Values::Bytes(..) | Values::List(..) | Values::Map(..) | Values::Struct(_) => {}
        }
        self.end_value(false);
    }

    /// Closes a value whose parts have been pushed.
    #[inline]
    pub fn end_value(&mut self, valid: bool) {
        match &mut self.values {
            Values::Bytes(offsets, bytes) => offsets.push(bytes.len() as i32),
            Values::List(offsets, items) => offsets.push(items.len() as i32),
            Values::Map(offsets, pair) => offsets.push(pair[0].len() as i32),
            Values::Struct(record) => record.end_row(self.valid.len()),
            _ => {}
        }
        self.valid.push(valid);
    }

    /// Converts a value to the column's type and appends it, or says why it is refused.
    #[inline]
    pub fn push(&mut self, scalar: Scalar, conventions: &Conventions) -> Result<(), String> {
        let text = match scalar {
            Scalar::Text(text) | Scalar::Number(text) => text,
            Scalar::Boolean(true) => "true",
            Scalar::Boolean(false) => "false",
        };
        match (&self.ty, &mut self.values) {
            (Type::String, Values::Bytes(_, bytes)) => bytes.extend_from_slice(text.as_bytes()),
            _ => self
                .convert(text, matches!(scalar, Scalar::Number(_)), conventions)
                .map_err(|why| self.refusal(text, &why))?,
        }
        self.end_value(true);
        Ok(())
    }

    /// The message for a refused value, with an excerpt of it and the column's type.
    pub fn refusal(&self, value: &str, reason: &str) -> String {
        format!("the value {} {reason} (the type is {})", excerpt(value), self.ty)
    }

    fn convert(&mut self, text: &str, is_number: bool, conventions: &Conventions) -> Result<(), Reason> {
        let text = if is_number { text } else { text.trim() };
        let plain = |is_whole| if is_number { Ok(text.into()) } else { number::plain(text, conventions, is_whole) };
        let is_count = || is_number || text.strip_prefix('-').unwrap_or(text).bytes().all(|byte| byte.is_ascii_digit());
        let counted_nanos = |digits| number::scaled(text, temporal::tick_nanos(digits).ilog10() as u8);
        match (&self.ty, &mut self.values) {
            (Type::Int, Values::Int(values)) => values.push(number::integer(&plain(true)?)?),
            (Type::Bigint, Values::Long(values)) => values.push(number::integer(&plain(true)?)?),
            (_, Values::Float(values)) => values.push(number::float(&plain(false)?)?),
            (_, Values::Double(values)) => values.push(number::float(&plain(false)?)?),
            (Type::Decimal { precision, scale }, Values::Decimal(values)) => {
                let value = number::scaled(&plain(*scale == 0)?, *scale)?;
                if value.unsigned_abs() >= 10u128.pow((*precision).into()) {
                    return Err("is too large".into());
                }
                values.push(value);
            }
            (_, Values::Boolean(values)) => values.push(match text.to_ascii_lowercase().as_str() {
                "true" | "t" | "yes" | "y" | "1" => true,
                "false" | "f" | "no" | "n" | "0" => false,
                _ => return Err("is neither true nor false".into()),
            }),
            (Type::Date, Values::Int(values)) if is_number => {
                values.push(temporal::date_from_days(number::scaled(text, 0)?)?)
            }
            (Type::Date, Values::Int(values)) => values.push(temporal::date(text, conventions)?),
            (Type::Time { digits }, Values::Long(values)) => {
                let nanos = if is_number { counted_nanos(*digits)? } else { temporal::time(text)? };
                values.push(temporal::stored_time(temporal::cut_nanos(nanos, self.cuts_nanos))?);
            }
            (Type::Timestamp { digits, zoned }, Values::Long(values)) => {
                // Eight digits of text may be a date, so they are never taken for a count.
                let counts = is_number || (is_count() && text.len() != 8);
                let nanos =
                    if counts { counted_nanos(*digits)? } else { temporal::timestamp(text, *zoned, conventions)? };
                values.push(temporal::stored_timestamp(temporal::cut_nanos(nanos, self.cuts_nanos), *digits)?);
            }
            (Type::Binary, Values::Bytes(_, bytes)) if !is_number => {
                bytes.extend(binary(text).ok_or("is neither base64 nor \\x and hex digits")?)
            }
            _ => return Err("does not fit".into()),
        }
        Ok(())
    }

    /// Takes back every value after the first `rows`, and the parts of one that is half written.
    pub fn truncate(&mut self, rows: usize) {
        let end = |offsets: &mut Vec<i32>| {
            offsets.truncate(rows + 1);
            offsets[offsets.len() - 1] as usize
        };
        match &mut self.values {
            Values::Boolean(values) => values.truncate(rows),
            Values::Int(values) => values.truncate(rows),
            Values::Long(values) => values.truncate(rows),
            Values::Float(values) => values.truncate(rows),
            Values::Double(values) => values.truncate(rows),
            Values::Decimal(values) => values.truncate(rows),
            Values::Bytes(offsets, bytes) => bytes.truncate(end(offsets)),
            Values::List(offsets, items) => items.truncate(end(offsets)),
            Values::Map(offsets, pair) => {
                let end = end(offsets);
                pair.iter_mut().for_each(|column| column.truncate(end));
            }
            Values::Struct(record) => record.truncate(rows),
        }
        self.valid.truncate(rows);
    }

    /// The values as an array of the column's Arrow type.
    pub fn finish(self) -> Result<ArrayRef> {
        // Unlike a search, this looks at many at once.
        let are_all_valid = self.valid.iter().fold(true, |all, is_valid| all & is_valid);
        let nulls = (!are_all_valid).then(|| NullBuffer::from(self.valid));
        let data_type = self.ty.arrow();
        let typed =
            |plain: &dyn Array| Ok(make_array(plain.to_data().into_builder().data_type(data_type.clone()).build()?));
        let offsets = |offsets: Vec<i32>| OffsetBuffer::new(offsets.into());
        Ok(match (self.values, &data_type) {
            (Values::Boolean(values), _) => Arc::new(BooleanArray::new(values.into(), nulls)),
            (Values::Int(values), _) => return typed(&Int32Array::new(values.into(), nulls)),
            (Values::Long(values), _) => return typed(&Int64Array::new(values.into(), nulls)),
            (Values::Float(values), _) => Arc::new(Float32Array::new(values.into(), nulls)),
            (Values::Double(values), _) => Arc::new(Float64Array::new(values.into(), nulls)),
            (Values::Decimal(values), _) => return typed(&Decimal128Array::new(values.into(), nulls)),
            (Values::Bytes(ends, bytes), DataType::Utf8) => {
                Arc::new(StringArray::try_new(offsets(ends), bytes.into(), nulls)?)
            }
            (Values::Bytes(ends, bytes), _) => Arc::new(BinaryArray::try_new(offsets(ends), bytes.into(), nulls)?),
            (Values::List(ends, items), DataType::List(element)) => {
                Arc::new(ListArray::try_new(element.clone(), offsets(ends), items.finish()?, nulls)?)
            }
            (Values::Map(ends, pair), DataType::Map(entries, _))
                if let DataType::Struct(fields) = entries.data_type() =>
            {
                let pairs = StructArray::try_new(
                    fields.clone(),
                    (*pair).map(Self::finish).into_iter().collect::<Result<_>>()?,
                    None,
                )?;
                Arc::new(MapArray::try_new(entries.clone(), offsets(ends), pairs, nulls, false)?)
            }
            (Values::Struct(record), DataType::Struct(fields)) => {
                Arc::new(StructArray::try_new(fields.clone(), record.finish()?, nulls)?)
            }
            _ => return Err(Error::internal("a builder does not match its type")),
        })
    }
}

fn binary(text: &str) -> Option<Vec<u8>> {
    match text.strip_prefix("\\x") {
        Some(digits) => hex::decode(digits).ok(),
        None => BASE64.decode(text).ok(),
    }
}

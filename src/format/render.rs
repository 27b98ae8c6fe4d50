//! Rows as text: JSON that this module's decoders read back exactly, and what a terminal or a spreadsheet may see.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Float32Type, Float64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::base::error::Result;

/// Calls `each` with every value that is not null, as JSON.
fn each_json(array: &dyn Array, mut each: impl FnMut(Option<&[u8]>)) -> Result<()> {
    let field = Arc::new(Field::new("", array.data_type().clone(), true));
    let options = EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Exact));
    let mut encoder = make_encoder(&field, array, &options)?;
    let mut json = Vec::new();
    for row in 0..array.len() {
        json.clear();
        if !encoder.is_null(row) {
            encoder.encode(row, &mut json);
        }
        each(Some(&json[..]).filter(|json| !json.is_empty()));
    }
    Ok(())
}

/// A row for a message, as `(id = 1, name = "a")`.
pub fn describe_row(rows: &RecordBatch, row: usize) -> String {
    let value = |(field, column): (&FieldRef, &ArrayRef)| {
        let text = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL"))
            .and_then(|values| values.value(row).try_to_string());
        let text = text.unwrap_or_else(|_| "?".into());
        let is_quoted = column.data_type().is_string() && column.is_valid(row) || text.len() > 80;
        format!("{} = {}", field.name(), if is_quoted { super::excerpt(&text) } else { text })
    };
    format!("({})", rows.schema_ref().fields().iter().zip(rows.columns()).map(value).collect::<Vec<_>>().join(", "))
}

/// One object on each line.
pub fn json_lines(rows: &RecordBatch) -> Result<Vec<u8>> {
    let mut lines = Vec::new();
    each_json(&StructArray::from(rows.clone()), |json| {
        lines.extend_from_slice(json.unwrap_or_default());
        lines.push(b'\n');
    })?;
    Ok(lines)
}

/// One row as a JSON object, without a line end.
pub fn json_text(rows: &RecordBatch, row: usize) -> Result<String> {
    Ok(String::from_utf8_lossy(json_lines(&rows.slice(row, 1))?.trim_ascii_end()).into_owned())
}

/// Whether a terminal would act on it, or reorder the text around it. Line ends and tabs are let through.
fn is_control(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

fn with_escapes(text: &str, escape: fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if is_control(c) { escaped += &escape(c) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Text that a terminal only shows: control characters are spelled out, as in `\u{1b}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    with_escapes(text, |c| c.escape_default().to_string())
}

/// The same for JSON, whose meaning stays as it is.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    with_escapes(json, |c| format!("\\u{:04x}", u32::from(c)))
}

/// Whether a spreadsheet would run this field of CSV as a formula. A number with a sign is only a number.
pub fn is_formula(text: &str) -> bool {
    let Some(rest) = text.trim_start().strip_prefix(['=', '+', '-', '@']) else { return false };
    let is_number = text.trim().parse::<f64>().is_ok_and(f64::is_finite);
    !is_number && !rest.is_empty()
}

/// For CSV and the terminal: nested values become JSON text, binary ones base64, and all text has one Arrow type.
pub fn flatten(rows: &RecordBatch) -> Result<RecordBatch> {
    let flat = |column: &ArrayRef| -> Result<ArrayRef> {
        let column = match column.data_type() {
            DataType::Dictionary(_, values) => &cast(column, values)?,
            _ => column,
        };
        if column.data_type().is_string() {
            return Ok(cast(column, &DataType::Utf8)?);
        }
        if !column.data_type().is_nested() && column.data_type() != &DataType::Binary {
            return Ok(column.clone());
        }
        let mut texts = Vec::new();
        each_json(column, |json| {
            texts.push(json.map(|json| String::from_utf8_lossy(json).trim_matches('"').to_owned()))
        })?;
        Ok(Arc::new(StringArray::from(texts)))
    };
    let columns = rows
        .schema_ref()
        .fields()
        .iter()
        .zip(rows.columns())
        .map(|(field, column)| Ok((field.name(), flat(column)?, true)));
    Ok(RecordBatch::try_from_iter_with_nullable(columns.collect::<Result<Vec<_>>>()?)?)
}

/// Arrow's own encoders write NaN and the infinities as null, and binary values in hex.
#[derive(Debug)]
struct Exact;

impl EncoderFactory for Exact {
    fn make_default_encoder<'a>(
        &self,
        _field: &'a FieldRef,
        array: &'a dyn Array,
        _options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let float = |value: f64, shortest: String| match value {
            f64::INFINITY => "\"Infinity\"".into(),
            f64::NEG_INFINITY => "\"-Infinity\"".into(),
            _ if value.is_nan() => "\"NaN\"".into(),
            _ => shortest,
        };
        let text: Box<dyn Fn(usize) -> String + 'a> = match array.data_type() {
            DataType::Binary => Box::new(|row| format!("\"{}\"", BASE64.encode(array.as_binary::<i32>().value(row)))),
            DataType::Float32 => Box::new(move |row| {
                let value = array.as_primitive::<Float32Type>().value(row);
                float(value.into(), format!("{value:?}"))
            }),
            DataType::Float64 => Box::new(move |row| {
                let value = array.as_primitive::<Float64Type>().value(row);
                float(value, format!("{value:?}"))
            }),
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(Box::new(Formatted(text)), array.nulls().cloned())))
    }
}

struct Formatted<'a>(Box<dyn Fn(usize) -> String + 'a>);

impl Encoder for Formatted<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend_from_slice((self.0)(row).as_bytes());
    }
}

//! Values whose type in a message is not their column's, as after `ALTER TABLE … MODIFY`.
//!
//! Such a value is read in its own type first, and then stored only if the column gives the same value back.

use arrow::array::RecordBatch;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use jiter::{Jiter, Peek};

use super::column::{ColumnBuilder, Scalar};
use super::encoding::Encoding;
use super::json::{JsonError, unescaped};
use super::number::significant_digits;
use super::shape::ValueSchema;
use super::types::Type;
use super::{Conventions, excerpt, render};

/// Whether values that are written as `shape` says would change their meaning if a column of the type `ty` read them
/// as its own. To declare a type is to ask for that reading, but not for a day's number where a date was meant.
pub fn needs_conversion(shape: &ValueSchema, ty: &Type, is_declared: bool) -> bool {
    match (&shape.ty, ty) {
        (Type::Date, Type::Date) | (Type::Time { .. }, Type::Time { .. }) => false,
        (Type::Timestamp { zoned, .. }, Type::Timestamp { zoned: wanted, .. }) => zoned != wanted && !is_declared,
        (from, to) if is_declared => is_temporal(from) && (is_temporal(to) || *to == Type::String),
        (Type::Int | Type::Bigint | Type::Decimal { .. }, Type::Int | Type::Bigint | Type::Decimal { .. }) => false,
        (Type::Int | Type::Bigint, Type::String) => shape.encoding != Encoding::Plain,
        (Type::Float | Type::Double, Type::Double) => false,
        (from, to) => std::mem::discriminant(from) != std::mem::discriminant(to),
    }
}

/// What follows a value that its column cannot hold since its type has changed.
pub const ADVICE: &str = "give the column a type for both in `schemas`, such as string, and load a new table or \
                          store it under a new name with `columns`";

fn is_temporal(ty: &Type) -> bool {
    matches!(ty, Type::Date | Type::Time { .. } | Type::Timestamp { .. })
}

fn is_number(ty: &Type) -> bool {
    matches!(ty, Type::Int | Type::Bigint | Type::Float | Type::Double | Type::Decimal { .. })
}

impl ColumnBuilder {
    /// Takes a value that is written as `shape` says.
    #[cold]
    pub(super) fn push_retyped(
        &mut self,
        shape: &ValueSchema,
        jiter: &mut Jiter,
        peek: Peek,
        conventions: &Conventions,
    ) -> Result<(), JsonError> {
        let mut own = ColumnBuilder::new(&shape.ty, 1);
        own.visit(&mut |column| {
            column.specials.clone_from(&self.specials);
            column.cuts_nanos = self.cuts_nanos;
        });
        own.expect(shape, false);
        own.push_json(jiter, peek, conventions)?;
        let Some(text) = own.into_text()? else {
            self.push_null();
            return Ok(());
        };
        // The text is ours, so the source's ways of writing do not apply to it.
        let conventions = Conventions { timezone: conventions.timezone, ..Conventions::default() };
        if self.push_converted(&shape.ty, &text, &conventions).is_none() {
            let (value, from, to) = (excerpt(&text), &shape.ty, &self.ty);
            return Err(format!("the value {value} is {from} in the message, and {to} cannot hold it; {ADVICE}").into());
        }
        Ok(())
    }

    /// `text` is a value of the type `from`, as [`Self::into_text`] gives it. `None` if it would change.
    fn push_converted(&mut self, from: &Type, text: &str, conventions: &Conventions) -> Option<()> {
        let recoded;
        let scalar = match (from, &self.ty) {
            (Type::Binary, Type::String) => {
                recoded = String::from_utf8(BASE64.decode(text).ok()?).ok()?;
                Scalar::Text(&recoded)
            }
            (_, Type::Binary) => {
                recoded = BASE64.encode(text);
                Scalar::Text(&recoded)
            }
            (_, Type::String) => Scalar::Text(text),
            (Type::String, _) if self.stored_text(Scalar::Text(text), conventions)? == text => Scalar::Text(text),
            (Type::Boolean, to) if is_number(to) => Scalar::Number(if text == "true" { "1" } else { "0" }),
            (Type::Int | Type::Bigint, Type::Boolean) => Scalar::Number(text),
            (from, to) if is_number(from) && is_number(to) => {
                let stored = self.stored_text(Scalar::Number(text), conventions)?;
                if significant_digits(&stored) != significant_digits(text) {
                    return None;
                }
                Scalar::Number(text)
            }
            (Type::Date, Type::Timestamp { .. }) | (Type::Timestamp { .. }, Type::Date) => Scalar::Text(text),
            _ => return None,
        };
        self.push(scalar, conventions).ok()
    }

    /// What a column of this type would give back for `scalar`.
    fn stored_text(&self, scalar: Scalar, conventions: &Conventions) -> Option<String> {
        let mut trial = ColumnBuilder::new(&self.ty, 1);
        trial.push(scalar, conventions).ok()?;
        trial.into_text().ok()?
    }

    /// Its first value as `lakerace read` prints it, or `None` for null.
    fn into_text(self) -> Result<Option<String>, String> {
        let json = self.into_json()?;
        Ok(match json.as_bytes() {
            b"null" => None,
            [b'"', ..] => Some(unescaped(json.as_bytes())),
            _ => Some(json),
        })
    }

    /// Its first value as JSON that a column of its type reads back.
    pub(super) fn into_json(self) -> Result<String, String> {
        let values = self.finish().map_err(|error| error.to_string())?;
        let rows = RecordBatch::try_from_iter([("v", values)]).map_err(|error| error.to_string())?;
        let object = render::json_text(&rows, 0).map_err(|error| error.to_string())?;
        let value = object.strip_prefix("{\"v\":").and_then(|rest| rest.strip_suffix('}'));
        Ok(value.unwrap_or("null").to_owned())
    }
}

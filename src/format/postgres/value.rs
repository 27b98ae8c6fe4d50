//! Postgres's values from its own text, which a load and the log both send.
//!
//! The session has ISO dates, UTC, hex bytes and the C locale's money.

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};

use super::digits::MAX_DIGITS;
use crate::format::column::{ColumnBuilder, Values};
use crate::format::types::Type;
use crate::format::{escaped, number, special};

const DAY_MICROS: i64 = 86_400_000_000;

/// How a type's text is read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PostgresType {
    Boolean,
    Int,
    Bigint,
    Float,
    Double,
    Decimal(u8, u8),
    /// A `numeric` without a precision, as the widest decimal of this scale.
    Numeric(u8),
    /// A `numeric` as text.
    Digits,
    /// With two digits after the point.
    Money,
    /// With any other number of them.
    ScaledMoney(u8),
    Text,
    /// A `char(n)`, without its padding.
    Char,
    Bytes,
    Date,
    Time,
    Timestamp {
        digits: u8,
        zoned: bool,
    },
    Point,
    /// With the character between its elements.
    Array(Box<PostgresType>, char),
}

/// Why a value was not pushed.
pub enum ValueError {
    /// It does not fit its column.
    Special,
    /// A [`PostgresType::Numeric`] has no room for it.
    TooLong,
    Malformed,
}

use ValueError::{Malformed, Special, TooLong};

const NO_ROOM: &str = "needs more than 38 digits, together with the column's other values; list the column in the \
                       source's `numeric_as_text` to store it as text";

/// Pushes what stands for a value that does not fit its column, or says why its record is a bad one.
pub trait PushSpecial: Fn(&mut ColumnBuilder, special::Special, &str) -> Result<(), String> {}

impl<F: Fn(&mut ColumnBuilder, special::Special, &str) -> Result<(), String> + ?Sized> PushSpecial for F {}

impl PostgresType {
    /// Of a type that is neither an array nor a domain. Those not named here are text.
    pub fn of(oid: u32, modifier: i32) -> Self {
        match (oid, modifier) {
            (16, _) | (1560, 1) => Self::Boolean,
            (21 | 23, _) => Self::Int,
            (20 | 26, _) => Self::Bigint,
            (700, _) => Self::Float,
            (701, _) => Self::Double,
            (1700, ..4) => Self::Numeric(0),
            (1700, _) => {
                let (precision, scale) = ((modifier - 4) >> 16, (((modifier - 4) & 0x7ff) ^ 1024) - 1024);
                match (precision - scale.min(0)).max(scale) {
                    digits @ 1..=38 => Self::Decimal(digits as u8, scale.max(0) as u8),
                    _ => Self::Digits,
                }
            }
            (790, _) => Self::Money,
            (1042, _) => Self::Char,
            (17, _) => Self::Bytes,
            (1082, _) => Self::Date,
            (1083, _) => Self::Time,
            (1114, 0..=3) => Self::Timestamp { digits: 3, zoned: false },
            (1114 | 1184, _) => Self::Timestamp { digits: 6, zoned: oid == 1184 },
            (600, _) => Self::Point,
            _ => Self::Text,
        }
    }

    /// An array of `element`. A scale is not taken from the values in arrays.
    pub fn array(element: Self, between: char) -> Self {
        let element = if matches!(element, Self::Numeric(_)) { Self::Digits } else { element };
        Self::Array(element.into(), between)
    }

    /// On a server whose `money` has this many digits after the point.
    pub fn with_money_scale(self, scale: u8) -> Self {
        if self == Self::Money && scale != 2 { Self::ScaledMoney(scale) } else { self }
    }

    /// As the first release read it, which its tables keep.
    pub fn as_first_released(&self) -> Self {
        match self {
            Self::Numeric(_) => Self::Digits,
            Self::Char => Self::Text,
            Self::Array(element, between) => Self::Array(element.as_first_released().into(), *between),
            other => other.clone(),
        }
    }

    /// The type of its column in a table.
    pub fn lake_type(&self) -> Type {
        match self {
            Self::Boolean => Type::Boolean,
            Self::Int => Type::Int,
            Self::Bigint => Type::Bigint,
            Self::Float => Type::Float,
            Self::Double => Type::Double,
            &Self::Decimal(precision, scale) => Type::Decimal { precision, scale },
            Self::Money => Type::Decimal { precision: MAX_DIGITS, scale: 2 },
            &Self::Numeric(scale) | &Self::ScaledMoney(scale) => Type::Decimal { precision: MAX_DIGITS, scale },
            Self::Digits => Type::NumericText,
            Self::Text | Self::Char => Type::String,
            Self::Bytes => Type::Binary,
            Self::Date => Type::Date,
            Self::Time => Type::Time { digits: 6 },
            &Self::Timestamp { digits, zoned } => Type::Timestamp { digits, zoned },
            Self::Point => Type::Struct(["x", "y"].map(|name| (name.to_owned(), Type::Double)).into()),
            Self::Array(element, _) if **element == Self::Digits => Type::Array(Type::String.into()),
            Self::Array(element, _) => Type::Array(element.lake_type().into()),
        }
    }

    /// Takes a value if it is of the commonest kinds, and else leaves the column as it was for [`Self::push`].
    #[inline(always)]
    pub fn push_usual(&self, column: &mut ColumnBuilder, text: &[u8]) -> Option<()> {
        match (self, &mut column.values) {
            (Self::Text | Self::Char, Values::Bytes(offsets, bytes)) => {
                let text = if matches!(self, Self::Char) { unpadded(text) } else { text };
                if !text.is_ascii() {
                    return None;
                }
                bytes.extend_from_slice(text);
                offsets.push(bytes.len() as i32);
            }
            (Self::Int, Values::Int(values)) => values.push(integer(text).ok()?.try_into().ok()?),
            (Self::Bigint, Values::Long(values)) => values.push(integer(text).ok()?),
            (Self::Boolean, Values::Boolean(values)) => values.push(boolean(text)),
            (&Self::Decimal(precision, scale), Values::Decimal(values)) => {
                values.push(number::short_scaled(text, scale).filter(|value| fits(*value, precision))?)
            }
            (&Self::Timestamp { digits, .. }, Values::Long(values)) => values.push(timestamp(text, digits).ok()?),
            _ => return None,
        }
        column.valid.push(true);
        Some(())
    }

    /// `special` is given a value, or an array's element, that does not fit its column.
    pub fn push(&self, column: &mut ColumnBuilder, text: &[u8], special: &impl PushSpecial) -> Result<(), String> {
        let converted = match (self, &mut column.values) {
            (Self::Array(element, between), Values::List(_, items)) if matches!(text, [b'{', next, ..] if *next != b'{') => {
                element.push_elements(items, &text[1..], *between as u8, special).map(Ok)?
            }
            (_, values) => self.convert(values, text),
        };
        match converted {
            Ok(()) => column.end_value(true),
            Err(Special) => special(column, special_of(text), &String::from_utf8_lossy(text))?,
            Err(TooLong) => return Err(column.refusal(&String::from_utf8_lossy(text), NO_ROOM)),
            Err(Malformed) if str::from_utf8(text).is_err() => {
                return Err(column.refusal(&escaped(text), "is not UTF-8"));
            }
            Err(Malformed) => return Err(column.refusal(&String::from_utf8_lossy(text), "does not fit")),
        }
        Ok(())
    }

    #[inline]
    fn convert(&self, values: &mut Values, text: &[u8]) -> Result<(), ValueError> {
        let utf8 = || simdutf8::basic::from_utf8(text).or(Err(Malformed));
        match (self, values) {
            (Self::Text | Self::Digits, Values::Bytes(_, bytes)) => bytes.extend_from_slice(utf8()?.as_bytes()),
            (Self::Int, Values::Int(values)) => values.push(integer(text)?.try_into().or(Err(Malformed))?),
            (Self::Bigint, Values::Long(values)) => values.push(integer(text)?),
            (Self::Boolean, Values::Boolean(values)) => values.push(boolean(text)),
            (Self::Float, Values::Float(values)) => values.push(utf8()?.parse().or(Err(Malformed))?),
            (Self::Double, Values::Double(values)) => values.push(utf8()?.parse().or(Err(Malformed))?),
            (Self::Char, Values::Bytes(_, bytes)) => bytes.extend_from_slice(unpadded(utf8()?.as_bytes())),
            (Self::Decimal(..) | Self::Numeric(_), _) if matches!(text, b"NaN" | b"Infinity" | b"-Infinity") => {
                return Err(Special);
            }
            (&Self::Decimal(precision, scale), Values::Decimal(values)) => {
                values.push(decimal(utf8()?, precision, scale).ok_or(Malformed)?)
            }
            (&Self::Numeric(scale), Values::Decimal(values)) => {
                values.push(decimal(utf8()?, MAX_DIGITS, scale).ok_or(TooLong)?)
            }
            // The C locale writes the stored integer with two decimals, whatever it counts.
            (Self::Money | Self::ScaledMoney(_), Values::Decimal(values)) => {
                values.push(number::scaled(&utf8()?.replace(['$', ','], ""), 2).or(Err(Malformed))?)
            }
            (Self::Bytes, Values::Bytes(_, bytes)) => {
                let digit = |byte: u8| (byte & 15) + 9 * (byte >> 6);
                let pairs = text.strip_prefix(b"\\x").ok_or(Malformed)?.as_chunks().0;
                bytes.extend(pairs.iter().map(|[high, low]| digit(*high) << 4 | digit(*low)));
            }
            (Self::Date, Values::Int(values)) => values.push(days(text)?),
            (Self::Time, Values::Long(values)) => values.push(micros_of_day(text)?),
            (&Self::Timestamp { digits, .. }, Values::Long(values)) => values.push(timestamp(text, digits)?),
            (Self::Point, Values::Struct(record)) => {
                let (x, y) = utf8()?.trim_matches(['(', ')']).split_once(',').ok_or(Malformed)?;
                for (column, text) in record.columns.iter_mut().zip([x, y]) {
                    Self::Double.convert(&mut column.values, text.as_bytes())?;
                    column.end_value(true);
                }
            }
            // It has several dimensions, or does not begin at 1.
            (Self::Array(..), _) => return Err(Special),
            _ => return Err(Malformed),
        }
        Ok(())
    }

    /// `text` follows the opening brace.
    fn push_elements(
        &self,
        items: &mut ColumnBuilder,
        mut text: &[u8],
        between: u8,
        special: &dyn PushSpecial,
    ) -> Result<(), String> {
        let mut element = Vec::new();
        while !matches!(text, [] | [b'}']) {
            let is_quoted = text[0] == b'"';
            let mut bytes = text[usize::from(is_quoted)..].iter();
            element.clear();
            while let Some(&byte) = bytes.next() {
                match byte {
                    b'\\' => element.extend(bytes.next()),
                    b'"' => {
                        // What follows ends the element.
                        bytes.next();
                        break;
                    }
                    _ if !is_quoted && (byte == between || byte == b'}') => break,
                    _ => element.push(byte),
                }
            }
            text = bytes.as_slice();
            match !is_quoted && element == b"NULL" {
                true => items.push_null(),
                false => self.push(items, &element, &special)?,
            }
        }
        Ok(())
    }
}

/// Padding is often most of a `char(n)`, so it goes eight spaces at a time.
fn unpadded(mut text: &[u8]) -> &[u8] {
    while let Some(rest) = text.strip_suffix(b"        ") {
        text = rest;
    }
    while let Some(rest) = text.strip_suffix(b" ") {
        text = rest;
    }
    text
}

fn special_of(text: &[u8]) -> special::Special {
    match text {
        b"infinity" | b"Infinity" => special::Special::Infinity,
        b"-infinity" | b"-Infinity" => special::Special::NegativeInfinity,
        _ => special::Special::Other,
    }
}

fn decimal(text: &str, precision: u8, scale: u8) -> Option<i128> {
    number::scaled(text, scale).ok().filter(|value| fits(*value, precision))
}

#[inline]
fn fits(value: i128, precision: u8) -> bool {
    value.abs() < number::POWERS_OF_TEN[usize::from(precision)]
}

#[inline]
fn boolean(text: &[u8]) -> bool {
    matches!(text, b"t" | b"1")
}

#[inline(always)]
fn integer(text: &[u8]) -> Result<i64, ValueError> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    // So few cannot overflow.
    if !(1..=18).contains(&digits.len()) {
        return str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Malformed);
    }
    let mut size = 0;
    for byte in digits {
        if !byte.is_ascii_digit() {
            return Err(Malformed);
        }
        size = size * 10 + i64::from(byte - b'0');
    }
    Ok(if digits.len() < text.len() { -size } else { size })
}

/// In milliseconds if it has up to three `digits` after the point, and else in microseconds.
#[inline]
fn timestamp(text: &[u8], digits: u8) -> Result<i64, ValueError> {
    let (day, time) = text.strip_suffix(b"+00").unwrap_or(text).split_at_checked(11).ok_or(Special)?;
    let micros = i64::from(days(&day[..10])?) * DAY_MICROS + micros_of_day(time)?;
    Ok(if digits <= 3 { micros.div_euclid(1000) } else { micros })
}

/// Infinity, and the years before 1 and after 9999, are special.
#[inline]
fn days(text: &[u8]) -> Result<i32, ValueError> {
    let [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2] = *text else { return Err(Special) };
    let (year, month, day) = (integer(&[y1, y2, y3, y4])?, integer(&[m1, m2])?, integer(&[d1, d2])?);
    let date = NaiveDate::from_ymd_opt(year as i32, month as u32, day as u32);
    Ok(date.ok_or(Malformed)?.to_epoch_days())
}

/// 24:00:00, and a time that ends in `BC`, are special.
#[inline]
fn micros_of_day(text: &[u8]) -> Result<i64, ValueError> {
    let [h1, h2, b':', m1, m2, b':', s1, s2, rest @ ..] = text else { return Err(Malformed) };
    let seconds = integer(&[*h1, *h2])? * 3600 + integer(&[*m1, *m2])? * 60 + integer(&[*s1, *s2])?;
    let fraction = match rest {
        _ if seconds >= 86_400 || rest.ends_with(b"BC") => return Err(Special),
        [] => 0,
        [b'.', digits @ ..] if digits.len() <= 6 => integer(digits)? * number::POWERS_OF_TEN[6 - digits.len()] as i64,
        _ => return Err(Malformed),
    };
    Ok(seconds * 1_000_000 + fraction)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_are_counted_as_the_calendar_has_them() {
        let (first, epoch) = (NaiveDate::from_ymd_opt(1, 1, 1).unwrap(), NaiveDate::default());
        for date in first.iter_days().take(3_652_059).step_by(13) {
            assert_eq!(days(date.to_string().as_bytes()).ok(), Some((date - epoch).num_days() as i32), "{date}");
        }
    }

    #[test]
    fn only_days_that_the_calendar_has_are_taken() {
        assert_eq!(days(b"1969-12-31").ok(), Some(-1));
        assert_eq!(days(b"2024-02-29").ok(), Some(19_782));
        assert!(matches!(days(b"2023-02-29"), Err(Malformed)));
    }
}

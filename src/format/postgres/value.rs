//! Postgres's values from its own text, which a load and the log both send.
//!
//! The session has ISO dates, UTC, hex bytes and the C locale's money.

use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

use crate::format::column::{Column, Values};
use crate::format::number;
use crate::format::types::Type;

const DAY_MICROS: i64 = 86_400_000_000;

/// How a type's text is read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Boolean,
    Int,
    Bigint,
    Float,
    Double,
    Decimal(u8, u8),
    /// A `numeric` that no decimal can hold.
    Digits,
    Money,
    Text,
    Bytes,
    Date,
    Time,
    Timestamp {
        digits: u8,
        zoned: bool,
    },
    Point,
    /// With the character between its elements.
    Array(Box<Kind>, char),
}

/// Why a value was not pushed.
pub enum Misfit {
    /// It has no form in a table.
    Special,
    Malformed,
}

use Misfit::{Malformed, Special};

impl Kind {
    /// Of a type that is neither an array nor a domain. Those not named here are text.
    pub fn of(oid: u32, modifier: i32) -> Self {
        match (oid, modifier) {
            (16, _) | (1560, 1) => Self::Boolean,
            (21 | 23, _) => Self::Int,
            (20 | 26, _) => Self::Bigint,
            (700, _) => Self::Float,
            (701, _) => Self::Double,
            (1700, ..4) => Self::Digits,
            (1700, _) => {
                let (precision, scale) = ((modifier - 4) >> 16, (((modifier - 4) & 0x7ff) ^ 1024) - 1024);
                match (precision - scale.min(0)).max(scale) {
                    digits @ 1..=38 => Self::Decimal(digits as u8, scale.max(0) as u8),
                    _ => Self::Digits,
                }
            }
            (790, _) => Self::Money,
            (17, _) => Self::Bytes,
            (1082, _) => Self::Date,
            (1083, _) => Self::Time,
            (1114, 0..=3) => Self::Timestamp { digits: 3, zoned: false },
            (1114 | 1184, _) => Self::Timestamp { digits: 6, zoned: oid == 1184 },
            (600, _) => Self::Point,
            _ => Self::Text,
        }
    }

    pub fn lake_type(&self) -> Type {
        match self {
            Self::Boolean => Type::Boolean,
            Self::Int => Type::Int,
            Self::Bigint => Type::Bigint,
            Self::Float => Type::Float,
            Self::Double => Type::Double,
            &Self::Decimal(precision, scale) => Type::Decimal { precision, scale },
            Self::Money => Type::Decimal { precision: 38, scale: 2 },
            Self::Digits | Self::Text => Type::String,
            Self::Bytes => Type::Binary,
            Self::Date => Type::Date,
            Self::Time => Type::Time { digits: 6 },
            &Self::Timestamp { digits, zoned } => Type::Timestamp { digits, zoned },
            Self::Point => Type::Struct(["x", "y"].map(|name| (name.to_owned(), Type::Double)).into()),
            Self::Array(element, _) => Type::Array(element.lake_type().into()),
        }
    }

    /// `special` says whether a value, or an array's element, that has no form in a table may be null.
    #[inline]
    pub fn push(
        &self,
        column: &mut Column,
        text: &[u8],
        special: &impl Fn(&str) -> Result<(), String>,
    ) -> Result<(), String> {
        let converted = match (self, &mut column.values) {
            (Self::Array(element, between), Values::List(_, items)) if matches!(text, [b'{', next, ..] if *next != b'{') => {
                element.push_elements(items, &text[1..], *between as u8, special).map(Ok)?
            }
            (_, values) => self.convert(values, text),
        };
        match converted {
            Ok(()) => column.end_value(true),
            Err(Special) => special(&String::from_utf8_lossy(text)).map(|()| column.push_null())?,
            Err(Malformed) => return Err(column.refusal(&String::from_utf8_lossy(text), "does not fit")),
        }
        Ok(())
    }

    #[inline]
    fn convert(&self, values: &mut Values, text: &[u8]) -> Result<(), Misfit> {
        let utf8 = || simdutf8::basic::from_utf8(text).or(Err(Malformed));
        match (self, values) {
            (Self::Text | Self::Digits, Values::Bytes(_, bytes)) => bytes.extend_from_slice(utf8()?.as_bytes()),
            (Self::Int, Values::Int(values)) => values.push(integer(text)?.try_into().or(Err(Malformed))?),
            (Self::Bigint, Values::Long(values)) => values.push(integer(text)?),
            (Self::Boolean, Values::Boolean(values)) => values.push(matches!(text, b"t" | b"1")),
            (Self::Float, Values::Float(values)) => values.push(utf8()?.parse().or(Err(Malformed))?),
            (Self::Double, Values::Double(values)) => values.push(utf8()?.parse().or(Err(Malformed))?),
            (Self::Decimal(..), _) if matches!(text, b"NaN" | b"Infinity" | b"-Infinity") => return Err(Special),
            (Self::Decimal(precision, scale), Values::Decimal(values)) => {
                let fits = |value: &i128| value.unsigned_abs() < 10u128.pow((*precision).into());
                values.push(number::scaled(utf8()?, *scale).ok().filter(fits).ok_or(Malformed)?);
            }
            (Self::Money, Values::Decimal(values)) => {
                values.push(number::scaled(&utf8()?.replace(['$', ','], ""), 2).or(Err(Malformed))?)
            }
            (Self::Bytes, Values::Bytes(_, bytes)) => {
                let digit = |byte: u8| (byte & 15) + 9 * (byte >> 6);
                let pairs = text.strip_prefix(b"\\x").ok_or(Malformed)?.as_chunks().0;
                bytes.extend(pairs.iter().map(|[high, low]| digit(*high) << 4 | digit(*low)));
            }
            (Self::Date, Values::Int(values)) => values.push(days(text)?),
            (Self::Time, Values::Long(values)) => values.push(micros_of_day(text)?),
            (Self::Timestamp { digits, .. }, Values::Long(values)) => {
                let (day, time) = text.strip_suffix(b"+00").unwrap_or(text).split_at_checked(11).ok_or(Special)?;
                let micros = i64::from(days(&day[..10])?) * DAY_MICROS + micros_of_day(time)?;
                values.push(if *digits <= 3 { micros.div_euclid(1000) } else { micros });
            }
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
        items: &mut Column,
        mut text: &[u8],
        between: u8,
        special: &dyn Fn(&str) -> Result<(), String>,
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

#[inline]
fn integer(text: &[u8]) -> Result<i64, Misfit> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    // Counted below zero, where there is room for the least value.
    let add = |sum: i64, byte: &u8| sum.checked_mul(10)?.checked_sub(char::from(*byte).to_digit(10)?.into());
    let negative = digits.iter().try_fold(0, add).filter(|_| !digits.is_empty());
    if digits.len() < text.len() { negative } else { negative.and_then(i64::checked_neg) }.ok_or(Malformed)
}

/// Infinity, and the years before 1 and after 9999, are special.
fn days(text: &[u8]) -> Result<i32, Misfit> {
    let [year @ .., b'-', m1, m2, b'-', d1, d2] = text else { return Err(Special) };
    if year.len() != 4 {
        return Err(Special);
    }
    let date =
        NaiveDate::from_ymd_opt(integer(year)? as i32, integer(&[*m1, *m2])? as u32, integer(&[*d1, *d2])? as u32);
    Ok(date.ok_or(Malformed)?.num_days_from_ce() - 719_163)
}

/// 24:00:00, and a time that ends in `BC`, are special.
fn micros_of_day(text: &[u8]) -> Result<i64, Misfit> {
    let [h1, h2, b':', m1, m2, b':', s1, s2, rest @ ..] = text else { return Err(Malformed) };
    let seconds = integer(&[*h1, *h2])? * 3600 + integer(&[*m1, *m2])? * 60 + integer(&[*s1, *s2])?;
    let fraction = match rest {
        _ if seconds >= 86_400 || rest.ends_with(b"BC") => return Err(Special),
        [] => 0,
        [b'.', digits @ ..] if digits.len() <= 6 => integer(digits)? * 10i64.pow(6 - digits.len() as u32),
        _ => return Err(Malformed),
    };
    Ok(seconds * 1_000_000 + fraction)
}

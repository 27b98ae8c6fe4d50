//! Values that a message writes in a way of its own, such as a decimal as base64.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use jiter::{Jiter, Peek};
use num_bigint::{BigInt, Sign};

use super::column::{ColumnBuilder, Scalar, Values};
use super::json::JsonError;
use super::number::{self, Reason, significant_digits};
use super::special::Special;
use super::types::Type;
use super::{Conventions, retype, temporal};

const SECOND: i128 = 1_000_000_000;
const DAY: i128 = 86_400 * SECOND;
/// Postgres has the longest numbers: 131,072 digits before the point, and 16,383 after it.
const MAX_DIGITS: usize = 150_000;

/// Debezium sends Postgres's infinite dates as days of the year 5877611, AD or BC: June 21, and June 22
/// for `-infinity`.
const INFINITE_DAYS: [i128; 2] = [2_146_033_979, -2_147_472_692];
/// The counts that stand for infinite timestamps, in any unit, lie beyond this.
const INFINITE_TICKS: i128 = 9_223_372_036_000_000_000;

/// How a column's values are written. A tick is so many nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Encoding {
    #[default]
    Plain,
    /// Plain, but for a decimal that brings its scale: `{"scale": 2, "value": "B88="}`.
    Debezium,
    /// The unscaled number in big-endian bytes, as base64.
    Decimal {
        scale: i32,
    },
    /// An unsigned number that was wrapped into 64 signed bits. Text in its place is base64 if it `is_packed`.
    Unsigned {
        is_packed: bool,
    },
    /// The column's type is only a guess, so a number may not be rounded, nor text be read loosely.
    Guessed,
    /// In another type than the column's.
    Retyped,
    /// Debezium writes MySQL's year 0000 as 1900.
    Year,
    NullForZero,
    Days,
    Ticks(i128),
    /// MySQL's TIME, which may be negative or longer than a day.
    Clock(i128),
    Duration(i128),
    /// With the parts that are zero, as in `P0Y0M1DT0H0M0S`.
    Interval,
    /// ISO 8601 that ends in `Z`, whether the value has a zone or not.
    Iso,
    ZonedTime,
    /// Little-endian bytes as base64, or else a number.
    Bits {
        length: usize,
        is_number: bool,
    },
    /// One character for each byte.
    Latin1,
    /// JSON that may lack the spaces with which MySQL prints it.
    MysqlJson,
}

enum Read {
    AsWritten,
    Number(String),
    Text(String),
    Stored(i64),
    Bytes(Vec<u8>),
}

impl ColumnBuilder {
    /// Takes the next JSON value, which is written in the column's [`Encoding`], and appends it.
    pub(super) fn push_encoded(
        &mut self,
        jiter: &mut Jiter,
        peek: Peek,
        conventions: &Conventions,
    ) -> Result<(), JsonError> {
        if self.encoding == Encoding::Retyped
            && let Some(shape) = self.retyped.clone()
        {
            return self.push_retyped(&shape, jiter, peek, conventions);
        }
        let (text, is_number) = match peek {
            Peek::Null if self.encoding == Encoding::NullForZero => (jiter.known_null().map(|()| "0")?, true),
            Peek::Null | Peek::True | Peek::False | Peek::Array | Peek::Object => {
                return self.push_plain(jiter, peek, conventions);
            }
            Peek::String => (jiter.known_str()?, false),
            _ => (std::str::from_utf8(jiter.known_number_bytes(peek)?).unwrap_or_default(), true),
        };
        match (self.encoding.read(text, is_number, &self.ty, self.cuts_nanos), &mut self.values) {
            (Err(why), _) => return Err(self.refusal(text, &why).into()),
            (Ok(Read::Stored(value)), Values::Long(values)) => values.push(value),
            (Ok(Read::Bytes(value)), Values::Bytes(_, bytes)) => bytes.extend(value),
            (Ok(Read::Number(digits)), _) => return Ok(self.push(Scalar::Number(&digits), conventions)?),
            (Ok(Read::Text(text)), _) => return Ok(self.push(Scalar::Text(&text), conventions)?),
            _ => return Ok(self.push(if is_number { Scalar::Number(text) } else { Scalar::Text(text) }, conventions)?),
        }
        self.end_value(true);
        Ok(())
    }

    /// What kind a value that was refused is of, if it is one that a database has and a table has not.
    pub(super) fn special(&self, text: &str) -> Option<Special> {
        let word = text.to_ascii_lowercase();
        let infinity = match word.as_str() {
            "infinity" | "+infinity" | "positive_infinity" => Some(Special::Infinity),
            "-infinity" | "negative_infinity" => Some(Special::NegativeInfinity),
            _ => None,
        };
        let other = |is_special: bool| is_special.then_some(Special::Other);
        match (&self.ty, self.encoding, text.parse::<i64>().map(i128::from)) {
            (_, Encoding::Retyped, _) => None,
            (Type::Decimal { .. }, ..) => infinity.or(other(word.trim_start_matches(['+', '-']) == "nan")),
            (Type::Date, _, Ok(days)) if INFINITE_DAYS.contains(&days) => Some(Special::Infinity),
            (Type::Date, _, Ok(days)) if INFINITE_DAYS.contains(&(days - 1)) => Some(Special::NegativeInfinity),
            (Type::Date, Encoding::Days, Ok(_)) => Some(Special::Other),
            // In nanoseconds, these counts are ordinary times.
            (Type::Timestamp { .. }, Encoding::Ticks(1), Ok(_)) => None,
            (Type::Timestamp { .. }, _, Ok(count)) if count > INFINITE_TICKS => Some(Special::Infinity),
            (Type::Timestamp { .. }, _, Ok(count)) if count < -INFINITE_TICKS => Some(Special::NegativeInfinity),
            (Type::Timestamp { .. }, Encoding::Ticks(tick), Ok(count)) => {
                other(temporal::date_from_days((count * tick).div_euclid(DAY)).is_err())
            }
            (Type::Time { .. }, Encoding::Ticks(tick), Ok(count)) => other(count * tick == DAY),
            // Without a schema, any other number may have the wrong unit.
            (Type::Date, _, Ok(days)) => other((2_140_000_000..=1 << 31).contains(&days.abs())),
            (Type::Timestamp { .. }, _, Ok(_)) => None,
            (Type::Time { digits }, _, Ok(count)) => other(count * temporal::tick_nanos(*digits) == DAY),
            (Type::Time { .. }, ..) => other(text.starts_with("24:00:00")),
            (Type::Date | Type::Timestamp { .. }, ..) if text.starts_with("0000-00-00") => Some(Special::Zero),
            (Type::Date | Type::Timestamp { .. }, encoding, _) => {
                let mut parts = text.split([' ', 'T']).next().unwrap_or_default().split('-');
                let has_far_year = encoding == Encoding::Iso && text.starts_with(['+', '-']);
                let has_zero_part = parts.clone().count() == 3 && parts.any(|part| part == "00" || part == "0000");
                infinity.or(other(has_far_year || has_zero_part))
            }
            _ => None,
        }
    }
}

impl Encoding {
    fn read(self, text: &str, is_number: bool, ty: &Type, cuts_nanos: bool) -> Result<Read, Reason> {
        let nanos = |tick: i128| number::scaled(text, tick.ilog10() as u8);
        let stored_nanos = |tick: i128| nanos(tick).map(|nanos| temporal::cut_nanos(nanos, cuts_nanos));
        Ok(match (self, is_number, ty) {
            (Self::Decimal { .. }, _, Type::Binary) => Read::AsWritten,
            (Self::Decimal { scale }, false, _) => Read::Number(packed_decimal(text, scale)?),
            (Self::Unsigned { is_packed: true }, false, _) => Read::Number(packed_decimal(text, 0)?),
            (Self::Unsigned { .. }, true, _) if let Ok(wrapped) = text.parse::<i64>() => {
                Read::Number((wrapped as u64).to_string())
            }
            (Self::Guessed, false, _) if !is_own_spelling(text, ty) => {
                return Err(format!("is text, where earlier values were not; {}", retype::ADVICE).into());
            }
            (Self::Guessed, true, Type::Double) if is_rounded(text) => {
                return Err("has more digits than a double holds; give the column a type in `schemas`".into());
            }
            (Self::Year, true, _) if text == "1900" => Read::Number("0".into()),
            (Self::Ticks(tick), true, Type::Timestamp { digits, .. }) => {
                Read::Stored(temporal::stored_timestamp(stored_nanos(tick)?, *digits)?)
            }
            (Self::Ticks(tick) | Self::Clock(tick), true, Type::Time { .. }) => {
                Read::Stored(temporal::stored_time(stored_nanos(tick)?)?)
            }
            (Self::Clock(tick), true, Type::String) => {
                let (sign, hours, minutes, seconds) = clock_parts(nanos(tick)?);
                Read::Text(format!("{sign}{hours:02}:{minutes:02}:{}", with_fraction(seconds, 2)))
            }
            (Self::Clock(_), false, _) => Read::Text(without_trailing_zeros(text.trim_end_matches('Z')).into()),
            (Self::Duration(tick), true, Type::String) => {
                let (sign, hours, minutes, seconds) = clock_parts(nanos(tick)?);
                Read::Text(interval(&format!("PT{sign}{hours}H{sign}{minutes}M{sign}{}S", with_fraction(seconds, 1))))
            }
            (Self::Interval, false, _) => Read::Text(interval(text)),
            (Self::Iso, false, Type::Date) => Read::Text(text.trim_end_matches('Z').into()),
            (Self::ZonedTime, false, Type::String) if let Some(time) = text.strip_suffix('Z') => {
                Read::Text(format!("{}+00", without_trailing_zeros(time)))
            }
            (Self::Bits { length, is_number }, _, Type::String) => {
                let bytes = match is_number {
                    true => number::integer::<u64>(text)?.to_le_bytes().to_vec(),
                    false => BASE64.decode(text).or(Err("is not base64"))?,
                };
                let is_set = |bit: usize| bytes.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 1);
                let used = (0..bytes.len() * 8).rfind(|bit| is_set(*bit)).map_or(0, |last| last + 1);
                Read::Text((0..length.max(used)).rev().map(|bit| if is_set(bit) { '1' } else { '0' }).collect())
            }
            (Self::Latin1, false, Type::Binary) => {
                let bytes = text.chars().map(u8::try_from).collect::<Result<_, _>>();
                Read::Bytes(bytes.or(Err("has a character that stands for no byte"))?)
            }
            (Self::MysqlJson, false, Type::String) => Read::Text(spaced(text)),
            _ => Read::AsWritten,
        })
    }
}

/// The plain digits of a decimal that brings its scale, if `json` is one.
pub(super) fn variable_decimal(json: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Packed {
        scale: i32,
        value: String,
    }
    let Packed { scale, value } = serde_json::from_str(json).ok().filter(|_| json.starts_with('{'))?;
    packed_decimal(&value, scale).ok()
}

fn packed_decimal(text: &str, scale: i32) -> Result<String, Reason> {
    let bytes = BASE64.decode(text).ok().filter(|bytes| !bytes.is_empty()).ok_or("is no decimal in base64")?;
    if bytes.len() > MAX_DIGITS / 2 || scale.unsigned_abs() as usize > MAX_DIGITS {
        return Err("has too many digits".into());
    }
    let unscaled = BigInt::from_signed_bytes_be(&bytes);
    let mut digits = unscaled.magnitude().to_string();
    let places = scale.unsigned_abs() as usize;
    if scale > 0 {
        digits.insert_str(0, &"0".repeat((places + 1).saturating_sub(digits.len())));
        digits.insert(digits.len() - places, '.');
    } else if digits != "0" {
        digits.push_str(&"0".repeat(places));
    }
    Ok(if unscaled.sign() == Sign::Minus { format!("-{digits}") } else { digits })
}

/// Whether a column of this type gives `text` back as it is.
fn is_own_spelling(text: &str, ty: &Type) -> bool {
    match ty {
        Type::Bigint => text.parse::<i64>().is_ok_and(|number| number.to_string() == text),
        Type::Double => {
            ["NaN", "Infinity", "-Infinity"].contains(&text)
                || text.parse::<f64>().is_ok_and(|number| format!("{number:?}") == text)
        }
        _ => text == "true" || text == "false",
    }
}

/// Whether the nearest double has other digits.
fn is_rounded(text: &str) -> bool {
    text.len() > 15 && {
        let (digits, nearest) = (significant_digits(text), text.parse::<f64>().unwrap_or_default());
        digits.len() > 18 || digits != significant_digits(&format!("{nearest:.*e}", digits.len().saturating_sub(1)))
    }
}

/// The sign, the hours, the minutes, and the nanoseconds that are left.
fn clock_parts(nanos: i128) -> (&'static str, i128, i128, i128) {
    let (size, minute) = (nanos.abs(), 60 * SECOND);
    (if nanos < 0 { "-" } else { "" }, size / (60 * minute), size / minute % 60, size % minute)
}

fn with_fraction(nanos: i128, width: usize) -> String {
    without_trailing_zeros(&format!("{:0width$}.{:09}", nanos / SECOND, nanos % SECOND)).into()
}

fn without_trailing_zeros(text: &str) -> &str {
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }
}

/// As Postgres prints it, without the parts that are zero.
fn interval(text: &str) -> String {
    let is_zero = |part: &&str| part.len() > 1 && !part.contains(|c| ('1'..='9').contains(&c));
    let kept: String = text.split_inclusive(char::is_alphabetic).filter(|part| !is_zero(part)).collect();
    match kept.trim_end_matches('T') {
        "P" => "PT0S".into(),
        kept => kept.into(),
    }
}

fn spaced(json: &str) -> String {
    let (mut text, mut is_quoted, mut is_escaped) = (String::with_capacity(json.len()), false, false);
    for c in json.chars() {
        match c {
            ' ' if !is_quoted => {}
            ',' | ':' if !is_quoted => text.extend([c, ' ']),
            _ => text.push(c),
        }
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_decimals_of_any_length_keep_every_digit() {
        for number in [0, 1, -1, 127, -128, 10i128.pow(18), -(10i128.pow(36)), i128::MAX, i128::MIN] {
            assert_eq!(packed_decimal(&BASE64.encode(number.to_be_bytes()), 0), Ok(number.to_string()));
        }
        assert_eq!(packed_decimal("HWMp8cNcpL+rufVhAAAAAAA=", 0), Ok(format!("1{}", "0".repeat(40))));
        assert_eq!([4, 6, -2].map(|scale| packed_decimal("BAg=", scale).unwrap()), ["0.1032", "0.001032", "103200"]);
        assert!(packed_decimal("", 0).is_err() && packed_decimal("AQ==", i32::MIN).is_err());
    }

    #[test]
    fn intervals_are_spelled_as_postgres_does() {
        let spelled = ["P1Y2M3DT4H5M6.5S", "P0Y0M10DT0H0M0S", "P0Y0M0DT0H0M0S", "PT-0H-0M-0.000001S"].map(interval);
        assert_eq!(spelled, ["P1Y2M3DT4H5M6.5S", "P10D", "PT0S", "PT-0.000001S"]);
    }
}

//! The one form that a value takes on its way from a load or from the log into a column.

use std::borrow::Cow;
use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Timelike};
use mysql_async::Value as Selected;

use super::{Cursor, Field, Length, MysqlType, unreadable};
use crate::format::column::{ColumnBuilder, Values};
use crate::format::special::Special;
use crate::format::types::Type;
use crate::format::{escaped, number};

/// A value of the database, before it is converted to its column's type.
pub enum MysqlValue<'a> {
    Null,
    Integer(i128),
    Float(f32),
    Double(f64),
    /// A decimal too.
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Moment(Moment),
    /// Microseconds since 1970.
    Instant(i64),
}

/// A date and a time of day, which need not exist.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub year: u16,
    pub month: u8,
    pub day: u8,
    pub clock: MysqlTime,
}

/// A time of day, or a TIME, which may be negative or longer than a day.
#[derive(Clone, Copy, Default)]
pub struct MysqlTime {
    pub is_negative: bool,
    pub hour: u32,
    pub minute: u8,
    pub second: u8,
    pub micros: u32,
}

/// Why a column did not take a value.
pub enum Refusal {
    /// This value does not fit its column.
    Special(Special, String),
    Bad(String),
}

impl<'a> MysqlValue<'a> {
    /// From a value of the binary protocol, as a load selects it.
    pub fn selected(field: &Field, value: &'a Selected) -> Result<Self, String> {
        Ok(match *value {
            Selected::NULL => Self::Null,
            Selected::Int(number) => Self::Integer(number.into()),
            Selected::UInt(number) => Self::Integer(number.into()),
            Selected::Float(number) => Self::Float(number),
            Selected::Double(number) => Self::Double(number),
            Selected::Date(year, month, day, hour, minute, second, micros) => {
                let clock = MysqlTime { is_negative: false, hour: hour.into(), minute, second, micros };
                Self::Moment(Moment { year, month, day, clock })
            }
            Selected::Time(is_negative, days, hour, minute, second, micros) => {
                Self::time(MysqlTime { is_negative, hour: days * 24 + u32::from(hour), minute, second, micros })
            }
            Selected::Bytes(ref bytes) => Self::of_bytes(field, bytes)?,
        })
    }

    /// From a number, a text, or a date with or without a time in whole seconds.
    pub fn constant(kind: &MysqlType, text: &'a str) -> Result<Self, String> {
        let moment = || {
            let day = || NaiveDate::parse_from_str(text, "%Y-%m-%d").map(NaiveDateTime::from);
            let at = NaiveDateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S").or_else(|_| day()).ok()?;
            let (minute, second) = (at.minute() as u8, at.second() as u8);
            let clock = MysqlTime { hour: at.hour(), minute, second, ..MysqlTime::default() };
            Some(Moment { year: at.year().try_into().ok()?, month: at.month() as u8, day: at.day() as u8, clock })
        };
        let value = match kind {
            MysqlType::Signed(_) | MysqlType::Unsigned(_) | MysqlType::Bit(1) => text.parse().ok().map(Self::Integer),
            MysqlType::Float => text.parse().ok().map(|number: f64| Self::Float(number as f32)),
            MysqlType::Double => text.parse().ok().map(Self::Double),
            MysqlType::Date | MysqlType::Datetime(_) => moment().map(Self::Moment),
            _ => Some(Self::Text(text.into())),
        };
        value.ok_or_else(|| unreadable(text.as_bytes(), "is no constant of its type"))
    }

    /// A TIME as text, without the zeros that end its fraction.
    pub fn time(clock: MysqlTime) -> Self {
        Self::Text(clock.to_string().trim_end_matches('0').trim_end_matches('.').to_owned().into())
    }

    /// What both paths bring as a string of bytes. The log leaves out the zeros that pad one.
    pub fn of_bytes(field: &Field, bytes: &'a [u8]) -> Result<Self, String> {
        let text = |text: String| Self::Text(text.into());
        Ok(match field.kind {
            MysqlType::Binary(Length::Fixed(length)) if bytes.len() < length as usize => {
                Self::Bytes([bytes, &vec![0; length as usize - bytes.len()]].concat().into())
            }
            MysqlType::Binary(_) | MysqlType::Geometry | MysqlType::Vector => Self::Bytes(bytes.into()),
            MysqlType::Bit(bits) => match Cursor(bytes).big(bytes.len()).unwrap_or_default() {
                value if bits == 1 => Self::Integer(value.into()),
                value => text(format!("{value:0width$b}", width = bits.into())),
            },
            MysqlType::Uuid => text(uuid::Uuid::from_bytes(padded(bytes)).to_string()),
            MysqlType::Inet4 => text(Ipv4Addr::from(padded::<4>(bytes)).to_string()),
            MysqlType::Inet6 => text(Ipv6Addr::from(padded::<16>(bytes)).to_string()),
            _ => {
                // A decimal with ZEROFILL is selected with its zeros.
                let is_filling = |pair: &&[u8]| pair[0] == b'0' && pair[1] != b'.';
                let is_decimal = matches!(field.kind, MysqlType::Decimal(..));
                let zeros = if is_decimal { bytes.windows(2).take_while(is_filling).count() } else { 0 };
                let decoded = field.charset.decode(&bytes[zeros..]);
                Self::Text(decoded.ok_or_else(|| unreadable(bytes, "has bytes that are no character of Unicode"))?)
            }
        })
    }

    /// Text or bytes that borrow nothing. Any other value becomes null.
    pub fn into_owned(self) -> MysqlValue<'static> {
        match self {
            Self::Text(text) => MysqlValue::Text(text.into_owned().into()),
            Self::Bytes(bytes) => MysqlValue::Bytes(bytes.into_owned().into()),
            _ => MysqlValue::Null,
        }
    }

    /// For messages and rejected records.
    pub fn text(&self) -> Option<String> {
        Some(match self {
            Self::Null => return None,
            Self::Integer(number) => number.to_string(),
            Self::Float(number) => format!("{number:?}"),
            Self::Double(number) => format!("{number:?}"),
            Self::Text(text) => text.to_string(),
            Self::Bytes(bytes) => escaped(bytes),
            Self::Moment(moment) => moment.to_string(),
            Self::Instant(micros) => DateTime::from_timestamp_micros(*micros)?.to_string(),
        })
    }

    /// The column may be wider than the value's own type. After a refusal it is as it was.
    #[inline]
    pub fn push(&self, column: &mut ColumnBuilder) -> Result<(), Refusal> {
        let text = || self.text().unwrap_or_default();
        let refusal = |special| Refusal::Special(special, text());
        let exact = |moment: &Moment| moment.exact().map(|at| at.and_utc()).ok_or_else(|| refusal(moment.special()));
        match (self, &column.ty, &mut column.values) {
            (Self::Null, ..) => return Ok(()),
            (Self::Integer(number), _, Values::Int(values)) => values.push(*number as i32),
            (Self::Integer(number), _, Values::Long(values)) => values.push(*number as i64),
            (Self::Integer(number), Type::Decimal { scale, .. }, Values::Decimal(values)) => {
                values.push(number * 10i128.pow((*scale).into()))
            }
            (Self::Integer(number), _, Values::Boolean(values)) => values.push(*number != 0),
            (Self::Float(number), _, Values::Float(values)) => values.push(*number),

            (Self::Double(number), _, Values::Double(values)) => values.push(*number),
            (Self::Text(text), Type::Decimal { scale, .. }, Values::Decimal(values))
                if let Ok(number) = number::scaled(text, *scale) =>
            {
                values.push(number)
            }
            (Self::Text(text), _, Values::Bytes(_, bytes)) => bytes.extend_from_slice(text.as_bytes()),
            (Self::Bytes(value), Type::Binary, Values::Bytes(_, bytes)) => bytes.extend_from_slice(value),
            (Self::Moment(moment), _, Values::Int(values)) => values.push((exact(moment)?.timestamp() / 86_400) as i32),
            (Self::Moment(moment), Type::Timestamp { digits, .. }, Values::Long(values)) => {
                values.push(exact(moment)?.timestamp_micros() / if *digits <= 3 { 1000 } else { 1 })
            }
            (Self::Instant(micros), _, Values::Long(values)) => values.push(*micros),
            (Self::Bytes(bytes), _, Values::Struct(geometry)) => {
                // A NOT NULL column that was added holds an empty string in the older rows.
                let (srid, wkb) = bytes.split_first_chunk().ok_or_else(|| refusal(Special::Zero))?;
                let srid = i32::try_from(u32::from_le_bytes(*srid)).map_err(|_| refusal(Special::Other))?;
                MysqlValue::Bytes(wkb.into()).push(&mut geometry.columns[0])?;
                MysqlValue::Integer(srid.into()).push(&mut geometry.columns[1])?;
            }
            (Self::Bytes(bytes), _, Values::List(_, items)) => bytes
                .as_chunks()
                .0
                .iter()
                .try_for_each(|item| MysqlValue::Float(f32::from_le_bytes(*item)).push(items))?,
            _ => return Err(Refusal::Bad(column.refusal(&text(), "does not fit"))),
        }
        column.end_value(true);
        Ok(())
    }
}

fn padded<const LENGTH: usize>(bytes: &[u8]) -> [u8; LENGTH] {
    std::array::from_fn(|place| bytes.get(place).copied().unwrap_or(0))
}

impl Moment {
    fn exact(&self) -> Option<NaiveDateTime> {
        let MysqlTime { hour, minute, second, micros, .. } = self.clock;
        let date = NaiveDate::from_ymd_opt(self.year.into(), self.month.into(), self.day.into());
        date.filter(|_| self.year > 0)?.and_hms_micro_opt(hour, minute.into(), second.into(), micros)
    }

    /// What it is, if it does not exist.
    fn special(&self) -> Special {
        let MysqlTime { hour, minute, second, micros, .. } = self.clock;
        let is_zero = (self.year, self.month, self.day) == (0, 0, 0) && (hour, minute, second, micros) == (0, 0, 0, 0);
        if is_zero { Special::Zero } else { Special::Other }
    }

    /// The date as `YYYY-MM-DD`, whether it exists or not.
    pub fn date(&self) -> String {
        format!("{:04}-{:02}-{:02}", self.year, self.month, self.day)
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.date(), self.clock)
    }
}

impl fmt::Display for MysqlTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.is_negative { "-" } else { "" };
        write!(f, "{sign}{:02}:{:02}:{:02}.{:06}", self.hour, self.minute, self.second, self.micros)
    }
}

//! Values as the binary log packs them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::io::Read;

use flate2::read::{DeflateDecoder, ZlibDecoder};

use super::value::{Moment, MysqlTime, MysqlValue};
use super::{Cursor, Field, Length, MysqlType, json, unreadable};

/// The bytes that a decimal takes for up to nine digits.
const DIGIT_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// How a column's values lie in a row image.
#[derive(Clone, Copy)]
pub enum Packing {
    Fixed(usize),
    /// After a length of this many bytes.
    Prefixed(usize),
    /// The same, in a column that MariaDB compresses.
    Compressed(usize),
}

impl Packing {
    /// From a column's type code in a table map, and the metadata that it takes. `None` if that is not `kind`.
    pub fn of(kind: &MysqlType, code: u8, metadata: &mut Cursor) -> Option<Self> {
        use MysqlType::*;
        let prefix = |longest: u64| if longest > 255 { 2 } else { 1 };
        let mut expect = |bytes: &[u8], width: usize| (metadata.take(bytes.len())? == bytes).then_some(width);
        let fraction = |digits: u8| usize::from(digits.div_ceil(2));
        Some(Self::Fixed(match (kind, code) {
            (Signed(1) | Unsigned(1), 1) | (Year, 13) => 1,
            (Signed(2) | Unsigned(2), 2) => 2,
            (Signed(3) | Unsigned(3), 9) | (Date, 10 | 14) => 3,
            (Signed(4) | Unsigned(4), 3) => 4,
            (Signed(8) | Unsigned(8), 8) => 8,
            (Float, 4) => expect(&[4], 4)?,
            (Double, 5) => expect(&[8], 8)?,
            (&Bit(bits), 16) => expect(&[bits % 8, bits / 8], bits.div_ceil(8).into())?,
            (&Timestamp(digits), 17) => expect(&[digits], 4 + fraction(digits))?,
            (&Datetime(digits), 18) => expect(&[digits], 5 + fraction(digits))?,
            (&Time(digits), 19) => expect(&[digits], 3 + fraction(digits))?,
            (&Decimal(precision, scale), 246) => {
                expect(&[precision, scale], digit_groups(precision, scale)?.map(|digits| DIGIT_BYTES[digits]).sum())?
            }
            (Text(..) | Binary(_) | Vector, 15) => return Some(Self::Prefixed(prefix(metadata.little(2)?))),
            (Text(..) | Binary(_), 140) => return Some(Self::Compressed(metadata.byte()?.into())),
            (Text(..) | Binary(_), 141) => return Some(Self::Compressed(prefix(metadata.little(2)?))),
            (Text(..) | Binary(_), 252) | (Vector, 242) | (Json, 245) | (Geometry, 255) => {
                return Some(Self::Prefixed(metadata.byte()?.into()));
            }
            (_, 254) => match (kind, metadata.byte()?, metadata.byte()?) {
                (Enum(_), 247, width @ 1..=2) | (Set(_), 248, width @ 1..=8) => width.into(),
                // Two bits of the real type, flipped, are the high bits of the length.
                (Text(..) | Binary(_) | Uuid | Inet4 | Inet6, real, _) if real | 0x30 == 254 => {
                    return Some(Self::Prefixed(if real == 254 { 1 } else { 2 }));
                }
                _ => return None,
            },
            _ => return None,
        }))
    }

    /// The same for a column whose type is known only from the table map.
    fn of_any(code: u8, metadata: &mut Cursor) -> Option<Self> {
        let [first, second] = [0, 1].map(|place| metadata.0.get(place).copied().unwrap_or(0));
        let kind = match (code, first) {
            (1 | 2 | 8, _) => MysqlType::Signed(code),
            (9, _) => MysqlType::Signed(3),
            (3, _) => MysqlType::Signed(4),
            (4, _) => MysqlType::Float,
            (5, _) => MysqlType::Double,
            (10 | 14, _) => MysqlType::Date,
            (13, _) => MysqlType::Year,
            (16, _) => MysqlType::Bit(second.checked_mul(8)?.checked_add(first)?),
            (17, _) => MysqlType::Timestamp(first),
            (18, _) => MysqlType::Datetime(first),
            (19, _) => MysqlType::Time(first),
            (242, _) => MysqlType::Vector,
            (245, _) => MysqlType::Json,
            (246, _) => MysqlType::Decimal(first, second),
            (254, 247) => MysqlType::Enum(Vec::new()),
            (254, 248) => MysqlType::Set(Vec::new()),
            (255, _) => MysqlType::Geometry,
            _ => MysqlType::Binary(Length::Long(4)),
        };
        Self::of(&kind, code, metadata)
    }

    /// Whether the rows of an update change a column at one of `places`. `None` if they are not those of the table map.
    pub fn updates_any(map: &[u8], rows: &[u8], places: &BTreeSet<usize>) -> Option<bool> {
        let mut map = Cursor(map);
        let codes = map.counted()?;
        let mut metadata = Cursor(map.counted()?);
        let mut layout = Vec::new();
        for code in codes {
            layout.push(Self::of_any(*code, &mut metadata)?);
        }
        let (mut rows, mut before, mut after) = (Cursor(rows), Vec::new(), Vec::new());
        while !rows.0.is_empty() {
            Self::split(&layout, &mut rows, &mut before)?;
            Self::split(&layout, &mut rows, &mut after)?;
            for place in places {
                if before.get(*place)? != after.get(*place)? {
                    return Some(true);
                }
            }
        }
        Some(false)
    }

    /// Takes one row image, and gives each value's bytes.
    #[inline]
    pub(super) fn split<'a>(layout: &[Self], rows: &mut Cursor<'a>, cells: &mut Vec<Option<&'a [u8]>>) -> Option<()> {
        let nulls = rows.take(layout.len().div_ceil(8))?;
        cells.clear();
        for (place, storage) in layout.iter().enumerate() {
            cells.push(match *storage {
                _ if nulls[place / 8] & 1 << (place % 8) != 0 => None,
                Self::Fixed(bytes) => Some(rows.take(bytes)?),
                Self::Prefixed(bytes) | Self::Compressed(bytes) => Some(rows.prefixed(bytes)?),
            });
        }
        Some(())
    }

    /// `None` unless the bytes are whole row images.
    pub fn count_rows(layout: &[Self], rows: &[u8]) -> Option<usize> {
        let (mut rows, mut cells, mut count) = (Cursor(rows), Vec::with_capacity(layout.len()), 0);
        while !rows.0.is_empty() {
            Self::split(layout, &mut rows, &mut cells)?;
            count += 1;
        }
        Some(count)
    }

    /// The value that a cell's bytes stand for. Fails if they do not fit the field's type.
    #[inline]
    pub(super) fn unpack<'a>(self, field: &'a Field, cell: &'a [u8]) -> Result<MysqlValue<'a>, String> {
        let damaged = || unreadable(cell, "is not what its type promises");
        let (mut bytes, width) = (Cursor(cell), cell.len());
        let value = match (self, &field.kind) {
            (Self::Compressed(_), _) => {
                return MysqlValue::of_bytes(field, &inflate(cell).ok_or_else(damaged)?).map(MysqlValue::into_owned);
            }
            (_, MysqlType::Json) => json::text(cell).map(|text| MysqlValue::Text(text.into())),
            (Self::Prefixed(_), _) | (_, MysqlType::Bit(_)) => return MysqlValue::of_bytes(field, cell),
            (_, MysqlType::Enum(labels)) => match bytes.little(width).and_then(|number| number.checked_sub(1)) {
                Some(place) => Some(MysqlValue::Text(label(field, labels, place as usize)?.into())),
                None => Some(MysqlValue::Text("".into())),
            },
            (_, MysqlType::Set(labels)) => {
                let bits = bytes.little(width).unwrap_or_default();
                let chosen = (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| label(field, labels, bit));
                Some(MysqlValue::Text(chosen.collect::<Result<Vec<_>, _>>()?.join(",").into()))
            }
            (_, kind) => number_or_time(kind, bytes),
        };
        value.ok_or_else(damaged)
    }
}

fn label<'a>(field: &Field, labels: &'a [String], place: usize) -> Result<&'a str, String> {
    match labels.get(place) {
        Some(label) if field.doubtful.contains(&place) => Err(format!(
            "the server's catalog shows the label {label:?}, in which `?` may stand for any emoji; \
             set binlog_row_metadata to FULL, and load the table again with `lakerace verify PIPELINE --repair`"
        )),
        Some(label) => Ok(label),
        None => Err(format!("it has no label number {}", place + 1)),
    }
}

#[inline]
fn number_or_time(kind: &MysqlType, mut bytes: Cursor) -> Option<MysqlValue<'static>> {
    let width = bytes.0.len();
    // A fraction counts hundredths of a second in one byte, and a hundred times finer with each further byte.
    let micros = |count: u64, bytes: usize| count * 100u64.pow(3 - bytes as u32);
    Some(match *kind {
        MysqlType::Signed(_) => MysqlValue::Integer(bytes.signed(width)?.into()),
        MysqlType::Unsigned(_) => MysqlValue::Integer(bytes.little(width)?.into()),
        MysqlType::Year => {
            MysqlValue::Integer(bytes.byte().map(|year| if year == 0 { 0 } else { 1900 + i128::from(year) })?)
        }
        MysqlType::Float => MysqlValue::Float(f32::from_bits(bytes.little(4)? as u32)),
        MysqlType::Double => MysqlValue::Double(f64::from_bits(bytes.little(8)?)),
        MysqlType::Decimal(precision, scale) => MysqlValue::Text(decimal(precision, scale, bytes.0)?.into()),
        MysqlType::Date => {
            let date = bytes.little(3)?;
            let (year, month, day) = ((date >> 9) as u16, (date >> 5 & 15) as u8, (date & 31) as u8);
            MysqlValue::Moment(Moment { year, month, day, clock: MysqlTime::default() })
        }
        MysqlType::Datetime(_) => {
            let whole = bytes.big(5)?.checked_sub(1 << 39)?;
            MysqlValue::Moment(moment(whole << 24 | micros(bytes.big(width - 5)?, width - 5)))
        }
        MysqlType::Timestamp(_) => match bytes.big(4)? * 1_000_000 + micros(bytes.big(width - 4)?, width - 4) {
            0 => MysqlValue::Moment(Moment::default()),
            instant => MysqlValue::Instant(instant as i64),
        },
        MysqlType::Time(_) => {
            let (time, bits) = (bytes.big(width)? as i64 - (1 << (8 * width - 1)), 8 * (width - 3));
            let size = time.unsigned_abs();
            MysqlValue::time(clock((size >> bits) << 24 | micros(size & ((1 << bits) - 1), width - 3), time < 0))
        }
        _ => return None,
    })
}

/// From the server's packed form: hours, 6 bits of minutes, 6 of seconds and 24 of microseconds.
pub(super) fn clock(packed: u64, is_negative: bool) -> MysqlTime {
    let (minute, second) = ((packed >> 30 & 63) as u8, (packed >> 24 & 63) as u8);
    MysqlTime { is_negative, hour: (packed >> 36) as u32, minute, second, micros: packed as u32 & 0xff_ffff }
}

/// From the server's packed form: months in years of 13, 5 bits of days, and a clock with 5 bits of hours.
pub(super) fn moment(packed: u64) -> Moment {
    let (months, day) = (packed >> 46, (packed >> 41 & 31) as u8);
    Moment { year: (months / 13) as u16, month: (months % 13) as u8, day, clock: clock(packed % (1 << 41), false) }
}

/// Digits are grouped by nine, outwards from the point.
fn digit_groups(precision: u8, scale: u8) -> Option<impl Iterator<Item = usize>> {
    let (whole, fraction) = (usize::from(precision.checked_sub(scale)?), usize::from(scale));
    let full = std::iter::repeat_n(9, whole / 9 + fraction / 9);
    Some([whole % 9].into_iter().chain(full).chain([fraction % 9]).filter(|digits| *digits > 0))
}

/// As the server prints it. The first bit is flipped, and then all bits of a negative number.
pub(super) fn decimal(precision: u8, scale: u8, bytes: &[u8]) -> Option<String> {
    let is_negative = *bytes.first()? < 0x80;
    let (mut bytes, mut digits) = (Cursor(bytes), String::with_capacity(usize::from(precision)));
    for (place, count) in digit_groups(precision, scale)?.enumerate() {
        let bits = 8 * DIGIT_BYTES[count];
        let flips = if is_negative { (1 << bits) - 1 } else { 0 } ^ if place == 0 { 1 << (bits - 1) } else { 0 };
        write!(digits, "{:0count$}", bytes.big(bits / 8)? ^ flips).ok()?;
    }
    let (whole, fraction) = digits.split_at(usize::from(precision - scale));
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    Some([if is_negative { "-" } else { "" }, whole, if scale > 0 { "." } else { "" }, fraction].concat())
}

/// What MariaDB has compressed, in a column or in an event: a header, the length, and then the data.
pub fn inflate(bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut bytes = Cursor(bytes);
    let Some(header @ 1..) = bytes.byte() else { return Some(bytes.0.into()) };
    let (length, mut plain) = (bytes.big(usize::from(header & 7))?, Vec::new());
    let read = match header & 0xf8 {
        0x80 => ZlibDecoder::new(bytes.0).take(length).read_to_end(&mut plain),
        0x88 => DeflateDecoder::new(bytes.0).take(length).read_to_end(&mut plain),
        _ => return None,
    };
    (read.ok()? as u64 == length).then_some(plain.into())
}

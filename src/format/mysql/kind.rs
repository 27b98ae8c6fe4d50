//! Column types as the server has them, and the table's type for each.

use serde::{Deserialize, Serialize};

use crate::format::types::Type;

/// It is stored in the lake. The number of a temporal type is its digits of a second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MysqlType {
    /// Of this many bytes.
    Signed(u8),
    Unsigned(u8),
    Year,
    Decimal(u8, u8),
    Float,
    Double,
    Bit(u8),
    /// In this character set.
    Text(Length, String),
    Binary(Length),
    Enum(Vec<String>),
    Set(Vec<String>),
    Json,
    Date,
    Time(u8),
    Datetime(u8),
    Timestamp(u8),
    Geometry,
    Vector,
    Uuid,
    Inet4,
    Inet6,
    /// As the catalog spells it.
    Unknown(String),
}

/// The declared length of a text or binary column.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Length {
    /// Padded to this many characters.
    Fixed(u32),
    /// Up to this many characters.
    Varying(u32),
    /// Of a length that this many bytes can count.
    Long(u8),
}

impl MysqlType {
    /// The table's type for a column of this type. It is a string where no other fits.
    pub fn lake_type(&self) -> Type {
        match *self {
            Self::Signed(..=4) | Self::Unsigned(..=3) | Self::Year => Type::Int,
            Self::Signed(_) | Self::Unsigned(4) => Type::Bigint,
            Self::Unsigned(_) => Type::Decimal { precision: 20, scale: 0 },
            Self::Decimal(precision @ ..=38, scale) => Type::Decimal { precision, scale },
            Self::Decimal(..) => Type::NumericText,
            Self::Float => Type::Float,
            Self::Double => Type::Double,
            Self::Bit(1) => Type::Boolean,
            Self::Binary(_) => Type::Binary,
            Self::Date => Type::Date,
            Self::Datetime(digits) => Type::Timestamp { digits: if digits <= 3 { 3 } else { 6 }, zoned: false },
            Self::Timestamp(_) => Type::Timestamp { digits: 6, zoned: true },
            Self::Geometry => Type::Struct(vec![("wkb".into(), Type::Binary), ("srid".into(), Type::Int)]),
            Self::Vector => Type::Array(Type::Float.into()),
            _ => Type::String,
        }
    }

    /// What a load selects for a column, in a session whose results are not converted.
    pub fn selection(&self, quoted: &str) -> String {
        match self {
            Self::Enum(_) | Self::Set(_) => format!("CONVERT({quoted} USING utf8mb4)"),
            Self::Uuid | Self::Inet4 | Self::Inet6 => format!("CAST({quoted} AS BINARY)"),
            _ => quoted.to_owned(),
        }
    }

    /// The places of the labels that the catalog may have garbled: it shows a question mark for each emoji.
    pub fn doubtful_labels(&self) -> Vec<usize> {
        let (Self::Enum(labels) | Self::Set(labels)) = self else { return Vec::new() };
        (0..labels.len()).filter(|place| labels[*place].contains('?')).collect()
    }

    /// Whether every value stays what it is, in the database and in the table, when the column becomes `wider`.
    pub fn widens_to(&self, wider: &Self) -> bool {
        use MysqlType::*;
        match (self, wider) {
            _ if self == wider => true,
            (Signed(old) | Unsigned(old), Signed(new)) | (Unsigned(old), Unsigned(new @ ..=4)) => old < new,

            (Decimal(old, scale), Decimal(new, same)) => old < new && scale == same && (*old > 38 || *new <= 38),
            (Text(old, charset), Text(new, same)) => {
                let is_same = charset == same || (charset == "utf8mb3" && same == "utf8mb4");
                is_same && (old.fits(*new, 4) || matches!((old, new), (Length::Fixed(a), Length::Fixed(b)) if a <= b))
            }
            (Binary(old), Binary(new)) => old.fits(*new, 1),
            (Enum(old), Enum(new)) | (Set(old), Set(new)) => new.starts_with(old),
            (Time(old), Time(new)) | (Timestamp(old), Timestamp(new)) => old < new,
            (Datetime(old), Datetime(new)) => old < new && self.lake_type() == wider.lake_type(),
            _ => false,
        }
    }

    /// Whether every value stays what it is in the database when the column becomes `other`, so that the table's values
    /// can be converted.
    pub fn converts_to(&self, other: &Self) -> bool {
        use MysqlType::*;
        match (self, other) {
            _ if self.widens_to(other) => true,
            (Unsigned(old), Unsigned(new)) => old < new,
            (Signed(bytes) | Unsigned(bytes), Decimal(digits @ ..=38, scale)) => {
                let greatest = u64::MAX >> (64 - 8 * u32::from(*bytes) + u32::from(matches!(self, Signed(_))));
                greatest.ilog10() < digits.saturating_sub(*scale).into()
            }
            (Decimal(old, scale), Decimal(new @ ..=38, finer)) => {
                scale <= finer && old.saturating_sub(*scale) <= new.saturating_sub(*finer)
            }
            (Date, Datetime(_)) => true,
            (Datetime(old), Datetime(new)) => old < new,
            (Enum(old), Enum(new)) => self.doubtful_labels().is_empty() && old.iter().all(|label| new.contains(label)),
            _ => false,
        }
    }
}

impl Length {
    fn fits(self, wider: Self, bytes_of_character: u64) -> bool {
        match (self, wider) {
            (Self::Fixed(old) | Self::Varying(old), Self::Varying(new)) => old <= new,
            (Self::Fixed(old) | Self::Varying(old), Self::Long(new)) => {
                u64::from(old) * bytes_of_character < 1 << (8 * new)
            }
            (Self::Long(old), Self::Long(new)) => old <= new,
            _ => false,
        }
    }
}

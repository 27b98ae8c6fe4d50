//! What a table's rows look like, read from the types as the catalog and DDL spell them.

use serde::{Deserialize, Serialize};

use super::foreign_keys::Cascade;
use super::partitions::RangePartitions;
use super::tokens::{MysqlDialect, Token, Tokens};
use crate::format::mysql::{Length, MysqlType};

/// A table's columns and key, and what else is needed to follow it in the log. It is stored in positions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MysqlShape {
    pub columns: Vec<MysqlColumn>,
    /// The character set of a text column that names none.
    pub charset: String,
    /// The name of the index that is the key.
    pub index: Option<String>,
    pub key: Vec<String>,
    /// The hashes that MariaDB logs after the columns, one for each unique index of long values.
    pub hashes: usize,
    /// What changes its rows through foreign keys, on a server that does not log those rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cascades: Vec<Cascade>,
    /// The checksum of InnoDB's ids for it, on a server whose filters can keep its DDL out of the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table_ids: Option<u32>,
    /// How far the server has come as a replica, if it does not log what it applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica_position: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ranges: Option<RangePartitions>,
}

/// A column's name, its type, and what it does about a missing value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MysqlColumn(pub String, pub MysqlType, pub Rule);

/// What a column does about a missing value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Null,
    NotNull,
    AutoIncrement,
    Generated,
}

impl MysqlShape {
    /// The index of the column with this name, whatever its case.
    pub fn place_of(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| same_name(&column.0, name))
    }

    /// Whether its columns have the names and the types of `other`'s, in their order.
    pub fn has_columns_of(&self, other: &Self) -> bool {
        let is_same = |(one, other): (&MysqlColumn, &MysqlColumn)| one.0 == other.0 && one.1 == other.1;
        self.columns.len() == other.columns.len() && self.columns.iter().zip(&other.columns).all(is_same)
    }

    /// Why the log may not bring a table that was read in this shape to the other one that the catalog shows `now`.
    pub fn unlogged_change(&self, now: &Self) -> Option<String> {
        let reason = if self.key != now.key {
            "its key has changed"
        } else if self.cascades != now.cascades {
            "the foreign keys that cascade to it are not those that it was read with"
        } else if self.replica_position != now.replica_position {
            "the server has applied changes as a replica, and has not logged them"
        } else if self.table_ids.or(now.table_ids).is_some()
            && (Self { ranges: now.ranges.clone(), ..self.clone() }) != *now
        {
            "`binlog_do_db` or `binlog_ignore_db` may have kept DDL on it out of the log"
        } else {
            return None;
        };
        Some(reason.to_owned())
    }

    /// The place in `later` of each column, if that has it under its name and in a type for which `holds` is true.
    pub fn places_in(&self, later: &Self, holds: fn(&MysqlType, &MysqlType) -> bool) -> Option<Vec<usize>> {
        let place =
            |column: &MysqlColumn| later.columns.iter().position(|new| new.0 == column.0 && holds(&column.1, &new.1));
        self.columns.iter().map(place).collect()
    }
}

/// The names of columns and indexes are the same in any letter case.
pub fn same_name(one: &str, other: &str) -> bool {
    one.to_lowercase() == other.to_lowercase()
}

/// From the name of a character set or of a collation.
pub fn charset_of(name: &str) -> String {
    match name.split('_').next().unwrap_or(name).to_lowercase() {
        charset if charset == "utf8" => "utf8mb3".to_owned(),
        charset => charset,
    }
}

/// Takes a type's name, arguments and sign. `charset` is the column's, should it be text.
pub fn parse_kind(tokens: &mut Tokens, charset: &str, dialect: MysqlDialect) -> Option<MysqlType> {
    let name = tokens.name()?.to_lowercase();
    let name = if tokens.eat("VARYING") { "varchar" } else { &name };
    tokens.eat("PRECISION");
    let arguments = tokens.brackets();
    tokens.eat("SIGNED");
    let is_unsigned = tokens.eat("UNSIGNED ZEROFILL|ZEROFILL UNSIGNED|UNSIGNED|ZEROFILL");
    if let "enum" | "set" = name {
        let label = |label: Tokens| match label.0 {
            [Token::Text(label)] => Some(label.trim_end_matches(' ').to_owned()),
            _ => None,
        };
        let labels = arguments?.list().map(label).collect::<Option<_>>()?;
        return Some(if name == "enum" { MysqlType::Enum(labels) } else { MysqlType::Set(labels) });
    }
    let numbers = arguments.into_iter().flat_map(Tokens::list).map(|mut number| number.name()?.parse().ok());
    let numbers: Vec<u32> = numbers.collect::<Option<_>>()?;
    let number = |place: usize, usual: u32| numbers.get(place).copied().unwrap_or(usual);
    let small = |place: usize, usual: u32, most: u8| u8::try_from(number(place, usual)).ok().filter(|n| *n <= most);
    let integer = if is_unsigned { MysqlType::Unsigned } else { MysqlType::Signed };
    let text = |length| {
        if charset == "binary" { MysqlType::Binary(length) } else { MysqlType::Text(length, charset.to_owned()) }
    };
    let long = |suffix: &str| {
        let size = ["tiny", "", "medium", "long"].iter().position(|size| name.strip_suffix(suffix) == Some(size));
        size.filter(|_| numbers.is_empty()).map(|size| Length::Long(size as u8 + 1))
    };
    Some(match name {
        "tinyint" | "bool" | "boolean" => integer(1),
        "smallint" => integer(2),
        "mediumint" => integer(3),
        "int" | "integer" => integer(4),
        "bigint" => integer(8),
        "year" if number(0, 4) == 4 => MysqlType::Year,
        "decimal" | "numeric" | "dec" | "fixed" => MysqlType::Decimal(small(0, 10, 65)?, small(1, 0, 65)?),
        "float" if numbers.len() == 1 && number(0, 0) > 24 => MysqlType::Double,
        "float" => MysqlType::Float,
        "real" if dialect.has(MysqlDialect::REAL_AS_FLOAT) => MysqlType::Float,
        "double" | "real" => MysqlType::Double,
        "bit" => MysqlType::Bit(small(0, 1, 64)?),
        "char" | "character" => text(Length::Fixed(number(0, 1))),
        "varchar" => text(Length::Varying(number(0, 0))),
        "binary" => MysqlType::Binary(Length::Fixed(number(0, 1))),
        "varbinary" => MysqlType::Binary(Length::Varying(number(0, 0))),
        "json" if dialect.is_mariadb => MysqlType::Text(Length::Long(4), "utf8mb4".to_owned()),
        "json" => MysqlType::Json,
        "date" => MysqlType::Date,
        "time" => MysqlType::Time(small(0, 0, 6)?),
        "datetime" => MysqlType::Datetime(small(0, 0, 6)?),
        "timestamp" => MysqlType::Timestamp(small(0, 0, 6)?),
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon"
        | "geometrycollection" | "geomcollection" => MysqlType::Geometry,
        "vector" => MysqlType::Vector,
        "uuid" => MysqlType::Uuid,
        "inet4" => MysqlType::Inet4,
        "inet6" => MysqlType::Inet6,
        _ => return long("text").map(text).or(long("blob").map(MysqlType::Binary)),
    })
}

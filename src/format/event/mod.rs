//! The envelopes of change messages: which table each is about, and what it does to it.
//!
//! Everything here is a slice of the message's JSON, strings with their quotes. Rows are decoded later.

pub mod canal;
pub mod connect;
pub mod ddl;
pub mod debezium;
mod envelope;
pub mod maxwell;

pub use self::envelope::Envelope;
use super::Format;
use super::avro::Schema;
use super::json::{JsonError, items, members};

/// A message of Debezium, Canal or Maxwell, with its envelope opened.
#[derive(Default)]
pub struct ChangeEvent<'a> {
    /// Set only where a database has schemas.
    pub database: &'a [u8],
    /// Postgres's schema, or MySQL's database.
    pub schema: &'a [u8],
    pub table: &'a [u8],
    pub types: MessageSchema<'a>,
    /// Whether one of Debezium's connectors for MySQL and MariaDB sent it.
    pub is_mysql: bool,
    /// An array of the primary key's names, or nothing.
    pub key: &'a [u8],
    pub change: Change<'a>,
}

/// The schema that came with a message.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum MessageSchema<'a> {
    #[default]
    Unknown,
    Connect {
        schema: &'a [u8],
        is_mysql: bool,
    },
    Canal(&'a [u8]),
    Avro(&'a Schema),
}

/// What a message does to its table.
#[derive(Default)]
pub enum Change<'a> {
    /// DDL, a heartbeat or the like.
    #[default]
    Nothing,
    Truncate,
    Row(RowChange<'a>),
    Rows(Vec<RowChange<'a>>),
}

/// What happens to one row. Each image is a JSON object.
#[derive(Clone, Copy)]
pub enum RowChange<'a> {
    Insert(&'a [u8]),
    Update {
        before: Option<&'a [u8]>,
        after: &'a [u8],
    },
    /// `old` has only the values that changed.
    Patch {
        old: &'a [u8],
        after: &'a [u8],
    },
    Delete(&'a [u8]),
}

impl<'a> Change<'a> {
    /// The changes of rows, in the order of the message. A truncate has none.
    pub fn rows(&self) -> &[RowChange<'a>] {
        match self {
            Self::Row(row) => std::slice::from_ref(row),
            Self::Rows(rows) => rows,
            Self::Nothing | Self::Truncate => &[],
        }
    }
}

impl<'a> RowChange<'a> {
    fn patch(old: Option<&'a [u8]>, after: &'a [u8]) -> Self {
        Self::Patch { old: old.unwrap_or(b"{}"), after }
    }

    /// The row after the change, or the one that is deleted.
    pub fn image(self) -> &'a [u8] {
        match self {
            Self::Insert(image) | Self::Delete(image) => image,
            Self::Update { after, .. } | Self::Patch { after, .. } => after,
        }
    }
}

/// The values of these members of an object, where they are not null.
pub fn pick<'a, const N: usize>(object: &'a [u8], names: [&str; N]) -> Result<[Option<&'a [u8]>; N], JsonError> {
    let members = members(object)?;
    Ok(names.map(|name| {
        members.iter().find(|(key, value)| *key == name.as_bytes() && *value != b"null").map(|(_, value)| *value)
    }))
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, JsonError> {
    Err(reason.into().into())
}

fn shown(value: &[u8]) -> String {
    String::from_utf8_lossy(&value[..value.len().min(80)]).into_owned()
}

/// The names of the primary key, from a message's own list or else from its Kafka key.
pub fn key_names<'a>(listed: &'a [u8], key: &'a [u8], format: Format) -> Vec<&'a [u8]> {
    let names = |object| members(object).unwrap_or_default().into_iter().map(|(name, _)| name);
    match (format, key.first()) {
        _ if !listed.is_empty() => items(listed).unwrap_or_default(),
        (Format::MaxwellJson, Some(b'{')) => names(key).filter_map(|name| name.strip_prefix(b"pk.")).collect(),
        // `["database", "table", [{"id": 1}]]`
        (Format::MaxwellJson, Some(b'[')) if let Ok([_, _, columns]) = items(key).as_deref() => {
            items(columns).unwrap_or_default().into_iter().flat_map(names).collect()
        }
        (_, Some(b'{')) if let Ok((_, payload)) = debezium::unwrap(key, &[]) => {
            names(payload).filter(|name| !name.starts_with(b"__dbz__")).collect()
        }
        _ => Vec::new(),
    }
}

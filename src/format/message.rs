//! Messages as a file or a topic hands them to a [`MessageDecoder`](super::MessageDecoder).

use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;

use super::avro::{RegisteredSchemas, Schema};
use super::csv::CsvLayout;
use super::{Origin, Wording};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Json,
    Csv,
    Parquet,
    Orc,
    Avro,
    DebeziumJson,
    DebeziumAvro,
    CanalJson,
    MaxwellJson,
}

impl Format {
    /// As a pipeline file spells it.
    pub fn name(self) -> &'static str {
        ["json", "csv", "parquet", "orc", "avro", "debezium-json", "debezium-avro", "canal-json", "maxwell-json"]
            [self as usize]
    }

    /// Whether its files keep their rows by column, with the columns' types.
    pub fn is_columnar(self) -> bool {
        matches!(self, Self::Parquet | Self::Orc)
    }

    /// Whether its records are in Avro's binary encoding, as plain rows or as Debezium's events.
    pub fn is_avro(self) -> bool {
        matches!(self, Self::Avro | Self::DebeziumAvro)
    }

    /// Whether its records are Debezium's events, in JSON or in Avro.
    pub fn is_debezium(self) -> bool {
        matches!(self, Self::DebeziumJson | Self::DebeziumAvro)
    }

    /// Whether a message names a table, and says what happens to it.
    pub fn has_changes(self) -> bool {
        self.is_debezium() || matches!(self, Self::CanalJson | Self::MaxwellJson)
    }
}

/// A stretch of one file or topic.
pub struct Batch<'a> {
    pub name: Arc<str>,
    pub wording: Wording,
    /// JSON, unless it has a CSV layout or Avro schemas.
    pub text: Bytes,
    pub csv: Option<&'a CsvLayout>,
    pub schemas: Option<Arc<RegisteredSchemas>>,
    /// About how many messages it has.
    pub records: usize,
    /// It is of a topic, and not of a file.
    pub is_topic: bool,
    /// Its messages are in order only within each of several partitions.
    pub is_partitioned: bool,
}

impl Batch<'_> {
    /// Of JSON from a file.
    pub fn of_file(name: Arc<str>, wording: Wording, text: Bytes, records: usize) -> Self {
        Self { name, wording, text, csv: None, schemas: None, records, is_topic: false, is_partitioned: false }
    }
}

/// One record of a [`Batch`].
pub struct Message<'a> {
    /// Its span is the value. The rows of a message count up from its id.
    pub origin: Origin,
    pub body: MessageBody,
    /// Set if the value was Avro, and is JSON now.
    pub schema: Option<&'a Schema>,
    /// Empty if it has none.
    pub key: &'a [u8],
    pub key_schema: Option<&'a Schema>,
}

/// Whether a message has a value, or is a tombstone.
#[derive(Clone, Copy)]
pub enum MessageBody {
    Value,
    /// `is_alone` if the message before it may be gone.
    Tombstone {
        is_alone: bool,
    },
}

impl<'a> Message<'a> {
    /// A message with a value and no key.
    pub fn new(origin: Origin, schema: Option<&'a Schema>) -> Self {
        Self { origin, body: MessageBody::Value, schema, key: &[], key_schema: None }
    }
}

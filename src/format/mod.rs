//! Bytes to change batches, with one set of value conversions for every source.
//!
//! Invariant: a value is stored exactly or its record is rejected with the reason. Where text can be
//! read in two ways, nothing is guessed.

pub mod avro;
mod builder;
mod column;
pub mod csv;
mod decoder;
mod defaults;
mod encoding;
mod event;
mod found;
pub mod framing;
pub mod from_arrow;
pub mod guess;
mod json;
mod made_up;
mod message;
pub mod mysql;
mod names;
mod number;
mod pass;
pub mod postgres;
mod renames;
pub mod render;
mod retype;
mod rows;
mod scanner;
mod shape;
mod slot;
mod source_fields;
mod special;
mod temporal;
mod text;
mod tombstone;
pub mod types;
mod widen;

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::array::timezone::Tz;
use bytes::Bytes;
use serde::Deserialize;

pub use self::builder::ChangeBuilder;
pub use self::decoder::{DecodeOptions, MessageDecoder, PlannedTable, Routing};
pub use self::event::ddl::DdlMessage;
pub use self::event::debezium::continues_key_change;
pub use self::found::FoundTable;
pub use self::from_arrow::ArrowDecoder;
pub use self::message::{Batch, Format, Message, MessageBody};
use self::names::{LooseNames, find_name, normal_name};
pub use self::source_fields::{Provenance, RowSpan, SOURCE, SourceField, SourceOp, TableName};
pub use self::special::{SpecialValues, Specials, Tally};
pub use self::text::Syntax;
pub use self::widen::Widening;
use crate::base::change::ChangeBatch;
use crate::base::error::Result;

/// How a source writes values that can be written in several ways. `None` is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conventions {
    pub decimal_mark: Option<DecimalMark>,
    /// The file looks as if it came from a place where `1.234` means 1234.
    pub point_may_group: bool,
    pub date_order: Option<DateOrder>,
    pub timezone: Option<Tz>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
pub enum DecimalMark {
    #[serde(rename = ".")]
    Point,
    #[serde(rename = ",")]
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    Dmy,
    Mdy,
}

/// A stretch of a source, decoded.
pub struct Decoded {
    pub changes: ChangeBatch,
    pub origins: Origins,
    pub rejects: Vec<Reject>,
    /// The table is emptied before these changes.
    pub truncates: bool,
    /// The table has none of their keys, and no two of them have the same.
    pub has_new_keys: bool,
    /// Its rows bring the earlier parts of a load up to the snapshot of the next.
    pub catches_up: bool,
    /// The rows that have since gone with their partitions.
    pub emptied: Vec<usize>,
    /// The row and column of each value that an update left out because it is unchanged, in the order of rows.
    /// It is null in `changes`. If the row follows its old image, the value is that of the old key.
    pub unchanged: Vec<(usize, usize)>,
    /// The old images whose key may be made up, in the order of rows.
    pub partial_images: Vec<made_up::PartialImage>,
    /// Set if its records are read a second time.
    pub replayed: Option<Replayed>,
}

/// What becomes of records that `replay` reads a second time.
pub struct Replayed {
    /// By a table's name, the rows that it takes, in order. It has had all others.
    pub rows: HashMap<String, Vec<usize>>,
    pub on_refusal: OnRefusal,
}

/// Is told of each record that a table refuses again, with the reason.
pub type OnRefusal = Box<dyn Fn(&Origin, &str) + Send + Sync>;

/// A record that cannot be stored exactly.
#[derive(Clone)]
pub struct Reject {
    pub origin: Origin,
    pub reason: String,
    /// The record as it was written, or else as JSON.
    pub raw: String,
}

impl Decoded {
    /// Changes without a truncate, unchanged values or partial images.
    pub fn new(changes: ChangeBatch, origins: Origins, rejects: Vec<Reject>) -> Self {
        Self {
            changes,
            origins,
            rejects,
            truncates: false,
            has_new_keys: false,
            catches_up: false,
            emptied: Vec::new(),
            unchanged: Vec::new(),
            partial_images: Vec::new(),
            replayed: None,
        }
    }

    /// A row that was decoded, but that a table cannot take.
    pub fn reject(&self, row: usize, reason: String) -> Result<Reject> {
        let origin = self.origins.rows[row].clone();
        let raw = match self.origins.record(&origin) {
            Some(text) => escaped(&text),
            None => render::json_text(&self.changes.rows, row)?,
        };
        Ok(Reject { origin, reason, raw })
    }
}

/// Where in its source each row was.
pub struct Origins {
    /// A file, for example.
    pub name: Arc<str>,
    /// The records as written, where they are text or have `schemas`.
    pub text: Option<Bytes>,
    pub schemas: Option<Arc<avro::RegisteredSchemas>>,
    pub rows: Vec<Origin>,
    pub wording: Wording,
    /// Set if the lines of `rows` are counted from the start of `text`, and not of their file.
    pub lines_before: Option<LinesBefore>,
    pub other_fields: OtherFields,
    pub provenance: Provenance,
    /// The fields of `_source` that only the carrier of the messages knows, with a value for each row.
    pub carrier_fields: Vec<(SourceField, ArrayRef)>,
}

/// Where a record as it was written can have fields that the source's `schema` leaves out.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherFields {
    Nowhere,
    /// In every line, as the header of its CSV shows.
    InEveryLine,
    /// Among the members of its JSON.
    InRow,
    /// Among the members of the rows within a change message.
    InImages,
}

/// Says where a record was, from the name of its [`Origins`].
pub type Wording = fn(&str, &Origin) -> String;

/// Counts the lines of a file before some text, for which it may have to read. `None` if it cannot.
pub type LinesBefore = Arc<dyn Fn() -> Option<u64> + Send + Sync>;

/// Where in its source one record was.
#[derive(Clone, Debug)]
pub struct Origin {
    /// The transaction or partition within which the record is counted, where there are such.
    pub part: u64,
    /// The line, or else the row or event, counted from 1.
    pub number: u64,
    /// With the name and the part, this is unique and the same on every reading.
    pub id: u64,
    /// Within [`Origins::text`].
    pub span: Range<u32>,
}

impl Origin {
    /// The origin of a record that has only a number, which is also its id, and no text.
    pub fn numbered(number: u64) -> Self {
        Self { part: 0, number, id: number, span: 0..0 }
    }
}

impl Origins {
    /// Words a place as `orders.csv:12`.
    pub const LINE: Wording = |name, origin| format!("{name}:{}", origin.number);
    /// Words a place as `orders.parquet, row 12`.
    pub const ROW: Wording = |name, origin| format!("{name}, row {}", origin.number);

    /// For rows that follow `before` others.
    pub fn numbered(name: Arc<str>, before: u64, rows: usize) -> Self {
        let rows = (1..=rows as u64).map(|row| Origin::numbered(before + row)).collect();
        Self::new(name, rows, Self::ROW)
    }

    /// For plain records that are not text.
    pub fn new(name: Arc<str>, rows: Vec<Origin>, wording: Wording) -> Self {
        Self {
            name,
            text: None,
            schemas: None,
            rows,
            wording,
            lines_before: None,
            other_fields: OtherFields::Nowhere,
            provenance: Provenance::Records,
            carrier_fields: Vec::new(),
        }
    }

    /// A record as it was written, or as JSON if that was Avro. `None` if it was no message.
    pub fn record(&self, origin: &Origin) -> Option<Cow<'_, [u8]>> {
        let bytes = &self.text.as_ref()?[origin.span.start as usize..origin.span.end as usize];
        let json = self.schemas.as_ref().and_then(|schemas| schemas.json_of(bytes).ok());
        Some(json.map_or(bytes.into(), |(json, _)| json.into()))
    }

    /// Where a record was, in words for a message.
    pub fn place(&self, origin: &Origin) -> String {
        match self.lines_before.as_ref().map_or(Some(0), |count| count()) {
            Some(lines) => (self.wording)(&self.name, &Origin { number: lines + origin.number, ..origin.clone() }),
            None => format!("{}, byte {}", self.name, origin.id),
        }
    }
}

/// Bytes that are not UTF-8 stay recoverable, as `\xNN`.
pub fn escaped(bytes: &[u8]) -> String {
    bytes.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

/// A value short enough for a message, with control characters made visible.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

const NOT_UTF8: &str = "the text is not UTF-8; name its encoding in the source, for example `encoding: windows-1252`";

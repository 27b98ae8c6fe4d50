//! Decodes messages for the tables that were planned, and reports what they show beyond that plan.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::event::{MessageSchema, canal, connect};
use super::found::FoundTable;
use super::pass::BatchDecoder;
use super::shape::{FieldSchemas, lake_columns};
use super::types::{Columns, Type, UNSIGNED_BIGINT};
use super::{Batch, Conventions, Decoded, Format, Message, Reject, Specials, excerpt, find_name};
use crate::base::error::Result;

const MAX_WARNINGS: usize = 20;
const MAX_CACHED_SCHEMAS: usize = 2000;

/// How a source's messages are to be read.
#[derive(Clone)]
pub struct DecodeOptions {
    pub format: Format,
    pub conventions: Conventions,
    pub specials: Specials,
    /// `None` applies them where their place among the other changes is known.
    pub applies_truncates: Option<bool>,
    /// Decimals without a schema are base64, in the scale of their column.
    pub has_packed_decimals: bool,
    /// Every image has its whole row, so a column that it lacks is null, and a zero in it is no filler.
    pub has_full_images: bool,
    pub routing: Routing,
    /// Whether tables take their columns from messages.
    pub finds_columns: bool,
}

/// Whether a table is wanted, by its name.
pub type Selects = Arc<dyn Fn(&FoundTable) -> bool + Send + Sync>;

/// Gives all tables that the source has shown by now, planned or not.
pub type KnownTables = Box<dyn Fn() -> Vec<FoundTable> + Send + Sync>;

/// Which table a message is for.
#[derive(Clone)]
pub enum Routing {
    /// Every message is for one table, of which all is known.
    Fixed(String),
    /// The same, but the table waits for the first message.
    One(String),
    /// By the table that a change names, or else by topic.
    Many(Selects),
}

/// A table as it was planned.
#[derive(Clone)]
pub struct PlannedTable {
    pub found: FoundTable,
    pub columns: Columns,
    pub key: Vec<String>,
    pub(super) grows: bool,
    /// For each column: its name in messages, whether the user gave its type, whether a delete needs it, and
    /// whether a change of it means that another row goes away.
    pub(super) written: Vec<String>,
    pub(super) is_declared: Vec<bool>,
    pub(super) in_deletes: Vec<bool>,
    pub(super) identifying: Vec<bool>,
}

impl PlannedTable {
    /// Unless the table `grows`, it has only the `declared` columns.
    pub fn new(mut found: FoundTable, declared: &Columns, grows: bool) -> Self {
        let mut all = if grows { found.columns.clone() } else { Columns::new() };
        for (name, ty) in declared {
            match all.iter_mut().find(|(known, _)| known == name) {
                Some((_, known)) => *known = ty.clone(),
                None => all.push((name.clone(), ty.clone())),
            }
        }
        if grows {
            // Names in the lake go by the order of columns, so those that no message has had yet keep their place.
            found.columns.extend_from_slice(&all[found.columns.len()..]);
        }
        let written: Vec<_> = all.iter().map(|(name, _)| name.clone()).collect();
        let columns = if grows { lake_columns(all.iter().map(|(name, ty)| (name, ty))) } else { all };
        let in_lake = |name: &String| Some(columns[find_name(written.iter().map(String::as_str), name)?].0.clone());
        Self {
            key: found.key.iter().map(in_lake).collect::<Option<_>>().unwrap_or_default(),
            is_declared: written.iter().map(|name| declared.iter().any(|(other, _)| other == name)).collect(),
            in_deletes: vec![false; columns.len()],
            identifying: vec![false; columns.len()],
            found,
            columns,
            grows,
            written,
        }
    }

    /// Its columns as SQL sees them: a string that holds numbers is marked, unless the pipeline gave it its type.
    pub fn marked_columns(&self) -> Columns {
        let mut columns = self.columns.clone();
        for (index, (_, ty)) in columns.iter_mut().enumerate() {
            let holds_numbers = self.found.numeric_texts.contains(&self.written[index]);
            if *ty == Type::String && holds_numbers && !self.is_declared[index] {
                *ty = Type::NumericText;
            }
        }
        columns
    }

    /// The columns that may be `column` under another name.
    pub fn other_names(&self, column: &str) -> Vec<String> {
        let names = || self.columns.iter().map(|(name, _)| name).zip(&self.written);
        let Some((_, own)) = names().find(|(name, _)| *name == column) else { return Vec::new() };
        let others = names().filter(|(_, written)| self.found.renames.may_be_same(own, written));
        others.map(|(name, _)| name.clone()).collect()
    }

    /// The columns that DDL has made text.
    pub fn converted_columns(&self) -> Vec<String> {
        let names = self.columns.iter().zip(&self.written);
        let converted =
            names.filter(|((_, ty), written)| *ty == Type::String && self.found.converted.contains(*written));
        converted.map(|((name, _), _)| name.clone()).collect()
    }

    /// Whether MySQL may store this column as a BLOB. Under a `schema`, the types of earlier messages are not kept.
    pub(super) fn may_be_blob(&self, column: usize) -> bool {
        if self.grows {
            return self.found.blobs.contains(&self.written[column]);
        }
        matches!(self.columns[column].1, Type::String | Type::Binary | Type::Array(_) | Type::Map(_) | Type::Struct(_))
    }

    /// Whether the pipeline says that this column is MySQL's BIGINT UNSIGNED, should it come from there.
    pub(super) fn is_unsigned(&self, column: usize) -> bool {
        self.is_declared[column] && self.columns[column].1 == UNSIGNED_BIGINT
    }

    /// Deletes get the columns named in `in_deletes`. An update of one in `identifying` also gives its old image.
    pub fn needing(&self, in_deletes: &[String], identifying: &[String]) -> Self {
        let mask = |names: &[String]| self.columns.iter().map(|(name, _)| names.contains(name)).collect();
        Self { in_deletes: mask(in_deletes), identifying: mask(identifying), ..self.clone() }
    }
}

/// What a batch of messages came to. Each part has the place of its table in [`MessageDecoder::targets`].
pub struct DecodedBatch {
    pub parts: Vec<(usize, Decoded)>,
    /// Tables that were not planned, or that have more than was.
    pub found: Vec<FoundTable>,
    /// Bad messages whose table is unknown. Every part has them too.
    pub strays: Vec<Reject>,
}

/// A schema's text, and whether it is MySQL's.
type Written = (Vec<u8>, bool);

/// Decodes a source's batches for its planned tables. Threads can share one.
pub struct MessageDecoder {
    pub reading: DecodeOptions,
    pub targets: Vec<PlannedTable>,
    pub(super) known_tables: KnownTables,
    /// Whether the meaning of some column depends on which of Debezium's connectors sent it.
    pub(super) needs_connector: bool,
    schemas: Mutex<HashMap<Written, Arc<FieldSchemas>>>,
    reported: Mutex<BTreeSet<String>>,
}

impl MessageDecoder {
    /// A decoder for the planned tables `targets`. `known_tables` is asked when a tombstone needs a table.
    pub fn new(reading: DecodeOptions, targets: Vec<PlannedTable>, known_tables: KnownTables) -> Self {
        let has_unsigned = |target: &PlannedTable| (0..target.columns.len()).any(|column| target.is_unsigned(column));
        Self {
            needs_connector: reading.format.is_debezium() && targets.iter().any(has_unsigned),
            schemas: Mutex::default(),
            reported: Mutex::default(),
            reading,
            targets,
            known_tables,
        }
    }

    /// Decodes the messages of `batch` in one pass. A bad message becomes a reject, and is no error.
    pub fn decode<'a>(&'a self, batch: &'a Batch, messages: impl Iterator<Item = Message<'a>>) -> Result<DecodedBatch> {
        let arena = bumpalo::Bump::new();
        let mut pass = BatchDecoder::new(self, batch, &arena);
        for message in messages {
            pass.take(&message);
        }
        pass.finish()
    }

    /// The fields that a message's schema gives its rows, parsed once and cached. Without a schema there are none.
    pub(super) fn fields(&self, types: MessageSchema) -> Result<Arc<FieldSchemas>, String> {
        let (text, is_mysql) = match types {
            MessageSchema::Unknown => return Ok(Arc::default()),
            MessageSchema::Avro(schema) => return Ok(schema.row_fields(self.reading.format.is_debezium())),
            MessageSchema::Connect { schema, is_mysql } => (schema, is_mysql),
            MessageSchema::Canal(types) => (types, true),
        };
        let key = (text.to_vec(), is_mysql);
        if let Some(known) = self.schemas.lock().get(&key) {
            return Ok(known.clone());
        }
        let is_canal = matches!(types, MessageSchema::Canal(_));
        let fields = Arc::new(if is_canal { canal::fields(text) } else { connect::fields(text, is_mysql) }?);
        let mut schemas = self.schemas.lock();
        if schemas.len() >= MAX_CACHED_SCHEMAS {
            schemas.clear();
        }
        schemas.insert(key, fields.clone());
        Ok(fields)
    }

    /// Warns once of each field that the source's `schema` leaves out.
    pub(super) fn report_ignored(&self, place: &str, fields: impl Iterator<Item = String>) {
        for field in fields {
            self.warn_once(field, |field| {
                format!("{place}: the field {} is not in the source's `schema`, so it is left out", excerpt(field))
            });
        }
    }

    /// Warns the first time that `subject` comes up, for at most [`MAX_WARNINGS`] subjects.
    pub fn warn_once(&self, subject: String, warning: impl FnOnce(&str) -> String) {
        let mut reported = self.reported.lock();
        if reported.len() < MAX_WARNINGS && reported.insert(subject.clone()) {
            log::warn!("{}", warning(&subject));
        }
    }
}

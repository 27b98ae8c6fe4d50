//! Messages of one topic as they were fetched, and their way to the decoder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, Int32Array, Int64Array, MapBuilder, RecordBatch, StringArray, StringBuilder,
    TimestampMillisecondArray,
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::KafkaOptions;
use super::message_text::MessageText;
use super::queues;
use super::registry::Registry;
use crate::base::error::Result;
use crate::format::avro::{RegisteredSchemas, framed};
use crate::format::types::Type;
use crate::format::{Batch, Decoded, Format, Message, MessageBody, Origin, SourceField, Wording, escaped};
use crate::hudi::schema::{UTC, conform_array};
use crate::source::messages::Intake;
use crate::source::{Limit, Parts};

/// An origin's part has the topic's generation above the partition.
const WORDING: Wording = |topic, origin| format!("{topic}, partition {}, offset {}", origin.part as u32, origin.number);
/// Leaves each row of a Canal message an id of its own.
const CANAL_ROWS: u64 = 1_000_000;
/// What a message takes beside its key and value.
const OVERHEAD_BYTES: usize = 64;

fn ids_per_message(format: Format) -> u64 {
    if format == Format::CanalJson { CANAL_ROWS } else { 1 }
}

/// The generation of the topic, the partition and the offset of the message that has a record.
pub(super) fn message_at(place: &crate::source::Place, format: Format) -> (u32, usize, i64) {
    ((place.part >> 32) as u32, place.part as u32 as usize, (place.id / ids_per_message(format)) as i64)
}

/// What a column can hold of a message, beside its value.
#[derive(Clone, Copy, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Metadata {
    Key,
    KeyBytes,
    Topic,
    Partition,
    Offset,
    Time,
}

impl Metadata {
    /// The type of the column that holds it.
    pub fn ty(self) -> Type {
        match self {
            Self::Key | Self::Topic => Type::String,
            Self::KeyBytes => Type::Binary,
            Self::Partition => Type::Int,
            Self::Offset => Type::Bigint,
            Self::Time => Type::Timestamp { digits: 3, zoned: true },
        }
    }
}

/// The ids under which the registry has the schemas of some messages.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SchemaIds {
    of_values: BTreeSet<u32>,
    of_keys: BTreeSet<u32>,
}

impl SchemaIds {
    fn of(entries: &[FetchedMessage], bytes: &[u8]) -> Self {
        let ids = |span_of: fn(&FetchedMessage) -> &Option<Range<u32>>| {
            let (mut ids, mut last) = (BTreeSet::new(), None);
            for (id, _) in entries.iter().filter_map(|entry| framed(part_of(bytes, span_of(entry))?)) {
                if last.replace(id) != Some(id) {
                    ids.insert(id);
                }
            }
            ids
        };
        Self { of_values: ids(|entry| &entry.value), of_keys: ids(|entry| &entry.key) }
    }

    /// Asks the registry, so it is not for workers, which do not wait for servers.
    pub fn look_up(&self, registry: &Registry) -> Result<Arc<RegisteredSchemas>> {
        Ok(Arc::new(RegisteredSchemas(registry.schemas(&self.of_values, &self.of_keys)?)))
    }
}

/// What decoding must know of a batch's topic.
pub struct TopicFacts {
    pub name: Arc<str>,
    pub generation: u32,
    pub is_partitioned: bool,
}

/// A message's headers by their names.
type Headers = BTreeMap<String, Option<String>>;

/// A message whose key and value lie in the bytes of its batch.
#[derive(Clone, Serialize, Deserialize)]
pub struct FetchedMessage {
    partition: u32,
    offset: i64,
    time: Option<i64>,
    key: Option<Range<u32>>,
    value: Option<Range<u32>>,
    /// Whether the message before it may have been of another key.
    is_alone: bool,
    /// `None` unless a table needs them.
    headers: Option<Arc<Headers>>,
}

#[inline]
fn widened(span: &Range<u32>) -> Range<usize> {
    span.start as usize..span.end as usize
}

/// A message's key or value, if it has one.
#[inline]
fn part_of<'a>(bytes: &'a [u8], span: &Option<Range<u32>>) -> Option<&'a [u8]> {
    span.as_ref().map(|span| &bytes[widened(span)])
}

/// Messages of one topic that have been fetched, and not yet given out as a chunk.
pub struct Fetched {
    /// Those that the tables need.
    source_fields: Arc<[SourceField]>,
    text: MessageText,
    pub entries: Vec<FetchedMessage>,
    /// How many messages the last chunk had. Room for as many is made with the next one's first message.
    last_count: usize,
    /// It ends with the delete by which Debezium begins a change of key. The insert may need that row's values.
    pub awaits_insert: bool,
}

/// A CRC-32 of a message's time, key and value. It is stored in positions.
pub fn checksum(time: Option<i64>, key: Option<&[u8]>, value: Option<&[u8]>) -> u32 {
    let mut checksum = crc32fast::Hasher::new();
    [&time.unwrap_or(0).to_be_bytes()[..], key.unwrap_or_default(), value.unwrap_or_default()]
        .iter()
        .for_each(|part| checksum.update(part));
    checksum.finalize()
}

impl Fetched {
    /// Without messages.
    pub fn new(source_fields: Arc<[SourceField]>) -> Self {
        Self { source_fields, text: MessageText::default(), entries: Vec::new(), last_count: 0, awaits_insert: false }
    }

    /// Takes all its messages out. `limit` is that of the next chunk.
    pub fn take(&mut self, limit: Limit) -> MessageBatch {
        self.last_count = self.entries.len();
        self.awaits_insert = false;
        MessageBatch {
            source_fields: self.source_fields.clone(),
            text: self.text.take(limit.bytes),
            entries: std::mem::take(&mut self.entries).into(),
        }
    }

    /// Adds a message. With `pairs_key_changes`, one that has a value sets or clears `awaits_insert`.
    #[inline]
    pub fn push(&mut self, message: &queues::Message, is_alone: bool, pairs_key_changes: bool) {
        if self.entries.is_empty() {
            self.entries.reserve_exact(self.last_count * 9 / 8);
        }
        let (partition, time, [key, value]) = (message.partition as u32, message.time(), self.text.push(message));
        if pairs_key_changes && value.is_some() {
            self.awaits_insert = message.headers().iter().any(|(name, _)| *name == "__debezium.newkey");
        }
        let headers = self.source_fields.contains(&SourceField::Headers).then(|| owned_headers(message));
        self.entries.push(FetchedMessage { partition, offset: message.offset, time, key, value, is_alone, headers });
    }

    /// Puts the messages in the order of their times, but for that within each partition.
    pub fn sort_by_time(&mut self) {
        let (mut latest, mut timed) = (HashMap::new(), Vec::with_capacity(self.entries.len()));
        for entry in self.entries.drain(..) {
            let time = latest.entry(entry.partition).or_insert(i64::MIN);
            *time = entry.time.unwrap_or(i64::MIN).max(*time);
            timed.push((*time, entry));
        }
        timed.sort_by_key(|(time, _)| *time);
        self.entries.extend(timed.into_iter().map(|(_, entry)| entry));
    }

    /// About how many bytes of memory the messages take.
    pub fn size(&self) -> usize {
        self.text.bytes().len() + self.entries.len() * OVERHEAD_BYTES
    }

    /// Those of its messages.
    pub fn schema_ids(&self) -> SchemaIds {
        SchemaIds::of(&self.entries, self.text.bytes())
    }
}

/// The messages of one chunk, which are of one topic. Its clones share them.
#[derive(Clone, Serialize, Deserialize)]
pub struct MessageBatch {
    source_fields: Arc<[SourceField]>,
    #[serde(with = "crate::base::encoding::bytes")]
    text: Bytes,
    entries: Arc<Vec<FetchedMessage>>,
}

impl MessageBatch {
    /// How many messages it has.
    pub fn records(&self) -> usize {
        self.entries.len()
    }

    /// As [`Fetched::size`].
    pub fn size(&self) -> usize {
        self.text.len() + self.entries.len() * OVERHEAD_BYTES
    }

    /// Those of its messages.
    pub fn schema_ids(&self) -> SchemaIds {
        SchemaIds::of(&self.entries, &self.text)
    }

    /// For each partition that it has messages of, the offset and the [`checksum`] of the last.
    pub fn last_messages(&self) -> BTreeMap<usize, (i64, u32)> {
        let part = |span| part_of(&self.text, span);
        let mut lasts = BTreeMap::new();
        for run in self.entries.chunk_by(|one, next| one.partition == next.partition).rev() {
            let FetchedMessage { partition, offset, time, key, value, .. } = &run[run.len() - 1];
            lasts.entry(*partition as usize).or_insert_with(|| (*offset, checksum(*time, part(key), part(value))));
        }
        lasts
    }

    /// Decodes the messages into each table's records, with the metadata columns.
    pub fn decode(
        &self,
        options: &KafkaOptions,
        intake: &Intake,
        TopicFacts { name, generation, is_partitioned }: TopicFacts,
        schemas: Option<Arc<RegisteredSchemas>>,
    ) -> Result<Parts> {
        let (format, text) = (intake.decoder.reading.format, &self.text);
        let message = |entry: &FetchedMessage| {
            let key = entry.key.as_ref().map_or(0..0, widened);
            let (span, body) = match &entry.value {
                Some(value) => (trimmed(text, &widened(value), format), MessageBody::Value),
                None if options.applies_tombstones => {
                    (key.clone(), MessageBody::Tombstone { is_alone: entry.is_alone })
                }
                None => return None,
            };
            let origin = Origin {
                part: u64::from(generation) << 32 | u64::from(entry.partition),
                number: entry.offset as u64,
                id: (entry.offset as u64).wrapping_mul(ids_per_message(format)),
                span: span.start as u32..span.end as u32,
            };
            Some(Message { origin, body, schema: None, key: &text[key], key_schema: None })
        };
        let batch = Batch {
            name,
            wording: WORDING,
            text: text.clone(),
            csv: options.csv.as_ref(),
            schemas: schemas.clone(),
            records: self.entries.len(),
            is_topic: true,
            is_partitioned,
        };
        let mut parts = intake.decode(&batch, self.entries.iter().filter_map(message))?;
        if !options.metadata.is_empty() || !self.source_fields.is_empty() {
            let key_text = |key: &[u8]| match schemas.as_ref().and_then(|schemas| schemas.json_of(key).ok()) {
                Some((json, _)) => serde_json::from_slice(&json).unwrap_or_else(|_| escaped(&json)),
                None => escaped(key),
            };
            let keys: Vec<_> = self.entries.iter().map(|entry| part_of(text, &entry.key).map(key_text)).collect();
            let places = self.entries.iter().enumerate().map(|(at, one)| ((one.partition, one.offset as u64), at));
            let places = places.collect();
            for (_, part) in &mut parts.tables {
                self.add_metadata(part, options, text, &keys, &places)?;
            }
        }
        Ok(parts)
    }

    fn add_metadata(
        &self,
        part: &mut Decoded,
        options: &KafkaOptions,
        text: &[u8],
        keys: &[Option<String>],
        places: &foldhash::HashMap<(u32, u64), usize>,
    ) -> Result<()> {
        let rows: Vec<_> =
            part.origins.rows.iter().map(|origin| places[&(origin.part as u32, origin.number)]).collect();
        let entries = || rows.iter().map(|row| &self.entries[*row]);
        let column = |metadata| -> ArrayRef {
            match metadata {
                Metadata::Key => Arc::new(StringArray::from_iter(rows.iter().map(|row| keys[*row].as_deref()))),
                Metadata::KeyBytes => Arc::new(BinaryArray::from_iter(entries().map(|e| part_of(text, &e.key)))),
                Metadata::Topic => Arc::new(StringArray::from_iter_values(rows.iter().map(|_| &*part.origins.name))),
                Metadata::Partition => Arc::new(Int32Array::from_iter_values(entries().map(|e| e.partition as i32))),
                Metadata::Offset => Arc::new(Int64Array::from_iter_values(entries().map(|e| e.offset))),
                Metadata::Time => {
                    Arc::new(TimestampMillisecondArray::from_iter(entries().map(|e| e.time)).with_timezone(UTC))
                }
            }
        };
        let mut carrier_fields = Vec::new();
        for field in self.source_fields.iter() {
            let values = match field {
                SourceField::Key => column(Metadata::Key),
                SourceField::Time => column(Metadata::Time),
                SourceField::Headers => headers_of(entries())?,
                _ => continue,
            };
            carrier_fields.push((*field, conform_array(&values, &field.ty().arrow())?));
        }
        let own = part
            .changes
            .rows
            .schema_ref()
            .fields()
            .iter()
            .map(|field| field.name())
            .zip(part.changes.rows.columns().to_vec());
        let all = own.chain(options.metadata.iter().map(|(name, metadata)| (name, column(*metadata))));
        part.changes.rows = RecordBatch::try_from_iter_with_nullable(all.map(|(name, column)| (name, column, true)))?;
        part.origins.carrier_fields = carrier_fields;
        Ok(())
    }
}

#[inline(never)]
fn owned_headers(message: &queues::Message) -> Arc<Headers> {
    Arc::new(message.headers().into_iter().map(|(name, value)| (name.to_owned(), value.map(escaped))).collect())
}

/// A map for each message.
fn headers_of<'a>(messages: impl Iterator<Item = &'a FetchedMessage>) -> Result<ArrayRef> {
    let mut maps = MapBuilder::new(None, StringBuilder::new(), StringBuilder::new());
    for message in messages {
        for (name, value) in message.headers.as_deref().into_iter().flatten() {
            maps.keys().append_value(name);
            maps.values().append_option(value.as_ref());
        }
        maps.append(true)?;
    }
    Ok(Arc::new(maps.finish()))
}

/// Without the line end or the spaces that a producer left around it.
fn trimmed(text: &[u8], span: &Range<usize>, format: Format) -> Range<usize> {
    let content = if format.is_avro() {
        0..span.len()
    } else if format == Format::Csv {
        0..text[span.clone()].iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1)
    } else {
        crate::format::framing::Framing::Lines.content(&text[span.clone()])
    };
    span.start + content.start..span.start + content.end
}

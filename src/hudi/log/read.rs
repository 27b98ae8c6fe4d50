//! Reads the blocks of a slice's logs that count, in the order they apply.

use std::collections::HashMap;
use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use arrow_avro::reader::{DecoderMode, ReaderBuilder};
use arrow_avro::schema::{AvroSchema, SchemaStore};
use bytes::{Buf, Bytes};

use super::{Block, CONTENT_VERSION, Deletes, MAGIC, block_type, header};
use crate::base::error::{Error, Result};
use crate::hudi::base_file::{ParquetFile, decoding};
use crate::hudi::schema::TableSchema;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::view::DataFile;
use crate::storage::{OpenFile, PartCache};

/// So much of a slice's logs stays in memory. The Parquet blocks beyond it are read again whenever they are used.
const HELD_BYTES: usize = if cfg!(test) { 16 << 10 } else { 32 << 20 };

struct RawBlock {
    path: String,
    block_type: i32,
    header: HashMap<i32, String>,
    content: Bytes,
    /// Where that is, from the start of the block.
    content_start: usize,
    /// Takes the place of `content`.
    unread: Option<OpenFile>,
}

impl RawBlock {
    /// Lets go of the bytes of its log, in which it begins at `start`.
    fn release(&mut self, start: usize, part: impl FnOnce(Range<u64>) -> OpenFile) {
        let (start, content) = (start + self.content_start, std::mem::take(&mut self.content));
        match self.block_type {
            block_type::PARQUET => self.unread = Some(part(start as u64..(start + content.len()) as u64)),
            _ => self.content = Bytes::copy_from_slice(&content),
        }
    }

    fn time(&self, key: i32) -> Option<InstantTime> {
        self.header.get(&key).and_then(|text| InstantTime::parse(text))
    }
}

/// `ordering_types` are those of the table's ordering columns.
pub fn read_logs(
    table: &Table,
    schema: &TableSchema,
    logs: &[DataFile],
    as_of: InstantTime,
    ordering_types: &[DataType],
) -> Result<Vec<Block>> {
    // Version 6 appends to its logs, so they also hold what failed writes left, whole or torn.
    let holds_failed_writes = table.config.version == 6;
    let mut blocks: Vec<RawBlock> = Vec::new();
    let (parts, mut all_bytes) = (PartCache::default(), 0);
    for log in logs {
        let path = table.storage.full_path(&log.path);
        let mut rest = table.storage.get(&log.path)?;
        let size = rest.len();
        all_bytes += size;
        if size == 0 && !holds_failed_writes {
            return Err(Error::damaged(path, "it is empty"));
        }
        while !rest.is_empty() {
            let Some((mut block, length)) = split_block(&path, &rest) else {
                if !holds_failed_writes {
                    return Err(Error::damaged(path, format!("the block at byte {} is torn", size - rest.len())));
                }
                rest.advance(memchr::memmem::find(&rest[1..], MAGIC).map_or(rest.len(), |next| next + 1));
                continue;
            };
            if all_bytes > HELD_BYTES {
                block.release(size - rest.len(), |range| parts.part(&table.storage, &log.path, range));
            }
            rest.advance(length);
            let counts = |time| time <= as_of && (!holds_failed_writes || table.timeline.is_committed(time));
            if block.block_type == block_type::COMMAND {
                blocks.retain(|earlier| earlier.time(header::INSTANT) != block.time(header::TARGET_INSTANT));
            } else if block.time(header::INSTANT).is_none_or(counts) {
                add_block(&mut blocks, block);
            }
        }
    }
    blocks.into_iter().map(|block| decode(block, schema, ordering_types)).collect()
}

/// A block from a log compaction takes the place of the blocks it stands for.
fn add_block(blocks: &mut Vec<RawBlock>, block: RawBlock) {
    let merged = block.header.get(&header::COMPACTED_INSTANTS).cloned().unwrap_or_default();
    let merged: Vec<_> = merged.split(',').filter_map(InstantTime::parse).collect();
    let is_merged = |earlier: &RawBlock| earlier.time(header::INSTANT).is_some_and(|time| merged.contains(&time));
    let sibling = || blocks.iter().rposition(|earlier| earlier.time(header::INSTANT) == block.time(header::INSTANT));
    let place = match merged.is_empty() {
        true => None,
        false => blocks.iter().position(is_merged).or_else(|| sibling().map(|last| last + 1)),
    };
    match place {
        Some(place) => {
            blocks.retain(|earlier| !is_merged(earlier));
            blocks.insert(place, block);
        }
        None => blocks.push(block),
    }
}

/// The block at the start of `bytes` and its length, unless it is torn.
fn split_block(path: &str, bytes: &Bytes) -> Option<(RawBlock, usize)> {
    let mut rest = bytes.slice_ref(bytes.strip_prefix(MAGIC)?);
    let length = rest.try_get_u64().ok()?;
    let mut body = take(&mut rest, length)?;
    if u64::from_be_bytes(*body.last_chunk()?) != length + MAGIC.len() as u64 {
        return None;
    }
    let _format_version = body.try_get_i32().ok()?;
    let block_type = body.try_get_i32().ok()?;
    let mut header = HashMap::new();
    for _ in 0..body.try_get_u32().ok()? {
        let (key, length) = (body.try_get_i32().ok()?, body.try_get_u32().ok()?);
        header.insert(key, String::from_utf8_lossy(&take(&mut body, length.into())?).into_owned());
    }
    let content_length = body.try_get_u64().ok()?;
    let content = take(&mut body, content_length)?;
    let length = bytes.len() - rest.len();
    let content_start = length - body.len() - content.len();
    Some((RawBlock { path: path.to_owned(), block_type, header, content, content_start, unread: None }, length))
}

fn take(bytes: &mut Bytes, length: u64) -> Option<Bytes> {
    (length <= bytes.len() as u64).then(|| bytes.split_to(length as usize))
}

fn decode(block: RawBlock, schema: &TableSchema, ordering_types: &[DataType]) -> Result<Block> {
    let mapping = block.time(header::INSTANT).and_then(|instant| schema.mapping(instant));
    let RawBlock { path, block_type, header, mut content, unread, .. } = block;
    let is_partial = header.get(&header::IS_PARTIAL).is_some_and(|flag| flag == "true");
    let refuse = |what| Err(Error::Refused(format!("{path} holds {what}, which lakerace cannot read")));
    let rows = match block_type {
        block_type::DELETE => {
            if content.try_get_i32().ok() != Some(CONTENT_VERSION) {
                return refuse("a Kryo delete block from before Hudi 0.14".to_owned());
            }
            let deletes = content.get(4..).and_then(|datum| Deletes::decode(datum, ordering_types));
            return deletes.map(Block::Deletes).ok_or_else(|| Error::damaged(path, "a delete block cannot be decoded"));
        }
        block_type::PARQUET => {
            let file = ParquetFile::open(unread.unwrap_or_else(|| OpenFile::from_bytes(&path, content)))?;
            if !is_partial {
                return Ok(Block::Parquet(file.with_mapping(mapping)));
            }
            arrow::compute::concat_batches(file.schema(), &file.read(file.schema())?.collect::<Result<Vec<_>>>()?)?
        }
        block_type::AVRO => decoding(&path, || decode_avro(header.get(&header::SCHEMA).ok_or("no schema")?, content))?,
        other => return refuse(format!("a log block of type {other}")),
    };
    let rows = mapping.map_or(Ok(rows.clone()), |mapping| mapping.apply(&rows))?;
    Ok(if is_partial { Block::Partial(rows) } else { Block::Rows(rows) })
}

fn decode_avro(schema: &str, mut content: Bytes) -> Result<RecordBatch, Box<dyn std::error::Error>> {
    let _content_version = content.try_get_i32()?;
    let count = (content.try_get_u32()? as usize).min(content.len());
    let mut schemas = SchemaStore::new();
    let fingerprint = schemas.register(AvroSchema::new(schema.to_owned()))?;
    let mut decoder = ReaderBuilder::new()
        .with_batch_size(count.max(1))
        .with_decoder_mode(DecoderMode::UnframedDatum)
        .with_writer_schema_store(schemas)
        .with_active_fingerprint(fingerprint)
        .build_decoder()?;
    for _ in 0..count {
        let length = content.try_get_u32()?;
        decoder.decode(&take(&mut content, length.into()).ok_or("a record is cut short")?)?;
    }
    Ok(decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(decoder.schema())))
}

//! Reads an Avro container file from a block on.

use std::io::{Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};

use super::listing::Found;
use super::unpack::{Compression, other_format};
use super::{FileOffset, Shared, changed_after_reading};
use crate::base::error::{Error, Result};
use crate::format::avro::{AvroInput, Schema};
use crate::format::from_arrow::match_names;
use crate::format::{Batch, Format, Message, Origin, Origins};
use crate::hudi::keygen::folder_columns;
use crate::source::{Chunk, Limit, Parts};
use crate::storage::OpenFile;

const MAGIC: &[u8] = b"Obj\x01";
const MARKER_BYTES: u64 = 16;
const HEADER_SIZES: [u64; 2] = [64 << 10, 16 << 20];
/// About how much larger rows are as JSON than in a file.
const GROWTH: usize = 8;
/// What the rows of a block may take as JSON, under any `max_record_size`.
const DECODED_BLOCK_BYTES: usize = 64 << 20;

struct Header {
    schema: Schema,
    codec: Codec,
    /// Random, and repeated after each block.
    marker: Vec<u8>,
    folders: Option<FolderFields>,
}

#[derive(Clone, Copy)]
enum Codec {
    Null,
    /// One raw block of it, and a checksum.
    Snappy,
    Stream(Compression),
}

impl Codec {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "null" => Self::Null,
            "snappy" => Self::Snappy,
            "deflate" => Self::Stream(Compression::Deflate),
            "zstandard" => Self::Stream(Compression::Zstd),
            "bzip2" => Self::Stream(Compression::Bzip2),
            "xz" => Self::Stream(Compression::Xz),
            _ => return None,
        })
    }

    /// `None` if the block unpacks to more than `limit` bytes.
    fn unpack(self, block: Bytes, limit: usize) -> std::io::Result<Option<Bytes>> {
        let mut content = Vec::new();
        match self {
            Self::Null => return Ok(Some(block)),
            Self::Stream(compression) => {
                compression.unpack(Cursor::new(block))?.take(limit as u64 + 1).read_to_end(&mut content)?;
            }
            Self::Snappy => {
                let (packed, checksum) = block.split_last_chunk().ok_or(std::io::ErrorKind::UnexpectedEof)?;
                if snap::raw::decompress_len(packed)? > limit {
                    return Ok(None);
                }
                content = snap::raw::Decoder::new().decompress_vec(packed)?;
                if crc32fast::hash(&content) != u32::from_be_bytes(*checksum) {
                    return Err(std::io::Error::other("its checksum is wrong"));
                }
            }
        }
        Ok((content.len() <= limit).then(|| content.into()))
    }
}

/// The columns of a file's folders that its records lack.
struct FolderFields {
    /// The file's schema, with a field for each.
    schema: Schema,
    /// What takes the place of the brace that ends a record as JSON.
    ending: String,
}

impl FolderFields {
    fn new(schema: &str, in_folders: &[(String, Option<String>)]) -> Option<Self> {
        if in_folders.is_empty() {
            return None;
        }
        let mut schema: Value = serde_json::from_str(schema).ok()?;
        let fields = schema.get_mut("fields")?.as_array_mut().filter(|fields| !fields.is_empty())?;
        let own = fields.iter().filter_map(|field| field["name"].as_str());
        let places = match_names(in_folders.iter().map(|(name, _)| name.as_str()), own);
        let mut ending = String::new();
        for ((name, value), _) in in_folders.iter().zip(places).filter(|(_, place)| place.is_none()) {
            fields.push(json!({"name": name, "type": ["null", "string"]}));
            ending += &format!(",{}:{}", json!(name), json!(value));
        }
        Some(Self { schema: Schema::parse(&schema.to_string(), &[]).ok()?, ending: ending + "}" })
    }
}

/// An open Avro container file, and how far it has been read.
pub struct AvroFile {
    pub offset: FileOffset,
    shared: Arc<Shared>,
    label: Arc<str>,
    file: OpenFile,
    header: Arc<Header>,
}

impl AvroFile {
    /// `None` while the header is still being written.
    pub fn open(shared: &Arc<Shared>, found: &Found, mut offset: FileOffset) -> Result<Option<Self>> {
        let file = found.open()?;
        let refuse = |why: &str| Error::Input(format!("{}: {why}", found.label));
        let in_folders = if shared.format == Format::Avro { folder_columns(&found.name) } else { Vec::new() };
        for size in HEADER_SIZES {
            let head = file.read(0..file.size().min(size))?;
            if !MAGIC.starts_with(&head[..head.len().min(MAGIC.len())]) {
                return Err(refuse(&other_format(&head, "an Avro container file")));
            }
            let Some((header, length)) = read_header(&head, &in_folders) else { continue };
            let (header, crc32) = (header.map_err(|why| refuse(&why))?, crc32fast::hash(&head[..length]));
            if offset.read == 0 {
                offset = FileOffset { read: length as u64, crc32, ..offset };
            }
            if offset.crc32 != crc32
                || offset.read > file.size()
                || file.read(offset.read - MARKER_BYTES..offset.read)? != header.marker
            {
                return Err(changed_after_reading(found));
            }
            return Ok(Some(Self {
                offset,
                shared: shared.clone(),
                label: found.label.clone(),
                file,
                header: header.into(),
            }));
        }
        match (offset.read, file.size()) {
            (1.., _) => Err(changed_after_reading(found)),
            (_, 1..) if shared.once => Err(refuse("its Avro header is damaged, cut short or still being written")),
            _ => Ok(None),
        }
    }

    /// Whether every byte that the file had when it was opened has been read.
    pub fn is_used_up(&self) -> bool {
        self.offset.read == self.file.size()
    }

    /// How many rows the next block has, and where they lie. `None` unless all of it is there.
    fn next_block(&self) -> Result<Option<(u64, Range<u64>)>> {
        let (at, size) = (self.offset.read, self.file.size());
        let head = self.file.read(at..size.min(at + 20))?;
        let mut input = AvroInput(&head);
        let (rows, length) = match (input.long(), input.long()) {
            (Ok(rows @ 0..=0xFFFF_FFFF), Ok(length @ 0..)) => (rows as u64, length as u64),
            _ if head.len() < 20 => return Ok(None),
            _ => return Err(damaged(&self.label, self.offset.lines, "its size is no number")),
        };
        let limit = self.shared.options.max_record_bytes;
        if length > limit as u64 {
            return Err(too_large(&self.label, self.offset.lines, limit));
        }
        let start = at + (head.len() - input.0.len()) as u64;
        let end = start + length;
        if end + MARKER_BYTES > size {
            return Ok(None);
        }
        if self.file.read(end..end + MARKER_BYTES)? != self.header.marker {
            return Err(damaged(&self.label, self.offset.lines, "it does not end with the file's marker"));
        }
        Ok(Some((rows, start..end)))
    }

    /// The next block's count of rows, its unpacked content, and where that ends in the file.
    fn read_block(&self) -> Result<Option<(u64, Bytes, u64)>> {
        let Some((rows, place)) = self.next_block()? else { return Ok(None) };
        let limit = self.shared.options.max_record_bytes;
        match self.header.codec.unpack(self.file.read(place.clone())?, limit) {
            Ok(Some(content)) => Ok(Some((rows, content, place.end))),
            Ok(None) => Err(too_large(&self.label, self.offset.lines, limit)),
            Err(why) => Err(damaged(&self.label, self.offset.lines, why)),
        }
    }

    /// Whole blocks, until the limit is reached. `None` if no whole block is left.
    pub fn next(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        let (before, mut blocks, mut records, mut bytes) = (self.offset.lines, Vec::new(), 0, 0);
        while records < limit.records && bytes < limit.bytes {
            let (rows, content, end) = match self.read_block() {
                Ok(Some(block)) => block,
                Err(error) if blocks.is_empty() => return Err(error),
                _ => break,
            };
            (self.offset.read, self.offset.lines) = (end + MARKER_BYTES, self.offset.lines + rows);
            (records, bytes) =
                (records + rows as usize, bytes + (content.len() * GROWTH).max(rows as usize * size_of::<Origin>()));
            blocks.push((rows, content));
        }
        if blocks.is_empty() {
            if self.shared.once && !self.is_used_up() {
                log::warn!("{}: the block after row {before} is unfinished, so it waits for the rest", self.label);
            }
            return Ok(None);
        }
        let (shared, label, header) = (self.shared.clone(), self.label.clone(), self.header.clone());
        Ok(Some(Chunk::new(records, bytes, Box::new(move || decode(&shared, label, &header, before, blocks)))))
    }
}

fn decode(shared: &Shared, name: Arc<str>, header: &Header, before: u64, blocks: Vec<(u64, Bytes)>) -> Result<Parts> {
    let (mut json, mut origins) = (Vec::new(), Vec::new());
    let limit = shared.options.max_record_bytes;
    let max_decoded = (limit * GROWTH).max(DECODED_BLOCK_BYTES);
    for (rows, content) in blocks {
        let first = before + origins.len() as u64;
        let json_before = json.len();
        let mut input = AvroInput(&content);
        for row in first..first + rows {
            let (start, left) = (json.len() as u32, input.0.len());
            header.schema.write_json(&mut input, &mut json).map_err(|why| damaged(&name, first, why))?;
            if input.0.len() == left {
                return Err(damaged(&name, first, "its rows hold nothing"));
            }
            if let Some(folders) = &header.folders {
                json.pop();
                json.extend_from_slice(folders.ending.as_bytes());
            }
            // Rows of few bytes under long names grow without bound.
            if json.len() - json_before + (row - first) as usize * size_of::<Origin>() > max_decoded {
                return Err(too_large(&name, first, limit));
            }
            origins.push(Origin { span: start..json.len() as u32, ..Origin::numbered(row + 1) });
        }
        if !input.0.is_empty() {
            return Err(damaged(&name, first, "bytes follow its last row"));
        }
    }
    let (text, records) = (json.into(), origins.len());
    let batch = Batch::of_file(name, Origins::ROW, text, records);
    let schema = header.folders.as_ref().map_or(&header.schema, |folders| &folders.schema);
    shared.intake.decode(&batch, origins.into_iter().map(|origin| Message::new(origin, Some(schema))))
}

fn too_large(file: &str, before: u64, limit: usize) -> Error {
    Error::Input(format!(
        "{file}: the block after row {before} unpacks to more than `max_record_size` ({limit} bytes); write smaller \
         blocks, or raise the limit"
    ))
}

fn damaged(file: &str, before: u64, why: impl std::fmt::Display) -> Error {
    Error::Input(format!(
        "{file}: the block after row {before} cannot be read: {why}; put back a good copy of the file"
    ))
}

/// With its length. `None` if not all of it is there.
fn read_header(head: &[u8], in_folders: &[(String, Option<String>)]) -> Option<(Result<Header, String>, usize)> {
    let (mut input, mut schema, mut codec) = (AvroInput(head.get(MAGIC.len()..)?), &b""[..], &b"null"[..]);
    let mut entries = Vec::new();
    let read_entry = |input: &mut AvroInput<'_>| {
        entries.push((input.bytes()?.to_vec(), input.bytes()?.to_vec()));
        Ok(())
    };
    input.items(read_entry).ok()?;
    for (key, value) in &entries {
        match &key[..] {
            b"avro.schema" => schema = value,
            b"avro.codec" => codec = value,
            _ => {}
        }
    }
    let marker = input.take(MARKER_BYTES as usize).ok()?.to_vec();
    let [schema, codec] = [schema, codec].map(String::from_utf8_lossy);
    let header = || {
        Ok(Header {
            schema: Schema::parse(&schema, &[]).map_err(|why| format!("its Avro schema cannot be used: {why}"))?,
            codec: Codec::named(&codec).ok_or_else(|| {
                format!("it is compressed with {codec:?}; write it with deflate, snappy, zstandard, bzip2 or xz")
            })?,
            folders: FolderFields::new(&schema, in_folders),
            marker,
        })
    };
    Some((header(), head.len() - input.0.len()))
}

//! A stretch of a file that one process has found, and that another reads and decodes.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::listing::Location;
use super::parquet::{ParquetFile, RowRange};
use super::reader::mark_generation;
use super::text::{TextDecoder, TextFile};
use super::unread::{UnreadRange, decode_unread};
use super::{FileOffset, Shared};
use crate::base::error::{Error, Result};
use crate::format::framing::Framing;
use crate::source::{Parts, Split, SplitReader, other_source};
use crate::storage::OpenFile;

/// Whole records of a file.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileRange {
    /// Within the source's folder.
    pub(super) name: Arc<str>,
    pub(super) generation: u64,
    pub(super) extent: Extent,
}

/// Which records those are.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Extent {
    Text(TextRange),
    Unread(Box<UnreadRange>),
    Rows(RowRange),
}

/// Of a plain text file, which the leader has read.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TextRange {
    pub framing: Framing,
    pub bytes: Range<u64>,
    pub lines_before: u64,
    pub records: usize,
    /// The checksum of the file up to its start, and up to its end.
    pub crc32s: [u32; 2],
}

impl FileRange {
    /// Whether the process that has found it has its records in memory.
    pub fn has_been_read(&self) -> bool {
        matches!(self.extent, Extent::Text(_))
    }

    /// Set if it is text that the leader has not read.
    pub fn unread(&self) -> Option<&UnreadRange> {
        if let Extent::Unread(range) = &self.extent { Some(range) } else { None }
    }

    fn differs(&self) -> Error {
        Error::Input(format!("{} is another file here", self.name))
    }
}

enum Content {
    Text(OpenFile, TextDecoder),
    /// With the range that it was opened for.
    Parquet(Box<ParquetFile>, RowRange),
}

/// The file that the last range was of.
struct LastFile {
    name: Arc<str>,
    generation: u64,
    content: Content,
}

impl LastFile {
    /// Reads the file's start or its footer, which tell how its records are written.
    fn open(location: &Location, shared: &Arc<Shared>, range: &FileRange) -> Result<Self> {
        let content = match &range.extent {
            Extent::Text(_) | Extent::Unread(_) => {
                let found = location.find(&range.name);
                let text = TextFile::open(shared, &found, FileOffset::default(), None)?;
                Content::Text(found.open()?, text.ok_or_else(|| range.differs())?.decoder())
            }
            Extent::Rows(rows) => {
                let file = ParquetFile::open_for(shared, &location.find(&range.name), rows)?;
                Content::Parquet(file.ok_or_else(|| range.differs())?.into(), rows.clone())
            }
        };
        Ok(Self { name: range.name.clone(), generation: range.generation, content })
    }

    /// A file that has changed since it was opened is opened again.
    fn has(&self, range: &FileRange) -> bool {
        let is_unchanged = match (&self.content, &range.extent) {
            (Content::Text(file, _), Extent::Text(text)) => text.bytes.end <= file.size(),
            (Content::Text(file, _), Extent::Unread(text)) => file.version().as_ref() == Some(&text.version),
            (Content::Parquet(_, first), Extent::Rows(rows)) => first.identity == rows.identity,
            _ => false,
        };
        self.name == range.name && self.generation == range.generation && is_unchanged
    }

    fn decode(&self, range: &FileRange) -> Result<Parts> {
        match (&self.content, &range.extent) {
            (
                Content::Text(file, decoder),
                Extent::Text(TextRange { framing, bytes, lines_before, records, crc32s }),
            ) => {
                let text = file.read_uncached(bytes.clone())?;
                let mut checksum = crc32fast::Hasher::new_with_initial(crc32s[0]);
                checksum.update(&text);
                if checksum.finalize() != crc32s[1] || decoder.syntax.framing() != *framing {
                    return Err(range.differs());
                }
                decoder.decode(text, *records, *lines_before, bytes.start)
            }
            (Content::Text(file, decoder), Extent::Unread(unread)) if self.has(range) => {
                let text = file.read_uncached(unread.bytes.clone())?;
                if !text.ends_with(&unread.last_bytes) || decoder.syntax.framing() != Framing::Lines {
                    return Err(range.differs());
                }
                let (parts, checksum) = decode_unread(decoder, text, unread.bytes.start)?;
                Ok(Parts { checksum: Some(checksum), ..parts })
            }
            (Content::Parquet(file, _), Extent::Rows(rows)) => file.decode_range(rows),
            _ => Err(range.differs()),
        }
    }
}

/// Reads ranges of the files of a source that another process leads.
pub(super) struct RangeReader {
    location: Arc<Location>,
    shared: Arc<Shared>,
    last: Mutex<Option<Arc<LastFile>>>,
}

impl RangeReader {
    /// For the files at `location`.
    pub fn new(location: Arc<Location>, shared: Shared) -> Self {
        Self { location, shared: Arc::new(shared), last: Mutex::default() }
    }
}

impl SplitReader for RangeReader {
    fn read(&self, split: &Split) -> Result<Parts> {
        let Split::File(range) = split else { return Err(other_source()) };
        let known = self.last.lock().clone().filter(|last| last.has(range));
        let open = known.map_or_else(|| LastFile::open(&self.location, &self.shared, range).map(Arc::new), Ok)?;
        *self.last.lock() = Some(open.clone());
        let mut parts = open.decode(range)?;
        mark_generation(&mut parts, range.generation);
        Ok(parts)
    }
}

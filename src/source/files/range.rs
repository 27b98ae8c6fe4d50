//! A stretch of a plain text file that one process has found, and that another reads and decodes.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::listing::Location;
use super::reader::mark_generation;
use super::text::{TextDecoder, TextFile};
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
    pub(super) framing: Framing,
    pub(super) bytes: Range<u64>,
    pub(super) lines_before: u64,
    pub(super) records: usize,
    /// The checksum of the file up to its start, and up to its end.
    pub(super) crc32s: [u32; 2],
}

/// The file that the last range was of.
struct LastFile {
    name: Arc<str>,
    generation: u64,
    file: OpenFile,
    decoder: TextDecoder,
}

impl LastFile {
    /// Reads the file's start, which tells how its records are written.
    fn open(location: &Location, shared: &Arc<Shared>, range: &FileRange) -> Result<Self> {
        let found = location.find(&range.name);
        let text = TextFile::open(shared, &found, FileOffset::default(), None)?.ok_or_else(|| differs(range))?;
        let decoder = text.decoder();
        Ok(Self { name: range.name.clone(), generation: range.generation, file: found.open()?, decoder })
    }

    /// A file that has grown since it was opened is opened again.
    fn has(&self, range: &FileRange) -> bool {
        self.name == range.name && self.generation == range.generation && range.bytes.end <= self.file.size()
    }
}

fn differs(range: &FileRange) -> Error {
    Error::Input(format!("{} is another file here", range.name))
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
        let text = open.file.read_uncached(range.bytes.clone())?;
        let mut checksum = crc32fast::Hasher::new_with_initial(range.crc32s[0]);
        checksum.update(&text);
        if checksum.finalize() != range.crc32s[1] || open.decoder.syntax.framing() != range.framing {
            return Err(differs(range));
        }
        let mut parts = open.decoder.decode(text, range.records, range.lines_before, range.bytes.start)?;
        mark_generation(&mut parts, range.generation);
        Ok(parts)
    }
}

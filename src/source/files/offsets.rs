//! How far each file has been read, and how that is stored in a position.
//!
//! A position holds the offsets of the newest files. The others are in segments: files in the source's metadata that
//! are named by their content and never change. Equal offsets give equal segments, and so equal positions.

use std::collections::{BTreeMap, HashMap, HashSet};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;

use super::listing::{Found, Stamp};
use crate::base::error::{Error, Result};
use crate::hudi::position::Position;
use crate::hudi::progress::to_json;
use crate::source::{SourceMetadata, parse_position, to_position};

/// A file that is back within this many days, as after a lost mount, is not read again.
const REMEMBERED_DAYS: i64 = 7;
/// These are the likeliest to grow, so they are in no segment.
const NEWEST_FILES: usize = 32;
const SEGMENT_FILES: std::ops::RangeInclusive<usize> = 100..=400;
/// One name in so many may end a segment. A change to one file thus leaves most segments as they are.
const SEGMENT_END_ODDS: u32 = 64;

/// How far one file has been read.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct FileOffset {
    /// Bytes of text after decompression, bytes of Avro, or rows of Parquet.
    pub read: u64,
    /// Or rows of Avro.
    pub lines: u64,
    /// Of the text that was read, of an Avro header, or of the end of a Parquet file.
    pub crc32: u32,
    /// The last record was taken without its line end, so only a line end may follow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unterminated: bool,
    /// Set if the file was read to its end.
    pub finished: Option<Stamp>,
    /// The day, counted from 1970, since which no listing has had the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing_since: Option<i64>,
    /// [`FileOffsets::generation`] when it was first read.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub generation: u64,
}

/// How far all files have been read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileOffsets {
    /// By name.
    pub files: BTreeMap<String, FileOffset>,
    /// Rises when a file is forgotten. A row without a key is known by its file's name and its place there, so this
    /// keeps it apart from the rows of an earlier file of that name.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub generation: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// A version that knows no segments must not take the newest files for all.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum FilesPosition {
    Whole(FileOffsets),
    Segmented { segments: Vec<String>, newest: FileOffsets },
}

impl FileOffsets {
    /// The names of the removed files that had been read to their end.
    pub fn missing_by_stamp(&self) -> HashMap<Stamp, Vec<String>> {
        let mut missing: HashMap<Stamp, Vec<String>> = HashMap::new();
        for (name, offset) in &self.files {
            if let (Some(stamp), Some(_)) = (offset.finished, offset.missing_since) {
                missing.entry(stamp).or_default().push(name.clone());
            }
        }
        missing
    }

    /// Notes which files are not `listed`, and forgets those that have long been gone. Says whether anything changed.
    pub fn forget_removed(&mut self, listed: &[Found], today: i64) -> bool {
        let mut has_changed = false;
        let mut names = listed.iter().map(|found| &found.name).peekable();
        for (name, offset) in &mut self.files {
            // Both are in name order.
            while names.next_if(|listed| *listed < name).is_some() {}
            let is_listed = names.peek() == Some(&name);
            let missing_since = if is_listed { None } else { Some(offset.missing_since.unwrap_or(today)) };
            has_changed |= missing_since != offset.missing_since;
            offset.missing_since = missing_since;
        }
        let known = self.files.len();
        self.files.retain(|_, offset| offset.missing_since.is_none_or(|day| today - day <= REMEMBERED_DAYS));
        if self.files.len() < known {
            self.generation += 1;
            has_changed = true;
        }
        has_changed
    }
}

/// Turns offsets into positions and back.
pub struct Segments {
    metadata: SourceMetadata,
    /// The segments that are known to be in the metadata.
    stored: Mutex<HashSet<String>>,
}

impl Segments {
    /// The segments in this source's metadata. None is read yet.
    pub fn new(metadata: SourceMetadata) -> Self {
        Self { metadata, stored: Mutex::default() }
    }

    /// All the offsets that a position stands for.
    pub fn offsets(&self, position: Option<&Position>) -> Result<FileOffsets> {
        match parse_position(position, "files")? {
            None => Ok(FileOffsets::default()),
            Some(FilesPosition::Whole(offsets)) => Ok(offsets),
            Some(FilesPosition::Segmented { segments, newest: mut offsets }) => {
                for segment in segments {
                    offsets.files.extend(self.load(&segment)?);
                    self.stored.lock().insert(segment);
                }
                Ok(offsets)
            }
        }
    }

    /// Stores the segments that the position names. Without a warehouse to put them in, it holds every offset.
    pub fn position(&self, offsets: &FileOffsets) -> Result<Position> {
        if self.metadata.0.is_none() {
            return to_position(offsets);
        }
        let mut by_age: Vec<_> = offsets.files.iter().collect();
        by_age.sort_by_key(|(_, offset)| offset.finished.map_or(u64::MAX, |stamp| stamp.modified_ns));
        let mut segments = Vec::new();
        let mut start = 0;
        for end in 1..=by_age.len().saturating_sub(NEWEST_FILES) {
            let length = end - start;
            let may_end = crc32fast::hash(by_age[end - 1].0.as_bytes()).is_multiple_of(SEGMENT_END_ODDS);
            if length == *SEGMENT_FILES.end() || (may_end && SEGMENT_FILES.contains(&length)) {
                segments.push(self.store(&by_age[start..end])?);
                start = end;
            }
        }
        if segments.is_empty() {
            return to_position(offsets);
        }
        let files = by_age[start..].iter().map(|(name, offset)| (name.to_string(), **offset)).collect();
        let newest = FileOffsets { files, generation: offsets.generation };
        to_position(&FilesPosition::Segmented { segments, newest })
    }

    /// Returns the segment's name.
    fn store(&self, offsets: &[(&String, &FileOffset)]) -> Result<String> {
        let segment = format!("{:032x}", SipHasher13::new().hash(&to_json(&offsets)?).as_u128());
        if !self.stored.lock().contains(&segment) {
            self.metadata.save(&path_of(&segment), &offsets)?;
            self.stored.lock().insert(segment.clone());
        }
        Ok(segment)
    }

    fn load(&self, segment: &str) -> Result<Vec<(String, FileOffset)>> {
        let path = path_of(segment);
        match self.metadata.load(&path)? {
            Some(offsets) => Ok(offsets),
            None => Err(Error::Input(format!(
                "{} is missing, and it tells which files have been read; put it back. If the pipeline has a new \
                 `name` or `warehouse`, move the source's folder in `.lakerace` there too",
                self.metadata.storage()?.full_path(&path)
            ))),
        }
    }
}

fn path_of(segment: &str) -> String {
    format!("offsets/{segment}.json")
}

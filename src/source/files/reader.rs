//! Lists a source's files, and reads each from its offset on.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::avro::AvroFile;
use super::checksums::Checksums;
use super::columnar::ColumnarRows;
use super::listing::{Found, Location, Stamp};
use super::offsets::{FileOffset, FileOffsets, Segments};
use super::orc::OrcRows;
use super::parquet::ParquetRows;
use super::text::{Bookmark, TextFile};
use super::{FileOptions, FileSource, Shared};
use crate::base::error::{Error, Result};
use crate::format::Format;
use crate::hudi::keygen::folder_columns;
use crate::hudi::position::Position;
use crate::source::{Approach, Chunk, Limit, Next, Parts, Reader, Split, to_position};
use crate::status::{Backlog, Unit};

/// Of the removed files with its size and time, a new file is compared with so many.
const MAX_ALIKE_FILES: usize = 100;
/// A look at more files than this is followed by a longer pause, in proportion.
const FILES_PER_INTERVAL: usize = 1000;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

enum OpenFile {
    Text(Box<TextFile>),
    Columnar(Box<dyn ColumnarRows>),
    Avro(AvroFile),
}

impl OpenFile {
    /// `None` if too little of the file is there to tell how to read it.
    fn open(
        shared: &Arc<Shared>,
        found: &Found,
        offset: FileOffset,
        bookmark: Option<&Bookmark>,
    ) -> Result<Option<Self>> {
        Ok(match shared.format {
            Format::Avro | Format::DebeziumAvro => AvroFile::open(shared, found, offset)?.map(Self::Avro),
            Format::Parquet => ParquetRows::open(shared, found, offset)?.map(|rows| Self::Columnar(Box::new(rows))),
            Format::Orc => OrcRows::open(shared, found, offset)?.map(|rows| Self::Columnar(Box::new(rows))),
            _ => TextFile::open(shared, found, offset, bookmark)?.map(|text| Self::Text(text.into())),
        })
    }
}

/// Reads the files of a source for the tables that share a position.
pub struct FileReader {
    location: Arc<Location>,
    shared: Arc<Shared>,
    segments: Arc<Segments>,
    offsets: FileOffsets,
    /// By name, what the offsets lack of the files that have been dealt out unread.
    checksums: HashMap<String, Checksums>,
    /// The last position that it was to approach, with its offsets.
    goal: Option<(Position, Arc<FileOffsets>)>,
    files_listed: usize,
    /// The names of the files that the last listing lacked, by what they looked like. `None` until it is needed.
    missing: Option<HashMap<Stamp, Vec<String>>>,
    /// What each file looked like when this reader last left it.
    visited: HashMap<String, (Stamp, Option<Bookmark>)>,
    /// `None` when it is time to list again.
    queue: Option<VecDeque<Found>>,
    current: Option<(Found, OpenFile)>,
    /// Of the files that it has left.
    bytes_passed: u64,
}

impl Reader for FileReader {
    fn next(&mut self, limit: Limit) -> Result<Next> {
        loop {
            if let Some(next) = self.read_current(limit)? {
                return Ok(next);
            }
            let Some(queue) = &mut self.queue else {
                if self.list()? {
                    return Ok(Next::Moved);
                }
                continue;
            };
            let Some(found) = queue.pop_front() else {
                self.queue = None;
                let ends = self.shared.once || self.shared.intake.survey.is_some();
                return Ok(if ends { Next::End } else { Next::Idle(self.pause()) });
            };
            self.open(found)?;
        }
    }

    fn position(&self) -> Result<Position> {
        let mut offsets = Cow::Borrowed(&self.offsets);
        for (name, checksums) in &self.checksums {
            offsets.to_mut().files.get_mut(name).map_or(Ok(()), |offset| checksums.complete(offset))?;
        }
        match self.shared.intake.survey {
            // Planning writes nothing.
            Some(_) => to_position(&offsets),
            None => self.segments.position(&offsets),
        }
    }

    fn backlog(&self) -> Option<Backlog> {
        let left = self.queue.iter().flatten().map(|found| self.beyond_visit(found, found.stamp.size)).sum();
        let mut backlog = Backlog { unit: Unit::Bytes, done: self.bytes_passed, left };
        if let Some((found, file)) = &self.current {
            let size = found.size_now();
            let read = match file {
                OpenFile::Text(text) => text.bytes_read(),
                OpenFile::Columnar(rows) => {
                    (size as f64 * rows.offset().read as f64 / rows.rows().max(1) as f64) as u64
                }
                OpenFile::Avro(avro) => avro.offset.read,
            };
            backlog.done += self.beyond_visit(found, read);
            backlog.left += size.saturating_sub(read);
        }
        Some(backlog)
    }

    fn approach(&mut self, goal: &Position, limit: Limit) -> Result<Approach> {
        let goal = self.offsets_of(goal)?;
        let mut listed = None;
        for (name, goal) in &goal.files {
            let own = self.offsets.files.get(name).copied().unwrap_or_default();
            if own.read >= goal.read {
                continue;
            }
            if self.current.as_ref().is_none_or(|(found, _)| found.name != *name) {
                let listed: &mut Vec<_> = match &mut listed {
                    Some(listed) => listed,
                    None => listed.insert(self.location.list()?),
                };
                let Some(at) = listed.iter().position(|found| found.name == *name) else { continue };
                (self.current, self.queue) = (None, None);
                self.open(listed.swap_remove(at))?;
            }
            let up_to =
                |own: u64, goal: u64, most: usize| most.min(goal.saturating_sub(own).try_into().unwrap_or(most));
            let limit = match &self.current {
                Some((_, OpenFile::Text(text))) => {
                    Limit { bytes: up_to(text.offset.read, goal.read, limit.bytes), ..limit }
                }
                Some((_, OpenFile::Columnar(_))) => {
                    Limit { records: up_to(own.read, goal.read, limit.records), ..limit }
                }
                Some((_, OpenFile::Avro(_))) => Limit { records: up_to(own.lines, goal.lines, limit.records), ..limit },
                None => continue,
            };
            if limit.bytes.min(limit.records) > 0 {
                // The file may have grown since this reader opened it, so its end is no reason to give up.
                return Ok(Approach::Step(if let Some(Next::Chunk(chunk)) = self.read_current(limit)? {
                    Some(chunk)
                } else {
                    None
                }));
            }
        }
        Ok(Approach::There)
    }
}

impl FileReader {
    /// A reader with the offsets that `position` holds. It lists no file yet.
    pub(super) fn open_at(files: &FileSource, position: Option<&Position>, shared: Shared) -> Result<Self> {
        Ok(Self {
            location: files.location.clone(),
            shared: Arc::new(shared),
            segments: files.segments.clone(),
            offsets: files.segments.offsets(position)?,
            checksums: HashMap::new(),
            goal: None,
            files_listed: 0,
            missing: None,
            visited: HashMap::new(),
            queue: None,
            current: None,
            bytes_passed: 0,
        })
    }

    /// Fills the queue. Says whether the position has changed, because files have gone or come back.
    fn list(&mut self) -> Result<bool> {
        self.complete_offsets(|_, _| true)?;
        let listed = self.location.list()?;
        let today = chrono::Utc::now().timestamp() / 86_400;
        let has_moved = self.offsets.forget_removed(&listed, today);
        if has_moved || self.visited.len() > listed.len() {
            self.visited.retain(|name, _| listed.binary_search_by(|found| found.name.cmp(name)).is_ok());
        }
        self.files_listed = listed.len();
        self.missing = None;
        self.queue = Some(listed.into());
        Ok(has_moved)
    }

    /// Gives the offsets of the `wanted` files their lines and checksums.
    fn complete_offsets(&mut self, wanted: impl Fn(&str, &Checksums) -> bool) -> Result<()> {
        while let Some((name, checksums)) = self.checksums.iter().find(|(name, checksums)| wanted(name, checksums)) {
            self.offsets.files.get_mut(name).map_or(Ok(()), |offset| checksums.complete(offset))?;
            self.checksums.remove(&name.clone());
        }
        Ok(())
    }

    fn pause(&self) -> Duration {
        let FileOptions { check_interval, is_interval_fixed, .. } = *self.shared.options;
        if is_interval_fixed || self.files_listed <= FILES_PER_INTERVAL {
            return check_interval;
        }
        check_interval.mul_f64(self.files_listed as f64 / FILES_PER_INTERVAL as f64).min(LONGEST_PAUSE)
    }

    fn offsets_of(&mut self, goal: &Position) -> Result<Arc<FileOffsets>> {
        if let Some((_, offsets)) = self.goal.as_ref().filter(|(last, _)| last == goal) {
            return Ok(offsets.clone());
        }
        let offsets = Arc::new(self.segments.offsets(Some(goal))?);
        self.goal = Some((goal.clone(), offsets.clone()));
        Ok(offsets)
    }

    /// How many of a file's first `bytes` were not there when it was last left.
    fn beyond_visit(&self, found: &Found, bytes: u64) -> u64 {
        let finished = || self.offsets.files.get(&found.name)?.finished;
        let stamp = self.visited.get(&found.name).map(|(stamp, _)| *stamp).or_else(finished);
        bytes.saturating_sub(stamp.map_or(0, |stamp| stamp.size))
    }

    /// Leaves no current file if this one has nothing new, or too little yet to tell how to read it.
    fn open(&mut self, found: Found) -> Result<()> {
        self.complete_offsets(|name, checksums| name == found.name || checksums.are_reported())?;
        let offset = self.offsets.files.get(&found.name).copied().unwrap_or_default();
        let visit = self.visited.get(&found.name);
        if offset.finished == Some(found.stamp) || visit.is_some_and(|(stamp, _)| *stamp == found.stamp) {
            return Ok(());
        }
        let bookmark =
            visit.filter(|(stamp, _)| stamp.size < found.stamp.size).and_then(|(_, bookmark)| bookmark.clone());
        let opened = match self.open_if_renamed(&found) {
            Ok(None) => OpenFile::open(&self.shared, &found, offset, bookmark.as_ref()),
            renamed => renamed,
        };
        match opened {
            Ok(Some(file)) => self.current = Some((found, file)),
            Ok(None) => drop(self.visited.insert(found.name, (found.stamp, None))),
            // It was moved away since the listing.
            Err(error) if error.is_not_found() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// A new name with the size, time and content of a file that has gone goes on where that file was left.
    fn open_if_renamed(&mut self, found: &Found) -> Result<Option<OpenFile>> {
        // An object store gives a moved object a new time.
        if !found.is_local() || self.offsets.files.contains_key(&found.name) {
            return Ok(None);
        }
        let missing = self.missing.get_or_insert_with(|| self.offsets.missing_by_stamp());
        for old_name in missing.get(&found.stamp).into_iter().flatten().take(MAX_ALIKE_FILES) {
            // Under other folder columns, it has other rows.
            let has_same_folders = folder_columns(old_name) == folder_columns(&found.name);
            let Some(old) = self.offsets.files.get(old_name).filter(|_| has_same_folders) else { continue };
            match OpenFile::open(&self.shared, found, FileOffset { missing_since: None, ..*old }, None) {
                // Its content is another's.
                Err(Error::Input(_)) => {}
                opened => return opened,
            }
        }
        Ok(None)
    }

    fn read_current(&mut self, limit: Limit) -> Result<Option<Next>> {
        let Some((found, file)) = &mut self.current else { return Ok(None) };
        let (chunk, mut offset): (Option<Chunk>, _) = match file {
            OpenFile::Text(text) => (text.next(found, limit)?, text.offset),
            OpenFile::Columnar(rows) => (rows.next(limit)?, rows.offset()),
            OpenFile::Avro(avro) => (avro.next(limit)?, avro.offset),
        };
        let name = found.name.clone();
        match file {
            OpenFile::Text(text) if let Some(own) = text.checksums() => {
                self.checksums.insert(name.clone(), own.clone())
            }
            _ => self.checksums.remove(&name),
        };
        offset.finished = None;
        offset.generation = self.offsets.files.get(&name).map_or(self.offsets.generation, |known| known.generation);
        let chunk = chunk.map(|chunk| of_generation(chunk, offset.generation));
        if let Some((found, file)) = self.current.take_if(|_| chunk.is_none()) {
            self.bytes_passed += self.beyond_visit(&found, found.stamp.size);
            let (is_finished, bookmark) = match file {
                OpenFile::Text(text) => (text.is_used_up(), text.bookmark()),
                OpenFile::Columnar(_) => (true, None),
                OpenFile::Avro(avro) => (avro.is_used_up(), None),
            };
            offset.finished = is_finished.then_some(found.stamp);
            self.visited.insert(name.clone(), (found.stamp, bookmark));
        }
        let has_moved = self.offsets.files.insert(name, offset) != Some(offset);
        Ok(chunk.map(Next::Chunk).or(has_moved.then_some(Next::Moved)))
    }
}

/// Has a chunk's records marked with their file's generation.
fn of_generation(chunk: Chunk, generation: u64) -> Chunk {
    if generation == 0 {
        return chunk;
    }
    let Chunk { decode, mut split, .. } = chunk;
    if let Some(Split::File(range)) = &mut split {
        range.generation = generation;
    }
    let decode = move || {
        let mut parts = decode()?;
        mark_generation(&mut parts, generation);
        Ok(parts)
    };
    Chunk { decode: Box::new(decode), split, ..chunk }
}

/// Marks where each record was with its file's generation.
pub(super) fn mark_generation(parts: &mut Parts, generation: u64) {
    for (_, decoded) in &mut parts.tables {
        let of_rejects = decoded.rejects.iter_mut().map(|reject| &mut reject.origin);
        for origin in decoded.origins.rows.iter_mut().chain(of_rejects) {
            origin.part = generation;
        }
    }
}

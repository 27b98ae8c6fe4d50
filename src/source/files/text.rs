//! Cuts a text file into chunks of whole records, after decompressing it and turning it into UTF-8.

use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::{Buf, Bytes};

use super::checksums::Checksums;
use super::folders::{FolderValues, folder_texts};
use super::listing::Found;
use super::range::{Extent, TextRange};
use super::unpack::{check_unpacked, decoded};
use super::unread::UnreadRanges;
use super::{FileOffset, FileRange, Shared, changed_after_reading};
use crate::base::error::{Error, Result};
use crate::format::csv::CsvLayout;
use crate::format::framing::Framing;
use crate::format::guess::is_orc;
use crate::format::{Batch, Format, Origins, Syntax, continues_key_change};
use crate::source::messages::DdlOrder;
use crate::source::{Chunk, Limit, Parts, Split, TableDdl};
use crate::storage::padded_buffer;

/// Enough to hold a title and a header.
const HEAD_BYTES: usize = 256 << 10;
const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";
/// A file that keeps growing past this size is checked only by the last bytes that were read of it.
const FULL_CHECK_BYTES: u64 = 16 << 20;
/// So many of the last bytes tell a file from another.
pub const BOOKMARK_BYTES: usize = 1024;
/// For each record that a chunk may have, no more is searched for line ends at once.
const USUAL_LINE_BYTES: usize = 1024;

/// Lets a reader go on in a large plain file without reading its start again.
#[derive(Clone)]
pub struct Bookmark {
    syntax: Arc<Syntax>,
    last_bytes: Vec<u8>,
}

/// Decodes any stretch of one file.
pub struct TextDecoder {
    shared: Arc<Shared>,
    label: Arc<str>,
    pub syntax: Arc<Syntax>,
    folders: FolderValues,
}

impl TextDecoder {
    /// `text` has so many whole records, and starts after so many lines and bytes of the file.
    pub fn decode(&self, text: Bytes, records: usize, lines_before: u64, start: u64) -> Result<Parts> {
        let batch =
            Batch { csv: self.syntax.csv(), ..Batch::of_file(self.label.clone(), Origins::LINE, text, records) };
        let mut parts = self.shared.intake.decode(&batch, self.syntax.split(&batch.text, lines_before, start))?;
        for (_, decoded) in &mut parts.tables {
            self.folders.fill(&mut decoded.changes.rows)?;
        }
        Ok(parts)
    }
}

/// An open text file, and how far it has been read.
pub struct TextFile {
    /// While it has [`Self::checksums`], those give the lines and the checksum.
    pub offset: FileOffset,
    shared: Arc<Shared>,
    name: Arc<str>,
    label: Arc<str>,
    stream: Box<dyn Read + Send>,
    is_plain: bool,
    unpacked: Arc<AtomicU64>,
    /// Read from the stream, and not yet given out.
    buffer: Bytes,
    at_end: bool,
    syntax: Arc<Syntax>,
    last_bytes: Vec<u8>,
    folders: FolderValues,
    has_given_chunk: bool,
    /// Set while its chunks are dealt out unread.
    unread: Option<UnreadRanges>,
}

impl TextFile {
    /// `None` if too little is there to tell how to read it.
    pub fn open(
        shared: &Arc<Shared>,
        found: &Found,
        offset: FileOffset,
        bookmark: Option<&Bookmark>,
    ) -> Result<Option<Self>> {
        let bookmark = bookmark.filter(|_| offset.read > FULL_CHECK_BYTES);
        let unpacked = Arc::<AtomicU64>::default();
        let (stream, is_plain) = match bookmark {
            Some(Bookmark { last_bytes, .. }) => (found.stream_from(offset.read - last_bytes.len() as u64)?, true),
            None => decoded(found, shared.options.encoding, unpacked.clone())?,
        };
        let mut text = Self {
            offset: FileOffset::default(),
            shared: shared.clone(),
            name: found.name.as_str().into(),
            label: found.label.clone(),
            stream,
            is_plain,
            unpacked,
            buffer: Bytes::new(),
            at_end: false,
            syntax: Arc::new(Syntax::Json(Framing::Lines)),
            last_bytes: Vec::new(),
            folders: FolderValues::default(),
            has_given_chunk: false,
            unread: None,
        };
        text.fill(HEAD_BYTES)?;
        let is_unchanged = match bookmark {
            Some(Bookmark { syntax, last_bytes }) => {
                text.syntax = syntax.clone();
                text.take(last_bytes.len().min(text.buffer.len())) == last_bytes
            }
            None if offset.read == 0 => {
                return if text.read_head(found)? { text.with_folders(found).map(Some) } else { Ok(None) };
            }
            None => text.read_head(found).unwrap_or(false) && text.skip_to(offset)?,
        };
        text.offset = offset;
        text.fill_if_empty()?;
        if !is_unchanged || (offset.unterminated && text.buffer.first().is_some_and(|next| !b"\r\n".contains(next))) {
            return Err(changed_after_reading(found));
        }
        text.with_folders(found).map(Some)
    }

    /// A change tells all of its row, wherever its file lies.
    fn with_folders(mut self, found: &Found) -> Result<Self> {
        if !self.shared.format.has_changes() {
            let is_in_file = |column| self.syntax.csv().is_some_and(|layout| layout.has_column(column));
            self.folders = FolderValues::new(&self.shared, found, is_in_file)?;
        }
        Ok(self)
    }

    /// Finds out how records are written, and passes over what comes before the first.
    fn read_head(&mut self, found: &Found) -> Result<bool> {
        self.take(if self.buffer.starts_with(UTF8_BOM) { UTF8_BOM.len() } else { 0 });
        let (options, head) = (&self.shared.options, &self.buffer);
        if [&b"PAR1"[..], b"Obj\x01", b"PK\x03\x04"].iter().any(|magic| head.starts_with(magic)) || is_orc(head) {
            return Err(Error::Input(format!(
                "{}: it is a Parquet, ORC, Avro, zip or Excel file, not text; check `format` and `path`",
                self.label
            )));
        }
        if !self.is_plain {
            check_unpacked(found, head)?;
        }
        let json = || Framing::of_json(head).or((!self.at_end).then_some(Framing::Lines));
        let syntax = match self.shared.format {
            Format::Csv => {
                let is_all = self.at_end && self.shared.once;
                let in_folders: Vec<_> = folder_texts(&self.shared, found).iter().map(Option::is_some).collect();
                let layout = CsvLayout::find_without(head, is_all, &options.csv, &self.shared.columns, &in_folders);
                layout.map_err(|why| Error::Input(format!("{}:{why}", self.label)))?.map(Syntax::Csv)
            }
            _ => json().map(Syntax::Json),
        };
        let Some(syntax) = syntax else {
            if !head.trim_ascii().is_empty() {
                log::warn!("{}: too little of it is written to tell how to read it, so it waits", self.label);
            }
            return Ok(false);
        };
        let header_bytes = if let Syntax::Csv(layout) = &syntax { layout.body_start } else { 0 };
        self.syntax = Arc::new(syntax);
        let header = self.take(header_bytes);
        self.offset.lines = self.syntax.framing().lines(&header);
        Ok(true)
    }

    /// Says whether the file still begins with what was read of it.
    fn skip_to(&mut self, offset: FileOffset) -> Result<bool> {
        while self.offset.read < offset.read && self.fill_if_empty()? {
            self.take((offset.read - self.offset.read).min(self.buffer.len() as u64) as usize);
        }
        Ok((self.offset.read, self.offset.crc32) == (offset.read, offset.crc32))
    }

    /// Says whether the buffer holds anything.
    fn fill_if_empty(&mut self) -> Result<bool> {
        if self.buffer.is_empty() {
            self.fill(HEAD_BYTES)?;
        }
        Ok(!self.buffer.is_empty())
    }

    fn fill(&mut self, more: usize) -> Result<()> {
        let mut buffer = padded_buffer(self.offset.read, self.buffer.len() + more);
        let padding = buffer.len();
        buffer.extend_from_slice(&self.buffer);
        self.at_end = match Read::by_ref(&mut self.stream).take(more as u64).read_to_end(&mut buffer) {
            Ok(read) => read < more,
            // A compressed file that is still being written.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof && !self.shared.once => true,
            Err(error) => {
                return Err(error.downcast().unwrap_or_else(|error| {
                    Error::Input(format!("{}: it cannot be read to its end: {error}", self.label))
                }));
            }
        };
        self.buffer = Bytes::from(buffer).slice(padding..);
        Ok(())
    }

    fn take(&mut self, length: usize) -> Bytes {
        let taken = self.buffer.copy_to_bytes(length);
        let mut checksum = crc32fast::Hasher::new_with_initial(self.offset.crc32);
        checksum.update(&taken);
        (self.offset.read, self.offset.crc32) = (self.offset.read + length as u64, checksum.finalize());
        self.last_bytes.extend_from_slice(&taken[length.saturating_sub(BOOKMARK_BYTES)..]);
        self.last_bytes.drain(..self.last_bytes.len().saturating_sub(BOOKMARK_BYTES));
        taken
    }

    /// Whole records, until the limit is reached. `None` if none is left, or the last is unfinished.
    pub fn next(&mut self, found: &Found, limit: Limit) -> Result<Option<Chunk>> {
        let is_first = !std::mem::replace(&mut self.has_given_chunk, true);
        if is_first && self.can_deal_unread(limit) && found.stamp.size >= self.offset.read + limit.bytes as u64 {
            self.unread = match found.open() {
                // The stream can still be read.
                Err(error) if error.is_not_found() => None,
                file => UnreadRanges::after(file?, self.offset, &self.last_bytes)?,
            };
        }
        match self.next_unread(limit)? {
            None => self.read_next(limit),
            chunk => Ok(chunk),
        }
    }

    /// Nobody may need to count the records of a range, or to look at each, before it is decoded.
    fn can_deal_unread(&self, limit: Limit) -> bool {
        let Shared { options, intake, declined, .. } = &*self.shared;
        let has_plain_lines = self.is_plain && self.syntax.framing() == Framing::Lines && !intake.follows_ddl;
        let is_limited = limit.counts_records() || !(BOOKMARK_BYTES..=options.max_record_bytes).contains(&limit.bytes);
        self.shared.deals_ranges() && has_plain_lines && !is_limited && !declined.is_raised()
    }

    /// After the last such chunk, the rest of the file is read.
    fn next_unread(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        let (can_deal, decoder) = (self.can_deal_unread(limit), self.unread.as_ref().map(|_| self.decoder()));
        let Some((unread, decoder)) = self.unread.as_mut().zip(decoder) else { return Ok(None) };
        self.buffer = Bytes::new();
        if can_deal && let Some((range, records)) = unread.next(limit.bytes, &self.shared.declined)? {
            (self.offset.read, self.last_bytes) = (range.bytes.end, range.last_bytes.clone());
            return Ok(Some(unread.chunk(range, records, self.name.clone(), decoder)));
        }
        self.at_end = self.offset.read == unread.file().size();
        if !self.at_end {
            unread.checksums.complete(&mut self.offset)?;
            self.stream = Box::new(unread.file().reader_at(self.offset.read));
            self.unread = None;
        }
        Ok(None)
    }

    /// Set if its last chunks were dealt out unread.
    pub fn checksums(&self) -> Option<&Checksums> {
        self.unread.as_ref().map(|unread| &unread.checksums)
    }

    fn read_next(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        let (framing, max_record) = (self.syntax.framing(), self.shared.options.max_record_bytes);
        if framing.record_end(&self.buffer).is_none() && self.buffer.len() <= max_record && !self.at_end {
            self.fill(limit.bytes.max(self.buffer.len()))?;
        }
        let (mut length, mut records) = self.whole_lines(limit);
        // Where the last record that is no tombstone starts.
        let mut starts = memchr::memrchr_iter(b'\n', &self.buffer[..length.saturating_sub(1)]).map(|end| end + 1);
        let mut last = starts.find(|start| !self.buffer[*start..].starts_with(b"null")).unwrap_or(0);
        let (mut ddl, mut is_unterminated) = (None, false);
        while records < limit.records && length < limit.bytes && ddl.is_none() {
            let rest = &self.buffer[length..];
            let end = framing.record_end(rest);
            match end {
                Some(end) if end <= max_record => {
                    last = if rest.starts_with(b"null") { last } else { length };
                    ddl = self.ddl_in(&rest[..end]);
                    (length, records) = (length + end, records + 1)
                }
                _ if records > 0 => break,
                _ if end.unwrap_or(rest.len()) > max_record => return Err(self.too_long(max_record)),
                _ if !self.at_end => self.fill(limit.bytes.max(rest.len()))?,
                _ if self.is_used_up() => return Ok(None),
                _ if framing.is_whole(rest, self.shared.once) => {
                    ddl = self.ddl_in(rest);
                    (length, records, is_unterminated) = (rest.len(), 1, true)
                }
                _ => {
                    let level = if self.shared.once || matches!(framing, Framing::Csv(_)) {
                        log::Level::Warn
                    } else {
                        log::Level::Debug
                    };
                    log::log!(
                        level,
                        "{}:{}: the last record is unfinished, so it waits for the rest",
                        self.label,
                        self.offset.lines + 1
                    );
                    return Ok(None);
                }
            }
        }
        if self.shared.format == Format::DebeziumJson && !is_unterminated {
            (length, records) = self.with_key_change(last, length).map(|(end, more)| (end, records + more))?;
        }
        let FileOffset { read, lines, crc32, .. } = self.offset;
        let text = self.take(length);
        self.offset.lines += if framing == Framing::Lines {
            (records - usize::from(is_unterminated)) as u64
        } else {
            framing.lines(&text)
        };
        self.offset.unterminated = is_unterminated && matches!(framing, Framing::Csv(_)) && !text.ends_with(b"\r");
        let range = (self.is_plain && self.shared.deals_ranges()).then(|| {
            let (bytes, crc32s) = (read..self.offset.read, [crc32, self.offset.crc32]);
            let extent = Extent::Text(TextRange { framing, bytes, lines_before: lines, records, crc32s });
            FileRange { name: self.name.clone(), generation: 0, extent }
        });
        let decoder = self.decoder();
        let decode = Box::new(move || decoder.decode(text, records, lines, read));
        Ok(Some(Chunk { records, bytes: length, decode, ddl, split: range.map(Split::File) }))
    }

    /// For its records, wherever they are read.
    pub fn decoder(&self) -> TextDecoder {
        let (shared, label) = (self.shared.clone(), self.label.clone());
        TextDecoder { shared, label, syntax: self.syntax.clone(), folders: self.folders.clone() }
    }

    /// The length and the number of the buffer's first lines, as far as those are records that need no look at each.
    fn whole_lines(&self, limit: Limit) -> (usize, usize) {
        if self.syntax.framing() != Framing::Lines || self.shared.intake.follows_ddl {
            return (0, 0);
        }
        let most = self.buffer.len().min(limit.bytes).min(self.shared.options.max_record_bytes);
        let most = most.min(limit.records.saturating_mul(USUAL_LINE_BYTES));
        let length = memchr::memrchr(b'\n', &self.buffer[..most]).map_or(0, |end| end + 1);
        let lines = memchr::memchr_iter(b'\n', &self.buffer[..length]).count();
        if lines <= limit.records { (length, lines) } else { (0, 0) }
    }

    fn ddl_in(&self, record: &[u8]) -> Option<TableDdl> {
        let intake = Some(&self.shared.intake).filter(|intake| intake.follows_ddl)?;
        intake.take_ddl(&record[self.syntax.framing().content(record)], DdlOrder::Known)
    }

    /// A chunk does not end between the delete and the insert of a changed key, if the insert lacks values.
    /// Says where it ends, and how many records that adds.
    fn with_key_change(&mut self, last: usize, length: usize) -> Result<(usize, usize)> {
        let (framing, max_record) = (self.syntax.framing(), self.shared.options.max_record_bytes);
        let content = |text: &Bytes, start: usize| {
            let record = text.slice(start..start + framing.record_end(&text[start..])?);
            Some((record.slice(framing.content(&record)), start + record.len()))
        };
        let Some((first, _)) = content(&self.buffer, last).filter(|(first, _)| continues_key_change(first, None))
        else {
            return Ok((length, 0));
        };
        let (mut end, mut more) = (length, 0);
        loop {
            match content(&self.buffer, end) {
                Some((next, after)) if next == b"null"[..] && more == 0 => (end, more) = (after, 1),
                Some((next, after)) if continues_key_change(&first, Some(&next)) => return Ok((after, more + 1)),
                None if !self.at_end && self.buffer.len() - end <= max_record => {
                    self.fill((self.buffer.len() - end).max(4096))?
                }
                _ => return Ok((length, 0)),
            }
        }
    }

    fn too_long(&self, max_record: usize) -> Error {
        Error::Input(format!(
            "{}:{}: the record is longer than `max_record_size` ({max_record} bytes); look for a missing line end or \
             an unclosed quote, or raise the limit",
            self.label,
            self.offset.lines + 1
        ))
    }

    /// At the end of the file: whether no unfinished record is left.
    pub fn is_used_up(&self) -> bool {
        self.syntax.framing().content(&self.buffer).is_empty()
    }

    /// About how many of the file's own bytes have been read.
    pub fn bytes_read(&self) -> u64 {
        if self.is_plain { self.offset.read } else { self.unpacked.load(Ordering::Relaxed) }
    }

    /// What saves checking the file from its start when it has grown. `None` unless it is plain and read far enough.
    pub fn bookmark(&self) -> Option<Bookmark> {
        let is_useful = self.is_plain && self.offset.read > FULL_CHECK_BYTES;
        is_useful.then(|| Bookmark { syntax: self.syntax.clone(), last_bytes: self.last_bytes.clone() })
    }
}

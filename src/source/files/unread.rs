//! Divides a large file of JSON lines into ranges for a cluster, by reading only their ends.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::FileOffset;
use super::checksums::{Checksum, Checksums, PendingChecksum};
use super::range::{Extent, FileRange};
use super::text::{BOOKMARK_BYTES, TextDecoder};
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::format::framing::Framing;
use crate::format::{LinesBefore, continues_key_change};
use crate::source::{Chunk, Parts, Split};
use crate::storage::OpenFile;

/// A range ends within the last so many bytes that it may have.
const WINDOW_BYTES: u64 = 32 << 10;
/// So many ends are looked for at once, as each is a request to an object store.
const WINDOWS_AT_ONCE: usize = 16;

/// Whole lines of a file, which the leader has not read.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnreadRange {
    pub(super) bytes: Range<u64>,
    /// Another process reads it only from a file of this [version](OpenFile::version), and if it ends in these bytes.
    pub(super) version: String,
    pub(super) last_bytes: Vec<u8>,
    /// Only the leader has these.
    #[serde(skip)]
    pub pending: Option<Arc<PendingChecksum>>,
    #[serde(skip)]
    declined: Flag,
}

impl UnreadRange {
    /// Takes the answer of another process. Once one has declined, the leader reads all ranges before it deals them out.
    pub fn hear(&self, checksum: Option<Checksum>) {
        match self.pending.as_ref().zip(checksum) {
            Some((pending, checksum)) => pending.report(checksum),
            None => self.declined.raise(),
        }
    }
}

/// Decodes the text of such a range, whose lines it counts from 1.
pub(super) fn decode_unread(decoder: &TextDecoder, text: Bytes, start: u64) -> Result<(Parts, Checksum)> {
    let checksum = Checksum::of(&text);
    Ok((decoder.decode(text, checksum.lines as usize, 0, start)?, checksum))
}

/// Where a range can end.
struct RangeEnd {
    offset: u64,
    /// The whole lines just before it.
    lines: Bytes,
}

/// The part of one file that is dealt out unread.
pub(super) struct UnreadRanges {
    file: OpenFile,
    version: String,
    /// Where the next range starts, and where the next few end.
    start: u64,
    ends: VecDeque<RangeEnd>,
    pub checksums: Checksums,
}

impl UnreadRanges {
    /// From `offset` on, which follows `last_bytes`. `None` if the file is not that one, or has no version.
    pub fn after(file: OpenFile, offset: FileOffset, last_bytes: &[u8]) -> Result<Option<Self>> {
        let Some(version) = file.version().filter(|_| offset.read < file.size()) else { return Ok(None) };
        let before = offset.read - last_bytes.len() as u64..offset.read;
        if !before.is_empty() && file.read_uncached(before)? != last_bytes {
            return Ok(None);
        }
        let checksums = Checksums::after(file.clone(), offset);
        Ok(Some(Self { file, version, start: offset.read, ends: VecDeque::new(), checksums }))
    }

    /// The file as it was when the dealing began.
    pub fn file(&self) -> &OpenFile {
        &self.file
    }

    /// Finds the ends of the next ranges, as far as each has one.
    fn find_ends(&mut self, most_bytes: u64) -> Result<()> {
        let window_bytes = WINDOW_BYTES.min(most_bytes / 2);
        let (mut windows, mut end) = (Vec::new(), self.start);
        while end < self.file.size() && windows.len() < WINDOWS_AT_ONCE {
            let next = (end + most_bytes - window_bytes).min(self.file.size());
            windows.push(next.saturating_sub(window_bytes).max(end)..next);
            end = next;
        }
        let mut texts = vec![Bytes::new(); windows.len()];
        self.file.read_scattered(&windows, |at, text| texts[at] = text)?;
        let end_in = |(window, text): (&Range<u64>, &Bytes)| {
            let lines = lines_to_end_with(text)?;
            Some(RangeEnd { offset: window.start + lines.end as u64, lines: text.slice(lines) })
        };
        self.ends = windows.iter().zip(&texts).map_while(end_in).collect();
        Ok(())
    }

    /// The next range, of at most so many bytes, with about how many lines it has. `None` if it finds no end for one.
    pub fn next(&mut self, most_bytes: usize, declined: &Flag) -> Result<Option<(UnreadRange, usize)>> {
        if self.ends.front().is_none_or(|end| end.offset - self.start > most_bytes as u64) {
            self.find_ends(most_bytes as u64)?;
        }
        let Some(RangeEnd { offset, lines }) = self.ends.pop_front() else { return Ok(None) };
        let bytes = std::mem::replace(&mut self.start, offset)..offset;
        let line_bytes = lines.len() / memchr::memchr_iter(b'\n', &lines).count();
        let records = (bytes.end - bytes.start) as usize / line_bytes;
        let range = UnreadRange {
            version: self.version.clone(),
            last_bytes: lines[lines.len().saturating_sub(BOOKMARK_BYTES)..].to_vec(),
            pending: Some(self.checksums.expect(bytes.clone())),
            declined: declined.clone(),
            bytes,
        };
        Ok(Some((range, records)))
    }

    /// The chunk of the last range. The lines before that are counted only if a message names one of its own.
    pub fn chunk(&self, range: UnreadRange, records: usize, name: Arc<str>, decoder: TextDecoder) -> Chunk {
        let (file, bytes, pending) = (self.file.clone(), range.bytes.clone(), range.pending.clone());
        let checksums = self.checksums.clone();
        let decode = Box::new(move || {
            let (mut parts, checksum) = decode_unread(&decoder, file.read_uncached(bytes.clone())?, bytes.start)?;
            pending.inspect(|pending| pending.report(checksum));
            let lines_before: LinesBefore = Arc::new(move || Some(checksums.total().ok()?.lines - checksum.lines));
            for (_, decoded) in &mut parts.tables {
                decoded.origins.lines_before = Some(lines_before.clone());
            }
            Ok(parts)
        });
        let bytes = (range.bytes.end - range.bytes.start) as usize;
        let split = Split::File(FileRange { name, generation: 0, extent: Extent::Unread(range.into()) });
        Chunk { split: Some(split), ..Chunk::new(records, bytes, decode) }
    }
}

/// The whole lines in a window, up to the last after which a chunk may end.
///
/// That is no tombstone and no delete, which may be the first half of a change of key.
fn lines_to_end_with(window: &[u8]) -> Option<Range<usize>> {
    let first = memchr::memchr(b'\n', window)? + 1;
    let mut end = memchr::memrchr(b'\n', window)? + 1;
    while end > first {
        let start = memchr::memrchr(b'\n', &window[..end - 1])? + 1;
        let line = &window[start..end];
        let record = &line[Framing::Lines.content(line)];
        if record != b"null" && !continues_key_change(record, None) {
            return Some(first..end);
        }
        end = start;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_follow_each_other_and_end_with_a_whole_line_that_begins_no_change_of_key() {
        let lines = [r#"{"before":{"id":1},"op":"d"}"#, "null", r#"{"after":{"id":2},"op":"c"}"#, "", "{}\r"];
        for seed in 0..30 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let text: String = (0..5000).map(|_| format!("{}\n", lines[rng.usize(..lines.len())])).collect();
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("text"), &text).unwrap();
            let file = OpenFile::local(&folder.path().join("text")).unwrap();
            let mut ranges = UnreadRanges::after(file, FileOffset::default(), &[]).unwrap().unwrap();
            let mut end = 0;
            loop {
                let most_bytes = if seed % 2 == 0 { 2000 } else { rng.usize(1500..4000) };
                let Some((range, _)) = ranges.next(most_bytes, &Flag::default()).unwrap() else { break };
                assert_eq!(range.bytes.start as usize, end);
                let own = &text[end..range.bytes.end as usize];
                assert!(own.len() <= most_bytes && own.as_bytes().ends_with(&range.last_bytes));
                let last = own.strip_suffix('\n').unwrap().rsplit('\n').next().unwrap();
                assert!(lines[2..].contains(&last), "{last}");
                end += own.len();
            }
            assert!(text.len() - end < 500, "seed {seed} ends at {end} of {}", text.len());
        }
    }
}

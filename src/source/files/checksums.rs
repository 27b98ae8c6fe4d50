//! The line counts and checksums of ranges that a leader has dealt out unread, which its position needs.
//!
//! Whoever decodes a range reports them. If they are needed sooner, the leader reads the range: it never waits for a report.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crc32fast::Hasher;
use serde::{Deserialize, Serialize};

use super::FileOffset;
use crate::base::error::Result;
use crate::storage::OpenFile;

/// So much is still in the processor's cache when it is looked at again.
const STEP_BYTES: usize = 64 << 10;

/// Of some whole lines.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Checksum {
    pub lines: u64,
    crc32: u32,
}

impl Checksum {
    /// Reads all of `text`.
    pub(super) fn of(text: &[u8]) -> Self {
        let (mut lines, mut hasher) = (0, Hasher::new());
        for step in text.chunks(STEP_BYTES) {
            lines += memchr::memchr_iter(b'\n', step).count() as u64;
            hasher.update(step);
        }
        Self { lines, crc32: hasher.finalize() }
    }
}

type OnCount = Box<dyn Fn(u64) + Send + Sync>;

/// A range of a file, whose checksum is to come.
pub struct PendingChecksum {
    bytes: Range<u64>,
    checksum: OnceLock<Checksum>,
    on_count: OnceLock<OnCount>,
}

impl PendingChecksum {
    /// `count` is told the number of lines once. It must be given before the range is decoded.
    pub fn on_count(&self, count: impl Fn(u64) + Send + Sync + 'static) {
        self.on_count.get_or_init(|| Box::new(count));
    }

    /// Only the first report counts.
    pub fn report(&self, checksum: Checksum) {
        if let (Ok(()), Some(count)) = (self.checksum.set(checksum), self.on_count.get()) {
            count(checksum.lines);
        }
    }
}

/// What is known of a file up to the end of the ranges that have been dealt out.
#[derive(Clone)]
pub(super) struct Checksums {
    file: OpenFile,
    /// Of all that comes before `pending`.
    known: Checksum,
    pending: VecDeque<Arc<PendingChecksum>>,
}

impl Checksums {
    /// For the ranges that follow `offset`.
    pub fn after(file: OpenFile, offset: FileOffset) -> Self {
        Self { file, known: Checksum { lines: offset.lines, crc32: offset.crc32 }, pending: VecDeque::new() }
    }

    /// Adds the next range.
    pub fn expect(&mut self, bytes: Range<u64>) -> Arc<PendingChecksum> {
        self.take_reported();
        let pending = Arc::new(PendingChecksum { bytes, checksum: OnceLock::new(), on_count: OnceLock::new() });
        self.pending.push_back(pending.clone());
        pending
    }

    fn take_reported(&mut self) {
        while let Some(first) = self.pending.front()
            && let Some(Checksum { lines, crc32 }) = first.checksum.get()
        {
            let mut hasher = Hasher::new_with_initial(self.known.crc32);
            hasher.combine(&Hasher::new_with_initial_len(*crc32, first.bytes.end - first.bytes.start));
            self.known = Checksum { lines: self.known.lines + lines, crc32: hasher.finalize() };
            self.pending.pop_front();
        }
    }

    /// Whether [`Self::total`] would read nothing.
    pub fn are_reported(&self) -> bool {
        self.pending.iter().all(|range| range.checksum.get().is_some())
    }

    /// From the file's start on. It reads the last ranges first, since the others may be reported meanwhile.
    pub fn total(&self) -> Result<Checksum> {
        for range in self.pending.iter().rev().filter(|range| range.checksum.get().is_none()) {
            range.report(Checksum::of(&self.file.read_uncached(range.bytes.clone())?));
        }
        let mut all = self.clone();
        all.take_reported();
        Ok(all.known)
    }

    /// Gives an offset at the end of the ranges its line count and its checksum.
    pub fn complete(&self, offset: &mut FileOffset) -> Result<()> {
        Checksum { lines: offset.lines, crc32: offset.crc32 } = self.total()?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;

    #[test]
    fn the_total_is_that_of_the_whole_text_whichever_ranges_are_reported_and_when() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let text: Vec<_> = (0..3000).map(|_| rng.u8(8..13)).collect();
            let (start, counted) = (rng.usize(..50), Arc::new(AtomicU64::new(0)));
            let Checksum { lines, crc32 } = Checksum::of(&text[..start]);
            let file = OpenFile::from_bytes("text", text.clone().into());
            let mut checksums = Checksums::after(file, FileOffset { lines, crc32, ..FileOffset::default() });
            let (mut end, mut dealt) = (start, Vec::new());
            for _ in 0..30 {
                let range = end..end + rng.usize(1..90);
                let (pending, counted) = (checksums.expect(range.start as u64..range.end as u64), counted.clone());
                pending.on_count(move |lines| _ = counted.fetch_add(lines, Ordering::Relaxed));
                end = range.end;
                dealt.push((pending, range));
                let (pending, range) = &dealt[rng.usize(..dealt.len())];
                pending.report(Checksum::of(&text[range.clone()]));
            }
            let total = checksums.total().unwrap();
            assert_eq!(total.crc32, crc32fast::hash(&text[..end]));
            assert_eq!(total.lines as usize, text[..end].iter().filter(|byte| **byte == b'\n').count());
            assert_eq!(lines + counted.load(Ordering::Relaxed), total.lines);
        }
    }
}

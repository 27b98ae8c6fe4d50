//! The bytes of a run. Its segments come first, and its directory last.
//!
//! ```text
//! segment:    blocks of entries, and then an index
//! index:      the number of blocks; each block's last hash and end; a Bloom filter of the hashes
//! directory:  each segment's last hash, and the start and the end of its index
//! ```
//!
//! Each block, index and directory ends with a checksum, which also covers the run's id and its own place in the run.

use std::ops::Range;

use parquet::bloom_filter::Sbbf;

use super::entries::Entries;
use crate::base::error::Result;

/// A block ends with the entry that fills it. Copying one from the page cache is most of what a lookup costs.
const BLOCK_BYTES: usize = 1 << 10;
pub const CHECKSUM_BYTES: usize = 4;
const FILTER_BITS: usize = 9;
/// They fill a filter of 8 KiB.
const SEGMENT_HASHES: usize = 7000;
const SEGMENT_BYTES: usize = 1 << 20;

/// Names a run, and is never used again.
pub type RunId = u128;

fn checksum(id: RunId, offset: u64, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new_with_initial(id as u32 ^ offset as u32);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

/// Ends the bytes from `start` on with their checksum. They are at `offset` in their file.
pub fn append_checksum(bytes: &mut Vec<u8>, start: usize, id: RunId, offset: u64) {
    let sum = checksum(id, offset, &bytes[start..]);
    bytes.extend_from_slice(&sum);
}

/// The bytes without their checksum, if that is right.
pub fn checked(bytes: &[u8], id: RunId, offset: u64) -> Option<&[u8]> {
    let (content, sum) = bytes.split_last_chunk()?;
    (*sum == checksum(id, offset, content)).then_some(content)
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

/// Where each segment of a run is.
#[derive(Default)]
pub struct Directory {
    pub last_hashes: Vec<u64>,
    /// The start and the end of each index. A segment's blocks begin where the index before it ends.
    pub indexes: Vec<[u64; 2]>,
}

impl Directory {
    /// `bytes` have been checked.
    pub fn parse(bytes: &[u8]) -> Self {
        let all: Vec<_> = words(bytes).collect();
        let (last_hashes, indexes) = all.as_chunks().0.iter().map(|[hash, start, end]| (*hash, [*start, *end])).unzip();
        Self { last_hashes, indexes }
    }
}

/// What must be in memory to find a hash in a segment.
pub struct SegmentIndex {
    pub last_hashes: Vec<u64>,
    /// Where the segment begins in the run. From there, where each block begins, and the last one ends.
    start: u64,
    bounds: Vec<u32>,
    pub filter: Sbbf,
}

impl SegmentIndex {
    /// That of the segment `number`. `bytes` have been checked, and still end with their checksum.
    pub fn parse(bytes: &[u8], directory: &Directory, number: usize) -> Self {
        let blocks = words(bytes).next().unwrap_or(0) as usize;
        let (index, filter) = bytes[8..bytes.len() - CHECKSUM_BYTES].split_at(16 * blocks);
        let start = number.checked_sub(1).map_or(0, |before| directory.indexes[before][1]);
        let (mut last_hashes, mut bounds) = (Vec::with_capacity(blocks), Vec::with_capacity(blocks + 1));
        bounds.push(0);
        for [hash, end] in index.as_chunks().0.as_chunks().0 {
            last_hashes.push(u64::from_le_bytes(*hash));
            bounds.push((u64::from_le_bytes(*end) - start) as u32);
        }
        Self { last_hashes, start, bounds, filter: Sbbf::new(filter) }
    }

    /// Where a block is in the run.
    #[inline]
    pub fn block(&self, number: usize) -> Range<u64> {
        self.start + u64::from(self.bounds[number])..self.start + u64::from(self.bounds[number + 1])
    }

    /// Where up to so many blocks from `first` on begin in the run, and where the last of them ends.
    pub fn bounds(&self, first: usize, count: usize) -> impl Iterator<Item = u64> {
        self.bounds[first..].iter().take(count + 1).map(|bound| self.start + u64::from(*bound))
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        128 + 12 * self.bounds.len() + 32 * self.filter.num_blocks()
    }
}

/// Takes the bytes of a run, in order. A [`RunWriter`] gives it each segment whole, and then the directory.
pub type Output<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// What a [`RunWriter`] has written.
#[derive(Default)]
pub struct WrittenRun {
    pub directory: Directory,
    pub directory_start: u64,
    pub bytes: u64,
    pub entries: u64,
}

/// Writes entries, which it is given in order, as a run.
pub struct RunWriter<'a> {
    id: RunId,
    output: Output<'a>,
    written: WrittenRun,
    /// The segment that is open.
    segment: Entries,
    block_start: usize,
    blocks: Vec<[u64; 2]>,
    hashes: Vec<u64>,
}

impl<'a> RunWriter<'a> {
    pub(super) fn new(id: RunId, output: Output<'a>) -> Self {
        let (written, segment) = Default::default();
        Self { id, output, written, segment, block_start: 0, blocks: Vec::new(), hashes: Vec::new() }
    }

    /// Adds the next entry.
    #[inline]
    pub fn push(&mut self, hash: u64, key: &[u8], value: &[u8]) -> Result<()> {
        self.segment.push(hash, &[key], &[value]);
        if self.hashes.last() != Some(&hash) {
            self.hashes.push(hash);
        }
        if self.segment.bytes.len() - self.block_start < BLOCK_BYTES {
            return Ok(());
        }
        self.end_block();
        let next_hashes = self.hashes.len() + self.hashes.len() / self.blocks.len();
        if next_hashes > SEGMENT_HASHES || self.segment.bytes.len() >= SEGMENT_BYTES {
            self.end_segment()?;
        }
        Ok(())
    }

    /// Ends what has been added since the last call with its checksum, and returns where that is in the run.
    fn seal(&mut self) -> [u64; 2] {
        let start = self.written.bytes + self.block_start as u64;
        append_checksum(&mut self.segment.bytes, self.block_start, self.id, start);
        self.block_start = self.segment.bytes.len();
        [start, self.written.bytes + self.block_start as u64]
    }

    fn end_block(&mut self) {
        if let Some(hash) = self.hashes.last().copied().filter(|_| self.segment.bytes.len() > self.block_start) {
            let [_, end] = self.seal();
            self.blocks.push([hash, end]);
        }
    }

    fn end_segment(&mut self) -> Result<()> {
        let Some(last_hash) = self.hashes.last().copied() else { return Ok(()) };
        let mut filter = Sbbf::new_with_num_of_bytes(self.hashes.len() * FILTER_BITS / 8);
        for hash in self.hashes.drain(..) {
            filter.insert(&hash);
        }
        let index = std::iter::once(self.blocks.len() as u64).chain(self.blocks.drain(..).flatten());
        self.segment.bytes.extend(index.flat_map(u64::to_le_bytes));
        filter.write_bitset(&mut self.segment.bytes)?;
        let bounds = self.seal();
        self.written.directory.last_hashes.push(last_hash);
        self.written.directory.indexes.push(bounds);
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        (self.output)(&self.segment.bytes)?;
        self.written.bytes += self.segment.bytes.len() as u64;
        self.segment.bytes.clear();
        self.block_start = 0;
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<WrittenRun> {
        self.end_block();
        self.end_segment()?;
        let Directory { last_hashes, indexes } = &self.written.directory;
        let segments = last_hashes.iter().zip(indexes).flat_map(|(hash, [start, end])| [*hash, *start, *end]);
        self.segment.bytes.extend(segments.flat_map(u64::to_le_bytes));
        [self.written.directory_start, _] = self.seal();
        self.flush()?;
        Ok(WrittenRun { entries: self.segment.count as u64, ..self.written })
    }
}

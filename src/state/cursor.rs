//! A place in one run.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::entries::EntryBounds;
use super::format::{CHECKSUM_BYTES, SegmentIndex};
use super::lookup::ReadAhead;
use super::run::RunSlice;
use crate::base::error::Result;

/// A read that goes on near the end of the last one takes twice as many blocks, up to this.
const MOST_BLOCKS_AHEAD: usize = 64;
/// Reading across a gap of this size costs about as much as another read.
pub(super) const NEAR_BYTES: u64 = 4 << 10;

/// It keeps the blocks that it has read last, so hashes are found fastest in their order.
pub(super) struct Cursor {
    pub slice: RunSlice,
    pub read_ahead: Option<Arc<Mutex<ReadAhead>>>,
    /// With its number.
    segment: Option<(usize, Arc<SegmentIndex>)>,
    blocks: Bytes,
    /// Where they begin in the run, and how many they are.
    blocks_start: u64,
    blocks_read: usize,
    /// The block's number in the segment, and where its entries begin and end in `blocks`.
    block: Option<(usize, usize, usize)>,
    /// No entry of the block before this place has this hash, or a greater one.
    passed: (usize, u64),
    entry: EntryBounds,
    /// It is used for lookups, and not to read the whole run.
    seeks: bool,
}

impl Cursor {
    pub fn new(slice: RunSlice) -> Self {
        Self {
            slice,
            read_ahead: None,
            segment: None,
            blocks: Bytes::new(),
            blocks_start: u64::MAX,
            blocks_read: 0,
            block: None,
            passed: (0, 0),
            entry: EntryBounds::default(),
            seeks: false,
        }
    }

    #[inline]
    pub fn hash(&self) -> u64 {
        self.entry.hash
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.blocks[self.entry.key.clone()]
    }

    #[inline]
    pub fn value(&self) -> &[u8] {
        &self.blocks[self.entry.value.clone()]
    }

    /// Goes to the first entry, and says whether there is one.
    pub fn rewind(&mut self) -> Result<bool> {
        self.seeks = false;
        let first = self.slice.hashes.first;
        Ok(self.find_segment(first)? && self.find_entry(first)? && self.entry.hash <= self.slice.hashes.last)
    }

    /// Goes to the first entry with this hash, and says whether there is one.
    #[inline]
    pub fn seek(&mut self, hash: u64) -> Result<bool> {
        self.seeks = true;
        if let Some(read_ahead) = &self.read_ahead {
            read_ahead.lock().reach(hash)?;
        }
        let may_have = self.slice.hashes.contains(hash)
            && self.find_segment(hash)?
            && self.segment.as_ref().is_some_and(|(_, index)| index.filter.check(&hash));
        Ok(may_have && self.find_entry(hash)? && self.entry.hash == hash)
    }

    /// Goes to the entry of a key, and says whether there is one.
    #[inline]
    pub fn find(&mut self, hash: u64, key: &[u8]) -> Result<bool> {
        let mut has_hash = self.seek(hash)?;
        while has_hash && self.key() < key {
            has_hash = self.advance()? && self.hash() == hash;
        }
        Ok(has_hash && self.key() == key)
    }

    /// Goes to the next entry, and says whether there is one.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        let (Some((block, _, end)), Some((segment, index))) = (self.block, &self.segment) else { return Ok(false) };
        if self.entry.value.end < end {
            self.entry = EntryBounds::at(&self.blocks, self.entry.value.end);
        } else {
            let (segment, is_last) = (*segment, block + 1 == index.last_hashes.len());
            if is_last && !self.enter_segment(segment + 1)? {
                return Ok(false);
            }
            self.enter_block(if is_last { 0 } else { block + 1 })?;
            self.entry = EntryBounds::at(&self.blocks, self.passed.0);
        }
        Ok(self.entry.hash <= self.slice.hashes.last)
    }

    /// Enters the first segment that has this hash or a greater one.
    #[inline]
    fn find_segment(&mut self, hash: u64) -> Result<bool> {
        let last_hashes = &self.slice.run.directory()?.last_hashes;
        if self.segment.as_ref().is_some_and(|(number, _)| is_first_from(last_hashes, *number, hash)) {
            return Ok(true);
        }
        self.enter_segment(last_hashes.partition_point(|last| *last < hash))
    }

    fn enter_segment(&mut self, number: usize) -> Result<bool> {
        if number == self.slice.run.directory()?.indexes.len() {
            return Ok(false);
        }
        let run = &self.slice.run;
        self.segment = Some((number, if self.seeks { run.kept_index(number)? } else { run.index(number)? }));
        self.block = None;
        Ok(true)
    }

    /// Goes to the segment's first entry that has this hash or a greater one.
    #[inline]
    fn find_entry(&mut self, hash: u64) -> Result<bool> {
        let Some((_, index)) = &self.segment else { return Ok(false) };
        match self.block {
            Some((number, start, _)) if is_first_from(&index.last_hashes, number, hash) => {
                if hash < self.passed.1 {
                    self.passed.0 = start;
                }
            }
            _ => self.enter_block(index.last_hashes.partition_point(|last| *last < hash))?,
        }
        let (blocks, mut at) = (&self.blocks[..], self.passed.0);
        let mut entry = EntryBounds::at(blocks, at);
        while entry.hash < hash {
            at = entry.value.end;
            entry = EntryBounds::at(blocks, at);
        }
        (self.entry, self.passed) = (entry, (at, hash));
        Ok(true)
    }

    fn enter_block(&mut self, number: usize) -> Result<()> {
        let Some((_, index)) = &self.segment else { return Ok(()) };
        let Range { start, end } = index.block(number);
        let read_end = self.blocks_start.saturating_add(self.blocks.len() as u64);
        let is_read = self.blocks_start <= start && end <= read_end;
        let read_ahead = self.read_ahead.as_ref().filter(|_| !is_read);
        if let Some(block) = read_ahead.and_then(|read_ahead| read_ahead.lock().block(start)) {
            (self.blocks, self.blocks_start, self.blocks_read) = (block, start, 1);
        } else if !is_read {
            // An index lies between two segments.
            let is_near = start.checked_sub(read_end).is_some_and(|gap| gap <= NEAR_BYTES || number == 0);
            self.blocks_read = if is_near { MOST_BLOCKS_AHEAD.min(2 * self.blocks_read) } else { 1 };
            let bounds: SmallVec<[u64; 8]> = index.bounds(number, self.blocks_read).collect();
            let (blocks, took_file) = self.slice.run.read(&bounds)?;
            if took_file && self.seeks {
                self.slice.run.store.stats.misses.fetch_add(1, Ordering::Relaxed);
            }
            (self.blocks, self.blocks_start) = (blocks, start);
        }
        let [start, end] = [start, end].map(|bound| (bound - self.blocks_start) as usize);
        self.block = Some((number, start, end - CHECKSUM_BYTES));
        self.passed = (start, 0);
        Ok(())
    }
}

/// Whether the part at `number` is the first whose last hash is `hash` or greater.
#[inline]
fn is_first_from(last_hashes: &[u64], number: usize, hash: u64) -> bool {
    last_hashes[number] >= hash && (number == 0 || last_hashes[number - 1] < hash)
}

//! Looks many keys up in one run, so that their reads of its file overlap.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::cursor::Cursor;
use super::entries::EntryBounds;
use super::format::{CHECKSUM_BYTES, SegmentIndex};
use super::merge::Merge;
use super::run::RunSlice;
use super::scan::Scan;
use crate::base::error::Result;

/// The blocks of so many of a step's hashes are read at once.
const HASHES_AHEAD: usize = 256;

/// A block of a run, and the places of the hashes that it may have.
struct Candidates {
    block: Range<u64>,
    places: smallvec::SmallVec<[usize; 2]>,
}

impl RunSlice {
    /// The blocks in which these sorted hashes would begin, as far as the run's filters let them pass.
    fn candidates(&self, hashes: &[u64]) -> Result<Vec<Candidates>> {
        let last_hashes = &self.run.directory()?.last_hashes;
        let segment = |(at, hash): (usize, &u64)| (last_hashes.partition_point(|last| last < hash), at);
        let mut places: Vec<_> = hashes.iter().enumerate().map(segment).collect();
        places.retain(|(number, at)| *number < last_hashes.len() && self.hashes.contains(hashes[*at]));
        let by_segment = || places.chunk_by(|one, other| one.0 == other.0);
        let indexes = self.run.indexes(&by_segment().map(|alike| alike[0].0).collect::<Vec<_>>())?;

        // No branch waits for a filter, so their misses in the processor's cache overlap.
        let all =
            || by_segment().zip(&indexes).flat_map(|(alike, index)| alike.iter().map(move |(_, at)| (*at, index)));
        let passes = |(at, index): (usize, &Arc<SegmentIndex>)| index.filter.check(&hashes[at]);
        let passed: Vec<_> = all().map(passes).collect();

        let mut candidates: Vec<Candidates> = Vec::new();
        for ((at, index), _) in all().zip(passed).filter(|(_, has_passed)| *has_passed) {
            let block = index.block(index.last_hashes.partition_point(|last| *last < hashes[at]));
            match candidates.last_mut() {
                Some(last) if last.block == block => last.places.push(at),
                _ => candidates.push(Candidates { block, places: smallvec::smallvec![at] }),
            }
        }
        Ok(candidates)
    }

    /// Gives `found` the place and the value of each of these sorted keys that the run has, in any order.
    pub(super) fn find_all(&self, keys: &[(u64, &[u8])], mut found: impl FnMut(usize, &[u8])) -> Result<()> {
        let candidates = self.candidates(&keys.iter().map(|(hash, _)| *hash).collect::<Vec<_>>())?;
        let mut in_later_blocks = Vec::new();
        self.run.read_scattered(&blocks_of(&candidates), |number, block| {
            let (entries, mut start) = (&block[..block.len() - CHECKSUM_BYTES], 0);
            for at in candidates[number].places.iter().copied() {
                match first_from(entries, &mut start, keys[at]) {
                    Some(entry) if (entry.hash, &entries[entry.key.clone()]) == keys[at] => {
                        found(at, &entries[entry.value])
                    }
                    Some(_) => {}
                    None => in_later_blocks.push(at),
                }
            }
        })?;
        let mut cursor = Cursor::new(self.clone());
        for at in in_later_blocks {
            if cursor.find(keys[at].0, keys[at].1)? {
                found(at, cursor.value());
            }
        }
        Ok(())
    }
}

fn blocks_of(candidates: &[Candidates]) -> Vec<Range<u64>> {
    candidates.iter().map(|candidates| candidates.block.clone()).collect()
}

/// Moves `start` to the first entry that is not before the key, if there is one.
#[inline]
fn first_from(entries: &[u8], start: &mut usize, (hash, key): (u64, &[u8])) -> Option<EntryBounds> {
    while *start < entries.len() {
        let entry = EntryBounds::at(entries, *start);
        if entry.hash > hash || (entry.hash == hash && entries[entry.key.clone()] >= *key) {
            return Some(entry);
        }
        *start = entry.value.end;
    }
    None
}

/// The blocks of one run that the next hashes of a step will need. The scans of that step share it.
pub(super) struct ReadAhead {
    slice: RunSlice,
    /// At the last hash that `blocks` are for.
    step: Scan,
    has_more: bool,
    /// By where they begin in the run.
    blocks: HashMap<u64, Bytes>,
}

impl ReadAhead {
    /// For lookups in `slice` of the hashes in `step`, in their order.
    pub fn new<'a>(slice: RunSlice, step: impl IntoIterator<Item = &'a RunSlice>) -> Result<Arc<Mutex<Self>>> {
        let step = Scan::new(step, Merge::LastWins).rewind()?;
        Ok(Arc::new(Mutex::new(Self { slice, step, has_more: true, blocks: HashMap::default() })))
    }

    /// Reads the next blocks, once the lookups have passed those that it has.
    pub fn reach(&mut self, hash: u64) -> Result<()> {
        if !self.has_more || hash <= self.step.hash {
            return Ok(());
        }
        let mut hashes = Vec::new();
        while self.has_more && hashes.len() < HASHES_AHEAD {
            self.has_more = self.step.advance_to_any()?;
            if self.has_more && self.step.hash >= hash && hashes.last() != Some(&self.step.hash) {
                hashes.push(self.step.hash);
            }
        }
        let ranges = blocks_of(&self.slice.candidates(&hashes)?);
        self.blocks.clear();
        self.slice.run.read_scattered(&ranges, |at, block| _ = self.blocks.insert(ranges[at].start, block))
    }

    /// The block that begins at this place in the run, if it has that.
    pub fn block(&self, start: u64) -> Option<Bytes> {
        self.blocks.get(&start).cloned()
    }
}

//! Sorts any number of entries, and merges those of one key. What does not fit in memory waits in runs.

use std::sync::Arc;

use prefetch_index::prefetch_index;

use super::entries::{Entries, EntryBounds, HashRange};
use super::format::RunWriter;
use super::memory::{Spill, Spillable};
use super::merge::Merge;
use super::run::RunSlice;
use super::scan::Scan;
use super::store::RunStore;
use super::table::Merging;
use crate::base::error::Result;

/// So many bytes of entries are sorted at a time, unless that is more than one part in so many of the memory.
const SORTED_BYTES: usize = 16 << 20;
const MEMORY_PARTS: usize = 16;
/// An entry is prefetched so many before its turn.
const ENTRIES_AHEAD: usize = 16;
/// No more runs than this are merged at once.
const FAN_IN: usize = 64;

/// Takes entries in any order. It blocks.
#[derive(Clone)]
pub struct Batcher {
    store: Arc<RunStore>,
    buffer: Spillable<Buffer>,
    hashes: HashRange,
    merge: Merge,
}

struct Buffer {
    store: Arc<RunStore>,
    hashes: HashRange,
    merge: Merge,
    /// As they were given, with the memory that they take.
    parts: Vec<Entries>,
    bytes: usize,
    /// Each with the number of merges that it has been through.
    runs: Vec<(u32, RunSlice)>,
}

impl Batcher {
    /// For entries within `hashes`.
    pub fn new(store: &Arc<RunStore>, merge: Merge, hashes: HashRange) -> Self {
        let buffer = Buffer { store: store.clone(), hashes, merge, parts: Vec::new(), bytes: 0, runs: Vec::new() };
        Self { store: store.clone(), buffer: Spillable::new(store, buffer), hashes, merge }
    }

    /// Adds entries, which count as newer than those before.
    pub fn push(&self, more: Entries) -> Result<()> {
        self.store.check()?;
        let limit = SORTED_BYTES.min(self.store.memory.room() / MEMORY_PARTS);
        self.buffer.with(|buffer| {
            buffer.bytes += more.bytes.capacity();
            buffer.parts.extend((more.count > 0).then_some(more));
            if buffer.bytes > limit { buffer.seal(true) } else { Ok(()) }
        })?;
        // A new run takes memory too.
        self.store.memory.make_room();
        Ok(())
    }

    fn take_runs(&self) -> Result<Vec<RunSlice>> {
        self.buffer.with(|buffer| {
            buffer.seal(true)?;
            Ok(buffer.runs.drain(..).map(|(_, run)| run).collect())
        })
    }

    /// Reads all that it has been given, and begins again.
    pub fn take_scan(&self) -> Result<Scan> {
        Scan::new(&self.take_runs()?, self.merge).rewind()
    }

    /// The same as one run. `None` if nothing is left of it.
    pub fn take_run(&self) -> Result<Option<RunSlice>> {
        let mut runs = self.take_runs()?;
        if runs.len() <= 1 {
            return Ok(runs.pop());
        }
        merge_all(&self.store, runs, self.hashes, self.merge)
    }
}

fn merge_all(store: &Arc<RunStore>, runs: Vec<RunSlice>, hashes: HashRange, merge: Merge) -> Result<Option<RunSlice>> {
    Merging { store: store.clone(), runs, hashes, merge, has_oldest: false, keep: None }.run()
}

impl Buffer {
    /// Turns its entries into a run.
    fn seal(&mut self, in_memory: bool) -> Result<()> {
        let parts = std::mem::take(&mut self.parts);
        self.bytes = 0;
        if parts.is_empty() {
            return Ok(());
        }
        let order = sorted(&parts);
        let mut fill = |writer: &mut RunWriter| write_merged(&parts, &order, self.merge, writer);
        let (mut run, mut level) = (self.store.write(self.hashes, in_memory, &mut fill)?, 0);
        while let Some(newest) = run.take() {
            self.runs.push((level, newest));
            if let Some(first) = self.runs.len().checked_sub(FAN_IN).filter(|first| self.runs[*first].0 == level) {
                let runs = self.runs.drain(first..).map(|(_, run)| run).collect();
                (run, level) = (merge_all(&self.store, runs, self.hashes, self.merge)?, level + 1);
            }
        }
        Ok(())
    }
}

impl Spill for Buffer {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn spill(&mut self) -> Result<()> {
        self.seal(false)
    }
}

/// Where an entry is among the parts of a buffer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    part: u32,
    at: u32,
}

impl Place {
    /// The entry's key and value.
    #[inline]
    fn read(self, parts: &[Entries]) -> (&[u8], &[u8]) {
        let bytes = &parts[self.part as usize].bytes;
        let entry = EntryBounds::at(bytes, self.at as usize);
        (&bytes[entry.key], &bytes[entry.value])
    }
}

/// The hash and the place of each entry, in the order of the hashes.
fn sorted(parts: &[Entries]) -> Vec<(u64, Place)> {
    let mut order = Vec::with_capacity(parts.iter().map(Entries::count).sum());
    for (part, Entries { bytes, .. }) in (0..).zip(parts) {
        let mut at = 0;
        while at < bytes.len() {
            let entry = EntryBounds::at(bytes, at);
            order.push((entry.hash, Place { part, at: at as u32 }));
            at = entry.value.end;
        }
    }
    order.sort_unstable_by_key(|(hash, _)| *hash);
    order
}

fn write_merged(parts: &[Entries], order: &[(u64, Place)], merge: Merge, writer: &mut RunWriter) -> Result<()> {
    let (mut entries, mut sum, mut ahead) = (Vec::new(), Vec::new(), order.iter().skip(ENTRIES_AHEAD));
    let mut write = |hash, key: &[u8], value: &[u8]| match value.is_empty() && !matches!(merge, Merge::LastWins) {
        true => Ok(()),
        false => writer.push(hash, key, value),
    };
    for tied in order.chunk_by(|one, other| one.0 == other.0) {
        for (_, later) in ahead.by_ref().take(tied.len()) {
            prefetch_index(&parts[later.part as usize].bytes, later.at as usize);
        }
        if let [(hash, place)] = tied {
            let (key, value) = place.read(parts);
            write(*hash, key, value)?;
            continue;
        }
        entries.clear();
        entries.extend(tied.iter().map(|(_, place)| (place.read(parts), *place)));
        entries.sort_unstable_by_key(|((key, _), place)| (*key, *place));
        for of_key in entries.chunk_by(|((one, _), _), ((other, _), _)| one == other) {
            let ((key, oldest), _) = of_key[0];
            oldest.clone_into(&mut sum);
            for ((_, newer), _) in &of_key[1..] {
                merge.apply(&mut sum, newer)?;
            }
            write(tied[0].0, key, &sum)?;
        }
    }
    Ok(())
}

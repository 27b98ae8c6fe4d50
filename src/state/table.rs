//! One worker's share of some state: runs from the oldest to the newest, of which those of like size are merged.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use parking_lot::Mutex;

use super::cursor::NEAR_BYTES;
use super::entries::HashRange;
use super::format::RunId;
use super::lookup::ReadAhead;
use super::merge::Merge;
use super::run::{RunPart, RunSlice};
use super::scan::Scan;
use super::store::RunStore;
use crate::base::error::{Error, Result};

/// A run is merged with the newer ones once they are this many times as large.
const GROWTH: u64 = 2;
/// With more runs than this, adding one waits for the merges.
const MOST_RUNS: usize = 24;
/// Runs in memory of no more than this together are merged at once.
const SMALL_MERGE_BYTES: u64 = 2 << 20;
/// The blocks of so many keys are asked for at once.
const KEYS_AT_ONCE: usize = 1024;
/// A merge looks this often whether its table has been closed.
const ENTRIES_BETWEEN_CHECKS: u32 = 1 << 16;

/// Says whether a value has yet to expire.
pub type Keep = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

/// Neighbouring runs that are to become one.
pub(super) struct Merging {
    pub store: Arc<RunStore>,
    pub runs: Vec<RunSlice>,
    pub hashes: HashRange,
    pub merge: Merge,
    /// No older run is left, so a removed key need not hide anything.
    pub has_oldest: bool,
    pub keep: Option<Keep>,
}

impl Merging {
    fn bytes(&self) -> u64 {
        self.runs.iter().map(RunSlice::bytes).sum()
    }

    fn is_small(&self) -> bool {
        self.bytes() <= SMALL_MERGE_BYTES && self.runs.iter().all(|slice| slice.run.is_in_memory())
    }

    /// The result stays in memory if there is room.
    pub fn run(self) -> Result<Option<RunSlice>> {
        let in_memory = self.is_small() || self.store.memory.has_room_for(self.bytes());
        let keeps_removed = matches!(self.merge, Merge::LastWins) && !self.has_oldest;
        self.store.write(self.hashes, in_memory, &mut |writer| {
            let (mut scan, mut count) = (Scan::new(&self.runs, self.merge).rewind()?, 0u32);
            while scan.advance_to_any()? {
                if self.keep.as_ref().is_some_and(|keep| !scan.value.is_empty() && !keep(&scan.value)) {
                    scan.value.clear();
                }
                if keeps_removed || !scan.value.is_empty() {
                    writer.push(scan.hash, &scan.key, &scan.value)?;
                }
                count = count.wrapping_add(1);
                if count.is_multiple_of(ENTRIES_BETWEEN_CHECKS) {
                    self.store.check()?;
                }
            }
            Ok(())
        })
    }
}

/// A merge in the background.
struct PendingMerge {
    inputs: Vec<RunId>,
    result: Receiver<Result<Option<RunSlice>>>,
}

/// Keys and their values. Whatever reads or changes it may block.
pub struct StateTable {
    pub store: Arc<RunStore>,
    pub hashes: HashRange,
    /// Merges drop the values that it refuses.
    pub keep: Option<Keep>,
    /// The runs that are added from now on are of this time, by which [`Self::forget_before`] goes.
    pub event_time: i64,
    merge: Merge,
    runs: Vec<RunSlice>,
    /// In the order of their runs.
    merges: Vec<PendingMerge>,
    /// The keys that scans have found gone since all runs were last merged.
    skipped: Arc<AtomicU64>,
    /// For the step that is at work.
    read_aheads: HashMap<RunId, Arc<Mutex<ReadAhead>>>,
}

impl StateTable {
    /// It has what the `restored` runs have within `hashes`, at once. They are brought nearer in the background.
    pub fn new(store: &Arc<RunStore>, merge: Merge, hashes: HashRange, restored: &[RunPart]) -> Self {
        let runs: Vec<_> = restored.iter().filter_map(|part| store.restore(part, hashes)).collect();
        store.memory.warm_up(&runs);
        let (merges, skipped, read_aheads) = Default::default();
        Self {
            store: store.clone(),
            hashes,
            keep: None,
            event_time: i64::MAX,
            merge,
            runs,
            merges,
            skipped,
            read_aheads,
        }
    }

    /// Whether it has no run.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// About how large its runs are, wherever they lie.
    pub fn bytes(&self) -> u64 {
        self.runs.iter().map(RunSlice::bytes).sum()
    }

    /// Reads it as it is now, and as if the run `newer` had been added.
    pub fn scan(&mut self, newer: Option<&RunSlice>) -> Result<Scan> {
        self.collect_merges()?;
        let mut scan = Scan::new(self.runs.iter().chain(newer), self.merge);
        scan.skipped = self.skipped.clone();
        for cursor in &mut scan.cursors {
            cursor.read_ahead = self.read_aheads.get(&cursor.slice.run.info.id).cloned();
        }
        Ok(scan)
    }

    /// Gives `found` the place and the newest value of each of these sorted keys that has one. It is for
    /// [`Merge::LastWins`], and faster than a [scan](Scan::get) if they lie far apart.
    pub fn get_many<K: AsRef<[u8]>>(
        &mut self,
        keys: &[(u64, K)],
        mut found: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.collect_merges()?;
        let mut outcome = Ok(());
        for start in (0..keys.len()).step_by(KEYS_AT_ONCE) {
            let mut missing: Vec<_> = (start..keys.len().min(start + KEYS_AT_ONCE)).collect();
            for slice in self.runs.iter().rev() {
                let wanted: Vec<_> = missing.iter().map(|at| (keys[*at].0, keys[*at].1.as_ref())).collect();
                let mut is_missing = vec![true; missing.len()];
                slice.find_all(&wanted, |at, value| {
                    is_missing[at] = false;
                    if outcome.is_ok() && !value.is_empty() {
                        outcome = found(missing[at], value);
                    }
                })?;
                missing = missing.into_iter().zip(is_missing).filter(|(_, is)| *is).map(|(at, _)| at).collect();
            }
        }
        outcome
    }

    /// Until the next [`Self::add`], new scans read the blocks for the hashes in `step` ahead, and many at once.
    pub fn read_ahead<'a>(&mut self, step: impl IntoIterator<Item = &'a RunSlice> + Clone) -> Result<()> {
        self.collect_merges()?;
        let keys: u64 = step.clone().into_iter().map(RunSlice::entries).sum();
        // A step whose blocks lie near each other reads through the run anyway.
        let is_scattered = |slice: &&RunSlice| !slice.run.is_in_memory() && keys * NEAR_BYTES < slice.bytes();
        for slice in self.runs.iter().filter(|_| keys > 1).filter(is_scattered) {
            self.read_aheads.insert(slice.run.info.id, ReadAhead::new(slice.clone(), step.clone())?);
        }
        Ok(())
    }

    /// Adds its newest run.
    pub fn add(&mut self, run: Option<RunSlice>) -> Result<()> {
        self.store.check()?;
        self.read_aheads.clear();
        self.runs.extend(run.map(|run| RunSlice { newest: self.event_time, ..run }));
        loop {
            self.collect_merges()?;
            if let Some(first) = self.first_due() {
                self.merge_from(first)?;
            }
            let Some(newest) = self.merges.pop_if(|_| self.runs.len() > MOST_RUNS) else { return Ok(()) };
            let merged = newest.result.recv().map_err(Error::internal)??;
            self.replace(&newest.inputs, merged);
        }
    }

    /// Drops the runs that have only what was added before this event time. None of their keys may be used again.
    ///
    /// An old run is merged ever more seldom, so each comes to be dropped whole, and nothing is read or written for it.
    pub fn forget_before(&mut self, event_time: i64) -> Result<()> {
        self.collect_merges()?;
        let is_merging = |slice: &RunSlice| self.merges.iter().any(|merge| merge.inputs.contains(&slice.run.info.id));
        for forgotten in self.runs.extract_if(.., |slice| slice.newest < event_time && !is_merging(slice)) {
            forgotten.run.is_replaced.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Its runs, for a snapshot. The small ones that the last snapshot lacks become one first.
    pub fn snapshot(&mut self) -> Result<Vec<RunSlice>> {
        self.collect_merges()?;
        let is_new = |slice: &RunSlice| !slice.run.is_published.load(Ordering::Relaxed);
        let first_new = self.runs.iter().rposition(|slice| !is_new(slice)).map_or(0, |at| at + 1);
        let mut starts = first_new.max(self.first_free())..self.runs.len().saturating_sub(1);
        if let Some(first) = starts.find(|first| self.merging(*first).is_small()) {
            self.merge_from(first)?;
        }
        Ok(self.runs.clone())
    }

    /// No merge has the runs from this one on.
    fn first_free(&self) -> usize {
        let last_taken = self.merges.last().and_then(|merge| merge.inputs.last());
        self.runs.iter().rposition(|slice| Some(&slice.run.info.id) == last_taken).map_or(0, |at| at + 1)
    }

    /// The oldest run that is to be merged with all newer ones.
    fn first_due(&self) -> Option<usize> {
        // Passing over removed keys has by now cost as much as dropping them would.
        let is_littered = self.skipped.load(Ordering::Relaxed) > self.runs.iter().map(RunSlice::entries).sum();
        if self.merges.is_empty() && self.runs.len() > 1 && (is_littered || self.runs.len() > MOST_RUNS) {
            return Some(0);
        }
        let (mut newer_bytes, mut first) = (0, None);
        for at in (self.first_free()..self.runs.len()).rev() {
            let bytes = self.runs[at].bytes();
            // Runs of one size differ a little.
            if newer_bytes > 0 && bytes * GROWTH <= newer_bytes + newer_bytes / 8 {
                first = Some(at);
            }
            newer_bytes += bytes;
        }
        first
    }

    fn merging(&self, first: usize) -> Merging {
        Merging {
            store: self.store.clone(),
            runs: self.runs[first..].to_vec(),
            hashes: self.hashes,
            merge: self.merge,
            has_oldest: first == 0,
            keep: self.keep.clone(),
        }
    }

    fn merge_from(&mut self, first: usize) -> Result<()> {
        let merging = self.merging(first);
        let inputs: Vec<_> = merging.runs.iter().map(|slice| slice.run.info.id).collect();
        if merging.has_oldest {
            self.skipped = Arc::default();
        }
        if merging.is_small() {
            self.replace(&inputs, merging.run()?);
            return Ok(());
        }
        let (sender, result) = channel();
        self.store.memory.spawn(move || _ = sender.send(merging.run()));
        self.merges.push(PendingMerge { inputs, result });
        Ok(())
    }

    fn collect_merges(&mut self) -> Result<()> {
        for merge in std::mem::take(&mut self.merges) {
            match merge.result.try_recv() {
                Ok(merged) => self.replace(&merge.inputs, merged?),
                Err(TryRecvError::Empty) => self.merges.push(merge),
                Err(TryRecvError::Disconnected) => return Err(Error::internal("a merge of state panicked")),
            }
        }
        Ok(())
    }

    fn replace(&mut self, inputs: &[RunId], merged: Option<RunSlice>) {
        let is_input = |window: &[RunSlice]| window.iter().map(|slice| &slice.run.info.id).eq(inputs);
        let Some(first) = self.runs.windows(inputs.len()).rposition(is_input) else { return };
        let newest = self.runs[first..][..inputs.len()].iter().fold(i64::MIN, |newest, slice| newest.max(slice.newest));
        let merged = merged.map(|merged| RunSlice { newest, ..merged });
        for input in self.runs.splice(first..first + inputs.len(), merged) {
            input.run.is_replaced.store(true, Ordering::Relaxed);
        }
    }
}

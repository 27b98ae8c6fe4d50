//! A record index of any size: the keys that are in memory, in front of runs that have the others.
//!
//! While memory has every key, no run is read. Once it has been spilled, the keys of a chunk are fetched before they
//! are used, so that a key which memory lacks is a new one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::index::{KeyIndex, KeyState, MAX_KEYS, run_key};
use super::messages::Sweep;
use super::placement::Placement;
use crate::base::error::Result;
use crate::dataflow::Checkpoint;
use crate::hudi::keygen::KeyHash;
use crate::hudi::ordering::OrderingValue;
use crate::state::{self, HashRange, Merge, RunPart, RunStore, Spill, StateTable};

/// A [`KeyState`] as runs have it, which holds for any worker and in any later job.
#[derive(Serialize, Deserialize)]
enum RunState {
    /// The [stable id](Placement::stable_id) of its file group.
    Stored([u8; 8]),
    /// Its checkpoint was not known to be committed, so it expires with this one of the [`RecordIndex::expiries`].
    Recent(u32),
    /// In milliseconds since 1970.
    Until(u64),
    /// A number that stands for no group.
    Number(u32),
}

#[derive(Serialize, Deserialize)]
enum RunOrdering<'a> {
    Int(i64),
    Bytes(&'a [u8]),
}

#[derive(Clone, Copy)]
enum Expiry {
    AfterCommitOf(Checkpoint),
    /// In milliseconds since 1970.
    At(u64),
}

/// One record index in a snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct IndexRuns {
    pub runs: Vec<RunPart>,
    /// As [`RecordIndex::expiries`]. The retention of those without a time has yet to begin.
    pub expiries: Vec<(u32, Option<u64>)>,
}

/// The keys of one table that one worker owns. Its stored keys are in the groups of a [`Placement`], if it is given one.
pub struct RecordIndex {
    pub memory: KeyIndex,
    runs: StateTable,
    is_all_in_memory: bool,
    /// Of the recent keys in runs. Those that are written between two sweeps share one, and a missing one has passed.
    expiries: HashMap<u32, Expiry>,
    newest_expiry: Option<u32>,
    /// When the table was opened and when it was last swept, in milliseconds since 1970.
    opened_at: u64,
    swept_at: u64,
}

impl RecordIndex {
    /// It has what `restored` has within `hashes`. The table was `opened_at` so many milliseconds after 1970.
    pub fn new(store: &Arc<RunStore>, hashes: HashRange, restored: &IndexRuns, opened_at: u64) -> Self {
        let runs = StateTable::new(store, Merge::LastWins, hashes, &restored.runs);
        let expiry = |(id, time): &(u32, Option<u64>)| Some((*id, Expiry::At(time.filter(|time| *time > opened_at)?)));
        let mut memory = KeyIndex::default();
        memory.has_runs = !runs.is_empty();
        Self {
            is_all_in_memory: runs.is_empty(),
            expiries: restored.expiries.iter().filter_map(expiry).collect(),
            newest_expiry: None,
            swept_at: opened_at,
            opened_at,
            memory,
            runs,
        }
    }

    /// For keys that no snapshot has, and that never expire.
    pub fn scratch(store: &Arc<RunStore>) -> Self {
        Self::new(store, HashRange::ALL, &IndexRuns::default(), 0)
    }

    /// Forgets every key.
    pub fn clear(&mut self) {
        let emptied = Self::new(&self.runs.store, self.runs.hashes, &IndexRuns::default(), self.opened_at);
        *self = Self { swept_at: self.swept_at, ..emptied };
    }

    /// Whether [`Self::fetch`] would block.
    pub fn needs_files(&self) -> bool {
        !self.is_all_in_memory || self.memory.keys() > MAX_KEYS
    }

    /// Brings into memory what the runs have of these keys. It holds until the index is spilled or flushed.
    pub fn fetch(&mut self, keys: &[KeyHash], groups: Option<&Placement>) -> Result<()> {
        self.runs.store.stats.lookups.fetch_add(keys.len() as u64, Ordering::Relaxed);
        if self.memory.keys() > MAX_KEYS {
            self.evict(groups)?;
        }
        if self.is_all_in_memory {
            return Ok(());
        }
        let spots = (0..keys.len()).map(|at| self.memory.spot_in_turn(keys, at));
        let mut missing: Vec<_> = spots.filter(|spot| !spot.is_known()).map(|spot| spot.0).collect();
        missing.sort_unstable_by_key(|key| run_key(*key));
        missing.dedup();
        let Self { memory, runs, expiries, opened_at, swept_at, .. } = self;
        let until =
            |time: u64| (time > *swept_at).then(|| KeyState::until(Duration::from_millis(time - *opened_at - 1)));
        let store = runs.store.clone();
        runs.get_many(&missing.iter().copied().map(run_key).collect::<Vec<_>>(), |at, value| {
            let (state, ordering) = state::decode(value)?;
            let ordering = match ordering {
                RunOrdering::Int(number) => OrderingValue::Int(number),
                RunOrdering::Bytes(bytes) => OrderingValue::Bytes(bytes),
            };
            let state = match state {
                RunState::Stored(id) => match groups.and_then(|groups| groups.number_of(id)) {
                    Some(group) => Some(KeyState::Stored(group)),
                    None => return Err(store.lost("its index names a file group that the table lacks")),
                },
                RunState::Number(number) => Some(KeyState::Stored(number)),
                RunState::Until(time) => until(time),
                RunState::Recent(id) => match expiries.get(&id) {
                    Some(Expiry::AfterCommitOf(checkpoint)) => Some(KeyState::recent(*checkpoint)),
                    Some(Expiry::At(time)) => until(*time),
                    None => None,
                },
            };
            if let Some(state) = state {
                memory.put_clean(memory.spot(missing[at]), state, ordering);
            }
            Ok(())
        })
    }

    /// Writes the entries that have changed to a run.
    fn flush(&mut self, groups: Option<&Placement>) -> Result<()> {
        let changes = self.memory.sorted_changes();
        if changes.is_empty() {
            return Ok(());
        }
        let expiry = self.newest_expiry.unwrap_or_else(|| uuid::Uuid::new_v4().as_u128() as u32);
        let (mut value, mut newest_checkpoint) = (Vec::new(), None::<Checkpoint>);
        let run = self.runs.store.write(self.runs.hashes, false, &mut |writer| {
            for (key, entry) in self.memory.changes(&changes) {
                value.clear();
                if let Some((state, ordering)) = entry {
                    let state = match (state, groups) {
                        (KeyState::Stored(group), Some(groups)) => RunState::Stored(groups.stable_id(group)),
                        (KeyState::Stored(number), None) => RunState::Number(number),
                        (KeyState::Until(second), _) => RunState::Until(self.opened_at + u64::from(second) * 1000),
                        (KeyState::Recent(checkpoint), _) => {
                            newest_checkpoint = newest_checkpoint.max(Some(checkpoint.into()));
                            RunState::Recent(expiry)
                        }
                    };
                    let ordering = match ordering {
                        OrderingValue::Int(number) => RunOrdering::Int(number),
                        OrderingValue::Bytes(bytes) => RunOrdering::Bytes(bytes),
                    };
                    state::encode(&(state, ordering), &mut value)?;
                }
                let (hash, rest) = run_key(key);
                writer.push(hash, &rest, &value)?;
            }
            Ok(())
        })?;
        if let Some(mut checkpoint) = newest_checkpoint {
            if let Some(Expiry::AfterCommitOf(earlier)) = self.expiries.get(&expiry) {
                checkpoint = checkpoint.max(*earlier);
            }
            self.expiries.insert(expiry, Expiry::AfterCommitOf(checkpoint));
            self.newest_expiry = Some(expiry);
        }
        self.memory.mark_clean();
        let (expiries, swept_at) = (self.expiries.clone(), self.swept_at);
        self.runs.keep = Some(Arc::new(move |value| match state::decode(value) {
            Ok(RunState::Until(time)) => time > swept_at,
            Ok(RunState::Recent(id)) => expiries.contains_key(&id),
            _ => true,
        }));
        self.runs.add(run)
    }

    /// Gives all its memory up.
    pub fn evict(&mut self, groups: Option<&Placement>) -> Result<()> {
        self.flush(groups)?;
        self.memory = KeyIndex::default();
        self.memory.has_runs = !self.runs.is_empty();
        self.is_all_in_memory = self.runs.is_empty();
        Ok(())
    }

    /// Returns what makes its present keys durable, which needs the index no more.
    pub fn snapshot(&mut self, groups: Option<&Placement>) -> Result<impl FnOnce() -> Result<IndexRuns> + use<>> {
        self.flush(groups)?;
        let time = |expiry: &Expiry| if let Expiry::At(time) = expiry { Some(*time) } else { None };
        let expiries = self.expiries.iter().map(|(id, expiry)| (*id, time(expiry))).collect();
        let runs = self.runs.snapshot()?;
        Ok(move || Ok(IndexRuns { runs: runs.iter().map(|run| run.publish()).collect::<Result<_>>()?, expiries }))
    }

    /// Starts the retention of the keys whose checkpoints are committed, and forgets those whose retention has passed.
    pub fn sweep(&mut self, Sweep { committed, elapsed, .. }: &Sweep, retention: Duration) {
        self.memory.sweep(*committed, *elapsed, retention);
        self.swept_at = self.opened_at + elapsed.as_millis() as u64;
        self.newest_expiry = None;
        for expiry in self.expiries.values_mut() {
            if matches!(expiry, Expiry::AfterCommitOf(checkpoint) if *checkpoint < *committed) {
                *expiry = Expiry::At(self.swept_at.saturating_add(retention.as_millis() as u64));
            }
        }
        self.expiries.retain(|_, expiry| !matches!(expiry, Expiry::At(time) if *time <= self.swept_at));
    }
}

impl Spill for RecordIndex {
    fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    fn spill(&mut self) -> Result<()> {
        self.evict(None)
    }
}

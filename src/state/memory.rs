//! The memory that all state of a process shares. When it is full, whatever holds the most is written out.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex, MutexGuard};
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::format::{RunId, SegmentIndex};
use super::store::{RunStore, StateStats};
use super::warm_up::ColdRuns;
use crate::base::error::Result;

/// What an index of a full segment takes.
const USUAL_INDEX_BYTES: usize = 11 << 10;

#[derive(Clone)]
pub(super) struct ByBytes;

impl Weighter<(RunId, usize), Arc<SegmentIndex>> for ByBytes {
    fn weight(&self, _: &(RunId, usize), index: &Arc<SegmentIndex>) -> u64 {
        index.bytes() as u64
    }
}

/// Has work done on another thread.
pub type Spawn = fn(Box<dyn FnOnce() + Send>);

static WHEN_STATE_SPILLS: Mutex<Option<fn()>> = Mutex::new(None);

/// Has `action` called once, when any state of this process first outgrows its memory.
pub fn when_state_spills(action: fn()) {
    *WHEN_STATE_SPILLS.lock() = Some(action);
}

/// The memory for state, and the folder that caches its files.
pub struct StateMemory {
    room: usize,
    /// What others have of the room for now.
    lent: AtomicUsize,
    held: AtomicUsize,
    cached: AtomicUsize,
    /// Of the runs that are in files.
    pub(super) indexes: Cache<(RunId, usize), Arc<SegmentIndex>, ByBytes>,
    pub(super) cold_runs: Mutex<ColdRuns>,
    holders: Mutex<HashMap<usize, HolderEntry>>,
    next_holder: AtomicUsize,
    spilled: Condvar,
    folder: Option<PathBuf>,
    spawn: Spawn,
}

/// What can give its memory up, on whichever thread asks.
pub(super) trait Holder: Send + Sync {
    /// Says whether it could. If not, its owner will learn why.
    fn spill(&self) -> bool;
}

struct HolderEntry {
    holder: Weak<dyn Holder>,
    bytes: Arc<AtomicUsize>,
    is_spilling: bool,
}

impl StateMemory {
    /// `room` is in bytes, and `folder` is `runtime.state_dir`.
    pub fn new(room: usize, folder: Option<PathBuf>, spawn: Spawn) -> Arc<Self> {
        let cached = room / 8 * 5;
        Arc::new(Self {
            room,
            lent: AtomicUsize::new(0),
            held: AtomicUsize::new(0),
            cached: AtomicUsize::new(0),
            indexes: Cache::with_weighter(cached / USUAL_INDEX_BYTES + 1, cached as u64, ByBytes),
            cold_runs: Mutex::default(),
            holders: Mutex::default(),
            next_holder: AtomicUsize::new(0),
            spilled: Condvar::new(),
            folder,
            spawn,
        })
    }

    /// In bytes.
    pub fn room(&self) -> usize {
        self.room
    }

    /// Leaves so much of its room to others until the next call, but no more than a quarter.
    pub fn lend(&self, bytes: usize) {
        self.lent.store(bytes.min(self.room / 4), Ordering::Relaxed);
    }

    /// How much is in use.
    pub fn bytes(&self) -> usize {
        self.held.load(Ordering::Relaxed) + self.cached.load(Ordering::Relaxed)
    }

    /// Whether [`Self::make_room`] has work to do.
    pub fn is_full(&self) -> bool {
        self.bytes() + self.lent.load(Ordering::Relaxed) > self.room
    }

    /// Whether so many more bytes would still leave a quarter for what is growing.
    pub(super) fn has_room_for(&self, bytes: u64) -> bool {
        (self.bytes() + self.lent.load(Ordering::Relaxed)) as u64 + bytes <= self.room as u64 / 4 * 3
    }

    pub(super) fn folder(&self) -> Option<&PathBuf> {
        self.folder.as_ref()
    }

    /// Has blocking work on state done in the background.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        (self.spawn)(Box::new(work));
    }

    /// After [`Self::indexes`] have changed.
    pub(super) fn weigh_indexes(&self) {
        self.cached.store(self.indexes.weight() as usize, Ordering::Relaxed);
    }

    /// Writes state out until the rest fits. It blocks, and the caller must not be inside [`Spillable::with`].
    pub fn make_room(&self) {
        while self.is_full() {
            if let Some(action) = WHEN_STATE_SPILLS.lock().take() {
                action();
            }
            let mut holders = self.holders.lock();
            let largest = |is_spilling: bool| {
                let alike = holders.iter().filter(|(_, entry)| entry.is_spilling == is_spilling);
                alike.map(|(id, entry)| (entry.bytes.load(Ordering::Relaxed), *id)).max()
            };
            match (largest(false), largest(true)) {
                // Much smaller ones are spared until the large one has made its room.
                (Some((bytes, id)), other) if bytes > other.map_or(0, |(bytes, _)| bytes / 2) => {
                    self.spill(holders, id)
                }
                (_, Some(_)) => self.spilled.wait(&mut holders),
                (_, None) => return,
            }
        }
    }

    fn spill(&self, mut holders: MutexGuard<HashMap<usize, HolderEntry>>, id: usize) {
        let Some(entry) = holders.get_mut(&id) else { return };
        entry.is_spilling = true;
        let holder = entry.holder.clone();
        let has_spilled = MutexGuard::unlocked(&mut holders, || holder.upgrade().is_some_and(|holder| holder.spill()));
        match holders.get_mut(&id) {
            Some(entry) if has_spilled => entry.is_spilling = false,
            _ => drop(holders.remove(&id)),
        }
        self.spilled.notify_all();
    }
}

/// The memory of one holder, which counts until this is dropped.
pub(super) struct Holding {
    memory: Arc<StateMemory>,
    stats: Arc<StateStats>,
    id: usize,
    bytes: Arc<AtomicUsize>,
}

impl Holding {
    /// It has no bytes yet, and must get none before `holder` can be upgraded.
    pub fn new(store: &RunStore, holder: Weak<dyn Holder>) -> Self {
        let (memory, bytes) = (store.memory.clone(), Arc::new(AtomicUsize::new(0)));
        let id = memory.next_holder.fetch_add(1, Ordering::Relaxed);
        memory.holders.lock().insert(id, HolderEntry { holder, bytes: bytes.clone(), is_spilling: false });
        Self { memory, stats: store.stats.clone(), id, bytes }
    }

    /// Says whether it has grown.
    pub fn resize(&self, bytes: usize) -> bool {
        let before = self.bytes.swap(bytes, Ordering::Relaxed);
        for total in [&self.memory.held, &self.stats.memory_bytes] {
            total.fetch_add(bytes.wrapping_sub(before), Ordering::Relaxed);
        }
        bytes > before
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.resize(0);
        self.memory.holders.lock().remove(&self.id);
    }
}

/// State in memory that can be written out.
pub trait Spill: Send + 'static {
    /// About how much memory [`Self::spill`] would free.
    fn bytes(&self) -> usize;

    fn spill(&mut self) -> Result<()>;
}

/// A value that any thread may spill between two uses. After an error it is gone, and each use gives that error.
pub struct Spillable<T>(Arc<Shared<T>>);

struct Shared<T> {
    value: Mutex<Result<T>>,
    holding: Holding,
}

impl<T> Clone for Spillable<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Spill> Shared<T> {
    /// Also says whether the value has grown.
    fn apply<R>(&self, value: &mut Result<T>, work: impl FnOnce(&mut T) -> Result<R>) -> (Result<R>, bool) {
        let outcome = value.as_mut().map_err(|error| error.clone()).and_then(work);
        if let Err(error) = &outcome {
            *value = Err(error.clone());
        }
        (outcome, self.holding.resize(value.as_ref().map_or(0, T::bytes)))
    }
}

impl<T: Spill> Holder for Shared<T> {
    fn spill(&self) -> bool {
        self.apply(&mut self.value.lock(), T::spill).0.is_ok()
    }
}

impl<T: Spill> Spillable<T> {
    /// Its memory counts as that of the state in `store`.
    pub fn new(store: &RunStore, value: T) -> Self {
        Self(Arc::new_cyclic(|shared: &Weak<Shared<T>>| Shared {
            value: Mutex::new(Ok(value)),
            holding: Holding::new(store, shared.clone()),
        }))
    }

    /// Uses the value, and then makes room if it has grown. It blocks.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let (outcome, has_grown) = self.0.apply(&mut self.0.value.lock(), work);
        if has_grown {
            self.0.holding.memory.make_room();
        }
        outcome
    }

    /// Never blocks: gives `work` back if the value is in use, or is not `ready`. Otherwise it also says whether
    /// [`StateMemory::make_room`] must come before the next use.
    pub fn try_with<R, W>(&self, is_ready: impl FnOnce(&T) -> bool, work: W) -> Result<(Result<R>, bool), W>
    where
        W: FnOnce(&mut T) -> Result<R>,
    {
        let Some(mut value) = self.0.value.try_lock().filter(|value| value.as_ref().map_or(true, is_ready)) else {
            return Err(work);
        };
        let (outcome, has_grown) = self.0.apply(&mut value, work);
        Ok((outcome, has_grown && self.0.holding.memory.is_full()))
    }
}

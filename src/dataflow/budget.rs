//! One memory budget for a job, and the backpressure that timely lacks.
//!
//! Only sources wait for room. Everything after them always takes what it is sent, and a stream writer
//! flushes once it holds most of its share, so the oldest open checkpoint can always go on.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::cluster::Cluster;
use super::cluster::credits::Credit;
use super::{TaskPool, Waker, all_workers};
use crate::state::StateMemory;

/// Enough to keep a worker busy while a reader or a broker waits for its turn on a core.
const UNDECODED_BYTES_A_WORKER: usize = 24 << 20;
/// With the chunks that are decoded. So a worker goes on decoding while another deduplicates a file group.
const IN_FLIGHT_BYTES_A_WORKER: usize = 48 << 20;
/// Larger chunks would leave the processor's cache.
const CHUNK_BYTES: usize = 1 << 20;
/// In a cluster each chunk makes messages between every two processes, and these cost much however few rows they have.
const CLUSTER_CHUNK_BYTES: usize = 4 << 20;

/// What the bytes of a [`Reservation`] are held for.
#[derive(Clone, Copy)]
pub enum MemoryUse {
    /// Read from a source, and not yet at a stream writer.
    InFlight,
    /// The part of that which has yet to be decoded. It does not count a second time.
    Undecoded,
    /// Buffered or being flushed.
    Buffered,
    /// Held for a checkpoint or a load, beside its rows.
    Merge,
    /// Held by a task of a table service.
    Service,
}

/// For each [`MemoryUse`].
type UsedBytes = [usize; 5];

/// The memory that a job may use in this process, and how much of it is reserved.
pub struct Budget {
    /// The part for key indexes and the state of queries.
    pub state: Arc<StateMemory>,
    limit: usize,
    workers: usize,
    used: Mutex<UsedBytes>,
    released: Condvar,
    writers: Mutex<Vec<Weak<Waker>>>,
}

impl Budget {
    /// `limit` is in bytes, and `workers` are those of this process. State may take `state_limit` of it, and what
    /// spills is cached in `state_dir`.
    pub fn new(limit: usize, workers: usize, state_limit: usize, state_dir: Option<PathBuf>) -> Arc<Self> {
        let spawn = |work: Box<dyn FnOnce() + Send>| {
            let work = move || {
                work();
                Ok(())
            };
            TaskPool::State.spawn(work, drop);
        };
        Arc::new(Self {
            state: StateMemory::new(state_limit, state_dir, spawn),
            limit,
            workers,
            used: Mutex::default(),
            released: Condvar::new(),
            writers: Mutex::default(),
        })
    }

    /// In bytes.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The bytes held for each [`MemoryUse`] and for state, by their names.
    pub fn uses(&self) -> [(&'static str, usize); 4] {
        let [in_flight, _, buffered, merge, service] = *self.used.lock();
        [("in_flight", in_flight), ("buffered", buffered), ("index", self.state.bytes()), ("merge", merge + service)]
    }

    /// How much a source reads at a time.
    pub fn chunk_bytes(&self) -> usize {
        let most = if Cluster::get().is_some() { CLUSTER_CHUNK_BYTES } else { CHUNK_BYTES };
        (self.limit / 64).clamp(1, (self.limit / 256).clamp(CHUNK_BYTES, most))
    }

    /// Never waits or fails, also beyond the limit.
    pub fn reserve(self: &Arc<Self>, purpose: MemoryUse, bytes: usize) -> Reservation {
        let mut reservation = Reservation { budget: self.clone(), purpose, bytes: 0, _credit: None };
        reservation.resize(bytes);
        reservation
    }

    /// Waits until a service's task fits beside the state and the other tasks, or is the only one. State then makes room.
    pub fn reserve_for_service(self: &Arc<Self>, bytes: usize) -> Reservation {
        let must_wait = |used: &mut UsedBytes| {
            let is_crowded = self.beside_buffers(used) + bytes > self.shared_room();
            bytes > 0 && used[MemoryUse::Service as usize] > 0 && is_crowded
        };
        let mut used = self.used.lock();
        self.released.wait_while(&mut used, must_wait);
        used[MemoryUse::Service as usize] += bytes;
        self.lend_to_services(used[MemoryUse::Service as usize]);
        drop(used);
        self.state.make_room();
        Reservation { budget: self.clone(), purpose: MemoryUse::Service, bytes, _credit: None }
    }

    /// What state and the tasks of services may take together. The rest is for rows.
    fn shared_room(&self) -> usize {
        self.limit / 8 * 7
    }

    /// Has state leave the tasks what they would lack if it were full.
    fn lend_to_services(&self, service_bytes: usize) {
        let left_for_state = self.shared_room().saturating_sub(service_bytes) / 5 * 4;
        self.state.lend(self.state.room().saturating_sub(left_for_state));
    }

    /// State counts for a quarter more, which sorting and merging it take.
    fn beside_buffers(&self, used: &UsedBytes) -> usize {
        self.state.bytes() / 4 * 5 + used[MemoryUse::Merge as usize] + used[MemoryUse::Service as usize]
    }

    /// Half of what is left, because encoding a buffer and the allocator's slack take memory too.
    fn buffer_room(&self, used: &UsedBytes) -> usize {
        (self.limit.saturating_sub(self.beside_buffers(used)) / 2).max(self.limit / 16)
    }

    /// The writer has a share for as long as it keeps its waker, which it does while it holds rows.
    pub fn add_writer(&self, waker: &Arc<Waker>) {
        self.writers.lock().push(Arc::downgrade(waker));
    }

    /// How much a stream writer may hold before it flushes early.
    pub fn flush_threshold(&self) -> usize {
        let writers = {
            let mut writers = self.writers.lock();
            writers.retain(|writer| writer.strong_count() > 0);
            writers.len().max(self.workers)
        };
        self.buffer_room(&self.used.lock()) / writers * 3 / 4
    }

    /// Whether a source may read another chunk. Waits up to `timeout` for that.
    pub fn wait_for_room(&self, timeout: Duration) -> bool {
        let workers = all_workers(self.workers);
        let in_flight_room = (self.limit / 8).min(workers * IN_FLIGHT_BYTES_A_WORKER);
        let undecoded_room = workers * UNDECODED_BYTES_A_WORKER;
        self.wait(timeout, |used| {
            used[MemoryUse::InFlight as usize] > in_flight_room || used[MemoryUse::Undecoded as usize] > undecoded_room
        })
    }

    /// Until the stream writers can take more. What is in flight may itself be waiting for another process.
    pub(super) fn wait_for_buffers(&self) {
        while !self.wait(Duration::from_millis(50), |_| false) {}
    }

    fn wait(&self, timeout: Duration, is_far_ahead: impl Fn(&UsedBytes) -> bool) -> bool {
        let buffers_fit = |used: &UsedBytes| used[MemoryUse::Buffered as usize] <= self.buffer_room(used);
        let is_full = |used: &mut UsedBytes| is_far_ahead(used) || !buffers_fit(used);
        if !buffers_fit(&self.used.lock()) {
            // The room may have shrunk since the writers last looked.
            self.writers.lock().iter().filter_map(Weak::upgrade).for_each(|writer| writer.wake());
        }
        !self.released.wait_while_for(&mut self.used.lock(), is_full, timeout).timed_out()
    }
}

/// Bytes that count against the budget until this is dropped.
pub struct Reservation {
    budget: Arc<Budget>,
    purpose: MemoryUse,
    bytes: usize,
    _credit: Option<Credit>,
}

impl Reservation {
    /// It also holds bytes of another process's budget.
    pub(super) fn owing(mut self, credit: Credit) -> Self {
        self._credit = Some(credit);
        self
    }

    /// Holds `bytes` from now on. Shrinking wakes whoever waits for room.
    pub fn resize(&mut self, bytes: usize) {
        let used = &mut self.budget.used.lock()[self.purpose as usize];
        *used = *used - self.bytes + bytes;
        if matches!(self.purpose, MemoryUse::Service) {
            self.budget.lend_to_services(*used);
        }
        if bytes < self.bytes {
            self.budget.released.notify_all();
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Result;
    use crate::state::{RunStore, Spill, Spillable};

    struct Held(usize);

    impl Spill for Held {
        fn bytes(&self) -> usize {
            self.0
        }

        fn spill(&mut self) -> Result<()> {
            self.0 = 0;
            Ok(())
        }
    }

    #[test]
    fn a_source_waits_for_undecoded_chunks_before_it_does_for_decoded_ones() {
        let budget = Budget::new(1 << 30, 1, 1 << 29, None);
        let bytes = UNDECODED_BYTES_A_WORKER + 1;
        let [mut in_flight, undecoded] =
            [MemoryUse::InFlight, MemoryUse::Undecoded].map(|to| budget.reserve(to, bytes));
        assert!(!budget.wait_for_room(Duration::ZERO));
        assert_eq!(budget.uses().iter().map(|(_, bytes)| bytes).sum::<usize>(), bytes);
        drop(undecoded);
        assert!(budget.wait_for_room(Duration::ZERO));
        in_flight.resize(IN_FLIGHT_BYTES_A_WORKER + 1);
        assert!(!budget.wait_for_room(Duration::ZERO));
    }

    #[test]
    fn state_makes_room_for_a_service_only_while_that_needs_it() {
        let budget = Budget::new(1600, 1, 900, None);
        let state = Spillable::new(&RunStore::temporary(&budget.state), Held(0));
        let fill = || state.with(|held| Ok(std::mem::replace(&mut held.0, 880))).unwrap();
        fill();
        drop(budget.reserve_for_service(200));
        assert_eq!(budget.state.bytes(), 880);
        let large = budget.reserve_for_service(500);
        assert_eq!(budget.state.bytes(), 0);
        drop(large);
        fill();
        assert_eq!(budget.state.bytes(), 880);
    }
}

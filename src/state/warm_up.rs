//! Brings restored runs nearer in the background, a few at a time, so that lookups and commits are not crowded out.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};

use super::memory::StateMemory;
use super::run::{Run, RunSlice};

/// The restored runs of all tables that are only in their files yet.
#[derive(Default)]
pub(super) struct ColdRuns {
    /// Each with its size. The smallest is last, as it spares the most reads for its bytes.
    waiting: Vec<(u64, Weak<Run>)>,
    tasks: usize,
}

impl StateMemory {
    /// Has these runs [warmed up](Run::warm_up).
    pub(super) fn warm_up(self: &Arc<Self>, runs: &[RunSlice]) {
        if runs.is_empty() {
            return;
        }
        let most_tasks = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 8));
        let mut cold = self.cold_runs.lock();
        cold.waiting.extend(runs.iter().map(|slice| (slice.run.info.bytes, Arc::downgrade(&slice.run))));
        cold.waiting.sort_by_key(|(bytes, _)| Reverse(*bytes));
        if cold.tasks == most_tasks {
            return;
        }
        cold.tasks += 1;
        drop(cold);
        let memory = self.clone();
        self.spawn(move || {
            while let Some(run) = memory.next_cold_run() {
                // Whoever needs a run that fails here will meet the same error.
                _ = run.upgrade().map(|run| run.warm_up());
            }
        });
    }

    /// `None` ends the task that asks.
    fn next_cold_run(&self) -> Option<Weak<Run>> {
        let mut cold = self.cold_runs.lock();
        let next = cold.waiting.pop();
        cold.tasks -= usize::from(next.is_none());
        next.map(|(_, run)| run)
    }
}

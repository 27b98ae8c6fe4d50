//! What operators share: how they exchange messages, run blocking work and account for memory.

mod budget;
pub mod cluster;
mod meter;
mod operator;
mod tasks;
pub mod wire;
mod workers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::budget::{Budget, MemoryUse, Reservation};
pub use self::meter::{Meter, Stopwatch};
pub use self::operator::{Flow, Frontier, Operator, OperatorOutput, Scope, earliest};
pub use self::tasks::{Tasks, Waker};
pub use self::workers::{Workers, all_workers, panicked};
use crate::base::error::{Error, Result};

/// The timestamp of every dataflow. Checkpoint 0 is the start-up, and holds no changes.
pub type Checkpoint = u64;

/// What all operators of a round have in common.
#[derive(Clone)]
pub struct Context {
    pub runtime: tokio::runtime::Handle,
    pub budget: Arc<Budget>,
    pub meter: Arc<Meter>,
    /// In each process.
    pub workers: usize,
    /// Raised to commit what has been read, and end.
    pub stop: Flag,
    /// Why the round ended early, if another should follow it.
    pub interruption: Arc<Mutex<Option<Error>>>,
}

/// The allocator keeps freed memory for each thread, so idle threads are not kept.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(20);

impl Context {
    /// Also waits for the last tasks of `work`, which hold the tables' locks.
    pub fn with<T>(
        budget: &Arc<Budget>,
        meter: Arc<Meter>,
        workers: usize,
        stop: Flag,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let tasks = tokio::runtime::Builder::new_current_thread()
            .thread_name("task")
            .max_blocking_threads(4096)
            .thread_keep_alive(IDLE_THREAD_LIFE)
            .build()
            .map_err(Error::internal)?;
        work(&Self {
            runtime: tasks.handle().clone(),
            budget: budget.clone(),
            meter,
            workers,
            stop,
            interruption: Arc::default(),
        })
    }

    pub fn interrupt(&self, reason: Error) {
        self.interruption.lock().get_or_insert(reason);
        self.stop.raise();
    }
}

#[derive(Clone, Debug, Default)]
pub struct Flag {
    own: Arc<AtomicBool>,
    outer: Option<Arc<Flag>>,
}

impl Flag {
    /// A flag that is raised with this one, and also by itself.
    pub fn inner(&self) -> Self {
        Self { own: Arc::default(), outer: Some(Arc::new(self.clone())) }
    }

    pub fn raise(&self) {
        self.own.store(true, Ordering::Release);
    }

    /// Waits up to `span` for it.
    pub fn is_raised_within(&self, span: Duration) -> bool {
        let began = Instant::now();
        while !self.is_raised() && began.elapsed() < span {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.is_raised()
    }

    pub fn is_raised(&self) -> bool {
        self.own.load(Ordering::Acquire) || self.outer.as_ref().is_some_and(|outer| outer.is_raised())
    }
}

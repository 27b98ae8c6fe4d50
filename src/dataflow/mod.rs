//! What operators share: how they exchange messages, run blocking work and account for memory.

mod budget;
mod operator;
mod tasks;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use self::budget::{Budget, Reservation, Use};
pub use self::operator::{Flow, Frontier, Operator, Output, Scope, earliest};
pub use self::tasks::{Tasks, Waker};

/// The timestamp of every dataflow. Checkpoint 0 is the start-up, and holds no changes.
pub type Checkpoint = u64;

/// What all operators of a job have in common.
#[derive(Clone)]
pub struct Context {
    pub runtime: tokio::runtime::Handle,
    pub budget: Arc<Budget>,
    /// Raised to commit what has been read, and end.
    pub stop: Flag,
}

#[derive(Clone, Default)]
pub struct Flag(Arc<AtomicBool>);

impl Flag {
    pub fn raise(&self) {
        self.0.store(true, Ordering::Release);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

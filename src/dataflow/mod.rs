//! What operators share: the workers that they run on, how they exchange messages, run blocking work and account for
//! memory.

mod budget;
pub mod cluster;
mod meter;
mod operator;
mod pool;
mod tasks;
pub mod wire;
mod workers;

use std::sync::Arc;

pub use self::budget::{Budget, MemoryUse, Reservation};
pub use self::meter::{Meter, Stopwatch};
pub use self::operator::{Envelope, Flow, Frontier, Operator, OperatorOutput, Scope, by_address, earliest};
pub use self::pool::{Dataflow, Fragment, FragmentState, Installed, Reports, WorkerPool};
pub use self::tasks::{OperatorReceiver, OperatorSender, TaskPool, Tasks, Waker, operator_channel};
pub use self::workers::{all_workers, panicked};
use crate::base::signal::Flag;

/// The timestamp of the dataflows that write. Checkpoint 0 holds no changes.
pub type Checkpoint = u64;

/// What the operators of one source or stage have in common.
#[derive(Clone)]
pub struct Context {
    pub budget: Arc<Budget>,
    pub meter: Arc<Meter>,
    /// In each process.
    pub workers: usize,
    /// Raised to commit what has been read, and end.
    pub stop: Flag,
}

//! Table services: compaction, cleaning and archiving, and the requests of other processes.
//!
//! Each service has a planner, which only looks at the timeline and the file view, and a job, which
//! does the slow work beside ingestion. Only the [`Ledger`] moves instants.

mod archiver;
mod cleaner;
mod compaction;
mod ledger;
pub mod mailbox;
mod operator;

pub use self::cleaner::{Keep, empty_due_files};
pub use self::compaction::CompactionPolicy;
pub use self::ledger::{Ledger, Policy, Service, ServiceTask, TaskOutput};
pub use self::operator::service;

//! State that may outgrow memory: immutable sorted runs, in memory, in a local folder and in the lake.
//!
//! Invariant: state is a cache of the lake. No commit waits for it, and a run that is missing or damaged is an error
//! that has the state built anew. It never reads as "no such key".

mod batcher;
mod cursor;
mod entries;
mod format;
mod lookup;
mod memory;
mod merge;
mod run;
mod scan;
mod snapshot;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod warm_up;

pub use self::batcher::Batcher;
pub use self::entries::{Entries, HashRange, owner_of, put_length, stable_hash, take_length};
pub use self::memory::{Spill, Spillable, StateMemory, when_state_spills};
pub use self::merge::{Difference, Merge, decode, encode};
pub use self::run::{RunPart, RunSlice};
pub use self::scan::Scan;
pub use self::snapshot::{SnapshotPolicy, Snapshots, discard, discard_kinds, last_purge, purge};
pub use self::store::{RunStore, StateKind, StateStats};
pub use self::table::StateTable;

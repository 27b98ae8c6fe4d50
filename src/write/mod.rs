//! The write path, from keyed rows to commits.
//!
//! ```text
//! shuffle ═▶ bucket assigner ═▶ stream writer ─▶ coordinator ─▶ table services
//!                ▲  ▲                 ▲               │
//!  index bootstrap  └─────────────────┴─── events ────┘
//! ```
//!
//! One chain of operators serves all tables of a source, which attach to it and detach from it one by one. A failure
//! is a message of the checkpoint it happened in. It reaches the coordinator before that checkpoint's barrier does, so
//! that checkpoint is never committed to that table, while earlier checkpoints and other tables go on.

mod adoption;
mod assigner;
mod assigner_queue;
mod bootstrap;
mod bucket_assigner;
mod buffer;
mod bulk;
mod comparer;
mod coordinator;
mod deduplicate;
mod expiry;
mod fill_unchanged;
mod flush;
mod gather;
pub mod history;
mod index;
mod index_loader;
mod index_snapshots;
mod key_map;
mod key_owners;
mod key_set;
mod keyed;
mod latest_versions;
mod messages;
mod migration;
mod open;
mod open_table;
mod parquet_bootstrap;
mod partial_index;
mod partial_rows;
mod placement;
mod previous_rows;
pub mod rebuild;
mod record_index;
mod shuffle;
mod spec;
mod stored_rows;
mod stream_writer;
mod table_coordinator;
mod truncate;
mod unchanged_values;
mod view_changes;
mod worker_tables;

use timely::dataflow::operators::{ConnectLoop, Feedback};

pub use self::bootstrap::index_bootstrap;
pub use self::comparer::Comparer;
pub use self::coordinator::{ChainEvent, CoordinatorCommand, CoordinatorLink, Detachment};
pub use self::expiry::Expiry;
pub use self::fill_unchanged::{DecodedChunk, Filling, fill_unchanged};
pub use self::index_snapshots::IndexSnapshots;
pub use self::key_map::KeyMap;
pub use self::key_owners::KeyOwners;
pub use self::keyed::{KeyedBatch, SetAside, Unkeyed};
pub use self::messages::{InputId, RoutedChunk, TableId, WriterEvent};
pub use self::migration::Migration;
pub use self::open::{LockedTable, check, check_against, create, lock, open, preview};
pub use self::open_table::OpenTable;
pub use self::parquet_bootstrap::Bootstrap;
pub use self::partial_index::MAX_PARTIAL_INPUTS;
pub use self::spec::{FileSize, InputSpec, MergeMode, Operation, SchemaEvolution, TableSpec, WriteContext};
pub use self::stored_rows::StoredRows;
pub use self::unchanged_values::unfillable;
pub use self::worker_tables::{Registered, WorkerTables};
use crate::dataflow::{Context, Flow};
use crate::service::table_services;

/// The worker that gets what a source reads, and coordinates its tables.
pub const LEADER: usize = 0;

/// Builds the chain on one worker, after a source that gives `chunks` and `barriers`. Only the leader has a `link`.
pub fn chain<'scope>(
    chunks: Flow<'scope, RoutedChunk<KeyedBatch>>,
    barriers: Flow<'scope, WriterEvent>,
    context: &Context,
    tables: &WorkerTables,
    link: Option<CoordinatorLink>,
) {
    let scope = chunks.scope();
    let (event_loop, events) = scope.feedback(1);
    let shuffled = shuffle::shuffle(chunks, context);
    let bucket_assigner::AssignerFlows { assigned, reports, snapshots } =
        bucket_assigner::bucket_assigner(shuffled, events.clone(), context, tables.clone());
    let written = stream_writer::stream_writer(assigned, events, context, tables.clone());

    let (result_loop, results) = scope.feedback(1);
    let (announced, tasks) =
        coordinator::coordinator(scope, [barriers, reports, written], snapshots, results, context, link);
    announced.connect_loop(event_loop);
    table_services(tasks, context, LEADER).connect_loop(result_loop);
}

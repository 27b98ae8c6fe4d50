//! The write path, from keyed rows to commits.
//!
//! ```text
//! shuffle ═▶ bucket assigner ═▶ stream writer ─▶ coordinator ─▶ compactors, cleaner, archiver
//!                ▲  ▲                 ▲               │
//!  index bootstrap  └─────────────────┴─── events ────┘
//! ```
//!
//! One chain of operators serves all tables of a source. A failure is a message of the checkpoint it
//! happened in. It reaches the coordinator before that checkpoint's barrier does, so that checkpoint is
//! never committed to that table, while earlier checkpoints and other tables go on.

mod adoption;
mod assigner;
mod bootstrap;
mod buffer;
mod bulk;
mod coordinator;
mod deduplicate;
mod fill_unchanged;
mod flush;
mod held;
mod index;
mod key_set;
mod keyed;
mod messages;
mod open;
mod placement;
mod publisher;
mod shuffle;
mod spec;
mod stored_rows;
mod stream_writer;
mod table_coordinator;
mod truncate;
mod unchanged_values;

use std::sync::Arc;

use timely::dataflow::operators::{ConnectLoop, Feedback};

pub use self::fill_unchanged::{fill_unchanged, key_sets};
pub use self::held::{Confirm, Held};
pub use self::key_set::KeySet;
pub use self::keyed::{KeyedBatch, SetAside, Unkeyed};
pub use self::messages::{CoordinatorEvent, Halt, RoutedChunk, TableId, WriterEvent};
pub use self::open::{check, lock, open, preview};
pub use self::publisher::{Epoch, EpochPublisher, Standing};
pub use self::spec::{FileSize, Operation, TableSpec, WriteContext};
pub use self::stored_rows::{StoredRows, row_hashes};
pub use self::unchanged_values::unfillable;
use crate::dataflow::{Context, Flow, Scope};
use crate::service::{Service, service};

/// The tables of one source, by [`TableId`].
pub type Targets = Arc<[Arc<WriteContext>]>;

/// What a source feeds into the chain: its rows, and its reports for the worker that coordinates.
pub type SourceFlows<'scope> = (Flow<'scope, RoutedChunk<KeyedBatch>>, Flow<'scope, WriterEvent>);

/// Builds the chain on one worker. Only the worker `leader` is given the tables it then holds.
pub fn chain<'scope>(
    scope: Scope<'scope>,
    context: &Context,
    targets: &Targets,
    leader: usize,
    held: Vec<Held>,
    source: impl FnOnce(Flow<'scope, CoordinatorEvent>) -> SourceFlows<'scope>,
) {
    let (coordinator_event_loop, coordinator_events) = scope.feedback(1);
    let (routed_chunks, cuts) = source(coordinator_events.clone());
    let stored = bootstrap::index_bootstrap(scope, context, targets);
    let (assigned, refusals) = assigner::bucket_assigner(
        shuffle::shuffle(routed_chunks, context),
        stored,
        coordinator_events.clone(),
        context,
        targets,
        leader,
    );
    let written = stream_writer::stream_writer(assigned, coordinator_events, context, targets, leader);

    let services = [Service::Compactor, Service::Cleaner, Service::Archiver];
    let (result_loops, results): (Vec<_>, Vec<_>) = services.iter().map(|_| scope.feedback(1)).unzip();
    let (announced, jobs) =
        coordinator::coordinator(scope, [cuts, refusals, written], services.into_iter().zip(results), context, held);
    announced.connect_loop(coordinator_event_loop);
    for ((kind, jobs), result_loop) in services.into_iter().zip(jobs).zip(result_loops) {
        service(kind, jobs, context, leader).connect_loop(result_loop);
    }
}

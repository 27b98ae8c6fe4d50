//! The write path, from keyed rows to commits.
//!
//! ```text
//! shuffle ═▶ bucket assigner ═▶ stream writer ─▶ coordinator ─▶ compactors, cleaner, archiver
//!                ▲  ▲                 ▲               │
//!  index bootstrap  └─────────────────┴─── notices ───┘
//! ```
//!
//! One chain of operators serves all tables of a source. A failure is a message of the checkpoint it
//! happened in. It reaches the coordinator before that checkpoint's barrier does, so that checkpoint is
//! never committed to that table, while earlier checkpoints and other tables go on.

mod adoption;
mod announcer;
mod assigner;
mod backfill;
mod bootstrap;
mod buffer;
mod bulk;
mod coordinator;
mod flush;
mod gaps;
mod held;
mod index;
mod keyed;
mod messages;
mod net;
mod open;
mod placement;
mod roll;
mod shuffle;
mod spec;
mod stored_rows;
mod stream_writer;
mod table_coordinator;
mod truncate;

use std::sync::Arc;

use timely::dataflow::operators::{ConnectLoop, Feedback};

pub use self::announcer::{Announcer, Standing, Wave};
pub use self::backfill::{backfill, rolls};
pub use self::gaps::unfillable;
pub use self::held::{Confirm, Held};
pub use self::keyed::{KeyedBatch, SetAside, Unkeyed};
pub use self::messages::{Halt, Notice, Piece, Report, TableId};
pub use self::open::{check, lock, open, preview};
pub use self::roll::Roll;
pub use self::spec::{FileSize, Operation, TableSpec, Target};
pub use self::stored_rows::{StoredRows, row_hashes};
use crate::dataflow::{Context, Flow, Scope};
use crate::service::{Service, service};

/// The tables of one source, by [`TableId`].
pub type Targets = Arc<[Arc<Target>]>;

/// What a source feeds into the chain: its rows, and its reports for the worker that coordinates.
pub type Feed<'scope> = (Flow<'scope, Piece<KeyedBatch>>, Flow<'scope, Report>);

/// Builds the chain on one worker. Only the worker `leader` is given the tables it then holds.
pub fn chain<'scope>(
    scope: Scope<'scope>,
    context: &Context,
    targets: &Targets,
    leader: usize,
    held: Vec<Held>,
    source: impl FnOnce(Flow<'scope, Notice>) -> Feed<'scope>,
) {
    let (notice_loop, notices) = scope.feedback(1);
    let (pieces, cuts) = source(notices.clone());
    let stored = bootstrap::index_bootstrap(scope, context, targets);
    let (assigned, refusals) =
        assigner::bucket_assigner(shuffle::shuffle(pieces, context), stored, notices.clone(), context, targets, leader);
    let written = stream_writer::stream_writer(assigned, notices, context, targets, leader);

    let services = [Service::Compactor, Service::Cleaner, Service::Archiver];
    let (result_loops, results): (Vec<_>, Vec<_>) = services.iter().map(|_| scope.feedback(1)).unzip();
    let (announced, jobs) =
        coordinator::coordinator(scope, [cuts, refusals, written], services.into_iter().zip(results), context, held);
    announced.connect_loop(notice_loop);
    for ((kind, jobs), result_loop) in services.into_iter().zip(jobs).zip(result_loops) {
        service(kind, jobs, context, leader).connect_loop(result_loop);
    }
}

//! Stages: tables that a query defines.
//!
//! A stage is a source of one table. It runs in rounds like any other, and each round begins by computing the
//! query and writing how that differs from the table. This one routine serves after a crash, an edit of the query,
//! a restored input and a request for repair, so no state is stored.

mod epoch_tracker;
mod feed;
mod inputs;
mod pass;
mod registrations;
pub mod repair;
pub mod verify;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::epoch_tracker::Turn;
pub use self::epoch_tracker::{EpochTracker, TableSnapshot};
use self::feed::{StageFeed, StageStart};
use self::inputs::InputReader;
pub use self::inputs::POSITION;
pub use self::registrations::ReaderRegistrations;
use super::decode::{Redaction, Route};
use super::round::{Round, publisher, relock};
use super::{Rounds, upkeep};
use crate::base::error::{Error, Result};
use crate::dataflow::{Flag, all_workers};
use crate::hudi::table::Table;
use crate::pipeline::{FollowedSource, Stage, StageInput, StagePlan};
use crate::source::SourceDriver;
use crate::write::{self, Held};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

fn orphaned(input: &str) -> Error {
    Error::Refused(format!("its input {input} has stopped"))
}

/// Waits until the stage's inputs are at one position, and plans its query for the columns that they have then.
/// `None` if the job ends first.
pub(super) fn open(
    rounds: &mut Rounds,
    plan: &StagePlan,
    registrations: &Arc<Mutex<ReaderRegistrations>>,
) -> Result<Option<Round>> {
    let (epoch_tracker, name) = (rounds.epoch_tracker.clone(), &plan.name);
    epoch_tracker.rewind(name);
    let (epoch, snapshots) = loop {
        match epoch_tracker.next(name, POLL_INTERVAL) {
            Turn::Take(epoch, snapshots) => break (epoch, snapshots),
            Turn::Wait if !rounds.stop.is_raised() => {}
            Turn::Wait | Turn::Over => return Ok(None),
            Turn::Orphaned(input) => return Err(orphaned(&input)),
        }
    };
    registrations.lock().stake(&snapshots);
    let read = |(origin, snapshot): (&StageInput, TableSnapshot)| {
        InputReader::new(origin.clone(), snapshot, epoch_tracker.columns(origin))
    };
    let inputs = plan.inputs.iter().zip(snapshots).map(read).collect::<Result<Vec<_>>>()?;
    let Stage { spec, program } = plan.plan(&inputs.iter().map(InputReader::input).collect::<Vec<_>>())?;
    let (lock, summary) = (relock(&spec)?, rounds.summary(name, spec.storage.root()));
    let (target, mut ledger) = write::open(spec, lock, &rounds.job.clock, all_workers(rounds.workers))?;
    // A source that fed the table before no longer has any of its rows in it.
    ledger.progress.positions.retain(|source, _| source == POSITION);
    let position = ledger.progress.positions.get(POSITION).filter(|_| !target.is_retyped).cloned();
    let mut held = vec![Held::new(target, ledger, POSITION.to_owned(), Box::new(|_| Ok(())), upkeep::answer, summary)];
    let (target, publisher) =
        (held[0].target.clone(), publisher(&epoch_tracker, &mut held, |name| StageInput::Stage(name.to_owned())));
    let route = Route::unchanged(target.schema.columns())?;
    let feed = StageFeed::new(
        StageStart { epoch_tracker, program, target, position, epoch, inputs, registrations: registrations.clone() },
        rounds.workers,
        &rounds.budget,
    )?;
    let driver = SourceDriver {
        feed: Box::new(feed),
        checkpointing: rounds.checkpointing,
        data_tables: 1,
        is_bulk_load: false,
        publisher,
        lag_tracker: rounds.lag_tracker(&held),
    };
    Round::new(rounds, name.clone(), driver, held, vec![route], Redaction::default()).map(Some)
}

fn foreign_snapshot(followed: &FollowedSource) -> Result<TableSnapshot> {
    let table = Table::open(&followed.storage)?;
    Ok(TableSnapshot { is_append_only: table.config.keeps_every_row(), table: Arc::new(table) })
}

/// Announces the commits of a `hudi` source that queries read.
pub(super) fn follow(followed: &FollowedSource, epoch_tracker: &EpochTracker, once: bool, stop: &Flag) -> Result<()> {
    loop {
        match foreign_snapshot(followed) {
            Err(error) if error.is_outage() && !once => log::warn!("{error}; trying again"),
            snapshot => epoch_tracker.publish(None, vec![(followed.origin.clone(), Some(snapshot?))]),
        }
        if once || stop.is_raised_within(followed.check_interval) {
            return Ok(());
        }
    }
}

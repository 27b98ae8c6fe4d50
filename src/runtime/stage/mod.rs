//! Stages: tables that a query defines.
//!
//! A stage is a source of one table. It runs in rounds like any other, and each round begins by computing the
//! query and writing how that differs from the table. This one routine serves after a crash, an edit of the query,
//! a restored input and a request for repair, so no state is stored.

mod board;
mod claims;
mod feed;
mod inputs;
mod pass;
pub mod repair;
pub mod verify;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::board::Turn;
pub use self::board::{Board, Edition};
pub use self::claims::Claims;
use self::feed::{StageFeed, Start};
pub use self::inputs::POSITION;
use self::inputs::Reading;
use super::decode::{Redaction, Route};
use super::round::{Round, announcer, relock};
use super::{Rounds, upkeep};
use crate::dataflow::{Flag, all_workers};
use crate::error::{Error, Result};
use crate::hudi::table::Table;
use crate::pipeline::{Followed, Origin, Stage, StagePlan};
use crate::source::Pump;
use crate::write::{self, Held};

const PATIENCE: Duration = Duration::from_millis(50);

fn orphaned(input: &str) -> Error {
    Error::Refused(format!("its input {input} has stopped"))
}

/// Waits until the stage's inputs are at one position, and plans its query for the columns that they have then.
/// `None` if the job ends first.
pub(super) fn open(rounds: &mut Rounds, plan: &StagePlan, claims: &Arc<Mutex<Claims>>) -> Result<Option<Round>> {
    let (board, name) = (rounds.board.clone(), &plan.name);
    board.rewind(name);
    let (wave, editions) = loop {
        match board.next(name, PATIENCE) {
            Turn::Take(wave, editions) => break (wave, editions),
            Turn::Wait if !rounds.stop.is_raised() => {}
            Turn::Wait | Turn::Over => return Ok(None),
            Turn::Orphaned(input) => return Err(orphaned(&input)),
        }
    };
    claims.lock().stake(&editions);
    let read = |(origin, edition): (&Origin, Edition)| Reading::new(origin.clone(), edition, board.columns(origin));
    let inputs = plan.inputs.iter().zip(editions).map(read).collect::<Result<Vec<_>>>()?;
    let Stage { spec, program } = plan.plan(&inputs.iter().map(Reading::input).collect::<Vec<_>>())?;
    let (lock, summary) = (relock(&spec)?, rounds.summary(name, spec.storage.root()));
    let (target, mut ledger) = write::open(spec, lock, &rounds.job.clock, all_workers(rounds.workers))?;
    // A source that fed the table before no longer has any of its rows in it.
    ledger.progress.positions.retain(|source, _| source == POSITION);
    let position = ledger.progress.positions.get(POSITION).filter(|_| !target.is_retyped).cloned();
    let mut held = vec![Held::new(target, ledger, POSITION.to_owned(), Box::new(|_| Ok(())), upkeep::answer, summary)];
    let (target, announcer) =
        (held[0].target.clone(), announcer(&board, &mut held, |name| Origin::Stage(name.to_owned())));
    let route = Route::unchanged(target.schema.columns())?;
    let feed = StageFeed::new(
        Start { board, program, target, position, wave, inputs, claims: claims.clone() },
        rounds.workers,
        &rounds.budget,
    )?;
    let pump = Pump {
        feed: Box::new(feed),
        checkpointing: rounds.checkpointing,
        data_tables: 1,
        is_bulk_load: false,
        announcer,
        gauge: rounds.gauge(&held),
    };
    Round::new(rounds, name.clone(), pump, held, vec![route], Redaction::default()).map(Some)
}

fn foreign_edition(followed: &Followed) -> Result<Edition> {
    let table = Table::open(&followed.storage)?;
    Ok(Edition { is_append_only: table.config.keeps_every_row(), table: Arc::new(table) })
}

/// Announces the commits of a `hudi` source that queries read.
pub(super) fn follow(followed: &Followed, board: &Board, once: bool, stop: &Flag) -> Result<()> {
    loop {
        match foreign_edition(followed) {
            Err(error) if error.is_outage() && !once => log::warn!("{error}; trying again"),
            edition => board.publish(None, vec![(followed.origin.clone(), Some(edition?))]),
        }
        if once || stop.is_raised_within(followed.check_interval) {
            return Ok(());
        }
    }
}

//! The rounds of one source or stage: one after another, with a growing pause while they fail.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Job;
use super::round::Round;
use super::stage::{self, EpochTracker};
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, Context, Flag};
use crate::pipeline::{FollowedSource, SourcePlan, StagePlan};
use crate::source::{Checkpointing, LagTracker};
use crate::status::{Phase, STAGE, SharedSummary, SourceStatus};
use crate::storage::Stores;
use crate::write::Held;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(15);
/// A round that commits, or lasts this long, was no failed try.
const SOUND_ROUND: Duration = Duration::from_secs(30);
/// A run with `--once` gives up on a server after this many tries, which take about two minutes.
const TRIES_ONCE: u32 = 13;
/// How long a source's other tables run undisturbed before one that storage has stopped is tried again.
pub const FIRST_OUTAGE_PAUSE: Duration = Duration::from_secs(2);
const LAST_OUTAGE_PAUSE: Duration = Duration::from_secs(300);
const WATCH_PERIOD: Duration = Duration::from_millis(200);
/// How often a source that has no table yet is looked at.
const EMPTY_PERIOD: Duration = Duration::from_secs(2);

/// What the rounds of one source or stage have in common.
pub struct Rounds<'a> {
    pub job: &'a Job,
    pub checkpointing: Checkpointing,
    pub workers: usize,
    pub budget: Arc<Budget>,
    pub epoch_tracker: Arc<EpochTracker>,
    pub stores: Stores,
    pub outage_pause: Duration,
    /// Raised with the job's, and by a fault of lakerace's own.
    pub stop: Flag,
    /// Raised once the source has left a value out as unchanged.
    pub needs_fill_unchanged: Flag,
    pub source_status: Arc<SourceStatus>,
}

impl Rounds<'_> {
    /// The summary of a table that is being opened, without the error of an earlier round.
    pub fn summary(&self, name: &str, root: &str) -> SharedSummary {
        let shared = self.source_status.table(name);
        let summary = &mut *shared.lock();
        (summary.root, summary.error) = (root.to_owned(), None);
        shared.clone()
    }

    pub fn lag_tracker(&self, held: &[Held]) -> LagTracker {
        LagTracker::new(self.source_status.clone(), held.iter().map(|held| held.summary.clone()).collect())
    }

    fn commits(&self) -> u64 {
        self.source_status.tables().iter().map(|summary| summary.lock().commits).sum()
    }

    pub fn fail(&self, name: &str, error: &Error) {
        let shared = self.source_status.table(name);
        let mut summary = shared.lock();
        let reason = error.to_string();
        // Each round finds the same fault again.
        if summary.error.as_ref() != Some(&reason) || error.is_outage() {
            summary.stop(&reason, error.is_outage());
        }
    }

    fn is_stage(&self) -> bool {
        self.source_status.kind == STAGE
    }

    fn give_up(&self, reason: &Error) {
        if self.is_stage() {
            return self.fail(&self.source_status.name, reason);
        }
        log::error!(event = "stop", source = &*self.source_status.name; "{reason}");
        self.source_status.enter(Phase::Stopped(reason.to_string()));
    }

    /// Says whose round has ended.
    fn blame(&self, error: Error) -> Error {
        let name = &self.source_status.name;
        match error {
            error if !self.is_stage() => error.in_source(name),
            Error::Changed(why) => Error::Changed(format!("{name}: {why}")),
            Error::Unavailable(why) => Error::Unavailable(format!("{name}: {why}")),
            error => error,
        }
    }

    /// A reason for another round, if storage has stopped a table of a job that runs on.
    fn outage(&self) -> Option<Error> {
        let table =
            self.source_status.tables().into_iter().find(|table| table.lock().has_outage).filter(|_| !self.job.once)?;
        Some(Error::Unavailable(format!("storage has stopped the table {}", table.lock().name)))
    }

    /// There is no `first` round if the source's tables changed while it was opened.
    pub fn run_source(mut self, mut first: Option<Round>, renew: impl Fn() -> Result<SourcePlan>) -> Result<()> {
        self.run(|rounds| first.take().map_or_else(|| Round::open(rounds, renew()?, None), Ok).map(Some))?;
        self.epoch_tracker.end_source(&self.source_status.name);
        Ok(())
    }

    pub fn follow(self, followed: &FollowedSource) {
        self.source_status.enter(Phase::Running);
        match stage::follow(followed, &self.epoch_tracker, self.job.once, &self.stop) {
            Ok(()) => self.source_status.enter(Phase::Ended),
            Err(error) => self.give_up(&error.in_source(followed.origin.name())),
        }
        self.epoch_tracker.end_source(&self.source_status.name);
    }

    pub fn run_stage(mut self, plan: &StagePlan) -> Result<()> {
        let (registrations, table) =
            (Arc::new(Mutex::new(stage::ReaderRegistrations::new(plan))), self.source_status.table(&plan.name));
        self.run(|rounds| stage::open(rounds, plan, &registrations))?;
        let has_failed = table.lock().error.is_some();
        if let Some(root) =
            self.epoch_tracker.missing_root(&plan.name).filter(|_| !has_failed && !self.stop.is_raised())
        {
            log::warn!(
                "{}: it is not up to date, because {} has stopped, is still to come, or is behind",
                plan.name,
                root.name()
            );
        }
        self.epoch_tracker.end_stage(&plan.name, has_failed);
        Ok(())
    }

    /// Only a fault of lakerace's own is an error. Any other is in the status. `open` gives `None` at the end.
    fn run(&mut self, mut open: impl FnMut(&mut Self) -> Result<Option<Round>>) -> Result<()> {
        let (mut failures, mut last_reason, stop) = (0, String::new(), self.stop.clone());
        let fatal = loop {
            // A table that the source no longer has is no reason for further rounds.
            self.source_status.tables().iter().for_each(|summary| summary.lock().has_outage = false);
            let next = open(self);
            let (began, commits) = (Instant::now(), self.commits());
            if let Ok(Some(_)) = next {
                self.source_status.enter(Phase::Running);
            }
            let reason = match next {
                Ok(None) => break None,
                Ok(Some(round)) if round.is_empty() && !self.job.once => None,
                Ok(Some(round)) => match self.run_round(round)? {
                    Some(reason) => Some(self.blame(reason)),
                    None => break None,
                },
                Err(error) if self.is_stage() => Some(self.blame(error)),
                Err(error) => Some(error),
            };
            if began.elapsed() > SOUND_ROUND || self.commits() > commits {
                (failures, last_reason) = (0, String::new());
            }
            let pause = match reason {
                _ if stop.is_raised() => break None,
                None => EMPTY_PERIOD,
                Some(Error::Changed(what)) if what != last_reason => {
                    let consequence = if self.is_stage() { "its query is computed" } else { "its tables are opened" };
                    log::info!("{what}, so {consequence} again");
                    last_reason = what;
                    Duration::ZERO
                }
                Some(reason) => {
                    failures += 1;
                    if !(reason.is_interruption() || (reason.is_outage() && !self.job.once))
                        || (self.job.once && failures > TRIES_ONCE)
                    {
                        break Some(reason);
                    }
                    let pause = FIRST_RETRY.saturating_mul(1 << (failures - 1).min(16)).min(LAST_RETRY);
                    log::warn!("{reason}; trying again in {:.1} s", pause.as_secs_f64());
                    self.source_status.enter(Phase::Retrying(reason.to_string()));
                    pause
                }
            };
            if stop.is_raised_within(pause) {
                break None;
            }
        };
        self.source_status.enter(Phase::Ended);
        fatal.iter().for_each(|reason| self.give_up(reason));
        Ok(())
    }

    /// Returns why the round was interrupted, if it was.
    fn run_round(&mut self, round: Round) -> Result<Option<Error>> {
        let is_over = Flag::default();
        let interruption = Context::with(
            &self.budget,
            self.source_status.meter.clone(),
            self.workers,
            self.stop.inner(),
            |context| {
                std::thread::scope(|scope| {
                    let watcher = scope.spawn(|| self.watch(context, &is_over));
                    let outcome = round.run(context);
                    is_over.raise();
                    watcher.thread().unpark();
                    outcome.map(|()| context.interruption.clone())
                })
            },
        )?;
        self.outage_pause =
            if self.outage().is_some() { LAST_OUTAGE_PAUSE.min(self.outage_pause * 2) } else { FIRST_OUTAGE_PAUSE };
        Ok(interruption.lock().take().or_else(|| self.outage()))
    }

    /// Ends the job if it has been taken over, and the round if a table is due for another try.
    fn watch(&self, context: &Context, is_over: &Flag) {
        let mut sound_at = Instant::now();
        while !is_over.is_raised() {
            if self.stores.lost().is_some() {
                self.stop.raise();
            }
            match self.outage() {
                Some(reason) if sound_at.elapsed() >= self.outage_pause => context.interrupt(reason),
                Some(_) => {}
                None => sound_at = Instant::now(),
            }
            std::thread::park_timeout(WATCH_PERIOD);
        }
    }
}

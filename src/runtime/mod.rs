//! Runs a plan: each source on its own, in one round after another, under one memory budget.

mod decode;
mod delete;
mod round;
#[cfg(test)]
mod simulation;
pub mod upkeep;
pub mod verify;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::round::Round;
use crate::dataflow::{Budget, Context, Flag};
use crate::error::{Error, Result};
use crate::hudi::progress::{Position, Progress};
use crate::hudi::table::Table;
use crate::pipeline::{Input, Plan, SourcePlan, TablePlan};
use crate::source::Checkpointing;
use crate::source::database::{Consumer, Replica};
use crate::storage::Clock;
use crate::write::{self, Summary, TableSpec};

/// The allocator keeps freed memory for each thread, so idle threads are not kept.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(15);
/// A round that commits, or lasts this long, was no failed try.
const SOUND_ROUND: Duration = Duration::from_secs(30);
/// A run with `--once` gives up on a server after this many tries, which take about two minutes.
const TRIES_ONCE: u32 = 13;
/// How often a source that has no table yet is looked at.
const EMPTY_PERIOD: Duration = Duration::from_secs(2);

pub struct Job {
    /// End with what the sources hold now.
    pub once: bool,
    pub stop: Flag,
    pub clock: Clock,
}

pub struct TableOutcome {
    pub name: String,
    /// Empty if it was never opened.
    pub root: String,
    pub summary: Summary,
}

/// Checks that the sources can be read and that the plan fits its existing tables. Writes nothing.
pub fn check(plan: &Plan, once: bool) -> Result<()> {
    for source in &plan.sources {
        let checked = match &source.input {
            Some(Input::Records(records)) => records.check(once),
            Some(Input::Database(database)) => {
                let consumers = source.tables.iter().map(|table| consumer(&**database, &source.name, table));
                database.check(&consumers.collect::<Result<Vec<_>>>()?)
            }
            None => Ok(()),
        };
        checked.map_err(|error| error.in_source(&source.name))?;
        source.specs().try_for_each(|spec| write::check(spec).map(drop))?;
    }
    Ok(())
}

fn stored_position(spec: &TableSpec, source: &str) -> Result<Option<Position>> {
    let Some(table) = Table::open_if_exists(&spec.storage)? else { return Ok(None) };
    Ok(Progress::load(&table)?.1.positions.remove(source))
}

/// A table as it is stored now.
fn consumer(database: &dyn Replica, source: &str, table: &TablePlan) -> Result<Consumer> {
    Ok(table.consumer(&database.tables()[table.source_table], stored_position(&table.spec, source)?))
}

/// What one source's rounds have in common.
struct Rounds<'a> {
    job: &'a Job,
    checkpointing: Checkpointing,
    workers: usize,
    /// Raised once the source has left a value out as unchanged.
    needs_backfill: Flag,
    /// Each table's name, folder and summary.
    tables: Vec<(String, String, Arc<Mutex<Summary>>)>,
}

impl Job {
    /// A table that fails is reported in its outcome; the others go on.
    pub fn run(&self, plan: Plan) -> Result<Vec<TableOutcome>> {
        check(&plan, self.once)?;
        let Plan { checkpointing, workers, memory, sources, .. } = plan;
        let lock = |source: &SourcePlan| source.specs().map(write::lock).collect();
        let locks = sources.iter().map(lock).collect::<Result<Vec<Vec<_>>>>()?;
        let open = |(source, locks): (SourcePlan, _)| {
            let mut rounds =
                Rounds { job: self, checkpointing, workers, needs_backfill: Flag::default(), tables: Vec::new() };
            Ok((source.name.clone(), source.renewal(), Round::open(&mut rounds, source, Some(locks))?, rounds))
        };
        let first_rounds = sources.into_iter().zip(locks).map(open).collect::<Result<Vec<_>>>()?;

        let (budget, stop) = (Budget::new(memory, workers), self.stop.inner());
        let outcomes = std::thread::scope(|scope| {
            let threads: Vec<_> = first_rounds
                .into_iter()
                .map(|(name, renew, first, rounds)| {
                    let (budget, stop) = (&budget, &stop);
                    scope.spawn(move || rounds.run(&name, first, renew, budget, stop).inspect_err(|_| stop.raise()))
                })
                .collect();
            let join = |thread: std::thread::ScopedJoinHandle<_>| thread.join().unwrap_or_else(|_| Err(panicked()));
            threads.into_iter().map(join).collect::<Result<Vec<Vec<_>>>>()
        });
        Ok(outcomes?.into_iter().flatten().collect())
    }
}

fn panicked() -> Error {
    Error::internal("a worker panicked; what was committed is intact")
}

impl Rounds<'_> {
    /// The table's summary, without the error of an earlier round.
    fn summary(&mut self, name: &str, root: &str) -> Arc<Mutex<Summary>> {
        let known = self.tables.iter().position(|(other, ..)| other == name).unwrap_or_else(|| {
            self.tables.push((name.to_owned(), root.to_owned(), Arc::default()));
            self.tables.len() - 1
        });
        self.tables[known].2.lock().error = None;
        self.tables[known].2.clone()
    }

    fn commits(&self) -> u64 {
        self.tables.iter().map(|(.., summary)| summary.lock().commits).sum()
    }

    fn fail(&mut self, name: &str, error: &Error) {
        log::error!("the table {name} has stopped: {error}");
        self.summary(name, "").lock().error = Some(error.to_string());
    }

    /// Only a fault of lakerace's own is an error. Any other is in the outcomes.
    fn run(
        mut self,
        source: &str,
        first: Round,
        renew: impl Fn() -> Result<SourcePlan>,
        budget: &Arc<Budget>,
        stop: &Flag,
    ) -> Result<Vec<TableOutcome>> {
        let (mut next, mut failures, mut last_reason) = (Ok(first), 0, String::new());
        loop {
            let (began, commits) = (Instant::now(), self.commits());
            let reason = match next {
                Ok(round) if round.is_empty() && !self.job.once => None,
                Ok(round) => match self.run_round(round, budget, stop)? {
                    Some(reason) => Some(reason.in_source(source)),
                    None => break,
                },
                Err(error) => Some(error),
            };
            if began.elapsed() > SOUND_ROUND || self.commits() > commits {
                (failures, last_reason) = (0, String::new());
            }
            let pause = match reason {
                _ if stop.is_raised() => break,
                None => EMPTY_PERIOD,
                Some(Error::Changed(what)) if what != last_reason => {
                    log::info!("{what}, so its tables are opened again");
                    last_reason = what;
                    Duration::ZERO
                }
                Some(reason) => {
                    failures += 1;
                    if !reason.is_interruption() || (self.job.once && failures > TRIES_ONCE) {
                        log::error!("{reason}");
                        self.summary(source, "").lock().error = Some(reason.to_string());
                        break;
                    }
                    let pause = FIRST_RETRY.saturating_mul(1 << (failures - 1).min(16)).min(LAST_RETRY);
                    log::warn!("{reason}; trying again in {:.1} s", pause.as_secs_f64());
                    pause
                }
            };
            if stop.is_raised_within(pause) {
                break;
            }
            next = renew().and_then(|plan| Round::open(&mut self, plan, None));
        }
        let outcome = |(name, root, summary): (_, _, Arc<Mutex<Summary>>)| TableOutcome {
            name,
            root,
            summary: summary.lock().clone(),
        };
        Ok(self.tables.into_iter().map(outcome).collect())
    }

    /// Returns why the round was interrupted, if it was.
    fn run_round(&self, round: Round, budget: &Arc<Budget>, stop: &Flag) -> Result<Option<Error>> {
        let tasks = tokio::runtime::Builder::new_current_thread()
            .thread_name("task")
            .max_blocking_threads(4096)
            .thread_keep_alive(IDLE_THREAD_LIFE)
            .build()
            .map_err(Error::internal)?;
        let (runtime, budget) = (tasks.handle().clone(), budget.clone());
        let context = Context { runtime, budget, stop: stop.inner(), interruption: Arc::default() };
        let outcome = round.run(self.workers, &context);
        // Waits for the last tasks, which hold the tables' locks.
        drop(tasks);
        outcome.map(|()| context.interruption.lock().take())
    }
}

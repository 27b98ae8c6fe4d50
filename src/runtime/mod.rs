//! Runs a plan: each source and each stage on its own, in one round after another, under one memory budget.

mod decode;
mod delete;
mod division;
mod round;
mod rounds;
#[cfg(test)]
mod simulation;
pub mod stage;
pub mod upkeep;
pub mod verify;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use self::round::Round;
use self::rounds::Rounds;
use self::stage::EpochTracker;
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::{Cluster, Invitation, Membership, Role};
use crate::dataflow::{Budget, Flag, panicked};
use crate::hudi::progress::{Position, Progress};
use crate::hudi::table::Table;
use crate::pipeline::{Plan, SourceInput, SourcePlan, StageInput, TablePlan};
use crate::source::database::{Consumer, Replica};
use crate::sql::View;
use crate::status::{self, STAGE, Status};
use crate::write::{self, TableSpec};

pub struct Job {
    /// End with what the sources hold now.
    pub once: bool,
    pub stop: Flag,
    pub clock: Clock,
    pub status: Arc<Status>,
}

/// How often a source is planned again because DDL comes between its plan and its check.
const MAX_RENEWALS: usize = 20;

/// Checks that the sources can be read and that the plan fits its existing tables. Writes nothing.
pub fn check(plan: &mut Plan, once: bool) -> Result<()> {
    for source in &mut plan.sources {
        let mut renewals = 0;
        while let Err(error) = check_source(source, once) {
            if !matches!(error, Error::Changed(_)) || renewals == MAX_RENEWALS {
                return Err(error.in_source(&source.name));
            }
            let renew = source.renewal();
            *source = renew()?;
            renewals += 1;
        }
    }
    plan.specs().try_for_each(|spec| write::check(spec).map(drop))
}

fn check_source(source: &SourcePlan, once: bool) -> Result<()> {
    match &source.input {
        Some(SourceInput::Records(records)) => records.check(once),
        Some(SourceInput::Database(database)) => {
            let consumers = source.tables.iter().map(|table| consumer(&**database, &source.name, table));
            database.check(&consumers.collect::<Result<Vec<_>>>()?)
        }
        None => Ok(()),
    }
}

fn stored_position(spec: &TableSpec, source: &str) -> Result<Option<Position>> {
    let Some(table) = Table::open_if_exists(&spec.storage)? else { return Ok(None) };
    Ok(Progress::load(&table)?.1.positions.remove(source))
}

/// A table as it is stored now.
fn consumer(database: &dyn Replica, source: &str, table: &TablePlan) -> Result<Consumer> {
    Ok(table.consumer(&database.tables()[table.source_table], stored_position(&table.spec, source)?))
}

impl Job {
    pub fn new(once: bool, stop: Flag) -> Self {
        Self { once, stop, clock: Clock::system(), status: Arc::default() }
    }

    /// A table that fails stops alone, and is named in the error when the others have ended.
    pub fn run(&self, plan: Plan) -> Result<()> {
        let budget = self.budget(&plan);
        self.run_sources_and_stages(plan, budget).and_then(|()| self.status.outcome())
    }

    fn budget(&self, plan: &Plan) -> Arc<Budget> {
        self.status.planned.get_or_init(|| (plan.name.clone(), Budget::new(plan.memory, plan.workers))).1.clone()
    }

    /// Runs this process's part. Its status has the tables that it leads.
    pub fn run_in_cluster(&self, mut plan: Plan, membership: &Membership) -> Result<()> {
        let budget = self.budget(&plan);
        plan.stores.open_for_remote_workers(|| Cluster::get().is_some_and(Cluster::is_in_touch));
        let remote_worker = |invitation: Invitation, budget: &Arc<Budget>| match invitation.role {
            Role::Chain => round::run_remote_workers(&invitation, budget),
            Role::View => View::run_remote_workers(&invitation, budget),
        };
        let Some(cluster) = Cluster::join(membership, &budget, &self.stop, remote_worker)? else { return Ok(()) };
        division::divide(&mut plan, membership.process, membership.hosts.len());
        let outcome = self.run_sources_and_stages(plan, budget).inspect_err(|_| self.stop.raise());
        cluster.finish(outcome.and_then(|()| self.status.outcome()))
    }

    /// What stops only some tables is no error.
    fn run_sources_and_stages(&self, mut plan: Plan, budget: Arc<Budget>) -> Result<()> {
        check(&mut plan, self.once)?;
        let checkpointing = plan.checkpointing(self.once);
        let Plan { workers, sources, stages, followed, stores, .. } = plan;
        let lock = |source: &SourcePlan| source.specs().map(|spec| write::lock(&spec.storage)).collect();
        let locks = sources.iter().map(lock).collect::<Result<Vec<Vec<_>>>>()?;
        // A stage takes its lock once its inputs are ready, but a second writer should be told at once.
        stages.iter().try_for_each(|stage| write::lock(&stage.storage).map(drop))?;
        let epoch_tracker =
            EpochTracker::new(stages.iter().map(|stage| (stage.name.clone(), stage.inputs.clone())), self.once);
        let stop = self.stop.inner();
        let rounds = |name: &str, kind, inputs| Rounds {
            job: self,
            checkpointing,
            workers,
            budget: budget.clone(),
            epoch_tracker: epoch_tracker.clone(),
            stores: stores.clone(),
            outage_pause: rounds::FIRST_OUTAGE_PAUSE,
            stop: stop.clone(),
            needs_fill_unchanged: Flag::default(),
            source_status: self.status.add_source_status(name, kind, inputs),
        };
        let mut tasks: Vec<Box<dyn FnOnce() -> Result<()> + Send>> = Vec::new();
        for (source, locks) in sources.into_iter().zip(locks) {
            let (mut rounds, renew) = (rounds(&source.name, source.kind, Vec::new()), source.renewal());
            let first = match Round::open(&mut rounds, source, Some(locks)) {
                Ok(round) => Some(round),
                Err(Error::Changed(_)) => None,
                Err(error) => return Err(error),
            };
            tasks.push(Box::new(move || rounds.run_source(first, renew)));
        }
        for followed in &followed {
            let rounds = rounds(followed.origin.source().unwrap_or_default(), "hudi", Vec::new());
            tasks.push(Box::new(move || {
                rounds.follow(followed);
                Ok(())
            }));
        }
        for stage in &stages {
            let rounds = rounds(&stage.name, STAGE, stage.inputs.iter().map(shown_input).collect());
            tasks.push(Box::new(move || rounds.run_stage(stage)));
        }
        self.status.has_begun.raise();
        let outcome = std::thread::scope(|scope| {
            // Whatever waits for a task that has broken down must end too.
            let guarded = |task| {
                catch_unwind(AssertUnwindSafe(task))
                    .unwrap_or_else(|_| Err(panicked()))
                    .inspect_err(|_: &Error| stop.raise())
            };
            let threads: Vec<_> = tasks.into_iter().map(|task| scope.spawn(move || guarded(task))).collect();
            let outcomes = threads.into_iter().map(|thread| thread.join().unwrap_or_else(|_| Err(panicked())));
            outcomes.fold(Ok(()), Result::and)
        });
        stores.lost().map_or(outcome, Err)
    }
}

fn shown_input(origin: &StageInput) -> status::InputName {
    match origin {
        StageInput::Hudi { follower, .. } => status::InputName::Source(follower.clone()),
        _ => status::InputName::Table(origin.name().to_owned()),
    }
}

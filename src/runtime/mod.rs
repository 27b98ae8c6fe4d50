//! Runs a plan: each source and stage on its own, on workers that last as long as the job, under one memory budget.

mod catalog_sync;
mod chain;
mod check;
mod decode;
mod delete;
mod division;
mod driver;
pub mod erase;
mod lifecycle;
mod lineage;
mod load_rejects;
mod message_migration;
mod migration;
mod open;
mod pacing;
mod rebalancer;
mod rebuild;
mod rejects;
mod reload;
pub mod replay;
mod scan_source;
#[cfg(test)]
mod simulation;
mod source;
mod stage;
mod standby;
mod supervisor;
pub mod upkeep;
pub mod verify;
mod watcher;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::chain::{WriteDataflow, WritePool};
pub use self::check::{check, check_catalogs};
use self::pacing::LoadPacing;
pub use self::reload::Reloader;
use self::supervisor::Supervisor;
use self::watcher::Watcher;
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::dataflow::cluster::{Cluster, Invitation, Membership, RemoteWork, Role};
use crate::dataflow::{Budget, Context, TaskPool, WorkerPool};
use crate::pipeline::Plan;
use crate::publish::Targets;
use crate::source::Checkpointing;
use crate::sql::{QueryPool, ViewDataflow};
use crate::stage::EpochTracker;
use crate::status::Status;

/// One run of a pipeline.
pub struct Job {
    /// End with what the sources hold now.
    pub once: bool,
    pub stop: Flag,
    pub clock: Clock,
    pub status: Arc<Status>,
    /// Set if it takes up edits of its pipeline.
    pub reloader: Option<Reloader>,
}

/// What the sources and stages of a job share.
struct Resources {
    once: bool,
    clock: Clock,
    /// Raised with the job's, and by what ends the job.
    stop: Flag,
    checkpointing: Mutex<Checkpointing>,
    targets: Targets,
    write_pool: WritePool,
    query_pool: QueryPool,
    epoch_tracker: Arc<EpochTracker>,
    watcher: Watcher,
    load_pacing: LoadPacing,
    next_table_id: AtomicU64,
    /// A stage that computes its whole query has threads of its own that read, so only a few do at once.
    first_passes: Arc<Semaphore>,
}

impl Job {
    /// A job on the system's clock, which takes up no edits.
    pub fn new(once: bool, stop: Flag) -> Self {
        Self { once, stop, clock: Clock::system(), status: Arc::default(), reloader: None }
    }

    /// A table that fails stops alone. Unless it has gone on since, it is named in the error when the job ends.
    pub fn run(&self, plan: Plan) -> Result<()> {
        let budget = self.budget(&plan);
        self.run_sources_and_stages(plan, budget).and_then(|()| self.status.outcome())
    }

    fn budget(&self, plan: &Plan) -> Arc<Budget> {
        self.status.planned.get_or_init(|| (plan.name.clone(), plan.budget())).1.clone()
    }

    /// Runs this process's part. Its status has the tables that it leads.
    pub fn run_in_cluster(&self, mut plan: Plan, membership: &Membership) -> Result<()> {
        let budget = self.budget(&plan);
        plan.stores.open_for_remote_workers(|| Cluster::get().is_some_and(Cluster::is_in_touch));
        decode::prepare(&plan, self.once);
        let work = RemoteWork { join_pool, fetch: decode::fetch_for };
        let Some(cluster) = Cluster::join(membership, &budget, &self.stop, work)? else { return Ok(()) };
        division::divide(&mut plan, membership.process, membership.hosts.len());
        let outcome = self.run_sources_and_stages(plan, budget).inspect_err(|_| self.stop.raise());
        let outcome = cluster.finish(outcome.and_then(|()| self.status.outcome()));
        decode::close_readers();
        let (records, bytes) = (decode::records_decoded(), cluster.bytes_sent());
        log::info!(event = "cluster", records, bytes; "it has decoded {records} records for the others, and sent them {bytes} bytes");
        outcome
    }

    /// What stops only some tables is no error.
    fn run_sources_and_stages(&self, mut plan: Plan, budget: Arc<Budget>) -> Result<()> {
        check::check_start(&mut plan, self.once)?;
        let resources = Arc::new(Resources {
            once: self.once,
            clock: self.clock.clone(),
            stop: self.stop.inner(),
            checkpointing: Mutex::new(plan.checkpointing(self.once)),
            targets: plan.targets.clone(),
            write_pool: WorkerPool::new(plan.workers),
            query_pool: WorkerPool::new(plan.workers),
            epoch_tracker: EpochTracker::new(self.once),
            watcher: Watcher::new(),
            load_pacing: LoadPacing::default(),
            next_table_id: AtomicU64::new(0),
            first_passes: Arc::new(Semaphore::new(TaskPool::Stage.threads())),
        });
        let stores = plan.stores.clone();
        let outcome = Supervisor::new(self, &resources, budget, &plan).and_then(|supervisor| supervisor.run(plan));
        resources.write_pool.shut_down();
        resources.query_pool.shut_down();
        stores.lost().map_or(outcome, Err)
    }
}

/// Does this process's part in a pool that another leads.
fn join_pool(invitation: Invitation, budget: &Arc<Budget>) -> Result<()> {
    let context =
        Context { budget: budget.clone(), meter: Arc::default(), workers: invitation.workers, stop: Flag::default() };
    match invitation.role {
        Role::Write => WorkerPool::<WriteDataflow>::join(&invitation, &context),
        Role::Query => WorkerPool::<ViewDataflow>::join(&invitation, &context),
    }
}

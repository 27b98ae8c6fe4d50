//! Runs a plan: opens its tables, builds one dataflow for each source on every worker, and waits for them.

mod decode;
mod delete;
#[cfg(test)]
mod simulation;
pub mod upkeep;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::decode::Route;
use crate::dataflow::{Budget, Context, Flag};
use crate::error::{Error, Result};
use crate::hudi::progress::Position;
use crate::pipeline::{Plan, SourcePlan};
use crate::source::{Checkpointing, Cursor, Pump, source};
use crate::storage::{Clock, Lock};
use crate::write::{self, Held, Summary, Targets};

/// How long an idle worker sleeps before it checks that the others are alive.
const WATCH_PERIOD: Duration = Duration::from_millis(500);

/// The allocator keeps freed memory for each thread, so idle threads are not kept.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(20);

pub struct Job {
    /// End with what the sources hold now.
    pub once: bool,
    pub stop: Flag,
    pub clock: Clock,
}

pub struct TableOutcome {
    pub name: String,
    pub root: String,
    pub summary: Summary,
}

/// One source and its tables, ready to run.
struct Chain {
    name: String,
    targets: Targets,
    routes: Arc<[Route]>,
    /// Taken by the worker that leads the chain.
    lead: Mutex<Option<(Pump, Vec<Held>)>>,
    summaries: Vec<Arc<Mutex<Summary>>>,
}

/// Checks that the sources can be read and that the plan fits its existing tables. Writes nothing.
pub fn check(plan: &Plan, once: bool) -> Result<()> {
    for source in &plan.sources {
        source.source.check(once).map_err(|error| in_source(&source.name, error))?;
        source.specs().try_for_each(|spec| write::check(spec).map(drop))?;
    }
    Ok(())
}

fn in_source(name: &str, error: Error) -> Error {
    match error {
        Error::Usage(why) => Error::Usage(format!("the source {name}: {why}")),
        other => Error::Input(format!("the source {name}: {other}")),
    }
}

impl Job {
    /// A table that fails is reported in its outcome; the others go on.
    pub fn run(&self, plan: Plan) -> Result<Vec<TableOutcome>> {
        check(&plan, self.once)?;
        let locks = plan
            .sources
            .iter()
            .map(|source| source.specs().map(write::lock).collect())
            .collect::<Result<Vec<Vec<_>>>>()?;
        let open = |(source, locks)| self.open(source, locks, plan.checkpointing, plan.workers);
        let chains = Arc::new(plan.sources.into_iter().zip(locks).map(open).collect::<Result<Vec<_>>>()?);

        let tasks = tokio::runtime::Builder::new_current_thread()
            .thread_name("task")
            .max_blocking_threads(4096)
            .thread_keep_alive(IDLE_THREAD_LIFE)
            .build()
            .map_err(Error::internal)?;
        let context = Context {
            runtime: tasks.handle().clone(),
            budget: Budget::new(plan.memory, plan.workers),
            stop: self.stop.clone(),
        };
        let (shared, has_crashed) = (chains.clone(), Flag::default());
        let crashed = has_crashed.clone();
        let mut config = timely::Config::process(plan.workers);
        // An idle worker leaves its core to the background tasks, whose results it is waiting for.
        config.worker = config.worker.idle_spin(Duration::ZERO);
        let workers = timely::execute(config, move |worker| {
            let work = AssertUnwindSafe(|| {
                shared.iter().enumerate().for_each(|(number, chain)| chain.build(worker, number, &context));
                while !crashed.is_raised() && worker.step_or_park(Some(WATCH_PERIOD)) {}
            });
            // The other workers would wait for this one for ever.
            if catch_unwind(work).is_err() {
                crashed.raise();
                context.stop.raise();
            }
            worker.installed_dataflows().into_iter().for_each(|dataflow| worker.drop_dataflow(dataflow));
        });
        let results = workers.map_err(Error::Internal)?.join();
        // Waits for the last tasks, which hold the tables' locks.
        drop(tasks);
        if has_crashed.is_raised() || results.iter().any(Result::is_err) {
            return Err(Error::internal("a worker panicked; what was committed is intact"));
        }
        let tables = chains.iter().flat_map(|chain| chain.targets.iter().zip(&chain.summaries));
        let outcome = |(target, summary): (&Arc<write::Target>, &Arc<Mutex<Summary>>)| TableOutcome {
            name: target.spec.name.clone(),
            root: target.spec.storage.root().to_owned(),
            summary: summary.lock().clone(),
        };
        Ok(tables.map(outcome).collect())
    }

    fn open(&self, plan: SourcePlan, locks: Vec<Lock>, checkpointing: Checkpointing, workers: usize) -> Result<Chain> {
        let mut held = Vec::new();
        let mut starts: Vec<(Option<Position>, Vec<usize>)> = Vec::new();
        for (table, (spec, lock)) in plan.specs().zip(locks).enumerate() {
            let (target, ledger) = write::open(spec.clone(), lock, &self.clock, workers)?;
            let positions = &ledger.progress.positions;
            let position = positions.get(&plan.name).cloned();
            if let (None, Some(earlier)) = (&position, positions.keys().next()) {
                log::warn!("{}: it was fed by the source {earlier}, and reads {} from its start", spec.name, plan.name);
            }
            let (source, consumer) = (plan.source.clone(), spec.storage.root().to_owned());
            if let Err(error) = source.confirm(&consumer, position.as_ref()) {
                log::warn!("{}: its source may not keep what it has yet to read: {error}", spec.name);
            }
            match starts.iter_mut().find(|(start, _)| *start == position) {
                Some((_, tables)) => tables.push(table),
                None => starts.push((position, vec![table])),
            }
            let confirm = Box::new(move |position: &Position| source.confirm(&consumer, Some(position)));
            held.push(Held::new(target, ledger, plan.name.clone(), confirm, upkeep::answer));
        }
        let demand = plan.demand(self.once);
        let cursors = starts
            .into_iter()
            .map(|(position, tables)| Ok(Cursor::new(plan.source.open(position.as_ref(), &demand)?, tables)));
        let pump = Pump {
            cursors: cursors.collect::<Result<_>>().map_err(|error| in_source(&plan.name, error))?,
            checkpointing,
            data_tables: plan.tables.len(),
            is_bulk_load: plan.tables.iter().all(|table| table.spec.is_bulk()),
        };
        Ok(Chain {
            name: plan.name,
            targets: held.iter().map(|held| held.target.clone()).collect(),
            routes: plan.tables.into_iter().map(Route::new).collect(),
            summaries: held.iter().map(|held| held.summary.clone()).collect(),
            lead: Mutex::new(Some((pump, held))),
        })
    }
}

impl Chain {
    fn build(&self, worker: &mut timely::worker::Worker, number: usize, context: &Context) {
        let leader = number % worker.peers();
        let (pump, held) = (worker.index() == leader).then(|| self.lead.lock().take()).flatten().unzip();
        worker.dataflow_named(&self.name, |scope| {
            write::chain(scope, context, &self.targets, leader, held.unwrap_or_default(), |notices| {
                let (chunks, cuts) = source(notices, context, pump, self.targets.len());
                (decode::decode(chunks, &self.name, self.routes.clone(), self.targets.clone()), cuts)
            });
        });
    }
}

//! A round: one source with a fixed set of tables, opened, built into a dataflow on every worker, and run.

mod lineage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::decode::{self, ChunkDecoder, FillUnchanged, Redaction, Rejected, Route};
use super::stage::{self, EpochTracker, TableSnapshot};
use super::{Rounds, consumer, upkeep};
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::{Cluster, Invitation, Role};
use crate::dataflow::{Budget, Context, Flag, Workers, all_workers, wire};
use crate::hudi::progress::Position;
use crate::pipeline::{SourceInput, SourcePlan, StageInput, TablePlan};
use crate::service::Ledger;
use crate::source::database::{Consumer, Consumers, Replica};
use crate::source::{Cursors, Feed, SourceDriver, source};
use crate::status::SharedSummary;
use crate::storage::{Lock, StorageProbe};
use crate::write::{
    self, Confirm, EpochPublisher, Held, KeySet, StoredRows, TableId, TableSpec, Targets, WriteContext,
};

/// How long an idle worker sleeps before it checks that the others are alive.
const WATCH_PERIOD: Duration = Duration::from_millis(500);
/// The worker that reads the source and coordinates its tables.
const LEADER: usize = 0;

/// `None` if the source has no table to feed.
pub struct Round(Option<Chain>);

struct Chain {
    name: String,
    targets: Targets,
    routes: Arc<[Route]>,
    summaries: Arc<[SharedSummary]>,
    fill_unchanged: FillUnchanged,
    redaction: Arc<Redaction>,
    rejected: Option<Arc<Mutex<Rejected>>>,
    /// For the other processes of a cluster.
    probe: StorageProbe,
    /// Taken by the leader.
    lead: Mutex<Option<(SourceDriver, Vec<Held>)>>,
    key_sets: Mutex<BTreeMap<TableId, KeySet>>,
}

impl Round {
    /// The first round of a job comes with its `locks`, and fails as a whole. In a later one, a table that
    /// cannot be opened stops alone.
    pub(super) fn open(rounds: &mut Rounds, mut plan: SourcePlan, locks: Option<Vec<Lock>>) -> Result<Self> {
        let input = plan.input.clone().ok_or_else(|| Error::internal("a source was planned without its server"))?;
        let mut stopped = Vec::new();
        for (name, error) in &plan.misfits {
            rounds.fail(name, error);
            stopped.push(name.clone());
        }
        let (is_first, demand) = (locks.is_some(), plan.demand(rounds.job.once));
        let locks = locks.map_or_else(|| plan.specs().map(relock).collect(), Ok)?;
        if let SourceInput::Records(source) = &input {
            source.begin().map_err(|error| error.in_source(&plan.name))?;
        }
        let redaction = Redaction::new(&plan, input.tables());
        let (mut locks, mut tables, mut held, mut positions) = (locks.into_iter(), Vec::new(), Vec::new(), Vec::new());
        for (table, lock) in std::mem::take(&mut plan.tables).into_iter().zip(&mut locks) {
            match admit(rounds, &plan.name, &input, &table, lock, is_first)? {
                Ok(opened) => {
                    let (one, position) = hold(rounds, &plan.name, &input, Some(&table), opened);
                    tables.push(table);
                    held.push(one);
                    positions.push(position);
                }
                Err(error) => {
                    rounds.fail(&table.spec.name, &error);
                    stopped.push(table.spec.name);
                }
            }
        }
        if tables.is_empty() {
            if is_first && stopped.is_empty() {
                log::warn!("the source {} has no table yet", plan.name);
            }
            if let SourceInput::Database(database) = &input
                && let Err(error) = database.limit_retained_log(&rounds.stop)
            {
                log::warn!("the source {}: `max_retained_log` could not be applied: {error}", plan.name);
            }
            return Ok(Self(None));
        }
        if let Some((spec, lock)) = plan.rejects.as_ref().zip(locks.next()) {
            let opened = open_table(rounds, spec, lock)?;
            let (one, position) = hold(rounds, &plan.name, &input, None, opened);
            held.push(one);
            positions.push(position);
        }
        let route = |(table, held): (&TablePlan, &Held)| {
            let stored_rows = table.spec.keeps_history.then(|| Arc::new(StoredRows::new(held.target.clone())));
            Route::new(table, stored_rows)
        };
        let routes: Vec<_> = tables.iter().zip(&held).map(route).collect();
        let origin = |table: &str| StageInput::Fed { table: table.to_owned(), source: plan.name.clone() };
        let watched = (0..held.len())
            .filter(|table| rounds.epoch_tracker.is_read(&origin(&held[*table].target.spec.name)))
            .collect();
        let feed = match input {
            SourceInput::Records(source) => {
                Cursors::open(&*source, positions, watched, &demand).map(|all| Box::new(all) as Box<dyn Feed>)
            }
            SourceInput::Database(database) => {
                let running = consumers(&*database, &tables, &routes, positions);
                let consumers = Consumers { running, stopped, has_rejects: plan.rejects.is_some() };
                database.feed(consumers, plan.schedule(), rounds.job.once)
            }
        };
        let driver = SourceDriver {
            feed: feed.map_err(|error| error.in_source(&plan.name))?,
            checkpointing: rounds.checkpointing,
            data_tables: tables.len(),
            is_bulk_load: tables.iter().all(|table| table.spec.is_bulk()),
            publisher: publisher(&rounds.epoch_tracker, &mut held, origin),
            lag_tracker: rounds.lag_tracker(&held),
        };
        Self::new(rounds, plan.name, driver, held, routes, redaction)
    }

    pub(super) fn new(
        rounds: &Rounds,
        name: String,
        driver: SourceDriver,
        held: Vec<Held>,
        routes: Vec<Route>,
        redaction: Redaction,
    ) -> Result<Self> {
        let needs_fill_unchanged = rounds.needs_fill_unchanged.clone();
        let targets: Targets = held.iter().map(|held| held.target.clone()).collect();
        let rejected = match targets.last().filter(|last| last.spec.holds_rejects) {
            Some(rejects) => Some(Arc::new(Mutex::new(Rejected::load(rejects, &rounds.budget)?))),
            None => None,
        };
        let probe = match Cluster::get() {
            Some(_) => StorageProbe::leave(held.iter().map(|held| held.target.spec.storage.clone()).collect())?,
            None => StorageProbe::default(),
        };
        Ok(Self(Some(Chain {
            name,
            probe,
            rejected,
            redaction: Arc::new(redaction),
            key_sets: Mutex::new(if needs_fill_unchanged.is_raised() {
                write::key_sets(&targets)?
            } else {
                BTreeMap::new()
            }),
            targets,
            routes: routes.into(),
            summaries: held.iter().map(|held| held.summary.clone()).collect(),
            fill_unchanged: if needs_fill_unchanged.is_raised() {
                FillUnchanged::At(LEADER)
            } else {
                FillUnchanged::Absent(needs_fill_unchanged)
            },
            lead: Mutex::new(Some((driver, held))),
        })))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn run(self, context: &Context) -> Result<()> {
        let Some(mut chain) = self.0 else { return Ok(()) };
        let probe = std::mem::take(&mut chain.probe);
        let details =
            (chain.name.clone(), chain.targets.clone(), matches!(chain.fill_unchanged, FillUnchanged::At(_)), probe);
        let mut workers = Workers::lead(context.workers, Role::Chain, &details, chain.work(context.clone()))?;
        workers.join().inspect_err(|_| context.stop.raise())
    }
}

/// Does this process's part in a round that another leads.
pub fn run_remote_workers(invitation: &Invitation, budget: &Arc<Budget>) -> Result<()> {
    let (name, targets, has_fill_unchanged, probe) = wire::decode(&invitation.details)?;
    StorageProbe::find(&probe)?;
    let fill_unchanged =
        if has_fill_unchanged { FillUnchanged::At(LEADER) } else { FillUnchanged::Absent(Flag::default()) };
    let (routes, summaries, redaction, rejected, lead, key_sets) = Default::default();
    let chain = Chain { name, targets, routes, summaries, fill_unchanged, redaction, rejected, probe, lead, key_sets };
    Context::with(budget, Arc::default(), invitation.workers, Flag::default(), |context| {
        Workers::accept(invitation, chain.work(context.clone()))?.join()
    })
}

/// Lets the epoch tracker hear of the commits of those tables that stages read, if there are any.
pub(super) fn publisher(
    epoch_tracker: &Arc<EpochTracker>,
    held: &mut [Held],
    origin: impl Fn(&str) -> StageInput,
) -> Option<Arc<EpochPublisher>> {
    for held in held.iter() {
        epoch_tracker.describe(origin(&held.target.spec.name), &held.target.spec);
    }
    let tables: Vec<_> =
        held.iter().map(|held| (origin(&held.target.spec.name), held.target.spec.is_append_only())).collect();
    let watched = (0..held.len())
        .filter(|id| epoch_tracker.is_read(&tables[*id].0))
        .map(|id| (id, held[id].target.table.clone()));
    let (watched, epoch_tracker) =
        (Some(watched.collect::<Vec<_>>()).filter(|watched| !watched.is_empty())?, epoch_tracker.clone());
    let publish = move |epoch, timelines: Vec<(TableId, Option<_>)>| {
        let snapshot = |(id, table): (TableId, Option<_>)| {
            let (origin, is_append_only) = tables[id].clone();
            (origin, table.map(|table| TableSnapshot { table, is_append_only }))
        };
        epoch_tracker.publish(epoch, timelines.into_iter().map(snapshot).collect());
    };
    let publisher = EpochPublisher::new(watched, Box::new(publish));
    held.iter_mut().for_each(|held| held.publisher = Some(publisher.clone()));
    Some(publisher)
}

/// Between two rounds, a command may have taken the table.
pub(super) fn relock(spec: &TableSpec) -> Result<Lock> {
    write::lock(&spec.storage)
        .map_err(|error| if let Error::Refused(why) = error { Error::Unavailable(why) } else { error })
}

fn open_table(rounds: &Rounds, spec: &TableSpec, lock: Lock) -> Result<(WriteContext, Ledger)> {
    write::open(spec.clone(), lock, &rounds.job.clock, all_workers(rounds.workers))
}

/// Opens a table that a source feeds. The inner error stops that table alone, and the outer one the round.
fn admit(
    rounds: &Rounds,
    source: &str,
    input: &SourceInput,
    table: &TablePlan,
    lock: Lock,
    is_first: bool,
) -> Result<Result<(WriteContext, Ledger)>> {
    let alone = |error: Error| if error.is_interruption() { Err(error) } else { Ok(Err(error)) };
    // Before the first round, `runtime::check` has done this for all tables.
    if let SourceInput::Database(database) = input
        && !is_first
        && let Err(error) = consumer(&**database, source, table).and_then(|consumer| database.admit(&consumer))
    {
        return alone(error);
    }
    if let Err(error) = check_history(input, source, table) {
        return alone(error);
    }
    let (target, mut ledger) = match open_table(rounds, &table.spec, lock) {
        Ok(opened) => opened,
        Err(error) if is_first => return Err(error),
        Err(error) => return alone(error),
    };
    match lineage::follow(table, source, &mut ledger) {
        Ok(()) => Ok(Ok((target, ledger))),
        Err(error) => alone(error),
    }
}

/// The tables as their database sees them.
fn consumers(
    database: &dyn Replica,
    tables: &[TablePlan],
    routes: &[Route],
    positions: Vec<Option<Position>>,
) -> Vec<Consumer> {
    let consumer = |((table, route), position): ((&TablePlan, &Route), _)| Consumer {
        stored_rows: route.stored_rows.clone(),
        ..table.consumer(&database.tables()[table.source_table], position)
    };
    tables.iter().zip(routes).zip(positions).map(consumer).collect()
}

/// Fails if going on would cost a table that keeps history its rows, or leave a gap in them.
fn check_history(input: &SourceInput, source: &str, table: &TablePlan) -> Result<()> {
    match input {
        SourceInput::Database(database) if table.spec.keeps_history => {
            lineage::check_types(table)?;
            database.check_gap(&consumer(&**database, source, table)?)
        }
        _ => Ok(()),
    }
}

/// Takes an open table into the round, and says where in its source it goes on. Only a rejects table has no `plan`.
fn hold(
    rounds: &mut Rounds,
    name: &str,
    input: &SourceInput,
    plan: Option<&TablePlan>,
    (target, mut ledger): (WriteContext, Ledger),
) -> (Held, Option<Position>) {
    let spec = &target.spec;
    // If a query defined the table before, it no longer equals that.
    ledger.progress.positions.remove(stage::POSITION);
    let positions = &ledger.progress.positions;
    let mut position = positions.get(name).filter(|_| !target.is_retyped).cloned();
    if let Some(earlier) = positions.keys().next().filter(|_| !positions.contains_key(name)) {
        log::warn!("{}: it was fed by the source {earlier}, and reads {name} from its start", spec.name);
    }
    let confirm: Confirm = match input {
        SourceInput::Database(_) => Box::new(|_| Ok(())),
        SourceInput::Records(source) => {
            position = position.or_else(|| source.start_of(plan?.source_table));
            let (source, consumer) = (source.clone(), spec.storage.root().to_owned());
            if let Err(error) = source.confirm(&consumer, position.as_ref()) {
                log::warn!("{}: its source may not keep what it has yet to read: {error}", spec.name);
            }
            Box::new(move |position| source.confirm(&consumer, Some(position)))
        }
    };
    let summary = rounds.summary(&spec.name, spec.storage.root());
    (Held::new(target, ledger, name.to_owned(), confirm, upkeep::answer, summary), position)
}

impl Chain {
    fn work(self, context: Context) -> impl Fn(&mut timely::worker::Worker, &Flag) + Send + Sync {
        move |worker, has_crashed| {
            self.build(worker, &context);
            while !has_crashed.is_raised() && worker.step_or_park(Some(WATCH_PERIOD)) {}
        }
    }

    fn build(&self, worker: &mut timely::worker::Worker, context: &Context) {
        let (driver, held) = (worker.index() == LEADER).then(|| self.lead.lock().take()).flatten().unzip();
        let decoder = ChunkDecoder {
            source: self.name.clone(),
            routes: self.routes.clone(),
            targets: self.targets.clone(),
            summaries: self.summaries.clone(),
            fill_unchanged: self.fill_unchanged.clone(),
            redaction: self.redaction.clone(),
            rejected: self.rejected.clone(),
        };
        worker.dataflow_named(&self.name, |scope| {
            write::chain(scope, context, &self.targets, LEADER, held.unwrap_or_default(), |coordinator_events| {
                let (chunks, cuts) = source(coordinator_events, context, driver, self.targets.len());
                let routed_chunks = decode::decode(chunks, context, decoder);
                match self.fill_unchanged {
                    FillUnchanged::At(at) => {
                        let key_sets = if scope.index() == at {
                            std::mem::take(&mut *self.key_sets.lock())
                        } else {
                            BTreeMap::new()
                        };
                        (write::fill_unchanged(routed_chunks, context, self.targets.clone(), key_sets), cuts)
                    }
                    FillUnchanged::Absent(_) => (routed_chunks, cuts),
                }
            });
        });
    }
}

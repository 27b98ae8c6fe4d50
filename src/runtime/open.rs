//! Opens a table for a job. It blocks, so it runs as a task.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::chain::WriteDataflow;
use super::check::{StoredTable, check_can_end};
use super::decode::{InputOptions, Route, RouteOptions};
use super::delete::delete;
use super::driver::AttachedInput;
use super::migration::{DdlPlan, InputDdl, plan_ddl, removal_of_columns};
use super::rebuild::Rebuild;
use super::{Resources, lineage};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::cluster::Cluster;
use crate::dataflow::{Context, Installed, all_workers, panicked};
use crate::hudi::position::Position;
use crate::hudi::progress::Progress;
use crate::pipeline::{Definition, InputPlan, SourceInput, TablePlan};
use crate::publish::iceberg::{self, ViewPolicy};
use crate::stage;
use crate::status::SharedSummary;
use crate::storage::{Lock, StorageProbe};
use crate::table::{Precommit, TableWriter};
use crate::write::{self, IndexSnapshots, LockedTable, Migration, OpenTable, TableSpec, WriteContext};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A table that is ready to attach. Dropping it closes the table, which may wait for storage.
pub struct ReadyTable {
    pub table: Arc<OpenTable>,
    /// In the order of its plan. A rejects table has one for each source.
    pub inputs: Vec<ReadyInput>,
    /// Set until the load that it was opened in the middle of has ended.
    pub precommit: Option<Arc<Precommit>>,
    /// Its opening has taken it past DDL.
    pub has_migrated: bool,
    _on_workers: Installed<WriteDataflow>,
    /// Set if it is being built anew: the lock of the table whose place it will take.
    pub replaces: Option<Lock>,
}

/// One input of a table that is open.
pub struct ReadyInput {
    pub route: Arc<Route>,
    /// Its position is stored under it.
    pub name: String,
    /// Where in its source it goes on.
    pub position: Option<Position>,
    /// Why it must be loaded, if that is because of DDL.
    pub stale: Option<String>,
    /// It has been loaded or fed since the table was opened.
    pub has_run: bool,
}

impl ReadyInput {
    /// As [`AttachedInput::source`] and [`AttachedInput::number`].
    pub fn attached(&self, source: usize, number: usize) -> AttachedInput {
        let (route, name, position) = (self.route.clone(), self.name.clone(), self.position.clone());
        AttachedInput { route, name, source, number, position, was_sent_away: false }
    }
}

/// What any table is opened with.
pub struct Opener {
    pub(super) resources: Arc<Resources>,
    pub(super) context: Context,
    pub(super) summary: SharedSummary,
    lock: Option<Lock>,
    /// The table is a new one, which has yet to take the place of the old.
    is_rebuilding: bool,
}

/// What a table that a source feeds is opened with.
pub struct Feeding {
    /// What each of the sources reads that run together.
    pub sources: Vec<SourceInput>,
    pub has_rejects: bool,
    pub needs_filling: Flag,
}

impl Opener {
    /// `lock` is set if the job has taken it at its start.
    pub fn new(resources: &Arc<Resources>, context: &Context, summary: SharedSummary, lock: Option<Lock>) -> Self {
        Self { resources: resources.clone(), context: context.clone(), summary, lock, is_rebuilding: false }
    }

    /// Opens a table that sources feed, and waits for its index. A database must admit the table first.
    pub fn open_fed(self, plan: &TablePlan, feeding: Feeding) -> Result<ReadyTable> {
        self.open_or_rebuild(&plan.spec, Some(plan), |opener, new, locked| match new {
            Some(spec) => opener.open_planned(&TablePlan { spec, ..plan.clone() }, feeding, locked),
            None => opener.open_planned(plan, feeding, locked),
        })
    }

    /// `open` is given the new table to open in the stead of one that has yet to be built anew.
    fn open_or_rebuild(
        mut self,
        spec: &TableSpec,
        plan: Option<&TablePlan>,
        open: impl FnOnce(Self, Option<TableSpec>, LockedTable) -> Result<ReadyTable>,
    ) -> Result<ReadyTable> {
        let lock = self.take_lock(spec)?;
        match self.rebuild_if_due(spec, plan)? {
            Rebuild::NotDue(table) => open(self, None, LockedTable { lock, table: table.map(|table| *table) }),
            Rebuild::FromSource(new) => {
                self.is_rebuilding = true;
                let locked = self.lock_table(&new)?;
                Ok(ReadyTable { replaces: Some(lock), ..open(self, Some(*new), locked)? })
            }
        }
    }

    fn open_planned(self, plan: &TablePlan, feeding: Feeding, locked: LockedTable) -> Result<ReadyTable> {
        check_can_end(&plan.spec, self.resources.once)?;
        let Feeding { sources, has_rejects, needs_filling } = feeding;
        let database = |input: &InputPlan| sources[input.source].database();
        let replicated = || plan.inputs.iter().filter_map(|input| Some((input, database(input)?)));
        let stored = locked.table.clone().map(StoredTable::of).transpose()?;
        for (input, database) in replicated() {
            database.admit(&StoredTable::consumer(stored.as_ref(), plan, input))?;
        }
        let DdlPlan { migration, inputs } = plan_ddl(&sources, plan, stored.as_ref())?;
        if let Some(stored) = stored.filter(|_| plan.spec.outlasts_loads()) {
            lineage::check_types(plan, stored, migration.as_ref())?;
        }
        let (context, mut writer) = match self.open(&plan.spec, locked, Some(plan.definition), migration.as_ref()) {
            Err(Error::Stale(why)) if plan.spec.has_several_inputs() => {
                return Err(Error::Refused(format!("{why}; cast it to its old type in `columns`")));
            }
            Err(error @ Error::Stale(_)) => {
                for (input, database) in replicated() {
                    database.request_load(&plan.consumer_name(input))?;
                }
                return Err(error);
            }
            opened => opened?,
        };
        lineage::follow(plan, &mut writer)?;
        let must_be_replaced = context.is_retyped || writer.progress().must_purge;
        let merges_loads = plan.spec.outlasts_loads() || (plan.spec.can_take_differences() && !must_be_replaced);
        let own_options = |(input, ddl): (&InputPlan, &InputDdl)| InputOptions {
            is_database: database(input).is_some(),
            is_new: plan.spec.has_several_inputs() && !writer.progress().positions.contains_key(&input.name),
            dropped: ddl.dropped.clone(),
        };
        let own_options = plan.inputs.iter().zip(&inputs).map(own_options).collect();
        let options = RouteOptions { has_rejects, needs_filling, merges_loads, inputs: own_options };
        let (budget, names) = (self.context.budget.clone(), plan.inputs.iter().map(|input| input.name.clone()));
        let routes = |table: &OpenTable| Route::all(table, plan, options, &budget);
        let mut ready = self.hand_to_sources(context, writer, names.collect(), routes)?;
        for (input, ddl) in ready.inputs.iter_mut().zip(inputs) {
            input.stale = ddl.stale;
        }
        ready.has_migrated = migration.is_some_and(|migration| migration.positions.is_some());
        Ok(ready)
    }

    /// Opens the rejects table of these sources, and reads which records it has.
    pub fn open_rejects(mut self, spec: &TableSpec, sources: Vec<String>) -> Result<ReadyTable> {
        let locked = self.lock_table(spec)?;
        let (context, writer) = self.open(spec, locked, None, None)?;
        let (budget, count) = (self.context.budget.clone(), sources.len());
        self.hand_to_sources(context, writer, sources, |table| Route::unchanged(table, count, &budget))
    }

    /// Opens a stage's table, and waits for its index.
    pub fn open_stage(self, spec: &TableSpec) -> Result<ReadyTable> {
        self.open_or_rebuild(spec, None, |opener, new, locked| {
            opener.open_queried(new.as_ref().unwrap_or(spec), locked)
        })
    }

    /// For another table, whose commits do not count as this one's.
    pub(super) fn beside(&self) -> Self {
        Self { is_rebuilding: true, ..Self::new(&self.resources, &self.context, SharedSummary::default(), None) }
    }

    /// Opens a new table for the rows of one that has this progress, and an input of this name.
    pub(super) fn open_copy(mut self, spec: &TableSpec, input: &str, progress: Progress) -> Result<ReadyTable> {
        let locked = self.lock_table(spec)?;
        let (context, mut writer) = self.open(spec, locked, None, None)?;
        *writer.progress_mut() = progress;
        writer.save_progress()?;
        let budget = self.context.budget.clone();
        self.bootstrap(context, writer, vec![input.to_owned()], |table| Route::unchanged(table, 1, &budget))
    }

    fn open_queried(self, spec: &TableSpec, locked: LockedTable) -> Result<ReadyTable> {
        locked.table.iter().try_for_each(|table| lineage::check_script(spec, table))?;
        let removal = locked.table.as_ref().map(|table| removal_of_columns(spec, table)).transpose()?.flatten();
        let (context, mut writer) = self.open(spec, locked, None, removal.as_ref())?;
        // A source that fed the table before no longer has any of its rows in it.
        writer.progress_mut().positions.retain(|source, _| source == stage::POSITION);
        writer.progress_mut().script = spec.script.clone();
        let budget = self.context.budget.clone();
        self.bootstrap(context, writer, vec![stage::POSITION.into()], |table| Route::unchanged(table, 1, &budget))
    }

    fn take_lock(&mut self, spec: &TableSpec) -> Result<Lock> {
        if self.context.stop.is_raised() {
            return Err(Error::stopped());
        }
        self.lock.take().map_or_else(|| write::lock(&spec.storage), Ok)
    }

    fn lock_table(&mut self, spec: &TableSpec) -> Result<LockedTable> {
        LockedTable::open(&spec.storage, self.take_lock(spec)?)
    }

    fn open(
        &self,
        spec: &TableSpec,
        locked: LockedTable,
        definition: Option<Definition>,
        migration: Option<&Migration>,
    ) -> Result<(WriteContext, TableWriter)> {
        if self.context.stop.is_raised() {
            return Err(Error::stopped());
        }
        let workers = all_workers(self.context.workers);
        let opened = write::open(spec.clone(), definition, migration, locked, &self.resources.clock, workers)?;
        self.summary.lock().root = spec.storage.root().to_owned();
        Ok(opened)
    }

    fn hand_to_sources(
        self,
        context: WriteContext,
        mut writer: TableWriter,
        inputs: Vec<String>,
        routes: impl FnOnce(&OpenTable) -> Result<Vec<Route>>,
    ) -> Result<ReadyTable> {
        let positions = &mut writer.progress_mut().positions;
        // If a query defined the table before, it no longer equals that.
        positions.remove(stage::POSITION);
        let is_new = inputs.iter().all(|input| !positions.contains_key(input));
        if let Some(earlier) = positions.keys().next().filter(|_| is_new) {
            let (name, source) = (&context.spec.name, &inputs[0]);
            log::warn!("{name}: it was fed by the source {earlier}, and reads {source} from its start");
        }
        self.bootstrap(context, writer, inputs, routes)
    }

    /// Removes the table's Iceberg view if the pipeline no longer keeps it.
    fn view_policy(&self, spec: &TableSpec) -> Result<Option<ViewPolicy>> {
        let policy = self.resources.targets.view_of(&spec.name).filter(|_| !self.is_rebuilding);
        if policy.is_none() && iceberg::remove(&spec.storage)? {
            log::warn!("{}: its Iceberg view is removed, because the pipeline does not publish it", spec.name);
        }
        Ok(policy)
    }

    /// Gives the table to the workers, and waits for its index.
    fn bootstrap(
        self,
        mut context: WriteContext,
        writer: TableWriter,
        names: Vec<String>,
        routes: impl FnOnce(&OpenTable) -> Result<Vec<Route>>,
    ) -> Result<ReadyTable> {
        let position = |name: &String| writer.progress().position(name).filter(|_| !context.is_retyped);
        let positions: Vec<_> = names.iter().map(position).collect();
        let precommit = writer.precommit().cloned().map(Arc::new);
        let probe = match Cluster::get() {
            Some(_) => StorageProbe::leave(vec![context.spec.storage.clone()])?,
            None => StorageProbe::default(),
        };
        let id = self.resources.next_table_id.fetch_add(1, Ordering::Relaxed);
        let view_policy = self.view_policy(&context.spec)?;
        // At no moment may the summary show a new table as if it had taken the old one's place.
        self.summary.lock().is_rebuilding |= self.is_rebuilding;
        context.state_stats = self.summary.lock().state.clone();
        let snapshots = IndexSnapshots::open(&mut context, &writer, &self.context.budget)?;
        let table = Arc::new(OpenTable::new(
            id,
            (context, writer, snapshots),
            names.clone(),
            self.summary,
            view_policy,
            delete,
        ));
        table.summary.lock().is_rebuilding = self.is_rebuilding;
        let (done, indexed) = channel();
        let on_workers = WriteDataflow::install_table(
            &self.resources.write_pool,
            &self.context,
            (id, table.context.clone(), probe),
            done,
        )?;
        let input = |((route, name), position)| ReadyInput {
            route: Arc::new(route),
            name,
            position,
            stale: None,
            has_run: false,
        };
        let inputs = routes(&table)?.into_iter().zip(names).zip(positions).map(input).collect();
        loop {
            match indexed.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => {
                    return outcome.map(|()| ReadyTable {
                        table,
                        inputs,
                        precommit,
                        _on_workers: on_workers,
                        has_migrated: false,
                        replaces: None,
                    });
                }
                Err(RecvTimeoutError::Timeout) if self.context.stop.is_raised() => return Err(Error::stopped()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(panicked()),
            }
        }
    }
}

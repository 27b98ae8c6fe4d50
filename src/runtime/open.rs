//! Opens a table for a job. It blocks, so it runs as a task.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::chain::WriteDataflow;
use super::check::consumer;
use super::decode::{Route, RouteOptions};
use super::delete::delete;
use super::migration::{DdlPlan, plan_ddl};
use super::{Resources, lineage};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::cluster::Cluster;
use crate::dataflow::{Context, Installed, all_workers, panicked};
use crate::hudi::progress::Position;
use crate::pipeline::{SourceInput, TablePlan};
use crate::stage;
use crate::status::SharedSummary;
use crate::storage::{Lock, StorageProbe};
use crate::table::TableWriter;
use crate::write::{self, Migration, OpenTable, TableSpec, WriteContext};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A table that is ready to attach. Dropping it closes the table, which may wait for storage.
pub struct ReadyTable {
    pub table: Arc<OpenTable>,
    pub route: Arc<Route>,
    /// Where in its source it goes on.
    pub position: Option<Position>,
    /// Why it must be loaded, if that is because of DDL.
    pub stale: Option<String>,
    _on_workers: Installed<WriteDataflow>,
}

/// What any table is opened with.
pub struct Opener {
    pub resources: Arc<Resources>,
    pub context: Context,
    pub summary: SharedSummary,
    /// Set if the job has taken it at its start.
    pub lock: Option<Lock>,
}

/// What a table that a source feeds is opened with.
pub struct Feeding {
    pub source: String,
    pub input: SourceInput,
    pub has_rejects: bool,
    pub needs_filling: Flag,
}

impl Opener {
    /// Opens a table that a source feeds, and waits for its index. A database must admit the table first.
    pub fn open_fed(mut self, plan: &TablePlan, feeding: Feeding) -> Result<ReadyTable> {
        let Feeding { source, input, has_rejects, needs_filling } = feeding;
        let database = if let SourceInput::Database(database) = &input { Some(&**database) } else { None };
        let mut ddl = DdlPlan::default();
        if let Some(database) = database {
            database.admit(&consumer(database, &source, plan)?)?;
            self.lock = Some(self.take_lock(&plan.spec)?);
            ddl = plan_ddl(database, &source, plan)?;
            if plan.spec.keeps_history {
                lineage::check_types(plan, ddl.migration.as_ref())?;
            }
        }
        let (context, mut writer) = match (self.lock_and_open(&plan.spec, ddl.migration.as_ref()), database) {
            (Err(error @ Error::Stale(_)), Some(database)) => {
                database.request_load(&plan.spec.name)?;
                return Err(error);
            }
            (opened, _) => opened?,
        };
        lineage::follow(plan, &source, &mut writer)?;
        let must_be_replaced = context.is_retyped || writer.progress().must_purge;
        let merges_loads = plan.spec.keeps_history || (plan.spec.can_take_differences() && !must_be_replaced);
        let options = RouteOptions { has_rejects, needs_filling, merges_loads, dropped: ddl.dropped };
        let budget = self.context.budget.clone();
        let ready = self.hand_to_source(context, writer, &source, |table| Route::new(table, plan, options, &budget))?;
        Ok(ReadyTable { stale: ddl.stale, ..ready })
    }

    /// Opens the rejects table of `source`, and reads which records it has.
    pub fn open_rejects(mut self, spec: &TableSpec, source: &str) -> Result<ReadyTable> {
        let (context, writer) = self.lock_and_open(spec, None)?;
        let budget = self.context.budget.clone();
        self.hand_to_source(context, writer, source, |table| Route::unchanged(table, &budget))
    }

    /// Opens a stage's table, and waits for its index.
    pub fn open_stage(mut self, spec: &TableSpec) -> Result<ReadyTable> {
        let (context, mut writer) = self.lock_and_open(spec, None)?;
        // A source that fed the table before no longer has any of its rows in it.
        writer.progress_mut().positions.retain(|source, _| source == stage::POSITION);
        let budget = self.context.budget.clone();
        self.bootstrap(context, writer, stage::POSITION, |table| Route::unchanged(table, &budget))
    }

    fn take_lock(&mut self, spec: &TableSpec) -> Result<Lock> {
        if self.context.stop.is_raised() {
            return Err(Error::stopped());
        }
        self.lock.take().map_or_else(|| write::lock(&spec.storage), Ok)
    }

    fn lock_and_open(
        &mut self,
        spec: &TableSpec,
        migration: Option<&Migration>,
    ) -> Result<(WriteContext, TableWriter)> {
        let (lock, workers) = (self.take_lock(spec)?, all_workers(self.context.workers));
        let opened = write::open(spec.clone(), migration, lock, &self.resources.clock, workers)?;
        self.summary.lock().root = spec.storage.root().to_owned();
        Ok(opened)
    }

    fn hand_to_source(
        self,
        context: WriteContext,
        mut writer: TableWriter,
        source: &str,
        route: impl FnOnce(&OpenTable) -> Result<Route>,
    ) -> Result<ReadyTable> {
        let positions = &mut writer.progress_mut().positions;
        // If a query defined the table before, it no longer equals that.
        positions.remove(stage::POSITION);
        if let Some(earlier) = positions.keys().next().filter(|_| !positions.contains_key(source)) {
            log::warn!("{}: it was fed by the source {earlier}, and reads {source} from its start", context.spec.name);
        }
        self.bootstrap(context, writer, source, route)
    }

    /// Gives the table to the workers, and waits for its index.
    fn bootstrap(
        self,
        context: WriteContext,
        writer: TableWriter,
        source: &str,
        route: impl FnOnce(&OpenTable) -> Result<Route>,
    ) -> Result<ReadyTable> {
        let position = writer.progress().positions.get(source).filter(|_| !context.is_retyped).cloned();
        let probe = match Cluster::get() {
            Some(_) => StorageProbe::leave(vec![context.spec.storage.clone()])?,
            None => StorageProbe::default(),
        };
        let id = self.resources.next_table_id.fetch_add(1, Ordering::Relaxed);
        let table = Arc::new(OpenTable::new(id, (context, writer), source, self.summary, delete));
        let (done, indexed) = channel();
        let on_workers = WriteDataflow::install_table(
            &self.resources.write_pool,
            &self.context,
            (id, table.context.clone(), probe),
            done,
        )?;
        let route = Arc::new(route(&table)?);
        loop {
            match indexed.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => {
                    return outcome.map(|()| ReadyTable {
                        table,
                        route,
                        position,
                        stale: None,
                        _on_workers: on_workers,
                    });
                }
                Err(RecvTimeoutError::Timeout) if self.context.stop.is_raised() => return Err(Error::stopped()),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(panicked()),
            }
        }
    }
}

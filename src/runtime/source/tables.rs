//! Takes the tables of a source through their lives, each by itself.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use super::load::LoadCommand;
use super::{SourceMessage, SourceRun};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::retry::Recovery;
use crate::dataflow::TaskPool;
use crate::pipeline::TablePlan;
use crate::runtime::lifecycle::{Lifecycle, TableState};
use crate::runtime::open::{Feeding, Opener, ReadyTable};
use crate::runtime::watcher::Watch;
use crate::write::TableSpec;

/// What the source's plan says of a table.
#[derive(Clone)]
pub enum Planned {
    Table(Box<TablePlan>),
    Rejects(Box<TableSpec>),
    /// It does not fit its source.
    Misfit(Error),
    Gone,
}

impl Planned {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Table(one), Self::Table(other)) => one.definition == other.definition,
            (Self::Rejects(_), Self::Rejects(_)) | (Self::Misfit(_), Self::Misfit(_)) | (Self::Gone, Self::Gone) => {
                true
            }
            _ => false,
        }
    }
}

/// A table of a source.
pub struct SourcedTable {
    pub lifecycle: Lifecycle,
    pub planned: Planned,
    /// Set from the end of its opening to the start of its closing.
    pub open: Option<Opened>,
    /// It is, or is being, opened by an earlier plan.
    pub is_outdated: bool,
    /// The names of its inputs that must be loaded before it takes anything.
    pub unloaded: HashSet<String>,
    /// A load of it has begun, and may go on from where it was. So the log is kept for it.
    pub may_resume: bool,
    /// The number of the first plan that its next try can go by. `None` until that try is due.
    needs_plan: Option<u64>,
}

/// A table while it is open.
pub struct Opened {
    pub ready: ReadyTable,
    has_request: bool,
    /// Since when it has been in its state.
    pub since: Instant,
    /// The last load that it was given to.
    pub load: u64,
    _watch: Arc<Watch>,
}

impl SourcedTable {
    /// Whether it has failed, or was opened by a plan that no longer holds.
    pub fn must_close(&self) -> bool {
        self.is_outdated || self.lifecycle.failure.is_some()
    }

    /// Whether it takes the bad records.
    pub fn is_rejects(&self) -> bool {
        matches!(self.planned, Planned::Rejects(_))
    }
}

impl SourceRun {
    /// Whether any table is being opened.
    pub(super) fn is_opening_any(&self) -> bool {
        self.tables.values().any(|table| table.lifecycle.state == TableState::Opening)
    }

    /// Whether a sound table is open and waits to be attached.
    pub(super) fn has_detached_table(&self) -> bool {
        self.tables.values().any(|table| table.lifecycle.state == TableState::Detached && !table.must_close())
    }

    /// Whether any table is on its way to being fed.
    pub(super) fn is_waiting_for_any(&self) -> bool {
        let is_fed = |table: &SourcedTable| table.lifecycle.state == TableState::Live && !table.must_close();
        self.tables.values().any(|table| !is_fed(table) && table.lifecycle.is_worth_waiting_for())
    }

    /// Whether every table is closed, and no load or feed is left.
    pub(super) fn is_closed(&self) -> bool {
        let are_closed = self.tables.values().all(|table| table.lifecycle.state == TableState::Closed);
        are_closed && self.loads.is_empty() && !self.driver.has_feed()
    }

    /// The plans of the tables that are open and sound.
    pub(super) fn running_plans(&self) -> HashMap<String, TablePlan> {
        let running =
            self.tables.iter().filter(|(_, table)| table.lifecycle.state != TableState::Closed && !table.must_close());
        let plan = |(name, table): (&String, &SourcedTable)| match &table.planned {
            Planned::Table(plan) => Some((name.clone(), (**plan).clone())),
            _ => None,
        };
        running.filter_map(plan).collect()
    }

    /// The rejects table, if the source has one.
    pub(super) fn rejects(&self) -> Option<&SourcedTable> {
        self.tables.get(&self.plan.rejects.as_ref()?.name).filter(|table| table.is_rejects())
    }

    /// Whether bad records have a place to go to, if they should.
    pub(super) fn can_reject(&self) -> bool {
        self.rejects().is_none_or(|rejects| rejects.lifecycle.state == TableState::Live && !rejects.must_close())
    }

    /// Compares each table with the plan that has just come into force.
    pub(super) fn follow_plan(&mut self) {
        let mut planned: HashMap<_, _> =
            self.plan.misfits.iter().map(|(name, why)| (name.clone(), Planned::Misfit(why.clone()))).collect();
        let mut names: Vec<_> = self.plan.specs().map(|spec| spec.name.clone()).collect();
        planned.extend(
            self.plan.tables.iter().map(|table| (table.spec.name.clone(), Planned::Table(table.clone().into()))),
        );
        if let Some(rejects) = self.plan.rejects.as_ref().filter(|_| !self.plan.tables.is_empty()) {
            planned.insert(rejects.name.clone(), Planned::Rejects(rejects.clone().into()));
        }
        names.extend(self.plan.misfits.iter().map(|(name, _)| name.clone()));
        for name in names.into_iter().filter(|name| planned.contains_key(name)) {
            let lifecycle = || Lifecycle::new(self.status.table(&name), self.resources.once);
            let new = || SourcedTable {
                lifecycle: lifecycle(),
                planned: Planned::Gone,
                open: None,
                is_outdated: false,
                unloaded: HashSet::new(),
                may_resume: false,
                needs_plan: None,
            };
            self.tables.entry(name.clone()).or_insert_with(new);
        }
        let now = self.resources.clock.tick();
        let mut outdated = Vec::new();
        for (name, table) in &mut self.tables {
            let before = std::mem::replace(&mut table.planned, planned.remove(name).unwrap_or(Planned::Gone));
            if before.is_same(&table.planned) {
                continue;
            }
            table.lifecycle.retry_now(now);
            table.needs_plan = Some(self.connection.plan_number);
            if table.lifecycle.state != TableState::Closed && !table.must_close() {
                table.is_outdated = true;
                outdated.push(name.clone());
            }
        }
        for name in outdated {
            self.interrupt(&name, Error::Changed("it has changed".into()));
        }
        self.has_news = true;
    }

    /// Takes a table out of the chain that has it, if one does.
    pub(super) fn interrupt(&mut self, name: &str, error: Error) {
        let Some(SourcedTable { lifecycle, open: Some(open), .. }) = self.tables.get(name) else { return };
        let id = open.ready.table.id;
        match (lifecycle.state, self.loads.get(&open.load)) {
            (TableState::Live, _) => self.driver.fail(vec![(id, error)]),
            (TableState::Loading, Some(load)) => load.send(LoadCommand::Fail(id, error)),
            _ => {}
        }
    }

    /// Ends the table's try, so that it is closed. An error of the kind `Fenced` ends the job.
    pub(super) fn fail_table(&mut self, name: &str, error: Error) {
        let Some(table) = self.tables.get_mut(name) else { return };
        // It is closed in any case.
        if error.is_interruption() && (table.must_close() || self.context.stop.is_raised()) {
            table.is_outdated = true;
            return;
        }
        table.needs_plan = None;
        if table.lifecycle.fail(error, self.resources.clock.tick()) == Recovery::EndJob {
            self.resources.stop.raise();
        }
        self.has_news = true;
    }

    /// Takes each table a step on, the rejects table first, and begins a load if one is due.
    pub(super) fn advance_tables(&mut self, now: Instant) {
        let can_wait = |table: &SourcedTable| table.lifecycle.state == TableState::Live && !table.must_close();
        let names: Vec<_> =
            self.tables.iter().filter(|(_, table)| !can_wait(table)).map(|(name, _)| name.clone()).collect();
        let (rejects, others): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| self.tables[name].is_rejects());
        for name in rejects.iter().chain(&others) {
            self.advance_table(name, now);
        }
        if std::mem::take(&mut self.is_roster_stale) {
            self.tell_roster();
        }
        if !self.is_finishing {
            self.begin_loads(now);
        }
    }

    fn advance_table(&mut self, name: &str, now: Instant) {
        self.order_plan(name, now);
        let table = &self.tables[name];
        let before = table.lifecycle.state;
        let rejects_failure =
            self.rejects().filter(|_| !table.is_rejects()).and_then(|rejects| rejects.lifecycle.failure.as_ref());
        let rejects_stop = rejects_failure.filter(|failure| failure.has_stopped).map(|failure| failure.error.clone());
        let has_plan = table.needs_plan.is_some_and(|needed| needed <= self.connection.plan_number);
        let has_upkeep = |open: &Opened| open.has_request || open.ready.table.needs_upkeep();
        match before {
            TableState::Closed if matches!(table.planned, Planned::Gone) => {
                if let Some(table) = self.tables.remove(name) {
                    table.lifecycle.end();
                }
            }
            TableState::Closed if self.is_finishing || !has_plan || !table.lifecycle.is_due(now) => {}
            TableState::Detached | TableState::AwaitingLoad if table.must_close() || self.is_finishing => {
                self.close(name)
            }
            TableState::Closed | TableState::Detached | TableState::AwaitingLoad if let Some(error) = rejects_stop => {
                self.fail_table(name, error.within("its bad records cannot be set aside"));
            }
            TableState::Closed if self.connection.is_connected() => self.open(name, now),
            TableState::Closed => self.connection.wake(),
            TableState::Detached | TableState::AwaitingLoad if table.open.as_ref().is_some_and(has_upkeep) => {
                self.tend(name)
            }
            TableState::Detached => self.attach(name, now),
            _ => {}
        }
        self.is_roster_stale |= self.tables.get(name).is_none_or(|table| table.lifecycle.state != before);
    }

    /// A try after a failure goes by a new plan, which shows what has been fixed. That would interrupt the other
    /// tables of a source that is no database, so there it is made only for a change.
    fn order_plan(&mut self, name: &str, now: Instant) {
        let table = &self.tables[name];
        if table.needs_plan.is_some() || !table.lifecycle.is_due(now) || self.is_finishing {
            return;
        }
        let has_changed =
            table.lifecycle.failure.as_ref().is_some_and(|failure| failure.error.kind() == ErrorKind::Changed);
        let is_fed = |other: &SourcedTable| {
            other.lifecycle.state == TableState::Live && !other.must_close() && !other.is_rejects()
        };
        let mut needed = self.connection.plan_number;
        if has_changed || self.is_database() || !self.tables.values().any(is_fed) {
            self.connection.want_plan();
            needed = self.connection.plans_begun + 1;
        }
        if let Some(table) = self.tables.get_mut(name) {
            table.needs_plan = Some(needed);
        }
    }

    fn open(&mut self, name: &str, now: Instant) {
        let inputs: Result<_> = self.plan.sources.iter().map(|source| source.connected().cloned()).collect();
        let sources = self.plan.sources.iter().map(|source| source.name.clone()).collect();
        let Some(table) = self.tables.get_mut(name) else { return };
        table.is_outdated = false;
        table.needs_plan = None;
        table.lifecycle.begin(now);
        let planned = table.planned.clone();
        let opener =
            Opener::new(&self.resources, &self.context, table.lifecycle.summary.clone(), self.locks.remove(name));
        let (has_rejects, needs_filling) = (self.plan.rejects.is_some(), self.needs_filling.clone());
        let open = move || match planned {
            Planned::Table(plan) => opener.open_fed(&plan, Feeding { sources: inputs?, has_rejects, needs_filling }),
            Planned::Rejects(spec) => opener.open_rejects(&spec, sources),
            Planned::Misfit(error) => Err(error),
            Planned::Gone => Err(Error::internal("a table was opened that is gone")),
        };
        let (sender, name) = (self.sender.clone(), name.to_owned());
        TaskPool::Open.spawn(open, move |ready| sender.send(SourceMessage::Opened(name, ready)));
    }

    /// Takes in the result of opening a table, which is then detached, or else closed.
    pub(super) fn take_opened(&mut self, name: &str, ready: Result<ReadyTable>) {
        let Some(table) = self.tables.get_mut(name) else { return };
        let ready = match ready {
            Ok(ready) => ready,
            Err(error) => {
                table.lifecycle.enter(TableState::Closed);
                if !std::mem::take(&mut table.is_outdated) {
                    self.fail_table(name, error);
                }
                return;
            }
        };
        if ready.has_migrated {
            table.lifecycle.forget_failures();
        }
        let (sender, own_name) = (self.sender.clone(), name.to_owned());
        let notify = move |_| sender.send(SourceMessage::Requested(own_name.clone()));
        let watch =
            self.resources.watcher.watch(&ready.table.context.spec.storage, &ready.table.summary, false, notify);
        self.names.insert(ready.table.id, name.to_owned());
        let since = self.resources.clock.tick();
        // One whose rows outlast a load follows the log for as long as it can, and has a stored request.
        let outlasts_loads = ready.table.context.spec.outlasts_loads();
        table.unloaded.retain(|name| !outlasts_loads && ready.inputs.iter().any(|input| input.name == *name));
        table.may_resume = ready.precommit.is_some();
        table.unloaded.extend(ready.precommit.iter().flat_map(|precommit| precommit.positions.keys()).cloned());
        table.open = Some(Opened { ready, has_request: false, since, load: 0, _watch: watch });
        table.lifecycle.enter(TableState::Detached);
    }

    /// Tells the chain that has the table of a request in its mailbox, or else notes that it needs upkeep.
    pub(super) fn pass_request(&mut self, name: &str) {
        let Some(SourcedTable { lifecycle, open: Some(open), .. }) = self.tables.get_mut(name) else { return };
        match (lifecycle.state, self.loads.get(&open.load)) {
            (TableState::Live, _) => self.driver.look(open.ready.table.id),
            (TableState::Loading, Some(load)) => load.send(LoadCommand::Look(open.ready.table.id)),
            _ => open.has_request = true,
        }
    }

    fn tend(&mut self, name: &str) {
        let Some(SourcedTable { lifecycle, open: Some(open), .. }) = self.tables.get_mut(name) else { return };
        open.has_request = false;
        lifecycle.enter(TableState::Upkeep);
        let (table, sender, name) = (open.ready.table.clone(), self.sender.clone(), name.to_owned());
        TaskPool::Service
            .spawn(move || table.do_upkeep(), move |outcome| sender.send(SourceMessage::Tended(name, outcome)));
    }

    /// Takes a table back from its upkeep. An error ends its try.
    pub(super) fn take_tended(&mut self, name: &str, outcome: Result<()>) {
        self.enter(name, TableState::Detached);
        if let Err(error) = outcome {
            self.fail_table(name, error);
        }
    }

    fn close(&mut self, name: &str) {
        let Some(table) = self.tables.get_mut(name) else { return };
        let Some(open) = table.open.take() else { return };
        table.lifecycle.enter(TableState::Closing);
        self.names.remove(&open.ready.table.id);
        let (sender, name) = (self.sender.clone(), name.to_owned());
        let close = move || {
            drop(open);
            Ok(())
        };
        TaskPool::Write.spawn(close, move |_| sender.send(SourceMessage::Closed(name)));
    }

    /// Takes note that a table is closed, and its lock given up.
    pub(super) fn take_closed(&mut self, name: &str) {
        self.enter(name, TableState::Closed);
    }

    fn enter(&mut self, name: &str, state: TableState) {
        if let Some(table) = self.tables.get_mut(name) {
            table.lifecycle.enter(state);
        }
    }
}

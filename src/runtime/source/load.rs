//! Loads a database's tables beside its stream, on a thread and in a chain of their own.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::tables::SourcedTable;
use super::{SourceMessage, SourceRun};
use crate::base::error::{Error, Result};
use crate::base::signal::{EventSender, Signal};
use crate::dataflow::panicked;
use crate::runtime::driver::{AttachedInput, DriverEvent, DriverRole, SourceDriver};
use crate::runtime::lifecycle::TableState;
use crate::runtime::load_rejects::LoadRejects;
use crate::runtime::open::ReadyInput;
use crate::source::Feed;
use crate::source::database::LoadedTable;
use crate::write::TableId;

/// At once, for one source. Each has a snapshot and connections of its own.
const MAX_LOADS: usize = 2;
/// How long a table waits for those that are being opened, so that they share a snapshot.
const GRACE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// From a source to one of its loads.
pub enum LoadCommand {
    Fail(TableId, Error),
    /// A request waits in the table's mailbox.
    Look(TableId),
}

impl SourceRun {
    /// Begins a load of each database that has inputs which may be loaded now.
    pub(super) fn begin_loads(&mut self, now: Instant) {
        for source in 0..self.plan.sources.len() {
            self.begin_load(source, now);
        }
    }

    /// The inputs of a table that wait for a load by this source.
    fn due_inputs(&self, table: &SourcedTable, source: usize) -> Vec<LoadedTable> {
        let is_waiting = table.lifecycle.state == TableState::AwaitingLoad && !table.must_close();
        let Some(ready) = table.open.as_ref().map(|open| &open.ready).filter(|_| is_waiting) else { return Vec::new() };
        let loaded = |(place, input): (usize, &ReadyInput)| {
            // No other input's rows may come between the parts of a load.
            let has_turn =
                ready.precommit.as_ref().is_none_or(|precommit| precommit.positions.contains_key(&input.name));
            let is_wanted = has_turn && table.unloaded.contains(&input.name) && table.source_of(place) == source;
            let consumer = is_wanted.then(|| table.consumer(place, None))??;
            let (summary, is_retyped) = (ready.table.summary.clone(), ready.table.context.is_retyped);
            let is_due = self.plan.schedule().allows(&consumer.name, self.resources.once);
            is_due.then(|| LoadedTable {
                id: input.route.id,
                consumer,
                summary,
                is_retyped,
                precommit: ready.precommit.clone(),
                was_rolled_back: ready.table.snapshot().timeline.ends_with_rollback(),
            })
        };
        ready.inputs.iter().enumerate().filter_map(loaded).collect()
    }

    fn begin_load(&mut self, source: usize, now: Instant) {
        let Some(database) = self.plan.sources[source].database() else { return };
        let once = self.resources.once;
        let has_room = self.loads.len() < if once { 1 } else { MAX_LOADS };
        if !has_room || !self.connection.is_connected() || !self.can_reject() {
            return;
        }
        let mut inputs: Vec<_> = self.tables.values().flat_map(|table| self.due_inputs(table, source)).collect();
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for LoadedTable { id, consumer, .. } in &inputs {
            by_table.entry(self.names[&id.table].clone()).or_default().push((id.place, consumer.source_table));
        }
        let since = by_table.keys().filter_map(|name| Some(self.tables[name].open.as_ref()?.since)).min();
        if since.is_none_or(|since| self.is_opening_any() && (once || now < since + GRACE)) {
            return;
        }
        inputs.sort_by_key(|input| input.consumer.source_table);
        let signal = Signal::default();
        let feed = database.clone().load(inputs, self.plan.schedule(), once);
        let mut driver = match feed.and_then(|feed| self.load_driver(source, feed, &signal)) {
            Ok(driver) => driver,
            Err(error) => return by_table.keys().for_each(|name| self.fail_table(name, error.clone())),
        };
        self.loads_begun += 1;
        let number = self.loads_begun;
        for (name, inputs) in by_table {
            let table = self.tables.get_mut(&name);
            let Some(SourcedTable { lifecycle, open: Some(open), may_resume, .. }) = table else { continue };
            *may_resume = true;
            let attached = |(place, source_table): (usize, usize)| AttachedInput {
                position: None,
                ..open.ready.inputs[place].attached(0, source_table)
            };
            driver.attach(&open.ready.table, inputs.into_iter().map(attached).collect());
            open.load = number;
            lifecycle.enter(TableState::Loading);
        }
        self.tell_roster();
        let (commands, inbox) = signal.channel();
        self.loads.insert(number, commands);
        let sender = self.sender.clone();
        std::thread::spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| drive(driver, &signal, &inbox, &sender)));
            sender.send(SourceMessage::LoadEnded(number, outcome.unwrap_or_else(|_| Err(panicked()))));
        });
    }

    fn load_driver(&self, source: usize, feed: Box<dyn Feed>, signal: &Signal) -> Result<SourceDriver<dyn Feed>> {
        let route = self.rejects().and_then(|rejects| Some(rejects.open.as_ref()?.ready.inputs[source].route.clone()));
        let rejects = route.map(|route| LoadRejects::new(route, self.rejects_sender.clone(), self.context.clone()));
        let (role, sources) = (DriverRole::Load(rejects), vec![self.plan.sources[source].name.clone()]);
        let mut driver = SourceDriver::new(&self.resources, &self.context, &self.status, signal, role, sources)?;
        driver.set_redaction(self.redaction.clone());
        driver.connect(feed);
        Ok(driver)
    }
}

/// Until every table has left the load.
fn drive(
    mut driver: SourceDriver<dyn Feed>,
    signal: &Signal,
    commands: &Receiver<LoadCommand>,
    source: &EventSender<SourceMessage>,
) -> Result<()> {
    while driver.has_feed() || !driver.is_empty() {
        for command in commands.try_iter() {
            match command {
                LoadCommand::Fail(table, error) => driver.fail(vec![(table, error)]),
                LoadCommand::Look(table) => driver.look(table),
            }
        }
        let (events, pause) = driver.step()?;
        for event in events {
            match event {
                DriverEvent::Ended(_) => driver.detach_all(),
                event => source.send(SourceMessage::Load(event)),
            }
        }
        signal.wait(pause.min(POLL_INTERVAL));
    }
    Ok(())
}

//! Loads a database's tables beside its stream, on a thread and in a chain of their own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::tables::SourcedTable;
use super::{SourceMessage, SourceRun};
use crate::base::error::{Error, Result};
use crate::base::signal::{EventSender, Signal};
use crate::dataflow::panicked;
use crate::pipeline::SourceInput;
use crate::runtime::driver::{DriverEvent, DriverRole, SourceDriver};
use crate::runtime::lifecycle::TableState;
use crate::runtime::load_rejects::LoadRejects;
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
    /// For all the tables that may be loaded now, if there are any.
    pub(super) fn begin_load(&mut self, now: Instant) {
        let Some(SourceInput::Database(database)) = &self.plan.input else { return };
        let once = self.resources.once;
        let has_room = self.loads.len() < if once { 1 } else { MAX_LOADS };
        if !has_room || !self.connection.is_connected() || !self.can_reject() {
            return;
        }
        let is_due = |(name, table): &(&String, &SourcedTable)| {
            table.lifecycle.state == TableState::AwaitingLoad
                && !table.must_close()
                && self.plan.schedule().allows(name, once)
        };
        let due: Vec<_> = self.tables.iter().filter(is_due).collect();
        let Some(since) = due.iter().filter_map(|(_, table)| Some(table.open.as_ref()?.since)).min() else { return };
        if self.is_opening_any() && (once || now < since + GRACE) {
            return;
        }
        let loaded = |(_, table): (&String, &SourcedTable)| {
            let open = &table.open.as_ref()?.ready.table;
            let (summary, is_retyped) = (open.summary.clone(), open.context.is_retyped);
            Some(LoadedTable { id: open.id, consumer: self.consumer(table, None)?, summary, is_retyped })
        };
        let mut tables: Vec<_> = due.into_iter().filter_map(loaded).collect();
        tables.sort_by_key(|table| table.consumer.source_table);
        let numbers: Vec<_> =
            tables.iter().map(|table| (table.consumer.name.clone(), table.consumer.source_table)).collect();
        let signal = Signal::default();
        let feed = database.clone().load(tables, self.plan.schedule(), once);
        let mut driver = match feed.and_then(|feed| self.load_driver(feed, &signal)) {
            Ok(driver) => driver,
            Err(error) => return numbers.iter().for_each(|(name, _)| self.fail_table(name, error.clone())),
        };
        self.loads_begun += 1;
        let number = self.loads_begun;
        for (name, source_table) in numbers {
            let Some(SourcedTable { lifecycle, open: Some(open), .. }) = self.tables.get_mut(&name) else { continue };
            driver.attach(&open.ready.table, &open.ready.route, source_table, None);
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

    fn load_driver(&self, feed: Box<dyn Feed>, signal: &Signal) -> Result<SourceDriver<dyn Feed>> {
        let route = self.rejects().and_then(|rejects| Some(Arc::clone(&rejects.open.as_ref()?.ready.route)));
        let rejects = route.map(|route| LoadRejects::new(route, self.rejects_sender.clone(), self.context.clone()));
        let mut driver =
            SourceDriver::new(&self.resources, &self.context, &self.status, signal, DriverRole::Load(rejects))?;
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

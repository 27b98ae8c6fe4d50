//! Runs a source: keeps it connected and planned, and takes each of its tables through its life.
//!
//! One thread reads the source and decides. Whatever could hold the reading up runs beside it: planning, opening and
//! closing as tasks, and each load on a thread of its own. So only a table itself waits for any of them.

mod attachment;
mod connection;
mod load;
mod tables;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use self::connection::Connection;
use self::load::LoadCommand;
use self::tables::SourcedTable;
use super::Resources;
use super::decode::Redaction;
use super::driver::{DriverEvent, DriverRole, SourceDriver};
use super::load_rejects::RejectsEvent;
use super::open::ReadyTable;
use crate::base::error::Result;
use crate::base::retry::Tries;
use crate::base::signal::{EventSender, Flag, Signal};
use crate::dataflow::Context;
use crate::pipeline::{Renewal, SourcePlan};
use crate::source::{SourceFeeds, table_of_consumer};
use crate::status::{Phase, SourceStatus};
use crate::storage::Lock;
use crate::write::TableId;

/// How often it looks whether a pause has ended.
const TICK: Duration = Duration::from_millis(100);

/// What the thread of a source is told.
pub enum SourceMessage {
    /// The pipeline has been edited. With a renewal if the source's tables may differ.
    Edited {
        renewal: Option<Renewal>,
        must_reconnect: bool,
    },
    Planned(Result<Box<SourcePlan>>),
    Opened(String, Result<ReadyTable>),
    /// A task has done a table's upkeep.
    Tended(String, Result<()>),
    Closed(String),
    /// A request waits in the table's mailbox.
    Requested(String),
    Load(DriverEvent),
    LoadEnded(u64, Result<()>),
}

/// A source in a running job, or several that share a table.
pub struct SourceRun {
    resources: Arc<Resources>,
    context: Context,
    status: Arc<SourceStatus>,
    signal: Signal,
    sender: EventSender<SourceMessage>,
    messages: Receiver<SourceMessage>,
    rejects_sender: EventSender<RejectsEvent>,
    rejects_events: Receiver<RejectsEvent>,
    driver: SourceDriver<SourceFeeds>,
    connection: Connection,
    plan: SourcePlan,
    redaction: Arc<Redaction>,
    needs_filling: Flag,
    /// By name.
    tables: BTreeMap<String, SourcedTable>,
    /// The names of those that are open.
    names: HashMap<TableId, String>,
    /// The locks that the job has taken at its start, by the name of their table.
    locks: HashMap<String, Lock>,
    loads: BTreeMap<u64, EventSender<LoadCommand>>,
    loads_begun: u64,
    /// Something has happened since the tables were last taken a step on.
    has_news: bool,
    /// The feed has yet to be told what the tables are doing now.
    is_roster_stale: bool,
    /// Its first tables are being opened, and it has not failed yet.
    is_starting: bool,
    /// Its tables are being closed for good.
    is_finishing: bool,
}

impl SourceRun {
    /// Installs the source's chain, and tries to connect on the caller's thread. `locks` are by table name.
    pub fn new(
        resources: &Arc<Resources>,
        context: Context,
        status: Arc<SourceStatus>,
        plan: SourcePlan,
        locks: HashMap<String, Lock>,
    ) -> Result<Self> {
        let signal = Signal::default();
        let (sender, messages) = signal.channel();
        let (rejects_sender, rejects_events) = signal.channel();
        resources.epoch_tracker.begin_source(&plan.name);
        let sources = plan.sources.iter().map(|source| source.name.clone()).collect();
        let mut run = Self {
            driver: SourceDriver::new(resources, &context, &status, &signal, DriverRole::Source, sources)?,
            connection: Connection::new(plan.renewal(), Tries::new(resources.once)),
            resources: resources.clone(),
            context,
            status,
            signal,
            sender,
            messages,
            rejects_sender,
            rejects_events,
            plan,
            redaction: Arc::default(),
            needs_filling: Flag::default(),
            tables: BTreeMap::new(),
            names: HashMap::new(),
            locks,
            loads: BTreeMap::new(),
            loads_begun: 0,
            has_news: true,
            is_roster_stale: true,
            is_starting: true,
            is_finishing: false,
        };
        if run.plan.tables.is_empty() && run.plan.misfits.is_empty() {
            log::warn!("the source {} has no table yet", run.plan.name);
        }
        run.connect();
        Ok(run)
    }

    /// Sends to the source's thread, and wakes it.
    pub fn sender(&self) -> EventSender<SourceMessage> {
        self.sender.clone()
    }

    /// Until the source has ended, or is stopped. It fails only if the workers have.
    pub fn run(mut self) -> Result<()> {
        let tick = self.resources.clock.real(TICK);
        let mut ticked_at = Instant::now();
        while !(self.is_finishing && self.is_closed()) {
            self.is_roster_stale |= self.has_news;
            if std::mem::take(&mut self.has_news) || ticked_at.elapsed() >= tick {
                ticked_at = Instant::now();
                self.advance();
            }
            while let Ok(event) = self.rejects_events.try_recv() {
                self.driver.hear_load(event);
            }
            let (events, pause) = self.driver.step()?;
            for event in events {
                self.hear_driver(event);
            }
            while let Ok(message) = self.messages.try_recv() {
                self.hear(message)?;
            }
            if !self.has_news {
                self.signal.wait(pause.min(tick));
            }
        }
        self.status.end();
        if !self.context.stop.is_raised() {
            self.resources.epoch_tracker.end_source(&self.plan.name);
        }
        Ok(())
    }

    fn advance(&mut self) {
        let now = self.resources.clock.tick();
        self.is_finishing |= self.context.stop.is_raised() || self.has_ended();
        if self.is_finishing && !self.driver.has_feed() {
            self.driver.detach_all();
        }
        self.advance_tables(now);
        if !self.is_finishing {
            self.advance_connection(now);
        }
        if self.is_starting && !self.is_opening_any() {
            self.is_starting = false;
            self.status.enter(Phase::Running);
        }
    }

    fn hear(&mut self, message: SourceMessage) -> Result<()> {
        self.has_news = true;
        match message {
            SourceMessage::Edited { renewal, must_reconnect } => {
                self.driver.publisher.refresh();
                if let Some(renewal) = renewal {
                    self.connection.edit(renewal, must_reconnect);
                }
            }
            SourceMessage::Planned(plan) => self.take_plan(plan.map(|plan| *plan)),
            SourceMessage::Opened(name, ready) => self.take_opened(&name, ready),
            SourceMessage::Tended(name, outcome) => self.take_tended(&name, outcome),
            SourceMessage::Closed(name) => self.take_closed(&name),
            SourceMessage::Requested(name) => self.pass_request(&name),
            SourceMessage::Load(event) => self.hear_driver(event),
            SourceMessage::LoadEnded(load, outcome) => {
                self.loads.remove(&load);
                outcome?;
            }
        }
        Ok(())
    }

    fn hear_driver(&mut self, event: DriverEvent) {
        self.has_news = true;
        match event {
            DriverEvent::Failed(id, error) => {
                if let Some(name) = self.names.get(&id).cloned() {
                    self.fail_table(&name, error);
                }
            }
            DriverEvent::Succeeded(id) => {
                if let Some(table) = self.names.get(&id).and_then(|name| self.tables.get_mut(name)) {
                    table.lifecycle.succeed();
                }
                self.note_success();
            }
            DriverEvent::Detached(table, inputs) => self.take_detached(table, inputs),
            DriverEvent::SchemaChanged(what) => {
                if self.connection.want_plan() {
                    log::info!("the source {}: {what}", self.plan.name);
                }
            }
            DriverEvent::LoadRequested(name) => {
                if let Some(table) = self.tables.get_mut(table_of_consumer(&name)) {
                    table.lifecycle.retry_now(self.resources.clock.tick());
                }
            }
            DriverEvent::Ended(outcome) => self.take_end(outcome),
        }
    }
}

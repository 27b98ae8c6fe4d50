//! The driver of a chain: attaches and detaches its tables, and passes on what its coordinator reports.
//!
//! Invariant: a table that has rows in a checkpoint commits it with a position from its feed, or not at all.

mod reading;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::Resources;
use super::chain::{Chain, SourceEvent};
use super::decode::{ChunkDecoder, Decoding, Redaction, Route};
use super::load_rejects::{LoadRejects, RejectsEvent};
use crate::base::error::{Error, Result};
use crate::base::signal::Signal;
use crate::dataflow::{Checkpoint, Context, panicked};
use crate::hudi::position::Position;
use crate::source::{Feed, LagTracker};
use crate::stage::EpochPublisher;
use crate::status::SourceStatus;
use crate::write::{
    ChainEvent, CoordinatorCommand, Detachment, InputId, OpenTable, TableId, WriteContext, WriterEvent,
};

/// What a driver reads.
pub enum DriverRole {
    Source,
    Stage,
    /// With the rejects table, if the source has one.
    Load(Option<Arc<LoadRejects>>),
}

/// From a driver to its owner.
pub enum DriverEvent {
    /// The table takes nothing more. It will be detached, and must then be closed.
    Failed(TableId, Error),
    /// The table has committed rows or caught up, for the first time with this feed.
    Succeeded(TableId),
    /// With the inputs that it had in the chain.
    Detached(TableId, Vec<AttachedInput>),
    SchemaChanged(String),
    LoadRequested(String),
    /// The feed is dropped, and what it gave is committed or given up.
    Ended(Result<()>),
}

#[derive(Clone, Copy, PartialEq)]
enum Membership {
    Attached,
    /// At the next barrier.
    Leaving,
    Left,
}

/// One input of a table in a chain.
pub struct AttachedInput {
    pub route: Arc<Route>,
    /// Its position is stored under it.
    pub name: String,
    /// The place of its source, and the number of its source table in that one's chunks.
    pub source: usize,
    pub number: usize,
    /// The last that it was given.
    pub position: Option<Position>,
    /// Its feed has nothing more for it.
    pub was_sent_away: bool,
}

struct AttachedTable {
    context: Arc<WriteContext>,
    inputs: Vec<AttachedInput>,
    membership: Membership,
    /// In the open checkpoint.
    has_rows: bool,
    /// It is being overwritten, and has rows that only the end of the source commits.
    has_parts: bool,
    has_succeeded: bool,
    has_failed: bool,
}

impl AttachedTable {
    fn input(&mut self, id: InputId) -> Option<&mut AttachedInput> {
        self.inputs.iter_mut().find(|input| input.route.id == id)
    }

    fn holds_rejects(&self) -> bool {
        self.context.spec.holds_rejects
    }
}

/// The checkpoint being read.
struct OpenCheckpoint {
    number: Checkpoint,
    since: Instant,
    records: usize,
    has_moved: bool,
    must_end: bool,
}

impl OpenCheckpoint {
    fn new(number: Checkpoint) -> Self {
        Self { number, since: Instant::now(), records: 0, has_moved: false, must_end: false }
    }

    fn hasten(&mut self) {
        self.has_moved = true;
        self.must_end = true;
    }
}

/// One feed after another is read into the same chain. No call waits for long, except for the feed's server.
pub struct SourceDriver<F: Feed + ?Sized> {
    resources: Arc<Resources>,
    context: Context,
    status: Arc<SourceStatus>,
    signal: Signal,
    role: DriverRole,
    chain: Chain,
    feed: Option<Box<F>>,
    /// The feed is to end as soon as a checkpoint can.
    should_end: bool,
    /// The feed has given all that it has.
    is_exhausted: bool,
    /// All tables are leaving, and none will join.
    is_finishing: bool,
    /// Set once the feed is read no more.
    ending: Option<Result<()>>,
    ask_at: Option<Instant>,
    is_idle: bool,
    tables: BTreeMap<TableId, AttachedTable>,
    /// Those that have joined a running source, until a checkpoint ends at which they have caught up with it.
    catching_up: Vec<TableId>,
    redaction: Arc<Redaction>,
    /// The names of those that it reads.
    sources: Vec<String>,
    /// For each source. Empty after the tables have changed.
    decoders: Vec<Arc<ChunkDecoder>>,
    /// Of all chunks, and of those that pass the FillUnchanged operator.
    sequences: (u64, u64),
    open: OpenCheckpoint,
    /// The checkpoints before this one are committed.
    committed: Checkpoint,
    /// The loads that wait for a checkpoint of the rejects table.
    waiting_loads: Vec<(Checkpoint, TableId, Sender<()>)>,
    pub publisher: EpochPublisher,
    lag_tracker: LagTracker,
    events: Vec<DriverEvent>,
}

impl<F: Feed + ?Sized> SourceDriver<F> {
    /// `signal` is sent when it should be stepped before its time.
    pub fn new(
        resources: &Arc<Resources>,
        context: &Context,
        status: &Arc<SourceStatus>,
        signal: &Signal,
        role: DriverRole,
        sources: Vec<String>,
    ) -> Result<Self> {
        let is_load = matches!(role, DriverRole::Load(_));
        let source = (!matches!(role, DriverRole::Stage)).then(|| status.name.clone());
        Ok(Self {
            chain: Chain::install(&resources.write_pool, &status.name, context, signal, is_load)?,
            publisher: EpochPublisher::new(resources.epoch_tracker.clone(), source),
            lag_tracker: LagTracker::new(status.clone(), is_load),
            resources: resources.clone(),
            context: context.clone(),
            status: status.clone(),
            signal: signal.clone(),
            role,
            feed: None,
            should_end: false,
            is_exhausted: false,
            is_finishing: false,
            ending: None,
            ask_at: None,
            is_idle: false,
            tables: BTreeMap::new(),
            catching_up: Vec::new(),
            redaction: Arc::default(),
            sources,
            decoders: Vec::new(),
            sequences: (0, 0),
            open: OpenCheckpoint::new(1),
            committed: 0,
            waiting_loads: Vec::new(),
            events: Vec::new(),
        })
    }

    /// It must have no feed.
    pub fn connect(&mut self, feed: Box<F>) {
        self.feed = Some(feed);
        self.should_end = false;
        self.is_exhausted = false;
        self.ask_at = None;
        for table in self.tables.values_mut() {
            table.has_succeeded = false;
        }
    }

    /// `None` unless it is being read.
    pub fn feed(&mut self) -> Option<&mut F> {
        self.ask_at = None;
        self.feed.as_deref_mut().filter(|_| self.ending.is_none())
    }

    /// True from [`Self::connect`] until [`DriverEvent::Ended`], also while the feed is ending.
    pub fn has_feed(&self) -> bool {
        self.feed.is_some()
    }

    /// Ends the feed where no table loses its open checkpoint by that.
    pub fn disconnect(&mut self) {
        self.should_end = true;
    }

    /// It applies from the next chunk on.
    pub fn set_redaction(&mut self, redaction: Arc<Redaction>) {
        self.redaction = redaction;
        self.decoders.clear();
    }

    /// Its feed must know each of these inputs.
    pub fn attach(&mut self, table: &Arc<OpenTable>, inputs: Vec<AttachedInput>) {
        let attached = AttachedTable {
            context: table.context.clone(),
            inputs,
            membership: Membership::Attached,
            has_rows: false,
            has_parts: false,
            has_succeeded: false,
            has_failed: false,
        };
        self.tables.insert(table.id, attached);
        if matches!(self.role, DriverRole::Source) && self.open.number > 1 && !self.resources.once {
            self.catching_up.push(table.id);
        }
        self.decoders.clear();
        if !matches!(self.role, DriverRole::Load(_)) {
            self.publisher.attach(table.id, &table.context.spec, table.snapshot());
        }
        self.lag_tracker.attach(table.id, table.summary.clone());
        self.chain.coordinator.send(CoordinatorCommand::Attach(table.clone()));
    }

    /// The inputs of a table that a new feed must take up. `None` if the table is leaving.
    pub fn inputs(&self, table: TableId) -> Option<&[AttachedInput]> {
        let table = self.tables.get(&table).filter(|table| table.membership == Membership::Attached)?;
        Some(&table.inputs)
    }

    /// A new feed has taken each input up under these numbers. Where it gives none, it sends the table away.
    pub fn renumber(&mut self, id: TableId, numbers: &[Option<usize>]) {
        let Some(table) = self.tables.get_mut(&id) else { return };
        self.decoders.clear();
        for (input, number) in table.inputs.iter_mut().zip(numbers) {
            input.number = number.unwrap_or(input.number);
            input.was_sent_away = number.is_none();
        }
        if numbers.contains(&None) {
            self.release(id, self.open.number - 1, false);
        }
    }

    /// Whether the chain has no table, not even one that is still detaching.
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    /// Whether all that has been read is committed.
    pub fn is_committed(&self) -> bool {
        !self.open.has_moved && self.committed >= self.open.number
    }

    /// A request may be waiting in the table's mailbox.
    pub fn look(&self, table: TableId) {
        self.chain.coordinator.send(CoordinatorCommand::Look(table));
    }

    /// Once it has no feed. Unless the job is stopping, the services that are due run first.
    pub fn detach_all(&mut self) {
        self.is_finishing = true;
        let attached = self.tables.iter().filter(|(_, table)| table.membership != Membership::Left);
        for id in attached.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.release(id, self.open.number - u64::from(!self.open.has_moved), true);
        }
    }

    /// No checkpoint after `after` concerns the table.
    fn release(&mut self, id: TableId, after: Checkpoint, finishes_services: bool) {
        let Some(table) = self.tables.get_mut(&id).filter(|table| table.membership != Membership::Left) else { return };
        table.membership = Membership::Left;
        self.decoders.clear();
        self.detach_from_feed(id, after + 1);
        self.publisher.stop(id, after + 1);
        self.lag_tracker.detach(id);
        self.chain.coordinator.send(CoordinatorCommand::Detach(id, Detachment { after, finishes_services }));
    }

    fn detach_from_feed(&mut self, id: TableId, from: Checkpoint) {
        let Some((feed, table)) = self.feed.as_mut().zip(self.tables.get(&id)) else { return };
        for input in &table.inputs {
            feed.detach(input.route.id, from);
        }
    }

    /// Stops tables. They commit what they have been given, unless that would split a transaction.
    pub fn fail(&mut self, failures: Vec<(TableId, Error)>) {
        let has_rows = |(id, _): &(TableId, Error)| self.tables.get(id).is_some_and(|table| table.has_rows);
        if self.can_checkpoint() && failures.iter().any(has_rows) {
            self.barrier();
        }
        for (table, error) in failures {
            self.abort(table, error);
        }
    }

    /// Stops a table, which gives the open checkpoint up.
    fn abort(&mut self, id: TableId, error: Error) {
        if self.tables.get(&id).is_some_and(|table| table.membership != Membership::Left) {
            self.chain.source.send(SourceEvent::Report(WriterEvent::Failed(id, error.clone())));
            self.stopped(id, self.open.number, error);
        }
    }

    fn stopped(&mut self, id: TableId, from: Checkpoint, error: Error) {
        let Some(table) = self.tables.get_mut(&id) else { return };
        // An earlier checkpoint may fail after the table was stopped for something that passes.
        if !std::mem::replace(&mut table.has_failed, true) || !error.is_interruption() {
            self.events.push(DriverEvent::Failed(id, error));
        }
        if table.membership != Membership::Left {
            self.open.hasten();
            self.release(id, self.open.number, false);
        }
        self.detach_from_feed(id, from);
        self.publisher.stop(id, from);
        self.waiting_loads.retain(|(_, rejects, _)| *rejects != id);
    }

    fn succeed(&mut self, id: TableId) {
        if let Some(table) = self.tables.get_mut(&id).filter(|table| !table.has_succeeded && !table.has_failed) {
            table.has_succeeded = true;
            self.events.push(DriverEvent::Succeeded(id));
        }
    }

    /// Takes in the bad records of a load.
    pub fn hear_load(&mut self, event: RejectsEvent) {
        let (RejectsEvent::Rows(id, ..) | RejectsEvent::Commit(id, _)) = event;
        if self.inputs(id).is_none() {
            return;
        }
        match event {
            RejectsEvent::Rows(_, batch, held) => {
                let decode = Box::new(move || vec![(id, *batch)]);
                self.send_chunk(Decoding { decode, blocks: false, split: None }, false, held)
            }
            RejectsEvent::Commit(_, done) => {
                self.waiting_loads.push((self.open.number, id, done));
                self.open.hasten();
            }
        }
    }

    /// Does a little of the work. Returns what has happened, and how long it can wait unless it is signalled.
    /// It fails only if the workers have.
    pub fn step(&mut self) -> Result<(Vec<DriverEvent>, Duration)> {
        self.hear_chain()?;
        let mut pause = Duration::MAX;
        if self.feed.is_some() && self.ending.is_none() {
            pause = self.read();
        } else if self.open.has_moved {
            self.barrier();
        }
        if self.is_committed()
            && let Some(outcome) = self.ending.take()
        {
            if let Some(mut feed) = self.feed.take().filter(|_| outcome.is_ok()) {
                feed.finish();
            }
            self.lag_tracker.reset();
            self.events.push(DriverEvent::Ended(outcome));
        }
        let pause = if self.events.is_empty() { pause } else { Duration::ZERO };
        Ok((std::mem::take(&mut self.events), pause))
    }

    fn hear_chain(&mut self) -> Result<()> {
        while let Ok(event) = self.chain.events.try_recv() {
            match event {
                ChainEvent::Committed(before) => self.note_committed(before),
                ChainEvent::Stopped(table, from, error) => self.stopped(table, from, error),
                ChainEvent::Snapshot(table, checkpoint, timeline) => {
                    self.publisher.record(table, checkpoint, timeline);
                    if checkpoint.is_some() {
                        self.succeed(table);
                    }
                }
                ChainEvent::MustDetach(id) => {
                    if let Some(table) =
                        self.tables.get_mut(&id).filter(|table| table.membership == Membership::Attached)
                    {
                        table.membership = Membership::Leaving;
                        self.open.hasten();
                    }
                }
                ChainEvent::Detached(table) => {
                    // Another table may yet be clustered, and stages must then still find this one at its side.
                    if !self.is_finishing {
                        self.publisher.detach(table);
                    }
                    if let Some(AttachedTable { inputs, .. }) = self.tables.remove(&table) {
                        self.events.push(DriverEvent::Detached(table, inputs));
                    }
                }
                ChainEvent::SchemaChanged(what) => self.events.push(DriverEvent::SchemaChanged(what)),
                ChainEvent::Closed => return Err(panicked()),
            }
        }
        Ok(())
    }

    fn note_committed(&mut self, before: Checkpoint) {
        self.committed = before;
        if matches!(self.role, DriverRole::Source) {
            self.resources.load_pacing.end_commits(&self.status.name);
        }
        self.publisher.committed(before);
        for (.., done) in self.waiting_loads.extract_if(.., |(checkpoint, ..)| *checkpoint < before) {
            _ = done.send(());
        }
        if let Some(Err(error)) = self.feed.as_mut().map(|feed| feed.committed(before)) {
            self.end(Err(error));
        }
    }
}

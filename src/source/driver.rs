//! Reads a source as fast as the memory budget allows, and decides where checkpoints end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::{Chunk, LagTracker, Limit, Measure};
use crate::base::error::{Error, Result};
use crate::dataflow::{Checkpoint, Context, MemoryUse, Reservation};
use crate::hudi::progress::Position;
use crate::write::{EpochPublisher, Halt, Standing, TableId};

/// The longest wait before looking again at whether to stop or to cut.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MOMENT: Duration = Duration::from_millis(1);
/// Stages wait this long for what came while no job ran, which may mend the very row that stopped one.
const FIRST_LOOK: Duration = Duration::from_secs(2);
/// How many checkpoints may have been cut and not yet committed.
const MAX_UNSETTLED: u64 = 2;
/// What a record takes as a row of the rejects table, however short it is.
const REJECT_BYTES: usize = 256;
/// If all its records are bad, a chunk may take this many times its usual size.
const REJECTS_GROWTH: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Checkpointing {
    pub interval: Duration,
    pub max_records: usize,
}

/// A source being read for its tables, each from its own position.
pub trait Feed: Send {
    /// An error ends the feed. The positions are still those of the chunks given before, if it can cut.
    fn next(&mut self, limit: Limit) -> Result<Polled>;

    /// False in the middle of changes that must be committed together.
    fn can_cut(&self) -> bool;

    /// Ends a checkpoint. A table that gets no position commits nothing of it.
    fn cut(&mut self, checkpoint: Checkpoint) -> Result<Vec<(TableId, Position)>>;

    /// Asked several times a second.
    fn measure(&self) -> Measure;

    /// Asked only where it can cut.
    fn standing(&self) -> Standing;

    /// The table commits nothing from this checkpoint on.
    fn stop(&mut self, table: TableId, from: Checkpoint);

    /// The checkpoints before this one are committed, in the tables that had not stopped.
    fn settle(&mut self, _before: Checkpoint) -> Result<()> {
        Ok(())
    }
}

pub enum Polled {
    Chunk(Delivery),
    /// A position changed without a record.
    Moved,
    /// The checkpoint must end before anything more is read.
    Cut,
    /// Nothing is there, and it is not worth asking for this long.
    Idle(Duration),
    /// These tables can read no further. The others can.
    Failed(Arc<[TableId]>, Error),
    End,
}

pub struct Delivery {
    pub chunk: Chunk,
    /// The tables that do not have it yet.
    pub tables: Arc<[TableId]>,
    /// It is part of a table's load, which has a checkpoint to itself.
    pub is_load: bool,
}

pub enum DriverEvent {
    Chunk(Delivery, Reservation),
    /// Ends the current checkpoint.
    Cut(Vec<(TableId, Position)>),
    Halt(TableId, Halt),
}

/// What the coordinator has announced.
pub struct Feedback {
    pub settled: AtomicU64,
    /// For each table, the first checkpoint that it will not commit.
    pub stopped_at: Vec<AtomicU64>,
}

pub struct SourceDriver {
    pub feed: Box<dyn Feed>,
    pub checkpointing: Checkpointing,
    /// Tables from this number on only take rejects, so they are no reason to go on reading.
    pub data_tables: usize,
    /// A history load ends a checkpoint by time only when it has caught up, so that its files are full.
    pub is_bulk_load: bool,
    /// Set if a stage reads any of its tables.
    pub publisher: Option<Arc<EpochPublisher>>,
    pub lag_tracker: LagTracker,
}

/// The checkpoint being read.
struct Open {
    number: Checkpoint,
    since: Instant,
    records: usize,
    has_moved: bool,
    must_end: bool,
}

impl Open {
    fn new(number: Checkpoint) -> Self {
        Self { number, since: Instant::now(), records: 0, has_moved: false, must_end: false }
    }
}

struct RunningDriver<'a> {
    driver: SourceDriver,
    context: &'a Context,
    feedback: &'a Feedback,
    emit: &'a dyn Fn(DriverEvent),
    open: Open,
    /// What the feed has been told of the feedback.
    settled: Checkpoint,
    stopped_at: Vec<Checkpoint>,
}

impl SourceDriver {
    pub(super) fn run(self, context: &Context, feedback: &Feedback, emit: &dyn Fn(DriverEvent)) -> Result<()> {
        let stopped_at = vec![Checkpoint::MAX; feedback.stopped_at.len()];
        let mut running =
            RunningDriver { driver: self, context, feedback, emit, open: Open::new(1), settled: 0, stopped_at };
        let outcome = running.read();
        // What came before an error is committed, unless that would split a transaction.
        let is_whole = running.driver.feed.can_cut();
        if is_whole {
            running.cut()?;
        }
        let halt = match outcome {
            Err(error) if error.is_interruption() => {
                context.interrupt(error);
                Some(Halt::Interruption)
            }
            Err(error) => Some(error.into()),
            Ok(()) => (!is_whole).then_some(Halt::Interruption),
        };
        for (table, halt) in (0..feedback.stopped_at.len()).zip(std::iter::repeat(halt).map_while(|halt| halt)) {
            emit(DriverEvent::Halt(table, halt));
        }
        while running.hear()? < running.open.number {
            std::thread::sleep(MOMENT);
        }
        Ok(())
    }
}

impl RunningDriver<'_> {
    /// Passes the feedback on, and returns the first checkpoint that is not settled.
    fn hear(&mut self) -> Result<Checkpoint> {
        // Read first, as a table's stop is announced before its checkpoint is settled.
        let settled = self.feedback.settled.load(Ordering::Acquire);
        for (table, known) in self.stopped_at.iter_mut().enumerate() {
            let from = self.feedback.stopped_at[table].load(Ordering::Acquire);
            if std::mem::replace(known, from) != from {
                self.driver.feed.stop(table, from);
            }
        }
        if std::mem::replace(&mut self.settled, settled) < settled {
            self.driver.feed.settle(settled)?;
        }
        Ok(settled)
    }

    fn read(&mut self) -> Result<()> {
        let Checkpointing { interval, max_records } = self.driver.checkpointing;
        let (mut ask_at, mut is_idle, source_status) =
            (Instant::now(), false, self.driver.lag_tracker.source_status.clone());
        let has_rejects = self.stopped_at.len() > self.driver.data_tables;
        loop {
            let unsettled = self.open.number.saturating_sub(self.hear()?);
            if self.context.stop.is_raised() || !self.stopped_at[..self.driver.data_tables].contains(&Checkpoint::MAX) {
                return Ok(());
            }
            if self.open.number > 1 || self.open.since.elapsed() >= interval.min(FIRST_LOOK) {
                self.announce();
            }
            if self.driver.lag_tracker.is_due() {
                self.driver.lag_tracker.take(
                    self.driver.feed.measure(),
                    self.settled,
                    self.open.records > 0,
                    &self.stopped_at,
                );
            }
            let (open, wait) = (&mut self.open, ask_at.saturating_duration_since(Instant::now()));
            let can_cut = open.has_moved && self.driver.feed.can_cut();
            let is_full = can_cut && (open.must_end || open.records >= max_records);
            let is_due = can_cut && open.since.elapsed() >= interval && (is_idle || !self.driver.is_bulk_load);
            // By time, only once the last one is committed: slow commits then make checkpoints larger, not more.
            if (is_full && unsettled < MAX_UNSETTLED) || (is_due && unsettled == 0) {
                self.cut()?;
            } else if is_full {
                source_status.backpressure.time(|| std::thread::sleep(MOMENT));
            } else if !wait.is_zero() {
                let until_due = interval.checked_sub(open.since.elapsed()).filter(|_| can_cut).unwrap_or(POLL_INTERVAL);
                std::thread::sleep(wait.min(until_due).min(POLL_INTERVAL));
            } else if source_status.backpressure.time(|| self.context.budget.wait_for_room(POLL_INTERVAL)) {
                let bytes = self.context.budget.chunk_bytes();
                let mut records = max_records.saturating_sub(open.records);
                if has_rejects {
                    records = records.min(REJECTS_GROWTH * bytes / REJECT_BYTES);
                }
                let step = self.driver.feed.next(Limit { bytes, records: records.max(1) })?;
                is_idle = matches!(step, Polled::Idle(pause) if !pause.is_zero());
                match step {
                    Polled::Chunk(delivery) => {
                        (open.records, open.has_moved) = (open.records + delivery.chunk.records, true);
                        source_status.reading.lock().records += delivery.chunk.records as u64;
                        let as_rejects = if has_rejects { delivery.chunk.records * REJECT_BYTES } else { 0 };
                        let held =
                            self.context.budget.reserve(MemoryUse::InFlight, delivery.chunk.bytes.max(as_rejects));
                        (self.emit)(DriverEvent::Chunk(delivery, held));
                    }
                    Polled::Moved => open.has_moved = true,
                    Polled::Cut => (open.must_end, open.has_moved) = (true, true),
                    Polled::Idle(pause) => {
                        ask_at = Instant::now() + pause.min(Duration::from_secs(3600));
                        self.driver.lag_tracker.rest();
                    }
                    Polled::Failed(tables, error) => self.fail(&tables, error)?,
                    Polled::End => return Ok(()),
                }
            }
        }
    }

    fn fail(&mut self, tables: &[TableId], error: Error) -> Result<()> {
        if self.driver.feed.can_cut() {
            self.cut()?;
        }
        let halt = Halt::from(error);
        for table in tables {
            self.driver.feed.stop(*table, self.open.number);
            (self.emit)(DriverEvent::Halt(*table, halt.clone()));
        }
        Ok(())
    }

    fn cut(&mut self) -> Result<()> {
        if self.open.has_moved {
            (self.emit)(DriverEvent::Cut(self.driver.feed.cut(self.open.number)?));
            self.driver.lag_tracker.cut(self.open.number);
            self.open = Open::new(self.open.number + 1);
        }
        self.announce();
        Ok(())
    }

    /// Until the feed moves on, it stands where the last checkpoint ended.
    fn announce(&self) {
        if let Some(publisher) =
            self.driver.publisher.as_ref().filter(|_| !self.open.has_moved && self.driver.feed.can_cut())
        {
            publisher.stand(self.open.number - 1, self.driver.feed.standing());
        }
    }
}

//! Reads a source as fast as the memory budget allows, and decides where checkpoints end.
//!
//! Tables that share a source each have their own position. Those with equal positions share a cursor,
//! and cursors merge when they meet, so a new or lagging table catches up by itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::{Chunk, Limit, Next, Reader};
use crate::dataflow::{Checkpoint, Context, Reservation, Use};
use crate::error::Result;
use crate::hudi::progress::Position;
use crate::write::TableId;

/// The longest wait before looking again at whether to stop or to cut.
const PATIENCE: Duration = Duration::from_millis(50);
/// How many checkpoints may have been cut and not yet committed.
const MAX_UNSETTLED: u64 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Checkpointing {
    pub interval: Duration,
    pub max_records: usize,
}

pub enum Event {
    Chunk(Chunk, Arc<[TableId]>, Reservation),
    /// Ends the current checkpoint.
    Cut(Vec<(TableId, Position)>),
    Failed(TableId, String),
}

/// What the coordinator has announced.
pub struct Feedback {
    pub settled: AtomicU64,
    pub stopped: Vec<AtomicBool>,
}

pub struct Cursor {
    reader: Box<dyn Reader>,
    tables: Arc<[TableId]>,
    /// `None` once the source has ended.
    ask_at: Option<Instant>,
}

impl Cursor {
    pub fn new(reader: Box<dyn Reader>, tables: Vec<TableId>) -> Self {
        Self { reader, tables: tables.into(), ask_at: Some(Instant::now()) }
    }
}

pub struct Pump {
    pub cursors: Vec<Cursor>,
    pub checkpointing: Checkpointing,
    /// Tables from this number on only take rejects, so they are no reason to go on reading.
    pub data_tables: usize,
    /// A history load ends a checkpoint by time only when it has caught up, so that its files are full.
    pub is_bulk_load: bool,
}

/// The checkpoint being read.
struct Open {
    number: Checkpoint,
    since: Instant,
    records: usize,
    has_moved: bool,
}

impl Pump {
    pub(super) fn run(mut self, context: &Context, feedback: &Feedback, emit: &dyn Fn(Event)) -> Result<()> {
        let mut open = Open { number: 1, since: Instant::now(), records: 0, has_moved: false };
        let is_stopped = |table: &TableId| feedback.stopped[*table].load(Ordering::Acquire);
        while !context.stop.is_raised() && !(0..self.data_tables).all(|table| is_stopped(&table)) {
            self.cursors.retain(|cursor| !cursor.tables.iter().all(is_stopped));
            let can_cut = self.cursors.iter().all(|cursor| cursor.reader.can_cut());
            // A cursor in the middle of a transaction keeps its turn.
            let turn = (0..self.cursors.len())
                .filter_map(|turn| Some((self.cursors[turn].reader.can_cut(), self.cursors[turn].ask_at?, turn)))
                .min();
            let Some((_, ask_at, turn)) = turn else { break };
            let wait = ask_at.saturating_duration_since(Instant::now());

            let unsettled = open.number.saturating_sub(feedback.settled.load(Ordering::Acquire));
            let is_full = can_cut && open.records >= self.checkpointing.max_records;
            let is_due = open.since.elapsed() >= self.checkpointing.interval && !(self.is_bulk_load && wait.is_zero());
            // By time, only once the last one is committed: slow commits then make checkpoints larger, not more.
            if can_cut && open.has_moved && ((is_full && unsettled < MAX_UNSETTLED) || (is_due && unsettled == 0)) {
                self.cut(&mut open, emit)?;
            } else if is_full {
                std::thread::sleep(Duration::from_millis(1));
            } else if !wait.is_zero() {
                std::thread::sleep(wait.min(PATIENCE));
            } else if context.budget.wait_for_room(PATIENCE)
                && let Err(error) = self.read(turn, context, &mut open, emit)
            {
                let failed = self.cursors[turn].tables[0];
                // What came before the error is committed, unless that would split a transaction.
                if self.cursors[turn].reader.can_cut() {
                    self.cut(&mut open, emit)?;
                }
                // The cut may have merged cursors, so `turn` no longer says which one it is.
                for cursor in self.cursors.extract_if(.., |cursor| cursor.tables.contains(&failed)) {
                    cursor.tables.iter().for_each(|table| emit(Event::Failed(*table, error.to_string())));
                }
            }
        }
        if self.cursors.iter().all(|cursor| cursor.reader.can_cut()) { self.cut(&mut open, emit) } else { Ok(()) }
    }

    fn read(&mut self, turn: usize, context: &Context, open: &mut Open, emit: &dyn Fn(Event)) -> Result<()> {
        let cursor = &mut self.cursors[turn];
        let limit = Limit {
            bytes: context.budget.chunk_bytes(),
            records: self.checkpointing.max_records.saturating_sub(open.records).max(1),
        };
        let next = cursor.reader.next(limit)?;
        cursor.ask_at = Some(Instant::now());
        match next {
            Next::Chunk(chunk) => {
                (open.records, open.has_moved) = (open.records + chunk.records, true);
                let held = context.budget.reserve(Use::InFlight, chunk.bytes);
                emit(Event::Chunk(chunk, cursor.tables.clone(), held));
            }
            Next::Moved => open.has_moved = true,
            Next::Idle(pause) => cursor.ask_at = Instant::now().checked_add(pause),
            Next::End => cursor.ask_at = None,
        }
        Ok(())
    }

    fn cut(&mut self, open: &mut Open, emit: &dyn Fn(Event)) -> Result<()> {
        if !open.has_moved {
            return Ok(());
        }
        let mut merged: Vec<(Position, Cursor)> = Vec::new();
        for cursor in self.cursors.drain(..) {
            let position = cursor.reader.position()?;
            match merged
                .iter_mut()
                .find(|(other, first)| *other == position && first.ask_at.is_some() == cursor.ask_at.is_some())
            {
                Some((_, first)) => first.tables = [&first.tables[..], &cursor.tables].concat().into(),
                None => merged.push((position, cursor)),
            }
        }
        emit(Event::Cut(
            merged
                .iter()
                .flat_map(|(position, cursor)| cursor.tables.iter().map(|table| (*table, position.clone())))
                .collect(),
        ));
        self.cursors = merged.into_iter().map(|(_, cursor)| cursor).collect();
        *open = Open { number: open.number + 1, since: Instant::now(), records: 0, has_moved: false };
        Ok(())
    }
}

//! The readers of one database's log: the main one, and those on which tables catch up with it.
//!
//! A table that attaches behind the main reader gets a reader of its own, so that the others are not held up. It moves
//! over once that reader has passed the main one.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::Replication;
use super::record::least;
use super::server::{Database, Log, LogRole, Offset};
use super::stream::{Followers, LogStream};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::source::{Limit, Polled};
use crate::write::InputId;

/// With the main one. Each costs the server as much as that does.
const MAX_READERS: usize = 3;
/// Tables that attach within this time of each other catch up together.
const CATCH_UP_PERIOD: Duration = Duration::from_millis(500);

/// Deals the live tables out to readers, and lets those take turns.
pub struct LogReaders<D: Database> {
    /// The main one comes first.
    all: Vec<LogStream<D>>,
    /// The tables that no reader feeds.
    waiting: Vec<InputId>,
    turn: usize,
    clock: Clock,
    opened_at: Option<Instant>,
    /// The tables that can read no further.
    failures: Vec<(InputId, Error)>,
}

fn position<'a, D: Database>(followers: &'a Followers<D>, table: &InputId) -> Option<&'a D::Offset> {
    followers[table].live.as_ref().map(|live| &live.position.at)
}

impl<D: Database> LogReaders<D> {
    /// Without tables, and with no reader open.
    pub fn new(clock: Clock) -> Self {
        Self { all: Vec::new(), waiting: Vec::new(), turn: 0, clock, opened_at: None, failures: Vec::new() }
    }

    /// The reader through which the log is confirmed. `None` if no reader is open.
    pub fn main(&self) -> Option<&LogStream<D>> {
        self.all.first()
    }

    /// The table waits until [`Self::arrange`] finds it a reader.
    pub fn attach(&mut self, table: InputId) {
        self.waiting.push(table);
    }

    /// Takes a table from its reader, or from those that wait. `number` is the one by which the log follows it.
    pub fn detach(&mut self, table: InputId, number: usize) {
        self.waiting.retain(|other| *other != table);
        for stream in &mut self.all {
            stream.remove(table, number);
        }
    }

    /// Whether no reader has given its tables only part of a transaction.
    pub fn are_whole(&self) -> bool {
        self.all.iter().all(LogStream::is_whole)
    }

    /// The tables that the main reader does not feed.
    pub fn behind(&self) -> Vec<InputId> {
        self.all.iter().skip(1).flat_map(LogStream::tables).chain(self.waiting.iter().copied()).collect()
    }

    /// The offset of the reader that feeds a table.
    pub fn offset_of(&self, table: InputId) -> Option<D::Offset> {
        self.all.iter().find(|stream| stream.tables().any(|other| other == table)).map(|stream| stream.log.offset())
    }

    /// They must be whole.
    pub fn take_offsets(&mut self, followers: &mut Followers<D>) {
        for stream in &mut self.all {
            stream.take_offset(followers);
        }
    }

    /// They must be whole. The next main reader starts at the oldest position.
    pub fn close(&mut self, followers: &mut Followers<D>) {
        self.take_offsets(followers);
        for stream in self.all.drain(..) {
            self.waiting.extend(stream.tables());
        }
    }

    /// Confirms an offset to the server through the main reader. Without one it does nothing.
    pub fn confirm(&mut self, offset: &D::Offset) {
        if let Some(main) = self.all.first_mut() {
            main.log.confirm(offset);
        }
    }

    /// Whether any has told of DDL since this was last asked.
    pub fn take_saw_ddl(&mut self) -> bool {
        let saw_ddl = self.all.iter().any(|stream| stream.saw_ddl);
        for stream in &mut self.all {
            stream.saw_ddl = false;
        }
        saw_ddl
    }

    /// The tables that can read no further, each with its error. Each failure is told once.
    pub fn take_failures(&mut self) -> Vec<(InputId, Error)> {
        for stream in &mut self.all {
            self.failures.append(&mut stream.failures);
        }
        std::mem::take(&mut self.failures)
    }

    /// Opens the main reader for no table, so that the log can be confirmed.
    pub fn open_without_tables(&mut self, source: &Replication<D>, start: &D::Offset) -> Result<()> {
        self.all.push(LogStream::open(source, start, LogRole::Main, &[], &Followers::new())?);
        Ok(())
    }

    /// Finds readers for the tables that wait, and ends those that have caught up. They must be whole.
    pub fn arrange(&mut self, source: &Replication<D>, followers: &mut Followers<D>) -> Result<()> {
        if self.all.len() > 1 {
            self.end_catch_up(followers);
        }
        self.waiting.retain(|table| followers[table].live.is_some());
        if self.waiting.is_empty() || !self.all.iter().all(LogStream::is_between_transactions) {
            return Ok(());
        }
        if self.main().is_some_and(|main| self.must_restart(main, followers)) {
            self.close(followers);
        }
        for stream in &mut self.all {
            let offset = stream.log.offset();
            let can_join = |table: &mut InputId| {
                !stream.follows(followers[table].number)
                    && position(followers, table).is_some_and(|at| at.includes(&offset))
            };
            let joining: Vec<_> = self.waiting.extract_if(.., can_join).collect();
            stream.add(&joining, followers)?;
        }
        let may_catch_up =
            self.all.len() < MAX_READERS && self.opened_at.is_none_or(|at| self.clock.tick() >= at + CATCH_UP_PERIOD);
        if self.all.is_empty() || may_catch_up { self.open(source, followers) } else { Ok(()) }
    }

    fn end_catch_up(&mut self, followers: &mut Followers<D>) {
        let Some(main) = self.main().filter(|main| main.is_between_transactions()) else { return };
        let offset = main.log.offset();
        let is_done =
            |stream: &mut LogStream<D>| stream.tables().next().is_none() || stream.log.offset().includes(&offset);
        for mut stream in self.all.extract_if(1.., is_done).collect::<Vec<_>>() {
            stream.take_offset(followers);
            self.waiting.extend(stream.tables());
        }
    }

    /// A reader that feeds nothing need not be kept. And it takes up a source table only once, so a second table of
    /// that can join the first only in a new reader.
    fn must_restart(&self, main: &LogStream<D>, followers: &Followers<D>) -> bool {
        let offset = main.log.offset();
        let is_second = |table: &InputId| {
            main.follows(followers[table].number) && position(followers, table).is_some_and(|at| at.includes(&offset))
        };
        main.tables().next().is_none() || self.waiting.iter().any(is_second)
    }

    fn open(&mut self, source: &Replication<D>, followers: &mut Followers<D>) -> Result<()> {
        let Some(start) = least(self.waiting.iter().filter_map(|table| position(followers, table))) else {
            return Ok(());
        };
        let role = if self.all.is_empty() { LogRole::Main } else { LogRole::CatchUp };
        let error = match LogStream::open(source, start, role, &self.waiting, followers) {
            Ok(stream) => {
                self.all.push(stream);
                self.waiting.clear();
                self.opened_at = (role == LogRole::CatchUp).then(|| self.clock.tick());
                return Ok(());
            }
            Err(error) => error,
        };
        if !error.is_interruption() && self.fail_those_without_log(source, followers)? {
            return Ok(());
        }
        if role == LogRole::Main {
            return Err(error);
        }
        self.opened_at = Some(self.clock.tick());
        if self.all.len() == 1 {
            log::warn!("all tables wait while some catch up, because the log cannot be read twice at once: {error}");
            self.close(followers);
        }
        Ok(())
    }

    /// Says whether the server has lost the log of any table that waits.
    fn fail_those_without_log(&mut self, source: &Replication<D>, followers: &Followers<D>) -> Result<bool> {
        let mut retained = HashSet::new();
        for table in &self.waiting {
            let Some(offset) = position(followers, table).filter(|at| !retained.contains(&at.to_string())) else {
                continue;
            };
            match source.database.check_retained(offset) {
                Ok(()) => drop(retained.insert(offset.to_string())),
                Err(error) if error.is_interruption() => return Err(error),
                Err(error) => self.failures.push((*table, error)),
            }
        }
        Ok(!self.failures.is_empty())
    }

    /// A reader whose tables have part of a transaction keeps its turn. `None` if there is no reader.
    pub fn next(
        &mut self,
        followers: &mut Followers<D>,
        limit: Limit,
        end: Option<&D::Offset>,
    ) -> Result<Option<Polled>> {
        if let Some(stream) = self.all.iter_mut().find(|stream| !stream.is_whole()) {
            return stream.next(followers, limit, end).map(Some);
        }
        let mut shortest = None;
        for _ in 0..self.all.len() {
            self.turn = (self.turn + 1) % self.all.len();
            match self.all[self.turn].next(followers, limit, end)? {
                Polled::Idle(pause) if !pause.is_zero() && self.are_whole() => {
                    shortest = Some(pause.min(shortest.unwrap_or(pause)))
                }
                polled => return Ok(Some(polled)),
            }
        }
        Ok(shortest.map(Polled::Idle))
    }
}

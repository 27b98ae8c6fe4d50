//! The feed of a database's log. It watches the catalog, and sends the tables away that must be loaded.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::LogBacklog;
use super::follower::{Live, PendingLoad, TableFollower};
use super::readers::LogReaders;
use super::record::{self, TableOffset, TablePosition};
use super::retention::{EntryUpdate, LogRetention};
use super::server::{Database, Log, Offset};
use super::stream::Followers;
use super::{LoadSchedule, Replication, catalog_watch, gap_in_history};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::position::Position;
use crate::source::{
    Absence, Consumer, Feed, FeedBarrier, Limit, Measure, Polled, Roster, SourceFeed, SourceTable, Standing,
    to_position,
};
use crate::write::InputId;

/// The catalog and the size of the log are read this often, but for no more than a share of the time.
const WATCH_PERIOD: Duration = Duration::from_secs(2);
const WATCH_SHARE: u32 = 50;
/// How long the first tables wait for the others to be opened or loaded, so that none has to catch up.
const GRACE: Duration = Duration::from_secs(2);
/// Tables that keep going stale in turn must not keep a run with `--once` from ending.
const EXTENSIONS: u32 = 2;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Where a run with `--once` ends.
struct End<O> {
    /// Chosen once every table has been loaded.
    offset: Option<O>,
    /// How often it may still be put off, so that the other tables reach one that was loaded there.
    extensions: u32,
    /// The loads that are under way put it off.
    is_extending: bool,
}

/// It lasts as long as its connections do.
pub struct LogFeed<D: Database> {
    source: Arc<Replication<D>>,
    schedule: LoadSchedule,
    clock: Clock,
    followers: Followers<D>,
    rejects: Option<InputId>,
    readers: LogReaders<D>,
    retention: LogRetention<D>,
    roster: Roster,
    /// Some table of the roster is on its way.
    is_expecting: bool,
    next_number: usize,
    /// The catalog's tables and the requests for loads, as they were last reported or planned.
    known: Vec<SourceTable>,
    requested: Vec<String>,
    /// What it has to report before it reads on.
    news: VecDeque<Polled>,
    end: Option<End<D::Offset>>,
    opened_at: Instant,
    watch_at: Instant,
    backlog: LogBacklog,
}

impl<D: Database> LogFeed<D> {
    /// Reads the source's record and the requests for loads. It opens no reader yet.
    pub fn new(source: Arc<Replication<D>>, schedule: LoadSchedule, once: bool) -> Result<Self> {
        let clock = schedule.clock.clone();
        Ok(Self {
            retention: LogRetention::load(&source.options.metadata)?,
            requested: record::requests(&source.options.metadata)?,
            known: source.tables.clone(),
            source,
            schedule,
            followers: Followers::new(),
            rejects: None,
            readers: LogReaders::new(clock.clone()),
            roster: Roster::default(),
            is_expecting: false,
            next_number: 0,
            news: VecDeque::new(),
            end: once.then_some(End { offset: None, extensions: EXTENSIONS, is_extending: false }),
            opened_at: clock.tick(),
            watch_at: clock.tick() + WATCH_PERIOD,
            backlog: LogBacklog::default(),
            clock,
        })
    }

    /// When to ask again what was last asked at `began`.
    fn next_look(&self, began: Instant) -> Instant {
        let now = self.clock.tick();
        now + WATCH_PERIOD.max((now - began) * WATCH_SHARE)
    }

    fn follower(&mut self, consumer: Consumer) -> Result<TableFollower<D>> {
        let mut position = self.retention.record.position_of(&consumer)?;
        if position.is_none() && consumer.has_run {
            // What is confirmed may be of a log from before its load.
            position = TablePosition::stored(&consumer)?;
        }
        let name = &consumer.name;
        if consumer.position.is_some() && position.is_none() {
            if consumer.keeps_history && !self.requested.contains(name) {
                return Err(gap_in_history(name));
            }
            log::warn!("{name}: it will be loaded again, because its source has gone on without it");
        }
        if consumer.position.is_some() && !consumer.has_run {
            // Only a table that keeps giving its position up rests from one opening to the next.
            self.schedule.end_rest(name);
        }
        let captured = &self.source.planned[consumer.source_table];
        let (planned, number) = match self.followers.values().find(|other| other.planned.table == captured.table) {
            Some(other) => (other.planned.clone(), other.number),
            None => (Arc::new(captured.clone()), self.next_number),
        };
        self.next_number += 1;
        let columns = captured.table.checksum();
        let live = |position: TablePosition<D>| Live {
            is_dirty: position.columns != columns,
            pending_load: None,
            position: TablePosition { columns, replaces: Vec::new(), ..position },
        };
        Ok(TableFollower {
            stored: consumer.position.as_ref().map(record::digest).unwrap_or_default(),
            live: position.map(live),
            is_requested: false,
            schedule: self.schedule.clone(),
            tally: self.source.database.settings().specials.tally.clone(),
            consumer,
            planned,
            number,
        })
    }

    fn note_who_is_expected(&mut self) {
        let wanted = self.roster.tables.values().filter(|absence| **absence != Absence::Stopped).count();
        let attached =
            self.followers.values().filter(|follower| self.roster.tables.contains_key(&follower.consumer.name));
        let is_expecting = wanted > attached.count();
        if let Some(end) = self.end.as_mut().filter(|end| end.offset.is_some() && is_expecting && !self.is_expecting) {
            end.is_extending = end.extensions > 0;
            end.extensions = end.extensions.saturating_sub(1);
        }
        self.is_expecting = is_expecting;
    }

    fn watch(&mut self) -> Result<()> {
        let began = self.clock.tick();
        let now = catalog_watch::describe(&*self.source.database)?;
        self.watch_at = self.next_look(began);
        self.hear_requests()?;
        let changed = catalog_watch::judge_all(&*self.source.database, &mut self.followers, &now)?;
        let difference = catalog_watch::difference(&self.known, &now);
        if !changed.is_empty() {
            self.news.push_back(Polled::Failed(changed));
        }
        if let Some(what) = difference {
            self.known = now.into_iter().map(|captured| captured.table).collect();
            self.news.push_back(Polled::SchemaChanged(what));
        }
        Ok(())
    }

    fn hear_requests(&mut self) -> Result<()> {
        let requested = record::requests(&self.source.options.metadata)?;
        for name in &requested {
            match self.followers.values_mut().find(|follower| follower.consumer.name == *name) {
                Some(follower) => follower.hear_request(),
                None if self.requested.contains(name) => {}
                None => {
                    self.schedule.end_rest(name);
                    self.news.push_back(Polled::LoadRequested(name.clone()));
                }
            }
        }
        self.requested = requested;
        Ok(())
    }

    fn end_offset(&self) -> Option<&D::Offset> {
        self.end.as_ref()?.offset.as_ref()
    }

    /// Whether a run with `--once` has read what it must.
    fn has_ended(&self) -> bool {
        let has_reached = |end| self.readers.main().is_none_or(|main| main.log.offset().includes(end));
        self.end_offset().is_some_and(has_reached) && self.readers.behind().is_empty()
    }

    /// A run with `--once` loads stale tables at its end, and so only once.
    fn is_leaving(&self, follower: &TableFollower<D>) -> bool {
        follower.takes_no_rows() && (self.end.is_none() || follower.live.is_some() || self.has_ended())
    }

    /// Moves each pending load a step on.
    fn advance_pending_loads(&mut self) -> Result<()> {
        let end = self.end_offset().cloned();
        for (table, follower) in &mut self.followers {
            let Some(pending) = follower.live.as_mut().and_then(|live| live.pending_load.as_mut()) else { continue };
            if *pending == PendingLoad::Wanted && self.schedule.allows(&follower.consumer.name, self.end.is_some()) {
                *pending = PendingLoad::After(end.clone().map_or_else(|| self.source.database.head(), Ok)?);
            }
            if let PendingLoad::After(offset) = pending
                && self.readers.offset_of(*table).is_some_and(|reached| reached.includes(offset))
            {
                *pending = PendingLoad::Now;
            }
        }
        Ok(())
    }

    /// While no table runs, the log is read only to free what `max_retained_log` no longer keeps.
    fn limit_retained_log(&mut self, is_look_due: bool) -> Result<()> {
        let Some(limit) = self.source.options.max_retained_log else { return Ok(()) };
        if let Some(main) = self.readers.main() {
            self.retention.limit(&self.roster, &main.log.offset(), limit);
        } else if let Some(start) =
            self.retention.record.confirmed.as_ref().filter(|_| is_look_due && !self.is_expecting)
            && self.followers.is_empty()
            && self.source.database.log_size(Some(start))?.unread.is_some_and(|unread| unread > limit)
            && self.source.database.check_retained(start).is_ok()
        {
            self.readers.open_without_tables(&self.source, start)?;
        }
        Ok(())
    }

    /// What is done between transactions. `None` if the log is to be read next.
    fn tend(&mut self, is_look_due: bool) -> Result<Option<Polled>> {
        if self.watch_at <= self.clock.tick() {
            self.watch()?;
            return Ok(Some(Polled::Idle(Duration::ZERO)));
        }
        let waits = self.end.is_some() || (self.readers.main().is_none() && self.clock.tick() < self.opened_at + GRACE);
        if self.is_expecting && waits {
            self.readers.close(&mut self.followers);
            return Ok(Some(Polled::Idle(POLL_INTERVAL)));
        }
        let is_first_look = self.end.is_some() && self.end_offset().is_none();
        if let Some(end) = self.end.as_mut().filter(|_| is_first_look) {
            end.offset = Some(self.source.database.head()?);
        }
        let was_open = self.readers.main().is_some();
        self.readers.arrange(&self.source, &mut self.followers)?;
        self.limit_retained_log(is_look_due || is_first_look)?;
        if !was_open && self.readers.main().is_some() {
            self.backlog.ask_at = None;
            self.confirm();
        }
        let failures = self.readers.take_failures();
        if !failures.is_empty() {
            return Ok(Some(Polled::Failed(failures)));
        }
        self.advance_pending_loads()?;
        Ok(if self.followers.values().any(|follower| self.is_leaving(follower)) {
            Some(Polled::Barrier)
        } else if !self.has_ended() {
            None
        } else if self.followers.values().any(TableFollower::needs_load) {
            Some(Polled::Idle(POLL_INTERVAL))
        } else {
            Some(Polled::End)
        })
    }

    fn confirm(&mut self) {
        if let Some(confirmed) = &self.retention.record.confirmed {
            self.readers.confirm(confirmed);
        }
    }
}

impl<D: Database> SourceFeed for LogFeed<D> {
    fn attach(&mut self, table: InputId, consumer: Consumer) -> Result<Option<usize>> {
        if consumer.has_run {
            // Its load has met the request, or else the next look finds it.
            self.requested.retain(|name| *name != consumer.name);
        }
        if consumer.position.is_some() {
            self.source.note_started(consumer.source_table)?;
        }
        let mut follower = self.follower(consumer)?;
        let database = &*self.source.database;
        if let Some(why) = follower.consumer.stale.take() {
            if let Some(live) = &mut follower.live {
                live.position.forget_pending_ddl();
            }
            follower.go_stale(&why);
        }
        if self.requested.contains(&follower.consumer.name) {
            follower.hear_request();
        }
        if !follower.consumer.has_run {
            let planned = &self.source.planned[follower.consumer.source_table];
            catalog_watch::judge(database, &mut follower, planned)?;
        }
        // A table that keeps history cannot follow the log up to its repair if the server has lost that log.
        if let Some(live) = follower.live.as_ref().filter(|_| follower.is_requested) {
            match database.check_retained(&live.position.at) {
                Ok(()) => {}
                Err(error) if error.is_interruption() => return Err(error),
                Err(_) => follower.live = None,
            }
        }
        let Some(live) = &follower.live else {
            self.retention.give_up(&follower.consumer.name);
            return Ok(None);
        };
        if let Some(End { offset: Some(end), is_extending: true, .. }) = &mut self.end
            && live.position.at.includes(end)
        {
            *end = live.position.at.clone();
        }
        let entry = TableOffset { stored: follower.stored.clone(), reached: live.position.at.clone() };
        self.retention.attach(&follower.consumer.name, entry)?;
        self.readers.attach(table);
        let number = follower.number;
        self.followers.insert(table, follower);
        self.note_who_is_expected();
        Ok(Some(number))
    }

    /// It is committed before the others, so it needs no position of its own.
    fn attach_rejects(&mut self, table: InputId, _: &str, _: Option<Position>) -> Result<()> {
        self.rejects = Some(table);
        Ok(())
    }

    fn expect(&mut self, roster: Roster) {
        self.retention.expect(&roster, self.readers.main().map(|main| main.log.offset()));
        self.roster = roster;
        self.note_who_is_expected();
    }

    fn renew(&mut self, replica: Arc<dyn Any + Send + Sync>) -> Result<()> {
        self.source = replica.downcast().map_err(|_| Error::internal("a database was renewed as another kind"))?;
        self.known = self.source.tables.clone();
        self.hear_requests()
    }
}

impl<D: Database> Feed for LogFeed<D> {
    fn next(&mut self, limit: Limit) -> Result<Polled> {
        let began = self.clock.tick();
        let is_look_due = self.backlog.ask_at.is_none_or(|at| at <= began);
        if is_look_due {
            self.backlog.ask(&*self.source.database, self.readers.main().map(|main| main.log.offset()).as_ref());
            self.backlog.ask_at = Some(self.next_look(began));
        }
        let failures = self.readers.take_failures();
        if !failures.is_empty() {
            return Ok(Polled::Failed(failures));
        }
        if self.readers.take_saw_ddl() {
            self.watch()?;
        }
        if let Some(news) = self.news.pop_front() {
            return Ok(news);
        }
        if self.can_checkpoint()
            && let Some(polled) = self.tend(is_look_due)?
        {
            return Ok(polled);
        }
        let end = self.end_offset().cloned();
        let polled = self.readers.next(&mut self.followers, limit, end.as_ref())?;
        Ok(polled.unwrap_or(Polled::Idle(POLL_INTERVAL)))
    }

    fn can_checkpoint(&self) -> bool {
        self.readers.are_whole()
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        self.readers.take_offsets(&mut self.followers);
        let leaving = self.followers.iter().filter(|(_, follower)| self.is_leaving(follower)).map(|(table, _)| *table);
        let mut barrier = FeedBarrier { leaving: leaving.collect(), ..FeedBarrier::default() };
        let mut updates = Vec::new();
        for (table, follower) in &mut self.followers {
            let name = follower.consumer.name.clone();
            let Some(live) = &mut follower.live else {
                updates.push(EntryUpdate { table: *table, name, entry: None });
                continue;
            };
            // Its position passes what made it stale, which a restart would then not find again.
            if live.pending_load.is_some() && !follower.is_requested {
                record::request(&self.source.options.metadata, &name)?;
                follower.is_requested = true;
                self.requested.push(name.clone());
            }
            if std::mem::take(&mut live.is_dirty) {
                let position = to_position(&live.position)?;
                follower.stored = record::digest(&position);
                barrier.positions.push((*table, position));
            }
            let entry = TableOffset { stored: follower.stored.clone(), reached: live.position.at.clone() };
            updates.push(EntryUpdate { table: *table, name, entry: Some(entry) });
        }
        self.retention.barrier(checkpoint, self.readers.main().map(|main| main.log.offset()), updates);
        Ok(barrier)
    }

    fn measure(&self) -> Measure {
        let mut behind = self.readers.behind();
        behind.extend(self.followers.iter().filter(|(_, follower)| follower.needs_load()).map(|(table, _)| *table));
        Measure {
            outage: None,
            backlog: self.readers.main().and_then(|main| self.backlog.at(&main.log.offset())),
            loading: None,
            behind,
            retained_bytes: self.backlog.retained_bytes,
        }
    }

    fn standing(&self) -> Standing {
        let Some(main) = self.readers.main() else { return Standing::default() };
        let offset = main.log.offset();
        let is_aligned = |table: &InputId| {
            let live = self.followers[table].live.as_ref();
            live.is_some_and(|live| live.pending_load.is_none() && offset.includes(&live.position.at))
        };
        let mut aligned: Vec<_> = main.tables().filter(is_aligned).chain(self.rejects).collect();
        aligned.sort_unstable();
        Standing { aligned, epoch: None }
    }

    fn detach(&mut self, table: InputId, from: Checkpoint) {
        if let Some(follower) = self.followers.remove(&table) {
            self.readers.detach(table, follower.number);
        }
        self.rejects.take_if(|rejects| *rejects == table);
        self.retention.detach(table, from);
        self.note_who_is_expected();
    }

    fn committed(&mut self, before: Checkpoint) -> Result<()> {
        self.retention.committed(before)?;
        self.confirm();
        Ok(())
    }
}

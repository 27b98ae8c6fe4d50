//! The feed of a database: loads the tables that need it, follows the log, and watches the catalog.
//!
//! Invariant: a live table has every change before its mark and none after. A load gives it the mark of its
//! snapshot, and the log, which is closed meanwhile, starts again at the oldest mark.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::LogBacklog;
use super::follower::{FollowerState, PendingLoad, TableFollower};
use super::followers::Followers;
use super::load::{Loaded, TableLoad};
use super::record::least;
use super::server::{Captured, Database, DatabaseSnapshot, Drift, Log, Offset};
use super::stream::LogStream;
use super::{Consumers, LoadSchedule, Replication};
use crate::base::error::{Error, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::progress::Position;
use crate::source::driver::Polled;
use crate::source::{Feed, Limit, Measure};
use crate::write::{Standing, TableId};

/// The catalog and the size of the log are read this often, but for no more than a share of the time.
const WATCH_PERIOD: Duration = Duration::from_secs(2);
const WATCH_SHARE: u32 = 50;
/// Tables that keep going stale in turn must not keep a run with `--once` from ending.
const EXTENSIONS: u32 = 2;
/// A run with `--once` gives up on a table after this many interrupted loads, whose pauses take about 30 minutes.
const LOAD_TRIES_ONCE: u32 = 125;
/// How often a load that is held back is looked at.
const LOAD_POLL: Duration = Duration::from_millis(50);

/// When to ask again what was last asked at `began`.
fn next_look(began: Instant) -> Instant {
    Instant::now() + WATCH_PERIOD.max(began.elapsed() * WATCH_SHARE)
}

pub struct Replicating<D: Database> {
    source: Arc<Replication<D>>,
    followers: Followers<D>,
    has_rejects: bool,
    once: bool,
    /// Where a run with `--once` ends.
    end: Option<D::Offset>,
    /// How often that may still be put off, so that the other tables reach one that was loaded there.
    extensions: u32,
    /// The loads of the open snapshot put it off.
    is_extending: bool,
    snapshot: Option<D::Snapshot>,
    /// The source tables whose changes were sure to be logged when the snapshot was taken.
    prepared: Vec<usize>,
    load: Option<TableLoad<D>>,
    stream: Option<LogStream<D>>,
    watch_at: Instant,
    backlog: LogBacklog,
}

impl<D: Database> Replicating<D> {
    pub fn new(source: Arc<Replication<D>>, consumers: Consumers, schedule: LoadSchedule, once: bool) -> Result<Self> {
        let Consumers { running, stopped, has_rejects } = consumers;
        let followers = Followers::new(&source, running, &stopped, schedule)?;
        let watch_at = Instant::now() + WATCH_PERIOD;
        let mut feed = Self {
            source: source.clone(),
            followers,
            has_rejects,
            once,
            end: None,
            extensions: EXTENSIONS,
            is_extending: false,
            snapshot: None,
            prepared: Vec::new(),
            load: None,
            stream: None,
            watch_at,
            backlog: LogBacklog::default(),
        };
        feed.followers.hear_requests()?;
        feed.unload_those_without_log()?;
        feed.judge(&source.planned)?;
        Ok(feed)
    }

    /// A table that keeps history cannot follow the log up to its repair if the server has lost that log.
    fn unload_those_without_log(&mut self) -> Result<()> {
        for follower in &mut self.followers.all {
            let Some(live) = follower.live().filter(|live| live.pending_load.is_some()) else { continue };
            match self.source.database.check_retained(&live.mark.at) {
                Ok(()) => {}
                Err(error) if error.is_interruption() => return Err(error),
                Err(_) => (follower.state, follower.durable) = (FollowerState::Unloaded, None),
            }
        }
        Ok(())
    }

    fn watch(&mut self) -> Result<()> {
        let began = Instant::now();
        let now = self.source.database.describe()?;
        self.watch_at = next_look(began);
        let (planned, is_in) = (&self.source.planned, |all: &[Captured<D::Shape>], one: &Captured<D::Shape>| {
            all.iter().any(|other| other.table == one.table)
        });
        if !now.iter().map(|captured| &captured.table).eq(&self.source.tables) {
            let new = now.iter().find(|one| !is_in(planned, one)).map(|one| (one, "is new or has changed"));
            let what = new.or_else(|| planned.iter().find(|one| !is_in(&now, one)).map(|one| (one, "is gone")));
            let what = what.map(|(one, what)| format!("{} {what}", one.table.full_name()));
            return Err(Error::Changed(what.unwrap_or_else(|| "its tables have changed".into())));
        }
        self.followers.hear_requests()?;
        self.judge(&now)
    }

    /// Compares each live table's shape with the catalog's.
    fn judge(&mut self, now: &[Captured<D::Shape>]) -> Result<()> {
        let database = &self.source.database;
        for follower in &mut self.followers.all {
            let captured @ Captured { shape, .. } = &now[follower.consumer.source_table];
            if follower.live().is_none_or(|live| live.mark.shape == *shape || live.pending_load.is_some()) {
                continue;
            }
            // The next round stops the table, if this still holds then.
            if let Some(problem) = database.table_problems(captured, &follower.consumer.identifying)?.pop() {
                return Err(Error::Changed(problem));
            }
            let Some(live) = follower.live() else { continue };
            match database.drift(&live.mark.shape, shape)? {
                Drift::Logged => {}
                Drift::InPlace => (live.mark.shape, live.is_dirty) = (shape.clone(), true),
                Drift::Reload(why) => follower.go_stale(&why, &database.settings().specials.tally),
            }
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        let stream = self.stream.as_ref().filter(|stream| stream.is_whole());
        stream.zip(self.end.as_ref()).is_some_and(|(stream, end)| stream.log.offset().includes(end))
    }

    /// The source table to load now. A run with `--once` loads stale tables at its end, and so only once.
    fn due(&self) -> Option<usize> {
        if self.once && self.stream.is_some() && !self.has_ended() {
            return None;
        }
        let is_due = |follower: &&TableFollower<D>| follower.is_unloaded() && follower.may_load(self.once);
        self.followers.all.iter().find(is_due).map(|follower| follower.consumer.source_table)
    }

    /// Moves each pending load a step on, and says whether any table has followed the log as far as it must.
    fn advance_pending_loads(&mut self) -> Result<bool> {
        let Some(stream) = self.stream.as_ref().filter(|stream| stream.is_whole()) else { return Ok(false) };
        let mut is_any_due = false;
        for follower in &mut self.followers.all {
            let may_load = follower.needs_load() && follower.may_load(self.once);
            let Some(pending) = follower.live().and_then(|live| live.pending_load.as_mut()) else { continue };
            if *pending == PendingLoad::Wanted && may_load {
                *pending = PendingLoad::After(match &self.end {
                    Some(end) => end.clone(),
                    None => self.source.database.head()?,
                });
            }
            if matches!(pending, PendingLoad::After(offset) if stream.log.offset().includes(offset)) {
                *pending = PendingLoad::Now;
            }
            is_any_due |= *pending == PendingLoad::Now;
        }
        Ok(is_any_due)
    }

    /// Brings the marks of the tables that move with the log up to it.
    fn take_offset(&mut self) {
        if let Some(stream) = &self.stream {
            stream.catch_up(&mut self.followers.all);
            self.followers.move_to(&stream.log.offset());
        }
    }

    fn begin_load(&mut self, source_table: usize, limit: Limit) -> Result<Polled> {
        let is_loaded_now = |table: &TableId| {
            let follower = &self.followers.all[*table];
            follower.is_unloaded() && follower.consumer.source_table == source_table
        };
        let tables: Arc<[TableId]> = (0..self.followers.all.len()).filter(is_loaded_now).collect();
        if self.is_merged(&tables) && !self.followers.is_settled() {
            return Ok(Polled::Idle(LOAD_POLL));
        }
        if !self.prepared.contains(&source_table) {
            self.snapshot = None;
        }
        if self.snapshot.is_none() {
            // Preparing may begin a new log, which must not pass for the one that live tables follow.
            if let Some(oldest) = least(self.followers.marks().map(|(_, mark)| &mark.at)) {
                self.source.database.check_retained(oldest)?;
            }
        }
        for table in tables.iter() {
            if let Some(stored_rows) = &self.followers.all[*table].consumer.stored_rows
                && let Err(error) = stored_rows.read()
            {
                return Ok(Polled::Failed([*table].into(), error));
            }
        }
        let mut snapshot = match self.snapshot.take().map_or_else(|| self.take_snapshot(), Ok) {
            Ok(snapshot) => snapshot,
            Err(error) if error.is_interruption() => return self.fail_load(tables, error),
            Err(error) => return Err(error),
        };
        match TableLoad::begin(self.source.clone(), &mut snapshot, source_table, tables.clone(), limit.bytes) {
            Ok(load) => self.load = Some(load),
            Err(error) => return self.fail_load(tables, error),
        }
        if self.is_extending {
            self.end = Some(snapshot.offset());
        }
        self.snapshot = Some(snapshot);
        Ok(Polled::Idle(Duration::ZERO))
    }

    /// For all the tables that may be loaded now.
    fn take_snapshot(&mut self) -> Result<D::Snapshot> {
        let due = self.followers.all.iter().filter(|follower| follower.is_unloaded() && follower.may_load(self.once));
        self.prepared = due.map(|follower| follower.consumer.source_table).collect();
        let planned: Vec<_> = self.prepared.iter().map(|source_table| &self.source.planned[*source_table]).collect();
        self.source.database.prepare(&planned)?;
        self.is_extending = self.end.is_some() && self.extensions > 0;
        self.extensions -= u32::from(self.is_extending);
        self.source.database.snapshot()
    }

    /// Whether a load of these tables adds to the rows of any.
    fn is_merged(&self, tables: &[TableId]) -> bool {
        tables.iter().any(|table| self.followers.all[*table].consumer.keeps_history())
    }

    fn go_on_loading(&mut self, mut load: TableLoad<D>) -> Result<Polled> {
        let is_wanted = load.tables.iter().any(|table| self.followers.all[*table].is_unloaded());
        let step = match is_wanted.then(|| load.next()) {
            Some(Ok(Loaded::Chunk(delivery))) => Polled::Chunk(delivery),
            Some(Ok(Loaded::NothingYet)) => Polled::Moved,
            Some(Ok(Loaded::Everything)) => {
                for table in load.tables.iter() {
                    self.followers.all[*table].loaded(load.mark(), load.began.elapsed());
                }
                self.prepared.retain(|source_table| *source_table != load.source_table);
                return Ok(Polled::Cut);
            }
            Some(Err(error)) => return self.fail_load(load.tables, error),
            // Its connections are in the middle of a scan.
            None => {
                self.snapshot = None;
                return Ok(Polled::Cut);
            }
        };
        self.load = Some(load);
        Ok(step)
    }

    /// A load that has given way is tried again after a pause, in which the other tables go on.
    fn fail_load(&mut self, tables: Arc<[TableId]>, error: Error) -> Result<Polled> {
        self.snapshot = None;
        if !error.is_interruption() {
            return Ok(Polled::Failed(tables, error));
        }
        self.extensions = self.extensions.max(1);
        let mut tries = 0;
        for table in tables.iter() {
            let name = &self.followers.all[*table].consumer.name;
            let pause;
            (tries, pause) = self.followers.schedule.interrupted(name);
            if matches!(error, Error::Unavailable(_)) {
                log::warn!("{name}: its load was interrupted: {error}; trying again in {:.1} s", pause.as_secs_f64());
            }
        }
        match error {
            _ if self.once && tries >= LOAD_TRIES_ONCE => {
                let why = format!("its load was interrupted {tries} times, the last time because {error}");
                Ok(Polled::Failed(tables, Error::Refused(why)))
            }
            // The key index has rows that are given up, and no truncate will empty it.
            Error::Unavailable(_) if self.is_merged(&tables) => {
                Err(Error::Changed(format!("try {tries} of a load that is merged was interrupted")))
            }
            Error::Unavailable(_) => Ok(Polled::Cut),
            changed => Err(changed),
        }
    }
}

impl<D: Database> Feed for Replicating<D> {
    fn next(&mut self, limit: Limit) -> Result<Polled> {
        let began = Instant::now();
        if self.backlog.ask_at.is_none_or(|at| at <= began) {
            self.backlog.ask(&self.source.database, self.stream.as_ref().map(|stream| stream.log.offset()).as_ref());
            self.backlog.ask_at = Some(next_look(began));
        }
        if let Some(load) = self.load.take() {
            return self.go_on_loading(load);
        }
        let saw_ddl = self.stream.as_mut().is_some_and(|stream| std::mem::take(&mut stream.saw_ddl));
        if saw_ddl || (self.snapshot.is_none() && self.can_cut() && self.watch_at <= Instant::now()) {
            self.watch()?;
        }
        if let Some(source_table) = self.can_cut().then(|| self.due()).flatten() {
            self.take_offset();
            // What the log has brought is committed before the other tables wait for the load.
            return if self.stream.take().is_some() { Ok(Polled::Cut) } else { self.begin_load(source_table, limit) };
        }
        self.snapshot = None;
        if self.once && self.end.is_none() {
            self.end = Some(self.source.database.head()?);
        }
        if self.stream.is_none() {
            self.stream = LogStream::open(self.source.clone(), &mut self.followers)?;
            self.backlog.ask_at.take_if(|_| self.stream.is_some());
        }
        if self.advance_pending_loads()? {
            self.take_offset();
            self.stream = None;
            return Ok(Polled::Cut);
        }
        if let Some((stream, limit)) = self.stream.as_ref().zip(self.source.options.max_retained_log) {
            self.followers.limit_retained_log(&stream.log.offset(), limit);
        }
        let has_ended = self.has_ended();
        match &mut self.stream {
            Some(stream) if !has_ended => stream.next(&mut self.followers.all, limit, self.end.as_ref()),
            _ if self.followers.all.iter().any(TableFollower::needs_load) => Ok(Polled::Idle(LOAD_POLL)),
            _ if self.once => Ok(Polled::End),
            _ => Ok(Polled::Idle(WATCH_PERIOD / 4)),
        }
    }

    fn can_cut(&self) -> bool {
        self.load.is_none() && self.stream.as_ref().is_none_or(LogStream::is_whole)
    }

    fn cut(&mut self, checkpoint: Checkpoint) -> Result<Vec<(TableId, Position)>> {
        self.take_offset();
        let mut positions = self.followers.cut(checkpoint)?;
        // The rejects table is committed before the others, so it needs no position of its own.
        positions.extend(self.has_rejects.then(|| (self.followers.all.len(), Arc::new(serde_json::json!({})))));
        Ok(positions)
    }

    fn measure(&self) -> Measure {
        let of_log = || self.backlog.at(&self.stream.as_ref()?.log.offset());
        Measure {
            backlog: self.load.as_ref().map(TableLoad::backlog).or_else(of_log),
            loading: self.load.as_ref().map(|load| load.tables.clone()),
            retained_bytes: self.backlog.retained_bytes,
        }
    }

    fn standing(&self) -> Standing {
        let Some(offset) = self.stream.as_ref().map(|stream| stream.log.offset()) else { return Standing::default() };
        let is_aligned = |table: &TableId| match self.followers.all.get(*table).map(|follower| &follower.state) {
            Some(FollowerState::Live(live)) if live.pending_load.is_some() => false,
            Some(FollowerState::Live(live)) => !live.is_ahead || offset.includes(&live.mark.at),
            Some(_) => false,
            None => self.has_rejects,
        };
        Standing { aligned: (0..=self.followers.all.len()).filter(is_aligned).collect(), epoch: None }
    }

    fn stop(&mut self, table: TableId, from: Checkpoint) {
        self.followers.stop(table, from);
    }

    fn settle(&mut self, before: Checkpoint) -> Result<()> {
        self.followers.settle(before)?;
        if let Some((stream, confirmed)) = self.stream.as_mut().zip(self.followers.confirmed()) {
            stream.log.confirm(confirmed);
        }
        Ok(())
    }
}

//! One reader of the log: gathers its events into chunks, and gives each table only the transactions that it lacks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Replication;
use super::follower::{PendingLoad, TableFollower};
use super::gathered::{Part, RowsEvent};
use super::server::{Captured, Database, FollowedTable, FollowedTables, Log, LogEvent, LogRole, Offset, RawRows};
use crate::base::error::{Error, Result};
use crate::base::partition_bound::EmptiedPartitions;
use crate::format::Tally;
use crate::format::types::Columns;
use crate::source::{Chunk, Consumer, Delivery, Limit, OnTruncate, Parts, Polled};
use crate::write::InputId;

/// The log is polled, which costs less than being woken for each of its events.
const NAP: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_millis(20);
/// A log that has had no transaction for this long is polled less often.
const QUIET_AFTER: Duration = Duration::from_secs(2);
const QUIET_IDLE: Duration = Duration::from_millis(100);
/// How long a chunk that is not full waits for more.
const GATHERING: Duration = Duration::from_millis(20);
/// The clock is read once in this many events.
const EVENTS_A_LOOK: usize = 256;
/// What holding an event takes beside its rows.
const EVENT_BYTES: usize = 64;

/// The tables that are attached to a feed.
pub type Followers<D> = BTreeMap<InputId, TableFollower<D>>;

#[derive(Clone, Copy)]
struct OpenTransaction {
    mark: u64,
    time: i64,
    /// Whether any table has taken anything of it.
    is_taken: bool,
}

/// A source table that the reader follows.
struct Followed<D: Database> {
    planned: Arc<Captured<D::Shape>>,
    /// As [`FollowedTable::columns`].
    columns: Arc<Columns>,
    tables: Vec<InputId>,
    /// The last transaction that changed it, and its records so far.
    counted: (u64, u64),
}

/// Why only a load can bring a table these changes, if that is so.
fn why_not_applied(consumer: &Consumer, rows: &impl RawRows) -> Option<&'static str> {
    if consumer.is_keyless && rows.alters() {
        return Some("its source has no key, and has had an update or a delete; give it a primary key");
    }
    if !consumer.unfillable.is_empty() && rows.unchanged().iter().any(|at| consumer.unfillable.contains(at)) {
        return Some(
            "an update left out a value that the table needs and does not store as it is; \
             ALTER TABLE … REPLICA IDENTITY FULL avoids this",
        );
    }
    None
}

/// Each source table of these tables, from the oldest position that any of them has.
fn followed_tables<D: Database>(tables: &[InputId], followers: &Followers<D>) -> FollowedTables<D> {
    let mut all = FollowedTables::<D>::new();
    for follower in tables.iter().map(|table| &followers[table]) {
        let Some(position) = follower.live.as_ref().map(|live| &live.position) else { continue };
        let followed = all.entry(follower.number).or_insert_with(|| FollowedTable {
            planned: (*follower.planned).clone(),
            since: position.at.clone(),
            shape: position.shape.clone(),
            pending: position.pending.clone(),
            identifying: Vec::new(),
        });
        if !position.at.includes(&followed.since) {
            followed.since = position.at.clone();
            followed.shape = position.shape.clone();
            followed.pending.shapes = position.pending.shapes.clone();
        }
        followed.pending.defaults.extend(position.pending.defaults.clone());
        followed.pending.kept.extend(position.pending.kept.clone());
        followed.identifying.extend(follower.consumer.identifying.iter().cloned());
        followed.identifying.sort();
        followed.identifying.dedup();
    }
    all
}

/// A reader, with the tables that it feeds.
pub struct LogStream<D: Database> {
    pub log: D::Log,
    database: Arc<D>,
    on_truncate: OnTruncate,
    tally: Tally,
    /// By the number of each source table.
    followed: foldhash::HashMap<usize, Followed<D>>,
    /// The tables whose positions the log has yet to reach. The others are wherever the log is.
    ahead: Vec<InputId>,
    /// Those of them that have the open transaction already, or had the last.
    skipping: Vec<InputId>,
    /// The partitions that were emptied at an offset that the log has yet to reach, with their source table.
    emptied: Vec<(usize, D::Offset, EmptiedPartitions)>,
    transaction: Option<OpenTransaction>,
    /// When the log last began a transaction, or else was opened.
    active_at: Instant,
    parts: BTreeMap<usize, Vec<Part<D::Rows>>>,
    bytes: usize,
    records: usize,
    /// The log has told of DDL since the catalog was last read.
    pub saw_ddl: bool,
    /// The tables that can read no further.
    pub failures: Vec<(InputId, Error)>,
    /// Why the log can be read no further. What was gathered before is delivered first, as the offset is past it.
    broken: Option<Error>,
}

impl<D: Database> LogStream<D> {
    /// `start` is not after the position of any of `tables`.
    pub fn open(
        source: &Replication<D>,
        start: &D::Offset,
        role: LogRole,
        tables: &[InputId],
        followers: &Followers<D>,
    ) -> Result<Self> {
        let mut stream = Self {
            log: source.database.follow(start, followed_tables(tables, followers), role)?,
            database: source.database.clone(),
            on_truncate: source.options.on_truncate,
            tally: source.database.settings().specials.tally.clone(),
            followed: HashMap::default(),
            ahead: Vec::new(),
            skipping: Vec::new(),
            emptied: Vec::new(),
            transaction: None,
            active_at: Instant::now(),
            parts: BTreeMap::new(),
            bytes: 0,
            records: 0,
            saw_ddl: false,
            failures: Vec::new(),
            broken: None,
        };
        stream.enrol(tables, followers);
        Ok(stream)
    }

    fn enrol(&mut self, tables: &[InputId], followers: &Followers<D>) {
        let all = followed_tables(tables, followers);
        for table in tables {
            let TableFollower { number, planned, live, .. } = &followers[table];
            let emptied = live.iter().flat_map(|live| live.position.pending.emptied());
            self.emptied.extend(emptied.map(|(until, partitions)| (*number, until, partitions)));
            let columns = || all.get(number).map_or_else(|| planned.table.columns.clone(), FollowedTable::columns);
            let new = || Followed {
                planned: planned.clone(),
                columns: columns().into(),
                tables: Vec::new(),
                counted: (0, 0),
            };
            self.followed.entry(*number).or_insert_with(new).tables.push(*table);
            self.ahead.push(*table);
        }
    }

    /// Between two transactions, takes up tables that are not behind it, and whose source tables it does not follow.
    pub fn add(&mut self, tables: &[InputId], followers: &Followers<D>) -> Result<()> {
        for (number, followed) in followed_tables(tables, followers) {
            self.log.follow(number, followed)?;
        }
        self.enrol(tables, followers);
        Ok(())
    }

    /// Stops feeding a table. The log stops following `number` once no table is left that reads it.
    pub fn remove(&mut self, table: InputId, number: usize) {
        self.ahead.retain(|other| *other != table);
        self.skipping.retain(|other| *other != table);
        let Some(followed) = self.followed.get_mut(&number) else { return };
        followed.tables.retain(|other| *other != table);
        if followed.tables.is_empty() {
            self.followed.remove(&number);
            self.emptied.retain(|(other, ..)| *other != number);
            self.log.unfollow(number);
        }
    }

    /// Whether it follows the source table of this number.
    pub fn follows(&self, number: usize) -> bool {
        self.followed.contains_key(&number)
    }

    /// The tables that it feeds.
    pub fn tables(&self) -> impl Iterator<Item = InputId> {
        self.followed.values().flat_map(|followed| followed.tables.iter().copied())
    }

    /// Whether the log's offset is that of the chunks given so far.
    pub fn is_whole(&self) -> bool {
        self.transaction.is_none_or(|open| !open.is_taken)
    }

    /// Whether no transaction is open, not even one of which its tables have been given nothing.
    pub fn is_between_transactions(&self) -> bool {
        self.transaction.is_none()
    }

    /// Brings the positions of the tables that move with the log up to it.
    pub fn take_offset(&mut self, followers: &mut Followers<D>) {
        self.catch_up(followers);
        let offset = self.log.offset();
        for table in self.tables().filter(|table| !self.ahead.contains(table)) {
            if let Some(live) = followers.get_mut(&table).and_then(|follower| follower.live.as_mut()) {
                live.position.at = offset.clone();
                live.position.pending.pass(&offset);
            }
        }
    }

    /// Lets the tables whose positions the log has reached move with it.
    fn catch_up(&mut self, followers: &Followers<D>) {
        let offset = self.log.offset();
        self.ahead
            .retain(|table| followers[table].live.as_ref().is_some_and(|live| !offset.includes(&live.position.at)));
    }

    /// A chunk ends with a transaction if it can, so that the checkpoint can end there.
    pub fn next(&mut self, followers: &mut Followers<D>, limit: Limit, end: Option<&D::Offset>) -> Result<Polled> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        let began = Instant::now();
        let began_within = self.transaction.is_some();
        let mut has_moved = false;
        let mut is_late = false;
        for events in 1.. {
            let event = self.log.next().unwrap_or_else(|error| {
                self.broken = Some(error);
                None
            });
            let Some(event) = event else {
                if self.broken.is_some() || self.parts.is_empty() || began.elapsed() > GATHERING {
                    break;
                }
                is_late = began.elapsed() > GATHERING / 2;
                std::thread::sleep(NAP);
                continue;
            };
            is_late |= events % EVENTS_A_LOOK == 0 && began.elapsed() > GATHERING;
            match event {
                LogEvent::Begin { mark, time } => {
                    self.transaction = Some(OpenTransaction { mark, time, is_taken: false });
                    self.active_at = began;
                    self.emptied.retain(|(_, until, _)| self.log.is_before(until));
                    if let Some(skipping) = self.other_skipping(followers) {
                        let earlier = self.deliver(followers);
                        self.skipping = skipping;
                        if let Some(earlier) = earlier {
                            return Ok(Polled::Chunk(earlier));
                        }
                    }
                }
                LogEvent::Commit => {
                    self.transaction = None;
                    has_moved = true;
                    let is_full = self.bytes >= limit.bytes || self.records >= limit.records;
                    if began_within || is_full || is_late || end.is_some_and(|end| self.log.offset().includes(end)) {
                        break;
                    }
                }
                LogEvent::Ddl => self.saw_ddl = true,
                LogEvent::Rows(number, rows) => self.add_rows(followers, number, rows),
                LogEvent::Truncate(number) => self.truncate(followers, number),
                LogEvent::Reshaped(number, shape) => self.each_taker(followers, number, |follower| {
                    if let Some(live) = &mut follower.live {
                        live.position.shape = shape.clone();
                        live.is_dirty = true;
                    }
                }),
                LogEvent::Altered(number) => self.alter(followers, number),
                LogEvent::Stale(number, why) => {
                    let offset = self.log.offset();
                    self.each_taker(followers, number, |follower| {
                        follower.go_stale(&why);
                        follower.report_gap(&offset, &why);
                    })
                }
                LogEvent::Failed(number, error) => {
                    let tables = self.followed.get(&number).into_iter().flat_map(|followed| &followed.tables);
                    self.failures.extend(tables.map(|table| (*table, error.clone())));
                }
            }
            if self.has_news() || self.bytes >= 2 * limit.bytes || (is_late && self.parts.is_empty()) {
                break;
            }
        }
        Ok(match self.deliver(followers) {
            Some(delivery) => Polled::Chunk(delivery),
            None if has_moved => Polled::Moved,
            None if is_late || self.has_news() => Polled::Idle(Duration::ZERO),
            None if self.transaction.is_some() => Polled::Idle(NAP),
            None if self.active_at + QUIET_AFTER < began => Polled::Idle(QUIET_IDLE),
            None => Polled::Idle(IDLE),
        })
    }

    fn has_news(&self) -> bool {
        self.saw_ddl || !self.failures.is_empty() || self.broken.is_some()
    }

    /// Which tables skip the transaction that begins, if not those that skipped the last.
    fn other_skipping(&mut self, followers: &Followers<D>) -> Option<Vec<InputId>> {
        if self.ahead.is_empty() && self.skipping.is_empty() {
            return None;
        }
        self.catch_up(followers);
        let has_it =
            |table: &InputId| followers[table].live.as_ref().is_some_and(|live| self.log.is_before(&live.position.at));
        let skipping: Vec<_> = self.ahead.iter().copied().filter(has_it).collect();
        (skipping != self.skipping).then_some(skipping)
    }

    fn mark_taken(&mut self) {
        if let Some(open) = &mut self.transaction {
            open.is_taken = true;
        }
    }

    /// For each live table of a source table that lacks the event.
    fn each_taker(&mut self, followers: &mut Followers<D>, number: usize, mut act: impl FnMut(&mut TableFollower<D>)) {
        let Some(followed) = self.followed.get(&number) else { return };
        let mut is_taken = false;
        for table in &followed.tables {
            let Some(follower) = followers.get_mut(table) else { continue };
            let Some(live) = &follower.live else { continue };
            let takes = match self.transaction {
                Some(_) => !self.skipping.contains(table),
                None => self.log.offset().includes(&live.position.at),
            };
            if takes {
                act(follower);
                is_taken = true;
            }
        }
        if is_taken {
            self.mark_taken();
        }
    }

    /// A table that waits for a load would not follow the DDL if it were opened again.
    fn alter(&mut self, followers: &Followers<D>, number: usize) {
        let Some(followed) = self.followed.get(&number) else { return };
        for table in followed.tables.iter().filter(|table| !followers[table].needs_load()) {
            let error = followed.planned.table.changed();
            self.failures.push((*table, error));
        }
    }

    fn truncate(&mut self, followers: &mut Followers<D>, number: usize) {
        let Some(followed) = self.followed.get(&number) else { return };
        if self.on_truncate == OnTruncate::Ignore {
            let name = followed.planned.table.full_name();
            log::warn!("{name} was truncated, which `on_truncate` says to ignore");
            self.tally.count(format!("{name}: truncates ignored"));
            return;
        }
        self.parts.entry(number).or_default().push(Part::new(true, Vec::new()));
        self.each_taker(followers, number, |follower| {
            if follower.consumer.loads_after_truncate {
                follower.go_stale("it was truncated, and keeps rows that the truncate must not take");
            }
        });
        self.mark_taken();
    }

    fn add_rows(&mut self, followers: &mut Followers<D>, number: usize, rows: D::Rows) {
        let mut is_taken = false;
        let mut is_refused = false;
        let (mark, mut time) = self.transaction.map_or((0, 0), |open| (open.mark, open.time));
        self.each_taker(followers, number, |follower| {
            if let Some(why) = why_not_applied(&follower.consumer, &rows) {
                follower.go_stale(why);
                is_refused = true;
            } else if let Some(live) = follower.live.as_mut().filter(|live| live.pending_load != Some(PendingLoad::Now))
            {
                // A log's times need not ascend, and a load has the time at which it began to read.
                time = time.max(live.position.time.unwrap_or(time));
                live.position.time = Some(time);
                is_taken = true;
            }
        });
        if is_taken && is_refused {
            // The tables of one source table get the same chunk, so one that is still live must stop taking it.
            self.each_taker(followers, number, |follower| {
                if why_not_applied(&follower.consumer, &rows).is_some()
                    && let Some(live) = &mut follower.live
                {
                    live.pending_load = Some(PendingLoad::Now);
                }
            });
        }
        let Some(Followed { counted, .. }) = self.followed.get_mut(&number) else { return };
        let before = if counted.0 == mark { counted.1 } else { 0 };
        *counted = (mark, before + rows.records() as u64);
        if is_taken {
            self.bytes += rows.bytes() + EVENT_BYTES;
            self.records += rows.records();
            let event = RowsEvent { mark, before, time, rows };
            let parts = self.parts.entry(number).or_default();
            let emptied = self.emptied.iter().filter(|(other, ..)| *other == number);
            match parts.last_mut().filter(|part| part.emptied.len() == emptied.clone().count()) {
                Some(part) => part.events.push(event),
                None => {
                    let emptied = emptied.map(|(.., partitions)| partitions.clone()).collect();
                    parts.push(Part { truncates: false, emptied, events: vec![event] });
                }
            }
        }
    }

    fn deliver(&mut self, followers: &mut Followers<D>) -> Option<Delivery> {
        let records = std::mem::take(&mut self.records);
        let bytes = std::mem::take(&mut self.bytes);
        let mut tables = Vec::new();
        let mut parts = Vec::new();
        for (number, own_parts) in std::mem::take(&mut self.parts) {
            let followed = &self.followed[&number];
            let before = tables.len();
            for table in followed.tables.iter().filter(|table| !self.skipping.contains(table)) {
                if let Some(follower) = followers.get_mut(table).filter(|follower| !follower.takes_no_rows())
                    && let Some(live) = &mut follower.live
                {
                    live.is_dirty = true;
                    tables.push(*table);
                }
            }
            if tables.len() > before {
                let Followed { planned, columns, .. } = followed;
                parts.extend(own_parts.into_iter().map(|part| (number, planned.clone(), columns.clone(), part)));
            }
        }
        let database = self.database.clone();
        let decode = move || {
            let mut decoded = Parts::default();
            for (number, planned, columns, part) in parts {
                decoded.tables.push((number, part.decode(&*database, &planned.table, &columns)?));
            }
            Ok(decoded)
        };
        let chunk = Chunk::new(records, bytes, Box::new(decode));
        (!tables.is_empty()).then(|| Delivery::new(chunk, tables.into()))
    }
}

//! Gathers the log's events into chunks, and gives each table only the transactions that it does not have.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::follower::{PendingLoad, TableFollower};
use super::followers::Followers;
use super::record::least;
use super::server::{Database, FollowedTable, Log, LogEvent, Offset, RawRows};
use super::{Consumer, Replication};
use crate::base::error::Result;
use crate::format::{ChangeBuilder, Decoded, Tally};
use crate::source::driver::Polled;
use crate::source::{Chunk, Delivery, Limit, OnTruncate};
use crate::write::TableId;

/// The log is polled, which costs less than being woken for each of its events.
const NAP: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_millis(20);
/// How long a chunk that is not full waits for more.
const GATHERING: Duration = Duration::from_millis(20);
/// The clock is read once in this many events.
const EVENTS_A_LOOK: usize = 256;
/// What holding an event takes beside its rows.
const EVENT_BYTES: usize = 64;

/// One source table's share of a chunk.
struct Part<R> {
    truncates: bool,
    /// Each with its transaction's mark, and the number of records before it there.
    rows: Vec<(u64, u64, R)>,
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

pub struct LogStream<D: Database> {
    source: Arc<Replication<D>>,
    pub log: D::Log,
    tally: Tally,
    /// The mark of the open transaction.
    transaction: Option<u64>,
    /// For each source table, the last transaction that changed it and its records so far.
    counted: Vec<(u64, u64)>,
    /// Which tables take the open transaction, or took the last.
    takes: Vec<bool>,
    /// By source table.
    fed: Vec<Vec<TableId>>,
    has_any_ahead: bool,
    parts: BTreeMap<usize, Part<D::Rows>>,
    bytes: usize,
    records: usize,
    /// The log has told of DDL since the catalog was last read.
    pub saw_ddl: bool,
}

impl<D: Database> LogStream<D> {
    /// From the oldest position. `None` if no table is live.
    pub fn open(source: Arc<Replication<D>>, followers: &mut Followers<D>) -> Result<Option<Self>> {
        let Some(start) = least(followers.marks().map(|(_, mark)| &mark.at)).cloned() else { return Ok(None) };
        let mut followed: Vec<Option<FollowedTable<D>>> = source.planned.iter().map(|_| None).collect();
        for (consumer, mark) in followers.marks() {
            let oldest = &mut followed[consumer.source_table];
            if oldest.as_ref().is_none_or(|oldest| !mark.at.includes(&oldest.since)) {
                let planned = source.planned[consumer.source_table].clone();
                let identifying = oldest.take().map_or_else(Vec::new, |earlier| earlier.identifying);
                *oldest =
                    Some(FollowedTable { planned, since: mark.at.clone(), shape: mark.shape.clone(), identifying });
            }
            if let Some(oldest) = oldest {
                oldest.identifying.extend(consumer.identifying.iter().cloned());
                oldest.identifying.sort();
                oldest.identifying.dedup();
            }
        }
        let mut fed = vec![Vec::new(); followed.len()];
        for (table, follower) in followers.all.iter_mut().enumerate() {
            fed[follower.consumer.source_table].push(table);
            follower.live().into_iter().for_each(|live| live.is_ahead = live.mark.at != start);
        }
        let mut log = source.database.follow(&start, followed)?;
        followers.confirmed().into_iter().for_each(|confirmed| log.confirm(confirmed));
        Ok(Some(Self {
            tally: source.database.settings().specials.tally.clone(),
            transaction: None,
            counted: vec![(0, 0); fed.len()],
            takes: vec![false; followers.all.len()],
            has_any_ahead: true,
            parts: BTreeMap::new(),
            bytes: 0,
            records: 0,
            saw_ddl: false,
            source,
            log,
            fed,
        }))
    }

    /// Whether the log's offset is that of the chunks given so far.
    pub fn is_whole(&self) -> bool {
        self.transaction.is_none() && self.parts.is_empty()
    }

    /// A chunk ends with a transaction if it can, so that the checkpoint can end there.
    pub fn next(
        &mut self,
        followers: &mut [TableFollower<D>],
        limit: Limit,
        end: Option<&D::Offset>,
    ) -> Result<Polled> {
        let (began, began_within, mut has_moved) = (Instant::now(), self.transaction.is_some(), false);
        let mut is_late = false;
        for events in 1.. {
            let Some(event) = self.log.next()? else {
                if self.parts.is_empty() || began.elapsed() > GATHERING {
                    break;
                }
                is_late = began.elapsed() > GATHERING / 2;
                std::thread::sleep(NAP);
                continue;
            };
            is_late |= events % EVENTS_A_LOOK == 0 && began.elapsed() > GATHERING;
            match event {
                LogEvent::Begin(mark) => {
                    self.transaction = Some(mark);
                    if let Some(takes) = self.other_takers(followers) {
                        let earlier = self.deliver(followers);
                        self.takes = takes;
                        if let Some(earlier) = earlier {
                            return Ok(Polled::Chunk(earlier));
                        }
                    }
                }
                LogEvent::Rows(table, rows) => self.add(followers, table, rows),
                LogEvent::Truncate(table) if self.source.options.on_truncate == OnTruncate::Ignore => {
                    let name = self.source.tables[table].full_name();
                    log::warn!("{name} was truncated, which `on_truncate` says to ignore");
                    self.tally.count(format!("{name}: truncates ignored"));
                }
                LogEvent::Truncate(table) => drop(self.parts.insert(table, Part { truncates: true, rows: Vec::new() })),
                LogEvent::Reshaped(table, shape) => self.each_taker(followers, table, |follower, _| {
                    follower
                        .live()
                        .into_iter()
                        .for_each(|live| (live.mark.shape, live.is_dirty) = (shape.clone(), true))
                }),
                LogEvent::Stale(table, why) => {
                    let offset = self.log.offset();
                    self.each_taker(followers, table, |follower, tally| {
                        follower.go_stale(&why, tally);
                        follower.report_gap(&offset, &why);
                    })
                }
                LogEvent::Ddl => {
                    self.saw_ddl = true;
                    break;
                }
                LogEvent::Commit => {
                    (self.transaction, has_moved) = (None, true);
                    let is_full = self.bytes >= limit.bytes || self.records >= limit.records;
                    if began_within || is_full || is_late || end.is_some_and(|end| self.log.offset().includes(end)) {
                        break;
                    }
                }
            }
            if self.bytes >= 2 * limit.bytes || (is_late && self.parts.is_empty()) {
                break;
            }
        }
        Ok(match self.deliver(followers) {
            Some(delivery) => Polled::Chunk(delivery),
            None if has_moved => Polled::Moved,
            None if is_late || self.saw_ddl => Polled::Idle(Duration::ZERO),
            None => Polled::Idle(if self.transaction.is_some() { NAP } else { IDLE }),
        })
    }

    /// Lets the tables whose marks the log has reached move with it.
    pub fn catch_up(&self, followers: &mut [TableFollower<D>]) {
        let offset = self.log.offset();
        followers
            .iter_mut()
            .filter_map(TableFollower::live)
            .for_each(|live| live.is_ahead &= !offset.includes(&live.mark.at));
    }

    /// Which tables take the transaction that begins, if not those that took the last.
    fn other_takers(&mut self, followers: &mut [TableFollower<D>]) -> Option<Vec<bool>> {
        if !self.has_any_ahead {
            return None;
        }
        self.catch_up(followers);
        self.has_any_ahead = followers.iter_mut().filter_map(TableFollower::live).any(|live| live.is_ahead);
        let takes = |follower: &mut TableFollower<D>| {
            follower.live().is_some_and(|live| !live.is_ahead || !self.log.is_before(&live.mark.at))
        };
        Some(followers.iter_mut().map(takes).collect()).filter(|takes| *takes != self.takes)
    }

    fn each_taker(
        &self,
        followers: &mut [TableFollower<D>],
        source_table: usize,
        mut act: impl FnMut(&mut TableFollower<D>, &Tally),
    ) {
        for table in &self.fed[source_table] {
            let follower = &mut followers[*table];
            let takes = match self.transaction {
                Some(_) => self.takes[*table],
                None => follower.live().is_some_and(|live| self.log.offset().includes(&live.mark.at)),
            };
            if takes {
                act(follower, &self.tally);
            }
        }
    }

    fn add(&mut self, followers: &mut [TableFollower<D>], source_table: usize, rows: D::Rows) {
        let mut is_taken = false;
        let mut is_refused = false;
        self.each_taker(followers, source_table, |follower, tally| match why_not_applied(&follower.consumer, &rows) {
            Some(why) => {
                follower.go_stale(why, tally);
                is_refused = true;
            }
            None => is_taken |= follower.live().is_some(),
        });
        if is_taken && is_refused {
            // The tables of one source table get the same chunk, so one that is still live must stop taking it.
            self.each_taker(followers, source_table, |follower, _| {
                if why_not_applied(&follower.consumer, &rows).is_some()
                    && let Some(live) = follower.live()
                {
                    live.pending_load = Some(PendingLoad::Now);
                }
            });
        }
        let (mark, counted) = (self.transaction.unwrap_or_default(), &mut self.counted[source_table]);
        let before = if counted.0 == mark { counted.1 } else { 0 };
        *counted = (mark, before + rows.records() as u64);
        if is_taken {
            (self.bytes, self.records) = (self.bytes + rows.bytes() + EVENT_BYTES, self.records + rows.records());
            let part = self.parts.entry(source_table).or_insert(Part { truncates: false, rows: Vec::new() });
            part.rows.push((mark, before, rows));
        }
    }

    fn deliver(&mut self, followers: &mut [TableFollower<D>]) -> Option<Delivery> {
        let (mut parts, mut tables) = (std::mem::take(&mut self.parts), Vec::new());
        let (records, bytes) = (std::mem::take(&mut self.records), std::mem::take(&mut self.bytes));
        parts.retain(|source_table, _| {
            let before = tables.len();
            for table in self.fed[*source_table].iter().filter(|table| self.takes[**table]) {
                if let Some(live) = followers[*table].live().filter(|live| live.pending_load != Some(PendingLoad::Now))
                {
                    live.is_dirty = true;
                    tables.push(*table);
                }
            }
            tables.len() > before
        });
        let source = self.source.clone();
        let decode = move |(source_table, Part { truncates, rows }): (usize, Part<D::Rows>)| {
            let table = &source.tables[source_table];
            let mut changes = ChangeBuilder::new(&table.columns, rows.iter().map(|(.., rows)| rows.records()).sum());
            for (mark, before, rows) in rows {
                changes.seek(mark, before);
                rows.decode(&mut changes);
            }
            Ok((source_table, Decoded { truncates, ..changes.finish(table.full_name().into(), D::WORDING)? }))
        };
        let chunk = Chunk { records, bytes, decode: Box::new(move || parts.into_iter().map(decode).collect()) };
        (!tables.is_empty()).then(|| Delivery { chunk, tables: tables.into(), is_load: false })
    }
}

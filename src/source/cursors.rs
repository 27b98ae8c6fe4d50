//! The feed of a source that can be read from any position.
//!
//! Tables with equal positions share a cursor, and cursors merge when they meet, so a new or lagging table
//! catches up by itself. Those that are near each other are made to meet, and so are those that stages wait for.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{
    Absence, Approach, Chunk, Consumer, Delivery, Demand, Feed, FeedBarrier, Limit, Measure, Next, PassedDdl, Polled,
    Reader, Roster, Source, SourceFeed, Standing,
};
use crate::base::error::{Error, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::position::Position;
use crate::status::Unit;
use crate::write::InputId;

/// How long the first tables wait for the others to be opened, so that they share a cursor.
const GRACE: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A cursor waits for another that has no more than this to read before they meet.
const NEAR_BYTES: u64 = 64 << 20;

struct Cursor {
    reader: Box<dyn Reader>,
    tables: Arc<[InputId]>,
    /// Where it was opened, until it has moved.
    start: Option<Option<Position>>,
    /// `None` once it has ended or failed.
    ask_at: Option<Instant>,
}

struct AttachedTable {
    name: String,
    root: String,
    /// `None` for the rejects table.
    source_table: Option<usize>,
    confirmed: Option<Position>,
    ddl: PassedDdl,
}

/// The error that has a table opened again, so that its stored rows follow the DDL which it has committed.
fn altered() -> Error {
    Error::Changed("DDL has changed its columns".into())
}

/// One reader for each position that some table is at.
pub struct Cursors {
    source: Arc<dyn Source>,
    demand: Demand,
    all: Vec<Cursor>,
    tables: HashMap<InputId, AttachedTable>,
    roster: Roster,
    opened_at: Instant,
    /// Whether the cursors that should meet have the same records. `None` until that is found out.
    have_met: Option<bool>,
    uncommitted: VecDeque<(Checkpoint, Vec<(InputId, Position)>)>,
    /// The tables that have just been given DDL, and whether a checkpoint has ended since.
    altered: Vec<InputId>,
    has_ended_at_ddl: bool,
}

impl Cursors {
    /// A feed without tables, which has opened no reader yet.
    pub fn new(source: Arc<dyn Source>, demand: Demand) -> Self {
        Self {
            source,
            demand,
            all: Vec::new(),
            tables: HashMap::new(),
            roster: Roster::default(),
            opened_at: Instant::now(),
            have_met: None,
            uncommitted: VecDeque::new(),
            altered: Vec::new(),
            has_ended_at_ddl: false,
        }
    }

    fn add(&mut self, id: InputId, table: AttachedTable) -> Result<()> {
        let position = &table.confirmed;
        if let Err(error) = self.source.register(&table.root, table.source_table, position.as_ref()) {
            log::warn!("{}: its source may not keep what it has yet to read: {error}", table.name);
        }
        match self.all.iter_mut().find(|cursor| cursor.start.as_ref() == Some(position)) {
            Some(cursor) => cursor.tables = [&cursor.tables[..], &[id]].concat().into(),
            None => self.all.push(Cursor {
                reader: self.source.open(position.as_ref(), &self.demand)?,
                tables: [id].into(),
                start: Some(position.clone()),
                ask_at: Some(Instant::now()),
            }),
        }
        self.tables.insert(id, table);
        self.have_met = None;
        Ok(())
    }

    fn data_tables(&self) -> usize {
        self.tables.values().filter(|table| table.source_table.is_some()).count()
    }

    /// Whether a table is on its way.
    fn is_expecting(&self) -> bool {
        self.roster.tables.values().filter(|absence| **absence != Absence::Stopped).count() > self.data_tables()
    }

    fn is_read(&self, cursor: &Cursor) -> bool {
        cursor.tables.iter().any(|table| self.roster.read.contains(table))
    }

    /// Nobody waits for the commits of a run with `--once`, so all its cursors meet.
    fn cursors_to_meet(&self) -> Vec<usize> {
        let unread = |cursor: &Cursor| {
            cursor.reader.backlog().filter(|backlog| backlog.unit == Unit::Bytes).map(|backlog| backlog.left)
        };
        let least = self.all.iter().filter_map(unread).min();
        let is_near = |cursor| unread(cursor).zip(least).is_some_and(|(own, least)| own <= least + NEAR_BYTES);
        let should_meet = |cursor| self.demand.once || self.is_read(cursor) || is_near(cursor);
        (0..self.all.len()).filter(|at| should_meet(&self.all[*at])).collect()
    }

    /// Lets a cursor read what another has. `None` once there is nothing more to do about that.
    fn meet(&mut self, limit: Limit) -> Result<Option<Polled>> {
        if self.all.len() < 2 || self.have_met.is_some() {
            return Ok(None);
        }
        let meeting = self.cursors_to_meet();
        if meeting.len() < 2 {
            return Ok(None);
        }
        let positions = meeting.iter().map(|at| self.all[*at].reader.position()).collect::<Result<Vec<_>>>()?;
        for (at, goal) in meeting.iter().flat_map(|at| positions.iter().map(move |goal| (*at, goal))) {
            let Cursor { reader, tables, start, .. } = &mut self.all[at];
            return Ok(match reader.approach(goal, limit) {
                Ok(Approach::There) => continue,
                Ok(Approach::Step(chunk)) => {
                    *start = None;
                    let tables = tables.clone();
                    Some(chunk.map_or(Polled::Moved, |chunk| self.deliver(chunk, tables)))
                }
                Ok(Approach::Unknown) => {
                    self.have_met = Some(false);
                    None
                }
                Err(error) if error.is_interruption() => return Err(error),
                Err(error) => Some(Polled::failed(tables, &error)),
            });
        }
        self.have_met = Some(true);
        // With equal positions, they become one at the barrier.
        let are_equal = positions.iter().all(|position| *position == positions[0]);
        Ok(are_equal.then_some(Polled::Barrier))
    }

    fn deliver(&mut self, mut chunk: Chunk, tables: Arc<[InputId]>) -> Polled {
        if let Some(ddl) = chunk.ddl.take() {
            let is_concerned = |(id, table): &(&InputId, &mut AttachedTable)| {
                tables.contains(id) && table.source_table == Some(ddl.source_table)
            };
            for (id, table) in self.tables.iter_mut().filter(is_concerned) {
                table.ddl.pass(&ddl);
                self.altered.extend(table.ddl.due.is_some().then_some(*id));
            }
            self.has_ended_at_ddl = false;
        }
        Polled::Chunk(Delivery::new(chunk, tables))
    }

    fn rest(&self) -> Polled {
        match self.all.iter().filter_map(|cursor| cursor.ask_at).min() {
            Some(at) => Polled::Idle(at.saturating_duration_since(Instant::now())),
            None if self.is_expecting() => Polled::Idle(POLL_INTERVAL),
            None => Polled::End,
        }
    }
}

impl SourceFeed for Cursors {
    fn attach(&mut self, table: InputId, consumer: Consumer) -> Result<Option<usize>> {
        let Consumer { name, root, source_table, position, needs_leader, .. } = consumer;
        let (position, ddl) = PassedDdl::split(position);
        if ddl.due.is_some() {
            return Err(altered());
        }
        let confirmed = position.or_else(|| self.source.start_of(source_table));
        self.add(table, AttachedTable { name, root, source_table: Some(source_table), confirmed, ddl })?;
        for cursor in self.all.iter_mut().filter(|cursor| needs_leader && cursor.tables.contains(&table)) {
            cursor.reader.stay_with_leader();
        }
        Ok(Some(source_table))
    }

    fn attach_rejects(&mut self, table: InputId, root: &str, confirmed: Option<Position>) -> Result<()> {
        let (name, root, ddl) = (root.to_owned(), root.to_owned(), PassedDdl::default());
        self.add(table, AttachedTable { name, root, source_table: None, confirmed, ddl })
    }

    fn expect(&mut self, roster: Roster) {
        if roster.read != self.roster.read {
            self.have_met = None;
        }
        self.roster = roster;
    }
}

impl Feed for Cursors {
    fn next(&mut self, limit: Limit) -> Result<Polled> {
        if !self.altered.is_empty() {
            return Ok(if self.has_ended_at_ddl { Polled::failed(&self.altered, &altered()) } else { Polled::Barrier });
        }
        if self.can_checkpoint() {
            if (self.demand.once || self.opened_at.elapsed() < GRACE) && self.is_expecting() {
                return Ok(Polled::Idle(POLL_INTERVAL));
            }
            if self.data_tables() == 0 {
                return Ok(if self.demand.once { Polled::End } else { Polled::Idle(GRACE) });
            }
        }
        if let Some(step) = self.meet(limit)? {
            return Ok(step);
        }
        // A cursor in the middle of a transaction keeps its turn.
        let turn = |cursor: &Cursor| Some((cursor.reader.can_checkpoint(), cursor.ask_at?));
        let next = self.all.iter_mut().filter(|cursor| cursor.ask_at.is_some()).min_by_key(|cursor| turn(cursor));
        let Some(cursor) = next else { return Ok(self.rest()) };
        if let Some(wait) = cursor.ask_at.and_then(|at| at.checked_duration_since(Instant::now())) {
            return Ok(Polled::Idle(wait));
        }
        let next = cursor.reader.next(limit);
        if matches!(next, Ok(Next::Chunk(_) | Next::Moved)) {
            cursor.start = None;
            self.have_met.take_if(|have_met| *have_met);
        }
        cursor.ask_at = match &next {
            Ok(Next::Chunk(_) | Next::Moved) => Some(Instant::now()),
            Ok(Next::Idle(pause)) => Instant::now().checked_add(*pause),
            Ok(Next::End) | Err(_) => None,
        };
        let tables = cursor.tables.clone();
        match next {
            Ok(Next::Chunk(chunk)) => Ok(self.deliver(chunk, tables)),
            Ok(Next::Moved) => Ok(Polled::Moved),
            Ok(Next::Idle(_) | Next::End) => Ok(self.rest()),
            Err(error) if error.is_interruption() => Err(error),
            Err(error) => Ok(Polled::failed(&tables, &error)),
        }
    }

    fn can_checkpoint(&self) -> bool {
        self.all.iter().all(|cursor| cursor.reader.can_checkpoint())
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        let mut merged: Vec<(Position, Cursor)> = Vec::new();
        for cursor in self.all.drain(..) {
            let position = cursor.reader.position()?;
            let is_alike = |(other, first): &&mut (Position, Cursor)| {
                *other == position && !cursor.reader.reads_again() && first.ask_at.is_some() == cursor.ask_at.is_some()
            };
            match merged.iter_mut().find(is_alike) {
                Some((_, first)) => first.tables = [&first.tables[..], &cursor.tables].concat().into(),
                None => merged.push((position, cursor)),
            }
        }
        let mut positions = Vec::new();
        for (position, mut cursor) in merged {
            positions.extend(cursor.tables.iter().map(|table| (*table, position.clone())));
            if !cursor.reader.reads_again() {
                cursor.start = cursor.start.or(Some(Some(position)));
            }
            self.all.push(cursor);
        }
        self.uncommitted.push_back((checkpoint, positions.clone()));
        for (id, position) in &mut positions {
            *position = self.tables[id].ddl.at(position)?;
        }
        self.has_ended_at_ddl = true;
        Ok(FeedBarrier { positions, ..FeedBarrier::default() })
    }

    fn measure(&self) -> Measure {
        let all: Option<Vec<_>> = self.all.iter().map(|cursor| cursor.reader.backlog()).collect();
        let outage = self.all.iter().find_map(|cursor| cursor.reader.outage());
        Measure { outage, ..all.into_iter().flatten().max_by_key(|backlog| backlog.left).into() }
    }

    fn standing(&self) -> Standing {
        let are_aligned =
            self.have_met == Some(true) || self.all.iter().filter(|cursor| self.is_read(cursor)).count() < 2;
        let mut aligned = if are_aligned { self.roster.read.clone() } else { Vec::new() };
        aligned.retain(|table| self.tables.contains_key(table));
        Standing { aligned, epoch: None }
    }

    fn detach(&mut self, table: InputId, _: Checkpoint) {
        for cursor in &mut self.all {
            cursor.tables = cursor.tables.iter().copied().filter(|other| *other != table).collect();
        }
        self.all.retain(|cursor| !cursor.tables.is_empty());
        self.tables.remove(&table);
        self.altered.retain(|other| *other != table);
        for (_, positions) in &mut self.uncommitted {
            positions.retain(|(other, _)| *other != table);
        }
    }

    fn committed(&mut self, before: Checkpoint) -> Result<()> {
        while let Some((_, positions)) = self.uncommitted.pop_front_if(|(checkpoint, _)| *checkpoint < before) {
            for (id, position) in positions {
                let Some(table) = self.tables.get_mut(&id).filter(|table| table.confirmed.as_ref() != Some(&position))
                else {
                    continue;
                };
                if let Err(error) = self.source.confirm(&table.root, table.source_table, &position) {
                    log::warn!("{}: its source could not be told how far it has been read: {error}", table.name);
                }
                table.confirmed = Some(position);
            }
        }
        Ok(())
    }
}

//! The tables that a database feeds: which are live, which wait for a load, and what each has made durable.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::record::{self, Entry, Mark, Record};
use super::server::Database;
use super::{Consumer, Replication};
use crate::dataflow::Checkpoint;
use crate::error::{Error, Result};
use crate::format::Tally;
use crate::hudi::progress::Position;
use crate::source::{Notes, to_position};
use crate::write::TableId;

/// A table that keeps going stale rests this long between two loads, or this many times as long as one takes.
const LEAST_REST: Duration = Duration::from_secs(10);
const REST_FACTOR: u32 = 10;

pub enum State<D: Database> {
    /// It takes and commits nothing until it is loaded.
    Unloaded,
    Live(Live<D>),
    Stopped,
}

pub struct Live<D: Database> {
    pub mark: Mark<D>,
    /// The log has yet to reach its mark. Otherwise it is wherever the log is.
    pub is_ahead: bool,
    /// It has rows or a shape that it has not been given a position for.
    pub is_dirty: bool,
}

/// How far a user's request to load a table again has come.
#[derive(Clone, Copy, PartialEq)]
enum Request {
    None,
    Heard,
    /// The load ended with this checkpoint.
    Loaded(Checkpoint),
}

pub struct Follower<D: Database> {
    pub consumer: Consumer,
    pub state: State<D>,
    pub load_after: Instant,
    request: Request,
    has_been_stale: bool,
    stored: String,
    durable: Option<Entry<D::Offset>>,
    stopped_at: Checkpoint,
}

impl<D: Database> Follower<D> {
    pub fn live(&mut self) -> Option<&mut Live<D>> {
        if let State::Live(live) = &mut self.state { Some(live) } else { None }
    }

    pub fn is_unloaded(&self) -> bool {
        matches!(self.state, State::Unloaded)
    }

    /// What it has taken since the last cut is given up.
    pub fn go_stale(&mut self, why: &str, tally: &Tally) {
        if self.live().is_some() {
            (self.state, self.has_been_stale) = (State::Unloaded, true);
            tally.count(format!("{}: loaded again", self.consumer.name));
            let rest = self.load_after.saturating_duration_since(Instant::now()).as_secs();
            let when = if rest > 0 { format!(" within {rest} s") } else { String::new() };
            log::warn!("{}: it will be loaded again{when}, because {why}", self.consumer.name);
        }
    }

    pub fn loaded(&mut self, mark: Mark<D>, took: Duration) {
        if self.is_unloaded() {
            self.state = State::Live(Live { mark, is_ahead: true, is_dirty: true });
            let rest = if self.has_been_stale { LEAST_REST.max(took * REST_FACTOR) } else { Duration::ZERO };
            self.load_after = Instant::now() + rest;
        }
    }
}

/// By [`TableId`].
type Entries<O> = Vec<Option<Entry<O>>>;

pub struct Followers<D: Database> {
    /// By [`TableId`].
    pub all: Vec<Follower<D>>,
    notes: Notes,
    tally: Tally,
    /// Each table's entry as of the cuts that are not settled yet.
    cuts: VecDeque<(Checkpoint, Entries<D::Offset>)>,
    record: Record<D>,
    /// The requests that this round began with.
    requested: Vec<String>,
}

impl<D: Database> Followers<D> {
    pub fn new(source: &Replication<D>, consumers: Vec<Consumer>) -> Result<Self> {
        let (notes, tally) = (source.options.notes.clone(), source.database.settings().specials.tally.clone());
        let record = Record::<D>::load(&notes)?;
        let follower = |consumer: Consumer| {
            let (mark, stored) = (record.mark_of(&consumer)?, consumer.position.as_ref().map(record::digest));
            if mark.is_none() && stored.is_some() {
                log::warn!("{}: it will be loaded again, because its source has gone on without it", consumer.name);
            }
            let stored = stored.unwrap_or_default();
            let durable = mark.as_ref().map(|mark| Entry { stored: stored.clone(), reached: mark.at.clone() });
            let columns = record::checksum(&source.tables[consumer.source_table]);
            let live = |mark: Mark<D>| {
                State::Live(Live { is_dirty: mark.columns != columns, is_ahead: true, mark: Mark { columns, ..mark } })
            };
            Ok(Follower {
                state: mark.map_or(State::Unloaded, live),
                load_after: Instant::now(),
                request: Request::None,
                has_been_stale: false,
                stopped_at: Checkpoint::MAX,
                consumer,
                stored,
                durable,
            })
        };
        let all = consumers.into_iter().map(follower).collect::<Result<_>>()?;
        Ok(Self { requested: record::requests(&notes)?, all, notes, tally, cuts: VecDeque::new(), record })
    }

    pub fn hear_requests(&mut self) -> Result<()> {
        let requested = record::requests(&self.notes)?;
        let is_running = |name: &String| {
            self.all.iter().any(|table| table.consumer.name == *name && !matches!(table.state, State::Stopped))
        };
        if let Some(stopped) = requested.iter().find(|name| !is_running(name) && !self.requested.contains(name)) {
            return Err(Error::Changed(format!("{stopped} is to be repaired")));
        }
        for follower in self.all.iter_mut().filter(|follower| requested.contains(&follower.consumer.name)) {
            if follower.request == Request::None {
                (follower.request, follower.load_after) = (Request::Heard, Instant::now());
                follower.go_stale("a repair was asked for", &self.tally);
            }
        }
        Ok(())
    }

    pub fn marks(&self) -> impl Iterator<Item = (&Consumer, &Mark<D>)> {
        self.all.iter().filter_map(|follower| match &follower.state {
            State::Live(live) => Some((&follower.consumer, &live.mark)),
            _ => None,
        })
    }

    /// The log is at `offset`, and so are the tables that are not ahead of it.
    pub fn move_to(&mut self, offset: &D::Offset) {
        for live in self.all.iter_mut().filter_map(Follower::live).filter(|live| !live.is_ahead) {
            live.mark.at = offset.clone();
        }
    }

    /// The positions of the tables that have something to store.
    pub fn cut(&mut self, checkpoint: Checkpoint) -> Result<Vec<(TableId, Position)>> {
        let (mut positions, mut entries) = (Vec::new(), Vec::new());
        for (table, follower) in self.all.iter_mut().enumerate() {
            let State::Live(live) = &mut follower.state else {
                entries.push(None);
                continue;
            };
            if follower.request == Request::Heard {
                follower.request = Request::Loaded(checkpoint);
            }
            if std::mem::take(&mut live.is_dirty) {
                let position = to_position(&live.mark)?;
                follower.stored = record::digest(&position);
                positions.push((table, position));
            }
            entries.push(Some(Entry { stored: follower.stored.clone(), reached: live.mark.at.clone() }));
        }
        self.cuts.push_back((checkpoint, entries));
        Ok(positions)
    }

    pub fn stop(&mut self, table: TableId, from: Checkpoint) {
        if let Some(follower) = self.all.get_mut(table) {
            (follower.state, follower.stopped_at) = (State::Stopped, follower.stopped_at.min(from));
        }
    }

    /// Saves the record. A table that has stopped stays in it, so the server keeps the log for it.
    pub fn settle(&mut self, before: Checkpoint) -> Result<()> {
        let mut answered = Vec::new();
        let mut has_settled = false;
        while let Some((checkpoint, entries)) = self.cuts.pop_front_if(|(checkpoint, _)| *checkpoint < before) {
            has_settled = true;
            for (follower, entry) in self.all.iter_mut().zip(entries).filter(|(table, _)| checkpoint < table.stopped_at)
            {
                if follower.request == Request::Loaded(checkpoint) {
                    follower.request = Request::None;
                    answered.push(follower.consumer.name.clone());
                }
                follower.durable = entry;
            }
        }
        let entry = |follower: &Follower<D>| Some((follower.consumer.name.clone(), follower.durable.clone()?));
        let tables = self.all.iter().filter_map(entry).collect();
        if has_settled && tables != self.record.tables {
            let least =
                record::least(self.all.iter().flat_map(|follower| &follower.durable).map(|entry| &entry.reached));
            let record = Record { confirmed: least.or(self.record.confirmed.as_ref()).cloned(), tables };
            record.save(&self.notes)?;
            self.record = record;
        }
        answered.iter().try_for_each(|table| record::withdraw(&self.notes, table))
    }

    pub fn confirmed(&self) -> Option<&D::Offset> {
        self.record.confirmed.as_ref()
    }
}

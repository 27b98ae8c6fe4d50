//! The tables that a database feeds: which are live, which wait for a load, and what each has made durable.

use std::collections::{BTreeMap, VecDeque};

use super::follower::{FollowerState, PendingLoad, ReloadRequest, TableFollower};
use super::record::{self, SourceOffsets, TableOffset, TablePosition};
use super::server::{Database, Offset};
use super::{Consumer, LoadSchedule, Replication};
use crate::base::error::{Error, Result};
use crate::dataflow::Checkpoint;
use crate::format::Tally;
use crate::hudi::progress::Position;
use crate::source::{SourceMetadata, to_position};
use crate::write::TableId;

/// By [`TableId`].
type Entries<O> = Vec<Option<TableOffset<O>>>;

pub struct Followers<D: Database> {
    /// By [`TableId`].
    pub all: Vec<TableFollower<D>>,
    /// The entries of the tables that had stopped before this round, by name.
    unopened: BTreeMap<String, TableOffset<D::Offset>>,
    pub schedule: LoadSchedule,
    metadata: SourceMetadata,
    tally: Tally,
    /// Each table's entry as of the cuts that are not settled yet.
    cuts: VecDeque<(Checkpoint, Entries<D::Offset>)>,
    record: SourceOffsets<D>,
    /// The requests that this round began with.
    requested: Vec<String>,
}

impl<D: Database> Followers<D> {
    /// The tables named in `stopped` take nothing in this round, and keep their place in the log.
    pub fn new(
        source: &Replication<D>,
        consumers: Vec<Consumer>,
        stopped: &[String],
        schedule: LoadSchedule,
    ) -> Result<Self> {
        let metadata = source.options.metadata.clone();
        let record = SourceOffsets::<D>::load(&metadata)?;
        let all = consumers.into_iter().map(|consumer| TableFollower::new(source, &record, consumer, schedule.clone()));
        let all = all.collect::<Result<Vec<_>>>()?;
        let mut unopened = record.tables.clone();
        unopened.retain(|name, _| stopped.contains(name) && all.iter().all(|table| table.consumer.name != *name));
        Ok(Self {
            all,
            unopened,
            schedule,
            tally: source.database.settings().specials.tally.clone(),
            cuts: VecDeque::new(),
            requested: record::requests(&metadata)?,
            metadata,
            record,
        })
    }

    pub fn hear_requests(&mut self) -> Result<()> {
        let requested = record::requests(&self.metadata)?;
        let is_running = |name: &String| {
            self.all.iter().any(|table| table.consumer.name == *name && !matches!(table.state, FollowerState::Stopped))
        };
        if let Some(stopped) = requested.iter().find(|name| !is_running(name) && !self.requested.contains(name)) {
            return Err(Error::Changed(format!("{stopped} is to be repaired")));
        }
        for follower in self.all.iter_mut().filter(|follower| requested.contains(&follower.consumer.name)) {
            if follower.request == ReloadRequest::None {
                follower.request = ReloadRequest::Heard;
                self.schedule.end_rest(&follower.consumer.name);
                follower.go_stale("a repair was asked for", &self.tally);
            }
        }
        Ok(())
    }

    pub fn marks(&self) -> impl Iterator<Item = (&Consumer, &TablePosition<D>)> {
        self.all.iter().filter_map(|follower| match &follower.state {
            FollowerState::Live(live) => Some((&follower.consumer, &live.mark)),
            _ => None,
        })
    }

    /// The log is at `offset`, and so are the tables that are not ahead of it.
    pub fn move_to(&mut self, offset: &D::Offset) {
        for live in self.all.iter_mut().filter_map(TableFollower::live).filter(|live| !live.is_ahead) {
            live.mark.at = offset.clone();
        }
    }

    /// The positions of the tables that have something to store.
    pub fn cut(&mut self, checkpoint: Checkpoint) -> Result<Vec<(TableId, Position)>> {
        let (mut positions, mut entries) = (Vec::new(), Vec::new());
        for (table, follower) in self.all.iter_mut().enumerate() {
            let FollowerState::Live(live) = &mut follower.state else {
                entries.push(None);
                continue;
            };
            match (&live.pending_load, follower.request) {
                (None, ReloadRequest::Heard) => follower.request = ReloadRequest::Loaded(checkpoint),
                (None, _) | (Some(_), ReloadRequest::Heard) => {}
                // Its position passes what made it stale, which a restart would then not find again.
                (Some(_), _) => {
                    record::request(&self.metadata, &follower.consumer.name)?;
                    follower.request = ReloadRequest::Heard;
                }
            }
            if std::mem::take(&mut live.is_dirty) {
                let position = to_position(&live.mark)?;
                follower.stored = record::digest(&position);
                positions.push((table, position));
            }
            entries.push(Some(TableOffset { stored: follower.stored.clone(), reached: live.mark.at.clone() }));
            if live.pending_load == Some(PendingLoad::Now) {
                follower.state = FollowerState::Unloaded;
            }
        }
        self.cuts.push_back((checkpoint, entries));
        Ok(positions)
    }

    pub fn stop(&mut self, table: TableId, from: Checkpoint) {
        if let Some(follower) = self.all.get_mut(table) {
            (follower.state, follower.stopped_at) = (FollowerState::Stopped, follower.stopped_at.min(from));
        }
    }

    /// Whether every checkpoint that was cut is committed.
    pub fn is_settled(&self) -> bool {
        self.cuts.is_empty()
    }

    /// Takes the stopped tables out of the record that lie more than `limit` bytes before `offset`.
    pub fn limit_retained_log(&mut self, offset: &D::Offset, limit: u64) {
        let is_over = |entry: &TableOffset<D::Offset>| offset.bytes().saturating_sub(entry.reached.bytes()) > limit;
        for follower in &mut self.all {
            if matches!(follower.state, FollowerState::Stopped) && follower.durable.as_ref().is_some_and(is_over) {
                follower.durable = None;
                record::report_given_up(&follower.consumer.name, limit);
            }
        }
        for (name, _) in self.unopened.extract_if(.., |_, entry| is_over(entry)) {
            record::report_given_up(&name, limit);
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
                if follower.request == ReloadRequest::Loaded(checkpoint) {
                    follower.request = ReloadRequest::None;
                    answered.push(follower.consumer.name.clone());
                }
                match (&follower.consumer.stored_rows, entry) {
                    // If its load is interrupted, it follows the log from where it was.
                    (Some(_), None) => {}
                    (Some(stored_rows), entry) => {
                        stored_rows.forget();
                        follower.durable = entry;
                    }
                    (None, entry) => follower.durable = entry,
                }
            }
        }
        let entry = |follower: &TableFollower<D>| Some((follower.consumer.name.clone(), follower.durable.clone()?));
        let mut tables = self.unopened.clone();
        tables.extend(self.all.iter().filter_map(entry));
        if has_settled && tables != self.record.tables {
            let least = record::least(tables.values().map(|entry| &entry.reached));
            let record = SourceOffsets { confirmed: least.or(self.record.confirmed.as_ref()).cloned(), tables };
            record.save(&self.metadata)?;
            self.record = record;
        }
        answered.iter().try_for_each(|table| record::withdraw(&self.metadata, table))
    }

    pub fn confirmed(&self) -> Option<&D::Offset> {
        self.record.confirmed.as_ref()
    }
}

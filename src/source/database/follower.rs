//! One table that a database feeds: whether it is live, and what it has made durable.

use std::time::Duration;

use super::record::{self, SourceOffsets, TableOffset, TablePosition};
use super::server::Database;
use super::{Consumer, LoadSchedule, Replication};
use crate::base::error::Result;
use crate::dataflow::Checkpoint;
use crate::format::Tally;

/// What a table does with the log.
pub enum FollowerState<D: Database> {
    /// It takes and commits nothing until it is loaded.
    Unloaded,
    Live(Live<D>),
    Stopped,
}

/// A table that follows the log.
pub struct Live<D: Database> {
    pub mark: TablePosition<D>,
    /// The log has yet to reach its mark. Otherwise it is wherever the log is.
    pub is_ahead: bool,
    /// It has rows or a shape that it has not been given a position for.
    pub is_dirty: bool,
    /// Set if it is stale and keeps history.
    pub pending_load: Option<PendingLoad<D::Offset>>,
}

/// A table that keeps history follows the log right up to its load, which cannot bring versions or deletes.
#[derive(PartialEq)]
pub enum PendingLoad<O> {
    Wanted,
    /// It begins once the log has passed this offset.
    After(O),
    /// The table takes no more rows, and is unloaded at the next cut.
    Now,
}

/// How far the stored request to load a table again has come.
#[derive(Clone, Copy, PartialEq)]
pub enum ReloadRequest {
    None,
    Heard,
    /// The load ended with this checkpoint.
    Loaded(Checkpoint),
}

/// A [`Consumer`] in one round.
pub struct TableFollower<D: Database> {
    pub consumer: Consumer,
    pub state: FollowerState<D>,
    pub request: ReloadRequest,
    /// The digest of the position that it was last given.
    pub stored: String,
    pub durable: Option<TableOffset<D::Offset>>,
    pub stopped_at: Checkpoint,
    schedule: LoadSchedule,
    has_been_stale: bool,
}

impl<D: Database> TableFollower<D> {
    pub fn new(
        source: &Replication<D>,
        record: &SourceOffsets<D>,
        consumer: Consumer,
        schedule: LoadSchedule,
    ) -> Result<Self> {
        let mark = record.mark_of(&consumer)?;
        if consumer.position.is_some() {
            // Only a table that keeps giving its position up rests from one round to the next.
            schedule.end_rest(&consumer.name);
            if mark.is_none() {
                log::warn!("{}: it will be loaded again, because its source has gone on without it", consumer.name);
            }
        }
        let stored = consumer.position.as_ref().map(record::digest).unwrap_or_default();
        let durable = mark.as_ref().map(|mark| TableOffset { stored: stored.clone(), reached: mark.at.clone() });
        let columns = source.tables[consumer.source_table].checksum();
        let state = match mark {
            Some(mark) => FollowerState::Live(Live {
                is_dirty: mark.columns != columns,
                is_ahead: true,
                pending_load: None,
                mark: TablePosition { columns, ..mark },
            }),
            None => FollowerState::Unloaded,
        };
        Ok(Self {
            consumer,
            state,
            request: ReloadRequest::None,
            stored,
            durable,
            stopped_at: Checkpoint::MAX,
            schedule,
            has_been_stale: false,
        })
    }

    pub fn live(&mut self) -> Option<&mut Live<D>> {
        if let FollowerState::Live(live) = &mut self.state { Some(live) } else { None }
    }

    pub fn is_unloaded(&self) -> bool {
        matches!(self.state, FollowerState::Unloaded)
    }

    /// Whether it waits for a load, live or not.
    pub fn needs_load(&self) -> bool {
        match &self.state {
            FollowerState::Unloaded => true,
            FollowerState::Live(live) => live.pending_load.is_some(),
            FollowerState::Stopped => false,
        }
    }

    /// Whether neither a rest nor the pause after an interrupted try holds its load back.
    pub fn may_load(&self, once: bool) -> bool {
        self.schedule.allows(&self.consumer.name, once)
    }

    /// Unless it keeps history, what it has taken since the last cut is given up.
    pub fn go_stale(&mut self, why: &str, tally: &Tally) {
        let keeps_history = self.consumer.keeps_history();
        let Some(live) = self.live().filter(|live| live.pending_load.is_none()) else { return };
        if keeps_history {
            live.pending_load = Some(PendingLoad::Wanted);
        } else {
            self.state = FollowerState::Unloaded;
        }
        self.has_been_stale = true;
        let name = &self.consumer.name;
        tally.count(format!("{name}: loaded again"));
        let rest = self.schedule.rest(name).as_secs();
        let when = if rest > 0 { format!(" within {rest} s") } else { String::new() };
        let how = if keeps_history { " and merged with the rows that it keeps" } else { "" };
        log::warn!("{name}: it will be loaded again{when}{how}, because {why}");
    }

    /// Says that the log gives a table that keeps history nothing more until its load.
    pub fn report_gap(&self, offset: &D::Offset, why: &str) {
        if self.consumer.keeps_history() {
            log::warn!(
                "{}: from {offset} to its load it gets only the last version of each row, and no deletes, because {why}",
                self.consumer.name
            );
        }
    }

    pub fn loaded(&mut self, mark: TablePosition<D>, took: Duration) {
        if self.is_unloaded() {
            self.state = FollowerState::Live(Live { mark, is_ahead: true, is_dirty: true, pending_load: None });
            self.schedule.loaded(&self.consumer.name, self.has_been_stale, took);
        }
    }
}

//! One table that follows a database's log.

use std::sync::Arc;

use super::LoadSchedule;
use super::record::TablePosition;
use super::server::{Captured, Database};
use crate::format::Tally;
use crate::source::Consumer;

/// A table that has every change before its position, and none after.
pub struct Live<D: Database> {
    pub position: TablePosition<D>,
    /// It has rows or a shape that it has not been given a position for.
    pub is_dirty: bool,
    /// Set if it is stale, and has rows that outlast a load.
    pub pending_load: Option<PendingLoad<D::Offset>>,
}

/// A table that keeps history follows the log right up to its load, which cannot bring versions or deletes.
#[derive(PartialEq)]
pub enum PendingLoad<O> {
    Wanted,
    /// It begins once the log has passed this offset.
    After(O),
    /// The table takes no more rows, and leaves at the next barrier.
    Now,
}

/// A [`Consumer`] while it is attached.
pub struct TableFollower<D: Database> {
    pub consumer: Consumer,
    /// Its source table, and the number that events and chunks know that by.
    pub planned: Arc<Captured<D::Shape>>,
    pub number: usize,
    /// `None` if it takes and commits nothing until it is loaded.
    pub live: Option<Live<D>>,
    /// The digest of the position that it was last given.
    pub stored: String,
    /// A request to load it is stored.
    pub is_requested: bool,
    pub schedule: LoadSchedule,
    pub tally: Tally,
}

impl<D: Database> TableFollower<D> {
    /// Whether it waits for a load, live or not.
    pub fn needs_load(&self) -> bool {
        self.live.as_ref().is_none_or(|live| live.pending_load.is_some())
    }

    /// Whether it must be loaded before it can take anything more.
    pub fn takes_no_rows(&self) -> bool {
        self.live.as_ref().is_none_or(|live| live.pending_load == Some(PendingLoad::Now))
    }

    /// Unless its rows outlast a load, what it has taken since the last barrier is given up.
    pub fn go_stale(&mut self, why: &str) {
        let outlasts_loads = self.consumer.outlasts_loads;
        let Some(live) = self.live.as_mut().filter(|live| live.pending_load.is_none()) else { return };
        if outlasts_loads {
            live.pending_load = Some(PendingLoad::Wanted);
        } else {
            self.live = None;
        }
        let name = &self.consumer.name;
        self.schedule.went_stale(name);
        self.tally.count(format!("{name}: loaded again"));
        let rest = self.schedule.rest(name).as_secs();
        let when = if rest > 0 { format!(" within {rest} s") } else { String::new() };
        let how = if outlasts_loads { " and merged with the rows that it keeps" } else { "" };
        log::warn!("{name}: it will be loaded again{when}{how}, because {why}");
    }

    /// A request to load it has been found.
    pub fn hear_request(&mut self) {
        if !self.is_requested {
            self.is_requested = true;
            self.schedule.end_rest(&self.consumer.name);
            self.go_stale("a repair was asked for");
        }
    }

    /// Says that the log gives a table that keeps history nothing more until its load.
    pub fn report_gap(&self, offset: &D::Offset, why: &str) {
        if self.consumer.keeps_history {
            log::warn!(
                "{}: from {offset} to its load it gets only the last version of each row, and no deletes, because {why}",
                self.consumer.name
            );
        }
    }
}

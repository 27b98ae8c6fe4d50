//! How much of a database's log is unread. The server is asked now and then, and reading is counted in between.

use std::time::Instant;

use super::server::{Database, LogSize, Offset};
use crate::status::{Backlog, Unit};

/// The server's last answer about the unread log, and when to ask again.
#[derive(Default)]
pub struct LogBacklog {
    pub ask_at: Option<Instant>,
    pub retained_bytes: Option<u64>,
    /// With [`Offset::bytes`] at that moment.
    known: Option<(Backlog, u64)>,
}

impl LogBacklog {
    /// `offset` is the open log's. A failure only leaves the figures unknown.
    pub fn ask<D: Database>(&mut self, database: &D, offset: Option<&D::Offset>) {
        let done = offset.and_then(|offset| self.at(offset)).map_or(0, |backlog| backlog.done);
        let LogSize { unread, retained } = database.log_size(offset).unwrap_or_default();
        self.retained_bytes = retained;
        self.known = unread.zip(offset).map(|(left, at)| (Backlog { unit: Unit::Bytes, done, left }, at.bytes()));
    }

    /// The last answer, moved on by the bytes read since. `None` until there is one.
    pub fn at(&self, offset: &impl Offset) -> Option<Backlog> {
        let (known, from) = self.known?;
        let read = offset.bytes().checked_sub(from).unwrap_or(offset.bytes());
        Some(Backlog { done: known.done + read, left: known.left.saturating_sub(read), ..known })
    }
}

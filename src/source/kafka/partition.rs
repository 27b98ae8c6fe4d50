//! How far one partition has been fetched, by the leader or by another process.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::queues::Message;

/// It never goes beyond the `end` that its methods are given, and never back.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FetchedPartition {
    /// The offset after the last that was fetched.
    pub taken: i64,
    /// A checksum of the last key, if the messages are Debezium's.
    last_key: Option<u32>,
}

impl FetchedPartition {
    /// Before the offset `next`.
    pub fn at(next: i64) -> Self {
        Self { taken: next, last_key: None }
    }

    /// The offsets that have held no message, if the next is at `offset`.
    pub fn missing_before(&self, offset: i64, end: i64) -> Range<i64> {
        self.taken..offset.min(end)
    }

    /// Moves over offsets without a message, such as the markers of transactions.
    pub fn pass_to(&mut self, next: i64, end: i64) {
        self.taken = next.min(end).max(self.taken);
    }

    /// Whether a message at this offset is left for later.
    pub fn is_beyond(&self, offset: i64, end: i64) -> bool {
        offset >= end.max(self.taken)
    }

    /// Moves past a message, and says whether the one before it may have had another key. `None` if it is beyond the
    /// end, or has been fetched before.
    #[inline]
    pub fn take(&mut self, message: &Message, end: i64, is_debezium: bool) -> Option<bool> {
        let (offset, taken) = (message.offset, self.taken);
        if self.is_beyond(offset, end) {
            self.pass_to(offset, end);
            return None;
        }
        let key = is_debezium.then(|| message.key.map_or(0, crc32fast::hash));
        let follows_other_key = std::mem::replace(&mut self.last_key, key).is_some_and(|last| Some(last) != key);
        self.taken = taken.max(offset + 1);
        (offset >= taken).then_some(offset > taken || follows_other_key)
    }
}

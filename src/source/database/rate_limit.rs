//! A source's `load_rate`, which all its loads share.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::clock::Clock;

/// A chunk should be read within about a second, if a row has this many bytes.
const ROW_BYTES: usize = 100;
/// Of the time in which nothing was read, no more than this is made up for.
const BURST: Duration = Duration::from_millis(200);

/// Spaces the chunks of loads out. The server can send no faster than they are taken.
#[derive(Clone)]
pub struct RateLimit {
    rows_per_second: Option<NonZeroU32>,
    clock: Clock,
    next_at: Arc<Mutex<Instant>>,
}

impl RateLimit {
    /// `None` is no limit.
    pub fn new(rows_per_second: Option<NonZeroU32>, clock: Clock) -> Self {
        Self { rows_per_second, next_at: Arc::new(Mutex::new(clock.tick())), clock }
    }

    /// The size of a chunk, which is `bytes` at most.
    pub fn chunk_bytes(&self, bytes: usize) -> usize {
        self.rows_per_second.map_or(bytes, |rate| bytes.min(rate.get() as usize * ROW_BYTES))
    }

    /// How long to wait before the next chunk is taken.
    pub fn pause(&self) -> Duration {
        self.next_at.lock().saturating_duration_since(self.clock.tick())
    }

    /// A chunk of so many rows was taken.
    pub fn spend(&self, rows: usize) {
        let Some(rate) = self.rows_per_second else { return };
        let (now, mut next_at) = (self.clock.tick(), self.next_at.lock());
        let since = now.checked_sub(BURST).unwrap_or(now).max(*next_at);
        *next_at = since + Duration::from_secs(rows as u64) / rate.get();
    }
}

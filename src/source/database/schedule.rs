//! When each table may next be loaded. It outlasts connections and reopenings, so that neither cuts a pause short.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::clock::Clock;
use crate::base::retry;

/// A table that keeps going stale rests this long between two loads, or this many times as long as one takes.
const LEAST_REST: Duration = Duration::from_secs(10);
const REST_FACTOR: u32 = 10;
/// A load takes a new snapshot after this long, or after so many times as long as that has cost it.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(300);
const SNAPSHOT_LIFE_FACTOR: u32 = 10;

/// The times of a job's loads, by the name of the table in the lake.
#[derive(Clone, Default)]
pub struct LoadSchedule {
    times: Arc<Mutex<HashMap<String, Times>>>,
    pub clock: Clock,
}

#[derive(Clone, Copy, Default)]
struct Times {
    /// It has been loaded, or found stale.
    is_repeated: bool,
    rests_until: Option<Instant>,
    /// How often its load has been interrupted since it last succeeded.
    interruptions: u32,
    retry_at: Option<Instant>,
    /// When its load left a snapshot for a newer one, until it has come further, and how long that took the last time.
    renewing_since: Option<Instant>,
    renewal: Duration,
}

impl LoadSchedule {
    /// Of a job that has loaded nothing yet.
    #[cfg(test)]
    pub fn new(clock: Clock) -> Self {
        Self { times: Arc::default(), clock }
    }

    fn with<T>(&self, table: &str, act: impl FnOnce(&mut Times) -> T) -> T {
        act(self.times.lock().entry(table.to_owned()).or_default())
    }

    /// How long the table still rests from its last load.
    pub(super) fn rest(&self, table: &str) -> Duration {
        let until = self.with(table, |times| times.rests_until);
        until.map_or(Duration::ZERO, |until| until.saturating_duration_since(self.clock.tick()))
    }

    /// The table need not rest from its last load any longer. The pause after an interruption still holds.
    pub(super) fn end_rest(&self, table: &str) {
        self.with(table, |times| times.rests_until = None);
    }

    /// A run with `--once` loads stale tables only at its end, so they need no rest.
    pub fn allows(&self, table: &str, once: bool) -> bool {
        let may_retry = self.with(table, |times| times.retry_at.is_none_or(|at| at <= self.clock.tick()));
        may_retry && (once || self.rest(table).is_zero())
    }

    /// Notes that the table was found stale, so that it rests after its next load.
    pub(super) fn went_stale(&self, table: &str) {
        self.with(table, |times| times.is_repeated = true);
    }

    /// A table rests after any load but the first of a new table.
    pub(super) fn loaded(&self, table: &str, took: Duration) {
        self.with(table, |times| {
            let rest = LEAST_REST.max(took * REST_FACTOR);
            let rests_until = times.is_repeated.then(|| self.clock.tick() + rest);
            *times = Times { is_repeated: true, rests_until, ..Times::default() };
        });
    }

    /// How long the table's load keeps one snapshot.
    pub(super) fn snapshot_life(&self, table: &str) -> Duration {
        SNAPSHOT_LIFE.max(self.with(table, |times| times.renewal) * SNAPSHOT_LIFE_FACTOR)
    }

    /// The table's load has come further, and perhaps now `renews` its snapshot.
    pub(super) fn advance(&self, table: &str, renews: bool) {
        let now = self.clock.tick();
        self.with(table, |times| {
            times.interruptions = 0;
            let since = std::mem::replace(&mut times.renewing_since, renews.then_some(now));
            times.renewal = since.map_or(times.renewal, |since| now - since);
        });
    }

    /// Puts the next try off. Returns how many have failed, and the pause.
    pub(super) fn interrupted(&self, table: &str) -> (u32, Duration) {
        self.with(table, |times| {
            times.interruptions += 1;
            let pause = retry::pause_after(times.interruptions);
            times.retry_at = Some(self.clock.tick() + pause);
            (times.interruptions, pause)
        })
    }
}

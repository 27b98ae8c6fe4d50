//! When each table may next be loaded. It outlasts the rounds of a job, so that a new round cuts no pause short.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A table that keeps going stale rests this long between two loads, or this many times as long as one takes.
const LEAST_REST: Duration = Duration::from_secs(10);
const REST_FACTOR: u32 = 10;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(15);

/// The times of a job's loads, by the name of the table in the lake.
#[derive(Clone, Default)]
pub struct LoadSchedule(Arc<Mutex<HashMap<String, Times>>>);

#[derive(Clone, Copy, Default)]
struct Times {
    is_loaded: bool,
    rests_until: Option<Instant>,
    /// How often its load has been interrupted since it last succeeded.
    interruptions: u32,
    retry_at: Option<Instant>,
}

impl LoadSchedule {
    fn with<T>(&self, table: &str, act: impl FnOnce(&mut Times) -> T) -> T {
        act(self.0.lock().entry(table.to_owned()).or_default())
    }

    /// How long the table still rests from its last load.
    pub(super) fn rest(&self, table: &str) -> Duration {
        let until = self.with(table, |times| times.rests_until);
        until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    pub(super) fn end_rest(&self, table: &str) {
        self.with(table, |times| times.rests_until = None);
    }

    /// A run with `--once` loads stale tables only at its end, so they need no rest.
    pub(super) fn allows(&self, table: &str, once: bool) -> bool {
        let may_retry = self.with(table, |times| times.retry_at.is_none_or(|at| at <= Instant::now()));
        may_retry && (once || self.rest(table).is_zero())
    }

    /// A table rests after any load but the first of a new table.
    pub(super) fn loaded(&self, table: &str, was_stale: bool, took: Duration) {
        self.with(table, |times| {
            let rest = LEAST_REST.max(took * REST_FACTOR);
            let rests_until = (was_stale || times.is_loaded).then(|| Instant::now() + rest);
            *times = Times { is_loaded: true, rests_until, interruptions: 0, retry_at: None };
        });
    }

    /// Puts the next try off. Returns how many have failed, and the pause.
    pub(super) fn interrupted(&self, table: &str) -> (u32, Duration) {
        self.with(table, |times| {
            let pause = FIRST_RETRY.saturating_mul(1 << times.interruptions.min(16)).min(LAST_RETRY);
            times.interruptions += 1;
            times.retry_at = Some(Instant::now() + pause);
            (times.interruptions, pause)
        })
    }
}

//! How long each operator of a dataflow has been at work, over all its workers and tasks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A stopwatch for each operator, by its name.
#[derive(Default)]
pub struct Meter(Mutex<Vec<(String, Stopwatch)>>);

impl Meter {
    /// Operators of the same name share one.
    pub fn stopwatch(&self, operator: &str) -> Stopwatch {
        let mut all = self.0.lock();
        if let Some((_, known)) = all.iter().find(|(name, _)| name == operator) {
            return known.clone();
        }
        all.push_mut((operator.to_owned(), Stopwatch::default())).1.clone()
    }

    /// In the order in which the operators were first built.
    pub fn readings(&self) -> Vec<(String, Duration)> {
        self.0.lock().iter().map(|(name, stopwatch)| (name.clone(), stopwatch.total())).collect()
    }
}

/// Adds up the time of work that may run side by side. Work that has not ended counts too.
#[derive(Clone, Default)]
pub struct Stopwatch(Arc<Mutex<Laps>>);

#[derive(Default)]
struct Laps {
    total: Duration,
    running: u32,
    since: Option<Instant>,
}

impl Laps {
    fn brought_up_to_date(&mut self) -> &mut Self {
        let now = Instant::now();
        self.total += self.since.replace(now).map_or(Duration::ZERO, |since| (now - since) * self.running);
        self
    }
}

struct Lap<'a>(&'a Stopwatch);

impl Drop for Lap<'_> {
    fn drop(&mut self) {
        self.0.0.lock().brought_up_to_date().running -= 1;
    }
}

impl Stopwatch {
    /// Runs `work`, and counts the time that it takes.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.lock().brought_up_to_date().running += 1;
        let _lap = Lap(self);
        work()
    }

    /// The time so far, that of running work included.
    pub fn total(&self) -> Duration {
        self.0.lock().brought_up_to_date().total
    }
}

//! How fast counters have grown of late.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

const STEP: Duration = Duration::from_millis(500);
const WINDOW: Duration = Duration::from_secs(5);

/// The recent samples of each counter, by its name.
pub struct Rates {
    /// When every counter was 0.
    origin: Instant,
    samples: HashMap<String, VecDeque<(Instant, f64)>>,
}

impl Rates {
    /// Rates of counters that were all 0 at `origin`.
    pub fn new(origin: Instant) -> Self {
        Self { origin, samples: HashMap::new() }
    }

    /// For each second, since the last time that it was asked at least [`WINDOW`] ago.
    pub fn of(&mut self, counter: String, total: f64, now: Instant) -> f64 {
        let samples = self.samples.entry(counter).or_insert_with(|| [(self.origin, 0.0)].into());
        if samples.back().is_none_or(|(at, _)| now - *at >= STEP) {
            samples.push_back((now, total));
        }
        while samples.get(1).is_some_and(|(at, _)| now - *at >= WINDOW) {
            samples.pop_front();
        }
        let (since, before) = samples[0];
        (total - before).max(0.0) / (now - since).max(STEP).as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_forgets_what_lies_before_its_window() {
        let start = Instant::now();
        let mut rates = Rates::new(start);
        let mut at = |second, total| rates.of("rows".into(), total, start + Duration::from_secs(second));
        assert_eq!([at(2, 200.0), at(4, 1000.0), at(7, 1000.0), at(9, 1000.0)], [100.0, 250.0, 160.0, 0.0]);
    }
}

//! Has loads pause while the commits of live tables run late, as they do when a load takes the processor from them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Commits are late once they have taken the checkpoint interval divided by this. Until then a load reads on.
const LATE_DIVISOR: u32 = 5;
/// Commits that take this many intervals wait for something else than the processor.
const STUCK_INTERVALS: u32 = 3;

/// For each source, since when the checkpoint that it is committing has been due.
#[derive(Default)]
pub struct LoadPacing(Mutex<HashMap<String, Instant>>);

impl LoadPacing {
    /// A checkpoint of the source has ended.
    pub fn begin_commits(&self, source: &str, now: Instant) {
        self.0.lock().entry(source.to_owned()).or_insert(now);
    }

    /// The source has committed a checkpoint.
    pub fn end_commits(&self, source: &str) {
        self.0.lock().remove(source);
    }

    /// Whether loads should read nothing for now.
    pub fn holds_loads(&self, interval: Duration, now: Instant) -> bool {
        let late = interval / LATE_DIVISOR..interval.saturating_mul(STUCK_INTERVALS);
        self.0.lock().values().any(|since| late.contains(&now.saturating_duration_since(*since)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_pauses_for_late_commits_but_not_for_quick_or_stuck_ones() {
        let (pacing, start) = (LoadPacing::default(), Instant::now());
        let holds = |millis| pacing.holds_loads(Duration::from_secs(1), start + Duration::from_millis(millis));
        pacing.begin_commits("db", start);
        assert_eq!([100, 500, 2900, 3100].map(holds), [false, true, true, false]);
        pacing.end_commits("db");
        assert!(!holds(500));
    }
}

//! Has loads pause while the commits of live tables run late, as they do when a load takes the processor from them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Commits are late once they have taken the checkpoint interval divided by this. Until then a load reads on.
const LATE_DIVISOR: u32 = 5;
/// Commits that take this many intervals wait for something else than the processor.
const STUCK_INTERVALS: u32 = 3;
/// After a pause of this many intervals loads read for one, since the commits of several sources may never all be over.
const PAUSE_INTERVALS: u32 = 2;

#[derive(Default)]
struct State {
    /// For each source, since when the checkpoint that it is committing has been due.
    due_since: HashMap<String, Instant>,
    /// Since when some commits have been late.
    late_since: Option<Instant>,
}

/// Of all the loads of a job.
#[derive(Default)]
pub struct LoadPacing(Mutex<State>);

impl LoadPacing {
    /// A checkpoint of the source has ended.
    pub fn begin_commits(&self, source: &str, now: Instant) {
        self.0.lock().due_since.entry(source.to_owned()).or_insert(now);
    }

    /// The source has committed a checkpoint.
    pub fn end_commits(&self, source: &str) {
        self.0.lock().due_since.remove(source);
    }

    /// Whether loads should read nothing for now.
    pub fn holds_loads(&self, interval: Duration, now: Instant) -> bool {
        let state = &mut *self.0.lock();
        let late = interval / LATE_DIVISOR..interval.saturating_mul(STUCK_INTERVALS);
        let is_late = state.due_since.values().any(|since| late.contains(&now.saturating_duration_since(*since)));
        if !is_late {
            state.late_since = None;
            return false;
        }
        let late_for = now.saturating_duration_since(*state.late_since.get_or_insert(now));
        let intervals = late_for.div_duration_f64(interval) as u32;
        intervals % (PAUSE_INTERVALS + 1) < PAUSE_INTERVALS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(1);

    #[test]
    fn a_load_pauses_for_late_commits_but_not_for_quick_or_stuck_ones() {
        let (pacing, start) = (LoadPacing::default(), Instant::now());
        let holds = |millis| pacing.holds_loads(INTERVAL, start + Duration::from_millis(millis));
        pacing.begin_commits("db", start);
        assert_eq!([100, 500, 2400, 3100].map(holds), [false, true, true, false]);
        pacing.end_commits("db");
        assert!(!holds(500));
    }

    #[test]
    fn a_load_reads_a_third_of_the_time_beside_commits_that_are_always_late() {
        let (pacing, start) = (LoadPacing::default(), Instant::now());
        let mut reads = 0;
        for second in 0..30 {
            let now = start + INTERVAL * second;
            pacing.end_commits("db");
            pacing.begin_commits("db", now);
            reads += u32::from(!pacing.holds_loads(INTERVAL, now + INTERVAL / 2));
        }
        assert_eq!(reads, 10);
    }
}

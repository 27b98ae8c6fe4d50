//! The one retry policy, for sources, tables, stages, loads and table services.

use std::time::{Duration, Instant};

use super::error::{Error, ErrorKind};

/// For a server that is away.
const PASSING: Backoff = Backoff { first: Duration::from_millis(250), last: Duration::from_secs(15) };
/// For what somebody must fix.
const LASTING: Backoff = Backoff { first: Duration::from_secs(1), last: Duration::from_secs(30) };
/// Tries that are costly take no more than this share of the time, but come at least this often.
const TRIES_SHARE: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A try that lasts this long was no failed one.
const SOUND_TRY: Duration = Duration::from_secs(30);
/// A run with `--once` gives up on a server after this many tries, which take about two minutes.
const TRIES_ONCE: u32 = 13;

struct Backoff {
    first: Duration,
    last: Duration,
}

impl Backoff {
    fn pause(&self, failures: u32) -> Duration {
        self.first.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(self.last)
    }
}

/// The pause after so many tries in a row have been interrupted.
pub fn pause_after(failures: u32) -> Duration {
    PASSING.pause(failures)
}

/// What a job does about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// Nothing has failed. It is opened again at once.
    Reopen,
    /// It waits for a server, and is tried again after this pause.
    Retry(Duration),
    /// It has stopped, and is tried again after this pause, if there is one.
    Stop(Option<Duration>),
    EndJob,
}

impl Recovery {
    /// `None` if there is no further try.
    pub fn pause(self) -> Option<Duration> {
        match self {
            Self::Reopen => Some(Duration::ZERO),
            Self::Retry(pause) => Some(pause),
            Self::Stop(pause) => pause,
            Self::EndJob => None,
        }
    }
}

/// The tries of one source, table or stage.
pub struct Tries {
    once: bool,
    began: Option<Instant>,
    failures: u32,
    /// Whether the last try ended for a change. Two in a row that achieve nothing count as a failure.
    was_changed: bool,
}

impl Tries {
    /// A run with `once` does not wait for anything to be fixed.
    pub fn new(once: bool) -> Self {
        Self { once, began: None, failures: 0, was_changed: false }
    }

    /// Starts a try, whose length [`Self::fail`] takes into account.
    pub fn begin(&mut self, now: Instant) {
        self.began = Some(now);
    }

    /// The try has achieved something, so earlier failures no longer count.
    pub fn succeed(&mut self) {
        (self.failures, self.was_changed) = (0, false);
    }

    /// Ends the try.
    pub fn fail(&mut self, error: &Error, now: Instant) -> Recovery {
        let took = self.began.take().map_or(Duration::ZERO, |began| now - began);
        let kind = error.kind();
        if took > SOUND_TRY && error.is_interruption() {
            self.succeed();
        }
        let is_change = matches!(kind, ErrorKind::Changed | ErrorKind::Stale);
        let was_changed = std::mem::replace(&mut self.was_changed, is_change);
        if is_change && !was_changed {
            return Recovery::Reopen;
        }
        self.failures += 1;
        match kind {
            ErrorKind::Fenced => Recovery::EndJob,
            _ if error.is_interruption() && !(self.once && self.failures > TRIES_ONCE) => {
                Recovery::Retry(PASSING.pause(self.failures))
            }
            _ if self.once => Recovery::Stop(None),
            _ => {
                let last = (took * TRIES_SHARE).clamp(LASTING.last, LONGEST_PAUSE);
                Recovery::Stop(Some(Backoff { last, ..LASTING }.pause(self.failures)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recoveries(once: bool, error: &Error, took: u64) -> Vec<Recovery> {
        let (mut tries, start) = (Tries::new(once), Instant::now());
        let attempt = |_| {
            tries.begin(start);
            tries.fail(error, start + Duration::from_secs(took))
        };
        (0..20).map(attempt).collect()
    }

    #[test]
    fn each_kind_has_its_pauses_also_with_context_and_from_another_process() {
        let seconds = Duration::from_secs;
        let away = Error::Unavailable("away".into()).in_source("db");
        let away: Error = bincode::deserialize(&bincode::serialize(&away).unwrap()).unwrap();
        assert_eq!(recoveries(false, &away, 0)[19], Recovery::Retry(seconds(15)));
        assert_eq!(recoveries(true, &away, 0)[12..14], [Recovery::Retry(seconds(15)), Recovery::Stop(None)]);

        let bad = Error::Input("bad".into());
        assert_eq!(recoveries(true, &bad, 0)[0], Recovery::Stop(None));
        assert_eq!(recoveries(false, &bad, 0)[0].pause(), Some(seconds(1)));
        assert_eq!(recoveries(false, &bad, 0)[19].pause(), Some(seconds(30)));
        assert_eq!(recoveries(false, &bad, 20)[19].pause(), Some(seconds(200)));

        let changed = recoveries(false, &Error::Changed("altered".into()), 0);
        assert_eq!(changed[..2], [Recovery::Reopen, Recovery::Retry(Duration::from_millis(250))]);
        assert_eq!(recoveries(false, &Error::Deposed("taken".into()), 0)[0], Recovery::EndJob);
    }
}

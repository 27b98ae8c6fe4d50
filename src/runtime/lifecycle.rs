//! The life of one table in a job. It decides and reports, and does no I/O.
//!
//! ```text
//!                                 ┌─▶ Live ────────────────────┐
//! Closed ─▶ Opening ─▶ Detached ──┼─▶ AwaitingLoad ─▶ Loading ─┼─▶ Detached
//!   ▲                     │       └─▶ Upkeep ──────────────────┘
//!   └────── Closing ◀─────┘
//! ```
//!
//! A table that fails, in any state, is closed as soon as nothing works on it, and is opened again when it is due.

use std::time::{Duration, Instant};

use crate::base::error::{Error, ErrorKind};
use crate::base::retry::{Recovery, Tries};
use crate::status::SharedSummary;

/// Who has the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableState {
    Closed,
    /// A task locks and recovers it, and its index is read.
    Opening,
    /// It is open, and nothing works on it.
    Detached,
    AwaitingLoad,
    /// It is attached to a load's chain.
    Loading,
    /// It is attached to its source's chain, where it catches up and then follows.
    Live,
    /// A task carries out a command or a purge.
    Upkeep,
    Closing,
}

/// Why the last try has ended.
pub struct Failure {
    pub error: Error,
    /// Somebody must fix something first.
    pub has_stopped: bool,
    /// `None` if there is no further try.
    retry_at: Option<Instant>,
}

/// A table's state, with its tries.
pub struct Lifecycle {
    pub state: TableState,
    pub failure: Option<Failure>,
    pub summary: SharedSummary,
    tries: Tries,
}

impl Lifecycle {
    /// Of a closed table, whose first try is due at once.
    pub fn new(summary: SharedSummary, once: bool) -> Self {
        summary.lock().is_gone = false;
        Self { state: TableState::Closed, failure: None, summary, tries: Tries::new(once) }
    }

    /// Moves to `state`, and shows in the summary whether the table is loading.
    pub fn enter(&mut self, state: TableState) {
        self.state = state;
        self.summary.lock().is_loading = matches!(state, TableState::AwaitingLoad | TableState::Loading);
    }

    /// Whether it is time for the next try, be the last one closed yet or not.
    pub fn is_due(&self, now: Instant) -> bool {
        match &self.failure {
            Some(failure) => failure.retry_at.is_some_and(|at| at <= now),
            None => self.state == TableState::Closed,
        }
    }

    /// The time until it is due.
    pub fn pause(&self, now: Instant) -> Duration {
        let retry_at = self.failure.as_ref().and_then(|failure| failure.retry_at);
        retry_at.map_or(Duration::MAX, |at| at.saturating_duration_since(now))
    }

    /// Whether the last try has failed for something that somebody must fix.
    pub fn has_stopped(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.has_stopped)
    }

    /// Whether a job whose source has ended waits for its next try. It does for storage, but not for a bad record.
    pub fn is_worth_waiting_for(&self) -> bool {
        let passes = |failure: &Failure| !failure.has_stopped || failure.error.kind() == ErrorKind::Storage;
        self.failure.as_ref().is_none_or(|failure| failure.retry_at.is_some() && passes(failure))
    }

    /// Begins a try: forgets the last failure, and enters [`TableState::Opening`].
    pub fn begin(&mut self, now: Instant) {
        self.failure = None;
        self.tries.begin(now);
        self.enter(TableState::Opening);
    }

    /// It has committed rows, or caught up.
    pub fn succeed(&mut self) {
        if self.failure.is_none() {
            self.tries.succeed();
            self.summary.lock().resume();
        }
    }

    /// It has come further, if without a row, so the next try need not wait.
    pub fn forget_failures(&mut self) {
        self.tries.succeed();
    }

    /// What stopped it may have been fixed, so the next try comes at once.
    pub fn retry_now(&mut self, now: Instant) {
        self.tries.succeed();
        if let Some(failure) = &mut self.failure {
            failure.retry_at = Some(now);
        }
    }

    /// Ends the try.
    pub fn fail(&mut self, error: Error, now: Instant) -> Recovery {
        let recovery = self.tries.fail(&error, now);
        let mut summary = self.summary.lock();
        let name = summary.name.clone();
        match recovery {
            Recovery::Reopen => log::info!("{name}: {error}, so it is opened again"),
            Recovery::Retry(pause) => {
                log::warn!("{name}: {error}; trying again in {:.1} s", pause.as_secs_f64());
                summary.wait_for(error.to_string());
            }
            Recovery::Stop(_) | Recovery::EndJob => summary.stop(&error),
        }
        let has_stopped = matches!(recovery, Recovery::Stop(_) | Recovery::EndJob);
        self.failure = Some(Failure { error, has_stopped, retry_at: recovery.pause().map(|pause| now + pause) });
        recovery
    }

    /// The job no longer has the table.
    pub fn end(self) {
        let mut summary = self.summary.lock();
        summary.is_gone = true;
        summary.error = None;
        summary.wait = None;
    }
}

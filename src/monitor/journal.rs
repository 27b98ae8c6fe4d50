//! The latest warnings and errors of the process, for the dashboard.

use std::collections::VecDeque;

use chrono::{SecondsFormat, Utc};
use parking_lot::Mutex;
use serde::Serialize;

const ENTRIES: usize = 100;

static JOURNAL: Mutex<VecDeque<JournalEntry>> = Mutex::new(VecDeque::new());

/// One message of the log, with its time in RFC 3339.
#[derive(Clone, Serialize)]
pub struct JournalEntry {
    pub time: String,
    pub level: &'static str,
    pub message: String,
}

impl JournalEntry {
    /// An entry with the present time, in UTC.
    pub fn now(level: &'static str, message: String) -> Self {
        Self { time: Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true), level, message }
    }

    /// Adds it to the journal, which keeps the latest [`ENTRIES`].
    pub fn keep(self) {
        let mut journal = JOURNAL.lock();
        journal.push_front(self);
        journal.truncate(ENTRIES);
    }
}

/// The newest first.
pub fn entries() -> Vec<JournalEntry> {
    JOURNAL.lock().iter().cloned().collect()
}

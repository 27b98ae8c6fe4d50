//! The latest warnings and errors of the process, for the dashboard.

use std::collections::VecDeque;

use chrono::{SecondsFormat, Utc};
use parking_lot::Mutex;
use serde::Serialize;

const ENTRIES: usize = 100;

static JOURNAL: Mutex<VecDeque<JournalEntry>> = Mutex::new(VecDeque::new());

#[derive(Clone, Serialize)]
pub struct JournalEntry {
    pub time: String,
    pub level: &'static str,
    pub message: String,
}

impl JournalEntry {
    pub fn now(level: &'static str, message: String) -> Self {
        Self { time: Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true), level, message }
    }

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

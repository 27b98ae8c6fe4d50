//! What a running job knows about itself. Its parts write here, and nothing that they decide is read from a display.

mod table;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

pub use self::table::{LoadProgress, SIZE_BOUNDS, SharedSummary, SliceCounts, Summary};
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, Flag, Meter, Stopwatch};

/// The type of a dataflow that a query feeds.
pub const STAGE: &str = "sql";

pub struct Status {
    pub started: Instant,
    /// The pipeline's name and its budget, once it is planned.
    pub planned: OnceLock<(String, Arc<Budget>)>,
    /// Raised when every source has opened its tables.
    pub has_begun: Flag,
    /// A stage comes after what it reads.
    source_statuses: Mutex<Vec<Arc<SourceStatus>>>,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            planned: OnceLock::new(),
            has_begun: Flag::default(),
            source_statuses: Mutex::default(),
        }
    }
}

impl Status {
    pub fn add_source_status(&self, name: &str, kind: &'static str, inputs: Vec<InputName>) -> Arc<SourceStatus> {
        let source_status = SourceStatus { name: name.to_owned(), kind, inputs, ..SourceStatus::default() };
        self.source_statuses.lock().push_mut(Arc::new(source_status)).clone()
    }

    pub fn source_statuses(&self) -> Vec<Arc<SourceStatus>> {
        self.source_statuses.lock().clone()
    }

    /// Those of the tables that were opened.
    pub fn summaries(&self) -> Vec<Summary> {
        self.source_statuses()
            .iter()
            .flat_map(|source_status| source_status.summaries())
            .filter(|table| !table.root.is_empty())
            .collect()
    }

    /// Each table and source that has stopped, with the reason.
    pub fn failures(&self) -> Vec<String> {
        let of_source_status = |source_status: &Arc<SourceStatus>| {
            let own = (source_status.name.clone(), source_status.reading.lock().failure());
            source_status.summaries().into_iter().map(|table| (table.name, table.error)).chain([own])
        };
        let all = self.source_statuses();
        all.iter()
            .flat_map(of_source_status)
            .filter_map(|(name, error)| Some(format!("{name} stopped: {}", error?)))
            .collect()
    }

    /// Says the failures again, because in a long run their first report is far above.
    pub fn outcome(&self) -> Result<()> {
        match self.failures() {
            failures if failures.is_empty() => Ok(()),
            failures => Err(Error::Refused(format!("earlier commits are intact, but {}", failures.join("\nand ")))),
        }
    }
}

/// A source or a stage, with its dataflow and its tables.
#[derive(Default)]
pub struct SourceStatus {
    pub name: String,
    /// The source's type, or [`STAGE`].
    pub kind: &'static str,
    pub inputs: Vec<InputName>,
    pub meter: Arc<Meter>,
    /// Runs while reading waits for memory or for a commit.
    pub backpressure: Stopwatch,
    pub reading: Mutex<ReadStatus>,
    tables: Mutex<Vec<(String, SharedSummary)>>,
}

/// What a stage reads.
#[derive(Clone, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InputName {
    Table(String),
    Source(String),
}

impl SourceStatus {
    pub fn table(&self, name: &str) -> SharedSummary {
        let mut tables = self.tables.lock();
        if let Some((_, known)) = tables.iter().find(|(known, _)| known == name) {
            return known.clone();
        }
        let summary = Summary { name: name.to_owned(), ..Summary::default() };
        tables.push_mut((name.to_owned(), Arc::new(Mutex::new(summary)))).1.clone()
    }

    pub fn tables(&self) -> Vec<SharedSummary> {
        self.tables.lock().iter().map(|(_, summary)| summary.clone()).collect()
    }

    pub fn summaries(&self) -> Vec<Summary> {
        self.tables().iter().map(|summary| summary.lock().clone()).collect()
    }

    pub fn enter(&self, phase: Phase) {
        self.reading.lock().phase = phase;
    }
}

#[derive(Clone, Default)]
pub struct ReadStatus {
    pub phase: Phase,
    pub records: u64,
    /// `None` while it is not known.
    pub backlog: Option<Backlog>,
    /// What a database keeps of its log for this source alone.
    pub retained_bytes: Option<u64>,
}

impl ReadStatus {
    fn failure(&self) -> Option<String> {
        if let Phase::Stopped(why) = &self.phase { Some(why.clone()) } else { None }
    }
}

#[derive(Clone, Default, PartialEq)]
pub enum Phase {
    /// A stage also waits for its inputs.
    #[default]
    Starting,
    Running,
    Retrying(String),
    Stopped(String),
    Ended,
}

/// How far a reader has come in what its source had at the last look.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backlog {
    pub unit: Unit,
    /// From any origin, which stays the same while the reader lives.
    pub done: u64,
    pub left: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Bytes,
    Records,
    /// Of a table that is read. They differ too much in size to tell the time left.
    Commits,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Records => "records",
            Self::Commits => "commits",
        }
    }
}

//! What a running job knows about itself. Its parts write here, and nothing that they decide is read from a display.

mod table;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

pub use self::table::{
    LoadProgress, SIZE_BOUNDS, SharedSummary, SliceCounts, Summary, TargetStatus, WAIT_SHOWN_AFTER, Wait,
};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::signal::Flag;
use crate::dataflow::{Budget, Meter, Stopwatch};

/// The type of a dataflow that a query feeds.
pub const STAGE: &str = "sql";

/// The name of the operator that deals a source's chunks out.
pub const SOURCE: &str = "Source";

/// Of one job, in this process.
pub struct Status {
    pub started: Instant,
    /// The pipeline's name and its budget, once it is planned.
    pub planned: OnceLock<(String, Arc<Budget>)>,
    /// Raised when the sources and stages have been started.
    pub has_begun: Flag,
    /// It waits for another job to end.
    pub is_standing_by: AtomicBool,
    /// A stage comes after what it reads.
    source_statuses: Mutex<Vec<Arc<SourceStatus>>>,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            planned: OnceLock::new(),
            has_begun: Flag::default(),
            is_standing_by: false.into(),
            source_statuses: Mutex::default(),
        }
    }
}

impl Status {
    /// Keeps only these, in this order.
    pub fn arrange(&self, source_statuses: Vec<Arc<SourceStatus>>) {
        *self.source_statuses.lock() = source_statuses;
    }

    /// Those of the sources and stages. A stage comes after what it reads.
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

    /// Each table and source that has stopped, with the reason and its kind.
    fn failures(&self) -> Vec<(String, ErrorKind)> {
        let mut failures = Vec::new();
        for source in self.source_statuses() {
            for table in source.tables() {
                let table = table.lock();
                failures
                    .extend(table.error.iter().map(|(why, kind)| (format!("{} stopped: {why}", table.name), *kind)));
            }
            if let Phase::Stopped(why, kind) = &source.reading.lock().phase {
                failures.push((format!("{} stopped: {why}", source.name), *kind));
            }
        }
        failures
    }

    /// By name, what each table has been waiting for. A stage waits for an input that has stopped or waits.
    pub fn waits(&self) -> BTreeMap<String, String> {
        let mut waits = BTreeMap::new();
        let mut held_up = HashSet::new();
        for source in self.source_statuses() {
            let is_down = source.reading.lock().is_down();
            if is_down {
                held_up.insert(InputName::Source(source.name.clone()));
            }
            let behind = source.inputs.iter().find(|input| held_up.contains(*input)).cloned();
            for table in source.tables() {
                let table = table.lock();
                let wait = table.long_wait().map(str::to_owned).or_else(|| {
                    let (InputName::Table(input) | InputName::Source(input)) = behind.as_ref()?;
                    Some(format!("its input {input} has stopped or waits"))
                });
                if is_down || table.error.is_some() || wait.is_some() {
                    held_up.insert(InputName::Table(table.name.clone()));
                }
                waits.extend(
                    wait.filter(|_| table.error.is_none() && !table.is_gone).map(|why| (table.name.clone(), why)),
                );
            }
        }
        waits
    }

    /// What has stopped, and what has been waiting.
    pub fn ailments(&self) -> Vec<String> {
        let mut ailments: Vec<_> = self.failures().into_iter().map(|(text, _)| text).collect();
        for source in self.source_statuses() {
            let reading = source.reading.lock();
            if let Phase::Retrying(why, _) = &reading.phase
                && reading.is_down()
            {
                ailments.push(format!("{} is retrying: {why}", source.name));
            }
        }
        ailments.extend(self.waits().into_iter().map(|(table, why)| format!("{table} waits: {why}")));
        ailments
    }

    /// Says the failures again, because in a long run their first report is far above.
    pub fn outcome(&self) -> Result<()> {
        let (failures, kinds): (Vec<_>, Vec<_>) = self.failures().into_iter().unzip();
        if failures.is_empty() {
            return Ok(());
        }
        let text = format!("earlier commits are intact, but {}", failures.join("\nand "));
        let has_written = self.summaries().iter().any(|table| table.commits > 0);
        let is_usage = !has_written && kinds.iter().all(|kind| *kind == ErrorKind::Config);
        Err(if is_usage { Error::Usage(text) } else { Error::Refused(text) })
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
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InputName {
    Table(String),
    Source(String),
}

impl SourceStatus {
    /// That of a source or a stage that is starting, and has no tables yet.
    pub fn new(name: &str, kind: &'static str, inputs: Vec<InputName>) -> Arc<Self> {
        Arc::new(Self { name: name.to_owned(), kind, inputs, ..Self::default() })
    }

    /// The summary of the table with this name, which is added if there is none.
    pub fn table(&self, name: &str) -> SharedSummary {
        let mut tables = self.tables.lock();
        if let Some((_, known)) = tables.iter().find(|(known, _)| known == name) {
            return known.clone();
        }
        let summary = Summary { name: name.to_owned(), ..Summary::default() };
        tables.push_mut((name.to_owned(), Arc::new(Mutex::new(summary)))).1.clone()
    }

    /// The summaries of its tables, in the order that they were added.
    pub fn tables(&self) -> Vec<SharedSummary> {
        self.tables.lock().iter().map(|(_, summary)| summary.clone()).collect()
    }

    /// A copy of each table's summary as it is now.
    pub fn summaries(&self) -> Vec<Summary> {
        self.tables().iter().map(|summary| summary.lock().clone()).collect()
    }

    /// Sets the phase, whatever it was, and logs nothing.
    pub fn enter(&self, phase: Phase) {
        self.reading.lock().phase = phase;
    }

    /// One try that follows another counts from the first.
    pub fn retry(&self, error: &Error) {
        let phase = &mut self.reading.lock().phase;
        let since = if let Phase::Retrying(_, since) = phase { *since } else { Instant::now() };
        *phase = Phase::Retrying(error.to_string(), since);
    }

    /// It is logged unless the last try found the same.
    pub fn stop(&self, error: &Error) {
        let stopped = Phase::Stopped(error.to_string(), error.kind());
        if std::mem::replace(&mut self.reading.lock().phase, stopped.clone()) != stopped {
            log::error!(event = "stop", source = &*self.name; "{error}");
        }
    }

    /// One that has stopped stays so.
    pub fn end(&self) {
        let phase = &mut self.reading.lock().phase;
        if !matches!(phase, Phase::Stopped(..)) {
            *phase = Phase::Ended;
        }
    }
}

/// How the reading of a source goes.
#[derive(Clone, Default)]
pub struct ReadStatus {
    pub phase: Phase,
    pub records: u64,
    /// `None` while it is not known.
    pub backlog: Option<Backlog>,
    /// Of the table that is being loaded.
    pub load_backlog: Option<Backlog>,
    /// What a database keeps of its log for this source alone.
    pub retained_bytes: Option<u64>,
}

impl ReadStatus {
    fn is_down(&self) -> bool {
        match self.phase {
            Phase::Retrying(_, since) => since.elapsed() >= WAIT_SHOWN_AFTER,
            Phase::Stopped(..) => true,
            _ => false,
        }
    }
}

/// Where a source or a stage is in its life.
#[derive(Clone, Default, PartialEq)]
pub enum Phase {
    /// A stage also waits for its inputs.
    #[default]
    Starting,
    Running,
    /// Since this time, none of its tables has caught up or committed.
    Retrying(String, Instant),
    Stopped(String, ErrorKind),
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

/// What a backlog counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Bytes,
    Records,
    /// Of a table that is read. They differ too much in size to tell the time left.
    Commits,
}

impl Unit {
    /// The plural noun, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Records => "records",
            Self::Commits => "commits",
        }
    }
}

//! A job's status at one moment, with its rates and ages worked out.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

use super::rates::Rates;
use super::timelines::{InstantReport, Timelines};
use crate::base::clock::Clock;
use crate::base::signal::Flag;
use crate::dataflow::cluster::Cluster;
use crate::hudi::data_writer::Counts;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::status::{
    InputName, LoadProgress, Phase, SOURCE, STAGE, SliceCounts, SourceStatus, Status, Summary, TargetStatus,
};

/// Makes reports of a running job, for the HTTP server and the progress panel.
pub struct Monitor {
    status: Arc<Status>,
    stop: Flag,
    rates: Mutex<Rates>,
    timelines: Mutex<Timelines>,
}

/// The whole job at one moment. Memory is in bytes.
#[derive(Serialize)]
pub struct JobReport {
    pub name: String,
    pub version: &'static str,
    pub uptime_seconds: f64,
    pub memory_budget: usize,
    pub memory: Vec<(&'static str, usize)>,
    pub dataflows: Vec<Dataflow>,
}

/// The report of one source or stage, with the tables that it writes.
#[derive(Serialize)]
pub struct Dataflow {
    pub name: String,
    pub r#type: &'static str,
    pub state: &'static str,
    pub reason: Option<String>,
    pub inputs: Vec<InputName>,
    pub records: Counter,
    /// With its unit.
    pub backlog: Option<(u64, &'static str)>,
    pub retained_bytes: Option<u64>,
    /// Seconds, so its rate is the share of the time.
    pub backpressure: Counter,
    /// Seconds of work, so a rate is the number of threads that the operator keeps busy.
    pub operators: Vec<(String, Counter)>,
    pub tables: Vec<TableReport>,
}

/// A total since the job started, and its recent growth per second.
#[derive(Clone, Copy, Serialize)]
pub struct Counter {
    pub total: f64,
    pub rate: f64,
}

/// The state and the figures of one table.
#[derive(Serialize)]
pub struct TableReport {
    pub name: String,
    pub location: String,
    pub state: &'static str,
    /// Why it has stopped, or what it waits for.
    pub error: Option<String>,
    pub rows_in: Counter,
    pub written: Counts,
    pub rejected: u64,
    pub stale: u64,
    pub expired: u64,
    pub commits: u64,
    pub lag_seconds: Option<f64>,
    pub commit_age_seconds: Option<f64>,
    pub commit_seconds: Option<f64>,
    pub commit_seconds_total: f64,
    pub pending_age_seconds: f64,
    pub load: Option<LoadProgress>,
    pub files: SliceCounts,
    pub targets: Vec<TargetReport>,
    pub kept_state: StateReport,
}

/// A table's index and the state of its query, as far as this process has them.
#[derive(Serialize)]
pub struct StateReport {
    pub memory_bytes: usize,
    pub file_bytes: u64,
    pub lookups: Counter,
    /// The reads of files that those have needed.
    pub misses: Counter,
    pub snapshot_age_seconds: Option<f64>,
}

/// How far one entry of `publish` has come with a table.
#[derive(Serialize)]
pub struct TargetReport {
    pub name: String,
    /// The age of the oldest commit that it lacks, or else 0.
    pub lag_seconds: f64,
    pub error: Option<String>,
}

/// In seconds, of a time on the table's timeline.
pub(super) fn age(table: &Table, time: InstantTime) -> f64 {
    table.config.zone.instant(Clock::system().now()).since(time).as_secs_f64()
}

fn state(phase: &Phase) -> (&'static str, Option<String>) {
    match phase {
        Phase::Starting => ("starting", None),
        Phase::Running => ("running", None),
        Phase::Retrying(why, _) => ("retrying", Some(why.clone())),
        Phase::Stopped(why, _) => ("stopped", Some(why.clone())),
        Phase::Ended => ("ended", None),
    }
}

impl JobReport {
    /// The records that its sources read in a second.
    pub fn source_rate(&self) -> f64 {
        self.dataflows.iter().filter(|dataflow| dataflow.r#type != STAGE).map(|source| source.records.rate).sum()
    }

    /// The tables of all sources and stages.
    pub fn tables(&self) -> impl Iterator<Item = &TableReport> {
        self.dataflows.iter().flat_map(|dataflow| &dataflow.tables)
    }
}

impl Monitor {
    /// A monitor of the job that has this status and this stop flag.
    pub fn new(status: Arc<Status>, stop: Flag) -> Arc<Self> {
        Arc::new(Self { rates: Mutex::new(Rates::new(status.started)), timelines: Mutex::default(), status, stop })
    }

    /// What has stopped or waits, in any process of the job.
    pub fn ailments(&self) -> Vec<String> {
        let mut ailments = self.status.ailments();
        ailments.extend(Self::ailments_elsewhere());
        ailments
    }

    /// Those of the other processes of a cluster.
    pub fn ailments_elsewhere() -> Vec<String> {
        Cluster::get().into_iter().flat_map(Cluster::ailments_of_others).collect()
    }

    /// Why the job is not reading all its sources.
    pub fn hindrances(&self) -> Vec<String> {
        match (self.stop.is_raised(), self.status.has_begun.is_raised()) {
            (true, _) => return vec!["the job is stopping".into()],
            _ if self.is_standing_by() => return vec!["the job is standing by".into()],
            (_, false) => return vec!["the job is starting".into()],
            _ => {}
        }
        let hindrance = |source: &Arc<SourceStatus>| {
            let phase = source.reading.lock().phase.clone();
            let (state, why) = state(&phase);
            let why = why.map_or_else(String::new, |why| format!(": {why}"));
            (![Phase::Running, Phase::Ended].contains(&phase)).then(|| format!("{} is {state}{why}", source.name))
        };
        self.status
            .source_statuses()
            .iter()
            .filter(|source_status| source_status.kind != STAGE)
            .filter_map(hindrance)
            .collect()
    }

    /// The job as it is now. Its counters also become samples for later rates.
    pub fn report(&self) -> JobReport {
        let (planned, rates) = (self.status.planned.get(), &mut *self.rates.lock());
        let mut moment = Moment {
            now: Instant::now(),
            started: self.status.started,
            rates,
            lags: HashMap::new(),
            waits: self.status.waits(),
        };
        JobReport {
            name: planned.map_or_else(String::new, |(name, _)| name.clone()),
            version: env!("CARGO_PKG_VERSION"),
            uptime_seconds: self.status.started.elapsed().as_secs_f64(),
            memory_budget: planned.map_or(0, |(_, budget)| budget.limit()),
            memory: planned.into_iter().flat_map(|(_, budget)| budget.uses()).collect(),
            dataflows: self
                .status
                .source_statuses()
                .iter()
                .map(|source_status| moment.dataflow(source_status))
                .collect(),
        }
    }

    /// Whether its sources and stages have been started. A process of a cluster may lead none.
    pub fn has_begun(&self) -> bool {
        self.status.has_begun.is_raised()
    }

    /// Whether it waits for another job to end.
    pub fn is_standing_by(&self) -> bool {
        self.status.is_standing_by.load(Relaxed)
    }

    /// Takes note of counters and timelines, so that the first to ask gets recent rates and a long timeline.
    pub fn sample(&self) {
        self.report();
        let summaries = self.status.summaries();
        self.timelines.lock().note_all(&summaries);
    }

    /// A table's recent instants, the newest first. `None` if the job has no such table.
    pub fn timeline(&self, name: &str) -> Option<Vec<InstantReport>> {
        let tables = self.status.source_statuses().into_iter().flat_map(|source_status| source_status.tables());
        let summary = tables.into_iter().find(|table| table.lock().name == name)?.lock().clone();
        Some(self.timelines.lock().report(&summary))
    }
}

struct Moment<'a> {
    now: Instant,
    started: Instant,
    rates: &'a mut Rates,
    /// Of the tables reported so far, which include the inputs of the next.
    lags: HashMap<String, f64>,
    waits: BTreeMap<String, String>,
}

impl Moment<'_> {
    fn counter(&mut self, name: String, total: f64) -> Counter {
        Counter { total, rate: self.rates.of(name, total, self.now) }
    }

    fn dataflow(&mut self, source_status: &SourceStatus) -> Dataflow {
        let reading = source_status.reading.lock().clone();
        let (mut state, reason) = state(&reading.phase);
        let input_lag =
            |input: &InputName| if let InputName::Table(name) = input { self.lags.get(name).copied() } else { None };
        let upstream_lag = source_status.inputs.iter().filter_map(input_lag).fold(0.0, f64::max);
        let tables: Vec<_> = source_status
            .summaries()
            .into_iter()
            .filter(|table| !table.is_gone)
            .map(|table| self.table(table, &reading.phase, upstream_lag))
            .collect();
        if let Some(table) = tables.first().filter(|_| source_status.kind == STAGE) {
            state = table.state;
        }
        let mut counter =
            |what: &str, total| self.counter(format!("{} {} {what}", source_status.kind, source_status.name), total);
        // A source's time goes mostly into waiting, for its server or for the others.
        let operators = source_status.meter.readings().into_iter().filter(|(name, _)| name != SOURCE);
        Dataflow {
            name: source_status.name.clone(),
            r#type: source_status.kind,
            inputs: source_status.inputs.clone(),
            records: counter("records", reading.records as f64),
            backlog: reading.load_backlog.or(reading.backlog).map(|backlog| (backlog.left, backlog.unit.name())),
            retained_bytes: reading.retained_bytes,
            backpressure: counter("backpressure", source_status.backpressure.total().as_secs_f64()),
            operators: operators.map(|(name, busy)| (name.clone(), counter(&name, busy.as_secs_f64()))).collect(),
            state,
            reason,
            tables,
        }
    }

    fn table(&mut self, summary: Summary, phase: &Phase, upstream_lag: f64) -> TableReport {
        let wait = self.waits.remove(&summary.name);
        let state = match phase {
            _ if summary.error.is_some() => "stopped",
            Phase::Starting | Phase::Running if wait.is_some() => "waiting",
            Phase::Starting | Phase::Running if summary.is_loading || summary.load.is_some() => "loading",
            _ => state(phase).0,
        };
        let is_current = summary.is_current && summary.store_wait.is_none();
        let current_at = if is_current { self.now } else { summary.current_at.unwrap_or(self.started) };
        let lag = (self.now - current_at).as_secs_f64() + upstream_lag;
        let lag_seconds = (state != "ended").then_some(lag);
        self.lags.extend(lag_seconds.map(|lag| (summary.name.clone(), lag)));
        let table = summary.table.as_deref();
        let last_write = |table: &Table| Some(age(table, table.timeline.writes().next_back()?.completed()?));
        let oldest_pending = |table: &Table| Some(age(table, table.timeline.pending().next()?.requested));
        let uptime = (self.now - self.started).as_secs_f64();
        let target = |(name, TargetStatus { cursor, error })| {
            let lag = |(table, cursor): (&Table, InstantTime)| {
                let lacking = table.timeline.writes().filter_map(|write| write.completed()).find(|at| *at > cursor);
                lacking.map_or(0.0, |completed| age(table, completed))
            };
            TargetReport { name, lag_seconds: table.zip(cursor).map_or(uptime, lag), error }
        };
        let mut counter =
            |what, total: &AtomicU64| self.counter(format!("{} {what}", summary.name), total.load(Relaxed) as f64);
        let kept_state = StateReport {
            memory_bytes: summary.state.memory_bytes.load(Relaxed),
            file_bytes: summary.state.file_bytes.load(Relaxed),
            lookups: counter("lookups", &summary.state.lookups),
            misses: counter("misses", &summary.state.misses),
            snapshot_age_seconds: (summary.state.snapshot_time())
                .map(|taken| (Clock::system().now() - taken).as_seconds_f64().max(0.0)),
        };
        TableReport {
            kept_state,
            targets: summary.targets.into_iter().map(target).collect(),
            rows_in: self.counter(summary.name.clone(), summary.rows_in as f64),
            written: summary.counts,
            rejected: summary.rejected,
            stale: summary.stale,
            expired: summary.expired,
            commits: summary.commits,
            commit_age_seconds: table.and_then(last_write),
            commit_seconds: (summary.commits > 0).then_some(summary.commit_time.0.as_secs_f64()),
            commit_seconds_total: summary.commit_time.1.as_secs_f64(),
            pending_age_seconds: table.and_then(oldest_pending).unwrap_or(0.0),
            load: summary.load,
            name: summary.name,
            location: summary.root,
            error: summary.error.map(|(why, _)| why).or(wait),
            files: summary.files,
            state,
            lag_seconds,
        }
    }
}

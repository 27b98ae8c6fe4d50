//! Keeps the catalogs of `publish` up to date with what the tables have committed. No table waits for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::retry::pause_after;
use crate::base::signal::Flag;
use crate::dataflow::TaskPool;
use crate::hudi::changes::latest_cursor;
use crate::hudi::time::InstantTime;
use crate::publish::catalog::{Catalog, CatalogOptions, SyncedTable};
use crate::publish::{TableFormat, Target, Targets};
use crate::status::{SharedSummary, Status, Summary, TargetStatus};

/// A job that has read all its sources gives a catalog this many tries.
const TRIES_AT_THE_END: u32 = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What a catalog is told of a table.
#[derive(Clone)]
struct Wanted {
    /// That of the view's metadata, or else a checksum of the table's columns. A change of it cannot wait.
    version: u64,
    /// Nor can one of these, since an engine would miss the rows of a new partition.
    partitions: Arc<[Arc<str>]>,
    cursor: InstantTime,
}

/// The tries with one table.
#[derive(Default)]
struct TableSync {
    /// What the catalog has, and since when. `None` after a failure.
    synced: Option<(Wanted, Instant)>,
    failures: u32,
    retry_at: Option<Instant>,
}

#[derive(Default)]
struct FollowerState {
    catalog: Option<Catalog>,
    tables: HashMap<String, TableSync>,
}

/// One target. It has one task at a time.
struct Follower {
    target: Arc<Target>,
    is_busy: AtomicBool,
    state: Mutex<FollowerState>,
}

/// A table that is to be synced now.
struct DueTable {
    summary: SharedSummary,
    table: SyncedTable,
    wanted: Wanted,
}

/// Of all the targets of a job.
pub struct CatalogSync {
    followers: Vec<Arc<Follower>>,
    status: Arc<Status>,
    /// By name, the places of the targets that take a table.
    taken: HashMap<String, Vec<usize>>,
}

impl TableSync {
    fn is_due(&self, wanted: &Wanted, interval: Duration) -> bool {
        let Some((synced, at)) = &self.synced else { return self.retry_at.is_none_or(|at| at <= Instant::now()) };
        synced.version != wanted.version
            || !Arc::ptr_eq(&synced.partitions, &wanted.partitions)
            || (synced.cursor != wanted.cursor && at.elapsed() >= interval)
    }
}

impl Follower {
    /// `None` while the table has nothing to show.
    fn wanted(&self, summary: &Summary) -> Option<Wanted> {
        let table = summary.table.as_ref().filter(|_| !summary.is_rebuilding && !summary.is_gone)?;
        Some(match self.target.format {
            TableFormat::Iceberg => {
                let view = summary.view?;
                Wanted { version: view.version, partitions: Arc::default(), cursor: view.cursor }
            }
            TableFormat::Hudi => {
                let version = crc32fast::hash(summary.schema.as_ref()?.avro().as_bytes()).into();
                Wanted { version, partitions: summary.partitions.clone(), cursor: latest_cursor(table) }
            }
        })
    }

    /// It must not be busy.
    fn due(&self, shared: &SharedSummary, is_last: bool) -> Option<DueTable> {
        let (tables, summary) = (&mut self.state.lock().tables, shared.lock());
        let (wanted, own) = (self.wanted(&summary)?, tables.entry(summary.name.clone()).or_default());
        if !own.is_due(&wanted, if is_last { Duration::ZERO } else { self.target.interval }) {
            return None;
        }
        let is_known = |(synced, _): &(Wanted, _)| Arc::ptr_eq(&synced.partitions, &wanted.partitions);
        let table = SyncedTable {
            name: summary.name.clone(),
            table: summary.table.clone()?,
            partitions: wanted.partitions.clone(),
            has_new_partitions: !own.synced.as_ref().is_some_and(is_known),
        };
        Some(DueTable { summary: shared.clone(), table, wanted })
    }

    /// A connection that has been idle may have been closed, so a failure on it does not count.
    fn sync(&self, options: &CatalogOptions, catalog: &mut Option<Catalog>, table: &SyncedTable) -> Result<()> {
        if catalog.as_mut().is_some_and(|catalog| catalog.sync(self.target.format, table).is_ok()) {
            return Ok(());
        }
        *catalog = None;
        let mut connected = Catalog::connect(options)?;
        connected.sync(self.target.format, table)?;
        *catalog = Some(connected);
        Ok(())
    }

    fn sync_all(&self, options: &CatalogOptions, due: Vec<DueTable>) {
        let FollowerState { catalog, tables } = &mut *self.state.lock();
        let mut outage = None::<Error>;
        for DueTable { summary, table, wanted } in due {
            let is_first_try = outage.is_none();
            let outcome = outage.clone().map_or_else(|| self.sync(options, catalog, &table), Err);
            let (own, mut summary) = (tables.entry(table.name.clone()).or_default(), summary.lock());
            let shown = summary.targets.entry(self.target.name.clone()).or_default();
            let Err(error) = outcome else {
                *shown = TargetStatus { cursor: Some(wanted.cursor), error: None };
                *own = TableSync { synced: Some((wanted, Instant::now())), ..TableSync::default() };
                continue;
            };
            let (failures, why) = (own.failures + 1, error.to_string());
            *own = TableSync { synced: None, failures, retry_at: Some(Instant::now() + pause_after(failures)) };
            if shown.error.replace(why.clone()).is_none_or(|before| before != why) && is_first_try {
                let (name, target) = (&table.name, &self.target.name);
                log::warn!(event = "publish", table = &**name; "{name}: it is not published to {target} for now: {why}");
            }
            outage = Some(error).filter(|error| error.kind() == ErrorKind::Transient);
        }
    }
}

impl CatalogSync {
    /// It connects to a catalog only once a table has something for it.
    pub fn new(targets: &Targets, status: Arc<Status>) -> Self {
        let follower =
            |target: &Arc<Target>| Follower { target: target.clone(), is_busy: false.into(), state: Mutex::default() };
        Self { followers: targets.0.iter().map(follower).map(Arc::new).collect(), status, taken: HashMap::new() }
    }

    /// For each target, the tables that it takes.
    fn tables(&mut self) -> Vec<Vec<SharedSummary>> {
        let mut tables = vec![Vec::new(); self.followers.len()];
        for summary in self.status.source_statuses().iter().flat_map(|source| source.tables()) {
            let name = summary.lock().name.clone();
            let taking =
                |name: &String| (0..tables.len()).filter(|at| self.followers[*at].target.takes(name)).collect();
            for place in self.taken.entry(name).or_insert_with_key(taking) {
                tables[*place].push(summary.clone());
            }
        }
        tables
    }

    /// Starts the syncs that are due. If it `is_last`, none waits for its interval.
    pub fn tick(&mut self, is_last: bool) {
        if self.followers.is_empty() {
            return;
        }
        for (tables, follower) in self.tables().into_iter().zip(&self.followers) {
            for mut summary in tables.iter().map(|summary| summary.lock()) {
                let of_view =
                    TargetStatus { cursor: summary.view.map(|view| view.cursor), error: summary.view_error.clone() };
                let shown = summary.targets.entry(follower.target.name.clone()).or_default();
                if follower.target.catalog.is_none() {
                    *shown = of_view;
                }
            }
            if follower.target.catalog.is_none() || follower.is_busy.load(Ordering::Acquire) {
                continue;
            }
            let due: Vec<_> = tables.iter().filter_map(|summary| follower.due(summary, is_last)).collect();
            if due.is_empty() {
                continue;
            }
            follower.is_busy.store(true, Ordering::Release);
            let (working, done) = (follower.clone(), follower.clone());
            let work = move || {
                if let Some(options) = &working.target.catalog {
                    working.sync_all(options, due);
                }
                Ok(())
            };
            TaskPool::Catalog.spawn(work, move |_| done.is_busy.store(false, Ordering::Release));
        }
    }

    /// Waits for the syncs that are under way. Says whether it was not told to stop first.
    fn settle(&self, stop: &Flag) -> bool {
        while self.followers.iter().any(|follower| follower.is_busy.load(Ordering::Acquire)) {
            if stop.is_raised_within(POLL_INTERVAL) {
                return false;
            }
        }
        !stop.is_raised()
    }

    /// Once the tables have ended. Fails unless every catalog has all that they have, or the job is told to stop.
    pub fn finish(mut self, stop: &Flag) -> Result<()> {
        let mut failures = Vec::new();
        for tries in 1..=TRIES_AT_THE_END {
            if !self.settle(stop) {
                return Ok(());
            }
            for follower in &self.followers {
                follower.state.lock().tables.values_mut().for_each(|table| table.retry_at = None);
            }
            self.tick(true);
            if !self.settle(stop) {
                return Ok(());
            }
            failures = self.failures();
            if failures.is_empty() || (tries < TRIES_AT_THE_END && stop.is_raised_within(pause_after(tries))) {
                return Ok(());
            }
        }
        Err(Error::Refused(format!("every row is committed, but {}", failures.join("\nand "))))
    }

    /// Each reason once for its target, with the first table that has it.
    fn failures(&self) -> Vec<String> {
        let mut failures = std::collections::BTreeMap::new();
        for table in self.status.summaries() {
            for (target, status) in table.targets {
                if let Some(why) = status.error {
                    failures.entry((target, why)).or_insert_with(|| table.name.clone());
                }
            }
        }
        failures
            .into_iter()
            .map(|((target, why), table)| format!("{table} is not published to {target}: {why}"))
            .collect()
    }
}

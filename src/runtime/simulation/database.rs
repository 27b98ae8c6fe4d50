//! A running job with several tables and stages follows a database through DDL, broken connections, storage faults,
//! damaged state and crashes. Odd seeds have indexes and clustering. `SEEDS=1000` tries more seeds, and `SEEDS=17..18` one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use chrono::Utc;

use super::services::{looked_up, within_bounds};
use super::state::damage_state;
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::hudi::progress::Progress;
use crate::hudi::scan::{Pruning, Snapshot};
use crate::hudi::table::Table;
use crate::pipeline::{self, Environment, Overrides};
use crate::runtime::Job;
use crate::source::database::LoadSchedule;
use crate::source::database::scripted::{ScriptedServer, ScriptedTables, ScriptedTransaction, Statement};
use crate::status::Status;
use crate::storage::memory::{Fault, MemoryStore};

const PIPELINE: &str = "
warehouse: unused
checkpoint: {interval: 20ms}
sources:
  db: {type: postgres, url: 'postgres://unused/unused'}
tables:
  '{table}': {from: db, compaction: {delta_commits: 3}, cleaning: {retain_commits: 2}}
  joined: {sql: 'SELECT a.id, a.c1 + b.c1 AS c1 FROM a JOIN b ON a.id = b.id', key: [id]}
  counted: {sql: 'SELECT c1 % 3 AS id, count(*) AS c1 FROM joined GROUP BY c1 % 3', key: [id]}
";
/// What an odd seed adds to the tables that have `compaction`.
const SERVICES: &str = "metadata: {column_stats: [c1], record_index: true, secondary_indexes: [c1]}, \
    clustering: {sort_by: [c1], interval: 15s}, compaction:";
/// The first two are there from the start.
const TABLES: [&str; 4] = ["a", "b", "c", "d"];
const STAGES: [&str; 2] = ["joined", "counted"];
const KEYS: i64 = 12;
const STEPS: usize = 40;
const CLOCK_SPEED: u32 = 100;
/// Only a job that is stuck takes this long to catch up.
const PATIENCE: Duration = Duration::from_secs(90);

/// By key, without their nulls, which only the last columns have.
type Rows = BTreeMap<i64, Vec<i64>>;

fn expected(name: &str, tables: &ScriptedTables) -> Rows {
    let mut rows = Rows::new();
    match name {
        "joined" => {
            let others = expected("b", tables);
            for (id, row) in expected("a", tables) {
                rows.extend(others.get(&id).map(|other| (id, vec![id, row[1] + other[1]])));
            }
        }
        "counted" => {
            for group in expected("joined", tables).values().map(|row| row[1] % 3) {
                rows.entry(group).or_insert_with(|| vec![group, 0])[1] += 1;
            }
        }
        _ => rows.extend(tables.get(name).into_iter().flat_map(|table| table.rows.clone())),
    }
    rows
}

fn rows_in(batches: impl IntoIterator<Item = RecordBatch>) -> Rows {
    let mut rows = Rows::new();
    for batch in batches {
        for at in 0..batch.num_rows() {
            let values = batch.columns().iter().map(|column| column.as_primitive::<Int64Type>().iter().nth(at));
            let row: Vec<_> = values.flatten().flatten().collect();
            assert_eq!(rows.insert(row[0], row), None, "a key is stored twice");
        }
    }
    rows
}

/// Also makes sure that no index hides one of them.
fn stored_rows(table: Table) -> Rows {
    let table = Arc::new(table);
    let snapshot = Snapshot::new(table.clone(), None).unwrap();
    let slices = snapshot.scan(snapshot.schema.columns().clone(), &Pruning::default()).unwrap();
    let rows = rows_in(slices.into_iter().flatten().map(Result::unwrap));
    for (id, row) in rows.iter().filter(|_| table.config.has_metadata_table()) {
        for found in
            [looked_up(&table, "id", *id), looked_up(&table, "c1", row[1]), within_bounds(&table, "c1", row[1])]
        {
            assert_eq!(rows_in(found).get(id), Some(row), "an index hides it");
        }
    }
    rows
}

struct RunningJob {
    stop: Flag,
    status: Arc<Status>,
    thread: JoinHandle<Result<()>>,
}

struct Simulation {
    random: fastrand::Rng,
    folder: tempfile::TempDir,
    server: ScriptedServer,
    store: MemoryStore,
    job: Option<RunningJob>,
    /// For state.
    memory: usize,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let pipeline = if seed % 2 == 1 { PIPELINE.replace("compaction:", SERVICES) } else { PIPELINE.into() };
        std::fs::write(folder.path().join("pipeline.yaml"), pipeline).unwrap();
        let server = ScriptedServer::new(seed);
        server.commit(TABLES[..2].iter().map(|name| (*name, Statement::Create)).collect());
        // With the least, all state spills. With the next, it has snapshots and stays in memory for the most part.
        let memory = [256, 16 << 10, 1 << 30][seed as usize % 3];
        Self {
            random: fastrand::Rng::with_seed(seed),
            folder,
            server,
            store: MemoryStore::default(),
            job: None,
            memory,
        }
    }

    /// Unless a job is running. One that meets a fault at its start ends.
    fn start(&mut self) {
        if self.job.as_ref().is_some_and(|job| !job.thread.is_finished()) {
            return;
        }
        _ = self.stop();
        let job = Job { clock: Clock::new(Utc::now, CLOCK_SPEED), ..Job::new(false, Flag::default()) };
        let environment = Environment {
            connects: true,
            is_job: true,
            stop: job.stop.clone(),
            schedule: LoadSchedule::new(job.clock.clone()),
            warehouse: Some(self.store.storage()),
            server: Some(self.server.clone()),
            ..Environment::default()
        };
        // Loads then have several parts.
        let settings = self.random.bool().then(|| "checkpoint.max_records=2".to_owned()).into_iter().collect();
        let overrides = Overrides { workers: Some(self.random.usize(1..4)), settings, ..Overrides::default() };
        let file = self.folder.path().join("pipeline.yaml");
        let (stop, status) = (job.stop.clone(), job.status.clone());
        let memory = self.memory;
        let state_dir = self.random.bool().then(|| self.folder.path().join("state"));
        let thread = std::thread::spawn(move || {
            let mut plan = pipeline::load(&file, &overrides, &environment)?;
            (plan.state_memory, plan.state_dir) = (memory, state_dir);
            job.run(plan)
        });
        self.job = Some(RunningJob { stop, status, thread });
    }

    fn stop(&mut self) -> Result<()> {
        let Some(job) = self.job.take() else { return Ok(()) };
        job.stop.raise();
        let outcome = job.thread.join().unwrap();
        assert!(!format!("{outcome:?}").contains("Internal"), "{outcome:?}");
        outcome
    }

    fn transaction(&mut self) -> ScriptedTransaction {
        let tables: Vec<_> = self.server.tables().into_iter().collect();
        let random = &mut self.random;
        let count = random.usize(1..8);
        let statement = |_| {
            let (name, table) = &tables[random.usize(..tables.len())];
            let id = random.i64(0..KEYS);
            let values = (1..table.columns).map(|_| random.i64(0..1000)).collect::<Vec<_>>();
            match random.u8(0..100) {
                0 => (*name, Statement::Truncate),
                1..20 => (*name, Statement::Delete(id)),
                _ => (*name, Statement::Write([vec![id], values].concat())),
            }
        };
        (0..count).map(statement).collect()
    }

    fn alter(&mut self) {
        let name = TABLES[self.random.usize(..TABLES.len())];
        let statement = if self.server.tables().contains_key(name) { Statement::AddColumn } else { Statement::Create };
        self.server.commit(vec![(name, statement)]);
    }

    fn fault(&mut self, lasting: bool) -> Option<Fault> {
        Some(Fault { call: self.random.usize(0..40), after_effect: self.random.bool(), lasting })
    }

    fn step(&mut self) {
        self.start();
        for _ in 0..self.random.usize(0..4) {
            let transaction = self.transaction();
            self.server.commit(transaction);
        }
        match self.random.u8(0..30) {
            0..4 => self.alter(),
            4..8 => self.server.fail_once_in([0, 0, 20, 100][self.random.usize(0..4)]),
            8..11 => _ = self.store.clone().arm(self.fault(false)),
            11 => {
                self.store.clone().arm(self.fault(true));
                _ = self.stop();
                self.store.arm(None);
            }
            12 => _ = self.stop(),
            13..17 => _ = self.check(),
            17..21 => damage_state(&self.store, &self.folder.path().join("state"), &mut self.random),
            _ => {}
        }
        std::thread::sleep(Duration::from_millis(self.random.u64(0..60)));
    }

    /// Each table is the database's at its position, and each stage is its query at some position.
    /// Returns those that are behind.
    fn check(&self) -> Vec<&'static str> {
        let (store, history) = (self.store.fork(), self.server.history());
        let now = &history[history.len() - 1];
        let mut behind = Vec::new();
        for name in now.keys().copied().chain(STAGES) {
            let table = Table::open_if_exists(&store.folder(name).storage()).unwrap();
            let Some(table) = table.filter(|table| table.timeline.writes().next().is_some()) else {
                behind.extend((!expected(name, now).is_empty()).then_some(name));
                continue;
            };
            let position = Progress::load(&table).unwrap().1.positions.remove("db");
            let rows = stored_rows(table);
            match position.and_then(|position| position.parse::<serde_json::Value>().unwrap()["at"].as_u64()) {
                Some(at) => assert_eq!(rows, expected(name, &history[at as usize]), "{name} at {at}"),
                None if STAGES.contains(&name) => {
                    assert!(history.iter().any(|then| expected(name, then) == rows), "{name}: {rows:?}")
                }
                None => assert!(rows.is_empty(), "{name} has rows before its load"),
            }
            behind.extend((rows != expected(name, now)).then_some(name));
        }
        behind
    }

    fn run(&mut self) {
        for _ in 0..STEPS {
            self.step();
        }
        self.server.fail_once_in(0);
        self.store.arm(None);
        let began = Instant::now();
        loop {
            self.start();
            let behind = self.check();
            let ailments = self.job.as_ref().map(|job| job.status.ailments()).unwrap_or_default();
            if behind.is_empty() && ailments.is_empty() {
                break;
            }
            assert!(began.elapsed() < PATIENCE, "{behind:?} stay behind: {ailments:?}");
            std::thread::sleep(Duration::from_millis(50));
        }
        _ = self.stop();
        assert!(self.check().is_empty());
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if let Some(job) = &self.job {
            job.stop.raise();
        }
    }
}

fn seeds() -> Range<u64> {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "16".into());
    let (start, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn tables_and_stages_follow_a_database_through_ddl_faults_and_crashes() {
    const AT_ONCE: usize = 4;
    let passes = |seed: &u64| {
        let (seed, thread) = (*seed, std::thread::Builder::new().name(format!("seed {seed}")));
        thread.spawn(move || Simulation::new(seed).run()).unwrap().join().is_ok()
    };
    let lane = |first| move || seeds().skip(first).step_by(AT_ONCE).filter(|seed| !passes(seed)).collect::<Vec<_>>();
    let lanes: Vec<_> = (0..AT_ONCE).map(|first| std::thread::spawn(lane(first))).collect();
    let failed: Vec<_> = lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

//! Whole jobs on a store in memory, with seeded input, compared with a simple model.

mod changes;
mod database;
mod faults;
mod model;
mod results;
mod services;
mod state;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use chrono::DateTime;

use self::model::{Model, ModelEvent, ModelRows};
use super::Job;
use super::upkeep::{self, UpkeepRequest};
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::hudi::metadata::CommitMetadata;
use crate::hudi::progress::Progress;
use crate::hudi::scan::{Pruning, Snapshot};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::Instant;
use crate::pipeline::{self, Environment, Overrides, Plan};
use crate::storage::memory::MemoryStore;

const TYPES: [&str; 2] = ["merge_on_read", "copy_on_write"];
const PIPELINE: &str = "
warehouse: unused
checkpoint: {interval: 1h}
runtime: {workers: 1}
sources:
  log: {type: files, path: log.jsonl, format: debezium-json, schema: {id: bigint, p: string, ts: bigint, v: string}}
tables:
  t: {from: log, key: [id], partition_by: [p]}
";

/// A change log, and the table that it is loaded into.
#[derive(Clone)]
struct World {
    folder: Arc<tempfile::TempDir>,
    store: MemoryStore,
    events: Vec<ModelEvent>,
    is_ordered: bool,
    settings: Vec<String>,
    /// In milliseconds. It stands still, but for [`World::wait`].
    now: Arc<AtomicI64>,
}

impl World {
    fn new(table_type: &str, is_ordered: bool, settings: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("pipeline.yaml"), PIPELINE).unwrap();
        std::fs::write(folder.path().join("log.jsonl"), "").unwrap();
        let mut settings: Vec<_> = settings.iter().map(|setting| setting.to_string()).collect();
        settings.push(format!("tables.t.type={table_type}"));
        settings.extend(is_ordered.then(|| "tables.t.ordering=ts".to_owned()));
        let now = Arc::new(AtomicI64::new(1_800_000_000_000));
        Self {
            folder: Arc::new(folder),
            store: MemoryStore::default().folder("t"),
            events: Vec::new(),
            is_ordered,
            settings,
            now,
        }
    }

    /// The same log, and a copy of the table.
    fn fork(&self) -> Self {
        Self { store: self.store.fork(), ..self.clone() }
    }

    fn append(&mut self, events: impl IntoIterator<Item = ModelEvent>) {
        let mut log = std::fs::File::options().append(true).open(self.folder.path().join("log.jsonl")).unwrap();
        for event in events {
            log.write_all(format!("{}\n", event.to_json()).as_bytes()).unwrap();
            self.events.push(event);
        }
    }

    fn wait(&self, span: Duration) {
        self.now.fetch_add(span.as_millis() as i64, Ordering::Relaxed);
    }

    fn clock(&self) -> Clock {
        let now = self.now.clone();
        Clock::new(move || DateTime::from_timestamp_millis(now.load(Ordering::Relaxed)).unwrap(), 100)
    }

    fn plan(&self, settings: &[&str]) -> Plan {
        let settings =
            self.settings.iter().cloned().chain(settings.iter().map(|setting| setting.to_string())).collect();
        let environment = Environment { warehouse: Some(self.store.root().storage()), ..Environment::default() };
        let overrides = Overrides { settings, ..Overrides::default() };
        pipeline::load(&self.folder.path().join("pipeline.yaml"), &overrides, &environment).unwrap()
    }

    fn try_run(&self, plan: Plan) -> Result<()> {
        Job { clock: self.clock(), ..Job::new(true, Flag::default()) }.run(plan)
    }

    fn run(&self, settings: &[&str]) {
        self.try_run(self.plan(settings)).unwrap();
    }

    fn request(&self, request: UpkeepRequest) -> Result<String> {
        upkeep::request(&Table::open(&self.store.storage())?, request, &self.clock())
    }

    fn table(&self) -> Arc<Table> {
        Arc::new(Table::open(&self.store.storage()).unwrap())
    }

    fn try_rows(&self, as_of: Option<InstantTime>) -> Result<ModelRows> {
        let snapshot = Snapshot::new(self.table(), as_of)?;
        let mut rows = ModelRows::new();
        for batch in snapshot.scan(snapshot.schema.columns().clone(), &Pruning::default())?.into_iter().flatten() {
            for (id, row) in rows_of(&batch?) {
                assert_eq!(rows.insert(id, row), None, "the key {id} is stored twice");
            }
        }
        Ok(rows)
    }

    fn rows(&self) -> ModelRows {
        self.try_rows(None).unwrap()
    }

    fn expected_after(&self, events: usize) -> ModelRows {
        Model::after(&self.events[..events], self.is_ordered)
    }

    fn expected(&self) -> ModelRows {
        self.expected_after(self.events.len())
    }

    /// The rows that the source position in a commit stands for.
    fn expected_at(&self, commit: &Instant) -> ModelRows {
        let metadata: CommitMetadata = self.table().read(commit).unwrap();
        let progress: Progress = serde_json::from_str(metadata.extra("lakerace.progress").unwrap()).unwrap();
        let position: serde_json::Value = progress.positions["log"].parse().unwrap();
        self.expected_after(position["files"]["log.jsonl"]["lines"].as_u64().unwrap() as usize)
    }
}

fn rows_of(batch: &RecordBatch) -> Vec<(i64, model::ModelRow)> {
    let number = |name: &str, row| batch[name].as_primitive::<Int64Type>().value(row);
    let text = |name: &str, row| batch[name].as_string::<i32>().value(row).to_owned();
    (0..batch.num_rows())
        .map(|row| (number("id", row), model::ModelRow { p: text("p", row), ts: number("ts", row), v: text("v", row) }))
        .collect()
}

//! Reads and checks an edited pipeline while its job runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::check::check_server;
use crate::base::error::Result;
use crate::dataflow::TaskPool;
use crate::pipeline::{PipelineText, Plan};
use crate::storage::{Storage, Stores};
use crate::table::RebuildFolder;
use crate::write::{self, TableSpec};

/// Plans the pipeline as it is now, on the job's stores.
type Load = Arc<dyn Fn(Stores) -> Result<Plan> + Send + Sync>;

/// The contents of the watched files. One that is missing is empty.
type Contents = Vec<Vec<u8>>;

/// How a job learns of an edit.
#[derive(Clone)]
pub struct Reloader {
    is_requested: Arc<AtomicBool>,
    watched: Vec<PathBuf>,
    load: Load,
    applied: Contents,
    seen: Contents,
    /// The table whose entry the last edit was refused for. A request to rebuild it has the edit read again.
    contradicted: Arc<Mutex<Option<Storage>>>,
}

fn contents(files: &[PathBuf]) -> Contents {
    files.iter().map(|file| std::fs::read(file).unwrap_or_default()).collect()
}

impl Reloader {
    /// Before the pipeline is first read. It is read again when `is_requested` is set, or a `watched` file changes.
    pub fn new(is_requested: Arc<AtomicBool>, watched: Vec<PathBuf>, load: Load) -> Self {
        let applied = contents(&watched);
        Self { is_requested, watched, load, seen: applied.clone(), applied, contradicted: Arc::default() }
    }

    /// Looks for a `rebuild` that would let the last edit be applied. It does not wait for the answer.
    pub(super) fn look_for_rebuild(&self) {
        let Some(storage) = self.contradicted.lock().take() else { return };
        let (looked_at, Self { is_requested, contradicted, .. }) = (storage.clone(), self.clone());
        TaskPool::Plan.spawn(
            move || RebuildFolder::of(&looked_at)?.request(),
            move |request| match request {
                Ok(Some(_)) => is_requested.store(true, Ordering::Release),
                _ => drop(contradicted.lock().get_or_insert(storage)),
            },
        );
    }

    fn check_table(&self, spec: &TableSpec) -> Result<()> {
        write::check(spec).map(drop).inspect_err(|_| {
            // One that is asked for in another layout would have the edit read without end.
            if RebuildFolder::of(&spec.storage).is_ok_and(|folder| matches!(folder.request(), Ok(None))) {
                *self.contradicted.lock() = Some(spec.storage.clone());
            }
        })
    }

    /// A file counts as edited once two looks have found the same, so that half of it is not read.
    pub(super) fn take_request(&mut self) -> bool {
        let now = contents(&self.watched);
        let is_edited = now != self.applied && now == self.seen;
        self.seen = now;
        let is_requested = self.is_requested.swap(false, Ordering::AcqRel) || is_edited;
        if is_requested {
            self.applied = self.seen.clone();
        }
        is_requested
    }
}

/// Fails if what has been edited since `earlier` could not run. Writes nothing.
pub(super) fn load_edited(reloader: &Reloader, stores: Stores, earlier: &PipelineText) -> Result<Plan> {
    *reloader.contradicted.lock() = None;
    let plan = (reloader.load)(stores)?;
    let text = &plan.text;
    text.check_follows(earlier)?;
    for source in &plan.sources {
        for edited in source.sources.iter().filter(|one| text.has_other_source(earlier, &one.name)) {
            check_server(edited, false)?;
        }
        for table in source.tables.iter().filter(|table| text.has_other_table(earlier, &table.entry)) {
            reloader.check_table(&table.spec)?;
        }
    }
    for stage in plan.stages.iter().filter(|stage| text.has_other_table(earlier, &stage.name)) {
        stage.planned.iter().try_for_each(|planned| reloader.check_table(&planned.spec))?;
    }
    Ok(plan)
}

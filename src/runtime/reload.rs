//! Reads and checks an edited pipeline while its job runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::check::check_server;
use crate::base::error::Result;
use crate::pipeline::{PipelineText, Plan};
use crate::storage::Stores;
use crate::write;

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
}

fn contents(files: &[PathBuf]) -> Contents {
    files.iter().map(|file| std::fs::read(file).unwrap_or_default()).collect()
}

impl Reloader {
    /// Before the pipeline is first read. It is read again when `is_requested` is set, or a `watched` file changes.
    pub fn new(is_requested: Arc<AtomicBool>, watched: Vec<PathBuf>, load: Load) -> Self {
        let applied = contents(&watched);
        Self { is_requested, watched, load, seen: applied.clone(), applied }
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
    let plan = (reloader.load)(stores)?;
    let text = &plan.text;
    text.check_follows(earlier)?;
    for source in &plan.sources {
        if text.has_other_source(earlier, &source.name) {
            check_server(source, false).map_err(|error| error.in_source(&source.name))?;
        }
        for table in source.tables.iter().filter(|table| text.has_other_table(earlier, &table.entry)) {
            write::check(&table.spec)?;
        }
    }
    for stage in plan.stages.iter().filter(|stage| text.has_other_table(earlier, &stage.name)) {
        stage.planned.iter().try_for_each(|planned| write::check(&planned.spec).map(drop))?;
    }
    Ok(plan)
}

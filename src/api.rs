//! The library's interface: run a pipeline, and read a table as Arrow.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;

use crate::base::signal::Flag;
use crate::hudi::Batches;
use crate::hudi::scan::{Pruning, Snapshot, in_parallel};
use crate::hudi::table::Table;
use crate::pipeline::{self, Environment, Overrides};
use crate::runtime::Job;
use crate::storage::Stores;

/// A pipeline file, to be run in this process.
///
/// Messages go to the [`log`] crate. No signal handler is installed.
#[derive(Clone, Debug)]
pub struct Pipeline {
    file: PathBuf,
    settings: Vec<String>,
}

impl Pipeline {
    /// The file is read when the pipeline is run.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        Self { file: file.into(), settings: Vec::new() }
    }

    /// Overrides a value of the file as `--set` does: `set("checkpoint.interval", "1s")`.
    #[must_use]
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.settings.push(format!("{key}={value}"));
        self
    }

    /// Takes what the sources hold now through every stage, finishes the table services that are due, and returns.
    ///
    /// # Errors
    /// As [`Pipeline::run`].
    pub fn run_once(&self) -> Result<Vec<TableSummary>, Error> {
        self.execute(true, &Stop::default())
    }

    /// Runs until `stop` is raised or the sources end, and commits what was read. It blocks, so asynchronous code
    /// calls it on a thread of its own.
    ///
    /// # Errors
    /// A table that fails stops alone, and is named in the error once the others have ended. Its commits are intact.
    pub fn run(&self, stop: &Stop) -> Result<Vec<TableSummary>, Error> {
        self.execute(false, stop)
    }

    fn execute(&self, once: bool, stop: &Stop) -> Result<Vec<TableSummary>, Error> {
        let environment = Environment { connects: true, is_job: true, stop: stop.0.clone(), ..Environment::default() };
        let overrides = Overrides { settings: self.settings.clone(), ..Overrides::default() };
        let job = Job::new(once, stop.0.clone());
        pipeline::load(&self.file, &overrides, &environment).and_then(|plan| job.run(plan)).map_err(Error)?;
        let summaries = job.status.summaries().into_iter().map(|table| TableSummary {
            commits: table.commits,
            inserts: table.counts.inserts,
            updates: table.counts.updates,
            deletes: table.counts.deletes,
            rejected: table.rejected,
            name: table.name,
            location: table.root,
        });
        Ok(summaries.collect())
    }
}

/// Ends [`Pipeline::run`] from another thread. Its clones are raised with it.
#[derive(Clone, Debug, Default)]
pub struct Stop(Flag);

impl Stop {
    /// Returns at once. The run commits what it has read, and then returns too.
    pub fn raise(&self) {
        self.0.raise();
    }
}

/// What one run did to a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableSummary {
    /// Its name in the pipeline.
    pub name: String,
    /// Its folder or URL, which [`read_table`] takes.
    pub location: String,
    /// The commits that changed rows.
    pub commits: u64,
    /// Rows with a key that was new to their file group.
    pub inserts: u64,
    /// Rows that replaced another.
    pub updates: u64,
    /// Rows that were removed.
    pub deletes: u64,
    /// Bad records that went to the source's rejects table.
    pub rejected: u64,
}

/// Reads the latest snapshot of the Hudi table in a folder or at a URL, without its meta columns and in no set order.
///
/// An object store's options come from the environment, as for the commands.
///
/// # Errors
/// If there is no table, or one that cannot be read. A file that fails later gives its error in place of a batch.
pub fn read_table(location: &str) -> Result<Rows, Error> {
    let read = || {
        let snapshot = Snapshot::new(Arc::new(Table::open(&Stores::for_command(location)?)?), None)?;
        let schema = snapshot.schema.columns().clone();
        Ok(Rows { batches: in_parallel(snapshot.scan(schema.clone(), &Pruning::default())?), schema })
    };
    read().map_err(Error)
}

/// A table's rows, read a few batches ahead on all cores.
pub struct Rows {
    schema: SchemaRef,
    batches: Batches,
}

impl Iterator for Rows {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.batches.next()?.map_err(|error| ArrowError::ExternalError(Box::new(Error(error)))))
    }
}

impl RecordBatchReader for Rows {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

/// Its text says where, what, and what to do.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(crate::base::error::Error);

impl Error {
    /// Whether the pipeline file or an argument is wrong, so that trying again will not help.
    pub fn is_usage(&self) -> bool {
        self.0.kind() == crate::base::error::ErrorKind::Config
    }
}

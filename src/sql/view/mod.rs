//! A view keeps a query's result current, by passing the differences of its inputs through a timely dataflow.
//!
//! ```text
//! changes ═▶ remembered rows ─▶ project, filter ═▶ join, aggregate, window ═▶ sink ─▶ upserts and deletes
//! ```
//!
//! Rows are Arrow columns wherever expressions are evaluated, and bytes wherever they are kept. The view works in
//! steps: it takes the changes of its inputs, and once told that it has them all, gives those of the result. It
//! knows nothing of commits. Its state is in runs, which it makes durable when it is asked to.

mod accumulate;
mod aggregate;
mod context;
mod coverage;
mod delta;
mod groups;
mod input;
mod join;
mod mapping;
mod mark;
mod recompute;
mod row;
mod row_ids;
mod sink;
mod stateful;
mod sums;
mod top;
mod totals;
mod unnest;
mod window;
mod worker;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

pub use self::coverage::{Coverage, StepTime, micros_of};
pub use self::delta::FailedRow;
use self::delta::Faults;
pub use self::mapping::Mapping;
pub use self::sink::{Difference, ResultLayout};
pub(super) use self::sums::Sums;
pub use self::worker::ViewDataflow;
use self::worker::{StepResult, ViewCommand, ViewReport};
use super::plan::Program;
use super::scalar::ScalarExpression;
use crate::base::change::ChangeBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, Installed, WorkerPool, all_workers};
use crate::hudi::schema::conform;
use crate::state::{RunPart, RunStore};

/// How many batches may wait for a worker, and how many of a worker's for the view.
const QUEUED: usize = 4;

/// The workers that all views of a job share.
pub type QueryPool = Arc<WorkerPool<ViewDataflow>>;

/// A query's dataflow, as its stage drives it. No call waits for longer than its timeout.
pub struct View {
    program: Arc<Program>,
    shape: ResultLayout,
    dataflow: Installed<ViewDataflow>,
    reports: Receiver<ViewReport>,
    /// For each worker, the batches that it has yet to take.
    queued: Vec<usize>,
    store: Arc<RunStore>,
    turn: usize,
    /// Set from the seal of a step until it is done.
    is_sealed: bool,
    /// What the workers that are done with the step have reported.
    done: Vec<StepResult>,
    /// Those of the workers that have made theirs durable.
    snapshot_parts: Vec<Result<ViewRuns>>,
    /// After the last step.
    pub state_bytes: u64,
}

/// For each table of a view's state, its runs.
pub type ViewRuns = Vec<Vec<RunPart>>;

/// A worker that is in the middle of long work gives it up.
impl Drop for View {
    fn drop(&mut self) {
        self.store.close();
    }
}

/// What a step has given.
pub enum ViewOutput {
    Changes(ChangeBatch),
    /// These rows have been left out.
    Failed(Vec<FailedRow>),
    NothingYet,
    /// The step is over, and the changes that it gave are right.
    Done(Difference),
}

enum Received {
    Nothing,
    /// Only a sealed step has any.
    Changes(ChangeBatch),
    Report,
}

/// The result's columns as the table has them. One that the query no longer has is null until it has been removed.
fn to_table(program: &Program, table: &SchemaRef) -> Result<Vec<ScalarExpression>> {
    let column = |field: &arrow::datatypes::FieldRef| match program.columns.find(field.name()) {
        Some((at, _)) => Ok(ScalarExpression::column(at, (**field).clone())),
        None => ScalarExpression::null((**field).clone()),
    };
    table.fields().iter().map(column).collect()
}

impl View {
    /// Installs the query's dataflow on the pool's workers, with no rows yet or else the `restored` state.
    pub fn start(
        program: &Arc<Program>,
        shape: &ResultLayout,
        (pool, budget): (&QueryPool, &Arc<Budget>),
        store: Arc<RunStore>,
        restored: Option<ViewRuns>,
    ) -> Result<Self> {
        let (reporter, reports) = channel();
        let dataflow = ViewDataflow {
            program: program.clone(),
            shape: shape.clone(),
            budget: budget.clone(),
            store: store.clone(),
            restored,
        };
        Ok(Self {
            program: program.clone(),
            shape: shape.clone(),
            dataflow: pool.install(dataflow, Arc::new(move |report| _ = reporter.send(report)))?,
            reports,
            queued: vec![0; all_workers(pool.own_workers())],
            store,
            snapshot_parts: Vec::new(),
            turn: 0,
            is_sealed: false,
            done: Vec::new(),
            state_bytes: 0,
        })
    }

    /// Whether every worker can take another batch. Waits up to `timeout` for that.
    pub fn has_room(&mut self, timeout: Duration) -> Result<bool> {
        while self.queued.iter().any(|queued| *queued >= QUEUED) {
            if let Received::Nothing = self.receive(timeout)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `changes` have the columns that the query uses, their record key, and their partition path if a key is unique
    /// only there.
    pub fn change(&mut self, input: usize, changes: ChangeBatch) {
        self.deal(ViewCommand::Changes(input, changes));
    }

    /// Rows that will never be changed.
    pub fn append(&mut self, input: usize, rows: &RecordBatch) -> Result<()> {
        self.deal(ViewCommand::Append(input, conform(rows, &self.program.inputs[input].columns)?));
        Ok(())
    }

    /// Rows that the table holds. Only the first step takes them.
    pub fn stored(&mut self, rows: &RecordBatch) -> Result<()> {
        self.deal(ViewCommand::Stored(conform(rows, &self.shape.columns)?));
        Ok(())
    }

    /// Before a step: from now on it has all input only for these times.
    pub fn cover(&mut self, coverage: &Coverage) {
        for worker in 0..self.queued.len() {
            self.dataflow.send(worker, ViewCommand::Cover(coverage.clone()));
        }
    }

    /// Nothing more may be given until the step is done.
    pub fn seal(&mut self, time: StepTime) {
        self.is_sealed = true;
        for worker in 0..self.queued.len() {
            self.dataflow.send(worker, ViewCommand::Seal(time));
        }
    }

    /// Between two steps: has the workers make their state durable, while the next steps go on.
    pub fn begin_snapshot(&mut self) {
        for worker in 0..self.queued.len() {
            self.dataflow.send(worker, ViewCommand::Snapshot);
        }
    }

    /// Between two steps: each worker's part of the snapshot, once all have come.
    pub fn take_snapshot(&mut self) -> Result<Option<Vec<Result<ViewRuns>>>> {
        while let Received::Report = self.receive(Duration::ZERO)? {}
        Ok((self.snapshot_parts.len() == self.queued.len()).then(|| std::mem::take(&mut self.snapshot_parts)))
    }

    fn deal(&mut self, command: ViewCommand) {
        self.turn = (self.turn + 1) % self.queued.len();
        self.queued[self.turn] += 1;
        self.dataflow.send(self.turn, command);
    }

    /// Takes a worker's report in, if one comes in time.
    fn receive(&mut self, timeout: Duration) -> Result<Received> {
        match self.reports.recv_timeout(timeout) {
            Ok(ViewReport::Changes(..) | ViewReport::Done(_)) if !self.is_sealed => {
                return Err(Error::internal("a query gave a result before it had its input"));
            }
            Ok(ViewReport::Changes(worker, changes)) => {
                self.dataflow.send(worker, ViewCommand::Taken);
                return Ok(Received::Changes(changes));
            }
            Ok(ViewReport::Taken(worker)) => self.queued[worker] -= 1,
            Ok(ViewReport::Done(done)) => self.done.push(done),
            Ok(ViewReport::Snapshot(part)) => self.snapshot_parts.push(part),
            Ok(ViewReport::Failed(error)) => return Err(error),
            Err(RecvTimeoutError::Timeout) => return Ok(Received::Nothing),
            Err(RecvTimeoutError::Disconnected) => return Err(Error::internal("the workers of a query have ended")),
        }
        Ok(Received::Report)
    }

    /// After an error the view is of no more use, and the changes of the step must be given up.
    pub fn next(&mut self, timeout: Duration) -> Result<ViewOutput> {
        while self.done.len() < self.queued.len() {
            match self.receive(timeout)? {
                Received::Nothing => return Ok(ViewOutput::NothingYet),
                Received::Changes(changes) => return Ok(ViewOutput::Changes(changes)),
                Received::Report => {}
            }
        }
        let mut faults = Faults::default();
        for done in &mut self.done {
            faults.merge(std::mem::take(&mut done.faults));
        }
        let failed = faults.into_failed_rows(self.program.leaves_rows_out)?;
        if !failed.is_empty() {
            return Ok(ViewOutput::Failed(failed));
        }
        self.is_sealed = false;
        let (mut total, mut duplicates) = (Difference::default(), Vec::new());
        self.state_bytes = self.done.iter().map(|done| done.state_bytes).sum();
        for StepResult { difference, duplicate, .. } in self.done.drain(..) {
            total.rows += difference.rows;
            total.added += difference.added;
            total.replaced += difference.replaced;
            total.removed += difference.removed;
            duplicates.extend(duplicate);
        }
        duplicates.into_iter().min().map_or(Ok(ViewOutput::Done(total)), |why| Err(Error::Input(why)))
    }
}

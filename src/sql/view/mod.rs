//! A view keeps a query's result current, on differential-dataflow.
//!
//! ```text
//! changes ═▶ remembered rows ─▶ project, filter ═▶ join, aggregate, top ═▶ sink ─▶ upserts and deletes
//! ```
//!
//! Rows are Arrow columns wherever expressions are evaluated, and bytes wherever they are kept. The view works in
//! steps: it takes the changes of its inputs, and once told that it has them all, gives those of the result. It
//! knows nothing of commits, and stores nothing.

mod aggregate;
mod arrange;
mod context;
mod delta;
mod input;
mod join;
mod mapping;
mod row;
mod sink;
mod sums;
mod top;
mod worker;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use self::delta::Faults;
use self::input::Arrival;
pub use self::mapping::Mapping;
pub use self::sink::{Difference, ResultLayout};
pub use self::worker::ViewDataflow;
use self::worker::{StepResult, ViewCommand, ViewReport};
use super::plan::Program;
use super::scalar::ScalarExpression;
use crate::base::change::ChangeBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, Installed, WorkerPool, all_workers};
use crate::hudi::schema::conform;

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
    /// How many workers are in this process.
    own_workers: usize,
    turn: usize,
    /// What the workers that are done with the step have reported.
    done: Vec<StepResult>,
    /// After the last step.
    pub state_bytes: usize,
}

/// What a step has given.
pub enum ViewOutput {
    Changes(ChangeBatch),
    NothingYet,
    /// The step is over, and the changes that it gave are right.
    Done(Difference),
}

/// The result's columns as the table has them. A column that the query no longer has is null.
fn to_table(program: &Program, table: &SchemaRef) -> Result<Vec<ScalarExpression>> {
    let column = |field: &arrow::datatypes::FieldRef| match program.columns.find(field.name()) {
        Some((at, _)) => Ok(ScalarExpression::column(at, (**field).clone())),
        None => ScalarExpression::null((**field).clone()),
    };
    table.fields().iter().map(column).collect()
}

impl View {
    /// Installs the query's dataflow on the pool's workers, with no rows yet.
    pub fn start(program: &Arc<Program>, shape: &ResultLayout, pool: &QueryPool, budget: &Arc<Budget>) -> Result<Self> {
        let (reporter, reports) = channel();
        let dataflow = ViewDataflow { program: program.clone(), shape: shape.clone(), budget: budget.clone() };
        Ok(Self {
            program: program.clone(),
            shape: shape.clone(),
            dataflow: pool.install(dataflow, Arc::new(move |report| _ = reporter.send(report)))?,
            reports,
            queued: vec![0; all_workers(pool.own_workers())],
            own_workers: pool.own_workers(),
            turn: 0,
            done: Vec::new(),
            state_bytes: 0,
        })
    }

    /// Whether every worker can take another batch. Waits up to `timeout` for that.
    pub fn has_room(&mut self, timeout: Duration) -> Result<bool> {
        while self.queued.iter().any(|queued| *queued >= QUEUED) {
            match self.receive(timeout)? {
                Some(ViewReport::Taken(worker)) => self.queued[worker] -= 1,
                Some(_) => return Err(Error::internal("a query gave a result before it had its input")),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// `changes` have the columns that the query uses, and those that [`Arrival::new`] asks for.
    pub fn change(&mut self, input: usize, changes: ChangeBatch) -> Result<()> {
        let arrival = Arc::new(Arrival::new(changes, &self.program.inputs[input].columns)?);
        let workers = self.queued.len();
        for worker in 0..workers {
            let share =
                if worker < self.own_workers { arrival.clone() } else { arrival.share((worker, workers))?.into() };
            self.send(worker, ViewCommand::Changes(input, share));
        }
        Ok(())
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

    /// Nothing more may be given until the step is done.
    pub fn seal(&mut self) {
        for worker in 0..self.queued.len() {
            self.dataflow.send(worker, ViewCommand::Seal);
        }
    }

    fn deal(&mut self, command: ViewCommand) {
        self.turn = (self.turn + 1) % self.queued.len();
        self.send(self.turn, command);
    }

    fn send(&mut self, worker: usize, command: ViewCommand) {
        self.queued[worker] += 1;
        self.dataflow.send(worker, command);
    }

    fn receive(&self, timeout: Duration) -> Result<Option<ViewReport>> {
        match self.reports.recv_timeout(timeout) {
            Ok(ViewReport::Failed(error)) => Err(error),
            Ok(report) => Ok(Some(report)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::internal("the workers of a query have ended")),
        }
    }

    /// After an error the view is of no more use, and the changes of the step must be given up.
    pub fn next(&mut self, timeout: Duration) -> Result<ViewOutput> {
        while self.done.len() < self.queued.len() {
            match self.receive(timeout)? {
                Some(ViewReport::Taken(worker)) => self.queued[worker] -= 1,
                Some(ViewReport::Changes(worker, changes)) => {
                    self.dataflow.send(worker, ViewCommand::Taken);
                    return Ok(ViewOutput::Changes(changes));
                }
                Some(ViewReport::Done(done)) => self.done.push(done),
                Some(ViewReport::Failed(error)) => return Err(error),
                None => return Ok(ViewOutput::NothingYet),
            }
        }
        let (mut total, mut faults, mut duplicates) = (Difference::default(), Faults::default(), Vec::new());
        self.state_bytes = self.done.iter().map(|done| done.state_bytes).sum();
        for StepResult { difference, faults: more, duplicate, .. } in self.done.drain(..) {
            total.rows += difference.rows;
            total.added += difference.added;
            total.replaced += difference.replaced;
            total.removed += difference.removed;
            faults.merge(more);
            duplicates.extend(duplicate);
        }
        faults
            .first()
            .or(duplicates.into_iter().min())
            .map_or(Ok(ViewOutput::Done(total)), |why| Err(Error::Input(why)))
    }
}

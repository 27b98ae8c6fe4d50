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
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use timely::worker::Worker;

use self::delta::Faults;
use self::input::Arrival;
pub use self::mapping::Mapping;
pub use self::sink::{Difference, ResultLayout};
use self::worker::{StepResult, ViewCommand, ViewReport, ViewWorker};
use super::plan::{Program, Query, QueryInput};
use super::scalar::ScalarExpression;
use crate::base::change::ChangeBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::{ChannelId, Cluster, Invitation, Role, break_up};
use crate::dataflow::wire::{self, bridge};
use crate::dataflow::{Budget, Flag, Workers, all_workers};
use crate::hudi::schema::conform;

/// How many batches may wait for a worker, and for the view.
const QUEUED: usize = 4;

pub struct View {
    program: Arc<Program>,
    shape: ResultLayout,
    commands: Vec<SyncSender<ViewCommand>>,
    reports: Receiver<ViewReport>,
    /// After the channels, as the workers end when those are dropped.
    workers: Workers,
    /// How many of them are in this process.
    own_workers: usize,
    turn: usize,
    /// What the workers that are done with the step have reported.
    done: Vec<StepResult>,
    /// After the last step.
    pub state_bytes: usize,
}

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
    /// `workers` are those of each process.
    pub fn start(program: &Arc<Program>, shape: &ResultLayout, workers: usize, budget: &Arc<Budget>) -> Result<Self> {
        let (commands, mut inboxes): (Vec<_>, Vec<_>) = (0..all_workers(workers)).map(|_| sync_channel(QUEUED)).unzip();
        let (reporter, reports) = sync_channel(QUEUED * commands.len());
        let (afar, own) = (inboxes.split_off(workers), Mutex::new(inboxes.into_iter().map(Some).collect::<Vec<_>>()));
        let (own_program, own_shape, budget, own_reporter) =
            (program.clone(), shape.clone(), budget.clone(), reporter.clone());
        let threads =
            Workers::lead(workers, Role::View, &(&program.recipe, shape), move |worker: &mut Worker, _: &Flag| {
                let Some(commands) = own.lock()[worker.index()].take() else { return };
                ViewWorker {
                    program: &own_program,
                    shape: &own_shape,
                    budget: &budget,
                    commands,
                    reports: &own_reporter,
                }
                .run(worker);
            })?;
        if let Some((cluster, instance)) = Cluster::get().zip(threads.instance) {
            for (worker, inbox) in (workers..).zip(afar) {
                let process = (cluster.process() + worker / workers) % cluster.processes();
                let channel = cluster.channel(process, ChannelId { instance, worker: Some(worker) })?;
                bridge(channel, inbox, reporter.clone(), || {});
            }
        }
        Ok(Self {
            program: program.clone(),
            shape: shape.clone(),
            commands,
            reports,
            workers: threads,
            own_workers: workers,
            turn: 0,
            done: Vec::new(),
            state_bytes: 0,
        })
    }

    /// Does this process's part in a view that another has started.
    pub fn run_remote_workers(invitation: &Invitation, budget: &Arc<Budget>) -> Result<()> {
        let ((sql, inputs), shape): ((String, Vec<QueryInput>), ResultLayout) = wire::decode(&invitation.details)?;
        let (program, budget) = (Query::parse(&sql)?.plan(&inputs)?, budget.clone());
        let Invitation { instance, leader, .. } = *invitation;
        let work = move |worker: &mut Worker, _: &Flag| {
            let ((orders, commands), (reports, outbox), thread) =
                (sync_channel(QUEUED), sync_channel(QUEUED), std::thread::current());
            let Some(cluster) = Cluster::get() else { return };
            let channel = cluster.channel(leader, ChannelId { instance, worker: Some(worker.index()) });
            bridge(channel.unwrap_or_else(|error| break_up(error)), outbox, orders, move || thread.unpark());
            ViewWorker { program: &program, shape: &shape, budget: &budget, commands, reports: &reports }.run(worker);
        };
        Workers::accept(invitation, work)?.join()
    }

    /// `changes` have the columns that the query uses, and those that [`Arrival::new`] asks for.
    pub fn change(&mut self, input: usize, changes: ChangeBatch) -> Result<()> {
        let arrival = Arc::new(Arrival::new(changes, &self.program.inputs[input].columns)?);
        for worker in 0..self.commands.len() {
            let arrival = if worker < self.own_workers {
                arrival.clone()
            } else {
                arrival.share((worker, self.commands.len()))?.into()
            };
            self.send(worker, ViewCommand::Changes(input, arrival))?;
        }
        Ok(())
    }

    /// Rows that will never be changed.
    pub fn append(&mut self, input: usize, rows: &RecordBatch) -> Result<()> {
        self.deal(ViewCommand::Append(input, conform(rows, &self.program.inputs[input].columns)?))
    }

    /// Rows that the table holds. Only the first step takes them.
    pub fn stored(&mut self, rows: &RecordBatch) -> Result<()> {
        self.deal(ViewCommand::Stored(conform(rows, &self.shape.columns)?))
    }

    /// Nothing more may be given until the step is done.
    pub fn seal(&mut self) -> Result<()> {
        (0..self.commands.len()).try_for_each(|worker| self.send(worker, ViewCommand::Seal))
    }

    fn deal(&mut self, command: ViewCommand) -> Result<()> {
        self.turn = (self.turn + 1) % self.commands.len();
        self.send(self.turn, command)
    }

    fn send(&mut self, worker: usize, command: ViewCommand) -> Result<()> {
        if self.commands[worker].send(command).is_err() {
            // The worker has ended, and its reason is on the way.
            loop {
                self.next(Duration::from_millis(50))?;
            }
        }
        self.workers.wake(worker);
        Ok(())
    }

    /// After an error the view is of no more use, and the changes of the step must be given up.
    pub fn next(&mut self, timeout: Duration) -> Result<ViewOutput> {
        while self.done.len() < self.commands.len() {
            match self.reports.recv_timeout(timeout) {
                Ok(ViewReport::Changes(changes)) => return Ok(ViewOutput::Changes(changes)),
                Ok(ViewReport::Done(done)) => self.done.push(done),
                Ok(ViewReport::Failed(error)) => return Err(error),
                Err(RecvTimeoutError::Timeout) => return self.workers.check().map(|()| ViewOutput::NothingYet),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::internal("the workers of a query have ended"));
                }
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

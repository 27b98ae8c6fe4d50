//! One worker of a view: builds the graph's dataflow, and does as the view tells it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError};
use std::time::Duration;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::{Concatenate, Probe, ToStream};
use timely::dataflow::{InputHandle, ProbeHandle, Scope};

use super::context::{Deltas, OperatorContext, Step};
use super::delta::{Delta, Faults};
use super::input::{Arrival, Remembered};
use super::sink::{Difference, ResultLayout, Sink};
use super::{aggregate, join, to_table, top};
use crate::base::change::ChangeBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, MemoryUse};
use crate::sql::plan::{PlanOperator, Program};

#[derive(Serialize, Deserialize)]
pub enum ViewCommand {
    /// For every worker.
    Changes(usize, Arc<Arrival>),
    /// New rows of an input whose rows need not be remembered.
    Append(usize, #[serde(with = "crate::base::encoding::batch")] RecordBatch),
    Stored(#[serde(with = "crate::base::encoding::batch")] RecordBatch),
    /// For every worker: the step has all its changes.
    Seal,
}

#[derive(Serialize, Deserialize)]
pub enum ViewReport {
    Changes(ChangeBatch),
    /// The worker's last report of a step.
    Done(StepResult),
    Failed(Error),
}

#[derive(Serialize, Deserialize)]
pub struct StepResult {
    pub difference: Difference,
    pub faults: Faults,
    pub duplicate: Option<String>,
    pub state_bytes: usize,
}

type Handle = InputHandle<Step, CapacityContainerBuilder<Vec<Delta>>>;

pub struct ViewWorker<'a> {
    pub program: &'a Program,
    pub shape: &'a ResultLayout,
    pub budget: &'a Arc<Budget>,
    pub commands: Receiver<ViewCommand>,
    pub reports: &'a SyncSender<ViewReport>,
}

impl ViewWorker<'_> {
    /// Until the view is dropped.
    pub fn run(self, worker: &mut timely::worker::Worker) {
        if let Err(error) = self.work(worker) {
            // If nobody listens, the view is gone.
            _ = self.reports.send(ViewReport::Failed(error));
        }
    }

    fn work(&self, worker: &mut timely::worker::Worker) -> Result<()> {
        let (context, probe, place) =
            (OperatorContext::default(), ProbeHandle::new(), (worker.index(), worker.peers()));
        let (mut inputs, mut stored) =
            (self.program.inputs.iter().map(|_| Handle::new()).collect::<Vec<_>>(), Handle::new());
        let sink = worker.dataflow(|scope| -> Result<Sink> {
            let result = self.render(&context, scope, &mut inputs)?;
            let (sink, progress) = Sink::new(&context, self.shape, result, stored.to_stream(scope))?;
            progress.probe_with(&probe);
            Ok(sink)
        })?;
        let mut remembered =
            self.program.inputs.iter().map(|input| Remembered::new(&input.columns)).collect::<Result<Vec<_>>>()?;
        let (mut held, mut held_bytes) = (self.budget.reserve(MemoryUse::Index, 0), 0);
        let (mut step, mut is_sealed) = (0, false);
        let report = |report| self.reports.send(report).map_err(|_| Error::internal("a view was dropped"));
        loop {
            let mut timeout = Some(Duration::ZERO);
            match self.commands.try_recv() {
                Ok(ViewCommand::Changes(input, arrival)) => {
                    inputs[input].send_batch(&mut remembered[input].apply(&arrival, place, step == 0)?)
                }
                Ok(ViewCommand::Append(input, rows)) => inputs[input].send_batch(&mut vec![Delta::uniform(rows, 1)]),
                Ok(ViewCommand::Stored(rows)) => stored.send_batch(&mut vec![Delta::uniform(rows, -1)]),
                Ok(ViewCommand::Seal) => {
                    (step, is_sealed) = (step + 1, true);
                    inputs.iter_mut().chain([&mut stored]).for_each(|input| input.advance_to(step));
                }
                Err(TryRecvError::Empty) => timeout = None,
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
            worker.step_or_park(timeout);
            context.check()?;
            let state_bytes = || context.state_bytes() + remembered.iter().map(Remembered::bytes).sum::<usize>();
            let bytes = state_bytes();
            held.resize(bytes);
            if std::mem::replace(&mut held_bytes, bytes) < bytes && !self.budget.index_fits() {
                return Err(Error::Refused(format!(
                    "the state of its query has outgrown `runtime.memory` ({} MiB), at {} MiB on one worker; \
                     raise that, or select fewer rows or columns",
                    self.budget.limit() >> 20,
                    bytes >> 20
                )));
            }
            if is_sealed && !probe.less_than(&step) {
                is_sealed = false;
                let (difference, duplicate) = sink.finish(&mut |changes| report(ViewReport::Changes(changes)))?;
                held_bytes = state_bytes();
                held.resize(held_bytes);
                report(ViewReport::Done(StepResult {
                    difference,
                    faults: context.take_faults(),
                    duplicate,
                    state_bytes: held_bytes,
                }))?;
            }
        }
    }

    /// Returns the result in the table's columns.
    fn render<'scope>(
        &self,
        context: &OperatorContext,
        scope: Scope<'scope, Step>,
        inputs: &mut [Handle],
    ) -> Result<Deltas<'scope>> {
        let (nodes, mut streams) = (&self.program.graph.nodes, Vec::<Deltas>::new());
        for node in nodes {
            let (input, schema) = (|id: &usize| (streams[*id].clone(), &nodes[*id].schema), node.schema.clone());
            let stream = match &node.operator {
                PlanOperator::Input(at) => inputs[*at].to_stream(scope),
                PlanOperator::Constant(rows) => {
                    (scope.index() == 0).then(|| Delta::uniform(rows.clone(), 1)).to_stream(scope)
                }
                PlanOperator::Project(of, scalars) => {
                    let scalars = scalars.clone();
                    context
                        .map(input(of).0, "Project", move |_, delta, faults| delta.project(&scalars, &schema, faults))
                }
                PlanOperator::Filter(of, condition) => {
                    let condition = condition.clone();
                    context.map(input(of).0, "Filter", move |_, delta, faults| delta.filter(&condition, faults))
                }
                PlanOperator::Union(sides) => scope.concatenate(sides.iter().map(|side| input(side).0)),
                PlanOperator::Join(on) => join::join(context, on, on.sides.each_ref().map(input), &schema)?,
                PlanOperator::Mark { rows, matched, unknown } => join::mark(
                    context,
                    [rows, matched].into_iter().chain(unknown).map(|id| input(id).0).collect(),
                    &schema,
                )?,
                PlanOperator::Aggregate { input: of, aggregates, is_total } => {
                    aggregate::aggregate(context, input(of), aggregates, *is_total, &schema)?
                }
                PlanOperator::Top(first) => top::top(context, first, input(&first.input), &schema)?,
            };
            streams.push(stream);
        }
        let result = streams.pop().ok_or_else(|| Error::internal("a query has no operator"))?;
        let (scalars, columns) = (to_table(self.program, &self.shape.columns)?, self.shape.columns.clone());
        Ok(context.map(result, "Conform", move |_, delta, faults| delta.project(&scalars, &columns, faults)))
    }
}

//! One worker of a view: builds the graph's dataflow, and does as the view tells it.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::{Concatenate, Probe, ToStream};
use timely::dataflow::{InputHandle, ProbeHandle, Scope};
use timely::worker::Worker;

use super::context::{Deltas, OperatorContext, Step};
use super::delta::{Delta, Faults};
use super::input::{Arrival, Remembered};
use super::sink::{Difference, ResultLayout, Sink, StepChanges};
use super::{QUEUED, aggregate, join, to_table, top};
use crate::base::change::ChangeBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::Role;
use crate::dataflow::{Budget, Context, Dataflow, Fragment, FragmentState, MemoryUse, Reports, Reservation, wire};
use crate::sql::plan::{PlanOperator, Program, Query, QueryInput};

/// From a view to one of its workers.
#[derive(Serialize, Deserialize)]
pub enum ViewCommand {
    /// For every worker.
    Changes(usize, Arc<Arrival>),
    /// New rows of an input whose rows need not be remembered.
    Append(usize, #[serde(with = "crate::base::encoding::batch")] RecordBatch),
    Stored(#[serde(with = "crate::base::encoding::batch")] RecordBatch),
    /// For every worker: the step has all its changes.
    Seal,
    /// The view has taken a batch of the result.
    Taken,
}

/// From a worker to its view.
#[derive(Serialize, Deserialize)]
pub enum ViewReport {
    /// The worker of this number has taken a batch.
    Taken(usize),
    Changes(usize, ChangeBatch),
    /// The worker's last report of a step.
    Done(StepResult),
    Failed(Error),
}

/// What a step has come to on one worker.
#[derive(Serialize, Deserialize)]
pub struct StepResult {
    pub difference: Difference,
    pub faults: Faults,
    pub duplicate: Option<String>,
    pub state_bytes: usize,
}

type Handle = InputHandle<Step, CapacityContainerBuilder<Vec<Delta>>>;

/// A query, as the pool builds it.
pub struct ViewDataflow {
    pub(super) program: Arc<Program>,
    pub(super) shape: ResultLayout,
    pub(super) budget: Arc<Budget>,
}

impl Dataflow for ViewDataflow {
    type Command = ViewCommand;
    type Report = ViewReport;
    type Shared = ();

    const ROLE: Role = Role::Query;

    fn encode(&self) -> Result<Vec<u8>> {
        wire::encode(&(&self.program.recipe, &self.shape))
    }

    fn decode(bytes: &[u8], context: &Context) -> Result<Self> {
        let ((sql, inputs), shape): ((String, Vec<QueryInput>), ResultLayout) = wire::decode(bytes)?;
        Ok(Self { program: Query::parse(&sql)?.plan(&inputs)?.into(), shape, budget: context.budget.clone() })
    }

    fn build(&self, worker: &mut Worker, (): &(), reports: Reports<ViewReport>) -> Box<dyn Fragment<ViewCommand>> {
        let index = worker.next_dataflow_index();
        let mut fragment = ViewFragment { index, state: None, reports: reports.clone() };
        match self.start(worker, reports.clone()) {
            Ok(state) => fragment.state = Some(state),
            Err(error) => reports(ViewReport::Failed(error)),
        }
        Box::new(fragment)
    }
}

struct ViewFragment {
    /// Among the worker's dataflows.
    index: usize,
    /// `None` if it could not be built.
    state: Option<ViewWorker>,
    reports: Reports<ViewReport>,
}

impl Fragment<ViewCommand> for ViewFragment {
    fn receive(&mut self, command: ViewCommand) {
        match (&mut self.state, command) {
            (Some(state), ViewCommand::Taken) => state.untaken -= 1,
            (Some(state), command) => state.commands.push_back(command),
            (None, _) => {}
        }
    }

    fn poll(&mut self) -> FragmentState {
        let polled = self.state.as_mut().map_or(Ok(FragmentState::Idle), ViewWorker::poll);
        polled.unwrap_or_else(|error| {
            (self.reports)(ViewReport::Failed(error));
            // Its inputs stay open, so that no other worker takes the step for complete.
            if let Some(state) = &mut self.state {
                state.has_failed = true;
            }
            FragmentState::Idle
        })
    }

    fn close(self: Box<Self>, worker: &mut Worker) {
        worker.drop_dataflow(self.index);
    }
}

/// One worker's share of a view.
struct ViewWorker {
    /// Its number, and how many there are.
    place: (usize, usize),
    context: OperatorContext,
    inputs: Vec<Handle>,
    stored: Handle,
    probe: ProbeHandle<Step>,
    sink: Sink,
    remembered: Vec<Remembered>,
    commands: VecDeque<ViewCommand>,
    reports: Reports<ViewReport>,
    budget: Arc<Budget>,
    held: Reservation,
    held_bytes: usize,
    step: Step,
    is_sealed: bool,
    has_failed: bool,
    /// What is left to give of a step that is complete.
    result: Option<StepChanges>,
    /// The batches of it that the view has yet to take.
    untaken: usize,
}

impl ViewWorker {
    fn poll(&mut self) -> Result<FragmentState> {
        if self.has_failed {
            self.commands.clear();
            return Ok(FragmentState::Idle);
        }
        self.context.check()?;
        if self.result.is_some() {
            return self.give();
        }
        self.account()?;
        if let Some(command) = self.commands.pop_front() {
            self.apply(command)?;
            return Ok(FragmentState::Busy);
        }
        if self.is_sealed && !self.probe.less_than(&self.step) {
            self.is_sealed = false;
            self.result = Some(self.sink.finish()?);
            return Ok(FragmentState::Busy);
        }
        Ok(if self.is_sealed { FragmentState::Waiting } else { FragmentState::Idle })
    }

    fn apply(&mut self, command: ViewCommand) -> Result<()> {
        match command {
            ViewCommand::Changes(input, arrival) => {
                let mut deltas = self.remembered[input].apply(&arrival, self.place, self.step == 0)?;
                self.inputs[input].send_batch(&mut deltas);
            }
            ViewCommand::Append(input, rows) => self.inputs[input].send_batch(&mut vec![Delta::uniform(rows, 1)]),
            ViewCommand::Stored(rows) => self.stored.send_batch(&mut vec![Delta::uniform(rows, -1)]),
            ViewCommand::Seal => {
                self.step += 1;
                self.is_sealed = true;
                for input in self.inputs.iter_mut().chain([&mut self.stored]) {
                    input.advance_to(self.step);
                }
                return Ok(());
            }
            ViewCommand::Taken => return Ok(()),
        }
        (self.reports)(ViewReport::Taken(self.place.0));
        Ok(())
    }

    /// Gives the next batch of the step's result, if the view has room for it.
    fn give(&mut self) -> Result<FragmentState> {
        let Some(result) = self.result.as_mut().filter(|_| self.untaken < QUEUED) else {
            return Ok(FragmentState::Idle);
        };
        if let Some(changes) = result.next_batch()? {
            self.untaken += 1;
            (self.reports)(ViewReport::Changes(self.place.0, changes));
            return Ok(FragmentState::Busy);
        }
        let (difference, duplicate) = (result.difference, result.duplicate.take());
        self.result = None;
        self.held_bytes = self.state_bytes();
        self.held.resize(self.held_bytes);
        let faults = self.context.take_faults();
        (self.reports)(ViewReport::Done(StepResult { difference, faults, duplicate, state_bytes: self.held_bytes }));
        Ok(FragmentState::Idle)
    }

    fn state_bytes(&self) -> usize {
        self.context.state_bytes() + self.remembered.iter().map(Remembered::bytes).sum::<usize>()
    }

    /// Only state that has just grown is blamed for the budget.
    fn account(&mut self) -> Result<()> {
        let bytes = self.state_bytes();
        self.held.resize(bytes);
        let before = std::mem::replace(&mut self.held_bytes, bytes);
        if bytes <= before || self.budget.index_fits() {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the state of its query has outgrown `runtime.memory` ({} MiB), at {} MiB on one worker; \
             raise that, or select fewer rows or columns",
            self.budget.limit() >> 20,
            bytes >> 20
        )))
    }
}

impl ViewDataflow {
    fn start(&self, worker: &mut Worker, reports: Reports<ViewReport>) -> Result<ViewWorker> {
        let context = OperatorContext::default();
        let probe = ProbeHandle::new();
        let mut inputs: Vec<_> = self.program.inputs.iter().map(|_| Handle::new()).collect();
        let mut stored = Handle::new();
        let sink = worker.dataflow(|scope| -> Result<Sink> {
            let result = self.render(&context, scope, &mut inputs)?;
            let (sink, progress) = Sink::new(&context, &self.shape, result, stored.to_stream(scope))?;
            progress.probe_with(&probe);
            Ok(sink)
        })?;
        Ok(ViewWorker {
            place: (worker.index(), worker.peers()),
            remembered: self
                .program
                .inputs
                .iter()
                .map(|input| Remembered::new(&input.columns))
                .collect::<Result<_>>()?,
            commands: VecDeque::new(),
            budget: self.budget.clone(),
            held: self.budget.reserve(MemoryUse::Index, 0),
            held_bytes: 0,
            step: 0,
            is_sealed: false,
            has_failed: false,
            result: None,
            untaken: 0,
            context,
            inputs,
            stored,
            probe,
            sink,
            reports,
        })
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
        let (scalars, columns) = (to_table(&self.program, &self.shape.columns)?, self.shape.columns.clone());
        Ok(context.map(result, "Conform", move |_, delta, faults| delta.project(&scalars, &columns, faults)))
    }
}

//! One worker of a view: builds the graph's dataflow, and does as the view tells it.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::{Concat, Concatenate, Probe, ToStream};
use timely::dataflow::{InputHandle, ProbeHandle, Scope};
use timely::scheduling::Activator;
use timely::worker::Worker;

use super::context::{Deltas, OperatorContext, Step};
use super::coverage::{Coverage, StepTime};
use super::delta::{Delta, Faults};
use super::sink::{Difference, ResultLayout, Sink, StepChanges};
use super::{QUEUED, accumulate, aggregate, input, join, mark, row_ids, to_table, top, unnest, window};
use crate::base::change::ChangeBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::Role;
use crate::dataflow::{Budget, Context, Dataflow, Fragment, FragmentState, Reports, wire};
use crate::hudi::schema::conform;
use crate::sql::plan::{PlanOperator, Program, Recipe, ResultTime, TimeColumn};
use crate::state::{RunPart, RunSlice, RunStore, StateKind};
use crate::storage::Storage;

/// From a view to one of its workers.
#[derive(Serialize, Deserialize)]
pub enum ViewCommand {
    Changes(usize, ChangeBatch),
    /// New rows of an input whose rows need not be remembered.
    Append(usize, #[serde(with = "crate::base::encoding::batch")] RecordBatch),
    Stored(#[serde(with = "crate::base::encoding::batch")] RecordBatch),
    /// For every worker, before a step's changes.
    Cover(Coverage),
    /// For every worker: the step has all its changes.
    Seal(StepTime),
    /// For every worker, between two steps: make the state durable.
    Snapshot,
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
    /// The worker's runs of each table, which are in the lake.
    Snapshot(Result<Vec<Vec<RunPart>>>),
    Failed(Error),
}

/// What a step has come to on one worker.
#[derive(Serialize, Deserialize)]
pub struct StepResult {
    pub difference: Difference,
    pub faults: Faults,
    pub duplicate: Option<String>,
    pub state_bytes: u64,
}

type Handle<T> = InputHandle<Step, CapacityContainerBuilder<Vec<T>>>;

/// Where one of the query's inputs enters.
struct InputHandles {
    /// Rows that are new.
    rows: Handle<Delta>,
    /// Changes, whose rows are remembered.
    changes: Handle<ChangeBatch>,
}

/// A query, as the pool builds it.
pub struct ViewDataflow {
    pub(super) program: Arc<Program>,
    pub(super) shape: ResultLayout,
    pub(super) budget: Arc<Budget>,
    pub(super) store: Arc<RunStore>,
    /// The runs of each table of the snapshot that it begins with.
    pub(super) restored: Option<Vec<Vec<RunPart>>>,
}

impl Dataflow for ViewDataflow {
    type Command = ViewCommand;
    type Report = ViewReport;
    type Shared = ();

    const ROLE: Role = Role::Query;

    fn encode(&self) -> Result<Vec<u8>> {
        wire::encode(&(&self.program.recipe, &self.shape, &self.store.table, &self.restored))
    }

    fn decode(bytes: &[u8], context: &Context) -> Result<Self> {
        let (recipe, shape, table, restored): (Recipe, _, Option<Storage>, Option<Vec<Vec<RunPart>>>) =
            wire::decode(bytes)?;
        let store = RunStore::new(&context.budget.state, StateKind::Query, table.as_ref(), &Arc::default());
        store.clear_cache(restored.iter().flatten().flatten().map(|part| part.run.id));
        let program = recipe.plan()?.into();
        Ok(Self { program, shape, budget: context.budget.clone(), store, restored })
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
        if let Some(state) = &self.state {
            state.store.close();
        }
        worker.drop_dataflow(self.index);
    }
}

/// One worker's share of a view.
struct ViewWorker {
    worker: usize,
    program: Arc<Program>,
    store: Arc<RunStore>,
    context: OperatorContext,
    /// Has the worker look at its views again.
    activator: Activator,
    inputs: Vec<InputHandles>,
    stored: Handle<Delta>,
    probe: ProbeHandle<Step>,
    sink: Sink,
    commands: VecDeque<ViewCommand>,
    reports: Reports<ViewReport>,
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
        self.store.memory.make_room();
        if self.result.is_some() {
            return self.give();
        }
        if !self.commands.is_empty() && !self.context.has_room(&self.activator) {
            return Ok(FragmentState::Waiting);
        }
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
            ViewCommand::Changes(input, changes) => {
                if self.context.is_first(self.step) {
                    let rows = conform(&changes.rows, &self.program.inputs[input].columns)?;
                    self.inputs[input].rows.send_batch(&mut vec![Delta::uniform(rows, 1)]);
                }
                self.inputs[input].changes.send_batch(&mut vec![changes]);
            }
            ViewCommand::Append(input, rows) => self.inputs[input].rows.send_batch(&mut vec![Delta::uniform(rows, 1)]),
            ViewCommand::Stored(rows) => self.stored.send_batch(&mut vec![Delta::uniform(rows, -1)]),
            ViewCommand::Cover(coverage) => {
                *self.context.coverage() = coverage;
                return Ok(());
            }
            ViewCommand::Seal(time) => {
                self.context.enter(time)?;
                self.step += 1;
                self.is_sealed = true;
                self.stored.advance_to(self.step);
                for InputHandles { rows, changes } in &mut self.inputs {
                    rows.advance_to(self.step);
                    changes.advance_to(self.step);
                }
                return Ok(());
            }
            ViewCommand::Snapshot => return self.snapshot(),
            ViewCommand::Taken => return Ok(()),
        }
        (self.reports)(ViewReport::Taken(self.worker));
        Ok(())
    }

    /// Runs never change, so they are written while the next steps go on.
    fn snapshot(&self) -> Result<()> {
        let (tables, reports) = (self.context.snapshot()?, self.reports.clone());
        self.store.memory.spawn(move || {
            let publish = |runs: &Vec<RunSlice>| runs.iter().map(RunSlice::publish).collect();
            reports(ViewReport::Snapshot(tables.iter().map(publish).collect()));
        });
        Ok(())
    }

    /// Gives the next batches of the step's result, if the view has room for them.
    fn give(&mut self) -> Result<FragmentState> {
        let Some(result) = self.result.as_mut().filter(|_| self.untaken < QUEUED) else {
            return Ok(FragmentState::Idle);
        };
        if !result.is_done() {
            for changes in result.next_batches()? {
                self.untaken += 1;
                (self.reports)(ViewReport::Changes(self.worker, changes));
            }
            return Ok(FragmentState::Busy);
        }
        let (difference, duplicate) = (result.difference, result.duplicate.take());
        self.result = None;
        let (faults, state_bytes) = (self.context.take_faults(), self.context.state_bytes());
        (self.reports)(ViewReport::Done(StepResult { difference, faults, duplicate, state_bytes }));
        Ok(FragmentState::Idle)
    }
}

impl ViewDataflow {
    fn start(&self, worker: &mut Worker, reports: Reports<ViewReport>) -> Result<ViewWorker> {
        let place = (worker.index(), worker.peers());
        let context = OperatorContext::new(place, &self.budget, self.store.clone(), self.restored.clone());
        let probe = ProbeHandle::new();
        let handles = |_| InputHandles { rows: Handle::new(), changes: Handle::new() };
        let mut inputs: Vec<_> = self.program.inputs.iter().map(handles).collect();
        let mut stored = Handle::new();
        let (sink, activator) = worker.dataflow(|scope| -> Result<_> {
            let result = self.render(&context, scope, &mut inputs)?;
            let [result, stored] = [result, stored.to_stream(scope)].map(|rows| self.own_rows(&context, rows));
            let (sink, progress) = Sink::new(&context, &self.shape, result, stored)?;
            progress.probe_with(&probe);
            Ok((sink, scope.activator_for(scope.addr())))
        })?;
        Ok(ViewWorker {
            worker: worker.index(),
            program: self.program.clone(),
            store: self.store.clone(),
            commands: VecDeque::new(),
            step: 0,
            is_sealed: false,
            has_failed: false,
            result: None,
            untaken: 0,
            context,
            activator,
            inputs,
            stored,
            probe,
            sink,
            reports,
        })
    }

    /// Of rows in the table's columns, those of the event times that the view is to give.
    fn own_rows<'scope>(&self, context: &OperatorContext, rows: Deltas<'scope>) -> Deltas<'scope> {
        let in_table = |time: &ResultTime| {
            Some(TimeColumn { column: self.shape.columns.index_of(&time.name).ok()?, ..time.column })
        };
        let (Some(column), own) = (self.program.time.as_ref().and_then(in_table), context.clone()) else { return rows };
        context.map(rows, "OwnRows", move |delta, _| Ok(vec![own.coverage().own_rows(delta, column)?]))
    }

    /// Returns the result in the table's columns.
    fn render<'scope>(
        &self,
        context: &OperatorContext,
        scope: Scope<'scope, Step>,
        inputs: &mut [InputHandles],
    ) -> Result<Deltas<'scope>> {
        let (nodes, mut streams) = (&self.program.graph.nodes, Vec::<Deltas>::new());
        let mut entering = Vec::new();
        for (InputHandles { rows, changes }, input) in inputs.iter_mut().zip(&self.program.inputs) {
            let remembered = input::remembered(context, changes.to_stream(scope), &input.columns)?;
            entering.push(rows.to_stream(scope).concat(remembered));
        }
        for node in nodes {
            let (input, schema) = (|id: &usize| (streams[*id].clone(), &nodes[*id].schema), node.schema.clone());
            let stream = match &node.operator {
                PlanOperator::Input(at) => entering[*at].clone(),
                PlanOperator::Constant(rows) => (scope.index() == 0 && context.is_first(0))
                    .then(|| Delta::uniform(rows.clone(), 1))
                    .to_stream(scope),
                PlanOperator::Project(of, scalars) => {
                    let scalars = scalars.clone();
                    context.map(input(of).0, "Project", move |delta, faults| delta.project(&scalars, &schema, faults))
                }
                PlanOperator::Filter(of, condition) => {
                    let condition = condition.clone();
                    context.map(input(of).0, "Filter", move |delta, faults| delta.filter(&condition, faults))
                }
                PlanOperator::Union(sides) => scope.concatenate(sides.iter().map(|side| input(side).0)),
                PlanOperator::Join(on) => join::join(context, on, on.sides.each_ref().map(input), &schema)?,
                PlanOperator::Mark { rows, matched, unknown } => mark::mark(
                    context,
                    [rows, matched].into_iter().chain(unknown).map(|id| input(id).0).collect(),
                    &schema,
                )?,
                PlanOperator::Aggregate { input: of, aggregates, is_total } => {
                    aggregate::aggregate(context, input(of), aggregates, *is_total, &schema)?
                }
                PlanOperator::Top(first) => top::top(context, first, input(&first.rows.input), &schema)?,
                PlanOperator::Window(over) => {
                    window::window(context, over, input(&over.rows.input), &schema, self.budget.limit())?
                }
                PlanOperator::Accumulate(each) => {
                    accumulate::accumulate(context, each, input(&each.rows.input), &schema, self.budget.limit())?
                }
                PlanOperator::Unnest(of, plan) => unnest::unnest(context, plan, input(of), &schema),
                PlanOperator::Complete(of, columns) => {
                    let (own, columns) = (context.clone(), columns.clone());
                    context.map(input(of).0, "Complete", move |delta, _| {
                        Ok(vec![own.coverage().complete_rows(delta, &columns)?])
                    })
                }
                PlanOperator::RowIds(of) => row_ids::row_ids(context, input(of), &schema)?,
            };
            streams.push(stream);
        }
        let result = streams.pop().ok_or_else(|| Error::internal("a query has no operator"))?;
        let (scalars, columns) = (to_table(&self.program, &self.shape.columns)?, self.shape.columns.clone());
        Ok(context.map(result, "Conform", move |delta, faults| delta.project(&scalars, &columns, faults)))
    }
}

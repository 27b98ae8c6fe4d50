//! The operator that runs the services' tasks: one at a time of each service, on each worker.

use std::collections::VecDeque;

use super::{ServiceKind, ServiceTask, TaskLimits, TaskOutput};
use crate::base::error::{Error, Result};
use crate::dataflow::wire::message;
use crate::dataflow::{Context, Flow, Operator, TaskPool, Tasks};

/// A task's table, its service, and what came of it.
pub type ServiceResult = (u64, ServiceKind, Result<TaskOutput>);

message!((u64, ServiceTask));
message!(ServiceResult);

/// The tasks of one service on one worker, each with its table's id.
struct TaskQueue {
    waiting: VecDeque<(u64, ServiceTask)>,
    started: Tasks<u64, TaskOutput>,
}

impl TaskQueue {
    fn start_next(&mut self, context: &Context) {
        if self.started.running() > 0 {
            return;
        }
        let Some((table, task)) = self.waiting.pop_front() else { return };
        let context = context.clone();
        self.started.spawn(table, move || {
            let limits = TaskLimits::new(context.stop.clone(), context.budget.limit());
            let _held = context.budget.reserve_for_service(task.bytes(&limits));
            if context.stop.is_raised() {
                return Err(Error::Refused("the job is stopping".into()));
            }
            task.run(&limits)
        });
    }
}

/// Tasks carry their table's id. Results go to the worker `coordinator`.
///
/// All services share the operator, as each stage has a chain of its own, and each operator takes memory.
pub fn table_services<'scope>(
    planned: Flow<'scope, (u64, ServiceTask)>,
    context: &Context,
    coordinator: usize,
) -> Flow<'scope, ServiceResult> {
    // Handing out tasks counts as the coordinator's time, and running one as its service's.
    let mut operator = Operator::new("Coordinator", planned.scope(), context);
    let mut input = operator.input(planned);
    let (mut output, results) = operator.output();
    let mut queues = ServiceKind::ALL.map(|kind| {
        let stopwatch = context.meter.stopwatch(&format!("{kind:?}"));
        TaskQueue { waiting: VecDeque::new(), started: Tasks::new(&operator, TaskPool::Service).timed_by(stopwatch) }
    });
    let context = context.clone();
    operator.build(move || {
        for (_, (table, task)) in input.receive() {
            queues[task.service() as usize].waiting.push_back((table, task));
        }
        for (kind, queue) in ServiceKind::ALL.into_iter().zip(&mut queues) {
            for (table, result) in queue.started.results() {
                output.send(0, coordinator, (table, kind, result));
            }
            queue.start_next(&context);
        }
        if input.frontier().is_none() && queues.iter().all(|queue| queue.started.running() == 0) {
            output.advance(None);
        }
    });
    results
}

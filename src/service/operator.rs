//! The operator that runs a service's jobs, one at a time on each worker.

use std::collections::VecDeque;

use super::{Service, ServiceTask, TaskOutput};
use crate::base::error::{Error, Result};
use crate::dataflow::wire::message;
use crate::dataflow::{Context, Flow, MemoryUse, Operator, Tasks};

message!((usize, ServiceTask));
message!((usize, Result<TaskOutput>));

/// Jobs and results carry their table's number. Results go to the worker `coordinator`.
pub fn service<'scope>(
    kind: Service,
    jobs: Flow<'scope, (usize, ServiceTask)>,
    context: &Context,
    coordinator: usize,
) -> Flow<'scope, (usize, Result<TaskOutput>)> {
    let mut operator = Operator::new(&format!("{kind:?}"), jobs.scope(), context);
    let mut input = operator.input(jobs);
    let (mut output, results) = operator.output();
    let (mut tasks, context) = (Tasks::new(&operator, context), context.clone());
    let mut queue = VecDeque::new();
    operator.build(move || {
        queue.extend(input.receive().into_iter().map(|(_, job)| job));
        for result in tasks.results() {
            output.send(0, coordinator, result);
        }
        if tasks.running() == 0
            && let Some((table, job)) = queue.pop_front()
        {
            let context = context.clone();
            tasks.spawn(table, move || {
                if context.stop.is_raised() {
                    return Err(Error::Refused("the job is stopping".into()));
                }
                let _held = context.budget.reserve(MemoryUse::Merge, job.bytes());
                job.run()
            });
        }
        if input.frontier().is_none() && tasks.running() == 0 {
            output.advance(None);
        }
    });
    results
}

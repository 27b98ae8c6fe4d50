//! The coordinator operator: routes reports and service results to each table's coordinator, and their
//! coordinator events and jobs to the workers. It does its work on one worker.

use std::time::{Duration, Instant};

use super::held::Held;
use super::messages::{CoordinatorEvent, Halt, TableId, WriterEvent};
use super::table_coordinator::{Outbox, TableCoordinator};
use crate::base::error::{Error, Result};
use crate::dataflow::{Context, Flow, Operator, Scope, Tasks, earliest};
use crate::service::{Service, ServiceTask, TaskOutput};

/// How often a quiet table looks for requests and for services that have come due.
const TICK: Duration = Duration::from_millis(500);

type Results<'scope> = Flow<'scope, (TableId, Result<TaskOutput>)>;

/// Returns the coordinator events, and the jobs of each service in the order of `results`.
pub fn coordinator<'scope>(
    scope: Scope<'scope>,
    reports: [Flow<'scope, WriterEvent>; 3],
    results: impl Iterator<Item = (Service, Results<'scope>)>,
    context: &Context,
    held: Vec<Held>,
) -> (Flow<'scope, CoordinatorEvent>, Vec<Flow<'scope, (TableId, ServiceTask)>>) {
    let mut operator = Operator::new("Coordinator", scope, context);
    let mut reports = reports.map(|flow| operator.input(flow));
    let mut results: Vec<_> = results.map(|(service, flow)| (service, operator.input(flow))).collect();
    let (mut coordinator_events, announced) = operator.output();
    let (mut jobs, job_flows): (Vec<_>, Vec<_>) = results.iter().map(|_| operator.output()).unzip();
    let (mut steps, activator) = (Tasks::<TableId, _>::new(&operator, context), operator.activator());
    let mut tables: Vec<_> =
        held.into_iter().enumerate().map(|(id, held)| TableCoordinator::new(id, held, context.stop.clone())).collect();
    let (workers, mut jobs_sent, mut settled, mut next_tick) = (scope.peers(), 0, 0, Instant::now());
    let own_workers = context.workers;
    let context = context.clone();
    operator.build(move || {
        if tables.is_empty() {
            coordinator_events.advance(None);
            return jobs.iter_mut().for_each(|jobs| jobs.advance(None));
        }
        let mut outbox = Outbox::default();
        for (checkpoint, report) in reports.iter_mut().flat_map(|input| input.receive()) {
            if let WriterEvent::Failed(_, Halt::Reload(why)) = &report {
                context.interrupt(Error::Changed(why.clone()));
            }
            tables[report.table()].hear(checkpoint, report, &mut outbox);
        }
        for (service, input) in &mut results {
            input.receive().into_iter().for_each(|(_, (table, result))| tables[table].hear_result(*service, result));
        }
        for (table, outcome) in steps.results() {
            tables[table].take_outcome(outcome, &mut outbox);
        }
        if Instant::now() >= next_tick {
            next_tick = Instant::now() + TICK;
            activator.activate_after(TICK);
            tables.iter_mut().for_each(TableCoordinator::tick);
        }

        let frontier = earliest(reports.iter().map(|input| input.frontier()));
        // Bad records are committed first: a crash then repeats them, and their table drops repeats.
        let mut behind_rejects = frontier;
        if let Some((rejects, others)) = tables.split_last_mut().filter(|(last, _)| last.holds_rejects()) {
            behind_rejects = earliest([frontier, rejects.oldest_open()]);
            if let Some((checkpoint, reason)) = rejects.failure() {
                let halt = Halt::Failure(format!("its bad records cannot be set aside: {reason}"));
                for (id, table) in others.iter_mut().enumerate() {
                    table.hear(checkpoint, WriterEvent::Failed(id, halt.clone()), &mut outbox);
                }
            }
        }
        for (id, table) in tables.iter_mut().enumerate() {
            if let Some(step) = table.next_step(if table.holds_rejects() { frontier } else { behind_rejects }) {
                steps.spawn(id, step);
            }
        }
        if let Some(oldest) = earliest(tables.iter().map(TableCoordinator::oldest_open).chain([frontier]))
            .filter(|oldest| *oldest > settled)
        {
            settled = oldest;
            outbox.coordinator_events.push(CoordinatorEvent::Settled(settled));
        }
        outbox
            .coordinator_events
            .into_iter()
            .for_each(|coordinator_event| coordinator_events.broadcast(0, coordinator_event));
        for (table, job) in outbox.jobs {
            jobs_sent += 1;
            let workers = if job.service() == Service::Compactor { workers } else { own_workers };
            jobs[job.service() as usize].send(0, jobs_sent % workers, (table, job));
        }
        if frontier.is_none() && tables.iter().all(TableCoordinator::is_finished) {
            tables.clear();
            activator.activate();
        }
    });
    (announced, job_flows)
}

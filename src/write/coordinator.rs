//! The coordinator operator: routes reports and service results to each table's coordinator, and their events and
//! tasks to the workers. It does its work on the leader.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::OpenTable;
use super::index_snapshots::IndexPart;
use super::messages::{CoordinatorEvent, TableId, WriterEvent};
use super::table_coordinator::{Outbox, TableCoordinator};
use super::view_changes::KnownViews;
use crate::base::error::{Error, Result};
use crate::base::signal::EventSender;
use crate::dataflow::{
    Checkpoint, Context, Flow, Frontier, Operator, OperatorOutput, OperatorReceiver, Scope, TaskPool, Tasks, earliest,
};
use crate::hudi::table::Table;
use crate::service::{ServiceKind, ServiceResult, ServiceTask};

/// Tables whose services come due within this time are planned together.
const TICK: Duration = Duration::from_millis(100);

/// From whoever drives a chain to its coordinator.
pub enum CoordinatorCommand {
    /// It comes before the table's first rows.
    Attach(Arc<OpenTable>),
    Detach(TableId, Detachment),
    /// A request may be waiting in the table's mailbox.
    Look(TableId),
}

/// When a table leaves its chain.
#[derive(Clone, Copy)]
pub struct Detachment {
    /// No later checkpoint concerns it.
    pub after: Checkpoint,
    /// Its source has ended, so the services that are due run first.
    pub finishes_services: bool,
}

/// From a chain to whoever drives it.
pub enum ChainEvent {
    /// Every table is done with the checkpoints before this one.
    Committed(Checkpoint),
    /// The table takes nothing from this checkpoint on.
    Stopped(TableId, Checkpoint, Error),
    /// The table is like this after that checkpoint, or after a command if there is none.
    Snapshot(TableId, Option<Checkpoint>, Arc<Table>),
    /// A command waits until the table has detached.
    MustDetach(TableId),
    /// The chain is done with the table.
    Detached(TableId),
    /// A chunk has shown that the source has other tables or columns than were planned.
    SchemaChanged(String),
    /// The chain has ended, or its workers have.
    Closed,
}

/// The coordinator's side of the two channels. The chain ends once the other side is dropped and no table is attached.
pub struct CoordinatorLink {
    pub commands: OperatorReceiver<CoordinatorCommand>,
    pub events: EventSender<ChainEvent>,
    /// Its tables are only loaded here, and run their services afterwards.
    pub is_load: bool,
}

impl Drop for CoordinatorLink {
    fn drop(&mut self) {
        self.events.send(ChainEvent::Closed);
    }
}

/// Returns the events for the workers, and the tasks of the services.
pub fn coordinator<'scope>(
    scope: Scope<'scope>,
    reports: [Flow<'scope, WriterEvent>; 3],
    index_parts: Flow<'scope, (TableId, Result<IndexPart>)>,
    results: Flow<'scope, ServiceResult>,
    context: &Context,
    mut link: Option<CoordinatorLink>,
) -> (Flow<'scope, CoordinatorEvent>, Flow<'scope, (TableId, ServiceTask)>) {
    let mut operator = Operator::new("Coordinator", scope, context);
    let mut reports = reports.map(|flow| operator.input(flow));
    let mut index_parts = operator.input(index_parts);
    let mut results = operator.input(results);
    let (mut events, announced) = operator.output();
    let (mut tasks, planned) = operator.output();
    let mut steps = Tasks::<TableId, _>::new(&operator, TaskPool::Write);
    let activator = operator.activator();
    if let Some(link) = &link {
        link.commands.bind(&operator);
    }
    let (all_workers, context) = (scope.peers(), context.clone());
    let mut tables = BTreeMap::<TableId, TableCoordinator>::new();
    let mut sent_views = KnownViews::default();
    let (mut tasks_sent, mut committed, mut alarm) = (0, 0, None::<Instant>);
    operator.build(move || {
        let Some(CoordinatorLink { commands, events: driver, is_load }) = &link else {
            events.advance(None);
            return tasks.advance(None);
        };
        let mut outbox = Outbox::default();
        let (commands, is_open) = commands.receive();
        for command in commands {
            match command {
                CoordinatorCommand::Attach(table) => {
                    tables.insert(table.id, TableCoordinator::new(table, context.stop.clone(), !is_load, all_workers));
                }
                CoordinatorCommand::Detach(id, when) if let Some(table) = tables.get_mut(&id) => table.detach(when),
                CoordinatorCommand::Look(id) if let Some(table) = tables.get_mut(&id) => table.look(),
                _ => {}
            }
        }
        for (checkpoint, report) in reports.iter_mut().flat_map(|input| input.receive()) {
            if let Some(table) = tables.get_mut(&report.table()) {
                table.hear(checkpoint, report, &mut outbox);
            }
        }
        for (_, (id, kind, result)) in results.receive() {
            if let Some(table) = tables.get_mut(&id) {
                table.hear_result(kind, result);
            }
        }
        for (_, (id, part)) in index_parts.receive() {
            if let Some(table) = tables.get_mut(&id) {
                table.hear_index_part(part);
            }
        }
        for (id, outcome) in steps.results() {
            if let Some(table) = tables.get_mut(&id) {
                table.take_outcome(outcome, &mut outbox);
            }
        }

        let frontier = earliest(reports.iter().map(|input| input.frontier()));
        let behind_rejects = follow_rejects(&mut tables, frontier, &mut outbox);
        let is_alone = *is_load || tables.values().filter(|table| !table.holds_rejects()).count() == 1;
        let now = Instant::now();
        for (id, table) in &mut tables {
            let step = match table.holds_rejects() {
                // The others cannot go on without it, so it never detaches for a command.
                true => table.next_step(frontier, true, now),
                false => table.next_step(behind_rejects, is_alone, now),
            };
            if let Some(step) = step {
                steps.spawn(*id, step);
            }
        }
        let oldest = earliest(tables.values().map(TableCoordinator::oldest_open).chain([frontier]));
        if let Some(oldest) = oldest.filter(|oldest| *oldest > committed) {
            committed = oldest;
            outbox.chain_events.push(ChainEvent::Committed(committed));
        }
        for (id, table) in tables.extract_if(.., |_, table| table.has_detached(frontier)) {
            drop(table);
            sent_views.retain(|other| other != id);
            outbox.chain_events.push(ChainEvent::Detached(id));
        }

        for event in outbox.events {
            announce(event, &mut events, context.workers..all_workers, &mut sent_views);
        }
        for (id, task) in outbox.tasks {
            tasks_sent += 1;
            let workers = if task.service() == ServiceKind::Compactor { all_workers } else { context.workers };
            tasks.send(0, tasks_sent % workers, (id, task));
        }
        for event in outbox.chain_events {
            driver.send(event);
        }
        let due = tables.values().filter_map(|table| table.plans_at()).filter(|at| *at > now).min();
        if let Some(due) = due.filter(|due| alarm.is_none_or(|set| set <= now || *due + TICK < set)) {
            alarm = Some(due.max(now + TICK));
            activator.activate_after(TICK.max(due - now));
        }
        if !is_open && frontier.is_none() && tables.is_empty() {
            link = None;
            activator.activate();
        }
    });
    (announced, planned)
}

/// Sends an event to all workers. The `remote` ones, which come last, get the changes of a file view in its place.
fn announce(
    event: CoordinatorEvent,
    events: &mut OperatorOutput<CoordinatorEvent>,
    remote: Range<usize>,
    sent_views: &mut KnownViews,
) {
    let (CoordinatorEvent::Opened(table, checkpoint, writer), false) = (&event, remote.is_empty()) else {
        return events.broadcast(0, event);
    };
    let changes = sent_views.advance(*table, &writer.view);
    let without_view = writer.with_view(Arc::default());
    for worker in 0..remote.start {
        events.send(0, worker, event.clone());
    }
    for worker in remote {
        let event = CoordinatorEvent::OpenedWithChanges(*table, *checkpoint, without_view.clone(), changes.clone());
        events.send(0, worker, event);
    }
}

/// Bad records are committed first: a crash then repeats them, and their table drops repeats. So the other tables stop
/// with the rejects table. Returns the frontier for them.
fn follow_rejects(
    tables: &mut BTreeMap<TableId, TableCoordinator>,
    frontier: Frontier,
    outbox: &mut Outbox,
) -> Frontier {
    let Some(rejects) = tables.values().find(|table| table.holds_rejects()) else { return frontier };
    let behind_rejects = earliest([frontier, rejects.oldest_open()]);
    if let Some((checkpoint, error)) = rejects.failure() {
        let error = if error.is_interruption() { error } else { error.within("its bad records cannot be set aside") };
        for (id, table) in tables.iter_mut().filter(|(_, table)| table.takes_part_in(checkpoint)) {
            table.hear(checkpoint, WriterEvent::Failed(*id, error.clone()), outbox);
        }
    }
    behind_rejects
}

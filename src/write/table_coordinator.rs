//! One table's coordinator: gathers the reports of each checkpoint, and takes one step at a time.
//!
//! Invariant: an instant completes only after the barrier of its checkpoint, when every stream writer has
//! reported, and the source position is in that same commit. A restart finds both or neither.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::coordinator::{ChainEvent, Detachment};
use super::index_snapshots::IndexPart;
use super::messages::{CoordinatorEvent, TableId, WriterEvent};
use super::open_table::{Barrier, OpenTable, StepOutcome, Upkeep};
use super::truncate::Written;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::retry;
use crate::base::signal::Flag;
use crate::dataflow::{Checkpoint, Frontier, earliest};
use crate::hudi::data_writer::DataWriter;
use crate::service::{ServiceKind, ServiceTask, TaskOutput};

/// How often services are planned while nothing is committed.
const PLANNING_PERIOD: Duration = Duration::from_secs(10);
/// A job that has read its whole source gives a failing service this many tries.
const TRIES_AT_THE_END: u32 = 3;

/// What the tables' coordinators have to send.
#[derive(Default)]
pub struct Outbox {
    pub events: Vec<CoordinatorEvent>,
    pub tasks: Vec<(TableId, ServiceTask)>,
    pub chain_events: Vec<ChainEvent>,
}

#[derive(Default)]
struct OpenCheckpoint {
    is_wanted: bool,
    writer: Option<DataWriter>,
    written: Written,
    barrier: Option<Barrier>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Open(Checkpoint),
    Commit(Checkpoint),
    RollBack,
    FinishTasks,
    RequestLastSnapshot,
    SaveSnapshot,
    BetweenWrites { plans_services: bool },
}

type Work = Box<dyn FnOnce(&OpenTable) -> Result<StepOutcome> + Send>;

/// A table while it is attached to a chain.
pub struct TableCoordinator {
    table: Arc<OpenTable>,
    stop: Flag,
    has_services: bool,
    running: Option<Step>,
    last_step: Option<Step>,
    checkpoints: BTreeMap<Checkpoint, OpenCheckpoint>,
    /// The first checkpoint that will not be committed, and why.
    failure: Option<(Checkpoint, Error)>,
    detachment: Option<Detachment>,
    results: Vec<(ServiceKind, Result<TaskOutput>)>,
    tasks_out: usize,
    /// Set while a snapshot of its index is being taken: the parts that have come, of one for each worker.
    index_parts: Option<Vec<Result<IndexPart>>>,
    /// It is leaving with its source, and has yet to be asked for a last snapshot.
    needs_last_snapshot: bool,
    workers: usize,
    should_plan: bool,
    should_look: bool,
    has_command: bool,
    /// Services are planned then, whether or not anything has happened. After a failure, not before.
    plans_at: Instant,
    service_failures: u32,
    waits_for_retry: bool,
}

impl TableCoordinator {
    /// Unless it `has_services`, it plans only those that a command asks for.
    pub fn new(table: Arc<OpenTable>, stop: Flag, has_services: bool, workers: usize) -> Self {
        Self {
            table,
            stop,
            has_services,
            running: None,
            last_step: None,
            checkpoints: BTreeMap::new(),
            failure: None,
            detachment: None,
            results: Vec::new(),
            tasks_out: 0,
            index_parts: None,
            needs_last_snapshot: false,
            workers,
            should_plan: true,
            should_look: false,
            has_command: false,
            plans_at: Instant::now(),
            service_failures: 0,
            waits_for_retry: false,
        }
    }

    /// Takes in a report of a checkpoint. One from a failed checkpoint, or a later one, is dropped.
    pub fn hear(&mut self, checkpoint: Checkpoint, report: WriterEvent, outbox: &mut Outbox) {
        if self.failure.as_ref().is_some_and(|(failed, _)| checkpoint >= *failed) {
            return;
        }
        let open = self.checkpoints.entry(checkpoint).or_default();
        match report {
            WriterEvent::Barrier(_, positions) => {
                open.barrier.get_or_insert_with(|| Barrier { positions, is_part: false, at: Instant::now() });
            }
            WriterEvent::Precommit(_, positions) => {
                open.barrier = Some(Barrier { positions, is_part: true, at: Instant::now() });
            }
            WriterEvent::Stale(_, changes) => self.table.summary.lock().stale += changes,
            WriterEvent::Written(_, generation, stats) => open.written.add(generation, stats),
            WriterEvent::Truncated(_, generation) => {
                open.written.add(generation, Vec::new());
                // So a load has its instant from the start, whose rollback tells the next that it was interrupted.
                open.is_wanted = true;
            }
            WriterEvent::Failed(_, error) => self.fail(checkpoint, error, outbox),
            WriterEvent::Wants(id) => {
                open.is_wanted = true;
                if let Some(writer) = &open.writer {
                    outbox.events.push(CoordinatorEvent::Opened(id, checkpoint, writer.clone()));
                }
            }
        }
    }

    /// Keeps the result of a service's task for a later step.
    pub fn hear_result(&mut self, kind: ServiceKind, result: Result<TaskOutput>) {
        self.tasks_out -= 1;
        self.results.push((kind, result));
    }

    /// Keeps a worker's part of a snapshot until all have come.
    pub fn hear_index_part(&mut self, part: Result<IndexPart>) {
        self.index_parts.get_or_insert_default().push(part);
    }

    /// Has it look in the table's mailbox between two writes.
    pub fn look(&mut self) {
        self.should_look = true;
    }

    /// Tells it when the table leaves. It stays until it [has detached](Self::has_detached).
    pub fn detach(&mut self, detachment: Detachment) {
        self.detachment = Some(detachment);
        self.should_plan |= detachment.finishes_services;
        self.needs_last_snapshot = detachment.finishes_services && self.has_services;
    }

    /// Whether its table is the source's rejects table.
    pub fn holds_rejects(&self) -> bool {
        self.table.context.spec.holds_rejects
    }

    /// Whether it may have rows of this checkpoint, or of a later one.
    pub fn takes_part_in(&self, checkpoint: Checkpoint) -> bool {
        self.detachment.is_none_or(|detachment| detachment.after >= checkpoint)
    }

    /// The first checkpoint that it could not commit, and why.
    pub fn failure(&self) -> Option<(Checkpoint, Error)> {
        self.failure.clone().filter(|(checkpoint, _)| *checkpoint < Checkpoint::MAX)
    }

    fn fail(&mut self, checkpoint: Checkpoint, error: Error, outbox: &mut Outbox) {
        self.checkpoints.retain(|open, _| *open <= checkpoint);
        if checkpoint < Checkpoint::MAX {
            self.checkpoints.entry(checkpoint).or_default();
        }
        outbox.events.push(CoordinatorEvent::Stopped(self.table.id, checkpoint));
        outbox.chain_events.push(ChainEvent::Stopped(self.table.id, checkpoint, error.clone()));
        self.failure = Some((checkpoint, error));
    }

    /// Takes in the result of the running step. A failure to open or commit a write stops the table.
    pub fn take_outcome(&mut self, outcome: Result<StepOutcome>, outbox: &mut Outbox) {
        let (id, Some(step)) = (self.table.id, self.running.take()) else { return };
        let outcome = match (outcome, step) {
            (Ok(outcome), _) => outcome,
            (Err(error), Step::Open(checkpoint) | Step::Commit(checkpoint)) => {
                if self.failure.as_ref().is_none_or(|(failed, _)| checkpoint < *failed) {
                    self.fail(checkpoint, error, outbox);
                }
                return;
            }
            (Err(error), Step::RollBack) => {
                return log::warn!(
                    "{}: it will roll back later, as this failed: {error}",
                    self.table.context.spec.name
                );
            }
            (Err(error), Step::SaveSnapshot) => {
                let name = &self.table.context.spec.name;
                return log::warn!("{name}: its index has no new snapshot, so a restart would take longer: {error}");
            }
            (Err(error), _) => StepOutcome { service_error: Some(error), ..StepOutcome::default() },
        };
        if let (Step::Open(checkpoint), Some(writer)) = (step, outcome.opened)
            && let Some(open) = self.checkpoints.get_mut(&checkpoint)
        {
            open.writer = Some(writer.clone());
            outbox.events.push(CoordinatorEvent::Opened(id, checkpoint, writer));
        }
        if let Some(snapshot) = outcome.snapshot {
            let checkpoint = if let Step::Commit(checkpoint) = step { Some(checkpoint) } else { None };
            outbox.chain_events.push(ChainEvent::Snapshot(id, checkpoint, snapshot));
        }
        if outcome.must_detach {
            outbox.chain_events.push(ChainEvent::MustDetach(id));
        }
        self.has_command = outcome.has_command.unwrap_or(self.has_command) && !outcome.must_detach;
        self.tasks_out += outcome.tasks.len();
        outbox.tasks.extend(outcome.tasks.into_iter().map(|task| (id, task)));
        if outcome.wants_snapshot {
            self.index_parts = Some(Vec::new());
            outbox.events.push(CoordinatorEvent::Snapshot(id));
        }
        outbox.events.extend(outcome.events);
        match outcome.service_error {
            Some(error) => self.retry_services(error, outbox),
            // Nothing is left to try again.
            None if step == (Step::BetweenWrites { plans_services: true })
                && self.tasks_out + self.results.len() == 0 =>
            {
                self.service_failures = 0
            }
            None => {}
        }
    }

    fn retry_services(&mut self, error: Error, outbox: &mut Outbox) {
        self.should_plan = true;
        if self.stop.is_raised() || (self.waits_for_retry && Instant::now() < self.plans_at) {
            return;
        }
        self.service_failures += 1;
        let is_at_the_end = self.detachment.is_some_and(|detachment| detachment.finishes_services);
        if is_at_the_end && self.service_failures >= TRIES_AT_THE_END && self.failure.is_none() {
            return self.fail(
                Checkpoint::MAX,
                error.within("it has every row, but a table service keeps failing"),
                outbox,
            );
        }
        log::warn!("{}: a table service failed, and will be tried again: {error}", self.table.context.spec.name);
        self.plans_at = Instant::now() + self.table.clock.real(retry::pause_after(self.service_failures));
        self.waits_for_retry = true;
    }

    /// The oldest checkpoint that is neither committed nor given up.
    pub fn oldest_open(&self) -> Frontier {
        match self.running {
            Some(Step::Commit(checkpoint)) => Some(checkpoint),
            _ => self.checkpoints.keys().next().copied(),
        }
    }

    /// When it must next be asked for a step, if nothing happens.
    pub fn plans_at(&self) -> Option<Instant> {
        self.plans_services().then_some(self.plans_at)
    }

    /// Whether the chain is done with it.
    pub fn has_detached(&self, frontier: Frontier) -> bool {
        self.has_finished(frontier) && !self.needs_last_snapshot
    }

    /// Whether its last checkpoint and its services are over.
    fn has_finished(&self, frontier: Frontier) -> bool {
        let is_quiet =
            self.running.is_none() && self.checkpoints.is_empty() && self.tasks_out + self.results.len() == 0;
        let has_passed = self.detachment.is_some_and(|detachment| frontier.is_none_or(|open| detachment.after < open));
        is_quiet && has_passed && self.index_parts.is_none() && !(self.should_plan && self.plans_services())
    }

    fn does_upkeep(&self) -> bool {
        let is_staying = self.detachment.is_none_or(|detachment| detachment.finishes_services);
        is_staying && self.failure.is_none() && !self.stop.is_raised()
    }

    fn plans_services(&self) -> bool {
        self.has_services && self.does_upkeep()
    }

    /// If it `is_alone`, no other table waits for its steps.
    pub fn next_step(
        &mut self,
        frontier: Frontier,
        is_alone: bool,
        now: Instant,
    ) -> Option<impl FnOnce() -> Result<StepOutcome> + Send + use<>> {
        if self.running.is_some() {
            return None;
        }
        let (step, work) = self
            .finish_next(frontier)
            .or_else(|| self.save_snapshot(frontier))
            .or_else(|| self.request_last_snapshot(frontier))
            .or_else(|| self.begin_next(frontier, is_alone, now))?;
        self.running = Some(step);
        self.last_step = Some(step);
        let table = self.table.clone();
        Some(move || work(&table))
    }

    /// Ends a checkpoint whose barrier has come, or else takes in the results of tasks.
    fn finish_next(&mut self, frontier: Frontier) -> Option<(Step, Work)> {
        let has_passed = |checkpoint: Checkpoint| frontier.is_none_or(|open| checkpoint < open);
        if let Some(oldest) = self.checkpoints.first_entry().filter(|oldest| has_passed(*oldest.key())) {
            let (checkpoint, OpenCheckpoint { written, barrier, .. }) = oldest.remove_entry();
            let failure = self.failure.as_ref().filter(|(failed, _)| *failed == checkpoint);
            let Some(barrier) = barrier.filter(|_| failure.is_none()) else {
                let is_stale = failure.is_some_and(|(_, error)| error.kind() == ErrorKind::Stale);
                return Some((Step::RollBack, Box::new(move |table| table.roll_back(is_stale))));
            };
            self.should_plan = true;
            let commit = move |table: &OpenTable| match barrier.is_part {
                true => table.precommit(written, barrier),
                false => table.commit(checkpoint, written, barrier),
            };
            return Some((Step::Commit(checkpoint), Box::new(commit)));
        }
        if self.results.is_empty() {
            return None;
        }
        self.should_plan = true;
        self.should_look |= self.has_command;
        let results = std::mem::take(&mut self.results);
        Some((Step::FinishTasks, Box::new(move |table| table.finish_tasks(results))))
    }

    /// Once every part has come, and the checkpoints that they have are over.
    fn save_snapshot(&mut self, frontier: Frontier) -> Option<(Step, Work)> {
        let open = earliest([frontier, self.oldest_open()]).unwrap_or(Checkpoint::MAX);
        let is_ready = |parts: &mut Vec<Result<IndexPart>>| {
            parts.len() == self.workers && parts.iter().flatten().all(|part| part.before <= open)
        };
        let (parts, are_committed) = (self.index_parts.take_if(is_ready)?, self.failure().is_none());
        // The commits since may be due for another.
        self.should_plan = true;
        Some((Step::SaveSnapshot, Box::new(move |table| table.save_snapshot(parts, are_committed))))
    }

    fn request_last_snapshot(&mut self, frontier: Frontier) -> Option<(Step, Work)> {
        if !self.has_finished(frontier) || !std::mem::take(&mut self.needs_last_snapshot) || self.failure.is_some() {
            return None;
        }
        Some((Step::RequestLastSnapshot, Box::new(OpenTable::request_last_snapshot)))
    }

    /// Opens the next write, or does the upkeep before it.
    fn begin_next(&mut self, frontier: Frontier, is_alone: bool, now: Instant) -> Option<(Step, Work)> {
        let has_failed = |checkpoint| self.failure.as_ref().is_some_and(|(failed, _)| *failed == checkpoint);
        let to_open = self.checkpoints.first_key_value().filter(|(checkpoint, oldest)| {
            oldest.is_wanted && oldest.writer.is_none() && frontier == Some(**checkpoint) && !has_failed(**checkpoint)
        });
        let to_open = to_open.map(|(checkpoint, _)| *checkpoint);
        let is_between_writes = self.checkpoints.values().all(|open| open.writer.is_none());
        let plans_services =
            self.plans_services() && (now >= self.plans_at || (self.should_plan && !self.waits_for_retry));
        // Upkeep gets one turn between two writes, so that a failing service never holds up a commit.
        let has_turn = to_open.is_none() || !matches!(self.last_step, Some(Step::BetweenWrites { .. }));
        if !(is_between_writes && has_turn && self.does_upkeep() && (plans_services || self.should_look)) {
            return Some((Step::Open(to_open?), Box::new(OpenTable::begin_write)));
        }
        if plans_services {
            let intervals =
                [self.table.context.spec.compaction.interval, self.table.view_policy.map(|view| view.interval)];
            let interval = intervals.into_iter().flatten().min().unwrap_or(Duration::MAX);
            self.plans_at = now + PLANNING_PERIOD.min(interval / 2).max(Duration::from_millis(100));
            self.should_plan = false;
            self.waits_for_retry = false;
        }
        let committed = earliest([frontier, self.oldest_open()]).unwrap_or(Checkpoint::MAX);
        let is_last = self.detachment.is_some();
        let upkeep = Upkeep {
            plans_services,
            is_last,
            takes_requests: std::mem::take(&mut self.should_look),
            is_alone,
            committed,
        };
        Some((Step::BetweenWrites { plans_services }, Box::new(move |table| table.between_writes(upkeep))))
    }
}

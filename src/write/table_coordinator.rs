//! One table's coordinator: decides the next step of its ledger, and runs one step at a time.
//!
//! Invariant: an instant completes only after the barrier of its checkpoint, when every stream writer has
//! reported, and the source position is in that same commit. A restart finds both or neither.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::WriteContext;
use super::held::{Held, StepOutcome};
use super::messages::{CoordinatorEvent, Halt, TableId, WriterEvent};
use super::truncate::Written;
use crate::base::error::Result;
use crate::dataflow::{Checkpoint, Flag, Frontier, earliest};
use crate::hudi::data_writer::DataWriter;
use crate::hudi::progress::Position;
use crate::service::{Ledger, Service, ServiceTask, TaskOutput};
use crate::status::SharedSummary;

/// How often services are planned while nothing is committed.
const PLANNING_PERIOD: Duration = Duration::from_secs(10);
/// How often a table on an object store, where each look is a request, looks for commands.
const REMOTE_LOOKING: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 250 });
const LAST_RETRY: Duration = Duration::from_secs(60);
/// A job that has read its whole source gives a failing service this many tries.
const TRIES_AT_THE_END: u32 = 3;

#[derive(Default)]
pub struct Outbox {
    pub coordinator_events: Vec<CoordinatorEvent>,
    pub jobs: Vec<(TableId, ServiceTask)>,
}

#[derive(Default)]
struct OpenCheckpoint {
    is_wanted: bool,
    writer: Option<DataWriter>,
    written: Written,
    /// With the time when the checkpoint ended.
    position: Option<(Position, Instant)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Open(Checkpoint),
    Commit(Checkpoint),
    RollBack,
    FinishJobs,
    Plan,
    /// For requests only.
    Look,
}

type Work = Box<dyn FnOnce(&mut Held) -> Result<StepOutcome> + Send>;

pub struct TableCoordinator {
    id: TableId,
    target: Arc<WriteContext>,
    /// `None` once the table has stopped and its lock is given up.
    held: Option<Arc<Mutex<Held>>>,
    summary: SharedSummary,
    stop: Flag,
    running: Option<Step>,
    last_step: Option<Step>,
    checkpoints: BTreeMap<Checkpoint, OpenCheckpoint>,
    /// The first checkpoint that will not be committed.
    failed_at: Option<Checkpoint>,
    /// It cannot go on from the position before that.
    must_reload: bool,
    results: Vec<(Service, Result<TaskOutput>)>,
    jobs_out: usize,
    should_plan: bool,
    should_look: bool,
    looked_at: Instant,
    plan_after: Instant,
    next_planning: Instant,
    service_failures: u32,
    last_service_error: String,
}

impl TableCoordinator {
    pub fn new(id: TableId, held: Held, stop: Flag) -> Self {
        Self {
            id,
            target: held.target.clone(),
            summary: held.summary.clone(),
            held: Some(Arc::new(Mutex::new(held))),
            stop,
            running: None,
            last_step: None,
            checkpoints: BTreeMap::new(),
            failed_at: None,
            must_reload: false,
            results: Vec::new(),
            jobs_out: 0,
            should_plan: true,
            should_look: false,
            looked_at: Instant::now(),
            plan_after: Instant::now(),
            next_planning: Instant::now(),
            service_failures: 0,
            last_service_error: String::new(),
        }
    }

    pub fn hear(&mut self, checkpoint: Checkpoint, report: WriterEvent, outbox: &mut Outbox) {
        if self.failed_at.is_some_and(|failed| checkpoint >= failed) {
            return;
        }
        let open = self.checkpoints.entry(checkpoint).or_default();
        match report {
            WriterEvent::Cut(_, position) => open.position = Some((position, Instant::now())),
            WriterEvent::Stale(_, changes) => self.summary.lock().stale += changes,
            WriterEvent::Written(_, generation, stats) => open.written.add(generation, stats),
            WriterEvent::Truncated(_, generation) => open.written.add(generation, Vec::new()),
            WriterEvent::Failed(_, reason) => self.fail(checkpoint, reason, outbox),
            WriterEvent::Wants(_) => {
                open.is_wanted = true;
                outbox
                    .coordinator_events
                    .extend(open.writer.clone().map(|writer| CoordinatorEvent::Opened(self.id, checkpoint, writer)));
            }
        }
    }

    pub fn hear_result(&mut self, service: Service, result: Result<TaskOutput>) {
        self.jobs_out -= 1;
        self.results.push((service, result));
    }

    pub fn tick(&mut self) {
        if self.looked_at.elapsed() >= REMOTE_LOOKING || !self.target.spec.storage.is_remote() {
            (self.should_look, self.looked_at) = (true, Instant::now());
        }
        self.should_plan |= Instant::now() >= self.next_planning;
    }

    pub fn holds_rejects(&self) -> bool {
        self.target.spec.holds_rejects
    }

    /// The first checkpoint that it could not commit, and why.
    pub fn failure(&self) -> Option<(Checkpoint, String)> {
        Some((self.failed_at.filter(|at| *at < Checkpoint::MAX)?, self.summary.lock().error.clone()?))
    }

    fn fail(&mut self, checkpoint: Checkpoint, halt: Halt, outbox: &mut Outbox) {
        if let Halt::Failure(reason) | Halt::Outage(reason) = &halt {
            self.summary.lock().stop(reason, matches!(halt, Halt::Outage(_)));
        }
        self.failed_at = Some(checkpoint);
        self.must_reload = matches!(halt, Halt::Reload(_));
        self.checkpoints.retain(|open, _| *open <= checkpoint);
        self.checkpoints.entry(checkpoint).or_default();
        outbox.coordinator_events.push(CoordinatorEvent::Stopped(self.id, checkpoint));
    }

    pub fn take_outcome(&mut self, outcome: Result<StepOutcome>, outbox: &mut Outbox) {
        let step = self.running.take();
        let mut outcome = match (outcome, step) {
            (Ok(outcome), _) => outcome,
            (Err(error), Some(Step::Open(checkpoint) | Step::Commit(checkpoint))) => {
                return self.fail(checkpoint, error.into(), outbox);
            }
            (Err(error), Some(Step::RollBack)) => {
                return log::warn!("{}: the next start will roll back, as this failed: {error}", self.target.spec.name);
            }
            (Err(error), _) => StepOutcome { service_error: Some(error.to_string()), ..StepOutcome::default() },
        };
        if let (Some(Step::Open(checkpoint)), Some(writer)) = (step, outcome.opened) {
            self.checkpoints.entry(checkpoint).or_default().writer = Some(writer.clone());
            outcome.coordinator_events.push(CoordinatorEvent::Opened(self.id, checkpoint, writer));
        }
        match outcome.service_error {
            Some(error) => self.retry_services(error),
            // Nothing is left to try again.
            None if step == Some(Step::Plan) && outcome.jobs.len() + self.jobs_out + self.results.len() == 0 => {
                self.service_failures = 0
            }
            None => {}
        }
        self.jobs_out += outcome.jobs.len();
        outbox.jobs.extend(outcome.jobs.into_iter().map(|job| (self.id, job)));
        outbox.coordinator_events.extend(outcome.coordinator_events);
    }

    fn retry_services(&mut self, error: String) {
        self.should_plan = true;
        if self.stop.is_raised() || Instant::now() < self.plan_after {
            return;
        }
        let pause = FIRST_RETRY.saturating_mul(1 << self.service_failures.min(16)).min(LAST_RETRY);
        log::warn!("{}: a table service failed, and will be tried again: {error}", self.target.spec.name);
        self.plan_after = Instant::now() + pause;
        self.service_failures += 1;
        self.last_service_error = error;
    }

    /// The oldest checkpoint that is neither committed nor given up.
    pub fn oldest_open(&self) -> Frontier {
        let committing = if let Some(Step::Commit(checkpoint)) = self.running { Some(checkpoint) } else { None };
        committing.or(self.checkpoints.keys().next().copied())
    }

    /// Once the source has ended.
    pub fn is_finished(&self) -> bool {
        self.is_quiet() && !(self.should_plan && self.runs_services())
    }

    fn is_quiet(&self) -> bool {
        self.running.is_none() && self.checkpoints.is_empty() && self.jobs_out == 0 && self.results.is_empty()
    }

    fn runs_services(&self) -> bool {
        self.failed_at.is_none() && !self.stop.is_raised()
    }

    pub fn next_step(&mut self, frontier: Frontier) -> Option<impl FnOnce() -> Result<StepOutcome> + Send + use<>> {
        if self.running.is_some() {
            return None;
        }
        // The job may run on for its other tables, and commands must still be able to reach this one.
        if self.failed_at.is_some() && self.is_quiet() {
            self.held = None;
        }
        let held = self.held.clone()?;
        let (step, work) = self.choose(frontier)?;
        (self.running, self.last_step) = (Some(step), Some(step));
        Some(move || {
            let held = &mut *held.lock();
            let outcome = work(held);
            held.show();
            outcome
        })
    }

    fn choose(&mut self, frontier: Frontier) -> Option<(Step, Work)> {
        let has_passed = |checkpoint| frontier.is_none_or(|open| checkpoint < open);
        if let Some(oldest) = self.checkpoints.first_entry().filter(|oldest| has_passed(*oldest.key())) {
            let (checkpoint, OpenCheckpoint { writer, written, position, .. }) = oldest.remove_entry();
            let Some(position) = position.filter(|_| self.failed_at != Some(checkpoint)) else {
                let must_reload = self.must_reload && self.failed_at == Some(checkpoint);
                let roll_back = move |held: &mut Held| {
                    held.ledger.step(|ledger| ledger.committer.roll_back_failed_writes())?;
                    if must_reload {
                        held.give_up_position()?;
                    }
                    Ok(StepOutcome::default())
                };
                return Some((Step::RollBack, Box::new(roll_back)));
            };
            self.should_plan = true;
            let id = self.id;
            return Some((
                Step::Commit(checkpoint),
                Box::new(move |held| held.commit(id, checkpoint, writer, written, position)),
            ));
        }
        if !self.results.is_empty() {
            self.should_plan = true;
            let (id, results) = (self.id, std::mem::take(&mut self.results));
            return Some((Step::FinishJobs, Box::new(move |held| Ok(held.finish_jobs(id, results)))));
        }
        if frontier.is_none()
            && self.should_plan
            && self.service_failures >= TRIES_AT_THE_END
            && self.failed_at.is_none()
        {
            log::error!(
                "the table {} has every row, but a table service keeps failing: {}",
                self.target.spec.name,
                self.last_service_error
            );
            self.summary.lock().error = Some(self.last_service_error.clone());
            self.failed_at = Some(Checkpoint::MAX);
        }
        // Services start after the index bootstrap, whose files they could otherwise take away.
        let is_between_writes = has_passed(0) && self.checkpoints.values().all(|open| open.writer.is_none());
        let plans = self.should_plan && Instant::now() >= self.plan_after;
        let to_open = self.checkpoints.first_key_value().filter(|(checkpoint, oldest)| {
            oldest.is_wanted
                && oldest.writer.is_none()
                && frontier == Some(**checkpoint)
                && self.failed_at != Some(**checkpoint)
        });
        let to_open = to_open.map(|(checkpoint, _)| *checkpoint);
        // Services get one turn between two writes, so that a failing one never holds up a commit.
        let has_turn = to_open.is_none() || !matches!(self.last_step, Some(Step::Plan | Step::Look));
        if is_between_writes && has_turn && self.runs_services() && (plans || self.should_look) {
            (self.should_plan, self.should_look) = (self.should_plan && !plans, false);
            if plans {
                let interval = self.target.spec.compaction.interval.unwrap_or(Duration::MAX);
                self.next_planning = Instant::now() + PLANNING_PERIOD.min(interval / 2);
            }
            let (id, settled) = (self.id, earliest([frontier, self.oldest_open()]));
            return Some((
                if plans { Step::Plan } else { Step::Look },
                Box::new(move |held| held.between_writes(id, plans, settled)),
            ));
        }
        let open = |held: &mut Held| {
            Ok(StepOutcome { opened: Some(held.ledger.step(Ledger::begin_write)?), ..StepOutcome::default() })
        };
        Some((Step::Open(to_open?), Box::new(open)))
    }
}

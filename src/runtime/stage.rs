//! Runs a stage. It is a task, which has a thread only while it has work.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Resources;
use super::driver::{DriverEvent, DriverRole, SourceDriver};
use super::lifecycle::{Lifecycle, TableState};
use super::open::{Opener, ReadyTable};
use super::watcher::Request;
use crate::base::error::{Error, Result};
use crate::base::retry::{Recovery, Tries};
use crate::base::signal::Signal;
use crate::dataflow::{Context, TaskPool};
use crate::pipeline::{FollowedSource, Stage, StageInput, StagePlan};
use crate::stage::{
    self, Epoch, InputReader, OpenQuery, QueryFeed, ReaderRegistrations, RefreshFeed, StageFeed, TableSnapshot, Turn,
};
use crate::status::{Phase, SourceStatus};
use crate::write::{InputId, TableSpec};

/// How long a stage keeps a thread before the others get their turn.
const TIME_SLICE: Duration = Duration::from_millis(50);
/// A pause is cut to this, which a timer can take.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// And to this once the job is told to stop, which may have been after the pause was chosen.
const STOPPING_PAUSE: Duration = Duration::from_millis(20);

/// What lasts from one try of a stage to the next.
struct StageRun {
    resources: Arc<Resources>,
    context: Context,
    status: Arc<SourceStatus>,
    plan: Arc<StagePlan>,
    signal: Signal,
    requests: Receiver<Request>,
    registrations: Arc<Mutex<ReaderRegistrations>>,
    lifecycle: Lifecycle,
    /// A request for a repair has cut a pause short, which it does once until the stage has gone on.
    has_hastened: bool,
}

/// A stage while it is open.
struct OpenStage {
    driver: SourceDriver<dyn QueryFeed>,
    ready: ReadyTable,
    rejects: Option<ReadyTable>,
}

/// Until the stage's inputs have ended, or it is stopped. It fails only if the workers have.
pub async fn run(
    resources: Arc<Resources>,
    context: Context,
    status: Arc<SourceStatus>,
    plan: StagePlan,
) -> Result<()> {
    let signal = resources.epoch_tracker.begin_stage(&plan.name);
    let summary = status.table(&plan.name);
    let (sender, requests) = signal.channel();
    let rejects = plan.rejects.iter().map(|spec| (&spec.storage, status.table(&spec.name), false));
    let _watches: Vec<_> = rejects
        .chain([(&plan.storage, summary.clone(), true)])
        .map(|(storage, summary, is_stage)| {
            let sender = sender.clone();
            resources.watcher.watch(storage, &summary, is_stage, move |request| sender.send(request))
        })
        .collect();
    let mut run = StageRun {
        registrations: Arc::new(Mutex::new(ReaderRegistrations::new(&plan))),
        lifecycle: Lifecycle::new(summary, resources.once),
        plan: Arc::new(plan),
        resources,
        context,
        status,
        signal,
        requests,
        has_hastened: false,
    };
    loop {
        run.attempt().await?;
        run.lifecycle.enter(TableState::Closed);
        if !run.wait_for_retry().await {
            break;
        }
    }
    run.end();
    close(run).await
}

/// Drops what has locks and registrations to give back, which takes I/O.
async fn close(held: impl Send + 'static) -> Result<()> {
    let closing = move || {
        drop(held);
        Ok(())
    };
    TaskPool::Write.run(closing).await
}

impl StageRun {
    fn wait(&self, pause: Duration) -> impl Future<Output = ()> + use<> {
        let (signal, stop) = (self.signal.clone(), self.context.stop.clone());
        let is_stopping = stop.is_raised();
        let longest = if is_stopping { STOPPING_PAUSE } else { LONGEST_PAUSE };
        async move {
            tokio::select! {
                () = signal.received() => {}
                () = stop.raised(), if !is_stopping => {}
                () = tokio::time::sleep(pause.min(longest)) => {}
            }
        }
    }

    fn fail(&mut self, error: Error) {
        if self.context.stop.is_raised() && error.is_interruption() {
            return;
        }
        match self.lifecycle.fail(error.clone(), self.resources.clock.tick()) {
            Recovery::Retry(_) => self.status.retry(&error),
            Recovery::EndJob => self.resources.stop.raise(),
            Recovery::Reopen | Recovery::Stop(_) => {}
        }
    }

    /// Says whether there is another try.
    async fn wait_for_retry(&mut self) -> bool {
        loop {
            let has_ended = self.resources.epoch_tracker.is_drained(&self.plan.name);
            let waits = self.lifecycle.is_worth_waiting_for() || !(has_ended || self.resources.once);
            if self.lifecycle.failure.is_none() || self.context.stop.is_raised() || !waits {
                return false;
            }
            let now = self.resources.clock.tick();
            let is_asked = self.requests.try_iter().any(|request| matches!(request, Request::Repair));
            let is_new_request = is_asked && !std::mem::replace(&mut self.has_hastened, true);
            if self.lifecycle.is_due(now) || is_new_request {
                return true;
            }
            self.wait(self.resources.clock.real(self.lifecycle.pause(now))).await;
        }
    }

    /// Waits until the inputs are at one position. `None` if they end first.
    async fn first_epoch(&mut self) -> Result<Option<(Epoch, Vec<TableSnapshot>)>> {
        self.resources.epoch_tracker.rewind(&self.plan.name);
        loop {
            match self.resources.epoch_tracker.next(&self.plan.name) {
                Turn::Take(epoch, snapshots) => return Ok(Some((epoch, snapshots))),
                Turn::Wait if !self.context.stop.is_raised() => self.wait(Duration::MAX).await,
                Turn::Wait | Turn::Over => return Ok(None),
                Turn::Orphaned(input) => return Err(stage::orphaned(&input)),
            }
            self.requests.try_iter().for_each(drop);
        }
    }

    /// Opens the stage, and drives it until it has failed or ended.
    async fn attempt(&mut self) -> Result<()> {
        self.lifecycle.failure = None;
        let (epoch, snapshots) = match self.first_epoch().await {
            Ok(Some(taken)) => taken,
            Ok(None) => return Ok(()),
            Err(error) => {
                self.fail(error);
                return Ok(());
            }
        };
        let mut first_pass = self.resources.first_passes.clone().acquire_owned().await.ok();
        self.lifecycle.begin(self.resources.clock.tick());
        let mut open = match TaskPool::Open.run(self.opening(epoch, snapshots)).await {
            Ok(open) => open,
            Err(error) => {
                self.fail(error);
                return Ok(());
            }
        };
        self.lifecycle.enter(TableState::Live);
        self.status.enter(Phase::Running);
        while open.driver.has_feed() || !open.driver.is_empty() {
            for request in self.requests.try_iter() {
                match (request, open.driver.feed()) {
                    (Request::Command, _) => {
                        open.rejects.iter().chain([&open.ready]).for_each(|own| open.driver.look(own.table.id))
                    }
                    (Request::Repair, Some(feed)) => feed.look(),
                    (Request::Repair, None) => {}
                }
            }
            if !open.driver.feed().is_some_and(|feed| feed.is_in_first_pass()) {
                drop(first_pass.take());
            }
            let (events, pause);
            (open, events, pause) = TaskPool::Stage.run(move || open.work()).await?;
            for event in events {
                self.hear(event, &mut open.driver);
            }
            let is_current = !pause.is_zero() && open.driver.is_committed() && open.driver.has_feed();
            if is_current && open.ready.replaces.is_some() {
                open.driver.end(Ok(()));
                continue;
            }
            if is_current {
                self.has_hastened = false;
                self.lifecycle.succeed();
            }
            self.show(is_current);
            if !pause.is_zero() {
                self.wait(pause).await;
            }
        }
        if open.ready.replaces.is_some() && self.lifecycle.failure.is_none() {
            self.fail(Error::Changed("it has been built anew".into()));
        }
        close(open).await
    }

    fn show(&self, is_current: bool) {
        let mut summary = self.lifecycle.summary.lock();
        if std::mem::replace(&mut summary.is_current, is_current) {
            summary.current_at = Some(Instant::now());
        }
    }

    fn hear(&mut self, event: DriverEvent, driver: &mut SourceDriver<dyn QueryFeed>) {
        match event {
            DriverEvent::Succeeded(_) => self.lifecycle.succeed(),
            DriverEvent::Failed(_, error) => {
                self.fail(error);
                driver.end(Ok(()));
            }
            DriverEvent::Ended(outcome) => {
                if let Some(error) = outcome.err().filter(|_| self.lifecycle.failure.is_none()) {
                    self.fail(error);
                }
                driver.detach_all();
            }
            _ => {}
        }
    }

    /// The task that plans the query for the columns that the inputs have in this epoch, and opens the table.
    fn opening(&self, epoch: Epoch, snapshots: Vec<TableSnapshot>) -> impl FnOnce() -> Result<OpenStage> + use<> {
        let (resources, context, status) = (self.resources.clone(), self.context.clone(), self.status.clone());
        let (plan, signal, registrations) = (self.plan.clone(), self.signal.clone(), self.registrations.clone());
        let opener = Opener::new(&resources, &context, self.lifecycle.summary.clone(), None);
        move || {
            let epoch_tracker = resources.epoch_tracker.clone();
            registrations.lock().stake(&snapshots);
            let read = |(origin, snapshot): (&StageInput, TableSnapshot)| {
                InputReader::new(origin.clone(), snapshot, epoch_tracker.columns(origin))
            };
            let inputs = plan.inputs.iter().zip(snapshots).map(read).collect::<Result<Vec<_>>>()?;
            let Stage { spec, program } = plan.plan(&inputs.iter().map(InputReader::input).collect::<Vec<_>>())?;
            let ready = opener.open_stage(&spec)?;
            let query = OpenQuery {
                id: InputId::only(ready.table.id),
                context: ready.table.context.clone(),
                pool: resources.query_pool.clone(),
                budget: context.budget.clone(),
                was_edited: ready.table.was_edited.clone(),
                clock: resources.clock.clone(),
                is_rebuilding: ready.replaces.is_some(),
                epoch_tracker,
                program,
                epoch,
                inputs,
                registrations,
            };
            let position = ready.inputs[0].position.as_ref();
            let feed: Box<dyn QueryFeed> = match plan.refresh {
                Some(interval) => Box::new(RefreshFeed::new(query, position, interval, resources.once)?),
                None => Box::new(StageFeed::new(query, position)?),
            };
            let open_rejects = |spec: &TableSpec| {
                Opener::new(&resources, &context, status.table(&spec.name), None)
                    .open_rejects(spec, vec![plan.name.clone()])
            };
            let rejects = plan.rejects.as_ref().filter(|_| ready.replaces.is_none()).map(open_rejects).transpose()?;
            let sources = vec![status.name.clone()];
            // No other stage may read a table that has yet to take the old one's place.
            let role = if ready.replaces.is_some() { DriverRole::Load(None) } else { DriverRole::Stage };
            let mut driver = SourceDriver::new(&resources, &context, &status, &signal, role, sources)?;
            for own in rejects.iter().chain([&ready]) {
                driver.attach(&own.table, vec![own.inputs[0].attached(0, 0)]);
            }
            driver.connect(feed);
            Ok(OpenStage { driver, ready, rejects })
        }
    }

    fn end(&self) {
        let (name, tracker) = (&self.plan.name, &self.resources.epoch_tracker);
        self.status.end();
        if self.context.stop.is_raised() {
            return;
        }
        let has_failed = self.lifecycle.failure.is_some();
        if !has_failed {
            self.lifecycle.summary.lock().resume();
        }
        if let Some(root) = tracker.missing_root(name).filter(|_| !has_failed) {
            log::warn!(
                "{name}: it is not up to date, because {} has stopped, is still to come, or is behind",
                root.name()
            );
        }
        tracker.end_stage(name, has_failed);
    }
}

impl OpenStage {
    /// Steps the driver until it waits or has news, or for one time slice.
    fn work(mut self) -> Result<(Self, Vec<DriverEvent>, Duration)> {
        let began = Instant::now();
        loop {
            let (events, pause) = self.driver.step()?;
            if !events.is_empty() || !pause.is_zero() || began.elapsed() >= TIME_SLICE {
                return Ok((self, events, pause));
            }
        }
    }
}

/// Announces the commits of a `hudi` source that queries read.
pub async fn follow(
    resources: Arc<Resources>,
    context: Context,
    status: Arc<SourceStatus>,
    followed: FollowedSource,
) -> Result<()> {
    resources.epoch_tracker.begin_source(&status.name);
    let mut tries = Tries::new(resources.once);
    loop {
        let source = followed.clone();
        let pause = match TaskPool::Plan.run(move || stage::foreign_snapshot(&source)).await {
            Ok(snapshot) => {
                resources.epoch_tracker.publish(None, vec![(followed.origin.clone(), Some(snapshot))]);
                status.enter(Phase::Running);
                tries.succeed();
                (!resources.once).then_some(followed.check_interval)
            }
            Err(error) => {
                let pause = tries.fail(&error, resources.clock.tick()).pause();
                status.stop(&error.in_source(followed.origin.name()));
                pause.map(|pause| resources.clock.real(pause))
            }
        };
        let Some(pause) = pause else {
            resources.epoch_tracker.end_source(&status.name);
            break;
        };
        if tokio::time::timeout(pause, context.stop.raised()).await.is_ok() {
            break;
        }
    }
    status.end();
    Ok(())
}

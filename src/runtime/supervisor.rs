//! Starts a job's sources and stages, applies edits of its pipeline, and waits for its end.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;

use super::catalog_sync::CatalogSync;
use super::reload::{Reloader, load_edited};
use super::source::{SourceMessage, SourceRun};
use super::{Job, Resources, stage};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::signal::{EventSender, Flag, Signal};
use crate::dataflow::cluster::Cluster;
use crate::dataflow::{Budget, Context, TaskPool, panicked};
use crate::pipeline::{FollowedSource, PipelineText, Plan, SourcePlan, StageInput, StagePlan};
use crate::status::{InputName, STAGE, SourceStatus, Status};
use crate::storage::{Lock, Stores};
use crate::write;

const TICK: Duration = Duration::from_millis(250);
/// How often what waits is logged, and told to the other processes.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

/// Names a source or a stage. One of each may have the same name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum PartName {
    Source(String),
    /// A `hudi` source that queries read, by the name of its follower.
    Followed(String),
    Stage(String),
}

/// A source or a stage that has been started.
struct Part {
    status: Arc<SourceStatus>,
    stop: Flag,
    is_running: bool,
    /// Set for a source.
    messages: Option<EventSender<SourceMessage>>,
    inputs: Vec<StageInput>,
}

enum Message {
    Ended(PartName, Result<()>),
    Loaded(Result<Box<Plan>>),
}

/// How far an edit has come.
enum Edit {
    None,
    Loading,
    /// It waits for the parts to end that it replaces or removes.
    Stopping(Box<Plan>),
}

/// The job's own thread.
pub struct Supervisor {
    resources: Arc<Resources>,
    status: Arc<Status>,
    budget: Arc<Budget>,
    workers: usize,
    stores: Stores,
    text: PipelineText,
    /// Runs the stages, which take their threads from the task pools.
    tasks: Runtime,
    signal: Signal,
    sender: EventSender<Message>,
    messages: Receiver<Message>,
    parts: BTreeMap<PartName, Part>,
    reloader: Option<Reloader>,
    edit: Edit,
    waits: BTreeMap<String, String>,
}

fn follower(followed: &FollowedSource) -> PartName {
    PartName::Followed(followed.origin.source().unwrap_or_default().to_owned())
}

fn shown_input(origin: &StageInput) -> InputName {
    match origin {
        StageInput::Hudi { follower, .. } => InputName::Source(follower.clone()),
        _ => InputName::Table(origin.name().to_owned()),
    }
}

/// Fails if another process has any table of the plan. A table whose storage fails stops alone when it is opened.
fn lock_tables(plan: &Plan) -> Result<HashMap<String, Lock>> {
    let lock = |storage| match write::lock(storage) {
        Err(error) if error.kind() == ErrorKind::Storage => Ok(None),
        lock => lock.map(Some),
    };
    let mut locks = HashMap::new();
    for spec in plan.sources.iter().filter(|source| !source.tables.is_empty()).flat_map(SourcePlan::specs) {
        locks.extend(lock(&spec.storage)?.map(|lock| (spec.name.clone(), lock)));
    }
    // A stage takes its lock once its inputs are ready, but a second writer should be told at once.
    for stage in &plan.stages {
        lock(&stage.storage)?;
    }
    Ok(locks)
}

impl Supervisor {
    /// It starts no source or stage before [`Self::run`].
    pub fn new(job: &Job, resources: &Arc<Resources>, budget: Arc<Budget>, plan: &Plan) -> Result<Self> {
        let signal = Signal::default();
        let (sender, messages) = signal.channel();
        let tasks =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("stages").enable_time().build();
        Ok(Self {
            resources: resources.clone(),
            status: job.status.clone(),
            budget,
            workers: plan.workers,
            stores: plan.stores.clone(),
            text: plan.text.clone(),
            tasks: tasks.map_err(Error::internal)?,
            signal,
            sender,
            messages,
            parts: BTreeMap::new(),
            reloader: job.reloader.clone(),
            edit: Edit::None,
            waits: BTreeMap::new(),
        })
    }

    /// Until every source and stage has ended.
    pub fn run(mut self, plan: Plan) -> Result<()> {
        let locks = lock_tables(&plan)?;
        let mut outcome = self.start(plan, locks);
        self.status.has_begun.raise();
        let mut catalogs = CatalogSync::new(&self.resources.targets, self.status.clone());
        let mut reported_at = Instant::now();
        while self.parts.values().any(|part| part.is_running)
            || (outcome.is_ok() && matches!(self.edit, Edit::Stopping(_)))
        {
            self.signal.wait(TICK);
            while let Ok(message) = self.messages.try_recv() {
                outcome = outcome.and(self.hear(message));
            }
            outcome = outcome.and(self.resources.write_pool.check()).and(self.resources.query_pool.check());
            outcome = outcome.and_then(|()| self.advance_edit());
            // Whatever waits for a part that has broken down must end too.
            if outcome.is_err() || self.stores.lost().is_some() {
                self.resources.stop.raise();
            }
            self.resources.watcher.tick();
            catalogs.tick(false);
            if reported_at.elapsed() >= REPORT_PERIOD {
                reported_at = Instant::now();
                self.report();
                self.reloader.iter().for_each(Reloader::look_for_rebuild);
            }
        }
        self.report();
        outcome?;
        // A table that has stopped is the worse news.
        catalogs.finish(&self.resources.stop).map_err(|error| self.status.outcome().err().unwrap_or(error))
    }

    fn hear(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Ended(name, outcome) => {
                if let Some(part) = self.parts.get_mut(&name) {
                    part.is_running = false;
                }
                return outcome;
            }
            Message::Loaded(Ok(plan)) => self.stop_replaced(plan),
            Message::Loaded(Err(error)) => {
                log::error!(event = "reload"; "the edited pipeline is not applied, and the job goes on as it was: {error}");
                self.edit = Edit::None;
            }
        }
        Ok(())
    }

    fn report(&mut self) {
        let waits = self.status.waits();
        for (table, why) in waits.iter().filter(|(table, _)| !self.waits.contains_key(*table)) {
            log::warn!(event = "wait", table = &**table; "the table {table} waits: {why}");
        }
        self.waits = waits;
        if let Some(cluster) = Cluster::get() {
            cluster.share_ailments(self.status.ailments());
        }
    }

    /// Starts what the plan has and is not running, and tells the other sources of it.
    fn start(&mut self, plan: Plan, mut locks: HashMap<String, Lock>) -> Result<()> {
        *self.resources.checkpointing.lock() = plan.checkpointing(self.resources.once);
        let Plan { sources, stages, followed, text, .. } = plan;
        let earlier = std::mem::replace(&mut self.text, text);
        self.resources.epoch_tracker.set_stages(stages.iter().map(|stage| (stage.name.clone(), stage.inputs.clone())));
        let mut order = Vec::new();
        for source in sources {
            let name = PartName::Source(source.name.clone());
            if let Some(messages) = self.parts.get(&name).and_then(|part| part.messages.as_ref()) {
                let names = || source.sources.iter().map(|one| &one.name);
                let must_reconnect = names().any(|name| self.text.has_other_source(&earlier, name));
                let has_changed = must_reconnect || names().any(|name| self.text.has_other_readers(&earlier, name));
                messages.send(SourceMessage::Edited { renewal: has_changed.then(|| source.renewal()), must_reconnect });
            } else {
                let own_locks = source.specs().filter_map(|spec| locks.remove_entry(&spec.name)).collect();
                self.start_source(name.clone(), source, own_locks)?;
            }
            order.push(name);
        }
        for followed in followed {
            let name = follower(&followed);
            if !self.parts.contains_key(&name) {
                let status = SourceStatus::new(followed.origin.source().unwrap_or_default(), "hudi", Vec::new());
                let context = self.add_part(name.clone(), &status, Vec::new());
                self.spawn(name.clone(), stage::follow(self.resources.clone(), context, status, followed));
            }
            order.push(name);
        }
        for plan in stages {
            let name = PartName::Stage(plan.name.clone());
            if !self.parts.contains_key(&name) {
                let status = SourceStatus::new(&plan.name, STAGE, plan.inputs.iter().map(shown_input).collect());
                let context = self.add_part(name.clone(), &status, plan.inputs.clone());
                self.spawn(name.clone(), stage::run(self.resources.clone(), context, status, plan));
            }
            order.push(name);
        }
        self.status.arrange(order.iter().map(|name| self.parts[name].status.clone()).collect());
        Ok(())
    }

    fn context(&self, status: &SourceStatus) -> Context {
        let stop = self.resources.stop.inner();
        Context { budget: self.budget.clone(), meter: status.meter.clone(), workers: self.workers, stop }
    }

    fn add_part(&mut self, name: PartName, status: &Arc<SourceStatus>, inputs: Vec<StageInput>) -> Context {
        let context = self.context(status);
        self.parts.insert(
            name,
            Part { status: status.clone(), stop: context.stop.clone(), is_running: true, messages: None, inputs },
        );
        context
    }

    fn start_source(&mut self, name: PartName, plan: SourcePlan, locks: HashMap<String, Lock>) -> Result<()> {
        let status = SourceStatus::new(&plan.name, plan.kind(), Vec::new());
        let context = self.context(&status);
        let stop = context.stop.clone();
        let run = SourceRun::new(&self.resources, context, status.clone(), plan, locks)?;
        self.parts.insert(
            name.clone(),
            Part { status, stop, is_running: true, messages: Some(run.sender()), inputs: Vec::new() },
        );
        let sender = self.sender.clone();
        std::thread::spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| run.run()));
            sender.send(Message::Ended(name, outcome.unwrap_or_else(|_| Err(panicked()))));
        });
        Ok(())
    }

    fn spawn(&self, name: PartName, work: impl Future<Output = Result<()>> + Send + 'static) {
        let (task, sender) = (self.tasks.spawn(work), self.sender.clone());
        self.tasks
            .spawn(async move { sender.send(Message::Ended(name, task.await.unwrap_or_else(|_| Err(panicked())))) });
    }

    fn advance_edit(&mut self) -> Result<()> {
        let is_stopping = |part: &Part| part.is_running && part.stop.is_raised();
        match std::mem::replace(&mut self.edit, Edit::None) {
            _ if self.resources.stop.is_raised() => {}
            Edit::None => self.begin_edit(),
            Edit::Stopping(plan) if !self.parts.values().any(is_stopping) => {
                self.parts.retain(|_, part| !part.stop.is_raised());
                self.start(*plan, HashMap::new())?;
                log::info!(event = "reload"; "the edited pipeline is applied");
            }
            under_way => self.edit = under_way,
        }
        Ok(())
    }

    fn begin_edit(&mut self) {
        let Some(reloader) = &mut self.reloader else { return };
        if !reloader.take_request() {
            return;
        }
        if Cluster::get().is_some() {
            return log::error!(event = "reload"; "a cluster cannot apply an edited pipeline; stop it and start it again");
        }
        self.edit = Edit::Loading;
        let (reloader, stores, text) = (reloader.clone(), self.stores.clone(), self.text.clone());
        let sender = self.sender.clone();
        TaskPool::Plan.spawn(
            move || load_edited(&reloader, stores, &text).map(Box::new),
            move |plan| sender.send(Message::Loaded(plan)),
        );
    }

    /// A source that stays applies an edit by itself. One that has ended starts again, as do the stages that have.
    fn stop_replaced(&mut self, plan: Box<Plan>) {
        let is_same_stage = |stage: &StagePlan, part: &Part| {
            stage.inputs == part.inputs
                && !plan.text.has_other_table(&self.text, &stage.name)
                && !stage.input_entries().any(|entry| plan.text.has_other_time(&self.text, entry))
        };
        for (name, part) in &self.parts {
            let stays = match name {
                PartName::Source(name) => {
                    plan.sources.iter().any(|source| source.name == *name && source.kind() == part.status.kind)
                }
                PartName::Stage(name) => {
                    plan.stages.iter().any(|stage| stage.name == *name && is_same_stage(stage, part))
                }
                PartName::Followed(_) => plan.followed.iter().any(|followed| {
                    follower(followed) == *name && !plan.text.has_other_source(&self.text, followed.origin.name())
                }),
            };
            if !stays || !part.is_running {
                part.stop.raise();
            }
        }
        self.edit = Edit::Stopping(plan);
    }
}

//! The dataflows of the write pool, and the source operator with which a chain begins.

use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use timely::dataflow::operators::{Concat, ConnectLoop, Feedback};
use timely::worker::Worker;

use super::decode::{self, Answer, RemoteChunk, SourceChunk};
use super::rebalancer::{QueuedChunk, Rebalancer};
use crate::base::error::Result;
use crate::base::signal::{EventSender, Signal};
use crate::dataflow::cluster::Role;
use crate::dataflow::{
    Context, Dataflow, Flow, Fragment, Installed, Operator, OperatorReceiver, OperatorSender, Reports, WorkerPool,
    operator_channel, wire,
};
use crate::state::{RunStore, StateKind};
use crate::status::SOURCE;
use crate::storage::StorageProbe;
use crate::write::{
    self, ChainEvent, CoordinatorCommand, CoordinatorLink, LEADER, Registered, TableId, WorkerTables, WriteContext,
    WriterEvent,
};

/// The workers that write all the tables of a job.
pub type WritePool = Arc<WorkerPool<WriteDataflow>>;

/// From a driver to its source operator. Each belongs to the checkpoint that is open.
pub enum SourceEvent {
    Chunk(SourceChunk),
    Report(WriterEvent),
    /// Ends the checkpoint.
    Barrier,
}

/// A driver's side of its chain, which ends when this is dropped.
pub struct Chain {
    pub source: OperatorSender<SourceEvent>,
    pub coordinator: OperatorSender<CoordinatorCommand>,
    pub events: Receiver<ChainEvent>,
    pub event_sender: EventSender<ChainEvent>,
}

impl Chain {
    /// Its events send `signal`.
    pub fn install(pool: &WritePool, name: &str, context: &Context, signal: &Signal, is_load: bool) -> Result<Self> {
        let (source, source_events) = operator_channel();
        let (coordinator, commands) = operator_channel();
        let (event_sender, events) = signal.channel();
        let link = CoordinatorLink { commands, events: event_sender.clone(), is_load };
        let leader = Leader::Chain(source_events, link);
        WriteDataflow::install(pool, Recipe::Chain(name.to_owned()), context, leader)?;
        Ok(Self { source, coordinator, events, event_sender })
    }
}

/// What every worker builds a dataflow from.
#[derive(Serialize, Deserialize)]
enum Recipe {
    /// A table's place on the workers, and its index bootstrap.
    Table(TableId, Arc<WriteContext>, StorageProbe),
    Chain(String),
}

/// What only the leader is given.
enum Leader {
    Table(Sender<Result<()>>),
    Chain(OperatorReceiver<SourceEvent>, CoordinatorLink),
}

/// A chain, or an open table.
pub struct WriteDataflow {
    recipe: Recipe,
    context: Context,
    leader: Mutex<Option<Leader>>,
    /// That of a table's index, which the workers of this process share.
    store: OnceLock<Arc<RunStore>>,
}

impl WriteDataflow {
    fn install(pool: &WritePool, recipe: Recipe, context: &Context, leader: Leader) -> Result<Installed<Self>> {
        pool.install(
            Self { recipe, context: context.clone(), leader: Mutex::new(Some(leader)), store: OnceLock::new() },
            Arc::new(drop),
        )
    }

    /// The workers keep the table until what is returned is dropped. `done` is told when its index is ready.
    pub fn install_table(
        pool: &WritePool,
        context: &Context,
        (id, table, probe): (TableId, Arc<WriteContext>, StorageProbe),
        done: Sender<Result<()>>,
    ) -> Result<Installed<Self>> {
        Self::install(pool, Recipe::Table(id, table, probe), context, Leader::Table(done))
    }
}

/// A chain ends by itself, and has no table to keep.
impl Fragment<()> for Option<Registered> {}

impl Dataflow for WriteDataflow {
    type Command = ();
    type Report = ();
    type Shared = WorkerTables;

    const ROLE: Role = Role::Write;

    fn encode(&self) -> Result<Vec<u8>> {
        wire::encode(&self.recipe)
    }

    fn decode(bytes: &[u8], context: &Context) -> Result<Self> {
        let recipe = wire::decode(bytes)?;
        if let Recipe::Table(_, table, probe) = &recipe {
            probe.find()?;
            let restored = table.restored.iter().flat_map(|restored| &restored.indexes).flat_map(|index| &index.runs);
            table.run_store(&context.budget, StateKind::Index).clear_cache(restored.map(|part| part.run.id));
        }
        Ok(Self { recipe, context: context.clone(), leader: Mutex::default(), store: OnceLock::new() })
    }

    fn build(&self, worker: &mut Worker, tables: &WorkerTables, _: Reports<()>) -> Box<dyn Fragment<()>> {
        let context = &self.context;
        let leader = if worker.index() == LEADER { self.leader.lock().take() } else { None };
        Box::new(match &self.recipe {
            Recipe::Table(id, table, _) => worker.dataflow_named(&table.spec.name, |scope| {
                let done = if let Some(Leader::Table(done)) = leader { Some(done) } else { None };
                let store = self.store.get_or_init(|| table.run_store(&context.budget, StateKind::Index));
                Some(write::index_bootstrap(scope, context, tables, (*id, table, store), done))
            }),
            Recipe::Chain(name) => worker.dataflow_named(name, |scope| {
                let (events, link) = if let Some(Leader::Chain(events, link)) = leader {
                    (Some(events), Some(link))
                } else {
                    (None, None)
                };
                let (answer_loop, answers) = scope.feedback(1);
                let (own, remote, reports) = source(answers, context, events);
                let (decoded, answers) = decode::decode_remotely(remote, context, tables.clone());
                answers.connect_loop(answer_loop);
                let filled = write::fill_unchanged(decode::decode(own, context).concat(decoded), context);
                write::chain(filled, reports, context, tables, link);
                None
            }),
        })
    }
}

/// Deals chunks out to the workers of this process and of others, and turns the end of each checkpoint into a barrier.
fn source<'scope>(
    answers: Flow<'scope, Answer>,
    context: &Context,
    events: Option<OperatorReceiver<SourceEvent>>,
) -> (Flow<'scope, QueuedChunk>, Flow<'scope, RemoteChunk>, Flow<'scope, WriterEvent>) {
    let scope = answers.scope();
    let mut operator = Operator::new(SOURCE, scope, context);
    let mut answers = operator.input(answers);
    let (own, own_flow) = operator.output();
    let (remote, remote_flow) = operator.output();
    let (mut reports, report_flow) = operator.output();
    if let Some(events) = &events {
        events.bind(&operator);
    }
    let mut rebalancer = Rebalancer::new((context.workers, scope.peers()), own, remote);
    let mut checkpoint = 1;
    operator.build(move || {
        for (_, answer) in answers.receive() {
            rebalancer.hear(answer);
        }
        let (events, is_open) = events.as_ref().map(OperatorReceiver::receive).unwrap_or_default();
        for event in events {
            match event {
                SourceEvent::Chunk(chunk) => rebalancer.send(checkpoint, chunk),
                SourceEvent::Report(report) => reports.send(checkpoint, LEADER, report),
                SourceEvent::Barrier => checkpoint += 1,
            }
        }
        rebalancer.advance(is_open.then_some(checkpoint));
        reports.advance(is_open.then_some(checkpoint));
    });
    (own_flow, remote_flow, report_flow)
}

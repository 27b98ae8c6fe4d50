//! Worker pools: timely instances that last as long as the job, and in which dataflows come and go.
//!
//! Invariant: every worker builds a pool's dataflows in the same order. In a cluster a pool has workers in every
//! process, and the process that leads it sends the others its orders over one channel.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use timely::worker::Worker;

use super::cluster::{ChannelId, Cluster, Invitation, Role};
use super::workers::Workers;
use super::{Context, wire};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;

/// How long an idle worker sleeps before it checks that the others are alive.
const WATCH_PERIOD: Duration = Duration::from_secs(1);

type DataflowId = u64;

/// Takes a dataflow's reports to whoever installed it.
pub type Reports<R> = Arc<dyn Fn(R) + Send + Sync>;

/// What one kind of pool runs.
pub trait Dataflow: Sized + Send + Sync + 'static {
    type Command: Serialize + DeserializeOwned + Send + 'static;
    type Report: Serialize + DeserializeOwned + Send + 'static;
    /// What the dataflows on one worker share.
    type Shared: Default;

    const ROLE: Role;

    /// What another process needs to build it.
    fn encode(&self) -> Result<Vec<u8>>;

    fn decode(bytes: &[u8], context: &Context) -> Result<Self>;

    fn build(
        &self,
        worker: &mut Worker,
        shared: &Self::Shared,
        reports: Reports<Self::Report>,
    ) -> Box<dyn Fragment<Self::Command>>;
}

/// A dataflow's part on one worker, beside its operators. It never blocks.
pub trait Fragment<Command> {
    fn receive(&mut self, _command: Command) {}

    /// Called between the worker's steps, from a command on until it is idle.
    fn poll(&mut self) -> FragmentState {
        FragmentState::Idle
    }

    /// Its [`Installed`] has been dropped.
    fn close(self: Box<Self>, _worker: &mut Worker) {}
}

/// When a fragment is to be polled again.
#[derive(PartialEq)]
pub enum FragmentState {
    Busy,
    /// After its operators have done more.
    Waiting,
    /// After its next command.
    Idle,
}

enum Order<D: Dataflow> {
    Install(DataflowId, Arc<D>, Reports<D::Report>),
    Command(DataflowId, D::Command),
    Close(DataflowId),
}

#[derive(Serialize, Deserialize)]
enum RemoteOrder<C> {
    Install(DataflowId, Vec<u8>),
    /// For the worker at this place in its process.
    Command(DataflowId, usize, C),
    Close(DataflowId),
}

/// A pool's workers in this process.
struct OwnWorkers<D: Dataflow> {
    inboxes: Vec<Sender<Order<D>>>,
    /// After the inboxes, as the workers end when those are dropped.
    threads: Workers,
}

impl<D: Dataflow> OwnWorkers<D> {
    /// Without an `invitation` this process leads them.
    fn start(count: usize, invitation: Option<&Invitation>) -> Result<Self> {
        let (inboxes, receivers): (Vec<_>, Vec<_>) = (0..count).map(|_| channel()).unzip();
        let receivers = Mutex::new(receivers.into_iter().enumerate().collect::<HashMap<_, _>>());
        let work = move |worker: &mut Worker, has_crashed: &Flag| {
            let orders = receivers.lock().remove(&(worker.index() % count));
            if let Some(orders) = orders {
                serve(worker, &orders, has_crashed);
            }
        };
        let threads = match invitation {
            Some(invitation) => Workers::accept(invitation, work)?,
            None => Workers::lead(count, D::ROLE, work)?,
        };
        Ok(Self { inboxes, threads })
    }

    fn send(&self, worker: usize, order: Order<D>) {
        // After a crash the order is dropped, and so is whatever waits on it.
        _ = self.inboxes[worker].send(order);
        self.threads.wake(worker);
    }

    fn broadcast(&self, order: impl Fn() -> Order<D>) {
        for worker in 0..self.inboxes.len() {
            self.send(worker, order());
        }
    }
}

/// One worker's life.
fn serve<D: Dataflow>(worker: &mut Worker, orders: &Receiver<Order<D>>, has_crashed: &Flag) {
    let shared = D::Shared::default();
    let mut fragments = HashMap::new();
    let mut active = BTreeSet::new();
    while !has_crashed.is_raised() {
        loop {
            match orders.try_recv() {
                Ok(Order::Install(id, dataflow, reports)) => {
                    fragments.insert(id, dataflow.build(worker, &shared, reports));
                }
                Ok(Order::Command(id, command)) => {
                    if let Some(fragment) = fragments.get_mut(&id) {
                        fragment.receive(command);
                        active.insert(id);
                    }
                }
                Ok(Order::Close(id)) => {
                    if let Some(fragment) = fragments.remove(&id) {
                        fragment.close(worker);
                    }
                }
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        let mut timeout = WATCH_PERIOD;
        for id in std::mem::take(&mut active) {
            let state = fragments.get_mut(&id).map_or(FragmentState::Idle, |fragment| fragment.poll());
            if state == FragmentState::Busy {
                timeout = Duration::ZERO;
            }
            if state != FragmentState::Idle {
                active.insert(id);
            }
        }
        worker.step_or_park(Some(timeout));
    }
}

/// A pool whose threads have started.
struct Started<D: Dataflow> {
    /// By process, counted from this one. They come first, as the workers end only together with those of the others.
    others: Vec<Sender<RemoteOrder<D::Command>>>,
    own: OwnWorkers<D>,
    reports: Arc<Mutex<HashMap<DataflowId, Reports<D::Report>>>>,
    next_id: DataflowId,
}

impl<D: Dataflow> Started<D> {
    fn new(workers: usize) -> Result<Self> {
        let own = OwnWorkers::start(workers, None)?;
        let mut started = Self { others: Vec::new(), own, reports: Arc::default(), next_id: 0 };
        let Some((cluster, instance)) = Cluster::get().zip(started.own.threads.instance) else { return Ok(started) };
        for rank in 1..cluster.processes() {
            let stream = cluster.channel(cluster.process_at(rank), ChannelId::Orders(instance))?;
            started.others.push(wire::sender(stream.clone()));
            let reports = started.reports.clone();
            std::thread::spawn(move || {
                for (id, report) in wire::messages::<(DataflowId, D::Report)>(stream) {
                    if let Some(deliver) = reports.lock().get(&id) {
                        deliver(report);
                    }
                }
            });
        }
        Ok(started)
    }

    /// A process that is lost ends this one too.
    fn tell_others(&self, order: impl Fn() -> RemoteOrder<D::Command>) {
        for other in &self.others {
            _ = other.send(order());
        }
    }
}

/// Workers that this process leads. They start with the first dataflow.
pub struct WorkerPool<D: Dataflow> {
    /// In each process.
    workers: usize,
    started: Mutex<Option<Started<D>>>,
}

impl<D: Dataflow> WorkerPool<D> {
    /// `workers` are those of each process. No thread starts yet.
    pub fn new(workers: usize) -> Arc<Self> {
        Arc::new(Self { workers, started: Mutex::default() })
    }

    /// How many of its workers are in this process. They are the first.
    pub fn own_workers(&self) -> usize {
        self.workers
    }

    /// Builds a dataflow on every worker.
    pub fn install(self: &Arc<Self>, dataflow: D, reports: Reports<D::Report>) -> Result<Installed<D>> {
        let encoded = Cluster::get().map(|_| dataflow.encode()).transpose()?.unwrap_or_default();
        let dataflow = Arc::new(dataflow);
        let mut slot = self.started.lock();
        let started = match &mut *slot {
            Some(started) => started,
            None => slot.insert(Started::new(self.workers)?),
        };
        started.next_id += 1;
        let id = started.next_id;
        if !started.others.is_empty() {
            started.reports.lock().insert(id, reports.clone());
        }
        started.tell_others(|| RemoteOrder::Install(id, encoded.clone()));
        started.own.broadcast(|| Order::Install(id, dataflow.clone(), reports.clone()));
        Ok(Installed { pool: self.clone(), id })
    }

    /// Fails once a worker has panicked.
    pub fn check(&self) -> Result<()> {
        self.started.lock().as_ref().map_or(Ok(()), |started| started.own.threads.check())
    }

    /// Ends the workers, and waits for them.
    pub fn shut_down(&self) {
        let started = self.started.lock().take();
        drop(started);
    }

    /// Does this process's part in a pool that another leads.
    pub fn join(invitation: &Invitation, context: &Context) -> Result<()> {
        let cluster = Cluster::get().ok_or_else(|| Error::internal("an invitation came without a cluster"))?;
        let stream = cluster.channel(invitation.leader, ChannelId::Orders(invitation.instance))?;
        let to_leader = wire::sender(stream.clone());
        let own = OwnWorkers::<D>::start(invitation.workers, Some(invitation))?;
        for order in wire::messages(stream) {
            match order {
                RemoteOrder::Install(id, encoded) => {
                    let dataflow = match D::decode(&encoded, context) {
                        Ok(dataflow) => Arc::new(dataflow),
                        // The workers could end only with the leader's.
                        Err(error) => cluster.fail(&error),
                    };
                    let to_leader = to_leader.clone();
                    let reports: Reports<D::Report> = Arc::new(move |report| _ = to_leader.send((id, report)));
                    own.broadcast(|| Order::Install(id, dataflow.clone(), reports.clone()));
                }
                RemoteOrder::Command(id, worker, command) => own.send(worker, Order::Command(id, command)),
                RemoteOrder::Close(id) => own.broadcast(|| Order::Close(id)),
            }
        }
        Ok(())
    }
}

/// A dataflow in a pool. Dropping it closes its fragments.
pub struct Installed<D: Dataflow> {
    pool: Arc<WorkerPool<D>>,
    id: DataflowId,
}

impl<D: Dataflow> Installed<D> {
    /// Never waits.
    pub fn send(&self, worker: usize, command: D::Command) {
        let Some(started) = &*self.pool.started.lock() else { return };
        let place = worker % self.pool.workers;
        match (worker / self.pool.workers).checked_sub(1) {
            None => started.own.send(place, Order::Command(self.id, command)),
            Some(other) => _ = started.others[other].send(RemoteOrder::Command(self.id, place, command)),
        }
    }
}

impl<D: Dataflow> Drop for Installed<D> {
    fn drop(&mut self) {
        if let Some(started) = &*self.pool.started.lock() {
            started.reports.lock().remove(&self.id);
            started.tell_others(|| RemoteOrder::Close(self.id));
            started.own.broadcast(|| Order::Close(self.id));
        }
    }
}

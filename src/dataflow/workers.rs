//! The threads of a timely instance. In a cluster every process has as many, and the leader's come first.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};
use timely::communication::{Hooks, WorkerGuards};
use timely::worker::Worker;

use super::cluster::attachment::PoolChannels;
use super::cluster::{ChannelId, Cluster, Invitation, Role, break_up};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;

/// Dropping it waits for the threads.
pub struct Workers {
    threads: Option<WorkerGuards<()>>,
    has_crashed: Flag,
    /// Set in a cluster.
    pub instance: Option<u128>,
}

/// What each worker's thread runs. The flag is raised when another worker has panicked.
pub trait Work: Fn(&mut Worker, &Flag) + Send + Sync + 'static {}

impl<F: Fn(&mut Worker, &Flag) + Send + Sync + 'static> Work for F {}

/// Those of all processes, if each has `count`.
pub fn all_workers(count: usize) -> usize {
    count * Cluster::get().map_or(1, Cluster::processes)
}

/// The error for a worker, or another thread of the job, that has panicked.
pub fn panicked() -> Error {
    Error::internal("a worker panicked; what was committed is intact")
}

impl Workers {
    /// `work` runs on each. Its flag is raised when another has panicked, which it would else wait for for ever.
    /// The other processes of a cluster are invited.
    pub fn lead(count: usize, role: Role, work: impl Work) -> Result<Self> {
        match Cluster::get() {
            Some(cluster) => Self::accept(&cluster.invite(role, count), work),
            None => Self::start(
                timely::CommunicationConfig::Process(count).try_build().map_err(Error::Internal)?,
                None,
                work,
            ),
        }
    }

    /// Starts this process's workers of the invitation's timely instance, connected to those of the others.
    pub fn accept(invitation: &Invitation, work: impl Work) -> Result<Self> {
        let cluster = Cluster::get().ok_or_else(|| Error::internal("an invitation came without a cluster"))?;
        let (processes, id) = (cluster.processes(), ChannelId::Timely(invitation.instance));
        let rank = (cluster.process() + processes - invitation.leader) % processes;
        let open = |other: usize| cluster.channel((other + invitation.leader) % processes, id);
        let channels = (0..processes).map(|other| (other != rank).then(|| open(other)).transpose());
        let pool = PoolChannels { channels: channels.collect::<Result<_>>()?, rank, workers: invitation.workers };
        let (hooks, sockets) = (Hooks::default(), pool.channels.clone());
        let threads = ProcessBuilder::new_typed_vector(invitation.workers, hooks.refill.clone(), hooks.spill.clone());
        let (builders, links) = initialize_networking_from_sockets(threads, sockets, rank, invitation.workers, hooks)
            .map_err(Error::internal)?;
        Self::start(
            (builders.into_iter().map(AllocatorBuilder::Tcp).collect(), Box::new(links)),
            Some(invitation.instance),
            move |worker: &mut Worker, has_crashed: &Flag| {
                pool.use_on_this_thread();
                work(worker, has_crashed)
            },
        )
    }

    fn start(
        (builders, links): (Vec<AllocatorBuilder>, Box<dyn Any + Send>),
        instance: Option<u128>,
        work: impl Work,
    ) -> Result<Self> {
        // An idle worker leaves its core to the background tasks, whose results it is waiting for.
        let (config, has_crashed) = (timely::WorkerConfig::default().idle_spin(Duration::ZERO), Flag::default());
        let crashed = has_crashed.clone();
        let threads = timely::execute::execute_from(builders, links, config, move |worker| {
            if catch_unwind(AssertUnwindSafe(|| work(worker, &crashed))).is_err() {
                if instance.is_some() {
                    break_up(panicked());
                }
                crashed.raise();
            }
            worker.installed_dataflows().into_iter().for_each(|dataflow| worker.drop_dataflow(dataflow));
        });
        Ok(Self { threads: Some(threads.map_err(Error::Internal)?), has_crashed, instance })
    }

    /// By its place among those of this process.
    pub fn wake(&self, worker: usize) {
        if let Some(thread) = self.threads.as_ref().and_then(|threads| threads.guards().get(worker)) {
            thread.thread().unpark();
        }
    }

    /// Fails once a worker has panicked.
    pub fn check(&self) -> Result<()> {
        if self.has_crashed.is_raised() { Err(panicked()) } else { Ok(()) }
    }

    /// Waits for the threads to end. Fails if one has panicked.
    pub fn join(&mut self) -> Result<()> {
        let Some(threads) = self.threads.take() else { return Ok(()) };
        threads.guards().iter().for_each(|thread| thread.thread().unpark());
        if threads.join().iter().any(Result::is_err) { Err(panicked()) } else { self.check() }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        _ = self.join();
    }
}

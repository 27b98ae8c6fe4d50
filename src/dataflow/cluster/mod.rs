//! The processes of one job.
//!
//! Any of them may lead worker pools, which it invites the others to. Each two keep one connection, on which they
//! also show that they live. A process that loses any other ends at once: that is as safe as being killed, and
//! whatever restarts one restarts all.

pub mod attachment;
mod attachment_buffers;
mod connection;
pub mod credits;
mod gathering;
mod handshake;
mod scheduling;
mod tls;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use self::connection::PeerConnection;
pub use self::connection::{Channel, ChannelId};
use self::credits::Credits;
use self::gathering::{JOIN_TIMEOUT, gather};
use self::scheduling::schedule_in_batches;
use self::tls::TlsReader;
use super::Budget;
use crate::base::error::{self, Error, ErrorKind, Result};
use crate::base::signal::Flag;

const BEAT: Duration = Duration::from_millis(250);
const SILENCE: Duration = Duration::from_secs(10);

/// Messages are encoded and decoded where nothing else is at hand, and a process runs one job.
static CLUSTER: OnceLock<Cluster> = OnceLock::new();

/// A process's place in its cluster.
#[derive(Clone)]
pub struct Membership {
    pub hosts: Vec<String>,
    pub process: usize,
    pub secret: String,
    pub once: bool,
    /// What the processes must agree on, by its key in the pipeline file.
    pub pipeline: BTreeMap<String, String>,
}

impl Membership {
    fn name(&self, process: usize) -> String {
        format!("process {process} at {}", self.hosts[process])
    }
}

/// What a worker pool is for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Role {
    Write,
    Query,
}

/// To take part in a worker pool.
#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub instance: u128,
    pub leader: usize,
    /// In each process.
    pub workers: usize,
    pub role: Role,
}

/// What this process does for the others, each time on a thread of its own.
#[derive(Clone, Copy)]
pub struct RemoteWork {
    /// Does its part in a pool that another leads.
    pub join_pool: fn(Invitation, &Arc<Budget>) -> Result<()>,
    /// Fetches from the source of this name, as its leader says over the channel.
    pub fetch: fn(&str, Channel),
}

#[derive(Clone, Serialize, Deserialize)]
enum ControlMessage {
    Beat,
    Stop,
    Invite(Invitation),
    /// From the source of this name, with the id of the channel that says what.
    Fetch(String, u128),
    Repay(u64),
    /// What has stopped or waits among the sources and stages that it leads.
    Ailments(Vec<String>),
    /// All that it leads has ended.
    Done(Result<(), Failure>),
    /// The job cannot go on, and every process ends at once.
    Abort(Failure),
}

/// Why a process has failed, as the others are told.
#[derive(Clone, Serialize, Deserialize)]
struct Failure {
    process: usize,
    reason: String,
    /// Starting again would not fix it.
    is_usage: bool,
}

/// This process's connections to the others of its job, and what they have told it.
pub struct Cluster {
    membership: Membership,
    /// `None` for this process.
    connections: Vec<Option<Arc<PeerConnection>>>,
    budget: Arc<Budget>,
    stop: Flag,
    awake_at: Mutex<Option<Instant>>,
    credits: Mutex<Credits>,
    repayments: Sender<(usize, u64)>,
    /// The outcome of each process that is done.
    done: Mutex<Vec<Option<Result<(), Failure>>>>,
    more_done: Condvar,
    /// As each process has last told them.
    ailments: Mutex<Vec<Vec<String>>>,
}

/// Says why, once, and ends the process.
pub fn break_up(why: impl std::fmt::Display) -> ! {
    exit(1, format!("{why}, so this process ends too. What was committed is intact; start all of them again"))
}

fn exit(status: u8, why: String) -> ! {
    static FIRST: Once = Once::new();
    // A second caller waits here for the first to end the process.
    FIRST.call_once(|| {
        log::error!("{why}");
        // A file that is landing too late is still to be taken back.
        let _no_more = crate::storage::end_writing(Duration::from_secs(2));
        std::process::exit(status.into())
    });
    std::process::exit(status.into())
}

impl Cluster {
    /// `None` unless this process has joined a cluster.
    pub fn get() -> Option<&'static Self> {
        CLUSTER.get()
    }

    /// Waits for the others. `None` if `stop` is raised first.
    pub fn join(
        membership: &Membership,
        budget: &Arc<Budget>,
        stop: &Flag,
        work: RemoteWork,
    ) -> Result<Option<&'static Self>> {
        schedule_in_batches();
        let Some(sockets) = gather(membership, stop)? else { return Ok(None) };
        error::name_this_process(membership.name(membership.process));
        let (repayments, repaid) = channel();
        let halves = sockets.into_iter().map(|stream| stream.map(|stream| (stream.reader, stream.writer)).unzip());
        let (readers, writers): (Vec<_>, Vec<_>) = halves.unzip();
        let cluster = CLUSTER.get_or_init(|| Self {
            membership: membership.clone(),
            connections: writers.into_iter().map(|socket| socket.map(PeerConnection::new)).collect(),
            budget: budget.clone(),
            stop: stop.clone(),
            awake_at: Mutex::new(Some(Instant::now())),
            credits: Mutex::default(),
            repayments,
            done: Mutex::new(vec![None; membership.hosts.len()]),
            more_done: Condvar::new(),
            ailments: Mutex::new(vec![Vec::new(); membership.hosts.len()]),
        });
        let (ready, all_ready) = channel();
        for (other, reader) in cluster.others().zip(readers.into_iter().flatten()) {
            let ready = ready.clone();
            std::thread::spawn(move || cluster.listen_to(other, reader, ready, work));
            std::thread::spawn(move || cluster.beat(other));
        }
        std::thread::spawn(move || {
            for (lender, number) in repaid {
                cluster.budget.wait_for_buffers();
                cluster.tell(lender, ControlMessage::Repay(number));
            }
        });
        // A process speaks once it has met all the others.
        all_ready.iter().take(cluster.processes() - 1).for_each(drop);
        log::info!("process {} of {}: all have joined", cluster.process(), cluster.processes());
        Ok(Some(cluster))
    }

    /// This process's place among the hosts, from 0.
    pub fn process(&self) -> usize {
        self.membership.process
    }

    /// The place among the hosts of the process that comes `rank` after this one.
    pub fn process_at(&self, rank: usize) -> usize {
        (self.process() + rank) % self.processes()
    }

    /// How many there are, this one included.
    pub fn processes(&self) -> usize {
        self.connections.len()
    }

    /// What its worker pools have sent to the others so far.
    pub fn bytes_sent(&self) -> u64 {
        self.connections.iter().flatten().map(|connection| connection.bytes_sent.load(Ordering::Relaxed)).sum()
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.processes()).filter(|other| *other != self.process())
    }

    /// False for good once this process was paused for so long that the others have given it up.
    pub fn is_in_touch(&self) -> bool {
        let mut awake_at = self.awake_at.lock();
        *awake_at = awake_at.filter(|at| at.elapsed() < SILENCE).map(|_| Instant::now());
        awake_at.is_some()
    }

    fn tell(&self, process: usize, message: ControlMessage) {
        if let Some(connection) = &self.connections[process] {
            // A failure shows on the side that listens.
            _ = connection.send(message);
        }
    }

    fn tell_all(&self, message: &ControlMessage) {
        for other in self.others() {
            self.tell(other, message.clone());
        }
    }

    fn beat(&self, process: usize) {
        while self.is_in_touch() {
            self.tell(process, if self.stop.is_raised() { ControlMessage::Stop } else { ControlMessage::Beat });
            std::thread::sleep(BEAT);
        }
        break_up(format!("the others have heard nothing from here for {} s", SILENCE.as_secs()))
    }

    fn listen_to(&'static self, process: usize, mut reader: TlsReader, ready: Sender<()>, work: RemoteWork) {
        let Some(connection) = &self.connections[process] else { return };
        let mut listen = || -> io::Result<()> {
            reader.socket.set_read_timeout(Some(JOIN_TIMEOUT))?;
            self.hear(process, connection.receive(&mut reader)?, work);
            reader.socket.set_read_timeout(Some(SILENCE))?;
            _ = ready.send(());
            loop {
                self.hear(process, connection.receive(&mut reader)?, work);
            }
        };
        let is_silent =
            listen().is_err_and(|error| matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut));
        if [process, self.process()].iter().all(|one| self.done.lock()[*one].is_some()) {
            return;
        }
        let name = self.membership.name(process);
        if is_silent {
            break_up(format!("{name} has been silent for {} s", SILENCE.as_secs()))
        }
        break_up(format!("{name} has ended, or cannot be reached"))
    }

    fn hear(&'static self, process: usize, message: ControlMessage, work: RemoteWork) {
        match message {
            ControlMessage::Beat => {}
            ControlMessage::Stop => self.stop.raise(),
            ControlMessage::Repay(number) => self.credits.lock().close(number),
            ControlMessage::Ailments(ailments) => self.ailments.lock()[process] = ailments,
            ControlMessage::Invite(invitation) => {
                std::thread::spawn(move || {
                    if let Err(error) = (work.join_pool)(invitation, &self.budget) {
                        self.fail(&error);
                    }
                });
            }
            ControlMessage::Fetch(source, id) => {
                if let Ok(leader) = self.channel(process, ChannelId::Orders(id)) {
                    std::thread::spawn(move || (work.fetch)(&source, leader));
                }
            }
            ControlMessage::Done(outcome) => self.note_done(process, outcome),
            ControlMessage::Abort(failure) => self.abort(failure),
        }
    }

    /// Ends every process at once.
    pub(super) fn fail(&self, error: &Error) -> ! {
        self.abort(self.failure(error))
    }

    /// Each process passes it on, so that none takes another's exit for the cause.
    fn abort(&self, failure: Failure) -> ! {
        self.tell_all(&ControlMessage::Abort(failure.clone()));
        let error = self.error(&failure);
        exit(error.exit_status(), error.to_string())
    }

    fn failure(&self, error: &Error) -> Failure {
        Failure { process: self.process(), reason: error.to_string(), is_usage: error.kind() == ErrorKind::Config }
    }

    fn error(&self, failure: &Failure) -> Error {
        let text = format!("{} reports: {}", self.membership.name(failure.process), failure.reason);
        if failure.is_usage { Error::Usage(text) } else { Error::Refused(text) }
    }

    fn note_done(&self, process: usize, outcome: Result<(), Failure>) {
        self.done.lock()[process] = Some(outcome);
        self.more_done.notify_all();
    }

    /// Goes on helping the others until they are done too. If any has failed, all fail, and with one exit status.
    pub fn finish(&self, outcome: Result<()>) -> Result<()> {
        let told = outcome.as_ref().copied().map_err(|error| self.failure(error));
        self.note_done(self.process(), told.clone());
        self.tell_all(&ControlMessage::Done(told));
        let mut done = self.done.lock();
        self.more_done.wait_while(&mut done, |done| done.iter().any(Option::is_none));
        let of_others = self.others().filter_map(|other| done[other].as_ref()?.as_ref().err());
        let errors = outcome.err().into_iter().chain(of_others.map(|failure| self.error(failure)));
        errors.min_by_key(|error| std::cmp::Reverse(error.exit_status())).map_or(Ok(()), Err)
    }

    /// Tells the others what has stopped or waits here, if that has changed.
    pub fn share_ailments(&self, ailments: Vec<String>) {
        let before = std::mem::replace(&mut self.ailments.lock()[self.process()], ailments.clone());
        if before != ailments {
            self.tell_all(&ControlMessage::Ailments(ailments));
        }
    }

    /// What has stopped or waits in the other processes.
    pub fn ailments_of_others(&self) -> Vec<String> {
        let all = self.ailments.lock();
        let mut named = Vec::new();
        for other in self.others() {
            let name = self.membership.name(other);
            named.extend(all[other].iter().map(|ailment| format!("{name} reports: {ailment}")));
        }
        named
    }

    /// Invites every other process to a new pool that this one leads, with `workers` in each.
    pub(super) fn invite(&self, role: Role, workers: usize) -> Invitation {
        let invitation = Invitation { instance: uuid::Uuid::new_v4().as_u128(), leader: self.process(), workers, role };
        self.tell_all(&ControlMessage::Invite(invitation.clone()));
        invitation
    }

    /// Has the process of this rank fetch from a source that this one leads. Returns the channel for the orders.
    pub fn ask_to_fetch(&self, rank: usize, source: &str) -> Result<Channel> {
        let (process, id) = (self.process_at(rank), uuid::Uuid::new_v4().as_u128());
        self.tell(process, ControlMessage::Fetch(source.to_owned(), id));
        self.channel(process, ChannelId::Orders(id))
    }

    /// A channel to another process, which opens the same `id`.
    pub fn channel(&self, process: usize, id: ChannelId) -> Result<Channel> {
        let connection = self.connections[process].as_ref();
        connection.map(|connection| connection.open(id)).ok_or_else(|| Error::internal("a process called itself"))
    }
}

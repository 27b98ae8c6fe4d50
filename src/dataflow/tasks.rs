//! The bridge to tokio: blocking work runs off the worker, and wakes its operator with the result.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use thread_priority::{ThreadPriority, ThreadPriorityValue};
use timely::scheduling::SyncActivator;
use tokio::runtime::{Builder, Runtime};

use super::{Operator, Stopwatch};
use crate::base::error::{Error, Result};

/// The allocator keeps freed memory for each thread, so idle threads are not kept.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(20);
/// On a scale from 0 to 99. Linux makes it the nice value 10.
const SERVICE_PRIORITY: u8 = 22;

/// Has this thread, and those that it starts, leave the processor to others that want it.
fn lower_priority() {
    if let Ok(priority) = ThreadPriorityValue::try_from(SERVICE_PRIORITY) {
        // It is refused if the whole process has a lower one.
        _ = ThreadPriority::Crossplatform(priority).set_for_current();
    }
}

/// The process's threads for blocking work. Each kind has a bounded number, so that slow work delays no commit.
#[derive(Clone, Copy)]
pub enum TaskPool {
    /// Flushes, commits and closing tables, which mostly wait for storage.
    Write,
    /// Compaction, publishing, cleaning, archiving and purges, at a low priority.
    Service,
    /// Planning, and other questions to a source.
    Plan,
    /// Opening tables, which waits for their locks and their indexes.
    Open,
    /// Reading the keys of a table that is being opened.
    Index,
    /// Assigning keys with an index that is not all in memory, and spilling.
    Lookup,
    /// Merging, uploading, downloading and deleting the runs of state.
    State,
    /// Reading and decoding the splits that a source's leader has dealt out.
    Decode,
    /// Reading the inputs of stages.
    Stage,
    /// Looking for requests on object stores.
    Watch,
    /// Bringing catalogs up to date.
    Catalog,
}

impl TaskPool {
    /// The most threads that it has at once.
    pub fn threads(self) -> usize {
        let cores = std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2));
        match self {
            Self::Write => 12 + 2 * cores,
            Self::Service | Self::Index | Self::Lookup | Self::Decode | Self::Stage => 2 + cores,
            Self::State => 4 + cores,
            Self::Plan | Self::Open | Self::Watch | Self::Catalog => 6,
        }
    }

    /// Runs `work` when a thread is free, and gives `done` its result. A panic is an error.
    pub fn spawn<T>(
        self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
        done: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        static POOLS: [OnceLock<Runtime>; 11] = [const { OnceLock::new() }; 11];
        let pool = POOLS[self as usize].get_or_init(|| {
            let mut builder = Builder::new_current_thread();
            builder.thread_name("task").max_blocking_threads(self.threads()).thread_keep_alive(IDLE_THREAD_LIFE);
            if matches!(self, Self::Service) {
                builder.on_thread_start(lower_priority);
            }
            builder.build().expect("a runtime without drivers takes nothing from the system")
        });
        pool.spawn_blocking(move || {
            let outcome = catch_unwind(AssertUnwindSafe(work));
            done(outcome.unwrap_or_else(|_| Err(Error::internal("a background task panicked"))));
        });
    }

    /// As [`Self::spawn`], for a task that awaits the result.
    pub async fn run<T: Send + 'static>(self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.spawn(work, |result| _ = sender.send(result));
        receiver.await.map_err(Error::internal)?
    }
}

/// Schedules an operator from any thread.
#[derive(Clone)]
pub struct Waker(Arc<SyncActivator>);

impl Waker {
    /// For the operator that `activator` schedules.
    pub(super) fn new(activator: SyncActivator) -> Self {
        Self(Arc::new(activator))
    }

    /// Has the operator run again. It does nothing once the worker has ended.
    pub fn wake(&self) {
        // A worker that has ended needs no waking.
        let _ = self.0.activate();
    }
}

/// A channel to an operator that may be yet to be built.
pub fn operator_channel<T>() -> (OperatorSender<T>, OperatorReceiver<T>) {
    let (sender, receiver) = channel();
    let waker = Arc::new(OnceLock::new());
    (OperatorSender { sender: Some(sender), waker: waker.clone() }, OperatorReceiver { receiver, waker })
}

/// Each message wakes the operator, and so does dropping this.
pub struct OperatorSender<T> {
    sender: Option<Sender<T>>,
    waker: Arc<OnceLock<Waker>>,
}

impl<T> OperatorSender<T> {
    /// Never waits. The message is dropped if the receiver is gone.
    pub fn send(&self, message: T) {
        if let Some(sender) = &self.sender {
            _ = sender.send(message);
        }
        self.wake();
    }

    fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake();
        }
    }
}

impl<T> Drop for OperatorSender<T> {
    fn drop(&mut self) {
        self.sender = None;
        self.wake();
    }
}

/// The operator's end of an [`operator_channel`].
pub struct OperatorReceiver<T> {
    receiver: Receiver<T>,
    waker: Arc<OnceLock<Waker>>,
}

impl<T> OperatorReceiver<T> {
    /// Has each message wake `operator`. Only the first call counts.
    pub fn bind(&self, operator: &Operator) {
        self.waker.get_or_init(|| operator.waker());
    }

    /// What has come, and whether more may.
    pub fn receive(&self) -> (Vec<T>, bool) {
        let mut messages = Vec::new();
        loop {
            match self.receiver.try_recv() {
                Ok(message) => messages.push(message),
                Err(error) => return (messages, error == TryRecvError::Empty),
            }
        }
    }
}

enum Event<K, T> {
    Item(K, Result<T>),
    Ended,
}

/// An operator's background tasks. Each result comes back with the label `K` that its task was given.
pub struct Tasks<K, T> {
    pool: TaskPool,
    waker: Waker,
    stopwatch: Stopwatch,
    sender: Sender<Event<K, T>>,
    receiver: Receiver<Event<K, T>>,
    running: usize,
}

impl<K: Clone + Send + 'static, T: Send + 'static> Tasks<K, T> {
    /// Its tasks run on `pool`, wake `operator`, and count towards its time.
    pub fn new(operator: &Operator, pool: TaskPool) -> Self {
        let (sender, receiver) = channel();
        Self { pool, waker: operator.waker(), stopwatch: operator.stopwatch.clone(), sender, receiver, running: 0 }
    }

    /// Has its tasks count towards another time than their operator's.
    pub fn timed_by(self, stopwatch: Stopwatch) -> Self {
        Self { stopwatch, ..self }
    }

    /// Runs work that has one result. A panic is an error.
    pub fn spawn(&mut self, label: K, work: impl FnOnce() -> Result<T> + Send + 'static) {
        self.spawn_stream(label, |emit| work().map(emit));
    }

    /// Runs work that emits any number of results. An error, or a panic, is its last.
    pub fn spawn_stream(&mut self, label: K, work: impl FnOnce(&dyn Fn(T)) -> Result<()> + Send + 'static) {
        let (sender, waker) = (self.sender.clone(), self.waker.clone());
        let send = move |event| {
            _ = sender.send(event);
            waker.wake();
        };
        let (send_item, item_label, stopwatch) = (send.clone(), label.clone(), self.stopwatch.clone());
        let work = move || stopwatch.time(|| work(&|item| send_item(Event::Item(item_label.clone(), Ok(item)))));
        self.running += 1;
        self.pool.spawn(work, move |outcome| {
            if let Err(error) = outcome {
                send(Event::Item(label, Err(error)));
            }
            send(Event::Ended);
        });
    }

    /// What the tasks have produced since the last call. It does not wait.
    pub fn results(&mut self) -> Vec<(K, Result<T>)> {
        let mut results = Vec::new();
        for event in self.receiver.try_iter() {
            match event {
                Event::Item(label, result) => results.push((label, result)),
                Event::Ended => self.running -= 1,
            }
        }
        results
    }

    /// A task counts until [`Self::results`] has given out all that it produced.
    pub fn running(&self) -> usize {
        self.running
    }
}

//! The bridge to tokio: blocking work runs off the worker, and wakes its operator with the result.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use timely::scheduling::SyncActivator;

use super::{Context, Operator, Stopwatch};
use crate::base::error::{Error, Result};

#[derive(Clone)]
pub struct Waker(Arc<SyncActivator>);

impl Waker {
    pub(super) fn new(activator: SyncActivator) -> Self {
        Self(Arc::new(activator))
    }

    pub fn wake(&self) {
        // A worker that has ended needs no waking.
        let _ = self.0.activate();
    }
}

enum Event<K, T> {
    Item(K, Result<T>),
    Ended,
}

/// An operator's background tasks. Each result comes back with the label `K` that its task was given.
pub struct Tasks<K, T> {
    runtime: tokio::runtime::Handle,
    waker: Waker,
    stopwatch: Stopwatch,
    sender: Sender<Event<K, T>>,
    receiver: Receiver<Event<K, T>>,
    running: usize,
}

impl<K: Clone + Send + 'static, T: Send + 'static> Tasks<K, T> {
    pub fn new(operator: &Operator, context: &Context) -> Self {
        let (sender, receiver) = channel();
        let (waker, stopwatch) = (operator.waker(), operator.stopwatch.clone());
        Self { runtime: context.runtime.clone(), waker, stopwatch, sender, receiver, running: 0 }
    }

    pub fn spawn(&mut self, label: K, work: impl FnOnce() -> Result<T> + Send + 'static) {
        self.spawn_stream(label, |emit| work().map(emit));
    }

    /// Runs work that emits any number of results. An error, or a panic, is its last.
    pub fn spawn_stream(&mut self, label: K, work: impl FnOnce(&dyn Fn(T)) -> Result<()> + Send + 'static) {
        let (sender, waker, stopwatch) = (self.sender.clone(), self.waker.clone(), self.stopwatch.clone());
        self.running += 1;
        self.runtime.spawn_blocking(move || {
            let send = |event| {
                let _ = sender.send(event);
                waker.wake();
            };
            let work = || work(&|item| send(Event::Item(label.clone(), Ok(item))));
            let outcome = stopwatch.time(|| catch_unwind(AssertUnwindSafe(work)));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(Error::internal("a background task panicked"))) {
                send(Event::Item(label, Err(error)));
            }
            send(Event::Ended);
        });
    }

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

//! What all operators with state do alike. Each gathers a step's entries for its own keys, and once it has them all,
//! goes through them in the order of its state.
//!
//! Invariant: it gives a little at a time, and only while the next operators keep up. So a step of any size fits in
//! memory.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use timely::container::NoopBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{Capability, Concatenate, Operator};

use super::context::{Items, OperatorContext, Step};
use super::delta::Faults;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::credits;
use crate::dataflow::wire::message;
use crate::dataflow::{Envelope, Flow, Reservation, by_address};
use crate::state::{Entries, owner_of, stable_hash};

/// Entries for one input of an operator on one worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct RoutedEntries {
    input: usize,
    entries: Entries,
    #[serde(with = "credits")]
    _held: Arc<Reservation>,
}

message!(RoutedEntries);

/// Entries on their way to the workers that own them.
pub type Routed<'scope> = Flow<'scope, RoutedEntries>;

/// Deals entries out to the workers.
pub struct Router(Vec<Entries>);

impl Router {
    /// The entries of the worker that owns a hash.
    #[inline]
    pub fn owner(&mut self, hash: u64) -> &mut Entries {
        let worker = owner_of(hash, self.0.len());
        &mut self.0[worker]
    }

    /// Adds an entry with the hash of its whole key.
    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[&[u8]]) {
        let hash = stable_hash(key);
        self.owner(hash).push(hash, &[key], value);
    }
}

/// An operator with state, on one worker.
pub trait Stateful: 'static {
    type Output: 'static;
    /// How far it has come through a step.
    type Progress: 'static;

    /// Takes some entries of the step, for its input of this number.
    fn take(&mut self, input: usize, entries: Entries) -> Result<()>;

    /// Once it has them all. `None` if they come to nothing.
    fn begin(&mut self, is_first_step: bool) -> Result<Option<Self::Progress>>;

    /// Does a batch of work, and says whether more is left. When none is, its state has the step.
    fn resume(
        &mut self,
        progress: &mut Self::Progress,
        output: &mut Vec<Self::Output>,
        faults: &mut Faults,
    ) -> Result<bool>;
}

impl OperatorContext {
    /// Turns each item into entries, for the input of this number.
    pub fn route<'scope, A: 'static>(
        &self,
        items: Items<'scope, A>,
        input: usize,
        mut logic: impl FnMut(A, &mut Router) -> Result<()> + 'static,
    ) -> Routed<'scope> {
        let context = self.clone();
        items.unary::<NoopBuilder<Envelope<RoutedEntries>>, _, _, _>(Pipeline, "Route", move |_, _| {
            // The next messages are about as large as the last.
            let mut last_bytes = 0;
            move |items, output| {
                items.for_each_stamp(|time, containers| {
                    let mut router =
                        Router((0..context.workers()).map(|_| Entries::with_capacity(last_bytes)).collect());
                    for item in containers.flat_map(std::mem::take) {
                        context.attempt(|_| logic(item, &mut router));
                    }
                    let mut session = output.session_with_builder(&time);
                    last_bytes = router.0.iter().map(Entries::bytes).max().unwrap_or(0) / 8 * 9;
                    for (worker, mut entries) in router.0.into_iter().enumerate().filter(|(_, own)| own.count() > 0) {
                        entries.shrink();
                        let message = RoutedEntries { input, entries, _held: context.in_flight() };
                        session.give_container(&mut Envelope::new(worker, message));
                    }
                });
            }
        })
    }

    /// Builds an operator with state. One that has failed never ends its step, so that no worker takes it for done.
    pub fn stateful<'scope, S: Stateful>(
        &self,
        name: &str,
        inputs: Vec<Routed<'scope>>,
        mut logic: S,
    ) -> Items<'scope, S::Output> {
        let (context, scope) = (self.clone(), inputs[0].scope());
        scope.concatenate(inputs).unary_frontier(by_address(), name, move |_, info| {
            let activator = scope.activator_for(info.address);
            let (mut held, mut progress, mut has_failed) = (None::<Capability<Step>>, None, false);
            move |(input, frontier), output| {
                input.for_each(|time, envelope: &mut Envelope<RoutedEntries>| {
                    held = held.take().or_else(|| time.retain_least(0));
                    let Some(message) = envelope.open().filter(|_| !has_failed) else { return };
                    has_failed = context.attempt(|_| logic.take(message.input, message.entries)).is_none();
                });
                let Some(capability) = held.as_ref().filter(|step| !frontier.less_equal(step.time())) else { return };
                if has_failed || !context.has_room(&activator) {
                    return;
                }
                let mut made = Vec::new();
                let has_more = context.attempt(|faults| {
                    if progress.is_none() {
                        progress = logic.begin(context.is_first(*capability.time()))?;
                    }
                    let resume = |progress| logic.resume(progress, &mut made, faults);
                    Ok::<_, Error>(progress.as_mut().map(resume).transpose()?.unwrap_or(false))
                });
                output.session(capability).give_container(&mut made);
                match has_more {
                    Some(true) => activator.activate(),
                    Some(false) => (held, progress) = (None, None),
                    None => has_failed = true,
                }
            }
        })
    }
}

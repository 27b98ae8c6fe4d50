//! Timely operators whose messages go to a worker of the sender's choice, by pointer within a process.
//!
//! An output holds one capability, which its operator advances by hand. Inputs therefore imply nothing
//! about outputs, and a loop back from the coordinator never holds up the checkpoints it reports on.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use timely::Accountable;
use timely::communication::Push;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::{DistributorPact, ParallelizationContract};
use timely::dataflow::channels::pushers::exchange::Distributor;
use timely::dataflow::channels::{ContainerBytes, Message, pushers};
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::progress::Stamp;
use timely::scheduling::Activator;

use super::cluster::{attachment, break_up};
use super::wire::WireMessage;
use super::{Checkpoint, Context, Stopwatch, Waker};

/// A timely scope whose timestamp is the checkpoint.
pub type Scope<'scope> = timely::dataflow::Scope<'scope, Checkpoint>;
/// A timely stream of messages, each for one worker.
pub type Flow<'scope, M> = Stream<'scope, Checkpoint, Envelope<M>>;

/// The oldest checkpoint that may still get messages. `None` once none will.
pub type Frontier = Option<Checkpoint>;

/// The oldest of the frontiers. `None` if all are `None`, or there are none.
pub fn earliest(frontiers: impl IntoIterator<Item = Frontier>) -> Frontier {
    frontiers.into_iter().flatten().min()
}

/// One message, with the worker it is for. It is boxed, as every channel of every table keeps room for dozens.
#[derive(Clone)]
pub struct Envelope<M>(Option<Box<Contents<M>>>);

#[derive(Clone)]
struct Contents<M> {
    worker: usize,
    message: M,
    encoded: OnceCell<Vec<u8>>,
}

impl<M> Envelope<M> {
    /// For an operator that is not an [`Operator`]. Its receiver's pact is [`by_address`].
    pub fn new(worker: usize, message: M) -> Self {
        Self(Some(Box::new(Contents { worker, message, encoded: OnceCell::new() })))
    }

    /// Takes the message out.
    pub fn open(&mut self) -> Option<M> {
        self.0.take().map(|contents| contents.message)
    }
}

impl<M> Default for Envelope<M> {
    fn default() -> Self {
        Self(None)
    }
}

impl<M> Accountable for Envelope<M> {
    fn record_count(&self) -> i64 {
        self.0.is_some().into()
    }
}

impl<M: WireMessage> Envelope<M> {
    /// Timely asks for the length first, and wants a multiple of 8.
    fn encoded(&self) -> &[u8] {
        let Some(contents) = &self.0 else { return &[] };
        contents.encoded.get_or_init(|| {
            attachment::address_to(contents.worker);
            let mut bytes = contents.message.encode().unwrap_or_else(|error| break_up(error));
            bytes.resize(bytes.len().next_multiple_of(8), 0);
            bytes
        })
    }
}

impl<M: WireMessage> ContainerBytes for Envelope<M> {
    fn from_bytes(bytes: timely::bytes::arc::Bytes) -> Self {
        let message = (!bytes.is_empty()).then(|| M::decode(&bytes).unwrap_or_else(|error| break_up(error)));
        message.map_or_else(Self::default, |message| Self::new(0, message))
    }

    fn length_in_bytes(&self) -> usize {
        self.encoded().len()
    }

    fn into_bytes<W: std::io::Write>(&self, writer: &mut W) {
        writer.write_all(self.encoded()).unwrap_or_else(|error| break_up(error));
    }
}

/// Takes each envelope to the worker that it is for.
pub fn by_address<M: WireMessage>() -> impl ParallelizationContract<Checkpoint, Envelope<M>> {
    DistributorPact(|_| ByAddress)
}

struct ByAddress;

impl<M> Distributor<Envelope<M>> for ByAddress {
    fn partition<T: Clone, P: Push<Message<T, Envelope<M>>>>(
        &mut self,
        envelope: &mut Envelope<M>,
        stamp: &Stamp<T>,
        pushers: &mut [P],
    ) {
        if let Some(worker) = envelope.0.as_ref().map(|contents| contents.worker) {
            Message::push_at(envelope, stamp.clone(), &mut pushers[worker]);
        }
    }

    fn flush<T: Clone, P: Push<Message<T, Envelope<M>>>>(&mut self, _: &Stamp<T>, _: &mut [P]) {}
}

type SharedCapability = Rc<RefCell<Option<Capability<Checkpoint>>>>;

/// An operator that is being built on one worker.
pub struct Operator<'scope> {
    builder: OperatorBuilder<'scope, Checkpoint>,
    scope: Scope<'scope>,
    frontiers: Vec<Rc<Cell<Frontier>>>,
    capabilities: Vec<SharedCapability>,
    pub(super) stopwatch: Stopwatch,
}

impl<'scope> Operator<'scope> {
    /// Its time is metered under `name`.
    pub fn new(name: &str, scope: Scope<'scope>, context: &Context) -> Self {
        Self {
            builder: OperatorBuilder::new(name.into(), scope),
            scope,
            frontiers: Vec::new(),
            capabilities: Vec::new(),
            stopwatch: context.meter.stopwatch(name),
        }
    }

    /// Adds an input, which gets the messages of `flow` that are for this worker.
    pub fn input<M: WireMessage>(&mut self, flow: Flow<'scope, M>) -> OperatorInput<M> {
        let mut handle = self.builder.new_input_connection(flow, by_address(), []);
        let frontier = Rc::new(Cell::new(Some(0)));
        self.frontiers.push(frontier.clone());
        let receive = move || {
            let mut messages = Vec::new();
            handle.for_each(|time, envelope: &mut Envelope<M>| {
                messages.extend(time.least().copied().zip(envelope.open()))
            });
            messages
        };
        OperatorInput { receive: Box::new(receive), frontier }
    }

    /// Adds an output, which stands at checkpoint 0 until it is advanced.
    pub fn output<M: 'static>(&mut self) -> (OperatorOutput<M>, Flow<'scope, M>) {
        let (pusher, flow) = self.builder.new_output_connection([]);
        let capability = SharedCapability::default();
        self.capabilities.push(capability.clone());
        (OperatorOutput { pusher, capability, workers: self.scope.peers() }, flow)
    }

    /// Schedules the operator from its own thread.
    pub fn activator(&self) -> Activator {
        self.scope.activator_for(self.builder.operator_info().address)
    }

    /// Schedules the operator from any thread.
    pub fn waker(&self) -> Waker {
        Waker::new(self.scope.worker().sync_activator_for(self.builder.operator_info().address.to_vec()))
    }

    /// `logic` runs at the start, and then when a message arrives, a frontier moves or it is woken.
    pub fn build(self, mut logic: impl FnMut() + 'static) {
        let Self { builder, frontiers, capabilities, stopwatch, .. } = self;
        builder.build(move |initial| {
            capabilities.iter().zip(initial).for_each(|(shared, capability)| *shared.borrow_mut() = Some(capability));
            move |current| {
                frontiers.iter().zip(current).for_each(|(shared, input)| shared.set(input.frontier().first().copied()));
                stopwatch.time(&mut logic);
            }
        });
    }
}

/// An operator's end of a flow that it reads.
pub struct OperatorInput<M> {
    receive: Box<dyn FnMut() -> Vec<(Checkpoint, M)>>,
    frontier: Rc<Cell<Frontier>>,
}

impl<M> OperatorInput<M> {
    /// The messages of one sender keep their order.
    pub fn receive(&mut self) -> Vec<(Checkpoint, M)> {
        (self.receive)()
    }

    /// As it was when this run of the operator's logic began.
    pub fn frontier(&self) -> Frontier {
        self.frontier.get()
    }
}

/// An operator's end of a flow that it writes, which holds checkpoints back until it is advanced.
pub struct OperatorOutput<M: 'static> {
    pusher: pushers::Output<Checkpoint, Envelope<M>>,
    capability: SharedCapability,
    workers: usize,
}

impl<M> OperatorOutput<M> {
    /// The output must not have advanced past `checkpoint`.
    pub fn send(&mut self, checkpoint: Checkpoint, worker: usize, message: M) {
        let capability = self.capability.borrow().as_ref().expect("the output is open").delayed(&checkpoint);
        self.pusher.activate().give(&capability, &mut Envelope::new(worker, message));
    }

    /// As [`Self::send`], to every worker of every process.
    pub fn broadcast(&mut self, checkpoint: Checkpoint, message: M)
    where
        M: Clone,
    {
        (0..self.workers).for_each(|worker| self.send(checkpoint, worker, message.clone()));
    }

    /// Promises to send nothing before `frontier`: the barrier of every earlier checkpoint.
    pub fn advance(&mut self, frontier: Frontier) {
        let mut held = self.capability.borrow_mut();
        match (held.as_mut(), frontier) {
            (Some(capability), Some(checkpoint)) => capability.downgrade(&checkpoint),
            _ => *held = None,
        }
    }
}

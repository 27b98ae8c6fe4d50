//! What the operators of a view share on one worker: their faults, their state, and the room between workers.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::scheduling::Activator;

use super::coverage::{Coverage, StepTime};
use super::delta::{Delta, Faults};
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, MemoryUse, Reservation};
use crate::sql::plan::Micros;
use crate::state::{Batcher, HashRange, Merge, RunPart, RunSlice, RunStore, StateTable};

/// So many messages of one worker may be on their way to each other.
const MESSAGES_IN_FLIGHT: usize = 32;
/// A worker that has no room looks again after this.
const ROOM_PAUSE: Duration = Duration::from_millis(1);

/// The timestamp of a view. One step is at work at a time.
pub type Step = u64;
/// A timely stream of `T`, timed in steps.
pub type Items<'scope, T> = Stream<'scope, Step, Vec<T>>;
/// A stream of Arrow rows with their differences.
pub type Deltas<'scope> = Items<'scope, Delta>;
/// One operator's state on this worker.
pub type SharedTable = Rc<RefCell<StateTable>>;

/// Builds a view's operators on one worker. Clones share everything.
#[derive(Clone)]
pub struct OperatorContext(Rc<Shared>);

struct Shared {
    faults: RefCell<Faults>,
    breakdown: Cell<Option<Error>>,
    store: Arc<RunStore>,
    workers: usize,
    hashes: HashRange,
    /// For each table, its runs in the snapshot that the view begins with, if there is one.
    restored: Option<Vec<Vec<RunPart>>>,
    tables: RefCell<Vec<SharedTable>>,
    coverage: RefCell<Coverage>,
    /// Each message that this worker has sent holds it, until it is taken.
    in_flight: Arc<Reservation>,
}

impl OperatorContext {
    /// For this one of so many workers.
    pub fn new(
        (worker, workers): (usize, usize),
        budget: &Arc<Budget>,
        store: Arc<RunStore>,
        restored: Option<Vec<Vec<RunPart>>>,
    ) -> Self {
        Self(Rc::new(Shared {
            faults: RefCell::default(),
            breakdown: Cell::default(),
            hashes: HashRange::of_worker(worker, workers),
            tables: RefCell::default(),
            coverage: RefCell::default(),
            in_flight: Arc::new(budget.reserve(MemoryUse::InFlight, 0)),
            store,
            workers,
            restored,
        }))
    }

    /// The faults since the last call.
    pub fn take_faults(&self) -> Faults {
        self.0.faults.take()
    }

    /// Fails with an error that no row is to blame for.
    pub fn check(&self) -> Result<()> {
        self.0.breakdown.take().map_or(Ok(()), Err)
    }

    /// Does some of an operator's work. After an error the view is of no more use.
    pub fn attempt<T>(&self, work: impl FnOnce(&mut Faults) -> Result<T>) -> Option<T> {
        let outcome = work(&mut self.0.faults.borrow_mut());
        outcome.map_err(|error| self.0.breakdown.set(self.0.breakdown.take().or(Some(error)))).ok()
    }

    /// Whether this step is given all rows, and finds no state.
    pub fn is_first(&self, step: Step) -> bool {
        step == 0 && self.0.restored.is_none()
    }

    /// Those of all processes.
    pub fn workers(&self) -> usize {
        self.0.workers
    }

    /// What a message to a worker holds.
    pub fn in_flight(&self) -> Arc<Reservation> {
        self.0.in_flight.clone()
    }

    /// Whether the workers can take more from this one. If not, `activator` is soon called.
    pub fn has_room(&self, activator: &Activator) -> bool {
        let has_room = Arc::strong_count(&self.0.in_flight) <= MESSAGES_IN_FLIGHT * self.0.workers;
        if !has_room {
            activator.activate_after(ROOM_PAUSE);
        }
        has_room
    }

    /// Gathers entries whose hashes this worker owns.
    pub fn batcher(&self, merge: Merge) -> Batcher {
        Batcher::new(&self.0.store, merge, self.0.hashes)
    }

    /// Gathers entries that are sorted by something else than their hashes.
    pub fn unhashed_batcher(&self, merge: Merge) -> Batcher {
        Batcher::new(&self.0.store, merge, HashRange::ALL)
    }

    /// The next table of the view's state. A snapshot knows them by their order.
    pub fn table(&self, merge: Merge) -> SharedTable {
        let Shared { store, hashes, restored, tables, .. } = &*self.0;
        let restored = restored.as_ref().and_then(|restored| restored.get(tables.borrow().len()));
        let table = Rc::new(RefCell::new(StateTable::new(store, merge, *hashes, restored.map_or(&[], Vec::as_slice))));
        tables.borrow_mut().push(table.clone());
        table
    }

    /// What the view has of event time. It changes only between two steps.
    pub fn coverage(&self) -> RefMut<'_, Coverage> {
        self.0.coverage.borrow_mut()
    }

    /// Before the operators with state take a step.
    pub fn enter(&self, time: StepTime) -> Result<()> {
        for table in self.0.tables.borrow().iter().filter(|_| time.newest < Micros::MAX) {
            let mut table = table.borrow_mut();
            table.event_time = time.newest;
            table.forget_before(time.forget_before)?;
        }
        Ok(())
    }

    /// The size of the view's state on this worker, wherever that lies.
    pub fn state_bytes(&self) -> u64 {
        self.0.tables.borrow().iter().map(|table| table.borrow().bytes()).sum()
    }

    /// The runs of each table, between two steps.
    pub fn snapshot(&self) -> Result<Vec<Vec<RunSlice>>> {
        self.0.tables.borrow().iter().map(|table| table.borrow_mut().snapshot()).collect()
    }

    /// An operator without state, which calls `logic` with each item.
    pub fn map<'scope, A: 'static, B: 'static>(
        &self,
        items: Items<'scope, A>,
        name: &str,
        mut logic: impl FnMut(A, &mut Faults) -> Result<Vec<B>> + 'static,
    ) -> Items<'scope, B> {
        let context = self.clone();
        items.unary(Pipeline, name, move |_, _| {
            move |input, output| {
                input.for_each_stamp(|time, containers| {
                    let mut session = output.session(&time);
                    for item in containers.flat_map(std::mem::take) {
                        session.give_container(&mut context.attempt(|faults| logic(item, faults)).unwrap_or_default());
                    }
                });
            }
        })
    }
}

//! What the operators of a view share on one worker: their faults, and the measure of their state.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use differential_dataflow::{AsCollection, VecCollection};
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::delta::{BATCH_ROWS, Delta, Faults};
use crate::base::error::{Error, Result};

/// The timestamp of a view. One step is at work at a time.
pub type Step = u64;
/// A timely stream of `T`, timed in steps.
pub type Items<'scope, T> = Stream<'scope, Step, Vec<T>>;
/// A stream of Arrow rows with their differences.
pub type Deltas<'scope> = Items<'scope, Delta>;
/// A differential collection of `D` with differences of type `R`, timed in steps.
pub type Collection<'scope, D, R = i64> = VecCollection<'scope, Step, D, R>;

/// Builds a view's operators on one worker. Clones share the faults and the measure of state.
#[derive(Clone, Default)]
pub struct OperatorContext(Rc<Shared>);

#[derive(Default)]
struct Shared {
    faults: RefCell<Faults>,
    breakdown: Cell<Option<Error>>,
    gauges: RefCell<Vec<Box<dyn Fn() -> usize>>>,
}

impl OperatorContext {
    /// The faults since the last call.
    pub fn take_faults(&self) -> Faults {
        self.0.faults.take()
    }

    /// An error that no row is to blame for.
    pub fn check(&self) -> Result<()> {
        self.0.breakdown.take().map_or(Ok(()), Err)
    }

    /// `bytes` tells how much an operator holds.
    pub fn gauge(&self, bytes: impl Fn() -> usize + 'static) {
        self.0.gauges.borrow_mut().push(Box::new(bytes));
    }

    /// The bytes that the view's operators hold on this worker.
    pub fn state_bytes(&self) -> usize {
        self.0.gauges.borrow().iter().map(|gauge| gauge()).sum()
    }

    /// An operator without state, which gets about `gather` items at a time.
    fn each<'scope, A: 'static, B: 'static>(
        &self,
        items: Items<'scope, A>,
        name: &str,
        gather: usize,
        mut logic: impl FnMut(Step, Vec<A>, &mut Faults) -> Result<Vec<B>> + 'static,
    ) -> Items<'scope, B> {
        let shared = self.0.clone();
        items.unary(Pipeline, name, move |_, _| {
            move |input, output| {
                input.for_each_stamp(|time, containers| {
                    let (step, mut session) = (time.least().copied().unwrap_or_default(), output.session(&time));
                    let mut items = containers.flat_map(std::mem::take).peekable();
                    while items.peek().is_some() {
                        match logic(step, items.by_ref().take(gather).collect(), &mut shared.faults.borrow_mut()) {
                            Ok(mut made) => session.give_container(&mut made),
                            Err(error) => shared.breakdown.set(Some(error)),
                        }
                    }
                });
            }
        })
    }

    /// An operator without state, which calls `logic` with each delta.
    pub fn map<'scope, B: 'static>(
        &self,
        deltas: Deltas<'scope>,
        name: &str,
        mut logic: impl FnMut(Step, Delta, &mut Faults) -> Result<Vec<B>> + 'static,
    ) -> Items<'scope, B> {
        self.each(deltas, name, 1, move |step, mut one, faults| {
            one.pop().map_or(Ok(Vec::new()), |delta| logic(step, delta, faults))
        })
    }

    /// From columns to updates, which `logic` gives to its second argument.
    pub fn encode<'scope, D: 'static, R: 'static>(
        &self,
        deltas: Deltas<'scope>,
        logic: impl Fn(&Delta, &mut dyn FnMut(D, R)) -> Result<()> + 'static,
    ) -> Collection<'scope, D, R> {
        let encode = move |step, delta: Delta, _: &mut Faults| {
            let mut updates = Vec::with_capacity(delta.diffs.len());
            logic(&delta, &mut |data, diff| updates.push((data, step, diff))).map(|()| updates)
        };
        self.map(deltas, "Encode", encode).as_collection()
    }

    /// From updates to columns.
    pub fn decode<'scope, D: 'static>(
        &self,
        updates: Collection<'scope, D>,
        logic: impl Fn(Vec<D>, Vec<i64>, &mut Faults) -> Result<Delta> + 'static,
    ) -> Deltas<'scope> {
        self.each(updates.inner, "Decode", BATCH_ROWS, move |_, updates, faults| {
            let (data, diffs) = updates.into_iter().map(|(data, _, diff)| (data, diff)).unzip();
            Ok(vec![logic(data, diffs, faults)?])
        })
    }
}

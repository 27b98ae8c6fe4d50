//! Differential's arrangements, with rows packed end to end, and counted against the memory budget.

use std::cell::Cell;
use std::rc::Rc;

use differential_dataflow::ExchangeData;
use differential_dataflow::batcher::merge::MergeBatcher;
use differential_dataflow::batcher::merge::vec::VecMerger;
use differential_dataflow::difference::Semigroup;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::TraceReader;
use differential_dataflow::trace::implementations::ord_neu::{OrdValBatch, OrdValBuilder};
use differential_dataflow::trace::implementations::spine_fueled::Spine;
use differential_dataflow::trace::implementations::{
    BatchContainer, ContainerChunker, KeyBatcher, KeySpine, OffsetList,
};
use timely::container::PushInto;
use timely::dataflow::channels::pact::Exchange;
use timely::progress::Antichain;

use super::context::{Collection, OperatorContext, Step};
use super::row::{PackedRow, route};

type Pairs = Vec<((PackedRow, PackedRow), Step, i64)>;
type Layout = (Packed, Packed, Vec<Step>, Vec<i64>, OffsetList);
type Batcher =
    MergeBatcher<ContainerChunker<Pairs>, VecMerger<(PackedRow, PackedRow), Step, i64>, OrdValBuilder<Layout, Pairs>>;
/// An arrangement of each key's rows.
pub type ByKey<'scope> = Arranged<'scope, TraceAgent<Spine<Rc<OrdValBatch<Layout>>>>>;
/// An arrangement of keys alone, each with a difference of type `R`.
pub type Counted<'scope, R> = Arranged<'scope, TraceAgent<KeySpine<PackedRow, Step, R>>>;

/// Each key's rows.
pub fn by_key<'scope>(context: &OperatorContext, pairs: Collection<'scope, (PackedRow, PackedRow)>) -> ByKey<'scope> {
    let (pairs, intake) = weigh(pairs, |(key, value), _| key.heap_bytes() + value.heap_bytes());
    let exchange = Exchange::new(|((key, _), ..): &((PackedRow, PackedRow), Step, i64)| route(key));
    let arranged: ByKey = arrange_core(pairs.inner, exchange, "Arrange", Batcher::new);
    gauge(context, arranged.trace.clone(), intake, |batch, _| {
        let (keys, values, updates) = (&batch.storage.keys, &batch.storage.vals.vals, &batch.storage.upds);
        keys.bytes.len() + values.bytes.len() + 8 * (keys.len() + values.len()) + 16 * updates.times.len()
    });
    arranged
}

/// Each key's sum. `heap_bytes` is what a difference takes beside its own size.
pub fn counted<'scope, R: ExchangeData + Semigroup>(
    context: &OperatorContext,
    keys: Collection<'scope, PackedRow, R>,
    heap_bytes: fn(&R) -> usize,
) -> Counted<'scope, R> {
    let (keys, intake) = weigh(keys, move |key, diff| key.heap_bytes() + heap_bytes(diff));
    let exchange = Exchange::new(|((key, ()), ..): &((PackedRow, ()), Step, R)| route(key));
    let arranged: Counted<R> = arrange_core(keys.map(|key| (key, ())).inner, exchange, "Arrange", KeyBatcher::new);
    gauge(context, arranged.trace.clone(), intake, |batch, each| batch.updates * each);
    arranged
}

/// What has gone into an arrangement in the last step that had anything, and what an update takes on average.
#[derive(Clone, Copy, Default)]
struct Intake {
    step: Step,
    step_bytes: usize,
    bytes: usize,
    updates: usize,
}

fn weigh<'scope, D: Clone + 'static, R: Clone + 'static>(
    updates: Collection<'scope, D, R>,
    heap_bytes: impl Fn(&D, &R) -> usize + 'static,
) -> (Collection<'scope, D, R>, Rc<Cell<Intake>>) {
    let intake = Rc::new(Cell::new(Intake::default()));
    let seen = intake.clone();
    let weighed = updates.inspect_batch(move |_, updates| {
        let Some((_, step, _)) = updates.first() else { return };
        let more = size_of_val(updates) + updates.iter().map(|(data, _, diff)| heap_bytes(data, diff)).sum::<usize>();
        seen.update(|old| Intake {
            step: *step,
            step_bytes: more + if old.step == *step { old.step_bytes } else { 0 },
            bytes: old.bytes + more,
            updates: old.updates + updates.len(),
        });
    });
    (weighed, intake)
}

fn gauge<T: TraceReader<Time = Step> + 'static>(
    context: &OperatorContext,
    mut trace: T,
    intake: Rc<Cell<Intake>>,
    bytes: impl Fn(&T::Batch, usize) -> usize + 'static,
) {
    // This reader must not keep history from being merged.
    trace.set_logical_compaction(Antichain::new().borrow());
    trace.set_physical_compaction(Antichain::new().borrow());
    context.gauge(move || {
        let (intake, mut held, mut is_sealed) = (intake.get(), 0, false);
        trace.map_spans(|span| {
            held += span.inner.as_ref().map_or(0, |batch| bytes(batch, intake.bytes / intake.updates.max(1)));
            is_sealed |= !span.upper().less_equal(&intake.step);
        });
        held + if is_sealed { 0 } else { intake.step_bytes }
    });
}

/// The keys or the values of an arrangement's batch, end to end in one buffer.
pub struct Packed {
    /// Where each row begins, and the last one ends.
    bounds: OffsetList,
    bytes: Vec<u8>,
}

impl PushInto<PackedRow> for Packed {
    fn push_into(&mut self, row: PackedRow) {
        self.push_ref(&row);
    }
}

impl BatchContainer for Packed {
    type Owned = PackedRow;
    type ReadItem<'a> = &'a [u8];

    fn into_owned<'a>(row: Self::ReadItem<'a>) -> PackedRow {
        PackedRow::new(row)
    }

    #[inline]
    fn push_ref(&mut self, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.bounds.push(self.bytes.len());
    }

    fn push_own(&mut self, row: &PackedRow) {
        self.push_ref(row);
    }

    fn clear(&mut self) {
        *self = Self::with_capacity(0);
    }

    fn with_capacity(rows: usize) -> Self {
        let mut bounds = OffsetList::with_capacity(rows + 1);
        bounds.push(0);
        Self { bounds, bytes: Vec::new() }
    }

    fn merge_capacity(one: &Self, other: &Self) -> Self {
        Self {
            bytes: Vec::with_capacity(one.bytes.len() + other.bytes.len()),
            ..Self::with_capacity(one.len() + other.len())
        }
    }

    fn reborrow<'b, 'a: 'b>(row: Self::ReadItem<'a>) -> Self::ReadItem<'b> {
        row
    }

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        &self.bytes[self.bounds.index(index)..self.bounds.index(index + 1)]
    }

    #[inline]
    fn len(&self) -> usize {
        self.bounds.len() - 1
    }
}

//! Each key's total, for aggregates, `DISTINCT` and marks.

use super::context::{Items, OperatorContext, SharedTable};
use super::delta::{BATCH_BYTES, BATCH_ROWS, Faults};
use super::row::PackedRow;
use super::stateful::{Routed, Stateful};
use crate::base::error::Result;
use crate::state::{Batcher, Difference, Entries, Merge, Scan};

/// A key whose total a step has changed.
pub struct Total<D> {
    pub key: PackedRow,
    pub old: D,
    pub new: D,
}

type Logic<D, O> = Box<dyn Fn(Vec<Total<D>>, &mut Faults) -> Result<O>>;

struct Totals<D, O> {
    differences: Batcher,
    changed: Batcher,
    table: SharedTable,
    logic: Logic<D, O>,
}

/// The values of `inputs` are differences of type `D`. `logic` is given the totals that change, a batch at a time.
pub fn totals<'scope, D: Difference, O: 'static>(
    context: &OperatorContext,
    inputs: Vec<Routed<'scope>>,
    logic: impl Fn(Vec<Total<D>>, &mut Faults) -> Result<O> + 'static,
) -> Items<'scope, O> {
    let totals = Totals {
        differences: context.batcher(Merge::adding::<D>()),
        changed: context.batcher(Merge::LastWins),
        table: context.table(Merge::LastWins),
        logic: Box::new(logic),
    };
    context.stateful("Totals", inputs, totals)
}

impl<D: Difference, O: 'static> Stateful for Totals<D, O> {
    type Output = O;
    /// The step's differences, and the totals before it.
    type Progress = (Scan, Scan);

    fn take(&mut self, _: usize, entries: Entries) -> Result<()> {
        self.differences.push(entries)
    }

    fn begin(&mut self, _: bool) -> Result<Option<Self::Progress>> {
        let (step, mut table) = (self.differences.take_scan()?, self.table.borrow_mut());
        table.read_ahead(step.runs())?;
        Ok(Some((step, table.scan(None)?)))
    }

    fn resume(
        &mut self,
        (step, before): &mut Self::Progress,
        output: &mut Vec<O>,
        faults: &mut Faults,
    ) -> Result<bool> {
        let (mut totals, mut changed, mut value) = (Vec::new(), Entries::default(), Vec::new());
        let mut has_more = true;
        while has_more && totals.len() < BATCH_ROWS && changed.bytes() < BATCH_BYTES {
            has_more = step.advance()?;
            if has_more {
                let (old, mut new) = (D::decode(before.get(step.hash, &step.key)?)?, D::decode(&step.value)?);
                new.add(&old);
                new.encode(&mut value)?;
                changed.push(step.hash, &[&step.key], &[&value]);
                totals.push(Total { key: PackedRow::new(&step.key), old, new });
            }
        }
        self.changed.push(changed)?;
        output.push((self.logic)(totals, faults)?);
        if !has_more {
            self.table.borrow_mut().add(self.changed.take_run()?)?;
        }
        Ok(has_more)
    }
}

//! Joins on equal keys, which keep the rows of both sides by key.
//!
//! A step gives the left side's changes with the right side's old rows, and the right side's changes with the left
//! side's new rows. An outer join adds rows with nulls for the keys that the other side lacks, and sends none on only
//! to take it back.

use std::rc::Rc;

use arrow::array::Array;
use arrow::buffer::NullBuffer;
use arrow::datatypes::SchemaRef;

use super::context::{Deltas, OperatorContext, SharedTable};
use super::delta::{BATCH_BYTES, BATCH_ROWS, Delta, Faults};
use super::groups::{ChangedGroups, GroupKey, MemberEncoder, Members};
use super::row::{Codec, PackedRow, RowBuffer};
use super::stateful::{Router, Stateful};
use crate::base::error::Result;
use crate::sql::plan::Join;
use crate::state::{Batcher, Entries, Merge, RunSlice, Scan};

/// For each side, the key of rows that can have no partner. No encoded value begins with these bytes.
const NULL_KEYS: [&[u8]; 2] = [&[0xF0], &[0xF1]];

struct Side {
    key: Codec,
    value: Codec,
    key_columns: usize,
    /// What a key with a null becomes, unless nulls match. Without one, such a row is dropped.
    null_key: Option<Option<&'static [u8]>>,
}

impl Side {
    fn route(&self, delta: &Delta, router: &mut Router) -> Result<()> {
        let (columns, values) = delta.rows.columns().split_at(self.key_columns);
        let (keys, values) = (self.key.encode_keys(columns)?, self.value.encode(values)?);
        let nulls =
            columns.iter().fold(None, |all, column| NullBuffer::union(all.as_ref(), column.logical_nulls().as_ref()));
        let mut encoder = MemberEncoder::default();
        for (row, diff) in delta.diffs.iter().enumerate() {
            let instead = self.null_key.filter(|_| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)));
            if let Some(key) = instead.unwrap_or(Some(keys.row(row))) {
                encoder.push(router, key, [values.row(row), &[]], *diff)?;
            }
        }
        Ok(())
    }
}

/// The operator for an inner or outer join.
pub fn join<'scope>(
    context: &OperatorContext,
    join: &Join,
    inputs: [(Deltas<'scope>, &SchemaRef); 2],
    schema: &SchemaRef,
) -> Result<Deltas<'scope>> {
    let (mut routed, mut nulls) = (Vec::new(), <[PackedRow; 2]>::default());
    for (at, (deltas, input)) in inputs.into_iter().enumerate() {
        let (key, value) = input.fields().split_at(join.key_columns);
        let null_key = (!join.nulls_match).then(|| join.is_outer[at].then_some(NULL_KEYS[at]));
        let side = Side { key: Codec::new(key)?, value: Codec::new(value)?, key_columns: join.key_columns, null_key };
        nulls[at] = side.value.nulls()?;
        routed.push(context.route(deltas, at, move |delta, router| side.route(&delta, router)));
    }
    let operator = JoinOperator {
        changes: [(); 2].map(|()| context.batcher(Merge::adding::<i64>())),
        tables: [(); 2].map(|()| context.table(Merge::adding::<i64>())),
        outer: Rc::new(Outer { is_outer: join.is_outer, nulls }),
        codec: Codec::new(schema.fields())?,
        schema: schema.clone(),
    };
    Ok(context.stateful("Join", routed, operator))
}

struct Outer {
    is_outer: [bool; 2],
    /// Each side's row of nulls.
    nulls: [PackedRow; 2],
}

struct JoinOperator {
    changes: [Batcher; 2],
    tables: [SharedTable; 2],
    outer: Rc<Outer>,
    codec: Codec,
    schema: SchemaRef,
}

/// Which rows of a side are meant.
#[derive(Clone, Copy)]
enum Version {
    Old,
    Changes,
    New,
}

/// The pairs of one side's rows with some of the other side.
#[derive(Clone, Copy)]
struct Product {
    side: usize,
    version: Version,
    /// Set if the partner is the row of nulls, so many times. Otherwise the partners are the other side's changes.
    nulls: Option<i64>,
}

struct JoinStep {
    outer: Rc<Outer>,
    runs: [Option<RunSlice>; 2],
    groups: ChangedGroups,
    /// For each side, by [`Version`].
    rows: [[Members; 3]; 2],
    /// What is left of the group. The last one is at work.
    products: Vec<Product>,
    /// The partners that are held while the product's rows pass, and whether the other side has more.
    partners: RowBuffer,
    has_more_partners: bool,
}

impl Stateful for JoinOperator {
    type Output = Delta;
    type Progress = JoinStep;

    fn take(&mut self, side: usize, entries: Entries) -> Result<()> {
        self.changes[side].push(entries)
    }

    fn begin(&mut self, _: bool) -> Result<Option<JoinStep>> {
        let runs = [self.changes[0].take_run()?, self.changes[1].take_run()?];
        let rows = |side: usize| -> Result<_> {
            let (mut table, run) = (self.tables[side].borrow_mut(), runs[side].as_ref());
            // An outer join also asks whether the side's own changed keys had rows.
            table.read_ahead(runs[1 - side].iter().chain(run.filter(|_| self.outer.is_outer[1 - side])))?;
            Ok([table.scan(None)?, Scan::new(run, Merge::adding::<i64>()).uncounted(), table.scan(run)?].map(Members))
        };
        Ok(Some(JoinStep {
            outer: self.outer.clone(),
            groups: ChangedGroups::new(runs.iter().flatten())?,
            rows: [rows(0)?, rows(1)?],
            products: Vec::new(),
            partners: RowBuffer::default(),
            has_more_partners: false,
            runs,
        }))
    }

    fn resume(&mut self, step: &mut JoinStep, output: &mut Vec<Delta>, _: &mut Faults) -> Result<bool> {
        let (mut pairs, mut groups, mut has_more) = (RowBuffer::default(), 0, true);
        while has_more && !pairs.is_full() && groups < BATCH_ROWS {
            match step.products.last().copied() {
                Some(product) => step.pair_next_row(product, &mut pairs)?,
                None => {
                    has_more = step.begin_group()?;
                    groups += 1;
                }
            }
        }
        output.push(pairs.into_delta(&self.codec, &self.schema)?);
        if !has_more {
            for (table, run) in self.tables.iter().zip(&mut step.runs) {
                table.borrow_mut().add(run.take())?;
            }
        }
        Ok(has_more)
    }
}

impl JoinStep {
    /// Plans the products of the next group, and says whether there is one.
    fn begin_group(&mut self) -> Result<bool> {
        if !self.groups.advance()? {
            return Ok(false);
        }
        let (key, rows) = (&self.groups.key, &mut self.rows);
        let mut has = |side: usize, version: Version| rows[side][version as usize].has_any(key);
        let has_changed = [has(0, Version::Changes)?, has(1, Version::Changes)?];
        let mut products = std::mem::take(&mut self.products);
        if has_changed[0] && has(1, Version::Old)? {
            products.push(Product { side: 1, version: Version::Old, nulls: None });
        }
        if has_changed[1] {
            products.push(Product { side: 0, version: Version::New, nulls: None });
        }
        for side in (0..2).filter(|side| self.outer.is_outer[*side]) {
            let had_partners = has(1 - side, Version::Old)?;
            let has_partners = if has_changed[1 - side] { has(1 - side, Version::New)? } else { had_partners };
            let (version, copies) = match (had_partners, has_partners) {
                (true, true) => continue,
                (false, false) => (Version::Changes, 1),
                (true, false) => (Version::New, 1),
                (false, true) => (Version::Old, -1),
            };
            products.push(Product { side, version, nulls: Some(copies) });
        }
        self.products = products;
        self.begin_product().map(|()| true)
    }

    fn begin_product(&mut self) -> Result<()> {
        let Some(product) = self.products.last().copied() else { return Ok(()) };
        if product.nulls.is_none() {
            self.rows[1 - product.side][Version::Changes as usize].open(&self.groups.key)?;
        }
        self.take_partners(product)
    }

    /// Holds the product's next partners, and has its rows pass from the first.
    fn take_partners(&mut self, Product { side, version, nulls }: Product) -> Result<()> {
        let key: &GroupKey = &self.groups.key;
        self.partners.clear();
        self.has_more_partners = nulls.is_none();
        if let Some(copies) = nulls {
            self.partners.push([&self.outer.nulls[1 - side], &[]], copies);
        }
        while self.has_more_partners && self.partners.bytes() < BATCH_BYTES / 16 && !self.partners.is_full() {
            match self.rows[1 - side][Version::Changes as usize].next(key)? {
                Some((row, copies)) => self.partners.push([row, &[]], copies),
                None => self.has_more_partners = false,
            }
        }
        self.rows[side][version as usize].open(key)
    }

    fn pair_next_row(&mut self, product: Product, pairs: &mut RowBuffer) -> Result<()> {
        match self.rows[product.side][product.version as usize].next(&self.groups.key)? {
            Some((row, copies)) => {
                for (partner, diff) in self.partners.rows() {
                    pairs.push(if product.side == 0 { [row, partner] } else { [partner, row] }, copies * diff);
                }
                Ok(())
            }
            None if self.has_more_partners => self.take_partners(product),
            None => {
                self.products.pop();
                self.begin_product()
            }
        }
    }
}

//! Joins, and marks of whether a row has a partner.
//!
//! An outer join is an inner one, to whose other side a row of nulls is added for each key that it lacks. No row
//! is thus sent on with nulls only to be taken back.

use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{Array, BooleanArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::SchemaRef;
use differential_dataflow::AsCollection;
use differential_dataflow::operators::join::join_traces;
use differential_dataflow::operators::{CountTotal, ThresholdTotal};
use timely::container::{CapacityContainerBuilder, PushInto};
use timely::dataflow::operators::vec::Map;

use super::arrange::{by_key, counted};
use super::context::{Collection, Deltas, OperatorContext, Step};
use super::delta::Delta;
use super::row::{Codec, PackedRow};
use crate::base::error::Result;
use crate::sql::plan::Join;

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
    /// Gives `each` the index and the key of the rows that take part.
    fn keys(&self, delta: &Delta, mut each: impl FnMut(usize, PackedRow)) -> Result<()> {
        let columns = &delta.rows.columns()[..self.key_columns];
        let keys = self.key.encode_keys(columns)?;
        let nulls =
            columns.iter().fold(None, |all, column| NullBuffer::union(all.as_ref(), column.logical_nulls().as_ref()));
        for row in 0..delta.diffs.len() {
            let instead = self.null_key.filter(|_| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)));
            if let Some(key) = instead.unwrap_or(Some(keys.row(row))) {
                each(row, PackedRow::new(key));
            }
        }
        Ok(())
    }

    fn pairs<'scope>(
        self: Rc<Self>,
        context: &OperatorContext,
        deltas: Deltas<'scope>,
    ) -> Collection<'scope, (PackedRow, PackedRow)> {
        context.encode(deltas, move |delta, give| {
            let values = self.value.encode(&delta.rows.columns()[self.key_columns..])?;
            self.keys(delta, |row, key| give((key, PackedRow::new(values.row(row))), delta.diffs[row]))
        })
    }
}

/// The operator for an inner or outer join on equal keys, which keeps both sides arranged by key.
pub fn join<'scope>(
    context: &OperatorContext,
    join: &Join,
    inputs: [(Deltas<'scope>, &SchemaRef); 2],
    schema: &SchemaRef,
) -> Result<Deltas<'scope>> {
    let side = |at: usize| {
        let (key, value) = inputs[at].1.fields().split_at(join.key_columns);
        let null_key = (!join.nulls_match).then(|| join.is_outer[at].then_some(NULL_KEYS[at]));
        Ok::<_, crate::base::error::Error>(Rc::new(Side {
            key: Codec::new(key)?,
            value: Codec::new(value)?,
            key_columns: join.key_columns,
            null_key,
        }))
    };
    let sides = [side(0)?, side(1)?];
    let mut pairs = [0, 1].map(|at| sides[at].clone().pairs(context, inputs[at].0.clone()));
    if join.is_outer.contains(&true) {
        let lacking = lacking_keys(context, &sides, inputs.map(|(deltas, _)| deltas));
        for at in (0..2).filter(|at| join.is_outer[1 - at]) {
            let nulls = sides[at].value.nulls()?;
            let fill = move |(key, step, diffs): (PackedRow, Step, (i64, i64))| {
                let diff = <[i64; 2]>::from(diffs)[at];
                (diff != 0).then(|| ((key, nulls.clone()), step, diff))
            };
            pairs[at] = pairs[at].clone().concat(lacking.inner.clone().flat_map(fill).as_collection());
        }
    }
    let [left, right] = pairs.map(|pairs| by_key(context, pairs));
    let joined = join_traces::<_, _, _, _, CapacityContainerBuilder<Vec<(PackedRow, Step, i64)>>>(
        left,
        right,
        "Join",
        |_, left, right, step, one, other, output| {
            output.push_into((PackedRow::joined(left, right), step, one * other))
        },
    );
    let (codec, schema) = (Codec::new(schema.fields())?, schema.clone());
    Ok(context.decode(joined.as_collection(), move |rows, diffs, _| {
        Delta::new(&schema, codec.decode(rows.iter().map(|row| &**row))?, diffs)
    }))
}

/// The keys that only one side has. The difference counts for the side that lacks it.
fn lacking_keys<'scope>(
    context: &OperatorContext,
    sides: &[Rc<Side>; 2],
    inputs: [Deltas<'scope>; 2],
) -> Collection<'scope, PackedRow, (i64, i64)> {
    let [left, right] = [0, 1].map(|at| {
        let side = sides[at].clone();
        context.encode(inputs[at].clone(), move |delta, give| {
            side.keys(delta, |row, key| give(key, if at == 0 { (delta.diffs[row], 0) } else { (0, delta.diffs[row]) }))
        })
    });
    let lacks = |&(left, right): &(i64, i64)| (i64::from(left == 0 && right > 0), i64::from(right == 0 && left > 0));
    counted(context, left.concat(right), |_| 0).threshold_semigroup(move |_, new, old| {
        let (new, old) = (lacks(new), old.map_or((0, 0), lacks));
        (new != old).then_some((new.0 - old.0, new.1 - old.1))
    })
}

/// `inputs` are the rows, those that have a partner, and perhaps those that may have one.
pub fn mark<'scope>(
    context: &OperatorContext,
    inputs: Vec<Deltas<'scope>>,
    schema: &SchemaRef,
) -> Result<Deltas<'scope>> {
    let codec = Rc::new(Codec::new(&schema.fields()[..schema.fields().len() - 1])?);
    let scope = inputs[0].scope();
    let tally = |(at, deltas)| {
        let codec = codec.clone();
        context.encode(deltas, move |delta, give| {
            let rows = codec.encode(delta.rows.columns())?;
            for (row, diff) in delta.diffs.iter().enumerate() {
                give(
                    PackedRow::new(rows.row(row)),
                    std::array::from_fn::<i64, 3, _>(|own| if own == at { *diff } else { 0 }).into(),
                );
            }
            Ok(())
        })
    };
    let tallies: Collection<PackedRow, (i64, i64, i64)> =
        differential_dataflow::collection::concatenate(scope, inputs.into_iter().enumerate().map(tally));
    let marked =
        counted(context, tallies, |_| 0).count_total_core::<i64>().explode(|(row, (copies, matched, unknown))| {
            Some(((row, (matched > 0 || unknown == 0).then_some(matched > 0)), copies))
        });
    let schema = schema.clone();
    // A row's partners may come and go while its mark stays.
    Ok(context.decode(marked.consolidate_stream(), move |rows, diffs, _| {
        let mut columns = codec.decode(rows.iter().map(|(row, _)| &**row))?;
        columns.push(Arc::new(rows.iter().map(|(_, mark)| *mark).collect::<BooleanArray>()));
        Delta::new(&schema, columns, diffs)
    }))
}

//! Marks of whether a row has a partner, for `EXISTS` and `IN`.

use std::rc::Rc;
use std::sync::Arc;

use arrow::array::BooleanArray;
use arrow::datatypes::SchemaRef;

use super::context::{Deltas, OperatorContext};
use super::delta::Delta;
use super::row::Codec;
use super::totals::{Total, totals};
use crate::base::error::Result;
use crate::state::Difference;

/// How often a row is in each of the inputs.
type Tally = [i64; 3];

fn mark_of([_, matched, unknown]: Tally) -> Option<bool> {
    (matched > 0 || unknown == 0).then_some(matched > 0)
}

/// `inputs` are the rows, those that have a partner, and perhaps those that may have one.
pub fn mark<'scope>(
    context: &OperatorContext,
    inputs: Vec<Deltas<'scope>>,
    schema: &SchemaRef,
) -> Result<Deltas<'scope>> {
    let codec = Rc::new(Codec::new(&schema.fields()[..schema.fields().len() - 1])?);
    let tally = |(at, deltas): (usize, Deltas<'scope>)| {
        let codec = codec.clone();
        context.route(deltas, 0, move |delta, router| {
            let (rows, mut value) = (codec.encode(delta.rows.columns())?, Vec::new());
            for (row, diff) in delta.diffs.iter().enumerate() {
                let mut tally = Tally::default();
                tally[at] = *diff;
                tally.encode(&mut value)?;
                router.push(rows.row(row), &[&value]);
            }
            Ok(())
        })
    };
    let (tallies, schema) = (inputs.into_iter().enumerate().map(tally).collect(), schema.clone());
    Ok(totals(context, tallies, move |totals: Vec<Total<Tally>>, _| {
        let mut changes = Vec::new();
        for Total { key, old, new } in &totals {
            // A row's partners may come and go while its mark stays.
            match mark_of(*old) == mark_of(*new) {
                true => changes.push((key, mark_of(*new), new[0] - old[0])),
                false => changes.extend([(key, mark_of(*old), -old[0]), (key, mark_of(*new), new[0])]),
            }
        }
        changes.retain(|(.., diff)| *diff != 0);
        let mut columns = codec.decode(changes.iter().map(|(row, ..)| &row[..]))?;
        columns.push(Arc::new(changes.iter().map(|(_, mark, _)| *mark).collect::<BooleanArray>()));
        Delta::new(&schema, columns, changes.iter().map(|(.., diff)| *diff).collect())
    }))
}

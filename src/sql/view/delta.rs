//! What flows between the operators of a view: Arrow rows, each with how often it is added or taken away.

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::format::render::describe_row;
use crate::sql::scalar::ScalarExpression;

/// How many rows an operator takes at a time.
pub const BATCH_ROWS: usize = 4096;
/// It takes fewer if they are as large as this.
pub const BATCH_BYTES: usize = 1 << 20;

/// Rows, each with how often it is added, or taken away if that is negative.
#[derive(Clone)]
pub struct Delta {
    pub rows: RecordBatch,
    pub diffs: Vec<i64>,
}

/// The rows and the groups that an expression fails for.
///
/// They are counted like any others, because a join also passes on pairs that it takes back in the same step, such
/// as a new row with its partner's old version. Only what is left at the end of a step is an error.
#[derive(Default, Serialize, Deserialize)]
pub struct Faults {
    rows: HashMap<FailedRow, i64>,
    /// Those of whole groups, which are never left out.
    groups: HashMap<String, i64>,
}

/// A row that an expression fails for.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FailedRow {
    pub why: String,
    /// The values that it has at that place of the query.
    pub row: String,
}

impl Faults {
    /// Counts `diff` groups that fail with this message. A negative one takes them back.
    pub fn add(&mut self, message: String, diff: i64) {
        *self.groups.entry(message).or_default() += diff;
    }

    /// Adds the counts of `other`.
    pub fn merge(&mut self, other: Self) {
        for (row, diff) in other.rows {
            *self.rows.entry(row).or_default() += diff;
        }
        for (message, diff) in other.groups {
            self.add(message, diff);
        }
    }

    /// The rows that have come to fail, if the query `leaves_rows_out`. Any other fault that has not been taken back is
    /// an error, with the least of their messages.
    pub fn into_failed_rows(self, leaves_rows_out: bool) -> Result<Vec<FailedRow>> {
        let groups = self.groups.into_iter().filter(|(_, count)| *count != 0).map(|(message, _)| message);
        let rows = self.rows.iter().filter(|(_, count)| **count != 0 && !leaves_rows_out);
        match groups.chain(rows.map(|(FailedRow { why, row }, _)| format!("{why} for the row {row}"))).min() {
            Some(message) => Err(Error::Input(message)),
            None => Ok(self.rows.into_iter().filter(|(_, count)| *count > 0).map(|(row, _)| row).collect()),
        }
    }
}

/// A batch of `rows` rows, which may have no columns.
pub fn batch(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

impl Delta {
    /// A delta of one row for each difference, even if there are no columns.
    pub fn new(schema: &SchemaRef, columns: Vec<ArrayRef>, diffs: Vec<i64>) -> Result<Self> {
        Ok(Self { rows: batch(schema, columns, diffs.len())?, diffs })
    }

    /// A delta whose rows all have the difference `diff`.
    pub fn uniform(rows: RecordBatch, diff: i64) -> Self {
        Self { diffs: vec![diff; rows.num_rows()], rows }
    }

    /// The rows for which `mask` is true, and not false or null.
    pub fn keep(&self, mask: &BooleanArray) -> Result<Self> {
        let diffs =
            self.diffs.iter().zip(mask).filter(|(_, kept)| *kept == Some(true)).map(|(diff, _)| *diff).collect();
        Ok(Self { rows: filter_record_batch(&self.rows, mask)?, diffs })
    }

    /// The expressions' values, perhaps in several parts. A row that fails is left out, and counted in `faults`.
    pub fn project(self, scalars: &[ScalarExpression], schema: &SchemaRef, faults: &mut Faults) -> Result<Vec<Self>> {
        let evaluate = |rows: &RecordBatch| scalars.iter().map(|scalar| scalar.evaluate(rows)).collect();
        let parts = self.attempt(faults, evaluate).into_iter();
        parts.map(|(part, columns)| Self::new(schema, columns, part.diffs)).collect()
    }

    /// The rows that match, perhaps in several parts. A row that fails is left out, and counted in `faults`.
    pub fn filter(self, condition: &ScalarExpression, faults: &mut Faults) -> Result<Vec<Self>> {
        let parts = self.attempt(faults, |rows| condition.evaluate(rows)).into_iter();
        parts.map(|(part, mask)| part.keep(mask.as_boolean())).collect()
    }

    /// DataFusion fails a batch as a whole, so one that fails is halved until the rows are found, and left out.
    fn attempt<T>(self, faults: &mut Faults, work: impl Fn(&RecordBatch) -> Result<T, String>) -> Vec<(Self, T)> {
        let (mut done, mut untried) = (Vec::new(), vec![self]);
        while let Some(mut part) = untried.pop() {
            match (part.diffs.len(), (!part.diffs.is_empty()).then(|| work(&part.rows))) {
                (_, None) => {}
                (_, Some(Ok(result))) => done.push((part, result)),
                (1, Some(Err(why))) => {
                    *faults.rows.entry(FailedRow { why, row: describe_row(&part.rows, 0) }).or_default() +=
                        part.diffs[0]
                }
                (length, Some(Err(_))) => {
                    let half = length / 2;
                    untried
                        .push(Self { rows: part.rows.slice(half, length - half), diffs: part.diffs.split_off(half) });
                    untried.push(Self { rows: part.rows.slice(0, half), diffs: part.diffs });
                }
            }
        }
        done
    }
}

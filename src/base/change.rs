//! The change batch: rows in source order, each with what it does to its key.

use arrow::array::{ArrayRef, RecordBatch};
use serde::{Deserialize, Serialize};

/// What a row of a change batch does to its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    Upsert,
    /// Only the columns that identify the row are sure to be filled in.
    Delete,
    /// The old image of the row that follows it. It is a delete if their keys differ, else nothing.
    Before,
}

/// Rows in source order, with one [`Op`] for each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeBatch {
    #[serde(with = "crate::base::encoding::batch")]
    pub rows: RecordBatch,
    pub ops: Vec<Op>,
}

impl ChangeBatch {
    /// A batch whose rows all have the same `op`.
    pub fn uniform(op: Op, rows: RecordBatch) -> Self {
        Self { ops: vec![op; rows.num_rows()], rows }
    }
}

/// What the rows take in memory, also if they are a slice of more.
pub fn batch_bytes(rows: &RecordBatch) -> usize {
    let bytes =
        |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_array_memory_size());
    rows.columns().iter().map(bytes).sum()
}

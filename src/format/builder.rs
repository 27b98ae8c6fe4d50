//! Builds one table's changes record by record. A record applies whole, or is rejected.

use std::sync::Arc;

use arrow::array::RecordBatch;

use super::column::RecordBuilder;
use super::types::{Columns, arrow_schema};
use super::{Decoded, Origin, Origins, Provenance, Reject, RowSpan, SourceOp, TableName, Wording};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;

/// One table's changes so far, with their origins and the records that were rejected.
pub struct ChangeBuilder<'a> {
    columns: &'a Columns,
    pub(super) record: RecordBuilder,
    ops: Vec<Op>,
    origins: Vec<Origin>,
    rejects: Vec<Reject>,
    unchanged: Vec<(usize, usize)>,
    spans: Vec<RowSpan>,
    /// That of the next record.
    origin: Origin,
}

impl<'a> ChangeBuilder<'a> {
    /// An empty builder with room for `rows` rows.
    pub fn new(columns: &'a Columns, rows: usize) -> Self {
        Self {
            columns,
            record: RecordBuilder::new(columns, rows),
            ops: Vec::with_capacity(rows),
            origins: Vec::with_capacity(rows),
            rejects: Vec::new(),
            unchanged: Vec::new(),
            spans: Vec::new(),
            origin: Origin::numbered(1),
        }
    }

    /// The next record is the one after `before` others of this part.
    pub fn seek(&mut self, part: u64, before: u64) {
        self.origin = Origin { part, ..Origin::numbered(before + 1) };
    }

    /// Says how and when the rows since the last call were changed, as in a [`RowSpan`].
    pub fn end_span(&mut self, op: SourceOp, time: i64, load: Option<u64>) {
        let end = self.ops.len();
        match self.spans.last_mut() {
            Some(last) if (last.op, last.time) == (op, time) => last.end = end,
            _ => self.spans.push(RowSpan { end, op, time, load }),
        }
    }

    /// `write` gives the record's rows. If it fails they are taken back, and `raw` says what the record was.
    #[inline]
    pub(super) fn push(&mut self, write: impl FnOnce(&mut Self) -> Result<(), String>, raw: impl FnOnce() -> String) {
        let first = self.ops.len();
        match write(self) {
            Ok(()) => self.origins.resize(self.ops.len(), self.origin.clone()),
            Err(reason) => {
                self.record.truncate(first);
                self.ops.truncate(first);
                self.unchanged.truncate(self.unchanged.partition_point(|(row, _)| *row < first));
                self.rejects.push(Reject { origin: self.origin.clone(), reason, raw: raw() });
            }
        }
        self.seek(self.origin.part, self.origin.number);
    }

    /// The row being written keeps the value that it had in this column.
    pub(super) fn keep(&mut self, column: usize) {
        self.unchanged.push((self.ops.len(), column));
    }

    /// The columns that got no value are null.
    #[inline]
    pub(super) fn end_row(&mut self, op: Op) {
        self.record.end_row(self.ops.len());
        self.ops.push(op);
    }

    /// A row whose first columns have these values.
    #[cfg(test)]
    pub fn push_numbers(&mut self, op: Op, numbers: &[i64]) {
        let write = |changes: &mut Self| {
            for (column, number) in changes.record.columns.iter_mut().zip(numbers) {
                column.push(super::column::Scalar::Number(&number.to_string()), &Default::default())?;
            }
            changes.end_row(op);
            Ok(())
        };
        self.push(write, String::new);
    }

    /// The changes and the rejects. `name` and `wording` say where each record was.
    pub fn finish(self, table: TableName, name: Arc<str>, wording: Wording) -> Result<Decoded> {
        let rows = RecordBatch::try_new(arrow_schema(self.columns), self.record.finish()?)?;
        let provenance = Provenance::Database(table, self.spans);
        let origins = Origins { provenance, ..Origins::new(name, self.origins, wording) };
        let decoded = Decoded::new(ChangeBatch { rows, ops: self.ops }, origins, self.rejects);
        Ok(Decoded { unchanged: self.unchanged, ..decoded })
    }
}

//! Rows of the log that have been gathered for a chunk, and are yet to be decoded.

use super::server::{Database, RawRows};
use super::table_name;
use crate::base::error::Result;
use crate::base::partition_bound::EmptiedPartitions;
use crate::format::types::Columns;
use crate::format::{ChangeBuilder, Decoded, SourceOp};
use crate::source::SourceTable;

/// One source table's share of a chunk, up to its next truncate, be that of a partition.
pub struct Part<R> {
    pub truncates: bool,
    /// The partitions that lose their rows after it.
    pub emptied: Vec<EmptiedPartitions>,
    pub events: Vec<RowsEvent<R>>,
}

impl<R: RawRows> Part<R> {
    /// One without rows.
    pub fn new(truncates: bool, emptied: Vec<EmptiedPartitions>) -> Self {
        Self { truncates, emptied, events: Vec::new() }
    }

    /// Into `columns`, which begin with those of the table.
    pub fn decode<D: Database>(self, database: &D, table: &SourceTable, columns: &Columns) -> Result<Decoded> {
        let records = self.events.iter().map(|event| event.rows.records()).sum();
        let mut changes = ChangeBuilder::new(columns, records);
        for RowsEvent { mark, before, time, rows } in self.events {
            changes.seek(mark, before);
            rows.decode(&mut changes);
            changes.end_span(if rows.alters() { SourceOp::Update } else { SourceOp::Insert }, time, None);
        }
        let decoded = changes.finish(table_name(database, table), table.full_name().into(), D::WORDING)?;
        let mut emptied = Vec::new();
        for partitions in &self.emptied {
            emptied.extend(partitions.matches(&decoded.changes.rows)?.values().set_indices());
        }
        Ok(Decoded { truncates: self.truncates, emptied, ..decoded })
    }
}

/// Rows that the log has given at once.
pub struct RowsEvent<R> {
    /// That of its transaction.
    pub mark: u64,
    /// How many records of its table the transaction has had.
    pub before: u64,
    pub time: i64,
    pub rows: R,
}

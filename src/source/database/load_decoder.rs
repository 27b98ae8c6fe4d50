//! Gives what one scan of a table finds as changes.

use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::server::{Database, Offset, RawRows};
use super::table_name;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::format::types::Columns;
use crate::format::{ChangeBuilder, Decoded, Origins, Provenance, RowSpan, SourceOp, TableName};
use crate::source::SourceTable;

/// Of one scan.
pub struct LoadDecoder {
    pub scan: ScanFacts,
    pub columns: Columns,
}

/// What the rows of a scan have in common.
#[derive(Clone, Serialize, Deserialize)]
pub struct ScanFacts {
    /// Tells the rows of this scan from those of any other.
    pub name: Arc<str>,
    /// The server's when the scan had begun, in microseconds since 1970.
    pub time: i64,
    mark: u64,
    table: TableName,
}

impl LoadDecoder {
    /// For a scan that has just begun, at the offset `at`.
    pub fn new<D: Database>(database: &D, table: &SourceTable, at: &D::Offset) -> Result<Self> {
        let scan = ScanFacts {
            name: format!("{} as of {at}", table.full_name()).into(),
            time: database.now()?,
            mark: at.mark(),
            table: table_name(database, table),
        };
        Ok(Self { scan, columns: table.columns.clone() })
    }

    /// What empties a table before the first row.
    pub fn truncate(&self) -> Result<Decoded> {
        let empty = ChangeBuilder::new(&self.columns, 0).finish(
            self.scan.table.clone(),
            self.scan.name.clone(),
            Origins::ROW,
        )?;
        Ok(Decoded { truncates: true, ..empty })
    }

    /// Rows that follow `before` others.
    pub fn rows(&self, rows: &dyn RawRows, before: u64) -> Result<Decoded> {
        let mut changes = ChangeBuilder::new(&self.columns, rows.records());
        changes.seek(0, before);
        rows.decode(&mut changes);
        changes.end_span(SourceOp::Load, self.scan.time, Some(self.scan.mark));
        changes.finish(self.scan.table.clone(), self.scan.name.clone(), Origins::ROW)
    }

    /// Deletes of stored rows that the scan has not found. They count as following `before` rows.
    pub fn missing(&self, rows: RecordBatch, before: u64) -> Decoded {
        let span =
            RowSpan { end: rows.num_rows(), op: SourceOp::Delete, time: self.scan.time, load: Some(self.scan.mark) };
        let origins = Origins {
            provenance: Provenance::Database(self.scan.table.clone(), vec![span]),
            ..Origins::numbered(self.scan.name.clone(), before, rows.num_rows())
        };
        Decoded::new(ChangeBatch::uniform(Op::Delete, rows), origins, Vec::new())
    }
}

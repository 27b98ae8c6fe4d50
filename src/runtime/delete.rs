//! Deletes the rows that match a condition in SQL, or marks them as deleted.

use crate::base::error::Result;
use crate::hudi::kept_rows::DeleteMode;
use crate::service::{RowFilter, delete_rows};
use crate::sql::Condition;
use crate::table::TableWriter;

/// As [`delete_rows`].
pub fn delete(writer: &mut TableWriter, condition: &str, mode: DeleteMode) -> Result<u64> {
    let condition = Condition::new(condition, writer.schema().stored())?;
    let filter = RowFilter {
        inputs: condition.inputs().clone(),
        matches: &|rows| condition.matches(rows),
        pruning: condition.pruning(&writer.table().config),
        is_ordered: true,
    };
    delete_rows(writer, &filter, mode)
}

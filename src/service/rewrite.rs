//! Writes every row of a table again, in other columns.

use crate::base::error::Result;
use crate::hudi::Stream;
use crate::hudi::metadata::WriteStat;
use crate::hudi::rewrite::ColumnRewrite;
use crate::hudi::scan::in_parallel;
use crate::hudi::schema::TableSchema;
use crate::table::{Changes, TableWriter};

/// The operation of the commit. No other commit to a table that is only appended to has it.
pub const REWRITE_OPERATION: &str = "UPSERT";

/// One commit gives the table `schema` and the writer's progress, and each file group a new base file.
///
/// No compaction may be pending, since it would write the old rows.
pub fn rewrite(writer: &mut TableWriter, schema: TableSchema, columns: &ColumnRewrite) -> Result<()> {
    writer.set_schema(schema);
    let transaction = writer.begin_write()?;
    let files = writer.data_writer(&transaction);
    let mut tasks: Vec<Stream<WriteStat>> = Vec::new();
    for slice in writer.view().latest_slices() {
        let (files, columns) = (files.clone(), columns.clone());
        tasks.push(Box::new(std::iter::once_with(move || columns.write(&files, &slice))));
    }
    // All tasks end before the lock may be given up.
    let written: Vec<_> = in_parallel(tasks).collect();
    let files = written.into_iter().collect::<Result<_>>()?;
    writer.commit(transaction, Changes::Write { operation: REWRITE_OPERATION, files, is_resolved: false })
}

//! Writes every row of a table again, for a change of its columns that stored files cannot be read through.

use arrow::array::RecordBatch;

use super::Services;
use crate::base::error::Result;
use crate::hudi::Stream;
use crate::hudi::data_writer::{Counts, keyed_columns};
use crate::hudi::merge::SliceReader;
use crate::hudi::metadata::WriteStat;
use crate::hudi::scan::in_parallel;
use crate::hudi::schema::TableSchema;
use crate::table::{Changes, TableWriter};

/// One commit gives the table `schema`, and each file group a base file with what `change` makes of its rows. Those
/// have the record key and the columns of `schema`. Readers of changes see an update of every row.
pub fn rewrite(
    writer: &mut TableWriter,
    schema: TableSchema,
    change: fn(RecordBatch) -> Result<RecordBatch>,
) -> Result<()> {
    // A compaction that was taken up later would write the old rows.
    Services::default().finish_compaction(writer)?;
    writer.set_schema(schema.clone());
    let transaction = writer.begin_write()?;
    let files = writer.data_writer(&transaction);
    let reader = SliceReader::new(writer.table().clone(), &schema, keyed_columns(&schema)?)?;
    let mut tasks: Vec<Stream<WriteStat>> = Vec::new();
    for slice in writer.view().latest_slices() {
        let (files, reader) = (files.clone(), reader.clone());
        tasks.push(Box::new(std::iter::once_with(move || {
            let mut rows = reader.read(slice.clone()).map(|rows| files.stamp(&change(rows?)?));
            let mut stat = files.write_base(&slice, &mut rows, u64::MAX)?;
            let updates = stat.num_writes.unwrap_or_default() as u64;
            Counts { updates, ..Counts::default() }.record_in(&mut stat);
            Ok(stat)
        })));
    }
    let files = in_parallel(tasks).collect::<Result<_>>()?;
    writer.commit(transaction, Changes::Write { operation: "UPSERT", files, is_resolved: false })
}

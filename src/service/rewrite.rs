//! Writes every row of a table again, with other values.

use arrow::array::RecordBatch;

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
///
/// No compaction may be pending, since it would write the old rows.
pub fn rewrite(
    writer: &mut TableWriter,
    schema: TableSchema,
    change: impl Fn(RecordBatch) -> Result<RecordBatch> + Clone + Send + 'static,
) -> Result<()> {
    writer.set_schema(schema.clone());
    let transaction = writer.begin_write()?;
    let files = writer.data_writer(&transaction);
    let reader = SliceReader::new(writer.table().clone(), &schema, keyed_columns(&schema)?)?;
    let mut tasks: Vec<Stream<WriteStat>> = Vec::new();
    for slice in writer.view().latest_slices() {
        let (files, reader, change) = (files.clone(), reader.clone(), change.clone());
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

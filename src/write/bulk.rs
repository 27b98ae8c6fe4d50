//! Bulk insert: sorts a partition's rows by key, on disk if need be, and cuts them into full-size files.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use arrow::row::{RowConverter, Rows, SortField};
use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, UnboundedMemoryPool};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;

use super::WriteContext;
use crate::base::error::{Error, Result};
use crate::hudi::Batches;
use crate::hudi::data_writer::{Counts, DataWriter};
use crate::hudi::file_name::new_file_id;
use crate::hudi::metadata::WriteStat;
use crate::hudi::view::{DataFile, FileSlice, GroupId};

/// A merge holds one batch of each spill.
const SORTED_BATCH_ROWS: usize = 1024;

/// Rows compare by their key columns, or else by their generated key.
struct SortKey {
    columns: Vec<usize>,
    converter: RowConverter,
}

impl SortKey {
    fn new(context: &WriteContext) -> Result<Self> {
        let schema = &context.keyed_columns;
        let mut columns = context.spec.key.iter().map(|name| schema.index_of(name)).collect::<Result<Vec<_>, _>>()?;
        columns.extend(columns.is_empty().then_some(0));
        let converter = RowConverter::new(
            columns.iter().map(|index| SortField::new(schema.field(*index).data_type().clone())).collect(),
        )?;
        Ok(Self { columns, converter })
    }

    fn of(&self, batch: &RecordBatch) -> Result<Rows> {
        let columns: Vec<ArrayRef> = self.columns.iter().map(|index| batch.column(*index).clone()).collect();
        Ok(self.converter.convert_columns(&columns)?)
    }
}

/// Sorts rows that are in memory.
pub fn sort(context: &WriteContext, batches: Vec<RecordBatch>) -> Result<Batches> {
    let sort_key = SortKey::new(context)?;
    let keys = batches.iter().map(|batch| sort_key.of(batch)).collect::<Result<Vec<_>>>()?;
    let mut order: Vec<_> =
        keys.iter().enumerate().flat_map(|(batch, rows)| (0..rows.num_rows()).map(move |row| (batch, row))).collect();
    order.sort_by_key(|(batch, row)| keys[*batch].row(*row));
    let starts = (0..order.len()).step_by(SORTED_BATCH_ROWS);
    Ok(Box::new(starts.map(move |start| {
        Ok(interleave_record_batch(
            &batches.iter().collect::<Vec<_>>(),
            &order[start..order.len().min(start + SORTED_BATCH_ROWS)],
        )?)
    })))
}

/// Writes sorted rows to a scratch file.
pub fn spill(context: &WriteContext, writer: &DataWriter, sorted: Batches) -> Result<DataFile> {
    let path = writer.scratch_path();
    let mut stream = StreamWriter::try_new(writer.table.storage.create(&path)?, &context.keyed_columns)?;
    for batch in sorted {
        stream.write(&batch?)?;
    }
    Ok(DataFile {
        path: path.into(),
        size: stream.into_inner()?.finish()?,
        instant: writer.instant,
        placed_at: writer.instant,
    })
}

/// Merges the spills with the `last` rows into new file groups.
pub fn write_files(
    context: &WriteContext,
    writer: &DataWriter,
    partition: &str,
    spills: &[DataFile],
    last: Batches,
) -> Result<Vec<WriteStat>> {
    let sorted = if spills.is_empty() {
        last
    } else {
        let open = |spill: &DataFile| -> Result<Batches> {
            let batches = StreamReader::try_new(writer.table.storage.open(&spill.path)?.reader_at(0), None)?;
            Ok(Box::new(batches.map(|batch| Ok(batch?))))
        };
        merge(context, spills.iter().map(open).chain([Ok(last)]).collect::<Result<_>>()?)?
    };
    let mut rows = sorted.map(|batch| writer.stamp(&batch?)).peekable();
    let mut stats = Vec::new();
    while rows.peek().is_some() {
        let group = FileSlice::empty(GroupId::new(partition, &new_file_id()));
        let mut stat = writer.write_base(&group, &mut rows, context.spec.file_size.max)?;
        Counts { inserts: stat.num_writes.unwrap_or_default() as u64, ..Counts::default() }.record_in(&mut stat);
        stats.push(stat);
    }
    Ok(stats)
}

/// Merges sorted streams. Rows of one key stay in the order of their streams.
fn merge(context: &WriteContext, sorted: Vec<Batches>) -> Result<Batches> {
    let schema = &context.keyed_columns;
    let ascending =
        |index: usize| PhysicalSortExpr::new_default(Arc::new(Column::new(schema.field(index).name(), index)));
    let order = LexOrdering::new(SortKey::new(context)?.columns.into_iter().map(ascending));
    let order = order.ok_or_else(|| Error::internal("rows were merged by no column"))?;
    let stream = |batches: Batches| -> SendableRecordBatchStream {
        let batches = batches.map(|batch| batch.map_err(|error| DataFusionError::External(error.into())));
        Box::pin(RecordBatchStreamAdapter::new(schema.clone(), futures::stream::iter(batches)))
    };
    let pool: Arc<dyn MemoryPool> = Arc::new(UnboundedMemoryPool::default());
    let merged = StreamingMergeBuilder::new()
        .with_streams(sorted.into_iter().map(stream).collect())
        .with_schema(schema.clone())
        .with_expressions(&order)
        .with_batch_size(SORTED_BATCH_ROWS)
        .with_round_robin_tie_breaker(false)
        .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
        .with_reservation(MemoryConsumer::new("bulk insert").register(&pool))
        .build()
        .map_err(own_error)?;
    Ok(Box::new(futures::executor::block_on_stream(merged).map(|batch| batch.map_err(own_error))))
}

/// A spill that could not be read is reported as that.
fn own_error(error: DataFusionError) -> Error {
    let own = if let DataFusionError::External(cause) = error.find_root() { cause.downcast_ref() } else { None };
    own.cloned().unwrap_or_else(|| Error::internal(error))
}

//! Sorts more rows than memory holds: sorted runs spill to files, and are merged.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use arrow::row::{RowConverter, SortField};
use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, UnboundedMemoryPool};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;

use super::Batches;
use super::scratch::ScratchFile;
use crate::base::change::batch_bytes;
use crate::base::error::{Error, Result};
use crate::storage::Storage;

/// A merge holds one batch of each run.
const SORTED_BATCH_ROWS: usize = 1024;
const SORTED_BATCH_BYTES: usize = 256 << 10;

/// Orders rows by some of their columns. Rows that tie stay in the order that they came in.
pub struct Sorter {
    pub schema: SchemaRef,
    /// Their places in the schema. There is one at least.
    pub columns: Vec<usize>,
}

impl Sorter {
    /// Sorts rows that are in memory.
    pub fn sort(&self, batches: Vec<RecordBatch>) -> Result<Batches> {
        let fields = self.columns.iter().map(|at| SortField::new(self.schema.field(*at).data_type().clone()));
        let converter = RowConverter::new(fields.collect())?;
        let (mut keys, mut order) = (Vec::new(), Vec::new());
        for (number, batch) in batches.iter().enumerate() {
            let columns: Vec<ArrayRef> = self.columns.iter().map(|at| batch.column(*at).clone()).collect();
            keys.push(converter.convert_columns(&columns)?);
            order.extend((0..batch.num_rows()).map(|row| (number, row)));
        }
        order.sort_by_key(|(batch, row)| keys[*batch].row(*row));
        let row_bytes = batches.iter().map(batch_bytes).sum::<usize>() / order.len().max(1);
        let batch_rows = (SORTED_BATCH_BYTES / row_bytes.max(1)).clamp(1, SORTED_BATCH_ROWS);
        Ok(Box::new((0..order.len()).step_by(batch_rows).map(move |start| {
            let picked = &order[start..order.len().min(start + batch_rows)];
            Ok(interleave_record_batch(&batches.iter().collect::<Vec<_>>(), picked)?)
        })))
    }

    /// Writes a sorted run beside a table.
    pub fn spill(&self, storage: &Storage, sorted: Batches) -> Result<ScratchFile> {
        let (run, file) = ScratchFile::create(storage)?;
        let mut stream = StreamWriter::try_new(file, &self.schema)?;
        for batch in sorted {
            stream.write(&batch?)?;
        }
        stream.into_inner()?.finish()?;
        Ok(run)
    }

    /// Merges the spilled runs with the `last` sorted rows.
    pub fn merge(&self, runs: &[ScratchFile], last: Batches) -> Result<Batches> {
        if runs.is_empty() {
            return Ok(last);
        }
        let mut streams = Vec::new();
        for run in runs {
            let batches = StreamReader::try_new(run.open()?.reader_at(0), None)?;
            streams.push(self.stream(Box::new(batches.map(|batch| Ok(batch?)))));
        }
        streams.push(self.stream(last));
        let ascending =
            |at: &usize| PhysicalSortExpr::new_default(Arc::new(Column::new(self.schema.field(*at).name(), *at)));
        let order = LexOrdering::new(self.columns.iter().map(ascending));
        let order = order.ok_or_else(|| Error::internal("rows were merged by no column"))?;
        let pool: Arc<dyn MemoryPool> = Arc::new(UnboundedMemoryPool::default());
        let merged = StreamingMergeBuilder::new()
            .with_streams(streams)
            .with_schema(self.schema.clone())
            .with_expressions(&order)
            .with_batch_size(SORTED_BATCH_ROWS)
            .with_round_robin_tie_breaker(false)
            .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
            .with_reservation(MemoryConsumer::new("sort").register(&pool))
            .build()
            .map_err(own_error)?;
        Ok(Box::new(futures::executor::block_on_stream(merged).map(|batch| batch.map_err(own_error))))
    }

    fn stream(&self, batches: Batches) -> SendableRecordBatchStream {
        let batches = batches.map(|batch| batch.map_err(|error| DataFusionError::External(error.into())));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(batches)))
    }
}

/// A run that could not be read is reported as that.
fn own_error(error: DataFusionError) -> Error {
    let own = if let DataFusionError::External(cause) = error.find_root() { cause.downcast_ref() } else { None };
    own.cloned().unwrap_or_else(|| Error::internal(error))
}

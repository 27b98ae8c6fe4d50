//! Keeps a query over a warehouse within its memory, by having DataFusion spill.

use std::fmt;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result as SqlResult};
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::StreamExt;

use super::{dialect, running_error};
use crate::base::error::Result;

/// By the time of so many batches, the hash joins of a query have taken their memory.
const HELD_BATCHES: usize = 16;
/// A partition needs this much to sort and merge.
const PARTITION_BYTES: usize = 128 << 20;

/// How tables are joined on equal keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JoinMethod {
    Hash,
    SortMerge,
}

/// Refuses memory only to an operator that can do with less, and never the little that each needs to go on.
#[derive(Debug)]
struct QueryMemory {
    shared: FairSpillPool,
    least_bytes: usize,
    joins: JoinMethod,
}

impl QueryMemory {
    fn can_give_way(&self, consumer: &MemoryConsumer) -> bool {
        // A sort that is refused while it merges takes fewer files at a time.
        let is = |operator| consumer.name().starts_with(operator);
        consumer.can_spill() || is("ExternalSorterMerge") || (is("HashJoinInput") && self.joins == JoinMethod::Hash)
    }
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.fmt(f)
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        self.shared.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.shared.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.shared.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.shared.grow(reservation, more);
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.shared.shrink(reservation, less);
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> SqlResult<()> {
        if reservation.size() + more > self.least_bytes && self.can_give_way(reservation.consumer()) {
            return self.shared.try_grow(reservation, more);
        }
        self.grow(reservation, more);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.shared.reserved()
    }
}

/// A session whose operators share `memory` bytes.
pub fn session(memory: usize, joins: JoinMethod) -> Result<SessionContext> {
    let mut config = SessionConfig::new().with_information_schema(true);
    let options = config.options_mut();
    // That rule loses a struct's field in a correlated subquery, and a scan reads whole columns anyway.
    options.optimizer.enable_leaf_expression_pushdown = false;
    options.optimizer.prefer_hash_join = joins == JoinMethod::Hash;
    options.execution.sort_spill_reservation_bytes = options.execution.sort_spill_reservation_bytes.min(memory / 64);
    // DataFusion plans a merge join only for two partitions or more.
    let partitions = config.target_partitions().min(memory / PARTITION_BYTES);
    let config = config.with_target_partitions(partitions.max(if joins == JoinMethod::Hash { 1 } else { 2 }));
    // The other half is for the scans, the batches between operators, and what no operator is refused.
    let least_bytes = memory / 8 / config.target_partitions();
    let pool = Arc::new(QueryMemory { shared: FairSpillPool::new(memory / 2), least_bytes, joins });
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool).with_max_temp_directory_size(u64::MAX);
    let state = SessionStateBuilder::new_from_existing(dialect::session(config).state());
    Ok(SessionContext::new_with_state(state.with_runtime_env(runtime.build_arc().map_err(running_error)?).build()))
}

/// The same rows, unless memory runs out before the first few batches.
pub async fn unless_out_of_memory(mut rows: SendableRecordBatchStream) -> Option<SendableRecordBatchStream> {
    let mut first = Vec::new();
    while first.len() < HELD_BATCHES {
        match rows.next().await {
            Some(Ok(batch)) => first.push(Ok(batch)),
            Some(Err(error)) if is_out_of_memory(&error) => return None,
            last => {
                first.extend(last);
                return Some(Box::pin(RecordBatchStreamAdapter::new(rows.schema(), futures::stream::iter(first))));
            }
        }
    }
    Some(Box::pin(RecordBatchStreamAdapter::new(rows.schema(), futures::stream::iter(first).chain(rows))))
}

/// Whether an operator has been refused memory.
pub fn is_out_of_memory(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}

//! Table services: clustering, compaction, publishing, cleaning, archiving and the upkeep of the metadata table, and
//! the commands that ask for them.
//!
//! A service is planned between two writes, from the timeline and the file view. Its tasks do the slow work beside
//! ingestion, and it then commits through the table's writer.

mod archiver;
mod cleaner;
mod clustering;
mod command;
mod compaction;
mod delete;
pub mod mailbox;
mod metadata;
mod operator;
mod partitions;
mod publisher;
mod rewrite;
mod scheduler;
mod task;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::cleaner::{Keep, empty_due_files};
pub use self::clustering::{ClusteringPolicy, ClusteringTrigger, check_sort_columns};
pub use self::command::{Command, CommandStep, DeleteRows, UpkeepRequest, soft_mode};
pub use self::compaction::CompactionPolicy;
pub use self::delete::{RowFilter, delete_rows};
pub use self::operator::{ServiceResult, table_services};
pub use self::partitions::{drop_partitions, drop_partitions_noting};
pub use self::rewrite::{REWRITE_OPERATION, rewrite};
pub use self::scheduler::Services;
pub use self::task::{ServiceTask, TaskLimits, TaskOutput};
use crate::base::error::Result;
use crate::publish::iceberg::ViewPolicy;
use crate::table::{TableWriter, Transaction};

/// Which services to plan. What is already pending is always taken up.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub clustering: Option<ClusteringPolicy>,
    pub compaction: CompactionPolicy,
    pub cleaning: Option<Keep>,
    pub publishing: Option<ViewPolicy>,
    /// Set where tombstones are kept.
    pub delete_retention: Option<Duration>,
}

/// Names a service, also in the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServiceKind {
    Clusterer,
    Compactor,
    Publisher,
    MetadataTable,
    Cleaner,
    Archiver,
}

impl ServiceKind {
    /// In the order of their discriminants, by which lists of services are indexed.
    pub const ALL: [Self; 6] =
        [Self::Clusterer, Self::Compactor, Self::Publisher, Self::MetadataTable, Self::Cleaner, Self::Archiver];
}

/// One run of a service.
struct ServicePlan {
    /// `None` if it has no instant.
    transaction: Option<Transaction>,
    tasks: Vec<ServiceTask>,
}

/// One kind of upkeep of one table.
trait TableService: Send {
    /// `None` if nothing is due. No write may be open: one that began before a compaction and completed after it would
    /// be lost to some readers.
    fn plan(&mut self, writer: &mut TableWriter, policy: &Policy) -> Result<Option<ServicePlan>>;

    /// Once every task has succeeded. Returns how many slices, files or instants it has dealt with.
    fn finish(
        &mut self,
        writer: &mut TableWriter,
        transaction: Option<Transaction>,
        done: Vec<TaskOutput>,
    ) -> Result<usize>;
}

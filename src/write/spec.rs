//! What the pipeline asks of a table, and what the operators know of it once it is open.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{FieldRef, Fields, SchemaRef};
use serde::{Deserialize, Serialize};

use super::index_snapshots::RestoredIndex;
use super::{Bootstrap, Expiry};
use crate::base::error::Result;
use crate::hudi::clustering::{Clustering, is_clustered};
use crate::hudi::config::Layout;
use crate::hudi::input_column::INPUT;
use crate::hudi::kept_rows::{self, DeleteMode};
use crate::hudi::keygen::KeyGenerator;
use crate::hudi::metadata::OVERWRITE_OPERATION;
use crate::hudi::metadata_table::{Indexes, MetadataSetting};
use crate::hudi::progress::Retention;
use crate::hudi::schema::{TableSchema, evolve, evolve_or_replace};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::view::FileSlice;
use crate::service::{ClusteringPolicy, ClusteringTrigger, CompactionPolicy, Keep, Policy};
use crate::state::StateStats;
use crate::storage::Storage;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Upsert,
    Insert,
    BulkInsert,
    InsertOverwrite,
}

impl Operation {
    /// As a commit's metadata names it.
    pub fn hudi_name(self) -> &'static str {
        match self {
            Self::Upsert => "UPSERT",
            Self::Insert => "INSERT",
            Self::BulkInsert => "BULK_INSERT",
            Self::InsertOverwrite => OVERWRITE_OPERATION,
        }
    }
}

/// What a table does with one key from several inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MergeMode {
    #[default]
    Replace,
    Partial,
}

/// How stored rows follow a column that is renamed, dropped or converted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SchemaEvolution {
    #[default]
    Rewrite,
    ById,
}

/// One of a table's several inputs.
#[derive(Clone, Serialize, Deserialize)]
pub struct InputSpec {
    /// As the column [`INPUT`] has it.
    pub name: String,
    /// The table's columns that it fills, the key's among them.
    pub columns: Vec<String>,
    /// With [`MergeMode::Partial`], the column that orders its changes.
    pub ordering: Option<String>,
    /// With [`MergeMode::Partial`], whether its null keeps the stored value.
    pub skips_nulls: bool,
}

/// Files under `small` are filled first, up to `max`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileSize {
    pub max: u64,
    pub small: u64,
}

impl FileSize {
    /// What a row takes on disk, by a base file. `None` if the file is so small that its footer would distort that.
    pub fn bytes_per_row(self, bytes: u64, rows: u64) -> Option<f64> {
        (rows >= 500 || (rows > 0 && bytes >= self.max / 8)).then(|| bytes as f64 / rows as f64)
    }
}

/// What the pipeline asks of a table.
#[derive(Clone, Serialize, Deserialize)]
pub struct TableSpec {
    pub name: String,
    pub storage: Storage,
    #[serde(with = "crate::base::encoding::fields")]
    pub columns: Fields,
    pub layout: Layout,
    /// The columns that identify a row. They are the layout's key unless equal values may be stored twice.
    pub key: Vec<String>,
    pub operation: Operation,
    /// Empty unless its `from` is a list or a pattern.
    pub inputs: Vec<InputSpec>,
    pub merge: MergeMode,
    pub schema_evolution: SchemaEvolution,
    /// Set if it mirrors a database's table under that one's own key, which may be empty.
    pub mirrored_key: Option<Vec<String>>,
    pub file_size: FileSize,
    pub compaction: CompactionPolicy,
    pub retention: Retention,
    pub clustering: Option<Clustering>,
    pub expiry: Option<Expiry>,
    /// `None` leaves the table the indexes that it has.
    pub metadata: Option<MetadataSetting>,
    pub bootstrap: Option<Bootstrap>,
    pub drop_duplicates: bool,
    /// How long after its commit a deleted key, or with `drop_duplicates` a seen key, is remembered.
    pub remember_for: Option<Duration>,
    pub adopt: bool,
    /// Its source can load it again, so its columns may take any new type.
    pub is_reloadable: bool,
    /// It keeps rows that its database no longer has, so a load is merged with them and never replaces them.
    pub keeps_history: bool,
    pub deletes: DeleteMode,
    /// The columns that are made of `_source` alone, and so have a value in a delete.
    pub change_columns: Vec<String>,
    /// The columns in which a row that is loaded again has other values, though it has not changed.
    pub uncompared: Vec<String>,
    /// Some rows of its source are not stored, by `where`, `delete_when` or `expire`.
    pub drops_rows: bool,
    /// The columns that the DDL in a change log has made text. Their stored values are converted.
    pub converted: Vec<String>,
    /// It holds the bad records of the other tables of its source.
    pub holds_rejects: bool,
    /// A query defines it. Its key may be null, and it has one row if it has no key.
    pub is_stage: bool,
    /// The Flink script whose `INSERT INTO` that query is. It must remove no row that anything else has written.
    pub script: Option<String>,
}

impl TableSpec {
    /// Whether its rows have the column [`INPUT`]. It may have found only one input so far.
    pub fn has_several_inputs(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Whether each input fills its own columns of a row.
    pub fn is_partial(&self) -> bool {
        self.merge == MergeMode::Partial
    }

    /// The place of the input of this name.
    pub fn place_of_input(&self, name: &str) -> Option<usize> {
        self.inputs.iter().position(|input| input.name == name)
    }

    /// Which of several inputs has given these changes. `None` if there are no changes.
    pub fn input_of(&self, changes: &RecordBatch) -> Option<usize> {
        let names = changes.column_by_name(INPUT).filter(|_| self.has_several_inputs())?;
        self.place_of_input(names.as_string::<i32>().iter().next()??)
    }

    /// Whether no load may replace its rows, since it has some that the load does not bring.
    pub fn outlasts_loads(&self) -> bool {
        self.keeps_history || self.has_several_inputs()
    }

    /// The columns that a table with these `stored` ones goes on with, and whether its rows do not fit them.
    pub fn evolved(&self, stored: &Fields) -> (Fields, bool) {
        // A column stays as wide as any input has ever had it.
        let widened = |field: &FieldRef| {
            let (_, old) = stored.find(field.name()).filter(|_| self.has_several_inputs())?;
            Some(evolve(&[old.clone()].into(), &[field.clone()].into()).ok()?[0].clone())
        };
        let wanted = self.columns.iter().map(|field| widened(field).unwrap_or_else(|| field.clone()));
        evolve_or_replace(stored, &wanted.collect())
    }

    /// Whether this is a key, partition or ordering column.
    pub fn places_rows_by(&self, column: &str) -> bool {
        let own = self.key.iter().chain(&self.layout.partition_by).chain(&self.layout.ordering);
        own.chain(self.inputs.iter().flat_map(|input| &input.ordering)).any(|name| name == column)
    }

    /// Whether the bucket assigner knows where each key is stored.
    pub fn has_record_index(&self) -> bool {
        self.operation == Operation::Upsert && self.layout.buckets.is_none()
    }

    /// Whether the bucket assigner knows its keys: where they are, or that they have been seen.
    pub fn has_key_index(&self) -> bool {
        self.has_record_index() || self.drop_duplicates
    }

    /// Whether anything looks its rows up by key, or needs those of one key in order.
    pub fn needs_key_hashes(&self) -> bool {
        self.operation == Operation::Upsert || self.has_key_index() || self.outlasts_loads()
    }

    /// Whether its operation only adds rows, and never updates or deletes one.
    pub fn is_append_only(&self) -> bool {
        self.operation != Operation::Upsert
    }

    /// Whether a load that is merged with its rows leaves the same rows as one that replaces them. With `ordering`, a
    /// loaded row could lose against the stored one.
    pub fn can_take_differences(&self) -> bool {
        self.is_reloadable && self.has_record_index() && self.layout.ordering.is_empty()
    }

    /// Whether a delete leaves its row in the table: marked, or as a closed version.
    pub fn keeps_deleted_rows(&self) -> bool {
        self.operation == Operation::Upsert && (!self.deletes.removes() || self.layout.has_history())
    }

    /// Of stored rows, those that the source has, as far as the table knows.
    pub fn present_rows(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let is_present = match (self.layout.has_history(), self.deletes.removes()) {
            (true, _) => kept_rows::current(&rows),
            (false, false) => kept_rows::unmarked(&rows),
            (false, true) => return Ok(rows),
        };
        Ok(filter_record_batch(&rows, &is_present)?)
    }

    /// The columns that tell which stored row a change is about.
    pub fn identifying(&self) -> Vec<String> {
        self.key.iter().chain(self.layout.places()).cloned().collect()
    }

    /// Whether a value of this column can be taken from the row's previous version, once the row has its place.
    pub fn can_fill(&self, column: &str) -> bool {
        self.operation == Operation::Upsert && !self.places_rows_by(column)
    }

    /// Whether deleted keys are remembered with their ordering values, so that an older change stays dropped.
    pub fn keeps_tombstones(&self) -> bool {
        self.orders_by_index() || self.inputs.iter().any(|input| input.ordering.is_some())
    }

    /// Whether the record index has an ordering value for each row, which Hudi's readers compare too.
    pub fn orders_by_index(&self) -> bool {
        self.has_record_index() && !self.layout.ordering.is_empty()
    }

    /// Whether files are cut by size at the end of a checkpoint, rather than assigned row by row.
    pub fn is_bulk(&self) -> bool {
        (self.operation == Operation::BulkInsert || self.overwrites()) && self.layout.buckets.is_none()
    }

    /// Whether all that a run reads is one commit, which replaces the partitions that it writes to.
    pub fn overwrites(&self) -> bool {
        self.operation == Operation::InsertOverwrite
    }

    /// Whether no record key is ever stored twice.
    pub fn has_unique_keys(&self) -> bool {
        self.layout.buckets.is_none() && (self.has_key_index() || self.layout.key.is_empty())
    }

    /// What its metadata table is to be like, if the table has asked for this so far.
    pub fn metadata_setting(&self, stored: MetadataSetting) -> MetadataSetting {
        match (self.metadata.clone(), stored) {
            (Some(own), _) => own,
            (None, MetadataSetting::On(indexes)) if self.has_unique_keys() => MetadataSetting::On(indexes),
            (None, MetadataSetting::On(Indexes { column_stats, .. })) => {
                MetadataSetting::On(Indexes { column_stats, ..Indexes::default() })
            }
            (None, _) => MetadataSetting::Automatic,
        }
    }

    /// How a job plans its table services. Once its source `has_ended`, a clustering waits for no interval.
    pub fn policy(&self, has_ended: bool) -> Policy {
        let trigger = if has_ended { ClusteringTrigger::Now } else { ClusteringTrigger::Interval };
        let delete_retention = self.remember_for.filter(|_| self.keeps_tombstones());
        Policy {
            clustering: self.clustering.clone().map(|clustering| ClusteringPolicy(clustering, trigger)),
            compaction: self.compaction,
            cleaning: Some(Keep::History(self.retention)),
            publishing: None,
            delete_retention,
        }
    }
}

/// What the operators know of an open table. It does not change until the table is closed.
#[derive(Serialize, Deserialize)]
pub struct WriteContext {
    pub spec: TableSpec,
    pub schema: TableSchema,
    /// The record key, then the table's columns.
    #[serde(with = "crate::base::encoding::schema")]
    pub keyed_columns: SchemaRef,
    pub generator: KeyGenerator,
    /// The table when it was opened.
    pub table: Arc<Table>,
    pub opened_at: InstantTime,
    /// Random, and another each time that it is opened.
    pub opening_id: u128,
    pub truncated_at: Option<InstantTime>,
    /// The stored rows do not fit `schema`, so the first commit must truncate the table.
    pub is_retyped: bool,
    /// Its file groups then, each with the worker that fills and writes it.
    pub slices: Vec<(FileSlice, usize)>,
    /// The bytes and the rows of the largest of their base files, which stands for all.
    pub largest_base: (u64, u64),
    /// Set if its index begins with a snapshot.
    pub restored: Option<RestoredIndex>,
    #[serde(skip)]
    pub state_stats: Arc<StateStats>,
}

impl WriteContext {
    /// Whether a slice must get no new keys: it is clustered, or it is a skeleton, whose size says nothing. Or a delete
    /// in its logs may have been forgotten by the index, and by Hudi's rules an older row for that key would then bring
    /// back the row in the base file.
    pub fn is_closed(&self, slice: &FileSlice, now: InstantTime) -> bool {
        let retention = self.spec.remember_for.filter(|_| self.spec.orders_by_index());
        is_clustered(&slice.group.file_id)
            || slice.base_instant() == Some(InstantTime::BOOTSTRAP)
            || slice
                .logs
                .first()
                .zip(retention)
                .is_some_and(|(oldest, retention)| now.since(oldest.instant) >= retention)
    }
}

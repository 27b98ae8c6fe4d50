//! The bodies of timeline files. Readers resolve them by name, so each record has Hudi's exact name and
//! the fields that Hudi requires or we use.

use std::collections::HashMap;

use apache_avro::AvroSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::timeline::Instant;
use crate::base::error::{Error, Result};

/// The operation of a commit by which a command has removed rows.
pub const DELETE_OPERATION: &str = "DELETE";

macro_rules! records {
    ($($name:ident = $avro:tt $fields:tt)*) => {$(
        #[derive(Clone, Debug, Default, Serialize, Deserialize, AvroSchema)]
        #[serde(rename = $avro, rename_all = "camelCase", default)]
        #[avro(namespace = "org.apache.hudi.avro.model")]
        pub struct $name $fields
    )*};
}

records! {
    CommitMetadata = "HoodieCommitMetadata" {
        pub partition_to_write_stats: Option<HashMap<String, Vec<WriteStat>>>,
        pub compacted: Option<bool>,
        pub extra_metadata: Option<HashMap<String, String>>,
        pub version: Option<i32>,
        pub operation_type: Option<String>,
        // Only in replacecommits, which we read and never write.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[avro(default = "null")]
        pub partition_to_replace_file_ids: Option<HashMap<String, Vec<String>>>,
    }
    WriteStat = "HoodieWriteStat" {
        pub file_id: Option<String>,
        pub path: Option<String>,
        pub prev_commit: Option<String>,
        pub num_writes: Option<i64>,
        pub num_deletes: Option<i64>,
        pub num_update_writes: Option<i64>,
        pub total_write_bytes: Option<i64>,
        pub total_write_errors: Option<i64>,
        pub partition_path: Option<String>,
        pub num_inserts: Option<i64>,
        pub file_size_in_bytes: Option<i64>,
        pub log_version: Option<i32>,
        pub log_offset: Option<i64>,
        pub base_file: Option<String>,
        pub log_files: Option<Vec<String>>,
        pub prev_base_file: Option<String>,
    }
    CompactionPlan = "HoodieCompactionPlan" {
        pub operations: Option<Vec<CompactionOperation>>,
        pub version: Option<i32>,
    }
    CompactionOperation = "HoodieCompactionOperation" {
        pub base_instant_time: Option<String>,
        pub delta_file_paths: Option<Vec<String>>,
        pub data_file_path: Option<String>,
        pub file_id: Option<String>,
        pub partition_path: Option<String>,
        pub metrics: Option<HashMap<String, f64>>,
    }
    CleanerPlan = "HoodieCleanerPlan" {
        pub earliest_instant_to_retain: Option<ActionInstant>,
        pub last_completed_commit_timestamp: String,
        pub policy: String,
        pub files_to_be_deleted_per_partition: Option<HashMap<String, Vec<String>>>,
        pub version: Option<i32>,
        pub file_paths_to_be_deleted_per_partition: Option<HashMap<String, Vec<CleanFileInfo>>>,
        pub partitions_to_be_deleted: Option<Vec<String>>,
    }
    ActionInstant = "HoodieActionInstant" {
        pub timestamp: String,
        pub action: String,
        pub state: String,
    }
    CleanFileInfo = "HoodieCleanFileInfo" {
        pub file_path: Option<String>,
        pub is_bootstrap_base_file: Option<bool>,
    }
    CleanMetadata = "HoodieCleanMetadata" {
        pub start_clean_time: String,
        pub time_taken_in_millis: i64,
        pub total_files_deleted: i32,
        pub earliest_commit_to_retain: String,
        pub last_completed_commit_timestamp: String,
        pub partition_metadata: HashMap<String, CleanPartitionMetadata>,
        pub version: Option<i32>,
    }
    CleanPartitionMetadata = "HoodieCleanPartitionMetadata" {
        pub partition_path: String,
        pub policy: String,
        pub delete_path_patterns: Vec<String>,
        pub success_delete_files: Vec<String>,
        pub failed_delete_files: Vec<String>,
        pub is_partition_deleted: Option<bool>,
    }
    InstantInfo = "HoodieInstantInfo" {
        pub commit_time: String,
        pub action: String,
    }
    RollbackPlan = "HoodieRollbackPlan" {
        pub instant_to_rollback: Option<InstantInfo>,
        #[serde(rename = "RollbackRequests")]
        pub rollback_requests: Option<Vec<RollbackRequest>>,
        pub version: Option<i32>,
    }
    RollbackRequest = "HoodieRollbackRequest" {
        pub partition_path: String,
        pub file_id: Option<String>,
        pub latest_base_instant: Option<String>,
        pub files_to_be_deleted: Vec<String>,
        pub log_blocks_to_be_deleted: Option<HashMap<String, i64>>,
    }
    RollbackMetadata = "HoodieRollbackMetadata" {
        pub start_rollback_time: String,
        pub time_taken_in_millis: i64,
        pub total_files_deleted: i32,
        pub commits_rollback: Vec<String>,
        pub partition_metadata: HashMap<String, RollbackPartitionMetadata>,
        pub version: Option<i32>,
        pub instants_rollback: Vec<InstantInfo>,
    }
    RollbackPartitionMetadata = "HoodieRollbackPartitionMetadata" {
        pub partition_path: String,
        pub success_delete_files: Vec<String>,
        pub failed_delete_files: Vec<String>,
    }
    SavepointMetadata = "HoodieSavepointMetadata" {
        pub savepointed_by: String,
        pub savepointed_at: i64,
        pub comments: String,
        pub partition_metadata: HashMap<String, SavepointPartitionMetadata>,
        pub version: Option<i32>,
    }
    SavepointPartitionMetadata = "HoodieSavepointPartitionMetadata" {
        pub partition_path: String,
        pub savepoint_data_file: Vec<String>,
    }
    RestorePlan = "HoodieRestorePlan" {
        pub instants_to_rollback: Vec<InstantInfo>,
        pub version: Option<i32>,
        pub savepoint_to_restore_timestamp: Option<String>,
    }
    RestoreMetadata = "HoodieRestoreMetadata" {
        pub start_restore_time: String,
        pub time_taken_in_millis: i64,
        pub instants_to_rollback: Vec<String>,
        pub hoodie_restore_metadata: HashMap<String, Vec<Option<RollbackMetadata>>>,
        pub version: Option<i32>,
        pub restore_instant_info: Vec<InstantInfo>,
    }
}

impl CommitMetadata {
    /// The body of a commit. `operation` is Hudi's name for it, such as `UPSERT` or `COMPACT`.
    pub fn new(operation: &str, stats: Vec<WriteStat>, extra: HashMap<String, String>) -> Self {
        let mut by_partition: HashMap<_, Vec<_>> = HashMap::new();
        for stat in stats {
            by_partition.entry(stat.partition().to_owned()).or_default().push(stat);
        }
        Self {
            partition_to_write_stats: Some(by_partition),
            compacted: Some(operation == "COMPACT"),
            extra_metadata: Some(extra),
            version: Some(1),
            operation_type: Some(operation.to_owned()),
            partition_to_replace_file_ids: None,
        }
    }

    /// The write stats of all partitions, which come in no set order.
    pub fn stats(&self) -> impl Iterator<Item = &WriteStat> {
        self.partition_to_write_stats.iter().flat_map(HashMap::values).flatten()
    }

    /// A value of the extra metadata. An empty one counts as none.
    pub fn extra(&self, key: &str) -> Option<&str> {
        self.extra_metadata.as_ref()?.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The partition and file id of each group that a replacecommit retired.
    pub fn replaced(&self) -> impl Iterator<Item = (&str, &str)> {
        let partitions = self.partition_to_replace_file_ids.iter().flatten();
        partitions.flat_map(|(partition, ids)| ids.iter().map(|id| (partition.as_str(), id.as_str())))
    }

    /// Whether the commit only rearranged rows.
    pub fn is_service(&self) -> bool {
        matches!(self.operation_type.as_deref(), Some("COMPACT" | "CLUSTER" | "LOG_COMPACT"))
    }
}

impl WriteStat {
    /// The partition path, which is empty in a table without partitions.
    pub fn partition(&self) -> &str {
        self.partition_path.as_deref().unwrap_or_default()
    }

    /// The name of the file that was written, without its folder.
    pub fn file_name(&self) -> &str {
        self.path.as_deref().unwrap_or_default().rsplit('/').next().unwrap_or_default()
    }

    /// The file's size in bytes, or 0 if it is not stated.
    pub fn size(&self) -> u64 {
        self.file_size_in_bytes.unwrap_or_default().max(0) as u64
    }
}

impl From<&Instant> for InstantInfo {
    fn from(instant: &Instant) -> Self {
        let action = if instant.completed().is_some() { instant.action.when_completed() } else { instant.action };
        Self { commit_time: instant.requested.to_string(), action: action.name().to_owned() }
    }
}

/// Writes an Avro container with `body` as its one record.
pub fn encode<T: AvroSchema + Serialize>(body: &T) -> Result<Vec<u8>> {
    let write = || {
        let schema = T::get_schema();
        let mut writer = apache_avro::Writer::new(&schema, Vec::new())?;
        writer.append_ser(body)?;
        writer.into_inner()
    };
    write().map_err(Error::internal)
}

/// Reads an Avro container, or the JSON of version 6. An empty file is an action that did nothing.
pub fn decode<T: DeserializeOwned + Default>(path: &str, bytes: &[u8]) -> Result<T> {
    let read = || -> Result<T, Box<dyn std::error::Error>> {
        Ok(match bytes.first() {
            None => T::default(),
            Some(b'{') => serde_json::from_slice(bytes)?,
            Some(_) => {
                let record = apache_avro::Reader::new(bytes)?.next().ok_or("it holds no record")??;
                serde_json::from_value(record.try_into()?)?
            }
        })
    };
    read().map_err(|reason| Error::damaged(path, reason))
}

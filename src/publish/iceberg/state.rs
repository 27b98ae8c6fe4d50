//! What lakerace keeps of a view, out of the reach of Iceberg's engines. Saving it commits a publication.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::manifest::ManifestFile;
use super::schema::{FieldIds, SchemaChange};
use crate::base::error::{Error, ErrorKind, Result};
use crate::hudi::progress::to_json;
use crate::hudi::schema::TableSchema;
use crate::hudi::time::InstantTime;
use crate::storage::Storage;

/// Within the table.
pub const FOLDER: &str = ".hoodie/.aux/lakerace/iceberg";
const STATE: &str = ".hoodie/.aux/lakerace/iceberg/state";
const FORMAT: u32 = 1;

/// All that the view's metadata file is made of, and what its latest snapshot has of each file group.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ViewState {
    format: u32,
    /// The number in the name of its metadata file.
    pub version: u64,
    pub uuid: String,
    /// That of the Hudi table, with which every path in the view begins.
    pub table_location: String,
    pub ids: FieldIds,
    /// The fields of each by its id. The last is the current one.
    pub schemas: BTreeMap<i32, Value>,
    /// The version of Hudi's own column ids, if the table has them.
    hudi_version: Option<i64>,
    /// Grows when files that have not changed must be described anew.
    pub generation: u64,
    pub partitioning: Vec<PartitionField>,
    /// A file has both nulls and empty texts in a partition column, so the view has no partitions.
    pub has_mixed_partitions: bool,
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    /// No snapshot has a file from before this one.
    pub first_sequence: i64,
    pub last_sequence: i64,
    pub shards: Vec<Shard>,
    /// The newest time on the timeline when the last snapshot was made.
    pub seen: InstantTime,
}

/// An identity partition.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PartitionField {
    pub name: String,
    pub source_id: i32,
}

/// One of Iceberg's snapshots.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: i64,
    pub sequence: i64,
    pub timestamp_ms: i64,
    pub schema_id: i32,
    pub manifest_list: ManifestList,
    /// The last write that it has.
    pub instant: InstantTime,
    /// The reader's cursor at which the cleaner keeps its files.
    pub needs: InstantTime,
}

/// A snapshot's list of manifests, with the totals of their files.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ManifestList {
    pub path: String,
    pub totals: BTreeMap<String, String>,
}

/// Some file groups, which share a manifest of data files and one of deletes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    /// A checksum of each group's slice, by the group's folder and id.
    pub slices: BTreeMap<String, u64>,
    /// Of the file that has the entries of the manifests, by group.
    pub entries_path: String,
    pub manifests: Vec<ManifestFile>,
}

impl Default for ViewState {
    fn default() -> Self {
        Self {
            format: FORMAT,
            version: 0,
            uuid: uuid::Uuid::new_v4().to_string(),
            table_location: String::new(),
            ids: FieldIds::default(),
            schemas: BTreeMap::new(),
            hudi_version: None,
            generation: 0,
            partitioning: Vec::new(),
            has_mixed_partitions: false,
            snapshots: Vec::new(),
            first_sequence: 1,
            last_sequence: 0,
            shards: Vec::new(),
            seen: InstantTime::MIN,
        }
    }
}

/// Writes compressed JSON.
pub fn save(storage: &Storage, path: &str, value: &impl Serialize) -> Result<()> {
    storage.put(path, &zstd::bulk::compress(&to_json(value)?, 1).map_err(Error::internal)?)
}

/// Reads what [`save`] has written.
pub fn load<T: DeserializeOwned>(storage: &Storage, path: &str) -> Result<T> {
    let json = zstd::decode_all(&storage.get(path)?[..]).map_err(|why| unreadable(storage, &why))?;
    serde_json::from_slice(&json).map_err(|why| unreadable(storage, &why))
}

fn unreadable(storage: &Storage, why: &dyn std::fmt::Display) -> Error {
    let (own, view) = (storage.full_path(FOLDER), storage.full_path(super::FOLDER));
    let text = format!("{own} cannot be read: {why}; delete it and {view}, and the Iceberg view is made anew");
    Error::Explained { kind: ErrorKind::Storage, text }
}

impl ViewState {
    /// Whether the table has one.
    pub fn exists(storage: &Storage) -> Result<bool> {
        Ok(storage.get_if_exists(STATE)?.is_some())
    }

    /// `None` if the table has no view.
    pub fn load(storage: &Storage) -> Result<Option<Self>> {
        match load::<Self>(storage, STATE) {
            Err(error) if error.is_not_found() => Ok(None),
            Ok(state) if state.format != FORMAT => Err(unreadable(storage, &"a later version has written it")),
            state => state.map(Some),
        }
    }

    /// Commits it.
    pub fn save(&self, storage: &Storage) -> Result<()> {
        save(storage, STATE, self)
    }

    /// With all that is kept beside it.
    pub fn delete(storage: &Storage) -> Result<()> {
        storage.delete_folder(FOLDER)
    }

    /// Gives every snapshot up, so that the next has no file of theirs.
    pub fn start_anew(&mut self) {
        self.snapshots.clear();
        self.shards.clear();
        self.first_sequence = self.next_sequence();
    }

    /// That of the snapshot which is being made.
    pub fn next_sequence(&self) -> i64 {
        self.last_sequence + 1
    }

    /// That of the current schema.
    pub fn schema_id(&self) -> i32 {
        self.schemas.keys().next_back().copied().unwrap_or(-1)
    }

    /// Makes these the current columns.
    pub fn take_schema(&mut self, schema: &TableSchema) -> Result<SchemaChange> {
        let (fields, change) = self.ids.assign(schema)?;
        if self.schemas.values().next_back() != Some(&fields) {
            self.schemas.insert(self.schema_id() + 1, fields);
        }
        // A file's columns may now be other ones than their names say.
        let hudi_version = schema.versions().map(|versions| versions.current().version_id);
        let has_other_ids = std::mem::replace(&mut self.hudi_version, hudi_version) != hudi_version;
        Ok(if has_other_ids { change.max(SchemaChange::Promoting) } else { change })
    }

    /// A view with other partitions is another Iceberg table.
    pub fn take_partitioning(&mut self, columns: &[String]) {
        let field = |name: &String| Some(PartitionField { name: name.clone(), source_id: self.ids.of(name)? });
        let partitioning: Vec<_> = columns.iter().filter(|_| !self.has_mixed_partitions).filter_map(field).collect();
        if partitioning != self.partitioning {
            self.partitioning = partitioning;
            self.uuid = uuid::Uuid::new_v4().to_string();
            self.start_anew();
        }
    }

    /// Keeps only the schemas that a snapshot has. The last snapshot has the current one.
    pub fn forget_unused_schemas(&mut self) {
        self.schemas.retain(|id, _| self.snapshots.iter().any(|snapshot| snapshot.schema_id == *id));
    }

    /// A path within the Hudi table, as the view spells it.
    pub fn full_path(&self, path: &str) -> String {
        format!("{}/{path}", self.table_location)
    }

    /// A new path in a folder. Its name begins with the sequence number of the snapshot that is being made.
    pub fn new_path(&self, folder: &str, ending: &str) -> String {
        format!("{folder}/s{}-{}{ending}", self.next_sequence(), uuid::Uuid::new_v4().simple())
    }
}

/// The sequence number in the name of a [new path](ViewState::new_path). `None` for any other file.
pub fn sequence_in(name: &str) -> Option<i64> {
    name.strip_prefix('s')?.split_once('-')?.0.parse().ok()
}

//! A view's metadata file, and the hint by which engines without a catalog find the newest.

use serde_json::{Value, json};

use super::FOLDER;
use super::state::{Snapshot, ViewState};
use crate::base::error::{Error, Result};
use crate::hudi::progress::{read_json, to_json};
use crate::storage::Storage;

/// Where metadata files and manifests are, within the table.
pub const METADATA: &str = ".hoodie/iceberg/metadata";
const HINT: &str = ".hoodie/iceberg/metadata/version-hint.text";
/// The key in a snapshot's summary of the last Hudi write that it has.
pub const INSTANT: &str = "hudi.instant";
/// Iceberg numbers the fields of partitions from here.
pub const FIRST_PARTITION_ID: usize = 1000;

/// The newest metadata of a view.
pub struct Metadata {
    /// The URL of its file.
    pub location: String,
    pub content: Value,
}

impl Metadata {
    /// Fails if the table has no view.
    pub fn load(table: &Storage) -> Result<Self> {
        let missing = || Error::Unavailable(format!("{} is being made anew", table.full_path(FOLDER)));
        let path = path_of(read_json(table, HINT)?.ok_or_else(missing)?);
        let content = read_json(table, &path)?.ok_or_else(missing)?;
        Ok(Self { location: format!("{}/{path}", super::location(table)), content })
    }

    /// The URL of the Iceberg table.
    pub fn table_location(&self) -> &str {
        self.content["location"].as_str().unwrap_or_default()
    }
}

/// That of a metadata file, within the table.
pub fn path_of(version: u64) -> String {
    format!("{METADATA}/v{version}.metadata.json")
}

/// The version in the name of one of the view's own metadata files.
pub fn version_in(name: &str) -> Option<u64> {
    name.strip_prefix('v')?.strip_suffix(".metadata.json")?.parse().ok()
}

/// Whether a URL has the name of a metadata file that lakerace writes. A catalog's own have others.
pub fn is_own_metadata(location: &str) -> bool {
    location.rsplit('/').next().and_then(version_in).is_some()
}

/// Fails if an engine has committed to the view, without a catalog.
pub fn check_is_ours(storage: &Storage, state: &ViewState) -> Result<()> {
    if state.version == 0 || storage.get_if_exists(&path_of(state.version + 1))?.is_none() {
        return Ok(());
    }
    let view = storage.full_path(FOLDER);
    Err(Error::Refused(format!(
        "another engine has written to the Iceberg view {view}, and the Hudi table has none of that. Save what it has \
         added, and delete that folder, which is then made anew"
    )))
}

/// False if an engine has dropped the view, which deletes its manifests.
pub fn has_files(storage: &Storage, state: &ViewState) -> Result<bool> {
    let Some(latest) = state.snapshots.last() else { return Ok(false) };
    Ok(storage.get_if_exists(&latest.manifest_list.path)?.is_some())
}

/// Writes the file of a state that is committed, and then the hint, unless they are there.
pub fn write(storage: &Storage, state: &ViewState) -> Result<()> {
    let (path, hint) = (path_of(state.version), state.version.to_string());
    let content = to_json(&content_of(state))?;
    for (path, content) in [(&*path, &content[..]), (HINT, hint.as_bytes())] {
        if storage.get_if_exists(path)?.is_none_or(|stored| stored != content) {
            storage.put(path, content)?;
        }
    }
    Ok(())
}

/// A schema with this id.
pub fn schema_json(id: i32, fields: &Value) -> Value {
    json!({"type": "struct", "schema-id": id, "fields": fields})
}

/// The fields of the one partition spec.
pub fn partition_json(state: &ViewState) -> Value {
    let numbered = state.partitioning.iter().zip(FIRST_PARTITION_ID..);
    numbered
        .map(|(own, id)| json!({"name": own.name, "transform": "identity", "source-id": own.source_id, "field-id": id}))
        .collect()
}

fn snapshot_json(state: &ViewState, snapshot: &Snapshot, parent: Option<&Snapshot>) -> Value {
    let mut summary = json!(snapshot.manifest_list.totals);
    // A streaming reader of Iceberg would take an `append` for new rows alone.
    summary["operation"] = "overwrite".into();
    summary[INSTANT] = snapshot.instant.to_string().into();
    let mut content = json!({
        "snapshot-id": snapshot.id,
        "sequence-number": snapshot.sequence,
        "timestamp-ms": snapshot.timestamp_ms,
        "summary": summary,
        "manifest-list": state.full_path(&snapshot.manifest_list.path),
        "schema-id": snapshot.schema_id,
    });
    if let Some(parent) = parent {
        content["parent-snapshot-id"] = parent.id.into();
    }
    content
}

fn content_of(state: &ViewState) -> Value {
    let (all, latest) = (&state.snapshots, state.snapshots.last());
    let parents = std::iter::once(None).chain(all.iter().map(Some));
    let snapshots: Value = all.iter().zip(parents).map(|(own, parent)| snapshot_json(state, own, parent)).collect();
    let log: Value = all.iter().map(|own| json!({"timestamp-ms": own.timestamp_ms, "snapshot-id": own.id})).collect();
    let schemas: Value = state.schemas.iter().map(|(id, fields)| schema_json(*id, fields)).collect();
    let current = latest.map(|latest| latest.id);
    json!({
        "format-version": 2,
        "table-uuid": state.uuid,
        "location": state.full_path(FOLDER),
        "last-sequence-number": state.last_sequence,
        "last-updated-ms": latest.map(|latest| latest.timestamp_ms),
        "last-column-id": state.ids.last,
        "current-schema-id": state.schema_id(),
        "schemas": schemas,
        "default-spec-id": 0,
        "partition-specs": [{"spec-id": 0, "fields": partition_json(state)}],
        "last-partition-id": FIRST_PARTITION_ID + state.partitioning.len() - 1,
        "default-sort-order-id": 0,
        "sort-orders": [{"order-id": 0, "fields": []}],
        "properties": {
            "schema.name-mapping.default": state.ids.name_mapping(),
            // Otherwise dropping the view would delete the Hudi table's base files.
            "gc.enabled": "false",
            // For the metadata files that a REST catalog writes.
            "write.metadata.delete-after-commit.enabled": "true",
            "write.metadata.previous-versions-max": "10",
        },
        "current-snapshot-id": current,
        "refs": {"main": {"snapshot-id": current, "type": "branch"}},
        "snapshots": snapshots,
        "snapshot-log": log,
        "metadata-log": [],
    })
}

//! The files in which a table with column ids has all versions of its schema.
//!
//! Hudi's readers take the newest file whose commit is on the active timeline, so the writer renews it every few commits.

use super::progress::{read_json, to_json};
use super::schema::{InternalSchema, SchemaVersions};
use super::table::Table;
use super::time::InstantTime;
use crate::base::error::{Error, Result};
use crate::storage::Storage;

/// Relative to the table.
pub const FOLDER: &str = ".hoodie/.schema";
/// The key of a commit under which it has its [`InternalSchema`].
pub const LATEST_SCHEMA: &str = "latest_schema";
/// Fewer commits than the archiver ever leaves.
const COMMITS_BETWEEN_FILES: usize = 5;
/// A reader may have listed the timeline some commits ago.
const KEPT_FILES: usize = 3;

/// Each file's path with its commit, oldest first.
fn list(storage: &Storage) -> Result<Vec<(InstantTime, String)>> {
    let parse = |name: &str| {
        let times = name.strip_suffix(".schemacommit")?;
        Some((InstantTime::parse(times.split('_').next()?)?, format!("{FOLDER}/{name}")))
    };
    Ok(storage.list(FOLDER)?.iter().filter_map(|entry| parse(&entry.name)).collect())
}

/// `latest` is the JSON of a commit's own version.
pub fn load(table: &Table, latest: &str) -> Result<SchemaVersions> {
    let current: InternalSchema = serde_json::from_str(latest)
        .map_err(|why| table.refusal(format!("has column ids that cannot be read: {why}")))?;
    loop {
        let Some((_, path)) = list(&table.storage)?.pop() else { return Ok(SchemaVersions::new(current, None)) };
        // Otherwise a newer one has taken its place.
        if let Some(history) = read_json::<SchemaVersions>(&table.storage, &path)? {
            return Ok(SchemaVersions::new(current, Some(&history)));
        }
    }
}

/// What the writer knows of the newest file.
#[derive(Clone, Copy)]
pub struct SavedHistory {
    commit: InstantTime,
    version_id: i64,
}

/// Before the commit that was `requested` then completes, at a time after `now`. Writes a file if one is due.
pub fn renew(
    table: &Table,
    versions: &SchemaVersions,
    saved: Option<SavedHistory>,
    (requested, now): (InstantTime, InstantTime),
) -> Result<SavedHistory> {
    let version_id = versions.current().version_id;
    let is_recent = |saved: &SavedHistory| {
        table.timeline.commits().rev().take(COMMITS_BETWEEN_FILES).any(|commit| commit.requested == saved.commit)
    };
    if let Some(saved) = saved.filter(|saved| saved.version_id == version_id && is_recent(saved)) {
        return Ok(saved);
    }
    let earlier = list(&table.storage)?;
    let own = format!("{FOLDER}/{requested}_{now}.schemacommit");
    table.storage.put(&own, &to_json(versions)?)?;
    let (mut committed, failed): (Vec<_>, Vec<_>) =
        earlier.into_iter().partition(|(time, _)| table.timeline.is_committed(*time));
    committed.truncate(committed.len().saturating_sub(KEPT_FILES - 1));
    for (_, path) in committed.iter().chain(&failed).filter(|(_, path)| *path != own) {
        table.storage.delete(path)?;
    }
    Ok(SavedHistory { commit: requested, version_id })
}

/// The value of [`LATEST_SCHEMA`].
pub fn latest_schema(versions: &SchemaVersions) -> Result<String> {
    serde_json::to_string(versions.current()).map_err(Error::internal)
}

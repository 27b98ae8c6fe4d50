//! Finds the files that a commit wrote and that are gone. A listing alone would just give fewer rows.
//!
//! Commits name their files, but the archived ones are too many to read. So the writer saves the names of the latest
//! snapshot's files every few commits, and only the commits since then are read.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::AUX;
use super::file_name::FileName;
use super::metadata::CommitMetadata;
use super::progress::to_json;
use super::table::Table;
use super::time::InstantTime;
use super::timeline::{Action, Instant};
use super::view::{DataFile, FileView, GroupId, folders_down_to};
use crate::base::error::{Error, ErrorKind, Result};
use crate::storage::join;

/// The files of the latest snapshot at one time.
#[derive(Serialize, Deserialize)]
pub struct FileList {
    /// The greatest requested time of the commits that it covers.
    pub requested: InstantTime,
    /// It covers every commit that completed up to this time.
    completed: InstantTime,
    /// Each path, with its [`DataFile::placed_at`].
    files: Vec<(String, InstantTime)>,
}

/// Where the list is saved, relative to the table.
pub(super) fn path() -> String {
    format!("{AUX}/files.json.zst")
}

impl FileList {
    /// `None` if there is none, or if its last commit has left the active timeline.
    pub fn load(table: &Table) -> Result<Option<Self>> {
        let Some(packed) = table.storage.get_if_exists(&path())? else { return Ok(None) };
        let damaged = |why: &dyn std::fmt::Display| {
            let text = format!("{} is damaged: {why}; delete it", table.storage.full_path(&path()));
            Error::Explained { kind: ErrorKind::Storage, text }
        };
        let json = zstd::decode_all(&packed[..]).map_err(|error| damaged(&error))?;
        let list: Self = serde_json::from_slice(&json).map_err(|error| damaged(&error))?;
        let is_current = table.timeline.get(list.requested).and_then(Instant::completed).is_some();
        Ok(is_current.then_some(list))
    }

    /// Saves the files of `view`, and returns the requested time of the last commit. `None` if there is none.
    pub fn save(table: &Table, view: &FileView) -> Result<Option<InstantTime>> {
        let requested = table.timeline.commits().map(|commit| commit.requested).max();
        let completed = table.timeline.commits().filter_map(Instant::completed).max();
        let (Some(requested), Some(completed)) = (requested, completed) else { return Ok(None) };
        let mut files = Vec::new();
        for slice in view.latest_slices() {
            files.extend(slice.files().map(|file| (file.path.to_string(), file.placed_at)));
        }
        let json = to_json(&Self { requested, completed, files })?;
        table.storage.put(&path(), &zstd::bulk::compress(&json, 1).map_err(Error::internal)?)?;
        Ok(Some(requested))
    }
}

fn partition_and_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn group_of(path: &str) -> Option<GroupId> {
    let (partition, name) = partition_and_name(path);
    FileName::parse(name).map(|name| GroupId::new(partition, name.file_id))
}

/// Fails if `view` lacks a file of the snapshot at `as_of`. It was listed in the folders that `wanted` accepts.
pub fn check_files_exist(
    table: &Table,
    view: &FileView,
    as_of: InstantTime,
    wanted: &dyn Fn(&str) -> bool,
) -> Result<()> {
    if view.is_from_metadata_table {
        // Whatever reads a file that is gone fails.
        return Ok(());
    }
    let list = FileList::load(table)?;
    // An earlier snapshot has files that the list does not.
    let covered = list.as_ref().filter(|list| list.requested <= as_of).map(|list| list.completed);
    let saved = list.map(|list| list.files).unwrap_or_default();
    let groups_of_list = LazyCell::new(|| saved.iter().filter_map(|(path, _)| group_of(path)).collect::<HashSet<_>>());
    let (mut written, mut replaced) = (Vec::new(), Vec::new());
    for commit in table.timeline.commits().filter(|commit| commit.requested <= as_of && commit.completed() > covered) {
        let metadata: CommitMetadata = table.read(commit)?;
        // A group that such a compaction has and the list lacks was replaced meanwhile, and may have been cleaned since.
        let was_pending = commit.action == Action::Compaction && Some(commit.requested) < covered;
        for stat in metadata.stats() {
            let Some(name) = FileName::parse(stat.file_name()) else { continue };
            if was_pending && !groups_of_list.contains(&GroupId::new(stat.partition(), name.file_id)) {
                continue;
            }
            let is_placed_by_completion = name.log_version.is_some() && table.config.version > 6;
            let placed_at = commit.completed().filter(|_| is_placed_by_completion).unwrap_or(name.instant);
            written.push((join(stat.partition(), stat.file_name()), placed_at));
        }
        replaced.extend(metadata.replaced().map(|(partition, id)| (GroupId::new(partition, id), commit.requested)));
    }

    let listed: HashSet<&str> = view.files().map(|(_, file)| &*file.path).collect();
    let mut whole = view.clone();
    let mut is_wanted: HashMap<&str, bool> = HashMap::new();
    for (path, placed_at) in saved.iter().chain(&written).filter(|(path, _)| !listed.contains(path.as_str())) {
        let (partition, name) = partition_and_name(path);
        let was_listed = || partition.is_empty() || folders_down_to(partition).all(wanted);
        // The list may have been saved after a compaction that is still pending in this timeline.
        let Some(name) = FileName::parse(name).filter(|name| table.timeline.is_committed(name.instant)) else {
            continue;
        };
        let (id, is_log) = (GroupId::new(partition, name.file_id), name.log_version.is_some());
        // Of a base file that Spark wrote twice, the view has either.
        let has_twin =
            !is_log && view.group(&id).is_some_and(|group| group.bases.iter().any(|base| base.instant == name.instant));
        if *is_wanted.entry(partition).or_insert_with(was_listed) && !has_twin {
            let file = DataFile { path: path.as_str().into(), size: 0, instant: name.instant, placed_at: *placed_at };
            whole.add(id, file, is_log);
        }
    }
    for (id, at) in &replaced {
        whole.replace(id, *at);
    }

    // The other files that are gone have been cleaned.
    for slice in whole.slices(as_of) {
        if let Some(gone) = slice.files().find(|file| !listed.contains(&*file.path)) {
            let text = format!(
                "{} is gone, and with it rows that the commit {} wrote; put it back, or delete the table's folder \
                 and write the table anew",
                table.storage.full_path(&gone.path),
                gone.instant
            );
            return Err(Error::Explained { kind: ErrorKind::Storage, text });
        }
    }
    Ok(())
}

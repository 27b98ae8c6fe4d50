//! Deletes the files that a view has written, once no snapshot has them.

use super::metadata::{self, METADATA};
use super::slice::DATA;
use super::state::{self, FOLDER, ViewState, sequence_in};
use crate::base::error::Result;
use crate::storage::{Storage, join};

/// Ends the name of a list of the files that a snapshot was the first to lack.
const RETIRED: &str = "-retired";
/// A catalog may name an earlier metadata file for a while.
const KEPT_VERSIONS: u64 = 10;

/// Notes the files that the snapshot which is being made no longer has.
pub fn retire(storage: &Storage, state: &ViewState, paths: &[String]) -> Result<()> {
    if paths.is_empty() { Ok(()) } else { state::save(storage, &state.new_path(FOLDER, RETIRED), &paths) }
}

/// Deletes what only expired snapshots have. `state` is committed.
pub fn collect(storage: &Storage, state: &ViewState) -> Result<()> {
    let oldest = state.snapshots.first().map_or(state.last_sequence, |snapshot| snapshot.sequence);
    for entry in storage.list(FOLDER)? {
        let (path, Some(sequence)) = (join(FOLDER, &entry.name), sequence_in(&entry.name)) else { continue };
        if !path.ends_with(RETIRED) {
            if state.shards.iter().all(|shard| shard.entries_path != path) {
                storage.delete(&path)?;
            }
        } else if sequence <= oldest {
            let retired: Vec<String> = state::load(storage, &path)?;
            let is_own = |path: &&String| path.starts_with(super::FOLDER) && !path.contains("..");
            retired.iter().filter(is_own).try_for_each(|path| storage.delete(path))?;
            storage.delete(&path)?;
        }
    }
    storage.delete(&metadata::path_of(state.version.saturating_sub(KEPT_VERSIONS)))
}

fn delete_where(storage: &Storage, is_garbage: impl Fn(&str) -> bool) -> Result<()> {
    for folder in [DATA, METADATA, FOLDER] {
        for entry in storage.list(folder)?.iter().filter(|entry| is_garbage(&entry.name)) {
            storage.delete(&join(folder, &entry.name))?;
        }
    }
    Ok(())
}

/// Deletes the files of a snapshot that was never committed.
pub fn sweep_unfinished(storage: &Storage, state: &ViewState) -> Result<()> {
    delete_where(storage, |name| sequence_in(name) > Some(state.last_sequence))
}

/// Lists the view, and deletes what no list of retired files has: also the files from before it began anew.
pub fn sweep(storage: &Storage, state: &ViewState) -> Result<()> {
    let in_use = state.first_sequence..=state.last_sequence;
    delete_where(storage, |name| {
        sequence_in(name).is_some_and(|sequence| !in_use.contains(&sequence))
            || metadata::version_in(name).is_some_and(|version| version + KEPT_VERSIONS <= state.version)
    })
}

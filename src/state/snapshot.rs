//! Snapshots of state. A manifest names their runs, and replaces the last one only once all of those are durable.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::format::{RunId, append_checksum, checked};
use super::memory::StateMemory;
use super::run::RunPart;
use super::store::{FOLDER, RunStore, StateKind};
use crate::base::error::{Error, Result};
use crate::storage::{Storage, join};

/// Of manifests, of runs, and of what indexes and queries keep in them. State of any other is built anew.
const VERSION: u32 = 1;
/// In a table. It has another content after each purge.
const PURGED: &str = ".hoodie/.aux/lakerace/purged";

/// When state is worth a snapshot.
#[derive(Clone, Copy)]
pub struct SnapshotPolicy {
    /// Less than this is built anew as quickly as it is restored.
    pub least_bytes: u64,
    /// So many changes are replayed in about half a second.
    pub changes: u64,
    /// After so many commits, however small. The cleaner keeps more.
    pub commits: usize,
}

impl SnapshotPolicy {
    /// For a table whose cleaner retains so many commits. With little memory, state is slow to build sooner.
    pub fn new(memory: &StateMemory, retained_commits: usize) -> Self {
        let least_bytes = (memory.room() as u64 / 36).min(16 << 20);
        Self { least_bytes, changes: (least_bytes / 16).max(16), commits: (retained_commits / 2).clamp(1, 30) }
    }
}

/// A snapshot. `T` tells which commits it has.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest<T> {
    version: u32,
    /// Of whatever gives the state its meaning.
    fingerprint: String,
    taken_at_ms: i64,
    /// Where a purge finds the cached runs.
    state_dir: Option<PathBuf>,
    /// For each state table, the runs of all workers.
    pub tables: Vec<Vec<RunPart>>,
    pub position: T,
}

impl<T: Serialize> Manifest<T> {
    fn write(&self, table: &Storage, kind: StateKind) -> Result<()> {
        let mut bytes = serde_json::to_vec(self).map_err(Error::internal)?;
        append_checksum(&mut bytes, 0, 0, 0);
        table.put(&kind.manifest_path(), &bytes)
    }
}

impl<T: DeserializeOwned> Manifest<T> {
    /// Deletes the runs that its job has cached. They may be on another machine, whose next job does that.
    fn delete_cache(&self, table: &Storage, kind: StateKind) {
        if let Some(state_dir) = &self.state_dir {
            _ = std::fs::remove_dir_all(kind.cache_in(state_dir, table));
        }
    }

    /// `None` if there is none, or it cannot be understood.
    fn load(table: &Storage, kind: StateKind) -> Result<Option<Self>> {
        let bytes = table.get_if_exists(&kind.manifest_path())?.unwrap_or_default();
        Ok(checked(&bytes, 0, 0).and_then(|json| serde_json::from_slice(json).ok()))
    }
}

/// A snapshot that can be used, with what its user has made of its position.
type Restored<T, R> = Option<(Manifest<T>, R)>;

/// The snapshots of one kind of a table's state, as the holder of its lock keeps them.
pub struct Snapshots {
    store: Arc<RunStore>,
    table: Storage,
    fingerprint: String,
    /// The runs that a manifest has named, or was to name.
    published: HashSet<RunId>,
    /// The process may end before work in the background has.
    is_ending: bool,
}

impl Snapshots {
    /// Returns the last snapshot with what `resume` makes of its position, if it is whole and that makes anything.
    /// All other files of its kind are deleted, and those of the kinds in `unwanted`.
    pub fn open<T: Serialize + DeserializeOwned, R>(
        store: &Arc<RunStore>,
        fingerprint: String,
        unwanted: &[StateKind],
        resume: impl FnOnce(&T) -> Result<Option<R>>,
    ) -> Result<(Self, Restored<T, R>)> {
        let table = store.table.clone().ok_or_else(|| Error::internal("temporary state has no snapshots"))?;
        let is_own = |name: &str| unwanted.iter().chain([&store.kind]).any(|kind| name.starts_with(kind.name()));
        let listed = table.list(FOLDER)?.into_iter().filter(|file| is_own(&file.name));
        let mut files: HashMap<_, _> = listed.map(|file| (join(FOLDER, &file.name), file.size)).collect();
        let path = store.kind.manifest_path();
        let has_manifest = files.contains_key(&path);
        let manifest = if has_manifest { Manifest::<T>::load(&table, store.kind)? } else { None };
        let has_moved = |manifest: &Manifest<T>| manifest.state_dir.as_ref() != store.memory.folder();
        if let Some(manifest) = manifest.as_ref().filter(|manifest| has_moved(manifest)) {
            manifest.delete_cache(&table, store.kind);
        }
        let manifest = manifest.filter(|manifest| {
            let is_there = |part: &RunPart| files.get(&store.path_of(part.run.id)) == Some(&part.run.bytes);
            (manifest.version, &manifest.fingerprint) == (VERSION, &fingerprint)
                && manifest.tables.iter().flatten().all(is_there)
        });
        let resumed = manifest.as_ref().map(|manifest| resume(&manifest.position)).transpose()?.flatten();
        let mut restored = manifest.zip(resumed);
        if let Some((manifest, _)) = restored.as_mut().filter(|(manifest, _)| has_moved(manifest)) {
            manifest.state_dir = store.memory.folder().cloned();
            manifest.write(&table, store.kind)?;
        }

        let mut snapshots =
            Self { store: store.clone(), table, fingerprint, published: HashSet::new(), is_ending: false };
        snapshots.show(restored.as_ref().and_then(|(found, _)| DateTime::from_timestamp_millis(found.taken_at_ms)));
        if let Some((manifest, _)) = &restored {
            snapshots.note(&manifest.tables);
            files.remove(&path);
        } else if has_manifest {
            log::info!(
                "{}: the snapshot of its {} no longer fits, so that is built anew",
                snapshots.table.root(),
                store.kind.name()
            );
        }
        for id in &snapshots.published {
            files.remove(&store.path_of(*id));
        }
        files.keys().try_for_each(|path| snapshots.table.delete(path))?;
        store.clear_cache(snapshots.published.iter().copied());
        for kind in unwanted {
            RunStore::new(&store.memory, *kind, Some(&snapshots.table), &store.stats).clear_cache(std::iter::empty());
        }
        Ok((snapshots, restored))
    }

    fn show(&self, taken_at: Option<DateTime<Utc>>) {
        self.store.stats.snapshots.lock()[self.store.kind as usize] = taken_at;
    }

    /// Whether the lake has runs of a snapshot.
    pub fn has_runs(&self) -> bool {
        !self.published.is_empty()
    }

    /// Takes over runs that have been published, and deletes them once a later manifest lacks them.
    pub fn note(&mut self, tables: &[Vec<RunPart>]) {
        self.published.extend(tables.iter().flatten().map(|part| part.run.id));
    }

    /// Makes these runs the snapshot. All that they hold must be committed.
    pub fn save<T: Serialize>(&mut self, tables: Vec<Vec<RunPart>>, position: T, now: DateTime<Utc>) -> Result<()> {
        self.note(&tables);
        let manifest = Manifest {
            version: VERSION,
            fingerprint: self.fingerprint.clone(),
            taken_at_ms: now.timestamp_millis(),
            state_dir: self.store.memory.folder().cloned(),
            tables,
            position,
        };
        manifest.write(&self.table, self.store.kind)?;
        self.show(Some(now));
        let needed: HashSet<_> = manifest.tables.iter().flatten().map(|part| part.run.id).collect();
        let unneeded: Vec<_> = self.published.extract_if(|id| !needed.contains(id)).collect();
        let (table, store) = (self.table.clone(), self.store.clone());
        // What stays goes when the table is next opened.
        let delete = move || _ = unneeded.iter().try_for_each(|id| table.delete(&store.path_of(*id)));
        match self.is_ending {
            true => delete(),
            false => self.store.memory.spawn(delete),
        }
        Ok(())
    }

    /// From now on, [`Self::save`] returns only once the runs that it replaces are deleted.
    pub fn prepare_to_end(&mut self) {
        self.is_ending = true;
    }
}

/// Deletes all state of a table, with what its last job has cached of it on this machine.
pub fn discard(table: &Storage) -> Result<()> {
    discard_kinds(table, &StateKind::ALL)
}

/// The same for the state of these kinds.
pub fn discard_kinds(table: &Storage, kinds: &[StateKind]) -> Result<()> {
    let mut files = table.list(FOLDER)?;
    files.retain(|file| kinds.iter().any(|kind| file.name.starts_with(kind.name())));
    for kind in kinds.iter().copied().filter(|_| !files.is_empty()) {
        if let Some(manifest) = Manifest::<IgnoredAny>::load(table, kind)? {
            manifest.delete_cache(table, kind);
        }
    }
    files.iter().try_for_each(|file| table.delete(&join(FOLDER, &file.name)))
}

/// As [`discard`], and has the stages that read the table give their state up too.
pub fn purge(table: &Storage) -> Result<()> {
    table.put(PURGED, uuid::Uuid::new_v4().to_string().as_bytes())?;
    discard(table)
}

/// Tells a table's last [`purge`] from all others. It is empty if there has been none.
pub fn last_purge(table: &Storage) -> Result<String> {
    Ok(String::from_utf8_lossy(&table.get_if_exists(PURGED)?.unwrap_or_default()).into_owned())
}

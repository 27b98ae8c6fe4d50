//! Where the runs of one table's state are written: to a local folder if there is one, or else to the lake.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::entries::stable_hash;
use super::format::{Output, RunId};
use super::memory::StateMemory;
use super::run::Run;
use crate::base::error::{Error, Result};
use crate::storage::{OpenFile, Storage};

/// In a table.
pub(super) const FOLDER: &str = ".hoodie/.aux/lakerace/state";

/// What a table keeps state for. Each kind has its own runs, and its own manifest.
#[derive(Clone, Copy, PartialEq)]
pub enum StateKind {
    /// Its record index, with the keys that are remembered.
    Index,
    /// The operators of its query.
    Query,
    /// What lasts only until the table is closed.
    Scratch,
}

impl StateKind {
    pub(super) const ALL: [Self; 3] = [Self::Index, Self::Query, Self::Scratch];

    /// It begins the names of its files.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Index => "index",
            Self::Query => "query",
            Self::Scratch => "scratch",
        }
    }

    pub(super) fn manifest_path(self) -> String {
        format!("{FOLDER}/{}.manifest", self.name())
    }

    /// The folder in `state_dir` that has a table's runs of this kind.
    pub(super) fn cache_in(self, state_dir: &Path, table: &Storage) -> PathBuf {
        state_dir.join(format!("{:016x}-{}", stable_hash(table.root().as_bytes()), self.name()))
    }
}

/// The figures of one table's state in this process.
#[derive(Default)]
pub struct StateStats {
    pub memory_bytes: AtomicUsize,
    /// Of the runs that are in files.
    pub file_bytes: AtomicU64,
    pub lookups: AtomicU64,
    /// The reads of files that lookups have needed.
    pub misses: AtomicU64,
    /// When its index and its query last had a snapshot.
    pub(super) snapshots: Mutex<[Option<DateTime<Utc>>; StateKind::ALL.len()]>,
}

impl StateStats {
    /// Whether all of it is only in memory.
    pub fn has_no_files(&self) -> bool {
        self.file_bytes.load(Ordering::Relaxed) == 0
    }

    /// When the older of its snapshots was taken, if it has any.
    pub fn snapshot_time(&self) -> Option<DateTime<Utc>> {
        self.snapshots.lock().iter().flatten().min().copied()
    }
}

/// Writes the bytes of a file. It may be called again, for another place.
pub(super) type Content<'a> = &'a mut dyn FnMut(Output) -> Result<()>;

/// The runs of one kind of one table, from its opening to its closing.
pub struct RunStore {
    pub memory: Arc<StateMemory>,
    pub stats: Arc<StateStats>,
    pub(super) kind: StateKind,
    /// `None` for a command, which may not write to the table.
    pub table: Option<Storage>,
    /// Workers whose ranges overlap a restored run share it.
    pub(super) restored: Mutex<HashMap<RunId, Weak<Run>>>,
    failure: OnceLock<Error>,
    has_warned: AtomicBool,
}

impl RunStore {
    /// Runs are kept in `table`, whose lock this job has. Without one, they are temporary files.
    pub fn new(
        memory: &Arc<StateMemory>,
        kind: StateKind,
        table: Option<&Storage>,
        stats: &Arc<StateStats>,
    ) -> Arc<Self> {
        Arc::new(Self {
            memory: memory.clone(),
            stats: stats.clone(),
            kind,
            table: table.cloned(),
            restored: Mutex::default(),
            failure: OnceLock::new(),
            has_warned: AtomicBool::new(false),
        })
    }

    /// For the state of a command.
    pub fn temporary(memory: &Arc<StateMemory>) -> Arc<Self> {
        Self::new(memory, StateKind::Scratch, None, &Arc::default())
    }

    /// Ends the merges and the downloads that are under way.
    pub fn close(&self) {
        self.fail(Error::Unavailable("the table was closed".into()));
    }

    pub(super) fn fail(&self, error: Error) {
        _ = self.failure.set(error);
    }

    /// Fails if it is closed, or if a run could not be spilled.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Has the table next opened without a snapshot.
    pub fn give_up_snapshot(&self) -> Result<()> {
        // Once it is closed, the manifest may be that of a later opening.
        let table = self.table.as_ref().filter(|_| self.check().is_ok());
        table.map_or(Ok(()), |table| table.take_back(&self.kind.manifest_path()))
    }

    /// Gives the snapshot up, and returns the error that has the table opened again.
    pub fn lost(&self, why: impl std::fmt::Display) -> Error {
        self.give_up_snapshot().err().unwrap_or_else(|| Error::Changed(format!("its state cannot be used ({why})")))
    }

    pub(super) fn file_name(&self, id: RunId) -> String {
        format!("{}-{id:032x}.run", self.kind.name())
    }

    pub(super) fn path_of(&self, id: RunId) -> String {
        format!("{FOLDER}/{}", self.file_name(id))
    }

    /// A table in a local folder needs no cache, unless one is asked for.
    pub(super) fn has_cache(&self) -> bool {
        self.memory.folder().is_some() || self.table.as_ref().is_none_or(Storage::is_remote)
    }

    /// Without it, cached files have no names, and go with the process.
    fn cache_folder(&self) -> Option<PathBuf> {
        Some(self.kind.cache_in(self.memory.folder()?, self.table.as_ref()?))
    }

    pub(super) fn cached_path(&self, id: RunId) -> Option<PathBuf> {
        Some(self.cache_folder()?.join(self.file_name(id)))
    }

    /// Deletes the cached files of all other runs.
    pub fn clear_cache(&self, kept: impl Iterator<Item = RunId>) {
        let Some(Ok(listing)) = self.cache_folder().map(fs::read_dir) else { return };
        let kept: HashSet<_> = kept.filter_map(|id| self.cached_path(id)).collect();
        for path in listing.flatten().map(|entry| entry.path()).filter(|path| !kept.contains(path)) {
            _ = fs::remove_file(path);
        }
    }

    /// Writes a run to the cache. `None` if that cannot take it, but the lake may.
    pub(super) fn write_to_cache(&self, id: RunId, content: Content) -> Result<Option<OpenFile>> {
        let state_dir = self.memory.folder().cloned();
        let folder = self.cache_folder().or(state_dir).unwrap_or_else(std::env::temp_dir);
        let error = match self.write_in(&folder, id, content)? {
            Ok(file) => return Ok(Some(file)),
            Err(error) => Error::storage("write state to", folder.display(), error),
        };
        let advice = "make room there, or give `runtime.state_dir` another folder";
        let Some(table) = &self.table else {
            return Err(Error::Explained { kind: error.kind(), text: format!("{error}; {advice}") });
        };
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            log::warn!("{}: its state is read from the lake, which is slower ({error}); {advice}", table.root());
        }
        Ok(None)
    }

    /// The outer error is that of the content, and the inner one that of the folder.
    fn write_in(&self, folder: &Path, id: RunId, content: Content) -> Result<io::Result<OpenFile>> {
        let name = self.cached_path(id);
        let create = || -> io::Result<_> {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let (file, staged) = NamedTempFile::new_in(folder)?.into_parts();
            Ok((file, name.is_some().then_some(staged)))
        };
        let (mut file, staged) = match create() {
            Ok(created) => created,
            Err(error) => return Ok(Err(error)),
        };
        let mut refusal = None;
        let written = content(&mut |bytes| {
            refusal = file.write_all(bytes).err();
            if refusal.is_some() { Err(Error::internal("the cache refused a write")) } else { Ok(()) }
        });
        if let Some(error) = refusal {
            return Ok(Err(error));
        }
        written?;
        let named = staged.zip(name).map_or(Ok(()), |(staged, name)| staged.persist(name).map_err(io::Error::from));
        Ok(named.and_then(|()| OpenFile::of_local(&folder.join(self.file_name(id)), file)))
    }

    pub(super) fn write_to_lake(&self, id: RunId, content: Content) -> Result<()> {
        let table = self.table.as_ref().ok_or_else(|| Error::internal("temporary state has no table"))?;
        let mut file = table.create(&self.path_of(id))?.own();
        content(&mut |bytes| file.append(bytes))?;
        file.finish().map(drop)
    }
}

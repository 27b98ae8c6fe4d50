//! Where tables live. Tests replace the store.
//!
//! Calls block, so they belong in background tasks and never on a dataflow worker.

mod block_cache;
mod file;
mod hdfs;
mod inbox;
mod local;
#[cfg(test)]
pub mod memory;
mod part_cache;
mod remote;
mod remote_worker;
mod runtime;
mod scattered;
mod spills;
mod stores;
mod writeback;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use self::file::{NewFile, OpenFile, end_writing};
pub use self::inbox::Inbox;
pub use self::local::{modified_ns, padded_buffer};
pub use self::part_cache::PartCache;
pub use self::remote::AwsAccount;
pub use self::remote_worker::StorageProbe;
pub use self::runtime::block_on;
pub use self::stores::{Stores, is_url};
use crate::base::error::{Error, Result};

/// The folder in which files are staged, so that no reader meets a half-written one.
pub const SCRATCH: &str = ".hoodie/.temp/.lakerace";

/// The lock that a table's one writer holds. On an object store and on HDFS, it is a lease.
pub const WRITER_LOCK: &str = ".hoodie/.aux/lakerace/lock";

/// The folder of a table that has all but its data files.
const HOODIE: &str = ".hoodie";

/// Ends the name of a lock on HDFS, where it is a folder. So a table that is copied from or to there finds no lock.
const LEASE_FOLDER: &str = ".d";

/// One table's files. Paths are relative to the table, with `/` between segments.
pub trait Store: Send + Sync {
    fn within(&self, folder: &str) -> Arc<dyn Store>;
    fn open(&self, path: &str) -> io::Result<Arc<dyn Object>>;
    /// Starts a file in the folder `staging`. It replaces `path`, whole and durably, when finished.
    fn create(&self, path: &str, staging: &str) -> io::Result<Box<dyn Upload>>;
    /// Creates an empty file that need not survive a power cut.
    fn touch(&self, path: &str) -> io::Result<()>;
    /// A missing folder is empty.
    fn list(&self, folder: &str) -> io::Result<Vec<ListedFile>>;
    /// A missing file is no error.
    fn delete(&self, path: &str) -> io::Result<()>;
    fn create_folder(&self, folder: &str) -> io::Result<()>;
    fn delete_folder(&self, folder: &str) -> io::Result<()>;
    /// `None` while another holder lives.
    fn try_lock(&self, path: &str) -> io::Result<Option<Lock>>;

    fn get(&self, path: &str) -> io::Result<Bytes> {
        self.open(path).and_then(|file| file.read(0..file.size()))
    }

    /// As [`Self::open`], for a file that never changes and whose size is known.
    fn open_sized(&self, path: &str, _size: u64) -> io::Result<Arc<dyn Object>> {
        self.open(path)
    }

    /// The names of a folder's files that sort after `start`. It may have others too.
    fn list_after(&self, folder: &str, _start: &str) -> io::Result<Vec<String>> {
        Ok(self.list(folder)?.into_iter().map(|entry| entry.name).collect())
    }

    /// Gives `to` the content of `from`, durably.
    fn copy(&self, from: &str, to: &str) -> io::Result<()> {
        copy_bytes(&*self.open(from)?, self.create(to, SCRATCH)?)
    }

    /// Every file, with its path as its name. `None` unless that takes fewer requests than a listing of each folder.
    fn list_all(&self) -> io::Result<Option<Vec<ListedFile>>> {
        Ok(None)
    }

    /// Writes into a file, which it creates if need be, and which need not survive a power cut. Only in local folders.
    fn write_unsynced(&self, _path: &str, _at: WriteAt, _content: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether a folder whose name ends in a dot loses it.
    fn drops_final_dots(&self) -> bool {
        false
    }

    // The rest differs only where a living process can lose its lock.

    fn lease_span(&self) -> Option<Duration> {
        None
    }

    /// Fails if this process had the writer's lock and may have lost it: with [`Deposed`], if to another process.
    fn check_lock(&self) -> io::Result<()> {
        Ok(())
    }

    /// Writes a file that a process which has lost the writer's lock cannot make count.
    fn publish(&self, path: &str, content: &[u8]) -> io::Result<()> {
        self.check_lock()?;
        self.replace(path, content, SCRATCH)
    }

    /// Lets a [`Self::publish`] that failed take effect now, if it ever could.
    fn settle(&self) -> io::Result<()> {
        Ok(())
    }

    fn load(&self, path: &str) -> io::Result<Bytes> {
        self.get(path)
    }

    /// Fails if another process has written the file since [`Self::load`] or this last did.
    fn replace(&self, path: &str, content: &[u8], staging: &str) -> io::Result<()> {
        let mut upload = self.create(path, staging)?;
        upload.write_all(content)?;
        upload.finish()
    }
}

/// Where [`Store::write_unsynced`] puts its bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteAt {
    /// Over those that are there. The file is not emptied first.
    Start,
    End,
}

/// Another process has taken the table over.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Deposed(pub String);

/// An open file. A local one stays readable if it is deleted meanwhile.
pub trait Object: Send + Sync {
    fn size(&self) -> u64;
    fn read(&self, range: Range<u64>) -> io::Result<Bytes>;

    /// As [`OpenFile::version`].
    fn version(&self) -> Option<String> {
        None
    }

    /// Gives `each` the place and the bytes of these sorted ranges, in any order. It reads many at once, and keeps none.
    fn read_scattered(&self, ranges: &[Range<u64>], each: &mut dyn FnMut(usize, Bytes)) -> io::Result<()> {
        for (at, range) in ranges.iter().enumerate() {
            each(at, self.read(range.clone())?);
        }
        Ok(())
    }
}

/// A file that is being written to a store, and appears only when it is finished.
pub trait Upload: Write + Send {
    fn finish(self: Box<Self>) -> io::Result<()>;
}

fn copy_bytes(file: &dyn Object, mut upload: Box<dyn Upload>) -> io::Result<()> {
    const STEP: u64 = 8 << 20;
    for start in (0..file.size()).step_by(STEP as usize) {
        upload.write_all(&file.read(start..file.size().min(start + STEP))?)?;
    }
    upload.finish()
}

/// Released when dropped. It dies with its process, or else expires.
pub type Lock = Box<dyn Send + Sync>;

/// A file or a folder in a listing, by its name within the listed folder.
pub struct ListedFile {
    pub name: String,
    pub size: u64,
    pub modified_ns: u64,
    pub is_folder: bool,
}

/// The paths of some folders, each with the files that are directly in it.
pub type Folders = Vec<(String, Vec<ListedFile>)>;

/// A [`Store`] whose errors name their file.
#[derive(Clone)]
pub struct Storage {
    store: Arc<dyn Store>,
    root: Arc<str>,
    /// Another process of the cluster holds the table's lock.
    is_remote_worker: bool,
    /// Those that it was found through, if any.
    stores: Option<Arc<Stores>>,
}

impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.root)
    }
}

impl Storage {
    /// `root` is the store's path or URL, with no slash at its end.
    pub fn new(store: Arc<dyn Store>, root: &str) -> Self {
        Self { store, root: root.into(), is_remote_worker: false, stores: None }
    }

    /// The storage in a local folder, which need not exist. A relative path starts at the working directory.
    pub fn local(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).map_err(|e| Error::storage("find", root.display(), e))?;
        Ok(Self::new(Arc::new(local::LocalStore::new(&root)), root.to_string_lossy().trim_end_matches('/')))
    }

    /// Whether both have one root, or are local folders that resolve to the same one.
    pub fn is_same_folder(&self, other: &Self) -> bool {
        let real = |storage: &Self| std::fs::canonicalize(storage.root()).ok();
        self.root == other.root || real(self).is_some_and(|own| Some(own) == real(other))
    }

    /// The storage of a folder inside this one, with a lock of its own.
    pub fn within(&self, folder: &str) -> Self {
        Self { stores: self.stores.clone(), ..Self::new(self.store.within(folder), &self.full_path(folder)) }
    }

    /// The storage at any other path or URL, with the options that this one has. A relative path starts at `base`.
    pub fn elsewhere(&self, base: &Path, location: &str) -> Result<Self> {
        self.stores.clone().unwrap_or_default().at(base, location)
    }

    /// Whether it is on an object store or on HDFS.
    pub fn is_remote(&self) -> bool {
        self.lease_span().is_some()
    }

    /// How long a lock outlives a process that was killed.
    pub fn lease_span(&self) -> Option<Duration> {
        self.store.lease_span()
    }

    /// Whether a folder whose name ends in a dot loses it, as on Azure.
    pub fn drops_final_dots(&self) -> bool {
        self.store.drops_final_dots()
    }

    /// Its absolute path or its URL, with no slash at its end.
    pub fn root(&self) -> &str {
        &self.root
    }

    /// The path as users and Hudi's plans spell it.
    pub fn full_path(&self, path: &str) -> String {
        join(&self.root, path)
    }

    fn named<T>(&self, action: &'static str, path: &str, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(Deposed(why)) => Error::Deposed(why.clone()),
            None => Error::storage(action, self.full_path(path), error),
        })
    }

    fn check_lock(&self) -> Result<()> {
        if self.is_remote_worker {
            return remote_worker::check_in_touch();
        }
        self.named("keep", WRITER_LOCK, self.store.check_lock())
    }

    /// Opens a file to be read by ranges.
    pub fn open(&self, path: &str) -> Result<OpenFile> {
        let object = self.named("read", path, self.store.open(path))?;
        Ok(OpenFile { object, path: self.full_path(path).into() })
    }

    /// The same for a file that never changes. An object store is not asked for its size, so only a read finds it gone.
    pub fn open_sized(&self, path: &str, size: u64) -> Result<OpenFile> {
        let object = self.named("read", path, self.store.open_sized(path, size))?;
        Ok(OpenFile { object, path: self.full_path(path).into() })
    }

    /// Reads a whole file.
    pub fn get(&self, path: &str) -> Result<Bytes> {
        self.named("read", path, self.store.get(path))
    }

    /// Like [`Self::get`], but `None` if there is no such file.
    pub fn get_if_exists(&self, path: &str) -> Result<Option<Bytes>> {
        unless_missing(self.get(path))
    }

    /// Reads a file that [`Self::replace`] writes.
    pub fn load(&self, path: &str) -> Result<Option<Bytes>> {
        unless_missing(self.named("read", path, self.store.load(path)))
    }

    /// Needs no lock. On an object store, it fails unless the file is as it was last loaded or replaced, or absent.
    pub fn replace(&self, path: &str, content: &[u8]) -> Result<()> {
        self.named("write", path, self.store.replace(path, content, folder_of(path)))
    }

    /// Writes a timeline file, as the holder of the table's lock.
    pub fn publish(&self, path: &str, content: &[u8]) -> Result<()> {
        self.named("write", path, self.store.publish(path, content))
    }

    /// After a failed [`Self::publish`], this must come before the timeline is listed.
    pub fn settle(&self) -> Result<()> {
        self.named("write", WRITER_LOCK, self.store.settle())
    }

    /// Only the holder of the table's lock may call this: it empties [`SCRATCH`] when it starts.
    pub fn create(&self, path: &str) -> Result<NewFile> {
        Ok(NewFile { is_locked: true, ..self.create_in(path, SCRATCH)? })
    }

    fn create_in(&self, path: &str, staging: &str) -> Result<NewFile> {
        let upload = self.named("write", path, self.store.create(path, staging))?;
        Ok(NewFile { upload, storage: self.clone(), path: path.to_owned(), size: 0, is_locked: false, is_own: false })
    }

    /// Writes or replaces a whole file at once, as the holder of the table's lock.
    pub fn put(&self, path: &str, content: &[u8]) -> Result<()> {
        self.create(path)?.put(content)
    }

    /// Copies a file that never changes, as the holder of the table's lock.
    pub fn copy(&self, from: &str, to: &str) -> Result<()> {
        self.check_lock()?;
        self.named("write", to, self.store.copy(from, to))
    }

    /// Like [`Self::put`], but on an object store it never takes the place of a file that another process wrote.
    pub fn put_new(&self, path: &str, content: &[u8]) -> Result<()> {
        self.check_lock()?;
        self.named("write", path, self.store.replace(path, content, SCRATCH))
    }

    /// Writes without the table's lock, staging in the file's own folder under a name with no extension.
    pub fn put_unlocked(&self, path: &str, content: &[u8]) -> Result<()> {
        self.create_in(path, folder_of(path))?.put(content)
    }

    /// Creates an empty file that need not survive a power cut.
    pub fn touch(&self, path: &str) -> Result<()> {
        self.named("write", path, self.store.touch(path))
    }

    /// As [`Store::write_unsynced`].
    pub fn write_unsynced(&self, path: &str, at: WriteAt, content: &[u8]) -> Result<()> {
        self.named("write", path, self.store.write_unsynced(path, at, content))
    }

    /// In name order.
    pub fn list(&self, folder: &str) -> Result<Vec<ListedFile>> {
        let mut entries = self.named("list", folder, self.store.list(folder))?;
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// The names of a folder's files that sort after `start`, in any order. It may have others too.
    pub fn list_after(&self, folder: &str, start: &str) -> Result<Vec<String>> {
        self.named("list", folder, self.store.list_after(folder, start))
    }

    /// Lists this folder, and those within it that `wanted` accepts, but for `.hoodie`.
    pub fn walk(&self, wanted: &dyn Fn(&str) -> bool) -> Result<Folders> {
        let (mut found, mut unlisted) = (Folders::new(), vec![String::new()]);
        while let Some(folder) = unlisted.pop() {
            let (inner, files): (Vec<_>, Vec<_>) = self.list(&folder)?.into_iter().partition(|entry| entry.is_folder);
            let inner = inner.iter().filter(|entry| entry.name != HOODIE);
            unlisted.extend(inner.map(|entry| join(&folder, &entry.name)).filter(|path| wanted(path)));
            found.push((folder, files));
        }
        Ok(found)
    }

    /// As a [`Self::walk`] of everything. On an object store, its requests follow the files and not the folders.
    pub fn list_all(&self) -> Result<Folders> {
        let Some(files) = self.named("list", "", self.store.list_all())? else { return self.walk(&|_| true) };
        let mut folders = BTreeMap::<String, Vec<_>>::new();
        for file in files.into_iter().filter(|file| !file.name.split('/').any(|folder| folder == HOODIE)) {
            let (folder, name) = file.name.rsplit_once('/').unwrap_or(("", &file.name));
            folders.entry(folder.to_owned()).or_default().push(ListedFile { name: name.to_owned(), ..file });
        }
        Ok(folders.into_iter().collect())
    }

    /// Fails if the table's lock has been lost. A missing file is no error.
    pub fn delete(&self, path: &str) -> Result<()> {
        self.check_lock()?;
        self.take_back(path)
    }

    /// Deletes a file also if the table's lock has been lost.
    pub fn take_back(&self, path: &str) -> Result<()> {
        self.named("delete", path, self.store.delete(path))
    }

    /// Creates the folder and those above it. On an object store, it does nothing.
    pub fn create_folder(&self, folder: &str) -> Result<()> {
        self.named("create", folder, self.store.create_folder(folder))
    }

    /// Deletes the folder with all that it holds. It fails if the table's lock has been lost.
    pub fn delete_folder(&self, folder: &str) -> Result<()> {
        self.check_lock()?;
        self.named("delete", folder, self.store.delete_folder(folder))
    }

    /// Takes the lock at `path` without waiting. `None` while another holder lives.
    pub fn try_lock(&self, path: &str) -> Result<Option<Lock>> {
        self.named("lock", path, self.store.try_lock(path))
    }
}

/// Whether a write failed for want of room.
pub fn is_disk_full(error: &Error) -> bool {
    let Error::Storage { source, .. } = error else { return false };
    matches!(source.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// Joins two parts of a path with `/`. An empty part is left out.
pub fn join(folder: &str, name: &str) -> String {
    match (folder, name) {
        ("", only) | (only, "") => only.to_owned(),
        _ => format!("{folder}/{name}"),
    }
}

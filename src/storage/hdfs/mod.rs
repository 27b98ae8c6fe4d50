//! A table on HDFS. A file appears by a rename, after its data nodes have synced it, and spills stay on this machine.

mod client;
mod file;
mod lease;

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

pub use self::client::HdfsClient;
use self::client::parent;
use self::file::{HdfsFile, HdfsUpload};
use self::lease::{Lease, unique_name};
use super::block_cache::BlockCache;
use super::spills::Spills;
use super::{LEASE_FOLDER, ListedFile, Lock, Object, SCRATCH, Store, Upload, WRITER_LOCK, join};

/// The [`Store`] of a folder on HDFS.
pub struct HdfsStore {
    client: Arc<HdfsClient>,
    /// Without a slash at either end.
    folder: String,
    /// While this process is the table's writer.
    lease: Mutex<Weak<Lease>>,
    spills: Spills,
    /// Where a timeline file was staged whose rename has failed, and may still be on its way.
    unsettled: Mutex<Option<String>>,
    /// A checksum of what was last read or written of the files that are replaced.
    versions: Mutex<HashMap<String, u32>>,
}

impl HdfsStore {
    /// `folder` has no slash at either end.
    pub fn new(client: Arc<HdfsClient>, folder: &str) -> Self {
        let (lease, spills, unsettled, versions) = Default::default();
        Self { client, folder: folder.to_owned(), lease, spills, unsettled, versions }
    }

    fn path(&self, path: &str) -> String {
        format!("/{}", join(&self.folder, path))
    }

    fn lease(&self) -> Option<Arc<Lease>> {
        self.lease.lock().upgrade()
    }

    fn read(&self, path: &str) -> io::Result<Bytes> {
        HdfsFile::open(&self.client, &self.path(path)).and_then(|file| file.read(0..file.size()))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        let path = self.path(path);
        let Some(lease) = self.lease() else { return self.client.delete(&path) };
        let removed = lease.staging_path();
        match self.client.rename(&path, &removed) {
            // That is the file, unless it is the lease's folder.
            Err(error) if error.kind() == ErrorKind::NotFound => lease.renew(),
            renamed => renamed.and_then(|()| self.client.delete(&removed)),
        }
    }
}

impl Store for HdfsStore {
    fn within(&self, folder: &str) -> Arc<dyn Store> {
        Arc::new(Self::new(self.client.clone(), &join(&self.folder, folder)))
    }

    fn lease_span(&self) -> Option<Duration> {
        Some(self.client.lease)
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn Object>> {
        match self.spills.open(path) {
            Some(spill) => Ok(spill),
            None => Ok(Arc::new(BlockCache::new(HdfsFile::open(&self.client, &self.path(path))?))),
        }
    }

    fn get(&self, path: &str) -> io::Result<Bytes> {
        self.spills.open(path).map_or_else(|| self.read(path), |spill| spill.read(0..spill.size()))
    }

    fn create(&self, path: &str, staging: &str) -> io::Result<Box<dyn Upload>> {
        if path.starts_with(SCRATCH) {
            return self.spills.create(path);
        }
        let lease = self.lease();
        let staged = lease.as_ref().map_or_else(|| self.path(&join(staging, &unique_name())), |own| own.staging_path());
        Ok(Box::new(HdfsUpload::new(&self.client, lease, staged, self.path(path))?))
    }

    fn publish(&self, path: &str, content: &[u8]) -> io::Result<()> {
        let lease = self.lease().ok_or_else(|| io::Error::other("this process does not hold the table"))?;
        self.settle()?;
        let staged = lease.staging_path();
        let mut upload = HdfsUpload::new(&self.client, Some(lease), staged.clone(), self.path(path))?;
        upload.write_all(content)?;
        upload.close()?;
        upload.land().inspect_err(|_| *self.unsettled.lock() = Some(staged))
    }

    fn settle(&self) -> io::Result<()> {
        let unsettled = &mut *self.unsettled.lock();
        unsettled.as_ref().map_or(Ok(()), |staged| self.client.delete(staged))?;
        *unsettled = None;
        Ok(())
    }

    fn check_lock(&self) -> io::Result<()> {
        self.lease().map_or(Ok(()), |lease| lease.check())
    }

    fn load(&self, path: &str) -> io::Result<Bytes> {
        self.versions.lock().remove(path);
        let content = self.read(path)?;
        self.versions.lock().insert(path.to_owned(), crc32fast::hash(&content));
        Ok(content)
    }

    /// Each writer stages its file, deletes those of the others, and only then compares. So of two, either one fails to
    /// rename, or it finds the other's content.
    fn replace(&self, path: &str, content: &[u8], _staging: &str) -> io::Result<()> {
        let (versions, target) = (&mut *self.versions.lock(), self.path(path));
        let (folder, name) = (parent(&target), target.rsplit('/').next().unwrap_or_default());
        let rivals = format!("{folder}/.{name}.");
        let staged = format!("{rivals}{}", unique_name());
        let mut upload = HdfsUpload::new(&self.client, None, staged.clone(), target.clone())?;
        upload.write_all(content)?;
        upload.close()?;
        for rival in self.client.list(folder)?.iter().filter(|own| own.path.starts_with(&rivals) && own.path != staged)
        {
            self.client.delete(&rival.path)?;
        }
        let found = match self.read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(crc32fast::hash(&found?)),
        };
        let checksum = crc32fast::hash(content);
        if found != versions.get(path).copied() && found != Some(checksum) {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "another process has written it meanwhile"));
        }
        upload.land()?;
        versions.insert(path.to_owned(), checksum);
        Ok(())
    }

    fn touch(&self, path: &str) -> io::Result<()> {
        self.client.touch(&self.path(path))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<ListedFile>> {
        let entries = self.client.list(&self.path(folder))?.into_iter().map(|entry| ListedFile {
            name: entry.path.rsplit('/').next().unwrap_or_default().to_owned(),
            size: entry.length as u64,
            modified_ns: entry.modification_time.saturating_mul(1_000_000),
            is_folder: entry.isdir,
        });
        Ok(entries.collect())
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        if self.spills.delete(path) { Ok(()) } else { self.remove(path) }
    }

    fn create_folder(&self, folder: &str) -> io::Result<()> {
        self.client.create_folder(&self.path(folder), true)
    }

    fn delete_folder(&self, folder: &str) -> io::Result<()> {
        self.remove(folder)
    }

    fn try_lock(&self, path: &str) -> io::Result<Option<Lock>> {
        let lock = self.path(&format!("{path}{LEASE_FOLDER}"));
        let Some(holding) = Lease::take(&self.client, &self.path(""), &lock)? else { return Ok(None) };
        if path == WRITER_LOCK {
            *self.lease.lock() = Arc::downgrade(&holding.0);
        }
        Ok(Some(Box::new(holding)))
    }
}

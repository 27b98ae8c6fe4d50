//! A table in an object store. Nothing is renamed or appended to, and spills stay on this machine.

mod aws;
mod client;
mod lease;
mod object;
mod options;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, PutMode, UpdateVersion};
use parking_lot::Mutex;

pub use self::aws::AwsAccount;
pub use self::client::BucketClient;
use self::client::Swap;
use self::lease::Lease;
use self::object::{RemoteFile, RemoteUpload};
use super::block_cache::BlockCache;
use super::spills::Spills;
use super::{ListedFile, Lock, Object, SCRATCH, Store, Upload, WRITER_LOCK, join};

/// The [`Store`] of the objects under one prefix of a bucket.
pub struct RemoteStore {
    client: Arc<BucketClient>,
    prefix: String,
    /// While this process is the table's writer.
    lease: Mutex<Weak<Lease>>,
    spills: Spills,
    /// What was last read or written of the files that are replaced.
    versions: Mutex<HashMap<String, UpdateVersion>>,
}

impl RemoteStore {
    /// `prefix` has no slash at either end, and is empty for the whole bucket.
    pub fn new(client: Arc<BucketClient>, prefix: &str) -> Self {
        Self {
            client,
            prefix: prefix.to_owned(),
            lease: Mutex::default(),
            spills: Spills::default(),
            versions: Mutex::default(),
        }
    }

    fn key(&self, path: &str) -> String {
        join(&self.prefix, path)
    }

    fn lease(&self) -> Option<Arc<Lease>> {
        self.lease.lock().upgrade()
    }
}

fn listed(object: &ObjectMeta, name: String) -> ListedFile {
    let modified_ns = object.last_modified.timestamp_nanos_opt().unwrap_or_default() as u64;
    ListedFile { name, size: object.size, modified_ns, is_folder: false }
}

impl Store for RemoteStore {
    fn within(&self, folder: &str) -> Arc<dyn Store> {
        Arc::new(Self::new(self.client.clone(), &self.key(folder)))
    }

    fn lease_span(&self) -> Option<Duration> {
        Some(self.client.lease)
    }

    fn drops_final_dots(&self) -> bool {
        self.client.is_azure()
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn Object>> {
        match self.spills.open(path) {
            Some(spill) => Ok(spill),
            None => Ok(Arc::new(BlockCache::new(RemoteFile::open(&self.client, &self.key(path))?))),
        }
    }

    fn open_sized(&self, path: &str, size: u64) -> io::Result<Arc<dyn Object>> {
        match self.spills.open(path) {
            Some(spill) => Ok(spill),
            None => Ok(Arc::new(BlockCache::new(RemoteFile::sized(&self.client, self.key(path), size)))),
        }
    }

    fn get(&self, path: &str) -> io::Result<Bytes> {
        match path.starts_with(SCRATCH) {
            true => self.open(path).and_then(|spill| spill.read(0..spill.size())),
            false => self.client.get(&self.key(path)).map(|(content, _)| content),
        }
    }

    fn create(&self, path: &str, _staging: &str) -> io::Result<Box<dyn Upload>> {
        match path.starts_with(SCRATCH) {
            true => self.spills.create(path),
            false => Ok(Box::new(RemoteUpload::new(&self.client, self.key(path)))),
        }
    }

    fn publish(&self, path: &str, content: &[u8]) -> io::Result<()> {
        self.lease().ok_or_else(|| io::Error::other("this process does not hold the table"))?.publish(path, content)
    }

    fn settle(&self) -> io::Result<()> {
        self.lease().map_or(Ok(()), |lease| lease.settle())
    }

    fn check_lock(&self) -> io::Result<()> {
        self.lease().map_or(Ok(()), |lease| lease.check())
    }

    fn load(&self, path: &str) -> io::Result<Bytes> {
        self.versions.lock().remove(path);
        let (content, version) = self.client.get(&self.key(path))?;
        self.versions.lock().insert(path.to_owned(), version);
        Ok(content)
    }

    fn replace(&self, path: &str, content: &[u8], _staging: &str) -> io::Result<()> {
        let mut versions = self.versions.lock();
        match self.client.swap(&self.key(path), Bytes::copy_from_slice(content), versions.get(path).cloned())? {
            Swap::Done(version) => drop(versions.insert(path.to_owned(), version)),
            Swap::Refused(_) => {
                return Err(io::Error::new(ErrorKind::AlreadyExists, "another process has written it meanwhile"));
            }
        }
        Ok(())
    }

    fn touch(&self, path: &str) -> io::Result<()> {
        self.client.put(&self.key(path), Bytes::new(), PutMode::Overwrite).map(drop)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<ListedFile>> {
        let key = self.key(folder);
        let listing = self
            .client
            .start(&key, |bucket, path| async move { bucket.list_with_delimiter(Some(&path)).await })?
            .wait()?;
        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        let folders = listing.common_prefixes.iter().map(|path| ListedFile {
            name: name(path),
            size: 0,
            modified_ns: 0,
            is_folder: true,
        });
        // Some tools mark a folder with an empty object of its name.
        let files = listing.objects.iter().filter(|object| object.location.as_ref() != key);
        Ok(folders.chain(files.map(|object| listed(object, name(&object.location)))).collect())
    }

    fn list_after(&self, folder: &str, start: &str) -> io::Result<Vec<String>> {
        let key = self.key(folder);
        let start = Path::parse(join(&key, start)).map_err(io::Error::other)?;
        let list = move |bucket: Arc<dyn client::Bucket>, path| {
            let start = start.clone();
            async move { bucket.list_with_offset(Some(&path), &start).try_collect().await }
        };
        let objects: Vec<ObjectMeta> = self.client.start(&key, list)?.wait()?;
        let name =
            |object: &ObjectMeta| Some(object.location.as_ref().strip_prefix(&key)?.strip_prefix('/')?.to_owned());
        Ok(objects.iter().filter_map(name).filter(|name| !name.contains('/')).collect())
    }

    fn list_all(&self) -> io::Result<Option<Vec<ListedFile>>> {
        let list = |bucket: Arc<dyn client::Bucket>, path| async move { bucket.list(Some(&path)).try_collect().await };
        let objects: Vec<ObjectMeta> = self.client.start(&self.prefix, list)?.wait()?;
        let file = |object: &ObjectMeta| {
            let path = object.location.as_ref().strip_prefix(&self.prefix)?.trim_start_matches('/');
            Some(listed(object, path.to_owned()))
        };
        Ok(Some(objects.iter().filter_map(file).collect()))
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        if self.spills.delete(path) {
            return Ok(());
        }
        self.lease().map_or(Ok(()), |lease| lease.forget(path))?;
        self.client.delete(&self.key(path))
    }

    fn create_folder(&self, _folder: &str) -> io::Result<()> {
        Ok(())
    }

    fn delete_folder(&self, folder: &str) -> io::Result<()> {
        let delete = |bucket: Arc<dyn client::Bucket>, path| async move {
            let files = bucket.list(Some(&path)).map_ok(|object| object.location).boxed();
            let mut outcomes = bucket.delete_stream(files);
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    // Hadoop marks a folder with the object `name/`, which is listed as `name`. It holds nothing.
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        };
        self.client.start(&self.key(folder), delete)?.wait()
    }

    fn try_lock(&self, path: &str) -> io::Result<Option<Lock>> {
        let Some(holding) = Lease::take(&self.client, &self.prefix, path)? else { return Ok(None) };
        if path == WRITER_LOCK {
            *self.lease.lock() = Arc::downgrade(&holding.0);
        }
        Ok(Some(Box::new(holding)))
    }
}

//! A table in a local folder.
//!
//! Invariant: a file appears by a rename, after its bytes are synced, and the rename is synced too.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::io::{pread, retry_on_intr};

use super::writeback::WrittenBack;
use super::{ListedFile, Lock, Object, OpenFile, SCRATCH, Store, Upload, WRITER_LOCK, WriteAt, copy_bytes};
use crate::base::error::{Error, Result};

/// The [`Store`] of a folder in a file system.
pub struct LocalStore {
    root: PathBuf,
    /// While this process is the table's writer.
    writer_lock: Mutex<Weak<File>>,
}

impl LocalStore {
    /// The folder need not exist yet.
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), writer_lock: Mutex::default() }
    }
}

impl Store for LocalStore {
    fn within(&self, folder: &str) -> Arc<dyn Store> {
        Arc::new(Self::new(&self.root.join(folder)))
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn Object>> {
        LocalFile::open(&self.root.join(path))
    }

    fn create(&self, path: &str, staging: &str) -> io::Result<Box<dyn Upload>> {
        let staging = self.root.join(staging);
        let staged = staging.join(uuid::Uuid::new_v4().simple().to_string());
        let file = WrittenBack::new(in_folder(&staging, || File::create_new(&staged))?);
        let file = BufWriter::with_capacity(256 << 10, file);
        Ok(Box::new(LocalUpload { file, staged, target: self.root.join(path), has_landed: false }))
    }

    /// A second name for the same file, where the file system has hard links.
    fn copy(&self, from: &str, to: &str) -> io::Result<()> {
        let target = self.root.join(to);
        create_synced_folder(parent(&target))?;
        unless_missing(fs::remove_file(&target))?;
        match fs::hard_link(self.root.join(from), &target) {
            Ok(()) => sync_folder(parent(&target)),
            Err(_) => copy_bytes(&*self.open(from)?, self.create(to, SCRATCH)?),
        }
    }

    fn touch(&self, path: &str) -> io::Result<()> {
        let path = self.root.join(path);
        fs::create_dir_all(parent(&path))?;
        File::create(path).map(drop)
    }

    fn write_unsynced(&self, path: &str, at: WriteAt, content: &[u8]) -> io::Result<()> {
        let path = self.root.join(path);
        fs::create_dir_all(parent(&path))?;
        File::options()
            .create(true)
            .truncate(false)
            .write(true)
            .append(at == WriteAt::End)
            .open(path)?
            .write_all(content)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<ListedFile>> {
        let Some(listing) = unless_missing(fs::read_dir(self.root.join(folder)))? else {
            return Ok(Vec::new());
        };
        let mut entries = Vec::new();
        for entry in listing {
            let entry = entry?;
            if let Some(metadata) = unless_missing(fs::metadata(entry.path()))? {
                let name = entry.file_name().to_string_lossy().into_owned();
                entries.push(ListedFile {
                    name,
                    size: metadata.len(),
                    modified_ns: modified_ns(&metadata),
                    is_folder: metadata.is_dir(),
                });
            }
        }
        Ok(entries)
    }

    fn delete(&self, path: &str) -> io::Result<()> {
        let path = self.root.join(path);
        delete_checksum(&path)?;
        match unless_missing(fs::remove_file(&path))? {
            Some(()) => sync_folder(parent(&path)),
            None => Ok(()),
        }
    }

    fn create_folder(&self, folder: &str) -> io::Result<()> {
        create_synced_folder(&self.root.join(folder))
    }

    fn delete_folder(&self, folder: &str) -> io::Result<()> {
        unless_missing(fs::remove_dir_all(self.root.join(folder))).map(drop)
    }

    fn try_lock(&self, name: &str) -> io::Result<Option<Lock>> {
        let path = self.root.join(name);
        create_synced_folder(parent(&path))?;
        let file = Arc::new(File::options().create(true).append(true).open(path)?);
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        if name == WRITER_LOCK {
            *self.writer_lock.lock() = Arc::downgrade(&file);
        }
        Ok(Some(Box::new(file)))
    }

    /// A lock whose file was deleted keeps nobody out, and what is at its path now is not the table that was opened.
    fn check_lock(&self) -> io::Result<()> {
        let Some(held) = self.writer_lock.lock().upgrade() else { return Ok(()) };
        let found = unless_missing(fs::metadata(self.root.join(WRITER_LOCK)))?;
        if found.map(|found| found.ino()) == Some(held.metadata()?.ino()) {
            return Ok(());
        }
        Err(io::Error::other("the table's folder was deleted or replaced while this process wrote to it"))
    }
}

impl OpenFile {
    /// A file outside any table.
    pub fn local(path: &Path) -> Result<Self> {
        let object = LocalFile::open(path).map_err(|e| Error::storage("read", path.display(), e))?;
        Ok(Self { object, path: path.to_string_lossy().into() })
    }

    /// One that is open for reading already. Errors call it `path`.
    pub fn of_local(path: &Path, file: File) -> io::Result<Self> {
        Ok(Self { object: LocalFile::of(file)?, path: path.to_string_lossy().into() })
    }
}

/// An open local file, which several threads can read by ranges.
pub struct LocalFile {
    file: File,
    size: u64,
    modified_ns: u64,
}

impl LocalFile {
    fn open(path: &Path) -> io::Result<Arc<dyn Object>> {
        Self::of(File::open(path)?)
    }

    /// Takes a file that is open for reading, at the size that it has now.
    pub fn of(file: File) -> io::Result<Arc<dyn Object>> {
        let metadata = file.metadata()?;
        Ok(Arc::new(Self { file, size: metadata.len(), modified_ns: modified_ns(&metadata) }))
    }
}

impl Object for LocalFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn version(&self) -> Option<String> {
        Some(format!("{} {}", self.size, self.modified_ns))
    }

    /// What the page cache has comes first, while the disk works on all the rest.
    #[cfg(target_os = "linux")]
    fn read_scattered(&self, ranges: &[Range<u64>], each: &mut dyn FnMut(usize, Bytes)) -> io::Result<()> {
        use rustix::fs::{Advice, fadvise};
        use rustix::io::{ReadWriteFlags, preadv2};

        if let [only] = ranges {
            return self.read(only.clone()).map(|bytes| each(0, bytes));
        }
        let mut on_disk = Vec::new();
        for (at, range) in ranges.iter().enumerate() {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = preadv2(&self.file, &mut [io::IoSliceMut::new(&mut bytes)], range.start, ReadWriteFlags::NOWAIT);
            if read == Ok(bytes.len()) {
                each(at, bytes.into());
            } else {
                _ = fadvise(&self.file, range.start, std::num::NonZero::new(bytes.len() as u64), Advice::WillNeed);
                on_disk.push(at);
            }
        }
        for at in on_disk {
            each(at, self.read(ranges[at].clone())?);
        }
        Ok(())
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        // Unlike the standard library, this needs no buffer of zeros. It reads as much as the buffer has room for.
        let length = (range.end - range.start) as usize;
        let mut bytes = padded_buffer(range.start, length);
        let padding = bytes.len();
        while bytes.len() < padding + length {
            let start = range.start + (bytes.len() - padding) as u64;
            if retry_on_intr(|| pread(&self.file, spare_capacity(&mut bytes), start))? == 0 {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "it has become shorter since it was opened"));
            }
        }
        Ok(Bytes::from(bytes).slice(padding..padding + length))
    }
}

/// Has room for `length` bytes of a file from `offset` on. They go after the zeros that it begins with.
///
/// Those put each byte at the same place in a line of the processor's cache as it has in the page cache. Otherwise
/// the kernel's copy takes a half longer on AMD's processors, and at some distances four times as long.
pub fn padded_buffer(offset: u64, length: usize) -> Vec<u8> {
    const CACHE_LINE: usize = 64;
    let mut buffer = Vec::<u8>::with_capacity(length + CACHE_LINE - 1);
    buffer.resize((offset as usize).wrapping_sub(buffer.as_ptr().addr()) % CACHE_LINE, 0);
    buffer
}

struct LocalUpload {
    file: BufWriter<WrittenBack>,
    staged: PathBuf,
    target: PathBuf,
    has_landed: bool,
}

impl Write for LocalUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Upload for LocalUpload {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.file.flush()?;
        let WrittenBack { file, length } = self.file.get_ref();
        // An empty file is only its entry in the folder.
        if *length > 0 {
            file.sync_data()?;
        }
        let folder = parent(&self.target);
        delete_checksum(&self.target)?;
        in_folder(folder, || fs::rename(&self.staged, &self.target))?;
        self.has_landed = true;
        sync_folder(folder)
    }
}

impl Drop for LocalUpload {
    fn drop(&mut self) {
        // What cannot be removed now goes at the next start.
        if !self.has_landed {
            _ = fs::remove_file(&self.staged);
        }
    }
}

/// Hadoop keeps a checksum beside each local file it writes, and fails a read that no longer matches.
fn delete_checksum(path: &Path) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    unless_missing(fs::remove_file(path.with_file_name(format!(".{name}.crc")))).map(drop)
}

/// Does something that puts a file in a folder, and creates that folder if it turns out to be missing.
fn in_folder<T>(folder: &Path, put: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match put() {
        Err(error) if error.kind() == ErrorKind::NotFound => create_synced_folder(folder).and_then(|()| put()),
        other => other,
    }
}

fn create_synced_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    create_synced_folder(parent(folder))?;
    match fs::create_dir(folder) {
        Err(error) if !folder.is_dir() => Err(error),
        _ => sync_folder(parent(folder)),
    }
}

/// When a file was last modified, in nanoseconds since 1970, or 0 if that is not known.
pub fn modified_ns(metadata: &fs::Metadata) -> u64 {
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    modified.unwrap_or_default().as_nanos() as u64
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("."))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_read_exactly_and_is_aligned_as_in_its_file() {
        let (mut file, content) = (tempfile::tempfile().unwrap(), Vec::from_iter(0..=255));
        file.write_all(&content).unwrap();
        let file = LocalFile::of(file).unwrap();
        for (start, end) in (0..130).flat_map(|start| [start + 1, 200, 256].map(|end| (start, end))) {
            let read = file.read(start as u64..end as u64).unwrap();
            assert_eq!((&read[..], read.as_ptr().addr() % 64), (&content[start..end], start % 64));
        }
        assert_eq!(file.read(250..257).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_file_that_cannot_be_linked_is_copied() {
        let (root, other_device) = (tempfile::tempdir().unwrap(), tempfile::tempdir_in("/dev/shm").unwrap());
        std::os::unix::fs::symlink(other_device.path(), root.path().join("old")).unwrap();
        fs::write(other_device.path().join("file"), "rows").unwrap();
        LocalStore::new(root.path()).copy("old/file", "new/file").unwrap();
        assert_eq!(fs::read_to_string(root.path().join("new/file")).unwrap(), "rows");
    }
}

//! Files that are open for reading, and files being written.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::RwLock;

use super::{Object, Storage, Upload};
use crate::base::error::{Error, Result};

/// A file that is read by ranges, and whose errors name it.
#[derive(Clone)]
pub struct OpenFile {
    pub(super) object: Arc<dyn Object>,
    pub(super) path: Arc<str>,
}

impl OpenFile {
    /// Bytes in memory that stand in for a file, such as one block of it.
    pub fn from_bytes(path: &str, bytes: Bytes) -> Self {
        Self { object: Arc::new(bytes), path: path.into() }
    }

    /// The full path, as errors name it.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// In bytes, as it was when it was opened.
    pub fn size(&self) -> u64 {
        self.object.size()
    }

    /// Its ETag, or its size and time, when it was opened. It is the same on every machine. `None` if it is not known.
    pub fn version(&self) -> Option<String> {
        self.object.version()
    }

    /// Reads exactly these bytes. A range past the end is reported as damage.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.object.read(self.within(range)?).map_err(|e| Error::storage("read", &self.path, e))
    }

    /// The same for a read that others do not follow, for which a server is asked for nothing more.
    pub fn read_uncached(&self, range: Range<u64>) -> Result<Bytes> {
        let mut read = Bytes::new();
        self.read_scattered(&[range], |_, bytes| read = bytes)?;
        Ok(read)
    }

    /// Gives `each` the place and the bytes of these sorted ranges, in any order. Many are read at once.
    pub fn read_scattered(&self, ranges: &[Range<u64>], mut each: impl FnMut(usize, Bytes)) -> Result<()> {
        for range in ranges {
            self.within(range.clone())?;
        }
        self.object.read_scattered(ranges, &mut each).map_err(|e| Error::storage("read", &self.path, e))
    }

    fn within(&self, range: Range<u64>) -> Result<Range<u64>> {
        if range.start > range.end || range.end > self.size() {
            return Err(Error::damaged(&self.path, "it ends too early"));
        }
        Ok(range)
    }

    /// A buffered reader from `offset` to the end of the file.
    pub fn reader_at(&self, offset: u64) -> impl Read + Send + use<> {
        io::BufReader::new(Cursor { file: self.clone(), offset })
    }
}

struct Cursor {
    file: OpenFile,
    offset: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.offset >= self.file.size() {
            return Ok(0);
        }
        let end = self.file.size().min(self.offset + buffer.len() as u64);
        let bytes = self.file.read(self.offset..end).map_err(io::Error::other)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.offset = end;
        Ok(bytes.len())
    }
}

impl Object for Bytes {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        Ok(self.slice(range.start as usize..range.end as usize))
    }
}

/// Held for reading while a file is made to appear.
static LANDING: RwLock<()> = RwLock::new(());

/// Waits up to `timeout` for the files that are being finished. No more are while the result is kept.
pub fn end_writing(timeout: Duration) -> impl Sized {
    LANDING.try_write_for(timeout)
}

/// A file being written. Dropping it unfinished leaves nothing behind.
pub struct NewFile {
    pub(super) upload: Box<dyn Upload>,
    pub(super) storage: Storage,
    pub(super) path: String,
    pub(super) size: u64,
    pub(super) is_locked: bool,
    pub(super) is_own: bool,
}

impl NewFile {
    /// How many bytes have been appended so far.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Adds bytes at the end. No reader sees them before [`Self::finish`].
    pub fn append(&mut self, content: &[u8]) -> Result<()> {
        self.size += content.len() as u64;
        self.storage.named("write", &self.path, self.upload.write_all(content))
    }

    /// No other writer will ever write a file of this name, so it is taken back if it lands after a takeover.
    pub fn own(self) -> Self {
        Self { is_own: true, ..self }
    }

    /// Makes the file appear, and returns its size.
    pub fn finish(self) -> Result<u64> {
        let Self { upload, storage, path, size, is_locked, is_own } = self;
        let check = || if is_locked { storage.check_lock() } else { Ok(()) };
        let _landing = LANDING.read();
        check()?;
        let written = storage.named("write", &path, upload.finish());
        match check() {
            Err(Error::Deposed(why)) if is_own => storage.take_back(&path).and(Err(Error::Deposed(why))),
            checked => checked.and(written).map(|()| size),
        }
    }

    /// Appends `content`, and finishes the file.
    pub(super) fn put(mut self, content: &[u8]) -> Result<()> {
        self.append(content)?;
        self.finish().map(drop)
    }
}

impl Write for NewFile {
    fn write(&mut self, content: &[u8]) -> io::Result<usize> {
        self.append(content).map_err(io::Error::other)?;
        Ok(content.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

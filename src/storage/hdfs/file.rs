//! Reading a file on HDFS by ranges, and writing one that appears by a rename.

use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hdfs_native::file::{FileReader, FileWriter};

use super::client::{HdfsClient, parent, start, wait};
use super::lease::Lease;
use crate::storage::runtime::Pending;
use crate::storage::scattered::read_scattered;
use crate::storage::{Object, Upload};

/// Bytes are sent in steps of this size.
const SEND_BYTES: usize = 1 << 20;

/// Each read asks a data node.
pub struct HdfsFile(Arc<FileReader>);

impl HdfsFile {
    /// Asks where its blocks are.
    pub fn open(client: &HdfsClient, path: &str) -> io::Result<Self> {
        client.call(path, |client, path| async move { client.read(&path).await }).map(|file| Self(Arc::new(file)))
    }

    fn request(&self, range: Range<u64>) -> io::Result<Pending<Bytes>> {
        let (file, length) = (self.0.clone(), (range.end - range.start) as usize);
        start(async move { file.read_range(range.start as usize, length).await })
    }
}

impl Object for HdfsFile {
    fn size(&self) -> u64 {
        self.0.file_length() as u64
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let length = range.end - range.start;
        let bytes = self.request(range)?.wait()?;
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    fn read_scattered(&self, ranges: &[Range<u64>], each: &mut dyn FnMut(usize, Bytes)) -> io::Result<()> {
        read_scattered(ranges, |range| self.request(range), each)
    }
}

/// A file under a name that no reader looks at.
pub struct HdfsUpload {
    client: Arc<HdfsClient>,
    /// Set if it is staged in the folder of a lease.
    lease: Option<Arc<Lease>>,
    /// `None` after a failure, and once it is closed.
    file: Option<FileWriter>,
    buffer: Vec<u8>,
    /// `None` once it has been renamed.
    staged: Option<String>,
    target: String,
}

impl HdfsUpload {
    /// Creates the file `staged`.
    pub fn new(
        client: &Arc<HdfsClient>,
        lease: Option<Arc<Lease>>,
        staged: String,
        target: String,
    ) -> io::Result<Self> {
        let mut upload = Self { client: client.clone(), lease, file: None, buffer: Vec::new(), staged: None, target };
        upload.file = Some(client.create(&staged, upload.lease.is_none()).map_err(|error| upload.explained(error))?);
        upload.staged = Some(staged);
        Ok(upload)
    }

    /// A takeover makes any step fail.
    fn explained(&self, error: io::Error) -> io::Error {
        self.lease.as_ref().and_then(|lease| lease.renew().err()).unwrap_or(error)
    }

    fn send(&mut self, closes: bool) -> io::Result<()> {
        let mut file = self.file.take().ok_or_else(|| io::Error::other("an earlier write has failed"))?;
        let bytes = Bytes::from(std::mem::take(&mut self.buffer));
        let send = async move {
            file.write_bytes(bytes).await?;
            if !closes {
                return Ok(Some(file));
            }
            file.hsync().await?;
            file.close().await.map(|()| None)
        };
        self.file = wait(send).map_err(|error| self.explained(error))?;
        Ok(())
    }

    /// Makes its content durable.
    pub fn close(&mut self) -> io::Result<()> {
        self.send(true)
    }

    /// Makes a closed file appear.
    pub fn land(mut self) -> io::Result<()> {
        let staged = self.staged.as_deref().unwrap_or_default();
        let mut renamed = self.client.rename(staged, &self.target);
        if renamed.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            self.lease.as_ref().map_or(Ok(()), |lease| lease.renew())?;
            self.client.create_folder(parent(&self.target), true)?;
            renamed = self.client.rename(staged, &self.target);
        }
        renamed.map_err(|error| self.explained(error))?;
        self.staged = None;
        Ok(())
    }
}

impl Write for HdfsUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == SEND_BYTES {
            self.send(false)?;
        }
        let taken = bytes.len().min(SEND_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for HdfsUpload {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.close()?;
        self.land()
    }
}

impl Drop for HdfsUpload {
    fn drop(&mut self) {
        // What cannot be removed now goes at the next start.
        if let Some(staged) = &self.staged {
            _ = self.client.delete(staged);
        }
    }
}

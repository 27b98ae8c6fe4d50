//! Reading an object by ranges, and writing one in parts.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::multipart::PartId;
use object_store::{GetOptions, MultipartId, ObjectMeta, ObjectStoreExt, PutMode};

use super::client::BucketClient;
use crate::storage::runtime::Pending;
use crate::storage::scattered::read_scattered;
use crate::storage::{Object, Upload};

/// S3 takes 10,000 parts, of 5 MiB or more.
const PART_BYTES: usize = 8 << 20;
const PARTS_AT_ONCE: usize = 2;

fn head(client: &BucketClient, key: &str) -> io::Result<ObjectMeta> {
    client.start(key, |bucket, path| async move { bucket.head(&path).await })?.wait()
}

/// An object of which each read is a request.
pub struct RemoteFile {
    client: Arc<BucketClient>,
    key: String,
    size: u64,
    e_tag: Option<String>,
}

impl RemoteFile {
    /// Asks for the object's size and ETag. A later request fails if the object has been replaced.
    pub fn open(client: &Arc<BucketClient>, key: &str) -> io::Result<Self> {
        let ObjectMeta { size, e_tag, .. } = head(client, key)?;
        Ok(Self { e_tag, ..Self::sized(client, key.to_owned(), size) })
    }

    /// Asks nothing.
    pub fn sized(client: &Arc<BucketClient>, key: String, size: u64) -> Self {
        Self { client: client.clone(), key, size, e_tag: None }
    }

    fn request(&self, range: Range<u64>) -> io::Result<Pending<Bytes>> {
        let options = GetOptions::new().with_range(Some(range)).with_if_match(self.e_tag.clone());
        let get = move |bucket: Arc<dyn super::client::Bucket>, path| {
            let options = options.clone();
            async move { bucket.get_opts(&path, options).await?.bytes().await }
        };
        self.client.start(&self.key, get)
    }
}

impl Object for RemoteFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn version(&self) -> Option<String> {
        self.e_tag.clone()
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let length = range.end - range.start;
        let bytes = self.request(range)?.wait()?;
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    fn read_scattered(&self, ranges: &[Range<u64>], each: &mut dyn FnMut(usize, Bytes)) -> io::Result<()> {
        read_scattered(ranges, |range| self.request(range), each)
    }
}

/// A small file is one put. The object appears only when the upload is finished.
pub struct RemoteUpload {
    client: Arc<BucketClient>,
    key: String,
    buffer: Vec<u8>,
    id: Option<MultipartId>,
    sent: Vec<PartId>,
    sending: VecDeque<Pending<PartId>>,
    size: u64,
}

impl RemoteUpload {
    /// Sends nothing until there is more than one part, or the upload is finished.
    pub fn new(client: &Arc<BucketClient>, key: String) -> Self {
        Self {
            client: client.clone(),
            key,
            buffer: Vec::new(),
            id: None,
            sent: Vec::new(),
            sending: VecDeque::new(),
            size: 0,
        }
    }

    fn send_part(&mut self) -> io::Result<()> {
        let id = match self.id.clone() {
            Some(id) => id,
            None => self
                .id
                .insert(
                    self.client
                        .start(&self.key, |bucket, path| async move { bucket.create_multipart(&path).await })?
                        .wait()?,
                )
                .clone(),
        };
        self.wait_for_parts(PARTS_AT_ONCE - 1)?;
        let (number, part) = (self.sent.len() + self.sending.len(), Bytes::from(std::mem::take(&mut self.buffer)));
        self.sending.push_back(self.client.start(&self.key, move |bucket, path| {
            let (id, part) = (id.clone(), part.clone());
            async move { bucket.put_part(&path, &id, number, part.into()).await }
        })?);
        Ok(())
    }

    fn wait_for_parts(&mut self, left: usize) -> io::Result<()> {
        for part in self.sending.drain(..self.sending.len().saturating_sub(left)) {
            self.sent.push(part.wait()?);
        }
        Ok(())
    }
}

impl Write for RemoteUpload {
    /// Parts are of one size, as some stores demand.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == PART_BYTES {
            self.send_part()?;
        }
        let taken = bytes.len().min(PART_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        self.size += taken as u64;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for RemoteUpload {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        let Some(id) = self.id.clone() else {
            return self.client.put(&self.key, std::mem::take(&mut self.buffer).into(), PutMode::Overwrite).map(drop);
        };
        self.send_part()?;
        self.wait_for_parts(0)?;
        let parts = std::mem::take(&mut self.sent);
        let complete = self.client.start(&self.key, move |bucket, path| {
            let (id, parts) = (id.clone(), parts.clone());
            async move { bucket.complete_multipart(&path, &id, parts).await }
        });
        if let Err(error) = complete?.wait() {
            // An earlier try may have completed it, and each store has its own error for the next.
            if !head(&self.client, &self.key).is_ok_and(|found| found.size == self.size) {
                return Err(error);
            }
        }
        self.id = None;
        Ok(())
    }
}

impl Drop for RemoteUpload {
    fn drop(&mut self) {
        // Parts that stay are seen by no reader, and a bucket's lifecycle rule removes them.
        if let Some(id) = self.id.take() {
            _ = self.client.start(&self.key, move |bucket, path| {
                let id = id.clone();
                async move { bucket.abort_multipart(&path, &id).await }
            });
        }
    }
}

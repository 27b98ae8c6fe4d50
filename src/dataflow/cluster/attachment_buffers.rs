//! Keeps a channel's [attachments](super::attachment) until they are sent, and joins the frames of those that arrive.

use std::collections::HashMap;

use arrow::buffer::Buffer;
use serde::{Deserialize, Serialize};

/// What each frame of an attachment says of the whole.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AttachmentHeader {
    number: u64,
    bytes: usize,
}

/// One that has yet to be sent.
pub struct Attachment {
    pub header: AttachmentHeader,
    pieces: Vec<Buffer>,
}

impl Attachment {
    /// The pieces of each frame, which have no more than `most_bytes` together.
    pub fn frames(&self, most_bytes: usize) -> impl Iterator<Item = Vec<&[u8]>> {
        let mut pieces = self.pieces.iter().flat_map(move |piece| piece.chunks(most_bytes)).peekable();
        std::iter::from_fn(move || {
            let (mut frame, mut length) = (Vec::new(), 0);
            while let Some(piece) = pieces.next_if(|piece| length + piece.len() <= most_bytes) {
                frame.push(piece);
                length += piece.len();
            }
            (length > 0).then_some(frame)
        })
    }
}

/// Those of one end of a channel.
#[derive(Default)]
pub struct Attachments {
    last_number: u64,
    unsent: Vec<Attachment>,
    received: HashMap<u64, Vec<u8>>,
}

impl Attachments {
    /// Keeps one for sending, and returns its number.
    pub fn add(&mut self, pieces: Vec<Buffer>) -> u64 {
        self.last_number += 1;
        let header = AttachmentHeader { number: self.last_number, bytes: pieces.iter().map(Buffer::len).sum() };
        self.unsent.push(Attachment { header, pieces });
        self.last_number
    }

    /// Those that were added since the last call.
    pub fn take_unsent(&mut self) -> Vec<Attachment> {
        std::mem::take(&mut self.unsent)
    }

    /// What has arrived of one so far, with room for the rest. It goes back by [`Self::put_received`].
    pub fn take_received(&mut self, header: AttachmentHeader) -> Vec<u8> {
        self.received.remove(&header.number).unwrap_or_else(|| Vec::with_capacity(header.bytes))
    }

    /// Keeps what has arrived of one.
    pub fn put_received(&mut self, header: AttachmentHeader, bytes: Vec<u8>) {
        self.received.insert(header.number, bytes);
    }

    /// Takes out one that has arrived whole.
    pub fn detach(&mut self, number: u64) -> Option<Buffer> {
        self.received.remove(&number).map(Buffer::from_vec)
    }
}

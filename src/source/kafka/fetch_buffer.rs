//! Lets the messages of a chunk stay in the buffer into which librdkafka has received or decompressed them.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use super::queues::{Message, Polled};

/// Where a message's key and value lie, if it has them.
pub type Spans = [Option<Range<u32>>; 2];

/// A stretch of one buffer. It also has what lies between its messages.
pub struct BufferSlice {
    buffer: *const c_void,
    start: *const u8,
    length: usize,
    /// Has one of its messages, which keeps the whole buffer alive.
    _polled: Arc<Polled>,
}

// SAFETY: nothing writes to a buffer once it has given a message.
unsafe impl Send for BufferSlice {}

/// What tells the buffer of a message from all other live ones.
///
/// No function of librdkafka gives this. It stands just before the message, in `rko_u.fetch` of `rdkafka_op.h`, so
/// `Cargo.toml` names the exact version of that library.
fn buffer_of(message: &Message) -> *const c_void {
    // SAFETY: a fetched message is the second member of a struct whose first is that pointer.
    unsafe { message.native().cast::<*const c_void>().sub(1).read() }
}

impl BufferSlice {
    /// An empty one, which starts where the message does. `None` if that has no bytes.
    pub fn before(message: &Message) -> Option<Self> {
        let first = [message.key, message.value].into_iter().flatten().find(|part| !part.is_empty())?;
        Some(Self { buffer: buffer_of(message), start: first.as_ptr(), length: 0, _polled: message.polled().clone() })
    }

    /// Grows to the end of a message. `None` unless that comes later in the same buffer.
    #[inline]
    pub fn extend_over(&mut self, message: &Message) -> Option<Spans> {
        // An empty key or value points elsewhere.
        let parts = [message.key, message.value];
        let is_earlier = |part: &&[u8]| !part.is_empty() && part.as_ptr().addr() < self.start.addr() + self.length;
        if buffer_of(message) != self.buffer || parts.iter().flatten().any(is_earlier) {
            return None;
        }
        let mut add = |part: &[u8]| {
            let start = if part.is_empty() { self.length } else { part.as_ptr().addr() - self.start.addr() };
            self.length = start + part.len();
            start as u32..self.length as u32
        };
        Some([message.key.map(&mut add), message.value.map(&mut add)])
    }
}

impl AsRef<[u8]> for BufferSlice {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: both ends are in one live buffer, whose messages librdkafka keeps in one allocation.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

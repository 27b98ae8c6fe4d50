//! The one connection between two processes. It carries their control messages, and the channels of every worker pool.
//!
//! So the beats that show a process to be alive vouch for all its channels, and the number of sockets does not grow
//! with the pipeline. Receiving never waits for a channel's reader: a sender stops by itself once [`WINDOW`] of its
//! bytes are unread. Attachments do not count for that: [credits](super::credits) limit them.

use std::collections::{HashMap, VecDeque};
use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::buffer::Buffer;
use bytes::{Buf, Bytes};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use timely::communication::allocator::zero_copy::stream::Stream;

use super::ControlMessage;
use super::attachment_buffers::{AttachmentHeader, Attachments};
use super::tls::{TlsReader, TlsWriter};
use crate::dataflow::wire;

/// How many bytes of one channel may be on their way, or waiting for its reader.
const WINDOW: usize = 2 << 20;
/// Longer writes are split, so that beats and other channels get their turn.
const MAX_FRAME: usize = 256 << 10;

/// Both processes open a channel by the same id, in either order.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ChannelId {
    /// For the workers of this timely instance.
    Timely(u128),
    /// For the orders of its leader, and the reports to it.
    Orders(u128),
}

#[derive(Serialize, Deserialize)]
enum Frame {
    Control(ControlMessage),
    /// So many bytes follow.
    Data(ChannelId, usize),
    /// So many bytes follow, which are the next of an attachment.
    Attachment(ChannelId, AttachmentHeader, usize),
    /// So many bytes were read, and as many more may be sent.
    Credit(ChannelId, usize),
    /// No more data follows.
    End(ChannelId),
}

/// One process's end of the connection.
pub struct PeerConnection {
    socket: Mutex<TlsWriter>,
    /// Of all channels.
    pub bytes_sent: AtomicU64,
    /// A channel is here until it is closed in this process and the other has ended it.
    channels: Mutex<HashMap<ChannelId, Arc<Shared>>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<ChannelState>,
    changed: Condvar,
}

#[derive(Default)]
struct ChannelState {
    /// None is empty.
    received: VecDeque<Bytes>,
    /// Read here, and not yet given back as credit.
    read_bytes: usize,
    /// Sent from here, and not yet given back.
    sent_bytes: usize,
    attachments: Attachments,
    has_received_end: bool,
    has_sent_end: bool,
    is_closed: bool,
}

impl PeerConnection {
    /// The handshake on `socket` must be done. Its other direction is for [`Self::receive`].
    pub fn new(socket: TlsWriter) -> Arc<Self> {
        Arc::new(Self { socket: Mutex::new(socket), bytes_sent: AtomicU64::new(0), channels: Mutex::default() })
    }

    /// Blocks until the socket has taken the message.
    pub(super) fn send(&self, message: ControlMessage) -> io::Result<()> {
        self.send_frame(&Frame::Control(message), &[])
    }

    fn send_frame(&self, frame: &Frame, data: &[&[u8]]) -> io::Result<()> {
        let mut header = Vec::new();
        wire::send(&mut header, frame)?;
        let mut pieces: Vec<_> = [&header[..]].iter().chain(data).map(|piece| IoSlice::new(piece)).collect();
        self.bytes_sent.fetch_add(data.iter().map(|piece| piece.len() as u64).sum(), Ordering::Relaxed);
        let (mut socket, mut unwritten) = (self.socket.lock(), &mut pieces[..]);
        while !unwritten.is_empty() {
            let written = socket.write_vectored(unwritten)?;
            IoSlice::advance_slices(&mut unwritten, written);
        }
        socket.flush()
    }

    /// Reads up to the next control message, and hands what comes before it to its channels.
    pub(super) fn receive(&self, reader: &mut TlsReader) -> io::Result<ControlMessage> {
        loop {
            match wire::receive(reader)? {
                Frame::Control(message) => return Ok(message),
                Frame::Data(id, length) => {
                    let mut data = Vec::with_capacity(length);
                    reader.append_to(&mut data, length)?;
                    self.shared(id).update(|state| state.received.push_back(data.into()));
                }
                Frame::Attachment(id, header, length) => {
                    let shared = self.shared(id);
                    let mut received = shared.state.lock().attachments.take_received(header);
                    reader.append_to(&mut received, length)?;
                    shared.state.lock().attachments.put_received(header, received);
                }
                Frame::Credit(id, bytes) => {
                    let open = self.channels.lock().get(&id).cloned();
                    if let Some(shared) = open {
                        shared.update(|state| state.sent_bytes -= bytes);
                    }
                }
                Frame::End(id) => self.end(id, |state| state.has_received_end = true),
            }
        }
    }

    /// The other process opens the same `id`, once.
    pub fn open(self: &Arc<Self>, id: ChannelId) -> Channel {
        Channel(Arc::new(OpenChannel { id, connection: self.clone(), shared: self.shared(id) }))
    }

    fn shared(&self, id: ChannelId) -> Arc<Shared> {
        self.channels.lock().entry(id).or_default().clone()
    }

    /// Notes that one side is done with a channel, and forgets it if both are.
    fn end(&self, id: ChannelId, note: impl FnOnce(&mut ChannelState)) {
        let is_over = self.shared(id).update(|state| {
            note(state);
            state.is_closed && state.has_received_end
        });
        if is_over {
            self.channels.lock().remove(&id);
        }
    }
}

impl Shared {
    fn update<T>(&self, change: impl FnOnce(&mut ChannelState) -> T) -> T {
        let outcome = change(&mut self.state.lock());
        self.changed.notify_all();
        outcome
    }
}

/// A stream of bytes to and from another process. One thread may read it while another writes to a clone.
#[derive(Clone)]
pub struct Channel(Arc<OpenChannel>);

struct OpenChannel {
    id: ChannelId,
    connection: Arc<PeerConnection>,
    shared: Arc<Shared>,
}

impl Channel {
    /// Has these bytes arrive before anything that is written from now on, which one thread must do. They are not
    /// copied. Returns their number.
    pub fn attach(&self, pieces: Vec<Buffer>) -> u64 {
        self.0.shared.state.lock().attachments.add(pieces)
    }

    /// Takes an attachment out, in one piece. Something that was written after it must have been read.
    pub fn detach(&self, number: u64) -> Option<Buffer> {
        self.0.shared.state.lock().attachments.detach(number)
    }
}

impl OpenChannel {
    fn send_end(&self) -> io::Result<()> {
        let has_sent = std::mem::replace(&mut self.shared.state.lock().has_sent_end, true);
        if has_sent { Ok(()) } else { self.connection.send_frame(&Frame::End(self.id), &[]) }
    }
}

impl Drop for OpenChannel {
    fn drop(&mut self) {
        // A broken connection shows where it is read.
        _ = self.send_end();
        self.connection.end(self.id, |state| state.is_closed = true);
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let OpenChannel { id, connection, shared } = &*self.0;
        let mut state = shared.state.lock();
        shared.changed.wait_while(&mut state, |state| state.received.is_empty() && !state.has_received_end);
        let Some(first) = state.received.front_mut() else { return Ok(0) };
        let length = first.len().min(buffer.len());
        first.copy_to_slice(&mut buffer[..length]);
        state.received.pop_front_if(|first| first.is_empty());
        state.read_bytes += length;
        if state.read_bytes >= WINDOW / 4 {
            let credit = Frame::Credit(*id, std::mem::take(&mut state.read_bytes));
            drop(state);
            // What has arrived stays readable after the other process has ended.
            _ = connection.send_frame(&credit, &[]);
        }
        Ok(length)
    }
}

impl Write for Channel {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let OpenChannel { id, connection, shared } = &*self.0;
        if data.is_empty() {
            return Ok(0);
        }
        let mut state = shared.state.lock();
        shared.changed.wait_while(&mut state, |state| state.sent_bytes >= WINDOW);
        let length = data.len().min(MAX_FRAME).min(WINDOW - state.sent_bytes);
        state.sent_bytes += length;
        let attachments = state.attachments.take_unsent();
        drop(state);
        for attachment in &attachments {
            for data in attachment.frames(MAX_FRAME) {
                let frame = Frame::Attachment(*id, attachment.header, data.iter().map(|piece| piece.len()).sum());
                connection.send_frame(&frame, &data)?;
            }
        }
        connection.send_frame(&Frame::Data(*id, length), &[&data[..length]])?;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Channel {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(self.clone())
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        if nonblocking { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
    }

    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        self.0.send_end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dataflow::cluster::tls;

    fn connected() -> [Arc<PeerConnection>; 2] {
        tls::tests::connected().map(|stream| {
            let connection = PeerConnection::new(stream.writer);
            let (own, mut reader) = (connection.clone(), stream.reader);
            std::thread::spawn(move || own.receive(&mut reader).is_ok());
            connection
        })
    }

    #[test]
    fn a_channel_that_nobody_reads_holds_up_only_its_own_sender() {
        let [near, far] = connected();
        let [unread, other] = [1, 2].map(ChannelId::Timely);
        let data: Vec<u8> = (0..3 * WINDOW).map(|at| (at % 251) as u8).collect();
        let mut sender = near.open(unread);
        sender.write_all(&data[..WINDOW]).unwrap();

        near.open(other).write_all(b"passes").unwrap();
        assert_eq!(io::read_to_string(far.open(other)).unwrap(), "passes");

        let mut received = Vec::new();
        std::thread::scope(|scope| {
            let rest = &data[WINDOW..];
            scope.spawn(move || sender.write_all(rest).unwrap());
            far.open(unread).read_to_end(&mut received).unwrap();
        });
        assert!(received == data);
        assert!(far.channels.lock().is_empty());
    }

    #[test]
    fn attachments_have_arrived_whole_before_what_is_written_after_them() {
        let [mut near, mut far] = connected().map(|connection| connection.open(ChannelId::Timely(1)));
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10 {
            let mut attach = |count: usize| {
                let mut piece = |length| std::iter::repeat_with(|| rng.u8(..)).take(length).collect::<Vec<_>>();
                let lengths = [9, 0, MAX_FRAME, 1, 2 * MAX_FRAME + 1, MAX_FRAME - 1];
                let mut pieces: Vec<_> = lengths[..count].iter().map(|length| piece(*length)).collect();
                rng.shuffle(&mut pieces);
                (pieces.concat(), near.attach(pieces.into_iter().map(Buffer::from_vec).collect()))
            };
            let attached = [6, 1, 4].map(&mut attach);
            near.write_all(b"!").unwrap();
            far.read_exact(&mut [0]).unwrap();
            for (bytes, number) in attached.into_iter().rev() {
                assert!(far.detach(number).unwrap()[..] == bytes);
                assert!(far.detach(number).is_none());
            }
        }
    }
}

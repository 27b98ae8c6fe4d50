//! Messages between processes, as bincode with Arrow IPC inside. Both sides are one build, and nothing is stored so.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::sync::mpsc::{Sender, channel};

use serde::Serialize;
use serde::de::DeserializeOwned;
use timely::communication::allocator::zero_copy::stream::Stream;

use super::cluster::{Channel, break_up};
use crate::base::error::{Error, Result};

/// What an operator sends. By default it never leaves its process.
pub trait WireMessage: Sized + Send + 'static {
    fn encode(&self) -> Result<Vec<u8>> {
        Err(Error::internal("a message cannot leave its process"))
    }

    fn decode(_bytes: &[u8]) -> Result<Self> {
        Err(Error::internal("a message came that cannot leave its process"))
    }
}

/// Lets a type travel as serde has it, or as what the closure makes of it.
macro_rules! message {
    ($type:ty) => {
        $crate::dataflow::wire::message!($type, |message: &$type| $crate::dataflow::wire::encode(message));
    };
    ($type:ty, $encode:expr) => {
        impl $crate::dataflow::wire::WireMessage for $type {
            fn encode(&self) -> $crate::base::error::Result<Vec<u8>> {
                ($encode)(self)
            }

            fn decode(bytes: &[u8]) -> $crate::base::error::Result<Self> {
                $crate::dataflow::wire::decode(bytes)
            }
        }
    };
}
pub(crate) use message;

/// The value as bincode.
pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    // `bincode::serialize` goes over the value twice.
    let mut bytes = Vec::new();
    bincode::serialize_into(&mut bytes, value).map_err(Error::internal).map(|()| bytes)
}

/// Reads what [`encode`] has made. Bytes that do not fit are an internal error.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    bincode::deserialize(bytes).map_err(Error::internal)
}

/// Writes the value as bincode, after its length in 8 bytes.
pub fn send(stream: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let bytes = encode(value).map_err(io::Error::other)?;
    stream.write_all(&[&(bytes.len() as u64).to_le_bytes()[..], &bytes].concat())
}

/// Blocks until it has read one value that [`send`] has written.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    stream.read_exact(&mut length)?;
    if stream.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)? as u64 != u64::from_le_bytes(length) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    decode(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// The loss of the other process is left to the cluster to find.
fn check_intact(error: io::Error) {
    if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other) {
        break_up(error)
    }
}

/// A queue whose messages a thread sends over `stream`, which it ends when the last sender is dropped.
pub fn sender<T: Serialize + Send + 'static>(mut stream: Channel) -> Sender<T> {
    let (sender, outgoing) = channel();
    std::thread::spawn(move || {
        outgoing.into_iter().try_for_each(|message| send(&mut stream, &message)).unwrap_or_else(check_intact);
        _ = stream.shutdown(Shutdown::Write);
    });
    sender
}

/// The messages that come over `stream`, until its other side ends it.
pub fn messages<T: DeserializeOwned>(stream: Channel) -> impl Iterator<Item = T> {
    let mut reader = BufReader::new(stream);
    std::iter::from_fn(move || receive(&mut reader).map_err(check_intact).ok())
}

//! For `#[serde(with)]`: sends a batch of a worker's message beside timely's stream, which has only its number.
//!
//! Timely would copy the batch twice on either side. Here its own buffers are encrypted, and it is used where it arrives.

use std::cell::{Cell, OnceCell};

use arrow::array::RecordBatch;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Channel;
use crate::base::encoding::batch::{from_ipc, to_ipc};

/// How the workers of one timely instance reach those of the other processes.
#[derive(Clone)]
pub struct PoolChannels {
    /// By rank. `None` for this process.
    pub channels: Vec<Option<Channel>>,
    pub rank: usize,
    /// In each process.
    pub workers: usize,
}

thread_local! {
    static POOL: OnceCell<PoolChannels> = const { OnceCell::new() };
    /// The worker that the message which is being encoded is for.
    static RECEIVER: Cell<usize> = const { Cell::new(0) };
}

const NO_CHANNEL: &str = "a batch has no channel between its processes";

impl PoolChannels {
    /// For the worker that calls it.
    pub fn use_on_this_thread(&self) {
        POOL.with(|pool| _ = pool.set(self.clone()));
    }
}

/// The message that this thread encodes next is for `worker`.
pub fn address_to(worker: usize) {
    RECEIVER.set(worker);
}

/// Attaches the batch to the receiver's channel, and writes where to find it.
pub fn serialize<S: Serializer>(rows: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
    let pieces = to_ipc(rows).map_err(serde::ser::Error::custom)?;
    let attach = |pool: &PoolChannels| {
        let channel = pool.channels.get(RECEIVER.get() / pool.workers)?.as_ref()?;
        Some((pool.rank, channel.attach(pieces)))
    };
    let place = POOL.with(|pool| pool.get().and_then(attach));
    place.ok_or_else(|| serde::ser::Error::custom(NO_CHANNEL))?.serialize(serializer)
}

/// Takes the batch from the sender's channel.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBatch, D::Error> {
    let (rank, number) = <(usize, u64)>::deserialize(deserializer)?;
    let stream = POOL.with(|pool| pool.get()?.channels.get(rank)?.as_ref()?.detach(number));
    from_ipc(stream.ok_or_else(|| serde::de::Error::custom(NO_CHANNEL))?).map_err(serde::de::Error::custom)
}

//! In a cluster, other processes fetch and decode some of a source's partitions.
//!
//! They keep the messages, and tell the leader only how far each batch goes. The leader's reader gives those batches out
//! as chunks, so it alone has the position. Invariant: another process judges nothing. If anything is amiss it gives
//! its partitions back, and the leader reads them from the position on.

mod assignments;
mod fetcher;
mod split_reader;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(super) use self::assignments::{Assignments, RemoteBatch};
pub(super) use self::split_reader::KafkaSplitReader;
use super::batch::{MessageBatch, SchemaIds};
use super::offsets::PartitionOffset;
use super::partition::FetchedPartition;
use crate::base::encoding::json;
use crate::source::Limit;

/// Names messages that another process has fetched.
#[derive(Clone, Serialize, Deserialize)]
pub struct HeldBatch {
    /// That process, counted from the leader.
    pub rank: usize,
    pub(super) number: u64,
    pub(super) topic: String,
    pub(super) generation: u32,
}

/// A partition, from where it is fetched and up to where. The leader's first message is a list of these.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PartitionSplit {
    pub topic: String,
    pub partition: usize,
    #[serde(with = "json")]
    pub offset: PartitionOffset,
    pub fetched: FetchedPartition,
    pub end: i64,
}

/// From the leader. A batch goes by its number.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Allows one more [`Report::Progress`].
    Fetch(Limit),
    /// The leader must decode this batch itself.
    Send(u64),
    Release(u64),
    StopFetching,
}

/// To the leader.
#[derive(Serialize, Deserialize)]
enum Report {
    Progress(Progress),
    /// What [`Order::Send`] has asked for.
    Messages(Option<MessageBatch>),
    /// It fetches no more: its partitions are at their ends, or it gives them back for this reason.
    Ended(Result<(), String>),
}

/// How far some partitions of one topic have come.
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    pub topic: String,
    pub partitions: Vec<PartitionProgress>,
    /// `None` if they have passed only offsets without a message.
    pub batch: Option<BatchSummary>,
}

/// How far one of them has.
#[derive(Serialize, Deserialize)]
pub(super) struct PartitionProgress {
    pub partition: usize,
    #[serde(with = "json")]
    pub offset: PartitionOffset,
    /// The first offsets on the way that held no message. If those are harmless, so are all later ones.
    pub missing: Option<Range<i64>>,
}

/// What the leader must know of a batch to give it out.
#[derive(Serialize, Deserialize)]
pub(super) struct BatchSummary {
    pub number: u64,
    pub records: usize,
    pub bytes: usize,
    /// Empty without a schema registry.
    pub schema_ids: SchemaIds,
}

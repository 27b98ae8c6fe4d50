//! How a process of a cluster gets the records of a chunk whose source another process leads.

use serde::{Deserialize, Serialize};

use super::Parts;
use super::database::LoadSplit;
use super::files::{FileRange, UnreadRange};
use super::kafka::HeldBatch;
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::Channel;

/// Where a chunk's records are.
#[derive(Clone, Serialize, Deserialize)]
pub enum Split {
    File(FileRange),
    Kafka(HeldBatch),
    Load(Box<LoadSplit>),
}

impl Split {
    /// Whether the leader would have to wait for storage or another process, to decode the records itself.
    pub fn blocks_leader(&self) -> bool {
        match self {
            Self::File(range) => !range.has_been_read(),
            Self::Kafka(_) => true,
            Self::Load(_) => false,
        }
    }

    /// Set if it is text of a file that the leader has not read.
    pub fn unread(&self) -> Option<&UnreadRange> {
        if let Self::File(range) = self { range.unread() } else { None }
    }

    /// The number of the one source table that the records are of.
    pub fn source_table(&self) -> usize {
        if let Self::Load(rows) = self { rows.source_table } else { 0 }
    }

    /// The one process that has the records, counted from the leader. `None` if any process can read them.
    pub fn holder(&self) -> Option<usize> {
        match self {
            Self::File(_) | Self::Load(_) => None,
            Self::Kafka(batch) => Some(batch.rank),
        }
    }
}

/// Reads one source for its leader. Its methods block.
pub trait SplitReader: Send + Sync {
    /// Reads and decodes a split. It fails unless it finds what the leader has dealt out.
    fn read(&self, split: &Split) -> Result<Parts>;

    /// Fetches the partitions that the leader assigns over this channel, until that ends.
    fn fetch_for(&self, _leader: Channel) {}

    /// Ends all fetching, so that no client's thread runs while the process exits.
    fn close(&self) {}
}

/// Why a process declines a split of a source that it has planned otherwise.
pub fn other_source() -> Error {
    Error::Changed("its source is another here".into())
}

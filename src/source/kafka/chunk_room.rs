//! How many messages to poll for, so that a chunk ends near its limit.

use crate::source::Limit;

/// So many messages are taken from the client at once, which stay in the processor's cache until they are destroyed.
const BATCH_MESSAGES: usize = 256;

/// What a chunk has been given so far.
pub struct ChunkRoom {
    limit: Limit,
    records: usize,
    bytes: usize,
}

impl ChunkRoom {
    /// That of an empty chunk.
    pub fn new(limit: Limit) -> Self {
        Self { limit, records: 0, bytes: 0 }
    }

    /// It goes by the size of the messages so far, and at most doubles their number. `None` once the chunk is full.
    pub fn messages(&self) -> Option<usize> {
        let records = self.limit.records.checked_sub(self.records).filter(|left| *left > 0)?;
        let bytes = self.limit.bytes.checked_sub(self.bytes).filter(|left| *left > 0)?;
        let fitting = bytes.div_ceil((self.bytes / self.records.max(1)).max(1));
        Some(fitting.min(records).min(self.records.clamp(1, BATCH_MESSAGES)))
    }

    /// Counts the messages of a poll, and their bytes.
    pub fn fill(&mut self, records: usize, bytes: usize) {
        self.records += records;
        self.bytes += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_ends_with_the_message_that_reaches_a_limit() {
        let limit = Limit { bytes: 100_000, records: 5000 };
        for (message_bytes, expected) in [(0, 5000), (10, 5000), (33, 3031), (60_000, 2), (1_000_000, 1)] {
            let mut room = ChunkRoom::new(limit);
            while let Some(most) = room.messages() {
                room.fill(most, most * message_bytes);
            }
            assert_eq!(room.records, expected, "messages of {message_bytes} bytes");
        }
    }
}

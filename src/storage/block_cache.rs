//! Spares a file on a server most of its small reads.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use parking_lot::Mutex;

use super::Object;

/// Parquet is read a page at a time from each column in turn, so the blocks that are kept hold a row group.
const BLOCK_BYTES: u64 = 1 << 20;
const KEPT_BLOCKS: usize = 40;
/// A read that goes on where the last one ended fetches twice as many blocks, up to this.
const MOST_AHEAD: u64 = 8;

/// A file with its most recently used blocks.
pub struct BlockCache<F> {
    file: F,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// By number, the one that was used last at the back.
    blocks: VecDeque<(u64, Bytes)>,
    last_fetched: Range<u64>,
}

impl<F: Object> BlockCache<F> {
    /// It has no block yet.
    pub fn new(file: F) -> Self {
        Self { file, cache: Mutex::default() }
    }

    fn block(&self, number: u64) -> io::Result<Bytes> {
        let Cache { blocks, last_fetched } = &mut *self.cache.lock();
        if let Some(known) = blocks.iter().position(|(other, _)| *other == number).and_then(|at| blocks.remove(at)) {
            blocks.push_back(known.clone());
            return Ok(known.1);
        }
        let count = if last_fetched.end == number {
            (2 * (last_fetched.end - last_fetched.start)).clamp(1, MOST_AHEAD)
        } else {
            1
        };
        let bytes = self.file.read(number * BLOCK_BYTES..self.file.size().min((number + count) * BLOCK_BYTES))?;
        *last_fetched = number..number + count;
        let fetched = (number..).zip(bytes.chunks(BLOCK_BYTES as usize).map(|block| bytes.slice_ref(block)));
        blocks.extend(fetched);
        blocks.drain(..blocks.len().saturating_sub(KEPT_BLOCKS));
        Ok(bytes.slice(..bytes.len().min(BLOCK_BYTES as usize)))
    }
}

impl<F: Object> Object for BlockCache<F> {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn version(&self) -> Option<String> {
        self.file.version()
    }

    fn read_scattered(&self, ranges: &[Range<u64>], each: &mut dyn FnMut(usize, Bytes)) -> io::Result<()> {
        self.file.read_scattered(ranges, each)
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.end - range.start > 4 * BLOCK_BYTES {
            return self.file.read(range);
        }
        let (mut whole, mut at) = (Vec::with_capacity((range.end - range.start) as usize), range.start);
        while at < range.end {
            let (block, start) = (self.block(at / BLOCK_BYTES)?, (at % BLOCK_BYTES) as usize);
            let part = &block[start..block.len().min(start + (range.end - at) as usize)];
            whole.extend_from_slice(part);
            at += part.len() as u64;
        }
        Ok(whole.into())
    }
}

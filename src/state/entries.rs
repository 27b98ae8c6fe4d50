//! An entry is a hash, a key and a value. Entries sort by hash and then by key, and a worker owns a range of hashes.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

/// The hash of a key. It is stored, so it must never change.
#[inline]
pub fn stable_hash(key: &[u8]) -> u64 {
    XxHash64::oneshot(0, key)
}

/// Which of so many workers owns a hash.
#[inline]
pub fn owner_of(hash: u64, workers: usize) -> usize {
    (((hash >> 32) * workers as u64) >> 32) as usize
}

/// The hashes from `first` to `last`, with both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HashRange {
    pub first: u64,
    pub last: u64,
}

impl HashRange {
    /// Every hash.
    pub const ALL: Self = Self { first: 0, last: u64::MAX };

    /// Those whose [owner](owner_of) this worker is.
    pub fn of_worker(worker: usize, workers: usize) -> Self {
        let start = |worker: usize| ((worker as u64) << 32).div_ceil(workers as u64) << 32;
        Self { first: start(worker), last: start(worker + 1).wrapping_sub(1) }
    }

    #[inline]
    pub(super) fn contains(self, hash: u64) -> bool {
        self.first <= hash && hash <= self.last
    }

    pub(super) fn intersect(self, other: Self) -> Option<Self> {
        let (first, last) = (self.first.max(other.first), self.last.min(other.last));
        (first <= last).then_some(Self { first, last })
    }

    pub(super) fn width(self) -> f64 {
        (self.last - self.first) as f64 + 1.0
    }
}

/// Appends a length, seven bits to a byte.
#[inline]
pub fn put_length(bytes: &mut Vec<u8>, mut length: usize) {
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
}

/// Reads what [`put_length`] has written at `at`, and moves that past it.
#[inline]
pub fn take_length(bytes: &[u8], at: &mut usize) -> usize {
    let (mut length, mut shift) = (0, 0);
    loop {
        let byte = bytes[*at];
        *at += 1;
        length |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return length;
        }
        shift += 7;
    }
}

/// Where an entry's key and value are in the bytes that hold it. The next entry begins where the value ends.
#[derive(Clone, Default)]
pub(super) struct EntryBounds {
    pub hash: u64,
    pub key: Range<usize>,
    pub value: Range<usize>,
}

impl EntryBounds {
    #[inline]
    pub fn at(bytes: &[u8], mut at: usize) -> Self {
        let hash = bytes[at..].first_chunk().map_or(0, |hash| u64::from_le_bytes(*hash));
        at += size_of::<u64>();
        let key_length = take_length(bytes, &mut at);
        let value_length = take_length(bytes, &mut at);
        let key_end = at + key_length;
        Self { hash, key: at..key_end, value: key_end..key_end + value_length }
    }
}

/// Entries end to end, in the order in which they were pushed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Entries {
    pub(super) bytes: Vec<u8>,
    pub(super) count: usize,
}

impl Entries {
    /// It has room for so many bytes.
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), count: 0 }
    }

    /// Gives its spare room up, if that is much.
    pub fn shrink(&mut self) {
        if self.bytes.capacity() > self.bytes.len() / 2 * 3 {
            self.bytes.shrink_to_fit();
        }
    }

    /// Adds an entry, whose key and value are the given parts one after the other.
    #[inline]
    pub fn push(&mut self, hash: u64, key: &[&[u8]], value: &[&[u8]]) {
        self.bytes.extend_from_slice(&hash.to_le_bytes());
        for parts in [key, value] {
            put_length(&mut self.bytes, parts.iter().map(|part| part.len()).sum());
        }
        for part in key.iter().chain(value) {
            self.bytes.extend_from_slice(part);
        }
        self.count += 1;
    }

    /// Their size.
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }
}

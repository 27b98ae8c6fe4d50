//! State that has any number of rows for a key: the sides of a join, and the partitions of a top-N.
//!
//! An entry has the hash of its group's key. Its own key is the length of that key, that key, and the row. Its value is
//! the row's number of copies.

use super::stateful::Router;
use crate::base::error::Result;
use crate::state::{Difference, Merge, RunSlice, Scan, put_length, stable_hash, take_length};

/// Makes entries of rows.
#[derive(Default)]
pub struct MemberEncoder {
    length: Vec<u8>,
    copies: Vec<u8>,
}

impl MemberEncoder {
    /// Adds so many copies of a row, which comes in two parts, to the group `key`.
    #[inline]
    pub fn push(&mut self, router: &mut Router, key: &[u8], [first, second]: [&[u8]; 2], diff: i64) -> Result<()> {
        self.length.clear();
        put_length(&mut self.length, key.len());
        diff.encode(&mut self.copies)?;
        let hash = stable_hash(key);
        router.owner(hash).push(hash, &[&self.length, key, first, second], &[&self.copies]);
        Ok(())
    }
}

/// One group's key.
#[derive(Default)]
pub struct GroupKey {
    hash: u64,
    /// With its length, as its entries begin.
    prefix: Vec<u8>,
    start: usize,
}

impl GroupKey {
    /// In Arrow's row format.
    pub fn bytes(&self) -> &[u8] {
        &self.prefix[self.start..]
    }
}

/// The groups that some runs have rows of, in order.
pub struct ChangedGroups {
    scan: Scan,
    /// The one that it has come to.
    pub key: GroupKey,
}

impl ChangedGroups {
    /// It is before the first.
    pub fn new<'a>(runs: impl IntoIterator<Item = &'a RunSlice>) -> Result<Self> {
        Ok(Self { scan: Scan::new(runs, Merge::LastWins).rewind()?, key: GroupKey::default() })
    }

    /// Goes to the next group, and says whether there is one.
    pub fn advance(&mut self) -> Result<bool> {
        let Self { scan, key } = self;
        while scan.advance()? {
            if key.prefix.is_empty() || scan.hash != key.hash || !scan.key.starts_with(&key.prefix) {
                (key.hash, key.start) = (scan.hash, 0);
                let length = take_length(&scan.key, &mut key.start);
                scan.key[..key.start + length].clone_into(&mut key.prefix);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Reads the rows of one group at a time, in order.
pub struct Members(pub Scan);

impl Members {
    /// Goes to the start of a group.
    #[inline]
    pub fn open(&mut self, key: &GroupKey) -> Result<()> {
        self.0.seek(key.hash)
    }

    /// The next row of the group that is open, with its number of copies.
    #[inline]
    pub fn next(&mut self, key: &GroupKey) -> Result<Option<(&[u8], i64)>> {
        while self.0.advance()? {
            if self.0.key.starts_with(&key.prefix) {
                return Ok(Some((&self.0.key[key.prefix.len()..], i64::decode(&self.0.value)?)));
            }
        }
        Ok(None)
    }

    /// Whether a group has any row.
    pub fn has_any(&mut self, key: &GroupKey) -> Result<bool> {
        self.open(key)?;
        Ok(self.next(key)?.is_some())
    }
}

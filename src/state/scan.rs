//! Reads several runs as one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::cursor::Cursor;
use super::merge::Merge;
use super::run::RunSlice;
use super::store::StateStats;
use crate::base::error::Result;

/// The merged entries of some runs, in order. It gives none before [`Self::rewind`] or [`Self::seek`]. It blocks.
pub struct Scan {
    /// The oldest first.
    pub(super) cursors: Vec<Cursor>,
    merge: Merge,
    /// The hash and the number of each cursor that has entries left, as a binary heap.
    heap: Vec<(u64, usize)>,
    last_hash: u64,
    /// Of the entry that it has come to.
    pub hash: u64,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    lookups: u64,
    stats: Option<Arc<StateStats>>,
    /// Counts the keys that it has passed over because they are gone.
    pub(super) skipped: Arc<AtomicU64>,
}

impl Scan {
    /// The oldest run comes first.
    pub fn new<'a>(runs: impl IntoIterator<Item = &'a RunSlice>, merge: Merge) -> Self {
        let mut runs = runs.into_iter().peekable();
        Self {
            stats: runs.peek().map(|slice| slice.run.store.stats.clone()),
            cursors: runs.cloned().map(Cursor::new).collect(),
            merge,
            heap: Vec::new(),
            last_hash: 0,
            hash: 0,
            key: Vec::new(),
            value: Vec::new(),
            lookups: 0,
            skipped: Arc::default(),
        }
    }

    /// Has it give all entries.
    pub fn rewind(mut self) -> Result<Self> {
        self.start(u64::MAX, Cursor::rewind).map(|()| self)
    }

    /// Has it give the entries with this hash.
    #[inline]
    pub fn seek(&mut self, hash: u64) -> Result<()> {
        self.lookups += 1;
        self.start(hash, |cursor| cursor.seek(hash))
    }

    #[inline]
    fn start(&mut self, last_hash: u64, place: impl Fn(&mut Cursor) -> Result<bool>) -> Result<()> {
        self.last_hash = last_hash;
        self.heap.clear();
        for (number, cursor) in self.cursors.iter_mut().enumerate() {
            if place(cursor)? {
                self.heap.push((cursor.hash(), number));
            }
        }
        for at in (0..self.heap.len() / 2).rev() {
            self.sift_down(at);
        }
        Ok(())
    }

    /// The newest value of a key, which is empty if it has none. It is for [`Merge::LastWins`].
    #[inline]
    pub fn get(&mut self, hash: u64, key: &[u8]) -> Result<&[u8]> {
        self.lookups += 1;
        for cursor in self.cursors.iter_mut().rev() {
            if cursor.find(hash, key)? {
                return Ok(cursor.value());
            }
        }
        Ok(&[])
    }

    /// Those that it reads.
    pub fn runs(&self) -> impl Iterator<Item = &RunSlice> + Clone {
        self.cursors.iter().map(|cursor| &cursor.slice)
    }

    /// For a caller that has counted its lookups itself.
    pub fn uncounted(mut self) -> Self {
        self.stats = None;
        self
    }

    /// Goes to the next key that has a value, and says whether there is one.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        while self.advance_to_any()? {
            if !self.value.is_empty() {
                return Ok(true);
            }
            self.skipped.fetch_add(1, Ordering::Relaxed);
        }
        Ok(false)
    }

    /// The same, but also to a key that is gone.
    #[inline]
    pub(super) fn advance_to_any(&mut self) -> Result<bool> {
        let Some((hash, first)) = self.heap.first().copied() else { return Ok(false) };
        self.hash = hash;
        self.cursors[first].key().clone_into(&mut self.key);
        self.cursors[first].value().clone_into(&mut self.value);
        self.advance_first()?;
        while let Some((other_hash, next)) = self.heap.first().copied()
            && other_hash == hash
            && self.cursors[next].key() == self.key
        {
            self.merge.apply(&mut self.value, self.cursors[next].value())?;
            self.advance_first()?;
        }
        Ok(true)
    }

    #[inline]
    fn advance_first(&mut self) -> Result<()> {
        let cursor = &mut self.cursors[self.heap[0].1];
        if cursor.advance()? && cursor.hash() <= self.last_hash {
            self.heap[0].0 = cursor.hash();
        } else {
            self.heap.swap_remove(0);
        }
        self.sift_down(0);
        Ok(())
    }

    #[inline]
    fn sift_down(&mut self, mut at: usize) {
        let (heap, cursors) = (&mut self.heap[..], &self.cursors);
        let is_before = |(hash, one): (u64, usize), (other_hash, other): (u64, usize)| match hash == other_hash {
            true => (cursors[one].key(), one) < (cursors[other].key(), other),
            false => hash < other_hash,
        };
        while 2 * at + 1 < heap.len() {
            let left = 2 * at + 1;
            let child = left + usize::from(left + 1 < heap.len() && is_before(heap[left + 1], heap[left]));
            if !is_before(heap[child], heap[at]) {
                return;
            }
            heap.swap(at, child);
            at = child;
        }
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        if let Some(stats) = &self.stats {
            stats.lookups.fetch_add(self.lookups, Ordering::Relaxed);
        }
    }
}

//! For each key, its number of rows and the sum of their hashes, in each of the readings that are compared.

use std::sync::Arc;

use crate::base::error::Result;
use crate::hudi::keygen::KeyHash;
use crate::state::{Batcher, Difference, Entries, HashRange, Merge, RunSlice, RunStore, Scan};

/// So many digests are gathered before the batcher gets them.
const BATCH_ENTRIES: usize = 4096;

/// Where a digest is from.
#[derive(Clone, Copy)]
pub enum Reading {
    Database,
    Lake,
    /// A later snapshot of the database.
    DatabaseAgain,
}

/// The rows of one key in one reading. Without a key, a row is its own.
#[derive(Clone, Copy, PartialEq)]
pub struct Digest {
    pub rows: u64,
    sum: i64,
}

type Digests = [i64; 6];

/// Gathers the digests of one reading. They spill to temporary files.
pub struct DigestWriter {
    reading: Reading,
    batcher: Batcher,
    entries: Entries,
    value: Vec<u8>,
}

impl DigestWriter {
    /// It has no rows yet.
    pub fn new(store: &Arc<RunStore>, reading: Reading) -> Self {
        let batcher = Batcher::new(store, Merge::adding::<Digests>(), HashRange::ALL);
        Self { reading, batcher, entries: Entries::default(), value: Vec::new() }
    }

    /// Adds a row with this hash.
    pub fn add(&mut self, key: KeyHash, hash: u64) -> Result<()> {
        let (mut digests, key) = (Digests::default(), u128::from_le_bytes(key.to_bytes()));
        digests[2 * self.reading as usize..][..2].copy_from_slice(&[1, hash as i64]);
        digests.encode(&mut self.value)?;
        self.entries.push((key >> 64) as u64, &[&(key as u64).to_le_bytes()], &[&self.value]);
        if self.entries.count() == BATCH_ENTRIES {
            self.batcher.push(std::mem::take(&mut self.entries))?;
        }
        Ok(())
    }

    /// `None` if there were no rows.
    pub fn finish(self) -> Result<Option<RunSlice>> {
        self.batcher.push(self.entries)?;
        self.batcher.take_run()
    }
}

/// Gives `each` every key that some reading has, with its digests by [`Reading`].
pub fn for_each_key(readings: &[Option<RunSlice>], mut each: impl FnMut(KeyHash, [Digest; 3])) -> Result<()> {
    let mut scan = Scan::new(readings.iter().flatten(), Merge::adding::<Digests>()).rewind()?;
    while scan.advance()? {
        let (digests, low) =
            (Digests::decode(&scan.value)?, scan.key.first_chunk().map_or(0, |low| u64::from_le_bytes(*low)));
        let key = KeyHash::from_bytes((u128::from(scan.hash) << 64 | u128::from(low)).to_le_bytes());
        each(key, [0, 2, 4].map(|at| Digest { rows: digests[at] as u64, sum: digests[at + 1] }));
    }
    Ok(())
}

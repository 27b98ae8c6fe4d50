//! Folds logs that have too many rows for their keys to fit in memory, a part of the keys at a time.

use std::hash::BuildHasher;

use arrow::array::{Array, StringArray};

use super::base_file::ParquetFile;
use super::fold::Fold;
use super::log::Block;
use super::merge::{SliceReader, Survivors};
use super::ordering::OrderingColumn;
use crate::base::error::Result;

/// So many rows of logs are folded at once. With short keys they take some 60 MiB.
pub const FOLDED_ROWS: usize = if cfg!(test) { 400 } else { 1_500_000 };

/// The keys that one pass is about.
struct Pass {
    hasher: foldhash::quality::FixedState,
    number: u64,
    passes: u64,
}

impl Pass {
    /// The rows that have its keys, with those and their ordering values.
    fn pick(&self, keys: &StringArray, ordering: &[OrderingColumn]) -> (Vec<u32>, StringArray, Vec<OrderingColumn>) {
        let is_own =
            |row: &u32| ((self.hasher.hash_one(keys.value(*row as usize)) >> 32) * self.passes) >> 32 == self.number;
        let rows: Vec<_> = (0..keys.len() as u32).filter(is_own).collect();
        let keys = StringArray::from_iter_values(rows.iter().map(|row| keys.value(*row as usize)));
        let ordering = ordering.iter().map(|column| column.pick(&rows)).collect();
        (rows, keys, ordering)
    }
}

impl SliceReader {
    /// Which rows of `base` and `blocks` remain. Each pass reads all their keys.
    pub(super) fn survivors_in_passes(&self, base: Option<ParquetFile>, blocks: Vec<Block>) -> Result<Survivors> {
        let passes = blocks.iter().map(Block::rows).sum::<usize>().div_ceil(FOLDED_ROWS) as u64;
        let mut base = base.map(|file| (file.clone(), vec![true; file.rows()]));
        let mut blocks: Vec<_> = blocks.into_iter().map(|block| (block.clone(), vec![true; block.rows()])).collect();
        for number in 0..passes {
            let pass = Pass { hasher: Default::default(), number, passes };
            let (mut fold, mut picked) = (Fold::with_capacity(FOLDED_ROWS), Vec::new());
            for (block, remains) in &mut blocks {
                let all = self.identities(block)?;
                let (rows, keys, ordering) = pass.pick(&all.keys, &all.ordering);
                for row in rows.iter().map(|row| *row as usize) {
                    remains[row] = !all.deleted[row];
                }
                fold.add(keys, ordering, |_, _| {});
                picked.push(rows);
            }
            if let Some((file, stays)) = &mut base {
                let mut start = 0;
                for batch in file.read(&self.identity)? {
                    let (all_keys, ordering) = self.keys_and_ordering(&batch?)?;
                    let (rows, keys, ordering) = pass.pick(&all_keys, &ordering);
                    for (row, is_kept) in rows.into_iter().zip(fold.meet_base(&keys, &ordering)) {
                        stays[start + row as usize] = is_kept;
                    }
                    start += all_keys.len();
                }
            }
            for (((_, remains), rows), wins) in blocks.iter_mut().zip(picked).zip(fold.wins) {
                for (row, wins) in rows.into_iter().zip(wins) {
                    remains[row as usize] &= wins;
                }
            }
        }
        Ok(Survivors { base, blocks })
    }
}

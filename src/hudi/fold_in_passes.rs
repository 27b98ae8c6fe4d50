//! Folds logs that have too many rows for their keys to fit in memory, a part of the keys at a time.

use std::hash::BuildHasher;

use arrow::array::{Array, StringArray};

use super::base_reader::BaseFile;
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
    number: usize,
    passes: usize,
}

impl Pass {
    /// The rows that have its keys, with those and their ordering values.
    fn pick(
        &self,
        keys: &StringArray,
        ordering: &[OrderingColumn],
    ) -> Result<(Vec<u32>, StringArray, Vec<OrderingColumn>)> {
        let pass_of = |row: u32| self.hasher.hash_one(keys.value(row as usize)) as usize % self.passes;
        let is_own = |row: &u32| pass_of(*row) == self.number;
        let rows: Vec<_> = (0..keys.len() as u32).filter(is_own).collect();
        let keys = StringArray::from_iter_values(rows.iter().map(|row| keys.value(*row as usize)));
        let ordering = ordering.iter().map(|column| column.pick(&rows)).collect::<Result<_>>()?;
        Ok((rows, keys, ordering))
    }
}

/// For each row of a base file and of each block, whether it is the last of its key.
pub(super) struct Winners {
    base: Vec<bool>,
    pub blocks: Vec<Vec<bool>>,
}

impl SliceReader {
    /// Which rows of `base` and `blocks` remain.
    pub(super) fn survivors_in_passes(&self, base: Option<BaseFile>, blocks: Vec<Block>) -> Result<Survivors> {
        let winners = self.fold_in_passes(base.as_ref(), &blocks, |is_delete| !is_delete)?;
        let blocks = blocks.into_iter().zip(winners.blocks).collect();
        Ok(Survivors { base: base.map(|file| (file, winners.base)), blocks })
    }

    /// Marks only the rows of `blocks` that are wanted, by whether they are deletes. Each pass reads all keys.
    pub(super) fn fold_in_passes(
        &self,
        base: Option<&BaseFile>,
        blocks: &[Block],
        is_wanted: impl Fn(bool) -> bool,
    ) -> Result<Winners> {
        let passes = blocks.iter().map(Block::rows).sum::<usize>().div_ceil(FOLDED_ROWS);
        let mut winners = Winners {
            base: vec![true; base.map_or(0, BaseFile::rows)],
            blocks: blocks.iter().map(|block| vec![true; block.rows()]).collect(),
        };
        for number in 0..passes {
            let pass = Pass { hasher: Default::default(), number, passes };
            // For each run of the fold, its block, where its batch begins in that, and its rows of the batch.
            let (mut fold, mut picked) = (Fold::with_capacity(FOLDED_ROWS), Vec::new());
            for (at, block) in blocks.iter().enumerate() {
                let mut start = 0;
                for all in self.identities_in_batches(block)? {
                    let all = all?;
                    let (rows, keys, ordering) = pass.pick(&all.keys, &all.ordering)?;
                    for row in rows.iter().map(|row| *row as usize) {
                        winners.blocks[at][start + row] = is_wanted(all.deleted[row]);
                    }
                    fold.add(keys, ordering, |_, _| {});
                    picked.push((at, start, rows));
                    start += all.keys.len();
                }
            }
            let mut start = 0;
            for batch in base.map(|file| file.read(&self.identity)).transpose()?.into_iter().flatten() {
                let (all_keys, ordering) = self.keys_and_ordering(&batch?)?;
                let (rows, keys, ordering) = pass.pick(&all_keys, &ordering)?;
                for (row, is_kept) in rows.into_iter().zip(fold.meet_base(&keys, &ordering)) {
                    winners.base[start + row as usize] = is_kept;
                }
                start += all_keys.len();
            }
            for ((at, start, rows), wins) in picked.into_iter().zip(fold.wins) {
                for (row, wins) in rows.into_iter().zip(wins) {
                    winners.blocks[at][start + row as usize] &= wins;
                }
            }
        }
        Ok(winners)
    }
}

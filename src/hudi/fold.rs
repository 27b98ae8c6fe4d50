//! Reduces runs of changes to one winner for each key. It looks at keys and ordering values only.

use std::hash::BuildHasher;
use std::ops::Range;

use arrow::array::{Array, StringArray};
use prefetch_index::prefetch_index;

use super::ordering::{OrderingColumn, is_stale};
use crate::base::bytes::is_same_text;
use crate::base::entry_numbers::{EntryNumbers, Slot};

/// So many keys are prefetched at once, unless there are so few rows that they are all in the cache.
const PREFETCHED_KEYS: usize = 128;
const CACHED_ROWS: usize = 8192;
/// The run is noted of one row in so many.
const ROWS_A_MARK: usize = 128;

/// A row of one of the runs, which are numbered in the order they were added.
#[derive(Clone, Copy)]
pub struct At {
    pub run: u32,
    pub row: u32,
}

struct Run {
    keys: StringArray,
    ordering: Vec<OrderingColumn>,
    /// Among the rows of all runs.
    numbers: Range<usize>,
}

/// The winning change of each key, among the runs that have been added.
pub struct Fold {
    runs: Vec<Run>,
    /// The run of each row whose number is a multiple of [`ROWS_A_MARK`].
    marks: Vec<u32>,
    /// The numbers of their rows.
    winners: EntryNumbers,
    hasher: foldhash::quality::RandomState,
    /// For each run, which rows have not lost.
    pub wins: Vec<Vec<bool>>,
}

impl Fold {
    /// An empty one, with room for this many rows.
    pub fn with_capacity(rows: usize) -> Self {
        let (runs, marks, hasher, wins) = Default::default();
        Self { runs, marks, winners: EntryNumbers::with_capacity(rows), hasher, wins }
    }

    fn rows(&self) -> usize {
        self.runs.last().map_or(0, |run| run.numbers.end)
    }

    /// Adds changes that come after all so far. `replaced` hears of each winner that one of them unseats.
    pub fn add(&mut self, keys: StringArray, ordering: Vec<OrderingColumn>, mut replaced: impl FnMut(At, At)) {
        let (run, numbers) = (self.runs.len(), self.rows()..self.rows() + keys.len());
        if numbers.end > self.winners.capacity() {
            self.make_room(numbers.end + numbers.end / 2);
        }
        self.marks.resize(numbers.end.div_ceil(ROWS_A_MARK), run as u32);
        self.wins.push(vec![true; keys.len()]);
        self.runs.push(Run { keys, ordering, numbers });
        let (own, mut hashes) = (&self.runs[run], Vec::new());
        for rows in in_steps(own.keys.len()) {
            self.hash_and_prefetch(&own.keys, rows.clone(), &mut hashes);
            for (row, &hash) in rows.zip(&hashes) {
                let (slot, winner) = self.find(own.keys.value(row).as_bytes(), hash);
                if let Some(old) = winner {
                    if is_stale(&own.ordering, row, &self.runs[old.run as usize].ordering, old.row as usize) {
                        self.wins[run][row] = false;
                        continue;
                    }
                    self.wins[old.run as usize][old.row as usize] = false;
                    replaced(old, At { run: run as u32, row: row as u32 });
                }
                self.winners.set(slot, hash, (own.numbers.start + row) as u32);
            }
        }
    }

    /// Fills a larger table with the winners.
    #[cold]
    fn make_room(&mut self, rows: usize) {
        self.winners = EntryNumbers::with_capacity(rows);
        for (run, wins) in self.runs.iter().zip(&self.wins) {
            for row in (0..wins.len()).filter(|row| wins[*row]) {
                let hash = self.hasher.hash_one(run.keys.value(row).as_bytes());
                self.winners.add(hash, (run.numbers.start + row) as u32);
            }
        }
    }

    /// The row that has this number.
    #[inline(always)]
    fn at(&self, number: u32) -> At {
        let mut run = self.marks[number as usize / ROWS_A_MARK];
        while self.runs[run as usize].numbers.end <= number as usize {
            run += 1;
        }
        At { run, row: number - self.runs[run as usize].numbers.start as u32 }
    }

    /// The slot of a key, and its winner if it has one.
    #[inline(always)]
    fn find(&self, key: &[u8], hash: u64) -> (Slot, Option<At>) {
        let mut winner = None;
        let slot = self.winners.find(hash, |number| {
            let is_its = |at: &At| is_same_text(self.runs[at.run as usize].keys.value(at.row as usize).as_bytes(), key);
            winner = Some(self.at(number)).filter(is_its);
            winner.is_some()
        });
        (slot, winner)
    }

    /// Hashes these keys. It prefetches their slots, then where the keys of their likely winners lie, and then those keys.
    fn hash_and_prefetch(&self, keys: &StringArray, rows: Range<usize>, hashes: &mut Vec<u64>) {
        hashes.clear();
        let hashed = rows.map(|row| self.hasher.hash_one(keys.value(row).as_bytes()));
        hashes.extend(hashed.inspect(|hash| self.winners.prefetch(*hash)));
        if self.rows() <= CACHED_ROWS {
            return;
        }
        let mut likely = [At { run: 0, row: 0 }; PREFETCHED_KEYS];
        for (at, hash) in likely.iter_mut().zip(hashes.iter()) {
            *at = self.at(self.winners.likely_number(*hash));
            prefetch_index(self.runs[at.run as usize].keys.value_offsets(), at.row as usize);
        }
        for At { run, row } in &likely[..hashes.len()] {
            let keys = &self.runs[*run as usize].keys;
            prefetch_index(keys.value_data(), keys.value_offsets()[*row as usize] as usize);
        }
    }

    /// Whether any run changes one of these keys.
    pub fn has_any(&self, keys: &StringArray) -> bool {
        let mut all = (0..keys.len()).map(|row| keys.value(row).as_bytes());
        all.any(|key| self.find(key, self.hasher.hash_one(key)).1.is_some())
    }

    /// Sets rows that came before all runs against the winners, and says which of those rows stay. No run is added after it.
    pub fn meet_base(&mut self, keys: &StringArray, ordering: &[OrderingColumn]) -> Vec<bool> {
        let (mut stays, mut hashes) = (vec![true; keys.len()], Vec::new());
        for rows in in_steps(keys.len()) {
            self.hash_and_prefetch(keys, rows.clone(), &mut hashes);
            for (row, hash) in rows.zip(&hashes) {
                let (_, Some(At { run, row: log_row })) = self.find(keys.value(row).as_bytes(), *hash) else {
                    continue;
                };
                stays[row] = is_stale(&self.runs[run as usize].ordering, log_row as usize, ordering, row);
                if stays[row] {
                    self.wins[run as usize][log_row as usize] = false;
                }
            }
        }
        stays
    }
}

fn in_steps(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(PREFETCHED_KEYS).map(move |start| start..rows.min(start + PREFETCHED_KEYS))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::hudi::ordering::OrderingValue;

    #[test]
    fn it_agrees_with_a_map_whatever_the_sizes_of_its_runs_and_its_room() {
        for (seed, capacity) in [0, 1, 5000, 100_000].into_iter().enumerate() {
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            let (mut fold, mut model) = (Fold::with_capacity(capacity), HashMap::new());
            for run in 0..120 {
                let count = [0, 1, 7, ROWS_A_MARK, 700][rng.usize(..5)];
                let changes: Vec<_> = (0..count).map(|_| (rng.u32(..6000).to_string(), rng.i64(0..3))).collect();
                let mut expected = Vec::new();
                for (row, (key, value)) in (0..).zip(&changes) {
                    if model.get(key).is_none_or(|(known, _)| known <= value) {
                        expected.extend(model.insert(key.clone(), (*value, (run, row))).map(|(_, old)| (old, row)));
                    }
                }
                let keys = StringArray::from_iter_values(changes.iter().map(|(key, _)| key));
                let values = changes.iter().map(|(_, value)| Some(OrderingValue::Int(*value)));
                let mut replaced = Vec::new();
                fold.add(keys, vec![OrderingColumn::from_values(values)], |old, new| {
                    replaced.push(((old.run, old.row), new.row))
                });
                assert_eq!(replaced, expected);
            }
            assert!(fold.rows() > CACHED_ROWS);
            assert_eq!(fold.wins.iter().flatten().filter(|wins| **wins).count(), model.len());
            assert!(model.values().all(|(_, (run, row))| fold.wins[*run as usize][*row as usize]));
        }
    }
}

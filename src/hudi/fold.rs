//! Reduces runs of changes to one winner for each key. It looks at keys and ordering values only.

use std::hash::BuildHasher;
use std::ops::Range;

use arrow::array::{Array, StringArray};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::ordering::{OrderingColumn, is_stale};
use crate::base::bytes::is_same_text;

/// So many keys are brought into the cache at once, unless there are so few winners that they are all there.
const FETCHED_KEYS: usize = 256;
const CACHED_WINNERS: usize = 8192;

/// A row of one of the runs, which are numbered in the order they were added.
#[derive(Clone, Copy)]
pub struct At {
    pub run: u32,
    pub row: u32,
}

struct Run {
    keys: StringArray,
    ordering: Vec<OrderingColumn>,
}

/// The winning change of each key, among the runs that have been added.
pub struct Fold {
    runs: Vec<Run>,
    winners: HashTable<At>,
    hasher: foldhash::fast::RandomState,
    /// For each run, which rows have not lost.
    pub wins: Vec<Vec<bool>>,
}

impl Fold {
    /// An empty one, with room for this many distinct keys.
    pub fn with_capacity(keys: usize) -> Self {
        Self { runs: Vec::new(), winners: HashTable::with_capacity(keys), hasher: Default::default(), wins: Vec::new() }
    }

    /// Adds changes that come after all so far. `replaced` hears of each winner that one of them unseats.
    pub fn add(&mut self, keys: StringArray, ordering: Vec<OrderingColumn>, mut replaced: impl FnMut(At, At)) {
        let run = self.runs.len();
        self.wins.push(vec![true; keys.len()]);
        self.runs.push(Run { keys, ordering });
        let mut hashes = Vec::new();
        for rows in in_steps(self.runs[run].keys.len()) {
            self.fetch(&self.runs[run].keys, rows.clone(), &mut hashes);
            let Self { runs, winners, hasher, wins } = self;
            for (row, hash) in rows.zip(&hashes) {
                let new = At { run: run as u32, row: row as u32 };
                let is_it = |at: &At| is_same_text(key_at(runs, at), key_at(runs, &new));
                match winners.entry(*hash, is_it, |at| hasher.hash_one(key_at(runs, at))) {
                    Entry::Vacant(vacant) => drop(vacant.insert(new)),
                    Entry::Occupied(mut held) => {
                        let old = *held.get();
                        if is_stale(&runs[run].ordering, row, &runs[old.run as usize].ordering, old.row as usize) {
                            wins[run][row] = false;
                        } else {
                            wins[old.run as usize][old.row as usize] = false;
                            *held.get_mut() = new;
                            replaced(old, new);
                        }
                    }
                }
            }
        }
    }

    /// Hashes these keys, and brings their likely winners into the cache. No branch waits for one, so the misses overlap.
    fn fetch(&self, keys: &StringArray, rows: Range<usize>, hashes: &mut Vec<u64>) {
        hashes.clear();
        hashes.extend(rows.map(|row| self.hasher.hash_one(keys.value(row).as_bytes())));
        if self.winners.len() > CACHED_WINNERS {
            let likely: Vec<_> = hashes.iter().filter_map(|hash| self.winners.find(*hash, |_| true)).collect();
            let first_bytes = likely.into_iter().map(|at| key_at(&self.runs, at).first().copied().unwrap_or(0));
            std::hint::black_box(first_bytes.fold(0, |all, byte| all ^ byte));
        }
    }

    /// Whether any run changes one of these keys.
    pub fn has_any(&self, keys: &StringArray) -> bool {
        let mut all = (0..keys.len()).map(|row| keys.value(row).as_bytes());
        all.any(|key| self.winner(key, self.hasher.hash_one(key)).is_some())
    }

    #[inline]
    fn winner(&self, key: &[u8], hash: u64) -> Option<At> {
        self.winners.find(hash, |at| is_same_text(key_at(&self.runs, at), key)).copied()
    }

    /// Sets rows that came before all runs against the winners, and says which of those rows stay.
    pub fn meet_base(&mut self, keys: &StringArray, ordering: &[OrderingColumn]) -> Vec<bool> {
        let (mut stays, mut hashes) = (vec![true; keys.len()], Vec::new());
        for rows in in_steps(keys.len()) {
            self.fetch(keys, rows.clone(), &mut hashes);
            for (row, hash) in rows.zip(&hashes) {
                let Some(At { run, row: log_row }) = self.winner(keys.value(row).as_bytes(), *hash) else { continue };
                stays[row] = is_stale(&self.runs[run as usize].ordering, log_row as usize, ordering, row);
                if stays[row] {
                    self.wins[run as usize][log_row as usize] = false;
                }
            }
        }
        stays
    }
}

#[inline(always)]
fn key_at<'a>(runs: &'a [Run], at: &At) -> &'a [u8] {
    runs[at.run as usize].keys.value(at.row as usize).as_bytes()
}

fn in_steps(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(FETCHED_KEYS).map(move |start| start..rows.min(start + FETCHED_KEYS))
}

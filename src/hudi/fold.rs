//! Reduces runs of changes to one winner for each key. It looks at keys and ordering values only.

use std::hash::BuildHasher;

use arrow::array::{Array, StringArray};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::ordering::{OrderingColumn, is_stale};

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
        let Self { runs, winners, hasher, wins } = self;
        let key_at = |at: &At| runs[at.run as usize].keys.value(at.row as usize);
        for row in 0..runs[run].keys.len() {
            let new = At { run: run as u32, row: row as u32 };
            let key = key_at(&new);
            match winners.entry(hasher.hash_one(key), |at| key_at(at) == key, |at| hasher.hash_one(key_at(at))) {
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

    /// Whether any run changes one of these keys.
    pub fn has_any(&self, keys: &StringArray) -> bool {
        (0..keys.len()).any(|row| self.winner(keys.value(row)).is_some())
    }

    #[inline]
    fn winner(&self, key: &str) -> Option<At> {
        let is_it = |at: &At| self.runs[at.run as usize].keys.value(at.row as usize) == key;
        self.winners.find(self.hasher.hash_one(key), is_it).copied()
    }

    /// Sets rows that came before all runs against the winners, and says which of those rows stay.
    pub fn meet_base(&mut self, keys: &StringArray, ordering: &[OrderingColumn]) -> Vec<bool> {
        let stays = |row| {
            let Some(At { run, row: log_row }) = self.winner(keys.value(row)) else { return true };
            let stale = is_stale(&self.runs[run as usize].ordering, log_row as usize, ordering, row);
            if stale {
                self.wins[run as usize][log_row as usize] = false;
            }
            stale
        };
        (0..keys.len()).map(stays).collect()
    }
}

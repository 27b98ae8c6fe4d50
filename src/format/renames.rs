//! Which columns may be others under a new name.
//!
//! Without DDL, a rename shows only as a column whose first message lacks an earlier one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// So many names are kept for a column, or else sparse rows would need room for each pair of columns.
const MAX_LACKED: usize = 64;

/// By column, the earlier ones that its first message lacked. An empty set stands for more than [`MAX_LACKED`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Renames(BTreeMap<String, BTreeSet<String>>);

impl Renames {
    /// Whether no column may be another under a new name.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A message has brought the column `new`, and lacks the columns `lacked`.
    pub(super) fn note(&mut self, new: &str, lacked: &BTreeSet<String>) {
        if !lacked.is_empty() {
            let kept = if lacked.len() > MAX_LACKED { BTreeSet::new() } else { lacked.clone() };
            self.0.insert(new.to_owned(), kept);
        }
    }

    /// DDL has given the column `old` the name `new`.
    pub fn note_rename(&mut self, old: &str, new: &str) {
        self.absorb(&Self([(new.to_owned(), [old.to_owned()].into())].into()));
    }

    /// The columns that were gone when `column` came.
    pub(super) fn gone_before(&self, column: &str) -> impl Iterator<Item = &String> {
        self.0.get(column).into_iter().flatten()
    }

    /// Adds what other messages of the same table have shown.
    pub(super) fn absorb(&mut self, other: &Self) {
        for (column, lacked) in &other.0 {
            match self.0.get_mut(column) {
                Some(known) if known.is_empty() || lacked.is_empty() => known.clear(),
                Some(known) => known.extend(lacked.iter().cloned()),
                None => drop(self.0.insert(column.clone(), lacked.clone())),
            }
        }
    }

    /// Whether `other` may have the values of `column`. A topic's partitions can show the new name before the old.
    pub fn may_be_same(&self, column: &str, other: &str) -> bool {
        let is_new_name = self.0.get(other).is_some_and(|lacked| lacked.is_empty() || lacked.contains(column));
        column != other && (is_new_name || self.gone_before(column).any(|lacked| lacked == other))
    }
}

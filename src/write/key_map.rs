//! A number for each of any number of keys. It spills as an index does, and no snapshot has it.

use std::sync::Arc;

use super::index::KeyIndex;
use super::record_index::RecordIndex;
use crate::base::error::Result;
use crate::hudi::keygen::KeyHash;
use crate::hudi::net_changes::SeenKeys;
use crate::state::{RunStore, Spillable};

/// Its numbers have 30 bits. Each use may block.
pub struct KeyMap(Spillable<RecordIndex>);

impl KeyMap {
    /// It has no keys yet.
    pub fn new(store: &Arc<RunStore>) -> Self {
        Self(Spillable::new(store, RecordIndex::scratch(store)))
    }

    /// Gives each key its number, whatever it had.
    pub fn extend(&self, numbers: impl IntoIterator<Item = (KeyHash, u32)>) -> Result<()> {
        self.with(&[], |index| numbers.into_iter().for_each(|(key, number)| index.set_number(key, number)))
    }

    /// Lets `work` read these keys, and change any.
    pub fn with<R>(&self, keys: &[KeyHash], work: impl FnOnce(&mut KeyIndex) -> R) -> Result<R> {
        self.0.with(|index| {
            index.fetch(keys, None)?;
            Ok(work(&mut index.memory))
        })
    }

    /// Forgets every key.
    pub fn clear(&self) -> Result<()> {
        self.0.with(|index| {
            index.clear();
            Ok(())
        })
    }
}

impl SeenKeys for KeyMap {
    fn first_numbers(&mut self, keys: &[KeyHash], number: Option<u32>) -> Result<Vec<Option<u32>>> {
        self.with(keys, |index| {
            let mut known = Vec::with_capacity(keys.len());
            for key in keys {
                let first = index.number(*key);
                if let (None, Some(number)) = (first, number) {
                    index.set_number(*key, number);
                }
                known.push(first);
            }
            known
        })
    }
}

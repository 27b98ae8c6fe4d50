//! Which keys a table has, so that an update which lacks values and has no earlier version can be set aside.
//!
//! The stream writer would find that out too late for the rejects table, and could only stop the table. So a
//! change log with a rejects table pays for these keys, once it has left a value out.

use arrow::array::AsArray;

use super::WriteContext;
use super::index::KeyIndex;
use super::key_map::KeyMap;
use super::keyed::{KeyedBatch, RowAction};
use super::unchanged_values::{UnchangedValue, may_repeat_changes, not_stored};
use crate::base::error::Result;
use crate::dataflow::Budget;
use crate::hudi::keygen::{BadRow, KeyHash};
use crate::hudi::merge::SliceReader;
use crate::hudi::schema::RECORD_KEY;
use crate::state::StateKind;

/// The hashes of a table's keys.
pub struct KeySet(KeyMap);

fn contains(keys: &KeyIndex, key: KeyHash) -> bool {
    keys.number(key).is_some()
}

impl KeySet {
    /// Before the table attaches, when its services could take the files away.
    pub fn load(context: &WriteContext, budget: &Budget) -> Result<Self> {
        let reader = SliceReader::new(context.table.clone(), &context.schema, context.schema.select([RECORD_KEY])?)?;
        let keys = KeyMap::new(&context.run_store(budget, StateKind::Scratch));
        for rows in
            context.slices.iter().filter(|_| !context.is_retyped).flat_map(|(slice, _)| reader.read(slice.clone()))
        {
            keys.extend(KeyHash::of_all(rows?[RECORD_KEY].as_string()).into_iter().map(|key| (key, 0)))?;
        }
        Ok(Self(keys))
    }

    /// Records the batch's keys. Skips and returns each update that omits a value and has no stored row.
    pub(super) fn reject_unfillable(&self, context: &WriteContext, batch: &mut KeyedBatch) -> Result<Vec<BadRow>> {
        if batch.truncates {
            self.0.clear()?;
        }
        self.0.with(&batch.hashes.clone(), |keys| Self::follow(keys, context, batch))
    }

    fn follow(keys: &mut KeyIndex, context: &WriteContext, batch: &mut KeyedBatch) -> Vec<BadRow> {
        let mut bad = Vec::new();
        for row in 0..batch.actions.len() {
            let (key, action) = (batch.hashes[row], batch.actions[row]);
            // A change of key begins with the delete of the old one, and applies whole or not at all.
            let update = if action == RowAction::Delete { row + 1 } else { row };
            let needs_key = batch
                .unchanged_values
                .get(&update)
                .is_some_and(|unchanged_value| KeyHash::of(&unchanged_value.key) == key);
            if needs_key && (update == row || batch.hashes[update] != key) && !contains(keys, key) {
                let is_repeated = may_repeat_changes(context) && contains(keys, batch.hashes[update]);
                match batch.unchanged_values.remove(&update) {
                    Some(unchanged_value) if is_repeated => {
                        let key = batch.rows[RECORD_KEY].as_string::<i32>().value(update).into();
                        batch.unchanged_values.insert(update, UnchangedValue { key, ..unchanged_value });
                    }
                    unchanged_value => {
                        bad.extend(
                            unchanged_value.map(|unchanged_value| (update, not_stored(context, &unchanged_value))),
                        );
                        batch.actions[row..=update].fill(RowAction::Skip);
                    }
                }
            }
            match batch.actions[row] {
                RowAction::Upsert => keys.set_number(key, 0),
                RowAction::Delete => keys.remove(keys.spot(key)),
                RowAction::Skip => {}
            }
        }
        bad
    }
}

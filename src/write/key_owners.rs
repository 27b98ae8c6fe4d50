//! Which input each key of a table is from, so that a key which arrives from a second one is a bad record.
//!
//! The bucket assigner would find that out too late for the rejects table. So a table pays for these keys, unless its
//! key tells its inputs apart.

use std::sync::Arc;

use arrow::array::AsArray;
use foldhash::HashMap;

use super::WriteContext;
use super::index::KeyIndex;
use super::key_map::KeyMap;
use super::keyed::{KeyedBatch, RowAction};
use crate::base::error::Result;
use crate::dataflow::Budget;
use crate::hudi::input_column::INPUT;
use crate::hudi::kept_rows::{DELETED, VALID_TO};
use crate::hudi::keygen::{BadRow, KeyHash};
use crate::hudi::merge::SliceReader;
use crate::hudi::schema::RECORD_KEY;
use crate::state::StateKind;

/// For each key, the place of its input. A key of an input that the table no longer has is free.
pub struct KeyOwners {
    context: Arc<WriteContext>,
    owners: KeyMap,
}

impl KeyOwners {
    /// Before the table attaches, when its services could take the files away.
    pub fn load(context: Arc<WriteContext>, budget: &Arc<Budget>) -> Result<Self> {
        let spec = &context.spec;
        let mut names = vec![RECORD_KEY, INPUT];
        names.extend(spec.layout.has_history().then_some(VALID_TO));
        names.extend((!spec.deletes.removes()).then_some(DELETED));
        let reader = SliceReader::new(context.table.clone(), &context.schema, context.schema.select(names)?)?;
        let places: HashMap<_, _> = spec.inputs.iter().map(|input| input.name.as_str()).zip(0..).collect();
        let owners = KeyMap::new(&context.run_store(budget, StateKind::Scratch));
        for rows in context.slices.iter().flat_map(|(slice, _)| reader.read(slice.clone())) {
            let rows = spec.present_rows(rows?)?;
            let keys = KeyHash::of_all(rows[RECORD_KEY].as_string());
            let inputs = keys.into_iter().zip(rows[INPUT].as_string::<i32>());
            owners.extend(inputs.filter_map(|(key, input)| Some((key, *places.get(input?)?))))?;
        }
        Ok(Self { context, owners })
    }

    /// Records the batch's keys. Skips the changes of another input's keys, and returns those that are no deletes.
    pub fn reject_foreign_keys(&self, batch: &mut KeyedBatch) -> Result<Vec<BadRow>> {
        self.owners.with(&batch.hashes.clone(), |owners| self.follow(owners, batch))
    }

    fn follow(&self, owners: &mut KeyIndex, batch: &mut KeyedBatch) -> Vec<BadRow> {
        let spec = &self.context.spec;
        let Some(input) = spec.input_of(&batch.rows).map(|place| place as u32) else { return Vec::new() };
        let mut bad = Vec::new();
        for (row, (key, action)) in batch.hashes.iter().zip(&mut batch.actions).enumerate() {
            match (*action, owners.number(*key)) {
                (RowAction::Skip, _) => {}
                (RowAction::Upsert, None) => owners.set_number(*key, input),
                (RowAction::Upsert, Some(owner)) if owner == input => {}
                (RowAction::Upsert, Some(owner)) => {
                    let (text, other) = (batch.rows[RECORD_KEY].as_string::<i32>().value(row), owner as usize);
                    let why = format!(
                        "the table has the key {text:?} from {}. To keep both rows, add `{INPUT}` to `key`",
                        spec.inputs[other].name
                    );
                    bad.push((row, why));
                    batch.unchanged_values.remove(&row);
                    *action = RowAction::Skip;
                }
                (RowAction::Delete, Some(owner)) if owner != input => *action = RowAction::Skip,
                (RowAction::Delete, _) => owners.remove(owners.spot(*key)),
            }
        }
        bad
    }
}

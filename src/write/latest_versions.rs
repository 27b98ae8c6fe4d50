//! What the FillUnchanged operator knows of each key that the open checkpoint has changed. It spills as an index does.

use std::sync::Arc;

use super::index::KeyState;
use super::keyed::KeyedBatch;
use super::record_index::RecordIndex;
use super::unchanged_values::{RowAddress, UnchangedValue};
use crate::base::error::Result;
use crate::hudi::keygen::KeyHash;
use crate::hudi::ordering::OrderingValue;
use crate::state::{self, RunStore, Spill};

/// Only the keys of the batch that was last [fetched](Self::fetch) may be asked for.
pub struct LatestVersions {
    /// The batch and the row of each key's last version.
    rows: RecordIndex,
    /// What those rows still lack.
    lacking: RecordIndex,
    /// The keys whose last version may have been filtered out, so that the stored one has outdated values.
    filtered: RecordIndex,
}

fn get(index: &RecordIndex, key: KeyHash) -> Option<OrderingValue<'_>> {
    index.memory.get(index.memory.spot(key)).map(|(_, value)| value)
}

fn set(index: &mut RecordIndex, key: KeyHash, value: Option<OrderingValue>) {
    let spot = index.memory.spot(key);
    match value {
        Some(value) => index.memory.put(spot, KeyState::Stored(0), value),
        None if spot.is_known() => index.memory.remove(spot),
        None => {}
    }
}

impl LatestVersions {
    /// It has no keys yet.
    pub fn new(store: &Arc<RunStore>) -> Self {
        let [rows, lacking, filtered] = [(); 3].map(|()| RecordIndex::scratch(store));
        Self { rows, lacking, filtered }
    }

    /// Brings the keys of a batch into memory, and those that its updates had before.
    pub fn fetch(&mut self, batch: &KeyedBatch) -> Result<()> {
        let mut indexes = vec![&mut self.rows, &mut self.lacking, &mut self.filtered];
        indexes.retain(|index| index.needs_files());
        if indexes.is_empty() {
            return Ok(());
        }
        let old_keys: Vec<_> = batch.unchanged_values.values().map(|unchanged| KeyHash::of(&unchanged.key)).collect();
        for index in indexes {
            index.fetch(&batch.hashes, None)?;
            index.fetch(&old_keys, None)?;
        }
        Ok(())
    }

    /// Where the key's last version is, and what that lacks.
    pub fn latest(&self, key: KeyHash) -> Result<Option<(RowAddress, Option<UnchangedValue>)>> {
        let Some(OrderingValue::Int(place)) = get(&self.rows, key) else { return Ok(None) };
        let lacking = match get(&self.lacking, key) {
            Some(OrderingValue::Bytes(bytes)) => Some(state::decode(bytes)?),
            _ => None,
        };
        Ok(Some((((place >> 32) as usize, place as u32 as usize), lacking)))
    }

    /// Takes note of a key's next version.
    pub fn set_latest(
        &mut self,
        key: KeyHash,
        (batch, row): RowAddress,
        lacking: Option<&UnchangedValue>,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        if let Some(lacking) = lacking {
            state::encode(lacking, &mut bytes)?;
        }
        set(&mut self.rows, key, Some(OrderingValue::Int((batch as i64) << 32 | row as i64)));
        set(&mut self.lacking, key, lacking.map(|_| OrderingValue::Bytes(&bytes)));
        Ok(())
    }

    /// Whether the key's last version may have been filtered out.
    pub fn is_filtered(&self, key: KeyHash) -> bool {
        get(&self.filtered, key).is_some()
    }

    /// Sets what [`Self::is_filtered`] says.
    pub fn set_filtered(&mut self, key: KeyHash, is_filtered: bool) {
        set(&mut self.filtered, key, is_filtered.then_some(OrderingValue::Int(0)));
    }
}

impl Spill for LatestVersions {
    fn bytes(&self) -> usize {
        self.rows.bytes() + self.lacking.bytes() + self.filtered.bytes()
    }

    fn spill(&mut self) -> Result<()> {
        [&mut self.rows, &mut self.lacking, &mut self.filtered].into_iter().try_for_each(Spill::spill)
    }
}

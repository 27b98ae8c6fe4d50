//! What the bucket assigner knows of the inputs of a table with `merge: partial`.
//!
//! The record index has, in place of a row's ordering value, a bit for each input that has the row. Each input's own
//! ordering values are in a second index, under keys that are derived from the row's.

use arrow::array::{AsArray, Int64Array, RecordBatch};

use super::index::{KeyIndex, KeyState};
use super::{InputSpec, TableSpec};
use crate::dataflow::Checkpoint;
use crate::hudi::input_column::{INPUT, inputs_in};
use crate::hudi::keygen::KeyHash;
use crate::hudi::ordering::{OrderingValue, OwnedOrdering};
use crate::hudi::tombstones::Tombstone;

/// The last bit stands for all inputs that the table no longer has.
pub const MAX_PARTIAL_INPUTS: usize = 63;

/// The bit of the input at this place.
pub fn bit_of(input: usize) -> i64 {
    1 << input
}

/// For each stored row, the bits of its inputs.
pub fn input_bits(spec: &TableSpec, rows: &RecordBatch) -> Int64Array {
    let bit = |name: &str| bit_of(spec.place_of_input(name).unwrap_or(MAX_PARTIAL_INPUTS));
    let bits = |names: Option<&str>| inputs_in(names.unwrap_or_default()).fold(0, |all, name| all | bit(name));
    Int64Array::from_iter_values(rows[INPUT].as_string::<i32>().iter().map(bits))
}

/// Derives the keys of one input. They are stored, in tombstones.
#[derive(Clone, Copy)]
pub struct InputKeys(KeyHash);

impl InputKeys {
    /// Of this input.
    pub fn new(input: &InputSpec) -> Self {
        Self(KeyHash::of(&input.name))
    }

    /// The last word is the row's, so that one worker has both keys.
    pub fn of(self, KeyHash(row): KeyHash) -> KeyHash {
        let KeyHash(input) = self.0;
        KeyHash([row[0] ^ input[0], row[1] ^ input[1], row[2] ^ input[2], row[3]])
    }
}

/// Whether a change counts, by its own input's order.
pub enum ChangeOrder {
    Stale,
    /// With what is to be remembered of a delete.
    Counts(Option<Tombstone>),
}

/// Compares a change with the last of its input and key, and takes note of it. A delete may lack an ordering value.
pub fn order_change(
    orderings: &mut KeyIndex,
    key: KeyHash,
    ordering: Option<OrderingValue>,
    deleted_in: Option<Checkpoint>,
) -> ChangeOrder {
    let spot = orderings.spot(key);
    let ordering: OwnedOrdering = match (orderings.get(spot), ordering) {
        (Some((_, known)), Some(ordering)) if ordering < known => return ChangeOrder::Stale,
        (_, Some(ordering)) | (Some((KeyState::Stored(_), ordering)), None) => ordering.into(),
        (_, None) => return ChangeOrder::Counts(None),
    };
    orderings.put(spot, deleted_in.map_or(KeyState::Stored(0), KeyState::recent), ordering.value());
    ChangeOrder::Counts(deleted_in.map(|_| Tombstone { key, ordering }))
}

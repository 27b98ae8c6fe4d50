//! The record index of one bucket assigner: for each key it owns, its file group and ordering value.

use std::time::Duration;

use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use crate::dataflow::Checkpoint;
use crate::hudi::keygen::KeyHash;
use crate::hudi::ordering::OrderingValue;

const PAGE_ENTRIES: usize = 1 << 13;
/// Leaves room for the keys of one more chunk among the numbers of entries.
pub const MAX_KEYS: usize = u32::MAX as usize - (1 << 26);
const PAYLOAD: u32 = (1 << 30) - 1;

/// Where a key is stored, or for how long it is remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum KeyState {
    /// Stored in this file group.
    Stored(u32),
    /// Remembered since this checkpoint, which may not be committed yet.
    Recent(u32),
    /// Remembered until this many seconds after the table was opened.
    Until(u32),
}

impl KeyState {
    /// Remembered since `checkpoint`, which is capped to fit 30 bits.
    pub fn recent(checkpoint: Checkpoint) -> Self {
        Self::Recent(checkpoint.min(PAYLOAD.into()) as u32)
    }

    /// Remembered until the next whole second after `expiry`, which counts from the opening of the table.
    pub fn until(expiry: Duration) -> Self {
        Self::Until(expiry.as_secs().saturating_add(1).min(PAYLOAD.into()) as u32)
    }

    fn pack(self) -> u32 {
        match self {
            Self::Stored(group) => group,
            Self::Recent(checkpoint) => 1 << 30 | checkpoint,
            Self::Until(second) => 2 << 30 | second,
        }
    }

    fn unpack(bits: u32) -> Self {
        [Self::Stored, Self::Recent, Self::Until][(bits >> 30) as usize](bits & PAYLOAD)
    }
}

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Entry {
    key: KeyHash,
    /// The value, or where in [`Texts`] it is.
    ordering: i64,
    state: u32,
}

/// Ordering values that are no integers.
#[derive(Default)]
struct Texts {
    values: Vec<Box<[u8]>>,
    free: Vec<usize>,
    bytes: usize,
}

impl Texts {
    fn add(&mut self, value: &[u8]) -> i64 {
        self.bytes += value.len().next_multiple_of(8);
        let slot = self.free.pop().unwrap_or_else(|| {
            self.values.push(Box::default());
            self.values.len() - 1
        });
        self.values[slot] = value.into();
        slot as i64
    }

    fn release(&mut self, slot: i64) {
        if let Some(value) = usize::try_from(slot).ok().and_then(|slot| self.values.get_mut(slot)) {
            self.bytes -= std::mem::take(value).len().next_multiple_of(8);
            self.free.push(slot as usize);
        }
    }
}

/// All ordering values of one index have the same form.
///
/// Entries lie end to end, and only their numbers are in the hash table. So its empty slots cost little, and it grows
/// without being held twice.
#[derive(Default)]
pub struct KeyIndex {
    numbers: HashTable<u32>,
    entries: Entries,
    texts: Texts,
}

/// A key, and the number of its entry if it has one. It holds until the index changes.
#[derive(Clone, Copy)]
pub struct Spot(pub KeyHash, Option<u32>);

/// A number that is worth trying first for a key, however the index has changed since.
#[derive(Clone, Copy)]
pub struct Hint(u32);

#[derive(Default)]
struct Entries(Vec<Vec<Entry>>);

impl Entries {
    #[inline]
    fn get(&self, number: u32) -> Option<&Entry> {
        self.0.get(number as usize / PAGE_ENTRIES)?.get(number as usize % PAGE_ENTRIES)
    }

    #[inline]
    fn at(&mut self, number: u32) -> &mut Entry {
        &mut self.0[number as usize / PAGE_ENTRIES][number as usize % PAGE_ENTRIES]
    }

    #[inline]
    fn has(&self, number: u32, key: KeyHash) -> bool {
        self.get(number).is_some_and(|entry| ({ entry.key }) == key)
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        match self.0.last_mut() {
            Some(page) if page.len() < PAGE_ENTRIES => page.push(entry),
            last => {
                let mut page = Vec::with_capacity(if last.is_some() { PAGE_ENTRIES } else { 16 });
                page.push(entry);
                self.0.push(page);
            }
        }
    }

    fn pop(&mut self) -> Option<Entry> {
        self.0.pop_if(|page| page.is_empty());
        self.0.last_mut()?.pop()
    }
}

#[inline]
fn hash(key: KeyHash) -> u64 {
    u64::from(key.0[0]) << 32 | u64::from(key.0[1])
}

impl KeyIndex {
    /// Brings the entries of many keys into the cache. No branch waits for one, so their misses overlap.
    pub fn hints(&self, keys: impl Iterator<Item = KeyHash>) -> Vec<Hint> {
        let hints: Vec<_> =
            keys.map(|key| Hint(self.numbers.find(hash(key), |_| true).copied().unwrap_or(0))).collect();
        let entries = hints.iter().filter_map(|hint| self.entries.get(hint.0));
        std::hint::black_box(entries.fold(0, |all, entry| all ^ { entry.key }.0[0] ^ entry.state));
        hints
    }

    /// Looks a key up.
    #[inline]
    pub fn spot(&self, key: KeyHash) -> Spot {
        Spot(key, self.numbers.find(hash(key), |number| self.entries.has(*number, key)).copied())
    }

    /// As [`Self::spot`], but tries the hint first.
    #[inline]
    pub fn spot_by(&self, key: KeyHash, Hint(number): Hint) -> Spot {
        if self.entries.has(number, key) { Spot(key, Some(number)) } else { self.spot(key) }
    }

    /// The key's state and ordering value. `None` if it has no entry.
    #[inline]
    pub fn get(&self, spot: Spot) -> Option<(KeyState, OrderingValue<'_>)> {
        let entry = self.entries.get(spot.1?)?;
        let ordering = match self.texts.values.is_empty() {
            true => OrderingValue::Int(entry.ordering),
            false => OrderingValue::Bytes(&self.texts.values[entry.ordering as usize]),
        };
        Some((KeyState::unpack(entry.state), ordering))
    }

    /// Adds the key's entry, or replaces it.
    #[inline]
    pub fn put(&mut self, Spot(key, number): Spot, state: KeyState, ordering: OrderingValue) {
        let ordering = match ordering {
            OrderingValue::Int(number) => number,
            OrderingValue::Bytes(bytes) => self.texts.add(bytes),
        };
        let entry = Entry { key, ordering, state: state.pack() };
        if let Some(number) = number {
            return self.texts.release(std::mem::replace(self.entries.at(number), entry).ordering);
        }
        if self.numbers.len() == self.numbers.capacity() {
            self.make_room(self.keys() + self.keys() / 2 + 8);
        }
        self.entries.push(entry);
        add_number(&mut self.numbers, &self.entries, key);
    }

    /// Makes room for so many keys in all, which saves growing step by step.
    pub fn reserve(&mut self, keys: usize) {
        if keys > self.numbers.capacity() {
            self.make_room(keys);
        }
    }

    /// Goes through the entries in order. The table's own way to grow would fetch each from a random place.
    #[cold]
    fn make_room(&mut self, keys: usize) {
        self.numbers = HashTable::new();
        self.numbers.reserve(keys, |_| 0);
        for entries in self.entries.0.iter().flat_map(|page| page.chunks(256)) {
            // As for hints.
            let found = entries.iter().filter(|entry| self.numbers.find(hash(entry.key), |_| true).is_some());
            std::hint::black_box(found.count());
            entries.iter().for_each(|entry| add_number(&mut self.numbers, &self.entries, entry.key));
        }
    }

    /// The last entry takes its place.
    pub fn remove(&mut self, Spot(key, number): Spot) {
        let Some(Ok(slot)) = number.map(|number| self.numbers.find_entry(hash(key), |held| *held == number)) else {
            return;
        };
        let (number, _) = slot.remove();
        self.texts.release(self.entries.at(number).ordering);
        let last_number = self.numbers.len() as u32;
        if let Some(last) = self.entries.pop()
            && let Some(held) = self.numbers.find_mut(hash(last.key), |held| *held == last_number)
        {
            (*held, *self.entries.at(number)) = (number, last);
        }
    }

    /// Starts the retention of the keys remembered before the checkpoint `committed`, and drops those whose
    /// retention has passed.
    pub fn sweep(&mut self, committed: Checkpoint, elapsed: Duration, retention: Duration) {
        let expiry = KeyState::until(elapsed.saturating_add(retention)).pack();
        for number in (0..self.keys() as u32).rev() {
            let entry = self.entries.at(number);
            match KeyState::unpack(entry.state) {
                KeyState::Recent(checkpoint) if u64::from(checkpoint) < committed => entry.state = expiry,
                KeyState::Until(second) if u64::from(second) <= elapsed.as_secs() => {
                    let key = entry.key;
                    self.remove(Spot(key, Some(number)));
                }
                _ => {}
            }
        }
    }

    /// How many keys it has, stored or remembered.
    pub fn keys(&self) -> usize {
        self.numbers.len()
    }

    /// About how much memory it has allocated.
    pub fn bytes(&self) -> usize {
        let texts = self.texts.bytes + self.texts.values.capacity() * size_of::<Box<[u8]>>();
        let entries = self.entries.0.first().map_or(0, Vec::capacity) * self.entries.0.len();
        self.numbers.allocation_size() + entries * size_of::<Entry>() + texts
    }
}

/// Gives `key` the next number.
#[inline]
fn add_number(numbers: &mut HashTable<u32>, entries: &Entries, key: KeyHash) {
    let hash_of = |number: &u32| entries.get(*number).map_or(0, |entry| hash(entry.key));
    numbers.insert_unique(hash(key), numbers.len() as u32, hash_of);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retention_starts_at_the_commit_and_spares_stored_keys() {
        let (mut index, seconds) = (KeyIndex::default(), Duration::from_secs);
        let [stored, deleted] = ["a", "b"].map(KeyHash::of);
        index.put(index.spot(stored), KeyState::Stored(7), OrderingValue::Bytes(b"x"));
        index.put(index.spot(deleted), KeyState::recent(3), OrderingValue::Bytes(b"y"));
        for (committed, elapsed, remembered) in [(3, 500, true), (4, 600, true), (9, 610, true), (9, 611, false)] {
            index.sweep(committed, seconds(elapsed), seconds(10));
            assert_eq!(
                index.get(index.spot(deleted)).map(|(_, value)| value),
                remembered.then_some(OrderingValue::Bytes(b"y"))
            );
        }
        assert_eq!(index.get(index.spot(stored)), Some((KeyState::Stored(7), OrderingValue::Bytes(b"x"))));
    }

    #[test]
    fn it_agrees_with_a_map_while_it_grows_and_shrinks_under_old_hints() {
        let (mut index, mut model, mut rng) =
            (KeyIndex::default(), foldhash::HashMap::default(), fastrand::Rng::with_seed(1));
        for round in 0..240 {
            let range = if round % 3 == 0 { 50 } else { 3 * PAGE_ENTRIES };
            let keys: Vec<_> = (0..500).map(|_| KeyHash::of(&rng.usize(..range).to_string())).collect();
            for (key, hint) in keys.iter().zip(index.hints(keys.iter().copied())) {
                let (spot, value) = (index.spot_by(*key, hint), OrderingValue::Int(rng.i64(..)));
                assert_eq!(index.get(spot).map(|(_, value)| value), model.get(key).copied());
                if rng.u8(..10) < if round < 90 { 1 } else { 9 } {
                    index.remove(spot);
                    model.remove(key);
                } else {
                    index.put(spot, KeyState::Stored(0), value);
                    model.insert(*key, value);
                }
            }
            assert_eq!(index.keys(), model.len());
            assert!(index.bytes() <= 40 * model.len() + 500_000);
        }
    }
}

//! The part of a record index that is in memory: for each key, its file group and ordering value.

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
/// The state of an entry that only hides what the runs have of its key.
const REMOVED: u32 = 3 << 30;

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

    #[inline]
    fn unpack(bits: u32) -> Option<Self> {
        match bits >> 30 {
            0 => Some(Self::Stored(bits)),
            1 => Some(Self::Recent(bits & PAYLOAD)),
            2 => Some(Self::Until(bits & PAYLOAD)),
            _ => None,
        }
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
    /// A bit for each entry that has changed since it was read from a run, or written to one.
    dirty: Vec<u64>,
    /// There are runs behind it, so a key that is removed keeps an entry until that is written to one.
    pub has_runs: bool,
}

/// A key, and the number of its entry if it has one. It holds until the index changes.
#[derive(Clone, Copy)]
pub struct Spot(pub KeyHash, Option<u32>);

impl Spot {
    /// Whether memory tells of the key, if only that it is removed.
    pub fn is_known(self) -> bool {
        self.1.is_some()
    }
}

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
            Some(page) if page.len() < page.capacity().min(PAGE_ENTRIES) => page.push(entry),
            _ => self.page_with_room().push(entry),
        }
    }

    /// The first page grows by little at a time, as a job may have hundreds of small tables.
    #[cold]
    fn page_with_room(&mut self) -> &mut Vec<Entry> {
        if self.0.last().is_none_or(|page| page.len() == PAGE_ENTRIES) {
            self.0.push(Vec::new());
        }
        let last = self.0.len() - 1;
        let page = &mut self.0[last];
        let wanted = if last == 0 { page.len() + page.len() / 4 + 16 } else { PAGE_ENTRIES };
        page.reserve_exact(wanted.min(PAGE_ENTRIES) - page.len());
        page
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
        let state = KeyState::unpack(entry.state)?;
        let ordering = match self.texts.values.is_empty() {
            true => OrderingValue::Int(entry.ordering),
            false => OrderingValue::Bytes(&self.texts.values[entry.ordering as usize]),
        };
        Some((state, ordering))
    }

    /// Adds the key's entry, or replaces it.
    #[inline]
    pub fn put(&mut self, spot: Spot, state: KeyState, ordering: OrderingValue) {
        let number = self.put_clean(spot, state, ordering);
        self.set_dirty(number, true);
    }

    /// For an index that has only a number for each key.
    #[inline]
    pub fn number(&self, key: KeyHash) -> Option<u32> {
        if let Some((KeyState::Stored(number), _)) = self.get(self.spot(key)) { Some(number) } else { None }
    }

    /// Sets what [`Self::number`] says.
    #[inline]
    pub fn set_number(&mut self, key: KeyHash, number: u32) {
        self.put(self.spot(key), KeyState::Stored(number.min(PAYLOAD)), OrderingValue::Int(0));
    }

    /// As [`Self::put`], for an entry that a run has. Returns its number.
    #[inline]
    pub fn put_clean(&mut self, spot: Spot, state: KeyState, ordering: OrderingValue) -> u32 {
        let ordering = match ordering {
            OrderingValue::Int(number) => number,
            OrderingValue::Bytes(bytes) => self.texts.add(bytes),
        };
        self.set(spot, state.pack(), ordering)
    }

    #[inline]
    fn set(&mut self, Spot(key, number): Spot, state: u32, ordering: i64) -> u32 {
        let entry = Entry { key, ordering, state };
        if let Some(number) = number {
            self.texts.release(std::mem::replace(self.entries.at(number), entry).ordering);
            return number;
        }
        let keys = self.keys();
        if keys == self.numbers.capacity() {
            self.make_room(keys + keys / 2 + 8);
        }
        if keys == self.dirty.len() * 64 {
            self.dirty.push(0);
        }
        self.entries.push(entry);
        add_number(&mut self.numbers, &self.entries, key);
        keys as u32
    }

    /// Returns what the bit was.
    #[inline]
    fn set_dirty(&mut self, number: u32, is_dirty: bool) -> bool {
        let (word, bit) = (&mut self.dirty[number as usize / 64], 1 << (number % 64));
        let was_dirty = *word & bit != 0;
        *word = if is_dirty { *word | bit } else { *word & !bit };
        was_dirty
    }

    fn dirty_numbers(&self) -> impl DoubleEndedIterator<Item = u32> {
        let words = self.dirty.iter().enumerate().filter(|(_, word)| **word != 0);
        words
            .flat_map(|(at, word)| (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| at as u32 * 64 + bit))
    }

    /// The numbers of the entries that have changed, in the order of a run. Each is the low half of its word.
    pub fn sorted_changes(&self) -> Vec<u64> {
        let key = |word: u64| self.spot_of(word).0;
        let mut words = Vec::with_capacity(self.dirty.iter().map(|word| word.count_ones() as usize).sum());
        words.extend(self.dirty_numbers().map(|number| u64::from(key(number.into()).0[3]) << 32 | u64::from(number)));
        words.sort_unstable();
        for tied in words.chunk_by_mut(|one, other| one >> 32 == other >> 32) {
            tied.sort_unstable_by_key(|word| run_key(key(*word)));
        }
        words
    }

    /// The entry of one of the [`Self::sorted_changes`].
    #[inline]
    pub fn spot_of(&self, word: u64) -> Spot {
        Spot(self.entries.0[word as u32 as usize / PAGE_ENTRIES][word as usize % PAGE_ENTRIES].key, Some(word as u32))
    }

    /// Once a run has all its changes.
    pub fn mark_clean(&mut self) {
        let is_removed = |number: &u32| self.entries.get(*number).is_some_and(|entry| entry.state == REMOVED);
        let removed: Vec<_> = self.dirty_numbers().rev().filter(is_removed).collect();
        for number in removed {
            self.drop_entry(self.spot_of(number.into()));
        }
        self.dirty.fill(0);
        self.has_runs = true;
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

    /// From now on the key has no entry.
    pub fn remove(&mut self, spot: Spot) {
        if !self.has_runs {
            return self.drop_entry(spot);
        }
        let number = self.set(spot, REMOVED, -1);
        self.set_dirty(number, true);
    }

    /// The last entry takes its place.
    fn drop_entry(&mut self, Spot(key, number): Spot) {
        let Some(Ok(slot)) = number.map(|number| self.numbers.find_entry(hash(key), |held| *held == number)) else {
            return;
        };
        let (number, _) = slot.remove();
        self.texts.release(self.entries.at(number).ordering);
        let last_number = self.numbers.len() as u32;
        let is_dirty = self.set_dirty(last_number, false);
        if let Some(last) = self.entries.pop()
            && let Some(held) = self.numbers.find_mut(hash(last.key), |held| *held == last_number)
        {
            (*held, *self.entries.at(number)) = (number, last);
            self.set_dirty(number, is_dirty);
        }
    }

    /// Starts the retention of the keys remembered before the checkpoint `committed`, and drops those whose
    /// retention has passed.
    pub fn sweep(&mut self, committed: Checkpoint, elapsed: Duration, retention: Duration) {
        let expiry = KeyState::until(elapsed.saturating_add(retention)).pack();
        for number in (0..self.keys() as u32).rev() {
            let entry = self.entries.at(number);
            match KeyState::unpack(entry.state) {
                Some(KeyState::Recent(checkpoint)) if u64::from(checkpoint) < committed => entry.state = expiry,
                Some(KeyState::Until(second)) if u64::from(second) <= elapsed.as_secs() => {
                    // A clean entry expires in its run too.
                    let spot = self.spot_of(number.into());
                    if self.set_dirty(number, false) { self.remove(spot) } else { self.drop_entry(spot) }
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
        self.numbers.allocation_size() + entries * size_of::<Entry>() + texts + size_of_val(&self.dirty[..])
    }
}

/// A key as runs have it. The word that picks its worker comes first.
#[inline]
pub fn run_key(KeyHash([first, second, third, last]): KeyHash) -> (u64, [u8; 8]) {
    (u64::from(last) << 32 | u64::from(first), (u64::from(second) << 32 | u64::from(third)).to_be_bytes())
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
    fn a_key_and_its_entry_in_a_run_have_one_worker() {
        for (number, workers) in (0..500).zip((1..8).cycle()) {
            let key = KeyHash::of(&number.to_string());
            assert_eq!(key.worker(workers), crate::state::owner_of(run_key(key).0, workers));
        }
    }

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

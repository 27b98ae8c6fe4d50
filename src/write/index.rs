//! The part of a record index that is in memory: for each key, its file group and ordering value.

use std::time::Duration;

use prefetch_index::prefetch_index;
use serde::{Deserialize, Serialize};

use crate::base::entry_numbers::{EntryNumbers, Slot};
use crate::dataflow::Checkpoint;
use crate::hudi::keygen::KeyHash;
use crate::hudi::ordering::OrderingValue;

const PAGE_ENTRIES: usize = 1 << 13;
/// Leaves room for the keys of one more chunk among the numbers of entries.
pub const MAX_KEYS: usize = u32::MAX as usize - (1 << 26);
/// A key's entry is prefetched so many keys before its turn, and its slot twice as many.
const KEYS_AHEAD: usize = 16;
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
    numbers: EntryNumbers,
    entries: Entries,
    texts: Texts,
    /// A bit for each entry that has changed since it was read from a run, or written to one.
    dirty: Vec<u64>,
    /// There are runs behind it, so a key that is removed keeps an entry until that is written to one.
    pub has_runs: bool,
}

/// A key, and its slot in the hash table. It holds until the index changes.
#[derive(Clone, Copy)]
pub struct Spot(pub KeyHash, Slot);

impl Spot {
    /// Whether memory tells of the key, if only that it is removed.
    pub fn is_known(self) -> bool {
        self.1.number().is_some()
    }
}

#[derive(Default)]
struct Entries {
    pages: Vec<Vec<Entry>>,
    count: usize,
}

impl Entries {
    #[inline]
    fn get(&self, number: u32) -> Option<&Entry> {
        self.pages.get(number as usize / PAGE_ENTRIES)?.get(number as usize % PAGE_ENTRIES)
    }

    #[inline]
    fn at(&mut self, number: u32) -> &mut Entry {
        &mut self.pages[number as usize / PAGE_ENTRIES][number as usize % PAGE_ENTRIES]
    }

    #[inline]
    fn key(&self, number: u32) -> KeyHash {
        self.pages[number as usize / PAGE_ENTRIES][number as usize % PAGE_ENTRIES].key
    }

    /// With the start of the next, as an entry may lie in two lines of the cache.
    #[inline]
    fn prefetch(&self, number: u32) {
        if let Some(page) = self.pages.get(number as usize / PAGE_ENTRIES) {
            prefetch_index(page, number as usize % PAGE_ENTRIES);
            prefetch_index(page, number as usize % PAGE_ENTRIES + 1);
        }
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        self.count += 1;
        match self.pages.last_mut() {
            Some(page) if page.len() < page.capacity().min(PAGE_ENTRIES) => page.push(entry),
            _ => self.page_with_room().push(entry),
        }
    }

    /// The first page grows by little at a time, as a job may have hundreds of small tables.
    #[cold]
    fn page_with_room(&mut self) -> &mut Vec<Entry> {
        if self.pages.last().is_none_or(|page| page.len() == PAGE_ENTRIES) {
            self.pages.push(Vec::new());
        }
        let last = self.pages.len() - 1;
        let page = &mut self.pages[last];
        let wanted = if last == 0 { page.len() + page.len() / 4 + 16 } else { PAGE_ENTRIES };
        page.reserve_exact(wanted.min(PAGE_ENTRIES) - page.len());
        page
    }

    fn pop(&mut self) -> Option<Entry> {
        self.pages.pop_if(|page| page.is_empty());
        self.pages.last_mut()?.pop().inspect(|_| self.count -= 1)
    }
}

/// Unpacks an entry. `None` if it only hides what the runs have.
#[inline]
fn contents<'a>(entry: &Entry, texts: &'a Texts) -> Option<(KeyState, OrderingValue<'a>)> {
    let state = KeyState::unpack(entry.state)?;
    let ordering = match texts.values.is_empty() {
        true => OrderingValue::Int(entry.ordering),
        false => OrderingValue::Bytes(&texts.values[entry.ordering as usize]),
    };
    Some((state, ordering))
}

impl KeyIndex {
    /// Looks up `keys[at]`, for a caller that goes through `keys` in order. It prefetches what the next ones need.
    #[inline(always)]
    pub fn spot_in_turn(&self, keys: &[KeyHash], at: usize) -> Spot {
        if at == 0 {
            self.prefetch_first(keys);
        }
        if let Some(key) = keys.get(at + 2 * KEYS_AHEAD) {
            self.numbers.prefetch(slot_hash(*key));
        }
        if let Some(key) = keys.get(at + KEYS_AHEAD) {
            self.entries.prefetch(self.numbers.likely_number(slot_hash(*key)));
        }
        self.spot(keys[at])
    }

    #[inline(never)]
    fn prefetch_first(&self, keys: &[KeyHash]) {
        for key in keys.iter().take(2 * KEYS_AHEAD) {
            self.numbers.prefetch(slot_hash(*key));
        }
        for key in keys.iter().take(KEYS_AHEAD) {
            self.entries.prefetch(self.numbers.likely_number(slot_hash(*key)));
        }
    }

    /// Looks a key up.
    #[inline(always)]
    pub fn spot(&self, key: KeyHash) -> Spot {
        Spot(key, self.numbers.find(slot_hash(key), |number| self.entries.key(number) == key))
    }

    /// The key's state and ordering value. `None` if it has no entry.
    #[inline]
    pub fn get(&self, spot: Spot) -> Option<(KeyState, OrderingValue<'_>)> {
        contents(self.entries.get(spot.1.number()?)?, &self.texts)
    }

    /// Adds the key's entry, or replaces it.
    #[inline(always)]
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
    #[inline(always)]
    pub fn put_clean(&mut self, spot: Spot, state: KeyState, ordering: OrderingValue) -> u32 {
        let ordering = match ordering {
            OrderingValue::Int(number) => number,
            OrderingValue::Bytes(bytes) => self.texts.add(bytes),
        };
        self.set(spot, state.pack(), ordering)
    }

    #[inline(always)]
    fn set(&mut self, Spot(key, mut slot): Spot, state: u32, ordering: i64) -> u32 {
        let entry = Entry { key, ordering, state };
        if let Some(number) = slot.number() {
            self.texts.release(std::mem::replace(self.entries.at(number), entry).ordering);
            return number;
        }
        let keys = self.keys();
        if keys == self.numbers.capacity() {
            self.make_room(2 * keys + 8);
            slot = self.numbers.find(slot_hash(key), |_| false);
        }
        if keys == self.dirty.len() * 64 {
            self.dirty.push(0);
        }
        self.entries.push(entry);
        self.numbers.set(slot, slot_hash(key), keys as u32);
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
        let key = |word: u64| self.entries.key(word as u32);
        let mut words = Vec::with_capacity(self.dirty.iter().map(|word| word.count_ones() as usize).sum());
        words.extend(self.dirty_numbers().map(|number| u64::from(key(number.into()).0[3]) << 32 | u64::from(number)));
        words.sort_unstable();
        for tied in words.chunk_by_mut(|one, other| one >> 32 == other >> 32) {
            tied.sort_unstable_by_key(|word| run_key(key(*word)));
        }
        words
    }

    /// The keys of the [`Self::sorted_changes`], each with what [`Self::get`] says of it.
    #[inline]
    pub fn changes(&self, words: &[u64]) -> impl Iterator<Item = (KeyHash, Option<(KeyState, OrderingValue<'_>)>)> {
        words.iter().enumerate().filter_map(|(at, word)| {
            if let Some(later) = words.get(at + KEYS_AHEAD) {
                self.entries.prefetch(*later as u32);
            }
            self.entries.get(*word as u32).map(|entry| (entry.key, contents(entry, &self.texts)))
        })
    }

    fn spot_of(&self, number: u32) -> Spot {
        self.spot(self.entries.key(number))
    }

    /// Once a run has all its changes.
    pub fn mark_clean(&mut self) {
        let is_removed = |number: &u32| self.entries.get(*number).is_some_and(|entry| entry.state == REMOVED);
        let removed: Vec<_> = self.dirty_numbers().rev().filter(is_removed).collect();
        for number in removed {
            self.drop_entry(self.spot_of(number));
        }
        self.dirty.fill(0);
        self.has_runs = true;
    }

    /// Makes room for so many keys in all, which saves growing step by step.
    pub fn reserve(&mut self, keys: usize) {
        if keys > self.numbers.capacity() {
            self.make_room(keys + keys / 4);
        }
    }

    /// Goes through the entries in order, and needs the old table no more.
    #[cold]
    fn make_room(&mut self, keys: usize) {
        self.numbers = EntryNumbers::default();
        self.numbers = EntryNumbers::with_capacity(keys.min(u32::MAX as usize));
        let mut number = 0;
        for page in &self.entries.pages {
            for (at, entry) in page.iter().enumerate() {
                if let Some(later) = page.get(at + 2 * KEYS_AHEAD) {
                    self.numbers.prefetch(slot_hash(later.key));
                }
                self.numbers.add(slot_hash(entry.key), number);
                number += 1;
            }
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
    fn drop_entry(&mut self, Spot(_, slot): Spot) {
        let Some(number) = slot.number() else { return };
        self.numbers.remove(slot, |number| slot_hash(self.entries.key(number)));
        self.texts.release(self.entries.at(number).ordering);
        let last_number = self.keys() as u32 - 1;
        let is_dirty = self.set_dirty(last_number, false);
        if let Some(last) = self.entries.pop().filter(|_| number != last_number) {
            let hash = slot_hash(last.key);
            self.numbers.set(self.numbers.find(hash, |held| held == last_number), hash, number);
            *self.entries.at(number) = last;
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
                    let spot = self.spot_of(number);
                    if self.set_dirty(number, false) { self.remove(spot) } else { self.drop_entry(spot) }
                }
                _ => {}
            }
        }
    }

    /// How many keys it has, stored or remembered.
    pub fn keys(&self) -> usize {
        self.entries.count
    }

    /// About how much memory it has allocated.
    pub fn bytes(&self) -> usize {
        let texts = self.texts.bytes + self.texts.values.capacity() * size_of::<Box<[u8]>>();
        let entries = self.entries.pages.first().map_or(0, Vec::capacity) * self.entries.pages.len();
        self.numbers.bytes() + entries * size_of::<Entry>() + texts + size_of_val(&self.dirty[..])
    }
}

/// What the hash table goes by. The last word is left out, as that has picked the key's worker.
#[inline(always)]
fn slot_hash(KeyHash([high, low, ..]): KeyHash) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// A key as runs have it. The word that picks its worker comes first.
#[inline]
pub fn run_key(KeyHash([first, second, third, last]): KeyHash) -> (u64, [u8; 8]) {
    (u64::from(last) << 32 | u64::from(first), (u64::from(second) << 32 | u64::from(third)).to_be_bytes())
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
    fn it_agrees_with_a_map_while_it_grows_and_shrinks() {
        let (mut index, mut model, mut rng) =
            (KeyIndex::default(), foldhash::HashMap::default(), fastrand::Rng::with_seed(1));
        assert_eq!(index.bytes(), 0, "spilling would never end");
        for round in 0..240 {
            let range = if round % 3 == 0 { 50 } else { 3 * PAGE_ENTRIES };
            let keys: Vec<_> = (0..500).map(|_| KeyHash::of(&rng.usize(..range).to_string())).collect();
            for (at, key) in keys.iter().enumerate() {
                let (spot, value) = (index.spot_in_turn(&keys, at), OrderingValue::Int(rng.i64(..)));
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

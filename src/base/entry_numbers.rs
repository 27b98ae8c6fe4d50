//! A hash table that has only the numbers of its entries. Its user keeps the entries, and hashes their keys.
//!
//! A large table is bound by misses of the processor's cache. `hashbrown` has two for a key, as it keeps its tags apart
//! from its values. Here a slot has both: the bits that no number needs are of the key's hash. Probing is linear.

use prefetch_index::prefetch_index;

/// No number has all its bits set.
const EMPTY: u32 = u32::MAX;
/// Nearly all keys are within so many slots of their first.
const NEAR_SLOTS: usize = 8;

/// It does not grow. Its user fills a larger one.
pub struct EntryNumbers {
    slots: Vec<u32>,
    /// The bits of a slot that have the number.
    number_bits: u32,
    capacity: usize,
}

/// A key's slot: the one that has it, with its number, or else the empty one that would.
#[derive(Clone, Copy)]
pub struct Slot {
    at: usize,
    number: u32,
}

impl Slot {
    /// `None` if it is empty.
    #[inline]
    pub fn number(self) -> Option<u32> {
        (self.number != EMPTY).then_some(self.number)
    }
}

impl Default for EntryNumbers {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl EntryNumbers {
    /// For the numbers below `capacity`. A quarter of its slots stay empty.
    pub fn with_capacity(capacity: usize) -> Self {
        let number_bits = u32::try_from((capacity + 1).next_power_of_two() - 1).unwrap_or(u32::MAX);
        Self { slots: vec![EMPTY; capacity + capacity / 3 + 1], number_bits, capacity }
    }

    /// How many numbers it can have.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The memory that it has allocated. Without capacity it has none that spilling could free.
    pub fn bytes(&self) -> usize {
        if self.capacity == 0 { 0 } else { size_of_val(&self.slots[..]) }
    }

    /// Where the search for a key begins.
    #[inline]
    fn first_slot(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    #[inline]
    fn next_slot(&self, at: usize) -> usize {
        if at + 1 == self.slots.len() { 0 } else { at + 1 }
    }

    #[inline]
    fn tag(&self, hash: u64) -> u32 {
        hash as u32 & !self.number_bits
    }

    /// Prefetches the slots that a key is likely to be in.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch_index(&self.slots, self.first_slot(hash));
        prefetch_index(&self.slots, self.first_slot(hash) + NEAR_SLOTS - 1);
    }

    /// The number that a key probably has if it has any, or else 0. It does not branch on what the slots hold.
    #[inline]
    pub fn likely_number(&self, hash: u64) -> u32 {
        let Some(near) = self.slots[self.first_slot(hash)..].first_chunk::<NEAR_SLOTS>() else { return 0 };
        // Without its tag, only a slot that had the key's is as low as a number. An empty one never is.
        let least = near.iter().fold(u32::MAX, |least, slot| least.min(slot ^ self.tag(hash)));
        std::hint::select_unpredictable(least < self.number_bits, least, 0)
    }

    /// `is_its` says whether the entry of a number is the key's.
    #[inline(always)]
    pub fn find(&self, hash: u64, mut is_its: impl FnMut(u32) -> bool) -> Slot {
        let (mut at, tag) = (self.first_slot(hash), self.tag(hash));
        while self.slots[at] != EMPTY {
            let number = self.slots[at] ^ tag;
            if number <= self.number_bits && is_its(number) {
                return Slot { at, number };
            }
            at = self.next_slot(at);
        }
        Slot { at, number: EMPTY }
    }

    /// Gives a key this number, in the slot that was just found for it.
    #[inline]
    pub fn set(&mut self, slot: Slot, hash: u64, number: u32) {
        self.slots[slot.at] = self.tag(hash) | number;
    }

    /// Gives this number to a key that has none.
    #[inline]
    pub fn add(&mut self, hash: u64, number: u32) {
        self.set(self.find(hash, |_| false), hash, number);
    }

    /// Empties a slot, and moves up the later keys that could no longer be found. `hash_of` hashes a number's key.
    pub fn remove(&mut self, slot: Slot, hash_of: impl Fn(u32) -> u64) {
        let (mut gap, mut at, length) = (slot.at, self.next_slot(slot.at), self.slots.len());
        while self.slots[at] != EMPTY {
            let steps_from = |start: usize| if start <= at { at - start } else { at + length - start };
            if steps_from(self.first_slot(hash_of(self.slots[at] & self.number_bits))) >= steps_from(gap) {
                self.slots[gap] = self.slots[at];
                gap = at;
            }
            at = self.next_slot(at);
        }
        self.slots[gap] = EMPTY;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_slot_is_no_likely_number_whatever_the_tag() {
        let mut numbers = EntryNumbers::with_capacity(100);
        let hash = u64::from(EMPTY);
        assert_eq!(numbers.likely_number(hash), 0);
        numbers.add(hash, 99);
        assert_eq!(numbers.likely_number(hash), 99);
    }
}

//! A group's aggregates as a difference, so that adding up differences keeps them current.
//!
//! Every sum is exact, that of floats too. It thus depends on the group's rows alone, and not on their order or
//! on rows that have come and gone.

use arrow::datatypes::i256;
use serde::{Deserialize, Serialize};

use super::row::PackedRow;
use crate::state::Difference;

/// The parts of one aggregate's sum.
const COUNT: u8 = 0;
const LOW_BITS: u8 = 1;
const HIGH_BITS: u8 = 2;
const NANS: u8 = 3;
const INFINITIES: [u8; 2] = [4, 5];
/// Followed by one part for each 32 binary exponents.
const FIRST_LIMB: u8 = 6;
/// Those for all exponents, and for what the highest carries.
const LIMBS: usize = 68;

/// An aggregate's place among those of its query.
pub type Slot = u32;

/// Both lists are sorted, and have no zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sums {
    rows: i64,
    numbers: Vec<((Slot, u8), i128)>,
    /// The value of each `min` and `max`.
    extremes: Vec<((Slot, PackedRow), i128)>,
}

fn add<K: Ord + Clone>(entries: &mut Vec<(K, i128)>, key: &K, amount: i128) {
    match entries.binary_search_by(|(other, _)| other.cmp(key)) {
        Ok(at) if entries[at].1.wrapping_add(amount) == 0 => drop(entries.remove(at)),
        Ok(at) => entries[at].1 = entries[at].1.wrapping_add(amount),
        Err(at) if amount != 0 => entries.insert(at, (key.clone(), amount)),
        Err(_) => {}
    }
}

impl Difference for Sums {
    fn add(&mut self, other: &Self) {
        self.rows += other.rows;
        other.numbers.iter().for_each(|(key, amount)| add(&mut self.numbers, key, *amount));
        other.extremes.iter().for_each(|(key, amount)| add(&mut self.extremes, key, *amount));
    }
}

impl Sums {
    /// A group is there for as long as it has rows.
    pub fn add_rows(&mut self, diff: i64) {
        self.rows += diff;
    }

    fn add_part(&mut self, slot: Slot, part: u8, amount: i128, diff: i64) {
        add(&mut self.numbers, &(slot, part), amount.wrapping_mul(diff.into()));
    }

    /// Adds `diff` to the number of values that an aggregate has.
    pub fn add_count(&mut self, slot: Slot, diff: i64) {
        self.add_part(slot, COUNT, 1, diff);
    }

    /// Adds an integer, or a decimal's unscaled number, `diff` times.
    pub fn add_integer(&mut self, slot: Slot, value: i128, diff: i64) {
        let low = value % (1 << 64);
        self.add_part(slot, LOW_BITS, low, diff);
        if low != value {
            self.add_part(slot, HIGH_BITS, (value - low) >> 64, diff);
        }
    }

    /// Adds a float `diff` times, without rounding. NaN and the infinities are counted apart.
    pub fn add_float(&mut self, slot: Slot, value: f64, diff: i64) {
        if !value.is_finite() {
            return self.add_part(
                slot,
                if value.is_nan() { NANS } else { INFINITIES[usize::from(value < 0.0)] },
                1,
                diff,
            );
        }
        let (exponent, fraction) = ((value.to_bits() >> 52) & 0x7FF, value.to_bits() & ((1 << 52) - 1));
        // The value is this many times 2^(shift - 1074).
        let (digits, shift) = if exponent == 0 { (fraction, 0) } else { (fraction | 1 << 52, exponent - 1) };
        let amount = i128::from(digits) << (shift % 32);
        self.add_part(slot, FIRST_LIMB + (shift / 32) as u8, if value < 0.0 { -amount } else { amount }, diff);
    }

    /// The difference that adds or takes away `value` as a group's `min` or `max`.
    pub fn of_extreme(slot: Slot, value: PackedRow, diff: i64) -> Self {
        Self { extremes: vec![((slot, value), diff.into())], ..Self::default() }
    }

    fn part(&self, slot: Slot, part: u8) -> i128 {
        self.numbers.binary_search_by_key(&(slot, part), |(key, _)| *key).map_or(0, |at| self.numbers[at].1)
    }

    /// The number of values that an aggregate has.
    pub fn count(&self, slot: Slot) -> i64 {
        self.part(slot, COUNT) as i64
    }

    /// The exact sum of an aggregate's integers.
    pub fn integer(&self, slot: Slot) -> i256 {
        let [high, low] = [HIGH_BITS, LOW_BITS].map(|part| i256::from_i128(self.part(slot, part)));
        high.wrapping_mul(i256::from_i128(1 << 64)).wrapping_add(low)
    }

    /// The float that is nearest to the exact sum.
    pub fn float(&self, slot: Slot) -> f64 {
        let special = [(NANS, f64::NAN), (INFINITIES[0], f64::INFINITY), (INFINITIES[1], f64::NEG_INFINITY)];
        let special = special.into_iter().filter(|(part, _)| self.part(slot, *part) != 0).map(|(_, value)| value);
        if let Some(sum) = special.reduce(|sum, value| sum + value) {
            return if sum.is_nan() { f64::NAN } else { sum };
        }
        let mut limbs = [0; LIMBS];
        for ((_, part), amount) in self.numbers.iter().filter(|((own, part), _)| *own == slot && *part >= FIRST_LIMB) {
            limbs[usize::from(part - FIRST_LIMB)] = *amount;
        }
        match digits(limbs) {
            Some(digits) => nearest_float(&digits),
            None => -digits(limbs.map(i128::wrapping_neg)).map_or(0.0, |digits| nearest_float(&digits)),
        }
    }

    /// The encoded value of a `min` or `max`. `None` if the group has only nulls for it.
    pub fn extreme(&self, slot: Slot) -> Option<&PackedRow> {
        self.extremes.iter().find(|((own, _), _)| *own == slot).map(|((_, value), _)| value)
    }
}

/// The sum of the limbs in base 2^32, the least digit first. `None` if it is negative.
fn digits(limbs: [i128; LIMBS]) -> Option<[u32; LIMBS]> {
    let mut digits = [0; LIMBS];
    let mut carry = 0i128;
    for (digit, limb) in digits.iter_mut().zip(limbs) {
        carry = carry.wrapping_add(limb);
        *digit = carry as u32;
        carry >>= 32;
    }
    (carry >= 0).then_some(digits)
}

/// The digits count in units of 2^-1074.
fn nearest_float(digits: &[u32; LIMBS]) -> f64 {
    let highest = digits.iter().rposition(|digit| *digit != 0).unwrap_or(0);
    let lowest = highest.saturating_sub(2);
    let leading = digits[lowest..=highest].iter().rev().fold(0, |value, digit| value << 32 | u128::from(*digit));
    // Of the other digits it matters only whether there are any, which breaks a tie.
    let has_more = digits[..lowest].iter().any(|digit| *digit != 0);
    // In two factors, as no float is as small as the least of them together.
    let half = 2f64.powi(16 * lowest as i32 - 537);
    (leading | u128::from(has_more)) as f64 * half * half
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_that_has_come_and_gone_leaves_no_trace() {
        for kept in [0.1, -3.5e-320, f64::MAX, 0.0] {
            let mut sums = Sums::default();
            sums.add_float(0, kept, 1);
            for diff in [3, -3] {
                [1e300, -1e-300, f64::NAN, f64::INFINITY, 0.3]
                    .into_iter()
                    .for_each(|value| sums.add_float(0, value, diff));
                assert_eq!(sums.float(0).is_nan(), diff > 0);
            }
            assert_eq!(sums.float(0), kept);
        }
    }

    #[test]
    fn integers_add_up_past_128_bits_and_back() {
        let (mut sums, large) = (Sums::default(), 9 * 10i128.pow(37));
        sums.add_integer(0, large, 5);
        assert_eq!(sums.integer(0), i256::from_i128(large) * i256::from_i128(5));
        sums.add_integer(0, -large - 1, 5);
        assert_eq!(sums.integer(0), i256::from_i128(-5));
    }
}

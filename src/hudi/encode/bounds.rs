//! The least and the greatest value of a column chunk, by which readers skip it.

use std::ops::Range;

use parquet::basic::Type as Physical;
use parquet::data_type::{ByteArray, FixedLenByteArray};
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::schema::types::ColumnDescriptor;

const MAX_BOUND_BYTES: usize = 64;

/// The least and the greatest value so far, of numbers or of bytes.
#[derive(Default)]
pub struct Bounds {
    numbers: Option<(i128, i128)>,
    texts: Option<(Vec<u8>, Vec<u8>)>,
}

impl Bounds {
    /// Widens the bounds to hold an integer or an unscaled decimal.
    pub fn add_number(&mut self, number: i128) {
        let (least, greatest) = self.numbers.unwrap_or((number, number));
        self.numbers = Some((least.min(number), greatest.max(number)));
    }

    /// Widens the bounds to hold a string or bytes, compared byte by byte.
    #[inline]
    pub fn add_text(&mut self, text: &[u8]) {
        let Some((least, greatest)) = &mut self.texts else { return self.texts = Some((text.into(), text.into())) };
        // Most values differ from both in their first byte.
        if text.first() <= least.first() && *text < **least {
            text.clone_into(least);
        } else if text.first() >= greatest.first() && *text > **greatest {
            text.clone_into(greatest);
        }
    }

    /// The same for many texts, which lie at these places in `bytes`.
    #[inline(always)]
    pub fn add_texts(&mut self, bytes: &[u8], mut ranges: impl Iterator<Item = Range<usize>>) {
        let Some(first) = ranges.next().map(|range| &bytes[range]) else { return };
        let (mut least, mut greatest) = (first, first);
        for text in ranges.map(|range| &bytes[range]) {
            if is_less(greatest, text) {
                greatest = text;
            } else if is_less(text, least) {
                least = text;
            }
        }
        self.add_text(least);
        self.add_text(greatest);
    }

    /// The chunk's statistics for the footer. Long texts are cut to bounds that are not exact.
    pub fn statistics(self, column: &ColumnDescriptor, nulls: usize) -> Statistics {
        fn of<T>(bounds: Option<(T, T)>, nulls: usize, is_signed: bool) -> ValueStatistics<T> {
            let (least, greatest) = bounds.unzip();
            ValueStatistics::new(least, greatest, None, Some(nulls as u64), false)
                .with_backwards_compatible_min_max(is_signed)
        }
        let fixed =
            |number: i128| FixedLenByteArray::from(number.to_be_bytes()[16 - column.type_length() as usize..].to_vec());
        match column.physical_type() {
            Physical::INT32 => of(self.numbers.map(|(a, b)| (a as i32, b as i32)), nulls, true).into(),
            Physical::INT64 => of(self.numbers.map(|(a, b)| (a as i64, b as i64)), nulls, true).into(),
            Physical::FIXED_LEN_BYTE_ARRAY => of(self.numbers.map(|(a, b)| (fixed(a), fixed(b))), nulls, true).into(),
            _ => {
                let [least_is_exact, greatest_is_exact] =
                    self.texts.as_ref().map_or([false; 2], |(least, greatest)| {
                        [least, greatest].map(|bound| bound.len() <= MAX_BOUND_BYTES)
                    });
                let bounds = self.texts.and_then(|(least, greatest)| {
                    Some((ByteArray::from(short_below(least)), ByteArray::from(short_above(greatest)?)))
                });
                let is_known = bounds.is_some();
                let statistics = of(bounds, nulls, false).with_min_is_exact(is_known && least_is_exact);
                statistics.with_max_is_exact(is_known && greatest_is_exact).into()
            }
        }
    }
}

/// Compares eight bytes at a time, as most texts are too short for a call to pay.
#[inline(always)]
fn is_less(one: &[u8], other: &[u8]) -> bool {
    let common = one.len().min(other.len());
    let (Some(own_last), Some(their_last)) = (one[..common].last_chunk(), other[..common].last_chunk()) else {
        return one.iter().lt(other);
    };
    for (own, theirs) in one.as_chunks().0.iter().zip(other.as_chunks().0) {
        if own != theirs {
            return u64::from_be_bytes(*own) < u64::from_be_bytes(*theirs);
        }
    }
    // These overlap the words that were equal.
    (u64::from_be_bytes(*own_last), one.len()) < (u64::from_be_bytes(*their_last), other.len())
}

/// Cuts between two characters.
fn short_below(mut text: Vec<u8>) -> Vec<u8> {
    let is_start = |at: &usize| text.get(*at).is_none_or(|byte| byte & 0xC0 != 0x80);
    text.truncate((0..=MAX_BOUND_BYTES).rfind(is_start).unwrap_or(0));
    text
}

/// Raises a byte that stays valid UTF-8 by it, and cuts after its character. `None` if it has none.
fn short_above(mut text: Vec<u8>) -> Option<Vec<u8>> {
    if text.len() > MAX_BOUND_BYTES {
        let can_rise = |at: &usize| matches!(text[*at], 0..=0x7E | 0x80..=0xBE) && text[at + 1] & 0xC0 != 0x80;
        let last = (0..MAX_BOUND_BYTES).rfind(can_rise)?;
        text[last] += 1;
        text.truncate(last + 1);
    }
    Some(text)
}

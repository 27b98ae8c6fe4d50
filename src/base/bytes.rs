//! Copies and compares short texts without a call for each.

use std::ops::Range;

/// So many bytes are copied at once, whether or not they all belong to the text.
pub const BLOCK: usize = 48;

/// Copies `from[range]` to `to` at `at`. It may overwrite up to [`BLOCK`] bytes after it.
#[inline(always)]
pub fn copy_text(from: &[u8], range: Range<usize>, to: &mut [u8], at: usize) {
    copy_in_block::<BLOCK>(from, range, to, at)
}

/// The same with a block of `N` bytes.
#[inline(always)]
pub fn copy_in_block<const N: usize>(from: &[u8], range: Range<usize>, to: &mut [u8], at: usize) {
    match (from[range.start..].first_chunk::<N>(), to[at..].first_chunk_mut::<N>()) {
        (Some(block), Some(place)) if range.len() <= N => *place = *block,
        _ => to[at..at + range.len()].copy_from_slice(&from[range]),
    }
}

/// Whether two texts are equal. Up to 16 bytes are compared as two words, which may overlap.
#[inline(always)]
pub fn is_same_text(one: &[u8], other: &[u8]) -> bool {
    #[inline(always)]
    fn have_same_ends<const N: usize>(one: &[u8], other: &[u8]) -> bool {
        (one.first_chunk::<N>() == other.first_chunk()) & (one.last_chunk::<N>() == other.last_chunk())
    }
    one.len() == other.len()
        && match one.len() {
            4..8 => have_same_ends::<4>(one, other),
            8..=16 => have_same_ends::<8>(one, other),
            _ => one == other,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_differ_by_any_byte_and_by_their_length() {
        for length in 0..20 {
            let text = vec![b'a'; length];
            assert!(is_same_text(&text, &text.clone()) && !is_same_text(&text, &vec![b'a'; length + 1]));
            for at in 0..length {
                let mut other = text.clone();
                other[at] = b'b';
                assert!(!is_same_text(&text, &other), "{length} {at}");
            }
        }
    }
}

//! Copies short texts without a call for each.

use std::ops::Range;

/// So many bytes are copied at once, whether or not they all belong to the text.
pub const BLOCK: usize = 48;

/// Copies `from[range]` to `to` at `at`. It may overwrite up to [`BLOCK`] bytes after it.
#[inline(always)]
pub fn copy_text(from: &[u8], range: Range<usize>, to: &mut [u8], at: usize) {
    match (from[range.start..].first_chunk::<BLOCK>(), to[at..].first_chunk_mut::<BLOCK>()) {
        (Some(block), Some(place)) if range.len() <= BLOCK => *place = *block,
        _ => to[at..at + range.len()].copy_from_slice(&from[range]),
    }
}

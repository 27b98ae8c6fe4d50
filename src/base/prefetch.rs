//! Asks the processor to bring memory into its cache. Unlike a read, that holds up nothing that follows.

use std::ops::Range;

use prefetch_index::prefetch_index;

/// What is fetched at once.
pub const CACHE_LINE_BYTES: usize = 64;

/// Of the value at `at`, which may lie beyond `values`.
#[inline(always)]
pub fn prefetch<T>(values: &[T], at: usize) {
    prefetch_index(values, at)
}

/// Of the values in `range`, which may reach beyond `values`.
#[inline(always)]
pub fn prefetch_range<T>(values: &[T], range: Range<usize>) {
    for at in range.step_by((CACHE_LINE_BYTES / size_of::<T>()).max(1)) {
        prefetch(values, at);
    }
}

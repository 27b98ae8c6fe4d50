//! Rows as bytes, which is how operators keep them.
//!
//! The bytes are Arrow's row format. They sort as the values do, and each column tells its own length, so two rows
//! put together are a row of all their columns.

use std::cmp::Ordering;
use std::ops::Deref;

use arrow::array::{ArrayRef, new_null_array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, FieldRef};
use arrow::row::{RowConverter, Rows, SortField};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::base::error::Result;
use crate::sql::dialect::canonical;

/// One row in Arrow's row format. Up to 24 bytes need no allocation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PackedRow(SmallVec<[u8; 24]>);

impl PackedRow {
    /// A copy of the bytes of an encoded row.
    pub fn new(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    /// The row with the columns of `first`, and then those of `second`.
    pub fn joined(first: &[u8], second: &[u8]) -> Self {
        let mut bytes = SmallVec::with_capacity(first.len() + second.len());
        bytes.extend_from_slice(first);
        bytes.extend_from_slice(second);
        Self(bytes)
    }

    /// What it takes beside its own size.
    pub fn heap_bytes(&self) -> usize {
        if self.0.spilled() { self.len().next_multiple_of(16) } else { 0 }
    }
}

impl Deref for PackedRow {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl PartialEq for PackedRow {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.cmp(other).is_eq()
    }
}

impl Eq for PackedRow {}

impl std::hash::Hash for PackedRow {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl PartialEq<PackedRow> for [u8] {
    #[inline]
    fn eq(&self, other: &PackedRow) -> bool {
        *self == **other
    }
}

impl Ord for PackedRow {
    /// Eight bytes at a time, as rows are too short for a call to pay.
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let shared = self.len().min(other.len());
        let (one, two) = (&self[..shared], &other[..shared]);
        let (Some(last), Some(other_last)) = (one.last_chunk(), two.last_chunk()) else { return (**self).cmp(other) };
        let words = one.as_chunks().0.iter().zip(two.as_chunks().0);
        let (word, other_word) = words.into_iter().find(|(word, other)| word != other).unwrap_or((last, other_last));
        u64::from_be_bytes(*word).cmp(&u64::from_be_bytes(*other_word)).then(self.len().cmp(&other.len()))
    }
}

impl PartialOrd for PackedRow {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Picks the worker that keeps a key.
pub fn route(key: &[u8]) -> u64 {
    use std::hash::BuildHasher;
    foldhash::quality::FixedState::default().hash_one(key)
}

/// Converts between columns of given types and rows as bytes.
pub struct Codec {
    converter: RowConverter,
    types: Vec<DataType>,
}

/// The rows of a batch. `None` if they have no columns.
pub struct Encoded(Option<Rows>);

impl Encoded {
    /// The bytes of one row, which are empty if it has no columns.
    #[inline]
    pub fn row(&self, index: usize) -> &[u8] {
        self.0.as_ref().map_or(&[], |rows| rows.row(index).data())
    }
}

impl Codec {
    /// A codec whose rows sort in ascending order, with nulls first.
    pub fn new(fields: &[FieldRef]) -> Result<Self> {
        Self::ordered(fields, |_| SortOptions::default())
    }

    /// A codec whose rows sort as `order` says for the column at each place.
    pub fn ordered(fields: &[FieldRef], order: impl Fn(usize) -> SortOptions) -> Result<Self> {
        let types: Vec<_> = fields.iter().map(|field| field.data_type().clone()).collect();
        let sorted = types.iter().enumerate().map(|(at, ty)| SortField::new_with_options(ty.clone(), order(at)));
        Ok(Self { converter: RowConverter::new(sorted.collect())?, types })
    }

    /// The rows as bytes, with each value exactly as it is.
    pub fn encode(&self, columns: &[ArrayRef]) -> Result<Encoded> {
        Ok(Encoded((!columns.is_empty()).then(|| self.converter.convert_columns(columns)).transpose()?))
    }

    /// For values that are compared: those that SQL calls equal get the same bytes.
    pub fn encode_keys(&self, columns: &[ArrayRef]) -> Result<Encoded> {
        self.encode(&columns.iter().map(canonical).collect::<Vec<_>>())
    }

    /// The columns of rows that were encoded with the same types and order.
    pub fn decode<'a>(&self, rows: impl Iterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let parser = self.converter.parser();
        let columns = self.converter.convert_rows(rows.map(|row| parser.parse(row)))?;
        // Dictionaries come back as their values.
        let restore = |(column, ty)| Ok(crate::hudi::schema::conform_array(column, ty)?);
        columns.iter().zip(&self.types).map(restore).collect()
    }

    /// The row in which every column is null.
    pub fn nulls(&self) -> Result<PackedRow> {
        let columns: Vec<_> = self.types.iter().map(|ty| new_null_array(ty, 1)).collect();
        Ok(PackedRow::new(self.encode(&columns)?.row(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_compare_as_their_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = || (0..random.usize(0..30)).map(|_| u8::from(random.u8(..) < 16) * 200).collect::<Vec<_>>();
        for (one, other) in (0..20_000).map(|_| (bytes(), bytes())) {
            assert_eq!(PackedRow::new(&one).cmp(&PackedRow::new(&other)), one.cmp(&other));
        }
    }
}

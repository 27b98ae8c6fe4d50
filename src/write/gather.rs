//! Picks the rows of each file group out of the batches that they came in.
//!
//! Arrow's `interleave` would look at every batch again for each group, and make a call for each text.

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, StringArray, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::interleave;
use arrow::datatypes::{ArrowNativeType, DataType};
use arrow::error::ArrowError;

use crate::base::bytes::{BLOCK, copy_text};
use crate::base::error::Result;

/// The number of a batch, and of a row in it.
pub type Place = (u32, u32);

/// For each batch, or for each group.
type Nulls = Vec<Option<NullBuffer>>;

#[inline(always)]
fn widened(&(batch, row): &Place) -> (usize, usize) {
    (batch as usize, row as usize)
}

/// Picks the same places out of one column after another.
pub struct Gatherer<'a> {
    groups: &'a [&'a [Place]],
    /// Those of each batch in the last column that had any, and of each group. A delete is null in most columns.
    last_nulls: (Nulls, Nulls),
}

impl<'a> Gatherer<'a> {
    /// With the places of each group.
    pub fn new(groups: &'a [&'a [Place]]) -> Self {
        Self { groups, last_nulls: Default::default() }
    }

    /// For each group, its values. `arrays` are one column of all batches.
    pub fn column(&mut self, arrays: &[&dyn Array]) -> Result<Vec<ArrayRef>> {
        let data_type = arrays[0].data_type();
        match (data_type, data_type.primitive_width()) {
            (DataType::Utf8, _) => self.texts(arrays),
            (_, Some(4)) => self.numbers::<i32>(arrays),
            (_, Some(8)) => self.numbers::<i64>(arrays),
            (_, Some(16)) => self.numbers::<i128>(arrays),
            _ => {
                let pick = |places: &&[Place]| Ok(interleave(arrays, &places.iter().map(widened).collect::<Vec<_>>())?);
                self.groups.iter().map(pick).collect()
            }
        }
    }

    /// Which values of each group are null.
    fn nulls(&mut self, arrays: &[&dyn Array]) -> Nulls {
        let nulls: Nulls =
            arrays.iter().map(|array| array.nulls().filter(|nulls| nulls.null_count() > 0).cloned()).collect();
        if nulls.iter().all(Option::is_none) {
            return vec![None; self.groups.len()];
        }
        if nulls != self.last_nulls.0 {
            let is_valid = |(batch, row): (usize, usize)| nulls[batch].as_ref().is_none_or(|nulls| nulls.is_valid(row));
            let pick = |places: &&[Place]| {
                Some(BooleanBuffer::collect_bool(places.len(), |at| is_valid(widened(&places[at]))).into())
            };
            let picked = self.groups.iter().map(pick).collect();
            self.last_nulls = (nulls, picked);
        }
        self.last_nulls.1.clone()
    }

    /// For any type whose values are as wide as `T`.
    fn numbers<T: ArrowNativeType>(&mut self, arrays: &[&dyn Array]) -> Result<Vec<ArrayRef>> {
        let all: Vec<_> = arrays.iter().map(|array| array.to_data()).collect();
        let values: Vec<_> = all.iter().map(|data| data.buffer::<T>(0)).collect();
        let pick = |(places, nulls): (&&[Place], _)| {
            let picked: Vec<T> = places.iter().map(widened).map(|(batch, row)| values[batch][row]).collect();
            let data = ArrayData::builder(arrays[0].data_type().clone()).len(places.len());
            Ok(make_array(data.add_buffer(Buffer::from_vec(picked)).nulls(nulls).build()?))
        };
        self.groups.iter().zip(self.nulls(arrays)).map(pick).collect()
    }

    fn texts(&mut self, arrays: &[&dyn Array]) -> Result<Vec<ArrayRef>> {
        let all = arrays.iter().map(|array| array.as_string::<i32>());
        let (offsets, bytes): (Vec<_>, Vec<_>) = all.map(|texts| (texts.value_offsets(), texts.value_data())).unzip();
        let mut starts = Vec::new();
        let pick = |(places, nulls): (&&[Place], _)| {
            let (mut ends, mut length) = (vec![0; places.len() + 1], 0);
            starts.resize(places.len(), 0);
            for (((batch, row), start), end) in places.iter().map(widened).zip(&mut starts).zip(&mut ends[1..]) {
                let own = &offsets[batch][row..row + 2];
                length += (own[1] - own[0]) as usize;
                (*start, *end) = (own[0] as usize, length as i32);
            }
            if i32::try_from(length).is_err() {
                return Err(ArrowError::OffsetOverflowError(length).into());
            }
            let mut picked = vec![0; length + BLOCK];
            for (((batch, _), &start), ends) in places.iter().map(widened).zip(&starts).zip(ends.windows(2)) {
                copy_text(bytes[batch], start..start + (ends[1] - ends[0]) as usize, &mut picked, ends[0] as usize);
            }
            picked.truncate(length);
            let texts = StringArray::try_new(OffsetBuffer::new(ends.into()), picked.into(), nulls)?;
            Ok(std::sync::Arc::new(texts) as ArrayRef)
        };
        self.groups.iter().zip(self.nulls(arrays)).map(pick).collect()
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;
    use arrow::compute::cast;

    use super::*;

    #[test]
    fn it_picks_what_interleave_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let groups = [1, 5, 200].map(|rows| (0..rows).map(|_| (rng.u32(..3), rng.u32(..50))).collect::<Vec<_>>());
        let groups = groups.each_ref().map(Vec::as_slice);
        let mut gatherer = Gatherer::new(&groups);
        let types = [DataType::Int32, DataType::Float64, DataType::Decimal128(30, 2), DataType::Utf8];
        for data_type in types.iter().cycle().take(40) {
            // So a column has the nulls of the one before it, others, or none.
            let (mut chance, tenths) =
                (fastrand::Rng::with_seed(rng.u64(..2)), [[0, 3, 10], [0; 3]][rng.usize(..4) / 3]);
            let arrays = tenths.map(|nulls| {
                let numbers: Int64Array =
                    (0..60).map(|_| (chance.u8(..10) >= nulls).then(|| rng.i64(..999) % 999)).collect();
                let long =
                    numbers.iter().map(|number| number.map(|number| "é".repeat(number.unsigned_abs() as usize % 40)));
                let values =
                    if *data_type == DataType::Utf8 { &long.collect::<StringArray>() as &dyn Array } else { &numbers };
                cast(values, data_type).unwrap().slice(7, 50)
            });
            let arrays = arrays.each_ref().map(AsRef::as_ref);
            let expected =
                groups.map(|places| interleave(&arrays, &places.iter().map(widened).collect::<Vec<_>>()).unwrap());
            assert_eq!(gatherer.column(&arrays).unwrap(), expected);
        }
    }
}

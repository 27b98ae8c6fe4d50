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

const CACHE_LINE_BYTES: usize = 64;

/// The number of a batch, and of a row in it.
pub type Place = (u32, u32);

#[inline(always)]
fn widened(&(batch, row): &Place) -> (usize, usize) {
    (batch as usize, row as usize)
}

/// For each list of places, the values there. `arrays` are one column of all batches.
pub fn gather(arrays: &[&dyn Array], groups: &[&[Place]]) -> Result<Vec<ArrayRef>> {
    let data_type = arrays[0].data_type();
    match (data_type, data_type.primitive_width()) {
        (DataType::Utf8, _) => texts(arrays, groups),
        (_, Some(4)) => numbers::<i32>(arrays, groups),
        (_, Some(8)) => numbers::<i64>(arrays, groups),
        (_, Some(16)) => numbers::<i128>(arrays, groups),
        _ => groups
            .iter()
            .map(|places| Ok(interleave(arrays, &places.iter().map(widened).collect::<Vec<_>>())?))
            .collect(),
    }
}

/// Reads a column once in order, which the processor foresees, so that picking from it seldom misses the cache.
fn prefetch<T: Copy>(column: &[&[T]], groups: &[&[Place]]) {
    let lines = column.iter().map(|values| size_of_val(*values)).sum::<usize>() / CACHE_LINE_BYTES;
    // With many workers, most of it is another's.
    if lines > 2 * groups.iter().map(|places| places.len()).sum::<usize>() {
        return;
    }
    for values in column {
        for value in values.iter().step_by(CACHE_LINE_BYTES / size_of::<T>()) {
            std::hint::black_box(*value);
        }
    }
}

/// Which of the values at some places are null.
fn nulls_of<'a>(arrays: &[&'a dyn Array]) -> impl Fn(&[Place]) -> Option<NullBuffer> + use<'a> {
    let nulls: Vec<_> = arrays.iter().map(|array| array.nulls().filter(|nulls| nulls.null_count() > 0)).collect();
    let has_any = nulls.iter().any(Option::is_some);
    move |places| {
        let is_valid = |at: usize| {
            let (batch, row) = widened(&places[at]);
            nulls[batch].is_none_or(|nulls| nulls.is_valid(row))
        };
        has_any.then(|| BooleanBuffer::collect_bool(places.len(), is_valid).into())
    }
}

/// For any type whose values are as wide as `T`.
fn numbers<T: ArrowNativeType>(arrays: &[&dyn Array], groups: &[&[Place]]) -> Result<Vec<ArrayRef>> {
    let all: Vec<_> = arrays.iter().map(|array| array.to_data()).collect();
    let (values, nulls): (Vec<_>, _) = (all.iter().map(|data| data.buffer::<T>(0)).collect(), nulls_of(arrays));
    prefetch(&values, groups);
    let pick = |places: &&[Place]| {
        let picked: Vec<T> = places.iter().map(widened).map(|(batch, row)| values[batch][row]).collect();
        let data = ArrayData::builder(arrays[0].data_type().clone()).len(places.len());
        Ok(make_array(data.add_buffer(Buffer::from_vec(picked)).nulls(nulls(places)).build()?))
    };
    groups.iter().map(pick).collect()
}

fn texts(arrays: &[&dyn Array], groups: &[&[Place]]) -> Result<Vec<ArrayRef>> {
    let all = arrays.iter().map(|array| array.as_string::<i32>());
    let (offsets, bytes): (Vec<_>, Vec<_>) = all.map(|texts| (texts.value_offsets(), texts.value_data())).unzip();
    prefetch(&offsets, groups);
    prefetch(&bytes, groups);
    let (nulls, mut starts) = (nulls_of(arrays), Vec::new());
    let pick = |places: &&[Place]| {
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
        let texts = StringArray::try_new(OffsetBuffer::new(ends.into()), picked.into(), nulls(places))?;
        Ok(std::sync::Arc::new(texts) as ArrayRef)
    };
    groups.iter().map(pick).collect()
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;
    use arrow::compute::cast;

    use super::*;

    #[test]
    fn it_picks_what_interleave_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        for data_type in [DataType::Int32, DataType::Float64, DataType::Decimal128(30, 2), DataType::Utf8] {
            let mut array = |nulls: u8| {
                let numbers: Int64Array =
                    (0..60).map(|_| (rng.u8(..10) >= nulls).then(|| rng.i64(..999) % 999)).collect();
                let long =
                    numbers.iter().map(|number| number.map(|number| "é".repeat(number.unsigned_abs() as usize % 40)));
                let values =
                    if data_type == DataType::Utf8 { &long.collect::<StringArray>() as &dyn Array } else { &numbers };
                cast(values, &data_type).unwrap().slice(7, 50)
            };
            let arrays = [array(0), array(3), array(10)];
            let arrays = arrays.each_ref().map(AsRef::as_ref);
            let groups = [1, 5, 200].map(|rows| (0..rows).map(|_| (rng.u32(..3), rng.u32(..50))).collect::<Vec<_>>());
            let expected = groups
                .each_ref()
                .map(|places| interleave(&arrays, &places.iter().map(widened).collect::<Vec<_>>()).unwrap());
            assert_eq!(gather(&arrays, &groups.each_ref().map(Vec::as_slice)).unwrap(), expected);
        }
    }
}

//! Parquet's mix of runs and packed bits, for dictionary numbers and for which values are null.
//!
//! A page is one run or is packed whole. The compression that follows finds the runs in between.

use arrow::array::{Array, ArrayRef, BooleanBufferBuilder};

use crate::hudi::avro_binary::put_varint;

fn write_run(value: u32, count: usize, bits: u32, out: &mut Vec<u8>) {
    put_varint(out, (count << 1) as u64);
    out.extend_from_slice(&value.to_le_bytes()[..bits.div_ceil(8) as usize]);
}

/// Definition levels come after their length.
fn write_sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 4]);
    write(out);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// Appends the definition levels of a flat, nullable column. `rows` is the arrays' length in all.
pub fn write_levels(arrays: &[&ArrayRef], rows: usize, out: &mut Vec<u8>) {
    if arrays.iter().all(|array| array.null_count() == 0) {
        return write_sized(out, |out| write_run(1, rows, 1, out));
    }
    let mut valid = BooleanBufferBuilder::new(rows);
    for array in arrays {
        match array.nulls() {
            Some(nulls) => valid.append_buffer(nulls.inner()),
            None => valid.append_n(array.len(), true),
        }
    }
    write_sized(out, |out| {
        put_varint(out, (rows.div_ceil(8) << 1 | 1) as u64);
        out.extend_from_slice(&valid.as_slice()[..rows.div_ceil(8)]);
    });
}

/// A page whose rows all have the first value of the dictionary.
pub fn write_constant(rows: usize, out: &mut Vec<u8>) {
    write_sized(out, |out| write_run(1, rows, 1, out));
    out.push(1);
    write_run(0, rows, 1, out);
}

/// All are below `limit`.
pub fn write_numbers(numbers: &[u32], limit: usize, out: &mut Vec<u8>) {
    let bits = (limit.max(2) - 1).ilog2() + 1;
    out.push(bits as u8);
    let Some(first) = numbers.first() else { return };
    if numbers.iter().all(|number| number == first) {
        return write_run(*first, numbers.len(), bits, out);
    }
    let groups = numbers.len().div_ceil(8);
    put_varint(out, (groups << 1 | 1) as u64);
    let (end, mut word, mut used) = (out.len() + groups * bits as usize, 0u64, 0);
    for number in numbers {
        word |= u64::from(*number) << used;
        used += bits;
        if used >= 32 {
            out.extend_from_slice(&(word as u32).to_le_bytes());
            (word, used) = (word >> 32, used - 32);
        }
    }
    out.extend_from_slice(&word.to_le_bytes());
    out.resize(end, 0);
}

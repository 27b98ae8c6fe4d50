//! The primitives of Avro's binary encoding, for delete blocks and for sources.

const CUT_SHORT: &str = "it ends too early";
/// Items of no bytes, such as nulls, could otherwise take any time.
const MAX_EMPTY_ITEMS: u64 = 1 << 16;

/// The error says what is wrong with the bytes.
pub type AvroResult<T> = std::result::Result<T, &'static str>;

/// Seven bits in each byte, as Parquet has them too.
pub fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Appends an `int` or a `long`, as a zigzag varint.
pub fn put_long(out: &mut Vec<u8>, value: i64) {
    put_varint(out, ((value << 1) ^ (value >> 63)) as u64);
}

/// Appends `bytes` or a `string`: the length, and then the content.
pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_long(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

/// The varint that eight bytes begin with, and its length. No branch depends on that. `None` if it is longer.
#[inline(always)]
fn varint_in_word(word: u64) -> Option<(u64, usize)> {
    let ends = Some(!word & 0x8080_8080_8080_8080).filter(|ends| *ends != 0)?;
    let own = word & (ends ^ (ends - 1));
    let pairs = (own & 0x007F_007F_007F_007F) | (own & 0x7F00_7F00_7F00_7F00) >> 1;
    let fours = (pairs & 0x0000_3FFF_0000_3FFF) | (pairs & 0x3FFF_0000_3FFF_0000) >> 2;
    Some(((fours & 0x0FFF_FFFF) | (fours >> 32) << 28, ends.trailing_zeros() as usize / 8 + 1))
}

/// The varint that `bytes` begin with, and its length.
#[inline(never)]
fn varint_by_bytes(bytes: &[u8]) -> AvroResult<(u64, usize)> {
    let mut number = 0;
    for (at, byte) in bytes.iter().take(10).enumerate() {
        number |= u64::from(byte & 0x7F) << (7 * at);
        if *byte < 0x80 {
            return Ok((number, at + 1));
        }
    }
    Err(if bytes.len() < 10 { CUT_SHORT } else { "a number is too long" })
}

/// The bytes that are left.
pub struct AvroInput<'a>(pub &'a [u8]);

impl<'a> AvroInput<'a> {
    /// Reads what [`put_varint`] has written.
    #[inline(always)]
    pub fn varint(&mut self) -> AvroResult<u64> {
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok((*byte).into());
        }
        let in_word = self.0.first_chunk().and_then(|word| varint_in_word(u64::from_le_bytes(*word)));
        let (number, length) = in_word.map_or_else(|| varint_by_bytes(self.0), Ok)?;
        self.0 = &self.0[length..];
        Ok(number)
    }

    /// Reads an `int` or a `long`.
    #[inline(always)]
    pub fn long(&mut self) -> AvroResult<i64> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Reads the next `length` bytes, and fails if fewer are left.
    #[inline(always)]
    pub fn take(&mut self, length: usize) -> AvroResult<&'a [u8]> {
        self.0.split_off(..length).ok_or(CUT_SHORT)
    }

    /// Reads `bytes` or a `string`: the length, and then the content.
    #[inline(always)]
    pub fn bytes(&mut self) -> AvroResult<&'a [u8]> {
        let length = usize::try_from(self.long()?).or(Err("a length is negative"))?;
        self.take(length)
    }

    /// Calls `each` at every item of an array or a map.
    pub fn items(&mut self, mut each: impl FnMut(&mut Self) -> AvroResult<()>) -> AvroResult<()> {
        let mut allowed = self.0.len() as u64 + MAX_EMPTY_ITEMS;
        loop {
            let count = self.long()?;
            match count {
                0 => return Ok(()),
                ..0 => drop(self.long()?),
                _ => {}
            }
            allowed = allowed.checked_sub(count.unsigned_abs()).ok_or(CUT_SHORT)?;
            (0..count.unsigned_abs()).try_for_each(|_| each(self))?;
        }
    }

    /// Reads the next `N` bytes, as of a `float` or a `double`.
    pub fn array<const N: usize>(&mut self) -> AvroResult<[u8; N]> {
        self.take(N)?.try_into().or(Err(CUT_SHORT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_varint_of_any_length_is_read_whatever_follows_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (number, mut bytes) = (rng.u64(..) >> rng.u32(..64), Vec::new());
            put_varint(&mut bytes, number);
            assert_eq!(AvroInput(&bytes[..bytes.len() - 1]).varint(), Err(CUT_SHORT));
            let rest: Vec<_> = (0..rng.usize(..10)).map(|_| rng.u8(..)).collect();
            bytes.extend(&rest);
            let mut input = AvroInput(&bytes);
            assert_eq!((input.varint(), input.0), (Ok(number), &rest[..]));
        }
    }
}

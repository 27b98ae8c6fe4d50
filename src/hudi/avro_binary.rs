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

/// The bytes that are left.
pub struct AvroInput<'a>(pub &'a [u8]);

impl<'a> AvroInput<'a> {
    /// Reads what [`put_varint`] has written.
    #[inline]
    pub fn varint(&mut self) -> AvroResult<u64> {
        let mut number = 0;
        for (at, byte) in self.0.iter().take(10).enumerate() {
            number |= u64::from(byte & 0x7F) << (7 * at);
            if *byte < 0x80 {
                self.0 = &self.0[at + 1..];
                return Ok(number);
            }
        }
        Err(if self.0.len() < 10 { CUT_SHORT } else { "a number is too long" })
    }

    /// Reads an `int` or a `long`.
    #[inline]
    pub fn long(&mut self) -> AvroResult<i64> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Reads the next `length` bytes, and fails if fewer are left.
    #[inline]
    pub fn take(&mut self, length: usize) -> AvroResult<&'a [u8]> {
        self.0.split_off(..length).ok_or(CUT_SHORT)
    }

    /// Reads `bytes` or a `string`: the length, and then the content.
    #[inline]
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

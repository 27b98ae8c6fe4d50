//! Reads the numbers and strings of MySQL's binary formats. `None` means that the bytes have run out.

/// The bytes that are still to be read.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// Takes the next so many bytes, or nothing if there are fewer.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.0.split_off(..bytes)
    }

    /// Takes the next byte.
    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Little-endian, of eight bytes at most.
    #[inline]
    pub fn little(&mut self, bytes: usize) -> Option<u64> {
        Some(self.take(bytes)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// Little-endian, of one to eight bytes.
    #[inline]
    pub fn signed(&mut self, bytes: usize) -> Option<i64> {
        let spare = 64 - 8 * bytes;
        Some((self.little(bytes)? << spare) as i64 >> spare)
    }

    /// Big-endian, of eight bytes at most.
    #[inline]
    pub fn big(&mut self, bytes: usize) -> Option<u64> {
        Some(self.take(bytes)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// The protocol's length-encoded integer.
    pub fn count(&mut self) -> Option<usize> {
        let count = match self.byte()? {
            252 => self.little(2)?,
            253 => self.little(3)?,
            254 => self.little(8)?,
            small => small.into(),
        };
        count.try_into().ok()
    }

    /// Bytes that follow their length-encoded number.
    pub fn counted(&mut self) -> Option<&'a [u8]> {
        self.count().and_then(|length| self.take(length))
    }

    /// Bytes that follow their little-endian number.
    #[inline]
    pub fn prefixed(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.little(bytes).and_then(|length| self.take(length as usize))
    }
}

//! Reads JSON whose keys come as they did in the message before, 32 bytes at a time.
//!
//! Invariant: it takes only what the full parser takes, and with the same meaning. `None` is no verdict on the
//! text: the caller then gives it to that parser, which alone finds errors.
//!
//! Everything on the way from [`fearless_simd::dispatch`] to a vector is inlined, or it would not be compiled for the
//! instructions that were chosen.

use fearless_simd::prelude::*;
use fearless_simd::{i8x32, u8x32};

use super::json::{parser, skip};

const BLOCK: usize = 32;
/// Objects whose keys are data have no end of them.
const MAX_MEMBERS: usize = 4096;

/// A place in JSON text, which is read with the vector instructions `S`.
pub struct Scanner<'a, S> {
    simd: S,
    /// It may go on past the message, which saves padding the last block.
    pub text: &'a [u8],
    pub at: usize,
}

impl<'a, S: Simd> Scanner<'a, S> {
    /// A scanner at the start of `text`.
    #[inline(always)]
    pub fn new(simd: S, text: &'a [u8]) -> Self {
        Self { simd, text, at: 0 }
    }

    #[inline(always)]
    fn block(&self, at: usize) -> [u8; BLOCK] {
        match self.text.get(at..).and_then(<[u8]>::first_chunk) {
            Some(block) => *block,
            None => padded(self.text.get(at..).unwrap_or_default()),
        }
    }

    #[inline(always)]
    fn vector(&self, block: &[u8; BLOCK]) -> u8x32<S> {
        u8x32::from_slice(self.simd, block)
    }

    /// The byte at `at`, or 0 beyond the end of the text.
    #[inline(always)]
    pub fn byte(&self, at: usize) -> u8 {
        self.text.get(at).copied().unwrap_or(0)
    }

    /// Passes over `null` if it comes next, and says whether it did.
    #[inline(always)]
    pub fn take_null(&mut self) -> bool {
        let is_null = self.text.get(self.at..self.at + 4) == Some(b"null");
        self.at += 4 * usize::from(is_null);
        is_null
    }

    /// Passes over a string of ASCII without escapes. `each` gets its blocks, and how much of each is in it.
    #[inline(always)]
    pub fn take_string(&mut self, mut each: impl FnMut(&[u8; BLOCK], usize)) -> Option<()> {
        let mut at = self.at + 1;
        loop {
            let block = self.block(at);
            let bytes = self.vector(&block);
            // As signed numbers, control characters and all that is not ASCII are below the space.
            let stops = bytes.simd_eq(b'"') | bytes.simd_eq(b'\\') | bytes.bitcast::<i8x32<S>>().simd_lt(0x20);
            let length = (stops.to_bitmask() as u32).trailing_zeros() as usize;
            each(&block, length);
            at += length;
            if length < BLOCK {
                return (self.byte(at) == b'"').then(|| self.at = at + 1);
            }
        }
    }

    /// The value and the number of the digits at `at`, if they are between 1 and 16.
    #[inline(always)]
    pub fn digits(&self, at: usize) -> Option<(u64, usize)> {
        let block = self.block(at);
        let count = ((self.vector(&block) - b'0').simd_lt(10).to_bitmask() as u32).trailing_ones() as usize;
        if !(1..=16).contains(&count) {
            return None;
        }
        let aligned = u128::from_le_bytes(block.as_chunks().0[0]) << (8 * (16 - count));
        Some((eight_digits(aligned as u64) * 100_000_000 + eight_digits((aligned >> 64) as u64), count))
    }

    /// The number that begins at `at`, up to its point or exponent.
    #[inline(always)]
    pub fn whole(&self, at: usize) -> Option<Whole> {
        let is_negative = self.byte(at) == b'-';
        let start = at + usize::from(is_negative);
        let (size, digits) = self.digits(start)?;
        (digits == 1 || self.byte(start) != b'0').then_some(Whole { is_negative, size, digits, end: start + digits })
    }

    /// Whether a number goes on here with a fraction or an exponent.
    #[inline(always)]
    pub fn continues_number(&self, at: usize) -> bool {
        matches!(self.byte(at), b'.' | b'e' | b'E')
    }

    /// Passes over any value, and gives its text.
    #[inline(always)]
    pub fn skip(&mut self) -> Option<&'a [u8]> {
        let start = self.at;
        let is_passed = match self.byte(start) {
            b'"' => self.take_string(|_, _| {}).is_some(),
            b'n' => self.take_null(),
            _ => match self.whole(start) {
                Some(Whole { end, .. }) if !self.continues_number(end) => {
                    self.at = end;
                    true
                }
                _ => false,
            },
        };
        if !is_passed {
            self.at += length_of_value(self.rest()?)?;
        }
        self.text.get(start..self.at)
    }

    /// Passes over the next value if it differs only in digits from the first `length` bytes of `known`.
    /// Those are a valid object without escapes, so this is one too.
    #[inline(always)]
    pub fn take_alike(&mut self, known: &'a [u8], length: usize) -> bool {
        let (known, mut wrong, mut follows_digit) = (Self::new(self.simd, known), 0, 0);
        for offset in (0..length).step_by(BLOCK) {
            let (new, old) = (self.vector(&self.block(self.at + offset)), self.vector(&known.block(offset)));
            let (was_digit, is_digit) = ((old - b'0').simd_lt(10).to_bitmask(), (new - b'0').simd_lt(10).to_bitmask());
            // A number may not come to begin with a zero.
            let may_change = was_digit & is_digit & (!new.simd_eq(b'0').to_bitmask() | was_digit << 1 | follows_digit);
            wrong |= !(new.simd_eq(old).to_bitmask() | may_change) & ((1 << BLOCK.min(length - offset)) - 1);
            follows_digit = was_digit >> (BLOCK - 1);
        }
        let is_alike = wrong == 0 && length > 0;
        self.at += if is_alike { length } else { 0 };
        is_alike
    }

    /// The text from the next value on. `None` if there are spaces before it that were not expected.
    #[inline(always)]
    pub fn rest(&self) -> Option<&'a [u8]> {
        self.text.get(self.at..).filter(|_| self.byte(self.at) > b' ')
    }
}

/// The part of a number before its point or exponent. `size` is its absolute value, and `end` the place after it.
pub struct Whole {
    pub is_negative: bool,
    pub size: u64,
    pub digits: usize,
    pub end: usize,
}

#[cold]
fn padded(rest: &[u8]) -> [u8; BLOCK] {
    let (mut block, length) = ([0; BLOCK], rest.len().min(BLOCK));
    block[..length].copy_from_slice(&rest[..length]);
    block
}

#[inline(never)]
fn length_of_value(text: &[u8]) -> Option<usize> {
    skip(&mut parser(text)).ok().map(|span| span.end)
}

/// Joins neighbours three times over. The first digit is in the lowest byte.
#[inline(always)]
fn eight_digits(text: u64) -> u64 {
    let pairs = (text & 0x0F0F_0F0F_0F0F_0F0F).wrapping_mul(10 << 8 | 1) >> 8;
    let fours = (pairs & 0x00FF_00FF_00FF_00FF).wrapping_mul(100 << 16 | 1) >> 16;
    (fours & 0x0000_FFFF_0000_FFFF).wrapping_mul(10_000 << 32 | 1) >> 32
}

/// The members that objects of one kind have had, each with its role `R` and with the one that followed it last.
pub struct Members<R> {
    /// The first stands for the start of an object, and matches no text.
    all: Vec<Member<R>>,
    by_lead: foldhash::HashMap<Box<[u8]>, usize>,
}

/// Known by its lead: all that lies between the value before it and its own, such as `, "id": `.
struct Member<R> {
    head: [u8; BLOCK],
    /// A bit for each byte of `head` that counts.
    mask: u64,
    tail: Box<[u8]>,
    length: usize,
    next: usize,
    /// `None` for the closing brace.
    role: Option<R>,
}

impl<R> Default for Members<R> {
    fn default() -> Self {
        let start = Member { head: [0; BLOCK], mask: u64::MAX, tail: Box::default(), length: 0, next: 0, role: None };
        Self { all: vec![start], by_lead: Default::default() }
    }
}

impl<R: Copy> Members<R> {
    /// Moves to the next value of an object and gives its role, or else past its end. `last` begins as 0.
    #[inline(always)]
    pub fn next<S: Simd>(
        &mut self,
        scanner: &mut Scanner<S>,
        last: &mut usize,
        role_of: impl FnOnce(&[u8]) -> R,
    ) -> Option<Option<R>> {
        let mut number = self.all[*last].next;
        let (likely, at) = (&self.all[number], scanner.at);
        let equal = scanner.vector(&scanner.block(at)).simd_eq(scanner.vector(&likely.head)).to_bitmask();
        if equal & likely.mask != likely.mask
            || (likely.length > BLOCK && scanner.text.get(at + BLOCK..at + likely.length) != Some(&likely.tail))
            || (scanner.byte(at + likely.length) == b' ' && likely.role.is_some())
        {
            number = self.learn(scanner.text.get(at..)?, *last, role_of)?;
        }
        let member = &self.all[number];
        (scanner.at, *last) = (at + member.length, number);
        Some(member.role)
    }

    #[cold]
    fn learn(&mut self, text: &[u8], last: usize, role_of: impl FnOnce(&[u8]) -> R) -> Option<usize> {
        let (name, rest) = split_lead(text, last == 0)?;
        let lead = &text[..text.len() - rest.len()];
        let number = match self.by_lead.get(lead) {
            Some(number) => *number,
            None if self.all.len() == MAX_MEMBERS => return None,
            None => {
                let (head, tail) = lead.split_at(lead.len().min(BLOCK));
                let (mask, role) = ((1 << head.len()) - 1, name.map(role_of));
                self.all.push(Member {
                    head: padded(head),
                    mask,
                    tail: tail.into(),
                    length: lead.len(),
                    next: 0,
                    role,
                });
                self.by_lead.insert(lead.into(), self.all.len() - 1);
                self.all.len() - 1
            }
        };
        self.all[last].next = number;
        Some(number)
    }
}

/// The name in the lead that `text` begins with, unless it ends the object, and what follows it.
fn split_lead(text: &[u8], is_first: bool) -> Option<(Option<&[u8]>, &[u8])> {
    fn trimmed(text: &[u8]) -> &[u8] {
        &text[text.iter().take_while(|byte| b" \t\r\n".contains(byte)).count()..]
    }
    let rest = trimmed(if is_first { text.strip_prefix(b"{")? } else { text });
    if let Some(rest) = rest.strip_prefix(b"}") {
        return Some((None, rest));
    }
    let rest = if is_first { rest } else { trimmed(rest.strip_prefix(b",")?) }.strip_prefix(b"\"")?;
    let (name, rest) = rest.split_at(rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?);
    Some((Some(name), trimmed(trimmed(rest.strip_prefix(b"\"")?).strip_prefix(b":")?)))
}

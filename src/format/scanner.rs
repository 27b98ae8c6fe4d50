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

/// The text must go on for so many bytes after a message.
pub const BLOCK_BYTES: usize = 32;
/// Objects whose keys are data have no end of them.
const MAX_MEMBERS: usize = 4096;

/// What is read at once.
pub type Block = [u8; BLOCK_BYTES];

/// Reads with the vector instructions `S`. A method that passes over the start of a text gives the rest of it.
#[derive(Clone, Copy)]
pub struct Scanner<S>(pub S);

impl<S: Simd> Scanner<S> {
    #[inline(always)]
    fn vector(self, block: &Block) -> u8x32<S> {
        u8x32::from_slice(self.0, block)
    }

    /// Passes over a string of ASCII without escapes. `each` gets its blocks, and how much of each is in it.
    #[inline(always)]
    pub fn string(self, text: &[u8], mut each: impl FnMut(&Block, usize)) -> Option<&[u8]> {
        let mut text = text.strip_prefix(b"\"")?;
        loop {
            let block = text.first_chunk()?;
            let bytes = self.vector(block);
            // As signed numbers, control characters and all that is not ASCII are below the space.
            let stops = bytes.simd_eq(b'"') | bytes.simd_eq(b'\\') | bytes.bitcast::<i8x32<S>>().simd_lt(0x20);
            let length = (stops.to_bitmask() as u32).trailing_zeros() as usize;
            each(block, length);
            match block.get(length) {
                Some(stop) => return (*stop == b'"').then(|| &text[length + 1..]),
                None => text = &text[BLOCK_BYTES..],
            }
        }
    }

    /// Passes over between 1 and 16 digits.
    #[inline(always)]
    pub fn digits(self, text: &[u8]) -> Option<(Digits<'_>, &[u8])> {
        let block = text.first_chunk()?;
        let count = ((self.vector(block) - b'0').simd_lt(10).to_bitmask() as u32).trailing_ones() as usize;
        (1..=16).contains(&count).then(|| (Digits { block, count }, &text[count..]))
    }

    /// The same for those that a number begins with, after its sign.
    #[inline(always)]
    pub fn whole(self, text: &[u8]) -> Option<(Digits<'_>, &[u8])> {
        self.digits(text).filter(|(digits, _)| (digits.block[0] != b'0') | (digits.count == 1))
    }

    /// Passes over a string, a null or an integer, if it is of the commonest kinds.
    #[inline(always)]
    pub fn scalar(self, text: &[u8]) -> Option<&[u8]> {
        match text.first()? {
            b'"' => self.string(text, |_, _| {}),
            b'n' => text.strip_prefix(b"null"),
            _ => self.whole(text).filter(|(digits, _)| !digits.continues_number()).map(|(_, rest)| rest),
        }
    }

    /// Passes over any value.
    #[inline(always)]
    pub fn value(self, text: &[u8]) -> Option<&[u8]> {
        self.scalar(text).or_else(|| after_value(text))
    }

    /// Passes over a value that differs only in digits from the first `length` bytes of `known`.
    /// Those are a valid object without escapes, so this is one too.
    #[inline(always)]
    pub fn alike<'a>(self, text: &'a [u8], known: &[u8], length: usize) -> Option<&'a [u8]> {
        let count = length.div_ceil(BLOCK_BYTES);
        let (blocks, known) = (text.as_chunks().0.get(..count)?, known.as_chunks().0.get(..count)?);
        let (mut wrong, mut last_wrong, mut follows_digit) = (0, 0, 0);
        for (new, old) in blocks.iter().zip(known) {
            let (new, old) = (self.vector(new), self.vector(old));
            let (was_digit, is_digit) = ((old - b'0').simd_lt(10).to_bitmask(), (new - b'0').simd_lt(10).to_bitmask());
            // A number may not come to begin with a zero.
            let may_change = was_digit & is_digit & (!new.simd_eq(b'0').to_bitmask() | was_digit << 1 | follows_digit);
            wrong |= std::mem::replace(&mut last_wrong, !(new.simd_eq(old).to_bitmask() | may_change) as u32);
            follows_digit = was_digit >> (BLOCK_BYTES - 1);
        }
        // The last block goes on after the value.
        wrong |= last_wrong << (count * BLOCK_BYTES - length);
        text.get(length..).filter(|_| wrong == 0 && length > 0)
    }
}

/// What has been passed over between `text` and its `rest`.
#[inline(always)]
pub fn passed<'a>(text: &'a [u8], rest: &[u8]) -> &'a [u8] {
    &text[..text.len() - rest.len()]
}

/// False if there are spaces before the value that were not expected.
#[inline]
pub fn begins_value(text: &[u8]) -> bool {
    text.first().is_some_and(|first| *first > b' ')
}

/// The full parser's limit on nesting counts from the object around this value, so a deep one is for it to judge.
#[inline(never)]
fn after_value(text: &[u8]) -> Option<&[u8]> {
    let length = skip(&mut parser(Some(text).filter(|text| begins_value(text))?)).ok()?.end;
    let (value, rest) = text.split_at_checked(length)?;
    let is_deep = matches!(value, [b'[' | b'{', ..]) && memchr::memchr2_iter(b'[', b'{', value).nth(100).is_some();
    (!is_deep).then_some(rest)
}

/// The digits at the start of a block.
#[derive(Clone, Copy)]
pub struct Digits<'a> {
    block: &'a Block,
    pub count: usize,
}

impl Digits<'_> {
    /// The number that they spell.
    #[inline(always)]
    pub fn value(self) -> u64 {
        let word = |at: usize| self.block[at..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        match self.count {
            ..=8 => eight_digits(word(0) << (8 * (8 - self.count))),
            _ => eight_digits(word(0) << (8 * (16 - self.count))) * 100_000_000 + eight_digits(word(self.count - 8)),
        }
    }

    /// Whether a fraction or an exponent follows.
    #[inline(always)]
    pub fn continues_number(self) -> bool {
        matches!(self.block[self.count], b'.' | b'e' | b'E')
    }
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
    head: Block,
    /// A bit for each byte of `head` that counts.
    mask: u64,
    tail: Box<[u8]>,
    length: usize,
    next: usize,
    /// `None` for the closing brace.
    role: Option<R>,
}

/// How far an object has been read.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a [u8],
    /// Its last member, and the one that is likely to follow.
    last: usize,
    likely: usize,
}

impl<R> Member<R> {
    /// `None` unless the text begins with its lead.
    #[inline(always)]
    fn after_lead<'a, S: Simd>(&self, scanner: Scanner<S>, text: &'a [u8]) -> Option<&'a [u8]> {
        let equal = scanner.vector(text.first_chunk()?).simd_eq(scanner.vector(&self.head)).to_bitmask();
        match self.length {
            _ if equal & self.mask != self.mask => None,
            ..=BLOCK_BYTES => Some(&text[self.length..]),
            _ => after_tail(text, &self.tail),
        }
    }
}

#[cold]
#[inline(never)]
fn after_tail<'a>(text: &'a [u8], tail: &[u8]) -> Option<&'a [u8]> {
    text.get(BLOCK_BYTES..)?.strip_prefix(tail)
}

impl<R> Default for Members<R> {
    fn default() -> Self {
        let head = [0; BLOCK_BYTES];
        let start = Member { head, mask: u64::MAX, tail: Box::default(), length: 0, next: 0, role: None };
        Self { all: vec![start], by_lead: Default::default() }
    }
}

impl<R: Copy> Members<R> {
    /// For the object that `text` begins with.
    #[inline(always)]
    pub fn begin<'a>(&self, text: &'a [u8]) -> Cursor<'a> {
        Cursor { rest: text, last: 0, likely: self.all[0].next }
    }

    /// Has `take` pass over one value after another, while their members are the likely ones. It stops before the first
    /// that is not, or that `take` leaves, and before the object's end.
    ///
    /// Nothing unusual is done here, so that this loop keeps all it needs in registers.
    #[inline(always)]
    pub fn take_likely<'a, S: Simd>(
        &self,
        scanner: Scanner<S>,
        mut cursor: Cursor<'a>,
        mut take: impl FnMut(&R, &'a [u8]) -> Option<&'a [u8]>,
    ) -> Cursor<'a> {
        let all = &self.all[..];
        while let Some(member) = all.get(cursor.likely)
            && let Some(value) = member.after_lead(scanner, cursor.rest)
            && let Some(role) = &member.role
            && let Some(rest) = take(role, value)
        {
            cursor = Cursor { rest, last: cursor.likely, likely: member.next };
        }
        cursor
    }

    /// Moves to the next value of an object and gives its role, or else past its end.
    #[inline(always)]
    pub fn next<S: Simd>(
        &mut self,
        scanner: Scanner<S>,
        cursor: &mut Cursor,
        role_of: impl FnOnce(&[u8]) -> R,
    ) -> Option<Option<R>> {
        let likely = self.all.get(cursor.likely)?;
        let number = match likely.after_lead(scanner, cursor.rest) {
            // A lead that ends in a space begins with one that does not.
            Some(value) if !value.starts_with(b" ") || likely.role.is_none() => cursor.likely,
            _ => self.learn(cursor.rest, cursor.last, role_of)?,
        };
        let member = self.all.get(number)?;
        *cursor = Cursor { rest: cursor.rest.get(member.length..)?, last: number, likely: member.next };
        Some(member.role)
    }

    #[cold]
    #[inline(never)]
    fn learn(&mut self, text: &[u8], last: usize, role_of: impl FnOnce(&[u8]) -> R) -> Option<usize> {
        let (name, rest) = split_lead(text, last == 0)?;
        let lead = &text[..text.len() - rest.len()];
        let number = match self.by_lead.get(lead) {
            Some(number) => *number,
            None if self.all.len() == MAX_MEMBERS => return None,
            None => {
                let (start, tail) = lead.split_at(lead.len().min(BLOCK_BYTES));
                let mut head = [0; BLOCK_BYTES];
                head[..start.len()].copy_from_slice(start);
                let (mask, role) = ((1 << start.len()) - 1, name.map(role_of));
                self.all.push(Member { head, mask, tail: tail.into(), length: lead.len(), next: 0, role });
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

//! The usual messages, by the [`Scanner`]. What it cannot take is taken back, and left to the full parser.

use fearless_simd::{Level, Simd, dispatch};

use super::RowsBuilder;
use crate::base::bytes::is_same_text;
use crate::format::column::{ColumnBuilder, RecordBuilder, Values};
use crate::format::decoder::PlannedTable;
use crate::format::encoding::Encoding;
use crate::format::event::debezium::{self, EventMember, is_placeholder, may_be_placeholder};
use crate::format::event::{Change, RowChange};
use crate::format::json::parser;
use crate::format::number::POWERS_OF_TEN;
use crate::format::scanner::{BLOCK_BYTES, Members, Scanner, begins_value, passed};
use crate::format::types::Type;
use crate::format::{Conventions, DecimalMark};

/// What the messages of a batch have looked like so far.
#[derive(Default)]
pub struct Habits<'a> {
    envelope: Members<EventMember>,
    image: Members<ImageMember>,
    others: Members<()>,
    /// The text from the last `source` on that was read member by member, and its length.
    source: (&'a [u8], usize),
    /// The identifying values of the last before-image.
    old_identity: Vec<(usize, &'a [u8])>,
}

/// What a member of an image is.
#[derive(Clone, Copy)]
struct ImageMember {
    /// Beyond the last column if it has none.
    column: u32,
    kind: ValueKind,
    identifies: bool,
}

/// How a column's values are taken. Those of the commonest types need no parser.
#[derive(Clone, Copy)]
enum ValueKind {
    Text,
    Int,
    Bigint,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Other,
    /// Even a null may stand for something else.
    Encoded,
}

impl ImageMember {
    fn named(name: &[u8], record: &mut RecordBuilder, target: &PlannedTable, conventions: &Conventions) -> Self {
        let Some(index) = record.column_for(name, 0) else {
            return Self { column: u32::MAX, kind: ValueKind::Other, identifies: false };
        };
        let column = &record.columns[index];
        let has_plain_point = conventions.decimal_mark != Some(DecimalMark::Comma) && !conventions.point_may_group;
        let kind = match column.ty {
            _ if !matches!(column.encoding, Encoding::Plain | Encoding::Debezium | Encoding::Guessed) => {
                ValueKind::Encoded
            }
            Type::String => ValueKind::Text,
            Type::Int => ValueKind::Int,
            Type::Bigint => ValueKind::Bigint,
            Type::Decimal { precision, scale } if has_plain_point => ValueKind::Decimal { precision, scale },
            _ => ValueKind::Other,
        };
        Self { column: index as u32, kind, identifies: target.identifying[index] }
    }
}

/// What the scanner has made of an event.
pub enum ScannedEvent<'a> {
    /// Its after-image is all that counts.
    Upsert,
    Other(RowChange<'a>),
}

impl Habits<'_> {
    /// The columns have got other encodings.
    pub fn forget_columns(&mut self) {
        self.image = Members::default();
    }
}

impl<'a> RowsBuilder<'a> {
    /// Decodes the next row from a part of the batch's text.
    #[inline]
    pub fn scan_image(&mut self, image: &'a [u8]) -> Option<()> {
        let text = self.text_from(image)?;
        let rest = dispatch!(Level::new(), simd => self.image(Scanner(simd), text));
        self.unless_cut_short(rest.filter(|rest| rest.len() + image.len() == text.len()).map(drop))
    }

    /// Reads a bare Debezium event that changes a row, and decodes its after-image as the next row.
    #[inline]
    pub fn scan_debezium(&mut self, message: &'a [u8]) -> Option<ScannedEvent<'a>> {
        let text = self.text_from(message)?;
        match dispatch!(Level::new(), simd => self.event(Scanner(simd), text, message)) {
            Some(ScannedEvent::Upsert) => Some(ScannedEvent::Upsert),
            other => self.unless_cut_short(other),
        }
    }

    /// With the batch's text after it. `None` unless it is a part of that, which a block follows.
    #[inline]
    fn text_from(&self, part: &'a [u8]) -> Option<&'a [u8]> {
        let start = part.as_ptr().addr().checked_sub(self.text.as_ptr().addr())?;
        self.text.get(start..).filter(|rest| rest.len() >= part.len() + BLOCK_BYTES)
    }

    /// Takes back the row that was being read, unless it was read to its end.
    #[inline]
    pub(super) fn unless_cut_short<T>(&mut self, scanned: Option<T>) -> Option<T> {
        if scanned.is_none() {
            self.take_back(self.ops.len());
        }
        scanned
    }

    #[inline(always)]
    fn event<S: Simd>(&mut self, scanner: Scanner<S>, text: &'a [u8], message: &'a [u8]) -> Option<ScannedEvent<'a>> {
        let (mut before, mut after, mut op) = (None, None, None);
        self.habits.old_identity.clear();
        let mut cursor = self.habits.envelope.begin(text);
        while let Some(part) = self.habits.envelope.next(scanner, &mut cursor, EventMember::named)? {
            let value = cursor.rest;
            match (part, value) {
                (EventMember::Wrapper, _) => return None,
                _ if let Some(rest) = value.strip_prefix(b"null") => cursor.rest = rest,
                (EventMember::Before, _) => {
                    cursor.rest = self.old_image(scanner, value)?;
                    before = Some(passed(value, cursor.rest));
                }
                (EventMember::After, _) => {
                    cursor.rest = self.image(scanner, value)?;
                    after = Some(passed(value, cursor.rest));
                }
                (EventMember::Op, _) => {
                    cursor.rest = scanner.value(value)?;
                    op = Some(passed(value, cursor.rest));
                }
                (EventMember::Source, [b'{', ..]) => cursor.rest = self.source(scanner, value)?,
                (EventMember::Other, [b'{', ..]) => cursor.rest = self.flat_object(scanner, value)?,
                (EventMember::Source | EventMember::Other, _) => cursor.rest = scanner.value(value)?,
            }
        }
        if cursor.rest.len() + message.len() != text.len() {
            return None;
        }
        let is_kept = |(column, value): &(usize, &[u8])| is_same_text(self.identity[*column], value);
        if after.is_some() && debezium::writes_row(op) && self.habits.old_identity.iter().all(is_kept) {
            return Some(ScannedEvent::Upsert);
        }
        match debezium::change(op, before, after, message) {
            Ok(Change::Row(row)) => Some(ScannedEvent::Other(row)),
            _ => None,
        }
    }

    #[inline(always)]
    fn source<S: Simd>(&mut self, scanner: Scanner<S>, text: &'a [u8]) -> Option<&'a [u8]> {
        if let Some(rest) = scanner.alike(text, self.habits.source.0, self.habits.source.1) {
            return Some(rest);
        }
        let rest = self.flat_object(scanner, text)?;
        let source = passed(text, rest);
        self.habits.source = (text, if source.contains(&b'\\') { 0 } else { source.len() });
        Some(rest)
    }

    #[inline(always)]
    fn flat_object<S: Simd>(&mut self, scanner: Scanner<S>, text: &'a [u8]) -> Option<&'a [u8]> {
        let mut cursor = self.habits.others.begin(text);
        while self.habits.others.next(scanner, &mut cursor, |_| ())?.is_some() {
            cursor.rest = scanner.value(cursor.rest)?;
        }
        Some(cursor.rest)
    }

    #[inline(always)]
    fn old_image<S: Simd>(&mut self, scanner: Scanner<S>, text: &'a [u8]) -> Option<&'a [u8]> {
        let Self { habits: Habits { image, old_identity, .. }, record, target, conventions, .. } = self;
        let mut note = |member: &ImageMember, value: &'a [u8], rest: &'a [u8]| {
            if member.identifies {
                old_identity.push((member.column as usize, passed(value, rest)));
            }
            Some(rest)
        };
        let mut cursor = image.begin(text);
        loop {
            cursor = image.take_likely(
                scanner,
                cursor,
                #[inline(always)]
                |member, value| note(member, value, scanner.scalar(value)?),
            );
            let role_of = |name: &[u8]| ImageMember::named(name, record, target, conventions);
            let Some(member) = image.next(scanner, &mut cursor, role_of)? else { return Some(cursor.rest) };
            cursor.rest = note(&member, cursor.rest, scanner.value(cursor.rest)?)?;
        }
    }

    #[inline(always)]
    fn image<S: Simd>(&mut self, scanner: Scanner<S>, text: &'a [u8]) -> Option<&'a [u8]> {
        let Self { habits: Habits { image, .. }, record, target, conventions, identity, ops, .. } = self;
        let (row, mut found, mut cursor) = (ops.len(), 0, image.begin(text));
        let mut note = |member: &ImageMember, value: &'a [u8], rest: &'a [u8]| {
            if member.identifies {
                identity[member.column as usize] = passed(value, rest);
            }
            found += 1;
            Some(rest)
        };
        loop {
            let columns = &mut record.columns[..];
            cursor = image.take_likely(
                scanner,
                cursor,
                #[inline(always)]
                |member, value| {
                    let column = columns.get_mut(member.column as usize).filter(|column| column.len() == row)?;
                    note(member, value, column.scan(scanner, value, &member.kind)?)
                },
            );
            let role_of = |name: &[u8]| ImageMember::named(name, record, target, conventions);
            let Some(member) = image.next(scanner, &mut cursor, role_of)? else { break };
            cursor.rest = match record.columns.get_mut(member.column as usize) {
                Some(column) if column.len() > row => return None,
                Some(column) => {
                    note(&member, cursor.rest, column.push_unusual(cursor.rest, member.kind, conventions)?)?
                }
                None => scanner.value(cursor.rest)?,
            };
        }
        if found < record.columns.len() {
            self.end_partial_image(found)?;
        }
        (found > 0).then_some(cursor.rest)
    }

    #[inline(never)]
    fn end_partial_image(&mut self, found: usize) -> Option<()> {
        for (column, value) in self.record.columns.iter().zip(&mut self.identity) {
            if column.len() == self.ops.len() {
                *value = &[];
            }
        }
        self.end_row(found).ok()
    }
}

impl ColumnBuilder {
    /// Takes the value that `text` begins with if it is of the commonest kinds, and else leaves the column as it was.
    #[inline(always)]
    fn scan<'a, S: Simd>(&mut self, scanner: Scanner<S>, text: &'a [u8], kind: &ValueKind) -> Option<&'a [u8]> {
        let rest = match (kind, &mut self.values) {
            (ValueKind::Text, Values::Bytes(offsets, bytes)) => {
                let rest = string(scanner, text, bytes)?;
                offsets.push(bytes.len() as i32);
                rest
            }
            (ValueKind::Bigint, Values::Long(values)) => {
                let (value, rest) = integer(scanner, text)?;
                values.push(value);
                rest
            }
            (ValueKind::Int, Values::Int(values)) => {
                let (value, rest) = integer(scanner, text)?;
                values.push(value.try_into().ok()?);
                rest
            }
            (&ValueKind::Decimal { precision, scale }, Values::Decimal(values)) => {
                let (value, rest) = decimal(scanner, text, precision.into(), scale.into())?;
                values.push(value);
                rest
            }
            _ => return None,
        };
        self.valid.push(true);
        Some(rest)
    }

    /// Takes any other value.
    #[inline(never)]
    fn push_unusual<'a>(&mut self, text: &'a [u8], kind: ValueKind, conventions: &Conventions) -> Option<&'a [u8]> {
        if let Some(rest) = text.strip_prefix(b"null").filter(|_| !matches!(kind, ValueKind::Encoded)) {
            self.push_null();
            return Some(rest);
        }
        if !begins_value(text) || is_placeholder(text) {
            return None;
        }
        text.get(self.push_leading(text, conventions)?..)
    }

    /// Takes the value that `text` begins with, and gives its length.
    #[inline(never)]
    pub(super) fn push_leading(&mut self, text: &[u8], conventions: &Conventions) -> Option<usize> {
        let mut jiter = parser(text);
        let peek = jiter.peek().ok()?;
        // A value inside another may be counted as special, which must not happen twice.
        if self.specials.is_some() && !self.has_no_special_parts() {
            return None;
        }
        self.push_ordinary(&mut jiter, peek, conventions).ok()?;
        Some(jiter.current_index())
    }

    fn has_no_special_parts(&self) -> bool {
        let is_plain = |part: &Self| {
            let may_be_special =
                matches!(part.ty, Type::Decimal { .. } | Type::Date | Type::Time { .. } | Type::Timestamp { .. });
            !may_be_special && part.has_no_special_parts()
        };
        match &self.values {
            _ if self.encoding == Encoding::Retyped => false,
            Values::List(_, items) => is_plain(items),
            Values::Map(_, pair) => is_plain(&pair[1]),
            Values::Struct(record) => record.columns.iter().all(is_plain),
            _ => true,
        }
    }
}

/// Appends a string to `bytes`.
#[inline(always)]
fn string<'a, S: Simd>(scanner: Scanner<S>, text: &'a [u8], bytes: &mut Vec<u8>) -> Option<&'a [u8]> {
    let start = bytes.len();
    let rest = scanner.string(text, |block, length| {
        let end = bytes.len() + length;
        bytes.extend_from_slice(block);
        bytes.truncate(end);
    });
    if rest.is_none() || may_be_placeholder(text) {
        bytes.truncate(start);
        return None;
    }
    rest
}

/// Whether a number is negative, and the text from its digits on. The usual one's place does not wait for this.
#[inline(always)]
fn sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => {
            std::hint::cold_path();
            (true, rest)
        }
        _ => (false, text),
    }
}

#[inline(always)]
fn integer<S: Simd>(scanner: Scanner<S>, text: &[u8]) -> Option<(i64, &[u8])> {
    let (is_negative, text) = sign(text);
    let (digits, rest) = scanner.whole(text).filter(|(digits, _)| !digits.continues_number())?;
    let size = digits.value() as i64;
    Some((if is_negative { -size } else { size }, rest))
}

/// A number, or a string that holds one.
#[inline(always)]
fn decimal<S: Simd>(scanner: Scanner<S>, text: &[u8], precision: usize, scale: usize) -> Option<(i128, &[u8])> {
    let quoted = text.strip_prefix(b"\"");
    let (is_negative, text) = sign(quoted.unwrap_or(text));
    let (whole, rest) = scanner.whole(text)?;
    let (fraction, places, (last, rest)) = match rest.strip_prefix(b".") {
        Some(rest) => scanner.digits(rest).map(|(digits, rest)| (digits.value(), digits.count, (digits, rest)))?,
        None => (0, 0, (whole, rest)),
    };
    let rest =
        if quoted.is_some() { rest.strip_prefix(b"\"") } else { Some(rest).filter(|_| !last.continues_number()) }?;
    if places > scale || whole.count + scale > precision.min(38) {
        return None;
    }
    let value = i128::from(whole.value()) * POWERS_OF_TEN[scale] + i128::from(fraction) * POWERS_OF_TEN[scale - places];
    Some((if is_negative { -value } else { value }, rest))
}

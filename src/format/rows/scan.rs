//! The usual messages, by the [`Scanner`]. What it cannot take is taken back, and left to the full parser.

use fearless_simd::{Level, Simd, dispatch};

use super::RowsBuilder;
use crate::format::column::{ColumnBuilder, Values};
use crate::format::encoding::Encoding;
use crate::format::event::debezium::{self, EventMember, is_placeholder};
use crate::format::event::{Change, RowChange};
use crate::format::json::parser;
use crate::format::number::POWERS_OF_TEN;
use crate::format::scanner::{Members, Scanner, Whole};
use crate::format::types::Type;
use crate::format::{Conventions, DecimalMark};

/// What the messages of a batch have looked like so far.
#[derive(Default)]
pub struct Habits<'a> {
    envelope: Members<EventMember>,
    /// Each with its column, if it has one.
    image: Members<Option<usize>>,
    others: Members<()>,
    /// The text from the last `source` on that was read member by member, and its length.
    source: (&'a [u8], usize),
    /// The identifying values of the last before-image.
    old_identity: Vec<(usize, &'a [u8])>,
}

impl<'a> RowsBuilder<'a> {
    /// Decodes the next row from a part of the batch's text.
    pub(super) fn scan_image(&mut self, image: &'a [u8]) -> Option<()> {
        let text = self.text_from(image);
        let end = dispatch!(Level::new(), simd => {
            let mut scanner = Scanner::new(simd, text);
            self.image(&mut scanner).map(|()| scanner.at)
        });
        self.unless_cut_short(end.filter(|end| *end == image.len()).map(drop))
    }

    /// Reads a bare Debezium event, and decodes its after-image as the next row.
    pub fn scan_debezium(&mut self, message: &'a [u8]) -> Option<Change<'a>> {
        let text = self.text_from(message);
        let change = dispatch!(Level::new(), simd => self.event(&mut Scanner::new(simd, text), message));
        self.unless_cut_short(change)
    }

    /// With the batch's text after it, if it is a part of that.
    #[inline]
    fn text_from(&self, part: &'a [u8]) -> &'a [u8] {
        let start = part.as_ptr().addr().checked_sub(self.text.as_ptr().addr());
        start.and_then(|start| self.text.get(start..)).filter(|rest| rest.len() >= part.len()).unwrap_or(part)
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
    fn event<S: Simd>(&mut self, scanner: &mut Scanner<'a, S>, message: &'a [u8]) -> Option<Change<'a>> {
        let (mut before, mut after, mut op, mut last) = (None, None, None, 0);
        self.habits.old_identity.clear();
        while let Some(part) = self.habits.envelope.next(scanner, &mut last, EventMember::named)? {
            let start = scanner.at;
            match part {
                EventMember::Wrapper => return None,
                _ if scanner.take_null() => {}
                EventMember::Before => {
                    self.old_image(scanner)?;
                    before = scanner.text.get(start..scanner.at);
                }
                EventMember::After => {
                    self.image(scanner)?;
                    after = scanner.text.get(start..scanner.at);
                }
                EventMember::Op => op = Some(scanner.skip()?),
                EventMember::Source if scanner.take_alike(self.habits.source.0, self.habits.source.1) => {}
                EventMember::Source if scanner.byte(start) == b'{' => {
                    self.flat_object(scanner)?;
                    let is_plain = memchr::memchr(b'\\', scanner.text.get(start..scanner.at)?).is_none();
                    self.habits.source = (&scanner.text[start..], if is_plain { scanner.at - start } else { 0 });
                }
                EventMember::Other if scanner.byte(start) == b'{' => self.flat_object(scanner)?,
                EventMember::Source | EventMember::Other => drop(scanner.skip()?),
            }
        }
        if scanner.at != message.len() {
            return None;
        }
        let mut change = debezium::change(op, before, after, message).ok()?;
        if let Change::Row(RowChange::Update { before, .. }) = &mut change
            && self.habits.old_identity.iter().all(|(column, value)| self.identity[*column] == *value)
        {
            *before = None;
        }
        Some(change)
    }

    #[inline(always)]
    fn flat_object<S: Simd>(&mut self, scanner: &mut Scanner<'a, S>) -> Option<()> {
        let mut last = 0;
        while self.habits.others.next(scanner, &mut last, |_| ())?.is_some() {
            skip_scalar(scanner)?;
        }
        Some(())
    }

    #[inline(always)]
    fn old_image<S: Simd>(&mut self, scanner: &mut Scanner<'a, S>) -> Option<()> {
        let mut last = 0;
        while let Some(column) = self.habits.image.next(scanner, &mut last, |key| self.record.column_for(key, 0))? {
            let value = skip_scalar(scanner)?;
            if let Some(column) = column.filter(|column| self.target.identifying[*column]) {
                self.habits.old_identity.push((column, value));
            }
        }
        Some(())
    }

    #[inline(always)]
    fn image<S: Simd>(&mut self, scanner: &mut Scanner<'a, S>) -> Option<()> {
        let (row, mut last, mut found) = (self.ops.len(), 0, 0);
        self.identity.fill(&[]);
        while let Some(index) = self.habits.image.next(scanner, &mut last, |key| self.record.column_for(key, found))? {
            let Some(index) = index else {
                scanner.skip()?;
                continue;
            };
            let (column, rest) = (&mut self.record.columns[index], scanner.rest()?);
            if column.len() > row || is_placeholder(rest) {
                return None;
            }
            let start = scanner.at;
            if column.scan(scanner, &self.conventions).is_none() {
                scanner.at = start + column.push_leading(rest, &self.conventions)?;
            }
            if self.target.identifying[index] {
                self.identity[index] = scanner.text.get(start..scanner.at)?;
            }
            found += 1;
        }
        if found < self.record.columns.len() {
            self.end_row(found).ok()?;
        }
        (found > 0).then_some(())
    }
}

/// The full parser's limit on nesting counts from the object around this value, so that is for it to judge.
#[inline(always)]
fn skip_scalar<'a, S: Simd>(scanner: &mut Scanner<'a, S>) -> Option<&'a [u8]> {
    let may_nest = matches!(scanner.byte(scanner.at), b'[' | b'{');
    let value = scanner.skip()?;
    (!may_nest || is_shallow(value)).then_some(value)
}

#[inline(never)]
fn is_shallow(value: &[u8]) -> bool {
    memchr::memchr2_iter(b'[', b'{', value).nth(100).is_none()
}

impl ColumnBuilder {
    /// Takes the next value if it is of the commonest kinds, and else leaves the column as it was.
    #[inline(always)]
    fn scan<S: Simd>(&mut self, scanner: &mut Scanner<S>, conventions: &Conventions) -> Option<()> {
        if !matches!(self.encoding, Encoding::Plain | Encoding::Debezium | Encoding::Guessed) {
            return None;
        }
        let first = scanner.byte(scanner.at);
        match (&self.ty, &mut self.values) {
            _ if first == b'n' => return scanner.take_null().then(|| self.push_null()),
            (Type::String, Values::Bytes(offsets, bytes)) if first == b'"' => {
                let start = bytes.len();
                let taken = scanner.take_string(|block, length| {
                    let end = bytes.len() + length;
                    bytes.extend(*block);
                    bytes.truncate(end);
                });
                if taken.is_none() {
                    bytes.truncate(start);
                    return None;
                }
                offsets.push(bytes.len() as i32);
            }
            (Type::Bigint, Values::Long(values)) => values.push(integer(scanner)?),
            (Type::Int, Values::Int(values)) => values.push(integer(scanner)?.try_into().ok()?),
            (&Type::Decimal { precision, scale }, Values::Decimal(values))
                if conventions.decimal_mark != Some(DecimalMark::Comma) && !conventions.point_may_group =>
            {
                values.push(decimal(scanner, precision.into(), scale.into())?)
            }
            _ => return None,
        }
        self.valid.push(true);
        Some(())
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

#[inline(always)]
fn integer<S: Simd>(scanner: &mut Scanner<S>) -> Option<i64> {
    let Whole { is_negative, size, end, .. } = scanner.whole(scanner.at)?;
    scanner.at = end;
    (!scanner.continues_number(end)).then_some(if is_negative { -(size as i64) } else { size as i64 })
}

/// A number, or a string that holds one.
#[inline(always)]
fn decimal<S: Simd>(scanner: &mut Scanner<S>, precision: usize, scale: usize) -> Option<i128> {
    let is_quoted = scanner.byte(scanner.at) == b'"';
    let Whole { is_negative, size, digits, end } = scanner.whole(scanner.at + usize::from(is_quoted))?;
    let (fraction, places) = if scanner.byte(end) == b'.' { scanner.digits(end + 1)? } else { (0, 0) };
    let end = end + places + usize::from(places > 0);
    let is_over = if is_quoted { scanner.byte(end) == b'"' } else { !scanner.continues_number(end) };
    if !is_over || places > scale || digits + scale > precision.min(38) {
        return None;
    }
    scanner.at = end + usize::from(is_quoted);
    let value = i128::from(size) * POWERS_OF_TEN[scale] + i128::from(fraction) * POWERS_OF_TEN[scale - places];
    Some(if is_negative { -value } else { value })
}

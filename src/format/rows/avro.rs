//! The usual Avro messages, straight into columns.
//!
//! Invariant: it takes only what would be taken as JSON, and with the same meaning. `None` is no verdict on a datum: the
//! caller then writes it out as JSON, where alone errors are found.

use super::RowsBuilder;
use crate::base::bytes::is_same_text;
use crate::base::change::Op;
use crate::format::avro::{AvroInput, Node, Schema, greatest_end};
use crate::format::column::{ColumnBuilder, Values};
use crate::format::encoding::Encoding;
use crate::format::event::debezium::{EventMember, is_placeholder};
use crate::format::json::unescaped;
use crate::format::types::Type;
use crate::format::{Conventions, temporal};

/// How Debezium's placeholders for a value that was left out begin, as text, as base64 and hex, and in an hstore.
const PLACEHOLDER_STARTS: [&[u8; 4]; 4] = [b"__de", b"X19k", b"5f5f", b"{\"__"];
/// The members of an event's `source` that name its table, and say how its values are meant.
const NAMING_MEMBERS: [&str; 4] = ["connector", "db", "schema", "table"];

/// The fields of a record, each with its role.
type Fields<'a, R> = Vec<(&'a Node, R)>;

/// How the messages of one schema fill the columns of one table.
pub struct AvroLayout<'a> {
    /// Empty if a message is only its row.
    event: Fields<'a, EventMember>,
    /// The record of the row, and the column of each of its fields.
    row: &'a Node,
    columns: Fields<'a, Option<usize>>,
    /// Whether each member of `source` is one that names the table.
    source: Fields<'a, bool>,
    /// Those members, as the first message has them.
    names: Vec<&'a [u8]>,
    has_names: bool,
    /// The identifying values of the last before-image, in the order of their fields.
    old_identity: Vec<&'a [u8]>,
}

/// The record that a field is, unless it is null.
fn record_in(node: &Node) -> Option<&Node> {
    match node {
        Node::Record(_) => Some(node),
        Node::Union(branches) => match &branches[..] {
            [one, other] if matches!(**one, Node::Null) => record_in(other),
            [one, other] if matches!(**other, Node::Null) => record_in(one),
            _ => None,
        },
        _ => None,
    }
}

fn fields_of<R>(record: &Node, mut role_of: impl FnMut(&str) -> R) -> Option<Fields<'_, R>> {
    let Node::Record(fields) = record else { return None };
    Some(fields.iter().map(|(name, node)| (&**node, role_of(&unescaped(name.as_bytes())))).collect())
}

/// Reads which type a value has, if it may have several.
#[inline(always)]
fn branch<'a>(input: &mut AvroInput, node: &'a Node) -> Option<&'a Node> {
    if let Node::Union(branches) = node { input.choose(branches).ok().map(|chosen| &**chosen) } else { Some(node) }
}

/// What `input` has passed since it was at `start`.
#[inline(always)]
fn passed<'a>(start: &'a [u8], input: &AvroInput) -> &'a [u8] {
    &start[..start.len() - input.0.len()]
}

impl<'a> RowsBuilder<'a> {
    /// For more messages like `datum`, which was just taken as JSON. `None` if they are of an unusual kind.
    pub fn avro_layout(&self, schema: &'a Schema, datum: &'a [u8]) -> Option<AvroLayout<'a>> {
        let (mut event, mut row, mut source) = (Vec::new(), &*schema.root, Vec::new());
        if self.reading.format.is_debezium() {
            event = fields_of(row, |name| EventMember::named(name.as_bytes()))?;
            let only = |wanted| {
                let mut members = event.iter().filter(|(_, member)| *member == wanted);
                members.next().filter(|_| members.next().is_none()).map(|(node, _)| *node)
            };
            only(EventMember::Op)?;
            row = record_in(only(EventMember::After)?)?;
            source = fields_of(record_in(only(EventMember::Source)?)?, |name| NAMING_MEMBERS.contains(&name))?;
        }
        let columns = fields_of(row, |name| self.record.column_named(name))?;
        let mut filled: Vec<_> = columns.iter().filter_map(|(_, column)| *column).collect();
        filled.sort_unstable();
        if filled.is_empty() || filled.windows(2).any(|pair| pair[0] == pair[1]) {
            return None;
        }
        let (names, old_identity) = Default::default();
        let mut layout = AvroLayout { event, row, columns, source, names, has_names: false, old_identity };
        let mut input = AvroInput(datum);
        for at in 0..layout.event.len() {
            match layout.event[at] {
                (node, EventMember::Source) => layout.pass_source(&mut input, node)?,
                (node, _) => input.skip(node).ok()?,
            }
        }
        Some(AvroLayout { has_names: true, ..layout })
    }

    /// Takes an insert, or an update that keeps its key, of the same table as the layout's first message.
    #[inline(never)]
    pub fn take_avro(&mut self, layout: &mut AvroLayout<'a>, datum: &'a [u8]) -> Option<()> {
        let mut input = AvroInput(datum);
        let read = match layout.event.is_empty() {
            true => self.avro_row(layout, &mut input),
            false => self.avro_event(layout, &mut input),
        };
        self.unless_cut_short(read.filter(|()| input.0.is_empty()))?;
        self.ops.push(Op::Upsert);
        Some(())
    }

    #[inline(always)]
    fn avro_event(&mut self, layout: &mut AvroLayout<'a>, input: &mut AvroInput<'a>) -> Option<()> {
        let mut has_row = false;
        layout.old_identity.clear();
        for at in 0..layout.event.len() {
            match layout.event[at] {
                (node, EventMember::Before) => match branch(input, node)? {
                    Node::Null => {}
                    record if std::ptr::eq(record, layout.row) && !has_row => self.old_avro_row(layout, input)?,
                    _ => return None,
                },
                (node, EventMember::After) => {
                    has_row = std::ptr::eq(branch(input, node)?, layout.row);
                    has_row.then(|| self.avro_row(layout, input))??
                }
                (node, EventMember::Op) => {
                    let is_text = matches!(branch(input, node)?, Node::String);
                    (is_text && matches!(input.bytes(), Ok(b"c" | b"r" | b"u"))).then_some(())?
                }
                (node, EventMember::Source) => layout.pass_source(input, node)?,
                (_, EventMember::Wrapper) => return None,
                (node, EventMember::Other) => input.skip(node).ok()?,
            }
        }
        Some(())
    }

    #[inline(always)]
    fn old_avro_row(&self, layout: &mut AvroLayout<'a>, input: &mut AvroInput<'a>) -> Option<()> {
        for (node, column) in &layout.columns {
            let start = input.0;
            input.skip(node).ok()?;
            if column.is_some_and(|column| self.target.identifying[column]) {
                layout.old_identity.push(passed(start, input));
            }
        }
        Some(())
    }

    #[inline(always)]
    fn avro_row(&mut self, layout: &AvroLayout<'a>, input: &mut AvroInput<'a>) -> Option<()> {
        let (mut old_identity, mut found) = (layout.old_identity.iter(), 0);
        for (node, column) in &layout.columns {
            let Some(column) = *column else {
                input.skip(node).ok()?;
                continue;
            };
            let start = input.0;
            let node = branch(input, node)?;
            self.record.columns[column].push_avro(input, node, &self.conventions)?;
            if self.target.identifying[column]
                && old_identity.next().is_some_and(|old| !is_same_text(old, passed(start, input)))
            {
                return None;
            }
            found += 1;
        }
        if found < self.record.columns.len() {
            self.record.end_row(self.ops.len());
        }
        Some(())
    }
}

impl<'a> AvroLayout<'a> {
    /// Passes over an event's `source`. `None` if it names another table than the first did.
    #[inline(always)]
    fn pass_source(&mut self, input: &mut AvroInput<'a>, node: &Node) -> Option<()> {
        matches!(branch(input, node)?, Node::Record(_)).then_some(())?;
        let mut compared = 0;
        for (node, is_name) in &self.source {
            let start = input.0;
            input.skip(node).ok()?;
            if *is_name && self.has_names {
                is_same_text(self.names[compared], passed(start, input)).then_some(())?;
                compared += 1;
            } else if *is_name {
                self.names.push(passed(start, input));
            }
        }
        Some(())
    }
}

impl ColumnBuilder {
    /// Takes the next value, which is no union.
    #[inline(always)]
    fn push_avro(&mut self, input: &mut AvroInput, node: &Node, conventions: &Conventions) -> Option<()> {
        match (node, self.encoding, &self.ty, &mut self.values) {
            (Node::Integer, Encoding::Plain, Type::Bigint, Values::Long(values)) => values.push(input.long().ok()?),
            (Node::Integer, Encoding::Plain, Type::Int, Values::Int(values)) => {
                values.push(input.long().ok()?.try_into().ok()?)
            }
            (Node::Integer, Encoding::Days, Type::Date, Values::Int(values)) => {
                values.push(temporal::date_from_days(input.long().ok()?.into()).ok()?)
            }
            (Node::Integer, Encoding::Ticks(tick), Type::Timestamp { digits, .. }, Values::Long(values)) => {
                let nanos = temporal::cut_nanos(i128::from(input.long().ok()?) * tick, self.cuts_nanos);
                values.push(temporal::stored_timestamp(nanos, *digits).ok()?)
            }
            (Node::String, Encoding::Plain, Type::String, Values::Bytes(offsets, bytes)) => {
                let text = input.text().ok()?;
                if text.first_chunk().is_some_and(|start| PLACEHOLDER_STARTS.contains(&start)) {
                    return None;
                }
                bytes.extend_from_slice(text);
                offsets.push(bytes.len() as i32);
            }
            (
                Node::Bytes,
                Encoding::Decimal { scale: own },
                &Type::Decimal { precision, scale },
                Values::Decimal(values),
            ) if own == i32::from(scale) => {
                let unscaled = big_endian(input.bytes().ok()?)?;
                (unscaled.unsigned_abs() < 10u128.pow(precision.into())).then(|| values.push(unscaled))?
            }
            (Node::Double, Encoding::Plain, Type::Double, Values::Double(values)) => values.push(
                Some(f64::from_le_bytes(input.array().ok()?)).filter(|value| value.is_normal() || *value == 0.0)?,
            ),
            (Node::Null, Encoding::Plain | Encoding::Days | Encoding::Ticks(_) | Encoding::Decimal { .. }, ..) => {
                self.push_null();
                return Some(());
            }
            _ => return self.push_avro_as_json(input.0, node, conventions).map(|rest| input.0 = rest),
        }
        self.valid.push(true);
        Some(())
    }

    /// Returns the bytes after the value.
    #[inline(never)]
    fn push_avro_as_json<'a>(&mut self, bytes: &'a [u8], node: &Node, conventions: &Conventions) -> Option<&'a [u8]> {
        let (mut input, mut json) = (AvroInput(bytes), Vec::with_capacity(64));
        input.write_json(node, &mut json, greatest_end(0, bytes.len())).ok()?;
        if is_placeholder(&json) { None } else { self.push_leading(&json, conventions).map(|_| input.0) }
    }
}

/// A number in two's complement, if it has from 1 to 16 bytes.
#[inline]
fn big_endian(bytes: &[u8]) -> Option<i128> {
    let (first, rest) = bytes.split_first().filter(|_| bytes.len() <= 16)?;
    Some(rest.iter().fold(i128::from(*first as i8), |number, byte| number << 8 | i128::from(*byte)))
}

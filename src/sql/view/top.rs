//! The first rows of each group, for `ROW_NUMBER()`, `min` and `max`.
//!
//! Differential's `reduce` reads a whole group whenever it changes. Steps are in one order here, so one sorted map
//! can hold the groups instead, and a change costs about as much in a large group as in a small one.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::UInt64Array;
use arrow::datatypes::SchemaRef;
use differential_dataflow::AsCollection;
use differential_dataflow::consolidation::consolidate;
use serde::{Deserialize, Serialize};
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Operator;

use super::context::{Collection, Deltas, OperatorContext, Step};
use super::delta::Delta;
use super::row::{Codec, PackedRow, route};
use crate::base::error::Result;
use crate::sql::plan::Top;

/// What an entry of the map takes, whose nodes are about two thirds full.
const ENTRY_BYTES: usize = size_of::<(PackedRow, i64)>() * 3 / 2;

/// A row that begins with its group's key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupMember {
    row: PackedRow,
    key_bytes: usize,
}

impl GroupMember {
    /// A member of the group `key`, within which it sorts by `rest`.
    pub fn new(key: &[u8], rest: &[u8]) -> Self {
        Self { row: PackedRow::joined(key, rest), key_bytes: key.len() }
    }

    /// The bytes of its group's key.
    pub fn key(&self) -> &[u8] {
        &self.row[..self.key_bytes]
    }

    /// The bytes after the key.
    pub fn rest(&self) -> &[u8] {
        &self.row[self.key_bytes..]
    }

    /// The key and the rest as one row.
    pub fn into_row(self) -> PackedRow {
        self.row
    }
}

/// The operator for `ROW_NUMBER()`: the first rows of each partition, with their numbers as the last column.
pub fn top<'scope>(
    context: &OperatorContext,
    top: &Top,
    (deltas, input): (Deltas<'scope>, &SchemaRef),
    output: &SchemaRef,
) -> Result<Deltas<'scope>> {
    let (key_columns, leading) = (top.key_columns, top.key_columns + top.order.len());
    let (fields, order) = (input.fields(), |column: usize| top.order.get(column).copied().unwrap_or_default());
    let (key, sorted, rows) = (
        Codec::new(&fields[..key_columns])?,
        Codec::ordered(&fields[key_columns..leading], order)?,
        Codec::new(&fields[leading..])?,
    );
    let members = context.encode(deltas, move |delta, give| {
        let columns = delta.rows.columns();
        let (keys, sorted) =
            (key.encode_keys(&columns[..key_columns])?, sorted.encode_keys(&columns[key_columns..leading])?);
        // The whole row breaks ties, so that the result does not depend on which came first.
        let rows = rows.encode(&columns[leading..])?;
        for (row, diff) in delta.diffs.iter().enumerate() {
            give(GroupMember::new(keys.row(row), &PackedRow::joined(sorted.row(row), rows.row(row))), *diff);
        }
        Ok(())
    });
    let (rest, output, skipped) = (Codec::ordered(&fields[key_columns..], order)?, output.clone(), top.order.len());
    Ok(context.decode(first_rows(context, members, top.limit), move |numbered, diffs, _| {
        let mut columns = rest.decode(numbered.iter().map(|(member, _)| member.rest()))?.split_off(skipped);
        columns.push(Arc::new(UInt64Array::from_iter_values(numbered.iter().map(|(_, number)| *number))));
        Delta::new(&output, columns, diffs)
    }))
}

/// The least `limit` members of each group, numbered from 1.
pub fn first_rows<'scope>(
    context: &OperatorContext,
    members: Collection<'scope, GroupMember>,
    limit: usize,
) -> Collection<'scope, (GroupMember, u64)> {
    let bytes = Rc::new(Cell::new(0));
    let (mut groups, mut waiting, mut held) = (Groups { rows: BTreeMap::new(), bytes: 0, limit }, Vec::new(), None);
    context.gauge({
        let bytes = bytes.clone();
        move || bytes.get()
    });
    let exchange = Exchange::new(|(member, ..): &(GroupMember, Step, i64)| route(member.key()));
    let numbered = members.inner.unary_frontier(exchange, "Top", move |_, _| {
        move |(input, frontier), output| {
            input.for_each(|time, updates| {
                held = held.take().or_else(|| time.retain_least(0));
                bytes.update(|bytes| {
                    bytes
                        + size_of_val(&updates[..])
                        + updates.iter().map(|(member, ..)| member.row.heap_bytes()).sum::<usize>()
                });
                waiting.extend(updates.drain(..).map(|(member, _, diff)| (member, diff)));
            });
            let Some(capability) = held.take_if(|capability| !frontier.less_equal(capability.time())) else { return };
            let (mut session, mut changes) = (output.session(&capability), std::mem::take(&mut waiting));
            consolidate(&mut changes);
            for changes in changes.chunk_by(|(one, _), (other, _)| one.key() == other.key()) {
                groups
                    .apply(changes, |member, number, diff| session.give(((member, number), *capability.time(), diff)));
            }
            bytes.set(groups.bytes);
        }
    });
    numbered.as_collection()
}

struct Groups {
    /// With the number of copies.
    rows: BTreeMap<PackedRow, i64>,
    bytes: usize,
    limit: usize,
}

impl Groups {
    fn first(&self, key: &[u8]) -> Vec<PackedRow> {
        let group = self.rows.range(PackedRow::new(key)..).take_while(|(row, _)| row.starts_with(key));
        group.flat_map(|(row, copies)| (0..*copies).map(|_| row.clone())).take(self.limit).collect()
    }

    /// `changes` are of one group.
    fn apply(&mut self, changes: &[(GroupMember, i64)], mut give: impl FnMut(GroupMember, u64, i64)) {
        let key = changes[0].0.key();
        let before = self.first(key);
        for (GroupMember { row, .. }, diff) in changes {
            let copies = self.rows.entry(row.clone()).or_default();
            *copies += diff;
            if *copies == *diff {
                self.bytes += ENTRY_BYTES + row.heap_bytes();
            } else if *copies == 0 {
                self.rows.remove(row);
                self.bytes -= ENTRY_BYTES + row.heap_bytes();
            }
        }
        let after = self.first(key);
        for place in (0..before.len().max(after.len())).filter(|place| before.get(*place) != after.get(*place)) {
            for (row, diff) in [(before.get(place), -1), (after.get(place), 1)] {
                if let Some(row) = row {
                    give(GroupMember { row: row.clone(), key_bytes: key.len() }, place as u64 + 1, diff);
                }
            }
        }
    }
}

//! Turns an input's upserts and deletes into rows that come and go, by remembering each key's row.
//!
//! An entry's key is the record key, and then a zero and the partition path if the key is unique only there. Its value is
//! one of the bytes below, and then the columns that the query uses.

use std::rc::Rc;

use arrow::array::AsArray;
use arrow::datatypes::SchemaRef;

use super::context::{Deltas, Items, OperatorContext, SharedTable};
use super::delta::{BATCH_ROWS, Delta, Faults};
use super::row::{Codec, RowBuffer};
use super::stateful::{Router, Stateful};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::hudi::schema::{PARTITION_PATH, RECORD_KEY, conform};
use crate::state::{Batcher, Entries, Merge, RunSlice, Scan};

const DELETE: u8 = 0;
const UPSERT: u8 = 1;
/// The step has had more than one upsert of the key.
const REPEATED: u8 = 2;

/// A step has one change of a key, or else a delete and then an upsert.
const LAST_CHANGE: Merge = Merge::Add(|older, newer| {
    if newer[0] != DELETE {
        let is_repeated = older[0] != DELETE;
        newer.clone_into(older);
        older[0] = if is_repeated { REPEATED } else { older[0] };
    }
    Ok(())
});

/// `changes` have their record key, and their partition path if a key is unique only there. The first step gives
/// nothing: its rows are all new, and go past this.
pub fn remembered<'scope>(
    context: &OperatorContext,
    changes: Items<'scope, ChangeBatch>,
    schema: &SchemaRef,
) -> Result<Deltas<'scope>> {
    let (codec, columns) = (Rc::new(Codec::new(schema.fields())?), schema.clone());
    let operator = Remembered {
        changes: context.batcher(LAST_CHANGE),
        count: 0,
        changed: context.batcher(Merge::LastWins),
        table: context.table(Merge::LastWins),
        codec: codec.clone(),
        schema: schema.clone(),
    };
    let routed = context.route(changes, 0, move |changes, router| route(&changes, &codec, &columns, router));
    Ok(context.stateful("Remember", vec![routed], operator))
}

fn route(
    ChangeBatch { rows, ops }: &ChangeBatch,
    codec: &Codec,
    columns: &SchemaRef,
    router: &mut Router,
) -> Result<()> {
    let (keys, paths) = (rows[RECORD_KEY].as_string::<i32>(), rows.column_by_name(PARTITION_PATH));
    let (encoded, mut key) = (codec.encode(conform(rows, columns)?.columns())?, Vec::new());
    for (row, op) in ops.iter().enumerate() {
        keys.value(row).as_bytes().clone_into(&mut key);
        if let Some(paths) = paths {
            key.push(0);
            key.extend_from_slice(paths.as_string::<i32>().value(row).as_bytes());
        }
        match op {
            Op::Upsert => router.push(&key, &[&[UPSERT], encoded.row(row)]),
            Op::Delete | Op::Before => router.push(&key, &[&[DELETE]]),
        }
    }
    Ok(())
}

struct Remembered {
    changes: Batcher,
    /// How many the step has had.
    count: u64,
    changed: Batcher,
    table: SharedTable,
    codec: Rc<Codec>,
    schema: SchemaRef,
}

fn row_in(value: &[u8]) -> Option<&[u8]> {
    value.split_first().filter(|(op, _)| **op != DELETE).map(|(_, row)| row)
}

fn refuse_repeated_key(rows: &RunSlice) -> Result<()> {
    let mut scan = Scan::new([rows], Merge::LastWins).rewind()?;
    while scan.advance()? {
        if scan.value[0] == REPEATED {
            let key = String::from_utf8_lossy(scan.key.split(|byte| *byte == 0).next().unwrap_or_default());
            return Err(Error::Refused(format!("an input has two rows with the record key {key:?}")));
        }
    }
    Ok(())
}

impl Stateful for Remembered {
    type Output = Delta;
    /// The step's changes, and the rows before it.
    type Progress = (Scan, Scan);

    fn take(&mut self, _: usize, entries: Entries) -> Result<()> {
        self.count += entries.count() as u64;
        self.changes.push(entries)
    }

    fn begin(&mut self, is_first_step: bool) -> Result<Option<Self::Progress>> {
        let (count, mut table) = (std::mem::take(&mut self.count), self.table.borrow_mut());
        if !is_first_step {
            let step = self.changes.take_scan()?;
            table.read_ahead(step.runs())?;
            return Ok(Some((step, table.scan(None)?)));
        }
        let rows = self.changes.take_run()?;
        if let Some(rows) = rows.as_ref().filter(|rows| rows.entries() < count) {
            refuse_repeated_key(rows)?;
        }
        table.add(rows).map(|()| None)
    }

    /// A change to columns that the query does not use comes to nothing.
    fn resume(&mut self, (step, before): &mut Self::Progress, output: &mut Vec<Delta>, _: &mut Faults) -> Result<bool> {
        let (mut rows, mut changed, mut has_more) = (RowBuffer::default(), Entries::default(), true);
        for _ in 0..BATCH_ROWS {
            has_more = step.advance()?;
            if !has_more {
                break;
            }
            let (old, new) = (row_in(before.get(step.hash, &step.key)?), row_in(&step.value));
            if old == new {
                continue;
            }
            for (row, diff) in [(old, -1), (new, 1)] {
                if let Some(row) = row {
                    rows.push([row, &[]], diff);
                }
            }
            changed.push(step.hash, &[&step.key], &[if new.is_some() { &step.value } else { &[] }]);
            if rows.is_full() {
                break;
            }
        }
        self.changed.push(changed)?;
        output.push(rows.into_delta(&self.codec, &self.schema)?);
        if !has_more {
            self.table.borrow_mut().add(self.changed.take_run()?)?;
        }
        Ok(has_more)
    }
}

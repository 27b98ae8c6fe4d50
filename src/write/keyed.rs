//! Gives rows their record key, partition and ordering value, and finds those that cannot be stored.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, StringArray, TimestampMicrosecondArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{filter_record_batch, nullif, take_record_batch};
use serde::{Deserialize, Serialize};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::unchanged_values::{UnchangedValue, UnchangedValues, unfillable};
use super::{Filling, KeyOwners, Operation, TableId, WriteContext, history};
use crate::base::change::{ChangeBatch, Op, batch_bytes};
use crate::base::error::Result;
use crate::hudi::config::BaseFormat;
use crate::hudi::kept_rows::{DELETED, VALID_FROM, VALID_TO};
use crate::hudi::keygen::{BadRow, KeyHash, Partitions};
use crate::hudi::orc;
use crate::hudi::ordering::{OrderingColumn, filler};
use crate::hudi::schema::conform;

/// Changes in a table's columns.
pub struct Unkeyed {
    pub changes: ChangeBatch,
    /// Which rows pass the table's filter. One that does not is deleted, if it is stored.
    pub matches: Option<Vec<bool>>,
    /// The rows of the changes that the table does not take at all.
    pub passed_over: Vec<usize>,
    /// `_source.time`, if the table has history.
    pub times: Option<TimestampMicrosecondArray>,
    /// The rows that are already known to be bad.
    pub bad: Vec<BadRow>,
    /// The row and column of each value that the source left out as unchanged.
    pub unchanged: Vec<(usize, usize)>,
    /// They are rows of a table, whose marks and versions stay as they are.
    pub are_stored: bool,
}

impl From<ChangeBatch> for Unkeyed {
    fn from(changes: ChangeBatch) -> Self {
        Self {
            changes,
            matches: None,
            passed_over: Vec::new(),
            times: None,
            bad: Vec::new(),
            unchanged: Vec::new(),
            are_stored: false,
        }
    }
}

/// What a row of a batch does to its table.
#[derive(Clone, Copy, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(u8)]
pub enum RowAction {
    Upsert,
    Delete,
    Skip,
}

/// Turns rows of a batch into rows of the rejects table, or without one into their table's error. It gives that table.
pub type SetAside = Box<dyn Fn(Vec<BadRow>) -> (TableId, Result<KeyedBatch>) + Send + Sync>;

/// Changes to one table, each with its record key, partition and ordering value.
///
/// Only a cluster's worker can serialize it, as its rows go as an [attachment](crate::dataflow::cluster::attachment).
#[derive(Serialize, Deserialize)]
pub struct KeyedBatch {
    /// The record key, then the table's columns.
    #[serde(with = "crate::dataflow::cluster::attachment")]
    pub rows: RecordBatch,
    #[serde(with = "crate::base::encoding::packed")]
    pub(super) actions: Vec<RowAction>,
    /// Of the columns that identify a row, or else of its generated key. Empty if its table needs none.
    #[serde(with = "crate::base::encoding::packed")]
    pub(super) hashes: Vec<KeyHash>,
    /// Null for a delete that takes the stored row's value.
    pub(super) ordering: Option<OrderingColumn>,
    pub(super) partitions: Partitions,
    pub(super) unchanged_values: UnchangedValues,
    /// Empty unless the table has history: for each row, the record key of the version that it closes.
    pub(super) closed_keys: Vec<String>,
    /// What a row takes in memory, on average.
    pub(super) row_bytes: usize,
    /// How many of its rows are not stored, as their partitions have expired.
    pub expired: usize,
    /// The table is emptied before these rows.
    pub truncates: bool,
    /// The table has none of their keys, so the index need not look for them.
    pub has_new_keys: bool,
    /// Its rows are a load's, which no later change of their checkpoint is likely to replace.
    pub is_loaded: bool,
    /// Set if its rows may turn out to be bad when they are seen in source order.
    #[serde(skip)]
    pub set_aside: Option<SetAside>,
    /// Set if its table takes unchanged values.
    #[serde(skip)]
    pub filling: Option<Arc<Filling>>,
    /// Set if two inputs of its table may give one key.
    #[serde(skip)]
    pub key_owners: Option<Arc<KeyOwners>>,
}

impl KeyedBatch {
    /// `position_key` appends the name of a row by its place in the source. Bad rows are skipped, and returned in order.
    pub fn new(
        context: &WriteContext,
        unkeyed: Unkeyed,
        position_key: impl Fn(usize, &mut String),
    ) -> Result<(Self, Vec<BadRow>)> {
        let Unkeyed { changes: ChangeBatch { rows, ops }, matches, passed_over, times, mut bad, unchanged, are_stored } =
            unkeyed;
        let given = rows.schema();
        let (spec, count) = (&context.spec, ops.len());
        let rows = conform(&rows, context.schema.columns())?;
        let mut actions: Vec<_> =
            ops.iter().map(|op| if *op == Op::Upsert { RowAction::Upsert } else { RowAction::Delete }).collect();
        let expired = spec.expiry.as_ref().map(|expiry| expiry.expired_rows(&rows, context.opened_at));
        let is_expired = |row: &usize| ops[*row] == Op::Upsert && expired.as_ref().is_some_and(|expired| expired[*row]);
        let is_unmatched = |row: usize| {
            is_expired(&row) || (ops[row] == Op::Upsert && matches.as_ref().is_some_and(|matches| !matches[row]))
        };
        for row in 0..count {
            match (spec.operation, ops[row]) {
                (Operation::Upsert, _) if is_unmatched(row) => actions[row] = RowAction::Delete,
                (Operation::Upsert, _) => {}
                (_, Op::Delete) if !spec.deletes.removes() => actions[row] = RowAction::Upsert,
                (_, Op::Delete) => bad.push((
                    row,
                    format!(
                        "the record is a delete, which the table {} can take only with `operation: upsert` or \
                         `deletes: mark`",
                        spec.name
                    ),
                )),
                (_, op) if op == Op::Before || is_unmatched(row) => actions[row] = RowAction::Skip,
                _ => {}
            }
        }

        for row in &passed_over {
            actions[*row] = RowAction::Skip;
        }

        let (mut keyless, mut homeless) = (Vec::new(), Vec::new());
        let generated = || {
            let (mut keys, mut ends) = (String::with_capacity(count * 48), Vec::with_capacity(count + 1));
            ends.push(0);
            for row in 0..count {
                position_key(row, &mut keys);
                ends.push(keys.len() as i32);
            }
            StringArray::new(OffsetBuffer::new(ends.into()), keys.into_bytes().into(), None)
        };
        let mut identities =
            if spec.key.is_empty() { generated() } else { context.generator.keys(&rows, &mut keyless)? };
        let partitions = context.generator.partitions(&rows, &mut homeless)?;
        // The record index finds a delete's partition by its key.
        homeless.retain(|(row, _)| actions[*row] == RowAction::Upsert || spec.layout.buckets.is_some());
        let look_alikes = context.generator.look_alikes_of_null(&rows);
        homeless.extend(look_alikes.into_iter().filter(|(row, _)| actions[*row] == RowAction::Upsert));
        let mut unstorable =
            if spec.layout.base_format == BaseFormat::Orc { orc::unstorable_rows(&rows)? } else { Vec::new() };
        unstorable.retain(|(row, _)| actions[*row] == RowAction::Upsert);
        for (row, reason) in keyless.into_iter().chain(homeless).chain(unstorable) {
            match ops[row] == Op::Before || is_unmatched(row) {
                true => actions[row] = RowAction::Skip,
                false => bad.push((row, reason)),
            }
        }
        for row in (1..count).filter(|row| ops[row - 1] == Op::Before) {
            let same_partition = spec.layout.buckets.is_none() || partitions.of_row[row - 1] == partitions.of_row[row];
            if identities.value(row - 1) == identities.value(row) && same_partition {
                actions[row - 1] = RowAction::Skip;
            }
        }

        let mut columns = rows.columns().to_vec();
        let mut ordering = None;
        let input_ordering = spec.input_of(&rows).and_then(|input| spec.inputs[input].ordering.as_ref());
        if let Some(name) = spec.layout.ordering.first().or(input_ordering) {
            let column = &mut columns[rows.schema_ref().index_of(name)?];
            *column = without_fillers(column, &ops)?;
            let unordered = (0..count).filter(|row| actions[*row] == RowAction::Upsert && column.is_null(*row));
            bad.extend(
                unordered
                    .map(|row| (row, format!("the ordering column `{name}` is null; every row needs a value there"))),
            );
            let values = OrderingColumn::new(column)?;
            ordering = Some(if spec.is_partial() { values.into_bytes() } else { values });
        }

        if !spec.deletes.removes() && !are_stored {
            let marks: Vec<_> = ops.iter().map(|op| *op != Op::Upsert).collect();
            columns[rows.schema_ref().index_of(DELETED)?] = Arc::new(BooleanArray::from(marks));
        }
        let mut closed_keys = Vec::new();
        if spec.layout.has_history() && are_stored {
            closed_keys = history::closed_keys(&identities, &position_key);
            let key = |row| if rows[VALID_TO].is_null(row) { identities.value(row) } else { &closed_keys[row] };
            identities = StringArray::from_iter_values((0..count).map(key));
        } else if spec.layout.has_history() {
            let ordering = spec.layout.ordering.first().map(|name| rows.schema_ref().index_of(name)).transpose()?;
            let starts = history::start_times(&ops, ordering.map(|at| &columns[at]), times.as_ref())?;
            let timeless = (0..count).filter(|row| actions[*row] != RowAction::Skip && starts.is_null(*row));
            bad.extend(timeless.map(|row| (row, history::NO_TIME.to_owned())));
            columns[rows.schema_ref().index_of(VALID_FROM)?] = Arc::new(starts);
            closed_keys = history::closed_keys(&identities, &position_key);
        }

        let mut unchanged_values = UnchangedValues::new();
        for (row, column) in unchanged.into_iter().filter(|(row, _)| actions[*row] == RowAction::Upsert) {
            let name = given.field(column).name();
            if !spec.can_fill(name) {
                bad.insert(0, (row, unfillable(name)));
            }
            let has_moved = row > 0 && ops[row - 1] == Op::Before && actions[row - 1] == RowAction::Delete;
            let key = || identities.value(row - usize::from(has_moved)).into();
            let unchanged_value =
                unchanged_values.entry(row).or_insert_with(|| UnchangedValue { key: key(), columns: Vec::new() });
            unchanged_value.columns.push(context.keyed_columns.index_of(name)?);
        }

        bad.retain(|(row, _)| passed_over.binary_search(row).is_err());
        bad.sort_by_key(|(row, _)| *row);
        bad.dedup_by_key(|(row, _)| *row);
        for (row, _) in &bad {
            // An old image and its row are one record, which applies whole or not at all.
            let first = if *row > 0 && ops[row - 1] == Op::Before { row - 1 } else { *row };
            actions[first..=row + usize::from(ops[*row] == Op::Before)].fill(RowAction::Skip);
        }
        unchanged_values.retain(|row, _| actions[*row] == RowAction::Upsert);
        let hashes = if spec.needs_key_hashes() { KeyHash::of_all(&identities) } else { Vec::new() };
        let keys = if spec.layout.key == spec.key || spec.layout.has_history() { identities } else { generated() };
        columns.insert(0, Arc::new(keys));
        let rows = RecordBatch::try_new(context.keyed_columns.clone(), columns)?;
        let row_bytes =
            (batch_bytes(&rows) + closed_keys.iter().map(String::len).sum::<usize>()).div_ceil(count.max(1));
        let batch = Self {
            rows,
            actions,
            hashes,
            ordering,
            partitions,
            unchanged_values,
            closed_keys,
            row_bytes,
            expired: (0..count).filter(is_expired).count(),
            truncates: false,
            has_new_keys: false,
            is_loaded: false,
            set_aside: None,
            filling: None,
            key_owners: None,
        };
        Ok((batch, bad))
    }

    /// These rows alone, in this order.
    pub(super) fn pick(&self, rows: &[u32]) -> Result<Self> {
        fn picked<T: Copy>(all: &[T], rows: &[u32]) -> Vec<T> {
            rows.iter().map(|row| all[*row as usize]).collect()
        }
        Ok(Self {
            actions: picked(&self.actions, rows),
            hashes: picked(&self.hashes, if self.hashes.is_empty() { &[] } else { rows }),
            ordering: self.ordering.as_ref().map(|column| column.pick(rows)).transpose()?,
            partitions: Partitions {
                paths: self.partitions.paths.clone(),
                of_row: picked(&self.partitions.of_row, rows),
            },
            ..self.pick_assigned(rows)?
        })
    }

    /// The same, without what only a bucket assigner needs.
    pub(super) fn pick_assigned(&self, rows: &[u32]) -> Result<Self> {
        let unchanged_value =
            |(at, row): (usize, &u32)| Some((at, self.unchanged_values.get(&(*row as usize))?.clone()));
        Ok(Self {
            rows: take_record_batch(&self.rows, &UInt32Array::from(rows.to_vec()))?,
            actions: Vec::new(),
            hashes: Vec::new(),
            ordering: None,
            partitions: Partitions::default(),
            unchanged_values: rows.iter().enumerate().filter_map(unchanged_value).collect(),
            closed_keys: rows.iter().filter_map(|row| self.closed_keys.get(*row as usize)).cloned().collect(),
            set_aside: None,
            filling: None,
            key_owners: None,
            ..*self
        })
    }

    /// Whether any row lacks a value that its source left out as unchanged.
    pub fn has_unchanged_values(&self) -> bool {
        !self.unchanged_values.is_empty()
    }

    /// The record key and the columns of the rows that are written.
    pub fn upserts(&self) -> Result<RecordBatch> {
        let mask: Vec<_> = self.actions.iter().map(|action| *action == RowAction::Upsert).collect();
        Ok(filter_record_batch(&self.rows, &mask.into())?)
    }
}

fn without_fillers(column: &ArrayRef, ops: &[Op]) -> Result<ArrayRef> {
    let (values, filler) = (OrderingColumn::new(column)?, filler(column.data_type()));
    let is_filler: Vec<_> =
        ops.iter().enumerate().map(|(row, op)| *op != Op::Upsert && values.get(row) == Some(filler)).collect();
    Ok(if is_filler.contains(&true) { nullif(column, &BooleanArray::from(is_filler))? } else { column.clone() })
}

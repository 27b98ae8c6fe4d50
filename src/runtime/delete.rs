//! Deletes the rows that match a condition, and purges history.
//!
//! A job's record index is not told. It keeps the key with its ordering value, which has the same effect
//! as the tombstone that is written here: only a change that is no older brings the row back.

use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};

use crate::base::error::Result;
use crate::hudi::changes::latest_cursor;
use crate::hudi::committer::Committer;
use crate::hudi::data_writer::{Counts, DataWriter};
use crate::hudi::keygen::KeyHash;
use crate::hudi::log::{Block, Deletes};
use crate::hudi::merge::SliceReader;
use crate::hudi::metadata::WriteStat;
use crate::hudi::ordering::OrderingColumn;
use crate::hudi::readers;
use crate::hudi::schema::{RECORD_KEY, conform, extended};
use crate::hudi::tombstones::{self, Tombstone};
use crate::hudi::view::FileSlice;
use crate::service::{Keep, Ledger, Policy, Service};
use crate::sql::Condition;

/// How long a purge waits for streaming readers to pass the delete.
const READER_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns how many rows went. No commit is made if none match.
pub fn delete(ledger: &mut Ledger, condition: &str) -> Result<u64> {
    let (table, view, schema) = (ledger.committer.table.clone(), ledger.committer.view.clone(), ledger.schema.clone());
    let layout = &table.config.layout;
    let condition = Condition::new(condition, schema.stored())?;
    let pruning = condition.pruning(&table.config);
    let ordering = layout.ordering.iter().filter(|name| schema.columns().column_with_name(name).is_some());
    let identity = schema.select(ordering.map(String::as_str).chain([RECORD_KEY]))?;
    let reader = SliceReader::new(table.clone(), &schema, extended(&identity, condition.inputs().fields()))?
        .with_row_groups(pruning.row_groups.clone());

    let (mut writer, mut stats) = (None, Vec::new());
    for slice in view.latest_slices().filter(|slice| pruning.wants_partition(&slice.group.partition)) {
        let matching =
            |rows: RecordBatch| Ok(filter_record_batch(&conform(&rows, &identity)?, &condition.matches(&rows)?)?);
        let gone = concat_batches(
            &identity,
            &reader.read(slice.clone()).map(|rows| matching(rows?)).collect::<Result<Vec<_>>>()?,
        )?;
        if gone.num_rows() > 0 {
            let writer = match &writer {
                Some(open) => open,
                None => writer.insert(ledger.begin_write()?),
            };
            stats.push(delete_from(writer, &slice, &gone)?);
        }
    }
    let deleted = Counts::of(&stats).deletes;
    if let Some(writer) = writer {
        ledger.commit_write(writer, "DELETE", stats, layout.buckets.is_none() && !layout.key.is_empty())?;
    }
    Ok(deleted)
}

fn delete_from(writer: &DataWriter, slice: &FileSlice, gone: &RecordBatch) -> Result<WriteStat> {
    let (table, keys) = (&writer.table, gone[RECORD_KEY].as_string::<i32>());
    // The record key comes last.
    let ordering =
        gone.columns()[..gone.num_columns() - 1].iter().map(OrderingColumn::new).collect::<Result<Vec<_>>>()?;
    if let Some(ordering) = ordering.first().filter(|_| table.config.layout.buckets.is_none()) {
        let tombstone = |(row, key)| Some(Tombstone { key, ordering: ordering.get(row)?.into() });
        tombstones::write(writer, KeyHash::of_all(keys).into_iter().enumerate().filter_map(tombstone).collect())?;
    }
    let deletes = Deletes { keys: keys.clone(), ordering };
    let mut stat = if table.config.is_merge_on_read() {
        writer.write_logs(&slice.group, 1, std::iter::empty(), &deletes, u64::MAX)?.pop().unwrap_or_default()
    } else {
        writer.rewrite_base(slice, vec![Block::Deletes(deletes)])?
    };
    Counts { deletes: gone.num_rows() as u64, ..Counts::default() }.record_in(&mut stat);
    Ok(stat)
}

/// Leaves only the files of the latest snapshot and of savepoints. Any older file could hold an earlier
/// version of a deleted row, which the condition need not match.
pub fn purge(ledger: &mut Ledger, force: bool) -> Result<String> {
    let Committer { table, clock, .. } = &ledger.committer;
    let (start, latest) = (Instant::now(), latest_cursor(table));
    while let Some(behind) = readers::registered(&table.storage, clock)?
        .into_iter()
        .find(|reader| !force && !reader.can_recover && reader.cursor < latest)
    {
        if start.elapsed() > READER_TIMEOUT {
            return Err(table.refusal(format!(
                "no longer shows the rows, but is not purged: the reader {} has not read the last commit, \
                 and would have to start again from `earliest`. \
                 Run this again once it has caught up, or with --force",
                behind.name
            )));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    ledger.compact_all()?;
    let files = ledger.run_now(Service::Cleaner, &Policy { cleaning: Some(Keep::LatestOnly), ..Policy::default() })?;
    let saved: Vec<_> =
        ledger.committer.table.timeline.savepoints().map(|savepoint| savepoint.requested.to_string()).collect();
    Ok(match saved.is_empty() {
        true => format!("purged {files} older files"),
        false => format!(
            "purged {files} older files, but NOT those of the savepoints {}: delete these, and purge again",
            saved.join(", ")
        ),
    })
}

//! An Iceberg table, version 2, over a Hudi table's own Parquet files.
//!
//! A file slice is its base file, copies of the rows in its logs, and position deletes for the rows that have lost. A
//! snapshot is a function of the table at one instant, so whatever is lost of the view is computed again.
//!
//! Invariant: the table's lock is held, and the view is registered as a reader of its oldest snapshot.

mod garbage;
mod manifest;
mod metadata;
mod schema;
mod shards;
mod slice;
mod state;
mod statistics;

use std::sync::Arc;
use std::time::Duration;

pub use self::metadata::{INSTANT, Metadata, is_own_metadata};
use self::schema::SchemaChange;
use self::shards::{Publishing, SnapshotError};
use self::state::{Snapshot, ViewState};
use super::location;
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::hudi::changes::latest_cursor;
use crate::hudi::readers::{self, Registration};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant};
use crate::hudi::view::FileView;
use crate::storage::Storage;

/// The Iceberg table's location, within the Hudi table. Engines delete what they find in one, so it holds no Hudi file.
pub const FOLDER: &str = ".hoodie/iceberg";
/// The view's name among the table's registered readers.
const READER: &str = "(iceberg)";

/// How a job keeps a table's view.
#[derive(Clone, Copy, Debug)]
pub struct ViewPolicy {
    pub interval: Duration,
    /// How many snapshots it keeps at most.
    pub snapshots: usize,
}

/// Brings a view up to the table as it was between two writes.
pub struct Publication {
    pub table: Arc<Table>,
    pub files: Arc<FileView>,
    pub clock: Clock,
    /// As [`ViewPolicy::snapshots`].
    pub snapshots: usize,
    /// The oldest instant whose snapshot the cleaner keeps. `None` if it keeps all.
    pub horizon: Option<InstantTime>,
    /// An earlier one may have been interrupted.
    pub follows_failure: bool,
}

/// How far a view has come.
#[derive(Clone, Copy, PartialEq)]
pub struct Published {
    /// That of its metadata file.
    pub version: u64,
    /// It has every write that completed up to this time.
    pub cursor: InstantTime,
}

/// Whether a table has a view.
pub fn exists(table: &Storage) -> Result<bool> {
    ViewState::exists(table)
}

/// Deletes a table's view, if it has one, which would otherwise show its rows as they once were.
pub fn remove(table: &Storage) -> Result<bool> {
    let is_there = exists(table)?;
    if is_there {
        table.delete_folder(FOLDER)?;
        readers::unregister(table, READER)?;
        ViewState::delete(table)?;
    }
    Ok(is_there)
}

/// The reader's cursor at which the cleaner keeps the files of the latest snapshot.
fn needed_cursor(table: &Table) -> InstantTime {
    let compaction = table.timeline.pending().find(|instant| instant.action == Action::Compaction);
    compaction.map_or(InstantTime::MAX, |pending| pending.requested.just_before()).min(latest_cursor(table))
}

fn register(table: &Table, cursor: InstantTime, clock: &Clock) -> Result<()> {
    Registration::new(READER, cursor, clock, readers::LIFETIME).recovering().save(&table.storage)
}

/// Keeps the cleaner from the table's latest files, unless it is kept from older ones already.
pub fn hold_files(table: &Table, clock: &Clock) -> Result<()> {
    let earlier = readers::cursor_of(&table.storage, READER)?;
    register(table, earlier.unwrap_or(InstantTime::MAX).min(needed_cursor(table)), clock)
}

impl Publication {
    /// Blocks. It writes no snapshot if the table's files and columns are as the last one has them.
    pub fn run(&self) -> Result<Published> {
        let storage = &self.table.storage;
        let stored = ViewState::load(storage)?;
        let mut state = stored.clone().unwrap_or_default();
        metadata::check_is_ours(storage, &state)?;
        if stored.is_none() {
            storage.delete_folder(FOLDER)?;
        }
        if self.follows_failure {
            garbage::sweep(storage, &state)?;
        }
        let location = location(storage);
        if state.table_location != location || self.is_restored_since(&state) || !metadata::has_files(storage, &state)?
        {
            state.table_location = location;
            state.start_anew();
        }
        self.add_snapshot(&mut state)?;
        self.expire(&mut state);
        if stored.as_ref() != Some(&state) {
            state.version += 1;
            state.save(storage)?;
        }
        metadata::write(storage, &state)?;
        let oldest_needed = state.snapshots.iter().map(|snapshot| snapshot.needs).min();
        register(&self.table, oldest_needed.unwrap_or(InstantTime::MIN), &self.clock)?;
        if stored.is_some_and(|stored| stored.first_sequence != state.first_sequence) {
            garbage::sweep(storage, &state)?;
        }
        garbage::collect(storage, &state)?;
        Ok(Published { version: state.version, cursor: latest_cursor(&self.table) })
    }

    /// A restore deletes files that earlier snapshots have.
    fn is_restored_since(&self, state: &ViewState) -> bool {
        let is_news = |instant: &Instant| instant.action == Action::Restore && instant.requested > state.seen;
        self.table.timeline.instants().any(is_news)
    }

    fn add_snapshot(&self, state: &mut ViewState) -> Result<()> {
        let schema = self.table.schema()?;
        match state.take_schema(&schema)? {
            SchemaChange::Additive => {}
            SchemaChange::Promoting => state.generation += 1,
            SchemaChange::Replacing => state.start_anew(),
        }
        let instant = self.table.timeline.writes().next_back().map_or(InstantTime::MIN, |write| write.requested);
        let written = loop {
            state.take_partitioning(&self.table.config.layout.partition_by);
            match Publishing::new(self, &schema, state)?.write_snapshot(instant) {
                Err(SnapshotError::MixedPartition) => {
                    garbage::sweep_unfinished(&self.table.storage, state)?;
                    state.has_mixed_partitions = true;
                }
                Err(SnapshotError::Other(error)) => return Err(error),
                Ok(written) => break written,
            }
        };
        let Some(written) = written else { return Ok(()) };
        let previous_ms = state.snapshots.last().map_or(0, |previous| previous.timestamp_ms);
        state.snapshots.push(Snapshot {
            id: written.id,
            sequence: state.next_sequence(),
            timestamp_ms: self.clock.now().timestamp_millis().max(previous_ms + 1),
            schema_id: state.schema_id(),
            manifest_list: written.manifest_list,
            needs: needed_cursor(&self.table),
            instant,
        });
        state.last_sequence += 1;
        state.shards = written.shards;
        state.seen = self.table.timeline.newest_time();
        Ok(())
    }

    /// A snapshot goes once its successor is as old as any that the cleaner keeps.
    fn expire(&self, state: &mut ViewState) {
        let is_past = |pair: &&[Snapshot]| Some(pair[1].instant) <= self.horizon;
        let by_time = state.snapshots.windows(2).take_while(is_past).count();
        let by_count = state.snapshots.len().saturating_sub(self.snapshots.max(1));
        state.snapshots.drain(..by_time.max(by_count));
        state.forget_unused_schemas();
    }
}

//! Compacts a metadata table, and deletes the slices and instants that no reader needs any more.
//!
//! A compaction takes every group that has logs, since Hudi's writers archive all that came before one.

use std::collections::HashSet;
use std::time::Duration;

use super::MetadataWriter;
use super::deltacommit::commit_body;
use super::files::{MetadataFile, write_base};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::hudi::metadata::{COMPACT_OPERATION, CompactionPlan, encode};
use crate::hudi::metadata_table::{MetadataPartition, MetadataTable};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState, Timeline};
use crate::hudi::view::{DataFile, FileSlice, GroupId};
use crate::table::TableWriter;

/// A compaction is due after so many deltacommits, and after one more for each [`BYTES_A_COMMIT`] that it rewrites.
const DELTACOMMITS: std::ops::RangeInclusive<u64> = 10..=100;
const BYTES_A_COMMIT: u64 = 1 << 20;
/// It is due at once when the logs have this much more than half the size of their base files.
const LOG_FLOOR_BYTES: u64 = 4 << 20;
/// A query reads the slices that it has listed within this time.
const READER_TIME: Duration = Duration::from_secs(60);
/// An index with a larger base file is built anew with more file groups.
const LARGEST_BASE_BYTES: u64 = 1 << 30;
/// A secondary index is built anew once it has so many more entries than twice the table's rows.
const STALE_ENTRY_SLACK: u64 = if cfg!(test) { 20 } else { 100_000 };

/// The slow part of a compaction.
pub struct MetadataCompaction {
    table: Table,
    time: InstantTime,
    slices: Vec<FileSlice>,
    obsolete: Obsolete,
}

/// What no reader needs.
struct Obsolete {
    files: Vec<(GroupId, DataFile)>,
    instants: Vec<Instant>,
}

/// What a compaction has written and deleted.
pub struct CompactedMetadata {
    time: InstantTime,
    bases: Vec<MetadataFile>,
    obsolete: Obsolete,
}

impl MetadataCompaction {
    /// Writes the base files, and deletes what is obsolete.
    pub fn run(self, stop: &Flag) -> Result<CompactedMetadata> {
        let Self { table: Table { storage, timeline, .. }, time, slices, obsolete } = self;
        let mut bases = Vec::new();
        for slice in &slices {
            let partition = MetadataTable::partition_of(&slice.group).ok_or_else(|| Error::internal("no partition"))?;
            bases.push(write_base(&storage, &partition, slice, time, stop)?);
        }
        obsolete.files.iter().try_for_each(|(_, file)| storage.delete(&file.path))?;
        for instant in &obsolete.instants {
            if instant.action == Action::Compaction {
                for state in [InstantState::Requested, InstantState::Inflight] {
                    storage.delete(&timeline.path(&instant.in_state(state)))?;
                }
            }
            storage.delete(&timeline.path(instant))?;
        }
        Ok(CompactedMetadata { time, bases, obsolete })
    }
}

impl MetadataWriter {
    fn is_due(&self, with_logs: &[FileSlice]) -> bool {
        let deltacommits = with_logs.iter().map(|slice| slice.logs.len() as u64).max().unwrap_or(0);
        let (base_bytes, log_bytes): (u64, u64) =
            (with_logs.iter().map(FileSlice::base_bytes).sum(), with_logs.iter().map(FileSlice::log_bytes).sum());
        deltacommits >= (base_bytes / BYTES_A_COMMIT).clamp(*DELTACOMMITS.start(), *DELTACOMMITS.end())
            || log_bytes > base_bytes / 2 + LOG_FLOOR_BYTES
    }

    /// The slices that compactions completed up to `horizon` have superseded, and the instants that then have no log.
    fn obsolete(&self, horizon: InstantTime, data: &Timeline) -> Obsolete {
        let MetadataTable { table: Table { timeline, .. }, view } = &self.table;
        let is_old = |base: &&DataFile| timeline.get(base.instant).is_none_or(|own| own.completed() <= Some(horizon));
        let (mut files, mut kept) = (Vec::new(), HashSet::new());
        for (id, group) in view.groups() {
            let first_needed = group.bases.iter().rfind(is_old).map_or(InstantTime::MIN, |base| base.instant);
            let older = group.bases.iter().chain(&group.logs).filter(|file| file.placed_at < first_needed);
            files.extend(older.map(|file| (id.clone(), file.clone())));
            kept.extend(group.logs.iter().filter(|log| log.placed_at >= first_needed).map(|log| log.instant));
        }
        // The last compaction tells Hudi's writers what they may archive.
        kept.extend(timeline.commits().rfind(|own| own.action == Action::Compaction).map(|own| own.requested));
        let is_obsolete = |own: &&Instant| {
            own.completed().is_some() && !kept.contains(&own.requested) && data.is_archived(own.requested)
        };
        Obsolete { files, instants: timeline.instants().take_while(is_obsolete).cloned().collect() }
    }
}

impl TableWriter {
    /// Takes a pending compaction of the metadata table up, or plans one that is due. No write may be open.
    pub fn plan_metadata_compaction(&mut self) -> Result<Option<MetadataCompaction>> {
        let horizon = self.now().minus(READER_TIME.min(self.progress().retention.duration));
        let (next_time, data) = (self.next_time(), &self.table.timeline);
        let Some(metadata) = &mut self.metadata else { return Ok(None) };
        let pending = metadata.table.table.timeline.pending().find(|own| own.action == Action::Compaction).cloned();
        let (view, time) = (&metadata.table.view, pending.as_ref().map_or(next_time, |own| own.requested));
        let mut slices: Vec<_> = view.groups().filter_map(|(id, _)| view.slice_to_compact(id, time)).collect();
        slices.retain(|slice| slice.base.is_some() && !slice.logs.is_empty());
        if pending.is_none() {
            if !metadata.is_due(&slices) {
                return Ok(None);
            }
            let as_named =
                |slice: &FileSlice| FileSlice { group: MetadataTable::own_name_of(&slice.group), ..slice.clone() };
            let plan = CompactionPlan::of(&slices.iter().map(as_named).collect::<Vec<_>>());
            metadata.put(Instant::new(time, Action::Compaction, InstantState::Requested), &encode(&plan)?)?;
        }
        metadata.put(Instant::new(time, Action::Compaction, InstantState::Inflight), &[])?;
        let obsolete = metadata.obsolete(horizon, data);
        Ok(Some(MetadataCompaction { table: metadata.table.table.clone(), time, slices, obsolete }))
    }

    /// Completes it, and drops the indexes that it has shown to need building anew.
    pub fn finish_metadata_compaction(
        &mut self,
        CompactedMetadata { time, bases, obsolete }: CompactedMetadata,
    ) -> Result<()> {
        let completed = self.next_time();
        let Some(metadata) = &mut self.metadata else { return Ok(()) };
        if metadata.table.table.timeline.get(time).is_none() {
            return Ok(());
        }
        let instant = Instant::new(time, Action::Compaction, InstantState::Completed(completed));
        metadata.put(instant, &commit_body(COMPACT_OPERATION, &bases)?)?;
        let MetadataTable { table: Table { timeline, .. }, view } = &mut metadata.table;
        for (group, file) in &obsolete.files {
            view.remove_file(&group.partition, file.name());
        }
        for instant in &obsolete.instants {
            timeline.remove(instant);
        }
        for base in bases.iter().filter(|base| view.group(&base.group).is_some()).collect::<Vec<_>>() {
            view.add(base.group.clone(), base.file.clone(), false);
        }
        let groups = metadata.groups.clone();
        let mut outgrown = Vec::new();
        for (partition, count) in groups.iter().filter(|(partition, _)| partition.has_row_entries()) {
            let is_too_large = bases_of(&bases, partition).any(|base| base.file.size > LARGEST_BASE_BYTES);
            let entries_of = |partition| {
                let largest = bases_of(&bases, partition).map(|base| base.records).max();
                largest.map(|records| records * groups.get(partition).map_or(0, |count| *count as u64))
            };
            let is_stale = entries_of(partition).zip(entries_of(&MetadataPartition::RecordIndex));
            if is_stale.is_some_and(|(entries, rows)| entries > 2 * rows + STALE_ENTRY_SLACK)
                || (is_too_large && self.groups_for_rows()? > *count)
            {
                outgrown.push(partition.clone());
            }
        }
        self.drop_indexes(&outgrown)
    }
}

fn bases_of<'a>(all: &'a [MetadataFile], partition: &MetadataPartition) -> impl Iterator<Item = &'a MetadataFile> {
    let folder = partition.folder();
    all.iter().filter(move |base| *base.group.partition == *folder)
}

//! The deltacommit that each commit and each clean has in the metadata table.

use std::collections::{BTreeSet, HashMap};

use super::MetadataWriter;
use super::entries::{FileNames, IndexEntries, list_files};
use super::files::{MetadataFile, PartitionLogs};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::hudi::metadata::{CLUSTER_OPERATION, COMPACT_OPERATION, CleanMetadata, CommitMetadata};
use crate::hudi::metadata_table::{MetadataPartition, SCHEMA};
use crate::hudi::progress::RESOLVED_KEY;
use crate::hudi::slice_changes::SliceChanges;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState};
use crate::hudi::view::{DataFile, FileSlice, FileView, GroupId};
use crate::storage::{NewFile, Storage};
use crate::table::TableWriter;
use crate::table::writer::{changed_by_another_writer, check_properties_are_unchanged};

/// So many requests are made at once.
const REQUESTS_AT_ONCE: usize = 8;
/// Another engine's instant is looked for after the first of so many of ours. Each commit before has looked further back.
const RECENT_INSTANTS: usize = 3;

type Request<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// The body of a completed instant of a metadata table that has written these files.
pub(super) fn commit_body(operation: &str, files: &[MetadataFile]) -> Result<Vec<u8>> {
    let extra = HashMap::from([("schema".to_owned(), SCHEMA.clone())]);
    CommitMetadata::new(operation, files.iter().map(MetadataFile::stat).collect(), extra).encode()
}

/// Makes the requests in any order. To a server they overlap, and all have ended when it returns.
fn make_all(storage: &Storage, mut requests: Vec<Request>) -> Result<()> {
    if !storage.is_remote() {
        return requests.into_iter().try_for_each(|request| request());
    }
    while !requests.is_empty() {
        std::thread::scope(|scope| {
            let some = requests.drain(..requests.len().min(REQUESTS_AT_ONCE));
            let threads: Vec<_> = some.map(|request| scope.spawn(request)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().map_err(|_| Error::internal("a request panicked"))?)
        })?;
    }
    Ok(())
}

fn finishing<'a>(files: Vec<NewFile>) -> Vec<Request<'a>> {
    files.into_iter().map(|file| Box::new(|| file.finish().map(drop)) as Request).collect()
}

impl TableWriter {
    /// Before the data table's commit of this time completes. It fails if another engine has taken the table over.
    pub(in crate::table) fn commit_to_metadata_table(
        &mut self,
        time: InstantTime,
        commit: &CommitMetadata,
    ) -> Result<()> {
        // With a metadata table, this is one of the requests of its deltacommit.
        if self.metadata.is_none() {
            check_properties_are_unchanged(&self.table)?;
        }
        let mut names = FileNames::new();
        for stat in commit.stats() {
            names.entry(stat.partition().into()).or_default().push((stat.file_name().into(), Some(stat.size())));
        }
        let new: Vec<_> = names.keys().map(String::as_str).filter(|path| !self.view.has_partition(path)).collect();
        self.align_metadata_table(&new)?;
        let Some(mut entries) = self.index_entries(time)? else { return Ok(()) };
        entries.add_files(
            commit.stats().map(|stat| (GroupId::of(stat), DataFile::written(stat, time))).collect(),
            |_| false,
        )?;
        if entries.needs_rows() && !commit.is(COMPACT_OPERATION) {
            let changes = slice_changes(&self.view, time, commit);
            if commit.is(CLUSTER_OPERATION) {
                // Every row has moved, and none has changed.
                entries.indexes.retain(|(index, _)| !matches!(index.partition, MetadataPartition::SecondaryIndex(_)));
            } else {
                entries.remove_rows(&changes)?;
            }
            let since = if commit.extra(RESOLVED_KEY).is_some() { time } else { InstantTime::MIN };
            entries.add_rows(&changes, since, time)?;
        }
        let logs = entries.indexes.into_iter().map(|(_, logs)| logs).collect();
        self.write_deltacommit(time, &names, &new.iter().map(|path| (*path, true)).collect::<Vec<_>>(), logs)
    }

    /// Before the data table's clean of this time completes. The file view lacks its files already.
    pub(in crate::table) fn clean_in_metadata_table(&mut self, time: InstantTime, done: &CleanMetadata) -> Result<()> {
        self.align_metadata_table(&[])?;
        let Some(mut entries) = self.index_entries(time)? else { return Ok(()) };
        let mut names = FileNames::new();
        for (partition, cleaned) in &done.partition_metadata {
            for name in &cleaned.success_delete_files {
                entries.remove_file(partition, name)?;
                names.entry(partition.clone()).or_default().push((name.clone(), None));
            }
        }
        let logs = entries.indexes.into_iter().map(|(_, logs)| logs).collect();
        let emptied = names.keys().filter(|path| !self.view.has_partition(path)).map(|path| (path.as_str(), false));
        self.write_deltacommit(time, &names, &emptied.collect::<Vec<_>>(), logs)
    }

    /// `None` if there is no metadata table.
    fn index_entries(&self, time: InstantTime) -> Result<Option<IndexEntries<'_>>> {
        let Some(metadata) = &self.metadata else { return Ok(None) };
        let mut indexes = Vec::new();
        for index in self.wanted_metadata(&[])?.into_iter().filter(|index| index.partition != MetadataPartition::Files)
        {
            let is_kept = index.is_built(&self.table.config) || metadata.is_building(&index.partition);
            if let Some(groups) = metadata.groups.get(&index.partition).filter(|_| is_kept) {
                let logs = PartitionLogs::new(self.storage(), index.partition.clone(), *groups, time);
                indexes.push((index, logs));
            }
        }
        Ok(Some(IndexEntries { table: &self.table, schema: &self.schema, stop: Flag::default(), indexes }))
    }

    fn write_deltacommit(
        &mut self,
        time: InstantTime,
        names: &FileNames,
        partitions: &[(&str, bool)],
        index_logs: Vec<PartitionLogs>,
    ) -> Result<()> {
        let (storage, completed) = (self.storage().clone(), self.next_time());
        let mut logs = Vec::new();
        for of_index in index_logs {
            logs.extend(of_index.into_logs()?);
        }
        let (mut files, unfinished): (Vec<_>, Vec<_>) = logs.into_iter().unzip();
        // Were these to land after a takeover, with the completed file, Spark would use their entries.
        make_all(&storage, finishing(unfinished))?;

        let mut file_list = PartitionLogs::new(&storage, MetadataPartition::Files, 1, time);
        list_files(&mut file_list, names, partitions)?;
        let (file_lists, unfinished): (Vec<_>, Vec<_>) = file_list.into_logs()?.into_iter().unzip();
        files.extend(file_lists);
        let (data, Some(metadata)) = (&self.table, &mut self.metadata) else { return Ok(()) };
        let instant = Instant::new(time, Action::DeltaCommit, InstantState::Completed(completed));
        let (own, body) = (&metadata.table.table, commit_body("UPSERT_PREPPED", &files)?);

        // No reader counts any of these before the data table's instant has completed, so their order is free.
        let mut requests: Vec<Request> = vec![
            Box::new(|| check_properties_are_unchanged(data)),
            Box::new(|| if has_unknown_instant(own, time)? { Err(changed_by_another_writer(data)) } else { Ok(()) }),
        ];
        requests.extend(finishing(unfinished));
        requests.push(Box::new(|| own.storage.put(&own.timeline.path(&instant), &body)));
        make_all(&storage, requests)?;

        metadata.table.table.timeline.insert(instant);
        for MetadataFile { group, file, .. } in files {
            metadata.table.view.add(group, DataFile { placed_at: completed, ..file }, true);
        }
        Ok(())
    }
}

impl MetadataWriter {
    fn is_building(&self, partition: &MetadataPartition) -> bool {
        self.building.iter().any(|index| index.partition == *partition)
    }
}

/// Whether another engine has begun an instant lately. It need not have changed any property.
fn has_unknown_instant(table: &Table, writing: InstantTime) -> Result<bool> {
    let recent = table.timeline.instants().rev().take(RECENT_INSTANTS);
    let since = recent.last().map_or(InstantTime::MIN, |instant| instant.requested);
    let listed = table.storage.list_after(&table.config.timeline_folder(), &since.to_string())?;
    let mut times = listed.iter().filter_map(|name| InstantTime::parse(name.split(['.', '_']).next()?));
    Ok(times.any(|time| time != writing && time > since && table.timeline.get(time).is_none()))
}

/// What a commit does to each group that it writes or replaces.
fn slice_changes(view: &FileView, time: InstantTime, commit: &CommitMetadata) -> Vec<SliceChanges> {
    let replaced = commit.replaced().map(|(partition, file_id)| GroupId::new(partition, file_id));
    let groups: BTreeSet<_> = commit.stats().map(GroupId::of).chain(replaced).collect();
    let mut later = view.with_only(&groups);
    later.add_commit(time, InstantTime::MAX, commit);
    let changes = |group: GroupId| {
        let slice =
            |view: &FileView| view.slice(&group, InstantTime::MAX).unwrap_or_else(|| FileSlice::empty(group.clone()));
        SliceChanges { before: slice(view), after: slice(&later) }
    };
    groups.into_iter().map(changes).collect()
}

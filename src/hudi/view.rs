//! The file view: committed files by file group, and the slice that each group shows at a time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::file_name::FileName;
use super::history::ArchivedTimeline;
use super::metadata::{CommitMetadata, WriteStat};
use super::metadata_table::{MetadataPartition, MetadataTable, if_usable};
use super::rolled_back::{AbandonedParts, recorded_rollbacks};
use super::table::Table;
use super::time::InstantTime;
use super::timeline::{Action, Instant};
use crate::base::error::Result;
use crate::storage::{Folders, ListedFile, join};

/// The file that marks a folder as a partition. Other engines may add an extension to its name.
pub const PARTITION_METADATA: &str = ".hoodie_partition_metadata";

/// The folders above a partition, outermost first, and then its own.
pub fn folders_down_to(partition: &str) -> impl Iterator<Item = &str> {
    partition.match_indices('/').map(|(end, _)| &partition[..end]).chain([partition])
}

/// Names a file group: its partition path and its file id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId {
    pub partition: Arc<str>,
    pub file_id: Arc<str>,
}

impl GroupId {
    /// `partition` is empty in a table without partitions.
    pub fn new(partition: &str, file_id: &str) -> Self {
        Self { partition: partition.into(), file_id: file_id.into() }
    }

    /// The group that a write stat's file belongs to.
    pub fn of(stat: &WriteStat) -> Self {
        Self::new(stat.partition(), stat.file_id.as_deref().unwrap_or_default())
    }
}

/// A base file or a log file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataFile {
    /// Relative to the table.
    pub path: Arc<str>,
    pub size: u64,
    /// The instant in the name.
    pub instant: InstantTime,
    /// A log belongs to the newest base file that is no later than this.
    pub placed_at: InstantTime,
}

impl DataFile {
    /// A file that `instant` has written.
    pub fn written(stat: &WriteStat, instant: InstantTime) -> Self {
        Self { path: join(stat.partition(), stat.file_name()).into(), size: stat.size(), instant, placed_at: instant }
    }

    /// The file's name, without its folder.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// Both lists are in read order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileGroup {
    pub bases: Vec<DataFile>,
    pub logs: Vec<DataFile>,
    pub replaced_at: Option<InstantTime>,
}

/// What a reader merges. While a compaction is pending, that is the old base with old and new logs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSlice {
    pub group: GroupId,
    pub base: Option<DataFile>,
    pub logs: Vec<DataFile>,
}

impl FileSlice {
    /// A slice without files, as a new file group starts from.
    pub fn empty(group: GroupId) -> Self {
        Self { group, base: None, logs: Vec::new() }
    }

    /// The base file, if there is one, and then the logs in read order.
    pub fn files(&self) -> impl Iterator<Item = &DataFile> {
        self.base.iter().chain(&self.logs)
    }

    /// The instant of the base file, or else of the first log. `None` if it has no files.
    pub fn base_instant(&self) -> Option<InstantTime> {
        self.files().next().map(|file| file.instant)
    }

    /// The size of the base file, or 0 if there is none.
    pub fn base_bytes(&self) -> u64 {
        self.base.as_ref().map_or(0, |base| base.size)
    }

    /// The size of all its logs together.
    pub fn log_bytes(&self) -> u64 {
        self.logs.iter().map(|log| log.size).sum()
    }
}

/// The groups in which two views differ, as the later has them. `None` if it has no file of one.
pub type GroupChanges = Vec<(GroupId, Option<Arc<FileGroup>>)>;

/// A table's committed data files, by file group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileView {
    groups: BTreeMap<GroupId, Arc<FileGroup>>,
    /// Files of instants that had not completed when the table was listed.
    pub uncommitted: Vec<(GroupId, DataFile)>,
    /// The paths of the files that have landed after their part of a write was given up.
    pub abandoned: Vec<String>,
    /// The metadata table has named its files. So it lacks no committed one, and knows of no other.
    pub is_from_metadata_table: bool,
}

impl FileView {
    /// The files of every partition.
    pub fn load(table: &Table) -> Result<Self> {
        Self::load_where(table, &|_| true)
    }

    /// The files of the partitions that `wanted` accepts. It may be asked about a partition's parent folders too.
    pub fn load_where(table: &Table, wanted: &dyn Fn(&str) -> bool) -> Result<Self> {
        let read = || MetadataTable::open(table, [&MetadataPartition::Files])?.files(&table.timeline, wanted);
        let has_file_list = !table.config.own_metadata_partitions().is_empty();
        match if has_file_list { if_usable(read())? } else { None } {
            Some(partitions) => Self::of_metadata_table(table, &partitions),
            None => Self::of_folders(table, table.storage.walk(wanted)?),
        }
    }

    /// What storage has, whatever a metadata table says.
    pub fn list(table: &Table) -> Result<Self> {
        // A table with a metadata table is taken to have many folders.
        let folders =
            if table.config.has_metadata_table() { table.storage.list_all() } else { table.storage.walk(&|_| true) };
        Self::of_folders(table, folders?)
    }

    /// Of the files that the table's metadata table has named.
    pub fn of_metadata_table(table: &Table, partitions: &Folders) -> Result<Self> {
        let mut view = Self { is_from_metadata_table: true, ..Self::default() };
        for (partition, files) in partitions {
            view.add_listing(table, partition, files);
        }
        view.follow_timeline(table)
    }

    fn of_folders(table: &Table, folders: Folders) -> Result<Self> {
        let mut view = Self::default();
        let mut abandoned = None;
        for (folder, mut files) in folders {
            if !files.iter().any(|file| file.name.starts_with(PARTITION_METADATA)) {
                continue;
            }
            let is_of_later_part = |file: &ListedFile| FileName::parse(&file.name).is_some_and(|name| name.part() > 0);
            if abandoned.is_none() && table.config.is_ours() && files.iter().any(is_of_later_part) {
                abandoned = Some(AbandonedParts::load(&table.storage)?);
            }
            let late = files.extract_if(.., |file| abandoned.as_ref().is_some_and(|parts| parts.has_file(&file.name)));
            view.abandoned.extend(late.map(|file| join(&folder, &file.name)));
            view.add_listing(table, &folder, &files);
        }
        view.set_late_files_aside(table)?;
        view.follow_timeline(table)
    }

    fn follow_timeline(mut self, table: &Table) -> Result<Self> {
        self.place_archived_logs(table)?;
        for instant in table.timeline.commits().filter(|i| i.action.when_completed() == Action::ReplaceCommit) {
            for (partition, file_id) in table.read::<CommitMetadata>(instant)?.replaced() {
                self.replace(&GroupId::new(partition, file_id), instant.requested);
            }
        }
        Ok(self)
    }

    pub(super) fn add_listing(&mut self, table: &Table, partition: &str, entries: &[ListedFile]) {
        let mut files: Vec<_> =
            entries.iter().filter_map(|entry| Some((FileName::parse(&entry.name)?, entry))).collect();
        files.sort_by_key(|(name, _)| (name.instant, name.log_version, name.write_token));
        for (name, entry) in files {
            let id = GroupId::new(partition, name.file_id);
            let path = join(partition, &entry.name).into();
            let mut file = DataFile { path, size: entry.size, instant: name.instant, placed_at: name.instant };
            let instant = table.timeline.get(name.instant);
            let is_log = name.log_version.is_some();
            // A version 6 log is named after its slice, which a pending compaction may have opened.
            let named_after_plan =
                is_log && table.config.version == 6 && instant.is_some_and(|i| i.action == Action::Compaction);
            if !named_after_plan && !table.timeline.is_committed(name.instant) {
                self.uncommitted.push((id, file));
                continue;
            }
            if is_log {
                file.placed_at = instant.and_then(Instant::completed).unwrap_or(name.instant);
            }
            self.add(id, file, is_log);
        }
    }

    /// Takes note that a replacecommit retired the group.
    pub(super) fn replace(&mut self, id: &GroupId, at: InstantTime) {
        if let Some(group) = self.groups.get_mut(id) {
            Arc::make_mut(group).replaced_at.get_or_insert(at);
        }
    }

    /// A file that landed after its instant was rolled back is not committed, however old it is.
    fn set_late_files_aside(&mut self, table: &Table) -> Result<()> {
        let is_archived = |file: &DataFile| table.timeline.is_archived(file.instant);
        if !self.files().any(|(_, file)| is_archived(file)) {
            return Ok(());
        }
        let rolled_back = recorded_rollbacks(&table.storage)?;
        let late = self.files().filter(|(_, file)| is_archived(file) && rolled_back.contains(&file.instant));
        let late: Vec<_> = late.map(|(id, file)| (id.clone(), file.clone())).collect();
        for (id, file) in late {
            self.remove_file(&id.partition, file.name());
            self.uncommitted.push((id, file));
        }
        Ok(())
    }

    /// Every committed file, of older slices too.
    pub fn files(&self) -> impl Iterator<Item = (&GroupId, &DataFile)> {
        self.groups().flat_map(|(id, group)| group.bases.iter().chain(&group.logs).map(move |file| (id, file)))
    }

    /// Adds a log after the group's others, or a base file in the place of any of the same instant.
    pub fn add(&mut self, id: GroupId, file: DataFile, is_log: bool) {
        let group = Arc::make_mut(self.groups.entry(id).or_default());
        if is_log {
            group.logs.push(file);
        } else {
            group.bases.retain(|base| base.instant != file.instant);
            group.bases.insert(group.bases.partition_point(|base| base.instant < file.instant), file);
        }
    }

    /// A log that started before a base file and completed after it belongs to that base file.
    fn place_archived_logs(&mut self, table: &Table) -> Result<()> {
        let in_doubt = |group: &FileGroup, log: &DataFile| {
            table.timeline.is_archived(log.instant) && group.bases.last().is_some_and(|base| base.instant > log.instant)
        };
        let doubtful = self.groups.values().flat_map(|group| group.logs.iter().filter(|log| in_doubt(group, log)));
        let Some(oldest) = doubtful.map(|log| log.instant).min().filter(|_| table.config.version > 6) else {
            return Ok(());
        };
        let archived = ArchivedTimeline::load(table)?.instants_from(oldest)?;
        let completed: HashMap<_, _> = archived.iter().filter_map(|i| Some((i.requested, i.completed()?))).collect();
        for log in self.groups.values_mut().flat_map(|group| &mut Arc::make_mut(group).logs) {
            log.placed_at = completed.get(&log.instant).copied().unwrap_or(log.placed_at);
        }
        Ok(())
    }

    /// Adds the files of a commit of ours. Each group's logs come in the order they were written.
    pub fn add_commit(&mut self, requested: InstantTime, completed: InstantTime, commit: &CommitMetadata) {
        self.add_files(completed, commit.stats());
        for (partition, file_id) in commit.replaced() {
            self.replace(&GroupId::new(partition, file_id), requested);
        }
    }

    /// The same for the files of a write that completes at this time, or has yet to.
    pub fn add_files<'a>(&mut self, completed: InstantTime, stats: impl IntoIterator<Item = &'a WriteStat>) {
        for stat in stats {
            if let Some(name) = FileName::parse(stat.file_name()) {
                let is_log = name.log_version.is_some();
                let placed_at = if is_log { completed } else { name.instant };
                let path = join(stat.partition(), stat.file_name()).into();
                self.add(
                    GroupId::of(stat),
                    DataFile { path, size: stat.size(), instant: name.instant, placed_at },
                    is_log,
                );
            }
        }
    }

    /// Forgets a file, and its group if that has no other. Nothing is deleted from storage.
    pub fn remove_file(&mut self, partition: &str, name: &str) {
        let Some(id) = FileName::parse(name).map(|parsed| GroupId::new(partition, parsed.file_id)) else { return };
        if let Some(group) = self.groups.get_mut(&id).map(Arc::make_mut) {
            group.bases.retain(|file| file.name() != name);
            group.logs.retain(|file| file.name() != name);
            if group.bases.is_empty() && group.logs.is_empty() {
                self.groups.remove(&id);
            }
        }
    }

    /// A view of these groups alone.
    pub fn with_only<'a>(&self, ids: impl IntoIterator<Item = &'a GroupId>) -> Self {
        let groups = ids.into_iter().filter_map(|id| Some((id.clone(), self.groups.get(id)?.clone())));
        Self { groups: groups.collect(), ..Self::default() }
    }

    /// Its groups that are not shared with a view that it was made from.
    pub fn changes_since(&self, earlier: &Self) -> GroupChanges {
        let is_shared = |id, group| earlier.groups.get(id).is_some_and(|before| Arc::ptr_eq(before, group));
        let changed = self.groups.iter().filter(|(id, group)| !is_shared(*id, group));
        let gone = earlier.groups.keys().filter(|id| !self.groups.contains_key(id));
        changed.map(|(id, group)| (id.clone(), Some(group.clone()))).chain(gone.map(|id| (id.clone(), None))).collect()
    }

    /// Becomes the view whose [changes](Self::changes_since) these are.
    pub fn apply(&mut self, changes: GroupChanges) {
        for (id, group) in changes {
            match group {
                Some(group) => self.groups.insert(id, group),
                None => self.groups.remove(&id),
            };
        }
    }

    /// Forgets every file of a partition.
    pub fn remove_partition(&mut self, partition: &str) {
        self.groups.retain(|id, _| *id.partition != *partition);
    }

    /// Every file group, replaced ones too, in the order of partition and file id.
    pub fn groups(&self) -> impl Iterator<Item = (&GroupId, &FileGroup)> {
        self.groups.iter().map(|(id, group)| (id, &**group))
    }

    /// `None` if the view has no committed file of it.
    pub fn group(&self, id: &GroupId) -> Option<&FileGroup> {
        self.groups.get(id).map(Arc::as_ref)
    }

    /// Whether the partition has a file group, even a replaced one.
    pub fn has_partition(&self, partition: &str) -> bool {
        self.groups.range(GroupId::new(partition, "")..).next().is_some_and(|(id, _)| &*id.partition == partition)
    }

    /// The path of each partition that has a file group which is not replaced, in order.
    pub fn partitions(&self) -> Vec<Arc<str>> {
        let live = self.groups().filter(|(_, group)| group.replaced_at.is_none());
        let mut paths: Vec<_> = live.map(|(id, _)| &id.partition).collect();
        paths.dedup();
        paths.into_iter().cloned().collect()
    }

    /// The groups that are not replaced, in the partitions that `wanted` accepts.
    pub fn live_groups_in(&self, wanted: impl Fn(&str) -> bool) -> Vec<GroupId> {
        let live = self.groups().filter(|(id, group)| group.replaced_at.is_none() && wanted(&id.partition));
        live.map(|(id, _)| id.clone()).collect()
    }

    /// The group as the instants requested up to `as_of` left it.
    pub fn slice(&self, id: &GroupId, as_of: InstantTime) -> Option<FileSlice> {
        let group = self.groups.get(id).filter(|group| group.replaced_at.is_none_or(|at| at > as_of))?;
        let base = group.bases.iter().rfind(|base| base.instant <= as_of).cloned();
        let start = base.as_ref().map_or(InstantTime::MIN, |base| base.instant);
        let logs = group.logs.iter().filter(|log| log.placed_at >= start && log.instant <= as_of).cloned().collect();
        Some(FileSlice { group: id.clone(), base, logs }).filter(|slice| slice.base_instant().is_some())
    }

    /// What the compaction of this time merges: the group's slice with the logs that were complete then.
    pub fn slice_to_compact(&self, id: &GroupId, time: InstantTime) -> Option<FileSlice> {
        let mut slice = self.slice(id, time.just_before())?;
        slice.logs.retain(|log| log.placed_at < time);
        Some(slice)
    }

    /// The [`Self::slice`] of each group that has one at `as_of`.
    pub fn slices(&self, as_of: InstantTime) -> impl Iterator<Item = FileSlice> {
        self.groups.keys().filter_map(move |id| self.slice(id, as_of))
    }

    /// The newest slice of each group that has not been replaced.
    pub fn latest_slices(&self) -> impl Iterator<Item = FileSlice> {
        self.slices(InstantTime::MAX)
    }
}

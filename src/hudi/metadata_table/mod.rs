//! Hudi's metadata table: a merge-on-read table of HFiles within a table, with its file list and its indexes.
//!
//! Only a metadata table that lakerace has written is read. Whatever is wrong with one, a reader lists the table and
//! scans it instead.

mod bounds;
mod config;
mod definition;
mod partition;
pub mod record;
mod schema;
pub mod skipping;
mod slice;

use std::collections::HashSet;

pub use self::bounds::ColumnRange;
pub use self::config::{INDEX_DEFINITIONS, MetadataSetting};
pub use self::definition::{IndexDefinition, Indexes, index_json};
pub use self::partition::{MetadataPartition, group_of};
use self::record::ALL_PARTITIONS;
pub use self::schema::SCHEMA;
pub use self::slice::MetadataSlice;
use super::metadata::CommitMetadata;
use super::table::Table;
use super::timeline::{Action, Instant, Listing, Timeline};
use super::view::{DataFile, FileSlice, FileView, GroupId};
use crate::base::error::{Error, Result};
use crate::storage::{Folders, ListedFile};

/// Relative to the data table.
pub const FOLDER: &str = ".hoodie/metadata";

/// A metadata table as it was listed. Its paths are relative to the data table, whose storage and lock it shares.
#[derive(Clone)]
pub struct MetadataTable {
    pub table: Table,
    /// Of the partitions that have been listed.
    pub view: FileView,
}

impl MetadataTable {
    /// Lists its timeline and these of its partitions.
    pub fn open<'a>(data: &Table, partitions: impl IntoIterator<Item = &'a MetadataPartition>) -> Result<Self> {
        Self::list(data, partitions, Listing::BesideWriter)
    }

    /// The same for the data table's writer.
    pub fn open_locked<'a>(data: &Table, partitions: impl IntoIterator<Item = &'a MetadataPartition>) -> Result<Self> {
        Self::list(data, partitions, Listing::UnderLock)
    }

    fn list<'a>(
        data: &Table,
        partitions: impl IntoIterator<Item = &'a MetadataPartition>,
        listing: Listing,
    ) -> Result<Self> {
        let table = Table::with_config(&data.storage, data.config.of_metadata_table(), listing)?;
        let mut view = FileView::default();
        for partition in partitions {
            let folder = partition.folder();
            view.add_listing(&table, &folder, &table.storage.list(&folder)?);
        }
        Ok(Self { table, view })
    }

    /// The latest slice of each file group of a partition, in order, with the logs of the instants that `data` has.
    pub fn slices(&self, partition: &MetadataPartition, data: &Timeline) -> Result<Vec<FileSlice>> {
        let folder = partition.folder();
        let mut slices: Vec<_> = self.view.latest_slices().filter(|slice| *slice.group.partition == *folder).collect();
        let is_whole =
            |(number, slice): (usize, &FileSlice)| slice.base.is_some() && slice.group == partition.group(number);
        if slices.is_empty() || !slices.iter().enumerate().all(is_whole) {
            return Err(self.lacks(format!("a base file of {}", partition.name())));
        }
        for slice in &mut slices {
            slice.logs.retain(|log| data.is_committed(log.instant));
        }
        Ok(slices)
    }

    /// The one slice of the file list. Fails unless it has every commit of `data`.
    pub fn files_slice(&self, data: &Timeline) -> Result<FileSlice> {
        let slice = self.slices(&MetadataPartition::Files, data)?.swap_remove(0);
        let logged: HashSet<_> = slice.logs.iter().map(|log| log.instant).collect();
        let mut later = data.commits().filter(|commit| commit.completed() > slice.base_instant());
        match later.find(|commit| !logged.contains(&commit.requested)) {
            Some(missing) => Err(self.lacks(format!("the commit {}", missing.requested))),
            None => Ok(slice),
        }
    }

    /// Fails if a listed index of rows has lost a file, without which it would hide rows.
    pub fn check_row_indexes(&self, data: &Timeline) -> Result<()> {
        let has_rows = |group: &GroupId| Self::partition_of(group).is_some_and(|partition| partition.has_row_entries());
        let slices: Vec<_> = self.view.latest_slices().filter(|slice| has_rows(&slice.group)).collect();
        if slices.is_empty() {
            return Ok(());
        }
        let is_compaction = |own: &Instant| own.action == Action::Compaction;
        // A compaction takes every group that has logs.
        let compacted = self.table.timeline.commits().rfind(|own| is_compaction(own)).map(|own| own.requested);
        let counts =
            |own: &&Instant| own.completed() > compacted && (is_compaction(own) || data.is_committed(own.requested));
        for commit in self.table.timeline.commits().filter(counts) {
            for stat in self.table.read::<CommitMetadata>(commit)?.stats() {
                let slice = slices.iter().find(|slice| Self::own_name_of(&slice.group) == GroupId::of(stat));
                let is_named = |file: &DataFile| file.name() == stat.file_name() && file.size == stat.size();
                if slice.is_some_and(|slice| commit.completed() > slice.base_instant() && !slice.files().any(is_named))
                {
                    return Err(self.lacks(format!("the file {}", stat.file_name())));
                }
            }
        }
        Ok(())
    }

    /// The files of the partitions that `wanted` accepts, of older slices too.
    pub fn files(&self, data: &Timeline, wanted: &dyn Fn(&str) -> bool) -> Result<Folders> {
        let slice = MetadataSlice::open(&self.table.storage, &MetadataPartition::Files, &self.files_slice(data)?)?;
        let all = slice.get(ALL_PARTITIONS)?.ok_or_else(|| self.lacks("its list of partitions".into()))?;
        let mut keys: Vec<_> = record::decode_files(&all)?.into_iter().map(|(key, _)| key).collect();
        keys.retain(|key| record::partition_of(key).is_empty() || wanted(key));
        keys.sort_unstable();
        let mut found = Vec::new();
        for (key, value) in keys.iter().zip(slice.get_all(&keys)?) {
            let file = |(name, size): (String, Option<u64>)| {
                Some(ListedFile { name, size: size?, modified_ns: 0, is_folder: false })
            };
            let files = value.map(|value| record::decode_files(&value)).transpose()?.unwrap_or_default();
            found.push((record::partition_of(key).to_owned(), files.into_iter().filter_map(file).collect()));
        }
        Ok(found)
    }

    /// The partition that a file group of [`Self::view`] is in.
    pub fn partition_of(group: &GroupId) -> Option<MetadataPartition> {
        MetadataPartition::parse(&Self::own_name_of(group).partition)
    }

    /// A file group of [`Self::view`] as its own timeline names it.
    pub fn own_name_of(group: &GroupId) -> GroupId {
        GroupId::new(group.partition.rsplit('/').next().unwrap_or_default(), &group.file_id)
    }

    fn lacks(&self, what: String) -> Error {
        Error::damaged(self.table.storage.full_path(FOLDER), format!("it lacks {what}"))
    }
}

/// `None` if the metadata table could not be used: another engine has written to it, or it is damaged or has changed.
pub fn if_usable<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.is_not_found() || matches!(error, Error::Damaged { .. }) => {
            log::debug!("a metadata table is not used: {error}");
            Ok(None)
        }
        other => other.map(Some),
    }
}

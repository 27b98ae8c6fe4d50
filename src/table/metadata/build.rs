//! Creates a metadata table, and builds its indexes beside ingestion.
//!
//! An index's base files are of the table as it was at one time, and each later commit writes logs on top of them.
//! Readers learn of it only when the base files are there.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::MetadataWriter;
use super::deltacommit::commit_body;
use super::entries::{FileNames, IndexEntries, list_files};
use super::files::{MetadataFile, PartitionLogs};
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::hudi::base_reader::BaseFile;
use crate::hudi::data_writer::mark_partition;
use crate::hudi::metadata_table::{FOLDER, IndexDefinition, MetadataPartition, MetadataTable};
use crate::hudi::schema::TableSchema;
use crate::hudi::slice_changes::SliceChanges;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState};
use crate::hudi::view::{FileSlice, FileView};
use crate::table::TableWriter;

/// A file group of an index is made for so many rows. Each group costs a commit one more log.
const ROWS_IN_GROUP: u64 = 8_000_000;
const FEWEST_GROUPS: usize = 2;

/// The slow part of building some indexes.
pub struct IndexBuild {
    table: Arc<Table>,
    view: Arc<FileView>,
    schema: TableSchema,
    time: InstantTime,
    /// Each with its number of file groups.
    indexes: Vec<(IndexDefinition, usize)>,
}

/// The base files of indexes that no reader knows yet.
pub struct BuiltIndexes {
    time: InstantTime,
    files: Vec<MetadataFile>,
}

impl IndexBuild {
    /// Reads the table, and writes the base files.
    pub fn run(self, stop: &Flag) -> Result<BuiltIndexes> {
        let Self { table, view, schema, time, indexes } = self;
        let with_logs = |(index, groups): (IndexDefinition, usize)| {
            let logs = PartitionLogs::new(&table.storage, index.partition.clone(), groups, time).in_scratch();
            (index, logs)
        };
        let indexes = indexes.into_iter().map(with_logs).collect();
        let mut entries = IndexEntries { table: &table, schema: &schema, stop: stop.clone(), indexes };
        let slices: Vec<_> = view.latest_slices().collect();
        let latest: HashSet<_> = slices.iter().flat_map(FileSlice::files).map(|file| file.path.clone()).collect();
        // Time travel goes by the statistics of partitions too, so those cover the older slices.
        let files = view.files().map(|(group, file)| (group.clone(), file.clone())).collect();
        entries.add_files(files, |file| !latest.contains(&file.path))?;
        let all_new = |after: FileSlice| SliceChanges { before: FileSlice::empty(after.group.clone()), after };
        let last_commit = table.timeline.commits().next_back().map_or(time, |commit| commit.requested);
        entries.add_rows(&slices.into_iter().map(all_new).collect::<Vec<_>>(), InstantTime::MIN, last_commit)?;
        let mut files = Vec::new();
        for (_, logs) in entries.indexes {
            files.extend(logs.into_base_files(stop)?);
        }
        Ok(BuiltIndexes { time, files })
    }
}

impl TableWriter {
    /// With the file list alone, which the file view has.
    pub(super) fn create_metadata_table(&mut self, files: IndexDefinition) -> Result<()> {
        let (storage, time) = (self.storage().clone(), self.reserve_time());
        storage.delete_folder(FOLDER)?;
        self.table.config.save_for_metadata_table(&storage)?;
        let table = MetadataTable::open_locked(&self.table, [])?;
        storage.create_folder(&table.table.config.history_folder())?;
        mark_partition(&storage, &files.partition.folder(), 1, time)?;

        let mut names = FileNames::new();
        for (group, file) in self.view.files() {
            names.entry(group.partition.to_string()).or_default().push((file.name().into(), Some(file.size)));
        }
        let mut logs = PartitionLogs::new(&storage, MetadataPartition::Files, 1, time).in_scratch();
        list_files(&mut logs, &names, &names.keys().map(|path| (path.as_str(), true)).collect::<Vec<_>>())?;
        let built = BuiltIndexes { time, files: logs.into_base_files(&Flag::default())? };
        let groups = BTreeMap::from([(MetadataPartition::Files, 1)]);
        self.metadata = Some(MetadataWriter { table, groups, building: vec![files] });
        self.finish_index_build(built)
    }

    /// Whether an [`IndexBuild`] may be reading the table's files.
    pub fn is_building_indexes(&self) -> bool {
        self.metadata.as_ref().is_some_and(|metadata| !metadata.building.is_empty())
    }

    /// `None` if the table has all indexes that it is to have. No write may be open, and no other build at work.
    pub fn plan_index_build(&mut self) -> Result<Option<IndexBuild>> {
        if self.metadata.is_none() {
            return Ok(None);
        }
        self.align_metadata_table(&[])?;
        let mut missing = self.wanted_metadata(&[])?;
        missing.retain(|index| !index.is_built(&self.table.config));
        if missing.is_empty() {
            return Ok(None);
        }
        let (storage, time, row_groups) = (self.storage().clone(), self.reserve_time(), self.groups_for_rows()?);
        let Some(metadata) = &mut self.metadata else { return Ok(None) };
        let mut indexes = Vec::new();
        for index in &missing {
            let (folder, groups) =
                (index.partition.folder(), if index.partition.has_row_entries() { row_groups } else { 1 });
            storage.delete_folder(&folder)?;
            mark_partition(&storage, &folder, 1, time)?;
            metadata.table.view.remove_partition(&folder);
            metadata.groups.insert(index.partition.clone(), groups);
            indexes.push((index.clone(), groups));
        }
        metadata.building = missing;
        Ok(Some(IndexBuild {
            table: self.table.clone(),
            view: self.view.clone(),
            schema: self.schema.clone(),
            time,
            indexes,
        }))
    }

    /// How many file groups an index of the table's rows would get now. The largest base file stands for all.
    pub(super) fn groups_for_rows(&self) -> Result<usize> {
        let slices: Vec<_> = self.view.latest_slices().collect();
        let largest = slices.iter().filter_map(|slice| slice.base.as_ref()).max_by_key(|base| base.size);
        let Some(largest) = largest else { return Ok(FEWEST_GROUPS) };
        let rows_in_a_byte = BaseFile::open(&self.table, &self.schema, largest)?.rows() as f64 / largest.size as f64;
        let bytes: u64 = slices.iter().map(|slice| slice.base_bytes() + slice.log_bytes()).sum();
        Ok(FEWEST_GROUPS.max(((bytes as f64 * rows_in_a_byte) as u64).div_ceil(ROWS_IN_GROUP) as usize))
    }

    /// Shows the indexes to readers, unless some commit has passed them over meanwhile.
    pub fn finish_index_build(&mut self, BuiltIndexes { time, files }: BuiltIndexes) -> Result<()> {
        let completed = self.next_time();
        let Some(metadata) = self.metadata.as_mut().filter(|metadata| !metadata.building.is_empty()) else {
            let folders: HashSet<_> = files.iter().map(|file| &file.group.partition).collect();
            return folders.into_iter().try_for_each(|folder| self.storage().delete_folder(folder));
        };
        let instant = Instant::new(time, Action::DeltaCommit, InstantState::Completed(completed));
        metadata.put(instant, &commit_body("BULK_INSERT", &files)?)?;
        for MetadataFile { group, file, .. } in files {
            metadata.table.view.add(group, file, false);
        }
        let mut partitions = self.table.config.own_metadata_partitions();
        partitions.extend(metadata.building.drain(..).map(|index| (index.partition, index.signature)));
        self.show_metadata_partitions(partitions)
    }
}

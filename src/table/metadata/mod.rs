//! Keeps a table's metadata table in step with its timeline.
//!
//! Invariant: an instant's deltacommit here completes before that instant does, and is undone before the instant is
//! rolled back or tried again. A deltacommit has no requested or inflight file: its data instant is pending in their
//! stead, and Hudi takes a completed file alone. An index that cannot be kept in step is dropped first, and built anew later.

mod build;
mod compaction;
mod deltacommit;
mod entries;
mod files;

use std::collections::{BTreeMap, BTreeSet};

pub use self::build::{BuiltIndexes, IndexBuild};
pub use self::compaction::{CompactedMetadata, MetadataCompaction};
use super::TableWriter;
use super::spark::is_escaped;
use super::writer::check_properties_are_unchanged;
use crate::base::error::Result;
use crate::hudi::metadata_table::{
    FOLDER, INDEX_DEFINITIONS, IndexDefinition, Indexes, MetadataPartition, MetadataSetting, MetadataTable, if_usable,
    index_json,
};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState};
use crate::hudi::view::folders_down_to;
use crate::storage::Folders;

/// From so many partitions on, the file list saves a start or a query more requests than it costs some commits.
const MANY_PARTITIONS: usize = 50;

/// A metadata table, as the holder of its data table's lock knows it.
pub(super) struct MetadataWriter {
    table: MetadataTable,
    /// How many file groups each partition has.
    groups: BTreeMap<MetadataPartition, usize>,
    /// Commits write to these partitions too, though readers do not know them yet.
    building: Vec<IndexDefinition>,
}

impl MetadataWriter {
    /// Undoes what has no completed instant in `data`. Unless there was any such thing, it also gives the data files.
    /// `None` if there is no metadata table that lakerace can go on with.
    pub fn recover(data: &Table) -> Result<Option<(Self, Option<Folders>)>> {
        let partitions: Vec<_> =
            data.config.own_metadata_partitions().into_iter().map(|(partition, _)| partition).collect();
        if partitions.is_empty() {
            return Ok(None);
        }
        let table = MetadataTable::open_locked(data, &partitions)?;
        let read = || {
            table.check_row_indexes(&data.timeline)?;
            let count =
                |partition: &MetadataPartition| Ok((partition.clone(), table.slices(partition, &data.timeline)?.len()));
            Ok((partitions.iter().map(count).collect::<Result<_>>()?, table.files(&data.timeline, &|_| true)?))
        };
        let Some((groups, files)) = if_usable(read())? else { return Ok(None) };
        let mut writer = Self { table, groups, building: Vec::new() };
        let failed = writer.failed_instants(data);
        if failed.is_empty() {
            return Ok(Some((writer, Some(files))));
        }
        failed.into_iter().try_for_each(|time| writer.undo(time))?;
        writer.table = MetadataTable::open_locked(data, &partitions)?;
        Ok(Some((writer, None)))
    }

    /// A pending compaction is none of them. It is taken up again, since readers need its plan once it has any file.
    fn failed_instants(&self, data: &Table) -> BTreeSet<InstantTime> {
        let MetadataTable { table: Table { timeline, .. }, view } = &self.table;
        let is_pending_in_data = |time| data.timeline.get(time).is_some_and(|instant| instant.completed().is_none());
        let unfinished =
            timeline.instants().filter(|own| own.completed().is_none() || is_pending_in_data(own.requested));
        let mut failed: BTreeSet<_> = unfinished.map(|instant| instant.requested).collect();
        failed.extend(view.uncommitted.iter().map(|(_, file)| file.instant));
        let logs = view.groups().flat_map(|(_, group)| &group.logs);
        failed.extend(logs.map(|log| log.instant).filter(|time| !data.timeline.is_committed(*time)));
        failed.retain(|time| timeline.get(*time).is_none_or(|instant| instant.action != Action::Compaction));
        failed
    }

    fn undo(&self, time: InstantTime) -> Result<()> {
        let MetadataTable { table: Table { storage, timeline, .. }, view } = &self.table;
        let instant = timeline.get(time);
        if let Some(completed) = instant.filter(|instant| instant.completed().is_some()) {
            storage.delete(&timeline.path(completed))?;
        }
        let files = view.files().map(|(_, file)| file).chain(view.uncommitted.iter().map(|(_, file)| file));
        files.filter(|file| file.instant == time).try_for_each(|file| storage.delete(&file.path))?;
        // Only another engine's deltacommit has these.
        for state in [InstantState::Inflight, InstantState::Requested] {
            instant.map_or(Ok(()), |instant| storage.delete(&timeline.path(&instant.in_state(state))))?;
        }
        Ok(())
    }

    /// The latest time on its timeline.
    pub fn newest_time(&self) -> InstantTime {
        self.table.table.timeline.newest_time()
    }

    /// Writes the file of an instant's state, and adds it to the timeline in memory.
    fn put(&mut self, instant: Instant, body: &[u8]) -> Result<()> {
        let Table { storage, timeline, .. } = &mut self.table.table;
        storage.put(&timeline.path(&instant), body)?;
        timeline.insert(instant);
        Ok(())
    }
}

impl TableWriter {
    /// Records what the table is to have, and brings the file list in line with it. Indexes are built later.
    pub fn set_metadata_setting(&mut self, setting: &MetadataSetting) -> Result<()> {
        let mut config = self.table.config.clone();
        config.set_metadata_setting(setting);
        self.save_config(config)?;
        self.needs_no_metadata = false;
        self.align_metadata_table(&[])?;
        // A crash may have left some of one.
        if self.metadata.is_none() { self.storage().delete_folder(FOLDER) } else { Ok(()) }
    }

    /// The partitions that the metadata table is to have once the table has the `new` ones too.
    fn wanted_metadata(&self, new: &[&str]) -> Result<Vec<IndexDefinition>> {
        let config = &self.table.config;
        let indexes = match config.metadata_setting() {
            MetadataSetting::On(indexes) => indexes,
            MetadataSetting::Automatic if self.metadata.is_some() => Indexes::default(),
            setting => {
                let stored = self.view.partitions();
                let all: BTreeSet<&str> = stored.iter().map(|path| &**path).chain(new.iter().copied()).collect();
                let is_nested =
                    |path: &&&str| folders_down_to(path).any(|outer| outer != **path && all.contains(outer));
                let nested = all.iter().find(is_nested);
                if let Some(inner) = nested.filter(|_| setting == MetadataSetting::Off) {
                    return Err(self.table.refusal(format!(
                        "has the partition {inner} inside another, where Spark finds it only by the metadata table; \
                         leave `metadata: false` out"
                    )));
                }
                let is_misread = nested.is_some() || all.iter().any(|path| is_escaped(path));
                if setting == MetadataSetting::Off || !(is_misread || all.len() >= MANY_PARTITIONS) {
                    return Ok(Vec::new());
                }
                Indexes::default()
            }
        };
        Ok(indexes.definitions(config, &self.schema))
    }

    /// Creates or removes the metadata table, and drops the indexes that are not wanted as they are.
    pub(super) fn align_metadata_table(&mut self, new_partitions: &[&str]) -> Result<()> {
        if self.metadata.is_none() && self.table.config.has_metadata_table() {
            return Err(self.changed_by_another_writer());
        }
        if self.needs_no_metadata && new_partitions.is_empty() {
            return Ok(());
        }
        let wanted = self.wanted_metadata(new_partitions)?;
        self.needs_no_metadata = self.metadata.is_none() && wanted.is_empty();
        match (&mut self.metadata, wanted.first()) {
            (None, None) => Ok(()),
            (Some(_), None) => self.remove_metadata_table(),
            (None, Some(files)) => self.create_metadata_table(files.clone()),
            (Some(metadata), Some(_)) => {
                let is_wanted = |signature: &String| wanted.iter().any(|definition| definition.signature == *signature);
                if !metadata.building.iter().all(|definition| is_wanted(&definition.signature)) {
                    metadata.building.clear();
                }
                let built = self.table.config.own_metadata_partitions().into_iter();
                let unwanted = built.filter(|(_, signature)| !is_wanted(signature)).map(|(partition, _)| partition);
                self.drop_indexes(&unwanted.collect::<Vec<_>>())
            }
        }
    }

    fn drop_indexes(&mut self, dropped: &[MetadataPartition]) -> Result<()> {
        if dropped.is_empty() {
            return Ok(());
        }
        check_properties_are_unchanged(&self.table)?;
        let mut kept = self.table.config.own_metadata_partitions();
        // A secondary index leads only as far as the record index.
        let loses_rows = dropped.contains(&MetadataPartition::RecordIndex);
        let is_dropped = |(partition, _): &mut (MetadataPartition, String)| {
            dropped.contains(partition) || (loses_rows && partition.has_row_entries())
        };
        let dropped: Vec<_> = kept.extract_if(.., is_dropped).collect();
        self.show_metadata_partitions(kept)?;
        for (partition, _) in dropped {
            self.storage().delete_folder(&partition.folder())?;
            if let Some(metadata) = &mut self.metadata {
                metadata.groups.remove(&partition);
                metadata.table.view.remove_partition(&partition.folder());
            }
        }
        Ok(())
    }

    /// Readers use just these from now on. They must have been built for the present columns.
    fn show_metadata_partitions(&mut self, partitions: Vec<(MetadataPartition, String)>) -> Result<()> {
        let mut config = self.table.config.clone();
        config.set_metadata_partitions(partitions);
        if config.own_metadata_partitions().len() > 1 {
            let definitions = self.wanted_metadata(&[])?;
            let built = definitions.iter().filter(|definition| definition.is_built(&config));
            self.storage().put(INDEX_DEFINITIONS, index_json(&config, built).as_bytes())?;
        }
        self.save_config(config)
    }

    /// Until the next commit, which creates it anew if it is wanted.
    pub fn remove_metadata_table(&mut self) -> Result<()> {
        if !self.table.config.has_metadata_table() {
            return Ok(());
        }
        let mut config = self.table.config.clone();
        config.set_metadata_partitions(Vec::new());
        self.save_config(config)?;
        self.metadata = None;
        // Some readers would use it even though it is turned off.
        self.storage().delete_folder(FOLDER)?;
        self.storage().delete(INDEX_DEFINITIONS)
    }

    /// Leaves the metadata table without any trace of the rows and files that the table no longer has.
    pub fn renew_metadata_table(&mut self) -> Result<()> {
        self.remove_metadata_table()?;
        self.align_metadata_table(&[])
    }

    /// The first instant that must stay on the active timeline, as the metadata table has it only in a log.
    pub fn first_uncompacted_in_metadata(&self) -> Option<InstantTime> {
        let group = MetadataPartition::Files.group(0);
        let slice = self.metadata.as_ref()?.table.view.slice(&group, InstantTime::MAX)?;
        slice.logs.iter().map(|log| log.instant).min()
    }
}

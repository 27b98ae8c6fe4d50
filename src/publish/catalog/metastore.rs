//! Keeps the entries in one database of the Hive Metastore or of Glue, which have the same model.

use std::collections::HashSet;

use super::SyncedTable;
use super::entry::{
    Entry, HudiDefinition, METADATA_LOCATION, Partition, SPARK_SCHEMA, StorageDescriptor, hudi_names, is_same_location,
};
use crate::base::error::{Error, Result};
use crate::hudi::table::Table;
use crate::publish::iceberg::{self, Metadata, is_own_metadata};
use crate::publish::{TableFormat, location};
use crate::storage::Storage;

/// The calls to one database. None deletes a file.
pub trait Metastore: Send {
    fn has_database(&mut self) -> Result<bool>;
    /// One that exists is no error.
    fn create_database(&mut self) -> Result<()>;
    fn table(&mut self, name: &str) -> Result<Option<Entry>>;
    /// An entry without a location is a view, for which a metastore makes no folder.
    fn create_table(&mut self, name: &str, entry: &Entry) -> Result<()>;
    /// Of the table that [`Self::table`] has last given. Its partitions get its columns.
    fn update_table(&mut self, name: &str, entry: &Entry) -> Result<()>;
    fn drop_table(&mut self, name: &str) -> Result<()>;
    /// The values of each.
    fn partitions(&mut self, table: &str) -> Result<Vec<Vec<String>>>;
    /// One that exists is no error.
    fn add_partitions(&mut self, table: &str, storage: &StorageDescriptor, partitions: &[&Partition]) -> Result<()>;
    fn drop_partitions(&mut self, table: &str, partitions: &[&Vec<String>]) -> Result<()>;
}

/// A database in a metastore.
pub struct Database {
    metastore: Box<dyn Metastore>,
    name: String,
    exists: bool,
}

/// The error for a name that something else has.
pub fn not_ours(database: &str, name: &str, location: &str) -> Error {
    Error::Refused(format!(
        "{database}.{name} is the entry of another table, at {location}, and is left as it is; drop or rename that, \
         choose another `database`, or `exclude` this table"
    ))
}

/// The error for a view to which an engine has committed through the catalog.
pub fn forked(database: &str, name: &str) -> Error {
    Error::Refused(format!(
        "another engine has written to {database}.{name}, and the Hudi table has none of that. Save what it has added, \
         and drop that entry, which is then made anew. Give engines only the right to read it"
    ))
}

impl Database {
    /// Asks whether it exists.
    pub fn open(mut metastore: Box<dyn Metastore>, name: &str) -> Result<Self> {
        Ok(Self { exists: metastore.has_database()?, metastore, name: name.to_owned() })
    }

    /// The entry of this name, if there is one. Fails unless it is the table's, in this format.
    fn own_entry(&mut self, format: TableFormat, name: &str, table: &Storage) -> Result<Option<Entry>> {
        let Some(entry) = self.exists.then(|| self.metastore.table(name)).transpose()?.flatten() else {
            return Ok(None);
        };
        let (is_of_format, wanted) = match format {
            TableFormat::Hudi => (entry.is_hudi(), location(table)),
            TableFormat::Iceberg => (entry.is_iceberg(), format!("{}/{}", location(table), iceberg::FOLDER)),
        };
        if !is_of_format || !is_same_location(&entry.storage.location, &wanted) {
            return Err(not_ours(&self.name, name, &entry.storage.location));
        }
        if entry.parameters.get(METADATA_LOCATION).is_some_and(|file| !is_own_metadata(file)) {
            return Err(forked(&self.name, name));
        }
        Ok(Some(entry))
    }

    /// Says whether it has created the entry.
    fn put(&mut self, name: &str, earlier: Option<Entry>, mut entry: Entry) -> Result<bool> {
        if !self.exists {
            self.metastore.create_database()?;
            self.exists = true;
        }
        let Some(mut earlier) = earlier else { return self.metastore.create_table(name, &entry).map(|()| true) };
        // What others have noted in it stays.
        let others = earlier.parameters.iter().filter(|(key, _)| !key.starts_with(SPARK_SCHEMA));
        entry.parameters = others.map(|(key, value)| (key.clone(), value.clone())).chain(entry.parameters).collect();
        if earlier.partition_keys != entry.partition_keys {
            self.metastore.drop_table(name)?;
            return self.metastore.create_table(name, &entry).map(|()| true);
        }
        earlier.storage.location.clone_from(&entry.storage.location);
        if earlier != entry {
            self.metastore.update_table(name, &entry)?;
        }
        Ok(false)
    }

    /// Points an entry at the newest metadata of the table's Iceberg view.
    pub fn sync_view(&mut self, name: &str, table: &Table) -> Result<()> {
        let entry = Entry::of_view(&Metadata::load(&table.storage)?, &table.schema()?);
        let earlier = self.own_entry(TableFormat::Iceberg, name, &table.storage)?;
        self.put(name, earlier, entry).map(drop)
    }

    /// Gives a Hudi table its entries, with their partitions.
    pub fn sync_hudi(&mut self, name: &str, synced: &SyncedTable) -> Result<()> {
        let table = &*synced.table;
        let definition = HudiDefinition::new(table, &synced.partitions)?;
        for (name, is_read_optimized) in hudi_names(name, table.config.is_merge_on_read()) {
            let entry = definition.entry(is_read_optimized)?;
            let earlier = self.own_entry(TableFormat::Hudi, &name, &table.storage)?;
            let is_new = self.put(&name, earlier, entry.clone())?;
            if !entry.partition_keys.is_empty() && (is_new || synced.has_new_partitions) {
                self.sync_partitions(&name, &entry, &definition.partitions)?;
            }
        }
        Ok(())
    }

    fn sync_partitions(&mut self, name: &str, entry: &Entry, partitions: &[Partition]) -> Result<()> {
        let known: HashSet<_> = self.metastore.partitions(name)?.into_iter().collect();
        let wanted: HashSet<_> = partitions.iter().map(|partition| &partition.values).collect();
        let new: Vec<_> = partitions.iter().filter(|partition| !known.contains(&partition.values)).collect();
        self.metastore.add_partitions(name, &entry.storage, &new)?;
        self.metastore
            .drop_partitions(name, &known.iter().filter(|values| !wanted.contains(values)).collect::<Vec<_>>())
    }

    /// As [`super::Catalog::check_name`].
    pub fn check_names(&mut self, format: TableFormat, name: &str, table: &Storage, has_logs: bool) -> Result<()> {
        let names = hudi_names(name, has_logs && format == TableFormat::Hudi);
        names.iter().try_for_each(|(name, _)| self.own_entry(format, name, table).map(drop))
    }

    /// As [`super::Catalog::check_grants`].
    pub fn check_grants(&mut self, probe: &str) -> Result<()> {
        if !self.exists {
            log::warn!("the catalog has no database {}, so a job must have the right to create it", self.name);
            return Ok(());
        }
        let mut entry = Entry::default();
        entry.storage.columns.push(("probe".into(), "int".into()));
        self.metastore.create_table(probe, &entry)?;
        let updated = self.metastore.table(probe).and_then(|_| self.metastore.update_table(probe, &entry));
        let dropped = self.metastore.drop_table(probe);
        updated.and(dropped.map_err(|error| error.within(format_args!("{}.{probe} stays", self.name))))
    }
}

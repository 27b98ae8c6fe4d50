//! Entries in the Hive Metastore, in Glue, and in an Iceberg REST catalog. Every call blocks.
//!
//! Invariant: an entry is changed only if it is of this very table, in the target's format.

mod entry;
mod glue;
mod hive;
mod hive_types;
mod http;
mod metastore;
mod rest;
mod thrift;

use std::sync::Arc;

use self::glue::Glue;
pub use self::glue::GlueOptions;
use self::hive::Hive;
use self::metastore::{Database, Metastore};
use self::rest::RestCatalog;
pub use self::rest::{RestLogin, RestOptions};
use super::TableFormat;
use super::iceberg::Metadata;
use crate::base::error::Result;
use crate::hudi::table::Table;
use crate::storage::Storage;

/// Which catalog a target has, and the database in it.
pub struct CatalogOptions {
    pub server: CatalogServer,
    pub database: String,
}

/// How a catalog is reached.
pub enum CatalogServer {
    /// Each as `host:port`. The first that answers is taken.
    Hive(Vec<String>),
    Glue(Box<GlueOptions>),
    Rest(RestOptions),
}

/// A table as a catalog is to have it.
pub struct SyncedTable {
    /// In the pipeline.
    pub name: String,
    pub table: Arc<Table>,
    /// Their paths.
    pub partitions: Arc<[Arc<str>]>,
    /// False if the catalog is known to have them.
    pub has_new_partitions: bool,
}

/// A client of one database in a catalog.
pub enum Catalog {
    Metastore(Database),
    Rest(RestCatalog),
}

/// A table's name as every catalog takes it.
fn catalog_name(table: &str) -> String {
    table.to_lowercase().replace('-', "_")
}

impl Catalog {
    /// Fails unless the catalog answers. It changes nothing there.
    pub fn connect(CatalogOptions { server, database }: &CatalogOptions) -> Result<Self> {
        let metastore: Box<dyn Metastore> = match server {
            CatalogServer::Hive(addresses) => Box::new(Hive::connect(addresses, database)?),
            CatalogServer::Glue(options) => Box::new(Glue::new(options, database)?),
            CatalogServer::Rest(options) => return RestCatalog::connect(options, database).map(Self::Rest),
        };
        Database::open(metastore, database).map(Self::Metastore)
    }

    /// Creates the table's entries, and the database, or brings them up to date.
    pub fn sync(&mut self, format: TableFormat, table: &SyncedTable) -> Result<()> {
        let name = catalog_name(&table.name);
        match (self, format) {
            (Self::Rest(catalog), _) => catalog.sync(&name, &Metadata::load(&table.table.storage)?),
            (Self::Metastore(database), TableFormat::Iceberg) => database.sync_view(&name, &table.table),
            (Self::Metastore(database), TableFormat::Hudi) => database.sync_hudi(&name, table),
        }
    }

    /// Fails unless entries may be created, changed and dropped. It tries that with one of its own.
    pub fn check_grants(&mut self) -> Result<()> {
        let probe = format!("lakerace_probe_{}", uuid::Uuid::new_v4().simple());
        match self {
            Self::Rest(catalog) => catalog.check_grants(&probe),
            Self::Metastore(database) => database.check_grants(&probe),
        }
    }

    /// Fails if an entry of something else has a name that the table in this folder needs.
    pub fn check_name(&mut self, format: TableFormat, name: &str, table: &Storage, has_logs: bool) -> Result<()> {
        let name = catalog_name(name);
        match self {
            Self::Rest(catalog) => catalog.check_name(&name, table),
            Self::Metastore(database) => database.check_names(format, &name, table, has_logs),
        }
    }
}

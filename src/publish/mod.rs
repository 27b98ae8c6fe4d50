//! Lets other engines find and read a table: an Iceberg view over its files, and entries in catalogs.
//!
//! Invariant: what is published follows a commit, and is never ahead of it.

pub mod catalog;
pub mod iceberg;

use std::sync::Arc;
use std::time::Duration;

use regex::RegexSet;
use serde::Deserialize;

use self::catalog::CatalogOptions;
use self::iceberg::ViewPolicy;
use crate::storage::Storage;

/// As what engines are to take a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TableFormat {
    Iceberg,
    Hudi,
}

/// One entry of a pipeline's `publish`.
pub struct Target {
    /// As metrics and messages call it.
    pub name: String,
    pub format: TableFormat,
    pub catalog: Option<CatalogOptions>,
    pub interval: Duration,
    /// How many snapshots an Iceberg view keeps at most.
    pub snapshots: usize,
    pub tables: RegexSet,
    pub exclude: RegexSet,
}

impl Target {
    /// Whether it publishes the table of this name.
    pub fn takes(&self, table: &str) -> bool {
        self.tables.is_match(table) && !self.exclude.is_match(table)
    }
}

/// A pipeline's `publish`.
#[derive(Clone, Default)]
pub struct Targets(pub Vec<Arc<Target>>);

impl Targets {
    /// A table has one Iceberg view, however many catalogs name it. `None` if it has none.
    pub fn view_of(&self, table: &str) -> Option<ViewPolicy> {
        let wanting = || self.0.iter().filter(|target| target.format == TableFormat::Iceberg && target.takes(table));
        Some(ViewPolicy {
            interval: wanting().map(|target| target.interval).min()?,
            snapshots: wanting().map(|target| target.snapshots).max()?,
        })
    }
}

/// A table's folder as a URL, which for a local one has no link or `..` in it. It is not percent-encoded.
pub fn location(table: &Storage) -> String {
    let root = table.root();
    if root.contains("://") {
        return root.to_owned();
    }
    let real = std::fs::canonicalize(root).map_or_else(|_| root.to_owned(), |real| real.to_string_lossy().into_owned());
    format!("file://{real}")
}

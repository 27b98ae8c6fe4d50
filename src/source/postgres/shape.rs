//! What is stored of a table with each position, to tell later what its DDL has done.
//!
//! A version is the number of the transaction that last wrote a row of the catalog. It shows a change that was
//! undone. The first release stored none of the fields that have a default, and they are not compared while absent.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::format::postgres::PostgresType;

/// A table, or a partitioned table with all its partitions. A leaf is one of those that holds rows.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PostgresShape {
    pub oid: u32,
    pub is_partitioned: bool,
    pub columns: Vec<PostgresColumn>,
    /// The file of each leaf, which a rewrite or a truncate replaces.
    pub files: BTreeMap<u32, u32>,
    /// The columns that the log has of an old row.
    pub identity: Vec<i16>,
    /// Without a replica identity, the server's count of the updates and deletes that are not logged.
    pub alterations: Option<i64>,
    /// Changes if the table leaves its publication and comes back.
    pub membership: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub publication: Option<Publication>,
    /// With `alterations`: when the server last began to count anew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub statistics_reset: Option<String>,
    /// The transaction that attached each partition, at any depth.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<BTreeMap<u32, u32>>,
    /// Set if it is partitioned by the values of one column, which compare as those of the lake do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bounds: Option<LeafBounds>,
    /// The name of a partition whose changes Postgres does not log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unlogged_partition: Option<String>,
    /// Its TOAST table, which `ALTER TABLE` replaces when it rewrites, and `TRUNCATE` and `VACUUM FULL` keep.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toast: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped_columns: Option<u32>,
    /// The highest number that it has given to a column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_number: Option<i16>,
}

/// Which rows the leaves of a partitioned table can hold.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LeafBounds {
    /// The number of the partition column.
    pub column: i16,
    /// For each leaf, the bound of the table's own partition that it is or is in, as SQL spells it after `FOR VALUES`.
    pub leaves: BTreeMap<u32, String>,
}

/// How a table is published.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    /// The publication names it, so Postgres does not let it become unlogged.
    pub is_named: bool,
    /// It is in our second publication only.
    pub is_inserts_only: bool,
    /// Of the publication and, if that takes the table by its schema, of the table's place in the schema.
    pub version: String,
}

/// What a column is known by for as long as its table exists. It is stored.
pub fn column_id(table: u32, number: i16) -> String {
    format!("{table}.{number}")
}

/// A column that the log has.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PostgresColumn {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    pub kind: PostgresType,
    pub version: u32,
    /// The catalog has a value for the rows from before it was added.
    pub is_filled: bool,
    /// An enum's labels, or a composite's fields.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
    /// A checksum of the versions of every enum and composite in its type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub type_version: Option<u32>,
}

impl PostgresShape {
    /// Whether the log has every change of it that Postgres can log.
    pub fn is_published(&self) -> bool {
        self.publication.as_ref().is_some_and(|own| !own.is_inserts_only || self.alterations.is_some())
    }

    /// Fails for now unless the table of this name, which was to be published, is.
    pub fn check_published(&self, name: &str) -> Result<()> {
        if self.is_published() {
            return Ok(());
        }
        Err(Error::Unavailable(format!("{name} is not published yet, because it was locked or altered")))
    }

    /// The column of this number, unless it has none.
    pub fn column(&self, number: i16) -> Option<&PostgresColumn> {
        self.columns.iter().find(|column| column.number == number)
    }

    /// Whether its columns differ from `other`'s in which they are, what they are named, or how they are read.
    pub fn has_other_columns(&self, other: &Self) -> bool {
        let is_same = |(one, other): (&PostgresColumn, &PostgresColumn)| {
            one.number == other.number && one.name == other.name && one.kind == other.kind
        };
        self.columns.len() != other.columns.len() || !self.columns.iter().zip(&other.columns).all(is_same)
    }

    /// Whether it has the same columns in the same files, so that an earlier snapshot reads the same rows in both.
    pub fn has_rows_like(&self, other: &Self) -> bool {
        self.columns == other.columns && self.files == other.files && self.partitions == other.partitions
    }

    /// Its partitions at any depth, as far as they were stored.
    pub fn partition_oids(&self) -> Vec<u32> {
        match &self.partitions {
            Some(partitions) => partitions.keys().copied().collect(),
            None => self.files.keys().copied().filter(|leaf| *leaf != self.oid).collect(),
        }
    }
}

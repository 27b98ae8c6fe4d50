//! Where each table of a database source stands.
//!
//! A table stores its position with its rows. One that gets no rows writes nothing, and the source's record
//! says how far it has come since. Only what that record holds is confirmed to the server.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::PendingDdl;
use super::server::{Database, Offset};
use crate::base::error::Result;
use crate::hudi::keygen::KeyHash;
use crate::hudi::position::Position;
use crate::source::{Consumer, SourceMetadata, parse_position};
use crate::storage::Inbox;

const RECORD: &str = "record.json";
/// Holds an empty file for each table that is to be loaded again.
const REQUESTS: &str = "reload";

/// A table's position.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct TablePosition<D: Database> {
    pub at: D::Offset,
    pub shape: D::Shape,
    /// A checksum of the source's columns.
    pub columns: u32,
    /// That of its last change or load, in microseconds since 1970. No later change is given an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<i64>,
    #[serde(default, skip_serializing_if = "PendingDdl::is_empty")]
    pub pending: PendingDdl<D::Offset, D::Shape>,
    /// The [`digest`] of each position that it is in other columns. The record's entry for any of them holds for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<String>,
}

impl<D: Database> TablePosition<D> {
    /// That of a table which begins at this offset.
    pub fn new(at: D::Offset, shape: D::Shape, columns: u32, time: Option<i64>) -> Self {
        Self { at, shape, columns, time, pending: PendingDdl::default(), replaces: Vec::new() }
    }

    /// For a table that cannot follow later DDL in place: it goes back to the shape that the log has.
    pub fn forget_pending_ddl(&mut self) {
        let shapes = std::mem::take(&mut self.pending).shapes;
        if let Some(earlier) = shapes.into_iter().find(|earlier| !self.at.includes(&earlier.until)) {
            self.shape = earlier.shape;
        }
    }

    /// The position that the table itself stores, if any. Fails if it is that of another kind of source.
    pub fn stored(consumer: &Consumer) -> Result<Option<Self>> {
        parse_position(consumer.position.as_ref(), "database")
    }
}

/// Stands for a stored position in the record.
pub fn digest(position: &Position) -> String {
    format!("{:032x}", u128::from_le_bytes(KeyHash::of(&position.to_string()).to_bytes()))
}

/// A table's entry in the source's record: how far it has come beyond the position that it stores.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TableOffset<O> {
    /// The entry holds only while this is the [`digest`] of what the table stores.
    pub stored: String,
    /// Nothing from there up to here concerns the table.
    pub reached: O,
}

/// The source's record: what may be confirmed to the server, and each table's entry by its name in the lake.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct SourceOffsets<D: Database> {
    /// The server need keep nothing before this.
    pub confirmed: Option<D::Offset>,
    pub tables: BTreeMap<String, TableOffset<D::Offset>>,
}

impl<D: Database> SourceOffsets<D> {
    /// The stored record, or an empty one.
    pub fn load(metadata: &SourceMetadata) -> Result<Self> {
        Ok(metadata.load(RECORD)?.unwrap_or(Self { confirmed: None, tables: BTreeMap::new() }))
    }

    /// No table needs the log before this. `None` until one has had a position.
    pub fn oldest(&self) -> Option<&D::Offset> {
        self.confirmed.as_ref().or_else(|| least(self.tables.values().map(|entry| &entry.reached)))
    }

    /// Replaces the stored record.
    pub fn save(&self, metadata: &SourceMetadata) -> Result<()> {
        metadata.save(RECORD, self)
    }

    /// `None` if the table must be loaded: it is new, or the source has gone on without it.
    pub fn position_of(&self, consumer: &Consumer) -> Result<Option<TablePosition<D>>> {
        let Some(own) = TablePosition::<D>::stored(consumer)? else { return Ok(None) };
        let stored = consumer.position.as_ref().map(digest);
        let holds =
            |entry: &&TableOffset<_>| Some(&entry.stored) == stored.as_ref() || own.replaces.contains(&entry.stored);
        Ok(match self.tables.get(&consumer.name).filter(holds) {
            Some(entry) => Some(TablePosition { at: entry.reached.clone(), ..own }),
            None => self.confirmed.as_ref().is_none_or(|confirmed| own.at.includes(confirmed)).then_some(own),
        })
    }
}

/// The one that all the others include, if they are of one log.
pub fn least<'a, O: Offset>(offsets: impl Iterator<Item = &'a O>) -> Option<&'a O> {
    offsets.reduce(|least, other| if other.includes(least) { least } else { other })
}

/// Says that a table has left the record because of `max_retained_log`, which is `limit`.
pub fn report_given_up(table: &str, limit: u64) {
    log::warn!(
        "{table}: it has stopped, and the server's log has grown by more than `max_retained_log` ({:.1} MiB) since, \
         so it gives its position up. It must be loaded again when it goes on",
        limit as f64 / f64::from(1 << 20)
    );
}

fn inbox(metadata: &SourceMetadata) -> Result<Inbox<'_>> {
    Ok(Inbox { storage: metadata.storage()?, folder: REQUESTS.into(), ending: "" })
}

/// The names of the tables that are to be loaded again.
pub fn requests(metadata: &SourceMetadata) -> Result<Vec<String>> {
    inbox(metadata)?.names()
}

/// Asks that a table be loaded again. The request is stored until it is withdrawn.
pub fn request(metadata: &SourceMetadata, table: &str) -> Result<()> {
    inbox(metadata)?.put(table, &[])
}

/// Removes the request to load a table again.
pub fn withdraw(metadata: &SourceMetadata, table: &str) -> Result<()> {
    inbox(metadata)?.remove(table)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::source::mysql::Mysql;
    use crate::source::postgres::Postgres;

    fn reads_back<D: Database>(stored: &str) {
        let stored: Value = serde_json::from_str(stored).unwrap();
        let (position, record) =
            (TablePosition::<D>::deserialize(&stored["position"]), SourceOffsets::<D>::deserialize(&stored["record"]));
        let (position, record) = (serde_json::to_value(position.unwrap()).unwrap().into(), record.unwrap());
        assert_eq!(digest(&position), record.tables["loaded"].stored);
        assert_eq!(serde_json::to_value(record).unwrap(), stored["record"]);
    }

    #[test]
    fn released_positions_of_tables_of_every_type_still_open() {
        reads_back::<Postgres>(include_str!("../../../tests/cli/released/positions-1/postgres.json"));
        reads_back::<Mysql>(include_str!("../../../tests/cli/released/positions-1/mysql.json"));
        reads_back::<Mysql>(include_str!("../../../tests/cli/released/positions-1/mariadb.json"));
    }
}

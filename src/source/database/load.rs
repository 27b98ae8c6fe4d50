//! Loads tables from one snapshot, one after another. Each load empties its table first, and commits by itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Replication;
use super::record::TablePosition;
use super::server::{Database, DatabaseSnapshot, RawRows, Scan};
use crate::base::error::Result;
use crate::format::{ChangeBuilder, Decoded, Origins};
use crate::source::{Chunk, Delivery, SourceTable};
use crate::status::{Backlog, Unit};
use crate::write::TableId;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// One source table being read.
pub struct TableLoad<D: Database> {
    source: Arc<Replication<D>>,
    pub source_table: usize,
    pub tables: Arc<[TableId]>,
    pub began: Instant,
    at: D::Offset,
    /// Tells the rows of this load from those of any other.
    name: Arc<str>,
    scan: Scan<D>,
    /// `None` until the chunk that empties the tables has gone.
    rows_read: Option<u64>,
}

pub enum Loaded {
    Chunk(Delivery),
    NothingYet,
    Everything,
}

impl<D: Database> TableLoad<D> {
    pub fn begin(
        source: Arc<Replication<D>>,
        snapshot: &mut D::Snapshot,
        source_table: usize,
        tables: Arc<[TableId]>,
        bytes: usize,
    ) -> Result<Self> {
        let planned = &source.planned[source_table];
        let began = Instant::now();
        let scan = snapshot.scan(planned, bytes)?;
        let at = snapshot.offset();
        let name: Arc<str> = format!("{} as of {at}", planned.table.full_name()).into();
        log::info!("loading {name}");
        Ok(Self { source, source_table, tables, began, at, name, scan, rows_read: None })
    }

    pub fn next(&mut self) -> Result<Loaded> {
        let (source, source_table, name) = (self.source.clone(), self.source_table, self.name.clone());
        let Some(before) = &mut self.rows_read else {
            self.rows_read = Some(0);
            let empty = ChangeBuilder::new(&source.tables[source_table].columns, 0).finish(name, Origins::ROW)?;
            let decode = Box::new(move || Ok(vec![(source_table, Decoded { truncates: true, ..empty })]));
            return Ok(self.deliver(Chunk { records: 0, bytes: 0, decode }));
        };
        let receive = async { Ok(tokio::time::timeout(POLL_INTERVAL, self.scan.rows.recv()).await) };
        let rows = match source.database.settings().network.wait(receive)? {
            Ok(Some(rows)) => rows?,
            Ok(None) => return Ok(Loaded::Everything),
            Err(_) => return Ok(Loaded::NothingYet),
        };
        let (records, bytes) = (rows.records(), rows.bytes());
        let before = std::mem::replace(before, *before + records as u64);
        let decode =
            Box::new(move || Ok(vec![(source_table, decode(&source.tables[source_table], name, &*rows, before)?)]));
        Ok(self.deliver(Chunk { records, bytes, decode }))
    }

    fn deliver(&self, chunk: Chunk) -> Loaded {
        Loaded::Chunk(Delivery { chunk, tables: self.tables.clone(), is_load: true })
    }

    pub fn backlog(&self) -> Backlog {
        let done = self.rows_read.unwrap_or(0);
        Backlog { unit: Unit::Records, done, left: self.scan.expected_rows.saturating_sub(done) }
    }

    pub fn mark(&self) -> TablePosition<D> {
        let columns = self.source.tables[self.source_table].checksum();
        TablePosition { at: self.at.clone(), shape: self.scan.shape.clone(), columns }
    }
}

pub fn decode(table: &SourceTable, name: Arc<str>, rows: &dyn RawRows, before: u64) -> Result<Decoded> {
    let mut changes = ChangeBuilder::new(&table.columns, rows.records());
    changes.seek(0, before);
    rows.decode(&mut changes);
    changes.finish(name, Origins::ROW)
}

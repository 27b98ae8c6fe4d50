//! A source's `start`, by which the tables that it has at its first start skip their load.

use std::collections::BTreeSet;

use super::Replication;
use super::record::{SourceOffsets, TablePosition};
use super::server::Database;
use crate::base::error::Result;
use crate::hudi::position::Position;
use crate::source::to_position;

/// Has the full names of the source tables that are yet to start without a load.
const FILE: &str = "unloaded.json";

/// Where a table without a position begins.
#[derive(Clone, PartialEq)]
pub enum DatabaseStart {
    Load,
    Latest,
    /// A place in the log, as the server spells it.
    At(String),
}

impl<D: Database> Replication<D> {
    fn unloaded(&self) -> Result<Option<BTreeSet<String>>> {
        self.options.metadata.load(FILE)
    }

    /// Notes which tables there are, if this is the source's first start.
    pub(super) fn note_first_tables(&self) -> Result<()> {
        let (start, metadata) = (&self.options.start, &self.options.metadata);
        let _held = self.starting.lock();
        if *start == DatabaseStart::Load
            || self.unloaded()?.is_some()
            || SourceOffsets::<D>::load(metadata)?.oldest().is_some()
        {
            return Ok(());
        }
        metadata.save(FILE, &self.tables.iter().map(|table| table.full_name()).collect::<BTreeSet<_>>())
    }

    /// The position that a table begins at, unless it is to be loaded.
    pub(super) fn start_position(&self, source_table: usize) -> Result<Option<Position>> {
        let planned = &self.planned[source_table];
        let name = planned.table.full_name();
        let written = match &self.options.start {
            DatabaseStart::Load => return Ok(None),
            _ if !self.unloaded()?.unwrap_or_default().contains(&name) => return Ok(None),
            DatabaseStart::At(written) => Some(written.as_str()),
            DatabaseStart::Latest => {
                let _held = self.preparing.lock();
                self.database.prepare(&[planned])?;
                None
            }
        };
        let (at, shape) = self.database.start(planned, written)?;
        log::info!("{name} starts at {at}, without a load");
        to_position(&TablePosition::<D>::new(at, shape, planned.table.checksum(), None)).map(Some)
    }

    /// The table has a position, so any later load is a real one.
    pub(super) fn note_started(&self, source_table: usize) -> Result<()> {
        if self.options.start == DatabaseStart::Load {
            return Ok(());
        }
        let _held = self.starting.lock();
        let mut names = self.unloaded()?.unwrap_or_default();
        if names.remove(&self.tables[source_table].full_name()) {
            self.options.metadata.save(FILE, &names)
        } else {
            Ok(())
        }
    }
}

//! Rows of a load that its leader has read, and that another process decodes.
//!
//! Only the leader talks to the server. So a cluster takes no more of its connections than one process does, and one
//! watchdog sees them all.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Replication;
use super::load_decoder::{LoadDecoder, ScanFacts};
use super::server::{Database, RowsText, TextDecoder};
use crate::base::error::Result;
use crate::format::types::Columns;
use crate::source::{Parts, Split, SplitReader, other_source};

/// A part of one range.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoadSplit {
    /// Its number in the leader's plan, and its full name.
    pub source_table: usize,
    pub(super) table: String,
    pub(super) scan: ScanFacts,
    pub(super) rows_before: u64,
    pub(super) rows: RowsText,
}

/// Decodes the loads of a database that another process leads, by this process's own plan.
pub(super) struct LoadSplitReader {
    /// By their full names.
    tables: HashMap<String, (Columns, TextDecoder)>,
}

impl LoadSplitReader {
    /// For the tables that are planned now.
    pub fn new<D: Database>(source: &Replication<D>) -> Self {
        let mut tables = HashMap::new();
        for planned in &source.planned {
            if let Some(decoder) = source.database.text_decoder(planned) {
                tables.insert(planned.table.full_name(), (planned.table.columns.clone(), decoder));
            }
        }
        Self { tables }
    }
}

impl SplitReader for LoadSplitReader {
    fn read(&self, split: &Split) -> Result<Parts> {
        let Split::Load(split) = split else { return Err(other_source()) };
        let (columns, rows_of) = self.tables.get(&split.table).ok_or_else(other_source)?;
        let rows = rows_of(&split.rows).ok_or_else(other_source)?;
        let decoder = LoadDecoder { scan: split.scan.clone(), columns: columns.clone() };
        Ok(Parts::of(split.source_table, decoder.rows(&*rows, split.rows_before)?))
    }
}

//! How much of its log the server must keep: it maintains the source's record, and says what may be confirmed.
//!
//! Invariant: nothing is confirmed past what any table may still need, be it attached, on its way or stopped.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::record::{self, SourceOffsets, TableOffset};
use super::server::{Database, Offset};
use crate::base::error::Result;
use crate::dataflow::Checkpoint;
use crate::source::{Absence, Roster, SourceMetadata};
use crate::write::InputId;

/// A table's entry as of a barrier. `None` if it needs nothing from before its next load.
pub struct EntryUpdate<O> {
    pub table: InputId,
    pub name: String,
    pub entry: Option<TableOffset<O>>,
}

struct Barrier<O> {
    checkpoint: Checkpoint,
    /// That of the main reader.
    offset: Option<O>,
    updates: Vec<EntryUpdate<O>>,
}

/// The record of a source that is being followed.
pub struct LogRetention<D: Database> {
    metadata: SourceMetadata,
    /// Its entries may be ahead of those that are stored. What it confirms never is.
    pub record: SourceOffsets<D>,
    is_unsaved: bool,
    /// For each table that is being loaded, an offset before its snapshot. `None` where none is known, as for a table
    /// that is being opened and has no entry: then what is confirmed stays as it is.
    holds: HashMap<String, Option<D::Offset>>,
    uncommitted: VecDeque<Barrier<D::Offset>>,
}

impl<D: Database> LogRetention<D> {
    /// Starts from the stored record.
    pub fn load(metadata: &SourceMetadata) -> Result<Self> {
        let record = SourceOffsets::load(metadata)?;
        Ok(Self {
            metadata: metadata.clone(),
            record,
            is_unsaved: false,
            holds: HashMap::new(),
            uncommitted: VecDeque::new(),
        })
    }

    /// Keeps the log for these tables, and for no others. `read_to` is the main reader's offset.
    pub fn expect(&mut self, roster: &Roster, read_to: Option<D::Offset>) {
        let tables = &roster.tables;
        let before = self.record.tables.len();
        self.record.tables.retain(|name, _| roster.absence(name).is_some());
        self.is_unsaved |= self.record.tables.len() < before;
        self.holds.retain(|name, _| matches!(tables.get(name), Some(Absence::Pending | Absence::Loading)));
        for (name, absence) in tables {
            let hold = match absence {
                Absence::Loading => read_to.clone(),
                Absence::Pending if !self.record.tables.contains_key(name) => None,
                _ => continue,
            };
            self.holds.entry(name.clone()).or_insert(hold);
        }
    }

    /// The table reads on from this entry, whatever earlier barriers say. The first is stored at once.
    pub fn attach(&mut self, name: &str, entry: TableOffset<D::Offset>) -> Result<()> {
        let is_first = self.record.oldest().is_none();
        for barrier in &mut self.uncommitted {
            barrier.updates.retain(|update| update.name != name);
        }
        self.holds.remove(name);
        self.set(name, Some(entry));
        if is_first { self.record.save(&self.metadata) } else { Ok(()) }
    }

    /// The table will be loaded, and needs nothing from before that.
    pub fn give_up(&mut self, name: &str) {
        self.set(name, None);
    }

    fn set(&mut self, name: &str, entry: Option<TableOffset<D::Offset>>) {
        if self.record.tables.get(name) == entry.as_ref() {
            return;
        }
        self.is_unsaved = true;
        match entry {
            Some(entry) => self.record.tables.insert(name.to_owned(), entry),
            None => self.record.tables.remove(name),
        };
    }

    /// Holds the main reader's offset and the tables' entries back until this checkpoint has been committed.
    pub fn barrier(&mut self, checkpoint: Checkpoint, offset: Option<D::Offset>, updates: Vec<EntryUpdate<D::Offset>>) {
        self.uncommitted.push_back(Barrier { checkpoint, offset, updates });
    }

    /// The table commits nothing from this checkpoint on.
    pub fn detach(&mut self, table: InputId, from: Checkpoint) {
        for barrier in self.uncommitted.iter_mut().filter(|barrier| barrier.checkpoint >= from) {
            barrier.updates.retain(|update| update.table != table);
        }
    }

    /// Takes the stopped tables out of the record that lie more than `limit` bytes before `offset`.
    pub fn limit(&mut self, roster: &Roster, offset: &D::Offset, limit: u64) {
        let is_over = |name: &String, entry: &mut TableOffset<D::Offset>| {
            offset.bytes().saturating_sub(entry.reached.bytes()) > limit
                && roster.absence(name) == Some(Absence::Stopped)
        };
        let given_up: BTreeMap<_, _> = self.record.tables.extract_if(.., is_over).collect();
        for name in given_up.keys() {
            record::report_given_up(name, limit);
            self.is_unsaved = true;
        }
    }

    /// Saves the record as of the checkpoints before this one.
    pub fn committed(&mut self, before: Checkpoint) -> Result<()> {
        let mut read_to = None;
        while let Some(barrier) = self.uncommitted.pop_front_if(|barrier| barrier.checkpoint < before) {
            for update in barrier.updates {
                self.set(&update.name, update.entry);
            }
            read_to = Some(barrier.offset);
        }
        let Some(read_to) = read_to else { return Ok(()) };
        let mut confirmed = self.record.confirmed.clone();
        if self.holds.values().all(Option::is_some) {
            let entries = self.record.tables.values().map(|entry| &entry.reached);
            let needed = entries.chain(self.holds.values().flatten()).chain(&read_to);
            confirmed = record::least(needed).cloned().or(confirmed);
        }
        if self.is_unsaved || confirmed != self.record.confirmed {
            let record = SourceOffsets { confirmed, tables: self.record.tables.clone() };
            record.save(&self.metadata)?;
            self.record = record;
            self.is_unsaved = false;
        }
        Ok(())
    }
}

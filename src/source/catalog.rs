//! The tables that a source's messages have shown, and where each begins. It is kept in the source's metadata.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::SourceMetadata;
use crate::base::error::Result;
use crate::format::{FoundTable, PlannedTable, Widening};
use crate::hudi::position::Position;

const TABLES: &str = "tables.json";
const SEEN: &str = "seen.json";

#[derive(Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    table: FoundTable,
    start: Start,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Start {
    /// Where the others were when it was found.
    Pending,
    At(Position),
    /// It has been read. Another table of it starts where the source does.
    Passed,
}

/// The tables of a source of messages, selected or not, each with where it starts.
#[derive(Default)]
pub struct Catalog {
    /// `None` if the one table is declared.
    metadata: Option<SourceMetadata>,
    entries: Vec<Entry>,
    /// No table that is pending or unknown has a row before this.
    pub seen: Option<Position>,
    /// By their folders, the lake's tables that have yet to commit, each with its source table.
    uncommitted: HashMap<String, usize>,
    are_tables_unsaved: bool,
    is_seen_unsaved: bool,
}

impl Catalog {
    /// The catalog of a source whose one table is declared. It is never saved.
    pub fn fixed(name: &str) -> Self {
        let table = FoundTable { name: name.to_owned(), ..FoundTable::default() };
        Self { entries: vec![Entry { table, start: Start::Passed }], ..Self::default() }
    }

    /// The stored catalog, or an empty one. Fails if there is no warehouse.
    pub fn load(metadata: &SourceMetadata) -> Result<Self> {
        metadata.storage()?;
        let (entries, seen) = (metadata.load(TABLES)?.unwrap_or_default(), metadata.load(SEEN)?);
        Ok(Self { metadata: Some(metadata.clone()), entries, seen, ..Self::default() })
    }

    /// In the order in which they were found, with those that are not selected.
    pub fn tables(&self) -> impl Iterator<Item = &FoundTable> {
        self.entries.iter().map(|entry| &entry.table)
    }

    /// Whether a table has been found that has no start yet.
    pub fn has_news(&self) -> bool {
        self.entries.iter().any(|entry| entry.start == Start::Pending)
    }

    fn entry(&mut self, table: &FoundTable) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.table.is_same_table(table))
    }

    /// The table that MySQL's DDL names, to be changed. The next save writes it.
    pub fn edit(&mut self, schema: &str, name: &str) -> Option<&mut FoundTable> {
        let place_by = |is_same: fn(&str, &str) -> bool| {
            let is_meant = |table: &FoundTable| {
                is_same(table.schema.as_deref().unwrap_or(""), schema) && is_same(&table.name, name)
            };
            self.tables().position(is_meant)
        };
        // A server may ignore the letter case of tables' names, and then logs their rows under small letters.
        let place =
            place_by(|own, other| own == other).or_else(|| place_by(|own, other| own == other.to_lowercase()))?;
        self.are_tables_unsaved = true;
        Some(&mut self.entries[place].table)
    }

    fn here(&self) -> Start {
        self.seen.clone().map_or(Start::Passed, Start::At)
    }

    /// A table that is not selected is kept too, since the others pass its rows. Says whether its name is qualified.
    pub fn absorb(&mut self, table: &FoundTable, is_selected: bool) -> bool {
        if let Some(entry) = self.entry(table) {
            let before = entry.table.clone();
            // Until it is first opened, it has no table in the lake whose types would bind it.
            let widening = if entry.start == Start::Pending { Widening::Guess } else { Widening::Evolution };
            entry.table.absorb(table, widening);
            self.are_tables_unsaved |= entry.table != before;
            return before.is_qualified;
        }
        let is_qualified = self.tables().any(|other| other.is_namesake(table));
        let table = FoundTable { is_qualified, ..table.clone() };
        if is_qualified && is_selected {
            log::warn!("another database had a table of this name first, so this one is {}", table.full_name());
        }
        let start = if is_selected { Start::Pending } else { self.here() };
        self.entries.push(Entry { table, start });
        self.are_tables_unsaved = true;
        is_qualified
    }

    /// Notes that no pending or unknown table has a row before `position`. It does not save.
    pub fn see(&mut self, position: Position) {
        self.is_seen_unsaved |= self.seen.as_ref() != Some(&position);
        self.seen = Some(position);
    }

    /// `None` if the table is unknown or pending, or starts where the source does.
    pub fn start_of(&mut self, table: &FoundTable) -> Option<Position> {
        if let Start::At(position) = &self.entry(table)?.start { Some(position.clone()) } else { None }
    }

    /// Gives each pending table `seen` as its start, and saves.
    pub fn begin(&mut self) -> Result<()> {
        let here = self.here();
        for entry in self.entries.iter_mut().filter(|entry| entry.start == Start::Pending) {
            (entry.start, self.are_tables_unsaved) = (here.clone(), true);
        }
        self.save()
    }

    /// The table at `root` is about to read.
    pub fn register(&mut self, root: &str, source_table: usize) {
        self.uncommitted.insert(root.to_owned(), source_table);
    }

    /// That table has committed what it has read with this catalog.
    pub fn confirm(&mut self, root: &str, position: &Position, planned: &[PlannedTable]) -> Result<()> {
        if self.metadata.is_none() {
            return Ok(());
        }
        // The others may have passed the first rows of a table that is pending.
        if !self.has_news() {
            self.see(position.clone());
        }
        if let Some(source_table) = self.uncommitted.remove(root)
            && self.uncommitted.values().all(|other| *other != source_table)
            && let Some(entry) = self.entry(&planned[source_table].found).filter(|entry| entry.start != Start::Passed)
        {
            entry.start = Start::Passed;
            self.are_tables_unsaved = true;
        }
        self.save()
    }

    /// Writes what has changed to the source's metadata, the tables before `seen`.
    pub fn save(&mut self) -> Result<()> {
        let Some(metadata) = &self.metadata else { return Ok(()) };
        if self.are_tables_unsaved {
            metadata.save(TABLES, &self.entries)?;
        }
        if self.is_seen_unsaved {
            metadata.save(SEEN, &self.seen)?;
        }
        (self.are_tables_unsaved, self.is_seen_unsaved) = (false, false);
        Ok(())
    }
}

//! Matches the entries under `tables` with the tables that a source has, at the start and whenever those change.
//!
//! Invariant: a folder belongs to the source table that first had it, for as long as the pipeline gives it that folder.

use super::masks::may_be_renamed;
use super::planner::{PATTERNS, Planner, fill, is_pattern, origin};
use super::sources::PlannedSource;
use super::tables::{Feeding, TableEntry};
use super::{Definition, Renewal, SourceInput, TablePlan, file, suggestion};
use crate::base::error::{Error, Result};
use crate::hudi::progress::{Lineage, Owner, Progress};
use crate::hudi::table::Table;
use crate::source::SourceTable;
use crate::storage::Storage;

/// In bytes, on common file systems.
const MAX_FOLDER_NAME: usize = 255;

/// One table that an entry stands for.
pub enum Match {
    Fits(Box<TablePlan>),
    /// The entry is wrong for the table of this name. At the start that is a mistake in the file.
    Mistake(String, Error),
    /// What the source has done, or what is stored, stops the table of this name, and no other.
    Misfit(String, Error),
}

/// Whether an entry's `from` takes this table of its source.
fn is_wanted(entry: &file::Table, table: &SourceTable) -> bool {
    origin(entry).and_then(|(_, wanted)| wanted).is_none_or(|name| table.is_named(name))
}

fn owner_table(owner: &Owner) -> SourceTable {
    SourceTable { schema: owner.schema.clone(), name: owner.name.clone(), columns: Vec::new(), key: Vec::new() }
}

/// One source's entries, and its tables.
pub struct Matching<'a> {
    pub planner: &'a Planner,
    pub source_name: &'a str,
    pub source: &'a PlannedSource,
    pub input: &'a SourceInput,
    /// `None` at the start.
    pub renewal: Option<&'a Renewal>,
}

impl Matching<'_> {
    /// The tables that the entry named `written` stands for.
    pub fn tables(&self, written: &str, entry: &file::Table) -> Vec<Match> {
        let all = self.input.tables();
        let wanted = origin(entry).and_then(|(_, wanted)| wanted);
        let mistake = |why: String| {
            vec![Match::Mistake(written.to_owned(), self.planner.root.at(&["tables", written, "from"]).mistake(why))]
        };
        let chosen: Vec<_> = (0..all.len()).filter(|index| is_wanted(entry, &all[*index])).collect();
        if let Some(wanted) = wanted.filter(|_| chosen.is_empty() && !self.input.finds_tables()) {
            let nearest = suggestion(wanted, all.iter().map(|table| table.name.as_str()));
            return mistake(format!("the source has no table `{wanted}`; {nearest}"));
        }
        let mut matches = Vec::new();
        for index in chosen.iter().filter(|index| !self.is_replaced(written, &all[**index])) {
            let name = fill(written, &all[*index]);
            let matched = self.table(written, entry, &name, *index);
            matches.push(matched.unwrap_or_else(|error| Match::Mistake(name, error)));
        }
        let claims = matches.iter().filter(|matched| !matches!(matched, Match::Misfit(..))).count();
        if claims > 1 && !is_pattern(written) {
            let first = &all[chosen[0]];
            return mistake(format!(
                "the source has several tables; write `from: {}.{}`, or put {} in the table's name",
                self.source_name,
                if wanted.is_some() { first.full_name() } else { first.name.clone() },
                PATTERNS[usize::from(wanted.is_some())]
            ));
        }
        matches
    }

    /// Whether another entry has the name that a pattern gives this table, and so takes its place.
    fn is_replaced(&self, written: &str, table: &SourceTable) -> bool {
        let name = fill(written, table);
        name != written && self.planner.entries.iter().any(|(other, _)| *other == name)
    }

    fn storage(&self, written: &str, entry: &file::Table, table: &SourceTable) -> Result<Storage> {
        let path = entry.path.as_ref().map(|path| fill(path, table));
        self.planner.storage(&fill(written, table), path, self.planner.root.at(&["tables", written]))
    }

    fn table(&self, written: &str, entry: &file::Table, name: &str, index: usize) -> Result<Match> {
        let (node, table) = (self.planner.root.at(&["tables", written]), &self.input.tables()[index]);
        if name.len() > MAX_FOLDER_NAME && is_pattern(written) {
            let why = format!(
                "its name has {} bytes, and a folder's at most {MAX_FOLDER_NAME}; leave it out with `exclude` in the \
                 source, or give it an entry with a shorter name",
                name.len()
            );
            return Ok(Match::Misfit(name.to_owned(), Error::Refused(why)));
        }
        let definition = self.definition(written, index);
        let running = self.renewal.and_then(|renewal| renewal.running.get(name));
        if let Some(plan) = running.filter(|plan| plan.definition == definition) {
            return Ok(self.unless_mask_is_renamed(entry, TablePlan { source_table: index, ..plan.clone() }));
        }
        let storage = self.storage(written, entry, table)?;
        let owner = self.names_its_tables().then(|| Owner {
            source: self.source_name.to_owned(),
            schema: table.schema.clone(),
            name: table.name.clone(),
        });
        let mut stored = match self.stored_lineage(&storage) {
            Err(error) if self.planner.stops_alone(&error) => return Ok(Match::Misfit(name.to_owned(), error)),
            stored => stored?,
        };
        if let Some(first) = stored.owner.as_ref().filter(|first| Some(*first) != owner.as_ref()) {
            if self.still_owns(first, &storage) {
                return Ok(Match::Misfit(table.full_name(), self.taken(name, first, table)));
            }
            stored = Lineage::default();
        }
        let connects = self.planner.environment.connects;
        let feeding =
            Feeding { definition, entry: written, source: self.source, table, index, owner, stored: &stored, connects };
        let has_changed = stored.checksum.is_some_and(|checksum| checksum != table.checksum());
        match (TableEntry { node, table: entry }).plan(name.to_owned(), storage, feeding) {
            Ok(plan) => Ok(self.unless_mask_is_renamed(entry, plan)),
            Err(error) if has_changed => {
                let why = format!("the columns of {} have changed, and {error}", table.full_name());
                Ok(Match::Misfit(name.to_owned(), Error::Refused(why)))
            }
            Err(error) => Err(error),
        }
    }

    fn definition(&self, written: &str, index: usize) -> Definition {
        let root = &self.planner.root;
        let mut text = root.at(&["tables", written]).content();
        // These say only which other tables there are.
        for (key, node) in
            root.at(&["sources", self.source_name]).entries().filter(|(key, _)| !["tables", "exclude"].contains(key))
        {
            text += &format!("{key}{}", node.content());
        }
        text += &format!("{:?}", self.input.tables()[index]);
        if let SourceInput::Database(database) = self.input {
            text += &format!("{:?}", database.column_ids(index));
        }
        Definition::of(&text)
    }

    fn unless_mask_is_renamed(&self, entry: &file::Table, plan: TablePlan) -> Match {
        match self.renamed_mask(entry, &plan) {
            Some(why) => Match::Misfit(plan.spec.name, Error::Refused(why)),
            None => Match::Fits(plan.into()),
        }
    }

    /// Says so if the table would store a column that messages may have renamed from one that it withholds.
    fn renamed_mask(&self, entry: &file::Table, plan: &TablePlan) -> Option<String> {
        let SourceInput::Records(source) = self.input else { return None };
        plan.withheld.iter().find_map(|masked| {
            let suspect =
                source.other_names(plan.source_table, masked).into_iter().find(|name| !entry.decides_on(name))?;
            Some(may_be_renamed(&source.tables()[plan.source_table], masked, &suspect))
        })
    }

    /// Otherwise the pipeline alone says which tables there are.
    fn names_its_tables(&self) -> bool {
        matches!(self.input, SourceInput::Database(_)) || self.input.finds_tables()
    }

    fn stored_lineage(&self, storage: &Storage) -> Result<Lineage> {
        if !self.planner.environment.connects || !self.names_its_tables() {
            return Ok(Lineage::default());
        }
        let Some(table) = Table::open_if_exists(storage)? else { return Ok(Lineage::default()) };
        let (_, progress) = Progress::load(&table)?;
        Ok(progress.lineage.unwrap_or_default())
    }

    /// Whether some entry would give `owner` this folder, if the source has that table.
    fn still_owns(&self, owner: &Owner, storage: &Storage) -> bool {
        let table = owner_table(owner);
        let is_selected = match self.input {
            SourceInput::Database(database) => database.selects(&table),
            SourceInput::Records(source) => source.tables().iter().any(|other| other.full_name() == table.full_name()),
        };
        let gives_folder = |(written, entry): &(String, file::Table)| {
            (is_selected || is_pattern(written))
                && is_wanted(entry, &table)
                && !self.is_replaced(written, &table)
                && self.storage(written, entry, &table).is_ok_and(|own| own.root() == storage.root())
        };
        owner.source == self.source_name && self.planner.entries_of(self.source_name).any(gives_folder)
    }

    fn taken(&self, name: &str, owner: &Owner, newcomer: &SourceTable) -> Error {
        let (source, owner, newcomer) = (self.source_name, owner_table(owner).full_name(), newcomer.full_name());
        Error::Refused(format!(
            "it would go to the table {name}, which belongs to {owner}. Give each an entry of its own, with \
             `from: {source}.{owner}` for {name} and `from: {source}.{newcomer}` for another name, or leave it out \
             with `exclude` in the source"
        ))
    }
}

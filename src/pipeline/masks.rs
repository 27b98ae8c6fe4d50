//! Which of a source's columns a table leaves out or masks, also once the database has renamed or dropped them.

use std::collections::BTreeMap;

use super::file::Table;
use crate::hudi::progress::{Lineage, SourceColumn};
use crate::source::SourceTable;
use crate::sql::Transform;

/// An entry's `select` and `columns`, as they apply to the columns that its source has now.
pub struct Masks<'a> {
    entry: &'a Table,
    input: &'a SourceTable,
    /// For each column of the source, or else empty.
    ids: Vec<String>,
    /// By its new name, the name under which the entry drops or masks a column that has been renamed.
    renamed: BTreeMap<String, String>,
    /// Those that `columns` drops, and that the source has dropped too.
    gone: Vec<String>,
    /// Those that a change log's DDL has removed. They are left out, but hold nothing that the table withholds.
    removed: &'a [String],
}

impl<'a> Masks<'a> {
    /// Fails if a column that the table would store may be a masked one under a new name.
    pub fn new(
        entry: &'a Table,
        input: &'a SourceTable,
        ids: Vec<String>,
        stored: &Lineage,
        removed: &'a [String],
    ) -> Result<Self, String> {
        let mut masks = Self { entry, input, ids, renamed: BTreeMap::new(), gone: Vec::new(), removed };
        let known = &stored.source_columns;
        let has_same_ids = known.iter().filter_map(|column| column.id.as_ref()).any(|id| masks.ids.contains(id));
        for (place, column) in known.iter().enumerate() {
            let Some(masked_as) = column.masked_as.as_ref().filter(|name| masks.is_named(name)) else { continue };
            let place_now = match has_same_ids {
                true => masks.ids.iter().position(|id| Some(id) == column.id.as_ref()),
                false => masks.place_of(&column.name),
            };
            if let Some((name, _)) = place_now.map(|place| &input.columns[place])
                && !masks.is_named(name)
            {
                masks.renamed.insert(name.clone(), masked_as.clone());
            }
            if !has_same_ids && let Some(suspect) = masks.possible_new_name(known, place) {
                return Err(may_be_renamed(input, &column.name, suspect));
            }
        }
        for (name, sql) in &entry.columns.0 {
            if sql.is_none() && masks.place_of(name).is_none() && stored.masks.contains_key(name) {
                masks.gone.push(name.clone());
            }
        }
        Ok(masks)
    }

    fn is_named(&self, name: &str) -> bool {
        self.entry.decides_on(name)
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        self.input.columns.iter().position(|(column, _)| column == name)
    }

    /// For a server that gives its columns no ids: one that `known[place]` may have become, and that is not named.
    fn possible_new_name(&self, known: &[SourceColumn], place: usize) -> Option<&'a str> {
        let own_name = &known[place].name;
        let mut names = self.input.columns.iter().map(|(name, _)| name.as_str());
        let place_now = match place.checked_sub(1) {
            Some(previous) => self.place_of(&known[previous].name).map(|previous| previous + 1),
            None => Some(0),
        };
        match place_now.filter(|_| self.place_of(own_name).is_some()) {
            // Its name is still there, perhaps as that of another column.
            Some(place_now) => names.nth(place_now).filter(|name| name != own_name && !self.is_named(name)),
            None => names.find(|name| known.iter().all(|column| column.name != *name) && !self.is_named(name)),
        }
    }

    /// The `columns` to apply.
    pub fn columns(&self) -> Vec<(String, Option<String>)> {
        let written = &self.entry.columns.0;
        let is_unselected = |name: &&String| !self.entry.selects(name) && written.iter().all(|(own, _)| own != *name);
        let unselected = self.input.columns.iter().map(|(name, _)| name).filter(is_unselected);
        let dropped = self.renamed.keys().chain(unselected).chain(self.removed).map(|name| (name.clone(), None));
        written.iter().filter(|(name, _)| !self.gone.contains(name)).cloned().chain(dropped).collect()
    }

    /// The source's columns whose values the table does not hold.
    pub fn withheld(&self, transform: &Transform) -> Vec<String> {
        let names = self.input.columns.iter().map(|(name, _)| name);
        names.filter(|name| !transform.stores(name) && !self.removed.contains(name)).cloned().collect()
    }

    /// As [`Lineage::masks`].
    pub fn checksums(&self, transform: &Transform) -> BTreeMap<String, u32> {
        let withheld = self.withheld(transform);
        let mut checksums: BTreeMap<_, _> = self.gone.iter().map(|name| (name.clone(), 0)).collect();
        for (name, sql) in self.columns() {
            let inputs = transform.inputs_of(std::slice::from_ref(&name));
            if withheld.contains(&name) || inputs.iter().any(|input| withheld.contains(input)) {
                checksums.insert(name, sql.map_or(0, |sql| crc32fast::hash(sql.as_bytes())));
            }
        }
        checksums
    }

    /// As [`Lineage::source_columns`].
    pub fn source_columns(&self, transform: &Transform) -> Vec<SourceColumn> {
        let withheld = self.withheld(transform);
        if withheld.is_empty() {
            return Vec::new();
        }
        let column = |(place, (name, _)): (usize, &(String, _))| SourceColumn {
            name: name.clone(),
            id: self.ids.get(place).cloned(),
            masked_as: withheld.contains(name).then(|| self.renamed.get(name).unwrap_or(name).clone()),
        };
        self.input.columns.iter().enumerate().map(column).collect()
    }
}

/// Why a table stops when its source's column `suspect` may have the values of the `masked` one.
pub fn may_be_renamed(table: &SourceTable, masked: &str, suspect: &str) -> String {
    format!(
        "the column `{suspect}` of {} may be `{masked}` under another name, and the pipeline keeps that out of the \
         lake. Add `{suspect}: null` to `columns` to leave it out too, or `{suspect}: {suspect}` to store it",
        table.full_name()
    )
}

//! The name in the lake of each column of a database.
//!
//! Invariant: a column keeps its name while it exists, whatever columns come and go beside it. One that places rows
//! keeps it when it is renamed, too.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::error::Result;
use crate::format::types::lake_names;
use crate::source::{SourceMetadata, SourceTable};

const FILE: &str = "columns.json";

/// One table's names in the lake, by their names in the database. Those of dropped columns stay.
type Names = BTreeMap<String, String>;

/// The names that a source has given to its columns, which it keeps in its metadata.
#[derive(Clone, Default)]
pub struct ColumnNames(Arc<Mutex<State>>);

/// By the full name of the source table.
pub(super) type PlannedNames = BTreeMap<String, Names>;

/// The columns that a pipeline names in `key`, `partition_by` and `ordering`, for one table or else for all.
#[derive(Clone, Default)]
pub struct LayoutColumns(pub Vec<(Option<String>, Vec<String>)>);

impl LayoutColumns {
    /// Those of one source table.
    pub fn of(&self, table: &SourceTable) -> Vec<&String> {
        let entries = self.0.iter().filter(|(wanted, _)| wanted.as_ref().is_none_or(|name| table.is_named(name)));
        entries.flat_map(|(_, names)| names).collect()
    }
}

#[derive(Default)]
struct State {
    stored: PlannedNames,
    /// `stored` has a rename that the metadata lacks.
    is_unsaved: bool,
    /// As of each table's first description since planning last began.
    planned: PlannedNames,
}

impl ColumnNames {
    /// Reads what earlier jobs have stored.
    pub(super) fn load(&self, metadata: &SourceMetadata) -> Result<()> {
        self.0.lock().stored = metadata.load(FILE)?.unwrap_or_default();
        Ok(())
    }

    /// Also returns the names that `describe` has given.
    pub(super) fn planning<T>(&self, describe: impl FnOnce() -> Result<T>) -> Result<(T, PlannedNames)> {
        self.0.lock().planned.clear();
        let described = describe()?;
        Ok((described, self.0.lock().planned.clone()))
    }

    /// Stores the names of a plan, which must happen before a row is committed under them.
    pub(super) fn save(&self, planned: &PlannedNames, metadata: &SourceMetadata) -> Result<()> {
        let mut state = self.0.lock();
        let mut all = state.stored.clone();
        all.extend(planned.clone());
        if all != state.stored || state.is_unsaved {
            metadata.save(FILE, &all)?;
            state.is_unsaved = false;
            state.stored = all;
        }
        Ok(())
    }

    /// Lets the renamed columns that place the table's rows keep their names, and says whether there are any.
    /// `columns` are its names in the database. `renames` is called only if one of those may have been renamed.
    pub(super) fn keep_layout_names(
        &self,
        table: &SourceTable,
        columns: &[&str],
        layout: &[&String],
        renames: impl FnOnce() -> Result<Vec<(String, String)>>,
    ) -> Result<bool> {
        let Some(mut names) = self.0.lock().stored.get(&table.full_name()).cloned() else { return Ok(false) };
        let in_key = table.columns.iter().zip(columns).filter(|((name, _), _)| table.key.contains(name));
        let key: Vec<&str> = in_key.map(|(_, column)| *column).collect();
        let is_gone = |column: &str| !columns.contains(&column);
        let has_new_key = key.iter().any(|column| !names.contains_key(*column));
        if !has_new_key && !names.iter().any(|(column, name)| is_gone(column) && layout.contains(&name)) {
            return Ok(false);
        }
        let mut has_any = false;
        for (old, new) in renames()?.into_iter().filter(|(old, new)| is_gone(old) && !is_gone(new)) {
            if let Some(name) = names.get(&old).filter(|name| layout.contains(name) || key.contains(&&*new)).cloned() {
                names.remove(&old);
                names.insert(new, name);
                has_any = true;
            }
        }
        let mut state = self.0.lock();
        state.stored.insert(table.full_name(), names);
        state.is_unsaved |= has_any;
        Ok(has_any)
    }

    /// What [`Self::of`] would give, for columns that no plan has.
    pub(super) fn preview(&self, table: &str, columns: &[&str]) -> Vec<String> {
        let mut names = self.0.lock().stored.get(table).cloned().unwrap_or_default();
        assign(&mut names, columns);
        columns.iter().map(|column| names[*column].clone()).collect()
    }

    /// The lake's names for all the columns of a table, in their order.
    pub fn of<'a>(&self, table: &str, columns: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let columns: Vec<_> = columns.into_iter().collect();
        let mut state = self.0.lock();
        let mut names = state.stored.get(table).cloned().unwrap_or_default();
        assign(&mut names, &columns);
        let in_order = columns.iter().map(|column| names[*column].clone()).collect();
        state.planned.entry(table.to_owned()).or_insert(names);
        in_order
    }
}

/// Gives a name to each column that has none.
fn assign(names: &mut Names, columns: &[&str]) {
    let is_gone = |column: &str| !columns.contains(&column);
    for column in columns {
        if names.contains_key(*column) {
            continue;
        }
        let lower_case = column.to_lowercase();
        let former = names.keys().find(|former| is_gone(former) && former.to_lowercase() == lower_case).cloned();
        if let Some(name) = former.and_then(|former| names.remove(&former)) {
            names.insert((*column).to_owned(), name);
        }
    }
    for column in columns {
        if names.contains_key(*column) {
            continue;
        }
        let mut name = lake_names([*column]).concat();
        while let Some((holder, held)) = names.iter().find(|(_, held)| held.eq_ignore_ascii_case(&name)) {
            if is_gone(holder) {
                // The table still has this column, in this letter case.
                let holder = holder.clone();
                name = held.clone();
                names.remove(&holder);
                break;
            }
            name.push('_');
        }
        names.insert((*column).to_owned(), name);
    }
}

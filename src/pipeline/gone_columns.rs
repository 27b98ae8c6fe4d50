//! What an entry makes of the columns that the DDL in a change log has dropped or renamed.
//!
//! A column that `columns` names stays as the entry defines it, whatever DDL does.

use super::tables::TableEntry;
use crate::base::error::{Error, Result};
use crate::source::{GoneColumns, SourceTable, statement_of};
use crate::sql::Transform;
use crate::write::Operation;

impl TableEntry<'_> {
    fn defines(&self, column: &str) -> bool {
        self.table.columns.0.iter().any(|(name, _)| name == column)
    }

    /// Those that the table no longer has. One that keeps earlier rows keeps a dropped column too.
    pub fn removed_columns(&self, input: &SourceTable, gone: &GoneColumns, operation: Operation) -> Vec<String> {
        let keeps_dropped = self.keeping_key().is_some() || operation != Operation::Upsert;
        let is_removed = |name: &&String| {
            let is_gone = gone.get(*name).is_some_and(|new_name| new_name.is_some() || !keeps_dropped);
            is_gone && !self.table.decides_on(name)
        };
        input.columns.iter().map(|(name, _)| name).filter(is_removed).cloned().collect()
    }

    /// Fails if the entry would read nulls in the place of one.
    pub fn check_gone_columns(&self, input: &SourceTable, gone: &GoneColumns, transform: &Transform) -> Result<()> {
        let table = self.table;
        let key = table.key.as_ref().unwrap_or(&input.key);
        let named =
            || key.iter().chain(&table.partition_by).chain(&table.ordering).chain(table.select.iter().flatten());
        let is_needed = |name: &String| transform.computes_from(name) || named().any(|other| other == name);
        let Some((name, new_name)) = gone.iter().find(|(name, _)| is_needed(name) && !self.defines(name)) else {
            return Ok(());
        };
        Err(Error::Refused(format!(
            "it needs the column `{name}`, which `{}` has taken away. Change the pipeline, or add `{name}: {name}` to \
             `columns` to go on with nulls there",
            statement_of(&input.full_name(), name, new_name.as_deref())
        )))
    }
}

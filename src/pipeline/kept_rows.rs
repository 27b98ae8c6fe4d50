//! Checks an entry's `deletes` and `history`, and gives its table their columns.

use arrow::datatypes::FieldRef;

use super::file::Index;
use super::tables::TableEntry;
use crate::base::error::Result;
use crate::hudi::kept_rows::{DeleteMode, VALID_FROM, VALID_TO, deleted_field, validity_fields};
use crate::write::{Operation, TableSpec, history};

impl TableEntry<'_> {
    /// The key of the entry that makes its table keep deleted rows, if any does.
    pub fn keeping_key(&self) -> Option<&'static str> {
        match (self.table.history, self.table.deletes.removes()) {
            (true, _) => Some("history"),
            (false, false) => Some("deletes"),
            (false, true) => None,
        }
    }

    /// Fails for the keys that do not go with `deletes` or `history`. It needs nothing of the source.
    pub fn check_keeping(&self) -> Result<()> {
        let (table, Some(key)) = (self.table, self.keeping_key()) else { return Ok(()) };
        let operation = table.operation.unwrap_or(Operation::Upsert);
        let appends_deletes = !table.history && table.deletes == DeleteMode::Mark && operation == Operation::Insert;
        let why = if table.history && !table.deletes.removes() {
            "`history` closes the version of a deleted row, and has nothing to mark; leave `deletes` out"
        } else if operation != Operation::Upsert && !appends_deletes {
            "it needs `operation: upsert`. To append every change, write `operation: insert` and `deletes: mark`"
        } else if appends_deletes && table.drop_duplicates.is_some() {
            "`drop_duplicates` would drop the deletes that `deletes: mark` appends; leave one of them out"
        } else if matches!(table.index, Index::Buckets(_)) {
            "it needs to know which rows are stored, and buckets do not; leave `index` out"
        } else {
            return Ok(());
        };
        self.refuse(key, format!("`{key}` cannot be used here: {why}"))
    }

    /// Adds what `deletes` and `history` ask for. `has_times` if the source has `_source.time`.
    pub fn keep_rows(&self, spec: &mut TableSpec, has_times: bool) -> Result<()> {
        let Some(key) = self.keeping_key() else { return Ok(()) };
        let mut added: Vec<FieldRef> = vec![deleted_field()];
        if self.table.history {
            let ordering = spec.layout.ordering.first().and_then(|name| spec.columns.find(name));
            if !has_times && !ordering.is_some_and(|(_, field)| history::is_time(field.data_type())) {
                let advice = "name a timestamp or a date in `ordering`";
                return self.refuse(key, format!("`history` needs a time, and this source tells none; {advice}"));
            }
            added = validity_fields().into();
            spec.uncompared.extend([VALID_FROM, VALID_TO].map(str::to_owned));
            spec.layout.history_key = std::mem::take(&mut spec.layout.key);
        }
        for name in added.iter().map(|field| field.name()) {
            if let Some(own) = spec.columns.iter().find(|own| own.name().eq_ignore_ascii_case(name)) {
                let own = own.name();
                let advice = format!("give it another name in `columns`, as in `{{old{own}: {own}, {own}: null}}`");
                return self.refuse(key, format!("`{key}` adds the column `{name}`, which the table has; {advice}"));
            }
        }
        spec.columns = spec.columns.iter().cloned().chain(added).collect();
        spec.deletes = self.table.deletes;
        Ok(())
    }
}

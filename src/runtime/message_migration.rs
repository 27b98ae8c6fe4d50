//! Decides what the DDL in a change log means for one table of the lake, which is about to be opened.
//!
//! Invariant: no stored value is overwritten that the statement has not dropped or moved, since no load could bring
//! it back.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray, new_null_array};
use arrow::datatypes::{DataType, Field, Fields};

use super::check::StoredTable;
use super::lineage::has_values;
use crate::base::error::{Error, Result};
use crate::format::types::Type;
use crate::hudi::progress::GoneColumn;
use crate::hudi::rewrite::{ColumnValues, NewValues};
use crate::hudi::schema::{conform_array, evolve, type_name};
use crate::pipeline::{InputPlan, TablePlan};
use crate::source::{ColumnDdl, PassedDdl, can_become_text, statement_of};
use crate::write::Migration;

/// One input of a table, with the statement that its stored rows have yet to follow.
struct AlteredInput<'a> {
    plan: &'a TablePlan,
    input: &'a InputPlan,
    table: &'a StoredTable,
    stored: &'a Fields,
    ddl: ColumnDdl,
}

/// Adds what one input needs to `migration`.
pub(super) fn plan_messages(
    plan: &TablePlan,
    input: &InputPlan,
    (table, stored): (&StoredTable, &Fields),
    migration: &mut Migration,
) -> Result<()> {
    let (Some(messages), mut passed) = PassedDdl::split(table.progress.position(&input.name)) else { return Ok(()) };
    if passed.gone != input.gone {
        return Err(input.table.changed());
    }
    let due = passed.due.take();
    let is_due = due.is_some();
    let altered = AlteredInput { plan, input, table, stored, ddl: due.unwrap_or_default() };
    let mut values = altered.new_values()?;
    let mut has_removed = false;
    for field in stored.iter().filter(|field| input.removed.contains(field.name())) {
        let name = field.name();
        if plan.spec.columns.find(name).is_none() {
            let gone = GoneColumn { r#type: type_name(field.data_type()), statement: Some(input.statement_of(name)) };
            migration.gone.insert(name.clone(), gone);
            has_removed = true;
        } else if altered.is_freed(name) {
            // Only the other inputs still have it.
            values.insert(name.clone(), ColumnValues::Constant(new_null_array(field.data_type(), 1)));
        }
    }
    if is_due || has_removed || !values.is_empty() {
        migration.positions.get_or_insert_default().insert(input.name.clone(), passed.at(&messages)?);
    }
    match plan.among_several(input) {
        Some(name) if !values.is_empty() => drop(migration.of_inputs.insert(name.to_owned(), values)),
        Some(_) => {}
        None => migration.values = values,
    }
    Ok(())
}

/// Whether stored values can go to a column of another type, and be what the database has there.
fn can_move(from: &Field, to: &Field) -> bool {
    let is_wider = evolve(&vec![from.clone().with_name(to.name())].into(), &vec![to.clone()].into()).is_ok();
    let as_text =
        *to.data_type() == DataType::Utf8 && Type::holding(from.data_type()).is_ok_and(|ty| can_become_text(&ty));
    is_wider || as_text
}

impl AlteredInput<'_> {
    /// Whether the statement takes the values out of this column.
    fn is_freed(&self, name: &String) -> bool {
        let keeps_dropped = self.plan.spec.keeps_deleted_rows() || self.plan.spec.is_append_only();
        self.ddl.renamed.contains_key(name) || (self.ddl.dropped.contains(name) && !keeps_dropped)
    }

    /// Whether the column has values that must stay.
    fn is_taken(&self, name: &String) -> Result<bool> {
        if self.is_freed(name) || self.stored.find(name).is_none() {
            return Ok(false);
        }
        has_values(&Arc::new(self.table.table.clone()), name, self.plan.among_several(self.input))
    }

    /// The table's column, if it is the source's own.
    fn planned(&self, name: &str) -> Option<&Field> {
        let (_, field) = self.plan.spec.columns.find(name)?;
        self.input.transform.passes_through(name).then_some(field)
    }

    fn new_values(&self) -> Result<NewValues> {
        let mut values = NewValues::new();
        for name in self.plan.spec.converted.iter().filter(|_| !self.plan.spec.has_several_inputs()) {
            if self.stored.find(name).is_some_and(|(_, field)| *field.data_type() != DataType::Utf8) {
                values.insert(name.clone(), ColumnValues::Of(name.clone()));
            }
        }
        for (name, constant) in &self.ddl.added {
            values.extend(
                self.added(name, constant.as_deref())?.map(|value| (name.clone(), ColumnValues::Constant(value))),
            );
        }
        for (old, new) in &self.ddl.renamed {
            values.extend(self.renamed(old, new)?.map(|own| (new.clone(), own)));
        }
        Ok(values)
    }

    /// What the stored rows get in a column that is added. `None` if they stay as they are.
    fn added(&self, name: &String, constant: Option<&str>) -> Result<Option<ArrayRef>> {
        let Some(field) = self.planned(name).filter(|_| !self.plan.spec.places_rows_by(name)) else { return Ok(None) };
        if (constant.is_none() && !self.is_freed(name)) || self.is_taken(name)? {
            return Ok(None);
        }
        let text: ArrayRef = Arc::new(StringArray::from(vec![constant]));
        // A zero date does not fit its column.
        Ok(Some(conform_array(&text, field.data_type()).unwrap_or_else(|_| new_null_array(field.data_type(), 1))))
    }

    /// What they get under a column's new name.
    fn renamed(&self, old: &String, new: &String) -> Result<Option<ColumnValues>> {
        let is_reused = self.ddl.added.contains_key(old) || self.ddl.renamed.values().any(|other| other == old);
        let loses_values = self.input.removed.contains(old) || (is_reused && self.planned(old).is_some());
        let Some((_, from)) = self.stored.find(old).filter(|_| loses_values) else {
            return Ok(self.added(new, None)?.map(ColumnValues::Constant));
        };
        let why = match self.planned(new) {
            None if self.input.transform.fields().find(new).is_none() => return Ok(None),
            None => format!("`columns` computes `{new}`"),
            Some(_) if self.plan.spec.places_rows_by(new) => format!("`{new}` places its rows"),
            Some(to) if !can_move(from, to) => format!("`{new}` is {}", type_name(to.data_type())),
            Some(_) if self.is_taken(new)? => format!("it has values in `{new}` already"),
            Some(_) => return Ok(Some(ColumnValues::Of(old.clone()))),
        };
        Err(Error::Refused(format!(
            "it cannot follow `{}`, because {why}. Add `{old}: {old}` to `columns` to keep both columns",
            statement_of(&self.input.table.full_name(), old, Some(new))
        )))
    }
}

//! Decides what a database's DDL means for one table of the lake, which is about to be opened.
//!
//! Invariant: stored rows change in place only where a load would give them the same values.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, new_null_array};
use arrow::datatypes::{FieldRef, Fields};

use super::check::StoredTable;
use super::message_migration::plan_messages;
use crate::base::error::Result;
use crate::format::types::{Columns, Type};
use crate::hudi::progress::{GoneColumn, Positions, Progress};
use crate::hudi::rewrite::{ColumnValues, NewValues};
use crate::hudi::schema::type_name;
use crate::hudi::table::Table;
use crate::pipeline::{InputPlan, SourceInput, TablePlan};
use crate::source::database::{Alteration, AlterationOutcome, ColumnChanges, HeldColumns, Replica};
use crate::source::statement_of;
use crate::write::{Migration, TableSpec};

/// What a table does about DDL.
pub struct DdlPlan {
    /// `None` if its stored columns stay.
    pub migration: Option<Migration>,
    /// For each input.
    pub inputs: Vec<InputDdl>,
}

/// What one input does about it.
#[derive(Default)]
pub struct InputDdl {
    /// Why it must be loaded.
    pub stale: Option<String>,
    /// The dropped columns whose values it still takes from the log.
    pub dropped: Vec<String>,
}

/// A table of the lake between one input's earlier columns and its present ones.
struct AlteredTable<'a> {
    spec: &'a TableSpec,
    input: &'a InputPlan,
    earlier: Columns,
    stored: &'a Fields,
    progress: &'a Progress,
    held: HeldColumns,
}

/// The table's lock is held.
pub(super) fn plan_ddl(sources: &[SourceInput], plan: &TablePlan, table: Option<&StoredTable>) -> Result<DdlPlan> {
    let mut inputs: Vec<_> = plan.inputs.iter().map(|_| InputDdl::default()).collect();
    let Some(table) = table else { return Ok(DdlPlan { migration: None, inputs }) };
    let (stored, mut migration) = (table.table.schema()?.columns().fields().clone(), Migration::default());
    for (input, ddl) in plan.inputs.iter().zip(&mut inputs) {
        match sources[input.source].database() {
            Some(database) => *ddl = plan_input(&**database, plan, input, (&stored, &table.progress), &mut migration)?,
            None => plan_messages(plan, input, (table, &stored), &mut migration)?,
        }
    }
    if plan.spec.has_several_inputs() {
        convert_to_united_types(&plan.spec, &stored, &mut migration);
    }
    let is_due = migration.positions.is_some() || !migration.gone.is_empty();
    Ok(DdlPlan { migration: is_due.then_some(migration), inputs })
}

/// What takes the columns from a stage's table that its query no longer has. `None` if there are none.
pub(super) fn removal_of_columns(spec: &TableSpec, table: &Table) -> Result<Option<Migration>> {
    let stored = table.schema()?;
    let is_gone = |field: &&FieldRef| spec.columns.find(field.name()).is_none() && table.config.is_ours();
    let gone = stored.columns().fields().iter().filter(is_gone);
    let gone =
        gone.map(|field| (field.name().clone(), GoneColumn { r#type: type_name(field.data_type()), statement: None }));
    let migration = Migration { gone: gone.collect(), positions: Some(Default::default()), ..Migration::default() };
    Ok((!migration.gone.is_empty()).then_some(migration))
}

/// Adds what one input needs to `migration`.
fn plan_input(
    database: &dyn Replica,
    plan: &TablePlan,
    input: &InputPlan,
    (stored, progress): (&Fields, &Progress),
    migration: &mut Migration,
) -> Result<InputDdl> {
    let lineage = progress.lineage.as_ref().and_then(|lineage| lineage.of_input(plan.among_several(input)));
    let is_masked = |name: &str| lineage.is_some_and(|lineage| lineage.masks.contains_key(name));
    let own_columns = input.transform.fields();
    let is_computed = |name: &str| own_columns.find(name).is_some() && !input.transform.passes_through(name);
    let stored_names = stored.iter().map(|field| field.name());
    let planned_names = input.table.columns.iter().map(|(name, _)| name);
    let held = HeldColumns {
        stored: stored_names.filter(|name| !is_masked(name) && !is_computed(name)).cloned().collect(),
        planned: planned_names.filter(|name| input.transform.passes_through(name)).cloned().collect(),
    };
    let consumer = plan.consumer(input, progress.position(&input.name));
    let Alteration { earlier, outcome } = database.alteration(&consumer, &held)?;
    let table = AlteredTable { spec: &plan.spec, input, earlier, stored, progress, held };
    let changes = match outcome {
        AlterationOutcome::Nothing { kept } => return Ok(InputDdl { dropped: kept, ..table.by_load(None, migration) }),
        AlterationOutcome::Reload(why) => return Ok(table.by_load(Some(why), migration)),
        AlterationOutcome::InPlace(changes) => changes,
    };
    // A conversion that has failed asks for a load.
    let may_convert = !database.is_load_requested(&consumer.name)?;
    let values = match table.new_values(&changes, may_convert) {
        Ok(values) => values,
        Err(why) => return Ok(table.by_load(Some(why), migration)),
    };
    migration.gone.extend(table.gone_columns(Some(&changes)));
    if plan.spec.has_several_inputs() {
        table.add_own_values(values, &changes, migration);
    } else {
        (migration.values, migration.emptied) = (values, changes.emptied);
    }
    migration.positions.get_or_insert_default().insert(input.name.clone(), changes.position);
    Ok(InputDdl { stale: None, dropped: changes.kept })
}

/// A column has the type that holds the values of all inputs, so one input's type may convert the rows of all.
fn convert_to_united_types(spec: &TableSpec, stored: &Fields, migration: &mut Migration) {
    for field in stored.iter().filter(|field| !spec.places_rows_by(field.name())) {
        if spec.evolved(&[field.clone()].into()).1 {
            migration.values.insert(field.name().clone(), ColumnValues::Of(field.name().clone()));
        }
    }
    if !migration.values.is_empty() || !migration.gone.is_empty() {
        migration.positions.get_or_insert_with(Positions::new);
    }
}

/// Whether stored values of the type `old` can stay as they are in a column of the type `new`.
fn is_wider(old: &Type, new: &Type) -> bool {
    match (old, new) {
        (Type::Int, Type::Bigint) => true,
        (Type::Decimal { scale, .. }, Type::Decimal { scale: same, .. }) => scale == same,
        (Type::Timestamp { zoned, .. }, Type::Timestamp { zoned: same, .. }) => zoned == same,
        _ => old == new,
    }
}

impl AlteredTable<'_> {
    /// The load's commit removes the columns that are gone.
    fn by_load(&self, stale: Option<String>, migration: &mut Migration) -> InputDdl {
        migration.gone.extend(self.gone_columns(None));
        InputDdl { stale, dropped: Vec::new() }
    }

    /// For one of several inputs, whose rows alone change. They lose the columns that only the others still have.
    fn add_own_values(&self, mut values: NewValues, changes: &ColumnChanges, migration: &mut Migration) {
        values.retain(|name, new| !matches!(new, ColumnValues::Of(old) if old == name));
        let own_columns = self.input.transform.fields();
        for (place, (name, _)) in self.earlier.iter().enumerate() {
            let is_lost = own_columns.find(name).is_none() && self.held.stored.contains(name);
            let Some((_, field)) = self.stored.find(name).filter(|_| is_lost) else { continue };
            if self.spec.keeps_history && !changes.origins.contains(&Some(place)) {
                migration.kept.entry(self.input.name.clone()).or_default().insert(name.clone());
            } else if self.spec.columns.find(name).is_some() {
                values.insert(name.clone(), ColumnValues::Constant(new_null_array(field.data_type(), 1)));
            }
        }
        if !values.is_empty() {
            migration.of_inputs.insert(self.input.name.clone(), values);
        }
    }

    /// Whether the input's stored rows may have values in this column.
    fn has_values_in(&self, column: &String) -> bool {
        let had_it = || self.earlier.iter().any(|(name, _)| name == column);
        let keeps_it = |kept: &BTreeSet<String>| kept.contains(column);
        let is_own = || had_it() || self.progress.kept_columns.get(&self.input.name).is_some_and(keeps_it);
        self.stored.find(column).is_some() && (!self.spec.has_several_inputs() || is_own())
    }

    fn gone_columns(&self, changes: Option<&ColumnChanges>) -> BTreeMap<String, GoneColumn> {
        let mut gone = BTreeMap::new();
        for (place, (name, _)) in self.earlier.iter().enumerate() {
            let is_in_use = self.input.table.columns.iter().any(|(other, _)| other == name)
                || self.spec.columns.find(name).is_some();
            let Some((_, field)) = self.stored.find(name).filter(|_| !is_in_use) else { continue };
            let statement = changes.map(|changes| {
                let now = changes.origins.iter().position(|origin| *origin == Some(place));
                statement_of(&self.input.table.full_name(), name, now.map(|now| &*self.input.table.columns[now].0))
            });
            gone.insert(name.clone(), GoneColumn { r#type: type_name(field.data_type()), statement });
        }
        gone
    }

    /// The columns in which stored rows get other values, or else why only a load can give them.
    fn new_values(&self, changes: &ColumnChanges, may_convert: bool) -> Result<NewValues, String> {
        let (spec, transform) = (self.spec, &self.input.transform);
        let mut values = BTreeMap::new();
        for (place, (name, ty)) in self.input.table.columns.iter().enumerate() {
            let is_stored = self.has_values_in(name);
            let default = changes.defaults.column(place);
            let new = match changes.origins[place].map(|origin| &self.earlier[origin]) {
                Some((old, old_type)) if old == name && is_wider(old_type, ty) => continue,
                Some((_, old_type)) if !may_convert && !is_wider(old_type, ty) => {
                    return Err(format!("its column `{name}` has a new type"));
                }
                Some((old, _)) => ColumnValues::Of(old.clone()),
                None if default.is_null(0) && !is_stored && !transform.computes_from(name) => continue,
                None => ColumnValues::Constant(default.clone()),
            };
            if transform.computes_from(name) {
                return Err(format!("an expression needs its column `{name}`, which has other values"));
            }
            if !transform.passes_through(name) {
                continue;
            }
            if spec.places_rows_by(name) {
                return Err(format!("its column `{name}`, which places its rows, has other values"));
            }
            if let ColumnValues::Of(old) = &new
                && !self.held.stored.contains(old)
            {
                return Err(format!("it lacks the values of `{old}`, which is now `{name}`"));
            }
            values.insert(name.clone(), new);
        }
        let is_moved = |name: &String| values.values().any(|new| matches!(new, ColumnValues::Of(old) if old == name));
        let overwritten = values.keys().find(|name| self.has_values_in(name) && !is_moved(name));
        match overwritten.filter(|_| spec.keeps_history) {
            Some(name) => Err(format!("it keeps the values of an earlier column `{name}`")),
            None => Ok(values),
        }
    }
}

//! Decides what a database's DDL means for one table of the lake, which is about to be opened.
//!
//! Invariant: stored rows change in place only where a load would give them the same values.

use std::collections::BTreeMap;

use arrow::array::Array;
use arrow::datatypes::Fields;

use crate::base::error::Result;
use crate::format::types::{Columns, Type};
use crate::hudi::progress::{GoneColumn, Progress};
use crate::hudi::rewrite::ColumnValues;
use crate::hudi::schema::type_name;
use crate::hudi::table::Table;
use crate::pipeline::TablePlan;
use crate::source::SourceTable;
use crate::source::database::{Alteration, AlterationOutcome, ColumnChanges, HeldColumns, Replica};
use crate::write::Migration;

/// What a table does about DDL.
#[derive(Default)]
pub struct DdlPlan {
    /// `None` if its stored columns stay.
    pub migration: Option<Migration>,
    /// Why it must be loaded.
    pub stale: Option<String>,
    /// The dropped columns whose values it still takes from the log.
    pub dropped: Vec<String>,
}

/// A table of the lake between its source's earlier columns and its present ones.
struct AlteredTable<'a> {
    plan: &'a TablePlan,
    input: &'a SourceTable,
    earlier: Columns,
    stored: Fields,
    held: HeldColumns,
}

/// The table's lock is held.
pub fn plan_ddl(database: &dyn Replica, source: &str, plan: &TablePlan) -> Result<DdlPlan> {
    let Some(table) = Table::open_if_exists(&plan.spec.storage)? else { return Ok(DdlPlan::default()) };
    let input = &database.tables()[plan.source_table];
    let stored = table.schema()?.columns().fields().clone();
    let (_, mut progress) = Progress::load(&table)?;
    let masks = progress.lineage.unwrap_or_default().masks;
    let is_computed = |name: &str| plan.spec.columns.find(name).is_some() && !plan.transform.passes_through(name);
    let stored_names = stored.iter().map(|field| field.name());
    let planned_names = input.columns.iter().map(|(name, _)| name);
    let held = HeldColumns {
        stored: stored_names.filter(|name| !masks.contains_key(*name) && !is_computed(name)).cloned().collect(),
        planned: planned_names.filter(|name| plan.transform.passes_through(name)).cloned().collect(),
    };
    let consumer = plan.consumer(input, progress.positions.remove(source));
    let Alteration { earlier, outcome } = database.alteration(&consumer, &held)?;
    let table = AlteredTable { plan, input, earlier, stored, held };
    let changes = match outcome {
        AlterationOutcome::Nothing { kept } => return Ok(DdlPlan { dropped: kept, ..table.by_load(None) }),
        AlterationOutcome::Reload(why) => return Ok(table.by_load(Some(why))),
        AlterationOutcome::InPlace(changes) => changes,
    };
    // A conversion that has failed asks for a load.
    let may_convert = !database.is_load_requested(&consumer.name)?;
    Ok(match table.new_values(&changes, may_convert) {
        Ok(values) => {
            let gone = table.gone_columns(Some(&changes));
            let migration = Migration { values, gone, position: Some((source.to_owned(), changes.position)) };
            DdlPlan { migration: Some(migration), stale: None, dropped: changes.kept }
        }
        Err(why) => table.by_load(Some(why)),
    })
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
    fn by_load(&self, stale: Option<String>) -> DdlPlan {
        let gone = self.gone_columns(None);
        let migration = (!gone.is_empty()).then(|| Migration { gone, ..Migration::default() });
        DdlPlan { migration, stale, dropped: Vec::new() }
    }

    fn gone_columns(&self, changes: Option<&ColumnChanges>) -> BTreeMap<String, GoneColumn> {
        let mut gone = BTreeMap::new();
        for (place, (name, _)) in self.earlier.iter().enumerate() {
            let is_in_use = self.input.columns.iter().any(|(other, _)| other == name)
                || self.plan.spec.columns.find(name).is_some();
            let Some((_, field)) = self.stored.find(name).filter(|_| !is_in_use) else { continue };
            let statement = changes.map(|changes| {
                let table = self.input.full_name();
                match changes.origins.iter().position(|origin| *origin == Some(place)) {
                    Some(now) => format!("ALTER TABLE {table} RENAME COLUMN {name} TO {}", self.input.columns[now].0),
                    None => format!("ALTER TABLE {table} DROP COLUMN {name}"),
                }
            });
            gone.insert(name.clone(), GoneColumn { r#type: type_name(field.data_type()), statement });
        }
        gone
    }

    /// The columns in which stored rows get other values, or else why only a load can give them.
    fn new_values(&self, changes: &ColumnChanges, may_convert: bool) -> Result<BTreeMap<String, ColumnValues>, String> {
        let (spec, transform) = (&self.plan.spec, &self.plan.transform);
        let mut values = BTreeMap::new();
        for (place, (name, ty)) in self.input.columns.iter().enumerate() {
            let is_stored = self.stored.find(name).is_some();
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
            if [&spec.key, &spec.layout.partition_by, &spec.layout.ordering].iter().any(|names| names.contains(name)) {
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
        let overwritten = values.keys().find(|name| self.stored.find(name).is_some() && !is_moved(name));
        match overwritten.filter(|_| spec.keeps_history) {
            Some(name) => Err(format!("it keeps the values of an earlier column `{name}`")),
            None => Ok(values),
        }
    }
}

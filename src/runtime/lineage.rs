//! Compares what a table's stored rows were made of with what the pipeline now says.
//!
//! Invariant: no table goes on with another source table's rows, or with values that the pipeline now masks, unless
//! the pipeline says that it may.

use std::sync::Arc;

use arrow::compute::filter_record_batch;

use super::check::StoredTable;
use crate::base::error::{Error, Result};
use crate::hudi::input_column::{INPUT, has_input};
use crate::hudi::progress::{Lineage, Progress};
use crate::hudi::scan::{Pruning, Snapshot};
use crate::hudi::schema::RECORD_KEY;
use crate::hudi::table::Table;
use crate::pipeline::{InputPlan, TablePlan};
use crate::stage::POSITION;
use crate::table::TableWriter;
use crate::write::{Migration, TableSpec};

const OTHER_COPIES: &str = "Savepoints, the rejects table and the older files of stages may have copies";

/// Whether any stored row has a value in this column, or any of one of several inputs.
pub(super) fn has_values(table: &Arc<Table>, column: &str, input: Option<&str>) -> Result<bool> {
    let snapshot = Snapshot::new(table.clone(), None)?;
    if snapshot.schema.stored().column_with_name(column).is_none() {
        return Ok(false);
    }
    let columns = snapshot.schema.select(std::iter::once(column).chain(input.map(|_| INPUT)))?;
    for rows in snapshot.scan(columns, &Pruning::default())?.into_iter().flatten() {
        let mut rows = rows?;
        if let Some(input) = input {
            rows = filter_record_batch(&rows, &has_input(&rows, input))?;
        }
        if rows[column].null_count() < rows.num_rows() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Fails if a table whose rows outlast a load could take its columns' new types only by being emptied.
pub(super) fn check_types(plan: &TablePlan, stored: StoredTable, migration: Option<&Migration>) -> Result<()> {
    let table = stored.table;
    let mut stored = table.schema()?.columns().fields().clone();
    if let Some(migration) = migration {
        stored = migration.apply_to(&stored, &plan.spec);
    }
    let (columns, is_retyped) = plan.spec.evolved(&stored);
    if !is_retyped || !has_values(&Arc::new(table), RECORD_KEY, None)? {
        return Ok(());
    }
    let changed = stored.iter().zip(&columns).filter(|(old, new)| old != new);
    let changed: Vec<_> = changed.map(|(old, _)| format!("`{}`", old.name())).collect();
    let kept = if plan.spec.keeps_history { "keeps history" } else { "has the rows of several inputs" };
    Err(Error::Refused(format!(
        "it {kept}, which a load must not replace, and its stored values do not fit the new type of {}. \
         Cast that to its old type in `columns`, or write to a new table",
        changed.join(", ")
    )))
}

/// Fails if a script's stage would remove rows that anything else has written, which Flink's `INSERT INTO` keeps.
pub(super) fn check_script(spec: &TableSpec, table: &Table) -> Result<()> {
    if spec.script.is_none() || table.timeline.writes().next().is_none() {
        return Ok(());
    }
    let Progress { script, positions, .. } = Progress::load(table)?.1;
    if script == spec.script && positions.keys().all(|input| input == POSITION) {
        return Ok(());
    }
    Err(Error::Refused(
        "it has rows of another job or script, and this INSERT would keep it equal to its query alone. Write to a new \
         table; or to replace those rows, run the pipeline that `lakerace init` makes of the script"
            .into(),
    ))
}

/// Stores the plan's lineage. A database's table that must be loaded again for it gives its position up.
pub fn follow(plan: &TablePlan, writer: &mut TableWriter) -> Result<()> {
    let stored = writer.progress().lineage.clone();
    let lineage = plan.lineage(stored.as_ref());
    if stored.as_ref() == Some(&lineage) {
        return Ok(());
    }
    let table = writer.table().clone();
    let has_files = writer.view().latest_slices().next().is_some();
    for input in plan.inputs.iter().filter(|_| has_files) {
        let stored = stored.as_ref().and_then(|stored| stored.of_input(plan.among_several(input)));
        if stored.is_none() && plan.spec.has_several_inputs() {
            continue;
        }
        let has_new_owner = check_owner(plan, &input.lineage, stored)?;
        let must_purge = check_masks(plan, input, stored, &table)?;
        if has_new_owner || must_purge {
            writer.progress_mut().positions.remove(&input.name);
        }
        writer.progress_mut().must_purge |= must_purge;
    }
    let must_save = has_files || lineage != Lineage::default();
    writer.progress_mut().lineage = Some(lineage);
    if must_save { writer.save_progress() } else { Ok(()) }
}

fn can_replace_rows(plan: &TablePlan) -> bool {
    plan.spec.is_reloadable && !plan.spec.outlasts_loads()
}

/// Says whether the table must be loaded again, because the pipeline has given it to another table of its source.
fn check_owner(plan: &TablePlan, lineage: &Lineage, stored: Option<&Lineage>) -> Result<bool> {
    let owners = stored.and_then(|stored| stored.owner.as_ref()).zip(lineage.owner.as_ref());
    let Some((old, new)) = owners.filter(|(old, new)| old != new && old.source == new.source) else { return Ok(false) };
    let (name, old, new) = (&plan.spec.name, old.full_name(), new.full_name());
    if plan.spec.keeps_history {
        return Err(Error::Refused(format!(
            "it keeps the history of {old}, and the pipeline now feeds it from {new}; write that to a new table"
        )));
    }
    if plan.spec.is_reloadable {
        log::warn!("{name}: it will be loaded again, because it is now fed from {new}, and was from {old}");
    } else {
        log::warn!("{name}: it keeps its rows of {old}, and from its position on takes those of {new}");
    }
    Ok(plan.spec.is_reloadable)
}

/// Says whether the table must be loaded again and purged, because its rows have values that are now masked.
fn check_masks(plan: &TablePlan, input: &InputPlan, stored: Option<&Lineage>, table: &Arc<Table>) -> Result<bool> {
    let (name, mut must_purge) = (&plan.spec.name, false);
    for (column, checksum) in &input.lineage.masks {
        let stored_checksum = stored.and_then(|stored| stored.masks.get(column));
        let is_accepted = stored_checksum == Some(checksum) || plan.keep_unmasked.contains(column);
        if is_accepted || !has_values(table, column, plan.among_several(input))? {
            continue;
        }
        let is_dropped = plan.spec.columns.find(column).is_none();
        // A folder's name would keep the value.
        let can_reload = can_replace_rows(plan) && !plan.spec.layout.partition_by.contains(column);
        if stored.is_none() && !is_dropped {
            log::warn!(
                "{name}: it does not record how its stored values of `{column}` were computed, and keeps them. If \
                 that expression is new, write to a new table"
            );
        } else if can_reload {
            log::warn!(
                "{name}: it will be loaded again and its older files purged, because `columns` now masks or drops \
                 `{column}`. {OTHER_COPIES}"
            );
            must_purge = true;
        } else {
            let change = if stored_checksum.is_some() { "has another mask for" } else { "now masks or drops" };
            return Err(Error::Refused(format!(
                "`columns` {change} `{column}`, and its stored rows still have their earlier values there. Write to a \
                 new table, or remove those rows with `lakerace delete --purge`, or accept them with \
                 `keep_unmasked: [{column}]`. {OTHER_COPIES}"
            )));
        }
    }
    Ok(must_purge)
}

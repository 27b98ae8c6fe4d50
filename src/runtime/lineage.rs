//! Compares what a table's stored rows were made of with what the pipeline now says.
//!
//! Invariant: no table goes on with another source table's rows, or with values that the pipeline now masks, unless
//! the pipeline says that it may.

use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::hudi::progress::Lineage;
use crate::hudi::scan::{Pruning, Snapshot};
use crate::hudi::schema::{RECORD_KEY, evolve_or_replace};
use crate::hudi::table::Table;
use crate::pipeline::TablePlan;
use crate::table::TableWriter;
use crate::write::Migration;

const OTHER_COPIES: &str = "Savepoints, the rejects table and the older files of stages may have copies";

/// Whether any stored row has a value in this column.
fn has_values(table: &Arc<Table>, column: &str) -> Result<bool> {
    let snapshot = Snapshot::new(table.clone(), None)?;
    if snapshot.schema.stored().column_with_name(column).is_none() {
        return Ok(false);
    }
    for rows in snapshot.scan(snapshot.schema.select([column])?, &Pruning::default())?.into_iter().flatten() {
        let rows = rows?;
        if rows[column].null_count() < rows.num_rows() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Fails if a table that keeps history could take its columns' new types only by being emptied.
pub fn check_types(plan: &TablePlan, migration: Option<&Migration>) -> Result<()> {
    let Some(table) = Table::open_if_exists(&plan.spec.storage)? else { return Ok(()) };
    let mut stored = table.schema()?.columns().fields().clone();
    if let Some(migration) = migration {
        stored = migration.apply_to(&stored, &plan.spec);
    }
    let (columns, is_retyped) = evolve_or_replace(&stored, &plan.spec.columns);
    if !is_retyped || !has_values(&Arc::new(table), RECORD_KEY)? {
        return Ok(());
    }
    let changed = stored.iter().zip(&columns).filter(|(old, new)| old != new);
    let changed: Vec<_> = changed.map(|(old, _)| format!("`{}`", old.name())).collect();
    Err(Error::Refused(format!(
        "it keeps history, which a load must not replace, and its stored values do not fit the new type of {}. \
         Cast that to its old type in `columns`, or write to a new table",
        changed.join(", ")
    )))
}

/// Stores the plan's lineage. A database's table that must be loaded again for it gives its position up.
pub fn follow(plan: &TablePlan, source: &str, writer: &mut TableWriter) -> Result<()> {
    let stored = writer.progress().lineage.clone();
    if stored.as_ref() == Some(&plan.lineage) {
        return Ok(());
    }
    let table = writer.table().clone();
    let has_files = writer.view().latest_slices().next().is_some();
    if has_files {
        let has_new_owner = check_owner(plan, stored.as_ref())?;
        let must_purge = check_masks(plan, stored.as_ref(), &table)?;
        if has_new_owner || must_purge {
            writer.progress_mut().positions.remove(source);
        }
        writer.progress_mut().must_purge |= must_purge;
    }
    writer.progress_mut().lineage = Some(plan.lineage.clone());
    if has_files || plan.lineage != Lineage::default() { writer.save_progress() } else { Ok(()) }
}

fn can_replace_rows(plan: &TablePlan) -> bool {
    plan.spec.is_reloadable && !plan.spec.keeps_history
}

/// Says whether the table must be loaded again, because the pipeline has given it to another table of its source.
fn check_owner(plan: &TablePlan, stored: Option<&Lineage>) -> Result<bool> {
    let owners = stored.and_then(|stored| stored.owner.as_ref()).zip(plan.lineage.owner.as_ref());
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
fn check_masks(plan: &TablePlan, stored: Option<&Lineage>, table: &Arc<Table>) -> Result<bool> {
    let (name, mut must_purge) = (&plan.spec.name, false);
    for (column, checksum) in &plan.lineage.masks {
        let stored_checksum = stored.and_then(|stored| stored.masks.get(column));
        if stored_checksum == Some(checksum) || plan.keep_unmasked.contains(column) || !has_values(table, column)? {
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

//! Checks a plan against its servers and its tables before anything is written.

use crate::base::error::{Error, ErrorKind, Result};
use crate::hudi::progress::Progress;
use crate::hudi::table::Table;
use crate::pipeline::{Plan, SourceInput, SourcePlan, TablePlan};
use crate::source::Consumer;
use crate::source::database::Replica;
use crate::write;

/// How often a source is planned again because DDL comes between its plan and its check.
const MAX_RENEWALS: usize = 20;

/// Fails unless every source can be read, and the plan fits every table that exists.
pub fn check(plan: &mut Plan, once: bool) -> Result<()> {
    for source in &mut plan.sources {
        let mut renewals = 0;
        while let Err(error) = check_source(source, once) {
            if error.kind() != ErrorKind::Changed || renewals == MAX_RENEWALS {
                return Err(error.in_source(&source.name));
            }
            *source = source.renewal().plan()?;
            renewals += 1;
        }
    }
    plan.specs().try_for_each(|spec| write::check(spec).map(drop))
}

/// Fails if a source cannot be read, or if no table can start. Any other table stops alone when it is opened.
pub(super) fn check_start(plan: &mut Plan, once: bool) -> Result<()> {
    let mut can_any_start = !plan.followed.is_empty();
    for source in &plan.sources {
        if let Err(error) = check_server(source, once) {
            return Err(check_source(source, once).err().unwrap_or(error).in_source(&source.name));
        }
        can_any_start = can_any_start || source.tables.iter().any(|table| check_table(source, table).is_ok());
    }
    let has_tables = plan.sources.iter().any(|source| !source.tables.is_empty());
    // That names all that is missing at once.
    if can_any_start || !has_tables { Ok(()) } else { check(plan, once) }
}

/// Fails unless a source can be read at all.
pub(super) fn check_server(source: &SourcePlan, once: bool) -> Result<()> {
    match &source.input {
        Some(SourceInput::Records(records)) => records.check(once),
        Some(SourceInput::Database(database)) => database.check(&[]),
        None => Ok(()),
    }
}

fn check_source(source: &SourcePlan, once: bool) -> Result<()> {
    let Some(SourceInput::Database(database)) = &source.input else { return check_server(source, once) };
    let consumers = source.tables.iter().map(|table| consumer(&**database, &source.name, table));
    database.check(&consumers.collect::<Result<Vec<_>, Error>>()?)
}

fn check_table(source: &SourcePlan, table: &TablePlan) -> Result<()> {
    if let Some(SourceInput::Database(database)) = &source.input {
        let consumer = consumer(&**database, &source.name, table)?;
        database.admit(&consumer)?;
        if !database.is_load_requested(&consumer.name)? {
            database.check_retained(&consumer)?;
        }
    }
    write::check(&table.spec).map(drop)
}

/// A table as it is stored now.
pub(super) fn consumer(database: &dyn Replica, source: &str, table: &TablePlan) -> Result<Consumer> {
    let position = match Table::open_if_exists(&table.spec.storage)? {
        Some(stored) => Progress::load(&stored)?.1.positions.remove(source),
        None => None,
    };
    Ok(table.consumer(&database.tables()[table.source_table], position))
}

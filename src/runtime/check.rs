//! Checks a plan against its servers and its tables before anything is written.

use crate::base::error::{Error, ErrorKind, Result};
use crate::hudi::config::TableType;
use crate::hudi::progress::Progress;
use crate::hudi::table::Table;
use crate::pipeline::{InputPlan, Plan, PlannedSource, SourceInput, SourcePlan, TablePlan};
use crate::publish::catalog::Catalog;
use crate::source::Consumer;
use crate::storage::Storage;
use crate::write::{self, TableSpec};

/// How often a source is planned again because DDL comes between its plan and its check.
const MAX_RENEWALS: usize = 20;

/// Fails unless every source can be read, and the plan fits every table that exists.
pub fn check(plan: &mut Plan, once: bool) -> Result<()> {
    for source in &mut plan.sources {
        let mut renewals = 0;
        while let Err(error) = check_source(source, once) {
            if error.kind() != ErrorKind::Changed || renewals == MAX_RENEWALS {
                return Err(error);
            }
            *source = source.renewal().plan()?;
            renewals += 1;
        }
    }
    plan.specs().try_for_each(|spec| write::check(spec).map(drop))
}

/// Fails unless every catalog answers, lets entries be kept, and has the name of each table free for it.
pub fn check_catalogs(plan: &Plan) -> Result<()> {
    for target in &plan.targets.0 {
        let Some(options) = &target.catalog else { continue };
        let check = || {
            let mut catalog = Catalog::connect(options)?;
            catalog.check_grants()?;
            plan.specs().filter(|spec| target.takes(&spec.name)).try_for_each(|spec| {
                let has_logs = spec.layout.table_type == TableType::MergeOnRead;
                catalog.check_name(target.format, &spec.name, &spec.storage, has_logs)
            })
        };
        check().map_err(|error| error.within(format_args!("publishing to {}", target.name)))?;
    }
    Ok(())
}

/// Fails if a source cannot be read, or if no table can start. Any other table stops alone when it is opened.
pub(super) fn check_start(plan: &mut Plan, once: bool) -> Result<()> {
    plan.specs().try_for_each(|spec| check_can_end(spec, once))?;
    let mut can_any_start = !plan.followed.is_empty();
    for source in &plan.sources {
        if let Err(error) = source.sources.iter().try_for_each(|one| check_server(one, once)) {
            return Err(check_source(source, once).err().unwrap_or(error));
        }
        can_any_start = can_any_start || source.tables.iter().any(|table| check_table(source, table).is_ok());
    }
    let has_tables = plan.sources.iter().any(|source| !source.tables.is_empty());
    // That names all that is missing at once.
    if can_any_start || !has_tables { Ok(()) } else { check(plan, once) }
}

/// Fails for a table that commits only when its source ends, in a job whose sources do not.
pub(super) fn check_can_end(spec: &TableSpec, once: bool) -> Result<()> {
    if once || !spec.overwrites() {
        return Ok(());
    }
    let name = &spec.name;
    Err(Error::Usage(format!("the table {name} has `operation: insert_overwrite`, so run the pipeline with --once")))
}

/// Fails unless a source can be read at all.
pub(super) fn check_server(source: &PlannedSource, once: bool) -> Result<()> {
    let checked = match &source.input {
        Some(SourceInput::Records(records)) => records.check(once),
        Some(SourceInput::Database(database)) => database.check(&[]),
        None => Ok(()),
    };
    checked.map_err(|error| error.in_source(&source.name))
}

fn check_source(plan: &SourcePlan, once: bool) -> Result<()> {
    for (place, source) in plan.sources.iter().enumerate() {
        let Some(database) = source.database() else {
            check_server(source, once)?;
            continue;
        };
        let mut consumers = Vec::new();
        for table in &plan.tables {
            let stored = StoredTable::open(&table.spec.storage).map_err(|error| error.in_source(&source.name))?;
            let inputs = table.inputs.iter().filter(|input| input.source == place);
            consumers.extend(inputs.map(|input| StoredTable::consumer(stored.as_ref(), table, input)));
        }
        database.check(&consumers).map_err(|error| error.in_source(&source.name))?;
    }
    Ok(())
}

fn check_table(plan: &SourcePlan, table: &TablePlan) -> Result<()> {
    let stored = StoredTable::open(&table.spec.storage)?;
    for input in &table.inputs {
        let Some(database) = plan.sources[input.source].database() else { continue };
        let consumer = StoredTable::consumer(stored.as_ref(), table, input);
        database.admit(&consumer)?;
        if !database.is_load_requested(&consumer.name)? {
            database.check_retained(&consumer)?;
        }
    }
    write::check_against(&table.spec, stored.as_ref().map(|stored| &stored.table)).map(drop)
}

/// A table as it is stored now.
pub(super) struct StoredTable {
    pub table: Table,
    pub progress: Progress,
}

impl StoredTable {
    /// `None` if there is no table yet.
    pub fn open(storage: &Storage) -> Result<Option<Self>> {
        Table::open_if_exists(storage)?.map(Self::of).transpose()
    }

    /// Reads its progress.
    pub fn of(table: Table) -> Result<Self> {
        Ok(Self { progress: Progress::load(&table)?.1, table })
    }

    /// One input, at the position that is stored.
    pub fn consumer(stored: Option<&Self>, plan: &TablePlan, input: &InputPlan) -> Consumer {
        plan.consumer(input, stored.and_then(|stored| stored.progress.position(&input.name)))
    }
}

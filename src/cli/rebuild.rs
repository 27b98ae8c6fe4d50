//! `rebuild`.

use super::arguments::PipelineArguments;
use super::run::{execute, load};
use super::signals::stop_flag;
use crate::base::error::{Error, Result};
use crate::hudi::table::Table;
use crate::pipeline::{Environment, Plan};
use crate::runtime::Job;
use crate::runtime::verify::{is_running, wait_for_job};
use crate::table::RebuildFolder;
use crate::write::rebuild::layout_difference;
use crate::write::{self, TableSpec};

/// Runs `rebuild`: asks for the tables in the pipeline's layout, and waits for the running job or else runs one.
pub fn rebuild(pipeline: &PipelineArguments, names: &[String]) -> Result<()> {
    let environment = Environment { connects: true, stop: stop_flag()?, ..Environment::default() };
    let plan = load(pipeline, None, &environment)?;
    let mut specs = Vec::new();
    for name in names {
        let unknown = || Error::Usage(format!("the pipeline has no table {name} whose columns are known"));
        let spec = plan.specs().find(|spec| spec.name == *name).ok_or_else(unknown)?;
        if differs(spec)? {
            specs.push(spec.clone());
        } else {
            log::info!("{name}: it has the pipeline's key, partitioning, type and index, so there is nothing to do");
        }
    }
    if specs.is_empty() {
        return Ok(());
    }
    for spec in &specs {
        RebuildFolder::of(&spec.storage)?.ask_for(&spec.layout)?;
    }
    let mut outcome = carry_out(plan, &specs, &environment);
    for TableSpec { storage, .. } in &specs {
        RebuildFolder::of(storage)?.withdraw()?;
    }
    for spec in &specs {
        if differs(spec)? {
            let why = format!("{} has not been built anew; the job's log says why", spec.name);
            outcome = outcome.and(Err(Error::Refused(why)));
        } else {
            log::info!("built anew: {}", spec.name);
        }
    }
    outcome
}

fn carry_out(mut plan: Plan, specs: &[TableSpec], environment: &Environment) -> Result<()> {
    if !is_running(&plan)? {
        // A stage runs only with the sources of its inputs.
        if !specs.iter().any(|spec| spec.is_stage) {
            (plan.stages, plan.followed) = (Vec::new(), Vec::new());
            plan.sources.retain(|source| source.specs().any(|own| specs.iter().any(|spec| spec.name == own.name)));
        }
        return execute(&Job::new(true, environment.stop.clone()), plan, environment, Job::run);
    }
    // The job applies an edit only as a whole.
    plan.specs().try_for_each(|spec| write::check(spec).map(drop))?;
    log::info!("waiting for the running job, which must have been told of the edit by SIGHUP or `--watch`");
    for spec in specs {
        let is_requested = || Ok(differs(spec)? && RebuildFolder::of(&spec.storage)?.request()?.is_some());
        wait_for_job(&spec.storage, &environment.stop, is_requested)?;
    }
    Ok(())
}

/// Whether the table has yet to get the pipeline's layout.
fn differs(spec: &TableSpec) -> Result<bool> {
    match Table::open_if_exists(&spec.storage)? {
        Some(table) if !table.config.is_ours() => {
            Err(table.refusal("is another engine's; adopt it in its own layout first"))
        }
        Some(table) => Ok(layout_difference(spec, &table, &table.schema()?).is_some()),
        None => Ok(RebuildFolder::of(&spec.storage)?.has_table),
    }
}

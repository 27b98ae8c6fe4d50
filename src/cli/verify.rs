//! `verify`.

use std::io::Write;

use super::arguments::Pipeline;
use super::run::{execute, load};
use super::terminal::stop_flag;
use crate::error::{Error, Result};
use crate::pipeline::{Environment, Input, Plan};
use crate::runtime::verify::{Comparison, Verifier};
use crate::write::Operation;

pub fn verify(pipeline: &Pipeline, only: Option<&str>, repair: bool) -> Result<()> {
    let environment = Environment { connects: true, stop: stop_flag()?, ..Environment::default() };
    let load_plan = || {
        let mut plan = load(pipeline, None, &environment)?;
        let is_wanted = |name: &str| only.is_none_or(|only| only == name);
        plan.sources.retain(|source| {
            matches!(source.input, Some(Input::Database(_)))
                && source.tables.iter().any(|table| is_wanted(&table.spec.name))
        });
        let named = only.map_or(String::new(), |name| format!(" named {name}"));
        match plan.sources.is_empty() {
            true => Err(Error::Usage(format!("the pipeline has no table{named} that a database feeds"))),
            false => Ok(plan),
        }
    };
    let plan = load_plan()?;
    let mut is_running = false;
    for verifier in verifiers(&plan, None, &environment) {
        is_running |= verifier.is_held()?;
    }
    // Otherwise every table that has changed since the last run would be loaded again.
    if repair
        && !is_running
        && let Err(error) = execute(load_plan()?, true, &environment)
    {
        log::warn!("the tables could not be brought up to date first: {error}");
    }

    let mut faulty = Vec::new();
    for verifier in verifiers(&plan, only, &environment) {
        let (is_sound, finding) = examine(&verifier)?;
        writeln!(std::io::stdout(), "{}: {finding}", verifier.table.spec.name)
            .map_err(|error| Error::storage("write", "stdout", error))?;
        faulty.extend((!is_sound).then_some(verifier));
    }
    let names = faulty.iter().map(|verifier| &*verifier.table.spec.name).collect::<Vec<_>>().join(", ");
    match (faulty.is_empty(), repair) {
        (true, _) => return Ok(()),
        (false, false) => {
            return Err(Error::Refused(format!("not equal to the database: {names}; --repair loads them again")));
        }
        (false, true) => {
            faulty.iter().try_for_each(|verifier| verifier.database.request_load(&verifier.table.spec.name))?
        }
    }
    if !is_running {
        execute(load_plan()?, true, &environment)?;
    }
    for verifier in &faulty {
        if !verifier.wait_for_load()? {
            return Err(Error::Refused(format!(
                "the running job has not loaded {}; its log says why",
                verifier.table.spec.name
            )));
        }
    }
    log::info!("loaded again: {names}");
    Ok(())
}

fn verifiers<'a>(plan: &'a Plan, only: Option<&'a str>, environment: &'a Environment) -> Vec<Verifier<'a>> {
    let mut verifiers = Vec::new();
    for source in &plan.sources {
        let Some(Input::Database(database)) = &source.input else { continue };
        let tables = source.tables.iter().filter(|table| only.is_none_or(|only| only == table.spec.name));
        verifiers.extend(tables.map(|table| Verifier {
            database: &**database,
            source: &source.name,
            interval: plan.checkpointing.interval,
            stop: &environment.stop,
            table,
        }));
    }
    verifiers
}

/// Whether the table can stay as it is, and what was found.
fn examine(verifier: &Verifier) -> Result<(bool, String)> {
    match verifier.check_retained() {
        Err(Error::Refused(why) | Error::Input(why)) => return Ok((false, why)),
        other => other?,
    }
    if verifier.table.spec.operation != Operation::Upsert && !verifier.table.is_keyless {
        return Ok((true, "not compared, because it keeps every version of a row".into()));
    }
    let Some(comparison) = verifier.compare()? else { return Ok((false, "not loaded in its present columns".into())) };
    let Comparison { rows, missing, extra, different, changing, ref examples, was_current } = comparison;
    let mut finding = match comparison.is_equal() {
        true => format!("equal, {rows} rows"),
        false => {
            format!("differs: of {rows} rows, {missing} are missing and {different} different, and it has {extra} more")
        }
    };
    if !examples.is_empty() {
        finding += &format!("; for example the keys {examples:?}");
    }
    if changing > 0 {
        finding += &format!("; {changing} changed meanwhile and were not compared");
    }
    if !was_current && !comparison.is_equal() {
        finding += "; no job has brought it up to date, so recent changes count";
    }
    Ok((comparison.is_equal(), finding))
}

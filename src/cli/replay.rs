//! `replay`.

use super::arguments::PipelineArguments;
use super::run::{load, run_once};
use super::signals::stop_flag;
use crate::base::error::{Error, Result};
use crate::pipeline::{Environment, Plan, SourcePlan};
use crate::runtime::replay::Replay;
use crate::runtime::verify::is_running;

/// Runs `replay`: tries the rejected records of every source again, or of `only` one.
pub fn replay(pipeline: &PipelineArguments, only: Option<&str>) -> Result<()> {
    let environment = Environment { connects: true, stop: stop_flag()?, ..Environment::default() };
    let is_named = |name: &str| only.is_none_or(|only| only == name);
    let is_wanted =
        |plan: &SourcePlan| plan.rejects.is_some() && plan.sources.iter().any(|source| is_named(&source.name));
    let load_plan = |environment: &Environment| -> Result<Plan> {
        let mut plan = load(pipeline, None, environment)?;
        // A stage runs only with the sources of its inputs.
        if plan.stages.is_empty() {
            plan.sources.retain(is_wanted);
        }
        Ok(plan)
    };
    let plan = load_plan(&environment)?;
    if !plan.sources.iter().any(is_wanted) {
        let named = only.map_or(String::new(), |name| format!(" named {name}"));
        return Err(Error::Usage(format!("the pipeline has no source{named} with `on_error: dead_letter`")));
    }
    if is_running(&plan)? {
        return Err(Error::Refused("a job holds the tables that a replay writes to; stop it first".into()));
    }
    // A table that has yet to reach a record would get it twice.
    run_once(plan, &environment, "replay")?;

    let mut replays = Vec::new();
    for plan in &load_plan(&environment)?.sources {
        let Some(rejects) = &plan.rejects else { continue };
        for place in (0..plan.sources.len()).filter(|place| is_named(&plan.sources[*place].name)) {
            replays.push(Replay::prepare(plan, place, rejects, &environment.stop)?);
        }
    }
    let replaying = Environment { substitute: Some(Replay::substitute(&replays)), ..environment.clone() };
    run_once(load_plan(&replaying)?, &environment, "replay")?;
    replays.into_iter().try_for_each(Replay::finish)
}

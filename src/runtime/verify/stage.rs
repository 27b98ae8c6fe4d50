//! Compares a stage's table with its query, over the input commits that the table records.

use std::sync::Arc;
use std::time::Duration;

use super::{Comparison, pause};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::WorkerPool;
use crate::hudi::changes::latest_cursor;
use crate::hudi::progress::Progress;
use crate::hudi::table::Table;
use crate::pipeline::{Plan, StageInput, StagePlan};
use crate::sql::{QueryInput, View, ViewOutput};
use crate::stage::{
    Engine, Horizon, InputReader, POSITION, Pass, StagePosition, TableSnapshot, foreign_snapshot, shape,
};
use crate::state::RunStore;
use crate::write;

/// The error is what else was found.
pub fn compare(plan: &Plan, stage: &StagePlan, stop: &Flag) -> Result<Result<Comparison, String>> {
    let not_computed = || Ok(Err("not computed in its present columns".to_owned()));
    let Some(planned) = &stage.planned else { return not_computed() };
    // Before the inputs, which then have every commit that it records.
    let Some(context) = write::preview(&planned.spec)?.filter(|context| !context.is_retyped) else {
        return not_computed();
    };
    let Some(position) = Progress::load(&context.table)?.1.positions.remove(POSITION) else { return not_computed() };
    let (position, mut inputs, mut until) = (StagePosition::parse(&position)?, Vec::new(), Vec::new());
    for origin in &stage.inputs {
        let Some(snapshot) = latest(plan, origin)? else { return not_computed() };
        let input = reader(plan, origin, snapshot)?;
        match input.cursor_in(&position)? {
            Some(cursor) => until.push(cursor),
            None => return Ok(Err(format!("not computed from any commit that {} has", origin.name()))),
        }
        inputs.push(input);
    }
    let program = stage.plan(&inputs.iter().map(InputReader::input).collect::<Vec<_>>())?.program;
    let (pool, budget) = (WorkerPool::new(plan.workers), plan.budget());
    let view = View::start(&program, &shape(&context)?, (&pool, &budget), RunStore::temporary(&budget.state), None)?;
    let mut engine = Engine::View(view.into());
    let mut compute = || {
        let filter = Horizon::new(&program, &inputs, &until)?.filter(&program);
        let mut pass = Pass::whole(&program, &inputs, &until, Some(&context), true, filter)?;
        let mut examples = Vec::new();
        loop {
            pause(stop, Duration::ZERO)?;
            match pass.next(&mut engine)? {
                ViewOutput::Changes(changes)
                    if examples.len() < Comparison::EXAMPLES && !context.spec.key.is_empty() =>
                {
                    let keys = context.generator.keys(&changes.rows, &mut Vec::new())?;
                    examples
                        .extend(keys.iter().flatten().map(str::to_owned).take(Comparison::EXAMPLES - examples.len()));
                }
                ViewOutput::Done(difference) => return Ok((difference, examples)),
                _ => {}
            }
        }
    };
    Ok(match compute() {
        Ok((difference, examples)) => Ok(Comparison {
            rows: difference.rows,
            missing: difference.added,
            extra: difference.removed,
            different: difference.replaced,
            changing: 0,
            was_current: true,
            examples,
        }),
        Err(Error::Changed(why) | Error::Input(why)) => Err(why),
        Err(error) => return Err(error),
    })
}

/// Whether the stage has results that it can no longer compute, because their input has expired.
pub fn has_frozen_rows(plan: &Plan, stage: &StagePlan) -> Result<bool> {
    let (mut inputs, mut cursors) = (Vec::new(), Vec::new());
    for origin in &stage.inputs {
        let Some(snapshot) = latest(plan, origin)? else { return Ok(false) };
        cursors.push(latest_cursor(&snapshot.table));
        inputs.push(reader(plan, origin, snapshot)?);
    }
    let program = stage.plan(&inputs.iter().map(InputReader::input).collect::<Vec<_>>())?.program;
    Ok(Horizon::new(&program, &inputs, &cursors)?.has_frozen_rows())
}

fn reader(plan: &Plan, origin: &StageInput, snapshot: TableSnapshot) -> Result<InputReader> {
    let filled = plan.specs().find(|spec| spec.name == origin.name()).and_then(QueryInput::filled_columns);
    InputReader::new(origin.clone(), snapshot, filled.cloned())
}

fn latest(plan: &Plan, origin: &StageInput) -> Result<Option<TableSnapshot>> {
    if let Some(followed) = plan.followed.iter().find(|followed| followed.origin == *origin) {
        return foreign_snapshot(followed).map(Some);
    }
    let Some(spec) = plan.specs().find(|spec| spec.name == origin.name()) else { return Ok(None) };
    Ok(Table::open_if_exists(&spec.storage)?
        .map(|table| TableSnapshot { table: Arc::new(table), is_append_only: spec.is_append_only() }))
}

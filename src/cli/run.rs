//! `run` and `validate`.

use std::sync::Arc;

use super::arguments::{PipelineArguments, RunArguments};
use super::logging::without_secrets;
use super::progress;
use super::signals::{hangups, stop_flag};
use crate::base::error::{Error, Result};
use crate::monitor::{Monitor, Server};
use crate::pipeline::{self, Environment, Overrides, Plan, StageInput};
use crate::runtime::verify::is_running;
use crate::runtime::{self, Job, Reloader};
use crate::sql::Program;
use crate::status::Summary;
use crate::write::TableSpec;

/// Plans the pipeline file, with the overrides of the command line.
pub fn load(pipeline: &PipelineArguments, workers: Option<usize>, environment: &Environment) -> Result<Plan> {
    let overrides = Overrides { config: pipeline.config.clone(), settings: pipeline.set.clone(), workers };
    pipeline::load(&pipeline.file, &overrides, environment)
}

/// Runs `run`: starts the job, and the dashboard if it is asked for, and returns when the job ends.
pub fn run(
    RunArguments { pipeline, once, watch, standby, workers, http, hosts, process }: RunArguments,
    shows_progress: bool,
) -> Result<()> {
    let environment = Environment { connects: true, is_job: true, stop: stop_flag()?, ..Environment::default() };
    let mut job = Job::new(once, environment.stop.clone());
    if !once {
        job.reloader = Some(reloader(pipeline.clone(), workers, environment.clone(), watch)?);
    }
    let monitor = Monitor::new(job.status.clone(), job.stop.clone());
    let server = http.map(|address| Server::start(&address, monitor.clone())).transpose()?;
    if let Some(server) = &server {
        log::info!("the dashboard is at http://{}/", server.address);
    }
    let attempt = || {
        let plan = load(&pipeline, workers, &environment)?;
        let membership = process.map(|process| plan.membership(hosts.clone(), process, once)).transpose()?;
        execute(&job, plan, &environment, |job, plan| {
            let work = || match &membership {
                Some(membership) => job.run_in_cluster(plan, membership),
                None => job.run(plan),
            };
            if shows_progress { progress::beside(&monitor, work) } else { work() }
        })
    };
    let outcome = match standby {
        // Until it has the tables, it must change nothing on a server.
        true => load(&pipeline, workers, &Environment { is_job: false, ..environment.clone() })
            .and_then(|plan| take_over(&job, &plan, attempt)),
        false => attempt(),
    };
    if let Some(server) = server {
        server.close(outcome.as_ref().err().map(|error| without_secrets(&error.to_string()).to_string()));
    }
    outcome
}

/// Makes its `attempt` once no other job holds the tables of the plan.
fn take_over(job: &Job, plan: &Plan, attempt: impl Fn() -> Result<()>) -> Result<()> {
    while job.stand_by(plan)? {
        match attempt() {
            // Another standby was quicker.
            Err(_) if !job.status.has_begun.is_raised() && is_running(plan)? => {}
            outcome => return outcome,
        }
    }
    Ok(())
}

fn reloader(
    pipeline: PipelineArguments,
    workers: Option<usize>,
    environment: Environment,
    watch: bool,
) -> Result<Reloader> {
    let files = std::iter::once(&pipeline.file).chain(&pipeline.config);
    let watched = files.filter(|_| watch).cloned().collect();
    let load = move |stores| load(&pipeline, workers, &Environment { stores: Some(stores), ..environment.clone() });
    Ok(Reloader::new(hangups()?, watched, Arc::new(load)))
}

/// Runs a plan to the end of its sources, as one step of a command. `what` names that command's work.
pub fn run_once(plan: Plan, environment: &Environment, what: &str) -> Result<()> {
    execute(&Job::new(true, environment.stop.clone()), plan, environment, Job::run)?;
    match environment.stop.is_raised() {
        true => Err(Error::Refused(format!("the {what} was stopped; run it again"))),
        false => Ok(()),
    }
}

/// Does `work` between an opening line and the closing summary.
pub fn execute(
    job: &Job,
    plan: Plan,
    environment: &Environment,
    work: impl FnOnce(&Job, Plan) -> Result<()>,
) -> Result<()> {
    let name = plan.name.clone();
    log::info!("{name}: starting with {} workers and {} MiB", plan.workers, plan.memory >> 20);
    let outcome = work(job, plan);
    if job.status.has_begun.is_raised() {
        let (tables, seconds) = (job.status.summaries(), job.status.started.elapsed().as_secs_f64());
        let rows_in: u64 = tables.iter().map(|table| table.rows_in).sum();
        let rate = rows_in as f64 / seconds;
        log::info!(event = "end", seconds, rows_in; "{name}: ended after {seconds:.1} s and {rows_in} rows, {rate:.0} a second");
        tables.iter().for_each(summarize);
    }
    environment.tally.counts().iter().for_each(|(what, count)| log::warn!("{what}: {count}"));
    outcome
}

fn summarize(&Summary { ref name, ref root, commits, counts, stale, rejected, .. }: &Summary) {
    let dropped = [(stale, "stale"), (rejected, "rejected")].into_iter().filter(|(rows, _)| *rows > 0);
    let dropped: String = dropped.map(|(rows, why)| format!(", {rows} {why}")).collect();
    log::info!(
        event = "summary", table = &**name, location = &**root, commits, inserts = counts.inserts,
        updates = counts.updates, deletes = counts.deletes, stale, rejected;
        "  {name}: {counts} in {commits} commits{dropped}, at {root}"
    );
}

/// Runs `validate`: plans the pipeline and describes its tables. It writes nothing to them.
pub fn validate(pipeline: &PipelineArguments, connect: bool) -> Result<()> {
    let mut plan = load(pipeline, None, &Environment { connects: connect, ..Environment::default() })?;
    if connect {
        runtime::check(&mut plan, false)?;
        runtime::check_catalogs(&plan)?;
    }
    if let Some((table, why)) = plan.sources.iter().flat_map(|source| &source.misfits).next() {
        return Err(Error::Refused(format!("the table {table} would stop: {why}")));
    }
    for source in &plan.sources {
        for unconnected in source.sources.iter().filter(|one| one.input.is_none()) {
            log::info!("{}: only its server knows its tables, so these are checked with --connect", unconnected.name);
        }
        source.specs().for_each(|spec| describe(&source.name, spec));
    }
    for stage in &plan.stages {
        let inputs = stage.inputs.iter().map(StageInput::name).collect::<Vec<_>>().join(", ");
        stage.specs().for_each(|spec| describe(&inputs, spec));
        match stage.planned.as_ref().map(|planned| &planned.program) {
            Some(program) => describe_time(&stage.name, program),
            None => log::info!(
                "{}: the columns of its inputs are not all known yet, so only its syntax and its functions are checked",
                stage.name
            ),
        }
    }
    log::info!("{}: the pipeline is valid", plan.name);
    Ok(())
}

fn describe(origin: &str, spec: &TableSpec) {
    let (columns, root) = (spec.columns.len(), spec.storage.root());
    let key = if spec.is_stage { format!(", key [{}]", spec.key.join(", ")) } else { String::new() };
    log::info!("{origin} -> {} ({}, {columns} columns{key}) at {root}", spec.name, spec.layout.table_type);
}

/// Tells what `event_time` does for a stage that reads a table with it.
fn describe_time(stage: &str, program: &Program) {
    let has_event_time = program.inputs.iter().flat_map(|input| &input.time).any(|time| time.lateness.is_some());
    match program.time.as_ref().filter(|time| time.can_forget) {
        Some(time) => log::info!("{stage}: its state is bounded by the event time in `{}`", time.name),
        None if has_event_time => log::info!("{stage}: `event_time` does not bound its state"),
        None => {}
    }
}

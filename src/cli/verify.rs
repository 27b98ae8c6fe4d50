//! `verify`.

use super::arguments::PipelineArguments;
use super::print;
use super::run::{execute, load};
use super::signals::stop_flag;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::pipeline::{Environment, Plan, StagePlan};
use crate::runtime::Job;
use crate::runtime::verify::{self, Comparison, Verifier, is_running, wait_for_job};
use crate::stage::repair;
use crate::storage::Storage;

/// A table that has something to be compared with.
enum Subject<'a> {
    Replica(Verifier<'a>),
    Stage(&'a Plan, &'a StagePlan),
}

/// Runs `verify`: compares each table, or `only` one, with its database or query, and prints what it finds.
pub fn verify(pipeline: &PipelineArguments, only: Option<&str>, repair: bool) -> Result<()> {
    let environment = Environment { connects: true, stop: stop_flag()?, ..Environment::default() };
    let (stop, is_wanted) = (&environment.stop, |name: &str| only.is_none_or(|only| only == name));
    let load_plan = || {
        let mut plan = load(pipeline, None, &environment)?;
        // A stage runs only with the sources of its inputs.
        if !plan.stages.iter().any(|stage| is_wanted(&stage.name)) {
            (plan.stages, plan.followed) = (Vec::new(), Vec::new());
            plan.sources.retain(|source| {
                source.sources.iter().any(|one| one.database().is_some())
                    && source.tables.iter().any(|table| is_wanted(&table.spec.name))
            });
        }
        let named = only.map_or(String::new(), |name| format!(" named {name}"));
        match plan.sources.is_empty() && plan.stages.is_empty() {
            true => {
                Err(Error::Usage(format!("the pipeline has no table{named} that a database feeds or a query defines")))
            }
            false => Ok(plan),
        }
    };
    let run_once = |plan| execute(&Job::new(true, stop.clone()), plan, &environment, Job::run);
    let plan = load_plan()?;
    let is_running = is_running(&plan)?;
    // Otherwise every table that has changed since the last run would be loaded again.
    if repair
        && !is_running
        && let Err(error) = run_once(load_plan()?)
    {
        log::warn!("the tables could not be brought up to date first: {error}");
    }

    let mut faulty = Vec::new();
    for subject in subjects(&plan, stop).into_iter().filter(|subject| is_wanted(subject.table().0)) {
        let (is_sound, finding) = subject.examine(stop)?;
        print(format!("{}: {finding}\n", subject.name()).as_bytes())?;
        faulty.extend((!is_sound).then_some(subject));
    }
    let names = faulty.iter().map(Subject::name).collect::<Vec<_>>().join(", ");
    let (standard, remedy, done) = match faulty.iter().any(|subject| matches!(subject, Subject::Stage(..))) {
        true => ("their query or database", "corrects them", "repaired"),
        false => ("the database", "loads them again", "loaded again"),
    };
    match (faulty.is_empty(), repair) {
        (true, _) => return Ok(()),
        (false, false) => return Err(Error::Refused(format!("not equal to {standard}: {names}; --repair {remedy}"))),
        (false, true) => faulty.iter().try_for_each(Subject::request_repair)?,
    }
    if !is_running {
        run_once(load_plan()?)?;
    }
    for subject in &faulty {
        let (name, (_, storage)) = (subject.name(), subject.table());
        if !wait_for_job(storage, stop, || subject.is_repair_requested())? {
            return Err(Error::Refused(format!("the running job has not repaired {name}; its log says why")));
        }
    }
    log::info!("{done}: {names}");
    Ok(())
}

fn subjects<'a>(plan: &'a Plan, stop: &'a Flag) -> Vec<Subject<'a>> {
    let mut subjects = Vec::new();
    for source in &plan.sources {
        let interval = plan.checkpointing(false).interval;
        for (place, one) in source.sources.iter().enumerate() {
            let Some(database) = one.database() else { continue };
            let verifier = |(table, input)| Verifier {
                database: &**database,
                table,
                input,
                interval,
                stop,
                budget: plan.budget(),
            };
            subjects.extend(source.inputs_from(place).map(verifier).map(Subject::Replica));
        }
    }
    for stage in &plan.stages {
        match stage.refresh {
            Some(_) => log::info!("{}: it is not compared, as each refresh does that", stage.name),
            None => subjects.push(Subject::Stage(plan, stage)),
        }
    }
    subjects
}

impl Subject<'_> {
    fn table(&self) -> (&str, &Storage) {
        match self {
            Self::Replica(verifier) => (&verifier.table.spec.name, &verifier.table.spec.storage),
            Self::Stage(_, stage) => (&stage.name, &stage.storage),
        }
    }

    /// The table's, with the input's if it has several.
    fn name(&self) -> String {
        match self {
            Self::Replica(verifier) => verifier.table.consumer_name(verifier.input),
            Self::Stage(_, stage) => stage.name.clone(),
        }
    }

    fn request_repair(&self) -> Result<()> {
        match self {
            Self::Replica(verifier) => verifier.database.request_load(&self.name()),
            Self::Stage(_, stage) => repair::request(&stage.storage),
        }
    }

    fn is_repair_requested(&self) -> Result<bool> {
        match self {
            Self::Replica(verifier) => verifier.database.is_load_requested(&self.name()),
            Self::Stage(_, stage) => repair::is_requested(&stage.storage),
        }
    }

    /// Whether the table can stay as it is, and what was found.
    fn examine(&self, stop: &Flag) -> Result<(bool, String)> {
        let compared = match self {
            Self::Stage(plan, stage) => verify::stage::compare(plan, stage, stop)?,
            Self::Replica(verifier) => {
                match verifier.check_retained() {
                    Err(Error::Refused(why) | Error::Input(why)) => return Ok((false, why)),
                    other => other?,
                }
                if !verifier.table.mirrors(verifier.input) {
                    return Ok((true, "not compared, because it keeps every version of a row".into()));
                }
                if verifier.input.transform.passes_changes_over() {
                    return Ok((true, "not compared, because its `where` takes only some of the changes".into()));
                }
                verifier.compare()?.ok_or_else(|| "not loaded in its present columns".into())
            }
        };
        Ok(compared
            .map_or_else(|finding| (false, finding), |comparison| (comparison.is_equal(), describe(&comparison))))
    }
}

fn describe(comparison: &Comparison) -> String {
    let Comparison { rows, missing, extra, different, changing, ref examples, was_current } = *comparison;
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
    finding
}

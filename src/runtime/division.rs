//! Which process of a cluster leads which sources and stages.
//!
//! A leader reads its source, deals the chunks out and coordinates the tables. Whatever stages tie together has one
//! leader, as their epoch tracker is in its memory.

use crate::pipeline::{Plan, StageInput};

/// Leaves only what `process` leads.
pub fn divide(plan: &mut Plan, process: usize, processes: usize) {
    #[derive(PartialEq)]
    enum Part {
        Source(String),
        Stage(String),
    }
    let part = |origin: &StageInput| {
        origin.source().map_or_else(|| Part::Stage(origin.name().into()), |source| Part::Source(source.into()))
    };
    let sources = plan.sources.iter().map(|source| Part::Source(source.name.clone()));
    let mut groups: Vec<_> =
        sources.chain(plan.followed.iter().map(|followed| part(&followed.origin))).map(|part| vec![part]).collect();
    for stage in &plan.stages {
        let is_tied = |group: &Vec<Part>| stage.inputs.iter().any(|input| group.contains(&part(input)));
        let first = groups.iter().position(is_tied).unwrap_or(groups.len());
        let group =
            groups.extract_if(.., |group| is_tied(group)).flatten().chain([Part::Stage(stage.name.clone())]).collect();
        groups.insert(first, group);
    }
    let own: Vec<_> = groups.into_iter().skip(process).step_by(processes).flatten().collect();
    plan.sources.retain(|source| own.contains(&Part::Source(source.name.clone())));
    plan.followed.retain(|followed| own.contains(&part(&followed.origin)));
    plan.stages.retain(|stage| own.contains(&Part::Stage(stage.name.clone())));
    let names: Vec<_> = own.iter().map(|(Part::Source(name) | Part::Stage(name))| name.as_str()).collect();
    log::info!(
        "process {process} leads {}",
        if names.is_empty() { "nothing, and helps the others".into() } else { names.join(", ") }
    );
}

//! `graph`: a pipeline's sources, tables and stages as a Mermaid flowchart.

use std::fmt::Write;

use crate::pipeline::{Plan, StageInput};

#[derive(Default)]
struct Flowchart {
    /// Each as Mermaid draws it. Names hold only letters, digits, `_`, `-` and the braces of a pattern.
    nodes: Vec<String>,
    edges: Vec<(usize, usize)>,
}

impl Flowchart {
    fn node(&mut self, shape: String) -> usize {
        self.nodes.iter().position(|known| *known == shape).unwrap_or_else(|| {
            self.nodes.push(shape);
            self.nodes.len() - 1
        })
    }

    fn source(&mut self, name: &str, kind: &str) -> usize {
        self.node(format!("([\"{name}: {kind}\"])"))
    }

    fn stage(&mut self, name: &str) -> usize {
        self.node(format!("[[\"{name}\"]]"))
    }

    fn table(&mut self, name: &str, plan: &Plan, source: &str) -> usize {
        let kind = plan.sources.iter().find(|plan| plan.name == source).map_or("", |plan| plan.kind);
        let edge = (self.source(source, kind), self.node(format!("[(\"{name}\")]")));
        self.edges.extend((!self.edges.contains(&edge)).then_some(edge));
        edge.1
    }
}

/// The text of the plan's flowchart, drawn from left to right.
pub fn mermaid(plan: &Plan) -> String {
    let mut chart = Flowchart::default();
    for source in &plan.sources {
        source.table_names().iter().for_each(|name| _ = chart.table(name, plan, &source.name));
    }
    for stage in &plan.stages {
        for input in &stage.inputs {
            let from = match input {
                StageInput::Fed { table, source } => chart.table(table, plan, source),
                StageInput::Stage(name) => chart.stage(name),
                StageInput::Hudi { source, .. } => chart.source(source, "hudi"),
            };
            let to = chart.stage(&stage.name);
            chart.edges.push((from, to));
        }
    }
    let mut text = String::from("flowchart LR\n");
    chart.nodes.iter().enumerate().for_each(|(id, shape)| _ = writeln!(text, "  n{id}{shape}"));
    chart.edges.iter().for_each(|(from, to)| _ = writeln!(text, "  n{from} --> n{to}"));
    text
}

//! `graph`: a pipeline's sources, tables and stages as a Mermaid flowchart.

use std::fmt::Write;

use crate::pipeline::{Plan, PlannedSource, StageInput};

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

    fn table(&mut self, name: &str) -> usize {
        self.node(format!("[(\"{name}\")]"))
    }

    fn feed(&mut self, source: &PlannedSource, table: &str) {
        let edge = (self.source(&source.name, source.kind), self.table(table));
        self.edges.extend((!self.edges.contains(&edge)).then_some(edge));
    }
}

/// The text of the plan's flowchart, drawn from left to right.
pub fn mermaid(plan: &Plan) -> String {
    let mut chart = Flowchart::default();
    for source in &plan.sources {
        for (place, one) in source.sources.iter().enumerate() {
            source.table_names(place).into_iter().for_each(|name| chart.feed(one, name));
        }
    }
    for stage in &plan.stages {
        for input in &stage.inputs {
            let from = match input {
                StageInput::Fed { table, source } => {
                    // A table that a pattern will bring.
                    if let Some(plan) = plan.sources.iter().find(|plan| plan.name == *source && plan.sources.len() == 1)
                    {
                        chart.feed(&plan.sources[0], table);
                    }
                    chart.table(table)
                }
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

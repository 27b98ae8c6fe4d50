//! From a pipeline file to a checked plan. Every mistake is reported with its line.

mod decode;
mod document;
mod file;
mod files;
mod kafka;
mod sources;
mod tables;
mod units;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::document::Node;
use self::file::{OnError, PipelineFile, SettingsFile};
pub use self::units::Span;
use crate::dataflow::Flag;
use crate::error::{Error, Result};
use crate::format::Tally;
use crate::source::{Checkpointing, Demand, Notes, Source};
use crate::sql::Transform;
use crate::storage::Storage;
use crate::write::TableSpec;

const MAX_WORKERS: usize = 256;
const MIN_MEMORY: u64 = 1 << 20;

pub struct Plan {
    pub name: String,
    pub checkpointing: Checkpointing,
    pub workers: usize,
    pub memory: usize,
    pub sources: Vec<SourcePlan>,
}

pub struct SourcePlan {
    pub name: String,
    pub source: Arc<dyn Source>,
    pub tables: Vec<TablePlan>,
    /// Set with `on_error: dead_letter`.
    pub rejects: Option<TableSpec>,
}

pub struct TablePlan {
    pub spec: TableSpec,
    /// Which of the source's tables feeds it.
    pub source_table: usize,
    pub transform: Transform,
}

impl TablePlan {
    /// The table's columns that tell which stored row a change is about.
    fn identifying(&self) -> Vec<String> {
        let layout = &self.spec.layout;
        [&self.spec.key[..], if layout.buckets.is_some() { &layout.partition_by } else { &[] }].concat()
    }

    /// The table's columns that a delete needs.
    pub fn in_deletes(&self) -> Vec<String> {
        [self.identifying(), self.spec.layout.ordering.clone()].concat()
    }
}

impl SourcePlan {
    /// The tables, and then the rejects table.
    pub fn specs(&self) -> impl Iterator<Item = &TableSpec> {
        self.tables.iter().map(|table| &table.spec).chain(&self.rejects)
    }

    pub fn demand(&self, once: bool) -> Demand {
        let inputs = |columns: fn(&TablePlan) -> Vec<String>| {
            self.tables.iter().flat_map(|table| table.transform.inputs_of(&columns(table))).collect()
        };
        Demand { once, in_deletes: inputs(TablePlan::in_deletes), identifying: inputs(TablePlan::identifying) }
    }
}

/// What the command line adds to a pipeline file. Later ones win.
#[derive(Default)]
pub struct Overrides {
    pub config: Option<PathBuf>,
    /// Each as `a.b=value`.
    pub settings: Vec<String>,
    pub workers: Option<usize>,
}

/// What the sources of a pipeline share with the command that runs it.
#[derive(Clone, Default)]
pub struct Environment {
    /// Whether planning may ask servers for their tables.
    pub connects: bool,
    pub stop: Flag,
    pub tally: Tally,
}

pub fn load(path: &Path, overrides: &Overrides, environment: &Environment) -> Result<Plan> {
    let base = path.parent().unwrap_or(Path::new(""));
    let mut root = Node::read(path)?;
    if let Some(config) = &overrides.config {
        let mut settings = Node::read(config)?;
        settings.substitute(base)?;
        settings.parse::<SettingsFile>()?;
        root.merge(settings);
    }
    let workers = overrides.workers.map(|count| format!("runtime.workers={count}"));
    overrides.settings.iter().chain(&workers).try_for_each(|setting| root.set(setting))?;
    root.substitute(base)?;
    plan(&root, base, &path.file_stem().unwrap_or_default().to_string_lossy(), environment)
}

fn plan(root: &Node, base: &Path, file_stem: &str, environment: &Environment) -> Result<Plan> {
    let file: PipelineFile = root.parse()?;
    if !file.storage.0.is_empty() {
        return Err(root
            .at(&["storage"])
            .mistake("`storage` holds options of object stores, and this version writes only to local folders"));
    }
    let workers = file
        .runtime
        .workers
        .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8)));
    if !(1..=MAX_WORKERS).contains(&workers) {
        return Err(root
            .at(&["runtime", "workers"])
            .mistake(format!("the number of workers must be from 1 to {MAX_WORKERS}")));
    }
    if file.runtime.memory.0 < MIN_MEMORY {
        return Err(root.at(&["runtime", "memory"]).mistake("`memory` must be 1MiB or more"));
    }
    let warehouse = file
        .warehouse
        .map(|warehouse| local_path(base, &warehouse).map_err(|why| root.at(&["warehouse"]).mistake(why)))
        .transpose()?;
    let pipeline = file.name.as_deref().unwrap_or(file_stem);
    let mut sources = root
        .at(&["sources"])
        .entries()
        .map(|(name, node)| {
            let notes = Notes(
                warehouse
                    .as_ref()
                    .map(|at| Storage::local(&at.join(".lakerace").join(pipeline).join(name)))
                    .transpose()?,
            );
            sources::plan(&sources::Site { name, node, base, pipeline, workers, notes, environment })
        })
        .collect::<Result<Vec<_>>>()?;
    let planner = tables::Planner { root, base, warehouse };
    planner.add_tables(&file.tables.0, &mut sources)?;

    let mut plans = Vec::new();
    for source in sources {
        if source.tables.is_empty() {
            log::warn!(
                "{}",
                root.at(&["sources", &source.name]).mistake(format!("no table reads the source {}", source.name))
            );
            continue;
        }
        let rejects =
            (source.on_error == OnError::DeadLetter).then(|| planner.rejects_table(&source.name)).transpose()?;
        plans.push(SourcePlan { name: source.name, source: source.source, tables: source.tables, rejects });
    }
    let specs: Vec<_> = plans.iter().flat_map(SourcePlan::specs).collect();
    let overlap =
        |outer: &TableSpec, inner: &TableSpec| Path::new(inner.storage.root()).starts_with(outer.storage.root());
    for (index, spec) in specs.iter().enumerate() {
        if let Some(other) = specs[..index].iter().find(|other| overlap(other, spec) || overlap(spec, other)) {
            return Err(root
                .at(&["tables", &spec.name])
                .mistake(format!("the tables {} and {} need a folder each", other.name, spec.name)));
        }
    }
    if specs.is_empty() {
        return Err(root.at(&["tables"]).mistake("the pipeline has no tables"));
    }
    Ok(Plan {
        name: file.name.unwrap_or_else(|| file_stem.to_owned()),
        checkpointing: Checkpointing {
            interval: file.checkpoint.interval.0,
            max_records: file.checkpoint.max_records.map_or(usize::MAX, usize::from),
        },
        workers,
        memory: file.runtime.memory.0.try_into().unwrap_or(usize::MAX),
        sources: plans,
    })
}

/// A path or a `file://` URL, from `base` if it is relative.
pub fn local_path(base: &Path, text: &str) -> Result<PathBuf, String> {
    match text.split_once("://") {
        Some(("file", path)) => Ok(path.into()),
        Some((scheme, _)) => Err(format!("this version reads and writes only local folders, not {scheme}://")),
        None if text.is_empty() => Err("the path is empty".into()),
        None => Ok(base.join(text)),
    }
}

/// Ends a message about an unknown name with the nearest known one, or else with all of them.
fn suggestion<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let closeness = |name: &str| strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase());
    match known.iter().max_by(|a, b| closeness(a).total_cmp(&closeness(b))) {
        Some(nearest) if closeness(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("the choices are {}", known.join(", ")),
        None => "there are none".into(),
    }
}

impl Node {
    /// Gives an error from elsewhere this node's place.
    fn blame(&self, error: Error) -> Error {
        match error {
            Error::Usage(_) | Error::Input(_) | Error::Refused(_) => self.mistake(error),
            other => other,
        }
    }
}

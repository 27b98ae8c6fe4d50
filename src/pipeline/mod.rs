//! From a pipeline file to a checked plan. Every mistake is reported with its line.

mod database;
mod datagen;
mod decode;
mod document;
mod edits;
mod file;
mod files;
pub mod flink;
mod from;
mod gone_columns;
mod kafka;
mod kept_rows;
mod masks;
mod matching;
mod messages;
mod planner;
mod publish;
mod schema;
pub mod secrets;
mod source_tables;
mod sources;
mod stage_time;
mod stages;
pub mod starter;
mod table_plan;
mod table_services;
mod tables;
mod union;
mod units;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use self::document::YamlNode;
pub use self::edits::PipelineText;
use self::file::{PipelineFile, SettingsFile};
use self::planner::Planner;
pub use self::schema::json_schema;
pub use self::sources::PlannedSource;
pub use self::stages::{FollowedSource, Stage, StageInput, StagePlan, stored_input};
pub use self::table_plan::{Definition, InputPlan, TablePlan};
pub use self::tables::MAX_FILE_BYTES;
pub use self::units::{Size, Span};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::signal::Flag;
use crate::dataflow::Budget;
use crate::dataflow::cluster::Membership;
use crate::format::{SourceField, Tally};
use crate::publish::Targets;
use crate::source::database::{LoadSchedule, Replica};
use crate::source::{Checkpointing, Demand, Source, SourceTable};
use crate::storage::{Storage, Stores, is_url};
use crate::write::TableSpec;

const INTERVAL: Duration = Duration::from_secs(5);
/// Nobody waits for each commit of such a run, and every one costs logs and their compaction.
const INTERVAL_ONCE: Duration = Duration::from_secs(60);
const MAX_WORKERS: usize = 256;
/// In seconds.
const LEASES: std::ops::RangeInclusive<u64> = 1..=3600;
const USUAL_STORAGE_OPTIONS: [&str; 9] = [
    "aws_endpoint",
    "aws_region",
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_allow_http",
    "google_service_account",
    "azure_storage_account_name",
    "azure_storage_account_key",
    "timeout",
];
const MIN_SECRET: usize = 16;
const MIN_MEMORY: u64 = 1 << 20;

/// A pipeline, checked and ready to run.
pub struct Plan {
    pub name: String,
    pub checkpoint: file::Checkpoint,
    pub workers: usize,
    pub memory: usize,
    /// The part of that which state may take.
    pub state_memory: usize,
    pub state_dir: Option<PathBuf>,
    pub sources: Vec<SourcePlan>,
    /// Each after those that it reads.
    pub stages: Vec<StagePlan>,
    pub followed: Vec<FollowedSource>,
    pub targets: Targets,
    pub stores: Stores,
    pub text: PipelineText,
    /// What the processes of a cluster prove to each other, and the values that they must agree on.
    secret: Option<String>,
    content: BTreeMap<String, String>,
}

impl Plan {
    /// A new budget, as `runtime` describes it.
    pub fn budget(&self) -> Arc<Budget> {
        Budget::new(self.memory, self.workers, self.state_memory, self.state_dir.clone())
    }

    /// When checkpoints end. The default interval depends on `once`.
    pub fn checkpointing(&self, once: bool) -> Checkpointing {
        Checkpointing {
            interval: self.checkpoint.interval.map_or(if once { INTERVAL_ONCE } else { INTERVAL }, |span| span.0),
            max_records: self.checkpoint.max_records.map_or(usize::MAX, usize::from),
        }
    }

    /// This process's part in a cluster. Fails if `--hosts`, `--process` or `runtime.secret` will not do.
    pub fn membership(&self, hosts: Vec<String>, process: usize, once: bool) -> Result<Membership> {
        let has_port = |host: &&String| {
            host.rsplit_once(':')
                .is_some_and(|(name, port)| !name.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0))
        };
        let secret = self.secret.clone().filter(|secret| secret.len() >= MIN_SECRET);
        Err(Error::Usage(match (hosts.iter().find(|host| !has_port(host)), secret) {
            (Some(host), _) => format!("--hosts: {host:?} is not of the form host:port"),
            _ if (1..hosts.len()).any(|at| hosts[..at].contains(&hosts[at])) => {
                "--hosts names one address twice".into()
            }
            _ if process >= hosts.len() => format!("--process counts from 0, so it must be below {}", hosts.len()),
            (_, None) => format!(
                "a cluster needs `runtime.secret`, of {MIN_SECRET} characters or more and the same for every process"
            ),
            (_, Some(secret)) => {
                return Ok(Membership { hosts, process, secret, once, pipeline: self.content.clone() });
            }
        }))
    }

    /// Of every table whose columns are known.
    pub fn specs(&self) -> impl Iterator<Item = &TableSpec> {
        self.sources.iter().flat_map(SourcePlan::specs).chain(self.stages.iter().flat_map(StagePlan::specs))
    }
}

/// The name of a table that does not fit its source, and the reason.
pub type Misfit = (String, Error);

/// A source, or several that share a table and so run as one, with the tables that they had when they were planned.
pub struct SourcePlan {
    /// Theirs, joined by `+`.
    pub name: String,
    pub sources: Vec<PlannedSource>,
    pub tables: Vec<TablePlan>,
    /// Set with `on_error: dead_letter`.
    pub rejects: Option<TableSpec>,
    pub misfits: Vec<Misfit>,
    planner: Arc<Planner>,
}

/// What a source reads.
#[derive(Clone)]
pub enum SourceInput {
    Records(Arc<dyn Source>),
    Database(Arc<dyn Replica>),
}

impl SourceInput {
    /// The source's tables, as they were when it was planned.
    pub fn tables(&self) -> &[SourceTable] {
        match self {
            Self::Records(source) => source.tables(),
            Self::Database(database) => database.tables(),
        }
    }

    fn source_fields(&self) -> Vec<SourceField> {
        match self {
            Self::Records(source) => source.source_fields(),
            Self::Database(_) => SourceField::OF_CHANGES.into(),
        }
    }

    /// `None` unless it is a database.
    pub fn database(&self) -> Option<&Arc<dyn Replica>> {
        if let Self::Database(database) = self { Some(database) } else { None }
    }

    /// The message for a name in `from` that none of its tables has.
    fn lacks_table(&self, wanted: &str) -> String {
        let nearest = suggestion(wanted, self.tables().iter().map(|table| table.name.as_str()));
        format!("the source has no table `{wanted}`; {nearest}")
    }

    fn has_plain_records(&self) -> bool {
        matches!(self, Self::Records(source) if source.has_plain_records())
    }

    fn finds_tables(&self) -> bool {
        matches!(self, Self::Records(source) if source.finds_tables())
    }
}

impl SourcePlan {
    /// The tables, and then the rejects table.
    pub fn specs(&self) -> impl Iterator<Item = &TableSpec> {
        self.tables.iter().map(|table| &table.spec).chain(&self.rejects)
    }

    /// The `type` of its first source.
    pub fn kind(&self) -> &'static str {
        self.sources[0].kind
    }

    /// The inputs that the source at this place gives, each with its table.
    pub fn inputs_from(&self, source: usize) -> impl Iterator<Item = (&TablePlan, &InputPlan)> {
        let inputs = self.tables.iter().flat_map(|table| table.inputs.iter().map(move |input| (table, input)));
        inputs.filter(move |(_, input)| input.source == source)
    }

    /// The tables that the source at this place feeds, or its entries as they are written if it has shown none.
    pub fn table_names(&self, source: usize) -> Vec<&str> {
        let mut names: Vec<_> = self.inputs_from(source).map(|(table, _)| table.spec.name.as_str()).collect();
        if names.is_empty() {
            names.extend(self.planner.items_of(&self.sources[source].name).map(|item| item.entry.as_str()));
        }
        names.extend(self.rejects.as_ref().map(|spec| spec.name.as_str()));
        names
    }

    /// When its tables may be loaded.
    pub fn schedule(&self) -> &LoadSchedule {
        &self.planner.environment.schedule
    }

    /// What plans it again, on new connections and for the tables that the source has then.
    pub fn renewal(&self) -> Renewal {
        let sources = self.sources.iter().map(|source| source.name.clone()).collect();
        Renewal { planner: self.planner.clone(), sources, databases: Vec::new(), running: HashMap::new() }
    }

    /// What all its tables together need of the source at this place, in the source's own columns.
    pub fn demand(&self, source: usize, once: bool) -> Demand {
        let inputs = |columns: fn(&TablePlan) -> Vec<String>| {
            self.inputs_from(source).flat_map(|(table, input)| input.transform.inputs_of(&columns(table))).collect()
        };
        let is_needed = |field: &SourceField| {
            self.inputs_from(source).any(|(_, input)| input.transform.source_fields().any(|own| own == *field))
        };
        Demand {
            once,
            in_deletes: inputs(TablePlan::in_deletes),
            identifying: inputs(|table| table.spec.identifying()),
            source_fields: SourceField::all().filter(is_needed).collect(),
        }
    }
}

/// Plans a source again.
#[derive(Clone)]
pub struct Renewal {
    planner: Arc<Planner>,
    sources: Vec<String>,
    /// Empty, or one for each source. Their connections are kept.
    pub databases: Vec<Arc<dyn Replica>>,
    /// By name. A table whose definition is the same keeps its plan, and nothing of it is read.
    pub running: HashMap<String, TablePlan>,
}

impl Renewal {
    /// Plans the source with the tables and columns that it has now.
    pub fn plan(&self) -> Result<SourcePlan> {
        self.planner.source(&self.sources, Some(self))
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

/// See [`Environment::substitute`].
pub type Substitute = Arc<dyn Fn(&str, Arc<dyn Source>) -> Arc<dyn Source> + Send + Sync>;

/// What the sources of a pipeline share with the command that runs it.
#[derive(Clone, Default)]
pub struct Environment {
    /// Whether planning may ask servers for their tables.
    pub connects: bool,
    /// Whether the plan is for a job, which may fix what it has set up on a server before it checks anything.
    pub is_job: bool,
    pub stop: Flag,
    pub tally: Tally,
    pub schedule: LoadSchedule,
    /// Those of the job that the plan is for, if that is running.
    pub stores: Option<Stores>,
    /// Given the name of a source of records and that source, returns what is read in its place.
    pub substitute: Option<Substitute>,
    /// Stands in for the pipeline's.
    #[cfg(test)]
    pub warehouse: Option<crate::storage::Storage>,
    /// Stands in for any Postgres server.
    #[cfg(test)]
    pub server: Option<crate::source::database::scripted::ScriptedServer>,
}

/// Reads a pipeline file, or one of Flink's, lays `--config`, `--set` and `--workers` over it in that order, and plans it.
pub fn load(path: &Path, overrides: &Overrides, environment: &Environment) -> Result<Plan> {
    let base = path.parent().unwrap_or(Path::new(""));
    let (mut root, is_flinks) = match flink::read(path)? {
        flink::Document::Ours(root) => (root, false),
        flink::Document::Flinks(translation) => (translation.into_root(), true),
    };
    if let Some(config) = &overrides.config {
        let mut settings = YamlNode::read(config)?;
        settings.substitute(base)?;
        settings.parse::<SettingsFile>()?;
        root.merge(settings);
    }
    let workers = overrides.workers.map(|count| format!("runtime.workers={count}"));
    overrides.settings.iter().chain(&workers).try_for_each(|setting| root.set(setting))?;
    root.substitute(base)?;
    source_tables::add_entries(&mut root)?;
    plan(root, base, &path.file_stem().unwrap_or_default().to_string_lossy(), is_flinks, environment)
}

fn plan(root: YamlNode, base: &Path, file_stem: &str, is_flinks: bool, environment: &Environment) -> Result<Plan> {
    let file: PipelineFile = root.parse()?;
    if let Some((unknown, _)) = file.storage.0.iter().find(|(name, _)| !Stores::knows_option(name)) {
        let nearest = suggestion(unknown, USUAL_STORAGE_OPTIONS);
        return Err(root
            .at(&["storage", unknown])
            .mistake(format!("no object store has the option `{unknown}`; {nearest}")));
    }
    let lease = file.runtime.lease.map(|span| span.0);
    if lease.is_some_and(|lease| !LEASES.contains(&lease.as_secs())) {
        return Err(root.at(&["runtime", "lease"]).mistake("`lease` must be from 1s to 1h"));
    }
    let stores = environment.stores.clone().unwrap_or_else(|| Stores::new(file.storage.0, lease));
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
    let memory = file.runtime.memory.0.try_into().unwrap_or(usize::MAX);
    let state_dir = match &file.runtime.state_dir {
        Some(folder) if folder.is_empty() || is_url(folder) => {
            return Err(root.at(&["runtime", "state_dir"]).mistake("`state_dir` must be a folder on this machine"));
        }
        Some(folder) => Some(PathBuf::from(Storage::local(&base.join(folder))?.root())),
        None => None,
    };
    let warehouse = file
        .warehouse
        .map(|warehouse| stores.at(base, &warehouse).map_err(|error| root.at(&["warehouse"]).blame(error)))
        .transpose()?;
    #[cfg(test)]
    let warehouse = environment.warehouse.clone().or(warehouse);
    let targets = publish::targets(&file.publish, root.at(&["publish"]), &stores)?;
    let name = file.name.unwrap_or_else(|| file_stem.to_owned());
    let content = shared_content(&name, &root);
    let mut items = Vec::new();
    for (entry, table) in file.tables.0.iter().filter(|(_, table)| table.sql.is_none()) {
        items.extend(from::items(entry, table, root.at(&["tables", entry]))?);
    }
    let planner = Arc::new(Planner {
        items,
        pipeline: name.clone(),
        is_flinks,
        base: base.to_owned(),
        entries: file.tables.0,
        environment: environment.clone(),
        root,
        warehouse,
        stores: stores.clone(),
        workers,
    });
    let (sources, stages, followed) = planner.plan()?;
    let queried = stages.iter().flat_map(StagePlan::specs);
    for spec in sources.iter().flat_map(SourcePlan::specs).chain(queried) {
        publish::check_table(&targets, spec).map_err(|why| planner.root.at(&["publish"]).mistake(why))?;
    }
    Ok(Plan {
        text: PipelineText(planner.root.clone()),
        content,
        secret: file.runtime.secret,
        name,
        checkpoint: file.checkpoint,
        workers,
        state_memory: memory / 16 * 9,
        memory,
        state_dir,
        sources,
        stages,
        followed,
        targets,
        stores,
    })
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

impl YamlNode {
    /// Gives an error from elsewhere this node's place.
    fn blame(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Config | ErrorKind::Data => self.mistake(error),
            _ => error,
        }
    }
}

/// What the processes of a cluster must agree on, by its key in the file.
fn shared_content(name: &str, root: &YamlNode) -> BTreeMap<String, String> {
    let mut content = BTreeMap::from([("name".to_owned(), name.to_owned())]);
    for key in ["warehouse", "checkpoint", "publish"] {
        content.extend(root.get(key).map(|node| (key.to_owned(), node.content())));
    }
    for key in ["sources", "tables"] {
        // Their order decides which process leads what.
        for (at, (entry, node)) in root.get(key).into_iter().flat_map(YamlNode::entries).enumerate() {
            content.insert(format!("{key}.{entry}"), format!("{at} {}", node.content()));
        }
    }
    content
}

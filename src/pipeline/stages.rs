//! Checks the entries under `tables` that have `sql`, and puts each after the tables that it reads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{Fields, Schema, SchemaRef};

use super::document::YamlNode;
use super::file::{self, AnySource, OnError, SourceType};
use super::planner::{Planner, is_pattern, matches};
use super::sources::check_interval;
use super::tables::TableEntry;
use super::{SourcePlan, suggestion};
use crate::base::error::{Error, Result};
use crate::hudi::config::{Layout, TableConfig};
use crate::hudi::follow::StartOffset;
use crate::hudi::progress::Progress;
use crate::hudi::table::Table;
use crate::sql::{Program, Query, QueryInput};
use crate::storage::Storage;
use crate::write::TableSpec;

/// The keys of an entry that say what to do with a source's records.
const NOT_WITH_SQL: [&str; 15] = [
    "event_time",
    "expire",
    "bootstrap",
    "schema_evolution",
    "from",
    "merge",
    "select",
    "columns",
    "where",
    "delete_when",
    "deletes",
    "history",
    "operation",
    "drop_duplicates",
    "delete_retention",
];

const LEAST_REFRESH: Duration = Duration::from_secs(1);

/// What a name in a query stands for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StageInput {
    Fed {
        table: String,
        source: String,
    },
    Stage(String),
    /// A `hudi` source, read as it is. It is followed apart from any table that has it in `from`.
    Hudi {
        source: String,
        follower: String,
    },
}

impl StageInput {
    /// The name of the table, stage or source that is read.
    pub fn name(&self) -> &str {
        let (Self::Fed { table: name, .. } | Self::Stage(name) | Self::Hudi { source: name, .. }) = self;
        name
    }

    /// What announces its commits, unless it is a stage.
    pub fn source(&self) -> Option<&str> {
        match self {
            Self::Fed { source, .. } | Self::Hudi { follower: source, .. } => Some(source),
            Self::Stage(_) => None,
        }
    }
}

/// A `hudi` source that a query reads.
#[derive(Clone)]
pub struct FollowedSource {
    pub origin: StageInput,
    pub storage: Storage,
    pub check_interval: Duration,
}

/// An entry under `tables` that has `sql`, with what its query reads.
pub struct StagePlan {
    pub name: String,
    pub storage: Storage,
    /// In the order of the query's tables.
    pub inputs: Vec<StageInput>,
    /// `None` if the columns of some input are not known yet.
    pub planned: Option<Stage>,
    /// Set with `on_error: dead_letter`.
    pub rejects: Option<TableSpec>,
    /// Set if its query is computed whole, this often.
    pub refresh: Option<Duration>,
    query: Query,
    entry: usize,
    planner: Arc<Planner>,
}

/// A stage whose inputs' columns are known: its table, and the program of its query.
pub struct Stage {
    pub spec: TableSpec,
    pub program: Arc<Program>,
}

/// A table as a query sees it.
fn input(columns: SchemaRef, layout: &Layout, is_append_only: bool, is_stage: bool) -> QueryInput {
    let has_key = !is_append_only && (is_stage || !layout.key.is_empty());
    let key = has_key.then(|| layout.key.iter().chain(layout.places()).cloned().collect());
    QueryInput { columns, gone: Fields::empty(), statements: BTreeMap::new(), key, is_append_only, time: None }
}

impl StagePlan {
    /// For inputs with these columns. The error is [`Error::Refused`] if the fault is not in the pipeline file.
    pub fn plan(&self, inputs: &[QueryInput]) -> Result<Stage> {
        let (node, table) = (self.planner.root.at(&["tables", &self.name]), &self.planner.entries[self.entry].1);
        let timed = |(origin, input): (&StageInput, &QueryInput)| QueryInput {
            time: self.planner.time_of(origin, input.time.clone()),
            ..input.clone()
        };
        let inputs = &self.inputs.iter().zip(inputs).map(timed).collect::<Vec<_>>();
        let blame = |key, error| if let Error::Refused(_) = error { error } else { node.at(&[key]).blame(error) };
        let mut program = self.query.plan(inputs).map_err(|error| blame("sql", error))?;
        if let Some((key, ordering)) = table.key.as_ref().zip(table.ordering.as_ref()) {
            let known = || program.columns.iter().map(|field| field.name().as_str());
            if let Some(unknown) = key.iter().chain([ordering]).find(|name| program.columns.find(name).is_none()) {
                let at = node.at(&[if unknown == ordering { "ordering" } else { "key" }]);
                return Err(
                    at.mistake(format!("the query has no column `{unknown}`; {}", suggestion(unknown, known())))
                );
            }
            if !program.keys.iter().any(|own| own.iter().all(|name| key.contains(name))) {
                let latest = self.query.latest_rows(key, ordering).and_then(|query| query.plan(inputs));
                program = latest.map_err(|error| blame("ordering", error))?;
            }
        }
        // The query has picked the rows, so the table takes each as it comes.
        let table = &file::Table { ordering: None, ..table.clone() };
        if self.rejects.is_some() {
            program.leave_rows_out();
        }
        if table.key.is_none() && program.keys.is_empty() {
            program.add_row_ids();
        }
        if self.planner.environment.connects
            && let Some(stored) = Table::open_if_exists(&self.storage)?
        {
            self.query.keep_stored_types(inputs, &mut program, stored.schema()?.columns().fields());
        }
        let mut spec = TableEntry { node, table }.stage(self.name.clone(), self.storage.clone(), &program)?;
        spec.script = self.planner.is_flinks.then(|| self.planner.pipeline.clone());
        program.take_key(&spec.identifying());
        let is_kept = |(_, input): &(_, &QueryInput)| input.time.as_ref().is_some_and(|time| time.is_kept);
        if let Some((origin, _)) = self.inputs.iter().zip(inputs).find(is_kept).filter(|_| program.time.is_none()) {
            let advice = match self.refresh {
                Some(_) => "`refresh` computes all its rows anew; leave that out",
                None => "its rows are not each of a bounded time; group by a day or a window, and have that in its key",
            };
            let (name, input) = (&self.name, origin.name());
            let why = format!("{input} has `stages: keep`, and {name} could not keep what has expired: {advice}");
            return Err(node.at(&["sql"]).mistake(why));
        }
        Ok(Stage { spec, program: Arc::new(program) })
    }

    /// Its table if that is planned, and then its rejects table.
    pub fn specs(&self) -> impl Iterator<Item = &TableSpec> {
        self.planned.iter().map(|stage| &stage.spec).chain(&self.rejects)
    }

    /// The keys under `tables` of the inputs that sources feed.
    pub fn input_entries(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().filter_map(|input| Some(&*self.planner.entry_of(input)?.0))
    }
}

impl Planner {
    /// Each comes after those that it reads.
    pub fn stages(self: &Arc<Self>, sources: &[SourcePlan]) -> Result<(Vec<StagePlan>, Vec<FollowedSource>)> {
        let queries =
            self.entries.iter().enumerate().filter_map(|(entry, (_, table))| Some((entry, table.sql.as_deref()?)));
        let mut waiting = queries.map(|(entry, sql)| self.stage(entry, sql, sources)).collect::<Result<Vec<_>>>()?;
        let (mut stages, mut followed) = (Vec::<StagePlan>::new(), Vec::<FollowedSource>::new());
        while !waiting.is_empty() {
            let is_ready =
                |input: &StageInput| input.source().is_some() || stages.iter().any(|done| done.name == input.name());
            let next = waiting.iter().position(|stage| stage.inputs.iter().all(is_ready));
            let mut stage = waiting.remove(next.ok_or_else(|| self.cycle(&waiting))?);
            let mut inputs = Vec::new();
            for origin in &stage.inputs {
                inputs.push(match origin {
                    StageInput::Hudi { .. } => {
                        let (one, input) = self.follow(origin, &stage)?;
                        followed.extend(followed.iter().all(|other| other.origin != *origin).then_some(one));
                        Some(input)
                    }
                    _ => {
                        let planned = stages.iter().flat_map(|stage| &stage.planned).map(|stage| &stage.spec);
                        let mut specs = sources.iter().flat_map(SourcePlan::specs).chain(planned);
                        match specs.find(|spec| spec.name == origin.name()).map(|spec| self.as_input(spec)) {
                            Some(Err(error)) if self.stops_alone(&error) => None,
                            input => input.transpose()?,
                        }
                    }
                });
            }
            stage.planned = match inputs.into_iter().collect::<Option<Vec<_>>>().map(|inputs| stage.plan(&inputs)) {
                // It stops alone when it is to begin.
                Some(Err(why)) if matches!(why, Error::Refused(_)) || self.stops_alone(&why) => {
                    log::warn!("{}: {why}", stage.name);
                    None
                }
                Some(planned) => Some(planned?),
                None => {
                    let at = self.root.at(&["tables", &stage.name, "sql"]);
                    stage.query.check_functions().map_err(|error| at.blame(error))?;
                    None
                }
            };
            stages.push(stage);
        }
        Ok((stages, followed))
    }

    fn stage(self: &Arc<Self>, entry: usize, sql: &str, sources: &[SourcePlan]) -> Result<StagePlan> {
        let (name, table) = &self.entries[entry];
        let node = self.root.at(&["tables", name]);
        if let Some(key) = NOT_WITH_SQL.into_iter().find(|key| node.get(key).is_some()) {
            return Err(node
                .at(&[key])
                .mistake(format!("`{key}` does not go with `sql`: such a table is what its query gives")));
        }
        if table.ordering.is_some() && table.key.is_none() {
            return Err(node
                .at(&["ordering"])
                .mistake("`ordering` picks one of the rows of a key, so name the `key` too"));
        }
        let (storage, at) = (self.storage(name, table.path.clone(), node)?, node.at(&["sql"]));
        let (refresh, has_rejects) = (table.refresh.map(|span| span.0), table.on_error == OnError::DeadLetter);
        if refresh.is_some_and(|refresh| refresh < LEAST_REFRESH) {
            return Err(node.at(&["refresh"]).mistake("`refresh` must be 1s or more"));
        } else if refresh.is_some() && has_rejects {
            let why = "with `refresh`, a query fails as a whole, so no row can be set aside; leave `on_error` out";
            return Err(node.at(&["on_error"]).mistake(why));
        }
        let rejects = has_rejects.then(|| self.rejects_table("tables", name)).transpose()?;
        let query = Query::parse(sql, refresh.is_some()).map_err(|error| at.blame(error))?;
        if query.tables.is_empty() {
            return Err(at.mistake("the query reads no table"));
        }
        let known = self.readable(name, sources)?;
        let inputs =
            query.tables.iter().map(|wanted| self.resolve(wanted, &known, sources).map_err(|why| at.mistake(why)));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        inputs.iter().try_for_each(|input| self.check_expiry_of(input, name))?;
        let (name, planner) = (name.clone(), self.clone());
        Ok(StagePlan { name, inputs, planned: None, rejects, refresh, planner, storage, query, entry })
    }

    /// What the query of `reader` may name, in the order of preference.
    fn readable(&self, reader: &str, sources: &[SourcePlan]) -> Result<Vec<StageInput>> {
        let fed = |table: &str, source: &str| StageInput::Fed { table: table.to_owned(), source: source.to_owned() };
        let mut known: Vec<_> =
            sources.iter().flat_map(|source| source.specs().map(|spec| fed(&spec.name, &source.name))).collect();
        known.extend(sources.iter().flat_map(|source| source.misfits.iter().map(|(name, _)| fed(name, &source.name))));
        for (name, table) in self.entries.iter().filter(|(name, _)| name != reader && !is_pattern(name)) {
            known.extend(if table.sql.is_some() {
                Some(StageInput::Stage(name.clone()))
            } else {
                self.items.iter().find(|item| item.entry == *name).map(|item| fed(name, &self.run_name(&item.source)))
            });
        }
        for (source, node) in self.root.at(&["sources"]).entries() {
            let AnySource { r#type, .. } = node.parse()?;
            known.extend(
                matches!(r#type, SourceType::Hudi)
                    .then(|| StageInput::Hudi { source: source.to_owned(), follower: format!("{source} (sql)") }),
            );
        }
        Ok(known.into_iter().chain([StageInput::Stage(reader.to_owned())]).collect())
    }

    fn resolve(&self, wanted: &str, known: &[StageInput], sources: &[SourcePlan]) -> Result<StageInput, String> {
        let exact = known.iter().find(|origin| origin.name() == wanted);
        if let Some(origin) = exact.or_else(|| known.iter().find(|origin| origin.name().eq_ignore_ascii_case(wanted))) {
            return Ok(origin.clone());
        }
        let may_bring = |name: &str| {
            let mut all = sources.iter().flat_map(|plan| &plan.sources);
            all.any(|source| source.name == name && source.input.as_ref().is_none_or(super::SourceInput::finds_tables))
        };
        let mut patterns = self.items.iter().filter(|item| is_pattern(&item.entry) && matches(&item.entry, wanted));
        match patterns.find(|item| may_bring(&item.source)) {
            Some(item) => Ok(StageInput::Fed { table: wanted.to_owned(), source: self.run_name(&item.source) }),
            None => {
                let names: std::collections::BTreeSet<_> = known.iter().map(StageInput::name).collect();
                Err(format!("the pipeline has no table or source `{wanted}`; {}", suggestion(wanted, names)))
            }
        }
    }

    /// Each of `waiting` reads another of them.
    fn cycle(&self, waiting: &[StagePlan]) -> Error {
        let read = |stage: &&StagePlan| {
            waiting.iter().find(|other| stage.inputs.contains(&StageInput::Stage(other.name.clone())))
        };
        let mut path =
            std::iter::successors(waiting.first(), read).map(|stage| stage.name.as_str()).skip(waiting.len());
        let first = path.next().unwrap_or_default();
        let names: Vec<_> = path.take_while(|name| *name != first).chain([first]).collect();
        self.root
            .at(&["tables", first, "sql"])
            .mistake(format!("the queries form a cycle: {first} reads {}", names.join(", which reads ")))
    }

    /// With the columns that its source no longer has, if the table is there already.
    fn as_input(&self, spec: &TableSpec) -> Result<QueryInput> {
        let table = self.environment.connects.then(|| Table::open_if_exists(&spec.storage)).transpose()?.flatten();
        let (columns, progress) = match table {
            Some(table) => (spec.evolved(table.schema()?.columns().fields()).0, Progress::load(&table)?.1),
            None => (spec.columns.clone(), Progress::default()),
        };
        let stored = input(Arc::new(Schema::new(columns)), &spec.layout, spec.is_append_only(), spec.is_stage);
        Ok(stored.narrowed(QueryInput::filled_columns(spec), progress.gone_columns).after(progress.expired))
    }

    fn follow(&self, origin: &StageInput, reader: &StagePlan) -> Result<(FollowedSource, QueryInput)> {
        let node: &YamlNode = self.root.at(&["sources", origin.name()]);
        let (hudi, at): (file::HudiSource, _) = (node.parse()?, node.at(&["path"]));
        if hudi.start != StartOffset::Earliest {
            return Err(node
                .at(&["start"])
                .mistake(format!("the query of {} is over this whole table, so `start` cannot be set", reader.name)));
        }
        let storage = self.stores.at(&self.base, &hudi.path).map_err(|error| at.blame(error))?;
        if storage.is_same_folder(&reader.storage) {
            return Err(at.mistake(format!("the table {} cannot be its own source", reader.name)));
        }
        let table = Table::open(&storage).map_err(|error| at.blame(error))?;
        let followed = FollowedSource {
            origin: origin.clone(),
            storage,
            check_interval: check_interval(hudi.check_interval, 1000),
        };
        Ok((followed, stored_input(&table.config, table.schema()?.columns().clone(), table.config.keeps_every_row())))
    }
}

/// A table as its own files describe it.
pub fn stored_input(config: &TableConfig, columns: SchemaRef, is_append_only: bool) -> QueryInput {
    let input = input(columns, &config.layout, is_append_only, config.spelling().null_keys);
    // Another engine's keys are unique only in a partition, which it may derive from a column in any way.
    QueryInput { key: input.key.filter(|_| config.is_ours() || config.layout.partition_by.is_empty()), ..input }
}

//! Plans a pipeline's sources and tables, at the start and whenever a source's tables change.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::document::YamlNode;
use super::file::{self, OnError};
use super::from::{FromItem, tied_sources};
use super::matching::{Match, Matching};
use super::sources::{self, PlannedSource, SourceContext};
use super::tables::{TableEntry, check_name};
use super::union::Union;
use super::{Environment, FollowedSource, Misfit, Renewal, SourceInput, SourcePlan, StagePlan, TablePlan, suggestion};
use crate::base::error::{Error, ErrorKind, Result};
use crate::hudi::progress::Progress;
use crate::hudi::table::Table;
use crate::source::database::{LayoutColumns, Replica};
use crate::source::{SourceMetadata, SourceTable};
use crate::sql::check_syntax;
use crate::storage::{Storage, Stores};
use crate::write::{Operation, TableSpec};

/// What a table's name may hold, to stand for each table of its source.
pub const PATTERNS: [&str; 2] = ["{table}", "{schema}"];

/// A pipeline file that has been read.
pub struct Planner {
    pub root: YamlNode,
    pub pipeline: String,
    /// It is translated from a file of Flink's.
    pub is_flinks: bool,
    pub base: PathBuf,
    pub warehouse: Option<Storage>,
    pub stores: Stores,
    pub workers: usize,
    pub entries: Vec<(String, file::Table)>,
    /// The names in their `from`, in order.
    pub items: Vec<FromItem>,
    pub environment: Environment,
}

/// A name as a folder can have it.
fn plain(name: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric() && c != '-', "_")
}

/// Replaces `{table}` and `{schema}` with a source table's names, as a folder can have them.
pub fn fill(pattern: &str, table: &SourceTable) -> String {
    pattern
        .replace(PATTERNS[0], &plain(&table.name))
        .replace(PATTERNS[1], &plain(table.schema.as_deref().unwrap_or("")))
}

/// Whether a source's table could give the entry `pattern` this name.
pub fn matches(pattern: &str, name: &str) -> bool {
    let any = PATTERNS.iter().fold(regex::escape(pattern), |text, part| text.replace(&regex::escape(part), ".*"));
    regex::Regex::new(&format!("^{any}$")).is_ok_and(|any| any.is_match(name))
}

/// Whether a name has `{table}` or `{schema}` in it.
pub fn is_pattern(name: &str) -> bool {
    PATTERNS.iter().any(|pattern| name.contains(pattern))
}

/// For an entry whose source has shown no table yet.
fn check_without_columns(FromItem { entry: name, table, node, .. }: &FromItem) -> Result<()> {
    let plain = PATTERNS.iter().fold(name.to_owned(), |name, pattern| name.replace(pattern, "_"));
    check_name(&plain, "table").map_err(|why| node.mistake(why.replace(&plain, name)))?;
    TableEntry { node, table }.check_keeping()?;
    let columns = table.columns.0.iter().map(|(name, sql)| (node.at(&["columns", name]), sql));
    let conditions = [(node.at(&["where"]), &table.r#where), (node.at(&["delete_when"]), &table.delete_when)];
    let check = |(node, sql): (&YamlNode, &Option<String>)| {
        sql.as_deref().map_or(Ok(()), check_syntax).map_err(|error| node.mistake(error))
    };
    columns.chain(conditions).try_for_each(check)
}

/// Whether one folder is the other, or lies within it.
pub fn overlap(one: &Storage, other: &Storage) -> bool {
    let (one, other) = (Path::new(one.root()), Path::new(other.root()));
    one.starts_with(other) || other.starts_with(one)
}

impl Planner {
    /// Plans the whole pipeline: the sources that feed tables, the stages, and the Hudi sources that stages read.
    pub fn plan(self: &Arc<Self>) -> Result<(Vec<SourcePlan>, Vec<StagePlan>, Vec<FollowedSource>)> {
        let names: Vec<_> = self.root.at(&["sources"]).entries().map(|(name, _)| name).collect();
        if let Some(item) = self.items.iter().find(|item| !names.contains(&item.source.as_str())) {
            let source = &item.source;
            let is_table = self.entries.iter().any(|(other, _)| other == source);
            let advice =
                if is_table { "read a table with `sql`".into() } else { suggestion(source, names.iter().copied()) };
            return Err(item.at.mistake(format!("there is no source `{source}`; {advice}")));
        }
        let mut plans =
            self.tied_sources().iter().map(|sources| self.source(sources, None)).collect::<Result<Vec<_>>>()?;
        plans.retain(|plan| self.items_of(&plan.sources[0].name).next().is_some());
        for item in &self.items {
            if !plans.iter().any(|plan| plan.name == self.run_name(&item.source) && !plan.tables.is_empty()) {
                check_without_columns(item)?;
            }
        }
        let (stages, followed) = self.stages(&plans)?;
        let is_read =
            |name: &str| self.items_of(name).next().is_some() || followed.iter().any(|one| one.origin.name() == name);
        for name in names.iter().filter(|name| !is_read(name)) {
            log::warn!("{}", self.root.at(&["sources", name]).mistake(format!("no table reads the source {name}")));
        }
        for name in followed.iter().map(|one| one.origin.name()).filter(|name| self.items_of(name).next().is_none()) {
            if let Some(node) = self.root.at(&["sources", name]).get("on_error") {
                log::warn!(
                    "{}",
                    node.mistake("`on_error` has no effect here; set it in the stages that read this source")
                );
            }
        }
        let fed = plans.iter().flat_map(SourcePlan::specs).map(|spec| (&*spec.name, &spec.storage));
        let rejects = stages.iter().flat_map(|stage| &stage.rejects).map(|spec| (&*spec.name, &spec.storage));
        let queried = stages.iter().map(|stage| (&*stage.name, &stage.storage));
        let places: Vec<_> = fed.chain(queried).chain(rejects).collect();
        (0..places.len()).try_for_each(|index| self.check_folder(places[index], places[..index].iter().copied()))?;
        if plans.is_empty() && stages.is_empty() {
            return Err(self.root.at(&["tables"]).mistake("the pipeline has no tables"));
        }
        Ok((plans, stages, followed))
    }

    fn tied_sources(&self) -> Vec<Vec<String>> {
        let names: Vec<_> = self.root.at(&["sources"]).entries().map(|(name, _)| name).collect();
        tied_sources(&names, &self.items)
    }

    /// The [name](SourcePlan::name) under which a source runs.
    pub fn run_name(&self, source: &str) -> String {
        let tied = self.tied_sources().into_iter().find(|names| names.iter().any(|name| name == source));
        tied.map_or_else(|| source.to_owned(), |names| names.join("+"))
    }

    /// At the start, a table that does not fit is a mistake in the file. Later it is only that table's problem.
    pub fn source(self: &Arc<Self>, names: &[String], renewal: Option<&Renewal>) -> Result<SourcePlan> {
        let mut sources = Vec::<PlannedSource>::new();
        for (place, name) in names.iter().enumerate() {
            let database = renewal.and_then(|renewal| renewal.databases.get(place));
            let mut source = self.check_source(name, database.map(|database| &**database))?;
            match (&mut source.input, &self.environment.substitute) {
                (Some(SourceInput::Records(records)), Some(substitute)) => *records = substitute(name, records.clone()),
                (Some(SourceInput::Database(database)), _) if renewal.is_none() => {
                    for pattern in database.unmatched_patterns() {
                        let what = format!("no table that this user can see matches `{pattern}`");
                        log::warn!("{}", self.root.at(&["sources", name, "tables"]).mistake(what));
                    }
                }
                _ => {}
            }
            if sources.first().is_some_and(|first| first.on_error != source.on_error) {
                let why = format!("{name} shares a table with {}, so give both the same `on_error`", names[0]);
                return Err(self.root.at(&["sources", name, "on_error"]).mistake(why));
            }
            sources.push(source);
        }
        let (tables, misfits) = self.tables(&sources, renewal)?;
        let has_rejects = sources[0].on_error == OnError::DeadLetter;
        let rejects = has_rejects.then(|| self.rejects_table("sources", &names[0])).transpose()?;
        Ok(SourcePlan { name: names.join("+"), sources, tables, rejects, misfits, planner: self.clone() })
    }

    fn check_source(&self, name: &str, database: Option<&dyn Replica>) -> Result<PlannedSource> {
        let metadata = self
            .warehouse
            .as_ref()
            .map(|at| at.within(&format!(".lakerace/{}/{}", plain(&self.pipeline), plain(name))));
        let is_keyed = |table: &file::Table| table.operation.is_none_or(|operation| operation == Operation::Upsert);
        let needs_key =
            |table: &file::Table| table.key.is_none() && (is_keyed(table) || table.drop_duplicates.is_some());
        let placing = |table: &file::Table| {
            table.key.iter().flatten().chain(&table.partition_by).chain(&table.ordering).cloned().collect()
        };
        sources::plan(&SourceContext {
            name,
            node: self.root.at(&["sources", name]),
            base: &self.base,
            pipeline: &self.pipeline,
            workers: self.workers,
            metadata: SourceMetadata(metadata),
            stores: &self.stores,
            wanted: &self.items_of(name).map(|item| item.wanted.clone()).collect::<Vec<_>>(),
            layout: LayoutColumns(
                self.items_of(name).map(|item| (item.wanted.clone(), placing(&item.table))).collect(),
            ),
            needs_key: self.items_of(name).any(|item| needs_key(&item.table)),
            environment: &self.environment,
            database,
        })
    }

    /// Whether a job starts in spite of this error of one table, which it meets again when it opens that table.
    pub fn stops_alone(&self, error: &Error) -> bool {
        self.environment.is_job && matches!(error.kind(), ErrorKind::Data | ErrorKind::Storage)
    }

    /// The names in any `from` that are of this source.
    pub fn items_of(&self, source: &str) -> impl Iterator<Item = &FromItem> {
        self.items.iter().filter(move |item| item.source == source)
    }

    /// The tables that these sources feed, and those that they cannot.
    fn tables(&self, sources: &[PlannedSource], renewal: Option<&Renewal>) -> Result<(Vec<TablePlan>, Vec<Misfit>)> {
        let (mut tables, mut misfits) = (Vec::<TablePlan>::new(), Vec::new());
        let is_start = renewal.is_none();
        let place_of =
            |item: &FromItem| sources.iter().position(|source| source.name == item.source && source.input.is_some());
        let mut matches = Vec::new();
        for items in self.items.chunk_by(|one, other| one.entry == other.entry) {
            let Some(places) = items.iter().map(place_of).collect::<Option<Vec<_>>>() else { continue };
            let (place, source) = (places[0], &sources[places[0]]);
            matches.extend(match items[0].is_one_of_several {
                true => Union { planner: self, sources, items, renewal }.tables(),
                false => {
                    Matching { planner: self, source, place, input: source.connected()?, renewal }.tables(&items[0])
                }
            });
        }
        for matched in matches {
            match matched {
                Match::Fits(plan) => {
                    let others = tables.iter().map(|table| (&*table.spec.name, &table.spec.storage));
                    match self.check_folder((&plan.spec.name, &plan.spec.storage), others) {
                        Ok(()) => tables.push(*plan),
                        Err(error) if is_start => return Err(error),
                        // Its name in the lake may be the other table's.
                        Err(error) => misfits.push((plan.inputs[0].table.full_name(), error)),
                    }
                }
                Match::Mistake(_, error) if is_start => return Err(error),
                Match::Mistake(name, error) | Match::Misfit(name, error) => misfits.push((name, error)),
            }
        }
        Ok((tables, misfits))
    }

    /// Each table as its name and its folder.
    fn check_folder<'a>(
        &self,
        (name, storage): (&str, &Storage),
        mut others: impl Iterator<Item = (&'a str, &'a Storage)>,
    ) -> Result<()> {
        let Some((other, _)) = others.find(|(_, other)| overlap(storage, other)) else { return Ok(()) };
        let hint = if other == name { "; {schema} in a table's name tells equal names apart" } else { "" };
        Err(self.root.at(&["tables", name]).mistake(format!("the tables {other} and {name} need a folder each{hint}")))
    }

    /// Where a table lives: at its `path`, or else under its name in the warehouse. It also checks the name.
    pub fn storage(&self, name: &str, path: Option<String>, node: &YamlNode) -> Result<Storage> {
        check_name(name, "table").map_err(|why| node.mistake(why))?;
        match (path, &self.warehouse) {
            (Some(path), _) => self.stores.at(&self.base, &path).map_err(|error| node.at(&["path"]).blame(error)),
            (None, Some(warehouse)) => Ok(warehouse.within(name)),
            (None, None) => {
                Err(node.mistake(format!("the table {name} has no place; set `warehouse` at the top of the file")))
            }
        }
    }

    /// Where an entry puts this source table.
    pub fn storage_for(&self, item: &FromItem, table: &SourceTable) -> Result<Storage> {
        let path = item.table.path.as_ref().map(|path| fill(path, table));
        self.storage(&fill(&item.entry, table), path, &item.node)
    }

    /// Whether another entry has the name that a pattern gives this table, and so takes its place.
    pub fn is_replaced(&self, written: &str, table: &SourceTable) -> bool {
        let name = fill(written, table);
        name != written && self.entries.iter().any(|(other, _)| *other == name)
    }

    /// Empty if there is no table, or planning does not connect.
    pub fn stored_progress(&self, storage: &Storage) -> Result<Progress> {
        let table = self.environment.connects.then(|| Table::open_if_exists(storage)).transpose()?.flatten();
        table.map_or(Ok(Progress::default()), |table| Ok(Progress::load(&table)?.1))
    }

    /// All that the plan of one input is made of.
    pub fn definition_text(&self, item: &FromItem, source: &PlannedSource, index: usize) -> String {
        let mut text = item.node.content();
        // These say only which other tables there are, and how much is asked of the server.
        let keys = self.root.at(&["sources", &source.name]).entries();
        for (key, node) in keys.filter(|(key, _)| !["tables", "exclude", "load_rate", "max_retained_log"].contains(key))
        {
            text += &format!("{key}{}", node.content());
        }
        text += &format!("{:?}", source.input.as_ref().map(|input| &input.tables()[index]));
        text + &format!("{:?}", source.database().map(|database| database.column_ids(index)))
    }

    /// That of the entry `owner` under `section`.
    pub fn rejects_table(&self, section: &str, owner: &str) -> Result<TableSpec> {
        let (name, node) = (format!("{owner}_rejects"), self.root.at(&[section, owner, "on_error"]));
        let storage = self.storage(&name, None, node)?;
        TableEntry::rejects(node, name, storage)
    }
}

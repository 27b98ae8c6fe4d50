//! Plans a pipeline's sources and tables, at the start and whenever a source's tables change.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::document::YamlNode;
use super::file::{self, OnError};
use super::matching::{Match, Matching};
use super::sources::{self, PlannedSource, SourceContext};
use super::tables::{TableEntry, check_name};
use super::{Environment, FollowedSource, Misfit, Renewal, SourcePlan, StagePlan, TablePlan, suggestion};
use crate::base::error::{Error, ErrorKind, Result};
use crate::source::database::LayoutColumns;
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
    pub base: PathBuf,
    pub warehouse: Option<Storage>,
    pub stores: Stores,
    pub workers: usize,
    pub entries: Vec<(String, file::Table)>,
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

/// The source that an entry reads, and which of its tables.
pub fn origin(table: &file::Table) -> Option<(&str, Option<&str>)> {
    let from = table.from.as_deref()?;
    Some(from.split_once('.').map_or((from, None), |(source, table)| (source, Some(table))))
}

/// For an entry whose source has shown no table yet.
fn check_without_columns(name: &str, table: &file::Table, node: &YamlNode) -> Result<()> {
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

fn overlap(one: &Storage, other: &Storage) -> bool {
    let (one, other) = (Path::new(one.root()), Path::new(other.root()));
    one.starts_with(other) || other.starts_with(one)
}

impl Planner {
    /// Plans the whole pipeline: the sources that feed tables, the stages, and the Hudi sources that stages read.
    pub fn plan(self: &Arc<Self>) -> Result<(Vec<SourcePlan>, Vec<StagePlan>, Vec<FollowedSource>)> {
        let names: Vec<_> = self.root.at(&["sources"]).entries().map(|(name, _)| name).collect();
        let mut plans = names.iter().map(|name| self.source(name, None)).collect::<Result<Vec<_>>>()?;
        plans.retain(|plan| self.entries_of(&plan.name).next().is_some());
        for (name, table) in self.entries.iter().filter(|(_, table)| table.sql.is_none()) {
            let node = self.root.at(&["tables", name]);
            let (source, _) = origin(table)
                .ok_or_else(|| node.mistake(format!("the table {name} needs `from`, naming a source, or `sql`")))?;
            if !names.contains(&source) {
                let is_table = self.entries.iter().any(|(other, _)| other == source);
                let advice =
                    if is_table { "read a table with `sql`".into() } else { suggestion(source, names.iter().copied()) };
                return Err(node.at(&["from"]).mistake(format!("there is no source `{source}`; {advice}")));
            }
            if !plans.iter().any(|plan| plan.name == source && plan.input.is_some() && !plan.tables.is_empty()) {
                check_without_columns(name, table, node)?;
            }
        }
        let (stages, followed) = self.stages(&plans)?;
        let is_read = |name: &str| {
            plans.iter().any(|plan| plan.name == name) || followed.iter().any(|one| one.origin.name() == name)
        };
        for name in names.iter().filter(|name| !is_read(name)) {
            log::warn!("{}", self.root.at(&["sources", name]).mistake(format!("no table reads the source {name}")));
        }
        for name in followed.iter().map(|one| one.origin.name()).filter(|name| self.entries_of(name).next().is_none()) {
            if let Some(node) = self.root.at(&["sources", name]).get("on_error") {
                log::warn!(
                    "{}",
                    node.mistake("`on_error` has no effect here: a row that a query fails for stops its stage")
                );
            }
        }
        let fed = plans.iter().flat_map(SourcePlan::specs).map(|spec| (&*spec.name, &spec.storage));
        let places: Vec<_> = fed.chain(stages.iter().map(|stage| (&*stage.name, &stage.storage))).collect();
        (0..places.len()).try_for_each(|index| self.check_folder(places[index], places[..index].iter().copied()))?;
        if plans.is_empty() && stages.is_empty() {
            return Err(self.root.at(&["tables"]).mistake("the pipeline has no tables"));
        }
        Ok((plans, stages, followed))
    }

    /// At the start, a table that does not fit is a mistake in the file. Later it is only that table's problem.
    pub fn source(self: &Arc<Self>, name: &str, renewal: Option<&Renewal>) -> Result<SourcePlan> {
        let metadata = self
            .warehouse
            .as_ref()
            .map(|at| at.within(&format!(".lakerace/{}/{}", plain(&self.pipeline), plain(name))));
        let readers = || self.entries_of(name).map(|(_, table)| table);
        let is_keyed = |table: &file::Table| table.operation.is_none_or(|operation| operation == Operation::Upsert);
        let wanted = |table: &file::Table| Some(origin(table)?.1?.to_owned());
        let placing = |table: &file::Table| {
            table.key.iter().flatten().chain(&table.partition_by).chain(&table.ordering).cloned().collect()
        };
        let source = sources::plan(&SourceContext {
            name,
            node: self.root.at(&["sources", name]),
            base: &self.base,
            pipeline: &self.pipeline,
            workers: self.workers,
            metadata: SourceMetadata(metadata),
            stores: &self.stores,
            wanted: &readers().map(wanted).collect::<Vec<_>>(),
            layout: LayoutColumns(readers().map(|table| (wanted(table), placing(table))).collect()),
            needs_key: readers()
                .any(|table| table.key.is_none() && (is_keyed(table) || table.drop_duplicates.is_some())),
            environment: &self.environment,
            database: renewal.and_then(|renewal| renewal.database.as_deref()),
        })?;
        let (tables, misfits) = self.tables(name, &source, renewal)?;
        let rejects = (source.on_error == OnError::DeadLetter).then(|| self.rejects_table(name)).transpose()?;
        Ok(SourcePlan {
            name: name.to_owned(),
            kind: source.r#type.name(),
            input: source.input,
            tables,
            rejects,
            misfits,
            planner: self.clone(),
        })
    }

    /// Whether a job starts in spite of this error of one table, which it meets again when it opens that table.
    pub fn stops_alone(&self, error: &Error) -> bool {
        self.environment.is_job && matches!(error.kind(), ErrorKind::Data | ErrorKind::Storage)
    }

    /// The entries under `tables` whose `from` names this source, each with its key.
    pub fn entries_of(&self, source: &str) -> impl Iterator<Item = &(String, file::Table)> {
        self.entries
            .iter()
            .filter(move |(_, table)| table.sql.is_none() && origin(table).is_some_and(|(from, _)| from == source))
    }

    /// The tables that a source feeds, and those that it cannot.
    fn tables(
        &self,
        name: &str,
        source: &PlannedSource,
        renewal: Option<&Renewal>,
    ) -> Result<(Vec<TablePlan>, Vec<Misfit>)> {
        let (mut tables, mut misfits) = (Vec::<TablePlan>::new(), Vec::new());
        let Some(input) = &source.input else { return Ok((tables, misfits)) };
        let is_start = renewal.is_none();
        let matching = Matching { planner: self, source_name: name, source, input, renewal };
        for matched in self.entries_of(name).flat_map(|(written, entry)| matching.tables(written, entry)) {
            match matched {
                Match::Fits(plan) => {
                    let others = tables.iter().map(|table| (&*table.spec.name, &table.spec.storage));
                    match self.check_folder((&plan.spec.name, &plan.spec.storage), others) {
                        Ok(()) => tables.push(*plan),
                        Err(error) if is_start => return Err(error),
                        // Its name in the lake may be the other table's.
                        Err(error) => misfits.push((input.tables()[plan.source_table].full_name(), error)),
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

    fn rejects_table(&self, source: &str) -> Result<TableSpec> {
        let (name, node) = (format!("{source}_rejects"), self.root.at(&["sources", source, "on_error"]));
        let storage = self.storage(&name, None, node)?;
        TableEntry::rejects(node, name, storage)
    }
}

//! Removes some rows of a table from every file of a pipeline, and finds the copies that are beyond its reach.

mod copies;

use std::ops::ControlFlow;

use self::copies::{CopyFinder, Likeness, named_table};
use super::rejects::{self, RejectedRecord, is_of_table};
use super::scan_source::scan_source;
use super::upkeep::delete_where;
use super::verify::{self, Verifier, wait_for_job};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::hudi::table::Table;
use crate::pipeline::{InputPlan, Plan, SourceInput, SourcePlan, StagePlan, TablePlan};
use crate::source::Source;
use crate::sql::Condition;
use crate::stage::repair;
use crate::storage::Storage;
use crate::write::TableSpec;

/// The erasure of the rows that match a condition.
pub struct Erasure<'a> {
    plan: &'a Plan,
    source: &'a SourcePlan,
    table: &'a TablePlan,
    sql: &'a str,
    condition: Condition,
    stop: &'a Flag,
    /// Each place that may still have a copy, with what to do about it.
    pub remains: Vec<String>,
}

impl<'a> Erasure<'a> {
    /// Fails unless a source feeds the table, and the condition fits its columns. It changes nothing.
    pub fn new(plan: &'a Plan, name: &str, sql: &'a str, stop: &'a Flag) -> Result<Self> {
        let mut tables = plan.sources.iter().flat_map(|source| source.tables.iter().map(move |table| (source, table)));
        let Some((source, table)) = tables.find(|(_, table)| table.spec.name == name) else {
            return Err(Error::Usage(match plan.stages.iter().any(|stage| stage.name == name) {
                true => format!("{name} is computed by a query; erase the rows in the table that they come from"),
                false => format!("the pipeline has no table {name} that a source feeds"),
            }));
        };
        let condition = Condition::new(sql, Table::open(&table.spec.storage)?.schema()?.stored())?;
        Ok(Self { plan, source, table, sql, condition, stop, remains: Vec::new() })
    }

    /// Deletes the rows, and notes whether their sources still have them.
    pub fn delete_rows(&mut self) -> Result<()> {
        log::info!("{}: {}", self.table.spec.name, delete_where(&self.table.spec.storage, self.sql, false)?);
        self.table.inputs.iter().try_for_each(|input| self.search_source(input))?;
        // A running job may have been behind, and has caught up now.
        delete_where(&self.table.spec.storage, self.sql, false).map(drop)
    }

    /// The stages that read the table, or one of these, each after those that it reads.
    pub fn stages(&self) -> Vec<&'a StagePlan> {
        let mut stages = Vec::<&StagePlan>::new();
        for stage in &self.plan.stages {
            let is_affected = |name: &str| name == self.table.spec.name || stages.iter().any(|one| one.name == name);
            if stage.inputs.iter().any(|input| is_affected(input.name())) {
                stages.push(stage);
            }
        }
        stages
    }

    /// Has each stage compute its query anew: by the running job, which it waits for, or else by the next.
    pub fn renew_stages(&mut self, is_running: bool) -> Result<()> {
        for StagePlan { name, storage, refresh, rejects, .. } in self.stages() {
            // Its rejected rows show too little to tell whose they are. It rejects again those that it still cannot take.
            if let Some(rejects) = rejects.as_ref()
                && Table::open_if_exists(&rejects.storage)?.is_some()
            {
                delete_where(&rejects.storage, "true", false)?;
            }
            if refresh.is_some() {
                let why = format!("{name} keeps its result until its next refresh; stop the job, and erase again");
                self.remains.extend(is_running.then_some(why));
                continue;
            }
            repair::request(storage)?;
            if is_running && !wait_for_job(storage, self.stop, || repair::is_requested(storage))? {
                return Err(Error::Refused(format!("the running job has not computed {name} anew; its log says why")));
            }
        }
        Ok(())
    }

    /// Once the stages are up to date: deletes the copies among rejected records, and purges all these tables.
    pub fn purge(&mut self) -> Result<()> {
        self.purge_table(&self.table.spec.name, &self.table.spec.storage)?;
        if let Some(rejects) = &self.source.rejects {
            self.purge_rejects(rejects)?;
        }
        for stage in self.stages() {
            self.purge_table(&stage.name, &stage.storage)?;
            if let Some(rejects) = &stage.rejects {
                self.purge_table(&rejects.name, &rejects.storage)?;
            }
            if verify::stage::has_frozen_rows(self.plan, stage)? {
                self.remains.push(format!(
                    "{} keeps results whose input has expired; remove any with `lakerace delete --purge`",
                    stage.name
                ));
            }
        }
        let is_twin = |other: &&TablePlan| {
            let is_shared = |input: &InputPlan| {
                self.table.inputs.iter().any(|own| (own.source, own.source_table) == (input.source, input.source_table))
            };
            other.spec.name != self.table.spec.name && other.inputs.iter().any(is_shared)
        };
        for twin in self.source.tables.iter().filter(is_twin) {
            log::warn!("{} is fed from the same table of the source, and needs its own `erase`", twin.spec.name);
        }
        Ok(())
    }

    fn purge_table(&mut self, name: &str, storage: &Storage) -> Result<()> {
        if Table::open_if_exists(storage)?.is_none() {
            return Ok(());
        }
        delete_where(storage, "false", true)?;
        log::info!("{name}: purged");
        let table = Table::open(storage)?;
        for savepoint in table.timeline.savepoints() {
            let at = savepoint.requested;
            self.remains.push(format!("{name} has the savepoint {at}; delete that, and erase again"));
        }
        if let Some(folder) = table.config.bootstrap_path() {
            self.remains.push(format!("{name} was bootstrapped from the files in {folder}, which stay as they are"));
        }
        let identifies = |column: &&String| {
            self.table.spec.key == [column.as_str()] || self.condition.inputs().index_of(column).is_ok()
        };
        for column in table.config.layout.partition_by.iter().filter(identifies) {
            self.remains.push(format!("{name} is partitioned by `{column}`, whose values stay in its timeline"));
        }
        Ok(())
    }

    fn purge_rejects(&mut self, rejects: &TableSpec) -> Result<()> {
        let (mut copies, mut unsure) = (Vec::new(), Vec::new());
        rejects::for_each(rejects, |record| {
            let Some(raw) = record.raw else { return Ok(()) };
            let mut likenesses = Vec::new();
            for input in self.table.inputs.iter().filter(|input| self.may_be_of(&record, input)) {
                likenesses.push(CopyFinder { condition: &self.condition, input }.likeness(raw)?);
            }
            if likenesses.contains(&Likeness::Copy) {
                copies.push(record.key.to_owned());
            } else if likenesses.contains(&Likeness::Unsure) {
                unsure.push(record.position.to_owned());
            }
            Ok(())
        })?;
        rejects::delete(rejects, &copies)?;
        log::info!("{}: deleted {} rows", rejects.name, copies.len());
        for position in unsure {
            self.remains.push(format!(
                "{} has the record of {position}, whose columns cannot be told apart; if it is a copy, remove it with \
                 `lakerace delete --purge`",
                rejects.name
            ));
        }
        self.purge_table(&rejects.name, &rejects.storage)
    }

    /// Whether nothing shows that a record is of another source or table.
    fn may_be_of(&self, record: &RejectedRecord, input: &InputPlan) -> bool {
        let source = &self.source.sources[input.source];
        record.place_in(&source.name).is_some_and(|place| match &source.input {
            Some(SourceInput::Database(_)) => is_of_table(&place, &input.table),
            Some(SourceInput::Records(records)) if records.tables().len() > 1 => {
                record.raw.and_then(named_table).is_none_or(|table| table == input.table.name)
            }
            _ => true,
        })
    }

    fn search_source(&mut self, input: &InputPlan) -> Result<()> {
        let source = &self.source.sources[input.source];
        let name = &source.name;
        match source.connected()? {
            // It makes its rows up.
            SourceInput::Records(_) if source.kind == "datagen" => {}
            SourceInput::Records(records) => {
                let found = self.first_record(&**records, input)?;
                self.remains.extend(found.map(|place| format!("the source {name} has such a record at {place}")));
            }
            SourceInput::Database(database) => {
                let (interval, budget) = (self.plan.checkpointing(false).interval, self.plan.budget());
                let verifier =
                    Verifier { database: &**database, table: self.table, input, interval, stop: self.stop, budget };
                let is_comparable = self.table.mirrors(input) && !input.transform.passes_changes_over();
                match is_comparable.then(|| verifier.compare()).transpose()?.flatten() {
                    Some(comparison) if comparison.missing == 0 => {}
                    Some(comparison) => self.remains.push(format!(
                        "the source {name} has {} rows of {} that the lake now lacks, which its next change or load \
                         would bring back; delete them there, and erase again",
                        comparison.missing,
                        input.table.full_name()
                    )),
                    None => log::warn!(
                        "{} cannot be compared with {name}, which may still have the rows",
                        self.table.spec.name
                    ),
                }
            }
        }
        Ok(())
    }

    /// Where the first record is that matches, of all that a source still has.
    fn first_record(&self, records: &dyn Source, input: &InputPlan) -> Result<Option<String>> {
        let (finder, mut found) = (CopyFinder { condition: &self.condition, input }, None);
        scan_source(records, None, &self.source.demand(input.source, true), self.stop, |parts, _| {
            for (_, part) in parts.tables.iter().filter(|(number, _)| *number == input.source_table) {
                let rows = input.transform.apply(part, &self.table.in_deletes(), &[])?.changes.rows;
                let mut first =
                    self.condition.matches(&rows)?.values().set_indices().next().map(|row| &part.origins.rows[row]);
                for reject in &part.rejects {
                    if first.is_none() && finder.likeness(&reject.raw)? == Likeness::Copy {
                        first = Some(&reject.origin);
                    }
                }
                found = found.take().or(first.map(|origin| part.origins.place(origin)));
            }
            Ok(if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(found)
    }
}

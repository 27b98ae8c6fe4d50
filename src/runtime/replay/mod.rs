//! Tries rejected records again.
//!
//! They are read from their source, which has them whole and in order. A database's table is loaded again instead.
//!
//! Invariant: a record leaves its rejects table only once every table has it, or has a later change of its row. A table
//! is never given a record that it has, so a replay that was interrupted can be repeated.

mod source;
mod survey;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use self::source::ReplaySource;
use self::survey::Survey;
use super::rejects::{self, is_of_table};
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::pipeline::{SourceInput, SourcePlan, Substitute};
use crate::source::database::Replica;
use crate::source::{Place, Source};
use crate::write::TableSpec;

/// What is found out about the rejected records of one source.
#[derive(Default)]
struct ReplayPlan {
    /// The record key of each.
    keys: BTreeMap<Place, String>,
    /// By a record, each table that lacks it and whether that is of its old image.
    wanted: HashMap<Place, Vec<(String, bool)>>,
    /// Why a record stays.
    kept: Mutex<BTreeMap<Place, String>>,
    superseded: usize,
    /// By the folder of each table without a key, how many of its inputs have yet to attach.
    keyless: Mutex<HashMap<String, isize>>,
}

/// The replay of one source's rejected records.
pub struct Replay {
    source: String,
    rejects: TableSpec,
    replay: Arc<ReplayPlan>,
    /// Its records have left the rejects table, to which the load returns those that are still bad.
    is_load: bool,
}

impl Replay {
    /// Decides what each table is to get, or asks a database for the loads. Every table must be up to date.
    pub fn prepare(plan: &SourcePlan, place: usize, rejects: &TableSpec, stop: &Flag) -> Result<Self> {
        let source = &plan.sources[place];
        let mut replay = ReplayPlan::default();
        rejects::for_each(rejects, |record| {
            replay.keys.extend(record.place_in(&source.name).map(|place| (place, record.key.to_owned())));
            Ok(())
        })?;
        match source.connected()? {
            _ if replay.keys.is_empty() => {}
            SourceInput::Database(database) => request_loads(plan, place, &**database, &replay)?,
            SourceInput::Records(records) => Survey::new(plan, place, &**records, stop).run(&mut replay)?,
        }
        let is_load = source.database().is_some();
        let replay = Self { source: source.name.clone(), rejects: rejects.clone(), replay: replay.into(), is_load };
        if is_load {
            replay.remove_records()?;
        }
        Ok(replay)
    }

    /// What has a job read these records in the place of their sources.
    pub fn substitute(replays: &[Self]) -> Substitute {
        let wanting = replays.iter().filter(|replay| !replay.replay.wanted.is_empty());
        let replay: HashMap<_, _> = wanting.map(|replay| (replay.source.clone(), replay.replay.clone())).collect();
        Arc::new(move |name: &str, source: Arc<dyn Source>| match replay.get(name) {
            Some(replay) => Arc::new(ReplaySource { inner: source, replay: replay.clone() }) as Arc<dyn Source>,
            None => source,
        })
    }

    /// Once that job has succeeded: removes the records that are dealt with, and reports.
    pub fn finish(self) -> Result<()> {
        if !self.is_load {
            self.remove_records()?;
        }
        let (source, mut left) = (&self.source, 0);
        let mut by_reason = BTreeMap::<_, (usize, String)>::new();
        let kept = self.replay.kept.lock();
        rejects::for_each(&self.rejects, |record| {
            if let Some(place) = record.place_in(source) {
                let why = kept.get(&place).map_or(record.error, String::as_str);
                by_reason.entry(why.to_owned()).or_insert_with(|| (0, record.position.to_owned())).0 += 1;
                left += 1;
            }
            Ok(())
        })?;
        let (tried, superseded) = (self.replay.keys.len(), self.replay.superseded);
        let replayed = tried.saturating_sub(left + superseded);
        log::info!(
            event = "replay", source = &**source, replayed, superseded, left;
            "{source}: replayed {replayed} of {tried} records; {superseded} had a later change, and {left} stay in {}",
            self.rejects.name
        );
        for (why, (count, position)) in by_reason.iter().take(REASONS_SHOWN) {
            let others = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            log::warn!("{position}{others}: {why}");
        }
        Ok(())
    }

    fn remove_records(&self) -> Result<()> {
        let kept = self.replay.kept.lock();
        let done = self.replay.keys.iter().filter(|(place, _)| !kept.contains_key(place));
        rejects::delete(&self.rejects, &done.map(|(_, key)| key.clone()).collect::<Vec<_>>())
    }
}

const REASONS_SHOWN: usize = 10;

/// A load brings each row as it is now, and writes only the differences.
fn request_loads(plan: &SourcePlan, place: usize, database: &dyn Replica, replay: &ReplayPlan) -> Result<()> {
    let mut kept = replay.kept.lock();
    let is_fed = |record: &&Place| plan.inputs_from(place).any(|(_, input)| is_of_table(record, &input.table));
    for record in replay.keys.keys().filter(|record| !is_fed(record)) {
        kept.insert(record.clone(), "its table is no longer replicated".into());
    }
    for (table, input) in plan.inputs_from(place) {
        let mut records = replay.keys.keys().filter(|record| is_of_table(record, &input.table)).peekable();
        if records.peek().is_none() {
            continue;
        }
        let is_mirror = table.mirrors(input);
        if table.spec.is_reloadable && is_mirror {
            database.request_load(&table.consumer_name(input))?;
        }
        if !table.spec.is_reloadable || !is_mirror || table.spec.keeps_history {
            let why = format!("{} keeps every version of a row, and the database has only the last", table.spec.name);
            kept.extend(records.map(|record| (record.clone(), why.clone())));
        }
    }
    Ok(())
}

//! The recent instants of each table. They reach further back than its active timeline, which the archiver keeps short.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;

use super::report::age;
use crate::hudi::data_writer::Counts;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::Action;
use crate::status::Summary;

/// Beside these, a table keeps the last instant of each action.
const INSTANTS: usize = 500;

struct Entry {
    action: Action,
    state: &'static str,
    completed: Option<InstantTime>,
    counts: Option<Counts>,
}

/// One instant of a table's timeline, for the dashboard.
#[derive(Serialize)]
pub struct InstantReport {
    instant: String,
    action: &'static str,
    state: &'static str,
    age_seconds: f64,
    seconds: Option<f64>,
    /// Known for the commits of this run.
    counts: Option<Counts>,
}

/// By a table's name, its instants by their times and actions.
#[derive(Default)]
pub struct Timelines(HashMap<String, BTreeMap<(InstantTime, &'static str), Entry>>);

impl Timelines {
    /// Takes in the active timeline of each of the job's tables, and forgets any other table.
    pub fn note_all(&mut self, summaries: &[Summary]) {
        let names: HashSet<_> = summaries.iter().map(|summary| &summary.name).collect();
        self.0.retain(|name, _| names.contains(name));
        summaries.iter().for_each(|summary| self.note(summary));
    }

    fn note(&mut self, summary: &Summary) {
        let Some(timeline) = summary.table.as_ref().map(|table| &table.timeline) else { return };
        let entries = self.0.entry(summary.name.clone()).or_default();
        // Any other instant that has gone was rolled back, or undone by a restore.
        entries.retain(|(time, _), entry| {
            entry.completed.is_some()
                && (!entry.action.is_write() || timeline.is_archived(*time) || timeline.get(*time).is_some())
        });
        for instant in timeline.instants() {
            let counts =
                summary.recent.iter().find(|(time, _)| *time == instant.requested && instant.action.is_write());
            let (action, state, completed) = (instant.action, instant.state.name(), instant.completed());
            let entry = entries.entry((instant.requested, action.name()));
            let entry = entry.or_insert(Entry { action, state, completed, counts: None });
            entry.counts = entry.counts.or(counts.map(|(_, counts)| *counts));
        }
        let last: HashMap<_, _> = entries.keys().map(|(time, action)| (*action, *time)).collect();
        if let Some(first) = entries.keys().nth_back(INSTANTS - 1).copied() {
            entries.retain(|key, _| *key >= first || last[key.1] == key.0);
        }
    }

    /// A table's instants, the newest first.
    pub fn report(&mut self, summary: &Summary) -> Vec<InstantReport> {
        self.note(summary);
        let Some((table, entries)) = summary.table.as_ref().zip(self.0.get(&summary.name)) else { return Vec::new() };
        let report = |((time, action), entry): (&(InstantTime, &'static str), &Entry)| InstantReport {
            instant: time.to_string(),
            action,
            state: entry.state,
            age_seconds: age(table, *time),
            seconds: entry.completed.map(|at| at.since(*time).as_secs_f64()),
            counts: entry.counts,
        };
        entries.iter().rev().map(report).collect()
    }
}

//! Tells stages of the moments at which a source's tables are all committed, and at one position.
//!
//! Tables commit a checkpoint one by one, and one may be a checkpoint ahead of another. So each table's timeline
//! is kept as it was after each checkpoint, until all have passed that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{Epoch, EpochTracker, TableSnapshot};
use crate::dataflow::Checkpoint;
use crate::hudi::table::Table;
use crate::pipeline::StageInput;
use crate::write::{TableId, TableSpec};

struct AttachedTable {
    origin: StageInput,
    is_append_only: bool,
    is_read: bool,
    timelines: BTreeMap<Checkpoint, Arc<Table>>,
    stopped_at: Checkpoint,
}

/// Where a chain's tables are once a checkpoint is committed.
#[derive(PartialEq)]
pub struct Alignment {
    /// Those whose inputs are all at their source's position.
    pub aligned: Vec<TableId>,
    /// For a stage, the epoch that it has taken.
    pub epoch: Option<Epoch>,
}

/// Of one source, or one stage.
pub struct EpochPublisher {
    tracker: Arc<EpochTracker>,
    /// `None` for a stage.
    source: Option<String>,
    tables: BTreeMap<TableId, AttachedTable>,
    uncommitted: VecDeque<(Checkpoint, Alignment)>,
    last: Option<(Checkpoint, Alignment)>,
    /// The checkpoints before this one are committed.
    committed: Checkpoint,
}

impl EpochPublisher {
    /// `source` is `None` for a stage.
    pub fn new(tracker: Arc<EpochTracker>, source: Option<String>) -> Self {
        Self { tracker, source, tables: BTreeMap::new(), uncommitted: VecDeque::new(), last: None, committed: 0 }
    }

    /// Adds a table as it is now, and tells the tracker of its columns.
    pub fn attach(&mut self, id: TableId, spec: &TableSpec, table: Arc<Table>) {
        let origin = match &self.source {
            Some(source) => StageInput::Fed { table: spec.name.clone(), source: source.clone() },
            None => StageInput::Stage(spec.name.clone()),
        };
        self.tracker.describe(origin.clone(), spec);
        // It may have been detached for one.
        self.tracker.note_command(&origin);
        let attached = AttachedTable {
            is_read: self.source.is_none() || self.tracker.is_read(&origin),
            origin,
            is_append_only: spec.is_append_only(),
            timelines: [(0, table)].into(),
            stopped_at: Checkpoint::MAX,
        };
        self.tables.insert(id, attached);
    }

    /// What was said of it holds no longer if it attaches again.
    pub fn detach(&mut self, id: TableId) {
        self.tables.remove(&id);
        for (_, alignment) in self.uncommitted.iter_mut().chain(&mut self.last) {
            alignment.aligned.retain(|other| *other != id);
        }
    }

    /// The tables that stages read.
    pub fn read_tables(&self) -> Vec<TableId> {
        self.tables.iter().filter(|(_, table)| table.is_read).map(|(id, _)| *id).collect()
    }

    /// The job has other stages now.
    pub fn refresh(&mut self) {
        for table in self.tables.values_mut() {
            table.is_read = self.tracker.is_read(&table.origin);
        }
        self.announce();
    }

    /// The table has this timeline after the checkpoint. A command, such as a delete, amends the table's last one.
    pub fn record(&mut self, id: TableId, checkpoint: Option<Checkpoint>, timeline: Arc<Table>) {
        let Some(table) = self.tables.get_mut(&id) else { return };
        if checkpoint.is_none() {
            self.tracker.note_command(&table.origin);
        }
        let checkpoint = checkpoint.or(table.timelines.keys().next_back().copied()).unwrap_or(0);
        table.timelines.insert(checkpoint, timeline);
        if self.last.as_ref().is_some_and(|(last, _)| checkpoint <= *last) {
            self.announce();
        }
    }

    /// Where the tables are once the checkpoint is committed.
    pub fn stand(&mut self, checkpoint: Checkpoint, alignment: Alignment) {
        let entry = (checkpoint, alignment);
        if self.uncommitted.back().or(self.last.as_ref()) != Some(&entry) {
            self.uncommitted.push_back(entry);
            self.committed(self.committed);
        }
    }

    /// The table commits nothing from this checkpoint on.
    pub fn stop(&mut self, id: TableId, from: Checkpoint) {
        if let Some(table) = self.tables.get_mut(&id) {
            table.stopped_at = table.stopped_at.min(from);
        }
    }

    /// The checkpoints before this one are committed, so it announces where they have left the tables.
    pub fn committed(&mut self, before: Checkpoint) {
        self.committed = before;
        while let Some(entry) = self.uncommitted.pop_front_if(|(checkpoint, _)| *checkpoint < before) {
            self.last = Some(entry);
            self.announce();
        }
    }

    fn announce(&mut self) {
        let Some((checkpoint, Alignment { aligned, epoch })) = &self.last else { return };
        let mut snapshots = Vec::new();
        for (id, table) in &mut self.tables {
            while table.timelines.range(..=checkpoint).nth(1).is_some() {
                table.timelines.pop_first();
            }
            if table.is_read {
                let is_aligned = *checkpoint < table.stopped_at && aligned.contains(id);
                let timeline = table.timelines.values().next().filter(|_| is_aligned).cloned();
                let is_append_only = table.is_append_only;
                snapshots.push((table.origin.clone(), timeline.map(|table| TableSnapshot { table, is_append_only })));
            }
        }
        if !snapshots.is_empty() {
            self.tracker.publish(*epoch, snapshots);
        }
    }
}

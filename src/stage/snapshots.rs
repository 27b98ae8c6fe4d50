//! When a stage's state gets a snapshot, and which snapshot the stage is opened with.
//!
//! Invariant: a snapshot is of input commits that the stage's table has. So an opening takes the state from there to the
//! table's position without writing anything, and goes on.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::horizon::Horizon;
use super::inputs::InputReader;
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::Checkpoint;
use crate::hudi::changes::{has_write, latest_cursor, own_writes_since};
use crate::hudi::metadata::DELETE_PARTITION_OPERATION;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::sql::{Program, ResultLayout, View, ViewRuns};
use crate::state::{RunStore, SnapshotPolicy, Snapshots, last_purge, stable_hash};
use crate::write::WriteContext;

/// Replaying a change through a query takes so many times as long as through an index, by where its state is.
const COST_IN_MEMORY: u64 = 4;
const COST_IN_FILES: u64 = 512;

#[derive(Clone, Serialize, Deserialize)]
struct QueryPosition {
    /// For each input, the completion time of its last commit, and its last purge.
    cursors: Vec<InstantTime>,
    purges: Vec<String>,
    /// No command had written to the stage's own table up to this completion time.
    own: InstantTime,
    horizon: Horizon,
}

/// A snapshot whose runs are being written.
struct Pending {
    cursors: Vec<InstantTime>,
    horizon: Horizon,
    /// The one that commits its step, once that is known.
    checkpoint: Option<Checkpoint>,
}

/// The snapshots of one open stage's query.
pub struct QuerySnapshots {
    context: Arc<WriteContext>,
    snapshots: Snapshots,
    policy: SnapshotPolicy,
    /// What memory can hold of state, in bytes.
    memory_room: u64,
    was_edited: Flag,
    clock: Clock,
    /// Of each input, from before any of its rows were read.
    purges: Vec<String>,
    /// The inputs' commits that the last snapshot has, for as long as they are to keep what came after.
    pub cursors: Option<Vec<InstantTime>>,
    /// The changes and the passes since the last snapshot. The first pass makes one due.
    changes: u64,
    passes: usize,
    pending: Option<Pending>,
    committed: Checkpoint,
    has_stopped: bool,
}

/// Of whatever gives a stage's state its meaning.
pub fn fingerprint(program: &Program, shape: &ResultLayout, inputs: &[InputReader]) -> String {
    let input = |input: &InputReader| {
        let table = &input.snapshot.table;
        (input.origin.name().to_owned(), input.snapshot.is_append_only, table.config.has_global_keys())
    };
    let columns: Vec<_> =
        shape.columns.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type())).collect();
    let inputs: Vec<_> = inputs.iter().map(input).collect();
    let text = format!("{} {inputs:?} {columns:?} {:?} {:?}", program.fingerprint(), shape.key, shape.text_places);
    format!("{:016x}", stable_hash(text.as_bytes()))
}

fn purges_of(inputs: &[InputReader]) -> Result<Vec<String>> {
    inputs.iter().map(|input| last_purge(&input.snapshot.table.storage)).collect()
}

impl QuerySnapshots {
    /// Returns the last snapshot's runs too, if it fits the table, and `resume` makes anything of its cursors.
    pub fn open<R>(
        (context, was_edited, clock): (&Arc<WriteContext>, Flag, Clock),
        store: &Arc<RunStore>,
        fingerprint: String,
        inputs: &[InputReader],
        resume: impl FnOnce(&[InstantTime], &Horizon) -> Result<Option<R>>,
    ) -> Result<(Self, Option<(ViewRuns, R)>)> {
        let purges = purges_of(inputs)?;
        let (snapshots, restored) = Snapshots::open(store, fingerprint, &[], |position: &QueryPosition| {
            let writes = own_writes_since(&context.table, position.own, position.own)?;
            let has_all_rows =
                writes.is_some_and(|writes| !writes.iter().any(|(_, own)| own.is(DELETE_PARTITION_OPERATION)));
            let mut fits = position.purges == purges && has_all_rows;
            for (input, cursor) in inputs.iter().zip(&position.cursors) {
                fits = fits && has_write(&input.snapshot.table, *cursor)?;
            }
            if fits { resume(&position.cursors, &position.horizon) } else { Ok(None) }
        })?;
        let own = Self {
            context: context.clone(),
            policy: SnapshotPolicy::new(&store.memory, context.spec.retention.commits),
            memory_room: store.memory.room() as u64,
            cursors: restored.as_ref().map(|(manifest, _)| manifest.position.cursors.clone()),
            changes: if restored.is_some() { 0 } else { u64::MAX },
            passes: 0,
            pending: None,
            committed: 0,
            has_stopped: false,
            snapshots,
            was_edited,
            clock,
            purges,
        };
        Ok((own, restored.map(|(manifest, resumed)| (manifest.tables, resumed))))
    }

    fn is_kept(&self, view: &View) -> bool {
        view.state_bytes >= self.policy.least_bytes || self.snapshots.has_runs()
    }

    /// Fails if the state may have what a command has since removed from the lake. Unless one is known to have run, only
    /// a state that has files is worth the look.
    pub fn check_commands(&self, view: &View, inputs: &[InputReader], has_run: bool) -> Result<()> {
        let has_files = self.is_kept(view) || !self.context.state_stats.has_no_files();
        if has_files && self.was_edited.is_raised() {
            return Err(Error::Changed("a command has changed its rows".into()));
        }
        match !(has_files || has_run) || purges_of(inputs)? == self.purges {
            true => Ok(()),
            false => Err(Error::Changed("an input has been purged".into())),
        }
    }

    /// Counts a pass of so many changes.
    pub fn add_pass(&mut self, changes: u64) {
        self.changes = self.changes.saturating_add(changes);
        self.passes += 1;
    }

    /// The stage is ending, so any change makes a snapshot due.
    pub fn hasten(&mut self) {
        self.snapshots.prepare_to_end();
        if self.changes > 0 {
            self.changes = u64::MAX;
        }
    }

    /// Begins a snapshot if one is due. The view is between two steps, at these `cursors`. Its last step is committed
    /// by `checkpoint`, if that has ended.
    pub fn begin_if_due(
        &mut self,
        view: &mut View,
        (cursors, horizon): (Vec<InstantTime>, &Horizon),
        checkpoint: Option<Checkpoint>,
    ) {
        let cost = if view.state_bytes > self.memory_room { COST_IN_FILES } else { COST_IN_MEMORY };
        let is_behind = self.changes >= (self.policy.changes / cost).max(4) || self.passes >= self.policy.commits;
        if is_behind && !self.has_stopped && self.pending.is_none() && self.is_kept(view) {
            view.begin_snapshot();
            self.pending = Some(Pending { cursors, horizon: horizon.clone(), checkpoint });
            (self.changes, self.passes) = (0, 0);
        }
    }

    /// Takes note that this checkpoint has ended.
    pub fn barrier(&mut self, checkpoint: Checkpoint) {
        if let Some(pending) = &mut self.pending {
            pending.checkpoint.get_or_insert(checkpoint);
        }
    }

    /// The checkpoints before this one are committed.
    pub fn committed(&mut self, before: Checkpoint) {
        self.committed = before;
    }

    /// No snapshot is taken from now on.
    pub fn give_up(&mut self) {
        (self.pending, self.has_stopped) = (None, true);
    }

    /// Whether one has begun, and has no manifest yet.
    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Between two steps: writes the manifest once its runs are durable and its step is committed. Says whether the
    /// snapshot is over.
    pub fn finish(&mut self, view: &mut View) -> Result<bool> {
        let checkpoint = self.pending.as_ref().and_then(|pending| pending.checkpoint);
        if checkpoint.is_none_or(|checkpoint| checkpoint >= self.committed) {
            return Ok(false);
        }
        let Some(parts) = view.take_snapshot()? else { return Ok(false) };
        let Some(pending) = self.pending.take() else { return Ok(false) };
        if let Err(error) = self.save(parts, pending) {
            let name = &self.context.spec.name;
            log::warn!("{name}: its state has no new snapshot, so a restart would take longer: {error}");
            // Its inputs must not keep their changes for ever.
            self.cursors = None;
        }
        Ok(true)
    }

    fn save(&mut self, parts: Vec<Result<ViewRuns>>, Pending { cursors, horizon, .. }: Pending) -> Result<()> {
        let mut tables = ViewRuns::new();
        for part in parts.iter().flatten() {
            tables.resize(part.len(), Vec::new());
            for (all, own) in tables.iter_mut().zip(part) {
                all.extend(own);
            }
        }
        self.snapshots.note(&tables);
        parts.into_iter().try_for_each(|part| part.map(drop))?;
        // A command raises the flag before it commits.
        let own = latest_cursor(&Table::open(&self.context.spec.storage)?);
        if !self.was_edited.is_raised() {
            let position = QueryPosition { cursors: cursors.clone(), purges: self.purges.clone(), own, horizon };
            self.snapshots.save(tables, position, self.clock.now())?;
            self.cursors = Some(cursors);
        }
        Ok(())
    }
}

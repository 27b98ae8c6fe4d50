//! When a table's record index gets a snapshot, and which snapshot it is opened with.
//!
//! Each worker's part has whole checkpoints, though not all parts have the same ones. The manifest is written once the
//! last of those is committed, and an opening replays the commits after those that every part has.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::WriteContext;
use super::record_index::IndexRuns;
use crate::base::error::Result;
use crate::dataflow::wire::message;
use crate::dataflow::{Budget, Checkpoint};
use crate::hudi::changes::{latest_cursor, own_writes_since};
use crate::hudi::metadata::{CLUSTER_OPERATION, DELETE_PARTITION_OPERATION, WriteStat};
use crate::hudi::progress::RESOLVED_KEY;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::Instant;
use crate::state::{RunPart, RunStore, SnapshotPolicy, Snapshots, StateKind};
use crate::status::SliceCounts;
use crate::table::TableWriter;

/// Opening a file takes as long as replaying so many changes.
const CHANGES_A_FILE: u64 = 500;
const CHANGES_A_REMOTE_FILE: u64 = 20_000;
/// Where no more files than this take as long as a replay may, a table that stops saves a last snapshot.
const FEW_FILES: u64 = 100;

/// One worker's part of a snapshot.
#[derive(Serialize, Deserialize)]
pub struct IndexPart {
    /// It has the checkpoints before this one.
    pub before: Checkpoint,
    pub indexes: [IndexRuns; 2],
}

message!((u64, Result<IndexPart>));

/// What a table's index is opened with, in place of the keys in its files.
#[derive(Serialize, Deserialize)]
pub struct RestoredIndex {
    /// The record index, and the ordering values of partial rows.
    pub indexes: [IndexRuns; 2],
    /// The commits to replay, the oldest first.
    pub commits: Vec<Instant>,
}

#[derive(Clone, Serialize, Deserialize)]
struct IndexPosition {
    /// Every part has the commits that completed up to this time.
    all_until: InstantTime,
    /// No part has a later one than this.
    some_until: InstantTime,
    expiries: [Vec<(u32, Option<u64>)>; 2],
}

/// A commit that the last snapshot may lack.
struct LaterCommit {
    checkpoint: Checkpoint,
    completed: InstantTime,
    /// What it would take to replay, in changes.
    cost: u64,
}

/// The snapshots of one open table's index.
pub struct IndexSnapshots {
    snapshots: Snapshots,
    policy: SnapshotPolicy,
    /// What opening a file takes, in changes.
    file_cost: u64,
    /// What the commits since the last snapshot would take to replay, and how many they are.
    cost: u64,
    commits: usize,
    /// Set from a request until its parts have come: the last commit before it, and those since.
    requested: Option<(InstantTime, Vec<LaterCommit>)>,
    /// The table has no index, or that has changes which will never be committed.
    is_off: bool,
}

fn replay_cost<'a>(files: impl Iterator<Item = &'a WriteStat>, file_cost: u64) -> u64 {
    files.map(|file| file_cost + (file.num_writes.unwrap_or(0) + file.num_deletes.unwrap_or(0)) as u64).sum()
}

fn fingerprint(context: &WriteContext) -> String {
    let (spec, columns) = (&context.spec, context.schema.columns());
    let inputs: Vec<_> =
        spec.inputs.iter().filter(|_| spec.is_partial()).map(|input| (&input.name, &input.ordering)).collect();
    let types = columns.fields().iter().filter(|field| spec.places_rows_by(field.name()));
    let types: Vec<_> = types.map(|field| field.data_type().to_string()).collect();
    let settings = (spec.operation, spec.merge, spec.drop_duplicates, spec.remember_for);
    serde_json::json!([spec.layout, spec.key, types, inputs, settings]).to_string()
}

impl IndexSnapshots {
    /// Gives `context` the snapshot that it is [restored](WriteContext::restored) from, if one fits the table.
    pub fn open(context: &mut WriteContext, writer: &TableWriter, budget: &Budget) -> Result<Self> {
        let (spec, table, mut cost) = (&context.spec, writer.table(), 0);
        let file_cost = if spec.storage.is_remote() { CHANGES_A_REMOTE_FILE } else { CHANGES_A_FILE };
        // The parts of an unfinished load are no commits, and cannot be replayed.
        let may_restore = spec.has_key_index() && !context.is_retyped && writer.precommit().is_none();
        let resume = |position: &IndexPosition| {
            let commits =
                if may_restore { own_writes_since(table, position.all_until, position.some_until)? } else { None };
            let mut replayed = Vec::new();
            for (commit, metadata) in commits.iter().flatten() {
                let is_usual = metadata.is(spec.operation.hudi_name());
                // The ordering values of partial rows would outlast their partitions.
                let only_replaces =
                    metadata.is(CLUSTER_OPERATION) || (metadata.is(DELETE_PARTITION_OPERATION) && !spec.is_partial());
                if !is_usual && metadata.stats().next().is_none() && metadata.replaced().next().is_none() {
                    continue;
                }
                let is_resolved = spec.layout.buckets.is_some() || metadata.extra(RESOLVED_KEY).is_some();
                if !(only_replaces || (is_usual && is_resolved)) || Some(commit.requested) == context.truncated_at {
                    return Ok(None);
                }
                cost += file_cost * metadata.replaced().count() as u64;
                cost += replay_cost(metadata.stats(), file_cost);
                replayed.push(commit.clone());
            }
            Ok(commits.map(|_| replayed))
        };
        let unwanted = if spec.is_stage { &[StateKind::Scratch][..] } else { &[StateKind::Scratch, StateKind::Query] };
        let store = context.run_store(budget, StateKind::Index);
        let (snapshots, restored) = Snapshots::open(&store, fingerprint(context), unwanted, resume)?;
        let (policy, is_off) = (SnapshotPolicy::new(&budget.state, spec.retention.commits), !spec.has_key_index());
        context.restored = restored.map(|(manifest, commits)| {
            let (mut runs, expiries) = (manifest.tables.into_iter(), manifest.position.expiries);
            let indexes = expiries.map(|expiries| IndexRuns { runs: runs.next().unwrap_or_default(), expiries });
            RestoredIndex { indexes, commits }
        });
        let commits = context.restored.as_ref().map(|restored| restored.commits.len());
        let (cost, commits) = commits.map_or((u64::MAX, 0), |commits| (cost, commits));
        Ok(Self { snapshots, policy, file_cost, cost, commits, requested: None, is_off })
    }

    /// Takes note of a commit that the writer has just completed.
    pub fn add_commit(&mut self, checkpoint: Checkpoint, writer: &TableWriter, cost: u64) {
        self.cost = self.cost.saturating_add(cost);
        self.commits += 1;
        if let Some((_, later)) = &mut self.requested {
            later.push(LaterCommit { checkpoint, completed: latest_cursor(writer.table()), cost });
        }
    }

    /// What [`Self::add_commit`] is told of a commit of these files. No snapshot outlasts one that `truncates`.
    pub fn cost_of(&self, files: &[WriteStat], truncates: bool) -> u64 {
        if truncates { u64::MAX } else { replay_cost(files.iter(), self.file_cost) }
    }

    /// The index has taken changes that the table will not have.
    pub fn turn_off(&mut self) {
        self.is_off = true;
    }

    /// Whether the index has a snapshot, or a table of these files should have one.
    pub fn is_kept(&self, files: &SliceCounts) -> bool {
        let is_large = files.base_bytes + files.log_bytes >= self.policy.least_bytes;
        let has_many = files.slices + files.log_files >= FEW_FILES.max(self.policy.changes / self.file_cost);
        !self.is_off && (is_large || has_many || self.snapshots.has_runs())
    }

    /// The table is about to be closed. Where its files are slow to open, any commit then makes a snapshot due.
    pub fn hasten(&mut self) {
        self.snapshots.prepare_to_end();
        if self.commits > 0 && self.file_cost * FEW_FILES >= self.policy.changes {
            self.cost = self.cost.max(self.policy.changes);
        }
    }

    /// Says whether the workers are to be asked for their parts now.
    pub fn request_if_due(&mut self, writer: &TableWriter, files: &SliceCounts) -> bool {
        let is_behind = self.cost >= self.policy.changes || self.commits >= self.policy.commits;
        let is_due = is_behind && self.is_kept(files) && self.requested.is_none() && writer.precommit().is_none();
        if is_due {
            self.requested = Some((latest_cursor(writer.table()), Vec::new()));
            (self.cost, self.commits) = (0, 0);
        }
        is_due
    }

    /// Writes the manifest of all workers' parts, if their checkpoints `are_committed`.
    pub fn save(
        &mut self,
        context: &WriteContext,
        writer: &TableWriter,
        parts: Vec<Result<IndexPart>>,
        are_committed: bool,
    ) -> Result<()> {
        let Some((requested_at, later)) = self.requested.take() else { return Ok(()) };
        let retention = context.spec.remember_for.unwrap_or_default().as_millis() as u64;
        let latest_expiry = writer.now().as_millis().saturating_add(retention);
        let mut tables: Vec<Vec<RunPart>> = vec![Vec::new(); 2];
        let mut expiries = [BTreeMap::new(), BTreeMap::new()];
        for part in parts.iter().flatten() {
            for ((runs, times), index) in tables.iter_mut().zip(&mut expiries).zip(&part.indexes) {
                runs.extend(&index.runs);
                times.extend(index.expiries.iter().map(|(id, time)| (*id, time.or(Some(latest_expiry)))));
            }
        }
        self.snapshots.note(&tables);
        let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
        let before = parts.iter().map(|part| part.before).min().unwrap_or(0);
        if !are_committed || self.is_off || writer.precommit().is_some() {
            return Ok(());
        }
        let (included, replayed) = later.split_at(later.partition_point(|commit| commit.checkpoint < before));
        self.cost = replayed.iter().fold(0, |all, commit| all.saturating_add(commit.cost));
        self.commits = replayed.len();
        if self.cost == u64::MAX {
            // Some part is from before a truncate.
            return Ok(());
        }
        let position = IndexPosition {
            all_until: included.last().map_or(requested_at, |commit| commit.completed),
            some_until: latest_cursor(writer.table()),
            expiries: expiries.map(|times| times.into_iter().collect()),
        };
        self.snapshots.save(tables, position, writer.clock().now())
    }
}

impl WriteContext {
    /// A store for the runs of one kind of its state.
    pub fn run_store(&self, budget: &Budget, kind: StateKind) -> Arc<RunStore> {
        RunStore::new(&budget.state, kind, Some(&self.spec.storage), &self.state_stats)
    }
}

//! Savepoints keep a commit's files from the cleaner; a restore goes back to one.

use std::collections::HashMap;

use super::committer::Committer;
use super::history::ArchivedTimeline;
use super::metadata::{
    InstantInfo, RestoreMetadata, RestorePlan, SavepointMetadata, SavepointPartitionMetadata, encode,
};
use super::progress::Progress;
use super::time::InstantTime;
use super::timeline::{Action, Instant, InstantState};
use super::tombstones;
use crate::base::error::{Error, Result};

impl Committer {
    /// Saves the last commit that was requested up to `at`, and returns its time.
    pub fn savepoint(&mut self, at: InstantTime) -> Result<InstantTime> {
        let Some(time) =
            self.table.timeline.commits().rfind(|commit| commit.requested <= at).map(|commit| commit.requested)
        else {
            return Err(self
                .table
                .refusal("has no commit up to that time in its active timeline; `lakerace timeline` lists them"));
        };
        if self.table.timeline.savepoints().any(|saved| saved.requested == time && saved.completed().is_some()) {
            return Ok(time);
        }
        self.table.check_retained(&[time])?;
        let mut partitions = HashMap::new();
        for slice in self.view.slices(time) {
            let partition_path = slice.group.partition.to_string();
            let empty =
                SavepointPartitionMetadata { partition_path: partition_path.clone(), savepoint_data_file: Vec::new() };
            let partition = partitions.entry(partition_path).or_insert(empty);
            partition.savepoint_data_file.extend(slice.files().map(|file| file.name().to_owned()));
        }
        let saved = SavepointMetadata {
            savepointed_by: "lakerace".into(),
            savepointed_at: self.clock.now().timestamp_millis(),
            comments: String::new(),
            partition_metadata: partitions,
            version: Some(1),
        };
        let savepoint = self.put(Instant::new(time, Action::Savepoint, InstantState::Inflight), &[])?;
        self.complete(&savepoint, &encode(&saved)?)?;
        Ok(time)
    }

    pub fn delete_savepoint(&mut self, at: InstantTime) -> Result<InstantTime> {
        let savepoint = self.find_savepoint(at)?;
        self.storage().delete(&self.table.timeline.path(&savepoint))?;
        self.remove_pending(&savepoint)?;
        Ok(savepoint.requested)
    }

    /// The savepoint that has the same rows as the table had at `at`, and the one at that very time if there are two.
    fn find_savepoint(&self, at: InstantTime) -> Result<Instant> {
        let timeline = &self.table.timeline;
        let alike = timeline.savepoints().filter(|saved| timeline.same_rows_at(saved.requested, at));
        let found = alike.max_by_key(|saved| saved.requested == at);
        found.cloned().ok_or_else(|| {
            let known: Vec<_> = timeline.savepoints().map(|saved| saved.requested.to_string()).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            self.table.refusal(format!("has no savepoint at that time; its savepoints: {known}"))
        })
    }

    /// Removes every commit after a savepoint. Returns the savepoint's time and how many went.
    pub fn restore(&mut self, at: InstantTime) -> Result<(InstantTime, usize)> {
        let target = self.find_savepoint(at)?.requested;
        if let Some(later) = self.table.timeline.savepoints().find(|saved| saved.requested > target) {
            return Err(self.table.refusal(format!(
                "has a later savepoint; to give it up, run `lakerace savepoint --delete --instant {}`",
                later.requested
            )));
        }
        if ArchivedTimeline::load(&self.table)?
            .instants_from(target.next())?
            .iter()
            .any(|instant| instant.action.is_commit())
        {
            return Err(self.table.refusal(format!("has archived commits after {target}, which cannot be undone")));
        }
        let instants_to_rollback: Vec<_> = self.commits_after(target).iter().map(InstantInfo::from).collect();
        let count = instants_to_rollback.len();
        let plan =
            RestorePlan { instants_to_rollback, version: Some(2), savepoint_to_restore_timestamp: Some(target.into()) };
        let restore = self.request(Action::Restore, &encode(&plan)?)?;
        self.finish_restore(&restore)?;
        Ok((target, count))
    }

    /// Newest first.
    fn commits_after(&self, target: InstantTime) -> Vec<Instant> {
        self.table.timeline.instants().rev().filter(|i| i.action.is_commit() && i.requested > target).cloned().collect()
    }

    pub(super) fn finish_restore(&mut self, restore: &Instant) -> Result<()> {
        let plan: RestorePlan = self.table.read_plan(restore)?;
        let target = plan.savepoint_to_restore_timestamp.as_deref().and_then(InstantTime::parse).ok_or_else(|| {
            Error::damaged(self.storage().full_path(&self.table.timeline.path(restore)), "it names no savepoint")
        })?;
        let restore = self.start(restore)?;
        // Each commit becomes pending again, newest first, so that a reader always sees some past snapshot.
        for commit in self.commits_after(target).iter().filter(|commit| commit.completed().is_some()) {
            self.storage().put(&self.table.timeline.path(&commit.in_state(InstantState::Inflight)), &[])?;
            self.storage().delete(&self.table.timeline.path(commit))?;
        }
        self.reload()?;
        tombstones::forget_after(self.storage(), target)?;
        Progress::forget_idle(self.storage())?;
        let mut done = RestoreMetadata {
            start_restore_time: restore.requested.to_string(),
            instants_to_rollback: plan.instants_to_rollback.iter().map(|info| info.commit_time.clone()).collect(),
            version: Some(1),
            restore_instant_info: plan.instants_to_rollback,
            ..RestoreMetadata::default()
        };
        for commit in self.commits_after(target) {
            let undone = self.undo(commit.requested, (&commit).into(), restore.requested)?;
            done.hoodie_restore_metadata.insert(commit.requested.to_string(), vec![Some(undone)]);
        }
        self.complete(&restore, &encode(&done)?)?;
        self.reload()
    }
}

//! Archiving: moves the oldest instants out of the active timeline.
//!
//! Invariant: what moves is an unbroken oldest run of completed instants, because readers take
//! everything before the active timeline for committed.

use std::time::Duration;

use super::{Keep, Policy, ServicePlan, ServiceTask, TableService, TaskOutput};
use crate::base::error::Result;
use crate::hudi::file_list::FileList;
use crate::hudi::history::ArchivedTimeline;
use crate::hudi::progress::Retention;
use crate::hudi::readers;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState, Timeline};
use crate::hudi::view::FileView;
use crate::table::{TableWriter, Transaction};

/// How many commits the active timeline has beyond those it must keep, at least and in each run.
const SLACK: usize = 10;

/// How long after it was signed S3 and Azure still take a request.
const REQUEST_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// Fewer than [`SLACK`] leaves, so that the list's last commit stays in the active timeline.
const COMMITS_BETWEEN_FILE_LISTS: usize = 10;

/// It also saves the [`FileList`].
#[derive(Default)]
pub(super) struct Archiver {
    /// The last commit that the saved list covers. `None` until that is needed.
    files_listed_at: Option<InstantTime>,
}

impl Archiver {
    fn list_files(&mut self, writer: &TableWriter) -> Result<()> {
        let table = writer.table();
        // A job that commits nothing has no list to save.
        let last_commit = table.timeline.commits().next_back().map(|commit| commit.requested);
        if self.files_listed_at.is_none() && last_commit < Some(writer.opened_at()) {
            return Ok(());
        }
        let mut listed_at = match self.files_listed_at {
            Some(known) => Some(known),
            None => FileList::load(table)?.map(|list| list.requested),
        };
        if table.timeline.commits().filter(|commit| Some(commit.requested) > listed_at).count()
            >= COMMITS_BETWEEN_FILE_LISTS
        {
            listed_at = FileList::save(table, writer.view())?;
        }
        self.files_listed_at = Some(listed_at.unwrap_or(InstantTime::MIN));
        Ok(())
    }
}

impl TableService for Archiver {
    fn plan(&mut self, writer: &mut TableWriter, policy: &Policy) -> Result<Option<ServicePlan>> {
        let Some(Keep::History(retention)) = policy.cleaning else { return Ok(None) };
        self.list_files(writer)?;
        let (table, view) = (writer.table(), writer.view());
        let needed = retention.commits.max(policy.compaction.delta_commits.unwrap_or(0));
        let before_rollback = before_recent_rollback(table, retention, writer.now());
        let spared_from = before_rollback.into_iter().chain(writer.first_uncompacted_in_metadata()).min();
        let mut due = due_instants(&table.timeline, view, needed, spared_from);
        if !due.is_empty() {
            let spared_from = readers::oldest_needed(table, writer.clock())?.into_iter().chain(spared_from).min();
            due = due_instants(&table.timeline, view, needed, spared_from);
        }
        if due.is_empty() {
            return Ok(None);
        }
        writer.sweep_anew()?;
        Ok(Some(ServicePlan { transaction: None, tasks: vec![ServiceTask::Archive(writer.table().clone(), due)] }))
    }

    fn finish(&mut self, writer: &mut TableWriter, _: Option<Transaction>, done: Vec<TaskOutput>) -> Result<usize> {
        let Some(TaskOutput::Archived(instants)) = done.first() else { return Ok(0) };
        writer.forget(instants);
        Ok(instants.len())
    }
}

/// The write before the first rollback whose writer may still have a file on its way. While that write is active,
/// no engine takes such a file for committed. A table that keeps less history waits less.
fn before_recent_rollback(table: &Table, retention: Retention, now: InstantTime) -> Option<InstantTime> {
    if !table.storage.is_remote() {
        return None;
    }
    let wait = REQUEST_LIFETIME.min(retention.duration);
    let is_recent = |instant: &&Instant| instant.action == Action::Rollback && now.since(instant.requested) < wait;
    let rollback = table.timeline.instants().find(is_recent)?;
    let before = table.timeline.writes().rfind(|write| write.requested < rollback.requested);
    Some(before.map_or(InstantTime::MIN, |write| write.requested))
}

/// `needed` is how many commits other services count. Nothing from `spared_from` on moves.
fn due_instants(timeline: &Timeline, view: &FileView, needed: usize, spared_from: Option<InstantTime>) -> Vec<Instant> {
    let keep = needed.saturating_add(SLACK);
    let Some(first_kept) = timeline.commits().nth_back(keep - 1) else { return Vec::new() };
    let before_pending = timeline.pending().next().map(|pending| {
        timeline
            .commits()
            .rfind(|commit| commit.requested < pending.requested)
            .map_or(InstantTime::MIN, |commit| commit.requested)
    });
    let bounds = [
        Some(first_kept.requested),
        before_pending,
        timeline.writes().next_back().map(|write| write.requested),
        timeline.savepoints().next().map(|savepoint| savepoint.requested),
        // Without its replacecommit, a replaced group that is not cleaned yet would show again.
        view.groups().filter_map(|(_, group)| group.replaced_at).min(),
        spared_from,
    ];
    let end = bounds.into_iter().flatten().min().unwrap_or(InstantTime::MIN);
    let due: Vec<_> = timeline.instants().take_while(|instant| instant.requested < end).cloned().collect();
    if due.iter().filter(|instant| instant.action.is_commit()).count() > SLACK { due } else { Vec::new() }
}

/// Appends the instants to the archived timeline, and then deletes their files, the completed ones last.
pub(super) fn archive(table: &Table, instants: &[Instant]) -> Result<()> {
    ArchivedTimeline::load(table)?.append(table, instants)?;
    let unfinished = instants
        .iter()
        .flat_map(|instant| [InstantState::Requested, InstantState::Inflight].map(|state| instant.in_state(state)));
    unfinished.chain(instants.iter().cloned()).try_for_each(|file| table.storage.delete(&table.timeline.path(&file)))
}

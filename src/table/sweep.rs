//! Removes what a former writer has put too late.
//!
//! A process that was paused may land its last requests after another has taken the table over. None of them can
//! commit, but Hudi takes any file from before the active timeline for committed, and any old instant for the start
//! of that timeline. So the former writer takes back what it finds it has put late, and in case it dies first, the
//! present one sweeps at its start and before it archives. Each rollback is also recorded beside the table, so that
//! a file which lands later still is never read by lakerace, and is swept at the next start.

use std::collections::BTreeSet;

use super::TableWriter;
use crate::base::error::Result;
use crate::hudi::history::ArchivedTimeline;
use crate::hudi::metadata::{RollbackMetadata, RollbackPlan};
use crate::hudi::rolled_back::{record_rollback, recorded_rollbacks};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState};
use crate::hudi::tombstones;

/// The instants of the active timeline that the archiver has been past: those that it has moved, and writes that
/// never completed. Hudi's own archiver may leave a savepoint behind on purpose.
fn passed_by_archiver(table: &Table) -> Result<BTreeSet<InstantTime>> {
    let Some(first) = table.timeline.instants().next() else { return Ok(BTreeSet::new()) };
    let archived: BTreeSet<_> = ArchivedTimeline::load(table)?
        .instants_from(first.requested)?
        .iter()
        .map(|instant| instant.requested)
        .collect();
    let is_passed = |instant: &&Instant| {
        let is_abandoned = instant.action.is_write() && instant.completed().is_none();
        (archived.contains(&instant.requested) || (is_abandoned && Some(&instant.requested) < archived.last()))
            && table.timeline.savepoints().all(|saved| saved.requested != instant.requested)
    };
    Ok(table.timeline.instants().filter(is_passed).map(|instant| instant.requested).collect())
}

/// The instants that the rollbacks of the active timeline have undone.
pub(super) fn rolled_back(table: &Table) -> Result<BTreeSet<InstantTime>> {
    let mut times = BTreeSet::new();
    for rollback in table.timeline.instants().filter(|i| i.action == Action::Rollback && i.completed().is_some()) {
        let target = match table.read_plan::<RollbackPlan>(rollback) {
            Err(error) if error.is_not_found() => None,
            plan => plan?.instant_to_rollback,
        };
        times.extend(target.and_then(|target| InstantTime::parse(&target.commit_time)));
    }
    times.retain(|time| !is_completed(table, *time));
    Ok(times)
}

fn is_completed(table: &Table, time: InstantTime) -> bool {
    table.timeline.get(time).and_then(Instant::completed).is_some()
}

impl TableWriter {
    /// Records that these instants were rolled back, and says whether it recorded any. It leaves out those that
    /// were completed or are pending all the same: Hudi runs a compaction again under the time that it rolled back.
    pub(super) fn record_rollbacks(&self, times: &BTreeSet<InstantTime>) -> Result<bool> {
        let mut gone: BTreeSet<_> = times.iter().filter(|time| self.table.timeline.get(**time).is_none()).collect();
        if let Some(first) = gone.first().filter(|first| self.table.timeline.is_archived(***first)) {
            for archived in ArchivedTimeline::load(&self.table)?.instants_from(**first)? {
                gone.remove(&archived.requested);
            }
        }
        for time in &gone {
            record_rollback(self.storage(), **time)?;
        }
        Ok(!gone.is_empty())
    }

    /// Records the rollbacks that another engine has archived, which may have left files.
    pub fn record_archived_rollbacks(&self) -> Result<()> {
        let mut times = BTreeSet::new();
        for instant in ArchivedTimeline::load(&self.table)?.instants_from(InstantTime::MIN)? {
            if instant.action == Action::Rollback {
                let done: RollbackMetadata = self.table.read(&instant)?;
                times.extend(done.commits_rollback.iter().filter_map(|time| InstantTime::parse(time)));
            }
        }
        self.record_rollbacks(&(&times - &recorded_rollbacks(self.storage())?)).map(drop)
    }

    /// Before instants are archived. No write may be open.
    pub fn sweep_anew(&mut self) -> Result<()> {
        if self.has_resumed || self.table.timeline.instants().any(|instant| instant.action == Action::Rollback) {
            self.reload()?;
            self.sweep()?;
        }
        Ok(())
    }

    /// Goes by what was last listed.
    pub(super) fn sweep(&mut self) -> Result<()> {
        let storage = self.storage().clone();
        let (mut rolled_back, recorded) = (rolled_back(&self.table)?, recorded_rollbacks(&storage)?);
        // Another engine, or an earlier version, made these.
        if self.record_rollbacks(&(&rolled_back - &recorded))? {
            self.reload()?;
        }
        rolled_back.extend(recorded.into_iter().filter(|time| !is_completed(&self.table, *time)));
        let passed = if storage.is_remote() { passed_by_archiver(&self.table)? } else { BTreeSet::new() };
        let is_late = |time: InstantTime| rolled_back.contains(&time);
        let files: Vec<_> = self
            .view
            .uncommitted
            .iter()
            .filter(|(_, file)| is_late(file.instant))
            .map(|(_, file)| file.path.to_string())
            .chain(self.view.abandoned.clone())
            .collect();
        let is_stray = |instant: &&Instant| is_late(instant.requested) || passed.contains(&instant.requested);
        let instants: Vec<_> = self.table.timeline.instants().filter(is_stray).cloned().collect();
        files.iter().try_for_each(|path| storage.delete(path))?;
        if !rolled_back.is_empty() {
            tombstones::delete_instants(&storage, is_late)?;
        }
        for instant in &instants {
            self.remove_pending(instant)?;
            storage.delete(&self.table.timeline.path(instant))?;
        }
        if files.len() + instants.len() > 0 { self.reload() } else { Ok(()) }
    }

    /// After the lock was found lost, with this instant's file perhaps just written.
    pub(super) fn take_back(&self, instant: &Instant) -> Result<()> {
        let table = Table::open(self.storage())?;
        let is_archived = passed_by_archiver(&table)?.contains(&instant.requested);
        // It has no data files yet, and the new writer rolls it back or has done so.
        let is_abandoned = instant.action.is_write() && !matches!(instant.state, InstantState::Completed(_));
        if is_archived || is_abandoned { self.storage().take_back(&table.timeline.path(instant)) } else { Ok(()) }
    }
}

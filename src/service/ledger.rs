//! A table's writer-side state: its committer, its progress, and which services are at work.
//!
//! Every change to the timeline goes through here, one at a time. After a failure nothing is remembered
//! of the service concerned: its plan is still pending on the timeline, and is taken up from there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::archiver;
use super::cleaner::{self, Keep};
use super::compaction::{self, CompactionPolicy};
use crate::base::error::{Error, Result};
use crate::hudi::committer::Committer;
use crate::hudi::data_writer::DataWriter;
use crate::hudi::file_list::{FileList, check_files_exist};
use crate::hudi::metadata::{CleanMetadata, CleanerPlan, WriteStat, encode};
use crate::hudi::progress::Progress;
use crate::hudi::scan::in_parallel;
use crate::hudi::schema::TableSchema;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant};
use crate::hudi::view::FileSlice;
use crate::hudi::{Stream, readers, tombstones};

const COMMITS_BETWEEN_TIDYING: usize = 8;
/// Fewer than the archiver leaves, so that the list's last commit stays in the active timeline.
const COMMITS_BETWEEN_FILE_LISTS: usize = 10;

/// Which services to plan. What is already pending is always taken up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    pub compaction: CompactionPolicy,
    pub cleaning: Option<Keep>,
    /// Set where tombstones are kept.
    pub delete_retention: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Compactor,
    Cleaner,
    Archiver,
}

/// Only a compaction may be left to another process. The others delete, which takes the table's lock.
#[derive(Serialize, Deserialize)]
pub enum ServiceTask {
    Compact(DataWriter, FileSlice),
    #[serde(skip)]
    Clean(Arc<Table>, InstantTime, CleanerPlan),
    #[serde(skip)]
    TidyTombstones {
        table: Arc<Table>,
        expired_before: InstantTime,
        settled: InstantTime,
    },
    #[serde(skip)]
    Archive(Arc<Table>, Vec<Instant>),
}

#[derive(Serialize, Deserialize)]
pub enum TaskOutput {
    Compacted(#[serde(with = "crate::base::encoding::json")] Box<WriteStat>),
    #[serde(skip)]
    Cleaned(InstantTime, CleanMetadata),
    #[serde(skip)]
    Tidied,
    #[serde(skip)]
    Archived(Vec<Instant>),
}

impl ServiceTask {
    pub fn service(&self) -> Service {
        match self {
            Self::Compact(..) => Service::Compactor,
            Self::Clean(..) | Self::TidyTombstones { .. } => Service::Cleaner,
            Self::Archive(..) => Service::Archiver,
        }
    }

    /// About how much memory it takes: a merge holds its logs and their keys.
    pub fn bytes(&self) -> usize {
        if let Self::Compact(_, slice) = self { 2 * slice.log_bytes() as usize } else { 0 }
    }

    pub fn run(self) -> Result<TaskOutput> {
        Ok(match self {
            Self::Compact(writer, slice) => TaskOutput::Compacted(compaction::compact(&writer, slice)?.into()),
            Self::Clean(table, time, plan) => TaskOutput::Cleaned(time, cleaner::clean(&table, time, plan)?),
            Self::TidyTombstones { table, expired_before, settled } => {
                tombstones::tidy(&table, expired_before, settled).map(|()| TaskOutput::Tidied)?
            }
            Self::Archive(table, instants) => {
                archiver::archive(&table, &instants).map(|()| TaskOutput::Archived(instants))?
            }
        })
    }
}

struct Compaction {
    writer: DataWriter,
    stats: Vec<WriteStat>,
    planned: usize,
}

pub struct Ledger {
    pub committer: Committer,
    pub schema: TableSchema,
    pub progress: Progress,
    last_commit: Option<InstantTime>,
    clean_horizon: InstantTime,
    /// The last commit that the saved [`FileList`] covers.
    files_listed_at: Option<InstantTime>,
    /// The jobs that each service has yet to report on.
    outstanding: [usize; 3],
    compaction: Option<Compaction>,
    commits_since_tidying: usize,
    /// A call failed, and may have taken effect.
    is_stale: bool,
}

impl Ledger {
    pub fn open(mut committer: Committer) -> Result<Self> {
        committer.recover()?;
        check_files_exist(&committer.table, &committer.view, InstantTime::MAX, &|_| true)?;
        let (last_commit, progress) = Progress::load(&committer.table)?;
        Ok(Self {
            schema: committer.table.schema()?,
            clean_horizon: committer.table.clean_horizon()?,
            files_listed_at: FileList::load(&committer.table)?.map(|list| list.requested),
            committer,
            progress,
            last_commit,
            outstanding: [0; 3],
            compaction: None,
            commits_since_tidying: COMMITS_BETWEEN_TIDYING,
            is_stale: false,
        })
    }

    /// Runs a step on a state that is known to match storage.
    pub fn step<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.is_stale {
            self.committer.reload()?;
            self.last_commit = Progress::last_commit(&self.committer.table)?.map(|(time, _)| time);
            self.clean_horizon = self.committer.table.clean_horizon()?;
        }
        self.is_stale = true;
        let result = step(self);
        self.is_stale = result.is_err();
        result
    }

    pub fn begin_write(&mut self) -> Result<DataWriter> {
        self.committer.begin_write(&self.schema)
    }

    /// Completes a write, with [`Self::progress`] in it.
    pub fn commit_write(
        &mut self,
        writer: DataWriter,
        operation: &str,
        stats: Vec<WriteStat>,
        resolved: bool,
    ) -> Result<()> {
        let instant = writer.instant;
        self.committer.commit(writer, operation, stats, self.progress.to_extra(resolved)?)?;
        self.last_commit = Some(instant);
        self.commits_since_tidying += 1;
        Ok(())
    }

    /// Stores [`Self::progress`] when there is nothing to commit.
    pub fn save_progress(&self) -> Result<()> {
        self.progress.save_idle(self.committer.storage(), self.last_commit)
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding == [0; 3]
    }

    /// The next jobs of a service that has none. No write may be open: one that began before a compaction
    /// and completed after it would be lost to some readers.
    pub fn plan(&mut self, service: Service, policy: &Policy) -> Result<Vec<ServiceTask>> {
        if self.outstanding[service as usize] > 0 {
            return Ok(Vec::new());
        }
        let jobs = match service {
            Service::Compactor => self.plan_compaction(policy)?,
            Service::Cleaner => self.plan_clean(policy)?.or_else(|| self.plan_tidying(policy)).into_iter().collect(),
            Service::Archiver => self.plan_archiving(policy)?.into_iter().collect(),
        };
        self.outstanding[service as usize] = jobs.len();
        Ok(jobs)
    }

    fn pending(&self, action: Action) -> Option<Instant> {
        self.committer.table.timeline.pending().find(|instant| instant.action == action).cloned()
    }

    /// Puts a plan on the timeline, unless one is pending or no slice is due. Returns the pending one.
    pub fn schedule_compaction(&mut self, policy: &CompactionPolicy) -> Result<Option<Instant>> {
        if let Some(pending) = self.pending(Action::Compaction) {
            return Ok(Some(pending));
        }
        let due = policy.due_slices(&self.committer.table.timeline, &self.committer.view, self.committer.now());
        if due.is_empty() {
            return Ok(None);
        }
        self.committer.roll_back_failed_writes()?;
        self.committer.request(Action::Compaction, &encode(&compaction::plan(&due))?).map(Some)
    }

    fn plan_compaction(&mut self, policy: &Policy) -> Result<Vec<ServiceTask>> {
        let Some(instant) = self.schedule_compaction(&policy.compaction)? else { return Ok(Vec::new()) };
        let Committer { table, view, .. } = &self.committer;
        let slices = compaction::planned_slices(table, view, instant.requested, table.read_plan(&instant)?)?;
        let writer = self.committer.begin(&instant, &self.schema)?;
        self.compaction = Some(Compaction { writer: writer.clone(), stats: Vec::new(), planned: slices.len() });
        self.commit_compaction_if_whole()?;
        Ok(slices.into_iter().map(|slice| ServiceTask::Compact(writer.clone(), slice)).collect())
    }

    fn commit_compaction_if_whole(&mut self) -> Result<()> {
        let Some(Compaction { writer, stats, planned }) =
            self.compaction.take_if(|done| done.stats.len() == done.planned)
        else {
            return Ok(());
        };
        self.committer.commit(writer, "COMPACT", stats, HashMap::new())?;
        let table = &*self.committer.table.config.name;
        log::info!(event = "compaction", table, slices = planned; "{table}: compacted {planned} file slices");
        Ok(())
    }

    fn plan_clean(&mut self, policy: &Policy) -> Result<Option<ServiceTask>> {
        let (instant, plan) = match self.pending(Action::Clean) {
            Some(pending) => (pending.clone(), self.committer.table.read_plan(&pending)?),
            None => {
                let Some(keep) = policy.cleaning else { return Ok(None) };
                let Committer { table, view, clock, .. } = &self.committer;
                let Some((horizon, obsolete)) = cleaner::due_files(table, view, keep, clock)? else { return Ok(None) };
                // What an earlier clean took stays gone, even if the retention has grown since.
                self.clean_horizon = self.clean_horizon.max(horizon);
                let plan = cleaner::plan(table, self.clean_horizon, obsolete);
                (self.committer.request(Action::Clean, &encode(&plan)?)?, plan)
            }
        };
        self.committer.start(&instant)?;
        Ok(Some(ServiceTask::Clean(self.committer.table.clone(), instant.requested, plan)))
    }

    fn plan_tidying(&mut self, policy: &Policy) -> Option<ServiceTask> {
        let retention = policy.delete_retention.filter(|_| self.commits_since_tidying >= COMMITS_BETWEEN_TIDYING)?;
        self.commits_since_tidying = 0;
        let table = self.committer.table.clone();
        // A savepoint can only be made in the active timeline, which begins no later than any that exists.
        let settled = table.timeline.commits().next()?.requested;
        Some(ServiceTask::TidyTombstones { table, expired_before: self.committer.now().minus(retention), settled })
    }

    fn plan_archiving(&mut self, policy: &Policy) -> Result<Option<ServiceTask>> {
        let Some(Keep::History(retention)) = policy.cleaning else { return Ok(None) };
        let Committer { table, view, clock, .. } = &self.committer;
        let unlisted = table.timeline.commits().filter(|commit| Some(commit.requested) > self.files_listed_at);
        if unlisted.count() >= COMMITS_BETWEEN_FILE_LISTS {
            self.files_listed_at = FileList::save(table, view)?;
        }
        let needed = retention.commits.max(policy.compaction.delta_commits.unwrap_or(0));
        let unsettled = archiver::before_recent_rollback(table, retention, self.committer.now());
        let mut due = archiver::due_instants(&table.timeline, view, needed, unsettled);
        if !due.is_empty() {
            let spared_from = readers::oldest_needed(table, clock)?.into_iter().chain(unsettled).min();
            due = archiver::due_instants(&table.timeline, view, needed, spared_from);
        }
        if due.is_empty() {
            return Ok(None);
        }
        self.committer.sweep_anew()?;
        Ok(Some(ServiceTask::Archive(self.committer.table.clone(), due)))
    }

    /// Takes in a job's result, and completes its instant if it was the last.
    pub fn finish(&mut self, service: Service, result: Result<TaskOutput>) -> Result<()> {
        self.outstanding[service as usize] -= 1;
        self.step(|ledger| match result? {
            TaskOutput::Compacted(stat) => {
                ledger.compaction.iter_mut().for_each(|compaction| compaction.stats.push((*stat).clone()));
                ledger.commit_compaction_if_whole()
            }
            TaskOutput::Cleaned(time, done) => {
                let instant = ledger
                    .committer
                    .table
                    .timeline
                    .get(time)
                    .cloned()
                    .ok_or_else(|| Error::internal("a clean vanished"))?;
                let view = Arc::make_mut(&mut ledger.committer.view);
                for (partition, cleaned) in &done.partition_metadata {
                    cleaned.success_delete_files.iter().for_each(|name| view.remove_file(partition, name));
                }
                ledger.committer.complete(&instant, &encode(&done)?).map(drop)
            }
            TaskOutput::Tidied => Ok(()),
            TaskOutput::Archived(instants) => {
                ledger.committer.forget(&instants);
                Ok(())
            }
        })
    }

    /// Finishes a pending compaction, and compacts every slice that still has logs. Returns how many it did.
    pub fn compact_all(&mut self) -> Result<usize> {
        self.run_now(Service::Compactor, &Policy { compaction: CompactionPolicy::EVERYTHING, ..Policy::default() })
    }

    /// Runs a service here and now until nothing is due. Returns how many slices or files it dealt with.
    pub fn run_now(&mut self, service: Service, policy: &Policy) -> Result<usize> {
        let mut count = 0;
        loop {
            let jobs = self.step(|ledger| ledger.plan(service, policy))?;
            if jobs.is_empty() {
                return Ok(count);
            }
            let run = |job: ServiceTask| Box::new(std::iter::once_with(|| job.run())) as Stream<TaskOutput>;
            let results: Vec<_> = in_parallel(jobs.into_iter().map(run).collect()).collect();
            self.outstanding[service as usize] = results.len();
            let mut outcome = Ok(());
            for result in results {
                count +=
                    if let Ok(TaskOutput::Cleaned(_, done)) = &result { done.total_files_deleted as usize } else { 1 };
                outcome = outcome.and(self.finish(service, result));
            }
            outcome?;
        }
    }
}

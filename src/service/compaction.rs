//! Compaction: merges a slice's logs into a new base file.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Policy, ServicePlan, ServiceTask, TableService, TaskOutput};
use crate::base::error::Result;
use crate::hudi::data_writer::DataWriter;
use crate::hudi::metadata::{CompactionOperation, CompactionPlan, WriteStat, encode};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, Timeline};
use crate::hudi::view::{FileSlice, FileView, GroupId};
use crate::table::{Changes, TableWriter, Transaction};

/// Logs below this size are cheap to merge on read, however small their base file is.
const LOG_FLOOR_BYTES: u64 = 1 << 20;

/// A slice is due when any of the triggers that are set says so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CompactionPolicy {
    /// Every slice with logs, after this many commits.
    pub delta_commits: Option<usize>,
    /// A slice whose oldest log has this age.
    pub interval: Option<Duration>,
    /// A slice whose logs have this share of its base file's size.
    pub log_ratio: Option<f64>,
}

impl CompactionPolicy {
    /// A slice is due when its oldest log is ten minutes old, or its logs have half the size of its base file.
    pub const USUAL: Self =
        Self { delta_commits: None, interval: Some(Duration::from_secs(600)), log_ratio: Some(0.5) };
    /// Every slice with logs is due at once.
    pub const EVERYTHING: Self = Self { delta_commits: Some(0), interval: None, log_ratio: None };

    /// The latest file slices that have logs, and that a trigger says are due.
    pub fn due_slices(&self, timeline: &Timeline, view: &FileView, now: InstantTime) -> Vec<FileSlice> {
        let commits = timeline.commits().rev().take_while(|commit| commit.action != Action::Compaction).count();
        let is_due = |slice: &FileSlice| {
            let Some(oldest) = slice.logs.first() else { return false };
            let is_large = |ratio| slice.log_bytes() > LOG_FLOOR_BYTES.max((slice.base_bytes() as f64 * ratio) as u64);
            self.delta_commits.is_some_and(|enough| commits >= enough)
                || self.interval.is_some_and(|age| now.since(oldest.instant) >= age)
                || self.log_ratio.is_some_and(is_large)
        };
        view.latest_slices().filter(is_due).collect()
    }
}

/// The service that plans and commits compactions, with one task for each file slice.
#[derive(Default)]
pub(super) struct Compactor;

impl TableService for Compactor {
    fn plan(&mut self, writer: &mut TableWriter, policy: &Policy) -> Result<Option<ServicePlan>> {
        let Some(instant) = schedule(writer, &policy.compaction)? else { return Ok(None) };
        let table = writer.table();
        let slices = planned_slices(table, writer.view(), instant.requested, table.read_plan(&instant)?)?;
        let transaction = writer.start(&instant)?;
        let files = writer.data_writer(&transaction);
        // A task may go to another process, so it has only its own group of the view.
        let task = |slice: FileSlice| {
            ServiceTask::Compact(files.with_view(files.view.with_only([&slice.group]).into()), slice)
        };
        let tasks = slices.into_iter().map(task).collect();
        Ok(Some(ServicePlan { transaction: Some(transaction), tasks }))
    }

    fn finish(
        &mut self,
        writer: &mut TableWriter,
        transaction: Option<Transaction>,
        done: Vec<TaskOutput>,
    ) -> Result<usize> {
        let Some(transaction) = transaction else { return Ok(0) };
        let file = |output| if let TaskOutput::Compacted(stat) = output { Some(*stat) } else { None };
        let slices = done.len();
        writer.commit(transaction, Changes::Compaction(done.into_iter().filter_map(file).collect()))?;
        let table = &*writer.table().config.name;
        log::info!(event = "compaction", table, slices; "{table}: compacted {slices} file slices");
        Ok(slices)
    }
}

/// Puts a plan on the timeline, unless one is pending or no slice is due. Returns the pending one.
pub(super) fn schedule(writer: &mut TableWriter, policy: &CompactionPolicy) -> Result<Option<Instant>> {
    let timeline = &writer.table().timeline;
    if let Some(pending) = timeline.pending().find(|instant| instant.action == Action::Compaction) {
        return Ok(Some(pending.clone()));
    }
    let due = policy.due_slices(timeline, writer.view(), writer.now());
    if due.is_empty() {
        return Ok(None);
    }
    writer.roll_back_failed_writes()?;
    writer.request(Action::Compaction, &encode(&CompactionPlan::of(&due))?).map(Some)
}

/// The slices of a stored plan. A file that is missing stops the compaction, which would make its loss final.
fn planned_slices(table: &Table, view: &FileView, time: InstantTime, plan: CompactionPlan) -> Result<Vec<FileSlice>> {
    let slice = |operation: CompactionOperation| {
        let group = GroupId::new(&operation.partition_path.unwrap_or_default(), &operation.file_id.unwrap_or_default());
        let slice = view.slice_to_compact(&group, time).unwrap_or_else(|| FileSlice::empty(group));
        let present: HashSet<_> = slice.files().map(|file| file.name()).collect();
        let mut planned = operation.data_file_path.iter().chain(operation.delta_file_paths.iter().flatten());
        match planned.find(|path| !present.contains(path.rsplit('/').next().unwrap_or_default())) {
            Some(missing) => {
                Err(table.refusal(format!("lacks {missing}, which the compaction {time} needs; put it back")))
            }
            None => Ok(slice.clone()),
        }
    };
    plan.operations.into_iter().flatten().map(slice).collect()
}

/// Merges the slice's base file and logs into a new base file.
pub(super) fn compact(writer: &DataWriter, slice: FileSlice) -> Result<WriteStat> {
    writer.rewrite_base(&slice, writer.reader()?.blocks(&slice.logs)?)
}

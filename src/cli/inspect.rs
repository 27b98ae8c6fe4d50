//! `timeline` and `files`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};

use crate::base::error::Result;
use crate::hudi::data_writer::Counts;
use crate::hudi::history::ArchivedTimeline;
use crate::hudi::metadata::{CleanMetadata, CommitMetadata, RollbackMetadata};
use crate::hudi::scan::retained_view;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState};
use crate::hudi::view::FileSlice;

fn texts<T, S: ToString>(items: &[T], text: impl Fn(&T) -> Option<S>) -> ArrayRef {
    Arc::new(items.iter().map(|item| text(item).map(|text| text.to_string())).collect::<StringArray>())
}

fn numbers<T>(items: &[T], number: impl Fn(&T) -> Option<u64>) -> ArrayRef {
    Arc::new(items.iter().map(|item| number(item).map(|number| number as i64)).collect::<Int64Array>())
}

/// What a completed instant did.
#[derive(Default)]
struct Work {
    operation: Option<String>,
    counts: Option<Counts>,
    /// Written, or else deleted.
    files: Option<u64>,
    bytes: Option<u64>,
}

fn work(table: &Table, instant: &Instant) -> Result<Work> {
    let deleted = |files: i32| Work { files: Some(files.max(0) as u64), ..Work::default() };
    Ok(match (instant.state, instant.action) {
        (InstantState::Completed(_), Action::Clean) => {
            deleted(table.read::<CleanMetadata>(instant)?.total_files_deleted)
        }
        (InstantState::Completed(_), Action::Rollback) => {
            deleted(table.read::<RollbackMetadata>(instant)?.total_files_deleted)
        }
        (InstantState::Completed(_), action) if action.is_commit() => {
            let commit: CommitMetadata = table.read(instant)?;
            Work {
                operation: commit.operation_type.as_deref().map(str::to_lowercase),
                counts: (!commit.is_service()).then(|| Counts::of(commit.stats())),
                files: Some(commit.stats().count() as u64),
                bytes: Some(commit.stats().map(|stat| stat.size()).sum()),
            }
        }
        _ => Work::default(),
    })
}

/// One row for each instant, with what it did. Archived instants come first.
pub fn timeline(table: &Table, with_archived: bool) -> Result<RecordBatch> {
    let mut instants =
        if with_archived { ArchivedTimeline::load(table)?.instants_from(InstantTime::MIN)? } else { Vec::new() };
    instants.retain(|archived| table.timeline.get(archived.requested).is_none());
    instants.extend(table.timeline.instants().cloned());
    let works = instants.iter().map(|instant| work(table, instant)).collect::<Result<Vec<_>>>()?;
    Ok(RecordBatch::try_from_iter([
        ("instant", texts(&instants, |instant| Some(instant.requested))),
        ("completed", texts(&instants, Instant::completed)),
        ("action", texts(&instants, |instant| Some(instant.action.name()))),
        ("state", texts(&instants, |instant| Some(instant.state.name()))),
        ("operation", texts(&works, |work| work.operation.clone())),
        ("inserts", numbers(&works, |work| Some(work.counts?.inserts))),
        ("updates", numbers(&works, |work| Some(work.counts?.updates))),
        ("deletes", numbers(&works, |work| Some(work.counts?.deletes))),
        ("files", numbers(&works, |work| work.files)),
        ("bytes", numbers(&works, |work| work.bytes)),
    ])?)
}

/// One row for each file group's latest slice, after its retained older ones if `with_older`.
pub fn files(table: Table, with_older: bool) -> Result<RecordBatch> {
    let view = retained_view(&mut Arc::new(table), None, &|_| true)?;
    let mut slices: Vec<FileSlice> = Vec::new();
    for (id, group) in view.groups() {
        let superseded = group.bases.iter().map(|base| base.instant).chain(group.replaced_at).filter(|_| with_older);
        slices.extend(
            superseded
                .map(InstantTime::just_before)
                .chain([InstantTime::MAX])
                .filter_map(|as_of| view.slice(id, as_of)),
        );
    }
    Ok(RecordBatch::try_from_iter([
        ("partition", texts(&slices, |slice| Some(slice.group.partition.clone()))),
        ("file_id", texts(&slices, |slice| Some(slice.group.file_id.clone()))),
        ("base_instant", texts(&slices, FileSlice::base_instant)),
        ("base_bytes", numbers(&slices, |slice| Some(slice.base_bytes()))),
        ("log_files", numbers(&slices, |slice| Some(slice.logs.len() as u64))),
        ("log_bytes", numbers(&slices, |slice| Some(slice.log_bytes()))),
    ])?)
}

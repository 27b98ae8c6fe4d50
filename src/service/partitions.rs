//! Drops whole partitions, by a replacecommit that writes no file.

use std::sync::Arc;

use crate::base::error::Result;
use crate::hudi::metadata::{DELETE_PARTITION_OPERATION, ReplacePlan};
use crate::hudi::progress::Progress;
use crate::hudi::time::InstantTime;
use crate::table::{Changes, TableWriter};

/// Returns how many it has dropped. No commit is made if there are none. Their files go with the cleaner.
pub fn drop_partitions(writer: &mut TableWriter, is_dropped: impl Fn(&str) -> bool) -> Result<usize> {
    drop_partitions_noting(writer, is_dropped, |_, _, _| {})
}

/// The same, where `note` changes the progress that the commit stores. It is given the commit's time and the partitions.
pub fn drop_partitions_noting(
    writer: &mut TableWriter,
    is_dropped: impl Fn(&str) -> bool,
    note: impl FnOnce(&mut Progress, InstantTime, &[Arc<str>]),
) -> Result<usize> {
    let mut partitions = writer.view().partitions();
    partitions.retain(|path| is_dropped(path));
    if partitions.is_empty() {
        return Ok(0);
    }
    let transaction = writer.begin_replace(&ReplacePlan::of(DELETE_PARTITION_OPERATION))?;
    let replaced = writer.view().live_groups_in(|path| partitions.binary_search_by(|own| (**own).cmp(path)).is_ok());
    note(writer.progress_mut(), transaction.time(), &partitions);
    let changes = Changes::Replace { operation: DELETE_PARTITION_OPERATION, files: Vec::new(), replaced };
    writer.commit(transaction, changes).map(|()| partitions.len())
}

//! Keeps the workers of other processes up with a table's file view, by sending them only the groups that have changed.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::TableId;
use crate::hudi::view::{FileView, GroupChanges};

/// What turns the view that a worker was last sent into a later one.
#[derive(Clone, Serialize, Deserialize)]
pub struct ViewChanges {
    /// It has been sent none, or must forget it.
    is_first: bool,
    groups: GroupChanges,
}

/// The last view of each table that was sent, or that was received.
#[derive(Default)]
pub struct KnownViews(HashMap<TableId, Arc<FileView>>);

impl KnownViews {
    /// Takes note that `view` is being sent, as these changes.
    pub fn advance(&mut self, table: TableId, view: &Arc<FileView>) -> ViewChanges {
        let earlier = self.0.insert(table, view.clone());
        ViewChanges { is_first: earlier.is_none(), groups: view.changes_since(&earlier.unwrap_or_default()) }
    }

    /// The view that the sender has. Its messages must be taken in their order.
    pub fn apply(&mut self, table: TableId, changes: ViewChanges) -> Arc<FileView> {
        let view = self.0.entry(table).or_default();
        if changes.is_first {
            *view = Arc::default();
        }
        if !changes.groups.is_empty() {
            Arc::make_mut(view).apply(changes.groups);
        }
        view.clone()
    }

    /// Forgets the other tables.
    pub fn retain(&mut self, is_kept: impl Fn(TableId) -> bool) {
        self.0.retain(|table, _| is_kept(*table));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hudi::time::InstantTime;
    use crate::hudi::view::{DataFile, GroupId};

    #[test]
    fn only_the_groups_that_have_changed_are_sent_and_give_the_same_view() {
        let (mut sent, mut received, mut view) = (KnownViews::default(), KnownViews::default(), FileView::default());
        let add = |view: &mut FileView, partition: usize| {
            let file = DataFile { path: "a".into(), size: 1, instant: InstantTime::MIN, placed_at: InstantTime::MIN };
            view.add(GroupId::new(&partition.to_string(), "f"), file, true);
        };
        let mut send = |view: &FileView| {
            let changes = sent.advance(1, &Arc::new(view.clone()));
            let count = changes.groups.len();
            assert!(received.apply(1, changes).latest_slices().eq(view.latest_slices()));
            count
        };
        (0..100).for_each(|partition| add(&mut view, partition));
        assert_eq!([send(&view), send(&view)], [100, 0]);
        add(&mut view, 7);
        add(&mut view, 100);
        view.remove_partition("8");
        assert_eq!(send(&view), 3);
    }
}

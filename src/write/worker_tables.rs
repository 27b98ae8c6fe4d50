//! What one worker keeps of the open tables. It outlasts their attachment to a chain, so that a table moves from its
//! load to its source's stream with its index.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::assigner::Assigner;
use super::{TableId, WriteContext};
use crate::state::{RunStore, Spillable};

/// Shared by the worker's chains. What they still have of a table that is closed is dropped.
#[derive(Clone, Default)]
pub struct WorkerTables(Rc<RefCell<HashMap<TableId, WorkerTable>>>);

struct WorkerTable {
    context: Arc<WriteContext>,
    assigner: Spillable<Assigner>,
}

/// Keeps a table among the [`WorkerTables`] until it is dropped.
pub struct Registered {
    tables: WorkerTables,
    id: TableId,
    store: Arc<RunStore>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.store.close();
        self.tables.0.borrow_mut().remove(&self.id);
    }
}

impl WorkerTables {
    /// Keeps the table on this worker until the result is dropped.
    pub(super) fn register(
        &self,
        id: TableId,
        context: Arc<WriteContext>,
        assigner: Assigner,
        store: &Arc<RunStore>,
    ) -> Registered {
        self.0.borrow_mut().insert(id, WorkerTable { context, assigner: Spillable::new(store, assigner) });
        Registered { tables: self.clone(), id, store: store.clone() }
    }

    /// `None` once the table is closed.
    pub fn context(&self, id: TableId) -> Option<Arc<WriteContext>> {
        self.0.borrow().get(&id).map(|table| table.context.clone())
    }

    /// `None` once the table is closed.
    pub(super) fn assigner(&self, id: TableId) -> Option<Spillable<Assigner>> {
        self.0.borrow().get(&id).map(|table| table.assigner.clone())
    }
}

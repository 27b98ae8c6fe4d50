//! What one worker keeps of the open tables. It outlasts their attachment to a chain, so that a table moves from its
//! load to its source's stream with its index.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::assigner::Assigner;
use super::{TableId, WriteContext};
use crate::base::error::Result;
use crate::base::signal::Flag;

/// Shared by the worker's chains. What they still have of a table that is closed is dropped.
#[derive(Clone, Default)]
pub struct WorkerTables(Rc<RefCell<HashMap<TableId, WorkerTable>>>);

struct WorkerTable {
    context: Arc<WriteContext>,
    /// `None` once it has failed.
    assigner: Option<Assigner>,
}

/// Keeps a table among the [`WorkerTables`] until it is dropped.
pub struct Registered {
    tables: WorkerTables,
    id: TableId,
    pub(super) is_closed: Flag,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.is_closed.raise();
        self.tables.0.borrow_mut().remove(&self.id);
    }
}

impl WorkerTables {
    /// Keeps the table on this worker until the result is dropped.
    pub(super) fn register(&self, id: TableId, context: Arc<WriteContext>, assigner: Assigner) -> Registered {
        self.0.borrow_mut().insert(id, WorkerTable { context, assigner: Some(assigner) });
        Registered { tables: self.clone(), id, is_closed: Flag::default() }
    }

    /// `None` once the table is closed.
    pub(super) fn context(&self, id: TableId) -> Option<Arc<WriteContext>> {
        self.0.borrow().get(&id).map(|table| table.context.clone())
    }

    /// Lets the table's assigner work, unless it has failed before. It fails also if its index has outgrown the budget.
    pub(super) fn with_assigner(&self, id: TableId, work: impl FnOnce(&mut Assigner) -> Result<()>) -> Result<()> {
        let mut tables = self.0.borrow_mut();
        let Some(WorkerTable { assigner: slot, .. }) = tables.get_mut(&id) else { return Ok(()) };
        let Some(assigner) = slot else { return Ok(()) };
        let outcome = work(assigner).and_then(|()| assigner.account());
        if outcome.is_err() {
            *slot = None;
        }
        outcome
    }
}

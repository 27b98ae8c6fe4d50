//! How one open table gets its rows.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Rejected;
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::dataflow::Budget;
use crate::pipeline::TablePlan;
use crate::sql::Transform;
use crate::status::SharedSummary;
use crate::write::{Filling, OpenTable, StoredRows, TableId, WriteContext};

/// What the decode operator knows of a table. It does not hold the table's lock.
pub struct Route {
    pub id: TableId,
    pub context: Arc<WriteContext>,
    pub summary: SharedSummary,
    pub(super) transform: Arc<Transform>,
    pub(super) in_deletes: Vec<String>,
    /// The source's columns that tell which stored row a change is about.
    pub(super) identifying: Vec<String>,
    /// The columns that its source has dropped, and whose values it still takes from the log.
    pub(super) dropped: Vec<String>,
    /// Set if a load is merged with the table's rows.
    pub stored_rows: Option<Arc<StoredRows>>,
    /// Filling values that the source leaves out costs. So a table runs without it until it meets the first, raises
    /// this flag of its source, and is opened again.
    pub(super) needs_filling: Flag,
    pub(super) filling: Option<Arc<Filling>>,
    /// Set for a rejects table.
    pub(super) rejected: Option<Mutex<Rejected>>,
}

/// How a source feeds a table, beside the table's plan.
pub struct RouteOptions {
    pub has_rejects: bool,
    /// As [`Route::needs_filling`].
    pub needs_filling: Flag,
    pub merges_loads: bool,
    /// As [`Route::dropped`].
    pub dropped: Vec<String>,
}

impl Route {
    /// Before the table attaches.
    pub fn new(table: &OpenTable, plan: &TablePlan, options: RouteOptions, budget: &Arc<Budget>) -> Result<Self> {
        let RouteOptions { has_rejects, needs_filling, merges_loads, dropped } = options;
        let context = &table.context;
        let filling = needs_filling.is_raised().then(|| Filling::new(context.clone(), has_rejects, budget));
        Ok(Self {
            id: table.id,
            context: context.clone(),
            summary: table.summary.clone(),
            transform: plan.transform.clone(),
            in_deletes: plan.in_deletes(),
            identifying: plan.transform.inputs_of(&plan.spec.identifying()),
            dropped,
            stored_rows: merges_loads.then(|| Arc::new(StoredRows::new(context.clone(), budget))),
            needs_filling,
            filling: filling.transpose()?.map(Arc::new),
            rejected: None,
        })
    }

    /// For a stage or a rejects table, whose rows have its columns already.
    pub fn unchanged(table: &OpenTable, budget: &Arc<Budget>) -> Result<Self> {
        let context = &table.context;
        let transform = Transform::identity(context.schema.columns());
        let rejected = context.spec.holds_rejects.then(|| Rejected::load(context, budget));
        Ok(Self {
            id: table.id,
            context: context.clone(),
            summary: table.summary.clone(),
            transform: transform.into(),
            in_deletes: Vec::new(),
            identifying: Vec::new(),
            dropped: Vec::new(),
            stored_rows: None,
            needs_filling: Flag::default(),
            filling: None,
            rejected: rejected.transpose()?.map(Mutex::new),
        })
    }

    /// Whether it leads to a rejects table.
    pub fn holds_rejects(&self) -> bool {
        self.rejected.is_some()
    }

    /// Whether the FillUnchanged operator fills the values that its source leaves out.
    pub fn fills_unchanged(&self) -> bool {
        self.filling.is_some()
    }
}

//! How one open table gets the rows of each input.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Rejected;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::dataflow::Budget;
use crate::hudi::keygen::BadRow;
use crate::pipeline::{Definition, InputPlan, TablePlan};
use crate::sql::Transform;
use crate::status::SharedSummary;
use crate::write::{Filling, InputId, KeyOwners, OpenTable, Operation, StoredRows, WriteContext};

/// What the decode operator knows of one input of a table. It does not hold the table's lock.
pub struct Route {
    pub id: InputId,
    pub context: Arc<WriteContext>,
    pub summary: SharedSummary,
    /// That of its table's plan, if it has one.
    pub(super) definition: Option<Definition>,
    pub(super) transform: Arc<Transform>,
    pub(super) in_deletes: Vec<String>,
    /// The source's columns that tell which stored row a change is about.
    pub(super) identifying: Vec<String>,
    /// The columns that its source has dropped, and whose values it still takes from the log.
    pub(super) dropped: Vec<String>,
    /// The columns that a change log's DDL has removed, each with why a value there makes a bad record.
    removed: Vec<(String, String)>,
    /// Set if a load is merged with the table's rows.
    pub stored_rows: Option<Arc<StoredRows>>,
    /// Filling values that the source leaves out costs. So a table runs without it until it meets the first, raises
    /// this flag of its source, and is opened again.
    pub(super) needs_filling: Flag,
    pub(super) filling: Option<Arc<Filling>>,
    pub(super) key_owners: Option<Arc<KeyOwners>>,
    /// Its source loads it after a truncate that the table cannot apply.
    pub(super) can_be_loaded: bool,
    /// Set for a rejects table.
    pub(super) rejected: Option<Arc<Mutex<Rejected>>>,
}

/// How sources feed a table, beside the table's plan.
pub struct RouteOptions {
    pub has_rejects: bool,
    /// As [`Route::needs_filling`].
    pub needs_filling: Flag,
    pub merges_loads: bool,
    /// For each input.
    pub inputs: Vec<InputOptions>,
}

/// How one input does.
pub struct InputOptions {
    pub is_database: bool,
    /// It is one of several, and has never had a position.
    pub is_new: bool,
    /// As [`Route::dropped`].
    pub dropped: Vec<String>,
}

fn has_returned(input: &InputPlan, column: &str) -> String {
    format!(
        "it has a value in `{column}`, which `{}` has taken away; if that column is back, add `{column}: {column}` to \
         the table's `columns`",
        input.statement_of(column)
    )
}

impl Route {
    /// One for each input, before the table attaches.
    pub fn all(table: &OpenTable, plan: &TablePlan, options: RouteOptions, budget: &Arc<Budget>) -> Result<Vec<Self>> {
        let RouteOptions { has_rejects, needs_filling, merges_loads, inputs } = options;
        let (context, spec) = (&table.context, &plan.spec);
        let filling = needs_filling.is_raised().then(|| Filling::new(context.clone(), has_rejects, budget));
        let filling = filling.transpose()?.map(Arc::new);
        let key_owners = plan.may_share_keys.then(|| KeyOwners::load(context.clone(), budget));
        let key_owners = key_owners.transpose()?.map(Arc::new);
        let mut routes = Vec::new();
        for (place, (input, own)) in plan.inputs.iter().zip(inputs).enumerate() {
            let among_several = spec.has_several_inputs().then_some(place);
            let stored_rows =
                || Arc::new(StoredRows::new(table, among_several, input.follows_deletes, own.is_new, budget));
            routes.push(Self {
                summary: table.summary.clone(),
                stored_rows: (merges_loads && own.is_database).then(stored_rows),
                needs_filling: needs_filling.clone(),
                filling: filling.clone(),
                key_owners: key_owners.clone(),
                can_be_loaded: own.is_database && spec.operation == Operation::Upsert,
                dropped: own.dropped,
                ..Self::of_input(InputId { table: table.id, place }, context.clone(), plan)
            });
        }
        Ok(routes)
    }

    /// With only what its plan tells, and a summary of its own.
    pub(super) fn of_input(id: InputId, context: Arc<WriteContext>, plan: &TablePlan) -> Self {
        let input = &plan.inputs[id.place];
        Self {
            definition: Some(plan.definition),
            in_deletes: plan.in_deletes(),
            identifying: input.transform.inputs_of(&plan.spec.identifying()),
            removed: input.removed.iter().map(|name| (name.clone(), has_returned(input, name))).collect(),
            ..Self::bare(id, context, input.transform.clone())
        }
    }

    fn bare(id: InputId, context: Arc<WriteContext>, transform: Arc<Transform>) -> Self {
        Self {
            id,
            context,
            summary: SharedSummary::default(),
            definition: None,
            transform,
            in_deletes: Vec::new(),
            identifying: Vec::new(),
            dropped: Vec::new(),
            removed: Vec::new(),
            stored_rows: None,
            needs_filling: Flag::default(),
            filling: None,
            key_owners: None,
            can_be_loaded: false,
            rejected: None,
        }
    }

    /// For a stage or a rejects table, whose rows have its columns already. It has so many `inputs`.
    pub fn unchanged(table: &OpenTable, inputs: usize, budget: &Arc<Budget>) -> Result<Vec<Self>> {
        let context = &table.context;
        let transform = Arc::new(Transform::identity(context.schema.columns()));
        let rejected = context.spec.holds_rejects.then(|| Rejected::load(context, budget));
        let rejected = rejected.transpose()?.map(|rejected| Arc::new(Mutex::new(rejected)));
        let route = |place| Self {
            summary: table.summary.clone(),
            rejected: rejected.clone(),
            ..Self::bare(InputId { table: table.id, place }, context.clone(), transform.clone())
        };
        Ok((0..inputs).map(route).collect())
    }

    /// The rows that would lose a value, because DDL has removed its column.
    pub(super) fn rows_with_removed_values(&self, changes: &ChangeBatch) -> Vec<BadRow> {
        let mut bad = Vec::new();
        for (name, why) in &self.removed {
            let Some(values) = changes.rows.column_by_name(name).filter(|all| all.null_count() < all.len()) else {
                continue;
            };
            let rows = (0..values.len()).filter(|row| values.is_valid(*row) && changes.ops[*row] == Op::Upsert);
            bad.extend(rows.map(|row| (row, why.clone())));
        }
        bad
    }

    /// Whether it leads to a rejects table.
    pub fn holds_rejects(&self) -> bool {
        self.rejected.is_some()
    }

    /// Whether one [of its plan alone](Self::of_input) would give the same rows.
    pub fn can_be_remote(&self) -> bool {
        let must_merge = self.stored_rows.as_ref().is_some_and(|stored| stored.must_merge());
        !self.needs_source_order() && !must_merge && self.dropped.is_empty()
    }

    /// Whether the FillUnchanged operator must see its changes.
    pub fn needs_source_order(&self) -> bool {
        self.filling.is_some() || self.key_owners.is_some()
    }
}

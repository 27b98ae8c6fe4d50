//! The plan of a table that sources feed, and of each of its inputs.

use std::sync::Arc;

use crate::hudi::kept_rows::DeleteMode;
use crate::hudi::keygen::KeyHash;
use crate::hudi::position::Position;
use crate::hudi::progress::Lineage;
use crate::source::{Consumer, GoneColumns, SourceTable, consumer_name, statement_of};
use crate::sql::Transform;
use crate::write::{Operation, TableSpec};

/// Stands for all that a table's plan was made of: its entry, its sources', and its source tables.
pub type Definition = KeyHash;

/// A table that sources feed.
#[derive(Clone)]
pub struct TablePlan {
    pub definition: Definition,
    /// Its key under `tables`, which may be a pattern.
    pub entry: String,
    pub spec: TableSpec,
    /// There is one at least. Several are in the order of [`TableSpec::inputs`].
    pub inputs: Vec<InputPlan>,
    /// Two inputs may give one key, which is a bad record.
    pub may_share_keys: bool,
    /// The columns whose stored rows may keep the values from before they were masked.
    pub keep_unmasked: Vec<String>,
}

/// A source table that feeds a table of the lake.
#[derive(Clone)]
pub struct InputPlan {
    /// Its position is stored under it. That of a table's only input is its source's.
    pub name: String,
    /// The place of its source among those that run together.
    pub source: usize,
    /// Its place among that source's tables.
    pub source_table: usize,
    pub table: SourceTable,
    pub transform: Arc<Transform>,
    /// It is a database table that has no key, and is mirrored.
    pub is_keyless: bool,
    /// The table takes its every delete and truncate, so a row that a load does not bring has been deleted.
    pub follows_deletes: bool,
    /// Its columns whose values the table does not hold.
    pub withheld: Vec<String>,
    /// What the DDL in a change log had taken from it when it was planned, and which of those the table lacks.
    pub gone: GoneColumns,
    pub removed: Vec<String>,
    pub lineage: Lineage,
}

impl InputPlan {
    /// The statement that has taken a column which is [gone](Self::gone).
    pub fn statement_of(&self, column: &str) -> String {
        statement_of(&self.table.full_name(), column, self.gone.get(column).and_then(Option::as_deref))
    }
}

impl TablePlan {
    /// The table's columns that a delete needs.
    pub fn in_deletes(&self) -> Vec<String> {
        let spec = &self.spec;
        let names = spec.columns.iter().map(|field| field.name().clone());
        let orders = |name: &String| {
            spec.layout.ordering.contains(name) || spec.inputs.iter().any(|input| input.ordering.as_ref() == Some(name))
        };
        let placing = [spec.identifying(), names.clone().filter(orders).collect()].concat();
        match (spec.deletes, spec.operation) {
            (DeleteMode::Mark, Operation::Upsert) => [placing, spec.change_columns.clone()].concat(),
            (DeleteMode::Mark, _) => names.collect(),
            _ => placing,
        }
    }

    /// Whether the table has each row of a database's table once, and not every version of it.
    pub fn mirrors(&self, input: &InputPlan) -> bool {
        self.spec.operation == Operation::Upsert || input.is_keyless
    }

    /// The input's name, if it is one of several.
    pub fn among_several<'a>(&self, input: &'a InputPlan) -> Option<&'a str> {
        self.spec.has_several_inputs().then_some(&input.name)
    }

    /// What the table is to store of where its rows come from. Inputs that it no longer has keep theirs.
    pub fn lineage(&self, stored: Option<&Lineage>) -> Lineage {
        if !self.spec.has_several_inputs() {
            return self.inputs[0].lineage.clone();
        }
        let mut inputs = stored.map(|stored| stored.inputs.clone()).unwrap_or_default();
        inputs.extend(self.inputs.iter().map(|input| (input.name.clone(), input.lineage.clone())));
        Lineage { inputs, ..Lineage::default() }
    }

    /// As [`Consumer::name`].
    pub fn consumer_name(&self, input: &InputPlan) -> String {
        consumer_name(&self.spec.name, self.among_several(input))
    }

    /// The table as the source of one of its inputs sees it.
    pub fn consumer(&self, input: &InputPlan, position: Option<Position>) -> Consumer {
        let (spec, transform, columns) = (&self.spec, &input.transform, &input.table.columns);
        let is_upsert = spec.operation == Operation::Upsert;
        let is_unfillable = |name: &str| {
            let places_rows = transform.passes_through(name) && !spec.can_fill(name);
            is_upsert && (transform.computes_from(name) || places_rows)
        };
        Consumer {
            name: self.consumer_name(input),
            root: consumer_name(spec.storage.root(), self.among_several(input)),
            has_run: false,
            needs_leader: false,
            source_table: input.source_table,
            identifying: if is_upsert { transform.inputs_of(&spec.identifying()) } else { Vec::new() },
            is_keyless: input.is_keyless,
            loads_after_truncate: spec.keeps_deleted_rows() || (spec.has_several_inputs() && is_upsert),
            unfillable: (0..columns.len()).filter(|column| is_unfillable(&columns[*column].0)).collect(),
            keeps_history: spec.keeps_history,
            outlasts_loads: spec.outlasts_loads(),
            can_resume_loads: is_upsert
                && !input.table.key.is_empty()
                && input.table.key.iter().all(|name| !input.withheld.contains(name)),
            stored_rows: None,
            stale: None,
            position,
        }
    }
}

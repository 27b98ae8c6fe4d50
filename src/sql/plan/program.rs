//! A query that has been planned, and how another process comes to the same plan.

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};

use super::event_time::{Micros, TimeColumn};
use super::graph::{Graph, PlanOperator};
use super::lower::{Keys, Lowering};
use super::{Query, QueryInput};
use crate::base::error::Result;
use crate::format::types::Type;

/// The key of a query that has no other: a digest of the row, and the number of that copy of it.
const ROW_ID: &str = "_row_id";

/// A query that has been planned.
pub struct Program {
    /// In the order of [`Query::tables`], each with only the columns that are used. With `refresh`, the query's result
    /// is the only one.
    pub inputs: Vec<QueryInput>,
    /// Those of the result, in the types that a table has.
    pub columns: Fields,
    /// Sets of columns that tell the result's rows apart, the most natural one first.
    pub keys: Vec<Vec<String>>,
    /// Changes with the query and with its inputs' columns, but not with its spaces and comments.
    pub checksum: u32,
    /// A row that an expression fails for is left out, and is no error.
    pub leaves_rows_out: bool,
    /// Its result depends on its inputs alone.
    pub is_repeatable: bool,
    /// Set once [`Self::take_key`] has found that each row of the result is of a bounded stretch of event time.
    pub time: Option<ResultTime>,
    /// The columns that could tell that stretch, by their names.
    time_columns: Vec<(String, TimeColumn)>,
    pub(in crate::sql) graph: Graph,
    pub(in crate::sql) recipe: Recipe,
}

/// How the rows of a result lie in event time.
#[derive(Clone, Debug)]
pub struct ResultTime {
    pub name: String,
    pub(in crate::sql) column: TimeColumn,
    /// All its state is of bounded stretches too, and every input has `event_time`.
    pub can_forget: bool,
}

impl ResultTime {
    /// How far apart the times of two input rows can be, if one row of the result depends on both.
    pub fn span(&self) -> Micros {
        self.column.reach.span()
    }
}

/// From this, another process plans the same program.
#[derive(Clone, Serialize, Deserialize)]
pub struct Recipe {
    pub sql: String,
    pub inputs: Vec<QueryInput>,
    is_refreshed: bool,
    has_row_ids: bool,
    key: Vec<String>,
}

impl Recipe {
    pub(super) fn new(query: &Query, inputs: &[QueryInput]) -> Self {
        let (sql, inputs) = (query.sql.clone(), inputs.to_vec());
        Self { sql, inputs, is_refreshed: query.is_refreshed, has_row_ids: false, key: Vec::new() }
    }

    /// Plans it again.
    pub fn plan(&self) -> Result<Program> {
        let mut program = Query::parse(&self.sql, self.is_refreshed)?.plan(&self.inputs)?;
        if self.has_row_ids {
            program.add_row_ids();
        }
        program.take_key(&self.key);
        Ok(program)
    }
}

impl Program {
    /// The last node of the lowering's graph has these `columns`, `keys` and `times`.
    pub(super) fn new(
        columns: Fields,
        (keys, times): (Keys, Vec<TimeColumn>),
        Lowering { inputs, graph, .. }: Lowering,
        checksum: u32,
        recipe: Recipe,
    ) -> Self {
        let name = |at: usize| columns[at].name().clone();
        Self {
            keys: keys.into_iter().map(|key| key.into_iter().map(name).collect()).collect(),
            time_columns: times.into_iter().map(|time| (name(time.column), time)).collect(),
            leaves_rows_out: false,
            is_repeatable: true,
            time: None,
            inputs,
            columns,
            checksum,
            graph,
            recipe,
        }
    }

    /// Gives a result without a key the column [`ROW_ID`] as one, in the place of any that an input has given it.
    pub fn add_row_ids(&mut self) {
        let result = self.graph.nodes.len() - 1;
        let columns = self.columns.iter().cloned().zip(self.graph.columns(result));
        let (mut fields, values): (Vec<_>, Vec<_>) = columns.filter(|(field, _)| field.name() != ROW_ID).unzip();
        let (rows, id) = (self.graph.project(result, values), Type::String.field(ROW_ID));
        self.graph.add(PlanOperator::RowIds(rows), self.graph.fields(rows).into_iter().chain([id.clone()]));
        fields.push(id.into());
        self.columns = fields.into();
        self.keys = vec![vec![ROW_ID.to_owned()]];
        self.recipe.has_row_ids = true;
    }

    /// Whether it only maps and filters rows.
    pub(in crate::sql) fn is_linear(&self) -> bool {
        self.graph.nodes.iter().all(|node| {
            matches!(node.operator, PlanOperator::Input(_) | PlanOperator::Project(..) | PlanOperator::Filter(..))
        })
    }

    /// Chooses its [`Self::time`] for a table with this key. No key may be in two stretches of time, as neither would
    /// know of the other.
    pub fn take_key(&mut self, key: &[String]) {
        self.recipe.key = key.to_vec();
        let keeps_input_key = self.is_linear() && self.keys.iter().any(|own| own == key);
        let fixes = |name: &String| key.contains(name) || self.recipe.has_row_ids || keeps_input_key;
        let candidates = self.time_columns.iter().filter(|(name, _)| fixes(name));
        let has_constants = self.graph.nodes.iter().any(|node| matches!(node.operator, PlanOperator::Constant(_)));
        let has_event_time = |input: &QueryInput| input.time.as_ref().is_some_and(|time| time.lateness.is_some());
        let can_forget = !has_constants && self.inputs.iter().all(has_event_time);
        let has_kept_input = self.has_kept_input();
        self.time = candidates
            .min_by_key(|(_, time)| time.reach.span())
            .and_then(|(name, time)| Some((name.clone(), TimeColumn { column: self.columns.find(name)?.0, ..*time })))
            .map(|(name, column)| ResultTime { name, column, can_forget })
            .filter(|_| can_forget || has_kept_input);
    }

    /// Whether it must leave what it has made of some input's expired rows.
    pub fn has_kept_input(&self) -> bool {
        self.recipe.inputs.iter().any(|input| input.time.as_ref().is_some_and(|time| time.is_kept))
    }

    /// Has it leave out the rows that an expression fails for. It is then another query.
    pub fn leave_rows_out(&mut self) {
        self.leaves_rows_out = true;
        self.checksum = !self.checksum;
    }

    /// The same only for programs that make the same state of the same rows.
    pub fn fingerprint(&self) -> String {
        let versions = [env!("CARGO_PKG_VERSION"), datafusion::DATAFUSION_VERSION, arrow::ARROW_VERSION];
        let times: Vec<_> = self.inputs.iter().map(|input| input.time.as_ref().map(|time| &time.column)).collect();
        format!("{versions:?} {} {} {:?} {times:?} {}", self.recipe.sql, self.leaves_rows_out, self.time, self.graph)
    }
}

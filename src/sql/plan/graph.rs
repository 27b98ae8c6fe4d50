//! The operators that a query becomes. Only projections and filters have expressions; the others name columns.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::logical_expr::Unnest;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::window::WindowExpr;

use super::event_time::TimeColumn;
use crate::sql::scalar::ScalarExpression;

/// A node's place in [`Graph::nodes`].
pub type NodeId = usize;

/// A node's inputs come before it, and the last node is the result.
#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<PlanNode>,
}

/// An operator, and the columns that it gives.
pub struct PlanNode {
    pub operator: PlanOperator,
    /// Every column is nullable, and two may have one name.
    pub schema: SchemaRef,
}

/// What a node does, and which nodes it reads.
pub enum PlanOperator {
    Input(usize),
    Constant(RecordBatch),
    Project(NodeId, Vec<ScalarExpression>),
    Filter(NodeId, ScalarExpression),
    Union(Vec<NodeId>),
    Join(Join),
    /// Each of `rows` and one more column: true if the row is in `matched`, else null if in `unknown`, else false.
    Mark {
        rows: NodeId,
        matched: NodeId,
        unknown: Option<NodeId>,
    },
    /// The input has the group's key, and then one column for each aggregate. So has the output.
    Aggregate {
        input: NodeId,
        aggregates: Vec<Aggregate>,
        /// It has no `GROUP BY`, and so one group even of no rows.
        is_total: bool,
    },
    Top(Top),
    Window(Window),
    Accumulate(Accumulate),
    Unnest(NodeId, Box<Unnest>),
    /// Each copy of a row, with a text that no other has as one more column.
    RowIds(NodeId),
    /// The rows of which the view has all input, by any of these columns.
    Complete(NodeId, Vec<TimeColumn>),
}

/// Both sides begin with the key. The output has the other columns of the left side, and then those of the right.
pub struct Join {
    pub sides: [NodeId; 2],
    pub key_columns: usize,
    /// Whether a side's rows without a partner are kept.
    pub is_outer: [bool; 2],
    pub nulls_match: bool,
}

/// The aggregate functions that a change updates without a look at the rest of its group.
#[derive(Clone, Copy, PartialEq)]
pub enum AggregateKind {
    Count,
    Sum,
    Avg,
    Min,
    Max,
}

/// One call of an aggregate function. Its argument is a column of the operator's input.
#[derive(Clone, Copy)]
pub struct Aggregate {
    pub function: AggregateKind,
    pub is_distinct: bool,
}

/// Rows that an operator keeps by group, in order. The input has the group's key, then what orders its rows, and then
/// the rest. Ties go by the rest.
#[derive(Debug)]
pub struct Grouped {
    pub input: NodeId,
    pub key_columns: usize,
    pub order: Vec<SortOptions>,
}

/// The output has the rest of the first `limit` rows of each group, and their numbers.
pub struct Top {
    pub rows: Grouped,
    pub limit: usize,
}

/// The output has each row without its key, and then one column for each function. Those see the same columns.
pub struct Window {
    pub rows: Grouped,
    pub functions: Vec<Arc<dyn WindowExpr>>,
}

/// The output has the key of each group, and then one column for each of DataFusion's aggregates. Those see the rows
/// without their key.
pub struct Accumulate {
    pub rows: Grouped,
    pub functions: Vec<Arc<AggregateFunctionExpr>>,
}

impl Graph {
    /// Adds a node whose columns are `fields`, made nullable and without their metadata.
    pub fn add(&mut self, operator: PlanOperator, fields: impl IntoIterator<Item = Field>) -> NodeId {
        let plain = |field: Field| Field::new(field.name(), field.data_type().clone(), true);
        let schema = Arc::new(Schema::new(fields.into_iter().map(plain).collect::<Vec<_>>()));
        self.nodes.push(PlanNode { operator, schema });
        self.nodes.len() - 1
    }

    /// The columns that a node gives.
    pub fn fields(&self, node: NodeId) -> Vec<Field> {
        self.nodes[node].schema.fields().iter().map(|field| (**field).clone()).collect()
    }

    /// The node's columns, as expressions.
    pub fn columns(&self, node: NodeId) -> Vec<ScalarExpression> {
        self.fields(node).into_iter().enumerate().map(|(at, field)| ScalarExpression::column(at, field)).collect()
    }

    /// Adds a node with one column for each expression.
    pub fn project(&mut self, input: NodeId, scalars: Vec<ScalarExpression>) -> NodeId {
        let fields: Vec<_> = scalars.iter().map(|scalar| scalar.field.clone()).collect();
        self.add(PlanOperator::Project(input, scalars), fields)
    }

    /// Adds a node that keeps the rows for which `condition` is true.
    pub fn filter(&mut self, input: NodeId, condition: ScalarExpression) -> NodeId {
        self.add(PlanOperator::Filter(input, condition), self.fields(input))
    }

    /// The inputs have the same types.
    pub fn union(&mut self, inputs: Vec<NodeId>) -> NodeId {
        let fields = self.fields(inputs[0]);
        self.add(PlanOperator::Union(inputs), fields)
    }

    /// Adds a node that gives each row once, by grouping on all columns.
    pub fn distinct(&mut self, input: NodeId) -> NodeId {
        self.add(PlanOperator::Aggregate { input, aggregates: Vec::new(), is_total: false }, self.fields(input))
    }
}

/// Tells plans apart whose state would differ. The query's text tells its expressions.
impl std::fmt::Display for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for PlanNode { operator, schema } in &self.nodes {
            match operator {
                PlanOperator::Input(at) => write!(f, "input {at}"),
                PlanOperator::Constant(_) => write!(f, "constant"),
                PlanOperator::Project(of, _) => write!(f, "project {of}"),
                PlanOperator::Filter(of, _) => write!(f, "filter {of}"),
                PlanOperator::Union(sides) => write!(f, "union {sides:?}"),
                PlanOperator::Join(join) => write!(f, "join {:?} {} {:?}", join.sides, join.key_columns, join.is_outer),
                PlanOperator::Mark { rows, matched, unknown } => write!(f, "mark {rows} {matched} {unknown:?}"),
                PlanOperator::Aggregate { input, aggregates, .. } => {
                    write!(f, "aggregate {input} {}", aggregates.len())
                }
                PlanOperator::Top(top) => write!(f, "top {:?}", top.rows),
                PlanOperator::Window(window) => write!(f, "window {:?}", window.rows),
                PlanOperator::Accumulate(accumulate) => write!(f, "accumulate {:?}", accumulate.rows),
                PlanOperator::Unnest(of, _) => write!(f, "unnest {of}"),
                PlanOperator::RowIds(of) => write!(f, "row ids {of}"),
                PlanOperator::Complete(of, columns) => write!(f, "complete {of} {columns:?}"),
            }?;
            for field in schema.fields() {
                write!(f, ", {} {}", field.name(), field.data_type())?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

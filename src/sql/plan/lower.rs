//! Turns the nodes of DataFusion's optimized plan into operators, and follows which columns are unique.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};

use super::QueryInput;
use super::event_time::{TimeColumn, time_columns};
use super::graph::{Graph, NodeId, PlanOperator};
use super::refusals::refusal;
use super::window::{Bound, bounds_in};
use crate::base::error::{Error, Result};
use crate::sql::planning_error;
use crate::sql::scalar::ScalarExpression;

/// Sets of columns, none of whose values two rows share. An empty set says that there is at most one row.
pub type Keys = Vec<Vec<usize>>;

/// The node that a part of the plan has become, and the keys of its rows.
pub struct Lowered {
    pub node: NodeId,
    pub keys: Keys,
}

/// A graph that is being built from DataFusion's plan.
pub struct Lowering {
    pub graph: Graph,
    /// With the columns that any scan uses. The graph's first nodes read them.
    pub inputs: Vec<QueryInput>,
    /// The input that each name stands for.
    names: Vec<(String, usize)>,
}

/// The column that an expression merely names.
pub fn column_of(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    match expr {
        Expr::Column(column) => schema.maybe_index_of_column(column),
        Expr::Alias(alias) => column_of(&alias.expr, schema),
        Expr::Cast(cast) => {
            column_of(&cast.expr, schema).filter(|at| schema.field(*at).data_type() == cast.field.data_type())
        }
        _ => None,
    }
}

/// The fields of a schema, without the names of their tables.
pub fn fields_of(schema: &DFSchema) -> Vec<Field> {
    schema.fields().iter().map(|field| (**field).clone()).collect()
}

/// Compiles each expression as [`scalar`] does.
pub fn compile<'a>(exprs: impl IntoIterator<Item = &'a Expr>, schema: &DFSchema) -> Result<Vec<ScalarExpression>> {
    exprs.into_iter().map(|expr| scalar(expr, schema)).collect()
}

/// Compiles an expression over `schema`. One that still has a subquery is refused.
pub fn scalar(expr: &Expr, schema: &DFSchema) -> Result<ScalarExpression> {
    let is_subquery = |expr: &Expr| {
        Ok(matches!(expr, Expr::Exists(_) | Expr::InSubquery(_) | Expr::ScalarSubquery(_) | Expr::SetComparison(_)))
    };
    match expr.exists(is_subquery).map_err(planning_error)? {
        true => Err(refusal("a subquery that cannot be turned into a join", "write it as a join")),
        false => ScalarExpression::compile(expr, schema),
    }
}

impl Lowering {
    /// Starts a graph with one node for each input, which has only the columns that `plan` scans.
    pub fn new(plan: &LogicalPlan, names: Vec<(String, usize)>, inputs: &[QueryInput]) -> Result<Self> {
        let mut lowering = Self { graph: Graph::default(), inputs: inputs.to_vec(), names };
        let mut used = vec![BTreeSet::new(); inputs.len()];
        let note = |node: &LogicalPlan| {
            if let LogicalPlan::TableScan(scan) = node {
                used[lowering.input_of(scan)?]
                    .extend(scan.projected_schema.fields().iter().map(|field| field.name().clone()));
            }
            Ok(TreeNodeRecursion::Continue)
        };
        plan.apply(note).map_err(planning_error)?;
        for (at, (input, mut used)) in lowering.inputs.iter_mut().zip(used).enumerate() {
            used.extend(input.time.iter().filter(|time| time.lateness.is_some()).map(|time| time.column.clone()));
            let fields = input.columns.fields().iter().filter(|field| used.contains(field.name()));
            let node = lowering.graph.add(PlanOperator::Input(at), fields.map(|field| (**field).clone()));
            input.columns = lowering.graph.nodes[node].schema.clone();
        }
        Ok(lowering)
    }

    /// A graph that gives the rows of its input as they are.
    pub fn of_one_input(mut input: QueryInput) -> Self {
        let mut graph = Graph::default();
        let node = graph.add(PlanOperator::Input(0), input.columns.fields().iter().map(|field| (**field).clone()));
        input.columns = graph.nodes[node].schema.clone();
        Self { graph, inputs: vec![input], names: Vec::new() }
    }

    fn input_of(&self, scan: &TableScan) -> Result<usize> {
        let known = self.names.iter().find(|(name, _)| name == scan.table_name.table());
        known.map(|(_, input)| *input).ok_or_else(|| refusal(format!("the table {}", scan.table_name), ""))
    }

    /// The columns that bound the event time of a plan's rows.
    pub fn time_columns(&self, plan: &LogicalPlan) -> Vec<TimeColumn> {
        let time_of = |scan: &TableScan| self.inputs[self.input_of(scan).ok()?].time.as_ref();
        let has_times = self.inputs.iter().any(|input| input.time.is_some());
        has_times.then(|| time_columns(plan, &time_of)).flatten().unwrap_or_default()
    }

    /// `bounds` are what filters further on ask of the plan's columns.
    pub fn lower(&mut self, plan: &LogicalPlan, bounds: &[Bound]) -> Result<Lowered> {
        let Lowered { mut node, keys } = self.lower_node(plan, bounds)?;
        let has_state = matches!(plan, LogicalPlan::Join(_) | LogicalPlan::Aggregate(_) | LogicalPlan::Window(_));
        // What is made of a part of its input must not reach an expression, which might fail for it.
        let columns = if has_state { self.time_columns(plan) } else { Vec::new() };
        if !columns.is_empty() {
            node = self.graph.add(PlanOperator::Complete(node, columns), self.graph.fields(node));
        }
        Ok(Lowered { node, keys })
    }

    fn lower_node(&mut self, plan: &LogicalPlan, bounds: &[Bound]) -> Result<Lowered> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan),
            LogicalPlan::SubqueryAlias(alias) => self.lower(&alias.input, bounds),
            LogicalPlan::Projection(projection) => {
                let schema = projection.input.schema();
                let origins: Vec<_> = projection.expr.iter().map(|expr| column_of(expr, schema)).collect();
                let inner = |bound: &Bound| Some(Bound { column: origins[bound.column]?, ..*bound });
                let input = self.lower(&projection.input, &bounds.iter().filter_map(inner).collect::<Vec<_>>())?;
                let place = |column: &usize| origins.iter().position(|origin| *origin == Some(*column));
                let keys = input.keys.iter().filter_map(|key| key.iter().map(place).collect()).collect();
                let scalars = compile(&projection.expr, schema)?;
                Ok(Lowered { node: self.project_as(input.node, scalars, plan.schema()), keys })
            }
            LogicalPlan::Filter(filter) => {
                let schema = filter.input.schema();
                let input = self.lower(&filter.input, &[bounds, &bounds_in(&filter.predicate, schema)].concat())?;
                Ok(Lowered { node: self.graph.filter(input.node, scalar(&filter.predicate, schema)?), ..input })
            }
            LogicalPlan::Union(union) => {
                let mut sides = Vec::new();
                for side in &union.inputs {
                    let node = self.lower(side, &[])?.node;
                    sides.push(self.project_as(node, self.graph.columns(node), plan.schema()));
                }
                Ok(Lowered { node: self.graph.union(sides), keys: Keys::new() })
            }
            LogicalPlan::EmptyRelation(empty) => {
                let node = self.blank_rows(empty.produce_one_row.into())?;
                let nulls = fields_of(plan.schema()).into_iter().map(ScalarExpression::null).collect::<Result<_>>()?;
                Ok(Lowered { node: self.graph.project(node, nulls), keys: vec![Vec::new()] })
            }
            LogicalPlan::Values(values) => {
                let (blank, mut rows) = (self.blank_rows(1)?, Vec::new());
                for row in &values.values {
                    rows.push(self.project_as(blank, compile(row, &DFSchema::empty())?, plan.schema()));
                }
                Ok(Lowered { node: self.graph.union(rows), keys: Keys::new() })
            }
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Window(window) => self.window(window, bounds),
            LogicalPlan::Unnest(unnest) => {
                let (rows, schema) = (self.lower(&unnest.input, &[])?.node, unnest.input.schema());
                let rows = self.project_as(rows, self.graph.columns(rows), schema);
                let node = self.graph.add(PlanOperator::Unnest(rows, unnest.clone().into()), fields_of(plan.schema()));
                Ok(Lowered { node, keys: Keys::new() })
            }
            LogicalPlan::Subquery(_) => Err(refusal("a LATERAL subquery that cannot be turned into a join", "")),
            LogicalPlan::MaterializedCte(_) => Err(refusal("AS MATERIALIZED", "leave MATERIALIZED out")),
            other => Err(refusal(format!("`{}`", other.display()), "")),
        }
    }

    /// With the names and types of `schema`.
    pub fn project_as(&mut self, input: NodeId, scalars: Vec<ScalarExpression>, schema: &DFSchema) -> NodeId {
        let scalars = scalars.into_iter().zip(fields_of(schema)).map(|(scalar, field)| scalar.giving(field));
        self.graph.project(input, scalars.collect())
    }

    fn blank_rows(&mut self, count: usize) -> Result<NodeId> {
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        let rows = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &options)?;
        Ok(self.graph.add(PlanOperator::Constant(rows), []))
    }

    fn scan(&mut self, scan: &TableScan) -> Result<Lowered> {
        if !scan.filters.is_empty() || scan.fetch.is_some() {
            return Err(Error::internal("a filter or a limit was left to a scan"));
        }
        let (at, wanted) = (self.input_of(scan)?, scan.projected_schema.as_arrow());
        let input = &self.inputs[at];
        let column = |field: Field| Ok(ScalarExpression::column(input.columns.index_of(field.name())?, field));
        let columns = fields_of(&scan.projected_schema).into_iter().map(column).collect::<Result<_>>()?;
        let key = input.key.as_ref().and_then(|key| key.iter().map(|name| wanted.index_of(name).ok()).collect());
        Ok(Lowered { node: self.graph.project(at, columns), keys: key.into_iter().collect() })
    }
}

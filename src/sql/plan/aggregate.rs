//! Plans `GROUP BY` and `DISTINCT`.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{self as logical, Expr, lit, when};

use super::graph::{Aggregate, AggregateKind, PlanOperator};
use super::lower::{Lowered, Lowering, compile, fields_of, scalar};
use super::refusals::refusal;
use crate::base::error::Result;
use crate::sql::planning_error;
use crate::sql::scalar::ScalarExpression;

impl Lowering {
    /// Adds the operators of an aggregation, whose groups are the result's key. Grouping sets are refused.
    pub(super) fn aggregate(&mut self, plan: &logical::Aggregate) -> Result<Lowered> {
        if plan.group_expr.iter().any(|expr| matches!(expr, Expr::GroupingSet(_))) {
            return Err(refusal("ROLLUP, CUBE or GROUPING SETS", "write each grouping as a side of UNION ALL"));
        }
        let (input, schema) = (self.lower(&plan.input, &[])?.node, plan.input.schema());
        let (mut columns, mut aggregates) = (compile(&plan.group_expr, schema)?, Vec::new());
        for expr in &plan.aggr_expr {
            let (aggregate, argument) = call(expr, schema)?;
            aggregates.push(aggregate);
            columns.push(argument);
        }
        let input = self.graph.project(input, columns);
        let is_total = plan.group_expr.is_empty();
        let node = self.graph.add(PlanOperator::Aggregate { input, aggregates, is_total }, fields_of(&plan.schema));
        Ok(Lowered { node, keys: vec![(0..plan.group_expr.len()).collect()] })
    }
}

/// With its argument, which is null for the rows that its `FILTER` leaves out.
fn call(expr: &Expr, schema: &DFSchema) -> Result<(Aggregate, ScalarExpression)> {
    let call = match expr {
        Expr::Alias(alias) => return self::call(&alias.expr, schema),
        Expr::AggregateFunction(call) => call,
        other => return Err(refusal(format!("the aggregate `{other}`"), "")),
    };
    let name = call.func.name();
    let function = match name {
        "count" => AggregateKind::Count,
        "sum" => AggregateKind::Sum,
        "avg" => AggregateKind::Avg,
        "min" => AggregateKind::Min,
        "max" => AggregateKind::Max,
        _ => return Err(refusal(format!("the aggregate {name}()"), "there are count, sum, avg, min and max")),
    };
    let mut argument = match &call.params.args[..] {
        [] => lit(true),
        [only] => only.clone(),
        _ => return Err(refusal(format!("{name}() of several columns"), "")),
    };
    if let Some(condition) = &call.params.filter {
        argument = when((**condition).clone(), argument).end().map_err(planning_error)?;
    }
    let argument = scalar(&argument, schema)?;
    let data_type = argument.field.data_type();
    let is_number =
        matches!(data_type, DataType::Int64 | DataType::UInt64 | DataType::Float64 | DataType::Decimal128(..));
    if matches!(function, AggregateKind::Sum | AggregateKind::Avg) && !is_number {
        return Err(refusal(format!("{name}() of {data_type} values"), "CAST them to bigint, double or decimal"));
    }
    Ok((Aggregate { function, is_distinct: call.params.distinct }, argument))
}

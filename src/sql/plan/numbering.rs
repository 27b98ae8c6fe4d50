//! Turns `DISTINCT ON` and `ORDER BY … LIMIT` into filters on `ROW_NUMBER()`, in a plan as it was written.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{
    Distinct, DistinctOn, Expr, FetchType, Limit, LogicalPlan, LogicalPlanBuilder, SkipType, SortExpr, col, lit,
};

use crate::sql::dialect::{columns_of, row_number};

const NUMBER: &str = "__row_number";

/// The same rows, without any sort or limit. A table's rows have no order, so a sort alone is left out.
pub fn with_row_numbers(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewrite = |mut node| loop {
        node = match node {
            LogicalPlan::Limit(limit) => limited(limit)?,
            LogicalPlan::Distinct(Distinct::On(distinct)) => first_of_each(distinct)?,
            LogicalPlan::Sort(sort) => Arc::unwrap_or_clone(sort.input),
            other => return Ok(Transformed::yes(other)),
        };
    };
    Ok(plan.transform_down_with_subqueries(rewrite)?.data)
}

fn first_of_each(DistinctOn { on_expr, select_expr, sort_expr, input, .. }: DistinctOn) -> Result<LogicalPlan> {
    let number = row_number(on_expr, sort_expr.unwrap_or_default()).alias(NUMBER);
    LogicalPlanBuilder::from(input).window([number])?.filter(col(NUMBER).eq(lit(1u64)))?.project(select_expr)?.build()
}

fn limited(limit: Limit) -> Result<LogicalPlan> {
    let (SkipType::Literal(skip), FetchType::Literal(fetch)) = (limit.get_skip_type()?, limit.get_fetch_type()?) else {
        return plan_err!("a table's query cannot have a LIMIT or an OFFSET that is no number");
    };
    let is_past_offset = col(NUMBER).gt(lit(skip as u64));
    let condition = match fetch {
        Some(fetch) => is_past_offset.and(col(NUMBER).lt_eq(lit(skip as u64 + fetch as u64))),
        None => is_past_offset,
    };
    in_place_of_sort(Arc::unwrap_or_clone(limit.input), &condition)
}

/// A sort by what the query does not select lies below a projection.
fn is_sorted(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => is_sorted(&projection.input),
        LogicalPlan::SubqueryAlias(alias) => is_sorted(&alias.input),
        _ => matches!(plan, LogicalPlan::Sort(_)),
    }
}

fn in_place_of_sort(plan: LogicalPlan, condition: &Expr) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Sort(sort) => where_number(sort.input, sort.expr, condition),
        _ if is_sorted(&plan) => {
            Ok(plan.map_children(|input| in_place_of_sort(input, condition).map(Transformed::yes))?.data)
        }
        LogicalPlan::Distinct(Distinct::On(_)) => {
            plan_err!("a table's query cannot have LIMIT beside DISTINCT ON; put that in a subquery")
        }
        _ => where_number(Arc::new(plan), Vec::new(), condition),
    }
}

fn where_number(input: Arc<LogicalPlan>, order: Vec<SortExpr>, condition: &Expr) -> Result<LogicalPlan> {
    let columns = columns_of(&input);
    let number = row_number(Vec::new(), order).alias(NUMBER);
    LogicalPlanBuilder::from(input).window([number])?.filter(condition.clone())?.project(columns)?.build()
}

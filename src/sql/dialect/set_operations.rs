//! `EXCEPT ALL` and `INTERSECT ALL`. DataFusion keeps all copies of a row or none, where SQL counts them.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, LogicalPlanBuilder, SortExpr, col};

const COPY_NUMBERS: [&str; 2] = ["__left_copy", "__right_copy"];

/// `ROW_NUMBER() OVER (PARTITION BY … ORDER BY …)`.
pub fn row_number(partition_by: Vec<Expr>, order_by: Vec<SortExpr>) -> Expr {
    let mut call = WindowFunction::new(row_number_udwf(), Vec::new());
    (call.params.partition_by, call.params.order_by) = (partition_by, order_by);
    call.into()
}

/// Numbers the copies of each row on both sides, and compares those numbers too. For a node of a plan as it was
/// written, where only a set operation is a join in which nulls match.
pub fn count_copies(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let mut join = match plan {
        LogicalPlan::Join(join)
            if join.null_equality == NullEquality::NullEqualsNull
                && matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
                && !matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_))) =>
        {
            join
        }
        other => return Ok(Transformed::no(other)),
    };
    let columns = columns_of(&join.left);
    for (side, name) in [&mut join.left, &mut join.right].into_iter().zip(COPY_NUMBERS) {
        let number = row_number(columns_of(side), Vec::new()).alias(name);
        *side = Arc::new(LogicalPlanBuilder::from(side.clone()).window([number])?.build()?);
    }
    join.on.push((col(COPY_NUMBERS[0]), col(COPY_NUMBERS[1])));
    let joined = LogicalPlanBuilder::from(LogicalPlan::Join(join).recompute_schema()?);
    Ok(Transformed::yes(joined.project(columns)?.build()?))
}

/// Each column of a plan, as an expression.
pub fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

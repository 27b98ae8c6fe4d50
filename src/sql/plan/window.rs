//! Plans `ROW_NUMBER()`, which is kept only for the first rows of each partition.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator as Comparison, Window};

use super::graph::{PlanOperator, Top};
use super::lower::{Lowered, Lowering, column_of, compile, fields_of};
use super::refusals::refusal;
use crate::base::error::Result;

/// Rows with a greater value in the column are filtered out.
#[derive(Clone, Copy)]
pub struct Bound {
    pub column: usize,
    pub most: usize,
}

/// The upper bounds that the terms of a conjunction put on columns.
pub fn bounds_in(condition: &Expr, schema: &DFSchema) -> Vec<Bound> {
    split_conjunction(condition).into_iter().filter_map(|part| bound(part, schema)).collect()
}

fn bound(condition: &Expr, schema: &DFSchema) -> Option<Bound> {
    let widest = |one: Bound, other: Bound| {
        (one.column == other.column).then_some(Bound { most: one.most.max(other.most), ..one })
    };
    let compared = |column: &Expr, comparison, value: &Expr| {
        let ScalarValue::Int64(Some(value)) =
            value.as_literal().filter(|value| value.data_type().is_integer())?.cast_to(&DataType::Int64).ok()?
        else {
            return None;
        };
        let most = match comparison {
            Comparison::Eq | Comparison::LtEq => value,
            Comparison::Lt => value.saturating_sub(1),
            _ => return None,
        };
        Some(Bound { column: column_of(column, schema)?, most: most.try_into().unwrap_or(0) })
    };
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Comparison::Or, right }) => {
            widest(bound(left, schema)?, bound(right, schema)?)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            compared(left, *op, right).or_else(|| compared(right, op.swap()?, left))
        }
        Expr::InList(list) if !list.negated => list
            .list
            .iter()
            .map(|value| compared(&list.expr, Comparison::Eq, value))
            .reduce(|one, other| widest(one?, other?))?,
        _ => None,
    }
}

impl Lowering {
    /// Adds the operators of one `ROW_NUMBER()`, which `bounds` must limit. Any other window function is refused.
    pub(super) fn window(&mut self, plan: &Window, bounds: &[Bound]) -> Result<Lowered> {
        let (schema, mut calls) = (plan.input.schema(), Vec::new());
        for expr in &plan.window_expr {
            match expr.clone().unalias_nested().data {
                Expr::WindowFunction(call) if call.fun.name() == "row_number" => calls.push(call.params),
                Expr::WindowFunction(call) => {
                    return Err(refusal(
                        format!("the window function {}()", call.fun.name()),
                        "there is only ROW_NUMBER()",
                    ));
                }
                other => return Err(refusal(format!("the window `{other}`"), "")),
            }
        }
        // A second numbering would have to see the rows that the first one drops.
        let [call] = &calls[..] else { return Err(refusal("two ROW_NUMBER() in one SELECT", "nest them")) };
        let number = schema.fields().len();
        let Some(limit) = bounds.iter().filter(|bound| bound.column == number).map(|bound| bound.most).min() else {
            return Err(refusal(
                "ROW_NUMBER() without a limit, as one new row could renumber all others",
                "filter on it, as in `QUALIFY ROW_NUMBER() OVER (…) <= 10`, with one numbering in a SELECT",
            ));
        };
        let rows = self.lower(&plan.input, &[])?;
        let leading = compile(call.partition_by.iter().chain(call.order_by.iter().map(|sort| &sort.expr)), schema)?;
        let input = self.graph.project(rows.node, [leading, self.graph.columns(rows.node)].concat());
        let order = call.order_by.iter().map(|sort| SortOptions::new(!sort.asc, sort.nulls_first)).collect();
        let top = Top { input, key_columns: call.partition_by.len(), order, limit };

        let partition: Option<Vec<_>> = call.partition_by.iter().map(|expr| column_of(expr, schema)).collect();
        let alone = partition.clone().filter(|_| limit <= 1);
        let numbered = partition.map(|columns| [columns, vec![number]].concat());
        let keys = alone.into_iter().chain(numbered).chain(rows.keys).collect();
        Ok(Lowered { node: self.graph.add(PlanOperator::Top(top), fields_of(&plan.schema)), keys })
    }
}

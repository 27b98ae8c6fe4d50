//! One NaN and one zero. Arrow compares floats by their bits, so a NaN with a sign is less than every other value.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use arrow::error::ArrowError;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Case, Expr, ExprSchemable, LogicalPlan, Volatility};

use super::function::{ScalarFunction, array};

const UNSIGNED_NAN: ScalarFunction = ScalarFunction {
    name: "unsigned_nan",
    types: |given| Ok((given.to_vec(), given[0].clone())),
    // Adding this zero changes no value.
    invoke: |call| Ok(plus_zero(&array(&call, 0)?, -0.0).into()),
};

const SORT_KEY: ScalarFunction = ScalarFunction {
    name: "sort_key",
    types: |given| Ok((given.to_vec(), given[0].clone())),
    invoke: |call| Ok(canonical(&array(&call, 0)?).into()),
};

/// The functions that compare their arguments by their bits.
const COMPARING: [&str; 16] = [
    "nullif",
    "array_has",
    "array_has_all",
    "array_has_any",
    "array_position",
    "array_positions",
    "array_remove",
    "array_remove_n",
    "array_remove_all",
    "array_replace",
    "array_replace_n",
    "array_replace_all",
    "array_distinct",
    "array_union",
    "array_intersect",
    "array_except",
];

/// The same values, of which those that SQL calls equal have the same bits.
pub fn canonical(column: &ArrayRef) -> ArrayRef {
    plus_zero(column, 0.0)
}

/// Rows as SQL must get them. A file may have a NaN with a sign, which is what `0.0 / 0.0` gives on x86.
pub fn unsign_columns(rows: RecordBatch) -> Result<RecordBatch, ArrowError> {
    if !rows.columns().iter().any(has_nan) {
        return Ok(rows);
    }
    let columns = rows.columns().iter().map(|column| plus_zero(column, -0.0)).collect();
    RecordBatch::try_new(rows.schema(), columns)
}

fn has_nan(column: &ArrayRef) -> bool {
    match column.data_type() {
        DataType::Float32 => column.as_primitive::<Float32Type>().values().iter().any(|x| x.is_nan()),
        DataType::Float64 => column.as_primitive::<Float64Type>().values().iter().any(|x| x.is_nan()),
        _ => false,
    }
}

fn plus_zero(column: &ArrayRef, zero: f32) -> ArrayRef {
    match column.data_type() {
        DataType::Float32 => {
            let floats = column.as_primitive::<Float32Type>();
            Arc::new(floats.unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x + zero }))
        }
        DataType::Float64 => {
            let floats = column.as_primitive::<Float64Type>();
            Arc::new(floats.unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x + f64::from(zero) }))
        }
        DataType::List(item) if holds_floats(item.data_type()) => {
            let (item, offsets, items, nulls) = column.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::new(item, offsets, plus_zero(&items, zero), nulls))
        }
        _ => column.clone(),
    }
}

fn holds_floats(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) => holds_floats(item.data_type()),
        other => other.is_floating(),
    }
}

/// Has `CASE x WHEN`, `DISTINCT` in an aggregate and the functions that look for equal values take both zeros for one.
pub fn compare_by_value(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let mut compared: Vec<&mut Expr> = Vec::new();
    match &mut expr {
        Expr::Case(Case { expr: Some(operand), when_then_expr, .. }) => {
            compared.push(operand);
            compared.extend(when_then_expr.iter_mut().map(|(when, _)| &mut **when));
        }
        Expr::AggregateFunction(call) if call.params.distinct => compared.extend(&mut call.params.args),
        Expr::WindowFunction(call) if call.params.distinct => compared.extend(&mut call.params.args),
        Expr::ScalarFunction(call) if COMPARING.contains(&call.name()) => compared.extend(&mut call.args),
        _ => {}
    }
    for operand in compared {
        if holds_floats(&operand.get_type(schema)?) {
            *operand = SORT_KEY.into_udf(Volatility::Immutable).call(vec![std::mem::take(operand)]);
        }
    }
    Ok(Transformed::yes(expr))
}

/// Takes the sign from each NaN that arithmetic or a function gives, once a whole computation is done.
pub fn unsign_nans(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    unsign_within(expr, false, schema)
}

fn unsign_within(expr: Expr, is_operand: bool, schema: &DFSchema) -> Result<Expr> {
    let is_arithmetic = match &expr {
        Expr::BinaryExpr(binary) => binary.op.is_numerical_operators(),
        Expr::Negative(_) => true,
        _ => false,
    };
    let computes = is_arithmetic || matches!(expr, Expr::ScalarFunction(_));
    let needs_call = computes && !is_operand && expr.get_type(schema)?.is_floating();
    let expr = expr.map_children(|operand| unsign_within(operand, is_arithmetic, schema).map(Transformed::yes))?.data;
    Ok(if needs_call { UNSIGNED_NAN.into_udf(Volatility::Immutable).call(vec![expr]) } else { expr })
}

/// Has DataFusion sort and partition floats by their values. For a node of an optimized plan.
pub fn sort_by_value(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    let input = merge_schema(&plan.inputs());
    let names = NamePreserver::new(&plan);
    let wrap = |key: &mut Expr| -> Result<()> {
        if key.get_type(&input)?.is_floating() {
            *key = SORT_KEY.into_udf(Volatility::Immutable).call(vec![std::mem::take(key)]);
        }
        Ok(())
    };
    let wrap_in_window = |mut expr: Expr| {
        if let Expr::WindowFunction(call) = &mut expr {
            call.params.partition_by.iter_mut().try_for_each(wrap)?;
            call.params.order_by.iter_mut().try_for_each(|sort| wrap(&mut sort.expr))?;
        }
        Ok(Transformed::yes(expr))
    };
    match &mut plan {
        LogicalPlan::Sort(sort) => sort.expr.iter_mut().try_for_each(|sort| wrap(&mut sort.expr))?,
        LogicalPlan::Window(window) => {
            for expr in &mut window.window_expr {
                let name = names.save(expr);
                *expr = name.restore(std::mem::take(expr).transform_up(wrap_in_window)?.data);
            }
        }
        _ => {}
    }
    Ok(plan)
}

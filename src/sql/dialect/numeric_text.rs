//! Refuses to compare or order a text column that holds a database's numbers, as 9 would come after 100.

use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::expr::{InSubquery, SetComparison};
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Distinct, Expr, ExprSchemable, LogicalPlan, Operator};

use crate::hudi::schema::NUMERIC_TEXT;

/// A cast to text keeps the metadata, but gives another of Arrow's text types.
fn is_marked(field: &Field) -> bool {
    *field.data_type() == DataType::Utf8 && field.metadata().contains_key(NUMERIC_TEXT)
}

/// The field of a table's column, which has the mark if the values that it gets have it.
pub fn keep_mark(mut column: Field, values: &Field) -> Field {
    if is_marked(values) {
        column.metadata_mut().insert(NUMERIC_TEXT.to_owned(), values.metadata()[NUMERIC_TEXT].clone());
    }
    column
}

/// Whether the operator tests equality or order, `IS DISTINCT FROM` included.
pub fn is_comparison(operator: Operator) -> bool {
    use Operator::*;
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

fn check_field(field: &Field) -> Result<()> {
    if !is_marked(field) {
        return Ok(());
    }
    let name = field.name();
    plan_err!(
        "`{name}` holds numbers as text, which would be compared letter by letter; \
         write CAST({name} AS decimal(38,10)), with the scale that its values need"
    )
}

/// Of a value that is compared.
fn check_value(value: &Expr, schema: &DFSchema) -> Result<()> {
    match value {
        Expr::Alias(alias) => check_value(&alias.expr, schema),
        Expr::Column(_) | Expr::OuterReferenceColumn(..) => check_field(&value.to_field(schema)?.1),
        Expr::ScalarSubquery(inner) => check_field(inner.subquery.schema().field(0)),
        _ => Ok(()),
    }
}

/// Of what the expression itself compares. A choice among values counts, as its result would lose the mark.
pub fn check_expr(expr: &Expr, schema: &DFSchema) -> Result<()> {
    let mut compared: Vec<&Expr> = Vec::new();
    match expr {
        Expr::BinaryExpr(binary) if is_comparison(binary.op) => compared.extend([&*binary.left, &*binary.right]),
        Expr::Between(between) => compared.extend([&*between.expr, &*between.low, &*between.high]),
        Expr::InList(list) => compared.extend(std::iter::once(&*list.expr).chain(&list.list)),
        Expr::Case(case) => {
            compared.extend(case.expr.as_deref());
            compared.extend(case.when_then_expr.iter().flat_map(|(when, then)| [&**when, &**then]));
            compared.extend(case.else_expr.as_deref());
        }
        Expr::InSubquery(InSubquery { expr, subquery, .. })
        | Expr::SetComparison(SetComparison { expr, subquery, .. }) => {
            check_fields(subquery.subquery.schema())?;
            compared.push(expr);
        }
        Expr::ScalarFunction(call) if ["greatest", "least", "nullif", "coalesce", "nvl"].contains(&call.name()) => {
            compared.extend(&call.args);
        }
        Expr::AggregateFunction(call) => {
            if call.params.distinct || ["min", "max"].contains(&call.func.name()) {
                compared.extend(&call.params.args);
            }
            compared.extend(call.params.order_by.iter().map(|sort| &sort.expr));
        }
        Expr::WindowFunction(call) => {
            if call.params.distinct || ["min", "max"].contains(&call.fun.name()) {
                compared.extend(&call.params.args);
            }
            compared.extend(&call.params.partition_by);
            compared.extend(call.params.order_by.iter().map(|sort| &sort.expr));
        }
        _ => {}
    }
    compared.into_iter().try_for_each(|value| check_value(value, schema))
}

/// Of what a node compares outside its expressions. `input` has the columns of its inputs.
pub fn check_node(plan: &LogicalPlan, input: &DFSchema) -> Result<()> {
    let compared = match plan {
        LogicalPlan::Sort(sort) => sort.expr.iter().map(|sort| &sort.expr).collect(),
        LogicalPlan::Join(join) => join.on.iter().flat_map(|(left, right)| [left, right]).collect(),
        LogicalPlan::Aggregate(aggregate) => grouping_set_to_exprlist(&aggregate.group_expr)?,
        LogicalPlan::Distinct(Distinct::All(_)) => return check_fields(input),
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let order = distinct.sort_expr.iter().flatten().map(|sort| &sort.expr);
            distinct.on_expr.iter().chain(order).collect()
        }
        _ => Vec::new(),
    };
    compared.into_iter().try_for_each(|value| check_value(value, input))
}

fn check_fields(schema: &DFSchema) -> Result<()> {
    schema.fields().iter().try_for_each(|field| check_field(field))
}

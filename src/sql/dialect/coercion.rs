//! Gives each expression of a plan its casts: first the dialect's, and then those that DataFusion adds to them.

use std::sync::Arc;

use arrow::datatypes::{DataType, Metadata, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRewriter};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::{InSubquery, ScalarFunction, SetComparison};
use datafusion::logical_expr::expr_rewriter::{NamePreserver, coerce_plan_expr_for_schema};
use datafusion::logical_expr::expr_schema::cast_subquery;
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, TryCast, Union,
    Values, cast,
};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercionRewriter;

use super::common_type::{convert, element_type, meet, meeting_types};
use super::growth::{self, ColumnSizes};
use super::{arithmetic, floats, numeric_text, patterns, sliding, time, using};
use crate::hudi::schema::UTC;

const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

/// For a plan as it was written.
pub fn coerce_plan(plan: LogicalPlan) -> Result<LogicalPlan> {
    coerce_node(plan, &[], &mut ColumnSizes::default())
}

/// `outer` has the columns of the queries that this one is a subquery of, the nearest first.
fn coerce_node(plan: LogicalPlan, outer: &[&DFSchema], sizes: &mut ColumnSizes) -> Result<LogicalPlan> {
    let plan = using::without_synonyms(plan);
    let plan = plan.map_children(|input| coerce_node(input, outer, sizes).map(Transformed::yes))?.data;
    let schema = merge_schema(&plan.inputs());
    let enclosing = [&[&schema], outer].concat();
    let plan = plan.map_subqueries(|subquery| coerce_node(subquery, &enclosing, sizes).map(Transformed::yes))?.data;
    numeric_text::check_node(&plan, &schema)?;

    let names = NamePreserver::new(&plan);
    let is_projection = matches!(plan, LogicalPlan::Projection(_));
    let mut coerce = |expr: Expr| {
        let name = names.save(&expr);
        let mut expr = coerce_expr(expr, &schema, outer)?;
        expr = name.restore(expr);
        if is_projection {
            expr = sizes.define(expr);
        }
        Ok(Transformed::yes(expr))
    };
    let plan = plan.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(&mut coerce),
        _ => coerce(expr),
    })?;
    let plan = match plan.data {
        LogicalPlan::Join(join) => LogicalPlan::Join(meet_in_join(join)?),
        LogicalPlan::Union(union) => LogicalPlan::Union(meet_in_union(union)?),
        LogicalPlan::Values(values) => meet_in_values(values)?,
        other => other,
    };
    TypeCoercionRewriter::new(&schema).coerce_plan(plan)?.recompute_schema()
}

fn meet_in_join(mut join: Join) -> Result<Join> {
    for (left, right) in &mut join.on {
        let types = [left.get_type(join.left.schema())?, right.get_type(join.right.schema())?];
        let wanted = meeting_types(&types);
        convert(left, &types[0], &wanted[0]);
        convert(right, &types[1], &wanted[1]);
    }
    Ok(join)
}

fn meet_in_union(mut union: Union) -> Result<Union> {
    let mut sides: Vec<_> = union.inputs.iter().map(|side| side.schema().fields().to_vec()).collect();
    for column in 0..union.schema.fields().len() {
        let types: Vec<_> = sides.iter().map(|fields| fields[column].data_type().clone()).collect();
        for (fields, wanted) in sides.iter_mut().zip(meeting_types(&types)) {
            Arc::make_mut(&mut fields[column]).set_data_type(wanted);
        }
    }
    let mut inputs = Vec::new();
    for (side, fields) in union.inputs.into_iter().zip(sides) {
        let qualifiers = side.schema().iter().map(|(qualifier, _)| qualifier.cloned());
        let wanted = DFSchema::new_with_metadata(qualifiers.zip(fields).collect(), Metadata::default())?;
        inputs.push(Arc::new(coerce_plan_expr_for_schema(Arc::unwrap_or_clone(side), &wanted)?));
    }
    union.inputs = inputs;
    Ok(union)
}

/// DataFusion has cast the values already, while it planned them.
fn meet_in_values(Values { schema, values: mut rows }: Values) -> Result<LogicalPlan> {
    let nothing = DFSchema::empty();
    for (column, field) in schema.fields().iter().enumerate() {
        let is_from_float = |row: &Vec<Expr>| match &row[column] {
            Expr::Cast(cast) => cast.expr.get_type(&nothing).is_ok_and(|given| given.is_floating()),
            _ => false,
        };
        if matches!(field.data_type(), DataType::Decimal128(30.., 15..)) && rows.iter().any(is_from_float) {
            for row in &mut rows {
                if let Expr::Cast(cast) = &mut row[column] {
                    row[column] = std::mem::take(&mut cast.expr);
                }
            }
        }
        meet(rows.iter_mut().map(|row| &mut row[column]), &nothing)?;
    }
    LogicalPlanBuilder::values(rows)?.build()
}

/// For an expression as it was written. `outer` is as for [`coerce_node`].
pub fn coerce_expr(expr: Expr, schema: &DFSchema, outer: &[&DFSchema]) -> Result<Expr> {
    let expr = expr.resolve_lambda_variables(schema)?.data;
    let mut rewriter = TypeCoercionRewriter::new(schema);
    let coerced = expr.clone().transform_up(|expr| {
        numeric_text::check_expr(&expr, schema)?;
        let expr = add_casts(expr, schema, outer)?;
        Ok(Transformed::yes(rewriter.f_up(expr)?.data))
    });
    let coerced = coerced.map_err(|error| super::type_errors::in_expression(error, &expr, schema))?;
    let checked = coerced.data.transform_up(|expr| arithmetic::checked(expr, schema))?;
    let framed = checked.data.transform_up(|expr| sliding::by_frame_alone(expr, schema))?;
    let by_value = framed.data.transform_up(|expr| floats::compare_by_value(expr, schema))?;
    growth::contain(floats::unsign_nans(by_value.data, schema)?)
}

/// The operands of `expr` have all their casts.
fn add_casts(mut expr: Expr, schema: &DFSchema, outer: &[&DFSchema]) -> Result<Expr> {
    match &mut expr {
        Expr::BinaryExpr(binary) => {
            if let Some(sum) = time::add_to_date(binary, schema)? {
                return Ok(sum);
            }
            cast_operands(binary, schema)?;
        }
        Expr::Between(between) => compare([&mut *between.expr, &mut *between.low, &mut *between.high], schema)?,
        Expr::InList(list) => compare(std::iter::once(&mut *list.expr).chain(&mut list.list), schema)?,
        Expr::Case(case) => {
            if let Some(value) = &mut case.expr {
                let candidates = case.when_then_expr.iter_mut().map(|(when, _)| &mut **when);
                compare(std::iter::once(&mut **value).chain(candidates), schema)?;
            }
            let results = case.when_then_expr.iter_mut().map(|(_, then)| &mut **then);
            meet(results.chain(case.else_expr.as_deref_mut()), schema)?;
        }
        Expr::InSubquery(InSubquery { expr, subquery, .. })
        | Expr::SetComparison(SetComparison { expr, subquery, .. }) => meet_subquery(expr, subquery, schema)?,
        Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field }) => {
            if let DataType::Timestamp(TimeUnit::Nanosecond, zone) = field.data_type().clone() {
                Arc::make_mut(field).set_data_type(DataType::Timestamp(TimeUnit::Microsecond, zone));
                if expr.get_type(schema)?.is_numeric() {
                    **expr = time::to_timestamp(vec![std::mem::take(expr)]);
                }
            }
        }
        Expr::ScalarFunction(call) if call.name() == "now" => {
            return Ok(cast(expr, DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into()))));
        }
        Expr::ScalarFunction(call) => cast_arguments(call, schema)?,
        Expr::OuterReferenceColumn(field, column) => {
            let coerced = outer.iter().find_map(|schema| schema.qualified_field_from_column(column).ok());
            if let Some((_, coerced)) = coerced {
                *field = coerced.clone();
            }
        }
        _ => {}
    }
    Ok(expr)
}

fn compare<'a>(exprs: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
    let mut exprs: Vec<_> = exprs.into_iter().collect();
    time::compare_by_length(&mut exprs, schema)?;
    meet(exprs, schema)
}

fn cast_operands(BinaryExpr { left, op, right }: &mut BinaryExpr, schema: &DFSchema) -> Result<()> {
    if numeric_text::is_comparison(*op) {
        return compare([&mut **left, &mut **right], schema);
    }
    if !op.is_numerical_operators() {
        return Ok(());
    }
    meet([&mut **left, &mut **right], schema)?;
    // Who writes `100.0 * a / b` wants more than the four further digits of a decimal quotient.
    if *op == Operator::Divide && (has_decimal_literal(left) || has_decimal_literal(right)) {
        for operand in [left, right] {
            let own = operand.get_type(schema)?;
            if own.is_numeric() {
                convert(operand, &own, &DataType::Float64);
            }
        }
    }
    Ok(())
}

fn has_decimal_literal(expr: &Expr) -> bool {
    match expr {
        Expr::Literal(ScalarValue::Decimal128(..), _) => true,
        Expr::Negative(operand) => has_decimal_literal(operand),
        Expr::BinaryExpr(binary) => has_decimal_literal(&binary.left) || has_decimal_literal(&binary.right),
        _ => false,
    }
}

fn meet_subquery(value: &mut Expr, subquery: &mut Subquery, schema: &DFSchema) -> Result<()> {
    let [column] = &subquery.subquery.schema().fields()[..] else { return Ok(()) };
    let types = [value.get_type(schema)?, column.data_type().clone()];
    let wanted = meeting_types(&types);
    convert(value, &types[0], &wanted[0]);
    *subquery = cast_subquery(subquery.clone(), &wanted[1])?;
    Ok(())
}

fn cast_arguments(call: &mut ScalarFunction, schema: &DFSchema) -> Result<()> {
    let fields = call.args.iter().map(|argument| Ok(argument.to_field(schema)?.1)).collect::<Result<Vec<_>>>()?;
    let given: Vec<_> = fields.iter().map(|field| field.data_type().clone()).collect();
    let mut wanted = given.clone();
    match (call.func.name(), &given[..]) {
        ("to_char" | "date_format", [value, _]) => patterns::check(call.func.name(), value, &call.args[1])?,
        ("to_unixtime", [text, ..]) if text.is_string() => {
            call.args = vec![time::to_timestamp(std::mem::take(&mut call.args))];
            return Ok(());
        }
        ("timezone", [_, value]) if value.is_string() || *value == DataType::Date32 => wanted[1] = TIMESTAMP,
        // The result would have no more digits than the argument.
        ("power" | "log", _) if given.iter().any(DataType::is_decimal) => wanted.fill(DataType::Float64),
        // Arguments that fit no signature are for DataFusion to report.
        _ => {
            let coerced = fields_with_udf(&fields, call.func.as_ref()).unwrap_or_default();
            for (at, coerced) in coerced.iter().enumerate() {
                if element_type(&given[at]).is_floating() && element_type(coerced.data_type()).is_decimal() {
                    wanted = meeting_types(&given);
                    break;
                }
                if let DataType::Timestamp(TimeUnit::Nanosecond, zone) = coerced.data_type() {
                    wanted[at] = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
                }
            }
        }
    }
    for ((argument, own), wanted) in call.args.iter_mut().zip(&given).zip(&wanted) {
        convert(argument, own, wanted);
    }
    Ok(())
}

//! The one SQL dialect of stages, `columns`, `where`, `--where` and `lakerace sql`.
//!
//! It is DataFusion's, corrected where that would give a wrong answer. Text is parsed by [`syntax`], planned by a
//! [`session`], and given its types by [`coercion`], before DataFusion's own analyzer and optimizer see it.

mod arithmetic;
mod as_of;
mod calendar;
mod coercion;
mod common_type;
mod floats;
mod function;
mod growth;
mod json;
mod numeric_text;
mod patterns;
mod regexp;
mod set_operations;
mod single_row;
mod sliding;
mod spellings;
pub mod syntax;
mod time;
pub mod tokens;
mod type_errors;
mod unnest;
mod using;
mod window_bounds;
mod windows;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result as SqlResult};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, TimezoneInfo};

pub use self::arithmetic::widen_sum;
pub use self::as_of::as_event_time;
pub use self::coercion::coerce_plan;
pub use self::floats::{canonical, unsign_columns};
pub use self::growth::{Evaluator, with_deep_stack};
pub use self::numeric_text::keep_mark;
pub use self::set_operations::{columns_of, row_number};
pub use self::single_row::with_single_rows;
pub use self::spellings::SPELLED_FUNCTIONS;
pub use self::type_errors::unknown_function;
pub use self::window_bounds::{CUMULATE_ENDS, HOP_STARTS};
use super::planning_error;
use crate::base::error::Result;
use crate::hudi::schema::UTC;

/// The setting that makes `1.5` a decimal.
pub const DECIMAL_LITERALS: &str = "datafusion.sql_parser.parse_float_as_decimal";

/// A session that has the dialect's literals, types, joins and functions.
pub fn session(config: SessionConfig) -> SessionContext {
    let state = SessionStateBuilder::new()
        .with_config(config.set_bool(DECIMAL_LITERALS, true))
        .with_expr_planners(vec![Arc::new(using::JoinedNames), Arc::new(json::Arrows)])
        .with_default_features()
        .with_relation_planners(vec![Arc::new(using::UsingPlanner)])
        .with_type_planner(Arc::new(TemporalTypes))
        .build();
    let session = SessionContext::new_with_state(state);
    let of_values = [time::functions(), calendar::functions(), json::functions(), regexp::functions()];
    for function in of_values.concat().into_iter().chain(window_bounds::functions()).chain([as_of::marker()]) {
        session.register_udf(function);
    }
    for function in window_bounds::window_functions() {
        session.register_udwf(function);
    }
    session
}

/// The plan of a statement as it was written, which has yet to go through [`coerce_plan`].
pub async fn plan_statement(state: &SessionState, mut statement: Statement) -> Result<LogicalPlan> {
    let body = syntax::body(&mut statement)?;
    let typed = body.clone();
    syntax::adapt(body)?;
    let written = state.statement_to_plan(statement).await;
    let written = written.map_err(|error| type_errors::in_syntax(planning_error(error), &typed))?;
    let correct = |node| {
        unnest::unnest_in_place(node)?
            .transform_data(set_operations::count_copies)?
            .transform_data(as_of::join_versions)
    };
    Ok(written.transform_up_with_subqueries(correct).map_err(planning_error)?.data)
}

/// An expression as it was written, which has yet to go through [`prepare_expr`].
pub fn plan_expr(session: &SessionContext, sql: &str, schema: &DFSchema) -> Result<Expr> {
    let mut parsed = syntax::parse_expr(sql)?;
    let typed = parsed.expr.clone();
    syntax::adapt(&mut parsed.expr)?;
    let planned = session.state().create_logical_expr_from_sql_expr(parsed, schema);
    planned.map_err(|error| type_errors::in_syntax(planning_error(error), &typed))
}

/// Gives an expression its casts, and computes what is constant in it, such as `now()`.
pub fn prepare_expr(state: &SessionState, expr: Expr, schema: &DFSchema) -> SqlResult<Expr> {
    let coerced = coercion::coerce_expr(expr, schema, &[])?;
    let context = SimplifyContext::builder()
        .with_schema(Arc::new(schema.clone()))
        .with_config_options(state.config_options().clone())
        .with_current_time()
        .build();
    ExprSimplifier::new(context).simplify(coerced)
}

/// Corrects an optimized plan for DataFusion's own operators, which a stage does not use.
pub fn prepare_to_execute(plan: LogicalPlan) -> SqlResult<LogicalPlan> {
    let correct = |node| arithmetic::check_sums(floats::sort_by_value(node)?).map(Transformed::yes);
    Ok(plan.transform_up_with_subqueries(correct)?.data)
}

/// DataFusion takes `timestamptz` for a timestamp without a zone, and `time` for one that no column compares with.
#[derive(Debug)]
struct TemporalTypes;

impl TypePlanner for TemporalTypes {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> SqlResult<Option<FieldRef>> {
        if let ast::DataType::Time(None, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) = sql_type {
            return Ok(Some(Arc::new(Field::new("", DataType::Time64(TimeUnit::Microsecond), true))));
        }
        let ast::DataType::Timestamp(digits, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) = sql_type else {
            return Ok(None);
        };
        let unit = match digits {
            Some(0) => TimeUnit::Second,
            Some(3) => TimeUnit::Millisecond,
            Some(6) => TimeUnit::Microsecond,
            None | Some(9) => TimeUnit::Nanosecond,
            Some(_) => return Ok(None),
        };
        Ok(Some(Arc::new(Field::new("", DataType::Timestamp(unit, Some(UTC.into())), true))))
    }
}

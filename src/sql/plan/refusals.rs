//! SQL that is refused before DataFusion rewrites it, while it still has the name that its author knows.

use std::ops::ControlFlow;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionConfig;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, SetExpr, TableFactor, Visit, Visitor};

use crate::base::error::{Error, Result};
use crate::sql::dialect::{self, syntax};
use crate::sql::expression::check_repeatable;
use crate::sql::planning_error;

const ADD_REFRESH: &str = "with `refresh`, it can be computed whole from time to time";
/// They look like calls, and no session has them as functions.
const PLANNED_AS_SYNTAX: [&str; 6] = ["unnest", "array", "make_map", "row", "rollup", "cube"];

/// The error for something that a table's query cannot have. `advice` may be empty.
pub fn refusal(what: impl std::fmt::Display, advice: &str) -> Error {
    let separator = if advice.is_empty() { "" } else { "; " };
    Error::Usage(format!("a table's query cannot have {what}{separator}{advice}"))
}

/// Refuses a statement that is no query, or that has a clause which cannot be kept current and is not refreshed.
pub fn check_syntax(statement: &Statement, is_refreshed: bool) -> Result<()> {
    match statement {
        Statement::Statement(query) if matches!(**query, ast::Statement::Query(_)) => {
            query.visit(&mut Clauses { is_refreshed }).break_value().map_or(Ok(()), Err)
        }
        _ => Err(Error::Usage("`sql` must be a SELECT query".into())),
    }
}

struct Clauses {
    is_refreshed: bool,
}

impl Visitor for Clauses {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<Error> {
        if query.with.as_ref().is_some_and(|with| with.recursive) && !self.is_refreshed {
            return ControlFlow::Break(refusal("WITH RECURSIVE", ADD_REFRESH));
        }
        check_body(&query.body)
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Error> {
        match factor {
            TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. }
                if !self.is_refreshed =>
            {
                ControlFlow::Break(refusal(format!("the table function {name}()"), ADD_REFRESH))
            }
            TableFactor::Table { sample: Some(_), .. } => ControlFlow::Break(refusal("TABLESAMPLE", "")),
            _ => ControlFlow::Continue(()),
        }
    }
}

/// Refuses a function that does not exist, and unless the query is refreshed, one whose value varies.
pub fn check_functions(mut statement: Statement, is_refreshed: bool) -> Result<()> {
    let (state, query) = (dialect::session(SessionConfig::new()).state(), syntax::body(&mut statement)?);
    syntax::adapt(query)?;
    let check = |expr: &ast::Expr| {
        let ast::Expr::Function(call) = expr else { return ControlFlow::Continue(()) };
        let name = call.name.to_string().to_lowercase();
        let checked = match state.scalar_functions().get(&name) {
            Some(function) if !is_refreshed => check_repeatable(&function.call(Vec::new())),
            Some(_) => Ok(()),
            None if state.aggregate_functions().contains_key(&name)
                || state.window_functions().contains_key(&name)
                || state.higher_order_functions().contains_key(&name)
                || PLANNED_AS_SYNTAX.contains(&&*name) =>
            {
                Ok(())
            }
            None => {
                let known = state.scalar_functions().keys().chain(state.aggregate_functions().keys());
                Err(dialect::unknown_function(&name, known.map(String::as_str)))
            }
        };
        checked.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    };
    ast::visit_expressions(&*query, check).break_value().map_or(Ok(()), Err)
}

fn check_body(body: &SetExpr) -> ControlFlow<Error> {
    match body {
        SetExpr::SetOperation { left, right, .. } => [left, right].into_iter().try_for_each(|side| check_body(side)),
        SetExpr::Select(select) if select.into.is_some() => ControlFlow::Break(refusal("INTO", "")),
        _ => ControlFlow::Continue(()),
    }
}

/// Of the plan as it was written.
pub fn check_plan(plan: &LogicalPlan) -> Result<()> {
    let mut expressions = Vec::new();
    let collect = |node: &LogicalPlan| {
        expressions.extend(node.expressions());
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(collect).map_err(planning_error)?;
    expressions.iter().try_for_each(check_repeatable)
}

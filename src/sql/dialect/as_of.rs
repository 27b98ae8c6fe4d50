//! `ASOF JOIN` and `FOR SYSTEM_TIME AS OF`. Each is parsed as a join whose condition has a marker, and then becomes a
//! join with the version that is valid at the row's time.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinType, Result as SqlResult, ScalarValue, exec_err, plan_err};
use datafusion::functions_window::lead_lag::lead_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::{conjunction, find_valid_equijoin_key_pair, split_conjunction_owned};
use datafusion::logical_expr::{
    BinaryExpr, Expr, Join, LogicalPlan, LogicalPlanBuilder, Operator, ScalarUDF, Volatility, binary_expr, col,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::TokenWithSpan;

use super::function::ScalarFunction;
use super::set_operations::columns_of;
use super::tokens::{Tokens, begin_with, fill, find_outside_brackets, in_brackets};
use crate::base::error::{Error, Result};
use crate::hudi::kept_rows::{VALID_FROM, VALID_TO};

/// It takes the time of `FOR SYSTEM_TIME AS OF`, or null for `ASOF JOIN`.
const MARKER: &str = "__as_of";
/// The time of the version after each one.
const NEXT_TIME: &str = "__next_time";
/// In the metadata of a table's `event_time` column.
const EVENT_TIME: &str = "lakerace.event_time";
const NEEDS_ON: &str = "needs ON, with equalities and a comparison of times that are joined by AND";

/// A call of it that is still there when a query runs is a mistake.
pub fn marker() -> ScalarUDF {
    let types = |given: &[DataType]| Ok((given.to_vec(), DataType::Boolean));
    ScalarFunction { name: MARKER, types, invoke: |_| exec_err!("a join as of a time {NEEDS_ON}") }
        .into_udf(Volatility::Stable)
}

/// The column as the one whose times tell the versions of an append-only table apart.
pub fn as_event_time(field: &Field) -> Field {
    let mut marked = field.clone();
    marked.metadata_mut().insert(EVENT_TIME, "");
    marked
}

/// The last such join, if there is one: the tokens up to its condition, and what is to stand there.
pub fn last_join(tokens: &[TokenWithSpan]) -> Result<Option<(Range<usize>, Tokens)>> {
    let is_asof =
        |rest: &[TokenWithSpan]| ["JOIN", "LEFT", "INNER"].into_iter().any(|next| begin_with(rest, &["ASOF", next]));
    let is_system_time = |rest: &[TokenWithSpan]| begin_with(rest, &["FOR", "SYSTEM_TIME", "AS", "OF"]);
    let Some(start) = (0..tokens.len()).rfind(|at| is_asof(&tokens[*at..]) || is_system_time(&tokens[*at..])) else {
        return Ok(None);
    };
    let rest = &tokens[start..];
    let (length, respelled) = if is_asof(rest) { asof_join(rest)? } else { system_time(rest)? };
    Ok(Some((start..start + length, respelled)))
}

/// Snowflake's `MATCH_CONDITION` makes a left join, and DuckDB's form an inner one unless it says `LEFT`.
fn asof_join(tokens: &[TokenWithSpan]) -> Result<(usize, Tokens)> {
    let misuse = || Error::Usage(format!("ASOF JOIN {NEEDS_ON}"));
    let relation = find_outside_brackets(tokens, &["JOIN"]).ok_or_else(misuse)? + 1;
    let find = |word| find_outside_brackets(&tokens[relation..], &[word]).map_or(tokens.len(), |at| relation + at);
    let end = ["ON", "MATCH_CONDITION", "USING", "JOIN"].map(find).into_iter().min().unwrap_or(tokens.len());
    if begin_with(&tokens[end..], &["ON"]) {
        return Ok((end + 1, fill("$join ON __as_of(NULL) AND", &[("join", &tokens[1..end])])?));
    }
    let is_snowflakes = begin_with(&tokens[end..], &["MATCH_CONDITION"]);
    let condition = tokens.get(end + 1..).and_then(in_brackets).filter(|_| is_snowflakes).ok_or_else(misuse)?;
    let after = end + condition.len() + 3;
    if begin_with(&tokens[after..], &["USING"]) {
        return Err(misuse());
    }
    let has_on = begin_with(&tokens[after..], &["ON"]);
    let template = format!("LEFT JOIN $right ON __as_of(NULL) AND ($condition) {}", if has_on { "AND" } else { "" });
    Ok((after + usize::from(has_on), fill(&template, &[("right", &tokens[relation..end]), ("condition", condition)])?))
}

fn system_time(tokens: &[TokenWithSpan]) -> Result<(usize, Tokens)> {
    let misuse =
        || Error::Usage("write JOIN <table> FOR SYSTEM_TIME AS OF <the other table's time> ON <its key>".into());
    let on = find_outside_brackets(tokens, &["ON"]).ok_or_else(misuse)?;
    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens[4..on].to_vec());
    parser.parse_expr().map_err(|_| misuse())?;
    let (time, alias) = tokens[4..on].split_at(parser.index().min(on - 4));
    if alias.len() > 2 {
        return Err(misuse());
    }
    Ok((on + 1, fill("$alias ON __as_of($time) AND", &[("alias", alias), ("time", time)])?))
}

fn marked_time(expr: &Expr) -> Option<&Expr> {
    let Expr::ScalarFunction(call) = expr else { return None };
    call.args.first().filter(|_| call.name() == MARKER)
}

/// Has a join with the marker take one version of each key. For a node of a plan as it was written.
pub fn join_versions(plan: LogicalPlan) -> SqlResult<Transformed<LogicalPlan>> {
    let is_marked = |condition: &Expr| condition.exists(|expr| Ok(marked_time(expr).is_some()));
    let mut join = match plan {
        LogicalPlan::Join(join) if join.filter.as_ref().map(is_marked).transpose()? == Some(true) => join,
        other => return Ok(Transformed::no(other)),
    };
    let mut terms: Vec<_> = join.filter.take().into_iter().flat_map(split_conjunction_owned).collect();
    let time =
        terms.extract_if(.., |term| marked_time(term).is_some()).next().and_then(|term| marked_time(&term).cloned());
    let Some(time) = time.filter(|_| matches!(join.join_type, JoinType::Inner | JoinType::Left)) else {
        return plan_err!("a join as of a time is an inner or a left one, and {NEEDS_ON}");
    };
    let columns: Vec<_> = join.schema.columns().into_iter().map(Expr::Column).collect();
    if matches!(time, Expr::Literal(ScalarValue::Null, _)) {
        let comparison = only_comparison(&join, &terms)?;
        terms.push(before_next_version(&mut join, &terms, comparison)?);
    } else {
        let is_valid = valid_at(&mut join, &terms, time)?;
        terms.push(is_valid);
    }
    join.filter = conjunction(terms);
    let joined = LogicalPlanBuilder::from(LogicalPlan::Join(join).recompute_schema()?);
    Ok(Transformed::yes(joined.project(columns)?.build()?))
}

/// A term as an expression of the left side, an operator, and one of the right side.
type Comparison = (Expr, Operator, Expr);

fn across(join: &Join, term: &Expr) -> Option<Comparison> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = term else { return None };
    let (own, other) = find_valid_equijoin_key_pair(left, right, join.left.schema(), join.right.schema()).ok()??;
    let op = if own == **left { *op } else { op.swap()? };
    Some((own, op, other))
}

fn only_comparison(join: &Join, terms: &[Expr]) -> SqlResult<Comparison> {
    let names_right = |term: &&Expr| term.column_refs().iter().any(|column| !join.left.schema().has_column(column));
    let compared = terms.iter().filter(names_right).map(|term| across(join, term));
    let others: Vec<_> = compared.filter(|term| !matches!(term, Some((_, Operator::Eq, _)))).collect();
    match &others[..] {
        [Some(only @ (_, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq, _))] => Ok(only.clone()),
        _ => plan_err!("ASOF JOIN takes equalities and one comparison, such as a.at >= b.at; filter in a subquery"),
    }
}

/// Gives each row of the right side the time of the next with its key. The result says that this is too late.
fn before_next_version(join: &mut Join, terms: &[Expr], (time, op, version): Comparison) -> SqlResult<Expr> {
    let equalities = terms.iter().filter_map(|term| across(join, term)).filter(|(_, op, _)| *op == Operator::Eq);
    let mut next = WindowFunction::new(lead_udwf(), vec![version.clone()]);
    next.params.partition_by = equalities.map(|(.., key)| key).collect();
    next.params.order_by = vec![version.sort(matches!(op, Operator::Gt | Operator::GtEq), false)];
    let with_next = LogicalPlanBuilder::from(join.right.clone()).window([Expr::from(next).alias(NEXT_TIME)])?;
    join.right = Arc::new(with_next.project(columns_of(&join.right).into_iter().chain([col(NEXT_TIME)]))?.build()?);
    let is_too_late = binary_expr(time, op.negate().unwrap_or(op), col(NEXT_TIME));
    Ok(col(NEXT_TIME).is_null().or(is_too_late))
}

/// The condition that the right side's row is the version at `time`.
fn valid_at(join: &mut Join, terms: &[Expr], time: Expr) -> SqlResult<Expr> {
    let table = match &*join.right {
        LogicalPlan::SubqueryAlias(alias) => &*alias.input,
        other => other,
    };
    let LogicalPlan::TableScan(scan) = table else {
        return plan_err!("FOR SYSTEM_TIME AS OF takes a table; for a query, write ASOF JOIN");
    };
    if time.column_refs().is_empty() || !time.column_refs().iter().all(|own| join.left.schema().has_column(own)) {
        return plan_err!("FOR SYSTEM_TIME AS OF takes a time of the rows that are joined to {}", scan.table_name);
    }
    let column = |is_wanted: &dyn Fn(&Field) -> bool| {
        let found = join.right.schema().iter().find(|(_, field)| is_wanted(field));
        found.map(|found| Expr::Column(Column::from(found)))
    };
    if let (Some(from), Some(to)) = (column(&|own| own.name() == VALID_FROM), column(&|own| own.name() == VALID_TO)) {
        return Ok(from.lt_eq(time.clone()).and(to.clone().is_null().or(time.lt(to))));
    }
    let Some(version) = column(&|own| own.metadata().contains_key(EVENT_TIME)) else {
        return plan_err!(
            "{} has no versions for FOR SYSTEM_TIME AS OF: that takes `history: true`, or in a stage an append-only \
             table with `event_time`. ASOF JOIN takes any table",
            scan.table_name
        );
    };
    let is_not_later = time.clone().gt_eq(version.clone());
    Ok(is_not_later.and(before_next_version(join, terms, (time, Operator::GtEq, version))?))
}

//! Outer joins with `USING` or `NATURAL`, whose joined column has the value of whichever side has the row.
//!
//! DataFusion takes a bare name for one side's column. So each such join gets a third column, before those of its
//! sides, and DataFusion is made to resolve the bare name and `*` to that one.
//!
//! A planner is given only whole factors of FROM. So [`nest`] and [`nest_condition`] put what [`UsingPlanner`] is to
//! plan in brackets, as one join that has the flag `global`, which means nothing to DataFusion.

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{
    Column, DFSchema, JoinConstraint as Constraint, JoinType, NullEquality, Result, TableReference, plan_err,
};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::expr_rewriter::normalize_col;
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannedRelation, PlannerResult, RawBinaryExpr, RelationPlanner, RelationPlannerContext,
    RelationPlanning,
};
use datafusion::logical_expr::{self as logical, Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Join, JoinConstraint, JoinOperator, Select, TableFactor, TableWithJoins,
};

/// Begins the qualifier of a joined column. `*` keeps the column whose qualifier sorts first.
const JOINED: char = '#';

fn using(join: &Join) -> Option<(JoinType, &JoinConstraint)> {
    let (join_type, constraint) = match &join.join_operator {
        JoinOperator::Join(constraint) | JoinOperator::Inner(constraint) => (JoinType::Inner, constraint),
        JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => (JoinType::Left, constraint),
        JoinOperator::Right(constraint) | JoinOperator::RightOuter(constraint) => (JoinType::Right, constraint),
        JoinOperator::FullOuter(constraint) => (JoinType::Full, constraint),
        _ => return None,
    };
    let is_lateral = matches!(join.relation, TableFactor::Derived { lateral: true, .. });
    let is_by_name = matches!(constraint, JoinConstraint::Using(_) | JoinConstraint::Natural);
    (is_by_name && !is_lateral).then_some((join_type, constraint))
}

/// Brackets each join by names, unless DataFusion gets them right: all are inner, and no two have a name in common.
pub fn nest(from: &mut TableWithJoins) {
    let joins: Vec<_> = from.joins.iter().filter_map(using).collect();
    let is_outer = joins.iter().any(|(join_type, _)| *join_type != JoinType::Inner);
    let may_share = |one: &JoinConstraint, other: &JoinConstraint| match (one, other) {
        (JoinConstraint::Using(one), JoinConstraint::Using(other)) => one.iter().any(|name| other.contains(name)),
        _ => true,
    };
    let is_repeated = |at: usize| joins[..at].iter().any(|(_, earlier)| may_share(earlier, joins[at].1));
    if !is_outer && !(0..joins.len()).any(is_repeated) {
        return;
    }
    for join in std::mem::take(&mut from.joins) {
        match using(&join) {
            Some(_) => join_in_brackets(from, join),
            None => from.joins.push(join),
        }
    }
}

/// Brackets the WHERE after a join by names, as DataFusion finds the bare name ambiguous there.
pub fn nest_condition(select: &mut Select) {
    let [from] = &mut select.from[..] else { return };
    if let Some(condition) = select.selection.take_if(|_| !joins_by_names(from).is_empty()) {
        let join_operator = JoinOperator::Inner(JoinConstraint::On(condition));
        join_in_brackets(from, Join { relation: nothing(), global: true, join_operator });
    }
}

/// Marks the bare names in a subquery that may be joined columns, for [`JoinedNames`].
pub fn mark_names(select: &mut Select) {
    let mut names = Vec::new();
    let mut is_natural = false;
    for (_, constraint) in select.from.iter().flat_map(joins_by_names) {
        match constraint {
            JoinConstraint::Using(written) => names.extend(written.iter().map(|name| name.to_string().to_lowercase())),
            _ => is_natural = true,
        }
    }
    let ControlFlow::<Infallible>::Continue(()) = ast::visit_expressions_mut(select, |expr| {
        if let ast::Expr::Identifier(name) = expr
            && (is_natural || names.contains(&name.to_string().to_lowercase()))
        {
            let left = Box::new(expr.clone());
            let right = Box::new(ast::Expr::value(ast::Value::Null));
            *expr = ast::Expr::BinaryOp { left, op: BinaryOperator::Custom(JOINED.into()), right };
        }
        ControlFlow::Continue(())
    });
}

/// DataFusion takes a bare name that both sides of a subquery's join have for a column of the outer query.
#[derive(Debug)]
pub struct JoinedNames;

impl ExprPlanner for JoinedNames {
    fn plan_binary_op(&self, marked: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        if marked.op != BinaryOperator::Custom(JOINED.into()) {
            return Ok(PlannerResult::Original(marked));
        }
        Ok(PlannerResult::Planned(match marked.left {
            Expr::OuterReferenceColumn(_, outer) if schema.has_column_with_unqualified_name(&outer.name) => {
                Expr::Column(Column::new_unqualified(outer.name))
            }
            resolved => resolved,
        }))
    }
}

/// Also those in brackets.
fn joins_by_names(from: &TableWithJoins) -> Vec<(JoinType, &JoinConstraint)> {
    let mut joins: Vec<_> = from.joins.iter().filter_map(using).collect();
    for factor in std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation)) {
        if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
            joins.extend(joins_by_names(table_with_joins));
        }
    }
    joins
}

fn nothing() -> TableFactor {
    TableFactor::TableFunction { expr: ast::Expr::Tuple(Vec::new()), alias: None }
}

fn join_in_brackets(from: &mut TableWithJoins, join: Join) {
    let bracketed = |joined: TableWithJoins| TableFactor::NestedJoin { table_with_joins: joined.into(), alias: None };
    let left = std::mem::replace(from, TableWithJoins { relation: nothing(), joins: Vec::new() });
    let relation = if left.joins.is_empty() { left.relation } else { bracketed(left) };
    from.relation = bracketed(TableWithJoins { relation, joins: vec![Join { global: true, ..join }] });
}

/// Plans what [`nest`] and [`nest_condition`] have bracketed.
#[derive(Debug)]
pub struct UsingPlanner;

impl RelationPlanner for UsingPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let is_ours = |join: &Join| join.global && (using(join).is_some() || join.relation == nothing());
        let mut joined = match relation {
            TableFactor::NestedJoin { table_with_joins: joined, alias: None } if matches!(&joined.joins[..], [join] if is_ours(join)) => {
                joined
            }
            other => return Ok(RelationPlanning::Original(other.into())),
        };
        let join = joined.joins.swap_remove(0);
        let left = context.plan(joined.relation)?;
        let plan = match (using(&join), &join.join_operator) {
            (Some((join_type, constraint)), _) => {
                let right = context.plan(join.relation.clone())?;
                let names = joined_names(constraint, &left, &right, context)?;
                join_by_names(left, right, join_type, &names)?
            }
            (None, JoinOperator::Inner(JoinConstraint::On(condition))) => {
                let condition = context.sql_to_expr(condition.clone(), left.schema())?;
                LogicalPlanBuilder::from(left).filter(condition)?.build()?
            }
            (None, _) => return plan_err!("a join has no table"),
        };
        Ok(RelationPlanning::Planned(PlannedRelation::new(plan, None).into()))
    }
}

fn joined_names(
    constraint: &JoinConstraint,
    left: &LogicalPlan,
    right: &LogicalPlan,
    context: &dyn RelationPlannerContext,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    if let JoinConstraint::Using(written) = constraint {
        for name in written {
            match &name.0[..] {
                [part] if let Some(ident) = part.as_ident() => names.push(context.normalize_ident(ident.clone())),
                _ => return plan_err!("USING takes columns without their table, not {name}"),
            }
        }
        return Ok(names);
    }
    for field in left.schema().fields() {
        if right.schema().has_column_with_unqualified_name(field.name()) && !names.contains(field.name()) {
            names.push(field.name().clone());
        }
    }
    Ok(names)
}

fn is_joined(column: &Column) -> bool {
    column.relation.as_ref().is_some_and(|relation| relation.table().starts_with(JOINED))
}

fn join_by_names(left: LogicalPlan, right: LogicalPlan, join_type: JoinType, names: &[String]) -> Result<LogicalPlan> {
    let mut pairs = Vec::new();
    for name in names {
        let bare = Expr::Column(Column::new_unqualified(name));
        pairs.push((normalize_col(bare.clone(), &left)?, normalize_col(bare, &right)?));
    }
    let equalities = pairs.iter().map(|(left, right)| left.clone().eq(right.clone()));
    let condition = equalities.reduce(Expr::and).unwrap_or(lit(true));
    let join = LogicalPlanBuilder::from(left).join_on(right, join_type, [condition])?;

    let columns = join.schema().columns();
    let first_table = columns.iter().filter(|column| !is_joined(column)).find_map(|column| column.relation.as_ref());
    let qualifier = format!("{JOINED}{}", first_table.map_or("", |table| table.table()));
    let qualifier = TableReference::bare(qualifier);
    let mut projection = Vec::new();
    let mut synonyms = Vec::new();
    for column in columns {
        let Some(at) = names.iter().position(|name| *name == column.name) else {
            projection.push(Expr::Column(column));
            continue;
        };
        let (left, right) = pairs[at].clone();
        if left.try_as_col() == Some(&column) {
            let value = match join_type {
                JoinType::Full => coalesce(vec![left, right]),
                JoinType::Right => right,
                _ => left,
            };
            projection.push(value.alias_qualified(Some(qualifier.clone()), &column.name));
        }
        if !is_joined(&column) {
            let joined = Column::new(Some(qualifier.clone()), &column.name);
            synonyms.push((Expr::Column(joined), Expr::Column(column.clone())));
            projection.push(Expr::Column(column));
        }
    }
    with_synonyms(join.project(projection)?.build()?, synonyms)
}

/// DataFusion learns which columns share a bare name from the `USING` joins of a plan. This one joins nothing.
fn with_synonyms(plan: LogicalPlan, on: Vec<(Expr, Expr)>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Join(logical::Join {
        schema: plan.schema().clone(),
        left: Arc::new(plan),
        right: Arc::new(LogicalPlanBuilder::empty(true).build()?),
        on,
        filter: None,
        join_type: JoinType::Inner,
        join_constraint: Constraint::Using,
        null_equality: NullEquality::NullEqualsNothing,
        null_aware: false,
        null_aware_value_keys: 0,
    }))
}

/// Takes the join of [`with_synonyms`] away, once all names are resolved.
pub fn without_synonyms(plan: LogicalPlan) -> LogicalPlan {
    match plan {
        LogicalPlan::Join(join)
            if join.join_constraint == Constraint::Using && join.right.schema().fields().is_empty() =>
        {
            Arc::unwrap_or_clone(join.left)
        }
        other => other,
    }
}

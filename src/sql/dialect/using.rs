//! Outer joins with `USING` or `NATURAL`, whose joined column has the value of whichever side has the row.
//!
//! DataFusion takes a bare name for one side's column. So each such join gets a third column, before those of its
//! sides, and DataFusion is made to resolve the bare name and `*` to that one.

use std::sync::Arc;

use datafusion::common::{
    Column, JoinConstraint as Constraint, JoinType, NullEquality, Result, TableReference, plan_err,
};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::expr_rewriter::normalize_col;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{self as logical, Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{self, Join, JoinConstraint, JoinOperator, TableFactor, TableWithJoins};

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

/// Puts each join by names in brackets of its own, where [`UsingPlanner`] finds it. One inner join needs none.
pub fn nest(from: &mut TableWithJoins) {
    let types: Vec<_> = from.joins.iter().filter_map(using).map(|(join_type, _)| join_type).collect();
    if matches!(types[..], [] | [JoinType::Inner]) {
        return;
    }
    for join in std::mem::take(&mut from.joins) {
        if using(&join).is_none() {
            from.joins.push(join);
            continue;
        }
        if !from.joins.is_empty() {
            bracket(from);
        }
        from.joins.push(join);
        bracket(from);
    }
}

fn bracket(from: &mut TableWithJoins) {
    let nothing = TableFactor::TableFunction { expr: ast::Expr::Tuple(Vec::new()), alias: None };
    let inner = std::mem::replace(from, TableWithJoins { relation: nothing, joins: Vec::new() });
    from.relation = TableFactor::NestedJoin { table_with_joins: inner.into(), alias: None };
}

/// Plans a join by names that is alone in its brackets.
#[derive(Debug)]
pub struct UsingPlanner;

impl RelationPlanner for UsingPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let (join_type, constraint) = match &relation {
            TableFactor::NestedJoin { table_with_joins, .. }
                if let [join] = &table_with_joins.joins[..]
                    && let Some((join_type, constraint)) = using(join) =>
            {
                (join_type, constraint.clone())
            }
            _ => return Ok(RelationPlanning::Original(relation.into())),
        };
        let TableFactor::NestedJoin { mut table_with_joins, alias } = relation else {
            return Ok(RelationPlanning::Original(relation.into()));
        };
        let right = context.plan(table_with_joins.joins.swap_remove(0).relation)?;
        let left = context.plan(table_with_joins.relation)?;
        let names = joined_names(&constraint, &left, &right, context)?;
        let plan = join_by_names(left, right, join_type, &names)?;
        Ok(RelationPlanning::Planned(PlannedRelation::new(plan, alias).into()))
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

//! Plans joins.
//!
//! A join on equal keys alone is one operator, outer or not. With a further condition, whether a row has a partner
//! depends on the whole row, so rows are marked by whether they occur in the inner join.

use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, JoinType, NullEquality};
use datafusion::logical_expr::utils::{conjunction, disjunction};
use datafusion::logical_expr::{self as logical, Expr, ExprSchemable, lit};

use super::event_time::stretches_of_partners;
use super::graph::{Join, NodeId, PlanOperator};
use super::lower::{Keys, Lowered, Lowering, column_of, compile, scalar};
use super::refusals::refusal;
use crate::base::error::Result;
use crate::sql::planning_error;
use crate::sql::scalar::ScalarExpression;

const INNER: [bool; 2] = [false, false];

/// What makes two rows partners.
#[derive(Clone)]
struct Pairing<'a> {
    sides: [NodeId; 2],
    schemas: [&'a DFSchema; 2],
    on: [Vec<Expr>; 2],
    condition: Option<Expr>,
    /// Set for an interval join. Partners have one of these values in common, as the condition implies.
    stretches: Option<[Vec<Expr>; 2]>,
    nulls_match: bool,
}

impl Pairing<'_> {
    fn swapped(mut self) -> Self {
        self.sides.reverse();
        self.schemas.reverse();
        self.on.reverse();
        self.stretches.iter_mut().for_each(|sides| sides.reverse());
        self
    }

    /// Whether a row of the other side has at most one partner in this one.
    fn is_unique(&self, side: usize, keys: &Keys) -> bool {
        let joined: Vec<_> =
            self.on[side].iter().filter_map(|expr| compared_column(expr, self.schemas[side])).collect();
        keys.iter().any(|key| key.iter().all(|column| joined.contains(column)))
    }
}

/// The column that a join's key is, perhaps cast in a way that keeps different values apart.
fn compared_column(key: &Expr, schema: &DFSchema) -> Option<usize> {
    let Expr::Cast(cast) = key else { return column_of(key, schema) };
    let column = column_of(&cast.expr, schema)?;
    let (from, to) = (schema.field(column).data_type(), key.get_type(schema).ok()?);
    ((from.is_integer() && (to.is_integer() || to.is_decimal())) || (from.is_string() && to.is_string()))
        .then_some(column)
}

impl Lowering {
    /// Adds the operators of a join of any type, and works out which keys of its sides stay unique.
    pub(super) fn join(&mut self, plan: &logical::Join) -> Result<Lowered> {
        let (left, right) = (self.lower(&plan.left, &[])?, self.lower(&plan.right, &[])?);
        let pairing = Pairing {
            sides: [left.node, right.node],
            schemas: [plan.left.schema(), plan.right.schema()],
            on: plan.on.iter().cloned().unzip::<_, _, Vec<_>, Vec<_>>().into(),
            condition: plan.filter.clone(),
            stretches: stretches_of_partners(plan),
            nulls_match: plan.null_equality == NullEquality::NullEqualsNull,
        };
        let is_outer = match plan.join_type {
            JoinType::Inner => INNER,
            JoinType::Left => [true, false],
            JoinType::Right => [false, true],
            JoinType::Full => [true, true],
            JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => {
                return Ok(Lowered { node: self.one_sided(plan, pairing)?, keys: left.keys });
            }
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => {
                return Ok(Lowered { node: self.one_sided(plan, pairing.swapped())?, keys: right.keys });
            }
        };
        let width = plan.left.schema().fields().len();
        let shifted: Keys = right.keys.iter().map(|key| key.iter().map(|column| column + width).collect()).collect();
        let mut keys = Keys::new();
        if !is_outer[1] && pairing.is_unique(1, &right.keys) {
            keys.extend(left.keys.clone());
        }
        if !is_outer[0] && pairing.is_unique(0, &left.keys) {
            keys.extend(shifted.clone());
        }
        if is_outer != [true, true] {
            keys.extend(left.keys.first().zip(shifted.first()).map(|(left, right)| [&left[..], right].concat()));
        }
        Ok(Lowered { node: self.two_sided(&pairing, is_outer)?, keys })
    }

    fn two_sided(&mut self, pairing: &Pairing, is_outer: [bool; 2]) -> Result<NodeId> {
        let Some(condition) = &pairing.condition else { return self.on_keys(pairing, is_outer) };
        let both = pairing.schemas[0].join(pairing.schemas[1]).map_err(planning_error)?;
        let pairs = match &pairing.stretches {
            Some(stretches) => self.within_stretches(pairing, stretches)?,
            None => self.on_keys(pairing, INNER)?,
        };
        let pairs = self.graph.filter(pairs, scalar(condition, &both)?);
        let mut parts = vec![pairs];
        for side in (0..2).filter(|side| is_outer[*side]) {
            let matched = self.side_of(pairs, pairing, side);
            let marked = self.mark(pairing.sides[side], matched, None);
            let alone = self.where_marked(marked, false);
            let nulls = self.graph.fields(pairing.sides[1 - side]).into_iter().map(ScalarExpression::null);
            let mut columns = [self.graph.columns(alone), nulls.collect::<Result<_>>()?];
            columns.rotate_left(side);
            parts.push(self.graph.project(alone, columns.concat()));
        }
        Ok(if is_outer == INNER { pairs } else { self.graph.union(parts) })
    }

    /// Each side as its key and then its columns.
    fn keyed(&mut self, pairing: &Pairing) -> Result<[Vec<ScalarExpression>; 2]> {
        let left = compile(&pairing.on[0], pairing.schemas[0])?;
        let right = compile(&pairing.on[1], pairing.schemas[1])?.into_iter().zip(&left);
        let right: Vec<_> = right.map(|(right, left)| right.giving(left.field.clone())).collect();
        Ok([(left, 0), (right, 1)].map(|(key, side)| [key, self.graph.columns(pairing.sides[side])].concat()))
    }

    fn on_keys(&mut self, pairing: &Pairing, is_outer: [bool; 2]) -> Result<NodeId> {
        let [left, right] = self.keyed(pairing)?;
        let sides = [self.graph.project(pairing.sides[0], left), self.graph.project(pairing.sides[1], right)];
        Ok(self.add_join(pairing, sides, is_outer))
    }

    /// With the stretch of time as a further key, a row meets only the rows of its key that are near it.
    fn within_stretches(&mut self, pairing: &Pairing, stretches: &[Vec<Expr>; 2]) -> Result<NodeId> {
        let mut narrow = pairing.clone();
        (0..2).for_each(|side| narrow.on[side].push(stretches[side][0].clone()));
        let (mut sides, schemas) = (pairing.sides, pairing.schemas);
        for (side, mut columns) in self.keyed(&narrow)?.into_iter().enumerate() {
            let rows = sides[side];
            sides[side] = self.graph.project(rows, columns.clone());
            if let [first, last] = &stretches[side][..] {
                let reaching = self.graph.filter(rows, scalar(&last.clone().not_eq(first.clone()), schemas[side])?);
                columns[pairing.on[side].len()] = scalar(last, schemas[side])?;
                let copies = self.graph.project(reaching, columns);
                sides[side] = self.graph.union(vec![sides[side], copies]);
            }
        }
        Ok(self.add_join(&narrow, sides, INNER))
    }

    fn add_join(&mut self, pairing: &Pairing, sides: [NodeId; 2], is_outer: [bool; 2]) -> NodeId {
        let key_columns = pairing.on[0].len();
        let fields = sides.map(|side| self.graph.fields(side).split_off(key_columns)).concat();
        self.graph
            .add(PlanOperator::Join(Join { sides, key_columns, is_outer, nulls_match: pairing.nulls_match }), fields)
    }

    /// The rows of the first side that have a partner, or have none, or all of them with a mark.
    fn one_sided(&mut self, plan: &logical::Join, pairing: Pairing) -> Result<NodeId> {
        let is_semi = matches!(plan.join_type, JoinType::LeftSemi | JoinType::RightSemi);
        let marked = if plan.null_aware {
            self.mark_not_in(pairing, plan.null_aware_value_keys.max(1))?
        } else if pairing.condition.is_some() {
            let matched = self.matched(&pairing)?;
            self.mark(pairing.sides[0], matched, None)
        } else {
            self.mark_by_key(&pairing, !is_semi)?
        };
        Ok(match plan.join_type {
            JoinType::LeftMark | JoinType::RightMark => marked,
            _ => self.where_marked(marked, is_semi),
        })
    }

    fn mark_by_key(&mut self, pairing: &Pairing, keeps_unmatched: bool) -> Result<NodeId> {
        let [left, mut right] = self.keyed(pairing)?;
        right.truncate(pairing.on[1].len());
        let (left, keys) = (self.graph.project(pairing.sides[0], left), self.graph.project(pairing.sides[1], right));
        let keys = self.graph.distinct(keys);
        let flagged = [self.graph.columns(keys), vec![scalar(&lit(true), pairing.schemas[1])?]].concat();
        let right = self.graph.project(keys, flagged);
        let joined = self.add_join(pairing, [left, right], [keeps_unmatched, false]);
        let mut columns = self.graph.columns(joined);
        let mark = columns.pop().map(ScalarExpression::not_null);
        Ok(self.graph.project(joined, columns.into_iter().chain(mark).collect()))
    }

    /// `NOT IN` is unknown for a row that differs from some row of the subquery in nothing but nulls. Its first
    /// `values` keys are what it compares, and the others tie the subquery to the row.
    fn mark_not_in(&mut self, mut pairing: Pairing, values: usize) -> Result<NodeId> {
        if pairing.on[0].len() < values {
            return Err(refusal("NOT IN with a value that names no column", "use NOT EXISTS"));
        }
        pairing.sides[1] = self.graph.distinct(pairing.sides[1]);
        let matched = self.matched(&pairing)?;
        let compared = pairing.on.each_mut().map(|on| on.drain(..values).collect::<Vec<_>>());
        let may_be_equal =
            compared[0].iter().zip(&compared[1]).map(|(left, right)| left.clone().eq(right.clone()).is_not_false());
        pairing.condition = conjunction(may_be_equal.chain(pairing.condition.take()));
        // One side is cut down to its rows with nulls first, so that the join is not of everything with everything.
        let mut unknown = Vec::new();
        for (side, compared) in compared.into_iter().enumerate() {
            let has_null = disjunction(compared.into_iter().map(Expr::is_null)).unwrap_or(lit(false));
            let mut narrowed = pairing.clone();
            narrowed.sides[side] = self.graph.filter(pairing.sides[side], scalar(&has_null, pairing.schemas[side])?);
            unknown.push(self.matched(&narrowed)?);
        }
        let unknown = self.graph.union(unknown);
        Ok(self.mark(pairing.sides[0], matched, Some(unknown)))
    }

    /// Each row of the first side, once for each partner.
    fn matched(&mut self, pairing: &Pairing) -> Result<NodeId> {
        let pairs = self.two_sided(pairing, INNER)?;
        Ok(self.side_of(pairs, pairing, 0))
    }

    fn side_of(&mut self, pairs: NodeId, pairing: &Pairing, side: usize) -> NodeId {
        let mut left = self.graph.columns(pairs);
        let right = left.split_off(pairing.schemas[0].fields().len());
        self.graph.project(pairs, if side == 0 { left } else { right })
    }

    fn mark(&mut self, rows: NodeId, matched: NodeId, unknown: Option<NodeId>) -> NodeId {
        let fields = self.graph.fields(rows).into_iter().chain([Field::new("mark", DataType::Boolean, true)]);
        self.graph.add(PlanOperator::Mark { rows, matched, unknown }, fields)
    }

    /// The rows whose last column is `wanted`, without that column.
    fn where_marked(&mut self, marked: NodeId, wanted: bool) -> NodeId {
        let mut columns = self.graph.columns(marked);
        let mark = columns.swap_remove(columns.len() - 1);
        let kept = self.graph.filter(marked, if wanted { mark } else { mark.negated() });
        self.graph.project(kept, columns)
    }
}

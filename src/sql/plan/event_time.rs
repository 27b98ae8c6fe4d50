//! Finds the columns that tell from which stretch of event time a row of a query comes.
//!
//! Invariant: whether a row is there, and with which values, depends only on those rows of the inputs with a time whose
//! time is within the reach of its value in such a column. Where that value is null, theirs is.

use std::ops::Add;
use std::time::Duration;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, JoinType, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Join, LogicalPlan, Operator, TableScan, cast, lit};
use serde::{Deserialize, Serialize};

use super::lower::column_of;
use crate::hudi::schema::UTC;
use crate::sql::dialect::{CUMULATE_ENDS, HOP_STARTS};

/// A time or a length of time, in microseconds. A date counts from its start.
pub type Micros = i64;

const SECOND: Micros = 1_000_000;
/// The length of a day.
pub const DAY: Micros = 86_400 * SECOND;
/// A longer interval bounds nothing, and no sum of such overflows.
const LONGEST: Micros = 36_500 * DAY;

/// What a query knows of the time of an input's rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputTime {
    /// A timestamp or a date.
    pub column: String,
    /// Another column, which has the date of that.
    pub day: Option<String>,
    /// Set with `event_time`.
    pub lateness: Option<Duration>,
    /// What was made of its expired rows stays.
    pub is_kept: bool,
}

impl InputTime {
    /// That of a table which expires by the column `day`, the date of the column `time` if there is one.
    pub fn of_expiry(day: String, time: Option<String>) -> Self {
        let (column, day) = time.map_or_else(|| (day.clone(), None), |time| (time, Some(day.clone())));
        Self { column, day, lateness: None, is_kept: true }
    }
}

/// The times from `least` to `most` after another. Either may be negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reach {
    pub least: Micros,
    pub most: Micros,
}

impl Reach {
    const NONE: Self = Self::exactly(0);

    const fn exactly(length: Micros) -> Self {
        Self { least: length, most: length }
    }

    /// From the start of a stretch of this length to any time in it.
    fn within(length: Micros) -> Self {
        Self { least: 0, most: length.max(1) - 1 }
    }

    fn reversed(self) -> Self {
        Self { least: -self.most, most: -self.least }
    }

    fn hull(self, other: Self) -> Self {
        Self { least: self.least.min(other.least), most: self.most.max(other.most) }
    }

    /// How far two times within it can be apart.
    pub fn span(self) -> Micros {
        self.most - self.least
    }
}

impl Add for Reach {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { least: self.least.saturating_add(other.least), most: self.most.saturating_add(other.most) }
    }
}

/// A column, with the reach from its value to the times of the input rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeColumn {
    pub column: usize,
    pub reach: Reach,
}

/// Those of a plan's rows. `None` if it reads no input with a time, and empty if no column bounds those that it reads.
pub fn time_columns<'a>(
    plan: &LogicalPlan,
    time_of: &impl Fn(&TableScan) -> Option<&'a InputTime>,
) -> Option<Vec<TimeColumn>> {
    let inputs: Vec<_> = plan.inputs().into_iter().map(|input| time_columns(input, time_of)).collect();
    let mut columns = match (plan, &inputs[..]) {
        (LogicalPlan::TableScan(scan), _) => of_scan(scan, time_of(scan)?),
        _ if inputs.iter().all(Option::is_none) => return None,
        (LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_), [Some(input)]) => input.clone(),
        (LogicalPlan::Projection(own), [Some(input)]) => of_expressions(&own.expr, own.input.schema(), input),
        (LogicalPlan::Aggregate(own), [Some(input)]) => of_expressions(&own.group_expr, own.input.schema(), input),
        (LogicalPlan::Unnest(own), [Some(input)]) => {
            let passed =
                |(column, origin): (usize, &usize)| Some(TimeColumn { column, reach: reach_of(input, *origin)? });
            own.dependency_indices.iter().enumerate().filter_map(passed).collect()
        }
        (LogicalPlan::Window(own), [Some(input)]) => {
            let mut columns = input.clone();
            for call in &own.window_expr {
                columns = match call.clone().unalias_nested().data {
                    Expr::WindowFunction(call) => {
                        of_partitions(&call.params.partition_by, own.input.schema(), &columns)
                    }
                    _ => Vec::new(),
                };
            }
            columns
        }
        (LogicalPlan::Union(_), sides) => {
            let in_all = |column| {
                let reaches = sides.iter().map(|side| reach_of(side.as_ref()?, column));
                Some(TimeColumn { column, reach: reaches.reduce(|one, other| Some(one?.hull(other?)))?? })
            };
            (0..plan.schema().fields().len()).filter_map(in_all).collect()
        }
        (LogicalPlan::Join(join), [left, right]) => of_join(join, [left.as_deref(), right.as_deref()]),
        _ => Vec::new(),
    };
    columns.retain(|own| own.reach.least > -LONGEST && own.reach.most < LONGEST);
    Some(columns)
}

fn reach_of(columns: &[TimeColumn], column: usize) -> Option<Reach> {
    columns.iter().filter(|own| own.column == column).map(|own| own.reach).min_by_key(|reach| reach.span())
}

fn of_scan(scan: &TableScan, time: &InputTime) -> Vec<TimeColumn> {
    let named = [(Some(&time.column), Reach::NONE), (time.day.as_ref(), Reach::within(DAY))];
    let place = |name: &String| scan.projected_schema.as_arrow().index_of(name).ok();
    named.into_iter().filter_map(|(name, reach)| Some(TimeColumn { column: place(name?)?, reach })).collect()
}

fn of_expressions(exprs: &[Expr], schema: &DFSchema, input: &[TimeColumn]) -> Vec<TimeColumn> {
    let derived = |(column, expr): (usize, &Expr)| {
        let origin = origin_of(expr, schema)?;
        Some(TimeColumn { column, reach: origin.reach + reach_of(input, origin.column)? })
    };
    exprs.iter().enumerate().filter_map(derived).collect()
}

/// A row depends on its whole partition, and so on all times that the partition's key reaches.
fn of_partitions(key: &[Expr], schema: &DFSchema, input: &[TimeColumn]) -> Vec<TimeColumn> {
    let by_key = |expr: &Expr| {
        let TimeColumn { column, reach } = origin_of(expr, schema)?;
        Some(TimeColumn { column, reach: reach.reversed() + reach + reach_of(input, column)? })
    };
    key.iter().filter_map(by_key).collect()
}

fn of_join(join: &Join, sides: [Option<&[TimeColumn]>; 2]) -> Vec<TimeColumn> {
    let width = join.left.schema().fields().len();
    // Where each side's columns begin in the result, if every row of that has a row of the side.
    let starts = match join.join_type {
        JoinType::Inner => [Some(0), Some(width)],
        JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => [Some(0), None],
        JoinType::Right => [None, Some(width)],
        JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => [None, Some(0)],
        JoinType::Full => [None, None],
    };
    let mut columns = Vec::new();
    for side in 0..2 {
        let (Some(own), Some(start)) = (sides[side], starts[side]) else { continue };
        for TimeColumn { column, reach } in own {
            let with_partner = |partner: &TimeColumn| {
                let distance = match side {
                    0 => distance(join, [*column, partner.column])?,
                    _ => distance(join, [partner.column, *column])?.reversed(),
                };
                Some(reach.hull(distance + partner.reach))
            };
            let reach = match sides[1 - side] {
                None => Some(*reach),
                // One null anywhere decides `NOT IN`.
                Some(_) if join.null_aware => None,
                Some(others) => others.iter().filter_map(with_partner).min_by_key(|reach| reach.span()),
            };
            columns.extend(reach.map(|reach| TimeColumn { column: start + column, reach }));
        }
    }
    columns
}

/// For a join whose condition keeps two times close, the numbers of the stretches of time in which a row of each side
/// can have partners: two for the left side, which may be the same, and one for the right.
pub fn stretches_of_partners(join: &Join) -> Option<[Vec<Expr>; 2]> {
    let times = |side: &LogicalPlan| -> Vec<usize> {
        let fields = side.schema().fields();
        (0..fields.len()).filter(|at| precision(fields[*at].data_type()).is_some()).collect()
    };
    let (left, right) = (times(&join.left), times(&join.right));
    let pairs = left.iter().flat_map(|left| right.iter().map(move |right| [*left, *right]));
    let close = pairs.filter_map(|columns| Some((columns, distance(join, columns)?)));
    let ([left, right], reach) = close.min_by_key(|(_, reach)| reach.span()).filter(|_| !join.null_aware)?;
    let length = (2 * reach.span()).max(SECOND);
    let number = |side: &LogicalPlan, column: usize, later: Micros| {
        let (qualifier, field) = side.schema().qualified_field(column);
        let zone = if let DataType::Timestamp(_, zone) = field.data_type() { zone.clone() } else { None };
        let time = cast(Expr::Column((qualifier, field).into()), DataType::Timestamp(TimeUnit::Microsecond, zone));
        (cast(time, DataType::Int64) + lit(later)) / lit(length)
    };
    // A time may have lost its nanoseconds.
    let bounds = [reach.least - 1, reach.most + 1].map(|later| number(&join.left, left, later));
    Some([bounds.into(), vec![number(&join.right, right, 0)]])
}

/// The reach from a column of a join's left side to one of its right side, in rows that are partners.
fn distance(join: &Join, columns: [usize; 2]) -> Option<Reach> {
    let mut comparisons: Vec<_> = join.on.iter().map(|(left, right)| (left, Operator::Eq, right)).collect();
    for term in join.filter.iter().flat_map(split_conjunction) {
        if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = term {
            comparisons.push((left, *op, right));
            comparisons.extend(op.swap().map(|swapped| (&**right, swapped, &**left)));
        }
    }
    let (mut least, mut most) = (None, None::<Micros>);
    for (left, op, right) in comparisons {
        let origins = origin_of(left, join.left.schema()).zip(origin_of(right, join.right.schema()));
        let Some((left, right)) = origins.filter(|(left, right)| [left.column, right.column] == columns) else {
            continue;
        };
        let if_equal = left.reach.reversed() + right.reach;
        if matches!(op, Operator::Eq | Operator::Lt | Operator::LtEq) {
            least = least.max(Some(if_equal.least));
        }
        if matches!(op, Operator::Eq | Operator::Gt | Operator::GtEq) {
            most = Some(most.map_or(if_equal.most, |most| most.min(if_equal.most)));
        }
    }
    Some(Reach { least: least?, most: most?.max(least?) })
}

/// The one column that an expression follows, with the reach from the expression's value to the column's.
fn origin_of(expr: &Expr, schema: &DFSchema) -> Option<TimeColumn> {
    let (inner, reach): (&Expr, _) = match expr {
        Expr::Column(_) => return Some(TimeColumn { column: column_of(expr, schema)?, reach: Reach::NONE }),
        Expr::Alias(alias) => return origin_of(&alias.expr, schema),
        Expr::Cast(cast) => {
            (&cast.expr, lost_by_cast(&cast.expr.get_type(schema).ok()?, &expr.get_type(schema).ok()?)?)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let (time, added) = match op {
                Operator::Plus if left.as_literal().is_some() => (right, length(left)?),
                Operator::Plus => (left, length(right)?),
                Operator::Minus => (left, length(right)?.reversed()),
                _ => return None,
            };
            // The sum has the precision of the time.
            let precision = precision(&time.get_type(schema).ok()?)?;
            let is_whole = added.least % precision == 0;
            (time, added.reversed() + if is_whole { Reach::NONE } else { Reach { least: -precision, most: precision } })
        }
        Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
            ("date_trunc" | "datetrunc", [unit, time]) => (time, Reach::within(longest_unit(unit)?)),
            ("date_bin", [size, time, ..]) | (HOP_STARTS, [time, _, size, _]) => {
                (time, Reach::within(length(size)?.most))
            }
            (CUMULATE_ENDS, [time, _, size, _]) => (time, Reach { least: -length(size)?.most, most: 0 }),
            _ => return None,
        },
        _ => return None,
    };
    // Days differ in length in any other zone.
    precision(&inner.get_type(schema).ok()?)?;
    let origin = origin_of(inner, schema)?;
    Some(TimeColumn { reach: reach + origin.reach, ..origin })
}

/// The least difference between two values. `None` unless it is a date, or a timestamp without a zone or in UTC.
fn precision(data_type: &DataType) -> Option<Micros> {
    match data_type {
        DataType::Date32 => Some(DAY),
        DataType::Timestamp(_, Some(zone)) if ![UTC, "+00:00"].contains(&&**zone) => None,
        DataType::Timestamp(TimeUnit::Second, _) => Some(SECOND),
        DataType::Timestamp(TimeUnit::Millisecond, _) => Some(1000),
        DataType::Timestamp(..) => Some(1),
        _ => None,
    }
}

fn lost_by_cast(from: &DataType, to: &DataType) -> Option<Reach> {
    let (before, after) = (precision(from)?, precision(to)?);
    Some(match to {
        _ if after <= before => Reach::NONE,
        DataType::Date32 => Reach::within(DAY),
        // Before 1970, it rounds up.
        _ => Reach { least: -after, most: after },
    })
}

/// The least and the greatest length of a constant interval.
fn length(expr: &Expr) -> Option<Reach> {
    let Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _) = expr.clone().unalias() else {
        return None;
    };
    let of_days =
        |month_days: i64| (i64::from(interval.months) * month_days + i64::from(interval.days)).checked_mul(DAY);
    let days = Reach::exactly(of_days(28)?).hull(Reach::exactly(of_days(31)?));
    Some(days + Reach::exactly(interval.nanoseconds / 1000)).filter(|all| all.least > -LONGEST && all.most < LONGEST)
}

fn longest_unit(unit: &Expr) -> Option<Micros> {
    Some(match &*unit.as_literal()?.try_as_str()??.to_lowercase() {
        "microsecond" | "millisecond" | "second" => SECOND,
        "minute" => 60 * SECOND,
        "hour" => 3600 * SECOND,
        "day" => DAY,
        "week" => 7 * DAY,
        "month" => 31 * DAY,
        "quarter" => 92 * DAY,
        "year" => 366 * DAY,
        _ => return None,
    })
}

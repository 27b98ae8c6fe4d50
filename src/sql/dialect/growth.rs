//! Keeps expressions from outgrowing the memory while they are optimized, and the stack while they are used.
//!
//! DataFusion copies an expression to each place that names its column, names an argument of `coalesce` twice, and
//! turns a balanced tree of AND into a chain. It does none of that across a call of a volatile function.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, Operator, Volatility};
use datafusion::physical_expr::PhysicalExpr;

use super::function::ScalarFunction;

/// An expression of more terms is not copied.
const MAX_COPIED_TERMS: usize = 1000;
/// A conjunction of more terms is not taken apart.
const MAX_SPLIT_TERMS: usize = 100;
/// Only the pages that are used take memory.
const PLANNING_STACK_BYTES: usize = 256 << 20;
/// What evaluating one level of an expression may take.
const LEVEL_STACK_BYTES: usize = 32 << 10;
/// Any thread has the stack for this many levels.
const SHALLOW: usize = 24;

/// Gives its argument.
const BARRIER: ScalarFunction = ScalarFunction {
    name: "barrier",
    types: |given| Ok((given.to_vec(), given[0].clone())),
    invoke: |call| Ok(super::function::array(&call, 0)?.into()),
};

fn barrier(expr: Expr) -> Expr {
    BARRIER.into_udf(Volatility::Volatile).call(vec![expr])
}

/// Runs what parses or plans SQL, on a stack that the deepest SQL within the limits fits on.
pub fn with_deep_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(PLANNING_STACK_BYTES / 2, PLANNING_STACK_BYTES, work)
}

/// How many terms each computed column comes to, if the definitions of the columns that it names are copied in.
#[derive(Default)]
pub struct ColumnSizes(HashMap<String, usize>);

impl ColumnSizes {
    /// Takes note of a column of a projection, and keeps it from being copied if it is large.
    pub fn define(&mut self, expr: Expr) -> Expr {
        let (qualifier, name) = expr.qualified_name();
        let size = self.size(&expr);
        if size > MAX_COPIED_TERMS && expr.try_as_col().is_none() {
            self.0.remove(&name);
            return barrier(expr.unalias()).alias_qualified(qualifier, name);
        }
        self.0.insert(name, size);
        expr
    }

    fn size(&self, expr: &Expr) -> usize {
        match expr {
            Expr::Column(column) => return self.0.get(&column.name).copied().unwrap_or(1),
            Expr::ScalarFunction(call) if call.name() == BARRIER.name => return 1,
            _ => {}
        }
        let mut operands = 0usize;
        // The closure never fails.
        _ = expr.apply_children(|operand| {
            operands = operands.saturating_add(self.size(operand));
            Ok(TreeNodeRecursion::Continue)
        });
        operands.saturating_mul(if repeats_operands(expr) { 2 } else { 1 }).saturating_add(1)
    }
}

fn repeats_operands(expr: &Expr) -> bool {
    match expr {
        Expr::ScalarFunction(call) => ["coalesce", "nvl"].contains(&call.name()),
        Expr::InList(list) => list.list.len() <= 3,
        Expr::Between(_) => true,
        _ => false,
    }
}

/// Puts a barrier around each part of an expression that is too large to be copied or taken apart.
pub fn contain(expr: Expr) -> Result<Expr> {
    let sizes = ColumnSizes::default();
    let contain_operand = |operand: Expr| match sizes.size(&operand) > MAX_COPIED_TERMS {
        true => Ok(Transformed::yes(barrier(operand))),
        false => Ok(Transformed::no(operand)),
    };
    let contained = expr.transform_up(|expr| match expr {
        _ if repeats_operands(&expr) => expr.map_children(contain_operand),
        _ if is_long_conjunction(&expr) => Ok(Transformed::yes(barrier(expr))),
        _ => Ok(Transformed::no(expr)),
    })?;
    Ok(contained.data)
}

/// One that may become a join must still be taken apart.
fn is_long_conjunction(expr: &Expr) -> bool {
    let is_equality_of_columns = |expr: &Expr| match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            left.any_column_refs() && right.any_column_refs()
        }
        _ => false,
    };
    let is_subquery =
        |expr: &Expr| Ok(matches!(expr, Expr::Exists(_) | Expr::InSubquery(_) | Expr::OuterReferenceColumn(..)));
    let may_join = |term: &&Expr| is_equality_of_columns(term) || term.exists(is_subquery).unwrap_or(true);
    let terms = split_conjunction(expr);
    terms.len() > MAX_SPLIT_TERMS && !terms.iter().any(may_join)
}

/// A compiled expression that any thread can evaluate, however deep it is.
#[derive(Clone)]
pub struct Evaluator {
    pub physical: Arc<dyn PhysicalExpr>,
    depth: usize,
}

impl Evaluator {
    /// The stack of a thread on which DataFusion itself evaluates expressions.
    pub const THREAD_STACK_BYTES: usize = PLANNING_STACK_BYTES;

    /// Measures the expression's depth, which decides how much stack it is evaluated on.
    pub fn new(physical: Arc<dyn PhysicalExpr>) -> Self {
        Self { depth: depth(&physical), physical }
    }

    /// Whether DataFusion can analyze it quickly and on any thread, as for pruning.
    pub fn is_small(&self) -> bool {
        self.depth <= 2 * SHALLOW && operators(&self.physical) <= MAX_COPIED_TERMS
    }

    /// The expression's values for all the rows. One row that fails makes the batch fail.
    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ColumnarValue> {
        self.with_stack(|| self.physical.evaluate(rows))
    }

    /// The other rows are null.
    pub fn evaluate_selection(&self, rows: &RecordBatch, selection: &BooleanArray) -> Result<ColumnarValue> {
        self.with_stack(|| self.physical.evaluate_selection(rows, selection))
    }

    fn with_stack<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.depth <= SHALLOW {
            return work();
        }
        let bytes = self.depth * LEVEL_STACK_BYTES;
        stacker::maybe_grow(bytes, bytes, work)
    }
}

/// A list of values counts as one.
fn operators(expr: &Arc<dyn PhysicalExpr>) -> usize {
    let operands = expr.children();
    usize::from(!operands.is_empty()) + operands.into_iter().map(operators).sum::<usize>()
}

fn depth(expr: &Arc<dyn PhysicalExpr>) -> usize {
    1 + expr.children().into_iter().map(depth).max().unwrap_or(0)
}

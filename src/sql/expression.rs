//! SQL expressions over the columns of one table.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::{concat, prep_null_mask_filter};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, Volatility};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::sqlparser::ast::{self, CastKind};

use super::dialect::{self, Evaluator, syntax, unsign_columns, with_deep_stack};
use super::{describe, planning_error, running_error};
use crate::base::error::{Error, Result};
use crate::hudi::config::TableConfig;
use crate::hudi::keygen::BadRow;
use crate::hudi::scan::Pruning;
use crate::hudi::schema::{conform, conform_array};

/// DataFusion's setting that folds unquoted names to lower case.
pub(super) const FOLDS_NAMES: &str = "datafusion.sql_parser.enable_ident_normalization";

/// SQL folds unquoted names to lower case, which would put a column such as `orderId` out of reach.
pub(super) fn folds_names<'a>(mut columns: impl Iterator<Item = &'a FieldRef>) -> bool {
    columns.all(|field| !field.name().contains(char::is_uppercase))
}

/// Those for SQL over these columns.
pub(super) fn settings<'a>(columns: impl Iterator<Item = &'a FieldRef>) -> SessionConfig {
    SessionConfig::new().set_bool(FOLDS_NAMES, folds_names(columns))
}

/// A session in this dialect, for expressions over the columns of `schema`.
pub(super) fn session(schema: &SchemaRef) -> SessionContext {
    dialect::session(settings(schema.fields().iter()))
}

/// Parses one expression, and resolves its names among the columns of `schema`.
pub(super) fn parse(session: &SessionContext, sql: &str, schema: &SchemaRef) -> Result<Expr> {
    dialect::plan_expr(session, sql, &DFSchema::try_from(schema.clone()).map_err(planning_error)?)
}

/// All that can be checked of an expression whose columns are not known.
pub fn check_syntax(sql: &str) -> Result<()> {
    with_deep_stack(|| syntax::parse_expr(sql).map(drop))
}

/// Whether this is an expression that gives a row one value, and looks at no other row.
pub fn is_scalar(sql: &str) -> bool {
    let state = dialect::session(SessionConfig::new()).state();
    let check = |expr: &ast::Expr| match expr {
        ast::Expr::Subquery(_) | ast::Expr::Exists { .. } | ast::Expr::InSubquery { .. } => ControlFlow::Break(()),
        ast::Expr::Function(call) => {
            let name = call.name.to_string().to_lowercase();
            let takes_many = call.over.is_some() || name == "unnest" || state.aggregate_functions().contains_key(&name);
            if takes_many { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
        _ => ControlFlow::Continue(()),
    };
    with_deep_stack(|| {
        let parsed = syntax::parse_expr(sql);
        parsed.is_ok_and(|parsed| parsed.alias.is_none() && ast::visit_expressions(&parsed.expr, check).is_continue())
    })
}

/// The column that an expression is the date of, if it is no more than that.
pub fn date_of(sql: &str) -> Option<String> {
    let time = match with_deep_stack(|| syntax::parse_expr(sql)).ok()?.expr {
        ast::Expr::Cast {
            kind: CastKind::Cast | CastKind::DoubleColon, expr, data_type: ast::DataType::Date, ..
        } => *expr,
        _ => return None,
    };
    if let ast::Expr::Identifier(name) = time { Some(name.value) } else { None }
}

/// The type that an expression has in DataFusion's own dialect, which release 0.1.0 made columns of.
pub(super) fn former_type(sql: &str, schema: &SchemaRef) -> Option<DataType> {
    let state = SessionContext::new_with_config(settings(schema.fields().iter())).state();
    let columns = DFSchema::try_from(schema.clone()).ok()?;
    let expr = state.create_logical_expr_from_sql_expr(syntax::parse_expr(sql).ok()?, &columns).ok()?;
    state.create_physical_expr(expr, &columns).ok()?.data_type(schema).ok()
}

/// Puts the definition in the place of each column that `defined` names.
pub(super) fn inline(expr: Expr, defined: &[(String, Expr)]) -> Result<Expr> {
    let replace = |expr: Expr| {
        let definition = defined.iter().find(|(name, _)| matches!(&expr, Expr::Column(column) if column.name == *name));
        Ok(definition.map_or(Transformed::no(expr), |(_, definition)| Transformed::yes(definition.clone())))
    };
    Ok(expr.transform_up(replace).map_err(planning_error)?.data)
}

/// Refuses what would make a table depend on when it was written.
pub(super) fn check_repeatable(expr: &Expr) -> Result<()> {
    let mut name = String::new();
    let varies = |expr: &Expr| {
        let Expr::ScalarFunction(call) = expr else { return Ok(false) };
        name = call.name().to_owned();
        Ok(call.func.signature().volatility == Volatility::Volatile
            || ["now", "current_date", "current_time"].contains(&call.name()))
    };
    match expr.exists(varies).map_err(planning_error)? {
        true => Err(Error::Usage(format!(
            "{name}() gives another value on each run, and a table must depend on its input alone; only one with `sql` \
             and `refresh` need not"
        ))),
        false => Ok(()),
    }
}

/// A compiled expression over the columns of one table.
#[derive(Clone)]
pub(super) struct Expression {
    /// The columns it uses.
    pub inputs: SchemaRef,
    pub data_type: DataType,
    evaluator: Evaluator,
}

impl Expression {
    /// Compiles `expr` against only those columns of `schema` that it uses.
    pub fn compile(session: &SessionContext, expr: Expr, schema: &SchemaRef) -> Result<Self> {
        let mut used: Vec<_> =
            expr.column_refs().iter().filter_map(|column| schema.index_of(&column.name).ok()).collect();
        used.sort_unstable();
        let inputs = Arc::new(schema.project(&used)?);
        let compile = || {
            let state = session.state();
            let columns = DFSchema::try_from(inputs.clone())?;
            let physical = state.create_physical_expr(dialect::prepare_expr(&state, expr, &columns)?, &columns)?;
            let data_type = physical.data_type(&inputs)?;
            Ok(Self { data_type, inputs: inputs.clone(), evaluator: Evaluator::new(physical) })
        };
        compile().map_err(planning_error)
    }

    /// The same expression, or an error unless it gives booleans.
    pub fn into_condition(self) -> Result<Self> {
        match self.data_type {
            DataType::Boolean => Ok(self),
            ref other => Err(Error::Usage(format!("the condition gives {other} values, not true or false"))),
        }
    }

    /// The names of the columns that it uses, in the order of the schema.
    pub fn input_names(&self) -> impl ExactSizeIterator<Item = String> {
        self.inputs.fields().iter().map(|field| field.name().clone())
    }

    /// The values as `data_type`, for the selected rows. A row that fails is null, and is added to `bad`.
    pub fn evaluate(
        &self,
        rows: &RecordBatch,
        selected: &BooleanArray,
        data_type: &DataType,
        what: &str,
        bad: &mut Vec<BadRow>,
    ) -> Result<ArrayRef> {
        let rows = unsign_columns(conform(rows, &self.inputs)?)?;
        let (mut parts, mut untried) = (Vec::new(), vec![(0, rows.num_rows())]);
        // DataFusion fails a batch as a whole, so one that fails is halved until the row is found.
        while let Some((start, length)) = untried.pop() {
            let (part, selection) = (rows.slice(start, length), selected.slice(start, length));
            let attempt = || {
                Ok(conform_array(
                    &self.evaluator.evaluate_selection(&part, &selection)?.into_array(length)?,
                    data_type,
                )?)
            };
            match (selection.true_count() > 0).then(attempt) {
                Some(Ok(values)) => parts.push(values),
                Some(Err(_)) if length > 1 => {
                    untried.extend([(start + length / 2, length - length / 2), (start, length / 2)])
                }
                failure => {
                    bad.extend(
                        failure.and_then(Result::err).map(|error| (start, format!("{what}: {}", describe(&error)))),
                    );
                    parts.push(new_null_array(data_type, length));
                }
            }
        }
        Ok(concat(&parts.iter().map(Arc::as_ref).collect::<Vec<_>>())?)
    }
}

/// A condition on a table's rows, meta columns included.
#[derive(Clone)]
pub struct Condition(Expression);

impl Condition {
    /// Compiles the SQL of `--where`, which its errors name.
    pub fn new(sql: &str, schema: &SchemaRef) -> Result<Self> {
        let session = session(schema);
        let compile = || Expression::compile(&session, parse(&session, sql, schema)?, schema)?.into_condition();
        with_deep_stack(compile).map(Self).map_err(|error| Error::Usage(format!("--where: {error}")))
    }

    /// The columns that the condition uses.
    pub fn inputs(&self) -> &SchemaRef {
        &self.0.inputs
    }

    /// What a scan can skip because no row in it can match.
    pub fn pruning(&self, config: &TableConfig) -> Pruning {
        super::pruning::pruning(&self.0.evaluator, self.0.inputs.clone(), config)
    }

    /// Without nulls.
    pub fn matches(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        let rows = unsign_columns(conform(rows, &self.0.inputs)?)?;
        let values = self.0.evaluator.evaluate(&rows).and_then(|values| values.into_array(rows.num_rows()));
        let values = values.map_err(running_error)?;
        Ok(if values.null_count() > 0 {
            prep_null_mask_filter(values.as_boolean())
        } else {
            values.as_boolean().clone()
        })
    }
}

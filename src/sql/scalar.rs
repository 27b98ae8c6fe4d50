//! The expressions of a stage, each over the columns of one operator's input.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Decimal128Type, Field};
use datafusion::common::{DFSchema, Result as SqlResult, ScalarValue};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_expr::expressions::{Column, IsNotNullExpr, Literal, NotExpr};

use super::dialect::Evaluator;
use super::{describe, planning_error};
use crate::base::error::Result;
use crate::hudi::schema::conform_array;

/// A compiled expression that gives one value for each row.
#[derive(Clone)]
pub struct ScalarExpression {
    evaluator: Evaluator,
    /// Its name, and the type that its values are given.
    pub field: Field,
}

impl ScalarExpression {
    /// `expr` has its casts already.
    pub fn compile(expr: &Expr, schema: &DFSchema) -> Result<Self> {
        let compile = || {
            let physical = create_physical_expr(expr, schema, &ExecutionProps::new(), &Default::default())?;
            let name = expr.try_as_col().map_or_else(|| expr.human_display().to_string(), |column| column.name.clone());
            let field = Field::new(name, physical.data_type(schema.as_arrow())?, true);
            Ok(Self { field, evaluator: Evaluator::new(physical) })
        };
        compile().map_err(planning_error)
    }

    /// The input's column at `index`.
    pub fn column(index: usize, field: Field) -> Self {
        Self { evaluator: Evaluator::new(Arc::new(Column::new(field.name(), index))), field }
    }

    /// A null of the field's type, for every row.
    pub fn null(field: Field) -> Result<Self> {
        let null = ScalarValue::try_new_null(field.data_type()).map_err(planning_error)?;
        Ok(Self { evaluator: Evaluator::new(Arc::new(Literal::new(null))), field })
    }

    /// The same expression, with the name and the type of `field`.
    pub fn giving(self, field: Field) -> Self {
        Self { field, ..self }
    }

    /// `NOT` of this expression.
    pub fn negated(self) -> Self {
        Self { evaluator: Evaluator::new(Arc::new(NotExpr::new(self.evaluator.physical))), ..self }
    }

    /// `IS NOT NULL` of this expression.
    pub fn not_null(self) -> Self {
        let field = self.field.with_data_type(DataType::Boolean);
        Self { evaluator: Evaluator::new(Arc::new(IsNotNullExpr::new(self.evaluator.physical))), field }
    }

    /// The error says what failed and why, but not for which row.
    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef, String> {
        let evaluate = || -> SqlResult<ArrayRef> {
            let values = self.evaluator.evaluate(rows)?.into_array(rows.num_rows())?;
            let values = conform_array(&values, self.field.data_type())?;
            // Arithmetic stops at what 128 bits hold, which is more than 38 digits.
            if let DataType::Decimal128(precision @ 38, _) = values.data_type() {
                values.as_primitive::<Decimal128Type>().validate_decimal_precision(*precision)?;
            }
            Ok(values)
        };
        evaluate().map_err(|error| format!("`{}` fails with \"{}\"", self.field.name(), describe(&error)))
    }
}

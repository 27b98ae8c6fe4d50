//! Lets an expression over a source's columns name the fields of `_source`.
//!
//! It is planned with `_source` as a struct. Each field then becomes a column of its own, so that only those which are
//! used are worked out.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, plan_err};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::ScalarFunction;

use super::planning_error;
use crate::base::error::{Error, Result};
use crate::format::{Decoded, SOURCE, SourceField};
use crate::hudi::schema::extended;

/// What the expressions of one table can name.
pub struct SourceScope<'a> {
    columns: &'a SchemaRef,
    fields: &'a [SourceField],
}

impl<'a> SourceScope<'a> {
    /// `fields` are those that the source has. A column of its own named `_source` hides them.
    pub fn new(columns: &'a SchemaRef, fields: &'a [SourceField]) -> Self {
        Self { columns, fields }
    }

    fn is_hidden(&self) -> bool {
        self.columns.column_with_name(SOURCE).is_some()
    }

    /// What SQL is parsed against.
    pub fn as_written(&self) -> SchemaRef {
        let fields: Fields = SourceField::all().map(|field| field.ty().field(&field.name())).collect();
        extended(self.columns, &vec![Field::new(SOURCE, DataType::Struct(fields), true)].into())
    }

    /// What an expression is compiled against, once it is [flat](Self::flatten).
    pub fn flat(&self) -> SchemaRef {
        extended(self.columns, &self.fields.iter().map(|field| field.ty().field(&field.column())).collect())
    }

    /// Puts a column in the place of each field. Fails for one that the source lacks.
    pub fn flatten(&self, expr: Expr) -> Result<Expr> {
        if self.is_hidden() {
            return Ok(expr);
        }
        let is_source = |expr: &Expr| matches!(expr, Expr::Column(column) if column.name == SOURCE);
        let replace = |expr: Expr| match &expr {
            Expr::ScalarFunction(ScalarFunction { func, args })
                if let ("get_field", [base, Expr::Literal(name, _)]) = (func.name(), &args[..])
                    && is_source(base) =>
            {
                let name = name.to_string();
                match self.fields.iter().find(|field| field.name() == name) {
                    Some(field) => Ok(Transformed::yes(Expr::Column(Column::from_name(field.column())))),
                    None => plan_err!("this source has no `{SOURCE}.{name}`; {}", self.choices()),
                }
            }
            _ => Ok(Transformed::no(expr)),
        };
        let flat = expr.transform_down(replace).map_err(planning_error)?.data;
        match flat.exists(|expr| Ok(is_source(expr))).map_err(planning_error)? {
            true => Err(Error::Usage(format!("name one field of `{SOURCE}`; {}", self.choices()))),
            false => Ok(flat),
        }
    }

    fn choices(&self) -> String {
        let names: Vec<_> = self.fields.iter().map(|field| field.name()).collect();
        if names.is_empty() {
            format!("it has no fields in `{SOURCE}`")
        } else {
            format!("it has {}", names.join(", "))
        }
    }
}

/// The rows of `decoded`, followed by a column for each of `fields`.
pub fn with_source_columns(decoded: &Decoded, fields: &[SourceField]) -> Result<RecordBatch> {
    let rows = &decoded.changes.rows;
    if fields.is_empty() {
        return Ok(rows.clone());
    }
    let (mut schema, mut columns) = (rows.schema_ref().fields().to_vec(), rows.columns().to_vec());
    for field in fields {
        schema.push(Arc::new(field.ty().field(&field.column())));
        columns.push(decoded.source_field(*field));
    }
    Ok(RecordBatch::try_new(Arc::new(Schema::new(schema)), columns)?)
}

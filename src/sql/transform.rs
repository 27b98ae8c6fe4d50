//! A table's `columns`, `where` and `delete_when`.
//!
//! Expressions see the source's columns, as in a `SELECT`. The two conditions may also name a column
//! that `columns` adds.

use std::cell::LazyCell;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use datafusion::logical_expr::Expr;

use super::dialect::{keep_mark, with_deep_stack};
use super::expression::{Expression, check_repeatable, former_type, inline, parse, session};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::format::Decoded;
use crate::format::types::Type;
use crate::hudi::schema::extended;
use crate::hudi::table::Table;
use crate::storage::Storage;
use crate::write::{Unkeyed, unfillable};

/// The compiled expressions that make a table's rows of its source's.
pub struct Transform {
    /// Each column of the table, with its expression unless it is the source's own.
    columns: Vec<(FieldRef, Option<Expression>)>,
    filter: Option<Expression>,
    delete_when: Option<Expression>,
    /// The source's columns that an expression only renames or casts.
    copied: Vec<String>,
    /// The computed columns to which release 0.1.0 gave another type, with that type.
    former_types: Vec<(String, DataType)>,
}

/// The keys that lead to the mistake in the table's entry, and the mistake.
pub type Mistake = (Vec<String>, Error);

/// The column that an expression only names, or casts.
fn copied_column(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Column(column) => Some(column.name.clone()),
        Expr::Cast(cast) => copied_column(&cast.expr),
        Expr::TryCast(cast) => copied_column(&cast.expr),
        _ => None,
    }
}

impl Transform {
    /// A column without SQL is dropped.
    pub fn new(
        source: &SchemaRef,
        columns: &[(String, Option<String>)],
        filter: Option<&str>,
        delete_when: Option<&str>,
    ) -> Result<Self, Mistake> {
        with_deep_stack(|| Self::compile(source, columns, filter, delete_when))
    }

    fn compile(
        source: &SchemaRef,
        columns: &[(String, Option<String>)],
        filter: Option<&str>,
        delete_when: Option<&str>,
    ) -> Result<Self, Mistake> {
        let session = LazyCell::new(|| session(source));
        let mut outputs: Vec<_> = source.fields().iter().map(|field| (field.clone(), None)).collect();
        let mut added = Vec::new();
        let mut copied = Vec::new();
        let mut former_types = Vec::new();
        for (name, sql) in columns {
            let place = outputs.iter().position(|(field, _)| field.name() == name);
            let mut define = || {
                let Some(sql) = sql else {
                    outputs.remove(
                        place.ok_or_else(|| Error::Usage(format!("the source has no column `{name}` to drop")))?,
                    );
                    return Ok(());
                };
                let expr = parse(&session, sql, source)?;
                check_repeatable(&expr)?;
                let expression = Expression::compile(&session, expr.clone(), source)?;
                let mut field = Type::holding(&expression.data_type).map_err(Error::Usage)?.field(name);
                if let Some(renamed) = expr.try_as_col() {
                    field = keep_mark(field, source.field_with_name(&renamed.name)?);
                }
                let former = former_type(sql, source).and_then(|former| Type::holding(&former).ok());
                if let Some(former) = former.filter(|former| former.arrow() != *field.data_type()) {
                    former_types.push((name.clone(), former.arrow()));
                }
                copied.extend(copied_column(&expr));
                let output = (Arc::new(field), Some(expression));
                match place {
                    Some(place) => outputs[place] = output,
                    None => {
                        outputs.push(output);
                        added.push((name.clone(), expr));
                    }
                }
                Ok(())
            };
            define().map_err(|error| (vec!["columns".into(), name.clone()], error))?;
        }
        let visible = extended(source, &outputs.iter().map(|(field, _)| field.clone()).collect());
        let condition = |key: &str, sql: Option<&str>| {
            let compile = |sql| {
                let expr = inline(parse(&session, sql, &visible)?, &added)?;
                check_repeatable(&expr)?;
                Expression::compile(&session, expr, source)?.into_condition()
            };
            sql.map(compile).transpose().map_err(|error| (vec![key.to_owned()], error))
        };
        Ok(Self {
            filter: condition("where", filter)?,
            delete_when: condition("delete_when", delete_when)?,
            columns: outputs,
            copied,
            former_types,
        })
    }

    /// Lets each computed column keep the type that release 0.1.0 gave it, if the table there has it so.
    pub fn keep_stored_types(&mut self, storage: &Storage) -> Result<()> {
        if self.former_types.is_empty() {
            return Ok(());
        }
        let Some(table) = Table::open_if_exists(storage)? else { return Ok(()) };
        let stored = table.schema()?;
        for (field, _) in &mut self.columns {
            let Ok(stored) = stored.columns().field_with_name(field.name()) else { continue };
            if self.former_types.contains(&(stored.name().clone(), stored.data_type().clone())) {
                Arc::make_mut(field).set_data_type(stored.data_type().clone());
            }
        }
        Ok(())
    }

    /// The table's columns, in their order.
    pub fn fields(&self) -> Fields {
        self.columns.iter().map(|(field, _)| field.clone()).collect()
    }

    /// The source's columns that these of the table's columns are made of.
    pub fn inputs_of(&self, names: &[String]) -> Vec<String> {
        let inputs = |(field, expression): &(FieldRef, Option<Expression>)| match expression {
            Some(expression) => expression.input_names().collect(),
            None => vec![field.name().clone()],
        };
        self.columns.iter().filter(|(field, _)| names.contains(field.name())).flat_map(inputs).collect()
    }

    /// Whether the column is the source's own, unchanged.
    pub fn passes_through(&self, name: &str) -> bool {
        self.columns.iter().any(|(field, expression)| field.name() == name && expression.is_none())
    }

    /// Whether the table holds the values of this column of the source, if under another name or in another type.
    pub fn stores(&self, name: &str) -> bool {
        self.passes_through(name) || self.copied.iter().any(|copied| copied == name)
    }

    /// Whether any expression or condition needs this column of the source.
    pub fn computes_from(&self, name: &str) -> bool {
        let expressions =
            self.columns.iter().map(|(_, expression)| expression).chain([&self.filter, &self.delete_when]);
        expressions.flatten().any(|expression| expression.input_names().any(|input| input == name))
    }

    /// Whether some rows of the source are not stored.
    pub fn drops_rows(&self) -> bool {
        self.filter.is_some() || self.delete_when.is_some()
    }

    /// Keeps every row in its place. Only the columns in `in_deletes` are computed for rows that go away.
    pub fn apply(&self, decoded: &Decoded, in_deletes: &[String]) -> Result<Unkeyed> {
        let (rows, mut ops, mut bad) = (&decoded.changes.rows, decoded.changes.ops.clone(), Vec::new());
        let mut unchanged = Vec::new();
        for &(row, column) in &decoded.unchanged {
            let name = rows.schema_ref().field(column).name();
            bad.extend(self.computes_from(name).then(|| (row, unfillable(name))));
            let own = self.columns.iter().position(|(field, expression)| field.name() == name && expression.is_none());
            unchanged.extend(own.map(|column| (row, column)));
        }
        let mut holds = |condition: &Option<Expression>, ops: &[Op], what| -> Result<Option<Vec<bool>>> {
            let Some(condition) = condition else { return Ok(None) };
            let upserts: BooleanArray = ops.iter().map(|op| *op == Op::Upsert).collect::<Vec<_>>().into();
            let values = condition.evaluate(rows, &upserts, &DataType::Boolean, what, &mut bad)?;
            Ok(Some(
                values
                    .as_boolean()
                    .iter()
                    .zip(ops)
                    .map(|(value, op)| value == Some(true) && *op == Op::Upsert)
                    .collect(),
            ))
        };
        for (row, _) in
            holds(&self.delete_when, &ops, "`delete_when`")?.iter().flatten().enumerate().filter(|(_, holds)| **holds)
        {
            ops[row] = Op::Delete;
        }
        let matches = holds(&self.filter, &ops, "`where`")?;

        let is_unmatched = |row: usize| ops[row] == Op::Upsert && matches.as_ref().is_some_and(|matches| !matches[row]);
        let mut arrays = Vec::new();
        for (field, expression) in &self.columns {
            let Some(expression) = expression else {
                arrays.push(rows[field.name()].clone());
                continue;
            };
            let for_all = in_deletes.contains(field.name());
            let selected: Vec<_> =
                (0..ops.len()).map(|row| for_all || (ops[row] == Op::Upsert && !is_unmatched(row))).collect();
            let mut failed = Vec::new();
            arrays.push(expression.evaluate(
                rows,
                &selected.into(),
                field.data_type(),
                &format!("column `{}`", field.name()),
                &mut failed,
            )?);
            bad.extend(failed.into_iter().filter(|(row, _)| !is_unmatched(*row)));
        }
        let rows = RecordBatch::try_new(Arc::new(Schema::new(self.fields())), arrays)?;
        Ok(Unkeyed { changes: ChangeBatch { rows, ops }, matches, bad, unchanged })
    }
}

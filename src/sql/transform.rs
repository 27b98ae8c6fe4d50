//! A table's `columns`, `where` and `delete_when`.
//!
//! Expressions see the source's columns, as in a `SELECT`, and the fields of `_source`. The two conditions may also name
//! a column that `columns` adds.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use arrow::util::display::array_value_to_string;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::{split_conjunction, split_conjunction_owned};

use super::dialect::{keep_mark, with_deep_stack};
use super::expression::{Expression, check_repeatable, former_type, inline, parse, session};
use super::source_columns::{SourceScope, with_source_columns};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::format::types::Type;
use crate::format::{Decoded, SourceField};
use crate::hudi::input_column::{INPUT, of_one_input};
use crate::hudi::keygen::BadRow;
use crate::hudi::schema::{conform, conform_array, extended, text_field, with_columns};
use crate::hudi::table::Table;
use crate::storage::Storage;
use crate::write::{Unkeyed, unfillable};

/// The compiled expressions that make a table's rows of its source's.
pub struct Transform {
    /// Each column of the table, with its expression unless it is the source's own.
    columns: Vec<(FieldRef, Option<Expression>)>,
    filter: Option<Expression>,
    /// The terms of `where` that name only `_source`. They say which changes are taken, not which rows are stored.
    change_filter: Option<Expression>,
    delete_when: Option<Expression>,
    /// The source's columns that an expression only renames or casts.
    copied: Vec<String>,
    /// The computed columns to which release 0.1.0 gave another type, with that type.
    former_types: Vec<(String, DataType)>,
    /// Those that any expression names.
    source_fields: Vec<SourceField>,
    /// Whether each change is given its `_source.time`.
    pub gives_times: bool,
    /// Whether a delete is stored as a row, which `where` must then be asked about.
    pub appends_deletes: bool,
    /// Set if its table has several inputs: the name that its rows get in the column [`INPUT`].
    pub input: Option<String>,
    /// As [`Unkeyed::are_stored`].
    takes_stored_rows: bool,
}

/// An entry's SQL.
#[derive(Clone, Copy)]
pub struct TransformSql<'a> {
    /// A column without SQL is dropped.
    pub columns: &'a [(String, Option<String>)],
    pub filter: Option<&'a str>,
    pub delete_when: Option<&'a str>,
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

/// Whether an expression over these columns names `_source`, and nothing else.
fn is_of_change(mut inputs: impl ExactSizeIterator<Item = String>) -> bool {
    inputs.len() > 0 && inputs.all(|name| SourceField::of_column(&name).is_some())
}

/// The terms of a `where` that concern the row, and those that name only `_source`.
fn split_filter(filter: Expr) -> (Option<Expr>, Option<Expr>) {
    let names_only_source =
        |term: &Expr| is_of_change(term.column_refs().into_iter().map(|column| column.name.clone()));
    if !split_conjunction(&filter).into_iter().any(names_only_source) {
        return (Some(filter), None);
    }
    let (of_changes, of_rows): (Vec<_>, Vec<_>) =
        split_conjunction_owned(filter).into_iter().partition(names_only_source);
    (all_of(of_rows), all_of(of_changes))
}

/// As a balanced tree, since a long chain would be too deep to evaluate.
fn all_of(mut terms: Vec<Expr>) -> Option<Expr> {
    if terms.len() <= 1 {
        return terms.pop();
    }
    let later = terms.split_off(terms.len() / 2);
    Some(all_of(terms)?.and(all_of(later)?))
}

fn differs_in_loads(expression: &Expression) -> bool {
    expression.input_names().filter_map(|name| SourceField::of_column(&name)).any(SourceField::differs_in_loads)
}

impl Transform {
    /// For a source with these columns, and these fields of `_source`.
    pub fn new(source: &SchemaRef, fields: &[SourceField], sql: TransformSql) -> Result<Self, Mistake> {
        with_deep_stack(|| Self::compile(source, fields, sql))
    }

    /// For rows that have the table's columns already.
    pub fn identity(columns: &SchemaRef) -> Self {
        Self {
            columns: columns.fields().iter().map(|field| (field.clone(), None)).collect(),
            filter: None,
            change_filter: None,
            delete_when: None,
            copied: Vec::new(),
            former_types: Vec::new(),
            source_fields: Vec::new(),
            gives_times: false,
            appends_deletes: false,
            input: None,
            takes_stored_rows: true,
        }
    }

    fn compile(source: &SchemaRef, fields: &[SourceField], sql: TransformSql) -> Result<Self, Mistake> {
        let TransformSql { columns, filter, delete_when } = sql;
        let session = LazyCell::new(|| session(source));
        let scope = SourceScope::new(source, fields);
        let (written, flat) = (scope.as_written(), scope.flat());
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
                let expr = scope.flatten(parse(&session, sql, &written)?)?;
                check_repeatable(&expr)?;
                let expression = Expression::compile(&session, expr.clone(), &flat)?;
                let mut field = Type::holding(&expression.data_type).map_err(Error::Usage)?.field(name);
                if let Some(renamed) = expr.try_as_col() {
                    field = keep_mark(field, flat.field_with_name(&renamed.name)?);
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
        let visible = extended(&written, &outputs.iter().map(|(field, _)| field.clone()).collect());
        let condition = |sql: &str| {
            let expr = inline(scope.flatten(parse(&session, sql, &visible)?)?, &added)?;
            check_repeatable(&expr).map(|()| expr)
        };
        let compile = |expr: Option<Expr>| {
            expr.map(|expr| Expression::compile(&session, expr, &flat)?.into_condition()).transpose()
        };
        let filters = || {
            let (of_rows, of_changes) = filter.map(condition).transpose()?.map_or((None, None), split_filter);
            Ok((compile(of_rows)?, compile(of_changes)?))
        };
        let (filter, change_filter) = filters().map_err(|error| (vec!["where".to_owned()], error))?;
        let delete_when = delete_when.map(condition).transpose().and_then(compile);
        let delete_when = delete_when.map_err(|error| (vec!["delete_when".to_owned()], error))?;
        let mut transform = Self {
            columns: outputs,
            filter,
            change_filter,
            delete_when,
            copied,
            former_types,
            takes_stored_rows: false,
            ..Self::identity(source)
        };
        transform.source_fields =
            fields.iter().copied().filter(|field| transform.computes_from(&field.column())).collect();
        Ok(transform)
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
        let own = self.columns.iter().map(|(field, _)| field.clone());
        own.chain(self.input.as_ref().map(|_| text_field(INPUT))).collect()
    }

    /// The value of a column as text, if all rows have the same. `names` has the fields of `_source` that are constant.
    pub fn constant(&self, column: &str, names: &RecordBatch) -> Result<Option<String>> {
        let Some((field, Some(expression))) = self.columns.iter().find(|(field, _)| field.name() == column) else {
            return Ok(self.input.clone().filter(|_| column == INPUT));
        };
        if expression.input_names().any(|name| names.column_by_name(&name).is_none()) {
            return Ok(None);
        }
        let value = expression.evaluate(names, &vec![true].into(), field.data_type(), "", &mut Vec::new())?;
        Ok(Some(array_value_to_string(&value, 0)?))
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
        let expressions = self.columns.iter().map(|(_, expression)| expression).chain([
            &self.filter,
            &self.change_filter,
            &self.delete_when,
        ]);
        expressions.flatten().any(|expression| expression.input_names().any(|input| input == name))
    }

    /// Whether some rows of the source are not stored.
    pub fn drops_rows(&self) -> bool {
        self.filter.is_some() || self.change_filter.is_some() || self.delete_when.is_some()
    }

    /// Whether it takes only some of the changes of a row.
    pub fn passes_changes_over(&self) -> bool {
        self.change_filter.as_ref().is_some_and(differs_in_loads)
    }

    /// The fields of `_source` that it needs.
    pub fn source_fields(&self) -> impl Iterator<Item = SourceField> {
        self.source_fields.iter().copied().chain(self.gives_times.then_some(SourceField::Time))
    }

    fn computed(&self, holds: impl Fn(&Expression) -> bool) -> Vec<String> {
        let columns = self.columns.iter().filter(|(_, expression)| expression.as_ref().is_some_and(&holds));
        columns.map(|(field, _)| field.name().clone()).collect()
    }

    /// The columns that are made of `_source` alone.
    pub fn change_columns(&self) -> Vec<String> {
        self.computed(|expression| is_of_change(expression.input_names()))
    }

    /// The columns in which a row that is loaded again has other values.
    pub fn columns_that_differ_in_loads(&self) -> Vec<String> {
        self.computed(differs_in_loads)
    }

    /// The columns that `stored` lacks, and that can be computed from the source's own columns there.
    pub fn computable_from(&self, stored: &Fields) -> Vec<FieldRef> {
        let has = |name: String| self.passes_through(&name) && stored.find(&name).is_some();
        let is_computable = |(field, expression): &&(FieldRef, Option<Expression>)| {
            stored.find(field.name()).is_none() && expression.as_ref().is_some_and(|own| own.input_names().all(has))
        };
        self.columns.iter().filter(is_computable).map(|(field, _)| field.clone()).collect()
    }

    /// Stored rows in `columns`, of which those that they lack are [computed](Self::computable_from).
    pub fn complete_stored(&self, rows: &RecordBatch, columns: &SchemaRef) -> Result<RecordBatch> {
        let all = BooleanArray::from(vec![true; rows.num_rows()]);
        let (mut computed, mut bad) = (Vec::new(), Vec::new());
        for (field, expression) in &self.columns {
            let name = field.name();
            let is_due = rows.column_by_name(name).is_none() && columns.column_with_name(name).is_some();
            let Some(expression) = expression.as_ref().filter(|_| is_due) else { continue };
            let values = expression.evaluate(rows, &all, field.data_type(), &format!("column `{name}`"), &mut bad)?;
            computed.push((name.as_str(), conform_array(&values, columns.field_with_name(name)?.data_type())?));
        }
        match bad.pop() {
            Some((_, why)) => Err(Error::Input(format!("a stored row cannot be completed: {why}"))),
            None => Ok(with_columns(columns.clone(), &computed, rows)?),
        }
    }

    /// For deletes of stored rows, which have the table's columns. Those that are made of `_source` are computed anew.
    pub fn apply_to_stored(&self, decoded: &Decoded) -> Result<Unkeyed> {
        let (rows, change_columns) = (with_source_columns(decoded, &self.source_fields)?, self.change_columns());
        let all = BooleanArray::from(vec![true; rows.num_rows()]);
        let (mut computed, mut bad) = (Vec::new(), Vec::new());
        for (field, expression) in self.columns.iter().filter(|(field, _)| change_columns.contains(field.name())) {
            let Some(expression) = expression else { continue };
            let what = format!("column `{}`", field.name());
            computed
                .push((field.name().as_str(), expression.evaluate(&rows, &all, field.data_type(), &what, &mut bad)?));
        }
        computed.extend(self.input.as_ref().map(|name| (INPUT, of_one_input(name, rows.num_rows()))));
        let schema = Arc::new(Schema::new(self.fields()));
        let rows = with_columns(schema.clone(), &computed, &conform(&rows, &schema)?)?;
        let changes = ChangeBatch { rows, ops: decoded.changes.ops.clone() };
        Ok(Unkeyed { bad, times: self.gives_times.then(|| decoded.source_times()), ..changes.into() })
    }

    /// The rows of the changes that the table does not take, in order.
    fn passed_over(&self, rows: &RecordBatch, ops: &[Op], bad: &mut Vec<BadRow>) -> Result<Vec<usize>> {
        let mut passed_over = BTreeSet::new();
        if let Some(condition) = &self.change_filter {
            let (all, mut failed) = (BooleanArray::from(vec![true; ops.len()]), Vec::new());
            let values = condition.evaluate(rows, &all, &DataType::Boolean, "`where`", &mut failed)?;
            passed_over.extend((0..ops.len()).filter(|row| values.is_null(*row) || !values.as_boolean().value(*row)));
            for (row, _) in &failed {
                passed_over.remove(row);
            }
            bad.extend(failed);
        }
        if let Some(condition) = self.filter.as_ref().filter(|_| self.appends_deletes) {
            // A delete may lack the values that would tell, and is then kept.
            let deletes: BooleanArray = ops.iter().map(|op| Some(*op == Op::Delete)).collect();
            let values = condition.evaluate(rows, &deletes, &DataType::Boolean, "`where`", bad)?;
            let is_false = |row: usize| values.is_valid(row) && !values.as_boolean().value(row);
            passed_over.extend((0..ops.len()).filter(|row| deletes.value(*row) && is_false(*row)));
        }
        Ok(passed_over.into_iter().collect())
    }

    /// Keeps every row in its place. Only the columns in `in_deletes` are computed for rows that go away. Those in
    /// `dropped`, which the source no longer has, pass through if the rows have them.
    pub fn apply(&self, decoded: &Decoded, in_deletes: &[String], dropped: &[String]) -> Result<Unkeyed> {
        let rows = &with_source_columns(decoded, &self.source_fields)?;
        let dropped = rows.schema_ref().fields().iter().filter(|field| dropped.contains(field.name()));
        let mut columns: Vec<_> = self.columns.iter().map(|(field, expression)| (field, expression.as_ref())).collect();
        columns.extend(dropped.map(|field| (field, None)));
        let (mut ops, mut bad) = (decoded.changes.ops.clone(), Vec::new());
        let passed_over = self.passed_over(rows, &ops, &mut bad)?;
        let mut unchanged = Vec::new();
        for &(row, column) in &decoded.unchanged {
            let name = rows.schema_ref().field(column).name();
            bad.extend(self.computes_from(name).then(|| (row, unfillable(name))));
            let own = columns.iter().position(|(field, expression)| field.name() == name && expression.is_none());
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
        for (field, expression) in &columns {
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
        let mut fields: Vec<_> = columns.into_iter().map(|(field, _)| field.clone()).collect();
        if let Some(name) = &self.input {
            fields.push(text_field(INPUT));
            arrays.push(of_one_input(name, ops.len()));
        }
        let rows = RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?;
        let times = self.gives_times.then(|| decoded.source_times());
        Ok(Unkeyed {
            changes: ChangeBatch { rows, ops },
            matches,
            passed_over,
            times,
            bad,
            unchanged,
            are_stored: self.takes_stored_rows,
        })
    }
}

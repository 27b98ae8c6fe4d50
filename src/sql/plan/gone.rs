//! Columns that a table had, and that its database or its query no longer has.
//!
//! A query does not see them, so `*` leaves them out. One that names such a column is refused, as it would read nulls.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{Fields, Schema};
use datafusion::sql::sqlparser::ast::{Expr, Ident, Visit, Visitor};

use super::{Program, Query, QueryInput};
use crate::base::error::{Error, Result};
use crate::format::types::Type;
use crate::hudi::progress::GoneColumn;
use crate::hudi::schema::extended;
use crate::sql::dialect::syntax;
use crate::write::TableSpec;

impl QueryInput {
    /// The columns that a database or a query gives a table. Any other that the table stores is gone.
    pub fn filled_columns(spec: &TableSpec) -> Option<&Fields> {
        spec.is_reloadable.then_some(&spec.columns)
    }

    /// With only the columns that are `filled`, if those are known, and with what their fields say of them.
    pub fn narrowed(self, filled: Option<&Fields>, by_ddl: BTreeMap<String, GoneColumn>) -> Self {
        let Some(filled) = filled else { return self };
        let mut columns = Vec::new();
        let mut gone = Vec::new();
        for stored in self.columns.fields() {
            match filled.find(stored.name()) {
                Some((_, field)) => columns.push(stored.as_ref().clone().with_metadata(field.metadata().clone())),
                None => gone.push(stored.clone()),
            }
        }
        let is_removed = |name: &str| self.columns.column_with_name(name).is_none() && filled.find(name).is_none();
        for (name, column) in by_ddl.iter().filter(|(name, _)| is_removed(name)) {
            gone.push(column.r#type.parse().unwrap_or(Type::String).field(name).into());
        }
        let statements = by_ddl.into_iter().filter_map(|(name, column)| Some((name, column.statement?))).collect();
        Self { columns: Arc::new(Schema::new(columns)), gone: gone.into(), statements, ..self }
    }
}

/// In lower case.
#[derive(Default)]
struct Names {
    all: HashSet<String>,
    /// Those that stand for a column, without its table.
    bare: HashSet<String>,
}

impl Visitor for Names {
    type Break = Infallible;

    fn pre_visit_ident(&mut self, name: &Ident) -> ControlFlow<Infallible> {
        self.all.insert(name.value.to_lowercase());
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Infallible> {
        if let Expr::Identifier(name) = expr {
            self.bare.insert(name.value.to_lowercase());
        }
        ControlFlow::Continue(())
    }
}

impl Query {
    /// Plans the query without the columns that are gone. The error is [`Error::Refused`] if it needs one.
    pub(super) fn plan_without_gone(&self, inputs: &[QueryInput]) -> Result<Program> {
        let planned = self.plan_over(inputs);
        if inputs.iter().all(|input| input.gone.is_empty()) {
            return planned;
        }
        let mut names = Names::default();
        let ControlFlow::Continue(()) = syntax::body(&mut self.statement()?)?.visit(&mut names);
        // In a subquery, a bare name may have come to mean a column of the outer query.
        let suspects = if planned.is_ok() { names.bare } else { names.all };
        let mut restored = inputs.to_vec();
        for input in &mut restored {
            let named = input.gone.iter().filter(|field| suspects.contains(&field.name().to_lowercase()));
            input.gone = named.cloned().collect::<Fields>();
            input.columns = extended(&input.columns, &input.gone);
        }
        if restored.iter().all(|input| input.gone.is_empty()) {
            return planned;
        }
        let Ok(with_gone) = self.plan_over(&restored) else { return planned };
        for ((table, input), used) in self.tables.iter().zip(inputs).zip(&with_gone.inputs) {
            if let Some(column) = used.gone.iter().find(|field| used.columns.column_with_name(field.name()).is_some()) {
                let statement = input.statements.get(column.name());
                let cause = statement.map(|statement| format!(" ({statement})")).unwrap_or_default();
                return Err(Error::Refused(format!(
                    "its query names the column `{}`, which {table} no longer gets, as it was dropped or \
                     renamed{cause}; edit the query",
                    column.name()
                )));
            }
        }
        planned.or(Ok(with_gone))
    }
}

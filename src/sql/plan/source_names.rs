//! A query may name a source's table as `source.table`. The table of the pipeline that holds it is `source_table`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{Ident, ObjectName, TableAlias, TableFactor, VisitMut, VisitorMut};

use crate::base::error::Result;
use crate::sql::dialect::syntax;

/// The statement with `_` for the dots in the names of its tables, and by each such name how it was written.
pub fn parse(sql: &str) -> Result<(Statement, BTreeMap<String, String>)> {
    let (mut statement, mut names) = (syntax::parse_statement(sql)?, DottedNames::default());
    let ControlFlow::Continue(()) = syntax::body(&mut statement)?.visit(&mut names);
    Ok((statement, names.0))
}

#[derive(Default)]
struct DottedNames(BTreeMap<String, String>);

impl VisitorMut for DottedNames {
    type Break = Infallible;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Infallible> {
        if let TableFactor::Table { name, alias, args: None, .. } = factor
            && let [_, .., last] = &name.0[..]
            && let Some(last) = last.as_ident()
        {
            alias.get_or_insert_with(|| TableAlias {
                explicit: true,
                name: last.clone(),
                columns: Vec::new(),
                at: None,
            });
            let parts: Vec<_> = name.0.iter().filter_map(|part| Some(&*part.as_ident()?.value)).collect();
            self.0.insert(parts.join("_"), parts.join("."));
            *name = ObjectName::from(vec![Ident::with_quote('"', parts.join("_"))]);
        }
        ControlFlow::Continue(())
    }
}

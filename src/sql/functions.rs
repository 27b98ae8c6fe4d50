//! `functions()`: the table of the dialect's functions.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::catalog::{MemTable, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Documentation, Expr};
use datafusion::prelude::SessionConfig;

use super::dialect::{self, SPELLED_FUNCTIONS};

/// It has each function's `name` and `kind`, and the `syntax` of those that are DataFusion's.
#[derive(Debug)]
pub struct Functions;

impl TableFunctionImpl for Functions {
    fn call(&self, arguments: &[Expr]) -> Result<Arc<dyn TableProvider>> {
        if !arguments.is_empty() {
            return plan_err!("functions() takes no argument");
        }
        let state = dialect::session(SessionConfig::new()).state();
        let mut all = BTreeMap::<(&str, &str), Option<&Documentation>>::new();
        all.extend(SPELLED_FUNCTIONS.map(|name| ((name, "scalar"), None)));
        all.extend(state.scalar_functions().iter().map(|(name, own)| ((&**name, "scalar"), own.documentation())));
        all.extend(state.aggregate_functions().iter().map(|(name, own)| ((&**name, "aggregate"), own.documentation())));
        all.extend(state.window_functions().iter().map(|(name, own)| ((&**name, "window"), own.documentation())));
        // Other syntax is spelled with these.
        all.retain(|(name, _), _| !name.starts_with("__"));
        let columns: [(_, StringArray); 3] = [
            ("name", all.keys().map(|(name, _)| Some(*name)).collect()),
            ("kind", all.keys().map(|(_, kind)| Some(*kind)).collect()),
            ("syntax", all.values().map(|manual| manual.map(|manual| &manual.syntax_example)).collect()),
        ];
        let rows = RecordBatch::try_from_iter(columns.map(|(name, texts)| (name, Arc::new(texts) as ArrayRef)))?;
        Ok(Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]])?))
    }
}

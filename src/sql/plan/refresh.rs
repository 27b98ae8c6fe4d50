//! Plans a query with `refresh`. DataFusion computes it whole, and a view only compares that result with the table.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::logical_expr::LogicalPlan;

use super::lower::Lowering;
use super::{Program, QueryInput, Recipe, columns_of, refusals};
use crate::base::error::Result;
use crate::sql::{dialect, planning_error};

/// `as_view` is the program that would keep the query current, if there is one. It tells the result's keys.
pub fn program(written: LogicalPlan, as_view: Option<Program>, checksum: u32, recipe: Recipe) -> Result<Program> {
    let is_repeatable = refusals::check_plan(&written).is_ok();
    let columns = columns_of(&dialect::coerce_plan(written).map_err(planning_error)?)?;
    let result = QueryInput {
        columns: Arc::new(Schema::new(columns.clone())),
        gone: Default::default(),
        statements: Default::default(),
        key: None,
        is_append_only: true,
        time: None,
    };
    // A table that was refreshed is computed anew if it is then to be kept current.
    let checksum = checksum.rotate_left(1);
    let mut program = Program::new(columns, Default::default(), Lowering::of_one_input(result), checksum, recipe);
    program.keys = as_view.map(|view| view.keys).unwrap_or_default();
    program.is_repeatable = is_repeatable;
    Ok(program)
}

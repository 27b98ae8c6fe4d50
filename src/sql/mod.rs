//! SQL on DataFusion: expressions over one table's rows, queries over a warehouse, and queries that are kept current.

mod dialect;
mod expression;
mod functions;
mod plan;
mod pruning;
mod query;
mod scalar;
mod source_columns;
mod spilling;
mod transform;
mod view;

use datafusion::error::DataFusionError;

pub use self::dialect::{tokens, unsign_columns};
pub use self::expression::{Condition, check_syntax, date_of, is_scalar};
pub use self::plan::{DAY, InputTime, Micros, Program, Query, QueryInput};
pub use self::pruning::pruning_by_time;
pub use self::query::Warehouse;
pub use self::transform::{Transform, TransformSql};
pub use self::view::{
    Coverage, Difference, FailedRow, Mapping, QueryPool, ResultLayout, StepTime, View, ViewDataflow, ViewOutput,
    ViewRuns, micros_of,
};
use crate::base::error::Error;

/// DataFusion's message without the layers it was wrapped in.
fn describe(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::SQL(syntax, _) => syntax.to_string(),
        root => root.message().into_owned(),
    }
}

/// An error while planning is a mistake in the SQL, unless a table caused it.
fn planning_error(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(_) => running_error(error),
        _ => Error::Usage(describe(&error)),
    }
}

fn running_error(error: DataFusionError) -> Error {
    match spilling::is_out_of_memory(&error) {
        true => Error::Refused(format!("the query needs more memory; raise `--memory` ({})", describe(&error))),
        false => Error::Refused(describe(&error)),
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(error.into())
    }
}

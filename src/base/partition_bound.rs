//! Which rows a partition of a database's table holds.

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, Scalar, StringArray};
use arrow::compute::kernels::cmp::{eq, gt_eq, lt};
use arrow::compute::{CastOptions, and, cast_with_options, is_not_null, is_null, or, prep_null_mask_filter};
use serde::{Deserialize, Serialize};

use super::error::Result;

/// Some values of the partition column, as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartitionBound {
    /// With `from`, and without `to`.
    Range {
        from: Option<String>,
        to: Option<String>,
    },
    Value(String),
    Null,
}

/// The rows of a table's partitions that were dropped or truncated.
#[derive(Clone)]
pub struct EmptiedPartitions {
    pub column: String,
    pub bounds: Vec<PartitionBound>,
}

impl EmptiedPartitions {
    /// Which of these rows they had. It fails if a bound is no value of the column's type.
    pub fn matches(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        let values = rows.column(rows.schema_ref().index_of(&self.column)?);
        let mut matches = BooleanArray::from(vec![false; values.len()]);
        for bound in &self.bounds {
            let within = bound.holds(values)?;
            matches = or(&matches, &if within.null_count() > 0 { prep_null_mask_filter(&within) } else { within })?;
        }
        Ok(matches)
    }
}

impl PartitionBound {
    fn holds(&self, values: &ArrayRef) -> Result<BooleanArray> {
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let value = |text: &str| {
            cast_with_options(&StringArray::from(vec![text]), values.data_type(), &strict).map(Scalar::new)
        };
        Ok(match self {
            Self::Null => is_null(values)?,
            Self::Value(text) => eq(values, &value(text)?)?,
            Self::Range { from, to } => {
                let mut within = is_not_null(values)?;
                if let Some(from) = from {
                    within = and(&within, &gt_eq(values, &value(from)?)?)?;
                }
                if let Some(to) = to {
                    within = and(&within, &lt(values, &value(to)?)?)?;
                }
                within
            }
        })
    }
}

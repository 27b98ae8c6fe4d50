//! The columns in which a table keeps rows that its source no longer has: marked deletes, and closed versions.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use serde::{Deserialize, Serialize};

use super::config::Layout;
use super::input_column::INPUT;
use super::schema::{RECORD_KEY, UTC};

/// Whether the source has deleted the row.
pub const DELETED: &str = "_deleted";
/// When a version began.
pub const VALID_FROM: &str = "_valid_from";
/// When it ended. It is null while the version is current.
pub const VALID_TO: &str = "_valid_to";

/// What a delete does to its row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeleteMode {
    #[default]
    Remove,
    Mark,
    Blank,
}

impl DeleteMode {
    /// Whether no row outlasts its delete.
    pub fn removes(&self) -> bool {
        *self == Self::Remove
    }
}

/// The column [`DELETED`].
pub fn deleted_field() -> FieldRef {
    Arc::new(Field::new(DELETED, DataType::Boolean, true))
}

/// The type of [`VALID_FROM`] and [`VALID_TO`].
pub fn validity_type() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into()))
}

/// The columns [`VALID_FROM`] and [`VALID_TO`].
pub fn validity_fields() -> [FieldRef; 2] {
    [VALID_FROM, VALID_TO].map(|name| Arc::new(Field::new(name, validity_type(), true)))
}

/// Which rows are not marked as deleted. They have the column [`DELETED`].
pub fn unmarked(rows: &RecordBatch) -> BooleanArray {
    rows[DELETED].as_boolean().iter().map(|mark| Some(mark != Some(true))).collect()
}

/// Whether a row that is blanked keeps its value in this column.
pub fn outlasts_blanking(layout: &Layout, column: &String) -> bool {
    let placing = [&layout.key, &layout.partition_by, &layout.ordering];
    [RECORD_KEY, DELETED, INPUT].contains(&column.as_str()) || placing.iter().any(|names| names.contains(column))
}

/// Which versions are current. They have the column [`VALID_TO`].
pub fn current(rows: &RecordBatch) -> BooleanArray {
    let ends = &rows[VALID_TO];
    (0..ends.len()).map(|row| Some(ends.is_null(row))).collect()
}

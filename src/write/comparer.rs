//! Tells whether a loaded row is one that a table has.

use std::sync::Arc;

use arrow::array::{NullArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use siphasher::sip128::SipHasher13;

use super::{InputSpec, WriteContext};
use crate::base::error::Result;
use crate::hudi::input_column::{INPUT, has_input};
use crate::hudi::kept_rows::{DELETED, VALID_TO};
use crate::hudi::schema::{RECORD_KEY, conform};

/// Compares a table's rows with those that a load of one of its inputs gives.
#[derive(Clone)]
pub struct Comparer {
    pub context: Arc<WriteContext>,
    /// The place of the input, if the table has several.
    pub input: Option<usize>,
}

impl Comparer {
    fn input(&self) -> Option<&InputSpec> {
        self.input.map(|place| &self.context.spec.inputs[place])
    }

    /// Whether a load decides on this column.
    fn is_loaded(&self, name: &String) -> bool {
        let spec = &self.context.spec;
        match self.input() {
            Some(input) => input.columns.contains(name),
            // A table that is replaced by its loads has null in the columns that are gone, and that must be so.
            None => spec.columns.find(name).is_some() || !spec.keeps_history,
        }
    }

    /// The columns to read of stored rows, beginning with the record key.
    pub fn columns(&self) -> Result<SchemaRef> {
        let is_needed =
            |name: &&String| self.is_loaded(name) || [RECORD_KEY, INPUT, DELETED, VALID_TO].contains(&name.as_str());
        self.context
            .schema
            .select(self.context.keyed_columns.fields().iter().map(|field| field.name()).filter(is_needed))
    }

    /// Of stored rows, those that the input has, as far as the table knows.
    pub fn present_rows(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let rows = self.context.spec.present_rows(rows)?;
        match self.input() {
            Some(input) => Ok(filter_record_batch(&rows, &has_input(&rows, &input.name))?),
            None => Ok(rows),
        }
    }

    /// A hash of each row's values, in the columns that the input has and that a load would not change.
    pub fn hashes(&self, rows: &RecordBatch) -> Result<Vec<u128>> {
        let is_compared =
            |name: &String| name != RECORD_KEY && self.is_loaded(name) && !self.context.spec.uncompared.contains(name);
        let rows = conform(rows, &self.columns()?)?;
        let compared = rows.schema_ref().fields().iter().zip(rows.columns());
        let mut columns: Vec<_> =
            compared.filter(|(field, _)| is_compared(field.name())).map(|(_, column)| column.clone()).collect();
        if columns.is_empty() {
            columns.push(Arc::new(NullArray::new(rows.num_rows())));
        }
        let fields = columns.iter().map(|column| SortField::new(column.data_type().clone())).collect();
        let rows = RowConverter::new(fields)?.convert_columns(&columns)?;
        Ok(rows.iter().map(|row| SipHasher13::new().hash(row.as_ref()).as_u128()).collect())
    }
}

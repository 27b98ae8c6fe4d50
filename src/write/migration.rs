//! Brings a table's stored rows to the columns and the partitions that DDL has left its source with.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::{DataType, FieldRef, Fields};

use super::open::commit_without_rows;
use super::{SchemaEvolution, TableSpec};
use crate::base::error::Result;
use crate::base::partition_bound::EmptiedPartitions;
use crate::hudi::kept_rows::{DELETED, DeleteMode, outlasts_blanking};
use crate::hudi::progress::{GoneColumn, Positions};
use crate::hudi::rewrite::{ColumnRewrite, ColumnValues, NewValues};
use crate::hudi::scan::Pruning;
use crate::hudi::schema::as_stored;
use crate::service::{RowFilter, Services, delete_rows, rewrite};
use crate::table::TableWriter;

/// What opening a table does about its source's DDL. The default is nothing.
#[derive(Default)]
pub struct Migration {
    /// The columns in which the stored rows get other values.
    pub values: NewValues,
    /// By input, the same for the rows of one of several.
    pub of_inputs: BTreeMap<String, NewValues>,
    /// As [`crate::hudi::progress::Progress::kept_columns`], those that are new.
    pub kept: BTreeMap<String, BTreeSet<String>>,
    /// The stored columns that the source has dropped or renamed.
    pub gone: BTreeMap<String, GoneColumn>,
    /// Their rows go. The column has its earlier name.
    pub emptied: Option<EmptiedPartitions>,
    /// Those that go with the new columns. `None` if only a load can bring them.
    pub positions: Option<Positions>,
}

impl Migration {
    /// The stored columns after it. A renamed one keeps its place, and a table that keeps history keeps a dropped one.
    pub fn apply_to(&self, stored: &Fields, spec: &TableSpec) -> Fields {
        let migrated = |field: &FieldRef| {
            let is_its_successor =
                |(_, values): &(_, &ColumnValues)| matches!(values, ColumnValues::Of(name) if name == field.name());
            if let Some((name, _)) = self.values.iter().find(is_its_successor) {
                return spec.columns.find(name).map(|(_, wanted)| as_stored(wanted).into());
            }
            let is_removed = self.gone.contains_key(field.name()) && !self.keeps(field.name(), spec);
            (!is_removed && !self.values.contains_key(field.name())).then(|| field.clone())
        };
        stored.iter().filter_map(migrated).collect()
    }

    /// The earlier names of the columns that keep their values, by their new ones.
    fn renamed(&self) -> BTreeMap<String, String> {
        let earlier = |(name, values): (&String, &ColumnValues)| match values {
            ColumnValues::Of(earlier) => Some((name.clone(), earlier.clone())),
            ColumnValues::Constant(_) => None,
        };
        self.values.iter().filter_map(earlier).collect()
    }

    /// Whether Hudi's readers, given column ids, find the new values in the stored ones, and spell them as a load would.
    fn can_be_read_by_id(&self, stored: &Fields, columns: &Fields) -> bool {
        use DataType::*;
        let renamed = self.renamed();
        let is_readable = |(new, old): (&String, &String)| {
            let Some(((_, old), (_, new))) = stored.find(old).zip(columns.find(new)) else { return false };
            match (old.data_type(), new.data_type()) {
                (Int32, Int64 | Utf8) | (Int64 | Date32, Utf8) => true,
                (Decimal128(_, scale), Decimal128(_, same)) => scale == same,
                (old, new) => old == new,
            }
        };
        self.of_inputs.is_empty() && renamed.len() == self.values.len() && renamed.iter().all(is_readable)
    }

    /// Whether a column that is gone has values which the table keeps.
    fn keeps(&self, column: &str, spec: &TableSpec) -> bool {
        let is_its_successor = |values: &ColumnValues| matches!(values, ColumnValues::Of(name) if name == column);
        spec.keeps_history && !self.of_inputs.values().flat_map(NewValues::values).any(is_its_successor)
    }

    /// Returns the columns that the table goes on with, and whether its rows must be replaced to fit them.
    pub(super) fn carry_out(&self, spec: &TableSpec, writer: &mut TableWriter) -> Result<(Fields, bool)> {
        let earlier = writer.schema().clone();
        // Until the new position is committed, each opening does this again.
        if let Some(emptied) = &self.emptied {
            let (inputs, pruning) = (earlier.select([&*emptied.column])?, Pruning::default());
            let filter = RowFilter { inputs, matches: &|rows| emptied.matches(rows), pruning, is_ordered: false };
            let count = delete_rows(writer, &filter, DeleteMode::Remove)?;
            log::info!("{}: {count} rows have gone with the partitions that were dropped or truncated", spec.name);
        }
        let stored = earlier.columns().fields();
        let migrated = self.apply_to(stored, spec);
        let (columns, is_retyped) = spec.evolved(&migrated);
        let has_other_columns = migrated != *stored || !self.values.is_empty() || !self.of_inputs.is_empty();
        let gone_columns = &mut writer.progress_mut().gone_columns;
        gone_columns.retain(|name, _| spec.columns.find(name).is_none());
        gone_columns.extend(self.gone.clone());
        for (input, names) in &self.kept {
            writer.progress_mut().kept_columns.entry(input.clone()).or_default().extend(names.clone());
        }
        let Some(positions) = self.positions.clone().filter(|_| !is_retyped) else {
            return Ok((columns, is_retyped || has_other_columns));
        };
        if !has_other_columns {
            writer.progress_mut().positions.extend(positions);
            writer.save_progress()?;
            return Ok((columns, false));
        }
        Services::default().finish_compaction(writer)?;
        writer.progress_mut().positions.extend(positions);
        // A table that begins to mark gets that column together with its values.
        let is_due = |field: &&FieldRef| field.name() != DELETED || stored.find(DELETED).is_some();
        let schema = earlier.with_columns(&columns.iter().filter(is_due).cloned().collect())?;
        let schema = writer.next_schema(schema, &self.renamed())?;
        if spec.schema_evolution == SchemaEvolution::ById && self.can_be_read_by_id(stored, &columns) {
            log::info!("{}: it has its new columns, and its files stay as they are", spec.name);
            writer.set_schema(schema);
            return commit_without_rows(writer).map(|()| (columns, false));
        }
        log::info!("{}: its files are written again in its new columns", spec.name);
        let is_blanking = writer.progress().deletes == DeleteMode::Blank;
        let all_values = self.values.iter().chain(self.of_inputs.values().flatten());
        let blanked = all_values.filter(|(name, values)| {
            is_blanking && matches!(values, ColumnValues::Constant(_)) && !outlasts_blanking(&spec.layout, name)
        });
        let blanked = blanked.map(|(name, _)| name.clone()).collect();
        let (values, of_inputs) = (self.values.clone(), self.of_inputs.clone());
        rewrite(writer, schema, &ColumnRewrite { earlier, values, of_inputs, blanked })?;
        Ok((columns, false))
    }
}

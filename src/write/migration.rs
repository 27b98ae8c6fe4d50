//! Brings a table's stored rows to the columns that DDL has left its source with.

use std::collections::BTreeMap;

use arrow::datatypes::{FieldRef, Fields};

use super::TableSpec;
use crate::base::error::Result;
use crate::hudi::kept_rows::{DELETED, DeleteMode, outlasts_blanking};
use crate::hudi::progress::{GoneColumn, Position};
use crate::hudi::rewrite::{ColumnRewrite, ColumnValues};
use crate::hudi::schema::{as_stored, evolve_or_replace};
use crate::service::{Services, rewrite};
use crate::table::TableWriter;

/// What opening a table does about its source's DDL. The default is nothing.
#[derive(Default)]
pub struct Migration {
    /// The columns in which the stored rows get other values.
    pub values: BTreeMap<String, ColumnValues>,
    /// The stored columns that the source has dropped or renamed.
    pub gone: BTreeMap<String, GoneColumn>,
    /// The source's name, and the position that goes with the new columns. `None` if only a load can bring them.
    pub position: Option<(String, Position)>,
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
            let is_removed = self.gone.contains_key(field.name()) && !spec.keeps_history;
            (!is_removed && !self.values.contains_key(field.name())).then(|| field.clone())
        };
        stored.iter().filter_map(migrated).collect()
    }

    /// Returns the columns that the table goes on with, and whether its rows must be replaced to fit them.
    pub(super) fn carry_out(&self, spec: &TableSpec, writer: &mut TableWriter) -> Result<(Fields, bool)> {
        let earlier = writer.schema().clone();
        let stored = earlier.columns().fields();
        let migrated = self.apply_to(stored, spec);
        let (columns, is_retyped) = evolve_or_replace(&migrated, &spec.columns);
        let has_other_columns = migrated != *stored || !self.values.is_empty();
        let gone_columns = &mut writer.progress_mut().gone_columns;
        gone_columns.retain(|name, _| spec.columns.find(name).is_none());
        gone_columns.extend(self.gone.clone());
        let Some((source, position)) = self.position.clone().filter(|_| !is_retyped) else {
            return Ok((columns, is_retyped || has_other_columns));
        };
        if !has_other_columns {
            writer.progress_mut().positions.insert(source, position);
            writer.save_progress()?;
            return Ok((columns, false));
        }
        log::info!("{}: its files are written again in its new columns", spec.name);
        Services::default().finish_compaction(writer)?;
        writer.progress_mut().positions.insert(source, position);
        // A table that begins to mark gets that column together with its values.
        let is_due = |field: &&FieldRef| field.name() != DELETED || stored.find(DELETED).is_some();
        let schema = earlier.with_columns(&columns.iter().filter(is_due).cloned().collect())?;
        let is_blanking = writer.progress().deletes == DeleteMode::Blank;
        let blanked = self.values.iter().filter(|(name, values)| {
            is_blanking && matches!(values, ColumnValues::Constant(_)) && !outlasts_blanking(&spec.layout, name)
        });
        let blanked = blanked.map(|(name, _)| name.clone()).collect();
        rewrite(writer, schema, &ColumnRewrite { earlier, values: self.values.clone(), blanked })?;
        Ok((columns, false))
    }
}

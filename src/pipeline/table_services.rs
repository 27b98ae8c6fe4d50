//! Checks an entry's `metadata`, `clustering`, `expire`, `event_time`, `bootstrap`, `base_format` and `insert_overwrite`.

use std::path::Path;

use arrow::datatypes::{DataType, Field, Fields};

use super::document::YamlValue;
use super::file::{EventTime, ExpiredInStages};
use super::planner::{fill, overlap};
use super::suggestion;
use super::tables::TableEntry;
use crate::base::error::Result;
use crate::hudi::clustering::Clustering;
use crate::hudi::config::BaseFormat;
use crate::hudi::metadata_table::{ColumnRange, Indexes, MetadataSetting};
use crate::hudi::orc;
use crate::hudi::schema::{evolve, type_name};
use crate::service::check_sort_columns;
use crate::source::SourceTable;
use crate::write::{Bootstrap, Expiry, MergeMode, SchemaEvolution, TableSpec};

impl TableEntry<'_> {
    /// Gives a table, which has its layout and all its columns, what these keys ask for.
    pub fn add_services(&self, spec: &mut TableSpec) -> Result<()> {
        spec.metadata = self.metadata(spec)?;
        spec.clustering = self.clustering(spec)?;
        spec.expiry = self.expiry(spec)?;
        spec.drops_rows |= spec.expiry.is_some();
        self.check_event_time(spec)?;
        self.check_base_format(spec)?;
        self.check_overwrite(spec)
    }

    fn column<'a>(&self, spec: &'a TableSpec, keys: &[&str], name: &str) -> Result<&'a Field> {
        let known = spec.columns.iter().map(|field| field.name().as_str());
        let unknown =
            || self.node.at(keys).mistake(format!("the table has no column `{name}`; {}", suggestion(name, known)));
        spec.columns.find(name).map(|(_, field)| &**field).ok_or_else(unknown)
    }

    fn metadata(&self, spec: &TableSpec) -> Result<Option<MetadataSetting>> {
        let Some(node) = self.node.get("metadata").filter(|_| self.table.metadata.is_some()) else { return Ok(None) };
        if !matches!(node.value, YamlValue::Map(_)) {
            return Ok(Some(if node.parse()? {
                MetadataSetting::On(Indexes::default())
            } else {
                MetadataSetting::Off
            }));
        }
        let indexes: Indexes = node.parse()?;
        let lists = [
            (
                "column_stats",
                &indexes.column_stats,
                ColumnRange::takes as fn(&Field) -> bool,
                "integers, strings, booleans, dates, timestamps, and decimals with up to 15 digits on each side of the point",
            ),
            (
                "secondary_indexes",
                &indexes.secondary_indexes,
                |field| Indexes::can_look_up(field.data_type()),
                "strings and integers",
            ),
        ];
        for (key, names, takes, kinds) in lists {
            for (at, name) in names.iter().enumerate() {
                let field = self.column(spec, &["metadata", key], name)?;
                let stored = evolve(&Fields::empty(), &vec![field.clone()].into()).map_err(|why| node.mistake(why))?;
                if !takes(&stored[0]) {
                    let why = format!(
                        "`{key}` cannot have `{name}`, which is {}; it takes {kinds}",
                        type_name(field.data_type())
                    );
                    return Err(node.at(&[key]).mistake(why));
                } else if names[..at].contains(name) {
                    return Err(node.at(&[key]).mistake(format!("`{key}` names `{name}` twice")));
                }
            }
        }
        match obstacle_to_record_index(spec).filter(|_| indexes.has_record_index()) {
            Some(why) => self.refuse("metadata", format!("a record index, and so a secondary index, {why}")),
            None => Ok(Some(MetadataSetting::On(indexes))),
        }
    }

    fn clustering(&self, spec: &TableSpec) -> Result<Option<Clustering>> {
        let Some(given) = &self.table.clustering else { return Ok(None) };
        for name in &given.sort_by {
            self.column(spec, &["clustering", "sort_by"], name)?;
        }
        let clustering = Clustering {
            sort_by: given.sort_by.clone(),
            layout: given.layout,
            file_size: given.file_size.map_or(spec.file_size.max, |size| size.0),
            interval: given.interval.map_or(Clustering::USUAL_INTERVAL, |span| span.0),
        };
        match check_sort_columns(&clustering, &spec.columns) {
            Err(why) => self.refuse("clustering", why),
            _ if clustering.file_size == 0 => self.refuse("clustering", "`file_size` must be above 0"),
            _ if spec.layout.buckets.is_some() => self
                .refuse("clustering", "buckets decide the file group of each row; leave `index` or `clustering` out"),
            Ok(()) => Ok(Some(clustering)),
        }
    }

    fn expiry(&self, spec: &TableSpec) -> Result<Option<Expiry>> {
        let Some(given) = &self.table.expire else { return Ok(None) };
        let (name, field) = (&given.column, self.column(spec, &["expire", "column"], &given.column)?);
        let why = if *field.data_type() != DataType::Date32 {
            format!("`{name}` is {}; derive a date with `columns`, and partition by that", type_name(field.data_type()))
        } else if !spec.layout.partition_by.contains(name) {
            format!("`expire` drops whole partitions, so `{name}` must be in `partition_by`")
        } else if self.table.merge == MergeMode::Partial {
            "`expire` does not go with `merge: partial`, whose inputs each bring a row back".into()
        } else {
            let is_kept_by_stages = given.stages == Some(ExpiredInStages::Keep);
            let time = self.table.time_behind(name);
            return Ok(Some(Expiry { column: name.clone(), after: given.after.0, is_kept_by_stages, time }));
        };
        self.refuse("expire", why)
    }

    fn check_event_time(&self, spec: &TableSpec) -> Result<()> {
        let Some(EventTime { column: name, .. }) = &self.table.event_time else { return Ok(()) };
        let data_type = self.column(spec, &["event_time", "column"], name)?.data_type();
        let kept = spec.expiry.as_ref().filter(|expiry| expiry.is_kept_by_stages);
        let why = if !matches!(data_type, DataType::Timestamp(..) | DataType::Date32) {
            format!("`{name}` is {}; derive a timestamp with `columns`", type_name(data_type))
        } else if !spec.is_append_only() {
            "a stage must remember every row that can be updated, so `event_time` needs `operation: insert`".into()
        } else if let Some(kept) = kept.filter(|kept| kept.column != *name && kept.time.as_ref() != Some(name)) {
            format!("with `stages: keep`, `{}` must be CAST({name} AS date) of a column of the source", kept.column)
        } else {
            return Ok(());
        };
        self.refuse("event_time", why)
    }

    fn check_base_format(&self, spec: &TableSpec) -> Result<()> {
        if spec.layout.base_format != BaseFormat::Orc {
            return Ok(());
        }
        let obstacle = match spec.columns.iter().find(|field| !orc::can_store(field.data_type())) {
            Some(field) => {
                format!("`{}`, which is {}; cast it in `columns`", field.name(), type_name(field.data_type()))
            }
            None if spec.schema_evolution == SchemaEvolution::ById => "`schema_evolution: by_id`".into(),
            None if self.table.bootstrap.is_some() => "`bootstrap`, whose files are Parquet".into(),
            None => return Ok(()),
        };
        self.refuse("base_format", format!("`base_format: orc` cannot be used with {obstacle}"))
    }

    fn check_overwrite(&self, spec: &TableSpec) -> Result<()> {
        let obstacle = match spec.overwrites() {
            true if spec.is_reloadable => "a database, whose changes never end",
            true if spec.layout.buckets.is_some() => "buckets",
            true if spec.drop_duplicates => "`drop_duplicates`",
            _ => return Ok(()),
        };
        self.refuse("operation", format!("`insert_overwrite` cannot be used with {obstacle}"))
    }

    /// For the table that `input` feeds, under a pipeline that has `masked` these columns. Paths start at `base`.
    pub fn bootstrap(
        &self,
        spec: &TableSpec,
        input: Option<&SourceTable>,
        masked: Vec<String>,
        base: &Path,
    ) -> Result<Option<Bootstrap>> {
        let Some(given) = &self.table.bootstrap else { return Ok(None) };
        let obstacle = match (input, self.keeping_key()) {
            (None, _) => "several inputs".to_owned(),
            (_, Some(key)) => format!("`{key}`, whose columns the files lack"),
            _ if spec.layout.buckets.is_some() => "buckets".into(),
            _ if spec.schema_evolution == SchemaEvolution::ById => "`schema_evolution: by_id`".into(),
            _ if spec.key != spec.layout.key => "a `key` that is not the record key".into(),
            (Some(input), None) => {
                let at = self.node.at(&["bootstrap", "path"]);
                let folder =
                    spec.storage.elsewhere(base, &fill(&given.path, input)).map_err(|error| at.blame(error))?;
                if overlap(&folder, &spec.storage) {
                    return Err(at.mistake("the files and the table need a folder each"));
                }
                return Ok(Some(Bootstrap { folder, masked }));
            }
        };
        self.refuse("bootstrap", format!("`bootstrap` cannot be used with {obstacle}"))
    }
}

/// Completes "a record index …".
fn obstacle_to_record_index(spec: &TableSpec) -> Option<String> {
    let is_misspelled = |field: &&Field| !Indexes::can_look_up(field.data_type());
    let mut key = spec.layout.key.iter().filter_map(|name| spec.columns.find(name)).map(|(_, field)| &**field);
    if spec.layout.buckets.is_some() {
        Some(
            "has one place for each key, and with buckets a key can be in several partitions; leave `index` out".into(),
        )
    } else if spec.layout.has_history() {
        Some("has one place for each key, and `history` keeps several rows of one".into())
    } else if !spec.has_unique_keys() {
        Some("has one place for each key, and this `operation` can store one twice".into())
    } else {
        let field = key.find(is_misspelled)?;
        Some(format!("needs a key of strings and integers, and `{}` is {}", field.name(), type_name(field.data_type())))
    }
}

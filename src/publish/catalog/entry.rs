//! A table as the Hive Metastore and Glue describe one.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Fields};

use super::hive_types::{hive_type, spark_schema};
use crate::base::error::Result;
use crate::hudi::changes::latest_cursor;
use crate::hudi::keygen::DEFAULT_PARTITION;
use crate::hudi::schema::TableSchema;
use crate::hudi::table::Table;
use crate::publish::iceberg::Metadata;
use crate::publish::location;

/// The parameter that names an Iceberg table's metadata file.
pub const METADATA_LOCATION: &str = "metadata_location";
/// The beginning of the parameters that hold Spark's schema.
pub const SPARK_SCHEMA: &str = "spark.sql.sources.schema.";
/// A metastore's database may hold no longer value.
const PARAMETER_BYTES: usize = 4000;

/// Keys and values.
pub type Parameters = BTreeMap<String, String>;
/// Names and types.
pub type Columns = Vec<(String, String)>;

/// Where a table's or a partition's files are, and how they are read.
#[derive(Clone, Default, PartialEq)]
pub struct StorageDescriptor {
    pub location: String,
    pub columns: Columns,
    pub input_format: String,
    pub output_format: String,
    pub serde: String,
    pub serde_parameters: Parameters,
}

/// An external table.
#[derive(Clone, Default, PartialEq)]
pub struct Entry {
    pub storage: StorageDescriptor,
    pub partition_keys: Columns,
    pub parameters: Parameters,
}

/// One value for each partition key, and the folder's URL.
pub struct Partition {
    pub values: Vec<String>,
    pub location: String,
}

fn parameters<const N: usize>(pairs: [(&str, &str); N]) -> Parameters {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn hive_columns<'a>(fields: impl Iterator<Item = &'a FieldRef>) -> Columns {
    fields.map(|field| (field.name().to_lowercase(), hive_type(field.data_type()))).collect()
}

/// A metastore spells `file:///lake` as `file:/lake`, and engines have several schemes for S3.
pub fn is_same_location(one: &str, other: &str) -> bool {
    let plain = |url: &str| url.replacen("s3a:", "s3:", 1).replacen(":///", ":/", 1).trim_end_matches('/').to_owned();
    plain(one) == plain(other)
}

/// The names under which Hudi's own tool registers a table, each with whether it shows only the base files.
pub fn hudi_names(name: &str, has_logs: bool) -> Vec<(String, bool)> {
    let mut names = vec![(name.to_owned(), false)];
    if has_logs {
        names.extend([(format!("{name}_rt"), false), (format!("{name}_ro"), true)]);
    }
    names
}

/// A Hudi table with its partitions, of which its entries are made.
pub struct HudiDefinition<'a> {
    table: &'a Table,
    schema: TableSchema,
    location: String,
    pub partitions: Vec<Partition>,
}

impl<'a> HudiDefinition<'a> {
    /// `paths` are those of its partitions.
    pub fn new(table: &'a Table, paths: &[Arc<str>]) -> Result<Self> {
        let (location, generator) = (location(&table.storage), table.config.key_generator());
        let partition = |path: &Arc<str>| Partition {
            values: generator.folder_values(path),
            location: format!("{location}/{path}"),
        };
        let partitions = paths.iter().filter(|path| !path.is_empty()).map(partition).collect();
        Ok(Self { table, schema: table.schema()?, location, partitions })
    }

    /// Trino cannot read a null from a partition's name. So a column that has one is read from the files, and the
    /// partition key is a text beside it.
    fn has_null(&self, key: usize) -> bool {
        self.partitions.iter().any(|partition| partition.values[key] == DEFAULT_PARTITION)
    }

    /// The entry under one of the [`hudi_names`].
    pub fn entry(&self, is_read_optimized: bool) -> Result<Entry> {
        let (stored, partition_by) = (self.schema.stored().fields(), &self.table.config.layout.partition_by);
        let in_folders = self.schema.select(partition_by)?;
        let mut partition_keys = hive_columns(in_folders.fields().iter());
        let mut columns = hive_columns(stored.iter());
        for (place, key) in partition_keys.iter_mut().enumerate() {
            if !self.has_null(place) {
                columns.retain(|column| column != key);
                continue;
            }
            *key = (format!("{}_folder", key.0), "string".to_owned());
            while columns.iter().any(|(name, _)| *name == key.0) {
                key.0.push('_');
            }
        }
        let reads_logs = self.table.config.is_merge_on_read() && !is_read_optimized;
        let input_format =
            if reads_logs { "realtime.HoodieParquetRealtimeInputFormat" } else { "HoodieParquetInputFormat" };
        let storage = StorageDescriptor {
            location: self.location.clone(),
            columns,
            input_format: format!("org.apache.hudi.hadoop.{input_format}"),
            output_format: "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat".into(),
            serde: "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe".into(),
            serde_parameters: parameters([
                ("hoodie.query.as.ro.table", &is_read_optimized.to_string()),
                ("path", &self.location),
                ("serialization.format", "1"),
            ]),
        };
        let others = stored.iter().filter(|field| !partition_by.contains(field.name()));
        let for_spark: Fields = others.chain(in_folders.fields()).cloned().collect();
        Ok(Entry { storage, partition_keys, parameters: self.parameters(&for_spark) })
    }

    fn parameters(&self, for_spark: &Fields) -> Parameters {
        let mut all = parameters([("EXTERNAL", "TRUE"), ("spark.sql.sources.provider", "hudi")]);
        if let Some(last) = self.table.timeline.commits().next_back() {
            let completed = self.table.timeline.commits().filter_map(|commit| commit.completed()).max();
            all.insert("last_commit_time_sync".into(), last.requested.into());
            all.insert(
                "last_commit_completion_time_sync".into(),
                completed.unwrap_or(latest_cursor(self.table)).into(),
            );
        }
        // Hudi's names are ASCII, so the text can be cut anywhere.
        let schema = spark_schema(for_spark).to_string();
        let parts: Vec<_> =
            schema.as_bytes().chunks(PARAMETER_BYTES).map(|part| String::from_utf8_lossy(part).into()).collect();
        for (count, each, values) in
            [("numParts", "part", &parts), ("numPartCols", "partCol", &self.table.config.layout.partition_by)]
        {
            if !values.is_empty() {
                all.insert(format!("{SPARK_SCHEMA}{count}"), values.len().to_string());
            }
            all.extend(
                values.iter().enumerate().map(|(at, value)| (format!("{SPARK_SCHEMA}{each}.{at}"), value.clone())),
            );
        }
        all
    }
}

impl Entry {
    /// That of a table's Iceberg view. Engines take its columns from the metadata, and a catalog only shows these.
    pub fn of_view(metadata: &Metadata, schema: &TableSchema) -> Self {
        let storage = StorageDescriptor {
            location: metadata.table_location().to_owned(),
            columns: hive_columns(schema.columns().fields().iter()),
            input_format: "org.apache.iceberg.mr.hive.HiveIcebergInputFormat".into(),
            output_format: "org.apache.iceberg.mr.hive.HiveIcebergOutputFormat".into(),
            serde: "org.apache.iceberg.mr.hive.HiveIcebergSerDe".into(),
            serde_parameters: Parameters::new(),
        };
        let parameters = parameters([
            ("EXTERNAL", "TRUE"),
            ("table_type", "ICEBERG"),
            ("storage_handler", "org.apache.iceberg.mr.hive.HiveIcebergStorageHandler"),
            (METADATA_LOCATION, &metadata.location),
        ]);
        Self { storage, partition_keys: Columns::new(), parameters }
    }

    /// Whether it is an Iceberg table's.
    pub fn is_iceberg(&self) -> bool {
        self.parameters.get("table_type").is_some_and(|kind| kind.eq_ignore_ascii_case("iceberg"))
    }

    /// Whether it is a Hudi table's.
    pub fn is_hudi(&self) -> bool {
        self.storage.input_format.starts_with("org.apache.hudi.")
    }
}

//! The keys of a pipeline file. Their comments are what an editor shows, by the JSON Schema.

use std::num::{NonZeroU32, NonZeroUsize};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::decode::Ordered;
use super::units::{Size, Span};
use crate::hudi::clustering::ClusteringLayout;
use crate::hudi::config::{BaseFormat, TableType};
use crate::hudi::follow::StartOffset;
use crate::hudi::kept_rows::DeleteMode;
use crate::hudi::metadata_table::Indexes;
use crate::source::matches_name;
use crate::sql::date_of;
use crate::write::{MergeMode, Operation, SchemaEvolution};

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PipelineFile {
    /// Names the sources' records in the warehouse, and a Postgres slot. The file's name by default.
    pub name: Option<String>,
    /// The folder, or the s3://, gs://, az:// or hdfs:// URL, that holds the tables.
    pub warehouse: Option<String>,
    /// Options of the object store, such as aws_endpoint, or settings of HDFS.
    #[serde(default)]
    pub storage: Ordered<String>,
    #[serde(default)]
    pub checkpoint: Checkpoint,
    #[serde(default)]
    pub runtime: Runtime,
    /// Where other engines find the tables.
    #[serde(default)]
    pub publish: Vec<super::publish::Publish>,
    // Each is read once its type is known.
    #[serde(rename = "sources")]
    #[schemars(with = "Ordered<super::schema::Source>")]
    _sources: Ordered<Ordered<IgnoredAny>>,
    /// By name. A name with {table} stands for each table of its source.
    pub tables: Ordered<Table>,
}

/// The keys that a `--config` file may have. Their values are checked once they are laid over the pipeline's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    #[serde(rename = "warehouse")]
    _warehouse: Option<IgnoredAny>,
    #[serde(rename = "storage")]
    _storage: Option<IgnoredAny>,
    #[serde(rename = "checkpoint")]
    _checkpoint: Option<IgnoredAny>,
    #[serde(rename = "runtime")]
    _runtime: Option<IgnoredAny>,
    #[serde(rename = "publish")]
    _publish: Option<IgnoredAny>,
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    /// The time between commits. 5s by default, and 1m with --once.
    pub interval: Option<Span>,
    /// Also ends a checkpoint, where the source next allows it.
    pub max_records: Option<NonZeroUsize>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Runtime {
    /// Dataflow threads. The cores by default, up to 8.
    pub workers: Option<usize>,
    /// The memory budget. 1GiB by default.
    pub memory: Size,
    /// A local folder that caches state from one job to the next. Deleting it costs time, never rows.
    pub state_dir: Option<String>,
    /// How long a table's lease on an object store or HDFS lasts. 15s by default.
    pub lease: Option<Span>,
    /// What the processes of a cluster prove to each other.
    pub secret: Option<String>,
}

impl Default for Runtime {
    fn default() -> Self {
        Self { workers: None, memory: Size(1 << 30), state_dir: None, lease: None, secret: None }
    }
}

#[derive(Clone, Copy, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SourceType {
    Files,
    Kafka,
    Postgres,
    Mysql,
    Hudi,
    Datagen,
}

impl SourceType {
    /// Every type, in the order of declaration.
    pub const ALL: [Self; 6] = [Self::Files, Self::Kafka, Self::Postgres, Self::Mysql, Self::Hudi, Self::Datagen];

    /// As a source's `type` spells it.
    pub fn name(self) -> &'static str {
        ["files", "kafka", "postgres", "mysql", "hudi", "datagen"][self as usize]
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
pub struct AnySource {
    pub r#type: SourceType,
    /// Whether a bad record stops its table, or goes to the table `<source>_rejects`.
    #[serde(default)]
    pub on_error: OnError,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    #[default]
    Fail,
    DeadLetter,
}

/// A source's own keys, beside those of [`AnySource`] and any after the braces, which another type reads.
macro_rules! source {
    ($name:ident { $($fields:tt)* } $($shared:ident)+) => {
        $crate::pipeline::file::source!($name {
            $(#[expect(dead_code)] #[schemars(skip)] $shared: Option<serde::de::IgnoredAny>,)+
            $($fields)*
        });
    };
    ($name:ident { $($fields:tt)* }) => {
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            #[serde(rename = "type")]
            #[schemars(skip)]
            _type: serde::de::IgnoredAny,
            #[serde(rename = "on_error")]
            #[schemars(skip)]
            _on_error: Option<serde::de::IgnoredAny>,
            $($fields)*
        }
    };
}
pub(super) use source;

source!(HudiSource {
    /// The table's folder or URL.
    pub path: String,
    /// earliest, latest, or a time or instant to read after.
    #[serde(default)]
    #[schemars(with = "Option<String>", !default)]
    pub start: StartOffset,
    /// The time between looks for new commits.
    pub check_interval: Option<Span>,
});

#[derive(Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Table {
    /// A source, or source.table, in which * and ? are wild, or a list of those.
    #[schemars(with = "Option<Inputs>")]
    pub from: Option<IgnoredAny>,
    /// replace, or partial: each input fills its own columns of one wide row.
    pub merge: MergeMode,
    /// In place of `from`: a query over other tables and hudi sources.
    pub sql: Option<String>,
    /// With `sql`: computes the whole query this often, and writes what differs. It may then use now() and recursion.
    pub refresh: Option<Span>,
    /// With `sql`: whether a row that an expression fails for stops the table, or goes to the table `<name>_rejects`.
    pub on_error: OnError,
    /// For an append-only table: lets stages forget the state that only a later row could need.
    pub event_time: Option<EventTime>,
    /// The only columns of the source to keep, as names or patterns such as addr_*. All by default.
    pub select: Option<Vec<String>>,
    /// SQL expressions that add or replace columns. null drops one.
    pub columns: Ordered<Option<String>>,
    /// Columns whose stored rows may keep the values from before they were masked or dropped.
    pub keep_unmasked: Vec<String>,
    /// A SQL filter. A stored row that stops matching is deleted.
    pub r#where: Option<String>,
    /// A SQL condition that marks a record as a delete.
    pub delete_when: Option<String>,
    /// remove; mark, which keeps the row and sets _deleted; or blank, which also nulls its values.
    pub deletes: DeleteMode,
    /// Keeps a row for each version, with _valid_from and _valid_to.
    pub history: bool,
    /// rewrite, or by_id: a rename or a drop changes no file, and Spark needs hoodie.schema.on.read.enable.
    pub schema_evolution: SchemaEvolution,
    /// Where the table lives, if not in the warehouse under its name.
    pub path: Option<String>,
    pub r#type: TableType,
    /// upsert by default.
    pub operation: Option<Operation>,
    /// The record key's columns. The source's or the query's key by default.
    pub key: Option<Vec<String>>,
    /// The column whose greater value wins.
    pub ordering: Option<String>,
    /// The columns that name its folders.
    pub partition_by: Vec<String>,
    /// record, or {buckets: N}, which takes no memory and has weaker rules.
    pub index: Index,
    /// Files under `small` are filled first, up to `max`.
    pub file_size: FileSize,
    /// When logs are merged into base files.
    pub compaction: Option<Compaction>,
    /// How much history is kept. 30 commits and 1 hour by default.
    pub cleaning: Option<Cleaning>,
    /// Hudi's metadata table: false, true, or its indexes. By default, a table with 50 partitions gets the file list.
    #[schemars(with = "Option<Metadata>")]
    pub metadata: Option<IgnoredAny>,
    /// Sorts new data into file groups that queries can skip.
    pub clustering: Option<Clustering>,
    /// Drops the partitions of old days.
    pub expire: Option<Expire>,
    /// Takes a folder of Parquet files as the table's first commit, without moving or changing them.
    pub bootstrap: Option<Bootstrap>,
    /// The format of base files. parquet by default.
    pub base_format: BaseFormat,
    /// With insert or bulk_insert: keeps only the first row of each key.
    #[schemars(with = "Option<DropDuplicates>")]
    pub drop_duplicates: Option<IgnoredAny>,
    /// How long a deleted key's ordering value is remembered. 7d by default.
    pub delete_retention: Option<Span>,
    /// Consent to take over a table that another engine wrote.
    pub adopt: bool,
}

/// An item of `from` with keys of its own. They take the place of the table's, and `columns` adds to those.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "they are read once they are laid over the table's")]
pub struct InputItem {
    /// A source, or source.table.
    pub from: String,
    pub select: Option<Vec<String>>,
    #[serde(default)]
    pub columns: Ordered<Option<String>>,
    pub r#where: Option<String>,
    pub delete_when: Option<String>,
    /// With merge: partial, the column whose greater value wins among this input's changes.
    pub ordering: Option<String>,
}

// The node's shape tells which it is.
#[derive(schemars::JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code)]
enum Inputs {
    One(String),
    Several(Vec<AnyInput>),
}

#[derive(schemars::JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code)]
enum AnyInput {
    Name(String),
    Item(InputItem),
}

#[derive(Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Index {
    #[default]
    Record,
    Buckets(NonZeroU32),
}

#[derive(Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSize {
    pub max: Option<Size>,
    pub small: Option<Size>,
}

#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Compaction {
    pub enabled: Option<bool>,
    /// Compacts all logs after this many commits.
    pub delta_commits: Option<NonZeroUsize>,
    /// Compacts a slice whose oldest log has this age.
    pub interval: Option<Span>,
    /// Compacts a slice whose logs pass this share of its base file's size.
    pub log_ratio: Option<f64>,
}

#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cleaning {
    pub retain_commits: Option<NonZeroUsize>,
    pub retain: Option<Span>,
}

// The node's shape tells which it is.
#[derive(schemars::JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code)]
enum Metadata {
    Files(bool),
    With(Indexes),
}

#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Clustering {
    /// The columns that queries filter on.
    pub sort_by: Vec<String>,
    /// linear, which serves the first column best, or z_order, which serves all alike.
    #[serde(default)]
    pub layout: ClusteringLayout,
    /// Of the files that it writes. The table's file_size.max by default.
    pub file_size: Option<Size>,
    /// The time between runs. 1h by default.
    pub interval: Option<Span>,
}

#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expire {
    /// A date among the partition columns.
    pub column: String,
    /// How long after the end of its day a partition is dropped.
    pub after: Span,
    /// Needed if a stage reads the table: whether stages delete or keep what they made of expired rows.
    pub stages: Option<ExpiredInStages>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExpiredInStages {
    Delete,
    Keep,
}

#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EventTime {
    /// A timestamp or a date.
    pub column: String,
    /// A row that is further behind the newest one still counts, but costs a reading of the rows around it.
    pub lateness: Span,
}

#[derive(Clone, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bootstrap {
    /// The folder or URL. Its files must stay there for as long as the table has their rows.
    pub path: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub within: Span,
}

// The node's shape tells which it is, so that a mistake in it has its own message.
#[derive(schemars::JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code)]
enum DropDuplicates {
    Always(bool),
    Within(Window),
}

impl Table {
    /// The column that `columns` makes this one the date of, if the table has that as the source gives it.
    pub fn time_behind(&self, day: &str) -> Option<String> {
        let sql_of = |wanted: &str| self.columns.0.iter().find(|(name, _)| name == wanted).map(|(_, sql)| sql);
        date_of(sql_of(day)?.as_ref()?).filter(|time| self.selects(time) && sql_of(time).is_none())
    }

    /// Whether `select` keeps this column of the source.
    pub fn selects(&self, column: &str) -> bool {
        self.select.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| matches_name(pattern, column)))
    }

    /// Whether the entry says what becomes of this column: `columns` names it, or `select` leaves it out.
    pub fn decides_on(&self, column: &str) -> bool {
        !self.selects(column) || self.columns.0.iter().any(|(name, _)| name == column)
    }
}

//! Translates the options of a Hudi table that is written, with Flink's defaults.

use super::Translation;
use super::ddl::FlinkTable;
use super::options::{Options, names_in};
use crate::base::error::Result;
use crate::pipeline::document::{YamlNode, YamlValue};

/// The options that only tune Flink, lay files out, or concern its readers.
pub const TUNING: [&str; 37] = [
    "*.tasks",
    "write.task.max.size",
    "write.batch.size",
    "write.merge.max_memory",
    "write.sort.memory",
    "write.rate.limit",
    "write.log*",
    "write.parquet.block.size",
    "write.parquet.page.size",
    "write.retry.*",
    "write.commit.ack.timeout",
    "write.bulk_insert.*",
    "write.insert.cluster",
    "write.buffer.*",
    "write.client.id",
    "write.index_bootstrap.*",
    "index.bootstrap.enabled",
    "index.state.ttl",
    "compaction.*",
    "clean.async.enabled",
    "archive.*",
    "metadata.*",
    "read.*",
    "hoodie.archive.*",
    "hoodie.embed.timeline.server*",
    "hoodie.filesystem.view.*",
    "hoodie.parquet.compression.*",
    "hoodie.logfile.*",
    "hoodie.metrics.*",
    "hoodie.memory.*",
    "hoodie.metadata.*",
    "hoodie.table.name",
    "hoodie.database.name",
    "hoodie.datasource.write.hive_style_partitioning",
    "hoodie.datasource.write.partitionpath.urlencode",
    "hive_sync.*",
    "clustering.*",
];
/// With any other value, each would change the result.
const USUAL: [(&str, &str); 8] = [
    ("changelog.enabled", "false"),
    ("cdc.enabled", "false"),
    ("index.global.enabled", "true"),
    ("write.ignore.failed", "false"),
    ("write.utc-timezone", "true"),
    ("hoodie.index.bucket.engine", "SIMPLE"),
    ("hoodie.write.concurrency.mode", "SINGLE_WRITER"),
    ("hoodie.datasource.query.type", "snapshot"),
];
/// The value of `precombine.field` that says that there is none.
const NO_ORDERING: &str = "no_precombine";

/// How a Hudi table takes its rows.
pub struct HudiSink {
    /// The keys of its entry that do not depend on where its rows come from.
    pub entry: YamlNode,
    pub operation: &'static str,
    /// Empty unless it takes upserts, or drops duplicates.
    pub key: Vec<String>,
    pub ordering: Option<String>,
}

impl Translation {
    /// Checks a table that a script writes.
    pub(super) fn sink_of(&mut self, table: &FlinkTable) -> Result<HudiSink> {
        let (mut options, at) = (table.options.clone(), &table.at);
        let connector = options.need("connector")?;
        if connector.text() != "hudi" {
            let why = format!(
                "lakerace writes only Hudi tables, and {} has the connector '{}'",
                table.name,
                connector.text()
            );
            return Err(connector.mistake(why));
        }
        let mut entry = at.map_of([("path", options.need("path")?)]);
        let operations = ["upsert", "insert", "bulk_insert", "insert_overwrite"].map(|name| (name, name));
        let operation = options.choose("write.operation", &operations)?.unwrap_or("upsert");
        let drops_duplicates = options.flag("write.precombine")? == Some(true) && operation != "upsert";
        if drops_duplicates {
            return Err(
                at.mistake("lakerace lacks 'write.precombine' for inserts, which Flink applies to each buffer alone")
            );
        }

        let named_key = options.take("hoodie.datasource.write.recordkey.field").map(|key| names_in(&key));
        let key =
            if table.key.is_empty() { named_key.unwrap_or_else(|| vec!["uuid".into()]) } else { table.key.clone() };
        let key = if operation == "upsert" { key } else { Vec::new() };
        if let Some(unknown) = key.iter().find(|name| table.column(name).is_none()) {
            return Err(at.mistake(format!(
                "the table {} has no column `{unknown}` for its key; declare a PRIMARY KEY, or set 'write.operation' = 'insert'",
                table.name
            )));
        }
        let ordering = match options.take_any(&[
            "ordering.fields",
            "precombine.field",
            "write.precombine.field",
            "hoodie.datasource.write.precombine.field",
        ]) {
            Some(named) if named.text() == NO_ORDERING => None,
            Some(named) if table.column(named.text()).is_none() => {
                return Err(named.mistake(format!("the ordering must be one column of {}", table.name)));
            }
            Some(named) => Some(named.text().to_owned()),
            None => table.column("ts").map(|column| column.name.clone()),
        };
        let named_partitions =
            options.take("hoodie.datasource.write.partitionpath.field").map(|names| names_in(&names));
        let partition_by = if table.partitioned_by.is_empty() {
            named_partitions.unwrap_or_default()
        } else {
            table.partitioned_by.clone()
        };
        if !partition_by.is_empty() {
            entry.put(&["partition_by"], at.list_of(partition_by));
        }
        if options.take("hoodie.bucket.index.hash.field").is_some_and(|hashed| names_in(&hashed) != key) {
            return Err(
                at.mistake("lakerace lacks 'hoodie.bucket.index.hash.field', as its buckets hash the whole key")
            );
        }
        add_layout(&mut entry, &mut options, "copy_on_write")?;
        self.add_hive_sync(&table.name, &mut options)?;
        options.finish(&TUNING, self)?;
        Ok(HudiSink { entry, operation, ordering: ordering.filter(|_| operation == "upsert"), key })
    }

    fn add_hive_sync(&mut self, table: &str, options: &mut Options) -> Result<()> {
        if options.flag("hive_sync.enable")?.or(options.flag("hive_sync.enabled")?) != Some(true) {
            return Ok(());
        }
        options.only(&[("hive_sync.mode", "hms"), ("hive_sync.table", table)])?;
        let at = options.at.clone();
        let target = at.map_of([
            ("format", at.scalar("hudi")),
            ("catalog", at.scalar("hive")),
            ("uri", options.need("hive_sync.metastore.uris")?),
            ("database", options.take("hive_sync.db").unwrap_or_else(|| at.scalar("default"))),
            ("tables", at.list_of([table])),
        ]);
        let mut targets = self.root.get("publish").cloned().unwrap_or_else(|| at.list_of([""; 0]));
        if let YamlValue::List(targets) = &mut targets.value {
            targets.push(target);
        }
        self.root.put(&["publish"], targets);
        Ok(())
    }
}

/// Gives an entry its type, index, file sizes and table services. `usual_type` is that of a table that states none.
pub fn add_layout(entry: &mut YamlNode, options: &mut Options, usual_type: &'static str) -> Result<()> {
    let at = options.at.clone();
    options.only(&USUAL)?;
    let types = [("COPY_ON_WRITE", "copy_on_write"), ("MERGE_ON_READ", "merge_on_read")];
    let table_type =
        options.choose("table.type", &types)?.or(options.choose("hoodie.table.type", &types)?).unwrap_or(usual_type);
    entry.put(&["type"], at.scalar(table_type));
    let buckets = options.take("hoodie.bucket.index.num.buckets").unwrap_or_else(|| at.scalar("4"));
    if options.choose("index.type", &[("FLINK_STATE", false), ("BUCKET", true)])? == Some(true) {
        entry.put(&["index", "buckets"], buckets);
    }
    if let Some(mebibytes) = options.take("write.parquet.max.file.size") {
        entry.put(&["file_size", "max"], mebibytes.scalar(&format!("{}MiB", mebibytes.text())));
    }
    if table_type == "merge_on_read" {
        if options.flag("compaction.schedule.enabled")? == Some(false) {
            entry.put(&["compaction", "enabled"], at.scalar("false"));
        }
        options
            .take("compaction.delta_commits")
            .into_iter()
            .for_each(|count| entry.put(&["compaction", "delta_commits"], count));
        options
            .duration("compaction.delta_seconds", "s")?
            .into_iter()
            .for_each(|span| entry.put(&["compaction", "interval"], span));
    }
    options.choose("clean.policy", &[("KEEP_LATEST_COMMITS", ()), ("KEEP_LATEST_BY_HOURS", ())])?;
    options
        .take("clean.retain_commits")
        .into_iter()
        .for_each(|count| entry.put(&["cleaning", "retain_commits"], count));
    options.duration("clean.retain_hours", "h")?.into_iter().for_each(|span| entry.put(&["cleaning", "retain"], span));
    let is_clustered = options.flag("clustering.schedule.enabled")? == Some(true);
    if let Some(columns) = options.take("clustering.plan.strategy.sort.columns").filter(|_| is_clustered) {
        entry.put(&["clustering", "sort_by"], columns.list_of(names_in(&columns)));
    }
    Ok(())
}

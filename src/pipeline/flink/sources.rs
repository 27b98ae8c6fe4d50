//! Translates the connectors that a script reads into sources.

use chrono::DateTime;

use super::ddl::{ColumnKind, FlinkColumn, FlinkTable};
use super::options::Options;
use super::query::cast;
use super::{Translation, databases};
use crate::base::error::Result;
use crate::hudi::time::InstantTime;
use crate::pipeline::document::YamlNode;

const FORMATS: [(&str, &str); 10] = [
    ("json", "json"),
    ("csv", "csv"),
    ("debezium-json", "debezium-json"),
    ("canal-json", "canal-json"),
    ("maxwell-json", "maxwell-json"),
    ("avro-confluent", "avro"),
    ("debezium-avro-confluent", "debezium-avro"),
    ("avro", "avro"),
    ("parquet", "parquet"),
    ("orc", "orc"),
];
/// Options of any format that change nothing in what is read. We take timestamps in either standard.
const FORMAT_TUNING: [&str; 6] = [
    "*.timestamp-format.standard",
    "*.schema-include",
    "*.encode.*",
    "*.map-null-key.*",
    "*.decode.json-parser.enabled",
    "sink.*",
];
const KAFKA_TUNING: [&str; 19] = [
    "scan.topic-partition-discovery.interval",
    "scan.watermark.*",
    "scan.parallelism",
    "key.*",
    "properties.group.id",
    "properties.client.*",
    "properties.enable.auto.commit",
    "properties.auto.commit.*",
    "properties.commit.*",
    "properties.fetch.*",
    "properties.max.*",
    "properties.*.timeout.ms",
    "properties.*.interval.ms",
    "properties.*.backoff.*",
    "properties.*.buffer.bytes",
    "properties.metadata.*",
    "properties.allow.auto.create.topics",
    "properties.partition.*",
    "properties.register.*",
];

/// How a table of the pipeline takes a table of the script.
pub struct FlinkSource {
    /// The names in its `from`.
    pub from: Vec<String>,
    /// Its records are rows, and no changes.
    pub is_append_only: bool,
    /// Its records have the declared columns and no others.
    pub has_declared_columns: bool,
}

impl Translation {
    /// Adds the source for a table, under that one's name.
    pub(super) fn add_source(&mut self, table: &FlinkTable) -> Result<FlinkSource> {
        let mut options = table.options.clone();
        let connector = options.need("connector")?;
        let mut source =
            FlinkSource { from: vec![table.name.clone()], is_append_only: false, has_declared_columns: false };
        let put_type = |own: &mut Self, kind| own.put_in_source(table, &["type"], connector.scalar(kind));
        let tuning = match connector.text() {
            "kafka" | "upsert-kafka" => {
                put_type(self, "kafka");
                self.add_format(table, &mut options, &mut source)?;
                source.is_append_only &= connector.text() == "kafka";
                self.add_kafka(table, &mut options, source.is_append_only)?;
                [&FORMAT_TUNING[..], &KAFKA_TUNING].concat()
            }
            "filesystem" => {
                put_type(self, "files");
                self.add_format(table, &mut options, &mut source)?;
                self.add_files(table, &mut options)?;
                [&FORMAT_TUNING[..], &["source.report-statistics", "scan.watermark.*"]].concat()
            }
            "mysql-cdc" | "postgres-cdc" => {
                source.from = databases::add_connector(self, &table.name, connector.text(), &mut options)?;
                databases::TUNING.into()
            }
            "datagen" => {
                put_type(self, "datagen");
                (source.is_append_only, source.has_declared_columns) = (true, true);
                self.add_datagen(table, &mut options)?;
                vec!["scan.parallelism"]
            }
            "hudi" => {
                put_type(self, "hudi");
                self.add_hudi(table, &mut options)?;
                // All others concern its writer.
                vec!["*"]
            }
            other => {
                let known = "hudi, kafka, upsert-kafka, filesystem, mysql-cdc, postgres-cdc and datagen";
                return Err(connector.mistake(format!("lakerace lacks the connector '{other}'; it reads {known}")));
            }
        };
        options.finish(&tuning, self).map(|()| source)
    }

    fn put_in_source(&mut self, table: &FlinkTable, keys: &[&str], value: YamlNode) {
        self.root.put(&[&["sources", &table.name], keys].concat(), value);
    }

    fn add_format(&mut self, table: &FlinkTable, options: &mut Options, source: &mut FlinkSource) -> Result<()> {
        for (key, value) in options.take_prefixed("value.") {
            options.set(key, value);
        }
        let written = options.peek("format").unwrap_or_default().to_lowercase();
        let Some(format) = options.choose("format", &FORMATS)? else { return options.need("format").map(drop) };
        self.put_in_source(table, &["format"], table.at.scalar(format));
        for (column, own) in table.physical_columns() {
            self.put_in_source(table, &["schema", &column.name], column.at.scalar(&own.to_string()));
        }
        (source.is_append_only, source.has_declared_columns) = (!format.contains('-'), true);
        let key = |name: &str| format!("{written}.{name}");
        if options.flag(&key("ignore-parse-errors"))? == Some(true) {
            self.put_in_source(table, &["on_error"], table.at.scalar("dead_letter"));
        }
        options.only(&[("fields-include", "ALL"), (&key("fail-on-missing-field"), "false")])?;
        if format == "csv" {
            let delimiter = options.take("csv.field-delimiter").unwrap_or_else(|| table.at.scalar(","));
            self.put_in_source(table, &["csv", "delimiter"], delimiter.scalar(&delimiter.text().replace(r"\t", "\t")));
            for (theirs, ours) in [("csv.quote-character", "quote"), ("csv.null-literal", "null")] {
                options.take(theirs).into_iter().for_each(|value| self.put_in_source(table, &["csv", ours], value));
            }
        }
        if written.ends_with("confluent") {
            let url = options
                .take_any(&[&key("url"), &key("schema-registry.url")])
                .map_or_else(|| options.need(&key("url")), Ok)?;
            self.put_in_source(table, &["schema_registry", "url"], url);
            options.only(&[(&key("basic-auth.credentials-source"), "USER_INFO")])?;
            if let Some(account) = options.take(&key("basic-auth.user-info")) {
                let (user, password) = account.text().split_once(':').unwrap_or((account.text(), ""));
                self.put_in_source(table, &["schema_registry", "user"], account.scalar(user));
                self.put_secret(&table.name, &["schema_registry", "password"], account.scalar(password));
            }
        } else if format == "avro" && table.connector() != "filesystem" {
            return Err(table.at.mistake("lakerace reads Avro from Kafka only with a registry; use 'avro-confluent'"));
        }
        Ok(())
    }

    fn add_kafka(&mut self, table: &FlinkTable, options: &mut Options, is_append_only: bool) -> Result<()> {
        let brokers = options.need("properties.bootstrap.servers")?;
        self.put_in_source(table, &["brokers"], brokers);
        let topic = match options.take("topic-pattern") {
            Some(pattern) => pattern.scalar(&format!("^({})$", pattern.text())),
            None => options.need("topic").map(|topics| topics.list_of(topics.text().split(';').map(str::trim)))?,
        };
        self.put_in_source(table, &["topic"], topic);
        let reset =
            options.choose("properties.auto.offset.reset", &[("earliest", "earliest"), ("latest", "latest")])?;
        let modes = [("earliest-offset", "earliest"), ("latest-offset", "latest"), ("timestamp", "")];
        let start = match options.choose("scan.startup.mode", &modes)?.or(reset).unwrap_or("earliest") {
            "" => {
                let millis = options.need("scan.startup.timestamp-millis")?;
                let time = DateTime::from_timestamp_millis(millis.parse()?)
                    .ok_or_else(|| millis.mistake("this is no time"))?;
                millis.scalar(&time.to_rfc3339())
            }
            named => table.at.scalar(named),
        };
        self.put_in_source(table, &["start"], start);
        if is_append_only {
            self.put_in_source(table, &["tombstones"], table.at.scalar("ignore"));
        }
        for key in ["security.protocol", "sasl.mechanism", "isolation.level"] {
            let value = options.take(&format!("properties.{key}"));
            value.into_iter().for_each(|value| self.put_in_source(table, &["properties", key], value));
        }
        if let Some(jaas) = options.take("properties.sasl.jaas.config") {
            let field =
                |name: &str| Some(jaas.scalar(jaas.text().split_once(&format!("{name}=\""))?.1.split_once('"')?.0));
            let misfit =
                || table.at.mistake("of 'properties.sasl.jaas.config', lakerace takes only a username and a password");
            let (user, password) = field("username").zip(field("password")).ok_or_else(misfit)?;
            self.put_in_source(table, &["properties", "sasl.username"], user);
            self.put_secret(&table.name, &["properties", "sasl.password"], password);
        }
        Ok(())
    }

    fn add_files(&mut self, table: &FlinkTable, options: &mut Options) -> Result<()> {
        if !table.partitioned_by.is_empty() {
            return Err(table
                .at
                .mistake("lakerace reads no columns from the names of folders; take PARTITIONED BY out"));
        }
        let path = options.need("path")?;
        self.put_in_source(table, &["path"], path);
        if self.root.at(&["sources", &table.name]).get("csv").is_some() {
            self.put_in_source(table, &["csv", "header"], table.at.scalar("false"));
        }
        if let Some(interval) = options.duration("source.monitor-interval", "ms")? {
            self.put_in_source(table, &["check_interval"], interval);
        }
        Ok(())
    }

    fn add_datagen(&mut self, table: &FlinkTable, options: &mut Options) -> Result<()> {
        let rate = options.take("rows-per-second").unwrap_or_else(|| table.at.scalar("10000"));
        self.put_in_source(table, &["rate"], rate);
        options.take("number-of-rows").into_iter().for_each(|rows| self.put_in_source(table, &["events"], rows));
        for (column, own) in table.physical_columns() {
            let key = |name: &str| format!("fields.{}.{name}", column.name);
            let mut field = column.at.map_of([("type", column.at.scalar(&own.to_string()))]);
            let bounds = match options.choose(&key("kind"), &[("random", false), ("sequence", true)])? {
                Some(true) => &["start", "end"][..],
                _ => &["min", "max", "length"],
            };
            for name in bounds.iter().chain(&["null-rate"]) {
                options.take(&key(name)).into_iter().for_each(|value| field.put(&[&name.replace('-', "_")], value));
            }
            options.duration(&key("max-past"), "ms")?.into_iter().for_each(|span| field.put(&["max_past"], span));
            self.put_in_source(table, &["fields", &column.name], field);
        }
        Ok(())
    }

    fn add_hudi(&mut self, table: &FlinkTable, options: &mut Options) -> Result<()> {
        let path = options.need("path")?;
        self.put_in_source(table, &["path"], path);
        if let Some(interval) = options.duration("read.streaming.check-interval", "s")? {
            self.put_in_source(table, &["check_interval"], interval);
        }
        if let Some(start) = options.take("read.start-commit").filter(|start| start.text() != "earliest") {
            // Flink takes the commit of that time too.
            let time = InstantTime::parse(start.text()).ok_or_else(|| start.mistake("this is no instant's time"))?;
            self.put_in_source(table, &["start"], start.scalar(&time.just_before().to_string()));
        }
        options.flag("read.streaming.enabled")?;
        options.only(&[
            ("hoodie.datasource.query.type", "snapshot"),
            ("changelog.enabled", "false"),
            ("cdc.enabled", "false"),
        ])?;
        let mut unknown = Options::new(&options.owner, &options.at);
        options.take("read.end-commit").into_iter().for_each(|end| unknown.set("read.end-commit".into(), end));
        unknown.finish(&[], self)
    }
}

/// The expression that gives a metadata column of a table its values.
pub fn metadata_expression(column: &FlinkColumn) -> Result<Option<String>> {
    let ColumnKind::Metadata(own, key) = &column.kind else { return Ok(None) };
    let field = match key.strip_prefix("value.").unwrap_or(key) {
        "timestamp" | "op_ts" | "source.timestamp" | "event-timestamp" => "time",
        "database_name" | "source.database" | "database" => "database",
        "schema_name" | "source.schema" => "schema",
        "table_name" | "source.table" | "table" => "table",
        "file.path" => "file",
        same @ ("topic" | "partition" | "offset") => same,
        _ => return Err(column.at.mistake(format!("lakerace lacks the metadata '{key}'"))),
    };
    Ok(Some(cast(&format!("_source.{field}"), own)))
}

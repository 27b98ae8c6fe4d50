//! Checks a `kafka` source.

use std::sync::Arc;

use serde::Deserialize;

use super::decode::Ordered;
use super::document::{YamlNode, YamlValue};
use super::messages::{MessageKeys, message_source};
use super::sources::{SourceContext, check_interval};
use super::units::Span;
use crate::base::error::Result;
use crate::format::csv::{CsvLayout, CsvOptions};
use crate::format::{Format, Routing};
use crate::hudi::time::PointInTime;
use crate::source::Network;
use crate::source::kafka::{Kafka, KafkaCluster, KafkaOptions, KafkaStart, Metadata, Registry, Topics};
use crate::source::{Messages, Source};

message_source!(KafkaSource {
    brokers: Vec<String>,
    /// A name, a list, a pattern with * and ?, or a regular expression that begins with ^.
    #[serde(rename = "topic")]
    #[schemars(with = "Vec<String>")]
    _topic: serde::de::IgnoredAny,
    /// earliest, latest, or a time such as 2026-01-31T12:00:00Z.
    start: Option<String>,
    #[schemars(with = "Option<RegistryEntry>")]
    schema_registry: Option<serde::de::IgnoredAny>,
    /// Settings of librdkafka, such as security.protocol.
    #[serde(default)]
    properties: Ordered<String>,
    /// Columns to add, each with the part of a message that it holds.
    #[serde(default)]
    metadata: Ordered<Metadata>,
    tombstones: Option<Tombstones>,
    /// Whether to go on when the brokers no longer have the next message.
    on_gap: Option<OnGap>,
    check_interval: Option<Span>,
});

#[derive(PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Tombstones {
    Delete,
    Ignore,
}

#[derive(PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OnGap {
    Fail,
    Skip,
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct RegistryKeys {
    url: String,
    user: Option<String>,
    password: Option<String>,
    ca: Option<String>,
}

#[derive(schemars::JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code)]
enum RegistryEntry {
    Url(String),
    Keys(RegistryKeys),
}

/// `None` if its tables cannot be known without connecting, and the context does not connect.
pub fn plan(context: &SourceContext) -> Result<Option<Arc<dyn Source>>> {
    let SourceContext { name, node, environment, .. } = *context;
    let (kafka, keys): (KafkaSource, MessageKeys) = (node.parse()?, node.parse()?);
    let mistake = |key: &str, what: &str| node.at(&[key]).mistake(what);
    match (keys.format, kafka.schema_registry.is_some()) {
        (Format::Parquet, _) => return Err(mistake("format", "Parquet is a format of files, not of messages")),
        (Format::Orc, _) => return Err(mistake("format", "ORC is a format of files, not of messages")),
        (format, false) if format.is_avro() => return Err(mistake("format", "Avro needs a `schema_registry`")),
        (format, true) if !format.is_avro() => {
            return Err(mistake("schema_registry", "`schema_registry` needs `format: avro` or `debezium-avro`"));
        }
        _ => {}
    }
    let declared = keys.declared(context, true)?;
    let is_taken = |name: &String| declared.schema.iter().flatten().any(|(column, _)| column == name);
    if let Some((name, _)) = kafka.metadata.0.iter().find(|(name, _)| is_taken(name)) {
        return Err(node.at(&["metadata", name]).mistake(format!("`schema` has a column `{name}` too")));
    }
    if node.get("csv").and_then(|csv| csv.get("header")).is_some() {
        return Err(node.at(&["csv", "header"]).mistake("a message is one record, in the order of `schema`"));
    }
    let csv = declared.schema.as_ref().filter(|_| keys.format == Format::Csv).map(|columns| {
        let options = CsvOptions { header: false, ..keys.csv.clone().unwrap_or_default() };
        CsvLayout::find(&[], true, &options, columns).map_err(|why| mistake("csv", &why))
    });
    let start = match kafka.start.as_deref().unwrap_or("earliest") {
        "earliest" => KafkaStart::Earliest,
        "latest" => KafkaStart::Latest,
        time if let Ok(PointInTime::Clock(time)) = time.parse() => KafkaStart::Time(time.timestamp_millis().max(0)),
        _ => return Err(mistake("start", "`start` is `earliest`, `latest` or a time such as 2026-01-31T12:00:00Z")),
    };
    let options = KafkaOptions {
        source_name: name.to_owned(),
        cluster: cluster(context, &kafka)?,
        registry: kafka.schema_registry.map(|_| registry(context, node.at(&["schema_registry"]))).transpose()?,
        csv: csv.transpose()?.flatten(),
        metadata: kafka.metadata.0,
        applies_tombstones: kafka.tombstones != Some(Tombstones::Ignore),
        skips_gaps: kafka.on_gap == Some(OnGap::Skip),
        check_interval: check_interval(kafka.check_interval, 2000),
        tally: environment.tally.clone(),
        start,
    };
    if !environment.connects && !matches!(declared.reading.routing, Routing::Fixed(_)) {
        return Ok(None);
    }
    let source = Kafka::new(options, context.metadata.clone())
        .and_then(|kafka| Messages::plan(kafka, declared, &context.metadata));
    Ok(Some(Arc::new(source.map_err(|error| error.in_source(name))?)))
}

/// Checks a source's `brokers`, `topic` and `properties`, without connecting.
pub fn cluster(context: &SourceContext, kafka: &KafkaSource) -> Result<KafkaCluster> {
    let (node, topic) = (context.node, context.node.at(&["topic"]));
    if kafka.brokers.is_empty() || kafka.brokers.iter().any(|broker| broker.is_empty() || broker.contains(['@', '\0']))
    {
        return Err(node.at(&["brokers"]).mistake("`brokers` lists addresses such as localhost:9092"));
    }
    // A regular expression may hold commas.
    let written: Vec<String> = if topic.text().starts_with('^') { vec![topic.text().into()] } else { topic.parse()? };
    let topics = Topics::new(&written).map_err(|why| topic.mistake(why))?;
    let group = format!("lakerace.{}.{}", context.pipeline, context.name);
    let mut cluster = KafkaCluster::new(&kafka.brokers.join(","), &group, topics, context.environment.stop.clone());
    for (key, value) in &kafka.properties.0 {
        let is_file = key.starts_with("ssl.") && key.ends_with(".location") && value != "probe";
        let value = if is_file { context.base.join(value).display().to_string() } else { value.clone() };
        cluster.set(key, &value).map_err(|why| node.at(&["properties", key]).mistake(why))?;
    }
    Ok(cluster)
}

fn registry(context: &SourceContext, node: &YamlNode) -> Result<Registry> {
    let keys = match node.value {
        YamlValue::Map(_) => node.parse()?,
        _ => RegistryKeys { url: node.parse()?, ..RegistryKeys::default() },
    };
    if keys.user.is_some() != keys.password.is_some() {
        return Err(node.mistake("`user` and `password` go together"));
    }
    let ca = keys.ca.map(|ca| context.base.join(ca));
    let network = Network::new(context.environment.stop.clone());
    Registry::new(&keys.url, keys.user.zip(keys.password), ca.as_deref(), network).map_err(|why| node.mistake(why))
}

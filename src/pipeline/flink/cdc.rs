//! Translates a pipeline file of Flink CDC: its `source`, `sink` and `pipeline`.

use super::cdc_rules::{Rules, Target, table_patterns};
use super::options::Options;
use super::{Translation, databases, hudi};
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::source::is_wild;

/// The source of all tables that need none of their own.
const SOURCE: &str = "db";
/// The entry for the tables that no rule concerns.
const EVERY_TABLE: &str = "{schema}_{table}";
const PIPELINE_TUNING: [&str; 7] =
    ["name", "parallelism", "execution.*", "schema.operator.*", "schema-operator.*", "operator.*", "flink-conf"];

/// Adds the pipeline that this file comes to.
pub fn translate(file: &YamlNode, mut translation: Translation) -> Result<Translation> {
    let mut sections = Options::of_map("the file", file);
    let (source, sink) = (sections.need("source")?, sections.need("sink")?);
    let (routes, transforms) = (sections.take("route"), sections.take("transform"));
    let mut pipeline = Options::of_map("the pipeline", &sections.take("pipeline").unwrap_or_else(|| file.map_of([])));
    sections.finish(&[], &mut translation)?;

    let (warehouse, usual) = sink_entry(&sink, &mut translation)?;
    translation.root.put(&["warehouse"], warehouse.clone());
    let mut source = Options::of_map("the source", &source);
    let Some(kind) = source.choose("type", &[("mysql", "mysql"), ("postgres", "postgres")])? else {
        return source.need("type").map(|_| translation);
    };
    let tables = source.need("tables")?;
    let included = table_patterns(&tables)?;
    let excluded = source.take("tables.exclude").map(|names| table_patterns(&names)).transpose()?.unwrap_or_default();
    // Postgres's tables begin with their database.
    let database = tables.text().split('.').next().filter(|_| kind == "postgres").unwrap_or_default().trim();
    let behaviours = [("evolve", "evolve"), ("try_evolve", "evolve"), ("lenient", "evolve"), ("exception", "fail")];
    let schema_changes = pipeline.choose("schema.change.behavior", &behaviours)?;
    pipeline.only(&[("local-time-zone", "UTC")])?;
    pipeline.finish(&PIPELINE_TUNING, &mut translation)?;

    let add_source = |translation: &mut Translation, name: &str, included: &[String], excluded: &[String]| {
        let mut options = source.clone();
        if let Some(slot) = options.take("slot.name") {
            options.set("slot.name".into(), slot.scalar(&format!("{}{}", slot.text(), &name[SOURCE.len()..])));
        }
        databases::add_server(translation, (name, kind), database, &mut options)?;
        translation.root.put(&["sources", name, "tables"], tables.list_of(included));
        if !excluded.is_empty() {
            translation.root.put(&["sources", name, "exclude"], tables.list_of(excluded));
        }
        schema_changes
            .into_iter()
            .for_each(|choice| translation.root.put(&["sources", name, "schema_changes"], tables.scalar(choice)));
        options.finish(&[&databases::TUNING[..], &["name"]].concat(), translation)
    };
    let add_table = |translation: &mut Translation, name: &str, from: YamlNode, folder: &str, own: &YamlNode| {
        let path = warehouse.scalar(&format!("{}/{folder}", warehouse.text().trim_end_matches('/')));
        let mut entry = from.map_of([("from", from.clone()), ("path", path)]);
        entry.merge(usual.clone());
        entry.merge(own.clone());
        translation.root.put(&["tables", name], entry);
    };

    let targets = Rules::parse(routes.as_ref(), transforms.as_ref(), &mut translation)?.targets(&included)?;
    let mut apart = Vec::<String>::new();
    for Target { sources, folder, entry, at } in &targets {
        let name = folder.replace('/', "_");
        let takes_all = |own: &String| targets.iter().filter(|other| other.sources.contains(own)).count() == 1;
        if let [only] = &sources[..]
            && !is_wild(only)
            && takes_all(only)
        {
            // Under this name, it takes the place of the entry for every table.
            let (schema, table) = only.split_once('.').unwrap_or_default();
            let folder = folder.replace("{schema}", schema).replace("{table}", table);
            add_table(
                &mut translation,
                &only.replace('.', "_"),
                at.scalar(&format!("{SOURCE}.{only}")),
                &folder,
                entry,
            );
            continue;
        }
        let source = format!("{SOURCE}_{:08x}", crc32fast::hash(format!("{sources:?}").as_bytes()));
        let is_routed = |other: &&Target| !other.folder.contains("{schema}") && folder.contains("{schema}");
        let routed = targets.iter().filter(is_routed).flat_map(|other| other.sources.clone());
        add_source(&mut translation, &source, sources, &excluded.iter().cloned().chain(routed).collect::<Vec<_>>())?;
        let from = match name.contains('{') {
            true => at.scalar(&source),
            false => at.list_of(sources.iter().map(|table| format!("{source}.{table}"))),
        };
        // An entry of this name would stand for the tables of every source.
        let name = if name == EVERY_TABLE { format!("{source}_{name}") } else { name };
        add_table(&mut translation, &name, from, folder, entry);
        apart.extend(sources.iter().cloned());
    }
    let rest: Vec<_> = included.into_iter().filter(|pattern| !apart.contains(pattern)).collect();
    if !rest.is_empty() {
        add_source(&mut translation, SOURCE, &rest, &[excluded, apart].concat())?;
        add_table(&mut translation, EVERY_TABLE, tables.scalar(SOURCE), "{schema}/{table}", &tables.map_of([]));
    }
    Ok(translation)
}

/// The folder of the tables, and the keys that all of them get.
fn sink_entry(sink: &YamlNode, translation: &mut Translation) -> Result<(YamlNode, YamlNode)> {
    let mut options = Options::of_map("the sink", sink);
    let kind = options.need("type")?;
    if !kind.text().eq_ignore_ascii_case("hudi") {
        return Err(kind.mistake(format!(
            "lakerace writes only Hudi tables, and the sink's type is {}; write `type: hudi` and a `path`",
            kind.text()
        )));
    }
    for (key, value) in options.take_prefixed("table.properties.") {
        options.set(key, value);
    }
    let (path, mut entry) = (options.need("path")?, sink.map_of([]));
    options
        .take_any(&["ordering.fields", "precombine.field"])
        .into_iter()
        .for_each(|column| entry.put(&["ordering"], column));
    options.only(&[("hive_sync.enable", "false"), ("hive_sync.enabled", "false")])?;
    hudi::add_layout(&mut entry, &mut options, "merge_on_read")?;
    options.finish(&[&hudi::TUNING[..], &["name", "schema.operator.uid"]].concat(), translation)?;
    Ok((path, entry))
}

//! Gives each source that a query names a table, since a stage reads only tables.

use super::document::YamlNode;
use super::from::names;
use super::planner::{is_pattern, matches};
use crate::base::error::Result;
use crate::source::matches_name;
use crate::sql::Query;

/// The formats whose records are rows, and no changes.
const PLAIN_FORMATS: [&str; 5] = ["json", "csv", "avro", "parquet", "orc"];

/// Adds an entry under `tables` for each source, or table of a source, that a query names and that has none.
pub fn add_entries(root: &mut YamlNode) -> Result<()> {
    let entries = root.get("tables").into_iter().flat_map(YamlNode::entries);
    let queries: Vec<_> = entries.filter_map(|(_, entry)| entry.get("sql").cloned()).collect();
    for sql in queries {
        // A mistake in it is reported when its stage is planned.
        let Ok(query) = Query::parse(sql.text(), true) else { continue };
        for table in &query.tables {
            if let Some(entry) = entry_for(root, &sql, table, query.dotted.get(table))? {
                root.put(&["tables", table], entry);
            }
        }
    }
    Ok(())
}

/// `None` if the pipeline has that table, or no source of that name. `dotted` is its spelling with dots, if it has one.
fn entry_for(root: &YamlNode, sql: &YamlNode, table: &str, dotted: Option<&String>) -> Result<Option<YamlNode>> {
    let from = dotted.map_or(table, String::as_str);
    let name = from.split('.').next().unwrap_or(from);
    let source = root.get("sources").and_then(|sources| sources.get(name));
    let mut entries = root.get("tables").into_iter().flat_map(YamlNode::entries);
    let is_known = |(entry, _): &(&str, _)| {
        entry.eq_ignore_ascii_case(table) || (dotted.is_none() && is_pattern(entry) && matches(entry, table))
    };
    let source = match (entries.find(is_known), source) {
        (_, None) if dotted.is_some() => {
            return Err(sql.mistake(format!("`{from}` is no table of the pipeline, and there is no source `{name}`")));
        }
        (Some((entry, known)), _) if dotted.is_some() && known.get("from").is_none_or(|own| own.text() != from) => {
            return Err(sql.mistake(format!("`{from}` needs a table named {entry}, and that is another; rename it")));
        }
        (None, Some(source)) if dotted.is_some() || source.at(&["type"]).text() != "hudi" => source,
        _ => return Ok(None),
    };
    if let Some(masking) = masking_entry(root, from) {
        let why = format!("`{from}` would be stored with all its columns, and {masking} leaves out or masks some");
        return Err(sql.mistake(format!("{why}; read that table, or add one with the columns that the query needs")));
    }
    let has_plain_records = PLAIN_FORMATS.contains(&source.at(&["format"]).text()) || source.get("fields").is_some();
    let operation = has_plain_records.then(|| ("operation", sql.scalar("insert")));
    Ok(Some(sql.map_of([("from", sql.scalar(from))].into_iter().chain(operation))))
}

/// An entry that may read the same records, and decides on their columns.
fn masking_entry<'a>(root: &'a YamlNode, from: &str) -> Option<&'a str> {
    let last = |name: &str| name.rsplit('.').next().unwrap_or_default().to_owned();
    let reads_same = |item: &&YamlNode| match (item.at(&["from"]).text().split_once('.'), from.split_once('.')) {
        (Some((source, pattern)), Some((own, table))) => source == own && matches_name(&last(pattern), &last(table)),
        _ => item.at(&["from"]).text().split('.').next() == from.split('.').next(),
    };
    let decides = |node: &YamlNode| node.get("select").or(node.get("columns")).is_some();
    let masks =
        |entry: &YamlNode| names(entry).into_iter().filter(reads_same).any(|item| decides(entry) || decides(item));
    root.get("tables")?.entries().find(|(_, entry)| masks(entry)).map(|(name, _)| name)
}

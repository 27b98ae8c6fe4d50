//! Finds the table of a Debezium tombstone, which has only a key and a topic.

use super::event::debezium::unwrap;
use super::event::{key_names, pick};
use super::found::FoundTable;
use super::json::unescaped;
use super::message::Format;

/// The one of the `known` tables whose row the tombstone deletes. `None` if that table has shown no row.
pub fn table_of<'a>(known: &'a [FoundTable], topic: &str, key: &[u8]) -> Result<Option<&'a FoundTable>, String> {
    let mut candidates: Vec<_> = known.iter().filter(|table| table.topics.contains(topic)).collect();
    let is_topic_known = !candidates.is_empty();
    // A table whose topics were not recorded may be in any.
    candidates.extend(known.iter().filter(|table| table.topics.is_empty() && !is_topic_known));

    let (schema, payload) = unwrap(key, &[]).unwrap_or((&[], key));
    let identifier = member(payload, "__dbz__physicalTableIdentifier").filter(|name| name.contains('.'));
    let schema_name = member(schema, "name").and_then(|name| name.strip_suffix(".Key").map(str::to_owned));
    for name in [identifier.as_deref(), schema_name.as_deref(), Some(topic)].into_iter().flatten() {
        let named: Vec<_> = candidates.iter().filter(|table| is_default_topic(name, table)).collect();
        match named[..] {
            [table] => return Ok(Some(table)),
            [] if identifier.is_some() => return Ok(None),
            _ => {}
        }
    }

    let names: Vec<_> = key_names(&[], key, Format::DebeziumJson).into_iter().map(unescaped).collect();
    candidates
        .retain(|table| table.key.iter().all(|column| names.iter().any(|name| table.first_spelling(name) == column)));
    candidates.retain(|table| is_topic_known || !table.key.is_empty());
    match candidates[..] {
        [] => Ok(None),
        [table] if is_topic_known => Ok(Some(table)),
        _ => Err(format!(
            "compaction has removed the delete before this tombstone, and its key does not tell its table, which may \
             be {}; delete the row with `lakerace delete`, and run once with `tombstones: ignore`",
            candidates.iter().take(5).map(|table| table.full_name()).collect::<Vec<_>>().join(" or ")
        )),
    }
}

fn member(object: &[u8], name: &str) -> Option<String> {
    let [value] = pick(object, [name]).ok()?;
    value.map(unescaped)
}

/// Whether `name` is `prefix.schema.table`.
fn is_default_topic(name: &str, table: &FoundTable) -> bool {
    let schema = table.schema.as_ref().map_or(String::new(), |schema| format!(".{schema}"));
    name.ends_with(&format!("{schema}.{}", table.name))
}

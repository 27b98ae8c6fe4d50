//! Reads the `from` of each entry under `tables`, and finds the sources that it ties together.

use super::document::{YamlNode, YamlValue};
use super::file::{self, Index, InputItem};
use super::tables::TableEntry;
use crate::base::error::Result;
use crate::source::{SourceTable, is_wild};
use crate::write::{MergeMode, Operation};

/// An entry as it applies to one name in its `from`.
pub struct FromItem {
    /// Its entry's key under `tables`.
    pub entry: String,
    /// The entry, with the item's own keys laid over it.
    pub node: YamlNode,
    pub table: file::Table,
    /// Where the name is written.
    pub at: YamlNode,
    pub source: String,
    /// The name or the pattern after the source's, if there is one.
    pub wanted: Option<String>,
    /// Its entry has a list or a pattern.
    pub is_one_of_several: bool,
    /// With `merge: partial`, its `ordering` is the table's, which each input has a column for.
    pub shares_ordering: bool,
}

impl FromItem {
    /// Whether it takes this table of its source.
    pub fn takes(&self, table: &SourceTable) -> bool {
        self.wanted.as_ref().is_none_or(|name| table.is_named(name))
    }
}

/// The nodes that name an entry's inputs.
pub fn names(entry: &YamlNode) -> Vec<&YamlNode> {
    match entry.get("from") {
        Some(YamlNode { value: YamlValue::List(items), .. }) => items.iter().collect(),
        Some(YamlNode { value: YamlValue::Null, .. }) | None => Vec::new(),
        Some(only) => vec![only],
    }
}

fn split(name: &str) -> (&str, Option<&str>) {
    name.split_once('.').map_or((name, None), |(source, table)| (source, Some(table)))
}

/// The sources that an entry reads.
pub fn sources_of(entry: &YamlNode) -> impl Iterator<Item = &str> {
    names(entry).into_iter().map(|item| split(item.at(&["from"]).text()).0)
}

/// One for each name in the `from` of an entry.
pub fn items(name: &str, table: &file::Table, node: &YamlNode) -> Result<Vec<FromItem>> {
    if node.get("refresh").is_some() {
        return Err(node.at(&["refresh"]).mistake("`refresh` goes with `sql`; a source's table is always current"));
    } else if node.get("on_error").is_some() {
        return Err(node.at(&["on_error"]).mistake("here `on_error` goes only with `sql`; set it in the source"));
    }
    let is_list = matches!(node.at(&["from"]).value, YamlValue::List(_));
    let mut items = Vec::new();
    for written in names(node) {
        let (mut node, mut table) = (node.clone(), table.clone());
        let mut shares_ordering = table.merge == MergeMode::Partial && table.ordering.is_some();
        let from = if is_list && matches!(written.value, YamlValue::Map(_)) {
            let own: InputItem = written.parse()?;
            if own.ordering.is_some() && table.merge != MergeMode::Partial {
                let why = "an input has its own `ordering` only with `merge: partial`; give it to the table";
                return Err(written.at(&["ordering"]).mistake(why));
            }
            shares_ordering &= own.ordering.is_none();
            node.merge(written.clone());
            table = node.parse()?;
            own.from
        } else {
            written.parse()?
        };
        let (source, wanted) = split(&from);
        items.push(FromItem {
            entry: name.to_owned(),
            at: written.at(&["from"]).clone(),
            source: source.to_owned(),
            wanted: wanted.map(str::to_owned),
            is_one_of_several: is_list || wanted.is_some_and(is_wild),
            shares_ordering,
            node,
            table,
        });
    }
    let first = items.first();
    let first =
        first.ok_or_else(|| node.mistake(format!("the table {name} needs `from`, naming a source, or `sql`")))?;
    check_merging(&TableEntry { node, table }, first.is_one_of_several)?;
    Ok(items)
}

/// Fails for the keys that do not go with several inputs, or with `merge`.
fn check_merging(entry: &TableEntry, has_several: bool) -> Result<()> {
    let table = entry.table;
    if has_several && matches!(table.index, Index::Buckets(_)) {
        let why = "a table with several inputs must know which of them has each key, and buckets do not";
        return entry.refuse("index", format!("{why}; leave `index` out"));
    }
    if table.merge != MergeMode::Partial {
        return Ok(());
    }
    let why = if !has_several {
        "it joins several inputs; write them as a list in `from`".to_owned()
    } else if table.operation.is_some_and(|operation| operation != Operation::Upsert) {
        "it updates the row of a key; leave `operation` out".to_owned()
    } else if let Some(key) = entry.keeping_key() {
        format!("a delete clears its input's columns; leave `{key}` out, or give each input a table with it")
    } else {
        return Ok(());
    };
    entry.refuse("merge", format!("`merge: partial` cannot be used here: {why}"))
}

/// The sources in groups, each with those that share a table, in the order in which they are written.
pub fn tied_sources(sources: &[&str], items: &[FromItem]) -> Vec<Vec<String>> {
    let mut groups: Vec<usize> = (0..sources.len()).collect();
    let place = |item: &FromItem| sources.iter().position(|source| *source == item.source);
    for pair in items.windows(2).filter(|pair| pair[0].entry == pair[1].entry) {
        let Some((one, other)) = place(&pair[0]).zip(place(&pair[1])) else { continue };
        let (kept, joined) = (groups[one].min(groups[other]), groups[one].max(groups[other]));
        for group in groups.iter_mut().filter(|group| **group == joined) {
            *group = kept;
        }
    }
    let members = |group: usize| -> Vec<String> {
        sources.iter().zip(&groups).filter(|(_, own)| **own == group).map(|(name, _)| (*name).to_owned()).collect()
    };
    (0..sources.len()).map(members).filter(|names| !names.is_empty()).collect()
}

//! The `route` and `transform` rules of a Flink CDC pipeline file.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::Translation;
use super::databases::patterns_of;
use super::options::{Options, names_in};
use super::query::{mentions, name_of, respell, split_alias};
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::source::matches_name;
use crate::sql::tokens::{Tokens, fill, split_at_commas, tokenize};

/// The folder of a table that no route concerns.
const OWN_FOLDER: &str = "{schema}/{table}";
const METADATA: [(&str, &str); 3] = [
    ("__namespace_name__", "_source.database"),
    ("__schema_name__", "_source.schema"),
    ("__table_name__", "_source.table"),
];

/// Where some tables of the database go, and how.
pub struct Target {
    /// As `schema.table`, with `*` and `?`.
    pub sources: Vec<String>,
    /// Within the sink's path. With `{table}`, each has its own.
    pub folder: String,
    /// The keys that a transform gives its entry.
    pub entry: YamlNode,
    pub at: YamlNode,
}

/// Each with the tables that it is for.
pub struct Rules {
    /// With the folder.
    routes: Vec<(YamlNode, String)>,
    /// With the keys of the entry.
    transforms: Vec<(YamlNode, YamlNode)>,
}

/// The tables in a list of Flink CDC's expressions, in which a dot divides the names and `\.` is any character.
pub fn table_patterns(written: &YamlNode) -> Result<Vec<String>> {
    let mut patterns = Vec::new();
    for expression in names_in(written) {
        let expression = expression.replace(r"\\.", "\0").replace(r"\.", "\0").replace(".*", ".\0*");
        let parts: Vec<_> = expression.split('.').map(|part| part.replace('\0', ".")).collect();
        let ([_, schema, table] | [schema, table]) = &parts[..] else {
            return Err(written.mistake(r"write a table as database.table, and `\.*` for any characters in a name"));
        };
        for schema in patterns_of(schema, written)? {
            patterns.extend(patterns_of(table, written)?.iter().map(|table| format!("{schema}.{table}")));
        }
    }
    Ok(patterns)
}

/// The tables that both lists have. Of two patterns, one is taken to have all of the other's, or none.
fn shared(rule: &[String], included: &[String]) -> Vec<String> {
    let mut shared = Vec::new();
    for (one, other) in rule.iter().flat_map(|one| included.iter().map(move |other| (one, other))) {
        let narrower = [(one, other), (other, one)].into_iter().find(|(wide, narrow)| matches_name(wide, narrow));
        shared.extend(narrower.map(|(_, narrow)| narrow.clone()).filter(|narrow| !shared.contains(narrow)));
    }
    shared
}

impl Rules {
    /// Checks the lists under `route` and `transform`.
    pub fn parse(
        routes: Option<&YamlNode>,
        transforms: Option<&YamlNode>,
        translation: &mut Translation,
    ) -> Result<Self> {
        let mut rules = Self { routes: Vec::new(), transforms: Vec::new() };
        for route in routes.into_iter().flat_map(YamlNode::items) {
            let mut options = Options::of_map("a route", route);
            let (tables, sink) = (options.need("source-table")?, options.need("sink-table")?);
            let mut folder = sink.text().replace('.', "/");
            if let Some(symbol) = options.take("replace-symbol").filter(|symbol| !symbol.text().is_empty()) {
                folder = folder.replace(symbol.text(), "{table}");
            }
            if !folder.replace("{table}", "").chars().all(|c| c.is_alphanumeric() || "_-/".contains(c))
                || sink.text().contains('/')
            {
                return Err(sink.mistake("write `sink-table` as database.table, in letters, digits, `_` and `-`"));
            }
            options.take("description");
            options.finish(&[], translation)?;
            rules.routes.push((tables, folder));
        }
        for transform in transforms.into_iter().flat_map(YamlNode::items) {
            let mut options = Options::of_map("a transform", transform);
            rules.transforms.push((options.need("source-table")?, transformed(&mut options)?));
            options.take("description");
            options.finish(&["table-options"], translation)?;
        }
        Ok(rules)
    }

    /// For those of the `included` tables that a rule concerns.
    pub fn targets(&self, included: &[String]) -> Result<Vec<Target>> {
        let mut transforms = Vec::<Target>::new();
        for (at, entry) in &self.transforms {
            let sources = shared(&table_patterns(at)?, included);
            if transforms.iter().any(|earlier| !shared(&earlier.sources, &sources).is_empty()) {
                return Err(at.mistake(
                    "an earlier transform has one of these tables, and a table takes one; join them with CASE",
                ));
            }
            transforms.push(Target { sources, folder: OWN_FOLDER.into(), entry: entry.clone(), at: at.clone() });
        }
        let mut targets = Vec::<Target>::new();
        for (at, folder) in &self.routes {
            let sources = shared(&table_patterns(at)?, included);
            let transform = transforms.iter().find(|own| !shared(&own.sources, &sources).is_empty());
            let entry = transform.map_or_else(|| at.map_of([]), |own| own.entry.clone());
            let is_alike = |other: &Target| other.entry.content() == entry.content();
            let earlier = targets.iter_mut().find(|earlier| earlier.folder == *folder);
            if transform.is_some_and(|own| shared(&own.sources, &sources) != sources)
                || earlier.as_deref().is_some_and(|own| !is_alike(own))
            {
                return Err(at.mistake("the tables of one `sink-table` must all have the same transform"));
            }
            match earlier {
                Some(earlier) => earlier.sources.extend(sources),
                None => targets.push(Target { sources, folder: folder.clone(), entry, at: at.clone() }),
            }
        }
        let is_routed =
            |table: &String| targets.iter().flat_map(|own| &own.sources).any(|own| matches_name(own, table));
        for transform in &mut transforms {
            transform.sources.retain(|table| !is_routed(table));
        }
        Ok(targets.into_iter().chain(transforms).flat_map(Target::for_each_table).collect())
    }
}

impl Target {
    /// One for each name or pattern, unless they all go to one table.
    fn for_each_table(self) -> Vec<Self> {
        let count = if self.folder.contains("{table}") { 1 } else { self.sources.len().max(1) };
        let part = |sources: &[String]| Self {
            sources: sources.to_vec(),
            folder: self.folder.clone(),
            entry: self.entry.clone(),
            at: self.at.clone(),
        };
        self.sources.chunks(count).map(part).collect()
    }
}

fn tokens_of(node: &YamlNode) -> Result<Tokens> {
    let text = node.text().trim_start().strip_prefix('\\').unwrap_or(node.text());
    let mut tokens = Tokens::new();
    for token in tokenize(text).map_err(|error| node.mistake(error))? {
        match METADATA.iter().find(|(name, _)| name_of(&token) == Some(name)) {
            Some((_, ours)) => tokens.extend(fill(ours, &[])?),
            None => tokens.push(token),
        }
    }
    match mentions(&tokens, "__data_event_type__") {
        true => Err(node.mistake(
            "lakerace lacks __data_event_type__; in a pipeline of ours, `_source.op` tells the kind of a change",
        )),
        false => Ok(tokens),
    }
}

/// The keys of an entry that do what a transform does.
fn transformed(options: &mut Options) -> Result<YamlNode> {
    let mut entry = options.at.map_of([]);
    let spelled = |node: &YamlNode, tokens: &[TokenWithSpan]| -> Result<YamlNode> {
        Ok(node.scalar(&respell(tokens).map_err(|error| node.mistake(error))?))
    };
    if let Some(projection) = options.take("projection") {
        let (tokens, mut selected, mut has_all) = (tokens_of(&projection)?, Vec::new(), false);
        for item in split_at_commas(&tokens) {
            match split_alias(item) {
                ([only], None) if only.token == Token::Mul => has_all = true,
                ([only], None) if let Some(name) = name_of(only) => selected.push(name),
                (expression, Some(alias)) => entry.put(&["columns", alias], spelled(&projection, expression)?),
                _ => {
                    return Err(projection.mistake("each expression of a projection needs a name; give it one with AS"));
                }
            }
        }
        if !has_all {
            entry.put(&["select"], projection.list_of(selected));
        }
    }
    if let Some(filter) = options.take("filter") {
        entry.put(&["where"], spelled(&filter, &tokens_of(&filter)?)?);
    }
    for (theirs, ours) in [("primary-keys", "key"), ("partition-keys", "partition_by")] {
        options.take(theirs).into_iter().for_each(|names| entry.put(&[ours], names.list_of(names_in(&names))));
    }
    if options.choose("converter-after-transform", &[("SOFT_DELETE", ())])?.is_some() {
        entry.put(&["deletes"], options.at.scalar("mark"));
    }
    Ok(entry)
}

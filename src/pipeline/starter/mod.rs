//! A starter pipeline for a sample: its source is written first, and then asked for its tables.

mod keys;
mod tables;
pub(super) mod yaml;

use std::path::Path;

use self::yaml::Lines;
use super::document::YamlNode;
use super::sources::{self, SourceContext};
use super::{Environment, Plan, SourceInput, kafka};
use crate::base::error::{Error, Result};
use crate::format::guess::{Guess, Guessed, table_names};
use crate::format::types::Type;
use crate::format::{DateOrder, DecimalMark, Format};
use crate::hudi::table::Table;
use crate::source::{self, SourceMetadata, SourceTable};
use crate::storage::{Stores, is_url};

const WAREHOUSE: &str = "lake";

/// What `lakerace init` is given: a sample's path or URL, and how to read it.
pub struct StarterRequest<'a> {
    pub sample: &'a str,
    /// The folder of the file to be written.
    pub base: &'a Path,
    /// Each as `key=value`.
    pub properties: &'a [String],
    pub schema_registry: Option<String>,
    /// Whether CSV begins with a header. `None` leaves that to a guess.
    pub has_header: Option<bool>,
}

/// The text of a new pipeline file, and the plan that it comes to.
pub struct Starter {
    pub text: String,
    /// Those that stand for secrets in the text.
    pub variables: Vec<String>,
    pub plan: Plan,
}

/// A pipeline up to the end of its one source.
#[derive(Clone)]
struct Draft<'a> {
    base: &'a Path,
    /// Of the pipeline, of its source, and of a table that the source does not name.
    name: String,
    /// Set for files.
    path: Option<String>,
    lines: Lines,
}

impl Starter {
    /// Reads the sample, drafts a pipeline for it, and checks that by planning it. It writes no file.
    pub fn new(request: &StarterRequest) -> Result<Self> {
        let StarterRequest { sample, base, .. } = *request;
        let scheme = sample.split_once("://").map_or("", |(scheme, _)| scheme);
        if scheme != "kafka" && (!request.properties.is_empty() || request.schema_registry.is_some()) {
            return Err(Error::Usage("--property and --schema-registry are for kafka://BROKERS/TOPIC".into()));
        }
        let (mut draft, guess) = match scheme {
            "postgres" | "postgresql" => (Draft::of_database(base, "postgres", sample), None),
            "mysql" | "mariadb" => (Draft::of_database(base, "mysql", sample), None),
            "kafka" => Draft::of_topic(request).map(|(draft, guess)| (draft, Some(guess)))?,
            _ => Draft::of_path(request)?,
        };
        if request.has_header.is_some() && guess.as_ref().is_none_or(|guess| guess.format != Format::Csv) {
            return Err(Error::Usage("--header is for CSV files".into()));
        }
        let guess = guess.map(|guess| draft.add_format(guess)).transpose()?;
        let found = draft.tables()?;
        let keys = match &guess {
            Some(guess) => keys::guess(&draft, &found, guess)?,
            None => vec![None; found.len()],
        };
        tables::add(&mut draft.lines, &draft.name, &found, &keys, guess.as_ref());
        let plan = super::plan(draft.document()?, base, &draft.name, false, &connected())?;
        Ok(Self { text: draft.lines.shown, variables: draft.lines.variables, plan })
    }
}

fn connected() -> Environment {
    Environment { connects: true, ..Environment::default() }
}

fn has_password(url: &str) -> bool {
    let is_secret = |url: url::Url| url.password().is_some() || url.query().is_some_and(|all| all.contains("password"));
    url::Url::parse(url).map_or(true, is_secret)
}

/// The last part of a path or a topic that has letters, as SQL takes it without quotes.
fn name_of<'a>(mut parts: impl Iterator<Item = &'a str>) -> String {
    let words = |part: &str| {
        let all = part.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| word.starts_with(char::is_alphabetic));
        Some(all.collect::<Vec<_>>().join("_").to_lowercase()).filter(|name| !name.is_empty())
    };
    parts.find_map(words).unwrap_or_else(|| "data".into())
}

impl<'a> Draft<'a> {
    fn new(base: &'a Path, name: String, kind: &str) -> Self {
        let mut lines = Lines::default();
        lines.entry(0, "name", &name, None);
        lines.add(0, format!("warehouse: {WAREHOUSE}\n"));
        lines.add(0, "publish: # Lets DuckDB, Trino, polars and others read the tables.");
        lines.add(1, "- format: iceberg\n");
        lines.add(0, "sources:");
        lines.add(1, format!("{}:", yaml::key(&name)));
        lines.entry(2, "type", kind, None);
        Self { base, name, path: None, lines }
    }

    fn of_database(base: &'a Path, kind: &str, url: &str) -> Self {
        let path = url::Url::parse(url).map(|url| url.path().to_owned()).unwrap_or_default();
        let mut draft = Self::new(base, name_of([&*path, "db"].into_iter()), kind);
        draft.lines.entry(2, "url", url, has_password(url).then_some("DATABASE_URL"));
        draft
    }

    fn of_topic(request: &StarterRequest<'a>) -> Result<(Self, Guess)> {
        let address = request.sample.strip_prefix("kafka://").and_then(|rest| rest.split_once('/'));
        let (brokers, topic) =
            address.filter(|(brokers, topic)| !brokers.contains('@') && !topic.is_empty()).ok_or_else(|| {
                Error::Usage("name a topic as kafka://localhost:9092/clicks, and give a login with --property".into())
            })?;
        let mut draft = Self::new(request.base, name_of(std::iter::once(topic)), "kafka");
        draft.lines.entry(2, "brokers", brokers, None);
        draft.lines.entry(2, "topic", topic, None);
        if let Some(url) = &request.schema_registry {
            draft.lines.entry(2, "schema_registry", url, has_password(url).then_some("SCHEMA_REGISTRY_URL"));
        }
        if !request.properties.is_empty() {
            draft.lines.add(2, "properties:");
        }
        for property in request.properties {
            let (key, value) = property.split_once('=').ok_or_else(|| {
                Error::Usage("--property takes KEY=VALUE, as in --property security.protocol=sasl_ssl".into())
            })?;
            let is_secret = ["password", "secret", "key.pem", "config"].iter().any(|word| key.contains(word));
            let variable = is_secret.then(|| format!("KAFKA_{}", name_of(std::iter::once(key)).to_uppercase()));
            draft.lines.entry(3, key, value, variable.as_deref());
        }
        let guess = draft
            .at_context(true, |context| source::kafka::sample(&kafka::cluster(context, &context.node.parse()?)?))?;
        if guess.format.is_avro() && request.schema_registry.is_none() {
            return Err(Error::Usage("the topic has Avro messages; name their registry with --schema-registry".into()));
        }
        Ok((draft, guess))
    }

    /// A Hudi table needs no guess.
    fn of_path(request: &StarterRequest<'a>) -> Result<(Self, Option<Guess>)> {
        let StarterRequest { sample, base, has_header, .. } = *request;
        let path = match Path::new(sample).strip_prefix(base) {
            _ if is_url(sample) => sample.to_owned(),
            Ok(within) => {
                Path::new(if within.as_os_str().is_empty() { "." } else { "" }).join(within).display().to_string()
            }
            Err(_) => std::path::absolute(sample).map_err(|e| Error::storage("read", sample, e))?.display().to_string(),
        };
        let name = name_of(sample.rsplit('/').map(|part| part.split('.').next().unwrap_or_default()));
        let is_table = Table::open_if_exists(&Stores::default().at(base, &path)?).is_ok_and(|table| table.is_some());
        let files = (!is_table).then(|| path.trim_start_matches("file://").to_owned());
        let guess = files.as_deref().map(|files| source::files::sample(base, files, has_header)).transpose()?;
        let mut draft = if is_table { Self::new(base, name + "_copy", "hudi") } else { Self::new(base, name, "files") };
        draft.lines.entry(2, "path", &path, None);
        draft.path = files;
        Ok((draft, guess))
    }

    /// Only its columns show that Avro holds Debezium's events.
    fn add_format(&mut self, mut guess: Guess) -> Result<Guess> {
        if guess.format == Format::Avro {
            let mut plain = self.clone();
            plain.lines.entry(2, "format", guess.format.name(), None);
            let has = |table: &SourceTable, name| table.columns.iter().any(|(column, _)| column == name);
            if plain.tables()?.iter().any(|table| ["before", "after", "op"].into_iter().all(|name| has(table, name))) {
                guess.format = Format::DebeziumAvro;
            }
        }
        self.lines.entry(2, "format", guess.format.name(), None);
        if let Some(delimiter) = guess.headless_delimiter {
            self.lines.add(2, format!("csv: {{header: false, delimiter: {}}}", yaml::value(&delimiter.to_string())));
        }
        if let Some(schema) = &guess.schema {
            self.add_schema(schema);
        }
        let typed: Vec<_> = guess.in_folders.iter().filter(|column| column.ty != Type::String).collect();
        if !typed.is_empty() {
            self.lines.add(2, "schemas: # Guessed from the names of folders.");
            self.lines.add(3, format!("{}:", yaml::key(&self.name)));
        }
        for column in typed {
            self.lines.add(4, format!("{}: {}", yaml::key(&column.name), column.ty));
        }
        Ok(guess)
    }

    fn add_schema(&mut self, Guessed { columns, conventions }: &Guessed) {
        if let Some(order) = conventions.date_order {
            self.lines.entry(2, "date_order", if order == DateOrder::Dmy { "dmy" } else { "mdy" }, None);
        }
        if let Some(mark) = conventions.decimal_mark {
            self.lines.entry(2, "decimal_mark", if mark == DecimalMark::Point { "." } else { "," }, None);
        }
        self.lines
            .add(2, "# Guessed from a sample. A table's types cannot be changed freely later, so check them now.");
        self.lines.add(2, "schema:");
        let names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
        for (column, (in_table, is_found)) in columns.iter().zip(table_names(&names)) {
            let name = yaml::key(if is_found { &in_table } else { &column.name });
            let doubt = column.waits_for.map(|key| format!("# can be read in two ways; set `{key}` to give it a type"));
            self.lines.add(3, format!("{name}: {} {}", column.ty, doubt.unwrap_or_default()));
        }
    }

    fn document(&self) -> Result<YamlNode> {
        let mut root = YamlNode::from_yaml(&self.lines.whole, &|_, _| "init".into())?;
        root.substitute(self.base).map(|()| root)
    }

    fn at_context<T>(&self, needs_key: bool, work: impl FnOnce(&SourceContext) -> Result<T>) -> Result<T> {
        let (root, stores) = (self.document()?, Stores::default());
        work(&SourceContext {
            layout: Default::default(),
            database: None,
            name: &self.name,
            node: root.at(&["sources", &self.name]),
            base: self.base,
            pipeline: &self.name,
            workers: 1,
            // Planning only reads them, and no job keeps any there.
            metadata: SourceMetadata(Some(stores.at(self.base, WAREHOUSE)?.within(".lakerace"))),
            stores: &stores,
            wanted: &[None],
            needs_key,
            environment: &connected(),
        })
    }

    /// With a `schema` and no need for a key, the source keeps no metadata even when it is read.
    fn input(&self, needs_key: bool) -> Result<Option<SourceInput>> {
        Ok(self.at_context(needs_key, sources::plan)?.input)
    }

    fn tables(&self) -> Result<Vec<SourceTable>> {
        Ok(self.input(true)?.map_or_else(Vec::new, |input| input.tables().to_vec()))
    }
}

//! Checks the entries under `sources`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::document::YamlNode;
use super::file::{self, AnySource, OnError, SourceType};
use super::masks::may_be_renamed;
use super::{Environment, InputPlan, SourceInput, Span, database, datagen, files, kafka};
use crate::base::error::{Error, Result};
use crate::source::database::{LayoutColumns, Replica};
use crate::source::{HudiSource, SourceMetadata};
use crate::storage::{Storage, Stores};

const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// A source's entry, and what surrounds it.
pub struct SourceContext<'a> {
    pub name: &'a str,
    pub node: &'a YamlNode,
    /// Where relative paths start.
    pub base: &'a Path,
    pub pipeline: &'a str,
    pub workers: usize,
    pub metadata: SourceMetadata,
    pub stores: &'a Stores,
    /// For each entry under `tables` that reads it, the name or the pattern of the tables that it takes.
    pub wanted: &'a [Option<String>],
    /// Whether one of those entries leaves its key to the source.
    pub needs_key: bool,
    /// The columns by which those entries place their rows.
    pub layout: LayoutColumns,
    pub environment: &'a Environment,
    /// Set if it is a database that is connected already.
    pub database: Option<&'a dyn Replica>,
}

/// An entry under `sources` that has been checked.
pub struct PlannedSource {
    pub name: String,
    /// Its `type`.
    pub kind: &'static str,
    /// `None` if only its server knows its tables, and planning did not connect.
    pub input: Option<SourceInput>,
    pub(super) on_error: OnError,
    /// Set if the source is a Hudi table.
    pub(super) upstream: Option<Upstream>,
}

impl PlannedSource {
    /// What it reads. Fails if it was planned without its server.
    pub fn connected(&self) -> Result<&SourceInput> {
        self.input.as_ref().ok_or_else(|| Error::internal("a source was planned without its server"))
    }

    /// `None` unless it is a database that has been connected to.
    pub fn database(&self) -> Option<&Arc<dyn Replica>> {
        self.input.as_ref()?.database()
    }

    /// The columns of one of its tables that the DDL in a change log has made text.
    pub(super) fn converted_columns(&self, source_table: usize) -> impl Iterator<Item = String> {
        match &self.input {
            Some(SourceInput::Records(source)) => source.converted_columns(source_table).into_iter(),
            _ => Vec::new().into_iter(),
        }
    }

    /// Says so if a table would store a column that messages may have renamed from one that it withholds.
    pub(super) fn renamed_mask(&self, entry: &file::Table, input: &InputPlan) -> Option<String> {
        let Some(SourceInput::Records(source)) = &self.input else { return None };
        input.withheld.iter().find_map(|masked| {
            let suspect =
                source.other_names(input.source_table, masked).into_iter().find(|name| !entry.decides_on(name))?;
            Some(may_be_renamed(&input.table, masked, &suspect))
        })
    }
}

/// The Hudi table that a `hudi` source reads.
pub struct Upstream {
    pub storage: Storage,
    /// The columns that tell rows apart beside its key, if that is unique only in a partition.
    pub places: Vec<String>,
    /// Unless this is set, a row can change its value there and stay in its partition.
    pub has_plain_partitions: bool,
}

/// A source's `check_interval`, raised to the least that is allowed, or else its default.
pub fn check_interval(given: Option<Span>, usual_millis: u64) -> Duration {
    given.map_or(Duration::from_millis(usual_millis), |span| span.0.max(MIN_CHECK_INTERVAL))
}

/// Checks an entry under `sources` by its `type`. A database that is connected already keeps its connections.
pub fn plan(context: &SourceContext) -> Result<PlannedSource> {
    let SourceContext { name, node, base, .. } = *context;
    super::tables::check_name(name, "source").map_err(|why| node.mistake(why))?;
    let AnySource { r#type, on_error } = node.parse()?;
    let mut upstream = None;
    let input = match r#type {
        _ if let Some(database) = context.database => {
            Some(SourceInput::Database(database.renew(&context.layout).map_err(|error| error.in_source(name))?))
        }
        SourceType::Files => Some(SourceInput::Records(files::plan(context)?)),
        SourceType::Kafka => kafka::plan(context)?.map(SourceInput::Records),
        SourceType::Postgres => database::postgres(context)?.map(SourceInput::Database),
        SourceType::Mysql => database::mysql(context)?.map(SourceInput::Database),
        SourceType::Hudi => {
            let (hudi, at): (file::HudiSource, _) = (node.parse()?, node.at(&["path"]));
            let storage = context.stores.at(base, &hudi.path).map_err(|error| at.blame(error))?;
            let source = HudiSource::new(&storage, hudi.start, check_interval(hudi.check_interval, 1000))
                .map_err(|error| at.blame(error))?;
            if source.has_history() && !context.wanted.is_empty() {
                return Err(at.mistake("the table has history, whose versions no key tells apart; read it with `sql`"));
            }
            upstream = Some(Upstream {
                storage,
                places: source.places(),
                has_plain_partitions: source.has_plain_partitions(),
            });
            Some(SourceInput::Records(Arc::new(source)))
        }
        SourceType::Datagen => Some(SourceInput::Records(Arc::new(datagen::plan(name, node)?))),
    };
    Ok(PlannedSource { name: name.to_owned(), kind: r#type.name(), input, on_error, upstream })
}

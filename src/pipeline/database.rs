//! Checks a `postgres` or `mysql` source. Its tables are known only once it has connected.

use std::num::NonZeroU32;
use std::sync::Arc;

use serde::Deserialize;

use super::file::source;
use super::sources::SourceContext;
use super::units::Size;
use crate::base::error::Result;
use crate::format::{SpecialValues, Specials};
use crate::source::database::server::{Database, Settings};
use crate::source::database::{ColumnNames, DatabaseStart, Options, RateLimit, Replica, Replication, SchemaChanges};
use crate::source::mysql::Mysql;
use crate::source::postgres::{Postgres, PostgresOptions};
use crate::source::{Network, OnTruncate, Selection};

/// More connections than this load a table no faster, and burden the server.
const MAX_CONNECTIONS: usize = 8;
/// A server gives a connection up whose rows are not taken for minutes.
const LEAST_LOAD_RATE: u32 = 1000;
const MAX_RETAINED_LOG: Size = Size(10 << 30);

/// The keys that every database has.
#[derive(Deserialize, schemars::JsonSchema)]
pub struct AnyDatabase {
    /// As in postgres://user:password@host/database, best given as a ${VARIABLE}.
    url: String,
    /// Names or patterns such as public.*. All by default.
    tables: Option<Vec<String>>,
    #[serde(default)]
    exclude: Vec<String>,
    #[serde(default)]
    schema_changes: SchemaChanges,
    #[serde(default)]
    on_truncate: OnTruncate,
    #[serde(default)]
    special_values: SpecialValues,
    /// load, which is the default, or else latest or a place in the log to skip the first load.
    start: Option<String>,
    /// The most rows that loads read in a second. There is no limit by default.
    load_rate: Option<u32>,
}

/// A database's own keys, beside those of [`AnyDatabase`].
macro_rules! database {
    ($name:ident { $($fields:tt)* }) => {
        source!($name { $($fields)* } url tables exclude schema_changes on_truncate special_values start load_rate);
    };
}

database!(PostgresSource {
    /// The replication slot. It is named after the pipeline, the source and the database by default.
    slot: Option<String>,
    publication: Option<String>,
    /// The most log that a stopped table may hold back. 10GiB by default.
    max_retained_log: Option<Size>,
    /// Columns of type numeric without a precision to store as text, as table.column or patterns.
    #[serde(default)]
    numeric_as_text: Vec<String>,
});

/// Checks a `postgres` source and connects to it. `None` if the environment does not connect.
pub fn postgres(context: &SourceContext) -> Result<Option<Arc<dyn Replica>>> {
    let (own, any): (PostgresSource, AnyDatabase) = (context.node.parse()?, context.node.parse()?);
    if let Some(slot) = own.slot.as_ref().filter(|slot| !Postgres::is_slot_name(slot)) {
        let what = format!("the slot name {slot:?} may hold only up to 63 lower-case letters, digits and `_`");
        return Err(context.node.at(&["slot"]).mistake(what));
    }
    let settings = any.settings(context, "public", "*.*")?;
    #[cfg(test)]
    if let Some(server) = &context.environment.server {
        return any.connect(context, Ok(server.connect(settings)), None);
    }
    let numeric_as_text = Selection::new(&own.numeric_as_text, &[], "*");
    let options = PostgresOptions {
        owner: format!("{}_{}", context.pipeline, context.name),
        slot: own.slot,
        publication: own.publication,
        numeric_as_text: numeric_as_text.map_err(|why| context.node.at(&["numeric_as_text"]).mistake(why))?,
        metadata: context.metadata.clone(),
        is_job: context.environment.is_job,
    };
    let postgres = Postgres::new(&any.url, context.base, options, settings);
    any.connect(context, postgres, Some(own.max_retained_log.unwrap_or(MAX_RETAINED_LOG)))
}

database!(MysqlSource { server_id: Option<u32> });

/// Checks a `mysql` source and connects to it. `None` if the environment does not connect.
pub fn mysql(context: &SourceContext) -> Result<Option<Arc<dyn Replica>>> {
    let (MysqlSource { server_id, .. }, any): (_, AnyDatabase) = (context.node.parse()?, context.node.parse()?);
    if server_id == Some(0) {
        return Err(context
            .node
            .at(&["server_id"])
            .mistake("`server_id` must be above 0; leave it out for a random one"));
    }
    let settings = any.settings(context, &Mysql::usual_schema(&any.url), "*")?;
    any.connect(context, Mysql::new(&any.url, context.base, server_id, settings), None)
}

impl AnyDatabase {
    /// A pattern without a dot is in `usual_schema`, and `everything` stands in for `tables`.
    fn settings(&self, context: &SourceContext, usual_schema: &str, everything: &str) -> Result<Settings> {
        let tables = self.tables.clone().unwrap_or_else(|| vec![everything.to_owned()]);
        if tables.is_empty() {
            return Err(context.node.at(&["tables"]).mistake("`tables` is empty; leave it out to take every table"));
        }
        Ok(Settings {
            selection: Selection::new(&tables, &self.exclude, usual_schema).map_err(|why| context.node.mistake(why))?,
            specials: Specials { policy: self.special_values, tally: context.environment.tally.clone() },
            column_names: ColumnNames::default(),
            network: Network::new(context.environment.stop.clone()),
            connections: context.workers.min(MAX_CONNECTIONS),
        })
    }

    /// `database` fails if the URL is wrong.
    fn connect(
        &self,
        context: &SourceContext,
        database: Result<impl Database, String>,
        max_retained_log: Option<Size>,
    ) -> Result<Option<Arc<dyn Replica>>> {
        let database = database.map_err(|why| context.node.at(&["url"]).mistake(why))?;
        context
            .metadata
            .storage()
            .map_err(|error| context.node.mistake(format!("the source {}: {error}", context.name)))?;
        if self.load_rate.is_some_and(|rate| rate < LEAST_LOAD_RATE) {
            let what = format!("`load_rate` is the rows in a second, and must be {LEAST_LOAD_RATE} at least");
            return Err(context.node.at(&["load_rate"]).mistake(what));
        }
        let start = match self.start.as_deref() {
            None | Some("load") => DatabaseStart::Load,
            Some("latest") => DatabaseStart::Latest,
            Some(place) if place.contains(|c: char| c.is_ascii_digit()) => DatabaseStart::At(place.to_owned()),
            Some(_) => {
                return Err(context.node.at(&["start"]).mistake("`start` is load, latest, or a place in the log"));
            }
        };
        if !context.environment.connects {
            return Ok(None);
        }
        let options = Options {
            schema_changes: self.schema_changes,
            on_truncate: self.on_truncate,
            max_retained_log: max_retained_log.map(|size| size.0),
            start,
            load_rate: RateLimit::new(
                self.load_rate.and_then(NonZeroU32::new),
                context.environment.schedule.clock.clone(),
            ),
            metadata: context.metadata.clone(),
        };
        Ok(Some(Arc::new(
            Replication::connect(database, options, &context.layout).map_err(|error| error.in_source(context.name))?,
        )))
    }
}

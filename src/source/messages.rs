//! A source of messages, whose tables are declared or are found in the messages themselves.
//!
//! Invariant: every table that has a row before a committed position is in the catalog. A chunk that shows more of a
//! table than was planned is not committed to that table, and the plan is made again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::catalog::Catalog;
use super::database::LayoutColumns;
use super::message_ddl::{Altering, TableDdl};
use super::mysql::column_clauses;
use super::{
    Demand, Limit, Next, Parts, Reader, Rewind, Rewound, SchemaChange, Source, SourceMetadata, SourceTable, SplitReader,
};
use crate::base::error::{Error, Result};
use crate::format::types::Columns;
use crate::format::{
    Batch, DdlMessage, DecodeOptions, Format, FoundTable, Message, MessageDecoder, PlannedTable, Routing, SourceField,
};
use crate::hudi::position::Position;

/// Planning reads ahead until so many bytes, or so long a time, have shown nothing new.
const SURVEY_BYTES: usize = 8 << 20;
const SURVEY_TIMEOUT: Duration = Duration::from_secs(10);
const SURVEY_STEP: Limit = Limit { bytes: 1 << 20, records: usize::MAX };

/// Files or topics.
pub trait Carrier: Send + Sync + 'static {
    /// The fields of `_source` that it gives to a message of any format.
    const SOURCE_FIELDS: &[SourceField];

    /// The columns that it adds to every table.
    fn extra_columns(&self) -> Columns {
        Columns::new()
    }

    fn check(&self) -> Result<()>;

    /// As [`Source::begin`].
    fn begin(&self) -> Result<()> {
        Ok(())
    }

    fn open(&self, position: Option<&Position>, demand: &Demand, intake: Arc<Intake>) -> Result<Box<dyn Reader>>;

    /// As [`Source::split_reader`], for an intake with a fixed table.
    fn split_reader(&self, demand: &Demand, intake: Arc<Intake>) -> Box<dyn SplitReader>;

    /// As [`Source::rewind`], for messages of this format.
    fn rewind(&self, rewind: Rewind, format: Format) -> Result<Rewound>;

    /// The table at `consumer` needs nothing before `position` again.
    fn confirm(&self, _consumer: &str, _position: Option<&Position>) -> Result<()> {
        Ok(())
    }
}

/// What the pipeline file says of the tables.
pub struct Declared {
    pub reading: DecodeOptions,
    /// The columns of every table.
    pub schema: Option<Columns>,
    /// Types for some columns of the tables with these names.
    pub schemas: Vec<(String, Columns)>,
    pub keeps_bad_records: bool,
    /// The tables that are asked for by name.
    pub expected: Vec<String>,
    pub layout: LayoutColumns,
}

impl Declared {
    fn selects(&self, table: &FoundTable) -> bool {
        match &self.reading.routing {
            Routing::Many(selects) => selects(table),
            Routing::Fixed(name) | Routing::One(name) => table.schema.is_none() && table.name == *name,
        }
    }

    /// The schema under which the pipeline knows the table: with its database, if it names that.
    fn schema_of(&self, table: &FoundTable) -> Option<String> {
        let is_asked_for = table.name_with_database().is_some_and(|name| self.expected.contains(&name));
        FoundTable { is_qualified: table.is_qualified || is_asked_for, ..table.clone() }.qualified_schema()
    }

    fn target(&self, found: FoundTable) -> PlannedTable {
        let named = self.schemas.iter().find(|(name, _)| found.is_named(name));
        let declared = self.schema.as_ref().or(named.map(|(_, columns)| columns));
        PlannedTable::new(found, declared.unwrap_or(&Columns::new()), self.schema.is_none())
    }
}

/// Whether it is known which of a table's changes came before a message of DDL.
#[derive(Clone, Copy)]
pub enum DdlOrder<'a> {
    Known,
    /// Only if all of them are in this topic.
    Within(&'a str),
    Unknown,
}

/// Turns batches into parts, on the workers.
pub struct Intake {
    pub decoder: MessageDecoder,
    declared: Arc<Declared>,
    catalog: Arc<Mutex<Catalog>>,
    /// Set while planning, which only learns. It gets the first bad record.
    pub survey: Option<Mutex<Option<String>>>,
    /// Whether its tables take their columns from a change log.
    pub follows_ddl: bool,
}

impl Intake {
    /// Whether the pipeline says all about its one table, so that every process decodes alike.
    pub fn has_fixed_table(&self) -> bool {
        matches!(self.decoder.reading.routing, Routing::Fixed(_))
    }

    /// Asked of each message as it is read. If that alters a table, the catalog learns of it, and the chunk must end.
    pub fn take_ddl(&self, message: &[u8], order: DdlOrder) -> Option<TableDdl> {
        let message = self.follows_ddl.then(|| DdlMessage::read(self.decoder.reading.format, message))??;
        let ((schema, name), clauses) = column_clauses(&message.sql, &message.database)?;
        let mut catalog = self.catalog.lock();
        let table = catalog.edit(&schema, &name).filter(|table| !clauses.is_empty() && self.declared.selects(table))?;
        let is_in_order = match order {
            DdlOrder::Known => true,
            DdlOrder::Within(topic) => table.topics.iter().all(|own| own == topic) && !table.topics.is_empty(),
            DdlOrder::Unknown => false,
        };
        if !is_in_order {
            self.decoder.warn_once(format!("{}: its DDL", table.full_name()), |subject| {
                format!("{subject} is passed over, since it is not in one partition with all its changes")
            });
            return None;
        }
        let named = SourceTable {
            schema: table.schema.clone(),
            name: table.name.clone(),
            columns: Vec::new(),
            key: Vec::new(),
        };
        let layout = self.declared.layout.of(&named).into_iter().cloned().collect();
        let columns = Altering { table, has_types: message.has_types, layout }.apply(clauses);
        let source_table = self.decoder.targets.iter().position(|planned| planned.found.is_same_table(table))?;
        let outdates_plan = !table.has_plan_of(&self.decoder.targets[source_table].found);
        Some(TableDdl { source_table, columns, outdates_plan })
    }

    /// Decodes messages, and saves the tables that they show in the catalog. A survey neither saves nor gets records.
    pub fn decode<'a>(&'a self, batch: &'a Batch, messages: impl Iterator<Item = Message<'a>>) -> Result<Parts> {
        let outcome = self.decoder.decode(batch, messages)?;
        let mut catalog = self.catalog.lock();
        let mut schema_changes = Vec::new();
        for mut table in outcome.found {
            let is_selected = self.declared.selects(&table);
            table.is_qualified = catalog.absorb(&table, is_selected);
            let source_table = self.decoder.targets.iter().position(|planned| planned.found.is_same_table(&table));
            let what = match source_table {
                _ if !is_selected => continue,
                Some(at) if table.has_plan_of(&self.decoder.targets[at].found) => continue,
                Some(_) => {
                    format!("its table {} has changed, and has {} columns", table.full_name(), table.columns.len())
                }
                None => format!("it has the new table {}", table.full_name()),
            };
            schema_changes.push(SchemaChange { source_table, what });
        }
        if let Some(first_bad) = &self.survey {
            let bad = outcome
                .strays
                .first()
                .map(|bad| format!("{}: {}", (batch.wording)(&batch.name, &bad.origin), bad.reason));
            let mut first_bad = first_bad.lock();
            *first_bad = first_bad.take().or(bad);
            return Ok(Parts::default());
        }
        catalog.save()?;
        let mut tables = outcome.parts;
        tables.retain(|(at, _)| schema_changes.iter().all(|change| change.source_table != Some(*at)));
        Ok(Parts { tables, schema_changes, ..Parts::default() })
    }
}

/// The source that a [`Carrier`] makes.
pub struct Messages<C> {
    carrier: C,
    declared: Arc<Declared>,
    catalog: Arc<Mutex<Catalog>>,
    targets: Vec<PlannedTable>,
    tables: Vec<SourceTable>,
}

impl<C: Carrier> Messages<C> {
    /// Unless the routing is fixed, this may read from the carrier. It writes nothing.
    pub fn plan(carrier: C, declared: Declared, metadata: &SourceMetadata) -> Result<Self> {
        let catalog = match &declared.reading.routing {
            Routing::Fixed(name) => Catalog::fixed(name),
            _ => Catalog::load(metadata)?,
        };
        let (declared, catalog) = (Arc::new(declared), Arc::new(Mutex::new(catalog)));
        let mut source = Self { carrier, declared, catalog, targets: Vec::new(), tables: Vec::new() };
        if source.found().is_empty() || source.catalog.lock().has_news() {
            source.survey()?;
        }
        source.targets = source.found().into_iter().map(|found| source.declared.target(found)).collect();
        let extra = source.carrier.extra_columns();
        let table = |target: &PlannedTable| SourceTable {
            schema: source.declared.schema_of(&target.found),
            name: target.found.name.clone(),
            columns: [target.marked_columns(), extra.clone()].concat(),
            key: target.key.clone(),
        };
        source.tables = source.targets.iter().map(table).collect();
        Ok(source)
    }

    fn found(&self) -> Vec<FoundTable> {
        // One that was found under a `schema` has no columns of its own.
        let has_columns = |table: &FoundTable| self.declared.schema.is_some() || !table.columns.is_empty();
        self.catalog
            .lock()
            .tables()
            .filter(|table| self.declared.selects(table) && has_columns(table))
            .cloned()
            .collect()
    }

    fn intake(&self, targets: Vec<PlannedTable>, is_survey: bool) -> Arc<Intake> {
        let catalog = self.catalog.clone();
        let known_tables = Box::new(move || catalog.lock().tables().cloned().collect());
        let reading = &self.declared.reading;
        Arc::new(Intake {
            follows_ddl: reading.finds_columns && reading.format.has_changes() && !reading.format.is_avro(),
            decoder: MessageDecoder::new(reading.clone(), targets, known_tables),
            declared: self.declared.clone(),
            catalog: self.catalog.clone(),
            survey: is_survey.then(Mutex::default),
        })
    }

    fn intake_for(&self, demand: &Demand) -> Arc<Intake> {
        let targets = self.targets.iter().map(|target| target.needing(&demand.in_deletes, &demand.identifying));
        self.intake(targets.collect(), false)
    }

    /// Reads ahead, because each table that is found while running must catch up with the others.
    fn survey(&self) -> Result<()> {
        let (intake, seen) = (self.intake(Vec::new(), true), self.catalog.lock().seen.clone());
        let mut reader = self.carrier.open(seen.as_ref(), &Demand::default(), intake.clone())?;
        let (mut known, mut bytes, mut since) = (self.found(), 0, Instant::now());
        let first_bad = || intake.survey.as_ref().and_then(|first| first.lock().clone());
        while (known.is_empty() && (first_bad().is_none() || self.declared.keeps_bad_records)) || bytes < SURVEY_BYTES {
            let read = reader.next(SURVEY_STEP).and_then(|next| match next {
                Next::Chunk(chunk) => (chunk.decode)().map(|_| Some(chunk.bytes)),
                Next::Moved => Ok(Some(0)),
                Next::Idle(_) if since.elapsed() < SURVEY_TIMEOUT => Ok(Some(0)),
                Next::Idle(_) => Err(Error::Unavailable("its server sends nothing".into())),
                Next::End => Ok(None),
            });
            match read {
                Ok(Some(0)) => {}
                Ok(Some(read)) => (bytes, since) = (bytes + read, Instant::now()),
                Err(error) if known.is_empty() => return Err(error),
                // The job meets the same error, after it has committed what comes before.
                Ok(None) | Err(_) => break,
            }
            let now = self.found();
            if now != known {
                (known, bytes) = (now, 0);
            }
        }
        match first_bad() {
            _ if !known.is_empty() => {}
            Some(bad) if self.declared.keeps_bad_records => log::warn!("{bad}"),
            Some(bad) => return Err(Error::Input(bad)),
            None => self.catalog.lock().see(reader.position()?),
        }
        Ok(())
    }
}

impl<C: Carrier> Source for Messages<C> {
    fn tables(&self) -> &[SourceTable] {
        &self.tables
    }

    fn finds_tables(&self) -> bool {
        !matches!(self.declared.reading.routing, Routing::Fixed(_))
    }

    fn has_plain_records(&self) -> bool {
        !self.declared.reading.format.has_changes()
    }

    fn source_fields(&self) -> Vec<SourceField> {
        let has_changes = self.declared.reading.format.has_changes();
        let is_told = |field: &SourceField| has_changes && SourceField::OF_CHANGES.contains(field);
        SourceField::all().filter(|field| C::SOURCE_FIELDS.contains(field) || is_told(field)).collect()
    }

    fn other_names(&self, source_table: usize, column: &str) -> Vec<String> {
        self.targets[source_table].other_names(column)
    }

    fn converted_columns(&self, source_table: usize) -> Vec<String> {
        self.targets[source_table].converted_columns()
    }

    fn start_of(&self, source_table: usize) -> Option<Position> {
        self.catalog.lock().start_of(&self.targets.get(source_table)?.found)
    }

    fn check(&self, _once: bool) -> Result<()> {
        for name in &self.declared.expected {
            if !self.tables.iter().any(|table| table.name == *name || table.full_name() == *name) {
                log::warn!("no message of the table {name} has been seen yet");
            }
        }
        self.carrier.check()
    }

    fn begin(&self) -> Result<()> {
        self.carrier.begin()?;
        let mut catalog = self.catalog.lock();
        // With the columns that only the pipeline has named so far.
        for target in &self.targets {
            catalog.absorb(&target.found, true);
        }
        catalog.begin()
    }

    fn open(&self, position: Option<&Position>, demand: &Demand) -> Result<Box<dyn Reader>> {
        self.carrier.open(position, demand, self.intake_for(demand))
    }

    fn split_reader(&self, demand: &Demand) -> Option<Box<dyn SplitReader>> {
        let intake = self.intake_for(demand);
        intake.has_fixed_table().then(|| self.carrier.split_reader(demand, intake))
    }

    fn rewind(&self, rewind: Rewind) -> Result<Option<Rewound>> {
        self.carrier.rewind(rewind, self.declared.reading.format).map(Some)
    }

    fn register(&self, root: &str, source_table: Option<usize>, position: Option<&Position>) -> Result<()> {
        if let Some(source_table) = source_table {
            self.catalog.lock().register(root, source_table);
        }
        self.carrier.confirm(root, position)
    }

    fn confirm(&self, root: &str, _: Option<usize>, position: &Position) -> Result<()> {
        self.catalog.lock().confirm(root, position, &self.targets)?;
        self.carrier.confirm(root, Some(position))
    }
}

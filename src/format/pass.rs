//! One pass over a batch: opens each message's envelope, and hands it to the table that it is about.

use std::borrow::Cow;

use bumpalo::Bump;
use foldhash::HashMap;
use jiter::Jiter;

use super::avro::{RegisteredSchemas, framed};
use super::decoder::{DecodedBatch, MessageDecoder, Routing};
use super::event::{Change, ChangeEvent, MessageSchema, RowChange, canal, debezium, key_names, maxwell};
use super::found::FoundTable;
use super::json::{JsonError, unescaped};
use super::rows::{AvroLayout, RowsBuilder, ScannedEvent};
use super::slot::TableDecoder;
use super::{Batch, Format, Message, MessageBody, Origin, Reject, escaped, excerpt, tombstone};
use crate::base::change::Op;
use crate::base::error::Result;

/// Of a table, a schema or a database. Databases allow 128 characters at most.
const MAX_NAME_BYTES: usize = 1000;

type NoReader = fn(&mut Jiter) -> Result<(), JsonError>;

/// The kind of Avro message that has come last. More of that kind have nothing to show but their rows.
struct UsualAvro<'a> {
    /// Those of the value's schema, and of the key's.
    ids: [Option<u32>; 2],
    slot: usize,
    layout: AvroLayout<'a>,
}

fn schema_ids(value: &[u8], key: &[u8]) -> [Option<u32>; 2] {
    [value, key].map(|part| framed(part).map(|(id, _)| id))
}

/// Decodes one batch, with a [`TableDecoder`] for each table that its messages are about.
pub struct BatchDecoder<'a> {
    decoder: &'a MessageDecoder,
    batch: &'a Batch<'a>,
    slots: Vec<TableDecoder<'a>>,
    /// By database, schema and table.
    by_name: HashMap<[&'a [u8]; 3], usize>,
    /// All tables of the source, once a tombstone has needed them.
    known_tables: Option<Vec<FoundTable>>,
    /// The slot of the message being read, once that is known.
    current: Option<usize>,
    strays: Vec<Reject>,
    last_schema: &'a [u8],
    csv_fields: Vec<(Cow<'a, str>, bool)>,
    /// Holds the JSON of Avro messages.
    arena: &'a Bump,
    usual_avro: Option<UsualAvro<'a>>,
}

impl<'a> BatchDecoder<'a> {
    /// Starts a pass over `batch`.
    pub fn new(decoder: &'a MessageDecoder, batch: &'a Batch, arena: &'a Bump) -> Self {
        let slot = |name| TableDecoder::new(decoder, batch, FoundTable { name, ..FoundTable::default() });
        let slots = match &decoder.reading.routing {
            Routing::Fixed(name) | Routing::One(name) => vec![slot(name.clone())],
            Routing::Many(_) if decoder.reading.format.has_changes() => Vec::new(),
            Routing::Many(_) => vec![slot(batch.name.replace('.', "_"))],
        };
        let (by_name, known_tables, current, strays, csv_fields, usual_avro) = Default::default();
        Self {
            decoder,
            batch,
            slots,
            by_name,
            known_tables,
            current,
            strays,
            last_schema: &[],
            csv_fields,
            arena,
            usual_avro,
        }
    }

    fn has_one_table(&self) -> bool {
        !self.decoder.reading.format.has_changes() || !matches!(self.decoder.reading.routing, Routing::Many(_))
    }

    /// Decodes the next message. A bad one becomes a reject, unless its table is not selected.
    #[inline]
    pub fn take(&mut self, message: &Message<'a>) {
        let (span, batch) = (&message.origin.span, self.batch);
        let text = &batch.text[span.start as usize..span.end as usize];
        match &batch.schemas {
            Some(_) if self.take_usual_avro(message, text).is_some() => {}
            Some(schemas) => self.take_avro(message, text, schemas),
            None if self.take_usual_json(message, text).is_some() => {}
            None => self.take_text(message, text),
        }
    }

    /// A plain row or a bare Debezium event, where the one table and its types are known.
    #[inline]
    fn take_usual_json(&mut self, message: &Message<'a>, text: &'a [u8]) -> Option<()> {
        let reading = &self.decoder.reading;
        let is_usual = matches!((&reading.routing, message.body), (Routing::Fixed(_), MessageBody::Value))
            && message.schema.is_none()
            && self.last_schema.is_empty()
            && !self.decoder.needs_connector;
        let slot = self.slots.first_mut().filter(|slot| is_usual && slot.expects_no_schema())?;
        let rows = slot.rows.as_mut()?;
        match reading.format {
            Format::Json => rows.scan_image(text)?,
            Format::DebeziumJson => {
                if let ScannedEvent::Other(row) = rows.scan_debezium(text)? {
                    self.take_scanned(message, text, row);
                    return Some(());
                }
            }
            _ => return None,
        }
        rows.keep_upsert(&message.origin);
        Some(())
    }

    /// A delete, or an update that may have changed its row's key. Its after-image has been decoded.
    #[inline(never)]
    fn take_scanned(&mut self, message: &Message<'a>, text: &'a [u8], row: RowChange<'a>) {
        self.current = Some(0);
        let is_partitioned = self.batch.is_partitioned;
        let apply = |rows: &mut RowsBuilder<'a>| {
            rows.apply(row, true, is_partitioned).map(|()| rows.check_zeros(text, message.key))
        };
        let taken = self.rows().map_or(Ok(()), apply);
        self.end_message(&message.origin, text, taken);
    }

    #[inline]
    fn take_usual_avro(&mut self, message: &Message<'a>, bytes: &'a [u8]) -> Option<()> {
        let is_alike = |usual: &&mut UsualAvro| {
            matches!(message.body, MessageBody::Value)
                && !message.key.starts_with(b"{")
                && usual.ids == schema_ids(bytes, message.key)
        };
        let usual = self.usual_avro.as_mut().filter(is_alike)?;
        let rows = self.slots[usual.slot].rows.as_mut()?;
        rows.take_avro(&mut usual.layout, framed(bytes)?.1)?;
        rows.keep(&message.origin, false);
        Some(())
    }

    /// By way of JSON. A key that is not Avro is taken as it is.
    fn take_avro(&mut self, message: &Message<'a>, bytes: &'a [u8], schemas: &'a RegisteredSchemas) {
        let arena = self.arena;
        let json_of = |bytes| schemas.json_of(bytes).map(|(json, schema)| (&*arena.alloc_slice_copy(&json), schema));
        let (key, key_schema) = json_of(message.key).map_or((message.key, None), |(key, schema)| (key, Some(schema)));
        let as_json = Message { origin: message.origin.clone(), body: message.body, schema: None, key, key_schema };
        let (json, schema) = match (message.body, json_of(bytes)) {
            (MessageBody::Value, Ok(converted)) => converted,
            (MessageBody::Value, Err(reason)) => {
                self.current = self.has_one_table().then_some(0);
                return self.end_message(&message.origin, bytes, Err(reason.into()));
            }
            (MessageBody::Tombstone { .. }, _) => {
                return self.take_text(&as_json, key);
            }
        };
        let ids = schema_ids(bytes, message.key);
        self.take_text(&Message { schema: Some(schema), ..as_json }, json);
        if self.usual_avro.as_ref().is_some_and(|usual| usual.ids == ids && Some(usual.slot) == self.current) {
            return;
        }
        // A table has learnt all that a message of this kind can show only if it has taken one.
        let has_taken = self.rows().is_some_and(|rows| rows.has_kept(&message.origin));
        let slot = self.current.filter(|_| has_taken);
        self.usual_avro = slot.and_then(|slot| {
            let layout = self.slots[slot].rows.as_ref()?.avro_layout(schema, framed(bytes)?.1)?;
            Some(UsualAvro { ids, slot, layout })
        });
    }

    #[inline(never)]
    fn take_text(&mut self, message: &Message<'a>, text: &'a [u8]) {
        self.current = self.has_one_table().then_some(0);
        let taken = match message.body {
            MessageBody::Value => self.take_value(message, text),
            MessageBody::Tombstone { is_alone } => self.take_tombstone(message, is_alone),
        };
        self.end_message(&message.origin, text, taken);
    }

    /// Keeps the rows of a message, or else takes them back and rejects it.
    #[inline]
    fn end_message(&mut self, origin: &Origin, text: &[u8], taken: Result<(), JsonError>) {
        let slot = self.current.map(|slot| &mut self.slots[slot]);
        let reject =
            |error: JsonError| Reject { origin: origin.clone(), reason: error.describe(text), raw: escaped(text) };
        match (taken, slot) {
            (Ok(()), Some(TableDecoder { rows: Some(rows), .. })) => {
                rows.keep(origin, self.decoder.reading.format == Format::CanalJson)
            }
            (Ok(()), _) | (Err(_), Some(TableDecoder { is_selected: false, .. })) => {}
            (Err(error), Some(TableDecoder { rows: Some(rows), .. })) => {
                rows.give_up();
                rows.rejects.push(reject(error));
            }
            (Err(error), _) => self.strays.push(reject(error)),
        }
    }

    #[inline]
    fn take_value(&mut self, message: &Message<'a>, text: &'a [u8]) -> Result<(), JsonError> {
        let (reading, is_partitioned) = (&self.decoder.reading, self.batch.is_partitioned);
        let (is_fixed, mut is_read) = (matches!(reading.routing, Routing::Fixed(_)), false);
        let skips_source = is_fixed && !self.decoder.needs_connector;
        let mut event = match reading.format {
            Format::DebeziumJson | Format::DebeziumAvro => {
                let (schema, payload) = debezium::unwrap(text, self.last_schema)?;
                self.last_schema = schema;
                // Where the table and its types are known, one pass over the text is enough.
                if skips_source
                    && schema.is_empty()
                    && let Some(slot) = self.slots.first_mut()
                {
                    slot.expect(message.schema.map_or(MessageSchema::Unknown, MessageSchema::Avro))?;
                    let Some(rows) = &mut slot.rows else { return Ok(()) };
                    is_read = true;
                    debezium::parse(schema, payload, Some(|jiter: &mut Jiter| rows.read_image(jiter, payload)))?
                } else {
                    debezium::parse(schema, payload, None::<NoReader>)?
                }
            }
            Format::CanalJson => canal::parse(text)?,
            Format::MaxwellJson => maxwell::parse(text)?,
            _ => ChangeEvent { change: Change::Row(RowChange::Insert(text)), ..ChangeEvent::default() },
        };
        if matches!(event.change, Change::Nothing) {
            self.rows().into_iter().for_each(RowsBuilder::give_up);
            return Ok(());
        }
        event.types = message.schema.map_or(event.types, MessageSchema::Avro);
        let slot = self.choose(&event)?;
        if matches!(event.change, Change::Truncate) {
            return self.truncate(slot);
        }
        let slot = &mut self.slots[slot];
        if !slot.is_selected && slot.is_seen {
            return Ok(());
        }
        if self.decoder.needs_connector
            && let Some(rows) = &mut slot.rows
        {
            rows.expect_connector(event.is_mysql);
        }
        slot.expect(event.types)?;
        if !is_fixed {
            if self.batch.is_topic && reading.format.has_changes() {
                slot.learn_topic(&self.batch.name);
            }
            slot.learn_key(key_names(event.key, message.key, reading.format))?;
        }
        for row in event.change.rows() {
            let applied = match (&mut slot.rows, self.batch.csv) {
                (Some(rows), Some(layout)) => layout
                    .push(text, &mut self.csv_fields, &mut rows.record, &rows.conventions)
                    .map(|any| rows.ops.extend(any.then_some(Op::Upsert)))
                    .map_err(JsonError::from),
                (Some(rows), None) => rows.apply(*row, is_read, is_partitioned),
                (None, _) => Ok(()),
            };
            if !is_fixed {
                slot.learn_row(row.image())?;
            }
            applied?;
            if let Some(rows) = &mut slot.rows {
                rows.check_zeros(text, message.key);
            }
        }
        Ok(())
    }

    fn rows(&mut self) -> Option<&mut RowsBuilder<'a>> {
        self.slots[self.current?].rows.as_mut()
    }

    #[inline]
    fn choose(&mut self, event: &ChangeEvent<'a>) -> Result<usize, JsonError> {
        if let Some(slot) = self.current {
            return Ok(slot);
        }
        if event.table.is_empty() {
            return Err("the message names no table; with a `schema` and no `tables`, all go to one".to_owned().into());
        }
        let names = [event.database, event.schema, event.table];
        let slot = match self.by_name.get(&names) {
            Some(slot) => *slot,
            None => {
                let slot = self.slot_of(named_table(names)?);
                self.by_name.insert(names, slot);
                slot
            }
        };
        Ok(*self.current.insert(slot))
    }

    /// Only the name of `table` counts.
    fn slot_of(&mut self, table: FoundTable) -> usize {
        let database = table.database.clone();
        let slot = match self.slots.iter().position(|slot| slot.found.is_same_table(&table)) {
            Some(slot) => slot,
            None => {
                self.slots.push(TableDecoder::new(self.decoder, self.batch, table));
                self.slots.len() - 1
            }
        };
        let found = &mut self.slots[slot].found;
        if found.database.is_none() {
            found.database = database;
        }
        slot
    }

    fn truncate(&mut self, slot: usize) -> Result<(), JsonError> {
        let (reading, slot) = (&self.decoder.reading, &mut self.slots[slot]);
        let Some(rows) = &mut slot.rows else { return Ok(()) };
        // The catalog must learn whose truncate it is.
        slot.is_seen = true;
        match reading.applies_truncates {
            None if self.batch.is_partitioned => {
                let reason = "the message truncates the table, but the topic has several partitions, so it is unknown \
                              which rows came before; set `on_truncate` in the source to `ignore`, or to `apply`";
                return Err(reason.to_owned().into());
            }
            Some(false) => {
                rows.give_up();
                reading.specials.tally.count(format!("{}: truncates ignored", slot.found.full_name()));
            }
            _ => rows.truncate(),
        }
        Ok(())
    }

    /// A change format has its own delete before the tombstone, unless compaction has removed that.
    fn take_tombstone(&mut self, message: &Message<'a>, is_alone: bool) -> Result<(), JsonError> {
        let format = self.decoder.reading.format;
        if format.has_changes() && !(format.is_debezium() && is_alone && message.key.starts_with(b"{")) {
            return Ok(());
        }
        if self.current.is_none() {
            self.current = self.table_of_tombstone(message.key)?.map(|table| self.slot_of(table));
        }
        let Some(slot) = self.current.map(|slot| &mut self.slots[slot]).filter(|slot| slot.rows.is_some()) else {
            return Ok(());
        };
        let (schema, key) = debezium::unwrap(message.key, &[]).unwrap_or((&[], message.key));
        let own =
            if schema.is_empty() { MessageSchema::Unknown } else { MessageSchema::Connect { schema, is_mysql: false } };
        // Its columns are now read as the key has them.
        self.usual_avro = None;
        slot.expect_key(message.key_schema.map_or(own, MessageSchema::Avro))?;
        self.rows().map_or(Ok(()), |rows| rows.delete_key(key))
    }

    fn table_of_tombstone(&mut self, key: &[u8]) -> Result<Option<FoundTable>, String> {
        let known = self.known_tables.get_or_insert_with(&self.decoder.known_tables);
        for slot in self.slots.iter().filter(|slot| slot.found.topics.contains(&*self.batch.name)) {
            match known.iter_mut().find(|table| table.is_same_table(&slot.found)) {
                Some(table) => table.topics.extend(slot.found.topics.iter().cloned()),
                None => known.push(slot.found.clone()),
            }
        }
        Ok(tombstone::table_of(known, &self.batch.name, key)?.cloned())
    }

    /// The changes of each planned table, and what the batch has shown beyond the plan.
    pub fn finish(mut self) -> Result<DecodedBatch> {
        // A message of no known table may have been of any.
        for target in self.decoder.targets.iter().filter(|_| !self.strays.is_empty()).collect::<Vec<_>>() {
            self.slot_of(target.found.clone());
        }
        let mut outcome = DecodedBatch { parts: Vec::new(), found: Vec::new(), strays: self.strays };
        for slot in self.slots {
            outcome.found.extend(slot.finding());
            let (Some(target), Some(mut rows)) = (slot.target, slot.rows) else { continue };
            if !self.decoder.reading.finds_columns {
                let unknown = rows.record.spellings.iter().filter(|(_, column)| column.is_none());
                let in_header = self.batch.csv.iter().flat_map(|layout| layout.ignored.iter().cloned());
                self.decoder.report_ignored(&self.batch.name, unknown.map(|(key, _)| unescaped(key)).chain(in_header));
            }
            rows.rejects.extend(outcome.strays.iter().cloned());
            outcome.parts.push((target, rows.finish(self.batch)?));
        }
        Ok(outcome)
    }
}

/// The table that a message names by its database, its schema and its own name.
fn named_table(names: [&[u8]; 3]) -> Result<FoundTable, String> {
    let [database, schema, name] = names.map(unescaped);
    if let Some(long) = [&database, &schema, &name].into_iter().find(|name| name.len() > MAX_NAME_BYTES) {
        return Err(format!("the name {} in it is longer than {MAX_NAME_BYTES} bytes", excerpt(long)));
    }
    let [database, schema] = [database, schema].map(|name| Some(name).filter(|name| !name.is_empty()));
    Ok(FoundTable { database, schema, name, ..FoundTable::default() })
}

//! One table's share of a batch: its rows if it was planned, and what the messages show of it.

use super::decoder::{MessageDecoder, PlannedTable, Routing};
use super::event::MessageSchema;
use super::found::FoundTable;
use super::json::{JsonError, JsonMember, members, unescaped};
use super::rows::RowsBuilder;
use super::shape::ValueSchema;
use super::types::{MAX_COLUMNS, Type, too_many_columns};
use super::widen::Widening;
use super::{Batch, Format, defaults};

/// Decodes the messages of one table within a batch.
pub struct TableDecoder<'a> {
    decoder: &'a MessageDecoder,
    pub target: Option<usize>,
    pub rows: Option<RowsBuilder<'a>>,
    pub found: FoundTable,
    pub is_selected: bool,
    /// Whether it has had a row.
    pub is_seen: bool,
    /// Whether `found` has the batch's topic.
    has_topic: bool,
    types: MessageSchema<'a>,
    /// The names in the last message's key.
    key: Vec<&'a [u8]>,
}

impl<'a> TableDecoder<'a> {
    /// `table` has only its name.
    pub fn new(decoder: &'a MessageDecoder, batch: &'a Batch, table: FoundTable) -> Self {
        let (is_selected, room) = match &decoder.reading.routing {
            Routing::Many(selects) => (selects(&table), batch.records.min(64)),
            _ => (true, batch.records),
        };
        let target = decoder.targets.iter().position(|one| one.found.is_same_table(&table));
        let planned = target.map(|target| &decoder.targets[target]);
        Self {
            rows: planned.map(|target| RowsBuilder::new(target, &decoder.reading, batch, room)),
            found: planned.map_or(table, |target| target.found.clone()),
            is_seen: false,
            has_topic: false,
            types: MessageSchema::Unknown,
            key: Vec::new(),
            decoder,
            target,
            is_selected,
        }
    }

    fn planned(&self) -> Option<&'a PlannedTable> {
        self.target.map(|target| &self.decoder.targets[target])
    }

    /// The next message has these types.
    #[inline]
    pub fn expect(&mut self, types: MessageSchema<'a>) -> Result<(), String> {
        if types == self.types { Ok(()) } else { self.learn_types(types) }
    }

    /// Whether it reads the next message as one that has no schema.
    #[inline]
    pub fn expects_no_schema(&self) -> bool {
        matches!(self.types, MessageSchema::Unknown)
    }

    fn learn_types(&mut self, types: MessageSchema<'a>) -> Result<(), String> {
        let (fields, reading) = (self.decoder.fields(types)?, &self.decoder.reading);
        if reading.finds_columns && !fields.is_empty() {
            let typed: Vec<_> = fields.iter().map(|(name, shape)| (name.clone(), Some(shape.ty.clone()))).collect();
            let widening = if self.target.is_some() { Widening::Evolution } else { Widening::Exact };
            self.found.learn(&typed, widening)?;
            for (name, _) in fields.iter().filter(|(_, shape)| shape.is_blob) {
                self.found.blobs.insert(self.found.first_spelling(name).to_owned());
            }
            for (name, _) in fields.iter().filter(|(_, shape)| shape.is_numeric_text) {
                self.found.numeric_texts.insert(self.found.first_spelling(name).to_owned());
            }
        }
        self.expect_key(types)?;
        if reading.finds_columns && reading.format == Format::Avro {
            for (name, shape) in fields.iter() {
                let name = self.found.first_spelling(name).to_owned();
                defaults::collect(&name, shape, &mut self.found.defaults);
            }
            if let Some(rows) = &mut self.rows {
                rows.use_defaults();
            }
        }
        Ok(())
    }

    /// The same for a key, whose fields need not be columns.
    pub fn expect_key(&mut self, types: MessageSchema<'a>) -> Result<(), String> {
        let fields = self.decoder.fields(types)?;
        if let Some(rows) = &mut self.rows {
            rows.expect(fields);
        }
        self.types = types;
        Ok(())
    }

    /// The table has a change in this topic.
    #[inline]
    pub fn learn_topic(&mut self, topic: &str) {
        if !self.has_topic {
            self.found.topics.insert(topic.to_owned());
            self.has_topic = true;
        }
    }

    /// Notes the names in a message's key. Fails if the key has changed so that rows would replace each other.
    pub fn learn_key(&mut self, names: Vec<&'a [u8]>) -> Result<(), String> {
        if names.is_empty() || names == self.key {
            return Ok(());
        }
        let key: Vec<_> = names.iter().map(|name| self.found.first_spelling(&unescaped(name)).to_owned()).collect();
        if self.found.key.is_empty() {
            self.found.key = key;
        } else if let Some(target) = self.planned().filter(|_| self.decoder.reading.format.has_changes()) {
            // With more columns in the database's key than in the table's, rows would replace each other.
            let is_kept = |name: &String| {
                let mut columns = target.written.iter().zip(&target.identifying);
                columns.any(|(written, identifies)| *identifies && written.to_lowercase() == name.to_lowercase())
            };
            if self.found.key.iter().all(is_kept) && !key.iter().all(is_kept) {
                let (old, new) = (self.found.key.join(", "), key.join(", "));
                return Err(format!("its key is [{new}] where it was [{old}]; load a new table with `key: [{new}]`"));
            }
        }
        self.key = names;
        Ok(())
    }

    /// Without a schema, a column gets the type of its first values.
    pub fn learn_row(&mut self, image: &[u8]) -> Result<(), JsonError> {
        let has_strangers = |rows: &RowsBuilder| rows.record.spellings.values().any(Option::is_none);
        let guesses = self.decoder.reading.finds_columns && self.types == MessageSchema::Unknown;
        if guesses && self.rows.as_ref().is_none_or(has_strangers) {
            if self.rows.is_none() && self.is_selected && !self.is_seen && self.decoder.reading.format.is_debezium() {
                self.decoder.warn_once(self.found.full_name(), |table| {
                    format!("{table}: its messages have no schema, so decimals and times stay as they were sent unless `schemas` gives their types")
                });
            }
            self.guess_columns(&members(image)?)?;
        }
        if self.decoder.reading.finds_columns && self.found.columns.is_empty() {
            return Err("the record is no object with a value in it, so it gives no column".to_owned().into());
        }
        self.is_seen = true;
        Ok(())
    }

    fn guess_columns(&mut self, members: &[JsonMember]) -> Result<(), String> {
        if members.len() > MAX_COLUMNS {
            return Err(too_many_columns(members.len()));
        }
        let planned = self.planned().map_or(&[][..], |target| &target.written);
        let (mut types, mut has_news) = (Vec::with_capacity(members.len()), false);
        for (place, (name, value)) in members.iter().enumerate() {
            let is_planned = self.rows.as_mut().is_some_and(|rows| rows.record.column_for(name, place).is_some());
            let ty = if is_planned { None } else { ValueSchema::guess(value).map(|shape| shape.ty) };
            let is_respelled = || planned.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(name));
            has_news |= ty.is_some() || (!is_planned && is_respelled());
            types.push(ty);
        }
        if !has_news && self.rows.is_some() {
            return Ok(());
        }
        let mut fields: Vec<_> = members.iter().map(|(name, _)| unescaped(name)).zip(types).collect();
        for ((name, ty), (_, value)) in fields.iter_mut().zip(members) {
            // JSON has these doubles only as text.
            if ty.is_some()
                && matches!(*value, b"\"NaN\"" | b"\"Infinity\"" | b"\"-Infinity\"")
                && self.found.columns.iter().any(|(known, ty)| known == name && *ty != Type::String)
            {
                *ty = Some(Type::Double);
            }
        }
        if self.found.knows(&fields) { Ok(()) } else { self.found.learn(&fields, Widening::Guess) }
    }

    /// What the batch has shown beyond the plan.
    pub fn finding(&self) -> Option<FoundTable> {
        (self.is_seen && self.planned().is_none_or(|target| target.found != self.found)).then(|| self.found.clone())
    }
}

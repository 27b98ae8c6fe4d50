//! Builds one table's changes from the JSON rows of messages. A message applies whole, or is rejected.
//!
//! Of an old image, only the columns that a delete needs are decoded, and only if the row went away.

mod avro;
mod scan;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::RecordBatch;
use jiter::Jiter;

pub use self::avro::AvroLayout;
use self::scan::Habits;
pub use self::scan::ScannedEvent;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::format::column::{RecordBuilder, Scalar, Values};
use crate::format::decoder::{DecodeOptions, PlannedTable};
use crate::format::encoding::Encoding;
use crate::format::event::RowChange;
use crate::format::event::debezium::is_placeholder;
use crate::format::json::{JsonError, members, parser, skip, unescaped};
use crate::format::made_up::{PartialImage, is_default, is_zero};
use crate::format::shape::FieldSchemas;
use crate::format::types::{Type, arrow_schema};
use crate::format::{Batch, Conventions, Decoded, Format, NOT_UTF8, Origin, Origins, OtherFields, Provenance, Reject};

/// So many rows show how much text each column will have.
const SAMPLE_ROWS: usize = 16;

pub struct RowsBuilder<'a> {
    target: &'a PlannedTable,
    reading: &'a DecodeOptions,
    pub conventions: Conventions,
    pub record: RecordBuilder,
    pub ops: Vec<Op>,
    origins: Vec<Origin>,
    pub rejects: Vec<Reject>,
    unchanged: Vec<(usize, usize)>,
    partial_images: Vec<PartialImage>,
    /// The row of the message being read, if its old image has a zero or a default in a column that identifies rows.
    zero_in_key: Option<usize>,
    truncates: bool,
    /// Those of the last message's schema.
    fields: Arc<FieldSchemas>,
    /// The columns that identify rows and have a default there, each with its place among them.
    key_defaults: Vec<(usize, usize)>,
    is_mysql: bool,
    /// Whether the image that was decoded last has only some of the columns.
    lacks_columns: bool,
    /// The identifying values of the image that was decoded last.
    identity: Vec<&'a [u8]>,
    /// All of the batch.
    text: &'a [u8],
    habits: Habits<'a>,
}

impl<'a> RowsBuilder<'a> {
    pub fn new(target: &'a PlannedTable, reading: &'a DecodeOptions, batch: &'a Batch, rows: usize) -> Self {
        let mut record = RecordBuilder::new(&target.columns, rows);
        (record.names, record.is_exact) = (target.written.clone(), target.grows);
        for (alias, name) in &target.found.aliases {
            let column = record.column_named(name);
            record.spellings.insert(alias.clone().into_bytes(), column);
        }
        let (table, is_typed) = (target.found.full_name(), reading.format.has_changes() || reading.format.is_avro());
        for (index, column) in record.columns.iter_mut().enumerate() {
            let full_name = format!("{table}.{}", target.columns[index].0);
            let specials = Arc::new(reading.specials.of_column(full_name, target.identifying[index]));
            column.visit(&mut |column| {
                let counts_nanos =
                    matches!(column.ty, Type::Time { digits: 7.. } | Type::Timestamp { digits: 7.., .. });
                column.specials = is_typed.then(|| specials.clone());
                column.cuts_nanos = is_typed && target.is_declared[index] && !counts_nanos;
            });
        }
        let point_may_group = batch.csv.is_some_and(|layout| layout.point_may_group());
        let mut rows = Self {
            conventions: Conventions { point_may_group, ..reading.conventions },
            ops: Vec::with_capacity(rows),
            origins: Vec::with_capacity(rows),
            rejects: Vec::new(),
            unchanged: Vec::new(),
            partial_images: Vec::new(),
            zero_in_key: None,
            truncates: false,
            fields: Arc::default(),
            key_defaults: Vec::new(),
            // Until a message tells. A tombstone does not.
            is_mysql: reading.format.is_debezium(),
            lacks_columns: false,
            identity: vec![&[]; target.columns.len()],
            text: &batch.text,
            habits: Habits::default(),
            target,
            reading,
            record,
        };
        rows.expect(Arc::default());
        rows
    }

    /// The rows that follow are written as `fields` say, and else as their format does without a schema.
    pub fn expect(&mut self, fields: Arc<FieldSchemas>) {
        let DecodeOptions { format, has_packed_decimals, .. } = *self.reading;
        for (index, column) in self.record.columns.iter_mut().enumerate() {
            let is_declared = self.target.is_declared[index];
            column.visit(&mut |column| {
                column.default = None;
                column.encoding = match column.ty {
                    Type::Decimal { scale, .. } if has_packed_decimals => Encoding::Decimal { scale: scale.into() },
                    Type::Boolean | Type::Bigint | Type::Double if !is_declared => Encoding::Guessed,
                    _ if format.is_debezium() => Encoding::Debezium,
                    _ => Encoding::Plain,
                }
            });
            if self.is_mysql && self.target.is_unsigned(index) {
                column.encoding = Encoding::Unsigned { is_packed: has_packed_decimals };
            }
        }
        self.habits.forget_columns();
        self.key_defaults.clear();
        for (place, (name, shape)) in fields.iter().enumerate() {
            let Some(index) = self.record.column_named(name) else { continue };
            if self.target.identifying[index] && shape.default.is_some() {
                self.key_defaults.push((index, place));
            }
            let column = &mut self.record.columns[index];
            let is_wrapped = shape.ty == Type::Bigint && matches!(column.encoding, Encoding::Unsigned { .. });
            if !is_wrapped {
                column.expect(shape, self.target.is_declared[index]);
            }
        }
        self.fields = fields;
    }

    /// The rows that follow are from Debezium's connector for MySQL, or from another.
    pub fn expect_connector(&mut self, is_mysql: bool) {
        if is_mysql != self.is_mysql {
            self.is_mysql = is_mysql;
            self.expect(self.fields.clone());
        }
    }

    /// Until the next [`Self::expect`], a field that a row lacks gets its default.
    pub fn use_defaults(&mut self) {
        for (path, default) in &self.target.found.defaults {
            let mut names = path.split('.');
            let Some(index) = names.next().and_then(|name| self.record.column_named(name)) else { continue };
            if let Some(column) = names.try_fold(&mut self.record.columns[index], |column, name| column.field(name)) {
                column.default = Some(default.as_str().into());
            }
        }
    }

    /// Decodes the next row from `jiter`, which reads `text`. [`Self::apply`] says what it is for.
    #[inline]
    pub fn read_image(&mut self, jiter: &mut Jiter, text: &'a [u8]) -> Result<(), JsonError> {
        let (row, may_lack_values) = (self.ops.len(), self.reading.format.is_debezium());
        self.identity.fill(&[]);
        let found = self.record.each_field(jiter, |jiter, index, column| {
            let peek = jiter.peek()?;
            let start = jiter.current_index();
            if may_lack_values && is_placeholder(&text[start..]) {
                jiter.known_skip(peek)?;
                self.unchanged.push((row, index));
                return Ok(true);
            }
            column.push_field(jiter, peek, row, &self.conventions)?;
            if self.target.identifying[index] {
                self.identity[index] = &text[start..jiter.current_index()];
            }
            Ok(true)
        })?;
        self.end_row(found)
    }

    fn end_row(&mut self, found: usize) -> Result<(), JsonError> {
        if found == 0 {
            let names = self.record.names.join(", ");
            return Err(format!("the record has none of the columns ({names}); check `schema` and `format`").into());
        }
        self.lacks_columns = found < self.record.columns.len();
        self.record.end_row(self.ops.len());
        Ok(())
    }

    fn read_whole(&mut self, image: &'a [u8]) -> Result<(), JsonError> {
        self.lacks_columns = false;
        if self.scan_image(image).is_some() {
            return Ok(());
        }
        let mut jiter = parser(image);
        self.read_image(&mut jiter, image)?;
        Ok(jiter.finish()?)
    }

    /// `is_read` if the row's new image has been decoded.
    #[inline]
    pub fn apply(&mut self, row: RowChange<'a>, is_read: bool, is_partitioned: bool) -> Result<(), JsonError> {
        let (old, after, unchanged) = match row {
            RowChange::Delete(before) => return self.push_old(Op::Delete, &[before]),
            RowChange::Insert(after) => (None, after, &b"{}"[..]),
            RowChange::Update { before, after } => (before, after, &b"{}"[..]),
            RowChange::Patch { old, after } => (Some(old), after, after),
        };
        if !is_read {
            self.read_whole(after)?;
        }
        if let Some(old) = old
            && self.identity_changed(old)?
        {
            self.push_old(Op::Before, &[old, unchanged])?;
            self.read_whole(after)?;
        }
        if let RowChange::Patch { old, after } = row
            && self.lacks_columns
        {
            self.keep_absent(old, after)?;
        }
        // Debezium tells of a new key by a delete and an insert. Only that insert can lack values.
        if let (RowChange::Insert(_), Some(&(last, column))) = (row, self.unchanged.last())
            && last == self.ops.len()
        {
            match self.ops.last_mut() {
                Some(op @ Op::Delete) if !is_partitioned => *op = Op::Before,
                _ => {
                    return Err(format!(
                        "column `{}`: the database left the value out, and the row's old key is unknown; \
                         set the table's REPLICA IDENTITY to FULL",
                        self.record.names[column]
                    )
                    .into());
                }
            }
        }
        self.ops.push(Op::Upsert);
        Ok(())
    }

    /// Unless MySQL logs whole rows, an update leaves out what it did not change. Maxwell may also leave out nulls,
    /// so a column that only `old` has became null.
    fn keep_absent(&mut self, old: &[u8], after: &[u8]) -> Result<(), JsonError> {
        if self.reading.has_full_images {
            return Ok(());
        }
        // Canal's minimal images lack the key, so they are bad records. Only NOBLOB leaves columns out.
        let may_be_left_out = |column| self.reading.format == Format::MaxwellJson || self.target.may_be_blob(column);
        let mut is_absent: Vec<_> = (0..self.target.columns.len()).map(may_be_left_out).collect();
        for (name, _) in members(after)?.into_iter().chain(members(old)?) {
            if let Some(column) = self.record.column_for(name, 0) {
                is_absent[column] = false;
            }
        }
        let row = self.ops.len();
        self.unchanged.extend((0..is_absent.len()).filter(|column| is_absent[*column]).map(|column| (row, column)));
        Ok(())
    }

    /// Notes the old image of the `event` that was just applied, if Debezium may have made its key up.
    #[inline]
    pub fn check_zeros(&mut self, event: &[u8], message_key: &[u8]) {
        let Some(row) = self.zero_in_key.take() else { return };
        let lake_name = |name: String| match self.record.column_named(&name) {
            Some(column) => self.target.columns[column].0.clone(),
            None => name,
        };
        let image = PartialImage::of(row, event, message_key, &self.fields, lake_name);
        self.partial_images.extend(image);
    }

    /// Each column comes from the first of `images` that has it.
    fn push_old(&mut self, op: Op, images: &[&[u8]]) -> Result<(), JsonError> {
        let (row, mut found) = (self.ops.len(), 0);
        let may_be_made_up = self.reading.format.is_debezium() && !self.reading.has_full_images;
        self.take_back(row);
        for image in images {
            found += self.record.each_field(&mut parser(image), |jiter, index, column| {
                let peek = jiter.peek()?;
                if self.target.in_deletes[index] && column.len() == row {
                    let start = jiter.current_index();
                    column.push_old_json(jiter, peek, &self.conventions)?;
                    let value = jiter.slice_to_current(start);
                    let is_own_default = |(column, place): &(usize, usize)| {
                        *column == index && is_default(&self.fields[*place].1, value)
                    };
                    let may_be_filler = may_be_made_up && self.target.identifying[index];
                    if may_be_filler && (is_zero(value) || self.key_defaults.iter().any(is_own_default)) {
                        self.zero_in_key = Some(row);
                    }
                } else {
                    jiter.known_skip(peek)?;
                }
                Ok(true)
            })?;
        }
        self.end_row(found)?;
        self.ops.push(op);
        Ok(())
    }

    /// Compares the text of values, so it may say yes for equal ones. Keys are compared later.
    fn identity_changed(&mut self, before: &[u8]) -> Result<bool, JsonError> {
        let mut unseen = self.target.identifying.iter().filter(|identifies| **identifies).count();
        let mut changed = false;
        self.record.each_field(&mut parser(before), |jiter, column, _| {
            let span = skip(jiter)?;
            if self.target.identifying[column] {
                changed = before[span] != *self.identity[column];
                unseen -= 1;
            }
            Ok(!changed && unseen > 0)
        })?;
        Ok(changed)
    }

    /// Deletes the row whose key a message's key is: an object, or the value of the one key column.
    pub fn delete_key(&mut self, key: &[u8]) -> Result<(), JsonError> {
        let mut needed = (0..self.identity.len()).filter(|column| self.target.identifying[*column]);
        match (needed.next(), needed.next()) {
            // The table's key is a column that the source adds.
            (None, _) => {}
            _ if key.starts_with(b"{") => {
                self.push_old(Op::Delete, &[key])?;
                self.zero_in_key = None;
                return Ok(());
            }
            (Some(column), None) if !key.is_empty() => {
                let text = std::str::from_utf8(key).or(Err(NOT_UTF8.to_owned()))?;
                let text = if text.starts_with('"') { unescaped(key) } else { text.to_owned() };
                let pushed = self.record.columns[column].push(Scalar::Text(&text), &self.conventions);
                pushed
                    .map_err(|why| format!("the tombstone's key, as column `{}`: {why}", self.record.names[column]))?;
            }
            _ => {
                let reason = "the tombstone's key does not give the table's key; `tombstones: ignore` passes over it";
                return Err(reason.to_owned().into());
            }
        }
        self.end_row(1)?;
        self.ops.push(Op::Delete);
        Ok(())
    }

    pub fn truncate(&mut self) {
        self.take_back(0);
        self.origins.clear();
        self.truncates = true;
    }

    fn take_back(&mut self, rows: usize) {
        self.record.truncate(rows);
        self.ops.truncate(rows);
        self.unchanged.truncate(self.unchanged.partition_point(|(row, _)| *row < rows));
        self.partial_images.truncate(self.partial_images.partition_point(|image| image.row < rows));
        self.zero_in_key.take_if(|row| *row >= rows);
    }

    /// Takes back what was written since the last message that was kept.
    pub fn give_up(&mut self) {
        self.take_back(self.origins.len());
    }

    /// Keeps the rows written since then.
    #[inline]
    pub fn keep(&mut self, origin: &Origin, has_several: bool) {
        for row in 0..(self.ops.len() - self.origins.len()) as u64 {
            self.add_origin(Origin { id: origin.id + if has_several { row } else { 0 }, ..origin.clone() });
        }
    }

    /// Keeps the image that was decoded last as all that its message does.
    #[inline]
    pub fn keep_upsert(&mut self, origin: &Origin) {
        self.ops.push(Op::Upsert);
        self.add_origin(origin.clone());
    }

    #[inline(always)]
    fn add_origin(&mut self, origin: Origin) {
        if self.origins.len() == SAMPLE_ROWS {
            self.reserve_texts(origin.span.end as usize);
        }
        self.origins.push(origin);
    }

    /// Makes room for the texts of the whole batch, by those in its first `bytes`.
    #[cold]
    fn reserve_texts(&mut self, bytes: usize) {
        for column in &mut self.record.columns {
            if let Values::Bytes(_, texts) = &mut column.values {
                let expected = (texts.len() * self.text.len()).checked_div(bytes).unwrap_or(0);
                texts.reserve_exact(expected.min(self.text.len()) * 9 / 8);
            }
        }
    }

    /// Whether its last row is of this message.
    pub fn has_kept(&self, origin: &Origin) -> bool {
        self.origins.last().is_some_and(|last| (last.part, last.id) == (origin.part, origin.id))
    }

    pub fn finish(self, batch: &Batch) -> Result<Decoded> {
        let rows = RecordBatch::try_new(arrow_schema(&self.target.columns), self.record.finish()?)?;
        let other_fields = match batch.csv {
            _ if self.reading.finds_columns => OtherFields::Nowhere,
            Some(layout) if layout.ignored.is_empty() => OtherFields::Nowhere,
            Some(_) => OtherFields::InEveryLine,
            None if self.reading.format.has_changes() => OtherFields::InImages,
            None => OtherFields::InRow,
        };
        let format = self.reading.format;
        let origins = Origins {
            text: Some(batch.text.clone()),
            schemas: batch.schemas.clone(),
            other_fields,
            provenance: if format.has_changes() { Provenance::Messages(format) } else { Provenance::Records },
            ..Origins::new(batch.name.clone(), self.origins, batch.wording)
        };
        let decoded = Decoded::new(ChangeBatch { rows, ops: self.ops }, origins, self.rejects);
        Ok(Decoded {
            truncates: self.truncates,
            unchanged: self.unchanged,
            partial_images: self.partial_images,
            ..decoded
        })
    }
}

//! Debezium's change events, bare or wrapped with their schema.
//!
//! Of a before-image, only the columns that identify a row are decoded, and only if the row went away.

use std::ops::Range;

use jiter::Peek;
use serde_json::Value;

use super::column::{Encoding, Record};
use super::json::{JsonError, parser, skip};
use super::{Conventions, find_name};
use crate::change::Op;

const UNAVAILABLE: &[u8] = b"__debezium_unavailable_value";

pub struct Debezium<'a> {
    conventions: &'a Conventions,
    /// For each column, whether a delete needs it.
    in_deletes: &'a [bool],
    /// For each column, whether a change of it means that another row goes away.
    identifying: &'a [bool],
    may_lack_values: bool,
    schema: Vec<u8>,
    /// Where each column was in the current after-image.
    spans: Vec<Range<usize>>,
}

impl<'a> Debezium<'a> {
    /// `text` is all that will be decoded.
    pub fn new(conventions: &'a Conventions, in_deletes: &'a [bool], identifying: &'a [bool], text: &[u8]) -> Self {
        let may_lack_values = memchr::memmem::find(text, UNAVAILABLE).is_some();
        Self {
            conventions,
            in_deletes,
            identifying,
            may_lack_values,
            schema: Vec::new(),
            spans: vec![0..0; identifying.len()],
        }
    }

    /// Adds the event's rows to `record` and their operations to `ops`.
    pub fn push(&mut self, text: &[u8], record: &mut Record, ops: &mut Vec<Op>) -> Result<(), JsonError> {
        let mut jiter = parser(text);
        if text == b"null" || !matches!(jiter.next_object_bytes()?, Some(b"schema" | b"payload")) {
            self.use_schema(&[], record)?;
            return self.push_payload(text, record, ops);
        }
        let (mut schema, mut payload) = (0..0, None);
        let mut jiter = parser(text);
        let mut key = jiter.next_object_bytes()?;
        while let Some(name) = key {
            match name {
                b"schema" => schema = skip(&mut jiter)?,
                b"payload" => payload = Some(skip(&mut jiter)?),
                _ => jiter.next_skip()?,
            }
            key = jiter.next_key_bytes()?;
        }
        jiter.finish()?;
        self.use_schema(&text[schema], record)?;
        self.push_payload(payload.map_or(text, |payload| &text[payload]), record, ops)
    }

    fn push_payload(&mut self, text: &[u8], record: &mut Record, ops: &mut Vec<Op>) -> Result<(), JsonError> {
        if text == b"null" {
            return Ok(());
        }
        let row = ops.len();
        let (mut before, mut after, mut op) = (None, None, None);
        let mut jiter = parser(text);
        let mut key = jiter.next_object_bytes()?;
        while let Some(name) = key {
            let is = |wanted: &[u8]| name.eq_ignore_ascii_case(wanted);
            let (is_before, is_after, is_op) = (is(b"before"), is(b"after"), is(b"op"));
            match jiter.peek()? {
                Peek::Null => jiter.known_null()?,
                _ if is_before => before = Some(&text[skip(&mut jiter)?]),
                _ if is_after => {
                    let start = jiter.current_index();
                    self.spans.fill(0..0);
                    record.push_object(
                        &mut jiter,
                        row,
                        self.conventions,
                        |_| true,
                        |column, span| self.spans[column] = span,
                    )?;
                    after = Some(&text[start..jiter.current_index()]);
                }
                _ if is_op => op = Some(&text[skip(&mut jiter)?]),
                _ => jiter.next_skip()?,
            }
            key = jiter.next_key_bytes()?;
        }
        jiter.finish()?;

        let refuse = |reason: &str| Err(reason.to_owned().into());
        match (op, before, after) {
            (Some(b"\"c\"" | b"\"r\"" | b"\"u\""), before, Some(after)) => {
                self.check_whole(text, record)?;
                if let Some(before) = before
                    && self.identity_changed(before, text, record)?
                {
                    self.push_before(before, record, row)?;
                    ops.push(Op::Before);
                    record.push_object(&mut parser(after), row + 1, self.conventions, |_| true, |_, _| {})?;
                }
                ops.push(Op::Upsert);
            }
            (Some(b"\"d\""), Some(before), _) => {
                self.push_before(before, record, row)?;
                ops.push(Op::Delete);
            }
            // A logical message carries no row.
            (Some(b"\"m\""), None, None) => {}
            (Some(b"\"c\"" | b"\"r\"" | b"\"u\""), ..) => {
                return refuse("the event writes a row, but its `after` is null");
            }
            (Some(b"\"d\""), ..) => {
                return refuse("the delete has no `before`, so its key is unknown; give the table a replica identity");
            }
            (Some(b"\"t\""), ..) => {
                return refuse("the event truncates the table, which a files source cannot do; load a new table");
            }
            (Some(op), ..) => {
                return refuse(&format!(
                    "`op` is {}, not c, r, u or d",
                    String::from_utf8_lossy(&op[..op.len().min(80)])
                ));
            }
            (None, ..) => {
                return refuse("the record has no `op`, so it is no Debezium event; plain records need `format: json`");
            }
        }
        Ok(())
    }

    fn push_before(&self, before: &[u8], record: &mut Record, row: usize) -> Result<(), JsonError> {
        record.truncate(row);
        record.push_object(&mut parser(before), row, self.conventions, |column| self.in_deletes[column], |_, _| {})
    }

    /// Compares the text of values, so it may say yes for equal ones. Keys are compared later.
    fn identity_changed(&self, before: &[u8], event: &[u8], record: &mut Record) -> Result<bool, JsonError> {
        let mut unseen = self.identifying.iter().filter(|identifies| **identifies).count();
        let mut changed = false;
        record.each_field(&mut parser(before), |jiter, column, _| {
            let span = skip(jiter)?;
            if self.identifying[column] {
                changed = before[span] != event[self.spans[column].clone()];
                unseen -= 1;
            }
            Ok(!changed && unseen > 0)
        })?;
        Ok(changed)
    }

    fn check_whole(&self, event: &[u8], record: &Record) -> Result<(), JsonError> {
        let lacks =
            |span: &Range<usize>| memchr::memmem::find(&event[span.clone()], UNAVAILABLE).is_some_and(|at| at <= 2);
        match self.may_lack_values.then(|| self.spans.iter().position(lacks)).flatten() {
            Some(column) => Err(format!(
                "column `{}`: the value \"__debezium_unavailable_value\" stands for one that the database left out; \
                 set the table's REPLICA IDENTITY to FULL",
                record.names[column]
            )
            .into()),
            None => Ok(()),
        }
    }

    /// Takes units and scales from the schema that came with an event.
    fn use_schema(&mut self, text: &[u8], record: &mut Record) -> Result<(), JsonError> {
        if text == self.schema {
            return Ok(());
        }
        let schema = if text.is_empty() {
            Value::Null
        } else {
            serde_json::from_slice(text).map_err(|e| format!("its `schema` is bad: {e}"))?
        };
        let fields = |schema: &'_ Value| schema["fields"].as_array().cloned().unwrap_or_default();
        record.columns.iter_mut().for_each(|column| column.encoding = Encoding::Plain);
        for field in fields(&schema).iter().filter(|image| image["field"] == "after").flat_map(fields) {
            let Some(column) =
                find_name(record.names.iter().map(String::as_str), field["field"].as_str().unwrap_or_default())
            else {
                continue;
            };
            let scale = field["parameters"]["scale"].as_str().and_then(|scale| scale.parse().ok());
            record.columns[column].encoding =
                match (field["name"].as_str().and_then(|name| name.rsplit('.').next()), scale) {
                    (Some("Decimal"), Some(scale)) => Encoding::Decimal { scale },
                    (Some("Time" | "Timestamp"), _) => Encoding::Ticks(1_000_000),
                    (Some("MicroTime" | "MicroTimestamp"), _) => Encoding::Ticks(1000),
                    (Some("NanoTime" | "NanoTimestamp"), _) => Encoding::Ticks(1),
                    _ => Encoding::Plain,
                };
        }
        self.schema = text.to_vec();
        Ok(())
    }
}

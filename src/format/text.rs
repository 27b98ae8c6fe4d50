//! Decodes a run of whole text records.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use parking_lot::Mutex;

use super::column::Record;
use super::csv::CsvLayout;
use super::debezium::Debezium;
use super::framing::Framing;
use super::json::parser;
use super::types::{Columns, arrow_schema};
use super::{Conventions, Decoded, Origin, Origins, Reject, escaped};
use crate::change::{ChangeBatch, Op};
use crate::error::Result;

const MAX_WARNINGS: usize = 20;

/// How the records of one file are written.
pub enum Syntax {
    Json(Framing),
    Debezium(Framing),
    Csv(CsvLayout),
}

impl Syntax {
    pub fn framing(&self) -> Framing {
        match self {
            Self::Json(framing) | Self::Debezium(framing) => *framing,
            Self::Csv(layout) => layout.framing(),
        }
    }
}

pub struct TextDecoder {
    columns: Columns,
    conventions: Conventions,
    in_deletes: Vec<bool>,
    identifying: Vec<bool>,
    reported: Mutex<BTreeSet<String>>,
}

impl TextDecoder {
    /// Deletes get the columns named in `in_deletes`. An update of one in `identifying` also gives its old image.
    pub fn new(columns: Columns, conventions: Conventions, in_deletes: &[String], identifying: &[String]) -> Self {
        let mask = |names: &[String]| columns.iter().map(|(name, _)| names.contains(name)).collect();
        Self {
            in_deletes: mask(in_deletes),
            identifying: mask(identifying),
            columns,
            conventions,
            reported: Mutex::default(),
        }
    }

    /// `text` starts after `lines_before` lines and `offset` bytes of the file, and has about `records` records.
    pub fn decode(
        &self,
        name: Arc<str>,
        syntax: &Syntax,
        text: Bytes,
        lines_before: u64,
        offset: u64,
        records: usize,
    ) -> Result<Decoded> {
        let point_may_group = matches!(syntax, Syntax::Csv(layout) if layout.point_may_group());
        let conventions = Conventions { point_may_group, ..self.conventions };
        let mut debezium = Debezium::new(&conventions, &self.in_deletes, &self.identifying, &text);
        let (framing, mut record, mut fields) = (syntax.framing(), Record::new(&self.columns, records), Vec::new());
        let (mut ops, mut origins, mut rejects) =
            (Vec::with_capacity(records), Vec::with_capacity(records), Vec::new());
        let (mut start, mut line) = (0, lines_before + 1);
        while start < text.len() {
            let whole = &text[start..framing.record_end(&text[start..]).map_or(text.len(), |end| start + end)];
            let span = framing.content(whole);
            let (content, row) = (&whole[span.clone()], ops.len());
            let pushed = match syntax {
                _ if content.is_empty() => Ok(()),
                Syntax::Csv(layout) => layout
                    .push(content, &mut fields, &mut record, &conventions)
                    .map(|any| ops.extend(any.then_some(Op::Upsert))),
                Syntax::Debezium(_) => {
                    debezium.push(content, &mut record, &mut ops).map_err(|error| error.describe(content))
                }
                Syntax::Json(_) => {
                    let mut jiter = parser(content);
                    ops.push(Op::Upsert);
                    let pushed = record.push_object(&mut jiter, row, &conventions, |_| true, |_, _| {});
                    pushed.and_then(|()| Ok(jiter.finish()?)).map_err(|error| error.describe(content))
                }
            };
            let origin = Origin {
                part: 0,
                number: line + if span.start > 0 { framing.lines(&whole[..span.start]) } else { 0 },
                id: offset + (start + span.start) as u64,
                span: (start + span.start) as u32..(start + span.end) as u32,
            };
            match pushed {
                Ok(()) => origins.resize(ops.len(), origin),
                Err(reason) => {
                    record.truncate(row);
                    ops.truncate(row);
                    rejects.push(Reject { origin, reason, raw: escaped(content) });
                }
            }
            line += if framing == Framing::Lines { 1 } else { framing.lines(whole) };
            start += whole.len();
        }
        let unknown = record.spellings.iter().filter(|(_, column)| column.is_none());
        let in_header = if let Syntax::Csv(layout) = syntax { &layout.ignored[..] } else { &[] };
        self.report_ignored(
            &name,
            unknown.map(|(key, _)| String::from_utf8_lossy(key).into_owned()).chain(in_header.iter().cloned()),
        );
        let rows = RecordBatch::try_new(arrow_schema(&self.columns), record.finish()?)?;
        let origins = Origins { name, text: Some(text.clone()), rows: origins, wording: Origins::LINE };
        Ok(Decoded::new(ChangeBatch { rows, ops }, origins, rejects))
    }

    fn report_ignored(&self, file: &str, fields: impl Iterator<Item = String>) {
        for field in fields {
            let mut reported = self.reported.lock();
            if reported.len() < MAX_WARNINGS && reported.insert(field.clone()) {
                log::warn!(
                    "{file}: the field {} is not in the source's `schema`, so it is left out",
                    super::excerpt(&field)
                );
            }
        }
    }
}

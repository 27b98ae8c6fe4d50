//! The lines of a `COPY`, on their way to the worker that decodes them, which may be another process's.

use std::sync::Arc;

use super::Postgres;
use super::shape::PostgresShape;
use crate::format::ChangeBuilder;
use crate::format::postgres::TupleLayout;
use crate::source::database::server::{Captured, RawRows, RowsText};

/// How the lines of one table are read.
#[derive(Clone)]
pub struct CopyLayout {
    tuples: Arc<TupleLayout>,
    checksum: u32,
}

impl CopyLayout {
    /// For lines that have all the table's columns.
    pub fn new(postgres: &Postgres, Captured { table, shape }: &Captured<PostgresShape>) -> Self {
        let columns: Vec<_> = shape.columns.iter().map(|column| (&column.name, &column.kind)).collect();
        let checksum = crc32fast::hash(format!("{table:?} {columns:?}").as_bytes());
        Self { tuples: postgres.layout(table, &shape.columns), checksum }
    }

    /// `text` has whole lines.
    pub fn lines(&self, text: Vec<u8>) -> Box<dyn RawRows> {
        let records = memchr::memchr_iter(b'\n', &text).count();
        let rows = RowsText { layout: self.checksum, records, text: text.into() };
        Box::new(CopyLines { tuples: self.tuples.clone(), rows })
    }

    /// Those that another process has read. `None` if that has planned the table otherwise.
    pub fn lines_of_leader(&self, rows: &RowsText) -> Option<Box<dyn RawRows>> {
        (rows.layout == self.checksum)
            .then(|| Box::new(CopyLines { tuples: self.tuples.clone(), rows: rows.clone() }) as _)
    }
}

struct CopyLines {
    tuples: Arc<TupleLayout>,
    rows: RowsText,
}

impl RawRows for CopyLines {
    fn records(&self) -> usize {
        self.rows.records
    }

    fn bytes(&self) -> usize {
        self.rows.text.len()
    }

    fn alters(&self) -> bool {
        false
    }

    fn text(&self) -> Option<RowsText> {
        Some(self.rows.clone())
    }

    fn decode(&self, changes: &mut ChangeBuilder) {
        self.tuples.push_lines(changes, &self.rows.text);
    }
}

//! Rows as a table for people to read, a page at a time.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use console::measure_text_width;

use crate::base::error::Result;
use crate::format::render::printable;

/// The widths of columns fit one page, and then the header is printed again.
const PAGE_ROWS: usize = 10_000;
const PAGE_BYTES: usize = 16 << 20;
/// What a value shows, since the widest sets the width of every row.
const LINE_CHARACTERS: usize = 1000;
const VALUE_LINES: usize = 200;

/// The rows that wait to be printed.
pub struct Page {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
    bytes: usize,
    shows_all: bool,
    /// How many values were cut, on this page and those before.
    pub values_cut: usize,
}

impl Page {
    /// With `shows_all`, no value is cut.
    pub fn new(schema: &Schema, shows_all: bool) -> Self {
        let header = schema.fields().iter().map(|field| cell(field.name())).collect();
        Self { header, rows: Vec::new(), bytes: 0, shows_all, values_cut: 0 }
    }

    /// Whether no row waits to be printed.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Takes rows from `start` on until it is full, and says where it stopped.
    pub fn fill(&mut self, rows: &RecordBatch, start: usize) -> Result<usize> {
        let options = FormatOptions::new().with_display_error(true);
        let columns = rows.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        for row in start..rows.num_rows() {
            if self.rows.len() >= PAGE_ROWS || self.bytes >= PAGE_BYTES {
                return Ok(row);
            }
            let mut cells = Vec::new();
            for column in &columns {
                let mut text = column.value(row).to_string();
                if !self.shows_all
                    && let Some(start) = cut(&text)
                {
                    text = start;
                    self.values_cut += 1;
                }
                self.bytes += text.len() + size_of::<String>();
                cells.push(cell(&text));
            }
            self.rows.push(cells);
        }
        Ok(rows.num_rows())
    }

    /// Prints the header and the rows, and is empty afterwards.
    pub fn write(&mut self, sink: &mut dyn Write) -> io::Result<()> {
        let rows = std::mem::take(&mut self.rows);
        self.bytes = 0;
        let mut widths = vec![0; self.header.len()];
        for cells in std::iter::once(&self.header).chain(&rows) {
            for (width, cell) in widths.iter_mut().zip(cells) {
                *width = cell.split('\n').map(measure_text_width).fold(*width, usize::max);
            }
        }
        let rule: String = widths.iter().map(|width| format!("+{}", "-".repeat(width + 2))).collect();
        writeln!(sink, "{rule}+")?;
        write_row(sink, &self.header, &widths)?;
        writeln!(sink, "{rule}+")?;
        for cells in &rows {
            write_row(sink, cells, &widths)?;
        }
        writeln!(sink, "{rule}+")
    }
}

fn cell(text: &str) -> String {
    printable(text).replace('\t', "\\t")
}

/// What is shown of a value, if that is not all of it.
fn cut(text: &str) -> Option<String> {
    let mut is_cut = false;
    let mut shown = Vec::new();
    let mut lines = text.split('\n');
    for line in lines.by_ref().take(VALUE_LINES) {
        let end = line.char_indices().nth(LINE_CHARACTERS).map(|(end, _)| end);
        is_cut |= end.is_some();
        shown.push(end.map_or_else(|| line.to_owned(), |end| format!("{}…", &line[..end])));
    }
    if lines.next().is_some() {
        is_cut = true;
        shown.push("…".to_owned());
    }
    is_cut.then(|| shown.join("\n"))
}

fn write_row(sink: &mut dyn Write, cells: &[String], widths: &[usize]) -> io::Result<()> {
    let height = cells.iter().map(|cell| cell.split('\n').count()).max().unwrap_or(1);
    let mut lines: Vec<_> = cells.iter().map(|cell| cell.split('\n')).collect();
    for _ in 0..height {
        for (lines, width) in lines.iter_mut().zip(widths) {
            let line = lines.next().unwrap_or_default();
            write!(sink, "| {line}{} ", " ".repeat(width - measure_text_width(line)))?;
        }
        writeln!(sink, "|")?;
    }
    Ok(())
}

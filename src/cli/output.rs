//! Prints rows as they come, in one of four formats.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::util::pretty::pretty_format_batches_with_schema;
use clap::{Args, ValueEnum};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use crate::error::{Error, Result};
use crate::format::render::{flatten, json_lines};

/// A table's column widths fit this many rows, and then its header is printed again.
const PAGE_ROWS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    Csv,
    Parquet,
}

#[derive(Args)]
pub struct Output {
    /// By default a table, or what the name of --output ends with
    #[arg(long)]
    format: Option<Format>,
    /// Write to this file instead of stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Output {
    pub fn print_all(&self, rows: RecordBatch) -> Result<()> {
        self.print(&rows.schema(), std::iter::once(Ok(rows)))
    }

    /// A file appears only once it is whole.
    pub fn print(&self, schema: &SchemaRef, rows: impl Iterator<Item = Result<RecordBatch>>) -> Result<()> {
        let replaceable =
            self.output.as_deref().filter(|path| path.symlink_metadata().map_or(true, |existing| existing.is_file()));
        let partial = replaceable.map(|path| path.with_file_name(format!(".{}.part", uuid::Uuid::new_v4())));
        let print = || {
            let mut printer = self.printer_to(partial.as_deref().or(self.output.as_deref()), schema)?;
            rows.into_iter().try_for_each(|batch| printer.print(&batch?))?;
            printer.finish()
        };
        let printed = print();
        let Some((partial, path)) = partial.as_ref().zip(replaceable) else { return printed };
        let published = printed
            .and_then(|()| std::fs::rename(partial, path).map_err(|e| Error::storage("write", path.display(), e)));
        published.inspect_err(|_| drop(std::fs::remove_file(partial)))
    }

    /// For rows that others read while they are being printed.
    pub fn printer(&self, schema: &SchemaRef) -> Result<Printer> {
        self.printer_to(self.output.as_deref(), schema)
    }

    fn printer_to(&self, path: Option<&Path>, schema: &SchemaRef) -> Result<Printer> {
        let name = self.output.as_ref().map_or("the output".into(), |path| path.display().to_string());
        let sink: Box<dyn Write + Send> = match path {
            Some(path) => Box::new(File::create(path).map_err(|e| Error::storage("write", &name, e))?),
            None => Box::new(io::stdout()),
        };
        let by_name = || Format::from_str(self.output.as_ref()?.extension()?.to_str()?, true).ok();
        let format = self.format.or_else(by_name).unwrap_or(Format::Table);
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_max_row_group_bytes(Some(64 << 20))
            .build();
        let parquet = (format == Format::Parquet)
            .then(|| ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties)))
            .transpose()?;
        Ok(Printer {
            name,
            sink: BufWriter::new(sink),
            format,
            schema: schema.clone(),
            parquet,
            page: Vec::new(),
            has_header: false,
        })
    }
}

pub struct Printer {
    name: String,
    sink: BufWriter<Box<dyn Write + Send>>,
    format: Format,
    schema: SchemaRef,
    parquet: Option<ArrowWriter<Vec<u8>>>,
    page: Vec<RecordBatch>,
    has_header: bool,
}

impl Printer {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.sink.write_all(bytes).map_err(|e| Error::storage("write", &self.name, e))
    }

    pub fn print(&mut self, rows: &RecordBatch) -> Result<()> {
        match (&mut self.parquet, self.format) {
            (Some(writer), _) => {
                writer.write(rows)?;
                let encoded = std::mem::take(writer.inner_mut());
                self.write(&encoded)
            }
            (_, Format::Jsonl) => self.write(&json_lines(rows)?),
            (_, Format::Csv) => {
                let mut writer = arrow::csv::WriterBuilder::new().with_header(!self.has_header).build(Vec::new());
                writer.write(&flatten(rows)?)?;
                self.has_header = true;
                self.write(&writer.into_inner())
            }
            _ => {
                self.page.push(flatten(rows)?);
                if self.page.iter().map(RecordBatch::num_rows).sum::<usize>() >= PAGE_ROWS {
                    self.flush()
                } else {
                    Ok(())
                }
            }
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        let page = std::mem::take(&mut self.page);
        if let Some(first) = page.first().filter(|_| !self.has_header || page.iter().any(|rows| rows.num_rows() > 0)) {
            self.has_header = true;
            self.write(format!("{}\n", pretty_format_batches_with_schema(first.schema(), &page)?).as_bytes())?;
        }
        self.sink.flush().map_err(|e| Error::storage("write", &self.name, e))
    }

    pub fn finish(mut self) -> Result<()> {
        match self.parquet.take() {
            Some(writer) => self.write(&writer.into_inner()?)?,
            None if !self.has_header && !self.schema.fields().is_empty() => {
                self.print(&RecordBatch::new_empty(self.schema.clone()))?
            }
            None => {}
        }
        self.flush()
    }
}

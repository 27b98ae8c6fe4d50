//! Prints rows as they come, in one of four formats.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringBuilder};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use clap::{Args, ValueEnum};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::table::Page;
use crate::base::error::{Error, Result};
use crate::format::render::{flatten, is_formula, json_lines, printable, printable_json};
use crate::hudi::schema::conform_array;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OutputFormat {
    Table,
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    Csv,
    Parquet,
}

#[derive(Args)]
pub struct OutputArguments {
    /// By default a table, or what the name of --output ends with
    #[arg(long)]
    format: Option<OutputFormat>,
    /// Write to this file instead of stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Cut no long value of a table, and put no ' before CSV text that a spreadsheet would run as a formula
    #[arg(long)]
    exact: bool,
}

impl OutputArguments {
    /// Prints a result that is a single batch.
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
        let (is_terminal, sink): (bool, Box<dyn Write + Send>) = match path {
            Some(path) => {
                let file = File::create(path).map_err(|e| Error::storage("write", &name, e))?;
                (file.is_terminal(), Box::new(file))
            }
            None => (io::stdout().is_terminal(), Box::new(io::stdout())),
        };
        let by_name = || OutputFormat::from_str(self.output.as_ref()?.extension()?.to_str()?, true).ok();
        let format = self.format.or_else(by_name).unwrap_or(OutputFormat::Table);
        if format == OutputFormat::Parquet && is_terminal {
            return Err(Error::Usage("Parquet is not for a terminal; name a file with --output".into()));
        }
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_max_row_group_bytes(Some(64 << 20))
            .build();
        let schema = &if format == OutputFormat::Parquet { for_parquet(schema) } else { schema.clone() };
        let parquet = (format == OutputFormat::Parquet)
            .then(|| ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties)))
            .transpose()?;
        Ok(Printer {
            name,
            sink: BufWriter::new(sink),
            format,
            schema: schema.clone(),
            parquet,
            page: Page::new(schema, self.exact),
            is_terminal,
            is_exact: self.exact,
            formulas: 0,
            has_header: false,
        })
    }
}

/// Parquet has no unit of seconds, and would hold such times as bare numbers.
fn for_parquet(schema: &Schema) -> SchemaRef {
    fn in_millis(field: &FieldRef) -> FieldRef {
        let data_type = match field.data_type() {
            DataType::Timestamp(TimeUnit::Second, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone.clone()),
            DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
            DataType::List(element) => DataType::List(in_millis(element)),
            DataType::Map(entries, is_sorted) => DataType::Map(in_millis(entries), *is_sorted),
            DataType::Struct(fields) => DataType::Struct(fields.iter().map(in_millis).collect()),
            other => other.clone(),
        };
        Arc::new(Field::clone(field).with_data_type(data_type))
    }
    Arc::new(Schema::new(schema.fields().iter().map(in_millis).collect::<Vec<_>>()))
}

/// Writes batches to stdout or to a file, in one format.
pub struct Printer {
    name: String,
    sink: BufWriter<Box<dyn Write + Send>>,
    format: OutputFormat,
    schema: SchemaRef,
    parquet: Option<ArrowWriter<Vec<u8>>>,
    page: Page,
    is_terminal: bool,
    is_exact: bool,
    /// How many texts of CSV have got a `'`.
    formulas: usize,
    has_header: bool,
}

impl Printer {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.sink.write_all(bytes).map_err(|e| Error::storage("write", &self.name, e))
    }

    /// Takes the next rows, which may wait in a buffer or a page.
    pub fn print(&mut self, rows: &RecordBatch) -> Result<()> {
        match (&mut self.parquet, self.format) {
            (Some(writer), _) => {
                let columns = rows.columns().iter().zip(self.schema.fields());
                let columns = columns.map(|(column, field)| conform_array(column, field.data_type()));
                writer.write(&RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_, _>>()?)?)?;
                let encoded = std::mem::take(writer.inner_mut());
                self.write(&encoded)
            }
            (_, OutputFormat::Jsonl) => {
                let lines = json_lines(rows)?;
                // Any control character that JSON leaves as it is begins with one of these bytes.
                match memchr::memchr3(0x7F, 0xC2, 0xE2, &lines) {
                    Some(_) => self.write(printable_json(&String::from_utf8_lossy(&lines)).as_bytes()),
                    None => self.write(&lines),
                }
            }
            (_, OutputFormat::Csv) => self.print_csv(flatten(rows)?),
            _ => self.print_table(&flatten(rows)?),
        }
    }

    fn print_csv(&mut self, mut rows: RecordBatch) -> Result<()> {
        if !self.is_exact {
            rows = self.without_formulas(&rows)?;
        }
        let mut writer = arrow::csv::WriterBuilder::new().with_header(!self.has_header).build(Vec::new());
        writer.write(&rows)?;
        self.has_header = true;
        let text = writer.into_inner();
        if self.is_terminal {
            self.write(printable(&String::from_utf8_lossy(&text)).as_bytes())
        } else {
            self.write(&text)
        }
    }

    /// Puts `'` before each name and text that a spreadsheet would run.
    fn without_formulas(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = Vec::new();
        for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            let mut name = field.name().clone();
            if !self.has_header && is_formula(&name) {
                name.insert(0, '\'');
                self.formulas += 1;
            }
            columns.push((name, self.texts_without_formulas(column), true));
        }
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    }

    fn texts_without_formulas(&mut self, column: &ArrayRef) -> ArrayRef {
        let Some(texts) = column.as_string_opt::<i32>().filter(|texts| texts.iter().flatten().any(is_formula)) else {
            return column.clone();
        };
        let mut safe = StringBuilder::with_capacity(texts.len(), 0);
        for text in texts {
            match text {
                Some(text) if is_formula(text) => {
                    safe.append_value(format!("'{text}"));
                    self.formulas += 1;
                }
                _ => safe.append_option(text),
            }
        }
        Arc::new(safe.finish())
    }

    fn print_table(&mut self, rows: &RecordBatch) -> Result<()> {
        let mut taken = self.page.fill(rows, 0)?;
        while taken < rows.num_rows() {
            self.write_page()?;
            taken = self.page.fill(rows, taken)?;
        }
        Ok(())
    }

    fn write_page(&mut self) -> Result<()> {
        self.has_header = true;
        self.page.write(&mut self.sink).map_err(|e| Error::storage("write", &self.name, e))
    }

    /// Writes out the buffer, and a page that is not full yet.
    pub fn flush(&mut self) -> Result<()> {
        if !self.page.is_empty() {
            self.write_page()?;
        }
        self.sink.flush().map_err(|e| Error::storage("write", &self.name, e))
    }

    /// Ends the output, with a header even if there were no rows, and warns of values that were cut or got a `'`.
    pub fn finish(mut self) -> Result<()> {
        match self.parquet.take() {
            Some(writer) => self.write(&writer.into_inner()?)?,
            None if self.has_header || self.schema.fields().is_empty() => {}
            None if self.format == OutputFormat::Table => self.write_page()?,
            None => self.print(&RecordBatch::new_empty(self.schema.clone()))?,
        }
        self.flush()?;
        if self.formulas > 0 {
            let count = self.formulas;
            log::warn!("texts that got a ' so that no spreadsheet runs them: {count}; --exact leaves them as they are");
        }
        if self.page.values_cut > 0 {
            log::warn!("long values that were cut: {}; --exact or another --format prints all", self.page.values_cut);
        }
        Ok(())
    }
}

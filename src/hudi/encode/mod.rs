//! Writes rows with their meta columns as Parquet, for base files and log blocks.
//!
//! The `parquet` crate lays the file out, and encodes floats, booleans and nested columns. The other columns go
//! straight from Arrow's buffers to pages. Those are plain or use a dictionary, which every reader of Hudi knows.

mod bounds;
mod chunk;
mod compression;
mod fixed_width;
mod floats;
mod hybrid;
mod page;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::arrow::{ArrowWriter, add_encoded_arrow_schema_to_metadata};
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use self::chunk::ColumnChunk;
use self::floats::{TypeOrderSink, drop_bounds_if_nan};
use super::base_file::{EncodedChunk, ParquetFile};
use super::merge::MergedRows;
use super::schema::{COMMIT_SEQNO, FILE_NAME, PARTITION_PATH, TableSchema};
use crate::base::change::batch_bytes;
use crate::base::error::{Error, Result};

/// Rows wait until they make a page of about this many, or take so much memory.
pub const PAGE_ROWS: usize = 16 << 10;
const PENDING_BYTES: usize = 8 << 20;
/// A writer holds one encoded row group in memory. The smaller they are, the more of them a rewrite leaves untouched.
const ROW_GROUP_ROWS: usize = 128 << 10;
const ROW_GROUP_BYTES: usize = 32 << 20;
/// Readers size their batches by a row group's average row, so this bounds a batch where wide rows come in a run.
const ROW_GROUP_DECODED_BYTES: usize = 64 << 20;
/// The `parquet` crate begins every column with a dictionary, and gives it up at this size.
const SMALL_DICTIONARY_BYTES: usize = 32 << 10;

pub fn writer_properties(avro_schema: &str) -> WriterPropertiesBuilder {
    let pair = |key: &str, value: &str| KeyValue::new(key.to_owned(), value.to_owned());
    WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
        .set_key_value_metadata(Some(vec![
            pair("parquet.avro.schema", avro_schema),
            pair("writer.model.name", "avro"),
            // Says that the calendar is Gregorian throughout. Without it, Spark refuses times before 1900 and dates
            // before 1582.
            pair("org.apache.spark.version", "3.0.0"),
        ]))
}

/// The values of the two meta columns that are the same throughout a file. Rows come without them.
#[derive(Clone, Copy)]
pub struct Constants<'a> {
    pub partition_path: &'a str,
    pub file_name: &'a str,
}

impl<'a> Constants<'a> {
    fn get(self, column: &str) -> Option<&'a str> {
        match column {
            PARTITION_PATH => Some(self.partition_path),
            FILE_NAME => Some(self.file_name),
            _ => None,
        }
    }
}

/// One column of the open row group.
enum Column {
    Constant(String),
    Flat(Box<ColumnChunk>),
    /// One for each leaf.
    Other(Vec<ArrowColumnWriter>),
    /// From another file, with a chunk for each leaf.
    Copied(Vec<EncodedChunk>),
}

/// One Parquet file, which it writes a row group at a time.
pub struct ParquetWriter<W: Write + Send> {
    file: SerializedFileWriter<TypeOrderSink<W>>,
    factory: ArrowRowGroupWriterFactory,
    stored: SchemaRef,
    partition_path: String,
    file_name: String,
    pending: Vec<RecordBatch>,
    pending_rows: usize,
    pending_bytes: usize,
    /// Empty between row groups.
    columns: Vec<Column>,
    /// By name, the columns of the next row group that rows come without.
    copied: BTreeMap<String, Vec<EncodedChunk>>,
    group_rows: usize,
    group_decoded_bytes: usize,
    /// All that it has been given.
    pub rows: usize,
}

impl<W: Write + Send> ParquetWriter<W> {
    pub fn new(sink: W, schema: &TableSchema, constants: Constants) -> Result<Self> {
        let mut properties =
            writer_properties(schema.stored_avro()).set_dictionary_page_size_limit(SMALL_DICTIONARY_BYTES).build();
        if let Some(hint) = schema.time_hint() {
            add_encoded_arrow_schema_to_metadata(&hint, &mut properties);
        }
        let options = ArrowWriterOptions::new()
            .with_properties(properties)
            .with_skip_arrow_metadata(true)
            .with_parquet_schema(schema.parquet()?);
        let stored = schema.stored().clone();
        let (file, factory) = ArrowWriter::try_new_with_options(TypeOrderSink::new(sink), stored.clone(), options)?
            .into_serialized_writer()?;
        Ok(Self {
            file,
            factory,
            stored,
            partition_path: constants.partition_path.to_owned(),
            file_name: constants.file_name.to_owned(),
            pending: Vec::new(),
            pending_rows: 0,
            pending_bytes: 0,
            columns: Vec::new(),
            copied: BTreeMap::new(),
            group_rows: 0,
            group_decoded_bytes: 0,
            rows: 0,
        })
    }

    /// Takes parts until the file has about `bytes`.
    pub fn write_up_to(&mut self, parts: impl Iterator<Item = Result<MergedRows>>, bytes: u64) -> Result<()> {
        for part in parts {
            match part? {
                MergedRows::Rows(rows) => self.write(rows)?,
                MergedRows::Carried(file, row_group) => self.carry(&file, row_group)?,
            }
            if self.has_reached(bytes)? {
                break;
            }
        }
        Ok(())
    }

    /// `rows` have the stored columns in order, but for the constants.
    pub fn write(&mut self, rows: RecordBatch) -> Result<()> {
        self.add_to_row_group(rows)?;
        if self.group_rows >= ROW_GROUP_ROWS
            || self.group_bytes() >= ROW_GROUP_BYTES
            || self.group_decoded_bytes >= ROW_GROUP_DECODED_BYTES
        {
            self.end_row_group()?;
        }
        Ok(())
    }

    fn add_to_row_group(&mut self, rows: RecordBatch) -> Result<()> {
        self.rows += rows.num_rows();
        self.pending_rows += rows.num_rows();
        self.pending_bytes += batch_bytes(&rows);
        self.pending.push(rows);
        if self.pending_rows >= PAGE_ROWS || self.pending_bytes >= PENDING_BYTES {
            self.end_page()?;
        }
        Ok(())
    }

    /// What is not compressed yet counts as it is.
    pub fn most_bytes(&self) -> u64 {
        (self.file.bytes_written() + self.group_bytes() + self.pending_bytes) as u64
    }

    /// About what it holds in memory, without what its sink does.
    pub fn held_bytes(&self) -> usize {
        self.group_bytes() + self.pending_bytes
    }

    /// Whether the file has about `bytes`. It compresses as much as it takes to tell.
    fn has_reached(&mut self, bytes: u64) -> Result<bool> {
        if self.most_bytes() < bytes {
            return Ok(false);
        }
        self.end_page()?;
        if self.most_bytes() >= bytes {
            self.end_row_group()?;
        }
        Ok(self.most_bytes() >= bytes - bytes / 8)
    }

    /// Copies a row group as it is encoded. The file must have this one's columns.
    fn carry(&mut self, from: &ParquetFile, row_group: usize) -> Result<()> {
        self.end_row_group()?;
        let (columns, rows) = (self.file.schema_descr().columns().to_vec(), from.rows_in(row_group));
        let constants = Constants { partition_path: &self.partition_path, file_name: &self.file_name };
        let mut group = self.file.next_row_group()?;
        for (leaf, column) in columns.into_iter().enumerate() {
            let (bytes, mut chunk) = match constants.get(&column.path().string()) {
                Some(value) => ColumnChunk::constant(column, value, rows)?,
                None => from.encoded_chunk(row_group, leaf, column)?,
            };
            drop_bounds_if_nan(&mut chunk)?;
            group.append_column(&bytes, chunk)?;
        }
        group.close()?;
        self.rows += rows;
        Ok(())
    }

    /// Copies some columns of a row group as they are encoded. `copied` has the name in `from` of each, and `batches`
    /// have the other columns of all its rows.
    pub fn carry_columns(
        &mut self,
        from: &ParquetFile,
        row_group: usize,
        copied: &BTreeMap<String, String>,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<()> {
        self.end_row_group()?;
        let earlier_leaves = leaves_of(from.metadata().file_metadata().schema_descr());
        let schema = self.file.schema_descr();
        for (field, leaves) in self.stored.fields().iter().zip(leaves_of(schema)) {
            let Some(earlier_name) = copied.get(field.name()) else { continue };
            let pairs = earlier_leaves[from.schema().index_of(earlier_name)?].clone().zip(leaves);
            let chunks = pairs.map(|(earlier, leaf)| from.encoded_chunk(row_group, earlier, schema.column(leaf)));
            self.copied.insert(field.name().clone(), chunks.collect::<Result<_>>()?);
        }
        self.write_row_group(batches)
    }

    /// Writes one row group, however large.
    pub fn write_row_group(&mut self, batches: impl Iterator<Item = Result<RecordBatch>>) -> Result<()> {
        for rows in batches {
            self.add_to_row_group(rows?)?;
        }
        self.end_row_group()
    }

    /// Adds an entry to the footer.
    pub fn note(&mut self, key: &str, value: String) {
        self.file.append_key_value_metadata(KeyValue::new(key.to_owned(), value));
    }

    pub fn finish(mut self) -> Result<W> {
        self.end_row_group()?;
        let columns = self.file.schema_descr().num_columns();
        self.file.inner_mut().begin_footer();
        self.file.into_inner()?.finish(columns)
    }

    fn group_bytes(&self) -> usize {
        let bytes = |column: &Column| match column {
            Column::Constant(_) | Column::Copied(_) => 0,
            Column::Flat(chunk) => chunk.bytes(),
            Column::Other(leaves) => leaves.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum(),
        };
        self.columns.iter().map(bytes).sum()
    }

    fn begin_row_group(&mut self, sample: &RecordBatch) -> Result<()> {
        let mut others = Vec::new();
        if !self.stored.fields().iter().all(|field| ColumnChunk::takes(field.data_type())) {
            others.extend(
                self.factory.create_column_writers(self.file.flushed_row_groups().len())?.into_iter().map(Some),
            );
        }
        let constants = Constants { partition_path: &self.partition_path, file_name: &self.file_name };
        let mut given = sample.schema_ref().fields().iter().zip(sample.columns());
        for (field, leaves) in self.stored.fields().iter().zip(leaves_of(self.file.schema_descr())) {
            if let Some(chunks) = self.copied.remove(field.name()) {
                self.columns.push(Column::Copied(chunks));
                continue;
            }
            let column = match constants.get(field.name()) {
                Some(value) => Column::Constant(value.to_owned()),
                None => match given.next().filter(|(own, _)| own.name() == field.name()) {
                    Some((_, values)) if ColumnChunk::takes(field.data_type()) => {
                        let (column, has_bounds) =
                            (self.file.schema_descr().column(leaves.start), field.name() != COMMIT_SEQNO);
                        Column::Flat(ColumnChunk::new(column, has_few_values(values), has_bounds).into())
                    }
                    Some(_) => Column::Other(others[leaves].iter_mut().filter_map(Option::take).collect()),
                    None => return Err(Error::internal(format!("rows came without the column {}", field.name()))),
                },
            };
            self.columns.push(column);
        }
        Ok(())
    }

    /// Encodes the rows that wait for a page to fill.
    pub fn end_page(&mut self) -> Result<()> {
        let (batches, rows) = (std::mem::take(&mut self.pending), std::mem::take(&mut self.pending_rows));
        self.group_decoded_bytes += std::mem::take(&mut self.pending_bytes);
        let Some(largest) = batches.iter().max_by_key(|batch| batch.num_rows()).filter(|_| rows > 0) else {
            return Ok(());
        };
        if self.columns.is_empty() {
            self.begin_row_group(largest)?;
        }
        let columns = self.columns.iter_mut().zip(self.stored.fields());
        let given = columns.filter(|(column, _)| matches!(column, Column::Flat(_) | Column::Other(_)));
        for (place, (column, field)) in given.enumerate() {
            let arrays: Vec<_> = batches.iter().map(|batch| batch.column(place)).collect();
            match column {
                Column::Flat(chunk) => chunk.add_page(field.data_type(), &arrays)?,
                Column::Other(writers) => {
                    for array in arrays {
                        let leaves = compute_leaves(field, array)?;
                        writers.iter_mut().zip(&leaves).try_for_each(|(writer, leaf)| writer.write(leaf))?;
                    }
                }
                Column::Constant(_) | Column::Copied(_) => {}
            }
        }
        self.group_rows += rows;
        Ok(())
    }

    fn end_row_group(&mut self) -> Result<()> {
        self.end_page()?;
        let rows = std::mem::take(&mut self.group_rows);
        self.group_decoded_bytes = 0;
        if rows == 0 {
            return Ok(());
        }
        let (descriptors, leaves) = (self.file.schema_descr().columns().to_vec(), leaves_of(self.file.schema_descr()));
        let mut group = self.file.next_row_group()?;
        for (column, leaves) in self.columns.drain(..).zip(leaves) {
            let (bytes, chunk) = match column {
                Column::Constant(value) => ColumnChunk::constant(descriptors[leaves.start].clone(), &value, rows)?,
                Column::Flat(chunk) => chunk.finish()?,
                Column::Other(writers) => {
                    for writer in writers {
                        let mut chunk = writer.close()?;
                        drop_bounds_if_nan(chunk.close_mut())?;
                        chunk.append_to_row_group(&mut group)?;
                    }
                    continue;
                }
                Column::Copied(chunks) => {
                    for (bytes, mut chunk) in chunks {
                        drop_bounds_if_nan(&mut chunk)?;
                        group.append_column(&bytes, chunk)?;
                    }
                    continue;
                }
            };
            group.append_column(&bytes, chunk)?;
        }
        group.close()?;
        Ok(())
    }
}

/// The leaves of each column of a file.
fn leaves_of(schema: &SchemaDescriptor) -> Vec<Range<usize>> {
    let mut leaves: Vec<Range<usize>> = Vec::new();
    for leaf in 0..schema.num_columns() {
        match leaves.get_mut(schema.get_column_root_idx(leaf)) {
            Some(range) => range.end += 1,
            None => leaves.push(leaf..leaf + 1),
        }
    }
    leaves
}

/// A dictionary costs a hash for each value, and pays only where values repeat.
fn has_few_values(column: &dyn Array) -> bool {
    let column = column.slice(0, column.len().min(512));
    let data = column.to_data();
    let valid = (0..column.len()).filter(|row| column.is_valid(*row));
    let mut values = foldhash::HashSet::with_capacity_and_hasher(column.len(), Default::default());
    match (column.data_type(), column.data_type().primitive_width()) {
        (DataType::Utf8, _) => values.extend(valid.map(|row| column.as_string::<i32>().value(row).as_bytes())),
        (DataType::Binary, _) => values.extend(valid.map(|row| column.as_binary::<i32>().value(row))),
        (_, Some(width)) => {
            values.extend(valid.map(|row| &data.buffers()[0][(data.offset() + row) * width..][..width]))
        }
        _ => return true,
    }
    values.len() * 10 <= (column.len() - column.null_count()) * 9
}

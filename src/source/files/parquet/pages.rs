//! Decodes a user's Parquet file in batches of a bounded size, whatever its pages unpack to.

use std::collections::HashSet;
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::{Compression, Type as Physical};
use parquet::column::page::{Page, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, PageIndexPolicy, ParquetMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::base::error::{Error, Result};
use crate::hudi::avro_binary::AvroInput;
use crate::hudi::base_file::{BATCH_ROWS, decoding};
use crate::source::files::listing::Found;
use crate::source::files::times::with_int96_in_micros;
use crate::source::files::unpack::other_format;
use crate::storage::OpenFile;

const MAGIC: &[u8] = b"PAR1";
/// A page holds many rows, so it may be this many times as large as a record.
const RECORDS_IN_PAGE: usize = 16;
const BATCH_BYTES: usize = 16 << 20;
/// A page's header has its unpacked size within this many bytes.
const PAGE_HEAD_BYTES: u64 = 12;
/// In Thrift's compact protocol: the next field follows, and is a 32-bit integer.
const NEXT_INTEGER: &[u8] = &[0x15];

/// A Parquet file whose footer has been read.
pub struct ParquetInput {
    pages: Pages,
    /// With INT96 as microseconds, which hold every year.
    in_micros: ArrowReaderMetadata,
    /// With INT96 as nanoseconds, which wrap around outside the years 1677 to 2262.
    in_nanos: ArrowReaderMetadata,
}

impl ParquetInput {
    /// `None` if the file has no footer yet. If it `seeks` within row groups, it reads their offset indexes too.
    pub fn open(found: &Found, file: OpenFile, max_record_bytes: usize, seeks: bool) -> Result<Option<Self>> {
        let size = file.size();
        let head = file.read(0..size.min(16))?;
        if !MAGIC.starts_with(&head[..head.len().min(MAGIC.len())]) {
            return Err(Error::Input(format!("{}: {}", found.label, other_format(&head, "a Parquet file"))));
        }
        if size < 12 || file.read(size - 4..size)? != MAGIC {
            return Ok(None);
        }
        // The footer is no page.
        let (label, starts) = (found.label.clone(), Arc::default());
        let footer = Pages { file, label, max_bytes: usize::MAX, starts, failure: Arc::default() };
        let offset_indexes = if seeks { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip };
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true).with_offset_index_policy(offset_indexes);
        let in_nanos = footer.decode(|| ArrowReaderMetadata::load(&footer, options))?;
        let in_micros = match with_int96_in_micros(in_nanos.schema(), in_nanos.parquet_schema())? {
            None => in_nanos.clone(),
            Some(schema) => {
                let options = ArrowReaderOptions::new().with_schema(schema);
                footer.decode(|| ArrowReaderMetadata::try_new(in_nanos.metadata().clone(), options))?
            }
        };
        let starts = page_starts(in_nanos.metadata()).into();
        let pages = Pages { max_bytes: max_record_bytes.saturating_mul(RECORDS_IN_PAGE), starts, ..footer };
        Ok(Some(Self { pages, in_micros, in_nanos }))
    }

    /// The file's footer.
    pub fn metadata(&self) -> &ParquetMetaData {
        self.in_micros.metadata()
    }

    /// The file's columns in Arrow's types, with INT96 as microseconds.
    pub fn schema(&self) -> &SchemaRef {
        self.in_micros.schema()
    }

    /// Whether a part of a row group can be read without the pages before it.
    pub fn can_seek(&self) -> bool {
        !self.pages.starts.is_empty()
    }

    /// Reads the `columns` of these rows of a row group, and those in `with_nanos` a second time.
    pub fn read(
        &self,
        row_group: usize,
        rows: Range<usize>,
        row_bytes: usize,
        columns: &[usize],
        with_nanos: &[usize],
    ) -> Result<RowGroup> {
        let batch_rows = (BATCH_BYTES / row_bytes).clamp(1, BATCH_ROWS);
        let is_whole = rows.len() as i64 == self.metadata().row_group(row_group).num_rows();
        let open = |metadata: &ArrowReaderMetadata, columns: &[usize]| {
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(self.pages.clone(), metadata.clone())
                .with_projection(ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied()))
                .with_row_groups(vec![row_group])
                .with_batch_size(batch_rows);
            let builder = if is_whole { builder } else { builder.with_offset(rows.start).with_limit(rows.len()) };
            self.pages.decode(|| builder.build())
        };
        let nanos = if with_nanos.is_empty() { None } else { Some(open(&self.in_nanos, with_nanos)?) };
        Ok(RowGroup { pages: self.pages.clone(), rows: open(&self.in_micros, columns)?, nanos })
    }

    /// The most that these columns of a row group's row take on average, once they are decoded.
    pub fn row_bytes(&self, row_group: usize, columns: &[usize]) -> Result<usize> {
        let group = self.metadata().row_group(row_group);
        let rows = group.num_rows().max(1) as usize;
        let mut row_bytes = 1usize;
        for (leaf, chunk) in group.columns().iter().enumerate() {
            if columns.binary_search(&group.schema_descr().get_column_root_idx(leaf)).is_err() {
                continue;
            }
            if chunk.compression() == Compression::LZO {
                return Err(self.pages.refusal("it is compressed with LZO; write it with Snappy, zstd or gzip"));
            }
            let values = chunk.num_values().max(0) as usize;
            let plain = chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size()).max(0) as usize;
            let repeated = values.saturating_mul(self.value_bytes(chunk, rows)?);
            row_bytes = row_bytes.saturating_add(plain.max(repeated) / rows);
        }
        Ok(row_bytes)
    }

    /// The most that a value can take which the file has only once. Not every footer counts its repeats.
    fn value_bytes(&self, chunk: &ColumnChunkMetaData, rows: usize) -> Result<usize> {
        let is_uncounted =
            chunk.column_type() == Physical::BYTE_ARRAY && chunk.unencoded_byte_array_data_bytes().is_none();
        if !is_uncounted || chunk.dictionary_page_offset().is_none() {
            return Ok(size_of::<u64>());
        }
        let pages = Arc::new(self.pages.clone());
        let first = self.pages.decode(|| SerializedPageReader::new(pages, chunk, rows, None)?.get_next_page())?;
        let mut longest = size_of::<u64>();
        if let Some(Page::DictionaryPage { buf, .. }) = first {
            let mut rest = &buf[..];
            while let Some((length, after)) = rest.split_first_chunk() {
                let length = (u32::from_le_bytes(*length) as usize).min(after.len());
                longest = longest.max(length);
                rest = &after[length..];
            }
        }
        Ok(longest)
    }
}

/// Where each page begins, if the offset indexes have been read. A column's first may be its dictionary.
fn page_starts(metadata: &ParquetMetaData) -> HashSet<u64> {
    let mut starts = HashSet::new();
    for (number, group) in metadata.row_groups().iter().enumerate() {
        let indexes = metadata.page_index_for_row_group(number);
        for (column, chunk) in group.columns().iter().enumerate() {
            if let Some(index) = indexes.offset_index(column) {
                let pages = index.page_locations().iter().map(|page| page.offset);
                let firsts = chunk.dictionary_page_offset().into_iter().chain([chunk.data_page_offset()]);
                starts.extend(firsts.chain(pages).map(|start| start as u64));
            }
        }
    }
    starts
}

/// The batches of one row group.
pub struct RowGroup {
    pages: Pages,
    rows: ParquetRecordBatchReader,
    nanos: Option<ParquetRecordBatchReader>,
}

/// Decoded rows, and those of their columns that were read a second time.
pub struct DecodedRows {
    pub columns: RecordBatch,
    pub nanos: Option<RecordBatch>,
}

impl DecodedRows {
    /// `length` rows from `start` on, without a copy.
    pub fn slice(&self, start: usize, length: usize) -> Self {
        let nanos = self.nanos.as_ref().map(|nanos| nanos.slice(start, length));
        Self { columns: self.columns.slice(start, length), nanos }
    }
}

impl RowGroup {
    /// The next batch. `None` at the end of the row group.
    pub fn next(&mut self) -> Result<Option<DecodedRows>> {
        let Some(columns) = self.pages.decode(|| self.rows.next().transpose())? else { return Ok(None) };
        let nanos = self.pages.decode(|| self.nanos.as_mut().and_then(Iterator::next).transpose())?;
        Ok(Some(DecodedRows { columns, nanos }))
    }
}

/// The file as the decoder sees it. A page that is too large is refused before it is unpacked.
#[derive(Clone)]
struct Pages {
    file: OpenFile,
    label: Arc<str>,
    max_bytes: usize,
    /// Of the pages that the decoder reads in one piece with their headers.
    starts: Arc<HashSet<u64>>,
    /// The decoder turns an error into text, which would pass for damage.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Pages {
    fn decode<T, E: std::fmt::Display>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T> {
        decoding(&self.label, work).map_err(|damage| self.failure.lock().take().unwrap_or(damage))
    }

    fn refusal(&self, why: &str) -> Error {
        Error::Input(format!("{}: {why}", self.label))
    }

    /// `head` begins with a page's header.
    fn check_size(&self, head: &[u8]) -> io::Result<()> {
        let Some(size) = unpacked_size(head).filter(|size| *size > self.max_bytes) else { return Ok(()) };
        Err(self.fail(self.refusal(&format!(
            "a page unpacks to {size} bytes, more than {RECORDS_IN_PAGE} times `max_record_size`; write smaller \
             pages, or raise the limit"
        ))))
    }

    fn fail(&self, error: Error) -> io::Error {
        let text = error.to_string();
        *self.failure.lock() = Some(error);
        io::Error::other(text)
    }
}

/// A page's header begins with its type and its unpacked size. Thrift writes numbers as Avro does.
fn unpacked_size(head: &[u8]) -> Option<usize> {
    let mut input = AvroInput(head.strip_prefix(NEXT_INTEGER)?);
    input.long().ok()?;
    usize::try_from(AvroInput(input.0.strip_prefix(NEXT_INTEGER)?).long().ok()?).ok()
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.file.size()
    }
}

impl ChunkReader for Pages {
    type T = Box<dyn Read>;

    /// The decoder calls this for the header of each page.
    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        let mut header = Header { bytes: self.file.reader_at(start), pages: self.clone() };
        let mut head = Vec::new();
        header.by_ref().take(PAGE_HEAD_BYTES).read_to_end(&mut head)?;
        self.check_size(&head)?;
        Ok(Box::new(Cursor::new(head).chain(header)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let bytes = self.file.read(start..start.saturating_add(length as u64)).map_err(|error| self.fail(error))?;
        if self.starts.contains(&start) {
            self.check_size(&bytes)?;
        }
        Ok(bytes)
    }
}

struct Header<R> {
    bytes: R,
    pages: Pages,
}

impl<R: Read> Read for Header<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let noted = |error: io::Error| error.downcast().map_or_else(|other| other, |own| self.pages.fail(own));
        self.bytes.read(buffer).map_err(noted)
    }
}

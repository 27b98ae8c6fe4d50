//! Reads a Parquet file from a row on. In a cluster it only cuts ranges of rows, which any process then reads.

mod pages;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};

use self::pages::{DecodedRows, ParquetInput, RowGroup};
use super::columnar::{ColumnMatch, ColumnarRows, open_at};
use super::listing::Found;
use super::range::{Extent, FileRange};
use super::times::Times;
use super::{FileOffset, Shared};
use crate::base::error::{Error, Result};
use crate::format::Origins;
use crate::format::types::Type;
use crate::source::{Chunk, Limit, Parts, Split};
use crate::storage::OpenFile;

/// A range for another process is as large as so many chunks, since the pages at its ends are unpacked twice.
const CHUNKS_IN_RANGE: usize = 8;
/// For that, a chunk counts as no larger than this.
const MOST_CHUNK_BYTES: usize = 1 << 20;
const LEAST_RANGE_ROWS: usize = 4096;
/// A row group without an offset index is one range, if it is no larger than so many chunks.
const MOST_CHUNKS_IN_ROW_GROUP: usize = 32;

/// The columns that a file has itself.
pub fn own_columns(found: &Found) -> Result<Fields> {
    let file = ParquetInput::open(found, found.open()?, usize::MAX, false)?.ok_or_else(|| no_footer(found))?;
    Ok(file.schema().fields().clone())
}

fn no_footer(found: &Found) -> Error {
    Error::Input(format!("{}: the Parquet file has no footer, so it is cut short or still being written", found.label))
}

/// A Parquet file, with what the table takes of it.
pub struct ParquetFile {
    input: ParquetInput,
    projection: Projection,
    /// For each row group. Finding out can take reading its dictionaries.
    row_bytes: Vec<OnceLock<usize>>,
}

/// Rows of one row group.
#[derive(Clone, Serialize, Deserialize)]
pub struct RowRange {
    /// The file's size, and the checksum of its end.
    pub identity: (u64, u32),
    row_group: usize,
    rows: Range<usize>,
    /// Of the whole file.
    rows_before: u64,
}

impl ParquetFile {
    /// `None` while the file is still being written.
    fn open(shared: &Arc<Shared>, found: &Found, file: OpenFile) -> Result<Option<Self>> {
        let seeks = shared.deals_ranges();
        let Some(input) = ParquetInput::open(found, file, shared.options.max_record_bytes, seeks)? else {
            return Ok(None);
        };
        let row_bytes = vec![OnceLock::new(); input.metadata().num_row_groups()];
        Ok(Some(Self { projection: Projection::new(shared, found, &input)?, input, row_bytes }))
    }

    /// `None` unless it is the file that another process has found the range in.
    pub fn open_for(shared: &Arc<Shared>, found: &Found, range: &RowRange) -> Result<Option<Self>> {
        let (file, offset) = open_at(found, FileOffset::default())?;
        if (file.size(), offset.crc32) == range.identity { Self::open(shared, found, file) } else { Ok(None) }
    }

    fn read(&self, row_group: usize, rows: Range<usize>) -> Result<RowGroup> {
        let Projection { read, read_in_nanos, .. } = &self.projection;
        self.input.read(row_group, rows, self.row_bytes(row_group)?, read, read_in_nanos)
    }

    fn row_bytes(&self, row_group: usize) -> Result<usize> {
        let known = &self.row_bytes[row_group];
        let bytes = known.get().copied().map_or_else(|| self.input.row_bytes(row_group, &self.projection.read), Ok)?;
        Ok(*known.get_or_init(|| bytes))
    }

    fn decode(&self, rows: &DecodedRows, rows_before: u64) -> Result<Parts> {
        let label = self.projection.matched.label.clone();
        self.projection.decode(rows, Origins::numbered(label, rows_before, rows.columns.num_rows()))
    }

    /// Reads and decodes the rows, which blocks.
    pub fn decode_range(&self, range: &RowRange) -> Result<Parts> {
        let mut batches = self.read(range.row_group, range.rows.clone())?;
        let (mut parts, mut count) = (Parts::default(), 0);
        while let Some(rows) = batches.next()? {
            parts.tables.extend(self.decode(&rows, range.rows_before + count as u64)?.tables);
            count += rows.columns.num_rows();
        }
        if count != range.rows.len() {
            return Err(Error::damaged(
                &self.projection.matched.label,
                "a row group has fewer rows than its footer says",
            ));
        }
        Ok(parts)
    }
}

/// An open Parquet file, whose offset counts rows.
pub struct ParquetRows {
    offset: FileOffset,
    file: Arc<ParquetFile>,
    /// Its name and its size, if other processes may read ranges of it.
    shared_as: Option<(Arc<str>, u64)>,
    next_group: usize,
    /// Rows from the start of the next row group on that were read before.
    skip: usize,
    group: Option<RowGroup>,
    /// What is left of the last batch, and the size of one of its rows.
    rest: Option<(DecodedRows, usize)>,
}

impl ParquetRows {
    /// `None` while the file is still being written.
    pub fn open(shared: &Arc<Shared>, found: &Found, offset: FileOffset) -> Result<Option<Self>> {
        let (file, offset) = open_at(found, offset)?;
        let shared_as = shared.deals_ranges().then(|| (found.name.as_str().into(), file.size()));
        let Some(file) = ParquetFile::open(shared, found, file)? else {
            return if shared.once { Err(no_footer(found)) } else { Ok(None) };
        };
        Ok(Some(Self {
            offset,
            file: Arc::new(file),
            shared_as,
            next_group: 0,
            skip: offset.read as usize,
            group: None,
            rest: None,
        }))
    }

    /// A chunk that is yet to be read, of the next row group's `unread` rows. `None` if they must be read in one go,
    /// and are too many for that.
    fn range(&mut self, unread: usize, limit: Limit) -> Result<Option<Chunk>> {
        let Some((name, size)) = &self.shared_as else { return Ok(None) };
        let (input, row_bytes) = (&self.file.input, self.file.row_bytes(self.next_group)?);
        let chunks = if input.can_seek() { CHUNKS_IN_RANGE } else { MOST_CHUNKS_IN_ROW_GROUP };
        let chunk_bytes = limit.bytes.min(MOST_CHUNK_BYTES);
        let records = (chunk_bytes * chunks / row_bytes).min(limit.records).min(unread);
        let is_worth_seeking = input.can_seek() && (records >= LEAST_RANGE_ROWS || records * row_bytes > chunk_bytes);
        if records < unread && !is_worth_seeking {
            return Ok(None);
        }
        let range = RowRange {
            identity: (*size, self.offset.crc32),
            row_group: self.next_group,
            rows: self.skip..self.skip + records,
            rows_before: self.offset.read,
        };
        let split = Split::File(FileRange { name: name.clone(), generation: 0, extent: Extent::Rows(range.clone()) });
        self.skip += records;
        self.offset.read += records as u64;
        let file = self.file.clone();
        let decode = Box::new(move || file.decode_range(&range));
        Ok(Some(Chunk { split: Some(split), ..Chunk::new(records, records * row_bytes, decode) }))
    }

    /// A chunk of rows that have been read, each of `row_bytes`.
    fn first_of(&mut self, batch: DecodedRows, row_bytes: usize, limit: Limit) -> Chunk {
        let available = batch.columns.num_rows();
        let records = available.min(limit.records).min(limit.bytes.div_ceil(row_bytes));
        if records < available {
            self.rest = Some((batch.slice(records, available - records), row_bytes));
        }
        let (file, rows, rows_before) = (self.file.clone(), batch.slice(0, records), self.offset.read);
        self.offset.read += records as u64;
        Chunk::new(records, records * row_bytes, Box::new(move || file.decode(&rows, rows_before)))
    }
}

impl ColumnarRows for ParquetRows {
    fn offset(&self) -> FileOffset {
        self.offset
    }

    fn rows(&self) -> u64 {
        self.file.input.metadata().row_groups().iter().map(|group| group.num_rows() as u64).sum()
    }

    /// They are all from one row group.
    fn next(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        if let Some((batch, row_bytes)) = self.rest.take() {
            return Ok(Some(self.first_of(batch, row_bytes, limit)));
        }
        loop {
            if let Some(group) = &mut self.group
                && let Some(batch) = group.next()?
            {
                let row_bytes = batch.columns.get_array_memory_size().div_ceil(batch.columns.num_rows().max(1));
                return Ok(Some(self.first_of(batch, row_bytes.max(1), limit)));
            }
            self.group = None;
            let Some(metadata) = self.file.input.metadata().row_groups().get(self.next_group) else { return Ok(None) };
            let rows = metadata.num_rows().max(0) as usize;
            if self.skip < rows {
                if let Some(chunk) = self.range(rows - self.skip, limit)? {
                    return Ok(Some(chunk));
                }
                self.group = Some(self.file.read(self.next_group, self.skip..rows)?);
            }
            self.skip = self.skip.saturating_sub(rows);
            self.next_group += 1;
        }
    }
}

/// Which columns of one file are read, and how their times are.
struct Projection {
    matched: ColumnMatch,
    /// For each column of the table.
    times: Vec<Times>,
    /// The numbers of the file's columns to read, and of those to read again in nanoseconds. Both are sorted.
    read: Vec<usize>,
    read_in_nanos: Vec<usize>,
}

impl Projection {
    fn new(shared: &Arc<Shared>, found: &Found, file: &ParquetInput) -> Result<Self> {
        let matched = ColumnMatch::new(shared, found, file.schema().fields())?;
        let about = file.metadata().file_metadata();
        let mut leaves = vec![Vec::new(); file.schema().fields().len()];
        for (at, leaf) in about.schema_descr().columns().iter().enumerate() {
            if let Some(of_column) = leaves.get_mut(about.schema_descr().get_column_root_idx(at)) {
                of_column.push(leaf.physical_type());
            }
        }
        let (mut times, mut read, mut read_in_nanos) = (Vec::new(), Vec::new(), Vec::new());
        for (column, (_, ty)) in matched.columns.iter().zip(&shared.columns) {
            let may_cut = column.is_some_and(|column| column.is_declared) && ends_at_micros(ty);
            let own = Times::new(about, column.map_or(&[], |column| &leaves[column.number]), may_cut);
            read.extend(column.map(|column| column.number));
            read_in_nanos.extend(column.filter(|_| own.needs_nanos()).map(|column| column.number));
            times.push(own);
        }
        read.sort_unstable();
        read_in_nanos.sort_unstable();
        Ok(Self { matched, times, read, read_in_nanos })
    }

    fn decode(&self, rows: &DecodedRows, origins: Origins) -> Result<Parts> {
        self.matched.decode(origins, |at, column| {
            let place_in = |numbers: &[usize]| numbers.binary_search(&column.number).ok();
            let array =
                rows.columns.column(place_in(&self.read).ok_or_else(|| Error::internal("a column was not read"))?);
            let in_nanos = rows.nanos.as_ref().zip(place_in(&self.read_in_nanos)).map(|(nanos, at)| nanos.column(at));
            self.times[at].convert(array, in_nanos)
        })
    }
}

/// Whether the type has times, and none with more than six digits of a second.
fn ends_at_micros(ty: &Type) -> bool {
    fn digits(ty: &Type) -> Option<u8> {
        match ty {
            Type::Time { digits } | Type::Timestamp { digits, .. } => Some(*digits),
            Type::Array(inner) | Type::Map(inner) => digits(inner),
            Type::Struct(fields) => fields.iter().filter_map(|(_, ty)| digits(ty)).max(),
            _ => None,
        }
    }
    digits(ty).is_some_and(|digits| digits <= 6)
}

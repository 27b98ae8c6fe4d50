//! Reads a Parquet file from a row on.

mod columns;
mod pages;
mod times;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, NullArray, RecordBatch};
use arrow::datatypes::Int64Type;

pub use self::columns::FoundColumns;
use self::pages::{DecodedRows, ParquetInput, RowGroup};
use self::times::Times;
use super::folders::{FolderValues, folder_texts};
use super::listing::Found;
use super::{FileOffset, Shared, changed_after_reading};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::format::Origins;
use crate::format::from_arrow::match_names;
use crate::format::types::Type;
use crate::source::{Chunk, Limit, Parts};

/// The end of a file holds its footer, which changes with nearly any change of its rows.
const CHECKED_BYTES: u64 = 64 << 10;

/// The names of the columns that a file has itself.
pub fn column_names(found: &Found) -> Result<Vec<String>> {
    let file = ParquetInput::open(found, found.open()?, usize::MAX)?.ok_or_else(|| no_footer(found))?;
    Ok(file.schema().fields().iter().map(|field| field.name().clone()).collect())
}

fn no_footer(found: &Found) -> Error {
    Error::Input(format!("{}: the Parquet file has no footer, so it is cut short or still being written", found.label))
}

/// An open Parquet file, whose offset counts rows.
pub struct ParquetRows {
    pub offset: FileOffset,
    /// In the whole file.
    pub rows: u64,
    file: ParquetInput,
    projection: Arc<Projection>,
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
        let file = found.open()?;
        let crc32 = crc32fast::hash(&file.read(file.size().saturating_sub(CHECKED_BYTES)..file.size())?);
        if offset.read > 0 && offset.crc32 != crc32 {
            return Err(changed_after_reading(found));
        }
        let Some(file) = ParquetInput::open(found, file, shared.options.max_record_bytes)? else {
            return if shared.once { Err(no_footer(found)) } else { Ok(None) };
        };
        if let Some(columns) = &shared.found_columns {
            columns.admit(found, file.schema().fields())?;
        }
        Ok(Some(Self {
            offset: FileOffset { crc32, ..offset },
            rows: file.metadata().row_groups().iter().map(|group| group.num_rows() as u64).sum(),
            projection: Arc::new(Projection::new(shared, found, &file)?),
            next_group: 0,
            skip: offset.read as usize,
            group: None,
            rest: None,
            file,
        }))
    }

    fn next_batch(&mut self) -> Result<Option<DecodedRows>> {
        loop {
            if let Some(group) = &mut self.group
                && let Some(rows) = group.next()?
            {
                return Ok(Some(rows));
            }
            let Some(metadata) = self.file.metadata().row_groups().get(self.next_group) else { return Ok(None) };
            let rows = metadata.num_rows().max(0) as usize;
            let Projection { read, read_in_nanos, .. } = &*self.projection;
            self.group = None;
            if self.skip < rows {
                self.group = Some(self.file.read(self.next_group, self.skip, read, read_in_nanos)?);
            }
            self.skip = self.skip.saturating_sub(rows);
            self.next_group += 1;
        }
    }

    /// The next rows, all from one row group. `None` at the end of the file.
    pub fn next(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        let (batch, row_bytes) = match self.rest.take() {
            Some(rest) => rest,
            None => {
                let Some(batch) = self.next_batch()? else { return Ok(None) };
                let row_bytes = batch.columns.get_array_memory_size().div_ceil(batch.columns.num_rows().max(1));
                (batch, row_bytes.max(1))
            }
        };
        let available = batch.columns.num_rows();
        let records = available.min(limit.records).min(limit.bytes.div_ceil(row_bytes));
        if records < available {
            self.rest = Some((batch.slice(records, available - records), row_bytes));
        }
        let rows = batch.slice(0, records);
        let projection = self.projection.clone();
        let origins = Origins::numbered(projection.label.clone(), self.offset.read, records);
        self.offset.read += records as u64;
        let decode = Box::new(move || projection.decode(&rows, origins));
        Ok(Some(Chunk::new(records, records * row_bytes, decode)))
    }
}

/// How the columns of one file become those of the table.
struct Projection {
    shared: Arc<Shared>,
    label: Arc<str>,
    /// For each column of the table, if the file has it.
    columns: Vec<Option<FileColumn>>,
    /// The numbers of the file's columns to read, and of those to read again in nanoseconds. Both are sorted.
    read: Vec<usize>,
    read_in_nanos: Vec<usize>,
    folders: FolderValues,
}

struct FileColumn {
    number: usize,
    times: Times,
    is_declared: bool,
}

impl Projection {
    fn new(shared: &Arc<Shared>, found: &Found, file: &ParquetInput) -> Result<Self> {
        let names: Vec<_> = file.schema().fields().iter().map(|field| field.name().as_str()).collect();
        let places = match_names(shared.columns.iter().map(|(name, _)| name.as_str()), names.iter().copied());
        let are_declared = match &shared.found_columns {
            Some(columns) => columns.are_declared(),
            None => {
                check_schema(shared, found, &names, &places)?;
                vec![true; places.len()]
            }
        };
        let about = file.metadata().file_metadata();
        let mut leaves = vec![Vec::new(); names.len()];
        for (at, leaf) in about.schema_descr().columns().iter().enumerate() {
            if let Some(of_column) = leaves.get_mut(about.schema_descr().get_column_root_idx(at)) {
                of_column.push(leaf.physical_type());
            }
        }
        let mut columns = Vec::new();
        for ((place, is_declared), (_, ty)) in places.iter().zip(are_declared).zip(&shared.columns) {
            columns.push(place.map(|number| FileColumn {
                times: Times::new(about, &leaves[number], is_declared && ends_at_micros(ty)),
                number,
                is_declared,
            }));
        }
        let numbers = |is_wanted: fn(&FileColumn) -> bool| {
            let wanted = columns.iter().flatten().filter(|column| is_wanted(column));
            let mut numbers: Vec<_> = wanted.map(|column| column.number).collect();
            numbers.sort_unstable();
            numbers
        };
        Ok(Self {
            shared: shared.clone(),
            label: found.label.clone(),
            read: numbers(|_| true),
            read_in_nanos: numbers(|column| column.times.needs_nanos()),
            folders: FolderValues::new(shared, found, |column| places[column].is_some())?,
            columns,
        })
    }

    fn decode(&self, rows: &DecodedRows, origins: Origins) -> Result<Parts> {
        let mut arrays = Vec::new();
        for ((name, ty), column) in self.shared.columns.iter().zip(&self.columns) {
            let array = match column {
                Some(column) => self.convert(column, ty, rows),
                None => Ok(Arc::new(NullArray::new(rows.columns.num_rows())) as ArrayRef),
            };
            arrays.push((name, array.map_err(|why| Error::Input(format!("{}: column `{name}`: {why}", self.label)))?));
        }
        let changes = ChangeBatch::uniform(Op::Upsert, RecordBatch::try_from_iter(arrays)?);
        let mut decoded = self.shared.typed.decode(changes, origins)?;
        self.folders.fill(&mut decoded.changes.rows)?;
        Ok(Parts::of(0, decoded))
    }

    fn convert(&self, column: &FileColumn, ty: &Type, rows: &DecodedRows) -> Result<ArrayRef> {
        let place_in = |numbers: &[usize]| numbers.binary_search(&column.number).ok();
        let array = rows.columns.column(place_in(&self.read).ok_or_else(|| Error::internal("a column was not read"))?);
        if !column.is_declared && would_round(array, ty) {
            return Err(Error::Input(format!(
                "it has whole numbers that {ty}, its type in the files before, would round; give it a type in `schemas`"
            )));
        }
        let in_nanos = rows.nanos.as_ref().zip(place_in(&self.read_in_nanos)).map(|(nanos, at)| nanos.column(at));
        column.times.convert(array, in_nanos)
    }
}

/// Each column of `schema` must be in the file or its folders.
fn check_schema(shared: &Shared, found: &Found, names: &[&str], places: &[Option<usize>]) -> Result<()> {
    let in_folders = folder_texts(shared, found);
    if let Some(absent) = (0..places.len()).find(|column| places[*column].is_none() && in_folders[*column].is_none()) {
        return Err(Error::Input(format!(
            "{}: it has no column `{}`, only {}; with `schemas` in place of `schema`, files may differ",
            found.label,
            shared.columns[absent].0,
            names.join(", ")
        )));
    }
    let mut is_kept = vec![false; names.len()];
    for place in places.iter().flatten() {
        is_kept[*place] = true;
    }
    for (name, _) in names.iter().zip(is_kept).filter(|(_, is_kept)| !is_kept) {
        shared.report_left_out(found, name);
    }
    Ok(())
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

fn would_round(array: &ArrayRef, ty: &Type) -> bool {
    let exact_bits = match ty {
        Type::Float => f32::MANTISSA_DIGITS,
        Type::Double => f64::MANTISSA_DIGITS,
        _ => return false,
    };
    let is_too_large = |number: i64| number.unsigned_abs() > 1 << exact_bits;
    array.as_primitive_opt::<Int64Type>().is_some_and(|numbers| numbers.iter().flatten().any(is_too_large))
}

//! Reads an ORC file from a row on.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, Schema};

use super::columnar::{ColumnMatch, ColumnarRows, open_at};
use super::listing::Found;
use super::times::Times;
use super::unpack::other_format;
use super::{FileOffset, Shared};
use crate::base::change::batch_bytes;
use crate::base::error::{Error, Result};
use crate::format::Origins;
use crate::hudi::Batches;
use crate::hudi::orc::OrcFile;
use crate::source::{Chunk, Limit};
use crate::storage::OpenFile;

const MAGIC: &[u8] = b"ORC";

/// The columns that a file has itself.
pub fn own_columns(found: &Found) -> Result<Fields> {
    Ok(open(found, found.open()?)?.ok_or_else(|| no_footer(found))?.schema.fields().clone())
}

fn no_footer(found: &Found) -> Error {
    Error::Input(format!("{}: the ORC file has no footer, so it is cut short or still being written", found.label))
}

/// Damage is a fault of the input, where nobody has a good copy to put back.
fn as_input(label: &str, error: Error) -> Error {
    match error {
        Error::Damaged { reason, .. } if reason.contains("decoding timestamp") => Error::Input(format!(
            "{label}: the ORC file has a timestamp with nanoseconds, or with the negative fraction that Arrow writes \
             before 1970; leave its column out of `schema`, or save the file as Parquet"
        )),
        Error::Damaged { reason, .. } => Error::Input(format!("{label}: the ORC file cannot be read: {reason}")),
        other => other,
    }
}

/// `None` if the file has no footer yet.
fn open(found: &Found, file: OpenFile) -> Result<Option<OrcFile>> {
    let size = file.size();
    let head = file.read(0..size.min(16))?;
    if !MAGIC.starts_with(&head[..head.len().min(MAGIC.len())]) {
        return Err(Error::Input(format!("{}: {}", found.label, other_format(&head, "an ORC file"))));
    }
    // The postscript ends in the magic, and is followed by its length.
    if size < 8 || file.read(size - 4..size - 1)? != MAGIC {
        return Ok(None);
    }
    OrcFile::open(file).map(Some).map_err(|error| as_input(&found.label, error))
}

/// An open ORC file, whose offset counts rows.
pub struct OrcRows {
    offset: FileOffset,
    rows: u64,
    /// In the columns that the table takes, in the table's order.
    batches: Batches,
    matched: Arc<(ColumnMatch, Times)>,
    /// The rows from the next batch on that were read before.
    skip: usize,
    /// What is left of the last batch.
    rest: Option<RecordBatch>,
}

impl OrcRows {
    /// `None` while the file is still being written.
    pub fn open(shared: &Arc<Shared>, found: &Found, offset: FileOffset) -> Result<Option<Self>> {
        let (file, offset) = open_at(found, offset)?;
        let Some(file) = open(found, file)? else { return if shared.once { Err(no_footer(found)) } else { Ok(None) } };
        let matched = ColumnMatch::new(shared, found, file.schema.fields())?;
        let read: Fields =
            matched.columns.iter().flatten().map(|column| file.schema.fields()[column.number].clone()).collect();
        let (mut first, mut skip) = (0, offset.read as usize);
        while let Some(passed) = file.stripes.get(first).filter(|stripe| stripe.rows <= skip) {
            (first, skip) = (first + 1, skip - passed.rows);
        }
        Ok(Some(Self {
            batches: file.read_stripes(&Arc::new(Schema::new(read)), (first..file.stripes.len()).collect()),
            matched: Arc::new((matched, Times::of_orc(file.schema.metadata()))),
            rows: file.rows() as u64,
            rest: None,
            offset,
            skip,
        }))
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let label = &self.matched.0.label;
        while let Some(batch) = self.batches.next().transpose().map_err(|error| as_input(label, error))? {
            let skipped = self.skip.min(batch.num_rows());
            self.skip -= skipped;
            if skipped < batch.num_rows() {
                return Ok(Some(batch.slice(skipped, batch.num_rows() - skipped)));
            }
        }
        Ok(None)
    }
}

impl ColumnarRows for OrcRows {
    fn offset(&self) -> FileOffset {
        self.offset
    }

    fn rows(&self) -> u64 {
        self.rows
    }

    fn next(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        let Some(batch) = self.rest.take().map_or_else(|| self.next_batch(), |rest| Ok(Some(rest)))? else {
            return Ok(None);
        };
        let (available, row_bytes) = (batch.num_rows(), batch_bytes(&batch).div_ceil(batch.num_rows()).max(1));
        let records = available.min(limit.records).min(limit.bytes.div_ceil(row_bytes));
        self.rest = (records < available).then(|| batch.slice(records, available - records));
        let (rows, matched) = (batch.slice(0, records), self.matched.clone());
        let origins = Origins::numbered(matched.0.label.clone(), self.offset.read, records);
        self.offset.read += records as u64;
        let decode = move || {
            let (matched, times) = &*matched;
            let place_of = |at: usize| matched.columns[..at].iter().flatten().count();
            matched.decode(origins, |at, _| times.convert(rows.column(place_of(at)), None))
        };
        Ok(Some(Chunk::new(records, records * row_bytes, Box::new(decode))))
    }
}

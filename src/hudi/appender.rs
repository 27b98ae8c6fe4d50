//! A file that stays open while rows come, so that they are encoded early and need not be kept.

use arrow::array::RecordBatch;

use super::data_writer::{DataWriter, MAX_BLOCK_BYTES};
pub use super::encode::PAGE_ROWS;
use super::encode::{Constants, ParquetWriter};
use super::log::framed_parquet_block;
use super::metadata::WriteStat;
use super::view::{FileSlice, GroupId};
use crate::base::error::Result;
use crate::storage::NewFile;

/// What a local file's buffer and the spare room of its column chunks take, and the parts that an upload may hold.
const LOCAL_BYTES: usize = 2 << 20;
const UPLOAD_BYTES: u64 = 24 << 20;

/// The rows that are being added to one file group. Dropping it leaves nothing behind.
pub struct Appender {
    group: GroupId,
    file: AppendedFile,
    is_remote: bool,
}

enum AppendedFile {
    /// The first of its group, with its name.
    Base(ParquetWriter<NewFile>, String),
    /// The one block of a log, with the log's version.
    Log(ParquetWriter<Vec<u8>>, u32),
}

impl Appender {
    /// For the first base file of a group, in a table whose base files are Parquet.
    pub fn base(writer: &DataWriter, group: &GroupId) -> Result<Self> {
        let (name, file) = writer.begin_base(&FileSlice::empty(group.clone()))?;
        let constants = Constants { partition_path: &group.partition, file_name: &name };
        let file = AppendedFile::Base(ParquetWriter::new(file, &writer.schema, constants)?, name);
        Ok(Self { group: group.clone(), file, is_remote: writer.table.storage.is_remote() })
    }

    /// For the log of this version, in a table whose blocks are Parquet.
    pub fn log(writer: &DataWriter, group: &GroupId, version: u32) -> Result<Self> {
        let constants = Constants { partition_path: &group.partition, file_name: &group.file_id };
        let file = AppendedFile::Log(ParquetWriter::new(Vec::new(), &writer.schema, constants)?, version);
        Ok(Self { group: group.clone(), file, is_remote: false })
    }

    /// Encodes [stamped](DataWriter::stamp) rows. The last of them end a page.
    pub fn write(&mut self, mut rows: impl Iterator<Item = Result<RecordBatch>>) -> Result<()> {
        match &mut self.file {
            AppendedFile::Base(file, _) => rows.try_for_each(|rows| file.write(rows?)).and_then(|()| file.end_page()),
            AppendedFile::Log(block, _) => rows.try_for_each(|rows| block.write(rows?)).and_then(|()| block.end_page()),
        }
    }

    /// About what it holds in memory.
    pub fn bytes(&self) -> usize {
        LOCAL_BYTES
            + match &self.file {
                AppendedFile::Base(file, _) if self.is_remote => {
                    file.held_bytes() + file.most_bytes().min(UPLOAD_BYTES) as usize
                }
                AppendedFile::Base(file, _) => file.held_bytes(),
                AppendedFile::Log(block, _) => block.most_bytes() as usize,
            }
    }

    /// Whether it is a log that should end, where files have up to `max_bytes`.
    pub fn is_full(&self, max_bytes: u64) -> bool {
        matches!(&self.file, AppendedFile::Log(block, _) if block.most_bytes() >= max_bytes.min(MAX_BLOCK_BYTES))
    }

    /// Makes the file appear. All its rows count as inserts.
    pub fn finish(self, writer: &DataWriter) -> Result<WriteStat> {
        let mut stat = match self.file {
            AppendedFile::Base(file, name) => {
                let rows = file.rows;
                writer.finish_base(&FileSlice::empty(self.group), &name, rows, file.finish()?)?
            }
            AppendedFile::Log(block, version) => {
                let block = framed_parquet_block(writer.instant, &writer.schema, block);
                writer.write_blocks(&self.group, version, [block].into_iter(), u64::MAX)?.pop().unwrap_or_default()
            }
        };
        stat.num_inserts = stat.num_writes;
        Ok(stat)
    }
}

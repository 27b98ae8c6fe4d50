//! Log files: a sequence of blocks that hold rows or deletes.

mod delete;
mod read;
mod sorted;
mod write;

use arrow::array::RecordBatch;

pub use self::delete::Deletes;
pub(super) use self::delete::branch;
pub use self::read::read_logs;
pub use self::sorted::{SortedBlock, hfile_block, sorted_blocks, sorted_delete_block};
pub use self::write::{avro_block, delete_blocks, framed_parquet_block, parquet_block};
use super::base_file::ParquetFile;

const MAGIC: &[u8; 6] = b"#HUDI#";
const LOG_FORMAT_VERSION: i32 = 1;
const CONTENT_VERSION: i32 = 3;

mod block_type {
    /// A command block, which rolls back the blocks of an earlier instant.
    pub const COMMAND: i32 = 0;
    /// A delete block.
    pub const DELETE: i32 = 1;
    /// A data block of Avro records.
    pub const AVRO: i32 = 3;
    /// A data block that is an HFile.
    pub const HFILE: i32 = 4;
    /// A data block that is a Parquet file.
    pub const PARQUET: i32 = 5;
}

mod header {
    /// The instant that wrote the block.
    pub const INSTANT: i32 = 0;
    /// The instant that a command block rolls back.
    pub const TARGET_INSTANT: i32 = 1;
    /// The Avro schema of the block's rows.
    pub const SCHEMA: i32 = 2;
    /// The instants whose blocks a log compaction merged into this one.
    pub const COMPACTED_INSTANTS: i32 = 4;
    /// Whether the block's rows have only the columns that changed.
    pub const IS_PARTIAL: i32 = 7;
}

/// The content of a data block or a delete block.
#[derive(Clone)]
pub enum Block {
    /// Rows that are not decoded yet.
    Parquet(ParquetFile),
    Rows(RecordBatch),
    /// Rows with only the columns that changed.
    Partial(RecordBatch),
    Deletes(Deletes),
}

impl Block {
    /// How many rows or deletes it has.
    pub fn rows(&self) -> usize {
        match self {
            Self::Parquet(file) => file.rows(),
            Self::Rows(rows) | Self::Partial(rows) => rows.num_rows(),
            Self::Deletes(deletes) => arrow::array::Array::len(&deletes.keys),
        }
    }
}

//! Log files: a sequence of blocks that hold rows or deletes.

mod delete;
mod read;
mod write;

use arrow::array::RecordBatch;

pub use self::delete::Deletes;
pub use self::read::read_logs;
pub use self::write::{avro_block, delete_blocks, parquet_block};
use super::base_file::ParquetFile;

const MAGIC: &[u8; 6] = b"#HUDI#";
const LOG_FORMAT_VERSION: i32 = 1;
const CONTENT_VERSION: i32 = 3;

mod block_type {
    pub const COMMAND: i32 = 0;
    pub const DELETE: i32 = 1;
    pub const AVRO: i32 = 3;
    pub const PARQUET: i32 = 5;
}

mod header {
    pub const INSTANT: i32 = 0;
    pub const TARGET_INSTANT: i32 = 1;
    pub const SCHEMA: i32 = 2;
    pub const COMPACTED_INSTANTS: i32 = 4;
    pub const IS_PARTIAL: i32 = 7;
}

#[derive(Clone)]
pub enum Block {
    /// Rows that are not decoded yet.
    Parquet(ParquetFile),
    Rows(RecordBatch),
    /// Rows with only the columns that changed.
    Partial(RecordBatch),
    Deletes(Deletes),
}

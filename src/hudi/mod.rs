//! The Apache Hudi table format: versions 6, 8 and 9 on read, 8 and 9 on write.
//!
//! This module knows nothing of timely or YAML. Its calls block on storage.

pub mod appender;
pub mod avro_binary;
pub mod base_file;
pub mod base_reader;
pub mod bootstrap;
pub mod bucket;
pub mod changes;
pub mod clustering;
pub mod config;
pub mod data_writer;
mod encode;
pub mod file_list;
pub mod file_name;
pub mod fold;
mod fold_in_passes;
pub mod follow;
pub mod hfile;
pub mod history;
pub mod input_column;
pub mod kept_rows;
pub mod keygen;
pub mod leftovers;
pub mod log;
pub mod markers;
pub mod merge;
pub mod metadata;
pub mod metadata_table;
pub mod net_changes;
pub mod orc;
pub mod ordering;
mod partial;
pub mod position;
pub mod progress;
pub mod properties;
mod protobuf;
pub mod readers;
pub mod rewrite;
pub mod rolled_back;
pub mod scan;
pub mod schema;
pub mod schema_history;
pub mod scratch;
pub mod slice_changes;
pub mod sort;
pub mod table;
pub mod time;
pub mod timeline;
pub mod tombstones;
pub mod view;

use arrow::array::RecordBatch;

use crate::base::error::Result;

/// What lakerace keeps beside a table. Other engines ignore it.
pub const AUX: &str = ".hoodie/.aux/lakerace";

/// Items that are read as they are asked for, on any thread. Each can fail.
pub type Stream<T> = Box<dyn Iterator<Item = Result<T>> + Send>;
/// A stream of record batches.
pub type Batches = Stream<RecordBatch>;

/// A stream that does no work until it is first read.
pub fn lazily<T: Send + 'static>(open: impl FnOnce() -> Result<Stream<T>> + Send + 'static) -> Stream<T> {
    Box::new(std::iter::once_with(open).flat_map(|opened| opened.unwrap_or_else(|e| Box::new(std::iter::once(Err(e))))))
}

//! Encodes log blocks. `docs/architecture.md` says which kind of data block is used when.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::{DataType, Schema};
use arrow::error::ArrowError;
use arrow_avro::schema::SCHEMA_METADATA_KEY;
use arrow_avro::writer::WriterBuilder;
use arrow_avro::writer::format::AvroBinaryFormat;

use super::{CONTENT_VERSION, Deletes, LOG_FORMAT_VERSION, MAGIC, block_type, header};
use crate::base::error::Result;
use crate::hudi::encode::{Constants, ParquetWriter};
use crate::hudi::schema::{FILE_NAME, PARTITION_PATH, TableSchema, with_columns};
use crate::hudi::time::InstantTime;

/// Takes batches until the block has about `max_bytes`. Returns it with its row count, or `None` at the end.
pub fn parquet_block(
    instant: InstantTime,
    schema: &TableSchema,
    constants: Constants,
    rows: &mut impl Iterator<Item = Result<RecordBatch>>,
    max_bytes: u64,
) -> Result<Option<(Vec<u8>, usize)>> {
    let Some(first) = rows.next() else { return Ok(None) };
    let mut writer = ParquetWriter::new(Vec::new(), schema, constants)?;
    for batch in std::iter::once(first).chain(rows) {
        writer.write(batch?)?;
        if writer.most_bytes() >= max_bytes {
            break;
        }
    }
    framed_parquet_block(instant, schema, writer).map(Some)
}

/// The block of all that `content` has been given, with its row count.
pub fn framed_parquet_block(
    instant: InstantTime,
    schema: &TableSchema,
    content: ParquetWriter<Vec<u8>>,
) -> Result<(Vec<u8>, usize)> {
    let count = content.rows;
    Ok((frame(block_type::PARQUET, instant, schema.stored_avro(), &content.finish()?), count))
}

/// Like [`parquet_block`].
pub fn avro_block(
    instant: InstantTime,
    schema: &TableSchema,
    constants: Constants,
    rows: &mut impl Iterator<Item = Result<RecordBatch>>,
    max_bytes: u64,
) -> Result<Option<(Vec<u8>, usize)>> {
    let avro = HashMap::from([(SCHEMA_METADATA_KEY.to_owned(), schema.stored_avro().to_owned())]);
    let builder = WriterBuilder::new(Schema::new_with_metadata(schema.stored().fields().clone(), avro));
    let mut encoder = builder.build_encoder::<AvroBinaryFormat>().map_err(ArrowError::from)?;
    let (mut content, mut count) = ([CONTENT_VERSION, 0].map(i32::to_be_bytes).concat(), 0);
    while (content.len() as u64) < max_bytes.max(9)
        && let Some(batch) = rows.next().transpose()?
    {
        let own = [(PARTITION_PATH, constants.partition_path), (FILE_NAME, constants.file_name)];
        let own = own.map(|(name, value)| (name, Arc::new(StringArray::new_repeated(value, batch.num_rows())) as _));
        encoder.encode(&with_columns(schema.stored().clone(), &own, &batch)?).map_err(ArrowError::from)?;
        for datum in encoder.flush().iter() {
            content.extend((datum.len() as i32).to_be_bytes());
            content.extend_from_slice(&datum);
            count += 1;
        }
    }
    content[4..8].copy_from_slice(&(count as i32).to_be_bytes());
    Ok((count > 0).then(|| (frame(block_type::AVRO, instant, schema.stored_avro(), &content), count)))
}

/// Encodes up to two blocks: one of the deletes with an ordering value, and one of those without.
pub fn delete_blocks(
    instant: InstantTime,
    schema: &TableSchema,
    partition: &str,
    deletes: &Deletes,
    ordering_type: Option<&DataType>,
) -> Vec<u8> {
    let datums = deletes.encode(partition, ordering_type);
    datums.iter().flat_map(|datum| delete_block(instant, schema.stored_avro(), datum)).collect()
}

pub(super) fn delete_block(instant: InstantTime, schema: &str, datum: &[u8]) -> Vec<u8> {
    let content = [&CONTENT_VERSION.to_be_bytes()[..], &(datum.len() as i32).to_be_bytes(), datum].concat();
    frame(block_type::DELETE, instant, schema, &content)
}

/// A block's version, type and header.
pub(super) fn block_head(block_type: i32, instant: InstantTime, schema: &str) -> Vec<u8> {
    let mut head = [LOG_FORMAT_VERSION, block_type, 2].map(i32::to_be_bytes).concat();
    for (key, value) in [(header::INSTANT, instant.to_string().as_str()), (header::SCHEMA, schema)] {
        head.extend([key, value.len() as i32].map(i32::to_be_bytes).concat());
        head.extend(value.as_bytes());
    }
    head
}

pub(super) fn frame(block_type: i32, instant: InstantTime, schema: &str, content: &[u8]) -> Vec<u8> {
    let mut head = block_head(block_type, instant, schema);
    head.extend((content.len() as u64).to_be_bytes());
    let empty_footer = 0i32.to_be_bytes();
    let length = (head.len() + content.len() + empty_footer.len() + 8) as u64;
    let trailer = length + MAGIC.len() as u64;
    [&MAGIC[..], &length.to_be_bytes(), &head, content, &empty_footer, &trailer.to_be_bytes()].concat()
}

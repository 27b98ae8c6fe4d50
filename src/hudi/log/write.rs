//! Encodes log blocks. Rows go into Parquet blocks; `docs/performance.md` has the comparison with Avro.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;

use super::{CONTENT_VERSION, Deletes, LOG_FORMAT_VERSION, MAGIC, block_type, header};
use crate::error::Result;
use crate::hudi::base_file::parquet_writer;
use crate::hudi::schema::TableSchema;
use crate::hudi::time::InstantTime;

/// Takes batches until the block has about `max_bytes`. Returns it with its row count, or `None` at the end.
pub fn parquet_block(
    instant: InstantTime,
    schema: &TableSchema,
    rows: &mut impl Iterator<Item = Result<RecordBatch>>,
    max_bytes: u64,
) -> Result<Option<(Vec<u8>, usize)>> {
    let Some(first) = rows.next().transpose()? else { return Ok(None) };
    let mut writer = parquet_writer(Vec::new(), schema, &first)?;
    let mut count = 0;
    for batch in std::iter::once(Ok(first)).chain(rows) {
        let batch = batch?;
        count += batch.num_rows();
        writer.write(&batch)?;
        if (writer.bytes_written() + writer.in_progress_size()) as u64 >= max_bytes {
            break;
        }
    }
    Ok(Some((frame(block_type::PARQUET, instant, schema, &writer.into_inner()?), count)))
}

pub fn delete_blocks(
    instant: InstantTime,
    schema: &TableSchema,
    partition: &str,
    deletes: &Deletes,
    ordering_type: Option<&DataType>,
) -> Result<Vec<u8>> {
    let block = |datum: Vec<u8>| {
        let content = [&CONTENT_VERSION.to_be_bytes()[..], &(datum.len() as i32).to_be_bytes(), &datum].concat();
        frame(block_type::DELETE, instant, schema, &content)
    };
    Ok(deletes.encode(partition, ordering_type)?.into_iter().flat_map(block).collect())
}

fn frame(block_type: i32, instant: InstantTime, schema: &TableSchema, content: &[u8]) -> Vec<u8> {
    let mut head = [LOG_FORMAT_VERSION, block_type, 2].map(i32::to_be_bytes).concat();
    for (key, value) in [(header::INSTANT, instant.to_string().as_str()), (header::SCHEMA, schema.stored_avro())] {
        head.extend([key, value.len() as i32].map(i32::to_be_bytes).concat());
        head.extend(value.as_bytes());
    }
    head.extend((content.len() as u64).to_be_bytes());
    let empty_footer = 0i32.to_be_bytes();
    let length = (head.len() + content.len() + empty_footer.len() + 8) as u64;
    let trailer = length + MAGIC.len() as u64;
    [&MAGIC[..], &length.to_be_bytes(), &head, content, &empty_footer, &trailer.to_be_bytes()].concat()
}

//! Bulk insert: sorts a partition's rows by key, on disk if need be, and cuts them into full-size files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use arrow::row::{OwnedRow, RowConverter, Rows, SortField};

use super::WriteContext;
use crate::base::error::Result;
use crate::hudi::Batches;
use crate::hudi::data_writer::{Counts, DataWriter};
use crate::hudi::file_name::new_file_id;
use crate::hudi::metadata::WriteStat;
use crate::hudi::view::{DataFile, FileSlice, GroupId};

/// A merge holds one batch of each spill.
const SORTED_BATCH_ROWS: usize = 1024;

/// Rows compare by their key columns, or else by their generated key.
struct SortKey {
    columns: Vec<usize>,
    converter: RowConverter,
}

impl SortKey {
    fn new(target: &WriteContext) -> Result<Self> {
        let schema = &target.keyed_columns;
        let mut columns = target.spec.key.iter().map(|name| schema.index_of(name)).collect::<Result<Vec<_>, _>>()?;
        columns.extend(columns.is_empty().then_some(0));
        let converter = RowConverter::new(
            columns.iter().map(|index| SortField::new(schema.field(*index).data_type().clone())).collect(),
        )?;
        Ok(Self { columns, converter })
    }

    fn of(&self, batch: &RecordBatch) -> Result<Rows> {
        let columns: Vec<ArrayRef> = self.columns.iter().map(|index| batch.column(*index).clone()).collect();
        Ok(self.converter.convert_columns(&columns)?)
    }
}

pub fn sort(target: &WriteContext, batches: Vec<RecordBatch>) -> Result<Batches> {
    let sort_key = SortKey::new(target)?;
    let keys = batches.iter().map(|batch| sort_key.of(batch)).collect::<Result<Vec<_>>>()?;
    let mut order: Vec<_> =
        keys.iter().enumerate().flat_map(|(batch, rows)| (0..rows.num_rows()).map(move |row| (batch, row))).collect();
    order.sort_by_key(|(batch, row)| keys[*batch].row(*row));
    let starts = (0..order.len()).step_by(SORTED_BATCH_ROWS);
    Ok(Box::new(starts.map(move |start| {
        Ok(interleave_record_batch(
            &batches.iter().collect::<Vec<_>>(),
            &order[start..order.len().min(start + SORTED_BATCH_ROWS)],
        )?)
    })))
}

pub fn spill(target: &WriteContext, writer: &DataWriter, sorted: Batches) -> Result<DataFile> {
    let path = writer.scratch_path();
    let mut stream = StreamWriter::try_new(writer.table.storage.create(&path)?, &target.keyed_columns)?;
    for batch in sorted {
        stream.write(&batch?)?;
    }
    Ok(DataFile {
        path: path.into(),
        size: stream.into_inner()?.finish()?,
        instant: writer.instant,
        placed_at: writer.instant,
    })
}

pub fn write_files(
    target: &WriteContext,
    writer: &DataWriter,
    partition: &str,
    spills: &[DataFile],
    last: Batches,
) -> Result<Vec<WriteStat>> {
    let sorted = if spills.is_empty() {
        last
    } else {
        let open = |spill: &DataFile| -> Result<Batches> {
            let batches = StreamReader::try_new(writer.table.storage.open(&spill.path)?.reader_at(0), None)?;
            Ok(Box::new(batches.map(|batch| Ok(batch?))))
        };
        let mut merge =
            Merge::new(SortKey::new(target)?, spills.iter().map(open).chain([Ok(last)]).collect::<Result<_>>()?)?;
        Box::new(std::iter::from_fn(move || merge.next_batch().transpose()))
    };
    let mut rows = sorted.map(|batch| writer.stamp(&batch?)).peekable();
    let mut stats = Vec::new();
    while rows.peek().is_some() {
        let group = FileSlice::empty(GroupId::new(partition, &new_file_id()));
        let mut stat = writer.write_base(&group, &mut rows, target.spec.file_size.max)?;
        Counts { inserts: stat.num_writes.unwrap_or_default() as u64, ..Counts::default() }.record_in(&mut stat);
        stats.push(stat);
    }
    Ok(stats)
}

/// Merges sorted streams.
struct Merge {
    sort_key: SortKey,
    streams: Vec<Batches>,
    /// Each stream's current batch, with its keys.
    current: Vec<Option<(RecordBatch, Rows)>>,
    /// Each stream's next key, with the stream and the row.
    heap: BinaryHeap<Reverse<(OwnedRow, usize, usize)>>,
}

impl Merge {
    fn new(sort_key: SortKey, streams: Vec<Batches>) -> Result<Self> {
        let mut merge =
            Self { sort_key, current: streams.iter().map(|_| None).collect(), streams, heap: BinaryHeap::new() };
        (0..merge.streams.len()).try_for_each(|stream| merge.refill(stream))?;
        Ok(merge)
    }

    fn refill(&mut self, stream: usize) -> Result<()> {
        self.current[stream] = None;
        if let Some(batch) = self.streams[stream].next().transpose()? {
            let keys = self.sort_key.of(&batch)?;
            self.heap.push(Reverse((keys.row(0).owned(), stream, 0)));
            self.current[stream] = Some((batch, keys));
        }
        Ok(())
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (mut batches, mut picks) = (Vec::new(), Vec::new());
        let mut place_in_batches = vec![None; self.streams.len()];
        while picks.len() < SORTED_BATCH_ROWS
            && let Some(Reverse((_, stream, row))) = self.heap.pop()
            && let Some((batch, keys)) = &self.current[stream]
        {
            let place = *place_in_batches[stream].get_or_insert_with(|| {
                batches.push(batch.clone());
                batches.len() - 1
            });
            picks.push((place, row));
            if row + 1 < keys.num_rows() {
                self.heap.push(Reverse((keys.row(row + 1).owned(), stream, row + 1)));
            } else {
                place_in_batches[stream] = None;
                self.refill(stream)?;
            }
        }
        Ok((!picks.is_empty())
            .then(|| interleave_record_batch(&batches.iter().collect::<Vec<_>>(), &picks))
            .transpose()?)
    }
}

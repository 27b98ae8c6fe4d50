//! The slow part of a clustering: sorts some slices of one partition into files that are no part of the table yet.

use std::sync::Arc;

use arrow::array::RecordBatch;

use super::z_order::ZOrder;
use crate::base::change::batch_bytes;
use crate::base::error::Result;
use crate::hudi::clustering::{Clustering, ClusteringLayout};
use crate::hudi::data_writer::{carried_columns, write_outside_timeline};
use crate::hudi::merge::SliceReader;
use crate::hudi::schema::{TableSchema, conform};
use crate::hudi::scratch::ScratchFile;
use crate::hudi::sort::Sorter;
use crate::hudi::table::Table;
use crate::hudi::view::{FileSlice, GroupId};
use crate::service::TaskLimits;

/// Beside its rows, a sort holds so much for each: its place, and its key.
const SORTING_BYTES: usize = 40;

/// Slices of one partition that are sorted together.
pub struct SortTask {
    pub(super) table: Arc<Table>,
    pub(super) schema: TableSchema,
    pub(super) clustering: Arc<Clustering>,
    pub(super) inputs: Vec<FileSlice>,
}

/// The rows of some slices, in order, as the files of new groups.
pub struct SortedGroups {
    pub(super) inputs: Vec<FileSlice>,
    pub(super) files: Vec<(GroupId, ScratchFile)>,
}

impl SortTask {
    /// It holds about [`TaskLimits::sort_bytes`] of rows at a time.
    pub fn run(self, limits: &TaskLimits) -> Result<SortedGroups> {
        let Self { table, schema, clustering, inputs } = self;
        let columns = carried_columns(&schema)?;
        let reader = SliceReader::new(table.clone(), &schema, columns.clone())?;
        let read = |reader: SliceReader| {
            let batches = inputs.iter().flat_map(move |slice| reader.read(slice.clone()));
            batches.map(|rows| limits.stop.check().and(rows))
        };
        let z_order = match clustering.layout {
            ClusteringLayout::Linear => None,
            ClusteringLayout::ZOrder => {
                let sort_by = schema.select(&clustering.sort_by)?;
                Some(ZOrder::sample(&sort_by, read(reader.with_output(sort_by.clone())))?)
            }
        };
        let sorter = match &z_order {
            Some(_) => Sorter { schema: ZOrder::schema_after(&columns), columns: vec![columns.fields().len()] },
            None => {
                let places = clustering.sort_by.iter().map(|name| columns.index_of(name));
                Sorter { columns: places.collect::<Result<_, _>>()?, schema: columns.clone() }
            }
        };

        let (mut runs, mut held, mut held_bytes) = (Vec::new(), Vec::<RecordBatch>::new(), 0);
        for rows in read(reader) {
            let rows = match &z_order {
                Some(z_order) => z_order.extend(rows?)?,
                None => rows?,
            };
            held_bytes += batch_bytes(&rows) + SORTING_BYTES * rows.num_rows();
            held.push(rows);
            if held_bytes >= limits.sort_bytes {
                runs.push(sorter.spill(&table.storage, sorter.sort(std::mem::take(&mut held))?)?);
                held_bytes = 0;
            }
        }

        let sorted = sorter.merge(&runs, sorter.sort(held)?)?;
        let mut rows = sorted.map(|rows| limits.stop.check().and_then(|()| Ok(conform(&rows?, &columns)?))).peekable();
        let mut files = Vec::new();
        while rows.peek().is_some() {
            let group = GroupId::new(&inputs[0].group.partition, &clustering.new_file_id());
            let (scratch, file) = ScratchFile::create(&table.storage)?;
            write_outside_timeline(file, &schema, &group, &mut rows, clustering.file_size)?;
            files.push((group, scratch));
        }
        Ok(SortedGroups { inputs, files })
    }
}

//! Writes the base files and log files of one instant, each after its marker.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{ArrayRef, RecordBatch, StringArray, StringBuilder};
use arrow::datatypes::{DataType, SchemaRef};
use serde::{Deserialize, Serialize};

use super::encode::{Constants, ParquetWriter};
use super::file_name::{FileName, WriteToken};
use super::log::{Block, Deletes, avro_block, delete_blocks, parquet_block};
use super::merge::{MergedRows, SliceReader};
use super::metadata::WriteStat;
use super::properties::Properties;
use super::schema::{COMMIT_SEQNO, COMMIT_TIME, FILE_NAME, PARTITION_PATH, RECORD_KEY, TableSchema, with_columns};
use super::table::Table;
use super::time::InstantTime;
use super::view::{DataFile, FileSlice, FileView, GroupId, PARTITION_METADATA, folders_down_to};
use crate::base::error::Result;
use crate::storage::{NewFile, SCRATCH, join};

/// Java holds a block in one array, and so do we.
const MAX_BLOCK_BYTES: u64 = 32 << 20;

/// The folder that holds each instant's markers, in a folder named after the instant.
pub const MARKERS: &str = ".hoodie/.temp";

/// An open instant, with the table as it stood when the instant began.
#[derive(Clone, Serialize, Deserialize)]
pub struct DataWriter {
    pub instant: InstantTime,
    pub table: Arc<Table>,
    pub view: Arc<FileView>,
    pub schema: TableSchema,
    pub token: WriteToken,
    #[serde(skip, default = "own_numbers")]
    rows_stamped: Arc<AtomicU64>,
}

/// For the rows of a writer that came from another process, or goes on with a write: a range that no other is likely to count into.
fn own_numbers() -> Arc<AtomicU64> {
    Arc::new(AtomicU64::new(uuid::Uuid::new_v4().as_u64_pair().1 << 2 >> 3))
}

/// What a write did to the keys of a file group.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Counts {
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
}

impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} inserts, {} updates, {} deletes", self.inserts, self.updates, self.deletes)
    }
}

impl Counts {
    /// The sum over these write stats.
    pub fn of<'a>(stats: impl IntoIterator<Item = &'a WriteStat>) -> Self {
        let count = |field: Option<i64>| field.unwrap_or_default().max(0) as u64;
        let mut total = Self::default();
        for stat in stats {
            total.add(Self {
                inserts: count(stat.num_inserts),
                updates: count(stat.num_update_writes),
                deletes: count(stat.num_deletes),
            });
        }
        total
    }

    /// Inserts, updates and deletes together.
    pub fn total(self) -> u64 {
        self.inserts + self.updates + self.deletes
    }

    /// Adds each of the other's counts to its own.
    pub fn add(&mut self, other: Self) {
        self.inserts += other.inserts;
        self.updates += other.updates;
        self.deletes += other.deletes;
    }

    /// Replaces the counts in `stat` with these.
    pub fn record_in(self, stat: &mut WriteStat) {
        stat.num_inserts = Some(self.inserts as i64);
        stat.num_update_writes = Some(self.updates as i64);
        stat.num_deletes = Some(self.deletes as i64);
    }
}

impl DataWriter {
    /// A writer for an instant that has not truncated the table.
    pub fn new(instant: InstantTime, table: Arc<Table>, view: Arc<FileView>, schema: TableSchema) -> Self {
        Self { instant, table, view, schema, token: WriteToken::default(), rows_stamped: Arc::default() }
    }

    /// After a truncate the table looks empty, so every group that is written begins with a new base file.
    pub fn in_generation(&self, generation: u32) -> Self {
        let view = if generation == 0 { self.view.clone() } else { Arc::default() };
        Self { view, token: WriteToken { generation, ..self.token }, ..self.clone() }
    }

    /// For a later part of a write. `view` has the files of the earlier ones.
    pub fn in_part(self, part: u32, view: Arc<FileView>) -> Self {
        Self { view, token: WriteToken { part, generation: 0 }, rows_stamped: own_numbers(), ..self }
    }

    /// The version of the next log of a group, after those that earlier parts have written.
    pub fn next_log_version(&self, group: &GroupId) -> u32 {
        let logs = self.view.group(group).into_iter().flat_map(|group| &group.logs);
        1 + logs.filter(|log| log.instant == self.instant).count() as u32
    }

    /// Reads rows as the writing methods take them.
    pub fn reader(&self) -> Result<SliceReader> {
        SliceReader::new(self.table.clone(), &self.schema, carried_columns(&self.schema)?)
    }

    /// Marks rows as written by this instant. They have the record key and the table's columns.
    pub fn stamp(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        Ok(with_columns(carried_columns(&self.schema)?, &self.stamps(rows.num_rows()), rows)?)
    }

    /// The commit time and the sequence number of so many more rows.
    pub(super) fn stamps(&self, count: usize) -> [(&'static str, ArrayRef); 2] {
        let first = self.rows_stamped.fetch_add(count as u64, Ordering::Relaxed);
        let mut seqnos = StringBuilder::with_capacity(count, count * 28);
        let (mut seqno, mut digits) = (format!("{}_0_", self.instant), itoa::Buffer::new());
        let prefix = seqno.len();
        for number in first..first + count as u64 {
            seqno.truncate(prefix);
            seqno.push_str(digits.format(number));
            seqnos.append_value(&seqno);
        }
        let times = StringArray::new_repeated(self.instant.to_string(), count);
        [(COMMIT_TIME, Arc::new(times)), (COMMIT_SEQNO, Arc::new(seqnos.finish()))]
    }

    /// Writes the base file that follows `previous`, taking batches until it has about `max_bytes`.
    pub fn write_base(
        &self,
        previous: &FileSlice,
        rows: &mut impl Iterator<Item = Result<RecordBatch>>,
        max_bytes: u64,
    ) -> Result<WriteStat> {
        self.write_base_with(previous, |writer| {
            writer.write_up_to(rows.map(|rows| rows.map(MergedRows::Rows)), max_bytes)
        })
    }

    /// Writes the base file of `previous` anew, with `blocks` merged in. Row groups that they leave alone are copied.
    pub fn rewrite_base(&self, previous: &FileSlice, blocks: Vec<Block>) -> Result<WriteStat> {
        let parts = self.reader()?.merge_for_rewrite(previous.base.as_ref(), blocks, self.schema.parquet()?)?;
        self.write_base_with(previous, |writer| writer.write_up_to(parts, u64::MAX))
    }

    /// Writes the base file that follows `previous`, with what `fill` gives it.
    pub(super) fn write_base_with(
        &self,
        previous: &FileSlice,
        fill: impl FnOnce(&mut ParquetWriter<NewFile>) -> Result<()>,
    ) -> Result<WriteStat> {
        let group = &previous.group;
        let name = FileName::base(&group.file_id, self.instant, self.token);
        let file = self.create(group, &name, if previous.base.is_some() { "MERGE" } else { "CREATE" })?;
        let constants = Constants { partition_path: &group.partition, file_name: &name };
        let mut writer = ParquetWriter::new(file, &self.schema, constants)?;
        fill(&mut writer)?;
        Ok(WriteStat {
            prev_commit: Some(previous.base_instant().map_or("null".into(), String::from)),
            prev_base_file: previous.base.as_ref().map(|base| base.name().to_owned()),
            ..stat(group, &name, writer.rows, writer.finish()?.finish()?)
        })
    }

    /// Writes logs from `first_version` on, rolling over at about `max_bytes`. No key may occur twice.
    pub fn write_logs(
        &self,
        group: &GroupId,
        first_version: u32,
        rows: impl Iterator<Item = Result<RecordBatch>>,
        deletes: &Deletes,
        max_bytes: u64,
    ) -> Result<Vec<WriteStat>> {
        let mut blocks = self.blocks(group, rows, deletes, max_bytes).peekable();
        let mut stats = Vec::new();
        while blocks.peek().is_some() {
            let version = first_version + stats.len() as u32;
            let name = FileName::log(&group.file_id, self.instant, version, self.token);
            let mut file = self.create(group, &name, "CREATE")?;
            let mut count = 0;
            while let Some(block) = blocks.next_if(|next| {
                file.size() == 0 || !next.as_ref().is_ok_and(|(bytes, _)| file.size() + bytes.len() as u64 > max_bytes)
            }) {
                let (bytes, rows) = block?;
                file.append(&bytes)?;
                count += rows;
            }
            stats.push(WriteStat {
                prev_commit: Some(self.instant.to_string()),
                log_version: Some(version as i32),
                log_offset: Some(0),
                base_file: Some(String::new()),
                log_files: Some(vec![name.clone()]),
                ..stat(group, &name, count, file.finish()?)
            });
        }
        Ok(stats)
    }

    /// Writes a log that is no part of the table, to be merged later in this instant.
    pub fn spill(
        &self,
        group: &GroupId,
        rows: impl Iterator<Item = Result<RecordBatch>>,
        deletes: &Deletes,
    ) -> Result<Option<DataFile>> {
        let path = self.scratch_path();
        let mut file = self.table.storage.create(&path)?;
        for block in self.blocks(group, rows, deletes, MAX_BLOCK_BYTES) {
            file.append(&block?.0)?;
        }
        if file.size() == 0 {
            return Ok(None);
        }
        Ok(Some(DataFile { path: path.into(), size: file.finish()?, instant: self.instant, placed_at: self.instant }))
    }

    /// A new path in [`SCRATCH`], for a file that is no part of the table.
    pub fn scratch_path(&self) -> String {
        format!("{SCRATCH}/{}", uuid::Uuid::new_v4())
    }

    /// Each encoded block, with its count of rows.
    fn blocks<'a>(
        &'a self,
        group: &'a GroupId,
        rows: impl Iterator<Item = Result<RecordBatch>> + 'a,
        deletes: &Deletes,
        max_bytes: u64,
    ) -> impl Iterator<Item = Result<(Vec<u8>, usize)>> + 'a {
        let ordering =
            self.table.config.layout.ordering.first().and_then(|name| self.schema.columns().column_with_name(name));
        let ordering = ordering.map(|(_, field)| field.data_type());
        let deletes = delete_blocks(self.instant, &self.schema, &group.partition, deletes, ordering);
        // Hudi 1.2 on Spark picks wrong winners by an ordering value of variable length from a Parquet block.
        let encode =
            if matches!(ordering, Some(DataType::Utf8 | DataType::Binary)) { avro_block } else { parquet_block };
        let (constants, mut rows) =
            (Constants { partition_path: &group.partition, file_name: &group.file_id }, rows.fuse());
        let max_bytes = max_bytes.min(MAX_BLOCK_BYTES);
        let data = move || encode(self.instant, &self.schema, constants, &mut rows, max_bytes).transpose();
        std::iter::from_fn(data).chain((!deletes.is_empty()).then_some(Ok((deletes, 0))))
    }

    fn create_partition(&self, partition: &str) -> Result<()> {
        let (storage, metafile) = (&self.table.storage, join(partition, PARTITION_METADATA));
        self.check_not_nested(partition)?;
        if storage.get_if_exists(&metafile)?.is_none() {
            let mut properties = Properties::default();
            properties.set("commitTime", self.instant);
            properties.set("partitionDepth", partition.split_terminator('/').count());
            storage.put(&metafile, &properties.to_bytes())?;
            // Another worker may have created the other one meanwhile.
            self.check_not_nested(partition)?;
        }
        Ok(())
    }

    /// Without a metadata table, Spark does not look for partitions inside a partition.
    fn check_not_nested(&self, partition: &str) -> Result<()> {
        let storage = &self.table.storage;
        if partition.is_empty() || self.table.config.spelling().url_encode {
            return Ok(());
        }
        let refuse = |outer: &str, inner: &str| {
            self.table.refusal(format!(
                "would have the partition {inner} inside the partition {outer}, where Spark does not look; \
                 replace the `/` of such values in `columns`"
            ))
        };
        for outer in folders_down_to(partition).filter(|folder| *folder != partition) {
            if storage.get_if_exists(&join(outer, PARTITION_METADATA))?.is_some() {
                return Err(refuse(outer, partition));
            }
        }
        match storage.list(partition)?.iter().find(|entry| entry.is_folder) {
            Some(inner) => Err(refuse(partition, &join(partition, &inner.name))),
            None => Ok(()),
        }
    }

    fn create(&self, group: &GroupId, name: &str, marker: &str) -> Result<NewFile> {
        let storage = &self.table.storage;
        if !self.view.has_partition(&group.partition) {
            self.create_partition(&group.partition)?;
        }
        let path = join(&group.partition, name);
        if !storage.is_remote() {
            storage.touch(&format!("{MARKERS}/{}/{path}.marker.{marker}", self.instant))?;
        }
        // A new writer takes a compaction up under the same names.
        let is_write = self.table.timeline.get(self.instant).is_some_and(|instant| instant.action.is_write());
        storage.create(&path).map(|file| if is_write { file.own() } else { file })
    }
}

/// The columns that rows bring to the writing methods: all but the two that a file has one value for.
pub fn carried_columns(schema: &TableSchema) -> Result<SchemaRef> {
    let names = schema.stored().fields().iter().map(|field| field.name());
    schema.select(names.filter(|name| ![PARTITION_PATH, FILE_NAME].contains(&name.as_str())))
}

/// Writes rows of a group, in the [`carried_columns`], as a Parquet file that no instant has.
pub fn write_outside_timeline(
    file: NewFile,
    schema: &TableSchema,
    group: &GroupId,
    rows: impl Iterator<Item = Result<RecordBatch>>,
) -> Result<()> {
    let constants = Constants { partition_path: &group.partition, file_name: &group.file_id };
    let mut writer = ParquetWriter::new(file, schema, constants)?;
    writer.write_up_to(rows.map(|rows| rows.map(MergedRows::Rows)), u64::MAX)?;
    writer.finish()?.finish().map(drop)
}

/// The columns of rows on their way to [`DataWriter::stamp`].
pub fn keyed_columns(schema: &TableSchema) -> Result<SchemaRef> {
    schema
        .select(std::iter::once(RECORD_KEY).chain(schema.columns().fields().iter().map(|field| field.name().as_str())))
}

fn stat(group: &GroupId, name: &str, rows: usize, size: u64) -> WriteStat {
    let mut stat = WriteStat {
        file_id: Some(group.file_id.to_string()),
        partition_path: Some(group.partition.to_string()),
        path: Some(join(&group.partition, name)),
        num_writes: Some(rows as i64),
        total_write_bytes: Some(size as i64),
        total_write_errors: Some(0),
        file_size_in_bytes: Some(size as i64),
        ..WriteStat::default()
    };
    Counts::default().record_in(&mut stat);
    stat
}

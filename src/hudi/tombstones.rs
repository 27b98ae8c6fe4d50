//! Remembered deletes. Hudi forgets a deleted key's ordering value at compaction; these files keep it, so
//! that an older change cannot bring the row back.
//!
//! A file is named after the newest instant it holds, and counts if that instant is committed.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, StringArray, new_null_array};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde::{Deserialize, Serialize};

use super::AUX;
use super::base_file::ParquetFile;
use super::data_writer::DataWriter;
use super::keygen::KeyHash;
use super::ordering::{OrderingColumn, OwnedOrdering};
use super::table::Table;
use super::time::InstantTime;
use crate::base::error::{Error, Result};
use crate::storage::{NewFile, Storage};

const SMALL_FILE_BYTES: u64 = 2 << 20;
const MAX_SMALL_FILES: usize = 16;

static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    let columns = [
        ("key_hash", DataType::Binary),
        ("instant", DataType::Utf8),
        ("int", DataType::Int64),
        ("bytes", DataType::Binary),
    ];
    Arc::new(Schema::new(columns.map(|(name, data_type)| Field::new(name, data_type, true)).to_vec()))
});

/// A deleted key, with the ordering value of its delete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tombstone {
    pub key: KeyHash,
    pub ordering: OwnedOrdering,
}

/// A Parquet file of tombstones, as a listing shows it.
pub struct TombstoneFile {
    pub newest: InstantTime,
    path: String,
    size: u64,
}

/// Every tombstone file, committed or not, oldest first.
pub fn list(storage: &Storage) -> Result<Vec<TombstoneFile>> {
    let file = |entry: crate::storage::ListedFile| {
        let newest = InstantTime::parse(entry.name.split_once('_')?.0)?;
        Some(TombstoneFile { newest, path: format!("{AUX}/deletes/{}", entry.name), size: entry.size })
    };
    Ok(storage.list(&format!("{AUX}/deletes"))?.into_iter().filter_map(file).collect())
}

/// Writes the tombstones as one file of the writer's instant, unless there are none.
pub fn write(writer: &DataWriter, tombstones: Vec<Tombstone>) -> Result<()> {
    let dated: Vec<_> = tombstones.into_iter().map(|tombstone| (writer.instant, tombstone)).collect();
    write_dated(&writer.table.storage, &dated, writer.token.generation, NewFile::own)
}

/// Deletes what the writer's instant wrote before its last truncate.
pub fn delete_earlier_generations(writer: &DataWriter) -> Result<()> {
    let (storage, ending) = (&writer.table.storage, format!("-{}", writer.token.generation));
    let is_earlier = |file: &&TombstoneFile| file.newest == writer.instant && !file.path.ends_with(&ending);
    list(storage)?.iter().filter(is_earlier).try_for_each(|file| storage.delete(&file.path))
}

fn write_dated(
    storage: &Storage,
    rows: &[(InstantTime, Tombstone)],
    generation: u32,
    mark: fn(NewFile) -> NewFile,
) -> Result<()> {
    let Some(newest) = rows.iter().map(|(instant, _)| *instant).max() else { return Ok(()) };
    let (ints, bytes): (ArrayRef, ArrayRef) =
        match OrderingColumn::from_values(rows.iter().map(|(_, t)| Some(t.ordering.value()))) {
            OrderingColumn::Int(ints) => (Arc::new(ints), new_null_array(&DataType::Binary, rows.len())),
            OrderingColumn::Bytes(bytes) => (Arc::new(Int64Array::new_null(rows.len())), Arc::new(bytes)),
        };
    let keys = BinaryArray::from_iter_values(rows.iter().map(|(_, tombstone)| tombstone.key.to_bytes()));
    let instants = StringArray::from_iter_values(rows.iter().map(|(instant, _)| instant.to_string()));
    let batch = RecordBatch::try_new(SCHEMA.clone(), vec![Arc::new(keys), Arc::new(instants), ints, bytes])?;

    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(Default::default()))
        .set_dictionary_enabled(false);
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let file = storage.create(&format!("{AUX}/deletes/{newest}_{}-{generation}", uuid::Uuid::new_v4().simple()))?;
    let mut writer = ArrowWriter::try_new_with_options(mark(file), SCHEMA.clone(), options)?;
    writer.write(&batch)?;
    writer.into_inner()?.finish().map(drop)
}

/// Each tombstone, with the instant that wrote it.
pub fn read(storage: &Storage, file: &TombstoneFile) -> Result<Vec<(InstantTime, Tombstone)>> {
    let mut rows = Vec::new();
    for batch in ParquetFile::open(storage.open(&file.path)?)?.read(&SCHEMA)? {
        let batch = batch?;
        let (keys, instants) = (batch.column(0).as_binary::<i32>(), batch.column(1).as_string::<i32>());
        let (ints, bytes) = (batch.column(2).as_primitive::<Int64Type>(), batch.column(3).as_binary::<i32>());
        for row in 0..batch.num_rows() {
            let (Ok(key), Some(instant)) = (keys.value(row).try_into(), InstantTime::parse(instants.value(row))) else {
                return Err(Error::damaged(storage.full_path(&file.path), "it holds a row that is no tombstone"));
            };
            let ordering = if ints.is_valid(row) {
                OwnedOrdering::Int(ints.value(row))
            } else {
                OwnedOrdering::Bytes(bytes.value(row).into())
            };
            rows.push((instant, Tombstone { key: KeyHash::from_bytes(key), ordering }));
        }
    }
    Ok(rows)
}

/// When a delete's retention starts: at its completion, while the active timeline knows that.
pub fn committed_at(table: &Table, instant: InstantTime) -> InstantTime {
    table.timeline.get(instant).and_then(|instant| instant.completed()).unwrap_or(instant)
}

/// Deletes the files whose deletes were all committed before `expired_before`, and merges small files.
/// No restore can go back before `settled`, so up to there only each key's last delete is kept.
pub fn tidy(table: &Table, expired_before: InstantTime, settled: InstantTime) -> Result<()> {
    let storage = &table.storage;
    let is_expired = |instant| committed_at(table, instant) < expired_before;
    let mut small = Vec::new();
    for file in list(storage)?.into_iter().filter(|file| table.timeline.is_committed(file.newest)) {
        if is_expired(file.newest) {
            storage.delete(&file.path)?;
        } else if file.size < SMALL_FILE_BYTES {
            small.push(file);
        }
    }
    if small.len() <= MAX_SMALL_FILES {
        return Ok(());
    }
    rewrite(storage, &small, |rows| {
        rows.sort_by(|a, b| (b.0, &b.1.ordering).cmp(&(a.0, &a.1.ordering)));
        let mut seen = foldhash::HashSet::default();
        rows.retain(|(instant, tombstone)| !is_expired(*instant) && (*instant > settled || seen.insert(tombstone.key)));
    })
}

/// Deletes each file, whole, whose newest instant is unwanted.
pub fn delete_instants(storage: &Storage, is_unwanted: impl Fn(InstantTime) -> bool) -> Result<()> {
    list(storage)?.iter().filter(|file| is_unwanted(file.newest)).try_for_each(|file| storage.delete(&file.path))
}

/// Removes the tombstones that later instants wrote, also from files that hold earlier ones.
pub fn forget_after(storage: &Storage, instant: InstantTime) -> Result<()> {
    let mut later = list(storage)?.into_iter().filter(|file| file.newest > instant);
    later.try_for_each(|file| rewrite(storage, &[file], |rows| rows.retain(|(written, _)| *written <= instant)))
}

/// A crash in between leaves tombstones twice, which does no harm.
fn rewrite(
    storage: &Storage,
    files: &[TombstoneFile],
    edit: impl FnOnce(&mut Vec<(InstantTime, Tombstone)>),
) -> Result<()> {
    let mut rows = Vec::new();
    for file in files {
        rows.extend(read(storage, file)?);
    }
    edit(&mut rows);
    write_dated(storage, &rows, 0, |file| file)?;
    files.iter().try_for_each(|file| storage.delete(&file.path))
}

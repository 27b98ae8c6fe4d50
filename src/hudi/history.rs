//! The archived timeline: Parquet files in levels, listed by a manifest.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int32Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::file::properties::EnabledStatistics;
use serde::{Deserialize, Serialize};

use super::Batches;
use super::base_file::ParquetFile;
use super::encode::writer_properties;
use super::table::Table;
use super::time::InstantTime;
use super::timeline::{Action, Instant, InstantState};
use crate::base::error::{Error, Result};
use crate::storage::Storage;

const FILES_IN_LEVEL: usize = 10;
const MAX_MERGED_BYTES: u64 = 256 << 20;
const KEPT_MANIFESTS: u64 = 3;
/// Bodies can be large, so few are decoded at a time.
const BODY_ROWS: usize = 16;

const RECORD: &str = "org.apache.hudi.avro.model.HoodieLSMTimelineInstant";
const AVRO: &str = concat!(
    r#"{"type":"record","name":"HoodieLSMTimelineInstant","namespace":"org.apache.hudi.avro.model","fields":["#,
    r#"{"name":"instantTime","type":["null","string"],"default":null},"#,
    r#"{"name":"completionTime","type":["null","string"],"default":null},"#,
    r#"{"name":"action","type":["null","string"],"default":null},"#,
    r#"{"name":"metadata","type":["null","bytes"],"default":null},"#,
    r#"{"name":"plan","type":["null","bytes"],"default":null},"#,
    r#"{"name":"version","type":"int","default":1}]}"#
);

static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    let text = ["instantTime", "completionTime", "action"].map(|name| Field::new(name, DataType::Utf8, true));
    let bodies = ["metadata", "plan"].map(|name| Field::new(name, DataType::Binary, true));
    Arc::new(Schema::new([&text[..], &bodies, &[Field::new("version", DataType::Int32, false)]].concat()))
});

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    files: Vec<HistoryFile>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HistoryFile {
    file_name: String,
    file_len: u64,
}

impl HistoryFile {
    /// The least and greatest requested time, and the level.
    fn extent(&self) -> (InstantTime, InstantTime, u32) {
        let mut parts = self.file_name.split(['_', '.']);
        let mut time = |unknown| parts.next().and_then(InstantTime::parse).unwrap_or(unknown);
        (time(InstantTime::MIN), time(InstantTime::MAX), parts.next().and_then(|level| level.parse().ok()).unwrap_or(0))
    }
}

/// The archived timeline, as one version of its manifest lists it.
pub struct ArchivedTimeline {
    storage: Storage,
    folder: String,
    merge_on_read: bool,
    version: u64,
    manifest: Manifest,
}

impl ArchivedTimeline {
    /// The archive of a version 6 table has another format, and reads as empty.
    pub fn load(table: &Table) -> Result<Self> {
        let (storage, folder) = (table.storage.clone(), table.config.history_folder());
        let merge_on_read = table.config.is_merge_on_read();
        let mut history = Self { storage, folder, merge_on_read, version: 0, manifest: Manifest::default() };
        // On an object store, a former writer's put of that file may land late.
        let stated = if history.storage.is_remote() {
            None
        } else {
            history.storage.get_if_exists(&history.path("_version_"))?
        };
        history.version = match stated.and_then(|text| std::str::from_utf8(&text).ok()?.trim().parse().ok()) {
            Some(version) => version,
            None => history.listed_version()?,
        };
        if history.version > 0 {
            history.manifest = history.read_manifest(history.version)?;
        }
        Ok(history)
    }

    fn listed_version(&self) -> Result<u64> {
        Ok(self.storage.list(&self.folder)?.iter().filter_map(|entry| manifest_version(&entry.name)).max().unwrap_or(0))
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    fn read_manifest(&self, version: u64) -> Result<Manifest> {
        let path = self.path(&format!("manifest_{version}"));
        serde_json::from_slice(&self.storage.get(&path)?).map_err(|e| Error::damaged(self.storage.full_path(&path), e))
    }

    fn open(&self, file: &HistoryFile) -> Result<ParquetFile> {
        ParquetFile::open(self.storage.open_sized(&self.path(&file.file_name), file.file_len)?)
    }

    /// The archived instants requested at or after `start`, oldest first.
    pub fn instants_from(&self, start: InstantTime) -> Result<Vec<Instant>> {
        let columns = Arc::new(SCHEMA.project(&[0, 1, 2])?);
        let mut instants = Vec::new();
        for file in self.manifest.files.iter().filter(|file| file.extent().1 >= start) {
            for batch in self.open(file)?.read(&columns)? {
                let batch = batch?;
                let text = |column: usize, row| batch.column(column).as_string::<i32>().value(row);
                instants.extend((0..batch.num_rows()).filter_map(|row| {
                    let requested = InstantTime::parse(text(0, row)).filter(|time| *time >= start)?;
                    let action = match Action::parse(text(2, row))? {
                        Action::Commit if self.merge_on_read => Action::Compaction,
                        action => action,
                    };
                    let completed = InstantTime::parse(text(1, row)).unwrap_or(requested);
                    Some(Instant::new(requested, action, InstantState::Completed(completed)))
                }));
            }
        }
        instants.sort_by_key(|instant| instant.requested);
        Ok(instants)
    }

    /// Copies completed instants of the active timeline here, unless an interrupted run already has.
    pub fn append(&mut self, table: &Table, instants: &[Instant]) -> Result<()> {
        let present = self.instants_from(instants.first().map_or(InstantTime::MAX, |first| first.requested))?;
        let new: Vec<_> = instants.iter().filter(|i| present.iter().all(|old| old.requested != i.requested)).collect();
        let (Some(first), Some(last)) = (new.first(), new.last()) else { return Ok(()) };
        let file = self.write(first.requested, last.requested, 0, new.iter().map(|instant| to_row(table, instant)))?;
        self.manifest.files.push(file);
        self.merge_full_levels()?;
        self.publish()
    }

    fn merge_full_levels(&mut self) -> Result<()> {
        for level in 0.. {
            let (mut inputs, others): (Vec<_>, Vec<_>) =
                self.manifest.files.iter().cloned().partition(|file| file.extent().2 == level);
            if inputs.len() < FILES_IN_LEVEL || inputs.iter().map(|file| file.file_len).sum::<u64>() > MAX_MERGED_BYTES
            {
                break;
            }
            inputs.sort_by_key(HistoryFile::extent);
            let greatest = inputs.iter().map(|file| file.extent().1).max().unwrap_or(InstantTime::MAX);
            let readers = inputs.iter().map(|file| self.open(file)?.with_batch_rows(BODY_ROWS).read(&SCHEMA));
            let rows = readers.collect::<Result<Vec<_>>>()?.into_iter().flatten();
            let merged = self.write(inputs[0].extent().0, greatest, level + 1, rows)?;
            self.manifest.files = others;
            self.manifest.files.push(merged);
        }
        Ok(())
    }

    fn write(
        &self,
        least: InstantTime,
        greatest: InstantTime,
        level: u32,
        rows: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<HistoryFile> {
        let file_name = format!("{least}_{greatest}_{level}.parquet");
        let properties =
            writer_properties(AVRO).set_dictionary_enabled(false).set_statistics_enabled(EnabledStatistics::None);
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true)
            .with_schema_root(RECORD.into());
        let mut writer =
            ArrowWriter::try_new_with_options(self.storage.create(&self.path(&file_name))?, SCHEMA.clone(), options)?;
        for batch in rows {
            writer.write(&batch?)?;
        }
        Ok(HistoryFile { file_name, file_len: writer.into_inner()?.finish()? })
    }

    /// Makes the manifest current, then removes what no recent manifest names.
    fn publish(&mut self) -> Result<()> {
        self.version += 1;
        let manifest = serde_json::to_vec(&self.manifest).map_err(Error::internal)?;
        self.storage.put_new(&self.path(&format!("manifest_{}", self.version)), &manifest)?;
        let stated = self.storage.put(&self.path("_version_"), self.version.to_string().as_bytes());
        if let Err(Error::Deposed(_)) = stated {
            // Hudi's readers go by this file, and ours may have landed over the new writer's.
            self.storage.put_unlocked(&self.path("_version_"), self.listed_version()?.to_string().as_bytes())?;
        }
        stated?;

        let entries = self.storage.list(&self.folder)?;
        let mut needed = Vec::new();
        for (entry, version) in entries.iter().filter_map(|entry| Some((entry, manifest_version(&entry.name)?))) {
            match version + KEPT_MANIFESTS > self.version {
                true => needed.extend(self.read_manifest(version)?.files.into_iter().map(|file| file.file_name)),
                false => self.storage.delete(&self.path(&entry.name))?,
            }
        }
        let mut unneeded =
            entries.iter().filter(|entry| entry.name.ends_with(".parquet") && !needed.contains(&entry.name));
        unneeded.try_for_each(|entry| self.storage.delete(&self.path(&entry.name)))
    }
}

/// Reads the bodies of archived instants. It goes on where it last stopped, so that asking for them oldest first
/// reads each file once.
#[derive(Clone, Default)]
pub struct ArchiveReader {
    metadata: Arc<Mutex<Option<BodyScan>>>,
    plans: Arc<Mutex<Option<BodyScan>>>,
}

impl ArchiveReader {
    /// What the instant's completed file held, or for any other state its plan.
    pub fn body(&self, table: &Table, instant: &Instant) -> Result<Option<Bytes>> {
        let (open, column) = if instant.completed().is_some() { (&self.metadata, 3) } else { (&self.plans, 4) };
        let mut open = open.lock();
        // A failure may only mean that the file has been merged into another meanwhile.
        if let Some(mut scan) = open.take().filter(|scan| scan.is_before(instant.requested))
            && let Ok(Some(body)) = scan.find(instant.requested)
        {
            *open = Some(scan);
            return Ok(Some(body));
        }
        let history = ArchivedTimeline::load(table)?;
        let columns = Arc::new(SCHEMA.project(&[0, column])?);
        for file in &history.manifest.files {
            let (least, greatest, _) = file.extent();
            if !(least..=greatest).contains(&instant.requested) {
                continue;
            }
            let rest = history.open(file)?.with_batch_rows(BODY_ROWS).read(&columns)?;
            let mut scan = BodyScan { batch: RecordBatch::new_empty(columns.clone()), rest, found: least, greatest };
            if let Some(body) = scan.find(instant.requested)? {
                *open = Some(scan);
                return Ok(Some(body));
            }
        }
        Ok(None)
    }
}

/// One pass over the times and bodies of a history file.
struct BodyScan {
    batch: RecordBatch,
    rest: Batches,
    /// The time that it has come to.
    found: InstantTime,
    greatest: InstantTime,
}

impl BodyScan {
    fn is_before(&self, time: InstantTime) -> bool {
        (self.found..=self.greatest).contains(&time)
    }

    fn find(&mut self, time: InstantTime) -> Result<Option<Bytes>> {
        let text = time.to_string();
        loop {
            if let Some(row) = self.batch.column(0).as_string::<i32>().iter().position(|found| found == Some(&text)) {
                self.found = time;
                return Ok(Some(Bytes::copy_from_slice(self.batch.column(1).as_binary::<i32>().value(row))));
            }
            match self.rest.next() {
                Some(batch) => self.batch = batch?,
                None => return Ok(None),
            }
        }
    }
}

fn manifest_version(name: &str) -> Option<u64> {
    name.strip_prefix("manifest_")?.parse().ok()
}

fn to_row(table: &Table, instant: &Instant) -> Result<RecordBatch> {
    let body = table.storage.get(&table.timeline.path(instant))?;
    let plan = match instant.action {
        Action::Clean | Action::Compaction | Action::LogCompaction | Action::ReplaceCommit | Action::Clustering => {
            table.storage.get_if_exists(&table.timeline.path(&instant.in_state(InstantState::Requested)))?
        }
        _ => None,
    };
    let text = |value: String| Arc::new(StringArray::from(vec![value])) as ArrayRef;
    let binary = |value: Option<Bytes>| Arc::new(BinaryArray::from(vec![value.as_deref()])) as Arc<dyn Array>;
    let columns = vec![
        text(instant.requested.to_string()),
        text(instant.completed().unwrap_or(instant.requested).to_string()),
        text(instant.action.when_completed().name().into()),
        binary(Some(body)),
        binary(plan),
        Arc::new(Int32Array::from(vec![1])),
    ];
    Ok(RecordBatch::try_new(SCHEMA.clone(), columns)?)
}

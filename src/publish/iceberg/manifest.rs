//! Manifests and manifest lists, as Avro files.
//!
//! Readers find their fields by the ids in the header's schema, which Avro's libraries do not write back whole.

use std::collections::BTreeMap;
use std::io::Write;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::metadata::{FIRST_PARTITION_ID, METADATA, partition_json, schema_json};
use super::schema::kind_of;
use super::slice::{ContentFile, DataEntry};
use super::state::ViewState;
use super::statistics::{Bounds, ColumnMetrics, Literal, range_of};
use crate::base::error::{Error, Result};
use crate::hudi::avro_binary::{put_bytes, put_long};
use crate::hudi::schema::TableSchema;
use crate::storage::Storage;

/// The id of a delete file's column `file_path`.
pub const DELETE_PATH_ID: i32 = 2147483546;
/// That of its column `pos`.
pub const DELETE_POSITION_ID: i32 = 2147483545;

/// What the files of a manifest hold, by Iceberg's numbers.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Content {
    Data = 0,
    Deletes = 1,
}

/// How many files there are, and rows in them.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Count {
    files: u64,
    rows: u64,
}

/// A manifest, as a manifest list describes it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ManifestFile {
    /// Within the Hudi table.
    pub path: String,
    length: u64,
    content: Content,
    snapshot_id: i64,
    sequence: i64,
    min_sequence: i64,
    added: Count,
    existing: Count,
    file_bytes: u64,
    partitions: Vec<PartitionSummary>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct PartitionSummary {
    has_null: bool,
    range: Option<(Literal, Literal)>,
}

/// The totals in the summary of a snapshot with these manifests.
pub fn totals(manifests: &[&ManifestFile]) -> BTreeMap<String, String> {
    let sum = |content, of: fn(Count) -> u64| -> u64 {
        manifests.iter().filter(|own| own.content == content).map(|own| of(own.added) + of(own.existing)).sum()
    };
    let totals = [
        ("total-records", sum(Content::Data, |count| count.rows)),
        ("total-data-files", sum(Content::Data, |count| count.files)),
        ("total-position-deletes", sum(Content::Deletes, |count| count.rows)),
        ("total-delete-files", sum(Content::Deletes, |count| count.files)),
        ("total-equality-deletes", 0),
        ("total-files-size", manifests.iter().map(|own| own.file_bytes).sum()),
    ];
    totals.into_iter().map(|(name, total)| (name.to_owned(), total.to_string())).collect()
}

fn required(id: usize, name: &str, ty: impl Into<Value>) -> Value {
    json!({"name": name, "type": ty.into(), "field-id": id})
}

fn optional(id: usize, name: &str, ty: impl Into<Value>) -> Value {
    json!({"name": name, "type": ["null", ty.into()], "default": null, "field-id": id})
}

fn record(name: &str, fields: impl Into<Value>) -> Value {
    json!({"type": "record", "name": name, "fields": fields.into()})
}

fn list(element_id: usize, items: impl Into<Value>) -> Value {
    json!({"type": "array", "items": items.into(), "element-id": element_id})
}

/// A map from the ids of columns. The id of its value follows that of its key.
fn by_column(key_id: usize, value: &str) -> Value {
    let pair = [required(key_id, "key", "int"), required(key_id + 1, "value", value)];
    json!({"type": "array", "logicalType": "map", "items": record(&format!("k{key_id}_v{}", key_id + 1), pair)})
}

fn entry_schema(partition: Vec<Value>) -> Value {
    let data_file = [
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", record("r102", partition)),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
        optional(109, "value_counts", by_column(119, "long")),
        optional(110, "null_value_counts", by_column(121, "long")),
        optional(137, "nan_value_counts", by_column(138, "long")),
        optional(125, "lower_bounds", by_column(126, "bytes")),
        optional(128, "upper_bounds", by_column(129, "bytes")),
        optional(135, "equality_ids", list(136, "int")),
        optional(143, "referenced_data_file", "string"),
    ];
    let fields = [
        required(0, "status", "int"),
        optional(1, "snapshot_id", "long"),
        optional(3, "sequence_number", "long"),
        optional(4, "file_sequence_number", "long"),
        required(2, "data_file", record("r2", data_file)),
    ];
    record("manifest_entry", fields)
}

fn list_schema() -> Value {
    let summary = [
        required(509, "contains_null", "boolean"),
        optional(518, "contains_nan", "boolean"),
        optional(510, "lower_bound", "bytes"),
        optional(511, "upper_bound", "bytes"),
    ];
    let fields = [
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", list(508, record("r508", summary))),
    ];
    record("manifest_file", fields)
}

fn put_optional<T>(out: &mut Vec<u8>, value: Option<T>, put: impl FnOnce(&mut Vec<u8>, T)) {
    put_long(out, value.is_some().into());
    if let Some(value) = value {
        put(out, value);
    }
}

fn put_array<T>(out: &mut Vec<u8>, items: Vec<T>, put: impl Fn(&mut Vec<u8>, T)) {
    if !items.is_empty() {
        put_long(out, items.len() as i64);
        items.into_iter().for_each(|item| put(out, item));
    }
    put_long(out, 0);
}

/// Appends one of the optional maps from the ids of columns.
fn put_by_column<'a, T>(
    out: &mut Vec<u8>,
    metrics: &'a [ColumnMetrics],
    value_of: impl Fn(&'a ColumnMetrics) -> Option<T>,
    put: fn(&mut Vec<u8>, T),
) {
    let pairs: Vec<_> = metrics.iter().filter_map(|column| Some((column.id, value_of(column)?))).collect();
    put_long(out, 1);
    put_array(out, pairs, |out, (id, value)| {
        put_long(out, id.into());
        put(out, value);
    });
}

fn put_partition_value(out: &mut Vec<u8>, value: &Literal) {
    match value {
        Literal::Int(number) => put_long(out, (*number).into()),
        Literal::Long(number) => put_long(out, *number),
        Literal::Bytes(text) => put_bytes(out, text),
        other => out.extend(other.to_bytes()),
    }
}

/// An Avro container file with one block, which has `count` records.
fn container(schema: &Value, properties: &[(&str, String)], count: usize, records: &[u8]) -> Result<Vec<u8>> {
    let (mut out, marker) = (b"Obj\x01".to_vec(), uuid::Uuid::new_v4());
    let own = [("avro.schema", schema.to_string()), ("avro.codec", "deflate".into()), ("format-version", "2".into())];
    put_array(&mut out, own.iter().chain(properties).collect(), |out, (name, value)| {
        put_bytes(out, name.as_bytes());
        put_bytes(out, value.as_bytes());
    });
    out.extend(marker.as_bytes());
    if count > 0 {
        let mut block = DeflateEncoder::new(Vec::new(), Compression::fast());
        block.write_all(records).map_err(Error::internal)?;
        put_long(&mut out, count as i64);
        put_bytes(&mut out, &block.finish().map_err(Error::internal)?);
        out.extend(marker.as_bytes());
    }
    Ok(out)
}

/// Writes the manifests of one snapshot, and their list.
pub struct ManifestWriter<'a> {
    storage: &'a Storage,
    state: &'a ViewState,
    snapshot_id: i64,
    entry_schema: Value,
}

impl<'a> ManifestWriter<'a> {
    /// `state` has the snapshot's columns and partitions.
    pub fn new(storage: &'a Storage, schema: &TableSchema, state: &'a ViewState, snapshot_id: i64) -> Result<Self> {
        let columns = schema.select(state.partitioning.iter().map(|field| &field.name))?;
        let partition = columns.fields().iter().zip(FIRST_PARTITION_ID..).map(|(field, id)| {
            let kind = kind_of(field.data_type()).unwrap_or_default();
            optional(
                id,
                field.name(),
                if kind == "date" { json!({"type": "int", "logicalType": kind}) } else { kind.into() },
            )
        });
        Ok(Self { storage, state, snapshot_id, entry_schema: entry_schema(partition.collect()) })
    }

    /// One for the data files and one for their deletes, unless there are none.
    pub fn manifests(&self, entries: &[&DataEntry]) -> Result<Vec<ManifestFile>> {
        let data: Vec<_> = entries.iter().map(|entry| (*entry, &entry.file)).collect();
        let deletes = entries.iter().filter_map(|entry| Some((*entry, &entry.deletes.as_ref()?.0))).collect();
        let kinds = [(Content::Data, data), (Content::Deletes, deletes)].into_iter().filter(|(_, all)| !all.is_empty());
        kinds.map(|(content, files)| self.manifest(content, &files)).collect()
    }

    fn manifest(&self, content: Content, files: &[(&DataEntry, &ContentFile)]) -> Result<ManifestFile> {
        let (state, mut records) = (self.state, Vec::new());
        let (mut added, mut existing) = (Count::default(), Count::default());
        for (entry, file) in files {
            let count = if file.snapshot_id == self.snapshot_id { &mut added } else { &mut existing };
            count.files += 1;
            count.rows += file.rows;
            self.put_entry(&mut records, content, entry, file);
        }
        let properties = [
            ("schema", schema_json(state.schema_id(), &state.schemas[&state.schema_id()]).to_string()),
            ("schema-id", state.schema_id().to_string()),
            ("partition-spec", partition_json(state).to_string()),
            ("partition-spec-id", "0".to_owned()),
            ("content", if content == Content::Data { "data" } else { "deletes" }.to_owned()),
        ];
        let (path, bytes) =
            (state.new_path(METADATA, ".avro"), container(&self.entry_schema, &properties, files.len(), &records)?);
        self.storage.put(&path, &bytes)?;
        let summary = |place: usize| {
            let values = || files.iter().map(move |(entry, _)| &entry.partition[place]);
            let range = range_of(values().flatten()).map(|(least, greatest)| (least.clone(), greatest.clone()));
            PartitionSummary { has_null: values().any(Option::is_none), range }
        };
        Ok(ManifestFile {
            length: bytes.len() as u64,
            snapshot_id: self.snapshot_id,
            sequence: state.next_sequence(),
            min_sequence: files.iter().map(|(_, file)| file.sequence).min().unwrap_or_default(),
            file_bytes: files.iter().map(|(_, file)| file.bytes).sum(),
            partitions: (0..state.partitioning.len()).map(summary).collect(),
            path,
            content,
            added,
            existing,
        })
    }

    /// `file` is the entry's own, or that of its deletes.
    fn put_entry(&self, out: &mut Vec<u8>, content: Content, entry: &DataEntry, file: &ContentFile) {
        let referenced = (content == Content::Deletes).then(|| self.state.full_path(&entry.file.path).into_bytes());
        let of_deletes = referenced.clone().map(|path| {
            let bounds = Some(Bounds { lower: path.clone(), upper: path });
            [ColumnMetrics { id: DELETE_PATH_ID, nulls: Some(0), lacks_nan: false, bounds }]
        });
        let metrics = of_deletes.as_ref().map_or(&entry.metrics[..], |own| own);
        put_long(out, (file.snapshot_id == self.snapshot_id).into());
        for number in [file.snapshot_id, file.sequence, file.sequence] {
            put_optional(out, Some(number), put_long);
        }
        put_long(out, content as i64);
        put_bytes(out, self.state.full_path(&file.path).as_bytes());
        put_bytes(out, b"PARQUET");
        for value in &entry.partition {
            put_optional(out, value.as_ref(), put_partition_value);
        }
        put_long(out, file.rows as i64);
        put_long(out, file.bytes as i64);
        put_by_column(out, metrics, |_| Some(file.rows as i64), put_long);
        put_by_column(out, metrics, |column| column.nulls.map(|nulls| nulls as i64), put_long);
        put_by_column(out, metrics, |column| column.lacks_nan.then_some(0), put_long);
        put_by_column(out, metrics, |column| Some(&column.bounds.as_ref()?.lower[..]), put_bytes);
        put_by_column(out, metrics, |column| Some(&column.bounds.as_ref()?.upper[..]), put_bytes);
        put_optional(out, None, put_long);
        put_optional(out, referenced.as_deref(), put_bytes);
    }

    /// Writes the manifest list, and returns its path.
    pub fn list(&self, manifests: &[&ManifestFile]) -> Result<String> {
        let mut out = Vec::new();
        for own in manifests {
            put_bytes(&mut out, self.state.full_path(&own.path).as_bytes());
            let numbers = [own.length as i64, 0, own.content as i64, own.sequence, own.min_sequence, own.snapshot_id];
            let counts = [own.added.files, own.existing.files, 0, own.added.rows, own.existing.rows, 0];
            numbers.into_iter().chain(counts.map(|count| count as i64)).for_each(|number| put_long(&mut out, number));
            put_long(&mut out, 1);
            put_array(&mut out, own.partitions.iter().collect(), |out, summary| {
                out.push(summary.has_null.into());
                put_optional(out, Some(0), Vec::push);
                let (least, greatest) = summary.range.clone().unzip();
                for bound in [least, greatest] {
                    put_optional(out, bound.map(|bound| bound.to_bytes()).as_deref(), put_bytes);
                }
            });
        }
        let properties = [
            ("snapshot-id", self.snapshot_id.to_string()),
            ("sequence-number", self.state.next_sequence().to_string()),
        ];
        let path = self.state.new_path(METADATA, "-list.avro");
        self.storage.put(&path, &container(&list_schema(), &properties, manifests.len(), &out)?)?;
        Ok(path)
    }
}

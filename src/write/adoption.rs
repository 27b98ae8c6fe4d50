//! Taking over a table that another engine wrote, or wrote to since we last did.
//!
//! Properties do not tell how keys are spelled or which index placed them, and a wrong guess would store
//! every updated row twice. So both are worked out from stored rows.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};

use super::TableSpec;
use crate::error::{Error, Result};
use crate::hudi::base_file::ParquetFile;
use crate::hudi::bucket::{bucket_of, bucket_of_file};
use crate::hudi::committer::Committer;
use crate::hudi::keygen::{KeyGenerator, Spelling};
use crate::hudi::merge::SliceReader;
use crate::hudi::progress::Progress;
use crate::hudi::schema::{IS_DELETED, OPERATION, RECORD_KEY, TableSchema};
use crate::hudi::table::Table;
use crate::hudi::time::TimelineZone;
use crate::hudi::view::{FileSlice, FileView, GroupId};
use crate::service::Ledger;

const SAMPLED_SLICES: usize = 16;

pub struct Adoption {
    spelling: Spelling,
    /// What it does to the table, in words.
    effects: Vec<String>,
}

impl Adoption {
    /// `None` if lakerace was the table's last writer.
    pub fn plan(spec: &TableSpec, table: &Table, schema: &TableSchema) -> Result<Option<Self>> {
        let config = &table.config;
        if Progress::is_last_writer(table)? {
            return Ok(None);
        }
        let has_any =
            |folder| Ok::<_, Error>(!table.storage.list(&format!(".hoodie/.bucket_index/{folder}"))?.is_empty());
        if has_any("consistent_hashing_metadata")? || has_any("partition_bucket_index_meta")? {
            return Err(table.refusal("has buckets by consistent hashing or by partition, which lakerace cannot write"));
        }
        if schema.columns().column_with_name(IS_DELETED).is_some() {
            return Err(table.refusal(format!("has the column {IS_DELETED}, which lakerace cannot write")));
        }
        let slices: Vec<_> = FileView::load(table)?.latest_slices().collect();
        if let Some(base) = slices.iter().find_map(|slice| slice.base.as_ref())
            && ParquetFile::open(table.storage.open(&base.path)?)?.schema().column_with_name(OPERATION).is_some()
        {
            return Err(table.refusal("was written in Flink's changelog mode, which lakerace cannot write"));
        }
        let samples = sample(table, schema, &slices)?;
        check_index(spec, &slices, &samples)
            .map_err(|why| Error::Usage(format!("the table {} at {} {why}", spec.name, spec.storage.root())))?;

        let pending = table.timeline.pending().count();
        let logged = slices.iter().filter(|slice| !slice.logs.is_empty()).count();
        let effects = [
            config.has_metadata_table().then(|| {
                "delete its metadata table, and with it any record index, secondary index and column statistics".into()
            }),
            (pending > 0).then(|| format!("roll back or finish {pending} pending instants")),
            (logged > 0).then(|| format!("compact the {logged} file slices that have logs")),
            (config.zone == TimelineZone::Local).then(|| {
                "name instants in this process's time zone (TZ), which must be that of the other writer".into()
            }),
            Some("make every column nullable, and clean and archive by this pipeline's settings".into()),
        ];
        Ok(Some(Self { spelling: find_spelling(table, &samples)?, effects: effects.into_iter().flatten().collect() }))
    }

    pub fn consent_needed(&self, spec: &TableSpec) -> String {
        format!(
            "another engine wrote the table {} at {}. To take it over, stop every other writer and set `adopt: true`. \
             Adoption would:\n  - {}",
            spec.name,
            spec.storage.root(),
            self.effects.join("\n  - ")
        )
    }

    /// Every step can be repeated. The table counts as adopted only with the commit that the caller then makes.
    pub fn carry_out(&self, spec: &TableSpec, mut committer: Committer) -> Result<Ledger> {
        let mut config = committer.table.config.clone();
        config.take_over(spec.layout.buckets, self.spelling);
        // A metadata table that is not kept up would hide our commits, from some readers even if it is turned off.
        config.save(&spec.storage)?;
        spec.storage.delete_folder(".hoodie/metadata")?;
        spec.storage.delete_folder(".hoodie/.index_defs")?;
        committer.reload()?;
        let mut ledger = Ledger::open(committer)?;
        // We know nothing of the deletes in these logs, and could write a row that one of them would undo.
        ledger.compact_all()?;
        log::info!("{}: adopted", spec.name);
        Ok(ledger)
    }
}

/// The first rows of slices from all over the table, with their record key and the columns it is made of.
fn sample(table: &Table, schema: &TableSchema, slices: &[FileSlice]) -> Result<Vec<(GroupId, RecordBatch)>> {
    let layout = &table.config.layout;
    let names: HashSet<_> =
        layout.key.iter().chain(&layout.partition_by).map(String::as_str).chain([RECORD_KEY]).collect();
    let reader = SliceReader::new(Arc::new(table.clone()), schema, schema.select(names)?)?;
    let chosen = slices.iter().step_by(slices.len().div_ceil(SAMPLED_SLICES).max(1));
    chosen
        .filter_map(|slice| Some(reader.read(slice.clone()).next()?.map(|rows| (slice.group.clone(), rows))))
        .collect()
}

fn find_spelling(table: &Table, samples: &[(GroupId, RecordBatch)]) -> Result<Spelling> {
    let (layout, stated) = (&table.config.layout, table.config.spelling());
    // The first stored key or path that a spelling would not give.
    let misfit = |spelling| -> Result<Option<String>> {
        let generator = KeyGenerator::new(&layout.key, &layout.partition_by, spelling);
        for (group, rows) in samples {
            let stored = rows[RECORD_KEY].as_string::<i32>();
            if !layout.key.is_empty() {
                let Ok(keys) = generator.keys(rows, &mut Vec::new()) else { return Ok(Some("its keys".into())) };
                if let Some(row) =
                    (0..stored.len()).find(|row| !keys.value(*row).is_empty() && keys.value(*row) != stored.value(*row))
                {
                    return Ok(Some(format!("the record key {:?}", stored.value(row))));
                }
            }
            if generator.partitions(rows, &mut Vec::new())?.paths.iter().any(|path| *path != group.partition) {
                return Ok(Some(format!("the partition path {:?}", group.partition)));
            }
        }
        Ok(None)
    };
    for (other_prefix, other_times) in [(false, false), (true, false), (false, true), (true, true)] {
        let spelling = Spelling {
            prefix_single_field: stated.prefix_single_field ^ other_prefix,
            flink_times: stated.flink_times ^ other_times,
            ..stated
        };
        if misfit(spelling)?.is_none() {
            return Ok(spelling);
        }
    }
    let what = misfit(stated)?.unwrap_or_default();
    Err(table.refusal(format!(
        "cannot be adopted: lakerace cannot make {what} from its row in the way it makes the others, \
         so updates would duplicate rows"
    )))
}

/// The error completes "the table …".
fn check_index(spec: &TableSpec, slices: &[FileSlice], samples: &[(GroupId, RecordBatch)]) -> Result<(), String> {
    let buckets: Vec<_> = slices
        .iter()
        .map(|slice| bucket_of_file(&slice.group.file_id).filter(|_| slice.group.file_id.starts_with("000")))
        .collect();
    let highest = buckets.iter().copied().collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
    match (spec.layout.buckets, highest) {
        (None, Some(highest)) => Err(format!(
            "uses the bucket index with more than {highest} buckets; set `index: {{buckets: N}}` as its writer did"
        )),
        (Some(_), None) if !slices.is_empty() => Err("does not use the bucket index; set `index: record`".into()),
        (None, None) => Ok(()),
        (Some(count), _) => {
            let fits = |(group, rows): &(GroupId, RecordBatch)| {
                rows[RECORD_KEY]
                    .as_string::<i32>()
                    .iter()
                    .flatten()
                    .all(|key| Some(bucket_of(key, &spec.layout.key, count)) == bucket_of_file(&group.file_id))
            };
            let distinct: HashSet<_> = slices.iter().map(|slice| &slice.group.partition).zip(&buckets).collect();
            if distinct.len() < slices.len() {
                Err("has two file groups for one bucket; repair it with the engine that wrote it".into())
            } else if highest < Some(count) && samples.iter().all(fits) {
                Ok(())
            } else {
                Err(format!(
                    "does not have {count} buckets that hash its whole key; \
                     set `index: {{buckets: N}}` as its writer did"
                ))
            }
        }
    }
}

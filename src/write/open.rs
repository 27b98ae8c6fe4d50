//! Opens a table for a job: checks the pipeline against it, then creates, recovers, adopts or evolves it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::BooleanArray;
use arrow::datatypes::{FieldRef, Fields};

use super::adoption::Adoption;
use super::placement::deal;
use super::rebuild::{self, layout_difference};
use super::{Bootstrap, Migration, SchemaEvolution, TableSpec, WriteContext};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::hudi::base_reader::BaseFile;
use crate::hudi::config::{self, TableConfig};
use crate::hudi::data_writer::keyed_columns;
use crate::hudi::kept_rows::{DELETED, DeleteMode, outlasts_blanking};
use crate::hudi::keygen::{KeyGenerator, KeyHash, Spelling};
use crate::hudi::leftovers::{self, FolderContent};
use crate::hudi::metadata_table::MetadataSetting;
use crate::hudi::progress::Progress;
use crate::hudi::rewrite::{ColumnRewrite, ColumnValues};
use crate::hudi::schema::{TableSchema, evolve, with_times_of};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::view::FileSlice;
use crate::service::{Services, rewrite};
use crate::storage::{Lock, Storage};
use crate::table::RebuildFolder;
use crate::table::{Changes, TableWriter, create_table, try_lock};

/// A command that holds the lock is usually done within this time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// What opening a table would change in it.
pub struct Checked {
    schema: TableSchema,
    is_retyped: bool,
    adoption: Option<Adoption>,
}

fn contradiction_with(spec: &TableSpec, what: &str, advice: &str) -> Error {
    let (name, root) = (&spec.name, spec.storage.root());
    Error::Usage(format!("the pipeline contradicts the table {name} at {root}: {what}. {advice}"))
}

/// Writes nothing. `None` if there is no table yet, or if it is to be built anew.
pub fn check(spec: &TableSpec) -> Result<Option<Checked>> {
    check_against(spec, Table::open_if_exists(&spec.storage)?.as_ref())
}

/// As [`check`], with the table that its folder has, if any.
pub fn check_against(spec: &TableSpec, table: Option<&Table>) -> Result<Option<Checked>> {
    let Some(table) = table else {
        if RebuildFolder::of(&spec.storage)?.is_swapping {
            return Ok(None);
        }
        return leftovers_in(spec).map(|_| None);
    };
    let contradiction = |what: String| contradiction_with(spec, &what, "Change the pipeline, or write to a new table");
    if let Some(feature) = table.config.unwritable_feature() {
        return Err(table.refusal(format!("cannot be written by lakerace, because it uses {feature}")));
    }
    let mut stored = table.schema()?;
    if !Progress::is_last_writer(table)? {
        stored = stored.with_columns(&with_times_of(stored.columns().fields(), &spec.columns))?;
    }
    if let Some(difference) = layout_difference(spec, table, &stored) {
        let advice = format!("Change the pipeline, or run `lakerace rebuild PIPELINE --table {}`", spec.name);
        let error = contradiction_with(spec, &difference, &advice);
        return if rebuild::is_due(spec, table)? { Ok(None) } else { Err(error) };
    }
    if let Some(Bootstrap { folder, .. }) = &spec.bootstrap
        && table.config.rebuilt_after().is_none()
        && table.timeline.commits().next().is_some()
        && table.config.bootstrap_path() != Some(folder.root())
    {
        return Err(contradiction("`bootstrap` makes a table's first commit, and this one has begun otherwise".into()));
    }
    let is_new_ordering =
        |name: &&String| stored.columns().column_with_name(name).is_none() && spec.columns.find(name).is_some();
    if let Some(absent) = table.config.layout.ordering.iter().find(is_new_ordering) {
        return Err(contradiction(format!("a new column `{absent}` would begin to order its rows")));
    }
    let has_marks = || Ok::<_, Error>(!Progress::load(table)?.1.deletes.removes());
    if spec.deletes.removes() && stored.columns().column_with_name(DELETED).is_some() && has_marks()? {
        return Err(contradiction("`deletes` is remove, but the table keeps its deleted rows".into()));
    }
    let (columns, is_retyped) = match spec.is_reloadable || spec.has_several_inputs() {
        true => spec.evolved(stored.columns().fields()),
        false => (evolve(&once_converted(spec, &stored), &spec.columns).map_err(contradiction)?, false),
    };
    let schema = stored.with_columns(&columns)?;
    let adoption = Adoption::plan(spec, table, &stored)?;
    Ok(Some(Checked { schema, is_retyped, adoption }))
}

/// The stored columns, with the types that a migration is about to give them.
fn once_converted(spec: &TableSpec, stored: &TableSchema) -> Fields {
    let converted = |field: &FieldRef| {
        let wanted = spec.columns.find(field.name()).filter(|_| spec.converted.contains(field.name()));
        wanted.map_or(field, |(_, wanted)| wanted).clone()
    };
    stored.columns().fields().iter().map(converted).collect()
}

/// The files to delete before the table is created. Fails if its folder holds anything else.
fn leftovers_in(spec: &TableSpec) -> Result<Vec<String>> {
    match leftovers::inspect(&spec.storage)? {
        FolderContent::Leftovers(paths) => Ok(paths),
        FolderContent::Other(path) => Err(Error::Usage(format!(
            "{} holds {path} but is no Hudi table; give the table {} an empty folder",
            spec.storage.root(),
            spec.name
        ))),
    }
}

/// Makes an empty table in a folder that has none, and returns its schema. It may be `rebuilt_after` another's end.
pub fn create(spec: &TableSpec, rebuilt_after: Option<InstantTime>) -> Result<TableSchema> {
    leftovers::delete(&spec.storage, &leftovers_in(spec)?)?;
    let columns = evolve(&Fields::empty(), &spec.columns).map_err(Error::Usage)?;
    let schema = TableSchema::new(&spec.name, &columns)?;
    let mut config = TableConfig::new(&spec.name, &spec.layout, &schema);
    config.take_over(spec.layout.buckets, Spelling { null_keys: spec.is_stage, ..config.spelling() });
    config.set_rebuilt_after(rebuilt_after);
    if let Some(bootstrap) = &spec.bootstrap {
        config.set_bootstrap_path(bootstrap.folder.root());
    }
    create_table(&spec.storage, &config)?;
    Ok(schema)
}

/// The table as rows would be keyed for it, without opening it. `None` if there is no table yet.
pub fn preview(spec: &TableSpec) -> Result<Option<WriteContext>> {
    let table = Table::open_if_exists(&spec.storage)?;
    let Some((Checked { schema, is_retyped, .. }, table)) = check_against(spec, table.as_ref())?.zip(table) else {
        return Ok(None);
    };
    write_context(spec.clone(), Arc::new(table), schema, is_retyped, &Clock::system()).map(Some)
}

fn write_context(
    spec: TableSpec,
    table: Arc<Table>,
    schema: TableSchema,
    is_retyped: bool,
    clock: &Clock,
) -> Result<WriteContext> {
    Ok(WriteContext {
        keyed_columns: keyed_columns(&schema)?,
        generator: KeyGenerator::new(&spec.key, &spec.layout.partition_by, table.config.spelling()),
        opened_at: table.config.zone.instant(clock.now()),
        opening_id: uuid::Uuid::new_v4().as_u128(),
        truncated_at: None,
        slices: Vec::new(),
        largest_base: (0, 0),
        restored: None,
        state_stats: Arc::default(),
        table,
        is_retyped,
        schema,
        spec,
    })
}

/// Fails with [`Error::Unavailable`] if another process keeps the lock.
pub fn lock(storage: &Storage) -> Result<Lock> {
    // The lease of a process that was killed has to run out.
    let (start, lease) = (std::time::Instant::now(), storage.lease_span().unwrap_or_default());
    loop {
        match try_lock(storage)? {
            Some(lock) => return Ok(lock),
            None if start.elapsed() < LOCK_TIMEOUT + lease => {
                std::thread::sleep(Duration::from_millis(50).max(lease / 30))
            }
            None => {
                return Err(Error::Unavailable(format!(
                    "another process is writing to {}; a table has one writer, so stop that one first",
                    storage.root()
                )));
            }
        }
    }
}

/// Commits the writer's schema and progress.
pub(super) fn commit_without_rows(writer: &mut TableWriter) -> Result<()> {
    let transaction = writer.begin_write()?;
    writer.commit(transaction, Changes::Write { operation: "ALTER_SCHEMA", files: Vec::new(), is_resolved: false })
}

/// One commit records the pipeline's `deletes`, and makes the stored rows follow it.
fn change_deletes(spec: &TableSpec, schema: &TableSchema, writer: &mut TableWriter) -> Result<()> {
    let earlier = writer.progress().deletes;
    if earlier == spec.deletes || writer.view().latest_slices().next().is_none() {
        writer.progress_mut().deletes = spec.deletes;
        return Ok(());
    }
    Services::default().finish_compaction(writer)?;
    writer.progress_mut().deletes = spec.deletes;
    let mut columns = ColumnRewrite::new(writer.schema().clone());
    match (earlier, spec.deletes) {
        (DeleteMode::Remove, _) => {
            log::info!("{}: its rows are written again, each with `{DELETED}`", spec.name);
            columns.values.insert(DELETED.into(), ColumnValues::Constant(Arc::new(BooleanArray::from(vec![false]))));
        }
        (DeleteMode::Mark, DeleteMode::Blank) => {
            log::info!("{}: its rows are written again, the marked ones without their values", spec.name);
            let names = schema.columns().fields().iter().map(|field| field.name());
            columns.blanked = names.filter(|name| !outlasts_blanking(&spec.layout, name)).cloned().collect();
        }
        _ => return commit_without_rows(writer),
    }
    rewrite(writer, writer.next_schema(schema.clone(), &BTreeMap::new())?, &columns)
}

/// Gives the table's columns their first ids, if the pipeline asks for that.
fn give_ids(spec: &TableSpec, writer: &mut TableWriter) -> Result<()> {
    let earlier = writer.schema().clone();
    if spec.schema_evolution != SchemaEvolution::ById || earlier.versions().is_some() {
        return Ok(());
    }
    let refusal = |why| Error::Refused(format!("`schema_evolution: by_id` cannot be used with {why}; leave it out"));
    let schema = earlier.with_ids(&earlier, &BTreeMap::new(), InstantTime::MIN).map_err(refusal)?;
    if writer.view().latest_slices().next().is_none() {
        writer.set_schema(schema);
        return Ok(());
    }
    // With ids, Spark takes a file to have the types of its version, and an old one may have narrower ones.
    log::info!("{}: its files are written again, to give its columns ids", spec.name);
    Services::default().finish_compaction(writer)?;
    rewrite(writer, schema, &ColumnRewrite::new(earlier))
}

/// The entry fits a new table, but an adopted or older one may store a column or spell its keys in another way.
fn warn_of_unindexed_columns(spec: &TableSpec, config: &TableConfig, schema: &TableSchema) {
    let Some(MetadataSetting::On(indexes)) = &spec.metadata else { return };
    for index in indexes.left_out(config, schema) {
        log::warn!("{}: as the table is stored, it cannot have {index}; a new table can", spec.name);
    }
}

/// `None` unless the pipeline has one, and the table is new or is ours without a commit.
fn due_bootstrap<'a>(spec: &'a TableSpec, table: Option<&Table>) -> Option<&'a Bootstrap> {
    let has_begun = |table: &Table| {
        !table.config.is_ours() || table.config.rebuilt_after().is_some() || table.timeline.commits().next().is_some()
    };
    spec.bootstrap.as_ref().filter(|_| !table.is_some_and(has_begun))
}

/// A table's lock, with what its folder has had since that was taken.
pub struct LockedTable {
    pub lock: Lock,
    /// `None` if there is no table yet.
    pub table: Option<Table>,
}

impl LockedTable {
    /// Opens the table of this lock, if there is one.
    pub fn open(storage: &Storage, lock: Lock) -> Result<Self> {
        Ok(Self { table: Table::open_locked(storage)?, lock })
    }
}

/// A load of this `definition` that was interrupted stays open. `workers` are those of all processes.
pub fn open(
    spec: TableSpec,
    definition: Option<KeyHash>,
    migration: Option<&Migration>,
    LockedTable { lock, mut table }: LockedTable,
    clock: &Clock,
    workers: usize,
) -> Result<(WriteContext, TableWriter)> {
    let bootstrap = due_bootstrap(&spec, table.as_ref());
    if bootstrap.is_some() {
        // Every try has the same instant, which therefore must not be rolled back. The table is created anew instead.
        spec.storage.delete(config::PATH)?;
        table = None;
    }
    // Checked again, as the table may have changed before the lock was ours.
    let (Checked { mut schema, mut is_retyped, adoption }, table) = match check_against(&spec, table.as_ref())?
        .zip(table)
    {
        Some(stored) => stored,
        None => {
            (Checked { schema: create(&spec, None)?, is_retyped: false, adoption: None }, Table::open(&spec.storage)?)
        }
    };
    let mut writer = TableWriter::open(table, lock, clock.clone())?;
    writer.overwrites = spec.overwrites();
    if let Some(definition) = definition.filter(|_| !spec.overwrites()) {
        writer.resume_write(definition)?;
    }
    match &adoption {
        Some(adoption) => adoption.carry_out(&spec, &mut writer)?,
        None => writer.recover()?,
    }
    writer.progress_mut().retention = spec.retention;
    writer.progress_mut().clustering = spec.clustering.clone();
    if spec.clustering.is_some() {
        let now = writer.now();
        writer.progress_mut().clustered_at.get_or_insert(now);
    }
    writer.set_metadata_setting(&spec.metadata_setting(writer.table().config.metadata_setting()))?;
    if let Some(bootstrap) = bootstrap {
        bootstrap.carry_out(&mut writer)?;
    }
    if let Some(expiry) = spec.expiry.as_ref().filter(|_| writer.precommit().is_none() && adoption.is_none()) {
        expiry.drop_expired(&mut writer)?;
    }
    give_ids(&spec, &mut writer)?;
    if let Some(migration) = migration {
        let columns;
        (columns, is_retyped) = migration.carry_out(&spec, &mut writer)?;
        schema = schema.with_columns(&columns)?;
    }
    writer.update_properties(&schema)?;
    warn_of_unindexed_columns(&spec, &writer.table().config, &schema);
    change_deletes(&spec, &schema, &mut writer)?;
    if is_retyped {
        log::warn!("{}: it will be loaded again, because its stored rows do not fit its new columns", spec.name);
        // No compaction may meet the old rows under the new schema, which is committed with the rows that fit it.
        Services::default().compact_all(&mut writer)?;
        writer.set_schema(writer.next_schema(schema, &BTreeMap::new())?);
    } else if adoption.is_some() || schema.avro() != writer.schema().avro() {
        let old_columns = writer.schema().columns().fields();
        if old_columns.iter().zip(schema.columns().fields()).any(|(old, new)| old.data_type() != new.data_type()) {
            // hudi-rs widens the columns of base files, but not those of logs.
            Services::default().compact_all(&mut writer)?;
        }
        if writer.schema().versions().is_some() {
            // A file is read in the version of its instant.
            Services::default().finish_compaction(&mut writer)?;
        }
        // Readers must know the new schema before any file has it, be that a compaction's.
        writer.set_schema(writer.next_schema(schema, &BTreeMap::new())?);
        commit_without_rows(&mut writer)?;
    }
    let schema = writer.schema().clone();
    for dropped in schema
        .columns()
        .fields()
        .iter()
        .filter(|field| !spec.is_reloadable && spec.columns.find(field.name()).is_none())
    {
        log::warn!(
            "{}: the pipeline has no column `{}`, so the rows it writes have null there",
            spec.name,
            dropped.name()
        );
    }
    // The table is then as that load has left it.
    let precommit = writer.precommit();
    let truncated_at = precommit.filter(|precommit| precommit.truncates).map(|precommit| precommit.instant);
    let slices = deal(precommit.map_or(writer.view(), |precommit| &precommit.view).latest_slices(), workers);
    let context = WriteContext {
        truncated_at: truncated_at.or(writer.progress().truncated_at),
        largest_base: largest_base(&writer, slices.iter().map(|(slice, _)| slice))?,
        slices,
        ..write_context(spec, writer.table().clone(), schema, is_retyped && truncated_at.is_none(), clock)?
    };
    Ok((context, writer))
}

/// As [`WriteContext::largest_base`].
fn largest_base<'a>(writer: &TableWriter, slices: impl Iterator<Item = &'a FileSlice>) -> Result<(u64, u64)> {
    let bases = slices.filter_map(|slice| slice.base.as_ref()).filter(|base| base.instant != InstantTime::BOOTSTRAP);
    let Some(base) = bases.max_by_key(|base| base.size) else { return Ok((0, 0)) };
    Ok((base.size, BaseFile::open(writer.table(), writer.schema(), base)?.rows() as u64))
}

//! Opens a table for a job: checks the pipeline against it, then creates, recovers, adopts or evolves it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::BooleanArray;
use arrow::datatypes::Fields;

use super::adoption::Adoption;
use super::placement::deal;
use super::{Migration, TableSpec, WriteContext};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::hudi::config::TableConfig;
use crate::hudi::data_writer::keyed_columns;
use crate::hudi::kept_rows::{DELETED, DeleteMode, outlasts_blanking};
use crate::hudi::keygen::{KeyGenerator, Spelling};
use crate::hudi::leftovers::{self, FolderContent};
use crate::hudi::progress::Progress;
use crate::hudi::rewrite::{ColumnRewrite, ColumnValues};
use crate::hudi::schema::{TableSchema, evolve, evolve_or_replace, with_times_of};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::service::{Services, rewrite};
use crate::storage::{Lock, Storage};
use crate::table::{Changes, TableWriter, create_table, try_lock};

/// A command that holds the lock is usually done within this time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// What opening a table would change in it.
pub struct Checked {
    schema: TableSchema,
    is_retyped: bool,
    adoption: Option<Adoption>,
}

/// Writes nothing. `None` if there is no table yet.
pub fn check(spec: &TableSpec) -> Result<Option<Checked>> {
    let Some(table) = Table::open_if_exists(&spec.storage)? else {
        return leftovers_in(spec).map(|_| None);
    };
    let contradiction = |what: String| {
        let root = spec.storage.root();
        Error::Usage(format!(
            "the pipeline contradicts the table {} at {root}: {what}. Change the pipeline, or write to a new table",
            spec.name
        ))
    };
    if let Some(feature) = table.config.unwritable_feature() {
        return Err(table.refusal(format!("cannot be written by lakerace, because it uses {feature}")));
    }
    let mut stored = table.schema()?;
    if !Progress::is_last_writer(&table)? {
        stored = stored.with_columns(&with_times_of(stored.columns().fields(), &spec.columns))?;
    }
    let (has, wants) = (&table.config.layout, &spec.layout);
    let list = |names: &[String]| if names.is_empty() { "none".to_owned() } else { format!("[{}]", names.join(", ")) };
    let index = |buckets: Option<u32>| buckets.map_or("record".to_owned(), |count| format!("{{buckets: {count}}}"));
    // Flink names an ordering field by default, even if the table has no such column.
    let ordered_by: Vec<_> =
        has.ordering.iter().filter(|name| stored.columns().column_with_name(name).is_some()).cloned().collect();
    let settings = [
        ("type", has.table_type.to_string(), wants.table_type.to_string()),
        ("history", has.has_history().to_string(), wants.has_history().to_string()),
        ("key", list(&has.history_key), list(&wants.history_key)),
        ("key", list(&has.key), list(&wants.key)),
        ("partition_by", list(&has.partition_by), list(&wants.partition_by)),
        ("ordering", list(&ordered_by), list(&wants.ordering)),
        // Another engine's table does not record its index, which adoption finds out from its files.
        ("index", index(if table.config.is_ours() { has.buckets } else { wants.buckets }), index(wants.buckets)),
    ];
    if let Some((key, has, wants)) = settings.into_iter().find(|(_, has, wants)| has != wants) {
        let hint = if key == "key" && spec.key != spec.layout.key && !spec.layout.has_history() {
            " (this `operation` stores rows under keys made from their source position)"
        } else {
            ""
        };
        return Err(contradiction(format!("`{key}` is {wants}{hint}, but the table has {has}")));
    }
    if let Some(absent) =
        has.ordering.iter().find(|name| !ordered_by.contains(name) && spec.columns.find(name).is_some())
    {
        return Err(contradiction(format!("a new column `{absent}` would begin to order its rows")));
    }
    let has_marks = || Ok::<_, Error>(!Progress::load(&table)?.1.deletes.removes());
    if spec.deletes.removes() && stored.columns().column_with_name(DELETED).is_some() && has_marks()? {
        return Err(contradiction("`deletes` is remove, but the table keeps its deleted rows".into()));
    }
    let (columns, is_retyped) = match spec.is_reloadable {
        true => evolve_or_replace(stored.columns().fields(), &spec.columns),
        false => (evolve(stored.columns().fields(), &spec.columns).map_err(contradiction)?, false),
    };
    let schema = stored.with_columns(&columns)?;
    let adoption = Adoption::plan(spec, &table, &stored)?;
    Ok(Some(Checked { schema, is_retyped, adoption }))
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

/// Makes an empty table in a folder that has none, and returns its schema.
fn create(spec: &TableSpec) -> Result<TableSchema> {
    leftovers::delete(&spec.storage, &leftovers_in(spec)?)?;
    let columns = evolve(&Fields::empty(), &spec.columns).map_err(Error::Usage)?;
    let schema = TableSchema::new(&spec.name, &columns)?;
    let mut config = TableConfig::new(&spec.name, &spec.layout, &schema);
    config.take_over(spec.layout.buckets, Spelling { null_keys: spec.is_stage, ..config.spelling() });
    create_table(&spec.storage, &config)?;
    Ok(schema)
}

/// The table as rows would be keyed for it, without opening it. `None` if there is no table yet.
pub fn preview(spec: &TableSpec) -> Result<Option<WriteContext>> {
    let Some(Checked { schema, is_retyped, .. }) = check(spec)? else { return Ok(None) };
    write_context(spec.clone(), Arc::new(Table::open(&spec.storage)?), schema, is_retyped).map(Some)
}

fn write_context(spec: TableSpec, table: Arc<Table>, schema: TableSchema, is_retyped: bool) -> Result<WriteContext> {
    Ok(WriteContext {
        keyed_columns: keyed_columns(&schema)?,
        generator: KeyGenerator::new(&spec.key, &spec.layout.partition_by, table.config.spelling()),
        opened_at: InstantTime::MIN,
        truncated_at: None,
        slices: Vec::new(),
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

fn commit_without_rows(writer: &mut TableWriter) -> Result<()> {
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
    let mut columns = ColumnRewrite { earlier: writer.schema().clone(), values: BTreeMap::new(), blanked: Vec::new() };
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
    rewrite(writer, schema.clone(), &columns)
}

/// `workers` are those of all processes.
pub fn open(
    spec: TableSpec,
    migration: Option<&Migration>,
    lock: Lock,
    clock: &Clock,
    workers: usize,
) -> Result<(WriteContext, TableWriter)> {
    // Checked again, as the table may have changed before the lock was ours.
    let Checked { mut schema, mut is_retyped, adoption } = match check(&spec)? {
        Some(checked) => checked,
        None => Checked { schema: create(&spec)?, is_retyped: false, adoption: None },
    };
    let mut writer = TableWriter::open(&spec.storage, lock, clock.clone())?;
    match &adoption {
        Some(adoption) => adoption.carry_out(&spec, &mut writer)?,
        None => writer.recover()?,
    }
    writer.progress_mut().retention = spec.retention;
    if let Some(migration) = migration {
        let columns;
        (columns, is_retyped) = migration.carry_out(&spec, &mut writer)?;
        schema = schema.with_columns(&columns)?;
    }
    writer.update_properties(&schema)?;
    change_deletes(&spec, &schema, &mut writer)?;
    if is_retyped {
        log::warn!("{}: it will be loaded again, because its stored rows do not fit its new columns", spec.name);
        // No compaction may meet the old rows under the new schema, which is committed with the rows that fit it.
        Services::default().compact_all(&mut writer)?;
        writer.set_schema(schema.clone());
    } else if adoption.is_some() || schema.avro() != writer.schema().avro() {
        let old_columns = writer.schema().columns().fields();
        if old_columns.iter().zip(schema.columns().fields()).any(|(old, new)| old.data_type() != new.data_type()) {
            // hudi-rs widens the columns of base files, but not those of logs.
            Services::default().compact_all(&mut writer)?;
        }
        // Readers must know the new schema before any file has it, be that a compaction's.
        writer.set_schema(schema.clone());
        commit_without_rows(&mut writer)?;
    }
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
    let context = WriteContext {
        opened_at: writer.now(),
        truncated_at: writer.progress().truncated_at,
        slices: deal(writer.view().latest_slices(), workers),
        ..write_context(spec, writer.table().clone(), schema, is_retyped)?
    };
    Ok((context, writer))
}

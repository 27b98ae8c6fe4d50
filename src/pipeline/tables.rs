//! Checks the entries under `tables`.

use std::path::Path;
use std::time::Duration;

use arrow::datatypes::{DataType, Fields};

use super::document::{YamlNode, YamlValue};
use super::file::{self, Index, Window};
use super::masks::Masks;
use super::sources::{PlannedSource, Upstream};
use super::{InputPlan, SourceInput, TablePlan, suggestion};
use crate::base::error::{Error, Result};
use crate::format::SourceField;
use crate::format::types::arrow_schema;
use crate::hudi::config::{Layout, TableType};
use crate::hudi::kept_rows::DeleteMode;
use crate::hudi::keygen::KeyGenerator;
use crate::hudi::log::Deletes;
use crate::hudi::progress::{Lineage, Owner, Retention};
use crate::hudi::schema::{is_avro_name, map_value, text_field, type_name};
use crate::hudi::table::Table;
use crate::service::CompactionPolicy;
use crate::source::{GoneColumns, SourceTable, is_wild};
use crate::sql::{Program, Transform, TransformSql};
use crate::storage::Storage;
use crate::write::{FileSize, MergeMode, Operation, TableSpec};

/// Unless the pipeline sets `file_size`.
pub const MAX_FILE_BYTES: u64 = 120 << 20;
const SMALL_FILE_BYTES: u64 = 100 << 20;
const DELETE_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// A bucket's number is the first eight digits of its file id, and adoption knows it by three leading zeros.
const MAX_BUCKETS: u32 = 99_999;

type TypeCheck = fn(&DataType) -> bool;

/// Fails unless the name is made of letters, digits, `_` and `-`. `kind` is the message's word for what it names.
pub fn check_name(name: &str, kind: &str) -> Result<(), String> {
    match !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-') {
        true => Ok(()),
        false => Err(format!("the {kind} name {name:?} may hold only letters, digits, `_` and `-`")),
    }
}

/// One entry, for one of the tables that it stands for.
pub struct TableEntry<'a> {
    pub node: &'a YamlNode,
    pub table: &'a file::Table,
}

/// The source table that feeds a table of the lake.
pub struct Feeding<'a> {
    pub definition: super::Definition,
    /// As [`TablePlan::entry`].
    pub entry: &'a str,
    pub source: &'a PlannedSource,
    /// That source's place among those that run together.
    pub place: usize,
    pub table: &'a SourceTable,
    /// Its place among the source's tables.
    pub index: usize,
    /// Its name, if the table has several inputs.
    pub one_of_several: Option<&'a str>,
    /// As [`Lineage::owner`].
    pub owner: Option<Owner>,
    /// What the table in the lake knows of it.
    pub stored: &'a Lineage,
    /// What the DDL in a change log has taken from it, as of the table's position.
    pub gone: &'a GoneColumns,
    /// Whether planning may read the lake.
    pub connects: bool,
    /// Where relative paths start.
    pub base: &'a Path,
}

impl TableEntry<'_> {
    /// A mistake at one of the entry's keys.
    pub fn refuse<T>(&self, key: &str, what: impl std::fmt::Display) -> Result<T> {
        Err(self.node.at(&[key]).mistake(what))
    }

    /// The table that takes a source's bad records, with the columns `position`, `error` and `raw`.
    pub fn rejects(node: &YamlNode, name: String, storage: Storage) -> Result<TableSpec> {
        let table = file::Table::default();
        let columns = ["position", "error", "raw"].map(text_field).into();
        let spec = TableEntry { node, table: &table }.spec(name, storage, columns, &[], Operation::Insert)?;
        Ok(TableSpec { holds_rejects: true, ..spec })
    }

    /// Checks an entry that has `from` against the source table that feeds it, and plans its table.
    pub fn plan(&self, name: String, storage: Storage, feeding: Feeding) -> Result<TablePlan> {
        let Feeding { definition, entry, source, place, table: input, index, one_of_several, owner, .. } = feeding;
        let Feeding { stored, gone, connects, base, .. } = feeding;
        let table = self.table;
        let database = source.database();
        self.check_keeping()?;
        self.check_select(input)?;
        let has_no_key = input.key.is_empty() && table.key.is_none();
        if let Some(key) = self.keeping_key().filter(|_| has_no_key && table.operation != Some(Operation::Insert)) {
            let why = format!("`{key}` must know which row a change is about, and {} has no key", input.full_name());
            return self.refuse(key, format!("{why}; name its columns in `key`"));
        }
        let is_keyless = database.is_some() && has_no_key && table.operation.is_none();
        let operation = table.operation.unwrap_or(if is_keyless { Operation::Insert } else { Operation::Upsert });
        let keeps_versions = operation != Operation::Upsert && !is_keyless;
        let ids = database.map_or_else(Vec::new, |database| database.column_ids(index));
        let removed = self.removed_columns(input, gone, operation);
        let masks = Masks::new(table, input, ids, stored, &removed);
        let masks = masks.map_err(|why| self.node.at(&["columns"]).mistake(why))?;
        let fields = source.input.as_ref().map_or_else(Vec::new, SourceInput::source_fields);
        let columns = masks.columns();
        let sql = TransformSql {
            columns: &columns,
            filter: table.r#where.as_deref(),
            delete_when: table.delete_when.as_deref(),
        };
        let mut transform = Transform::new(&arrow_schema(&input.columns), &fields, sql).map_err(|(keys, error)| {
            self.node.at(&keys.iter().map(String::as_str).collect::<Vec<_>>()).mistake(error)
        })?;
        self.check_gone_columns(input, gone, &transform)?;
        transform.gives_times = table.history;
        transform.input = one_of_several.map(str::to_owned);
        transform.appends_deletes = keeps_versions && !table.deletes.removes();
        if connects {
            transform.keep_stored_types(&storage)?;
        }
        let mut source_key = input.key.clone();
        if let Some(upstream) = source.upstream.as_ref().filter(|_| operation == Operation::Upsert) {
            source_key.extend(self.places_in_key(upstream, &transform, &storage, connects)?);
        }
        let misses_deletes = keeps_versions
            || transform.passes_changes_over()
            || database.is_some_and(|database| database.ignores_truncates());
        let mut spec = TableSpec {
            is_reloadable: database.is_some(),
            keeps_history: database.is_some() && (misses_deletes || self.keeping_key().is_some()),
            change_columns: transform.change_columns(),
            uncompared: transform.columns_that_differ_in_loads(),
            drops_rows: transform.drops_rows(),
            converted: source.converted_columns(index).filter(|name| transform.passes_through(name)).collect(),
            ..self.spec(name, storage, transform.fields(), &source_key, operation)?
        };
        let is_uncompared = |name: &&String| database.is_some() && !keeps_versions && spec.uncompared.contains(name);
        if let Some(name) = spec.key.iter().find(is_uncompared) {
            let why = format!("`key` cannot use `{name}`, which differs from one change of a row to the next");
            return self.refuse("key", format!("{why}; `history: true` or `operation: insert` keeps each change"));
        }
        self.keep_rows(&mut spec, fields.contains(&SourceField::Time))?;
        self.add_services(&mut spec)?;
        let masked = masks.checksums(&transform).into_keys().collect();
        spec.bootstrap = self.bootstrap(&spec, one_of_several.is_none().then_some(input), masked, base)?;
        let is_mirror = database.is_some() && table.key.is_none() && !spec.keeps_history && one_of_several.is_none();
        spec.mirrored_key = is_mirror.then(|| input.key.clone());
        let lineage = Lineage {
            mirrored_key: spec.mirrored_key.clone(),
            owner,
            checksum: database.map(|_| input.checksum()),
            masks: masks.checksums(&transform),
            source_columns: database.map_or_else(Vec::new, |_| masks.source_columns(&transform)),
            inputs: Default::default(),
        };
        if let Some(upstream) = &source.upstream {
            let is_upstreams = |name: &String| {
                input.key.contains(name) || (upstream.has_plain_partitions && upstream.places.contains(name))
            };
            let has_same_key = input.key.iter().all(|name| spec.key.contains(name))
                && spec.key.iter().all(|name| is_upstreams(name) && transform.passes_through(name));
            if spec.storage.is_same_folder(&upstream.storage) {
                return self.refuse("from", "a table cannot be its own source");
            }
            if spec.operation == Operation::Upsert && !input.key.is_empty() && !has_same_key {
                return self.refuse(
                    "key",
                    format!(
                        "a hudi source tells of updates by its own key, so the table must keep that: [{}]",
                        input.key.join(", ")
                    ),
                );
            }
            let identifying = spec.identifying();
            if spec.operation == Operation::Upsert && !upstream.places.iter().all(|name| identifying.contains(name)) {
                log::warn!(
                    "{}: its key lacks its source's partition columns, so rows with one key in several become one row",
                    spec.name
                );
            }
        }
        let input = InputPlan {
            name: one_of_several.unwrap_or(&source.name).to_owned(),
            source: place,
            source_table: index,
            table: input.clone(),
            withheld: masks.withheld(&transform),
            transform: transform.into(),
            follows_deletes: !misses_deletes,
            gone: gone.clone(),
            removed: removed.clone(),
            is_keyless,
            lineage,
        };
        Ok(TablePlan {
            definition,
            entry: entry.to_owned(),
            spec,
            inputs: vec![input],
            may_share_keys: false,
            keep_unmasked: table.keep_unmasked.clone(),
        })
    }

    /// A name that `select` misspells would leave its column out.
    fn check_select(&self, input: &SourceTable) -> Result<()> {
        let Some(select) = &self.table.select else { return Ok(()) };
        let names = || input.columns.iter().map(|(name, _)| name.as_str());
        if select.is_empty() {
            return self.refuse("select", "`select` is empty; leave it out to keep every column");
        }
        match select.iter().find(|wanted| !is_wild(wanted) && names().all(|name| name != *wanted)) {
            Some(unknown) => {
                self.refuse("select", format!("the source has no column `{unknown}`; {}", suggestion(unknown, names())))
            }
            None => Ok(()),
        }
    }

    /// The upstream partition columns that the default key needs, so that rows of one key stay apart.
    fn places_in_key(
        &self,
        upstream: &Upstream,
        transform: &Transform,
        storage: &Storage,
        connects: bool,
    ) -> Result<Vec<String>> {
        let has_buckets = matches!(self.table.index, Index::Buckets(_));
        let mut places = upstream.places.clone();
        places
            .retain(|name| transform.passes_through(name) && !(has_buckets && self.table.partition_by.contains(name)));
        if !connects || places.is_empty() || self.table.key.is_some() {
            return Ok(if upstream.has_plain_partitions { places } else { Vec::new() });
        }
        match Table::open_if_exists(storage)? {
            // A table cannot change its key.
            Some(table) => places.retain(|name| table.config.layout.key.contains(name)),
            None if upstream.has_plain_partitions => {}
            None => {
                let advice = "If it never has, give the table that `key`. To keep such rows apart, use `sql`";
                let why = "its source derives partitions from a column, and may have one key in several of them";
                return self.refuse("from", format!("{why}. {advice}"));
            }
        }
        Ok(places)
    }

    /// The table of an entry that has `sql`. Fails if neither the entry nor its query has a key.
    pub fn stage(&self, name: String, storage: Storage, program: &Program) -> Result<TableSpec> {
        let key = self.table.key.as_ref().or(program.keys.first());
        let key = key.ok_or_else(|| Error::internal("a query has no key"))?;
        let mut spec = self.spec(name, storage, program.columns.clone(), key, Operation::Upsert)?;
        spec.is_reloadable = true;
        self.add_services(&mut spec)?;
        Ok(spec)
    }

    fn spec(
        &self,
        name: String,
        storage: Storage,
        columns: Fields,
        source_key: &[String],
        operation: Operation,
    ) -> Result<TableSpec> {
        let table = self.table;
        check_column_names(&columns).map_err(|why| self.node.mistake(why))?;
        let (drop_duplicates, window) =
            match self.node.get("drop_duplicates").filter(|_| table.drop_duplicates.is_some()) {
                Some(node) if matches!(node.value, YamlValue::Map(_)) => (true, Some(node.parse::<Window>()?.within.0)),
                Some(node) => (node.parse()?, None),
                None => (false, None),
            };
        let is_upsert = operation == Operation::Upsert;
        let keeps_every_row = operation == Operation::Insert && !drop_duplicates;
        let key = table.key.clone().unwrap_or_else(|| if keeps_every_row { Vec::new() } else { source_key.to_vec() });
        if key.is_empty() && (is_upsert || drop_duplicates) && table.sql.is_none() {
            return self
                .refuse("key", format!("the table {name} needs a `key`, or `operation: insert` to keep every row"));
        }
        if is_upsert && drop_duplicates {
            return self.refuse("drop_duplicates", "`drop_duplicates` needs `operation: insert` or `bulk_insert`");
        }
        if !is_upsert && table.delete_when.is_some() {
            return self.refuse("delete_when", "`delete_when` needs `operation: upsert`");
        }
        let layout = Layout {
            table_type: table.r#type,
            key: if keeps_every_row || window.is_some() { Vec::new() } else { key.clone() },
            partition_by: table.partition_by.clone(),
            ordering: table.ordering.iter().cloned().collect(),
            buckets: if let Index::Buckets(count) = table.index { Some(count.get()) } else { None },
            history_key: Vec::new(),
            base_format: table.base_format,
        };
        self.check_layout(&layout, &key, source_key, &columns)?;
        let spec = TableSpec {
            file_size: self.file_size()?,
            compaction: self.compaction()?,
            retention: table.cleaning.as_ref().map_or_else(Retention::default, |cleaning| {
                Retention::of(cleaning.retain_commits.map(usize::from), cleaning.retain.map(|span| span.0))
                    .unwrap_or_default()
            }),
            remember_for: if is_upsert {
                Some(table.delete_retention.map_or(DELETE_RETENTION, |span| span.0))
            } else {
                window
            },
            clustering: None,
            expiry: None,
            metadata: None,
            bootstrap: None,
            operation,
            is_reloadable: false,
            keeps_history: false,
            inputs: Vec::new(),
            merge: MergeMode::Replace,
            schema_evolution: table.schema_evolution,
            mirrored_key: None,
            deletes: DeleteMode::Remove,
            change_columns: Vec::new(),
            uncompared: Vec::new(),
            drops_rows: false,
            converted: Vec::new(),
            holds_rejects: false,
            is_stage: table.sql.is_some(),
            script: None,
            adopt: table.adopt,
            name,
            storage,
            columns,
            layout,
            key,
            drop_duplicates,
        };
        if let Some(unknown) = table.keep_unmasked.iter().find(|name| !table.decides_on(name)) {
            return self.refuse(
                "keep_unmasked",
                format!("`keep_unmasked` names `{unknown}`, which neither `columns` nor `select` leaves out"),
            );
        }
        let without_effect = [
            (
                "delete_retention",
                !spec.keeps_tombstones(),
                "only an upsert with `ordering` and the record index remembers deletes",
            ),
            (
                "file_size",
                table.file_size.small.is_some() && (spec.is_bulk() || spec.layout.buckets.is_some()),
                "buckets and bulk loads fill no small files, so leave `small` out",
            ),
            ("compaction", table.r#type == TableType::CopyOnWrite, "a copy_on_write table has no logs"),
        ];
        for (key, _, why) in
            without_effect.into_iter().filter(|(key, is_idle, _)| *is_idle && self.node.get(key).is_some())
        {
            log::warn!("{}", self.node.at(&[key]).mistake(format!("`{key}` has no effect here: {why}")));
        }
        Ok(spec)
    }

    fn check_layout(&self, layout: &Layout, key: &[String], source_key: &[String], columns: &Fields) -> Result<()> {
        let (can_order, orders_by): (TypeCheck, _) = match layout.buckets {
            Some(_) => (Deletes::can_carry, "with buckets, use int, bigint, double, string, date or timestamp(6)"),
            None => (|data_type| !data_type.is_nested(), "use a number, a time or a string"),
        };
        let roles: [(_, &[String], TypeCheck, _); 3] = [
            (
                "key",
                key,
                if key == source_key { KeyGenerator::can_be_own_key } else { KeyGenerator::can_be_key },
                "engines spell such keys differently; derive a string with `columns`",
            ),
            (
                "partition_by",
                &layout.partition_by,
                KeyGenerator::can_partition,
                "derive a string, an integer or a date with `columns`",
            ),
            ("ordering", &layout.ordering, can_order, orders_by),
        ];
        for (role, names, is_suitable, advice) in roles {
            for (index, name) in names.iter().enumerate() {
                let Some((_, field)) = columns.find(name) else {
                    return self.refuse(
                        role,
                        format!(
                            "the table has no column `{name}`; {}",
                            suggestion(name, columns.iter().map(|f| f.name().as_str()))
                        ),
                    );
                };
                if !is_suitable(field.data_type()) {
                    return self.refuse(
                        role,
                        format!("`{role}` cannot use `{name}`, which is {}; {advice}", type_name(field.data_type())),
                    );
                }
                if names[..index].contains(name) {
                    return self.refuse(role, format!("`{role}` names `{name}` twice"));
                }
            }
        }
        if layout.key.is_empty() && !layout.ordering.is_empty() {
            return self
                .refuse("ordering", "`ordering` picks one of the rows of a key, and this table keeps every row");
        }
        match layout.buckets {
            Some(buckets) if buckets > MAX_BUCKETS => {
                self.refuse("index", format!("there can be at most {MAX_BUCKETS} buckets"))
            }
            Some(_) if layout.key.is_empty() => self.refuse(
                "index",
                "buckets hash a row's key, and this table stores its rows under none of their columns",
            ),
            _ => Ok(()),
        }
    }

    fn file_size(&self) -> Result<FileSize> {
        let max = self.table.file_size.max.map_or(MAX_FILE_BYTES, |size| size.0);
        let small = self.table.file_size.small.map_or(SMALL_FILE_BYTES.min(max - max / 6), |size| size.0);
        if max == 0 || small > max {
            return self.refuse("file_size", "`max` must be above 0, and no less than `small`");
        }
        Ok(FileSize { max, small })
    }

    fn compaction(&self) -> Result<CompactionPolicy> {
        let Some(given) = &self.table.compaction else { return Ok(CompactionPolicy::USUAL) };
        if given.log_ratio.is_some_and(|ratio| !ratio.is_finite() || ratio < 0.0) {
            return self.refuse("compaction", "`log_ratio` must be a number from 0 up");
        }
        let usual = if given.delta_commits.is_some() { CompactionPolicy::default() } else { CompactionPolicy::USUAL };
        let policy = CompactionPolicy {
            delta_commits: given.delta_commits.map(usize::from),
            interval: given.interval.map(|span| span.0).or(usual.interval),
            log_ratio: given.log_ratio.or(usual.log_ratio),
        };
        Ok(if given.enabled == Some(false) { CompactionPolicy::default() } else { policy })
    }
}

/// Hudi's schema is Avro, and Spark does not tell letter cases apart.
fn check_column_names(fields: &Fields) -> Result<(), String> {
    if fields.is_empty() {
        return Err("the table has no columns".into());
    }
    for (index, field) in fields.iter().enumerate() {
        let name = field.name();
        if !is_avro_name(name) || name.starts_with("_hoodie_") {
            return Err(format!(
                "Hudi cannot have a column named {name:?}: a name has ASCII letters, digits and `_`, and begins \
                 neither with a digit nor with `_hoodie_`. \
                 In `schema`, `order_id` also matches `Order ID`; `columns` can rename any other"
            ));
        }
        if fields[..index].iter().any(|earlier| earlier.name().eq_ignore_ascii_case(name)) {
            return Err(format!("two columns are named `{name}`, apart from letter case"));
        }
        let mut inner = field.data_type();
        while let DataType::List(item) | DataType::Map(item, _) = inner {
            inner = if matches!(inner, DataType::List(_)) { item.data_type() } else { map_value(item).data_type() };
        }
        if let DataType::Struct(fields) = inner {
            check_column_names(fields)?;
        }
    }
    Ok(())
}

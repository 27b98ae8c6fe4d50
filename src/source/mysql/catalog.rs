//! Tables as `information_schema` shows them.

use std::collections::{BTreeMap, BTreeSet};

use mysql_async::prelude::FromRow;
use mysql_async::{Conn, Error as Failure, ServerError};

use super::connection::{LOCK_TIMEOUT, literal, query};
use super::foreign_keys::Definitions;
use super::partitions::RangePartitions;
use super::server::MysqlServer;
use super::shape::{MysqlColumn, MysqlShape, Rule, charset_of, parse_kind};
use super::statement::Name;
use super::tokens::{MysqlDialect, Tokens, tokenize};
use super::unlogged::{Filters, TableIds, replica_position};
use crate::base::error::Result;
use crate::format::mysql::MysqlType;
use crate::source::SourceTable;
use crate::source::database::server::Captured;

/// A table as the server's catalog shows it.
#[derive(Clone, PartialEq)]
pub struct CatalogEntry {
    pub name: Name,
    pub shape: MysqlShape,
    pub engine: String,
    pub is_versioned: bool,
    /// Whether the key's index has its rows in the order of its first column.
    pub is_ordered: bool,
    /// Why some of its changes could not be noticed.
    pub problems: Vec<String>,
}

/// The table, the index, whether that is a hash, and one of its columns with whether only a prefix counts.
type IndexPart = (String, String, bool, Option<String>, bool);

impl CatalogEntry {
    /// The table with the names and types that its columns have in the lake.
    pub fn captured(&self, server: &MysqlServer) -> Captured<MysqlShape> {
        let (shape, (schema, name)) = (self.shape.clone(), self.name.clone());
        let names =
            server.settings.column_names.of(&format!("{schema}.{name}"), shape.columns.iter().map(|column| &*column.0));
        let key = shape.key.iter().filter_map(|name| Some(names[shape.place_of(name)?].clone())).collect();
        let columns = names.into_iter().zip(shape.columns.iter().map(|column| column.1.lake_type())).collect();
        Captured { table: SourceTable { schema: Some(schema), name, columns, key }, shape }
    }

    /// The primary key, or else the shortest unique index whose columns are never null.
    fn choose_key(&mut self, parts: &[IndexPart]) {
        let indexes = parts.chunk_by(|one, other| one.1 == other.1);
        let has_hashes = self.engine != "MEMORY";
        self.shape.hashes = indexes.clone().filter(|index| has_hashes && index[0].2).count();
        let column = |part: &IndexPart| {
            let MysqlColumn(name, kind, rule) = &self.shape.columns[self.shape.place_of(part.3.as_ref()?)?];
            let is_plain = matches!(rule, Rule::NotNull | Rule::AutoIncrement) && *kind != MysqlType::Geometry;
            (is_plain || part.1 == "PRIMARY").then(|| name.clone())
        };
        let keys = indexes.filter_map(|index| Some((&index[0], index.iter().map(column).collect::<Option<Vec<_>>>()?)));
        if let Some((first, key)) = keys.min_by_key(|(first, key)| (first.1 != "PRIMARY", key.len())) {
            (self.shape.index, self.shape.key, self.is_ordered) = (Some(first.1.clone()), key, !first.2 && !first.4);
        }
    }
}

/// The table's database and name on the server.
pub fn name_of(table: &SourceTable) -> Name {
    (table.schema.clone().unwrap_or_default(), table.name.clone())
}

/// In name order.
pub fn selected(server: &MysqlServer) -> Result<Vec<CatalogEntry>> {
    let mut last = server.catalog.lock().clone();
    // DDL can come between the queries of one reading, so what is new is read again.
    for _ in 0..5 {
        let now = server.ask(async |connection| read(server, connection, None).await)?;
        if std::mem::replace(&mut last, now) == last {
            break;
        }
    }
    server.catalog.lock().clone_from(&last);
    Ok(last)
}

/// Asks the server for one table. `None` if its catalog does not show it.
pub fn one(server: &MysqlServer, name: &Name) -> Result<Option<CatalogEntry>> {
    let entries = server.ask(async |connection| read(server, connection, Some(name)).await)?;
    Ok(entries.into_iter().find(|entry| entry.name == *name))
}

/// A condition on the columns that name a table.
pub fn naming(schema_column: &str, schema: &str, table: Option<&String>) -> String {
    let text = |name: &str| literal("utf8mb3", name.as_bytes());
    let table = table.map(|table| format!(" AND table_name = {}", text(table))).unwrap_or_default();
    format!("{schema_column} = {}{table}", text(schema))
}

async fn read(server: &MysqlServer, connection: &mut Conn, only: Option<&Name>) -> Result<Vec<CatalogEntry>, Failure> {
    let sql = "SELECT table_schema, table_name FROM information_schema.tables \
               WHERE table_schema NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys')";
    let mut names: Vec<Name> = match only {
        Some(name) => vec![name.clone()],
        None => query(connection, sql).await?,
    };
    names.retain(|(schema, table)| server.settings.selection.includes(schema, table));
    let mut entries = Vec::new();
    for schema in names.iter().map(|name| &name.0).collect::<BTreeSet<_>>() {
        entries.extend(read_schema(server, connection, schema, only.map(|name| &name.1)).await?);
    }
    if !server.first_facts(connection).await?.logs_cascades() {
        add_cascades(connection, &mut entries).await?;
    }
    add_unlogged(server, connection, &mut entries).await?;
    Ok(entries)
}

/// `entries` are in name order.
async fn add_cascades(connection: &mut Conn, entries: &mut [CatalogEntry]) -> Result<(), Failure> {
    let mut definitions = Definitions::default();
    for entries in entries.chunk_by_mut(|one, other| one.name.0 == other.name.0) {
        let only = (entries.len() == 1).then(|| &entries[0].name.1);
        let sql = format!(
            "SELECT table_name FROM information_schema.key_column_usage WHERE {} AND referenced_table_name IS NOT NULL",
            naming("table_schema", &entries[0].name.0, only)
        );
        let children: BTreeSet<String> = query_whole(connection, &sql).await?.into_iter().collect();
        for entry in entries.iter_mut().filter(|entry| children.contains(&entry.name.1)) {
            (entry.shape.cascades, entry.problems) = definitions.cascades(connection, &entry.name).await?;
        }
    }
    Ok(())
}

/// Adds the traces of changes that the server's settings keep out of its log.
async fn add_unlogged(
    server: &MysqlServer,
    connection: &mut Conn,
    entries: &mut [CatalogEntry],
) -> Result<(), Failure> {
    let facts = server.first_facts(connection).await?;
    let position = replica_position(connection, facts).await?;
    let ids = match Filters::read(connection, facts).await?.is_empty() {
        true => None,
        false => Some(TableIds::read(connection, facts).await?),
    };
    for entry in entries {
        entry.shape.replica_position.clone_from(&position);
        entry.shape.table_ids = ids.as_ref().and_then(|ids| ids.checksum(&entry.name));
    }
    Ok(())
}

/// MariaDB leaves out a table whose lock it has not got, with only a warning.
async fn query_whole<T: FromRow + Send + 'static>(connection: &mut Conn, sql: &str) -> Result<Vec<T>, Failure> {
    let rows = query(connection, sql).await?;
    if connection.get_warnings() > 0 {
        let warnings: Vec<(String, u16, String)> = query(connection, "SHOW WARNINGS").await?;
        if let Some((_, code, message)) = warnings.into_iter().find(|warning| warning.1 == LOCK_TIMEOUT) {
            return Err(Failure::Server(ServerError { code, message, state: String::new() }));
        }
    }
    Ok(rows)
}

async fn read_schema(
    server: &MysqlServer,
    connection: &mut Conn,
    schema: &str,
    only: Option<&String>,
) -> Result<Vec<CatalogEntry>, Failure> {
    let named = naming("table_schema", schema, only);
    let sql = format!(
        "SELECT table_name, IFNULL(engine, ''), IFNULL(table_collation, ''), table_type = 'SYSTEM VERSIONED', \
         IFNULL(create_options, '') LIKE '%partitioned%' \
         FROM information_schema.tables WHERE {named} AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')"
    );
    let (mut entries, mut partitioned) = (BTreeMap::new(), Vec::new());
    for (table, engine, collation, is_versioned, is_partitioned) in
        query_whole::<(String, String, String, bool, bool)>(connection, &sql).await?
    {
        if server.settings.selection.includes(schema, &table) {
            let shape = MysqlShape { charset: charset_of(&collation), ..MysqlShape::default() };
            let name = (schema.to_owned(), table.clone());
            partitioned.extend(is_partitioned.then(|| table.clone()));
            entries.insert(
                table,
                CatalogEntry { name, shape, engine, is_versioned, is_ordered: false, problems: Vec::new() },
            );
        }
    }

    let sql = format!(
        "SELECT table_name, column_name, column_type, IFNULL(character_set_name, 'binary'), is_nullable = 'YES', \
         IFNULL(extra, '') FROM information_schema.columns WHERE {named} ORDER BY ordinal_position"
    );
    type Described = (String, String, Vec<u8>, String, bool, String);
    for (table, name, spelling, charset, is_nullable, extra) in query_whole::<Described>(connection, &sql).await? {
        let Some(entry) = entries.get_mut(&table) else { continue };
        let rule = match is_nullable {
            _ if extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED") => Rule::Generated,
            _ if extra.contains("auto_increment") => Rule::AutoIncrement,
            true => Rule::Null,
            false => Rule::NotNull,
        };
        entry.shape.columns.push(MysqlColumn(
            name,
            kind(&String::from_utf8_lossy(&spelling), &charset_of(&charset)),
            rule,
        ));
    }

    let sql = format!(
        "SELECT table_name, index_name, index_type = 'HASH', column_name, sub_part IS NOT NULL \
         FROM information_schema.statistics WHERE {named} AND non_unique = 0 ORDER BY seq_in_index"
    );
    let mut parts: Vec<IndexPart> = query_whole(connection, &sql).await?;
    parts.sort_by(|one, other| (&one.0, &one.1).cmp(&(&other.0, &other.1)));
    for parts in parts.chunk_by(|one, other| one.0 == other.0) {
        if let Some(entry) = entries.get_mut(&parts[0].0) {
            entry.choose_key(parts);
        }
    }

    for (table, entry) in entries.iter_mut().filter(|(table, _)| partitioned.contains(table)) {
        let sql = format!(
            "SELECT partition_name, partition_expression, partition_description FROM information_schema.partitions \
             WHERE {} AND partition_method LIKE 'RANGE%' AND IFNULL(subpartition_ordinal_position, 1) = 1 \
             ORDER BY partition_ordinal_position",
            naming("table_schema", schema, Some(table))
        );
        entry.shape.ranges = RangePartitions::new(&entry.shape, &query_whole(connection, &sql).await?);
    }
    Ok(entries.into_values().filter(|entry| !entry.shape.columns.is_empty()).collect())
}

fn kind(spelling: &str, charset: &str) -> MysqlType {
    // Times in the formats of MariaDB 5.3 and MySQL 5.5 are marked by a comment.
    let is_old = spelling.ends_with("5.3 */") || spelling.ends_with("format */");
    let parsed =
        parse_kind(&mut Tokens(&tokenize(spelling, MysqlDialect::default())), charset, MysqlDialect::default());
    parsed.filter(|_| !is_old).unwrap_or_else(|| MysqlType::Unknown(spelling.to_owned()))
}

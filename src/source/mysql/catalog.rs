//! Tables as `information_schema` shows them.

use std::collections::{BTreeMap, BTreeSet};

use mysql_async::{Conn, Error as Failure};

use super::connection::{literal, query};
use super::server::Server;
use super::shape::{Column, Rule, Shape, charset_of, parse_kind};
use super::statement::Name;
use super::tokens::{Dialect, Tokens, tokenize};
use crate::error::Result;
use crate::format::mysql::Kind;
use crate::format::types::lake_names;
use crate::source::SourceTable;
use crate::source::database::server::Captured;

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub name: Name,
    pub shape: Shape,
    pub engine: String,
    pub is_versioned: bool,
    /// Whether the key's index has its rows in the order of its first column.
    pub is_ordered: bool,
}

/// The table, the index, whether that is a hash, and one of its columns with whether only a prefix counts.
type IndexPart = (String, String, bool, Option<String>, bool);

impl Entry {
    pub fn captured(&self) -> Captured<Shape> {
        let (shape, (schema, name)) = (self.shape.clone(), self.name.clone());
        let names = lake_names(shape.columns.iter().map(|column| column.0.as_str()));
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
            let Column(name, kind, rule) = &self.shape.columns[self.shape.place_of(part.3.as_ref()?)?];
            let is_plain = matches!(rule, Rule::NotNull | Rule::AutoIncrement) && *kind != Kind::Geometry;
            (is_plain || part.1 == "PRIMARY").then(|| name.clone())
        };
        let keys = indexes.filter_map(|index| Some((&index[0], index.iter().map(column).collect::<Option<Vec<_>>>()?)));
        if let Some((first, key)) = keys.min_by_key(|(first, key)| (first.1 != "PRIMARY", key.len())) {
            (self.shape.index, self.shape.key, self.is_ordered) = (Some(first.1.clone()), key, !first.2 && !first.4);
        }
    }
}

pub fn name_of(table: &SourceTable) -> Name {
    (table.schema.clone().unwrap_or_default(), table.name.clone())
}

/// In name order.
pub fn selected(server: &Server) -> Result<Vec<Entry>> {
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

pub fn one(server: &Server, name: &Name) -> Result<Option<Entry>> {
    let entries = server.ask(async |connection| read(server, connection, Some(name)).await)?;
    Ok(entries.into_iter().find(|entry| entry.name == *name))
}

/// A condition on the columns that name a table.
pub fn naming(schema_column: &str, schema: &str, table: Option<&String>) -> String {
    let text = |name: &str| literal("utf8mb3", name.as_bytes());
    let table = table.map(|table| format!(" AND table_name = {}", text(table))).unwrap_or_default();
    format!("{schema_column} = {}{table}", text(schema))
}

async fn read(server: &Server, connection: &mut Conn, only: Option<&Name>) -> Result<Vec<Entry>, Failure> {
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
    Ok(entries)
}

async fn read_schema(
    server: &Server,
    connection: &mut Conn,
    schema: &str,
    only: Option<&String>,
) -> Result<Vec<Entry>, Failure> {
    let named = naming("table_schema", schema, only);
    let sql = format!(
        "SELECT table_name, IFNULL(engine, ''), IFNULL(table_collation, ''), table_type = 'SYSTEM VERSIONED' \
         FROM information_schema.tables WHERE {named} AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')"
    );
    let mut entries = BTreeMap::new();
    for (table, engine, collation, is_versioned) in query::<(String, String, String, bool)>(connection, &sql).await? {
        if server.settings.selection.includes(schema, &table) {
            let shape = Shape { charset: charset_of(&collation), ..Shape::default() };
            let name = (schema.to_owned(), table.clone());
            entries.insert(table, Entry { name, shape, engine, is_versioned, is_ordered: false });
        }
    }

    let sql = format!(
        "SELECT table_name, column_name, column_type, IFNULL(character_set_name, 'binary'), is_nullable = 'YES', \
         IFNULL(extra, '') FROM information_schema.columns WHERE {named} ORDER BY ordinal_position"
    );
    type Described = (String, String, Vec<u8>, String, bool, String);
    for (table, name, spelling, charset, is_nullable, extra) in query::<Described>(connection, &sql).await? {
        let Some(entry) = entries.get_mut(&table) else { continue };
        let rule = match is_nullable {
            _ if extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED") => Rule::Generated,
            _ if extra.contains("auto_increment") => Rule::AutoIncrement,
            true => Rule::Null,
            false => Rule::NotNull,
        };
        entry.shape.columns.push(Column(name, kind(&String::from_utf8_lossy(&spelling), &charset_of(&charset)), rule));
    }

    let sql = format!(
        "SELECT table_name, index_name, index_type = 'HASH', column_name, sub_part IS NOT NULL \
         FROM information_schema.statistics WHERE {named} AND non_unique = 0 ORDER BY seq_in_index"
    );
    let mut parts: Vec<IndexPart> = query(connection, &sql).await?;
    parts.sort_by(|one, other| (&one.0, &one.1).cmp(&(&other.0, &other.1)));
    for parts in parts.chunk_by(|one, other| one.0 == other.0) {
        entries.get_mut(&parts[0].0).into_iter().for_each(|entry| entry.choose_key(parts));
    }
    Ok(entries.into_values().filter(|entry| !entry.shape.columns.is_empty()).collect())
}

fn kind(spelling: &str, charset: &str) -> Kind {
    // Times in the formats of MariaDB 5.3 and MySQL 5.5 are marked by a comment.
    let is_old = spelling.ends_with("5.3 */") || spelling.ends_with("format */");
    let parsed = parse_kind(&mut Tokens(&tokenize(spelling, Dialect::default())), charset, Dialect::default());
    parsed.filter(|_| !is_old).unwrap_or_else(|| Kind::Unknown(spelling.to_owned()))
}

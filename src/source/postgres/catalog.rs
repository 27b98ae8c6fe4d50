//! Reads tables from Postgres's catalog.

use std::collections::{BTreeMap, HashMap};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use super::Postgres;
use super::connection::quoted;
use crate::error::{Error, Result};
use crate::format::postgres::Kind;
use crate::format::types::lake_names;
use crate::source::SourceTable;
use crate::source::database::server::Captured;

/// Permanent tables that are no partitions and belong to neither the system nor an extension.
const TABLES: &str = "
    SELECT c.oid::int8, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND NOT c.relispartition AND c.oid >= 16384
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
    ORDER BY 2, 3";

/// A leaf is a table that holds rows: the table itself, or one of its partitions. A generated column counts if
/// the publication has it, or will when it is created.
const DETAILS: &str = "
    WITH RECURSIVE tree(root, oid) AS (
        SELECT oid, oid FROM unnest($1) oid
        UNION ALL SELECT root, inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
            JOIN pg_class c ON c.oid = inhrelid AND c.relispartition
    ), leaves AS (
        SELECT root, json_object_agg(c.oid, relfilenode::int8) AS files, array_agg(c.oid) AS oids,
            bool_and(relreplident = 'f') AS is_full,
            bool_and(relreplident = 'f' OR pg_get_replica_identity_index(c.oid) IS NOT NULL) AS has_identity,
            sum(pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid)) AS alterations
        FROM tree JOIN pg_class c USING (oid) WHERE relkind = 'r' GROUP BY root
    ), published AS MATERIALIZED (
        SELECT schemaname, tablename, min(p.oid::int8) AS publication
        FROM pg_publication p JOIN pg_publication_tables USING (pubname) WHERE pubname = ANY($2) GROUP BY 1, 2
    )
    SELECT c.oid::int8, c.relkind = 'p' AS is_partitioned, coalesce(files, '{}') AS files,
        coalesce(is_full, relreplident = 'f') AS is_full,
        CASE WHEN NOT coalesce(has_identity, relreplident = 'f' OR EXISTS (
            SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)) THEN coalesce(alterations, 0) END AS alterations,
        coalesce((SELECT r.oid::int8 FROM pg_publication_rel r WHERE prrelid = c.oid AND prpubid = publication),
            publication) AS membership,
        (SELECT coalesce(json_agg(json_build_object('columns', (indkey::int2[])[0:indnkeyatts - 1], 'is_primary',
            indisprimary, 'is_identity', indisreplident OR (indisprimary AND relreplident = 'd')) ORDER BY indexrelid), '[]')
         FROM pg_index WHERE indrelid = c.oid AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL
            AND indexprs IS NULL) AS indexes,
        (SELECT coalesce(json_agg(json_build_object('number', attnum, 'name', attname, 'type_oid', atttypid::int8,
            'modifier', atttypmod, 'version', a.xmin::text::int8, 'is_required', attnotnull,
            'is_filled', attnotnull OR atthasdef OR atthasmissing OR (c.relkind = 'p' AND EXISTS (SELECT FROM pg_attribute l
                WHERE l.attrelid = ANY(oids) AND l.attname = a.attname AND l.atthasmissing))) ORDER BY attnum), '[]')
         FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
            AND (attgenerated = '' OR attgenerated = 's' AND (SELECT coalesce(
                bool_and(to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's'),
                current_setting('server_version_num')::int >= 180000) FROM pg_publication p WHERE pubname = ANY($2)))
        ) AS columns
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN leaves ON root = c.oid
        LEFT JOIN published ON (schemaname, tablename) = (nspname, relname)
    WHERE c.oid = ANY($1)";

/// The types of some columns, and those they are made of. `parts` are what a value's text depends on.
const TYPES: &str = "
    WITH RECURSIVE used(oid) AS (
        SELECT unnest($1) UNION SELECT CASE WHEN typtype = 'd' THEN typbasetype ELSE typelem END
        FROM used JOIN pg_type USING (oid)
    )
    SELECT oid::int8, nullif(typbasetype, 0)::int8 AS base, typtypmod AS modifier, typdelim AS between,
        CASE WHEN typinput = 'array_in'::regproc THEN typelem::int8 END AS element,
        ARRAY(SELECT e.oid || ' ' || enumlabel FROM pg_enum e WHERE enumtypid = t.oid
            UNION ALL SELECT string_agg(attnum || ' ' || atttypid, ',' ORDER BY attnum) FROM pg_attribute
            WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped HAVING count(*) > 0 ORDER BY 1) AS parts
    FROM used JOIN pg_type t USING (oid)";

/// What is stored of a table with each position, to tell later what its DDL has done.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub oid: u32,
    pub is_partitioned: bool,
    pub columns: Vec<Column>,
    /// The file of each leaf, which a rewrite or a truncate replaces.
    pub files: BTreeMap<u32, u32>,
    /// The columns that the log has of an old row.
    pub identity: Vec<i16>,
    /// Without a replica identity, the server's count of the updates and deletes that are not logged.
    pub alterations: Option<i64>,
    /// Changes if the table leaves its publication and comes back.
    pub membership: Option<u32>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    pub kind: Kind,
    /// The transaction that last altered it.
    pub version: u32,
    /// Rows from before it was added may have a value in it.
    pub is_filled: bool,
    /// An enum's labels, or a composite's fields.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<String>,
}

#[derive(Deserialize)]
struct Listed {
    oid: u32,
    nspname: String,
    relname: String,
}

#[derive(Deserialize)]
struct Details {
    oid: u32,
    is_partitioned: bool,
    files: BTreeMap<u32, u32>,
    is_full: bool,
    alterations: Option<i64>,
    membership: Option<u32>,
    indexes: Vec<Index>,
    columns: Vec<Attribute>,
}

#[derive(Deserialize)]
struct Index {
    columns: Vec<i16>,
    is_primary: bool,
    is_identity: bool,
}

#[derive(Deserialize)]
struct Attribute {
    number: i16,
    name: String,
    type_oid: u32,
    modifier: i32,
    version: u32,
    is_required: bool,
    is_filled: bool,
}

#[derive(Deserialize)]
struct TypeFacts {
    oid: u32,
    base: Option<u32>,
    modifier: i32,
    between: char,
    element: Option<u32>,
    parts: Vec<String>,
}

pub fn sql_name(table: &SourceTable) -> String {
    format!("{}.{}", quoted(table.schema.as_deref().unwrap_or_default()), quoted(&table.name))
}

impl Postgres {
    /// The rows of a query, each as a `T` with fields named like its columns.
    pub(super) async fn rows<T: DeserializeOwned>(
        &self,
        client: &Client,
        query: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<T>> {
        let rows = client.query_typed(&format!("SELECT to_json(r)::text FROM ({query}) r"), parameters).await;
        let parse = |row: &tokio_postgres::Row| {
            serde_json::from_str(row.try_get(0).map_err(Error::internal)?).map_err(Error::internal)
        };
        rows.map_err(|error| self.address.error(error))?.iter().map(parse).collect()
    }

    /// The selected tables, or the `only` one of them.
    pub(super) async fn catalog(&self, client: &Client, only: Option<u32>) -> Result<Vec<Captured<Shape>>> {
        let mut listed: Vec<Listed> = self.rows(client, TABLES, &[]).await?;
        listed.retain(|table| {
            only.is_none_or(|oid| oid == table.oid) && self.settings.selection.includes(&table.nspname, &table.relname)
        });
        let oids: Vec<_> = listed.iter().map(|table| table.oid).collect();
        let parameters = [(&oids as _, Type::OID_ARRAY), (&self.publications as _, Type::TEXT_ARRAY)];
        let details: Vec<Details> = self.rows(client, DETAILS, &parameters).await?;
        let used: Vec<_> = details.iter().flat_map(|table| &table.columns).map(|column| column.type_oid).collect();
        let types: Vec<TypeFacts> = self.rows(client, TYPES, &[(&used, Type::OID_ARRAY)]).await?;
        let types = types.into_iter().map(|facts| (facts.oid, facts)).collect();
        let mut details: HashMap<_, _> = details.into_iter().map(|table| (table.oid, table)).collect();
        let capture = |listed: Listed| Some(details.remove(&listed.oid)?.capture(listed, &types));
        Ok(listed.into_iter().filter_map(capture).filter(|captured| !captured.table.columns.is_empty()).collect())
    }
}

impl Details {
    fn capture(self, listed: Listed, types: &HashMap<u32, TypeFacts>) -> Captured<Shape> {
        let place = |number: &i16| self.columns.iter().position(|column| column.number == *number);
        let is_key = |index: &&Index| {
            index.columns.iter().all(|number| place(number).is_some_and(|at| self.columns[at].is_required))
        };
        let identity = match self.indexes.iter().find(|index| index.is_identity) {
            _ if self.is_full => self.columns.iter().map(|column| column.number).collect(),
            index => index.map_or_else(Vec::new, |index| index.columns.clone()),
        };
        // The first of the primary key and the other unique indexes that the log can tell rows by.
        let is_logged =
            |index: &Index| identity.is_empty() || index.columns.iter().all(|number| identity.contains(number));
        let key = self.indexes.iter().filter(is_key).min_by_key(|index| (!is_logged(index), !index.is_primary));
        let names = lake_names(self.columns.iter().map(|column| &*column.name));
        let key =
            key.into_iter().flat_map(|index| &index.columns).filter_map(place).map(|at| names[at].clone()).collect();
        let column = |Attribute { number, name, type_oid, modifier, version, is_filled, .. }| {
            let (kind, parts) = resolve(types, type_oid, modifier);
            Column { number, name, type_oid, modifier, kind, version, is_filled, parts }
        };
        let columns: Vec<_> = self.columns.into_iter().map(column).collect();
        let table = SourceTable {
            schema: Some(listed.nspname),
            name: listed.relname,
            columns: names.into_iter().zip(columns.iter().map(|column| column.kind.lake_type())).collect(),
            key,
        };
        let Self { oid, is_partitioned, files, alterations, membership, .. } = self;
        Captured { table, shape: Shape { oid, is_partitioned, columns, files, identity, alterations, membership } }
    }
}

fn resolve(types: &HashMap<u32, TypeFacts>, oid: u32, modifier: i32) -> (Kind, Vec<String>) {
    match types.get(&oid) {
        Some(&TypeFacts { base: Some(base), modifier, .. }) => resolve(types, base, modifier),
        Some(&TypeFacts { element: Some(element), between, .. }) => {
            let (kind, parts) = resolve(types, element, modifier);
            (Kind::Array(kind.into(), between), parts)
        }
        facts => (Kind::of(oid, modifier), facts.map_or_else(Vec::new, |facts| facts.parts.clone())),
    }
}

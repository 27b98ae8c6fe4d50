//! Reads tables from Postgres's catalog.
//!
//! No query here locks a table, so none waits for the application or makes it wait. That rules out the view
//! `pg_publication_tables`, and functions such as `pg_get_replica_identity_index` and `pg_partition_tree`.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use tokio_postgres::types::Type;

use super::Postgres;
use super::connection::{Session, quoted};
use super::shape::{LeafBounds, PostgresColumn, PostgresShape, Publication};
use crate::base::error::Result;
use crate::format::postgres::PostgresType;
use crate::source::SourceTable;
use crate::source::database::server::Captured;

/// Permanent tables that are no partitions and belong to neither the system nor an extension.
const TABLES: &str = "
    SELECT c.oid::int8, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND NOT c.relispartition AND c.oid >= 16384
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
    ORDER BY 2, 3";

/// The `WITH` clause of a query about the tables that the query `roots` gives. `$1` names the two publications.
///
/// - `options`: whether stored generated columns are published, or will be when the publications are created.
/// - `published`: a row for each table and each of the publications that has it.
/// - `tree`: each root and its partitions, with the root's own partition at their `top`. One `has_identity` if Postgres
///   allows its updates while they are published. From version 18 on, that needs every generated column of the
///   identity to be published.
pub fn with_tree(roots: &str) -> String {
    format!(
        "WITH RECURSIVE options AS MATERIALIZED (
            SELECT is_strict, (SELECT coalesce(bool_and(to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's'), is_strict)
                FROM pg_publication p WHERE pubname = ANY($1)) AS has_stored
            FROM (SELECT current_setting('server_version_num')::int >= 180000 AS is_strict) server
        ), schemas AS MATERIALIZED (
            SELECT objid, p.refobjid AS publication, n.refobjid AS namespace
            FROM pg_depend p JOIN pg_depend n USING (classid, objid)
            WHERE p.refclassid = 'pg_publication'::regclass AND n.refclassid = 'pg_namespace'::regclass
        ), published AS (
            SELECT prrelid AS root, pubname, r.oid AS membership, true AS is_named, p.xmin::text AS version
            FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid WHERE pubname = ANY($1)
            UNION ALL
            SELECT c.oid, pubname, p.oid, false, concat_ws(' ', p.xmin, s.objid, (SELECT xmin FROM pg_depend
                WHERE s.objid IS NOT NULL AND classid = 'pg_class'::regclass AND objid = c.oid
                    AND refclassid = 'pg_namespace'::regclass LIMIT 1))
            FROM pg_publication p LEFT JOIN schemas s ON publication = p.oid
                JOIN pg_class c ON puballtables OR namespace = relnamespace
            WHERE pubname = ANY($1) AND (puballtables OR s.objid IS NOT NULL) AND relkind IN ('r', 'p')
                AND relpersistence = 'p' AND NOT relispartition AND c.oid >= 16384
        ), descendants(root, oid, attached_by, top) AS (
            SELECT DISTINCT root, root, NULL::int8, NULL::oid FROM ({roots}) roots(root)
            UNION ALL SELECT root, inhrelid, i.xmin::text::int8, coalesce(top, inhrelid)
            FROM descendants d JOIN pg_inherits i ON inhparent = d.oid
                JOIN pg_class c ON c.oid = inhrelid AND c.relispartition
        ), tree AS (
            SELECT root, c.oid, attached_by, top, relname, relkind, relpersistence, relfilenode, relreplident, EXISTS (
                SELECT FROM (
                    SELECT NULL::int2[] WHERE relreplident = 'f'
                    UNION ALL SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index
                    WHERE indrelid = c.oid AND indisvalid AND indimmediate
                        AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
                ) identity(columns)
                WHERE NOT EXISTS (SELECT FROM pg_attribute, options
                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND (columns IS NULL OR attnum = ANY(columns))
                        AND is_strict AND (attgenerated = 'v' OR attgenerated = 's' AND NOT has_stored))
            ) AS has_identity
            FROM descendants JOIN pg_class c USING (oid)
        ), identities AS (
            SELECT root, coalesce(bool_and(has_identity) FILTER (WHERE relkind = 'r'),
                bool_and(has_identity) FILTER (WHERE oid = root)) AS has_identity
            FROM tree GROUP BY root
        )"
    )
}

/// Follows [`with_tree`]. A crash resets all statistics, those of the background writer too.
const DETAILS: &str = "
    , leaves AS (
        SELECT root, json_object_agg(oid, relfilenode::int8) AS files, array_agg(oid) AS oids,
            bool_and(relreplident = 'f') AS is_full,
            sum(pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid)) AS alterations
        FROM tree WHERE relkind = 'r' GROUP BY root
    ), partitions AS (
        SELECT root, json_object_agg(oid, attached_by) AS partitions,
            min(relname) FILTER (WHERE relkind = 'f' OR relkind = 'r' AND relpersistence <> 'p') AS unlogged_partition
        FROM tree WHERE oid <> root GROUP BY root
    ), bounds AS (
        SELECT root, json_build_object('column', attnum, 'leaves',
            json_object_agg(tree.oid, regexp_replace(pg_get_expr(t.relpartbound, 0), '^FOR VALUES ', ''))) AS bounds
        FROM tree JOIN pg_class t ON t.oid = top JOIN pg_partitioned_table p ON partrelid = root AND partnatts = 1
            JOIN pg_attribute a ON attrelid = root AND attnum = partattrs[0]
            JOIN pg_opclass o ON o.oid = partclass[0] AND opcdefault
            LEFT JOIN pg_collation l ON l.oid = partcollation[0]
        WHERE tree.relkind = 'r' AND t.relpartbound IS NOT NULL AND partstrat <> 'h'
            AND (atttypid = ANY('{int2,int4,int8,date,timestamp,timestamptz}'::regtype[]) OR partstrat = 'l'
                AND atttypid = ANY('{bool,text,varchar}'::regtype[]) AND collisdeterministic IS NOT false)
        GROUP BY root, attnum
    ), publications AS (
        SELECT DISTINCT ON (root) root, membership::int8,
            json_build_object('is_named', is_named, 'is_inserts_only', pubname = ($1)[2], 'version', version) AS publication
        FROM published ORDER BY root, pubname = ($1)[2], is_named DESC
    )
    SELECT c.oid::int8, c.relkind = 'p' AS is_partitioned, coalesce(files, '{}') AS files,
        coalesce(is_full, relreplident = 'f') AS is_full, membership, publication, unlogged_partition, bounds,
        CASE WHEN c.relkind = 'p' THEN coalesce(partitions, '{}') END AS partitions,
        nullif(reltoastrelid, 0)::int8 AS toast,
        CASE WHEN NOT has_identity THEN coalesce(alterations, 0) END AS alterations,
        CASE WHEN NOT has_identity THEN concat_ws(' ', pg_stat_get_bgwriter_stat_reset_time(),
            (SELECT pg_stat_get_db_stat_reset_time(oid) FROM pg_database WHERE datname = current_database()))
        END AS statistics_reset,
        (SELECT count(*) FROM pg_attribute WHERE attrelid = c.oid AND attisdropped) AS dropped_columns,
        relnatts AS last_number,
        (SELECT coalesce(json_agg(json_build_object('columns', (indkey::int2[])[0:indnkeyatts - 1], 'is_primary',
            indisprimary, 'is_identity', indisreplident OR (indisprimary AND relreplident = 'd')) ORDER BY indexrelid), '[]')
         FROM pg_index WHERE indrelid = c.oid AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL
            AND indexprs IS NULL) AS indexes,
        (SELECT coalesce(json_agg(json_build_object('number', attnum, 'name', attname, 'type_oid', atttypid::int8,
            'modifier', atttypmod, 'version', a.xmin::text::int8, 'is_required', attnotnull,
            'is_filled', atthasmissing OR (c.relkind = 'p' AND EXISTS (SELECT FROM pg_attribute l
                WHERE l.attrelid = ANY(oids) AND l.attname = a.attname AND l.atthasmissing))) ORDER BY attnum), '[]')
         FROM pg_attribute a, options WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
            AND (attgenerated = '' OR attgenerated = 's' AND has_stored)
        ) AS columns
    FROM identities JOIN pg_class c ON c.oid = root LEFT JOIN leaves USING (root) LEFT JOIN partitions USING (root)
        LEFT JOIN bounds USING (root) LEFT JOIN publications USING (root)";

/// The types of some columns, and their `members`: those that they are made of, at any depth.
const TYPES: &str = "
    WITH RECURSIVE used(owner, oid) AS (
        SELECT NULL::oid, unnest($1)
        UNION SELECT t.oid, member FROM used JOIN pg_type t USING (oid), LATERAL (
            SELECT CASE WHEN typtype = 'd' THEN typbasetype ELSE typelem END
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
            UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        ) members(member) WHERE member <> 0
    )
    SELECT oid::int8, nullif(typbasetype, 0)::int8 AS base, typtypmod AS modifier, typdelim AS between,
        CASE WHEN typinput = 'array_in'::regproc THEN typelem::int8 END AS element,
        ARRAY(SELECT oid::int8 FROM used WHERE owner = t.oid ORDER BY 1) AS members,
        ARRAY(SELECT e.oid || ' ' || enumlabel FROM pg_enum e WHERE enumtypid = t.oid
            UNION ALL SELECT string_agg(attnum || ' ' || atttypid, ',' ORDER BY attnum) FROM pg_attribute
            WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped HAVING count(*) > 0 ORDER BY 1) AS parts,
        CASE typtype
            WHEN 'e' THEN ARRAY(SELECT e.oid || ' ' || e.xmin FROM pg_enum e WHERE enumtypid = t.oid ORDER BY 1)::text
            WHEN 'c' THEN ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 ORDER BY attnum)::text
        END AS version
    FROM pg_type t WHERE oid IN (SELECT oid FROM used)";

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
    statistics_reset: Option<String>,
    membership: Option<u32>,
    publication: Option<Publication>,
    partitions: Option<BTreeMap<u32, u32>>,
    bounds: Option<LeafBounds>,
    unlogged_partition: Option<String>,
    toast: Option<u32>,
    dropped_columns: u32,
    last_number: i16,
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
    members: Vec<u32>,
    parts: Vec<String>,
    version: Option<String>,
}

struct Types {
    by_oid: HashMap<u32, TypeFacts>,
    money_scale: u8,
}

/// A table's name as SQL must spell it.
pub fn sql_name(table: &SourceTable) -> String {
    format!("{}.{}", quoted(table.schema.as_deref().unwrap_or_default()), quoted(&table.name))
}

/// The same for a statement that must leave out the tables that inherit from it, but not its partitions.
pub fn own_rows(Captured { table, shape }: &Captured<PostgresShape>) -> String {
    format!("{}{}", if shape.is_partitioned { "" } else { "ONLY " }, sql_name(table))
}

impl Postgres {
    /// The selected tables, or the `only` one of them.
    pub(super) async fn catalog(&self, session: &Session, only: Option<u32>) -> Result<Vec<Captured<PostgresShape>>> {
        let mut listed: Vec<Listed> = session.rows(TABLES, &[]).await?;
        listed.retain(|table| {
            only.is_none_or(|oid| oid == table.oid) && self.settings.selection.includes(&table.nspname, &table.relname)
        });
        let oids: Vec<_> = listed.iter().map(|table| table.oid).collect();
        let parameters = [(&self.publications.names as _, Type::TEXT_ARRAY), (&oids as _, Type::OID_ARRAY)];
        let details: Vec<Details> = session.rows(&(with_tree("SELECT unnest($2)") + DETAILS), &parameters).await?;

        let used: Vec<_> = details.iter().flat_map(|table| &table.columns).map(|column| column.type_oid).collect();
        let types: Vec<TypeFacts> = session.rows(TYPES, &[(&used, Type::OID_ARRAY)]).await?;
        let by_oid = types.into_iter().map(|facts| (facts.oid, facts)).collect();
        let types = Types { by_oid, money_scale: session.money_scale };

        let mut details: HashMap<_, _> = details.into_iter().map(|table| (table.oid, table)).collect();
        let mut tables = Vec::new();
        for listed in listed {
            if let Some(details) = details.remove(&listed.oid).filter(|details| !details.columns.is_empty()) {
                tables.push(self.capture(listed, details, &types));
            }
        }
        Ok(tables)
    }

    fn capture(&self, listed: Listed, details: Details, types: &Types) -> Captured<PostgresShape> {
        let mut table =
            SourceTable { schema: Some(listed.nspname), name: listed.relname, columns: Vec::new(), key: Vec::new() };
        let identity = details.identity();
        let named = details.columns.iter().map(|column| (column.number, &*column.name));
        let renames = self.choices.renames(&table, details.oid, named);
        let key = details.key(&identity, self.choices.key(&table, &renames).as_deref());
        let mut columns = Vec::new();
        for Attribute { number, name, type_oid, modifier, version, is_filled, .. } in details.columns {
            let (kind, parts) = types.resolve(type_oid, modifier);
            let kind = self.choices.kind(&table, renames.former(&name), kind);
            let type_version = types.version(type_oid);
            columns.push(PostgresColumn {
                number,
                name,
                type_oid,
                modifier,
                kind,
                version,
                is_filled,
                parts,
                type_version,
            });
        }
        let names = self.settings.column_names.of(&table.full_name(), columns.iter().map(|column| &*column.name));
        table.key = key.into_iter().map(|at| names[at].clone()).collect();
        table.columns = names.into_iter().zip(columns.iter().map(|column| column.kind.lake_type())).collect();
        let shape = PostgresShape {
            oid: details.oid,
            is_partitioned: details.is_partitioned,
            columns,
            files: details.files,
            identity,
            alterations: details.alterations,
            membership: details.membership,
            publication: details.publication,
            statistics_reset: details.statistics_reset,
            partitions: details.partitions,
            bounds: details.bounds,
            unlogged_partition: details.unlogged_partition,
            toast: details.toast,
            dropped_columns: Some(details.dropped_columns),
            last_number: Some(details.last_number),
        };
        Captured { table, shape }
    }
}

impl Details {
    fn identity(&self) -> Vec<i16> {
        match self.indexes.iter().find(|index| index.is_identity) {
            _ if self.is_full => self.columns.iter().map(|column| column.number).collect(),
            Some(index) => index.columns.clone(),
            None => Vec::new(),
        }
    }

    /// The places of the key's columns. The key that was `chosen` before stays, while it is unique and the log can
    /// tell rows by it. Otherwise it is the first such of the primary key and the other unique indexes.
    fn key(&self, identity: &[i16], chosen: Option<&[String]>) -> Vec<usize> {
        let required = |number: &i16| self.columns.iter().position(|own| own.number == *number && own.is_required);
        let mut candidates = Vec::new();
        for index in &self.indexes {
            let Some(places) = index.columns.iter().map(required).collect::<Option<Vec<_>>>() else { continue };
            // A table that has had no key gets one only by a primary key or a replica identity.
            if chosen.is_some_and(<[_]>::is_empty) && !index.is_primary && !index.is_identity {
                continue;
            }
            let is_logged = identity.is_empty() || index.columns.iter().all(|number| identity.contains(number));
            let is_chosen = chosen.is_some_and(|names| places.iter().map(|at| &self.columns[*at].name).eq(names));
            candidates.push(((!is_logged, !is_chosen, !index.is_primary), places));
        }
        candidates.into_iter().min_by_key(|(rank, _)| *rank).map_or_else(Vec::new, |(_, places)| places)
    }
}

impl Types {
    /// A type's kind, and its [`PostgresColumn::parts`].
    fn resolve(&self, oid: u32, modifier: i32) -> (PostgresType, Vec<String>) {
        match self.by_oid.get(&oid) {
            Some(&TypeFacts { base: Some(base), modifier, .. }) => self.resolve(base, modifier),
            Some(&TypeFacts { element: Some(element), between, .. }) => {
                let (kind, parts) = self.resolve(element, modifier);
                (PostgresType::array(kind, between), parts)
            }
            facts => {
                let parts = facts.map_or_else(Vec::new, |facts| facts.parts.clone());
                (PostgresType::of(oid, modifier).with_money_scale(self.money_scale), parts)
            }
        }
    }

    /// See [`PostgresColumn::type_version`].
    fn version(&self, oid: u32) -> Option<u32> {
        let facts = self.by_oid.get(&oid)?;
        let of_members: Vec<_> = facts.members.iter().filter_map(|member| self.version(*member)).collect();
        if facts.version.is_none() && of_members.is_empty() {
            return None;
        }
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(facts.version.as_deref().unwrap_or_default().as_bytes());
        for version in of_members {
            checksum.update(&version.to_le_bytes());
        }
        Some(checksum.finalize())
    }
}

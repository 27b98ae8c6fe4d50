//! What replication needs on the server: settings, grants, publications and a slot.
//!
//! A table without a replica identity is put in a second publication, of inserts and truncates only. In the
//! first, Postgres would refuse the application's own updates and deletes of it.

use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::catalog::{Shape, sql_name};
use super::connection::quoted;
use super::{Lsn, Postgres};
use crate::error::{Error, Result};
use crate::source::database::server::Captured;

const LEAST_VERSION: i32 = 140_000;
const GENERATED_COLUMNS_VERSION: i32 = 180_000;
const RECOVERY: &str = "`lakerace verify PIPELINE --repair` loads the tables again";

const SERVER: &str = "
    SELECT current_setting('server_version_num')::int AS version, current_setting('wal_level') AS wal_level,
        (SELECT system_identifier::text FROM pg_control_system()) AS system, pg_is_in_recovery() AS is_standby,
        current_user AS user, has_database_privilege(current_database(), 'CREATE') AS may_create,
        EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolreplication)
            OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')) AS may_replicate,
        current_setting('max_replication_slots')::int AS max_slots, current_setting('max_wal_senders')::int AS max_senders,
        (SELECT count(*) FROM pg_replication_slots WHERE NOT temporary AND slot_name <> $1) AS other_slots,
        (SELECT json_build_object('is_ours', plugin IS NOT DISTINCT FROM 'pgoutput' AND database = current_database(),
            'is_lost', wal_status IS NOT DISTINCT FROM 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
            'confirmed', coalesce(confirmed_flush_lsn, '0/0') - '0/0') FROM pg_replication_slots s WHERE slot_name = $1) AS slot,
        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END - '0/0' AS end,
        (SELECT json_build_object('has_all', pubinsert AND pubupdate AND pubdelete AND pubtruncate, 'has_roots', pubviaroot)
            FROM pg_publication WHERE pubname = ($2)[1]) AS publication,
        EXISTS (SELECT FROM pg_publication WHERE pubname = ($2)[2]) AS has_second";

const TABLE: &str = "
    SELECT has_schema_privilege(relnamespace, 'USAGE') AS may_use, has_table_privilege(c.oid, 'SELECT') AS may_select,
        row_security_active(c.oid) AS is_filtered, pg_has_role(relowner, 'USAGE') AS is_owner,
        EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid
            AND pubname = ANY($2) AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL) AS is_partial
    FROM pg_class c WHERE c.oid = $1";

#[derive(Deserialize)]
pub struct Server {
    version: i32,
    wal_level: String,
    pub system: String,
    pub is_standby: bool,
    user: String,
    may_create: bool,
    may_replicate: bool,
    max_slots: i32,
    max_senders: i32,
    other_slots: i32,
    slot: Option<Slot>,
    /// Of the log.
    pub end: u64,
    publication: Option<Publication>,
    pub has_second: bool,
}

#[derive(Deserialize)]
struct Slot {
    is_ours: bool,
    is_lost: bool,
    confirmed: u64,
}

#[derive(Deserialize)]
struct Publication {
    has_all: bool,
    has_roots: bool,
}

#[derive(Deserialize)]
struct Access {
    may_use: bool,
    may_select: bool,
    is_filtered: bool,
    is_owner: bool,
    is_partial: bool,
}

impl Server {
    /// A publication that someone else made is only read.
    fn lets_us_publish(&self) -> bool {
        !self.is_standby && (self.publication.is_none() || self.has_second)
    }
}

fn those_that_hold<const N: usize>(problems: [(bool, String); N]) -> Vec<String> {
    problems.into_iter().filter_map(|(holds, problem)| holds.then_some(problem)).collect()
}

impl Postgres {
    pub(super) async fn server(&self, client: &Client) -> Result<Server> {
        let parameters = [(&self.slot as _, Type::TEXT), (&self.publications as _, Type::TEXT_ARRAY)];
        self.rows(client, SERVER, &parameters).await?.pop().ok_or_else(|| Error::internal("a query gave no row"))
    }

    pub(super) fn server_problems(&self, server: &Server) -> Vec<String> {
        let (user, publication) = (quoted(&server.user), quoted(&self.publications[0]));
        let (database, slots) = (quoted(&self.address.0.database), server.other_slots + 2);
        let set = |name: &str, value: &dyn std::fmt::Display| {
            format!("ALTER SYSTEM SET {name} = {value}; then restart the server")
        };
        those_that_hold([
            (server.version < LEAST_VERSION, "the server is older than PostgreSQL 14; upgrade it".into()),
            (
                server.wal_level != "logical",
                format!("wal_level is {}: {}", server.wal_level, set("wal_level", &"logical")),
            ),
            (
                server.max_slots < slots,
                format!("it needs a slot, and another during loads: {}", set("max_replication_slots", &slots.max(10))),
            ),
            (server.max_senders == 0, format!("max_wal_senders is 0: {}", set("max_wal_senders", &10))),
            (!server.may_replicate, format!("the user may not replicate: ALTER ROLE {user} REPLICATION;")),
            (
                server.publication.is_none() && !server.may_create && !server.is_standby,
                format!(
                    "the user may not create the publication {publication}: GRANT CREATE ON DATABASE {database} TO {user};"
                ),
            ),
            (
                server.publication.as_ref().is_some_and(|publication| !publication.has_all),
                format!(
                    "the publication leaves out some kinds of change: \
                     ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate');"
                ),
            ),
            (
                server.slot.as_ref().is_some_and(|slot| !slot.is_ours),
                format!("the slot {} serves another database or plug-in; name another in `slot`", self.slot),
            ),
        ])
    }

    pub(super) async fn access_problems(
        &self,
        client: &Client,
        captured: &Captured<Shape>,
        identifying: &[String],
    ) -> Result<Vec<String>> {
        let (server, Captured { table, shape }) = (self.server(client).await?, captured);
        let parameters = [(&shape.oid as _, Type::OID), (&self.publications as _, Type::TEXT_ARRAY)];
        let gone = || Error::Changed(format!("{} is gone", table.full_name()));
        let access: Access = self.rows(client, TABLE, &parameters).await?.pop().ok_or_else(gone)?;
        let (name, user, publication) = (sql_name(table), quoted(&server.user), quoted(&self.publications[0]));
        let schema = quoted(table.schema.as_deref().unwrap_or_default());
        let columns = table.columns.iter().zip(&shape.columns);
        let is_unlogged =
            |(name, _): &(String, _), number| identifying.contains(name) && !shape.identity.contains(number);
        let unlogged =
            columns.filter(|(own, column)| is_unlogged(own, &column.number)).map(|(_, column)| &*column.name);
        let unlogged = unlogged.collect::<Vec<_>>().join(", ");
        let publish = match server.publication {
            Some(_) => format!("ALTER PUBLICATION {publication} ADD TABLE {name};"),
            None => format!("CREATE PUBLICATION {publication} FOR ALL TABLES WITH (publish_via_partition_root);"),
        };
        let identity = if shape.alterations.is_some() {
            format!("ALTER TABLE {name} REPLICA IDENTITY FULL; ")
        } else {
            String::new()
        };
        Ok(those_that_hold([
            (
                !access.may_use,
                format!("the user may not use the schema {schema}: GRANT USAGE ON SCHEMA {schema} TO {user};"),
            ),
            (!access.may_select, format!("the user may not read {name}: GRANT SELECT ON {name} TO {user};")),
            (access.is_filtered, format!("row security hides rows of {name}: ALTER ROLE {user} BYPASSRLS;")),
            (
                shape.membership.is_none() && !(server.lets_us_publish() && access.is_owner),
                format!("{name} is not published; as its owner or a superuser: {identity}{publish}"),
            ),
            (
                access.is_partial,
                format!(
                    "only some rows or columns of {name} are published: \
                     ALTER PUBLICATION {publication} DROP TABLE {name}; {publish}"
                ),
            ),
            (
                shape.is_partitioned && server.publication.as_ref().is_some_and(|publication| !publication.has_roots),
                format!("{name} is partitioned: ALTER PUBLICATION {publication} SET (publish_via_partition_root);"),
            ),
            (
                !unlogged.is_empty() && shape.alterations.is_none(),
                format!(
                    "the lake tells the rows of {name} apart by {unlogged}, whose old values are not logged: \
                     ALTER TABLE {name} REPLICA IDENTITY FULL;"
                ),
            ),
        ]))
    }

    pub(super) fn check_slot(&self, server: &Server, offset: &Lsn) -> Result<()> {
        let slot = &self.slot;
        let what = match &server.slot {
            _ if server.system != offset.system => {
                format!("{} is not the server that it was read from", self.address.name())
            }
            _ if server.end < offset.lsn => "the server has been set back to before that".to_owned(),
            None => format!("the replication slot {slot} no longer exists"),
            Some(Slot { is_lost: true, .. }) => {
                format!("the server has given up the slot {slot} (see max_slot_wal_keep_size)")
            }
            Some(Slot { confirmed, .. }) if *confirmed > offset.lsn => {
                format!(
                    "the slot {slot} was moved on to {} by something else",
                    Lsn { lsn: *confirmed, ..offset.clone() }
                )
            }
            Some(_) => return Ok(()),
        };
        Err(Error::Refused(format!("the changes after {offset} are missing: {what}. Nothing was skipped; {RECOVERY}")))
    }

    /// The publications come first, as the slot must not be older than they are.
    pub(super) async fn publish(&self, client: &Client, wanted: &[&Captured<Shape>]) -> Result<()> {
        let (server, mut statements) = (self.server(client).await?, Vec::new());
        let names = [0, 1].map(|which| quoted(&self.publications[which]));
        if server.publication.is_none() {
            let generated =
                if server.version >= GENERATED_COLUMNS_VERSION { ", publish_generated_columns = stored" } else { "" };
            statements.push(format!("DROP PUBLICATION IF EXISTS {}", names[1]));
            for (name, changes) in names.iter().zip(["insert, update, delete, truncate", "insert, truncate"]) {
                statements.push(format!(
                    "CREATE PUBLICATION {name} WITH (publish = '{changes}', publish_via_partition_root{generated})"
                ));
            }
        }
        if server.lets_us_publish() {
            #[derive(Deserialize, PartialEq)]
            struct Member {
                oid: u32,
                is_second: bool,
            }
            let query = "SELECT prrelid::int8 AS oid, pubname = ($1)[2] AS is_second
                         FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = ANY($1)";
            let members: Vec<Member> = self.rows(client, query, &[(&self.publications, Type::TEXT_ARRAY)]).await?;
            // The replica identity may have changed since the plan.
            for Captured { table, shape } in self.catalog(client, None).await? {
                let is_in = |is_second| members.contains(&Member { oid: shape.oid, is_second });
                let (is_second, only) = (shape.alterations.is_some(), if shape.is_partitioned { "" } else { "ONLY " });
                let change = |is_second, verb| {
                    format!(
                        "ALTER PUBLICATION {} {verb} TABLE {only}{}",
                        names[usize::from(is_second)],
                        sql_name(&table)
                    )
                };
                if wanted.iter().any(|wanted| wanted.shape.oid == shape.oid) {
                    statements.extend(is_in(!is_second).then(|| change(!is_second, "DROP")));
                    statements.extend((!is_in(is_second)).then(|| change(is_second, "ADD")));
                }
            }
        }
        let failed = |error| self.address.error(error);
        client.batch_execute(&statements.join(";")).await.map_err(failed)?;
        let is_lost = server.slot.map(|slot| slot.is_lost);
        let slot = [(&self.slot as _, Type::NAME)];
        if is_lost == Some(true) {
            client.query_typed("SELECT 1 FROM pg_drop_replication_slot($1)", &slot).await.map_err(failed)?;
        }
        if is_lost != Some(false) {
            log::info!("creating the replication slot {}, which waits for open transactions to end", self.slot);
            client
                .query_typed("SELECT 1 FROM pg_create_logical_replication_slot($1, 'pgoutput')", &slot)
                .await
                .map_err(failed)?;
        }
        Ok(())
    }
}

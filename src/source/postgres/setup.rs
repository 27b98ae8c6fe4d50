//! What replication needs on the server: settings, grants, publications and a slot.

use serde::Deserialize;
use tokio_postgres::types::Type;

use super::catalog::{sql_name, with_tree};
use super::connection::{Session, quoted};
use super::shape::PostgresShape;
use super::{Lsn, Postgres};
use crate::base::error::{Error, Result};
use crate::source::database::server::Captured;

const LEAST_VERSION: i32 = 140_000;
const STANDBY_VERSION: i32 = 160_000;
const FAILOVER_VERSION: i32 = 170_000;
const GENERATED_COLUMNS_VERSION: i32 = 180_000;
const RECOVERY: &str = "`lakerace verify PIPELINE --repair` loads the tables again";

const SERVER: &str = "
    SELECT current_setting('server_version_num')::int AS version, current_setting('wal_level') AS wal_level,
        (SELECT system_identifier::text FROM pg_control_system()) AS system, pg_is_in_recovery() AS is_standby,
        current_user AS user, has_database_privilege(current_database(), 'CREATE') AS may_create,
        EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolreplication)
            OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER')) AS may_replicate,
        EXISTS (SELECT FROM pg_language WHERE lanname = 'plpgsql' AND has_language_privilege(oid, 'USAGE')) AS may_loop,
        has_function_privilege('pg_terminate_backend(int, bigint)', 'EXECUTE') AS may_terminate,
        NOT pg_is_in_recovery() AND regexp_split_to_array(lower(current_setting('synchronous_standby_names')), '[ ,()\"]+')
            && ARRAY['*', nullif(lower(current_setting('application_name')), '')] AS is_synchronous,
        current_setting('track_counts')::bool AS counts_rows, current_setting('hot_standby_feedback')::bool AS gives_feedback,
        current_setting('max_replication_slots')::int AS max_slots, current_setting('max_wal_senders')::int AS max_senders,
        (SELECT count(*) FROM pg_replication_slots WHERE NOT temporary AND slot_name <> $1) AS other_slots,
        (SELECT json_build_object('is_ours', plugin IS NOT DISTINCT FROM 'pgoutput' AND database = current_database(),
            'is_lost', wal_status IS NOT DISTINCT FROM 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
            'confirmed', coalesce(confirmed_flush_lsn, '0/0') - '0/0') FROM pg_replication_slots s WHERE slot_name = $1) AS slot,
        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END - '0/0' AS end,
        (SELECT json_build_object('has_all', pubinsert AND pubupdate AND pubdelete AND pubtruncate, 'has_roots', pubviaroot)
            FROM pg_publication WHERE pubname = ($2)[1]) AS publication,
        EXISTS (SELECT FROM pg_publication WHERE pubname = ($2)[2]) AS has_second";

/// Follows [`with_tree`]. The functions give null for a table that is being dropped.
const TABLE: &str = "
    SELECT coalesce(has_schema_privilege(relnamespace, 'USAGE'), true) AS may_use,
        coalesce(has_table_privilege(c.oid, 'SELECT'), true) AS may_select,
        row_security_active(c.oid) AS is_filtered, pg_has_role(relowner, 'USAGE') AS is_owner,
        EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid
            AND pubname = ANY($1) AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL) AS is_partial,
        EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped AND attgenerated = 'v') AS has_virtual,
        EXISTS (SELECT FROM pg_attribute, options WHERE attrelid = c.oid AND NOT attisdropped AND attgenerated = 's'
            AND is_strict AND NOT has_stored) AS has_unpublished,
        (SELECT coalesce(json_agg(json_build_array(nspname, l.relname)), '[]')
         FROM descendants JOIN pg_class l USING (oid) JOIN pg_namespace n ON n.oid = l.relnamespace
         WHERE l.relreplident <> 'f') AS not_full
    FROM pg_class c WHERE c.oid = $2";

/// The server's settings, the user's rights, and the source's slot and publications, as one query found them.
#[derive(Deserialize)]
pub struct PostgresServer {
    version: i32,
    wal_level: String,
    pub system: String,
    pub is_standby: bool,
    user: String,
    may_create: bool,
    may_replicate: bool,
    may_loop: bool,
    may_terminate: bool,
    /// The server would take our connection for a synchronous standby.
    is_synchronous: bool,
    counts_rows: bool,
    gives_feedback: bool,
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
    /// 0 while it is being created.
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
    has_virtual: bool,
    /// It has a stored generated column that keeps a whole row from being a replica identity.
    has_unpublished: bool,
    /// The schemas and names of it and its partitions, where the replica identity is not `FULL`.
    not_full: Vec<(String, String)>,
}

impl PostgresServer {
    /// A publication that someone else made is only read.
    fn lets_us_publish(&self) -> bool {
        !self.is_standby && (self.publication.is_none() || self.has_second)
    }

    fn publication_options(&self) -> &'static str {
        match self.version >= GENERATED_COLUMNS_VERSION {
            true => "publish_via_partition_root, publish_generated_columns = stored",
            false => "publish_via_partition_root",
        }
    }
}

impl Access {
    /// The statements that make the log have whole old rows. With a virtual generated column there are none: Postgres
    /// would refuse the table's updates.
    fn full_identity(&self, publication: &str) -> Option<String> {
        let mut statements = Vec::new();
        if self.has_unpublished {
            statements.push(format!("ALTER PUBLICATION {publication} SET (publish_generated_columns = stored);"));
        }
        for (schema, name) in &self.not_full {
            statements.push(format!("ALTER TABLE {}.{} REPLICA IDENTITY FULL;", quoted(schema), quoted(name)));
        }
        (!self.has_virtual).then(|| statements.join(" "))
    }
}

fn those_that_hold<const N: usize>(problems: [(bool, String); N]) -> Vec<String> {
    problems.into_iter().filter_map(|(holds, problem)| holds.then_some(problem)).collect()
}

impl Postgres {
    /// Asks for the server's settings, and the state of the source's slot and publications.
    pub(super) async fn server(&self, session: &Session) -> Result<PostgresServer> {
        let parameters = [(&self.slot as _, Type::TEXT), (&self.publications.names as _, Type::TEXT_ARRAY)];
        session.row(SERVER, &parameters).await
    }

    /// What in the server's settings, grants and publication prevents replication, each with its remedy.
    pub(super) fn server_problems(&self, server: &PostgresServer) -> Vec<String> {
        let (user, publication) = (quoted(&server.user), quoted(&self.publications.names[0]));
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
            (
                server.is_standby && server.version < STANDBY_VERSION,
                "a standby can be read from PostgreSQL 16 on; read the primary".into(),
            ),
            (
                server.is_standby && !server.gives_feedback,
                "a vacuum on the primary could take the standby's slot away: \
                 ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();"
                    .into(),
            ),
            (server.max_senders == 0, format!("max_wal_senders is 0: {}", set("max_wal_senders", &10))),
            (!server.may_replicate, format!("the user may not replicate: ALTER ROLE {user} REPLICATION;")),
            (
                !server.may_loop,
                format!(
                    "a load could not give way to other statements: \
                     CREATE EXTENSION IF NOT EXISTS plpgsql; GRANT USAGE ON LANGUAGE plpgsql TO {user};"
                ),
            ),
            (
                !server.may_terminate,
                format!("a load could not end itself: GRANT EXECUTE ON FUNCTION pg_terminate_backend TO {user};"),
            ),
            (
                server.is_synchronous,
                "synchronous_standby_names matches this connection, so the application's commits could wait for the \
                 lake; list only the standbys there, by name"
                    .into(),
            ),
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

    /// What prevents the replication of a table. The log must have the old values of the `identifying` columns.
    pub(super) async fn access_problems(
        &self,
        session: &Session,
        captured: &Captured<PostgresShape>,
        identifying: &[String],
    ) -> Result<Vec<String>> {
        let Captured { table, shape } = captured;
        let server = self.server(session).await?;
        let parameters = [(&self.publications.names as _, Type::TEXT_ARRAY), (&shape.oid as _, Type::OID)];
        let access = session.rows(&(with_tree("SELECT $2") + TABLE), &parameters).await?.pop();
        let access: Access = access.ok_or_else(|| Error::Changed(format!("{} is gone", table.full_name())))?;

        let name = sql_name(table);
        let schema = quoted(table.schema.as_deref().unwrap_or_default());
        let user = quoted(&server.user);
        let publication = quoted(&self.publications.names[0]);
        let mut unlogged = Vec::new();
        for ((lake_name, _), column) in table.columns.iter().zip(&shape.columns) {
            if identifying.contains(lake_name) && !shape.identity.contains(&column.number) {
                unlogged.push(&*column.name);
            }
        }
        let unlogged = unlogged.join(", ");
        let is_garbled = |name: &str| name.contains(char::REPLACEMENT_CHARACTER);
        let is_unpublished = shape.membership.is_none() && !(server.lets_us_publish() && access.is_owner);
        let publish = format!("ALTER PUBLICATION {publication} ADD TABLE {name};");
        let full_identity = access.full_identity(&publication);
        let publish_safely = match (shape.alterations, &full_identity) {
            (None, _) => publish.clone(),
            (Some(_), Some(full_identity)) => format!("{full_identity} {publish}"),
            (Some(_), None) => format!("give it a primary key and REPLICA IDENTITY DEFAULT, and then {publish}"),
        };
        let log_old_values = full_identity
            .as_deref()
            .unwrap_or("Postgres cannot log them beside a virtual generated column, so use the table's own key");
        Ok(those_that_hold([
            (
                !access.may_use,
                format!("the user may not use the schema {schema}: GRANT USAGE ON SCHEMA {schema} TO {user};"),
            ),
            (!access.may_select, format!("the user may not read {name}: GRANT SELECT ON {name} TO {user};")),
            (access.is_filtered, format!("row security hides rows of {name}: ALTER ROLE {user} BYPASSRLS;")),
            (
                is_unpublished && server.publication.is_none(),
                format!(
                    "the user cannot publish every table, so make the publication: \
                     CREATE PUBLICATION {publication} WITH ({});",
                    server.publication_options()
                ),
            ),
            (is_unpublished, format!("{name} is not published; as its owner or a superuser: {publish_safely}")),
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
                     {log_old_values}"
                ),
            ),
            (
                shape.unlogged_partition.is_some(),
                format!(
                    "Postgres logs no changes of the partition {} of {name}; make it a logged table of this server \
                     (ALTER TABLE … SET LOGGED), or detach it",
                    quoted(shape.unlogged_partition.as_deref().unwrap_or_default())
                ),
            ),
            (
                server.is_standby && shape.publication.as_ref().is_some_and(|own| own.is_inserts_only),
                format!(
                    "only the primary's statistics tell of updates and deletes of {name}; \
                     give it a replica identity there, and then {publish}"
                ),
            ),
            (
                shape.alterations.is_some() && !server.counts_rows,
                format!(
                    "{name} has no replica identity, so only statistics tell of its updates and deletes: \
                     ALTER SYSTEM SET track_counts = on; SELECT pg_reload_conf();"
                ),
            ),
            (
                is_garbled(&name) || shape.columns.iter().any(|column| is_garbled(&column.name)),
                format!("the name of {name} or of one of its columns is not UTF-8; rename it, or `exclude` the table"),
            ),
        ]))
    }

    /// Fails unless this server's slot can still send every change after an offset.
    pub(super) async fn check_slot(&self, server: &PostgresServer, offset: &Lsn) -> Result<()> {
        let history = self.history().await?;
        let slot = &self.slot;
        let what = match &server.slot {
            _ if server.system != offset.system => {
                format!("{} is not the server that it was read from", self.address.name())
            }
            _ if server.end < offset.lsn => "the server has been set back to before that".to_owned(),
            _ if !history.contains(offset) => {
                "the server was promoted or restored from before that, and has gone on in another timeline".to_owned()
            }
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
    pub(super) async fn publish(&self, session: &Session, wanted: &[&Captured<PostgresShape>]) -> Result<()> {
        let server = self.server(session).await?;
        if server.publication.is_none() {
            self.publications.create(session, server.publication_options()).await?;
        }
        if server.lets_us_publish() {
            let oids: Vec<_> = wanted.iter().map(|captured| captured.shape.oid).collect();
            self.publications.add(session, &oids).await?;
        }
        match server.slot {
            Some(Slot { is_lost: true, .. }) => {
                session.run(&format!("SELECT pg_drop_replication_slot('{}')", self.slot)).await?;
                self.create_slot(&server).await
            }
            Some(Slot { confirmed: 0, .. }) => Err(Error::Unavailable(format!(
                "an earlier job began to create the replication slot {}, which waits for open transactions to end",
                self.slot
            ))),
            Some(_) => Ok(()),
            None => self.create_slot(&server).await,
        }
    }

    /// A query would hold a snapshot while it waits, for which `CREATE INDEX CONCURRENTLY` would wait in turn.
    async fn create_slot(&self, server: &PostgresServer) -> Result<()> {
        log::info!("creating the replication slot {}, which waits for open transactions to end", self.slot);
        if server.is_standby {
            log::info!("if the primary is idle, SELECT pg_log_standby_snapshot() there ends a standby's waits");
        }
        // Standbys that synchronize slots then have it when they are promoted.
        let can_fail_over = server.version >= FAILOVER_VERSION && !server.is_standby;
        let options = if can_fail_over { "(SNAPSHOT 'nothing', FAILOVER)" } else { "NOEXPORT_SNAPSHOT" };
        let failed = |error| self.address.wire_error(error);
        let mut client = self.address.replicate().await.map_err(failed)?;
        let create = format!("CREATE_REPLICATION_SLOT {} LOGICAL pgoutput {options}", quoted(&self.slot));
        client.simple_query(&create).await.map_err(failed)?;
        Ok(())
    }
}

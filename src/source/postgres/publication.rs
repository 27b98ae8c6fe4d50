//! Keeps the publications from making the application's statements fail.
//!
//! Postgres refuses updates and deletes of a table without a replica identity while a publication has them. So such
//! a table is put in a second publication, of inserts and truncates only, and moved there if it loses its identity.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio_postgres::types::Type;

use super::catalog::with_tree;
use super::connection::{PostgresAddress, Session, quoted};
use crate::base::error::Result;

/// The publications are checked this often, and less often if that takes over a tenth of the time.
const CHECK_PERIOD: Duration = Duration::from_millis(200);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);
const CHECK_SHARE: u32 = 10;
/// The codes of SQLSTATE for a table that is locked, or has been changed since the catalog was read.
const OVERTAKEN: [&str; 7] = ["55P03", "40P01", "42P01", "3F000", "42704", "42710", "22023"];

/// Follows [`with_tree`].
const MEMBERS: &str = "
    SELECT c.oid::int8, nspname AS schema, relname AS name, relkind = 'p' AS is_partitioned, has_identity,
        root IN (SELECT root FROM published WHERE pubname = ($1)[1]) AS is_in_first,
        root IN (SELECT root FROM published WHERE pubname = ($1)[2]) AS is_in_second,
        EXISTS (SELECT FROM pg_publication WHERE pubname = ($1)[2]) AS is_ours
    FROM identities JOIN pg_class c ON c.oid = root JOIN pg_namespace n ON n.oid = relnamespace";

/// A source's two publications. If only the first exists, it is the user's, and is never altered.
#[derive(Clone)]
pub struct Publications {
    pub names: Vec<String>,
}

#[derive(Deserialize)]
struct Member {
    oid: u32,
    schema: String,
    name: String,
    is_partitioned: bool,
    has_identity: bool,
    is_in_first: bool,
    is_in_second: bool,
    is_ours: bool,
}

impl Publications {
    /// Creates both, empty. `options` are those that they share.
    pub async fn create(&self, session: &Session, options: &str) -> Result<()> {
        let [first, second] = self.quoted();
        let statements = format!(
            "DROP PUBLICATION IF EXISTS {second};
             CREATE PUBLICATION {first} WITH (publish = 'insert, update, delete, truncate', {options});
             CREATE PUBLICATION {second} WITH (publish = 'insert, truncate', {options})"
        );
        session.run(&statements).await
    }

    /// Puts each table in the publication that suits it. One that is locked stays as it is, which its load notices.
    pub async fn add(&self, session: &Session, tables: &[u32]) -> Result<()> {
        let parameters = [(&self.names as _, Type::TEXT_ARRAY), (&tables as _, Type::OID_ARRAY)];
        for member in session.rows(&(with_tree("SELECT unnest($2)") + MEMBERS), &parameters).await? {
            self.place(session, &member).await?;
        }
        Ok(())
    }

    /// Warns of each table whose updates and deletes a publication makes fail. Writes nothing.
    pub async fn report(&self, session: &Session) -> Result<()> {
        for member in self.blocked(session).await? {
            self.warn(&member);
        }
        Ok(())
    }

    /// Moves each such table to our second publication. Warns of any that it may not move, unless it was `reported`.
    pub async fn repair(&self, session: &Session, reported: &mut HashSet<u32>) -> Result<()> {
        let blocked = self.blocked(session).await?;
        reported.retain(|oid| blocked.iter().any(|member| member.oid == *oid));
        for member in &blocked {
            let moved = if member.is_ours { self.place(session, member).await.ok() } else { None };
            match moved {
                Some(true) => log::warn!(
                    "{}.{} has no replica identity that can be published, so only its inserts are published now",
                    member.schema,
                    member.name
                ),
                Some(false) => {}
                None => {
                    if reported.insert(member.oid) {
                        self.warn(member);
                    }
                }
            }
        }
        Ok(())
    }

    /// Repairs without end, on a connection of its own, so that no load or backpressure delays it.
    pub async fn keep_repairing(self, address: PostgresAddress, mut reported: HashSet<u32>) {
        loop {
            // The source's other connections report a server that is away.
            tokio::time::sleep(CHECK_PERIOD).await;
            let Ok(session) = address.connect().await else {
                tokio::time::sleep(LONGEST_PERIOD).await;
                continue;
            };
            loop {
                let began = Instant::now();
                if self.repair(&session, &mut reported).await.is_err() {
                    break;
                }
                tokio::time::sleep((began.elapsed() * CHECK_SHARE).clamp(CHECK_PERIOD, LONGEST_PERIOD)).await;
            }
        }
    }

    async fn blocked(&self, session: &Session) -> Result<Vec<Member>> {
        let tree = with_tree("SELECT root FROM published WHERE pubname = ($1)[1]");
        session.rows(&format!("{tree}{MEMBERS} WHERE NOT has_identity"), &[(&self.names, Type::TEXT_ARRAY)]).await
    }

    /// One table in each transaction, so that no lock is held while another is waited for. Says whether it is in place.
    async fn place(&self, session: &Session, member: &Member) -> Result<bool> {
        let only = if member.is_partitioned { "" } else { "ONLY " };
        let table = format!("{only}{}.{}", quoted(&member.schema), quoted(&member.name));
        let [first, second] = self.quoted();
        let mut statements = String::new();
        for (publication, is_in, belongs) in
            [(first, member.is_in_first, member.has_identity), (second, member.is_in_second, !member.has_identity)]
        {
            if is_in != belongs {
                let verb = if belongs { "ADD" } else { "DROP" };
                statements += &format!("ALTER PUBLICATION {publication} {verb} TABLE {table};");
            }
        }
        match session.batch_execute(&statements).await {
            Ok(()) => Ok(true),
            Err(error) if error.code().is_some_and(|state| OVERTAKEN.contains(&state.code())) => Ok(false),
            Err(error) => Err(session.error(error)),
        }
    }

    fn warn(&self, member: &Member) {
        log::warn!(
            "Postgres refuses updates and deletes of {}.{}, because the publication {} has it, and it or one of its \
             partitions has no replica identity that can be published. Give it a primary key with REPLICA IDENTITY \
             DEFAULT, or take it out of the publication",
            member.schema,
            member.name,
            self.names[0]
        );
    }

    fn quoted(&self) -> [String; 2] {
        [quoted(&self.names[0]), quoted(&self.names[1])]
    }
}

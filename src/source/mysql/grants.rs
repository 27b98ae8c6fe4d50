//! The user's grants, for those that cannot be tried without holding up the server's writers.

use mysql_async::{Conn, Error as Failure};

use super::connection::{query, quoted};

/// The lines of `SHOW GRANTS`, which has those of the active roles too.
pub struct Grants(Vec<String>);

impl Grants {
    /// Asks the server with `SHOW GRANTS`.
    pub async fn read(connection: &mut Conn) -> Result<Self, Failure> {
        query(connection, "SHOW GRANTS").await.map(Self)
    }

    /// Whether the user may lock the tables of any database.
    pub fn may_lock_tables(&self) -> bool {
        self.0.iter().any(|line| gives(line, "LOCK TABLES"))
    }

    /// Whether the user may flush all tables, and see the statements that a flush would wait for.
    pub fn may_flush(&self) -> bool {
        let has = |privilege| self.0.iter().any(|line| line.contains(" ON *.* ") && gives(line, privilege));
        (has("RELOAD") || has("FLUSH_TABLES")) && has("PROCESS")
    }
}

fn gives(line: &str, privilege: &str) -> bool {
    let Some((privileges, _)) = line.strip_prefix("GRANT ").and_then(|rest| rest.split_once(" ON ")) else {
        return false;
    };
    privileges.split(',').any(|given| [privilege, "ALL PRIVILEGES"].contains(&given.trim()))
}

/// The session's account, as `GRANT` names it.
pub async fn user(connection: &mut Conn) -> Result<String, Failure> {
    let account = query::<String>(connection, "SELECT CURRENT_USER()").await?.concat();
    let (name, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(format!("{}@{}", quoted(name), quoted(host)))
}

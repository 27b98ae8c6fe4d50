//! Ends a load's transactions when a statement of the application waits for their lock on the table.
//!
//! A request for an exclusive lock makes later readers queue behind it. So a read that cannot lock the table shows that
//! someone waits for it, and this needs no grant.

use std::sync::Arc;
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error as Failure};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::connection::{MysqlConnection, is_lock_timeout, quoted_table};
use super::server::MysqlServer;
use super::statement::Name;
use crate::base::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// So many reads in a row must be refused, as a server that is short of CPU may time one out.
const REFUSALS: usize = 3;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// Whether the table's lock is held or waited for by a statement that keeps readers out. It reads no row.
pub async fn is_locked(connection: &mut Conn, table: &Name) -> Result<bool, Failure> {
    // MySQL's shortest `lock_wait_timeout` is a whole second.
    let sql = format!(
        "/*M! SET STATEMENT lock_wait_timeout = 0 FOR */ SELECT /*+ MAX_EXECUTION_TIME(100) */ * FROM {} LIMIT 0",
        quoted_table(&table.0, &table.1)
    );
    match connection.query_drop(sql).await {
        Ok(()) => Ok(false),
        Err(failure) if is_lock_timeout(&failure) => Ok(true),
        Err(failure) => Err(failure),
    }
}

/// Watches one table from a task of its own, so that it acts however long the load is held up.
///
/// Dropping it ends the load's sessions too.
pub struct LockWatcher {
    finished: oneshot::Sender<()>,
    reason: oneshot::Receiver<Error>,
}

impl LockWatcher {
    /// `sessions` are the ids of the load's connections, on the server that `connection` leads to.
    pub fn start(
        runtime: &Handle,
        server: Arc<MysqlServer>,
        mut connection: MysqlConnection,
        table: Name,
        sessions: Vec<u32>,
    ) -> Self {
        let (finished, mut is_finished) = oneshot::channel();
        let (tell, reason) = oneshot::channel();
        runtime.spawn(async move {
            let mut refusals = 0;
            while refusals < REFUSALS {
                match timeout(POLL_INTERVAL, &mut is_finished).await {
                    Ok(Ok(())) => return,
                    Ok(Err(_dropped)) => return kill(&mut connection, &sessions).await,
                    Err(_elapsed) => {}
                }
                match probe(&server, &mut connection, &table).await {
                    Ok(true) => refusals += 1,
                    Ok(false) => refusals = 0,
                    Err(error) => {
                        let _ = tell.send(error);
                        return;
                    }
                }
            }
            let (schema, table) = table;
            let reason = format!("reading {schema}.{table} has given way to a statement that needs its lock");
            let _ = tell.send(Error::Unavailable(reason));
            kill(&mut connection, &sessions).await;
        });
        Self { finished, reason }
    }

    /// Waits until the load must end, and says why.
    pub async fn interruption(&mut self) -> Error {
        (&mut self.reason).await.unwrap_or_else(Error::internal)
    }

    /// The load has read everything, and has closed its connections itself.
    pub fn finish(self) {
        let _ = self.finished.send(());
    }
}

/// A load that cannot be watched must end, and may be tried again.
async fn probe(server: &MysqlServer, connection: &mut Conn, table: &Name) -> Result<bool> {
    match timeout(REPLY_TIMEOUT, is_locked(connection, table)).await {
        Ok(answer) => answer.map_err(|failure| Error::Unavailable(server.address.explain(failure).to_string())),
        Err(_) => {
            let (name, seconds) = (&server.address.name, REPLY_TIMEOUT.as_secs());
            Err(Error::Unavailable(format!("{name} has not answered in {seconds} s")))
        }
    }
}

/// The server notices a closed connection only when it next uses it, and a proxy may hold the news back.
async fn kill(connection: &mut Conn, sessions: &[u32]) {
    for session in sessions {
        // It fails for a session that has ended.
        if timeout(REPLY_TIMEOUT, connection.query_drop(format!("KILL CONNECTION {session}"))).await.is_err() {
            return;
        }
    }
}

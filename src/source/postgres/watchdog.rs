//! Holds a load's snapshot, and ends the load as soon as anybody waits for it.
//!
//! It runs on the server, so it acts also while this process reads nothing, is frozen or is cut off.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::watch;

use super::connection::{NetworkTask, Session};
use crate::base::error::{Error, Result};

/// How much later than a reader's failure the news of its cause may come.
const NEWS_DELAY: Duration = Duration::from_millis(250);

/// Dropping it closes the readers' connections, and its loop on the server ends when they have gone.
pub struct Watchdog {
    /// The name under which the readers import the snapshot.
    pub snapshot: String,
    readers: Vec<Arc<Session>>,
    has_given_way: watch::Receiver<bool>,
    _task: NetworkTask,
}

/// The statements that begin a transaction in an exported snapshot.
pub fn import(snapshot: &str) -> String {
    let name = snapshot.replace('\'', "''");
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT '{name}'")
}

/// A reader blocks DDL by its table's lock. Any snapshot blocks `CREATE INDEX CONCURRENTLY` and its like, on every
/// table. A process that began after this transaction only has a reader's number.
fn watch_statement(readers: &[Arc<Session>]) -> String {
    let pids = readers.iter().map(|reader| reader.pid.to_string()).collect::<Vec<_>>().join(", ");
    format!(
        "DO $$ DECLARE readers int[]; BEGIN
            LOOP
                PERFORM pg_sleep(0.1), pg_stat_clear_snapshot();
                readers := ARRAY(SELECT pid FROM pg_stat_activity WHERE pid IN ({pids}) AND backend_start <= now());
                EXIT WHEN cardinality(readers) = 0 OR EXISTS (SELECT FROM pg_locks
                    WHERE CASE WHEN NOT granted THEN pg_blocking_pids(pid) && (readers || pg_backend_pid()) END);
            END LOOP;
            PERFORM pg_terminate_backend(pid) FROM unnest(readers) pid;
         END $$; COMMIT"
    )
}

impl Watchdog {
    /// Takes the `exported` snapshot over in the session `holder`, after which its exporter may go.
    pub async fn start(holder: Session, exported: &str, readers: Vec<Arc<Session>>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Export {
            name: String,
        }
        holder.run(&import(exported)).await?;
        let export: Export = holder.row("SELECT pg_export_snapshot() AS name", &[]).await?;
        let (sender, has_given_way) = watch::channel(false);
        let watched = readers.clone();
        let task = NetworkTask::spawn(async move {
            let outcome = holder.run(&watch_statement(&watched)).await;
            sender.send_replace(outcome.is_ok());
            for reader in watched.iter() {
                reader.close();
            }
        });
        Ok(Self { snapshot: export.name, readers, has_given_way, _task: task })
    }

    /// For a reader that fails, to ask why.
    pub fn news(&self) -> News {
        News(self.has_given_way.clone())
    }
}

/// Tells whether a watchdog has ended its readers.
pub struct News(watch::Receiver<bool>);

impl News {
    /// The error with which the read of `table` ends, after a reader has failed with `error`.
    pub async fn explain(mut self, table: &str, error: Error) -> Error {
        if matches!(error, Error::Changed(_)) {
            return error;
        }
        let news = tokio::time::timeout(NEWS_DELAY, self.0.wait_for(|has_given_way| *has_given_way));
        match news.await.is_ok_and(|news| news.is_ok()) {
            true => Error::Unavailable(format!("the read of {table} gave way to a statement that waited for it")),
            false => error,
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.readers.iter().for_each(|reader| reader.close());
    }
}

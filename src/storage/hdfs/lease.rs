//! A table's lock on HDFS: a folder that has its holder's name, and that another takes over by renaming it.
//!
//! Invariant: the holder makes a file appear by a rename out of that folder, and deletes one by a rename into it. So the
//! name node itself refuses whatever a holder tries after a takeover, however long it was paused.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::client::HdfsClient;
use crate::storage::Deposed;
use crate::storage::runtime::runtime;

/// An empty file in the holder's folder. Its time of modification is when the lease expires.
const EXPIRY: &str = "expiry";
const STAGING: &str = "staged";
/// The earliest time that can be set.
const GIVEN_UP_MS: i64 = 1;

/// It is renewed in the background, and expires if its holder dies.
pub struct Lease {
    client: Arc<HdfsClient>,
    table: String,
    /// The holder's folder.
    folder: String,
    /// When the last renewal began, by two clocks, as the steady one stands still while a machine sleeps. `None` once
    /// it is given up.
    renewed: Mutex<Option<(Instant, i64)>>,
}

fn now_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

/// A name that no other file has.
pub fn unique_name() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

fn set_expiry(client: &HdfsClient, folder: &str, time_ms: i64) -> io::Result<()> {
    let time = time_ms as u64;
    client.call(&format!("{folder}/{EXPIRY}"), |client, path| async move { client.set_times(&path, time, time).await })
}

/// Gives the lease up when it is dropped. If that fails, the lease expires.
pub struct Holding(pub Arc<Lease>);

impl Drop for Holding {
    fn drop(&mut self) {
        *self.0.renewed.lock() = None;
        _ = set_expiry(&self.0.client, &self.0.folder, GIVEN_UP_MS);
    }
}

impl Lease {
    /// `lock` is the folder above the holder's. `None` while another holder lives.
    pub fn take(client: &Arc<HdfsClient>, table: &str, lock: &str) -> io::Result<Option<Holding>> {
        let (owner, began) = (unique_name(), (Instant::now(), now_ms()));
        let (folder, expiry_ms) = (format!("{lock}/{owner}"), began.1 + client.lease.as_millis() as i64);
        let taken = match client.list(lock)?.first() {
            Some(holder) => take_over(client, &holder.path, &folder, expiry_ms),
            None => create(client, lock, &owner, expiry_ms),
        };
        match taken {
            Ok(true) => {}
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            // Another process was faster.
            _ => return Ok(None),
        }
        let lease =
            Arc::new(Self { client: client.clone(), table: table.to_owned(), folder, renewed: Some(began).into() });
        runtime()?.spawn(keep_renewing(Arc::downgrade(&lease), client.lease / 3));
        let (staging, holding) = (format!("{}/{STAGING}", lease.folder), Holding(lease));
        client.delete(&staging)?;
        client.create_folder(&staging, false)?;
        Ok(Some(holding))
    }

    /// A new path that exists only for as long as the lease is ours.
    pub fn staging_path(&self) -> String {
        format!("{}/{STAGING}/{}", self.folder, unique_name())
    }

    /// Fails with [`Deposed`] if another process has taken over.
    pub fn renew(&self) -> io::Result<()> {
        let renewed = &mut *self.renewed.lock();
        let renewed = renewed.as_mut().ok_or_else(|| io::Error::other("its lease was given up"))?;
        let began = (Instant::now(), now_ms());
        match set_expiry(&self.client, &self.folder, began.1 + self.client.lease.as_millis() as i64) {
            Ok(()) => *renewed = began,
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(self.loss()),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn loss(&self) -> io::Error {
        if self.client.list(super::client::parent(&self.folder)).is_ok_and(|holders| holders.is_empty()) {
            return io::Error::other("the table's folder was deleted or replaced while this process wrote to it");
        }
        let (url, table, seconds) = (&self.client.url, &self.table, self.client.lease.as_secs_f64());
        let why = || {
            format!(
                "another process has taken over {url}{table}, as this one had not renewed its lease for {seconds} s"
            )
        };
        io::Error::other(Deposed(self.client.lost.get_or_init(why).clone()))
    }

    fn is_younger_than(&self, span: Duration) -> bool {
        self.renewed
            .lock()
            .is_some_and(|(steady, wall)| steady.elapsed() < span && now_ms() - wall < span.as_millis() as i64)
    }

    /// Fails unless no other process can have taken over by now. The last quarter is left for clocks that differ.
    pub fn check(&self) -> io::Result<()> {
        if self.is_younger_than(self.client.lease * 3 / 4) { Ok(()) } else { self.renew() }
    }
}

/// Says whether the holder's lease had expired.
fn take_over(client: &HdfsClient, holder: &str, folder: &str, expiry_ms: i64) -> io::Result<bool> {
    let expiry =
        client.call(&format!("{holder}/{EXPIRY}"), |client, path| async move { client.get_file_info(&path).await })?;
    if expiry.modification_time as i64 > now_ms() {
        return Ok(false);
    }
    client.rename(holder, folder)?;
    set_expiry(client, folder, expiry_ms).map(|()| true)
}

/// Makes the lock with its first holder in one step. Says whether no other process was first.
fn create(client: &HdfsClient, lock: &str, owner: &str, expiry_ms: i64) -> io::Result<bool> {
    let (prepared, folder) = (format!("{lock}-{owner}"), format!("{lock}-{owner}/{owner}"));
    client.touch(&format!("{folder}/{EXPIRY}"))?;
    set_expiry(client, &folder, expiry_ms)?;
    let Err(error) = client.rename(&prepared, lock) else { return Ok(true) };
    client.delete(&prepared)?;
    if client.list(lock)?.is_empty() { Err(error) } else { Ok(false) }
}

async fn keep_renewing(held: Weak<Lease>, period: Duration) {
    loop {
        tokio::time::sleep(period).await;
        let Some(lease) = held.upgrade() else { return };
        let client = lease.client.clone();
        let _turn = client.renewals.acquire().await;
        // A failure shows when the lease is next needed.
        _ = tokio::task::spawn_blocking(move || lease.renew()).await;
    }
}

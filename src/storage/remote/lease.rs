//! A table's lock on an object store: a lease, through which every commit passes.
//!
//! A lease alone cannot stop a process that was paused, and Hudi's completed files have names that never collide.
//! So a timeline file is first claimed: written into the lease, by a put on the condition that nobody else has
//! written it since. Whoever takes the lease over, by the same kind of put, publishes the claim that it finds.
//!
//! Invariant: a claimed file is published before anything else is written, and no other is ever published.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use object_store::{PutMode, UpdateVersion};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::client::{BucketClient, Swap};
use crate::storage::runtime::runtime;
use crate::storage::{Deposed, join};

const VERSION: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    owner: String,
    /// Makes each version's content, and so its ETag, another.
    beat: u64,
    /// 0 once it is given up.
    expires_at_ms: i64,
    claim: Option<Claim>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Claim {
    /// Within the table.
    path: String,
    base64: String,
}

struct State {
    /// Its claim is one that may not be published yet.
    record: Record,
    version: Option<UpdateVersion>,
    /// The path in the stored record's claim.
    stored_claim: Option<String>,
    /// When the store last took a write of it.
    written: Option<Instant>,
    is_lost: bool,
    is_given_up: bool,
}

/// A lock on an object store, which is renewed in the background and expires if its holder dies.
pub struct Lease {
    client: Arc<BucketClient>,
    table: String,
    key: String,
    state: Mutex<State>,
    /// When the last renewal began, by two clocks, as the steady one stands still while a machine sleeps.
    renewed: Mutex<(Instant, i64)>,
}

fn now_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

fn parse(content: &[u8]) -> io::Result<Record> {
    match serde_json::from_slice::<Record>(content) {
        Ok(record) if record.version == VERSION => Ok(record),
        // A table that was copied from a local folder has an empty one.
        _ if content.is_empty() => Ok(Record { version: VERSION, ..Record::default() }),
        _ => Err(io::Error::other("it is damaged or of a later version; if no job is running, delete it")),
    }
}

/// Gives the lease up when it is dropped. If that fails, the lease expires.
pub struct Holding(pub Arc<Lease>);

impl Drop for Holding {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.is_given_up = true;
        if !state.is_lost {
            _ = self.0.write(state, Duration::ZERO);
        }
    }
}

impl Lease {
    /// `None` while another holder lives.
    pub fn take(client: &Arc<BucketClient>, table: &str, path: &str) -> io::Result<Option<Holding>> {
        let key = join(table, path);
        let (content, version) = match client.get(&key) {
            Err(error) if error.kind() == ErrorKind::NotFound => (Bytes::new(), None),
            found => found.map(|(content, version)| (content, Some(version)))?,
        };
        let found = parse(&content)?;
        if found.expires_at_ms > now_ms() {
            return Ok(None);
        }
        let owner = uuid::Uuid::new_v4().simple().to_string();
        client.check_conditions(&format!("{key}-probe-{owner}"))?;
        let state = State {
            record: Record { owner, ..found },
            version,
            stored_claim: None,
            written: None,
            is_lost: false,
            is_given_up: false,
        };
        let lease = Arc::new(Self {
            client: client.clone(),
            table: table.to_owned(),
            key,
            state: Mutex::new(state),
            renewed: Mutex::new((Instant::now(), 0)),
        });
        if !lease.write(&mut lease.state.lock(), client.lease)? {
            return Ok(None);
        }
        let renewal = renew(Arc::downgrade(&lease), client.lease / 3);
        let holding = Holding(lease);
        runtime()?.spawn(renewal);
        holding.0.settle()?;
        Ok(Some(holding))
    }

    /// Says whether the lease is ours now.
    fn write(&self, state: &mut State, span: Duration) -> io::Result<bool> {
        loop {
            // Being refused for haste costs more than waiting.
            let pause = state.written.map(|written| self.client.write_interval().saturating_sub(written.elapsed()));
            std::thread::sleep(pause.unwrap_or_default());
            let began = (Instant::now(), now_ms());
            state.record.beat += 1;
            state.record.expires_at_ms = if span.is_zero() { 0 } else { began.1 + span.as_millis() as i64 };
            match self.client.swap(&self.key, serde_json::to_vec(&state.record)?.into(), state.version.clone())? {
                Swap::Done(version) => {
                    state.version = Some(version);
                    state.stored_claim = state.record.claim.as_ref().map(|claim| claim.path.clone());
                    state.written = Some(Instant::now());
                    *self.renewed.lock() = began;
                    return Ok(true);
                }
                // A write of ours that was reported as failed took effect.
                Swap::Refused(Some((found, version)))
                    if parse(&found).is_ok_and(|found| found.owner == state.record.owner) =>
                {
                    state.version = Some(version)
                }
                Swap::Refused(_) => return Ok(false),
            }
        }
    }

    fn extend(&self, state: &mut State) -> io::Result<()> {
        if state.is_given_up {
            return Err(io::Error::other("its lease was given up"));
        }
        if !state.is_lost && self.write(state, self.client.lease)? {
            return Ok(());
        }
        state.is_lost = true;
        let table = join(&self.client.url, &self.table);
        let why = self.client.lost.get_or_init(|| {
            format!(
                "another process has taken over {table}, as this one had not renewed its lease for {} s",
                self.client.lease.as_secs_f64()
            )
        });
        Err(io::Error::other(Deposed(why.clone())))
    }

    /// Fails unless no other process can have taken over by now. The last quarter is left for clocks that differ.
    pub fn check(&self) -> io::Result<()> {
        let is_fresh = || {
            let ((steady, wall), span) = (*self.renewed.lock(), self.client.lease * 3 / 4);
            steady.elapsed() < span && now_ms() - wall < span.as_millis() as i64
        };
        if is_fresh() {
            return Ok(());
        }
        let state = &mut *self.state.lock();
        if is_fresh() { Ok(()) } else { self.extend(state) }
    }

    /// The file will exist, unless this fails because the lease was lost before.
    pub fn publish(&self, path: &str, content: &[u8]) -> io::Result<()> {
        self.settle()?;
        self.state.lock().record.claim = Some(Claim { path: path.to_owned(), base64: BASE64.encode(content) });
        self.settle()
    }

    /// Publishes the claim, if there is one.
    pub fn settle(&self) -> io::Result<()> {
        let claim = {
            let state = &mut *self.state.lock();
            let Some(claim) = state.record.claim.clone() else { return Ok(()) };
            if state.stored_claim.as_ref() != Some(&claim.path) {
                self.extend(state)?;
            }
            claim
        };
        if !claim.path.starts_with(".hoodie/") {
            return Err(io::Error::other("its claim leads outside the timeline"));
        }
        self.check()?;
        self.client.put(
            &join(&self.table, &claim.path),
            BASE64.decode(claim.base64).map_err(io::Error::other)?.into(),
            PutMode::Overwrite,
        )?;
        self.state.lock().record.claim = None;
        self.check()
    }

    /// Before a file is deleted: a takeover must not publish it again.
    pub fn forget(&self, path: &str) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if state.stored_claim.as_deref() == Some(path) { self.extend(state) } else { Ok(()) }
    }
}

async fn renew(held: Weak<Lease>, period: Duration) {
    loop {
        tokio::time::sleep(period / 4).await;
        let Some(lease) = held.upgrade() else { return };
        // Each claim renews it too. A failure shows when the lease is next needed.
        if lease.renewed.lock().0.elapsed() >= period {
            let client = lease.client.clone();
            let _turn = client.renewals.acquire().await;
            _ = tokio::task::spawn_blocking(move || lease.extend(&mut lease.state.lock())).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_lease_opens_with_its_claim_and_a_later_one_is_refused() {
        let released =
            r#"{"version":1,"owner":"a","beat":7,"expires_at_ms":5,"claim":{"path":".hoodie/x","base64":"AQ=="}}"#;
        assert_eq!(serde_json::to_string(&parse(released.as_bytes()).unwrap()).unwrap(), released);
        assert!(parse(released.replace(":1,", ":2,").as_bytes()).is_err());
    }
}

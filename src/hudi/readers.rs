//! Registered streaming readers. The cleaner and the archiver spare what they have yet to read.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::AUX;
use super::keygen::KeyHash;
use super::progress::{read_json, to_json};
use super::table::Table;
use super::time::InstantTime;
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::storage::Storage;

/// How long a job that reads nothing more still holds the cleaner back.
pub const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// How far a named streaming reader has come. It is stored beside the table, and expires.
#[derive(Debug, Serialize, Deserialize)]
pub struct Registration {
    pub name: String,
    /// The reader has every commit that completed up to this time.
    pub cursor: InstantTime,
    expires_at_ms: i64,
    /// It starts again by itself if it is too late, so a purge need not wait for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub can_recover: bool,
}

impl Registration {
    /// One that expires `lifetime` from now. It counts once it is saved.
    pub fn new(name: &str, cursor: InstantTime, clock: &Clock, lifetime: Duration) -> Self {
        let expires_at_ms =
            clock.now().timestamp_millis().saturating_add(lifetime.as_millis().try_into().unwrap_or(i64::MAX));
        Self { name: name.to_owned(), cursor, expires_at_ms, can_recover: false }
    }

    /// The same, for a reader that starts again by itself if it is too late.
    pub fn recovering(self) -> Self {
        Self { can_recover: true, ..self }
    }

    /// Replaces an earlier one of the same name.
    pub fn save(&self, storage: &Storage) -> Result<()> {
        storage.put_unlocked(&path(&self.name), &to_json(self)?)
    }
}

fn path(name: &str) -> String {
    format!("{AUX}/readers/{:032x}.json", u128::from_le_bytes(KeyHash::of(name).to_bytes()))
}

/// The cursor that this reader saved, even if it has expired. `None` if it has no registration.
pub fn cursor_of(storage: &Storage, name: &str) -> Result<Option<InstantTime>> {
    Ok(read_json::<Registration>(storage, &path(name))?.map(|reader| reader.cursor))
}

/// Deletes the reader's registration, if it has one.
pub fn unregister(storage: &Storage, name: &str) -> Result<()> {
    storage.delete(&path(name))
}

/// The registrations in force. Expired ones are deleted on the way.
pub fn registered(storage: &Storage, clock: &Clock) -> Result<Vec<Registration>> {
    let mut live = Vec::new();
    for entry in storage.list(&format!("{AUX}/readers"))?.iter().filter(|entry| entry.name.ends_with(".json")) {
        let path = format!("{AUX}/readers/{}", entry.name);
        match read_json::<Registration>(storage, &path)? {
            Some(reader) if reader.expires_at_ms >= clock.now().timestamp_millis() => live.push(reader),
            Some(reader) => {
                log::warn!("{}: the registration of the reader {} has expired", storage.root(), reader.name);
                storage.delete(&path)?;
            }
            None => {}
        }
    }
    Ok(live)
}

/// The requested time of the oldest snapshot that some reader still builds on.
pub fn oldest_needed(table: &Table, clock: &Clock) -> Result<Option<InstantTime>> {
    let cursor = registered(&table.storage, clock)?.iter().map(|reader| reader.cursor).min();
    Ok(cursor.map(|cursor| {
        let read = table.timeline.writes().take_while(|write| write.completed() <= Some(cursor)).last();
        read.map_or(cursor, |write| write.requested)
    }))
}

//! Registered streaming readers. The cleaner and the archiver spare what they have yet to read.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::AUX;
use super::keygen::KeyHash;
use super::progress::{read_json, to_json};
use super::table::Table;
use super::time::InstantTime;
use crate::error::Result;
use crate::storage::{Clock, Storage};

#[derive(Debug, Serialize, Deserialize)]
pub struct Registration {
    pub name: String,
    /// The reader has every commit that completed up to this time.
    pub cursor: InstantTime,
    expires_at_ms: i64,
}

fn path(name: &str) -> String {
    format!("{AUX}/readers/{:032x}.json", u128::from_le_bytes(KeyHash::of(name).to_bytes()))
}

/// Replaces an earlier registration of the same name.
pub fn register(storage: &Storage, clock: &Clock, name: &str, cursor: InstantTime, lifetime: Duration) -> Result<()> {
    let expires_at_ms =
        clock.now().timestamp_millis().saturating_add(lifetime.as_millis().try_into().unwrap_or(i64::MAX));
    storage.put_unlocked(&path(name), &to_json(&Registration { name: name.to_owned(), cursor, expires_at_ms })?)
}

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

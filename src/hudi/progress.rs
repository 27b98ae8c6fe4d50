//! What lakerace stores in each of its commits: how far each source has been read.
//!
//! A checkpoint that changes no row makes no commit. Its progress goes to a file beside the table, which
//! counts only while the commit it names is our last.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::AUX;
use super::metadata::CommitMetadata;
use super::table::Table;
use super::time::InstantTime;
use crate::error::{Error, Result};
use crate::storage::Storage;

const KEY: &str = "lakerace.progress";
/// Set in a commit if each of its log rows wins against what was stored, and keys are unique in the table.
pub const RESOLVED_KEY: &str = "lakerace.resolved";

/// Only its source knows what it means.
pub type Position = Arc<serde_json::Value>;

/// How much history the cleaner keeps: the longer of the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub commits: usize,
    pub duration: Duration,
}

impl Retention {
    /// `None` if neither is given.
    pub fn of(commits: Option<usize>, duration: Option<Duration>) -> Option<Self> {
        (commits.is_some() || duration.is_some())
            .then(|| Self { commits: commits.unwrap_or(1), duration: duration.unwrap_or_default() })
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self { commits: 30, duration: Duration::from_secs(3600) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// By source name.
    pub positions: BTreeMap<String, Position>,
    /// The pipeline's setting, so that `lakerace clean` keeps what the job would.
    pub retention: Retention,
    /// The last commit that emptied the table. Deletes before it are forgotten.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub truncated_at: Option<InstantTime>,
}

#[derive(Serialize, Deserialize)]
struct IdleProgress {
    after: Option<InstantTime>,
    progress: Progress,
}

impl Progress {
    /// The progress, and the last commit that lakerace made.
    pub fn load(table: &Table) -> Result<(Option<InstantTime>, Self)> {
        let (after, committed) = Self::last_commit(table)?.unzip();
        let idle: Option<IdleProgress> = read_json(&table.storage, &idle_path())?;
        Ok((after, idle.filter(|idle| idle.after == after).map(|idle| idle.progress).or(committed).unwrap_or_default()))
    }

    pub fn last_commit(table: &Table) -> Result<Option<(InstantTime, Self)>> {
        if !table.config.is_ours() {
            return Ok(None);
        }
        table.find_latest(|instant| {
            if !instant.action.is_write() {
                return Ok(None);
            }
            let commit: CommitMetadata = table.read(instant)?;
            let damaged = |why: &dyn std::fmt::Display| {
                Error::damaged(table.storage.full_path(&table.timeline.path(instant)), why)
            };
            if commit.operation_type.is_none() {
                return Err(damaged(&"it is empty"));
            }
            commit
                .extra(KEY)
                .map(|json| Ok((instant.requested, serde_json::from_str(json).map_err(|e| damaged(&e))?)))
                .transpose()
        })
    }

    /// Whether no other engine has written since lakerace created or adopted the table.
    pub fn is_last_writer(table: &Table) -> Result<bool> {
        let last_write = table.timeline.writes().next_back().map(|write| write.requested);
        Ok(table.config.is_ours()
            && !table.config.has_metadata_table()
            && Self::last_commit(table)?.map(|(time, _)| time) >= last_write)
    }

    /// The keys to add to a commit.
    pub fn to_extra(&self, resolved: bool) -> Result<HashMap<String, String>> {
        let progress = (KEY.to_owned(), serde_json::to_string(self).map_err(Error::internal)?);
        Ok(std::iter::once(progress).chain(resolved.then(|| (RESOLVED_KEY.to_owned(), "true".to_owned()))).collect())
    }

    pub fn save_idle(&self, storage: &Storage, after: Option<InstantTime>) -> Result<()> {
        storage.put(&idle_path(), &to_json(&IdleProgress { after, progress: self.clone() })?)
    }

    pub fn forget_idle(storage: &Storage) -> Result<()> {
        storage.delete(&idle_path())
    }
}

fn idle_path() -> String {
    format!("{AUX}/progress.json")
}

pub fn read_json<T: DeserializeOwned>(storage: &Storage, path: &str) -> Result<Option<T>> {
    let parse =
        |bytes: bytes::Bytes| serde_json::from_slice(&bytes).map_err(|e| Error::damaged(storage.full_path(path), e));
    storage.get_if_exists(path)?.map(parse).transpose()
}

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::internal)
}

//! What lakerace stores in each of its commits: how far each source has been read.
//!
//! A checkpoint that changes no row makes no commit. Its progress goes to a file beside the table, which
//! counts only while the commit it names is our last.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::AUX;
use super::clustering::Clustering;
use super::kept_rows::DeleteMode;
use super::position::Position;
use super::table::Table;
use super::time::InstantTime;
use super::timeline::Instant;
use crate::base::error::{Error, Result};
use crate::storage::Storage;

/// Under it, each write of ours stores its [`Progress`].
pub(super) const KEY: &str = "lakerace.progress";
/// Set in a commit if each of its log rows wins against what was stored, and keys are unique in the table.
pub const RESOLVED_KEY: &str = "lakerace.resolved";

/// By the name of each input of a table. That of a table's only input is its source's.
pub type Positions = BTreeMap<String, Position>;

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

/// How far each source has been read into a table, and what else a job must know of it at its next start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// Null for one of several inputs that has rows here, and must be loaded again.
    pub positions: Positions,
    /// The pipeline's setting, so that `lakerace clean` keeps what the job would.
    pub retention: Retention,
    /// The last commit that emptied the table. Deletes before it are forgotten.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub truncated_at: Option<InstantTime>,
    /// `None` until a source has fed the table under a version that records it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
    /// Its files hold values that the pipeline now masks. They are purged once the table has been loaded again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub must_purge: bool,
    /// The pipeline's setting, which `lakerace delete --soft` follows.
    #[serde(default, skip_serializing_if = "DeleteMode::removes")]
    pub deletes: DeleteMode,
    /// By name, the columns that its database has dropped or renamed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub gone_columns: BTreeMap<String, GoneColumn>,
    /// By input, the columns that one of several has dropped, and in which its rows keep their values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub kept_columns: BTreeMap<String, BTreeSet<String>>,
    /// The pipeline's setting, which `lakerace cluster` follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clustering: Option<Clustering>,
    /// The last time at which no new data was left to cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clustered_at: Option<InstantTime>,
    /// Set once a partition has expired under `stages: keep`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expired: Option<Expired>,
    /// The Flink script whose stage it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
}

/// The days that a table has dropped, and whose results its stages keep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expired {
    /// The column of dates, and the column of times that it is the date of, if any.
    pub day: String,
    pub time: Option<String>,
    /// The day after the last of them, counted from 1970.
    pub before: i32,
    /// The commit that has dropped the last.
    pub instant: InstantTime,
}

/// What a stage is told of a column that it can no longer read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GoneColumn {
    /// As a pipeline file spells it.
    pub r#type: String,
    /// The DDL that took it away, if that is known.
    pub statement: Option<String>,
}

/// Where a table's rows come from, and what the pipeline keeps out of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    /// The source table that the folder belongs to. Set if the source names its own tables.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// A checksum of the columns of a database's table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksum: Option<u32>,
    /// The columns that are dropped or masked, each with a checksum of its expression.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub masks: BTreeMap<String, u32>,
    /// The columns of a database's table, if any of them is dropped or masked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub source_columns: Vec<SourceColumn>,
    /// Set if the table mirrors a database's under that one's own key, so that it may be built anew for another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirrored_key: Option<Vec<String>>,
    /// That of each of several inputs, by its name. The table then has nothing else here.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub inputs: BTreeMap<String, Lineage>,
}

impl Lineage {
    /// That of one of several inputs, or with `None` of the only one.
    pub fn of_input(&self, input: Option<&str>) -> Option<&Self> {
        input.map_or(Some(self), |name| self.inputs.get(name))
    }
}

/// A table of a source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub source: String,
    pub schema: Option<String>,
    pub name: String,
}

impl Owner {
    /// `schema.name`, or the name alone if it has no schema.
    pub fn full_name(&self) -> String {
        self.schema.as_ref().map_or_else(|| self.name.clone(), |schema| format!("{schema}.{}", self.name))
    }
}

/// A column of a database, as it is known again after a rename.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    /// What the server knows it by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The name under which `columns` drops or masks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub masked_as: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct IdleProgress {
    after: Option<InstantTime>,
    progress: Progress,
}

impl Progress {
    /// Where an input goes on. `None` if it begins anew.
    pub fn position(&self, input: &str) -> Option<Position> {
        self.positions.get(input).filter(|position| !position.is_null()).cloned()
    }

    /// The progress, and the last commit that lakerace made.
    pub fn load(table: &Table) -> Result<(Option<InstantTime>, Self)> {
        let (after, committed) = Self::last_commit(table)?.unzip();
        let idle: Option<IdleProgress> = read_json(&table.storage, &idle_path())?;
        Ok((after, idle.filter(|idle| idle.after == after).map(|idle| idle.progress).or(committed).unwrap_or_default()))
    }

    /// The requested time and the progress of lakerace's last commit, even if it is archived. `None` if it made none.
    pub fn last_commit(table: &Table) -> Result<Option<(InstantTime, Self)>> {
        if !table.config.is_ours() {
            return Ok(None);
        }
        table.find_latest(|instant| {
            if !instant.action.is_write() {
                return Ok(None);
            }
            Ok(Self::of_commit(table, instant)?.map(|progress| (instant.requested, progress)))
        })
    }

    /// That of a completed write. `None` if another engine has made it.
    pub fn of_commit(table: &Table, write: &Instant) -> Result<Option<Self>> {
        let commit = table.read_without_files(write)?;
        let damaged =
            |why: &dyn std::fmt::Display| Error::damaged(table.storage.full_path(&table.timeline.path(write)), why);
        if commit.operation_type.is_none() {
            return Err(damaged(&"it is empty"));
        }
        commit.extra(KEY).map(|json| serde_json::from_str(json).map_err(|error| damaged(&error))).transpose()
    }

    /// Whether no other engine has written since lakerace created or adopted the table.
    pub fn is_last_writer(table: &Table) -> Result<bool> {
        let last_write = table.timeline.writes().next_back().map(|write| write.requested);
        Ok(table.config.is_ours()
            && !table.config.has_foreign_metadata_table()
            && Self::last_commit(table)?.map(|(time, _)| time) >= last_write)
    }

    /// The keys to add to a commit.
    pub fn to_extra(&self, resolved: bool) -> Result<HashMap<String, String>> {
        let progress = (KEY.to_owned(), serde_json::to_string(self).map_err(Error::internal)?);
        Ok(std::iter::once(progress).chain(resolved.then(|| (RESOLVED_KEY.to_owned(), "true".to_owned()))).collect())
    }

    /// Saves the progress without a commit. It counts while `after` is lakerace's last commit.
    pub fn save_idle(&self, storage: &Storage, after: Option<InstantTime>) -> Result<()> {
        storage.put(&idle_path(), &to_json(&IdleProgress { after, progress: self.clone() })?)
    }

    /// Deletes what [`Self::save_idle`] saved, so that the last commit's progress counts.
    pub fn forget_idle(storage: &Storage) -> Result<()> {
        storage.delete(&idle_path())
    }
}

fn idle_path() -> String {
    format!("{AUX}/progress.json")
}

/// `None` if there is no such file. One that does not parse is reported as damaged.
pub fn read_json<T: DeserializeOwned>(storage: &Storage, path: &str) -> Result<Option<T>> {
    let parse =
        |bytes: bytes::Bytes| serde_json::from_slice(&bytes).map_err(|e| Error::damaged(storage.full_path(path), e));
    storage.get_if_exists(path)?.map(parse).transpose()
}

/// The value as compact JSON.
pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::internal)
}

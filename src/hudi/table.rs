//! A table as one listing of its timeline shows it.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::config::TableConfig;
use super::history::{ArchiveReader, ArchivedTimeline};
use super::metadata::{self, CleanerPlan, CommitMetadata};
use super::schema::{SchemaVersions, TableSchema};
use super::schema_history::{self, LATEST_SCHEMA};
use super::time::InstantTime;
use super::timeline::{Action, Instant, InstantState, Listing, Timeline};
use crate::base::error::{Error, Result};
use crate::storage::Storage;

/// A table's storage, properties and active timeline. It does not see later commits by itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    pub storage: Storage,
    pub config: TableConfig,
    pub timeline: Timeline,
    #[serde(skip)]
    archive: ArchiveReader,
    /// The last answer of [`Self::read_without_files`].
    #[serde(skip)]
    last_read: Arc<Mutex<Option<CommitWithoutFiles>>>,
}

type CommitWithoutFiles = (Instant, Arc<CommitMetadata>);

impl Table {
    /// Reads the properties and lists the timeline. It fails if there is no table.
    pub fn open(storage: &Storage) -> Result<Self> {
        Self::open_if_exists(storage)?.ok_or_else(|| {
            Error::Refused(format!("{} is not a Hudi table: it has no .hoodie/hoodie.properties", storage.root()))
        })
    }

    /// Like [`Self::open`], but `None` if there is no table.
    pub fn open_if_exists(storage: &Storage) -> Result<Option<Self>> {
        TableConfig::load(storage)?.map(|config| Self::with_config(storage, config, Listing::BesideWriter)).transpose()
    }

    /// Like [`Self::open_if_exists`], for whoever has just taken the table's lock.
    pub fn open_locked(storage: &Storage) -> Result<Option<Self>> {
        TableConfig::load(storage)?.map(|config| Self::with_config(storage, config, Listing::UnderLock)).transpose()
    }

    /// Lists the timeline of a table whose properties are known.
    pub fn with_config(storage: &Storage, config: TableConfig, listing: Listing) -> Result<Self> {
        let timeline = Timeline::load(storage, &config.timeline_folder(), config.is_merge_on_read(), listing)?;
        Ok(Self { storage: storage.clone(), config, timeline, archive: Default::default(), last_read: Arc::default() })
    }

    /// The body of an instant's furthest file, also if it has been archived since the listing.
    pub fn read<T: DeserializeOwned + Default>(&self, instant: &Instant) -> Result<T> {
        let path = self.timeline.path(instant);
        let bytes = match self.storage.get(&path) {
            Err(error) if error.is_not_found() => self.archive.body(self, instant)?.ok_or(error)?,
            other => other?,
        };
        metadata::decode(&self.storage.full_path(&path), &bytes)
    }

    /// A commit's operation and extra metadata. Many ask for those of the last write, which is read only once.
    pub fn read_without_files(&self, commit: &Instant) -> Result<Arc<CommitMetadata>> {
        if let Some((_, known)) = self.last_read.lock().as_ref().filter(|(instant, _)| instant == commit) {
            return Ok(known.clone());
        }
        let CommitMetadata { operation_type, extra_metadata, .. } = self.read(commit)?;
        let metadata = Arc::new(CommitMetadata { operation_type, extra_metadata, ..CommitMetadata::default() });
        *self.last_read.lock() = Some((commit.clone(), metadata.clone()));
        Ok(metadata)
    }

    /// The body of an instant's requested file, whatever its state.
    pub fn read_plan<T: DeserializeOwned + Default>(&self, instant: &Instant) -> Result<T> {
        self.read(&instant.in_state(InstantState::Requested))
    }

    /// The first answer that `pick` gives, asking about each completed instant from the newest back,
    /// the archived ones included.
    pub fn find_latest<T>(&self, mut pick: impl FnMut(&Instant) -> Result<Option<T>>) -> Result<Option<T>> {
        let mut first_answer = |instants: Vec<Instant>| {
            instants.iter().rev().filter(|i| i.completed().is_some()).find_map(|i| pick(i).transpose()).transpose()
        };
        match first_answer(self.timeline.instants().cloned().collect())? {
            None => first_answer(ArchivedTimeline::load(self)?.instants_from(InstantTime::MIN)?),
            found => Ok(found),
        }
    }

    /// The latest one.
    pub fn schema(&self) -> Result<TableSchema> {
        self.committed_schema(InstantTime::MAX)
    }

    /// The one that a past snapshot is shown in: the latest, unless that lacks a column which the table had then.
    pub fn schema_as_of(&self, as_of: InstantTime) -> Result<TableSchema> {
        let (latest, earlier) = (self.schema()?, self.committed_schema(as_of)?);
        let is_kept = |name: &String| latest.columns().column_with_name(name).is_some();
        let keeps_ids = |ids: &SchemaVersions| ids.at(as_of).is_none_or(|then| ids.current().keeps_names_of(then));
        let keeps_all = earlier.columns().fields().iter().all(|field| is_kept(field.name()));
        Ok(if keeps_all && latest.versions().is_none_or(keeps_ids) { latest } else { earlier })
    }

    fn committed_schema(&self, as_of: InstantTime) -> Result<TableSchema> {
        // A compaction or a clustering may hold the schema from before a write that it overlapped.
        let committed = self.find_latest(|instant| {
            if !instant.action.is_write() || instant.action == Action::Clustering || instant.requested > as_of {
                return Ok(None);
            }
            let commit = self.read_without_files(instant)?;
            let avro = commit.extra("schema").filter(|avro| avro.starts_with('{'));
            let ids = commit.extra(LATEST_SCHEMA).filter(|ids| !ids.is_empty());
            Ok(avro.map(|avro| (avro.to_owned(), ids.map(str::to_owned))))
        })?;
        let (committed, ids) = committed.unzip();
        match committed.as_deref().or(self.config.create_schema()) {
            Some(avro) => {
                let schema =
                    TableSchema::parse(avro).map_err(|why| self.refusal(format!("has a schema with {why}")))?;
                let Some(ids) = ids.flatten() else { return Ok(schema) };
                Ok(schema.with_versions(schema_history::load(self, &ids)?))
            }
            None if as_of < InstantTime::MAX || self.timeline.commits().next().is_none() => {
                TableSchema::new(&self.config.name, &Default::default())
            }
            None => Err(self.refusal("states its schema neither in a commit nor in its properties")),
        }
    }

    /// Snapshots before this time may have lost files to the cleaner.
    pub fn clean_horizon(&self) -> Result<InstantTime> {
        let horizon = |instant: &Instant| {
            if instant.action != Action::Clean {
                return Ok(None);
            }
            let plan: CleanerPlan = self.read_plan(instant)?;
            // A policy that counts file versions names no horizon, so only its own time is safe.
            let stated = plan.earliest_instant_to_retain.and_then(|earliest| InstantTime::parse(&earliest.timestamp));
            Ok(stated.or(InstantTime::parse(&plan.last_completed_commit_timestamp)).or(Some(instant.requested)))
        };
        let pending = self.timeline.pending().rev().find_map(|instant| horizon(instant).transpose()).transpose()?;
        Ok(pending.max(self.find_latest(horizon)?).unwrap_or(InstantTime::MIN))
    }

    /// Fails if the cleaner may have taken a file of the snapshot at any of these times.
    pub fn check_retained(&self, times: &[InstantTime]) -> Result<()> {
        // Past a compaction, other files than those of the snapshot at `at` would be read.
        let is_same = |at, as_of| {
            at <= as_of && self.timeline.commits().all(|commit| commit.requested <= at || commit.requested > as_of)
        };
        let is_kept = |as_of: InstantTime| {
            self.timeline.commits().all(|commit| commit.requested <= as_of)
                || self.timeline.savepoints().any(|savepoint| is_same(savepoint.requested, as_of))
        };
        let Some(as_of) = times.iter().copied().filter(|as_of| !is_kept(*as_of)).min() else { return Ok(()) };
        match self.clean_horizon()? {
            horizon if as_of < horizon => Err(self.refusal(format!(
                "has been cleaned up to {horizon}, so its state at {as_of} is gone; use a later time, \
                 and a savepoint or a longer `cleaning` to keep more"
            ))),
            _ => Ok(()),
        }
    }

    /// An error that says `<table> <what>`.
    pub fn refusal(&self, what: impl std::fmt::Display) -> Error {
        Error::Refused(format!("{} {what}", self.storage.root()))
    }
}

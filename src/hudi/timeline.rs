//! The active timeline: which actions happened, as told by the names of its files.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::time::InstantTime;
use crate::base::error::Result;
use crate::storage::Storage;

/// What an instant does, by Hudi's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Commit,
    DeltaCommit,
    ReplaceCommit,
    Compaction,
    LogCompaction,
    Clustering,
    Clean,
    Rollback,
    Savepoint,
    Restore,
    Indexing,
}

const ACTIONS: [(Action, &str); 11] = [
    (Action::Commit, "commit"),
    (Action::DeltaCommit, "deltacommit"),
    (Action::ReplaceCommit, "replacecommit"),
    (Action::Compaction, "compaction"),
    (Action::LogCompaction, "logcompaction"),
    (Action::Clustering, "clustering"),
    (Action::Clean, "clean"),
    (Action::Rollback, "rollback"),
    (Action::Savepoint, "savepoint"),
    (Action::Restore, "restore"),
    (Action::Indexing, "indexing"),
];

impl Action {
    /// The inverse of [`Self::name`]. `None` for an unknown action.
    pub fn parse(name: &str) -> Option<Self> {
        ACTIONS.iter().find(|(_, known)| *known == name).map(|(action, _)| *action)
    }

    /// As the names of timeline files spell it.
    pub fn name(self) -> &'static str {
        ACTIONS[self as usize].1
    }

    /// The action that names the completed file.
    pub fn when_completed(self) -> Self {
        match self {
            Self::Compaction => Self::Commit,
            Self::LogCompaction => Self::DeltaCommit,
            Self::Clustering => Self::ReplaceCommit,
            other => other,
        }
    }

    /// Writes data files.
    pub fn is_commit(self) -> bool {
        matches!(self.when_completed(), Self::Commit | Self::DeltaCommit | Self::ReplaceCommit)
    }

    /// May change rows, or which file group they are in.
    pub fn is_write(self) -> bool {
        matches!(self, Self::Commit | Self::DeltaCommit | Self::ReplaceCommit | Self::Clustering)
    }
}

/// How far an instant has come. States sort in the order that they are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum InstantState {
    Requested,
    Inflight,
    /// With the completion time. Version 6 has none, and its requested time stands in.
    Completed(InstantTime),
}

impl InstantState {
    /// Hudi's name for the state, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Requested => "requested",
            Self::Inflight => "inflight",
            Self::Completed(_) => "completed",
        }
    }
}

/// One action on the timeline, in the furthest state that it has reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instant {
    pub requested: InstantTime,
    pub action: Action,
    pub state: InstantState,
    /// The name of the furthest file.
    file: String,
}

impl Instant {
    /// An instant whose file is named as from table version 8 on.
    pub fn new(requested: InstantTime, action: Action, state: InstantState) -> Self {
        let file = match (state, action) {
            (InstantState::Requested, _) => format!("{requested}.{}.requested", action.name()),
            (InstantState::Inflight, Action::Commit) => format!("{requested}.inflight"),
            (InstantState::Inflight, _) => format!("{requested}.{}.inflight", action.name()),
            (InstantState::Completed(at), _) => format!("{requested}_{at}.{}", action.when_completed().name()),
        };
        Self { requested, action, state, file }
    }

    fn parse(file: &str) -> Option<Self> {
        let (times, rest) = file.split_once('.')?;
        let (requested, completed) = times.split_once('_').unwrap_or((times, times));
        let (action, state) = match rest.split_once('.') {
            None if rest == "inflight" => ("commit", InstantState::Inflight),
            None => (rest, InstantState::Completed(InstantTime::parse(completed)?)),
            Some((action, "requested")) => (action, InstantState::Requested),
            Some((action, "inflight")) => (action, InstantState::Inflight),
            Some(_) => return None,
        };
        Some(Self {
            requested: InstantTime::parse(requested)?,
            action: Action::parse(action)?,
            state,
            file: file.into(),
        })
    }

    /// The completion time. `None` while it is pending.
    pub fn completed(&self) -> Option<InstantTime> {
        match self.state {
            InstantState::Completed(at) => Some(at),
            _ => None,
        }
    }

    /// The same instant in another state, with that state's file name.
    pub fn in_state(&self, state: InstantState) -> Self {
        Self::new(self.requested, self.action, state)
    }

    /// A savepoint shares its time with the commit it saves.
    fn key(&self) -> (InstantTime, bool) {
        (self.requested, self.action == Action::Savepoint)
    }
}

/// The active instants, in the order of their requested times.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timeline {
    folder: String,
    instants: BTreeMap<(InstantTime, bool), Instant>,
}

/// Whether a timeline can change while it is listed.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    /// It is listed until two listings agree.
    BesideWriter,
    UnderLock,
}

impl Timeline {
    /// Lists `folder`. With `merge_on_read`, a lone `commit` file is a compaction's.
    pub fn load(storage: &Storage, folder: &str, merge_on_read: bool, listing: Listing) -> Result<Self> {
        // A listing is no snapshot: one that overlaps a change can miss a file older than one it
        // shows. Once a second listing agrees up to the first one's newest file, that part is sure.
        let list = || -> Result<Vec<Instant>> {
            Ok(storage.list(folder)?.into_iter().filter_map(|entry| Instant::parse(&entry.name)).collect())
        };
        let names = |files: &[Instant]| files.iter().map(|file| file.file.clone()).collect::<BTreeSet<_>>();
        let time_of = |file: &Instant| file.completed().unwrap_or(file.requested);
        let mut files = list()?;
        let mut is_sure = listing == Listing::UnderLock;
        while !is_sure {
            let again = list()?;
            let newest = files.iter().map(time_of).max();
            let overlap: Vec<_> = again.iter().filter(|file| Some(time_of(file)) <= newest).cloned().collect();
            is_sure = names(&overlap) == names(&files);
            if !is_sure {
                files = again;
            }
        }

        let mut timeline = Self { folder: folder.to_owned(), instants: BTreeMap::new() };
        files.sort_by_key(|file| file.state);
        for mut file in files {
            if let Some(earlier) = timeline.instants.get(&file.key()) {
                file.action = earlier.action;
            } else if merge_on_read && file.action == Action::Commit && file.completed().is_some() {
                file.action = Action::Compaction;
            }
            timeline.insert(file);
        }
        Ok(timeline)
    }

    /// The path of the instant's furthest file, relative to the table.
    pub fn path(&self, instant: &Instant) -> String {
        format!("{}/{}", self.folder, instant.file)
    }

    /// Oldest first.
    pub fn instants(&self) -> impl DoubleEndedIterator<Item = &Instant> {
        self.instants.values()
    }

    /// The instant that was requested at this time, but never a savepoint.
    pub fn get(&self, requested: InstantTime) -> Option<&Instant> {
        self.instants.get(&(requested, false))
    }

    /// Adds the instant, or replaces it in another state. No file is written.
    pub fn insert(&mut self, instant: Instant) {
        self.instants.insert(instant.key(), instant);
    }

    /// Forgets the instant, in whatever state. No file is deleted.
    pub fn remove(&mut self, instant: &Instant) {
        self.instants.remove(&instant.key());
    }

    /// Instants that are requested or inflight, oldest first.
    pub fn pending(&self) -> impl DoubleEndedIterator<Item = &Instant> {
        self.instants().filter(|instant| instant.completed().is_none())
    }

    /// Completed instants that wrote data files, compactions included.
    pub fn commits(&self) -> impl DoubleEndedIterator<Item = &Instant> {
        self.instants().filter(|instant| instant.action.is_commit() && instant.completed().is_some())
    }

    /// Completed instants that may have changed rows.
    pub fn writes(&self) -> impl DoubleEndedIterator<Item = &Instant> {
        self.commits().filter(|instant| instant.action.is_write())
    }

    /// Whether nothing has begun since a write was rolled back.
    pub fn ends_with_rollback(&self) -> bool {
        self.instants().next_back().is_some_and(|last| last.action == Action::Rollback)
    }

    /// Oldest first, pending ones included.
    pub fn savepoints(&self) -> impl Iterator<Item = &Instant> {
        self.instants().filter(|instant| instant.action == Action::Savepoint)
    }

    /// Whether no write lies between two times that the active timeline covers.
    pub fn same_rows_at(&self, one: InstantTime, other: InstantTime) -> bool {
        let (early, late) = (one.min(other), one.max(other));
        !self.is_archived(early) && self.writes().all(|write| write.requested <= early || write.requested > late)
    }

    /// Whether the time lies before every active commit. Hudi takes such files for committed.
    pub fn is_archived(&self, time: InstantTime) -> bool {
        self.instants().find(|instant| instant.action.is_commit()).is_some_and(|first| time < first.requested)
    }

    /// Whether the instant of this time has completed, or lies before every active commit.
    pub fn is_committed(&self, time: InstantTime) -> bool {
        self.get(time).map_or_else(|| self.is_archived(time), |instant| instant.completed().is_some())
    }

    /// The greatest requested or completion time.
    pub fn newest_time(&self) -> InstantTime {
        let times =
            self.instants().map(|instant| instant.completed().unwrap_or(instant.requested).max(instant.requested));
        times.max().unwrap_or(InstantTime::MIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_name_reads_back_as_its_instant() {
        let time = InstantTime::parse("20260101000000000").unwrap();
        for (action, name) in ACTIONS {
            assert_eq!(action.name(), name);
            for state in [InstantState::Requested, InstantState::Inflight, InstantState::Completed(time.next())] {
                let parsed = Instant::parse(&Instant::new(time, action, state).file).unwrap();
                let named = if parsed.completed().is_some() { action.when_completed() } else { action };
                assert_eq!((parsed.requested, parsed.action, parsed.state), (time, named, state));
            }
        }
        assert_eq!(Instant::parse(".20260101000000000.commit.crc"), None);
    }
}

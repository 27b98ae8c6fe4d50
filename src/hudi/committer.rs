//! The one holder of a table's lock: it issues instant times and moves instants through their states.
//!
//! Invariant: what it knows of the timeline and the files is what storage holds. A failed call may have
//! taken effect, so after any error [`Committer::reload`] must come first.

use std::collections::HashMap;
use std::sync::Arc;

use super::config::TableConfig;
use super::data_writer::{DataWriter, MARKERS};
use super::file_list::check_files_exist;
use super::metadata::{CommitMetadata, WriteStat, encode};
use super::schema::TableSchema;
use super::table::Table;
use super::time::InstantTime;
use super::timeline::{Action, Instant, InstantState};
use super::view::FileView;
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::storage::{Lock, Storage, WRITER_LOCK};

pub struct Committer {
    pub table: Arc<Table>,
    pub view: Arc<FileView>,
    pub clock: Clock,
    _lock: Lock,
}

/// `None` if another process is writing to the table.
pub fn try_lock(storage: &Storage) -> Result<Option<Lock>> {
    storage.try_lock(WRITER_LOCK)
}

pub fn create_table(storage: &Storage, config: &TableConfig) -> Result<()> {
    let bootstrap = [".partitions", ".fileids"].map(|name| format!(".hoodie/.aux/.bootstrap/{name}"));
    for folder in [MARKERS, ".hoodie/.schema", &bootstrap[0], &bootstrap[1], &config.history_folder()] {
        storage.create_folder(folder)?;
    }
    config.save(storage)
}

impl Committer {
    pub fn open(storage: &Storage, lock: Lock, clock: Clock) -> Result<Self> {
        let table = Table::open(storage)?;
        Ok(Self { view: Arc::new(FileView::load(&table)?), table: Arc::new(table), clock, _lock: lock })
    }

    pub fn reload(&mut self) -> Result<()> {
        self.storage().settle()?;
        let table = Table::open(&self.table.storage)?;
        let view = FileView::load(&table)?;
        check_files_exist(&table, &view, InstantTime::MAX, &|_| true)?;
        self.view = Arc::new(view);
        self.table = Arc::new(table);
        Ok(())
    }

    pub fn storage(&self) -> &Storage {
        &self.table.storage
    }

    pub fn now(&self) -> InstantTime {
        self.table.config.zone.instant(self.clock.now())
    }

    /// Later than every time on the timeline, even if the clock has stepped back.
    fn next_time(&self) -> InstantTime {
        self.now().max(self.table.timeline.newest_time().next())
    }

    pub(super) fn put(&mut self, instant: Instant, body: &[u8]) -> Result<Instant> {
        let (storage, path) = (self.storage(), self.table.timeline.path(&instant));
        // Marking an instant as started decides nothing.
        match if instant.state == InstantState::Inflight {
            storage.put(&path, body)
        } else {
            storage.publish(&path, body)
        } {
            Err(Error::Deposed(why)) => return self.take_back(&instant).and(Err(Error::Deposed(why))),
            written => written?,
        }
        Arc::make_mut(&mut self.table).timeline.insert(instant.clone());
        Ok(instant)
    }

    pub fn request(&mut self, action: Action, plan: &[u8]) -> Result<Instant> {
        self.put(Instant::new(self.next_time(), action, InstantState::Requested), plan)
    }

    pub fn start(&mut self, instant: &Instant) -> Result<Instant> {
        match instant.state {
            InstantState::Requested => self.put(instant.in_state(InstantState::Inflight), &[]),
            _ => Ok(instant.clone()),
        }
    }

    pub fn complete(&mut self, instant: &Instant, body: &[u8]) -> Result<InstantTime> {
        let completed = self.next_time();
        self.put(instant.in_state(InstantState::Completed(completed)), body)?;
        Ok(completed)
    }

    /// Deletes a pending instant's files, the requested one last.
    pub(super) fn remove_pending(&mut self, instant: &Instant) -> Result<()> {
        for state in [InstantState::Inflight, InstantState::Requested] {
            self.storage().delete(&self.table.timeline.path(&instant.in_state(state)))?;
        }
        self.forget(std::slice::from_ref(instant));
        Ok(())
    }

    /// Takes note that the files of these instants are gone.
    pub fn forget(&mut self, instants: &[Instant]) {
        let timeline = &mut Arc::make_mut(&mut self.table).timeline;
        instants.iter().for_each(|instant| timeline.remove(instant));
    }

    /// Opens a write instant. One write is open at a time, so any that is still pending has failed.
    pub fn begin_write(&mut self, schema: &TableSchema) -> Result<DataWriter> {
        self.roll_back_failed_writes()?;
        let action = if self.table.config.is_merge_on_read() { Action::DeltaCommit } else { Action::Commit };
        let requested = self.request(action, &[])?;
        self.begin(&requested, schema)
    }

    /// Lets a requested instant write data files.
    pub fn begin(&mut self, instant: &Instant, schema: &TableSchema) -> Result<DataWriter> {
        self.start(instant)?;
        Ok(DataWriter::new(instant.requested, self.table.clone(), self.view.clone(), schema.clone()))
    }

    /// Makes the files of `stats` part of the table.
    pub fn commit(
        &mut self,
        writer: DataWriter,
        operation: &str,
        stats: Vec<WriteStat>,
        mut extra: HashMap<String, String>,
    ) -> Result<()> {
        let stored = TableConfig::load(self.storage())?;
        let instant =
            self.table.timeline.get(writer.instant).filter(|instant| instant.state == InstantState::Inflight).cloned();
        let unchanged = stored.is_some_and(|now| now.version == self.table.config.version && !now.has_metadata_table());
        let Some(instant) = instant.filter(|_| unchanged) else {
            return Err(self.table.refusal("was changed by another writer meanwhile; stop that writer and run again"));
        };
        extra.insert("schema".into(), writer.schema.avro().into());
        // While the writer shares the view, changing the view would copy it.
        drop(writer);
        self.admit_partitions(stats.iter().map(WriteStat::partition))?;
        let commit = CommitMetadata::new(operation, stats, extra);
        let completed = self.complete(&instant, &encode(&commit)?)?;
        Arc::make_mut(&mut self.view).add_commit(completed, &commit);
        self.delete_markers(instant.requested)
    }

    /// On an object store none are written. Our rollback lists the table, and the properties ask Hudi's to.
    pub(super) fn delete_markers(&self, instant: InstantTime) -> Result<()> {
        if self.storage().is_remote() { Ok(()) } else { self.storage().delete_folder(&format!("{MARKERS}/{instant}")) }
    }
}

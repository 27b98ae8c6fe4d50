//! The one holder of a table's lock: it issues instant times and moves instants through their states.
//!
//! Invariant: what it knows of the timeline and the files is what storage holds. A failed call may have
//! taken effect, so a caller that goes on after errors works through [`TableWriter::attempt`].

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Precommit;
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::hudi::config::TableConfig;
use crate::hudi::data_writer::{DataWriter, MARKERS};
use crate::hudi::file_list::check_files_exist;
use crate::hudi::keygen::KeyHash;
use crate::hudi::metadata::{
    CleanMetadata, CommitMetadata, RestoreMetadata, RollbackMetadata, SavepointMetadata, WriteStat, encode,
};
use crate::hudi::progress::Progress;
use crate::hudi::schema::TableSchema;
use crate::hudi::schema_history::{self, LATEST_SCHEMA, SavedHistory};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant, InstantState};
use crate::hudi::view::FileView;
use crate::storage::{Lock, Storage, WRITER_LOCK};

/// A table whose lock this process holds.
pub struct TableWriter {
    pub(super) table: Arc<Table>,
    pub(super) view: Arc<FileView>,
    pub(super) clock: Clock,
    /// What new files are written in.
    schema: TableSchema,
    saved_history: Option<SavedHistory>,
    /// What the next write stores.
    progress: Progress,
    /// The last write that lakerace made.
    last_write: Option<InstantTime>,
    /// A call failed, and may have taken effect.
    is_stale: bool,
    /// What a write in parts is recorded under, and that write while it is open.
    pub(super) definition: Option<KeyHash>,
    pub(super) precommit: Option<Precommit>,
    /// It has gone on with a write of an earlier writer, whose files may still land.
    pub(super) has_resumed: bool,
    /// Raised once a command has deleted rows or purged the table, which no state in memory knows of.
    pub was_edited: Flag,
    _lock: Lock,
}

/// An instant that is inflight. If it is dropped, a write is rolled back later, and a service is taken up again.
pub struct Transaction {
    pub(super) instant: Instant,
}

impl Transaction {
    /// The time at which its instant was requested, which names its files.
    pub fn time(&self) -> InstantTime {
        self.instant.requested
    }
}

/// What a transaction has done.
pub enum Changes {
    /// It is stored with the writer's progress. If it `is_resolved`, each of its log rows wins.
    Write {
        operation: &'static str,
        files: Vec<WriteStat>,
        is_resolved: bool,
    },
    Compaction(Vec<WriteStat>),
    Clean(CleanMetadata),
    Rollback(RollbackMetadata),
    Savepoint(SavepointMetadata),
    Restore(RestoreMetadata),
}

/// `None` if another process is writing to the table.
pub fn try_lock(storage: &Storage) -> Result<Option<Lock>> {
    storage.try_lock(WRITER_LOCK)
}

/// Makes an empty table. The caller holds its lock.
pub fn create_table(storage: &Storage, config: &TableConfig) -> Result<()> {
    create_folders(storage, config)?;
    config.save(storage)
}

/// Those that Hudi expects in any table.
pub(super) fn create_folders(storage: &Storage, config: &TableConfig) -> Result<()> {
    let bootstrap = [".partitions", ".fileids"].map(|name| format!(".hoodie/.aux/.bootstrap/{name}"));
    for folder in [MARKERS, schema_history::FOLDER, &bootstrap[0], &bootstrap[1], &config.history_folder()] {
        storage.create_folder(folder)?;
    }
    Ok(())
}

impl TableWriter {
    /// Takes the table as it is. It can write no rows before [`Self::recover`].
    pub fn open(storage: &Storage, lock: Lock, clock: Clock) -> Result<Self> {
        let table = Table::open(storage)?;
        Ok(Self {
            view: Arc::new(FileView::load(&table)?),
            schema: TableSchema::new(&table.config.name, &Default::default())?,
            table: Arc::new(table),
            clock,
            saved_history: None,
            progress: Progress::default(),
            last_write: None,
            is_stale: false,
            definition: None,
            precommit: None,
            has_resumed: false,
            was_edited: Flag::default(),
            _lock: lock,
        })
    }

    /// Undoes what a crash left half done, and reads the schema and the progress. Fails if a file is gone.
    pub fn recover(&mut self) -> Result<()> {
        self.recover_timeline()?;
        check_files_exist(&self.table, &self.view, InstantTime::MAX, &|_| true)?;
        (self.last_write, self.progress) = Progress::load(&self.table)?;
        self.schema = self.table.schema()?;
        Ok(())
    }

    /// Lists the timeline and the files again.
    pub fn reload(&mut self) -> Result<()> {
        self.storage().settle()?;
        let table = Table::open(&self.table.storage)?;
        let view = FileView::load(&table)?;
        check_files_exist(&table, &view, InstantTime::MAX, &|_| true)?;
        self.view = Arc::new(view);
        self.table = Arc::new(table);
        Ok(())
    }

    /// Does `work` on a state that is known to match storage, also if the last attempt failed.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.is_stale {
            self.reload()?;
            self.last_write = Progress::last_commit(&self.table)?.map(|(time, _)| time);
        }
        self.is_stale = true;
        let result = work(self);
        self.is_stale = result.is_err();
        result
    }

    /// The table with its timeline, as of this writer's last change.
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// The table's file groups, as of this writer's last change.
    pub fn view(&self) -> &Arc<FileView> {
        &self.view
    }

    /// The table's folder.
    pub fn storage(&self) -> &Storage {
        &self.table.storage
    }

    /// The clock that instant times come from.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// What new files are written in. It has no columns before [`Self::recover`] or [`Self::set_schema`].
    pub fn schema(&self) -> &TableSchema {
        &self.schema
    }

    /// Columns that are to follow the writer's own, with the ids that those have, if any. `renamed` has earlier names
    /// by the new ones.
    pub fn next_schema(&self, columns: TableSchema, renamed: &BTreeMap<String, String>) -> Result<TableSchema> {
        if self.schema.versions().is_none() {
            return Ok(columns);
        }
        let time = self.precommit.as_ref().map_or_else(|| self.next_time(), |precommit| precommit.instant);
        columns.with_ids(&self.schema, renamed, time).map_err(|why| self.table.refusal(format!("cannot have {why}")))
    }

    /// No transaction may be open. The next write commits it.
    pub fn set_schema(&mut self, schema: TableSchema) {
        self.schema = schema;
    }

    /// What the next write stores, which may be ahead of what is committed.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// The next write stores it, or else [`Self::save_progress`].
    pub fn progress_mut(&mut self) -> &mut Progress {
        &mut self.progress
    }

    /// Stores the progress when there is nothing to commit.
    pub fn save_progress(&mut self) -> Result<()> {
        self.progress.save_idle(self.storage(), self.last_write)
    }

    /// The clock's time in the timeline's zone. It may be earlier than the newest instant.
    pub fn now(&self) -> InstantTime {
        self.table.config.zone.instant(self.clock.now())
    }

    /// Later than every time on the timeline, even if the clock has stepped back.
    fn next_time(&self) -> InstantTime {
        let newest = self.table.timeline.newest_time();
        self.now().max(self.table.config.rebuilt_after().map_or(newest, |time| time.max(newest)).next())
    }

    /// Writes the instant's file for its state, and adds it to the timeline in memory.
    pub(super) fn put(&mut self, instant: Instant, body: &[u8]) -> Result<Instant> {
        let path = self.table.timeline.path(&instant);
        let written = match instant.state {
            // Marking an instant as started decides nothing.
            InstantState::Inflight => self.storage().put(&path, body),
            _ => self.storage().publish(&path, body),
        };
        if let Err(Error::Deposed(_)) = written {
            self.take_back(&instant)?;
        }
        written?;
        Arc::make_mut(&mut self.table).timeline.insert(instant.clone());
        Ok(instant)
    }

    /// Puts a plan on the timeline, where it is pending until it is started and committed.
    pub fn request(&mut self, action: Action, plan: &[u8]) -> Result<Instant> {
        self.give_up_parts()?;
        self.put(Instant::new(self.next_time(), action, InstantState::Requested), plan)
    }

    /// Begins a pending instant, or takes it up again.
    pub fn start(&mut self, pending: &Instant) -> Result<Transaction> {
        let instant = match pending.state {
            InstantState::Requested => self.put(pending.in_state(InstantState::Inflight), &[])?,
            _ => pending.clone(),
        };
        Ok(Transaction { instant })
    }

    /// One write is open at a time, so any that is still pending has failed.
    pub fn begin_write(&mut self) -> Result<Transaction> {
        self.give_up_parts()?;
        self.roll_back_failed_writes()?;
        let action = if self.table.config.is_merge_on_read() { Action::DeltaCommit } else { Action::Commit };
        let requested = self.request(action, &[])?;
        self.start(&requested)
    }

    /// Writes the transaction's data files. While it lives, a commit must copy the file view to change it.
    pub fn data_writer(&self, transaction: &Transaction) -> DataWriter {
        let writer = DataWriter::new(transaction.time(), self.table.clone(), self.view.clone(), self.schema.clone());
        match &self.precommit {
            Some(precommit) => writer.in_part(precommit.next_part, precommit.view.clone()),
            None => writer,
        }
    }

    /// Completes the instant, which makes its changes part of the table.
    pub fn commit(&mut self, transaction: Transaction, changes: Changes) -> Result<()> {
        let body = match changes {
            Changes::Write { operation, files, is_resolved } => {
                let time = transaction.time();
                self.commit_files(transaction, operation, files, self.progress.to_extra(is_resolved)?)?;
                self.last_write = Some(time);
                return Ok(());
            }
            Changes::Compaction(files) => return self.commit_files(transaction, "COMPACT", files, HashMap::new()),
            Changes::Clean(done) => {
                let view = Arc::make_mut(&mut self.view);
                for (partition, cleaned) in &done.partition_metadata {
                    for name in &cleaned.success_delete_files {
                        view.remove_file(partition, name);
                    }
                }
                encode(&done)?
            }
            Changes::Rollback(done) => encode(&done)?,
            Changes::Savepoint(saved) => encode(&saved)?,
            Changes::Restore(done) => encode(&done)?,
        };
        self.complete(&transaction, &body).map(drop)
    }

    fn commit_files(
        &mut self,
        transaction: Transaction,
        operation: &str,
        files: Vec<WriteStat>,
        mut extra: HashMap<String, String>,
    ) -> Result<()> {
        let stored = TableConfig::load(self.storage())?;
        let is_unchanged =
            stored.is_some_and(|now| now.version == self.table.config.version && !now.has_metadata_table());
        let listed = self.table.timeline.get(transaction.time());
        if !is_unchanged || listed.is_none_or(|instant| instant.state != InstantState::Inflight) {
            return Err(self.table.refusal("was changed by another writer meanwhile; stop that writer and run again"));
        }
        extra.insert("schema".into(), self.schema.avro().into());
        if let Some(versions) = self.schema.versions() {
            extra.insert(LATEST_SCHEMA.into(), schema_history::latest_schema(versions)?);
            let times = (transaction.time(), self.next_time());
            self.saved_history = Some(schema_history::renew(&self.table, versions, self.saved_history, times)?);
        }
        self.admit_partitions(files.iter().map(WriteStat::partition))?;
        let commit = CommitMetadata::new(operation, files, extra);
        let completed = self.complete(&transaction, &encode(&commit)?)?;
        Arc::make_mut(&mut self.view).add_commit(completed, &commit);
        self.delete_markers(transaction.time())
    }

    fn complete(&mut self, transaction: &Transaction, body: &[u8]) -> Result<InstantTime> {
        let completed = self.next_time();
        self.put(transaction.instant.in_state(InstantState::Completed(completed)), body)?;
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
        for instant in instants {
            timeline.remove(instant);
        }
    }

    /// On an object store none are written. Our rollback lists the table, and the properties ask Hudi's to.
    pub(super) fn delete_markers(&self, instant: InstantTime) -> Result<()> {
        if self.storage().is_remote() { Ok(()) } else { self.storage().delete_folder(&format!("{MARKERS}/{instant}")) }
    }
}

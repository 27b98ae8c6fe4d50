//! A table that a job holds, and the steps that its coordinator takes on it. They block, so they run as tasks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::WriteContext;
use super::index_snapshots::{IndexPart, IndexSnapshots};
use super::messages::{CoordinatorEvent, Sweep, TableId};
use super::truncate::Written;
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::Checkpoint;
use crate::hudi::changes::latest_cursor;
use crate::hudi::data_writer::{Counts, DataWriter};
use crate::hudi::keygen::KeyHash;
use crate::hudi::metadata::WriteStat;
use crate::hudi::position::Position;
use crate::hudi::progress::Positions;
use crate::hudi::table::Table;
use crate::publish::iceberg::ViewPolicy;
use crate::service::mailbox::{self, Asker};
use crate::service::{Command, CommandStep, DeleteRows, Policy, ServiceKind, ServiceTask, Services, TaskOutput};
use crate::status::{SharedSummary, SliceCounts};
use crate::table::{Changes, TableWriter, Transaction, WritePart};

/// Dropping it gives the lock up, which may wait for storage.
pub struct OpenTable {
    pub id: TableId,
    pub context: Arc<WriteContext>,
    pub summary: SharedSummary,
    pub clock: Clock,
    /// Set if it has an Iceberg view.
    pub view_policy: Option<ViewPolicy>,
    /// The names under which its inputs' positions are stored.
    inputs: Vec<String>,
    /// As [`WritePart::found_keys`].
    pub(super) found_keys: Arc<Mutex<Vec<KeyHash>>>,
    /// As [`TableWriter::was_edited`], since it was opened.
    pub was_edited: Flag,
    delete: DeleteRows,
    state: Mutex<State>,
}

struct State {
    /// Before the writer, so that its asker is told before the lock goes.
    command: Option<(Command, Asker)>,
    writer: TableWriter,
    services: Services,
    /// The write that is open.
    transaction: Option<Transaction>,
    /// When the assigners last swept their indexes, since the table was opened.
    swept_at: Duration,
    snapshots: IndexSnapshots,
    /// It has dropped the partitions that had expired when it was opened, and takes no rows for them.
    has_dropped_expired: bool,
}

impl State {
    /// Whether a clustering waits to be committed that no command has asked for.
    fn has_own_clustering(&self) -> bool {
        self.services.has_sorted_files() && self.command.as_ref().is_none_or(|(command, _)| !command.has_begun())
    }
}

/// The bucket assigners learn of replaced file groups only when the table is opened again.
fn check_groups_are_known(writer: &TableWriter) -> Result<()> {
    if writer.has_replaced_groups { Err(Error::Changed("file groups of it have been replaced".into())) } else { Ok(()) }
}

/// What a step has to tell. A failure of a service is no failure of the step.
#[derive(Default)]
pub struct StepOutcome {
    pub opened: Option<DataWriter>,
    pub events: Vec<CoordinatorEvent>,
    pub tasks: Vec<ServiceTask>,
    pub service_error: Option<Error>,
    /// Set if its rows have changed.
    pub snapshot: Option<Arc<Table>>,
    /// Whether a command is under way, if the step has looked.
    pub has_command: Option<bool>,
    /// That command waits until the table has detached.
    pub must_detach: bool,
    /// A snapshot of its index is due.
    pub wants_snapshot: bool,
}

/// The end of a checkpoint, for one table.
pub struct Barrier {
    /// Any other input keeps the one that it has.
    pub positions: Positions,
    /// It ends one part of a load.
    pub is_part: bool,
    pub at: Instant,
}

/// What to do between two writes.
#[derive(Clone, Copy)]
pub struct Upkeep {
    pub plans_services: bool,
    /// Its source has ended, so nothing waits for an interval.
    pub is_last: bool,
    pub takes_requests: bool,
    /// No other table waits for this one.
    pub is_alone: bool,
    /// The checkpoints before this one are committed.
    pub committed: Checkpoint,
}

impl OpenTable {
    /// Its positions are stored under the names `inputs`. The summary shows the table from now on.
    pub fn new(
        id: TableId,
        (context, mut writer, snapshots): (WriteContext, TableWriter, IndexSnapshots),
        inputs: Vec<String>,
        summary: SharedSummary,
        view_policy: Option<ViewPolicy>,
        delete: DeleteRows,
    ) -> Self {
        summary.lock().show(&writer);
        let (clock, was_edited) = (writer.clock().clone(), Flag::default());
        writer.was_edited = was_edited.clone();
        writer.has_replaced_groups = false;
        let state = State {
            command: None,
            writer,
            services: Services::default(),
            transaction: None,
            swept_at: Duration::ZERO,
            snapshots,
            has_dropped_expired: false,
        };
        Self {
            id,
            context: Arc::new(context),
            summary,
            clock,
            view_policy,
            inputs,
            found_keys: Arc::default(),
            was_edited,
            delete,
            state: Mutex::new(state),
        }
    }

    /// The table as it is now. It must not be attached.
    pub fn snapshot(&self) -> Arc<Table> {
        self.state.lock().writer.table().clone()
    }

    fn step<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let state = &mut *self.state.lock();
        let outcome = work(state);
        self.summary.lock().show(&state.writer);
        outcome
    }

    fn files(&self) -> SliceCounts {
        self.summary.lock().files.clone()
    }

    /// Begins the checkpoint's instant, and gives the writer of its files.
    pub(super) fn begin_write(&self) -> Result<StepOutcome> {
        self.step(|state| {
            check_groups_are_known(&state.writer)?;
            // The index is not told of a command, and must not outlive this job so.
            if self.was_edited.is_raised() && state.snapshots.is_kept(&self.files()) {
                return Err(Error::Changed("a command has changed its rows".into()));
            }
            let transaction = state.writer.attempt(TableWriter::begin_or_resume_write)?;
            let opened = Some(state.writer.data_writer(&transaction));
            state.transaction = Some(transaction);
            Ok(StepOutcome { opened, ..StepOutcome::default() })
        })
    }

    /// Makes a part of a load durable, which no reader sees yet.
    pub(super) fn precommit(&self, written: Written, barrier: Barrier) -> Result<StepOutcome> {
        self.step(|State { writer, transaction, .. }| {
            let transaction =
                transaction.take().map_or_else(|| writer.attempt(TableWriter::begin_or_resume_write), Ok)?;
            let truncates = written.truncates();
            let files = written.into_files(&writer.data_writer(&transaction))?;
            let events = self.row_size(files.iter()).into_iter().collect();
            let found_keys = std::mem::take(&mut *self.found_keys.lock());
            let part = WritePart { files, truncates, positions: barrier.positions, found_keys };
            writer.attempt(|writer| writer.precommit_part(transaction, part))?;
            Ok(StepOutcome { events, ..StepOutcome::default() })
        })
    }

    /// If no write is open, the checkpoint changed no row, and only its position is stored.
    pub(super) fn commit(&self, checkpoint: Checkpoint, written: Written, barrier: Barrier) -> Result<StepOutcome> {
        self.step(|State { writer, transaction, snapshots, .. }| {
            check_groups_are_known(writer)?;
            let spec = &self.context.spec;
            let truncates = written.truncates() || writer.precommit().is_some_and(|precommit| precommit.truncates);
            let transaction = match transaction.take() {
                None if truncates || writer.precommit().is_some() => {
                    Some(writer.attempt(TableWriter::begin_or_resume_write)?)
                }
                open => open,
            };
            let mut has_moved = false;
            for (input, position) in barrier.positions {
                let before = writer.progress_mut().positions.insert(input, position.clone());
                has_moved |= before != Some(position);
            }
            let Some(transaction) = transaction else {
                if has_moved {
                    writer.attempt(TableWriter::save_progress)?;
                }
                return Ok(StepOutcome::default());
            };
            let files = written.into_files(&writer.data_writer(&transaction))?;
            let files = writer.attempt(|writer| writer.end_parts(files))?;
            let events = self.row_size(files.iter()).into_iter().collect();
            let (instant, counts) = (transaction.time(), Counts::of(&files));
            if truncates {
                writer.progress_mut().truncated_at = Some(instant);
            }
            let is_resolved = spec.layout.buckets.is_none() && !truncates;
            let cost = snapshots.cost_of(&files, truncates);
            let operation = spec.operation.hudi_name();
            let changes = if spec.overwrites() {
                let partitions: HashSet<_> = files.iter().map(WriteStat::partition).collect();
                let replaced = writer.view().live_groups_in(|path| partitions.contains(path));
                Changes::Replace { operation, files, replaced }
            } else {
                Changes::Write { operation, files, is_resolved }
            };
            writer.attempt(|writer| writer.commit(transaction, changes))?;
            snapshots.add_commit(checkpoint, writer, cost);
            let (Counts { inserts, updates, deletes }, took) = (counts, barrier.at.elapsed());
            log::info!(
                event = "commit", table = &*spec.name, instant:% = instant, inserts, updates, deletes,
                seconds = took.as_secs_f64();
                "{}: committed {instant}: {}{counts}",
                spec.name,
                if truncates { "from empty, " } else { "" }
            );
            self.summary.lock().add_commit(instant, counts, took);
            Ok(StepOutcome { events, snapshot: Some(writer.table().clone()), ..StepOutcome::default() })
        })
    }

    /// A table that `is_stale` gives up the parts of its load, or else its position, so that a database loads it.
    pub(super) fn roll_back(&self, is_stale: bool) -> Result<StepOutcome> {
        self.step(|State { writer, transaction, snapshots, .. }| {
            *transaction = None;
            snapshots.turn_off();
            let gives_up_position = is_stale && writer.precommit().is_none();
            if is_stale {
                writer.attempt(TableWriter::give_up_parts)?;
            }
            writer.attempt(TableWriter::roll_back_failed_writes)?;
            if gives_up_position {
                let positions = &mut writer.progress_mut().positions;
                for input in &self.inputs {
                    if positions.remove(input).is_some() && self.context.spec.has_several_inputs() {
                        positions.insert(input.clone(), Position::default());
                    }
                }
                writer.attempt(TableWriter::save_progress)?;
            }
            Ok(StepOutcome::default())
        })
    }

    /// Asks for a snapshot of its index before it is closed, if that would spare the next opening much.
    pub(super) fn request_last_snapshot(&self) -> Result<StepOutcome> {
        self.step(|State { writer, snapshots, .. }| {
            snapshots.hasten();
            let wants_snapshot = !self.was_edited.is_raised() && snapshots.request_if_due(writer, &self.files());
            Ok(StepOutcome { wants_snapshot, ..StepOutcome::default() })
        })
    }

    /// Ends the snapshot of its index, with each worker's part. It counts only if their checkpoints `are_committed`.
    pub(super) fn save_snapshot(&self, parts: Vec<Result<IndexPart>>, are_committed: bool) -> Result<StepOutcome> {
        self.step(|State { writer, snapshots, .. }| {
            snapshots.save(&self.context, writer, parts, are_committed && !self.was_edited.is_raised())?;
            Ok(StepOutcome::default())
        })
    }

    /// Takes in the results of service tasks, and commits each run that they complete.
    pub(super) fn finish_tasks(&self, results: Vec<(ServiceKind, Result<TaskOutput>)>) -> Result<StepOutcome> {
        let compacted = results.iter().filter_map(|(_, result)| match result {
            Ok(TaskOutput::Compacted(stat)) => Some(&**stat),
            _ => None,
        });
        let mut outcome =
            StepOutcome { events: self.row_size(compacted).into_iter().collect(), ..StepOutcome::default() };
        for (_, result) in results.iter().filter(|(kind, _)| *kind == ServiceKind::Publisher) {
            let mut summary = self.summary.lock();
            summary.view_error = result.as_ref().err().map(Error::to_string);
            if let Ok(TaskOutput::Published(view)) = result {
                summary.view = Some(*view);
            }
        }
        self.step(|State { writer, services, command, .. }| {
            for (kind, result) in results {
                match (services.finish(writer, kind, result), command.take_if(|(command, _)| command.has_begun())) {
                    (Ok(count), Some((mut running, asker))) => {
                        running.add(count);
                        *command = Some((running, asker));
                    }
                    (Ok(_), None) => {}
                    (Err(error), Some((_, asker))) => outcome.service_error = asker.reply(Err(error)).err(),
                    (Err(error), None) => outcome.service_error = Some(error),
                }
            }
            Ok(outcome)
        })
    }

    /// Takes commands a step on, or else plans services.
    pub(super) fn between_writes(&self, upkeep: Upkeep) -> Result<StepOutcome> {
        self.step(|state| {
            let mut outcome = StepOutcome::default();
            outcome.events.extend(self.sweep(state, upkeep.committed));
            // All else waits for the end of a load or an overwrite.
            if state.writer.precommit().is_some() {
                return Ok(outcome);
            }
            let last_write = latest_cursor(state.writer.table());
            if state.has_own_clustering() {
                outcome.must_detach = !upkeep.is_alone && !upkeep.is_last;
                if outcome.must_detach {
                    return Ok(outcome);
                }
                outcome.service_error = state.services.commit_clustering(&mut state.writer).err();
            }
            if upkeep.takes_requests {
                if let Err(error) = self.step_commands(state, upkeep.is_alone, &mut outcome) {
                    outcome.service_error = Some(error);
                }
                outcome.has_command = Some(state.command.is_some());
            }
            // A command has the services to itself.
            if upkeep.plans_services && state.command.is_none() {
                self.plan_services(state, upkeep.is_last, &mut outcome);
            }
            if latest_cursor(state.writer.table()) != last_write {
                outcome.snapshot = Some(state.writer.table().clone());
            }
            Ok(outcome)
        })
    }

    fn plan_services(
        &self,
        State { writer, services, snapshots, has_dropped_expired, .. }: &mut State,
        is_last: bool,
        outcome: &mut StepOutcome,
    ) {
        let spec = &self.context.spec;
        // Until then its stored rows do not fit its columns.
        let awaits_truncate = self.context.is_retyped && writer.progress().truncated_at == self.context.truncated_at;
        if let Some(expiry) = spec.expiry.as_ref().filter(|_| !awaits_truncate) {
            let is_later_day = expiry.last_expired_day(writer.now()) > expiry.last_expired_day(self.context.opened_at);
            if is_later_day || !*has_dropped_expired {
                match writer.attempt(|writer| expiry.drop_expired(writer)) {
                    Ok(()) => *has_dropped_expired = true,
                    Err(error) => outcome.service_error = Some(error),
                }
            }
        }
        outcome.wants_snapshot = !self.was_edited.is_raised() && snapshots.request_if_due(writer, &self.files());
        let interval = |view: ViewPolicy| if is_last { Duration::ZERO } else { view.interval };
        let publishing = self.view_policy.map(|view| ViewPolicy { interval: interval(view), ..view });
        let policy = Policy { publishing, ..spec.policy(is_last) };
        let reads_rows = |kind: &ServiceKind| matches!(kind, ServiceKind::Clusterer | ServiceKind::MetadataTable);
        for kind in ServiceKind::ALL.into_iter().filter(|kind| !(awaits_truncate && reads_rows(kind))) {
            match services.plan(writer, kind, &policy) {
                Ok(tasks) => outcome.tasks.extend(tasks),
                Err(error) => outcome.service_error = Some(error),
            }
        }
    }

    fn next_command(&self, state: &mut State) -> Result<Option<(Command, Asker)>> {
        if state.command.is_some() {
            return Ok(state.command.take());
        }
        let request = mailbox::take(&self.context.spec.storage)?;
        Ok(request.map(|(request, asker)| (Command::new(request, self.delete), asker)))
    }

    fn step_commands(&self, state: &mut State, is_alone: bool, outcome: &mut StepOutcome) -> Result<()> {
        while let Some((mut command, asker)) = self.next_command(state)? {
            let is_idle = state.services.are_idle();
            outcome.must_detach = is_idle && command.holds_up_writes() && !is_alone;
            if !is_idle || outcome.must_detach {
                state.command = Some((command, asker));
                break;
            }
            let step = command.step(&mut state.writer, &mut state.services);
            outcome.snapshot = Some(state.writer.table().clone());
            match step {
                Ok(CommandStep::Run(tasks)) => {
                    outcome.tasks = tasks;
                    state.command = Some((command, asker));
                    break;
                }
                Ok(CommandStep::Done(done)) => asker.reply(Ok(done))?,
                Err(error) => asker.reply(Err(error))?,
            }
        }
        Ok(())
    }

    /// Whether [`Self::do_upkeep`] has more to do than to look for requests. It must not be attached.
    pub fn needs_upkeep(&self) -> bool {
        let state = self.state.lock();
        state.writer.precommit().is_none()
            && (state.command.is_some() || state.has_own_clustering() || self.is_purge_due(&state.writer))
    }

    /// Whether the load that took the place of unmasked rows is committed, and their files are still there.
    fn is_purge_due(&self, writer: &TableWriter) -> bool {
        writer.progress().must_purge && self.inputs.iter().all(|input| writer.progress().position(input).is_some())
    }

    /// Ends a clustering, purges the table if that is due, and carries out every command to its end. It must not be attached.
    pub fn do_upkeep(&self) -> Result<()> {
        self.step(|state| {
            if state.writer.precommit().is_some() {
                return Ok(());
            }
            if state.has_own_clustering() {
                state.services.commit_clustering(&mut state.writer)?;
            }
            if self.is_purge_due(&state.writer) {
                let files = state.services.purge(&mut state.writer)?;
                state.writer.progress_mut().must_purge = false;
                state.writer.attempt(TableWriter::save_progress)?;
                log::info!(
                    "{}: purged {files} older files, which had the values that are now masked",
                    self.context.spec.name
                );
            }
            while let Some((command, asker)) = self.next_command(state)? {
                asker.reply(command.run(&mut state.writer, &mut state.services))?;
            }
            check_groups_are_known(&state.writer)
        })
    }

    /// A sweep visits every key, so it comes only a few times in each retention period.
    fn sweep(&self, state: &mut State, committed: Checkpoint) -> Option<CoordinatorEvent> {
        let (spec, now) = (&self.context.spec, state.writer.now());
        let retention = spec.remember_for.filter(|_| spec.keeps_tombstones() || spec.drop_duplicates)?;
        let elapsed = now.since(self.context.opened_at);
        if elapsed.saturating_sub(state.swept_at) < retention / 8 {
            return None;
        }
        state.swept_at = elapsed;
        let closed = state.writer.view().latest_slices().filter(|slice| self.context.is_closed(slice, now));
        let closed = Arc::new(closed.map(|slice| slice.group).collect());
        Some(CoordinatorEvent::Sweep(self.id, Sweep { committed, elapsed, closed }))
    }

    /// What a row takes on disk, by the largest of these base files.
    fn row_size<'a>(&self, stats: impl Iterator<Item = &'a WriteStat>) -> Option<CoordinatorEvent> {
        let largest = stats.filter(|stat| stat.log_version.is_none()).max_by_key(|stat| stat.size())?;
        let bytes = self.context.spec.file_size.bytes_per_row(largest.size(), largest.num_writes? as u64)?;
        Some(CoordinatorEvent::BytesPerRow(self.id, bytes))
    }
}

//! The steps that a coordinator takes on a table it holds. They block, so they run as background tasks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::{CoordinatorEvent, Sweep, TableId};
use super::truncate::Written;
use super::{EpochPublisher, WriteContext};
use crate::base::error::Result;
use crate::dataflow::{Checkpoint, Frontier};
use crate::hudi::data_writer::{Counts, DataWriter};
use crate::hudi::metadata::WriteStat;
use crate::hudi::progress::Position;
use crate::service::{Keep, Ledger, Policy, Service, ServiceTask, TaskOutput, mailbox};
use crate::status::SharedSummary;

/// Answers the request of this name in the mailbox.
pub type RequestHandler = fn(&mut Ledger, &str) -> Result<()>;

pub type Confirm = Box<dyn Fn(&Position) -> Result<()> + Send>;

/// A table whose lock the job holds.
pub struct Held {
    pub target: Arc<WriteContext>,
    pub(super) ledger: Ledger,
    /// The name under which the position is stored.
    source: String,
    /// Tells the source that a position is durable.
    confirm: Confirm,
    answer: RequestHandler,
    pub summary: SharedSummary,
    /// Set if a stage reads any table of its source.
    pub publisher: Option<Arc<EpochPublisher>>,
    last_checkpoint: Checkpoint,
    /// When the assigners last swept their indexes, since the table was opened.
    swept_at: Duration,
}

/// What a step has to tell. A failure of a service is no failure of the step.
#[derive(Default)]
pub struct StepOutcome {
    pub opened: Option<DataWriter>,
    pub coordinator_events: Vec<CoordinatorEvent>,
    pub jobs: Vec<ServiceTask>,
    pub service_error: Option<String>,
}

impl Held {
    pub fn new(
        target: WriteContext,
        ledger: Ledger,
        source: String,
        confirm: Confirm,
        answer: RequestHandler,
        summary: SharedSummary,
    ) -> Self {
        summary.lock().show(&ledger.committer.table, &ledger.committer.view);
        Self {
            target: Arc::new(target),
            ledger,
            source,
            confirm,
            answer,
            summary,
            publisher: None,
            last_checkpoint: 0,
            swept_at: Duration::ZERO,
        }
    }

    pub(super) fn show(&self) {
        self.summary.lock().show(&self.ledger.committer.table, &self.ledger.committer.view);
    }

    fn announce(&self, id: TableId) {
        self.publisher
            .iter()
            .for_each(|publisher| publisher.record(id, self.last_checkpoint, &self.ledger.committer.table));
    }

    /// Without a `writer` the checkpoint changed no row, and only its position is stored.
    pub(super) fn commit(
        &mut self,
        id: TableId,
        checkpoint: Checkpoint,
        writer: Option<DataWriter>,
        written: Written,
        (position, cut_at): (Position, Instant),
    ) -> Result<StepOutcome> {
        let truncates = written.truncates();
        let writer = match writer {
            None if truncates => Some(self.ledger.step(Ledger::begin_write)?),
            writer => writer,
        };
        let stats = writer.as_ref().map_or(Ok(Vec::new()), |writer| written.settle(writer))?;
        let spec = &self.target.spec;
        let has_moved =
            self.ledger.progress.positions.insert(self.source.clone(), position.clone()).as_ref() != Some(&position);
        let coordinator_events = row_size(id, &self.target, stats.iter()).into_iter().collect();
        match writer {
            Some(writer) => {
                let (instant, counts) = (writer.instant, Counts::of(&stats));
                let resolved = spec.layout.buckets.is_none() && !truncates;
                if truncates {
                    self.ledger.progress.truncated_at = Some(instant);
                }
                self.ledger.step(|ledger| ledger.commit_write(writer, spec.operation.hudi_name(), stats, resolved))?;
                self.last_checkpoint = checkpoint;
                self.announce(id);
                let (Counts { inserts, updates, deletes }, took) = (counts, cut_at.elapsed());
                log::info!(
                    event = "commit", table = &*spec.name, instant:% = instant, inserts, updates, deletes,
                    seconds = took.as_secs_f64();
                    "{}: committed {instant}: {}{counts}",
                    spec.name,
                    if truncates { "from empty, " } else { "" }
                );
                self.summary.lock().add_commit(instant, counts, took);
            }
            None if has_moved => self.ledger.step(|ledger| ledger.save_progress())?,
            None => return Ok(StepOutcome::default()),
        }
        if let Err(error) = (self.confirm)(&position) {
            log::warn!("{}: its source could not be told how far it has been read: {error}", spec.name);
        }
        Ok(StepOutcome { coordinator_events, ..StepOutcome::default() })
    }

    /// A database loads a table that has no position.
    pub(super) fn give_up_position(&mut self) -> Result<()> {
        self.ledger.progress.positions.remove(&self.source);
        self.ledger.step(|ledger| ledger.save_progress())
    }

    /// Whether the load that took the place of unmasked rows is committed, and their files are still there.
    fn is_purge_due(&self) -> bool {
        self.ledger.progress.must_purge && self.ledger.progress.positions.contains_key(&self.source)
    }

    fn purge(&mut self) -> Result<()> {
        self.ledger.compact_all()?;
        let policy = Policy { cleaning: Some(Keep::LatestOnly), ..Policy::default() };
        let files = self.ledger.run_now(Service::Cleaner, &policy)?;
        self.ledger.progress.must_purge = false;
        self.ledger.step(|ledger| ledger.save_progress())?;
        log::info!("{}: purged {files} older files, which had the values that are now masked", self.target.spec.name);
        Ok(())
    }

    pub(super) fn finish_jobs(&mut self, id: TableId, results: Vec<(Service, Result<TaskOutput>)>) -> StepOutcome {
        let compacted = results
            .iter()
            .filter_map(|(_, result)| if let Ok(TaskOutput::Compacted(stat)) = result { Some(&**stat) } else { None });
        let mut outcome = StepOutcome {
            coordinator_events: row_size(id, &self.target, compacted).into_iter().collect(),
            ..StepOutcome::default()
        };
        for (service, result) in results {
            if let Err(error) = self.ledger.finish(service, result) {
                outcome.service_error.get_or_insert(error.to_string());
            }
        }
        outcome
    }

    /// Answers requests and plans services. The checkpoints before `settled` are committed.
    pub(super) fn between_writes(&mut self, id: TableId, plans: bool, settled: Frontier) -> Result<StepOutcome> {
        let mut outcome = StepOutcome::default();
        outcome
            .coordinator_events
            .extend(settled.and_then(|settled| self.sweep(settled)).map(|sweep| CoordinatorEvent::Sweep(id, sweep)));
        let requests = mailbox::waiting(&self.target.spec.storage)?;
        if (!requests.is_empty() || self.is_purge_due()) && !self.ledger.is_idle() {
            // A request has the table to itself, so nothing new starts until the running jobs are done.
            return Ok(outcome);
        }
        if self.is_purge_due() {
            self.purge()?;
            self.announce(id);
        }
        for name in &requests {
            let answered = (self.answer)(&mut self.ledger, name);
            self.announce(id);
            answered?;
        }
        let policy = self.target.spec.policy();
        for service in [Service::Compactor, Service::Cleaner, Service::Archiver].into_iter().filter(|_| plans) {
            match self.ledger.step(|ledger| ledger.plan(service, &policy)) {
                Ok(jobs) => outcome.jobs.extend(jobs),
                Err(error) => outcome.service_error = Some(error.to_string()),
            }
        }
        Ok(outcome)
    }

    /// A sweep visits every key, so it comes only a few times in each retention period.
    fn sweep(&mut self, settled: u64) -> Option<Sweep> {
        let (target, now) = (&self.target, self.ledger.committer.now());
        let retention =
            target.spec.remember_for.filter(|_| target.spec.keeps_tombstones() || target.spec.drop_duplicates)?;
        let elapsed = now.since(target.opened_at);
        if elapsed.saturating_sub(self.swept_at) < retention / 8 {
            return None;
        }
        self.swept_at = elapsed;
        let closed = self
            .ledger
            .committer
            .view
            .latest_slices()
            .filter(|slice| target.is_closed(slice, now))
            .map(|slice| slice.group);
        Some(Sweep { settled, elapsed, closed: Arc::new(closed.collect()) })
    }
}

/// What a row takes on disk, by the largest of these base files.
fn row_size<'a>(
    id: TableId,
    target: &WriteContext,
    stats: impl Iterator<Item = &'a WriteStat>,
) -> Option<CoordinatorEvent> {
    let largest = stats.filter(|stat| stat.log_version.is_none()).max_by_key(|stat| stat.size())?;
    Some(CoordinatorEvent::BytesPerRow(
        id,
        target.spec.file_size.bytes_per_row(largest.size(), largest.num_writes? as u64)?,
    ))
}

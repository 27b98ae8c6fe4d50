//! The feed of a stage with `refresh`. From time to time it computes the whole query, and gives what differs.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;

use super::POLL_INTERVAL;
use super::epoch_tracker::Turn;
use super::inputs::{InputReader, StagePosition};
use super::pass::{Engine, Pass, shape};
use super::start::{OpenQuery, QueryFeed};
use crate::base::error::{Error, Result};
use crate::dataflow::{Checkpoint, MemoryUse, panicked};
use crate::hudi::Batches;
use crate::hudi::position::Position;
use crate::hudi::table::Table;
use crate::source::{Feed, FeedBarrier, Limit, Measure, Polled, Standing, to_position};
use crate::sql::{View, ViewOutput, Warehouse};
use crate::state::{self, StateKind};
use crate::status::{Backlog, Unit};
use crate::write::InputId;

/// DataFusion gets the budget divided by this, and spills beyond it.
const MEMORY_DIVISOR: usize = 4;

/// Between two refreshes, its table counts as part of each epoch that comes.
pub struct RefreshFeed {
    query: OpenQuery,
    interval: Duration,
    /// That of the last refresh, or of the one that is under way.
    position: StagePosition,
    /// `None` once it is due, and has asked for an epoch.
    due_at: Option<Instant>,
    work: Option<(Engine, Pass)>,
    must_truncate: bool,
    /// The last refresh has yet to be committed: with this checkpoint, once that has ended.
    uncommitted: Option<Option<Checkpoint>>,
    refreshes: u64,
}

impl RefreshFeed {
    /// It begins with a refresh, unless the table has had one of this query within the interval, and the job goes on.
    pub fn new(query: OpenQuery, stored: Option<&Position>, interval: Duration, once: bool) -> Result<Self> {
        let stored = stored.map(StagePosition::parse).transpose()?.filter(|stored| stored.is_of(&query.program));
        let now = query.clock.now().timestamp_millis();
        let age = stored.as_ref().and_then(|stored| u64::try_from(now - stored.refreshed_at?).ok());
        let left = age.and_then(|age| interval.checked_sub(Duration::from_millis(age))).filter(|_| !once);
        // It may have been kept current before.
        state::discard_kinds(&query.context.spec.storage, &[StateKind::Query])?;
        let mut feed = Self {
            position: stored.unwrap_or_else(|| StagePosition::new(&query.program, &query.inputs)),
            due_at: left.map(|left| Instant::now() + query.clock.real(left)),
            must_truncate: query.context.is_retyped,
            work: None,
            uncommitted: None,
            refreshes: 0,
            interval,
            query,
        };
        if feed.due_at.is_none() || feed.must_truncate {
            feed.begin()?;
        }
        Ok(feed)
    }

    fn begin(&mut self) -> Result<()> {
        let OpenQuery { program, context, pool, budget, inputs, clock, .. } = &self.query;
        self.position =
            StagePosition { refreshed_at: Some(clock.now().timestamp_millis()), ..StagePosition::new(program, inputs) };
        self.due_at = Some(Instant::now() + clock.real(self.interval));
        let table = Arc::new(Table::open(&context.spec.storage)?);
        let has_rows = !self.must_truncate && table.timeline.writes().next().is_some();
        let pass = Pass::of_result(self.result()?, has_rows.then_some((&table, context.schema.columns())))?;
        let store = context.run_store(budget, StateKind::Scratch);
        self.work =
            Some((Engine::View(View::start(program, &shape(context)?, (pool, budget), store, None)?.into()), pass));
        Ok(())
    }

    /// A query may give nothing for long. It runs on a thread of its own, and meanwhile gives batches without rows.
    fn result(&self) -> Result<Batches> {
        let snapshots = self.query.inputs.iter().map(InputReader::whole).collect::<Result<_>>()?;
        let (program, memory) = (self.query.program.clone(), self.query.budget.limit() / MEMORY_DIVISOR);
        let (held, (sender, batches)) = (self.query.budget.reserve(MemoryUse::Merge, memory), sync_channel(1));
        std::thread::spawn(move || {
            let _held = held;
            let rows = Warehouse::refresh(&program, snapshots, memory);
            let rows = rows.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
            _ = rows.map(Some).chain([None]).try_for_each(|batch| sender.send(batch));
        });
        Ok(Box::new(std::iter::from_fn(move || match batches.recv_timeout(POLL_INTERVAL) {
            Ok(batch) => batch,
            Err(RecvTimeoutError::Timeout) => Some(Ok(RecordBatch::new_empty(Arc::new(Schema::empty())))),
            Err(RecvTimeoutError::Disconnected) => Some(Err(panicked())),
        })))
    }

    fn take_epoch(&mut self) -> Result<Polled> {
        let is_due = self.due_at.is_none_or(|at| at <= Instant::now()) && self.uncommitted.is_none();
        if is_due && self.due_at.take().is_some() {
            self.query.epoch_tracker.repeat_epoch();
        }
        let turn = self.query.epoch_tracker.next(&self.query.context.spec.name);
        self.query.check_columns()?;
        match turn {
            Turn::Take(epoch, snapshots) => {
                self.query.epoch = epoch;
                for (input, snapshot) in self.query.inputs.iter_mut().zip(snapshots) {
                    input.snapshot = snapshot;
                }
                self.query.registrations.lock().renew(self.query.cursors());
                if is_due {
                    self.refresh_unless_current()?;
                }
                Ok(Polled::Idle(Duration::ZERO))
            }
            Turn::Wait => {
                let until_due = self.due_at.map(|at| at.saturating_duration_since(Instant::now()).max(POLL_INTERVAL));
                Ok(Polled::Idle(self.query.registrations.lock().save_if_due().min(until_due.unwrap_or(Duration::MAX))))
            }
            Turn::Over => Ok(Polled::End),
            Turn::Orphaned(input) => Err(super::orphaned(&input)),
        }
    }

    fn refresh_unless_current(&mut self) -> Result<()> {
        let OpenQuery { program, inputs, clock, was_edited, .. } = &self.query;
        for input in inputs {
            input.check_schema()?;
        }
        let has_same_inputs = StagePosition::new(program, inputs).inputs == self.position.inputs;
        if program.is_repeatable && has_same_inputs && !was_edited.is_raised() {
            self.due_at = Some(Instant::now() + clock.real(self.interval));
            return Ok(());
        }
        self.begin()
    }
}

impl QueryFeed for RefreshFeed {
    /// `verify` does not compare such a table, so nothing asks for its repair.
    fn look(&mut self) {}

    fn is_in_first_pass(&self) -> bool {
        self.refreshes == 0 && self.work.is_some()
    }
}

impl Feed for RefreshFeed {
    fn next(&mut self, _: Limit) -> Result<Polled> {
        let Some((engine, pass)) = &mut self.work else { return self.take_epoch() };
        if std::mem::take(&mut self.must_truncate) {
            return Ok(self.query.truncate());
        }
        // A file that is gone has been cleaned since the epoch.
        let lost = |error: Error| if error.is_not_found() { Error::Changed(error.to_string()) } else { error };
        Ok(match pass.next(engine).map_err(lost)? {
            ViewOutput::Changes(changes) => self.query.deliver(changes, false),
            ViewOutput::Failed(_) | ViewOutput::NothingYet => Polled::Idle(Duration::ZERO),
            ViewOutput::Done(_) => {
                (self.work, self.uncommitted) = (None, Some(None));
                self.refreshes += 1;
                Polled::Barrier
            }
        })
    }

    fn can_checkpoint(&self) -> bool {
        self.work.is_none()
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        if let Some(ends_with) = &mut self.uncommitted {
            ends_with.get_or_insert(checkpoint);
        }
        Ok(FeedBarrier { positions: vec![(self.query.id, to_position(&self.position)?)], ..FeedBarrier::default() })
    }

    fn measure(&self) -> Measure {
        Some(Backlog { unit: Unit::Commits, done: self.refreshes, left: self.work.is_some().into() }).into()
    }

    fn standing(&self) -> Standing {
        Standing { aligned: vec![self.query.id], epoch: Some(self.query.epoch) }
    }

    fn detach(&mut self, _: InputId, _: Checkpoint) {}

    fn committed(&mut self, before: Checkpoint) -> Result<()> {
        self.uncommitted.take_if(|ends_with| ends_with.is_some_and(|checkpoint| checkpoint < before));
        Ok(())
    }
}

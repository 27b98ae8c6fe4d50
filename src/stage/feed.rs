//! The feed of a stage. It takes an epoch, gives the changes of one pass, and ends the checkpoint there.
//!
//! Invariant: the table that a checkpoint commits equals the query over the commits in its position.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::epoch_tracker::{Epoch, EpochTracker, TableSnapshot, Turn};
use super::inputs::{InputReader, StagePosition};
use super::pass::{Engine, Pass, shape, text_places};
use super::registrations::ReaderRegistrations;
use super::repair;
use super::snapshots::{QuerySnapshots, fingerprint};
use crate::base::change::{ChangeBatch, Op};
use crate::base::clock::Clock;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::signal::Flag;
use crate::dataflow::{Budget, Checkpoint};
use crate::format::{Decoded, Origins};
use crate::hudi::progress::Position;
use crate::hudi::time::InstantTime;
use crate::source::{Chunk, Delivery, Feed, FeedBarrier, Limit, Measure, Parts, Polled, Standing, to_position};
use crate::sql::{Mapping, Program, QueryPool, View, ViewOutput};
use crate::state::{RunStore, StateKind};
use crate::status::{Backlog, Unit};
use crate::write::{InputId, WriteContext};

/// How often its registrations as a reader are saved.
const REGISTERING: Duration = Duration::from_secs(1);
/// How often it looks whether a snapshot has been written.
const SNAPSHOT_POLL: Duration = Duration::from_millis(20);
/// A stage that is ending waits this long for its last snapshot.
const LAST_SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(5);

/// What a stage is opened with.
pub struct StageStart {
    pub id: InputId,
    pub epoch_tracker: Arc<EpochTracker>,
    pub program: Arc<Program>,
    pub context: Arc<WriteContext>,
    /// As that of its open table.
    pub was_edited: Flag,
    pub clock: Clock,
    /// Its table has yet to take the place of the old one.
    pub is_rebuilding: bool,
    pub position: Option<Position>,
    pub epoch: Epoch,
    pub inputs: Vec<InputReader>,
    pub registrations: Arc<Mutex<ReaderRegistrations>>,
}

/// While it is idle, it waits for the epoch tracker's signal.
pub struct StageFeed {
    id: InputId,
    epoch_tracker: Arc<EpochTracker>,
    program: Arc<Program>,
    context: Arc<WriteContext>,
    inputs: Vec<InputReader>,
    epoch: Epoch,
    engine: Engine,
    /// Takes the view's place after the first pass.
    successor: Option<Mapping>,
    store: Arc<RunStore>,
    /// For the keys of a pass.
    scratch: Arc<RunStore>,
    snapshots: QuerySnapshots,
    /// Takes restored state to the table's position, before the first pass. The table has what it gives.
    replay: Option<Pass>,
    pass: Option<Pass>,
    /// The checkpoint that has the last pass, once it has ended.
    last_barrier: Option<Checkpoint>,
    passes_done: u64,
    must_truncate: bool,
    registrations: Arc<Mutex<ReaderRegistrations>>,
    /// A repair was asked for, and is done once this checkpoint is committed.
    repairs_with: Option<Checkpoint>,
    /// A request for a repair may have come.
    pub should_look: bool,
    registered_at: Instant,
    /// When the first pass began, until it has ended.
    began: Option<Instant>,
    is_restored: bool,
}

impl StageFeed {
    /// Begins the first pass: from the stored position if the query has no state or a snapshot of it, or else over all rows.
    pub fn new(start: StageStart, pool: &QueryPool, budget: &Arc<Budget>) -> Result<Self> {
        let StageStart {
            id,
            epoch_tracker,
            program,
            context,
            was_edited,
            clock,
            is_rebuilding,
            position,
            epoch,
            inputs,
            registrations,
        } = start;
        let (shape, is_repair) = (shape(&context)?, repair::is_requested(&context.spec.storage)?);
        // Where several values name one partition, a change does not tell which of them the row had before.
        let is_plain =
            |input: &InputReader| text_places(&input.snapshot.table.config.layout, input.schema.columns()).is_empty();
        let mut mapping =
            Mapping::new(&program, &shape)?.filter(|_| shape.text_places.is_empty() && inputs.iter().all(is_plain));
        let position = position.as_ref().map(StagePosition::parse).transpose()?.filter(|stored| {
            stored.query == program.checksum && stored.dialect == StagePosition::DIALECT && !is_repair
        });
        let scratch = context.run_store(budget, StateKind::Scratch);
        let onward = || position.as_ref().map_or(Ok(None), |position| resume(&program, &inputs, position, &scratch));
        let replayed = |since: &[InstantTime]| {
            let resumed = if mapping.is_none() { onward()? } else { None };
            let Some((until, pass)) = resumed else { return Ok(None) };
            Ok(unless_changed(Pass::onward(&program, &inputs, since, &until, &scratch))?.map(|replay| (replay, pass)))
        };
        let (store, fingerprint) =
            (context.run_store(budget, StateKind::Query), fingerprint(&program, &shape, &inputs));
        let (mut snapshots, restored) =
            QuerySnapshots::open((&context, was_edited, clock), &store, fingerprint, &inputs, replayed)?;
        if is_rebuilding {
            snapshots.give_up();
        }
        let (runs, replay, resumed) = match restored {
            Some((runs, (replay, pass))) => (Some(runs), Some(replay), Some(pass)),
            None if mapping.is_some() => (None, None, onward()?.map(|(_, pass)| pass)),
            None => (None, None, None),
        };
        registrations.lock().outlive_the_job = mapping.is_some() || runs.is_some();
        let began = (resumed.is_none() || runs.is_some()).then(Instant::now);
        let stored = Some(&*context).filter(|context| !context.is_retyped && !context.slices.is_empty());
        let engine = match mapping.take_if(|_| resumed.is_some() || stored.is_none()) {
            Some(mapping) => Engine::Mapping(mapping),
            None => Engine::View(View::start(&program, &shape, (pool, budget), store.clone(), runs)?.into()),
        };
        let pass = match resumed {
            Some(pass) => pass,
            None => Pass::whole(&program, &inputs, &cursors(&inputs), stored, mapping.is_some())?,
        };
        Ok(Self {
            is_restored: replay.is_some(),
            last_barrier: None,
            store,
            scratch,
            snapshots,
            replay,
            must_truncate: context.is_retyped,
            repairs_with: is_repair.then_some(1),
            successor: mapping,
            pass: Some(pass),
            passes_done: 0,
            should_look: false,
            registered_at: Instant::now(),
            id,
            epoch_tracker,
            program,
            context,
            inputs,
            epoch,
            engine,
            registrations,
            began,
        })
    }

    fn deliver(&self, changes: ChangeBatch, truncates: bool) -> Polled {
        let (records, bytes) = (changes.ops.len(), changes.rows.get_array_memory_size());
        let origins = Origins::numbered(self.context.spec.name.as_str().into(), 0, records);
        // A view gives each key once in a pass.
        let has_new_keys =
            matches!(self.engine, Engine::View(_)) && self.pass.as_ref().is_some_and(|pass| pass.is_into_empty);
        let decoded = Decoded { truncates, has_new_keys, ..Decoded::new(changes, origins, Vec::new()) };
        let decode = Box::new(move || Ok(Parts::of(0, decoded)));
        Polled::Chunk(Delivery::new(Chunk::new(records, bytes, decode), [self.id].into()))
    }

    fn end_pass(&mut self) -> Polled {
        self.snapshots.add_pass(self.pass.take().map_or(0, |pass| pass.changes));
        (self.passes_done, self.last_barrier) = (self.passes_done + 1, None);
        if let Some(mapping) = self.successor.take() {
            self.engine = Engine::Mapping(mapping);
        }
        if let Some(took) = self.began.take().map(|began| began.elapsed().as_secs_f64()) {
            let state = if let Engine::View(view) = &self.engine { view.state_bytes.div_ceil(1 << 20) } else { 0 };
            let (name, origin) = (&self.context.spec.name, if self.is_restored { " from a snapshot" } else { "" });
            log::info!("{name}: computed its query{origin} in {took:.1} s, with {state} MiB of state");
        }
        self.renew_registrations();
        Polled::Barrier
    }

    /// A restart needs the changes since the last snapshot.
    fn renew_registrations(&mut self) {
        let mut registrations = self.registrations.lock();
        registrations.outlive_the_job |= self.snapshots.cursors.is_some();
        registrations.renew(self.snapshots.cursors.clone().unwrap_or_else(|| cursors(&self.inputs)));
    }

    /// Between two passes: ends a snapshot that is ready, and begins one that is due.
    fn take_snapshots(&mut self) -> Result<()> {
        let Engine::View(view) = &mut self.engine else { return Ok(()) };
        let has_finished = self.snapshots.finish(view)?;
        self.snapshots.begin_if_due(view, cursors(&self.inputs), self.last_barrier);
        if has_finished {
            self.renew_registrations();
        }
        Ok(())
    }

    fn step(&mut self) -> Result<Polled> {
        if let Some(replay) = &mut self.replay {
            if let ViewOutput::Done(_) = replay.next(&mut self.engine)? {
                self.snapshots.add_pass(replay.changes);
                self.replay = None;
            }
            return Ok(Polled::Idle(Duration::ZERO));
        }
        Ok(match self.pass.as_mut().map(|pass| pass.next(&mut self.engine)).transpose()? {
            Some(ViewOutput::Changes(changes)) => self.deliver(changes, false),
            Some(ViewOutput::Done(_)) => self.end_pass(),
            Some(ViewOutput::NothingYet) | None => Polled::Idle(Duration::ZERO),
        })
    }

    /// Gives each input its snapshot, and returns those that they had.
    fn replace_snapshots(&mut self, mut snapshots: Vec<TableSnapshot>) -> Vec<TableSnapshot> {
        for (input, snapshot) in self.inputs.iter_mut().zip(&mut snapshots) {
            std::mem::swap(&mut input.snapshot, snapshot);
        }
        snapshots
    }

    /// Whether the pass that it was opened with has yet to end.
    pub fn is_in_first_pass(&self) -> bool {
        self.passes_done == 0
    }

    /// Returns how long it can wait before it must be called again.
    fn register(&mut self) -> Duration {
        let mut registrations = self.registrations.lock();
        if registrations.is_saved() {
            return Duration::MAX;
        }
        if let Some(left) = REGISTERING.checked_sub(self.registered_at.elapsed()) {
            return left;
        }
        registrations.save();
        self.registered_at = Instant::now();
        Duration::MAX
    }

    fn take_epoch(&mut self) -> Result<Polled> {
        self.take_snapshots()?;
        let pause = self.register().min(if self.snapshots.is_pending() { SNAPSHOT_POLL } else { Duration::MAX });
        if std::mem::take(&mut self.should_look)
            && self.repairs_with.is_none()
            && repair::is_requested(&self.context.spec.storage)?
        {
            return Err(Error::Changed("a repair was asked for".into()));
        }
        let turn = self.epoch_tracker.next(&self.context.spec.name);
        if let Some(input) = self.inputs.iter().find(|input| self.epoch_tracker.columns(&input.origin) != input.filled)
        {
            return Err(Error::Changed(format!("its input {} has other columns", input.origin.name())));
        }
        let has_command = self.epoch_tracker.take_command(&self.context.spec.name);
        if let Engine::View(view) = &self.engine
            && (has_command || matches!(turn, Turn::Take(..)))
        {
            self.snapshots.check_commands(view, &self.inputs, has_command)?;
        }
        match turn {
            Turn::Take(epoch, snapshots) => {
                let since = cursors(&self.inputs);
                let earlier = self.replace_snapshots(snapshots);
                let until = cursors(&self.inputs);
                let pass =
                    (until != since).then(|| Pass::onward(&self.program, &self.inputs, &since, &until, &self.scratch));
                match pass.transpose() {
                    Ok(pass) => (self.pass, self.epoch) = (pass, epoch),
                    Err(error) => {
                        self.replace_snapshots(earlier);
                        return Err(error);
                    }
                }
                Ok(Polled::Idle(Duration::ZERO))
            }
            Turn::Wait => Ok(Polled::Idle(pause)),
            Turn::Over if self.snapshots.is_pending() => Ok(Polled::Idle(pause)),
            Turn::Over => Ok(Polled::End),
            Turn::Orphaned(input) => Err(super::orphaned(&input)),
        }
    }
}

fn cursors(inputs: &[InputReader]) -> Vec<InstantTime> {
    inputs.iter().map(InputReader::cursor).collect()
}

fn unless_changed(pass: Result<Pass>) -> Result<Option<Pass>> {
    match pass {
        Err(Error::Changed(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// The inputs' commits in the table's position, and the pass from there, if the inputs still have their changes since.
fn resume(
    program: &Program,
    inputs: &[InputReader],
    stored: &StagePosition,
    scratch: &Arc<RunStore>,
) -> Result<Option<(Vec<InstantTime>, Pass)>> {
    let mut since = Vec::new();
    for input in inputs {
        let Some(cursor) = input.cursor_in(stored)? else { return Ok(None) };
        since.push(cursor);
    }
    Ok(unless_changed(Pass::onward(program, inputs, &since, &cursors(inputs), scratch))?.map(|pass| (since, pass)))
}

impl Feed for StageFeed {
    fn next(&mut self, _: Limit) -> Result<Polled> {
        if self.pass.is_none() {
            return self.take_epoch();
        }
        if std::mem::take(&mut self.must_truncate) {
            let nothing = arrow::array::RecordBatch::new_empty(self.context.schema.columns().clone());
            return Ok(self.deliver(ChangeBatch::uniform(Op::Upsert, nothing), true));
        }
        match self.step() {
            // The next opening would meet the same changes.
            Err(error) if error.kind() == ErrorKind::Changed => self.store.give_up_snapshot().and(Err(error)),
            polled => polled,
        }
    }

    fn can_checkpoint(&self) -> bool {
        self.pass.is_none()
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        self.last_barrier.get_or_insert(checkpoint);
        self.snapshots.barrier(checkpoint);
        let inputs = self.inputs.iter().map(|input| (input.origin.name().to_owned(), input.cursor())).collect();
        let position = StagePosition { query: self.program.checksum, dialect: StagePosition::DIALECT, inputs };
        Ok(FeedBarrier { positions: vec![(self.id, to_position(&position)?)], ..FeedBarrier::default() })
    }

    fn measure(&self) -> Measure {
        Some(Backlog { unit: Unit::Commits, done: self.passes_done, left: self.pass.is_some().into() }).into()
    }

    fn standing(&self) -> Standing {
        Standing { aligned: vec![self.id], epoch: Some(self.epoch) }
    }

    fn detach(&mut self, _: InputId, _: Checkpoint) {
        self.repairs_with = None;
        self.snapshots.give_up();
    }

    /// Each change that a restart replays is a few lookups, which are slow while its state is only on an object store.
    fn finish(&mut self) {
        let began = Instant::now();
        self.snapshots.hasten();
        while self.pass.is_none() && self.take_snapshots().is_ok() && self.snapshots.is_pending() {
            if began.elapsed() > LAST_SNAPSHOT_TIMEOUT {
                return;
            }
            std::thread::sleep(SNAPSHOT_POLL);
        }
    }

    fn committed(&mut self, before: Checkpoint) -> Result<()> {
        self.snapshots.committed(before);
        self.repairs_with
            .take_if(|checkpoint| *checkpoint < before)
            .map_or(Ok(()), |_| repair::withdraw(&self.context.spec.storage))
    }
}

//! The feed of a stage that is kept current. It takes an epoch, gives the changes of one pass, and ends the checkpoint
//! there.
//!
//! Invariant: the table that a checkpoint commits equals the query over the commits in its position.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::correction::Correction;
use super::epoch_tracker::{TableSnapshot, Turn};
use super::horizon::Horizon;
use super::inputs::{InputReader, StagePosition};
use super::pass::{Engine, Pass, shape, text_places};
use super::repair;
use super::snapshots::{QuerySnapshots, fingerprint};
use super::start::{OpenQuery, QueryFeed};
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::position::Position;
use crate::hudi::time::InstantTime;
use crate::source::{Feed, FeedBarrier, Limit, Measure, Polled, Standing, to_position};
use crate::sql::{Mapping, ResultLayout, View, ViewOutput};
use crate::state::{RunStore, StateKind};
use crate::status::{Backlog, Unit};
use crate::write::InputId;

/// How often it looks whether a snapshot has been written.
const SNAPSHOT_POLL: Duration = Duration::from_millis(20);
/// A stage that is ending waits this long for its last snapshot.
const LAST_SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(5);

/// For each input, a completion time.
type Cursors = Vec<InstantTime>;

/// The feed of a stage without `refresh`.
pub struct StageFeed {
    query: OpenQuery,
    shape: ResultLayout,
    engine: Engine,
    /// Takes the view's place after the first pass.
    successor: Option<Mapping>,
    store: Arc<RunStore>,
    /// For the keys of a pass.
    scratch: Arc<RunStore>,
    snapshots: QuerySnapshots,
    horizon: Horizon,
    /// Takes the state to the table's position, at these cursors, before the first pass.
    catching_up: Option<CatchingUp>,
    /// With the cursors that it begins at, unless it reads whole tables.
    pass: Option<(Pass, Option<Cursors>)>,
    /// Follows a pass that has had late rows.
    correction: Option<Correction>,
    /// The checkpoint that has the last pass, once it has ended.
    last_barrier: Option<Checkpoint>,
    passes_done: u64,
    must_truncate: bool,
    /// A repair was asked for, and is done once this checkpoint is committed.
    repairs_with: Option<Checkpoint>,
    /// A request for a repair may have come.
    should_look: bool,
    /// When the first pass began, until it has ended.
    began: Option<Instant>,
    is_restored: bool,
    has_failed: bool,
}

struct CatchingUp {
    pass: Pass,
    until: Cursors,
    /// It begins with a snapshot, and the table has what it gives.
    is_replay: bool,
}

impl StageFeed {
    /// Begins the first pass: from the stored position if the query has no state or a snapshot of it, or else over all rows.
    pub fn new(query: OpenQuery, stored: Option<&Position>) -> Result<Self> {
        let OpenQuery { program, context, inputs, budget, .. } = &query;
        let (shape, is_repair) = (shape(context)?, repair::is_requested(&context.spec.storage)?);
        // Where several values name one partition, a change does not tell which of them the row had before.
        let is_plain =
            |input: &InputReader| text_places(&input.snapshot.table.config.layout, input.schema.columns()).is_empty();
        let mut mapping =
            Mapping::new(program, &shape)?.filter(|_| shape.text_places.is_empty() && inputs.iter().all(is_plain));
        let (stored, now) = (stored.map(StagePosition::parse).transpose()?, query.cursors());
        let mut horizon = Horizon::new(program, inputs, &now)?;
        check_frozen_rows_stay(&query, &horizon, stored.as_ref())?;

        let scratch = context.run_store(budget, StateKind::Scratch);
        let position = stored.filter(|stored| stored.is_of(program) && !is_repair);
        let position = position.map(|position| cursors_in(inputs, &position)).transpose()?.flatten();
        let onward = || match &position {
            Some(since) => unless_changed(Pass::onward(program, inputs, [since, &now], &scratch, None)),
            None => Ok(None),
        };
        let replayed = |since: &[InstantTime], earlier: &Horizon| {
            let Some(until) = position.clone().filter(|_| mapping.is_none()) else { return Ok(None) };
            let replay = Pass::onward(program, inputs, [since, &until], &scratch, earlier.filter(program));
            let catching_up = |pass| CatchingUp { pass, until, is_replay: true };
            Ok(unless_changed(replay)?.map(catching_up).zip(onward()?).map(|passes| (passes, earlier.clone())))
        };
        let (store, fingerprint) = (context.run_store(budget, StateKind::Query), fingerprint(program, &shape, inputs));
        let own = (context, query.was_edited.clone(), query.clock.clone());
        let (mut snapshots, restored) = QuerySnapshots::open(own, &store, fingerprint, inputs, replayed)?;
        if query.is_rebuilding {
            snapshots.give_up();
        }

        let table = Some(&**context).filter(|context| !context.is_retyped && !context.slices.is_empty());
        let (mut runs, mut catching_up, mut resumed) = (None, None, None);
        if let Some((restored, ((replay, pass), earlier))) = restored {
            (runs, catching_up, resumed, horizon) = (Some(restored), Some(replay), Some(pass), earlier);
        } else if mapping.is_some() {
            resumed = onward()?;
        } else if let Some(since) = position.clone().filter(|_| horizon.has_frozen_rows()) {
            // Rows that the table has yet to take may have expired since, and count all the same.
            let earlier = Horizon::new(program, inputs, &since)?;
            let whole = || Pass::whole(program, inputs, &since, table, false, earlier.filter(program));
            if horizon.is_past(&earlier)
                && let Some((pass, next)) = unless_changed(whole())?.zip(onward()?)
            {
                catching_up = Some(CatchingUp { pass, until: since, is_replay: false });
                (resumed, horizon) = (Some(next), earlier);
            }
        }
        query.registrations.lock().outlive_the_job = mapping.is_some() || runs.is_some() || program.has_kept_input();
        let (began, is_restored) = ((resumed.is_none() || catching_up.is_some()).then(Instant::now), runs.is_some());
        let engine = match mapping.take_if(|_| resumed.is_some() || table.is_none()) {
            Some(mapping) => Engine::Mapping(mapping),
            None => Engine::View(View::start(program, &shape, (&query.pool, budget), store.clone(), runs)?.into()),
        };
        let pass = match resumed {
            Some(pass) => (pass, position),
            None => (Pass::whole(program, inputs, &now, table, mapping.is_some(), horizon.filter(program))?, None),
        };
        Ok(Self {
            must_truncate: context.is_retyped,
            repairs_with: is_repair.then_some(1),
            successor: mapping,
            pass: Some(pass),
            correction: None,
            last_barrier: None,
            passes_done: 0,
            should_look: false,
            has_failed: false,
            query,
            shape,
            engine,
            store,
            scratch,
            snapshots,
            horizon,
            catching_up,
            began,
            is_restored,
        })
    }

    fn advance_horizon(&mut self, pass: &Pass, cursors: &[InstantTime]) -> Result<()> {
        let OpenQuery { program, inputs, clock, .. } = &self.query;
        let Some(passed) = &pass.filter else { return Ok(()) };
        self.horizon.advance(program, passed, (inputs, cursors), clock.now().timestamp_micros())
    }

    /// Begins the correction for the pass's late rows, if it has had any.
    fn end_pass(&mut self) -> Result<Polled> {
        let Some((pass, since)) = self.pass.take() else { return Ok(Polled::Moved) };
        let (OpenQuery { program, inputs, pool, budget, .. }, until) = (&self.query, self.query.cursors());
        let late = pass.filter.as_ref().and_then(|passed| self.horizon.correction(program, passed));
        if let Some((coverage, since)) = late.zip(since) {
            let (query, workers) = ((program, &self.shape), (pool, budget));
            self.correction = Some(Correction::new(query, workers, inputs, [&since, &until], coverage)?);
        }
        self.advance_horizon(&pass, &until)?;
        self.snapshots.add_pass(pass.changes);
        Ok(if self.correction.is_some() { Polled::Idle(Duration::ZERO) } else { self.end_checkpoint() })
    }

    fn end_checkpoint(&mut self) -> Polled {
        (self.passes_done, self.last_barrier) = (self.passes_done + 1, None);
        if let Some(mapping) = self.successor.take() {
            self.engine = Engine::Mapping(mapping);
        }
        if let Some(took) = self.began.take().map(|began| began.elapsed().as_secs_f64()) {
            let state = if let Engine::View(view) = &self.engine { view.state_bytes.div_ceil(1 << 20) } else { 0 };
            let (name, origin) =
                (&self.query.context.spec.name, if self.is_restored { " from a snapshot" } else { "" });
            log::info!("{name}: computed its query{origin} in {took:.1} s, with {state} MiB of state");
        }
        self.renew_registrations();
        Polled::Barrier
    }

    /// A restart needs the changes since the last snapshot.
    fn renew_registrations(&mut self) {
        let mut registrations = self.query.registrations.lock();
        registrations.outlive_the_job |= self.snapshots.cursors.is_some();
        registrations.renew(self.snapshots.cursors.clone().unwrap_or_else(|| self.query.cursors()));
    }

    /// Between two passes: ends a snapshot that is ready, and begins one that is due.
    fn take_snapshots(&mut self) -> Result<()> {
        let Engine::View(view) = &mut self.engine else { return Ok(()) };
        let has_finished = self.snapshots.finish(view)?;
        self.snapshots.begin_if_due(view, (self.query.cursors(), &self.horizon), self.last_barrier);
        if has_finished {
            self.renew_registrations();
        }
        Ok(())
    }

    fn catch_up(&mut self, mut catching_up: CatchingUp) -> Result<ViewOutput> {
        let output = catching_up.pass.next(&mut self.engine);
        if let Ok(ViewOutput::Done(_)) = output {
            self.snapshots.add_pass(catching_up.pass.changes);
            self.advance_horizon(&catching_up.pass, &catching_up.until)?;
            if let Some((pass, _)) = &mut self.pass {
                pass.filter = self.horizon.filter(&self.query.program);
            }
            return Ok(ViewOutput::NothingYet);
        }
        let is_replay = self.catching_up.insert(catching_up).is_replay;
        output.map(|output| if is_replay { ViewOutput::NothingYet } else { output })
    }

    fn step(&mut self) -> Result<Polled> {
        let (output, has_new_keys) = match (self.catching_up.take(), &mut self.pass, &mut self.correction) {
            (Some(catching_up), ..) => (self.catch_up(catching_up)?, false),
            // A view gives each key once in a pass.
            (_, Some((pass, _)), _) => {
                (pass.next(&mut self.engine)?, pass.is_into_empty && matches!(self.engine, Engine::View(_)))
            }
            (_, _, Some(correction)) => (correction.next()?, false),
            _ => (ViewOutput::NothingYet, false),
        };
        Ok(match output {
            ViewOutput::Changes(changes) => self.query.deliver(changes, has_new_keys),
            ViewOutput::Failed(rows) => self.query.reject(rows),
            ViewOutput::NothingYet => Polled::Idle(Duration::ZERO),
            ViewOutput::Done(_) if self.correction.take().is_some() => self.end_checkpoint(),
            ViewOutput::Done(_) => self.end_pass()?,
        })
    }

    /// Gives each input its snapshot, and returns those that they had.
    fn replace_snapshots(&mut self, mut snapshots: Vec<TableSnapshot>) -> Vec<TableSnapshot> {
        for (input, snapshot) in self.query.inputs.iter_mut().zip(&mut snapshots) {
            std::mem::swap(&mut input.snapshot, snapshot);
        }
        snapshots
    }

    /// Begins the pass that takes the inputs to these snapshots, unless they have the same rows.
    fn begin_pass(&mut self, snapshots: Vec<TableSnapshot>) -> Result<()> {
        let since = self.query.cursors();
        let earlier = self.replace_snapshots(snapshots);
        let (OpenQuery { program, inputs, .. }, until) = (&self.query, self.query.cursors());
        if until != since {
            let pass = Pass::onward(program, inputs, [&since, &until], &self.scratch, self.horizon.filter(program));
            if pass.is_err() {
                self.replace_snapshots(earlier);
            }
            self.pass = Some((pass?, Some(since)));
        }
        Ok(())
    }

    fn take_epoch(&mut self) -> Result<Polled> {
        self.take_snapshots()?;
        let OpenQuery { epoch_tracker, context, inputs, registrations, .. } = &self.query;
        let snapshot_pause = if self.snapshots.is_pending() { SNAPSHOT_POLL } else { Duration::MAX };
        let pause = registrations.lock().save_if_due().min(snapshot_pause);
        if std::mem::take(&mut self.should_look)
            && self.repairs_with.is_none()
            && repair::is_requested(&context.spec.storage)?
        {
            return Err(Error::Changed("a repair was asked for".into()));
        }
        let turn = epoch_tracker.next(&context.spec.name);
        self.query.check_columns()?;
        let has_command = epoch_tracker.take_command(&context.spec.name);
        if let Engine::View(view) = &self.engine
            && (has_command || matches!(turn, Turn::Take(..)))
        {
            self.snapshots.check_commands(view, inputs, has_command)?;
        }
        match turn {
            Turn::Take(epoch, snapshots) => {
                self.begin_pass(snapshots)?;
                self.query.epoch = epoch;
                Ok(Polled::Idle(Duration::ZERO))
            }
            Turn::Wait => Ok(Polled::Idle(pause)),
            Turn::Over if self.snapshots.is_pending() => Ok(Polled::Idle(pause)),
            Turn::Over => Ok(Polled::End),
            Turn::Orphaned(input) => Err(super::orphaned(&input)),
        }
    }

    fn is_at_work(&self) -> bool {
        self.pass.is_some() || self.correction.is_some()
    }
}

/// Rows whose input has expired cannot be computed again, so nothing may replace the table, or mistake them for others.
fn check_frozen_rows_stay(query: &OpenQuery, horizon: &Horizon, stored: Option<&StagePosition>) -> Result<()> {
    let kept_by = stored.and_then(|stored| stored.kept_by.as_ref());
    let change = match (kept_by, &query.program.time) {
        _ if !horizon.has_frozen_rows() => return Ok(()),
        _ if query.is_rebuilding => "be built anew".to_owned(),
        _ if query.context.is_retyped => "give a column another type".to_owned(),
        (Some(earlier), Some(time)) if *earlier != time.name => format!("go by `{}` instead of `{earlier}`", time.name),
        _ => return Ok(()),
    };
    Err(Error::Refused(format!(
        "it keeps rows whose input has expired, so it cannot {change}; undo that, or write to a new table"
    )))
}

fn unless_changed(pass: Result<Pass>) -> Result<Option<Pass>> {
    match pass {
        Err(Error::Changed(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// The inputs' commits in a position, if they still have them all.
fn cursors_in(inputs: &[InputReader], position: &StagePosition) -> Result<Option<Cursors>> {
    inputs.iter().map(|input| input.cursor_in(position)).collect()
}

impl QueryFeed for StageFeed {
    fn look(&mut self) {
        self.should_look = true;
    }

    fn is_in_first_pass(&self) -> bool {
        self.passes_done == 0
    }
}

impl Feed for StageFeed {
    fn next(&mut self, _: Limit) -> Result<Polled> {
        if !self.is_at_work() {
            return self.take_epoch();
        }
        if std::mem::take(&mut self.must_truncate) {
            return Ok(self.query.truncate());
        }
        let stepped = self.step();
        // The checkpoint must not end with a part of a pass.
        self.has_failed = stepped.is_err();
        match stepped {
            // The next opening would meet the same changes.
            Err(error) if error.kind() == ErrorKind::Changed => self.store.give_up_snapshot().and(Err(error)),
            polled => polled,
        }
    }

    fn can_checkpoint(&self) -> bool {
        !self.is_at_work() && !self.has_failed
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        self.last_barrier.get_or_insert(checkpoint);
        self.snapshots.barrier(checkpoint);
        let position = to_position(&StagePosition::new(&self.query.program, &self.query.inputs))?;
        Ok(FeedBarrier { positions: vec![(self.query.id, position)], ..FeedBarrier::default() })
    }

    fn measure(&self) -> Measure {
        Some(Backlog { unit: Unit::Commits, done: self.passes_done, left: self.is_at_work().into() }).into()
    }

    fn standing(&self) -> Standing {
        Standing { aligned: vec![self.query.id], epoch: Some(self.query.epoch) }
    }

    fn detach(&mut self, _: InputId, _: Checkpoint) {
        self.repairs_with = None;
        self.snapshots.give_up();
    }

    /// Each change that a restart replays is a few lookups, which are slow while its state is only on an object store.
    fn finish(&mut self) {
        let began = Instant::now();
        self.snapshots.hasten();
        while !self.is_at_work() && self.take_snapshots().is_ok() && self.snapshots.is_pending() {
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
            .map_or(Ok(()), |_| repair::withdraw(&self.query.context.spec.storage))
    }
}

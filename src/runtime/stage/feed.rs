//! The feed of a stage. It takes an epoch, gives the changes of one pass, and ends the checkpoint there.
//!
//! Invariant: the table that a checkpoint commits equals the query over the commits in its position.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::epoch_tracker::{EpochTracker, Turn};
use super::inputs::{InputReader, StagePosition};
use super::pass::{Engine, Pass, shape, text_places};
use super::registrations::ReaderRegistrations;
use super::{POLL_INTERVAL, repair};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::dataflow::{Budget, Checkpoint};
use crate::format::{Decoded, Origins};
use crate::hudi::progress::Position;
use crate::hudi::time::InstantTime;
use crate::source::{Chunk, Delivery, Feed, Limit, Measure, Polled, to_position};
use crate::sql::{Mapping, Program, View, ViewOutput};
use crate::status::{Backlog, Unit};
use crate::write::{Epoch, Standing, TableId, WriteContext};

/// How often it looks whether a repair has been asked for.
const LOOKING: Duration = Duration::from_secs(1);

/// What a stage's round begins with.
pub struct StageStart {
    pub epoch_tracker: Arc<EpochTracker>,
    pub program: Arc<Program>,
    pub target: Arc<WriteContext>,
    pub position: Option<Position>,
    pub epoch: Epoch,
    pub inputs: Vec<InputReader>,
    pub registrations: Arc<Mutex<ReaderRegistrations>>,
}

pub struct StageFeed {
    epoch_tracker: Arc<EpochTracker>,
    program: Arc<Program>,
    target: Arc<WriteContext>,
    inputs: Vec<InputReader>,
    epoch: Epoch,
    engine: Engine,
    /// Takes the view's place after the first pass.
    successor: Option<Mapping>,
    pass: Option<Pass>,
    passes_done: u64,
    must_truncate: bool,
    registrations: Arc<Mutex<ReaderRegistrations>>,
    /// A repair was asked for, and is done once this checkpoint is committed.
    repairs_with: Option<Checkpoint>,
    looked_at: Instant,
    /// When the first pass began, until it has ended.
    began: Option<Instant>,
}

impl StageFeed {
    pub fn new(start: StageStart, workers: usize, budget: &Arc<Budget>) -> Result<Self> {
        let StageStart { epoch_tracker, program, target, position, epoch, inputs, registrations } = start;
        let (shape, is_repair) = (shape(&target)?, repair::is_requested(&target.spec.storage)?);
        // Where several values name one partition, a change does not tell which of them the row had before.
        let is_plain =
            |input: &InputReader| text_places(&input.snapshot.table.config.layout, input.schema.columns()).is_empty();
        let mut mapping =
            Mapping::new(&program, &shape)?.filter(|_| shape.text_places.is_empty() && inputs.iter().all(is_plain));
        registrations.lock().outlive_the_job = mapping.is_some();
        let mark = position
            .as_ref()
            .map(StagePosition::parse)
            .transpose()?
            .filter(|mark| mark.query == program.checksum && mark.dialect == StagePosition::DIALECT && !is_repair);
        let resumed = mark
            .filter(|_| mapping.is_some())
            .and_then(|mark| resume(&program, &inputs, &mark).transpose())
            .transpose()?;
        let stored = Some(&*target).filter(|target| !target.is_retyped && !target.slices.is_empty());
        let engine = match mapping.take_if(|_| resumed.is_some() || stored.is_none()) {
            Some(mapping) => Engine::Mapping(mapping),
            None => Engine::View(View::start(&program, &shape, workers, budget)?.into()),
        };
        let began = resumed.is_none().then(Instant::now);
        let pass = match resumed {
            Some(pass) => pass,
            None => Pass::whole(&program, &inputs, &cursors(&inputs), stored, mapping.is_some())?,
        };
        Ok(Self {
            must_truncate: target.is_retyped,
            repairs_with: is_repair.then_some(1),
            successor: mapping,
            pass: Some(pass),
            passes_done: 0,
            looked_at: Instant::now(),
            epoch_tracker,
            program,
            target,
            inputs,
            epoch,
            engine,
            registrations,
            began,
        })
    }

    fn deliver(&self, changes: ChangeBatch, truncates: bool) -> Polled {
        let (records, bytes) = (changes.ops.len(), changes.rows.get_array_memory_size());
        let origins = Origins::numbered(self.target.spec.name.as_str().into(), 0, records);
        let decode =
            Box::new(move || Ok(vec![(0, Decoded { truncates, ..Decoded::new(changes, origins, Vec::new()) })]));
        Polled::Chunk(Delivery { chunk: Chunk { records, bytes, decode }, tables: [0].into(), is_load: false })
    }

    fn end_pass(&mut self) -> Polled {
        (self.pass, self.passes_done) = (None, self.passes_done + 1);
        if let Some(mapping) = self.successor.take() {
            self.engine = Engine::Mapping(mapping);
        }
        if let Some(took) = self.began.take().map(|began| began.elapsed().as_secs_f64()) {
            let state = if let Engine::View(view) = &self.engine { view.state_bytes.div_ceil(1 << 20) } else { 0 };
            log::info!("{}: computed its query in {took:.1} s, with {state} MiB of state", self.target.spec.name);
        }
        self.registrations.lock().renew(cursors(&self.inputs));
        Polled::Cut
    }

    fn take_epoch(&mut self) -> Result<Polled> {
        if self.looked_at.elapsed() >= LOOKING {
            self.looked_at = Instant::now();
            self.registrations.lock().save();
            if self.repairs_with.is_none() && repair::is_requested(&self.target.spec.storage)? {
                return Err(Error::Changed("a repair was asked for".into()));
            }
        }
        let turn = self.epoch_tracker.next(&self.target.spec.name, POLL_INTERVAL);
        if let Some(input) = self.inputs.iter().find(|input| self.epoch_tracker.columns(&input.origin) != input.filled)
        {
            return Err(Error::Changed(format!("its input {} has other columns", input.origin.name())));
        }
        match turn {
            Turn::Take(epoch, snapshots) => {
                let since = cursors(&self.inputs);
                let earlier: Vec<_> = self
                    .inputs
                    .iter_mut()
                    .zip(snapshots)
                    .map(|(input, snapshot)| std::mem::replace(&mut input.snapshot, snapshot))
                    .collect();
                match (cursors(&self.inputs) != since)
                    .then(|| Pass::onward(&self.program, &self.inputs, &since))
                    .transpose()
                {
                    Ok(pass) => (self.pass, self.epoch) = (pass, epoch),
                    Err(error) => {
                        self.inputs.iter_mut().zip(earlier).for_each(|(input, snapshot)| input.snapshot = snapshot);
                        return Err(error);
                    }
                }
                Ok(Polled::Idle(Duration::ZERO))
            }
            Turn::Wait => Ok(Polled::Idle(Duration::ZERO)),
            Turn::Over => Ok(Polled::End),
            Turn::Orphaned(input) => Err(super::orphaned(&input)),
        }
    }
}

fn cursors(inputs: &[InputReader]) -> Vec<InstantTime> {
    inputs.iter().map(InputReader::cursor).collect()
}

/// The pass of a stage without state that goes on where it was, if its input still has the changes since then.
fn resume(program: &Program, inputs: &[InputReader], mark: &StagePosition) -> Result<Option<Pass>> {
    let Some(since) = mark.inputs.get(inputs[0].origin.name()) else { return Ok(None) };
    match inputs[0].has_commit(*since)?.then(|| Pass::onward(program, inputs, &[*since])).transpose() {
        Err(Error::Changed(_)) => Ok(None),
        other => other,
    }
}

impl Feed for StageFeed {
    fn next(&mut self, _: Limit) -> Result<Polled> {
        let Some(pass) = &mut self.pass else { return self.take_epoch() };
        if std::mem::take(&mut self.must_truncate) {
            let nothing = arrow::array::RecordBatch::new_empty(self.target.schema.columns().clone());
            return Ok(self.deliver(ChangeBatch::uniform(Op::Upsert, nothing), true));
        }
        Ok(match pass.next(&mut self.engine)? {
            ViewOutput::Changes(changes) => self.deliver(changes, false),
            ViewOutput::NothingYet => Polled::Idle(Duration::ZERO),
            ViewOutput::Done(_) => self.end_pass(),
        })
    }

    fn can_cut(&self) -> bool {
        self.pass.is_none()
    }

    fn cut(&mut self, _: Checkpoint) -> Result<Vec<(TableId, Position)>> {
        let inputs = self.inputs.iter().map(|input| (input.origin.name().to_owned(), input.cursor())).collect();
        Ok(vec![(
            0,
            to_position(&StagePosition { query: self.program.checksum, dialect: StagePosition::DIALECT, inputs })?,
        )])
    }

    fn measure(&self) -> Measure {
        Some(Backlog { unit: Unit::Commits, done: self.passes_done, left: self.pass.is_some().into() }).into()
    }

    fn standing(&self) -> Standing {
        Standing { aligned: vec![0], epoch: Some(self.epoch) }
    }

    fn stop(&mut self, _: TableId, _: Checkpoint) {
        self.repairs_with = None;
    }

    fn settle(&mut self, before: Checkpoint) -> Result<()> {
        self.repairs_with
            .take_if(|checkpoint| *checkpoint < before)
            .map_or(Ok(()), |_| repair::withdraw(&self.target.spec.storage))
    }
}

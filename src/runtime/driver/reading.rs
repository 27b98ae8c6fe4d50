//! Reads a feed as fast as the memory budget allows, and decides where checkpoints end.

use std::collections::BTreeMap;
use std::convert::identity;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::{AttachedTable, DriverEvent, DriverRole, Membership, OpenCheckpoint, SourceDriver};
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::cluster::Cluster;
use crate::dataflow::{MemoryUse, Reservation};
use crate::hudi::progress::Positions;
use crate::runtime::chain::SourceEvent;
use crate::runtime::decode::{ChunkDecoder, Decoding, RemoteSplit, SourceChunk};
use crate::source::{Checkpointing, Delivery, Feed, FeedBarrier, Limit, Polled, Split, Standing};
use crate::stage::Alignment;
use crate::write::{TableId, WriterEvent};

/// The longest wait for memory or for a commit before it looks again at whether to stop.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// Stages wait this long for what came while no job ran, which may fix the very row that stopped one.
const FIRST_LOOK: Duration = Duration::from_secs(2);
/// How many checkpoints may have ended and not yet be committed.
const MAX_UNCOMMITTED: u64 = 2;
/// What a record takes as a row of the rejects table, however short it is.
const REJECT_BYTES: usize = 256;
/// Even the narrowest row takes this much on its way, with its record key, its hash and its file group.
const KEYED_BYTES: usize = 96;
/// If all its records are bad, a chunk may take this many times its usual size.
const REJECTS_GROWTH: usize = 4;

impl<F: Feed + ?Sized> SourceDriver<F> {
    /// Whether a checkpoint may end here: the feed is between two transactions, or is read no more.
    pub(super) fn can_checkpoint(&self) -> bool {
        self.ending.is_some() || self.feed.as_ref().is_none_or(|feed| feed.can_checkpoint())
    }

    /// Reads at most one chunk. Returns how long it can wait.
    pub(super) fn read(&mut self) -> Duration {
        let Checkpointing { interval, max_records } = *self.resources.checkpointing.lock();
        let can_checkpoint = self.can_checkpoint();
        if self.context.stop.is_raised() || (self.should_end && can_checkpoint) {
            self.end(Ok(()));
            return Duration::ZERO;
        }
        // An idle source is polled often, and where it stands takes a look at each table.
        let is_resting = matches!(self.role, DriverRole::Source) && self.is_idle && !self.lag_tracker.is_due();
        if !is_resting && (self.open.number > 1 || self.open.since.elapsed() >= interval.min(FIRST_LOOK)) {
            self.announce();
        }
        self.measure();
        let uncommitted = self.open.number.saturating_sub(self.committed);
        let can_end = self.open.has_moved && can_checkpoint;
        let is_full = can_end && (self.open.must_end || self.open.records >= max_records);
        let until_due = interval.saturating_sub(self.open.since.elapsed());
        let is_due = can_end && until_due.is_zero() && (self.is_idle || !self.is_bulk_load());
        // By time, only once the last one is committed: slow commits then make checkpoints larger, not more.
        if (is_full && uncommitted < MAX_UNCOMMITTED) || (is_due && uncommitted == 0) {
            self.barrier();
        } else if is_full {
            self.status.backpressure.time(|| self.signal.wait(POLL_INTERVAL));
        } else if let Some(wait) = self.ask_at.and_then(|at| at.checked_duration_since(Instant::now())) {
            return if can_end && !until_due.is_zero() { wait.min(until_due) } else { wait };
        } else if self.must_give_way(interval) {
            return POLL_INTERVAL;
        } else if self.status.backpressure.time(|| self.context.budget.wait_for_room(POLL_INTERVAL))
            && let Err(error) = self.poll(max_records)
        {
            self.end(Err(error));
        }
        Duration::ZERO
    }

    fn must_give_way(&self, interval: Duration) -> bool {
        matches!(self.role, DriverRole::Load(_)) && self.resources.load_pacing.holds_loads(interval, Instant::now())
    }

    /// A history load ends a checkpoint by time only when it has caught up, so that its files are full.
    fn is_bulk_load(&self) -> bool {
        self.tables.values().all(|table| table.context.spec.is_bulk() || table.holds_rejects())
    }

    fn poll(&mut self, max_records: usize) -> Result<()> {
        if self.decoders.is_empty() {
            self.decoders = (0..self.sources.len()).map(|source| Arc::new(self.decoder(source))).collect();
        }
        let bytes = self.context.budget.chunk_bytes();
        let mut records = max_records.saturating_sub(self.open.records);
        if self.decoders[0].rejects.is_some() {
            records = records.min(REJECTS_GROWTH * bytes / REJECT_BYTES);
        }
        let Some(feed) = &mut self.feed else { return Ok(()) };
        let polled = feed.next(Limit { bytes, records: records.max(1) })?;
        self.is_idle = matches!(polled, Polled::Idle(pause) if !pause.is_zero());
        match polled {
            Polled::Chunk(delivery) => self.deliver(delivery),
            Polled::Moved => self.open.has_moved = true,
            Polled::Barrier => self.open.hasten(),
            Polled::Idle(pause) => {
                self.ask_at = Some(Instant::now() + pause.min(LONGEST_PAUSE));
                self.lag_tracker.rest();
                self.commit_caught_up_tables();
            }
            Polled::Failed(failures) => {
                self.fail(failures.into_iter().map(|(input, error)| (input.table, error)).collect())
            }
            Polled::SchemaChanged(what) => self.events.push(DriverEvent::SchemaChanged(what)),
            Polled::LoadRequested(table) => self.events.push(DriverEvent::LoadRequested(table)),
            Polled::End => {
                self.is_exhausted = true;
                self.open.has_moved |= self.tables.values().any(|table| table.has_parts);
                self.end(Ok(()));
            }
        }
        Ok(())
    }

    /// A table that has been away has waited long enough, so its rows do not wait for the interval too.
    fn commit_caught_up_tables(&mut self) {
        let has_rows = |id: &&TableId| self.tables.get(id).is_some_and(|table| table.has_rows);
        let waiting: Vec<_> = self.catching_up.iter().filter(has_rows).collect();
        if self.is_idle && !waiting.is_empty() {
            let behind = self.tables_behind();
            self.open.must_end |= waiting.into_iter().any(|id| !behind.contains(id));
        }
    }

    /// Those that the feed reads apart from the others.
    fn tables_behind(&self) -> HashSet<TableId> {
        self.feed.iter().flat_map(|feed| feed.measure().behind).map(|input| input.table).collect()
    }

    fn decoder(&self, source: usize) -> ChunkDecoder {
        let mut decoder = ChunkDecoder {
            redaction: self.redaction.clone(),
            events: Some(self.chain.event_sender.clone()),
            ..ChunkDecoder::new(self.sources[source].clone())
        };
        if let DriverRole::Load(rejects) = &self.role {
            decoder.is_load = true;
            decoder.rejects = rejects.as_ref().map(|rejects| rejects.route.clone());
        }
        let tables = self.tables.values().filter(|table| table.membership != Membership::Left);
        for input in tables.flat_map(|table| &table.inputs).filter(|input| input.source == source) {
            match input.route.holds_rejects() {
                true => decoder.rejects = Some(input.route.clone()),
                false => decoder.routes.entry(input.number).or_default().push(input.route.clone()),
            }
        }
        // Tables attach in any order, and a bad record names those that refuse it.
        for routes in decoder.routes.values_mut() {
            routes.sort_by(|one, other| one.context.spec.name.cmp(&other.context.spec.name));
        }
        decoder
    }

    fn deliver(&mut self, mut delivery: Delivery) {
        let (records, decoder) = (delivery.chunk.records, self.decoders[delivery.source].clone());
        self.open.records += records;
        let status = self.status.clone();
        let count = move |records| status.reading.lock().records += records;
        match delivery.chunk.split.as_ref().and_then(|split| split.unread()?.pending.as_ref()) {
            Some(pending) => pending.on_count(count),
            None => count(records as u64),
        }
        let mut fills_unchanged = false;
        for id in delivery.tables.iter() {
            if let Some(table) = self.tables.get_mut(&id.table) {
                table.has_rows = true;
                fills_unchanged |= table.inputs[0].route.needs_source_order() && !decoder.is_load;
            }
        }
        let least_bytes = records * if decoder.rejects.is_some() { REJECT_BYTES } else { KEYED_BYTES };
        let held = self.context.budget.reserve(MemoryUse::InFlight, delivery.chunk.bytes.max(least_bytes));
        let undecoded = self.context.budget.reserve(MemoryUse::Undecoded, delivery.chunk.bytes);
        let load_rejects = if let DriverRole::Load(rejects) = &self.role { rejects.clone() } else { None };
        let blocks = delivery.chunk.split.as_ref().is_some_and(Split::blocks_leader);
        let split = Cluster::get().and_then(|_| RemoteSplit::of(&mut delivery, &decoder));
        let decode = move || {
            let mut batches = decoder.decode(delivery);
            drop(undecoded);
            if let Some(load_rejects) = load_rejects {
                load_rejects.forward(&mut batches);
            }
            batches
        };
        self.send_chunk(Decoding { decode: Box::new(decode), blocks, split }, fills_unchanged, held);
    }

    /// Numbers a chunk, and sends it into the open checkpoint.
    pub(super) fn send_chunk(&mut self, decoding: Decoding, fills_unchanged: bool, held: Reservation) {
        let (sequence, filled) = self.sequences;
        self.sequences = (sequence + 1, filled + u64::from(fills_unchanged));
        self.open.has_moved = true;
        let chunk =
            SourceChunk { sequence, fill_sequence: fills_unchanged.then_some(filled), decoding, held: held.into() };
        self.chain.source.send(SourceEvent::Chunk(chunk));
    }

    fn measure(&mut self) {
        if let Some(feed) = self.feed.as_ref().filter(|_| self.lag_tracker.is_due()) {
            for table in self.lag_tracker.take(feed.measure(), self.committed, self.open.records > 0) {
                self.succeed(table);
            }
        }
    }

    /// Reads no more. What came before is committed, unless that would split a transaction.
    pub fn end(&mut self, outcome: Result<()>) {
        if self.feed.is_none() {
            return;
        }
        if let Some(ending) = &mut self.ending {
            if ending.is_ok() {
                *ending = outcome;
            }
            return;
        }
        if self.can_checkpoint() {
            self.barrier();
        }
        // A source's tables outlast its server and its storage.
        let outlasts = |error: &&Error| {
            matches!(self.role, DriverRole::Source) && (error.is_interruption() || error.kind() == ErrorKind::Storage)
        };
        let fatal = outcome.as_ref().err().filter(|error| !outlasts(error)).cloned();
        if self.ending.is_none() {
            self.ending = Some(outcome);
        }
        match fatal {
            Some(error) => self.abort_where(|_| true, &error),
            None => {
                self.abort_where(|has_rows| has_rows, &Error::Changed("it was interrupted in a transaction".into()))
            }
        }
        self.barrier();
    }

    /// Bad records may be committed early, so the rejects table stays.
    fn abort_where(&mut self, is_aborted: impl Fn(bool) -> bool, error: &Error) {
        let tables = self.tables.iter().filter(|(_, table)| is_aborted(table.has_rows) && !table.holds_rejects());
        for table in tables.map(|(id, _)| *id).collect::<Vec<TableId>>() {
            self.abort(table, error.clone());
        }
    }

    /// Ends the open checkpoint, if it has anything.
    pub(super) fn barrier(&mut self) {
        if !self.open.has_moved {
            return self.announce();
        }
        if let DriverRole::Load(Some(rejects)) = &self.role
            && let Err(error) = rejects.commit()
        {
            self.abort_where(|_| true, &error);
        }
        let number = self.open.number;
        let feed = self.feed.as_mut().filter(|_| self.ending.is_none());
        let FeedBarrier { positions, parts, leaving } = match feed.map(|feed| feed.barrier(number)) {
            None => FeedBarrier::default(),
            Some(Ok(barrier)) => barrier,
            Some(Err(error)) => {
                self.abort_where(|has_rows| has_rows, &error);
                self.ending = Some(Err(error));
                FeedBarrier::default()
            }
        };
        for (id, position) in parts {
            let table = self.tables.get_mut(&id.table).filter(|table| table.membership != Membership::Left);
            if let Some(input) = table.and_then(|table| table.input(id)) {
                let positions = [(input.name.clone(), position)].into();
                self.chain.source.send(SourceEvent::Report(WriterEvent::Precommit(id.table, positions)));
            }
        }
        let mut by_table = BTreeMap::<TableId, Positions>::new();
        for (id, position) in positions {
            let table = self.tables.get_mut(&id.table).filter(|table| table.membership != Membership::Left);
            if let Some(input) = table.and_then(|table| table.input(id)) {
                input.position = Some(position.clone());
                by_table.entry(id.table).or_default().insert(input.name.clone(), position);
            }
        }
        let is_load = matches!(self.role, DriverRole::Load(_));
        let mut left = Vec::new();
        for (id, table) in self.tables.iter_mut().filter(|(_, table)| table.membership != Membership::Left) {
            let had_rows = std::mem::take(&mut table.has_rows) || table.has_parts;
            if let Some(positions) = by_table.remove(id).or_else(|| table.holds_rejects().then(Positions::new)) {
                table.has_parts = had_rows && table.context.spec.overwrites() && !self.is_exhausted;
                let end = if table.has_parts { WriterEvent::Precommit } else { WriterEvent::Barrier };
                self.chain.source.send(SourceEvent::Report(end(*id, positions)));
            }
            for input in &mut table.inputs {
                input.was_sent_away |= leaving.contains(&input.route.id);
            }
            // A load takes a table's inputs one after another.
            let mut sent_away = table.inputs.iter().map(|input| input.was_sent_away);
            let is_done = if is_load { sent_away.all(identity) } else { sent_away.any(identity) };
            if is_done || table.membership == Membership::Leaving {
                left.push(*id);
            }
        }
        self.chain.source.send(SourceEvent::Barrier);
        if !self.catching_up.is_empty() {
            let behind = self.tables_behind();
            self.catching_up.retain(|id| behind.contains(id));
        }
        self.lag_tracker.barrier(number);
        if matches!(self.role, DriverRole::Source) {
            self.resources.load_pacing.begin_commits(&self.status.name, Instant::now());
        }
        self.open = OpenCheckpoint::new(number + 1);
        for table in left {
            self.release(table, number, false);
        }
        self.announce();
    }

    /// Until the feed moves on, it stands where the last checkpoint ended.
    fn announce(&mut self) {
        let is_still = !self.open.has_moved && self.ending.is_none();
        if let Some(feed) = self.feed.as_ref().filter(|feed| is_still && feed.can_checkpoint()) {
            let Standing { aligned, epoch } = feed.standing();
            let inputs: HashSet<_> = aligned.into_iter().collect();
            let is_aligned = |table: &AttachedTable| {
                !table.has_parts && table.inputs.iter().all(|input| inputs.contains(&input.route.id))
            };
            let aligned = self.tables.iter().filter(|(_, table)| is_aligned(table)).map(|(id, _)| *id).collect();
            self.publisher.stand(self.open.number - 1, Alignment { aligned, epoch });
        }
    }
}

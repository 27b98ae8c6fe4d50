//! The stream writer: buffers changes by file group, and flushes them under memory pressure or at the barrier.
//!
//! Invariant: it holds a checkpoint back until every file of it is durable and reported. It writes only
//! under an instant that the coordinator has opened, so while one checkpoint commits, the next just buffers.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Targets;
use super::buffer::Buffer;
use super::flush::GroupFiles;
use super::messages::{Assigned, CoordinatorEvent, TableId, WriterEvent};
use super::unchanged_values;
use crate::base::error::Result;
use crate::dataflow::{
    Checkpoint, Context, Flow, Frontier, MemoryUse, Operator, OperatorOutput, Tasks, Waker, earliest,
};
use crate::hudi::metadata::WriteStat;

/// Large flushes are bound by the processor and hold memory. Small ones mostly wait for the disk.
const LARGE_FLUSHES: usize = 2;
const SMALL_FLUSHES: usize = 8;
const SMALL_FLUSH_BYTES: usize = 2 << 20;
const MAX_STAGED_BYTES: usize = 16 << 20;
/// A smaller buffer is deduplicated only when it is flushed.
const LARGE_BUFFER_BYTES: usize = 80 << 20;

/// The last is the generation.
type Key = (Checkpoint, TableId, u32);

struct StreamWriter {
    targets: Targets,
    leader: usize,
    output: OperatorOutput<WriterEvent>,
    buffers: BTreeMap<Key, Buffer>,
    /// For each table, the first checkpoint that it will not commit.
    stopped_at: Vec<Checkpoint>,
    /// Labelled with their buffer and the bytes they took from it.
    flushes: Tasks<(Key, usize), (Option<GroupFiles>, Vec<WriteStat>)>,
    flushing_bytes: usize,
    waker: Arc<Waker>,
}

pub fn stream_writer<'scope>(
    assigned: Flow<'scope, Assigned>,
    coordinator_events: Flow<'scope, CoordinatorEvent>,
    context: &Context,
    targets: &Targets,
    leader: usize,
) -> Flow<'scope, WriterEvent> {
    let mut operator = Operator::new("StreamWriter", assigned.scope(), context);
    let (mut input, mut coordinator_events) = (operator.input(assigned), operator.input(coordinator_events));
    let (output, reports) = operator.output();
    let budget = context.budget.clone();

    let mut held = budget.reserve(MemoryUse::Buffered, 0);
    let mut writer = StreamWriter {
        targets: targets.clone(),
        leader,
        output,
        buffers: BTreeMap::new(),
        stopped_at: vec![Checkpoint::MAX; targets.len()],
        flushes: Tasks::new(&operator, context),
        flushing_bytes: 0,
        waker: Arc::new(operator.waker()),
    };
    budget.add_writer(&writer.waker);
    operator.build(move || {
        let threshold = budget.flush_threshold();
        coordinator_events.receive().into_iter().for_each(|(_, coordinator_event)| writer.hear(coordinator_event));
        for (checkpoint, assigned) in input.receive() {
            writer.buffer(checkpoint, assigned, threshold);
        }
        writer.collect_flushes();
        writer.start_flushes(input.frontier(), threshold);
        held.resize(writer.buffered_bytes() + writer.flushing_bytes);
        let oldest = writer.buffers.keys().next().map(|(checkpoint, ..)| *checkpoint);
        writer.output.advance(earliest([input.frontier(), oldest]));
    });
    reports
}

impl StreamWriter {
    fn hear(&mut self, coordinator_event: CoordinatorEvent) {
        match coordinator_event {
            CoordinatorEvent::Opened(table, checkpoint, writer) => {
                for (key, buffer) in self.buffers.range_mut((checkpoint, table, 0)..(checkpoint, table + 1, 0)) {
                    buffer.writer = Some(writer.in_generation(key.2));
                }
            }
            CoordinatorEvent::Stopped(table, checkpoint) => self.stop(table, checkpoint),
            _ => {}
        }
    }

    /// A running flush keeps its checkpoint open, so that the rollback finds all its files.
    fn stop(&mut self, table: TableId, from: Checkpoint) {
        self.stopped_at[table] = self.stopped_at[table].min(from);
        for (_, buffer) in self.buffers.range_mut((from, 0, 0)..).filter(|((_, held, _), _)| *held == table) {
            buffer.discard();
        }
    }

    fn fail_on(&mut self, (checkpoint, table, _): Key, result: Result<()>) {
        if let Err(error) = result {
            self.output.send(checkpoint, self.leader, WriterEvent::Failed(table, unchanged_values::halt(error)));
            self.stop(table, checkpoint);
        }
    }

    fn buffer(&mut self, checkpoint: Checkpoint, assigned: Assigned, threshold: usize) {
        let key = (checkpoint, assigned.table, assigned.generation);
        if checkpoint < self.stopped_at[assigned.table] {
            self.buffers.range_mut((key.0, key.1, 0)..key).for_each(|(_, truncated)| truncated.discard());
            let buffer = self.buffers.entry(key).or_default();
            buffer.add(assigned);
            if buffer.should_gather(MAX_STAGED_BYTES.min(threshold / 4)) {
                let gathered = buffer.gather(&self.targets[key.1], LARGE_BUFFER_BYTES.min(threshold / 2));
                self.fail_on(key, gathered);
            }
        }
    }

    fn buffered_bytes(&self) -> usize {
        self.buffers.values().map(Buffer::bytes).sum()
    }

    fn collect_flushes(&mut self) {
        for ((key, bytes), result) in self.flushes.results() {
            self.flushing_bytes -= bytes;
            let Some(buffer) = self.buffers.get_mut(&key) else { continue };
            buffer.flushing -= 1;
            let reported = result.map(|(files, stats)| {
                files.into_iter().for_each(|files| buffer.give_back(files));
                self.output.send(key.0, self.leader, WriterEvent::Written(key.1, key.2, stats));
            });
            self.fail_on(key, reported);
        }
    }

    fn start_flushes(&mut self, frontier: Frontier, threshold: usize) {
        let is_complete = |checkpoint| frontier.is_none_or(|open| checkpoint < open);
        let mut excess = self.buffered_bytes().saturating_sub(threshold);
        // Complete checkpoints first and oldest first, then the largest buffers.
        let mut keys: Vec<_> = self.buffers.keys().copied().collect();
        keys.sort_by_key(|key| (key.0, std::cmp::Reverse(self.buffers[key].bytes())));
        for key in keys {
            if is_complete(key.0) || excess > 0 {
                let started = self.flush(key, is_complete(key.0), &mut excess);
                self.fail_on(key, started);
            }
        }
        self.buffers.retain(|(checkpoint, ..), buffer| !(is_complete(*checkpoint) && buffer.is_done()));
    }

    fn flush(&mut self, key: Key, is_final: bool, excess: &mut usize) -> Result<()> {
        let Some(buffer) = self.buffers.get_mut(&key).filter(|buffer| !buffer.is_done()) else { return Ok(()) };
        let Some(writer) = buffer.writer.clone() else {
            if !std::mem::replace(&mut buffer.has_asked, true) {
                self.output.send(key.0, self.leader, WriterEvent::Wants(key.1));
            }
            *excess = excess.saturating_sub(buffer.bytes());
            return Ok(());
        };
        let target = &self.targets[key.1];
        let only_appends = writer.table.config.is_merge_on_read() && !target.spec.is_bulk();
        while is_final || *excess > 0 {
            let limit =
                if only_appends && self.flushing_bytes < SMALL_FLUSH_BYTES { SMALL_FLUSHES } else { LARGE_FLUSHES };
            if self.flushes.running() >= limit {
                break;
            }
            buffer.gather(target, usize::MAX)?;
            let Some((flush, bytes)) = buffer.take_largest(is_final) else { break };
            self.flushing_bytes += bytes;
            *excess = excess.saturating_sub(bytes);
            let (target, writer) = (target.clone(), writer.clone());
            self.flushes.spawn((key, bytes), move || flush.run(&target, &writer));
        }
        Ok(())
    }
}

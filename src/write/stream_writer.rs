//! The stream writer: buffers changes by file group, and flushes them under memory pressure or at the barrier.
//!
//! Invariant: it holds a checkpoint back until every file of it is durable and reported. It writes only
//! under an instant that the coordinator has opened, so while one checkpoint commits, the next just buffers.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;

use super::buffer::Buffer;
use super::flush::{FlushCause, Flushed};
use super::messages::{Assigned, CoordinatorEvent, Generation, TableId, WriterEvent};
use super::view_changes::KnownViews;
use super::{LEADER, WorkerTables};
use crate::base::error::Result;
use crate::dataflow::{
    Checkpoint, Context, Flow, Frontier, MemoryUse, Operator, OperatorOutput, TaskPool, Tasks, earliest,
};
use crate::hudi::data_writer::DataWriter;

/// Large flushes are bound by the processor and hold memory. Small ones mostly wait for the disk.
const LARGE_FLUSHES: usize = 2;
const SMALL_FLUSHES: usize = 8;
const SMALL_FLUSH_BYTES: usize = 2 << 20;
const MAX_STAGED_BYTES: usize = 16 << 20;
/// A smaller buffer is deduplicated only when it is flushed.
const LARGE_BUFFER_BYTES: usize = 80 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BufferId {
    checkpoint: Checkpoint,
    table: TableId,
    generation: Generation,
}

impl BufferId {
    fn all_generations(checkpoint: Checkpoint, table: TableId) -> RangeInclusive<Self> {
        Self { checkpoint, table, generation: 0 }..=Self { checkpoint, table, generation: Generation::MAX }
    }
}

struct StreamWriter {
    tables: WorkerTables,
    output: OperatorOutput<WriterEvent>,
    buffers: BTreeMap<BufferId, Buffer>,
    /// For each table that has stopped and is still open, the first checkpoint that it will not commit.
    stopped_at: HashMap<TableId, Checkpoint>,
    /// Labelled with their buffer and the bytes they took from it.
    flushes: Tasks<(BufferId, usize), Flushed>,
    views: KnownViews,
    flushing_bytes: usize,
}

/// Returns its reports to the coordinator.
pub fn stream_writer<'scope>(
    assigned: Flow<'scope, Assigned>,
    events: Flow<'scope, CoordinatorEvent>,
    context: &Context,
    tables: WorkerTables,
) -> Flow<'scope, WriterEvent> {
    let mut operator = Operator::new("StreamWriter", assigned.scope(), context);
    let mut input = operator.input(assigned);
    let mut events = operator.input(events);
    let (output, reports) = operator.output();
    let budget = context.budget.clone();
    let mut held = budget.reserve(MemoryUse::Buffered, 0);
    let waker = operator.waker();
    let mut share = None;
    let mut writer = StreamWriter {
        tables,
        output,
        buffers: BTreeMap::new(),
        stopped_at: HashMap::default(),
        flushes: Tasks::new(&operator, TaskPool::Write),
        views: KnownViews::default(),
        flushing_bytes: 0,
    };
    operator.build(move || {
        let threshold = budget.flush_threshold();
        for (_, event) in events.receive() {
            writer.hear(event);
        }
        for (checkpoint, assigned) in input.receive() {
            writer.buffer(checkpoint, assigned, threshold);
        }
        writer.collect_flushes();
        writer.start_flushes(input.frontier(), threshold);
        held.resize(writer.buffered_bytes() + writer.flushing_bytes);
        let oldest = writer.buffers.keys().next().map(|id| id.checkpoint);
        if oldest.is_none() {
            share = None;
        } else if share.is_none() {
            budget.add_writer(share.insert(Arc::new(waker.clone())));
        }
        writer.output.advance(earliest([input.frontier(), oldest]));
    });
    reports
}

impl StreamWriter {
    fn hear(&mut self, event: CoordinatorEvent) {
        match event {
            CoordinatorEvent::Opened(table, checkpoint, writer) => self.open(table, checkpoint, &writer),
            CoordinatorEvent::OpenedWithChanges(table, checkpoint, mut writer, changes) => {
                self.views.retain(|table| self.tables.context(table).is_some());
                writer.view = self.views.apply(table, changes);
                self.open(table, checkpoint, &writer);
            }
            CoordinatorEvent::Stopped(table, checkpoint) => self.stop(table, checkpoint),
            _ => {}
        }
    }

    fn open(&mut self, table: TableId, checkpoint: Checkpoint, writer: &DataWriter) {
        for (id, buffer) in self.buffers.range_mut(BufferId::all_generations(checkpoint, table)) {
            buffer.writer = Some(writer.in_generation(id.generation));
        }
    }

    /// A running flush keeps its checkpoint open, so that the rollback finds all its files.
    fn stop(&mut self, table: TableId, from: Checkpoint) {
        self.stopped_at.retain(|other, _| self.tables.context(*other).is_some());
        let stopped_at = self.stopped_at.entry(table).or_insert(from);
        *stopped_at = from.min(*stopped_at);
        for (id, buffer) in &mut self.buffers {
            if id.table == table && id.checkpoint >= from {
                buffer.discard();
            }
        }
    }

    fn fail_on(&mut self, id: BufferId, result: Result<()>) {
        if let Err(error) = result {
            self.output.send(id.checkpoint, LEADER, WriterEvent::Failed(id.table, error));
            self.stop(id.table, id.checkpoint);
        }
    }

    fn buffer(&mut self, checkpoint: Checkpoint, assigned: Assigned, threshold: usize) {
        let id = BufferId { checkpoint, table: assigned.table, generation: assigned.generation };
        let has_stopped = self.stopped_at.get(&id.table).is_some_and(|from| checkpoint >= *from);
        let Some(table) = self.tables.context(id.table).filter(|_| !has_stopped) else { return };
        for (_, truncated) in self.buffers.range_mut(BufferId { generation: 0, ..id }..id) {
            truncated.discard();
        }
        let buffer = self.buffers.entry(id).or_default();
        buffer.add(assigned);
        if buffer.should_gather(MAX_STAGED_BYTES.min(threshold / 4)) {
            let gathered = buffer.gather(&table, LARGE_BUFFER_BYTES.min(threshold / 2));
            self.fail_on(id, gathered);
        }
    }

    fn buffered_bytes(&self) -> usize {
        self.buffers.values().map(Buffer::bytes).sum()
    }

    fn collect_flushes(&mut self) {
        for ((id, bytes), result) in self.flushes.results() {
            self.flushing_bytes -= bytes;
            let Some(buffer) = self.buffers.get_mut(&id) else { continue };
            buffer.flushing -= 1;
            match result {
                Ok((files, stats)) => {
                    if let Some(files) = files {
                        buffer.give_back(files);
                    }
                    self.output.send(id.checkpoint, LEADER, WriterEvent::Written(id.table, id.generation, stats));
                }
                Err(error) => self.fail_on(id, Err(error)),
            }
        }
    }

    fn start_flushes(&mut self, frontier: Frontier, threshold: usize) {
        let is_complete = |id: &BufferId| frontier.is_none_or(|open| id.checkpoint < open);
        let mut excess = self.buffered_bytes().saturating_sub(threshold);
        // Complete checkpoints first and oldest first, then the largest buffers.
        let is_due = |(id, buffer): &(&BufferId, &Buffer)| is_complete(id) || excess > 0 || buffer.has_full_page;
        let mut ids: Vec<_> = self.buffers.iter().filter(is_due).map(|(id, _)| *id).collect();
        ids.sort_by_cached_key(|id| (id.checkpoint, std::cmp::Reverse(self.buffers[id].bytes())));
        for id in ids {
            let cause = match is_complete(&id) {
                true => FlushCause::Barrier,
                false if excess > 0 => FlushCause::Memory,
                false if self.buffers[&id].has_full_page => FlushCause::FullPage,
                false => continue,
            };
            let started = self.flush(id, cause, &mut excess);
            self.fail_on(id, started);
        }
        self.buffers.retain(|id, buffer| !(is_complete(id) && buffer.is_done()));
    }

    fn flush(&mut self, id: BufferId, cause: FlushCause, excess: &mut usize) -> Result<()> {
        let Some(buffer) = self.buffers.get_mut(&id).filter(|buffer| !buffer.is_done()) else { return Ok(()) };
        let Some(table) = self.tables.context(id.table) else {
            buffer.discard();
            return Ok(());
        };
        let Some(writer) = buffer.writer.clone() else {
            if !std::mem::replace(&mut buffer.has_asked, true) {
                self.output.send(id.checkpoint, LEADER, WriterEvent::Wants(id.table));
            }
            *excess = excess.saturating_sub(buffer.bytes());
            return Ok(());
        };
        let only_appends = writer.table.config.is_merge_on_read() && !table.spec.is_bulk();
        while cause != FlushCause::Memory || *excess > 0 {
            let limit =
                if only_appends && self.flushing_bytes < SMALL_FLUSH_BYTES { SMALL_FLUSHES } else { LARGE_FLUSHES };
            if self.flushes.running() >= limit {
                break;
            }
            if cause != FlushCause::FullPage {
                buffer.gather(&table, usize::MAX)?;
            }
            let Some((flush, bytes)) = buffer.take_largest(cause) else { break };
            self.flushing_bytes += bytes;
            *excess = excess.saturating_sub(bytes);
            let (table, writer) = (table.clone(), writer.clone());
            self.flushes.spawn((id, bytes), move || flush.run(&table, &writer));
        }
        Ok(())
    }
}

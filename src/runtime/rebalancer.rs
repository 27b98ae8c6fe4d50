//! Chooses the worker that decodes each chunk: the one that has the fewest yet to decode.
//!
//! Invariant: a chunk that is sent to another process is kept here, and holds its checkpoint open, until that has
//! answered. If it declines, the chunk is decoded here. So only this process ever judges a record to be bad.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::decode::{Answer, RemoteChunk, RemoteSplit, SourceChunk};
use crate::dataflow::{Checkpoint, Frontier, OperatorOutput};

/// A process that declines is passed over for so many chunks, and for twice as many each time that it does again.
const LEAST_REST: u64 = 16;
const MOST_REST: u64 = 4096;

/// A chunk with a token that counts it among those of its worker, until it is dropped.
pub struct QueuedChunk(pub SourceChunk, pub Arc<()>);

#[derive(Default)]
struct DecodingWorker {
    tokens: Arc<()>,
    /// It gets no chunk before the one with this number.
    rests_until: u64,
    rest: u64,
}

/// The state of one source operator.
pub struct Rebalancer {
    /// Those of this process come first.
    workers: Vec<DecodingWorker>,
    own_workers: usize,
    /// By their numbers, with their checkpoints and their workers.
    unanswered: BTreeMap<u64, (Checkpoint, usize, QueuedChunk)>,
    own: OperatorOutput<QueuedChunk>,
    remote: OperatorOutput<RemoteChunk>,
}

impl Rebalancer {
    /// For so many workers in this process, and in all.
    pub fn new(
        (own_workers, all_workers): (usize, usize),
        own: OperatorOutput<QueuedChunk>,
        remote: OperatorOutput<RemoteChunk>,
    ) -> Self {
        let workers = (0..all_workers).map(|_| DecodingWorker::default()).collect();
        Self { workers, own_workers, unanswered: BTreeMap::new(), own, remote }
    }

    /// Workers with equally few take turns.
    pub fn send(&mut self, checkpoint: Checkpoint, mut chunk: SourceChunk) {
        let holder = chunk.decoding.split.as_ref().and_then(RemoteSplit::holder);
        let (first, count) = match holder {
            Some(rank) => (rank * self.own_workers, self.own_workers),
            None if chunk.decoding.split.is_some() => (0, self.workers.len()),
            None => (0, self.own_workers),
        };
        let in_turn = (0..count).map(|step| first + (chunk.sequence as usize + step) % count);
        let ready = in_turn.filter(|worker| holder.is_some() || self.workers[*worker].rests_until <= chunk.sequence);
        let worker = ready.min_by_key(|worker| self.backlog(*worker)).unwrap_or(0);
        let token = self.workers[worker].tokens.clone();
        match chunk.decoding.split.as_mut().filter(|_| worker >= self.own_workers) {
            Some(split) => {
                self.remote.send(checkpoint, worker, split.remote_chunk(chunk.sequence, chunk.held.clone()));
                self.unanswered.insert(chunk.sequence, (checkpoint, worker, QueuedChunk(chunk, token)));
            }
            None => self.own.send(checkpoint, worker, QueuedChunk(chunk, token)),
        }
    }

    /// The chunks that a worker has yet to decode. Those of this process count a fifth more, as it also reads the source.
    fn backlog(&self, worker: usize) -> usize {
        let chunks = Arc::strong_count(&self.workers[worker].tokens) - 1;
        chunks * if worker < self.own_workers { 6 } else { 5 }
    }

    /// Takes in what another process has made of a chunk.
    pub fn hear(&mut self, Answer { sequence, counts }: Answer) {
        let Some((checkpoint, worker, QueuedChunk(mut chunk, _))) = self.unanswered.remove(&sequence) else { return };
        if let Some(split) = chunk.decoding.split.take() {
            split.hear(counts.as_ref());
        }
        let worker = &mut self.workers[worker];
        if counts.is_some() {
            worker.rest = 0;
            return;
        }
        if sequence >= worker.rests_until {
            worker.rest = (worker.rest * 2).clamp(LEAST_REST, MOST_REST);
            worker.rests_until =
                self.unanswered.keys().next_back().map_or(sequence, |last| sequence.max(*last)) + worker.rest;
        }
        self.send(checkpoint, chunk);
    }

    /// No more chunks come before `frontier`.
    pub fn advance(&mut self, frontier: Frontier) {
        self.remote.advance(frontier);
        self.own.advance(self.unanswered.values().next().map(|(checkpoint, ..)| *checkpoint).or(frontier));
    }
}

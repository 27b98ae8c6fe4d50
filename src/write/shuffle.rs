//! The record-key shuffle: every change of a key goes to the one bucket assigner that owns it.
//!
//! Rows are not copied: each worker gets the batch and its own row numbers. It gets a chunk of every
//! chunk, if only an empty one, so that it can put the chunks back in source order. Rows that are only inserted stay
//! on the worker that has decoded them.

use std::sync::Arc;

use super::keyed::{KeyedBatch, RowAction};
use super::messages::{RoutedChunk, Share};
use crate::dataflow::{Context, Flow, Operator};

/// Builds the operator. Every worker gets its share of each batch, and each error.
pub fn shuffle<'scope>(
    chunks: Flow<'scope, RoutedChunk<KeyedBatch>>,
    context: &Context,
) -> Flow<'scope, RoutedChunk<Share>> {
    let (own_worker, workers) = (chunks.scope().index(), chunks.scope().peers());
    let mut operator = Operator::new("RecordKeyShuffle", chunks.scope(), context);
    let mut input = operator.input(chunks);
    let (mut output, shuffled) = operator.output();
    operator.build(move || {
        for (checkpoint, RoutedChunk { sequence, tables, held }) in input.receive() {
            let mut chunks: Vec<_> =
                (0..workers).map(|_| RoutedChunk { sequence, tables: Vec::new(), held: held.clone() }).collect();
            for (table, batch) in tables {
                let shares: Vec<_> = match batch {
                    Ok(batch) => split(Arc::new(batch), own_worker, workers).into_iter().map(Ok).collect(),
                    Err(reason) => (0..workers).map(|_| Err(reason.clone())).collect(),
                };
                chunks.iter_mut().zip(shares).for_each(|(chunk, share)| chunk.tables.push((table, share)));
            }
            chunks.into_iter().enumerate().for_each(|(worker, chunk)| output.send(checkpoint, worker, chunk));
        }
        output.advance(input.frontier());
    });
    shuffled
}

fn split(batch: Arc<KeyedBatch>, own_worker: usize, workers: usize) -> Vec<Share> {
    let room = batch.actions.len() / workers * 9 / 8;
    let mut shares: Vec<_> =
        (0..workers).map(|_| Share { batch: batch.clone(), rows: Vec::with_capacity(room) }).collect();
    for (row, action) in batch.actions.iter().enumerate() {
        if *action != RowAction::Skip {
            let worker = batch.hashes.get(row).map_or(own_worker, |hash| hash.worker(workers));
            shares[worker].rows.push(row as u32);
        }
    }
    shares
}

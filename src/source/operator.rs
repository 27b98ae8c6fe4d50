//! The source operator: deals chunks out to the workers, and turns each cut into a barrier.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::pump::{Event, Feedback};
use super::{Chunk, Pump};
use crate::dataflow::{Context, Flow, Operator, Reservation, Tasks};
use crate::write::{Notice, Report, TableId};

pub struct SourceChunk {
    pub sequence: u64,
    pub chunk: Chunk,
    /// The tables that do not have it yet.
    pub tables: Arc<[TableId]>,
    pub held: Reservation,
}

/// `pump` is given on the one worker that reads the source and coordinates its `tables`.
pub fn source<'scope>(
    notices: Flow<'scope, Notice>,
    context: &Context,
    pump: Option<Pump>,
    tables: usize,
) -> (Flow<'scope, SourceChunk>, Flow<'scope, Report>) {
    let scope = notices.scope();
    let (worker, workers) = (scope.index(), scope.peers() as u64);
    let mut operator = Operator::new("Source", scope);
    let mut notices = operator.input(notices);
    let ((mut chunks, chunk_flow), (mut reports, report_flow)) = (operator.output(), operator.output());
    let feedback = Arc::new(Feedback { settled: 0.into(), stopped: (0..tables).map(|_| false.into()).collect() });
    let mut reading = Tasks::new(&operator, context);
    if let Some(pump) = pump {
        let (context, feedback) = (context.clone(), feedback.clone());
        reading.spawn_stream((), move |emit| pump.run(&context, &feedback, emit));
    }
    let (mut checkpoint, mut sequence) = (1, 0);
    operator.build(move || {
        for (_, notice) in notices.receive() {
            match notice {
                Notice::Settled(settled) => feedback.settled.store(settled, Ordering::Release),
                Notice::Stopped(table, _) => feedback.stopped[table].store(true, Ordering::Release),
                _ => {}
            }
        }
        for ((), event) in reading.results() {
            match event {
                Ok(Event::Chunk(chunk, tables, held)) => {
                    chunks.send(
                        checkpoint,
                        (sequence % workers) as usize,
                        SourceChunk { sequence, chunk, tables, held },
                    );
                    sequence += 1;
                }
                Ok(Event::Cut(positions)) => {
                    positions
                        .into_iter()
                        .for_each(|(table, position)| reports.send(checkpoint, worker, Report::Cut(table, position)));
                    checkpoint += 1;
                }
                Ok(Event::Failed(table, reason)) => reports.send(checkpoint, worker, Report::Failed(table, reason)),
                Err(error) => (0..tables)
                    .for_each(|table| reports.send(checkpoint, worker, Report::Failed(table, error.to_string()))),
            }
        }
        let frontier = (reading.running() > 0).then_some(checkpoint);
        chunks.advance(frontier);
        reports.advance(frontier);
    });
    (chunk_flow, report_flow)
}

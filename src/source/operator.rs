//! The source operator: deals chunks out to the workers, and turns each cut into a barrier.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::driver::{Delivery, DriverEvent, Feedback, SourceDriver};
use crate::dataflow::wire::WireMessage;
use crate::dataflow::{Context, Flow, Operator, Reservation, Tasks};
use crate::write::{CoordinatorEvent, Halt, WriterEvent};

/// The operator's name.
pub const SOURCE: &str = "Source";

pub struct SourceChunk {
    pub sequence: u64,
    pub delivery: Delivery,
    pub held: Reservation,
}

/// It is decoded in the process that read it, which has the first workers.
impl WireMessage for SourceChunk {}

struct Heard(Arc<Feedback>);

impl Drop for Heard {
    /// The driver waits for its last checkpoint to settle, which it never will if the dataflow was torn down.
    fn drop(&mut self) {
        self.0.stopped_at.iter().for_each(|from| from.store(0, Ordering::Release));
        self.0.settled.store(u64::MAX, Ordering::Release);
    }
}

/// `driver` is given on the one worker that reads the source and coordinates its `tables`.
pub fn source<'scope>(
    coordinator_events: Flow<'scope, CoordinatorEvent>,
    context: &Context,
    driver: Option<SourceDriver>,
    tables: usize,
) -> (Flow<'scope, SourceChunk>, Flow<'scope, WriterEvent>) {
    let scope = coordinator_events.scope();
    let (worker, workers) = (scope.index(), context.workers as u64);
    let mut operator = Operator::new(SOURCE, scope, context);
    let mut coordinator_events = operator.input(coordinator_events);
    let ((mut chunks, chunk_flow), (mut reports, report_flow)) = (operator.output(), operator.output());
    let feedback = Arc::new(Feedback { settled: 0.into(), stopped_at: (0..tables).map(|_| u64::MAX.into()).collect() });
    let mut reading = Tasks::new(&operator, context);
    let publisher = driver.as_ref().and_then(|driver| driver.publisher.clone());
    if let Some(driver) = driver {
        let (context, feedback) = (context.clone(), feedback.clone());
        reading.spawn_stream((), move |emit| driver.run(&context, &feedback, emit));
    }
    let (mut checkpoint, mut sequence, feedback) = (1, 0, Heard(feedback));
    operator.build(move || {
        for (_, coordinator_event) in coordinator_events.receive() {
            match coordinator_event {
                CoordinatorEvent::Settled(settled) => {
                    publisher.iter().for_each(|publisher| publisher.settle(settled));
                    feedback.0.settled.store(settled, Ordering::Release);
                }
                CoordinatorEvent::Stopped(table, from) => {
                    publisher.iter().for_each(|publisher| publisher.stop(table, from));
                    feedback.0.stopped_at[table].store(from, Ordering::Release);
                }
                _ => {}
            }
        }
        for ((), event) in reading.results() {
            match event {
                Ok(DriverEvent::Chunk(delivery, held)) => {
                    chunks.send(checkpoint, (sequence % workers) as usize, SourceChunk { sequence, delivery, held });
                    sequence += 1;
                }
                Ok(DriverEvent::Cut(positions)) => {
                    positions.into_iter().for_each(|(table, position)| {
                        reports.send(checkpoint, worker, WriterEvent::Cut(table, position))
                    });
                    checkpoint += 1;
                }
                Ok(DriverEvent::Halt(table, halt)) => {
                    reports.send(checkpoint, worker, WriterEvent::Failed(table, halt))
                }
                Err(error) => {
                    let halt = Halt::from(error);
                    (0..tables)
                        .for_each(|table| reports.send(checkpoint, worker, WriterEvent::Failed(table, halt.clone())));
                }
            }
        }
        let frontier = (reading.running() > 0).then_some(checkpoint);
        chunks.advance(frontier);
        reports.advance(frontier);
    });
    (chunk_flow, report_flow)
}

//! The work that one operator has for the assigners of its worker, in order.
//!
//! It is done on the worker for as long as that takes no file. Otherwise a task does all that is waiting.

use std::collections::VecDeque;
use std::sync::Arc;

use super::assigner::Assigner;
use crate::base::error::Result;
use crate::dataflow::{Context, Operator, TaskPool, Tasks};
use crate::state::{Spillable, StateMemory};

type Work<T> = Box<dyn FnOnce(&mut Assigner) -> Result<T> + Send>;

struct Job<T> {
    assigner: Spillable<Assigner>,
    always_blocks: bool,
    work: Work<T>,
}

/// Each piece of work has a label `L`, and gives a `T`.
pub struct AssignerQueue<L, T> {
    /// Of the work that a task has, and then of that which waits.
    labels: VecDeque<L>,
    waiting: VecDeque<Job<T>>,
    tasks: Tasks<(), Result<T>>,
    memory: Arc<StateMemory>,
}

impl<L, T: Send + 'static> AssignerQueue<L, T> {
    /// Its tasks wake `operator`.
    pub fn new(operator: &Operator, context: &Context) -> Self {
        let (tasks, memory) = (Tasks::new(operator, TaskPool::Lookup), context.budget.state.clone());
        Self { labels: VecDeque::new(), waiting: VecDeque::new(), tasks, memory }
    }

    /// Unless the work `always_blocks`, it does so only if the assigner [needs files](Assigner::needs_files).
    pub fn push(
        &mut self,
        label: L,
        assigner: Spillable<Assigner>,
        always_blocks: bool,
        work: impl FnOnce(&mut Assigner) -> Result<T> + Send + 'static,
    ) {
        self.labels.push_back(label);
        self.waiting.push_back(Job { assigner, always_blocks, work: Box::new(work) });
    }

    /// Those of the work that is not done, the oldest first.
    pub fn labels(&self) -> impl Iterator<Item = &L> {
        self.labels.iter()
    }

    /// Does what it can without waiting, and returns the outcomes since the last call.
    pub fn poll(&mut self) -> Vec<(L, Result<T>)> {
        let mut outcomes = Vec::new();
        for ((), result) in self.tasks.results() {
            match result {
                Ok(outcome) => outcomes.push(outcome),
                // A panic has taken all that the task had left.
                Err(error) => outcomes.resize_with(self.labels.len() - self.waiting.len(), || Err(error.clone())),
            }
        }
        while self.tasks.running() == 0
            && let Some(Job { assigner, always_blocks, work }) = self.waiting.pop_front()
        {
            match assigner.try_with(|assigner| !always_blocks && !assigner.needs_files(), work) {
                Ok((outcome, needs_room)) => {
                    outcomes.push(outcome);
                    if needs_room {
                        self.hand_over(true);
                    }
                }
                Err(work) => {
                    self.waiting.push_front(Job { assigner, always_blocks, work });
                    self.hand_over(false);
                }
            }
        }
        self.labels.drain(..outcomes.len()).zip(outcomes).collect()
    }

    fn hand_over(&mut self, makes_room: bool) {
        let (jobs, memory) = (std::mem::take(&mut self.waiting), self.memory.clone());
        self.tasks.spawn_stream((), move |emit| {
            if makes_room {
                memory.make_room();
            }
            for Job { assigner, work, .. } in jobs {
                emit(assigner.with(work));
            }
            Ok(())
        });
    }
}

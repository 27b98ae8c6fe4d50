//! Takes late rows into the part of a stage's result whose state the view has forgotten.
//!
//! A view of its own is given the rows that the inputs had around those times, and then their new rows there. What it
//! gives for those is the correction.

use std::sync::Arc;

use super::horizon::TimeFilter;
use super::inputs::InputReader;
use super::pass::{Engine, Pass};
use crate::base::error::Result;
use crate::dataflow::Budget;
use crate::hudi::time::InstantTime;
use crate::sql::{Coverage, Program, QueryPool, ResultLayout, View, ViewOutput};
use crate::state::RunStore;

/// It follows the pass that has met the late rows, within the same checkpoint.
pub struct Correction {
    engine: Engine,
    /// The table has what this gives.
    before: Option<Pass>,
    changes: Pass,
}

impl Correction {
    /// For the changes between the completion times `since` and `until`, within `coverage`.
    pub fn new(
        (program, shape): (&Arc<Program>, &ResultLayout),
        (pool, budget): (&QueryPool, &Arc<Budget>),
        inputs: &[InputReader],
        [since, until]: [&[InstantTime]; 2],
        coverage: Coverage,
    ) -> Result<Self> {
        let (store, filter) = (RunStore::temporary(&budget.state), || Some(TimeFilter::new(program, coverage.clone())));
        Ok(Self {
            before: Some(Pass::whole(program, inputs, since, None, true, filter())?),
            changes: Pass::onward(program, inputs, [since, until], &store, filter())?,
            engine: Engine::View(View::start(program, shape, (pool, budget), store, None)?.into()),
        })
    }

    /// Does a little of the work.
    pub fn next(&mut self) -> Result<ViewOutput> {
        let Some(before) = &mut self.before else { return self.changes.next(&mut self.engine) };
        if let ViewOutput::Done(_) = before.next(&mut self.engine)? {
            self.before = None;
        }
        Ok(ViewOutput::NothingYet)
    }
}

//! One pass of a stage: from the changes of its inputs to those of its table.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};

use super::POLL_INTERVAL;
use super::inputs::InputReader;
use crate::base::change::ChangeBatch;
use crate::base::error::Result;
use crate::hudi::config::Layout;
use crate::hudi::scan::{Pruning, Snapshot, beside_services, in_parallel};
use crate::hudi::time::InstantTime;
use crate::hudi::{Batches, Stream};
use crate::sql::{Difference, Mapping, Program, ResultLayout, View, ViewOutput, unsign_columns};
use crate::state::RunStore;
use crate::write::WriteContext;

/// What computes a stage's changes. A query without state needs no dataflow.
pub enum Engine {
    View(Box<View>),
    Mapping(Mapping),
}

/// The work for one epoch.
pub struct Pass {
    /// The table's rows, which the result is compared with.
    stored: Option<Batches>,
    /// Each with its input, and whether a view need not remember its rows.
    unread: VecDeque<(usize, bool, Stream<ChangeBatch>)>,
    mapped: VecDeque<ChangeBatch>,
    /// The table has no rows before it.
    pub is_into_empty: bool,
    is_sealed: bool,
    /// How many changes it has read.
    pub changes: u64,
}

/// The stage's table, as its view sees it.
pub fn shape(context: &WriteContext) -> Result<ResultLayout> {
    let (spec, columns) = (&context.spec, context.schema.columns());
    let mut key = spec.identifying().iter().map(|name| columns.index_of(name)).collect::<Result<Vec<_>, _>>()?;
    key.sort_unstable();
    key.dedup();
    Ok(ResultLayout { columns: columns.clone(), key, text_places: text_places(&spec.layout, columns) })
}

/// The text columns that tell a bucket table's rows apart only by the partition that they name.
pub fn text_places(layout: &Layout, columns: &Schema) -> Vec<usize> {
    let places = layout.places().filter_map(|name| columns.index_of(name).ok());
    places.filter(|at| columns.field(*at).data_type() == &DataType::Utf8).collect()
}

impl Pass {
    fn of(unread: VecDeque<(usize, bool, Stream<ChangeBatch>)>) -> Self {
        Self { stored: None, unread, mapped: VecDeque::new(), is_into_empty: false, is_sealed: false, changes: 0 }
    }

    /// Computes the query over each input as of its time in `until`, and gives how that differs from the table.
    /// If this `is_last`, the engine gets no changes afterwards.
    pub fn whole(
        program: &Program,
        inputs: &[InputReader],
        until: &[InstantTime],
        table: Option<&WriteContext>,
        is_last: bool,
    ) -> Result<Self> {
        let read = |(at, input): (usize, &InputReader)| {
            Ok((at, is_last || input.snapshot.is_append_only, input.rows(&program.inputs[at].columns, until[at])?))
        };
        let stored = |context: &WriteContext| -> Result<Batches> {
            let snapshot = Snapshot::new(Arc::clone(&context.table), None)?;
            Ok(beside_services(in_parallel(snapshot.scan(context.schema.columns().clone(), &Pruning::default())?)))
        };
        let pass = Self::of(inputs.iter().enumerate().map(read).collect::<Result<_>>()?);
        Ok(Self { stored: table.map(stored).transpose()?, is_into_empty: table.is_none(), ..pass })
    }

    /// Takes each input from its time in `since` to that in `until`.
    pub fn onward(
        program: &Program,
        inputs: &[InputReader],
        since: &[InstantTime],
        until: &[InstantTime],
        scratch: &Arc<RunStore>,
    ) -> Result<Self> {
        let moved = inputs.iter().enumerate().filter(|(at, _)| until[*at] != since[*at]);
        let read = |(at, input): (usize, &InputReader)| {
            Ok((
                at,
                input.snapshot.is_append_only,
                input.changes(&program.inputs[at].columns, since[at], until[at], scratch)?,
            ))
        };
        Ok(Self::of(moved.map(read).collect::<Result<_>>()?))
    }

    /// Does a little of the work.
    pub fn next(&mut self, engine: &mut Engine) -> Result<ViewOutput> {
        if let Some(changes) = self.mapped.pop_front() {
            return Ok(ViewOutput::Changes(changes));
        }
        if let Engine::View(view) = engine
            && !self.is_sealed
            && !view.has_room(POLL_INTERVAL)?
        {
            return Ok(ViewOutput::NothingYet);
        }
        if let Some((input, is_final, stream)) = self.unread.front_mut() {
            let changes = match stream.next().transpose()? {
                Some(ChangeBatch { rows, ops }) => Some(ChangeBatch { rows: unsign_columns(rows)?, ops }),
                None => None,
            };
            self.changes += changes.as_ref().map_or(0, |changes| changes.ops.len() as u64);
            match (changes, engine) {
                (None, _) => drop(self.unread.pop_front()),
                (Some(changes), Engine::Mapping(mapping)) => {
                    self.mapped.extend(mapping.apply(&changes, self.is_into_empty)?)
                }
                (Some(changes), Engine::View(view)) if *is_final => view.append(*input, &changes.rows)?,
                (Some(changes), Engine::View(view)) => view.change(*input, changes),
            }
            return Ok(ViewOutput::NothingYet);
        }
        let Engine::View(view) = engine else { return Ok(ViewOutput::Done(Difference::default())) };
        if let Some(rows) = self.stored.as_mut().and_then(Iterator::next) {
            return view.stored(&rows?).map(|()| ViewOutput::NothingYet);
        }
        if !std::mem::replace(&mut self.is_sealed, true) {
            self.stored = None;
            view.seal();
        }
        view.next(POLL_INTERVAL)
    }
}

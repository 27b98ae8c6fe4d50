//! One pass of a stage: from the changes of its inputs to those of its table.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};

use super::POLL_INTERVAL;
use super::horizon::TimeFilter;
use super::inputs::InputReader;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::hudi::config::Layout;
use crate::hudi::scan::{Pruning, Snapshot, beside_services, in_parallel};
use crate::hudi::table::Table;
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
    mapped: VecDeque<ViewOutput>,
    /// Set if the result is divided by event time.
    pub filter: Option<TimeFilter>,
    has_begun: bool,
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
    fn of(unread: VecDeque<(usize, bool, Stream<ChangeBatch>)>, filter: Option<TimeFilter>) -> Self {
        Self {
            stored: None,
            unread,
            mapped: VecDeque::new(),
            filter,
            has_begun: false,
            is_into_empty: false,
            is_sealed: false,
            changes: 0,
        }
    }

    /// Has it give how the result differs from the table, in these columns, if there is one.
    fn compared_with(self, table: Option<(&Arc<Table>, &SchemaRef)>) -> Result<Self> {
        let stored = |(table, columns): (&Arc<Table>, &SchemaRef)| -> Result<Batches> {
            let snapshot = Snapshot::new(table.clone(), None)?;
            Ok(beside_services(in_parallel(snapshot.scan(columns.clone(), &Pruning::default())?)))
        };
        Ok(Self { stored: table.map(stored).transpose()?, is_into_empty: table.is_none(), ..self })
    }

    /// Computes the query over each input as of its time in `until`, and gives how that differs from the table.
    /// If this `is_last`, the engine is told of no updates or deletes afterwards.
    pub fn whole(
        program: &Program,
        inputs: &[InputReader],
        until: &[InstantTime],
        table: Option<&WriteContext>,
        is_last: bool,
        filter: Option<TimeFilter>,
    ) -> Result<Self> {
        let read = |(at, input): (usize, &InputReader)| {
            let rows = input.rows(&program.inputs[at], until[at], filter.as_ref().map(|filter| &filter.coverage))?;
            Ok((at, is_last || input.snapshot.is_append_only, rows))
        };
        let unread = inputs.iter().enumerate().map(read).collect::<Result<_>>()?;
        Self::of(unread, filter).compared_with(table.map(|context| (&context.table, context.schema.columns())))
    }

    /// Gives how these rows, which are the result of a query with `refresh`, differ from the table.
    pub fn of_result(rows: Batches, table: Option<(&Arc<Table>, &SchemaRef)>) -> Result<Self> {
        let changes: Stream<_> = Box::new(rows.map(|rows| Ok(ChangeBatch::uniform(Op::Upsert, rows?))));
        Self::of([(0, true, changes)].into(), None).compared_with(table)
    }

    /// Takes each input from its time in `since` to that in `until`.
    pub fn onward(
        program: &Program,
        inputs: &[InputReader],
        [since, until]: [&[InstantTime]; 2],
        scratch: &Arc<RunStore>,
        filter: Option<TimeFilter>,
    ) -> Result<Self> {
        let moved = inputs.iter().enumerate().filter(|(at, _)| until[*at] != since[*at]);
        let read = |(at, input): (usize, &InputReader)| {
            Ok((at, input.snapshot.is_append_only, input.changes(&program.inputs[at], since[at], until[at], scratch)?))
        };
        Ok(Self::of(moved.map(read).collect::<Result<_>>()?, filter))
    }

    /// Does a little of the work.
    pub fn next(&mut self, engine: &mut Engine) -> Result<ViewOutput> {
        if let Some(output) = self.mapped.pop_front() {
            return Ok(output);
        }
        if !std::mem::replace(&mut self.has_begun, true)
            && let (Engine::View(view), Some(filter)) = (&mut *engine, &self.filter)
        {
            view.cover(&filter.coverage);
        }
        if let Engine::View(view) = engine
            && !self.is_sealed
            && !view.has_room(POLL_INTERVAL)?
        {
            return Ok(ViewOutput::NothingYet);
        }
        if let Some((input, is_final, stream)) = self.unread.front_mut() {
            let Some(ChangeBatch { rows, ops }) = stream.next().transpose()? else {
                self.unread.pop_front();
                return Ok(ViewOutput::NothingYet);
            };
            self.changes += ops.len() as u64;
            let mut changes = ChangeBatch { rows: unsign_columns(rows)?, ops };
            if let Some(filter) = &mut self.filter {
                changes = filter.take(*input, changes)?;
            }
            match engine {
                _ if changes.ops.is_empty() => {}
                Engine::Mapping(mapping) => self.mapped.extend(mapping.apply(&changes, self.is_into_empty)?),
                Engine::View(view) if *is_final => view.append(*input, &changes.rows)?,
                Engine::View(view) => view.change(*input, changes),
            }
            return Ok(ViewOutput::NothingYet);
        }
        let Engine::View(view) = engine else { return Ok(ViewOutput::Done(Difference::default())) };
        if let Some(rows) = self.stored.as_mut().and_then(Iterator::next) {
            return view.stored(&rows?).map(|()| ViewOutput::NothingYet);
        }
        if !std::mem::replace(&mut self.is_sealed, true) {
            self.stored = None;
            view.seal(self.filter.as_ref().map(TimeFilter::step_time).unwrap_or_default());
        }
        view.next(POLL_INTERVAL)
    }
}

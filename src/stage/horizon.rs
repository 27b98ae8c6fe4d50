//! Divides a stage's result by event time, if each of its rows is of a bounded stretch of that.
//!
//! ```text
//!   frozen: its input has expired │ closed: a correction computes it │ open: the view keeps it current
//!                          frozen_before                         open_from
//! ```
//!
//! A row of the result counts by the first time that it can depend on.

use std::collections::BTreeSet;

use arrow::array::BooleanArray;
use arrow::compute::filter_record_batch;
use serde::{Deserialize, Serialize};

use super::inputs::InputReader;
use crate::base::change::ChangeBatch;
use crate::base::error::Result;
use crate::hudi::time::InstantTime;
use crate::sql::{Coverage, DAY, Micros, Program, StepTime, micros_of};

/// Late rows are gathered in stretches of at least this length, which doubles when there are too many.
const LEAST_STRETCH: Micros = 1_000_000;
const MOST_STRETCHES: usize = 1024;

/// How far a stage has come in event time.
#[derive(Clone, Serialize, Deserialize)]
pub struct Horizon {
    /// For each input, the latest time that it has had.
    newest: Vec<Option<Micros>>,
    frozen_before: Micros,
    /// `None` until the view has begun to forget.
    open_from: Option<Micros>,
}

impl Horizon {
    /// That of a view which is computed anew, over the inputs as of these completion times.
    pub fn new(program: &Program, inputs: &[InputReader], cursors: &[InstantTime]) -> Result<Self> {
        let frozen_before = frozen_before(program, inputs, cursors)?;
        Ok(Self { newest: vec![None; inputs.len()], frozen_before, open_from: None })
    }

    /// Whether some of the result can no longer be computed.
    pub fn has_frozen_rows(&self) -> bool {
        self.frozen_before > Micros::MIN
    }

    /// Whether more of the result is frozen than was `earlier`.
    pub fn is_past(&self, earlier: &Self) -> bool {
        self.frozen_before > earlier.frozen_before
    }

    /// For a pass of the view.
    pub fn filter(&self, program: &Program) -> Option<TimeFilter> {
        let time = program.time.as_ref()?;
        let first = self.open_from.unwrap_or(Micros::MIN).max(self.frozen_before);
        let mut filter = TimeFilter::new(program, Coverage::from(first, self.open_from.is_none()));
        if let Some(open_from) = self.open_from {
            filter.forget_before = first.saturating_sub(2 * time.span());
            filter.late_before = open_from.saturating_add(time.span());
            filter.late.stretch = LEAST_STRETCH.max(time.span());
        }
        Some(filter)
    }

    /// What a correction must read for the late rows of a pass. `None` if they change no closed row.
    pub fn correction(&self, program: &Program, passed: &TimeFilter) -> Option<Coverage> {
        let (span, open_from, LateRows { stretch, numbers, has_nulls }) =
            (program.time.as_ref()?.span(), self.open_from?, &passed.late);
        let mut ranges = Vec::<(Micros, Micros)>::new();
        for start in numbers.iter().map(|number| number * stretch).filter(|_| self.frozen_before < open_from) {
            let first = start.saturating_sub(span).max(self.frozen_before);
            let last = start.saturating_add(stretch - 1).saturating_add(span);
            match ranges.last_mut() {
                Some((_, end)) if first <= end.saturating_add(1) => *end = last,
                _ => ranges.extend((first <= last).then_some((first, last))),
            }
        }
        (*has_nulls || !ranges.is_empty()).then_some(Coverage {
            ranges,
            has_nulls: *has_nulls,
            results_before: open_from,
        })
    }

    /// After a pass that has taken the inputs to `cursors`. No time counts as later than `now`, so that one wrong clock
    /// does not make all other rows late.
    pub fn advance(
        &mut self,
        program: &Program,
        passed: &TimeFilter,
        (inputs, cursors): (&[InputReader], &[InstantTime]),
        now: Micros,
    ) -> Result<()> {
        self.frozen_before = self.frozen_before.max(frozen_before(program, inputs, cursors)?);
        for (newest, of_pass) in self.newest.iter_mut().zip(&passed.newest) {
            *newest = (*newest).max(of_pass.map(|time| time.min(now)));
        }
        let Some(time) = program.time.as_ref().filter(|time| time.can_forget) else { return Ok(()) };
        let watermarks = program.inputs.iter().zip(&self.newest).map(|(input, newest)| {
            let lateness = input.time.as_ref()?.lateness?.as_micros().try_into().unwrap_or(Micros::MAX);
            Some((*newest)?.saturating_sub(lateness))
        });
        // An input without rows has none, and holds the others back.
        let watermark = watermarks.min().flatten();
        self.open_from = self.open_from.max(watermark.map(|watermark| watermark.saturating_sub(time.span())));
        Ok(())
    }
}

fn frozen_before(program: &Program, inputs: &[InputReader], cursors: &[InstantTime]) -> Result<Micros> {
    let mut latest = Micros::MIN;
    for ((input, planned), cursor) in inputs.iter().zip(&program.inputs).zip(cursors) {
        if planned.time.as_ref().is_some_and(|time| time.is_kept)
            && let Some(expired) = input.expired_at(*cursor)?
        {
            latest = latest.max(Micros::from(expired.before) * DAY);
        }
    }
    Ok(latest)
}

/// The stretches of time that have late rows.
struct LateRows {
    stretch: Micros,
    numbers: BTreeSet<i64>,
    has_nulls: bool,
}

impl LateRows {
    fn add(&mut self, time: Option<Micros>) {
        let Some(time) = time else { return self.has_nulls = true };
        self.numbers.insert(time.div_euclid(self.stretch));
        while self.numbers.len() > MOST_STRETCHES {
            self.stretch *= 2;
            self.numbers = self.numbers.iter().map(|number| number.div_euclid(2)).collect();
        }
    }
}

/// Keeps the rows from a view that are not of its times, and takes note of the times that pass.
pub struct TimeFilter {
    pub coverage: Coverage,
    /// Each input's column of times, if the view forgets.
    columns: Vec<String>,
    newest: Vec<Option<Micros>>,
    forget_before: Micros,
    /// An earlier row can change a closed row of the result.
    late_before: Micros,
    late: LateRows,
}

impl TimeFilter {
    /// For one pass of a view that has this coverage.
    pub fn new(program: &Program, coverage: Coverage) -> Self {
        let can_forget = program.time.as_ref().is_some_and(|time| time.can_forget);
        let times = program.inputs.iter().flat_map(|input| &input.time).filter(|_| can_forget);
        Self {
            coverage,
            columns: times.map(|time| time.column.clone()).collect(),
            newest: vec![None; program.inputs.len()],
            forget_before: Micros::MIN,
            late_before: Micros::MIN,
            late: LateRows { stretch: LEAST_STRETCH, numbers: BTreeSet::new(), has_nulls: false },
        }
    }

    /// Those of an input's new rows that the view is to get.
    pub fn take(&mut self, input: usize, mut changes: ChangeBatch) -> Result<ChangeBatch> {
        let Some(column) = self.columns.get(input) else { return Ok(changes) };
        let times = micros_of(&changes.rows[column.as_str()])?;
        self.newest[input] = self.newest[input].max(arrow::compute::max(&times));
        let is_late = |time: &Option<Micros>| time.map_or(!self.coverage.has_nulls, |time| time < self.late_before);
        for time in times.iter().filter(is_late) {
            self.late.add(time);
        }
        let is_covered: BooleanArray = times.iter().map(|time| Some(self.coverage.has(time))).collect();
        changes.rows = filter_record_batch(&changes.rows, &is_covered)?;
        // They are all upserts.
        changes.ops.truncate(changes.rows.num_rows());
        Ok(changes)
    }

    /// That of the pass, once it has all its rows.
    pub fn step_time(&self) -> StepTime {
        match self.columns.is_empty() {
            true => StepTime::default(),
            false => {
                let newest = self.newest.iter().max().copied().flatten().unwrap_or(Micros::MIN);
                StepTime { newest, forget_before: self.forget_before }
            }
        }
    }
}

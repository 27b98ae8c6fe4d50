//! Turns a feed's backlog into each table's lag, and into the progress of a first load.
//!
//! Few sources tell when a record was written. So the lag tracker notes when it first saw each end of the source, and a
//! table's lag is the age of the latest end that has been read and committed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::error::Error;
use crate::dataflow::Checkpoint;
use crate::status::{Backlog, LoadProgress, Phase, SharedSummary, SourceStatus, Unit};
use crate::write::{InputId, TableId};

const PERIOD: Duration = Duration::from_millis(250);
/// An hour's worth. A reader that is further behind keeps every other one.
const MAX_ENDS: usize = 14_400;

/// What a feed knows of its source.
#[derive(Default)]
pub struct Measure {
    pub backlog: Option<Backlog>,
    /// Set if the backlog is that of a load of these tables.
    pub loading: Option<Arc<[InputId]>>,
    /// The tables that are further behind than the backlog says.
    pub behind: Vec<InputId>,
    pub retained_bytes: Option<u64>,
    /// Why it waits for its server, if it does so without failing.
    pub outage: Option<String>,
}

impl From<Option<Backlog>> for Measure {
    fn from(backlog: Option<Backlog>) -> Self {
        Self { backlog, ..Self::default() }
    }
}

struct TrackedTable {
    summary: SharedSummary,
    /// When it was attached, or last found behind the others.
    joined_at: Instant,
}

/// Of one feed.
pub struct LagTracker {
    source_status: Arc<SourceStatus>,
    is_load: bool,
    tables: BTreeMap<TableId, TrackedTable>,
    measured_at: Option<Instant>,
    chase: Chase,
    /// Each checkpoint that has ended and is not committed, with the time up to which it has the source.
    barriers: VecDeque<(Checkpoint, Option<Instant>)>,
    committed_to: Option<Instant>,
    bar: Bar,
    has_outage: bool,
}

impl LagTracker {
    /// A tracker without tables. `is_load` if its feed is a database's load.
    pub fn new(source_status: Arc<SourceStatus>, is_load: bool) -> Self {
        let (tables, measured_at, chase, barriers, committed_to, bar) = Default::default();
        Self { source_status, is_load, tables, measured_at, chase, barriers, committed_to, bar, has_outage: false }
    }

    /// Reports a table's lag to `summary` from now on.
    pub fn attach(&mut self, table: TableId, summary: SharedSummary) {
        self.tables.insert(table, TrackedTable { summary, joined_at: Instant::now() });
    }

    /// Stops reporting for a table, and clears the progress of its load.
    pub fn detach(&mut self, table: TableId) {
        if let Some(table) = self.tables.remove(&table) {
            table.summary.lock().load = None;
        }
    }

    /// The feed has nothing to give.
    pub fn rest(&mut self) {
        self.chase.rested_at = Some(Instant::now());
    }

    /// Notes the latest end that has been read, which counts once this checkpoint is committed.
    pub fn barrier(&mut self, checkpoint: Checkpoint) {
        self.barriers.push_back((checkpoint, self.chase.read_to));
    }

    /// Whether it is time to measure the backlog again.
    pub fn is_due(&self) -> bool {
        self.measured_at.is_none_or(|at| at.elapsed() >= PERIOD)
    }

    /// `holds_rows` if the open checkpoint has any. Returns the tables that have caught up since they were attached.
    pub fn take(&mut self, measure: Measure, committed: Checkpoint, holds_rows: bool) -> Vec<TableId> {
        let now = *self.measured_at.insert(Instant::now());
        let Measure { backlog, loading, behind, retained_bytes, outage } = measure;
        self.show_outage(outage);
        self.chase.follow(backlog.filter(|_| loading.is_none()), now);
        while let Some((_, read_to)) = self.barriers.pop_front_if(|(checkpoint, _)| *checkpoint < committed) {
            self.committed_to = read_to;
        }
        if self.barriers.is_empty() && !holds_rows {
            self.committed_to = self.chase.read_to;
        }
        let load = self.bar.advance(backlog, &loading, self.chase.has_rested, now);
        let mut current = Vec::new();
        for (id, table) in &mut self.tables {
            if behind.iter().any(|input| input.table == *id) {
                table.joined_at = now;
            }
            let mut summary = table.summary.lock();
            summary.load =
                load.filter(|_| loading.as_ref().is_none_or(|inputs| inputs.iter().any(|input| input.table == *id)));
            if self.committed_to >= Some(table.joined_at) && summary.store_wait.is_none() {
                summary.current_at = summary.current_at.max(self.committed_to);
                current.push(*id);
            }
        }
        self.show(backlog, retained_bytes);
        current
    }

    fn show_outage(&mut self, outage: Option<String>) {
        let had_outage = std::mem::replace(&mut self.has_outage, outage.is_some());
        match outage {
            Some(why) => self.source_status.retry(&Error::Unavailable(why)),
            None if had_outage => self.source_status.enter(Phase::Running),
            None => {}
        }
    }

    fn show(&self, backlog: Option<Backlog>, retained_bytes: Option<u64>) {
        let reading = &mut *self.source_status.reading.lock();
        match self.is_load {
            true => reading.load_backlog = backlog,
            false => (reading.backlog, reading.retained_bytes) = (backlog, retained_bytes.or(reading.retained_bytes)),
        }
    }

    /// The feed has ended, and another may follow it.
    pub fn reset(&mut self) {
        (self.chase, self.barriers, self.committed_to, self.bar) = Default::default();
        for table in self.tables.values_mut() {
            table.joined_at = Instant::now();
            table.summary.lock().load = None;
        }
        self.show(None, None);
    }
}

/// A reader after the end of its source.
#[derive(Default)]
struct Chase {
    /// The ends that are not reached yet, each with the time it was first seen.
    ends: VecDeque<(u64, Instant)>,
    last: Option<Backlog>,
    rested_at: Option<Instant>,
    has_rested: bool,
    /// All that the source had then has been read.
    read_to: Option<Instant>,
}

impl Chase {
    fn follow(&mut self, backlog: Option<Backlog>, now: Instant) {
        let (rested_at, Some(Backlog { done, left, .. })) = (self.rested_at.take(), backlog) else { return };
        let last = std::mem::replace(&mut self.last, backlog).filter(|last| last.done <= done);
        if last.is_none() {
            self.ends.clear();
        }
        if last.is_none_or(|last| last.done + last.left < done + left) {
            self.ends.push_back((done + left, now));
        }
        if self.ends.len() > MAX_ENDS {
            self.ends = self.ends.iter().step_by(2).copied().collect();
        }
        while let Some((_, seen_at)) = self.ends.pop_front_if(|(end, _)| *end <= done || left == 0) {
            self.read_to = self.read_to.max(Some(seen_at));
        }
        if left == 0 && rested_at.is_some() {
            (self.read_to, self.has_rested) = (self.read_to.max(rested_at), true);
        }
    }
}

/// Shows how far the reader is through what the source had at first, or through one table's load.
#[derive(Default)]
struct Bar {
    /// The backlog when the bar appeared, and that time.
    first: Option<(Backlog, Instant)>,
    loading: Option<Arc<[InputId]>>,
}

impl Bar {
    fn advance(
        &mut self,
        backlog: Option<Backlog>,
        loading: &Option<Arc<[InputId]>>,
        has_rested: bool,
        now: Instant,
    ) -> Option<LoadProgress> {
        if std::mem::replace(&mut self.loading, loading.clone()) != *loading {
            self.first = None;
        }
        let is_load = loading.is_some();
        let backlog = backlog.filter(|now| now.unit != Unit::Commits && now.left > 0 && (is_load || !has_rested))?;
        let (first, since) = *self.first.get_or_insert((backlog, now));
        let gained = backlog.done.saturating_sub(first.done);
        let (done, left) =
            if is_load { (backlog.done, backlog.left) } else { (gained, first.left.checked_sub(gained)?) };
        Some(LoadProgress {
            fraction: done as f64 / (done + left) as f64,
            seconds_left: (gained > 0).then(|| (now - since).as_secs_f64() * left as f64 / gained as f64),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backlog(done: u64, left: u64) -> Option<Backlog> {
        Some(Backlog { unit: Unit::Records, done, left })
    }

    #[test]
    fn a_reader_has_the_source_as_of_the_last_end_that_it_passed() {
        let (start, mut chase) = (Instant::now(), Chase::default());
        let at = |second| start + Duration::from_secs(second);
        let mut follow = |second, backlog, rests: bool| {
            chase.rested_at = rests.then(|| at(second));
            chase.follow(backlog, at(second));
            chase.read_to.map(|time| (time - start).as_secs())
        };
        assert_eq!(follow(0, backlog(0, 100), false), None);
        assert_eq!(follow(1, backlog(50, 70), false), None);
        assert_eq!(follow(2, backlog(110, 30), false), Some(0));
        assert_eq!(follow(3, backlog(130, 10), true), Some(1), "a source that sends nothing may still be ahead");
        assert_eq!(follow(4, backlog(140, 0), false), Some(2));
        assert_eq!(follow(5, backlog(140, 0), true), Some(5));
        assert_eq!(follow(6, None, true), Some(5), "nothing is known of a source that does not answer");
    }

    #[test]
    fn the_bar_ends_with_what_was_there_at_first() {
        let (start, mut bar) = (Instant::now(), Bar::default());
        let mut advance = |second, backlog| bar.advance(backlog, &None, false, start + Duration::from_secs(second));
        assert_eq!(advance(0, backlog(500, 100)), Some(LoadProgress { fraction: 0.0, seconds_left: None }));
        assert_eq!(advance(2, backlog(525, 90)), Some(LoadProgress { fraction: 0.25, seconds_left: Some(6.0) }));
        assert_eq!(advance(9, backlog(601, 40)), None);
    }
}

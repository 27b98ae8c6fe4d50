//! The feed of a load: reads tables from one snapshot, one after another.
//!
//! Each load empties its table first, or else is merged with it, and is one commit. The table then leaves with the
//! snapshot's offset as its position. A long load is precommitted in parts, and goes on from the last at a new snapshot.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::record;
use super::server::Database;
use super::table_scan::{LoadPosition, NAP, TableScan};
use super::{LoadSchedule, Replication};
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::position::Position;
use crate::source::{Consumer, Feed, FeedBarrier, Limit, Measure, Polled, Standing};
use crate::status::SharedSummary;
use crate::table::Precommit;
use crate::write::InputId;

/// A run with `--once` gives up on a table after this many interrupted loads, whose pauses take about 30 minutes.
const TRIES_ONCE: u32 = 125;

/// A table that is to be loaded.
pub struct LoadedTable {
    pub id: InputId,
    pub consumer: Consumer,
    pub summary: SharedSummary,
    /// Its stored rows do not fit its columns, so it cannot skip its load.
    pub is_retyped: bool,
    /// The parts of its load so far.
    pub precommit: Option<Arc<Precommit>>,
    /// Its last write was lost, as a load is that is interrupted before its first part.
    pub was_rolled_back: bool,
}

/// It ends when all its tables have left.
pub struct LoadFeed<D: Database> {
    source: Arc<Replication<D>>,
    schedule: LoadSchedule,
    once: bool,
    unloaded: Vec<LoadedTable>,
    /// The requests that it meets, which were made before its first snapshot.
    requested: Vec<String>,
    /// With when it was taken.
    snapshot: Option<(D::Snapshot, Instant)>,
    scan: Option<TableScan<D>>,
    next_barrier: FeedBarrier,
    /// The checkpoint of the last part, until that is durable.
    pending_part: Option<Checkpoint>,
    /// The tables whose loads have ended, each with its checkpoint once that has too.
    uncommitted: VecDeque<(Option<Checkpoint>, LoadedTable)>,
}

impl<D: Database> LoadFeed<D> {
    /// A feed that is to load the tables of `unloaded`. It takes no snapshot yet.
    pub fn new(
        source: Arc<Replication<D>>,
        unloaded: Vec<LoadedTable>,
        schedule: LoadSchedule,
        once: bool,
    ) -> Result<Self> {
        Ok(Self {
            requested: record::requests(&source.options.metadata)?,
            source,
            schedule,
            once,
            unloaded,
            snapshot: None,
            scan: None,
            next_barrier: FeedBarrier::default(),
            pending_part: None,
            uncommitted: VecDeque::new(),
        })
    }

    fn take_snapshot(&self) -> Result<D::Snapshot> {
        for table in &self.unloaded {
            table.summary.lock().wait_for("its load waits for a snapshot, which open transactions can hold up");
        }
        let planned: Vec<_> =
            self.unloaded.iter().map(|table| &self.source.planned[table.consumer.source_table]).collect();
        let preparing = self.source.preparing.lock();
        self.source.database.prepare(&planned)?;
        drop(preparing);
        self.source.database.snapshot()
    }

    /// The first table, and those that can share its scan, with the position that they go on from.
    fn next_tables(&self) -> Result<(Vec<&LoadedTable>, Option<LoadPosition<D>>)> {
        let mut tables = vec![&self.unloaded[0]];
        let mut least = LoadPosition::<D>::of(tables[0])?;
        for table in &self.unloaded[1..] {
            if table.consumer.source_table != tables[0].consumer.source_table {
                continue;
            }
            let Ok(own) = LoadPosition::<D>::of(table) else { continue };
            if own.as_ref().map(|own| &own.at) == least.as_ref().map(|least| &least.at) {
                tables.push(table);
                least = least.into_iter().chain(own).min_by_key(|position| position.rows);
            }
        }
        Ok((tables, least))
    }

    /// Begins a scan, unless the source's `start` spares the tables their load. `chosen` gets the tables.
    fn begin(&mut self, chosen: &mut Vec<InputId>) -> Result<()> {
        let (tables, position) = self.next_tables()?;
        *chosen = tables.iter().map(|table| table.id).collect();
        let must_load = |table: &&LoadedTable| {
            table.is_retyped || table.precommit.is_some() || self.requested.contains(&table.consumer.name)
        };
        if !tables.iter().any(must_load)
            && let Some(position) = self.source.start_position(tables[0].consumer.source_table)?
        {
            self.send_on(chosen, &position, Duration::ZERO);
            return Ok(());
        }
        let scan = TableScan::new(self.source.clone(), &tables, position)?;
        if self.snapshot.is_none() || self.is_snapshot_old() {
            self.snapshot = None;
            self.snapshot = Some((self.take_snapshot()?, self.schedule.clock.tick()));
        }
        if scan.is_resumed() {
            // A quiet log would not reach the snapshot.
            self.source.database.head()?;
        }
        for table in &self.unloaded {
            table.summary.lock().wait = None;
        }
        self.scan = Some(scan);
        Ok(())
    }

    /// An old snapshot keeps the server from removing dead rows.
    fn is_snapshot_old(&self) -> bool {
        let Some((table, (_, taken_at))) = self.unloaded.first().zip(self.snapshot.as_ref()) else { return false };
        self.schedule.clock.tick() >= *taken_at + self.schedule.snapshot_life(&table.consumer.name)
    }

    fn read(&mut self, limit: Limit) -> Result<Polled> {
        let is_old = self.is_snapshot_old();
        let Some((scan, (snapshot, _))) = self.scan.as_mut().zip(self.snapshot.as_mut()) else {
            return Ok(Polled::Barrier);
        };
        if scan.can_end_part() {
            for table in self.unloaded.iter().filter(|table| scan.tables.contains(&table.id)) {
                self.schedule.advance(&table.consumer.name, is_old);
            }
            if is_old {
                return Ok(Polled::failed(&scan.tables, &Error::Changed("its load needs a newer snapshot".into())));
            }
        }
        if scan.should_end_part() {
            // Reading on would put ever more rows at stake.
            return Ok(if self.pending_part.is_some() { Polled::Idle(NAP) } else { Polled::Barrier });
        }
        if let Some(polled) = scan.next(snapshot, limit)? {
            return Ok(polled);
        }
        if let Some(scan) = self.scan.take() {
            let (tables, took) = (scan.tables.clone(), scan.began.elapsed());
            self.send_on(&tables, &scan.into_position()?, took);
        }
        Ok(Polled::Barrier)
    }

    /// These tables leave with this position.
    fn send_on(&mut self, tables: &[InputId], position: &Position, took: Duration) {
        for table in self.unloaded.extract_if(.., |table| tables.contains(&table.id)) {
            self.schedule.loaded(&table.consumer.name, took);
            self.next_barrier.positions.push((table.id, position.clone()));
            self.next_barrier.leaving.push(table.id);
            self.uncommitted.push_back((None, table));
        }
        if self.unloaded.is_empty() {
            self.snapshot = None;
        }
    }

    /// A table whose load has given way leaves without a position, and goes on after a pause.
    fn fail(&mut self, tables: &[InputId], error: Error) -> Polled {
        self.snapshot = None;
        let has_parts = self.scan.take().is_some_and(|scan| scan.has_parts());
        let mut failures = Vec::new();
        for table in self.unloaded.extract_if(.., |table| tables.contains(&table.id)) {
            if error.kind() != ErrorKind::Transient {
                failures.push((table.id, error.clone()));
                continue;
            }
            let Consumer { name, outlasts_loads, stored_rows, .. } = &table.consumer;
            let (tries, pause) = self.schedule.interrupted(name);
            log::warn!("{name}: its load was interrupted: {error}; trying again in {:.1} s", pause.as_secs_f64());
            table.summary.lock().wait_for(format!("its load was interrupted: {error}"));
            let is_merged = *outlasts_loads || stored_rows.as_ref().is_some_and(|rows| rows.has_rows());
            if self.once && tries >= TRIES_ONCE {
                let why = format!("its load was interrupted {tries} times, the last time because {error}");
                failures.push((table.id, Error::Refused(why)));
            } else if is_merged || has_parts || table.precommit.is_some() {
                // The key index has rows that are given up, and no truncate will empty it.
                failures.push((table.id, Error::Changed(format!("try {tries} of its load was interrupted"))));
            } else {
                self.next_barrier.leaving.push(table.id);
            }
        }
        if failures.is_empty() { Polled::Barrier } else { Polled::Failed(failures) }
    }
}

impl<D: Database> Feed for LoadFeed<D> {
    fn next(&mut self, limit: Limit) -> Result<Polled> {
        if !self.next_barrier.leaving.is_empty() {
            return Ok(Polled::Barrier);
        }
        let Some(first) = self.unloaded.first() else { return Ok(Polled::End) };
        let mut tables = self.scan.as_ref().map_or_else(|| vec![first.id], |scan| scan.tables.to_vec());
        let begun = if self.scan.is_none() { self.begin(&mut tables) } else { Ok(()) };
        Ok(begun.and_then(|()| self.read(limit)).unwrap_or_else(|error| self.fail(&tables, error)))
    }

    fn can_checkpoint(&self) -> bool {
        self.scan.as_ref().is_none_or(TableScan::can_end_part)
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        for (ends_with, _) in &mut self.uncommitted {
            ends_with.get_or_insert(checkpoint);
        }
        let parts = self.scan.as_mut().map(TableScan::end_part).transpose()?.unwrap_or_default();
        if !parts.is_empty() {
            self.pending_part = Some(checkpoint);
        }
        Ok(FeedBarrier { parts, ..std::mem::take(&mut self.next_barrier) })
    }

    fn measure(&self) -> Measure {
        let Some(scan) = &self.scan else { return Measure::default() };
        Measure { loading: Some(scan.tables.clone()), ..Some(scan.backlog()).into() }
    }

    fn standing(&self) -> Standing {
        Standing::default()
    }

    fn detach(&mut self, table: InputId, from: Checkpoint) {
        self.unloaded.retain(|other| other.id != table);
        self.uncommitted.retain(|(ends_with, other)| other.id != table || ends_with.is_some_and(|own| own < from));
        if self.scan.as_mut().is_some_and(|scan| !scan.detach(table)) {
            // Its connections are in the middle of a scan.
            self.scan = None;
            self.snapshot = None;
        }
    }

    fn committed(&mut self, before: Checkpoint) -> Result<()> {
        self.pending_part = self.pending_part.filter(|part| *part >= before);
        while let Some((_, table)) =
            self.uncommitted.pop_front_if(|(ends_with, _)| ends_with.is_some_and(|own| own < before))
        {
            if let Some(stored_rows) = &table.consumer.stored_rows {
                stored_rows.forget();
            }
            self.source.note_started(table.consumer.source_table)?;
            if self.requested.contains(&table.consumer.name) {
                record::withdraw(&self.source.options.metadata, &table.consumer.name)?;
            }
        }
        Ok(())
    }
}

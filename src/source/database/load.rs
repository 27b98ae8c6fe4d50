//! The feed of a load: reads tables from one snapshot, one after another.
//!
//! Each load empties its table first, or else is merged with it, and has a checkpoint to itself. The table then leaves
//! with the snapshot's offset as its position.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::record::{self, TablePosition};
use super::server::{Database, DatabaseSnapshot, Scan};
use super::{LoadDecoder, LoadSchedule, Replication};
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::Batches;
use crate::hudi::progress::Position;
use crate::source::{
    Chunk, Consumer, Delivery, Feed, FeedBarrier, Limit, Measure, Parts, Polled, Standing, to_position,
};
use crate::status::{Backlog, SharedSummary, Unit};
use crate::write::TableId;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A run with `--once` gives up on a table after this many interrupted loads, whose pauses take about 30 minutes.
const TRIES_ONCE: u32 = 125;

/// A table that is to be loaded.
pub struct LoadedTable {
    pub id: TableId,
    pub consumer: Consumer,
    pub summary: SharedSummary,
    /// Its stored rows do not fit its columns, so it cannot skip its load.
    pub is_retyped: bool,
}

/// One source table being read.
struct TableScan<D: Database> {
    source_table: usize,
    tables: Arc<[TableId]>,
    began: Instant,
    at: D::Offset,
    decoder: Arc<LoadDecoder>,
    scan: Scan<D>,
    /// How many it has given of the scan.
    chunks: u64,
    /// For each table that follows deletes, the stored rows that the scan has not brought. Set once it has ended.
    missing: Option<Vec<(TableId, Batches)>>,
    /// `None` until the chunk that empties the tables has gone.
    rows_read: Option<u64>,
}

/// It ends when all its tables have left.
pub struct LoadFeed<D: Database> {
    source: Arc<Replication<D>>,
    schedule: LoadSchedule,
    once: bool,
    unloaded: Vec<LoadedTable>,
    /// The requests that it meets, which were made before its first snapshot.
    requested: Vec<String>,
    snapshot: Option<D::Snapshot>,
    scan: Option<TableScan<D>>,
    next_barrier: FeedBarrier,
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
            uncommitted: VecDeque::new(),
        })
    }

    fn tables_of(&self, source_table: usize) -> impl Iterator<Item = &LoadedTable> {
        self.unloaded.iter().filter(move |table| table.consumer.source_table == source_table)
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

    /// Begins a scan, unless the source's `start` spares the table its load.
    fn begin(&mut self, source_table: usize, bytes: usize) -> Result<()> {
        let must_load = |table: &LoadedTable| table.is_retyped || self.requested.contains(&table.consumer.name);
        if !self.tables_of(source_table).any(must_load)
            && let Some(position) = self.source.start_position(source_table)?
        {
            self.send_on(source_table, &position, Duration::ZERO);
            return Ok(());
        }
        self.begin_scan(source_table, bytes)
    }

    fn begin_scan(&mut self, source_table: usize, bytes: usize) -> Result<()> {
        for stored_rows in self.tables_of(source_table).filter_map(|table| table.consumer.stored_rows.as_ref()) {
            stored_rows.read()?;
        }
        let mut snapshot = self.snapshot.take().map_or_else(|| self.take_snapshot(), Ok)?;
        let planned = &self.source.planned[source_table];
        let began = Instant::now();
        let scan = snapshot.scan(planned, self.source.options.load_rate.chunk_bytes(bytes))?;
        let at = snapshot.offset();
        let decoder = Arc::new(LoadDecoder::new(&*self.source.database, &planned.table, &at)?);
        log::info!("loading {}", decoder.name);
        for table in &self.unloaded {
            table.summary.lock().wait = None;
        }
        let tables = self.tables_of(source_table).map(|table| table.id).collect();
        self.scan = Some(TableScan {
            source_table,
            tables,
            began,
            at,
            decoder,
            scan,
            chunks: 0,
            missing: None,
            rows_read: None,
        });
        self.snapshot = Some(snapshot);
        Ok(())
    }

    fn read(&mut self) -> Result<Polled> {
        let Some(scan) = &mut self.scan else { return Ok(Polled::Idle(Duration::ZERO)) };
        let (source_table, decoder, tables) = (scan.source_table, scan.decoder.clone(), scan.tables.clone());
        let Some(before) = scan.rows_read else {
            scan.rows_read = Some(0);
            scan.chunks += 1;
            let decode = Box::new(move || Ok(Parts::of(source_table, decoder.truncate()?)));
            return Ok(Polled::Chunk(Delivery { chunk: Chunk { records: 0, bytes: 0, decode }, tables }));
        };
        let load_rate = &self.source.options.load_rate;
        let pause = load_rate.pause();
        if !pause.is_zero() {
            return Ok(Polled::Idle(pause));
        }
        let receive = async { Ok(tokio::time::timeout(POLL_INTERVAL, scan.scan.rows.recv()).await) };
        let rows = match self.source.database.settings().network.wait(receive)? {
            Ok(Some(rows)) => rows?,
            Ok(None) => return self.delete_missing(before),
            Err(_) => return Ok(Polled::Moved),
        };
        let (records, bytes) = (rows.records(), rows.bytes());
        load_rate.spend(records);
        scan.rows_read = Some(before + records as u64);
        scan.chunks += 1;
        let decode = Box::new(move || Ok(Parts::of(source_table, decoder.rows(&*rows, before)?)));
        Ok(Polled::Chunk(Delivery { chunk: Chunk { records, bytes, decode }, tables }))
    }

    /// Once the scan has ended after `before` rows, gives the next of the stored rows that it has not brought.
    fn delete_missing(&mut self, before: u64) -> Result<Polled> {
        let Some(scan) = &mut self.scan else { return Ok(Polled::Barrier) };
        let loaded = self.unloaded.iter().filter(|table| scan.tables.contains(&table.id));
        let merged = loaded.filter_map(|table| Some((table.id, table.consumer.stored_rows.as_ref()?)));
        let merged: Vec<_> = merged.filter(|(_, stored)| stored.may_be_missing()).collect();
        if scan.missing.is_none() {
            if merged.iter().any(|(_, stored)| stored.batches_merged() < scan.chunks) {
                return Ok(Polled::Idle(POLL_INTERVAL));
            }
            let missing = merged.into_iter().map(|(table, stored)| Ok((table, stored.clone().missing()?)));
            scan.missing = Some(missing.collect::<Result<_>>()?);
        }
        let missing = scan.missing.get_or_insert_default();
        let Some((table, batches)) = missing.last_mut() else { return self.end_scan() };
        let tables = [*table].into();
        let Some(rows) = batches.next().transpose()? else {
            missing.pop();
            return Ok(Polled::Moved);
        };
        if rows.num_rows() == 0 {
            return Ok(Polled::Moved);
        }
        let (records, bytes) = (rows.num_rows(), rows.get_array_memory_size());
        scan.rows_read = Some(before + records as u64);
        let missing = Some(scan.decoder.missing(rows, before));
        let decode = Box::new(move || Ok(Parts { missing, ..Parts::default() }));
        Ok(Polled::Chunk(Delivery { chunk: Chunk { records, bytes, decode }, tables }))
    }

    fn end_scan(&mut self) -> Result<Polled> {
        let Some(TableScan { source_table, began, at, decoder, scan, .. }) = self.scan.take() else {
            return Ok(Polled::Barrier);
        };
        let columns = self.source.tables[source_table].checksum();
        let position = to_position(&TablePosition::<D>::new(at, scan.shape, columns, Some(decoder.time)))?;
        self.send_on(source_table, &position, began.elapsed());
        Ok(Polled::Barrier)
    }

    /// The tables of a source table leave with this position.
    fn send_on(&mut self, source_table: usize, position: &Position, took: Duration) {
        for table in self.unloaded.extract_if(.., |table| table.consumer.source_table == source_table) {
            self.schedule.loaded(&table.consumer.name, took);
            self.next_barrier.positions.push((table.id, position.clone()));
            self.next_barrier.leaving.push(table.id);
            self.uncommitted.push_back((None, table));
        }
        if self.unloaded.is_empty() {
            self.snapshot = None;
        }
    }

    /// A table whose load has given way leaves without a position, and is loaded again after a pause.
    fn fail(&mut self, source_table: usize, error: Error) -> Polled {
        self.snapshot = None;
        self.scan = None;
        let mut failures = Vec::new();
        for table in self.unloaded.extract_if(.., |table| table.consumer.source_table == source_table) {
            if error.kind() != ErrorKind::Transient {
                failures.push((table.id, error.clone()));
                continue;
            }
            let name = &table.consumer.name;
            let (tries, pause) = self.schedule.interrupted(name);
            log::warn!("{name}: its load was interrupted: {error}; trying again in {:.1} s", pause.as_secs_f64());
            table.summary.lock().wait_for(format!("its load was interrupted: {error}"));
            if self.once && tries >= TRIES_ONCE {
                let why = format!("its load was interrupted {tries} times, the last time because {error}");
                failures.push((table.id, Error::Refused(why)));
            } else if table.consumer.keeps_history
                || table.consumer.stored_rows.as_ref().is_some_and(|rows| rows.has_rows())
            {
                // The key index has rows that are given up, and no truncate will empty it.
                failures
                    .push((table.id, Error::Changed(format!("try {tries} of a load that is merged was interrupted"))));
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
        let source_table = self.scan.as_ref().map_or(first.consumer.source_table, |scan| scan.source_table);
        let begun = if self.scan.is_none() { self.begin(source_table, limit.bytes) } else { Ok(()) };
        Ok(begun.and_then(|()| self.read()).unwrap_or_else(|error| self.fail(source_table, error)))
    }

    fn can_checkpoint(&self) -> bool {
        self.scan.is_none()
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        for (ends_with, _) in &mut self.uncommitted {
            ends_with.get_or_insert(checkpoint);
        }
        Ok(std::mem::take(&mut self.next_barrier))
    }

    fn measure(&self) -> Measure {
        let Some(scan) = &self.scan else { return Measure::default() };
        let done = scan.rows_read.unwrap_or(0);
        let backlog = Backlog { unit: Unit::Records, done, left: scan.scan.expected_rows.saturating_sub(done) };
        Measure { loading: Some(scan.tables.clone()), ..Some(backlog).into() }
    }

    fn standing(&self) -> Standing {
        Standing::default()
    }

    fn detach(&mut self, table: TableId, from: Checkpoint) {
        self.unloaded.retain(|other| other.id != table);
        self.uncommitted.retain(|(ends_with, other)| other.id != table || ends_with.is_some_and(|own| own < from));
        if self.scan.as_ref().is_some_and(|scan| self.tables_of(scan.source_table).next().is_none()) {
            // Its connections are in the middle of a scan.
            self.scan = None;
            self.snapshot = None;
        }
    }

    fn committed(&mut self, before: Checkpoint) -> Result<()> {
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

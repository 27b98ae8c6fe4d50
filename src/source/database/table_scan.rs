//! One source table being loaded, from its start or from where an earlier load of it was.
//!
//! Invariant: after each part, every row that the table has is as it was at the part's offset. Any other row of that
//! time is in a range that is yet to be read. So the next snapshot needs only those ranges, and the log in between.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::load_log::LoadLog;
use super::record::TablePosition;
use super::server::{Database, DatabaseSnapshot, RawRows, Scan, ScanPart, ScanRequest};
use super::{LoadDecoder, LoadSplit, LoadedTable, Replication};
use crate::base::error::{Error, Result};
use crate::format::Decoded;
use crate::hudi::Batches;
use crate::hudi::position::Position;
use crate::source::{Chunk, Delivery, Limit, Parts, Polled, Split, parse_position, to_position};
use crate::status::{Backlog, Unit};
use crate::write::{InputId, StoredRows};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a load waits for its chain before it looks again.
pub const NAP: Duration = Duration::from_millis(2);
/// A load has about so many parts at most, since each costs a file in every group that it touches.
const MAX_PARTS: u64 = 200;
/// A load that has been interrupted may be again. It ends a part once that has this share of what it has read since,
/// and the least share of the table. As these parts grow, they are fewer than [`MAX_PARTS`].
const RESUMED_PART_SHARE: u64 = 24;
const LEAST_RESUMED_PART_SHARE: u64 = 800;

/// From where a load goes on.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct LoadPosition<D: Database> {
    pub at: D::Offset,
    pub shape: D::Shape,
    /// As [`TablePosition::time`].
    pub time: i64,
    /// The last [`ScanPart::Reached`], and the rows before it.
    bound: String,
    pub rows: u64,
    /// As [`StoredRows::may_lose_rows`].
    may_lose_rows: bool,
}

impl<D: Database> LoadPosition<D> {
    /// `None` unless the table has parts of a load.
    pub fn of(table: &LoadedTable) -> Result<Option<Self>> {
        let position = table.precommit.as_ref().and_then(|precommit| precommit.positions.values().next());
        parse_position(position, "database").map_err(cannot_resume)
    }
}

/// The error that has a table give the parts of its load up.
pub fn cannot_resume(why: impl Display) -> Error {
    Error::Stale(format!("its load begins anew, because {why}"))
}

/// A scan that has begun.
struct Reading<D: Database> {
    scan: Scan<D>,
    at: D::Offset,
    decoder: Arc<LoadDecoder>,
}

/// What a scan is doing.
enum Phase {
    /// The tables are yet to be emptied.
    Beginning,
    CatchingUp,
    /// With rows that wait until all that came before them is merged.
    Reading(Option<Box<dyn RawRows>>),
    /// For each table that follows deletes, the stored rows that the scan has not brought.
    Deleting(Vec<(InputId, Batches)>),
}

/// It feeds tables that are all at one place in their loads.
pub struct TableScan<D: Database> {
    source: Arc<Replication<D>>,
    pub source_table: usize,
    pub tables: Arc<[InputId]>,
    stored_rows: Vec<(InputId, Arc<StoredRows>)>,
    pub began: Instant,
    can_resume: bool,
    was_interrupted: bool,
    /// Where it goes on from, with the log since then.
    resumed: Option<(LoadPosition<D>, Option<LoadLog<D>>)>,
    reading: Option<Reading<D>>,
    phase: Phase,
    /// How many it has given, and how many of those were not of ranges.
    chunks: u64,
    chunks_before_ranges: u64,
    rows_read: u64,
    /// The last bound that it has reached, and the rows read by then and by the last part.
    reached: Option<(String, u64)>,
    rows_in_parts: u64,
    /// Those that earlier loads have read.
    rows_before: u64,
}

impl<D: Database> TableScan<D> {
    /// Reads what the tables store. They are of one source table, and go on from `position` if there is one.
    pub fn new(
        source: Arc<Replication<D>>,
        tables: &[&LoadedTable],
        position: Option<LoadPosition<D>>,
    ) -> Result<Self> {
        let can_resume = tables.iter().all(|table| table.consumer.can_resume_loads);
        let mut stored_rows = Vec::new();
        for table in tables {
            let Some(stored) = &table.consumer.stored_rows else { continue };
            match table.precommit.as_ref().zip(LoadPosition::<D>::of(table)?) {
                Some((precommit, own)) => stored.read_resumed(precommit, own.may_lose_rows)?,
                None => stored.read(can_resume)?,
            }
            stored_rows.push((table.id, stored.clone()));
        }
        let source_table = tables[0].consumer.source_table;
        let identifying = tables.iter().flat_map(|table| table.consumer.identifying.clone()).collect();
        let rows_read = position.as_ref().map_or(0, |position| position.rows);
        let mut resumed = None;
        if let Some(position) = position {
            let log = LoadLog::open(&*source.database, &source.planned[source_table], &position, identifying)?;
            resumed = Some((position, Some(log)));
        }
        Ok(Self {
            source,
            source_table,
            tables: tables.iter().map(|table| table.id).collect(),
            stored_rows,
            began: Instant::now(),
            can_resume,
            was_interrupted: resumed.is_some() || tables.iter().any(|table| table.was_rolled_back),
            phase: if resumed.is_some() { Phase::CatchingUp } else { Phase::Beginning },
            resumed,
            reading: None,
            chunks: 0,
            chunks_before_ranges: 0,
            rows_read,
            reached: None,
            rows_in_parts: rows_read,
            rows_before: rows_read,
        })
    }

    /// Whether it goes on from an earlier load.
    pub fn is_resumed(&self) -> bool {
        self.resumed.is_some()
    }

    /// Whether the table has a part of this load, or of an earlier one.
    pub fn has_parts(&self) -> bool {
        self.is_resumed() || self.rows_in_parts > 0
    }

    /// Takes a table out, and says whether any is left.
    pub fn detach(&mut self, table: InputId) -> bool {
        self.tables = self.tables.iter().copied().filter(|other| *other != table).collect();
        self.stored_rows.retain(|(other, _)| *other != table);
        if let Phase::Deleting(missing) = &mut self.phase {
            missing.retain(|(other, _)| *other != table);
        }
        !self.tables.is_empty()
    }

    /// By the server's statistics.
    pub fn backlog(&self) -> Backlog {
        let expected = self.reading.as_ref().map_or(0, |reading| reading.scan.expected_rows);
        Backlog { unit: Unit::Records, done: self.rows_read, left: expected.saturating_sub(self.rows_read) }
    }

    /// Does a little of the work. `None` once it has given everything.
    pub fn next(&mut self, snapshot: &mut D::Snapshot, limit: Limit) -> Result<Option<Polled>> {
        match self.phase {
            Phase::Beginning => {
                let decoder = self.begin(snapshot, limit)?;
                self.phase = Phase::Reading(None);
                Ok(Some(self.chunk(0, 0, None, move || decoder.truncate())))
            }
            Phase::CatchingUp => self.catch_up(snapshot, limit).map(Some),
            Phase::Reading(_) => self.read().map(Some),
            Phase::Deleting(_) => self.delete_missing(),
        }
    }

    fn begin(&mut self, snapshot: &mut D::Snapshot, limit: Limit) -> Result<Arc<LoadDecoder>> {
        let planned = &self.source.planned[self.source_table];
        let bytes = self.source.options.load_rate.chunk_bytes(limit.bytes);
        let mut request = ScanRequest { bytes, was_interrupted: self.was_interrupted, ..ScanRequest::default() };
        if let Some((position, Some(log))) = &mut self.resumed {
            request.from = Some(position.bound.clone());
            request.keys = std::mem::take(&mut log.incomplete).into_iter().collect();
        }
        let scan = snapshot.scan(planned, request)?;
        if self.resumed.as_ref().is_some_and(|(position, _)| position.shape != scan.shape) {
            return Err(cannot_resume("it was altered or rewritten"));
        }
        let at = snapshot.offset();
        let decoder = Arc::new(LoadDecoder::new(&*self.source.database, &planned.table, &at)?);
        match self.is_resumed() {
            true => log::info!("loading {}, going on after {} rows", decoder.scan.name, self.rows_read),
            false => log::info!("loading {}", decoder.scan.name),
        }
        self.reading = Some(Reading { scan, at, decoder: decoder.clone() });
        Ok(decoder)
    }

    /// The log is read before the scan begins, and then up to the scan's own offset, which may be later.
    fn catch_up(&mut self, snapshot: &mut D::Snapshot, limit: Limit) -> Result<Polled> {
        let Some((_, Some(log))) = &mut self.resumed else { return Err(Error::internal("a load has lost its log")) };
        let step = log.step(&snapshot.offset(), limit)?;
        if step.records > 0 {
            let (source, source_table) = (self.source.clone(), self.source_table);
            self.chunks_before_ranges = self.chunks + 1;
            return Ok(self.chunk(step.records, step.bytes, None, move || {
                let table = &source.planned[source_table].table;
                Ok(Decoded { catches_up: true, ..step.part.decode(&*source.database, table, &table.columns)? })
            }));
        }
        if !step.is_there {
            return Ok(Polled::Idle(NAP));
        }
        if self.reading.is_none() {
            self.begin(snapshot, limit)?;
        } else if !log.incomplete.is_empty() {
            return Err(cannot_resume("an update has left values out"));
        } else if let Some((_, log)) = &mut self.resumed {
            *log = None;
            self.phase = Phase::Reading(None);
        }
        Ok(Polled::Moved)
    }

    fn chunk(
        &mut self,
        records: usize,
        bytes: usize,
        split: Option<Split>,
        decode: impl FnOnce() -> Result<Decoded> + Send + 'static,
    ) -> Polled {
        let source_table = self.source_table;
        let decode = Box::new(move || Ok(Parts::of(source_table, decode()?)));
        self.chunks += 1;
        Polled::Chunk(Delivery::new(Chunk { split, ..Chunk::new(records, bytes, decode) }, self.tables.clone()))
    }

    /// Whether every table has merged so many chunks.
    fn has_merged(&self, chunks: u64) -> bool {
        self.stored_rows.iter().all(|(_, stored)| stored.batches_merged() >= chunks)
    }

    fn read(&mut self) -> Result<Polled> {
        let (Phase::Reading(waiting), Some(reading)) = (&mut self.phase, &mut self.reading) else {
            return Err(Error::internal("a load is read before its scan"));
        };
        let load_rate = &self.source.options.load_rate;
        let pause = load_rate.pause();
        if !pause.is_zero() {
            return Ok(Polled::Idle(pause));
        }
        let part = match waiting.take() {
            Some(rows) => Ok(Some(Ok(ScanPart::Rows(rows)))),
            None => {
                let receive = async { Ok(tokio::time::timeout(POLL_INTERVAL, reading.scan.parts.recv()).await) };
                self.source.database.settings().network.wait(receive)?
            }
        };
        let decoder = reading.decoder.clone();
        let Ok(part) = part else { return Ok(Polled::Moved) };
        let (rows, catches_up) = match part.transpose()? {
            None => return self.find_missing(),
            Some(ScanPart::Reached(bound)) => {
                self.reached = Some((bound, self.rows_read));
                return Ok(Polled::Moved);
            }
            Some(ScanPart::Rows(rows)) if !self.has_merged(self.chunks_before_ranges) => {
                self.phase = Phase::Reading(Some(rows));
                return Ok(Polled::Idle(NAP));
            }
            Some(ScanPart::Rows(rows)) => (rows, false),
            Some(ScanPart::KeyedRows(rows)) => {
                self.chunks_before_ranges = self.chunks + 1;
                (rows, true)
            }
        };
        let (records, before) = (rows.records(), self.rows_read);
        load_rate.spend(records);
        self.rows_read += records as u64;
        let split = rows.text().filter(|_| !catches_up).map(|rows| {
            let (source_table, scan) = (self.source_table, decoder.scan.clone());
            let table = self.source.tables[source_table].full_name();
            Split::Load(Box::new(LoadSplit { source_table, table, scan, rows_before: before, rows }))
        });
        Ok(self
            .chunk(records, rows.bytes(), split, move || Ok(Decoded { catches_up, ..decoder.rows(&*rows, before)? })))
    }

    /// Once the scan has ended.
    fn find_missing(&mut self) -> Result<Polled> {
        self.reached = None;
        let losing: Vec<_> = self.stored_rows.iter().filter(|(_, stored)| stored.may_lose_rows()).collect();
        if !losing.is_empty() && !self.has_merged(self.chunks) {
            return Ok(Polled::Idle(POLL_INTERVAL));
        }
        let missing = losing.into_iter().map(|(table, stored)| Ok((*table, stored.clone().missing()?)));
        self.phase = Phase::Deleting(missing.collect::<Result<_>>()?);
        Ok(Polled::Moved)
    }

    /// Gives the next of the stored rows that the scan has not brought.
    fn delete_missing(&mut self) -> Result<Option<Polled>> {
        let (Phase::Deleting(missing), Some(reading)) = (&mut self.phase, &self.reading) else { return Ok(None) };
        let Some((table, batches)) = missing.last_mut() else { return Ok(None) };
        let tables = [*table].into();
        let Some(rows) = batches.next().transpose()? else {
            missing.pop();
            return Ok(Some(Polled::Moved));
        };
        let (records, bytes) = (rows.num_rows(), rows.get_array_memory_size());
        if records == 0 {
            return Ok(Some(Polled::Moved));
        }
        let missing = Some(reading.decoder.missing(rows, self.rows_read));
        self.rows_read += records as u64;
        let decode = Box::new(move || Ok(Parts { missing, ..Parts::default() }));
        Ok(Some(Polled::Chunk(Delivery::new(Chunk::new(records, bytes, decode), tables))))
    }

    /// Whether it has come far enough since its last part for another.
    pub fn can_end_part(&self) -> bool {
        let expected = self.reading.as_ref().map_or(0, |reading| reading.scan.expected_rows);
        let mut least = expected / MAX_PARTS;
        if self.was_interrupted {
            least = self.resumed_part_rows().clamp(expected / LEAST_RESUMED_PART_SHARE, least);
        }
        let is_worth_it = |(_, rows): &(String, u64)| *rows > self.rows_in_parts + least;
        self.can_resume && self.reached.as_ref().is_some_and(is_worth_it)
    }

    /// Whether a part should end now, without waiting for the checkpoint's interval.
    pub fn should_end_part(&self) -> bool {
        let at_stake = self.rows_read - self.rows_in_parts;
        self.was_interrupted && self.can_end_part() && at_stake >= self.resumed_part_rows()
    }

    fn resumed_part_rows(&self) -> u64 {
        (self.rows_read - self.rows_before) / RESUMED_PART_SHARE
    }

    /// For each table, from where it goes on after the part that ends here.
    pub fn end_part(&mut self) -> Result<Vec<(InputId, Position)>> {
        let Some(((bound, rows), reading)) = self.reached.take().zip(self.reading.as_ref()) else {
            return Ok(Vec::new());
        };
        self.rows_in_parts = rows;
        let position = |table: &InputId| {
            let may_lose_rows = self.stored_rows.iter().any(|(own, stored)| own == table && stored.may_lose_rows());
            let (at, shape, time) = (reading.at.clone(), reading.scan.shape.clone(), reading.decoder.scan.time);
            let position = LoadPosition::<D> { at, shape, time, bound: bound.clone(), rows, may_lose_rows };
            Ok((*table, to_position(&position)?))
        };
        self.tables.iter().map(position).collect()
    }

    /// The position of its tables, once it has given everything.
    pub fn into_position(self) -> Result<Position> {
        let Reading { scan, at, decoder } =
            self.reading.ok_or_else(|| Error::internal("a load ended before its scan"))?;
        let columns = self.source.tables[self.source_table].checksum();
        to_position(&TablePosition::<D>::new(at, scan.shape, columns, Some(decoder.scan.time)))
    }
}

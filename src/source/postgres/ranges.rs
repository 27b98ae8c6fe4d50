//! Reads a table at an exported snapshot, as ranges of its pages that several connections take in turn.
//!
//! A reader is in a transaction only while it copies one range. In between, the watchdog holds the snapshot, and nothing
//! locks the table. So a range counts only once the catalog has shown that no DDL has come between.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::JoinSet;
use tokio_postgres::CopyOutStream;

use super::Postgres;
use super::catalog::own_rows;
use super::connection::{Session, quoted};
use super::copy_lines::CopyLayout;
use super::scales::Scales;
use super::shape::PostgresShape;
use super::watchdog::News;
use crate::base::error::{Error, Result};
use crate::source::database::server::{Captured, RawKey, RawRows, ScanPart, ScanRequest};

/// A smaller table is one range.
const LEAST_DIVIDED_PAGES: u64 = 512;
/// A range is at first this share of its table, unless it would then be smaller or larger than these.
const RANGES: u64 = 400;
const RANGE_PAGES: std::ops::RangeInclusive<u64> = 64..=16_384;
/// Ranges grow and shrink to take so long, since each costs round trips, and an interruption loses those that are open.
const RANGE_TIME: std::ops::Range<Duration> = Duration::from_millis(120)..Duration::from_millis(400);
/// A part ends with the message that fills it, and seldom needs more room for that than this.
const USUAL_MESSAGE_BYTES: usize = 32 << 10;
const KEYS_A_QUERY: usize = 500;
/// The catalog is asked no more often than this, and for no more than a share of the time.
const CHECK_PERIOD: Duration = Duration::from_millis(50);
const CHECK_SHARE: u32 = 40;
/// Only checked ranges are kept. So after an interruption, readers also wait for a check after so many ranges.
const RESUMED_CHECK_RANGES: u64 = 4;

type Parts = Sender<Result<ScanPart>>;

/// The ranges that are left. A range has the same pages of every leaf.
pub struct PageRanges {
    /// The last range begins before this page, and has no end.
    end: u64,
    least_step: u64,
    /// The page from which it goes on after an interruption.
    resumed_at: Option<u64>,
    progress: Mutex<RangeProgress>,
    /// The last bound that was checked. It is held until the next one is sent, so that bounds ascend.
    reached: tokio::sync::Mutex<u64>,
}

struct RangeProgress {
    next: Option<u64>,
    /// The pages of the next range.
    step: u64,
    /// The first pages of those that are being copied.
    open: BTreeSet<u64>,
}

impl PageRanges {
    /// The largest leaf has so many `pages`.
    pub fn new(pages: u64, all_pages: u64, request: &ScanRequest) -> Result<Self> {
        let first = request.from.as_deref().map_or(Ok(0), str::parse).map_err(Error::internal)?;
        let resumed_at = request.was_interrupted.then_some(first);
        let of_all =
            if request.was_interrupted { ScanRequest::resumed_range(all_pages, 0) } else { all_pages / RANGES };
        let of_all = of_all.clamp(*RANGE_PAGES.start(), *RANGE_PAGES.end());
        let step =
            if all_pages < LEAST_DIVIDED_PAGES { LEAST_DIVIDED_PAGES } else { (of_all * pages).div_ceil(all_pages) };
        let progress = RangeProgress { next: Some(first), step, open: BTreeSet::new() };
        Ok(Self { end: pages, least_step: step, resumed_at, progress: Mutex::new(progress), reached: first.into() })
    }

    /// The first page of the next range, and its condition.
    fn take(&self) -> Option<(u64, String)> {
        let mut progress = self.progress.lock();
        let first = progress.next?;
        progress.next = Some(first + progress.step).filter(|next| *next < self.end);
        progress.open.insert(first);
        let from = (first > 0).then(|| format!(" AND ctid >= '({first},0)'"));
        let to = progress.next.map(|next| format!(" AND ctid < '({next},0)'"));
        Some((first, format!("true{}{}", from.unwrap_or_default(), to.unwrap_or_default())))
    }

    fn finish(&self, first: u64, took: Duration) {
        let mut progress = self.progress.lock();
        progress.open.remove(&first);
        if took < RANGE_TIME.start {
            let after_interruption = self.resumed_at.map(|start| ScanRequest::resumed_range(self.end, first - start));
            let most = after_interruption.unwrap_or(u64::MAX).max(self.least_step).min(*RANGE_PAGES.end());
            progress.step = (progress.step * 3).div_ceil(2).min(most);
        } else if took > RANGE_TIME.end {
            progress.step = (progress.step / 2).max(self.least_step);
        }
    }

    /// All pages before this one have been sent.
    fn bound(&self) -> Option<u64> {
        let progress = self.progress.lock();
        progress.open.first().copied().or(progress.next)
    }
}

/// Of one scan.
pub struct RangeReader {
    pub postgres: Postgres,
    /// In its shape at the snapshot.
    pub table: Captured<PostgresShape>,
    /// The statements that begin a transaction in the snapshot, and lock the table.
    pub begin: String,
    pub ranges: PageRanges,
    /// Of each part that is sent.
    pub bytes: usize,
}

/// A string constant, whatever `standard_conforming_strings` is.
pub(super) fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

impl RangeReader {
    /// The first of `sessions` has begun its transaction. The rows of `keys` come first.
    pub fn start(self, sessions: &[Arc<Session>], keys: Vec<RawKey>, news: News) -> Receiver<Result<ScanPart>> {
        let (sender, parts) = channel(sessions.len());
        let (reader, sessions) = (Arc::new(self), sessions.to_vec());
        tokio::spawn(async move {
            // A panic must not pass for the end of the rows.
            let read = tokio::spawn(reader.clone().read(sessions.clone(), keys, sender.clone()));
            let Err(error) = read.await.map_err(Error::internal).flatten() else { return };
            let error = news.explain(&reader.table.table.full_name(), error).await;
            sessions.iter().for_each(|session| session.close());
            // If nobody listens, nobody takes the scan for whole.
            _ = sender.send(Err(reader.check().await.err().unwrap_or(error))).await;
        });
        parts
    }

    async fn read(self: Arc<Self>, sessions: Vec<Arc<Session>>, keys: Vec<RawKey>, parts: Parts) -> Result<()> {
        let mut has_begun = true;
        for keys in keys.chunks(KEYS_A_QUERY) {
            let (condition, has_begun) = (self.has_any_key(keys), std::mem::take(&mut has_begun));
            self.copy(&sessions[0], has_begun, &condition, ScanPart::KeyedRows, &parts).await?;
        }
        let Some(first) = self.ranges.take() else { return Ok(()) };
        let is_under_one_lock = has_begun && self.ranges.progress.lock().next.is_none();
        let mut readers = JoinSet::new();
        let mut first = Some((first, has_begun));
        for session in sessions {
            readers.spawn(self.clone().read_ranges(session, first.take(), parts.clone()));
        }
        let mut pause = CHECK_PERIOD;
        loop {
            match tokio::time::timeout(pause, readers.join_next()).await {
                Ok(Some(outcome)) => outcome.map_err(Error::internal)??,
                Ok(None) if is_under_one_lock => return Ok(()),
                Ok(None) => return self.check().await,
                Err(_) => {
                    if let Some(took) = self.reach(1, &parts).await? {
                        pause = CHECK_PERIOD.max(took * CHECK_SHARE);
                    }
                }
            }
        }
    }

    /// Checks the ranges that are sent and tells their bound, if that has moved by `pages`. Says how long the check took.
    async fn reach(&self, pages: u64, parts: &Parts) -> Result<Option<Duration>> {
        let mut reached = self.ranges.reached.lock().await;
        let Some(bound) = self.ranges.bound().filter(|bound| *bound >= *reached + pages) else { return Ok(None) };
        let began = Instant::now();
        self.check().await?;
        let took = began.elapsed();
        *reached = bound;
        send(parts, ScanPart::Reached(bound.to_string())).await?;
        Ok(Some(took))
    }

    /// `first` is a range that is taken already, with whether the session has begun its transaction.
    async fn read_ranges(
        self: Arc<Self>,
        session: Arc<Session>,
        mut first: Option<((u64, String), bool)>,
        parts: Parts,
    ) -> Result<()> {
        while let Some(((page, condition), has_begun)) = first.take().or_else(|| Some((self.ranges.take()?, false))) {
            let began = Instant::now();
            self.copy(&session, has_begun, &condition, ScanPart::Rows, &parts).await?;
            self.ranges.finish(page, began.elapsed());
            if self.ranges.resumed_at.is_some() {
                let step = self.ranges.progress.lock().step;
                self.reach(step * RESUMED_CHECK_RANGES, &parts).await?;
            }
        }
        Ok(())
    }

    /// Fails if DDL has come between two ranges. A table that was rewritten looks empty in the snapshot.
    async fn check(&self) -> Result<()> {
        let Captured { table, shape } = &self.table;
        let now = self.postgres.catalog(self.postgres.control().await?, Some(shape.oid)).await?.pop();
        match now.filter(|now| now.table == *table) {
            Some(now) if now.shape.has_rows_like(shape) => Ok(()),
            Some(_) => Err(Error::Unavailable(format!("{} has changed during its load", table.full_name()))),
            None => Err(table.changed()),
        }
    }

    fn has_any_key(&self, keys: &[RawKey]) -> String {
        let Captured { table, shape } = &self.table;
        let in_key = shape.columns.iter().zip(&table.columns).filter(|(_, (name, _))| table.key.contains(name));
        let names: Vec<_> = in_key.map(|(column, _)| quoted(&column.name)).collect();
        let row = |key: &RawKey| format!("({})", key.iter().map(|text| literal(text)).collect::<Vec<_>>().join(", "));
        format!("({}) IN ({})", names.join(", "), keys.iter().map(row).collect::<Vec<_>>().join(", "))
    }

    /// One transaction. Its commit is sent at once, so that the server ends it when it has sent the last row, however
    /// long the rows then wait to be taken.
    async fn copy(
        &self,
        session: &Session,
        has_begun: bool,
        condition: &str,
        part: fn(Box<dyn RawRows>) -> ScanPart,
        parts: &Parts,
    ) -> Result<()> {
        if !has_begun {
            session.run(&self.begin).await?;
        }
        let columns: Vec<_> = self.table.shape.columns.iter().map(|column| quoted(&column.name)).collect();
        let query =
            format!("COPY (SELECT {} FROM {} WHERE {condition}) TO STDOUT", columns.join(", "), own_rows(&self.table));
        let lines = session.copy_out(&query).await.map_err(|error| session.error(error))?;
        tokio::try_join!(self.send_lines(session, lines, part, parts), session.run("COMMIT"))?;
        Ok(())
    }

    /// Each message has whole lines.
    async fn send_lines(
        &self,
        session: &Session,
        lines: CopyOutStream,
        part: fn(Box<dyn RawRows>) -> ScanPart,
        parts: &Parts,
    ) -> Result<()> {
        let Captured { table, shape } = &self.table;
        let layout = CopyLayout::new(&self.postgres, &self.table);
        let mut scales = Scales::new(&self.postgres.choices, table.full_name(), shape.columns.iter().map(Some));
        let mut lines = pin!(lines);
        let mut has_more = true;
        while has_more {
            let mut rows = Vec::new();
            while rows.len() < self.bytes {
                let Some(text) = lines.try_next().await.map_err(|error| session.error(error))? else {
                    has_more = false;
                    break;
                };
                if let Some(scales) = &mut scales {
                    for line in text.split_inclusive(|byte| *byte == b'\n') {
                        scales.check(line.split(|byte| matches!(byte, b'\t' | b'\n')))?;
                    }
                }
                if rows.is_empty() {
                    rows.reserve(self.bytes + (2 * text.len()).max(USUAL_MESSAGE_BYTES));
                }
                rows.extend_from_slice(&text);
            }
            if !rows.is_empty() {
                send(parts, part(layout.lines(rows))).await?;
            }
        }
        Ok(())
    }
}

async fn send(parts: &Parts, part: ScanPart) -> Result<()> {
    parts.send(Ok(part)).await.map_err(|_| Error::stopped())
}

//! The log of one table between two snapshots of its load, which brings the earlier parts up to the later snapshot.
//!
//! An update that leaves values out is not applied, as those parts may lack its row, or have another under its key.
//! That row is read again at the later snapshot.

use std::collections::BTreeSet;

use super::PendingDdl;
use super::gathered::{Part, RowsEvent};
use super::server::{Captured, Database, FollowedTable, Log, LogEvent, LogRole, Offset, RawKey, RawRows};
use super::table_scan::{LoadPosition, cannot_resume};
use crate::base::error::Result;
use crate::source::Limit;

/// The most events that are read in one step.
const EVENTS_A_STEP: usize = 100_000;

/// A reader of its own, which leaves nothing on the server.
pub struct LoadLog<D: Database> {
    log: D::Log,
    /// The mark of the transaction that has begun, and the table's records in it so far.
    transaction: Option<(u64, u64)>,
    /// That of the last change. A log's times need not ascend.
    pub time: i64,
    /// The keys whose last update has left values out.
    pub incomplete: BTreeSet<RawKey>,
}

/// What a step has read.
pub struct LogStep<R> {
    pub part: Part<R>,
    pub records: usize,
    pub bytes: usize,
    /// The log has given every transaction before the goal.
    pub is_there: bool,
}

impl<D: Database> LoadLog<D> {
    /// From where the load's last part has left the table.
    pub fn open(
        database: &D,
        planned: &Captured<D::Shape>,
        from: &LoadPosition<D>,
        identifying: Vec<String>,
    ) -> Result<Self> {
        let (since, shape) = (from.at.clone(), from.shape.clone());
        let table =
            FollowedTable { planned: planned.clone(), since, shape, pending: PendingDdl::default(), identifying };
        let log = match database.follow(&from.at, [(0, table)].into(), LogRole::CatchUp) {
            Err(error) if !error.is_interruption() => return Err(cannot_resume(error)),
            log => log?,
        };
        Ok(Self { log, transaction: None, time: from.time, incomplete: BTreeSet::new() })
    }

    fn has_reached(&self, goal: &D::Offset) -> bool {
        if self.transaction.is_some() { !self.log.is_before(goal) } else { self.log.offset().includes(goal) }
    }

    /// Reads toward `goal`, and no further. It does not wait.
    pub fn step(&mut self, goal: &D::Offset, limit: Limit) -> Result<LogStep<D::Rows>> {
        let part = Part::new(false, Vec::new());
        let mut step = LogStep { part, records: 0, bytes: 0, is_there: self.has_reached(goal) };
        for _ in 0..EVENTS_A_STEP {
            if step.is_there || step.bytes >= limit.bytes {
                break;
            }
            match self.log.next()? {
                None => break,
                Some(LogEvent::Begin { mark, time }) => {
                    self.transaction = Some((mark, 0));
                    step.is_there = self.has_reached(goal);
                    self.time = if step.is_there { self.time } else { self.time.max(time) };
                }
                Some(LogEvent::Commit) => {
                    self.transaction = None;
                    step.is_there = self.has_reached(goal);
                }
                Some(LogEvent::Rows(_, rows)) => self.gather(rows, &mut step)?,
                Some(LogEvent::Ddl) => {}
                Some(LogEvent::Stale(_, why)) => return Err(cannot_resume(why)),
                Some(LogEvent::Failed(_, error)) => return Err(cannot_resume(error)),
                Some(LogEvent::Truncate(_)) => return Err(cannot_resume("it was truncated")),
                Some(LogEvent::Reshaped(..) | LogEvent::Altered(_)) => return Err(cannot_resume("it was altered")),
            }
        }
        Ok(step)
    }

    fn gather(&mut self, rows: D::Rows, step: &mut LogStep<D::Rows>) -> Result<()> {
        if !rows.unchanged().is_empty() {
            self.incomplete.insert(rows.key().ok_or_else(|| cannot_resume("an update has left out its key"))?);
        } else if !self.incomplete.is_empty()
            && let Some(key) = rows.key()
        {
            self.incomplete.remove(&key);
        }
        let (mark, before) = self.transaction.unwrap_or_default();
        self.transaction = self.transaction.map(|_| (mark, before + rows.records() as u64));
        step.records += rows.records();
        step.bytes += rows.bytes();
        step.part.events.push(RowsEvent { mark, before, time: self.time, rows });
        Ok(())
    }
}

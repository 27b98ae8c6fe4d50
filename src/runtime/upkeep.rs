//! Table upkeep on request. Whoever holds the table's lock carries it out: the command itself, or a job.

use serde::{Deserialize, Serialize};

use super::delete::{delete, purge};
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::hudi::committer::{Committer, try_lock};
use crate::hudi::progress::{Progress, Retention};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::service::mailbox::{self, RequestOutcome};
use crate::service::{CompactionPolicy, Keep, Ledger, Policy, Service, empty_due_files};
use crate::storage::{Lock, is_disk_full};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpkeepRequest {
    Compact {
        plan_only: bool,
    },
    /// Without a retention, that of the pipeline which wrote last.
    Clean {
        retention: Option<Retention>,
    },
    Savepoint {
        at: InstantTime,
    },
    DeleteSavepoint {
        at: InstantTime,
    },
    Delete {
        condition: String,
        purge: bool,
        force: bool,
    },
}

/// Says what was done.
pub fn request(table: &Table, request: UpkeepRequest, clock: &Clock) -> Result<String> {
    check_is_ours(table)?;
    match (submit(table, request.clone(), clock), &request) {
        (Err(error), UpkeepRequest::Clean { retention }) if is_disk_full(&error) => {
            let retention = retention.unwrap_or(Progress::load(table)?.1.retention);
            empty_due_files(&Table::open(&table.storage)?, Keep::History(retention), clock)?;
            submit(table, request, clock)
        }
        (outcome, _) => outcome,
    }
}

/// Carries a request out, or has the job do so that holds the table.
fn submit(table: &Table, request: UpkeepRequest, clock: &Clock) -> Result<String> {
    let lock = match try_lock(&table.storage)? {
        Some(lock) => lock,
        None => match mailbox::ask(&table.storage, &request)? {
            RequestOutcome::Answered(message) => return Ok(message),
            RequestOutcome::TableFree(lock) => lock,
        },
    };
    carry_out(&mut open(table, lock, clock)?, request)
}

pub fn restore(table: &Table, to: InstantTime, clock: &Clock) -> Result<String> {
    check_is_ours(table)?;
    let lock = try_lock(&table.storage)?.ok_or_else(|| {
        table.refusal("is held by a job, whose position a restore would take away; stop the job first")
    })?;
    // No ledger is opened: that fails if a file is gone, which the savepoint may not need.
    let mut committer = Committer::open(&table.storage, lock, clock.clone())?;
    committer.recover()?;
    let (savepoint, undone) = committer.restore(to)?;
    Ok(format!("restored to {savepoint}, undoing {undone} commits; a job goes on from that commit's source position"))
}

pub(super) fn answer(ledger: &mut Ledger, name: &str) -> Result<()> {
    mailbox::answer(&ledger.committer.storage().clone(), name, |request| carry_out(ledger, request))
}

/// Another engine's table may have a metadata table, which would hide or outlive what we change.
fn check_is_ours(table: &Table) -> Result<()> {
    match Progress::is_last_writer(table)? {
        true => Ok(()),
        false => Err(table
            .refusal("was last written by another engine; run a pipeline with `adopt: true` on it before changing it")),
    }
}

fn open(table: &Table, lock: Lock, clock: &Clock) -> Result<Ledger> {
    Ledger::open(Committer::open(&table.storage, lock, clock.clone())?)
}

fn carry_out(ledger: &mut Ledger, request: UpkeepRequest) -> Result<String> {
    Ok(match request {
        UpkeepRequest::Compact { plan_only: true } => {
            match ledger.step(|ledger| ledger.schedule_compaction(&CompactionPolicy::EVERYTHING))? {
                Some(pending) => format!("the compaction {} is planned", pending.requested),
                None => "no file slice has logs".into(),
            }
        }
        UpkeepRequest::Compact { plan_only: false } => format!("compacted {} file slices", ledger.compact_all()?),
        UpkeepRequest::Clean { retention } => {
            let keep = Keep::History(retention.unwrap_or(ledger.progress.retention));
            let policy = Policy { cleaning: Some(keep), ..Policy::default() };
            let deleted = match ledger.run_now(Service::Cleaner, &policy) {
                Err(error) if is_disk_full(&error) => {
                    empty_due_files(&ledger.committer.table, keep, &ledger.committer.clock)?;
                    ledger.run_now(Service::Cleaner, &policy)?
                }
                deleted => deleted?,
            };
            ledger.run_now(Service::Archiver, &policy)?;
            format!("deleted {deleted} files")
        }
        UpkeepRequest::Savepoint { at } => format!("saved {}", ledger.step(|ledger| ledger.committer.savepoint(at))?),
        UpkeepRequest::DeleteSavepoint { at } => {
            format!("deleted the savepoint {}", ledger.step(|ledger| ledger.committer.delete_savepoint(at))?)
        }
        UpkeepRequest::Delete { condition, purge: purges, force } => {
            let deleted = format!("deleted {} rows", ledger.step(|ledger| delete(ledger, &condition))?);
            if purges { format!("{deleted}, and {}", purge(ledger, force)?) } else { deleted }
        }
    })
}

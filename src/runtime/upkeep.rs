//! Table upkeep on request. Whoever holds the table's lock carries it out: the command itself, or a job.

use super::delete::delete;
use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::hudi::progress::Progress;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
pub use crate::service::UpkeepRequest;
use crate::service::mailbox::{self, RequestOutcome};
use crate::service::{Command, Keep, Services, empty_due_files, soft_mode};
use crate::storage::{Storage, is_disk_full};
use crate::table::{TableWriter, try_lock};

/// Says what was done.
pub fn request(table: &Table, request: UpkeepRequest, clock: &Clock) -> Result<String> {
    check_is_ours(table)?;
    if let UpkeepRequest::Delete { soft: true, .. } = request {
        // A job of an earlier version would take the request, and remove the rows.
        soft_mode(table, &Progress::load(table)?.1)?;
    }
    match (submit(table, request.clone(), clock), &request) {
        (Err(error), UpkeepRequest::Clean { retention }) if is_disk_full(&error) => {
            let retention = retention.unwrap_or(Progress::load(table)?.1.retention);
            empty_due_files(&Table::open(&table.storage)?, Keep::History(retention), clock)?;
            submit(table, request, clock)
        }
        (outcome, _) => outcome,
    }
}

/// Requests that the rows which match a condition be removed, and perhaps purged from older files.
pub fn delete_where(storage: &Storage, condition: &str, purge: bool) -> Result<String> {
    let delete = UpkeepRequest::Delete { condition: condition.to_owned(), purge, force: false, soft: false };
    request(&Table::open(storage)?, delete, &Clock::system())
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
    let mut writer = TableWriter::open(Table::open(&table.storage)?, lock, clock.clone())?;
    writer.recover()?;
    let done = Command::new(request, delete).run(&mut writer, &mut Services::default())?;
    follow_up(&mut writer, done)
}

/// Does the upkeep that a job would. `done` is what the command has done.
fn follow_up(writer: &mut TableWriter, done: String) -> Result<String> {
    let tended = Services::default().tend_metadata_table(writer).and_then(|()| Services::publish(writer, usize::MAX));
    tended.map_err(|error| error.within(format_args!("{done}, but")))?;
    Ok(done)
}

/// Goes back to a savepoint, and says what was done.
pub fn restore(table: &Table, to: InstantTime, clock: &Clock) -> Result<String> {
    check_is_ours(table)?;
    let lock = try_lock(&table.storage)?.ok_or_else(|| {
        table.refusal("is held by a job, whose position a restore would take away; stop the job first")
    })?;
    let mut writer = TableWriter::open(Table::open(&table.storage)?, lock, clock.clone())?;
    // A full recovery fails if a file is gone, which the savepoint may not need.
    writer.recover_timeline()?;
    let (savepoint, undone) = writer.restore(to)?;
    let done =
        format!("restored to {savepoint}, undoing {undone} commits; a job goes on from that commit's source position");
    if table.config.has_metadata_table() {
        let renewed = writer.recover().and_then(|()| writer.renew_metadata_table());
        renewed.map_err(|error| error.within(format_args!("{done}, but")))?;
    }
    follow_up(&mut writer, done)
}

/// Another engine's table may have a metadata table, which would hide or outlive what we change.
fn check_is_ours(table: &Table) -> Result<()> {
    match Progress::is_last_writer(table)? {
        true => Ok(()),
        false => Err(table
            .refusal("was last written by another engine; run a pipeline with `adopt: true` on it before changing it")),
    }
}

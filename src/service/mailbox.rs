//! How a command asks the job that holds a table to act on it: by files beside the table.
//!
//! The asker holds a lock of its own while it waits, so a request whose asker has gone is never carried out.

use std::time::Duration;

use serde::Serialize;

use super::UpkeepRequest;
use crate::base::error::{Error, ErrorKind, Result};
use crate::hudi::AUX;
use crate::hudi::progress::{read_json, to_json};
use crate::storage::{Inbox, Lock, Storage};
use crate::table::try_lock;

/// What was done, or why not.
type Reply = Result<String, Refusal>;

#[derive(Serialize, serde::Deserialize)]
struct Refusal {
    message: String,
    is_usage: bool,
}

/// How the wait for a job has ended.
pub enum RequestOutcome {
    Answered(String),
    /// No job holds the table any more, and the request is the asker's to carry out.
    TableFree(Lock),
}

fn inbox(storage: &Storage) -> Inbox<'_> {
    Inbox { storage, folder: format!("{AUX}/requests"), ending: ".request" }
}

/// The request, its reply, and its asker's lock.
fn paths(name: &str) -> [String; 3] {
    ["request", "reply", "lock"].map(|ending| format!("{AUX}/requests/{name}.{ending}"))
}

/// Leaves a request, and waits.
pub fn ask(storage: &Storage, request: &UpkeepRequest) -> Result<RequestOutcome> {
    let name = uuid::Uuid::new_v4().to_string();
    let [asked, answered, alive] = paths(&name);
    let is_alive = storage.try_lock(&alive)?;
    inbox(storage).put(&name, &to_json(request)?)?;
    let pause = Duration::from_millis(if storage.is_remote() { 250 } else { 50 });
    let wait = || loop {
        let table_lock = try_lock(storage)?;
        match (read_json::<Reply>(storage, &answered)?, table_lock) {
            (Some(Ok(message)), _) => return Ok(RequestOutcome::Answered(message)),
            (Some(Err(Refusal { message, is_usage })), _) => {
                return Err(if is_usage { Error::Usage(message) } else { Error::Refused(message) });
            }
            (None, Some(lock)) if storage.get_if_exists(&asked)?.is_some() => {
                return Ok(RequestOutcome::TableFree(lock));
            }
            (None, Some(_)) => return Err(interrupted()),
            (None, None) => std::thread::sleep(pause),
        }
    };
    let outcome = wait();
    drop(is_alive);
    inbox(storage).remove(&name)?;
    [&answered, &alive].into_iter().try_for_each(|path| storage.delete(path))?;
    outcome
}

fn interrupted() -> Error {
    Error::Refused("the job that held the table ended in the middle of this; run the command again".into())
}

/// Whether any request waits.
pub fn has_requests(storage: &Storage) -> Result<bool> {
    Ok(!inbox(storage).names()?.is_empty())
}

/// Takes out the next request whose asker still waits.
pub fn take(storage: &Storage) -> Result<Option<(UpkeepRequest, Asker)>> {
    for name in inbox(storage).names()? {
        let [asked, answered, alive] = paths(&name);
        let request = read_json(storage, &asked).transpose();
        inbox(storage).remove(&name)?;
        match (request, storage.try_lock(&alive)?) {
            (Some(request), None) => {
                let asker = Asker { storage: storage.clone(), reply_path: Some(answered) };
                match request {
                    Ok(request) => return Ok(Some((request, asker))),
                    Err(error) => asker.reply(Err(error))?,
                }
            }
            (_, lock) => {
                drop(lock);
                storage.delete(&alive)?;
            }
        }
    }
    Ok(None)
}

/// A command that waits for its reply. It gets one also if this is dropped.
pub struct Asker {
    storage: Storage,
    reply_path: Option<String>,
}

impl Asker {
    /// Writes what was done, or why not, where the command looks for it.
    pub fn reply(mut self, outcome: Result<String>) -> Result<()> {
        self.write(outcome)
    }

    fn write(&mut self, outcome: Result<String>) -> Result<()> {
        let Some(path) = self.reply_path.take() else { return Ok(()) };
        let refusal =
            |error: Error| Refusal { message: error.to_string(), is_usage: error.kind() == ErrorKind::Config };
        let reply: Reply = outcome.map_err(refusal);
        self.storage.put_unlocked(&path, &to_json(&reply)?)
    }
}

impl Drop for Asker {
    fn drop(&mut self) {
        // If this fails too, the asker finds the table free.
        _ = self.write(Err(interrupted()));
    }
}

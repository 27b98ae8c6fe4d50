//! How a command asks the job that holds a table to act on it: by files beside the table.
//!
//! The asker holds a lock of its own while it waits, so a request whose asker has gone is never carried out.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::error::{Error, Result};
use crate::hudi::AUX;
use crate::hudi::committer::try_lock;
use crate::hudi::progress::{read_json, to_json};
use crate::storage::{Inbox, Lock, Storage};

/// What was done, or why not.
type Reply = Result<String, Refusal>;

#[derive(Serialize, serde::Deserialize)]
struct Refusal {
    message: String,
    is_usage: bool,
}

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

pub fn ask(storage: &Storage, request: &impl Serialize) -> Result<RequestOutcome> {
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
            (None, Some(_)) => {
                return Err(Error::Refused(
                    "the job that held the table ended in the middle of this; run the command again".into(),
                ));
            }
            (None, None) => std::thread::sleep(pause),
        }
    };
    let outcome = wait();
    drop(is_alive);
    inbox(storage).remove(&name)?;
    [&answered, &alive].into_iter().try_for_each(|path| storage.delete(path))?;
    outcome
}

/// The names of the requests that wait.
pub fn waiting(storage: &Storage) -> Result<Vec<String>> {
    inbox(storage).names()
}

pub fn answer<R: DeserializeOwned>(
    storage: &Storage,
    name: &str,
    carry_out: impl FnOnce(R) -> Result<String>,
) -> Result<()> {
    let [asked, answered, alive] = paths(name);
    let request = read_json(storage, &asked).transpose();
    inbox(storage).remove(name)?;
    match (request, storage.try_lock(&alive)?) {
        (Some(request), None) => {
            let refusal =
                |error: Error| Refusal { message: error.to_string(), is_usage: matches!(error, Error::Usage(_)) };
            let reply: Reply = request.and_then(carry_out).map_err(refusal);
            storage.put_unlocked(&answered, &to_json(&reply)?)
        }
        (_, lock) => {
            drop(lock);
            storage.delete(&alive)
        }
    }
}

//! Looks for the requests that commands leave beside the tables. A look also shows whether a store answers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::error::Result;
use crate::dataflow::TaskPool;
use crate::service::mailbox;
use crate::stage::repair;
use crate::status::{SharedSummary, Wait};
use crate::storage::Storage;

/// Between two looks at local folders, which take no more than a share of the time.
const LOCAL_PERIOD: Duration = Duration::from_millis(250);
const LOCAL_SHARE: u32 = 400;
/// On an object store each look is a request.
const REMOTE_PERIOD: Duration = Duration::from_secs(2);

/// What a look can find.
pub enum Request {
    /// In the table's mailbox.
    Command,
    /// Of a stage.
    Repair,
}

/// A table is watched for as long as this is kept.
pub struct Watch {
    storage: Storage,
    summary: SharedSummary,
    is_stage: bool,
    /// Called at each look for as long as the request is there.
    notify: Box<dyn Fn(Request) + Send + Sync>,
    is_looking: AtomicBool,
}

impl Watch {
    fn look(&self) -> Result<()> {
        if mailbox::has_requests(&self.storage)? {
            (self.notify)(Request::Command);
        }
        if self.is_stage && repair::is_requested(&self.storage)? {
            (self.notify)(Request::Repair);
        }
        Ok(())
    }

    /// The scheme and the bucket of its URL.
    fn bucket(&self) -> String {
        self.storage.root().split('/').take(3).collect::<Vec<_>>().join("/")
    }
}

#[derive(Default)]
struct State {
    watches: Vec<Weak<Watch>>,
    /// `None` while a look is under way.
    local_at: Option<Instant>,
    remote_at: Option<Instant>,
    /// For each bucket, since when no look has been answered.
    unanswered: HashMap<String, Instant>,
}

/// Of all the tables of a job.
pub struct Watcher(Arc<Mutex<State>>);

impl Watcher {
    /// It watches no table yet, and looks only when [`Self::tick`] is called.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { local_at: Some(Instant::now()), ..State::default() })))
    }

    /// Watches a table for as long as the result is kept. `notify` is called on a task's thread.
    pub fn watch(
        &self,
        storage: &Storage,
        summary: &SharedSummary,
        is_stage: bool,
        notify: impl Fn(Request) + Send + Sync + 'static,
    ) -> Arc<Watch> {
        let notify = Box::new(notify);
        let watch = Arc::new(Watch {
            storage: storage.clone(),
            summary: summary.clone(),
            is_stage,
            notify,
            is_looking: false.into(),
        });
        self.0.lock().watches.push(Arc::downgrade(&watch));
        watch
    }

    /// Starts the looks that are due.
    pub fn tick(&self) {
        let now = Instant::now();
        let state = &mut *self.0.lock();
        state.watches.retain(|watch| watch.strong_count() > 0);
        let watches = state.watches.iter().filter_map(Weak::upgrade);
        let (remote, local): (Vec<_>, Vec<_>) = watches.partition(|watch| watch.storage.is_remote());
        if state.local_at.take_if(|at| *at <= now).is_some() {
            self.look_at_folders(local);
        }
        let is_due = state.remote_at.is_none_or(|at| at <= now);
        if is_due {
            state.remote_at = Some(now + REMOTE_PERIOD);
        }
        for watch in remote {
            let bucket = watch.bucket();
            let silence =
                |since: &Instant| Wait { reason: format!("its store {bucket} does not answer"), since: *since };
            watch.summary.lock().store_wait =
                state.unanswered.get(&bucket).filter(|since| **since + REMOTE_PERIOD < now).map(silence);
            if is_due && !watch.is_looking.swap(true, Ordering::AcqRel) {
                state.unanswered.entry(bucket).or_insert(now);
                self.look_at_store(watch);
            }
        }
    }

    /// A folder that fails shows that when it is next written to.
    fn look_at_folders(&self, watches: Vec<Arc<Watch>>) {
        let look = move || {
            let began = Instant::now();
            for watch in watches {
                _ = watch.look();
            }
            Ok(began.elapsed())
        };
        let state = self.0.clone();
        TaskPool::Watch.spawn(look, move |took| {
            let pause = (took.unwrap_or_default() * LOCAL_SHARE).clamp(LOCAL_PERIOD, REMOTE_PERIOD);
            state.lock().local_at = Some(Instant::now() + pause);
        });
    }

    fn look_at_store(&self, watch: Arc<Watch>) {
        let (state, looked_at) = (self.0.clone(), watch.clone());
        TaskPool::Watch.spawn(
            move || looked_at.look(),
            move |outcome| {
                if outcome.is_ok() {
                    state.lock().unanswered.remove(&watch.bucket());
                }
                watch.is_looking.store(false, Ordering::Release);
            },
        );
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.summary.lock().store_wait = None;
    }
}

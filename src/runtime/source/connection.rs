//! A source's plan and its feed.
//!
//! A database is planned again while its log is being read. Any other source decodes by its plan, so its feed ends
//! first, and the next takes the tables up where they were. Neither closes a table that has not changed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{SourceMessage, SourceRun};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::retry::{Recovery, Tries};
use crate::dataflow::TaskPool;
use crate::pipeline::{PlannedSource, Renewal, SourceInput, SourcePlan};
use crate::runtime::decode::Redaction;
use crate::source::{Cursors, SourceFeed, SourceFeeds};
use crate::status::Phase;

/// How often a source that finds its tables in its messages, and has none yet, is looked at.
const EMPTY_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum FeedState {
    Connected {
        since: Instant,
    },
    /// The feed is ending, so that the source can be planned again.
    Disconnecting,
    /// It connects again at this time.
    Disconnected(Instant),
    /// The feed has ended, or has stopped its tables. It connects again when a table needs that.
    Dormant {
        has_ended: bool,
    },
    GivenUp,
}

/// Where a source is between its plans.
pub struct Connection {
    state: FeedState,
    renewal: Renewal,
    tries: Tries,
    wants_plan: bool,
    must_reconnect: bool,
    /// While a task plans, whether it does so on new connections.
    planning: Option<bool>,
    /// The plans that have been begun, and which of them is in force.
    pub plans_begun: u64,
    pub plan_number: u64,
}

impl Connection {
    /// Of a source that has its first plan, and has yet to connect.
    pub fn new(renewal: Renewal, tries: Tries) -> Self {
        Self {
            state: FeedState::Disconnecting,
            renewal,
            tries,
            wants_plan: false,
            must_reconnect: false,
            planning: None,
            plans_begun: 0,
            plan_number: 0,
        }
    }

    /// Says whether that is news.
    pub fn want_plan(&mut self) -> bool {
        !std::mem::replace(&mut self.wants_plan, true)
    }

    /// The next plan is made from an edited pipeline.
    pub fn edit(&mut self, renewal: Renewal, must_reconnect: bool) {
        self.renewal = renewal;
        self.wants_plan = true;
        self.must_reconnect |= must_reconnect;
    }

    /// A table needs a feed.
    pub fn wake(&mut self) {
        self.wants_plan |= matches!(self.state, FeedState::Dormant { .. });
    }

    /// Whether a feed has been opened, and has neither ended nor been asked to.
    pub fn is_connected(&self) -> bool {
        matches!(self.state, FeedState::Connected { .. })
    }
}

impl SourceRun {
    /// Whether every source is a database, which is planned again while its log is being read.
    pub(super) fn is_database(&self) -> bool {
        self.plan.sources.iter().all(|source| source.database().is_some())
    }

    /// Whether a source that finds its tables in its messages has none yet.
    fn waits_for_tables(&self) -> bool {
        let mut sources = self.plan.sources.iter().enumerate();
        sources.any(|(place, source)| source.database().is_none() && self.plan.inputs_from(place).next().is_none())
    }

    /// Whether the source has given all that it will, to every table that can still take it.
    pub(super) fn has_ended(&self) -> bool {
        match self.connection.state {
            FeedState::GivenUp => true,
            FeedState::Dormant { has_ended } => {
                (has_ended || self.resources.once) && !self.connection.wants_plan && !self.is_waiting_for_any()
            }
            _ => false,
        }
    }

    /// Begins a plan that is wanted or due, or first ends the feed for it. Only one plan is made at a time.
    pub(super) fn advance_connection(&mut self, now: Instant) {
        if self.connection.planning.is_some() {
            return;
        }
        let Connection { state, wants_plan, must_reconnect, .. } = self.connection;
        match state {
            FeedState::Connected { .. } if wants_plan && self.is_database() && !must_reconnect => {
                self.begin_plan(false)
            }
            FeedState::Connected { since } => {
                let is_empty = self.waits_for_tables() && !self.resources.once;
                if wants_plan || (is_empty && now >= since + EMPTY_PERIOD) {
                    self.driver.disconnect();
                    self.connection.state = FeedState::Disconnecting;
                }
            }
            FeedState::Disconnected(retry_at) if now >= retry_at || must_reconnect => self.begin_plan(true),
            FeedState::Dormant { .. } if wants_plan || self.has_detached_table() => self.begin_plan(true),
            _ => {}
        }
    }

    fn begin_plan(&mut self, reconnects: bool) {
        let mut renewal = self.connection.renewal.clone();
        renewal.running = self.running_plans();
        if !reconnects {
            renewal.databases = self.plan.sources.iter().filter_map(PlannedSource::database).cloned().collect();
        }
        let connection = &mut self.connection;
        if reconnects {
            connection.state = FeedState::Disconnected(self.resources.clock.tick());
        }
        connection.planning = Some(reconnects);
        connection.wants_plan = false;
        connection.must_reconnect = false;
        connection.plans_begun += 1;
        let sender = self.sender.clone();
        TaskPool::Plan
            .spawn(move || renewal.plan().map(Box::new), move |plan| sender.send(SourceMessage::Planned(plan)));
    }

    /// Takes in the result of planning: puts the plan in force, and opens or renews the feed.
    pub(super) fn take_plan(&mut self, plan: Result<SourcePlan>) {
        let reconnects = self.connection.planning.take() == Some(true);
        if self.is_finishing || (!reconnects && self.driver.feed().is_none()) {
            // Its connections have failed meanwhile.
            self.connection.wants_plan = true;
            return;
        }
        let plan = match plan {
            Ok(plan) => plan,
            Err(error) if reconnects => return self.fail_source(error),
            Err(_) => {
                // A plan on new connections tells whether the fault lasts.
                self.connection.must_reconnect = true;
                self.connection.wants_plan = true;
                return;
            }
        };
        let tables = |plan: &SourcePlan| -> Vec<_> {
            plan.sources.iter().flat_map(|source| &source.input).flat_map(SourceInput::tables).cloned().collect()
        };
        if tables(&plan) != tables(&self.plan) {
            self.connection.tries.succeed();
        }
        self.plan = plan;
        if reconnects {
            self.connect();
        } else if let Err(error) = self.begin().and_then(|()| self.renew_feed()) {
            self.driver.end(Err(error));
        }
    }

    /// Puts the plan in force.
    fn begin(&mut self) -> Result<()> {
        self.connection.plan_number = self.connection.plans_begun;
        self.redaction = Arc::new(Redaction::new(&self.plan));
        self.driver.set_redaction(self.redaction.clone());
        self.follow_plan();
        self.plan.sources.iter().try_for_each(|source| match source.connected()? {
            SourceInput::Records(source) => source.begin(),
            SourceInput::Database(database) => database.begin(),
        })
    }

    fn renew_feed(&mut self) -> Result<()> {
        let Some(feeds) = self.driver.feed() else { return Ok(()) };
        let databases = self.plan.sources.iter().filter_map(PlannedSource::database);
        feeds.all.iter_mut().zip(databases).try_for_each(|(feed, database)| feed.renew(database.clone()))
    }

    fn new_feed(&self) -> Result<Box<SourceFeeds>> {
        let once = self.resources.once;
        let mut feeds = Vec::<Box<dyn SourceFeed>>::new();
        for (place, source) in self.plan.sources.iter().enumerate() {
            feeds.push(match source.connected()?.clone() {
                SourceInput::Records(source) => Box::new(Cursors::new(source, self.plan.demand(place, once))),
                SourceInput::Database(database) => database.follow(self.plan.schedule(), once)?,
            });
        }
        Ok(Box::new(SourceFeeds::new(feeds)))
    }

    /// Opens a feed by the plan, which takes up the tables that are attached.
    pub(super) fn connect(&mut self) {
        let now = self.resources.clock.tick();
        self.connection.tries.begin(now);
        match self.begin().and_then(|()| self.new_feed()) {
            Ok(feed) => self.driver.connect(feed),
            Err(error) => return self.fail_source(error.in_source(&self.plan.name)),
        }
        self.connection.state = FeedState::Connected { since: now };
        self.tell_roster();
        if !self.reattach_tables() {
            self.note_success();
        }
    }

    /// A table has been fed, or there is none to feed.
    pub(super) fn note_success(&mut self) {
        if !self.connection.is_connected() {
            return;
        }
        self.connection.tries.succeed();
        if !self.is_starting {
            self.status.enter(Phase::Running);
        }
    }

    /// Takes note that the feed has ended, and decides whether and when the source connects again.
    pub(super) fn take_end(&mut self, outcome: Result<()>) {
        self.connection.state = match outcome {
            Ok(()) if self.connection.state == FeedState::Disconnecting => {
                FeedState::Disconnected(self.resources.clock.tick())
            }
            Ok(()) => FeedState::Dormant { has_ended: true },
            Err(error) if error.is_interruption() || error.kind() == ErrorKind::Storage => {
                return self.fail_source(error.in_source(&self.plan.name));
            }
            // It has stopped the tables, each of which tells of it.
            Err(_) => FeedState::Dormant { has_ended: false },
        };
    }

    /// Reports a failure of the source itself, whose kind decides when it connects again, if ever.
    pub(super) fn fail_source(&mut self, error: Error) {
        if self.context.stop.is_raised() && error.is_interruption() {
            return;
        }
        let now = self.resources.clock.tick();
        let recovery = self.connection.tries.fail(&error, now);
        self.is_starting &= recovery == Recovery::Reopen;
        match recovery {
            Recovery::Reopen => log::info!("{error}, so it is planned again"),
            Recovery::Retry(pause) => {
                log::warn!("{error}; trying again in {:.1} s", pause.as_secs_f64());
                self.status.retry(&error);
            }
            Recovery::Stop(_) => self.status.stop(&error),
            Recovery::EndJob => {
                self.status.stop(&error);
                self.resources.stop.raise();
            }
        }
        self.connection.state =
            recovery.pause().map_or(FeedState::GivenUp, |pause| FeedState::Disconnected(now + pause));
    }
}

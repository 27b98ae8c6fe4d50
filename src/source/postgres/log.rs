//! Reads the slot, and turns the messages of pgoutput (version 1) into events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use futures::FutureExt;
use pgwire_replication::{ReplicationClient, ReplicationEvent};

use super::drift::reads;
use super::{Lsn, Postgres};
use crate::error::{Error, Result};
use crate::format::ChangeBuilder;
use crate::format::postgres::Layout;
use crate::source::database::server::{self, Event, Followed, Rows};

const STATUS_PERIOD: Duration = Duration::from_millis(100);
/// Status also goes out this often when nothing is said, which keeps the connection open.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const BUFFERED_EVENTS: usize = 2048;
/// How long a slot may still be held by the connection that was just closed.
const RELEASE: Duration = Duration::from_secs(5);

pub struct Log {
    postgres: Postgres,
    client: ReplicationClient,
    offset: Lsn,
    confirmed: u64,
    /// Where the open transaction commits.
    commits_at: Option<u64>,
    relations: HashMap<u32, Relation>,
    queue: VecDeque<Event<Postgres>>,
}

struct Relation {
    table: usize,
    followed: Followed<Postgres>,
    /// The name and type of each column, as the server last sent them.
    columns: Vec<(String, u32)>,
    /// Worked out for the first row that is taken. `Some(None)` if such rows do not fit the plan.
    layout: Option<Option<Arc<Layout>>>,
}

/// An insert, update or delete.
pub struct Change {
    layout: Arc<Layout>,
    alters: bool,
    message: Bytes,
}

impl Log {
    pub async fn open(
        postgres: &Postgres,
        start: &Lsn,
        tables: Vec<Option<Followed<Postgres>>>,
        has_second: bool,
    ) -> Result<Self> {
        let mut config = postgres.address.0.clone();
        config.slot = postgres.slot.clone();
        config.publication = postgres.publications[..1 + usize::from(has_second)].to_vec().into();
        let config = config
            .with_start_lsn(pgwire_replication::Lsn::from_u64(start.lsn))
            .with_ack_lsn(pgwire_replication::Lsn::from_u64(0))
            .with_status_interval(STATUS_PERIOD)
            .with_wakeup_interval(QUIET_PERIOD)
            .with_buffer_size(BUFFERED_EVENTS);
        let began = Instant::now();
        let client = loop {
            let config = config.clone();
            let start = async {
                let mut client = ReplicationClient::connect(config).await?;
                client.wait_started().await.map(|()| client)
            };
            match postgres.settings.network.log_runtime()?.spawn(start).await.map_err(Error::internal)? {
                Err(error) if error.to_string().contains("55006") && began.elapsed() < RELEASE => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                started => break started.map_err(|error| postgres.address.wire_error(error))?,
            }
        };
        let relation = |(table, followed): (usize, Option<Followed<Postgres>>)| {
            followed
                .map(|followed| (followed.shape.oid, Relation { table, followed, columns: Vec::new(), layout: None }))
        };
        Ok(Self {
            postgres: postgres.clone(),
            client,
            offset: start.clone(),
            confirmed: 0,
            commits_at: None,
            relations: tables.into_iter().enumerate().filter_map(relation).collect(),
            queue: VecDeque::new(),
        })
    }

    fn receive(&mut self) -> Result<Option<ReplicationEvent>> {
        let received = match self.client.recv().now_or_never() {
            Some(received) => received.map_err(|error| self.postgres.address.wire_error(error))?,
            None => return Ok(None),
        };
        received
            .map(Some)
            .ok_or_else(|| Error::Unavailable(format!("{} has ended the stream", self.postgres.address.name())))
    }

    /// `None` if the message is cut short.
    fn read(&mut self, mut message: Bytes) -> Option<()> {
        let (tag, commits_at) = (message.try_get_u8().ok()?, self.commits_at.unwrap_or(u64::MAX));
        let is_taken = |relation: &&mut Relation| relation.followed.since.lsn <= commits_at;
        match tag {
            b'I' | b'U' | b'D' => {
                let Some(relation) = self.relations.get_mut(&message.try_get_u32().ok()?).filter(is_taken) else {
                    return Some(());
                };
                if relation.layout.is_none() {
                    relation.layout = Some(relation.fit(&self.postgres, &mut self.queue));
                }
                let rows = |layout| Event::Rows(relation.table, Change { layout, alters: tag != b'I', message });
                self.queue.extend(relation.layout.clone().flatten().map(rows));
            }
            b'R' => {
                let Some(relation) = self.relations.get_mut(&message.try_get_u32().ok()?) else { return Some(()) };
                let (_schema, _name, _identity) =
                    (text(&mut message)?, text(&mut message)?, message.try_get_u8().ok()?);
                let count = message.try_get_u16().ok()?;
                let column = |_| {
                    let (_flags, name) = (message.try_get_u8().ok()?, text(&mut message)?);
                    let (type_oid, _modifier) = (message.try_get_u32().ok()?, message.try_get_i32().ok()?);
                    Some((name, type_oid))
                };
                (relation.columns, relation.layout) = ((0..count).map(column).collect::<Option<_>>()?, None);
            }
            b'T' => {
                let (count, _options) = (message.try_get_u32().ok()?, message.try_get_u8().ok()?);
                for _ in 0..count {
                    let relation = self.relations.get_mut(&message.try_get_u32().ok()?).filter(is_taken);
                    self.queue.extend(relation.map(|relation| Event::Truncate(relation.table)));
                }
            }
            // Origins, type names and logical messages carry no rows.
            b'O' | b'Y' | b'M' => {}
            _ => return None,
        }
        Some(())
    }

    fn advance(&mut self, to: pgwire_replication::Lsn) -> Event<Postgres> {
        (self.offset.lsn, self.commits_at) = (self.offset.lsn.max(to.as_u64()), None);
        Event::Commit
    }
}

fn text(message: &mut Bytes) -> Option<String> {
    let with_end = message.split_to(memchr::memchr(0, message)? + 1);
    Some(String::from_utf8_lossy(&with_end[..with_end.len() - 1]).into_owned())
}

impl Relation {
    /// Columns other than the plan's are either older or newer than it, which the catalog will tell.
    fn fit(&self, postgres: &Postgres, queue: &mut VecDeque<Event<Postgres>>) -> Option<Arc<Layout>> {
        let planned = &self.followed.planned;
        let columns = &planned.shape.columns;
        if !self.columns.iter().map(|(name, oid)| (name, *oid)).eq(columns.iter().map(|own| (&own.name, own.type_oid)))
        {
            queue.push_back(Event::Ddl);
        }
        let field = |(name, oid): &(String, u32)| {
            let at = columns.iter().position(|own| own.name == *name)?;
            reads(&columns[at], *oid).then_some((at, &*columns[at].name, &columns[at].kind))
        };
        let Some(fields) = self.columns.iter().map(field).collect::<Option<Vec<_>>>() else {
            queue.push_back(Event::Stale(self.table, "the log has rows in columns that it no longer has".into()));
            return None;
        };
        Some(Arc::new(Layout::new(&planned.table.full_name(), fields.into_iter(), &postgres.settings.specials)))
    }
}

impl server::Log<Postgres> for Log {
    fn next(&mut self) -> Result<Option<Event<Postgres>>> {
        while self.queue.is_empty() {
            match self.receive()? {
                None => return Ok(None),
                Some(ReplicationEvent::Begin { final_lsn, .. }) => {
                    return Ok(Some(Event::Begin(*self.commits_at.insert(final_lsn.as_u64()))));
                }
                Some(ReplicationEvent::Commit { end_lsn, .. }) => return Ok(Some(self.advance(end_lsn))),
                Some(ReplicationEvent::KeepAlive { wal_end, .. })
                    if self.commits_at.is_none() && wal_end.as_u64() > self.offset.lsn =>
                {
                    return Ok(Some(self.advance(wal_end)));
                }
                Some(ReplicationEvent::XLogData { data, .. }) => self.read(data).ok_or_else(|| {
                    Error::Input(format!("a message after {} is not one that pgoutput sends", self.offset))
                })?,
                Some(_) => {}
            }
        }
        Ok(self.queue.pop_front())
    }

    fn offset(&self) -> Lsn {
        self.offset.clone()
    }

    fn is_before(&self, offset: &Lsn) -> bool {
        self.commits_at.is_some_and(|at| at < offset.lsn)
    }

    fn confirm(&mut self, offset: &Lsn) {
        if offset.system == self.offset.system {
            self.confirmed = offset.lsn;
            self.client.update_applied_lsn(pgwire_replication::Lsn::from_u64(offset.lsn));
        }
    }
}

impl Drop for Log {
    /// The server can free its log only once it has heard the last confirmation.
    fn drop(&mut self) {
        let began = Instant::now();
        while self.client.is_running()
            && self.client.metrics().last_applied_lsn().as_u64() < self.confirmed
            && began.elapsed() < QUIET_PERIOD
        {
            std::thread::sleep(Duration::from_millis(2));
        }
        let ended = async { Ok(tokio::time::timeout(QUIET_PERIOD, self.client.shutdown()).await) };
        if !matches!(self.postgres.settings.network.wait(ended), Ok(Ok(_))) {
            self.client.abort();
        }
    }
}

impl Rows for Change {
    fn records(&self) -> usize {
        1
    }

    fn bytes(&self) -> usize {
        self.message.len()
    }

    fn alters(&self) -> bool {
        self.alters
    }

    fn unchanged(&self) -> Vec<usize> {
        self.layout.unchanged(&self.message)
    }

    fn decode(&self, changes: &mut ChangeBuilder) {
        self.layout.push_change(changes, &self.message);
    }
}

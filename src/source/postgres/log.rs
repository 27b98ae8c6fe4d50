//! Reads the slot, and turns the messages of pgoutput (version 1) into events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use futures::FutureExt;
use pgwire_replication::{ReplicationClient, ReplicationEvent};

use super::connection::PostgresAddress;
use super::description::Description;
use super::relation::Relation;
use super::{Lsn, Postgres};
use crate::base::error::{Error, Result};
use crate::format::ChangeBuilder;
use crate::format::postgres::{TupleLayout, new_values};
use crate::source::database::server::{self, FollowedTable, FollowedTables, LogEvent, LogRole, RawKey, RawRows};

const STATUS_PERIOD: Duration = Duration::from_millis(100);
/// Status also goes out this often when nothing is said, which keeps the connection open.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// Postgres counts time from the year 2000, which is so many microseconds after 1970.
const EPOCH: i64 = 946_684_800_000_000;
const BUFFERED_EVENTS: usize = 2048;
/// How long a slot may still be held by the connection that was just closed.
const RELEASE: Duration = Duration::from_secs(5);

/// The changes that the slot sends.
pub struct SlotReader {
    postgres: Postgres,
    client: ReplicationClient,
    offset: Lsn,
    confirmed: u64,
    /// Where the open transaction commits.
    commits_at: Option<u64>,
    /// The number of the open transaction.
    xid: u32,
    relations: HashMap<u32, Relation>,
    /// The last of each table, which is not sent again when that comes to be followed.
    descriptions: HashMap<u32, Description>,
    /// The table that was described since the last change. A change of a partition comes under its root's number,
    /// and the first follows the descriptions of the root and then the partition.
    described: Option<Description>,
    /// A root and a partition of it that has had a change, to be looked up once the catalog has been compared.
    unknown_partition: Option<(u32, u32)>,
    queue: VecDeque<LogEvent<Postgres>>,
}

/// An insert, update or delete.
pub struct TupleChange {
    layout: Arc<TupleLayout>,
    alters: bool,
    message: Bytes,
}

impl SlotReader {
    /// Tables catch up on a temporary copy of the slot. `has_second` if there is a publication of inserts.
    pub async fn open(
        postgres: &Postgres,
        start: Lsn,
        tables: FollowedTables<Postgres>,
        role: LogRole,
        has_second: bool,
    ) -> Result<Self> {
        let mut config = postgres.address.0.clone();
        config.slot = match role {
            LogRole::Main => postgres.slot.clone(),
            LogRole::CatchUp => format!("lakerace_catch_up_{}", uuid::Uuid::new_v4().simple()),
        };
        let copy =
            format!("SELECT 1 FROM pg_copy_logical_replication_slot('{}', '{}', true)", postgres.slot, config.slot);
        config.publication = postgres.publications.names[..1 + usize::from(has_second)].to_vec().into();
        let config = config
            .with_start_lsn(pgwire_replication::Lsn::from_u64(start.lsn))
            .with_ack_lsn(pgwire_replication::Lsn::from_u64(0))
            .with_status_interval(STATUS_PERIOD)
            .with_wakeup_interval(QUIET_PERIOD)
            .with_buffer_size(BUFFERED_EVENTS);
        let began = Instant::now();
        let client = loop {
            let address = PostgresAddress(config.clone());
            let copy = (role == LogRole::CatchUp).then(|| copy.clone());
            let start = async move {
                let mut client = address.replicate().await?;
                if let Some(copy) = copy {
                    client.simple_query(&copy).await?;
                }
                client.start().await?;
                client.wait_started().await.map(|()| client)
            };
            match postgres.settings.network.log_runtime()?.spawn(start).await.map_err(Error::internal)? {
                Err(error) if error.to_string().contains("55006") && began.elapsed() < RELEASE => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                started => break started.map_err(|error| postgres.address.wire_error(error))?,
            }
        };
        let relation =
            |(table, followed): (usize, FollowedTable<Postgres>)| (followed.shape.oid, Relation::new(table, followed));
        Ok(Self {
            postgres: postgres.clone(),
            client,
            offset: start,
            confirmed: 0,
            commits_at: None,
            xid: 0,
            described: None,
            unknown_partition: None,
            relations: tables.into_iter().map(relation).collect(),
            descriptions: HashMap::default(),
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

    fn read(&mut self, mut message: Bytes) -> Result<()> {
        let malformed = |offset: &Lsn| Error::Input(format!("a message after {offset} is not one that pgoutput sends"));
        match message.try_get_u8() {
            Ok(tag @ (b'I' | b'U' | b'D')) => {
                let oid = message.try_get_u32().map_err(|_| malformed(&self.offset))?;
                self.change(oid, tag != b'I', message);
                Ok(())
            }
            Ok(b'R') => self.describe(message).ok_or_else(|| malformed(&self.offset)),
            Ok(b'T') => self.truncate(message).ok_or_else(|| malformed(&self.offset)),
            // Origins, type names and logical messages carry no rows.
            Ok(b'O' | b'Y' | b'M') => Ok(()),
            _ => Err(malformed(&self.offset)),
        }
    }

    /// `None` if the message is cut short.
    fn describe(&mut self, message: Bytes) -> Option<()> {
        let description = Description::parse(message)?;
        if let Some(relation) = self.relations.get_mut(&description.oid) {
            relation.describe(&description);
        }
        self.descriptions.insert(description.oid, description.clone());
        self.described = Some(description);
        Some(())
    }

    /// `None` if the message is cut short.
    fn truncate(&mut self, mut message: Bytes) -> Option<()> {
        let count = message.try_get_u32().ok()?;
        let _options = message.try_get_u8().ok()?;
        self.described = None;
        for _ in 0..count {
            if let Some(relation) = taker(&mut self.relations, message.try_get_u32().ok()?, self.commits_at) {
                self.queue.push_back(LogEvent::Truncate(relation.table));
            }
        }
        Some(())
    }

    fn change(&mut self, oid: u32, alters: bool, message: Bytes) {
        if let Some(leaf) = self.described.take() {
            self.check_leaf(oid, &leaf);
        }
        let Some(relation) = taker(&mut self.relations, oid, self.commits_at) else { return };
        let table = relation.table;
        relation.reach(self.commits_at.unwrap_or_default());
        let Some(reading) = relation.reading(&self.postgres, &mut self.queue) else { return };
        if let Some(Err(error)) = reading.scales.as_mut().map(|scales| scales.check(new_values(&message))) {
            return self.queue.push_back(LogEvent::Failed(table, error));
        }
        self.queue.push_back(LogEvent::Rows(table, TupleChange { layout: reading.layout.clone(), alters, message }));
    }

    /// Looks at the table that holds the row of a change which is published under `root`.
    fn check_leaf(&mut self, root: u32, leaf: &Description) {
        let is_partition = leaf.oid != root;
        if is_partition && let Some(attached) = taker(&mut self.relations, leaf.oid, self.commits_at) {
            self.queue.extend([LogEvent::Ddl, attached.stale("it had changes as a partition of another table")]);
        }
        let Some(relation) = taker(&mut self.relations, root, self.commits_at) else { return };
        if !relation.is_identified(leaf) {
            self.queue.extend([LogEvent::Ddl, relation.stale("it had changes under another replica identity")]);
        }
        if !is_partition {
            return;
        }
        if relation.attached_by(leaf.oid).is_some() {
            self.check_partition(root, leaf.oid);
        } else {
            self.queue.push_back(LogEvent::Ddl);
            self.unknown_partition = Some((root, leaf.oid));
        }
    }

    /// If the table has the partition now, it had it when the catalog was just compared, so a later drop will show.
    fn look_up_partition(&mut self, root: u32, partition: u32) -> Result<()> {
        let now = self.postgres.ask(async |session| self.postgres.catalog(session, Some(root)).await)?.pop();
        if let Some(relation) = self.relations.get_mut(&root) {
            relation.followed.shape.partitions = now.and_then(|now| now.shape.partitions);
        }
        self.check_partition(root, partition);
        Ok(())
    }

    /// The truncate of a partition is not logged, and in the transaction that created it, it leaves no new file.
    fn check_partition(&mut self, root: u32, partition: u32) {
        let Some(relation) = self.relations.get(&root) else { return };
        let why = match relation.attached_by(partition) {
            None => "the log has rows of a partition that it no longer has",
            Some(attached_by) if attached_by == self.xid => "a partition was filled by the transaction that made it",
            Some(_) => return,
        };
        self.queue.push_back(relation.stale(why));
    }

    fn advance(&mut self, to: pgwire_replication::Lsn) -> LogEvent<Postgres> {
        (self.offset.lsn, self.commits_at) = (self.offset.lsn.max(to.as_u64()), None);
        LogEvent::Commit
    }
}

/// The followed table of this number, if it lacks the transaction that commits there.
fn taker(relations: &mut HashMap<u32, Relation>, oid: u32, commits_at: Option<u64>) -> Option<&mut Relation> {
    relations.get_mut(&oid).filter(|relation| relation.followed.since.lsn <= commits_at.unwrap_or(u64::MAX))
}

impl server::Log<Postgres> for SlotReader {
    fn next(&mut self) -> Result<Option<LogEvent<Postgres>>> {
        while self.queue.is_empty() {
            if let Some((root, partition)) = self.unknown_partition.take() {
                self.look_up_partition(root, partition)?;
                continue;
            }
            match self.receive()? {
                None => return Ok(None),
                Some(ReplicationEvent::Begin { final_lsn, xid, commit_time_micros }) => {
                    self.xid = xid;
                    self.commits_at = Some(final_lsn.as_u64());
                    return Ok(Some(LogEvent::Begin { mark: final_lsn.as_u64(), time: EPOCH + commit_time_micros }));
                }
                Some(ReplicationEvent::Commit { end_lsn, .. }) => return Ok(Some(self.advance(end_lsn))),
                Some(ReplicationEvent::KeepAlive { wal_end, .. })
                    if self.commits_at.is_none() && wal_end.as_u64() > self.offset.lsn =>
                {
                    return Ok(Some(self.advance(wal_end)));
                }
                Some(ReplicationEvent::XLogData { data, .. }) => self.read(data)?,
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

    fn follow(&mut self, number: usize, mut table: FollowedTable<Postgres>) -> Result<()> {
        let postgres = &self.postgres;
        postgres.choices.keep([&table.planned].into_iter())?;
        postgres.ask(async |session| postgres.renew_types(session, vec![&mut table]).await)?;
        let oid = table.shape.oid;
        let mut relation = Relation::new(number, table);
        if let Some(description) = self.descriptions.get(&oid) {
            relation.describe(description);
        }
        if let Some(other) = self.relations.insert(oid, relation) {
            let error = Error::Changed(format!("{} was renamed", other.followed.planned.table.full_name()));
            self.queue.push_back(LogEvent::Failed(other.table, error));
        }
        Ok(())
    }

    fn unfollow(&mut self, number: usize) {
        self.relations.retain(|_, relation| relation.table != number);
    }

    fn confirm(&mut self, offset: &Lsn) {
        // One from before a restore may be a place that this timeline is yet to send.
        let is_of_this_log = offset.timeline.is_none() || offset.timeline == self.offset.timeline;
        if offset.system == self.offset.system && is_of_this_log {
            self.confirmed = offset.lsn;
            self.client.update_applied_lsn(pgwire_replication::Lsn::from_u64(offset.lsn));
        }
    }
}

impl Drop for SlotReader {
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

impl RawRows for TupleChange {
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

    fn key(&self) -> Option<RawKey> {
        self.layout.new_key(&self.message)
    }

    fn decode(&self, changes: &mut ChangeBuilder) {
        self.layout.push_change(changes, &self.message);
    }
}

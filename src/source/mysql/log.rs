//! Reads the binary log as transactions, and keeps the offset between them.

use std::collections::HashMap;
use std::sync::Arc;

use mysql_async::Error as Failure;

use super::Mysql;
use super::connection::query;
use super::ddl_history::LoggedDdl;
use super::dump::{self, BinlogDump, CANNOT_SEND, DumpStart};
use super::event::{EventBody, Logged, QueryEvent};
use super::offset::{BinlogOffset, Gtids, file_number};
use super::retention::{self, gap_after};
use super::server::{Facts, MysqlServer};
use super::shape::charset_of;
use super::statement::Statement;
use super::tables::Tables;
use super::tokens::{MysqlDialect, Tokens, tokenize};
use crate::base::error::{Error, Result};
use crate::source::database::server::{FollowedTable, FollowedTables, Log, LogEvent, Offset};

/// A transaction's mark is its file's number, and then this many bits of its position.
const POSITION_BITS: u32 = 36;
/// For all XA transactions that await their outcome.
const MAX_HELD_BYTES: usize = 64 << 20;

/// The mark of a transaction that starts at this position.
pub fn mark_at(file: &str, position: u64) -> u64 {
    file_number(file).unwrap_or(0) << POSITION_BITS | position
}

/// Names a transaction for a message, by the file's number and the position in its mark.
pub fn transaction_of(mark: u64) -> String {
    format!("the transaction at {} in binlog number {}", mark % (1 << POSITION_BITS), mark >> POSITION_BITS)
}

/// One reader of the binary log, which gives the events of the followed tables.
pub struct Binlog {
    server: Arc<MysqlServer>,
    is_mariadb: bool,
    feed: BinlogDump,
    tables: Tables,
    offset: BinlogOffset,
    /// The end of the last event, without GTIDs. It is behind `offset` while the server skips to there.
    read: BinlogOffset,
    open: Option<Transaction>,
    /// The GTID that the next [`LogEvent::Commit`] adds.
    ended: Option<Gtids>,
    prepared: HashMap<String, Held>,
    ddl: Option<LoggedDdl>,
}

#[derive(Default)]
struct Transaction {
    is_enclosed: bool,
    is_packed: bool,
    xa: Option<Held>,
}

/// The changes of an XA transaction, which are logged before it is known whether they count.
#[derive(Default)]
struct Held {
    name: String,
    bodies: Vec<EventBody>,
    bytes: usize,
    has_overflowed: bool,
}

impl Binlog {
    /// Asks for the log after `start`: by GTIDs if both it and the server have them, and else by file and position.
    pub fn open(
        server: Arc<MysqlServer>,
        server_id: Option<u32>,
        start: &BinlogOffset,
        tables: FollowedTables<Mysql>,
    ) -> Result<Self> {
        let facts = server.ask(Facts::read)?;
        let offset = BinlogOffset { gtids: start.gtids.clone().filter(|_| facts.has_gtids()), ..start.clone() };
        let from = offset.gtids.as_ref().map_or(DumpStart::At(&start.file, start.position), DumpStart::After);
        let stream = server.run(dump::request(&server.address, from, server_id))?;
        Ok(Self {
            is_mariadb: facts.is_mariadb(),
            feed: BinlogDump::new(stream, server.settings.network.runtime()?),
            tables: Tables::new(server.clone(), tables, &facts, start.clone()),
            read: BinlogOffset { server: facts.identity(), file: String::new(), begun: 0, position: 0, gtids: None },
            open: None,
            ended: None,
            prepared: HashMap::new(),
            ddl: None,
            offset,
            server,
        })
    }

    /// The last DDL that it has read since this was last asked.
    pub fn take_ddl(&mut self) -> Option<LoggedDdl> {
        self.ddl.take()
    }

    fn take(&mut self, Logged { end, size, time, body }: Logged) -> Result<()> {
        if end > 0 && !self.open.as_ref().is_some_and(|open| open.is_packed) {
            // One transaction can take a file past 4 GiB, where an event's end wraps around.
            let end = self.read.position & !u64::from(u32::MAX) | u64::from(end);
            let has_wrapped = end + (1 << 31) < self.read.position;
            self.read.position = self.read.position.max(end + (u64::from(has_wrapped) << 32));
        }
        match (body, &mut self.open) {
            (EventBody::Unreadable(code), _) => {
                return Err(self.gap(&format!("an event of type {code} cannot be read")));
            }
            (EventBody::Rotate { file, position }, None) => {
                (self.read.file, self.read.position, self.read.begun) = (file, position, 0);
            }
            (EventBody::Format { begun }, None) => {
                self.read.begun = begun;
                self.pass();
            }
            (EventBody::Nothing, None) => self.pass(),
            (EventBody::Nothing, Some(_)) => {}
            (EventBody::Start { gtid, enclosed, is_xa }, None) => {
                self.begin(gtid, size, time);
                self.open =
                    Some(Transaction { is_enclosed: enclosed, is_packed: false, xa: is_xa.then(Held::default) });
            }
            (body @ EventBody::Opaque(_), None) => {
                self.begin(None, size, time);
                self.change(body, size)?;
                self.end();
            }
            (EventBody::Start { .. } | EventBody::Rotate { .. } | EventBody::Format { .. }, Some(_)) | (_, None) => {
                return Err(self.gap("a transaction lacks its start or its end"));
            }
            (EventBody::Packed, Some(open)) => open.is_packed = true,
            (EventBody::Commit, Some(_)) => self.end(),
            (EventBody::Prepare { commits }, Some(open)) => {
                match open.xa.take() {
                    Some(held) if !commits => drop(self.prepared.insert(held.name.clone(), held)),
                    held => self.replay(held)?,
                }
                self.end();
            }
            (body, Some(_)) => {
                self.change(body, size)?;
                if self.open.as_ref().is_some_and(|open| !open.is_enclosed) {
                    self.end();
                }
            }
        }
        Ok(())
    }

    fn begin(&mut self, gtids: Option<Gtids>, size: u32, time: i64) {
        let mark = mark_at(&self.read.file, self.read.position.saturating_sub(size.into()));
        self.tables.begin(BinlogOffset { gtids, ..self.read.clone() });
        self.tables.events.push_back(LogEvent::Begin { mark, time });
    }

    fn end(&mut self) {
        (self.open, self.ended) = (None, self.tables.transaction.gtids.clone());
        self.tables.events.push_back(LogEvent::Commit);
    }

    /// Moves the offset over what is no transaction.
    fn pass(&mut self) {
        if self.is_ahead() {
            self.tables.events.push_back(LogEvent::Commit);
        }
    }

    fn is_ahead(&self) -> bool {
        let (read, offset) = (&self.read, &self.offset);
        read.begun > 0 && (read.server != offset.server || read.coordinates() > offset.coordinates())
    }

    fn change(&mut self, body: EventBody, size: u32) -> Result<()> {
        if let EventBody::Query(query) = &body {
            return self.statement(query);
        }
        match (body, self.open.as_mut().and_then(|open| open.xa.as_mut())) {
            (EventBody::Opaque(reason), _) => self.tables.spoil_all(reason),
            (body, Some(held)) => {
                held.bytes += size as usize;
                held.bodies.push(body);
                if held.bytes + self.prepared.values().map(|held| held.bytes).sum::<usize>() > MAX_HELD_BYTES {
                    held.give_up();
                }
            }
            (EventBody::Map(map), None) => self.tables.map(map),
            (EventBody::Rows(rows), None) => self.tables.rows(rows)?,
            _ => {}
        }
        Ok(())
    }

    fn statement(&mut self, query: &QueryEvent) -> Result<()> {
        let dialect = MysqlDialect { is_mariadb: self.is_mariadb, mode: query.sql_mode };
        let tokens = tokenize(&self.text_of(query)?, dialect);
        let Some(open) = &mut self.open else { return Ok(()) };
        match (Statement::parse(Tokens(&tokens), &query.schema), &mut open.xa) {
            (Statement::Begin, _) => open.is_enclosed = true,
            (Statement::Commit, _) => open.is_enclosed = false,
            (Statement::XaStart, _) => (open.is_enclosed, open.xa) = (true, Some(Held::default())),
            (Statement::XaEnd(name), Some(held)) => held.name = name,
            (Statement::XaRollback(name), _) => drop(self.prepared.remove(&name)),
            (Statement::XaCommit(name), _) => {
                let held = self.prepared.remove(&name);
                self.replay(held)?;
            }
            (Statement::Rollback { ends: false } | Statement::Unknown, Some(held)) => held.give_up(),
            (statement, _) => {
                open.is_enclosed &= !matches!(statement, Statement::Rollback { ends: true });
                if matches!(statement, Statement::Alter { .. } | Statement::Replace(_) | Statement::DropSchema(_)) {
                    self.ddl = Some(LoggedDdl { tokens: tokens.clone(), schema: query.schema.clone(), dialect });
                }
                self.tables.statement(statement, dialect);
            }
        }
        Ok(())
    }

    fn replay(&mut self, held: Option<Held>) -> Result<()> {
        match held.filter(|held| !held.has_overflowed) {
            Some(held) => held.bodies.into_iter().try_for_each(|body| self.change(body, 0))?,
            None => self.tables.spoil_all("an XA transaction has committed whose changes are not at hand"),
        }
        Ok(())
    }

    fn text_of(&self, statement: &QueryEvent) -> Result<String> {
        let mut charset = None;
        if !statement.text.is_ascii() {
            let sql =
                format!("SELECT collation_name FROM information_schema.collations WHERE id = {}", statement.collation);
            let collation: Option<String> = self.server.ask(async |connection| query(connection, &sql).await)?.pop();
            charset = collation.filter(|name| name != "binary").map(|name| self.server.charset(&charset_of(&name)));
        }
        let decoded = charset.transpose()?.and_then(|charset| charset.decode(&statement.text));
        Ok(decoded.unwrap_or_else(|| String::from_utf8_lossy(&statement.text)).into_owned())
    }

    fn gap(&self, reason: &str) -> Error {
        gap_after(&self.server, &self.offset, reason)
    }

    fn explain(&self, failure: Failure) -> Error {
        match failure {
            // Trying again would push that replica off the server in turn.
            Failure::Server(error) if error.message.contains("same server_") => Error::Deposed(format!(
                "another replica of {} has this source's `server_id`; choose another, or leave it out",
                self.server.address.name
            )),
            Failure::Server(error) if error.code == CANNOT_SEND => {
                retention::check(&self.server, &self.offset).err().unwrap_or_else(|| self.gap(&error.message))
            }
            other => self.server.address.explain(other),
        }
    }
}

impl Held {
    fn give_up(&mut self) {
        (self.bodies, self.bytes, self.has_overflowed) = (Vec::new(), 0, true);
    }
}

impl Log<Mysql> for Binlog {
    fn next(&mut self) -> Result<Option<LogEvent<Mysql>>> {
        while self.tables.events.is_empty() {
            let Some(logged) = self.feed.next().map_err(|failure| self.explain(failure))? else { return Ok(None) };
            self.take(logged)?;
        }
        let event = self.tables.events.pop_front();
        if let Some(LogEvent::Commit) = event {
            if let (Some(gtids), Some(ended)) = (&mut self.offset.gtids, self.ended.take()) {
                gtids.add(&ended);
            }
            if self.is_ahead() {
                self.offset = BinlogOffset { gtids: self.offset.gtids.take(), ..self.read.clone() };
            }
        }
        Ok(event)
    }

    fn offset(&self) -> BinlogOffset {
        self.offset.clone()
    }

    fn is_before(&self, offset: &BinlogOffset) -> bool {
        offset.includes(&self.tables.transaction)
    }

    fn follow(&mut self, number: usize, table: FollowedTable<Mysql>) -> Result<()> {
        self.tables.follow(number, table);
        Ok(())
    }

    fn unfollow(&mut self, number: usize) {
        self.tables.unfollow(number);
    }
}

//! Reads the binary log as transactions, and keeps the offset between them.

use std::collections::HashMap;
use std::sync::Arc;

use mysql_async::Error as Failure;

use super::Mysql;
use super::connection::query;
use super::dump::{self, CANNOT_SEND, Feed, Start};
use super::event::{Body, Logged, Query};
use super::offset::{Gtids, Place, file_number};
use super::retention::{self, gap_after};
use super::server::{Facts, Server};
use super::shape::charset_of;
use super::statement::Statement;
use super::tables::Tables;
use super::tokens::{Dialect, Tokens, tokenize};
use crate::error::{Error, Result};
use crate::source::database::server::{Event, Followed, Log, Offset};

/// A transaction's mark is its file's number, and then this many bits of its position.
const POSITION_BITS: u32 = 36;
/// For all XA transactions that await their outcome.
const MAX_HELD_BYTES: usize = 64 << 20;

pub fn transaction_of(mark: u64) -> String {
    format!("the transaction at {} in binlog number {}", mark % (1 << POSITION_BITS), mark >> POSITION_BITS)
}

pub struct Binlog {
    server: Arc<Server>,
    is_mariadb: bool,
    feed: Feed,
    tables: Tables,
    offset: Place,
    /// The end of the last event, without GTIDs. It is behind `offset` while the server skips to there.
    read: Place,
    open: Option<Transaction>,
    /// The GTID that the next [`Event::Commit`] adds.
    ended: Option<Gtids>,
    prepared: HashMap<String, Held>,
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
    bodies: Vec<Body>,
    bytes: usize,
    has_overflowed: bool,
}

impl Binlog {
    pub fn open(
        server: Arc<Server>,
        server_id: Option<u32>,
        start: &Place,
        tables: Vec<Option<Followed<Mysql>>>,
    ) -> Result<Self> {
        let facts = server.ask(Facts::read)?;
        let offset = Place { gtids: start.gtids.clone().filter(|_| facts.has_gtids()), ..start.clone() };
        let from = offset.gtids.as_ref().map_or(Start::At(&start.file, start.position), Start::After);
        let stream = server.run(dump::request(&server.address, from, server_id))?;
        Ok(Self {
            is_mariadb: facts.is_mariadb(),
            feed: Feed::new(stream, server.settings.network.runtime()?),
            tables: Tables::new(server.clone(), tables, &facts, start.clone()),
            read: Place { server: facts.identity(), file: String::new(), begun: 0, position: 0, gtids: None },
            open: None,
            ended: None,
            prepared: HashMap::new(),
            offset,
            server,
        })
    }

    fn take(&mut self, Logged { end, size, body }: Logged) -> Result<()> {
        if end > 0 && !self.open.as_ref().is_some_and(|open| open.is_packed) {
            // One transaction can take a file past 4 GiB, where an event's end wraps around.
            let end = self.read.position & !u64::from(u32::MAX) | u64::from(end);
            let has_wrapped = end + (1 << 31) < self.read.position;
            self.read.position = self.read.position.max(end + (u64::from(has_wrapped) << 32));
        }
        match (body, &mut self.open) {
            (Body::Unreadable(code), _) => return Err(self.gap(&format!("an event of type {code} cannot be read"))),
            (Body::Rotate { file, position }, None) => {
                (self.read.file, self.read.position, self.read.begun) = (file, position, 0);
            }
            (Body::Format { begun }, None) => {
                self.read.begun = begun;
                self.pass();
            }
            (Body::Nothing, None) => self.pass(),
            (Body::Nothing, Some(_)) => {}
            (Body::Start { gtid, enclosed, is_xa }, None) => {
                self.begin(gtid, size);
                self.open =
                    Some(Transaction { is_enclosed: enclosed, is_packed: false, xa: is_xa.then(Held::default) });
            }
            (body @ Body::Opaque(_), None) => {
                self.begin(None, size);
                self.change(body, size)?;
                self.end();
            }
            (Body::Start { .. } | Body::Rotate { .. } | Body::Format { .. }, Some(_)) | (_, None) => {
                return Err(self.gap("a transaction lacks its start or its end"));
            }
            (Body::Packed, Some(open)) => open.is_packed = true,
            (Body::Commit, Some(_)) => self.end(),
            (Body::Prepare { commits }, Some(open)) => {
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

    fn begin(&mut self, gtids: Option<Gtids>, size: u32) {
        let (file, start) = (file_number(&self.read.file), self.read.position.saturating_sub(size.into()));
        self.tables.begin(Place { gtids, ..self.read.clone() });
        self.tables.events.push_back(Event::Begin(file.unwrap_or(0) << POSITION_BITS | start));
    }

    fn end(&mut self) {
        (self.open, self.ended) = (None, self.tables.transaction.gtids.clone());
        self.tables.events.push_back(Event::Commit);
    }

    /// Moves the offset over what is no transaction.
    fn pass(&mut self) {
        if self.is_ahead() {
            self.tables.events.push_back(Event::Commit);
        }
    }

    fn is_ahead(&self) -> bool {
        let (read, offset) = (&self.read, &self.offset);
        read.begun > 0 && (read.server != offset.server || read.coordinates() > offset.coordinates())
    }

    fn change(&mut self, body: Body, size: u32) -> Result<()> {
        if let Body::Query(query) = &body {
            return self.statement(query);
        }
        match (body, self.open.as_mut().and_then(|open| open.xa.as_mut())) {
            (Body::Opaque(reason), _) => self.tables.spoil_all(reason),
            (body, Some(held)) => {
                held.bytes += size as usize;
                held.bodies.push(body);
                if held.bytes + self.prepared.values().map(|held| held.bytes).sum::<usize>() > MAX_HELD_BYTES {
                    held.give_up();
                }
            }
            (Body::Map(map), None) => self.tables.map(map),
            (Body::Rows(rows), None) => self.tables.rows(rows)?,
            _ => {}
        }
        Ok(())
    }

    fn statement(&mut self, query: &Query) -> Result<()> {
        let dialect = Dialect { is_mariadb: self.is_mariadb, mode: query.sql_mode };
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

    fn text_of(&self, statement: &Query) -> Result<String> {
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
            Failure::Server(error) if error.message.contains("same server_") => Error::Refused(format!(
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
    fn next(&mut self) -> Result<Option<Event<Mysql>>> {
        while self.tables.events.is_empty() {
            let Some(logged) = self.feed.next().map_err(|failure| self.explain(failure))? else { return Ok(None) };
            self.take(logged)?;
        }
        let event = self.tables.events.pop_front();
        if let Some(Event::Commit) = event {
            if let (Some(gtids), Some(ended)) = (&mut self.offset.gtids, self.ended.take()) {
                gtids.add(&ended);
            }
            if self.is_ahead() {
                self.offset = Place { gtids: self.offset.gtids.take(), ..self.read.clone() };
            }
        }
        Ok(event)
    }

    fn offset(&self) -> Place {
        self.offset.clone()
    }

    fn is_before(&self, offset: &Place) -> bool {
        offset.includes(&self.tables.transaction)
    }
}

//! What the log's events mean for the followed tables.
//!
//! Invariant: a table's shape is the one in force at the event being read. When that is in doubt the table
//! is stale, and every later change to it says only that.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use hashbrown::HashMap;

use super::Mysql;
use super::alter::altered;
use super::catalog::name_of;
use super::event::{RowsEvent, TableMap};
use super::foreign_keys::{Cascade, adds_cascade};
use super::offset::BinlogOffset;
use super::rows::{DecodedColumns, Mapped};
use super::server::{Facts, MysqlServer};
use super::shape::same_name;
use super::statement::{Name, Statement};
use super::tokens::{MysqlDialect, Tokens};
use crate::base::error::Result;
use crate::format::mysql::{MysqlDecoder, MysqlType};
use crate::source::database::server::{FollowedTable, FollowedTables, LogEvent, Offset};

const MISFIT: &str = "its rows in the log do not have the columns that were expected";

struct Table {
    followed: FollowedTable<Mysql>,
    /// The last table map, with its decoder once rows have needed that.
    map: Vec<u8>,
    mapped: Option<Arc<Mapped>>,
    is_stale: bool,
}

impl Table {
    /// For the rows of a transaction, with the number of hashes that follow their columns. `None` if they do not fit
    /// the plan.
    fn decoder(&self, server: &MysqlServer, transaction: &BinlogOffset) -> Result<Option<(MysqlDecoder, usize)>> {
        let FollowedTable { planned, shape, pending, .. } = &self.followed;
        let columns = self.followed.columns();
        let (shape, places): (_, Vec<_>) =
            match pending.shapes.iter().find(|earlier| earlier.until.includes(transaction)) {
                Some(earlier) => {
                    let place =
                        |name: &Option<String>| columns.iter().position(|(other, _)| Some(other) == name.as_ref());
                    (&earlier.shape, earlier.names.iter().map(place).collect())
                }
                None => {
                    // A plan outlasts the widening of a column whose type in the lake stays.
                    let holds = |own: &MysqlType, planned: &MysqlType| {
                        own.widens_to(planned) || own.lake_type() == planned.lake_type()
                    };
                    let Some(places) = shape.places_in(&planned.shape, holds) else { return Ok(None) };
                    (shape, places.into_iter().map(Some).collect())
                }
            };
        let decoded = DecodedColumns { server, planned, columns: &columns };
        Ok(Some((decoded.decoder(&shape.columns, &places, &pending.defaults)?, shape.hashes)))
    }
}

/// The tables that one reader of the log follows, and the events that it has yet to give for them.
pub struct Tables {
    server: Arc<MysqlServer>,
    tables: BTreeMap<usize, Table>,
    places: HashMap<Name, usize>,
    /// For each table whose changes may cascade, the followed tables that they reach.
    children: HashMap<Name, Vec<(usize, Cascade)>>,
    logs_cascades: bool,
    ignores_case: bool,
    /// Just inside the transaction being read, with only its own GTID.
    pub transaction: BinlogOffset,
    /// The transaction's table maps, with the table that each concerns.
    maps: HashMap<u64, Option<usize>>,
    /// Those of its table maps whose tables have `children`.
    parent_maps: HashMap<u64, (Name, Vec<u8>)>,
    written: BTreeSet<usize>,
    pub events: VecDeque<LogEvent<Mysql>>,
}

impl Tables {
    /// Follows these tables in a log that is read from `start` on.
    pub fn new(server: Arc<MysqlServer>, followed: FollowedTables<Mysql>, facts: &Facts, start: BinlogOffset) -> Self {
        let mut tables = Self {
            server,
            tables: BTreeMap::new(),
            places: HashMap::new(),
            children: HashMap::new(),
            logs_cascades: facts.logs_cascades(),
            ignores_case: facts.ignores_case(),
            transaction: start,
            maps: HashMap::new(),
            parent_maps: HashMap::new(),
            written: BTreeSet::new(),
            events: VecDeque::new(),
        };
        for (place, table) in followed {
            tables.follow(place, table);
        }
        tables
    }

    /// Between two transactions.
    pub fn follow(&mut self, place: usize, followed: FollowedTable<Mysql>) {
        let FollowedTable { shape, planned, .. } = &followed;
        self.places.insert(folded(name_of(&planned.table), self.ignores_case), place);
        // The planned cascades count too, as the lake may also have the table at a later offset.
        let newer = planned.shape.cascades.iter().filter(|cascade| !shape.cascades.contains(cascade));
        for cascade in shape.cascades.iter().chain(newer) {
            let parent = folded(cascade.parent.clone(), self.ignores_case);
            self.children.entry(parent).or_default().push((place, cascade.clone()));
        }
        self.tables.insert(place, Table { followed, map: Vec::new(), mapped: None, is_stale: false });
    }

    /// Stops following a table. Its events that are queued already stay.
    pub fn unfollow(&mut self, place: usize) {
        self.tables.remove(&place);
        self.places.retain(|_, other| *other != place);
        for children in self.children.values_mut() {
            children.retain(|(other, _)| *other != place);
        }
    }

    /// Starts a transaction, and forgets the table maps and the writes of the last.
    pub fn begin(&mut self, transaction: BinlogOffset) {
        self.transaction = transaction;
        self.maps.clear();
        self.parent_maps.clear();
        self.written.clear();
    }

    /// Unless the table has this transaction already.
    fn active(&mut self, place: usize) -> Option<&mut Table> {
        self.tables.get_mut(&place).filter(|table| !table.followed.since.includes(&self.transaction))
    }

    fn find(&mut self, name: Name) -> Option<(usize, &mut Table)> {
        let place = *self.places.get(&folded(name, self.ignores_case))?;
        Some((place, self.active(place)?))
    }

    fn spoil(&mut self, places: impl IntoIterator<Item = usize>, reason: &str) {
        for place in places {
            if let Some(table) = self.active(place) {
                (table.is_stale, table.mapped) = (true, None);
                self.events.push_back(LogEvent::Stale(place, reason.to_owned()));
            }
        }
    }

    /// For tables that lack rows, but whose own changes can still be read, as one that keeps history needs.
    fn request_load(&mut self, places: Vec<usize>, reason: &str) {
        for place in places {
            if self.active(place).is_some() {
                self.events.push_back(LogEvent::Stale(place, reason.to_owned()));
            }
        }
    }

    /// Makes every followed table stale, but for those that have this transaction already.
    pub fn spoil_all(&mut self, reason: &str) {
        let places: Vec<_> = self.tables.keys().copied().collect();
        self.spoil(places, reason);
    }

    /// The followed tables that a parent's changes reach through a cascade for which `matters` holds.
    fn children_of(&self, parent: &Name, matters: impl Fn(&Cascade) -> bool) -> Vec<usize> {
        let children = self.children.get(&folded(parent.clone(), self.ignores_case)).into_iter().flatten();
        children.filter(|(_, cascade)| matters(cascade)).map(|(place, _)| *place).collect()
    }

    /// The log lacks the rows that a cascade changes, so only a load can bring them.
    fn cascade(&mut self, event: &RowsEvent) {
        let Some((parent, map)) = self.parent_maps.get(&event.map) else { return };
        let children = self.children_of(parent, |cascade| cascade.follows(event, map));
        if !children.is_empty() {
            let (schema, table) = parent;
            let reason =
                format!("a change to {schema}.{table} may have cascaded to it, which this server does not log");
            self.request_load(children, &reason);
        }
    }

    /// The catalog may never show foreign keys that come and go between two readings.
    fn alter_foreign_keys(&mut self, table: &Name, clauses: Tokens) {
        let mut places = self.children_of(table, |cascade| cascade.is_outdated_by(clauses));
        if !self.logs_cascades && adds_cascade(clauses) {
            places.extend(self.find(table.clone()).map(|(place, _)| place));
        }
        self.request_load(places, "ALTER TABLE may have changed what cascades to it");
    }

    /// Notes which followed table, if any, the row events with this map's id concern.
    pub fn map(&mut self, map: TableMap) {
        if !self.children.is_empty() && !self.children_of(&map.table, |_| true).is_empty() {
            self.parent_maps.insert(map.id, (map.table.clone(), map.columns.clone()));
        }
        let place = self.find(map.table).map(|(place, table)| {
            if table.map != map.columns {
                (table.map, table.mapped) = (map.columns, None);
            }
            place
        });
        self.maps.insert(map.id, place);
    }

    /// Queues an event's rows for their table, or makes that stale if they cannot be read as its rows.
    pub fn rows(&mut self, event: RowsEvent) -> Result<()> {
        self.cascade(&event);
        let place = match self.maps.get(&event.map) {
            Some(Some(place)) => *place,
            None if event.rows != Ok(Vec::new()) => {
                self.spoil_all("the log has rows without a table");
                return Ok(());
            }
            _ => return Ok(()),
        };
        let Some(table) = self.tables.get_mut(&place) else { return Ok(()) };
        if table.mapped.is_none() && !table.is_stale {
            match table.decoder(&self.server, &self.transaction)? {
                Some((decoder, hashes)) => table.mapped = Mapped::new(decoder, hashes, &table.map).map(Arc::new),
                // DDL is logged just before the catalog shows it, so the plan may have missed it.
                None => self.events.push_back(LogEvent::Ddl),
            }
        }
        let mapped = &table.mapped;
        match event.rows.and_then(|rows| mapped.as_ref().and_then(|map| map.rows(event.action, rows)).ok_or(MISFIT)) {
            Ok(rows) => {
                self.written.insert(place);
                self.events.push_back(LogEvent::Rows(place, rows));
            }
            Err(reason) => self.spoil([place], reason),
        }
        Ok(())
    }

    fn alter(&mut self, name: Name, clauses: Tokens, dialect: MysqlDialect) {
        let (server, transaction) = (self.server.clone(), self.transaction.clone());
        let Some((place, table)) = self.find(name) else { return };
        table.mapped = None;
        let FollowedTable { planned, shape, pending, .. } = &mut table.followed;
        if pending.end().is_some_and(|end| end.includes(&transaction)) {
            return;
        }
        match altered(shape, clauses, dialect).filter(|_| !table.is_stale) {
            Some(after) if !after.leaves_rows_alone(shape) => {
                server.ddl.note(name_of(&planned.table), transaction);
                table.is_stale = true;
                self.events.push_back(LogEvent::Altered(place));
            }
            Some(after) if after.shape == *shape => {}
            Some(after) => {
                *shape = after.shape.clone();
                self.events.push_back(LogEvent::Reshaped(place, after.shape));
            }
            None => self.spoil([place], "ALTER TABLE may have changed its rows"),
        }
    }

    /// Queues what a statement does to the followed tables: it may truncate them, reshape them, or make them stale.
    pub fn statement(&mut self, statement: Statement, dialect: MysqlDialect) {
        let mut replaced = Vec::new();
        match statement {
            Statement::Rollback { .. } => {
                let written = std::mem::take(&mut self.written);
                return self.spoil(written, "the log has rows of it that were rolled back");
            }
            Statement::Unknown => {
                return self.spoil_all("a change was logged as a statement; set binlog_format to ROW in every session");
            }
            Statement::Truncate(name) => {
                let place = self.find(name).map(|(place, _)| place);
                return self.events.extend(place.map(LogEvent::Truncate));
            }
            Statement::Alter { table: name, clauses, others } => {
                self.events.push_back(LogEvent::Ddl);
                replaced = others;
                self.alter_foreign_keys(&name, clauses);
                self.alter(name, clauses, dialect);
            }
            Statement::DropIndex { table: name, index } => {
                self.events.push_back(LogEvent::Ddl);
                let is_key = |table: &Table| table.followed.shape.index.iter().any(|key| same_name(key, index));
                let place = self.find(name).filter(|(_, table)| is_key(table)).map(|(place, _)| place);
                self.spoil(place, "the index that was its key was dropped");
            }
            Statement::Replace(names) => {
                self.events.push_back(LogEvent::Ddl);
                for name in &names {
                    let children = self.children_of(name, |_| true);
                    self.request_load(children, "DDL has replaced a table from which a foreign key cascades to it");
                }
                replaced = names;
            }
            Statement::DropSchema(schema) => {
                self.events.push_back(LogEvent::Ddl);
                let (schema, _) = folded((schema.to_owned(), String::new()), self.ignores_case);
                replaced = self.places.keys().filter(|name| name.0 == schema).cloned().collect();
            }
            _ => {}
        }
        let places: Vec<_> = replaced.into_iter().filter_map(|name| Some(self.find(name)?.0)).collect();
        self.spoil(places, "DDL has replaced it or its rows");
    }
}

/// A table's name, so that all spellings of it are equal.
pub fn folded(name: Name, ignores_case: bool) -> Name {
    if ignores_case { (name.0.to_lowercase(), name.1.to_lowercase()) } else { name }
}

//! A database in memory for simulations: tables of numbers, a log of transactions, and connections that break.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, LazyLock};

use parking_lot::{Mutex, MutexGuard};

use super::server::{
    Captured, ColumnHistory, Database, DatabaseSnapshot, Drift, FollowedTable, FollowedTables, Log, LogEvent, LogRole,
    LogSize, Offset, PastShape, Proof, RawRows, Scan, ScanPart, ScanRequest, Settings,
};
use crate::base::change::Op;
use crate::base::error::{Error, Result};
use crate::format::types::Type;
use crate::format::{ChangeBuilder, Origins, Wording};
use crate::source::SourceTable;

/// A change of one table.
#[derive(Clone, Debug)]
pub enum Statement {
    /// With the columns `id` and `c1`.
    Create,
    AddColumn,
    /// With a value for each column.
    Write(Vec<i64>),
    Delete(i64),
    Truncate,
}

/// Statements, each with the name of its table.
pub type ScriptedTransaction = Vec<(&'static str, Statement)>;

/// A row lacks the columns that were added after it was written.
#[derive(Clone, Default)]
pub struct ScriptedTable {
    pub columns: usize,
    pub rows: BTreeMap<i64, Vec<i64>>,
}

/// By name.
pub type ScriptedTables = BTreeMap<&'static str, ScriptedTable>;

struct State {
    log: Vec<ScriptedTransaction>,
    /// The tables at each offset of the log.
    history: Vec<ScriptedTables>,
    /// The server has given up the log before this offset.
    confirmed: u64,
    /// One call in so many fails, or with 0 none.
    fault_period: u32,
    random: fastrand::Rng,
}

/// The server, as a test changes and inspects it.
#[derive(Clone)]
pub struct ScriptedServer(Arc<Mutex<State>>);

impl ScriptedServer {
    /// It has no table, and does not fail.
    pub fn new(seed: u64) -> Self {
        let history = vec![ScriptedTables::new()];
        let random = fastrand::Rng::with_seed(seed);
        Self(Arc::new(Mutex::new(State { log: Vec::new(), history, confirmed: 0, fault_period: 0, random })))
    }

    /// The server as a source uses it.
    pub fn connect(&self, settings: Settings) -> ScriptedDatabase {
        ScriptedDatabase { server: self.clone(), settings }
    }

    /// From now on one call in `period` finds its connection broken. With 0, none does.
    pub fn fail_once_in(&self, period: u32) {
        self.0.lock().fault_period = period;
    }

    /// Applies and logs a transaction.
    pub fn commit(&self, transaction: ScriptedTransaction) {
        let mut tables = self.tables();
        for (name, statement) in transaction.clone() {
            let table = tables.entry(name).or_default();
            match statement {
                Statement::Create => table.columns = 2,
                Statement::AddColumn => table.columns += 1,
                Statement::Write(row) => _ = table.rows.insert(row[0], row),
                Statement::Delete(id) => _ = table.rows.remove(&id),
                Statement::Truncate => table.rows.clear(),
            }
        }
        let mut state = self.0.lock();
        state.log.push(transaction);
        state.history.push(tables);
    }

    /// As they are now.
    pub fn tables(&self) -> ScriptedTables {
        self.0.lock().history.last().cloned().unwrap_or_default()
    }

    /// The tables at each offset of the log.
    pub fn history(&self) -> Vec<ScriptedTables> {
        self.0.lock().history.clone()
    }

    fn call(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.0.lock();
        let period = state.fault_period;
        match period > 0 && state.random.u32(0..period) == 0 {
            true => Err(Error::Unavailable("the connection is broken".into())),
            false => Ok(state),
        }
    }
}

/// The number of transactions before it.
impl Offset for u64 {
    fn includes(&self, other: &Self) -> bool {
        self >= other
    }

    fn bytes(&self) -> u64 {
        *self
    }
}

/// Like Postgres, it logs no DDL. A table's shape is its number of columns.
pub struct ScriptedDatabase {
    server: ScriptedServer,
    settings: Settings,
}

/// Of the columns of any table.
static NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| std::iter::once("id".to_owned()).chain((1..1000).map(|at| format!("c{at}"))).collect());

fn captured(name: &str, width: usize) -> Captured<usize> {
    let columns = NAMES[..width].iter().map(|name| (name.clone(), Type::Bigint)).collect();
    let table = SourceTable { schema: Some("public".into()), name: name.into(), columns, key: vec!["id".into()] };
    Captured { table, shape: width }
}

impl Database for ScriptedDatabase {
    type Offset = u64;
    type Shape = usize;
    type Rows = ScriptedRow;
    type Log = ScriptedLog;
    type Snapshot = ScriptedSnapshot;

    const WORDING: Wording = Origins::ROW;

    fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Each transaction takes a microsecond.
    fn now(&self) -> Result<i64> {
        Ok(self.head()? as i64)
    }

    fn describe(&self) -> Result<Vec<Captured<usize>>> {
        let state = self.server.call()?;
        Ok(state.history[state.log.len()].iter().map(|(name, table)| captured(name, table.columns)).collect())
    }

    fn columns(width: &usize) -> Vec<(&str, Type)> {
        NAMES[..*width].iter().map(|name| (name.as_str(), Type::Bigint)).collect()
    }

    fn problems(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn table_problems(&self, _: &Captured<usize>, _: &[String]) -> Result<Vec<String>> {
        self.server.call().map(|_| Vec::new())
    }

    /// As on a real server, a load that had stopped then begins anew, and any other table stays behind for good.
    fn check_retained(&self, offset: &u64) -> Result<()> {
        let confirmed = self.server.call()?.confirmed;
        if *offset < confirmed {
            return Err(Error::Refused(format!("the log is needed from {offset} on, but begins at {confirmed}")));
        }
        Ok(())
    }

    fn drift(&self, _: &usize, _: &usize) -> Result<Drift> {
        Ok(Drift::Altered)
    }

    fn prove_ddl(&self, known: &usize, _: &u64, planned: &Captured<usize>) -> Result<Proof<Self>> {
        if *known == planned.shape {
            return Ok(Proof::SameColumns);
        }
        let shapes = vec![PastShape { until: self.head()?, shape: *known, ids: (0..*known).collect(), emptied: None }];
        Ok(Proof::Altered(ColumnHistory { shapes, ids: (0..planned.shape).collect(), defaults: BTreeMap::new() }))
    }

    fn renames(&self, _: &Captured<usize>, _: &u64) -> Result<Vec<(String, String)>> {
        Ok(Vec::new())
    }

    fn push_defaults(
        &self,
        _: &Captured<usize>,
        _: &BTreeMap<String, String>,
        changes: &mut ChangeBuilder,
    ) -> Result<()> {
        changes.push_numbers(Op::Upsert, &[]);
        Ok(())
    }

    fn head(&self) -> Result<u64> {
        Ok(self.server.call()?.log.len() as u64)
    }

    fn log_size(&self, read_to: Option<&u64>) -> Result<LogSize> {
        let head = self.head()?;
        Ok(LogSize { unread: read_to.map(|offset| head - offset), retained: None })
    }

    fn start(&self, planned: &Captured<usize>, _: Option<&str>) -> Result<(u64, usize)> {
        Ok((self.head()?, planned.shape))
    }

    fn snapshot(&self) -> Result<ScriptedSnapshot> {
        Ok(ScriptedSnapshot { server: self.server.clone(), offset: self.head()? })
    }

    fn follow(&self, start: &u64, tables: FollowedTables<Self>, _: LogRole) -> Result<ScriptedLog> {
        self.check_retained(start)?;
        Ok(ScriptedLog { server: self.server.clone(), offset: *start, tables, unsent: None })
    }
}

/// One change, as it is sent.
pub struct ScriptedRow(Op, Vec<i64>);

impl RawRows for ScriptedRow {
    fn records(&self) -> usize {
        1
    }

    fn bytes(&self) -> usize {
        8 * self.1.len()
    }

    fn alters(&self) -> bool {
        true
    }

    fn decode(&self, changes: &mut ChangeBuilder) {
        changes.push_numbers(self.0, &self.1);
    }
}

/// It can break between any two events.
pub struct ScriptedLog {
    server: ScriptedServer,
    offset: u64,
    tables: FollowedTables<ScriptedDatabase>,
    /// The rest of the open transaction.
    unsent: Option<VecDeque<(&'static str, Statement)>>,
}

impl Log<ScriptedDatabase> for ScriptedLog {
    fn next(&mut self) -> Result<Option<LogEvent<ScriptedDatabase>>> {
        let state = self.server.call()?;
        let Some(unsent) = &mut self.unsent else {
            self.unsent = state.log.get(self.offset as usize).map(|transaction| transaction.clone().into());
            return Ok(self
                .unsent
                .is_some()
                .then_some(LogEvent::Begin { mark: self.offset + 1, time: self.offset as i64 + 1 }));
        };
        while let Some((name, statement)) = unsent.pop_front() {
            let followed = self.tables.iter().find(|(_, table)| table.planned.table.name == name);
            let Some((&number, table)) = followed.filter(|(_, table)| table.since <= self.offset) else { continue };
            return Ok(Some(match statement {
                Statement::Create | Statement::AddColumn => continue,
                Statement::Write(row) if row.len() > table.planned.shape => {
                    LogEvent::Failed(number, Error::Changed(format!("{name} has a new column")))
                }
                Statement::Write(row) => LogEvent::Rows(number, ScriptedRow(Op::Upsert, row)),
                Statement::Delete(id) => LogEvent::Rows(number, ScriptedRow(Op::Delete, vec![id])),
                Statement::Truncate => LogEvent::Truncate(number),
            }));
        }
        self.unsent = None;
        self.offset += 1;
        Ok(Some(LogEvent::Commit))
    }

    fn offset(&self) -> u64 {
        self.offset
    }

    fn is_before(&self, offset: &u64) -> bool {
        self.offset < *offset
    }

    fn follow(&mut self, number: usize, table: FollowedTable<ScriptedDatabase>) -> Result<()> {
        self.tables.insert(number, table);
        Ok(())
    }

    fn unfollow(&mut self, number: usize) {
        self.tables.remove(&number);
    }

    fn confirm(&mut self, offset: &u64) {
        let mut state = self.server.0.lock();
        state.confirmed = state.confirmed.max(*offset);
    }
}

/// A scan can break after any row.
pub struct ScriptedSnapshot {
    server: ScriptedServer,
    offset: u64,
}

impl DatabaseSnapshot<ScriptedDatabase> for ScriptedSnapshot {
    fn offset(&self) -> u64 {
        self.offset
    }

    fn scan(&mut self, planned: &Captured<usize>, request: ScanRequest) -> Result<Scan<ScriptedDatabase>> {
        let table = self.server.call()?.history[self.offset as usize].get(&*planned.table.name).cloned();
        let table = table.filter(|table| table.columns == planned.shape);
        let table = table.ok_or_else(|| Error::Changed(format!("{} has changed", planned.table.name)))?;
        let expected_rows = table.rows.len();
        let from = request.from.map_or(i64::MIN, |bound| bound.parse().expect("it is a key"));
        let (sender, parts) = tokio::sync::mpsc::channel(2 * expected_rows + 1);
        for (id, row) in table.rows.range(from..) {
            let rows = ScanPart::Rows(Box::new(ScriptedRow(Op::Upsert, row.clone())));
            _ = sender.try_send(self.server.call().map(|_| rows));
            _ = sender.try_send(Ok(ScanPart::Reached((id + 1).to_string())));
        }
        Ok(Scan { shape: table.columns, expected_rows: expected_rows as u64, parts })
    }
}

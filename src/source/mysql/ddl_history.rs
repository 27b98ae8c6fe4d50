//! The DDL in the log from a table's position on. The catalog shows what a table has become, and only this shows how.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::alter::{self, ColumnOrigin, altered};
use super::catalog::{self, name_of};
use super::log::Binlog;
use super::offset::BinlogOffset;
use super::server::{Facts, MysqlServer};
use super::shape::{MysqlShape, same_name};
use super::statement::{Name, Statement};
use super::tables::folded;
use super::tokens::{MysqlDialect, Token, Tokens};
use super::{Mysql, retention};
use crate::base::error::Result;
use crate::source::database::server::{
    Captured, ColumnHistory, FollowedTables, Log, LogEvent, Offset, PastShape, Proof,
};

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A statement of the log that may change a table's columns or replace it.
pub struct LoggedDdl {
    pub tokens: Vec<Token>,
    /// The session's.
    pub schema: String,
    pub dialect: MysqlDialect,
}

/// Each with the offset after it.
type Statements = Vec<(BinlogOffset, Arc<LoggedDdl>)>;

/// The DDL of one stretch of the log, which the tables of one migration share.
struct Stretch {
    start: BinlogOffset,
    end: BinlogOffset,
    statements: Statements,
}

/// What a source knows of its server's DDL.
#[derive(Default)]
pub struct DdlHistory {
    read: Mutex<Option<Stretch>>,
    /// For each table, the last transaction in which a reader has met DDL that the catalog may not show.
    met: Mutex<HashMap<Name, BinlogOffset>>,
}

impl DdlHistory {
    /// The table's next opening must look at this transaction.
    pub fn note(&self, table: Name, transaction: BinlogOffset) {
        self.met.lock().insert(table, transaction);
    }

    fn was_met(&self, table: &Name, since: &BinlogOffset) -> bool {
        self.met.lock().get(table).is_some_and(|transaction| !since.includes(transaction))
    }
}

/// What a statement does to one table.
enum TableDdl<'a> {
    Alter(Tokens<'a>),
    Replace,
}

impl LoggedDdl {
    fn on(&self, table: &Name, ignores_case: bool) -> Option<TableDdl<'_>> {
        let is_meant = |name: Name| folded(name, ignores_case) == folded(table.clone(), ignores_case);
        let is_replaced = match Statement::parse(Tokens(&self.tokens), &self.schema) {
            Statement::Alter { table, clauses, .. } if is_meant(table.clone()) => {
                return Some(TableDdl::Alter(clauses));
            }
            Statement::Alter { others: names, .. } | Statement::Replace(names) => names.into_iter().any(is_meant),
            Statement::DropSchema(schema) => is_meant((schema.to_owned(), table.1.clone())),
            _ => false,
        };
        is_replaced.then_some(TableDdl::Replace)
    }
}

/// Up to the end of the log. Also says whether the server ignores the case of tables' names.
fn statements_after(server: &Arc<MysqlServer>, since: &BinlogOffset) -> Result<(Statements, bool)> {
    let (facts, head) = server.ask(async |connection| {
        let facts = Facts::read(connection).await?;
        facts.head(connection).await.map(|head| (facts, head))
    })?;
    let mut read = server.ddl.read.lock();
    let known = read.take().filter(|stretch| since.includes(&stretch.start) && stretch.end.includes(since));
    let mut stretch = known.unwrap_or(Stretch { start: since.clone(), end: since.clone(), statements: Vec::new() });
    if !stretch.end.includes(&head) {
        retention::check(server, &stretch.end)?;
        let mut log = Binlog::open(server.clone(), None, &stretch.end, FollowedTables::<Mysql>::new())?;
        while !stretch.end.includes(&head) {
            match log.next()? {
                Some(LogEvent::Commit) => {
                    stretch.end = log.offset();
                    stretch.statements.extend(log.take_ddl().map(|ddl| (log.offset(), Arc::new(ddl))));
                }
                Some(_) => {}
                None => server.settings.network.pause(POLL_INTERVAL)?,
            }
        }
    }
    let statements = stretch.statements.iter().filter(|(after, _)| !since.includes(after)).cloned().collect();
    *read = Some(stretch);
    Ok((statements, facts.ignores_case()))
}

/// See [`Database::prove_ddl`](crate::source::database::server::Database::prove_ddl).
pub fn prove(
    server: &Arc<MysqlServer>,
    known: &MysqlShape,
    since: &BinlogOffset,
    planned: &Captured<MysqlShape>,
) -> Result<Proof<Mysql>> {
    let name = name_of(&planned.table);
    if known.has_columns_of(&planned.shape) && known.ranges == planned.shape.ranges && !server.ddl.was_met(&name, since)
    {
        return Ok(Proof::SameColumns);
    }
    let unproven = |why: &str| Ok(Proof::Unproven(why.to_owned()));
    let (statements, ignores_case) = statements_after(server, since)?;
    let (mut shape, mut shapes) = (known.clone(), Vec::new());
    let mut ids: Vec<_> = (0..known.columns.len()).collect();
    // By id, what the rows that were there got in each column.
    let mut values = vec![None; ids.len()];
    for (until, statement) in statements {
        let after = match statement.on(&name, ignores_case) {
            None => continue,
            Some(TableDdl::Replace) => return unproven("DDL has replaced it or its rows"),
            Some(TableDdl::Alter(clauses)) => altered(&shape, clauses, statement.dialect),
        };
        let Some(after) = after else { return unproven("ALTER TABLE may have changed its rows") };
        let mut new_ids = Vec::new();
        for origin in after.origins {
            match origin {
                ColumnOrigin::Earlier(place) => new_ids.push(ids[place]),
                ColumnOrigin::Added(value) => {
                    new_ids.push(values.len());
                    values.push(value);
                }
            }
        }
        shapes.push(PastShape { until, shape, ids, emptied: after.emptied });
        (shape, ids) = (after.shape, new_ids);
    }
    let ranges = &planned.shape.ranges;
    // The table takes the catalog's partitions, since those that the log adds are not known.
    if shapes.is_empty() && known.ranges != *ranges {
        shapes.push(PastShape { until: since.clone(), shape: shape.clone(), ids: ids.clone(), emptied: None });
    }
    let is_explained = !shapes.is_empty()
        && shape.has_columns_of(&planned.shape)
        && shape.ranges.as_ref().is_none_or(|own| own.agree_with(ranges.as_ref()));
    if !is_explained || ranges.is_some() {
        let is_planned = |now: &MysqlShape| now.has_columns_of(&planned.shape) && now.ranges == *ranges;
        if !catalog::one(server, &name)?.is_some_and(|now| is_planned(&now.shape)) {
            return Err(planned.table.changed());
        }
    }
    if !is_explained {
        return unproven("the log does not explain its columns and partitions");
    }
    if let Some(why) = shape.unlogged_change(&planned.shape) {
        return unproven(&why);
    }
    let defaults: BTreeMap<_, _> =
        ids.iter().enumerate().filter_map(|(place, id)| Some((place, values[*id].clone()?))).collect();
    Ok(Proof::Altered(ColumnHistory { shapes, ids, defaults }))
}

/// The first and the last name of each column of a table that was renamed since an offset.
pub fn renames(server: &Arc<MysqlServer>, table: &Name, since: &BinlogOffset) -> Result<Vec<(String, String)>> {
    let (statements, ignores_case) = match statements_after(server, since) {
        Err(error) if !error.is_interruption() => return Ok(Vec::new()),
        found => found?,
    };
    let mut all: Vec<(String, String)> = Vec::new();
    for (_, statement) in statements {
        let Some(TableDdl::Alter(clauses)) = statement.on(table, ignores_case) else { continue };
        let renames = alter::renames(clauses);
        for (_, last) in &mut all {
            if let Some((_, new)) = renames.iter().find(|(old, _)| same_name(old, last)) {
                last.clone_from(new);
            }
        }
        all.extend(renames);
    }
    Ok(all)
}

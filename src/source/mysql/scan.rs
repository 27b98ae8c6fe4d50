//! Reads one table through several connections, in ranges of its key's first column.
//!
//! Invariant: the server finds each range's end and compares with it, so no collation is imitated here.

use std::collections::BTreeMap;
use std::mem::replace;
use std::sync::Arc;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error as Failure};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinSet;

use super::catalog::CatalogEntry;
use super::connection::{MysqlConnection, literal, query, quoted, quoted_table};
use super::locks::LockWatcher;
use super::rows::{DecodedColumns, SelectedRows};
use super::server::MysqlServer;
use super::shape::MysqlColumn;
use crate::base::error::{Error, Result};
use crate::format::mysql::{MysqlDecoder, MysqlType};
use crate::source::SourceTable;
use crate::source::database::server::RawRows;

const RANGE_ROWS: usize = 50_000;

type Part = Result<Box<dyn RawRows>>;

/// A table's rows, of which each connection takes one range after another.
pub struct Ranges {
    described: SourceTable,
    table: String,
    select: String,
    /// Without one, the table is one range.
    column: Option<MysqlColumn>,
    /// The condition for the rows that no connection has taken yet.
    rest: Mutex<Option<String>>,
    decoder: Arc<MysqlDecoder>,
    bytes: usize,
}

/// The error of a statement that reads the table.
pub fn explain(server: &MysqlServer, table: &SourceTable, failure: Failure) -> Error {
    match failure {
        // No such database, column or table, or one that is younger than the snapshot.
        Failure::Server(error) if [1049, 1054, 1146, 1412].contains(&error.code) => {
            Error::Changed(format!("{} was altered as its load began: {}", table.full_name(), error.message))
        }
        other => server.address.explain(other),
    }
}

impl Ranges {
    /// The rows will come in parts of about `bytes`.
    pub fn new(server: &MysqlServer, entry: &CatalogEntry, bytes: usize) -> Result<Self> {
        let shape = &entry.shape;
        let planned = entry.captured(server);
        let places: Vec<_> = (0..shape.columns.len()).map(Some).collect();
        let decoded = DecodedColumns { server, planned: &planned, columns: &planned.table.columns };
        let decoder = decoded.decoder(&shape.columns, &places, &BTreeMap::new())?;
        let table = quoted_table(&entry.name.0, &entry.name.1);
        let columns: Vec<_> =
            shape.columns.iter().map(|MysqlColumn(name, kind, _)| kind.selection(&quoted(name))).collect();
        let first = shape.key.first().filter(|_| entry.is_ordered).and_then(|name| shape.place_of(name));
        Ok(Self {
            select: format!("SELECT {} FROM {table}", columns.join(", ")),
            table,
            column: first.map(|place| shape.columns[place].clone()).filter(|column| bound(&column.1, b"").is_some()),
            rest: Mutex::new(Some("TRUE".to_owned())),
            decoder: Arc::new(decoder),
            described: planned.table,
            bytes,
        })
    }

    /// Whether more than one connection can read.
    pub fn is_divided(&self) -> bool {
        self.column.is_some()
    }

    /// Each view closes once no range is left for it, and all do when the scan fails or its receiver is dropped.
    pub fn start(
        self,
        runtime: &Handle,
        server: Arc<MysqlServer>,
        views: Vec<MysqlConnection>,
        mut watcher: LockWatcher,
    ) -> Receiver<Part> {
        let (sender, receiver) = mpsc::channel(1);
        let ranges = Arc::new(self);
        let mut readers = JoinSet::new();
        for view in views {
            readers.spawn_on(ranges.clone().read(view, sender.clone()), runtime);
        }
        runtime.spawn(async move {
            let mut last_parts = Vec::new();
            let error = loop {
                tokio::select! {
                    biased;
                    () = sender.closed() => return,
                    error = watcher.interruption() => break Some(error),
                    reader = readers.join_next() => match reader {
                        Some(Ok(Ok(part))) => last_parts.push(part),
                        Some(Ok(Err(failure))) => break Some(explain(&server, &ranges.described, failure)),
                        Some(Err(panic)) => break Some(Error::internal(panic)),
                        None => break None,
                    },
                }
            };
            if let Some(error) = error {
                drop((readers, watcher));
                let _ = sender.send(Err(error)).await;
                return;
            }
            watcher.finish();
            for part in last_parts.into_iter().filter(|part| part.records() > 0) {
                let _ = sender.send(Ok(Box::new(part))).await;
            }
        });
        receiver
    }

    /// Sends the full parts and returns the last, so that the view closes without waiting for that to be taken.
    async fn read(self: Arc<Self>, mut view: MysqlConnection, parts: Sender<Part>) -> Result<SelectedRows, Failure> {
        let fresh = || SelectedRows::new(self.decoder.clone());
        let mut part = fresh();
        while let Some(range) = self.take(&mut view).await? {
            let mut rows = view.exec_iter(format!("{} WHERE {range}", self.select), ()).await?;
            while let Some(row) = rows.next().await? {
                part.push(row.unwrap());
                if part.bytes() >= self.bytes && parts.send(Ok(Box::new(replace(&mut part, fresh())))).await.is_err() {
                    return Ok(part);
                }
            }
        }
        Ok(part)
    }

    /// The condition for the next range.
    async fn take(&self, view: &mut Conn) -> Result<Option<String>, Failure> {
        let mut rest = self.rest.lock().await;
        let (Some(MysqlColumn(name, kind, _)), Some(start)) = (&self.column, rest.clone()) else {
            return Ok(rest.take());
        };
        let (name, table) = (quoted(name), &self.table);
        let sql = format!("SELECT {name} FROM {table} WHERE {start} ORDER BY {name} LIMIT 1 OFFSET {RANGE_ROWS}");
        let end = query::<Vec<u8>>(view, &sql).await?.pop().and_then(|value| bound(kind, &value));
        *rest = end.as_ref().map(|end| format!("{name} > {end}"));
        Ok(Some(end.map(|end| format!("{start} AND {name} <= {end}")).unwrap_or(start)))
    }
}

/// A value that the server sent as text, as SQL. `None` for a type that is not divided.
fn bound(kind: &MysqlType, value: &[u8]) -> Option<String> {
    let is_numeric = value.iter().all(|byte| byte.is_ascii_digit() || b"-.".contains(byte));
    match kind {
        MysqlType::Signed(_) | MysqlType::Unsigned(_) | MysqlType::Decimal(..) if is_numeric => {
            Some(value.escape_ascii().to_string())
        }
        MysqlType::Text(_, charset) => Some(literal(charset, value)),
        MysqlType::Binary(_) => Some(literal("binary", value)),
        MysqlType::Uuid => Some(literal("ascii", value)),
        _ => None,
    }
}

//! What was once chosen for a table where the catalog leaves a choice, and must stay so: its key, and the types of
//! its `numeric` and `char(n)` columns. It is kept in the source's metadata.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio_postgres::SimpleQueryMessage;

use super::catalog::own_rows;
use super::connection::{Session, quoted};
use super::defaults::missing_values;
use super::shape::{PostgresColumn, PostgresShape, column_id};
use crate::base::error::{Error, Result};
use crate::format::postgres::{Digits, PostgresType};
use crate::source::database::server::Captured;
use crate::source::{Selection, SourceMetadata, SourceTable};

const NOTE: &str = "postgres.json";
/// Every source that has committed has this note, also one of the first release.
const RECORD: &str = "record.json";
const SAMPLE_ROWS: usize = 1000;

/// By the full names of tables, and the database's names of columns.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Note {
    /// The tables that the first release loaded. They keep its types: text for `numeric`, and `char(n)` with padding.
    first_release: BTreeSet<String>,
    keys: BTreeMap<String, Vec<String>>,
    /// The digits that the values of each `numeric` without a precision are known to need.
    numerics: BTreeMap<String, BTreeMap<String, Digits>>,
    /// By its id, the name under which each column is noted here.
    #[serde(default)]
    columns: BTreeMap<String, BTreeMap<String, String>>,
}

/// The old and the new name of each column of one table that was renamed since the table was last fed.
pub struct Renames(pub Vec<(String, String)>);

impl Renames {
    /// The name under which a column is noted.
    pub fn former<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.iter().find(|(_, new)| new == name).map_or(name, |(old, _)| old)
    }

    fn present(&self, name: &String) -> String {
        self.0.iter().find(|(old, _)| old == name).map_or(name, |(_, new)| new).clone()
    }
}

#[derive(Default)]
struct State {
    is_loaded: bool,
    /// The first release has fed the source, and which tables is yet to be noted.
    is_upgrade: bool,
    /// Only a job that feeds tables may write the note.
    is_feeding: bool,
    note: Note,
    stored: Option<Note>,
}

/// The choices for one source's tables.
pub struct Choices {
    metadata: SourceMetadata,
    /// Patterns of `table.column`.
    numeric_as_text: Selection,
    state: Mutex<State>,
}

impl Choices {
    /// Reads nothing yet.
    pub fn new(metadata: SourceMetadata, numeric_as_text: Selection) -> Self {
        Self { metadata, numeric_as_text, state: Mutex::default() }
    }

    /// Reads the note, the first time.
    pub fn load(&self) -> Result<()> {
        let mut state = self.state.lock();
        if !state.is_loaded {
            state.stored = self.metadata.load(NOTE)?;
            state.is_upgrade = state.stored.is_none() && self.metadata.load::<IgnoredAny>(RECORD)?.is_some();
            state.note = state.stored.clone().unwrap_or_default();
            state.is_loaded = true;
        }
        Ok(())
    }

    /// The key that a table has been fed with, which may be none.
    pub fn key(&self, table: &SourceTable, renames: &Renames) -> Option<Vec<String>> {
        Some(self.state.lock().note.keys.get(&table.full_name())?.iter().map(|name| renames.present(name)).collect())
    }

    /// For a table whose columns now have these numbers and names.
    pub fn renames<'a>(&self, table: &SourceTable, oid: u32, columns: impl Iterator<Item = (i16, &'a str)>) -> Renames {
        self.state.lock().note.renames(&table.full_name(), oid, columns)
    }

    /// How a column is read whose type alone gives `kind`.
    pub fn kind(&self, table: &SourceTable, column: &str, kind: PostgresType) -> PostgresType {
        let name = table.full_name();
        let note = &self.state.lock().note;
        match kind {
            _ if note.first_release.contains(&name) => kind.as_first_released(),
            PostgresType::Numeric(_) if self.numeric_as_text.includes(&table.name, column) => PostgresType::Digits,
            PostgresType::Numeric(_) => PostgresType::Numeric(note.digits(&name, column).unwrap_or_default().scale),
            kind => kind,
        }
    }

    /// Makes the choices that are open for these tables. Says whether there were any, so that they must be read again.
    pub async fn complete(&self, session: &Session, tables: &[Captured<PostgresShape>]) -> bool {
        let mut has_chosen = self.note_upgrade(tables);
        for captured in tables {
            let name = captured.table.full_name();
            let open = self.unsampled(&name, &captured.shape);
            if open.is_empty() {
                continue;
            }
            let (noted_as, columns): (Vec<_>, Vec<_>) = open.into_iter().unzip();
            let needed = match self.are_added(&name, &captured.shape, &columns) {
                true => digits_of_defaults(session, &captured.shape, &columns).await,
                false => sample(session, captured, &columns).await,
            };
            self.state.lock().note.numerics.entry(name).or_default().extend(noted_as.into_iter().zip(needed));
            has_chosen = true;
        }
        has_chosen
    }

    fn note_upgrade(&self, tables: &[Captured<PostgresShape>]) -> bool {
        let mut state = self.state.lock();
        let is_upgrade = std::mem::take(&mut state.is_upgrade);
        if is_upgrade {
            let published = tables.iter().filter(|captured| captured.shape.membership.is_some());
            state.note.first_release = published.map(|captured| captured.table.full_name()).collect();
        }
        is_upgrade
    }

    /// Each with the name under which it is noted.
    fn unsampled<'a>(&self, table: &str, shape: &'a PostgresShape) -> Vec<(String, &'a PostgresColumn)> {
        let note = &self.state.lock().note;
        if note.first_release.contains(table) {
            return Vec::new();
        }
        let renames = note.renames(table, shape.oid, numbered(shape));
        let numerics = shape.columns.iter().filter(|column| matches!(column.kind, PostgresType::Numeric(_)));
        let noted = numerics.map(|column| (renames.former(&column.name).to_owned(), column));
        noted.filter(|(name, _)| note.digits(table, name).is_none()).collect()
    }

    /// Whether the table was fed before it got these columns, so that the log will bring their values.
    fn are_added(&self, table: &str, shape: &PostgresShape, columns: &[&PostgresColumn]) -> bool {
        let note = &self.state.lock().note;
        let is_noted = |column: &PostgresColumn| {
            note.columns.get(table).is_some_and(|names| names.contains_key(&column_id(shape.oid, column.number)))
        };
        shape.columns.iter().any(is_noted) && !columns.iter().copied().any(is_noted)
    }

    /// These tables are about to get rows, so what was chosen for them must last.
    pub fn keep<'a>(&self, tables: impl Iterator<Item = &'a Captured<PostgresShape>>) -> Result<()> {
        let mut state = self.state.lock();
        state.is_feeding = true;
        for Captured { table, shape } in tables {
            let place = |name: &String| table.columns.iter().position(|(own, _)| own == name);
            let key = table.key.iter().filter_map(place).map(|at| shape.columns[at].name.clone()).collect();
            state.note.keys.insert(table.full_name(), key);
            state.note.follow_renames(table.full_name(), shape);
        }
        self.save(&mut state)
    }

    /// Makes room for a value of a column that is read with this `scale`, and returns the digits that there is room
    /// for. Fails with [`Error::Changed`] if the scale has grown. A value for which a decimal has no room beside the
    /// column's other values changes nothing, and will be a bad record.
    pub fn widen(&self, table: &str, column: &str, scale: u8, value: Digits) -> Result<Digits> {
        let mut state = self.state.lock();
        let known = state.note.digits(table, column).unwrap_or_default();
        let Some(wider) = known.with(value).filter(|_| state.is_feeding) else { return Ok(known) };
        state.note.numerics.entry(table.to_owned()).or_default().insert(column.to_owned(), wider);
        if wider.scale <= scale {
            return Ok(wider);
        }
        self.save(&mut state)?;
        Err(Error::Changed(format!("{table}.{column} has a value with {} digits after the point", wider.scale)))
    }

    fn save(&self, state: &mut State) -> Result<()> {
        if state.stored.as_ref() != Some(&state.note) {
            self.metadata.save(NOTE, &state.note)?;
            state.stored = Some(state.note.clone());
        }
        Ok(())
    }
}

/// The number and the name of each column.
pub fn numbered(shape: &PostgresShape) -> impl Iterator<Item = (i16, &str)> {
    shape.columns.iter().map(|column| (column.number, &*column.name))
}

impl Note {
    fn renames<'a>(&self, table: &str, oid: u32, columns: impl Iterator<Item = (i16, &'a str)>) -> Renames {
        let rename = |(number, name): (i16, &str)| {
            let noted = self.columns.get(table)?.get(&column_id(oid, number))?;
            (noted != name).then(|| (noted.clone(), name.to_owned()))
        };
        Renames(columns.filter_map(rename).collect())
    }

    fn follow_renames(&mut self, table: String, shape: &PostgresShape) {
        let Renames(renames) = self.renames(&table, shape.oid, numbered(shape));
        let moved: Vec<_> =
            renames.into_iter().filter_map(|(old, new)| Some((new, self.digits(&table, &old)?))).collect();
        if let Some(numerics) = self.numerics.get_mut(&table) {
            numerics.extend(moved);
        }
        let names = numbered(shape).map(|(number, name)| (column_id(shape.oid, number), name.to_owned()));
        self.columns.insert(table, names.collect());
    }

    fn digits(&self, table: &str, column: &str) -> Option<Digits> {
        self.numerics.get(table)?.get(column).copied()
    }
}

/// The digits of what the rows that were there got in each column when it was added.
async fn digits_of_defaults(session: &Session, shape: &PostgresShape, columns: &[&PostgresColumn]) -> Vec<Digits> {
    let values = missing_values(session, shape).await.unwrap_or_default();
    let digits = |column: &&PostgresColumn| Digits::default().with(Digits::of(values.get(&column.name)?.as_bytes()));
    columns.iter().map(|column| digits(column).unwrap_or_default()).collect()
}

/// The digits that each column needs in a table's first rows. This only spares a load that would find them out, so
/// a table that is locked, slow or forbidden counts as empty.
async fn sample(session: &Session, captured: &Captured<PostgresShape>, columns: &[&PostgresColumn]) -> Vec<Digits> {
    let list = columns.iter().map(|column| quoted(&column.name)).collect::<Vec<_>>().join(", ");
    let table = own_rows(captured);
    let query = format!("SET LOCAL statement_timeout = '500ms'; SELECT {list} FROM {table} LIMIT {SAMPLE_ROWS}");
    let mut needed = vec![Digits::default(); columns.len()];
    for message in session.simple_query(&query).await.unwrap_or_default() {
        let SimpleQueryMessage::Row(row) = message else { continue };
        for (at, digits) in needed.iter_mut().enumerate() {
            let text = row.try_get(at).ok().flatten().unwrap_or_default();
            *digits = digits.with(Digits::of(text.as_bytes())).unwrap_or(*digits);
        }
    }
    needed
}

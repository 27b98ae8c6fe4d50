//! DDL in a change log.
//!
//! A source's tables only ever gain columns, so that its messages can be read from any position. What DDL has taken
//! away is kept by each table of the lake, in its position. A table commits a statement with the rows before it, and
//! its stored rows follow that statement when it is next opened.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::mysql::ColumnClause;
use super::to_position;
use crate::base::error::Result;
use crate::format::FoundTable;
use crate::format::mysql::MysqlType;
use crate::format::types::{MAX_COLUMNS, Type, lake_names};
use crate::hudi::position::Position;

/// By name, the columns that DDL has taken away, each with the name that it was given instead, if any.
pub type GoneColumns = BTreeMap<String, Option<String>>;

/// What one statement does to the columns of a table, by their names in the lake.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnDdl {
    /// The new names by the old ones.
    pub renamed: BTreeMap<String, String>,
    pub dropped: BTreeSet<String>,
    /// Each with the constant that the rows get which are there, or else null.
    pub added: BTreeMap<String, Option<String>>,
}

/// The DDL that a chunk ends with.
pub struct TableDdl {
    pub source_table: usize,
    pub columns: ColumnDdl,
    /// The messages after it cannot be read by the plan.
    pub outdates_plan: bool,
}

/// The DDL that a table of the lake has passed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PassedDdl {
    pub gone: GoneColumns,
    /// The statement that the stored rows have yet to follow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due: Option<ColumnDdl>,
}

/// The position of a table that has passed any.
#[derive(Serialize, Deserialize)]
struct PositionWithDdl {
    messages: Position,
    ddl: PassedDdl,
}

/// The statement that has taken a column from a table.
pub fn statement_of(table: &str, column: &str, new_name: Option<&str>) -> String {
    match new_name {
        Some(new_name) => format!("ALTER TABLE {table} RENAME COLUMN {column} TO {new_name}"),
        None => format!("ALTER TABLE {table} DROP COLUMN {column}"),
    }
}

impl PassedDdl {
    /// Takes a table's position apart into that of its source's reader, and its DDL.
    pub fn split(position: Option<Position>) -> (Option<Position>, Self) {
        match position.as_ref().map(Position::parse) {
            Some(Ok(PositionWithDdl { messages, ddl })) => (Some(messages), ddl),
            _ => (position, Self::default()),
        }
    }

    /// The position of a table whose source's reader is at `messages`.
    pub fn at(&self, messages: &Position) -> Result<Position> {
        if *self == Self::default() {
            return Ok(messages.clone());
        }
        to_position(&PositionWithDdl { messages: messages.clone(), ddl: self.clone() })
    }

    /// Makes a statement due, unless the table can go on as it is.
    pub fn pass(&mut self, TableDdl { columns, outdates_plan, .. }: &TableDdl) {
        let mut gone = self.gone.clone();
        let mut columns = columns.clone();
        // A producer may send a statement twice.
        columns.renamed.retain(|old, _| !self.gone.contains_key(old));
        gone.extend(columns.dropped.iter().map(|name| (name.clone(), None)));
        gone.extend(columns.renamed.iter().map(|(old, new)| (old.clone(), Some(new.clone()))));
        for name in columns.added.keys().chain(columns.renamed.values()) {
            gone.remove(name);
        }
        let has_default = columns.added.values().any(Option::is_some);
        let takes_values = !columns.renamed.is_empty() || !columns.dropped.is_empty();
        if *outdates_plan || has_default || takes_values || gone != self.gone {
            *self = Self { gone, due: Some(columns) };
        }
    }
}

/// Takes a statement's clauses into what is known of a table.
pub struct Altering<'a> {
    pub table: &'a mut FoundTable,
    /// As [`crate::format::DdlMessage::has_types`].
    pub has_types: bool,
    /// The columns by which the pipeline places the table's rows, beside its own key.
    pub layout: Vec<String>,
}

impl Altering<'_> {
    /// A column that no message has had yet has no values in the lake, and is left out.
    pub fn apply(mut self, clauses: Vec<ColumnClause>) -> ColumnDdl {
        let mut ddl = ColumnDdl::default();
        for clause in clauses {
            match clause {
                ColumnClause::Add { name, kind, old_rows } => ddl.added.extend(self.add(&name, kind, old_rows)),
                ColumnClause::Change { old, new, kind } => ddl.renamed.extend(self.change(&old, &new, kind)),
                ColumnClause::Drop(name) => ddl.dropped.extend(self.table.place_of(&name).map(|at| self.lake_name(at))),
            }
        }
        ddl
    }

    fn lake_name(&self, place: usize) -> String {
        lake_names(self.table.columns.iter().map(|(name, _)| name.as_str())).swap_remove(place)
    }

    fn places_rows(&self, place: usize) -> bool {
        self.table.key.contains(&self.table.columns[place].0) || self.layout.contains(&self.lake_name(place))
    }

    /// The type that messages give a column. Without a schema, that is certain only for some.
    fn type_in_messages(&self, kind: &MysqlType) -> Option<Type> {
        match kind {
            MysqlType::Text(..) | MysqlType::Enum(_) => Some(Type::String),
            MysqlType::Signed(_) | MysqlType::Unsigned(..=4) if !self.has_types => Some(Type::Bigint),
            MysqlType::Decimal(39.., _) | MysqlType::Geometry | MysqlType::Vector => None,
            kind => self.has_types.then(|| kind.lake_type()),
        }
    }

    /// The place of a column that has, or now gets, this type. `None` if the table has no room for it.
    fn column(&mut self, name: &str, ty: Type) -> Option<usize> {
        let Some(place) = self.table.place_of(name) else {
            let place = self.table.columns.len();
            return (place < MAX_COLUMNS).then(|| self.table.columns.push((name.to_owned(), ty))).map(|()| place);
        };
        let places_rows = self.places_rows(place);
        let (name, known) = &mut self.table.columns[place];
        if ty == Type::String && can_become_text(known) && !places_rows {
            *known = ty;
            self.table.converted.insert(name.clone());
        }
        Some(place)
    }

    fn add(
        &mut self,
        name: &str,
        kind: Option<MysqlType>,
        old_rows: Option<Option<String>>,
    ) -> Option<(String, Option<String>)> {
        let ty = kind.and_then(|kind| self.type_in_messages(&kind));
        let constant = old_rows.clone().flatten().filter(|_| ty.is_some());
        if old_rows != Some(None) && constant.is_none() {
            let table = self.table.full_name();
            log::warn!("{table}: its messages do not tell what its rows have got in `{name}`, so they have null there");
        }
        let place = match ty {
            Some(ty) if constant.is_some() || self.table.place_of(name).is_some() => self.column(name, ty),
            _ => self.table.place_of(name),
        };
        Some((self.lake_name(place?), constant))
    }

    /// Returns the names of a column that is renamed in the lake too.
    fn change(&mut self, old: &str, new: &str, kind: Option<MysqlType>) -> Option<(String, String)> {
        let from = self.table.place_of(old)?;
        let (written, mut ty) = self.table.columns[from].clone();
        if self.places_rows(from) && self.table.place_of(new).is_none() {
            self.table.aliases.insert(new.to_owned(), written);
            return None;
        }
        // Without a schema, a number may stand for a date.
        if matches!(kind, Some(MysqlType::Text(..))) && can_become_text(&ty) && self.has_types {
            ty = Type::String;
        }
        let to = self.column(new, ty).filter(|to| *to != from)?;
        let new = self.table.columns[to].0.clone();
        self.table.renames.note_rename(&written, &new);
        for names in [&mut self.table.blobs, &mut self.table.numeric_texts] {
            if names.contains(&written) {
                names.insert(new.clone());
            }
        }
        Some((self.lake_name(from), self.lake_name(to)))
    }
}

/// Whether MySQL and the lake spell the values of this type alike.
pub fn can_become_text(ty: &Type) -> bool {
    matches!(ty, Type::Int | Type::Bigint | Type::Decimal { .. } | Type::Date)
}

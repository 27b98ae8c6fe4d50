//! Which changes to other tables reach a table through its foreign keys.
//!
//! InnoDB carries out a cascade below the binary log, which so has only the change that set it off.

use std::collections::{BTreeMap, BTreeSet};

use mysql_async::{Conn, Error as Failure};
use serde::{Deserialize, Serialize};

use super::connection::{is_denied, is_missing, query, quoted_table};
use super::event::RowsEvent;
use super::grants::user;
use super::shape::same_name;
use super::statement::Name;
use super::tokens::{MysqlDialect, Token, Tokens, tokenize};
use crate::format::mysql::{Packing, RowsEventKind};

/// The changes to a parent, or to a parent's parent, that may change a table's rows. It is stored in the lake.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cascade {
    pub parent: Name,
    pub on_delete: bool,
    /// The places of the parent's columns whose updates cascade.
    pub on_update: BTreeSet<usize>,
}

impl Cascade {
    /// Whether these rows of the parent may set it off. `map` is their table map.
    pub fn follows(&self, event: &RowsEvent, map: &[u8]) -> bool {
        match (event.action, &event.rows) {
            (RowsEventKind::Insert, _) => false,
            (RowsEventKind::Delete, _) => self.on_delete,
            (RowsEventKind::Update, _) if self.on_update.is_empty() => false,
            (RowsEventKind::Update, Ok(rows)) => Packing::updates_any(map, rows, &self.on_update).unwrap_or(true),
            (RowsEventKind::Update, Err(_)) => true,
        }
    }

    /// Whether it may be out of date after these clauses of an `ALTER TABLE` of the parent.
    pub fn is_outdated_by(&self, clauses: Tokens) -> bool {
        let drops_column = |clause: Tokens| {
            clause.starts_with("DROP") && !clause.starts_with("DROP INDEX|DROP KEY|DROP CHECK|DROP PARTITION")
        };
        let moves_columns = clauses.contains("FIRST|AFTER") || clauses.list().any(drops_column);
        let renames_table = |clause: Tokens| {
            clause.starts_with("RENAME") && !clause.starts_with("RENAME INDEX|RENAME KEY|RENAME COLUMN")
        };
        adds_cascade(clauses) || clauses.list().any(renames_table) || (moves_columns && !self.on_update.is_empty())
    }
}

/// Whether the clauses of an `ALTER TABLE` add a foreign key that changes rows.
pub fn adds_cascade(clauses: Tokens) -> bool {
    clauses.contains("DELETE CASCADE|UPDATE CASCADE|DELETE SET NULL|UPDATE SET NULL")
}

/// A table as `SHOW CREATE TABLE` has it. `information_schema` hides a foreign key's rules from a user who may only
/// read.
#[derive(Clone, Default)]
struct Definition {
    columns: Vec<String>,
    foreign_keys: Vec<ForeignKey>,
    /// Why its changes cannot be told from the log.
    problem: Option<String>,
}

#[derive(Clone)]
struct ForeignKey {
    columns: Vec<String>,
    parent: Name,
    parent_columns: Vec<String>,
    /// A delete of the parent deletes the row.
    deletes: bool,
    /// A delete of the parent sets the columns to null.
    clears: bool,
    /// An update of the parent's columns changes the columns.
    updates: bool,
}

impl Definition {
    fn parse(sql: &str, schema: &str) -> Option<Self> {
        let all = tokenize(sql, MysqlDialect::default());
        let mut tokens = Tokens(&all);
        tokens.eat("CREATE TABLE");
        tokens.name()?;
        let mut definition = Self::default();
        for mut clause in tokens.brackets()?.list() {
            if let Some(Token::Name(column)) = clause.0.first() {
                definition.columns.push(column.clone());
            } else if clause.seek("FOREIGN KEY") {
                definition.foreign_keys.push(ForeignKey::parse(clause, schema)?);
            }
        }
        if tokens.contains("WITH SYSTEM VERSIONING") {
            definition.problem = Some("whose deletes are logged as updates; drop its system versioning".into());
        }
        Some(definition)
    }

    fn places<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = usize> + 'a {
        names.iter().filter_map(|name| self.columns.iter().position(|column| same_name(column, name)))
    }
}

impl ForeignKey {
    /// From after `FOREIGN KEY`.
    fn parse(mut tokens: Tokens, schema: &str) -> Option<Self> {
        let names = |list: Tokens| list.list().map(|mut name| name.name().map(str::to_owned)).collect::<Option<_>>();
        let columns = names(tokens.brackets()?)?;
        tokens.eat("REFERENCES");
        let first = tokens.name()?.to_owned();
        let parent = if tokens.eat(".") { (first, tokens.name()?.to_owned()) } else { (schema.to_owned(), first) };
        Some(Self {
            columns,
            parent,
            parent_columns: names(tokens.brackets()?)?,
            deletes: tokens.contains("DELETE CASCADE"),
            clears: tokens.contains("DELETE SET NULL"),
            updates: tokens.contains("UPDATE CASCADE|UPDATE SET NULL"),
        })
    }
}

/// The tables that one reading of the catalog has looked at.
#[derive(Default)]
pub struct Definitions(BTreeMap<Name, Definition>);

impl Definitions {
    /// What may cascade to a table, in name order, and each reason why that cannot be known.
    pub async fn cascades(
        &mut self,
        connection: &mut Conn,
        table: &Name,
    ) -> Result<(Vec<Cascade>, Vec<String>), Failure> {
        let columns = self.get(connection, table).await?.columns.len();
        let mut pending = vec![Cascade { parent: table.clone(), on_delete: true, on_update: (0..columns).collect() }];
        let mut found = BTreeMap::<Name, Cascade>::new();
        let mut problems = BTreeSet::new();
        while let Some(changes) = pending.pop() {
            let child = self.get(connection, &changes.parent).await?.clone();
            for key in &child.foreign_keys {
                let columns_matter = child.places(&key.columns).any(|place| changes.on_update.contains(&place));
                let on_delete = (key.deletes && changes.on_delete) || (key.clears && columns_matter);
                let on_update = key.updates && columns_matter;
                if !on_delete && !on_update {
                    continue;
                }
                let parent = self.get(connection, &key.parent).await?;
                if let Some(problem) = &parent.problem {
                    problems
                        .insert(format!("a foreign key cascades from {}.{}, {problem}", key.parent.0, key.parent.1));
                }
                let cascade = found.entry(key.parent.clone()).or_default();
                let known = cascade.clone();
                cascade.parent.clone_from(&key.parent);
                cascade.on_delete |= on_delete;
                if on_update {
                    cascade.on_update.extend(parent.places(&key.parent_columns));
                }
                if *cascade != known {
                    pending.push(cascade.clone());
                }
            }
        }
        Ok((found.into_values().collect(), problems.into_iter().collect()))
    }

    async fn get(&mut self, connection: &mut Conn, table: &Name) -> Result<&Definition, Failure> {
        if !self.0.contains_key(table) {
            self.0.insert(table.clone(), read(connection, table).await?);
        }
        Ok(&self.0[table])
    }
}

async fn read(connection: &mut Conn, (schema, table): &Name) -> Result<Definition, Failure> {
    let target = quoted_table(schema, table);
    match query::<(String, Vec<u8>)>(connection, &format!("SHOW CREATE TABLE {target}")).await {
        Ok(rows) => {
            let definition = rows.first().and_then(|(_, sql)| Definition::parse(&String::from_utf8_lossy(sql), schema));
            definition.ok_or_else(|| Failure::Other(format!("the definition of {target} cannot be read").into()))
        }
        Err(failure) if is_missing(&failure) => Ok(Definition::default()),
        Err(failure) if is_denied(&failure) => {
            let user = user(connection).await?;
            let problem = format!("which the user may not see; GRANT REFERENCES ON {target} TO {user};");
            Ok(Definition { problem: Some(problem), ..Definition::default() })
        }
        Err(failure) => Err(failure),
    }
}

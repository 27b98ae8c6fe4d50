//! What ALTER TABLE does to columns, for a table of which only a change log's messages are known.

use super::definition::Definition;
use super::statement::{Name, Statement};
use super::tokens::{MysqlDialect, Tokens, tokenize};
use crate::format::mysql::MysqlType;

/// What ADD and DROP can name beside a column. All of these are reserved words, or begin with one.
const NO_COLUMN: &str = "INDEX|KEY|UNIQUE|FULLTEXT|SPATIAL|VECTOR INDEX|FOREIGN|CHECK|CONSTRAINT|PRIMARY|PARTITION|\
    PERIOD FOR|SYSTEM VERSIONING";

/// One clause. A type is `None` if it is not given, or not understood.
#[derive(Debug, PartialEq)]
pub enum ColumnClause {
    /// `old_rows` get null or a constant. It is `None` if that is not certain.
    Add {
        name: String,
        kind: Option<MysqlType>,
        old_rows: Option<Option<String>>,
    },
    /// Also a rename, and MODIFY, which keeps the name.
    Change {
        old: String,
        new: String,
        kind: Option<MysqlType>,
    },
    Drop(String),
}

/// The table that a statement alters, and those of its clauses that concern columns. `database` is the session's.
pub fn column_clauses(sql: &str, database: &str) -> Option<(Name, Vec<ColumnClause>)> {
    let tokens = tokenize(sql, MysqlDialect::default());
    let Statement::Alter { table, clauses, .. } = Statement::parse(Tokens(&tokens), database) else { return None };
    Some((table, clauses.list().filter_map(parse).flatten().collect()))
}

fn parse(mut clause: Tokens) -> Option<Vec<ColumnClause>> {
    if clause.eat("ADD") {
        if clause.starts_with(NO_COLUMN) {
            return None;
        }
        clause.eat("COLUMN");
        clause.eat("IF NOT EXISTS");
        return clause.brackets().unwrap_or(clause).list().map(added).collect();
    }
    if clause.eat("DROP") {
        if clause.starts_with(NO_COLUMN) {
            return None;
        }
        clause.eat("COLUMN");
        clause.eat("IF EXISTS");
        return Some(vec![ColumnClause::Drop(clause.name()?.to_owned())]);
    }
    let (is_rename, keeps_name) = (clause.starts_with("RENAME"), clause.starts_with("MODIFY"));
    if !clause.eat("RENAME COLUMN|CHANGE COLUMN|CHANGE|MODIFY COLUMN|MODIFY") {
        return None;
    }
    clause.eat("IF EXISTS");
    let old = if keeps_name { clause.clone().name() } else { clause.name() }?.to_owned();
    if is_rename {
        clause.eat("TO");
    }
    let kind = define(clause).map(|definition| definition.column.1);
    Some(vec![ColumnClause::Change { old, new: clause.name()?.to_owned(), kind }])
}

fn define(definition: Tokens) -> Option<Definition> {
    Definition::parse(definition, "utf8mb4", MysqlDialect::default())
}

fn added(mut tokens: Tokens) -> Option<ColumnClause> {
    let definition = define(tokens);
    let old_rows = definition.as_ref().and_then(|definition| definition.value_of_old_rows(MysqlDialect::default()));
    let kind = definition.map(|definition| definition.column.1);
    Some(ColumnClause::Add { name: tokens.name()?.to_owned(), kind, old_rows })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clauses_of_columns_count() {
        let sql = "/* app */ ALTER TABLE `t` ADD INDEX (a), DROP KEY k, DROP PRIMARY KEY, ADD (`key` int NOT NULL, u \
                   datetime DEFAULT NOW()), DROP `index`, RENAME COLUMN a TO b, RENAME INDEX i TO j, MODIFY c date, \
                   CHANGE d e what, ALGORITHM = COPY";
        let change = |old: &str, new: &str, kind| ColumnClause::Change { old: old.into(), new: new.into(), kind };
        let clauses = vec![
            ColumnClause::Add {
                name: "key".into(),
                kind: Some(MysqlType::Signed(4)),
                old_rows: Some(Some("0".into())),
            },
            ColumnClause::Add { name: "u".into(), kind: Some(MysqlType::Datetime(0)), old_rows: None },
            ColumnClause::Drop("index".into()),
            change("a", "b", None),
            change("c", "c", Some(MysqlType::Date)),
            change("d", "e", None),
        ];
        assert_eq!(column_clauses(sql, "shop"), Some((("shop".into(), "t".into()), clauses)));
        assert_eq!(column_clauses("CREATE TABLE t (a int)", "shop"), None);
    }
}

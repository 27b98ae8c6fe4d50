//! The columns that a script declares for a table, as expressions over those of its source.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::Insert;
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::pipeline::flink::ddl::{ColumnKind, FlinkTable};
use crate::pipeline::flink::query::{mentions, name_of};
use crate::pipeline::flink::sources::{FlinkSource, metadata_expression};
use crate::sql::tokens::{Tokens, begin_with, fill};

/// Fails if the query names a column of the table that is `PROCTIME()`.
pub fn refuse_processing_time(insert: &Insert, table: &FlinkTable, query: &[TokenWithSpan]) -> Result<()> {
    let mut columns = table.columns.iter().filter(|column| matches!(column.kind, ColumnKind::ProcessingTime));
    match columns.find(|column| mentions(query, &column.name)) {
        None => Ok(()),
        Some(column) => Err(insert.at.mistake(format!(
            "the query uses `{}`, which is processing time, and a table must depend on its input alone; use a column of \
             event time, or in place of a lookup join an ordinary one",
            column.name
        ))),
    }
}

/// An expression over a table's physical columns alone, and without the table's `alias` before them.
pub fn expanded(table: &FlinkTable, alias: Option<&str>, mut tokens: &[TokenWithSpan]) -> Result<Tokens> {
    let mut result = Tokens::new();
    while let [token, rest @ ..] = tokens {
        tokens = rest;
        let is_field = result.last().is_some_and(|before| before.token == Token::Period);
        let column =
            name_of(token).filter(|_| !is_field && !begin_with(rest, &["("])).and_then(|name| table.column(name));
        match column.map(|column| (column, &column.kind)) {
            None if !is_field && alias.is_some() && name_of(token) == alias && begin_with(rest, &["."]) => {
                tokens = &rest[1..]
            }
            Some((_, ColumnKind::Computed(expression))) => {
                // As in Flink, it names no other computed column.
                let mut plain = table.clone();
                plain.columns.retain(|column| !matches!(column.kind, ColumnKind::Computed(_)));
                result.extend(fill("($own)", &[("own", &expanded(&plain, None, expression)?)])?);
            }
            Some((column, _)) if let Some(expression) = metadata_expression(column)? => {
                result.extend(fill(&expression, &[])?)
            }
            _ => result.push(token.clone()),
        }
    }
    Ok(result)
}

/// Gives an entry these columns, each with its expression unless it is the source's own, and no others.
pub fn put_columns(entry: &mut YamlNode, table: &FlinkTable, source: &FlinkSource, columns: &[(&str, Option<String>)]) {
    let at = &table.at;
    for (name, expression) in columns {
        expression.iter().for_each(|expression| entry.put(&["columns", name], at.scalar(expression)));
    }
    let physical = || table.physical_columns().map(|(column, _)| column.name.as_str());
    let is_kept = |name: &&str| columns.iter().any(|(own, _)| own == name);
    if !source.has_declared_columns && physical().any(|name| is_kept(&name)) {
        return entry.put(&["select"], at.list_of(physical().filter(is_kept)));
    }
    for name in physical().filter(|name| !is_kept(name)) {
        entry.put(&["columns", name], YamlNode::at_place(String::new()));
    }
}

//! Translates `INSERT INTO`. One that only maps the rows of a source feeds its table directly, and any other is a stage.

mod columns;
mod direct;
mod stage;

use datafusion::sql::sqlparser::tokenizer::TokenWithSpan;

use super::Translation;
use super::ddl::FlinkTable;
use super::query::respell;
use super::script::{Catalog, Cursor};
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::sql::tokens::{Tokens, begin_with, split_at_commas};

/// One statement.
pub struct Insert {
    at: YamlNode,
    sink: String,
    overwrites: bool,
    /// Those of the sink that the query gives, in its order.
    columns: Vec<String>,
    /// Those that `PARTITION` gives a value.
    constants: Vec<(String, Tokens)>,
    query: Tokens,
}

impl Insert {
    /// `statement` begins after the word `INSERT`.
    pub fn parse(mut statement: Cursor, catalog: &Catalog) -> Result<Self> {
        let overwrites = statement.eat(&["OVERWRITE"]);
        if !statement.eat(&["INTO"]) && !overwrites {
            return Err(statement.expected("INTO or OVERWRITE"));
        }
        let (at, sink) = (statement.place(), statement.table_name()?);
        let table = catalog.table(&sink).ok_or_else(|| at.mistake(format!("no table {sink} has been created")))?;
        let mut constants = Vec::new();
        if statement.eat(&["PARTITION"]) {
            for part in split_at_commas(statement.brackets()?) {
                let mut part = statement.over(part);
                let name = part.name()?;
                part.expect(&["="])?;
                constants.push((name, part.rest.to_vec()));
            }
        }
        let is_query = ["SELECT", "WITH", "VALUES", "("].iter().any(|word| begin_with(statement.rest, &["(", word]));
        let columns = if begin_with(statement.rest, &["("]) && !is_query {
            statement.names()?
        } else {
            let names = table.physical_columns().map(|(column, _)| column.name.clone());
            names.filter(|name| constants.iter().all(|(constant, _)| constant != name)).collect()
        };
        let is_physical = |name: &String| table.physical_columns().any(|(column, _)| column.name == *name);
        if let Some(unknown) =
            columns.iter().chain(constants.iter().map(|(name, _)| name)).find(|name| !is_physical(name))
        {
            return Err(at.mistake(format!("the table {sink} stores no column `{unknown}`")));
        }
        Ok(Self { at, sink, overwrites, columns, constants, query: statement.rest.to_vec() })
    }

    fn respell(&self, tokens: &[TokenWithSpan]) -> Result<String> {
        respell(tokens).map_err(|error| self.at.mistake(error))
    }

    /// The expression for a column of the sink, where `given` has one for each that the query gives.
    fn value_of(&self, column: &str, given: &[String]) -> Result<String> {
        if let Some((_, constant)) = self.constants.iter().find(|(name, _)| name == column) {
            return self.respell(constant);
        }
        Ok(self
            .columns
            .iter()
            .position(|name| name == column)
            .map_or_else(|| "NULL".to_owned(), |at| given[at].clone()))
    }

    fn check_count(&self, given: usize) -> Result<()> {
        let (sink, wanted) = (&self.sink, self.columns.len());
        if given == wanted {
            Ok(())
        } else {
            Err(self.at.mistake(format!("the query gives {given} columns, and {sink} takes {wanted}")))
        }
    }
}

/// All of a script's.
pub struct Inserts<'a> {
    pub catalog: &'a Catalog,
    pub inserts: &'a [Insert],
    pub translation: &'a mut Translation,
}

impl<'a> Inserts<'a> {
    /// Adds their tables and sources to the pipeline of this name.
    pub fn translate(mut self, pipeline: &str) -> Result<()> {
        for table in &self.catalog.tables {
            let own: Vec<_> = self.inserts.iter().filter(|insert| insert.sink == table.name).collect();
            let Some(first) = own.first() else { continue };
            let mut sink = self.translation.sink_of(table)?;
            if self.translation.root.get("warehouse").is_none() {
                let path = sink.entry.at(&["path"]);
                let beside = path.text().trim_end_matches('/').rsplit_once('/').map_or(".", |(parent, _)| parent);
                self.translation.root.put(&["warehouse"], path.scalar(&format!("{beside}/_{pipeline}")));
                self.translation.root.put(&["sources"], path.map_of([]));
            }
            if first.overwrites {
                (sink.operation, sink.key, sink.ordering) = ("insert_overwrite", Vec::new(), None);
            }
            let fed = if own.len() == 1 { self.fed_entry(first, table, &sink)? } else { None };
            let mut entry = fed.map_or_else(|| self.stage_entry(&own, table, &sink), Ok)?;
            if !sink.key.is_empty() {
                entry.put(&["key"], table.at.list_of(&sink.key));
            }
            sink.ordering.into_iter().for_each(|name| entry.put(&["ordering"], table.at.scalar(&name)));
            entry.merge(sink.entry);
            self.translation.root.put(&["tables", &table.name], entry);
        }
        Ok(())
    }

    fn is_sink(&self, table: &FlinkTable) -> bool {
        self.inserts.iter().any(|insert| insert.sink == table.name)
    }
}

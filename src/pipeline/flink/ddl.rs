//! Reads Flink's `CREATE TABLE`.

use std::time::Duration;

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::options::Options;
use super::script::{Catalog, Cursor};
use crate::base::error::Result;
use crate::format::types::Type;
use crate::pipeline::document::YamlNode;
use crate::sql::tokens::{Tokens, begin_with, find_outside_brackets, spell, split_at_commas};

/// A table as a script declares it.
#[derive(Clone)]
pub struct FlinkTable {
    pub name: String,
    pub at: YamlNode,
    pub columns: Vec<FlinkColumn>,
    /// Its primary key, if it has one.
    pub key: Vec<String>,
    pub partitioned_by: Vec<String>,
    /// The column, and how far the watermark is behind it.
    pub watermark: Option<(String, Duration)>,
    pub options: Options,
}

/// One of its columns.
#[derive(Clone)]
pub struct FlinkColumn {
    pub name: String,
    pub at: YamlNode,
    pub kind: ColumnKind,
}

/// Where a column's values come from.
#[derive(Clone)]
pub enum ColumnKind {
    Physical(Type),
    /// With the name that the connector knows it by.
    Metadata(Type, String),
    Computed(Tokens),
    /// `PROCTIME()`, which no table can hold.
    ProcessingTime,
}

impl FlinkTable {
    /// `statement` begins after the table's name.
    pub fn parse(name: String, at: YamlNode, mut statement: Cursor, catalog: &Catalog) -> Result<Self> {
        let mut table = Self {
            options: Options::new(format!("the table {name}"), &at),
            columns: Vec::new(),
            key: Vec::new(),
            partitioned_by: Vec::new(),
            watermark: None,
            name,
            at,
        };
        if begin_with(statement.rest, &["("]) {
            for element in elements(statement.brackets()?) {
                table.add_element(statement.over(element))?;
            }
        }
        statement.skip_comment()?;
        if statement.eat(&["PARTITIONED", "BY"]) {
            table.partitioned_by = statement.names()?;
        }
        if statement.eat(&["WITH"]) {
            for option in split_at_commas(statement.brackets()?) {
                let mut option = statement.over(option);
                let key = option.string()?.text().to_owned();
                option.expect(&["="])?;
                table.options.set(key, option.string()?);
                option.end()?;
            }
        }
        if statement.eat(&["LIKE"]) {
            table.inherit(&mut statement, catalog)?;
        }
        if begin_with(statement.rest, &["AS"]) {
            return Err(statement
                .place()
                .mistake("lakerace lacks CREATE TABLE AS; declare its columns, and INSERT INTO it"));
        }
        statement.end()?;
        let mut named =
            table.key.iter().chain(&table.partitioned_by).chain(table.watermark.iter().map(|(name, _)| name));
        match named.find(|name| table.column(name).is_none()) {
            Some(unknown) => Err(table.at.mistake(format!("the table {} has no column `{unknown}`", table.name))),
            None => Ok(table),
        }
    }

    /// The column of this name.
    pub fn column(&self, name: &str) -> Option<&FlinkColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The columns that its records have, in order.
    pub fn physical_columns(&self) -> impl Iterator<Item = (&FlinkColumn, &Type)> {
        self.columns.iter().filter_map(|column| match &column.kind {
            ColumnKind::Physical(own) => Some((column, own)),
            _ => None,
        })
    }

    /// Its `connector`.
    pub fn connector(&self) -> &str {
        self.options.peek("connector").unwrap_or_default()
    }

    fn add_element(&mut self, mut element: Cursor) -> Result<()> {
        if element.eat(&["CONSTRAINT"]) {
            element.name()?;
        }
        if element.eat(&["PRIMARY", "KEY"]) {
            self.key = element.names()?;
            element.eat(&["NOT", "ENFORCED"]);
            return element.end();
        }
        if element.eat(&["WATERMARK", "FOR"]) {
            let column = element.name()?;
            element.expect(&["AS"])?;
            self.watermark = Some((column.clone(), delay(element, &column)?));
            return Ok(());
        }
        let (at, name) = (element.place(), element.name()?);
        let comment = find_outside_brackets(element.rest, &["COMMENT"]).filter(|at| at + 2 == element.rest.len());
        element.rest = &element.rest[..comment.unwrap_or(element.rest.len())];
        let kind = if element.eat(&["AS"]) {
            let is_processing_time = begin_with(element.rest, &["PROCTIME", "("]);
            if is_processing_time { ColumnKind::ProcessingTime } else { ColumnKind::Computed(element.rest.to_vec()) }
        } else {
            let ends = ["METADATA", "PRIMARY", "CONSTRAINT"].map(|word| find_outside_brackets(element.rest, &[word]));
            let written = element.advance(ends.into_iter().flatten().min().unwrap_or(element.rest.len()));
            let own = our_type(written).map_err(|why| at.mistake(format!("the column `{name}`: {why}")))?;
            self.read_column_end(&name, own, element)?
        };
        if self.column(&name).is_some() {
            return Err(at.mistake(format!("the column `{name}` is declared twice")));
        }
        self.columns.push(FlinkColumn { name, at, kind });
        Ok(())
    }

    /// What follows a column's type.
    fn read_column_end(&mut self, name: &str, own: Type, mut element: Cursor) -> Result<ColumnKind> {
        if element.eat(&["METADATA"]) {
            let key = if element.eat(&["FROM"]) { element.string()?.text().to_owned() } else { name.to_owned() };
            element.eat(&["VIRTUAL"]);
            return element.end().map(|()| ColumnKind::Metadata(own, key));
        }
        if element.eat(&["CONSTRAINT"]) {
            element.name()?;
        }
        if element.eat(&["PRIMARY", "KEY"]) {
            self.key = vec![name.to_owned()];
            element.eat(&["NOT", "ENFORCED"]);
        }
        element.end().map(|()| ColumnKind::Physical(own))
    }

    /// Takes from the table after `LIKE` what its options do not exclude.
    fn inherit(&mut self, statement: &mut Cursor, catalog: &Catalog) -> Result<()> {
        let (at, name) = (statement.place(), statement.table_name()?);
        let like = catalog.table(&name).ok_or_else(|| at.mistake(format!("no table {name} has been created")))?;
        let choices = if begin_with(statement.rest, &["("]) { statement.brackets()? } else { &[] };
        let has = |words: &[&str]| find_outside_brackets(choices, words).is_some();
        let takes = |what| {
            has(&["INCLUDING", what])
                || has(&["OVERWRITING", what])
                || !(has(&["EXCLUDING", what]) || has(&["EXCLUDING", "ALL"]))
        };
        let is_inherited = |column: &&FlinkColumn| match column.kind {
            _ if self.column(&column.name).is_some() => false,
            ColumnKind::Physical(_) => true,
            ColumnKind::Metadata(..) => takes("METADATA"),
            ColumnKind::Computed(_) | ColumnKind::ProcessingTime => takes("GENERATED"),
        };
        let inherited: Vec<_> = like.columns.iter().filter(is_inherited).cloned().collect();
        self.columns.splice(..0, inherited);
        if self.key.is_empty() && takes("CONSTRAINTS") {
            self.key = like.key.clone();
        }
        if self.partitioned_by.is_empty() && takes("PARTITIONS") {
            self.partitioned_by = like.partitioned_by.clone();
        }
        self.watermark = self.watermark.take().or(like.watermark.clone().filter(|_| takes("WATERMARKS")));
        for (key, value) in like.options.clone().take_prefixed("") {
            if takes("OPTIONS") && self.options.peek(&key).is_none() {
                self.options.set(key, value);
            }
        }
        Ok(())
    }
}

/// The columns and constraints of a table. A comma between the angle brackets of a type divides none.
fn elements(tokens: &[TokenWithSpan]) -> Vec<&[TokenWithSpan]> {
    let (mut elements, mut start, mut end, mut depth) = (Vec::new(), 0, 0, 0);
    for part in split_at_commas(tokens) {
        let is_expression = depth == 0 && part.len() > 1 && begin_with(&part[1..], &["AS"]);
        for token in part.iter().filter(|_| !is_expression) {
            match token.token {
                Token::Lt => depth += 1,
                Token::Gt => depth -= 1,
                Token::ShiftRight => depth -= 2,
                _ => {}
            }
        }
        end += part.len() + 1;
        if depth <= 0 || end > tokens.len() {
            elements.push(&tokens[start..end - 1]);
            (start, depth) = (end, 0);
        }
    }
    elements
}

/// The type that holds the values of one of Flink's.
fn our_type(mut written: &[TokenWithSpan]) -> Result<Type, String> {
    let spellings: [(&[&str], &str); 9] = [
        (&["NOT", "NULL"], ""),
        (&["NULL"], ""),
        (&["WITH", "LOCAL", "TIME", "ZONE"], "with time zone"),
        (&["WITHOUT", "TIME", "ZONE"], ""),
        (&["TIMESTAMP_LTZ"], "timestamptz"),
        (&["TINYINT"], "int"),
        (&["DEC"], "decimal"),
        (&["VARBINARY"], "binary"),
        (&["CHAR"], "varchar"),
    ];
    let mut text = String::new();
    while !written.is_empty() {
        let (length, word) = match spellings.iter().find(|(words, _)| begin_with(written, words)) {
            Some((words, ours)) => (words.len(), ours.to_string()),
            None => (1, spell(&written[..1])),
        };
        written = &written[length..];
        let is_bare_decimal = ["decimal", "numeric"].contains(&&*word.to_lowercase()) && !begin_with(written, &["("]);
        text += if is_bare_decimal { "decimal(10,0)" } else { &word };
        text.push(' ');
    }
    text.parse()
}

/// Of `ts`, or of `ts - INTERVAL '5' SECOND`.
fn delay(mut watermark: Cursor, column: &str) -> Result<Duration> {
    let misuse = watermark
        .place()
        .mistake(format!("write the watermark as {column} - INTERVAL '5' SECOND, or with another interval"));
    if watermark.name().ok().as_deref() != Some(column) {
        return Err(misuse);
    }
    let [minus, rest @ ..] = watermark.rest else { return Ok(Duration::ZERO) };
    let mut interval = watermark.over(rest);
    if minus.token != Token::Minus || !interval.eat(&["INTERVAL"]) {
        return Err(misuse);
    }
    let count = interval.string()?.text().trim().parse::<f64>().unwrap_or(f64::NAN);
    let seconds = match interval.name()?.to_uppercase().trim_end_matches('S') {
        "SECOND" => 1.0,
        "MINUTE" => 60.0,
        "HOUR" => 3600.0,
        "DAY" => 86_400.0,
        _ => f64::NAN,
    };
    Duration::try_from_secs_f64(count * seconds).map_err(|_| misuse)
}

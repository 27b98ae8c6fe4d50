//! Reads the statements of a Flink SQL script.

use std::path::Path;

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::Translation;
use super::ddl::FlinkTable;
use super::insert::{Insert, Inserts};
use super::options::Options;
use crate::base::error::{Error, Result};
use crate::pipeline::document::YamlNode;
use crate::sql::tokens::{Tokens, begin_with, in_brackets, spell, split_at_commas, tokenize};

/// The settings of a job that only tune Flink. With a time to live for state, Flink's result is less exact than ours.
const TUNING: [&str; 25] = [
    "execution.*",
    "state.*",
    "pipeline.*",
    "parallelism.*",
    "taskmanager.*",
    "jobmanager.*",
    "restart-strategy*",
    "high-availability*",
    "rest.*",
    "web.*",
    "metrics.*",
    "env.*",
    "yarn.*",
    "kubernetes.*",
    "akka.*",
    "pekko.*",
    "heartbeat.*",
    "classloader.*",
    "cluster.*",
    "sql-client.*",
    "table.exec.*",
    "table.optimizer.*",
    "table.dml-sync",
    "table.dynamic-table-options.enabled",
    "table.generated-code.*",
];
/// Those that declare and run nothing.
const IDLE_STATEMENTS: [&[&str]; 8] = [
    &["BEGIN", "STATEMENT", "SET"],
    &["END"],
    &["DROP"],
    &["USE"],
    &["SHOW"],
    &["DESCRIBE"],
    &["DESC"],
    &["CREATE", "DATABASE"],
];

/// What is left of a statement, or of a part of one.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub file: &'a Path,
    pub rest: &'a [TokenWithSpan],
    /// The last token before them, for the place of a mistake at their end.
    before: Option<&'a TokenWithSpan>,
}

impl<'a> Cursor<'a> {
    /// Over other tokens of the same file.
    pub fn over(&self, rest: &'a [TokenWithSpan]) -> Self {
        Self { rest, before: self.rest.first().or(self.before), ..*self }
    }

    /// A node with the place that it has come to.
    pub fn place(&self) -> YamlNode {
        let start = self.rest.first().or(self.before).map(|token| (token.span.start.line, token.span.start.column));
        let (line, column) = start.unwrap_or((1, 1));
        YamlNode::at_place(format!("{}:{line}:{column}", self.file.display()))
    }

    /// The error for something else than `what` at this place.
    pub fn expected(&self, what: &str) -> Error {
        let found = match self.rest.first().map(|token| &token.token) {
            None => "nothing".to_owned(),
            // It may be a password.
            Some(Token::SingleQuotedString(_)) => "a string".to_owned(),
            Some(other) => format!("`{other}`"),
        };
        self.place().mistake(format!("{what} should come here, and {found} does"))
    }

    /// Passes so many tokens, and returns them.
    pub fn advance(&mut self, count: usize) -> &'a [TokenWithSpan] {
        let (taken, rest) = self.rest.split_at(count);
        (self.rest, self.before) = (rest, taken.last().or(self.before));
        taken
    }

    /// Passes these words, if they come next.
    pub fn eat(&mut self, words: &[&str]) -> bool {
        let comes = begin_with(self.rest, words);
        self.advance(if comes { words.len() } else { 0 });
        comes
    }

    /// Passes these words, which must come next.
    pub fn expect(&mut self, words: &[&str]) -> Result<()> {
        if self.eat(words) { Ok(()) } else { Err(self.expected(&words.join(" "))) }
    }

    /// Fails unless nothing is left.
    pub fn end(&self) -> Result<()> {
        if self.rest.is_empty() { Ok(()) } else { Err(self.expected("the end of the clause")) }
    }

    /// A name, without its quotes.
    pub fn name(&mut self) -> Result<String> {
        let Some(Token::Word(word)) = self.rest.first().map(|token| &token.token) else {
            return Err(self.expected("a name"));
        };
        self.advance(1);
        Ok(word.value.clone())
    }

    /// The name of a table or a view.
    pub fn table_name(&mut self) -> Result<String> {
        let name = self.name()?;
        match begin_with(self.rest, &["."]) {
            true => Err(self.place().mistake("a script has no catalogs or databases here; name the table alone")),
            false => Ok(name),
        }
    }

    /// A text in single quotes.
    pub fn string(&mut self) -> Result<YamlNode> {
        let Some(Token::SingleQuotedString(text)) = self.rest.first().map(|token| &token.token) else {
            return Err(self.expected("a text in single quotes"));
        };
        let node = self.place().scalar(text);
        self.advance(1);
        Ok(node)
    }

    /// What the next brackets hold.
    pub fn brackets(&mut self) -> Result<&'a [TokenWithSpan]> {
        let inner = in_brackets(self.rest).ok_or_else(|| self.expected("a list in brackets"))?;
        self.advance(inner.len() + 2);
        Ok(inner)
    }

    /// The names in the next brackets.
    pub fn names(&mut self) -> Result<Vec<String>> {
        let only_name = |mut part: Self| part.name().and_then(|name| part.end().map(|()| name));
        split_at_commas(self.brackets()?).into_iter().map(|part| only_name(self.over(part))).collect()
    }

    /// Passes `COMMENT '…'`, if that comes next.
    pub fn skip_comment(&mut self) -> Result<()> {
        if self.eat(&["COMMENT"]) { self.string().map(drop) } else { Ok(()) }
    }
}

/// A view, whose query takes its place in those that name it.
pub struct FlinkView {
    pub name: String,
    pub columns: Vec<String>,
    pub query: Tokens,
}

/// What a script has declared, in order.
#[derive(Default)]
pub struct Catalog {
    pub tables: Vec<FlinkTable>,
    pub views: Vec<FlinkView>,
}

impl Catalog {
    /// The table of this name.
    pub fn table(&self, name: &str) -> Option<&FlinkTable> {
        self.tables.iter().find(|table| table.name == name)
    }

    fn create(&mut self, mut statement: Cursor) -> Result<()> {
        statement.eat(&["TEMPORARY"]);
        let is_table = statement.eat(&["TABLE"]);
        if !is_table && !statement.eat(&["VIEW"]) {
            let what = spell(&statement.rest[..statement.rest.len().min(1)]);
            return Err(statement
                .place()
                .mistake(format!("lakerace lacks CREATE {what}; a script has tables and views")));
        }
        let may_exist = statement.eat(&["IF", "NOT", "EXISTS"]);
        let (at, name) = (statement.place(), statement.table_name()?);
        if self.table(&name).is_some() || self.views.iter().any(|view| view.name == name) {
            return if may_exist { Ok(()) } else { Err(at.mistake(format!("{name} is created twice"))) };
        }
        if is_table {
            self.tables.push(FlinkTable::parse(name, at, statement, self)?);
            return Ok(());
        }
        let columns = if begin_with(statement.rest, &["("]) { statement.names()? } else { Vec::new() };
        statement.skip_comment()?;
        statement.expect(&["AS"])?;
        self.views.push(FlinkView { name, columns, query: statement.rest.to_vec() });
        Ok(())
    }
}

/// Adds the pipeline that the script in this file comes to.
pub fn translate(file: &Path, mut translation: Translation) -> Result<Translation> {
    // Only a line feed ends a comment.
    let text = YamlNode::read_text(file)?.replace("\r\n", "\n").replace('\r', "\n");
    let tokens = tokenize(&text).map_err(|error| Error::Usage(format!("{}: {error}", file.display())))?;
    let script = Cursor { file, rest: &tokens, before: None };
    refuse_option_hints(file, &text)?;
    let (mut catalog, mut inserts, mut settings) =
        (Catalog::default(), Vec::new(), Options::new("the job", &script.place()));
    for statement in tokens.split(|token| token.token == Token::SemiColon) {
        let mut statement = script.over(statement);
        if statement.eat(&["EXECUTE"]) || begin_with(statement.rest, &["STATEMENT", "SET"]) {
            statement.eat(&["STATEMENT", "SET", "BEGIN"]);
        }
        if statement.rest.is_empty() || IDLE_STATEMENTS.iter().any(|words| begin_with(statement.rest, words)) {
            continue;
        } else if statement.eat(&["CREATE"]) {
            catalog.create(statement)?;
        } else if statement.eat(&["INSERT"]) {
            inserts.push(Insert::parse(statement, &catalog)?);
        } else if statement.eat(&["SET"]) {
            let (key, value) = setting(statement)?;
            settings.set(key, value);
        } else if begin_with(statement.rest, &["SELECT"]) {
            return Err(statement
                .place()
                .mistake("a script writes tables; query them with `lakerace sql` or `read --follow`"));
        } else {
            return Err(statement.expected("CREATE TABLE, CREATE VIEW, SET or INSERT"));
        }
    }
    if inserts.is_empty() {
        return Err(script.place().mistake("the script has no INSERT INTO, so there is nothing to run"));
    }
    let name = file.file_stem().unwrap_or_default().to_string_lossy();
    Inserts { catalog: &catalog, inserts: &inserts, translation: &mut translation }.translate(&name)?;
    apply_settings(settings, &mut translation)?;
    Ok(translation)
}

/// They are comments to the tokenizer, and would be passed over in silence.
fn refuse_option_hints(file: &Path, text: &str) -> Result<()> {
    let sets_options = |(start, _): &(usize, &str)| {
        text[start + 3..].split("*/").next().is_some_and(|hint| hint.to_uppercase().contains("OPTIONS"))
    };
    let Some((start, _)) = text.match_indices("/*+").find(sets_options) else { return Ok(()) };
    let place = format!("{}:{}", file.display(), text[..start].matches('\n').count() + 1);
    Err(Error::Usage(format!("{place}: lakerace lacks the hint OPTIONS; put them in the table's WITH")))
}

/// Both sides may be without quotes.
fn setting(mut statement: Cursor) -> Result<(String, YamlNode)> {
    let equals = statement.rest.iter().position(|token| token.token == Token::Eq);
    let key = statement.advance(equals.ok_or_else(|| statement.expected("'key' = 'value'"))?);
    statement.advance(1);
    let text = |tokens: &[TokenWithSpan]| match tokens {
        [TokenWithSpan { token: Token::SingleQuotedString(text), .. }] => text.clone(),
        _ => spell(tokens),
    };
    Ok((text(key), statement.place().scalar(&text(statement.rest))))
}

fn apply_settings(mut settings: Options, translation: &mut Translation) -> Result<()> {
    if let Some(interval) = settings.duration("execution.checkpointing.interval", "ms")? {
        translation.root.put(&["checkpoint", "interval"], interval);
    }
    settings.only(&[("table.local-time-zone", "UTC"), ("table.sql-dialect", "default")])?;
    for (keys, value) in settings.take_prefixed("lakerace.") {
        translation.root.set(&format!("{keys}={}", value.text()))?;
    }
    settings.finish(&TUNING, translation)
}

//! Translates `INSERT INTO`. One that only maps the rows of a source feeds its table directly. Any other is a stage, and
//! each source that it reads gets a table in the warehouse.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::Translation;
use super::databases::from_node;
use super::ddl::{ColumnKind, FlinkTable};
use super::hudi::HudiSink;
use super::query::{cast, mentions, name_list, name_of, respell, split_alias};
use super::script::{Catalog, Cursor};
use super::sources::{FlinkSource, metadata_expression};
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::sql::tokens::{
    Tokens, begin_with, fill, find_outside_brackets, in_brackets, quoted, split_at_commas, tokenize,
};
use crate::sql::{Query, is_scalar};

/// Ends the name of the table that has the versions of another, for `FOR SYSTEM_TIME AS OF`.
const VERSIONS: &str = "_versions";
/// The column that numbers the rows of `VALUES`.
const ROW_NUMBER: &str = "values_row";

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

/// A query that only maps and filters the rows of one table.
struct RowMapping<'a> {
    table: &'a FlinkTable,
    /// Over the table's physical columns.
    values: Vec<Tokens>,
    condition: Option<Tokens>,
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

    /// The entry of a table that a source feeds. `None` if it must be a stage to get Flink's result.
    fn fed_entry(&mut self, insert: &Insert, table: &FlinkTable, sink: &HudiSink) -> Result<Option<YamlNode>> {
        let mut entry = if begin_with(&insert.query, &["VALUES"]) {
            self.values_entry(insert, table)?
        } else {
            let Some(mapping) = self.row_mapping(insert)? else { return Ok(None) };
            let source = self.translation.add_source(mapping.table)?;
            // `where` would delete the stored row of a record that it leaves out.
            let filters_upserts = mapping.condition.is_some() && source.is_append_only && sink.operation == "upsert";
            // As a source, a Hudi table takes only the key that it has.
            let reads_whole = self.translation.root.at(&["sources", &mapping.table.name]).get("start").is_none();
            let is_hudi_to_upsert = mapping.table.connector() == "hudi" && reads_whole && sink.operation == "upsert";
            match mapped_entry(insert, table, &mapping, &source)? {
                Some(entry) if !filters_upserts && !is_hudi_to_upsert => entry,
                _ => return Ok(None),
            }
        };
        entry.put(&["operation"], insert.at.scalar(sink.operation));
        Ok(Some(entry))
    }

    /// The rows come from a source that only counts them. Other rows are another source, and so are added to these.
    fn values_entry(&mut self, insert: &Insert, table: &FlinkTable) -> Result<YamlNode> {
        let (at, mut rows) = (&insert.at, Vec::new());
        for row in split_at_commas(&insert.query[1..]) {
            let values = in_brackets(if begin_with(row, &["ROW"]) { &row[1..] } else { row }).unwrap_or(row);
            rows.push(
                split_at_commas(values).into_iter().map(|value| insert.respell(value)).collect::<Result<Vec<_>>>()?,
            );
        }
        rows.iter().try_for_each(|row| insert.check_count(row.len()))?;
        let source = format!("values_{:08x}", crc32fast::hash(format!("{}{rows:?}", table.name).as_bytes()));
        let numbers = [("type", "bigint"), ("start", "1"), ("end", &rows.len().to_string())]
            .map(|(key, text)| (key, at.scalar(text)));
        self.translation.root.put(&["sources", &source, "type"], at.scalar("datagen"));
        self.translation.root.put(&["sources", &source, "fields", ROW_NUMBER], at.map_of(numbers));
        let mut entry = at.map_of([("from", at.scalar(&source))]);
        for (column, own) in table.physical_columns() {
            let case = |(number, row): (usize, &Vec<String>)| {
                Ok(format!(" WHEN {number} THEN {}", cast(&insert.value_of(&column.name, row)?, own)))
            };
            let cases = (1..).zip(&rows).map(case).collect::<Result<String>>()?;
            entry.put(&["columns", &column.name], at.scalar(&format!("CASE {ROW_NUMBER}{cases} END")));
        }
        entry.put(&["columns", ROW_NUMBER], YamlNode::at_place(String::new()));
        // As they are made of a dropped column, other values would count as another mask.
        entry.put(&["keep_unmasked"], at.list_of(table.physical_columns().map(|(column, _)| &column.name)));
        Ok(entry)
    }

    /// `None` for any other query, and for one over a view or over a table that the script writes.
    fn row_mapping(&self, insert: &Insert) -> Result<Option<RowMapping<'a>>> {
        let query = &insert.query[..];
        let from = find_outside_brackets(query, &["FROM"]).filter(|_| begin_with(query, &["SELECT"]));
        let Some(from) = from.filter(|_| !begin_with(&query[1..], &["DISTINCT"])) else { return Ok(None) };
        let end = find_outside_brackets(query, &["WHERE"]).unwrap_or(query.len()).max(from + 1);
        let (name, alias) = match &query[from + 1..end] {
            [name] => (name, name),
            [name, alias] => (name, alias),
            [name, _, alias] if begin_with(&query[from + 2..], &["AS"]) => (name, alias),
            _ => return Ok(None),
        };
        let table = name_of(name).and_then(|name| self.catalog.table(name)).filter(|table| !self.is_sink(table));
        let Some(table) = table else { return Ok(None) };
        refuse_processing_time(insert, table, query)?;
        let expand = |tokens: &[TokenWithSpan]| expanded(table, name_of(alias), tokens);
        let mut values = Vec::new();
        for item in split_at_commas(&query[1..from]) {
            if matches!(item, [.., last] if last.token == Token::Mul) {
                for column in table.columns.iter().filter(|column| !matches!(column.kind, ColumnKind::ProcessingTime)) {
                    values.push(expand(&tokenize(&quoted(&column.name))?)?);
                }
            } else {
                values.push(expand(split_alias(item).0)?);
            }
        }
        let condition = query.get(end + 1..).map(expand).transpose()?;
        for expression in values.iter().chain(&condition) {
            if !is_scalar(&insert.respell(expression)?) {
                return Ok(None);
            }
        }
        insert.check_count(values.len())?;
        Ok(Some(RowMapping { table, values, condition }))
    }

    fn stage_entry(&mut self, inserts: &[&Insert], table: &FlinkTable, sink: &HudiSink) -> Result<YamlNode> {
        let at = &inserts[0].at;
        if sink.operation == "insert_overwrite" {
            return Err(at.mistake(
                "an overwrite takes the rows of one source; with INSERT INTO, the table is kept equal to its query",
            ));
        }
        let (mut selects, mut tokens) = (Vec::new(), Tokens::new());
        for insert in inserts {
            let query = with_versions(&insert.query)?;
            let given: Vec<_> = insert.columns.iter().map(|name| quoted(name)).collect();
            let mut values = Vec::new();
            for (column, own) in table.physical_columns() {
                values.push(format!(
                    "{} AS {}",
                    cast(&insert.value_of(&column.name, &given)?, own),
                    quoted(&column.name)
                ));
            }
            let rows = insert.respell(&query)?;
            selects.push(format!(
                "SELECT {}\nFROM (\n{rows}\n) AS inserted({})",
                values.join(",\n  "),
                given.join(", ")
            ));
            tokens.extend(query);
        }
        let mut sql = selects.join("\nUNION ALL\n");
        let mut ctes = Vec::new();
        let mut wanted = Query::parse(&sql, true).map_err(|error| at.mistake(error))?.tables;
        for view in self.catalog.views.iter().rev() {
            if wanted.extract_if(.., |name| *name == view.name).count() > 0 {
                let query = with_versions(&view.query)?;
                let text = inserts[0].respell(&query)?;
                wanted.extend(
                    Query::parse(&text, true)
                        .map_err(|error| at.mistake(format!("the view {}: {error}", view.name)))?
                        .tables,
                );
                let columns =
                    if view.columns.is_empty() { String::new() } else { format!("({})", name_list(&view.columns)) };
                ctes.insert(0, format!("{}{columns} AS (\n{text}\n)", name_in_sql(&view.name)));
                tokens.extend(query);
            }
        }
        wanted.sort_unstable();
        wanted.dedup();
        for name in wanted {
            ctes.splice(..0, self.add_input(inserts[0], &name, &tokens)?);
        }
        if !ctes.is_empty() {
            sql = format!("WITH {}\n{sql}", ctes.join(",\n"));
        }
        Ok(at.map_of([("sql", at.scalar(&sql))]))
    }

    /// Makes sure that a stage can read a table of the script. Returns the CTE that gives it its declared columns.
    fn add_input(&mut self, insert: &Insert, name: &str, query: &[TokenWithSpan]) -> Result<Option<String>> {
        let versioned = name.strip_suffix(VERSIONS).filter(|_| self.catalog.table(name).is_none());
        let table = self.catalog.table(versioned.unwrap_or(name));
        let table = table.ok_or_else(|| insert.at.mistake(format!("no table or view {name} has been created")))?;
        refuse_processing_time(insert, table, query)?;
        let is_stored = table.connector() == "hudi";
        if !self.is_sink(table) {
            let source = self.translation.add_source(table)?;
            if !is_stored {
                let entry = staging_entry(insert, table, &source, versioned.is_some())?;
                self.translation.root.put(&["tables", name], entry);
            }
        }
        if versioned.is_some() {
            let why = format!("lakerace keeps no versions of the Hudi table {}; join with its source", table.name);
            return if is_stored { Err(insert.at.mistake(why)) } else { Ok(None) };
        }
        let mut columns = Vec::new();
        for column in table.columns.iter().filter(|column| !matches!(column.kind, ColumnKind::ProcessingTime)) {
            let own = quoted(&column.name);
            columns.push(match is_stored && !matches!(column.kind, ColumnKind::Physical(_)) {
                true => format!("{} AS {own}", insert.respell(&expanded(table, None, &tokenize(&own)?)?)?),
                false => own,
            });
        }
        Ok(Some(format!("{} AS (SELECT {} FROM {})", name_in_sql(name), columns.join(", "), quoted(name))))
    }
}

/// As the queries spell it, which is without quotes unless it needs them. So it is folded if they are.
fn name_in_sql(name: &str) -> String {
    if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && name.contains(char::is_uppercase) {
        name.to_owned()
    } else {
        quoted(name)
    }
}

fn refuse_processing_time(insert: &Insert, table: &FlinkTable, query: &[TokenWithSpan]) -> Result<()> {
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
fn expanded(table: &FlinkTable, alias: Option<&str>, mut tokens: &[TokenWithSpan]) -> Result<Tokens> {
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

/// Has each table before `FOR SYSTEM_TIME AS OF` name the table of its versions.
fn with_versions(query: &[TokenWithSpan]) -> Result<Tokens> {
    let mut tokens = query.to_vec();
    for at in (1..tokens.len()).rev() {
        if let Some(name) = name_of(&tokens[at - 1]).filter(|_| begin_with(&tokens[at..], &["FOR", "SYSTEM_TIME"])) {
            let (versions, own) = (fill(&quoted(&format!("{name}{VERSIONS}")), &[])?, tokens[at - 1].clone());
            let on = find_outside_brackets(&tokens[at..], &["ON"]).map_or(tokens.len(), |on| at + on);
            // A time ends in a name that follows a dot or `OF`. Any other last name is an alias.
            let has_alias = name_of(&tokens[on - 1]).is_some()
                && ![".", "OF"].iter().any(|word| begin_with(&tokens[on - 2..], &[word]));
            if !has_alias {
                tokens.splice(on..on, fill("AS $own", &[("own", &[own])])?);
            }
            tokens.splice(at - 1..at, versions);
        }
    }
    Ok(tokens)
}

/// Gives an entry these columns, each with its expression unless it is the source's own, and no others.
fn put_columns(entry: &mut YamlNode, table: &FlinkTable, source: &FlinkSource, columns: &[(&str, Option<String>)]) {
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

/// `None` if an expression needs a column of the source whose name a column of the sink takes.
fn mapped_entry(
    insert: &Insert,
    sink: &FlinkTable,
    mapping: &RowMapping,
    source: &FlinkSource,
) -> Result<Option<YamlNode>> {
    let given = mapping.values.iter().map(|value| insert.respell(value)).collect::<Result<Vec<_>>>()?;
    let mut columns = Vec::new();
    for (column, wanted) in sink.physical_columns() {
        let place = insert.columns.iter().position(|name| *name == column.name);
        let copied = place.and_then(|at| if let [only] = &mapping.values[at][..] { name_of(only) } else { None });
        let own = mapping.table.physical_columns().find(|(own, _)| Some(&*own.name) == copied);
        let value = insert.value_of(&column.name, &given)?;
        let expression = match own.filter(|(_, declared)| *declared == wanted) {
            Some((own, _)) => (own.name != column.name).then_some(value),
            None => Some(cast(&value, wanted)),
        };
        let mut others = mapping
            .values
            .iter()
            .enumerate()
            .filter(|(at, _)| Some(*at) != place)
            .map(|(_, value)| value)
            .chain(&mapping.condition);
        if expression.is_some()
            && mapping.table.column(&column.name).is_some()
            && others.any(|other| mentions(other, &column.name))
        {
            return Ok(None);
        }
        columns.push((column.name.as_str(), expression));
    }
    let mut entry = insert.at.map_of([("from", from_node(&insert.at, &source.from))]);
    put_columns(&mut entry, mapping.table, source, &columns);
    if let Some(condition) = &mapping.condition {
        entry.put(&["where"], insert.at.scalar(&insert.respell(condition)?));
    }
    Ok(Some(entry))
}

/// The entry of the table that holds a source's rows for stages, or else their versions.
fn staging_entry(insert: &Insert, table: &FlinkTable, source: &FlinkSource, has_versions: bool) -> Result<YamlNode> {
    let at = &table.at;
    let mut columns = Vec::new();
    for column in table.columns.iter().filter(|column| !matches!(column.kind, ColumnKind::ProcessingTime)) {
        let expression = || insert.respell(&expanded(table, None, &tokenize(&quoted(&column.name))?)?);
        columns.push((
            column.name.as_str(),
            (!matches!(column.kind, ColumnKind::Physical(_))).then(expression).transpose()?,
        ));
    }
    let mut entry = at.map_of([("from", from_node(at, &source.from))]);
    put_columns(&mut entry, table, source, &columns);
    if source.is_append_only && !has_versions {
        entry.put(&["operation"], at.scalar("insert"));
        if let Some((column, delay)) = &table.watermark {
            let lateness = format!("{}ms", delay.as_millis());
            entry.put(&["event_time"], at.map_of([("column", at.scalar(column)), ("lateness", at.scalar(&lateness))]));
        }
        return Ok(entry);
    }
    if !table.key.is_empty() {
        entry.put(&["key"], at.list_of(&table.key));
    }
    if has_versions {
        let Some((column, _)) = table.watermark.as_ref().filter(|_| !table.key.is_empty()) else {
            return Err(
                at.mistake(format!("for FOR SYSTEM_TIME AS OF, {} needs a PRIMARY KEY and a WATERMARK", table.name))
            );
        };
        entry.merge(at.map_of([("history", at.scalar("true")), ("ordering", at.scalar(column))]));
    }
    Ok(entry)
}

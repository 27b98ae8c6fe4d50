//! Makes a stage of a sink's inserts. Each source that they read gets a table in the warehouse.

use datafusion::sql::sqlparser::tokenizer::TokenWithSpan;

use super::columns::{expanded, put_columns, refuse_processing_time};
use super::{Insert, Inserts};
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::pipeline::flink::databases::from_node;
use crate::pipeline::flink::ddl::{ColumnKind, FlinkTable};
use crate::pipeline::flink::hudi::HudiSink;
use crate::pipeline::flink::query::{cast, name_list, name_of};
use crate::pipeline::flink::sources::FlinkSource;
use crate::sql::Query;
use crate::sql::tokens::{Tokens, begin_with, fill, find_outside_brackets, quoted, tokenize};

/// Ends the name of the table that has the versions of another, for `FOR SYSTEM_TIME AS OF`.
const VERSIONS: &str = "_versions";

impl Inserts<'_> {
    /// The entry of the sink `table`, whose query has the rows of all these inserts.
    pub(super) fn stage_entry(&mut self, inserts: &[&Insert], table: &FlinkTable, sink: &HudiSink) -> Result<YamlNode> {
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

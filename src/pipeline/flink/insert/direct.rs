//! The inserts that need no stage: of `VALUES`, and of queries that only map and filter one source.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::columns::{expanded, put_columns, refuse_processing_time};
use super::{Insert, Inserts};
use crate::base::error::Result;
use crate::format::types::Type;
use crate::pipeline::document::YamlNode;
use crate::pipeline::flink::databases::from_node;
use crate::pipeline::flink::ddl::{ColumnKind, FlinkTable};
use crate::pipeline::flink::hudi::HudiSink;
use crate::pipeline::flink::query::{cast, mentions, name_of, split_alias};
use crate::pipeline::flink::sources::FlinkSource;
use crate::sql::is_scalar;
use crate::sql::tokens::{Tokens, begin_with, find_outside_brackets, in_brackets, quoted, split_at_commas, tokenize};

/// The column that numbers the rows of `VALUES`.
const ROW_NUMBER: &str = "values_row";

/// A query that only maps and filters the rows of one table.
struct RowMapping<'a> {
    table: &'a FlinkTable,
    /// Over the table's physical columns.
    values: Vec<Tokens>,
    condition: Option<Tokens>,
}

impl<'a> Inserts<'a> {
    /// The entry of a table that a source feeds. `None` if it must be a stage to get Flink's result.
    pub(super) fn fed_entry(
        &mut self,
        insert: &Insert,
        table: &FlinkTable,
        sink: &HudiSink,
    ) -> Result<Option<YamlNode>> {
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
        // With buckets, Hudi's readers agree on an ordering time only in microseconds.
        let ordering = table.physical_columns().find(|(column, _)| sink.ordering.as_ref() == Some(&column.name));
        if let Some((column, Type::Timestamp { zoned, .. })) = ordering.filter(|_| sink.entry.get("index").is_some()) {
            let computed = entry.get("columns").and_then(|columns| columns.get(&column.name));
            let value = computed.map_or_else(|| quoted(&column.name), |computed| computed.text().to_owned());
            let exact = cast(&value, &Type::Timestamp { digits: 6, zoned: *zoned });
            entry.put(&["columns", &column.name], insert.at.scalar(&exact));
        }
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

//! Tells whether a rejected record is a copy of a row that a condition matches. It may be broken in any way.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use regex::Regex;
use serde_json::Value;

use crate::base::error::Result;
use crate::pipeline::InputPlan;
use crate::runtime::decode::IMAGES;
use crate::sql::Condition;

/// A member with a plain value, in JSON that does not parse. The text may end within the value.
static MEMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""([^"]*)"\s*:\s*(?:"([^"]*)|([^\s,\[\]{}]+))"#).expect("it is a valid pattern"));

/// A row's values as text, by the names of its columns in lower case.
type Row = HashMap<String, String>;

/// How a record stands to the condition.
#[derive(PartialEq)]
pub enum Likeness {
    Copy,
    /// It has a matching number, but nothing tells in which column.
    Unsure,
    Other,
}

/// Looks for the rows of one input of a table.
pub struct CopyFinder<'a> {
    pub condition: &'a Condition,
    pub input: &'a InputPlan,
}

impl CopyFinder<'_> {
    /// For a record as it was written.
    pub fn likeness(&self, raw: &str) -> Result<Likeness> {
        let rows = match serde_json::from_str(raw) {
            Ok(value @ Value::Object(_)) => rows_within(&value),
            _ if MEMBER.is_match(raw) => rows_of_broken_json(raw),
            _ => return self.likeness_of_line(raw),
        };
        Ok(if self.matches_any(&rows)? { Likeness::Copy } else { Likeness::Other })
    }

    /// A line of CSV has no names, and a bad one may have lost or gained a field.
    fn likeness_of_line(&self, line: &str) -> Result<Likeness> {
        let fields: Vec<_> = line.split([',', ';', '\t', '|']).map(|field| field.trim().trim_matches('"')).collect();
        let names = self.input.table.columns.iter().map(|(name, _)| name.to_lowercase());
        let in_place = names.zip(fields.iter().map(|field| (*field).to_owned())).collect();
        let columns = self.condition.inputs().fields();
        let anywhere = |is_wanted: fn(&FieldRef) -> bool| -> Vec<Row> {
            let names = || columns.iter().filter(|column| is_wanted(column)).map(|column| column.name().to_lowercase());
            fields.iter().map(|field| names().map(|name| (name, (*field).to_owned())).collect()).collect()
        };
        let is_text = |column: &FieldRef| *column.data_type() == DataType::Utf8;
        if self.matches_any(&[in_place])? || self.matches_any(&anywhere(is_text))? {
            return Ok(Likeness::Copy);
        }
        let has_shifted = fields.len() != self.input.table.columns.len();
        Ok(if has_shifted && self.matches_any(&anywhere(|_| true))? { Likeness::Unsure } else { Likeness::Other })
    }

    /// A value that does not fit its column counts as null. A row that has none of the columns matches nothing.
    fn matches_any(&self, rows: &[Row]) -> Result<bool> {
        let schema = self.condition.inputs();
        let value = |row: &Row, column: &FieldRef| {
            let in_source = self.input.transform.inputs_of(std::slice::from_ref(column.name()));
            let copied = in_source.iter().filter(|name| in_source.len() == 1 && self.input.transform.stores(name));
            copied.chain([column.name()]).find_map(|name| row.get(&name.to_lowercase()).cloned())
        };
        let has_value = |row: &&Row| schema.fields().iter().any(|column| value(row, column).is_some());
        let rows: Vec<_> = rows.iter().filter(has_value).collect();
        let column = |column: &FieldRef| {
            let texts: ArrayRef = Arc::new(rows.iter().map(|row| value(row, column)).collect::<StringArray>());
            cast(&texts, column.data_type()).unwrap_or_else(|_| new_null_array(column.data_type(), rows.len()))
        };
        let columns = schema.fields().iter().map(|field| (field.name(), column(field), true));
        let batch = match schema.fields().is_empty() {
            true => RecordBatch::try_new_with_options(
                schema.clone(),
                Vec::new(),
                &RecordBatchOptions::new().with_row_count(Some(1)),
            )?,
            false => RecordBatch::try_from_iter_with_nullable(columns)?,
        };
        Ok(self.condition.matches(&batch)?.true_count() > 0)
    }
}

/// The table that a change message names.
pub fn named_table(raw: &str) -> Option<&str> {
    let is_table = |found: &regex::Captures| &found[1] == "table";
    Some(MEMBER.captures_iter(raw).find(is_table)?.get(2)?.as_str())
}

/// The record itself, and the images within a change message.
fn rows_within(value: &Value) -> Vec<Row> {
    match value {
        Value::Array(rows) => rows.iter().flat_map(rows_within).collect(),
        Value::Object(members) => {
            let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let own = members.iter().filter(|(_, value)| !value.is_null());
            let own = own.map(|(name, value)| (name.to_lowercase(), text(value))).collect();
            let images = IMAGES.into_iter().chain(["payload"]).filter_map(|name| members.get(name));
            std::iter::once(own).chain(images.flat_map(rows_within)).collect()
        }
        _ => Vec::new(),
    }
}

/// A name that comes again begins the next row.
fn rows_of_broken_json(raw: &str) -> Vec<Row> {
    let mut rows = vec![Row::new()];
    for found in MEMBER.captures_iter(raw) {
        let (name, value) = (found[1].to_lowercase(), found.get(2).or(found.get(3)).map_or("", |value| value.as_str()));
        match rows.last_mut().filter(|row| !row.contains_key(&name)) {
            Some(row) => drop(row.insert(name, value.to_owned())),
            None => rows.push(Row::from([(name, value.to_owned())])),
        }
    }
    rows
}

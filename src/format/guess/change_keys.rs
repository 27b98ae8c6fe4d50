//! Tests whether columns can be the keys of the tables of a change log that does not tell them.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use crate::format::event::{debezium, pick};
use crate::format::json::unescaped;

/// A table, and the column that may be its key.
struct Candidate {
    /// `None` takes the changes of any table.
    table: Option<String>,
    column: String,
    /// The hashes of the values in the rows that there are now. `None` once two rows have shared one.
    values: Option<HashSet<u64>>,
}

/// Follows the changes of Debezium or Maxwell. A column is no key once an insert has a value that a row has.
#[derive(Default)]
pub struct ChangeKeys {
    candidates: Vec<Candidate>,
    hasher: RandomState,
}

/// What a message says. Images are JSON objects.
struct Change<'a> {
    operation: &'a [u8],
    before: Option<&'a [u8]>,
    after: Option<&'a [u8]>,
    database: [Option<&'a [u8]>; 2],
    table: Option<&'a [u8]>,
}

impl<'a> Change<'a> {
    fn parse(record: &'a [u8]) -> Option<Self> {
        let (_, payload) = debezium::unwrap(record, &[]).ok()?;
        match pick(payload, ["op", "before", "after", "source", "type", "old", "data", "database", "table"]).ok()? {
            [Some(operation), before, after, source, ..] => {
                let [db, schema, table] = pick(source.unwrap_or(b"{}"), ["db", "schema", "table"]).ok()?;
                Some(Self { operation, before, after, database: [db, schema], table })
            }
            [.., Some(operation), old, data, database, table] => {
                let (before, after) = if operation == b"\"delete\"" { (data, None) } else { (old, data) };
                Some(Self { operation, before, after, database: [database, None], table })
            }
            _ => None,
        }
    }
}

impl ChangeKeys {
    /// Adds a column to be tested as the key of `table`. `None` takes the changes of any table.
    pub fn add(&mut self, table: Option<&str>, column: &str) {
        let table = table.map(str::to_owned);
        self.candidates.push(Candidate { table, column: column.to_owned(), values: Some(HashSet::new()) });
    }

    /// Follows the next message of the change log. One that cannot be read is passed over.
    pub fn take(&mut self, record: &[u8]) {
        let Some(change) = Change::parse(record) else { return };
        let table = change.table.map(unescaped);
        for candidate in self.candidates.iter_mut().filter(|one| one.table.is_none() || one.table == table) {
            let Some(values) = &mut candidate.values else { continue };
            let hash_in = |image: Option<&[u8]>| {
                let [value] = pick(image?, [candidate.column.as_str()]).ok()?;
                Some(self.hasher.hash_one((change.database, value?)))
            };
            let (before, after) = (hash_in(change.before), hash_in(change.after));
            if let Some(before) = before {
                values.remove(&before);
            }
            let is_new = after.is_some_and(|after| values.insert(after));
            match change.operation {
                b"\"t\"" => values.clear(),
                b"\"c\"" | b"\"r\"" | b"\"insert\"" | b"\"bootstrap-insert\"" if !is_new => candidate.values = None,
                _ => {}
            }
        }
    }

    /// For each column that was added, whether it is unique in the changes so far.
    pub fn are_unique(&self) -> Vec<bool> {
        self.candidates.iter().map(|candidate| candidate.values.is_some()).collect()
    }
}

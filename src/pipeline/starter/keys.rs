//! Guesses the keys of a starter pipeline. A key drops the rows that share it, so all the data must bear it out.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef};
use arrow::row::{RowConverter, SortField};

use super::Draft;
use crate::base::error::{Error, Result};
use crate::format::Format;
use crate::format::guess::{ChangeKeys, Guess, table_names};
use crate::hudi::keygen::KeyGenerator;
use crate::pipeline::SourceInput;
use crate::source::{self, Demand, Limit, Next, Source, SourceTable};

/// No key is guessed for more, as that would take long and much memory.
const MAX_RECORDS: usize = 10_000_000;
const STEP: Limit = Limit { bytes: 1 << 20, records: usize::MAX };
const SERVER_TIMEOUT: Duration = Duration::from_secs(10);

/// For each table, the number of the column that is guessed to be its key.
pub fn guess(draft: &Draft, tables: &[SourceTable], guess: &Guess) -> Result<Vec<Option<usize>>> {
    let mut keys: Vec<_> = tables.iter().map(id_column).collect();
    if guess.format.has_changes() {
        let are_unique = are_unique_in_changes(draft, tables, &keys, guess.format)?;
        return Ok(keys.into_iter().zip(are_unique).map(|(key, is_unique)| key.filter(|_| is_unique)).collect());
    }
    for (table, key) in tables.iter().zip(&mut keys) {
        let Some(column) = key.take() else { continue };
        let in_sample = guess.schema.as_ref().and_then(|schema| schema.columns.get(column));
        if in_sample.is_none_or(|column| !column.is_unique) {
            continue;
        }
        let Some(SourceInput::Records(source)) = draft.input(false)? else { continue };
        match check_unique(&*source, column) {
            Ok(()) => *key = Some(column),
            Err(why) => log::warn!("`{}` is not taken as the key: {why}", table.columns[column].0),
        }
    }
    Ok(keys)
}

/// The column whose name says that it identifies a row, if the source does not tell the key.
fn id_column(table: &SourceTable) -> Option<usize> {
    if !table.key.is_empty() {
        return None;
    }
    let own: Vec<_> = table.columns.iter().map(|(name, _)| name.as_str()).collect();
    let names = table_names(&own);
    let ids = ["id".to_owned(), "uuid".to_owned(), format!("{}_id", table.name.trim_end_matches('s'))];
    let id = ids.iter().find_map(|id| names.iter().position(|(name, _)| name.eq_ignore_ascii_case(id)));
    id.filter(|at| KeyGenerator::can_be_key(&table.columns[*at].1.arrow()))
}

/// Reads all of the source as a job would, and fails unless each row has a value of its own in `column`.
fn check_unique(source: &dyn Source, column: usize) -> Result<()> {
    let mut reader = source.open(None, &Demand { once: true, ..Demand::default() })?;
    let hasher = RandomState::new();
    let mut hashes = Vec::new();
    let mut heard_at = Instant::now();
    loop {
        let chunk = match reader.next(STEP)? {
            Next::Chunk(chunk) => chunk,
            Next::Moved => continue,
            Next::Idle(_) if heard_at.elapsed() < SERVER_TIMEOUT => continue,
            Next::Idle(_) => return Err(Error::Unavailable("the server sends nothing".into())),
            Next::End => break,
        };
        for (_, decoded) in (chunk.decode)()?.tables {
            if let Some(bad) = decoded.rejects.first() {
                return Err(Error::Input(format!("{}: {}", decoded.origins.place(&bad.origin), bad.reason)));
            }
            hashes.extend(hash_values(decoded.changes.rows.column(column), &hasher)?);
        }
        if hashes.len() > MAX_RECORDS {
            return Err(Error::Input(format!("there are more than {MAX_RECORDS} rows to compare")));
        }
        heard_at = Instant::now();
    }
    hashes.sort_unstable();
    if hashes.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(Error::Input("two rows have the same value".into()));
    }
    Ok(())
}

fn hash_values(values: &ArrayRef, hasher: &RandomState) -> Result<Vec<u64>> {
    if values.null_count() > 0 {
        return Err(Error::Input("a row has no value".into()));
    }
    let converter = RowConverter::new(vec![SortField::new(values.data_type().clone())])?;
    let rows = converter.convert_columns(std::slice::from_ref(values))?;
    Ok(rows.iter().map(|row| hasher.hash_one(row)).collect())
}

/// Only files of JSON can show it. In a topic, a message without a key is of a table that has none.
fn are_unique_in_changes(
    draft: &Draft,
    tables: &[SourceTable],
    ids: &[Option<usize>],
    format: Format,
) -> Result<Vec<bool>> {
    let none = vec![false; tables.len()];
    let is_json = matches!(format, Format::DebeziumJson | Format::MaxwellJson);
    let Some(path) = draft.path.as_deref().filter(|_| is_json && ids.iter().any(Option::is_some)) else {
        return Ok(none);
    };
    let mut keys = ChangeKeys::default();
    for (table, id) in tables.iter().zip(ids) {
        let Some(id) = id else { continue };
        let is_only_table = table.schema.is_none() && tables.len() == 1;
        keys.add((!is_only_table).then_some(table.name.as_str()), &table.columns[*id].0);
    }
    let mut records = 0;
    let has_read_all = source::files::all_json_records(draft.base, path, |record| {
        keys.take(record);
        records += 1;
        records <= MAX_RECORDS
    })?;
    if !has_read_all {
        return Ok(none);
    }
    let mut verdicts = keys.are_unique().into_iter();
    let mut are_unique = Vec::new();
    for id in ids {
        are_unique.push(id.is_some() && verdicts.next() == Some(true));
    }
    Ok(are_unique)
}

//! Another Hudi table as a source. A checkpoint ends only between its commits.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Approach, Chunk, Demand, Limit, Next, Parts, Reader, Source, SourceTable, parse_position, to_position};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::format::types::columns_of;
use crate::format::{ArrowDecoder, Conventions, Origins};
use crate::hudi::changes::latest_cursor;
use crate::hudi::follow::{CommitChanges, StartOffset, StreamingReader};
use crate::hudi::position::Position;
use crate::hudi::readers;
use crate::hudi::schema::TableSchema;
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::status::{Backlog, Unit};
use crate::storage::Storage;

/// The `hudi` source. Its one table has the upstream table's name, columns and record key.
pub struct HudiSource {
    table: Arc<Table>,
    schema: TableSchema,
    start: StartOffset,
    check_interval: Duration,
    tables: [SourceTable; 1],
}

#[derive(Serialize, Deserialize)]
struct Offset {
    /// Every commit that completed up to this time has been read. `None` before the first snapshot has.
    completed: Option<InstantTime>,
}

impl HudiSource {
    /// Opens the table and reads its schema. Fails if a column has a type that no source can have.
    pub fn new(storage: &Storage, start: StartOffset, check_interval: Duration) -> Result<Self> {
        let table = Table::open(storage)?;
        let schema = table.schema()?;
        let columns =
            columns_of(schema.columns().fields()).map_err(|why| table.refusal(format!("cannot be a source: {why}")))?;
        let tables = [SourceTable {
            schema: None,
            name: table.config.name.clone(),
            columns,
            key: table.config.layout.key.clone(),
        }];
        Ok(Self { table: Arc::new(table), schema, start, check_interval, tables })
    }

    /// Whether the table has a row for each version.
    pub fn has_history(&self) -> bool {
        self.table.config.layout.has_history()
    }

    /// The partition columns that tell rows of one key apart, if a key may be in several partitions.
    pub fn places(&self) -> Vec<String> {
        let config = &self.table.config;
        let mut places = config.layout.partition_by.clone();
        places.retain(|name| !config.has_global_keys() && !config.layout.key.contains(name));
        places
    }

    /// Whether each value of the partition columns has a partition of its own.
    pub fn has_plain_partitions(&self) -> bool {
        self.table.config.has_plain_generator()
    }

    fn cursor(&self, position: Option<&Position>) -> Result<Option<InstantTime>> {
        match parse_position::<Offset>(position, "hudi")? {
            Some(offset) => Ok(offset.completed),
            None => self.start.cursor(&self.table),
        }
    }
}

impl Source for HudiSource {
    fn tables(&self) -> &[SourceTable] {
        &self.tables
    }

    fn open(&self, position: Option<&Position>, demand: &Demand) -> Result<Box<dyn Reader>> {
        let cursor = self.cursor(position)?;
        // A delete needs no ordering value, as it takes the stored row's.
        let in_deletes = demand.identifying.clone();
        Ok(Box::new(Changes {
            follower: StreamingReader::new(
                self.table.clone(),
                self.schema.clone(),
                self.schema.columns().clone(),
                in_deletes,
                cursor,
            ),
            decoder: Arc::new(ArrowDecoder::new(self.tables[0].columns.clone(), Conventions::default())),
            name: self.table.config.name.clone(),
            check_interval: (!demand.once).then_some(self.check_interval),
            cursor,
            is_unsaved: position.is_none() && cursor.is_some(),
            should_poll: true,
            reading: None,
            rows_read: 0,
            commits_read: 0,
        }))
    }

    fn register(&self, consumer: &str, _: Option<usize>, position: Option<&Position>) -> Result<()> {
        let cursor = self.cursor(position)?.unwrap_or_else(|| latest_cursor(&self.table));
        readers::Registration::new(consumer, cursor, &Clock::system(), readers::LIFETIME).save(&self.table.storage)
    }
}

struct Changes {
    follower: StreamingReader,
    decoder: Arc<ArrowDecoder>,
    name: String,
    /// `None` ends with the commits that are there at first.
    check_interval: Option<Duration>,
    cursor: Option<InstantTime>,
    /// `latest` means another offset on each start, so the first one must be stored.
    is_unsaved: bool,
    should_poll: bool,
    reading: Option<CommitChanges>,
    rows_read: u64,
    commits_read: u64,
}

impl Reader for Changes {
    fn next(&mut self, _: Limit) -> Result<Next> {
        if std::mem::take(&mut self.is_unsaved) {
            return Ok(Next::Moved);
        }
        if std::mem::take(&mut self.should_poll) {
            self.follower.poll().map_err(|error| match error {
                Error::Changed(_) => Error::Changed(format!("{} has other columns", self.name)),
                other => other,
            })?;
        }
        if self.reading.is_none() {
            (self.reading, self.rows_read) = (self.follower.next_commit()?, 0);
        }
        let Some((changes, cursor)) = &mut self.reading else {
            self.should_poll = true;
            return Ok(self.check_interval.map_or(Next::End, Next::Idle));
        };
        let Some(changes) = changes.next().transpose()? else {
            (self.cursor, self.reading) = (Some(*cursor), None);
            self.commits_read += 1;
            return Ok(Next::Moved);
        };
        let (records, bytes) = (changes.ops.len(), changes.rows.get_array_memory_size());
        let origins = Origins::numbered(format!("{}@{cursor}", self.name).into(), self.rows_read, records);
        self.rows_read += records as u64;
        let decoder = self.decoder.clone();
        let decode = move || Ok(Parts::of(0, decoder.decode(changes, origins)?));
        Ok(Next::Chunk(Chunk::new(records, bytes, Box::new(decode))))
    }

    fn position(&self) -> Result<Position> {
        to_position(&Offset { completed: self.cursor })
    }

    fn backlog(&self) -> Option<Backlog> {
        let left = self.follower.unread() as u64 + u64::from(self.reading.is_some());
        Some(Backlog { unit: Unit::Commits, done: self.commits_read, left })
    }

    fn approach(&mut self, goal: &Position, limit: Limit) -> Result<Approach> {
        let goal = parse_position::<Offset>(Some(goal), "hudi")?.and_then(|offset| offset.completed);
        if self.reading.is_none() && self.cursor >= goal {
            return Ok(Approach::There);
        }
        self.next(limit).map(|next| Approach::Step(if let Next::Chunk(chunk) = next { Some(chunk) } else { None }))
    }

    fn can_checkpoint(&self) -> bool {
        self.reading.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_from_before_the_snapshot_begins_with_the_snapshot() {
        let released = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/released/format-1/lake/t");
        let source =
            HudiSource::new(&Storage::local(&released).unwrap(), StartOffset::default(), Duration::ZERO).unwrap();
        let position = source.open(None, &Demand::default()).unwrap().position().unwrap();
        assert_eq!(source.cursor(Some(&position)).unwrap(), None);
    }
}

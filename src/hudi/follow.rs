//! Follows a table from a start offset, one completed commit at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::Stream;
use super::changes::{ChangeReader, cursor_at, latest_cursor, writes_between};
use super::net_changes::KeysInMemory;
use super::scan::{Pruning, Snapshot, in_parallel};
use super::schema::TableSchema;
use super::table::Table;
use super::time::{InstantTime, PointInTime};
use super::timeline::Instant;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};

/// Where a streaming reader starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum StartOffset {
    /// The snapshot, and then its changes.
    #[default]
    Earliest,
    Latest,
    /// The changes after this time, or after the commit that it names.
    After(PointInTime),
}

impl std::str::FromStr for StartOffset {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            time => time.parse().map(Self::After).map_err(|why| format!("{why}, nor `earliest` or `latest`")),
        }
    }
}

impl TryFrom<String> for StartOffset {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl StartOffset {
    /// The completion time to read after. `None` starts with a snapshot.
    pub fn cursor(self, table: &Table) -> Result<Option<InstantTime>> {
        match self {
            Self::Earliest => Ok(None),
            Self::Latest => Ok(Some(latest_cursor(table))),
            Self::After(time) => cursor_at(table, time.in_zone(table.config.zone)).map(Some),
        }
    }
}

/// Changes that belong together, and the cursor after them.
pub type CommitChanges = (Stream<ChangeBatch>, InstantTime);

/// Reads a table's changes in the order that its commits completed, after a snapshot if it has no cursor.
pub struct StreamingReader {
    table: Arc<Table>,
    schema: TableSchema,
    output: SchemaRef,
    in_deletes: Vec<String>,
    cursor: Option<InstantTime>,
    pruning: Pruning,
    unread: VecDeque<Instant>,
}

impl StreamingReader {
    /// Deletes hold the key columns and those named in `in_deletes`.
    pub fn new(
        table: Arc<Table>,
        schema: TableSchema,
        output: SchemaRef,
        in_deletes: Vec<String>,
        cursor: Option<InstantTime>,
    ) -> Self {
        Self { table, schema, output, in_deletes, cursor, pruning: Pruning::default(), unread: VecDeque::new() }
    }

    /// Lets it skip what `pruning` rules out.
    pub fn with_pruning(self, pruning: Pruning) -> Self {
        Self { pruning, ..self }
    }

    fn reader(&self) -> Result<ChangeReader> {
        ChangeReader::new(self.table.clone(), self.schema.clone(), self.output.clone(), &self.in_deletes)
    }

    /// Looks for new commits.
    pub fn poll(&mut self) -> Result<()> {
        let table = Table::open(&self.table.storage)?;
        if latest_cursor(&table) != latest_cursor(&self.table) && table.schema()?.columns() != self.schema.columns() {
            let cursor = self.cursor.map_or("the start".into(), String::from);
            let what =
                format!("has changed its columns; start this reader again to go on from {cursor} with the new ones");
            return Err(Error::Changed(table.refusal(what).to_string()));
        }
        if let Some(cursor) = self.cursor {
            self.unread = writes_between(&table, cursor, InstantTime::MAX)?.into();
        }
        self.table = Arc::new(table);
        Ok(())
    }

    /// How many steps are known to be left.
    pub fn unread(&self) -> usize {
        self.unread.len() + usize::from(self.cursor.is_none())
    }

    /// The snapshot if that is still due, or else the next commit that the last poll found.
    pub fn next_commit(&mut self) -> Result<Option<CommitChanges>> {
        if self.cursor.is_none() {
            return self.snapshot(InstantTime::MAX).map(Some);
        }
        let Some(commit) = self.unread.pop_front() else { return Ok(None) };
        let reader = self.reader()?;
        let changes = reader.read(vec![reader.plan(&commit, &self.pruning)?], KeysInMemory::default());
        self.cursor = commit.completed();
        Ok(self.cursor.map(|cursor| (changes, cursor)))
    }

    /// Each key's last change up to `until`. It fails before the first row if any of them is gone.
    pub fn net_changes(mut self, until: InstantTime) -> Result<Stream<ChangeBatch>> {
        let Some(since) = self.cursor else { return Ok(self.snapshot(until)?.0) };
        let reader = self.reader()?;
        let commits = writes_between(&self.table, since, until)?;
        Ok(reader.read(reader.plan_all(&commits, &self.pruning)?, KeysInMemory::default()))
    }

    fn snapshot(&mut self, until: InstantTime) -> Result<CommitChanges> {
        let cursor = latest_cursor(&self.table);
        let as_of = match until >= cursor {
            // Fixed, so that the snapshot holds no commit that completes while its files are listed.
            true => self
                .table
                .timeline
                .commits()
                .rfind(|commit| !commit.action.is_write() || commit.completed() <= Some(cursor))
                .cloned(),
            false => match self.table.timeline.writes().find(|write| write.completed() == Some(until)) {
                Some(write) => Some(write.clone()),
                None => writes_between(&self.table, InstantTime::MIN, until)?.pop(),
            },
        };
        let snapshot =
            Snapshot::new(self.table.clone(), Some(as_of.map_or(InstantTime::MIN, |commit| commit.requested)))?;
        let rows = in_parallel(snapshot.scan(self.output.clone(), &self.pruning)?);
        self.cursor = Some(cursor);
        Ok((Box::new(rows.map(|rows| Ok(ChangeBatch::uniform(Op::Upsert, rows?)))), cursor))
    }
}

//! Reads a stage's inputs: whole at the start, and then what has changed between two of their commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Fields, SchemaRef};
use serde::{Deserialize, Serialize};

use super::epoch_tracker::TableSnapshot;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::hudi::Stream;
use crate::hudi::changes::{ChangeReader, has_write, latest_cursor, writes_between};
use crate::hudi::follow::StreamingReader;
use crate::hudi::metadata::{CommitMetadata, OVERWRITE_OPERATION};
use crate::hudi::position::Position;
use crate::hudi::progress::{Expired, GoneColumn, Progress};
use crate::hudi::scan::{Pruning, Snapshot};
use crate::hudi::schema::{PARTITION_PATH, RECORD_KEY, TableSchema, extended};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::{Action, Instant};
use crate::pipeline::{StageInput, stored_input};
use crate::service::REWRITE_OPERATION;
use crate::sql::{Coverage, Micros, Program, QueryInput, pruning_by_time};
use crate::state::RunStore;
use crate::write::KeyMap;

/// The name under which a stage's table stores its position. No source can have it.
pub const POSITION: &str = "(sql)";

/// A stage's position: its table equals this query over these commits.
#[derive(Serialize, Deserialize)]
pub struct StagePosition {
    /// A checksum.
    pub query: u32,
    /// The version of the SQL dialect, as a later one may give the query another result.
    #[serde(default, skip_serializing_if = "is_first_dialect")]
    pub dialect: u32,
    /// For each input, the completion time of its last commit.
    pub inputs: BTreeMap<String, InstantTime>,
    /// The column by which its rows are kept when their input expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_by: Option<String>,
    /// With `refresh`, when its query was last computed, in milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refreshed_at: Option<i64>,
}

fn is_first_dialect(version: &u32) -> bool {
    *version == 0
}

impl StagePosition {
    /// The version of the dialect that queries are computed in.
    pub const DIALECT: u32 = 1;

    /// That of a table which equals the program's query over the inputs' present snapshots.
    pub fn new(program: &Program, inputs: &[InputReader]) -> Self {
        Self {
            query: program.checksum,
            dialect: Self::DIALECT,
            inputs: inputs.iter().map(|input| (input.origin.name().to_owned(), input.cursor())).collect(),
            kept_by: program.time.as_ref().filter(|_| program.has_kept_input()).map(|time| time.name.clone()),
            refreshed_at: None,
        }
    }

    /// Whether it is of this program's query.
    pub fn is_of(&self, program: &Program) -> bool {
        self.query == program.checksum && self.dialect == Self::DIALECT
    }

    /// Fails if the stored position is not that of a stage.
    pub fn parse(position: &Position) -> Result<Self> {
        position.parse().map_err(|error| Error::Refused(format!("its stored position cannot be read: {error}")))
    }
}

/// One input of a stage, at the snapshot that the stage has taken.
pub struct InputReader {
    pub origin: StageInput,
    /// As it was when the query was planned.
    pub schema: TableSchema,
    /// The columns that its database or its query gave it then.
    pub filled: Option<Fields>,
    gone: BTreeMap<String, GoneColumn>,
    expired: Option<Expired>,
    pub snapshot: TableSnapshot,
}

impl InputReader {
    /// Takes the schema that the table has in `snapshot`.
    pub fn new(origin: StageInput, snapshot: TableSnapshot, filled: Option<Fields>) -> Result<Self> {
        // `filled` may be newer than the snapshot.
        let gone = match filled {
            Some(_) => Progress::load(&Table::open(&snapshot.table.storage)?)?.1.gone_columns,
            None => BTreeMap::new(),
        };
        let expired = Progress::last_commit(&snapshot.table)?.and_then(|(_, progress)| progress.expired);
        Ok(Self { origin, schema: snapshot.table.schema()?, filled, gone, expired, snapshot })
    }

    /// What had expired under `stages: keep` by this completion time.
    pub fn expired_at(&self, cursor: InstantTime) -> Result<Option<Expired>> {
        let table = &self.snapshot.table;
        let write = match table.timeline.writes().find(|write| write.completed() == Some(cursor)) {
            Some(write) => Some(write.clone()),
            None => writes_between(table, InstantTime::MIN, cursor)?.pop(),
        };
        let progress = write.map(|write| Progress::of_commit(table, &write)).transpose()?.flatten();
        Ok(progress.and_then(|progress| progress.expired))
    }

    /// Whether it has only dropped partitions whose results stages keep.
    fn is_kept_expiry(&self, commit: &Instant) -> Result<bool> {
        if commit.action != Action::ReplaceCommit {
            return Ok(false);
        }
        let expired = Progress::of_commit(&self.snapshot.table, commit)?.and_then(|progress| progress.expired);
        Ok(expired.is_some_and(|expired| expired.instant == commit.requested))
    }

    /// The whole table, as a query with `refresh` reads it.
    pub fn whole(&self) -> Result<Snapshot> {
        let table = Arc::new(Table::open(&self.snapshot.table.storage)?);
        let last_write = self.snapshot.table.timeline.writes().max_by_key(|write| write.completed());
        Snapshot::new(table, Some(last_write.map_or(InstantTime::MIN, |write| write.requested)))
    }

    /// The table as a query is planned over it.
    pub fn input(&self) -> QueryInput {
        let stored =
            stored_input(&self.snapshot.table.config, self.schema.columns().clone(), self.snapshot.is_append_only);
        stored.narrowed(self.filled.as_ref(), self.gone.clone()).after(self.expired.clone())
    }

    /// The completion time up to which the snapshot has every write.
    pub fn cursor(&self) -> InstantTime {
        latest_cursor(&self.snapshot.table)
    }

    /// The columns that the query uses, and those that tell rows apart.
    fn columns(&self, used: &SchemaRef) -> Result<SchemaRef> {
        let config = &self.snapshot.table.config;
        let by_partition = !config.has_global_keys() && !config.layout.partition_by.is_empty();
        Ok(extended(
            used,
            self.schema.select(std::iter::once(RECORD_KEY).chain(by_partition.then_some(PARTITION_PATH)))?.fields(),
        ))
    }

    /// Its commit in a stage's position, if it still has that, and has not been restored to before it.
    pub fn cursor_in(&self, position: &StagePosition) -> Result<Option<InstantTime>> {
        let Some(cursor) = position.inputs.get(self.origin.name()).copied() else { return Ok(None) };
        Ok(has_write(&self.snapshot.table, cursor)?.then_some(cursor))
    }

    /// All rows as of the completion time `until`, in the columns that are used and those that tell rows apart. Some
    /// that are outside `times` are left out.
    pub fn rows(&self, used: &QueryInput, until: InstantTime, times: Option<&Coverage>) -> Result<Stream<ChangeBatch>> {
        // The snapshot's timeline may lack a compaction whose inputs have been cleaned.
        let table = Arc::new(Table::open(&self.snapshot.table.storage)?);
        if !table.config.has_meta_columns() {
            return Err(table.refusal("has no meta columns, so its changes cannot be told"));
        }
        // Any other view is given all rows, as it may be told of changes to them.
        let bounded = times.zip(used.time.as_ref()).filter(|(times, _)| times.results_before < Micros::MAX);
        let pruning = bounded.map(|(times, time)| pruning_by_time(times, time, self.schema.columns(), &table.config));
        let reader = StreamingReader::new(table, self.schema.clone(), self.columns(&used.columns)?, Vec::new(), None);
        self.watched(reader.with_pruning(pruning.unwrap_or_default()).net_changes(until))
    }

    /// Fails unless its snapshot has the columns that the query was planned for.
    pub fn check_schema(&self) -> Result<()> {
        match self.snapshot.table.schema()?.has_columns_of(&self.schema) {
            true => Ok(()),
            false => Err(Error::Changed(format!("its input {} has other columns", self.origin.name()))),
        }
    }

    /// Those after `since`, up to `until`, which the snapshot has. The keys that it has seen spill to `scratch`.
    pub fn changes(
        &self,
        used: &QueryInput,
        since: InstantTime,
        until: InstantTime,
        scratch: &Arc<RunStore>,
    ) -> Result<Stream<ChangeBatch>> {
        let (table, name) = (&self.snapshot.table, self.origin.name().to_owned());
        self.check_schema()?;
        let read = || -> Result<Stream<ChangeBatch>> {
            let (mut commits, is_kept) = (Vec::new(), used.time.as_ref().is_some_and(|time| time.is_kept));
            for commit in writes_between(table, since, until)? {
                if !self.is_kept_expiry(&commit)? {
                    commits.push(commit);
                } else if !is_kept && self.expired.is_none() {
                    return Err(Error::Changed(format!("its input {name} has begun to expire")));
                } else if !is_kept {
                    commits.push(commit);
                }
            }
            if until < since {
                return Err(table.refusal("has lost commits"));
            }
            let reader = ChangeReader::new(table.clone(), self.schema.clone(), self.columns(&used.columns)?, &[])?;
            let planned = reader.plan_all(&commits, &Pruning::default())?;
            if !self.snapshot.is_append_only {
                return Ok(reader.read(planned, KeyMap::new(scratch)));
            }
            for commit in commits.iter().filter(|_| table.config.is_ours()) {
                let metadata: CommitMetadata = table.read(commit)?;
                let overwrites = metadata.is(OVERWRITE_OPERATION) && metadata.replaced().next().is_some();
                if overwrites || metadata.is(REWRITE_OPERATION) || reader.renames_columns(commit.requested) {
                    return Err(Error::Changed(format!("the rows of its input {name} were written again")));
                }
            }
            // One by one, as its rows may share a key.
            let scratch = scratch.clone();
            let changes = planned.into_iter().flat_map(move |commit| reader.read(vec![commit], KeyMap::new(&scratch)));
            Ok(Box::new(changes.map(move |changes| match changes? {
                changes if changes.ops.contains(&Op::Delete) => {
                    Err(Error::Changed(format!("rows were deleted from its input {name}")))
                }
                changes => Ok(changes),
            })))
        };
        self.watched(read())
    }

    /// Files that are gone are no fault of the stage, which then starts from a later snapshot.
    fn watched(&self, changes: Result<Stream<ChangeBatch>>) -> Result<Stream<ChangeBatch>> {
        let name = self.origin.name().to_owned();
        let lost = move |why: Error| Error::Changed(format!("it cannot go on with its input {name} ({why})"));
        match changes {
            Ok(changes) => Ok(Box::new(
                changes.map(move |batch| batch.map_err(|error| if error.is_not_found() { lost(error) } else { error })),
            )),
            Err(error) if error.is_not_found() || matches!(error, Error::Refused(_)) => Err(lost(error)),
            Err(error) => Err(error),
        }
    }
}

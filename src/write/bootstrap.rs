//! Index bootstrap: reads the keys a table already holds, and sends each to the assigner that owns it.
//!
//! It is a dataflow of its own for each table, which ends before the table attaches to a chain.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::{Array, AsArray, RecordBatch, StringArray};
use serde::{Deserialize, Serialize};

use super::assigner::Assigner;
use super::index::KeyState;
use super::partial_index::{InputKeys, input_bits};
use super::{LEADER, Registered, TableId, WorkerTables, WriteContext};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::wire::{encode, message};
use crate::dataflow::{Context, Flow, Operator, Scope, TaskPool, Tasks};
use crate::hudi::base_file::ParquetFile;
use crate::hudi::input_column::INPUT;
use crate::hudi::kept_rows::VALID_TO;
use crate::hudi::keygen::KeyHash;
use crate::hudi::merge::SliceReader;
use crate::hudi::ordering::{OrderingColumn, OwnedOrdering};
use crate::hudi::schema::{COMMIT_TIME, RECORD_KEY};
use crate::hudi::time::InstantTime;
use crate::hudi::tombstones;
use crate::hudi::view::{DataFile, FileSlice};

/// Smaller files are not worth opening twice to count their rows beforehand.
const COUNTED_FILE_BYTES: u64 = 1 << 20;
/// Reading is faster than indexing, so a loader stays only so many batches ahead.
const BATCHES_AHEAD: usize = 32;

const NAME: &str = "IndexBootstrap";

/// What an assigner is told of the table as it was opened.
#[derive(Serialize, Deserialize)]
pub enum Stored {
    /// About so many keys will come from one loader.
    Expected(usize),
    /// `columns` are the record keys and ordering values that `rows` point into.
    Keys {
        group: u32,
        columns: Arc<KeyColumns>,
        rows: Vec<(u32, KeyHash)>,
    },
    /// Keys that are deleted, or were seen lately, or else the ordering values of one input of partial rows.
    Remembered(Vec<(KeyHash, KeyState, OwnedOrdering)>),
    Counted {
        group: u32,
        rows: u64,
    },
    BytesPerRow(f64),
    Failed(Error),
}

/// Record keys, and their ordering values.
#[derive(Serialize, Deserialize)]
pub struct KeyColumns(#[serde(with = "crate::base::encoding::array")] pub StringArray, pub Option<OrderingColumn>);

message!(Error);
message!(Stored, |stored: &Self| {
    let Stored::Keys { group, columns, rows } = stored else { return encode(stored) };
    // Without the keys of other workers.
    let picked: Vec<_> = rows.iter().map(|(row, _)| *row).collect();
    let keys = StringArray::from_iter_values(picked.iter().map(|row| columns.0.value(*row as usize)));
    let columns = Arc::new(KeyColumns(keys, columns.1.as_ref().map(|ordering| ordering.pick(&picked))));
    let rows = (0..).zip(rows.iter().map(|(_, key)| *key)).collect();
    encode(&Stored::Keys { group: *group, columns, rows })
});

/// Registers the table on this worker, and fills its index. The leader tells `done` once all workers have.
pub fn index_bootstrap(
    scope: Scope,
    context: &Context,
    tables: &WorkerTables,
    (id, table): (TableId, &Arc<WriteContext>),
    mut done: Option<Sender<Result<()>>>,
) -> Registered {
    let assigner = Assigner::new(table.clone(), &context.budget, scope.index(), scope.peers());
    let registered = tables.register(id, table.clone(), assigner);
    let stored = read_keys(scope, context, table.clone(), registered.is_closed.clone());

    let mut operator = Operator::new(NAME, scope, context);
    let mut input = operator.input(stored);
    let (mut output, failures) = operator.output();
    let tables = tables.clone();
    operator.build(move || {
        for (_, stored) in input.receive() {
            if let Err(error) = tables.with_assigner(id, |assigner| assigner.load(&stored)) {
                output.send(0, LEADER, error);
            }
        }
        output.advance(input.frontier());
    });

    let mut operator = Operator::new(NAME, scope, context);
    let mut input = operator.input(failures);
    operator.build(move || {
        let failure = input.receive().into_iter().next().map(|(_, error)| error);
        if let Some(done) = done.take_if(|_| failure.is_some() || input.frontier().is_none()) {
            _ = done.send(failure.map_or(Ok(()), Err));
        }
    });
    registered
}

fn read_keys<'scope>(
    scope: Scope<'scope>,
    context: &Context,
    table: Arc<WriteContext>,
    is_closed: Flag,
) -> Flow<'scope, Stored> {
    let (worker, workers) = (scope.index(), scope.peers());
    let mut operator = Operator::new(NAME, scope, context);
    let (mut output, stored) = operator.output();
    let mut tasks = Tasks::new(&operator, TaskPool::Index);
    if !table.is_retyped && (table.spec.layout.buckets.is_none() || table.spec.drop_duplicates) {
        tasks.spawn_stream((), move |send| Loader { context: table, worker, workers, is_closed, send }.load());
    }
    operator.build(move || {
        for ((), result) in tasks.results() {
            let (owner, message) = result.unwrap_or_else(|error| (worker, Stored::Failed(error)));
            output.send(0, owner, message);
        }
        if tasks.running() == 0 {
            output.advance(None);
        }
    });
    stored
}

struct Loader<'a> {
    context: Arc<WriteContext>,
    worker: usize,
    workers: usize,
    is_closed: Flag,
    send: &'a dyn Fn((usize, Stored)),
}

impl Loader<'_> {
    fn load(&self) -> Result<()> {
        let (context, spec) = (&self.context, &self.context.spec);
        let own = context.slices.iter().enumerate().filter(|(_, (_, home))| *home == self.worker);
        if spec.has_record_index() && !spec.layout.has_history() {
            let bases = own.clone().filter_map(|(_, (slice, _))| slice.base.as_ref());
            let rows = bases.filter(|base| base.size >= COUNTED_FILE_BYTES).map(|base| self.rows_in(base));
            let keys = rows.sum::<Result<usize>>()? / self.workers;
            (0..self.workers).filter(|_| keys > 0).for_each(|owner| (self.send)((owner, Stored::Expected(keys))));
        }
        let mut sent = VecDeque::new();
        for (group, (slice, _)) in own {
            let may_be_filled = !spec.is_bulk() && slice.base_bytes() < spec.file_size.small;
            let newest = slice.files().last().map_or(InstantTime::MIN, |file| file.instant);
            let rows = match spec.remember_for {
                _ if spec.has_record_index() => self.load_keys(group as u32, slice, &mut sent)?,
                None if spec.drop_duplicates => self.load_keys(group as u32, slice, &mut sent)?,
                Some(_) if spec.drop_duplicates && self.remembered(newest).is_some() => self.load_recent_keys(slice)?,
                _ if may_be_filled => self.scan(slice, &[], |_| Ok(()))?,
                _ => continue,
            };
            (self.send)((self.worker, Stored::Counted { group: group as u32, rows }));
        }
        let largest = context.slices.iter().filter_map(|(slice, _)| slice.base.as_ref()).max_by_key(|base| base.size);
        if let Some(base) = largest
            && let Some(bytes) = spec.file_size.bytes_per_row(base.size, self.rows_in(base)? as u64)
        {
            (self.send)((self.worker, Stored::BytesPerRow(bytes)));
        }
        if spec.keeps_tombstones() { self.load_tombstones() } else { Ok(()) }
    }

    fn rows_in(&self, base: &DataFile) -> Result<usize> {
        Ok(ParquetFile::open(self.context.spec.storage.open(&base.path)?)?.rows())
    }

    /// Returns the number of rows.
    fn scan(
        &self,
        slice: &FileSlice,
        columns: &[&str],
        mut each: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<u64> {
        let schema = &self.context.schema;
        let mut rows = 0;
        for batch in SliceReader::new(self.context.table.clone(), schema, schema.select(columns)?)?.read(slice.clone())
        {
            if self.is_closed.is_raised() {
                return Err(Error::Unavailable("the table was closed".into()));
            }
            let batch = batch?;
            rows += batch.num_rows() as u64;
            each(batch)?;
        }
        Ok(rows)
    }

    fn load_keys(&self, group: u32, slice: &FileSlice, sent: &mut VecDeque<Weak<KeyColumns>>) -> Result<u64> {
        let spec = &self.context.spec;
        let ordering = if spec.has_record_index() { &spec.layout.ordering[..] } else { &[] };
        let mut columns: Vec<_> = ordering.iter().map(String::as_str).chain([RECORD_KEY]).collect();
        columns.extend(spec.layout.has_history().then_some(VALID_TO));
        columns.extend(spec.is_partial().then_some(INPUT));
        columns.extend(spec.inputs.iter().filter_map(|input| input.ordering.as_deref()));
        self.scan(slice, &columns, |batch| {
            // No change concerns a closed version.
            let batch = if spec.layout.has_history() { spec.present_rows(batch)? } else { batch };
            let keys = batch[RECORD_KEY].as_string::<i32>();
            let ordering = match spec.is_partial() {
                true => Some(OrderingColumn::Int(input_bits(spec, &batch))),
                false => OrderingColumn::of(&batch, ordering)?.pop(),
            };
            self.load_input_orderings(&batch)?;
            let columns = Arc::new(KeyColumns(keys.clone(), ordering));
            let rows = (0..keys.len()).map(|row| (row as u32, KeyHash::of(keys.value(row))));
            self.scatter(rows, |(_, key)| *key, |rows| Stored::Keys { group, columns: columns.clone(), rows });
            sent.push_back(Arc::downgrade(&columns));
            if sent.len() > BATCHES_AHEAD
                && let Some(oldest) = sent.pop_front()
            {
                // Not for ever, as the dataflow may have been torn down with the batch in it.
                for _ in (0..1000).take_while(|_| oldest.strong_count() > 0) {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            Ok(())
        })
    }

    fn load_input_orderings(&self, rows: &RecordBatch) -> Result<()> {
        for input in &self.context.spec.inputs {
            let Some(name) = &input.ordering else { continue };
            let (values, input_keys) = (OrderingColumn::new(&rows[name])?.into_bytes(), InputKeys::new(input));
            let keys = KeyHash::of_all(rows[RECORD_KEY].as_string()).into_iter().enumerate();
            let entry = |(row, key)| Some((input_keys.of(key), KeyState::Stored(0), values.get(row)?.into()));
            self.scatter(keys.filter_map(entry), |(key, ..)| *key, Stored::Remembered);
        }
        Ok(())
    }

    fn load_recent_keys(&self, slice: &FileSlice) -> Result<u64> {
        let columns: Vec<_> = self.context.spec.key.iter().map(String::as_str).chain([COMMIT_TIME]).collect();
        self.scan(slice, &columns, |batch| {
            let keys = self.context.generator.keys(&batch, &mut Vec::new())?;
            let recent = batch[COMMIT_TIME].as_string::<i32>().iter().enumerate().filter_map(|(row, time)| {
                Some((
                    KeyHash::of(keys.value(row)),
                    self.remembered(InstantTime::parse(time?)?)?,
                    OwnedOrdering::Int(0),
                ))
            });
            self.scatter(recent, |(key, ..)| *key, Stored::Remembered);
            Ok(())
        })
    }

    fn load_tombstones(&self) -> Result<()> {
        let storage = &self.context.spec.storage;
        // Every worker must get the same list, so only files from before the table was opened count.
        let files =
            tombstones::list(storage)?.into_iter().filter(|file| self.context.table.timeline.is_committed(file.newest));
        for file in files.skip(self.worker).step_by(self.workers).filter(|file| self.remembered(file.newest).is_some())
        {
            let rows = tombstones::read(storage, &file)?
                .into_iter()
                .filter(|(instant, _)| Some(*instant) >= self.context.truncated_at);
            let recent = rows.filter_map(|(instant, tombstone)| {
                Some((tombstone.key, self.remembered(instant)?, tombstone.ordering))
            });
            self.scatter(recent, |(key, ..)| *key, Stored::Remembered);
        }
        Ok(())
    }

    /// The state of a key that `instant` began to remember, unless its retention has passed.
    fn remembered(&self, instant: InstantTime) -> Option<KeyState> {
        let age = self.context.opened_at.since(tombstones::committed_at(&self.context.table, instant));
        self.context.spec.remember_for?.checked_sub(age).map(KeyState::until)
    }

    fn scatter<T>(
        &self,
        items: impl Iterator<Item = T>,
        key: impl Fn(&T) -> KeyHash,
        message: impl Fn(Vec<T>) -> Stored,
    ) {
        let mut shares: Vec<_> = (0..self.workers).map(|_| Vec::new()).collect();
        items.for_each(|item| shares[key(&item).worker(self.workers)].push(item));
        shares.into_iter().enumerate().for_each(|(owner, share)| (self.send)((owner, message(share))));
    }
}

//! Index bootstrap: reads the keys that a table holds, or that have changed since its snapshot, and sends each to the assigner that owns it.
//!
//! It is a dataflow of its own for each table, which ends before the table attaches to a chain.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use arrow::array::StringArray;
use serde::{Deserialize, Serialize};

use super::assigner::Assigner;
use super::assigner_queue::AssignerQueue;
use super::index::KeyState;
use super::index_loader::IndexLoader;
use super::{LEADER, Registered, TableId, WorkerTables, WriteContext};
use crate::base::error::{Error, Result};
use crate::dataflow::wire::{encode, message};
use crate::dataflow::{Context, Flow, Operator, Scope, TaskPool, Tasks};
use crate::hudi::keygen::KeyHash;
use crate::hudi::ordering::{OrderingColumn, OwnedOrdering};
use crate::state::RunStore;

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
    /// One without a state is forgotten. The loader watches the pointer, to learn when they have been taken.
    Remembered(Vec<(KeyHash, Option<KeyState>, OwnedOrdering)>, #[serde(skip)] Arc<()>),
    /// The keys of the rows that a replayed commit has deleted.
    Deleted(Vec<KeyHash>),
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
    let columns = Arc::new(KeyColumns(keys, columns.1.as_ref().map(|ordering| ordering.pick(&picked)).transpose()?));
    let rows = (0..).zip(rows.iter().map(|(_, key)| *key)).collect();
    encode(&Stored::Keys { group: *group, columns, rows })
});

/// Registers the table on this worker, and fills its index. The leader tells `done` once all workers have.
pub fn index_bootstrap(
    scope: Scope,
    context: &Context,
    tables: &WorkerTables,
    (id, table, store): (TableId, &Arc<WriteContext>, &Arc<RunStore>),
    mut done: Option<Sender<Result<()>>>,
) -> Registered {
    let assigner = Assigner::new(table.clone(), store, scope.index(), scope.peers());
    let registered = tables.register(id, table.clone(), assigner, store);
    let stored = read_keys(scope, context, table.clone(), store.clone());

    let mut operator = Operator::new(NAME, scope, context);
    let mut input = operator.input(stored);
    let (mut output, failures) = operator.output();
    let (tables, mut queue) = (tables.clone(), AssignerQueue::new(&operator, context));
    operator.build(move || {
        for (_, stored) in input.receive() {
            if let Some(assigner) = tables.assigner(id) {
                queue.push((), assigner, false, move |assigner| assigner.load(&stored));
            }
        }
        if let Some(error) = queue.poll().into_iter().find_map(|((), outcome)| outcome.err()) {
            output.send(0, LEADER, error);
        }
        if queue.labels().next().is_none() {
            output.advance(input.frontier());
        }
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
    store: Arc<RunStore>,
) -> Flow<'scope, Stored> {
    let (worker, workers) = (scope.index(), scope.peers());
    let mut operator = Operator::new(NAME, scope, context);
    let (mut output, stored) = operator.output();
    let mut tasks = Tasks::new(&operator, TaskPool::Index);
    if !table.is_retyped && (table.spec.layout.buckets.is_none() || table.spec.drop_duplicates) {
        tasks.spawn_stream((), move |send| IndexLoader::new(table, store, (worker, workers), send).load());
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

//! Reads and decodes the splits of a source that another process leads.
//!
//! Every process has planned the whole pipeline, so a chunk names only its split and its tables. Whatever is amiss, be it
//! a bad record or a file that this machine lacks, the chunk is declined, and its leader decodes it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::{Batches, CHUNKS_AT_ONCE, ChunkDecoder, Route};
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::{Channel, credits};
use crate::dataflow::wire::message;
use crate::dataflow::{Context, Flow, Operator, Reservation, TaskPool, Tasks, earliest};
use crate::pipeline::{Definition, Plan, SourceInput, TablePlan};
use crate::source::files::Checksum;
use crate::source::{Delivery, Split, SplitReader, other_source};
use crate::write::{DecodedChunk, InputId, LEADER, RoutedChunk, WorkerTables};

/// A process runs one job.
static SOURCES: OnceLock<HashMap<String, RemoteSource>> = OnceLock::new();
static RECORDS: AtomicU64 = AtomicU64::new(0);

struct RemoteSource {
    reader: Box<dyn SplitReader>,
    tables: Vec<TablePlan>,
}

/// Makes this process ready to decode for the others. `plan` has all their sources.
pub fn prepare(plan: &Plan, once: bool) {
    let mut sources = HashMap::new();
    for together in &plan.sources {
        for (place, source) in together.sources.iter().enumerate() {
            let reader = source.input.as_ref().and_then(|input| match input {
                SourceInput::Records(records) => records.split_reader(&together.demand(place, once)),
                SourceInput::Database(database) => Some(database.split_reader()),
            });
            if let Some(reader) = reader {
                sources.insert(source.name.clone(), RemoteSource { reader, tables: together.tables.clone() });
            }
        }
    }
    SOURCES.get_or_init(|| sources);
}

/// Fetches from a source for its leader, until that ends the channel.
pub fn fetch_for(source: &str, leader: Channel) {
    if let Ok(source) = source_named(source) {
        source.reader.fetch_for(leader);
    }
}

/// Closes the readers, once every leader is done.
pub fn close_readers() {
    for source in SOURCES.get().into_iter().flat_map(HashMap::values) {
        source.reader.close();
    }
}

/// How many records this process has decoded for the others.
pub fn records_decoded() -> u64 {
    RECORDS.load(Ordering::Relaxed)
}

/// Where another process can read a chunk, and the inputs that it is for.
pub struct RemoteSplit {
    source: String,
    split: Split,
    records: usize,
    routes: Vec<Arc<Route>>,
}

impl RemoteSplit {
    /// `None` unless the chunk has a split, and is for every table of its source, of which none needs this process.
    pub fn of(delivery: &mut Delivery, decoder: &ChunkDecoder) -> Option<Self> {
        let (split, records) = (delivery.chunk.split.take()?, delivery.chunk.records);
        let routes = decoder.routes.get(&split.source_table())?;
        let can_be_remote = routes.iter().all(|route| delivery.tables.contains(&route.id) && route.can_be_remote());
        can_be_remote.then(|| Self { source: decoder.source.clone(), split, records, routes: routes.clone() })
    }

    /// As [`Split::holder`].
    pub fn holder(&self) -> Option<usize> {
        self.split.holder()
    }

    /// The message for the other process.
    pub fn remote_chunk(&self, sequence: u64, held: Arc<Reservation>) -> RemoteChunk {
        let inputs = self.routes.iter().map(|route| (route.id, route.definition)).collect();
        let (source, split) = (self.source.clone(), self.split.clone());
        RemoteChunk { sequence, source, split, records: self.records, inputs, held }
    }

    /// Takes in what the other process has counted, unless it has declined the chunk.
    pub fn hear(&self, counts: Option<&ChunkCounts>) {
        if let Some(range) = self.split.unread() {
            range.hear(counts.and_then(|counts| counts.checksum));
        }
        for (route, counts) in self.routes.iter().zip(counts.iter().flat_map(|counts| &counts.inputs)) {
            let mut summary = route.summary.lock();
            summary.rows_in += counts.rows_in;
            summary.expired += counts.expired;
        }
    }
}

/// Asks another process to decode a chunk.
#[derive(Serialize, Deserialize)]
pub struct RemoteChunk {
    sequence: u64,
    source: String,
    split: Split,
    records: usize,
    inputs: Vec<(InputId, Option<Definition>)>,
    #[serde(with = "credits")]
    held: Arc<Reservation>,
}

/// What became of it.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub sequence: u64,
    /// `None` if it is declined.
    pub counts: Option<ChunkCounts>,
}

/// What the leader must know of a chunk that another process has decoded.
#[derive(Serialize, Deserialize)]
pub struct ChunkCounts {
    inputs: Vec<RowCounts>,
    checksum: Option<Checksum>,
}

/// What a chunk has had for one input.
#[derive(Serialize, Deserialize)]
struct RowCounts {
    rows_in: u64,
    expired: u64,
}

message!(RemoteChunk);
message!(Answer);

/// Builds the operator. Returns the chunks that it has decoded, and its answers.
pub fn decode_remotely<'scope>(
    chunks: Flow<'scope, RemoteChunk>,
    context: &Context,
    tables: WorkerTables,
) -> (Flow<'scope, DecodedChunk>, Flow<'scope, Answer>) {
    let own_worker = chunks.scope().index();
    let mut operator = Operator::new("Decode", chunks.scope(), context);
    let mut input = operator.input(chunks);
    let (mut output, decoded) = operator.output();
    let (mut answers, answered) = operator.output();
    let mut tasks = Tasks::<u64, (Batches, ChunkCounts)>::new(&operator, TaskPool::Decode);
    let (mut waiting, mut running) = (BTreeMap::new(), BTreeMap::new());
    operator.build(move || {
        waiting.extend(input.receive().into_iter().map(|(checkpoint, chunk)| (chunk.sequence, (checkpoint, chunk))));
        for (sequence, result) in tasks.results() {
            let Some((checkpoint, held)) = running.remove(&sequence) else { continue };
            let (tables, counts) = result.inspect_err(|why| log::debug!("a chunk is declined: {why}")).ok().unzip();
            if let Some(tables) = tables {
                let chunk = RoutedChunk { sequence, tables, held };
                output.send(checkpoint, own_worker, DecodedChunk { fill_sequence: None, chunk });
            }
            answers.send(0, LEADER, Answer { sequence, counts });
        }
        while running.len() < CHUNKS_AT_ONCE
            && let Some((sequence, (checkpoint, chunk))) = waiting.pop_first()
        {
            let routes = routes_of(&chunk, &tables);
            running.insert(sequence, (checkpoint, chunk.held));
            tasks.spawn(sequence, move || decode(chunk.source, &chunk.split, chunk.records, routes?));
        }
        let oldest = running.values().map(|(checkpoint, _)| *checkpoint).next();
        let frontier = earliest([input.frontier(), oldest]);
        output.advance(frontier);
        if frontier.is_none() {
            answers.advance(None);
        }
    });
    (decoded, answered)
}

fn source_named(name: &str) -> Result<&'static RemoteSource> {
    SOURCES.get().and_then(|sources| sources.get(name)).ok_or_else(other_source)
}

fn routes_of(chunk: &RemoteChunk, tables: &WorkerTables) -> Result<Vec<Arc<Route>>> {
    let plans = &source_named(&chunk.source)?.tables;
    let route = |(id, definition): &(InputId, Option<Definition>)| {
        let context = tables.context(id.table)?;
        let plan =
            plans.iter().find(|plan| Some(plan.definition) == *definition && plan.spec.name == context.spec.name)?;
        Some(Arc::new(Route::of_input(*id, context, plan)))
    };
    chunk
        .inputs
        .iter()
        .map(route)
        .collect::<Option<_>>()
        .ok_or_else(|| Error::Changed("a table is another here".into()))
}

fn decode(source: String, split: &Split, records: usize, routes: Vec<Arc<Route>>) -> Result<(Batches, ChunkCounts)> {
    let parts = source_named(&source)?.reader.read(split)?;
    if !parts.schema_changes.is_empty() {
        return Err(Error::Changed("its source has changed".into()));
    }
    let checksum = parts.checksum;
    let wanted: Vec<_> = routes.iter().map(|route| route.id).collect();
    let mut decoder = ChunkDecoder { is_load: matches!(split, Split::Load(_)), ..ChunkDecoder::new(source) };
    decoder.routes.insert(split.source_table(), routes.clone());
    let batches = Arc::new(decoder).route(&parts.tables.into(), &wanted);
    if let Some((_, Err(error))) = batches.iter().find(|(_, batch)| batch.is_err()) {
        return Err(error.clone());
    }
    RECORDS.fetch_add(checksum.map_or(records as u64, |checksum| checksum.lines), Ordering::Relaxed);
    let counts = |route: &Arc<Route>| {
        let summary = route.summary.lock();
        RowCounts { rows_in: summary.rows_in, expired: summary.expired }
    };
    Ok((batches, ChunkCounts { inputs: routes.iter().map(counts).collect(), checksum }))
}

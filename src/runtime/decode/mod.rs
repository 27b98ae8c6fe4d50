//! The decode operator: turns a chunk into keyed rows for each table, and deals with bad records.

mod redaction;
mod rejected;
mod remote;
mod route;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use foldhash::HashMap;

pub use self::redaction::{IMAGES, Redaction};
use self::rejected::Rejected;
pub use self::rejected::parse_key;
pub use self::remote::{
    Answer, RemoteChunk, RemoteSplit, close_readers, decode_remotely, fetch_for, prepare, records_decoded,
};
pub use self::route::{InputOptions, Route, RouteOptions};
use super::rebalancer::QueuedChunk;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::base::signal::EventSender;
use crate::dataflow::cluster::break_up;
use crate::dataflow::wire::WireMessage;
use crate::dataflow::{Context, Flow, Operator, Reservation, TaskPool, Tasks, earliest};
use crate::format::render::json_text;
use crate::format::{Decoded, Origin, Origins, Reject};
use crate::source::{Delivery, Parts, SchemaChange};
use crate::write::{ChainEvent, DecodedChunk, InputId, KeyedBatch, LEADER, RoutedChunk, SetAside, TableId};

/// The record key of the one row of a stage that has no key.
const ONLY_KEY: &str = "__all__";

/// Of the chunks that a worker has read as it decodes them, one is read while another is decoded.
const CHUNKS_AT_ONCE: usize = 2;

/// For each table its rows, or why it must stop.
pub type Batches = Vec<(TableId, Result<KeyedBatch>)>;

/// A chunk on its way to a worker of the process that read it.
pub struct SourceChunk {
    pub sequence: u64,
    /// As [`DecodedChunk::fill_sequence`].
    pub fill_sequence: Option<u64>,
    pub decoding: Decoding,
    pub held: Arc<Reservation>,
}

/// The ways in which a chunk can be decoded.
pub struct Decoding {
    /// In this process.
    pub decode: Box<dyn FnOnce() -> Batches + Send>,
    /// Whether that has yet to read the records, which a worker must not wait for.
    pub blocks: bool,
    /// Set if another process could decode it.
    pub split: Option<RemoteSplit>,
}

impl WireMessage for QueuedChunk {}

/// Builds the operator.
pub fn decode<'scope>(chunks: Flow<'scope, QueuedChunk>, context: &Context) -> Flow<'scope, DecodedChunk> {
    let own_worker = chunks.scope().index();
    let mut operator = Operator::new("Decode", chunks.scope(), context);
    let mut input = operator.input(chunks);
    let (mut output, decoded) = operator.output();
    let activator = operator.activator();
    let mut tasks = Tasks::<u64, Batches>::new(&operator, TaskPool::Decode);
    let (mut queue, mut running) = (VecDeque::new(), BTreeMap::new());
    operator.build(move || {
        queue.extend(input.receive());
        let mut done = tasks.results();
        // One chunk at a time, so that its rows are still in the cache for the operators that follow.
        if running.len() < CHUNKS_AT_ONCE
            && let Some((checkpoint, QueuedChunk(chunk, token))) = queue.pop_front()
        {
            let SourceChunk { sequence, fill_sequence, decoding: Decoding { decode, blocks, .. }, held } = chunk;
            running.insert(sequence, (checkpoint, fill_sequence, held, token));
            match blocks {
                true => tasks.spawn(sequence, move || Ok(decode())),
                false => done.push((sequence, Ok(decode()))),
            }
        }
        for (sequence, tables) in done {
            let Some((checkpoint, fill_sequence, held, _token)) = running.remove(&sequence) else { continue };
            // Only a panic ends a task without its batches, and only a cluster has such tasks.
            let chunk = RoutedChunk { sequence, tables: tables.unwrap_or_else(|error| break_up(error)), held };
            let worker = if fill_sequence.is_some() { LEADER } else { own_worker };
            output.send(checkpoint, worker, DecodedChunk { fill_sequence, chunk });
        }
        if !queue.is_empty() && running.len() < CHUNKS_AT_ONCE {
            activator.activate();
        }
        // A chunk that was declined comes late.
        let unsent = queue.iter().map(|(checkpoint, _)| checkpoint).chain(running.values().map(|chunk| &chunk.0));
        output.advance(earliest([input.frontier(), unsent.min().copied()]));
    });
    decoded
}

/// The inputs of one source that were attached when a chunk was read.
pub struct ChunkDecoder {
    pub source: String,
    /// By the number of their source table in the chunk's parts.
    pub routes: HashMap<usize, Vec<Arc<Route>>>,
    pub rejects: Option<Arc<Route>>,
    pub redaction: Arc<Redaction>,
    pub is_load: bool,
    /// `None` in a process that does not lead the source.
    pub events: Option<EventSender<ChainEvent>>,
}

impl ChunkDecoder {
    /// For a source's stream, without tables or a place for bad records.
    pub fn new(source: String) -> Self {
        Self {
            source,
            routes: HashMap::default(),
            rejects: None,
            redaction: Arc::default(),
            is_load: false,
            events: None,
        }
    }

    /// Decodes a chunk, and keys its rows for the tables that it is delivered to and for the rejects table.
    pub fn decode(self: &Arc<Self>, Delivery { chunk, tables: wanted, .. }: Delivery) -> Batches {
        let Parts { tables, schema_changes, missing, .. } = match (chunk.decode)() {
            Ok(parts) => parts,
            Err(error) => return wanted.iter().map(|input| (input.table, Err(error.clone()))).collect(),
        };
        let mut batches = self.route(&tables.into(), &wanted);
        if let Some(missing) = missing {
            let routes = self.routes.values().flatten().filter(|route| wanted.contains(&route.id));
            batches.extend(routes.map(|route| (route.id.table, self.key_missing(route, &missing))));
        }
        for SchemaChange { source_table, what } in schema_changes {
            let routes = source_table.and_then(|number| self.routes.get(&number)).into_iter().flatten();
            for route in routes.filter(|route| wanted.contains(&route.id)) {
                batches.push((route.id.table, Err(Error::Changed(what.clone()))));
            }
            if let Some(events) = &self.events {
                events.send(ChainEvent::SchemaChanged(what));
            }
        }
        batches
    }

    fn route(self: &Arc<Self>, parts: &Arc<[(usize, Decoded)]>, wanted: &[InputId]) -> Batches {
        let wants_rejects = self.rejects.as_ref().is_some_and(|rejects| wanted.contains(&rejects.id));
        let mut batches = Vec::new();
        let mut bad = Vec::new();
        for (at, (number, part)) in parts.iter().enumerate() {
            // A source table that feeds no table is left out, and so are its bad records.
            let Some(routes) = self.routes.get(number) else { continue };
            if self.rejects.is_some() {
                bad.extend(part.rejects.iter().map(|reject| self.bad_record(&part.origins, reject.clone())));
            }
            for route in routes {
                let is_wanted = wanted.contains(&route.id);
                // The rejects table needs every table's verdict, also if that table has the chunk already.
                if !is_wanted && !wants_rejects {
                    continue;
                }
                let keyed = self.key(route, part);
                if let Ok((_, refused)) = &keyed {
                    bad.extend(refused.iter().map(|reject| self.refused_by(route, &part.origins, reject.clone())));
                }
                if is_wanted {
                    let batch = keyed.and_then(|(batch, refused)| self.accept(route, batch, refused.len(), parts, at));
                    batches.push((route.id.table, batch));
                }
            }
        }
        // Also if the rejects table is past this chunk: a table that catches up may refuse more.
        if let Some(rejects) = self.rejects.as_ref().filter(|_| !bad.is_empty()) {
            batches.push((rejects.id.table, self.reject_rows(rejects, bad)));
        }
        batches
    }

    /// Also returns the rows that the table refuses. Without a rejects table, the first bad record is an error.
    fn key(&self, route: &Route, part: &Decoded) -> Result<(KeyedBatch, Vec<Reject>)> {
        let is_stage = route.context.spec.is_stage;
        let mut unkeyed = route.transform.apply(part, &route.in_deletes, &route.dropped)?;
        if self.is_load {
            // Such a row is of the log between two snapshots, and the load reads it again.
            unkeyed.passed_over.extend(part.unchanged.iter().map(|(row, _)| *row));
            unkeyed.passed_over.sort_unstable();
        }
        if let Some(replayed) = &part.replayed {
            let taken = replayed.rows.get(&route.context.spec.name).map_or(&[][..], Vec::as_slice);
            unkeyed.passed_over.extend((0..part.changes.ops.len()).filter(|row| taken.binary_search(row).is_err()));
            unkeyed.passed_over.sort_unstable();
        }
        // Any other table is loaded after such DDL.
        for row in part.emptied.iter().filter(|_| !route.context.spec.outlasts_loads()) {
            unkeyed.matches.get_or_insert_with(|| vec![true; part.changes.ops.len()])[*row] = false;
        }
        unkeyed.bad.extend(part.made_up_keys(&route.identifying));
        unkeyed.bad.extend(route.rows_with_removed_values(&part.changes));
        let name = self.key_name(&part.origins);
        let (mut batch, mut bad) = KeyedBatch::new(&route.context, unkeyed, |row, key| match is_stage {
            true => key.push_str(ONLY_KEY),
            false => position_key(&name, &part.origins.rows[row], key),
        })?;
        // A load has one input at a time, so the order of its chunks does not matter.
        if let Some(key_owners) = route.key_owners.as_ref().filter(|_| self.is_load) {
            bad.extend(key_owners.reject_foreign_keys(&mut batch)?);
        }
        let refused =
            bad.into_iter().map(|(row, reason)| self.reject(part, row, reason)).collect::<Result<Vec<_>>>()?;
        // Its table would go on with the row that this one was to replace.
        if let Some(Reject { raw, reason, .. }) = refused.first().filter(|_| is_stage) {
            return Err(Error::Input(format!("its query gives the row {raw}, but {reason}")));
        }
        let first = part.rejects.iter().chain(&refused).min_by_key(|reject| (reject.origin.part, reject.origin.id));
        match first.filter(|_| self.rejects.is_none()) {
            None => Ok((batch, refused)),
            Some(reject) => Err(self.bad_record(&part.origins, reject.clone()).into_error()),
        }
    }

    /// For deletes of stored rows, which have the table's columns.
    fn key_missing(&self, route: &Route, part: &Decoded) -> Result<KeyedBatch> {
        let name = self.key_name(&part.origins);
        let key_of = |row: usize, key: &mut String| position_key(&name, &part.origins.rows[row], key);
        let (mut batch, bad) = KeyedBatch::new(&route.context, route.transform.apply_to_stored(part)?, key_of)?;
        if let Some(key_owners) = &route.key_owners {
            key_owners.reject_foreign_keys(&mut batch)?;
        }
        match bad.first() {
            Some((_, why)) => {
                Err(Error::Input(format!("a row that its database no longer has cannot be deleted: {why}")))
            }
            None => Ok(batch),
        }
    }

    /// Makes a batch of the part `at` ready for its table.
    fn accept(
        self: &Arc<Self>,
        route: &Arc<Route>,
        mut batch: KeyedBatch,
        refused: usize,
        parts: &Arc<[(usize, Decoded)]>,
        at: usize,
    ) -> Result<KeyedBatch> {
        let part = &parts[at].1;
        if batch.has_unchanged_values() && route.filling.is_none() {
            route.needs_filling.raise();
            return Err(Error::Changed("it leaves unchanged values out of updates".into()));
        }
        let rows = part.changes.ops.iter().filter(|op| **op != Op::Before).count() + part.rejects.len();
        let mut summary = route.summary.lock();
        summary.rows_in += rows as u64;
        summary.rejected += (part.rejects.len() + refused) as u64;
        summary.expired += batch.expired as u64;
        drop(summary);
        let spec = &route.context.spec;
        // A database loads such a table instead, which finds the rows that have gone.
        let is_spared = (spec.keeps_deleted_rows() || spec.has_several_inputs()) && !self.is_load;
        if part.truncates && is_spared && !route.can_be_loaded {
            let kept = if spec.has_several_inputs() { "of its other inputs" } else { "that it keeps" };
            return Err(Error::Input(format!(
                "{} truncates it, which would remove the rows {kept}; set `on_truncate: ignore` in the source",
                part.origins.name
            )));
        }
        batch.truncates = part.truncates && !is_spared;
        batch.has_new_keys = part.has_new_keys;
        batch.is_loaded = self.is_load && !part.catches_up;
        if !self.is_load {
            batch.filling = route.filling.clone();
            batch.key_owners = route.key_owners.clone();
            let may_be_bad = batch.has_unchanged_values() || batch.key_owners.is_some();
            batch.set_aside = may_be_bad.then(|| self.set_aside(route, parts, at));
        } else if let Some(stored_rows) = &route.stored_rows {
            stored_rows.merge(&mut batch, part.catches_up)?;
        }
        Ok(batch)
    }

    fn bad_record<'a>(&self, origins: &'a Origins, Reject { origin, reason, raw }: Reject) -> BadRecord<'a> {
        if self.redaction.may_show_whole(&raw, origins.other_fields) {
            return BadRecord { origins, origin, reason, raw: Some(raw) };
        }
        let raw = self.redaction.record(&raw);
        let reason = self.redaction.reason(reason, raw.is_some());
        BadRecord { origins, origin, reason, raw }
    }

    fn refused_by<'a>(&self, route: &Route, origins: &'a Origins, reject: Reject) -> BadRecord<'a> {
        let record = self.bad_record(origins, reject);
        BadRecord { reason: format!("table {}: {}", route.context.spec.name, record.reason), ..record }
    }

    /// A row that a table cannot take. A line of CSV can be redacted only as the row that it gave.
    fn reject(&self, part: &Decoded, row: usize, reason: String) -> Result<Reject> {
        let reject = part.reject(row, reason)?;
        if let Some(replayed) = &part.replayed {
            (replayed.on_refusal)(&reject.origin, &self.redaction.reason(reject.reason.clone(), false));
        }
        let is_json = reject.raw.trim_start().starts_with('{');
        if is_json || self.redaction.may_show_whole(&reject.raw, part.origins.other_fields) {
            return Ok(reject);
        }
        Ok(Reject { raw: json_text(&part.changes.rows, row)?, ..reject })
    }

    /// For the rows of one part that turn out to be bad later.
    fn set_aside(self: &Arc<Self>, route: &Arc<Route>, parts: &Arc<[(usize, Decoded)]>, at: usize) -> SetAside {
        let (decoder, route, parts) = (self.clone(), route.clone(), parts.clone());
        Box::new(move |bad| {
            let part = &parts[at].1;
            let rejects = bad.into_iter().map(|(row, reason)| decoder.reject(part, row, reason));
            let Some(rejects_table) = &decoder.rejects else {
                let first = rejects.map(|reject| Ok(decoder.bad_record(&part.origins, reject?).into_error())).next();
                let error = first.unwrap_or_else(|| Err(Error::internal("no record was set aside")));
                return (route.id.table, error.and_then(Err));
            };
            route.summary.lock().rejected += rejects.len() as u64;
            let records: Result<_> =
                rejects.map(|reject| Ok(decoder.refused_by(&route, &part.origins, reject?))).collect();
            (rejects_table.id.table, records.and_then(|records| decoder.reject_rows(rejects_table, records)))
        })
    }

    /// What the [`position_key`] of each of these records begins with.
    fn key_name(&self, origins: &Origins) -> String {
        format!("{}/{}#", self.source, origins.name)
    }

    /// One row for each record, however many tables refused it, and none for one that is stored already.
    fn reject_rows(&self, rejects: &Route, mut records: Vec<BadRecord>) -> Result<KeyedBatch> {
        records.sort_by(|one, other| one.place().cmp(&other.place()));
        records.dedup_by(|later, first| {
            let is_same = later.place() == first.place();
            if is_same && !first.reason.contains(&later.reason) {
                first.reason = format!("{}; {}", first.reason, later.reason);
            }
            is_same
        });
        rejects.summary.lock().rows_in += records.len() as u64;
        if let Some(rejected) = &rejects.rejected {
            let mut rejected = rejected.lock();
            let mut key = String::new();
            records.retain(|record| {
                key.clear();
                position_key(&self.key_name(record.origins), &record.origin, &mut key);
                rejected.insert(&key)
            });
            rejected.account();
            // A reason may quote a value, which `erase` could not take out of a log.
            if let Some(first) = records.first().filter(|_| rejected.take_warning()) {
                let (name, place) = (&rejects.context.spec.name, first.origins.place(&first.origin));
                log::warn!("{name}: it has new rejected records, beginning with {place}; its `error` column says why");
            }
        }
        let positions =
            StringArray::from_iter_values(records.iter().map(|record| record.origins.place(&record.origin)));
        let errors = StringArray::from_iter_values(records.iter().map(|record| &record.reason));
        let raws: StringArray = records.iter().map(|record| record.raw.as_deref()).collect();
        let columns = [("position", positions), ("error", errors), ("raw", raws)];
        let rows = RecordBatch::try_from_iter(columns.map(|(name, column)| (name, Arc::new(column) as ArrayRef)))?;
        let unkeyed = ChangeBatch::uniform(Op::Upsert, rows).into();
        let (batch, _) = KeyedBatch::new(&rejects.context, unkeyed, |row, key| {
            position_key(&self.key_name(records[row].origins), &records[row].origin, key)
        })?;
        Ok(batch)
    }
}

/// Appends `source/name#id`, or `source/name#part.id`.
#[inline]
fn position_key(name: &str, origin: &Origin, key: &mut String) {
    let mut digits = itoa::Buffer::new();
    key.push_str(name);
    if origin.part != 0 {
        key.extend([digits.format(origin.part), "."]);
    }
    key.push_str(digits.format(origin.id));
}

/// A [`Reject`] as it may be stored or shown.
struct BadRecord<'a> {
    origins: &'a Origins,
    origin: Origin,
    reason: String,
    raw: Option<String>,
}

impl BadRecord<'_> {
    fn place(&self) -> (&str, u64, u64) {
        (&self.origins.name, self.origin.part, self.origin.id)
    }

    fn into_error(self) -> Error {
        Error::Input(format!(
            "{}: {}. Fix the record, or set `on_error: dead_letter` in the source to set such records aside",
            self.origins.place(&self.origin),
            self.reason
        ))
    }
}

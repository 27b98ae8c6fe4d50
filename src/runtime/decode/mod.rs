//! The decode operator: turns a chunk into keyed rows for each table, and deals with bad records.

mod redaction;
mod rejected;

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;

pub use self::redaction::Redaction;
pub use self::rejected::Rejected;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::dataflow::{Context, Flag, Flow, Operator, earliest};
use crate::format::render::json_text;
use crate::format::{Decoded, Origin, Origins, Reject};
use crate::pipeline::TablePlan;
use crate::source::{Delivery, Parts, SourceChunk};
use crate::sql::Transform;
use crate::status::SharedSummary;
use crate::write::{Halt, KeyedBatch, RoutedChunk, SetAside, StoredRows, TableId, Targets};

/// The record key of the one row of a stage that has no key.
const ONLY_KEY: &str = "__all__";

/// How a table gets its rows. A rejects table has none, and comes after those that do.
pub struct Route {
    source_table: usize,
    transform: Arc<Transform>,
    in_deletes: Vec<String>,
    /// The source's columns that tell which stored row a change is about.
    identifying: Vec<String>,
    /// Set if a load is merged with the table's rows.
    pub stored_rows: Option<Arc<StoredRows>>,
}

impl Route {
    pub fn new(plan: &TablePlan, stored_rows: Option<Arc<StoredRows>>) -> Self {
        Self {
            in_deletes: plan.in_deletes(),
            identifying: plan.transform.inputs_of(&plan.spec.identifying()),
            source_table: plan.source_table,
            transform: plan.transform.clone(),
            stored_rows,
        }
    }

    /// For rows that have the table's columns already.
    pub fn unchanged(columns: &SchemaRef) -> Result<Self> {
        let transform = Transform::new(columns, &[], None, None).map_err(|(_, error)| error)?;
        Ok(Self {
            source_table: 0,
            transform: transform.into(),
            in_deletes: Vec::new(),
            identifying: Vec::new(),
            stored_rows: None,
        })
    }
}

/// Values that the source leaves out need the FillUnchanged operator, which costs. So a job runs without it until it
/// meets the first, and then begins a round with it.
#[derive(Clone)]
pub enum FillUnchanged {
    /// To be raised when it is needed.
    Absent(Flag),
    /// On this worker.
    At(usize),
}

pub fn decode<'scope>(
    chunks: Flow<'scope, SourceChunk>,
    context: &Context,
    decoder: ChunkDecoder,
) -> Flow<'scope, RoutedChunk<KeyedBatch>> {
    let worker = if let FillUnchanged::At(worker) = decoder.fill_unchanged { worker } else { chunks.scope().index() };
    let mut operator = Operator::new("Decode", chunks.scope(), context);
    let mut input = operator.input(chunks);
    let (mut output, routed_chunks) = operator.output();
    let (activator, context, mut queue) = (operator.activator(), context.clone(), VecDeque::new());
    operator.build(move || {
        queue.extend(input.receive());
        // One chunk at a time, so that its rows are still in the cache for the operators that follow.
        if let Some((checkpoint, SourceChunk { sequence, delivery, held })) = queue.pop_front() {
            let Delivery { chunk, tables, is_load } = delivery;
            let tables = match (chunk.decode)().and_then(|decoded| decoder.route(&Arc::new(decoded), &tables, is_load))
            {
                Ok(batches) => batches,
                Err(error) if error.is_interruption() => {
                    context.interrupt(error);
                    (0..decoder.targets.len()).map(|table| (table, Err(Halt::Interruption))).collect()
                }
                Err(error) => tables.iter().copied().zip(std::iter::repeat(Halt::from(error)).map(Err)).collect(),
            };
            output.send(checkpoint, worker, RoutedChunk { sequence, tables, held: Arc::new(held) });
            activator.activate();
        }
        output.advance(earliest([input.frontier(), queue.front().map(|(checkpoint, _)| *checkpoint)]));
    });
    routed_chunks
}

#[derive(Clone)]
pub struct ChunkDecoder {
    pub source: String,
    pub routes: Arc<[Route]>,
    pub targets: Targets,
    pub summaries: Arc<[SharedSummary]>,
    pub fill_unchanged: FillUnchanged,
    pub redaction: Arc<Redaction>,
    /// Set if there is a rejects table.
    pub rejected: Option<Arc<Mutex<Rejected>>>,
}

impl ChunkDecoder {
    fn route(
        &self,
        decoded: &Arc<Parts>,
        wanted: &[TableId],
        is_load: bool,
    ) -> Result<Vec<(TableId, Result<KeyedBatch, Halt>)>> {
        let rejects_table = self.routes.len();
        let (has_rejects_table, wants_rejects) = (self.targets.len() > rejects_table, wanted.contains(&rejects_table));
        let mut batches = Vec::new();
        let mut rejects = Vec::new();
        // A source table that feeds no table is left out, and so are its bad records.
        let is_routed = |source_table: usize| self.routes.iter().any(|route| route.source_table == source_table);
        for (_, part) in decoded.iter().filter(|(of, part)| !part.rejects.is_empty() && is_routed(*of)) {
            rejects.extend(part.rejects.iter().map(|reject| self.bad_record(&part.origins, reject.clone())));
        }
        // The rejects table needs every table's verdict, also if that table has the chunk already.
        for (table, route) in
            self.routes.iter().enumerate().filter(|(table, _)| wants_rejects || wanted.contains(table))
        {
            let Some(at) = decoded.iter().position(|(of, _)| *of == route.source_table) else { continue };
            let part = &decoded[at].1;
            let batch = self.key(table, route, part).and_then(|(mut batch, refused)| {
                let first =
                    part.rejects.iter().chain(&refused).min_by_key(|reject| (reject.origin.part, reject.origin.id));
                if let Some(reject) = first.filter(|_| !has_rejects_table) {
                    return Err(match self.targets[table].spec.is_stage {
                        true => Error::Input(format!("its query gives the row {}, but {}", reject.raw, reject.reason)),
                        false => self.bad_record(&part.origins, reject.clone()).into_error(),
                    });
                }
                if wanted.contains(&table) {
                    let rows = part.changes.ops.iter().filter(|op| **op != Op::Before).count() + part.rejects.len();
                    let summary = &mut *self.summaries[table].lock();
                    summary.rows_in += rows as u64;
                    summary.rejected += (part.rejects.len() + refused.len()) as u64;
                }
                rejects.extend(refused.into_iter().map(|reject| self.refused_by(table, &part.origins, reject)));
                batch.set_aside = (has_rejects_table && batch.has_unchanged_values())
                    .then(|| self.set_aside(table, decoded.clone(), at));
                (batch.truncates, batch.is_load) = (part.truncates, is_load);
                if let Some(stored_rows) = route.stored_rows.as_ref().filter(|_| is_load && wanted.contains(&table)) {
                    stored_rows.merge(&mut batch)?;
                }
                Ok(batch)
            });
            if let (FillUnchanged::Absent(is_needed), Ok(batch)) = (&self.fill_unchanged, &batch)
                && batch.has_unchanged_values()
            {
                is_needed.raise();
                return Err(Error::Changed("it leaves unchanged values out of updates".into()));
            }
            batches.extend(wanted.contains(&table).then(|| (table, batch.map_err(Halt::from))));
        }
        // Also if the rejects table is past this chunk: a table that catches up may refuse more.
        if has_rejects_table && !rejects.is_empty() {
            batches.push((rejects_table, Ok(self.reject_rows(rejects)?)));
        }
        Ok(batches)
    }

    fn bad_record<'a>(&self, origins: &'a Origins, Reject { origin, reason, raw }: Reject) -> BadRecord<'a> {
        if self.redaction.may_show_whole(&raw, origins.other_fields) {
            return BadRecord { origins, origin, reason, raw: Some(raw) };
        }
        let raw = self.redaction.record(&raw);
        let reason = self.redaction.reason(reason, raw.is_some());
        BadRecord { origins, origin, reason, raw }
    }

    fn refused_by<'a>(&self, table: TableId, origins: &'a Origins, reject: Reject) -> BadRecord<'a> {
        let record = self.bad_record(origins, reject);
        BadRecord { reason: format!("table {}: {}", self.targets[table].spec.name, record.reason), ..record }
    }

    /// A row that a table cannot take. A line of CSV can be redacted only as the row that it gave.
    fn reject(&self, part: &Decoded, row: usize, reason: String) -> Result<Reject> {
        let reject = part.reject(row, reason)?;
        let is_json = reject.raw.trim_start().starts_with('{');
        if is_json || self.redaction.may_show_whole(&reject.raw, part.origins.other_fields) {
            return Ok(reject);
        }
        Ok(Reject { raw: json_text(&part.changes.rows, row)?, ..reject })
    }

    /// For the rows of one part that turn out to be bad later.
    fn set_aside(&self, table: TableId, decoded: Arc<Parts>, at: usize) -> SetAside {
        let decoder = self.clone();
        Box::new(move |bad| {
            decoder.summaries[table].lock().rejected += bad.len() as u64;
            let part = &decoded[at].1;
            let reject =
                |(row, reason)| Ok(decoder.refused_by(table, &part.origins, decoder.reject(part, row, reason)?));
            decoder.reject_rows(bad.into_iter().map(reject).collect::<Result<_>>()?)
        })
    }

    fn key(&self, table: TableId, route: &Route, part: &Decoded) -> Result<(KeyedBatch, Vec<Reject>)> {
        let mut unkeyed = route.transform.apply(part, &route.in_deletes)?;
        unkeyed.bad.extend(part.made_up_keys(&route.identifying));
        let (batch, bad) = KeyedBatch::new(&self.targets[table], unkeyed, |row, key| {
            if self.targets[table].spec.is_stage {
                key.push_str(ONLY_KEY)
            } else {
                self.position_key(&part.origins, &part.origins.rows[row], key)
            }
        })?;
        Ok((batch, bad.into_iter().map(|(row, reason)| self.reject(part, row, reason)).collect::<Result<_>>()?))
    }

    /// `source/name#id`, or `source/name#part.id`.
    fn position_key(&self, origins: &Origins, origin: &Origin, key: &mut String) {
        let mut digits = itoa::Buffer::new();
        key.extend([&self.source, "/", &origins.name, "#"]);
        if origin.part != 0 {
            key.extend([digits.format(origin.part), "."]);
        }
        key.push_str(digits.format(origin.id));
    }

    /// One row for each record, however many tables refused it, and none for one that is stored already.
    fn reject_rows(&self, mut records: Vec<BadRecord>) -> Result<KeyedBatch> {
        records.sort_by(|one, other| one.place().cmp(&other.place()));
        records.dedup_by(|later, first| {
            let is_same = later.place() == first.place();
            if is_same && !first.reason.contains(&later.reason) {
                first.reason = format!("{}; {}", first.reason, later.reason);
            }
            is_same
        });
        self.summaries[self.routes.len()].lock().rows_in += records.len() as u64;
        if let Some(rejected) = &self.rejected {
            let mut rejected = rejected.lock();
            let mut key = String::new();
            records.retain(|record| {
                key.clear();
                self.position_key(record.origins, &record.origin, &mut key);
                rejected.insert(&key)
            });
            rejected.account();
        }
        let positions =
            StringArray::from_iter_values(records.iter().map(|record| record.origins.place(&record.origin)));
        let errors = StringArray::from_iter_values(records.iter().map(|record| &record.reason));
        let raws: StringArray = records.iter().map(|record| record.raw.as_deref()).collect();
        let columns = [("position", positions), ("error", errors), ("raw", raws)];
        let rows = RecordBatch::try_from_iter(columns.map(|(name, column)| (name, Arc::new(column) as ArrayRef)))?;
        let unkeyed = ChangeBatch::uniform(Op::Upsert, rows).into();
        let (batch, _) = KeyedBatch::new(&self.targets[self.routes.len()], unkeyed, |row, key| {
            self.position_key(records[row].origins, &records[row].origin, key)
        })?;
        Ok(batch)
    }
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
            "{}: {}. Mend the record, or set `on_error: dead_letter` in the source to set such records aside",
            self.origins.place(&self.origin),
            self.reason
        ))
    }
}

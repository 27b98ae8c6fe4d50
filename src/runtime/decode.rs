//! The decode operator: turns a chunk into keyed rows for each table, and deals with bad records.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};

use crate::change::{ChangeBatch, Op};
use crate::dataflow::{Flow, Operator, earliest};
use crate::error::{Error, Result};
use crate::format::{Decoded, Origin, Origins, Reject};
use crate::pipeline::TablePlan;
use crate::source::{Parts, SourceChunk};
use crate::sql::Transform;
use crate::write::{KeyedBatch, Piece, TableId, Targets, Unkeyed};

/// How a table gets its rows. A rejects table has none, and comes after those that do.
pub struct Route {
    source_table: usize,
    transform: Transform,
    in_deletes: Vec<String>,
}

impl Route {
    pub fn new(plan: TablePlan) -> Self {
        Self { in_deletes: plan.in_deletes(), source_table: plan.source_table, transform: plan.transform }
    }
}

pub fn decode<'scope>(
    chunks: Flow<'scope, SourceChunk>,
    source: &str,
    routes: Arc<[Route]>,
    targets: Targets,
) -> Flow<'scope, Piece<KeyedBatch>> {
    let worker = chunks.scope().index();
    let mut operator = Operator::new("Decode", chunks.scope());
    let mut input = operator.input(chunks);
    let (mut output, pieces) = operator.output();
    let (activator, decoder) = (operator.activator(), Decoder { source: source.to_owned(), routes, targets });
    let mut queue = VecDeque::new();
    operator.build(move || {
        queue.extend(input.receive());
        // One chunk at a time, so that its rows are still in the cache for the operators that follow.
        if let Some((checkpoint, SourceChunk { sequence, chunk, tables, held })) = queue.pop_front() {
            let decoded = (chunk.decode)().and_then(|decoded| decoder.route(&decoded, &tables));
            let tables =
                decoded.unwrap_or_else(|error| tables.iter().map(|table| (*table, Err(error.to_string()))).collect());
            output.send(checkpoint, worker, Piece { sequence, tables, held: Arc::new(held) });
            activator.activate();
        }
        output.advance(earliest([input.frontier(), queue.front().map(|(checkpoint, _)| *checkpoint)]));
    });
    pieces
}

struct Decoder {
    source: String,
    routes: Arc<[Route]>,
    targets: Targets,
}

impl Decoder {
    fn route(&self, decoded: &Parts, wanted: &[TableId]) -> Result<Vec<(TableId, Result<KeyedBatch, String>)>> {
        let rejects_table = self.routes.len();
        let (has_rejects_table, wants_rejects) = (self.targets.len() > rejects_table, wanted.contains(&rejects_table));
        let mut batches = Vec::new();
        let mut rejects: Vec<_> = decoded
            .iter()
            .flat_map(|(_, part)| part.rejects.iter().map(|reject| (&part.origins, reject.clone())))
            .collect();
        // The rejects table needs every table's verdict, also if that table has the chunk already.
        for (table, route) in
            self.routes.iter().enumerate().filter(|(table, _)| wants_rejects || wanted.contains(table))
        {
            let Some((_, part)) = decoded.iter().find(|(of, _)| *of == route.source_table) else { continue };
            let batch = self.key(table, route, part).and_then(|(batch, refused)| {
                let first =
                    part.rejects.iter().chain(&refused).min_by_key(|reject| (reject.origin.part, reject.origin.id));
                if let Some(reject) = first.filter(|_| !has_rejects_table) {
                    return Err(bad_record(&part.origins, reject));
                }
                for reject in refused {
                    let reason = format!("table {}: {}", self.targets[table].spec.name, reject.reason);
                    rejects.push((&part.origins, Reject { reason, ..reject }));
                }
                Ok(batch)
            });
            batches.extend(wanted.contains(&table).then(|| (table, batch.map_err(|error| error.to_string()))));
        }
        // Also if the rejects table is past this chunk: a table that catches up may refuse more. It drops repeats.
        if has_rejects_table && !rejects.is_empty() {
            batches.push((rejects_table, Ok(self.reject_rows(rejects)?)));
        }
        Ok(batches)
    }

    fn key(&self, table: TableId, route: &Route, part: &Decoded) -> Result<(KeyedBatch, Vec<Reject>)> {
        let unkeyed = route.transform.apply(&part.changes, &route.in_deletes)?;
        let (batch, bad) = KeyedBatch::new(&self.targets[table], unkeyed, |row| {
            self.position_key(&part.origins, &part.origins.rows[row])
        })?;
        Ok((batch, bad.into_iter().map(|(row, reason)| part.reject(row, reason)).collect::<Result<_>>()?))
    }

    fn position_key(&self, origins: &Origins, origin: &Origin) -> String {
        match origin.part {
            0 => format!("{}/{}#{}", self.source, origins.name, origin.id),
            part => format!("{}/{}#{part}.{}", self.source, origins.name, origin.id),
        }
    }

    /// One row for each record, however many tables refused it.
    fn reject_rows(&self, mut rejects: Vec<(&Origins, Reject)>) -> Result<KeyedBatch> {
        let place = |origins: &Origins, reject: &Reject| (origins.name.clone(), reject.origin.part, reject.origin.id);
        rejects.sort_by_key(|(origins, reject)| place(origins, reject));
        rejects.dedup_by(|(later_origins, later), (origins, first)| {
            let is_same = place(later_origins, later) == place(origins, first);
            if is_same && !first.reason.contains(&later.reason) {
                first.reason = format!("{}; {}", first.reason, later.reason);
            }
            is_same
        });
        let column = |text: fn(&(&Origins, Reject)) -> String| {
            Arc::new(StringArray::from_iter_values(rejects.iter().map(text))) as ArrayRef
        };
        let rows = RecordBatch::try_from_iter([
            ("position", column(|(origins, reject)| origins.place(&reject.origin))),
            ("error", column(|(_, reject)| reject.reason.clone())),
            ("raw", column(|(_, reject)| reject.raw.clone())),
        ])?;
        let unkeyed = Unkeyed { changes: ChangeBatch::uniform(Op::Upsert, rows), matches: None, bad: Vec::new() };
        Ok(KeyedBatch::new(&self.targets[self.routes.len()], unkeyed, |row| {
            self.position_key(rejects[row].0, &rejects[row].1.origin)
        })?
        .0)
    }
}

fn bad_record(origins: &Origins, Reject { origin, reason, .. }: &Reject) -> Error {
    Error::Input(format!(
        "{}: {reason}. Mend the record, or set `on_error: dead_letter` in the source to set such records aside",
        origins.place(origin)
    ))
}

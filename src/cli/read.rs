//! `read`: a snapshot, now or in the past, or changes, once or as they come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;

use super::arguments::ReadArguments;
use super::open_table;
use super::output::Printer;
use super::signals::stop_flag;
use crate::base::change::{ChangeBatch, Op};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::hudi::changes::{cursor_at, latest_cursor};
use crate::hudi::follow::{StartOffset, StreamingReader};
use crate::hudi::readers;
use crate::hudi::scan::{Snapshot, in_parallel};
use crate::hudi::schema::{META_COLUMNS, TableSchema, conform, extended, text_field};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::sql::Condition;

const OP: &str = "_op";
const POLL_PERIOD: Duration = Duration::from_millis(200);
/// A follower that was killed holds the cleaner back for this long.
const REGISTRATION: Duration = Duration::from_secs(600);

/// What of the rows that were read is printed.
struct Selection {
    condition: Option<Condition>,
    /// With `_op` for changes.
    printed: SchemaRef,
    /// What must be read to give that.
    needed: SchemaRef,
    remaining: usize,
}

impl Selection {
    fn new(arguments: &ReadArguments, schema: &TableSchema) -> Result<Self> {
        let all: Vec<_> = schema.columns().fields().iter().map(|field| field.name().as_str()).collect();
        if let Some(unknown) = arguments.columns.iter().find(|name| schema.stored().column_with_name(name).is_none()) {
            return Err(Error::Usage(format!(
                "--columns: the table has no column `{unknown}`, only {}",
                all.join(", ")
            )));
        }
        let chosen =
            if arguments.columns.is_empty() { all } else { arguments.columns.iter().map(String::as_str).collect() };
        let columns = extended(
            &*schema.select(if arguments.meta { &META_COLUMNS[..] } else { &[] })?,
            schema.select(chosen)?.fields(),
        );
        let condition = arguments.r#where.as_ref().map(|sql| Condition::new(sql, schema.stored())).transpose()?;
        let needed =
            condition.as_ref().map_or(columns.clone(), |condition| extended(&columns, condition.inputs().fields()));
        let shows_changes = arguments.since.is_some() || arguments.follow;
        if shows_changes && needed.column_with_name(OP).is_some() {
            return Err(Error::Usage(format!("the table has a column `{OP}` of its own; leave it out with --columns")));
        }
        let printed = if shows_changes { extended(&columns, &[text_field(OP)].into()) } else { columns };
        Ok(Self { condition, printed, needed, remaining: arguments.limit.unwrap_or(usize::MAX) })
    }

    /// `None` once the limit is reached.
    fn select(&mut self, rows: Result<RecordBatch>) -> Option<Result<RecordBatch>> {
        (self.remaining > 0).then(|| {
            let mut rows = rows?;
            if let Some(condition) = &self.condition {
                rows = filter_record_batch(&rows, &condition.matches(&rows)?)?;
            }
            let count = rows.num_rows().min(self.remaining);
            self.remaining -= count;
            Ok(conform(&rows.slice(0, count), &self.printed)?)
        })
    }
}

fn with_op(changes: Result<ChangeBatch>) -> Result<RecordBatch> {
    let ChangeBatch { rows, ops } = changes?;
    let ops = StringArray::from_iter_values(ops.iter().map(|op| if *op == Op::Upsert { "upsert" } else { "delete" }));
    let columns = rows.columns().iter().cloned().chain([Arc::new(ops) as _]).collect();
    Ok(RecordBatch::try_new(extended(rows.schema_ref(), &[text_field(OP)].into()), columns)?)
}

/// Runs `read`: prints a snapshot, or changes if `--since` or `--follow` is given.
pub fn read(arguments: ReadArguments) -> Result<()> {
    let table = Arc::new(open_table(&arguments.table)?);
    let zone = table.config.zone;
    let mut snapshot = Snapshot::new(table.clone(), arguments.as_of.map(|time| time.in_zone(zone)))?;
    snapshot.read_optimized = arguments.read_optimized;
    let mut selection = Selection::new(&arguments, &snapshot.schema)?;
    let (printed, needed) = (selection.printed.clone(), selection.needed.clone());
    let pruning = selection.condition.as_ref().map(|condition| condition.pruning(&table.config)).unwrap_or_default();
    let Some(start) = arguments.since.or(arguments.follow.then_some(StartOffset::Latest)) else {
        return arguments
            .output
            .print(&printed, in_parallel(snapshot.scan(needed, &pruning)?).map_while(|rows| selection.select(rows)));
    };

    // A delete matches the condition if the row it removes did.
    let in_deletes = selection
        .condition
        .iter()
        .flat_map(|condition| condition.inputs().fields())
        .map(|field| field.name().clone())
        .collect();
    let cursor = start.cursor(&table)?;
    let follower =
        StreamingReader::new(table.clone(), snapshot.schema, needed, in_deletes, cursor).with_pruning(pruning);
    if arguments.follow {
        let stop = stop_flag()?;
        let mut registration = Registration::new(&table, cursor.unwrap_or_else(|| latest_cursor(&table)));
        let mut printer = arguments.output.printer(&printed)?;
        let followed = follow(follower, &mut selection, &mut printer, &mut registration, &stop);
        return printer.finish().and(followed);
    }
    let until = arguments.until.map_or(Ok(InstantTime::MAX), |time| cursor_at(&table, time.in_zone(zone)))?;
    if cursor > Some(until) {
        return Err(Error::Usage("--until is before --since".into()));
    }
    arguments
        .output
        .print(&printed, follower.net_changes(until)?.map_while(|changes| selection.select(with_op(changes))))
}

/// Stops only between commits.
fn follow(
    mut follower: StreamingReader,
    selection: &mut Selection,
    printer: &mut Printer,
    registration: &mut Registration,
    stop: &Flag,
) -> Result<()> {
    while !stop.is_raised() && selection.remaining > 0 {
        let Some((changes, cursor)) = follower.next_commit()? else {
            registration.renew_if_due();
            std::thread::sleep(POLL_PERIOD);
            follower.poll()?;
            continue;
        };
        for rows in changes.map_while(|changes| selection.select(with_op(changes))) {
            printer.print(&rows?)?;
            registration.renew_if_due();
        }
        printer.flush()?;
        registration.cursor = cursor;
        registration.renew();
    }
    log::info!("to go on from here, add --since {}", registration.cursor);
    Ok(())
}

/// Holds the cleaner back while it lives.
struct Registration<'a> {
    table: &'a Table,
    name: String,
    cursor: InstantTime,
    /// `None` if the table cannot be written to.
    renewed_at: Option<Instant>,
}

impl<'a> Registration<'a> {
    fn new(table: &'a Table, cursor: InstantTime) -> Self {
        let name = format!("`read --follow` {}", uuid::Uuid::new_v4());
        let mut registration = Self { table, name, cursor, renewed_at: Some(Instant::now()) };
        registration.renew();
        registration
    }

    fn renew(&mut self) {
        let register = |_| {
            let registered = readers::Registration::new(&self.name, self.cursor, &Clock::system(), REGISTRATION)
                .save(&self.table.storage);
            registered
                .inspect_err(|error| log::warn!("the cleaner will not wait for this reader: {error}"))
                .ok()
                .map(|()| Instant::now())
        };
        self.renewed_at = self.renewed_at.and_then(register);
    }

    fn renew_if_due(&mut self) {
        if self.renewed_at.is_some_and(|at| at.elapsed() > REGISTRATION / 10) {
            self.renew();
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        // One that stays behind expires.
        let _ = readers::unregister(&self.table.storage, &self.name);
    }
}

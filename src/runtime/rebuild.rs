//! Builds a table anew beside the old one while it is being opened, and lets it take that one's place once it is whole.
//!
//! One that is built from its own rows is whole when that returns. Any other is opened in the old one's stead, and is
//! swapped at the opening after its load, or after its query's first result.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{Schema, SchemaRef};

use super::check::StoredTable;
use super::driver::{DriverEvent, DriverRole, SourceDriver};
use super::open::Opener;
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::base::signal::Signal;
use crate::dataflow::Checkpoint;
use crate::format::{Decoded, Origins};
use crate::hudi::Batches;
use crate::hudi::input_column::INPUT;
use crate::hudi::kept_rows::{DELETED, VALID_TO};
use crate::hudi::position::Position;
use crate::hudi::progress::Progress;
use crate::hudi::scan::{Pruning, Snapshot, in_parallel};
use crate::hudi::schema::RECORD_KEY;
use crate::hudi::table::Table;
use crate::pipeline::TablePlan;
use crate::source::{Chunk, Delivery, Feed, FeedBarrier, Limit, Measure, Parts, Polled, Standing};
use crate::sql::Transform;
use crate::stage;
use crate::status::SourceStatus;
use crate::table::RebuildFolder;
use crate::write::rebuild::{is_due, layout_difference};
use crate::write::{self, InputId, MergeMode, TableSpec};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Where a new table gets its rows from.
enum Origin {
    /// Its database, or its query.
    Source,
    /// With the new table as it takes them.
    OwnRows(Box<TableSpec>),
}

/// What is left to do about a table's layout.
pub(super) enum Rebuild {
    /// With the table as it is now, if there is one.
    NotDue(Option<Box<Table>>),
    /// This table is to be opened in its stead.
    FromSource(Box<TableSpec>),
}

impl Opener {
    /// The table's lock is held. `plan` is `None` for a stage.
    pub(super) fn rebuild_if_due(&self, spec: &TableSpec, plan: Option<&TablePlan>) -> Result<Rebuild> {
        let mut folder = RebuildFolder::of(&spec.storage)?;
        let outcome = self.rebuild_in(&mut folder, spec, plan);
        // Another try would be refused too, and the command that has asked is waiting.
        if matches!(outcome, Err(Error::Refused(_))) && !folder.is_swapping && !self.context.stop.is_raised() {
            folder.withdraw()?;
            folder.discard()?;
        }
        outcome
    }

    fn rebuild_in(&self, folder: &mut RebuildFolder, spec: &TableSpec, plan: Option<&TablePlan>) -> Result<Rebuild> {
        if folder.is_swapping {
            folder.swap()?;
        }
        let Some(old) = Table::open_locked(&spec.storage)? else { return Ok(Rebuild::NotDue(None)) };
        let Some(difference) = layout_difference(spec, &old, &old.schema()?) else {
            return folder.discard().map(|()| Rebuild::NotDue(Some(old.into())));
        };
        if !is_due(spec, &old)? {
            return Ok(Rebuild::NotDue(Some(old.into())));
        }
        if let Some(savepoint) = old.timeline.savepoints().next() {
            return Err(Error::Refused(format!(
                "it cannot be built anew while it has the savepoint {}, whose files would go; delete that first",
                savepoint.requested
            )));
        }
        let new = TableSpec { storage: folder.new_table(), adopt: false, bootstrap: None, ..spec.clone() };
        let progress = Progress::load(&old)?.1;
        let origin = plan.map_or(Ok(Origin::Source), |plan| origin(plan, &new, &old, &progress))?;
        let last = Some(old.timeline.newest_time());
        let begun = StoredTable::open(&new.storage)?.filter(|begun| begun.table.config.rebuilt_after() == last);
        let begun = begun.filter(|_| matches!(origin, Origin::Source) && write::check(&new).is_ok());
        let inputs = plan.map_or(vec![stage::POSITION], |plan| plan.inputs.iter().map(|input| &*input.name).collect());
        match (begun, origin, plan) {
            (Some(begun), ..) if inputs.iter().all(|input| begun.progress.position(input).is_some()) => {}
            (Some(_), ..) => return Ok(Rebuild::FromSource(new.into())),
            (None, origin, plan) => {
                log::warn!("{}: it is built anew beside the old table, because {difference}", spec.name);
                self.summary.lock().wait_for("it is being built anew");
                folder.discard()?;
                folder.has_table = true;
                let (Origin::OwnRows(own), Some(plan)) = (origin, plan) else {
                    return write::create(&new, last).map(|_| Rebuild::FromSource(new.into()));
                };
                write::create(&own, last)?;
                self.copy_rows(&own, plan, Arc::new(old), progress, folder)?;
            }
        }
        folder.swap()?;
        log::info!("{}: the new table has taken the place of the old one", spec.name);
        Ok(Rebuild::NotDue(Table::open_locked(&spec.storage)?.map(Box::new)))
    }

    fn copy_rows(
        &self,
        new: &TableSpec,
        plan: &TablePlan,
        old: Arc<Table>,
        progress: Progress,
        folder: &RebuildFolder,
    ) -> Result<()> {
        let (has, wants) = (&old.config.layout, &new.layout);
        let keeps_keys = has.key == wants.key && has.history_key == wants.history_key;
        // An unfinished write may have left some.
        let is_settled = old.timeline.pending().all(|instant| !instant.action.is_write());
        if keeps_keys && has.ordering == wants.ordering && is_settled {
            folder.copy_tombstones()?;
        }
        let name = &plan.inputs[0].name;
        let position = progress.positions.get(name).cloned().unwrap_or_default();
        let ready = self.beside().open_copy(new, name, progress)?;
        let snapshot = Snapshot::new(old.clone(), None)?;
        let feed = StoredFeed {
            id: InputId::only(ready.table.id),
            name: format!("rebuild-{}", old.timeline.newest_time()).into(),
            rows: Some(in_parallel(snapshot.scan(snapshot.schema.columns().clone(), &Pruning::default())?)),
            rows_read: 0,
            transform: plan.inputs[0].transform.clone(),
            columns: ready.table.context.schema.columns().clone(),
            position: Some(position),
        };
        let (signal, status) = (Signal::default(), SourceStatus::new(&new.name, "hudi", Vec::new()));
        let sources = vec![new.name.clone()];
        let mut driver =
            SourceDriver::new(&self.resources, &self.context, &status, &signal, DriverRole::Load(None), sources)?;
        driver.attach(&ready.table, vec![ready.inputs[0].attached(0, 0)]);
        driver.connect(Box::new(feed));
        drive(driver, &signal)?;
        drop(ready);
        if self.context.stop.is_raised() {
            return Err(Error::stopped());
        }
        let picks_rows = !wants.ordering.is_empty() || new.drop_duplicates;
        if (keeps_keys && has.buckets.is_none()) || (picks_rows && !wants.has_history()) {
            return Ok(());
        }
        match (count_rows(old, new)?, count_rows(Arc::new(Table::open(&new.storage)?), new)?) {
            (had, has) if had == has => Ok(()),
            (had, has) => Err(Error::Refused(format!(
                "it stays as it is, because its {had} rows have only {has} different values of the new `key`. \
                 Choose a key that tells them apart, or an `ordering` that picks one row of each"
            ))),
        }
    }
}

/// A table is built from its own rows, unless they cannot give what its database would.
fn origin(plan: &TablePlan, new: &TableSpec, old: &Table, progress: &Progress) -> Result<Origin> {
    let (stored, layout) = (old.schema()?.columns().fields().clone(), &old.config.layout);
    let computed =
        if new.has_several_inputs() { Vec::new() } else { plan.inputs[0].transform.computable_from(&stored) };
    let columns = Schema::new(stored.iter().cloned().chain(computed).collect::<Vec<_>>());
    let mut placing = new.key.iter().chain(&new.layout.partition_by).chain(&new.layout.ordering);
    let lacking = if layout.has_history() != new.layout.has_history() {
        Some("their versions".to_owned())
    } else if stored.find(INPUT).is_some() != new.columns.find(INPUT).is_some() {
        Some("their inputs".to_owned())
    } else {
        placing.find(|name| columns.column_with_name(name).is_none()).map(|name| format!("the column `{name}`"))
    };
    let has_kept_rows =
        layout.has_history() || !progress.deletes.removes() || (layout.key.is_empty() && new.keeps_history);
    let can_load = new.is_reloadable && !has_kept_rows;
    match lacking {
        Some(_) if can_load => Ok(Origin::Source),
        None if can_load && layout.key != new.layout.key => Ok(Origin::Source),
        Some(what) => Err(Error::Refused(format!(
            "it cannot be built anew from its own rows, which do not tell {what} as the pipeline needs, \
             and no load would bring all of them back; write to a new table"
        ))),
        None => Ok(Origin::OwnRows(Box::new(TableSpec {
            columns: columns.fields,
            inputs: Vec::new(),
            merge: MergeMode::Replace,
            deletes: progress.deletes,
            ..new.clone()
        }))),
    }
}

/// Without its closed versions.
fn count_rows(table: Arc<Table>, spec: &TableSpec) -> Result<usize> {
    let snapshot = Snapshot::new(table, None)?;
    let names = [RECORD_KEY, VALID_TO, DELETED].into_iter();
    let columns =
        snapshot.schema.select(names.filter(|name| snapshot.schema.stored().column_with_name(name).is_some()))?;
    let mut count = 0;
    for rows in in_parallel(snapshot.scan(columns, &Pruning::default())?) {
        count += if spec.layout.has_history() { spec.present_rows(rows?)? } else { rows? }.num_rows();
    }
    Ok(count)
}

/// Until its one table has left.
fn drive(mut driver: SourceDriver<StoredFeed>, signal: &Signal) -> Result<()> {
    let mut outcome = Ok(());
    while driver.has_feed() || !driver.is_empty() {
        let (events, pause) = driver.step()?;
        for event in events {
            match event {
                DriverEvent::Failed(_, error) => {
                    outcome = outcome.and(Err(error));
                    driver.end(Ok(()));
                }
                DriverEvent::Ended(ending) => {
                    outcome = outcome.and(ending);
                    driver.detach_all();
                }
                _ => {}
            }
        }
        signal.wait(pause.min(POLL_INTERVAL));
    }
    outcome
}

/// Gives the rows of the old table as one checkpoint, at that table's position.
struct StoredFeed {
    id: InputId,
    name: Arc<str>,
    /// `None` once they have all gone.
    rows: Option<Batches>,
    rows_read: u64,
    transform: Arc<Transform>,
    columns: SchemaRef,
    /// `None` once it has been given.
    position: Option<Position>,
}

impl Feed for StoredFeed {
    fn next(&mut self, _: Limit) -> Result<Polled> {
        let Some(batches) = &mut self.rows else { return Ok(Polled::End) };
        let Some(rows) = batches.next().transpose()? else {
            self.rows = None;
            return Ok(Polled::Barrier);
        };
        let (records, bytes) = (rows.num_rows(), rows.get_array_memory_size());
        let origins = Origins::numbered(self.name.clone(), self.rows_read, records);
        self.rows_read += records as u64;
        let (transform, columns) = (self.transform.clone(), self.columns.clone());
        let decode = Box::new(move || {
            let changes = ChangeBatch::uniform(Op::Upsert, transform.complete_stored(&rows, &columns)?);
            Ok(Parts::of(0, Decoded::new(changes, origins, Vec::new())))
        });
        Ok(Polled::Chunk(Delivery::new(Chunk::new(records, bytes, decode), [self.id].into())))
    }

    fn can_checkpoint(&self) -> bool {
        self.rows.is_none()
    }

    fn barrier(&mut self, _: Checkpoint) -> Result<FeedBarrier> {
        let positions = self.position.take().map(|position| (self.id, position)).into_iter().collect();
        Ok(FeedBarrier { positions, ..FeedBarrier::default() })
    }

    fn measure(&self) -> Measure {
        Measure::default()
    }

    fn standing(&self) -> Standing {
        Standing::default()
    }

    fn detach(&mut self, _: InputId, _: Checkpoint) {}

    fn committed(&mut self, _: Checkpoint) -> Result<()> {
        Ok(())
    }
}

//! What DDL has done to a table's columns and partitions since its position.
//!
//! A table takes the newest columns when it is opened, while the log may still have rows in earlier ones. Its position
//! then says how to read those.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::record::{self, SourceOffsets, TablePosition};
use super::server::{Captured, ColumnHistory, Database, Offset, Proof};
use super::{Replica, Replication, table_name};
use crate::base::error::Result;
use crate::base::partition_bound::{EmptiedPartitions, PartitionBound};
use crate::format::types::{Columns, Type, arrow_schema};
use crate::format::{ChangeBuilder, Origins, SpecialValues};
use crate::hudi::position::Position;
use crate::source::{Consumer, OnTruncate, SourceTable, to_position};

/// DDL that the lake has followed, and that the log has yet to reach. All names are those of the lake.
#[derive(Clone, Serialize, Deserialize)]
pub struct PendingDdl<O, S> {
    /// Oldest first.
    pub shapes: Vec<EarlierShape<O, S>>,
    /// What a row has in a column that its shape lacks, as the server writes it.
    pub defaults: BTreeMap<String, String>,
    /// The dropped columns whose values the table still takes.
    pub kept: BTreeSet<String>,
}

/// A shape that a table had before the one that the lake has.
#[derive(Clone, Serialize, Deserialize)]
pub struct EarlierShape<O, S> {
    /// No row after this offset has it.
    pub until: O,
    pub shape: S,
    /// The name that each of its columns has now. `None` for a dropped one whose name is taken, or that never had one.
    pub names: Vec<Option<String>>,
    /// As in [`PastShape`](super::server::PastShape), if the table has deleted those rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub emptied: Option<(usize, Vec<PartitionBound>)>,
}

impl<O, S> Default for PendingDdl<O, S> {
    fn default() -> Self {
        Self { shapes: Vec::new(), defaults: BTreeMap::new(), kept: BTreeSet::new() }
    }
}

impl<O: Offset, S> PendingDdl<O, S> {
    /// Whether the log has only rows in the table's own shape.
    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    /// From where on all rows have the table's own shape.
    pub fn end(&self) -> Option<&O> {
        self.shapes.last().map(|earlier| &earlier.until)
    }

    /// The partitions whose rows do not count if they are from before an offset.
    pub fn emptied(&self) -> impl Iterator<Item = (O, EmptiedPartitions)> {
        self.shapes.iter().filter_map(|earlier| {
            let (place, bounds) = earlier.emptied.clone()?;
            Some((earlier.until.clone(), EmptiedPartitions { column: earlier.names[place].clone()?, bounds }))
        })
    }

    /// Forgets it all if `offset` is past it.
    pub fn pass(&mut self, offset: &O) {
        if self.end().is_some_and(|end| offset.includes(end)) {
            *self = Self::default();
        }
    }
}

/// A source table's columns at a table's position, and what has become of them.
pub struct Alteration {
    /// By their names in the lake. Empty if they are not known.
    pub earlier: Columns,
    pub outcome: AlterationOutcome,
}

/// What a table must do about DDL.
pub enum AlterationOutcome {
    /// With the dropped columns whose values it still takes from the log.
    Nothing {
        kept: Vec<String>,
    },
    InPlace(ColumnChanges),
    /// For this reason.
    Reload(String),
}

/// DDL whose effect on every stored row is proven.
pub struct ColumnChanges {
    /// For each column of the source table, its place among the earlier ones. `None` if it was added.
    pub origins: Vec<Option<usize>>,
    /// One row, with what the stored rows have in each column that was added.
    pub defaults: RecordBatch,
    /// The table's position in the new columns.
    pub position: Position,
    /// As [`PendingDdl::kept`].
    pub kept: Vec<String>,
    /// By the earlier name of their column.
    pub emptied: Option<EmptiedPartitions>,
}

/// Which of its source's values a table holds as they are, by their names in the lake.
pub struct HeldColumns {
    /// Those of its stored rows.
    pub stored: Vec<String>,
    /// Those of the rows that it takes from now on.
    pub planned: Vec<String>,
}

/// Whether DDL has done nothing but add columns without a value, and change types.
fn keeps_names<D: Database>(history: &ColumnHistory<D>, known: &D::Shape, planned: &Captured<D::Shape>) -> bool {
    let now = D::columns(&planned.shape);
    let has_its_name = |(id, (name, _)): (&usize, (&str, _))| {
        history.ids.iter().position(|other| other == id).is_some_and(|place| now[place].0 == name)
    };
    history.defaults.is_empty() && history.shapes[0].ids.iter().zip(D::columns(known)).all(has_its_name)
}

impl<D: Database> Replication<D> {
    /// See [`Replica::alteration`].
    pub(super) fn find_alteration(&self, consumer: &Consumer, held: &HeldColumns) -> Result<Alteration> {
        let nothing = |earlier, kept| Ok(Alteration { earlier, outcome: AlterationOutcome::Nothing { kept } });
        let Some(mut position) = TablePosition::<D>::stored(consumer)? else { return nothing(Vec::new(), Vec::new()) };
        let planned = &self.planned[consumer.source_table];
        let guessed = self.earlier_columns(planned, &position.shape);
        let is_right = SourceTable { columns: guessed.clone(), ..planned.table.clone() }.checksum() == position.columns;
        let earlier = if is_right { guessed.clone() } else { Vec::new() };
        let Some(reached) = SourceOffsets::<D>::load(&self.options.metadata)?.position_of(consumer)? else {
            return nothing(earlier, Vec::new());
        };
        position.pending.pass(&reached.at);
        let since = position.pending.end().unwrap_or(&reached.at);
        let proof = match self.database.prove_ddl(&position.shape, since, planned) {
            Err(error) if !error.is_interruption() && self.is_load_requested(&consumer.name)? => {
                Proof::Unproven("a repair was asked for".into())
            }
            proof => proof?,
        };
        let mut history = match proof {
            Proof::SameColumns => return nothing(earlier, position.pending.kept.into_iter().collect()),
            Proof::Unproven(why) => return Ok(Alteration { earlier, outcome: AlterationOutcome::Reload(why) }),
            Proof::Altered(history) => history,
        };
        if !is_right && !keeps_names(&history, &position.shape, planned) {
            let why = "its stored rows have columns of two different times".to_owned();
            return Ok(Alteration { earlier, outcome: AlterationOutcome::Reload(why) });
        }
        if self.options.on_truncate == OnTruncate::Ignore {
            self.ignore_emptied(planned, &mut history);
        }
        let outcome = match self.emptied(consumer, held, &guessed, &history)? {
            Ok(emptied) => self.follow_in_place(consumer, held, position, &guessed, (history, emptied))?,
            Err(why) => AlterationOutcome::Reload(format!("a partition was dropped or truncated, and {why}")),
        };
        Ok(Alteration { earlier: guessed, outcome })
    }

    fn ignore_emptied(&self, planned: &Captured<D::Shape>, history: &mut ColumnHistory<D>) {
        let name = planned.table.full_name();
        for _ in history.shapes.iter_mut().filter_map(|shape| shape.emptied.take()) {
            log::warn!("a partition of {name} was dropped or truncated, which `on_truncate` says to ignore");
            self.database.settings().specials.tally.count(format!("{name}: truncates ignored"));
        }
    }

    /// The stored rows that have gone with their partitions, or else why only a load can tell which those are.
    fn emptied(
        &self,
        consumer: &Consumer,
        held: &HeldColumns,
        earlier: &Columns,
        history: &ColumnHistory<D>,
    ) -> Result<Result<Option<EmptiedPartitions>, &'static str>> {
        let by_id = history.shapes.iter().filter_map(|shape| {
            let (place, bounds) = shape.emptied.as_ref()?;
            Some((shape.ids[*place], bounds))
        });
        let (ids, bounds): (Vec<_>, Vec<_>) = by_id.unzip();
        let Some(id) = ids.first() else { return Ok(Ok(None)) };
        let place = history.shapes[0].ids.iter().position(|other| other == id);
        let column = place.map(|place| &earlier[place]).filter(|(name, _)| held.stored.contains(name));
        let Some((name, ty)) = column.filter(|_| ids.iter().all(|other| other == id)) else {
            return Ok(Err("the table does not have the values that its source is partitioned by"));
        };
        let emptied =
            EmptiedPartitions { column: name.clone(), bounds: bounds.into_iter().flatten().cloned().collect() };
        let no_rows = RecordBatch::new_empty(arrow_schema(earlier));
        let is_time = matches!(ty, Type::Date | Type::Timestamp { .. });
        Ok(if consumer.outlasts_loads {
            Err("the table keeps rows that its source does not have")
        } else if is_time && self.database.settings().specials.policy == SpecialValues::SetNull {
            Err("`special_values` may have left some of its rows without their time")
        } else if emptied.matches(&no_rows).is_err() {
            Err("its bounds are no values that a table can hold")
        } else {
            Ok(Some(emptied))
        })
    }

    /// The columns of a shape, by the names that they would have in the lake if the table had that shape now.
    fn earlier_columns(&self, planned: &Captured<D::Shape>, shape: &D::Shape) -> Columns {
        let (names, types): (Vec<_>, Vec<_>) = D::columns(shape).into_iter().unzip();
        let names = self.database.settings().column_names.preview(&planned.table.full_name(), &names);
        names.into_iter().zip(types).collect()
    }

    fn follow_in_place(
        &self,
        consumer: &Consumer,
        held: &HeldColumns,
        mut position: TablePosition<D>,
        earlier: &Columns,
        (history, emptied): (ColumnHistory<D>, Option<EmptiedPartitions>),
    ) -> Result<AlterationOutcome> {
        let planned = &self.planned[consumer.source_table];
        let columns = &planned.table.columns;
        let earlier_ids = history.shapes[0].ids.clone();
        let earlier_place = |id: &usize| earlier_ids.iter().position(|other| other == id);
        let unless_taken = |name: &String| columns.iter().all(|(other, _)| other != name).then(|| name.clone());
        let name_of = |id: &usize| match history.ids.iter().position(|other| other == id) {
            Some(place) => Some(columns[place].0.clone()),
            None => unless_taken(&earlier[earlier_place(id)?].0),
        };
        let new_name = |name: &String| match earlier.iter().position(|(other, _)| other == name) {
            Some(place) => name_of(&earlier_ids[place]),
            None => unless_taken(name),
        };

        let added = history.defaults.into_iter().map(|(place, value)| (columns[place].0.clone(), value));
        let added: BTreeMap<_, _> = added.filter(|(name, _)| held.planned.contains(name)).collect();
        let mut changes = ChangeBuilder::new(columns, 1);
        self.database.push_defaults(planned, &added, &mut changes)?;
        let mut defaults = changes.finish(table_name(&*self.database, &planned.table), "".into(), Origins::ROW)?;
        if let Some(reject) = defaults.rejects.pop() {
            return Ok(AlterationOutcome::Reload(format!("a default cannot be stored: {}", reject.reason)));
        }

        let pending = &mut position.pending;
        for name in pending.shapes.iter_mut().flat_map(|earlier| &mut earlier.names) {
            *name = name.as_ref().and_then(new_name);
        }
        for shape in history.shapes {
            let names = shape.ids.iter().map(name_of).collect();
            pending.shapes.push(EarlierShape { until: shape.until, shape: shape.shape, names, emptied: shape.emptied });
        }
        let renamed = pending.defaults.iter().filter_map(|(name, value)| Some((new_name(name)?, value.clone())));
        pending.defaults = renamed.chain(added).collect();
        let dropped = earlier.iter().zip(&earlier_ids).filter(|(_, id)| !history.ids.contains(id));
        let kept =
            dropped.map(|((name, _), _)| name).filter(|name| consumer.keeps_history && held.stored.contains(name));
        pending.kept = pending.kept.iter().chain(kept).filter_map(unless_taken).collect();
        let kept = pending.kept.iter().cloned().collect();

        position.shape = planned.shape.clone();
        position.columns = planned.table.checksum();
        position.replaces.extend(consumer.position.as_ref().map(record::digest));
        Ok(AlterationOutcome::InPlace(ColumnChanges {
            origins: history.ids.iter().map(earlier_place).collect(),
            defaults: defaults.changes.rows,
            position: to_position(&position)?,
            kept,
            emptied,
        }))
    }
}

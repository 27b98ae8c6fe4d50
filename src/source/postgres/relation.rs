//! A table that is followed, and whether its rows fit the plan.
//!
//! The server describes a table before its first change, and again after DDL. So the log shows DDL that was undone
//! before the next look at the catalog, as far as rows were written under it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Postgres;
use super::description::{Description, LoggedColumn, identify};
use super::scales::Scales;
use super::shape::PostgresColumn;
use crate::format::postgres::{PlacedColumn, TupleLayout};
use crate::source::database::PendingDdl;
use crate::source::database::server::{FollowedTable, LogEvent};

/// A table that is followed.
pub struct Relation {
    /// The number that events name it by.
    pub table: usize,
    pub followed: FollowedTable<Postgres>,
    columns: Vec<LoggedColumn>,
    /// Worked out for the first row that is taken. `Some(None)` if such rows do not fit the plan.
    reading: Option<Option<RelationLayout>>,
}

/// How rows are read in the columns that were last described.
pub struct RelationLayout {
    pub layout: Arc<TupleLayout>,
    pub scales: Option<Scales>,
}

impl Relation {
    /// It takes no row before it is described.
    pub fn new(table: usize, followed: FollowedTable<Postgres>) -> Self {
        Self { table, followed, columns: Vec::new(), reading: None }
    }

    /// Its rows come in these columns from now on.
    pub fn describe(&mut self, description: &Description) {
        self.columns = description.columns.clone();
        self.reading = None;
    }

    /// A transaction that commits at `lsn` has changed it.
    pub fn reach(&mut self, lsn: u64) {
        if self.followed.pending.end().is_some_and(|end| end.lsn <= lsn) {
            self.followed.pending = PendingDdl::default();
            self.reading = None;
        }
    }

    /// The transaction that attached a partition which it has, or whose loss the lake has followed.
    pub fn attached_by(&self, partition: u32) -> Option<u32> {
        let earlier = self.followed.pending.shapes.iter().map(|earlier| &earlier.shape);
        let mut shapes = std::iter::once(&self.followed.shape).chain(earlier);
        shapes.find_map(|shape| shape.partitions.as_ref()?.get(&partition).copied())
    }

    /// The event that has it loaded again.
    pub fn stale(&self, why: &str) -> LogEvent<Postgres> {
        LogEvent::Stale(self.table, why.to_owned())
    }

    /// Whether the updates and deletes of it, or of this partition of it, bring what the lake tells rows apart by.
    pub fn is_identified(&self, leaf: &Description) -> bool {
        let FollowedTable { planned, shape, identifying, .. } = &self.followed;
        let is_identifying = |name: &str| {
            let place = planned.shape.columns.iter().position(|own| own.name == name);
            place.is_some_and(|at| identifying.contains(&planned.table.columns[at].0))
        };
        shape.alterations.is_some() || leaf.columns.iter().all(|own| own.is_identity || !is_identifying(&own.name))
    }

    /// `None` if its rows cannot be read, in which case it has told `events` once.
    pub fn reading(
        &mut self,
        postgres: &Postgres,
        events: &mut VecDeque<LogEvent<Postgres>>,
    ) -> Option<&mut RelationLayout> {
        if self.reading.is_none() {
            self.reading = Some(self.fit(postgres, events));
        }
        self.reading.as_mut()?.as_mut()
    }

    /// Columns other than the plan's are either older or newer than it, which the catalog will tell.
    fn fit(&self, postgres: &Postgres, events: &mut VecDeque<LogEvent<Postgres>>) -> Option<RelationLayout> {
        let FollowedTable { planned, pending, .. } = &self.followed;
        let own = &planned.shape.columns;
        if self.columns.len() != own.len() || !self.columns.iter().zip(own).all(|(logged, own)| logged.describes(own)) {
            events.push_back(LogEvent::Ddl);
        }
        let columns = self.followed.columns();
        // By its number, the place and the newest version of each column that is decoded.
        let mut wanted: BTreeMap<i16, (usize, &PostgresColumn)> = BTreeMap::new();
        for earlier in &pending.shapes {
            for (column, name) in earlier.shape.columns.iter().zip(&earlier.names) {
                let place = columns.iter().position(|(other, _)| Some(other) == name.as_ref());
                wanted.extend(place.filter(|place| *place >= own.len()).map(|place| (column.number, (place, column))));
            }
        }
        wanted.extend(own.iter().enumerate().map(|(place, column)| (column.number, (place, column))));

        let shapes = pending.shapes.iter().map(|earlier| &earlier.shape).chain([&planned.shape]);
        let shapes: Vec<_> = shapes.map(|shape| &shape.columns[..]).collect();
        let Some(numbers) = identify(&self.columns, &shapes, |number| wanted.contains_key(&number)) else {
            events.push_back(self.stale("the log has rows in columns that it no longer has"));
            return None;
        };
        let fields: Vec<_> = numbers.iter().map(|number| number.map(|number| wanted[&number])).collect();
        let absent = wanted.iter().filter(|(number, _)| !numbers.contains(&Some(**number)));
        let absent: Vec<_> = absent.map(|(_, column)| placed(*column)).collect();
        if pending.is_empty() && absent.iter().any(|(place, ..)| own[*place].is_filled) {
            events.push_back(self.stale("the log has rows from before a column was added with values"));
            return None;
        }
        let name = planned.table.full_name();
        let layout = TupleLayout::new(
            &name,
            (&columns, &planned.table.key),
            fields.iter().map(|field| field.map(placed)),
            (&absent, &pending.defaults),
            &postgres.settings.specials,
        );
        let present = fields.iter().map(|field| own.get(field.as_ref()?.0));
        Some(RelationLayout { layout: Arc::new(layout), scales: Scales::new(&postgres.choices, name, present) })
    }
}

/// A column with its place in the lake, as a layout takes it.
pub fn placed((place, column): (usize, &PostgresColumn)) -> PlacedColumn<'_> {
    (place, &column.name, &column.kind)
}

//! A table as the log describes it, and whether its rows fit the plan.
//!
//! The server describes a table before its first change, and again after DDL. So the log shows DDL that was undone
//! before the next look at the catalog, as far as rows were written under it.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::Postgres;
use super::drift::reads;
use super::scales::Scales;
use super::shape::PostgresColumn;
use crate::format::postgres::TupleLayout;
use crate::source::database::server::{FollowedTable, LogEvent};

/// A relation message.
#[derive(Clone)]
pub struct Description {
    pub oid: u32,
    columns: Vec<LoggedColumn>,
}

#[derive(Clone)]
struct LoggedColumn {
    name: String,
    type_oid: u32,
    modifier: i32,
    is_identity: bool,
}

impl Description {
    /// From after the message's tag. `None` if it is cut short.
    pub fn parse(mut message: Bytes) -> Option<Self> {
        let oid = message.try_get_u32().ok()?;
        let _schema = text(&mut message)?;
        let _name = text(&mut message)?;
        let _identity = message.try_get_u8().ok()?;
        let mut columns = Vec::new();
        for _ in 0..message.try_get_u16().ok()? {
            let is_identity = message.try_get_u8().ok()? & 1 != 0;
            let name = text(&mut message)?;
            let type_oid = message.try_get_u32().ok()?;
            let modifier = message.try_get_i32().ok()?;
            columns.push(LoggedColumn { name, type_oid, modifier, is_identity });
        }
        Some(Self { oid, columns })
    }
}

fn text(message: &mut Bytes) -> Option<String> {
    let with_end = message.split_to(memchr::memchr(0, message)? + 1);
    Some(String::from_utf8_lossy(&with_end[..with_end.len() - 1]).into_owned())
}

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

    /// Columns other than the plan's are either older or newer than it, which the catalog will tell. Older ones must be
    /// the plan's first, since only an added column leaves the stored rows right.
    fn fit(&self, postgres: &Postgres, events: &mut VecDeque<LogEvent<Postgres>>) -> Option<RelationLayout> {
        let planned = &self.followed.planned;
        let columns = &planned.shape.columns;
        let is_same = |(logged, own): (&LoggedColumn, &PostgresColumn)| {
            logged.name == own.name && logged.type_oid == own.type_oid && logged.modifier == own.modifier
        };
        if self.columns.len() != columns.len() || !self.columns.iter().zip(columns).all(is_same) {
            events.push_back(LogEvent::Ddl);
        }
        let fits = |(logged, own): (&LoggedColumn, &PostgresColumn)| {
            logged.name == own.name && reads(own, logged.type_oid, logged.modifier)
        };
        let Some(first) = columns.get(..self.columns.len()).filter(|first| self.columns.iter().zip(*first).all(fits))
        else {
            events.push_back(self.stale("the log has rows in columns that it no longer has"));
            return None;
        };
        Some(RelationLayout {
            layout: postgres.layout(&planned.table, first),
            scales: Scales::new(&postgres.choices, planned.table.full_name(), first),
        })
    }
}

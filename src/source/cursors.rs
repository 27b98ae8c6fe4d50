//! The feed of a source that can be read from any position.
//!
//! Tables with equal positions share a cursor, and cursors merge when they meet, so a new or lagging table
//! catches up by itself. Stages cannot wait for chance, so the cursors of the tables that they read are made to meet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::driver::{Delivery, Feed, Polled};
use super::{Approach, Demand, Limit, Measure, Next, Reader, Source};
use crate::base::error::Result;
use crate::dataflow::Checkpoint;
use crate::hudi::progress::Position;
use crate::write::{Standing, TableId};

struct Cursor {
    reader: Box<dyn Reader>,
    tables: Arc<[TableId]>,
    /// `None` once it has ended or failed.
    ask_at: Option<Instant>,
}

pub struct Cursors {
    all: Vec<Cursor>,
    /// The tables that stages read.
    watched: Vec<TableId>,
    /// Whether the cursors of those have the same records. `None` until that is found out.
    have_met: Option<bool>,
}

impl Cursors {
    /// `positions` has each table's.
    pub fn open(
        source: &dyn Source,
        positions: Vec<Option<Position>>,
        watched: Vec<TableId>,
        demand: &Demand,
    ) -> Result<Self> {
        let mut starts: Vec<(Option<Position>, Vec<TableId>)> = Vec::new();
        for (table, position) in positions.into_iter().enumerate() {
            match starts.iter_mut().find(|(start, _)| *start == position) {
                Some((_, tables)) => tables.push(table),
                None => starts.push((position, vec![table])),
            }
        }
        let open = |(position, tables): (Option<Position>, Vec<TableId>)| {
            Ok(Cursor {
                reader: source.open(position.as_ref(), demand)?,
                tables: tables.into(),
                ask_at: Some(Instant::now()),
            })
        };
        Ok(Self { all: starts.into_iter().map(open).collect::<Result<_>>()?, watched, have_met: None })
    }

    fn watched_cursors(&self) -> Vec<usize> {
        (0..self.all.len()).filter(|at| self.all[*at].tables.iter().any(|table| self.watched.contains(table))).collect()
    }

    /// Lets a watched cursor read what another has. `None` once there is nothing more to do about that.
    fn meet(&mut self, limit: Limit) -> Result<Option<Polled>> {
        let watched = self.watched_cursors();
        if watched.len() < 2 || self.have_met.is_some() {
            return Ok(None);
        }
        let positions = watched.iter().map(|at| self.all[*at].reader.position()).collect::<Result<Vec<_>>>()?;
        for (at, goal) in watched.iter().flat_map(|at| positions.iter().map(move |goal| (*at, goal))) {
            let Cursor { reader, tables, .. } = &mut self.all[at];
            return Ok(match reader.approach(goal, limit) {
                Ok(Approach::There) => continue,
                Ok(Approach::Step(Some(chunk))) => {
                    Some(Polled::Chunk(Delivery { chunk, tables: tables.clone(), is_load: false }))
                }
                Ok(Approach::Step(None)) => Some(Polled::Moved),
                Ok(Approach::Unknown) => {
                    self.have_met = Some(false);
                    None
                }
                Err(error) if error.is_interruption() => return Err(error),
                Err(error) => Some(Polled::Failed(tables.clone(), error)),
            });
        }
        self.have_met = Some(true);
        // With equal positions, they become one at the cut.
        Ok(Some(if positions.iter().all(|position| *position == positions[0]) {
            Polled::Cut
        } else {
            Polled::Idle(Duration::ZERO)
        }))
    }

    fn rest(&self) -> Polled {
        let soonest = self.all.iter().filter_map(|cursor| cursor.ask_at).min();
        soonest.map_or(Polled::End, |at| Polled::Idle(at.saturating_duration_since(Instant::now())))
    }
}

impl Feed for Cursors {
    fn next(&mut self, limit: Limit) -> Result<Polled> {
        if let Some(step) = self.meet(limit)? {
            return Ok(step);
        }
        // A cursor in the middle of a transaction keeps its turn.
        let live = self.all.iter_mut().filter_map(|cursor| Some(((cursor.reader.can_cut(), cursor.ask_at?), cursor)));
        let Some(((_, ask_at), cursor)) = live.min_by_key(|(turn, _)| *turn) else { return Ok(Polled::End) };
        if let Some(wait) = ask_at.checked_duration_since(Instant::now()) {
            return Ok(Polled::Idle(wait));
        }
        let next = cursor.reader.next(limit);
        if matches!(next, Ok(Next::Chunk(_) | Next::Moved)) {
            self.have_met.take_if(|have_met| *have_met);
        }
        cursor.ask_at = match &next {
            Ok(Next::Chunk(_) | Next::Moved) => Some(Instant::now()),
            Ok(Next::Idle(pause)) => Instant::now().checked_add(*pause),
            Ok(Next::End) | Err(_) => None,
        };
        match next {
            Ok(Next::Chunk(chunk)) => {
                Ok(Polled::Chunk(Delivery { chunk, tables: cursor.tables.clone(), is_load: false }))
            }
            Ok(Next::Moved) => Ok(Polled::Moved),
            Ok(Next::Idle(_) | Next::End) => Ok(self.rest()),
            Err(error) if error.is_interruption() => Err(error),
            Err(error) => Ok(Polled::Failed(cursor.tables.clone(), error)),
        }
    }

    fn can_cut(&self) -> bool {
        self.all.iter().all(|cursor| cursor.reader.can_cut())
    }

    fn cut(&mut self, _: Checkpoint) -> Result<Vec<(TableId, Position)>> {
        let mut merged: Vec<(Position, Cursor)> = Vec::new();
        for cursor in self.all.drain(..) {
            let position = cursor.reader.position()?;
            let is_alike = |(other, first): &&mut (Position, Cursor)| {
                *other == position && first.ask_at.is_some() == cursor.ask_at.is_some()
            };
            match merged.iter_mut().find(is_alike) {
                Some((_, first)) => first.tables = [&first.tables[..], &cursor.tables].concat().into(),
                None => merged.push((position, cursor)),
            }
        }
        let positions = merged
            .iter()
            .flat_map(|(position, cursor)| cursor.tables.iter().map(|table| (*table, position.clone())))
            .collect();
        self.all = merged.into_iter().map(|(_, cursor)| cursor).collect();
        Ok(positions)
    }

    fn measure(&self) -> Measure {
        let all: Option<Vec<_>> = self.all.iter().map(|cursor| cursor.reader.backlog()).collect();
        all.into_iter().flatten().max_by_key(|backlog| backlog.left).into()
    }

    fn standing(&self) -> Standing {
        let are_aligned = self.have_met == Some(true) || self.watched_cursors().len() < 2;
        Standing { aligned: if are_aligned { self.watched.clone() } else { Vec::new() }, epoch: None }
    }

    fn stop(&mut self, table: TableId, _: Checkpoint) {
        for cursor in &mut self.all {
            cursor.tables = cursor.tables.iter().copied().filter(|other| *other != table).collect();
        }
        self.all.retain(|cursor| !cursor.tables.is_empty());
    }
}

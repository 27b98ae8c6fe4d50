//! The feed of a source that can be read from any position.
//!
//! Tables with equal positions share a cursor, and cursors merge when they meet, so a new or lagging table
//! catches up by itself.

use std::sync::Arc;
use std::time::Instant;

use super::pump::{Delivery, Feed, Step};
use super::{Demand, Limit, Next, Reader, Source};
use crate::dataflow::Checkpoint;
use crate::error::Result;
use crate::hudi::progress::Position;
use crate::write::TableId;

struct Cursor {
    reader: Box<dyn Reader>,
    tables: Arc<[TableId]>,
    /// `None` once it has ended or failed.
    ask_at: Option<Instant>,
}

pub struct Cursors(Vec<Cursor>);

impl Cursors {
    /// `positions` has each table's.
    pub fn open(source: &dyn Source, positions: Vec<Option<Position>>, demand: &Demand) -> Result<Self> {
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
        starts.into_iter().map(open).collect::<Result<_>>().map(Self)
    }

    fn rest(&self) -> Step {
        let soonest = self.0.iter().filter_map(|cursor| cursor.ask_at).min();
        soonest.map_or(Step::End, |at| Step::Idle(at.saturating_duration_since(Instant::now())))
    }
}

impl Feed for Cursors {
    fn next(&mut self, limit: Limit) -> Result<Step> {
        // A cursor in the middle of a transaction keeps its turn.
        let live = self.0.iter_mut().filter_map(|cursor| Some(((cursor.reader.can_cut(), cursor.ask_at?), cursor)));
        let Some(((_, ask_at), cursor)) = live.min_by_key(|(turn, _)| *turn) else { return Ok(Step::End) };
        if let Some(wait) = ask_at.checked_duration_since(Instant::now()) {
            return Ok(Step::Idle(wait));
        }
        let next = cursor.reader.next(limit);
        cursor.ask_at = match &next {
            Ok(Next::Chunk(_) | Next::Moved) => Some(Instant::now()),
            Ok(Next::Idle(pause)) => Instant::now().checked_add(*pause),
            Ok(Next::End) | Err(_) => None,
        };
        match next {
            Ok(Next::Chunk(chunk)) => {
                Ok(Step::Chunk(Delivery { chunk, tables: cursor.tables.clone(), is_load: false }))
            }
            Ok(Next::Moved) => Ok(Step::Moved),
            Ok(Next::Idle(_) | Next::End) => Ok(self.rest()),
            Err(error) if error.is_interruption() => Err(error),
            Err(error) => Ok(Step::Failed(cursor.tables.clone(), error)),
        }
    }

    fn can_cut(&self) -> bool {
        self.0.iter().all(|cursor| cursor.reader.can_cut())
    }

    fn cut(&mut self, _: Checkpoint) -> Result<Vec<(TableId, Position)>> {
        let mut merged: Vec<(Position, Cursor)> = Vec::new();
        for cursor in self.0.drain(..) {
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
        self.0 = merged.into_iter().map(|(_, cursor)| cursor).collect();
        Ok(positions)
    }

    fn stop(&mut self, table: TableId, _: Checkpoint) {
        for cursor in &mut self.0 {
            cursor.tables = cursor.tables.iter().copied().filter(|other| *other != table).collect();
        }
        self.0.retain(|cursor| !cursor.tables.is_empty());
    }
}

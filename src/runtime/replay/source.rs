//! The source that gives tables the records of a replay, and leaves their positions as they are.

use std::collections::HashMap;
use std::sync::Arc;

use super::ReplayPlan;
use crate::base::change::Op;
use crate::base::error::{Error, Result};
use crate::format::{Decoded, Origin, Replayed, SourceField};
use crate::hudi::position::Position;
use crate::source::{Chunk, Demand, Limit, Next, Place, Reader, Rewind, Source, SourceTable};
use crate::status::Backlog;

/// Why a wanted record stays, until it has been read.
pub(super) const UNREAD: &str = "it has left its source during the replay";

/// It has the tables of `inner`.
pub(super) struct ReplaySource {
    pub inner: Arc<dyn Source>,
    pub replay: Arc<ReplayPlan>,
}

impl Source for ReplaySource {
    fn tables(&self) -> &[SourceTable] {
        self.inner.tables()
    }

    fn finds_tables(&self) -> bool {
        self.inner.finds_tables()
    }

    fn has_plain_records(&self) -> bool {
        self.inner.has_plain_records()
    }

    fn source_fields(&self) -> Vec<SourceField> {
        self.inner.source_fields()
    }

    fn other_names(&self, source_table: usize, column: &str) -> Vec<String> {
        self.inner.other_names(source_table, column)
    }

    fn converted_columns(&self, source_table: usize) -> Vec<String> {
        self.inner.converted_columns(source_table)
    }

    fn register(&self, root: &str, _: Option<usize>, _: Option<&Position>) -> Result<()> {
        if let Some(awaited) = self.replay.keyless.lock().get_mut(root) {
            *awaited -= 1;
        }
        Ok(())
    }

    fn confirm(&self, _: &str, _: Option<usize>, _: &Position) -> Result<()> {
        Ok(())
    }

    fn open(&self, position: Option<&Position>, demand: &Demand) -> Result<Box<dyn Reader>> {
        let has_changed = || Error::Refused("its source has got another table during the replay; run it again".into());
        let position = position.ok_or_else(has_changed)?;
        // Only a new survey tells whether it has committed them.
        if self.replay.keyless.lock().values().any(|awaited| *awaited < 0) {
            return Err(Error::Refused("a table without a key was interrupted during the replay; run it again".into()));
        }
        let places: Vec<_> = self.replay.wanted.keys().cloned().collect();
        let rewound = self.inner.rewind(Rewind { position, places: &places, with_later: false })?;
        let inner = self.inner.open(Some(&rewound.ok_or_else(has_changed)?.position), demand)?;
        Ok(Box::new(ReplayReader { inner, position: position.clone(), replay: self.replay.clone(), is_reading: false }))
    }
}

struct ReplayReader {
    inner: Box<dyn Reader>,
    position: Position,
    replay: Arc<ReplayPlan>,
    is_reading: bool,
}

impl Reader for ReplayReader {
    fn next(&mut self, limit: Limit) -> Result<Next> {
        let next = self.inner.next(limit)?;
        self.is_reading = !matches!(next, Next::End);
        let Next::Chunk(Chunk { records, bytes, decode, .. }) = next else { return Ok(next) };
        let replay = self.replay.clone();
        let decode = move || {
            let mut parts = decode()?;
            parts.schema_changes.clear();
            parts.tables.iter_mut().for_each(|(_, part)| select(part, &replay));
            Ok(parts)
        };
        Ok(Next::Chunk(Chunk::new(records, bytes, Box::new(decode))))
    }

    fn position(&self) -> Result<Position> {
        Ok(self.position.clone())
    }

    fn backlog(&self) -> Option<Backlog> {
        self.inner.backlog()
    }

    /// Two records of one row must not be applied again, the earlier alone, after a kill.
    fn can_checkpoint(&self) -> bool {
        !self.is_reading
    }

    fn reads_again(&self) -> bool {
        true
    }
}

/// Leaves of a part what tables want.
fn select(part: &mut Decoded, replay: &Arc<ReplayPlan>) {
    let mut rows = HashMap::<_, Vec<_>>::new();
    for (row, origin) in part.origins.rows.iter().enumerate() {
        let place = Place::of(&part.origins, origin);
        let Some(wanting) = replay.wanted.get(&place) else { continue };
        for (table, _) in wanting.iter().filter(|(_, is_old)| *is_old == (part.changes.ops[row] == Op::Before)) {
            rows.entry(table.clone()).or_default().push(row);
        }
        let mut kept = replay.kept.lock();
        if kept.get(&place).is_some_and(|why| why == UNREAD) {
            kept.remove(&place);
        }
    }
    let (name, replay) = (part.origins.name.clone(), replay.clone());
    let on_refusal = Box::new(move |origin: &Origin, why: &str| {
        replay.kept.lock().insert(Place { name: name.clone(), part: origin.part, id: origin.id }, why.to_owned());
    });
    part.rejects.clear();
    part.truncates = false;
    part.replayed = Some(Replayed { rows, on_refusal });
}

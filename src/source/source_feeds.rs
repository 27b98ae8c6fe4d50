//! The feeds of the sources that run together, read in turn into one chain.

use std::time::Duration;

use super::{Delivery, Feed, FeedBarrier, Limit, Measure, Polled, SourceFeed, Standing};
use crate::base::error::Result;
use crate::dataflow::Checkpoint;
use crate::status::Backlog;
use crate::write::InputId;

/// One for each source, in order. An error of any ends them all.
pub struct SourceFeeds {
    pub all: Vec<Box<dyn SourceFeed>>,
    turn: usize,
}

impl SourceFeeds {
    /// There must be one at least.
    pub fn new(all: Vec<Box<dyn SourceFeed>>) -> Self {
        Self { all, turn: 0 }
    }

    fn poll(&mut self, source: usize, limit: Limit) -> Result<Polled> {
        Ok(match self.all[source].next(limit)? {
            Polled::Chunk(delivery) => Polled::Chunk(Delivery { source, ..delivery }),
            other => other,
        })
    }
}

impl Feed for SourceFeeds {
    /// A feed in the middle of a transaction keeps its turn.
    fn next(&mut self, limit: Limit) -> Result<Polled> {
        if let Some(source) = self.all.iter().position(|feed| !feed.can_checkpoint()) {
            return self.poll(source, limit);
        }
        let mut shortest = None::<Duration>;
        for _ in 0..self.all.len() {
            self.turn = (self.turn + 1) % self.all.len();
            match self.poll(self.turn, limit)? {
                Polled::End => {}
                Polled::Idle(pause) if !pause.is_zero() && self.all[self.turn].can_checkpoint() => {
                    shortest = Some(pause.min(shortest.unwrap_or(pause)));
                }
                polled => return Ok(polled),
            }
        }
        Ok(shortest.map_or(Polled::End, Polled::Idle))
    }

    fn can_checkpoint(&self) -> bool {
        self.all.iter().all(|feed| feed.can_checkpoint())
    }

    fn barrier(&mut self, checkpoint: Checkpoint) -> Result<FeedBarrier> {
        let mut all = FeedBarrier::default();
        for feed in &mut self.all {
            let own = feed.barrier(checkpoint)?;
            all.positions.extend(own.positions);
            all.leaving.extend(own.leaving);
        }
        Ok(all)
    }

    /// Backlogs are added up, and the sum has the unit of the first.
    fn measure(&self) -> Measure {
        let sum = |(one, other): (Backlog, Backlog)| Backlog {
            done: one.done.saturating_add(other.done),
            left: one.left.saturating_add(other.left),
            ..one
        };
        let both = |one: Measure, other: Measure| Measure {
            backlog: one.backlog.zip(other.backlog).map(sum).or(one.backlog).or(other.backlog),
            loading: None,
            outage: one.outage.or(other.outage),
            behind: [one.behind, other.behind].concat(),
            retained_bytes: one.retained_bytes.max(other.retained_bytes),
        };
        self.all.iter().map(|feed| feed.measure()).reduce(both).unwrap_or_default()
    }

    fn standing(&self) -> Standing {
        Standing { aligned: self.all.iter().flat_map(|feed| feed.standing().aligned).collect(), epoch: None }
    }

    fn detach(&mut self, table: InputId, from: Checkpoint) {
        for feed in &mut self.all {
            feed.detach(table, from);
        }
    }

    fn committed(&mut self, before: Checkpoint) -> Result<()> {
        self.all.iter_mut().try_for_each(|feed| feed.committed(before))
    }
}

//! Tells stages of the moments at which a source's tables are all committed, and at one position.
//!
//! Tables commit a checkpoint one by one, and one may be a checkpoint ahead of another. So each table's timeline
//! is kept as it was after each checkpoint, until all have passed that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::TableId;
use crate::dataflow::Checkpoint;
use crate::hudi::table::Table;

/// Counts the announcements of a job's sources.
pub type Epoch = u64;

/// Where a feed's tables are once a checkpoint is committed.
#[derive(Clone, Default, PartialEq)]
pub struct Standing {
    /// Those that are at one position.
    pub aligned: Vec<TableId>,
    /// For a stage, the epoch that it has taken.
    pub epoch: Option<Epoch>,
}

/// Gets each watched table, which is `None` unless it is aligned.
pub type Publish = Box<dyn Fn(Option<Epoch>, Vec<(TableId, Option<Arc<Table>>)>) + Send + Sync>;

pub struct EpochPublisher {
    publish: Publish,
    state: Mutex<State>,
}

struct Watched {
    timelines: BTreeMap<Checkpoint, Arc<Table>>,
    stopped_at: Checkpoint,
}

#[derive(Default)]
struct State {
    tables: BTreeMap<TableId, Watched>,
    unsettled: VecDeque<(Checkpoint, Standing)>,
    last: Option<(Checkpoint, Standing)>,
    /// The checkpoints before this one are committed.
    settled: Checkpoint,
}

impl EpochPublisher {
    /// `watched` are the tables that stages read, as they were opened.
    pub fn new(watched: Vec<(TableId, Arc<Table>)>, publish: Publish) -> Arc<Self> {
        let watch = |(id, table)| (id, Watched { timelines: [(0, table)].into(), stopped_at: Checkpoint::MAX });
        let state = State { tables: watched.into_iter().map(watch).collect(), ..State::default() };
        Arc::new(Self { publish, state: Mutex::new(state) })
    }

    /// The table has this timeline after the checkpoint. A request, such as a delete, amends the table's last one.
    pub(super) fn record(&self, id: TableId, checkpoint: Checkpoint, table: &Arc<Table>) {
        let state = &mut *self.state.lock();
        let Some(watched) = state.tables.get_mut(&id) else { return };
        watched.timelines.insert(checkpoint, table.clone());
        if state.last.as_ref().is_some_and(|(last, _)| checkpoint <= *last) {
            self.announce(state);
        }
    }

    pub fn stand(&self, checkpoint: Checkpoint, standing: Standing) {
        let (state, entry) = (&mut *self.state.lock(), (checkpoint, standing));
        if state.unsettled.back().or(state.last.as_ref()) != Some(&entry) {
            state.unsettled.push_back(entry);
            self.catch_up(state);
        }
    }

    /// The table commits nothing from this checkpoint on.
    pub fn stop(&self, id: TableId, from: Checkpoint) {
        self.state.lock().tables.entry(id).and_modify(|watched| watched.stopped_at = from);
    }

    pub fn settle(&self, before: Checkpoint) {
        let state = &mut *self.state.lock();
        state.settled = before;
        self.catch_up(state);
    }

    fn catch_up(&self, state: &mut State) {
        while let Some(entry) = state.unsettled.pop_front_if(|(checkpoint, _)| *checkpoint < state.settled) {
            state.last = Some(entry);
            self.announce(state);
        }
    }

    fn announce(&self, state: &mut State) {
        let Some((checkpoint, Standing { aligned, epoch })) = &state.last else { return };
        let snapshot = |(id, watched): (&TableId, &mut Watched)| {
            while watched.timelines.range(..=checkpoint).nth(1).is_some() {
                watched.timelines.pop_first();
            }
            let is_aligned = *checkpoint < watched.stopped_at && aligned.contains(id);
            (*id, watched.timelines.values().next().filter(|_| is_aligned).cloned())
        };
        (self.publish)(*epoch, state.tables.iter_mut().map(snapshot).collect());
    }
}

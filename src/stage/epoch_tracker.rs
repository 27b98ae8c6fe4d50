//! Which commits of its inputs each stage takes next.
//!
//! Each announcement of a source begins an epoch, which has one snapshot of every table that stages read. A stage
//! takes an epoch that has all its inputs, and adds its own table to that epoch.
//!
//! Invariant: the tables of one epoch all come from one position of each source, through however many stages.
//!
//! A stage that is behind skips epochs. Two stages might then never take the same one, so a stage that reads both
//! asks for an epoch, which no stage before it may skip.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::datatypes::Fields;
use parking_lot::Mutex;

use crate::base::signal::Signal;
use crate::hudi::changes::latest_cursor;
use crate::hudi::table::Table;
use crate::hudi::timeline::Action;
use crate::pipeline::StageInput;
use crate::sql::QueryInput;
use crate::write::TableSpec;

/// Counts the announcements of a job's sources.
pub type Epoch = u64;

/// A table as of one commit.
#[derive(Clone)]
pub struct TableSnapshot {
    pub table: Arc<Table>,
    pub is_append_only: bool,
}

impl TableSnapshot {
    fn has_rows_of(&self, other: &Self) -> bool {
        let restored = |table: &Table| {
            table
                .timeline
                .instants()
                .rfind(|instant| instant.action == Action::Restore)
                .map(|last| (last.requested, last.completed()))
        };
        latest_cursor(&self.table) == latest_cursor(&other.table) && restored(&self.table) == restored(&other.table)
    }
}

/// What a stage is to do next.
pub enum Turn {
    /// With the snapshot of each input.
    Take(Epoch, Vec<TableSnapshot>),
    Wait,
    /// No further epoch will come.
    Over,
    /// This input has failed.
    Orphaned(String),
}

#[derive(Default)]
struct Member {
    /// Sent when it may have a new turn.
    signal: Signal,
    inputs: Vec<StageInput>,
    /// The tables of sources that it depends on, through any stages.
    roots: BTreeSet<StageInput>,
    /// Itself, and the stages that it depends on.
    lineage: BTreeSet<String>,
    /// It takes only later epochs.
    taken: Epoch,
    /// The last epoch that has its table, and those that it has taken since.
    held: BTreeSet<Epoch>,
    /// The last epoch that has all its roots.
    complete: Epoch,
    asked: Option<Epoch>,
    /// A command may have run on its table or on an input.
    has_command: bool,
}

#[derive(Default)]
struct State {
    /// Stages take only what their sources end with.
    once: bool,
    /// Only those that some stage may still take, and the newest.
    epochs: BTreeMap<Epoch, HashMap<StageInput, TableSnapshot>>,
    stages: HashMap<String, Member>,
    /// The sources that have ended.
    drained: BTreeSet<String>,
    /// The stages that have ended, and whether they failed.
    ended: HashMap<String, bool>,
    /// The stages whose tables will not change again.
    carried: BTreeSet<StageInput>,
    /// The columns that a database or a query now gives each of its tables.
    columns: HashMap<StageInput, Fields>,
}

/// Of all the sources and stages that one process leads.
pub struct EpochTracker {
    state: Mutex<State>,
}

impl EpochTracker {
    /// With `once`, a stage takes no epoch before its sources have ended.
    pub fn new(once: bool) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State { once, ..State::default() }) })
    }

    /// Each stage with its inputs, and after those that it reads. Those that it had before stay where they are.
    pub fn set_stages(&self, stages: impl Iterator<Item = (String, Vec<StageInput>)>) {
        let state = &mut *self.state.lock();
        let mut earlier = std::mem::take(&mut state.stages);
        for (name, inputs) in stages {
            let mut member = Member { inputs, ..earlier.remove(&name).unwrap_or_default() };
            member.roots.clear();
            member.lineage = [name.clone()].into();
            for input in &member.inputs {
                if let StageInput::Stage(upstream) = input {
                    member.roots.extend(state.stages[upstream].roots.clone());
                    member.lineage.extend(state.stages[upstream].lineage.clone());
                } else {
                    member.roots.insert(input.clone());
                }
            }
            let complete =
                state.epochs.iter().rfind(|(_, tables)| member.roots.iter().all(|root| tables.contains_key(root)));
            member.complete = complete.map_or(0, |(epoch, _)| *epoch);
            state.stages.insert(name, member);
        }
        state.wake(|_| true);
    }

    /// A stage starts, which then waits on the signal that is returned.
    pub fn begin_stage(&self, name: &str) -> Signal {
        let state = &mut *self.state.lock();
        state.ended.remove(name);
        state.carried.remove(&StageInput::Stage(name.to_owned()));
        state.stages.get(name).map(|member| member.signal.clone()).unwrap_or_default()
    }

    /// A source starts, or starts again after it has ended.
    pub fn begin_source(&self, name: &str) {
        self.state.lock().drained.remove(name);
    }

    /// Whether any stage has this table as an input.
    pub fn is_read(&self, origin: &StageInput) -> bool {
        self.state.lock().stages.values().any(|member| member.inputs.contains(origin))
    }

    /// Tells which columns a table gets from now on. This comes before any snapshot with rows that lack the others.
    pub fn describe(&self, origin: StageInput, spec: &TableSpec) {
        if let Some(columns) = QueryInput::filled_columns(spec) {
            let state = &mut *self.state.lock();
            state.wake(|member| member.inputs.contains(&origin));
            state.columns.insert(origin, columns.clone());
        }
    }

    /// A command may have run on the table. One that commits no row, such as a purge, begins no epoch.
    pub fn note_command(&self, table: &StageInput) {
        for (name, member) in &mut self.state.lock().stages {
            if member.inputs.contains(table) || name == table.name() {
                member.has_command = true;
                member.signal.send();
            }
        }
    }

    /// Whether [`Self::note_command`] has concerned the stage since it last asked.
    pub fn take_command(&self, name: &str) -> bool {
        self.state.lock().stages.get_mut(name).is_some_and(|member| std::mem::take(&mut member.has_command))
    }

    /// As [`Self::describe`] has last told them.
    pub fn columns(&self, origin: &StageInput) -> Option<Fields> {
        self.state.lock().columns.get(origin).cloned()
    }

    /// A stage names the epoch that it took. A table without a snapshot is not at the position of the others.
    pub fn publish(&self, epoch: Option<Epoch>, snapshots: Vec<(StageInput, Option<TableSnapshot>)>) {
        let state = &mut *self.state.lock();
        let newest = state.newest();
        match epoch {
            None => state.begin_epoch(snapshots),
            Some(epoch) => {
                state.wake(|member| snapshots.iter().any(|(origin, _)| member.inputs.contains(origin)));
                state.add_to_epoch(epoch, snapshots);
            }
        }
        if state.newest() > newest {
            state.wake(|_| true);
        }
        let live =
            || state.stages.iter().filter(|(name, _)| !state.ended.contains_key(*name)).map(|(_, member)| member);
        let held = state.stages.values().flat_map(|member| member.held.clone());
        let wanted = live().flat_map(|member| member.asked.into_iter().chain([member.complete]));
        let needed: BTreeSet<_> = held.chain(wanted).chain([state.newest()]).collect();
        state.epochs.retain(|epoch, _| needed.contains(epoch));
    }

    /// Begins an epoch in which the sources' tables are as in the last, so that a stage can give its own new rows.
    pub fn repeat_epoch(&self) {
        let state = &mut *self.state.lock();
        let tables = state.lasting_tables();
        state.push_epoch(tables);
        state.wake(|_| true);
    }

    /// The source will begin no further epoch, so the stages that depend on it may end.
    pub fn end_source(&self, name: &str) {
        let state = &mut *self.state.lock();
        state.drained.insert(name.to_owned());
        state.wake(|_| true);
    }

    /// The stage will take no further epoch. If it `has_failed`, those that read it get [`Turn::Orphaned`].
    pub fn end_stage(&self, name: &str, has_failed: bool) {
        let state = &mut *self.state.lock();
        state.ended.insert(name.to_owned(), has_failed);
        if let Some(member) = state.stages.get_mut(name) {
            member.asked = None;
        }
        if !has_failed {
            state.carry_on(name);
        }
        state.wake(|_| true);
    }

    /// The stage begins anew, with its last epoch or any later one.
    pub fn rewind(&self, name: &str) {
        let state = &mut *self.state.lock();
        for (own, member) in state.stages.iter_mut().filter(|(_, member)| member.lineage.contains(name)) {
            member.asked = None;
            member.taken = member.taken.saturating_sub((own == name).into());
        }
        state.wake(|_| true);
    }

    /// A table that the stage depends on, and that the newest epoch lacks.
    pub fn missing_root(&self, name: &str) -> Option<StageInput> {
        let state = self.state.lock();
        let has = |root: &StageInput| state.epochs.values().next_back().is_some_and(|epoch| epoch.contains_key(root));
        state.stages.get(name)?.roots.iter().find(|root| !has(root)).cloned()
    }

    /// Whether every source that the stage depends on has ended.
    pub fn is_drained(&self, name: &str) -> bool {
        let state = self.state.lock();
        state.stages.get(name).is_none_or(|member| state.is_drained(member))
    }

    /// It does not wait.
    pub fn next(&self, name: &str) -> Turn {
        self.state.lock().turn(name)
    }
}

impl State {
    fn wake(&self, is_concerned: impl Fn(&Member) -> bool) {
        for member in self.stages.values().filter(|member| is_concerned(member)) {
            member.signal.send();
        }
    }

    fn newest(&self) -> Epoch {
        self.epochs.keys().next_back().copied().unwrap_or(0)
    }

    fn is_drained(&self, member: &Member) -> bool {
        member.roots.iter().filter_map(StageInput::source).all(|source| self.drained.contains(source))
    }

    /// The table of a stage that has taken all there is belongs to the epochs that other sources begin, too.
    fn carry_on(&mut self, name: &str) -> Option<()> {
        let (member, origin) =
            (self.stages.get(name).filter(|member| self.is_drained(member))?, StageInput::Stage(name.to_owned()));
        let last = self.epochs.get(&member.taken)?.clone();
        let is_same = |tables: &HashMap<StageInput, TableSnapshot>, root| {
            tables.get(root).zip(last.get(root)).is_some_and(|(one, other)| one.has_rows_of(other))
        };
        for (_, tables) in self.epochs.range_mut(member.taken..) {
            if member.roots.iter().all(|root| is_same(tables, root)) {
                tables.insert(origin.clone(), last.get(&origin)?.clone());
            }
        }
        self.carried.insert(origin);
        Some(())
    }

    /// Those of the newest epoch that the next one has too, unless they are announced anew.
    fn lasting_tables(&self) -> HashMap<StageInput, TableSnapshot> {
        let last = self.epochs.values().next_back().into_iter().flatten();
        let lasting = last.filter(|(origin, _)| origin.source().is_some() || self.carried.contains(origin));
        lasting.map(|(origin, snapshot)| (origin.clone(), snapshot.clone())).collect()
    }

    fn push_epoch(&mut self, tables: HashMap<StageInput, TableSnapshot>) {
        let epoch = self.newest() + 1;
        for member in self.stages.values_mut() {
            if member.roots.iter().all(|root| tables.contains_key(root)) {
                member.complete = epoch;
            }
        }
        self.epochs.insert(epoch, tables);
    }

    fn begin_epoch(&mut self, snapshots: Vec<(StageInput, Option<TableSnapshot>)>) {
        let mut tables = self.lasting_tables();
        // A source announces all its tables at once. One that it leaves out has stopped at an earlier position.
        let source = snapshots.first().and_then(|(origin, _)| origin.source());
        let is_announced = |table: &StageInput| snapshots.iter().any(|(origin, _)| origin == table);
        let known = tables.len();
        tables.retain(|table, _| source.is_none() || table.source() != source || is_announced(table));
        let mut is_new = tables.len() < known;
        for (origin, snapshot) in snapshots {
            let old = tables.remove(&origin);
            is_new |= old
                .as_ref()
                .zip(snapshot.as_ref())
                .map_or(old.is_some() != snapshot.is_some(), |(old, new)| !old.has_rows_of(new));
            tables.extend(snapshot.map(|snapshot| (origin, snapshot)));
        }
        if is_new {
            self.push_epoch(tables);
        }
    }

    fn add_to_epoch(&mut self, epoch: Epoch, snapshots: Vec<(StageInput, Option<TableSnapshot>)>) {
        for (origin, snapshot) in snapshots {
            let (Some(member), Some(tables), Some(snapshot)) =
                (self.stages.get_mut(origin.name()), self.epochs.get_mut(&epoch), snapshot)
            else {
                continue;
            };
            member.held = member.held.split_off(&epoch);
            tables.insert(origin, snapshot);
        }
    }

    fn turn(&mut self, name: &str) -> Turn {
        let Some(member) = self.stages.get(name) else { return Turn::Over };
        let newest = self.newest();
        let asked = self.stages.values().filter(|other| other.lineage.contains(name)).filter_map(|other| other.asked);
        let last = asked.filter(|epoch| *epoch > member.taken).min().unwrap_or(Epoch::MAX);
        let is_drained = self.is_drained(member);
        if self.once && !is_drained {
            return Turn::Wait;
        }
        let found = self.epochs.range(member.taken + 1..=last).rev().find_map(|(epoch, tables)| {
            Some((*epoch, member.inputs.iter().map(|input| tables.get(input).cloned()).collect::<Option<Vec<_>>>()?))
        });
        let earlier: Vec<_> =
            member.inputs.iter().filter(|input| input.source().is_none()).map(StageInput::name).collect();
        let failed = earlier.iter().find(|input| self.ended.get(**input) == Some(&true)).map(|input| input.to_string());
        let is_over = is_drained && earlier.iter().all(|input| self.ended.contains_key(*input));
        // No stage before this one can have passed the newest epoch.
        let should_ask = earlier.len() > 1 && member.complete == newest && member.taken < newest;
        let is_read = self.stages.values().any(|other| other.inputs.contains(&StageInput::Stage(name.to_owned())));
        let Some(member) = self.stages.get_mut(name) else { return Turn::Over };
        match (found, failed) {
            (Some((epoch, snapshots)), _) => {
                (member.taken, member.asked) = (epoch, member.asked.filter(|asked| *asked > epoch));
                member.held.retain(|_| is_read);
                member.held.insert(epoch);
                Turn::Take(epoch, snapshots)
            }
            (None, Some(input)) => Turn::Orphaned(input),
            (None, None) if is_over => Turn::Over,
            (None, None) => {
                member.asked = member.asked.or(should_ask.then_some(newest));
                Turn::Wait
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hudi::time::InstantTime;
    use crate::hudi::timeline::{self, Instant};
    use crate::storage::Storage;

    const SOURCES: [&str; 3] = ["x", "y", "z"];
    /// Two paths of unlike length from `x` meet in `meets`, and `z` concerns only the last.
    const STAGES: [(&str, &[&str]); 6] = [
        ("one", &["x"]),
        ("two", &["one"]),
        ("other", &["x", "y"]),
        ("meets", &["two", "other"]),
        ("last", &["meets", "one", "x"]),
        ("apart", &["z"]),
    ];

    fn origin(name: &str) -> StageInput {
        match SOURCES.contains(&name) {
            true => StageInput::Fed { table: name.into(), source: name.into() },
            false => StageInput::Stage(name.into()),
        }
    }

    /// Its last commit tells how far `x` had come, or for another source that source.
    fn snapshot(like: &Table, version: u64) -> TableSnapshot {
        let (mut table, time) =
            (like.clone(), InstantTime::parse(&(30_000_101_000_000_000 + version).to_string()).unwrap());
        table.timeline.insert(Instant::new(time, Action::DeltaCommit, timeline::InstantState::Completed(time)));
        TableSnapshot { table: Arc::new(table), is_append_only: false }
    }

    #[test]
    fn in_any_order_of_events_stages_see_one_position_and_end_with_the_last() {
        let released = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/released/format-1/lake/t");
        let like = Table::open(&Storage::local(&released).unwrap()).unwrap();
        for seed in 0..300 {
            let (mut random, once) = (fastrand::Rng::with_seed(seed), seed % 4 == 0);
            let epoch_tracker = EpochTracker::new(once);
            epoch_tracker.set_stages(
                STAGES.into_iter().map(|(name, inputs)| (name.into(), inputs.iter().copied().map(origin).collect())),
            );
            let (mut versions, ends) = ([0; 3], [(); 3].map(|()| random.u64(1..40)));
            // What each stage has taken and not yet committed, and what it committed last.
            let mut stages = STAGES.map(|_| (Vec::<(Epoch, TableSnapshot)>::new(), None, false));
            for _ in 0..4000 {
                let actor = random.usize(0..9);
                let Some((taken, committed, has_ended)) = stages.get_mut(actor) else {
                    let (source, version) = (SOURCES[actor - 6], &mut versions[actor - 6]);
                    if *version == ends[actor - 6] {
                        epoch_tracker.end_source(source);
                    } else {
                        *version += 1;
                        epoch_tracker.publish(None, vec![(origin(source), Some(snapshot(&like, *version)))]);
                    }
                    continue;
                };
                let (name, inputs) = STAGES[actor];
                if !taken.is_empty() && (taken.len() > 2 || random.bool()) {
                    let (epoch, snapshot) = taken.remove(0);
                    *committed = Some(latest_cursor(&snapshot.table));
                    epoch_tracker.publish(Some(epoch), vec![(origin(name), Some(snapshot))]);
                } else if !*has_ended {
                    match epoch_tracker.next(name) {
                        Turn::Take(epoch, snapshots) => {
                            let mut of_x = inputs.iter().zip(&snapshots).filter(|(input, _)| **input != "y");
                            assert!(
                                of_x.all(|(_, snapshot)| snapshot.has_rows_of(&snapshots[0])),
                                "seed {seed}: {name}"
                            );
                            taken.push((epoch, snapshots[0].clone()));
                        }
                        Turn::Over if taken.is_empty() => {
                            *has_ended = true;
                            epoch_tracker.end_stage(name, false);
                        }
                        _ => {}
                    }
                }
                assert!(epoch_tracker.state.lock().epochs.len() <= 30);
            }
            let last = |source: usize| Some(latest_cursor(&snapshot(&like, ends[source]).table));
            for ((_, committed, has_ended), (name, _)) in stages.iter().zip(STAGES) {
                assert_eq!(
                    (*committed, *has_ended),
                    (last(if name == "apart" { 2 } else { 0 }), true),
                    "seed {seed}: {name}"
                );
            }
        }
    }
}

//! Attaches a source's tables to its feeds, input by input, and takes them back.

use std::time::Instant;

use super::SourceRun;
use super::tables::{Planned, SourcedTable};
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::Checkpoint;
use crate::hudi::position::Position;
use crate::runtime::driver::AttachedInput;
use crate::runtime::lifecycle::TableState;
use crate::source::{Absence, Consumer, Feed, Roster};
use crate::write::{InputId, TableId};

/// For each input, the number under which its feed has it. `None` if it must be loaded first.
type Numbers = Vec<Option<usize>>;

impl SourcedTable {
    /// The input at this place, as its feed or its load sees it. `None` for a rejects table, or one that is closed.
    pub fn consumer(&self, place: usize, position: Option<Position>) -> Option<Consumer> {
        let (Planned::Table(plan), Some(open)) = (&self.planned, &self.open) else { return None };
        let ready = open.ready.inputs.get(place)?;
        let (stored_rows, stale) = (ready.route.stored_rows.clone(), ready.stale.clone());
        Some(Consumer {
            needs_leader: !ready.route.can_be_remote(),
            stored_rows,
            stale,
            has_run: ready.has_run,
            ..plan.consumer(plan.inputs.get(place)?, position)
        })
    }

    /// The place of the source that gives the input at this place.
    pub fn source_of(&self, place: usize) -> usize {
        if let Planned::Table(plan) = &self.planned { plan.inputs[place].source } else { place }
    }
}

impl SourceRun {
    /// Has the feeds take up each input of a table. `None` if they are not being read.
    ///
    /// If these `are_new`, their plan is newer than the positions.
    fn offer(&mut self, name: &str, positions: Vec<Option<Position>>, are_new: bool) -> Option<Result<Numbers>> {
        let table = &self.tables[name];
        let (open, feeds) = (&table.open.as_ref()?.ready.table, self.driver.feed()?);
        let offer = |(place, position): (usize, Option<Position>)| {
            let (id, feed) = (InputId { table: open.id, place }, &mut feeds.all[table.source_of(place)]);
            match table.consumer(place, position.clone()) {
                Some(consumer) => feed.attach(id, Consumer { has_run: consumer.has_run && !are_new, ..consumer }),
                None => feed.attach_rejects(id, open.context.spec.storage.root(), position).map(|()| Some(0)),
            }
        };
        Some(positions.into_iter().enumerate().map(offer).collect())
    }

    /// Attaches a table that is open, or has it wait for the load of some of its inputs.
    pub(super) fn attach(&mut self, name: &str, now: Instant) {
        let table = &self.tables[name];
        let Some(open) = table.open.as_ref().filter(|_| self.connection.is_connected()) else { return };
        if !table.is_rejects() && !self.can_reject() {
            return;
        }
        let positions = open.ready.inputs.iter().map(|input| input.position.clone()).collect();
        let offered = if table.unloaded.is_empty() { self.offer(name, positions, false) } else { Some(Ok(Vec::new())) };
        let Some((offered, table)) = offered.zip(self.tables.get_mut(name)) else { return };
        let SourcedTable { lifecycle, open: Some(open), unloaded, .. } = table else { return };
        let numbered = open.ready.inputs.iter().zip(offered.iter().flatten());
        unloaded.extend(numbered.filter(|(_, number)| number.is_none()).map(|(input, _)| input.name.clone()));
        if let Some(feeds) = self.driver.feed().filter(|_| offered.is_err() || !unloaded.is_empty()) {
            for input in &open.ready.inputs {
                feeds.detach(input.route.id, Checkpoint::MAX);
            }
        }
        match offered {
            Err(error) => self.refuse(name, error),
            Ok(_) if !unloaded.is_empty() => {
                open.since = now;
                lifecycle.enter(TableState::AwaitingLoad);
            }
            Ok(numbers) => self.go_live(name, numbers),
        }
    }

    fn go_live(&mut self, name: &str, numbers: Numbers) {
        let Some(table) = self.tables.get_mut(name) else { return };
        let sources: Vec<_> = (0..numbers.len()).map(|place| table.source_of(place)).collect();
        let Some(open) = &mut table.open else { return };
        let mut attached = Vec::new();
        for ((input, source), number) in open.ready.inputs.iter_mut().zip(sources).zip(numbers.into_iter().flatten()) {
            input.has_run = true;
            attached.push(input.attached(source, number));
        }
        self.driver.attach(&open.ready.table, attached);
        table.lifecycle.enter(TableState::Live);
    }

    /// A server that is away is the source's concern, and the table waits for it.
    fn refuse(&mut self, name: &str, error: Error) {
        match (error.kind(), self.tables[name].lifecycle.state) {
            (ErrorKind::Transient, _) => self.driver.end(Err(error)),
            (_, TableState::Live) => self.interrupt(name, error),
            _ => self.fail_table(name, error),
        }
    }

    /// Gives new feeds the tables that the last ones had, and says whether there are any.
    pub(super) fn reattach_tables(&mut self) -> bool {
        let live = self.tables.iter().filter(|(_, table)| table.lifecycle.state == TableState::Live);
        let ids = live.filter_map(|(name, table)| Some((name.clone(), table.open.as_ref()?.ready.table.id)));
        let mut has_any = false;
        for (name, id) in ids.collect::<Vec<_>>() {
            let Some(inputs) = self.driver.inputs(id) else { continue };
            let positions = inputs.iter().map(|input| input.position.clone()).collect();
            has_any |= !self.tables[&name].is_rejects();
            match self.offer(&name, positions, true) {
                Some(Ok(numbers)) => self.driver.renumber(id, &numbers),
                Some(Err(error)) => self.refuse(&name, error),
                None => break,
            }
        }
        has_any
    }

    /// Takes a table back from its source's chain or a load's, with the positions that its inputs have reached there.
    pub(super) fn take_detached(&mut self, id: TableId, inputs: Vec<AttachedInput>) {
        let table = self.names.get(&id).and_then(|name| self.tables.get_mut(name));
        let Some(SourcedTable { lifecycle, open: Some(open), unloaded, is_outdated, may_resume, .. }) = table else {
            return;
        };
        let was_live = lifecycle.state == TableState::Live;
        for AttachedInput { route, name, position, was_sent_away, .. } in inputs {
            let own = &mut open.ready.inputs[route.id.place];
            if was_live {
                // Its key index has the rows that it has given up, and a load that is merged does not empty that.
                let has_lost_rows = was_sent_away && !route.context.spec.outlasts_loads();
                *is_outdated |= has_lost_rows && route.stored_rows.is_some();
                unloaded.extend(was_sent_away.then_some(name));
                own.position = position;
            } else if position.is_some() {
                unloaded.remove(&name);
                open.ready.precommit = None;
                own.stale = None;
                own.has_run = true;
                own.position = position;
            }
        }
        // It takes the old table's place when it is opened again.
        *is_outdated |= open.ready.replaces.is_some() && unloaded.is_empty();
        *may_resume &= lifecycle.failure.is_some() || *is_outdated;
        if was_live && self.is_finishing && !self.context.stop.is_raised() {
            lifecycle.succeed();
        }
        lifecycle.enter(TableState::Detached);
    }

    /// Tells each feed what its tables are doing.
    pub(super) fn tell_roster(&mut self) {
        let mut rosters: Vec<_> = self.plan.sources.iter().map(|_| Roster::default()).collect();
        let read = self.driver.publisher.read_tables();
        for input in read.into_iter().filter_map(|table| self.driver.inputs(table)).flatten() {
            rosters[input.source].read.push(input.route.id);
        }
        for (name, table) in &self.tables {
            match &table.planned {
                Planned::Table(plan) => {
                    for input in &plan.inputs {
                        let absence = match table.unloaded.contains(&input.name) {
                            _ if table.lifecycle.has_stopped() => Absence::Stopped,
                            true if table.may_resume => Absence::Loading,
                            true => Absence::AwaitingLoad,
                            false => Absence::Pending,
                        };
                        rosters[input.source].tables.insert(plan.consumer_name(input), absence);
                    }
                }
                Planned::Misfit(_) => {
                    for roster in &mut rosters {
                        roster.tables.insert(name.clone(), Absence::Stopped);
                    }
                }
                Planned::Rejects(_) | Planned::Gone => {}
            }
        }
        let feeds = self.driver.feed().into_iter().flat_map(|feeds| &mut feeds.all);
        for (feed, roster) in feeds.zip(rosters) {
            feed.expect(roster);
        }
    }
}

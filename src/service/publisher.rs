//! Publishing: brings a table's Iceberg view up to date, now and then.

use std::time::{Duration, Instant};

use super::cleaner::{Keep, horizon};
use super::{Policy, ServicePlan, ServiceTask, TableService, TaskOutput};
use crate::base::error::Result;
use crate::hudi::time::InstantTime;
use crate::publish::iceberg::{Publication, hold_files};
use crate::table::{TableWriter, Transaction};

/// A table without commits is looked at this often, since snapshots expire, and an engine may drop the view.
const IDLE_PERIOD: Duration = Duration::from_secs(60);

/// The last publication that was planned.
#[derive(Clone, Copy)]
struct Planned {
    at: Instant,
    /// When the table's last commit had completed then.
    commit: Option<InstantTime>,
    has_succeeded: bool,
}

#[derive(Default)]
pub(super) struct Publisher {
    last: Option<Planned>,
}

impl TableService for Publisher {
    fn plan(&mut self, writer: &mut TableWriter, policy: &Policy) -> Result<Option<ServicePlan>> {
        let Some(view) = policy.publishing else { return Ok(None) };
        let (table, now) = (writer.table(), writer.clock().tick());
        let commit = table.timeline.commits().filter_map(|commit| commit.completed()).max();
        let pause = |last: &Planned| match last {
            Planned { has_succeeded: false, .. } => view.interval,
            _ if last.commit == commit => view.interval.max(IDLE_PERIOD),
            // A new table does not show as empty for long.
            Planned { commit: None, .. } => Duration::ZERO,
            _ => view.interval,
        };
        if self.last.is_some_and(|last| now - last.at < pause(&last)) {
            return Ok(None);
        }
        let follows_failure = self.last.is_none_or(|last| !last.has_succeeded);
        self.last = Some(Planned { at: now, commit, has_succeeded: false });
        if follows_failure {
            hold_files(table, writer.clock())?;
        }
        let publication = Publication {
            table: table.clone(),
            files: writer.view().clone(),
            clock: writer.clock().clone(),
            snapshots: view.snapshots,
            horizon: horizon(&table.timeline, Keep::History(writer.progress().retention), writer.now()),
            follows_failure,
        };
        Ok(Some(ServicePlan { transaction: None, tasks: vec![ServiceTask::Publish(publication)] }))
    }

    fn finish(&mut self, _: &mut TableWriter, _: Option<Transaction>, _: Vec<TaskOutput>) -> Result<usize> {
        self.last = self.last.map(|last| Planned { has_succeeded: true, ..last });
        Ok(0)
    }
}

//! Compares the catalog with the tables that follow the log, to find what the log does not tell.

use std::collections::HashMap;

use super::follower::TableFollower;
use super::server::{Captured, Database, Drift};
use super::stream::Followers;
use crate::base::error::{Error, ErrorKind, Result};
use crate::source::SourceTable;
use crate::write::InputId;

/// The selected tables as they are now, without the shadow tables that only a pattern takes.
pub fn describe<D: Database>(database: &D) -> Result<Vec<Captured<D::Shape>>> {
    let all = database.describe()?;
    let is_taken = |Captured { table, .. }: &Captured<_>| {
        !D::is_shadow(table, &all)
            || database.settings().selection.names(table.schema.as_deref().unwrap_or_default(), &table.name)
    };
    let are_taken: Vec<_> = all.iter().map(is_taken).collect();
    Ok(all.into_iter().zip(are_taken).filter_map(|(captured, is_taken)| is_taken.then_some(captured)).collect())
}

/// Says how the catalog's tables differ from those that are `known`, if they do.
pub fn difference<Shape>(known: &[SourceTable], now: &[Captured<Shape>]) -> Option<String> {
    let tables = || now.iter().map(|captured| &captured.table);
    if tables().eq(known) {
        return None;
    }
    let new = tables()
        .find(|table| !known.contains(table))
        .map(|table| format!("{} is new or has changed", table.full_name()));
    let gone = || known.iter().find(|table| !tables().any(|other| other == *table));
    Some(
        new.or_else(|| Some(format!("{} is gone", gone()?.full_name())))
            .unwrap_or_else(|| "its tables have changed".into()),
    )
}

/// Returns the tables that must be planned again.
pub fn judge_all<D: Database>(
    database: &D,
    followers: &mut Followers<D>,
    now: &[Captured<D::Shape>],
) -> Result<Vec<(InputId, Error)>> {
    let by_name: HashMap<_, _> =
        now.iter().map(|captured| ((&captured.table.schema, &captured.table.name), captured)).collect();
    let mut changed = Vec::new();
    for (id, follower) in followers {
        let planned = follower.planned.clone();
        let judged = match by_name.get(&(&planned.table.schema, &planned.table.name)) {
            None => Err(Error::Changed(format!("{} is gone", planned.table.full_name()))),
            Some(now) if now.table != planned.table => Err(now.table.changed()),
            Some(now) => judge(database, follower, now),
        };
        match judged {
            Err(error) if error.kind() == ErrorKind::Changed => changed.push((*id, error)),
            judged => judged?,
        }
    }
    Ok(changed)
}

/// Compares a live table's shape with the catalog's.
pub fn judge<D: Database>(database: &D, follower: &mut TableFollower<D>, now: &Captured<D::Shape>) -> Result<()> {
    let Some(live) =
        follower.live.as_mut().filter(|live| live.position.shape != now.shape && live.pending_load.is_none())
    else {
        return Ok(());
    };
    // Its next opening stops the table, if this still holds then.
    if let Some(problem) = database.table_problems(now, &follower.consumer.identifying)?.pop() {
        return Err(Error::Changed(problem));
    }
    match database.drift(&live.position.shape, &now.shape)? {
        Drift::Logged => {}
        Drift::InPlace => {
            live.position.shape = now.shape.clone();
            live.is_dirty = true;
        }
        Drift::Altered => return Err(now.table.changed()),
        Drift::Reload(why) => follower.go_stale(&why),
    }
    Ok(())
}

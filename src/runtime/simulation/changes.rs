//! The streaming reader and time travel, through compaction, cleaning and archiving.

use std::collections::BTreeSet;
use std::time::Duration;

use super::model::{ModelEvent, ModelRows, database_events, random_events, write};
use super::{TYPES, UpkeepRequest, World, rows_of};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::hudi::changes::{latest_cursor, writes_between};
use crate::hudi::follow::StreamingReader;
use crate::hudi::time::InstantTime;
use crate::hudi::timeline::Action;
use crate::hudi::{Stream, readers};
use crate::runtime::upkeep;

const HOUR: Duration = Duration::from_secs(3600);

fn follower(world: &World, cursor: Option<InstantTime>, in_deletes: &[&str]) -> StreamingReader {
    let (table, in_deletes) = (world.table(), in_deletes.iter().map(|name| name.to_string()).collect());
    let schema = table.schema().unwrap();
    StreamingReader::new(table, schema.clone(), schema.columns().clone(), in_deletes, cursor)
}

fn apply(replica: &mut ModelRows, changes: Stream<ChangeBatch>, has_old_rows: bool) {
    let mut changed = BTreeSet::new();
    for batch in changes {
        let ChangeBatch { rows, ops } = batch.unwrap();
        for ((id, row), op) in rows_of(&rows).into_iter().zip(ops) {
            assert!(changed.insert(id), "the key {id} has two changes");
            if op == Op::Upsert {
                replica.insert(id, row);
            } else {
                let old = replica.remove(&id);
                assert!(!has_old_rows || old.is_some_and(|old| old.v == row.v), "a delete has the old row");
            }
        }
    }
}

fn changes_since(world: &World, cursor: InstantTime) -> Result<Stream<ChangeBatch>> {
    follower(world, Some(cursor), &[]).net_changes(InstantTime::MAX)
}

#[test]
fn each_commits_changes_turn_one_snapshot_into_the_next_and_time_travel_returns_each() {
    for (seed, table_type) in (0..5).zip(TYPES.into_iter().cycle()) {
        let services =
            ["checkpoint.max_records=12", "tables.t.compaction.delta_commits=3", "tables.t.cleaning.retain_commits=1"];
        let mut world = World::new(table_type, seed < 2, &services);
        let (mut cursor, mut replica) = (InstantTime::MIN, ModelRows::new());
        let events = if seed < 3 { random_events(seed, 480, 30) } else { database_events(seed, 480, 30, false) };
        for (round, events) in events.chunks(120).enumerate() {
            readers::Registration::new("test", cursor, &world.clock(), HOUR).save(&world.store.storage()).unwrap();
            world.append(events.to_vec());
            let mut plan = world.plan(&[&format!("runtime.workers={}", 1 + round % 3)]);
            plan.memory = if round == 1 { 48 << 10 } else { plan.memory };
            world.try_run(plan).unwrap();

            let (mut at_once, mut with_old_rows) = (replica.clone(), replica.clone());
            apply(&mut at_once, changes_since(&world, cursor).unwrap(), false);
            assert_eq!(at_once, world.expected());

            let mut followers = [follower(&world, Some(cursor), &[]), follower(&world, Some(cursor), &["v"])];
            followers.iter_mut().for_each(|follower| follower.poll().unwrap());
            for commit in writes_between(&world.table(), cursor, InstantTime::MAX).unwrap() {
                let [(keys_only, after), (compared, _)] =
                    followers.each_mut().map(|follower| follower.next_commit().unwrap().unwrap());
                apply(&mut replica, keys_only, false);
                apply(&mut with_old_rows, compared, true);
                let expected = world.expected_at(&commit);
                assert_eq!((&replica, &with_old_rows), (&expected, &expected), "{table_type}, seed {seed}");
                assert_eq!(world.try_rows(Some(commit.requested)).unwrap(), expected);
                cursor = after;
            }
        }
        assert!(world.table().timeline.instants().any(|instant| instant.action == Action::Clean));
        assert!(world.store.files().keys().any(|path| path.contains("/history/")));
    }
}

#[test]
fn archived_commits_whose_files_are_retained_can_still_be_read() {
    for table_type in TYPES {
        let mut world = World::new(
            table_type,
            true,
            &["checkpoint.max_records=1", "tables.t.cleaning={retain: 1h}", "tables.t.compaction.delta_commits=4"],
        );
        world.append(
            (1..=30).map(|ts| if ts % 5 == 0 { ModelEvent::Delete(ts % 3, None) } else { write(ts % 3, "a", ts) }),
        );
        world.run(&[]);
        let second = writes_between(&world.table(), InstantTime::MIN, InstantTime::MAX).unwrap().remove(1);
        assert!(world.table().timeline.is_archived(second.requested));
        let mut replica = world.try_rows(Some(second.requested)).unwrap();
        assert_eq!(replica, world.expected_after(2));
        apply(&mut replica, changes_since(&world, second.completed().unwrap()).unwrap(), false);
        assert_eq!(replica, world.expected());
    }
}

#[test]
fn a_reader_whose_registration_has_expired_gets_an_error_and_no_rows() {
    for table_type in TYPES {
        let settings =
            ["checkpoint.max_records=1", "tables.t.compaction.delta_commits=2", "tables.t.cleaning.retain_commits=1"];
        let mut world = World::new(table_type, true, &settings);
        world.append([write(1, "a", 1), write(2, "a", 1)]);
        world.run(&[]);
        let cursor = latest_cursor(&world.table());
        readers::Registration::new("test", cursor, &world.clock(), HOUR).save(&world.store.storage()).unwrap();
        world.append([ModelEvent::Delete(1, None)].into_iter().chain((2..8).map(|ts| write(2, "a", ts))));
        world.run(&[]);
        assert!(changes_since(&world, cursor).is_ok());

        world.wait(2 * HOUR);
        world.run(&[]);
        assert!(changes_since(&world, cursor).err().unwrap().to_string().contains("cleaned"));
        assert!(world.try_rows(Some(cursor)).unwrap_err().to_string().contains("cleaned"));
    }
}

#[test]
fn a_reader_that_saw_commits_which_a_restore_undid_is_told() {
    let mut world = World::new(TYPES[0], true, &[]);
    let mut cursors = Vec::new();
    for ts in 1..=2 {
        world.append([write(ts, "a", ts)]);
        world.run(&[]);
        cursors.push(latest_cursor(&world.table()));
    }
    world.request(UpkeepRequest::Savepoint { at: cursors[0] }).unwrap();
    upkeep::restore(&world.table(), cursors[0], &world.clock()).unwrap();
    assert!(changes_since(&world, cursors[1]).err().unwrap().to_string().contains("was restored"));
    assert_eq!(changes_since(&world, cursors[0]).unwrap().count(), 0);
}

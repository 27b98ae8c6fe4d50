//! The result depends on the input alone, and a table does not grow with its commits.

use std::collections::BTreeMap;
use std::time::Duration;

use super::model::{ModelEvent, database_events, random_events, write};
use super::{TYPES, UpkeepRequest, World};
use crate::hudi::timeline::Action;
use crate::hudi::view::FileView;

const DAY: Duration = Duration::from_secs(24 * 3600);

#[test]
fn any_checkpoint_size_worker_count_and_memory_limit_give_one_result() {
    for seed in 0..32 {
        let mut random = fastrand::Rng::with_seed(seed);
        let is_ordered = seed % 8 < if seed < 16 { 6 } else { 4 };
        let mut world = World::new(TYPES[seed as usize % 2], is_ordered, &["tables.t.cleaning.retain_commits=2"]);
        let events = if seed < 16 { random_events(seed, 600, 60) } else { database_events(seed, 600, 60, is_ordered) };
        for events in events.chunks(200) {
            world.append(events.to_vec());
            let compaction = format!("tables.t.compaction.delta_commits={}", random.usize(1..6));
            let mut plan = world.plan(&[
                &compaction,
                ["tables.t.file_size.max=2KiB", "tables.t.file_size.max=1MiB"][random.usize(0..2)],
            ]);
            plan.workers = random.usize(1..5);
            plan.checkpoint.max_records = [23, 70, usize::MAX][random.usize(0..3)].try_into().ok();
            plan.memory = [48 << 10, 256 << 10, 1 << 30][random.usize(0..3)];
            plan.state_memory = plan.memory / 16;
            world.try_run(plan).unwrap();
            assert_eq!(world.rows(), world.expected(), "seed {seed}");
        }
    }
}

#[test]
fn a_checkpoint_larger_than_memory_is_flushed_early_and_committed_once() {
    for table_type in TYPES {
        let mut world = World::new(table_type, true, &[]);
        world.append(random_events(1, 4000, 100));
        let mut plan = world.plan(&["runtime.workers=2"]);
        plan.memory = 64 << 10;
        world.try_run(plan).unwrap();
        assert_eq!((world.rows(), world.table().timeline.writes().count()), (world.expected(), 1));
        let files = world.store.files();
        assert_eq!(files.keys().any(|path| path.contains(".log.2_")), table_type == "merge_on_read");
        assert!(files.keys().all(|path| !path.starts_with(".hoodie/.temp")), "markers and spills are gone");
    }
}

#[test]
fn a_bulk_load_into_six_buckets_passes_under_a_budget_far_below_its_size() {
    for table_type in TYPES {
        let mut world =
            World::new(table_type, false, &["tables.t.operation=bulk_insert", "tables.t.index={buckets: 6}"]);
        world.append((0..6000).map(|id| write(id, "a", 1)));
        let mut plan = world.plan(&["runtime.workers=2"]);
        plan.memory = 64 << 10;
        world.try_run(plan).unwrap();
        assert_eq!(world.rows(), world.expected());
        assert_eq!(FileView::load(&world.table()).unwrap().groups().count(), 6);
    }
}

#[test]
fn a_move_a_key_change_and_a_delete_without_its_partition_are_one_commit_each() {
    for table_type in TYPES {
        let mut world = World::new(table_type, false, &[]);
        let ModelEvent::Write(_, row) = write(2, "13", 1) else { unreachable!() };
        // Each run is a restart, so the index comes from the table every time.
        let steps = [
            (write(1, "15", 1), Some((1, "15"))),
            (write(1, "13", 1), Some((1, "13"))),
            (ModelEvent::ChangeKey((1, 1), 2, row), Some((2, "13"))),
        ];
        for (commits, (event, expected)) in steps.into_iter().chain([(ModelEvent::Delete(2, None), None)]).enumerate() {
            world.append([event]);
            world.run(&[]);
            let rows = world.rows();
            assert_eq!(
                rows.iter().map(|(id, row)| (*id, row.p.as_str())).collect::<Vec<_>>(),
                Vec::from_iter(expected)
            );
            assert_eq!(world.table().timeline.writes().count(), commits + 1);
        }
    }
}

#[test]
fn an_older_change_neither_deletes_a_row_nor_undoes_a_delete_through_compaction() {
    for table_type in TYPES {
        let mut world = World::new(table_type, true, &[]);
        world.append([
            write(1, "a", 12),
            write(2, "a", 2),
            ModelEvent::Delete(2, Some(3)),
            ModelEvent::Delete(3, Some(3)),
        ]);
        for _ in 0..2 {
            world.run(&[]);
            world.append([ModelEvent::Delete(1, Some(10)), write(2, "a", 1), write(3, "b", 1)]);
            world.run(&[]);
            assert_eq!(world.rows().into_keys().collect::<Vec<_>>(), [1]);
            world.request(UpkeepRequest::Compact { plan_only: false }).unwrap();
            world.wait(3 * DAY);
        }
        assert_eq!(world.table().timeline.writes().count(), 1, "stale changes make no commit");
    }
}

#[test]
fn after_its_retention_a_delete_is_forgotten_and_the_old_row_stays_gone() {
    let mut world = World::new(TYPES[0], true, &["tables.t.compaction.enabled=false"]);
    for event in [write(1, "a", 10), ModelEvent::Delete(1, Some(10))] {
        world.append([event]);
        world.run(&[]);
    }
    world.wait(8 * DAY);
    world.append([write(1, "a", 1)]);
    world.run(&[]);
    assert_eq!(world.rows()[&1].ts, 1);
    assert!(world.store.files().keys().all(|path| !path.contains("/deletes/")));
}

#[test]
fn old_logs_are_compacted_without_new_input_and_an_idle_table_writes_nothing() {
    let mut world = World::new(TYPES[0], true, &["checkpoint.max_records=1"]);
    world.append([write(1, "a", 1), write(1, "a", 2)]);
    world.run(&[]);
    let files = world.store.files();
    world.run(&[]);
    assert_eq!(world.store.files(), files);
    world.wait(Duration::from_secs(601));
    world.run(&[]);
    assert_eq!(world.table().timeline.commits().next_back().unwrap().action, Action::Compaction);
}

#[test]
fn two_hundred_small_commits_leave_few_files_and_stop_growing() {
    for table_type in TYPES {
        let settings =
            ["checkpoint.max_records=4", "tables.t.compaction.delta_commits=5", "tables.t.cleaning.retain_commits=5"];
        let mut world = World::new(table_type, true, &settings);
        let mut sizes = Vec::new();
        for (round, workers) in [3, 2, 3, 1, 3].into_iter().enumerate() {
            let change = |n: i64| {
                if n % 7 == 0 {
                    ModelEvent::Delete(n % 40, Some(n))
                } else {
                    write(n % 40, ["a", "b"][n as usize % 2], n)
                }
            };
            // The last commits each have a run of their own, so that no compaction is behind when sizes are taken.
            for numbers in std::iter::once(1..=152).chain((153..200).step_by(4).map(|first| first..=first + 3)) {
                world.append(numbers.map(|n| change(round as i64 * 200 + n)));
                world.run(&[&format!("runtime.workers={workers}")]);
            }
            let files = world.store.files();
            let bytes_in = |folder: &str| -> usize {
                files.iter().filter(|(path, _)| path.contains(folder)).map(|(_, bytes)| bytes.len()).sum()
            };
            let (all, timelines, archive) = (bytes_in(""), bytes_in("/timeline/"), bytes_in("/history/"));
            // A run may end anywhere between two archivings, so the active timeline counts as if it had 20 commits.
            let commits = world.table().timeline.commits().count();
            assert!(commits <= 25);
            sizes.push((all - timelines + (timelines - archive) * 20 / commits, archive));
        }
        assert_eq!(world.rows(), world.expected());
        let mut groups: BTreeMap<_, usize> = BTreeMap::new();
        FileView::load(&world.table())
            .unwrap()
            .latest_slices()
            .for_each(|slice| *groups.entry(slice.group.partition).or_default() += 1);
        assert!(groups.values().all(|count| *count <= 3), "{groups:?}");
        // Files come and go in cycles, so the later rounds are held against the highest of the first two.
        let plateau = sizes[0].0.max(sizes[1].0);
        assert!(sizes[2..].iter().all(|(live, _)| *live < plateau * 3 / 2), "{table_type}: {sizes:?}");
        assert!(sizes[4].1 < 250 * 1024, "the archive takes under 1 KiB for a commit: {sizes:?}");
    }
}

#[test]
fn one_large_flush_rolls_over_into_further_logs() {
    let mut world = World::new(TYPES[0], false, &[]);
    for (ts, max) in [(1, "tables.t.file_size.max=1GiB"), (2, "tables.t.file_size.max=32KiB")] {
        world.append((0..20_000).map(|id| write(id, "a", ts)));
        world.run(&[max]);
    }
    let slices: Vec<_> = FileView::load(&world.table()).unwrap().latest_slices().collect();
    assert_eq!((slices.len(), slices[0].logs.len()), (1, 3));
    assert_eq!(world.rows(), world.expected());
}

#[test]
fn files_are_filled_up_to_their_maximum_size() {
    let mut world =
        World::new(TYPES[1], false, &["tables.t.file_size={max: 24KiB, small: 20KiB}", "checkpoint.max_records=1000"]);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..6 {
        world.append((0..2000).map(|n| write(round * 2000 + n, "a", random.i64(1..))));
        world.run(&[]);
    }
    let sizes: Vec<_> =
        FileView::load(&world.table()).unwrap().latest_slices().map(|slice| slice.base_bytes() >> 10).collect();
    assert!(sizes.iter().all(|size| *size <= 26) && sizes.iter().filter(|size| **size < 18).count() <= 1, "{sizes:?}");
}

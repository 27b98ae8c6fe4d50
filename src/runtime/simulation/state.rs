//! State that spills, is restored, and is damaged, against tables that never lose theirs.

use std::path::Path;
use std::time::Duration;

use arrow::util::pretty::pretty_format_batches;

use super::model::{ModelEvent, database_events, random_events, write};
use super::{TYPES, UpkeepRequest, World};
use crate::hudi::scan::{Pruning, Snapshot};
use crate::storage::memory::MemoryStore;

const STATE: &str = "/lakerace/state/";
/// Room for state in which none stays in memory, in which small tables have snapshots, and the default.
const MEMORY: [usize; 3] = [256, 32 << 10, 1 << 30];

fn damaged(content: &[u8], random: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let (mut content, at) = (content.to_vec(), random.usize(..content.len().max(1)));
    match random.u8(..3) {
        0 => return None,
        1 => content.truncate(at),
        _ => *content.get_mut(at)? ^= 1 << random.u8(..8),
    }
    Some(content)
}

/// Deletes one file of state in the lake and one in `state_dir`, cuts it short or changes a bit of it.
pub fn damage_state(store: &MemoryStore, state_dir: &Path, random: &mut fastrand::Rng) {
    let files: Vec<_> = store.files().into_iter().filter(|(path, _)| path.contains(STATE)).collect();
    if let Some((path, content)) = random.choice(files).filter(|_| random.bool()) {
        store.tamper(&path, damaged(&content, random));
    }
    let listed = |folder: &Path| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let cached: Vec<_> = listed(state_dir).flat_map(|folder| listed(&folder)).collect();
    // A running job may delete it meanwhile.
    if let Some(path) = random.choice(cached)
        && let Ok(content) = std::fs::read(&path)
    {
        _ = damaged(&content, random).map_or_else(|| std::fs::remove_file(&path), |bytes| std::fs::write(&path, bytes));
    }
}

impl World {
    fn run_in(&self, memory: usize, settings: &[&str]) {
        let mut plan = self.plan(settings);
        plan.state_memory = memory;
        self.try_run(plan).unwrap();
    }

    fn state_files(&self) -> Vec<String> {
        self.store.files().into_keys().filter(|path| path.contains(STATE)).collect()
    }

    /// Every row in all its columns, sorted.
    fn printed(&self) -> Vec<String> {
        let snapshot = Snapshot::new(self.table(), None).unwrap();
        let batches = snapshot.scan(snapshot.schema.columns().clone(), &Pruning::default()).unwrap();
        let batches: Vec<_> = batches.into_iter().flatten().map(Result::unwrap).collect();
        let text = pretty_format_batches(&batches).unwrap().to_string().replace(' ', "");
        let mut lines: Vec<_> = text.lines().filter(|line| line.starts_with('|')).skip(1).map(str::to_owned).collect();
        lines.sort();
        lines
    }
}

#[test]
fn a_table_is_the_same_however_its_index_is_spilled_restored_or_damaged() {
    let kinds: [(bool, &[&str]); 7] = [
        (true, &[]),
        (false, &[]),
        (true, &["tables.t.delete_retention=1h"]),
        (true, &["tables.t.deletes=mark"]),
        (true, &["tables.t.history=true", "tables.t.columns={ts: to_timestamp_seconds(ts)}"]),
        (false, &["tables.t.operation=insert", "tables.t.drop_duplicates=true"]),
        (false, &["tables.t.operation=insert", "tables.t.drop_duplicates={within: 1h}"]),
    ];
    for seed in 0..14 {
        let (mut random, (is_ordered, settings)) = (fastrand::Rng::with_seed(seed), kinds[seed as usize / 2]);
        let [mut calm, mut world] = [(); 2].map(|()| World::new(TYPES[seed as usize % 2], is_ordered, settings));
        let mut events =
            if settings.is_empty() { database_events(seed, 500, 80, is_ordered) } else { random_events(seed, 500, 80) };
        let only_writes = settings.iter().any(|setting| setting.ends_with("insert") || setting.contains("history"));
        events.retain(|event| !only_writes || matches!(event, ModelEvent::Write(..)));
        let (state_dir, mut has_restored) = (world.folder.path().join("state"), false);
        for (round, events) in events.chunks(50).enumerate() {
            // No retention ends near a run, where a sweep may or may not have come.
            let pause = Duration::from_secs(40 * 60);
            for world in [&mut calm, &mut world] {
                world.wait(pause);
                world.append(events.to_vec());
            }
            calm.run(&[]);
            has_restored |= !world.state_files().is_empty();
            let mut plan = world.plan(&[]);
            plan.workers = random.usize(1..4);
            plan.checkpoint.max_records = [11, usize::MAX][random.usize(..2)].try_into().ok();
            plan.state_memory = if round == 0 { MEMORY[0] } else { MEMORY[random.usize(..3)] };
            plan.state_dir = random.bool().then(|| state_dir.clone());
            world.try_run(plan).unwrap();
            assert_eq!(world.printed(), calm.printed(), "seed {seed}, round {round}");
            if random.u8(..3) == 0 {
                damage_state(&world.store, &state_dir, &mut random);
            }
        }
        assert!(has_restored && calm.state_files().is_empty());
    }
}

#[test]
fn a_restart_reads_no_file_of_the_rows_that_its_snapshot_has() {
    let mut world = World::new(TYPES[0], true, &[]);
    world.append((0..3000).map(|id| write(id, "a", 5)));
    world.run_in(MEMORY[1], &["runtime.workers=2", "tables.t.file_size.max=8KiB", "checkpoint.max_records=300"]);
    // These are replayed. The delete writes no data file.
    world.append([write(1, "b", 6), ModelEvent::Delete(2, Some(6))]);
    world.run(&[]);
    world.append([ModelEvent::Delete(5000, Some(6))]);
    world.run(&[]);

    let files = world.store.files();
    let bases = || files.iter().filter(|(path, _)| path.starts_with("p=a/") && path.ends_with(".parquet"));
    let largest = bases().map(|(_, content)| content.len()).max();
    let spoiled: Vec<_> = bases().filter(|(_, content)| Some(content.len()) < largest).collect();
    assert!(spoiled.len() > 5);
    spoiled.iter().for_each(|(path, content)| world.store.tamper(path, Some(vec![0; content.len()])));
    world.append([write(1, "a", 7), write(2, "a", 5), write(5000, "a", 5), write(3, "b", 4), write(4, "b", 6)]);
    world.run(&["runtime.workers=3"]);
    spoiled.iter().for_each(|(path, content)| world.store.tamper(path, Some(content.to_vec())));
    assert_eq!(world.rows(), world.expected());
}

#[test]
fn no_snapshot_hides_a_delete_by_command_or_outlasts_a_purge() {
    let mut world = World::new(TYPES[0], false, &["tables.t.operation=insert", "tables.t.drop_duplicates=true"]);
    world.append((0..100).map(|id| write(id, "a", 1)));
    for purge in [false, true] {
        world.run_in(MEMORY[0], &["runtime.state_dir=state"]);
        let cached = || std::fs::read_dir(world.folder.path().join("state")).unwrap().count();
        assert!(!world.state_files().is_empty() && cached() > 0);
        world.request(UpkeepRequest::Delete { condition: "id = 7".into(), purge, force: false, soft: false }).unwrap();
        assert_eq!((world.state_files().is_empty(), cached() == 0), (purge, purge));
        world.append([write(7, "a", 2)]);
        world.run_in(MEMORY[0], &[]);
        assert_eq!(world.rows()[&7].ts, 2);
    }
}

//! State against a map, with so little memory that runs spill, and with files that are damaged.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::*;
use crate::base::error::{ErrorKind, Result};
use crate::storage::Storage;

type Model = BTreeMap<(u64, Vec<u8>), i64>;

fn store(folder: &Path, room: usize, state_dir: Option<PathBuf>) -> Arc<RunStore> {
    let memory = StateMemory::new(room, state_dir, |work| work());
    RunStore::new(&memory, StateKind::Query, Some(&Storage::local(&folder.join("t")).unwrap()), &Arc::default())
}

/// A few hashes have many keys, which then fill several blocks.
fn entry(number: u32) -> (u64, Vec<u8>) {
    let group = if number.is_multiple_of(3) { number % 4 } else { number };
    (stable_hash(&group.to_le_bytes()), format!("{number:0width$}", width = number as usize % 40).into_bytes())
}

fn change(table: &mut StateTable, merge: Merge, model: &mut Model, random: &mut fastrand::Rng) {
    let (batcher, mut value) = (Batcher::new(&table.store, merge, table.hashes), Vec::new());
    for _ in 0..random.usize(1..5) {
        let mut entries = Entries::default();
        for _ in 0..[3, 100, 2000][random.usize(..3)] {
            let ((hash, key), number) = (entry(random.u32(..15_000)), random.i64(-1..2));
            if table.hashes.contains(hash) {
                number.encode(&mut value).unwrap();
                entries.push(hash, &[&key], &[&value]);
                let known = model.entry((hash, key)).or_default();
                *known = if matches!(merge, Merge::LastWins) { number } else { *known + number };
            }
        }
        batcher.push(entries).unwrap();
    }
    model.retain(|_, number| *number != 0);
    table.add(batcher.take_run().unwrap()).unwrap();
}

fn rest_of(scan: &mut Scan) -> Result<Model> {
    let mut found = Model::new();
    while scan.advance()? {
        assert!(found.last_key_value().is_none_or(|(last, _)| *last < (scan.hash, scan.key.clone())));
        found.insert((scan.hash, scan.key.clone()), i64::decode(&scan.value)?);
    }
    Ok(found)
}

/// Looks the hashes of a small step up in their order, as an operator does, and some others among them.
fn check_reading_ahead(table: &mut StateTable, model: &Model, random: &mut fastrand::Rng) {
    let mut hashes: Vec<_> = (0..random.usize(4..24)).map(|_| entry(random.u32(..16_000)).0).collect();
    hashes.retain(|hash| table.hashes.contains(*hash));
    hashes.sort_unstable();
    let (batcher, mut entries) = (Batcher::new(&table.store, Merge::LastWins, table.hashes), Entries::default());
    for hash in hashes.iter().step_by(2) {
        entries.push(*hash, &[], &[]);
    }
    batcher.push(entries).unwrap();
    table.read_ahead(&batcher.take_run().unwrap()).unwrap();
    let mut scans = [(); 2].map(|()| table.scan(None).unwrap());
    for hash in hashes {
        for scan in &mut scans {
            scan.seek(hash).unwrap();
            assert!(rest_of(scan).unwrap().iter().eq(model.range((hash, Vec::new())..(hash + 1, Vec::new()))));
        }
    }
}

fn open(store: &Arc<RunStore>) -> (Snapshots, Vec<RunPart>) {
    let (snapshots, found) = Snapshots::open(store, "plan".into(), &[], |(): &()| Ok(Some(()))).unwrap();
    (snapshots, found.map_or(Vec::new(), |(manifest, ())| manifest.tables.concat()))
}

fn save(snapshots: &mut Snapshots, tables: &mut [StateTable]) {
    let runs = tables.iter_mut().flat_map(|table| table.snapshot().unwrap());
    snapshots.save(vec![runs.map(|run| run.publish().unwrap()).collect()], (), Default::default()).unwrap();
}

fn files(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn tables_agree_with_a_map_through_spills_snapshots_and_other_numbers_of_workers() {
    for seed in 0..6 {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let (merge, mut model) = ([Merge::LastWins, Merge::adding::<i64>()][seed as usize % 2], Model::new());
        for _ in 0..4 {
            let state_dir = random.bool().then(|| folder.path().join("cache"));
            let store = store(folder.path(), [20_000, 200_000, 1 << 30][seed as usize / 2], state_dir);
            let ((mut snapshots, restored), workers) = (open(&store), random.usize(1..4));
            let table = |worker| StateTable::new(&store, merge, HashRange::of_worker(worker, workers), &restored);
            let mut tables: Vec<_> = (0..workers).map(table).collect();
            for _ in 0..6 {
                change(&mut tables[random.usize(..workers)], merge, &mut model, &mut random);
                store.memory.make_room();
                assert!(!store.memory.is_full());
            }
            for table in &mut tables {
                check_reading_ahead(table, &model, &mut random);
            }
            let mut scans: Vec<_> = tables.iter_mut().map(|table| table.scan(None).unwrap()).collect();
            for (hash, key) in (0..40).map(|_| entry(random.u32(..16_000))) {
                let scan = &mut scans[owner_of(hash, workers)];
                if matches!(merge, Merge::LastWins) {
                    let found = i64::decode(scan.get(hash, &key).unwrap()).unwrap();
                    assert_eq!(found, model.get(&(hash, key)).copied().unwrap_or(0));
                }
                scan.seek(hash).unwrap();
                assert!(rest_of(scan).unwrap().iter().eq(model.range((hash, Vec::new())..(hash + 1, Vec::new()))));
            }
            for table in tables.iter_mut().filter(|_| matches!(merge, Merge::LastWins)) {
                let mut keys: Vec<_> = (0..16_000).step_by(7).map(entry).collect();
                keys.sort();
                let mut found = Model::new();
                table
                    .get_many(&keys, |at, value| {
                        i64::decode(value).map(|value| _ = found.insert(keys[at].clone(), value))
                    })
                    .unwrap();
                let own = keys.iter().filter(|(hash, _)| table.hashes.contains(*hash));
                assert!(found.iter().eq(own.filter_map(|key| model.get_key_value(key))));
            }
            let all = scans.into_iter().flat_map(|scan| rest_of(&mut scan.rewind().unwrap()).unwrap());
            assert_eq!(all.collect::<Model>(), model, "seed {seed}");
            save(&mut snapshots, &mut tables);
            assert_eq!(files(&folder.path().join("t").join(store::FOLDER)).len(), 1 + open_runs(&mut tables));
        }
    }
}

fn open_runs(tables: &mut [StateTable]) -> usize {
    let runs = tables.iter_mut().flat_map(|table| table.snapshot().unwrap());
    runs.map(|slice| slice.run.info.id).collect::<std::collections::HashSet<_>>().len()
}

#[test]
fn a_damaged_file_is_never_read_as_other_entries() {
    let mut outcomes = BTreeMap::<&str, u32>::new();
    for seed in 0..40 {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let (cache, in_cache) = (folder.path().join("cache"), seed % 4 == 0);
        let start = || {
            let store = store(folder.path(), 2000, in_cache.then(|| cache.clone()));
            let (snapshots, restored) = open(&store);
            (snapshots, StateTable::new(&store, Merge::LastWins, HashRange::ALL, &restored))
        };
        let ((mut snapshots, mut table), mut model) = (start(), Model::new());
        while model.len() < 500 {
            change(&mut table, Merge::LastWins, &mut model, &mut random);
        }
        save(&mut snapshots, &mut [table]);

        let place = if in_cache { files(&cache).remove(0) } else { folder.path().join("t").join(store::FOLDER) };
        let victim = random.choice(files(&place)).unwrap();
        let mut bytes = std::fs::read(&victim).unwrap();
        let at = random.usize(..bytes.len());
        if seed % 3 == 0 {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 1 << random.u8(..8)
        }
        std::fs::write(&victim, bytes).unwrap();

        let (_, mut table) = start();
        let outcome = match table.scan(None).and_then(Scan::rewind).and_then(|mut scan| rest_of(&mut scan)) {
            Ok(_) if table.is_empty() => "given up",
            Ok(found) => {
                assert!(found == model && in_cache, "seed {seed}");
                "read from the lake"
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Changed, "{error}");
                assert!(start().1.is_empty());
                "found damaged"
            }
        };
        assert_eq!(in_cache, outcome == "read from the lake");
        *outcomes.entry(outcome).or_default() += 1;
    }
    assert_eq!(outcomes.len(), 3, "{outcomes:?}");
}
